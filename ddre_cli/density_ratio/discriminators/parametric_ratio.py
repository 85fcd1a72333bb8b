"""The log ratio of the two densities that `parametric_extrapolation` fits to separated samples."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.density_ratio.discriminators.base import Discriminator
from ddre_cli.density_ratio.discriminators.continuous_features import ContinuousColumns, compute_log_density_ratio
from ddre_cli.density_ratio.encoding import Features
from ddre_cli.numerics.student_t_mixture import StudentTMixture
from ddre_cli.storage import format_v1
from ddre_cli.storage.records import stored_as


@stored_as(format_v1.PARAMETRIC_RATIO_KEYS)
class ParametricRatioParams(NamedTuple):
    """A density for each sample, on the columns' values or on their normal scores."""

    columns: ContinuousColumns
    uses_scores: Bool[np.ndarray, ""]
    q: StudentTMixture
    p: StudentTMixture


def _predict_log_ratios(params: ParametricRatioParams, features: Features) -> Float[np.ndarray, "n 1"]:
    x = params.columns.select_scores(features) if params.uses_scores else params.columns.select_values(features)
    return compute_log_density_ratio(params.q, params.p, x)[:, None]


PARAMETRIC_RATIO = Discriminator(ParametricRatioParams, lambda rng, task: None, _predict_log_ratios, is_compiled=False)
