"""log Z of a discrete target: exact where an elimination order allows it, and otherwise by annealing."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.annealing import estimate_by_annealing
from ddre_cli.discrete.bidirectional import UNDEFINED_ADVICE, AnnealingFailure
from ddre_cli.discrete.densities import FactorProgram, GibbsDensity, Positions, ProgramDensity, build_graph_density
from ddre_cli.discrete.elimination import ExactSum
from ddre_cli.discrete.factor_graph import FactorGraph, FactorGroup, prune_values, split_factors
from ddre_cli.discrete.gibbs import GibbsKernel
from ddre_cli.discrete.mini_buckets import BoundedImportanceSum, MiniBuckets, estimate_by_mini_buckets
from ddre_cli.discrete.ordering import EliminationOrder, find_elimination_order
from ddre_cli.discrete.product_mixture import build_uniform
from ddre_cli.discrete.standardization import fit_standardization
from ddre_cli.discrete.work_budget import StoppingRule, WorkBudget
from ddre_cli.errors import BadInput
from ddre_cli.numerics.statistics import Estimate, compute_effective_size
from ddre_cli.progress import report_progress
from ddre_cli.sampling.defaults import SMC_STEP_COUNT
from ddre_cli.sampling.importance_sampling import compute_relative_weights, estimate_elbo, estimate_pareto_k
from ddre_cli.sampling.smc import run_tempered_smc

logger = logging.getLogger(__name__)

UNDEFINED_MESSAGE = f"target: the log density is NaN or +inf at some states. {UNDEFINED_ADVICE}"
ZERO_DENSITY_MESSAGE = "target: every state has zero density. Check the constraints and the observed values."


@dataclass(frozen=True)
class Marginals:
    """The probability of each value of each variable, padded with zeros, and the sample size behind them."""

    probabilities: Float[np.ndarray, "v k"]
    effective_sample_size: float  # infinite if they are exact

    @classmethod
    def from_samples(
        cls, states: Int[np.ndarray, "n v"], cardinality: int, weights: np.ndarray | None = None
    ) -> Marginals:
        """Return the frequencies in `states` of the values below `cardinality`, with optional `weights` [n]."""
        weights = np.ones(len(states)) if weights is None else weights
        totals = [np.bincount(column, weights, cardinality) for column in states.T]
        return cls(np.array(totals) / weights.sum(), compute_effective_size(weights))


@dataclass(frozen=True)
class DiscreteSolution:
    """The result of `solve_discrete`.

    Attributes:
        method: "exact", "mini_bucket", "mean_field" or "mean_field_mixture": the q that `elbo` is of.
        log_z: The estimate, or None if `failure_message` says why it is withheld.
        log_z_lower: A 95% lower confidence bound, which holds in either case.
        log_z_upper: A deterministic upper bound, or infinity.
        elbo: The ELBO of q.
        pareto_k: The tail shape of the forward weights, or NaN.
        sample: Returns positions from the target, for a generator and a count. None if `log_z` is.
        compute_marginals: Returns the marginals, or None if only samples can give them.
    """

    method: str
    log_z: Estimate | None
    log_z_lower: float
    log_z_upper: float = math.inf
    elbo: Estimate | None = None
    pareto_k: float = math.nan
    failure_message: str | None = None
    sample: Callable[[np.random.Generator, int], Positions] | None = None
    compute_marginals: Callable[[], Marginals | None] = lambda: None


def _solve_by_annealing(
    rng: np.random.Generator, density: GibbsDensity, initial_positions: Positions, budget: WorkBudget
) -> DiscreteSolution:
    result = estimate_by_annealing(rng, density, initial_positions, budget)
    if isinstance(result, AnnealingFailure):
        return DiscreteSolution("mean_field", None, -math.inf, failure_message=result.value)
    solution = DiscreteSolution(
        method="mean_field_mixture" if result.component_count > 1 else "mean_field",
        log_z=None,
        log_z_lower=result.estimate.forward.value - thresholds.MARKOV_BOUND_95,
        elbo=result.elbo,
        pareto_k=estimate_pareto_k(result.chains.log_weights),
    )
    if result.failure:
        return replace(solution, failure_message=result.failure.value)

    def compute_marginals() -> Marginals:
        states = result.chains.position[:, : len(density.cardinalities)].astype(np.int32)
        weights = compute_relative_weights(result.chains.log_weights)
        return Marginals.from_samples(states, density.cardinalities.max(), weights)

    log_z = result.estimate.bridge
    return replace(
        solution, log_z=log_z, log_z_lower=log_z.lower, sample=result.sample, compute_marginals=compute_marginals
    )


def _solve_program(rng: np.random.Generator, program: FactorProgram, rule: StoppingRule) -> DiscreteSolution:
    """Anneal, in standardized coordinates if the sweep is sequential anyway and some discrete variable sets a scale."""
    density = ProgramDensity(program)
    budget = WorkBudget.create(rule, density.sweep_seconds)
    standardization = None
    is_sequential = len(density.cardinalities) <= thresholds.MAX_STANDARDIZED_BLOCK_SIZE * len(density.blocks)
    if density.continuous_size and is_sequential:
        base = build_uniform(density, program.initial_positions)
        smc = run_tempered_smc(rng, GibbsKernel(), density, base, thresholds.STANDARDIZATION_PARTICLE_COUNT)
        budget.seconds -= SMC_STEP_COUNT * len(smc.betas) * len(smc.particles) * density.sweep_seconds
        standardization = fit_standardization(density.cardinalities, smc.particles)
    if standardization is None:
        return _solve_by_annealing(rng, density, program.initial_positions, budget)
    logger.info("The continuous coordinates are standardized given their discrete parents")
    program = standardization.transform_program(program)
    solution = _solve_by_annealing(rng, ProgramDensity(program), program.initial_positions, budget)
    if (sample_standardized := solution.sample) is None:
        return solution
    return replace(solution, sample=lambda rng, count: standardization.restore(sample_standardized(rng, count)))


def _summarize_importance_sum(result: BoundedImportanceSum) -> DiscreteSolution:
    states, log_weights = result.weighted
    return DiscreteSolution(
        method="mini_bucket",
        log_z=result.log_z,
        log_z_lower=result.log_z.lower,
        elbo=estimate_elbo(log_weights),
        pareto_k=estimate_pareto_k(log_weights),
        sample=result.sample,
        compute_marginals=lambda: Marginals.from_samples(
            states, int(states.max()) + 1, compute_relative_weights(log_weights)
        ),
    )


def _solve_approximately(
    rng: np.random.Generator, graph: FactorGraph, order: list[int], rule: StoppingRule
) -> DiscreteSolution:
    """Sample from mini-buckets in `order` if their bound is close, and otherwise anneal."""
    density = build_graph_density(graph)
    budget = WorkBudget.create(rule, density.sweep_seconds)
    log_upper_bound = math.inf
    if sum(len(group.scopes) for group in graph.groups) <= thresholds.MAX_MINI_BUCKET_FACTORS:
        report_progress("Bounding log Z", 0.12)
        log_upper_bound, result = estimate_by_mini_buckets(rng, graph, order, budget)
        if log_upper_bound == -math.inf:
            raise BadInput(ZERO_DENSITY_MESSAGE)
        if result and result.log_z.se <= thresholds.MAX_USABLE_STANDARD_ERROR:
            return replace(_summarize_importance_sum(result), log_z_upper=log_upper_bound)
    solution = _solve_by_annealing(rng, density, np.zeros((1, len(graph.cardinalities))), budget)
    return replace(solution, log_z_upper=log_upper_bound)


def _solve_exactly(graph: FactorGraph, order: EliminationOrder) -> DiscreteSolution:
    exact = ExactSum(graph, order.variables)
    if exact.log_z == -math.inf:
        raise BadInput(ZERO_DENSITY_MESSAGE)

    def compute_marginals() -> Marginals | None:
        is_cheap = order.total_entries <= thresholds.MAX_MARGINAL_ENTRIES
        probabilities = exact.compute_marginals() if is_cheap else None
        return None if probabilities is None else Marginals(probabilities, math.inf)

    log_z = Estimate(exact.log_z, 0.0)
    return DiscreteSolution(
        "exact", log_z, exact.log_z, exact.log_z, log_z, sample=exact.sample, compute_marginals=compute_marginals
    )


def _restore_values(solution: DiscreteSolution, original_indices: Int[np.ndarray, "v k"]) -> DiscreteSolution:
    """Express `solution`, of a graph that `prune_values` returned with `original_indices`, in the original values."""
    if (sample_pruned := solution.sample) is None:
        return solution

    def sample_states(rng: np.random.Generator, count: int) -> Positions:
        return original_indices[np.arange(len(original_indices)), sample_pruned(rng, count).astype(np.int32)]

    def compute_marginals() -> Marginals | None:
        if (marginals := solution.compute_marginals()) is None:
            return None
        probabilities = np.zeros(original_indices.shape)
        indices = original_indices[:, : marginals.probabilities.shape[1]]
        np.put_along_axis(probabilities, indices, marginals.probabilities, axis=1)
        return replace(marginals, probabilities=probabilities)

    return replace(solution, sample=sample_states, compute_marginals=compute_marginals)


def _replace_undefined(graph: FactorGraph, value: float) -> FactorGraph:
    groups = [FactorGroup(scopes, np.where(np.isnan(tables), value, tables)) for scopes, tables in graph.groups]
    return FactorGraph(graph.cardinalities, groups, graph.log_constant)


def _exclude_undefined(graph: FactorGraph) -> FactorGraph:
    """Return `graph` with zeros in place of its NaN entries, once the other factors are shown to rule those out."""
    if not math.isnan(graph.log_constant) and not any(np.isnan(group.tables).any() for group in graph.groups):
        return graph
    indicator_groups = [
        FactorGroup(scopes, np.where(np.isfinite(tables), 0, tables)) for scopes, tables in graph.groups
    ]
    indicators = FactorGraph(graph.cardinalities, indicator_groups, 0.0)
    undefined = thresholds.UNDEFINED_LOG_VALUE
    pruned, _ = prune_values(_replace_undefined(indicators, undefined))
    order = find_elimination_order(pruned.cardinalities, pruned.list_scopes())
    bound = (
        ExactSum(pruned, order.variables).log_z
        if order.is_tractable
        else MiniBuckets(pruned, order.variables, thresholds.MINI_BUCKET_ENTRIES[0]).log_upper_bound
    )
    if math.isnan(graph.log_constant) or bound > thresholds.SENTINEL_MARGIN * undefined:
        raise BadInput(UNDEFINED_MESSAGE)
    return _replace_undefined(graph, -math.inf)


def solve_discrete(
    rng: np.random.Generator, target: FactorGraph | FactorProgram, rule: StoppingRule
) -> DiscreteSolution:
    """Sum a discrete target, and integrate its continuous coordinates.

    Args:
        rng: The source of randomness.
        target: Its tables, or a program if it has none.
        rule: When annealing stops.

    Returns:
        The estimates, and a sampler.

    Raises:
        BadInput: If the tables show that the density is zero everywhere, or undefined at a possible state.
    """
    if isinstance(target, FactorProgram):
        return _solve_program(rng, target, rule)
    report_progress("Searching for an elimination order", 0.1)
    pruned, original_indices = prune_values(_exclude_undefined(target))
    graph = split_factors(pruned)
    scopes = graph.list_scopes()
    order = find_elimination_order(graph.cardinalities, scopes)
    logger.info(
        "%d variables, %d factors; elimination takes %.3g entries",
        len(order.variables),
        len(scopes),
        order.total_entries,
    )
    if order.is_tractable:
        return _restore_values(_solve_exactly(graph, order), original_indices)
    return _restore_values(_solve_approximately(rng, graph, order.variables, rule), original_indices)
