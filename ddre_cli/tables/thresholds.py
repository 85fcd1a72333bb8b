"""The thresholds that decide how a file's layout, cells and records are interpreted."""

# File layout.
# The dialect and the header are inferred from this many lines. A title must fit into their first half.
HEAD_LINE_COUNT = 200
# A quote that stays open this far past the end of a chunk is a literal one. This is the csv module's field limit.
MAX_QUOTED_CHARACTERS = 1 << 17
# A record that equals the header in this many leading columns repeats it. More would only slow wide files down.
REPEATED_HEADER_COLUMN_COUNT = 8

# Cell types. Each probe is a cheap test of a column's first cells, which precedes the parse of the whole column.
PATTERN_PROBE_COUNT = 100  # cells that must look like dates or times
DATE_FORMAT_PROBE_COUNT = 20  # cells that a candidate date format must parse
VECTOR_PROBE_COUNT = 200  # cells of which one must look like a vector
DECIMAL_MARK_PROBE_COUNT = 2000  # rows in which other columns may prove the decimal mark
# Text among at most this many distinct numbers is a label, such as "4+" in a rating. Among more, it is an error.
MAX_NUMERIC_LABEL_COUNT = 20
# Integers that all have one width of at least this many digits are codes. Counts and measurements vary in width.
MIN_CODE_WIDTH = 4
# A unit or a typing error gives a column one or two patterns of letters. This many indicate alphanumeric codes.
MIN_CODE_PATTERN_COUNT = 3

# Blank records are observations if a table has at least this many, and they are at least this fraction of its rows.
# Fewer are typical of spacers, and are too few to affect an estimate.
MIN_BLANK_COUNT = 10
MIN_BLANK_FRACTION = 0.01

# Summary rows. The first three values bound the cost of the check, which every table undergoes.
MAX_SUMMED_COLUMN_COUNT = 30
TAIL_ROW_COUNT = 200  # a longer column is parsed in full only if this many last rows suggest a total
MAX_INCOMPLETE_SUMMARY_ROW_COUNT = 20_000  # in a shorter table, an empty cell in the last row suggests a total too
# With fewer nonzero terms, a value equals their sum by coincidence too often.
MIN_SUMMED_TERM_COUNT = 4
# A last value above this multiple of every term is unlikely to be an observation, so an approximate match suffices.
MIN_TOTAL_TO_TERM_RATIO = 3
ROUNDED_SUM_TOLERANCE = 1e-3  # relative; the terms may have been rounded after they were summed
# A sum of few or of signed terms lies within the column's range, so it must match exactly, in this many digits.
EXACT_SUM_TOLERANCE = 1e-12
MIN_EXACT_SUM_DIGIT_COUNT = 5
# Larger values are treated as infinite, because sums of their squares would overflow float64.
MAX_FINITE_MAGNITUDE = 1e150
