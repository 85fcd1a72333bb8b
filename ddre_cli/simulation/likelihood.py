"""The learned likelihood of a simulator: of its success, of its informative outputs, and of the others."""

import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.numerics.types import Array
from ddre_cli.simulation import thresholds
from ddre_cli.simulation.critic import fit_critic
from ddre_cli.simulation.density_training import fit_density
from ddre_cli.simulation.learned_density import LearnedDensity
from ddre_cli.simulation.screening import find_informative_outputs
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

logger = logging.getLogger(__name__)

_NO_CONTEXT = np.zeros((1, 0))


@stored_as(format_v1.LIKELIHOOD_KEYS)
class Likelihood(NamedTuple):
    """Estimates of p(outputs, success | parameters)."""

    is_informative: Bool[Array, " d"]
    informative: LearnedDensity
    misfit_kl: Float[Array, ""]  # of the outputs' densities, as critics measure it
    uninformative: LearnedDensity | None = None  # of the other outputs, without the parameters
    success: LearnedDensity | None = None  # None if no simulation failed

    @property
    def factors(self) -> list[LearnedDensity]:
        """The densities whose product this is."""
        return [each for each in (self.informative, self.uninformative, self.success) if each is not None]

    def compute_informative_log_probs(
        self, outputs: Float[np.ndarray, "#n d"], parameters: Float[np.ndarray, "n p"]
    ) -> Float[np.ndarray, "members n"]:
        """Return each member's log likelihood of `parameters` given `outputs`, without the uninformative outputs."""
        log_probs = self.informative.compute_member_log_probs(outputs[:, self.is_informative], parameters)
        if self.success is None:
            return log_probs
        return log_probs + self.success.compute_member_log_probs(np.ones((1, 1)), parameters)

    def compute_uninformative_log_probs(self, outputs: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "#members n"]:
        """Return the remainder of each member's log likelihood at each row of `outputs`."""
        if self.uninformative is None:
            return np.zeros((1, len(outputs)))
        return self.uninformative.compute_member_log_probs(outputs[:, ~self.is_informative], _NO_CONTEXT)

    def find_point_masses(self, outputs: Float[np.ndarray, "n d"]) -> Bool[np.ndarray, "n d"]:
        """Return which elements of `outputs` have a probability and not a density."""
        is_point_mass = np.empty(outputs.shape, bool)
        for density, columns in ((self.informative, self.is_informative), (self.uninformative, ~self.is_informative)):
            if density is not None:
                is_point_mass[:, columns] = density.scaling.find_point_masses(outputs[:, columns])
        return is_point_mass


def _measure_misfit(
    rng: np.random.Generator, density: LearnedDensity, x: Float[np.ndarray, "n d"], context: Float[np.ndarray, "n c"]
) -> float:
    """Return the KL that a critic finds between the normal scores of `x` and the normal, given `context`."""
    scores = density.compute_normal_scores(rng, x, context, member=0)
    scaled_context = density.context_scaling.standardize(context)
    real, generated = (np.hstack([scaled_context, each]) for each in (scores, rng.standard_normal(x.shape)))
    return float(fit_critic(rng, real, generated).kl)


def fit_likelihood(
    rng: np.random.Generator, parameters: Float[np.ndarray, "n p"], outputs: Float[np.ndarray, "n d"]
) -> Likelihood:
    """Learn the likelihood of simulations.

    Args:
        rng: The random source.
        parameters: The parameters' values, in random order.
        outputs: The outputs, which are not finite for a failed simulation.

    Returns:
        The estimates.
    """
    member_count = thresholds.LIKELIHOOD_MEMBER_COUNT
    is_success = np.isfinite(outputs).all(axis=1)
    success = None if is_success.all() else fit_density(rng, 1.0 * is_success[:, None], parameters, member_count)
    parameters = parameters[is_success]
    outputs = outputs[is_success]
    is_informative = find_informative_outputs(parameters, outputs)
    logger.info("Likelihood: %d of %d outputs are informative", is_informative.sum(), len(is_informative))
    informative = fit_density(rng, outputs[:, is_informative], parameters, member_count)
    misfit_kl = _measure_misfit(rng, informative, outputs[:, is_informative], parameters)
    uninformative = None
    if not is_informative.all():
        others = outputs[:, ~is_informative]
        uninformative = fit_density(
            rng, others, others[:, :0], member_count, max_step_count=thresholds.FIRST_CYCLE_STEPS
        )
        misfit_kl += _measure_misfit(rng, uninformative, others, others[:, :0])
    return Likelihood(is_informative, informative, np.asarray(misfit_kl), uninformative, success)
