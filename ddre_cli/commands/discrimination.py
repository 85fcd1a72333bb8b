"""What `ratio` and `mi` have in common: options, metrics and warnings."""

from typing import Annotated, TypedDict
lazy from dataclasses import replace

lazy import numpy as np

from ddre_cli.commands.spec import FILE_SHORTCUTS, Shortcut
from ddre_cli.report.formatting import format_estimate
from ddre_cli.results.metrics import Breakdown, Metrics, Scalar
from ddre_cli.status import Status
from ddre_cli.string_utils import format_names
lazy from ddre_cli.density_ratio.datasets import Samples
lazy from ddre_cli.density_ratio.estimator import RatioEstimate
lazy from ddre_cli.preprocessing.prepared_samples import PreparedSamples

MIN_REPORTED_AUTOCORRELATION_TIME = 2.0  # a shorter one changes the standard error too little for a warning
MIN_RELATIVE_IMPORTANCE = 0.25  # a column is named as a cause if it has this fraction of the largest importance
MAX_NAMED_COLUMNS = 5

METHOD_KEYS = ("method", "train")
TABLE_SHORTCUTS = (
    Shortcut("group", str, "A column whose equal values mark dependent rows, or 'none'."),
    Shortcut("categorical", list, "Numeric columns that are category codes. Repeatable."),
    *FILE_SHORTCUTS,
)
LOWER_BOUND = Scalar("95% lower bound, which holds even if the fit is poor")
LOSS = Scalar("held-out logistic loss; 0.693 is chance level")


class DiscriminatorMetrics(TypedDict):
    """The metrics that describe the fitted ensemble and the rows that it saw."""

    importance: Annotated[dict[str, float], Breakdown("Column importance", "column", is_checkable=True)]
    contributions: Annotated[dict[str, float], Breakdown("Discriminator contributions", "discriminator")]
    group: str | None
    autocorrelation_time: float


def build_discriminator_metrics(estimate: RatioEstimate, prepared: PreparedSamples) -> DiscriminatorMetrics:
    """Return the common metrics of `estimate`, which was fitted to `prepared`."""
    importance = dict(zip((feature.name for feature in prepared.features), estimate.importance))
    serial = estimate.samples.serial
    return DiscriminatorMetrics(
        importance=importance | dict.fromkeys(prepared.constant_columns, 0.0),
        contributions=estimate.model.contributions,
        group=prepared.group,
        autocorrelation_time=serial.autocorrelation_time if serial else 1.0,
    )


def format_divergence(metrics: Metrics, name: str, subject: str) -> str:
    """Return `format_estimate(metrics, name, subject)` in nats, with the assumption of an extrapolated estimate."""
    is_extrapolated = metrics["status"] == Status.EXTRAPOLATED
    assumption = ", if the fitted densities hold across the gap between the samples" if is_extrapolated else ""
    return format_estimate(metrics, name, subject, f" nats{assumption}")


def list_serial_warnings(samples: Samples) -> list[str]:
    """Return a warning if the rows of `samples` are treated as a time series."""
    if samples.serial is None or samples.serial.autocorrelation_time < MIN_REPORTED_AUTOCORRELATION_TIME:
        return []
    return [
        f"Consecutive rows are correlated, with an autocorrelation time of {samples.serial.autocorrelation_time:.0f} "
        "rows. The p-value, standard error and bound treat them as a time series."
    ]


def format_separating_columns(estimate: RatioEstimate, prepared: PreparedSamples) -> str:
    """Name the columns of `prepared` that separate q from p in `estimate`: individually or, if none does, jointly."""
    by_importance = np.argsort(-estimate.importance, kind="stable")
    threshold = MIN_RELATIVE_IMPORTANCE * estimate.importance.max()
    important = [column for column in by_importance if estimate.importance[column] >= threshold]
    columns = [column for column in by_importance if column in estimate.separating_columns] or important
    names = format_names([prepared.features[column].name for column in columns], MAX_NAMED_COLUMNS)
    return f"column{'s' * (len(columns) > 1)} {names}"


def withhold_if_labels_pooled(estimate: RatioEstimate, prepared: PreparedSamples) -> RatioEstimate:
    """Return `estimate` without its KL if `prepared` pooled labels in a way that leaves only the lower bound valid."""
    return replace(estimate, status=Status.UNRELIABLE, kl=None) if prepared.is_lower_bound_only else estimate


def list_support_warnings(status: Status, method: str, cause: str, advice: str) -> list[str]:
    """Explain a status other than OK.

    Args:
        status: The estimator's status.
        method: The config's `method`.
        cause: A sentence that describes where the supports differ.
        advice: The fix, if no other method would help.

    Returns:
        One warning, or none if `status` is OK.
    """
    if status is Status.EXTRAPOLATED:
        return [
            f"{cause} The estimate comes from fitted densities that passed a goodness-of-fit test, "
            "and assumes that their form holds where there are no rows."
        ]
    if status is Status.UNRELIABLE:
        advice = advice if method == "auto" else "Try method: auto, which can extrapolate across some gaps."
        return [f"{cause} The true value may be infinite, so only a lower bound is given. {advice}"]
    return []
