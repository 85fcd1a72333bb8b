"""Fitting and stacking of discriminators on folds, so that each row is scored by models that never saw its label."""

import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio import thresholds
from ddre_cli.density_ratio.datasets import EncodedRows, Samples
from ddre_cli.density_ratio.discriminators.base import FoldFit, NetworkSettings, TrainingTask, load_discriminator
from ddre_cli.density_ratio.encoding import Encoding, encode_table, fit_encoding
from ddre_cli.density_ratio.ensemble import Member, RatioModel, encode_rows, split_into_chunks
from ddre_cli.density_ratio.folds import estimate_design_effect
from ddre_cli.density_ratio.integer_codes import find_code_columns
from ddre_cli.density_ratio.stacking import Stack, compute_weight_bounds, fit_stack
from ddre_cli.numerics.batching import round_up_length
from ddre_cli.numerics.statistics import compute_effective_size
from ddre_cli.progress import report_progress
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage.format_v1 import FOLD_COUNT

logger = logging.getLogger(__name__)

type LearningCurves = Float[np.ndarray, "folds chunks 2"]  # a network's training and validation loss


class ScoredMember(NamedTuple):
    """A fitted member that has no weight in the stack yet."""

    member: Member
    estimates: Float[np.ndarray, "n estimates"]  # out of fold
    learning_curves: LearningCurves | None
    refits: tuple[Callable[[], tuple] | None, ...]  # as `FoldFit.refit`, for each fold


class CrossFit(NamedTuple):
    """A stack of members, and its out-of-fold predictions."""

    model: RatioModel
    log_ratio: Float[np.ndarray, "n"]
    learning_curves: LearningCurves | None
    scored: Mapping[str, ScoredMember]

    def refit_members(self) -> RatioModel:
        """Return the model for new rows, in which each member that matters and can do so has seen every row."""

        def refit_member(member: Member) -> Member:
            if self.model.contributions[member.name] < thresholds.MIN_REFIT_CONTRIBUTION:
                return member
            jobs = list(zip(self.scored[member.name].refits, member.fold_params))
            return member._replace(fold_params=tuple(map_in_threads(lambda job: job[0]() if job[0] else job[1], jobs)))

        return replace(self.model, members=tuple(map(refit_member, self.model.members)))


def draw_subsample_order(rng: np.random.Generator, is_q: Bool[np.ndarray, "n"]) -> Int[np.ndarray, "n"]:
    """Return a random order of the rows that alternates between q and p, by `is_q`, until the smaller is exhausted."""
    rank = np.empty(len(is_q))
    for side in (is_q, ~is_q):
        rank[side] = rng.permutation(side.sum()) + 0.5 * side[0]
    return np.argsort(rank)


def _scale_to_effective_size(weight: Float[np.ndarray, "n"], is_q: Bool[np.ndarray, "n"]) -> Float[np.ndarray, "n"]:
    scaled = np.zeros(len(weight))
    for side in (is_q, ~is_q):
        scaled[side] = weight[side] * compute_effective_size(weight[side]) / (weight[side].sum() or 1)
    return scaled


class _FoldTrainer:
    """Fits those of the discriminators `names` that apply to `task`, each with a random stream for each `fold`."""

    def __init__(
        self, rng: np.random.Generator, task: TrainingTask, fold: Int[np.ndarray, "n"], names: Sequence[str]
    ) -> None:
        report_progress("Training discriminators", 0.15)
        discriminators = {name: load_discriminator(name) for name in names}
        generators = {name: generator.spawn(FOLD_COUNT + 1) for name, generator in zip(names, rng.spawn(len(names)))}
        prepared = map_in_threads(lambda name: discriminators[name].prepare(generators[name][FOLD_COUNT], task), names)
        self.fitters = {name: fitter for name, fitter in zip(names, prepared) if fitter}
        logger.info("Fitting %s; not applicable: %s", list(self.fitters), sorted(set(names) - self.fitters.keys()))
        self._generators = generators
        self._rows = task.rows
        self._fold = fold

    def fit_folds(self, names: Sequence[str], folds: range) -> dict[str, list[FoldFit]]:
        """Return the fits of each of `names`, with each of `folds` held out."""
        fold = self._fold
        padded_length = round_up_length(len(fold) - np.bincount(fold, minlength=FOLD_COUNT).min().item())
        lock = threading.Lock()

        @lru_cache(1)  # the jobs are ordered by fold, and share its rows
        def get_training_rows(held_out: int) -> EncodedRows:
            return self._rows.take_padded(np.flatnonzero(fold != held_out), padded_length)

        def fit_fold(job: tuple[int, str]) -> FoldFit:
            held_out, name = job
            with lock:
                rows = get_training_rows(held_out)
            return self.fitters[name](self._generators[name][held_out], rows)

        jobs = [(held_out, name) for held_out in folds for name in names]
        fits: dict[str, list[FoldFit]] = {name: [] for name in names}
        for index, ((_, name), fit) in enumerate(zip(jobs, map_in_threads(fit_fold, jobs)), 1):
            report_progress("Training discriminators", 0.15 + 0.65 * (folds.start + index / len(names)) / FOLD_COUNT)
            fits[name].append(fit)
        return fits


