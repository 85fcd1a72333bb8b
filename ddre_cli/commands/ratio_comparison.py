"""One comparison of q with p, whether of the whole tables or of a segment."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.commands import discrimination
from ddre_cli.commands.ratio_metrics import ComparisonMetrics
from ddre_cli.config.commands import RatioOptions
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.column_differences import SharedRows, count_shared_rows
from ddre_cli.density_ratio.discriminators.base import NetworkSettings
from ddre_cli.density_ratio.estimator import RatioEstimate, estimate_ratio
from ddre_cli.density_ratio.weights import cap_unsupported_ratios, compute_importance_weights
from ddre_cli.numerics.statistics import compute_effective_size
from ddre_cli.preprocessing.prepared_samples import PreparedSamples


class SourceNames(NamedTuple):
    """The names of q and p in messages and plots."""

    q: str
    p: str


class Comparison(NamedTuple):
    """A fitted ratio, and the weights that follow from it."""

    prepared: PreparedSamples
    estimate: RatioEstimate
    p_log_ratio: Float[np.ndarray, "n_p"]
    weights: Float[np.ndarray, "n_p"]
    shared_rows: SharedRows
    warnings: list[str]  # about the status


def compare_samples(
    rng: np.random.Generator,
    prepared: PreparedSamples,
    options: RatioOptions,
    names: SourceNames,
    *,
    is_quick: bool = False,
) -> Comparison:
    """Estimate the ratio of the samples in `prepared`.

    Args:
        rng: The estimator's generator.
        prepared: The rows of q and p.
        options: Its `method` and `train` configure the estimator.
        names: For the warnings.
        is_quick: As for `estimate_ratio`.

    Raises:
        BadInput: `options.method` does not apply to the samples.
        RunFailed: A network's training diverged.
    """
    samples = prepared.samples
    network = NetworkSettings(**options.train.get_overrides())
    estimate = estimate_ratio(rng, samples, options.method, network, is_quick=is_quick)
    columns = discrimination.format_separating_columns(estimate, prepared)
    warnings = discrimination.list_support_warnings(
        estimate.status,
        options.method,
        cause=f"{estimate.outside_fraction:.1%} of {names.q} lies where {names.p} has no rows, in {columns}.",
        advice=f"Add rows of {names.p} there, or pass such a column to --ignore.",
    )
    estimate = discrimination.withhold_if_labels_pooled(estimate, prepared)
    p_log_ratio = cap_unsupported_ratios(estimate.log_ratio, ClusteredWeights.from_samples(samples))[~samples.is_q]
    weights = compute_importance_weights(p_log_ratio, samples.weight[~samples.is_q])
    return Comparison(prepared, estimate, p_log_ratio, weights, count_shared_rows(samples), warnings)


def build_comparison_metrics(comparison: Comparison) -> ComparisonMetrics:
    """Return the metrics of `comparison`."""
    estimate = comparison.estimate
    effective_size = compute_effective_size(comparison.weights)
    return {
        "kl": estimate.kl.value if estimate.kl else None,
        "kl_se": estimate.kl.se if estimate.kl else None,
        "kl_lower": estimate.kl_lower,
        "p_value": estimate.p_value,
        "loss": estimate.loss,
        **discrimination.build_discriminator_metrics(estimate, comparison.prepared),
        "js": estimate.js,
        "auc": estimate.auc,
        "ess": effective_size,
        "ess_share": effective_size / len(comparison.weights),
        "q_outside_p": estimate.outside_fraction,
        "q_copied_from_p": comparison.shared_rows.excess_fraction,
        "rows": {"q": int(estimate.samples.is_q.sum()), "p": len(comparison.weights)},
    }
