"""The kernel of discrete annealing: a blocked Gibbs sweep, and HMC on any continuous coordinates."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Float
lazy from scipy import sparse

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.densities import Columns, GibbsDensity, Positions
from ddre_cli.discrete.elimination import sample_categories, sum_out_first_axis
from ddre_cli.discrete.product_mixture import ProductMixture, encode_indicators
from ddre_cli.sampling.kernels.base import Kernel, StepInfo, run_kernel, sample_acceptance
from ddre_cli.sampling.kernels.hmc import HMCKernel
from ddre_cli.sampling.proposals import DifferentiableDensity
from ddre_cli.sampling.tempering import TemperedDensity


class GibbsState(NamedTuple):
    """The chains of `GibbsKernel`."""

    position: Positions


def _split_density(density: Any) -> tuple[GibbsDensity, ProductMixture | None, float]:
    """Return the target, the base and beta of `density`, which is tempered or is the target itself."""
    parts: Any = (density.target, density.base, density.beta) if isinstance(density, TemperedDensity) else None
    return parts or (density, None, 1.0)


def _sample_block(
    rng: np.random.Generator, logits: Float[np.ndarray, "k-1 m n"], is_candidate: np.ndarray | None
) -> Float[np.ndarray, "m n"]:
    """Sample values from their log odds against value 0, among those of `is_candidate`. This overwrites `logits`."""
    if len(logits) > 1:
        logits = np.concatenate([np.zeros_like(logits[:1]), logits])
        restricted = logits if is_candidate is None else np.where(is_candidate, logits, -np.inf)
        return sample_categories(rng, restricted).astype(logits.dtype)
    levels = np.exp(logits[0], out=logits[0])
    levels += 1
    bits = rng.bit_generator.random_raw((levels.size + 1) // 2).view(np.uint32)  # twice as fast as `rng.random`
    levels *= bits[: levels.size].reshape(levels.shape).astype(logits.dtype)
    return (levels >= 2.0**32).astype(logits.dtype)


def _sweep_blocks(rng: np.random.Generator, density: DifferentiableDensity, columns: Columns, step: int) -> float:
    """Update each block of `columns` in place, in the order of `step`, and return the acceptance rate.

    Each chain samples a component c of the base q, so the invariant density is q_c(x)^(1-β) p(x)^β q(c|x)^β. A block is
    proposed from the first two factors, and accepted by the ratio of the third, which is 1 if the modes are distinct.
    """
    target, base, beta = _split_density(density)
    beta = float(beta)
    chains = np.arange(columns.shape[1])
    is_mixture = base is not None and len(base.log_weights) > 1
    if base is not None and is_mixture:
        component_log_probs = base.compute_component_log_probs(columns)
        components = sample_categories(rng, component_log_probs)
        selection = np.eye(len(base.log_weights), dtype=columns.dtype)[:, components]
    acceptance_rates = [1.0]
    for block, logits, is_candidate in target.iter_conditionals(columns, step, rng):
        if base is not None:
            base_logits = base.logits[: len(logits), block]
            logits *= beta
            logits += (1 - beta) * base_logits @ selection if is_mixture else (1 - beta) * base_logits
        values = _sample_block(rng, logits, is_candidate)
        if is_mixture:
            previous = columns[block]
            changes = encode_indicators(values, len(logits) + 1) - encode_indicators(previous, len(logits) + 1)
            shifts = base_logits.reshape(-1, len(selection)).T @ changes.reshape(-1, len(chains))
            proposed = component_log_probs + shifts
            normalizer_shifts = sum_out_first_axis(proposed) - sum_out_first_axis(component_log_probs)
            is_accepted = sample_acceptance(rng, beta * (shifts[components, chains] - normalizer_shifts))
            values[:, ~is_accepted] = previous[:, ~is_accepted]
            component_log_probs = np.where(is_accepted, proposed, component_log_probs)
            acceptance_rates.append(is_accepted.mean())
        columns[block] = values
    return float(np.mean(acceptance_rates))


def estimate_precision(gradient: Float[np.ndarray, "n u"]) -> Float[np.ndarray, "..."]:
    """Return the covariance of `gradient`, shrunk to its diagonal; or only that diagonal in high dimensions."""
    count, dim = gradient.shape
    limits = np.quantile(np.abs(gradient), thresholds.GRADIENT_CLIPPING_QUANTILE, axis=0)
    clipped = np.clip(gradient, -limits, limits)
    diagonal = np.square(clipped).mean(axis=0)
    if dim > thresholds.MAX_DENSE_PRECISION_SIZE:
        return diagonal
    shrinkage = dim / (dim + count)
    return (1 - shrinkage) * clipped.T @ clipped / count + shrinkage * np.diag(diagonal)


@dataclass(frozen=True)
class _ConditionalDensity:
    """The density of the continuous coordinates of each chain, given its `states`, in units of `scale`."""

    density: DifferentiableDensity
    states: Float[np.ndarray, "n v"]
    scale: Float[np.ndarray, " u"]

    def log_prob(self, x: Float[np.ndarray, "n u"]) -> Float[np.ndarray, " n"]:
        return self.density.log_prob(np.hstack([self.states, x * self.scale]))

    def log_prob_and_grad(self, x: Float[np.ndarray, "n u"]) -> tuple[np.ndarray, np.ndarray]:
        log_prob, gradient = self.density.log_prob_and_grad(np.hstack([self.states, x * self.scale]))
        return log_prob, gradient[:, self.states.shape[1] :] * self.scale


@dataclass(frozen=True)
class GibbsKernel(Kernel[GibbsState]):
    """One sweep on a `GibbsDensity`, or on its tempering with a `ProductMixture`.

    Attributes:
        is_reversed: Whether this is the time reversal, which makes the same updates in the opposite order.
        hmc: The kernel of the continuous coordinates, whose preconditioner each step replaces.
        precision: The curvature of the target in those, from `estimate_precision`. None makes each step estimate that
            of the tempered density from its chains, which is not valid in AIS.
    """

    is_reversed: bool = False
    hmc: HMCKernel = field(default_factory=HMCKernel)
    precision: Float[np.ndarray, "..."] | None = None

    def init(self, density: DifferentiableDensity, position: Positions) -> GibbsState:
        """Return the chains at `position`. Nothing about `density` is cached."""
        return GibbsState(position)

    def _move_continuous(self, rng: np.random.Generator, density: DifferentiableDensity, columns: Columns) -> StepInfo:
        target, base, beta = _split_density(density)
        count = len(target.cardinalities)
        if self.precision is None:
            precision = estimate_precision(density.log_prob_and_grad(columns.T)[1][:, count:])
            prior_precision = thresholds.POSITION_PRECISION_WEIGHT / columns[count:].var(axis=1).clip(1e-200)
        else:
            precision = beta * self.precision
            prior_precision = np.zeros(target.continuous_size) if base is None else (1 - beta) / base.scale**2
        precision = precision + (np.diag(prior_precision) if precision.ndim == 2 else prior_precision)
        scale = (np.diag(precision) if precision.ndim == 2 else precision) ** -0.5
        axes = sparse.eye_array(len(scale))
        if precision.ndim == 2:
            curvatures, rotation = np.linalg.eigh(precision * np.outer(scale, scale))
            axes = rotation / np.sqrt(curvatures)
        conditional = _ConditionalDensity(density, columns[:count].T, scale)
        run = run_kernel(
            rng, replace(self.hmc, preconditioner=axes), conditional, columns[count:].T / scale, adapt=False
        )
        columns[count:] = (run.position * scale).T
        return run.info

    def step(
        self, rng: np.random.Generator, density: DifferentiableDensity, state: GibbsState
    ) -> tuple[GibbsState, StepInfo]:
        """Update every variable once. See `Kernel.step`."""
        has_continuous = _split_density(density)[0].continuous_size > 0
        columns = state.position.T.copy()
        if has_continuous and self.is_reversed:
            info = self._move_continuous(rng, density, columns)
        acceptance_rate = _sweep_blocks(rng, density, columns, -1 if self.is_reversed else 1)
        if has_continuous and not self.is_reversed:
            info = self._move_continuous(rng, density, columns)
        return GibbsState(columns.T), info if has_continuous else StepInfo(acceptance_rate)

    def adapt(self, info: StepInfo) -> Self:
        """Return the kernel with the step size of HMC tuned to `info`."""
        return replace(self, hmc=self.hmc.adapt(info))

    def freeze(self, density: DifferentiableDensity, particles: Positions) -> Self:
        """Return the kernel with its precision estimated from `particles` of the target `density`."""
        target = _split_density(density)[0]
        if not target.continuous_size:
            return self
        count = len(target.cardinalities)
        variances = particles[:, count:].var(axis=0)
        precision = estimate_precision(density.log_prob_and_grad(particles)[1][:, count:])
        floor = thresholds.POSITION_PRECISION_WEIGHT / variances.clip(1e-200)
        return replace(self, precision=precision + (np.diag(floor) if precision.ndim == 2 else floor))
