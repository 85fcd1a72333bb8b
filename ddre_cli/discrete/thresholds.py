"""The thresholds and sample sizes of this package, each with its reason."""

# Simplification of a factor graph.
MAX_PRUNING_PASSES = 100  # each pass is sound by itself, so stopping early only leaves some impossible values
MAX_SPLIT_ARITY = 8  # splitting a table visits each subset of its scope
INTERACTION_TOLERANCE = 1e-12  # relative to a table's largest magnitude; a smaller interaction is rounding error

# Exact elimination.
MAX_MESSAGE_ENTRIES = 2**26  # 512 MB of float64
MAX_ELIMINATION_ENTRIES = 2**31  # over all buckets: under a minute, including the pass that samples
MAX_STORED_ENTRIES = 2**26  # beyond this, the backward pass recomputes messages from checkpoints
MAX_MARGINAL_ENTRIES = 2**25  # exact marginals triple the time, so beyond this they come from the samples
BLOCK_ENTRIES = 2**16  # a bucket is summed in blocks that fit in a core's cache

# The search for an elimination order.
ORDER_SEARCH_SLACK = 2**8  # the largest factor by which a restart is expected to beat the first greedy order
# Three times the cost of one greedy step, in table entries, so restarts take at most a third of the elimination.
ORDER_SEARCH_COST = 150_000
MAX_ORDER_SEARCH_STEPS = 20_000  # greedy steps over all restarts: a few seconds
ORDER_SCORE_NOISE = 0.3  # relative noise on the greedy scores of a restart

# Weighted mini-buckets.
MINI_BUCKET_GROWTH = 8
MINI_BUCKET_ENTRIES = (2**12, 2**15, 2**18)  # successive sizes; the first costs no more than NumPy's overhead
MINI_BUCKET_ENTRY_SECONDS = 4e-8  # measured, for the work budget
MAX_CLOSABLE_GAP = 16.0  # nats between the bound and log Z; larger mini-buckets cannot bring a wider gap under about 8
PROPOSAL_BATCH_SIZE = 4_096  # amortizes NumPy's overhead, and fits in cache
MIN_PROPOSAL_SAMPLE_COUNT = 16_384  # enough to resample the default number of output samples
MAX_RETAINED_STATE_ELEMENTS = 2**29  # bounds the memory of the samples
MIN_IMPORTANCE_STANDARD_ERROR = 1e-4  # covers single-precision probabilities
MAX_MINI_BUCKET_FACTORS = 20_000  # a denser graph takes seconds, for a bound that is too loose to use

# Elimination inside a compiled density, which is repeated about a million times. Beyond this ratio of bucket entries
# to table entries, annealing the discrete and continuous variables together is faster.
MAX_BATCHED_ENTRY_RATIO = 32
MAX_BATCHED_ENTRIES = 2**22  # bounds the index arrays

# Finite stand-ins for non-finite log values. They survive addition and keep gradients finite, and a zero density
# outweighs an undefined one.
ZERO_LOG_VALUE = -1e250
UNDEFINED_LOG_VALUE = 1e100
SENTINEL_MARGIN = 1e-6  # a sum beyond this fraction of a stand-in contains one

# Hard constraints. Annealing replaces each violation by a penalty, and then weights out the states that have any.
BASE_PENALTY = 12.0  # nats beyond the entropy and the finite energy that a violation can gain

# Gibbs sampling.
MAX_CANDIDATE_COUNT = 6  # of values in one update, if each takes an evaluation and there are over twice as many
MIN_DENSE_FRACTION = 0.05  # of nonzero couplings, above which BLAS beats a sparse product
BATCH_BLOCK_ELEMENTS = 2**16  # per block update: amortizes NumPy's overhead and fits in cache
MAX_BATCH_ELEMENTS = 2**22  # bounds the memory of one batch of chains

# HMC on the continuous coordinates.
GRADIENT_CLIPPING_QUANTILE = 0.98  # so that one outlying chain cannot set the step size of all
MAX_DENSE_PRECISION_SIZE = 100  # a population of about a thousand estimates no larger matrix
POSITION_PRECISION_WEIGHT = 0.1  # bounds a step at about 3 standard deviations where the gradient vanishes

# The standardization of continuous coordinates given a discrete parent.
MAX_STANDARDIZED_BLOCK_SIZE = 4  # on average; it makes every block one variable, so a sweep is this much slower
STANDARDIZATION_PARTICLE_COUNT = 1_024
MIN_STANDARDIZATION_COUNT = 8  # of particles with one value; a rarer value gets the pooled location and scale
MIN_VARIANCE_RATIO = 1e-10  # to the pooled variance; below it, the particles are copies of one
MIN_STANDARDIZATION_GAIN = 0.1  # nats per particle, far above what chance gives
STANDARDIZATION_COST = 25  # array elements per coordinate

