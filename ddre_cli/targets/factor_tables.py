"""The tables of a model's factors, from evaluations of all the factors at a few states, the probes."""

import itertools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import sparse

from ddre_cli.discrete import thresholds as discrete_thresholds
from ddre_cli.discrete.batched_elimination import compute_strides
from ddre_cli.discrete.factor_graph import Factor, FactorGraph, FactorGroup, split_factors, stack_factors
from ddre_cli.discrete.log_values import decode_log_values
from ddre_cli.discrete.ordering import color_variables
from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets.factor_extraction import Factorization, FactorKind

logger = logging.getLogger(__name__)

type States = Int[np.ndarray, "n v"]
type Evaluator = Callable[[States], np.ndarray]  # has one row of results for each state


class ProbePlan(NamedTuple):
    """States at which each factor takes each of its values. The tables' entries are concatenated in row-major order."""

    probes: States
    entry_probes: Int[np.ndarray, " entries"]  # a probe at which each entry is the value of its factor
    entry_factors: Int[np.ndarray, " entries"]


def count_table_entries(cardinalities: Int[np.ndarray, " v"], scope: Sequence[int]) -> float:
    """Return the size of a table over `scope`, or infinity if it is far too large to store."""
    return math.prod(cardinalities[list(scope)].tolist()) if len(scope) < thresholds.MAX_TABLE_ARITY else math.inf


def sample_uniform_states(rng: np.random.Generator, cardinalities: Int[np.ndarray, " v"], count: int) -> States:
    """Return `count` states of variables with `cardinalities`, using `rng`."""
    return rng.integers(cardinalities, size=(count, len(cardinalities)))


def plan_probes(
    cardinalities: Int[np.ndarray, " v"], scopes: Sequence[tuple[int, ...]], max_probe_count: float
) -> ProbePlan | None:
    """Choose probes: every combination of values of the color classes, or else random states until they suffice.

    Args:
        cardinalities: The number of values of each variable.
        scopes: The variables of each factor.
        max_probe_count: The number of evaluations allowed.

    Returns:
        The plan, or None if it would need more.
    """
    sizes = [count_table_entries(cardinalities, scope) for scope in scopes]
    max_probe_count = min(max_probe_count, thresholds.MAX_PROBE_ELEMENTS / max(len(scopes), len(cardinalities)))
    if max(sizes) > max_probe_count:
        return None
    colors = color_variables(len(cardinalities), scopes)
    color_sizes = np.ones(colors.max() + 1, int)
    np.maximum.at(color_sizes, colors, cardinalities)
    random_count = max(sizes) * (math.log(sum(sizes)) + thresholds.PROBE_COVERAGE_MARGIN)
    product_count = count_table_entries(color_sizes, range(len(color_sizes)))
    if min(product_count, random_count) > max_probe_count:
        return None
    if product_count <= random_count:
        probes = np.indices(color_sizes, np.int32).reshape(len(color_sizes), -1).T[:, colors] % cardinalities
    else:
        probes = sample_uniform_states(np.random.default_rng(0), cardinalities, math.ceil(random_count))
    strides = [stride for scope in scopes for stride in compute_strides(cardinalities[list(scope)].tolist())]
    columns = list(itertools.chain.from_iterable(scopes))
    row_starts = np.cumsum([0, *map(len, scopes)])
    stride_matrix = sparse.csr_array((strides, columns, row_starts), (len(scopes), len(cardinalities)), int)
    offsets = np.cumsum([0, *sizes])
    entry_probes = np.full(offsets[-1], len(probes))
    np.minimum.at(entry_probes, stride_matrix @ probes.T + offsets[:-1, None], np.arange(len(probes)))
    if entry_probes.max() == len(probes):
        return None
    used, entry_probes = np.unique(entry_probes, return_inverse=True)
    return ProbePlan(probes[used], entry_probes, np.repeat(np.arange(len(scopes)), sizes))


def _list_single_changes(cardinalities: Int[np.ndarray, " v"]) -> tuple[np.ndarray, np.ndarray]:
    """Return each variable and value that differs from the state of zeros."""
    variables, values = np.nonzero(np.arange(1, cardinalities.max()) < cardinalities[:, None])
    return variables, values + 1


