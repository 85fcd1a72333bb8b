"""A command needs only a `CommandSpec` and a registration, and an inconsistent spec is an error."""

import json
from pathlib import Path
from typing import Annotated, ClassVar, TypedDict

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

import ddre_cli
from ddre_cli import BadInput
from ddre_cli.cli.app import build_app
from ddre_cli.commands.execution import run_config
from ddre_cli.commands.registry import COMMANDS, build_json_schema, resolve_config, validate_spec
from ddre_cli.commands.spec import CommandOutput, CommandSpec, RankingRule, Shortcut
from ddre_cli.config.commands import CommandOptions, Train
from ddre_cli.config.validation import File
from ddre_cli.config.yaml_loader import read_config
from ddre_cli.report.plot_utils import Plot
from ddre_cli.results.metrics import Scalar
from ddre_cli.results.schema import ModelCodec, ResultSchema, TableSpec
from ddre_cli.status import Status
from ddre_cli.storage.model_files import SavedModel


class MeanOptions(CommandOptions):
    command: ClassVar[str] = "mean"
    shrinkage: float = 0.5


class MeanConfig(MeanOptions):
    values: File


class MeanMetrics(TypedDict):
    mean: Annotated[float, Scalar("the shrunken mean")]
    mean_se: float
    mse: Annotated[float, Scalar("mean squared residual")]


def run_mean(values, options, context):
    mean = (1 - options.shrinkage) * values.mean()
    return CommandOutput(
        status=Status.OK,
        metrics=MeanMetrics(mean=mean, mean_se=0.25, mse=np.mean((values - mean) ** 2)),
        warnings=[],
        tables={"residuals": pl.DataFrame({"residual": values - mean})},
        model=SavedModel({}, {"mean": np.array([mean])}),
        build_plots=lambda: [Plot("values", "The values.", lambda figure: figure.add_subplot().plot(values))],
    )


def load_scorer(saved):
    return lambda table: pl.DataFrame({"prediction": np.repeat(saved.arrays["mean"], len(table))})


def iter_samples(saved, request):
    yield pl.DataFrame({"value": np.repeat(saved.arrays["mean"], request.sample_count)})


MEAN = CommandSpec(
    name="mean",
    summary="Estimate a mean.",
    example="ddre mean --values values.txt",
    shortcuts=(Shortcut("values", Path, "A file of numbers."), Shortcut("shrinkage", float, "From 0 to 1.")),
    get_config_type=lambda: MeanConfig,
    identifying_keys=("values",),
    method_keys=("shrinkage",),
    load_inputs=lambda config, context: np.loadtxt(config.values),
    run=run_mean,
    schema=ResultSchema(
        metrics_types=(MeanMetrics,),
        format_answer=lambda metrics: f"The mean is {metrics['mean']}.",
        tables=(TableSpec("residuals", title="Residuals"),),
        model_codec=ModelCodec(load_scorer, iter_samples),
    ),
    ranking=RankingRule("mean", ("mse",), is_higher_better=False, has_sampling_error=True),
)


@pytest.fixture(autouse=True)
def register_mean_command(monkeypatch, tmp_path):
    monkeypatch.setitem(COMMANDS, "mean", MEAN)
    monkeypatch.chdir(tmp_path)
    Path("values.txt").write_text("1\n2\n3\n")


def invoke_cli(*arguments, exit_status=0):
    result = CliRunner().invoke(build_app(), arguments, catch_exceptions=False)
    assert result.exit_code == exit_status, result.output
    return result


def run_in_memory(values, **options):
    def load_values(context):
        context.memory_digests.append(repr(values))
        return np.array(values)

    return run_config(MeanOptions(**options), load_from_memory=load_values)


def test_registered_command_runs_from_the_cli():
    assert "--shrinkage" in invoke_cli("mean", "--help").stdout and "MeanConfig" in build_json_schema()["$defs"]
    result = invoke_cli("mean", "--values", "values.txt", "--shrinkage", "0", "--out", "run", "--verbose")
    assert all(text in result.stdout for text in ("The mean is 2.0.", "2.00 ± 0.25", "the shrunken mean", "residual"))
    assert "Stage: Loading inputs" in result.stderr
    assert "Residuals" in Path("run/report.html").read_text() and Path("run/values.png").exists()

    loaded = ddre_cli.load("run")
    assert repr(loaded) == "<ddre mean: The mean is 2.0.>"
    assert loaded.tables["residuals"]["residual"].to_list() == [-1, 0, 1]
    assert loaded.apply({"a": [7, 8]})["prediction"].to_list() == [2, 2]
    invoke_cli("sample", "run", "-n", "3", "--out", "samples.csv")
    invoke_cli("apply", "run", "--data", "samples.csv", "--out", "scored.csv")
    assert pl.read_csv("scored.csv").rows() == [(2, 2)] * 3


