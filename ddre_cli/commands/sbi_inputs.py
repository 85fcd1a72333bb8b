"""The inputs of `ddre sbi`: the prior, the observations, and simulations that are read or run."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli import limits
from ddre_cli.commands.spec import RunContext
from ddre_cli.config.sbi import SbiConfig, SbiOptions
from ddre_cli.config.validation import FunctionReference
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.preprocessing.feature_schema import Feature, build_feature_matrix
from ddre_cli.progress import report_progress
from ddre_cli.runtime.process import get_cache_directory
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.calibration import find_prior_mismatch
from ddre_cli.storage.format_v1 import BOOLEAN_SPELLINGS
from ddre_cli.tables.column_names import make_column_key
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.options import merge_file_options
from ddre_cli.tables.readers import read_table
from ddre_cli.tables.table import CellFormat, Table
from ddre_cli.tables.vectors import expand_vectors
from ddre_cli.targets.model_data import DataSource
from ddre_cli.targets.simulator_prior import SimulatorPrior
from ddre_cli.targets.variables import list_element_names
from ddre_cli.user_code.loader import load_function
lazy from ddre_cli.targets.prior_samples import fit_sampled_variables
lazy from ddre_cli.user_code.simulation_runner import SimulationTable, run_simulations
lazy from ddre_cli.user_code.simulator import Simulator

DEFAULT_SIMULATION_COUNT = 10_000
OBSERVATION_COLUMN = "observation"


class SimulationSet(NamedTuple):
    """Simulations from the prior."""

    points: Float[np.ndarray, "n p"]  # unconstrained
    output_names: list[str]
    outputs: Float[np.ndarray, "n d"]  # not finite for a failed simulation
    is_generated: bool = False  # whether this run simulated them, and so must save them
    error_message: str | None = None  # of one failed simulation
    checkpoint: Path | None = None


class SbiInputs(NamedTuple):
    """What `run_sbi` takes."""

    prior: SimulatorPrior
    simulations: SimulationSet
    used_names: list[str]  # the outputs that are not ignored
    observations: Float[np.ndarray, "rows used"]


def read_numbers(table: Table, names: Sequence[str]) -> Float[np.ndarray, "n k"]:
    """Return the columns `names` of `table`, with NaN for an empty cell. Raise `BadInput` if one is missing or text."""
    features = [
        Feature(name, "number", cell_format=CellFormat(), boolean_labels=BOOLEAN_SPELLINGS[0]) for name in names
    ]
    return build_feature_matrix(features, table)


def load_table(source: Any, name: str, options: SbiOptions) -> Table:
    """Return the file or in-memory table `source`, which is the key `name`. A mapping's scalars are one row."""
    if isinstance(source, str | Path):
        return read_table(Path(source), merge_file_options(options))
    if isinstance(source, Mapping):
        columns: dict[str, Any] = {}
        for key, values in source.items():
            array = np.atleast_1d(np.array(values, object))
            columns |= zip(list_element_names(key, array.shape[1:]), array.reshape(len(array), -1).T)
        source = columns
    return convert_to_table(source, name)


def _select_outputs(names: Sequence[str], ignored: Sequence[str] | None) -> list[str]:
    """Return `names` without those that `ignored` names, by element or by array."""
    keys = {name: {make_column_key(name), make_column_key(name.partition("[")[0])} for name in names}
    for each in ignored or ():
        if not any(make_column_key(each) in own for own in keys.values()):
            raise BadInput(f"ignore: the simulations have no output '{each}'.")
    used = [name for name in names if not keys[name] & set(map(make_column_key, ignored or ()))]
    if not used:
        raise BadInput("The simulations have no outputs besides the parameters and the ignored columns.")
    enforce_limit(len(used), limits.MAX_SIMULATOR_OUTPUTS, "outputs", "Reduce them to summary statistics.")
    return used


def _read_observations(table: Table, names: Sequence[str]) -> Float[np.ndarray, "rows d"]:
    try:
        rows = read_numbers(table, names)
    except BadInput as error:
        raise BadInput(f"{error} Each output must be observed, or listed under 'ignore'.") from None
    enforce_limit(len(rows), limits.MAX_GIVEN_ROWS, "observations: rows", "Use `ddre apply` for the rest.")
    if not len(rows):
        raise BadInput(f"{table.source}: there are no observations.")
    if not np.isfinite(rows).all():
        row, column = np.argwhere(~np.isfinite(rows))[0]
        raise BadInput(
            f"{table.source}: '{names[column]}' is empty or infinite in data row {row + 1}. "
            "Fill it, or list it under 'ignore'."
        )
    return rows


