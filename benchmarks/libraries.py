"""CPU time of ddre's numerical routines against their equivalents in BlackJAX, Optax and SciPy.

    python benchmarks/libraries.py

Each implementation runs in a fresh process without a compilation cache. JAX and scipy.special are imported before
timing starts, since every run needs them. A builder takes a target, and returns a function of no arguments whose
result shows that the implementations did the same work.
"""

import gc
import json
import os
import subprocess
import sys
import time
from importlib import import_module
from typing import NamedTuple

lazy import blackjax
lazy import jax
lazy import jax.numpy as jnp
lazy import numpy as np
lazy import optax
lazy from scipy import linalg, optimize, special

lazy from ddre_cli.density_ratio.stacking import solve_nonnegative_qp
lazy from ddre_cli.numerics.log_density import LogDensity
lazy from ddre_cli.numerics.student_t_mixture import GAUSSIAN_DOF, create_standard_mixture
lazy from ddre_cli.runtime.precision import use_job_settings
lazy from ddre_cli.sampling import defaults
lazy from ddre_cli.sampling.bridge_sampling import estimate_log_z_bridge
lazy from ddre_cli.sampling.importance_sampling import estimate_pareto_k, resample_systematic
lazy from ddre_cli.sampling.kernels.base import run_kernel
lazy from ddre_cli.sampling.kernels.hmc import HMCKernel
lazy from ddre_cli.sampling.lbfgs import maximize_lbfgs
lazy from ddre_cli.sampling.proposals import StudentTMixtureProposal
lazy from ddre_cli.sampling.smc import run_tempered_smc

CHAIN_COUNT = 1024
HMC_STEP_COUNT = 10
STEP_SIZE = 0.1
WEIGHT_COUNT = 8192
MIN_WARM_SECONDS = 0.1  # warm calls are repeated for at least this long


class Target(NamedTuple):
    log_prob: object  # [dim] → []
    points: object  # [CHAIN_COUNT, dim], standard normal
    log_weights: object  # [WEIGHT_COUNT], against a standard normal

    @property
    def dim(self):
        return self.points.shape[1]

    def build_density(self):
        partial = jax.tree_util.Partial
        return LogDensity.create(partial(lambda x, y: self.log_prob(x)), partial(np.add), np.ones(self.dim, bool))


def compute_base_log_prob(x):
    return -(x**2 + np.log(2 * np.pi)).sum(axis=-1) / 2


def build_targets():
    """A banana in 2 dimensions, and a logistic regression with 10 coefficients and 100 rows."""
    rng = np.random.default_rng(0)
    signed_features = rng.standard_normal((10, 100)) / 3

    def compute_banana_log_prob(x):
        return -(x[..., 0] ** 2) / 2 - 8 * (x[..., 1] - x[..., 0] ** 2 / 4) ** 2

    def compute_logistic_log_prob(x):
        return compute_base_log_prob(x) - x.__array_namespace__().logaddexp(0, x @ signed_features).sum(axis=-1)

    for log_prob, dim in ((compute_banana_log_prob, 2), (compute_logistic_log_prob, 10)):
        samples = rng.standard_normal((WEIGHT_COUNT, dim))
        yield Target(log_prob, samples[:CHAIN_COUNT], log_prob(samples) - compute_base_log_prob(samples))


def build_ddre_hmc(target):
    density = target.build_density()
    kernel = HMCKernel(STEP_SIZE, np.eye(target.dim))

    def run_chains():
        run = run_kernel(np.random.default_rng(0), kernel, density, target.points, HMC_STEP_COUNT, adapt=False)
        return target.log_prob(run.position).mean()

    return run_chains


def build_blackjax_hmc(target):
    hmc = blackjax.hmc(target.log_prob, STEP_SIZE, np.eye(target.dim), defaults.LEAPFROG_STEP_COUNT)

    def run_chain(seed, position):
        keys = jax.random.split(jax.random.key(seed), HMC_STEP_COUNT)
        return jax.lax.scan(lambda state, key: (hmc.step(key, state)[0], None), hmc.init(position), keys)[0].position

    run_chains = jax.jit(jax.vmap(run_chain))
    return lambda: target.log_prob(np.asarray(run_chains(np.arange(CHAIN_COUNT), target.points))).mean()


