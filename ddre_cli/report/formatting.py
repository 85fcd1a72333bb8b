"""Formatting of numbers and estimates."""

from collections.abc import Mapping
from typing import Any

MAX_DECIMALS = 6
MIN_SHOWN_P_VALUE = 1e-12
MIN_BOUND_DISTANCE = 1.5  # standard errors; a symmetric 95% bound is 1.645 below the estimate


def _count_decimals(standard_error: float) -> int:
    """Return the number of decimals that shows two significant digits of `standard_error`."""
    return min(max(0, 1 - int(f"{standard_error:e}".partition("e")[2])), MAX_DECIMALS)


def format_number(value: object, standard_error: float | None = None) -> str:
    """Format `value`, to the second significant digit of `standard_error` if there is one. None becomes a dash."""
    if value is None:
        return "–"
    if not isinstance(value, float):
        return str(value)
    if standard_error:
        decimals = _count_decimals(standard_error)
        return f"{value:.{decimals}f} ± {standard_error:.{decimals}f}"
    if 100 <= abs(value) < 1e15:
        return f"{value:.2f}"
    return f"{value:.3f}" if abs(value) >= 1 else f"{value:.3g}"


def format_metric(metrics: Mapping[str, Any], name: str) -> str:
    """Format the value of `name` in `metrics`, with `<name>_se` if there is one.

    If the error is skewed, so that "value ± se" would reach below `<name>_lower`, the value gets a range instead: from
    that bound to two standard errors above the value. A bound of zero is trivial, and is not shown.
    """
    value = metrics[name]
    standard_error = metrics.get(f"{name}_se")
    lower_bound = metrics.get(f"{name}_lower")
    if (
        value is None
        or not (standard_error and lower_bound)
        or lower_bound <= value - MIN_BOUND_DISTANCE * standard_error
    ):
        return format_number(value, standard_error)
    decimals = _count_decimals(standard_error) + 1
    upper_bound = max(value, lower_bound) + 2 * standard_error
    return f"{value:.{decimals}f} ({min(value, lower_bound):.{decimals}f} to {upper_bound:.{decimals}f})"


def format_p_value(value: float, standard_error: float | None = None) -> str:
    """Format `value` and `standard_error` as `format_number` does, but as an inequality below MIN_SHOWN_P_VALUE."""
    return f"< {MIN_SHOWN_P_VALUE:g}" if value < MIN_SHOWN_P_VALUE else format_number(value, standard_error)


def format_rounded(value: float | None, standard_error: float | None = None) -> str:
    """Format `value` as the nearest integer, ignoring `standard_error`."""
    return format_number(value and round(value))


def format_estimate(metrics: Mapping[str, Any], name: str, subject: str, suffix: str = "") -> str:
    """State an estimate, or its lower bound if it is withheld.

    Args:
        metrics: A run's metrics, with the keys `name`, `<name>_se` and `<name>_lower`.
        name: The estimate's key.
        subject: The subject of the sentence.
        suffix: Text that follows the estimate, such as its unit.

    Returns:
        One sentence.
    """
    if metrics[name] is not None:
        return f"{subject} is {format_metric(metrics, name)}{suffix}."
    if (lower_bound := metrics[f"{name}_lower"]) is None:
        return f"{subject} can't be given."
    return f"{subject} can't be given, but it is at least {format_number(lower_bound)}."
