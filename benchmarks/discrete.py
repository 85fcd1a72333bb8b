"""Discrete spaces: ddre beside AIS from the uniform distribution, with a Gibbs sweep written for each model.

Both are timed to the same standard error. ddre's time is that of the whole command, with an empty cache. AIS runs in
this process at several numbers of temperatures, and gets the best time that one of them needs for that error, since
its variance falls as the inverse of the number of chains.
"""

import itertools
import time
from functools import partial

import numpy as np
from harness import format_estimate, print_header, print_row, run_ddre, use_empty_cache
from scipy import special

TARGET_STANDARD_ERRORS = (0.01, 0.003)
CHAIN_COUNT = 256
MIN_ESS_FRACTION = 0.1  # with more uneven weights, the estimated variance is far too low


def compute_torus_log_z(size, beta):
    """Return log Z of a `size` x `size` Ising torus at `beta`, by Kaufman's (1949) formula."""
    cosines = np.cos(np.pi * np.arange(2 * size) / size)
    gammas = np.arccosh(np.maximum(np.cosh(2 * beta) ** 2 / np.sinh(2 * beta) - cosines, 1))
    gammas[0] = 2 * beta + np.log(np.tanh(beta))
    factors = 2 * np.array(
        [function(size * gammas[start::2] / 2) for function in (np.cosh, np.sinh) for start in (0, 1)]
    )
    log_sum = special.logsumexp(np.log(np.abs(factors)).sum(axis=1), b=np.sign(factors).prod(axis=1))
    return size**2 / 2 * np.log(2 * np.sinh(2 * beta)) - np.log(2) + log_sum


def anneal_ising(size, beta, rng, temperature_count):
    """Return AIS log weights for the torus, by checkerboard sweeps with a table of conditional probabilities."""
    half = size // 2
    sublattices = rng.integers(2, size=(2, size, half, CHAIN_COUNT), dtype=np.int8)  # row r is shifted by r % 2

    def count_up_neighbors(color):
        other = sublattices[1 - color]
        counts = other + np.roll(other, 1, 0) + np.roll(other, -1, 0)
        counts[color::2] += np.roll(other[color::2], 1, 1)
        counts[1 - color :: 2] += np.roll(other[1 - color :: 2], -1, 1)
        return counts

    log_weights = np.full(CHAIN_COUNT, size**2 * np.log(2))
    counts = count_up_neighbors(1)
    for current_beta in np.linspace(0, beta, temperature_count + 1)[1:]:
        energies = ((2 * sublattices[1] - 1) * (2 * counts - 4)).sum(axis=(0, 1), dtype=np.int32)
        log_weights += beta / temperature_count * energies
        probabilities = special.expit(2 * current_beta * (2 * np.arange(5) - 4)).astype(np.float32)
        for color in (0, 1):
            counts = count_up_neighbors(color)
            sublattices[color] = rng.random(counts.shape, np.float32) < probabilities.take(counts)
    return log_weights


def anneal_boltzmann_machine(weights, visible_biases, hidden_biases, rng, temperature_count):
    """Return AIS log weights for the machine with its hidden units summed out, by block Gibbs sweeps."""
    weights, visible_biases, hidden_biases = (x.astype(np.float32) for x in (weights, visible_biases, hidden_biases))

    def sample_units(logits):
        return (rng.random(logits.shape, np.float32) * (1 + np.exp(-logits)) < 1).astype(np.float32)

    visible = sample_units(np.zeros((CHAIN_COUNT, len(weights)), np.float32))
    log_weights = np.full(CHAIN_COUNT, sum(weights.shape) * np.log(2))
    for previous, beta in itertools.pairwise(np.linspace(0, 1, temperature_count + 1).tolist()):
        inputs = visible @ weights + hidden_biases
        ratios = (1 + np.exp(beta * inputs)) / (1 + np.exp(previous * inputs))
        log_weights += (beta - previous) * (visible @ visible_biases) + np.log(ratios).sum(axis=1)
        visible = sample_units(beta * (sample_units(beta * inputs) @ weights.T + visible_biases))
    return log_weights


