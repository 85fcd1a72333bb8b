"""Chunks, options and cells of delimited text."""

from ddre_cli.tables import delimited_text
from ddre_cli.tables.options import FileOptions


def test_chunk_boundary_does_not_split_quoted_cell(read_content, monkeypatch):
    monkeypatch.setattr(delimited_text, "CHUNK_CHARACTERS", 64)
    table = read_content("n,note\n" + "".join(f'{i},"two\n\nlines"\n' for i in range(500)))
    assert table.parse_column("n").to_numpy().tolist() == list(range(500))
    assert set(table.parse_labels("note")) == {"two\n\nlines"}


def test_single_column_with_decimal_commas(read_content):
    assert read_content("a\n1,5\n2,25\n-3,5\n").parse_column("a").to_numpy().tolist() == [1.5, 2.25, -3.5]


def test_na_among_country_codes_is_a_label(read_content):
    assert read_content("c,n\nNA,1\nDE,2\n,3\n").parse_labels("c").to_list() == ["NA", "DE", None]


def test_file_options_override_inference(read_content):
    content = "a:b\n1:Łódź\n2:Brno\n".encode("cp1250")
    table = read_content(content, "t.txt", FileOptions(separator=":", encoding="cp1250"))
    assert table.frame.rows() == [("1", "Łódź"), ("2", "Brno")]


def test_dialect_and_skipped_records_are_logged(read_content, caplog):
    caplog.set_level("INFO", "ddre_cli.tables")
    read_content("A title\n\na;b\n1;2\na;b\n3;4\n;\n5;6\n7;8\n9;1\nSource: a survey\n")
    for message in ("separator ';', 2 columns, header on line 3", "1 repeated headers", "1 blank records", "footer"):
        assert message in caplog.text
