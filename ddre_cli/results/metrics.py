"""Declaration and serialization of metrics.

A command declares its metrics as a TypedDict, whose keys are the names in metrics.json. A key annotated with `Scalar`,
`Breakdown` or `RowTable` is displayed, in declaration order. The key `<name>_se` is the standard error of `<name>`.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, NotRequired, get_args, get_origin, get_type_hints, is_typeddict
lazy import platform
lazy from importlib.metadata import version

from ddre_cli.report.formatting import format_metric
lazy from ddre_cli.status import Status
lazy from ddre_cli.storage import format_v1

type Metrics = Mapping[str, Any]  # the content of a metrics.json


class Scalar(NamedTuple):
    """Marks a number that is displayed, listed in a sweep's summary, and accepted by `--check`."""

    meaning: str
    format_value: Callable[[Any, float | None], str] | None = None  # takes the value and its standard error

    def format_metric(self, metrics: Metrics, name: str) -> str:
        """Format the value of `name` in the flattened `metrics`."""
        if self.format_value:
            return self.format_value(metrics[name], metrics.get(f"{name}_se"))
        return format_metric(metrics, name)


class Breakdown(NamedTuple):
    """Marks a mapping from names to fractions, which is displayed as a table."""

    title: str
    label: str  # the header of the names
    is_checkable: bool = False  # whether `--check` accepts `<metric>.<name>`


class RowTable(NamedTuple):
    """Marks a mapping from names to rows, which is displayed as a table."""

    title: str
    is_checkable: bool = False  # whether `--check` accepts `<metric>.<name>.<key>`


type Display = Scalar | Breakdown | RowTable


def iter_declared_metrics(metrics_type: type, prefix: str = "") -> Iterator[tuple[str, Display | None]]:
    """Yield the dotted name, after `prefix`, and the annotation of each key of the TypedDict `metrics_type`."""
    for name, hint in get_type_hints(metrics_type, include_extras=True).items():
        if get_origin(hint) is NotRequired:
            (hint,) = get_args(hint)
        if is_typeddict(hint):
            yield from iter_declared_metrics(hint, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", hint.__metadata__[0] if get_origin(hint) is Annotated else None


def flatten_metrics(metrics: Metrics, prefix: str = "") -> dict[str, Any]:
    """Return `metrics` with nested keys joined by dots, after `prefix`."""
    flat: dict[str, Any] = {}
    for name, value in metrics.items():
        flat |= flatten_metrics(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def _convert_to_strict_json(value: Any) -> Any:
    """Convert NumPy scalars to Python's, and NaN and infinity to None."""
    if isinstance(value, Mapping):
        return {str(key): _convert_to_strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_strict_json(item) for item in value]
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def build_metrics(
    command: str,
    status: Status,
    command_metrics: Mapping[str, object],
    *,
    warnings: Sequence[str],
    seed: int | None,
    start_time: float,
) -> dict[str, Any]:
    """Combine a command's metrics with those that every run has.

    Args:
        command: The command's name.
        status: The run's status.
        command_metrics: An instance of one of the command's metrics types.
        warnings: The messages for the user.
        seed: The run's seed, or None for a summary of several runs.
        start_time: The value of `time.perf_counter` when the run began.

    Returns:
        The content of metrics.json, as strict JSON values.
    """
    metrics = {
        format_v1.VERSION_KEY: format_v1.VERSION,
        "command": command,
        "status": status.value,
        **command_metrics,
        "warnings": warnings,
        "seed": seed,
        "seconds": round(time.perf_counter() - start_time, 3),
        "versions": {"ddre": version("ddre"), "python": platform.python_version(), "jax": version("jax")},
    }
    return _convert_to_strict_json(metrics)
