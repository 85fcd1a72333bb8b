"""Candidate terms for the additive model, from score tests on its residuals."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int, UInt8

from ddre_cli.density_ratio.discriminators.additive.basis import (
    HINGE,
    IDENTITY,
    MAX_ORDER,
    SMOOTH_HINGE,
    STEP,
    Factor,
    Term,
    evaluate_terms,
    pack_terms,
)
from ddre_cli.density_ratio.discriminators.base import TrainingTask
from ddre_cli.numerics.batching import split_into_blocks, sum_over_blocks
from ddre_cli.numerics.logistic_loss import LossDerivatives
from ddre_cli.numerics.types import Array
from ddre_cli.runtime.compilation_cache import CachedJit

BIN_COUNT = 128
MAX_BINNING_ROWS = 20_000
PARENT_COUNT = 8  # existing terms whose products with every feature are tested in one round
MAX_PAIRED_FEATURES = 96  # every product of two is tested among this many features
MIN_CHI_SQUARED = 3  # of a candidate
SPLINE_KNOTS = (-2.2, -1.6, -1.1, -0.7, -0.35, -0.01, 0.01, 0.35, 0.7, 1.1, 1.6, 2.2)  # in normal scores
MAX_BLOCK_SIZE = 64


class Block(NamedTuple):
    """Terms that enter the model together, with one prior variance."""

    terms: tuple[Term, ...]
    penalty: float  # nats


class _Moments(NamedTuple):
    """Sums over the rows. The three moments of a product are as in `_compute_chi_squared`."""

    products: Float[Array, "3 parents features"]
    pairs: Float[Array, "3 paired paired"]
    histograms: Float[Array, "numbers bins 2*parents"]  # of the score, and then of the information


def _compute_chi_squared(
    score: Float[np.ndarray, "*shape"],
    first_moment: Float[np.ndarray, "*shape"],
    second_moment: Float[np.ndarray, "*shape"],
    parent_score: Float[np.ndarray, "*#shape"],
    parent_information: Float[np.ndarray, "*#shape"],
) -> Float[np.ndarray, "*shape"]:
    """Return the score statistic of parent × factor, adjusted for the parent. The moments are the factor's."""
    mean = first_moment / (parent_information + 1e-6)
    variance = np.maximum(second_moment - mean * first_moment, 0) + 1e-4 * second_moment + 0.5
    return np.square(score - mean * parent_score) / variance


def _test_products(moments: Float[Array, "3 parents features"]) -> Float[np.ndarray, "parents features"]:
    """Return the score statistic of each parent times each feature, of which the first is the constant."""
    score, first_moment, second_moment = np.asarray(moments)
    return _compute_chi_squared(score, first_moment, second_moment, score[:, :1], first_moment[:, :1])


