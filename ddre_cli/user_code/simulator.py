"""Calls to a user's simulator, whose outputs become one row of numbers."""

import logging
import math
import sys
import warnings
from collections.abc import Callable, Mapping
from contextlib import redirect_stdout
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
lazy import jax
lazy import jax.numpy as jnp
lazy from jaxtyping import Float, Int

from ddre_cli.errors import BadInput
from ddre_cli.user_code.loader import wrap_user_errors
from ddre_cli.user_code.random_sources import RandomSource, find_random_source

logger = logging.getLogger(__name__)

type Shapes = dict[str, tuple[int, ...]]  # of named arrays, in the order of their columns

DEFAULT_OUTPUT_NAME = "x"
MAX_PROBE_COUNT = 20  # if this many simulations in a row raise an exception, the function is taken to be broken


class Simulations(NamedTuple):
    """The outputs of some simulations."""

    outputs: np.ndarray  # [n, d], with NaN for a simulation that failed
    error_message: str | None = None  # of one that raised an exception


def _name_outputs(result: Any) -> dict[str, Any]:
    return (
        {str(name): value for name, value in result.items()}
        if isinstance(result, Mapping)
        else {DEFAULT_OUTPUT_NAME: result}
    )


@dataclass(frozen=True)
class Simulator:
    """A function of a random source and of the parameters by name."""

    function: Callable[..., Any]
    location: object  # its name in messages
    parameter_shapes: Shapes
    source: RandomSource = RandomSource.GENERATOR
    output_shapes: Shapes | None = None

    def _split_parameters(self, row: Any) -> dict[str, Any]:
        ends = np.cumsum([math.prod(shape) for shape in self.parameter_shapes.values()]).tolist()
        items = zip(self.parameter_shapes.items(), [0, *ends], ends)
        return {name: row[start:end].reshape(shape)[()] for (name, shape), start, end in items}

    def _call_function(self, seed: int, row: np.ndarray) -> dict[str, np.ndarray] | None:
        """Return the named outputs, or None if the function returns None. Raise `BadInput` if it raises."""
        with wrap_user_errors(self.location):
            result = self.function(self.source.create(seed), **self._split_parameters(row.copy()))
            return (
                None
                if result is None
                else {name: np.asarray(value, float) for name, value in _name_outputs(result).items()}
            )

    def probe(self, seeds: Int[np.ndarray, " n"], rows: Float[np.ndarray, "n v"]) -> tuple[Simulator, int]:
        """Simulate `rows` with `seeds` until one succeeds.

        Returns:
            The simulator with its `source` and `output_shapes`, and the index of that row.

        Raises:
            BadInput: If the first rows all raise, or no row succeeds.
        """

        def find_outputs(source: RandomSource) -> tuple[Shapes, int]:
            error_count = 0
            for index, (seed, row) in enumerate(zip(seeds, rows)):
                try:
                    outputs = replace(self, source=source)._call_function(seed, row)
                except BadInput:
                    if (error_count := error_count + 1) == MAX_PROBE_COUNT:
                        raise
                    continue
                if outputs and all(np.isfinite(value).all() for value in outputs.values()):
                    return {name: value.shape for name, value in outputs.items()}, index
            raise BadInput(f"{self.location}: no simulation returned finite outputs. Return an array or a mapping.")

        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            source, (output_shapes, index) = find_random_source(self.function, find_outputs)
        return replace(self, source=source, output_shapes=output_shapes), index

    @property
    def output_count(self) -> int:
        """The number of scalar outputs."""
        assert self.output_shapes
        return sum(map(math.prod, self.output_shapes.values()))

    def simulate_rows(self, seeds: Int[np.ndarray, " n"], rows: Float[np.ndarray, "n v"]) -> Simulations:
        """Simulate each of `rows` with its one of `seeds`. One that raises or returns None or NaN has failed.

        Raises:
            BadInput: If finite outputs differ in name or shape from `output_shapes`.
        """
        assert self.output_shapes
        table = np.full((len(rows), self.output_count), np.nan)
        error_message = None
        with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
            for index, (seed, row) in enumerate(zip(seeds, rows)):
                try:
                    outputs = self._call_function(seed, row)
                except BadInput as error:
                    error_message = str(error)
                    continue
                if outputs and (shapes := {name: value.shape for name, value in outputs.items()}) == self.output_shapes:
                    table[index] = np.concat([outputs[name].ravel() for name in self.output_shapes])
                elif outputs and all(np.isfinite(value).all() for value in outputs.values()):
                    raise BadInput(
                        f"{self.location}: the outputs have the shapes {self.output_shapes} in one simulation and "
                        f"{shapes} in another. Return summaries of a fixed size."
                    )
        return Simulations(table, error_message)

    def compile_batch(self) -> Callable[[np.ndarray, np.ndarray], Any]:
        """Return a JAX function from seeds [n] and rows [n, v] to outputs [n, d]. It raises if tracing fails."""

        def simulate_row(seed: Any, row: Any) -> Any:
            outputs = _name_outputs(self.function(jax.random.key(seed), **self._split_parameters(row)))
            return jnp.concat([jnp.asarray(outputs[name], float).ravel() for name in self.output_shapes or ()])

        return jax.jit(jax.vmap(simulate_row))