def make_ising_case(size, beta, temperature_counts):
    """Return the target, log Z, AIS function and `temperature_counts` of a `size` x `size` torus at `beta`."""
    target = {
        "type": "density",
        "variables": {"s": {"shape": [size, size], "values": [-1, 1]}},
        "log_density": f"{beta} * sum(s * roll(s, 1, 0) + s * roll(s, 1, 1))",
    }
    return target, compute_torus_log_z(size, beta), partial(anneal_ising, size, beta), temperature_counts


def make_boltzmann_machine_case(visible_count, hidden_count, temperature_counts):
    """Return the same for a random restricted Boltzmann machine with those numbers of units."""
    rng = np.random.default_rng(0)
    weights = rng.normal(0, 0.35, (visible_count, hidden_count))
    visible_biases = rng.normal(0, 0.3, visible_count) - weights.sum(axis=1) / 2
    hidden_biases = rng.normal(0, 0.3, hidden_count) - weights.sum(axis=0) / 2
    target = {
        "type": "density",
        "variables": {"v": {"shape": [visible_count], "values": [0, 1]}},
        "log_density": "v @ a + sum(softplus(v @ w + b))",
        "data": {"w": weights.tolist(), "a": visible_biases.tolist(), "b": hidden_biases.tolist()},
    }
    hidden = np.array(list(itertools.product([0.0, 1.0], repeat=hidden_count)))
    log_z = special.logsumexp(hidden @ hidden_biases + np.logaddexp(0, hidden @ weights.T + visible_biases).sum(axis=1))
    return target, log_z, partial(anneal_boltzmann_machine, weights, visible_biases, hidden_biases), temperature_counts


CASES = {
    "Ising 16 × 16, critical": partial(make_ising_case, 16, 0.44, (500, 1_000, 2_000, 4_000)),
    "Ising 32 × 32, ordered": partial(make_ising_case, 32, 0.55, (8_000, 16_000, 32_000)),
    "Boltzmann machine, 200 × 18": partial(make_boltzmann_machine_case, 200, 18, (100, 200, 400, 800, 1_600)),
}


def measure_annealing(anneal, temperature_counts):
    """Return the least seconds times variance of `anneal` over `temperature_counts`, with its log Z and error."""
    runs = []
    for temperature_count in temperature_counts:
        start_time = time.perf_counter()
        log_weights = anneal(np.random.default_rng(0), temperature_count)
        seconds = time.perf_counter() - start_time
        weights = CHAIN_COUNT * special.softmax(log_weights)
        if np.mean(weights**2) <= 1 / MIN_ESS_FRACTION or temperature_count == temperature_counts[-1]:
            variance = weights.var() / CHAIN_COUNT
            runs.append((seconds * variance, special.logsumexp(log_weights, b=1 / CHAIN_COUNT), np.sqrt(variance)))
    return min(runs)


def print_discrete_timings():
    """Print the time that ddre and AIS take to reach each target standard error, on each case."""
    print_header("case", "true log Z", "ddre", "s", "one run of AIS", "error", "AIS s at that error", "ratio")
    for name, make_case in CASES.items():
        target, log_z, anneal, temperature_counts = make_case()
        cost, peer_log_z, peer_error = measure_annealing(anneal, temperature_counts)
        for target_se in TARGET_STANDARD_ERRORS:
            with use_empty_cache():
                metrics, seconds = run_ddre("elbo", {"target": target, "target_se": target_se})
            error = max(metrics["log_z_se"], target_se)
            peer_seconds = cost / error**2
            timings = (f"{seconds:.1f}", f"{peer_log_z:.3f} ± {peer_error:.3f}", error, f"{peer_seconds:.1f}")
            print_row(name, log_z, format_estimate(metrics, "log_z"), *timings, f"{peer_seconds / seconds:.1f}")


if __name__ == "__main__":
    print_discrete_timings()
