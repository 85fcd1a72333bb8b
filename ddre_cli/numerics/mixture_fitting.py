"""The fitting of Student-t mixtures by EM, and the selection of their number of components."""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.numerics.student_t_mixture import (
    GAUSSIAN_DOF,
    StudentTMixture,
    compute_standard_log_prob,
    evaluate_offsets,
    iterate_offsets,
    normalize_components,
)

MIN_DOF = 0.5
DOF_FACTORS = np.array([1, 1 / 1.1, 1.1, 1 / 1.6, 1.6, 1 / 5, 5, 1e-3, 1e6])  # the changes tried at each EM step
GAUSSIAN_BONUS = 2  # nats; a Gaussian has one parameter fewer, so it wins a near tie
PSEUDOCOUNT = 0.2  # added to each component's size, so that no component gets zero weight
CONVERGENCE_TOLERANCE = 1e-4  # nats per row

# Selection of the number of components.
PARAMETER_PENALTY = 1.6  # nats; above Akaike's 1, because a surplus component is placed wherever it fits the noise best
SELECTION_TOLERANCE = 0.01  # nats per row; pruning stops this far, plus two components' penalty, below the best score
INITIAL_STEP_COUNT = 40
PRUNING_STEP_COUNT = 12  # after each removal, from which EM starts near an optimum
FINAL_STEP_COUNT = 30
SEEDING_ROW_COUNT = 2000
SEEDING_DISTANCE_QUANTILE = 0.98  # squared distances are clipped here, or outliers would take every seed
SEEDING_SCALE_QUANTILE = 0.9  # and here for the initial scale, which heavy tails would inflate


class MixtureFit(NamedTuple):
    """The result of EM. The statistics are those of the mixture before the last step."""

    mixture: StudentTMixture
    log_likelihood: float  # per unit of weight
    responsibilities: Float[np.ndarray, "k n"]


def _update_dof(dof: float, distances: Float[np.ndarray, "n"], weight: Float[np.ndarray, "n"], dim: int) -> float:
    """Return the multiple of `dof` that best fits the rows' expected squared `distances`."""

    def score_dof(candidate: float) -> float:
        log_likelihood = compute_standard_log_prob(distances, candidate, dim) @ weight
        return log_likelihood + GAUSSIAN_BONUS * (candidate == GAUSSIAN_DOF)

    if dof > GAUSSIAN_DOF:
        return dof
    return max(dict.fromkeys(np.clip(dof * DOF_FACTORS, MIN_DOF, GAUSSIAN_DOF).tolist()), key=score_dof)


def _compute_whiteners(scale_matrices: Float[np.ndarray, "k d d"]) -> Float[np.ndarray, "k d d"]:
    """Return the inverse of each Cholesky factor, or NaN where negative weights have made a matrix indefinite."""
    try:
        return np.tril(np.linalg.inv(np.linalg.cholesky(scale_matrices)))
    except np.linalg.LinAlgError:
        if len(scale_matrices) == 1:
            return np.nan * scale_matrices
        return np.concat([_compute_whiteners(matrix[None]) for matrix in scale_matrices])


def _run_em_step(
    mixture: StudentTMixture, columns: Float[np.ndarray, "d n"], weights: Float[np.ndarray, "samples n"], floor: float
) -> MixtureFit:
    """Update `mixture`, for the points `columns`. Each has a weight in one row of `weights`, that of its sample."""
    count, dim = mixture.means.shape
    weight = weights.sum(axis=0)
    membership = (weights != 0).astype(columns.dtype)
    distances, responsibilities = np.empty((2, count, len(weight)), columns.dtype)
    log_probs = np.empty_like(weight)
    for chunk, offsets in iterate_offsets(mixture.means, columns):
        _, distances[:, chunk], log_joint = evaluate_offsets(mixture, offsets)
        log_joint += mixture.log_weights.T @ membership[:, chunk]
        log_probs[chunk], responsibilities[:, chunk] = normalize_components(log_joint)
    dof = _update_dof(float(mixture.dof), np.einsum("kn,kn->n", responsibilities, distances), weight, dim)

    distances += dof
    row_weights = np.divide(responsibilities, distances, out=distances)
    row_weights *= weight
    shifts = np.zeros((count, dim))
    scatters = np.zeros((count, dim, dim))
    for chunk, offsets in iterate_offsets(mixture.means, columns):
        shifts += np.matvec(offsets, row_weights[:, chunk])
        scatters += (offsets * row_weights[:, None, chunk]) @ offsets.mT
    totals = np.maximum(row_weights.sum(axis=1, keepdims=True), 1e-6 / (dof + dim))
    shifts /= totals
    scatters = scatters / totals[:, None] - shifts[:, :, None] * shifts[:, None]
    counts = np.maximum(weights @ responsibilities.T, 0)
    sizes = counts.sum(axis=0)
    variances = np.einsum("kii->ki", scatters)  # a view
    variances += variances * (1 / (sizes[:, None] + 1) + 100 * np.finfo(columns.dtype).eps) + floor
    whiteners = _compute_whiteners(scatters).astype(columns.dtype)
    is_estimable = (sizes > dim + 1) & np.isfinite(whiteners).all(axis=(1, 2))
    means = np.where(is_estimable[:, None], (mixture.means + shifts).astype(columns.dtype), mixture.means)
    whiteners = np.where(is_estimable[:, None, None], whiteners, mixture.whiteners)
    log_weights = np.log((counts + PSEUDOCOUNT) / (counts + PSEUDOCOUNT).sum(axis=1, keepdims=True))
    updated = StudentTMixture(log_weights, means, whiteners, np.asarray(dof, columns.dtype))
    return MixtureFit(updated, float(log_probs @ weight / weight.sum()), responsibilities)


