"""The first samples from a target: a mode search, followed by tempered SMC."""

import logging

import numpy as np
from jaxtyping import Float

from ddre_cli.evidence import thresholds
from ddre_cli.evidence.tail_diagnostics import has_mass_outside_modes
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.sampling.budget import SamplingBudget
from ddre_cli.sampling.kernels.registry import create_local_kernel
from ddre_cli.sampling.mode_search import ModeSearchResult, find_modes
from ddre_cli.sampling.proposals import Proposal, StudentTMixtureProposal
from ddre_cli.sampling.smc import run_tempered_smc

logger = logging.getLogger(__name__)


def _build_wide_base(density: LogDensity, modes: ModeSearchResult) -> Proposal:
    """Return a Student-t base for SMC that covers the initial points and the optima in `modes`."""
    points = modes.initial_points[np.isfinite(density.log_prob(modes.initial_points))]
    if len(points) < thresholds.MIN_SUPPORTED_POINT_COUNT:
        points = modes.initial_points
    low, center, high = np.quantile(points, [0.2, 0.5, 0.8], axis=0)
    scale = (high - low) / 1.5 + 1e-12
    if modes.laplace:
        means = modes.laplace.mixture.means
        scale = np.maximum(scale, np.abs(means - center).max(axis=0) / thresholds.MAX_COVERED_DISTANCE)

    # An irregular optimum gets its own component. It may be deep in a funnel, so it must not set the scale.
    distances = np.abs((modes.irregular_points - center) / scale).max(axis=1)
    distant_points = modes.irregular_points[(distances > thresholds.MAX_COVERED_DISTANCE) & (distances < np.inf)]
    weights = np.append(1, np.full(len(distant_points), thresholds.IRREGULAR_COMPONENT_WEIGHT))
    whiteners = np.tile(np.diag(1 / scale), (len(weights), 1, 1))
    dof = np.asarray(thresholds.WIDE_BASE_DOF)
    return StudentTMixtureProposal(
        StudentTMixture(np.log(weights / weights.sum()), np.vstack([center, distant_points]), whiteners, dof)
    )


def sample_initial_particles(
    rng: np.random.Generator,
    density: LogDensity,
    budget: SamplingBudget,
    known_points: Float[np.ndarray, "m d"] | None = None,
) -> tuple[ModeSearchResult, Float[np.ndarray, "n d"]]:
    """Run SMC from the Laplace mixture if the modes hold all the mass, and otherwise from a wide base.

    Args:
        rng: The source of randomness.
        density: The target.
        budget: The numbers of starts and particles.
        known_points: Further starts for the mode search.

    Returns:
        The modes, and `budget.particle_count` equally weighted samples from the target.
    """
    modes = find_modes(rng, density, budget, known_points)
    if modes.laplace and modes.is_complete and has_mass_outside_modes(rng, density, modes.laplace):
        logger.info("Tail diagnostic: the target has mass far outside its modes")
        modes = modes._replace(is_complete=False)
    _, kernel = create_local_kernel(has_gradient=density.has_gradient)
    if not (modes.laplace and modes.is_complete):
        logger.info("Fallback: the modes may not hold all the mass, so SMC starts from a wide Student-t")
        smc = run_tempered_smc(rng, kernel, density, _build_wide_base(density, modes), budget.particle_count)
        if not (modes.laplace and modes.log_mass > smc.log_z + thresholds.MIN_MISSED_LOG_MASS):
            return modes, smc.particles
        logger.info("Fallback: SMC missed the heaviest modes, so it restarts from the Laplace mixture")
        if modes.singleton_fraction > thresholds.MAX_SINGLETON_FRACTION:
            modes = modes._replace(has_missed_modes=True)
    assert modes.laplace
    base = modes.laplace.with_tails(10 + 2 * density.dim)
    return modes, run_tempered_smc(rng, kernel, density, base, budget.particle_count).particles
