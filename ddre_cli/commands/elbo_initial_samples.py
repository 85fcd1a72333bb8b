"""The `initial_samples` key of `ddre elbo`: reading the user's samples, and checking them against the posterior."""

import re
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.model_data import DataSource, ModelData
from ddre_cli.targets.site_values import find_continuous_columns, unconstrain_rows

MAX_USED_ROW_COUNT = 2_048  # more than the searches and the chains take
MAX_CDF_DIFFERENCE = 0.2  # Kolmogorov's distance; 100 effective samples exceed it by chance with probability 0.001
MIN_COMPARED_ROW_COUNT = 100


class InitialSamples(NamedTuple):
    """The rows of `initial_samples` at which the target's density is positive."""

    values: Float[np.ndarray, "n v"]  # 0 in the columns that the table lacks
    points: Float[np.ndarray, "n d"]  # unconstrained
    warning: str | None


def _convert_to_stan_name(name: str) -> str:
    """Return `name` as Stan's CSV files spell it, such as theta.1.2 for theta[0,1]."""
    match = re.fullmatch(r"(.+)\[([\d,]+)\]", name)
    return ".".join([match[1], *(str(int(index) + 1) for index in match[2].split(","))]) if match else name


def _read_values(source: DataSource, problem: Problem) -> Float[np.ndarray, "n v"]:
    data = ModelData(source)
    names = problem.variables.names
    columns = {}
    for index, (name, is_required) in enumerate(zip(names, find_continuous_columns(problem))):
        if column := data.find_name(name) or data.find_name(_convert_to_stan_name(name)):
            if (numbers := data.get_array(column, "initial_samples").numbers) is None or numbers.ndim != 1:
                raise BadInput(f"initial_samples: '{column}' must be a column of numbers.")
            columns[index] = numbers
        elif is_required:
            raise BadInput(
                f"initial_samples: there is no column '{name}'. Name the columns as in samples.csv, with indices from "
                f"0. {format_suggestion(name, set(data.names) - set(names))}".rstrip()
            )
    if len(lengths := {len(numbers) for numbers in columns.values()}) != 1:
        raise BadInput("initial_samples: there must be one column for each continuous variable, all of one length.")
    values = np.zeros((lengths.pop(), len(names)))
    values[:, list(columns)] = np.transpose(list(columns.values()))
    return values


def read_initial_samples(rng: np.random.Generator, source: DataSource, problem: Problem) -> InitialSamples:
    """Read the user's samples, and map them to the target's coordinates.

    Args:
        rng: Selects the rows of a long table.
        source: The `initial_samples` key.
        problem: The target.

    Returns:
        The usable rows.

    Raises:
        BadInput: If a continuous variable has no numeric column, or no row has positive density.
    """
    values = rng.permutation(_read_values(source, problem))[:MAX_USED_ROW_COUNT]
    points = unconstrain_rows(problem, values)
    is_valid = np.isfinite(points).all(axis=1)
    is_valid[is_valid] = np.isfinite(problem.density.log_prob(points[is_valid]))
    if not is_valid.any():
        raise BadInput(
            "initial_samples: every row has an empty cell or zero density. "
            "Give the variables' own values, as in samples.csv, and not their logs or other transforms."
        )
    warning = f"{1 - is_valid.mean():.1%} of initial_samples have an empty cell or zero density, and were not used."
    return InitialSamples(values[is_valid], points[is_valid], None if is_valid.all() else warning)


def compare_initial_samples(initial: InitialSamples, problem: Problem, samples: Float[np.ndarray, "n v"]) -> str | None:
    """Return a warning if a marginal of the `initial` samples differs from that of the posterior `samples`."""
    if len(initial.values) < MIN_COMPARED_ROW_COUNT:
        return None
    columns = np.flatnonzero(find_continuous_columns(problem))
    levels = np.linspace(0, 1, 21)[1:-1]
    distances = np.zeros(len(columns))
    for quantiles in np.quantile(samples[:, columns], levels, axis=0):
        initial_cdf, cdf = (np.mean(each[:, columns] <= quantiles, axis=0) for each in (initial.values, samples))
        distances = np.maximum(distances, np.abs(initial_cdf - cdf))
    if distances.max() <= MAX_CDF_DIFFERENCE:
        return None
    name = problem.variables.names[columns[distances.argmax()]]
    return (
        f"initial_samples do not follow the posterior: the CDF of '{name}' "
        f"differs by {distances.max():.2f}. They only seeded the search, so log Z does not depend on that. "
        "Check that their sampler converged, and that it used this model."
    )
