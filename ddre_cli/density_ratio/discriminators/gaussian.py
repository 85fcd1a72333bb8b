"""One Gaussian or Student-t for each sample, fitted to the continuous columns' values and to their normal scores."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.discriminators.continuous_features import ContinuousColumns, compute_log_density_ratio
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.mixture_fitting import fit_mixture
from ddre_cli.numerics.student_t_mixture import FIXED_GAUSSIAN_DOF, StudentTMixture, create_standard_mixture
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

MAX_COLUMNS = 400  # the cost grows with the cube of this
MAX_EM_STEP_COST = 4e8  # rows × columns²
MIN_ROWS_PER_COLUMN = 40  # kept even if that exceeds the cost
INITIAL_DOF = 10.0


@stored_as(format_v1.GAUSSIAN_RATIO_KEYS)
class GaussianParams(NamedTuple):
    """Each sample's density in each view."""

    columns: ContinuousColumns
    q_on_values: StudentTMixture
    p_on_values: StudentTMixture
    q_on_scores: StudentTMixture
    p_on_scores: StudentTMixture


def _fit_sample(columns: ContinuousColumns, rows: EncodedRows, mask: Bool[np.ndarray, "n"]) -> list[StudentTMixture]:
    sample = rows.take(mask)
    # With negative weights a Student-t's likelihood has no maximum, but a Gaussian's moments are still defined.
    dof = FIXED_GAUSSIAN_DOF if sample.has_negative_weights else INITIAL_DOF
    initial = create_standard_mixture(len(columns.indices), dof)
    views = columns.select_values(sample.features), columns.select_scores(sample.features)
    return [fit_mixture(initial, x, sample.weight, steps=25, floor=1e-20).mixture for x in views]


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[GaussianParams] | None:
    columns = ContinuousColumns.from_encoding(task.encoding)
    dim = len(columns.indices)
    if not 0 < dim <= MAX_COLUMNS or task.in_x is not None:
        return None

    def fit_fold(rng: np.random.Generator, rows: EncodedRows) -> FoldFit[GaussianParams]:
        rows = rows.limit_rows(max(MAX_EM_STEP_COST / dim**2, MIN_ROWS_PER_COLUMN * dim))
        q_on_values, q_on_scores = _fit_sample(columns, rows, rows.is_q)
        p_on_values, p_on_scores = _fit_sample(columns, rows, ~rows.is_q)
        return FoldFit(GaussianParams(columns, q_on_values, p_on_values, q_on_scores, p_on_scores))

    return fit_fold


def _predict_log_ratios(params: GaussianParams, features: Features) -> Float[np.ndarray, "n 2"]:
    on_values = compute_log_density_ratio(
        params.q_on_values, params.p_on_values, params.columns.select_values(features)
    )
    on_scores = compute_log_density_ratio(
        params.q_on_scores, params.p_on_scores, params.columns.select_scores(features)
    )
    return np.stack([on_values, on_scores], axis=1)


GAUSSIAN = Discriminator(
    GaussianParams,
    _prepare_fitter,
    _predict_log_ratios,
    stacking_penalty=0.5,
    requirements=f"1 to {MAX_COLUMNS} continuous columns, and is not available for mi",
    is_compiled=False,
)
