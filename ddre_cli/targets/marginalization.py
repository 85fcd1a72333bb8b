"""The exact sum over a model's discrete variables at each value of its continuous ones, where its structure allows."""

import logging
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.discrete.batched_elimination import BatchedElimination, plan_batched_elimination
from ddre_cli.discrete.log_values import decode_log_values
from ddre_cli.numerics.types import Array
from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets.factor_extraction import Factorization
from ddre_cli.targets.factor_tables import ProbePlan, plan_probes

logger = logging.getLogger(__name__)


class Marginalization(NamedTuple):
    """A plan to sum out the discrete variables. Each method takes the continuous `u` and the conditioning `y`."""

    factorization: Factorization
    probe_plan: ProbePlan
    elimination: BatchedElimination

    def _compute_entries(self, u: Array, y: Array) -> Float[Array, " entries"]:
        """Return the entries of every table: first the constant, and last zeros for the variables in no factor."""
        values = jax.vmap(self.factorization.compute_factors, (None, None, 0))(u, y, self.probe_plan.probes)
        values = jnp.pad(values, ((0, 0), (0, 1)))
        return values[self.probe_plan.entry_probes, np.minimum(self.probe_plan.entry_factors, values.shape[1] - 1)]

    def compute_log_density(self, u: Float[Array, " d"], y: Float[Array, " c"]) -> Float[Array, ""]:
        """Return the log of the sum over all states, which is NaN if a possible state is undefined."""
        entries = self._compute_entries(u, y)
        return decode_log_values(entries[0] + self.elimination.compute_log_sum(entries))

    def sample_values(self, key: Array, u: Float[Array, " d"], y: Float[Array, " c"]) -> Float[Array, " v"]:
        """Return an exact conditional sample of the discrete variables, from the random `key`."""
        return self.factorization.get_values(self.elimination.sample_state(key, self._compute_entries(u, y)))


def plan_marginalization(factorization: Factorization) -> Marginalization | None:
    """Return the plan to sum out the variables of `factorization`, or None if each sum would cost too much."""
    cardinalities = factorization.cardinalities
    unused = set(range(len(cardinalities))).difference(*factorization.scopes)
    scopes = factorization.scopes + [(variable,) for variable in sorted(unused)]
    widest = cardinalities.max()
    chain_count = min(widest**2, thresholds.MAX_CHAIN_PROBE_COUNT)
    max_probe_count = max(thresholds.MIN_ALLOWED_PROBE_COUNT, thresholds.PROBES_PER_VALUE * widest, chain_count)
    if (probe_plan := plan_probes(cardinalities, scopes, max_probe_count)) is None:
        return None
    if (elimination := plan_batched_elimination(cardinalities, scopes)) is None:
        return None
    logger.info(
        "Summing %d factors from %d probes in %d steps", len(scopes), len(probe_plan.probes), len(elimination.steps)
    )
    return Marginalization(factorization, probe_plan, elimination)
