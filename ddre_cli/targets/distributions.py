"""The built-in distributions. Each is a pytree of its parameters, so new values need no new compiled program.

`sample(rng, count)` returns an array [count, d]. `log_density(x)` maps a NumPy or JAX array [..., d] to [...].
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.config import distributions as configs
from ddre_cli.errors import BadInput
from ddre_cli.numerics.statistics import compute_normal_log_prob
from ddre_cli.numerics.types import Array
from ddre_cli.targets import thresholds

type Samples = Float[np.ndarray, "count d"]
type Points = Float[Array, "*batch d"]
type LogDensities = Float[Array, "*batch"]


def _compute_standard_normal_log_density(z: Points) -> LogDensities:
    return compute_normal_log_prob(z).sum(axis=-1)


class Normal(NamedTuple):
    """A multivariate normal."""

    loc: Float[Array, "d"]
    whitener: Float[Array, "d d"]  # the inverse of the covariance's Cholesky factor
    log_det_factor: Float[Array, ""]  # the log determinant of that factor

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        return self.loc + rng.standard_normal((count, len(self.loc))) @ np.linalg.inv(self.whitener).T

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        return _compute_standard_normal_log_density((x - self.loc) @ self.whitener.T) - self.log_det_factor


class StudentT(NamedTuple):
    """A multivariate Student's t with the location and scale matrix of `normal`."""

    normal: Normal
    df: Float[Array, ""]
    log_peak: Float[Array, ""]  # the log density at the mode

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        offsets = self.normal.sample(rng, count) - self.normal.loc
        return self.normal.loc + offsets / np.sqrt(rng.chisquare(self.df, (count, 1)) / self.df)

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        xp = x.__array_namespace__()
        squared_distance = (((x - self.normal.loc) @ self.normal.whitener.T) ** 2).sum(axis=-1)
        return self.log_peak - (self.df + x.shape[-1]) / 2 * xp.log1p(squared_distance / self.df)


class Laplace(NamedTuple):
    """Independent Laplace coordinates."""

    loc: Float[Array, "d"]
    scale: Float[Array, "d"]

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        return rng.laplace(self.loc, self.scale, (count, len(self.loc)))

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        return -(abs(x - self.loc) / self.scale + x.__array_namespace__().log(2 * self.scale)).sum(axis=-1)


class Uniform(NamedTuple):
    """The uniform distribution on a box."""

    low: Float[Array, "d"]
    high: Float[Array, "d"]

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        return rng.uniform(self.low, self.high, (count, len(self.low)))

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        xp = x.__array_namespace__()
        return xp.where((self.low <= x) & (x <= self.high), -xp.log(self.high - self.low), -np.inf).sum(axis=-1)


class Banana(NamedTuple):
    """A standard normal with each odd coordinate shifted by a quadratic in the preceding one."""

    curvatures: Float[Array, "d"]  # zero at even indices

    def _compute_shift(self, x: Points) -> Points:
        return self.curvatures * (x.__array_namespace__().roll(x, 1, axis=-1) ** 2 - 1)

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        z = rng.standard_normal((count, len(self.curvatures)))
        return z + self._compute_shift(z)

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        return _compute_standard_normal_log_density(x - self._compute_shift(x))


class Funnel(NamedTuple):
    """Neal's funnel: the first coordinate is the log variance of the others."""

    scale: Float[Array, ""]  # of the first coordinate
    ones: Float[Array, "d-1"]  # carries the dimension as a shape

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        log_variance = rng.normal(0, self.scale, (count, 1))
        return np.hstack([log_variance, np.exp(log_variance / 2) * rng.standard_normal((count, len(self.ones)))])

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        xp = x.__array_namespace__()
        log_variance = x[..., :1]
        z = x[..., 1:] * xp.exp(-log_variance / 2)
        log_conditional = _compute_standard_normal_log_density(z) - (log_variance * self.ones).sum(axis=-1) / 2
        return _compute_standard_normal_log_density(log_variance / self.scale) - xp.log(self.scale) + log_conditional


class Mixture(NamedTuple):
    """A mixture of built-in distributions."""

    weights: Float[Array, "k"]
    components: tuple[BuiltIn, ...]

    def sample(self, rng: np.random.Generator, count: int) -> Samples:
        """Return `count` samples from `rng`."""
        counts = rng.multinomial(count, self.weights)
        samples = [component.sample(rng, size) for component, size in zip(self.components, counts)]
        return rng.permutation(np.concatenate(samples))

    def log_density(self, x: Points) -> LogDensities:
        """Return the log density at `x`."""
        xp = x.__array_namespace__()
        log_densities = xp.stack([component.log_density(x) for component in self.components], -1)
        return xp.logaddexp.reduce(log_densities + xp.log(self.weights), axis=-1)


type BuiltIn = Normal | StudentT | Laplace | Uniform | Banana | Funnel | Mixture


def compute_true_kl(rng: np.random.Generator, q: BuiltIn, p: BuiltIn, dim: int) -> float:
    """Compute KL(q‖p): in closed form for two normals, and otherwise by Monte Carlo.

    Args:
        rng: The source of the Monte Carlo samples.
        q: The distribution of the expectation.
        p: The reference distribution.
        dim: The dimension of both.

    Returns:
        The divergence, in nats.
    """
    if isinstance(q, Normal) and isinstance(p, Normal):
        trace = np.square(p.whitener @ np.linalg.inv(q.whitener)).sum()
        squared_distance = np.square(p.whitener @ (q.loc - p.loc)).sum()
        return (trace + squared_distance - dim) / 2 + p.log_det_factor - q.log_det_factor
    x = q.sample(rng, max(thresholds.TRUE_KL_ELEMENT_COUNT // dim, thresholds.MIN_TRUE_KL_SAMPLE_COUNT))
    return np.mean(q.log_density(x) - p.log_density(x))


def _build_normal(config: configs.Elliptical) -> Normal:
    ones = np.ones(config.dimension)
    try:
        factor = np.linalg.cholesky(config.cov) if config.cov else np.diag(ones * (config.scale or 1))
    except np.linalg.LinAlgError:
        raise BadInput("cov: the matrix must be positive definite.") from None
    return Normal(ones * config.loc, np.linalg.inv(factor), np.log(np.diag(factor)).sum())


def build_distribution(config: configs.BuiltIn) -> BuiltIn:
    """Return the distribution that `config` describes.

    Raises:
        BadInput: If `cov` is not positive definite, or `low` is not less than `high`.
    """
    dim = config.dimension
    ones = np.ones(dim)
    match config:
        case configs.Normal():
            return _build_normal(config)
        case configs.StudentT(df=df):
            normal = _build_normal(config)
            log_peak = math.lgamma((df + dim) / 2) - math.lgamma(df / 2) - dim / 2 * math.log(df * math.pi)
            return StudentT(normal, np.asarray(df), log_peak - normal.log_det_factor)
        case configs.Laplace():
            return Laplace(ones * config.loc, ones * config.scale)
        case configs.Uniform():
            if not np.all(np.less(config.low, config.high)):
                raise BadInput("low: it must be less than 'high'.")
            return Uniform(ones * config.low, ones * config.high)
        case configs.Banana():
            return Banana(np.arange(dim) % 2 * config.curvature)
        case configs.Funnel():
            return Funnel(np.asarray(config.scale), ones[1:])
        case configs.Mixture():
            weights = np.array(config.weights or [1.0] * len(config.components))
            return Mixture(weights / weights.sum(), tuple(map(build_distribution, config.components)))