@CachedJit
def _sum_moments(
    features: Float[Array, "blocks features n"],
    bins: UInt8[Array, "blocks numbers n"],
    paired: Int[Array, "paired"],
    packed_parents: Float[Array, "parents order 4"],
    residual: Float[Array, "rows"],
    information: Float[Array, "rows"],
) -> _Moments:
    def sum_block(features: Array, bins: Array, residual: Array, information: Array) -> _Moments:
        def weight_parents(parents: Array) -> Array:
            return jnp.concat([parents * residual, jnp.square(parents) * information])

        def sum_products(values: Array, factors: Array) -> Array:
            moments = jnp.concat([values @ factors.T, values[len(values) // 2 :] @ jnp.square(factors).T])
            return moments.reshape(3, -1, len(factors))

        values = weight_parents(evaluate_terms(features, packed_parents))
        sum_by_bin = partial(jax.ops.segment_sum, values.T, num_segments=BIN_COUNT, mode="promise_in_bounds")
        histograms = jax.lax.map(sum_by_bin, bins.astype(jnp.int32))
        pairs = features[paired]
        return _Moments(sum_products(values, features), sum_products(weight_parents(pairs), pairs), histograms)

    return sum_over_blocks(sum_block, features, bins, split_into_blocks(residual), split_into_blocks(information))


def _find_largest(statistics: Float[np.ndarray, "*shape"], count: int) -> Iterator[tuple[int, ...]]:
    """Yield the indices of up to `count` of the largest `statistics` that exceed MIN_CHI_SQUARED."""
    flat = np.nan_to_num(statistics).ravel()
    for flat_index in np.argsort(-flat)[:count]:
        if flat[flat_index] > MIN_CHI_SQUARED:
            yield tuple(int(index) for index in np.unravel_index(flat_index, statistics.shape))


def _choose_parents(rng: np.random.Generator, model: Sequence[Block], single_terms: list[Term]) -> list[Term]:
    """Return the constant and a random selection of the model's terms and factors that favours the strongest."""
    block_features: list[Term] = [(Factor(block.terms[0][0].feature),) for block in model if len(block.terms) > 1]
    terms = dict.fromkeys([*((factor,) for term in single_terms for factor in term), *block_features, *single_terms])
    candidates = [term for term in terms if 0 < len(term) < MAX_ORDER]
    rates = 1 / np.arange(2, 2 + len(candidates))
    selected = np.argsort(rng.exponential(size=len(candidates)) / rates)[: PARENT_COUNT - 1]
    return [(), *(candidates[index] for index in selected)]


class TermDictionary:
    """The terms that a table allows, and the entry penalty of each."""

    def __init__(self, task: TrainingTask) -> None:
        owners = task.encoding.indicator_columns
        self.numeric_count = len(task.encoding.numeric_columns)
        self.first_indicator = 1 + 3 * self.numeric_count
        self.column_count = self.numeric_count + len(set(owners))
        score_features = np.arange(1, 1 + self.numeric_count)
        self.paired = np.append(score_features, self.first_indicator + np.arange(len(owners)))[:MAX_PAIRED_FEATURES]
        scores = task.rows.features.scores[:MAX_BINNING_ROWS]
        levels = np.arange(1, BIN_COUNT) / BIN_COUNT
        self.bin_edges = np.quantile(scores, levels, axis=0, method="lower").T + np.float32(1e-5)
        self.knots = [np.unique(edges) for edges in self.bin_edges]
        self.alternative_counts = np.concat([[1], np.full(3 * self.numeric_count, 2), np.bincount(owners)[owners]])
        categories = [self.first_indicator + np.flatnonzero(owners == column) for column in np.unique(owners)]
        self.feature_sets = [
            features[:MAX_BLOCK_SIZE] for features in (score_features, *categories) if len(features) > 2
        ]

    def assign_bins(self, scores: Float[np.ndarray, "n numbers"]) -> UInt8[np.ndarray, "blocks numbers size"]:
        """Return the quantile bin of each of the normal `scores`, in blocks of rows."""
        bins = [np.searchsorted(edges, column) for edges, column in zip(self.bin_edges, scores.T)]
        return split_into_blocks(np.array(bins, np.uint8).reshape(self.numeric_count, len(scores)))

    def _make_term_block(self, *factors: Factor) -> Block:
        alternatives = [
            self.alternative_counts[each.feature]
            if each.kind == IDENTITY
            else min(len(self.knots[each.feature - 1]), 20)
            for each in factors
        ]
        feature_count = len({factor.feature for factor in factors})
        penalty = np.log(alternatives).sum() + feature_count * np.log(self.column_count) * 0.8
        return Block((tuple(sorted(factors)),), float(penalty))

    def _make_spline_block(self, column: int) -> Block:
        terms = tuple((Factor(1 + column, SMOOTH_HINGE, knot, np.sign(knot).item()),) for knot in SPLINE_KNOTS)
        return Block(terms, np.log(self.column_count) + 2)

    def _propose_replacements(self, block: Block) -> Iterator[Block]:
        """Yield single terms that might replace a whole block."""
        features = [factor.feature for (factor,) in block.terms]
        if block.terms[0][0].kind == IDENTITY:
            yield from (self._make_term_block(Factor(feature)) for feature in features[:8])
        else:
            for factor in (Factor(features[0] + view * self.numeric_count) for view in range(3)):
                yield from (self._make_term_block(factor), self._make_term_block(factor, factor))

    def _propose_variations(self, rng: np.random.Generator, term: Term) -> Iterator[Block]:
        """Yield the term with one factor removed, one knot moved, or one column in another view."""
        for index, factor in enumerate(term):
            others = term[:index] + term[index + 1 :]
            if others:
                yield self._make_term_block(*others)
            if factor.kind in (STEP, HINGE):
                knots = self.knots[factor.feature - 1]
                for shift in np.array([-1, 1]) * rng.choice([1, 1, 2, 4]):
                    knot = knots[np.clip(np.searchsorted(knots, factor.knot) + shift, 0, len(knots) - 1)]
                    yield self._make_term_block(*others, factor._replace(knot=float(knot)))
            elif factor.feature < self.first_indicator and factor not in term[:index]:
                for view in (1, 2):
                    other = Factor(1 + (factor.feature - 1 + view * self.numeric_count) % (3 * self.numeric_count))
                    yield self._make_term_block(*(other if each == factor else each for each in term))

    def _propose_steps(
        self, parents: list[Term], statistics: Float[np.ndarray, "numbers bins parents"]
    ) -> Iterator[Block]:
        for column, parent in _find_largest(statistics.max(axis=1), 10):
            knot = float(self.bin_edges[column, statistics[column, :, parent].argmax()])
            for kind, direction in ((STEP, 1.0), (STEP, -1.0), (HINGE, 1.0), (HINGE, -1.0)):
                if parent or (kind, direction) != (STEP, -1.0):  # beside the intercept, both steps are equivalent
                    yield self._make_term_block(*parents[parent], Factor(1 + column, kind, knot, direction))

    def propose_blocks(
        self,
        rng: np.random.Generator,
        model: Sequence[Block],
        features: Float[Array, "blocks features n"],
        bins: UInt8[Array, "blocks numbers n"],
        derivatives: LossDerivatives,
    ) -> Iterator[list[Block]]:
        """Yield a list of candidate blocks for each kind of term, each with the most promising first.

        Args:
            rng: The random source.
            model: The current blocks, strongest first.
            features: The result of `stack_features`, in blocks of rows.
            bins: The result of `assign_bins`.
            derivatives: Of the loss at the current fit.
        """
        single_terms = [block.terms[0] for block in model if len(block.terms) == 1]
        parents = _choose_parents(rng, model, single_terms)
        packed = pack_terms(parents, PARENT_COUNT)
        paired = np.append(0, self.paired)
        moments = _sum_moments(features, bins, paired, packed, derivatives.residual, derivatives.information)
        product_tests = _test_products(moments.products)
        main_effects = product_tests[0]
        interactions = product_tests[1 : len(parents)]
        histograms = np.asarray(moments.histograms)
        score, weight = np.split(np.cumsum(histograms, axis=1), 2, axis=2)
        step_tests = _compute_chi_squared(score, weight, weight, score[:, -1:], weight[:, -1:])
        make_block = self._make_term_block

        yield [make_block(Factor(feature)) for (feature,) in _find_largest(main_effects, 24) if feature]
        yield [
            make_block(*parents[1 + i], Factor(feature)) for i, feature in _find_largest(interactions, 16) if feature
        ]
        pairs = _find_largest(np.triu(_test_products(moments.pairs)[1:, 1:]), 24)
        yield [make_block(*(Factor(int(self.paired[index])) for index in pair)) for pair in pairs]
        yield list(self._propose_steps(parents, step_tests[:, :-1, : len(parents)]))
        shuffled_terms = [single_terms[index] for index in rng.permutation(len(single_terms))]
        yield [block for term in shuffled_terms for block in self._propose_variations(rng, term)]
        yield [each for block in model if len(block.terms) > 1 for each in self._propose_replacements(block)]
        octiles = histograms[:, :, ::PARENT_COUNT].reshape(self.numeric_count, 8, BIN_COUNT // 8, 2).sum(axis=2)
        lack_of_fit = np.sum(octiles[..., 0] ** 2 / (octiles[..., 1] + 1), axis=1) - 8
        yield [self._make_spline_block(c) for (c,) in _find_largest(lack_of_fit, 6) if len(self.knots[c]) > 6]
        set_scores = [
            np.sum(np.minimum(main_effects[each], 9) - 1) / np.sqrt(len(each) / 2) for each in self.feature_sets
        ]
        best_sets = (self.feature_sets[index] for (index,) in _find_largest(np.array(set_scores), 2))
        yield [Block(tuple((Factor(int(feature)),) for feature in each), 2.0) for each in best_sets]
