"""The tables and per-row metrics of a discrete target."""

import math
from collections.abc import Iterable

import numpy as np
import polars as pl
from jaxtyping import Float

from ddre_cli.commands.elbo_tables import build_evidence_metrics
from ddre_cli.discrete.solver import DiscreteSolution, Marginals
from ddre_cli.status import Status
from ddre_cli.targets.discrete_target import DiscreteLayout

_NO_SOLUTION = DiscreteSolution("", None, -math.inf)


def build_solution_metrics(solution: DiscreteSolution) -> dict[str, object]:
    """Return the estimates and bounds of `solution`, with None for each that is withheld or not finite."""
    metrics = build_evidence_metrics(solution.elbo, solution.log_z, solution.log_z_lower, solution.pareto_k)
    return {**metrics, "log_z_upper": solution.log_z_upper if math.isfinite(solution.log_z_upper) else None}


def build_solution_table(solutions: Iterable[DiscreteSolution | None]) -> pl.DataFrame:
    """Return the metrics and the status of each of `solutions`, where None is a row that can't be evaluated."""
    records = [build_solution_metrics(solution or _NO_SOLUTION) for solution in solutions]
    frame = pl.DataFrame(records, dict.fromkeys(build_solution_metrics(_NO_SOLUTION), pl.Float64))
    status = pl.when(pl.col("log_z").is_null()).then(pl.lit(Status.UNRELIABLE.value)).otherwise(pl.lit(Status.OK.value))
    return frame.with_columns(status=status)


def count_values(layout: DiscreteLayout, samples: Float[np.ndarray, "n v"]) -> Marginals:
    """Return the frequencies in `samples`, which has a column for each variable of `layout`."""
    states = np.empty(samples.shape, np.int32)
    for index, domain in enumerate(layout.domains):
        order = np.argsort(domain)
        states[:, index] = order[np.searchsorted(domain[order], samples[:, index])]
    return Marginals.from_samples(states, max(map(len, layout.domains)))


def build_marginals_table(layout: DiscreteLayout, marginals: Marginals) -> pl.DataFrame:
    """Return a row for each value of each variable of `layout`, with its probability in `marginals`."""
    cardinalities = np.array(list(map(len, layout.domains)))
    padded = marginals.probabilities[: len(cardinalities)]
    probabilities = padded[np.arange(padded.shape[1]) < cardinalities[:, None]].clip(0, 1)
    count = marginals.effective_sample_size
    variances = probabilities * (1 - probabilities) + 1 / count  # the last term covers a value that was never seen
    return pl.DataFrame(
        {
            "variable": np.repeat(layout.names, cardinalities),
            "value": np.concatenate(layout.domains).astype(float),
            "probability": probabilities,
            "probability_se": np.sqrt(variances / count),
        }
    )


def update_moments(variables: pl.DataFrame, marginals: pl.DataFrame) -> pl.DataFrame:
    """Return the table `variables`, with the mean and sd of each discrete one computed from the table `marginals`."""
    mean = pl.col("value").dot("probability")
    variance = ((pl.col("value") - mean) ** 2).dot("probability")
    moments = marginals.group_by("variable").agg(mean=mean, sd=variance.sqrt())
    return variables.update(moments, on="variable")
