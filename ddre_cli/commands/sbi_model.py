"""The fitted model of `ddre sbi`: inference for observations, its stored form, and sampling and scoring with it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float
from pydantic import TypeAdapter

from ddre_cli import limits
from ddre_cli.commands.elbo_tables import build_variables_table
from ddre_cli.commands.sbi_inputs import OBSERVATION_COLUMN, read_numbers
from ddre_cli.config.targets import Parameter, Parameters
from ddre_cli.limits import enforce_limit
from ddre_cli.numerics.statistics import Estimate
from ddre_cli.results.schema import SampleRequest
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.simulation.observation import Failure, infer_observation
from ddre_cli.simulation.posterior import SimulatorModel
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.storage.model_files import SavedModel
from ddre_cli.storage.records import add_prefix, decode_record, encode_record, select_by_prefix
from ddre_cli.tables.table import Table
from ddre_cli.targets.sampled_variables import decode_sampled_variables
from ddre_cli.targets.simulator_prior import SimulatorPrior

SUMMARY_SAMPLE_COUNT = 2000  # per row of `apply`
SUMMARY_STATISTICS = ("mean", "sd", "2.5%", "97.5%")


class Inference(NamedTuple):
    """The result for one observation."""

    samples: Float[np.ndarray, "n v"]
    log_z: Estimate | None
    model_variance: float  # the part of the squared error of `log_z` that another seed would not average out
    failure: Failure | None

    @property
    def status(self) -> Status:
        """Whether `samples` can be taken as the posterior's."""
        return Status.UNRELIABLE if self.failure else Status.OK


@dataclass(frozen=True)
class FittedSimulator:
    """A `SimulatorModel`, with its prior and the names of its outputs."""

    model: SimulatorModel
    prior: SimulatorPrior
    parameters: dict[str, Parameter] | None  # the config's key
    output_names: list[str]
    observations: Float[np.ndarray, "rows d"]
    is_calibrated: bool
    seed: int

    def infer(self, outputs: Float[np.ndarray, " d"], sample_count: int, seed: int) -> Inference:
        """Return `sample_count` posterior samples and log Z for the finite `outputs`, drawn with `seed`."""
        points, log_z, variance, failure = infer_observation(self.model, self.prior, outputs, sample_count, seed)
        samples = self.prior.constrain(points)
        if not (failure or self.is_calibrated):
            failure = Failure.MISCALIBRATED
        if not failure and (sampled := self.prior.problem.sampled_variables):
            if (prior_variance := sampled.estimate_log_z_variance(samples)) is None:
                failure = Failure.OUTLIER
            elif log_z:
                variance += prior_variance
                log_z = Estimate(log_z.value, float(np.sqrt(log_z.se**2 + prior_variance)))
        return Inference(samples, None if failure else log_z, variance, failure)

    def build_samples_table(self, index: int, samples: Float[np.ndarray, "n v"]) -> pl.DataFrame:
        """Return `samples` of the observation at `index`, as the rows of samples.csv."""
        return pl.DataFrame(
            {OBSERVATION_COLUMN: np.full(len(samples), index), **dict(zip(self.prior.names, samples.T))}
        )

    def encode(self) -> SavedModel:
        """Return the stored form. It holds the observations, and none of the simulations."""
        parameters = self.parameters and TypeAdapter(Parameters).dump_python(
            self.parameters, mode="json", exclude_none=True
        )
        description: dict[str, Any] = {format_v1.MODEL_KIND_KEY: format_v1.SBI_MODEL_KIND}
        description |= zip(
            format_v1.SBI_DESCRIPTION_KEYS, (parameters, self.output_names, self.is_calibrated, self.seed), strict=True
        )
        arrays = add_prefix(format_v1.SIMULATOR_MODEL_PREFIX, encode_record(self.model))
        arrays[format_v1.SBI_OBSERVATIONS_KEY] = self.observations
        if sampled := self.prior.problem.sampled_variables:
            prior_description, prior_arrays = sampled.encode()
            return SavedModel(description | prior_description, arrays | prior_arrays)
        return SavedModel(description, arrays)

    @classmethod
    def decode(cls, saved: SavedModel) -> FittedSimulator:
        """Return the model that `encode` stored as `saved`."""
        document, output_names, is_calibrated, seed = (saved.description[key] for key in format_v1.SBI_DESCRIPTION_KEYS)
        parameters = document and TypeAdapter(Parameters).validate_python(document)
        return cls(
            decode_record(SimulatorModel, select_by_prefix(format_v1.SIMULATOR_MODEL_PREFIX, saved.arrays)),
            SimulatorPrior.build(parameters, decode_sampled_variables(saved.description, saved.arrays)),
            parameters,
            output_names,
            saved.arrays[format_v1.SBI_OBSERVATIONS_KEY],
            is_calibrated,
            seed,
        )


def build_evidence_table(inferences: Sequence[Inference | None]) -> pl.DataFrame:
    """Return the status and log Z of each of `inferences`, where None is a row that can't be evaluated."""
    estimates = [each.log_z if each and each.log_z else (None, None) for each in inferences]
    statuses = pl.Series(
        "status", [(each.status if each else Status.UNRELIABLE).value for each in inferences], pl.String
    )
    return pl.DataFrame(estimates, {"log_z": pl.Float64, "log_z_se": pl.Float64}, orient="row").insert_column(
        0, statuses
    )


def iter_sbi_samples(saved: SavedModel, request: SampleRequest) -> Iterator[pl.DataFrame]:
    """Yield `request.sample_count` posterior samples for each observation of the model `saved`."""
    fitted = FittedSimulator.decode(saved)
    enforce_limit(request.sample_count, limits.MAX_SIMULATIONS, "samples", "Reduce -n.")
    enforce_limit(request.sample_count * len(fitted.observations), limits.MAX_ROWS, "samples", "Reduce -n.")
    inferences = map_in_threads(lambda row: fitted.infer(row, request.sample_count, request.seed), fitted.observations)
    for index, inference in enumerate(inferences):
        yield fitted.build_samples_table(index, inference.samples)


def load_sbi_scorer(saved: SavedModel) -> Callable[[Table], pl.DataFrame]:
    """Return a function that gives the status, log Z and posterior summaries of each row of a table."""
    fitted = FittedSimulator.decode(saved)
    names = fitted.prior.names
    columns = [f"{name}_{statistic}" for name in names for statistic in SUMMARY_STATISTICS]

    def summarize_row(outputs: Float[np.ndarray, " d"]) -> tuple[Inference | None, np.ndarray]:
        inference = fitted.infer(outputs, SUMMARY_SAMPLE_COUNT, fitted.seed) if np.isfinite(outputs).all() else None
        if not inference or inference.failure:
            return None, np.full(len(columns), np.nan)
        summary = build_variables_table(names, inference.samples).select(SUMMARY_STATISTICS)
        return inference._replace(samples=inference.samples[:0].copy()), summary.to_numpy().ravel()

    def score_table(table: Table) -> pl.DataFrame:
        results = list(map_in_threads(summarize_row, read_numbers(table, fitted.output_names)))
        summaries = np.reshape([summary for _, summary in results], (-1, len(columns)))
        evidence = build_evidence_table([inference for inference, _ in results])
        return evidence.hstack(pl.DataFrame(summaries, columns, orient="row").fill_nan(None))

    return score_table