def _create_member(name: str, fits: Sequence[FoldFit]) -> Member:
    """Return the member `name` with the parameters of `fits`, no weight and no limits."""
    return Member(name, tuple(fit.params for fit in fits), np.empty(0), np.array([[-np.inf], [np.inf]]))


def _join_estimates(estimates: Mapping[str, np.ndarray]) -> tuple[Float[np.ndarray, "n k"], np.ndarray, np.ndarray]:
    """Return the columns of each member's `estimates` side by side, and each column's member and stacking penalty."""
    names = np.repeat(list(estimates), [each.shape[1] for each in estimates.values()])
    penalties = np.array([load_discriminator(name).stacking_penalty for name in names])
    return np.hstack(list(estimates.values())), names, penalties


def _predict_out_of_fold(
    encoding: Encoding, members: Sequence[Member], table: Float[np.ndarray, "n columns"], fold: Int[np.ndarray, "n"]
) -> list[np.ndarray]:
    def predict_chunk(job: tuple[int, np.ndarray]) -> list[np.ndarray]:
        held_out, rows = job
        features = encode_table(encoding, table[rows])
        return [member.predict(held_out, features) for member in members]

    jobs = [(k, rows) for k in range(FOLD_COUNT) for rows in split_into_chunks(np.flatnonzero(fold == k), encoding)]
    inverse_order = np.argsort(np.concatenate([rows for _, rows in jobs]))
    return [np.concatenate(chunks)[inverse_order] for chunks in zip(*map_in_threads(predict_chunk, jobs))]


def _compute_limits(
    name: str, estimates: Float[np.ndarray, "n k"], fold: Int[np.ndarray, "n"], is_q: Bool[np.ndarray, "n"]
) -> Float[np.ndarray, "2 k"]:
    """Return bounds with a wide margin around the median fold's range, which one diverged fit cannot change.

    An estimate whose range in one fold far exceeds the others' is fixed at zero, because that fold's stack is fitted
    on the other folds and cannot detect the failure. An estimate that violates Markov's inequality on either sample is
    capped, because even a small weight in the stack would give that row a huge ratio.
    """
    ranges = np.array([np.quantile(estimates[fold == k], [0.002, 0.998], axis=0) for k in np.unique(fold)])
    widths = ranges[:, 1] - ranges[:, 0]
    is_diverged = widths.max(axis=0) > thresholds.MAX_FOLD_RANGE_RATIO * (np.median(widths, axis=0) + 2)
    if is_diverged.any():
        logger.info(
            "Fallback: estimates %s of %s diverged in a fold and are dropped", np.flatnonzero(is_diverged), name
        )
    limits = 2 * np.median(ranges, axis=0) + [[-3], [3]]
    for limit, sign, side in zip(limits, (-1, 1), (is_q, ~is_q)):
        cap = np.log(side.sum()) + thresholds.MAX_LOG_RATIO_EXCESS
        is_refuted = ((sign * estimates[side]).max(axis=0) > cap) & (sign * limit > cap)
        limit[is_refuted] = sign * cap
    return np.where(is_diverged, 0, limits)


