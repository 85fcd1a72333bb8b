"""The registered kernels, and the sweep that applies each of them in turn."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.sampling import defaults
from ddre_cli.sampling.kernels import hmc, independence_metropolis, noncentered_metropolis, random_walk
from ddre_cli.sampling.kernels.base import Kernel, KernelContext, KernelRun, run_kernel
from ddre_cli.sampling.proposals import DifferentiableDensity


class KernelEntry(NamedTuple):
    """A kernel's registration."""

    # (context, the kernel as tuned by its previous run) → the kernel, or None if it does not apply to the target
    build: Callable[[KernelContext, Kernel | None], Kernel | None]
    step_count: int = 1  # per sweep


# A sweep runs them in this order.
KERNELS = frozendict(
    independence_metropolis=KernelEntry(independence_metropolis.build_kernel),
    noncentered_metropolis=KernelEntry(noncentered_metropolis.build_kernel, defaults.NONCENTERED_STEP_COUNT),
    hmc=KernelEntry(hmc.build_kernel),
    random_walk=KernelEntry(random_walk.build_kernel),
)


def create_local_kernel(*, has_gradient: bool) -> tuple[str, Kernel]:
    """Return the registered name and an untuned instance of the kernel that makes local moves."""
    return ("hmc", hmc.HMCKernel()) if has_gradient else ("random_walk", random_walk.RandomWalkKernel())


def run_sweep(
    rng: np.random.Generator,
    density: DifferentiableDensity,
    position: Float[np.ndarray, "n d"],
    context: KernelContext,
    previous_kernels: frozendict[str, Kernel],
) -> tuple[Float[np.ndarray, "n d"], dict[str, KernelRun]]:
    """Apply every registered kernel that applies to the target.

    Args:
        rng: The source of randomness.
        density: The invariant density.
        position: The chains' initial positions.
        context: The approximations from which the kernels are built.
        previous_kernels: The kernels as tuned by earlier runs, by name.

    Returns:
        The final positions, and each kernel's run by name.
    """
    runs = {}
    for name, entry in KERNELS.items():
        if kernel := entry.build(context, previous_kernels.get(name)):
            runs[name] = run_kernel(rng, kernel, density, position, entry.step_count)
            position = runs[name].position
    return position, runs
