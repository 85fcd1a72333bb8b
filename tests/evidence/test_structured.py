import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial
from scipy import special, stats

from ddre_cli.evidence.structured_estimator import estimate_structured_evidence
from ddre_cli.evidence.structured_fit import fit_structured
from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.runtime.precision import use_float64
from ddre_cli.sampling.budget import plan_budget
from ddre_cli.sampling.sparse_hessian import compute_precision, factor_precision, find_sparsity
from ddre_cli.variational.base import Approximation
from ddre_cli.variational.objectives import TrainingSettings

LENGTH = 200
SHUFFLE = np.random.default_rng(1).permutation(LENGTH)
OBSERVED = np.random.default_rng(2).normal(np.cumsum(np.random.default_rng(3).normal(0, 1, LENGTH)), 0.5)


def compute_walk_log_density(x, y):
    """A random walk in shuffled order, whose first coordinates are the log of its step's scale and an offset."""
    walk = x[2:][SHUFFLE]
    log_prob = jax.scipy.stats.norm.logpdf
    steps = jnp.diff(walk, prepend=0)
    return sum(map(jnp.sum, [log_prob(x[:2]), log_prob(steps, 0, jnp.exp(x[0])), log_prob(OBSERVED, walk + x[1], 0.5)]))


@pytest.fixture(scope="module")
def density():
    with use_float64():
        yield LogDensity.create(Partial(compute_walk_log_density), Partial(lambda z, y: z), np.zeros(LENGTH + 2, bool))


def test_sparse_factor_matches_dense_hessian(rng, density):
    x = np.concatenate([[3.0, 0.0], rng.normal(0, 30, LENGTH)])
    sparsity = find_sparsity(rng, density, x)
    assert (sparsity.dense.tolist(), sparsity.width) == ([0, 1], 1)
    sparsity = sparsity._replace(dense=sparsity.dense[1:])
    precision = -np.asarray(jax.jit(jax.hessian(compute_walk_log_density))(x, None))
    precision = precision[np.ix_(sparsity.indices, sparsity.indices)]
    factor = factor_precision(compute_precision(density, x, sparsity))
    np.testing.assert_allclose(precision @ factor.solve(x[1:]), x[1:], atol=1e-8)
    assert -2 * factor.log_scales.sum() == pytest.approx(np.linalg.slogdet(precision)[1])


def test_structured_estimator_matches_quadrature(rng, density):
    log_scales = np.arange(-0.5, 0.5, 0.02)
    times = np.arange(1, LENGTH + 1)
    covariances = (np.exp(2 * each) * np.minimum.outer(times, times) + 1 for each in log_scales)
    log_joint = [stats.multivariate_normal(cov=each + np.eye(LENGTH) / 4).logpdf(OBSERVED) for each in covariances]
    log_joint += stats.norm.logpdf(log_scales)
    expected = special.logsumexp(log_joint) + np.log(0.02)

    fit = fit_structured(rng, density, TrainingSettings())
    evidence = estimate_structured_evidence(rng, density, fit, plan_budget(density))
    assert fit.q.fixed.order[: fit.q.fixed.hyperparameter_count].tolist() == [0]
    assert evidence.log_z.value == pytest.approx(expected, abs=0.015)
    assert evidence.samples[:, 0].mean() == pytest.approx(special.softmax(log_joint) @ log_scales, abs=0.01)

    restored = Approximation.from_arrays(fit.q.family, fit.q.to_arrays(), density.dim)
    x = restored.sample(rng, 256)
    assert np.mean(density.log_prob(x) - restored.log_prob(x)) == pytest.approx(expected, abs=0.05)
