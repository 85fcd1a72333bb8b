"""The nested Laplace approximation: a Gaussian for the latent coordinates at each value of a few hyperparameters.

The hyperparameters are optimized on their approximate marginal density. The joint density of a hierarchy may have no
useful mode, because it is highest in the funnel's neck.
"""

import itertools
import logging
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import interpolate, linalg, special

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.sampling import defaults
from ddre_cli.sampling.lbfgs import maximize_lbfgs
from ddre_cli.sampling.sparse_hessian import (
    PrecisionFactor,
    Sparsity,
    compute_precision,
    factor_precision,
    find_sparsity,
)
from ddre_cli.storage.format_v1 import STRUCTURED_QUANTILE_RANGE
from ddre_cli.variational.structured import Frame

logger = logging.getLogger(__name__)

LINE_SEARCH_FRACTIONS = np.array([1, 1 / 2, 1 / 4, 1 / 16])  # of a Newton step, evaluated in one batch


class _ConditionalMode(NamedTuple):
    """The Laplace approximation of the latent coordinates at fixed hyperparameters."""

    position: Float[np.ndarray, " d"]
    log_marginal: float  # up to a constant; -inf if there is no regular mode
    factor: PrecisionFactor | None = None


@dataclass(frozen=True)
class _ConditionalSolver:
    """Newton's method on the coordinates of `sparsity`, which are all but the `hyperparameters`."""

    density: LogDensity
    sparsity: Sparsity
    hyperparameters: Int[np.ndarray, " h"]

    def find_mode(self, start: Float[np.ndarray, " d"], offset: Float[np.ndarray, " h"] | float) -> _ConditionalMode:
        """Add `offset` to the hyperparameters of `start`, and optimize the other coordinates."""
        evaluate = self.density.limit_batch_size(len(LINE_SEARCH_FRACTIONS)).log_prob_and_grad
        latents = self.sparsity.indices
        position = start.copy()
        position[self.hyperparameters] += offset
        (log_prob,), (gradient,) = evaluate(position[None])
        for _ in range(defaults.CONDITIONAL_NEWTON_MAX_ITERATIONS):
            if not np.isfinite(log_prob):
                break
            if (factor := factor_precision(compute_precision(self.density, position, self.sparsity))) is None:
                break
            step = np.zeros(len(position))
            step[latents] = factor.solve(gradient[latents])
            if (decrement := step @ gradient) < defaults.CONDITIONAL_NEWTON_TOLERANCE and factor.is_damped:
                break
            mode = _ConditionalMode(position, log_prob + decrement / 2 + factor.log_scales.sum(), factor)
            if decrement < defaults.CONDITIONAL_NEWTON_TOLERANCE:
                return mode
            for shrinkage in defaults.LINE_SEARCH_SHRINKAGES:
                candidates = position + shrinkage * LINE_SEARCH_FRACTIONS[:, None] * step
                log_probs, gradients = evaluate(candidates)
                if log_probs[best := log_probs.argmax()] > log_prob:
                    break
            if not log_probs[best] > log_prob + defaults.CONDITIONAL_NEWTON_TOLERANCE / 4:  # rounding, or a kink
                return _ConditionalMode(position, -np.inf) if factor.is_damped else mode
            position = candidates[best]
            log_prob = log_probs[best]
            gradient = gradients[best]
        return _ConditionalMode(position, -np.inf)


def measure_curvature_slopes(
    rng: np.random.Generator, density: LogDensity, x: Float[np.ndarray, " d"], scales: Float[np.ndarray, " d"]
) -> Float[np.ndarray, " d"]:
    """Estimate how each coordinate changes the conditional scales, from second differences of the gradient.

    Args:
        rng: The source of the probes.
        density: The target.
        x: The point.
        scales: The conditional standard deviations at `x`, with 0 for the coordinates to leave out of the sum.

    Returns:
        The derivative of the sum of the log scales with respect to each coordinate.
    """
    step = defaults.CURVATURE_PROBE_STEP
    probes = step * scales * rng.choice([-1, 1], (defaults.CURVATURE_PROBE_COUNT, len(x)))
    _, gradients = density.log_prob_and_grad(np.vstack([x, x + probes, x - probes]))
    return (gradients[1:].mean(axis=0) - gradients[0]) / step**2


