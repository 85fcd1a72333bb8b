"""The posterior predictive tables of `ddre elbo`, and their export to ArviZ."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl
from jaxtyping import Float

from ddre_cli.errors import BadInput
from ddre_cli.results.result import Result
from ddre_cli.storage import format_v1
lazy from ddre_cli.targets.factory import Problem
lazy from ddre_cli.targets.site_values import predict_observations

MAX_PREDICTIVE_CELLS = 20_000_000  # in each table; with many observations, only the first samples are used
MIN_PREDICTIVE_ROW_COUNT = 100  # with fewer, leave-one-out estimates are meaningless
ARVIZ_GROUPS = frozendict(
    {
        format_v1.SAMPLES_TABLE: "posterior",
        format_v1.PREDICTIVE_TABLE: "posterior_predictive",
        format_v1.LOG_LIKELIHOOD_TABLE: "log_likelihood",
        format_v1.OBSERVED_TABLE: "observed_data",
    }
)


def count_observations(problem: Problem) -> int:
    """Return the number of observed values of `problem`, which is 0 for a density or a conditional target."""
    observations = problem.comparison_metrics.get("observations")
    return observations["count"] if observations else 0


def check_predictive(problem: Problem) -> None:
    """Raise `BadInput` unless `build_predictive_tables` applies to `problem`."""
    if not (count := count_observations(problem)):
        raise BadInput("predictive: this requires a model with observed variables. Remove the key.")
    if count > (limit := MAX_PREDICTIVE_CELLS // MIN_PREDICTIVE_ROW_COUNT):
        raise BadInput(f"predictive: {count:,} observations are more than the limit of {limit:,}. Remove the key.")


def build_predictive_tables(
    rng: np.random.Generator, problem: Problem, samples: Float[np.ndarray, "n v"]
) -> dict[str, pl.DataFrame]:
    """Tabulate the observations, and their predictive samples and log likelihoods.

    Args:
        rng: The source of the predictive samples.
        problem: A target that has passed `check_predictive`.
        samples: The rows of samples.csv.

    Returns:
        The tables by name, with a column for each observation. Row i belongs to row i of `samples`.
    """
    tables: dict[str, dict[str, np.ndarray]] = {}
    for site in predict_observations(rng, problem, samples[: MAX_PREDICTIVE_CELLS // count_observations(problem)]):
        for table_name, names, values in (
            (format_v1.OBSERVED_TABLE, site.element_names, site.observed[None]),
            (format_v1.PREDICTIVE_TABLE, site.element_names, site.predicted),
            (format_v1.LOG_LIKELIHOOD_TABLE, site.observation_names, site.log_likelihoods),
        ):
            if values is not None:
                tables.setdefault(table_name, {}).update(zip(names, values.T))
    return {name: pl.DataFrame(columns) for name, columns in tables.items()}


def _find_coordinates(indices: Sequence[str]) -> list[list[Any]]:
    """Return the labels along each axis of an array, from the text between the brackets of its columns' names."""
    tuples = [tuple(index.split(",")) for index in indices]
    axes = [list(dict.fromkeys(labels)) for labels in zip(*tuples)]
    if math.prod(map(len, axes)) != len(tuples) or list(itertools.product(*axes)) != tuples:
        axes = [list(indices)]  # some elements are masked, or a label has a comma
    return [list(map(int, axis)) if all(re.fullmatch(r"0|[1-9]\d*", each) for each in axis) else axis for axis in axes]


def to_arviz(result: Result) -> Any:
    """Convert a result of `elbo` for ArviZ, as one chain.

    Args:
        result: The result of `elbo` or `load`, without `given`. With `predictive: true`, it also has the groups that
            `arviz.loo` and `arviz.plot_ppc_dist` need.

    Returns:
        An `xarray.DataTree`.

    Raises:
        BadInput: If `result` has no posterior samples, or ArviZ is not installed.
    """
    if format_v1.SAMPLES_TABLE not in result.tables or format_v1.CONDITIONAL_TABLE in result.tables:
        raise BadInput("to_arviz requires a result of elbo with the status 'ok' and without 'given'.")
    try:
        import arviz
    except ImportError:
        raise BadInput("to_arviz requires ArviZ. Install it with: pip install 'ddre[arviz]'") from None
    tables = {group: result.tables[name] for name, group in ARVIZ_GROUPS.items() if name in result.tables}
    draw_count = min(table.height for group, table in tables.items() if group != "observed_data")
    groups = {}
    for group, table in tables.items():
        variables: dict[str, dict[str, str]] = {}
        for column in table.columns:
            name, _, index = column.removesuffix("]").partition("[")
            variables.setdefault(name, {})[column] = index
        arrays = {}
        dims = {}
        coords: dict[str, list[Any]] = {}
        for name, indices in variables.items():
            axes = [] if name in indices else _find_coordinates(list(indices.values()))
            dims[name] = [f"{name}_dim_{axis}" for axis in range(len(axes))]
            coords |= zip(dims[name], axes)
            values = np.column_stack([table.get_column(column)[:draw_count] for column in indices])
            values = values.reshape(-1, *map(len, axes))
            arrays[name] = values[0] if group == "observed_data" else values[None]
        groups[group] = arviz.from_dict({group: arrays}, dims=dims, coords=coords)[group]
    tree = arviz.from_dict({})
    tree.update(groups)
    return tree
