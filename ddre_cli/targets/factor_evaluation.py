"""Compiled evaluation of a model's factors, and the check that they are the model's."""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import numpy as np
from jaxtyping import Float

from ddre_cli.discrete.densities import FactorProgram, Positions
from ddre_cli.discrete.factor_graph import FactorGraph
from ddre_cli.discrete.log_values import decode_log_values
from ddre_cli.numerics.batching import map_in_batches
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets.factor_extraction import Factorization, JointLogDensity, extract_factors
from ddre_cli.targets.factor_tables import compute_marginal_log_prob, sample_uniform_states, tabulate_factors

logger = logging.getLogger(__name__)

type Row = Float[np.ndarray, " c"]


class FactorEvaluator:
    """Evaluates `factorization` at positions: value indices, followed by `continuous_size` continuous coordinates."""

    def __init__(self, factorization: Factorization, continuous_size: int) -> None:
        self.factorization = factorization
        self._continuous_size = continuous_size
        batch_size = np.clip(thresholds.MAX_BATCH_ELEMENTS / factorization.cost, 1, thresholds.MAX_BATCH_SIZE)
        self._batch_size = 1 << int(math.log2(batch_size))

        def compute_with_gradient(u: Array, y: Array, state: Array) -> tuple[Array, Array]:
            factors, pullback = jax.vjp(lambda u: factorization.compute_factors(u, y, state), u)
            return factors, pullback(np.ones(factors.shape))[0]

        self.evaluate_factors = self.compile_function(factorization.compute_factors)
        self._evaluate_with_gradient = self.compile_function(compute_with_gradient)
        self._evaluate_log_sum_parts = self.compile_function(factorization.compute_log_sum_parts)

    def compile_function(self, function: Callable[[Array, Array, Array], PyTree]) -> Callable[[Row, Positions], PyTree]:
        """Return `function` of u, y and a state, as a function of y and of any number of positions."""
        variable_count = len(self.factorization.cardinalities)

        def evaluate_position(y: Array, position: Array) -> PyTree:
            u = position[variable_count:] if self._continuous_size else np.zeros(1)
            return function(u, y, position[:variable_count].astype(int))

        program = jax.jit(jax.vmap(evaluate_position, (None, 0)))
        return lambda y, positions: map_in_batches(partial(program, y), self._batch_size, np.asarray(positions, float))

    def matches_model(self, log_density: JointLogDensity, y: Row) -> bool:
        """Test at random states that the factors add up to `log_density`, and that each depends only on its scope."""
        rng = np.random.default_rng(0)
        cardinalities = self.factorization.cardinalities
        count = thresholds.CHECKED_STATE_COUNT
        states = sample_uniform_states(rng, cardinalities, count)
        is_resampled = rng.random(states.shape) < np.geomspace(0.5, 1 / len(cardinalities), count)[:, None]
        changed_states = np.where(is_resampled, sample_uniform_states(rng, cardinalities, count), states)
        u = rng.standard_normal((count, self._continuous_size))
        factors, changed = (self.evaluate_factors(y, np.hstack([each, u])) for each in (states, changed_states))
        evaluate_model = self.compile_function(
            lambda u, y, state: log_density(u, y, self.factorization.get_values(state))
        )
        if not _are_close(factors, evaluate_model(y, np.hstack([states, u]))):
            return False
        is_affected = np.array([is_resampled[:, scope].any(axis=1) for scope in self.factorization.scopes]).T
        return bool(np.all(is_affected | np.isclose(factors, changed, thresholds.CHECK_TOLERANCE)))

    def build_graph(self, y: Row) -> FactorGraph | None:
        """Return the tables at the conditioning values `y`, or None if the model has none that reproduce it."""
        evaluate_factors = partial(self.evaluate_factors, y)
        graph = tabulate_factors(self.factorization, evaluate_factors, partial(self._evaluate_log_sum_parts, y))
        if graph is None:
            return None
        rng = np.random.default_rng(0)
        states = sample_uniform_states(rng, self.factorization.cardinalities, thresholds.CHECKED_STATE_COUNT)
        if not _are_close(evaluate_factors(states), compute_marginal_log_prob(graph, states)):
            logger.info("Fallback: the tables differ from the model, so the model is evaluated directly")
            return None
        return graph

    def build_program(self, y: Row, initial_positions: Positions) -> FactorProgram:
        """Return the factors at the conditioning values `y`, as a program that starts from `initial_positions`."""
        return FactorProgram(
            self.factorization.cardinalities,
            self.factorization.scopes,
            partial(self.evaluate_factors, y),
            partial(self._evaluate_with_gradient, y),
            self.factorization.cost,
            initial_positions,
        )


def _are_close(factors: Float[np.ndarray, "n f"], expected: Float[np.ndarray, " n"]) -> bool:
    """Whether the encoded `factors` add up to `expected` where either is finite."""
    totals = decode_log_values(factors.sum(axis=1))
    tolerances = thresholds.CHECK_TOLERANCE * (np.abs(factors).sum(axis=1) + factors.shape[1])
    return bool(np.all(np.where(np.isfinite(totals), np.abs(totals - expected) <= tolerances, ~np.isfinite(expected))))


def factorize_model(
    log_density: JointLogDensity, domains: Sequence[np.ndarray], continuous_size: int, y: Row
) -> FactorEvaluator:
    """Find the factors of a log density, and check them against it.

    Args:
        log_density: Maps the continuous variables, the conditioning values and the discrete values to a scalar.
        domains: The values of each discrete variable.
        continuous_size: The number of continuous variables. If it is 0, `log_density` takes one that it ignores.
        y: Any valid conditioning values.

    Returns:
        The factors; or one factor over all the variables, if the check fails.
    """
    dim = max(continuous_size, 1)
    evaluator = FactorEvaluator(extract_factors(log_density, domains, dim, len(y)), continuous_size)
    with np.errstate(all="ignore"):
        if evaluator.matches_model(log_density, y):
            return evaluator
    logger.info("Fallback: the factors differ from the model, so it is treated as a single factor")

    def evaluate_opaquely(u: Array, y: Array, values: Array) -> Array:
        return jax.lax.optimization_barrier((log_density(u, y, values), values))[0]

    return FactorEvaluator(extract_factors(evaluate_opaquely, domains, dim, len(y)), continuous_size)