def _select_hyperparameters(
    rng: np.random.Generator,
    solver: _ConditionalSolver,
    x: Float[np.ndarray, " d"],
    diagonal: Float[np.ndarray, " n"],
    prior_scales: Float[np.ndarray, " d"],
) -> _ConditionalSolver:
    """Return `solver` with further hyperparameters: dense coordinates whose marginal mode is far from the joint one.

    `diagonal` is that of the precision at `x`, for the coordinates that `solver` optimizes.
    """
    sparsity = solver.sparsity
    scales = np.zeros(len(x))
    scales[sparsity.indices] = np.fmin(np.abs(diagonal) ** -0.5, prior_scales[sparsity.indices])
    density = solver.density.limit_batch_size(len(LINE_SEARCH_FRACTIONS))
    shifts = np.abs(measure_curvature_slopes(rng, density, x, scales) * scales)[sparsity.dense]
    is_cheap = sparsity.probe_count <= defaults.MAX_CHEAP_PROBE_COUNT
    count = np.sum(shifts > (defaults.MIN_HYPERPARAMETER_SHIFT if is_cheap else defaults.MIN_COSTLY_SHIFT))
    count = min(count, defaults.MAX_HYPERPARAMETER_COUNT - len(solver.hyperparameters), len(diagonal) - 1)
    hyperparameters = np.union1d(solver.hyperparameters, sparsity.dense[np.argsort(-shifts)[:count]])
    sparsity = sparsity._replace(dense=np.setdiff1d(sparsity.dense, hyperparameters))
    return _ConditionalSolver(solver.density, sparsity, hyperparameters)


def _differentiate_marginal(
    solver: _ConditionalSolver, mode: _ConditionalMode, axes: Float[np.ndarray, "h h"]
) -> tuple[Float[np.ndarray, " h"], Float[np.ndarray, "h h"]]:
    """Return the gradient and the negated Hessian of the log marginal along the columns of `axes`."""
    step = defaults.MARGINAL_DIFFERENCE_STEP

    def compute_gain(direction: np.ndarray) -> float:
        return solver.find_mode(mode.position, step * direction).log_marginal - mode.log_marginal

    forward, backward = (np.array([compute_gain(sign * axis) for axis in axes.T]) for sign in (1, -1))
    hessian = np.diag(forward + backward)
    for i, j in itertools.combinations(range(len(axes)), 2):
        hessian[i, j] = hessian[j, i] = compute_gain(axes[:, i] + axes[:, j]) - forward[i] - forward[j]
    return (forward - backward) / (2 * step), -hessian / step**2


def _maximize_marginal(
    solver: _ConditionalSolver, mode: _ConditionalMode
) -> tuple[_ConditionalMode, Float[np.ndarray, "h h"]] | None:
    """Return the mode of the hyperparameters' marginal and a square root of its covariance, or None if it has none."""
    axes = defaults.INITIAL_HYPERPARAMETER_SCALE * np.eye(len(solver.hyperparameters))
    for _ in range(defaults.MARGINAL_NEWTON_MAX_ITERATIONS):
        gradient, precision = _differentiate_marginal(solver, mode, axes)
        if not (np.isfinite(gradient).all() and np.isfinite(precision).all()):
            axes = axes / defaults.MAX_AXIS_GROWTH
            continue
        curvatures, rotation = np.linalg.eigh(precision)
        whitening = rotation / np.sqrt(np.abs(curvatures).clip(defaults.MAX_AXIS_GROWTH**-2))
        axes = axes @ whitening
        gradient = gradient @ whitening
        is_whitened = np.all(np.abs(np.log(curvatures)) < defaults.MAX_MARGINAL_LOG_CURVATURE)
        if is_whitened and gradient @ gradient < defaults.MARGINAL_NEWTON_TOLERANCE:
            return mode, axes
        step = axes @ gradient
        step /= max(1, np.abs(step).max() / defaults.MAX_HYPERPARAMETER_STEP)
        for fraction in LINE_SEARCH_FRACTIONS:
            if (candidate := solver.find_mode(mode.position, fraction * step)).log_marginal > mode.log_marginal:
                mode = candidate
                break
    return None


def _align_axes(axes: Float[np.ndarray, "h h"]) -> Float[np.ndarray, "h h"]:
    """Return the square root of the same covariance whose columns are closest to the coordinate axes."""
    left, _, right = np.linalg.svd(axes / np.linalg.norm(axes, axis=1, keepdims=True))
    return axes @ right.T @ left.T


def _trace_profile(
    solver: _ConditionalSolver, center: _ConditionalMode, direction: Float[np.ndarray, " h"]
) -> list[tuple[float, _ConditionalMode]] | None:
    """Return nodes along `direction`, about one normal score apart, or None if the marginal does not decay there."""
    nodes = [(0.0, center)]
    score = 0.0
    step = 1.0
    for _ in range(defaults.MAX_PROFILE_STEP_COUNT):
        offset, previous = nodes[-1]
        mode = solver.find_mode(previous.position, step * direction)
        gain = np.sqrt(2 * max(center.log_marginal - mode.log_marginal, 0)) - score
        if gain > defaults.MAX_NODE_SCORE_GAIN:
            step /= 2
        elif gain < 1 / defaults.MAX_NODE_SCORE_GAIN:
            step *= 1.5
        else:
            nodes.append((offset + step, mode))
            if len(nodes) > defaults.PROFILE_NODE_COUNT:
                return nodes[1:]
            score += gain
            step /= gain
    return None


