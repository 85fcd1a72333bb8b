"""The built-in distributions, which serve as sources of samples and as targets."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from ddre_cli import limits
from ddre_cli.config.validation import ConfigModel, Count, Number, Positive
from ddre_cli.limits import enforce_limit

RowCount = Annotated[
    Count, Field(le=limits.MAX_ROWS, description="The number of rows to sample, where this is q or p.")
]
Dimension = Annotated[Count, Field(le=limits.MAX_DIMENSIONS)]
Vector = Number | Annotated[tuple[Number, ...], Field(min_length=1)]
Scales = Positive | Annotated[tuple[Positive, ...], Field(min_length=1)]


class Distribution(ConfigModel):
    """The keys that every built-in distribution has."""

    n: RowCount = 10_000
    dim: Dimension | None = None

    def _list_parameter_lengths(self) -> list[int]:
        return [len(value) for _, value in self if isinstance(value, tuple)]

    @property
    def dimension(self) -> int:
        """`dim` if it is set, and otherwise the length of the vector parameters."""
        return self.dim or max(self._list_parameter_lengths(), default=1)

    @model_validator(mode="after")
    def _check_dimensions(self) -> Self:
        if set(self._list_parameter_lengths()) - {self.dimension}:
            raise ValueError(
                f"the dimensions disagree: {sorted({*self._list_parameter_lengths(), self.dimension})}. Make them equal"
            )
        enforce_limit(self.dimension, limits.MAX_DIMENSIONS, "dimensions", "Reduce dim.")
        enforce_limit(self.n * self.dimension, limits.MAX_CELLS, "cells (n × dim)", "Reduce n.")
        return self


class Elliptical(Distribution):
    """A distribution with a location, and either a scale per dimension or a scale matrix."""

    loc: Vector = 0.0
    scale: Scales | None = None
    cov: tuple[tuple[Number, ...], ...] | None = None

    @model_validator(mode="after")
    def _check_scale_or_covariance(self) -> Self:
        if self.cov is not None and self.scale is not None:
            raise ValueError("give 'scale' or 'cov', not both")
        if self.cov is not None and tuple(zip(*self.cov)) != self.cov:
            raise ValueError("'cov' must be a symmetric square matrix")
        return self


class Normal(Elliptical):
    type: Literal["normal"]


class StudentT(Elliptical):
    type: Literal["student_t"]
    df: Positive = 5.0


class Laplace(Distribution):
    type: Literal["laplace"]
    loc: Vector = 0.0
    scale: Scales = 1.0


class Uniform(Distribution):
    type: Literal["uniform"]
    low: Vector = 0.0
    high: Vector = 1.0


class Banana(Distribution):
    """Standard normals, with `curvature` × (x[0]² - 1) added to x[1], and likewise for each later pair."""

    type: Literal["banana"]
    dim: Annotated[Dimension, Field(ge=2)] = 2
    curvature: Number = 1.0


class Funnel(Distribution):
    """Neal's funnel: x[0] is normal with standard deviation `scale`, and the others have variance exp(x[0])."""

    type: Literal["funnel"]
    dim: Annotated[Dimension, Field(ge=2)] = 2
    scale: Positive = 3.0


Component = Normal | StudentT | Laplace | Uniform | Banana | Funnel


class Mixture(Distribution):
    """A mixture of other built-in distributions, equally weighted by default."""

    type: Literal["mixture"]
    components: Annotated[tuple[Annotated[Component, Field(discriminator="type")], ...], Field(min_length=1)]
    weights: tuple[Positive, ...] | None = None

    def _list_parameter_lengths(self) -> list[int]:
        return [component.dimension for component in self.components]

    @model_validator(mode="after")
    def _check_weight_count(self) -> Self:
        if self.weights is not None and len(self.weights) != len(self.components):
            raise ValueError("'weights' and 'components' must have the same length")
        return self


BuiltIn = Component | Mixture
