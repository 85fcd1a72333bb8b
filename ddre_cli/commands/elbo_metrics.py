"""The metrics of `ddre elbo`."""

from collections.abc import Mapping
from typing import Annotated, NotRequired, TypedDict

from ddre_cli.results.metrics import Scalar


class EvidenceMetrics(TypedDict):
    """The estimates for one target, or for one row of a conditional target."""

    log_z: Annotated[float | None, Scalar("log of the normalizing constant (the evidence)")]
    log_z_se: float | None
    log_z_lower: Annotated[float | None, Scalar("95% lower bound on log Z")]
    elbo: Annotated[float | None, Scalar("lower bound on log Z, from q")]
    elbo_se: float | None
    elbo_estimate: NotRequired[
        Annotated[float, Scalar("the implicit q's ELBO, estimated by a discriminator; no bound")]
    ]
    kl_to_target: Annotated[float | None, Scalar("KL of q from the target: log Z minus the ELBO")]
    pareto_k: Annotated[float | None, Scalar("tail shape of the importance weights; lower is better")]


class ElboTruth(TypedDict):
    """The metrics that exist only if the target is a built-in distribution."""

    log_z: Annotated[float, Scalar("the true log Z")]


class ElboMetrics(EvidenceMetrics):
    """The metrics of a run without `given`."""

    r_hat: NotRequired[Annotated[float, Scalar("agreement of the repeats' chains; 1 is best")]]
    ess: NotRequired[Annotated[int, Scalar("effective sample size of the importance samples")]]
    log_z_model_se: NotRequired[float]  # the part of `log_z_se` that is due to `prior_samples`
    restarts: NotRequired[int]
    proper_prior: NotRequired[bool]
    observations: NotRequired[Mapping[str, object]]
    truth: NotRequired[ElboTruth]
    family: str
    dim: int


class ConditionalMetrics(TypedDict):
    """The metrics of a run with `given`, whose estimates are in the table "conditional"."""

    rows: int
    rows_ok: int
    restarts: NotRequired[int]
    family: str
    dim: int
