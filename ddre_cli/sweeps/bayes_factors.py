"""Bayes factors and posterior probabilities of models that were fitted to the same observations."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import TypedDict

from ddre_cli.results.metrics import Metrics
from ddre_cli.sweeps.ranking import RunsByVariant, pool_over_seeds


class ModelRow(TypedDict):
    """One entry of the metric "models"."""

    log_z: float | None
    log_z_se: float | None
    log_bayes_factor: float | None  # against the best model
    log_bayes_factor_se: float | None
    probability: float | None  # at equal prior odds
    probability_se: float | None


def _get_incomparability_reason(runs: Mapping[str, Metrics]) -> str | None:
    """Return why the log Z values of `runs`, which has one run per model, are not comparable evidences."""
    for name, run in runs.items():
        if not run.get("proper_prior"):
            cause = "an improper prior" if "proper_prior" in run else "no observations"
            return f"'{name}' has {cause}, so its log Z is not a marginal likelihood."
    (reference_name, reference), *others = runs.items()
    for name, run in others:
        if run["observations.digest"] != reference["observations.digest"]:
            counts = reference["observations.count"], run["observations.count"]
            difference = f"{counts[0]} and {counts[1]}" if counts[0] != counts[1] else "different"
            return (
                f"'{reference_name}' and '{name}' have {difference} observed values. "
                "Models must be of the same observations."
            )
    # A format 1 run may have no sequence digest.
    names_by_sequence = {
        digest: name for name, run in runs.items() if (digest := run.get("observations.sequence_digest"))
    }
    if len(names_by_sequence) > 1:
        first, second, *_ = names_by_sequence.values()
        return (
            f"'{first}' and '{second}' have different observed values or weights, row by row. "
            "Models must be of the same observations, in the same order."
        )
    return None


def _pool_log_z(runs: Sequence[Metrics]) -> tuple[float | None, float | None]:
    """Return the mean log Z of `runs` and its error, in which that of a learned density does not average out."""
    value, error = pool_over_seeds(runs, "log_z")
    return value, error and max(error, statistics.fmean(run.get("log_z_model_se") or 0 for run in runs))


def compute_bayes_factors(variants: RunsByVariant) -> tuple[dict[str, ModelRow] | None, list[str]]:
    """Compare models by their evidence.

    Args:
        variants: Each model's finished runs.

    Returns:
        A row for each model, most probable first, or None if the variants are not comparable models; and the warnings.
    """
    first_runs = {name: runs[0] for name, runs in variants.items() if runs}
    if len(variants) < 2 or not any("observations.digest" in run for run in first_runs.values()):
        return None, []
    if reason := _get_incomparability_reason(first_runs):
        return None, [f"No Bayes factors: {reason}"]

    pooled = {name: _pool_log_z(runs) for name, runs in variants.items()}
    rows = {
        name: ModelRow(
            log_z=value,
            log_z_se=error,
            log_bayes_factor=None,
            log_bayes_factor_se=None,
            probability=None,
            probability_se=None,
        )
        for name, (value, error) in pooled.items()
    }
    log_z = {name: value for name, (value, _) in pooled.items() if value is not None}
    errors = {name: pooled[name][1] or 0.0 for name in log_z}
    missing = [name for name in pooled if name not in log_z]
    best = max(log_z, key=log_z.__getitem__, default="")
    odds = {name: math.exp(value - log_z[best]) for name, value in log_z.items()}
    probabilities = {name: value / sum(odds.values()) for name, value in odds.items()}
    for name in log_z:
        rows[name]["log_bayes_factor"] = log_z[name] - log_z[best]
        rows[name]["log_bayes_factor_se"] = 0.0 if name == best else math.hypot(errors[name], errors[best])
        if not missing:
            # The delta method, through the softmax.
            terms = (((other == name) - probabilities[other]) * errors[other] for other in log_z)
            rows[name]["probability"] = probabilities[name]
            rows[name]["probability_se"] = probabilities[name] * math.hypot(*terms)
    warnings = [f"No model probabilities: '{missing[0]}' has no log Z."] if missing else []
    return dict(sorted(rows.items(), key=lambda item: -odds.get(item[0], -1))), warnings
