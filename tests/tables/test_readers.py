"""Files of any dialect and format are read as the same rows, or refused with the cause."""

import gzip
import json
from functools import partial

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ddre_cli import BadInput, limits
from ddre_cli.commands.registry import resolve_config
from ddre_cli.tables import delimited_text, readers
from ddre_cli.tables.readers import read_chunks, read_table

EXPECTED_ROWS = pd.DataFrame(
    {
        "size": [1.5, -20.25, np.nan, 1234.125] * 3,
        "town": ["Zürich", "a, b", "Köln", 'say "hi"'] * 3,
        "day": pd.to_datetime(["2026-03-01", "2026-03-25", "2026-04-02", "2026-12-31"] * 3),
    }
)


STANDARD_CSV = EXPECTED_ROWS.to_csv(index=False)


CSV_VARIANTS = {
    "semicolons": EXPECTED_ROWS.to_csv(index=False, sep=";", decimal=",").encode(),
    "tabs": EXPECTED_ROWS.to_csv(index=False, sep="\t").encode(),
    "bars": EXPECTED_ROWS.to_csv(index=False, sep="|").encode(),
    "BOM and CRLF": STANDARD_CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": STANDARD_CSV.replace("\n", "\r").encode(),
    "UTF-16": STANDARD_CSV.encode("utf-16"),
    "Windows-1252": STANDARD_CSV.encode("cp1252"),
    "title": f"Export, March\n\n{STANDARD_CSV}".encode(),
    "padded title": f"Export,,\n,,\n{STANDARD_CSV}".encode(),
    "empty rows": STANDARD_CSV.replace("\n", "\n\n,,\n").encode(),
    "padded names": STANDARD_CSV.replace("size,town,day", " SIZE , Town,Day ").encode(),
    "repeated header": (EXPECTED_ROWS[:4].to_csv(index=False) + EXPECTED_ROWS[4:].to_csv(index=False)).encode(),
    "index": EXPECTED_ROWS.to_csv().encode(),
    "trailing separator": STANDARD_CSV.replace("\n", ",\n").encode(),
    "all quoted": EXPECTED_ROWS.to_csv(index=False, quoting=1).encode(),
    "footer": f"{STANDARD_CSV}\nSource: a survey\n".encode(),
    "units": EXPECTED_ROWS.assign(size=EXPECTED_ROWS["size"].map("{} kg".format, na_action="ignore"))
    .to_csv(index=False)
    .encode(),
    "full width": STANDARD_CSV.replace("1.5", "１．５").encode(),
    "thousands": STANDARD_CSV.replace("1234.125", '"$1,234.125"').encode(),
    **{
        missing: EXPECTED_ROWS.to_csv(index=False, na_rep=missing).encode()
        for missing in ("NA", "#N/A", "null", "-", "None")
    },
    **{
        date_format: EXPECTED_ROWS.to_csv(index=False, date_format=date_format).encode()
        for date_format in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y", "%Y-%m-%dT%H:%M:%SZ")
    },
}


def assert_has_expected_rows(table):
    np.testing.assert_array_equal(table.parse_column("size").to_numpy(), EXPECTED_ROWS["size"])
    np.testing.assert_array_equal(table.parse_column("day").to_numpy(), [day.timestamp() for day in EXPECTED_ROWS.day])
    assert table.parse_labels("town").to_list() == list(EXPECTED_ROWS.town)


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_gives_the_same_rows(read_content, variant):
    assert_has_expected_rows(read_content(CSV_VARIANTS[variant]))


def test_binary_formats_give_the_same_rows(read_content, tmp_path):
    assert_has_expected_rows(read_content(gzip.compress(STANDARD_CSV.encode()), "t.csv.gz"))
    with pd.ExcelWriter(tmp_path / "t.xlsx", engine="xlsxwriter") as workbook:
        EXPECTED_ROWS.to_excel(workbook, index=False, startrow=2)
        workbook.sheets["Sheet1"].write(0, 0, "A title")
    assert_has_expected_rows(read_table(tmp_path / "t.xlsx"))
    pl.read_csv(STANDARD_CSV.encode(), try_parse_dates=True).write_parquet(tmp_path / "t[1].parquet")
    assert_has_expected_rows(read_table(tmp_path / "t[1].parquet"))
    np.save(tmp_path / "t.npy", np.arange(6).reshape(2, 3).T)
    assert read_table(tmp_path / "t.npy").parse_column("x[1]").to_numpy().tolist() == [3, 4, 5]


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("a,b\n01/02/2026,1\n03/04/2026,2\n", "day and month"),
        ("a;b\n1.234;x\n2.500;y\n", "thousands"),
        ("a,b\n" + "".join(f"{i}.5,1\n" for i in range(30)) + "12kg,1\n", "'12kg' in data row 31"),
        ("1.5,2.5\n3.5,4.5\n", "no header"),
        ("a,a\n1,2\n", "two columns are named 'a'"),
        ("a,b\n" + "1,2\n" * 9 + "1,2,3\n", "has 3 cells"),
        ("a,b\nkg,m\n1,2\n3,4\n5,6\n", "could be the header"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "total"),
        ("a,b\n", "no rows"),
        ("", "empty"),
    ],
)
def test_invalid_file_error_names_cause(read_content, content, pattern):
    with pytest.raises(BadInput, match=f"t.csv.*{pattern}"):
        read_content(content).parse_column("a").require_valid()


