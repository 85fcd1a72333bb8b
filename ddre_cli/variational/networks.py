"""The Flax modules of the flow and the implicit family.

Import this lazily: a program that is read from the compilation cache does not need Flax. For the same reason, the
parameters are initialized on the host with NumPy, by the modules that define their records.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen
from jaxtyping import Float

from ddre_cli.numerics.networks import MLP
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import FLOW_COMPONENT_COUNT
from ddre_cli.variational.base import Noise
from ddre_cli.variational.masks import build_masks
from ddre_cli.variational.thresholds import CRITIC_INPUT_RANGE


def _apply_soft_clip(z: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return z * jax.lax.rsqrt(1 + z * z / format_v1.FLOW_INPUT_RANGE**2)


class MaskedNetwork(linen.Module):
    """An autoregressive network with one hidden layer and a linear skip connection.

    Each variable gets three outputs per mixture component, and two skip outputs that all its components share.
    """

    dim: int
    hidden_width: int
    context_widths: tuple[int, ...]  # of the MLP that maps the context to offsets of the biases; empty without context

    def setup(self) -> None:
        """Declare the parameters."""
        zeros = linen.initializers.zeros
        output_shape = (3 * FLOW_COMPONENT_COUNT, self.dim)
        self.hidden_kernel = self.param("hidden_kernel", zeros, (self.dim, self.hidden_width))
        self.hidden_bias = self.param("hidden_bias", zeros, (self.hidden_width,))
        self.output_kernel = self.param("output_kernel", zeros, (self.hidden_width, *output_shape))
        self.output_bias = self.param("output_bias", zeros, output_shape)
        self.skip_kernel = self.param("skip_kernel", zeros, (self.dim, 2, self.dim))
        self.context_network = MLP(self.context_widths)

    def _mask_kernels(self) -> tuple[Array, Array, Array]:
        """Return the hidden, output and skip kernels, scaled so that an Adam step moves every output about equally."""
        masks = build_masks(self.dim, self.hidden_width)
        output_gain = np.float32(format_v1.FLOW_OUTPUT_GAIN / np.sqrt(self.hidden_width))
        skip_gain = np.float32(format_v1.FLOW_SKIP_GAIN / np.sqrt(self.dim))
        return (
            self.hidden_kernel * masks.input_to_hidden,
            self.output_kernel * masks.hidden_to_output[:, None] * output_gain,
            self.skip_kernel * masks.input_to_output[:, None] * skip_gain,
        )

    def _compute_biases(
        self, context: Float[Array, "n f"]
    ) -> tuple[Float[Array, "n hidden"], Float[Array, "#n outputs d"]]:
        if not self.context_widths:
            return jnp.tile(self.hidden_bias, (len(context), 1)), self.output_bias[None]
        offsets = self.context_network(context.astype(np.float32))
        hidden_offset, output_offset = jnp.split(offsets, [self.hidden_width], axis=1)
        output_offset = output_offset.reshape(-1, *self.output_bias.shape)
        return (
            self.hidden_bias + format_v1.FLOW_CONTEXT_HIDDEN_GAIN * hidden_offset,
            self.output_bias + format_v1.FLOW_CONTEXT_OUTPUT_GAIN * output_offset,
        )

    def __call__(
        self, z: Float[Array, "n d"], context: Float[Array, "n f"]
    ) -> tuple[Float[Array, "n outputs d"], Float[Array, "n 2 d"]]:
        """Return the outputs and the skip outputs of every variable, at each row of `z` and `context`."""
        hidden_kernel, output_kernel, skip_kernel = self._mask_kernels()
        hidden_bias, output_bias = self._compute_biases(context)
        inputs = _apply_soft_clip(z)
        outputs = jnp.tensordot(linen.silu(inputs @ hidden_kernel + hidden_bias), output_kernel, 1) + output_bias
        return outputs, jnp.tensordot(inputs, skip_kernel, 1)

    def scan_variables[Carry](
        self,
        sample_variable: Callable[[Carry, PyTree, Array, Array], tuple[Carry, Array]],
        carry: Carry,
        variable_inputs: PyTree,
        context: Float[Array, "n f"],
    ) -> Carry:
        """Generate z one variable at a time. The hidden layer is updated incrementally, so this costs one pass.

        Args:
            sample_variable: (carry, the variable's inputs, outputs [outputs, n], skip outputs [2, n]) → (carry, z [n]).
            carry: The initial carry.
            variable_inputs: Arrays with one entry per variable on their first axis.
            context: The context features.

        Returns:
            The final carry.
        """
        hidden_kernel, output_kernel, skip_kernel = self._mask_kernels()
        hidden_bias, output_bias = self._compute_biases(context)

        def step(state: PyTree, variable: PyTree) -> tuple[PyTree, None]:
            carry, inputs, preactivations = state
            index, own_inputs, (kernel, bias, skip) = variable
            carry, z = sample_variable(carry, own_inputs, kernel @ linen.silu(preactivations) + bias, skip @ inputs)
            inputs = jax.lax.dynamic_update_index_in_dim(inputs, _apply_soft_clip(z), index, 0)
            return (carry, inputs, preactivations + hidden_kernel[index][:, None] * inputs[index]), None

        # The samples are on the last axis, over which a CPU vectorizes.
        layers = output_kernel.T, output_bias.T, skip_kernel.T
        state = carry, jnp.zeros((self.dim, len(context)), np.float32), hidden_bias.T
        (carry, _, _), _ = jax.lax.scan(step, state, (np.arange(self.dim), variable_inputs, layers))
        return carry


class Generator(linen.Module):
    """The implicit family's network. Each branch has a logit, and shifts and scales the normal noise.

    The noise reaches the output with a bounded scale, so q cannot collapse to a lower-dimensional set.
    """

    widths: tuple[int, ...]

    @linen.compact
    def __call__(
        self, noise: Noise, context: Float[Array, "n f"]
    ) -> tuple[Float[Array, "n branches"], Float[Array, "n branches d"]]:
        """Return each branch's logit and preconditioned sample, at each row of `noise` and `context`."""
        uniform = noise.uniform[:, : format_v1.GENERATOR_UNIFORM_INPUT_COUNT] - 0.5
        inputs = jnp.concat([noise.normal, uniform, context.astype(np.float32)], axis=1).astype(np.float32)
        outputs = MLP(self.widths, name="mlp")(inputs).reshape(len(inputs), -1, 1 + 2 * noise.normal.shape[1])
        shift, log_scale = jnp.split(outputs[..., 1:], 2, axis=2)
        logits = format_v1.GENERATOR_LOGIT_GAIN * outputs[..., 0]
        return logits, shift + noise.normal[:, None] * jnp.exp(jnp.tanh(log_scale))


class Critic(linen.Module):
    """The classifier of q's samples against a reference's. It also takes squares, for Gaussian log ratios."""

    widths: tuple[int, ...]

    @linen.compact
    def __call__(self, z: Float[Array, "n d"], context: Float[Array, "n f"]) -> Float[Array, "n"]:
        """Return the estimate of log q/r at each row of the preconditioned samples `z` and `context`."""
        z = CRITIC_INPUT_RANGE * jnp.arcsinh(z.astype(np.float32) / CRITIC_INPUT_RANGE)
        return MLP(self.widths, name="mlp")(jnp.concat([z, z * z / 2, context.astype(np.float32)], axis=1))[:, 0]
