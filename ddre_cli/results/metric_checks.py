"""Assertions on a run's metrics, such as `--check 'kl < 0.1'`."""

import operator
import re
from collections.abc import Sequence
from typing import NamedTuple

lazy import polars as pl

from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.results.metrics import Breakdown, Metrics, RowTable, flatten_metrics
from ddre_cli.results.schema import ResultSchema
from ddre_cli.status import Status

_OPERATORS = frozendict(
    {"<=": operator.le, ">=": operator.ge, "==": operator.eq, "!=": operator.ne, "<": operator.lt, ">": operator.gt}
)
_RUN_STATUSES = tuple(status for status in Status if status is not Status.FAILED)  # a failed run has no metrics


class Check(NamedTuple):
    """A comparison of one metric with a constant."""

    text: str  # as the user wrote it
    metric: str
    comparison: str
    operand: float | Status

    def evaluate(self, metrics: Metrics, row_metrics: pl.DataFrame | None = None) -> bool:
        """Return whether the check passes on `metrics`, overridden by each row of `row_metrics`. A null value fails."""
        if row_metrics is not None and self.metric in row_metrics:
            return not self.find_failing_rows(row_metrics)
        return self._accepts_value(flatten_metrics(metrics).get(self.metric))

    def find_failing_rows(self, row_metrics: pl.DataFrame) -> list[int]:
        """Return the indices of the rows of `row_metrics` that fail, or none if it lacks the metric."""
        values = row_metrics.get_column(self.metric, default=pl.Series())
        return [index for index, value in enumerate(values) if not self._accepts_value(value)]

    def _accepts_value(self, value: float | str | None) -> bool:
        return value is not None and _OPERATORS[self.comparison](value, self.operand)


def parse_check(text: str, command: str, schema: ResultSchema) -> Check:
    """Parse the value of a `--check` option.

    Args:
        text: A metric, a comparison operator and a constant.
        command: The name of the command, for an error message.
        schema: The command's schema.

    Returns:
        The check.

    Raises:
        BadInput: If `text` is malformed, or names a metric that `schema` does not declare.
    """
    if not (match := re.fullmatch(r"\s*([^<>]+?)\s*(<=|>=|==|!=|<|>)\s*([^<>=\s]+)\s*", text)):
        raise BadInput(f"--check {text}: expected a metric, a comparison and a number, such as 'kl < 0.1'.")
    metric, comparison, operand = match.groups()
    names = [*schema.list_scalar_names(), "seconds", "status"]
    prefixes = tuple(
        f"{name}."
        for name, display in schema.get_declared_metrics().items()
        if isinstance(display, Breakdown | RowTable) and display.is_checkable
    )
    if metric not in names and not metric.startswith(prefixes):
        raise BadInput(f"--check {text}: `ddre {command}` has no metric '{metric}'. {format_suggestion(metric, names)}")
    if metric == "status":
        operand = operand.strip("'\"")
        if comparison not in ("==", "!=") or operand not in _RUN_STATUSES:
            raise BadInput(f"--check {text}: compare status by == or != with one of {', '.join(_RUN_STATUSES)}.")
        return Check(text, metric, comparison, Status(operand))
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", operand):
        raise BadInput(f"--check {text}: '{operand}' is not a number.")
    return Check(text, metric, comparison, float(operand))


def validate_importance_checks(checks: Sequence[Check], columns: Sequence[str]) -> None:
    """Raise BadInput if one of `checks` is on the importance of a column that is not in `columns`."""
    for check in checks:
        if check.metric.startswith("importance.") and (name := check.metric.partition(".")[2]) not in columns:
            raise BadInput(f"--check {check.text}: no column '{name}' is in use. {format_suggestion(name, columns)}")
