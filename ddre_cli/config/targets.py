"""The targets whose normalizing constant `ddre elbo` estimates."""

import math
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from ddre_cli import limits
from ddre_cli.config.distributions import BuiltIn
from ddre_cli.config.validation import ConfigModel, Count, File, FunctionName, Names, Number, Shape


def _validate_data_value(value: Any) -> Any:
    """Accept a number, a string, None, or nested lists of them."""
    if isinstance(value, list | tuple):
        return [_validate_data_value(item) for item in value]
    if value is not None and not isinstance(value, int | float | str):
        raise ValueError("this must be a number or a list")
    return str(value) if isinstance(value, str) else value


Values = dict[str, Annotated[Any, BeforeValidator(_validate_data_value)]]
Data = Annotated[
    Annotated[Values, Tag("values")] | Annotated[File, Tag("file")],
    Discriminator(lambda value: "values" if isinstance(value, dict) else "file"),
]


class Parameter(ConfigModel):
    """A latent variable of a model, with its prior."""

    prior: str
    shape: Shape | None = None
    by: str | None = None
    ordered: bool = False


def _expand_prior_shorthand(value: Any) -> Any:
    return {"prior": value} if isinstance(value, str) else value


Parameters = dict[
    str, Annotated[Parameter, BeforeValidator(_expand_prior_shorthand, json_schema_input_type=str | Parameter)]
]


def _convert_booleans_to_strings(levels: Any) -> Any:
    if not isinstance(levels, list | tuple):
        return levels
    return [str(level).lower() if isinstance(level, bool) else level for level in levels]


Levels = Annotated[Names, BeforeValidator(_convert_booleans_to_strings, json_schema_input_type=str | list[str | bool])]


class ModelTarget(ConfigModel):
    """A Bayesian model, given by priors and likelihoods."""

    type: Literal["model"]
    data: Data | None = None
    parameters: Parameters = Field(default_factory=dict)
    prior_samples: Data | None = None
    derived: dict[str, str] | None = None
    observed: dict[str, str] = Field(default_factory=dict)
    levels: dict[str, Levels] = Field(default_factory=dict)
    drop_missing: Names = ()


def _drop_infinity(infinity: float, bound: Any) -> Any:
    """Replace `infinity` in `bound` with None, which means no bound and has a JSON form."""
    if isinstance(bound, list | tuple):
        return [_drop_infinity(infinity, element) for element in bound]
    return None if bound in (infinity, str(infinity)) else bound


Bound = Number | Annotated[tuple[Number | None, ...], Field(min_length=1)] | None


class Variable(ConfigModel):
    """An argument of a log density, with optional bounds or a finite set of values."""

    shape: Shape = ()
    lower: Annotated[Bound, BeforeValidator(partial(_drop_infinity, -math.inf))] = None
    upper: Annotated[Bound, BeforeValidator(partial(_drop_infinity, math.inf))] = None
    values: Annotated[tuple[Number, ...], Field(min_length=1)] | None = None

    @model_validator(mode="after")
    def _check_values_or_bounds(self) -> Self:
        if self.values is not None and (self.lower, self.upper) != (None, None):
            raise ValueError("give 'values' or bounds, not both")
        if self.values is not None and len(set(self.values)) < len(self.values):
            raise ValueError("'values' has a duplicate, which would be counted twice")
        return self


class DensityTarget(ConfigModel):
    """An unnormalized log density, given as an expression."""

    type: Literal["density"]
    variables: Annotated[
        dict[str, Annotated[Variable, BeforeValidator(lambda value: value or {})]], Field(min_length=1)
    ]
    derived: dict[str, str] | None = None
    log_density: str
    data: Data | None = None


class PythonTarget(ConfigModel):
    """An unnormalized log density, given as a Python function of one vector, which may be confined to a box."""

    type: Literal["python"]
    function: FunctionName
    dim: Annotated[Count, Field(le=limits.MAX_TARGET_DIMENSIONS)]
    lower: Number | tuple[Number, ...] | None = None
    upper: Number | tuple[Number, ...] | None = None

    @model_validator(mode="after")
    def _check_box(self) -> Self:
        if self.lower is None and self.upper is None:
            return self
        if self.lower is None or self.upper is None:
            raise ValueError("give both 'lower' and 'upper', or neither")
        lower, upper = (each if isinstance(each, tuple) else (each,) * self.dim for each in (self.lower, self.upper))
        if len(lower) != self.dim or len(upper) != self.dim:
            raise ValueError(f"'lower' and 'upper' must each be one number, or a list of dim={self.dim} numbers")
        if any(low >= high for low, high in zip(lower, upper)):
            raise ValueError("'lower' must be less than 'upper'")
        return self


class NumPyroTarget(ConfigModel):
    """A NumPyro model, called with `data` as its keyword arguments."""

    type: Literal["numpyro"]
    function: FunctionName
    data: Data | None = None


class UaiTarget(ConfigModel):
    """A graphical model in the UAI format, with an optional evidence file."""

    type: Literal["uai"]
    path: File
    evidence: File | None = None


Target = Annotated[
    ModelTarget | DensityTarget | PythonTarget | NumPyroTarget | UaiTarget | BuiltIn, Field(discriminator="type")
]
