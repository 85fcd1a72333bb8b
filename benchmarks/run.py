"""Print the tables of docs/benchmarks.md, which compare ddre with its peers on cases with known answers.

    python benchmarks/run.py [TABLE ...]

PEER_PYTHON names the interpreter that has benchmarks/requirements.txt installed.
"""

import sys

from accuracy import print_evidence_errors, print_implicit_errors, print_mutual_information_errors, print_ratio_errors
from devices import print_device_timings, print_transfer_counts
from discrete import print_discrete_timings
from error_coverage import print_coverage
from evidence_scale import print_evidence_scale_errors, print_evidence_timings, print_latent_variable_timings
from feature_selection import print_feature_selection_errors
from libraries import print_library_timings
from outcomes import print_outcome_errors
from segments import print_segment_timings
from simulators import print_simulator_errors
from speed import print_api_timings, print_command_timings, print_sweep_timings, print_training_step_timings
from wide_tables import print_wide_table_timings

TABLES = {
    "accuracy": print_ratio_errors,
    "coverage": print_coverage,
    "outcomes": print_outcome_errors,
    "segments": print_segment_timings,
    "evidence": print_evidence_errors,
    "evidence_scale": print_evidence_scale_errors,
    "evidence_speed": print_evidence_timings,
    "latent": print_latent_variable_timings,
    "discrete": print_discrete_timings,
    "implicit": print_implicit_errors,
    "simulators": print_simulator_errors,
    "information": print_mutual_information_errors,
    "selection": print_feature_selection_errors,
    "sweep": print_sweep_timings,
    "network": print_training_step_timings,
    "sizes": print_command_timings,
    "wide": print_wide_table_timings,
    "functions": print_api_timings,
    "libraries": print_library_timings,
    "transfers": print_transfer_counts,
    "gpu": print_device_timings,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or TABLES:
        TABLES[name]()