@pytest.mark.parametrize("suffix", [".csv", ".npy", ".parquet"])
def test_row_limit_is_enforced_at_first_chunk(tmp_path, monkeypatch, suffix):
    path = tmp_path / f"t{suffix}"
    frame = pl.DataFrame({"a": np.arange(9000)})
    {".csv": frame.write_csv, ".parquet": frame.write_parquet, ".npy": partial(np.save, arr=frame)}[suffix](path)
    monkeypatch.setattr(limits, "MAX_ROWS", 5000)
    monkeypatch.setattr(delimited_text, "CHUNK_CHARACTERS", 64)
    monkeypatch.setattr(readers, "CHUNK_CELLS", 64)
    with pytest.raises(BadInput, match="rows: more than the limit"):
        next(read_chunks(path, limit_size=True))
    assert len(next(read_chunks(path))) < 500


@pytest.mark.parametrize(
    ("text", "names", "rows"),
    [
        ('a\tb\n1\t"5 inch\n2\tx\n3\ty"\n4\t"z"\n', "ab", [("1", '"5 inch'), ("2", "x"), ("3", 'y"'), ("4", "z")]),
        ('a\tb\n1\t"two\nlines"\n2\tx\n', "ab", [("1", "two\nlines"), ("2", "x")]),
        ("a,b\n1,x|y\n2,y|z\n3,x|z\n", "ab", [("1", "x|y"), ("2", "y|z"), ("3", "x|z")]),
        ("  a   b\n 1.5  x\n12.5  y\n", "ab", [("1.5", "x"), ("12.5", "y")]),
        ("# a b\n1 2\n3 4\n", "ab", [("1", "2"), ("3", "4")]),
        ('"a"\n"1" 2.5\n"2" 4\n', ["unnamed column 1", "a"], [("1", "2.5"), ("2", "4")]),
        ("city name\nNew York\nSan Jose\n", ["city name"], [("New York",), ("San Jose",)]),
        ("a,b\n1,2\n3,4\n5,6\n7\n", "ab", [("1", "2"), ("3", "4"), ("5", "6"), ("7", None)]),
        ('{"a": NaN, "b": "NaN"}\n{"a": 2.5, "b": "x"}\n', "ab", [(None, "NaN"), (2.5, "x")]),
        ('{"a": 1, "b": {"c": "x"}}\n{"a": 2}\n', ["a", "b.c"], [(1, "x"), (2, None)]),
    ],
)
def test_text_dialects(read_content, text, names, rows):
    table = read_content(text, "t.txt")
    assert (table.names, table.frame.rows()) == (list(names), rows)


def test_partition_values_are_columns_and_identify_the_run(tmp_path):
    path = tmp_path / "day=1"
    pl.DataFrame({"a": [1.5, 2.5], "store": ["x", "y"]}).write_parquet(path, partition_by="store")
    assert read_table(path).frame.to_dict(as_series=False) == {"a": [1.5, 2.5], "store": ["x", "y"]}
    config = {"data": path, "x": "a", "y": "store"}
    identity = resolve_config(config, "config").identity
    (path / "store=y").rename(path / "store=z")
    assert resolve_config(config, "config").identity != identity


def test_pandas_index_of_parquet_is_kept(tmp_path):
    pl.DataFrame({"a": [1, 2], "__index_level_0__": [7, 3]}).write_parquet(tmp_path / "t.parquet")
    assert next(read_chunks(tmp_path / "t.parquet")).frame.rows() == [(1, 7), (2, 3)]
    metadata = {"index_columns": [{"kind": "range", "name": None, "start": 10, "stop": 14, "step": 2}]}
    pl.DataFrame({"a": [1, 2]}).write_parquet(tmp_path / "t.parquet", metadata={"pandas": json.dumps(metadata)})
    assert next(read_chunks(tmp_path / "t.parquet")).frame.rows() == [(1, 10), (2, 12)]
