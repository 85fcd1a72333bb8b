"""A prior that is known only by its samples: a learned density, corrected by a critic's odds.

With the critic's logit T for log(prior / learned), the ELBO's KL term is E_q[log q - log learned - T].
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.numerics.types import Array
from ddre_cli.sampling.importance_sampling import resample_systematic
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.autoregressive import compute_log_probs
from ddre_cli.simulation.critic import Critic, fit_critic, predict_log_ratios
from ddre_cli.simulation.density_training import fit_density
from ddre_cli.simulation.learned_density import LearnedDensity, average_members
from ddre_cli.simulation.scaling import ScaledRows
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

_NO_CONTEXT = np.zeros((1, 0))


@stored_as(format_v1.SAMPLED_PRIOR_KEYS)
class SampledPrior(NamedTuple):
    """A normalized density over unconstrained points."""

    density: LearnedDensity
    critic: Critic
    log_normalizer: Float[Array, ""]  # of the learned density times the critic's odds
    member_variance: Float[Array, ""]  # of the members' log densities, averaged over the samples
    min_log_prob: Float[Array, ""]  # below which there are too few samples to support the density

    def compute_log_prob(self, point: Float[Array, " d"]) -> Float[Array, ""]:
        """Return the log density at `point`, in JAX and in float64, since optimizers need it to be smooth."""
        density = self.density
        rows = ScaledRows(density.scaling.standardize(point[None]))
        members = jax.tree.map(lambda array: array.astype(float), density.members)
        log_probs = jax.vmap(lambda member: compute_log_probs(member, density.regression, rows, _NO_CONTEXT))(members)
        log_prob = jax.nn.logsumexp(log_probs) - np.log(density.member_count)
        if self.critic.gain:
            log_prob += predict_log_ratios(self.critic, rows.values)[0] - self.log_normalizer
        return log_prob + jnp.sum(density.scaling.compute_log_slopes(point))

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count d"]:
        """Return `count` points, drawn with `rng`."""
        points = self.density.sample(rng, np.zeros((thresholds.PRIOR_OVERSAMPLING * count, 0)))
        log_weights = _predict_log_ratios(self.critic, self.density.scaling.standardize(points))
        return points[rng.permutation(resample_systematic(rng, log_weights, count))]

    def estimate_log_z_variance(self, posterior_points: Float[np.ndarray, "n d"]) -> float | None:
        """Return the squared error that this estimate adds to log Z, or None if the samples can't support one.

        The error that the members share is known on average over the prior. It grows towards the tails as their
        disagreement does, so it is scaled by their disagreement over `posterior_points`.
        """
        log_probs = self.density.compute_member_log_probs(posterior_points, _NO_CONTEXT)
        log_prob = average_members(log_probs)
        if not np.mean(log_prob >= self.min_log_prob) > thresholds.MIN_SUPPORTED_FRACTION:
            return None
        leverage = max(_measure_disagreement(log_probs) / float(self.member_variance), 1.0)
        member_log_zs = average_members((log_probs - log_prob).T)
        return float(np.var(member_log_zs, ddof=1) + leverage * self.density.optimism + 2 * self.critic.kl)


def _measure_disagreement(log_probs: Float[np.ndarray, "members n"]) -> float:
    return float(np.fmin(log_probs.var(axis=0), 1).mean()) + 1e-12


def _predict_log_ratios(critic: Critic, values: Float[np.ndarray, "n d"]) -> Float[np.ndarray, " n"]:
    return map_in_batches(partial(predict_log_ratios, critic), EVALUATION_BATCH_SIZE, values.astype(np.float32)).astype(
        float
    )


def fit_sampled_prior(rng: np.random.Generator, points: Float[np.ndarray, "n d"]) -> SampledPrior:
    """Estimate the density of `points`, which may be a Markov chain's in their order, using `rng`."""
    density = fit_density(rng, points, points[:, :0], thresholds.LIKELIHOOD_MEMBER_COUNT, is_continuous=True)
    generated = density.scaling.standardize(density.sample(rng, points[:, :0]))
    critic = fit_critic(rng, density.scaling.standardize(points), generated)
    fresh = density.scaling.standardize(density.sample(rng, np.zeros((thresholds.PRIOR_CHECK_COUNT, 0))))
    log_probs = density.compute_member_log_probs(points, _NO_CONTEXT)
    return SampledPrior(
        density,
        critic,
        log_normalizer=np.asarray(average_members(_predict_log_ratios(critic, fresh))),
        member_variance=np.asarray(_measure_disagreement(log_probs)),
        min_log_prob=np.asarray(np.sort(average_members(log_probs))[thresholds.MIN_TAIL_SAMPLE_COUNT]),
    )
