"""The metrics of `ddre sbi`."""

from collections.abc import Mapping
from typing import Annotated, TypedDict

from ddre_cli.report.formatting import format_p_value
from ddre_cli.results.metrics import Scalar


class SbiMetrics(TypedDict):
    """The metrics of `ddre sbi`. Each observation's own are in the table "observations"."""

    log_z: Annotated[float | None, Scalar("log evidence, summed over the observations")]
    log_z_se: float | None
    log_z_model_se: float | None
    coverage: Annotated[float, Scalar("of 90% intervals, on held-out simulations")]
    calibration_p_value: Annotated[float, Scalar("test of calibration, on those simulations", format_p_value)]
    information: Annotated[float, Scalar("nats that a simulation's outputs give about its parameters, at least")]
    simulations: Annotated[int, Scalar("simulations, including failed ones")]
    failed_simulations: Annotated[int, Scalar("those without finite outputs")]
    rows: int
    rows_ok: int
    dim: int
    proper_prior: bool
    observations: Mapping[str, object]
