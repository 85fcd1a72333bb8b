"""The metric `outcomes` of `ddre ratio`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from ddre_cli.commands.ratio_comparison import Comparison, SourceNames
from ddre_cli.commands.ratio_metrics import OutcomeMetrics
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.outcomes import (
    MIN_OBSERVED_GROUPS,
    OutcomeFit,
    estimate_outcome,
    fit_outcome,
    has_enough_outcomes,
)
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.progress import report_progress
from ddre_cli.results.metric_checks import Check
from ddre_cli.status import Status

MAX_OUTSIDE_FRACTION = 0.1  # with more of q separated from p, the outcome's mean would be mostly assumption

type OutcomeValues = Mapping[str, Float[np.ndarray, "n"]]  # by name, over the rows of q and p


class FittedOutcome(NamedTuple):
    """One outcome in q and in p."""

    name: str
    q: OutcomeFit
    p: OutcomeFit

    def take(self, rows: Int[np.ndarray, "m"]) -> FittedOutcome:
        """Return the outcome at `rows`."""
        return FittedOutcome(self.name, self.q.take(rows), self.p.take(rows))


def validate_outcomes(outcomes: OutcomeValues, samples: Samples, checks: Sequence[Check], names: SourceNames) -> None:
    """Raise BadInput if p has too few values of one of `outcomes`, or one of `checks` names no metric of an outcome."""
    for name, values in outcomes.items():
        if not has_enough_outcomes(samples, np.where(samples.is_q, np.nan, values)):
            raise BadInput(
                f"{names.p}: the outcome '{name}' must have a value in at least {MIN_OBSERVED_GROUPS} independent rows."
            )
    metrics = [f"outcomes.{name}.{key}" for name in outcomes for key in OutcomeMetrics.__annotations__]
    for check in checks:
        if check.metric.startswith("outcomes.") and check.metric not in metrics:
            advice = format_suggestion(check.metric, metrics) or "Pass --outcome."
            raise BadInput(f"--check {check.text}: there is no metric '{check.metric}'. {advice}")


def fit_outcomes(
    rng: np.random.Generator, outcomes: OutcomeValues, comparison: Comparison, names: SourceNames
) -> tuple[list[FittedOutcome], list[str]]:
    """Regress each of `outcomes` on the features of `comparison`, and return the fits and warnings with `names`."""
    report_progress("Fitting the outcomes", 0.93)
    samples = comparison.estimate.samples
    encoding = comparison.estimate.model.encoding
    sides = (samples.is_q, ~samples.is_q)
    fitted = []
    warnings = []
    for name, values in outcomes.items():
        fitted.append(FittedOutcome(name, *(fit_outcome(rng, samples, encoding, values, side) for side in sides)))
        for source, side in zip(names, sides):
            if 0 < (missing_count := np.isnan(values[side]).sum()) < side.sum():
                warnings.append(
                    f"The outcome '{name}' is empty in {missing_count:,} rows of {source}. The estimate assumes that "
                    "the compared columns explain which rows those are."
                )
    return fitted, warnings


def _compute_observed_mean(fit: OutcomeFit, samples: Samples) -> float | None:
    is_observed = ~np.isnan(fit.values)
    total = samples.weight[is_observed].sum()
    return float(samples.weight[is_observed] @ fit.values[is_observed] / total) if total > 0 else None


def build_outcome_metrics(
    outcomes: Sequence[FittedOutcome], comparison: Comparison, names: SourceNames
) -> tuple[dict[str, OutcomeMetrics], list[str]]:
    """Estimate each of `outcomes` under the weights of `comparison`.

    Returns:
        The metrics by name, and a warning with `names` for each estimate that is withheld.
    """
    estimate = comparison.estimate
    samples = estimate.samples
    metrics: dict[str, OutcomeMetrics] = {}
    warnings = []
    for name, q_fit, p_fit in outcomes:
        entry = metrics[name] = OutcomeMetrics(
            estimate=None, se=None, unweighted=_compute_observed_mean(p_fit, samples)
        )
        if has_enough_outcomes(samples, q_fit.values):
            entry.update({"q_mean": _compute_observed_mean(q_fit, samples), "difference": None, "difference_se": None})
        if estimate.status is not Status.OK and estimate.outside_fraction > MAX_OUTSIDE_FRACTION:
            warnings.append(f"The outcome '{name}' is not estimated: too much of {names.q} lies outside {names.p}.")
        elif not has_enough_outcomes(samples, p_fit.values):
            warnings.append(f"The outcome '{name}' is not estimated: too few rows of {names.p} have a value.")
        else:
            under_q, q_mean, difference = estimate_outcome(
                samples, estimate.model.encoding, q_fit, p_fit, comparison.weights, estimate.outside_fraction
            )
            entry.update({"estimate": under_q.value, "se": under_q.se})
            if difference:
                entry.update({"q_mean": q_mean, "difference": difference.value, "difference_se": difference.se})
    return metrics, warnings
