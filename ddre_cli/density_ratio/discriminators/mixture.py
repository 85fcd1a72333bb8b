"""Mixtures whose components both samples share, with weights of their own; and the same, adapted to each sample."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.discriminators.base import Discriminator, Fitter, FoldFit, TrainingTask
from ddre_cli.density_ratio.discriminators.continuous_features import ContinuousColumns, compute_log_density_ratio
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.mixture_fitting import fit_mixture, select_mixture
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as

VARIANCE_FLOOR = 1e-4  # keeps a component from collapsing onto tied values
MAX_COMPONENTS = 20
MAX_SELECTION_ROWS = 8_000
MAX_FITTING_ROWS = 100_000


@stored_as(format_v1.MIXTURE_RATIO_KEYS)
class MixtureParams(NamedTuple):
    """Each sample's density with the shared components, and with components adapted to it."""

    columns: ContinuousColumns
    q_shared: StudentTMixture
    p_shared: StudentTMixture
    q_adapted: StudentTMixture
    p_adapted: StudentTMixture


def choose_component_count(dim: int, row_count: int, max_count: int) -> int:
    """Return as many components in `dim` dimensions as `row_count` rows and the time allow, up to `max_count`."""
    return int(min(max_count, 5 * max_count / dim, 120 * max_count / dim**2, row_count / (4 * (dim + 1) * (dim + 2))))


def _fit_params(rng: np.random.Generator, rows: EncodedRows, columns: ContinuousColumns, count: int) -> MixtureParams:
    subset = rows.limit_rows(MAX_SELECTION_ROWS)
    rows = rows.limit_rows(MAX_FITTING_ROWS)
    x = columns.select_values(rows.features)
    selected = select_mixture(
        rng, x[: len(subset.weight)], subset.weight, capacity=count, floor=VARIANCE_FLOOR, is_q=subset.is_q
    )
    shared = fit_mixture(selected, x, rows.weight, steps=20, floor=VARIANCE_FLOOR, is_q=rows.is_q).mixture
    p_shared, q_shared = (shared._replace(log_weights=log_weights) for log_weights in shared.log_weights)
    q_adapted, p_adapted = (
        fit_mixture(initial, x, rows.weight * side, steps=6, floor=VARIANCE_FLOOR).mixture
        for initial, side in ((q_shared, rows.is_q), (p_shared, ~rows.is_q))
    )
    return MixtureParams(columns, q_shared, p_shared, q_adapted, p_adapted)


def _prepare_fitter(rng: np.random.Generator, task: TrainingTask) -> Fitter[MixtureParams] | None:
    columns = ContinuousColumns.from_encoding(task.encoding)
    dim = len(columns.indices)
    # With negative weights, a component would gain likelihood by avoiding the negative rows.
    if not dim or task.rows.has_negative_weights or task.in_x is not None:
        return None
    count = choose_component_count(dim, min(MAX_SELECTION_ROWS, len(task.rows.weight) * 3 // 4), MAX_COMPONENTS)
    return None if count < 2 else lambda rng, rows: FoldFit(_fit_params(rng, rows, columns, count))


def _predict_log_ratios(params: MixtureParams, features: Features) -> Float[np.ndarray, "n 2"]:
    x = params.columns.select_values(features)
    shared = compute_log_density_ratio(params.q_shared, params.p_shared, x)
    return np.stack([shared, compute_log_density_ratio(params.q_adapted, params.p_adapted, x)], axis=1)


MIXTURE = Discriminator(
    MixtureParams,
    _prepare_fitter,
    _predict_log_ratios,
    stacking_penalty=3.0,
    requirements="continuous columns, enough rows and non-negative weights, and is not available for mi",
    is_compiled=False,
)
