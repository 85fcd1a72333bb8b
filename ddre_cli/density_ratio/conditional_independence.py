"""The test of the hypothesis that x and y are independent given z.

It is the generalized covariance measure (Shah and Peters 2020): functions of x and of y are regressed on z, and their
residuals must be uncorrelated. Its bias is the product of the two regressions' biases, so the regression is an
unpenalized projection on a large basis, which includes the indicators of small cells of z.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import sparse, special

from ddre_cli.density_ratio.covariance_tests import (
    CROSS_FITTING_VARIANCE,
    MeanTest,
    Probes,
    ProjectedProbes,
    build_probes,
    combine_families,
    iter_covariance_families,
)
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.kernel_regression import Design, Regression, fit_regression

MIN_CELL_ROWS = 6  # the cells then take at most a sixth of the degrees of freedom
MAX_CODE_TERMS_PER_ROW = 1 / 3  # further integer columns that may be codes are left to the penalized regression
SPLIT_SIGNIFICANCE_LEVEL = 0.01  # a split follows the residuals only if chance does not explain it
MIN_RELATIVE_EIGENVALUE = 1e-11  # a direction of the basis with less is rounding error
MIN_RESIDUAL_DEVIATION = 1e-5  # a standardized probe with less is a function of z


class ConditionalTest(NamedTuple):
    """The result of `run_conditional_test`."""

    p_value: float
    explained_information: tuple[float, float]  # roughly that of x with z, and that of y with z


def _find_split(
    inputs: Float[np.ndarray, "n inputs"],
    residuals: Float[np.ndarray, "n probes"],
    spreads: Float[np.ndarray, "inputs"],
) -> np.ndarray | None:
    """Return a mask of the rows on one side of a split, or None if no split leaves two cells.

    The split is at the most significant step in the standardized `residuals`, or else at the median of the input with
    the largest of `spreads`.
    """
    row_count, probe_count = residuals.shape
    if row_count < 2 * MIN_CELL_ROWS:
        return None
    order = np.argsort(inputs, axis=0)
    ordered = np.take_along_axis(inputs, order, axis=0)
    left_counts = np.arange(1, row_count)[:, None]
    smaller_counts = np.minimum(left_counts, row_count - left_counts)
    is_valid = (ordered[1:] > ordered[:-1] + 1e-9) & (smaller_counts >= MIN_CELL_ROWS)
    if not is_valid.any():
        return None
    centered = residuals - residuals.mean(axis=0)
    centered /= np.maximum(centered.std(axis=0), 1)
    sums = sum(np.cumsum(probe[order], axis=0)[:-1] ** 2 for probe in centered.T)
    priority = is_valid * sums * row_count / (left_counts * (row_count - left_counts))
    if special.chdtrc(probe_count, priority.max()) * is_valid.sum() > SPLIT_SIGNIFICANCE_LEVEL:
        priority = is_valid * smaller_counts * (spreads + 1e-9)
    position, column = np.unravel_index(priority.argmax(), priority.shape)
    return inputs[:, column] <= ordered[position, column]


def _partition_rows(
    design: Design, regressions: list[Regression], sensitivities: Sequence[np.ndarray]
) -> Int[np.ndarray, "n"]:
    """Return each row's cell: a leaf of a tree on z, which isolates what the smooth `regressions` have missed.

    The cells are narrowest in the directions in which their interactions, or those of `sensitivities`, change fastest.
    """
    stacked = np.hstack([*sensitivities, *(each.sensitivity for each in regressions)])
    axes, scales, _ = np.linalg.svd(stacked, full_matrices=False)
    metric_points = design.coordinates @ (axes * scales / (scales.max() or 1))
    inputs = np.hstack([metric_points, design.coordinates, design.labels])
    has_spread = np.arange(inputs.shape[1]) < metric_points.shape[1]
    residuals = np.hstack([each.fit.residuals for each in regressions])
    residuals = residuals / np.maximum(residuals.std(axis=0), MIN_RESIDUAL_DEVIATION)
    cell = np.zeros(len(inputs), int)
    pending = [np.arange(len(inputs))]
    while pending:
        rows = pending.pop()
        is_left = _find_split(inputs[rows], residuals[rows], inputs[rows].std(axis=0) * has_spread)
        if is_left is None:
            cell[rows] = rows[0]
        else:
            pending += [rows[is_left], rows[~is_left]]
    return np.unique(cell, return_inverse=True)[1]


class _Projection:
    """Removes from a column its least-squares fit on the terms of `regressions` and on the cells' indicators."""

    def __init__(self, design: Design, regressions: list[Regression], sensitivities: Sequence[np.ndarray]) -> None:
        rows = np.arange(len(design.coordinates))
        self.cell = _partition_rows(design, regressions, sensitivities)
        self.averaging = sparse.csr_array((1 / np.bincount(self.cell)[self.cell], (self.cell, rows)))
        kernel_blocks = (each.kernel.build_block(design.coordinates) for each in regressions)
        additive_blocks = design.limit_codes(MAX_CODE_TERMS_PER_ROW * len(rows)).build_blocks(rows)
        terms = self._subtract_cell_means(np.hstack([*additive_blocks, *kernel_blocks]))
        eigenvalues, axes = np.linalg.eigh(terms.T @ terms)
        is_kept = eigenvalues > MIN_RELATIVE_EIGENVALUE * len(rows)
        self.basis = terms @ (axes[:, is_kept] / np.sqrt(eigenvalues[is_kept]))
        self.dof_fraction = max(len(rows) - self.averaging.shape[0] - is_kept.sum(), 1) / len(rows)

    def _subtract_cell_means(self, values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
        return values - (self.averaging @ values)[self.cell]

    def compute_residuals(self, values: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
        """Return the residuals of each column of `values`, or zeros if they are only rounding error."""
        residuals = self._subtract_cell_means(values)
        residuals -= self.basis @ (self.basis.T @ residuals)
        return residuals * (residuals.std(axis=0) > MIN_RESIDUAL_DEVIATION)


def _test_predictions(
    rng: np.random.Generator, inputs: Samples, targets: Float[np.ndarray, "n probes"], projection: _Projection
) -> float:
    """Return the p-value of how well a regression on `inputs` predicts the residuals `targets` in the other half.

    This is the projected covariance measure, which finds nonlinear dependence and interactions with z.
    """
    design = Design.from_samples(inputs, is_penalized=True)
    in_first_half = rng.permutation(inputs.cluster.max() + 1)[inputs.cluster] % 2 == 0
    predictions = np.zeros_like(targets)
    for is_training in (in_first_half, ~in_first_half):
        rows = np.flatnonzero(is_training)
        regression = fit_regression(rng, design, rows, targets[rows], inputs.group[rows])
        predictions[~is_training] = regression.predict(np.flatnonzero(~is_training))
    predictions = projection.compute_residuals(predictions)
    projected = projection.compute_residuals(targets) / np.sqrt(projection.dof_fraction)
    null_variance = np.sum((predictions.T @ predictions) * (projected.T @ projected)) / len(targets) ** 2
    terms = np.sum(predictions * targets, axis=1)
    return MeanTest(inputs).compute_tail(terms.mean(), [terms], float(null_variance), CROSS_FITTING_VARIANCE)


def run_conditional_test(
    rng: np.random.Generator, x: Samples, y: Samples, z: Samples, design: Design, sensitivities: Sequence[np.ndarray]
) -> ConditionalTest:
    """Test whether x and y are independent given z.

    No test of this is valid for every distribution. This one is valid if the basis can represent how z affects x, or
    how it affects y.

    Args:
        rng: The random source.
        x: The columns of x, or any function of x and z.
        y: The same rows of y, or of any function of y and z.
        z: The same rows of z.
        design: Their design.
        sensitivities: The `Regression.sensitivity` of each fit on `design` that was subtracted from x or y.

    Returns:
        The p-value, and how much z explains of each side.
    """
    probes = [build_probes(side) for side in (x, y)]
    if not all(each.values.size for each in probes):
        return ConditionalTest(1.0, (float(probes[0].values.size > 0), float(probes[1].values.size > 0)))
    regressions = [fit_regression(rng, design, np.arange(len(z.table)), each.values, z.group) for each in probes]
    projection = _Projection(design, regressions, sensitivities)
    x_probes, y_probes = (Probes(fitted.fit.residuals, each.is_location) for fitted, each in zip(regressions, probes))
    x_projected, y_projected = (projection.compute_residuals(each.values) for each in (x_probes, y_probes))
    projected = ProjectedProbes(x_projected, y_projected, projection.dof_fraction)
    families = list(iter_covariance_families(MeanTest(z), x_probes, y_probes, projected))
    learned_p_values = [
        _test_predictions(
            rng,
            z._replace(table=np.hstack([side.table, z.table]), levels=np.append(side.levels, z.levels)),
            other.values,
            projection,
        )
        for side, other in ((x, y_probes), (y, x_probes))
    ]
    x_information, y_information = (
        float(-np.log(each.values.var(axis=0) + 1e-12).sum() / 2) for each in (x_probes, y_probes)
    )
    return ConditionalTest(combine_families([*families, learned_p_values]), (x_information, y_information))
