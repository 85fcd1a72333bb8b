"""The commands as Python functions. They write no file unless asked, and change no setting of JAX or matplotlib.

Options are the keys of a config, as keywords: `method="mlp"`, `train={"steps": 500}`, `seed=1`. A result whose
status is "unreliable" comes with an `UnreliableResultWarning`.
"""

import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from ddre_cli.commands.execution import run_config
from ddre_cli.commands.input_digests import hash_frame, hash_log_density
from ddre_cli.commands.registry import COMMANDS, resolve_config
from ddre_cli.commands.spec import RunContext
from ddre_cli.config.commands import CommandOptions, DiscriminatorOptions, RatioOptions, SourceChoice
from ddre_cli.config.digests import hash_json
from ddre_cli.config.elbo import ElboConfig, ElboOptions
from ddre_cli.config.mi import MiOptions
from ddre_cli.config.sbi import SbiOptions
from ddre_cli.config.validation import validate_config
from ddre_cli.config.yaml_loader import Document, find_config, read_config
from ddre_cli.errors import BadInput
from ddre_cli.results.result import Result, read_result
from ddre_cli.storage.run_directory import read_metrics
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.options import merge_file_options
from ddre_cli.tables.readers import read_table
from ddre_cli.tables.table import RecordKind, Table
lazy from ddre_cli.commands import sbi_inputs
lazy from ddre_cli.commands.elbo_model import ElboInputs
lazy from ddre_cli.commands.ratio import RatioInputs
lazy from ddre_cli.commands.ratio_sources import LoadedSource, load_source
lazy from ddre_cli.preprocessing.sources import SampleSource, sample_table
lazy from ddre_cli.sweeps.runner import run_plan
lazy from ddre_cli.sweeps.summary import SUMMARY_COMMANDS, SUMMARY_SCHEMA, compare_outcomes, read_outcomes
lazy from ddre_cli.sweeps.trials import plan_comparison
lazy from ddre_cli.targets.factory import build_function_problem, build_numpyro_problem
lazy from ddre_cli.targets.model_data import read_conditioning_values

type TableLike = Any  # a NumPy array, a pandas or polars frame, a mapping of columns, or the path of a file


def convert_to_config_value(value: Any) -> Any:
    """Convert the arrays and frames in `value` to lists and mappings. Dates become text, and missing values None."""
    if isinstance(value, pl.LazyFrame | pl.DataFrame):
        value = value.lazy().collect().to_dict()
    if isinstance(value, Mapping) or hasattr(value, "columns"):
        return {str(key): convert_to_config_value(item) for key, item in value.items()}
    if not hasattr(value, "__array__"):
        return value
    array = value if np.ma.isMaskedArray(value) else np.asarray(value)
    if array.dtype.kind not in "OMm" or array.ndim != 1:  # objects, dates and durations need conversion
        return array.tolist()
    if all(isinstance(cell, list | np.ndarray) for cell in array):
        return [convert_to_config_value(cell) for cell in array]
    series = convert_to_table({"values": value}, "data").frame.to_series()
    if series.dtype == pl.Duration:
        return (series.dt.total_microseconds() / 1e6).to_list()
    return (series if series.dtype.is_numeric() else series.cast(pl.String)).to_list()


def _has_array_data(value: Any, name: str, *, is_data: bool = False) -> bool:
    """Whether the config `value` has a data frame or an array under a key called `name`."""
    if isinstance(value, Mapping):
        return any(_has_array_data(item, name, is_data=is_data or key == name) for key, item in value.items())
    return is_data and (hasattr(type(value), "columns") or bool(getattr(value, "shape", ())))


def _mark_array_data(document: Any, configs: Iterable[CommandOptions]) -> None:
    """Keep the data frames and arrays of `document` out of the run directories of `configs`."""
    keys = [key for key in ("data", "prior_samples") if _has_array_data(document, key)]
    for config in configs:
        for key in keys if isinstance(config, ElboConfig) else ():
            config.mark_in_memory(key)  # type: ignore[attr-defined]


def _load_table(rows: TableLike, name: str, options: DiscriminatorOptions) -> Table:
    if isinstance(rows, str | Path):
        return read_table(Path(rows), merge_file_options(options))
    return convert_to_table(rows, name)


def _load_sample(
    rng: np.random.Generator, name: str, source: Any, row_count: int, options: RatioOptions
) -> tuple[LoadedSource, str]:
    """Return the sample `name` of `ratio`, and its digest. That of a config's source does not depend on the seed."""
    if isinstance(source, Mapping) and isinstance(source.get("type"), str):
        config = validate_config(SourceChoice, {"source": convert_to_config_value(source)}, name)
        return load_source(rng, name, config.source, options), hash_json(config.model_dump(mode="json"))
    table = sample_table(rng, source, row_count, name) if callable(source) else _load_table(source, name, options)
    return LoadedSource(SampleSource(table)), hash_frame(table.frame)


