"""Multi-start search for the target's modes, with a Laplace approximation at each."""

import logging
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.numerics.log_density import LogDensity
from ddre_cli.numerics.student_t_mixture import GAUSSIAN_DOF, StudentTMixture
from ddre_cli.sampling import defaults
from ddre_cli.sampling.budget import SamplingBudget
from ddre_cli.sampling.laplace import Mode, fit_laplace_approximation
from ddre_cli.sampling.lbfgs import maximize_lbfgs
from ddre_cli.sampling.mode_screening import scan_coordinates, screen_prior
from ddre_cli.sampling.proposals import StudentTMixtureProposal

logger = logging.getLogger(__name__)


class ModeSearchResult(NamedTuple):
    """The result of `find_modes`."""

    laplace: StudentTMixtureProposal | None  # one Gaussian per significant mode; None if no mode is regular
    is_complete: bool  # whether the search indicates that those modes hold all the mass
    flat_directions: Float[np.ndarray, "k d"]  # the directions of least curvature at the pilot run's best point
    initial_points: Float[np.ndarray, "n d"]
    irregular_points: Float[np.ndarray, "m d"]  # optima that have no Laplace approximation, such as cusps
    log_mass: float = -np.inf  # the Laplace estimate of the modes' total mass
    singleton_fraction: float = 0.0  # of that mass, in modes that only one start reached
    has_missed_modes: bool = False  # whether the search shows that it has probably missed a significant mode


def _build_laplace_mixture(modes: list[Mode]) -> StudentTMixtureProposal:
    """Return a Gaussian mixture with a component for each of `modes`."""
    log_masses = np.array([mode.log_mass for mode in modes])
    factors = np.linalg.qr(np.array([mode.axes.T for mode in modes]), mode="r").mT
    whiteners = np.tril(np.linalg.inv(factors * np.sign(np.diagonal(factors, axis1=1, axis2=2))[:, None]))
    means = np.array([mode.position for mode in modes])
    return StudentTMixtureProposal(
        StudentTMixture(log_masses - np.logaddexp.reduce(log_masses), means, whiteners, np.asarray(GAUSSIAN_DOF))
    )


def _is_in_basin(
    mode: Mode, points: Float[np.ndarray, "n d"], log_probs: Float[np.ndarray, " n"]
) -> Bool[np.ndarray, " n"]:
    """Return which `points` are within one standard deviation of `mode`, or nearby with the predicted `log_probs`."""
    squared_distance = np.square((points - mode.position) @ np.linalg.inv(mode.axes).T).sum(axis=1)
    prediction_error = np.abs(mode.log_prob - log_probs - squared_distance / 2)
    is_nearby = squared_distance < 4 + len(mode.position)
    is_predicted = prediction_error < defaults.QUADRATIC_FIT_TOLERANCE * squared_distance
    return (squared_distance < 1) | (is_nearby & is_predicted)


class ModeRegistry:
    """The modes of `density` that have been found, and the number of optimizer runs that ended at each."""

    def __init__(self, density: LogDensity) -> None:
        is_low_dimensional = density.dim <= defaults.LOW_DIMENSION
        self.density = density
        self.capacity = defaults.LOW_DIMENSION_MAX_MODE_COUNT if is_low_dimensional else defaults.MAX_MODE_COUNT
        self.modes: list[Mode] = []
        self.hit_counts: list[int] = []
        self.irregular_points: list[np.ndarray] = []
        self.run_count = 0
        self.unassigned_count = 0

    def register_optima(self, points: Float[np.ndarray, "n d"], log_probs: Float[np.ndarray, " n"]) -> None:
        """Assign the optimizer's final `points` to modes, adding new modes in descending order of `log_probs`.

        Once those are negligible, points are taken in their random order, which favors the widest basins.
        """
        is_finite = np.isfinite(log_probs)
        points = points[is_finite]
        log_probs = log_probs[is_finite]
        self.run_count += len(points)
        checked_count = 0
        newton_run_count = 0
        negligible_count = 0
        while True:
            for index in range(checked_count, len(self.modes)):
                is_assigned = _is_in_basin(self.modes[index], points, log_probs)
                self.hit_counts[index] += is_assigned.sum()
                points = points[~is_assigned]
                log_probs = log_probs[~is_assigned]
            checked_count = len(self.modes)
            if negligible_count >= 2 * defaults.MAX_NEGLIGIBLE_RUN_COUNT:
                return
            wasted_count = newton_run_count - checked_count - negligible_count
            if not len(points) or self._is_full or wasted_count >= defaults.MAX_WASTED_NEWTON_RUNS:
                break
            chosen = int(log_probs.argmax()) if negligible_count < defaults.MAX_NEGLIGIBLE_RUN_COUNT else 0
            self._add_mode(mode := fit_laplace_approximation(self.density, points[chosen]))
            if mode.is_regular and mode.log_mass < max(m.log_mass for m in self.modes) - defaults.MAX_LOG_MASS_DEFICIT:
                negligible_count += 1
            elif len(self.modes) > checked_count:
                negligible_count = 0
            newton_run_count += 1
            points = np.delete(points, chosen, axis=0)
            log_probs = np.delete(log_probs, chosen)
        self.unassigned_count += len(points)

    def _add_mode(self, mode: Mode) -> None:
        """Record `mode`, unless it is a duplicate, or is irregular and negligible."""
        for index, known in enumerate(self.modes):
            if _is_in_basin(known, mode.position[None], np.array([mode.log_prob]))[0]:
                self.hit_counts[index] += 1
                return
        if mode.is_regular:
            self.modes.append(mode)
            self.hit_counts.append(1)
        elif all(mode.log_prob > known.log_prob - defaults.MAX_LOG_MASS_DEFICIT for known in self.modes):
            self.irregular_points.append(mode.position)

    def get_significant_mode_indices(self) -> list[int]:
        """Return the indices of the modes whose mass is not negligible, heaviest first."""
        log_masses = np.array([mode.log_mass for mode in self.modes])
        threshold = log_masses.max() - defaults.MAX_LOG_MASS_DEFICIT
        return [int(index) for index in np.argsort(-log_masses) if log_masses[index] > threshold]

    @property
    def _is_full(self) -> bool:
        if len(self.irregular_points) >= defaults.MAX_IRREGULAR_COUNT:
            return True
        return len(self.modes) >= self.capacity and len(self.get_significant_mode_indices()) >= self.capacity

    @property
    def should_stop_search(self) -> bool:
        """Whether a list of modes cannot describe the target, however many starts are added."""
        return not self.modes or self._is_full

    @property
    def has_rare_mode(self) -> bool:
        """Whether so few runs reached some significant mode that others were probably missed."""
        return any(self.hit_counts[index] < defaults.MIN_HIT_COUNT for index in self.get_significant_mode_indices())

    @property
    def is_complete(self) -> bool:
        """Whether the modes appear to hold all the mass."""
        has_many_unassigned = self.unassigned_count > defaults.MAX_UNASSIGNED_FRACTION * self.run_count
        return not (self.should_stop_search or self.irregular_points or self.has_rare_mode or has_many_unassigned)


