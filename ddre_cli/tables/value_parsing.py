"""Parsers of a column's text: missing values, formatted numbers, codes, clock times and dates.

Each function takes and returns series of one length. `text` is always a result of `normalize_cells`.
"""

import re
from typing import Literal

import polars as pl

from ddre_cli.tables import thresholds

type DecimalMark = Literal[".", ","]

MISSING_TOKENS = ("", "na", "n/a", "n.a.", "#n/a", "#na", "nan", "-nan", "null", "<na>", "nat", "\\n", "--", *"-–—?.")
# These are missing values in a numeric column, but labels in a text column.
MISSING_NUMBER_TOKENS = ("none", "nil", "missing", "#div/0!", "#value!", "#num!", "#null!")

_NUMBER_PATTERNS = frozendict(
    {
        ".": r"^[-+]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[-+]?\d+)?$|^[-+]?inf(inity)?$",
        ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[-+]?\d+)?$|^[-+]?inf(inity)?$",
    }
)
_NUMBER_WITH_UNIT_PATTERN = r"^([-+]?[\d.,]*\d) ?([\p{L}°][\p{L}/]*)$"
_DIGIT_GROUP_PATTERN = r"(\d)[\s'’](\d{3})"
_TIME_PATTERN = (
    r"(?i)^(?:(-?[0-9]+) days?,? \+?)?([0-9]{1,4}):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))? ?(?:([ap])\.?m\.?)?$"
)
_DATE_PATTERN = r"^(\d{1,4}[-/.]\d\d?[-/.]\d|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}|[A-Za-z]{3,9} \d{1,2},? \d{4})"
# A saved schema names its date format by one of these strings, so none of them may be respelled.
_DATE_FORMATS = (
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%y",
    "%d.%m.%Y",
    "%d %b %Y",
    "%d-%b-%y",
    "%d-%b-%Y",
    "%b %d %Y",
    "%d %B %Y",
    "%B %d %Y",
    *(
        delimiter.join((*day_and_month, year))
        for year in ("%y", "%Y")
        for delimiter in "/-"
        for day_and_month in (("%d", "%m"), ("%m", "%d"))
    ),
)
_TIME_OF_DAY_FORMATS = ("", " %H:%M:%S%.f", " %H:%M", " %H:%M:%S%.f%#z", " %I:%M:%S %p", " %I:%M %p")


def normalize_cells(cells: pl.Series, *, has_na_code: bool = False) -> pl.Series:
    """Return `cells` as text without padding, and null for a missing value. With `has_na_code`, "NA" is a label."""
    text = cells.cast(pl.String).str.normalize("NFKC").str.strip_chars().str.strip_chars("\0\u200b")
    is_missing = text.str.to_lowercase().is_in(MISSING_TOKENS)
    present = text.filter(~is_missing)
    if has_na_code or (len(present) and present.str.contains("^[A-Z]{2}$").all()):  # NA is Namibia's country code
        is_missing &= text != "NA"
    return text.set(is_missing.fill_null(False), None)


def strip_number_formatting(text: pl.Series) -> pl.Series:
    """Return the numerals in `text`, without currency signs, a common unit, or spaces between digit groups.

    Booleans become 0 and 1, accounting brackets a minus sign, and a percent sign an exponent.
    """
    lowercase = text.str.to_lowercase()
    numerals = lowercase.set(lowercase.is_in(MISSING_NUMBER_TOKENS).fill_null(False), None)
    numerals = numerals.replace({"true": "1", "false": "0"})
    for _ in range(2):  # the matches of adjacent groups overlap, so one pass joins only every other pair
        numerals = numerals.str.replace_all(_DIGIT_GROUP_PATTERN, "$1$2")
    units = numerals.str.extract(_NUMBER_WITH_UNIT_PATTERN, 2)
    if units.count() == numerals.count() and units.drop_nulls().n_unique() == 1:
        numerals = numerals.str.extract(_NUMBER_WITH_UNIT_PATTERN, 1)
    numerals = numerals.str.replace_all(r"\s*[$€£¥₹]\s*|^'", "").str.replace("−", "-", literal=True)
    return numerals.str.replace(r"^\((.*)\)$|^([\d.,]+)-$", "-$1$2").str.replace(r"\s*%$", "e-2")


def find_decimal_marks(numerals: pl.Series) -> list[DecimalMark]:
    """Return the decimal mark under which more of `numerals` are numbers, or both marks if the counts are equal."""
    point_count = numerals.str.contains(_NUMBER_PATTERNS["."]).sum()
    comma_count = numerals.str.contains(_NUMBER_PATTERNS[","]).sum()
    if point_count == comma_count:
        return [".", ","]
    return ["."] if point_count > comma_count else [","]