@dataclass(frozen=True)
class CrossFitter:
    """The samples, split into folds and encoded for training."""

    samples: Samples
    fold: Int[np.ndarray, "n"]
    training_rows: Int[np.ndarray, "m"]  # the indices in `samples` of the rows that `task` holds
    task: TrainingTask

    @classmethod
    def from_samples(
        cls,
        rng: np.random.Generator,
        samples: Samples,
        fold: Int[np.ndarray, "n"],
        network: NetworkSettings,
        in_x: Bool[np.ndarray, "columns"] | None,
    ) -> CrossFitter:
        """Fit the encoding, and encode a random subsample that is within the memory budget.

        Args:
            rng: The random source.
            samples: The rows of q and p.
            fold: Each row's fold.
            network: The user's settings for networks.
            in_x: For mutual information, whether each column is in x.
        """
        report_progress("Encoding columns", 0.1)
        encoding = fit_encoding(samples.table, samples.levels)
        rows = draw_subsample_order(rng, samples.is_q)[: thresholds.MAX_TRAINING_CELLS // encoding.width]
        features = encode_rows(encoding, samples.table, rows)
        if codes := find_code_columns(samples, rows, encoding, features):
            encoding = fit_encoding(samples.table, samples.levels, codes)
            rows = rows[: thresholds.MAX_TRAINING_CELLS // encoding.width]
            features = encode_rows(encoding, samples.table, rows)
        is_q = samples.is_q[rows]
        views = [view[:, :: view.shape[1] // 32 + 1] for view in (features.scores, features.indicators)]
        design_effect = estimate_design_effect(np.hstack(views), is_q, samples.group[rows])
        weight = _scale_to_effective_size(samples.weight[rows], is_q) / design_effect
        logger.info(
            "Training on %d of %d rows: width=%d, design_effect=%.2f, code_columns=%s",
            *(len(rows), len(fold), encoding.width, design_effect, list(codes)),
        )
        encoded_rows = EncodedRows(features, is_q, weight.astype(np.float32))
        return cls(samples, fold, rows, TrainingTask(encoding, encoded_rows, network, in_x))

    def _select_members(self, fits: Mapping[str, list[FoldFit]], rivals: Mapping[str, ScoredMember]) -> list[str]:
        """Return the members whose `fits`, on the first fold alone, may earn a weight beside `rivals`."""
        held_out = np.flatnonzero(self.fold[self.training_rows] == 0)[: thresholds.MAX_STACKING_ROWS]
        rows = self.task.rows.take(held_out)

        def predict_member(name: str) -> np.ndarray:
            estimates = _create_member(name, fits[name]).predict(0, rows.features)
            return estimates.clip(*_compute_limits(name, estimates, np.zeros(len(held_out), int), rows.is_q))

        known = {name: rival.estimates[self.training_rows[held_out]] for name, rival in rivals.items()}
        estimates, names, penalties = _join_estimates(known | dict(zip(fits, map_in_threads(predict_member, fits))))
        weight = rows.weight.astype(float)
        bounds = compute_weight_bounds(estimates, fit_stack(estimates, rows.is_q, weight, penalties), rows.is_q, weight)
        member_bounds = {name: float(bounds[names == name].max().round(2)) for name in fits}
        logger.info("Bounds on the stacking weights: %s", member_bounds)
        return [name for name in fits if member_bounds[name] >= min(thresholds.MIN_WEIGHT_BOUND, bounds.max().round(2))]

    def fit_members(
        self, rng: np.random.Generator, names: Sequence[str], rivals: Mapping[str, ScoredMember] | None = None
    ) -> dict[str, ScoredMember]:
        """Fit discriminators on each fold, and score every row out of fold.

        Args:
            rng: The random source.
            names: The discriminators. Those that do not apply to the table are left out.
            rivals: The members that are already in the stack. Unless it is None, a discriminator is also left out if
                its first fold shows that it would get little weight.
        """
        trainer = _FoldTrainer(rng, self.task, self.fold[self.training_rows], names)
        if rivals is None or not trainer.fitters:
            fits = trainer.fit_folds(list(trainer.fitters), range(FOLD_COUNT))
        else:
            first_fits = trainer.fit_folds(list(trainer.fitters), range(1))
            other_fits = trainer.fit_folds(self._select_members(first_fits, rivals), range(1, FOLD_COUNT))
            fits = {name: first_fits[name] + others for name, others in other_fits.items()}
        if not fits:
            return {}
        report_progress("Scoring held-out rows", 0.8)
        members = [_create_member(name, folds) for name, folds in fits.items()]
        predictions = _predict_out_of_fold(self.task.encoding, members, self.samples.table, self.fold)
        rows = self.training_rows[: thresholds.MAX_STACKING_ROWS]
        scored = {}
        for member, estimates in zip(members, predictions):
            limits = _compute_limits(member.name, estimates[rows], self.fold[rows], self.samples.is_q[rows])
            curves = [fit.learning_curve for fit in fits[member.name] if fit.learning_curve is not None]
            scored[member.name] = ScoredMember(
                member._replace(limits=limits),
                estimates.clip(*limits),
                np.array(curves) if curves else None,
                tuple(fit.refit for fit in fits[member.name]),
            )
        return scored

    def stack_members(self, scored: Mapping[str, ScoredMember]) -> CrossFit:
        """Stack the `scored` members. Each row's log ratio uses weights that were fitted without its fold."""
        members, _, curves, _ = zip(*(scored[name] for name in sorted(scored)))
        estimates, names, penalties = _join_estimates({name: scored[name].estimates for name in sorted(scored)})
        rows = self.task.rows

        def fit_stack_without(held_out: int) -> Stack:
            kept = np.flatnonzero(self.fold[self.training_rows] != held_out)[: thresholds.MAX_STACKING_ROWS]
            weight = rows.weight[kept].astype(float)
            return fit_stack(estimates[self.training_rows[kept]], rows.is_q[kept], weight, penalties)

        *fold_stacks, final = map_in_threads(fit_stack_without, range(FOLD_COUNT + 1))
        weighted = tuple(member._replace(weights=final.weights[names == member.name]) for member in members)
        logger.info("Stacking weights: %s", {member.name: member.weights.round(3).tolist() for member in weighted})
        return CrossFit(
            model=RatioModel(self.task.encoding, weighted, final.intercept, final.max_deviation),
            log_ratio=np.choose(self.fold, [stack.predict(estimates) for stack in fold_stacks]),
            learning_curves=next((each for each in curves if each is not None), None),
            scored=scored,
        )
