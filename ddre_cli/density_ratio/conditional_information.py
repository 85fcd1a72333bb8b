"""Conditional mutual information, by the chain rule: I(x; y | z) = I(x; y, z) - I(x; z).

Subtracting a function of z from x or from y leaves I(x; y | z) unchanged. So each continuous column is first replaced
by its residual from a regression on z, which makes I(x; z) small, and the difference well conditioned.
"""

import copy
import logging
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from ddre_cli.density_ratio.conditional_independence import ConditionalTest, run_conditional_test
from ddre_cli.density_ratio.covariance_tests import MeanTest
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.density_ratio.discriminators.base import NetworkSettings
from ddre_cli.density_ratio.estimator import RatioEstimate
from ddre_cli.density_ratio.kernel_regression import Design, fit_regression, standardize_values
from ddre_cli.density_ratio.mutual_information import (
    InformationEstimate,
    compute_normal_scores,
    estimate_mutual_information,
    select_columns,
)
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.progress import report_progress
from ddre_cli.status import Status

logger = logging.getLogger(__name__)

MAX_REGRESSION_ROWS = 20_000  # the regressions and the test read a subsample of a larger table
MAX_TIED_FRACTION = 0.05  # the residuals of a column with a more frequent value would reveal z through their lattice
MIN_RESIDUAL_DEVIATION = 1e-6  # of a standardized column; with less, it is a function of z


class ConditionalEstimate(NamedTuple):
    """The result of `estimate_conditional_information`."""

    information: InformationEstimate
    log_ratio: Float[np.ndarray, "n"]  # log p(x, y | z) / p(x | z) p(y | z), out of fold
    residuals: Samples  # the rows, with each continuous column of x and y replaced by its residual


class Residuals(NamedTuple):
    """The result of `remove_given_effects`."""

    samples: Samples
    design: Design  # of z
    sensitivities: list[np.ndarray]  # of each regression


def _is_continuous(values: Float[np.ndarray, "n"]) -> bool:
    known = values[~np.isnan(values)]
    return bool(len(known)) and np.unique(known, return_counts=True)[1].max() <= max(MAX_TIED_FRACTION * len(known), 1)


