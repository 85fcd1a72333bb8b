"""Training of an implicit q, with a critic inside the ELBO (Huszár 2017).

For any reference density r that can be sampled, a critic's logit T estimates log q/r, so

    ELBO = E_q[log p̃ - log r - T].

The contrast is the choice of r: the prior; the model's joint over x and y, which cancels p̃; or, for `adaptive`
(Mescheder et al. 2017), the Gaussian mixture of q's own branches, for which T is small and easy to learn.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.lax import stop_gradient
from jax.tree_util import Partial
from jaxtyping import Float

from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.logistic_loss import compute_logistic_loss, sigmoid
from ddre_cli.numerics.mlp import MLPParams, initialize_mlp
from ddre_cli.numerics.training import AdamStep, Schedule, TrainState, finish_training, iterate_training, minimize_loss
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit
from ddre_cli.variational import thresholds
from ddre_cli.variational.autoregressive_flow import Flow
from ddre_cli.variational.base import Approximation, Noise
from ddre_cli.variational.context import FEATURES_PER_COLUMN, encode_context
from ddre_cli.variational.implicit import (
    IMPLICIT,
    GeneratorParams,
    ImplicitApproximation,
    Placement,
    generate_branches,
    generate_preconditioned,
    initialize_generator,
    place_branches,
    warp_noise,
)
from ddre_cli.variational.objectives import TrainingSettings
from ddre_cli.variational.preconditioner import Preconditioner
lazy from ddre_cli.variational.networks import Critic


class Reference(NamedTuple):
    """Samples from the reference density r, with their conditioning values."""

    x: Float[np.ndarray, "n d"] | None  # None for the adaptive contrast, whose r changes with q
    y: Float[np.ndarray, "n c"]
    log_prob: Partial | None = None  # (x [n, d], y [n, c]) → [n]; only for the prior contrast

    @property
    def contrast(self) -> Literal["adaptive", "joint", "prior"]:
        """The contrast that uses this reference."""
        return "adaptive" if self.x is None else "prior" if self.log_prob else "joint"


class _ReferenceRows(NamedTuple):
    z: Float[Array, "*batch d"]  # preconditioned
    context: Float[Array, "*batch f"]
    weight: Float[Array, "*batch"]  # undoes any oversampling


class _Batch(NamedTuple):
    noise: Noise
    y: Float[Array, "*batch c"]
    context: Float[Array, "*batch f"]
    reference: _ReferenceRows | None  # only the critic's loss uses them


class _Densities(NamedTuple):
    preconditioner: Preconditioner
    target: Partial | None  # (x [d], y [c]) → []; None for the joint contrast
    reference: Partial | None  # only for the prior contrast


class _AdversarialState(NamedTuple):
    generator: TrainState
    critic: TrainState


def _freeze_placement(generator: GeneratorParams, context: Float[Array, "n f"], dim: int) -> Placement:
    assert generator.placement
    return place_branches(stop_gradient(generator.placement), context, dim)


def _predict_log_ratio(
    critic: MLPParams, placement: Placement, z: Float[Array, "n d"], context: Float[Array, "n f"]
) -> Float[Array, "n"]:
    """The critic also sees each point relative to the nearest branches, so it resolves a branch however narrow."""
    residuals, log_joints = placement.standardize(z)
    responsibilities = jax.nn.softmax(log_joints, axis=1)
    coordinates = jnp.concat([z, jnp.sum(responsibilities[..., None] * residuals, axis=1)], axis=1)
    log_mixture = jax.nn.logsumexp(log_joints, axis=1, keepdims=True) + z.shape[1]  # near 0 for the standard normal
    compressed = 2 * jnp.arcsinh(log_mixture / thresholds.LOG_MIXTURE_RANGE)
    extras = jnp.concat([context.astype(np.float32), responsibilities, compressed], axis=1)
    return Critic(critic.widths).apply({"params": {"mlp": critic.to_flax()}}, coordinates, extras)


def _predict_residual_log_ratios(
    critic: MLPParams, residuals: Float[Array, "n branches d"], context: Float[Array, "n f"]
) -> Float[Array, "n branches"]:
    """Return the log ratio of each branch's `residuals` to the normal. Its mean bounds that of log q/r from above."""
    row_count, branch_count, dim = residuals.shape
    branches = np.tile(np.eye(branch_count, dtype=np.float32), (row_count, 1))
    extras = jnp.concat([jnp.repeat(context.astype(np.float32), branch_count, axis=0), branches], axis=1)
    logits = Critic(critic.widths).apply({"params": {"mlp": critic.to_flax()}}, residuals.reshape(-1, dim), extras)
    return logits.reshape(row_count, branch_count)


