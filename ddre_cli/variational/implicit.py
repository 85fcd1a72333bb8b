"""The `implicit` family: a generator network that can be sampled but has no density.

It generates in the preconditioned space of a flow. `adversarial_training` trains it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.mlp import MLPParams, apply_mlp, initialize_mlp
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as
from ddre_cli.variational import thresholds
from ddre_cli.variational.autoregressive_flow import FLOW, FixedFlowParams
from ddre_cli.variational.base import Approximation, Family, Noise
from ddre_cli.variational.context import encode_context
lazy from ddre_cli.variational.networks import Generator


@stored_as(format_v1.GENERATOR_KEYS)
class GeneratorParams(NamedTuple):
    """The parameters of a generator, in float32."""

    network: MLPParams  # of a `networks.Generator`
    # context → the branches' `Placement`. Without it, the network's largest logit selects a branch.
    placement: MLPParams | None = None


class Placement(NamedTuple):
    """Each branch's probability and affine map in the preconditioned space. Alone, they define a Gaussian mixture."""

    log_probabilities: Float[Array, "n branches"]
    locations: Float[Array, "n branches d"]
    log_scales: Float[Array, "n branches d"]
    normals: Float[Array, "n branches d"]  # unit vectors; the reflection in one orients a branch at a cost linear in d

    def _reflect(self, vectors: Float[Array, "n branches d"]) -> Float[Array, "n branches d"]:
        return vectors - 2 * self.normals * jnp.sum(self.normals * vectors, axis=2, keepdims=True)

    def apply(self, residuals: Float[Array, "n #branches d"]) -> Float[Array, "n branches d"]:
        """Return each branch's point for `residuals`."""
        return self.locations + self._reflect(jnp.exp(self.log_scales) * residuals)

    def standardize(self, z: Float[Array, "n d"]) -> tuple[Float[Array, "n branches d"], Float[Array, "n branches"]]:
        """Return the residuals of `z` in each branch, and its log joint density with that branch in the mixture."""
        residuals = self._reflect(z[:, None] - self.locations) * jnp.exp(-self.log_scales)
        return residuals, self.log_probabilities + jnp.sum(compute_normal_log_prob(residuals) - self.log_scales, axis=2)


type ImplicitApproximation = Approximation[GeneratorParams, FixedFlowParams]


def initialize_generator(
    rng: np.random.Generator, dim: int, branch_count: int, context_width: int, hidden_widths: Sequence[int]
) -> GeneratorParams:
    """Return a generator that knows nothing of the target: equally likely normals, in pairs on opposite sides of 0.

    Args:
        rng: The random source.
        dim: The dimension of a sample.
        branch_count: An even number.
        context_width: The number of context features.
        hidden_widths: The widths of the network's hidden layers.
    """
    input_count = dim + min(dim, format_v1.GENERATOR_UNIFORM_INPUT_COUNT) + context_width
    placement = initialize_mlp(rng, [context_width, thresholds.PLACEMENT_WIDTH, branch_count * (1 + 3 * dim)])
    directions = np.linalg.svd(rng.normal(size=(branch_count // 2, dim)), full_matrices=False)
    shifts = directions.U @ directions.Vh
    shifts *= thresholds.BRANCH_SHIFT * np.sqrt(dim) / np.linalg.norm(shifts, axis=1, keepdims=True)
    biases = placement.biases[-1].reshape(branch_count, -1)
    biases[:, 1 : 1 + dim] = np.concat([shifts, -shifts])
    biases[:, 1 + dim : 1 + 2 * dim] = thresholds.BRANCH_LOG_SCALE
    biases[:, 1 + 2 * dim :] = rng.normal(size=(branch_count, dim))
    output_count = branch_count * (1 + 2 * dim)
    return GeneratorParams(initialize_mlp(rng, [input_count, *hidden_widths, output_count]), placement)


def place_branches(placement: MLPParams, context: Float[Array, "n f"], dim: int) -> Placement:
    """Return the output of the network `placement` at each row of `context`, for samples of dimension `dim`."""
    outputs = apply_mlp(placement, context).reshape(len(context), -1, 1 + 3 * dim)
    locations, log_scales, normals = jnp.split(outputs[..., 1:], 3, axis=2)
    normals *= jax.lax.rsqrt(jnp.sum(jnp.square(normals), axis=2, keepdims=True))
    return Placement(jax.nn.log_softmax(outputs[..., 0], axis=1), locations, log_scales, normals)


def _apply_network(network: MLPParams, noise: Noise, context: Float[Array, "n f"]) -> tuple[Array, Array]:
    return Generator(network.widths).apply({"params": {"mlp": network.to_flax()}}, noise, context)


def warp_noise(params: GeneratorParams, noise: Noise, context: Float[Array, "n f"]) -> Float[Array, "n branches d"]:
    """Return each branch's residual, which the placement of `params` maps to a sample, at `noise` and `context`."""
    normal_only = noise._replace(uniform=jnp.full_like(noise.uniform, 0.5))  # the uniform noise selects the branch
    _, warped = _apply_network(params.network, normal_only, context)
    return noise.normal[:, None] + format_v1.GENERATOR_WARP_GAIN * (warped - noise.normal[:, None])


def generate_branches(
    params: GeneratorParams, noise: Noise, context: Float[Array, "n f"]
) -> tuple[Float[Array, "n branches"], Float[Array, "n branches d"]]:
    """Return each branch's probability and preconditioned sample, for `params` at `noise` and `context`."""
    if params.placement is None:
        logits, samples = _apply_network(params.network, noise, context)
        return jax.nn.one_hot(jnp.argmax(logits, axis=1), logits.shape[1], dtype=np.float32), samples
    placement = place_branches(params.placement, context, noise.normal.shape[1])
    return jnp.exp(placement.log_probabilities), placement.apply(warp_noise(params, noise, context))


def generate_preconditioned(params: GeneratorParams, noise: Noise, context: Float[Array, "n f"]) -> Float[Array, "n d"]:
    """Return the sample of the branch that the uniform `noise` selects, for `params` at `context`.

    A continuous map would place samples between separated modes.
    """
    probabilities, samples = generate_branches(params, noise, context)
    branch = jnp.sum(jnp.cumsum(probabilities[:, :-1], axis=1) <= noise.uniform[:, :1], axis=1)
    return jnp.sum(samples * jax.nn.one_hot(branch, samples.shape[1], dtype=np.float32)[..., None], axis=1)


def _sample_implicit(
    params: GeneratorParams, fixed: FixedFlowParams, noise: Noise, y: Float[Array, "n c"]
) -> Float[Array, "n d"]:
    context = encode_context(fixed.knots, y)
    return fixed.preconditioner.inverse(generate_preconditioned(params, noise, context).astype(float), context)


# `initialize` gives the flow that provides the preconditioner and the explicit ELBO.
IMPLICIT = Family(
    "implicit", GeneratorParams, FixedFlowParams, _sample_implicit, log_prob=None, initialize=FLOW.initialize
)
