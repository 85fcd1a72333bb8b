"""The masks that make the flow's network autoregressive (MADE; Germain et al. 2015)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from ddre_cli.storage.format_v1 import FLOW_DEGREE_EXPONENT, FLOW_DEGREE_GRID_START


class Masks(NamedTuple):
    """Which connections exist. The outputs for a variable depend only on the variables before it."""

    input_to_hidden: Bool[np.ndarray, "d hidden"]
    hidden_to_output: Bool[np.ndarray, "hidden d"]
    input_to_output: Bool[np.ndarray, "d d"]


def build_masks(dim: int, hidden_width: int) -> Masks:
    """Return the masks for `dim` variables and `hidden_width` units.

    Early variables tend to determine the rest, so they get more of the units.
    """
    degrees = np.ceil(np.linspace(FLOW_DEGREE_GRID_START, 1, hidden_width) ** FLOW_DEGREE_EXPONENT * (dim - 1))
    indices = np.arange(dim)
    return Masks(indices[:, None] < degrees, degrees[:, None] <= indices, indices[:, None] < indices)