def build_ddre_smc(target):
    density = target.build_density()
    base = StudentTMixtureProposal(create_standard_mixture(target.dim, GAUSSIAN_DOF))
    return lambda: run_tempered_smc(np.random.default_rng(0), HMCKernel(), density, base, CHAIN_COUNT).log_z


def build_blackjax_smc(target):
    parameters = {
        "step_size": np.full(1, STEP_SIZE),
        "inverse_mass_matrix": np.eye(target.dim)[None],
        "num_integration_steps": np.full(1, defaults.LEAPFROG_STEP_COUNT),
    }
    smc = blackjax.adaptive_tempered_smc(
        compute_base_log_prob,
        lambda x: target.log_prob(x) - compute_base_log_prob(x),
        blackjax.hmc.build_kernel(),
        blackjax.hmc.init,
        parameters,
        blackjax.smc.resampling.systematic,
        defaults.TARGET_ESS_FRACTION,
        num_mcmc_steps=defaults.SMC_STEP_COUNT,
    )
    step = jax.jit(lambda seed, state: smc.step(jax.random.key(seed), state))
    initial_state = jax.tree.map(np.asarray, smc.init(target.points))

    def run_smc():
        state = initial_state
        log_increments = []
        while float(state.tempering_param) < 1:
            state, info = step(len(log_increments), state)
            log_increments.append(float(info.log_likelihood_increment))
        return sum(log_increments)

    return run_smc


def build_ddre_resampling(target):
    rng = np.random.default_rng(0)
    return lambda: target.log_weights[resample_systematic(rng, target.log_weights, CHAIN_COUNT)].mean()


def build_blackjax_resampling(target):
    @jax.jit
    def resample_indices(seed, log_weights):
        return blackjax.smc.resampling.systematic(jax.random.key(seed), jax.nn.softmax(log_weights), CHAIN_COUNT)

    return lambda: target.log_weights[np.asarray(resample_indices(0, target.log_weights))].mean()


def build_ddre_lbfgs(target):
    density = target.build_density()
    return lambda: maximize_lbfgs(density, target.points, np.eye(target.dim))[1].mean()


def build_optax_lbfgs(target):
    optimizer = optax.lbfgs(memory_size=defaults.LBFGS_HISTORY_SIZE)

    def compute_loss(x):
        return -target.log_prob(x)

    def update_position(carry):
        x, state = carry
        value, gradient = optax.value_and_grad_from_state(compute_loss)(x, state=state)
        updates, state = optimizer.update(gradient, state, x, value=value, grad=gradient, value_fn=compute_loss)
        return x + updates, state

    def should_continue(carry):
        count = optax.tree.get(carry[1], "count")
        is_converged = jnp.sum(optax.tree.get(carry[1], "grad") ** 2) < defaults.CONVERGENCE_TOLERANCE
        return (count == 0) | ((count < defaults.LBFGS_MAX_ITERATIONS) & ~is_converged)

    maximize = jax.jit(
        jax.vmap(lambda x: jax.lax.while_loop(should_continue, update_position, (x, optimizer.init(x)))[0])
    )
    return lambda: target.log_prob(np.asarray(maximize(target.points))).mean()


def build_ddre_pareto_k(target):
    return lambda: estimate_pareto_k(target.log_weights)


def build_blackjax_pareto_k(target):
    estimate_k = jax.jit(lambda log_weights: blackjax.diagnostics.psis_weights(log_weights)[1])
    return lambda: estimate_k(target.log_weights)


def resample_log_weights(target):
    """Log weights at approximate samples from the target."""
    return target.log_weights[resample_systematic(np.random.default_rng(0), target.log_weights, CHAIN_COUNT)]


def build_ddre_root_finding(target):
    target_log_weights = resample_log_weights(target)
    return lambda: estimate_log_z_bridge(target.log_weights, target_log_weights)


def build_scipy_root_finding(target):
    log_weights = np.concatenate([resample_log_weights(target), target.log_weights])
    logits = log_weights + np.log(CHAIN_COUNT / WEIGHT_COUNT)

    def compute_score(log_z):
        return special.expit(logits - log_z).sum() - CHAIN_COUNT

    return lambda: optimize.brentq(compute_score, logits.min(), logits.max(), xtol=defaults.BRIDGE_TOLERANCE)


