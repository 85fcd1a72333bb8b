"""The decision thresholds and sample budgets of the ratio estimator, each with its reason.

A discriminator's own hyperparameters are in its module. Constants that a saved model depends on are in
`storage.format_v1`.
"""

SIGNIFICANCE_LEVEL = 0.05  # at which a difference counts as shown

# Budgets. A larger table is subsampled, and the rows beyond the budget are only scored.
MAX_TRAINING_CELLS = 25_000_000  # encoded cells held in memory at once
MAX_TEST_CELLS = 4_000_000  # encoded cells in the tests that need no classifier
MAX_MULTIVARIATE_TEST_ROWS = 20_000  # beyond this the classifier is the more powerful test
MAX_IMPORTANCE_CELLS = 48_000  # rows × columns; each cell costs one evaluation of the stack
MAX_PERMUTED_COLUMNS = 128  # a wider table is screened, since one evaluation costs as much as a row is wide
MAX_LEVEL_INDICATORS = 512  # over all categories; the posterior and the tests read every level without them
MAX_ENCODING_ROWS = 200_000  # enough for quantiles at 1 in 80,000
MAX_STACKING_ROWS = 100_000  # about a dozen weights need no more
MAX_OVERLAP_ROWS = 200_000  # resolves fractions of q far below any that changes the status
MAX_RESIDUAL_ROWS = 20_000  # detects a missing KL of about 0.005
MAX_CODE_TEST_ROWS = 50_000  # over 100 rows for each of the most levels allowed
MAX_NORMALITY_TEST_ROWS = 30_000  # beyond this the test rejects harmless deviations
MAX_UNPAIRED_ROWS = 40_000  # unpaired rows are free to make, so a small table gets several for each joint row
MAX_UNPAIRED_COPIES = 8  # more copies reduce the variance by under an eighth

# Encoding.
MIN_CONTINUOUS_VALUES = 20  # a column with fewer distinct values has no density to fit
MAX_TIED_FRACTION = 0.2  # nor has a column with this fraction of its rows at one value

# Integer codes.
MIN_CODE_LEVELS = 6  # a curve can follow fewer levels
MAX_CODE_LEVELS = 400  # a category models no more
MIN_ROWS_PER_CODE = 8  # for the normal approximation to a level's mean
MAX_CODE_COMPANIONS = 32  # other columns whose interaction with a candidate is tested
MAX_CODE_Z_SQUARED = 16  # keeps one step or spike, which a numeric term can follow, from passing for a code
CODE_SIGNIFICANCE_LEVEL = 1e-3  # the test reads the labels, so it must almost never reject when q equals p

# Duplicate rows.
MAX_EXPECTED_COLLISIONS = 0.02  # identical rows are copies if a row would have fewer duplicates than this by chance
MAX_NEAR_DUPLICATE_FRACTION = 0.5  # if more rows have a near duplicate, exact ones are explained by chance too
DESIGN_EFFECT_QUANTILE = 0.75  # over the columns; one clustered column must not set the size of the whole table

# Serial dependence.
MIN_SERIES_ROWS = 32  # fewer rows cannot show autocorrelation
MIN_WINDOW_ROWS = 24  # leaves enough residual degrees of freedom after a linear trend
MAX_WINDOWS = 16
MAX_WINDOW_Z = 3.0  # bounds the influence of the few windows that contain a change point
SERIAL_SIGNIFICANCE_LEVEL = 0.01  # a false detection costs little power, since the autocorrelation time is then 1
MAX_SERIAL_TEST_ROWS = 16_000  # detects a lag-1 autocorrelation of about 0.05
MAX_SERIAL_TEST_CELLS = 1_000_000
MIN_PROFILE_CORRELATION = 0.8  # of window means in q and p; two tables sorted by the same absent column exceed it
MIN_BLOCKS = 8  # two for each fold
AUTOCORRELATION_TIMES_PER_BLOCK = 4  # leaves little correlation between a held-out block and its neighbours
MAX_CHANGE_POINT_DOF = 6  # the spectrum of a series with a change point leaves no more degrees of freedom than this
MIN_STATIONARY_DOF = 9  # a flat spectrum leaves about 16
MAX_VARIANCE_RATIO = 4  # between two stretches of one stationary series; F(16, 16) exceeds it once in 200 times

# Stacking.
MAX_FOLD_RANGE_RATIO = 4  # a fit whose range of estimates is this many times the median fold's has diverged
MAX_LOG_RATIO_EXCESS = 4  # by Markov's inequality, n rows of p exceed log(n) + 4 with probability under 0.02
STACK_TOTAL_WIDTH = 0.07  # of a Cauchy prior that the weights total 1; it yields where the estimates are only noise
STACK_RIDGE = 0.2  # keeps the weights finite when the samples are separable
MAX_MEMBER_DEVIATION = 3.0  # nats from the weighted median; at an outlier each member extrapolates differently
MAX_WINSORIZING_LOSS = 5.0  # nats in total; a larger loss shows that the members complement each other instead
MIN_WEIGHT_BOUND = 0.2  # after the first fold; a member below it usually ends with no weight, and seldom over 0.05
MIN_REFIT_CONTRIBUTION = 0.1  # a refit on all rows lowers a member's error by an eighth, so the stack's by 1% here

