"""The metrics of `ddre mi`."""

from typing import Annotated, TypedDict

from ddre_cli.commands import discrimination
from ddre_cli.report.formatting import format_p_value
from ddre_cli.results.metrics import Scalar


class MiMetrics(discrimination.DiscriminatorMetrics):
    """The metrics of x against y."""

    mi: Annotated[float | None, Scalar("mutual information, in nats")]
    mi_se: float | None
    mi_lower: Annotated[float, discrimination.LOWER_BOUND]
    p_value: Annotated[float, Scalar("of the hypothesis that x and y are independent", format_p_value)]
    loss: Annotated[float, discrimination.LOSS]
    rows: int


class ConditionalMiMetrics(TypedDict):
    """The metrics of x against y, with `given`."""

    mi: Annotated[float | None, Scalar("conditional mutual information, in nats")]
    mi_se: float | None
    mi_lower: Annotated[float, Scalar("95% lower bound, if the effect of the given columns is fitted well")]
    p_value: Annotated[float, Scalar("of the hypothesis that x and y are conditionally independent", format_p_value)]
    x: list[str]
    y: list[str]
    given: list[str]
    group: str | None
    autocorrelation_time: float
    rows: int


class RankingMetrics(TypedDict):
    """The metrics of a ranking. Each column's own are in ranking.csv."""

    ranked_count: Annotated[int, Scalar("columns, each scored by itself")]
    dependent_count: Annotated[int, Scalar("columns with a p-value under 0.05, adjusted over all of them")]
    top_column: str | None  # None if no dependence is shown
    y: list[str]
    given: list[str]
    columns_left_out: list[str]
    group: str | None
    autocorrelation_time: float
    rows: int
