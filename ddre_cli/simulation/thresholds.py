"""The thresholds and default settings of inference from simulations, each with its reason.

They affect fitting only. Constants that a saved model depends on are in `storage.format_v1`.
"""

from ddre_cli.numerics.training import Schedule

# Scaling.
MAX_LATTICE_INTEGER = 2**53  # every larger float64 is an integer
MAX_LATTICE_LEVEL_FRACTION = 0.05  # with more distinct values per row, rounding is finer than any network resolves
LATTICE_TOLERANCE = 0.01  # of a step; allows for values that were written with few digits
MIN_EDGE_FRACTION = 0.002  # of the rows; a rarer extreme is more likely a tie than a bound
MIN_EDGE_COUNT = 5
LINEAR_RANGE_FACTOR = 1e3  # times the column's range, over which asinh is linear to float32 precision
MIN_LOGARITHM_GAIN = 0.05  # nats per row; noise in a skewed positive quantity is usually multiplicative
MIN_COMPRESSION_GAIN = 0.3  # higher, because compressing the tails makes a linear dependence nonlinear

# The network.
TRUNK_WIDTHS = (64, 64, 64)  # the third layer matters for an oscillating dependence, as of an ODE
FEATURE_COUNT = 12  # of the trunk, which the heads take
FEATURE_GAIN = 7  # gives the features about unit variance at the start
HEAD_UNIT_COUNT = 160  # over all columns, which keeps the time of a step about constant
HEAD_WIDTH_RANGE = (2, 12)
INITIAL_MEAN_RANGE = 0.6  # the components start distinct, and their mixture about normal
MIN_TAIL_PROBABILITY = 1e-6  # float32 cannot resolve a CDF closer to 1

# Training.
BATCH_SIZE = 128  # a step takes about a millisecond on a CPU
LEARNING_RATE = 0.008  # the fit changes little from 0.006 to 0.015
PENALTY = 0.5  # over the square root of the row count, which is the scale of a useless weight's gradient
FIRST_PENALTY_FACTOR = 0.06  # in the first cycle; the full penalty would prune weights before they are found useful
PENALTY_SCALE = 0.3  # a much larger weight is not shrunk
FIRST_CYCLE_STEPS = 1000  # enough for a nearly linear dependence
MAX_CYCLE_STEPS = 8000  # about ten seconds
LONGEST_CYCLE_EPOCH_RANGE = (60, 275)  # so that a small table trains for less time, and a very large one for more
MAX_LARGE_TABLE_STEPS = 64_000
MIN_CYCLE_GAIN = 0.03  # nats per row; the next cycle would take twice as long and gain less
MAX_ROW_GAIN = 10.0  # nats; one outlier must not decide a comparison
MIN_RESIDUAL_SCALE = 1e-4  # of a standardized column; float32 resolves little below this
FOLD_COUNT = 12  # each member holds out one
BLOCK_COUNT = 48  # each is far longer than a usable chain's autocorrelation time
LIKELIHOOD_MEMBER_COUNT = 4  # their spread is part of the error of log Z
POSTERIOR_MEMBER_COUNT = 2  # these are mostly a proposal

# The critic.
CRITIC_WIDTHS = (48, 48)
CRITIC_SCHEDULE = Schedule(1000, 0.01)
CRITIC_PENALTY = 0.05  # as PENALTY, but the logistic loss has smaller gradients
CRITIC_HOLDOUT_PERIOD = 4  # one fold in this many is held out
CRITIC_GAIN_COUNT = 11
CRITIC_MARGIN = 1.0  # nats of total held-out loss, which the choice of the gain could win by chance
MAX_MISFIT_KL = 0.5  # near this, the critic's estimate saturates and no longer bounds the error of a log density

# Screening.
MAX_UNSCREENED_OUTPUTS = 20  # a network ignores this many useless columns at little cost
SCREENING_LEVEL = 0.001  # over all tests; one false link would keep a whole cluster of outputs

# The discriminator and calibration.
HOLDOUT_FRACTION = 0.06  # the discriminator has few weights, and the networks need the other rows
MIN_HOLDOUT_COUNT = 100
MAX_HOLDOUT_COUNT = 2000  # resolves a calibration error of MAX_CALIBRATION_ERROR
CANDIDATE_COUNTS = (48, 512)  # for each held-out simulation; the second if the first is too few
MAX_TRUE_CANDIDATE_PROBABILITY = 0.3  # above it, the other candidates are too poor to show miscalibration
CANDIDATE_CHUNK_SIZE = 8192
MAX_CANDIDATE_LOSS = 25.0  # nats; one simulation far outside every network's support must not set the weights
MEMBER_WEIGHT_SCALE = (
    0.15  # the prior deviation of a network's weight from its peers', which keeps similar ones averaged
)
CALIBRATION_LEVEL = 0.001
MAX_CALIBRATION_ERROR = 0.05
PRIOR_MISMATCH_LEVEL = 1e-6  # a false alarm refuses a valid table, so it must be very rare
MAX_PRIOR_CDF_ERROR = 0.02
PRIOR_CHECK_COUNT = 20_000
BOUNDARY_SHRINKAGE = 1e-9  # of the distance to the mean; far below the rounding of any table
TYPICALITY_TAIL_FRACTION = 0.05
OUTLIER_LEVEL = 1e-5  # so that a run with hundreds of ordinary observations has none

# Sampling one observation's posterior.
IMPORTANCE_BATCH_SIZE = 4096
MIN_ESS_FRACTION = 0.15  # below it, adapting the proposal is faster than more samples
MAX_ADAPTATION_ROUNDS = 4
MIN_ADAPTATION_POINTS = 15  # per dimension, that keep their full weight
ADAPTATION_CAPACITY = 8
ADAPTATION_VARIANCE_FLOOR = 1e-6
ADAPTATION_DOF = 8.0
DEFENSIVE_FRACTION = 0.25  # of q in the adapted proposal, which bounds the weights
ESS_PER_SAMPLE = 2  # few samples are then duplicates
MIN_PLANNED_ESS_FRACTION = 0.04  # bounds the time
MIN_EFFECTIVE_SIZE = 100
MAX_STANDARD_ERROR = 3.0  # nats; a larger error of log Z is too uncertain to state

# A prior that is known by its samples.
PRIOR_OVERSAMPLING = 4  # samples of the learned density per sample of the corrected one, so that few are duplicates
MIN_TAIL_SAMPLE_COUNT = 10  # the density is an extrapolation where it is lower than at all but this many samples
MIN_SUPPORTED_FRACTION = 0.5  # of the posterior, where the density is no extrapolation


def count_edge_ties(row_count: int) -> float:
    """Return how many of `row_count` rows must share a column's extreme for it to be a point mass."""
    return max(MIN_EDGE_FRACTION * row_count, MIN_EDGE_COUNT)
