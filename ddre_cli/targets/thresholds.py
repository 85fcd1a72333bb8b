"""The thresholds and sample sizes of this package, each with its reason.

Those that a saved model depends on are in `storage.format_v1`.
"""

# Initial points.
DEFAULT_INITIAL_SCALE = 1.7  # about the standard deviation of a logistic, which is a uniform prior once unconstrained
UNINFORMED_INITIAL_SCALE = 2  # for a target with no prior: overdispersed relative to a unit scale

# The search for a point of finite density. A target with none among these points is refused.
MAX_SEARCH_POINT_COUNT = 20_000  # finds a support with 0.1% of the initial points, except with probability 2e-9
MAX_SEARCH_BATCH_COUNT = 40  # bounds the cost for an expensive density, whose batches are small
EXPLAINED_POINT_COUNT = 16  # evaluated without compilation, to name the site that has zero density

# Formulas in log space.
STIRLING_THRESHOLD = 1e4  # above this, the series' truncation error 1 / (360 a**3) is below 3e-15

# The detection of rounding errors.
COARSE_MAX_LOG_MAGNITUDE = 230.0  # 1e±100: far enough inside the real limit that a dependence on it shows
COARSE_MAX_LOGIT = 27.0  # 1 - 2e-12, likewise
MIN_SATURATING_COORDINATE = 25  # below both coarse limits, so no value saturates at a smaller coordinate
MAX_RESOLVED_MAGNITUDE = 1e100  # beyond this or its reciprocal, a product of a few values overflows or underflows
PERTURBATION_FACTOR = 0.99  # a value that is unchanged when its coordinate is scaled by this has rounded onto a bound
ROUNDING_TOLERANCE = 0.005  # the fraction of the mass, and so the error in nats, that rounding may affect

# Vague priors, under which a scale parameter makes a funnel.
VAGUE_COORDINATE = 20.0  # a value of e**±20, about nine orders of magnitude from 1
VAGUE_LOG_DENSITY = -10.0  # Gamma(0.001, 0.001) has -6.9 at that coordinate, and Gamma(1, 1) has -20
PRIOR_BATCH_COUNT = 128  # of prior samples for the check on missed mass: 65,536 samples for a cheap density

# Discrete variables. This is far above `limits.MAX_DISCRETE_STATES`, so only a refused model reaches it.
MAX_RANGE_LENGTH = 1e6  # bounds the memory that a range takes before the refusal

# Reference samples for the joint contrast.
SIMULATION_BATCH_SIZE = 8192  # amortizes the cost of a compiled call
SIMULATED_ELEMENT_COUNT = 6_000_000  # 48 MB of float64
TIE_BREAKING_SCALE = 0.01  # of noise on encoded conditioning values, so that equal counts have distinct neighbors
MAX_NEIGHBOR_REUSE_COUNT = 3  # a pair that is selected more often marks a sparse region, which would be overfitted
QUERY_NOISE_FRACTION = 0.05  # of the conditioning range: spreads the queries in a sparse region over more pairs

# The Monte Carlo KL divergence between built-in distributions.
TRUE_KL_ELEMENT_COUNT = 1_000_000  # in low dimensions, its error is negligible beside that of an estimate
MIN_TRUE_KL_SAMPLE_COUNT = 20_000  # in high dimensions, its error is below 1% of the log ratio's standard deviation

# Data.
MAX_INTEGER_MAGNITUDE = 2**31  # a larger integral value is passed as a float, so that products cannot overflow int64

# Decoding of a model that version 0.2.0 saved.
LEGACY_BATCH_SIZE = 32  # the least that it used, so any model that it sampled fits in memory

# Python functions.
FUNCTION_PROBE_COUNT = 64  # a function that raises a numerical error at all of these points has a bug

# Derived values and predictions.
MAX_DERIVED_COLUMNS = 2_000  # a larger derived array, such as a mean for each row, would crowd samples.csv
PREDICTION_BATCH_SIZE = 128  # a plot needs few more samples than this, and a sampler's loop runs for the slowest row

# `prior_samples`.
MIN_DISTINCT_PRIOR_VALUES = 30  # a column with fewer is discrete
MIN_PRIOR_EIGENVALUE = 1e-7  # of a correlation matrix; rounding to four digits leaves about this
MAX_PRIOR_COLUMNS_WITH_UNUSED = 12  # each further column adds to the error of log Z, so a wider table loses unused ones
MAX_PRIOR_ROWS = 200_000  # training reads no more than this
