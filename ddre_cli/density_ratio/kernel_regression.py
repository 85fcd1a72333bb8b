"""Nonparametric regression on a table: additive terms and a kernel with a learned metric, by Bayesian ridge regression.

The metric is the average gradient outer product of a kernel fit, as in a recursive feature machine.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import special

from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.mutual_information import compute_normal_scores

MAX_KNOTS = 24  # for one column
MAX_TOTAL_KNOTS = 300
MAX_CENTERS = 128
ROWS_PER_TERM = 16  # the knots, and the kernel's centers, each number at most the rows divided by this
MAX_CODE_COUNT = 400  # integers that repeat may be codes, so up to this many values get an indicator each
MIN_ROWS_PER_CODE = 3
MAX_CODE_TERMS = 1000  # over all columns, since a fit takes cubic time in the number of terms
MAX_COORDINATE_LEVELS = 12  # the most frequent levels of a category enter the kernel
MAX_LIGHT_TAIL = 5.0  # standard deviations; a column with larger values enters the kernel as normal scores
METRIC_ITERATIONS = 4
MAX_METRIC_ROWS = 4000
METRIC_FLOOR = 1e-3  # relative to the largest eigenvalue, so that no direction is lost for good
EVIDENCE_ITERATIONS = 6
PENALTY_RANGE = (1e-7, 1e9)


def standardize_values(values: Float[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    """Return `values` with mean 0 and variance 1, and 0 for NaN."""
    known = values[~np.isnan(values)]
    if not len(known) or not np.ptp(known):
        return np.zeros(len(values))
    return np.nan_to_num((values - known.mean()) / known.std())


class Design(NamedTuple):
    """The inputs of a regression."""

    linear: Float[np.ndarray, "n numbers"]  # standardized
    smooth: Float[np.ndarray, "n curves"]  # the columns that get a spline
    knots: Float[np.ndarray, "curves knots"]
    labels: Int[np.ndarray, "n categories"]  # of categories, codes and missingness
    label_counts: Int[np.ndarray, "categories"]
    is_code: Bool[np.ndarray, "categories"]
    coordinates: Float[np.ndarray, "n coordinates"]  # the kernel's inputs

    @classmethod
    def from_samples(cls, samples: Samples, *, is_penalized: bool = False) -> Design:
        """Return the design for the columns of `samples`. If its every fit `is_penalized`, it may have more knots."""
        row_count = len(samples.table)
        linear: list[np.ndarray] = []
        smooth: list[np.ndarray] = []
        labels: list[np.ndarray] = []
        codes: list[np.ndarray] = []
        coordinates: list[np.ndarray] = []
        for values, level_count in zip(samples.table.T, samples.levels):
            distinct, index, counts = np.unique(values, return_inverse=True, return_counts=True)
            if level_count:
                labels.append(index)
                coordinates += [index == level for level in np.argsort(-counts)[:MAX_COORDINATE_LEVELS]]
                continue
            linear.append(standardize_values(values))
            is_light_tailed = np.abs(linear[-1]).max() < MAX_LIGHT_TAIL
            coordinates.append(linear[-1] if is_light_tailed else np.nan_to_num(compute_normal_scores(values)))
            if len(distinct) > 2:
                smooth.append(coordinates[-1])
            if len(distinct) <= min(MAX_CODE_COUNT, row_count / MIN_ROWS_PER_CODE) and not np.any(distinct % 1 > 0):
                codes.append(index)
            if np.isnan(values).any():
                labels.append(np.isnan(values))
                coordinates.append(np.isnan(values))
        total_knot_count = min(MAX_TOTAL_KNOTS, row_count // (1 if is_penalized else ROWS_PER_TERM))
        knot_count = int(np.clip(total_knot_count // max(len(smooth), 1), 3, MAX_KNOTS))
        knots = np.reshape([np.linspace(each.min(), each.max(), knot_count) for each in smooth], (-1, knot_count))

        def stack_columns(columns: list[np.ndarray], dtype: type = float) -> np.ndarray:
            return np.array(columns, dtype).reshape(-1, row_count).T

        label_table = stack_columns(labels + codes, int)
        design = cls(
            linear=stack_columns(linear),
            smooth=stack_columns(smooth),
            knots=knots,
            labels=label_table,
            label_counts=label_table.max(axis=0) + 1,
            is_code=np.arange(label_table.shape[1]) >= len(labels),
            coordinates=stack_columns(coordinates),
        )
        return design.limit_codes(MAX_CODE_TERMS)

    def take(self, rows: Int[np.ndarray, "m"]) -> Design:
        """Return the design of `rows`."""
        return self._replace(
            linear=self.linear[rows],
            smooth=self.smooth[rows],
            labels=self.labels[rows],
            coordinates=self.coordinates[rows],
        )

    def limit_codes(self, max_term_count: float) -> Design:
        """Return this design with at most `max_term_count` indicators of codes, keeping the narrowest columns."""
        widths = self.label_counts * self.is_code
        order = np.argsort(widths, kind="stable")
        kept = order[np.cumsum(widths[order]) <= max_term_count]
        return self._replace(
            labels=self.labels[:, kept], label_counts=self.label_counts[kept], is_code=self.is_code[kept]
        )

    def build_blocks(self, rows: Int[np.ndarray, "m"]) -> list[np.ndarray]:
        """Return the additive terms of `rows`, in blocks [m, terms] that each have their own penalty."""
        splines = (
            special.ndtr((values[:, None] - knots) / (knots[1] - knots[0]))
            for values, knots in zip(self.smooth[rows].T, self.knots)
        )
        indicators = (labels[:, None] == np.arange(n) for labels, n in zip(self.labels[rows].T, self.label_counts))
        return [*self.linear[rows].T[:, :, None], *splines, *indicators]


class Kernel(NamedTuple):
    """Matérn 3/2 basis functions."""

    transform: Float[np.ndarray, "d d"]  # from the coordinates to a space with a length scale of 1
    centers: Float[np.ndarray, "centers d"]  # in that space

    def compute_distances(self, coordinates: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n centers"]:
        """Return the distance from each row of `coordinates` to each center."""
        points = coordinates @ self.transform
        squared = np.sum(points**2, axis=1)[:, None] - 2 * points @ self.centers.T + np.sum(self.centers**2, axis=1)
        return np.sqrt(squared.clip(0))

    def build_block(self, coordinates: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n centers"]:
        """Return the basis functions at `coordinates`."""
        distances = self.compute_distances(coordinates)
        return (1 + distances) * np.exp(-distances)


class _RidgeFit(NamedTuple):
    coefficients: Float[np.ndarray, "terms targets"]
    intercepts: Float[np.ndarray, "targets"]
    residuals: Float[np.ndarray, "n targets"]


def _fit_ridge(blocks: list[np.ndarray], targets: Float[np.ndarray, "n targets"], effective_size: float) -> _RidgeFit:
    """Fit `targets`, with a penalty for each of `blocks` that maximizes the marginal likelihood (MacKay's updates)."""
    terms = np.hstack(blocks, dtype=float)
    owner = np.repeat(np.arange(len(blocks)), [block.shape[1] for block in blocks])
    term_means = terms.mean(axis=0)
    terms -= term_means
    centered = targets - targets.mean(axis=0)
    row_weight = effective_size / len(terms)
    gram = row_weight * (terms.T @ terms)
    moments = row_weight * (terms.T @ centered)
    penalties = np.ones(len(blocks))
    for _ in range(EVIDENCE_ITERATIONS):
        covariance = np.linalg.inv(gram + np.diag(penalties[owner]))
        coefficients = covariance @ moments
        residuals = centered - terms @ coefficients
        dof = np.bincount(owner, 1 - penalties[owner] * np.diag(covariance)).clip(1e-9)
        noise = row_weight * np.sum(residuals**2, axis=0) / max(effective_size - dof.sum(), 1) + 1e-20
        penalties = (dof / (np.bincount(owner, np.mean(coefficients**2 / noise, axis=1)) + 1e-20)).clip(*PENALTY_RANGE)
    return _RidgeFit(coefficients, targets.mean(axis=0) - term_means @ coefficients, residuals)


def _learn_kernel(
    rng: np.random.Generator,
    coordinates: Float[np.ndarray, "n d"],
    targets: Float[np.ndarray, "n targets"],
    effective_size: float,
) -> Kernel:
    center_count = int(np.clip(len(coordinates) // ROWS_PER_TERM, 4, MAX_CENTERS))
    centers = np.unique(rng.permutation(coordinates)[:center_count], axis=0)

    def build_kernel(transform: np.ndarray) -> Kernel:
        transform = 2 * transform / (np.sqrt(np.var(coordinates @ transform, axis=0).sum()) or 1)
        return Kernel(transform, centers @ transform)

    kernel = build_kernel(np.eye(coordinates.shape[1]))
    for _ in range(METRIC_ITERATIONS):
        fit = _fit_ridge([kernel.build_block(coordinates)], targets, effective_size)
        slopes = np.exp(-kernel.compute_distances(coordinates))
        points = coordinates @ kernel.transform
        outer_product = np.zeros_like(kernel.transform)
        for coefficients in (fit.coefficients / (fit.residuals.std(axis=0) + 1e-12)).T:
            gradients = slopes @ (coefficients[:, None] * kernel.centers) - (slopes @ coefficients)[:, None] * points
            outer_product += gradients.T @ gradients
        eigenvalues, axes = np.linalg.eigh(kernel.transform @ outer_product @ kernel.transform.T)
        kernel = build_kernel(axes * np.sqrt((eigenvalues / (eigenvalues.max() or 1)).clip(METRIC_FLOOR)))
    return kernel


class Regression(NamedTuple):
    """A fitted regression."""

    design: Design
    kernel: Kernel
    fit: _RidgeFit
    interaction_scale: float  # the deviation that the kernel explains beyond the additive terms, over the residual's

    @property
    def sensitivity(self) -> Float[np.ndarray, "d d"]:
        """A linear map of the coordinates, under which distance is roughly the change in the fitted interaction."""
        return self.interaction_scale * self.kernel.transform

    def predict(self, rows: Int[np.ndarray, "m"]) -> Float[np.ndarray, "m targets"]:
        """Return the fitted values at `rows` of the design."""
        blocks = [*self.design.build_blocks(rows), self.kernel.build_block(self.design.coordinates[rows])]
        return np.hstack(blocks) @ self.fit.coefficients + self.fit.intercepts


def fit_regression(
    rng: np.random.Generator,
    design: Design,
    rows: Int[np.ndarray, "m"],
    targets: Float[np.ndarray, "m targets"],
    group: Int[np.ndarray, "m"],
) -> Regression:
    """Regress several targets on one design.

    Args:
        rng: The random source.
        design: The inputs.
        rows: The indices of the training rows in `design`.
        targets: Their values.
        group: Their groups. The rows of one group count as one observation.

    Returns:
        The regression, whose `fit.residuals` are those of `rows`.
    """
    effective_size = len(np.unique(group))
    blocks = design.build_blocks(rows)
    coordinates = design.coordinates[rows]
    subset = rng.permutation(len(rows))[:MAX_METRIC_ROWS]
    interactions = _fit_ridge(blocks, targets, effective_size).residuals
    kernel = _learn_kernel(rng, coordinates[subset], interactions[subset], len(np.unique(group[subset])))
    fit = _fit_ridge([*blocks, kernel.build_block(coordinates)], targets, effective_size)
    scales = (interactions - fit.residuals).std(axis=0) / (fit.residuals.std(axis=0) + 1e-6)
    return Regression(design, kernel, fit, float(scales.max()))
