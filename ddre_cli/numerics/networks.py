"""Flax modules. Import this lazily: a program that is read from the compilation cache does not need Flax."""

from flax import linen
from jaxtyping import Float

from ddre_cli.numerics.types import Array


class MLP(linen.Module):
    """A multilayer perceptron with SiLU activations and a linear output layer."""

    widths: tuple[int, ...]  # of each layer's output

    @linen.compact
    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        for layer, width in enumerate(self.widths):
            x = linen.Dense(width, name=str(layer))(linen.silu(x) if layer else x)
        return x
