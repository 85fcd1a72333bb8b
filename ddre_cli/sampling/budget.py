"""The statistical effort spent on a target, planned from the cost of evaluating it."""

import math
from typing import NamedTuple

from ddre_cli.numerics.log_density import LogDensity

# Every count is a multiple of one unit: the number of evaluations that fit in this many computed array elements,
# rounded down to a power of two. It keeps the run time nearly constant for costs from about 8,000 to 125,000.
COST_ALLOWANCE = 4_000_000
MIN_UNIT = 32  # below this the diagnostics are too noisy, so a costlier target takes longer instead
MAX_UNIT = 512  # enough for the target standard error, so a cheaper target finishes sooner instead

# The first round of the mode search gets this multiple of the allowance. It is a small part of the run time, and no
# later stage is likely to find a mode that it misses.
MODE_SEARCH_ALLOWANCE_FACTOR = 4
HIGH_DIMENSION = 32  # above this, each L-BFGS start needs many iterations, so there are a quarter as many
MIN_PARTICLE_COUNT = 256
PARTICLES_PER_DIMENSION = 4  # keeps the particles' covariance well conditioned
PARTICLE_COUNT_MULTIPLE = 128
MAX_SAMPLE_ELEMENTS = 5_000_000  # of one set of importance samples, which is 40 MB
MAX_TRAINING_BATCH_SIZE = 256
POSTERIOR_SAMPLE_COUNT = 4_000
DEFAULT_SAMPLE_CELLS = 20_000_000  # without `sample_count`, many variables or rows reduce the samples of each row

# The sample count is chosen for this standard error, a sixth of the intended accuracy of 0.03 nats.
TARGET_STANDARD_ERROR = 0.005
MAX_TARGETED_SAMPLE_COUNT = 100_000_000  # for the user's `target_se`; their log weights take 800 MB

# The search for narrow modes. By default a screen takes about a tenth of a second.
SCREENING_ALLOWANCE_FACTOR = 50
MAX_SCREENING_COUNT = 131_072
MAX_SCREENING_DIMENSION = 8  # above this, no affordable number of points lands in a narrow mode
SCAN_ALLOWANCE_FACTOR = 500  # spent only on a coordinate that oscillates
SCAN_COUNT_RANGE = (4_096, 262_144)
PROFILE_FRACTION = 1 / 16  # of a scan's points, since each one is optimized

# A Python function costs at least tens of microseconds a point, and d times as much for a gradient.
GRADIENT_FREE_UNIT = 64
GRADIENT_FREE_START_COUNT = 32
GRADIENT_FREE_STANDARD_ERROR = 0.01


class SamplingBudget(NamedTuple):
    """The number of samples that each stage uses. It is independent of `LogDensity.batch_size`."""

    initial_point_count: int  # points that locate the base of SMC; the first `start_count` also start L-BFGS
    start_count: int  # L-BFGS starts in the first round of the mode search
    restart_count: int  # L-BFGS starts in each later round
    particle_count: int  # SMC particles
    probe_count: int  # points per round of a diagnostic, such as the test for a NaN log density
    training_batch_size: int  # samples per gradient step on the ELBO, unless the user sets it
    pilot_sample_count: int  # samples that compare candidates for q
    sample_count: int  # samples for the ELBO, and the minimum for importance sampling
    max_sample_count: int  # the maximum for importance sampling
    screening_count: int  # initial points of which the highest start L-BFGS
    max_scan_count: int  # points in the finest scan of one coordinate
    max_profile_count: int  # points of a scan at which the other coordinates are optimized
    target_se: float  # the standard error of log Z for which the sample count is chosen
    has_user_target: bool = False  # whether the user set `target_se`, so that it is required
    posterior_sample_count: int = POSTERIOR_SAMPLE_COUNT

    def require_standard_error(self, target_se: float | None) -> SamplingBudget:
        """Return the budget with the user's `target_se`, if any, and with as many samples as that may need."""
        if target_se is None:
            return self
        factor = max(4 * (self.target_se / target_se) ** 2, 1)
        max_sample_count = int(min(factor * self.max_sample_count, MAX_TARGETED_SAMPLE_COUNT))
        return self._replace(target_se=target_se, has_user_target=True, max_sample_count=max_sample_count)


def plan_budget(density: LogDensity, cost_allowance: int = COST_ALLOWANCE) -> SamplingBudget:
    """Plan the sample counts for a target.

    Args:
        density: The target. Only its cost, its dimension, and whether it has a gradient and a scale are used.
        cost_allowance: The number of computed array elements in one unit of effort.

    Returns:
        The budget.
    """
    unit = 1 << int(math.log2(min(max(cost_allowance / density.cost, MIN_UNIT), MAX_UNIT)))
    unit = unit if density.has_gradient else GRADIENT_FREE_UNIT
    starts_per_unit = 2 if density.dim <= HIGH_DIMENSION else 1 / 2
    start_count = int(starts_per_unit * min(MODE_SEARCH_ALLOWANCE_FACTOR * unit, MAX_UNIT))
    covariance_count = PARTICLE_COUNT_MULTIPLE * math.ceil(
        PARTICLES_PER_DIMENSION * density.dim / PARTICLE_COUNT_MULTIPLE
    )
    can_screen = density.dim <= MAX_SCREENING_DIMENSION and not density.is_unscaled.all()
    screening_count = min(SCREENING_ALLOWANCE_FACTOR * cost_allowance // density.cost, MAX_SCREENING_COUNT)
    max_scan_count = min(
        max(SCAN_ALLOWANCE_FACTOR * cost_allowance // density.cost, SCAN_COUNT_RANGE[0]), SCAN_COUNT_RANGE[1]
    )
    budget = SamplingBudget(
        initial_point_count=max(4 * unit, start_count),
        start_count=start_count,
        restart_count=int(starts_per_unit * 4 * unit),
        particle_count=max(2 * unit, covariance_count, MIN_PARTICLE_COUNT),
        probe_count=unit,
        training_batch_size=min(unit, MAX_TRAINING_BATCH_SIZE),
        pilot_sample_count=4 * unit,
        sample_count=16 * unit,
        max_sample_count=min(400 * unit, MAX_SAMPLE_ELEMENTS // density.dim),
        screening_count=screening_count if can_screen else 0,
        max_scan_count=max_scan_count,
        max_profile_count=int(PROFILE_FRACTION * max_scan_count),
        target_se=TARGET_STANDARD_ERROR,
    )
    if density.has_gradient:
        return budget
    return budget._replace(
        start_count=GRADIENT_FREE_START_COUNT,
        restart_count=GRADIENT_FREE_START_COUNT,
        target_se=GRADIENT_FREE_STANDARD_ERROR,
    )


def plan_posterior_sample_count(cells_per_sample: int) -> int:
    """Return the default number of posterior samples, if each takes `cells_per_sample` cells of samples.csv."""
    return min(max(DEFAULT_SAMPLE_CELLS // cells_per_sample, 1), POSTERIOR_SAMPLE_COUNT)
