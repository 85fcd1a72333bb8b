"""The prior of a simulator's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import jax
import numpy as np
from jaxtyping import Float

from ddre_cli import limits
from ddre_cli.config.targets import ModelTarget, Parameter
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.numerics.batching import EVALUATION_BATCH_SIZE, map_in_batches
from ddre_cli.targets.factory import Problem, build_problem
from ddre_cli.targets.model_data import read_conditioning_values
from ddre_cli.targets.site_values import unconstrain_rows
lazy from ddre_cli.targets.sampled_variables import SampledVariables


@dataclass(frozen=True)
class SimulatorPrior:
    """A model without observations, as a `simulation.posterior.Prior`."""

    problem: Problem

    @classmethod
    def build(cls, parameters: Mapping[str, Parameter] | None, sampled: SampledVariables | None) -> SimulatorPrior:
        """Return the prior that the key `parameters` states, or else the one that was estimated as `sampled`.

        Raises:
            BadInput: If it is invalid, improper or discrete.
        """
        target = ModelTarget(type="model", parameters=dict(parameters or {}))
        try:
            problem = build_problem(target, read_conditioning_values(None), sampled)
        except BadInput as error:
            raise BadInput(str(error).replace("target.", "").replace("target:", "parameters:")) from None
        assert problem.sites
        if other_names := set(problem.sites.shapes) - set(problem.sites.latents):
            raise BadInput(
                f"parameters.{min(other_names)}: the prior must be continuous. Draw a discrete variable inside the "
                "simulator, or run a simulator for each of its values and use `ddre compare`."
            )
        if not problem.sites.has_proper_prior:
            raise BadInput("parameters: every prior must be proper, since the simulations are drawn from it.")
        enforce_limit(problem.density.dim, limits.MAX_LEARNED_DIMENSIONS, "parameters: dimensions", "Use fewer.")
        return cls(problem)

    @property
    def names(self) -> list[str]:
        """The name of each scalar parameter."""
        return self.problem.variables.names

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each parameter."""
        assert self.problem.sites
        return self.problem.sites.shapes

    def log_prob(self, points: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " n"]:
        """Return the log density at each of the unconstrained `points`."""
        return self.problem.density.log_prob(points)

    def constrain(self, points: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n v"]:
        """Return the parameters' values at each of `points`."""
        return self.problem.variables.constrain_points(np.random.default_rng(0), points, np.zeros(0))

    def unconstrain(self, values: Float[np.ndarray, "n v"]) -> Float[np.ndarray, "n p"]:
        """Invert `constrain` at `values`. A row outside the support is not finite."""
        return unconstrain_rows(self.problem, values)

    def sample(self, rng: np.random.Generator, count: int) -> Float[np.ndarray, "count p"]:
        """Return `count` unconstrained points, drawn with `rng`."""
        problem = self.problem
        if problem.sampled_variables:
            return self.unconstrain(problem.sampled_variables.sample(rng, count))
        assert problem.sites
        sample_joint = partial(problem.sites.sample_joint, problem.constants, y=np.zeros(0))
        sample_batch = jax.jit(jax.vmap(lambda seed: sample_joint(jax.random.key(seed))[0]))
        points = map_in_batches(sample_batch, EVALUATION_BATCH_SIZE, rng.integers(2**62, size=count))
        if not np.isfinite(points).all():
            raise BadInput("parameters: a prior has invalid arguments, or its samples underflow. Use a narrower one.")
        return points
