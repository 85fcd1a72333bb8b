import pytest

from ddre_cli.errors import BadInput
from ddre_cli.preprocessing.segments import split_into_segments
from ddre_cli.tables.conversion import convert_to_table


def split_column(q_values, p_values, period=None):
    q, p = (convert_to_table({"key": values}, name) for values, name in ((q_values, "q"), (p_values, "p")))
    segments, warnings = split_into_segments("KEY", period, q, p)
    return [(each.label, each.q_rows.tolist(), each.p_rows.tolist()) for each in segments], warnings


@pytest.mark.parametrize(
    ("period", "expected"),
    [
        ("day", ["2026-07-14", "2027-01-01"]),
        ("week", ["2026-W29", "2026-W53"]),
        ("month", ["2026-07", "2027-01"]),
        ("quarter", ["2026-Q3", "2027-Q1"]),
        ("year", ["2026", "2027"]),
    ],
)
@pytest.mark.parametrize("dates", [["01/01/2027 09:00", None, "14/07/2026 23:59"], [20270101, None, 20260714]])
def test_periods_are_labeled_in_calendar_order(dates, period, expected):
    segments, warnings = split_column(dates, [None, None], period)
    assert segments == [(expected[0], [2], [0, 1]), (expected[1], [0], [0, 1])]
    assert "without a date in 'KEY' (1)" in warnings[0]


def test_values_match_across_spellings_and_keep_that_of_q():
    segments, _ = split_column(["North", "South", None, "North"], ["south ", "NORTH"])
    assert segments == [("(empty)", [2], []), ("North", [0, 3], [1]), ("South", [1], [0])]
    assert split_column([10.0, 9.0], [9, 10])[0] == [("9", [1], [0]), ("10", [0], [1])]
    assert split_column(["yes", "no"], [False, True])[0] == [("no", [1], [0]), ("yes", [0], [1])]


@pytest.mark.parametrize(
    ("q_values", "period", "message"),
    [
        (["north"], "month", "requires dates"),
        (["2026-03-01"], None, "pass --period"),
        (list(range(1001)), None, "limit of 1,000"),
    ],
)
def test_unsuitable_column_is_refused(q_values, period, message):
    with pytest.raises(BadInput, match=message):
        split_column(q_values, ["2025-03-01"], period)
