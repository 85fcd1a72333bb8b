"""A NumPyro model as a density over one unconstrained vector, with its discrete variables summed out."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float
from numpyro import distributions as dist
from numpyro.ops.provenance import eval_provenance

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.numerics.types import Array, PyTree
from ddre_cli.targets.constraint_specs import REAL_LINE, VariableSpec
from ddre_cli.targets.constraints import describe_constraint, get_bounds
from ddre_cli.targets.custom_distributions import OrderStatistics
from ddre_cli.targets.enumeration import (
    StateSpace,
    cast_discrete_value,
    is_enumerated,
    list_integer_range,
    select_state,
)
from ddre_cli.targets.factor_thresholds import MAX_ENUMERATED_STATES
from ddre_cli.targets.latents import (
    COARSE_SATURATION,
    SATURATION,
    Latent,
    Saturation,
    build_prior_transform,
    compute_initial_coordinates,
    compute_log_prior,
    constrain_value,
    is_log_space,
    is_vague,
    sample_prior,
    unconstrain_sample,
)
from ddre_cli.targets.nesting import get_support, has_point_mass, is_discrete, unwrap_distribution, walk_distributions
from ddre_cli.targets.observations import ObservationSummary, summarize_observations
from ddre_cli.targets.tracing import (
    Model,
    Site,
    Trace,
    compute_site_log_probability,
    derive_site_key,
    disable_validation,
    get_prior,
    get_site_weights,
    is_factor,
    is_imputed_site,
    select_scan_step,
    trace_model,
)
lazy from ddre_cli.targets.factor_evaluation import FactorEvaluator, factorize_model
lazy from ddre_cli.targets.marginalization import Marginalization, plan_marginalization

type Point = Float[Array, "d"]
type Row = Float[Array, "c"]
type Scalar = Float[Array, ""]


def _is_normalized(distribution: dist.Distribution) -> bool:
    """Whether `distribution` is known to integrate to 1, unlike a user's class, a factor or a Delta's `log_density`."""
    is_from_numpyro = type(distribution).__module__.startswith("numpyro.")
    return isinstance(distribution, OrderStatistics) or (
        is_from_numpyro and not isinstance(distribution, dist.Unit | dist.Delta)
    )


class ModelSites:
    """The sample sites of a model, and the functions of one point that are built from them.

    The methods that take `constants` are pure, to be mapped and compiled by the caller. In all of them, `constants` is
    the model's first argument, `u` [d] is the unconstrained vector, `y` [c] holds the conditioning values, and `state`
    is a row of `states`.

    Args:
        model: The model.
        constants: Its first argument.
        y: Any valid conditioning values.

    Attributes:
        latents: The continuous variables.
        shapes: The shape of every variable that is reported.
        observed: Whether each observed site is discrete.
        continuous_size: The number of coordinates that `latents` takes.
        state_space: The discrete variables.
        is_enumerated: Whether their joint states are few enough to list.
        states: Those states, or else only the first and the last, with shape [state count, element count].
        is_sum_cheap: Whether there are very few states, or elimination sums them beside continuous variables.
        is_summed: Whether `compute_log_density` sums over every state. If not, it sums over `states` only, and the
            model needs the discrete solver.
        has_proper_prior: Whether no latent site is improper, masked or scaled, at any depth.
        max_log_z: An upper bound on log Z: 0 if Z is a probability, and otherwise infinity.

    Raises:
        BadInput: If a site can be neither integrated nor summed, or the model exceeds a limit.
    """

    def __init__(self, model: Model, constants: PyTree, y: np.ndarray) -> None:
        self.model = model
        self.latents: dict[str, Latent] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.observed: dict[str, bool] = {}
        self.continuous_size = 0
        self.has_proper_prior = True
        self.max_log_z = 0.0
        self.state_space = StateSpace()
        self._weighted_sites: dict[str, bool] = {}  # latent sites with a mask or a scale, and whether each is imputed
        self._is_discarded: dict[str, np.ndarray] = {}  # the elements of discrete sites that `obs_mask` replaces
        jax.eval_shape(self._discover_sites, constants, y, 0.0)
        self._resolve_weights(constants, y)
        self._resolve_domains(constants, y)
        self._constants = constants
        self._y = y
        self._factor_evaluators: dict[tuple[bool, Saturation], FactorEvaluator] = {}
        self._marginalizations: dict[tuple[bool, Saturation], Marginalization | None] = {}
        self.is_enumerated = self.state_space.count_states() <= limits.MAX_DISCRETE_STATES
        self.states = self.state_space.list_states() if self.is_enumerated else self.state_space.list_extreme_states()
        if self.state_space.domains:
            for state in self.states[[0, -1]]:  # concrete, so that an index out of range raises
                jax.eval_shape(partial(self._evaluate_sites, state=state), constants, np.zeros(self.dim), y)
        self.is_sum_cheap = self._has_few_states or self._plan_marginalization() is not None
        self.is_summed = self.is_sum_cheap or self.is_enumerated

    @property
    def _has_few_states(self) -> bool:
        return self.is_enumerated and len(self.states) <= MAX_ENUMERATED_STATES

    @property
    def dim(self) -> int:
        """The length of `u`. A target with no continuous variable has one auxiliary standard normal coordinate."""
        return max(self.continuous_size, 1)

    def _trace_model(self, constants: PyTree, y: Row, get_value: Callable[[Site, dist.Distribution], Array]) -> Trace:
        """Run the model, with `get_value(site, prior)` for each latent site that is not a point mass."""

        def get_any_value(site: Site, prior: dist.Distribution) -> Array:
            base = unwrap_distribution(prior)
            return jnp.broadcast_to(base.v, prior.shape()) if isinstance(base, dist.Delta) else get_value(site, prior)

        return trace_model(self.model, constants, y, get_any_value)

    @disable_validation()
    def _discover_sites(self, constants: PyTree, y: Row, placeholder: Scalar) -> None:
        """Record every site. `placeholder` is traced, so a bound is concrete only if no variable affects it."""

        def get_value(site: Site, prior: dist.Distribution) -> Array:
            if is_enumerated(prior):
                return cast_discrete_value(prior, jnp.full(prior.shape(), placeholder))
            if has_point_mass(prior):
                raise BadInput(
                    f"target: the prior of '{site['name']}' has a point mass inside a continuous support, so it has no "
                    "density. Select the point mass with a discrete parameter, as in z * slab with z ~ Bernoulli(0.1)."
                )
            transform = build_prior_transform(prior)
            return transform(jnp.full(transform.inverse_shape(prior.shape()), placeholder))

        trace = self._trace_model(constants, y, get_value)
        for name, site in trace.items():
            if site["type"] == "sample":
                self._add_sample_site(name, site, is_imputed=is_imputed_site(name, trace))
        self.shapes |= {
            name: jnp.shape(site["value"]) for name, site in trace.items() if site["type"] == "deterministic"
        }

    def _add_sample_site(self, name: str, site: Site, *, is_imputed: bool) -> None:
        distributions = list(walk_distributions(site["fn"]))
        is_proper = not any(isinstance(each, dist.ImproperUniform) for each in distributions)
        self.has_proper_prior &= is_proper
        is_normalized = site["scale"] is None and all(map(_is_normalized, distributions))
        if not (is_proper and is_normalized and (not site["is_observed"] or is_discrete(site["fn"]))):
            self.max_log_z = np.inf
        if site["is_observed"]:
            if not is_factor(site):
                self.observed[name] = is_discrete(site["fn"])
            return
        prior = get_prior(site)
        self.shapes[name] = tuple(map(int, jnp.shape(site["value"])))
        if isinstance(unwrap_distribution(prior), dist.Delta):
            return
        if get_site_weights(site) is not None:
            self._weighted_sites[name] = is_imputed
        if is_enumerated(prior):
            self.state_space.add_variable(name, prior, math.prod(self.shapes[name]))
            return
        shape = tuple(map(int, build_prior_transform(prior).inverse_shape(self.shapes[name])))
        support = describe_constraint(get_support(prior))
        self.latents[name] = Latent(self.continuous_size, shape, support, is_proper, is_log_space(prior), is_imputed)
        self.continuous_size += math.prod(shape)
        enforce_limit(
            self.continuous_size,
            limits.MAX_TARGET_DIMENSIONS,
            f"target: dimensions, with '{name}'",
            "Marginalize some variables analytically.",
        )

    def _resolve_weights(self, constants: PyTree, y: np.ndarray) -> None:
        """Evaluate the masks and scales of latent sites, which decide whether their priors are proper."""

        @disable_validation()
        def get_weights(constants: PyTree, u: Point, y: Row, state: Array) -> dict[str, Array | None]:
            trace = self._trace_point(constants, u, y, state)
            return {name: get_site_weights(trace[name]) for name in self._weighted_sites}

        if not self._weighted_sites:
            return
        state = np.zeros(len(self.state_space.domains))
        arguments = {"constants": constants, "u": np.zeros(self.dim), "y": y, "state": state}
        dependencies = eval_provenance(get_weights, **arguments)
        for name, weights in jax.device_get(jax.jit(get_weights)(**arguments)).items():
            is_imputed = self._weighted_sites[name]
            is_fixed = not dependencies[name] & {"u", "state"}
            if is_imputed and name in self.state_space.slices:
                if not is_fixed:
                    raise BadInput(f"target: the obs_mask of the discrete site '{name}' must not depend on a variable.")
                self._is_discarded[name] = weights.ravel() == 0
            is_proper = np.isin(weights, (0, 1)).all() if is_imputed else is_fixed and np.all(weights == 1)
            if not is_proper:
                self.has_proper_prior = False
                self.max_log_z = np.inf
                if name in self.latents:
                    self.latents[name] = self.latents[name]._replace(is_proper=False)

    @disable_validation()
    def _compute_range(self, name: str, constants: PyTree, u: Point, y: Row, state: Array) -> Float[Array, "2"]:
        """Return the least lower bound and the greatest upper bound of the discrete variable `name`."""
        lower, upper = get_bounds(get_support(get_prior(self._trace_point(constants, u, y, state)[name])))
        return jnp.array([jnp.min(lower), jnp.max(upper)], float)

    def _resolve_domains(self, constants: PyTree, y: np.ndarray) -> None:
        """In model order, give each discrete site the union of its ranges over the states of the earlier ones."""
        u = np.zeros(self.dim)
        for name in self.state_space.slices:
            if not self.state_space.has_domain(name):
                states = self.state_space.list_extreme_states()
                compute_range = partial(self._compute_range, name)
                dependencies = eval_provenance(compute_range, constants=constants, u=u, y=y, state=states[0])
                if dependencies & {"u", "y"}:
                    raise BadInput(
                        f"target: the range of the discrete '{name}' depends on a continuous or given value, "
                        "so it has no fixed, finite set of values to sum over."
                    )
                if "state" in dependencies:
                    states = self.state_space.list_preceding_states(name)
                ranges = np.asarray(jax.jit(jax.vmap(compute_range, (None, None, None, 0)))(constants, u, y, states))
                domain = list_integer_range(name, np.nanmin(ranges[:, 0]), np.nanmax(ranges[:, 1]))
                self.state_space.set_domain(name, domain)
            if name in self._is_discarded:
                self.state_space.fix_elements(name, self._is_discarded[name])

    def _trace_point(
        self,
        constants: PyTree,
        u: Point,
        y: Row,
        state: Array,
        saturation: Saturation = SATURATION,
        map_coordinates: Callable[[dist.Distribution, Array], Array] = lambda prior, coordinates: coordinates,
    ) -> Trace:
        """Trace the model at one point. `map_coordinates(prior, coordinates)` may replace each latent's coordinates."""

        def get_value(site: Site, prior: dist.Distribution) -> Array:
            name = site["name"]
            if name in self.state_space.slices:
                stacked = state[self.state_space.slices[name]].reshape(self.shapes[name])
                return cast_discrete_value(prior, select_scan_step(site, stacked).reshape(prior.shape()))
            shape = build_prior_transform(prior).inverse_shape(prior.shape())
            coordinates = select_scan_step(site, self.latents[name].get_coordinates(u)).reshape(shape)
            return constrain_value(prior, map_coordinates(prior, coordinates), saturation)

        return self._trace_model(constants, y, get_value)

    @disable_validation()
    def _evaluate_sites(
        self, constants: PyTree, u: Point, y: Row, state: Array, saturation: Saturation = SATURATION
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """Return each sample site's log probabilities, including log Jacobians, and each variable's value."""
        trace = self._trace_point(constants, u, y, state, saturation)
        log_probs = {
            name: compute_log_prior(site, self.latents[name], self.latents[name].get_coordinates(u))
            if name in self.latents
            else compute_site_log_probability(site)
            for name, site in trace.items()
            if site["type"] == "sample"
        }
        return log_probs, {name: trace[name]["value"] for name in self.shapes}

    def factorize(self, *, prior_only: bool = False, saturation: Saturation = SATURATION) -> FactorEvaluator:
        """Return the factors of the joint log density. The options are those of `compute_log_density`."""

        def compute_joint_log_density(u: Point, y: Row, state: Array) -> Scalar:
            log_probs, _ = self._evaluate_sites(self._constants, u, y, state, saturation)
            terms = (jnp.sum(each) for name, each in log_probs.items() if name in self.shapes or not prior_only)
            return sum(terms, jnp.zeros(()))

        if (key := (prior_only, saturation)) not in self._factor_evaluators:
            domains = self.state_space.list_domains()
            with jax.core.eval_context():  # the caller may be tracing
                evaluator = factorize_model(compute_joint_log_density, domains, self.continuous_size, self._y)
            self._factor_evaluators[key] = evaluator
        return self._factor_evaluators[key]

    def _plan_marginalization(
        self, *, prior_only: bool = False, saturation: Saturation = SATURATION
    ) -> Marginalization | None:
        """Return the plan to sum by elimination beside continuous variables, if it is needed and is cheap."""
        if not self.continuous_size or self._has_few_states:
            return None
        if (key := (prior_only, saturation)) not in self._marginalizations:
            factorization = self.factorize(prior_only=prior_only, saturation=saturation).factorization
            self._marginalizations[key] = plan_marginalization(factorization)
        return self._marginalizations[key]

    def compute_variables(self, constants: PyTree, u: Point, y: Row, state: Array) -> Float[Array, "v"]:
        """Return the variables of `shapes` at `u`, `y` and `state`, flattened and concatenated."""
        _, values = self._evaluate_sites(constants, u, y, state)
        return jnp.concat([jnp.ravel(value).astype(float) for value in values.values()])

    def _evaluate_states(
        self, constants: PyTree, u: Point, y: Row, *, prior_only: bool = False, saturation: Saturation = SATURATION
    ) -> tuple[Float[Array, "states"], Float[Array, "states v"]]:
        """Return the log density and the flattened variables, for each state."""

        def evaluate_state(state: Array) -> tuple[Array, Array]:
            log_probs, values = self._evaluate_sites(constants, u, y, state, saturation)
            terms = [jnp.sum(each) for name, each in log_probs.items() if name in self.shapes or not prior_only]
            terms.append(jnp.zeros(()) if self.continuous_size else -(u[0] ** 2 + math.log(2 * math.pi)) / 2)
            # Where one site has zero density, the arguments of the others may be undefined without consequence.
            total = jnp.where(jnp.isneginf(jnp.array(terms)).any(), -np.inf, sum(terms))
            return total, jnp.concat([jnp.ravel(value).astype(float) for value in values.values()])

        if self.state_space.domains:
            return jax.vmap(evaluate_state)(self.states)
        return jax.tree.map(lambda array: array[None], evaluate_state(self.states[0]))

    def compute_log_density(
        self, constants: PyTree, u: Point, y: Row, *, prior_only: bool = False, saturation: Saturation = SATURATION
    ) -> Scalar:
        """Evaluate the log density at one point, summed over the states.

        Args:
            constants: The model's first argument.
            u: The unconstrained vector.
            y: The conditioning values.
            prior_only: Whether to omit the observed sites and the factors.
            saturation: The limits on values whose prior is evaluated in log space.

        Returns:
            The log density, which is NaN where the model's is undefined.
        """
        if marginalization := self._plan_marginalization(prior_only=prior_only, saturation=saturation):
            return marginalization.compute_log_density(u, y)
        log_densities, _ = self._evaluate_states(constants, u, y, prior_only=prior_only, saturation=saturation)
        return jax.nn.logsumexp(log_densities) if self.state_space.domains else log_densities[0]

    def compute_coarse_log_density(self, constants: PyTree, u: Point, y: Row) -> Scalar:
        """Return `compute_log_density(constants, u, y)` with values that saturate earlier, to test their effect."""
        return self.compute_log_density(constants, u, y, saturation=COARSE_SATURATION)

    def constrain_point(self, constants: PyTree, u: Point, y: Row, uniform: Scalar) -> Float[Array, "v"]:
        """Map one point to the variables.

        Args:
            constants: The model's first argument.
            u: The unconstrained vector.
            y: The conditioning values.
            uniform: A number in [0, 1), which selects the state from its exact conditional distribution.

        Returns:
            The variables of `shapes`, flattened and concatenated.
        """
        if marginalization := self._plan_marginalization():
            key = jax.random.key(jax.lax.bitcast_convert_type(uniform, np.int64))
            return self.compute_variables(constants, u, y, marginalization.sample_values(key, u, y))
        log_densities, values = self._evaluate_states(constants, u, y)
        if not self.state_space.domains:
            return values[0]
        return values[select_state(log_densities, uniform)]

    @disable_validation()
    def compute_initial_point(self, constants: PyTree, noise: Point, y: Row) -> Point:
        """Map noise to a point at which to start a search.

        Args:
            constants: The model's first argument.
            noise: A standard normal vector.
            y: The conditioning values.

        Returns:
            An unconstrained vector with roughly the location and scale of the prior.
        """
        trace = self._trace_point(constants, noise, y, self.states[0], map_coordinates=compute_initial_coordinates)
        # Recomputed from the trace, because a value that is computed inside `scan` cannot be collected there.
        chunks = [
            compute_initial_coordinates(get_prior(trace[name]), latent.get_coordinates(noise)).ravel()
            for name, latent in self.latents.items()
        ]
        return jnp.concat(chunks) if chunks else noise

    @disable_validation()
    def sample_joint(self, constants: PyTree, key: Array, y: Row) -> tuple[Point, dict[str, Array]]:
        """Sample the prior, and then the observed sites.

        Args:
            constants: The model's first argument.
            key: A random key.
            y: The conditioning values.

        Returns:
            The unconstrained vector, and the simulated value of each observed site.
        """
        trace = self._trace_model(constants, y, lambda site, prior: prior.sample(derive_site_key(key, site)))
        chunks = [
            unconstrain_sample(jax.random.fold_in(key, index), trace[name], latent).ravel()
            for index, (name, latent) in enumerate(self.latents.items())
        ]
        simulated = {name: trace[name]["fn"].sample(derive_site_key(key, trace[name])) for name in self.observed}
        return jnp.concat(chunks), simulated

    @disable_validation()
    def has_vague_prior(self, constants: PyTree, u: Point, y: Row) -> Bool[Array, ""]:
        """Whether, given `constants`, `u` and `y`, the prior of some variable spans tens of orders of magnitude."""
        trace = self._trace_point(constants, u, y, self.states[0])
        return jnp.array([is_vague(trace[name]["fn"]) for name in self.latents]).any()

    @disable_validation()
    def sample_log_likelihood(self, constants: PyTree, seed: Array, y: Row) -> Scalar:
        """Evaluate the log likelihood at one sample from the prior.

        Args:
            constants: The model's first argument.
            seed: The integer that selects the sample.
            y: The conditioning values.

        Returns:
            The log of an unbiased estimate of Z.
        """
        key = jax.random.key(seed)
        trace = self._trace_model(constants, y, lambda site, prior: sample_prior(derive_site_key(key, site), prior))
        observed = [site for site in trace.values() if site["type"] == "sample" and site["is_observed"]]
        return sum((jnp.sum(compute_site_log_probability(site)) for site in observed), jnp.zeros(()))

    def find_unscaled_coordinates(self) -> Bool[np.ndarray, "d"]:
        """Return which coordinates have neither a proper prior nor a bound to set their scale."""
        is_unscaled = np.zeros(self.dim, bool)
        for latent in self.latents.values():
            is_unscaled[latent.indices] = not latent.is_proper and latent.support == REAL_LINE
        return is_unscaled

    def describe_variables(self) -> list[VariableSpec] | None:
        """Return the spec of each variable, or None unless all are continuous latents with a fixed support."""
        specs = [VariableSpec(latent.shape, latent.support) for latent in self.latents.values() if latent.support]
        return specs if len(specs) == len(self.shapes) else None

    def summarize_observations(self, constants: PyTree, y: np.ndarray) -> ObservationSummary:
        """Return the count and digests of the unmasked observed values, given `constants` and `y`."""

        @disable_validation()
        def get_observations(constants: PyTree) -> list[tuple[Array, Array]]:
            trace = self._trace_point(constants, jnp.zeros(self.dim), y, self.states[0])
            observations = []
            for name in self.observed:
                weights = get_site_weights(trace[name])
                weights = jnp.ones(trace[name]["fn"].shape()) if weights is None else weights
                values, weights = jnp.broadcast_arrays(trace[name]["value"], weights)
                observations.append((values.ravel().astype(float), weights.ravel().astype(float)))
            return observations

        return summarize_observations(jax.device_get(jax.jit(get_observations)(constants)) if self.observed else [])

    def explain_zero_density(self, constants: PyTree, points: Float[np.ndarray, "n d"], y: np.ndarray) -> str | None:
        """Find a site that has zero density at every point and state.

        Args:
            constants: The model's first argument.
            points: Unconstrained vectors.
            y: The conditioning values.

        Returns:
            A message that names the site, or None if there is none.
        """

        def evaluate_point(u: Point) -> dict[str, Array]:
            return jax.vmap(lambda state: self._evaluate_sites(constants, u, y, state)[0])(self.states)

        log_probs = jax.vmap(evaluate_point)(points)
        for name in dict.fromkeys([*self.shapes, *self.observed]):
            if name in log_probs and (is_impossible := ~np.isfinite(log_probs[name]).any(axis=(0, 1))).any():
                if name in self.observed:
                    return (
                        f"the observed '{name}' has a value that its distribution cannot produce (data row "
                        f"{is_impossible.argmax() + 1}). Check that value, and the distribution's arguments"
                    )
                return f"the prior of '{name}' has invalid arguments"
        return None
