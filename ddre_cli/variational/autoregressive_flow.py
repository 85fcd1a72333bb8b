"""The `flow` family.

After preconditioning, each variable is a small Gaussian mixture whose weights, means and scales come from a masked
network of the earlier variables and the conditioning values.
"""

from dataclasses import replace
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.mlp import MLPParams, initialize_mlp
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import FLOW_COMPONENT_COUNT, FLOW_MAX_NOISE
from ddre_cli.storage.records import stored_as
from ddre_cli.variational import thresholds
from ddre_cli.variational.base import Approximation, Family, Noise, TargetFits
from ddre_cli.variational.context import FEATURES_PER_COLUMN, encode_context
from ddre_cli.variational.masks import build_masks
from ddre_cli.variational.preconditioner import InverseState, InverseStep, Preconditioner
lazy from ddre_cli.variational.networks import MaskedNetwork


@stored_as(format_v1.FLOW_PARAMS_KEYS)
class FlowParams(NamedTuple):
    """The parameters of a `networks.MaskedNetwork`, in float32."""

    hidden_kernel: Float[Array, "d hidden"]
    hidden_bias: Float[Array, "hidden"]
    output_kernel: Float[Array, "hidden outputs d"]
    output_bias: Float[Array, "outputs d"]
    skip_kernel: Float[Array, "d 2 d"]
    context_network: MLPParams | None = None  # None for an unconditional flow


@stored_as(format_v1.FLOW_FIXED_KEYS)
class FixedFlowParams(NamedTuple):
    """The parameters of a flow, or of an implicit q, that gradient descent leaves unchanged."""

    preconditioner: Preconditioner
    knots: Float[Array, "c knots"]  # for `encode_context`
    widening: Float[Array, ""]  # added to every log scale


type Flow = Approximation[FlowParams, FixedFlowParams]


class _Conditionals(NamedTuple):
    """The Gaussian mixture of one variable, or of each, given the earlier variables."""

    logits: Float[Array, "n components *d"]
    means: Float[Array, "n components *d"]
    log_scales: Float[Array, "n components *d"]


def _bind_network(params: FlowParams) -> MaskedNetwork:
    context_network = params.context_network
    variables = params._asdict() | {"context_network": context_network.to_flax() if context_network else {}}
    dim, hidden_width = params.hidden_kernel.shape
    return MaskedNetwork(dim, hidden_width, context_network.widths if context_network else ()).bind(
        {"params": variables}
    )


def _build_conditionals(
    outputs: Float[Array, "n outputs *d"], skip_outputs: Float[Array, "n 2 *d"], widening: Float[Array, ""]
) -> _Conditionals:
    logits, means, log_scales = jnp.split(outputs, 3, axis=1)
    log_scales = jnp.clip(log_scales + skip_outputs[:, 1:], *format_v1.FLOW_LOG_SCALE_RANGE) + widening
    return _Conditionals(logits, means + skip_outputs[:, :1], log_scales)


def _standardize_points(
    params: FlowParams, fixed: FixedFlowParams, x: Float[Array, "n d"], y: Float[Array, "n c"]
) -> tuple[_Conditionals, Float[Array, "n components d"], Float[Array, "n"]]:
    """Return the conditionals at `x`, its residual under each component, and the preconditioner's log-determinant."""
    context = encode_context(fixed.knots, y)
    z, log_det = fixed.preconditioner.forward_and_log_det(x, context)
    z = jnp.clip(z, -FLOW_MAX_NOISE, FLOW_MAX_NOISE).astype(np.float32)
    outputs, skip_outputs = _bind_network(params)(z, context)
    conditionals = _build_conditionals(outputs, skip_outputs, fixed.widening)
    return conditionals, (z[:, None] - conditionals.means) * jnp.exp(-conditionals.log_scales), log_det


def compute_flow_log_prob(
    params: FlowParams, fixed: FixedFlowParams, x: Float[Array, "n d"], y: Float[Array, "n c"]
) -> Float[Array, "n"]:
    """Return the log density of the flow with `params` and `fixed` at each row of `x`, conditioned on `y`."""
    conditionals, residuals, log_det = _standardize_points(params, fixed, x, y)
    log_weights = jax.nn.log_softmax(conditionals.logits, axis=1)
    log_probs = log_weights - conditionals.log_scales + compute_normal_log_prob(residuals)
    return jnp.sum(jax.nn.logsumexp(log_probs, axis=1), axis=1, dtype=float) + log_det


