"""Elimination orders and colorings of the interaction graph, in which each scope is a clique."""

import heapq
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from ddre_cli.discrete import thresholds

type Neighbors = list[set[int]]


class EliminationOrder(NamedTuple):
    """An order of all the variables, and its cost. Both counts are infinite if its search passed the size limit."""

    variables: list[int]
    max_message_entries: float
    total_entries: float

    @property
    def is_tractable(self) -> bool:
        """Whether exact elimination in this order is within the limits on memory and time."""
        return (
            self.max_message_entries <= thresholds.MAX_MESSAGE_ENTRIES
            and self.total_entries <= thresholds.MAX_ELIMINATION_ENTRIES
        )


def list_neighbors(variable_count: int, scopes: Iterable[Collection[int]]) -> Neighbors:
    """Return, for each of `variable_count` variables, the others with which it shares one of `scopes`."""
    neighbors: Neighbors = [set() for _ in range(variable_count)]
    for scope in scopes:
        for variable in scope:
            neighbors[variable].update(scope)
    return [adjacent - {variable} for variable, adjacent in enumerate(neighbors)]


def remove_variable(neighbors: Neighbors, variable: int) -> None:
    """Eliminate `variable` from `neighbors` in place, which joins its neighbors to each other."""
    for other in neighbors[variable]:
        neighbors[other] |= neighbors[variable]
        neighbors[other] -= {other, variable}


def color_variables(variable_count: int, scopes: Sequence[Collection[int]]) -> Int[np.ndarray, " v"]:
    """Return a greedy coloring of `variable_count` variables, in which those of each of `scopes` all differ."""
    used_colors: list[set[int]] = [set() for _ in scopes]
    first_free = [0] * len(scopes)
    scope_indices: list[list[int]] = [[] for _ in range(variable_count)]
    for index, scope in enumerate(scopes):
        for variable in scope:
            scope_indices[variable].append(index)
    colors = np.zeros(variable_count, int)
    for variable, indices in enumerate(scope_indices):
        start = max((first_free[index] for index in indices), default=0)
        taken = set().union(*(used_colors[index] for index in indices))
        colors[variable] = color = next(each for each in itertools.count(start) if each not in taken)
        for index in indices:
            used_colors[index].add(color)
            while first_free[index] in used_colors[index]:  # so that the set stays small for a wide scope
                used_colors[index].remove(first_free[index])
                first_free[index] += 1
    return colors


def _count_entries(sizes: Sequence[int], variables: Collection[int], max_entries: float) -> float:
    """Return the size of a table over `variables`, each with several values, or infinity above `max_entries`."""
    if len(variables) > math.log2(max_entries):
        return math.inf
    entries = math.prod(map(sizes.__getitem__, variables))
    return entries if entries <= max_entries else math.inf


def _measure_order(sizes: list[int], neighbors: Neighbors, variables: list[int]) -> EliminationOrder:
    neighbors = [set(each) for each in neighbors]
    max_entries = total_entries = 0.0
    for variable in variables:
        entries = _count_entries(sizes, neighbors[variable], thresholds.MAX_MESSAGE_ENTRIES)
        max_entries = max(max_entries, entries)
        total_entries += entries * sizes[variable]
        if entries == math.inf:
            break
        remove_variable(neighbors, variable)
    return EliminationOrder(variables, max_entries, total_entries)


