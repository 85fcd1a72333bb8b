"""The map from unconstrained vectors to the user's variables."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Float
lazy from numpyro.distributions import biject_to

from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.types import Array
from ddre_cli.targets.constraint_specs import VariableSpec
lazy from ddre_cli.targets.constraints import build_constraint


@jax.jit
def _constrain_rows(
    constrain_point: Partial, u: Float[Array, "n d"], y: Float[Array, "n c"], uniform: Float[Array, "n"]
) -> Float[Array, "n v"]:
    return jax.vmap(constrain_point)(u, y, uniform)


@dataclass(frozen=True)
class Variables:
    """The user's variables, flattened to scalars.

    Attributes:
        names: The name of each scalar.
        constrain_point: Maps an unconstrained vector [d], conditioning values [c] and a uniform number, which selects
            the discrete values, to the scalars [v]. None is the identity.
        specs: The saved form of `constrain_point`, which is empty for the identity. None if it needs the target.
        batch_size: The number of points in one compiled call.
    """

    names: list[str]
    constrain_point: Partial | None = None
    specs: list[VariableSpec] | None = None
    batch_size: int = 1024

    def constrain_points(
        self, rng: np.random.Generator, u: Float[np.ndarray, "n d"], y: Float[np.ndarray, "*rows c"]
    ) -> Float[np.ndarray, "n v"]:
        """Map unconstrained points to the variables.

        Args:
            rng: Samples the discrete variables from their conditional distribution.
            u: The unconstrained points.
            y: The conditioning values: one row, or one row for each point.

        Returns:
            One column for each of `names`.
        """
        if self.constrain_point is None:
            return u
        y = np.broadcast_to(y, (len(u), y.shape[-1]))
        return map_in_batches(partial(_constrain_rows, self.constrain_point), self.batch_size, u, y, rng.random(len(u)))

    @classmethod
    def from_specs(cls, names: list[str], specs: list[VariableSpec]) -> Variables:
        """Return the variables that `specs` describes, whose scalars are called `names`."""

        def constrain_point(u: Array, y: Array, uniform: Array) -> Array:
            chunks = jnp.split(u, np.cumsum([math.prod(spec.shape) for spec in specs])[:-1])
            values = [
                biject_to(build_constraint(spec.support))(chunk.reshape(spec.shape))
                for spec, chunk in zip(specs, chunks)
            ]
            return jnp.concat([value.ravel() for value in values])

        return cls(names, Partial(constrain_point) if specs else None, specs)


def list_element_names(name: str, shape: Sequence[int], labels: Sequence[str] | None = None) -> list[str]:
    """Name each element of a variable, as in `theta[0,1]`.

    Args:
        name: The variable's name, which a scalar keeps.
        shape: The variable's shape.
        labels: Replaces the indices along the first axis.

    Returns:
        The names, in row-major order.
    """
    indices = ([labels[index[0]], *index[1:]] if labels else index for index in np.ndindex(*shape))
    return [f"{name}[{','.join(map(str, index))}]" if shape else name for index in indices]