def parse_numbers(numerals: pl.Series, decimal_mark: DecimalMark) -> pl.Series:
    """Return `numerals` as Float64 under `decimal_mark`, with null for a cell that is not a number."""
    thousands_separator = "," if decimal_mark == "." else "."
    canonical = numerals.str.replace_all(thousands_separator, "", literal=True).str.replace(",", ".", literal=True)
    is_number = numerals.str.contains(_NUMBER_PATTERNS[decimal_mark]).fill_null(True)
    return canonical.cast(pl.Float64, strict=False).set(~is_number, None)


def find_units(text: pl.Series) -> list[str]:
    """Return the distinct currency signs and lower-case unit suffixes of the numbers in `text`, sorted."""
    units = text.str.extract(r"([$€£¥₹])").fill_null(text.str.extract(r"\d ?([\p{L}°][\p{L}/]*)$").str.to_lowercase())
    return sorted(units.drop_nulls().unique())


def is_code_column(text: pl.Series) -> bool:
    """Return whether `text` mixes integer codes with alphanumeric ones, such as 71053 and 85123A."""
    present = text.drop_nulls()
    is_integer = present.str.contains(r"^\d+$")
    non_integers = present.filter(~is_integer)
    codes = non_integers.filter(
        non_integers.str.contains(r"^[A-Z\d][A-Za-z\d./ -]*$") & non_integers.str.contains(r"\d.*[A-Z]|[A-Z].*\d")
    )
    if codes.is_empty() or non_integers.cast(pl.Float64, strict=False).count():
        return False
    widths = present.filter(is_integer).str.len_chars()
    has_fixed_width = widths.n_unique() == 1 and widths[0] >= thresholds.MIN_CODE_WIDTH
    return has_fixed_width or codes.str.replace_all(r"\d", "").n_unique() >= thresholds.MIN_CODE_PATTERN_COUNT


def _passes_probe(text: pl.Series, pattern: str) -> bool:
    """Return whether `text` has non-null cells, and the first of them all match `pattern`."""
    probe = text.drop_nulls().head(thresholds.PATTERN_PROBE_COUNT)
    return not probe.is_empty() and probe.str.contains(pattern).all()


def parse_times(text: pl.Series) -> pl.Series | None:
    """Return the clock times or durations in `text` in seconds, or None unless every non-null cell is one."""
    if not _passes_probe(text, _TIME_PATTERN):
        return None
    days, hours, minutes, seconds, period = (
        pl.first().str.extract_groups(_TIME_PATTERN).struct.field(str(group)) for group in range(1, 6)
    )
    hours = hours.cast(pl.Float64)
    hours = pl.when(period.is_null()).then(hours).otherwise(hours % 12 + 12 * (period.str.to_lowercase() == "p"))
    total = 86400 * days.cast(pl.Float64).fill_null(0) + 3600 * hours + 60 * minutes.cast(pl.Float64)
    times = text.alias("text").to_frame().select(total + seconds.cast(pl.Float64).fill_null(0)).to_series()
    return times if times.count() == text.count() else None


def parse_dates(text: pl.Series) -> dict[str, pl.Series]:
    """Return `text` in seconds since 1970, for each strftime date format that parses every non-null cell."""
    if not _passes_probe(text, _DATE_PATTERN):
        return {}
    first_cell = text.drop_nulls()[0]
    has_four_digit_year = bool(re.search(r"\d{4}", re.sub(r"[ T]\d\d?:.*", "", first_cell)))
    starts_with_year = bool(re.match(r"\d{4}", first_cell))
    text = text.str.replace(r"(\d)T(\d)", "$1 $2").str.replace(",", "").str.replace(r" ?(Z|UTC)$", "+00:00")
    dates_by_format: dict[str, pl.Series] = {}
    for date_format in _DATE_FORMATS:
        if ("%Y" in date_format) != has_four_digit_year or date_format.startswith("%Y") != starts_with_year:
            continue
        microseconds = [
            pl.first().str.to_datetime(date_format + time_format, strict=False, time_unit="us").dt.epoch("us")
            for time_format in _TIME_OF_DAY_FORMATS
        ]
        seconds = pl.coalesce(microseconds) / 1e6
        probe = text.drop_nulls().head(thresholds.DATE_FORMAT_PROBE_COUNT)
        if probe.to_frame().select(seconds).to_series().has_nulls():
            continue
        dates = text.to_frame().select(seconds).to_series()
        if dates.null_count() == text.null_count():
            dates_by_format[date_format] = dates
    return dates_by_format
