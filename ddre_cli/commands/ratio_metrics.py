"""The metrics of `ddre ratio`."""

from typing import Annotated, NotRequired, TypedDict

from ddre_cli.commands import discrimination
from ddre_cli.report.formatting import format_p_value, format_rounded
from ddre_cli.results.metrics import RowTable, Scalar


class RatioTruth(TypedDict):
    """The metrics that exist only if q and p are built-in distributions."""

    kl: Annotated[float, Scalar("the true KL, from the known densities")]
    log_ratio_mae: Annotated[float, Scalar("mean absolute error of the log ratio")]


class OutcomeMetrics(TypedDict):
    """The metrics of one outcome. The last three exist only if q has the outcome too."""

    estimate: float | None  # the mean that p's outcome would have under q
    se: float | None
    unweighted: float | None  # p's own mean
    q_mean: NotRequired[float | None]
    difference: NotRequired[float | None]  # `q_mean` minus `estimate`
    difference_se: NotRequired[float | None]


class SegmentSummary(TypedDict):
    """What `segments.csv` shows."""

    noun: str  # the period, or "segment"
    count: int
    differing: list[str]  # those with a significant difference, largest first
    without_kl: list[str]


class ComparisonMetrics(discrimination.DiscriminatorMetrics):
    """The metrics that each segment has too."""

    kl: Annotated[float | None, Scalar("KL divergence of q from p, in nats")]
    kl_se: float | None
    kl_lower: Annotated[float, discrimination.LOWER_BOUND]
    p_value: Annotated[float, Scalar("of the hypothesis that q equals p", format_p_value)]
    js: Annotated[float, Scalar("Jensen–Shannon divergence, from 0 to 0.693")]
    auc: Annotated[float, Scalar("area under the ROC curve; 0.5 is chance level")]
    ess: Annotated[float, Scalar("effective sample size of p after reweighting", format_rounded)]
    ess_share: Annotated[float, Scalar("the same, as a fraction of the rows of p")]
    q_outside_p: Annotated[float, Scalar("fraction of q where p has no rows")]
    q_copied_from_p: Annotated[float, Scalar("fraction of q that equals a row of p, beyond chance")]
    loss: Annotated[float, discrimination.LOSS]
    rows: dict[str, int]


class RatioMetrics(ComparisonMetrics):
    """The metrics of `ddre ratio`."""

    columns_left_out: list[str]
    sources: dict[str, str]  # the display names of q and p
    findings: list[str]
    outcomes: NotRequired[Annotated[dict[str, OutcomeMetrics], RowTable("Outcomes", is_checkable=True)]]
    segments: NotRequired[SegmentSummary]
    truth: NotRequired[RatioTruth]
