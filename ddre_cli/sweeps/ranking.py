"""Ranking of variants, with a significance test of each against the best."""

import math
import statistics
from collections.abc import Mapping, Sequence
from enum import StrEnum

lazy from scipy import special

from ddre_cli.commands.spec import RankingRule
from ddre_cli.results.metrics import Metrics

type RunsByVariant = Mapping[str, Sequence[Metrics]]  # the flattened metrics of each variant's finished runs
type RankingRow = dict[str, float | str | None]  # its keys include the names of the command's metrics

CRITICAL_QUANTILE = 0.975  # a two-sided test at 5%
MAX_DEGREES_OF_FREEDOM = 1e6
MAX_NAMED_VARIANTS = 5


class Verdict(StrEnum):
    """How a variant compares with the best. The values are stored in metrics.json."""

    BEST = "best"
    WORSE = "worse"
    WITHIN_NOISE = "within noise"
    NEEDS_MORE_SEEDS = "needs more seeds"


def pool_over_seeds(runs: Sequence[Metrics], name: str) -> tuple[float | None, float | None]:
    """Return the mean of the metric `name` over `runs` and its standard error, or None if a run lacks the metric.

    The standard error is the larger of the one that the runs report and the one that their variance implies.
    """
    if not runs or any(run.get(name) is None for run in runs):
        return None, None
    values = [run[name] for run in runs]
    reported_error = math.hypot(*(run.get(f"{name}_se") or 0 for run in runs)) / len(runs)
    empirical_error = statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else 0
    return statistics.fmean(values), max(reported_error, empirical_error) or None


def _compare_with_best(runs: Sequence[Metrics], best_runs: Sequence[Metrics], metric: str) -> Verdict:
    """Run a t-test on `metric`. It is paired where seeds are shared, since a seed gives both variants the same rows."""
    best_by_seed = {run["seed"]: run[metric] for run in best_runs}
    differences = [run[metric] - best_by_seed[run["seed"]] for run in runs if run["seed"] in best_by_seed]
    mean, mean_error = pool_over_seeds(runs, metric)
    best_mean, best_error = pool_over_seeds(best_runs, metric)
    if len(differences) > 1:
        difference = statistics.fmean(differences)
        standard_error = statistics.stdev(differences) / math.sqrt(len(differences))
        dof = len(differences) - 1.0
    elif mean_error and best_error and mean is not None and best_mean is not None:
        difference = mean - best_mean
        standard_error = math.hypot(mean_error, best_error)
        dof = min(len(runs), len(best_runs)) - 1 or math.inf
    else:
        return Verdict.NEEDS_MORE_SEEDS
    critical_value = special.stdtrit(min(dof, MAX_DEGREES_OF_FREEDOM), CRITICAL_QUANTILE)
    return Verdict.WORSE if abs(difference) > critical_value * standard_error else Verdict.WITHIN_NOISE


def _summarize_variant(runs: Sequence[Metrics], rule: RankingRule) -> RankingRow:
    error_name = f"{rule.primary_metric}_se"
    mean, standard_error = pool_over_seeds(runs, rule.primary_metric)
    if rule.has_sampling_error and mean is not None:  # seeds may share their rows, so the error does not average out
        standard_error = statistics.fmean(run[error_name] for run in runs)
    return {"runs": len(runs), rule.primary_metric: mean, error_name: standard_error}


def rank_variants(variants: RunsByVariant, rule: RankingRule) -> tuple[dict[str, RankingRow], str]:
    """Rank variants of one problem.

    Args:
        variants: Each variant's finished runs.
        rule: The ranking rule of their command.

    Returns:
        A row for each variant, best first, and a one-sentence verdict. Runs of different problems are not ranked.
    """
    rows = {name: _summarize_variant(runs, rule) for name, runs in variants.items()}
    all_runs = [run for runs in variants.values() for run in runs]
    finished = [name for name, runs in variants.items() if runs]
    metric = next((name for name in rule.fit_metrics if all(run.get(name) is not None for run in all_runs)), None)
    count_sentence = f"{len(all_runs)} run{'s' * (len(all_runs) != 1)} finished."
    if metric is None or len(finished) < 2:
        return rows, count_sentence
    if len({run.get("problem") or id(run) for run in all_runs}) > 1:
        return rows, f"{count_sentence} The variants answer different questions, so they are not ranked."

    means = {name: statistics.fmean(run[metric] for run in variants[name]) for name in finished}
    best, *others = sorted(finished, key=means.__getitem__, reverse=rule.is_higher_better)
    verdicts = {best: Verdict.BEST} | {
        name: _compare_with_best(variants[name], variants[best], metric) for name in others
    }
    for name, verdict in verdicts.items():
        spread = statistics.stdev(run[metric] for run in variants[name]) if len(variants[name]) > 1 else None
        rows[name] |= {metric: means[name], "spread": spread, "verdict": verdict.value}
    tied = [name for name in others if verdicts[name] is not Verdict.WORSE][:MAX_NAMED_VARIANTS]
    qualifier = f"but not by more than noise over {', '.join(tied)}" if tied else "by more than noise"
    return {name: rows[name] for name in [*verdicts, *rows]}, f"{best} is best by {metric}, {qualifier}."
