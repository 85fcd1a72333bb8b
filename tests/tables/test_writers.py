"""Output tables."""

import polars as pl
import pytest

from ddre_cli.tables.writers import append_columns, encode_csv, write_chunks


def test_encode_csv_escapes_formulas():
    written = encode_csv(pl.DataFrame({"=name": ["=1+1", "@x", "-a", "-1.5", "plain"]})).decode()
    assert written.split() == ["'=name", "'=1+1", "'@x", "'-a", "-1.5", "plain"]


def test_append_columns_renames_duplicates():
    frame = append_columns(pl.DataFrame({"ratio": [1]}), pl.DataFrame({"ratio": [2]}))
    assert frame.row(0, named=True) == {"ratio": 1, "ratio_2": 2}


def test_failed_write_preserves_existing_file(tmp_path):
    def generate_chunks():
        yield pl.DataFrame({"a": [1]})
        raise OSError

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError):
        write_chunks(generate_chunks(), tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]
