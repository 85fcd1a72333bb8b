"""For mutual information: a density fitted to the joint rows, over the product of its own marginals.

Two densities are fitted to the ranks of the continuous columns: a Student-t copula, and a mixture on normal scores.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
lazy from scipy import special

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.discriminators.mixture import MAX_FITTING_ROWS, choose_component_count
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.mixture_fitting import fit_mixture, select_mixture
from ddre_cli.numerics.student_t_mixture import (
    GAUSSIAN_DOF,
    StudentTMixture,
    compute_mixture_log_prob,
    create_standard_mixture,
    marginalize_mixture,
)

DOF_GRID = (1.0, 1.5, 2.0, 3.0, 5.0, 9.0, 20.0, GAUSSIAN_DOF)
SCORE_GRID = np.linspace(-4.5, 4.5, 181)
VARIANCE_FLOOR = 1e-5
MAX_COMPONENTS = 32


class JointDensity(NamedTuple):
    """A density and its two marginals."""

    joint: StudentTMixture
    x_marginal: StudentTMixture
    y_marginal: StudentTMixture


class CopulaParams(NamedTuple):
    """The two fitted densities. `mi` saves no model, so these have no stored names."""

    columns: Int[np.ndarray, "d"]  # the continuous ones, among the numeric columns
    x_indices: Int[np.ndarray, "x"]  # among `columns`
    y_indices: Int[np.ndarray, "y"]
    quantiles: Float[np.ndarray, "grid"]  # the Student-t's, at SCORE_GRID
    student: JointDensity
    mixture: JointDensity


def _fit_student_copula(
    scores: Float[np.ndarray, "n d"], weight: Float[np.ndarray, "n"]
) -> tuple[Float[np.ndarray, "grid"], StudentTMixture]:
    """Return the quantiles and the density of the degrees of freedom that give the ranks the highest likelihood."""
    candidates = []
    for dof in DOF_GRID:
        quantiles = special.stdtrit(dof, special.ndtr(SCORE_GRID))
        x = np.interp(scores, SCORE_GRID, quantiles).astype(np.float32)
        fit = fit_mixture(create_standard_mixture(x.shape[1], dof), x, weight, steps=10, floor=VARIANCE_FLOOR)
        log_jacobian = np.interp(scores, SCORE_GRID, np.log(np.gradient(quantiles, SCORE_GRID))).sum(axis=1)
        candidates.append((fit.log_likelihood + np.average(log_jacobian, weights=weight), quantiles, fit.mixture))
    return max(candidates, key=lambda candidate: candidate[0])[1:]


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[CopulaParams] | None:
    if task.in_x is None:
        return None
    columns = np.flatnonzero(task.encoding.is_continuous)
    in_x = task.in_x[task.encoding.numeric_columns[columns]]
    if in_x.all() or not in_x.any():
        return None
    x_indices = np.flatnonzero(in_x)
    y_indices = np.flatnonzero(~in_x)

    def add_marginals(joint: StudentTMixture) -> JointDensity:
        return JointDensity(joint, marginalize_mixture(joint, x_indices), marginalize_mixture(joint, y_indices))

    def fit_fold(rng: np.random.Generator, rows: EncodedRows) -> FoldFit[CopulaParams]:
        joint = rows.take(rows.is_q).limit_rows(MAX_FITTING_ROWS / 2)
        scores = joint.features.scores[:, columns]
        quantiles, student = _fit_student_copula(scores, joint.weight)
        count = max(choose_component_count(len(columns), len(scores), MAX_COMPONENTS), 1)
        mixture = select_mixture(rng, scores, joint.weight, capacity=count, floor=VARIANCE_FLOOR)
        densities = add_marginals(student), add_marginals(mixture)
        return FoldFit(CopulaParams(columns, x_indices, y_indices, quantiles.astype(np.float32), *densities))

    return fit_fold


def _predict_log_ratios(params: CopulaParams, features: Features) -> Float[np.ndarray, "n 2"]:
    def compute_pointwise_information(density: JointDensity, z: Float[np.ndarray, "n d"]) -> Float[np.ndarray, "n"]:
        x_log_prob = compute_mixture_log_prob(density.x_marginal, z[:, params.x_indices])
        y_log_prob = compute_mixture_log_prob(density.y_marginal, z[:, params.y_indices])
        return compute_mixture_log_prob(density.joint, z) - (x_log_prob + y_log_prob)

    scores = features.scores[:, params.columns]
    quantiles = np.interp(scores, SCORE_GRID, params.quantiles).astype(np.float32)
    by_student = compute_pointwise_information(params.student, quantiles)
    return np.stack([by_student, compute_pointwise_information(params.mixture, scores)], axis=1)


COPULA = Discriminator(CopulaParams, _prepare_fitter, _predict_log_ratios, is_compiled=False)