# Networks for `auto`.
MIN_COMPLEX_TABLE_ROWS = 1_000  # on each side; with fewer, a network adds nothing to the posterior
MIN_COMPLEX_TABLE_DOF = 40  # effective parameters; the posterior's terms suit a ratio that needs fewer
MIN_LARGE_TABLE_ROWS = 50_000  # twice what the posterior reads, so a network that reads them all can gain on it
MAX_NETWORK_WIDTH = 500  # encoded inputs; a network on more is slow, and learns little that is not linear
MIN_HARD_TABLE_ROWS = 2_000  # on each side; with fewer, larger networks only add variance
MIN_HARD_TABLE_MLP_WEIGHT = 0.3  # a network with this much of the stack shows structure that simpler members miss
BIAS_TOLERANCE_FRACTION = 0.1  # of the KL's lower bound; a smaller estimated bias does not repay more training
BIAS_TOLERANCE_RANGE = (0.015, 0.04)  # nats; the limits of that tolerance

# The standard error of the KL.
MAX_MEMBER_VARIANCE = 2.0  # squared nats at one row; a member with little weight may be far from the stack
MISFIT_PER_DISAGREEMENT = 1.5  # the KL's deficit per unit of variance; on warped Gaussians it was between 1 and 4
MAX_ROW_VARIANCE = 4.0  # squared nats; beyond this the second-order correction of the KL does not hold
CORRECTION_RELATIVE_ERROR = 0.5  # the actual squared error was between 0.4 and 2.9 times its estimate on real tables
UNDETECTED_KL_FACTOR = 8  # times 1/n_q + 1/n_p: an effect worth 6 nats to a fold's likelihood, which a search can miss
EXTRAPOLATION_RELATIVE_ERROR = 0.3  # for the part of the log ratio that p has too few rows to check
OUTSIDE_SUPPORT_ERROR = 1.5  # nats, for the rows of q that lie beyond every row of p
RESIDUAL_Z_THRESHOLD = 4.0  # a residual pattern counts only when chance is very unlikely to explain it
NEIGHBOR_ERROR_CORRELATION = 0.5  # approximately how much of a row's error its nearest neighbours share

# The two-sample test.
MIN_EXPECTED_COUNT = 10  # of rows with and without an indicator, in each sample, for the normal approximation
MAX_CROSSED_STATISTICS = 30  # on each side of a test of independence; more would lose power to the correction
MIN_OMNIBUS_LEVELS = 6  # with fewer levels, the tests of single levels lose little to Bonferroni's correction
MIN_ROUNDING_FRACTION = 0.002  # of a column's central 80% range; finer rounding changes no analysis, and is not tested
MAX_ATTAINABLE_P_VALUE = 0.005  # a level too rare to reach this would only add to the correction
MIN_KERNEL_TEST_ROWS = 100  # in the smaller sample, for the chi-squared approximation over 64 features
KERNEL_RIDGE = 0.3  # times the mean variance; damps directions of low variance, which have heavy tails

# Weights and importance.
SUPPORT_MARGIN = 1.5  # nats; rows of q that score at most this much lower still support a row's ratio
IMPORTANCE_NOISE_Z = 2.0  # standard errors subtracted from each column's effect, so that noise gets no importance

# Support overlap.
BOUNDARY_ROWS = 10  # the outermost rows of p, over which the ratio at its boundary is measured
MAX_EXCEEDANCE_RATIO = 36  # a smooth ratio leaves this many p rows' worth of q beyond the boundary once in a million
MIN_OUTSIDE_ROWS = 8  # fewer rows of q beyond the boundary are treated as outliers
MAX_OUTSIDE_FRACTION = 0.1  # with more of q beyond p, the KL is mostly extrapolation even if the ratio is smooth
MAX_OUTSIDE_FRACTION_SMALL_SAMPLE = 0.7  # the same, however few the rows

# Parametric extrapolation.
MIN_EXTRAPOLATION_ROWS = 400  # with fewer, the normality test has too little power
MIN_EXTRAPOLATION_ROWS_PER_COLUMN = 20  # for a usable covariance
NORMALITY_SIGNIFICANCE_LEVEL = 1e-4  # a false rejection withholds the KL
MOMENT_TOLERANCE = 0.03  # a standardized moment this far off costs under 0.001 nats, unless tails are extrapolated
TAIL_KL_THRESHOLD = 0.3  # nats; with more of the KL than this from beyond p's rows, q is in p's tails
MIN_COMPONENT_PURITY = 0.999  # the mean largest responsibility, above which components do not overlap
MISSPECIFICATION_SE_PER_DIMENSION = 0.15  # nats by which overlapping Gaussians may miss a density of another form