def build_quadratic_program(target):
    design = target.points[:, :-1] + target.points[:, -1:]
    design = np.column_stack([design, np.ones(CHAIN_COUNT)])
    return design.T @ design, design.T @ target.log_weights[:CHAIN_COUNT]


def build_ddre_qp(target):
    hessian, linear = build_quadratic_program(target)
    return lambda: solve_nonnegative_qp(hessian, linear).sum()


def build_scipy_qp(target):
    hessian, linear = build_quadratic_program(target)
    bounds = np.append(np.zeros(len(linear) - 1), -np.inf), np.inf

    def solve_qp():
        factor = linalg.cholesky(hessian)
        response = linalg.solve_triangular(factor, linear, trans="T")
        return optimize.lsq_linear(factor, response, bounds, method="bvls").x.sum()

    return solve_qp


# (routine, the module whose import is timed, builder)
CASES = (
    ("HMC", "ddre_cli.sampling.kernels.hmc", build_ddre_hmc),
    ("HMC", "blackjax", build_blackjax_hmc),
    ("SMC", "ddre_cli.sampling.smc", build_ddre_smc),
    ("SMC", "blackjax", build_blackjax_smc),
    ("resampling", "ddre_cli.sampling.importance_sampling", build_ddre_resampling),
    ("resampling", "blackjax", build_blackjax_resampling),
    ("L-BFGS", "ddre_cli.sampling.lbfgs", build_ddre_lbfgs),
    ("L-BFGS", "optax", build_optax_lbfgs),
    ("Pareto k", "ddre_cli.sampling.importance_sampling", build_ddre_pareto_k),
    ("Pareto k", "blackjax", build_blackjax_pareto_k),
    ("root finding", "ddre_cli.sampling.bridge_sampling", build_ddre_root_finding),
    ("root finding", "scipy.optimize", build_scipy_root_finding),
    ("stacking QP", "ddre_cli.density_ratio.stacking", build_ddre_qp),
    ("stacking QP", "scipy.optimize", build_scipy_qp),
)


def measure_case(module_name, build):
    """CPU seconds of the import and, for each target, of the first call and of a warm call, with its result."""
    gc.set_threshold(200_000)  # as in the ddre command
    for shared_module in ("ddre_cli.numerics.log_density", "ddre_cli.numerics.student_t_mixture", "scipy.special"):
        import_module(shared_module)
    jax.jit(lambda x: x + 1)(0.0)  # starts the backend and the compiler
    start = time.process_time()
    import_module(module_name)
    timings = {"import": time.process_time() - start, "first": [], "warm": [], "result": []}
    with use_job_settings():
        for target in build_targets():
            start = time.process_time()
            run = build(target)
            timings["result"].append(float(run()))
            timings["first"].append(time.process_time() - start)
            start = time.process_time()
            call_count = 0
            while (elapsed := time.process_time() - start) < MIN_WARM_SECONDS:
                float(run())
                call_count += 1
            timings["warm"].append(elapsed / call_count)
    return timings


def print_library_timings():
    """Print a Markdown table. Each pair of values is for the banana and for the logistic regression."""
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_PLATFORMS": "cpu"}
    environment |= {"JAX_CPU_ENABLE_ASYNC_DISPATCH": "0", "OPENBLAS_NUM_THREADS": "1"}  # as in the ddre command
    environment.pop("DDRE_CACHE", None)
    print("\n| routine | implementation | import, s | first call, s | warm call, ms | result |")
    print("|---" * 6 + "|")
    for index, (routine, module_name, _) in enumerate(CASES):
        timings = json.loads(subprocess.check_output([sys.executable, __file__, str(index)], env=environment))
        cells = [
            routine,
            module_name.split(".")[0].removesuffix("_cli"),
            f"{timings['import']:.2f}",
            " / ".join(f"{seconds:.2f}" for seconds in timings["first"]),
            " / ".join(f"{1000 * seconds:.2f}" for seconds in timings["warm"]),
            " / ".join(f"{result:.2f}" for result in timings["result"]),
        ]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure_case(*CASES[int(sys.argv[1])][1:])))
    else:
        print_library_timings()
