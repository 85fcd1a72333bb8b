"""Routes each operation of `ddre elbo` to the continuous estimator or to the discrete solver."""

from collections.abc import Callable, Iterable

import polars as pl

from ddre_cli.commands.elbo_model import ElboInputs, iter_elbo_samples, load_elbo_scorer
from ddre_cli.commands.spec import CommandOutput, RunContext
from ddre_cli.config.elbo import ElboConfig, ElboOptions
from ddre_cli.config.targets import UaiTarget
from ddre_cli.errors import BadInput
from ddre_cli.results.schema import SampleRequest
from ddre_cli.storage import format_v1
from ddre_cli.storage.model_files import SavedModel
from ddre_cli.tables.table import Table
lazy from ddre_cli.commands import discrete_model, discrete_runner
lazy from ddre_cli.commands.elbo_runner import load_elbo_inputs, run_elbo


def load_inputs(config: ElboConfig) -> ElboInputs | discrete_model.UaiInputs:
    """Build the target that `config` describes."""
    if isinstance(config.target, UaiTarget):
        return discrete_model.load_uai_inputs(config.target)
    return load_elbo_inputs(config)


def run_target(
    inputs: ElboInputs | discrete_model.UaiInputs, options: ElboOptions, context: RunContext
) -> CommandOutput:
    """Estimate log Z of `inputs`, with `options` and `context`. See `run_elbo` and `run_discrete`."""
    if not isinstance(inputs, ElboInputs):
        return discrete_runner.run_discrete(inputs, options, context)
    sites = inputs.problem.sites
    if not sites or not sites.state_space.domains:
        return run_elbo(inputs, options, context)
    if inputs.problem.sampled_variables and not sites.is_summed:
        raise BadInput(
            "target.prior_samples can't be combined with discrete parameters that are too many to sum exactly."
        )
    is_solver_faster = not sites.continuous_size or not (sites.is_sum_cheap or inputs.conditioning.columns)
    if not sites.is_summed or (is_solver_faster and options.family == "auto" and not inputs.problem.sampled_variables):
        return discrete_runner.run_discrete(inputs, options, context)
    return discrete_runner.add_marginals(run_elbo(inputs, options, context), inputs)


def _is_discrete(saved: SavedModel) -> bool:
    description = saved.description
    return (
        description.get(format_v1.MODEL_KIND_KEY) == format_v1.UAI_MODEL_KIND
        or description[format_v1.ELBO_FAMILY_KEY] == ""
    )


def iter_samples(saved: SavedModel, request: SampleRequest) -> Iterable[pl.DataFrame]:
    """Return the samples that `request` asks of the model `saved`, in chunks."""
    return (discrete_model.iter_discrete_samples if _is_discrete(saved) else iter_elbo_samples)(saved, request)


def load_scorer(saved: SavedModel) -> Callable[[Table], pl.DataFrame]:
    """Return a function that estimates log Z at each row of a table, with the conditional model `saved`."""
    return (discrete_model.load_discrete_scorer if _is_discrete(saved) else load_elbo_scorer)(saved)
