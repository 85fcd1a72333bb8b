"""`ddre sbi`: the posterior and the evidence of a model that can only be simulated."""

from pathlib import Path

from ddre_cli.commands.sbi_metrics import SbiMetrics
from ddre_cli.commands.spec import FILE_SHORTCUTS, CommandSpec, RankingRule, Shortcut
from ddre_cli.report.formatting import format_metric
from ddre_cli.results.metrics import Metrics
from ddre_cli.results.schema import ModelCodec, ResultSchema, TableSpec
from ddre_cli.storage import format_v1
lazy from ddre_cli.commands import sbi_inputs, sbi_model, sbi_runner
lazy from ddre_cli.config.sbi import SbiConfig


def _format_answer(metrics: Metrics) -> str:
    row_count = metrics["rows"]
    if metrics["rows_ok"] < row_count:
        return f"The posterior is unreliable for {row_count - metrics['rows_ok']} of {row_count} observations."
    subject = "The posterior" if row_count == 1 else f"The posteriors of {row_count} observations"
    log_z = "can't be given" if metrics["log_z"] is None else f"is {format_metric(metrics, 'log_z')}"
    return f"{subject} passed the checks. log Z {log_z}."


# The lambdas defer the lazy imports, which load JAX, until the first call.
SBI = CommandSpec(
    name="sbi",
    summary="Infer a simulator's parameters and evidence from observations.",
    example="ddre sbi --config epidemic.yaml",
    shortcuts=(
        Shortcut("simulator", str, "The simulator, as file.py:function."),
        Shortcut("simulations", Path, "A table of parameters and outputs, in place of a simulator.", str),
        Shortcut("observations", Path, "A table of observed outputs.", str),
        Shortcut("prior_samples", Path, "A table of samples of the prior.", str),
        Shortcut("simulation_count", int, "The number of simulations to run."),
        Shortcut("sample_count", int, "The rows of samples.csv for each observation."),
        Shortcut("ignore", list, "Outputs to leave out. Repeatable."),
        Shortcut("scheduler", str, "Run the simulations on this Dask scheduler."),
        *FILE_SHORTCUTS,
    ),
    get_config_type=lambda: SbiConfig,
    identifying_keys=("simulator", "simulations", "observations"),
    method_keys=("simulation_count", "sample_count", "scheduler"),
    load_inputs=lambda config, context: sbi_inputs.load_sbi_inputs(config, context),
    run=lambda inputs, options, context: sbi_runner.run_sbi(inputs, options, context),
    schema=ResultSchema(
        metrics_types=(SbiMetrics,),
        format_answer=_format_answer,
        tables=(
            TableSpec(format_v1.OBSERVATIONS_TABLE, title="Observations", has_row_metrics=True),
            TableSpec(format_v1.VARIABLES_TABLE, title="Variables"),
            TableSpec(format_v1.SAMPLES_TABLE),
            TableSpec(format_v1.UNRELIABLE_SAMPLES_TABLE),
            TableSpec(format_v1.SIMULATIONS_TABLE),
        ),
        model_codec=ModelCodec(
            load_scorer=lambda saved: sbi_model.load_sbi_scorer(saved),
            iter_samples=lambda saved, request: sbi_model.iter_sbi_samples(saved, request),
        ),
    ),
    ranking=RankingRule("log_z", ("information",), is_higher_better=True, has_sampling_error=True),
)
