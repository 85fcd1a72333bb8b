"""Format 1 of the run directory: every stored name, and every constant that a saved model needs but does not hold.

A change to a value here breaks the saved runs of released versions. The tuples list stored names in the order of the
fields that they hold, so a Python field can be renamed freely.
"""

VERSION = 1

# Files.
METRICS_FILE = "metrics.json"
CONFIG_FILE = "config.yaml"
MODEL_DESCRIPTION_FILE = "model.json"
MODEL_ARRAYS_FILE = "model.safetensors"
REPORT_FILE = "report.html"
TABLE_FILE = "{}.csv"
PLOT_FILE = "{}.png"
HIDDEN_PREFIX = ".ddre"
MANIFEST_FILE = ".ddre.json"
LOCK_FILE = ".ddre.lock"
STAGING_DIRECTORY = ".ddre-staging"

# Tables.
UNRELIABLE_SAMPLES_TABLE = "unreliable_samples"
PREDICTIVE_TABLE = "predictive"
LOG_LIKELIHOOD_TABLE = "log_likelihood"
OBSERVED_TABLE = "observed"
WEIGHTS_TABLE = "weights"
COLUMNS_TABLE = "columns"
SEGMENTS_TABLE = "segments"
POINTWISE_TABLE = "pointwise"
RANKING_TABLE = "ranking"
SAMPLES_TABLE = "samples"
VARIABLES_TABLE = "variables"
CONDITIONAL_TABLE = "conditional"
MARGINALS_TABLE = "marginals"
OBSERVATIONS_TABLE = "observations"
SIMULATIONS_TABLE = "simulations"
SUMMARY_TABLE = "summary"

# The manifest. Version 0.2.0 wrote only the first two keys.
MANIFEST_IDENTITY_KEY = "identity"
MANIFEST_NAMES_KEY = "names"
MANIFEST_DIGESTS_KEY = "digests"
INPUTS_KEY = "inputs"  # a list of input references; also in a model's description
INPUT_REFERENCE_KEYS = ("path", "relative_path", "sha256")

# The top level of model.json. The other keys of metrics.json are public, and each command's metrics type declares them.
VERSION_KEY = "format"  # also in metrics.json
MODEL_CHECKSUM_KEY = "sha256"
MODEL_DESCRIPTION_KEY = "model"

# A model's description.
MODEL_KIND_KEY = "kind"
RATIO_MODEL_KIND = "ratio"
RATIO_FEATURES_KEY = "features"
ELBO_MODEL_KIND = "elbo"
ELBO_VARIABLE_SPECS_KEY = "recipes"
ELBO_DESCRIPTION_KEYS = ("family", "dim", "seed", "names", ELBO_VARIABLE_SPECS_KEY, "given", "target", "trusted")
ELBO_FAMILY_KEY = "family"  # empty for a discrete target, whose model holds no q and is rebuilt from its target
UAI_MODEL_KIND = "uai"
UAI_FILE_KEYS = ("path", "evidence")  # each is the path of one of the model's inputs; "evidence" may be null
AMORTIZED_FAMILY = "flow"  # of the two flows of a conditional model
ELBO_DATA_DIGEST_KEY = "data_sha256"  # only for a target whose data was in memory

# Arrays that both kinds of model use.
MIXTURE_KEYS = ("log_weights", "means", "whiteners", "dof")
MLP_KEYS = ("kernel{}", "bias{}")

# The feature schema of a ratio model, in model.json. Only the first two keys are required.
FEATURE_KEYS = ("name", "kind", "levels", "keeps_case", "pooled", "cell_format", "boolean_labels", "significant_digits")
FEATURE_KINDS = ("number", "date", "text")
# "cell_format" is null or the list [unit, decimal mark, separator, strftime date format].
MISSING_LEVEL = ""  # the level of an empty cell
NA_LEVEL = "NA"  # if it is among the levels, this is a label and not a missing value
BOOLEAN_SPELLINGS = (("0", "1"), ("false", "true"), ("f", "t"), ("no", "yes"), ("n", "y"))
FLOAT32_DIGITS = 7  # with this "significant_digits", values are cast to float32 before they are rounded
ROUNDED_MAGNITUDE_RANGE = (1e-30, 1e30)  # other values are not rounded, as float32 may underflow or overflow
UNFORMATTED_TIME_SCALE = 1e9  # a feature without "cell_format" holds clock times in nanoseconds