def find_modes(
    rng: np.random.Generator,
    density: LogDensity,
    budget: SamplingBudget,
    known_points: Float[np.ndarray, "n d"] | None = None,
) -> ModeSearchResult:
    """Search for modes with L-BFGS from random, screened and scanned points. Several modes cause further rounds.

    Args:
        rng: The source of randomness.
        density: The target.
        budget: The numbers of starts.
        known_points: Further starts, such as the user's samples.

    Returns:
        The modes, and whether they appear to be complete.
    """
    initial_points = density.sample_initial_points(rng, budget.initial_point_count)
    starts = initial_points[: budget.start_count]
    pilot_starts = starts[: min(defaults.PILOT_START_COUNT, budget.start_count // 4)]
    if known_points is not None:
        known_points = rng.permutation(known_points)[: budget.start_count]
        pilot_starts = np.concatenate([pilot_starts, known_points[: len(pilot_starts)]])
        starts = np.concatenate([starts, known_points])
    optima, log_probs = maximize_lbfgs(density, pilot_starts, np.ones(density.dim))
    best = fit_laplace_approximation(density, optima[log_probs.argmax()], defaults.FIRST_MODE_NEWTON_MAX_ITERATIONS)
    axes = best.axes if best.is_regular else np.eye(density.dim)
    scan = scan_coordinates(density, best.position, 1 / np.linalg.norm(np.linalg.inv(axes), axis=0), budget)

    starts = np.concatenate([starts, screen_prior(rng, density, budget), scan.starts])
    optima, log_probs = maximize_lbfgs(density, starts, axes)
    # A scan is exhaustive, so a mode that it reaches is not rare.
    counts = np.where(np.arange(len(starts)) < len(starts) - len(scan.starts), 1, defaults.MIN_HIT_COUNT)
    registry = ModeRegistry(density)
    registry.register_optima(np.repeat(optima, counts, axis=0), np.repeat(log_probs, counts))
    min_round_count = 0 if scan.rugged_count else defaults.MIN_RESTART_ROUNDS
    for round_index in range(defaults.MAX_RESTART_ROUNDS):
        if registry.should_stop_search or (len(registry.modes) == 1 and not registry.has_rare_mode):
            break
        if round_index >= min_round_count and not registry.has_rare_mode:
            break
        starts = density.sample_initial_points(rng, budget.restart_count)
        if registry.has_rare_mode:
            starts = np.concatenate([starts, screen_prior(rng, density, budget)])
        registry.register_optima(*maximize_lbfgs(density, starts, axes))
    logger.info(
        "Mode search: %d runs, %d modes, %d irregular optima, %d unassigned runs, complete=%s",
        registry.run_count,
        len(registry.modes),
        len(registry.irregular_points),
        registry.unassigned_count,
        registry.is_complete,
    )

    flat_directions = np.linalg.svd(np.nan_to_num(best.axes))[0].T[: defaults.FLAT_DIRECTION_COUNT]
    irregular_points = np.reshape(registry.irregular_points, (-1, density.dim))
    result = ModeSearchResult(
        None,
        registry.is_complete,
        flat_directions,
        initial_points,
        irregular_points,
        has_missed_modes=not scan.is_resolved,
    )
    if not registry.modes:
        return result
    indices = registry.get_significant_mode_indices()
    log_masses = np.array([registry.modes[index].log_mass for index in indices])
    log_mass = np.logaddexp.reduce(log_masses)
    return result._replace(
        laplace=_build_laplace_mixture([registry.modes[index] for index in indices]),
        log_mass=float(log_mass + density.dim * math.log(2 * math.pi) / 2),
        singleton_fraction=float(np.exp(log_masses - log_mass) @ (np.array(registry.hit_counts)[indices] == 1)),
    )
