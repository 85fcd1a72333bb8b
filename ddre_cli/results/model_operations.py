"""Scoring and sampling with a saved model, through its command's codec."""

from collections.abc import Callable, Iterable

lazy import polars as pl

from ddre_cli.errors import BadInput
from ddre_cli.results.schema import ModelCodec, SampleRequest
from ddre_cli.runtime.precision import use_job_settings
from ddre_cli.storage.model_files import SavedModel, wrap_model_load_errors
lazy from ddre_cli.tables.table import Table
lazy from ddre_cli.tables.writers import append_columns


def build_scorer(codec: ModelCodec | None, model: SavedModel | None) -> Callable[[Table], pl.DataFrame]:
    """Return a function that appends the outputs of `model`, decoded by `codec`, to each record of a table."""
    if not (model and codec and codec.load_scorer):
        raise BadInput(
            "This run has no model that can be applied to new rows. "
            "Use a run of `ddre ratio` or `ddre sbi`, or of `ddre elbo` with 'given'."
        )
    with use_job_settings(), wrap_model_load_errors():
        compute_outputs = codec.load_scorer(model)

    def score_table(table: Table) -> pl.DataFrame:
        table = table.get_all_records()
        with use_job_settings(), wrap_model_load_errors():
            return append_columns(table.frame, compute_outputs(table))

    return score_table


def iter_sample_chunks(
    codec: ModelCodec | None, model: SavedModel | None, request: SampleRequest
) -> Iterable[pl.DataFrame]:
    """Sample from a saved model.

    Args:
        codec: The codec of the command that fitted `model`.
        model: The saved model.
        request: The number of samples, and their seed.

    Yields:
        The samples, in chunks of bounded size.

    Raises:
        BadInput: If there is no model, or it can't be sampled.
    """
    if not (model and codec and codec.iter_samples):
        raise BadInput("This run has no model that can be sampled. Use a run of `ddre elbo` or `ddre sbi`.")
    with use_job_settings(), wrap_model_load_errors():
        chunks = iter(codec.iter_samples(model, request))
    while True:
        with use_job_settings(), wrap_model_load_errors():  # not held across the yield, where the caller's code runs
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield chunk
