"""Array types. Annotate an array with its dtype and shape, as in `Float[Array, "n d"]`; the tests check both."""

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

if TYPE_CHECKING:
    Array = np.ndarray
else:
    Array = np.ndarray | jax.Array  # a NumPy array on the host, or a JAX array or tracer in compiled code

type PyTree = Any
type NamedArrays = dict[str, Array]  # a model's arrays, by their stored names