def _attach_weights(sample: SampleSource, name: str, weight: Any) -> tuple[SampleSource, str]:
    """Return `sample` weighted by `weight`, which is a column's name or an array, and a digest of `weight`."""
    if weight is None or isinstance(weight, str):
        return sample._replace(weight=weight or sample.weight), hash_json(weight)
    is_data = sample.table.get_record_kinds() == RecordKind.DATA
    if np.shape(weight) != is_data.shape:
        raise BadInput(f"{name}_weight: expected one weight for each of the {len(is_data)} rows.")
    column = pl.Series(f"{name}_weight", np.ma.asarray(weight, float).filled(np.nan)[is_data])
    table = replace(sample.table, frame=sample.table.frame.with_columns(column))
    return SampleSource(table, column.name), hash_frame(column.to_frame())


def ratio(
    q: TableLike, p: TableLike, *, q_weight: Any = None, p_weight: Any = None, n: int = 10_000, **options: Any
) -> Result:
    """Estimate the density ratio q(x)/p(x).

    Args:
        q: The numerator's sample: a table, a config's source such as {"type": "normal"}, or a function of (key, n).
        p: The denominator's sample, in any of the same forms.
        q_weight: The name of a weight column of `q`, or an array with one weight per row.
        p_weight: The same for `p`.
        n: The number of rows to request from a function.
        **options: Other keys of a `ratio` config.

    Returns:
        The result, with the table "weights" and a model for `apply`.

    Raises:
        BadInput: If a sample or an option is invalid.
    """
    config = validate_config(RatioOptions, convert_to_config_value(options), "ratio")

    def load_samples(context: RunContext) -> RatioInputs:
        samples = []
        for rng, name, source, weight in zip(context.input_rngs, "qp", (q, p), (q_weight, p_weight)):
            (sample, distribution), sample_digest = _load_sample(rng, name, source, n, config)
            sample, weight_digest = _attach_weights(sample, name, weight)
            samples.append(LoadedSource(sample, distribution))
            context.memory_digests.extend([sample_digest, weight_digest])
        return samples[0], samples[1]

    return run_config(config, load_from_memory=load_samples).warn_if_unreliable()


def _join_paired_rows(
    sides: Mapping[str, TableLike], options: Mapping[str, Any]
) -> tuple[pl.DataFrame, dict[str, Any]]:
    """Return the tables `sides` as one frame with prefixed column names, and the config keys for those columns."""
    config = validate_config(DiscriminatorOptions, convert_to_config_value(options), "mi")
    frames = {side: _load_table(rows, side, config).get_all_records().frame for side, rows in sides.items()}
    for side, frame in frames.items():
        if frame.height != (row_count := frames["y"].height):
            raise BadInput(f"{side} has {frame.height} rows and y has {row_count}. They must be paired by row.")
    prefixed = {side: frame.select(pl.all().name.prefix(f"{side}.")) for side, frame in frames.items()}
    keys = {side: frame.columns for side, frame in prefixed.items()}
    if config.categorical:
        matches = (
            [f"{side}.{name}" for side in frames if name in frames[side]] or [name] for name in config.categorical
        )
        keys["categorical"] = [name for names in matches for name in names]
    return pl.concat(prefixed.values(), how="horizontal"), keys


def mi(
    x: TableLike = None, y: TableLike = None, *, given: TableLike = None, data: TableLike = None, **options: Any
) -> Result:
    """Estimate the mutual information between x and y, or rank the columns of `data` by their information about y.

    Args:
        x: A table or, with `data`, the names of its columns that form x. With `data` and no `x`, columns are ranked.
        y: A table with as many rows as `x` or, with `data`, the names of its columns that form y.
        given: The columns to condition on, in the same form.
        data: A table that has them all.
        **options: Other keys of an `mi` config.

    Returns:
        The result, with the table "pointwise" or "ranking".

    Raises:
        BadInput: If a table or an option is invalid.
    """
    column_keys = {key: value for key, value in {"x": x, "y": y, "given": given}.items() if value is not None}
    if data is None:
        if x is None or y is None:
            raise BadInput("mi: give the tables x and y or, to rank the columns of a table, mi(y='name', data=table).")
        data, column_keys = _join_paired_rows(column_keys, options)
    config = validate_config(MiOptions, convert_to_config_value(options | column_keys), "mi")

    def load_table(context: RunContext) -> Table:
        table = _load_table(data, "data", config)
        context.memory_digests.append(hash_frame(table.frame))
        return table

    return run_config(config, load_from_memory=load_table).warn_if_unreliable()


def _build_config_without(key: str, build_config: Callable[[Path], Document], directory: Path) -> Document:
    return {name: value for name, value in build_config(directory).items() if name != key}


def _finish_elbo(result: Result, options: Mapping[str, Any]) -> Result:
    """Keep a frame or arrays in `options["initial_samples"]` out of the saved config, and warn if it is unreliable."""
    if _has_array_data(options, "initial_samples"):
        result = replace(result, build_config=partial(_build_config_without, "initial_samples", result.build_config))
    return result.warn_if_unreliable()


