import numpy as np
import pytest

from ddre_cli.sampling.conditional_laplace import fit_conditional_laplace
from ddre_cli.sampling.importance_sampling import estimate_log_z_importance
from ddre_cli.sampling.proposals import sample_log_weights


def test_proposal_covers_neck_that_particles_miss(rng, make_density):
    density = make_density(lambda x: -(x[0] ** 2) / 8 - 4 * x[0] - x[1:] @ x[1:] * np.e ** (-2 * x[0]) / 2, 5)
    log_scales = rng.normal(0.5, 0.3, (1000, 1))
    particles = np.hstack([log_scales, np.exp(log_scales) * rng.normal(size=(1000, 4))])
    proposal = fit_conditional_laplace(rng, density, particles)
    estimate = estimate_log_z_importance(sample_log_weights(rng, density, proposal, 8000))
    assert proposal.scale_indices.tolist() == [0]
    assert estimate.se < 0.01
    assert estimate.value == pytest.approx(2.5 * np.log(2 * np.pi) + np.log(2), abs=0.025)
