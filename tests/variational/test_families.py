"""The battery that every registered family with a density must pass. No fallback stands between it and the training."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import stats

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.numerics.training import Schedule
from ddre_cli.plugins import FAMILIES
from ddre_cli.runtime.precision import use_float64
from ddre_cli.variational.autoregressive_flow import initialize_flow, widen_flow
from ddre_cli.variational.base import Approximation, load_family
from ddre_cli.variational.context import compute_context_knots, encode_context
from ddre_cli.variational.objectives import fit_elbo_by_score, fit_elbo_pathwise, fit_likelihood
from ddre_cli.variational.preconditioner_fitting import fit_preconditioner

MEAN = np.array([1.0, -2.0])
SCALE = np.array([0.5, 3.0])
LOG_Z = 3.0

EXPLICIT_FAMILIES = [name for name in FAMILIES if load_family(name).log_prob]
for_each_family = pytest.mark.parametrize("name", EXPLICIT_FAMILIES)


@pytest.fixture(autouse=True)
def float64():
    with use_float64():
        yield


def compute_target_log_density(x, y):
    return LOG_Z + jnp.sum(jax.scipy.stats.norm.logpdf(x, MEAN + y.sum(), SCALE))


def create_target(y=None):
    return LogDensity.create(Partial(compute_target_log_density), Partial(jnp.add), np.ones(2, bool), y)


class InaccurateFits:
    """`TargetFits` with the wrong mean, scales and correlation, over 1 nat from the target."""

    def __init__(self, rng):
        mean = MEAN + SCALE * [1.0, -0.8]
        factor = SCALE[:, None] * np.array([[1.5, 0], [0.5, 0.7]])
        whitener = np.linalg.inv(factor)
        self.particles = mean + rng.normal(size=(2000, 2)) @ factor.T
        self.single_component = StudentTMixture(np.zeros(1), mean[None], whitener[None], np.asarray(30.0))
        means = np.array([mean, mean - SCALE * [0.5, 1.0]])
        self.best_mixture = StudentTMixture(np.log([0.7, 0.3]), means, np.array([whitener] * 2), np.asarray(30.0))

    def get_or_fit_mixture(self, rng):
        return self.best_mixture

    def get_or_fit_flow(self, rng):
        return initialize_flow(rng, fit_preconditioner(self.particles, np.zeros((len(self.particles), 0))))


def initialize_q(rng, name):
    """Return an inaccurate q. Its parameters are perturbed, because zeros would hide errors in how they are used."""
    q = load_family(name).initialize(rng, InaccurateFits(rng))[0]
    params = jax.tree.map(lambda array: array + rng.normal(0, 0.15, array.shape).astype(array.dtype), q.params)
    return replace(q, params=params)


def evaluate_on_grid(q):
    """Return the midpoints of a grid that covers q, and the probability of each cell."""
    spacing = SCALE / 8
    offsets = np.stack(np.meshgrid(*[np.arange(-128, 128) + 0.5] * 2), axis=-1).reshape(-1, 2)
    points = MEAN + spacing * offsets
    return points, np.exp(q.log_prob(points)) * spacing.prod()


def estimate_kl(rng, q, target):
    x = q.sample(rng, 4096)
    return np.mean(q.log_prob(x) - target.log_prob(x)) + LOG_Z


@pytest.mark.parametrize("name", FAMILIES)
def test_family_name_matches_registration(name):
    assert load_family(name).name == name


@for_each_family
def test_density_integrates_to_one(rng, name):
    assert evaluate_on_grid(initialize_q(rng, name))[1].sum() == pytest.approx(1, abs=1e-4)


@for_each_family
def test_samples_agree_with_log_prob(rng, name):
    def assign_bins(x):
        return np.ravel_multi_index(np.digitize((x - MEAN) / SCALE, np.arange(-2, 4)).T, (7, 7))

    q = initialize_q(rng, name)
    points, probabilities = evaluate_on_grid(q)
    expected = 20_000 * np.bincount(assign_bins(points), probabilities, 49)
    actual = np.bincount(assign_bins(q.sample(rng, 20_000)), minlength=49)
    assert np.sum((actual - expected) ** 2 / (expected + 1)) < stats.chi2(48).isf(1e-4)


@for_each_family
def test_gradient_matches_finite_differences(rng, name):
    q = initialize_q(rng, name)
    x = q.sample(rng, 20)
    log_probs, gradients = q.log_prob_and_grad(x)
    expected = np.transpose([(q.log_prob(x + step) - q.log_prob(x - step)) / 2e-3 for step in 1e-3 * np.eye(2)])
    np.testing.assert_allclose(log_probs, q.log_prob(x), atol=1e-5)
    np.testing.assert_allclose(gradients, expected, atol=2e-3)


@for_each_family
def test_stored_arrays_reproduce_samples(rng, name):
    q = initialize_q(rng, name)
    restored = Approximation.from_arrays(q.family, q.to_arrays(), q.dim)
    np.testing.assert_array_equal(*(each.sample(np.random.default_rng(1), 10) for each in (q, restored)))


@pytest.mark.parametrize(
    ("name", "fit_elbo"),
    [(name, fit_elbo_by_score) for name in EXPLICIT_FAMILIES]
    + [(name, fit_elbo_pathwise) for name in EXPLICIT_FAMILIES if load_family(name).is_reparameterized],
)
def test_elbo_training_recovers_target(rng, name, fit_elbo):
    target = create_target()
    initial = initialize_q(rng, name)
    q, elbo_curve = fit_elbo(rng, initial, target, Schedule(400, 0.02), 256)
    assert estimate_kl(rng, initial, target) > 0.5
    assert estimate_kl(rng, q, target) == pytest.approx(0, abs=0.01)
    assert elbo_curve[-1] == pytest.approx(LOG_Z, abs=0.01)


@for_each_family
def test_likelihood_training_recovers_target(rng, name):
    x = rng.normal(MEAN, SCALE, (20_000, 2))
    q = fit_likelihood(rng, initialize_q(rng, name), x, np.zeros((len(x), 0)), Schedule(400, 0.03))
    assert estimate_kl(rng, q, create_target()) == pytest.approx(0, abs=0.02)


def test_conditional_flow_recovers_target_at_each_y(rng):
    def sample_conditioning(count):
        return rng.uniform(-0.5, 0.5, (count, 1))

    x = InaccurateFits(rng).particles
    y = sample_conditioning(len(x))
    knots = compute_context_knots(y)
    initial = initialize_flow(rng, fit_preconditioner(x, encode_context(knots, y)), knots)
    target = create_target(np.zeros(1))
    q, _ = fit_elbo_by_score(rng, initial, target, Schedule(500, 0.01), 256, sample_conditioning)
    for row in np.array([[-0.4], [0.4]]):
        assert estimate_kl(rng, q.condition(row), target.condition(row)) == pytest.approx(0, abs=0.02)


def test_widened_flow_is_normalized_and_wider(rng):
    q = initialize_q(rng, "flow")
    assert evaluate_on_grid(widen_flow(q))[1].sum() == pytest.approx(1, abs=1e-3)
    assert np.all(widen_flow(q).sample(rng, 4096).std(axis=0) > 1.2 * q.sample(rng, 4096).std(axis=0))
