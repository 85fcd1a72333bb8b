"""The runner of `ddre sbi`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import polars as pl

from ddre_cli import limits
from ddre_cli.commands.elbo_tables import build_variables_table
from ddre_cli.commands.sbi_inputs import OBSERVATION_COLUMN, SbiInputs
from ddre_cli.commands.sbi_metrics import SbiMetrics
from ddre_cli.commands.sbi_model import FittedSimulator, Inference, build_evidence_table
from ddre_cli.commands.spec import CommandOutput, RunContext
from ddre_cli.config.sbi import SbiOptions
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.progress import report_progress
from ddre_cli.report.plot_utils import Plot
from ddre_cli.runtime.threads import map_in_threads
from ddre_cli.sampling.budget import POSTERIOR_SAMPLE_COUNT, plan_posterior_sample_count
from ddre_cli.simulation.calibration import Calibration
from ddre_cli.simulation.estimator import fit_simulator_model
from ddre_cli.simulation.observation import Failure
from ddre_cli.status import Status
from ddre_cli.storage import format_v1
from ddre_cli.string_utils import format_names
from ddre_cli.targets.observations import summarize_observations
lazy from ddre_cli.commands.elbo_plot_data import select_corner_variables
lazy from ddre_cli.report.elbo_plots import build_corner_plot
lazy from ddre_cli.report.sbi_plots import build_calibration_plot
lazy from ddre_cli.user_code.simulation_runner import delete_checkpoint

MIN_INFERENCE_SAMPLE_COUNT = 1000  # for the summaries, even if fewer samples are written
MAX_NAMED_OBSERVATIONS = 5


def _name_observations(indices: Sequence[int]) -> str:
    return f"Observation{'s' * (len(indices) > 1)} {format_names(indices, MAX_NAMED_OBSERVATIONS)}"


def _list_warnings(
    inputs: SbiInputs, failed_count: int, calibration: Calibration, inferences: Sequence[Inference]
) -> list[str]:
    warnings = []
    if failed_count:
        example = f" One error was: {inputs.simulations.error_message}" if inputs.simulations.error_message else ""
        warnings.append(
            f"{failed_count:,} of {len(inputs.simulations.points):,} simulations failed. The posterior and log Z take "
            "a failure as an outcome that was not observed, so they avoid parameters at which the simulator fails."
            f"{example}"
        )
    if calibration.is_miscalibrated:
        subject = [*(f"'{name}'" for name in inputs.prior.names), "the joint posterior"][calibration.worst_statistic]
        warnings.append(
            f"The posterior is miscalibrated on held-out simulations: a probability for {subject} is wrong by "
            f"{calibration.max_error:.2f}. Use more simulations, or fewer and more informative outputs."
        )
    causes = {
        Failure.OUTLIER: "unlike any simulation. Check the units and the columns, "
        "then widen the prior or the simulator's noise",
        Failure.SAMPLING: "the sampler could not cover the posterior. Use more simulations",
        None: "no log Z, because the learned likelihood is too inexact. The posterior does not rest on it alone. "
        "Use more simulations, or fewer outputs",
    }
    for failure, cause in causes.items():
        if indices := [index for index, each in enumerate(inferences) if each.failure is failure and not each.log_z]:
            warnings.append(f"{_name_observations(indices)}: {cause}.")
    return warnings


def _build_tables(
    inputs: SbiInputs, fitted: FittedSimulator, inferences: Sequence[Inference], sample_count: int
) -> dict[str, pl.DataFrame]:
    parts: dict[str, list[pl.DataFrame]] = {}
    for index, inference in enumerate(inferences):
        name = format_v1.UNRELIABLE_SAMPLES_TABLE if inference.failure else format_v1.SAMPLES_TABLE
        parts.setdefault(name, []).append(fitted.build_samples_table(index, inference.samples[:sample_count]))
        if not inference.failure:
            summary = build_variables_table(inputs.prior.names, inference.samples)
            parts.setdefault(format_v1.VARIABLES_TABLE, []).append(
                summary.insert_column(0, pl.lit(index, pl.Int64).alias(OBSERVATION_COLUMN))
            )
    tables = {name: pl.concat(frames) for name, frames in parts.items()}
    indices = pl.Series(OBSERVATION_COLUMN, range(len(inferences)))
    tables[format_v1.OBSERVATIONS_TABLE] = build_evidence_table(inferences).insert_column(0, indices)
    if (simulations := inputs.simulations).is_generated:
        columns = np.hstack([inputs.prior.constrain(simulations.points), simulations.outputs])
        frame = pl.DataFrame(columns, [*inputs.prior.names, *simulations.output_names], orient="row")
        tables[format_v1.SIMULATIONS_TABLE] = frame.fill_nan(None)
    return tables


def _sum_log_zs(inferences: Sequence[Inference]) -> tuple[float | None, float | None, float | None]:
    """Return the total log Z, its error, and the networks' part of that. Each term's bias has the same sign."""
    estimates = [each.log_z for each in inferences if each.log_z]
    if len(estimates) < len(inferences):
        return None, None, None
    variances = np.array([each.model_variance for each in inferences])
    cross_terms = (variances.sum() ** 2 - variances @ variances) / 4
    values, errors = np.array(estimates).T
    return values.sum(), np.sqrt(errors @ errors + cross_terms), np.sqrt(variances.sum() + cross_terms)


def _build_plots(names: list[str], prior_samples: np.ndarray, first: Inference, calibration: Calibration) -> list[Plot]:
    columns = select_corner_variables(names, first.samples, prior_samples)
    corner = build_corner_plot(
        [names[index] for index in columns],
        first.samples[:, columns],
        prior_samples[:, columns],
        len(names),
        is_reliable=not first.failure,
        labels=("posterior", "prior"),
    )
    return [
        corner._replace(caption=f"{corner.caption} They are for observation 0."),
        build_calibration_plot(names, calibration.ranks),
    ]


def run_sbi(inputs: SbiInputs, options: SbiOptions, context: RunContext) -> CommandOutput:
    """Learn from the simulations, and infer each observation's posterior and log Z.

    Args:
        inputs: The prior, the simulations and the observations.
        options: The other keys of the config.
        context: The random generator.

    Returns:
        The metrics, tables, model and plots.

    Raises:
        BadInput: If too few simulations succeeded, or samples.csv would be too large.
    """
    prior, simulations, used_names, observations = inputs
    outputs = simulations.outputs[:, [simulations.output_names.index(name) for name in used_names]]
    success_count = int(np.isfinite(outputs).all(axis=1).sum())
    if success_count < max(limits.MIN_SAMPLE_ROWS, limits.MIN_SUCCESS_FRACTION * len(outputs)):
        raise BadInput(
            f"Only {success_count:,} of {len(outputs):,} simulations have finite outputs. "
            f"At least {limits.MIN_SAMPLE_ROWS} and "
            f"{limits.MIN_SUCCESS_FRACTION:.0%} must. {simulations.error_message or ''}".rstrip()
        )
    cells_per_sample = len(observations) * len(prior.names)
    sample_count = options.sample_count or plan_posterior_sample_count(cells_per_sample)
    enforce_limit(
        sample_count * cells_per_sample, limits.MAX_SAMPLE_CELLS, "sample_count: cells of samples.csv", "Reduce it."
    )

    model, calibration, information = fit_simulator_model(context.rng, prior, simulations.points, outputs)
    fitted = FittedSimulator(
        model, prior, options.parameters, used_names, observations, not calibration.is_miscalibrated, options.seed
    )
    inferences: list[Inference] = []
    infer = partial(fitted.infer, sample_count=max(sample_count, MIN_INFERENCE_SAMPLE_COUNT), seed=options.seed)
    for inference in map_in_threads(infer, observations):
        inferences.append(inference)
        report_progress("Sampling each posterior", 0.8 + 0.15 * len(inferences) / len(observations))

    log_z, log_z_se, log_z_model_se = _sum_log_zs(inferences)
    is_point_mass = model.likelihood.find_point_masses(observations)  # a probability is not comparable with a density
    metrics = SbiMetrics(
        log_z=log_z,
        log_z_se=log_z_se,
        log_z_model_se=log_z_model_se,
        coverage=calibration.coverage,
        calibration_p_value=calibration.p_value,
        information=information,
        simulations=len(outputs),
        failed_simulations=len(outputs) - success_count,
        rows=len(inferences),
        rows_ok=sum(not each.failure for each in inferences),
        dim=simulations.points.shape[1],
        proper_prior=True,
        observations=summarize_observations(list(zip(observations.T, 1.0 + is_point_mass.T))),
    )
    prior_samples = prior.constrain(simulations.points[:POSTERIOR_SAMPLE_COUNT])
    return CommandOutput(
        status=Status.OK if metrics["rows_ok"] == len(inferences) else Status.UNRELIABLE,
        metrics=metrics,
        warnings=_list_warnings(inputs, len(outputs) - success_count, calibration, inferences),
        tables=_build_tables(inputs, fitted, inferences, sample_count),
        model=fitted.encode(),
        build_plots=partial(_build_plots, prior.names, prior_samples, inferences[0], calibration),
        on_saved=partial(delete_checkpoint, simulations.checkpoint),
    )
