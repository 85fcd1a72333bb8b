"""Sheets of spreadsheet workbooks."""

import numpy as np
import pytest
import xlsxwriter

from ddre_cli import BadInput
from ddre_cli.tables.options import FileOptions
from ddre_cli.tables.readers import read_table


def test_message_names_a_key_only_if_the_caller_accepts_it(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        workbook.add_worksheet("Old").write_column("A1", ["a", 1, 2])
        workbook.add_worksheet("New").write_column("A1", ["a", 3, 4])
    with pytest.raises(BadInput, match=r"Old, New.*--sheet"):
        read_table(tmp_path / "t.xlsx", FileOptions())
    with pytest.raises(BadInput, match=r"separate file\.$"):
        read_table(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", FileOptions(sheet="new")).frame["a"].to_list() == [3, 4]


def test_xlsx_keeps_digits_and_durations(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("B2", ["a", 1.234567890123e-11, "NA", 2e-11])
        sheet.write_column("C2", ["b", 0.25, 1.5, 2], workbook.add_format({"num_format": "[h]:mm:ss"}))
    table = read_table(tmp_path / "t.xlsx")
    np.testing.assert_array_equal(table.parse_column("a").to_numpy(), [1.234567890123e-11, np.nan, 2e-11])
    assert table.parse_column("b").to_numpy().tolist() == [6 * 3600, 36 * 3600, 48 * 3600]


def test_oversized_sheet_error_names_last_cell(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "t.xlsx") as workbook:
        sheet = workbook.add_worksheet()
        sheet.write_column("A1", ["a", 1, 2])
        sheet.write("XFD99999", 3)
    with pytest.raises(BadInput, match="XFD99999"):
        read_table(tmp_path / "t.xlsx")
