"""The selection of continuous columns, for the discriminators that fit densities."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio.encoding import Encoding, Features
from ddre_cli.numerics.student_t_mixture import StudentTMixture, compute_mixture_log_prob
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as


@stored_as(format_v1.CONTINUOUS_COLUMNS_KEYS)
class ContinuousColumns(NamedTuple):
    """Which numeric columns are continuous, and on which scale each is closer to normal."""

    indices: Int[np.ndarray, "d"]  # among the numeric columns
    uses_log: Bool[np.ndarray, "numbers"]

    @classmethod
    def from_encoding(cls, encoding: Encoding) -> ContinuousColumns:
        """Return the continuous columns of `encoding`."""
        return cls(np.flatnonzero(encoding.is_continuous), encoding.prefers_log)

    def select_values(self, features: Features) -> Float[np.ndarray, "n d"]:
        """Return the continuous columns of `features`, each standardized or logged."""
        values = np.where(self.uses_log, features.logged, features.linear) if self.uses_log.any() else features.linear
        return values.take(self.indices, axis=1)

    def select_scores(self, features: Features) -> Float[np.ndarray, "n d"]:
        """Return the normal scores of the continuous columns of `features`."""
        return features.scores[:, self.indices]


def compute_log_density_ratio(
    q: StudentTMixture, p: StudentTMixture, x: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, "n"]:
    """Return the log of the density `q` over the density `p` at each row of `x`."""
    return compute_mixture_log_prob(q, x) - compute_mixture_log_prob(p, x)
