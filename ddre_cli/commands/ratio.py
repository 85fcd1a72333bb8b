"""`ddre ratio`: the density ratio of two samples."""

from collections.abc import Callable
from pathlib import Path

lazy import numpy as np
lazy import polars as pl

from ddre_cli.commands import discrimination
from ddre_cli.commands.ratio_metrics import RatioMetrics
from ddre_cli.commands.ratio_summary import arrange_sections, format_answer
from ddre_cli.commands.spec import CommandOutput, CommandSpec, RankingRule, RunContext, Shortcut
from ddre_cli.results.schema import ModelCodec, ResultSchema, TableSpec
from ddre_cli.storage import format_v1
lazy from ddre_cli.commands.ratio_runner import run_ratio
lazy from ddre_cli.commands.ratio_sources import LoadedSource, load_source
lazy from ddre_cli.config.commands import FileSource, RatioConfig, RatioOptions
lazy from ddre_cli.density_ratio.encoding import find_novel_rows
lazy from ddre_cli.density_ratio.ensemble import RatioModel
lazy from ddre_cli.preprocessing.feature_schema import build_feature_matrix, decode_feature
lazy from ddre_cli.runtime.threads import map_in_threads
lazy from ddre_cli.storage.model_files import SavedModel
lazy from ddre_cli.tables.table import Table

MAX_LOG_RATIO = 700.0  # exp overflows float64 a little above this

type RatioInputs = tuple[LoadedSource, LoadedSource]  # q and p


def _load_inputs(config: RatioConfig, context: RunContext) -> RatioInputs:
    def load_side(index: int) -> LoadedSource:
        return load_source(context.input_rngs[index], "qp"[index], sources[index], config)

    sources = config.q, config.p
    has_only_files = all(isinstance(source, FileSource) for source in sources)  # user code stays in this thread
    q, p = map_in_threads(load_side, range(2)) if has_only_files else map(load_side, range(2))
    return q, p


def _run_ratio(inputs: RatioInputs, options: RatioOptions, context: RunContext) -> CommandOutput:
    sources = list(inputs)
    del inputs  # leaves the runner the only reference to the tables
    return run_ratio(sources, options, context)


def _load_scorer(saved: SavedModel) -> Callable[[Table], pl.DataFrame]:
    model = RatioModel.from_arrays(saved.arrays)
    features = [decode_feature(stored) for stored in saved.description[format_v1.RATIO_FEATURES_KEY]]

    def compute_ratios(table: Table) -> pl.DataFrame:
        matrix = build_feature_matrix(features, table)
        log_ratio, standard_error = model.predict_with_errors(matrix)
        has_unseen_label, is_out_of_range = find_novel_rows(model.encoding, matrix)
        columns = {
            "log_ratio": log_ratio,
            "ratio": np.exp(np.minimum(log_ratio, MAX_LOG_RATIO)),
            "log_ratio_se": standard_error,
            "unseen_label": has_unseen_label,
            "out_of_range": is_out_of_range,
        }
        return pl.DataFrame(columns, schema_overrides={"out_of_range": pl.Boolean})

    return compute_ratios


def _make_file_source(path: Path) -> dict[str, object]:
    return {"type": "file", "path": path}


RATIO = CommandSpec(
    name="ratio",
    summary="Estimate q(x)/p(x) from two samples: KL, weights and a drift test.",
    example="ddre ratio --q new.csv --p old.csv --ignore label --check 'kl < 0.1'",
    shortcuts=(
        Shortcut("q", Path, "The numerator's table, such as new data.", _make_file_source),
        Shortcut("p", Path, "The denominator's table, which gets the weights, such as old data.", _make_file_source),
        Shortcut("columns", list, "The only columns to compare. Repeatable."),
        Shortcut("ignore", list, "Columns to exclude. Repeatable."),
        Shortcut("outcome", list, "Columns of p whose mean under q is estimated. Repeatable."),
        Shortcut("balance", bool, "Adjust the weights so that every column's mean matches q's exactly."),
        Shortcut("balance", list, "The same, for these columns only. Repeatable.", name="balance-columns"),
        Shortcut("max_weight", float, "Cap each weight at this multiple of the mean weight."),
        Shortcut("by", str, "Compare each segment of q, by the values or the dates of this column."),
        Shortcut("period", ("day", "week", "month", "quarter", "year"), "The length of each window of --by."),
        *discrimination.TABLE_SHORTCUTS,
    ),
    get_config_type=lambda: RatioConfig,
    identifying_keys=("q", "p"),
    method_keys=discrimination.METHOD_KEYS,
    load_inputs=_load_inputs,
    run=_run_ratio,
    schema=ResultSchema(
        metrics_types=(RatioMetrics,),
        format_answer=format_answer,
        tables=(
            TableSpec(format_v1.WEIGHTS_TABLE),
            TableSpec(format_v1.COLUMNS_TABLE, label_column="column"),
            TableSpec(format_v1.SEGMENTS_TABLE, has_row_metrics=True, label_column="segment"),
        ),
        model_codec=ModelCodec(load_scorer=_load_scorer, iter_samples=None),
        arrange_sections=arrange_sections,
    ),
    ranking=RankingRule("kl", ("truth.log_ratio_mae", "loss"), is_higher_better=False, has_sampling_error=True),
)
