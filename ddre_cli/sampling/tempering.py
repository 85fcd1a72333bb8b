"""The geometric path between two densities."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling.proposals import DifferentiableDensity


@dataclass(frozen=True)
class TemperedDensity:
    """The unnormalized density base^(1 - beta) × target^beta."""

    base: DifferentiableDensity
    target: DifferentiableDensity
    beta: float

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""
        return (1 - self.beta) * self.base.log_prob(x) + self.beta * self.target.log_prob(x)

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its gradient at each row of `x`."""
        base_log_prob, base_gradient = self.base.log_prob_and_grad(x)
        target_log_prob, target_gradient = self.target.log_prob_and_grad(x)
        return (
            (1 - self.beta) * base_log_prob + self.beta * target_log_prob,
            (1 - self.beta) * base_gradient + self.beta * target_gradient,
        )
