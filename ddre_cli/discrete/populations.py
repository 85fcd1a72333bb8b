"""Batches of annealed chains, and independent populations of samples from the target."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.densities import GibbsDensity, Positions
from ddre_cli.discrete.gibbs import GibbsKernel
from ddre_cli.discrete.product_mixture import ProductMixture
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.sampling.ais import AnnealedChains, anneal_chains
from ddre_cli.sampling.importance_sampling import resample_systematic
from ddre_cli.sampling.kernels.base import run_kernel
from ddre_cli.sampling.smc import run_tempered_smc

type Schedule = Float[np.ndarray, " t"]  # inverse temperatures, with both endpoints


def _map_batches[Output](
    rng: np.random.Generator,
    density: GibbsDensity,
    function: Callable[[np.random.Generator, Positions], Output],
    positions: Positions,
) -> list[Output]:
    """Apply `function` to batches of `positions` on all cores. The result does not depend on their number."""
    batches = np.array_split(positions, -(-len(positions) // density.batch_size))
    if len(batches) == 1:
        return [function(rng, positions)]
    tasks = zip(rng.spawn(len(batches)), batches)
    return list(map_in_threads(lambda task: function(task[0], np.asfortranarray(task[1])), tasks))


class Annealer(NamedTuple):
    """The path from `base` to `density`, with the `kernel` that moves along it."""

    kernel: GibbsKernel
    density: GibbsDensity
    base: ProductMixture

    def find_knots(self, rng: np.random.Generator) -> Schedule:
        """Return temperatures that are equally far apart in effective sample size, from a small run of SMC."""
        betas = run_tempered_smc(rng, self.kernel, self.density, self.base, thresholds.SCHEDULE_PARTICLE_COUNT).betas
        return np.array([*betas[:-1], 1.0] if betas else [0.0, 1.0])

    def anneal_positions(self, rng: np.random.Generator, positions: Positions, betas: Schedule) -> AnnealedChains:
        """Anneal one chain from each of `positions` along `betas`, using `rng`."""

        def anneal_batch(rng: np.random.Generator, batch: Positions) -> AnnealedChains:
            return anneal_chains(rng, self.kernel, self.density, self.base, batch, betas)

        return AnnealedChains(*map(np.concatenate, zip(*_map_batches(rng, self.density, anneal_batch, positions))))

    def advance_positions(self, rng: np.random.Generator, positions: Positions, sweep_count: int) -> Positions:
        """Run `sweep_count` sweeps on the target from the feasible `positions`. A chain that ends infeasible stays."""

        def advance_batch(rng: np.random.Generator, batch: Positions) -> Positions:
            moved = run_kernel(rng, self.kernel, self.density, batch, sweep_count, adapt=False).position
            return np.where(self.density.is_feasible(moved)[:, None], moved, batch)

        return np.concatenate(_map_batches(rng, self.density, advance_batch, positions))


def interpolate_schedule(knots: Schedule, temperature_count: int) -> Schedule:
    """Return `temperature_count` intermediate temperatures, with equally many between each pair of `knots`."""
    return np.interp(np.linspace(0, len(knots) - 1, temperature_count + 2), np.arange(len(knots)), knots)


class Populations(NamedTuple):
    """The result of `sample_populations`."""

    islands: Float[np.ndarray, "islands size d"]  # those that ended with a feasible state
    search_positions: Positions  # of independent chains, which were never resampled


def sample_populations(
    rng: np.random.Generator, annealer: Annealer, knots: Schedule, temperature_count: int, island_size: int
) -> Populations:
    """Anneal to the target, resampling only within islands, so that one island's loss of a mode affects no other.

    Args:
        rng: The source of randomness.
        annealer: The path.
        knots: The temperatures at which to resample.
        temperature_count: The approximate number of temperatures in all.
        island_size: The number of chains in an island.

    Returns:
        The islands, and further chains that search for modes.
    """
    chain_count = (thresholds.ISLAND_COUNT + thresholds.SEARCH_ISLAND_COUNT) * island_size
    positions = annealer.base.sample(rng, chain_count)
    island_rows = np.arange(thresholds.ISLAND_COUNT * island_size).reshape(-1, island_size)
    segment_length = temperature_count // (len(knots) - 1)
    for start, stop in itertools.pairwise(knots):
        betas = interpolate_schedule(np.array([start, stop]), segment_length)
        log_weights, positions = annealer.anneal_positions(rng, positions, betas)
        if stop == 1:
            log_weights = np.where(annealer.density.is_feasible(positions), log_weights, -np.inf)
        for rows in island_rows:
            positions[rows] = positions[rows[resample_systematic(rng, log_weights[rows], island_size)]]
    islands = positions[island_rows[np.isfinite(log_weights[island_rows]).any(axis=1)]]
    return Populations(islands, positions[island_rows.size :])
