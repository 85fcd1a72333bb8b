"""The runner of `ddre elbo` for a discrete target, or one whose discrete variables cannot be summed out."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.commands.discrete_model import UaiInputs, encode_discrete_model
from ddre_cli.commands.discrete_tables import (
    build_marginals_table,
    build_solution_metrics,
    build_solution_table,
    count_values,
    update_moments,
)
from ddre_cli.commands.elbo_model import ElboInputs
from ddre_cli.commands.elbo_tables import build_samples_table, build_variables_table
from ddre_cli.commands.spec import CommandOutput, RunContext
from ddre_cli.config.elbo import ElboOptions
from ddre_cli.discrete.solver import DiscreteSolution, solve_discrete
from ddre_cli.discrete.work_budget import StoppingRule
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.report.plot_utils import Plot
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.tables.writers import append_columns
from ddre_cli.targets.discrete_target import (
    DiscreteLayout,
    DiscreteTarget,
    build_graph_target,
    build_model_target,
    describe_discrete_variables,
)
from ddre_cli.targets.model_data import ConditioningValues, read_conditioning_values
lazy from ddre_cli.report.discrete_plots import DiscreteVariable, build_discrete_plots, build_histograms_plot
lazy from ddre_cli.report.elbo_plots import build_log_z_plot
lazy from ddre_cli.targets.diagnostics import require_finite_density

DEFAULT_SAMPLE_COUNT = 4_000
MAX_DEFAULT_SAMPLE_CELLS = 20_000_000  # in samples.csv; a larger target gets fewer samples unless `sample_count` is set
IGNORED_KEYS = ("train", "initial_samples", "predictive")


class _SolvedRow(NamedTuple):
    solution: DiscreteSolution  # without its sampler, which may hold large tables
    samples: pl.DataFrame | None  # None if log Z is withheld
    marginals: pl.DataFrame | None


def _build_plots(layout: DiscreteLayout, samples: pl.DataFrame, marginals: pl.DataFrame) -> list[Plot]:
    variables = []
    start = 0
    for name, shape in layout.shapes.items():
        names = layout.names[start : start + math.prod(shape)]
        start += len(names)
        rows = marginals.filter(pl.col("variable").is_in(names))
        table = rows.pivot("value", index="variable", values="probability").drop("variable").fill_null(0)
        values = np.array(table.columns, float)
        order = np.argsort(values)
        variables.append(
            DiscreteVariable(name, shape, names, values[order], table.to_numpy()[:, order], samples[names].to_numpy())
        )
    return build_discrete_plots(variables)


def add_marginals(output: CommandOutput, inputs: ElboInputs) -> CommandOutput:
    """Add the marginals of the discrete variables of `inputs`, and their plots, to the continuous runner's `output`."""
    layout = describe_discrete_variables(inputs.problem)
    samples = output.tables.get(format_v1.SAMPLES_TABLE)
    if layout is None or samples is None or output.status is not Status.OK:
        return output
    row_count = len(inputs.conditioning.rows)
    parts = list(samples.iter_slices(len(samples) // row_count))
    tables = [build_marginals_table(layout, count_values(layout, part[layout.names].to_numpy())) for part in parts]
    return output._replace(
        tables={**output.tables, format_v1.MARGINALS_TABLE: _label_rows(inputs.conditioning, dict(enumerate(tables)))},
        build_plots=lambda: output.build_plots() + _build_plots(layout, parts[0], tables[0]),
    )


def _label_rows(conditioning: ConditioningValues, tables: dict[int, pl.DataFrame]) -> pl.DataFrame:
    """Concatenate `tables`, each preceded by the columns of the given row that is its key."""
    frame = pl.concat(tables.values())
    if not conditioning.columns:
        return frame
    rows = np.repeat(conditioning.rows[list(tables)], list(map(len, tables.values())), axis=0)
    return append_columns(pl.DataFrame(dict(zip(conditioning.columns, rows.T))), frame)


def _solve_row(
    rng: np.random.Generator,
    target: DiscreteTarget,
    conditioning: ConditioningValues,
    y: np.ndarray,
    rule: StoppingRule,
    sample_count: int,
) -> _SolvedRow:
    solution = solve_discrete(rng, target.build_sum(rng, y), rule)
    if solution.sample is None:
        return _SolvedRow(solution, None, None)
    samples = build_samples_table(
        target.names, target.compute_variables(y, solution.sample(rng, sample_count)), conditioning, y
    )
    marginals = solution.compute_marginals() or count_values(target.layout, samples[target.layout.names].to_numpy())
    released = replace(solution, sample=None, compute_marginals=lambda: None)
    return _SolvedRow(released, samples, build_marginals_table(target.layout, marginals))


def _solve_rows(
    rng: np.random.Generator, target: DiscreteTarget, conditioning: ConditioningValues, options: ElboOptions
) -> list[_SolvedRow]:
    row_count = len(conditioning.rows)
    cells_per_sample = row_count * (len(target.names) + len(conditioning.columns))
    sample_count = options.sample_count or int(
        np.clip(MAX_DEFAULT_SAMPLE_CELLS // cells_per_sample, 1, DEFAULT_SAMPLE_COUNT)
    )
    enforce_limit(
        sample_count * cells_per_sample, limits.MAX_SAMPLE_CELLS, "cells of samples.csv", "Reduce sample_count."
    )
    rule = StoppingRule(options.target_se, options.time_limit and options.time_limit / row_count)
    return [_solve_row(rng, target, conditioning, y, rule, sample_count) for y in conditioning.rows]


def run_discrete(inputs: ElboInputs | UaiInputs, options: ElboOptions, context: RunContext) -> CommandOutput:
    """Sum a target exactly or by annealing, once for each given row.

    Args:
        inputs: The target.
        options: The sample count and the stopping rule.
        context: The random generator, and the files that user code read.

    Returns:
        The metrics, tables, model and plots. A row whose log Z is withheld has no samples and no marginals.

    Raises:
        BadInput: If `options` names a family, or the log density is nowhere finite or is undefined at some states.
    """
    if options.family != "auto":
        raise BadInput(f"family: {options.family} cannot represent this target's discrete variables. Use family: auto.")
    if isinstance(inputs, UaiInputs):
        problem = None
        target = build_graph_target(inputs.graph)
        conditioning = read_conditioning_values(None)
    else:
        problem = inputs.problem
        target = build_model_target(problem)
        conditioning = inputs.conditioning
    try:
        rows = _solve_rows(context.rng, target, conditioning, options)
    except BadInput:
        if problem and problem.sites and problem.sites.is_enumerated:  # this can name the site and the data row
            for y in conditioning.rows:
                require_finite_density(context.rng, problem, y)
        raise

    solutions = [row.solution for row in rows]
    warnings = [message for solution in solutions if (message := solution.failure_message)]
    warnings += [
        f"'{key}' has no effect on this discrete target."
        for key, value in options.model_dump(exclude_defaults=True).items()
        if key in IGNORED_KEYS and value
    ]
    solved = {
        index: (row.samples, row.marginals)
        for index, row in enumerate(rows)
        if row.samples is not None and row.marginals is not None
    }
    tables = {}
    if solved:
        tables[format_v1.SAMPLES_TABLE] = pl.concat([samples for samples, _ in solved.values()])
        tables[format_v1.MARGINALS_TABLE] = _label_rows(
            conditioning, {index: pair[1] for index, pair in solved.items()}
        )
    metrics: dict[str, object] = {
        "family": max(solution.method for solution in solutions),
        "dim": len(target.layout.names) + target.continuous_size,
    }
    if conditioning.columns:
        estimates = build_solution_table(solutions)
        tables[format_v1.CONDITIONAL_TABLE] = _label_rows(conditioning, dict(enumerate(estimates.iter_slices(1))))
        metrics = {"rows": len(rows), "rows_ok": len(solved), **metrics}
    else:
        metrics = {**build_solution_metrics(solutions[0]), **metrics, **(problem.comparison_metrics if problem else {})}
        if solved:
            variables = build_variables_table(target.names, solved[0][0].to_numpy())
            tables[format_v1.VARIABLES_TABLE] = update_moments(variables, solved[0][1])

    def build_plots() -> list[Plot]:
        plots = []
        if conditioning.columns:
            log_z, elbo = (estimates[name].to_numpy() for name in ("log_z", "elbo"))
            is_given = np.ones(len(rows), bool)
            is_curve = len(conditioning.columns) == 1
            plots.append(
                build_log_z_plot(
                    conditioning.columns[0],
                    conditioning.rows[:, 0],
                    log_z,
                    elbo,
                    is_given=is_given,
                    connect_points=is_curve,
                )
            )
        for samples, marginals in list(solved.values())[:1]:
            plots += _build_plots(target.layout, samples, marginals)
            if other_names := sorted(set(target.names) - set(target.layout.names), key=samples.get_column_index):
                plots.append(build_histograms_plot(other_names, samples[other_names].to_numpy()))
        return plots

    model = encode_discrete_model(inputs, options.seed, context.code_inputs)
    status = Status.OK if len(solved) == len(rows) else Status.UNRELIABLE
    return CommandOutput(status, metrics, list(dict.fromkeys(warnings)), tables, model, build_plots)
