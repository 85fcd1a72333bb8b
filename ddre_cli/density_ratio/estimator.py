"""The ratio estimator: from two samples to the fitted log ratio and every metric about it."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio import divergences, thresholds
from ddre_cli.density_ratio.clustered_means import ClusteredWeights
from ddre_cli.density_ratio.cross_fitting import (
    CrossFit,
    CrossFitter,
    LearningCurves,
    ScoredMember,
    draw_subsample_order,
)
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.discriminators.base import NetworkSettings, load_discriminator
from ddre_cli.density_ratio.divergences import FitDiagnostics
from ddre_cli.density_ratio.ensemble import RatioModel, encode_rows
from ddre_cli.density_ratio.folds import assign_folds
from ddre_cli.density_ratio.parametric_extrapolation import estimate_parametric_kl
from ddre_cli.density_ratio.permutation_importance import (
    PermutationEffects,
    compute_importance,
    measure_permutation_effects,
)
from ddre_cli.density_ratio.residual_diagnostics import estimate_neighbor_residual_kl, estimate_residual_kl
from ddre_cli.density_ratio.support_overlap import Overlap, measure_overlap
from ddre_cli.density_ratio.two_sample_test import run_two_sample_test
from ddre_cli.errors import BadInput, RunFailed
from ddre_cli.numerics.logistic_loss import sigmoid
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.plugins import DISCRIMINATORS, AutoStage
from ddre_cli.progress import report_progress
from ddre_cli.status import Status
from ddre_cli.storage.format_v1 import FOLD_COUNT

logger = logging.getLogger(__name__)

DIAGNOSTIC_ROW_COUNT = 2048


@dataclass(frozen=True)
class RatioEstimate:
    """The result of `estimate_ratio`."""

    status: Status
    samples: Samples
    model: RatioModel  # each fold's model, which has not seen that fold
    build_final_model: Callable[[], RatioModel]  # for new rows; it may continue training on every row
    fold: Int[np.ndarray, "n"]
    log_ratio: Float[np.ndarray, "n"]  # out of fold
    kl: Estimate | None  # None if the status is unreliable
    kl_lower: float
    js: float
    auc: float
    loss: float
    p_value: float
    column_p_values: Float[np.ndarray, "columns"]  # of each column alone, adjusted over the columns
    outside_fraction: float  # of q, where p has no rows
    separating_columns: tuple[int, ...]  # those in which q has values that p lacks
    importance: Float[np.ndarray, "columns"]
    learning_curves: LearningCurves | None


class _DiagnosedFit(NamedTuple):
    fit: CrossFit
    overlap: Overlap
    diagnostics: FitDiagnostics
    effects: PermutationEffects


def _list_auto_members(*stages: AutoStage) -> list[str]:
    return [name for stage in stages for name, entry in DISCRIMINATORS.items() if entry.auto_stage is stage]


def _diagnose_fit(rng: np.random.Generator, fit: CrossFit, fitter: CrossFitter) -> _DiagnosedFit:
    samples = fitter.samples
    rows = fitter.training_rows
    q_rows = rows[(samples.is_q & (samples.weight != 0))[rows]][:DIAGNOSTIC_ROW_COUNT]
    predictions = fit.model.predict_folds(encode_rows(fit.model.encoding, samples.table, q_rows))
    weight = samples.weight[q_rows]
    weight = weight / max(weight.sum(), np.abs(weight).max())
    by_disagreement = thresholds.MISFIT_PER_DISAGREEMENT * abs(float(weight @ predictions.disagreement))
    diagnostics = FitDiagnostics(
        weight=weight,
        fold_log_ratios=predictions.log_ratios,
        variance=np.choose(fitter.fold[q_rows], predictions.fold_variances),
        misfit_kl=max(by_disagreement, estimate_residual_kl(fit.log_ratio[rows], fitter.task.rows)),
    )
    overlap = measure_overlap(rng, fit.log_ratio, samples)
    effects = measure_permutation_effects(rng, fit.model, fitter.task.rows, fitter.fold[rows], fit.log_ratio[rows])
    return _DiagnosedFit(fit, overlap, diagnostics, effects)


def _add_neighbor_residual_bias(diagnosed: _DiagnosedFit, fitter: CrossFitter) -> _DiagnosedFit:
    """Add the bias that all members share, which their variance cannot show."""
    fit, _, diagnostics, effects = diagnosed
    rows = fitter.training_rows
    sensitivity = effects.sensitivity[fit.model.encoding.numeric_columns]
    residual_kl = estimate_neighbor_residual_kl(fit.log_ratio[rows], fitter.task.rows, fitter.fold[rows], sensitivity)
    return diagnosed._replace(diagnostics=diagnostics._replace(misfit_kl=max(diagnostics.misfit_kl, residual_kl)))


def _has_misfit(diagnosed: _DiagnosedFit, weights: ClusteredWeights) -> bool:
    lower_bound = divergences.compute_kl_lower_bound(diagnosed.fit.log_ratio, weights)
    tolerance = np.clip(thresholds.BIAS_TOLERANCE_FRACTION * lower_bound, *thresholds.BIAS_TOLERANCE_RANGE)
    relies_on_mlp = diagnosed.fit.model.contributions.get("mlp", 0) > thresholds.MIN_HARD_TABLE_MLP_WEIGHT
    return (relies_on_mlp and lower_bound > 0) or diagnosed.diagnostics.misfit_kl > tolerance


def _is_complex(diagnosed: _DiagnosedFit, fitter: CrossFitter) -> bool:
    """Return whether the fit has so many degrees of freedom that a network may need fewer."""
    rows = fitter.task.rows
    log_odds = diagnosed.diagnostics.fold_log_ratios.mean(axis=0) + rows.log_prior_odds
    leverages = sigmoid(-log_odds) * diagnosed.diagnostics.variance * (1 - 1 / FOLD_COUNT)
    dof = rows.weight[rows.is_q].sum() * (diagnosed.diagnostics.weight @ leverages)
    logger.info("dof=%.0f, misfit_kl=%.3g", dof, diagnosed.diagnostics.misfit_kl)
    return dof > thresholds.MIN_COMPLEX_TABLE_DOF


def _fit_method(rng: np.random.Generator, fitter: CrossFitter, method: str) -> _DiagnosedFit:
    if not (scored := fitter.fit_members(rng, [method])):
        raise BadInput(f"method='{method}' requires {load_discriminator(method).requirements}. Use method='auto'.")
    fit = fitter.stack_members(scored)
    if fit.learning_curves is not None and not (fit.learning_curves[:, -1, 0] < 2 * np.log(2)).all():
        raise RunFailed("The network's training loss diverged. Lower train.learning_rate, or use method='auto'.")
    return _diagnose_fit(rng, fit, fitter)


def _fit_auto(
    rng: np.random.Generator, fitter: CrossFitter, weights: ClusteredWeights, is_quick: bool
) -> _DiagnosedFit:
    """Fit the members stage by stage, for as long as the diagnostics show that more can help."""
    task = fitter.task
    smaller_size = min(weights.compute_effective_sizes())
    allows_network = not is_quick and task.encoding.width <= thresholds.MAX_NETWORK_WIDTH
    is_large = allows_network and len(task.rows.weight) >= thresholds.MIN_LARGE_TABLE_ROWS
    requests_network = task.network != NetworkSettings()
    has_network = is_large or task.in_x is not None or requests_network

    def is_testable(diagnosed: _DiagnosedFit) -> bool:
        return not diagnosed.overlap.is_separated and smaller_size >= thresholds.MIN_COMPLEX_TABLE_ROWS

    def stack_members(scored: Mapping[str, ScoredMember]) -> _DiagnosedFit:
        diagnosed = _diagnose_fit(rng, fitter.stack_members(scored), fitter)
        return _add_neighbor_residual_bias(diagnosed, fitter) if is_testable(diagnosed) else diagnosed

    def fit_stages(rivals: Mapping[str, ScoredMember], *stages: AutoStage) -> dict[str, ScoredMember]:
        return fitter.fit_members(rng, _list_auto_members(*stages), None if requests_network else rivals)

    def add_members(diagnosed: _DiagnosedFit, stage: AutoStage) -> _DiagnosedFit:
        added = fit_stages(diagnosed.fit.scored, stage)
        return stack_members({**diagnosed.fit.scored, **added}) if added else diagnosed

    optional_stages = [AutoStage.THOROUGH] * (not is_quick) + [AutoStage.COMPLEX_TABLES] * has_network
    diagnosed = stack_members(fit_stages({}, *optional_stages, AutoStage.ALWAYS))
    if not is_testable(diagnosed):
        return diagnosed
    if allows_network and not has_network and (_is_complex(diagnosed, fitter) or _has_misfit(diagnosed, weights)):
        diagnosed = add_members(diagnosed, AutoStage.COMPLEX_TABLES)
        has_network = True
    if has_network and smaller_size >= thresholds.MIN_HARD_TABLE_ROWS and _has_misfit(diagnosed, weights):
        logger.info("Adding networks: misfit_kl=%.3g", diagnosed.diagnostics.misfit_kl)
        diagnosed = add_members(diagnosed, AutoStage.HARD_TABLES)
    return diagnosed


def estimate_ratio(
    rng: np.random.Generator,
    samples: Samples,
    method: str,
    network: NetworkSettings,
    *,
    fold: Int[np.ndarray, "n"] | None = None,
    in_x: Bool[np.ndarray, "columns"] | None = None,
    is_quick: bool = False,
) -> RatioEstimate:
    """Estimate log q/p by cross-fitting, and the divergences, test and importance that follow from it.

    Args:
        rng: The random source.
        samples: The rows of q and p.
        method: "auto", or the name of one discriminator.
        network: The user's settings for networks.
        fold: Each row's fold, for mutual information, whose p is built from q within each fold.
        in_x: For mutual information, whether each column is in x.
        is_quick: Whether "auto" omits the posterior and the networks, which take most of its time.

    Raises:
        BadInput: If `method` does not apply to the table.
        RunFailed: If `method` is a network whose training diverged.
    """
    fold = assign_folds(rng, samples.cluster, samples.is_q) if fold is None else fold
    fitter = CrossFitter.from_samples(rng, samples, fold, network, in_x)
    weights = ClusteredWeights.from_samples(samples)
    diagnosed = _fit_auto(rng, fitter, weights, is_quick) if method == "auto" else _fit_method(rng, fitter, method)
    fit, overlap, diagnostics, effects = diagnosed
    logger.info("%s; misfit_kl=%.3g", overlap, diagnostics.misfit_kl)

    report_progress("Computing metrics", 0.9)
    model = fit.model
    log_ratio = fit.log_ratio
    test_rows = draw_subsample_order(rng, samples.is_q)[: thresholds.MAX_TEST_CELLS // model.encoding.width]
    significance = run_two_sample_test(log_ratio, samples, fold, model.encoding, test_rows, in_x)
    lower_bound = divergences.compute_kl_lower_bound(log_ratio, weights)
    status = Status.UNRELIABLE
    kl = None
    if not overlap.is_separated:
        status = Status.OK
        kl = divergences.estimate_kl(log_ratio, weights, diagnostics, overlap.outside_fraction)
        # A test can prove a difference that is too diffuse for any discriminator to learn.
        kl = Estimate(kl.value, max(kl.se, significance.implied_kl - kl.value))
    elif method == "auto":
        report_progress("Fitting parametric densities", 0.92)
        parametric = estimate_parametric_kl(rng, samples, fold, model.encoding)
        if parametric and parametric.kl.value + 3 * parametric.kl.se > lower_bound:
            status = Status.EXTRAPOLATED
            model, log_ratio, kl = parametric
        logger.info("Fallback: parametric extrapolation, since the samples are separated; status=%s", status)
    return RatioEstimate(
        status=status,
        samples=samples,
        model=model,
        build_final_model=fit.refit_members if status is not Status.EXTRAPOLATED else lambda: model,
        fold=fold,
        log_ratio=log_ratio,
        kl=kl,
        kl_lower=min(lower_bound, kl.value) if kl else lower_bound,
        js=divergences.estimate_js_divergence(log_ratio, weights),
        auc=divergences.compute_auc(log_ratio, weights),
        loss=divergences.compute_balanced_loss(log_ratio, weights),
        p_value=significance.p_value,
        column_p_values=significance.column_p_values,
        outside_fraction=overlap.outside_fraction,
        separating_columns=overlap.separating_columns,
        importance=compute_importance(effects, significance),
        learning_curves=fit.learning_curves,
    )
