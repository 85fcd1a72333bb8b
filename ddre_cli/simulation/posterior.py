"""The posterior of a simulator's parameters: a discriminator's odds, times the learned posterior density.

The discriminator picks a simulation's true parameters among samples of the learned posterior q. Its logit is linear in
the log densities of every network, and at its optimum it is log(posterior / q).
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float
lazy from scipy import optimize, special

from ddre_cli.numerics.types import Array
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.learned_density import LearnedDensity, average_members
from ddre_cli.simulation.likelihood import Likelihood
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as


class Prior(Protocol):
    """The prior over unconstrained points."""

    def log_prob(self, points: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " n"]:
        """Return the normalized log density at each of `points`."""

    def constrain(self, points: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n v"]:
        """Return the parameters' values at each of `points`."""


class LogTerms(NamedTuple):
    """The log densities at some points, from which the posterior is combined."""

    prior: Float[np.ndarray, "*n"]
    posteriors: Float[np.ndarray, "posterior_members *n"]
    likelihoods: Float[np.ndarray, "likelihood_members *n"]

    @property
    def proposal(self) -> Float[np.ndarray, "*n"]:
        """The log density of q, the mixture of the posterior networks."""
        return average_members(self.posteriors)

    def build_features(self) -> Float[np.ndarray, "features *n"]:
        """Return each estimate of the log likelihood up to a constant: q's, its members', and the likelihood's."""
        ratios = np.concat([self.proposal[None], self.posteriors]) - self.prior
        features = np.nan_to_num(np.concat([ratios, self.likelihoods]), nan=-np.inf)
        return features.clip(-format_v1.POSTERIOR_MAX_FEATURE, format_v1.POSTERIOR_MAX_FEATURE)

    def combine(self, weights: Float[np.ndarray, " features"]) -> Float[np.ndarray, "*n"]:
        """Return the unnormalized log posterior under the discriminator's `weights`."""
        return self.prior + np.tensordot(weights, self.build_features(), 1)


@stored_as(format_v1.SIMULATOR_MODEL_KEYS)
class SimulatorModel(NamedTuple):
    """Everything that is learned from the simulations."""

    posterior: LearnedDensity  # of the unconstrained point, given the informative outputs
    likelihood: Likelihood
    weights: Float[Array, " features"]  # of `LogTerms.build_features`
    shared_variance: Float[Array, ""]  # of log Z: the part that the members' spread at one observation does not show
    min_typicality: Float[Array, ""]  # an observation whose standardized log Z is lower is unlike any simulation
    output_bounds: Float[Array, "2 d"]  # beyond which an output is impossible

    def evaluate_terms(
        self, prior: Prior, points: Float[np.ndarray, "n p"], outputs: Float[np.ndarray, "#n d"]
    ) -> tuple[Float[np.ndarray, "n v"], LogTerms]:
        """Return the parameters at `points`, and their log densities under `prior` and each network given `outputs`."""
        values = prior.constrain(points)
        return values, LogTerms(
            prior.log_prob(points),
            self.posterior.compute_member_log_probs(points, outputs[:, self.likelihood.is_informative]),
            self.likelihood.compute_informative_log_probs(outputs, values),
        )

    def sample_proposal(self, rng: np.random.Generator, outputs: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n p"]:
        """Return a sample of q for each row of `outputs`, drawn with `rng`."""
        return self.posterior.sample(rng, outputs[:, self.likelihood.is_informative])

    def compute_typicality(
        self, outputs: Float[np.ndarray, "n d"], informative_log_z: Float[np.ndarray, " n"]
    ) -> Float[np.ndarray, " n"]:
        """Return the log density of `outputs` in standardized space, given that of their informative columns."""
        likelihood = self.likelihood
        typicality = informative_log_z + average_members(likelihood.compute_uninformative_log_probs(outputs))
        for density, columns in (
            (likelihood.informative, likelihood.is_informative),
            (likelihood.uninformative, ~likelihood.is_informative),
        ):
            if density is not None:
                typicality -= density.scaling.sum_log_slopes(outputs[:, columns])
        return typicality


@dataclass(frozen=True)
class DiscriminatorFit:
    """The result of `fit_discriminator`."""

    weights: Float[np.ndarray, " features"]
    likelihood_kl: float  # the KL from the posterior of the one that the likelihood alone implies, or a lower bound


def _normalize_candidates(logits: Float[np.ndarray, "n k"]) -> Float[np.ndarray, "n k"]:
    return special.log_softmax(np.nan_to_num(logits, nan=-np.inf).clip(-1e30, 1e30), axis=1)


def compute_candidate_log_probs(terms: LogTerms, weights: Float[np.ndarray, " features"]) -> Float[np.ndarray, "n k"]:
    """Return the log probability under `weights` that each candidate in a row of `terms` is the true point."""
    return _normalize_candidates(terms.combine(weights) - terms.proposal)


def fit_discriminator(terms: LogTerms) -> DiscriminatorFit:
    """Fit the weights by softmax regression. `terms` has a row of candidates per simulation, with the true one first.

    The weights are non-negative, and those of the posterior networks sum to at most 1, so the prior is never inverted.
    """
    features = terms.build_features()
    differences = features - features[..., :1]
    offsets = terms.prior - terms.proposal
    posterior_count = len(terms.posteriors) + 1
    is_likelihood = np.arange(len(features)) >= posterior_count

    def compute_loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        log_probs = _normalize_candidates(offsets + np.tensordot(weights, features, 1))
        is_inlier = log_probs[:, 0] > -thresholds.MAX_CANDIDATE_LOSS
        gradient = np.einsum("fnk,nk->f", differences, np.exp(log_probs) * is_inlier[:, None]) / len(log_probs)
        groups = np.split(weights, [1, posterior_count])
        deviations = np.concat([group - group.mean() for group in groups])
        precision = 1 / (len(log_probs) * thresholds.MEMBER_WEIGHT_SCALE**2)
        loss = -np.maximum(log_probs[:, 0], -thresholds.MAX_CANDIDATE_LOSS).mean()
        return loss + precision * (deviations @ deviations) / 2, gradient + precision * deviations

    result = optimize.minimize(
        compute_loss,
        np.eye(len(features))[0],
        jac=True,
        method="SLSQP",
        bounds=[(0, None)] * len(features),
        constraints=optimize.LinearConstraint(1.0 * ~is_likelihood, ub=1),
    )
    likelihood_loss, _ = compute_loss(is_likelihood / is_likelihood.sum())
    return DiscriminatorFit(result.x.clip(0), max(likelihood_loss - result.fun, 0.0))