# Arrays of a ratio model.
ENCODING_PREFIX = "encoding"
ENCODING_KEYS = (
    "numbers",
    "linear",
    "logged",
    "knots",
    "prefers_log",
    "continuous",
    "flag_columns",
    "flag_levels",
    "flag_shares",
    "ranges",  # optional
)
INTERCEPT_KEY = "intercept"
MAX_DEVIATION_KEY = "max_deviation"  # optional; without it, members are not winsorized
MEMBER_WEIGHTS_PREFIX = "weights"
MEMBER_LIMITS_PREFIX = "limits"
MEMBER_FOLD_PREFIX = "{}/{}"  # the discriminator's name, and the fold
CONTINUOUS_COLUMNS_KEYS = ("columns", "prefers_log")
ADDITIVE_KEYS = ("terms", "beta")
AUTOREGRESSIVE_KEYS = ("", "coefficients", "variances")  # an empty name is a nested record with no prefix
GAUSSIAN_RATIO_KEYS = ("", "q0", "p0", "q1", "p1")
MIXTURE_RATIO_KEYS = ("", "q_shared", "p_shared", "q_own", "p_own")
PARAMETRIC_RATIO_KEYS = ("", "ranked", "q", "p")
BINNING_KEYS = ("columns", "numeric_indices", "levels")
POSTERIOR_KEYS = ("binning", "variables", "tables", "coefficients", "intercepts")
LOW_RANK_KEYS = ("loadings", "linear", "quadratic", "intercept")
ULSIF_KEYS = ("centres", "width", "theta")

# Constants of a ratio model.
FOLD_COUNT = 4
MAX_STANDARDIZED_VALUE = 1e5  # encoded values are clipped here, which keeps their squares within float32
EXTRAPOLATION_KNOT_COUNT = 4  # normal scores continue beyond the last knot at the slope over this many intervals
ADDITIVE_MAX_ORDER = 3  # factors in one term
ADDITIVE_FACTOR_KINDS = (0, 1, 2, 3)  # identity, step, hinge and smooth hinge
ADDITIVE_HINGE_SMOOTHING = 0.25
ADDITIVE_LINEAR_RANGE = 8.0  # standard deviations, beyond which a feature grows logarithmically
AUTOREGRESSIVE_CLIP = 12.0  # standard deviations
POSTERIOR_BIN_COUNT = 128
POSTERIOR_SCORE_RANGE = 3.2  # the bins of a number cover normal scores within ± this
POSTERIOR_MAX_ORDER = 3  # factors in one term
MLP_INPUT_RANGE = 4  # the scale of the asinh that compresses the inputs' tails
WAYMARK_INPUT_RANGE = 8
ULSIF_MIN_RATIO = 0.03  # the least-squares fit can be negative, and resolves little below this

# The variables of an elbo model. Each maps its coordinates onto its support by NumPyro's `biject_to`.
VARIABLE_SHAPE_KEY = "shape"
VARIABLE_SUPPORT_KEY = "support"
NAMED_CONSTRAINT_KEY = "named"
INCREASING_CONSTRAINT_KEY = "increasing"
BOUND_KEYS = ("lower", "upper")
CONSTRAINT_NAMES = (  # attributes of numpyro.distributions.constraints
    "real",
    "simplex",
    "corr_cholesky",
    "corr_matrix",
    "ordered_vector",
    "positive_ordered_vector",
    "lower_cholesky",
    "positive_definite",
    "softplus_positive",
)
MAX_LOG_MAGNITUDE = 345.0  # a value with a log-space prior is clipped to 1e±150, whose square is finite
MAX_LOGIT = 36.0  # and a probability to the last float64 below 1

# A model without "recipes" decodes its coordinates with its target, and this key says how.
COORDINATES_KEY = "coordinates"
OUTERMOST_SUPPORT_COORDINATES = "outermost_support"  # from the support that NumPyro reports for each site
NESTED_SUPPORT_COORDINATES = "nested_support"  # from the supports of all the distributions inside each site
OUTERMOST_SUPPORT_RELEASES = ("0.2.0",)  # for a model without the key, by the version in its metrics

# Arrays of an elbo model.
APPROXIMATION_PREFIX = "q"
AMORTIZED_FLOW_PREFIX = "flow"
MASS_COVERING_FLOW_PREFIX = "cover"
CONDITIONING_VALUES_KEY = "given"
TRAINABLE_PREFIX = "params"
FIXED_PREFIX = "frame"
GAUSSIAN_PARAMS_KEYS = ("logits", "shift", "log_scale", "shear")
GAUSSIAN_FIXED_KEYS = ("log_weights", "means", "whiteners", "factors")
FLOW_PARAMS_KEYS = ("inner", "inner_bias", "outer", "outer_bias", "direct", "context")
FLOW_FIXED_KEYS = ("", "knots", "widening")
GENERATOR_KEYS = ("", "placement")
PRECONDITIONER_KEYS = ("order", "centre", "spread", "coefficients")
STRUCTURED_PARAMS_KEYS = ("shift", "log_scale", "skew", "shift_slopes", "scale_slopes")
STRUCTURED_FIXED_KEYS = (
    "order",
    "center",
    "hyper_axes",
    "quantiles",
    "nodes",
    "means",
    "log_scales",
    "band",
    "dense_factor",
    "coupling",
)

