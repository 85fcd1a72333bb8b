"""The kinds of random source that a user's function may take as its first argument."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from enum import Enum

import numpy as np
lazy import jax

from ddre_cli.errors import BadInput


class RandomSource(Enum):
    """A kind of random source. Each value is the parameter name that suggests it."""

    GENERATOR = "rng"
    KEY = "key"
    SEED = "seed"

    def create(self, seed: int) -> object:
        """Return the source for `seed`, which is below 2**31."""
        if self is RandomSource.GENERATOR:
            return np.random.default_rng(seed)
        return jax.random.key(seed) if self is RandomSource.KEY else int(seed)


def find_random_source[Output](
    function: Callable[..., object], call: Callable[[RandomSource], Output], first: RandomSource | None = None
) -> tuple[RandomSource, Output]:
    """Find the kind of random source that a function accepts, by trying each.

    Args:
        function: The function. The name of its first parameter suggests a kind.
        call: Calls it with a source of the given kind, and raises `BadInput` if that fails.
        first: A kind to try before the suggested one.

    Returns:
        The first kind that works, and the result of `call`.

    Raises:
        BadInput: If none works. It is the error of the suggested kind.
    """
    name = ""
    with suppress(ValueError, TypeError):  # a built-in may have no signature
        name = next(iter(inspect.signature(function).parameters), "")
    suggested = RandomSource(name) if name in RandomSource else first or RandomSource.GENERATOR
    errors = {}
    for source in dict.fromkeys([first or suggested, suggested, *RandomSource]):
        try:
            return source, call(source)
        except BadInput as error:
            errors[source] = error
    raise errors[suggested]
