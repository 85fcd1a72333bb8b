"""The config types that commands share, and those of `ratio` and `compare`.

A command's `*Options` type has every key except its inputs, which the Python API may take from memory.
"""

import io
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from ddre_cli import limits
from ddre_cli.config.digests import hash_json
from ddre_cli.config.distributions import BuiltIn, RowCount
from ddre_cli.config.imports import find_imported_files
from ddre_cli.config.validation import (
    ConfigModel,
    Count,
    File,
    FunctionName,
    Names,
    Positive,
    Seed,
    iter_functions,
)
from ddre_cli.config.yaml_loader import Document
from ddre_cli.plugins import METHOD_NAMES

Method = Annotated[str, GetPydanticSchema(lambda _, handler: handler(Literal[METHOD_NAMES]))]


class Train(ConfigModel):
    """Training settings. An omitted key gets a default that depends on the problem."""

    steps: Annotated[Count, Field(le=limits.MAX_STEPS)] | None = None
    batch_size: Annotated[Count, Field(ge=2, le=limits.MAX_BATCH_SIZE)] | None = None
    learning_rate: Positive | None = None
    hidden: (
        Annotated[tuple[Annotated[Count, Field(le=limits.MAX_LAYER_WIDTH)], ...], Field(max_length=limits.MAX_LAYERS)]
        | None
    ) = None

    def get_overrides(self) -> dict[str, Any]:
        """Return the keys that the user set."""
        return {name: value for name, value in self if value is not None}


class CommandOptions(ConfigModel):
    """The base class of every command's config."""

    command: ClassVar[str]  # the name under which the command is registered
    seed: Seed = 0

    def to_document(self, directory: Path) -> Document:
        """Return the resolved config, with paths relative to `directory`."""
        return self.model_dump(mode="json", exclude_none=True, context={"directory": directory.resolve()})

    @cached_property
    def fingerprint(self) -> Document:
        """The resolved config, with the digest of each file in place of its path."""
        return self.model_dump(mode="json", exclude_none=True)

    @cached_property
    def identity(self) -> str:
        """`compute_identity` at the time of first access."""
        return self.compute_identity()

    def compute_identity(self) -> str:
        """Hash ddre's version, the config, the files that it names, and the local modules that those import."""
        modules = [path for function in iter_functions(self) for path in find_imported_files(function.file)]
        module_digests = TypeAdapter(list[File]).dump_python(modules, mode="json") if modules else []
        settings = self.model_dump(mode="json", exclude_none=True)
        return hash_json([self.command, version("ddre"), settings, module_digests])


def _check_separator(separator: str) -> str:
    if separator.lower() not in ("tab", "\\t", "space") and (len(separator) != 1 or separator in '"\r\n'):
        raise ValueError("this must be one character, 'tab' or 'space'")
    return separator


def _check_encoding(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise ValueError(f"unknown encoding '{encoding}'. Use a name such as utf-8, cp1250 or shift_jis") from None
    return encoding


class FileKeys(ConfigModel):
    """Keys that override the detection of a table's file format."""

    separator: Annotated[str, AfterValidator(_check_separator)] | None = None
    encoding: Annotated[str, AfterValidator(_check_encoding)] | None = None
    sheet: str | None = None


class FileSource(FileKeys):
    """A sample read from a table, with an optional weight column."""

    type: Literal["file"]
    path: File
    weight: str | None = None


class PythonSource(ConfigModel):
    """A sample drawn by a user function of (key, n)."""

    type: Literal["python"]
    function: FunctionName
    n: RowCount = 10_000


Source = Annotated[FileSource | PythonSource | BuiltIn, Field(discriminator="type")]


class SourceChoice(ConfigModel):
    """A wrapper for validating one source on its own."""

    source: Source


class DiscriminatorOptions(FileKeys, CommandOptions):
    """The options that `ratio` and `mi` have in common."""

    method: Method = "auto"
    train: Train = Train.model_construct()
    group: str | None = None
    categorical: Names | None = None


def _check_balance(value: object, handler: ValidatorFunctionWrapHandler) -> object:
    """Validate `value`, with one error message in place of one for each member of the union."""
    try:
        return handler([value] if isinstance(value, str) else value)
    except ValidationError:
        raise ValueError("this must be true, false or a list of columns") from None


class RatioOptions(DiscriminatorOptions):
    """The config of `ratio`, without its sources."""

    command: ClassVar[str] = "ratio"
    columns: Annotated[Names, Field(min_length=1)] | None = None
    ignore: Names = ()
    outcome: Names | None = None
    balance: Annotated[bool | Names, WrapValidator(_check_balance)] | None = None
    max_weight: Annotated[Positive, Field(gt=1)] | None = None
    by: str | None = None
    period: Literal["day", "week", "month", "quarter", "year"] | None = None

    @model_validator(mode="after")
    def _require_by_for_period(self) -> Self:
        if self.period and not self.by:
            raise ValueError("'period' requires 'by', the name of q's date column")
        return self


class RatioConfig(RatioOptions):
    """The ratio q(x)/p(x) of two samples."""

    q: Source
    p: Source


class CompareConfig(ConfigModel):
    """Variants of one config, each run with every seed."""

    base: Any = None  # a path or an inline config
    variants: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    seeds: Annotated[tuple[Seed, ...], Field(min_length=1)] | None = None