def fit_mixture(
    initial: StudentTMixture,
    x: Float[np.ndarray, "n d"],
    weight: Float[np.ndarray, "n"],
    *,
    steps: int,
    floor: float,
    is_q: Bool[np.ndarray, "n"] | None = None,
) -> MixtureFit:
    """Fit a mixture to weighted rows by EM, in the dtype of `x`.

    Args:
        initial: The starting point.
        x: The rows.
        weight: Their weights, as frequencies.
        steps: The maximum number of EM steps.
        floor: A variance that is added to the diagonal of every scale matrix.
        is_q: Divides the rows into two samples, which share the components. The fitted `log_weights` are then [2, k]:
            those of the other rows, then those of these.

    Returns:
        The fitted mixture, and its statistics on the rows whose weight is not zero.
    """
    rows = np.flatnonzero(weight)
    weights = np.array([weight] if is_q is None else [weight * ~is_q, weight * is_q], x.dtype).take(rows, axis=1)
    columns = np.ascontiguousarray(x[rows].T)
    mixture = initial._replace(log_weights=np.broadcast_to(initial.log_weights, (len(weights), len(initial.means))))
    mixture = StudentTMixture(*(np.asarray(array, x.dtype) for array in mixture))
    previous_log_likelihood = -np.inf
    for _ in range(steps):
        mixture, log_likelihood, responsibilities = _run_em_step(mixture, columns, weights, floor)
        if not abs(log_likelihood - previous_log_likelihood) > CONVERGENCE_TOLERANCE:
            break
        previous_log_likelihood = log_likelihood
    if is_q is None:
        mixture = mixture._replace(log_weights=mixture.log_weights[0])
    return MixtureFit(mixture, log_likelihood, responsibilities)


def _initialize_kmeans_plus_plus(
    rng: np.random.Generator, x: Float[np.ndarray, "n d"], weight: Float[np.ndarray, "n"], count: int, dof: float
) -> StudentTMixture:
    """Return `count` isotropic components at rows of `x` that k-means++ selects."""
    dim = x.shape[1]
    absolute_weight = np.abs(weight, dtype=float)
    rows = x[rng.choice(len(x), SEEDING_ROW_COUNT, p=absolute_weight / absolute_weight.sum())]
    min_distances = np.ones(len(rows))
    means = []
    for index in range(count):
        scores = np.minimum(min_distances, np.quantile(min_distances, SEEDING_DISTANCE_QUANTILE)) + 1e-30
        means.append(rows[rng.choice(len(rows), p=scores / scores.sum())])
        distances = np.square(rows - means[-1], dtype=float).sum(axis=1)
        min_distances = np.minimum(min_distances, distances) if index else distances
    clipped_distances = np.minimum(min_distances, np.quantile(min_distances, SEEDING_SCALE_QUANTILE))
    scale = np.sqrt(np.mean(clipped_distances) / dim) + 1e-6
    whiteners = np.tile(np.eye(dim) / scale, (count, 1, 1))
    return StudentTMixture(np.full(count, -np.log(count)), np.array(means), whiteners, np.asarray(dof))


def _remove_cheapest_component(fit: MixtureFit, weight: Float[np.ndarray, "n"]) -> StudentTMixture:
    """Return the mixture without the component whose removal loses the least likelihood of the rows with `weight`."""
    # The other components' weights are renormalized. The factors just below 1 keep the logarithms finite.
    renormalization = weight.sum() * np.log1p(-0.999 * (fit.responsibilities @ weight).clip(0) / weight.sum())
    cheapest = np.argmin(renormalization - np.log(1 - 0.999999 * fit.responsibilities) @ weight)
    log_weights, means, whiteners, dof = fit.mixture
    log_weights = np.delete(log_weights, cheapest, axis=-1)
    log_weights -= np.logaddexp.reduce(log_weights, axis=-1, keepdims=True)
    return StudentTMixture(log_weights, np.delete(means, cheapest, axis=0), np.delete(whiteners, cheapest, axis=0), dof)


def select_mixture(
    rng: np.random.Generator,
    x: Float[np.ndarray, "n d"],
    weight: Float[np.ndarray, "n"],
    *,
    capacity: int,
    floor: float,
    dof: float = 30.0,
    is_q: Bool[np.ndarray, "n"] | None = None,
) -> StudentTMixture:
    """Fit a mixture, and select its number of components by backward elimination on the penalized likelihood.

    Args:
        rng: The random source.
        x: The rows.
        weight: Their weights, as frequencies.
        capacity: The maximum number of components.
        floor: As in `fit_mixture`.
        dof: The initial degrees of freedom.
        is_q: As in `fit_mixture`.
    """
    dim = x.shape[1]
    component_penalty = PARAMETER_PENALTY * (dim + 1) * (dim + 2) / 2 / float(weight.sum())
    refit = partial(fit_mixture, x=x, weight=weight, floor=floor, is_q=is_q)
    best = current = refit(_initialize_kmeans_plus_plus(rng, x, weight, capacity, dof), steps=INITIAL_STEP_COUNT)
    best_score = current.log_likelihood - component_penalty * capacity
    for component_count in range(capacity - 1, 0, -1):
        current = refit(_remove_cheapest_component(current, weight[weight != 0]), steps=PRUNING_STEP_COUNT)
        score = current.log_likelihood - component_penalty * component_count
        if score > best_score:
            best = current
            best_score = score
        elif score < best_score - 2 * component_penalty - SELECTION_TOLERANCE:
            break
    return refit(best.mixture, steps=FINAL_STEP_COUNT).mixture
