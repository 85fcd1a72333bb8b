"""The interface of a discriminator."""

import pkgutil
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from ddre_cli.density_ratio.datasets import EncodedRows
from ddre_cli.density_ratio.encoding import Encoding, Features
from ddre_cli.numerics.types import Array
from ddre_cli.plugins import DISCRIMINATORS


class NetworkSettings(NamedTuple):
    """A network's hyperparameters. Those that are None get defaults, some from the size of the table."""

    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    hidden: tuple[int, ...] | None = None
    penalty: float = 1.0  # scales the group lasso and the weight decay


class TrainingTask(NamedTuple):
    """What is known before the rows are split into folds. Reading `rows.is_q` would leak the held-out labels."""

    encoding: Encoding
    rows: EncodedRows
    network: NetworkSettings
    in_x: Bool[np.ndarray, "columns"] | None  # set when p is the product of q's marginals over x and the other columns


class FoldFit[Params](NamedTuple):
    """The result of training on one fold's complement."""

    params: Params
    learning_curve: Float[np.ndarray, "chunks 2"] | None = None  # a network's training and validation loss
    refit: Callable[[], Params] | None = None  # continues training on every row, for the model that scores new rows


type Fitter[Params] = Callable[[np.random.Generator, EncodedRows], FoldFit[Params]]


class Discriminator[Params](NamedTuple):
    """A method of estimating log q/p."""

    params_type: type[Params]  # a record of `storage.records`
    prepare: Callable[[np.random.Generator, TrainingTask], Fitter[Params] | None]  # None if it does not apply
    predict: Callable[[Params, Features], Float[Array, "n estimates"]]  # each column estimates log q/p
    # The margin in nats by which it must outperform the others in the stack. The held-out loss is insensitive to errors
    # where one sample is sparse, which is where a flexible method errs most.
    stacking_penalty: float = 0.0
    requirements: str = ""  # what `prepare` needs of a table, for the error message
    predict_draws: Callable[[Params, Features], Float[np.ndarray, "draws n"]] | None = None  # if it has a posterior
    is_compiled: bool = True  # if so, `predict` is given batches of one shape


def load_discriminator(name: str) -> Discriminator[Any]:
    """Import and return the discriminator that is registered as `name`."""
    return pkgutil.resolve_name(DISCRIMINATORS[name].implementation)
