"""A last row that summarizes the others."""

import pytest

from ddre_cli import BadInput


@pytest.mark.parametrize("last_row", ["Average,5.1", "All,5.1", "TOTAL (400),5.1", ",63.0", "s,63.0"])
def test_summary_row_is_refused(read_content, last_row):
    body = "shop,sales\n" + "".join(f"s{index},{index}.75\n" for index in range(9)) + "s9,20.25\n"
    assert len(read_content(body)) == 10
    with pytest.raises(BadInput, match=r"last row.*total"):
        read_content(f"{body}{last_row}\n")