def _order_by_min_fill(
    sizes: list[int], neighbors: Neighbors, weights: list[float], noise: list[float], entry_limit: float
) -> EliminationOrder:
    """Repeatedly eliminate the variable that adds the least edge weight, until a message exceeds `entry_limit`."""
    neighbors = [set(each) for each in neighbors]

    def compute_score(variable: int) -> tuple[float, float, int]:
        adjacent = neighbors[variable]
        entries = _count_entries(sizes, adjacent, entry_limit)
        if entries == math.inf:
            return math.inf, math.inf, variable
        fill = sum(
            weights[other] * (sum(map(weights.__getitem__, adjacent - neighbors[other])) - weights[other])
            for other in adjacent
        )
        return round(fill, 6) * noise[variable], entries, variable

    scores = {variable: compute_score(variable) for variable in range(len(sizes))}
    heap = sorted(scores.values())
    variables = []
    max_entries = total_entries = 0.0
    while scores and max_entries < math.inf:
        fill, entries, variable = score = heapq.heappop(heap)
        if scores.get(variable) != score:
            continue
        del scores[variable]
        variables.append(variable)
        max_entries = max(max_entries, entries)
        total_entries += entries * sizes[variable]
        remove_variable(neighbors, variable)
        adjacent = neighbors[variable]
        nearby = set().union(*(neighbors[other] for other in adjacent)) if 0 < fill < math.inf else set()
        for other in adjacent | {each for each in nearby if len(neighbors[each] & adjacent) > 1}:
            scores[other] = compute_score(other)
            heapq.heappush(heap, scores[other])
    return EliminationOrder(variables + sorted(scores), max_entries, total_entries)


def _order_by_breadth(neighbors: Neighbors) -> list[int]:
    """Return a breadth-first order from a peripheral variable of each component, which sweeps a lattice."""

    def traverse_component(start: int) -> list[int]:
        queue = [start]
        visited = {start}
        for variable in queue:
            unvisited = sorted(neighbors[variable] - visited, key=lambda other: len(neighbors[other]))
            queue += unvisited
            visited.update(unvisited)
        return queue

    order: dict[int, None] = {}
    for variable in range(len(neighbors)):
        if variable not in order:
            order |= dict.fromkeys(traverse_component(traverse_component(variable)[-1]))
    return list(order)


def find_elimination_order(cardinalities: Int[np.ndarray, " v"], scopes: Iterable[Collection[int]]) -> EliminationOrder:
    """Search for a cheap order: the given one, a breadth-first one, and min-fill with random restarts.

    Args:
        cardinalities: The number of values of each variable.
        scopes: The scope of each factor, without the variables that have one value.

    Returns:
        The cheapest tractable order, or else the min-fill order.
    """
    sizes = cardinalities.tolist()
    neighbors = list_neighbors(len(sizes), scopes)
    restart_cost = thresholds.ORDER_SEARCH_COST * len(sizes)
    given = _measure_order(sizes, neighbors, list(range(len(sizes))))
    if given.is_tractable and given.total_entries <= restart_cost / 10:
        return given

    unit_weights = [1.0] * len(sizes)
    weightings = [unit_weights, np.log(cardinalities).tolist()][: len(set(sizes) - {1}) or 1]
    entry_limit = thresholds.MAX_MESSAGE_ENTRIES * thresholds.ORDER_SEARCH_SLACK
    greedy = [_order_by_min_fill(sizes, neighbors, weights, unit_weights, entry_limit) for weights in weightings]
    sweeps = [given, _measure_order(sizes, neighbors, _order_by_breadth(neighbors))]
    rng = np.random.default_rng(0)
    for restart in range(1, thresholds.MAX_ORDER_SEARCH_STEPS // len(sizes)):
        least_entries = min(order.total_entries for order in greedy + sweeps)
        slack = thresholds.ORDER_SEARCH_SLACK / restart  # a restart is unlikely to gain more
        goal = min(least_entries, thresholds.MAX_ELIMINATION_ENTRIES)
        if restart * restart_cost > least_entries or min(order.total_entries for order in greedy) > slack * goal:
            break
        weights = weightings[restart % len(weightings)]
        noise = (1 + thresholds.ORDER_SCORE_NOISE * rng.random(len(sizes))).tolist()
        greedy.append(_order_by_min_fill(sizes, neighbors, weights, noise, min(least_entries, entry_limit)))
    tractable = [order for order in greedy + sweeps if order.is_tractable]
    return min(tractable or greedy, key=lambda order: order.total_entries)