def test_registered_command_supports_checks():
    arguments = "mean", "--values", "values.txt", "--json", "--no-plots"
    result = invoke_cli(*arguments, "--check", "mean_se < 1", "--check", "mse < 1", exit_status=3)
    assert json.loads(result.stdout)["checks"] == {"mean_se < 1": True, "mse < 1": False}
    with pytest.raises(BadInput, match="`ddre mean` has no metric 'kl'"):
        invoke_cli(*arguments, "--check", "kl < 1")


class FlagConfig(MeanConfig):
    balance: bool | tuple[str, ...] = True
    period: str = "day"
    row_count: int = 1
    train: Train = Train()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ([], {"balance": True, "period": "day"}),
        (
            ["--no-balance", "--period", "week", "--row-count", "0"],
            {"balance": False, "period": "week", "row_count": 0},
        ),
        (["--balance-columns", "a,b", "--balance", "--steps", "7"], {"balance": ["a", "b"], "train": {"steps": 7}}),
    ],
)
def test_shortcuts_of_each_type_set_their_keys(arguments, expected):
    shortcuts = (
        Shortcut("balance", bool, "A flag."),
        Shortcut("balance", list, "Columns.", name="balance-columns"),
        Shortcut("period", ("day", "week"), "A choice."),
        Shortcut("row_count", int, "A number."),
        Shortcut("train.steps", int, "A nested key."),
    )
    COMMANDS["mean"] = MEAN._replace(shortcuts=MEAN.shortcuts + shortcuts, get_config_type=lambda: FlagConfig)
    invoke_cli("mean", "--values", "values.txt", "--no-plots", "--out", "run", *arguments)
    assert expected.items() <= read_config(Path("run/config.yaml")).items()
    assert "'day', 'week'" in invoke_cli("mean", "--period", "hour", exit_status=2).stderr


def test_failed_check_names_its_rows():
    rows = pl.DataFrame({"segment": ["007", "008", "009"], "mse": [0.5, 2.0, None]})
    COMMANDS["mean"] = MEAN._replace(
        run=lambda *arguments: run_mean(*arguments)._replace(tables={"segments": rows}),
        schema=MEAN.schema._replace(tables=(TableSpec("segments", has_row_metrics=True, label_column="segment"),)),
    )
    checks = "--check", "mse < 1", "--check", "mean > 5"
    result = invoke_cli("mean", "--values", "values.txt", "--no-plots", "--out", "run", *checks, exit_status=3)
    assert result.stderr.splitlines() == ["Check failed: mse < 1, for '008', '009'", "Check failed: mean > 5"]
    assert ddre_cli.load("run").tables["segments"].equals(rows)


def test_in_memory_runs_of_registered_command_are_ranked():
    directories = [
        run_in_memory([1.0, 2.0, 3.0], shrinkage=shrinkage, seed=seed).save(f"s{shrinkage}-{seed}", plots=False)
        for shrinkage in (0.5, 0.0)
        for seed in (0, 1)
    ]
    comparison = ddre_cli.compare(directories)
    assert {name: row["verdict"] for name, row in comparison.ranking.items()} == {"s0.0-0": "best", "s0.5-0": "worse"}
    assert comparison.tables["summary"]["mean"].to_list() == [1, 1, 2, 2]
    other_problem = run_in_memory([4.0, 5.0]).save("other", plots=False)
    assert "not ranked" in invoke_cli("compare", str(directories[0]), str(other_problem), "--json").stdout


def test_command_is_inferred_from_identifying_keys():
    assert isinstance(resolve_config({"values": "values.txt"}, "test"), MeanConfig)
    with pytest.raises(BadInput, match="a config for `ddre mean`"):
        resolve_config({"values": "values.txt"}, "test", "ratio")


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"name": "average"}, "command must be 'average'"),
        ({"method_keys": ("shrink",)}, "shrink"),
        ({"identifying_keys": ()}, "identifying_keys"),
        ({"ranking": MEAN.ranking._replace(fit_metrics=("loss",))}, "loss"),
        ({"schema": MEAN.schema._replace(tables=())}, "residuals"),
        ({"schema": MEAN.schema._replace(model_codec=None)}, "model_codec"),
        ({"run": lambda *arguments: run_mean(*arguments)._replace(metrics={"mean": 0.0})}, "metrics_types"),
    ],
)
def test_inconsistent_spec_is_rejected(changes, pattern):
    COMMANDS["mean"] = MEAN._replace(**changes)
    with pytest.raises(TypeError, match=pattern):
        run_in_memory([1.0])


def test_in_memory_inputs_require_a_digest():
    with pytest.raises(TypeError, match="memory_digests"):
        run_config(MeanOptions(), load_from_memory=lambda context: np.ones(2))


def test_registered_specs_are_consistent():
    for spec in COMMANDS.values():
        validate_spec(spec)