def _read_simulations(
    rng: np.random.Generator, prior: SimulatorPrior, table: Table, options: SbiOptions
) -> SimulationSet:
    """Read a table of simulations, and raise `BadInput` unless its parameters follow `prior`."""
    enforce_limit(len(table), limits.MAX_SIMULATIONS, f"{table.source}: rows", "Use a random subset.")
    (table,), columns = expand_vectors([table], table.names)
    parameter_columns = {table.require_name(name) for name in prior.names}
    names = _select_outputs([name for name in columns if name not in parameter_columns], options.ignore)
    values = read_numbers(table, prior.names)
    # Rounding can put a value on the boundary of its support, so each moves very slightly towards the mean.
    points = prior.unconstrain(values + thresholds.BOUNDARY_SHRINKAGE * (np.nanmean(values, axis=0) - values))
    is_valid = np.isfinite(points).all(axis=1) & np.isfinite(prior.log_prob(points))
    if not is_valid.all():
        raise BadInput(
            f"{table.source}: the parameters in data row {is_valid.argmin() + 1} are empty, "
            "or outside the prior's support."
        )
    statistics = (
        np.column_stack([prior.constrain(each), prior.log_prob(each)])
        for each in (points, prior.sample(rng, thresholds.PRIOR_CHECK_COUNT))
    )
    if (index := find_prior_mismatch(*statistics)) is not None:
        subject = f"'{prior.names[index]}' does" if index < len(prior.names) else "the parameters do"
        raise BadInput(
            f"{table.source}: {subject} not follow the stated prior. State the prior that the rows were drawn from. "
            "If failed simulations were removed, restore them with empty outputs."
        )
    return SimulationSet(points, names, read_numbers(table, names))


def _find_checkpoint(simulator: Simulator, arrays: Sequence[np.ndarray], context: RunContext) -> Path | None:
    """Return a directory that depends on the simulator's files, and on the seeds and parameters `arrays`."""
    if not isinstance(simulator.location, FunctionReference) or not (
        root := get_cache_directory("simulations", is_opt_in=True)
    ):
        return None
    identity = (
        simulator.location,
        simulator.parameter_shapes,
        simulator.output_shapes,
        sorted(context.code_inputs.items()),
    )
    return root / hashlib.sha256(repr(identity).encode() + b"".join(array.tobytes() for array in arrays)).hexdigest()


def build_sbi_inputs(
    options: SbiOptions,
    context: RunContext,
    prior_samples: DataSource,
    source: Table | FunctionReference | Callable[..., Any],
    observations: Table,
) -> SbiInputs:
    """Build the prior, read the observations, and read or run the simulations.

    Args:
        options: The other keys of the config.
        context: The random sources, and the files that user code has read.
        prior_samples: The key of that name.
        source: A table of simulations, or the simulator.
        observations: The table of observations. It is validated before any simulation but the first is run.

    Returns:
        The inputs.

    Raises:
        BadInput: If an input is invalid.
    """
    prior_rng, rng = context.input_rngs
    sampled = None if prior_samples is None else fit_sampled_variables(prior_rng, prior_samples, None)
    prior = SimulatorPrior.build(options.parameters, sampled)
    if OBSERVATION_COLUMN in prior.names:
        raise BadInput(f"parameters: '{OBSERVATION_COLUMN}' is a column of samples.csv. Rename that parameter.")
    if isinstance(source, Table):
        simulations = _read_simulations(rng, prior, source, options)
        return SbiInputs(
            prior, simulations, simulations.output_names, _read_observations(observations, simulations.output_names)
        )

    report_progress("Simulating", 0.05)
    points = prior.sample(rng, options.simulation_count or DEFAULT_SIMULATION_COUNT)
    rows = prior.constrain(points)
    seeds = rng.choice(2**31, len(rows), replace=False)
    if isinstance(source, FunctionReference):
        simulator = Simulator(load_function(source), source, prior.shapes)
    else:
        simulator = Simulator(source, getattr(source, "__name__", "simulator"), prior.shapes)
    simulator, probe_index = simulator.probe(seeds, rows)
    assert simulator.output_shapes
    enforce_limit(simulator.output_count, limits.MAX_COLUMNS, "outputs", "Reduce them to summary statistics.")
    names = [each for name, shape in simulator.output_shapes.items() for each in list_element_names(name, shape)]
    if conflicts := set(names) & set(prior.names):
        raise BadInput(f"{simulator.location}: '{min(conflicts)}' is both a parameter and an output. Rename one.")
    used_names = _select_outputs(names, options.ignore)
    observed = _read_observations(observations, used_names)
    checkpoint = _find_checkpoint(simulator, (seeds, rows), context)
    table = SimulationTable(seeds, rows, np.full((len(rows), len(names)), np.nan), checkpoint)
    run_simulations(simulator, table, probe_index, options.scheduler)
    simulations = SimulationSet(points, names, table.outputs, True, table.error_message, checkpoint)
    return SbiInputs(prior, simulations, used_names, observed)


def load_sbi_inputs(config: SbiConfig, context: RunContext) -> SbiInputs:
    """Return the inputs that `config` names. See `build_sbi_inputs`."""
    source = config.simulator or load_table(config.simulations, "simulations", config)
    observations = load_table(config.observations, "observations", config)
    return build_sbi_inputs(config, context, config.prior_samples, source, observations)