def _compute_critic_loss(critic: MLPParams, generator: GeneratorParams, batch: _Batch) -> Float[Array, ""]:
    if batch.reference is None:  # sharing the noise with q cancels much of the gradient's variance
        residuals = warp_noise(generator, batch.noise, batch.context)
        normal = jnp.broadcast_to(batch.noise.normal[:, None], residuals.shape)
        context = jnp.tile(batch.context, (2, 1))
        logits = _predict_residual_log_ratios(critic, jnp.concat([residuals, normal]), context).ravel()
        weight = jnp.ones_like(logits)
    else:
        z = jnp.concat([generate_preconditioned(generator, batch.noise, batch.context), batch.reference.z])
        context = jnp.concat([batch.context, batch.reference.context])
        logits = _predict_log_ratio(critic, _freeze_placement(generator, context, z.shape[1]), z, context)
        weight = jnp.concat([jnp.ones_like(batch.reference.weight), batch.reference.weight])
    return compute_logistic_loss(logits, np.arange(len(logits)) < len(logits) // 2, weight / len(logits))


def _evaluate_branches(
    generator: GeneratorParams, critic: MLPParams, densities: _Densities, batch: _Batch
) -> tuple[Float[Array, "n branches"], Float[Array, "n branches"]]:
    """Return each branch's probability, or 0 outside the target's support, and log p̃ - log r - T at its sample."""
    probabilities, z = generate_branches(generator, batch.noise, batch.context)
    z = z.reshape(-1, z.shape[2])
    rows = batch.y, batch.context, _freeze_placement(generator, batch.context, z.shape[1])
    y, context, placement = jax.tree.map(lambda array: jnp.repeat(array, probabilities.shape[1], axis=0), rows)
    if densities.target is None:
        terms = -_predict_log_ratio(critic, placement, z, context)
    else:
        x = densities.preconditioner.inverse(z.astype(float), context)
        if densities.reference is None:
            log_det = densities.preconditioner.forward_and_log_det(x, context)[1]
            log_r = jax.nn.logsumexp(placement.standardize(z)[1], axis=1) + log_det
            residuals = warp_noise(generator, batch.noise, batch.context)
            log_q = log_r + _predict_residual_log_ratios(critic, residuals, batch.context).ravel()
        else:
            log_q = densities.reference(x, y) + _predict_log_ratio(critic, placement, z, context)
        terms = jax.vmap(densities.target)(x, y) - log_q
    terms = terms.reshape(probabilities.shape)
    return jnp.isfinite(terms) * probabilities, jnp.where(jnp.isfinite(terms), terms, 0)


@CachedJit
def _compute_elbo_terms(
    generator: GeneratorParams, critic: MLPParams, densities: _Densities, batch: _Batch
) -> Float[Array, "n"]:
    """Return log p̃ - log r - T for each row of noise, averaged over the branches."""
    probabilities, terms = _evaluate_branches(generator, critic, densities, batch)
    return jnp.average(terms, axis=1, weights=probabilities)


def _compute_generator_loss(
    generator: GeneratorParams, constants: tuple[MLPParams, _Densities], batch: _Batch
) -> Float[Array, ""]:
    """Return the negative ELBO. Its gradient has a floor on each branch's weight, so an unlikely branch can recover."""
    batch = jax.tree.map(lambda array: array[: thresholds.GENERATOR_BATCH_SIZE], batch)
    probabilities, terms = _evaluate_branches(generator, *constants, batch)
    weights = stop_gradient(jnp.where(probabilities > 0, jnp.maximum(probabilities, thresholds.MIN_BRANCH_WEIGHT), 0))
    elbos = jnp.sum(probabilities * terms, axis=1, keepdims=True) / (
        jnp.sum(probabilities, axis=1, keepdims=True) + 1e-30
    )
    advantages = stop_gradient(jnp.clip(terms - elbos, -thresholds.MAX_ADVANTAGE, thresholds.MAX_ADVANTAGE))
    surrogate = jnp.sum(weights * (terms + advantages * jnp.log(probabilities + 1e-30))) / len(terms)
    return -stop_gradient(jnp.mean(elbos, where=probabilities.any(axis=1, keepdims=True)) - surrogate) - surrogate


def _run_adversarial_step(
    state: _AdversarialState, densities: _Densities, batches: _Batch, learning_rate: Float[Array, ""]
) -> tuple[_AdversarialState, Float[Array, ""]]:
    """Update the critic on each of `batches` but the first, then the generator on the first."""
    critic_step = AdamStep(_compute_critic_loss, thresholds.ADVERSARIAL_MOMENTUM)
    generator_step = AdamStep(_compute_generator_loss, thresholds.ADVERSARIAL_MOMENTUM)
    critic_rate = thresholds.CRITIC_LEARNING_RATE_RATIO * learning_rate
    critic, _ = jax.lax.scan(
        lambda critic, batch: critic_step(critic, state.generator.params, batch, critic_rate),
        state.critic,
        jax.tree.map(lambda array: array[1:], batches),
    )
    first_batch = jax.tree.map(lambda array: array[0], batches)
    generator, loss = generator_step(state.generator, (critic.params, densities), first_batch, learning_rate)
    return _AdversarialState(generator, critic), loss


@dataclass(frozen=True)
class AdversarialTrainer:
    """Trains generators and critics against one reference.

    Attributes:
        flow: A flow fitted to the target. Both networks work in its preconditioned space.
        density: The target.
        reference: The density that the critic contrasts q with.
        training: The user's settings.
    """

    flow: Flow
    density: LogDensity
    reference: Reference
    training: TrainingSettings

    def _get_densities(self, q: ImplicitApproximation) -> _Densities:
        target = None if self.reference.contrast == "joint" else self.density.log_density
        return _Densities(q.fixed.preconditioner, target, self.reference.log_prob)

    @cached_property
    def _context(self) -> Float[np.ndarray, "n f"]:
        return encode_context(self.flow.fixed.knots, self.reference.y)

    @cached_property
    def _reference_rows(self) -> _ReferenceRows | None:
        """The reference's samples. Few of a prior's lie where the critic matters, so those are oversampled."""
        x, y, log_prob = self.reference
        if x is None:
            return None
        limit = thresholds.MAX_PRECONDITIONED_VALUE
        z = np.nan_to_num(self.flow.fixed.preconditioner.forward_and_log_det(x, self._context)[0]).clip(-limit, limit)
        rows = _ReferenceRows(z.astype(np.float32), self._context, np.ones(len(z), np.float32))
        if log_prob is None:
            return rows
        log_ratios = self.flow.condition(y).log_prob(x) - map_in_batches(jax.jit(log_prob), EVALUATION_BATCH_SIZE, x, y)
        gradient_norms = np.nan_to_num(sigmoid(log_ratios)) + 1e-9  # of each row's loss, at the optimal critic
        rates = 1 - thresholds.OVERSAMPLED_FRACTION * (1 - gradient_norms / gradient_norms.mean())
        indices = np.searchsorted(np.cumsum(rates)[:-1], np.arange(len(z)) + 0.5)
        return _ReferenceRows(rows.z[indices], rows.context[indices], (1 / rates[indices]).astype(np.float32))

    def _make_batch_sampler(self, rng: np.random.Generator, *step_shape: int) -> Callable[[int], _Batch]:
        y = self.reference.y
        batch_size = self.training.batch_size or (
            thresholds.ADAPTIVE_BATCH_SIZE if self.reference.contrast == "adaptive" else thresholds.CRITIC_BATCH_SIZE
        )

        def sample_batches(count: int) -> _Batch:
            rows = rng.integers(len(y), size=(count, *step_shape, batch_size))
            noise = Noise.sample(rng, *rows.shape, self.flow.dim)
            arrays = jax.tree.map(lambda array: array.take(rows, 0), (y, self._context, self._reference_rows))
            return _Batch(noise, *arrays)

        return sample_batches

    @property
    def _hidden_widths(self) -> tuple[int, ...]:
        return self.training.hidden or thresholds.IMPLICIT_HIDDEN_WIDTHS

    @property
    def _context_width(self) -> int:
        return FEATURES_PER_COLUMN * self.reference.y.shape[1]

    def initialize_q(self, rng: np.random.Generator) -> ImplicitApproximation:
        """Return an untrained generator, drawn with `rng`."""
        branch_count = (
            thresholds.ADAPTIVE_BRANCH_COUNT if self.reference.contrast == "adaptive" else thresholds.BRANCH_COUNT
        )
        params = initialize_generator(rng, self.flow.dim, branch_count, self._context_width, self._hidden_widths)
        return Approximation(IMPLICIT, params, self.flow.fixed, self.flow.dim)

    def train_critic(self, rng: np.random.Generator, q: ImplicitApproximation) -> MLPParams:
        """Return a new critic, trained with `rng` against the fixed generator `q`."""
        branch_count = q.params.network.widths[-1] // (1 + 2 * q.dim)
        point_width = 2 * q.dim if self.reference.contrast == "adaptive" else 4 * q.dim + 1
        initial = initialize_mlp(rng, [point_width + self._context_width + branch_count, *self._hidden_widths, 1])
        sample_batches = self._make_batch_sampler(rng)
        return minimize_loss(_compute_critic_loss, initial, q.params, sample_batches, thresholds.CRITIC_SCHEDULE)[0]

    def train_generator(
        self, rng: np.random.Generator, q: ImplicitApproximation, learning_rate_divisor: float = 1.0
    ) -> tuple[ImplicitApproximation, Float[np.ndarray, "chunks"]]:
        """Train a generator on the ELBO, alternating with a critic.

        Args:
            rng: The random source.
            q: The initial generator.
            learning_rate_divisor: Divides the learning rate, for a restart after a collapse.

        Returns:
            The trained generator, and the critic's estimate of the ELBO in each chunk of steps.
        """
        steps, learning_rate = self.training.build_schedule(*thresholds.GENERATOR_SCHEDULE)
        schedule = Schedule(steps, learning_rate / learning_rate_divisor)
        initial = _AdversarialState(TrainState.start(q.params), TrainState.start(self.train_critic(rng, q)))
        sample_batches = self._make_batch_sampler(rng, 1 + thresholds.CRITIC_STEP_COUNT)
        state, losses = finish_training(
            iterate_training(_run_adversarial_step, initial, self._get_densities(q), sample_batches, schedule)
        )
        return replace(q, params=state.generator.params), -losses

    def sample_elbo_terms(
        self, rng: np.random.Generator, q: ImplicitApproximation, critic: MLPParams, y: Float[np.ndarray, "n c"]
    ) -> Float[np.ndarray, "n"]:
        """Return log p̃ - log r - T at new samples. Their mean is not a bound on log Z, because T is an estimate.

        Args:
            rng: The random source.
            q: The generator.
            critic: The result of `train_critic` for `q`.
            y: The conditioning values, one row per sample.
        """
        constants = jax.device_put((q.params, critic, self._get_densities(q)))
        batch = _Batch(Noise.sample(rng, len(y), q.dim), y, encode_context(q.fixed.knots, y), None)
        return map_in_batches(partial(_compute_elbo_terms, *constants), EVALUATION_BATCH_SIZE, batch)
