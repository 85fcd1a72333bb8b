"""The thresholds that decide a column's role, its encoding, and whether a table has enough rows."""

from ddre_cli.storage.format_v1 import FOLD_COUNT

# Sample size. Each cross-validation fold needs two independent rows of each sample.
MIN_INDEPENDENT_ROW_COUNT = 2 * FOLD_COUNT
# Signed weights whose sum is below this fraction of their absolute sum cancel, up to rounding error.
MIN_NET_WEIGHT_FRACTION = 1e-9

# Segments. Each costs one fit, so this admits the days of two years and refuses a column of identifiers.
MAX_SEGMENT_COUNT = 1_000

# Column detection.
# With fewer values, a measurement is often distinct, evenly spaced or disjoint by coincidence.
MIN_DETECTION_ROW_COUNT = 10
# Above this fraction of distinct values, a column identifies rows: it is neither a category nor a group.
MAX_DISTINCT_FRACTION = 0.9
# Dates or identifiers belong to one table if at most about this fraction of them falls among the other's.
MAX_OVERLAP_FRACTION = 0.25
# A column with fewer distinct values in a table would leave too few independent groups, so it is a category.
MIN_GROUP_COUNT = MIN_INDEPENDENT_ROW_COUNT
# The spreadsheet serial number of 1970-01-01. Dates written as 20260301 or as Unix times are larger; durations are not.
MIN_NUMERIC_DATE = 25_569
# The relative error that rounding may leave in the steps of an evenly spaced counter.
COUNTER_STEP_TOLERANCE = 1e-6
# Distinct integers are a counter if independent values would repeat more often than this: no repeat has P < exp(-8).
MAX_EXPECTED_REPEAT_COUNT = 8
# A counter with gaps continues from one table into the other within this many median steps.
MAX_COUNTER_GAP_STEPS = 10

# Bounds on the cost of column detection in long or wide tables.
VALUE_PROBE_COUNT = 50  # values tested first for being integers or evenly spaced
ROW_PROBE_COUNT = 200  # rows tested first for holding a sequence key or booleans
MAX_SEQUENCE_KEY_COUNT = 3  # each key costs a test of serial dependence
SORT_KEY_SAMPLE_SIZE = 500  # evenly spaced rows; enough to show that a column is sorted
MAX_SORT_KEY_CANDIDATE_COUNT = 100

# Categories.
# Each level is one input of the discriminators, so rarer labels are pooled into a single level.
MAX_LEVEL_COUNT = 400
# Labels up to this length can differ in case alone, as the genotypes Aa and aa do.
MAX_CASE_SENSITIVE_LENGTH = 3
# A numeric column with more distinct values is a measurement. It is not matched with another table's labels.
MAX_DISCRETE_VALUE_COUNT = 20
# A boolean column has few spellings: two words and an empty cell, each in at most three letter cases.
MAX_BOOLEAN_SPELLING_COUNT = 9
# Pooled labels differ between q and p above this z-score, which is rarely reached under the null in any column.
POOLED_LABEL_Z_THRESHOLD = 4
# In `mi`, a pooled level with a larger fraction of the rows can hide a material part of the dependence.
MAX_POOLED_ROW_FRACTION = 0.02

# Numeric precision.
PRECISION_SAMPLE_SIZE = 4000  # evenly spaced values per table; enough to show ties that would affect an estimate
FLOAT64_DIGITS = 15  # the significant digits that survive a round trip through text or a spreadsheet
# Ties are coincidences of rounding if more than this fraction of values is distinct and none exceeds this frequency.
MIN_UNTIED_FRACTION = 0.99
MAX_COINCIDENTAL_TIE_SIZE = 3
# Rounding to float32 is lossless if it keeps this fraction of each table's distinct values.
MIN_PRESERVED_FRACTION = 0.99
