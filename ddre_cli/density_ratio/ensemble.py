"""The fitted log ratio: each discriminator's parameters for each fold, and its weights in the stack."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.density_ratio.discriminators.base import load_discriminator
from ddre_cli.density_ratio.encoding import Encoding, Features, encode_table
from ddre_cli.density_ratio.stacking import combine_estimates
from ddre_cli.density_ratio.thresholds import MAX_MEMBER_VARIANCE
from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.numerics.types import NamedArrays
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage import format_v1
from ddre_cli.storage.format_v1 import FOLD_COUNT
from ddre_cli.storage.records import add_prefix, decode_record, encode_record, select_by_prefix


def split_into_chunks(rows: Int[np.ndarray, "n"], encoding: Encoding) -> list[np.ndarray]:
    """Split the row indices `rows` into at least one chunk, each of which is small in memory under `encoding`."""
    size = EVALUATION_BATCH_SIZE * int(np.clip(1000 // max(encoding.width, 1), 1, 16))
    return [rows[start : start + size] for start in range(0, max(len(rows), 1), size)]


def encode_rows(encoding: Encoding, table: Float[np.ndarray, "n columns"], rows: Int[np.ndarray, "m"]) -> Features:
    """Return the features of the selected `rows` of `table` under `encoding`, computed on all cores."""
    chunks = map_in_threads(lambda chunk: encode_table(encoding, table[chunk]), split_into_chunks(rows, encoding))
    return Features(*(np.concatenate(views) for views in zip(*chunks)))


class Member(NamedTuple):
    """One discriminator, fitted once for each fold."""

    name: str
    fold_params: tuple[tuple, ...]  # each an instance of the discriminator's `params_type`
    weights: Float[np.ndarray, "estimates"]  # its weights in the stack
    limits: Float[np.ndarray, "2 estimates"]  # bounds extrapolation beyond the values that it took on real rows

    def predict(self, fold: int, features: Features) -> Float[np.ndarray, "n estimates"]:
        """Return the log ratios that the model of `fold` estimates at `features`."""
        discriminator = load_discriminator(self.name)
        predict = partial(discriminator.predict, self.fold_params[fold])
        estimates = (
            map_in_batches(predict, EVALUATION_BATCH_SIZE, features) if discriminator.is_compiled else predict(features)
        )
        return np.clip(np.nan_to_num(estimates).astype(float), *self.limits)


class FoldPredictions(NamedTuple):
    """Each fold's model at the same rows.

    The stack's squared error has two estimates. The posterior variance counts by the square of the posterior's
    fraction of the stack's weight. The remainder goes to the jackknife over the folds plus the members' disagreement.
    One short chain explores only part of the posterior, so the spread between the folds' chains adds to its variance.
    """

    log_ratios: Float[np.ndarray, "folds n"]
    member_variances: Float[np.ndarray, "folds n"]  # the members' weighted variance about the stack
    posterior_variances: Float[np.ndarray, "folds n"]
    posterior_fraction: float

    def _blend_variances(self, by_posterior: np.ndarray, by_resampling: np.ndarray) -> np.ndarray:
        return self.posterior_fraction**2 * by_posterior + (1 - self.posterior_fraction**2) * by_resampling

    @property
    def disagreement(self) -> Float[np.ndarray, "n"]:
        """The part of the expected squared error that is due to the members' disagreement."""
        return (1 - self.posterior_fraction**2) * self.member_variances.mean(axis=0)

    @property
    def fold_variances(self) -> Float[np.ndarray, "folds n"]:
        """The expected squared error of each fold's log ratio."""
        spread = self.log_ratios.var(axis=0)
        return self._blend_variances(self.posterior_variances + spread, FOLD_COUNT * spread) + self.disagreement

    @property
    def mean_variance(self) -> Float[np.ndarray, "n"]:
        """The expected squared error of the mean over the folds."""
        spread = self.log_ratios.var(axis=0)
        by_posterior = self.posterior_variances.mean(axis=0) + spread
        return self._blend_variances(by_posterior, (FOLD_COUNT - 1) * spread) + self.disagreement


