"""One battery for every registered kernel, alone and inside SMC and AIS."""

import copy

import numpy as np
import pytest
from scipy import stats

from ddre_cli.sampling import defaults
from ddre_cli.sampling.ais import run_bidirectional_ais
from ddre_cli.sampling.bridge_sampling import estimate_log_z_bridge
from ddre_cli.sampling.importance_sampling import estimate_log_z_importance
from ddre_cli.sampling.kernels.base import KernelContext, run_kernel
from ddre_cli.sampling.kernels.hmc import HMCKernel, estimate_preconditioner
from ddre_cli.sampling.kernels.registry import KERNELS, run_sweep
from ddre_cli.sampling.kernels.split_hmc import SplitHMCKernel
from ddre_cli.sampling.proposals import sample_log_weights
from ddre_cli.sampling.smc import run_tempered_smc
from ddre_cli.variational.preconditioner_fitting import fit_preconditioner

CHAIN_COUNT = 8192


@pytest.fixture
def context(rng, funnel, wide_proposal):
    return KernelContext(wide_proposal, fit_preconditioner(funnel.sample(rng, 1000), np.zeros((1000, 0))))


@pytest.fixture(params=[*KERNELS, "split_hmc"])
def kernel(request, context):
    if request.param == "split_hmc":
        return SplitHMCKernel(step_count=4)
    return KERNELS[request.param].build(context._replace(has_gradient=request.param != "random_walk"), None)


def assert_standard_normal(samples):
    for column in samples.T:
        assert stats.kstest(column, "norm").pvalue > 1e-3
        assert column.var() == pytest.approx(1, abs=0.06)


def test_kernel_leaves_density_invariant(rng, kernel, funnel):
    initial = funnel.sample(rng, CHAIN_COUNT)
    run = run_kernel(rng, kernel, funnel, initial, 15, adapt=False)
    assert_standard_normal(funnel.whiten(run.position))
    assert abs(np.corrcoef(initial[:, 0], run.position[:, 0])[0, 1]) < 0.3


def test_step_is_pure(rng, kernel, funnel):
    state = kernel.init(funnel, funnel.sample(rng, 256))
    original = copy.deepcopy(state)
    first, second = (kernel.step(np.random.default_rng(1), funnel, state) for _ in range(2))
    np.testing.assert_equal(first, second)
    np.testing.assert_equal(state, original)


def test_step_returns_consistent_state_and_acceptance_rate(rng, kernel, funnel):
    initial = funnel.sample(rng, 1024)
    kernel = kernel.freeze(funnel, initial)
    state, info = kernel.step(rng, funnel, kernel.init(funnel, initial))
    for cached, recomputed in zip(state, kernel.init(funnel, state.position)):
        assert cached == pytest.approx(recomputed, abs=1e-6)
    moved_fraction = np.any(state.position != initial, axis=1).mean()
    assert 0 < moved_fraction / getattr(kernel, "update_count", 1) <= info.acceptance_rate <= moved_fraction < 1


def test_smc_estimates_log_z(rng, kernel, funnel, wide_proposal):
    result = run_tempered_smc(rng, kernel, funnel, wide_proposal.with_tails(5, 3), CHAIN_COUNT)
    assert result.log_z == pytest.approx(funnel.log_z, abs=0.08)
    assert funnel.whiten(result.particles).mean(axis=0) == pytest.approx([0, 0], abs=0.1)
    assert funnel.whiten(result.particles).std(axis=0) == pytest.approx([1, 1], abs=0.08)


def test_ais_estimates_log_z_with_lower_error_than_importance_sampling(rng, kernel, funnel, wide_proposal):
    forward, reverse = run_bidirectional_ais(rng, kernel, funnel, wide_proposal, funnel.sample(rng, CHAIN_COUNT), 8)
    estimate = estimate_log_z_importance(forward)
    assert estimate.value == pytest.approx(funnel.log_z, abs=4 * estimate.se)
    assert estimate_log_z_bridge(forward, reverse) == pytest.approx(funnel.log_z, abs=0.04)
    assert forward.mean() < funnel.log_z < reverse.mean()
    assert estimate.se < estimate_log_z_importance(sample_log_weights(rng, funnel, wide_proposal, CHAIN_COUNT)).se


def test_sweep_skips_inapplicable_kernel_and_keeps_tuning(rng, funnel, wide_proposal):
    previous_kernels = frozendict(hmc=HMCKernel(step_size=1e-4))
    _, runs = run_sweep(rng, funnel, funnel.sample(rng, 256), KernelContext(wide_proposal, None), previous_kernels)
    assert "noncentered_metropolis" not in runs
    assert 1e-4 < runs["hmc"].kernel.step_size < 1e-3


def test_hmc_reports_divergences_until_step_size_is_adapted(rng, funnel):
    position = funnel.sample(rng, 1024)
    kernel = HMCKernel(step_size=20.0)
    fixed = run_kernel(rng, kernel, funnel, position, adapt=False)
    assert fixed.kernel is kernel
    assert fixed.info.divergence_count > 800
    tuned = run_kernel(rng, run_kernel(rng, kernel, funnel, position, 10).kernel, funnel, position)
    assert tuned.info.acceptance_rate > defaults.TARGET_ACCEPTANCE_RATE - 0.1
    assert tuned.info.divergence_count < 100


def test_preconditioner_whitens_gaussian(rng):
    factor = np.array([[100, 0], [0.9, 0.01]])
    noise = rng.standard_normal((4000, 2))
    whitened = np.linalg.solve(factor, estimate_preconditioner(noise @ factor.T, -noise @ np.linalg.inv(factor)))
    assert whitened @ whitened.T == pytest.approx(np.eye(2), abs=0.2)
