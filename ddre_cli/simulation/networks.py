"""The Flax module of a learned density. Import this lazily: a cached program does not need Flax."""

import jax.numpy as jnp
from flax import linen
from jaxtyping import Float

from ddre_cli.numerics.types import Array
from ddre_cli.storage.format_v1 import DENSITY_COMPONENT_COUNT


class ColumnHeads(linen.Module):
    """A gated hidden layer for each column, so that a column's parameters can be products of its inputs.

    Rows are on the last axis, along which a CPU vectorizes.
    """

    column_count: int
    hidden_width: int

    @linen.compact
    def __call__(self, inputs: Float[Array, "inputs n"]) -> Float[Array, "d outputs n"]:
        """Return each column's logits, means and log scales of its mixture components, given `inputs`."""
        zeros = linen.initializers.zeros
        hidden_shape = (self.column_count, 2 * self.hidden_width + 1)
        output_shape = (self.column_count, 3 * DENSITY_COMPONENT_COUNT)
        hidden_kernel = self.param("hidden_kernel", zeros, (*hidden_shape, len(inputs)))
        hidden_bias = self.param("hidden_bias", zeros, hidden_shape)
        output_kernel = self.param(
            "output_kernel", zeros, (self.column_count, 3 * DENSITY_COMPONENT_COUNT + 2, self.hidden_width)
        )
        output_bias = self.param("output_bias", zeros, output_shape)
        layer = (hidden_kernel.reshape(-1, len(inputs)) @ inputs).reshape(*hidden_shape, -1) + hidden_bias[..., None]
        linear, gate, value = jnp.split(layer, [1, 1 + self.hidden_width], axis=1)
        shift, log_scale, own = jnp.split(output_kernel @ (jnp.tanh(gate) * value), [1, 2], axis=1)
        logits, means, log_scales = jnp.split(own + output_bias[..., None], 3, axis=1)
        return jnp.concat(
            [logits, linear + shift + means * jnp.exp(log_scale.clip(-7, 3)), log_scale + log_scales], axis=1
        )