def _evaluate_changes(
    evaluate: Evaluator, variable_count: int, variables: Int[np.ndarray, "n m"], values: Int[np.ndarray, "n m"]
) -> np.ndarray:
    """Evaluate the states that are zero except for `values` at `variables`, one for each row."""
    results = []
    chunk_size = max(thresholds.PROBE_CHUNK_ELEMENTS // variable_count, 1)
    for start in range(0, len(variables), chunk_size):
        rows = slice(start, start + chunk_size)
        states = np.zeros((len(variables[rows]), variable_count), int)
        np.put_along_axis(states, variables[rows], values[rows], axis=1)
        results.append(evaluate(states))
    return np.concatenate(results)


def _compute_main_effects(evaluate: Evaluator, cardinalities: Int[np.ndarray, " v"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the result at the state of zeros, and its change for each variable and value, with shape [v, k, ...]."""
    variables, values = _list_single_changes(cardinalities)
    base = evaluate(np.zeros((1, len(cardinalities)), int))[0]
    effects = np.zeros((len(cardinalities), cardinalities.max(), *base.shape))
    changed = _evaluate_changes(evaluate, len(cardinalities), variables[:, None], values[:, None])
    effects[variables, values] = changed - base
    return base, effects


def _crop_tables(cardinalities: np.ndarray, scopes: np.ndarray, tables: np.ndarray) -> list[FactorGroup]:
    """Group `tables`, which are padded to the largest of `cardinalities`, by the true shapes of their `scopes`."""
    shapes, indices = np.unique(cardinalities[scopes], axis=0, return_inverse=True)
    return [
        FactorGroup(scopes[indices.ravel() == index], tables[indices.ravel() == index, *map(slice, shape)])
        for index, shape in enumerate(shapes)
    ]


def _tabulate_pairs(
    evaluate: Evaluator, cardinalities: np.ndarray, scopes: Sequence[tuple[int, ...]], max_probe_count: float
) -> FactorGraph | None:
    """Expand a pairwise function by first and second differences, over the pairs that share one of `scopes`."""
    max_cardinality = cardinalities.max()
    if max(map(len, scopes)) ** 2 / 2 * (max_cardinality - 1) ** 2 > max_probe_count:
        return None
    is_pair = np.zeros((len(cardinalities),) * 2, bool)
    for scope in scopes:
        is_pair[np.ix_(scope, scope)] = True
    pairs = np.argwhere(np.triu(is_pair, 1))
    if len(pairs) * (max_cardinality - 1) ** 2 > max_probe_count:
        return None
    base, effects = _compute_main_effects(evaluate, cardinalities)
    values = np.arange(max_cardinality)
    is_changed = (values > 0) & (values < cardinalities[pairs, None])
    rows, first, second = np.nonzero(is_changed[:, 0, :, None] & is_changed[:, 1, None])
    changed = _evaluate_changes(evaluate, len(cardinalities), pairs[rows], np.column_stack([first, second]))
    if not (np.isfinite(changed).all() and np.isfinite(effects).all()):
        return None
    interactions = changed - base - effects[pairs[rows, 0], first] - effects[pairs[rows, 1], second]
    tolerance = discrete_thresholds.INTERACTION_TOLERANCE * np.abs(changed).max()
    tables = np.zeros((len(pairs), max_cardinality, max_cardinality))
    tables[rows, first, second] = np.where(np.abs(interactions) > tolerance, interactions, 0)
    groups = _crop_tables(cardinalities, np.arange(len(cardinalities))[:, None], effects)
    return FactorGraph.create(cardinalities, groups + _crop_tables(cardinalities, pairs, tables), float(base))


def _tabulate_log_sums(evaluate_parts: Evaluator, cardinalities: np.ndarray) -> FactorGraph | None:
    """Write each term logaddexp(a, b) as the sum over a new binary variable, which selects a or b."""
    coefficients = evaluate_parts(np.zeros((1, len(cardinalities)), int))[0, 0]
    is_used = coefficients != 0
    entry_count = 2 * len(coefficients) * len(cardinalities) * cardinalities.max()
    if not np.all(coefficients[is_used] == 1) or entry_count > thresholds.MAX_PROBE_ELEMENTS:
        return None
    base, effects = _compute_main_effects(lambda states: evaluate_parts(states)[:, 1:, is_used], cardinalities)
    if not np.isfinite(effects).all():
        return None
    selectors = len(cardinalities) + np.arange(is_used.sum())
    pairs = np.array(list(itertools.product(range(len(cardinalities)), selectors)), int).reshape(-1, 2)
    cardinalities = np.append(cardinalities, np.full(len(selectors), 2))
    tables = np.moveaxis(effects, 3, 1).reshape(len(pairs), -1, 2)
    groups = [FactorGroup(selectors[:, None], base.T), *_crop_tables(cardinalities, pairs, tables)]
    return FactorGraph.create(cardinalities, groups)


def _tabulate_directly(
    evaluate: Evaluator, cardinalities: np.ndarray, scopes: Sequence[tuple[int, ...]], max_probe_count: float
) -> FactorGraph | None:
    if (plan := plan_probes(cardinalities, scopes, max_probe_count)) is None:
        return None
    entries = evaluate(plan.probes)[plan.entry_probes, plan.entry_factors]
    tables = np.split(entries, np.flatnonzero(np.diff(plan.entry_factors)) + 1)
    factors = (Factor(scope, table.reshape(cardinalities[list(scope)])) for scope, table in zip(scopes, tables))
    return FactorGraph.create(cardinalities, stack_factors(factors))


def tabulate_factors(
    factorization: Factorization, evaluate_factors: Evaluator, evaluate_log_sum_parts: Evaluator
) -> FactorGraph | None:
    """Build the factor graph of a model that has no continuous variable.

    Args:
        factorization: The model's factors.
        evaluate_factors: Applies `Factorization.compute_factors` to each state.
        evaluate_log_sum_parts: Applies `Factorization.compute_log_sum_parts` to each state.

    Returns:
        A graph whose leading variables have the model's distribution, with NaN in a table where a factor is undefined;
        or None if some factor is too wide for a table.
    """
    cardinalities = factorization.cardinalities
    max_probe_count = thresholds.MAX_TABULATION_COST / factorization.cost
    is_large = [
        count_table_entries(cardinalities, scope) > thresholds.SMALL_TABLE_ENTRIES for scope in factorization.scopes
    ]
    kinds = np.where(is_large, factorization.kinds, FactorKind.GENERAL)

    def select_factors(kind: FactorKind) -> tuple[Evaluator, list[tuple[int, ...]]]:
        indices = np.flatnonzero(kinds == kind)
        scopes = [factorization.scopes[index] for index in indices]
        return lambda states: decode_log_values(evaluate_factors(states)[:, indices]), scopes

    parts = []
    if np.any(kinds == FactorKind.LOG_SUM):
        kinds[factorization.kinds == FactorKind.LOG_SUM] = FactorKind.LOG_SUM
        if part := _tabulate_log_sums(evaluate_log_sum_parts, cardinalities):
            parts.append(part)
        else:
            kinds[kinds == FactorKind.LOG_SUM] = FactorKind.GENERAL
    if np.any(kinds == FactorKind.PAIRWISE):
        evaluate_pairwise, scopes = select_factors(FactorKind.PAIRWISE)
        if part := _tabulate_pairs(lambda x: evaluate_pairwise(x).sum(axis=1), cardinalities, scopes, max_probe_count):
            parts.append(part)
        else:
            kinds[kinds == FactorKind.PAIRWISE] = FactorKind.GENERAL
    evaluate_general, scopes = select_factors(FactorKind.GENERAL)
    if (part := _tabulate_directly(evaluate_general, cardinalities, scopes, max_probe_count)) is None:
        logger.info("A factor of %d variables is too wide for a table", max(map(len, scopes)))
        return None
    parts.append(part)
    groups = [group for part in parts for group in part.groups]
    return split_factors(FactorGraph.create(parts[0].cardinalities, groups, sum(part.log_constant for part in parts)))


def compute_marginal_log_prob(graph: FactorGraph, states: States) -> Float[np.ndarray, " n"]:
    """Return the log probability of `states` of the model's variables, with the selectors of `graph` summed out."""
    variable_count = states.shape[1]
    log_prob = np.full(len(states), graph.log_constant)
    selector_logits = np.zeros((2, len(graph.cardinalities), len(states)))
    for group in graph.groups:
        owners = group.scopes.max(axis=1)
        for value, logits in enumerate(selector_logits):
            padding = [(0, 0), (0, len(graph.cardinalities) - variable_count)]
            np.add.at(logits, owners, group.look_up_values(np.pad(states, padding, constant_values=value)).T)
    log_prob += selector_logits[0, :variable_count].sum(axis=0)
    return log_prob + np.logaddexp(*selector_logits[:, variable_count:]).sum(axis=0)
