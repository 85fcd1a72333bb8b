"""The config of `ddre mi`."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from ddre_cli.config.commands import DiscriminatorOptions
from ddre_cli.config.validation import File, Names


class MiOptions(DiscriminatorOptions):
    """The config of `mi`, without its table."""

    command: ClassVar[str] = "mi"
    x: Annotated[Names, Field(min_length=1)] | None = None
    y: Annotated[Names, Field(min_length=1)]
    given: Names | None = None
    ignore: Names | None = None

    @model_validator(mode="after")
    def _check_ignore(self) -> Self:
        if self.x and self.ignore:
            raise ValueError("'ignore' excludes columns from a ranking, which has no 'x'. Remove one of them")
        return self


class MiConfig(MiOptions):
    """The mutual information between two sets of columns or, without `x`, that of each column with y."""

    data: File