# Constants of a variational family.
STRUCTURED_QUANTILE_RANGE = 6.0  # "quantiles" are at even normal scores from minus this to this
STRUCTURED_SKEW_WIDTH = 3.0  # c of the skewing term sqrt(c² + z²), which is nearly quadratic for normal z
CONTEXT_KNOT_COUNT = 9
CONTEXT_RANGE = 1.7  # conditioning values are mapped to ± this, over which a uniform variable has about unit variance
PRECONDITIONER_MAX_LOG_SCALE = 20.0
PRECONDITIONER_GATE_PRECISION = 0.5  # the variance gate saturates at the reciprocal of this
FLOW_COMPONENT_COUNT = 4  # Gaussians per variable
FLOW_DEGREE_GRID_START = 1e-3  # hidden units' degrees are an even grid from this to 1, to the power below, times d - 1
FLOW_DEGREE_EXPONENT = 2
FLOW_OUTPUT_GAIN = 1.5  # over the square root of the hidden width
FLOW_SKIP_GAIN = 0.5  # over the square root of the dimension
FLOW_CONTEXT_HIDDEN_GAIN = 2
FLOW_CONTEXT_OUTPUT_GAIN = 0.5
FLOW_INPUT_RANGE = 8  # the network's inputs are soft-clipped to ± this
FLOW_MAX_NOISE = 1e12  # preconditioned values are clipped here, which keeps their squares within float32
FLOW_LOG_SCALE_RANGE = (-9, 6)
GENERATOR_UNIFORM_INPUT_COUNT = 2
GENERATOR_LOGIT_GAIN = 4
GENERATOR_WARP_GAIN = 0.3  # with a "placement", the fraction of the network's change to the noise that applies

# Arrays of a learned density.
SCALING_KEYS = ("origin", "linear_range", "center", "scale", "step", "edges")
DENSITY_HEAD_KEYS = ("hidden_kernel", "hidden_bias", "output_kernel", "output_bias")
DENSITY_NETWORK_KEYS = ("trunk", "skip_kernel", "heads")
DENSITY_REGRESSION_KEYS = ("coefficients", "scales")
LEARNED_DENSITY_KEYS = ("scaling", "context_scaling", "regression", "members", "optimism")
CRITIC_KEYS = ("network", "gain", "kl")
LIKELIHOOD_KEYS = ("is_informative", "informative", "misfit_kl", "uninformative", "success")
SIMULATOR_MODEL_KEYS = ("posterior", "likelihood", "weights", "shared_variance", "min_typicality", "output_bounds")

# Constants of a learned density.
CRITIC_MAX_LOGIT = 4.0
POSTERIOR_MAX_FEATURE = 1e6  # nats; a log density is clipped here, so that a weight of 0 cancels it
DENSITY_COMPONENT_COUNT = 3  # per column
DENSITY_INPUT_RANGE = 6.0  # the networks' inputs are soft-clipped to ± this
DENSITY_LOG_SCALE_RANGE = (-7.0, 3.0)
DENSITY_LOGISTIC_SLOPE = 1.7  # a logistic CDF of this slope is closest to the standard normal's
DENSITY_OPEN_BOUND = 1e4  # stands for an infinite end of a standardized interval
DENSITY_POINT_WIDTH = 1e-9  # of the interval that stands for a continuous value

# An sbi model.
SBI_MODEL_KIND = "sbi"
SBI_DESCRIPTION_KEYS = ("parameters", "outputs", "calibrated", "seed")
SIMULATOR_MODEL_PREFIX = "simulator"
SBI_OBSERVATIONS_KEY = "observations"

# A prior that was estimated from samples, in an elbo or sbi model.
PRIOR_VARIABLES_KEY = "prior_variables"  # in the description
PRIOR_VARIABLE_KEYS = ("name", "shape", "labels", "support")
PRIOR_SUPPORT_REAL = "real"
PRIOR_SUPPORT_POSITIVE = "positive"  # the density is of the log
PRIOR_SUPPORT_UNIT = "unit"  # the density is of the logit
SAMPLED_PRIOR_PREFIX = "prior"
SAMPLED_PRIOR_KEYS = ("density", "critic", "log_normalizer", "member_variance", "min_log_prob")
PRIOR_MOMENTS_KEY = "moments"
