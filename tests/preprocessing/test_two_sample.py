"""Prepared samples keep the positions of the input records, and their decisions are logged."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from ddre_cli.tables.writers import encode_csv


@pytest.mark.parametrize(("blank_count", "used_count"), [(1, 99), (40, 100)])
@pytest.mark.parametrize("names", [["a"], ["a", "b"]])
def test_output_joins_to_blank_records(prepare_samples, tmp_path, shifted, names, blank_count, used_count):
    rows = shifted(0, 100)[names]
    rows.iloc[5 : 5 + blank_count] = np.nan
    pl.DataFrame(rows.to_dict("list")).fill_nan(None).write_csv(tmp_path / "p.csv")
    prepared = prepare_samples(shifted(0, 50)[names], tmp_path / "p.csv")
    assert len(prepared.samples.table) == 50 + used_count
    output = prepared.align_output(pl.DataFrame({"a": prepared.samples.table[50:, 0]}))
    (tmp_path / "out.csv").write_bytes(encode_csv(output))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").a, rows.a)


def test_column_roles_are_logged(prepare_samples, shifted, caplog):
    caplog.set_level("INFO", "ddre_cli.preprocessing")
    rows = shifted(0, 200).assign(row=range(200), customer=np.arange(200) // 10, version=1)
    prepare_samples(rows[100:], rows[:100])
    for message in ("Excluded column 'row'", "group column 'customer', with 20 groups", "constant columns ['version']"):
        assert message in caplog.text
