"""The density protocols, and normalized proposals for importance sampling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.student_t_mixture import (
    StudentTMixture,
    compute_mixture_log_prob,
    compute_mixture_log_prob_and_grad,
    sample_mixture,
)


class DifferentiableDensity(Protocol):
    """A log density that need not be normalized."""

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its gradient at each row of `x`."""


class Proposal(DifferentiableDensity, Protocol):
    """A normalized density that can be sampled."""

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` independent samples, using `rng`."""


@dataclass(frozen=True)
class StudentTMixtureProposal:
    """A mixture of Student-t distributions, as a `Proposal`."""

    mixture: StudentTMixture

    def with_tails(self, dof: float, scale_factor: float = 1.0) -> StudentTMixtureProposal:
        """Return the mixture with `dof` degrees of freedom, and each component widened by `scale_factor`."""
        return StudentTMixtureProposal(
            self.mixture._replace(dof=np.asarray(float(dof)), whiteners=self.mixture.whiteners / scale_factor)
        )

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` independent samples, using `rng`."""
        return sample_mixture(rng, self.mixture, count)

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""
        return compute_mixture_log_prob(self.mixture, x)

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its gradient at each row of `x`."""
        return compute_mixture_log_prob_and_grad(self.mixture, x)


@dataclass(frozen=True)
class DefensiveMixture:
    """A mixture of proposals.

    Its importance weight is at most that of any one component, divided by that component's probability.
    """

    components: Sequence[tuple[float, Proposal]]  # each with its unnormalized weight

    @property
    def _probabilities(self) -> Float[np.ndarray, " k"]:
        weights = np.array([weight for weight, _ in self.components])
        return weights / weights.sum()

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` independent samples in random order, using `rng`."""
        counts = rng.multinomial(count, self._probabilities)
        samples = [component.sample(rng, size) for (_, component), size in zip(self.components, counts)]
        return np.concatenate(samples)[rng.permutation(count)]

    def _combine_log_probs(
        self, component_log_probs: Sequence[np.ndarray]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "k n"]]:
        """Return the mixture's log density and the components' responsibilities."""
        joint = np.nan_to_num(np.array(component_log_probs), nan=-np.inf, neginf=-np.inf)
        joint = joint + np.log(self._probabilities)[:, None]
        log_prob = np.logaddexp.reduce(joint, axis=0)
        return log_prob, np.nan_to_num(np.exp(joint - log_prob))

    def log_prob(self, x: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""
        return self._combine_log_probs([component.log_prob(x) for _, component in self.components])[0]

    def log_prob_and_grad(
        self, x: Float[np.ndarray, "n d"]
    ) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return the log density and its gradient at each row of `x`."""
        log_probs, gradients = zip(*(component.log_prob_and_grad(x) for _, component in self.components))
        log_prob, responsibilities = self._combine_log_probs(log_probs)
        return log_prob, np.einsum("kn,knd->nd", responsibilities, np.nan_to_num(gradients))


def compute_log_weights(
    target: DifferentiableDensity, proposal: DifferentiableDensity, x: Float[np.ndarray, "n d"]
) -> Float[np.ndarray, " n"]:
    """Compute importance log weights.

    Args:
        target: The unnormalized density p̃.
        proposal: The normalized density q.
        x: The points.

    Returns:
        log p̃(x) - log q(x), or -inf where either term overflows.
    """
    return np.nan_to_num(target.log_prob(x) - proposal.log_prob(x), nan=-np.inf, posinf=-np.inf, neginf=-np.inf)


def sample_log_weights(
    rng: np.random.Generator, target: DifferentiableDensity, proposal: Proposal, count: int
) -> Float[np.ndarray, " count"]:
    """Sample a proposal, and return only the importance log weights.

    Args:
        rng: The source of randomness.
        target: The unnormalized density p̃.
        proposal: The normalized density q.
        count: The number of samples.

    Returns:
        The result of `compute_log_weights` at the samples.
    """
    return compute_log_weights(target, proposal, proposal.sample(rng, count))
