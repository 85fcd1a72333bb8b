"""For any input, a reader returns the correct value or raises `BadInput`. `make fuzz` runs more examples."""

import csv
import gzip
import io
from contextlib import suppress

import numpy as np
import polars as pl
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from ddre_cli import BadInput
from ddre_cli.commands.registry import resolve_config
from ddre_cli.config.overrides import apply_override
from ddre_cli.config.yaml_loader import list_examples, read_config
from ddre_cli.tables.readers import read_table


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def build_token_strategy(*tokens, max_token_count=30):
    return st.lists(st.sampled_from(tokens) | st.text(max_size=2), max_size=max_token_count).map("".join)


TABLE_TEXT = build_token_strategy(
    *',,;\t|"\n\n\r -.%$(',
    "a,b\n",
    "1,2\n",
    "1",
    "2.5",
    "1,234",
    "NA",
    "2026-03-01",
    "1/2/26",
    "inf",
    "#",
    "\0",
    max_token_count=40,
)


def assert_read_or_refused(path, content):
    path.write_bytes(content)
    with suppress(BadInput):
        table = read_table(path)
        assert all(
            len(table.parse_column(name).values) == len(table.parse_labels(name)) == len(table) for name in table.names
        )


@given(
    TABLE_TEXT.map(str.encode) | TABLE_TEXT.map(lambda text: text.encode("utf-16")) | st.binary(),
    st.sampled_from(["csv"] * 8 + ["csv.gz", "npy", "parquet", "xlsx"]),
)
def test_table_reader_handles_arbitrary_bytes(directory, content, suffix):
    assert_read_or_refused(directory / f"t.{suffix}", content)


@pytest.fixture(scope="module")
def binary_tables(directory):
    frame = pl.DataFrame({"a": np.linspace(0, 1, 12), "b": list("xyz") * 4, "c": range(12)})
    frame.write_parquet(directory / "valid.parquet", compression="uncompressed")
    frame.write_excel(directory / "valid.xlsx")
    np.save(directory / "valid.npy", np.eye(3))
    (directory / "valid.gz").write_bytes(gzip.compress(frame.write_csv().encode()))
    return {path.suffix: path.read_bytes() for path in directory.glob("valid.*")}


@given(
    st.sampled_from([".parquet", ".xlsx", ".npy", ".gz"]),
    st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 255)), min_size=1, max_size=3),
)
def test_table_reader_handles_corrupt_files(directory, binary_tables, suffix, changes):
    content = bytearray(binary_tables[suffix])
    for offset, byte in changes:
        content[offset % len(content)] = byte
    assert_read_or_refused(directory / f"t{suffix}", content)


@given(
    st.lists(st.tuples(*[st.floats(-1e9, 1e9)] * 2), min_size=3, max_size=20),
    st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("|", ".")]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    st.sampled_from(["", "Export für März\n", "A title\n\n"]),
)
def test_table_reader_round_trips_numbers(directory, rows, dialect, encoding, title):
    separator, decimal_mark = dialect
    rows = [(0.5, 0.25), *rows]  # the first row proves the decimal mark
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(
        [["a", "b"], *([repr(value).replace(".", decimal_mark) for value in row] for row in rows)]
    )
    (directory / "n.csv").write_bytes((title + text.getvalue()).encode(encoding))
    table = read_table(directory / "n.csv")
    assert list(zip(table.parse_column("a").to_numpy(), table.parse_column("b").to_numpy())) == rows


CONFIG_KEYS = st.sampled_from(
    [
        "q",
        "p",
        "type",
        "loc",
        "scale",
        "cov",
        "n",
        "dim",
        "path",
        "train",
        "hidden",
        "target",
        "data",
        "parameters",
        "variables",
        "prior",
        "shape",
        "given",
        "function",
        "components",
        "x",
        "y",
        "seed",
    ]
)
CONFIG_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=5)
    | st.sampled_from(["normal", "file", "model", "density", "mixture", "python"]),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(CONFIG_KEYS, children, max_size=4),
    max_leaves=10,
)
YAML_TEXT = build_token_strategy(
    *"{}[],:-\n &*!|>'\"#?",
    "q: ",
    "p: ",
    "{type: normal}",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!set ",
    "!!binary ",
    "!!timestamp ",
    "1e3",
    "---",
)


@given(
    YAML_TEXT | CONFIG_VALUES.map(yaml.safe_dump),
    st.sampled_from(list(list_examples().values())),
    st.lists(CONFIG_KEYS, min_size=1, max_size=3),
    CONFIG_VALUES,
)
def test_config_reader_handles_arbitrary_documents(directory, text, example, key, value):
    (directory / "c.yaml").write_text(text)
    for load_document in (
        lambda: read_config(directory / "c.yaml"),
        lambda: apply_override(read_config(example), ".".join(key), value),
    ):
        with suppress(BadInput):
            assert len(resolve_config(load_document(), "c.yaml").identity) == 64
