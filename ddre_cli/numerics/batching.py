"""Padding and batching, which keep the number of compiled shapes small."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Shaped

from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.runtime.threads import map_if_slow_in_threads

EVALUATION_BATCH_SIZE = 1024  # rows per call of a compiled density or sampler
MAX_BLOCK_SIZE = 1024  # rows per iteration of a compiled loop; XLA fuses a loop over blocks this small
MIN_LENGTH_MULTIPLE = 64
LENGTH_SIGNIFICANT_BITS = 4  # so padding adds at most an eighth to a long table


def round_up_length(count: int) -> int:
    """Return `count` rounded up, so that tables of similar length share a compiled program."""
    multiple = max(MIN_LENGTH_MULTIPLE, 1 << max(count.bit_length() - LENGTH_SIGNIFICANT_BITS, 0))
    return -(-count // multiple) * multiple


def pad_rows(array: Shaped[Array, "n *rest"], length: int) -> Shaped[Array, "length *rest"]:
    """Return `array` with rows of zeros appended up to `length`."""
    if len(array) == length:
        return array
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def split_into_blocks(array: Shaped[Array, "*batch n"]) -> Shaped[Array, "blocks *batch size"]:
    """Split the last axis of `array`, whose length is from `round_up_length`, into blocks on a new first axis."""
    length = array.shape[-1]
    size = math.gcd(length, MAX_BLOCK_SIZE) if length > MAX_BLOCK_SIZE else length
    blocks = array.reshape(*array.shape[:-1], length // size, size)
    return array.__array_namespace__().moveaxis(blocks, -2, 0)


def sum_over_blocks(function: Callable[..., PyTree], *blocks: Array) -> PyTree:
    """Return the sum of `function` over the first axis of `blocks`, in a compiled loop.

    A block's intermediate arrays stay in the processor's cache, which is several times as fast as a long table's.
    """
    function = jax.jit(function)  # so that it is traced once
    shapes = jax.eval_shape(function, *(array[0] for array in blocks))
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    return jax.lax.scan(lambda sums, block: (jax.tree.map(jnp.add, sums, function(*block)), None), zeros, blocks)[0]


def map_in_batches(
    function: Callable[..., PyTree], batch_size: int, *rows: PyTree, is_parallel: bool = False
) -> PyTree:
    """Apply a compiled function to any number of rows, in batches of one fixed shape.

    Args:
        function: Maps batches of `rows` to a pytree of arrays with one row per input row.
        batch_size: The number of rows per call. The last batch is padded with zeros.
        *rows: The arguments, as pytrees whose arrays have the same length n.
        is_parallel: Whether several batches may be computed at once.

    Returns:
        The results for all the rows, as NumPy arrays of length n.
    """
    leaves, structure = jax.tree.flatten(rows)
    row_count = len(leaves[0])

    def evaluate_batch(start: int) -> PyTree:
        batch = [pad_rows(leaf[start : start + batch_size], batch_size) for leaf in leaves]
        return jax.tree.map(np.asarray, function(*jax.tree.unflatten(structure, batch)))

    starts = range(0, max(row_count, 1), batch_size)
    results = map_if_slow_in_threads(evaluate_batch, starts) if is_parallel else map(evaluate_batch, starts)
    return jax.tree.map(lambda *batches: np.concatenate(batches)[:row_count], *results)


def compute_values_and_gradients(
    function: Callable[[Array], Array], x: Float[Array, "n d"]
) -> tuple[Float[Array, "n"], Float[Array, "n d"]]:
    """Return the value and the gradient of `function`, which treats rows independently, at each row of `x`."""
    values, pullback = jax.vjp(function, x)
    return values, pullback(jnp.ones_like(values))[0]
