"""`ddre mi`: the mutual information between two sets of columns, or between each column and y."""

from pathlib import Path

from ddre_cli.commands import discrimination
from ddre_cli.commands.mi_metrics import ConditionalMiMetrics, MiMetrics, RankingMetrics
from ddre_cli.commands.spec import CommandSpec, RankingRule, RunContext, Shortcut
from ddre_cli.density_ratio.thresholds import SIGNIFICANCE_LEVEL
from ddre_cli.results.metrics import Metrics
from ddre_cli.results.schema import ResultSchema, TableSpec
from ddre_cli.storage import format_v1
from ddre_cli.string_utils import format_names
lazy from ddre_cli.commands.mi_runner import run_mi
lazy from ddre_cli.config.mi import MiConfig
lazy from ddre_cli.tables.options import merge_file_options
lazy from ddre_cli.tables.readers import read_table
lazy from ddre_cli.tables.table import Table

MAX_NAMED_COLUMNS = 4
RANKING_TITLE = "Ranking"


def _format_ranking_answer(metrics: Metrics, condition: str) -> str:
    target = format_names(metrics["y"], MAX_NAMED_COLUMNS)
    columns = f"{metrics['ranked_count']} column{'s' * (metrics['ranked_count'] != 1)}"
    if not (count := metrics["dependent_count"]):
        return f"No dependence on {target} is shown in {columns}{condition}."
    verb = "has" if count == 1 else "have"
    return f"{count} of {columns} {verb} information about {target}{condition}. '{metrics['top_column']}' has the most."


def _format_answer(metrics: Metrics) -> str:
    condition = f", given {format_names(metrics['given'], MAX_NAMED_COLUMNS)}" if metrics.get("given") else ""
    if "ranked_count" in metrics:
        return _format_ranking_answer(metrics, condition)
    is_significant = metrics["p_value"] < SIGNIFICANCE_LEVEL
    x, y = (format_names(metrics[side], MAX_NAMED_COLUMNS) if side in metrics else side for side in "xy")
    verdict = f"{x} and {y} depend on each other" if is_significant else f"No dependence between {x} and {y} is shown"
    subject = f"Their {'conditional ' * bool(condition)}mutual information"
    return f"{verdict}{condition}. {discrimination.format_divergence(metrics, 'mi', subject)}"


def _load_inputs(config: MiConfig, context: RunContext) -> Table:
    return read_table(config.data, merge_file_options(config))


MI = CommandSpec(
    name="mi",
    summary="Estimate the mutual information between two sets of columns, or rank every column against y.",
    example="ddre mi --data t.csv --x a,b --y c",
    shortcuts=(
        Shortcut("data", Path, "The table."),
        Shortcut("x", list, "The columns of x, separated by commas. Without it, every other column is ranked."),
        Shortcut("y", list, "The columns of y."),
        Shortcut("given", list, "The columns to condition on."),
        Shortcut("ignore", list, "Columns to exclude from a ranking. Repeatable."),
        *discrimination.TABLE_SHORTCUTS,
    ),
    get_config_type=lambda: MiConfig,
    identifying_keys=("x", "y"),
    method_keys=discrimination.METHOD_KEYS,
    load_inputs=_load_inputs,
    run=lambda table, options, context: run_mi(table, options, context),  # defers the lazy import
    schema=ResultSchema(
        metrics_types=(RankingMetrics, ConditionalMiMetrics, MiMetrics),
        format_answer=_format_answer,
        tables=(
            TableSpec(format_v1.POINTWISE_TABLE),
            TableSpec(format_v1.RANKING_TABLE, title=RANKING_TITLE, has_row_metrics=True, label_column="column"),
        ),
        model_codec=None,
        arrange_sections=lambda sections, *_: sorted(sections, key=lambda section: section.title != RANKING_TITLE),
    ),
    ranking=RankingRule("mi", ("loss",), is_higher_better=False, has_sampling_error=True),
)
