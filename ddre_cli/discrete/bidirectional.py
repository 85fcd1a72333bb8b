"""log Z from the weights of forward and reverse AIS, and the checks that decide whether it is reported."""

import math
from collections.abc import Iterable
from enum import Enum
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.discrete import thresholds
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.sampling.bridge_sampling import estimate_log_z_bridge
from ddre_cli.sampling.importance_sampling import compute_ess_fraction, estimate_log_z_importance

UNDEFINED_ADVICE = "Write where(condition, value, -inf) for zero density, and check the range of each index."
_WORK_ADVICE = "so log Z is withheld. Allow more work with time_limit, or use the bounds."


class AnnealingFailure(Enum):
    """Why log Z is withheld. Each value is the message to the user."""

    LOW_EFFECTIVE_SAMPLE_SIZE = f"The weights of the annealed chains are too uneven, {_WORK_ADVICE}"
    DIRECTIONS_DISAGREE = f"Forward and reverse annealing disagree, {_WORK_ADVICE}"
    MISSED_MASS = f"Annealing from another q found more mass, {_WORK_ADVICE}"
    HIGH_STANDARD_ERROR = f"The standard error is above {thresholds.MAX_USABLE_STANDARD_ERROR}, {_WORK_ADVICE}"
    UNDEFINED_DENSITY = f"The log density is NaN or +inf next to states that have mass. {UNDEFINED_ADVICE}"
    IMPROPER_DENSITY = (
        "The density is improper: at some values of the discrete variables it does not decay in some direction. "
        "Give every continuous variable a proper prior or bounds."
    )
    INFEASIBLE = (
        "Annealing found too few states that satisfy the hard constraints, and there may be none. Write them as "
        "any(...) or all(...) of local conditions, so that violations can be counted, or raise time_limit."
    )


class BidirectionalEstimate(NamedTuple):
    """The estimates from one set of chains.

    Attributes:
        bridge: From both directions. Its error is that of the islands, plus half its distance from `forward`.
        forward: From the forward chains alone, which is unbiased for Z whether or not the islands follow the target.
        independent_se: The error that `bridge` would have if all the reverse chains were independent.
        z_score: The distance between `bridge` and `forward`, in standard errors.
        effective_sample_size: That of the forward chains.
    """

    bridge: Estimate
    forward: Estimate
    independent_se: float
    z_score: float
    effective_sample_size: float

    def find_failure(self, lower_estimates: Iterable[Estimate]) -> AnnealingFailure | None:
        """Return the first check that fails, or None. `lower_estimates` are of log Z or of a lower bound on it."""
        if not self.effective_sample_size >= thresholds.MIN_EFFECTIVE_SAMPLE_SIZE:
            return AnnealingFailure.LOW_EFFECTIVE_SAMPLE_SIZE
        if not self.z_score <= thresholds.AGREEMENT_Z_SCORE:
            return AnnealingFailure.DIRECTIONS_DISAGREE
        for value, se in lower_estimates:
            if value - self.bridge.value > thresholds.MISSED_MASS_Z_SCORE * math.hypot(se, self.bridge.se):
                return AnnealingFailure.MISSED_MASS
        return None if self.bridge.se <= thresholds.MAX_USABLE_STANDARD_ERROR else AnnealingFailure.HIGH_STANDARD_ERROR


def combine_directions(
    forward: Float[np.ndarray, "islands n"], reverse: Float[np.ndarray, "islands n"]
) -> BidirectionalEstimate:
    """Estimate log Z by bridge sampling, with the linearized errors of its estimating equation.

    Args:
        forward: The log weights of independent forward chains.
        reverse: Those of the reverse chains, which are independent between islands.

    Returns:
        The estimates.
    """
    importance = estimate_log_z_importance(forward)
    log_z = estimate_log_z_bridge(forward.ravel(), reverse.ravel())
    forward_terms = 1 / (1 + np.exp(log_z - forward))
    reverse_terms = 1 / (1 + np.exp(reverse - log_z))
    slope = np.mean(forward_terms * (1 - forward_terms) + reverse_terms * (1 - reverse_terms))
    forward_variance = forward_terms.var() / forward.size
    independent_variance = reverse_terms.var() / reverse.size
    island_variance = max(reverse_terms.mean(axis=1).var(ddof=1) / len(reverse), independent_variance)
    independent_se = float(np.sqrt(forward_variance + independent_variance) / slope)
    bridge_se = np.sqrt(forward_variance + island_variance) / slope
    difference = abs(log_z - importance.value)
    # The islands' spread is left out of the test, since an island in a mode that q lacks would hide itself by it.
    z_score = difference / np.linalg.norm([importance.se, independent_se, thresholds.MIN_STANDARD_ERROR])
    error_terms = [thresholds.STANDARD_ERROR_INFLATION * bridge_se, difference / 2, thresholds.MIN_STANDARD_ERROR]
    return BidirectionalEstimate(
        bridge=Estimate(log_z, float(np.linalg.norm(error_terms))),
        forward=importance,
        independent_se=independent_se,
        z_score=float(z_score),
        effective_sample_size=compute_ess_fraction(forward.ravel()) * forward.size,
    )
