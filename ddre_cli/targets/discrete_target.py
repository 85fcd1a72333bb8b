"""A target of the discrete solver: its tables or its program, and the map from positions to the user's variables."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.discrete.densities import FactorProgram, Positions, ProgramDensity
from ddre_cli.discrete.factor_graph import FactorGraph
from ddre_cli.discrete.solver import UNDEFINED_MESSAGE
from ddre_cli.errors import BadInput
from ddre_cli.targets import factor_thresholds as thresholds
from ddre_cli.targets.factor_tables import sample_uniform_states
from ddre_cli.targets.variables import list_element_names
lazy from ddre_cli.targets.factory import Problem

logger = logging.getLogger(__name__)

type Row = Float[np.ndarray, " c"]


class DiscreteLayout(NamedTuple):
    """The discrete variables, flattened to scalars.

    Attributes:
        names: The name of each scalar.
        domains: The values of each.
        shapes: The shape of each variable, in the order of `names`.
    """

    names: list[str]
    domains: list[np.ndarray]
    shapes: Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class DiscreteTarget:
    """A target with discrete variables, and perhaps continuous ones.

    Attributes:
        layout: The discrete variables.
        names: The name of every scalar that is reported.
        continuous_size: The number of continuous coordinates.
        build_sum: Returns the solver's input, for a random generator and a row of conditioning values.
        compute_variables: Maps a row of conditioning values and the solver's positions to the scalars `names`.
    """

    layout: DiscreteLayout
    names: list[str]
    continuous_size: int
    build_sum: Callable[[np.random.Generator, Row], FactorGraph | FactorProgram]
    compute_variables: Callable[[Row, Positions], Float[np.ndarray, "n v"]]


def build_graph_target(graph: FactorGraph) -> DiscreteTarget:
    """Return the target of `graph`, whose variables are x[0], x[1], ... with values from 0."""
    shape = graph.cardinalities.shape
    names = list_element_names("x", shape)
    layout = DiscreteLayout(names, [np.arange(float(size)) for size in graph.cardinalities], {"x": shape})
    return DiscreteTarget(layout, names, 0, lambda rng, y: graph, lambda y, positions: positions.astype(float))


def describe_discrete_variables(problem: Problem) -> DiscreteLayout | None:
    """Return the discrete variables of `problem`, or None if it has none."""
    if not (sites := problem.sites) or not sites.state_space.domains:
        return None
    names = []
    offset = 0
    for name, shape in sites.shapes.items():
        if name in sites.state_space.slices:
            names += problem.variables.names[offset : offset + math.prod(shape)]
        offset += math.prod(shape)
    shapes = {name: sites.shapes[name] for name in sites.state_space.slices}
    return DiscreteLayout(names, sites.state_space.list_domains(), shapes)


def build_model_target(problem: Problem) -> DiscreteTarget:
    """Return the target of `problem`, which must be a model with discrete variables."""
    sites = problem.sites
    layout = describe_discrete_variables(problem)
    if sites is None or layout is None:
        raise TypeError("problem must have discrete variables.")
    evaluator = sites.factorize()
    factorization = evaluator.factorization

    def build_sum(rng: np.random.Generator, y: Row) -> FactorGraph | FactorProgram:
        if not sites.continuous_size and (graph := evaluator.build_graph(y)):
            return graph
        count = thresholds.INITIAL_POSITION_COUNT
        positions = sample_uniform_states(rng, factorization.cardinalities, count).astype(float)
        if sites.continuous_size:
            positions = np.hstack([positions, problem.density.condition(y).sample_initial_points(rng, count)])
        program = evaluator.build_program(y, positions)
        if not sites.continuous_size and ProgramDensity(program).is_undefined(positions).any():
            raise BadInput(UNDEFINED_MESSAGE)
        return program

    def look_up_values(y: Row, positions: Positions) -> Float[np.ndarray, "n v"]:
        variables = np.arange(len(layout.names))
        return factorization.domains[variables, positions[:, : len(variables)].astype(np.int32)]

    evaluate_model = evaluator.compile_function(
        lambda u, y, state: sites.compute_variables(problem.constants, u, y, factorization.get_values(state))
    )

    def compute_variables(y: Row, positions: Positions) -> Float[np.ndarray, "n v"]:
        return evaluate_model(y, positions[:, : len(layout.names) + sites.continuous_size])  # without any selectors

    names = problem.variables.names
    logger.info("Model: %d discrete variables in %d factors", len(layout.names), len(factorization.scopes))
    return DiscreteTarget(
        layout, names, sites.continuous_size, build_sum, look_up_values if names == layout.names else compute_variables
    )