@dataclass(frozen=True)
class RatioModel:
    """The fitted log q(x)/p(x): the stack of discriminators, averaged over the folds."""

    encoding: Encoding
    members: tuple[Member, ...]
    intercept: Float[np.ndarray, ""]
    max_deviation: float = np.inf  # for `combine_estimates`

    @property
    def contributions(self) -> dict[str, float]:
        """Each discriminator's fraction of the stack's total weight."""
        total = sum(member.weights.sum() for member in self.members) or 1
        return {member.name: float(member.weights.sum() / total) for member in self.members}

    def _predict_members(
        self, fold: int, features: Features
    ) -> tuple[Float[np.ndarray, "n k"], Float[np.ndarray, "k"]]:
        """Return the estimates of the members of `fold` that have weight, and their weights."""
        members = [member for member in self.members if member.weights.any()]
        estimates = [np.zeros((len(features.indicators), 0)), *(member.predict(fold, features) for member in members)]
        return np.hstack(estimates), np.concatenate([np.zeros(0), *(member.weights for member in members)])

    def _combine_members(
        self, estimates: Float[np.ndarray, "n k"], weights: Float[np.ndarray, "k"]
    ) -> Float[np.ndarray, "n"]:
        combined = (
            combine_estimates(estimates, weights, self.max_deviation) if len(weights) else np.zeros(len(estimates))
        )
        return combined + self.intercept

    def _predict_stack(self, fold: int, features: Features) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n"]]:
        """Return the log ratio of `fold`, and the members' weighted variance about it."""
        estimates, weights = self._predict_members(fold, features)
        fractions = weights / weights.sum()
        deviations = (estimates - (estimates @ fractions)[:, None]) * min(weights.sum(), 1)
        return self._combine_members(estimates, weights), np.minimum(
            np.square(deviations), MAX_MEMBER_VARIANCE
        ) @ fractions

    def predict_fold(self, fold: int, features: Features) -> Float[np.ndarray, "n"]:
        """Return the log ratio at `features`, from the models that held out `fold`."""
        return self._combine_members(*self._predict_members(fold, features))

    def predict_folds(self, features: Features) -> FoldPredictions:
        """Return every fold's log ratio at `features`, and what estimates its error."""
        log_ratios, member_variances = np.stack([self._predict_stack(k, features) for k in range(FOLD_COUNT)], axis=1)
        for member in self.members:
            predict_draws = load_discriminator(member.name).predict_draws
            # A stack without any weight is a constant, whose error only the posterior shows.
            fraction = self.contributions[member.name] if any(self.contributions.values()) else 1.0
            if predict_draws and fraction:
                variances = np.array([predict_draws(params, features).var(axis=0) for params in member.fold_params])
                return FoldPredictions(log_ratios, member_variances, variances, fraction)
        return FoldPredictions(log_ratios, member_variances, np.zeros_like(log_ratios), 0.0)

    def predict_with_errors(
        self, table: Float[np.ndarray, "n columns"]
    ) -> tuple[Float[np.ndarray, "n"], Float[np.ndarray, "n"]]:
        """Return the log ratio at each row of `table`, averaged over the folds, and its standard error."""

        def predict_chunk(rows: Int[np.ndarray, "m"]) -> Float[np.ndarray, "2 m"]:
            predictions = self.predict_folds(encode_table(self.encoding, table[rows]))
            return np.array([predictions.log_ratios.mean(axis=0), np.sqrt(predictions.mean_variance)])

        chunks = split_into_chunks(np.arange(len(table)), self.encoding)
        log_ratio, standard_error = np.hstack(list(map_in_threads(predict_chunk, chunks)))
        return log_ratio, standard_error

    def compute_fold_errors(
        self, table: Float[np.ndarray, "n columns"], fold: Int[np.ndarray, "n"]
    ) -> Float[np.ndarray, "n"]:
        """Return the standard error, at each row of `table`, of the model that held out that row's `fold`."""

        def compute_chunk(rows: Int[np.ndarray, "m"]) -> Float[np.ndarray, "m"]:
            return np.choose(fold[rows], self.predict_folds(encode_table(self.encoding, table[rows])).fold_variances)

        chunks = split_into_chunks(np.arange(len(table)), self.encoding)
        return np.sqrt(np.concatenate(list(map_in_threads(compute_chunk, chunks))))

    def to_arrays(self) -> NamedArrays:
        """Return the model's arrays by their stored names."""
        arrays = add_prefix(format_v1.ENCODING_PREFIX, encode_record(self.encoding))
        arrays[format_v1.INTERCEPT_KEY] = self.intercept
        arrays[format_v1.MAX_DEVIATION_KEY] = np.asarray(self.max_deviation)
        for member in self.members:
            arrays |= add_prefix(format_v1.MEMBER_WEIGHTS_PREFIX, {member.name: member.weights})
            arrays |= add_prefix(format_v1.MEMBER_LIMITS_PREFIX, {member.name: member.limits})
            for fold, params in enumerate(member.fold_params):
                arrays |= add_prefix(format_v1.MEMBER_FOLD_PREFIX.format(member.name, fold), encode_record(params))
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> RatioModel:
        """Return the model whose stored `arrays` these are. This inverts `to_arrays`."""
        limits = select_by_prefix(format_v1.MEMBER_LIMITS_PREFIX, arrays)
        members = []
        for name, weights in sorted(select_by_prefix(format_v1.MEMBER_WEIGHTS_PREFIX, arrays).items()):
            params_type = load_discriminator(name).params_type
            prefixes = (format_v1.MEMBER_FOLD_PREFIX.format(name, fold) for fold in range(FOLD_COUNT))
            fold_params = tuple(decode_record(params_type, select_by_prefix(prefix, arrays)) for prefix in prefixes)
            members.append(Member(name, fold_params, weights, limits[name]))
        return cls(
            encoding=decode_record(Encoding, select_by_prefix(format_v1.ENCODING_PREFIX, arrays)),
            members=tuple(members),
            intercept=arrays[format_v1.INTERCEPT_KEY],
            max_deviation=float(arrays.get(format_v1.MAX_DEVIATION_KEY, np.inf)),
        )
