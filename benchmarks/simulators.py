"""The coverage of `ddre sbi`'s intervals and the error of its log Z, on simulators with exact answers."""

import numpy as np
import simulator_cases
from harness import BENCHMARK_DIRECTORY, print_header, print_row, run_ddre

import ddre_cli

OBSERVATION_COUNT = 60


def _draw_observations(rng, case):
    """Return successful simulations from the prior."""
    rows = []
    while len(rows) < OBSERVATION_COUNT:
        outputs = case.simulate(rng, *(prior.rvs(random_state=rng) for prior in case.prior_distributions))
        if np.isfinite(outputs).all():
            rows.append(outputs)
    return np.array(rows, float)


def print_simulator_errors():
    """Print, for each case, the exact posterior mass of the 90% intervals, and the errors of log Z."""
    print_header(
        "simulator", "status ok", "90% intervals hold", "log Z, RMS error", "median se", "within 2 se", "seconds"
    )
    for name, case in simulator_cases.CASES.items():
        observations = _draw_observations(np.random.default_rng(0), case)
        config = {
            "parameters": dict(zip("ab", case.priors)),
            "simulator": f"{BENCHMARK_DIRECTORY / 'simulator_cases.py'}:{case.simulate.__name__}",
            "observations": {"x": observations.tolist()},
            "sample_count": 1000,
        }
        metrics, seconds = run_ddre("sbi", config)
        tables = ddre_cli.load(metrics["out"]).tables
        masses = []
        errors = []
        rows = tables["observations"].drop_nulls()
        for row in rows.rows(named=True):
            log_z, grids, cdfs = simulator_cases.integrate_posterior(case, observations[row["observation"]])
            samples = tables["samples"].filter(observation=row["observation"]).select("a", "b").to_numpy()
            intervals = np.quantile(samples, [0.05, 0.95], axis=0).T
            masses += [np.diff(np.interp(*each))[0] for each in zip(intervals, grids, cdfs)]
            errors.append(row["log_z"] - log_z)
        standard_errors = rows["log_z_se"].to_numpy()
        print_row(
            name,
            f"{len(rows)} of {OBSERVATION_COUNT}",
            f"{np.mean(masses):.1%}",
            float(np.sqrt(np.mean(np.square(errors)))),
            float(np.median(standard_errors)),
            f"{np.mean(np.abs(errors) <= 2 * standard_errors):.0%}",
            round(seconds),
        )