def elbo(
    target: Mapping[str, Any] | Callable[..., Any], *, dim: int | None = None, data: Any = None, **options: Any
) -> Result:
    """Fit q to a target, and estimate its log Z.

    Args:
        target: A config's target; or, with `dim`, a Python log density of one vector; or a NumPyro model.
        dim: The length of the log density's argument.
        data: The `data` of a config's target, or the keyword arguments of a NumPyro model.
        **options: Other keys of an `elbo` config.

    Returns:
        The result, with the table "samples" and a model for `sample`.

    Raises:
        BadInput: If the target or an option is invalid.
        RunFailed: If the fit can't finish.
    """
    if not callable(target):
        document = {"target": {**target, **({} if data is None else {"data": data})}, **options}
        config = resolve_config(convert_to_config_value(document), "elbo", "elbo")
        _mark_array_data(document, [config])
        return _finish_elbo(run_config(config), options)

    def load_target(context: RunContext) -> ElboInputs:
        name = getattr(target, "__name__", "target")
        problem = build_function_problem(target, dim, name) if dim else build_numpyro_problem(target, data or {}, name)
        context.memory_digests.append(hash_log_density(problem.density))
        return ElboInputs(problem, read_conditioning_values(None))

    config = validate_config(ElboOptions, convert_to_config_value(options), "elbo")
    return _finish_elbo(run_config(config, load_from_memory=load_target), options)


def sbi(
    simulator: Callable[..., Any] | None = None,
    *,
    observations: TableLike,
    simulations: TableLike = None,
    prior_samples: TableLike = None,
    **options: Any,
) -> Result:
    """Infer a simulator's parameters, and estimate its log Z, for each observation.

    Args:
        simulator: A function of a random source and the parameters by name, which returns an array or a mapping.
        observations: A table with one row of outputs per observation.
        simulations: In place of `simulator`, a table of parameters from the prior and of their outputs.
        prior_samples: In place of the option `parameters`, a table of samples of the prior.
        **options: Other keys of an `sbi` config.

    Returns:
        The result, with the tables "samples" and "observations", and a model for `sample` and `apply`.

    Raises:
        BadInput: If an input or an option is invalid.
        RunFailed: If the simulations can't be run.
    """
    config = validate_config(SbiOptions, convert_to_config_value(options), "sbi")
    try:
        config.check_inputs(
            has_prior_samples=prior_samples is not None,
            has_simulator=simulator is not None,
            has_simulations=simulations is not None,
        )
    except ValueError as error:
        raise BadInput(f"sbi: {error}.") from None

    def load_inputs(context: RunContext) -> sbi_inputs.SbiInputs:
        source = simulator or sbi_inputs.load_table(simulations, "simulations", config)
        prior = Path(prior_samples) if isinstance(prior_samples, str) else convert_to_config_value(prior_samples)
        table = sbi_inputs.load_table(observations, "observations", config)
        inputs = sbi_inputs.build_sbi_inputs(config, context, prior, source, table)
        context.memory_digests.extend([hash_frame(table.frame), hash_frame(pl.DataFrame(inputs.simulations.outputs))])
        return inputs

    return run_config(config, load_from_memory=load_inputs).warn_if_unreliable()


def compare(
    what: Mapping[str, Any] | str | Path | Sequence[str | Path],
    *,
    out: str | Path | None = None,
    jobs: int | None = None,
) -> Result:
    """Run a comparison, or compare finished runs.

    Args:
        what: A comparison's config, its path, or a list of run directories.
        out: A directory in which to save the trials and the summary.
        jobs: The number of concurrent trials; by default, one per core.

    Returns:
        The result, with the table "summary".

    Raises:
        BadInput: If the config or a run directory is invalid.
    """
    if isinstance(what, Mapping | str | Path):
        document = convert_to_config_value(what) if isinstance(what, Mapping) else read_config(find_config(Path(what)))
        plan = plan_comparison(document, "compare")
        _mark_array_data(what, (trial.config for trial in plan.trials))
        with tempfile.TemporaryDirectory() as temporary_directory:
            result = run_plan(plan, Path(out or temporary_directory), job_count=jobs, save_plots=out is not None)
    else:
        result = compare_outcomes(*read_outcomes([Path(run) for run in what]))
    if out is not None:
        result.save(out)
    return result


def load(run: str | Path, *, allow_code: bool = False, data: Any = None) -> Result:
    """Open a run directory.

    Args:
        run: The run directory.
        allow_code: Whether `sample` may execute the Python file that the saved model names.
        data: The data frame or mapping of arrays that `elbo` was fitted to, which is not saved with the run.

    Returns:
        The saved result.

    Raises:
        BadInput: If `run` is not a finished run, or is damaged.
    """
    metrics = read_metrics(Path(run))
    command = str(metrics.get("command"))
    if command not in COMMANDS and command not in SUMMARY_COMMANDS:
        raise BadInput(f"{run}: the command '{command}' is unknown. The run is damaged, or from a newer ddre.")
    result = read_result(Path(run), metrics, COMMANDS[command].schema if command in COMMANDS else SUMMARY_SCHEMA)
    model = result.model
    if model and data is not None:
        if not isinstance(columns := convert_to_config_value(data), dict):
            raise BadInput(f"data: expected a data frame or a mapping of arrays, not {type(data).__name__}.")
        model = model._replace(data=columns)
    return replace(result, model=model, allow_code=allow_code).warn_if_unreliable()
