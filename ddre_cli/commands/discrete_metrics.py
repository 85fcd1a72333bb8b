"""The metrics of `ddre elbo` on a target that the discrete solver sums."""

from typing import Annotated

from ddre_cli.commands.elbo_metrics import ElboMetrics
from ddre_cli.results.metrics import Scalar


class DiscreteMetrics(ElboMetrics):
    """The metrics of a run without `given`. `dim` counts the discrete variables and the continuous coordinates."""

    log_z_upper: Annotated[float | None, Scalar("upper bound on log Z")]
