"""The saved model of `ddre elbo`: its encoding, and sampling and scoring with it."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from jaxtyping import Float
from pydantic import TypeAdapter

from ddre_cli import limits
from ddre_cli.commands.elbo_tables import build_conditional_table, build_samples_table
from ddre_cli.config.digests import hash_json
from ddre_cli.config.targets import DensityTarget, ModelTarget, NumPyroTarget, Target, Values
from ddre_cli.config.validation import ConfigModel, FunctionReference
from ddre_cli.config.yaml_loader import Document
from ddre_cli.errors import BadInput
from ddre_cli.evidence.amortized import AmortizedFit, RowEvidence, estimate_row_evidence
from ddre_cli.limits import enforce_limit
from ddre_cli.results.schema import SampleRequest
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.storage import format_v1
from ddre_cli.storage.input_references import Digests, verify_input
from ddre_cli.storage.model_files import SavedModel
from ddre_cli.storage.records import add_prefix, select_by_prefix
from ddre_cli.tables.readers import CHUNK_CELLS
from ddre_cli.tables.table import CellFormat, Table
from ddre_cli.targets.constraint_specs import decode_variable_specs, encode_variable_specs
from ddre_cli.targets.factory import Problem, build_problem
from ddre_cli.targets.model_data import ConditioningValues
from ddre_cli.targets.variables import Variables
from ddre_cli.user_code.loader import track_user_code
from ddre_cli.variational.base import Approximation, load_family
lazy from ddre_cli.commands.evidence_validation import validate_row_evidence
lazy from ddre_cli.preprocessing.feature_schema import Feature, build_feature_matrix
lazy from ddre_cli.targets.legacy_coordinates import build_legacy_variables
lazy from ddre_cli.targets.sampled_variables import decode_sampled_variables

VALIDATION_SAMPLE_COUNT = 512  # posterior samples per row, around which the density is checked for NaN and rounding
MAX_QUOTED_ERROR_LENGTH = 200


class ElboInputs(NamedTuple):
    """A target, with what a saved model needs to rebuild it."""

    problem: Problem
    conditioning: ConditioningValues
    target: ConfigModel | None = None  # the config of `problem`; None for a function in memory
    data_digests: Digests = frozendict()  # of the target's data file
    has_in_memory_data: bool = False  # whether the target's inline data came from a data frame or array


class _Description(NamedTuple):
    """The JSON part of the model, in the order of `format_v1.ELBO_DESCRIPTION_KEYS`."""

    family: str
    dim: int
    seed: int
    variable_names: list[str]
    variable_specs: Any  # encoded; None if only the target can compute the variables
    conditioning_columns: list[str]
    target: Document | None  # only if `sample` or `apply` must rebuild it
    is_trusted: bool | None  # of the amortized fit


def _dump_target(target: ConfigModel | None) -> Document | None:
    """Return the config of `target` with absolute paths, or None for a target that has no variables to rebuild."""
    if not isinstance(target, ModelTarget | DensityTarget | NumPyroTarget):
        return None
    document = target.model_dump(
        mode="json", exclude={"prior_samples"}, exclude_none=True, context={"directory": Path()}
    )
    paths = {
        key: str(value) for key, value in target if key in document and isinstance(value, Path | FunctionReference)
    }
    return document | {"data": document.get("data", {})} | paths


def _hash_columns(columns: Mapping[str, Any]) -> str:
    """Return a digest of inline data that is independent of column order and of NaN versus None."""
    return hash_json(sorted(TypeAdapter(Values).dump_python(dict(columns), mode="json").items()))


def encode_elbo_model(
    inputs: ElboInputs, q: Approximation | None, amortized_fit: AmortizedFit | None, seed: int, code_inputs: Digests
) -> SavedModel:
    """Encode a fitted q.

    Args:
        inputs: The target that q was fitted to.
        q: The approximation. None saves only the target, with an empty family, for the discrete runner to rebuild.
        amortized_fit: For a conditional target, the flows that `apply` uses.
        seed: The run's seed.
        code_inputs: The digests of the files that the target's code read.

    Returns:
        The model. It refers to a data file, data frame or array by digest, and holds none of its rows.
    """
    variables = inputs.problem.variables
    target = _dump_target(inputs.target) if amortized_fit or variables.specs is None else None
    in_memory_data = None
    if target and inputs.has_in_memory_data:
        in_memory_data = target["data"]
        target["data"] = None
    fields = _Description(
        family=q.family.name if q else "",
        dim=q.dim if q else 0,
        seed=seed,
        variable_names=variables.names,
        variable_specs=encode_variable_specs(variables.specs),
        conditioning_columns=inputs.conditioning.columns,
        target=target,
        is_trusted=amortized_fit.is_trusted if amortized_fit else None,
    )
    description: dict[str, Any] = {format_v1.MODEL_KIND_KEY: format_v1.ELBO_MODEL_KIND}
    description |= zip(format_v1.ELBO_DESCRIPTION_KEYS, fields, strict=True)
    if variables.specs is None:
        description[format_v1.COORDINATES_KEY] = format_v1.NESTED_SUPPORT_COORDINATES
    if in_memory_data is not None:
        description[format_v1.ELBO_DATA_DIGEST_KEY] = _hash_columns(in_memory_data)

    arrays = add_prefix(format_v1.APPROXIMATION_PREFIX, q.to_arrays()) if q else {}
    arrays[format_v1.CONDITIONING_VALUES_KEY] = inputs.conditioning.rows
    if amortized_fit:
        arrays |= add_prefix(format_v1.AMORTIZED_FLOW_PREFIX, amortized_fit.q.to_arrays())
        arrays |= add_prefix(format_v1.MASS_COVERING_FLOW_PREFIX, amortized_fit.mass_covering_flow.to_arrays())
    if target and (sampled := inputs.problem.sampled_variables):
        prior_description, prior_arrays = sampled.encode()
        description |= prior_description
        arrays |= prior_arrays
    file_digests = {**inputs.data_digests, **code_inputs} if target else {}
    return SavedModel(json.loads(json.dumps(description)), arrays, file_digests, data=in_memory_data)


@dataclass(frozen=True)
class ModelDecoder:
    """Decodes each part of a saved model on first use."""

    saved: SavedModel
    allow_code: bool = False

    @cached_property
    def description(self) -> _Description:
        return _Description(*(self.saved.description[key] for key in format_v1.ELBO_DESCRIPTION_KEYS))

    @cached_property
    def conditioning(self) -> ConditioningValues:
        rows = self.saved.arrays[format_v1.CONDITIONING_VALUES_KEY]
        return ConditioningValues(self.description.conditioning_columns, rows)

    def decode_approximation(self, prefix: str, family: str) -> Approximation:
        arrays = select_by_prefix(prefix, self.saved.arrays)
        return Approximation.from_arrays(load_family(family), arrays, self.description.dim)

    def decode_amortized_fit(self) -> AmortizedFit:
        rows = self.conditioning.rows
        return AmortizedFit(
            self.decode_approximation(format_v1.AMORTIZED_FLOW_PREFIX, format_v1.AMORTIZED_FAMILY),
            self.decode_approximation(format_v1.MASS_COVERING_FLOW_PREFIX, format_v1.AMORTIZED_FAMILY),
            np.array([rows.min(axis=0), rows.max(axis=0)]),
            bool(self.description.is_trusted),
        )

    def decode_variables(self) -> Variables:
        names = self.description.variable_names
        if self.description.variable_specs is not None:
            return Variables.from_specs(names, decode_variable_specs(self.description.variable_specs))
        if self.saved.description.get(format_v1.COORDINATES_KEY) == format_v1.OUTERMOST_SUPPORT_COORDINATES:
            return build_legacy_variables(self._load_target(), self.conditioning, names)
        return self.rebuild_problem().variables

    def rebuild_problem(self) -> Problem:
        has_prior = format_v1.PRIOR_VARIABLES_KEY in self.saved.description
        sampled = decode_sampled_variables(self.saved.description, self.saved.arrays) if has_prior else None
        return build_problem(self._load_target(), self.conditioning, sampled)

    def _resolve_inputs(self, document: Document) -> Document:
        """Return the target's `document` with its current paths and in-memory data, after verifying their digests."""
        locations = {str(path): self.saved.locations.get(str(path), path) for path in self.saved.inputs}
        for path, expected_digest in self.saved.inputs.items():
            verify_input(locations[str(path)], expected_digest)
        document = dict(document)
        if "function" in document:
            file, _, name = document["function"].rpartition(":")
            document["function"] = f"{locations.get(file, file)}:{name}"
        if isinstance(document.get("data"), str):
            document["data"] = locations.get(document["data"], document["data"])
        if expected_digest := self.saved.description.get(format_v1.ELBO_DATA_DIGEST_KEY):
            if self.saved.data is None or _hash_columns(self.saved.data) != expected_digest:
                cause = "was not saved" if self.saved.data is None else "differs from the 'data' argument"
                raise BadInput(
                    f"This model was fitted to in-memory data, which {cause}. "
                    "Pass the same data to ddre_cli.load(run, data=...), or fit the model to a data file."
                )
            document["data"] = dict(self.saved.data)
        return document

    def _load_target(self) -> Target:
        """Return the saved target, after verifying its inputs and that its code is allowed to run."""
        document = self.description.target
        if document is None:
            raise BadInput(
                "This q was fitted to a function in memory, so its variables can't be rebuilt. "
                "Use the run's samples table."
            )
        if document["type"] in ("model", "density"):
            data = document.get("data")
            if isinstance(data, str) and Path(data) not in self.saved.inputs:
                raise BadInput("The saved model names a data file without its digest. Refit the model.")
        elif not self.allow_code:
            raise BadInput(
                f"Sampling this model executes the code in {document.get('function')}. If you trust it, "
                "add --allow-code."
            )
        document = self._resolve_inputs(document)
        try:
            return TypeAdapter(Target).validate_python(document)
        except ValueError as error:
            cause = str(error).splitlines()[-2:][0].strip()[:MAX_QUOTED_ERROR_LENGTH]
            raise BadInput(f"The saved model's target can't be rebuilt: {cause}") from None