def _sample_flow(
    params: FlowParams, fixed: FixedFlowParams, noise: Noise, y: Float[Array, "n c"]
) -> Float[Array, "n d"]:
    context = encode_context(fixed.knots, y)
    preconditioner = fixed.preconditioner

    def sample_variable(
        state: InverseState, inputs: tuple[Array, Array, InverseStep], outputs: Array, skip_outputs: Array
    ) -> tuple[InverseState, Array]:
        normal, uniform, inverse_step = inputs
        (logits,), (means,), (log_scales,) = _build_conditionals(outputs[None], skip_outputs[None], fixed.widening)
        # Elementwise operations on each component are fused on a CPU, and reductions over so short an axis are not.
        cumulative_weights = list(accumulate(jnp.exp(logits - reduce(jnp.maximum, logits))))
        candidates = means + jnp.exp(log_scales) * normal
        z = candidates[0]
        for weight, candidate in zip(cumulative_weights, candidates[1:]):
            z = jnp.where(weight < uniform * cumulative_weights[-1], candidate, z)
        return inverse_step.apply(state, z), z

    inputs = noise.normal.T, noise.uniform.T, preconditioner.get_inverse_steps()
    state = _bind_network(params).scan_variables(
        sample_variable, preconditioner.start_inverse(context), inputs, context
    )
    return preconditioner.finish_inverse(state)


def _initialize_from_fits(rng: np.random.Generator, fits: TargetFits) -> list[Approximation]:
    return [fits.get_or_fit_flow(rng)]


FLOW = Family("flow", FlowParams, FixedFlowParams, _sample_flow, compute_flow_log_prob, _initialize_from_fits)


def initialize_flow(
    rng: np.random.Generator, preconditioner: Preconditioner, knots: Float[np.ndarray, "c knots"] | None = None
) -> Flow:
    """Return an untrained flow, which is about standard normal after preconditioning.

    Args:
        rng: The random source.
        preconditioner: The result of `fit_preconditioner`.
        knots: The result of `compute_context_knots`, or None for an unconditional flow.
    """
    knots = np.zeros((0, format_v1.CONTEXT_KNOT_COUNT)) if knots is None else knots
    dim = len(preconditioner.order)
    is_wide = len(knots) > 0 or dim <= thresholds.FLOW_MAX_WIDE_DIMENSION
    hidden_width = thresholds.FLOW_WIDE_HIDDEN_WIDTH if is_wide else thresholds.FLOW_HIDDEN_WIDTH
    fan_in = np.maximum(build_masks(dim, hidden_width).input_to_hidden.sum(axis=0), 1)
    means = np.linspace(-thresholds.FLOW_INITIAL_MEAN_RANGE, thresholds.FLOW_INITIAL_MEAN_RANGE, FLOW_COMPONENT_COUNT)
    log_scales = np.full(FLOW_COMPONENT_COUNT, np.log(thresholds.FLOW_INITIAL_SCALE))
    output_bias = np.tile(np.concatenate([-(means**2) / 2, means, log_scales])[:, None], dim)
    params = FlowParams(
        hidden_kernel=rng.normal(0, 1, (dim, hidden_width)) / np.sqrt(fan_in),
        hidden_bias=rng.normal(0, thresholds.FLOW_HIDDEN_BIAS_SCALE, hidden_width),
        output_kernel=np.zeros((hidden_width, *output_bias.shape)),
        output_bias=output_bias,
        skip_kernel=np.zeros((dim, 2, dim)),
    )
    if len(knots):
        widths = [FEATURES_PER_COLUMN * len(knots), thresholds.FLOW_CONTEXT_WIDTH, hidden_width + output_bias.size]
        params = params._replace(context_network=initialize_mlp(rng, widths))
    params = jax.tree.map(lambda array: array.astype(np.float32), params)
    return Approximation(FLOW, params, FixedFlowParams(preconditioner, knots, np.zeros((), np.float32)), dim)


def widen_flow(flow: Flow) -> Flow:
    """Return `flow` with larger scales, for use as a defensive proposal."""
    widening = min(thresholds.MAX_WIDENING, thresholds.WIDENING_SCALE / np.sqrt(flow.dim))
    return replace(flow, fixed=flow.fixed._replace(widening=np.asarray(widening, np.float32)))