# The approximation q.
STUDENT_T_DOF = 6.0  # of its continuous coordinates, whose tails must be heavier than the target's
MAX_LOGIT_RANGE = 12.0  # no value is rarer than e**-12, so that q covers every state
TRAINING_STEP_COUNT = 60  # natural gradient steps; the second half is averaged
TRAINING_STEP_SIZE = 0.4  # damps the oscillation of simultaneous updates, and the noise of one sample
MAX_MODE_DISTANCE = 1.0  # Bhattacharyya distance below which two optima are the same, before an allowance for noise
MODE_DISTANCE_NOISE = 0.015  # that allowance, per variable
MAX_CLUSTER_COUNT = 128  # with more distinct optima, most starts have found their own
MAX_COMPONENT_COUNT = 32  # each adds to the cost of a sweep
MAX_ELBO_DEFICIT = 12.0  # an optimum this far below the best has negligible mass
MAX_UNSEEN_MASS = 0.01  # of the optima found only once, which estimates that of those not found (Good and Turing)
SCREENING_SAMPLE_COUNT = 8  # per optimum, to discard the negligible ones
COMPONENT_SAMPLE_COUNT = 512  # per component, whose ELBO sets its weight
ELBO_SAMPLE_COUNT = 4_096

# Annealing.
ISLAND_COUNT = 16  # independent populations, whose spread gives the standard error
MIN_ISLAND_COUNT = 8  # that must satisfy the hard constraints
MAX_ISLAND_SIZE = 64
MIN_ISLAND_SIZE = 16
SEARCH_ISLAND_COUNT = 4  # further chains, which are not resampled and search for modes, in units of the island size
SCHEDULE_PARTICLE_COUNT = 128  # of the SMC runs that only place the temperatures
POPULATION_SEGMENT_LENGTHS = (8, 24, 72, 216)  # temperatures between two resamplings, in successive attempts
MIN_SEGMENT_COUNT = 8  # a short path is still annealed this slowly, so that the chains reach equilibrium
REUSED_ISLAND_MEMBER_COUNT = 3  # of each island of a failed attempt, which q is then fitted to as well
EQUILIBRATION_SWEEP_COUNT = 16  # at the target, which separate the copies that resampling made
DECORRELATION_SWEEP_COUNT = 4  # the same, for output samples
ROUND_SWEEP_FRACTION = 0.25  # sweeps at the target between two reverse runs from one chain, per temperature
PILOT_TEMPERATURE_COUNT = 24
PILOT_CHAIN_COUNT = 128
MIN_TEMPERATURE_COUNT = 4
TARGET_WEIGHT_VARIANCE = 0.8  # of the log weights; near 1, more chains reduce the error as cheaply as more temperatures
MAX_TEMPERATURE_GROWTH = 8  # between two pilot runs
MAX_RETAINED_ELEMENTS = 2**26  # bounds the memory of the final states

# The work allowed, in seconds of one core as estimated from operation counts, so that a seed fixes the result.
MIN_WORK_SECONDS = 30.0
MAX_WORK_SECONDS = 600.0
WORK_SWEEP_COUNT = 500_000  # between those limits, the allowance is this many sweeps of one chain
TARGET_SE_WORK_FACTOR = 10  # an explicit `target_se` multiplies the allowance
POPULATION_BUDGET_FRACTION = 0.15  # for the first populations, which leaves enough for a second attempt
MAX_ROUND_BUDGET_FRACTION = 0.45  # of what remains, for one round

# The checks on an estimate.
TARGET_STANDARD_ERROR = 0.01  # a Bayes factor to 1%
MAX_USABLE_STANDARD_ERROR = 0.2  # above this the weights are too skewed for a normal error
MIN_STANDARD_ERROR = 1e-3  # covers single-precision energies
STANDARD_ERROR_INFLATION = 1.1  # for an error that has only 15 degrees of freedom
MIN_EFFECTIVE_SAMPLE_SIZE = 50
# False alarms are rare, since the estimates are correlated, and each costs only another attempt.
AGREEMENT_Z_SCORE = 3.0
DECISIVE_Z_SCORE = 6.0  # more rounds cannot repair such a disagreement
# A pilot run that one chain dominates has an error of 1, and is 5 nats high with probability 0.7%.
MISSED_MASS_Z_SCORE = 5.0
MARKOV_BOUND_95 = 3.0  # an unbiased estimate of Z exceeds 20 Z with probability at most 5%

# The test for an improper density.
RAY_DISTANCES = (1e8, 1e11)  # times the size of the coordinates: beyond the scale of any vague prior
MAX_RAY_LOG_PROB = 1e9  # at a larger magnitude, rounding can hide the decay
MAX_TAIL_EXPONENT = -1.001  # a tail that decays as distance**-1 has an infinite integral
