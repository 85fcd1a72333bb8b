"""`ddre elbo`: a variational fit to a target, and its log normalizing constant."""

from pathlib import Path

from ddre_cli.commands.discrete_metrics import DiscreteMetrics
from ddre_cli.commands.elbo_metrics import ConditionalMetrics, ElboMetrics
from ddre_cli.commands.spec import CommandSpec, RankingRule, Shortcut
from ddre_cli.report.formatting import format_estimate
from ddre_cli.results.metrics import Metrics
from ddre_cli.results.schema import ModelCodec, ResultSchema, TableSpec
from ddre_cli.storage import format_v1
lazy from ddre_cli.commands import elbo_dispatch
lazy from ddre_cli.config.elbo import ElboConfig


def _format_answer(metrics: Metrics) -> str:
    if "rows" in metrics:
        return f"log Z was found for {metrics['rows_ok']} of the {metrics['rows']} given rows."
    return format_estimate(metrics, "log_z", "log Z")


# The lambdas defer the lazy imports, which load JAX, until the first call.
ELBO = CommandSpec(
    name="elbo",
    summary="Fit q to an unnormalized density, and estimate its log Z.",
    example="ddre elbo --config eight_schools.yaml --set family=flow",
    shortcuts=(
        Shortcut("sample_count", int, "The number of rows of samples.csv."),
        Shortcut("target_se", float, "The standard error of log Z at which to stop."),
        Shortcut("time_limit", float, "Stop after this many seconds, with what holds by then."),
        Shortcut("initial_samples", Path, "A table of samples that seed the search.", str),
        Shortcut("target.prior_samples", Path, "A table of samples of a model's prior.", str),
        Shortcut("predictive", bool, "Also write predictive samples and pointwise log likelihoods."),
    ),
    get_config_type=lambda: ElboConfig,
    identifying_keys=("target",),
    method_keys=(
        "family",
        "contrast",
        "train",
        "sample_count",
        "target_se",
        "time_limit",
        "initial_samples",
        "predictive",
    ),
    load_inputs=lambda config, context: elbo_dispatch.load_inputs(config),
    run=lambda inputs, options, context: elbo_dispatch.run_target(inputs, options, context),
    schema=ResultSchema(
        metrics_types=(ElboMetrics, DiscreteMetrics, ConditionalMetrics),
        format_answer=_format_answer,
        tables=(
            TableSpec(format_v1.SAMPLES_TABLE),
            TableSpec(format_v1.UNRELIABLE_SAMPLES_TABLE),
            TableSpec(format_v1.PREDICTIVE_TABLE),
            TableSpec(format_v1.LOG_LIKELIHOOD_TABLE),
            TableSpec(format_v1.OBSERVED_TABLE),
            TableSpec(
                format_v1.CONDITIONAL_TABLE,
                title="Given rows",
                hidden_columns=("log_z_lower", "pareto_k", "kl_to_target"),
                has_row_metrics=True,
            ),
            TableSpec(format_v1.VARIABLES_TABLE, title="Variables"),
            TableSpec(format_v1.MARGINALS_TABLE),
        ),
        model_codec=ModelCodec(
            load_scorer=lambda saved: elbo_dispatch.load_scorer(saved),
            iter_samples=lambda saved, request: elbo_dispatch.iter_samples(saved, request),
        ),
    ),
    ranking=RankingRule("log_z", ("elbo",), is_higher_better=True, has_sampling_error=False),
)
