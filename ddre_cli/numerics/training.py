"""The compiled training loop.

Batches and noise are sampled on the host and scanned over in chunks. A compiled program therefore depends on no seed,
learning rate, step count or table length, and an interrupt is handled between chunks.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int
lazy import optax

from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.runtime.compilation_cache import CachedJit

CHUNK_STEP_COUNT = 50
WARMUP_FRACTION = 0.05  # of the steps, over which the learning rate rises linearly
SECOND_MOMENT_DECAY = 0.99  # Adam's usual 0.999 adapts too slowly for a few hundred steps

# (state, constants, batch, learning rate) → (state, loss)
type StepFunction = Callable[[PyTree, PyTree, PyTree, Array], tuple[PyTree, Array]]
# (params, constants, batch) → loss
type LossFunction = Callable[[PyTree, PyTree, PyTree], Array]
# count → a pytree whose arrays hold that many batches on their first axis
type BatchSampler = Callable[[int], PyTree]


class Schedule(NamedTuple):
    """A linear warmup times a cosine decay."""

    steps: int
    learning_rate: float  # the amplitude of the cosine


class TrainState(NamedTuple):
    """Parameters, with the fields of `optax.ScaleByAdamState` as a tuple, so that a cached program needs no Optax."""

    params: PyTree
    adam_state: tuple[Int[Array, ""], PyTree, PyTree]

    @classmethod
    def start(cls, params: PyTree) -> TrainState:
        """Return the state at `params` before the first step."""
        zeros = jax.tree.map(np.zeros_like, params)
        return cls(params, (np.zeros((), np.int32), zeros, zeros))


@dataclass(frozen=True)
class AdamStep:
    """A `StepFunction` that takes one Adam step on `loss`. Equal instances share a compiled program."""

    loss: LossFunction
    momentum: float = 0.9

    def __call__(
        self, state: TrainState, constants: PyTree, batch: PyTree, learning_rate: Float[Array, ""]
    ) -> tuple[TrainState, Float[Array, ""]]:
        """Update the parameters. A non-finite element of the gradient counts as zero.

        Args:
            state: The current state. Its parameters all have one dtype.
            constants: The loss's second argument.
            batch: The loss's third argument.
            learning_rate: The step size.

        Returns:
            The new state, and the loss before the update.
        """
        loss, gradient = jax.value_and_grad(self.loss)(state.params, constants, batch)
        gradient = jax.tree.map(lambda array: jnp.where(jnp.isfinite(array), array, 0), gradient)
        optimizer = optax.adam(learning_rate.astype(optax.tree.dtype(gradient)), self.momentum, SECOND_MOMENT_DECAY)
        optimizer_state = optax.ScaleByAdamState(*state.adam_state), optax.EmptyState()
        updates, (adam_state, _) = optimizer.update(gradient, optimizer_state)
        return TrainState(optax.apply_updates(state.params, updates), tuple(adam_state)), loss


@partial(CachedJit, static=1)
def _run_chunk(
    step: StepFunction,
    state: PyTree,
    constants: PyTree,
    batches: PyTree,
    learning_rate: Float[Array, ""],
    progress: Float[Array, "steps"],
) -> tuple[PyTree, Float[Array, "steps"]]:
    """Run one step per element of `progress`, the completed fraction of training. Past 1, the learning rate is 0."""
    warmup = optax.linear_schedule(0.0, 1.0, WARMUP_FRACTION)
    decay = optax.cosine_decay_schedule(1.0, 1)
    learning_rates = learning_rate * warmup(progress) * decay(progress)
    return jax.lax.scan(lambda state, inputs: step(state, constants, *inputs), state, (batches, learning_rates))


def run_training_chunk(
    step: StepFunction, state: PyTree, constants: PyTree, batches: PyTree, schedule: Schedule, start: int
) -> tuple[PyTree, Float[Array, "steps"]]:
    """Return the state after the `CHUNK_STEP_COUNT` steps of `schedule` that begin at `start`, and their losses."""
    progress = (start + 0.5 + np.arange(CHUNK_STEP_COUNT)) / schedule.steps
    return _run_chunk(step, state, constants, batches, np.asarray(schedule.learning_rate, float), progress)


def iterate_training(
    step: StepFunction, state: PyTree, constants: PyTree, sample_batches: BatchSampler, schedule: Schedule
) -> Iterator[tuple[PyTree, float]]:
    """Train in chunks of `CHUNK_STEP_COUNT` steps.

    Args:
        step: The update, which must be hashable.
        state: Its initial state.
        constants: Arrays that every step takes.
        sample_batches: The source of batches.
        schedule: The step count and the learning rate.

    Yields:
        The state after each chunk, and the chunk's mean loss.
    """
    state, constants = jax.device_put((state, constants))
    batches = sample_batches(CHUNK_STEP_COUNT)
    for start in range(0, schedule.steps, CHUNK_STEP_COUNT):
        state, losses = run_training_chunk(step, state, constants, batches, schedule, start)
        if start + CHUNK_STEP_COUNT < schedule.steps:
            batches = sample_batches(CHUNK_STEP_COUNT)  # while the chunk runs
        yield state, float(np.mean(np.asarray(losses)))


def finish_training(training: Iterator[tuple[PyTree, float]]) -> tuple[PyTree, Float[np.ndarray, "chunks"]]:
    """Exhaust `training`, from `iterate_training`. Return its final state on the host, and each chunk's loss."""
    final_state = None
    losses = []
    for state, loss in training:
        final_state = state
        losses.append(loss)
    return jax.device_get(final_state), np.array(losses)


def minimize_loss(
    loss: LossFunction, params: PyTree, constants: PyTree, sample_batches: BatchSampler, schedule: Schedule
) -> tuple[PyTree, Float[np.ndarray, "chunks"]]:
    """Minimize a loss with Adam.

    Args:
        loss: The loss, which must be hashable.
        params: The initial parameters.
        constants: The loss's second argument.
        sample_batches: The source of its third argument.
        schedule: The step count and the learning rate.

    Returns:
        The final parameters, and each chunk's mean loss.
    """
    state, losses = finish_training(
        iterate_training(AdamStep(loss), TrainState.start(params), constants, sample_batches, schedule)
    )
    return state.params, losses
