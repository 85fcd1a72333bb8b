"""The saved model of a discrete target. It holds only references, so `sample` and `apply` solve the target again."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.commands.discrete_tables import build_solution_table
from ddre_cli.commands.elbo_model import ElboInputs, ModelDecoder, encode_elbo_model
from ddre_cli.commands.elbo_tables import build_samples_table
from ddre_cli.config.targets import UaiTarget
from ddre_cli.discrete.factor_graph import FactorGraph
from ddre_cli.discrete.solver import DiscreteSolution, solve_discrete
from ddre_cli.discrete.work_budget import StoppingRule
from ddre_cli.errors import BadInput, RunFailed
from ddre_cli.limits import enforce_limit
from ddre_cli.paths import compute_digest
from ddre_cli.results.schema import SampleRequest
from ddre_cli.storage import format_v1
from ddre_cli.storage.input_references import Digests, verify_input
from ddre_cli.storage.model_files import SavedModel
from ddre_cli.tables.readers import CHUNK_CELLS
from ddre_cli.tables.table import CellFormat, Table
from ddre_cli.targets.discrete_target import DiscreteTarget, build_graph_target, build_model_target
from ddre_cli.targets.model_data import ConditioningValues, read_conditioning_values
from ddre_cli.targets.uai import read_uai
from ddre_cli.user_code.loader import track_user_code
lazy from ddre_cli.preprocessing.feature_schema import Feature, build_feature_matrix


class UaiInputs(NamedTuple):
    """A graphical model, with the files that it was read from."""

    graph: FactorGraph
    target: UaiTarget
    digests: Digests


def load_uai_inputs(target: UaiTarget) -> UaiInputs:
    """Read the files of `target`."""
    graph = read_uai(target.path, target.evidence)
    return UaiInputs(graph, target, {path: compute_digest(path) for path in (target.path, target.evidence) if path})


def encode_discrete_model(inputs: ElboInputs | UaiInputs, seed: int, code_inputs: Digests) -> SavedModel:
    """Return the model that rebuilds `inputs`, with the run's `seed` and the digests `code_inputs` of its code."""
    if isinstance(inputs, ElboInputs):
        return encode_elbo_model(inputs, None, None, seed, code_inputs)
    paths = [path and str(path) for path in (inputs.target.path, inputs.target.evidence)]
    description = {format_v1.MODEL_KIND_KEY: format_v1.UAI_MODEL_KIND, **dict(zip(format_v1.UAI_FILE_KEYS, paths))}
    return SavedModel(description, {}, inputs.digests)


def _rebuild_target(saved: SavedModel, allow_code: bool) -> tuple[DiscreteTarget, ConditioningValues]:
    if saved.description[format_v1.MODEL_KIND_KEY] != format_v1.UAI_MODEL_KIND:
        decoder = ModelDecoder(saved, allow_code)
        with track_user_code():
            return build_model_target(decoder.rebuild_problem()), decoder.conditioning
    paths = []
    for stored in filter(None, (saved.description[key] for key in format_v1.UAI_FILE_KEYS)):
        paths.append(saved.locations.get(stored, Path(stored)))
        verify_input(paths[-1], saved.inputs[Path(stored)])
    return build_graph_target(read_uai(*paths)), read_conditioning_values(None)


def iter_discrete_samples(saved: SavedModel, request: SampleRequest) -> Iterator[pl.DataFrame]:
    """Yield `request.sample_count` samples of the target of `saved` for each given row, in chunks of bounded size."""
    rng = np.random.default_rng(request.seed)
    target, conditioning = _rebuild_target(saved, request.allow_code)
    enforce_limit(request.sample_count * len(conditioning.rows), limits.MAX_ROWS, "samples", "Reduce -n.")
    chunk_size = max(CHUNK_CELLS // len(target.names), 1)
    for y in conditioning.rows:
        solution = solve_discrete(rng, target.build_sum(rng, y), StoppingRule())
        if solution.sample is None:
            raise RunFailed(f"This target can't be sampled reliably. {solution.failure_message}")
        for start in range(0, request.sample_count, chunk_size):
            positions = solution.sample(rng, min(chunk_size, request.sample_count - start))
            with track_user_code():
                samples = target.compute_variables(y, positions)
            yield build_samples_table(target.names, samples, conditioning, y)


def load_discrete_scorer(saved: SavedModel) -> Callable[[Table], pl.DataFrame]:
    """Return a function that computes log Z at each row of a table, for the conditional target of `saved`."""
    is_uai = saved.description[format_v1.MODEL_KIND_KEY] == format_v1.UAI_MODEL_KIND
    if is_uai or not ModelDecoder(saved).conditioning.columns:
        raise BadInput("A run of `ddre elbo` can be applied to new rows only if its config has 'given'.")
    target, conditioning = _rebuild_target(saved, allow_code=False)
    seed = ModelDecoder(saved).description.seed
    features = [Feature(name, "number", cell_format=CellFormat()) for name in conditioning.columns]

    def solve_row(y: np.ndarray) -> DiscreteSolution | None:
        rng = np.random.default_rng(seed)
        try:
            return solve_discrete(rng, target.build_sum(rng, y), StoppingRule()) if np.isfinite(y).all() else None
        except BadInput:  # the density is zero or undefined for this row, which is reported as unreliable
            return None

    return lambda table: build_solution_table(map(solve_row, build_feature_matrix(features, table)))
