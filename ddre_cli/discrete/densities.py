"""Targets for Gibbs sampling, which give the conditional distributions of many variables at once.

A position has the value index of each discrete variable, as a float, followed by any continuous coordinates. A hard
constraint is softened to a finite penalty, so that annealing can reach the states that satisfy all of them.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
lazy from scipy import sparse

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.batched_elimination import compute_strides
from ddre_cli.discrete.factor_graph import FactorGraph, FactorGroup
from ddre_cli.discrete.log_values import count_zeros, decode_log_values
from ddre_cli.discrete.ordering import color_variables

type Positions = Float[np.ndarray, "n d"]
type Columns = Float[np.ndarray, "d n"]  # transposed positions, so that the values of one variable are contiguous


class Conditional(NamedTuple):
    """The distribution of each variable of `block` in each chain, given all the other variables."""

    block: Int[np.ndarray, " m"]
    logits: Float[np.ndarray, "k-1 m n"]  # the log odds against value 0
    is_candidate: Bool[np.ndarray, "k m n"] | None = None  # the values that it is restricted to; None for all


def _list_blocks(cardinalities: Int[np.ndarray, " v"], scopes: Sequence[Collection[int]]) -> list[np.ndarray]:
    """Group the variables that have several values by cardinality and color."""
    keys = color_variables(len(cardinalities), scopes) * (cardinalities.max() + 1) + cardinalities
    return [np.flatnonzero(keys == key) for key in np.unique(keys[cardinalities > 1])]


class GibbsDensity(ABC):
    """An unnormalized density over positions, whose factors have `scopes`.

    Attributes:
        cardinalities: The number of values of each discrete variable.
        continuous_size: The number of continuous coordinates.
        blocks: Sets of variables with equal cardinalities, which are independent given all the others.
        dtype: The type of a position.
    """

    continuous_size = 0
    dtype: Any = np.float32

    def __init__(self, cardinalities: Int[np.ndarray, " v"], scopes: Sequence[Collection[int]]) -> None:
        self.cardinalities = cardinalities
        self.blocks = _list_blocks(cardinalities, scopes)

    @property
    def batch_size(self) -> int:
        """The number of chains that are best updated together."""
        element_count = len(self.cardinalities) * self.cardinalities.max() + self.continuous_size
        preferred = 2 * thresholds.BATCH_BLOCK_ELEMENTS * len(self.blocks)
        return int(max(min(preferred, thresholds.MAX_BATCH_ELEMENTS) // element_count, thresholds.MIN_ISLAND_SIZE))

    @property
    @abstractmethod
    def sweep_seconds(self) -> float:
        """An estimate, from operation counts, of the time of one annealing step of one chain."""

    @abstractmethod
    def log_prob(self, x: Positions) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`, with penalties in place of hard constraints."""

    @abstractmethod
    def iter_conditionals(
        self, columns: Columns, step: int = 1, rng: np.random.Generator | None = None
    ) -> Iterator[Conditional]:
        """Yield each block, in the order of `step`, with the conditional distribution of its variables.

        Before it takes the next, the caller may overwrite the log odds, and that block's rows of `columns`.
        With `rng`, a variable that has many values may be restricted to a random subset that has its current one.
        """

    def log_prob_and_grad(self, x: Positions) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return `log_prob(x)`, and its gradient, which is 0 for the discrete variables."""
        return self.log_prob(x), np.zeros(x.shape)

    def is_feasible(self, x: Positions) -> Bool[np.ndarray, " n"]:
        """Return whether each row of `x` satisfies every hard constraint."""
        return np.ones(len(x), bool)

    def is_undefined(self, x: Positions) -> Bool[np.ndarray, " n"]:
        """Return whether the target is NaN or +inf at each row of `x`."""
        return np.zeros(len(x), bool)


def _soften_constraints(graph: FactorGraph) -> FactorGraph:
    """Replace each zero by a penalty that exceeds what the other factors of one variable can gain."""
    ranges = np.zeros(len(graph.cardinalities))
    minima = []
    for scopes, tables in graph.groups:
        rows = tables.reshape(len(tables), -1)
        minima.append(rows.min(axis=1, where=np.isfinite(rows), initial=np.inf))
        np.add.at(ranges, scopes, (rows.max(axis=1) - minima[-1])[:, None])
    penalty = thresholds.BASE_PENALTY + math.log(graph.cardinalities.sum()) + ranges.max()
    groups = [
        FactorGroup(scopes, np.where(np.isfinite(tables), tables, (minimum - penalty)[:, *[None] * scopes.shape[1]]))
        for (scopes, tables), minimum in zip(graph.groups, minima)
    ]
    return FactorGraph(graph.cardinalities, groups, graph.log_constant)


class _GraphDensity(GibbsDensity):
    def __init__(self, graph: FactorGraph) -> None:
        super().__init__(graph.cardinalities, graph.list_scopes())
        self._constraints = FactorGraph(
            graph.cardinalities, [group for group in graph.groups if np.isneginf(group.tables).any()], 0.0
        )
        self._softened = _soften_constraints(graph)

    def is_feasible(self, x: Positions) -> Bool[np.ndarray, " n"]:
        return np.isfinite(self._constraints.compute_log_prob(x.astype(np.int32)))


class QuadraticDensity(_GraphDensity):
    """A `graph` of binary variables whose factors have at most two, so that one product gives every conditional."""

    def __init__(self, graph: FactorGraph) -> None:
        super().__init__(graph)
        size = len(graph.cardinalities)
        self._constant = graph.log_constant
        biases = np.zeros(size)
        upper = sparse.csr_array((size, size))
        for scopes, tables in self._softened.groups:
            corners = tables.reshape(len(tables), -1)
            self._constant += corners[:, 0].sum()
            np.add.at(biases, scopes[:, -1], corners[:, 1] - corners[:, 0])
            if scopes.shape[1] == 2:
                np.add.at(biases, scopes[:, 0], corners[:, 2] - corners[:, 0])
                upper += sparse.csr_array((corners @ [1, -1, -1, 1], tuple(scopes.T)), (size, size))
        self._is_dense = 2 * upper.nnz > thresholds.MIN_DENSE_FRACTION * size**2
        self._coupling_count = upper.nnz
        self._biases = biases[:, None].astype(self.dtype)
        self._upper = (upper.toarray() if self._is_dense else upper).astype(self.dtype)
        couplings = self._upper + self._upper.T
        self._block_couplings = [couplings[block] for block in self.blocks]

    @property
    def sweep_seconds(self) -> float:
        size = len(self.cardinalities)
        return 1e-9 * (13 * size + 60 * len(self.blocks) + (0.1 * size**2 if self._is_dense else self._coupling_count))

    def log_prob(self, x: Positions) -> Float[np.ndarray, " n"]:
        fields = self._upper @ x.T
        fields += self._biases
        fields *= x.T
        return fields.sum(axis=0, dtype=float) + self._constant

    def iter_conditionals(
        self, columns: Columns, step: int = 1, rng: np.random.Generator | None = None
    ) -> Iterator[Conditional]:
        for block, couplings in zip(self.blocks[::step], self._block_couplings[::step]):
            logits = couplings @ columns
            logits += self._biases[block]
            yield Conditional(block, logits[None])


class _TableLookup(NamedTuple):
    """Rows of many tables, selected by the values of other variables."""

    strides: Any  # sparse [tables, v]
    offsets: Int[np.ndarray, "tables 1"]
    rows: Float[np.ndarray, "rows ..."]

    @classmethod
    def create(cls, groups: Sequence[tuple[np.ndarray, np.ndarray]], variable_count: int) -> _TableLookup:
        """Index each of `groups`, a pair of scopes [m, arity] and tables whose leading axes follow them."""
        matrices = []
        row_counts = []
        rows = []
        for scopes, tables in groups:
            count, arity = scopes.shape
            shape = tables.shape[1 : 1 + arity]
            entries = (np.tile(compute_strides(shape), count), scopes.ravel(), arity * np.arange(count + 1))
            matrices.append(sparse.csr_array(entries, (count, variable_count), np.float32))
            row_counts += [math.prod(shape)] * count
            rows.append(tables.reshape(-1, *tables.shape[1 + arity :]))
        offsets = np.cumsum([0, *row_counts[:-1]])[:, None]
        return cls(sparse.vstack(matrices, "csr"), offsets, np.concatenate(rows).astype(np.float32))

    def select_rows(self, columns: Columns) -> Float[np.ndarray, "tables n ..."]:
        indices = (self.strides @ columns).astype(int)
        indices += self.offsets
        return self.rows.take(indices, axis=0, mode="clip")


class TableDensity(_GraphDensity):
    """Any `graph`."""

    def __init__(self, graph: FactorGraph) -> None:
        super().__init__(graph)
        size = len(graph.cardinalities)
        self._lookup = _TableLookup.create(self._softened.groups, size)
        self._block_lookups = []
        for block in self.blocks:
            groups = [(np.zeros((1, 0), int), np.zeros((1, self.cardinalities[block[0]] - 1)))]
            owners = [np.zeros(1, int)]
            for scopes, tables in self._softened.groups:
                for axis, variables in enumerate(scopes.T):
                    if (is_member := np.isin(variables, block)).any():
                        moved = np.moveaxis(tables[is_member], 1 + axis, -1)
                        groups.append((np.delete(scopes[is_member], axis, 1), moved[..., 1:] - moved[..., :1]))
                        owners.append(np.searchsorted(block, variables[is_member]))
            rows = np.concatenate(owners)
            sums = sparse.csr_array(
                (np.ones(len(rows), self.dtype), (rows, np.arange(len(rows)))), (len(block), len(rows))
            )
            self._block_lookups.append((_TableLookup.create(groups, size), sums))

    @property
    def sweep_seconds(self) -> float:
        lookup_cost = sum(len(lookup.offsets) * (6 + lookup.rows.shape[1]) for lookup, _ in self._block_lookups)
        return 1e-9 * (lookup_cost + 8 * self.cardinalities.sum() + 100 * len(self.blocks))

    def log_prob(self, x: Positions) -> Float[np.ndarray, " n"]:
        return self._lookup.select_rows(x.T).sum(axis=0, dtype=float) + self._softened.log_constant

    def iter_conditionals(
        self, columns: Columns, step: int = 1, rng: np.random.Generator | None = None
    ) -> Iterator[Conditional]:
        for block, (lookup, sums) in zip(self.blocks[::step], self._block_lookups[::step]):
            rows = lookup.select_rows(columns)
            logits = (sums @ rows.reshape(len(rows), -1)).reshape(-1, *rows.shape[1:])
            yield Conditional(block, np.moveaxis(logits, 2, 0).copy())


def build_graph_density(graph: FactorGraph) -> GibbsDensity:
    """Return the fastest representation of `graph`."""
    is_quadratic = graph.cardinalities.max() <= 2 and all(group.scopes.shape[1] <= 2 for group in graph.groups)
    return QuadraticDensity(graph) if is_quadratic else TableDensity(graph)


class FactorProgram(NamedTuple):
    """A log density that can only be evaluated.

    Attributes:
        cardinalities: The number of values of each discrete variable.
        scopes: The discrete variables of each factor. The first factor has none.
        evaluate_factors: Returns the factors [n, f] at some positions, encoded by `log_values.encode_log_values`.
        evaluate_with_gradient: Returns those, and the gradient [n, c] of their sum in the continuous coordinates.
        cost: The number of array elements that one evaluation computes.
        initial_positions: Dispersed positions, at the scale of the prior.
    """

    cardinalities: Int[np.ndarray, " v"]
    scopes: Sequence[tuple[int, ...]]
    evaluate_factors: Callable[[Positions], np.ndarray]
    evaluate_with_gradient: Callable[[Positions], tuple[np.ndarray, np.ndarray]]
    cost: float
    initial_positions: Positions


def _choose_shifts(rng: np.random.Generator | None, cardinality: int, shape: tuple[int, ...]) -> np.ndarray:
    """Return the shifts from the current values to the candidates, modulo `cardinality` and with 0 first.

    A subset is an arithmetic progression with a log-uniform stride. The current value has a uniform position in it, so
    the subset is equally likely from each of its members.
    """
    count = thresholds.MAX_CANDIDATE_COUNT
    if rng is None or cardinality <= 2 * count:
        return np.arange(cardinality)[:, None, None]
    strides = ((cardinality // count + 1) ** rng.random(shape)).astype(int)
    positions = rng.integers(count, size=shape)
    return strides * ((np.arange(count)[:, None, None] + positions) % count - positions)


class ProgramDensity(GibbsDensity):
    """A `program`, whose conditionals take one evaluation for each value of each block."""

    dtype = np.float64

    def __init__(self, program: FactorProgram) -> None:
        super().__init__(program.cardinalities, program.scopes)
        self._program = program
        self.continuous_size = program.initial_positions.shape[1] - len(program.cardinalities)
        values = decode_log_values(program.evaluate_factors(program.initial_positions)[:, 1:])
        magnitude = np.abs(values).max(where=np.isfinite(values), initial=0)
        self._penalty = thresholds.BASE_PENALTY + math.log(self.cardinalities.sum()) + 2 * magnitude
        variables = np.array([variable for scope in program.scopes for variable in scope], int)
        factors = np.repeat(np.arange(len(program.scopes)), list(map(len, program.scopes)))
        shape = (len(self.cardinalities), len(program.scopes))
        incidence = sparse.csr_array((np.ones(len(factors)), (variables, factors)), shape)
        self._block_factors = []  # the factors that a block affects, the variable of each, and their sums by variable
        for block in self.blocks:
            owners, indices = incidence[block].nonzero()
            self._block_factors.append((indices, owners, incidence[block][:, indices]))

    @property
    def sweep_seconds(self) -> float:
        sizes = [self.cardinalities[block[0]] for block in self.blocks]
        count = thresholds.MAX_CANDIDATE_COUNT
        evaluation_count = 2 + sum(size - 1 if size <= 2 * count else count + size / 50 for size in sizes)
        evaluation_count += 12 * (self.continuous_size > 0)
        width = len(self.cardinalities) + self.continuous_size + len(self._program.scopes)
        return 1e-9 * evaluation_count * (self._program.cost + 5 * width + 800)

    def _soften_factors(self, encoded: Float[np.ndarray, "n f"]) -> Float[np.ndarray, "n f"]:
        """Return a penalty for each zero of a factor. The constant factor stays hard: no Gibbs move affects it."""
        if np.abs(encoded).max() < thresholds.SENTINEL_MARGIN * thresholds.UNDEFINED_LOG_VALUE:
            return encoded
        values = decode_log_values(encoded)
        penalties = self._penalty * np.maximum(count_zeros(encoded), 1)
        penalties[:, 0] = np.inf
        return np.where(np.isfinite(values), values, -penalties)

    def log_prob(self, x: Positions) -> Float[np.ndarray, " n"]:
        return self._soften_factors(self._program.evaluate_factors(x)).sum(axis=1)

    def log_prob_and_grad(self, x: Positions) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        factors, gradient = self._program.evaluate_with_gradient(x)
        padded = np.zeros(x.shape)
        padded[:, len(self.cardinalities) :] = np.where(np.isfinite(gradient), gradient, 0)
        return self._soften_factors(factors).sum(axis=1), padded

    def iter_conditionals(
        self, columns: Columns, step: int = 1, rng: np.random.Generator | None = None
    ) -> Iterator[Conditional]:
        position = columns.T.copy()
        factors = self._soften_factors(self._program.evaluate_factors(position)).T.copy()
        for block, (indices, owners, sums) in zip(self.blocks[::step], self._block_factors[::step]):
            cardinality = self.cardinalities[block[0]]
            current = columns[block].astype(int)
            shifts = _choose_shifts(rng, cardinality, current.shape)
            values = (current + shifts) % cardinality
            by_shift = [factors[indices]]  # the first shift is 0, which needs no evaluation
            for shifted in values[1:]:
                position[:, block] = shifted.T
                by_shift.append(self._soften_factors(self._program.evaluate_factors(position)).T[indices])
            log_probs = np.zeros((cardinality, *current.shape))
            np.put_along_axis(log_probs, values, [sums @ (each - by_shift[0]) for each in by_shift], axis=0)
            is_candidate = np.zeros(log_probs.shape, bool)
            np.put_along_axis(is_candidate, values, True, axis=0)
            yield Conditional(block, log_probs[1:] - log_probs[0], is_candidate if len(values) < cardinality else None)
            position[:, block] = columns[block].T
            chosen = (values == columns[block]).argmax(axis=0)
            factors[indices] = np.take_along_axis(np.array(by_shift), chosen[None, owners], axis=0)[0]

    def is_feasible(self, x: Positions) -> Bool[np.ndarray, " n"]:
        return np.isfinite(decode_log_values(self._program.evaluate_factors(x).sum(axis=1)))

    def is_undefined(self, x: Positions) -> Bool[np.ndarray, " n"]:
        return np.isnan(decode_log_values(self._program.evaluate_factors(x).sum(axis=1)))
