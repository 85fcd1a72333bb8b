"""The base class and field types of configs, and the formatting of validation errors."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    SerializationInfo,
    ValidationError,
    WithJsonSchema,
    model_validator,
)

from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.paths import BufferedPipe, buffer_pipe, compute_digest, is_pipe, list_parquet_parts

MAX_QUOTED_VALUE_LENGTH = 60


class ConfigModel(BaseModel):
    """An immutable block of a config, which rejects unknown keys."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, Mapping) else ():
            if key not in cls.model_fields:
                is_split_expression = str(key).count(")") > str(key).count("(")
                advice = (
                    "Inside {...}, an expression with a comma needs quotes."
                    if is_split_expression
                    else format_suggestion(str(key), cls.model_fields)
                )
                raise ValueError(f"unknown key '{key}'. {advice}")
        return value


def resolve_existing_file(value: Any, name: str | None = None) -> Path:
    """Resolve a path from a config to a file, a directory of Parquet files, or a pipe, which is read now.

    Args:
        value: The path. Text from a config is resolved against that config's directories.
        name: The path, if it is only part of `value`.

    Returns:
        The absolute path.

    Raises:
        ValueError: If nothing readable is at the path.
    """
    if not isinstance(value, str | Path):
        raise ValueError("this must be the path of a file")
    expanded_path = Path(os.path.expanduser(name or value))  # noqa: PTH111  (Path.expanduser raises for an unknown user)
    candidates = [directory / expanded_path for directory in getattr(value, "directories", None) or [Path.cwd()]]
    for candidate in candidates:
        if is_pipe(candidate):
            # Each trial of a sweep validates the same `value` object again, and a pipe can be read only once.
            attributes = getattr(value, "__dict__", {})
            return attributes.setdefault("pipe", buffer_pipe(attributes.get("pipe", candidate)))
        # os.path returns False, where pathlib may raise, for a name that is too long.
        if os.path.isfile(candidate) or (os.path.isdir(candidate) and list_parquet_parts(candidate)):  # noqa: PTH112, PTH113
            return candidate.resolve()
    raise ValueError(f"there is no file {candidates[0]}. Paths in a config are relative to the config")


def _serialize_path(path: Path, info: SerializationInfo) -> str:
    """Return `path` relative to the context's directory or, without a context, the file's digest."""
    if info.context:
        if isinstance(path, BufferedPipe):
            return path.as_posix()
        return Path(os.path.relpath(path, info.context["directory"])).as_posix()
    return compute_digest(path) or "unreadable"  # reading its rows will report the cause


class FunctionReference(NamedTuple):
    """A function in a user's Python file."""

    file: Path
    name: str

    def __str__(self) -> str:
        return f"{self.file}:{self.name}"


def _parse_function_reference(value: Any) -> FunctionReference:
    file, _, name = str(value).rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError("expected file.py:function")
    return FunctionReference(resolve_existing_file(value, file), name)


def iter_functions(block: ConfigModel) -> Iterator[FunctionReference]:
    """Yield each user function that `block` or a nested block names."""
    for _, value in block:
        if isinstance(value, FunctionReference):
            yield value
        elif isinstance(value, ConfigModel):
            yield from iter_functions(value)


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("this must be a number")
    return value


def _wrap_scalar_in_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


_STRING_SCHEMA = WithJsonSchema({"type": "string"})
File = Annotated[Path, PlainValidator(resolve_existing_file), PlainSerializer(_serialize_path), _STRING_SCHEMA]
FunctionName = Annotated[
    FunctionReference,
    PlainValidator(_parse_function_reference),
    PlainSerializer(lambda function, info: f"{_serialize_path(function.file, info)}:{function.name}"),
    _STRING_SCHEMA,
]
Number = Annotated[float, BeforeValidator(_reject_boolean)]
Positive = Annotated[Number, Field(gt=0)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_reject_boolean)]
Seed = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_reject_boolean)]
Names = Annotated[tuple[str, ...], BeforeValidator(_wrap_scalar_in_list, json_schema_input_type=str | list[str])]
Shape = Annotated[tuple[Count, ...], BeforeValidator(_wrap_scalar_in_list, json_schema_input_type=int | list[int])]


def _format_error(error: Mapping[str, Any], document: Any) -> str:
    """Return a message for one pydantic `error`, prefixed by its dotted key in `document`."""
    path = []
    node = document
    for component in error["loc"]:  # pydantic's path also names the branches of unions, which the user never wrote
        if (isinstance(node, Mapping) and component in node) or (
            isinstance(node, list | tuple) and isinstance(component, int)
        ):
            path.append(str(component))
            node = node[component] if isinstance(node, Mapping) or component < len(node) else None
    context = error.get("ctx", {})
    quoted_input = repr(error["input"])[:MAX_QUOTED_VALUE_LENGTH]
    match error["type"]:
        case "value_error":
            message = str(context["error"])
        case "missing":
            message = f"the key '{error['loc'][-1]}' is missing. Add it"
        case "union_tag_not_found":
            message = "this requires a 'type', such as {type: normal} or {type: file, path: rows.csv}"
        case "union_tag_invalid" | "literal_error":
            valid_values = (context.get("expected_tags") or context["expected"]).split("'")[1::2]
            value = context.get("tag", error["input"])
            if str(value) == "None":
                message = f"this is empty. {format_suggestion('', valid_values)}"
            else:
                noun = "type" if "tag" in context else "value"
                message = f"unknown {noun} '{value}'. {format_suggestion(str(value), valid_values)}"
        case _:
            message = f"{error['msg'].replace('Input', 'this').replace('tuple', 'list')}, not {quoted_input}"
    return f"{'.'.join(path)}{': ' if path else ''}{message}{'' if message.endswith(('.', '?')) else '.'}"


def validate_config[Config: ConfigModel](config_type: type[Config], document: Any, source: object) -> Config:
    """Validate a config.

    Args:
        config_type: The expected type.
        document: The parsed config.
        source: The config's name in an error message.

    Returns:
        The validated config.

    Raises:
        BadInput: If `document` is invalid. The message describes the first invalid key.
    """
    try:
        return config_type.model_validate(document)
    except ValidationError as validation_error:
        errors = validation_error.errors()
        first_key_errors = [error for error in errors if error["loc"][:2] == errors[0]["loc"][:2]]
        most_specific = max(first_key_errors, key=lambda error: (error["type"] == "value_error", len(error["loc"])))
        raise BadInput(f"{source}: {_format_error(most_specific, document)}") from None