def _compute_residuals(
    rng: np.random.Generator, values: Float[np.ndarray, "n"], design: Design, group: Int[np.ndarray, "n"]
) -> tuple[Float[np.ndarray, "n"], np.ndarray]:
    """Return the residuals of `values` or their normal scores, whichever fit is better, and the fit's sensitivity."""
    views = np.column_stack([standardize_values(values), compute_normal_scores(values)])
    rows = rng.permutation(np.flatnonzero(~np.isnan(values)))[:MAX_REGRESSION_ROWS]
    regression = fit_regression(rng, design, rows, views[rows], group[rows])
    deviations = regression.fit.residuals.std(axis=0)
    view = deviations.argmin()
    chunks = np.array_split(np.arange(len(values)), len(values) // MAX_REGRESSION_ROWS + 1)
    residuals = views[:, view] - np.concatenate([regression.predict(chunk)[:, view] for chunk in chunks])
    residuals *= deviations[view] > MIN_RESIDUAL_DEVIATION
    return np.where(np.isnan(values), np.nan, residuals), regression.sensitivity


def remove_given_effects(rng: np.random.Generator, joint: Samples, in_z: Bool[np.ndarray, "columns"]) -> Residuals:
    """Return `joint`, with each continuous column outside `in_z` replaced by its residual from a regression on z."""
    design = Design.from_samples(select_columns(joint, in_z))
    table = joint.table.copy()
    sensitivities = []
    for column in np.flatnonzero(~in_z & (joint.levels == 0)):
        if _is_continuous(table[:, column]):
            table[:, column], sensitivity = _compute_residuals(rng, table[:, column], design, joint.group)
            sensitivities.append(sensitivity)
    return Residuals(joint._replace(table=table), design, sensitivities)


def run_test_on_subsample(
    rng: np.random.Generator, residuals: Residuals, in_x: Bool[np.ndarray, "columns"], in_z: Bool[np.ndarray, "columns"]
) -> ConditionalTest:
    """Test the columns `in_x` of `residuals` against the others, given those `in_z`, on MAX_REGRESSION_ROWS rows."""
    joint, design, sensitivities = residuals
    rows = np.sort(rng.permutation(len(joint.table))[:MAX_REGRESSION_ROWS])
    serial = joint.serial and joint.serial.take(rows)
    subsample = Samples(
        joint.table[rows], joint.levels, joint.is_q[rows], joint.weight[rows], joint.group[rows], serial
    )
    x, y, z = (select_columns(subsample, mask) for mask in (in_x, ~in_x & ~in_z, in_z))
    return run_conditional_test(rng, x, y, z, design.take(rows), sensitivities)


def _subtract_estimates(total: RatioEstimate, given: RatioEstimate, joint: Samples) -> Estimate | None:
    """Return the difference of two estimates. Their sampling errors are paired, and their other errors independent."""
    if not (total.kl and given.kl):
        return None
    total_terms, given_terms = (each.log_ratio[: len(joint.table)] for each in (total, given))
    test = MeanTest(joint)
    variance = test.compute_standard_error(total_terms - given_terms) ** 2
    for estimate, terms in ((total.kl, total_terms), (given.kl, given_terms)):
        variance += max(estimate.se**2 - test.compute_standard_error(terms) ** 2, 0)
    return Estimate(max(total.kl.value - given.kl.value, 0.0), float(np.sqrt(variance)))


def estimate_conditional_information(
    rng: np.random.Generator,
    joint: Samples,
    in_x: Bool[np.ndarray, "columns"],
    in_z: Bool[np.ndarray, "columns"],
    method: str,
    network: NetworkSettings,
) -> ConditionalEstimate:
    """Estimate I(x; y | z), and test whether it is zero.

    Args:
        rng: The random source.
        joint: The paired rows, all marked as q.
        in_x: Whether each column is in x.
        in_z: Whether each column is in z; the others are y.
        method: "auto", or the name of one discriminator.
        network: The user's settings for networks.

    Returns:
        The estimate. Its lower bound is that of I(x; y, z) less an upper bound of I(x; z), and is zero unless the test
        rejects conditional independence.
    """
    report_progress("Regressing on the given columns", 0.05)
    residuals = remove_given_effects(rng, joint, in_z)
    p_value, (x_information, y_information) = run_test_on_subsample(rng, residuals, in_x, in_z)
    logger.info("Conditional test: p_value=%.3g; I(x; z)≈%.3g, I(y; z)≈%.3g", p_value, x_information, y_information)
    in_side = in_x if x_information <= y_information else ~in_x & ~in_z
    without_other = select_columns(residuals.samples, in_side | in_z)
    # Equal generators give both fits the same folds and unpaired rows, so that their errors partly cancel.
    given = estimate_mutual_information(copy.deepcopy(rng), without_other, in_side[in_side | in_z], method, network)
    total = estimate_mutual_information(rng, residuals.samples, in_side, method, network)

    estimate = _subtract_estimates(total, given, joint)
    lower_bound = 0.0
    if given.kl and p_value < SIGNIFICANCE_LEVEL:
        lower_bound = max(total.kl_lower - given.kl.value - 2 * given.kl.se, 0.0)
    elif estimate:  # a difference that the test does not confirm may be the error of either fit
        estimate = Estimate(estimate.value, max(estimate.se, estimate.value))
    is_extrapolated = Status.EXTRAPOLATED in (total.status, given.status)
    status = Status.UNRELIABLE if estimate is None else Status.EXTRAPOLATED if is_extrapolated else Status.OK
    log_ratio = (total.log_ratio - given.log_ratio)[: len(joint.table)]
    return ConditionalEstimate(
        InformationEstimate(status, estimate, lower_bound, p_value), log_ratio, residuals.samples
    )
