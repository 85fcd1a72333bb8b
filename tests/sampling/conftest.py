import numpy as np
import pytest
from jax.tree_util import Partial

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.runtime.precision import use_float64
from ddre_cli.sampling.proposals import StudentTMixtureProposal


@pytest.fixture(autouse=True)
def job_precision():
    with use_float64():
        yield


@pytest.fixture
def make_density():
    """Builds a `LogDensity` from a function of one point."""

    def make_log_density(function, dim):
        return LogDensity.create(Partial(lambda x, y: function(x)), Partial(lambda z, y: z), np.ones(dim, bool))

    return make_log_density


@pytest.fixture
def wide_proposal():
    """A Student-t in two dimensions with scale 2, off the center of every target."""
    mixture = StudentTMixture(np.zeros(1), np.full((1, 2), 0.7), np.eye(2)[None] / 2, np.asarray(5.0))
    return StudentTMixtureProposal(mixture)


class Funnel:
    """v ~ N(0, 1) and x ~ N(0, exp(v)), scaled to integrate to exp(`log_z`)."""

    log_z = 3.0

    def whiten(self, points):
        v, x = points.T
        return np.column_stack([v, x * np.exp(-v / 2)])

    def sample(self, rng, count):
        v, z = rng.standard_normal((2, count))
        return np.column_stack([v, z * np.exp(v / 2)])

    def log_prob(self, points):
        v, z = self.whiten(points).T
        return np.nan_to_num(self.log_z - np.log(2 * np.pi) - (v**2 + z**2 + v) / 2, nan=-np.inf, neginf=-np.inf)

    def log_prob_and_grad(self, points):
        v, z = self.whiten(points).T
        return self.log_prob(points), np.column_stack([(z**2 - 1) / 2 - v, -z * np.exp(-v / 2)])


@pytest.fixture
def funnel():
    return Funnel()