def _compute_quantiles(nodes: Float[np.ndarray, " n"], log_marginals: Float[np.ndarray, " n"]) -> np.ndarray:
    """Return the quantiles at even normal scores of the density with `log_marginals` at `nodes`."""
    grid = np.interp(np.linspace(0, 1, defaults.QUADRATURE_POINT_COUNT), np.linspace(0, 1, len(nodes)), nodes)
    # Signed roots of the deviance are nearly linear in the offset, so they interpolate well.
    roots = interpolate.PchipInterpolator(nodes, np.sign(nodes) * np.sqrt(log_marginals.max() - log_marginals))
    masses = np.exp(-(roots((grid[1:] + grid[:-1]) / 2) ** 2)) * np.diff(grid)
    scores = special.ndtri(np.cumsum(masses)[:-1] / masses.sum())
    # The truncation at the end nodes distorts the outermost scores, so the quantiles there are extrapolated.
    is_inner = np.abs(scores) < np.sqrt(2 * (log_marginals.max() - log_marginals[[0, -1]].max())) - 0.5
    quantile_function = interpolate.make_interp_spline(scores[is_inner], grid[1:-1][is_inner], k=1)
    return quantile_function(np.linspace(-1, 1, defaults.QUANTILE_KNOT_COUNT) * STRUCTURED_QUANTILE_RANGE)


def _build_frame(solver: _ConditionalSolver, center: _ConditionalMode, axes: Float[np.ndarray, "h h"]) -> Frame | None:
    """Tabulate the conditional modes along each of `axes`. Return None if the marginal does not decay along one."""
    nodes = np.zeros((len(axes), 2 * defaults.PROFILE_NODE_COUNT + 1))
    quantiles = np.zeros((len(axes), defaults.QUANTILE_KNOT_COUNT))
    modes = [center]
    for index, axis in enumerate(axes.T):
        below, above = (_trace_profile(solver, center, sign * axis) for sign in (-1, 1))
        if below is None or above is None:
            return None
        offsets, profile = zip(*[(-offset, mode) for offset, mode in reversed(below)], (0.0, center), *above)
        nodes[index] = offsets
        quantiles[index] = _compute_quantiles(nodes[index], np.array([mode.log_marginal for mode in profile]))
        modes += profile
    factors = [mode.factor for mode in modes if mode.factor]

    def build_table(rows: list[np.ndarray]) -> np.ndarray:
        return np.array([rows[0], *(row - rows[0] for row in rows[1:])])

    dense_factor = factors[0].dense / np.diag(factors[0].dense)
    return Frame(
        order=np.concatenate([solver.hyperparameters, solver.sparsity.indices]),
        center=center.position[solver.hyperparameters],
        hyper_axes=axes,
        quantiles=quantiles,
        nodes=nodes,
        means=build_table([mode.position[solver.sparsity.indices] for mode in modes]),
        log_scales=build_table([factor.log_scales for factor in factors]),
        band=build_table([factor.band[1:] / factor.band[0] for factor in factors]),
        dense_factor=np.ascontiguousarray(linalg.solve_triangular(dense_factor.T, np.eye(len(dense_factor)))),
        coupling=np.ascontiguousarray(factors[0].coupling),
    )


def fit_nested_laplace(
    rng: np.random.Generator, density: LogDensity, initial_points: Float[np.ndarray, "n d"]
) -> Frame | None:
    """Find the target's sparsity and hyperparameters, and fit the approximation.

    Args:
        rng: The source of randomness.
        density: The target, which must have a gradient.
        initial_points: Points that span the prior. The optimizer starts from the highest.

    Returns:
        The approximation, or None if the target has no regular mode near those points.
    """
    search_density = density.limit_batch_size(len(LINE_SEARCH_FRACTIONS))
    prior_center = np.median(initial_points, axis=0)
    highest = np.argsort(-density.log_prob(initial_points))[: len(LINE_SEARCH_FRACTIONS) - 1]
    starts = np.vstack([initial_points[highest], prior_center])
    optima, log_probs = maximize_lbfgs(search_density, starts, np.ones(density.dim))
    position = optima[log_probs.argmax()]
    sparsity = find_sparsity(rng, density, starts[0])
    solver = _ConditionalSolver(density, sparsity, np.zeros(0, int))
    diagonal = compute_precision(density, position, sparsity).diagonal
    optimum = None
    # In the neck of one scale variable another may have no effect, so the selection repeats at each new optimum.
    while True:
        extended = _select_hyperparameters(rng, solver, position, diagonal, initial_points.std(axis=0))
        if optimum and len(extended.hyperparameters) == len(solver.hyperparameters):
            return _build_frame(solver, optimum[0], _align_axes(optimum[1]))
        solver = extended
        logger.info(
            "Hessian: hyperparameters %s, %d dense coordinates, %d in a band of width %d",
            solver.hyperparameters,
            len(solver.sparsity.dense),
            len(sparsity.banded),
            sparsity.width,
        )
        offsets = [0.0, (prior_center - position)[solver.hyperparameters]] if len(solver.hyperparameters) else [0.0]
        mode = max((solver.find_mode(position, offset) for offset in offsets), key=lambda each: each.log_marginal)
        if not mode.factor or (optimum := _maximize_marginal(solver, mode)) is None:
            return None
        position, _, factor = optimum[0]
        assert factor
        diagonal = factor.diagonal
