"""The approximation q of a discrete target: a mixture of mean-field distributions."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.discrete import thresholds
from ddre_cli.discrete.densities import Columns, GibbsDensity, Positions
from ddre_cli.discrete.elimination import sample_categories, sum_out_first_axis


def encode_indicators(columns: Float[np.ndarray, "m n"], cardinality: int) -> Float[np.ndarray, "k-1 m n"]:
    """Return whether each element of `columns` has each value from 1 to `cardinality` - 1."""
    if cardinality == 2:
        return columns[None]
    return (columns == np.arange(1, cardinality, dtype=columns.dtype)[:, None, None]).astype(columns.dtype)


def normalize_logits(logits: Float[np.ndarray, "k v c"], cardinalities: Int[np.ndarray, " v"]) -> np.ndarray:
    """Return log probabilities along the first axis of `logits`: none negligible, and -inf past `cardinalities`."""
    is_valid = (np.arange(len(logits))[:, None] < cardinalities)[..., None]
    logits = np.where(is_valid, logits, -np.inf)
    logits = np.where(is_valid, np.maximum(logits - logits.max(axis=0), -thresholds.MAX_LOGIT_RANGE), -np.inf)
    return logits - sum_out_first_axis(logits)


@dataclass(frozen=True, eq=False)
class ProductMixture:
    """A normalized density over positions. Its continuous coordinates are independent Student-t variables.

    Attributes:
        log_weights: The normalized log weight of each component.
        log_probs: The log probability of each value of each discrete variable, in each component.
        location: The center of each continuous coordinate.
        scale: Its scale.
        dtype: The type of a position.
    """

    log_weights: Float[np.ndarray, " c"]
    log_probs: Float[np.ndarray, "k v c"]
    location: Float[np.ndarray, " u"]
    scale: Float[np.ndarray, " u"]
    dtype: Any

    @cached_property
    def logits(self) -> Float[np.ndarray, "k-1 v c"]:
        """The log odds of each value against value 0, and 0 for a value that does not exist."""
        return np.nan_to_num(self.log_probs[1:] - self.log_probs[0], neginf=0).astype(self.dtype)

    @cached_property
    def _offsets(self) -> Float[np.ndarray, "c 1"]:
        return (self.log_weights + self.log_probs[0].sum(axis=0))[:, None]

    def compute_component_log_probs(self, columns: Columns) -> Float[np.ndarray, "c n"]:
        """Return the joint log probability of each component and of the discrete variables of `columns`."""
        cardinality, variable_count, component_count = self.log_probs.shape
        indicators = encode_indicators(columns[:variable_count], cardinality).reshape(-1, columns.shape[1])
        return self.logits.reshape(-1, component_count).T @ indicators + self._offsets

    def _standardize(self, x: Positions) -> Float[np.ndarray, "n u"]:
        return (x[:, self.log_probs.shape[1] :] - self.location) / self.scale

    def log_prob(self, x: Positions) -> Float[np.ndarray, " n"]:
        """Return the log density at each row of `x`."""
        dof = thresholds.STUDENT_T_DOF
        log_normalizer = math.lgamma((dof + 1) / 2) - math.lgamma(dof / 2) - math.log(math.pi * dof) / 2
        log_densities = log_normalizer - np.log(self.scale) - (dof + 1) / 2 * np.log1p(self._standardize(x) ** 2 / dof)
        return sum_out_first_axis(self.compute_component_log_probs(x.T)) + log_densities.sum(axis=1)

    def log_prob_and_grad(self, x: Positions) -> tuple[Float[np.ndarray, " n"], Float[np.ndarray, "n d"]]:
        """Return `log_prob(x)`, and its gradient, which is 0 for the discrete variables."""
        dof = thresholds.STUDENT_T_DOF
        residuals = self._standardize(x)
        gradient = np.zeros(x.shape)
        gradient[:, self.log_probs.shape[1] :] = -(dof + 1) * residuals / (dof + residuals**2) / self.scale
        return self.log_prob(x), gradient

    def sample(self, rng: np.random.Generator, count: int) -> Positions:
        """Return `count` independent positions, using `rng`."""
        components = sample_categories(rng, np.repeat(self.log_weights[:, None], count, axis=1))
        discrete = sample_categories(rng, self.log_probs.astype(self.dtype).take(components, axis=2))
        noise = rng.standard_t(thresholds.STUDENT_T_DOF, (count, len(self.scale)))
        return np.vstack([discrete, (self.location + self.scale * noise).T], dtype=self.dtype, casting="unsafe").T


def build_uniform(density: GibbsDensity, positions: Positions) -> ProductMixture:
    """Return the uniform distribution on the states of `density`, with the continuous spread of `positions`."""
    cardinalities = density.cardinalities
    log_probs = normalize_logits(np.zeros((cardinalities.max(), len(cardinalities), 1)), cardinalities)
    lower, location, upper = np.quantile(positions[:, len(cardinalities) :], [0.16, 0.5, 0.84], axis=0)
    return ProductMixture(np.zeros(1), log_probs, location, (upper - lower) / 2, density.dtype)


def match_moments(density: GibbsDensity, positions: Positions) -> ProductMixture:
    """Return the single component that has the marginals of `positions`, which are samples from `density`."""
    cardinalities = density.cardinalities
    counts = np.full((cardinalities.max(), len(cardinalities), 1), 0.5)
    np.add.at(counts, (positions[:, : len(cardinalities)].astype(int), np.arange(len(cardinalities))), 1)
    continuous = positions[:, len(cardinalities) :]
    scale = continuous.std(axis=0) * math.sqrt(1 - 1 / thresholds.STUDENT_T_DOF)
    log_probs = normalize_logits(np.log(counts), cardinalities)
    return ProductMixture(np.zeros(1), log_probs, continuous.mean(axis=0), scale, density.dtype)
