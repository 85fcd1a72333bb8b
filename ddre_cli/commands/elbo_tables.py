"""The tables and per-row metrics of `ddre elbo`."""

from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
from jaxtyping import Float

from ddre_cli.commands.elbo_metrics import EvidenceMetrics
from ddre_cli.evidence.amortized import RowEvidence
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.status import Status
from ddre_cli.targets.model_data import ConditioningValues

SUMMARY_QUANTILES = frozendict({"2.5%": 0.025, "median": 0.5, "97.5%": 0.975})
NORMAL_QUANTILE_975 = 1.96


def build_samples_table(
    names: Sequence[str],
    samples: Float[np.ndarray, "n v"],
    conditioning: ConditioningValues,
    y: Float[np.ndarray, " c"],
) -> pl.DataFrame:
    """Tabulate samples.

    Args:
        names: The name of each variable.
        samples: The variables' values.
        conditioning: Provides the names of the elements of `y`.
        y: The conditioning values of these samples.

    Returns:
        One row per sample: `y`, then the variables.
    """
    columns = np.hstack([np.broadcast_to(y, (len(samples), len(y))), samples])
    return pl.DataFrame(dict(zip([*conditioning.columns, *names], columns.T)))


def build_variables_table(names: Sequence[str], samples: Float[np.ndarray, "n v"]) -> pl.DataFrame:
    """Return the mean, standard deviation and quantiles of `samples`, with a row for each of `names`."""
    quantiles = dict(zip(SUMMARY_QUANTILES, np.quantile(samples, list(SUMMARY_QUANTILES.values()), axis=0)))
    return pl.DataFrame({"variable": names, "mean": samples.mean(axis=0), "sd": samples.std(axis=0), **quantiles})


def build_evidence_metrics(
    elbo: Estimate | None, log_z: Estimate | None, log_z_lower: float, pareto_k: float
) -> EvidenceMetrics:
    """Convert the estimates for one target to metrics.

    Args:
        elbo: The ELBO, unless it is withheld.
        log_z: The estimate of log Z, unless it is withheld.
        log_z_lower: A 95% lower bound on log Z. If `log_z` is withheld, `elbo` may improve it.
        pareto_k: The tail shape of the importance weights.

    Returns:
        The metrics, with None for each value that is withheld or not finite.
    """
    if elbo and not log_z:  # two bounds at 97.5% each, so that their maximum holds at 95%
        log_z_lower = max(log_z_lower - np.log(2), elbo.value - NORMAL_QUANTILE_975 * elbo.se)
    return EvidenceMetrics(
        elbo=elbo.value if elbo else None,
        elbo_se=elbo.se if elbo else None,
        log_z=log_z.value if log_z else None,
        log_z_se=log_z.se if log_z else None,
        log_z_lower=log_z_lower if np.isfinite(log_z_lower) else None,
        kl_to_target=max(log_z.value - elbo.value, 0.0) if log_z and elbo else None,
        pareto_k=pareto_k if np.isfinite(pareto_k) else None,
    )


def build_conditional_table(rows: Sequence[RowEvidence | None]) -> pl.DataFrame:
    """Return the metrics and the status of each of `rows`, where None is a row that can't be evaluated."""
    null_metrics = build_evidence_metrics(None, None, -np.inf, np.nan)
    records: list[Mapping[str, object]] = [
        build_evidence_metrics(row.elbo, row.log_z, row.log_z_lower, row.pareto_k) if row else null_metrics
        for row in rows
    ]
    frame = pl.DataFrame({name: [record[name] for record in records] for name in null_metrics}).cast(pl.Float64)
    is_withheld = pl.col("log_z").is_null()
    return frame.with_columns(
        status=pl.when(is_withheld).then(pl.lit(Status.UNRELIABLE.value)).otherwise(pl.lit(Status.OK.value))
    )
