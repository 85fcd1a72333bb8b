"""The thresholds and default settings of variational training, each with its reason.

They affect fitting only. Constants that a saved q depends on are in `storage.format_v1`.
"""

from ddre_cli.numerics.training import Schedule

# Objectives.
DEFAULT_BATCH_SIZE = 256  # samples per step; gradient noise is small here, and a step is still cheap on a CPU
MIN_LOG_LIKELIHOOD = -1e6  # nats; a point of zero density under q must not make the loss infinite
MIN_RELATIVE_LOG_WEIGHT = -12.0  # nats; an outlier, or a sample of zero density, must not dominate a gradient step
BASELINE_GROUP_SIZE = 8  # samples per row of conditioning values; log Z varies by row, so each row needs a baseline
LOG_IMPORTANCE_RATIO_RANGE = (-20, 1)  # of q to the q that drew a reused sample; truncation bounds the gradient's noise
FRESH_BATCHES_PER_VARIANCE = 100  # in each chunk of steps, per squared nat of log weight; costs about 0.01 nats of ELBO
MIN_FRESH_BATCH_COUNT = 8  # so that no sample is used in more than seven steps

# The flow.
FLOW_HIDDEN_WIDTH = 32  # the cost of a step grows with the width times the dimension
FLOW_WIDE_HIDDEN_WIDTH = 64  # for a conditional or low-dimensional target, where shape matters more than cost
FLOW_MAX_WIDE_DIMENSION = 4  # up to this dimension, the wider network adds little time
FLOW_CONTEXT_WIDTH = 48  # the hidden layer that maps conditioning values to offsets, of which there are few inputs
FLOW_HIDDEN_BIAS_SCALE = 0.7  # spreads the units' nonlinearities over the range of standard normal inputs
# Components with these means, normal weights and this scale sum to about N(0, 1), but are distinct enough to separate.
FLOW_INITIAL_MEAN_RANGE = 0.9
FLOW_INITIAL_SCALE = 0.78
# A proposal's log scales grow by this over √d, so that the KL that widening costs is independent of the dimension.
WIDENING_SCALE = 0.7
MAX_WIDENING = 0.5  # in one dimension, more would waste samples
KNOT_GRID_WEIGHT = 0.1  # of an even grid, mixed into the quantiles so that tied values give increasing knots

# The preconditioner. Entry thresholds are χ² values, high because MCMC samples are not independent.
CHI_SQUARED_ENTRY_THRESHOLD = 40.0  # for a quadratic term of the mean, or a term of the log scale
LINEAR_ENTRY_THRESHOLD = 20.0  # lower, because linear dependence is common and a spurious term is harmless in the tails
GATED_ENTRY_THRESHOLD = 10.0  # lower still, because gated terms are offered only once a scale variable is found
MAX_SPARSE_LOSS_PER_TERM = 5.0  # χ² per linear term; a sparse mean that loses more than this omits real dependence
MAX_PREDICTOR_COUNT = 20  # per variable, which keeps the cost of fitting linear in the dimension
LEADING_PREDICTOR_COUNT = 6  # the first variables are always predictors, because hyperparameters come first
MAX_ASSOCIATION_VALUE = 5  # standard deviations; outliers must not determine the correlations that select predictors
MAX_REGRESSOR_VALUE = 1e20  # keeps the fourth powers in a Gram matrix finite
MIN_SCALE_SLOPE = 0.2  # of a log scale per standard deviation of a predictor; a smaller one makes no funnel
MIN_LOG_SCALE_STD = 0.1  # a scale that varies less than this hardly changes the weighted regression of the mean
REWEIGHTING_ROUND_COUNT = 2  # alternations between the log scale and the mean; each improves the other's fit
NOISE_VARIANCE_ROUND_COUNT = 2  # selections of nonlinear terms; the second is against the noise that the first leaves
FISHER_SCORING_STEP_COUNT = 3  # the starting regression is already consistent, so a few steps converge
MAX_SQUARED_RESIDUAL = 12  # in units of the variance; bounds the influence of heavy tails on Fisher scoring
GATED_ERROR_TOLERANCE = 1.05  # a gated mean extrapolates into a funnel's neck, so it wins a near tie in squared error
MIN_SQUARED_RANK_CORRELATION = 0.02  # weaker dependence is sampling noise, and must not reorder the variables
MIN_REORDERING_GAIN = 0.05  # nats; the default order is kept unless another is clearly better

# The implicit family.
IMPLICIT_HIDDEN_WIDTHS = (64, 64)  # of the generator and the critic, which model only what the preconditioner leaves
REFERENCE_SAMPLE_COUNT = 100_000  # sampled once; enough that the critic cannot memorize them
MAX_PRECONDITIONED_VALUE = 1e6  # keeps reference samples from far outside the target finite in float32
PLACEMENT_WIDTH = 48  # the hidden layer that maps the few conditioning values to the branches
BRANCH_COUNT = 4  # one critic of all the branches together cannot resolve more
ADAPTIVE_BRANCH_COUNT = 8
BRANCH_SHIFT = 0.8  # per coordinate; with the scale below, the initial q is a little wider than the standard normal
BRANCH_LOG_SCALE = -0.3
CRITIC_SCHEDULE = Schedule(600, 0.01)  # for a new critic against a fixed generator
GENERATOR_SCHEDULE = Schedule(2800, 1.5e-3)
CRITIC_BATCH_SIZE = 768  # large, because few of the prior's samples land in a narrow posterior
OVERSAMPLED_FRACTION = 0.7  # of a batch from the prior; the uniform remainder bounds the weights
GENERATOR_BATCH_SIZE = 64  # each row is evaluated on every branch, and the critic's error outweighs this noise
MIN_BRANCH_WEIGHT = 0.02  # in the gradient; otherwise a branch that starts far from its mode fades before it arrives
MAX_ADVANTAGE = 10.0  # nats; a branch's probability falls no faster for being far from its mode
ADAPTIVE_BATCH_SIZE = 64  # of the critic under the adaptive contrast, where each row is evaluated on every branch
CRITIC_STEP_COUNT = 2  # per generator step, so that the critic tracks the generator
CRITIC_LEARNING_RATE_RATIO = 7.0  # to the generator's, for the same reason
ADVERSARIAL_MOMENTUM = 0.5  # Adam's usual 0.9 oscillates when the objective moves
LOG_MIXTURE_RANGE = 4  # the scale of the asinh that compresses the log density of the branches, as an input
CRITIC_INPUT_RANGE = 3  # the scale of the asinh that compresses the tails of the critic's inputs
