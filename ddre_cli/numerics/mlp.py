"""The parameters of a multilayer perceptron, in float32."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.types import Array
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as
lazy from ddre_cli.numerics.networks import MLP

HIDDEN_GAIN = 1.4  # keeps the variance of SiLU activations about constant from layer to layer
HIDDEN_BIAS_SCALE = 0.5
OUTPUT_GAIN = 0.1  # the output starts near zero


@stored_as(format_v1.MLP_KEYS)
class MLPParams(NamedTuple):
    """The weights of each layer, from the input to the output."""

    kernels: tuple[Float[Array, "inputs outputs"], ...]
    biases: tuple[Float[Array, "outputs"], ...]

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each layer's output."""
        return tuple(map(len, self.biases))

    def to_flax(self) -> dict[str, dict[str, Array]]:
        """Return the parameter collection of a `networks.MLP`."""
        return {str(layer): {"kernel": kernel, "bias": bias} for layer, (kernel, bias) in enumerate(zip(*self))}


def initialize_mlp(rng: np.random.Generator, widths: Sequence[int]) -> MLPParams:
    """Draw initial parameters on the host, which needs no compilation.

    Args:
        rng: The random source.
        widths: The number of inputs, then the width of each layer.
    """
    kernels = []
    biases = []
    for layer, (input_count, output_count) in enumerate(pairwise(widths)):
        is_output = layer == len(widths) - 2
        scale = (OUTPUT_GAIN if is_output else HIDDEN_GAIN) / np.sqrt(max(input_count, 1))
        kernels.append(rng.normal(0, scale, (input_count, output_count)).astype(np.float32))
        biases.append(rng.normal(0, 0 if is_output else HIDDEN_BIAS_SCALE, output_count).astype(np.float32))
    return MLPParams(tuple(kernels), tuple(biases))


def apply_mlp(params: MLPParams, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
    """Return the output of the network with `params` at each row of `x`."""
    return MLP(params.widths).apply({"params": params.to_flax()}, x.astype(np.float32))
