"""A table gives the same samples in every supported format, from a file or a pipe."""

import gzip
import os
import pickle
from datetime import date, time, timedelta

import numpy as np
import polars as pl
import pytest

import ddre_cli
from ddre_cli.commands.registry import resolve_config
from ddre_cli.config.commands import RatioOptions
from ddre_cli.config.yaml_loader import parse_yaml
from ddre_cli.preprocessing.sources import SampleSource
from ddre_cli.preprocessing.two_sample import prepare_ratio
from ddre_cli.tables.readers import read_table


def generate_frame(seed, row_count=120):
    rng = np.random.default_rng(seed)
    labels = ["A→B", "a, b", 'say "hi"', "Köln", "x|y", "semi;colon", "two words"]
    frame = pl.DataFrame(
        {
            "measure": rng.normal(size=row_count) * 10.0 ** rng.integers(-12, 12),
            "rate": rng.choice([0.05, 0.1, 1 / 3], row_count),
            "^x$": rng.poisson(4, row_count),
            "label": rng.choice(rng.choice(labels, 4, replace=False), row_count),
            "flag": rng.random(row_count) < 0.5,
            "day": [date(2026, 1, 1) + timedelta(int(days)) for days in rng.integers(0, 300, row_count)],
            "clock": [time(*map(int, divmod(minutes, 60))) for minutes in rng.integers(1, 1440, row_count)],
        }
    )
    is_blank = rng.random(row_count) < 0.15 * (seed % 2)
    is_blank[-1] = False
    return pl.DataFrame([series.set(pl.Series(is_blank | (rng.random(row_count) < 0.1)), None) for series in frame])


def write_partitions(frame, path):
    for index, part in enumerate(frame.iter_slices(50)):
        (path / "a").mkdir(parents=True, exist_ok=True)
        part.write_parquet(path / "a" / f"part-{index}.parquet")
    (path / "_SUCCESS").touch()


def write_structured_npy(frame, path):
    """A missing value is NaN, NaT or an empty string, and a clock time is a duration."""
    frame = frame.cast({pl.Boolean: pl.Float64, pl.Time: pl.Duration("us")}).fill_null("")
    arrays = [series.to_numpy().astype(str) if series.dtype == pl.String else series.to_numpy() for series in frame]
    np.save(path, np.rec.fromarrays(arrays, names=frame.columns))


WRITERS = {
    "t.csv": lambda frame, path: frame.write_csv(path),
    "t.tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    "semicolon.csv": lambda frame, path: frame.write_csv(path, separator=";", decimal_comma=True),
    "space.txt": lambda frame, path: frame.write_csv(path, separator=" ", null_value="NA"),
    "utf16.csv": lambda frame, path: path.write_text(frame.write_csv(), "utf-16"),
    "t.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.write_csv().encode())),
    "t.jsonl": lambda frame, path: frame.write_ndjson(path),
    "t.parquet": lambda frame, path: frame.write_parquet(path),
    "dataset": write_partitions,
    "structured.npy": write_structured_npy,
    "t.xlsx": lambda frame, path: frame.rename({"^x$": "x"}, strict=False).write_excel(path, position="B2"),
}


# A plain array holds only numbers, and its columns are named by index.
ALL_WRITERS = WRITERS | {"matrix.npy": lambda frame, path: np.save(path, frame.to_numpy())}


def generate_numeric_frame(seed, row_count=120):
    frame = generate_frame(seed, row_count).drop("label", "flag", "day", "clock")
    frame = pl.DataFrame({f"x[{index}]": series for index, series in enumerate(frame)})
    # A blank record after the last row of a text file is not an observation, so the last row is complete.
    return pl.concat([frame, frame.drop_nulls().head(1)])


def assert_formats_give_identical_samples(directory, frame, pairs):
    """Assert that q and p are identical samples of `frame`, so that their KL is 0, for each of `pairs` of formats."""
    tables = {}
    for name in {name for pair in pairs for name in pair}:
        ALL_WRITERS[name](frame, directory / name)
        tables[name] = read_table(directory / name)
        first_column = tables[name].get_all_records().parse_column(frame.columns[0]).to_numpy()
        np.testing.assert_allclose(first_column, frame.to_series(), rtol=1e-14, err_msg=name)
    for pair in pairs:
        ignore = ["x", "^x$"] if "t.xlsx" in pair and "^x$" in frame.columns else []
        samples = prepare_ratio(*(SampleSource(tables[name]) for name in pair), RatioOptions(ignore=ignore)).samples
        assert samples.table.shape == (2 * frame.height, frame.width - bool(ignore)), pair
        np.testing.assert_array_equal(samples.table[samples.is_q], samples.table[~samples.is_q], err_msg=str(pair))


@pytest.mark.parametrize("offset", range(1, len(WRITERS) // 2 + 1))
def test_every_pair_of_formats_gives_identical_samples(tmp_path, offset):
    """Each offset has its own random table and uses every format as q and as p. Together they cover every pair."""
    names = list(WRITERS)
    pairs = list(zip(names, names[offset:] + names[:offset]))
    assert_formats_give_identical_samples(tmp_path, generate_frame(seed=offset - 1), pairs)


def test_npy_matrix_and_every_other_format_give_identical_samples(tmp_path):
    pairs = [("matrix.npy", name) for name in WRITERS]
    assert_formats_give_identical_samples(tmp_path, generate_numeric_frame(seed=1), pairs)


@pytest.mark.parametrize(
    ("q_name", "p_name", "generate"),
    [
        ("t.csv", "t.parquet", generate_frame),
        ("structured.npy", "t.jsonl", generate_frame),
        ("t.xlsx", "matrix.npy", generate_numeric_frame),
    ],
)
def test_kl_between_formats_is_zero(tmp_path, q_name, p_name, generate):
    frame = generate(1, 400)
    for name in (q_name, p_name):
        ALL_WRITERS[name](frame, tmp_path / name)
    result = ddre_cli.ratio(tmp_path / q_name, tmp_path / p_name, method="additive")
    assert result.kl < 0.01 and result.kl_lower == 0 and result.p_value > 0.05


@pytest.mark.parametrize("name", ["t.csv.gz", "t.parquet", "t.xlsx", "t.jsonl"])
def test_pipe_is_read_once_for_identity_trials_and_rows(tmp_path, name):
    WRITERS[name](generate_frame(0, 20), tmp_path / name)
    read_end, write_end = os.pipe()
    with os.fdopen(write_end, "wb") as file:
        file.write((tmp_path / name).read_bytes())
    config = parse_yaml(f"{{data: /dev/fd/{read_end}, x: rate, y: label}}", "config")
    first, second = (resolve_config(config, "config") for _ in range(2))
    os.close(read_end)
    assert first.identity == second.identity == resolve_config(config | {"data": tmp_path / name}, "config").identity
    assert read_table(pickle.loads(pickle.dumps(second)).data).frame.equals(read_table(tmp_path / name).frame)