def iter_elbo_samples(saved: SavedModel, request: SampleRequest) -> Iterator[pl.DataFrame]:
    """Yield `request.sample_count` samples of the q in `saved` for each given row, in chunks of bounded size."""
    rng = np.random.default_rng(request.seed)
    decoder = ModelDecoder(saved, request.allow_code)
    q = decoder.decode_approximation(format_v1.APPROXIMATION_PREFIX, decoder.description.family)
    with track_user_code():
        variables = decoder.decode_variables()
    enforce_limit(request.sample_count * len(decoder.conditioning.rows), limits.MAX_ROWS, "samples", "Reduce -n.")
    chunk_size = max(CHUNK_CELLS // len(variables.names), 1)
    for y in decoder.conditioning.rows:
        for start in range(0, request.sample_count, chunk_size):
            points = q.condition(y).sample(rng, min(chunk_size, request.sample_count - start))
            with track_user_code():
                samples = variables.constrain_points(rng, points, y)
            yield build_samples_table(variables.names, samples, decoder.conditioning, y)


def load_elbo_scorer(saved: SavedModel) -> Callable[[Table], pl.DataFrame]:
    """Return a function that estimates log Z at each row of a table, with the conditional model `saved`."""
    decoder = ModelDecoder(saved)
    if not decoder.conditioning.columns:
        raise BadInput("A run of `ddre elbo` can be applied to new rows only if its config has 'given'.")
    fit = decoder.decode_amortized_fit()
    problem = decoder.rebuild_problem()
    features = [Feature(name, "number", cell_format=CellFormat()) for name in decoder.conditioning.columns]

    def estimate_row(y: Float[np.ndarray, " c"]) -> RowEvidence | None:
        if not np.isfinite(y).all():
            return None
        row = estimate_row_evidence(problem.density, fit, y, VALIDATION_SAMPLE_COUNT, decoder.description.seed)
        return validate_row_evidence(problem, y, row)[0]

    def estimate_table(table: Table) -> pl.DataFrame:
        return build_conditional_table(list(map_in_threads(estimate_row, build_feature_matrix(features, table))))

    return estimate_table
