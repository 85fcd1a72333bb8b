"""The thresholds of the analysis that finds a model's factors, each with its reason."""

# The analysis of dependencies.
MAX_TRACKED_SCOPE_SIZE = 512  # no table is that wide, and exact wider scopes would take quadratic memory
MAX_ANALYZED_PRODUCTS = 25_000_000  # in a matrix product whose zeros are used: 200 MB of scope ids
MAX_EXPANDED_PRODUCTS = 1_000_000  # in a product of two dependent arrays that is written as a sum of terms
MAX_REWRITE_DEPTH = 100  # the depth of an expression; within Python's recursion limit
MAX_VIOLATION_DISTANCE = 1e9  # between the sides of a violated comparison; its stand-in for -inf must not overflow

# The check of the factors against the model.
CHECKED_STATE_COUNT = 32
CHECK_TOLERANCE = 1e-9  # relative to the sum of the factors' magnitudes

# Tables.
MAX_TABLE_ARITY = 40  # of binary variables; far beyond any table that fits in memory
SMALL_TABLE_ENTRIES = 64  # such a factor is tabulated directly, whatever else is known of it
MAX_TABULATION_COST = 2e10  # array elements over all probes: about ten seconds
PRODUCTS_PER_ELEMENT = 8  # a matrix product makes this many multiplications in the time of one elementwise result
MAX_PROBE_ELEMENTS = 50_000_000  # in the probes or in their results: 400 MB
PROBE_CHUNK_ELEMENTS = 4_000_000
PROBE_COVERAGE_MARGIN = 12  # random probes miss some entry with probability e**-12

# A sum inside a density over continuous variables. With more probes, annealing all the variables together is faster.
MAX_ENUMERATED_STATES = 64  # with no more joint states, the density is evaluated at each and is not analyzed
MIN_ALLOWED_PROBE_COUNT = 16  # four binary variables in one factor
PROBES_PER_VALUE = 4  # for each value of the widest variable, since a Gibbs sweep takes one
MAX_CHAIN_PROBE_COUNT = 1_024  # for each pair of its values, since Gibbs sampling mixes slowly along a chain

# Evaluation in batches.
MAX_BATCH_ELEMENTS = 4_000_000  # bounds a batch's intermediate arrays to about 32 MB
MAX_PADDING_RATIO = 4  # a padded gather is faster than a scatter up to this ratio of elements
MAX_BATCH_SIZE = 256  # limits the padding of a call with few rows
INITIAL_POSITION_COUNT = 256
