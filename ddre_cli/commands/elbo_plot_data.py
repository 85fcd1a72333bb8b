"""The data of the plots of `ddre elbo`. It needs samples and density evaluations, so it is computed only on demand."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ddre_cli.commands.elbo_predictive import count_observations
from ddre_cli.commands.elbo_tables import build_conditional_table
from ddre_cli.evidence.amortized import RowEvidence
from ddre_cli.evidence.diagnostics import Evidence
from ddre_cli.report.elbo_plots import (
    MAX_CORNER_VARIABLES,
    DensityPanel,
    build_corner_plot,
    build_density_plot,
    build_log_z_plot,
    build_training_plot,
)
from ddre_cli.report.plot_utils import Plot
from ddre_cli.targets.factory import Problem
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.variational.base import Approximation
lazy from ddre_cli.report.predictive_plots import PredictivePanel, build_predictive_plot
lazy from ddre_cli.targets.site_values import predict_observations

GRID_SIZE = 120
GRID_QUANTILES = (0.002, 0.998)
GRID_MARGIN = 0.12  # as a fraction of the range between GRID_QUANTILES
PANEL_SAMPLE_COUNT = 2000
MAX_PLOTTED_ROWS = 6
MAX_CORNER_CANDIDATES = 200
PREDICTIVE_SAMPLE_COUNT = 256
MAX_PREDICTIVE_PLOT_CELLS = 20_000_000
MIN_PREDICTIVE_SAMPLE_COUNT = 20  # fewer give no 90% interval
MAX_PREDICTIVE_SITES = 3


def _is_two_dimensional(problem: Problem) -> bool:
    """Whether the density can be drawn on a grid. A Python function may be too slow for that."""
    has_plain_coordinates = problem.variables.specs is not None and problem.density.has_gradient
    return problem.density.dim == len(problem.variables.names) == 2 and has_plain_coordinates


def _compute_density_panel(
    problem: Problem,
    q: Approximation,
    target_points: Float[np.ndarray, "n 2"],
    y: Float[np.ndarray, " c"],
    *,
    with_contours: bool,
) -> DensityPanel:
    """Evaluate the target and q on a grid that covers the unconstrained `target_points`."""
    rng = np.random.default_rng(0)
    low, high = np.quantile(target_points, GRID_QUANTILES, axis=0)
    margin = GRID_MARGIN * (high - low)
    coordinates = np.linspace(low - margin, high + margin, GRID_SIZE).T
    grid = np.stack(np.meshgrid(*coordinates), axis=-1).reshape(-1, 2)
    return DensityPanel(
        grid=problem.variables.constrain_points(rng, grid, y).reshape(GRID_SIZE, GRID_SIZE, 2),
        target_log_prob=problem.density.condition(y).log_prob(grid).reshape(GRID_SIZE, GRID_SIZE),
        q_log_prob=q.condition(y).log_prob(grid).reshape(GRID_SIZE, GRID_SIZE) if with_contours else None,
        q_samples=problem.variables.constrain_points(rng, q.condition(y).sample(rng, PANEL_SAMPLE_COUNT), y),
    )


def select_corner_variables(
    names: Sequence[str], target_samples: Float[np.ndarray, "n v"], q_samples: Float[np.ndarray, "m v"]
) -> list[int]:
    """Select the variables whose marginals say most about the fit.

    A variable scores for its largest rank correlation with another, and for its distances from q and from a Gaussian.
    An element of an array has its share of that score, so hyperparameters precede the effects that they govern.

    Args:
        names: The name of each variable.
        target_samples: Samples of the target.
        q_samples: Samples of q.

    Returns:
        At most `MAX_CORNER_VARIABLES` indices, in ascending order.
    """
    array_names = [name.partition("[")[0] for name in names]
    array_sizes = Counter(array_names)
    sizes = np.array([array_sizes[name] for name in array_names])
    is_varying = np.ptp(target_samples, axis=0) > 0
    candidates = np.lexsort([sizes, ~is_varying])[: np.clip(is_varying.sum(), 1, MAX_CORNER_CANDIDATES)]
    values = target_samples[:, candidates]
    ranks = values.argsort(axis=0).argsort(axis=0)
    dependence = np.abs(np.corrcoef(ranks.T) - np.eye(len(candidates))).max(axis=1)
    low, lower, median, upper, high = quantiles = np.quantile(values, [0.025, 0.16, 0.5, 0.84, 0.975], axis=0)
    q_cdf, cdf = (np.mean(each[:, None] <= quantiles, axis=0) for each in (q_samples[:, candidates], values))
    shape_error = (np.abs(high + low - 2 * median) + np.abs(high - low - 2 * (upper - lower))) / (high - low + 1e-300)
    scores = (dependence + 2 * np.abs(q_cdf - cdf).max(axis=0) + shape_error + 0.3) / np.sqrt(sizes[candidates])
    return sorted(candidates[np.argsort(-scores)[:MAX_CORNER_VARIABLES]].tolist())


def _build_marginals_plot(
    problem: Problem,
    q: Approximation,
    target_points: Float[np.ndarray, "n d"],
    y: Float[np.ndarray, " c"],
    *,
    is_reliable: bool,
) -> Plot:
    rng = np.random.default_rng(0)
    names = problem.variables.names
    target_samples = problem.variables.constrain_points(rng, target_points, y)
    q_samples = problem.variables.constrain_points(rng, q.condition(y).sample(rng, PANEL_SAMPLE_COUNT), y)
    indices = select_corner_variables(names, target_samples, q_samples)
    selected_names = [names[index] for index in indices]
    return build_corner_plot(
        selected_names, target_samples[:, indices], q_samples[:, indices], len(names), is_reliable=is_reliable
    )


def _build_predictive_plots(problem: Problem, target_points: Float[np.ndarray, "n d"]) -> list[Plot]:
    """Return the plot of the observations against their predictive samples, if the model has a sampler for them."""
    observation_count = count_observations(problem)
    count = min(PREDICTIVE_SAMPLE_COUNT, MAX_PREDICTIVE_PLOT_CELLS // observation_count if observation_count else 0)
    if count < MIN_PREDICTIVE_SAMPLE_COUNT:
        return []
    rng = np.random.default_rng(0)
    samples = problem.variables.constrain_points(rng, target_points[:count], problem.density.y)
    panels = [
        PredictivePanel(site.name, site.observed, site.predicted)
        for site in predict_observations(rng, problem, samples)
        if site.predicted is not None and len(site.observed)
    ]
    return [build_predictive_plot(panels[:MAX_PREDICTIVE_SITES])] if panels else []


def build_elbo_plots(
    problem: Problem, q: Approximation, evidence: Evidence, elbo_curve: Float[np.ndarray, " chunks"]
) -> list[Plot]:
    """Build the plots of a run without `given`.

    Args:
        problem: The target.
        q: Its fitted approximation.
        evidence: The estimate of log Z, with samples of the target.
        elbo_curve: The objective during training, which is empty if q was not trained.

    Returns:
        The plots, in display order.
    """
    y = problem.density.y
    is_explicit = q.family.log_prob is not None
    log_z = evidence.log_z.value if evidence.log_z else None
    plots = [_build_marginals_plot(problem, q, evidence.samples, y, is_reliable=log_z is not None)]
    if log_z is not None:
        plots += _build_predictive_plots(problem, evidence.samples)
    if len(elbo_curve):
        label = "ELBO" if is_explicit else "ELBO, estimated by the discriminator"
        plots.append(build_training_plot(elbo_curve, log_z, label))
    if _is_two_dimensional(problem) and log_z is not None:
        panel = _compute_density_panel(problem, q, evidence.samples, y, with_contours=is_explicit)
        plots.insert(0, build_density_plot(problem.variables.names, {"": panel}))
    return plots


def build_conditional_plot(
    problem: Problem, q: Approximation, conditioning: ConditioningValues, rows: Sequence[RowEvidence]
) -> Plot:
    """Plot a conditional q against its target.

    Args:
        problem: The target.
        q: Its fitted approximation.
        conditioning: The given rows.
        rows: The estimates and samples for each given row.

    Returns:
        Densities at up to MAX_PLOTTED_ROWS rows for a two-dimensional target, and otherwise marginals at the first.
    """
    if not _is_two_dimensional(problem):
        plot = _build_marginals_plot(problem, q, rows[0].samples, conditioning.rows[0], is_reliable=bool(rows[0].log_z))
        return plot._replace(caption=f"{plot.caption} They are for the first given row.")
    panels = {}
    for index in np.unique(np.linspace(0, len(rows) - 1, MAX_PLOTTED_ROWS).round().astype(int)):
        y = conditioning.rows[index]
        title = ", ".join(f"{name} = {value:g}" for name, value in zip(conditioning.columns, y))
        panels[title] = _compute_density_panel(problem, q, rows[index].samples, y, with_contours=False)
    return build_density_plot(problem.variables.names, panels)


def build_log_z_range_plot(
    conditioning: ConditioningValues, values: Float[np.ndarray, "n c"], rows: Sequence[RowEvidence]
) -> Plot:
    """Plot log Z against the first conditioning variable.

    Args:
        conditioning: The given rows.
        values: Those rows, followed by any interpolated ones.
        rows: The estimates at each of `values`.

    Returns:
        The plot.
    """
    table = build_conditional_table(rows)
    return build_log_z_plot(
        conditioning.columns[0],
        values[:, 0],
        table["log_z"].to_numpy(),
        table["elbo"].to_numpy(),
        is_given=np.arange(len(values)) < len(conditioning.rows),
        connect_points=len(conditioning.columns) == 1,
    )
