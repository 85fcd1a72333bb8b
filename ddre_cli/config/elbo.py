"""The config of `ddre elbo`."""

from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

from pydantic import Field, GetPydanticSchema, model_validator

from ddre_cli import limits
from ddre_cli.config.commands import CommandOptions, Train
from ddre_cli.config.targets import Data, DensityTarget, ModelTarget, Target
from ddre_cli.config.validation import Count, Positive
from ddre_cli.config.yaml_loader import Document
from ddre_cli.plugins import FAMILY_NAMES

Family = Annotated[str, GetPydanticSchema(lambda _, handler: handler(Literal[FAMILY_NAMES]))]
Contrast = Literal["adaptive", "prior", "joint"]


class ElboOptions(CommandOptions):
    """The config of `elbo`, without its target."""

    command: ClassVar[str] = "elbo"
    family: Family = "auto"
    contrast: Contrast | None = None
    train: Train = Train.model_construct()
    sample_count: Annotated[Count, Field(le=limits.MAX_ROWS)] | None = None
    target_se: Positive | None = None
    time_limit: Positive | None = None
    initial_samples: Data | None = None
    predictive: bool | None = None

    @model_validator(mode="after")
    def _check_contrast(self) -> Self:
        if self.contrast and self.family != "implicit":
            raise ValueError("'contrast' requires family: implicit. Remove it, or set the family")
        return self


class ElboConfig(ElboOptions):
    """The normalizing constant of a density."""

    target: Target
    given: Data | None = None
    _in_memory_keys: frozenset[str] = frozenset()

    @property
    def has_in_memory_data(self) -> bool:
        """Whether `target.data` came from a data frame or array, and so must not be written to a run directory."""
        return "data" in self._in_memory_keys

    def mark_in_memory(self, key: str) -> None:
        """Keep the target's `key` out of the run directory, if it has inline values."""
        if isinstance(getattr(self.target, key, None), dict):
            self._in_memory_keys |= {key}

    def to_document(self, directory: Path) -> Document:
        """Return the resolved config, with paths relative to `directory` and without in-memory data."""
        document = super().to_document(directory)
        for key in self._in_memory_keys:
            del document["target"][key]
        return document

    @model_validator(mode="after")
    def _check_target_compatibility(self) -> Self:
        if isinstance(self.target, ModelTarget):
            if not self.target.parameters and self.target.prior_samples is None:
                raise ValueError("target: a model requires 'parameters' or 'prior_samples'")
            if self.target.prior_samples is not None and self.contrast == "joint":
                raise ValueError("contrast: joint can't be used with 'prior_samples'. Use contrast: prior or adaptive")
        if self.given is not None and not isinstance(self.target, ModelTarget | DensityTarget):
            raise ValueError("'given' requires a target of type model or density")
        if self.given is not None and self.family not in ("auto", "flow", "implicit"):
            raise ValueError("'given' requires family: auto, flow or implicit")
        if self.given is not None and (self.initial_samples is not None or self.predictive):
            raise ValueError("'initial_samples' and 'predictive' apply to one posterior. Remove them, or 'given'")
        if self.contrast in ("prior", "joint") and self.target.type not in ("model", "numpyro"):
            raise ValueError(f"contrast: {self.contrast} requires a model with a prior. Use contrast: adaptive")
        return self
