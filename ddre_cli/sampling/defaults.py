"""Default settings and thresholds of the samplers, each with its reason. Sample counts are in `budget`."""

# HMC

# Short trajectories suffice, because the target is preconditioned and independence proposals make the long moves.
LEAPFROG_STEP_COUNT = 6
# In preconditioned coordinates, where leapfrog integration of a Gaussian is stable below 2.
INITIAL_STEP_SIZE = 0.5
# Jitter multiplies the step size by up to 1.5, and the product must stay well inside that stability limit.
MAX_STEP_SIZE = 0.8
# The cost of HMC is nearly flat for acceptance rates from 0.6 to 0.9.
TARGET_ACCEPTANCE_RATE = 0.7
# Change in log step size per unit of error in the acceptance rate. A mean over hundreds of chains needs no damping.
STEP_SIZE_ADAPTATION_GAIN = 2.0
# Each chain's log step size is offset by the maximum minus an exponential variate of this scale. The long lower tail
# gives chains in a region of high curvature, such as a funnel's neck, some steps that are accepted.
MAX_LOG_STEP_JITTER = 0.4
LOG_STEP_JITTER_SCALE = 0.7
# Energy error, in nats, above which a trajectory is reported as divergent. BlackJAX has the same default.
DIVERGENCE_THRESHOLD = 1000.0
# Rows with a norm above this quantile are shrunk to it, so that heavy tails cannot dominate a covariance.
WINSORIZING_QUANTILE = 0.9
# Weight of the particles' covariance against the gradients' in the preconditioner. It bounds a step at 3.2 standard
# deviations in directions where the gradient vanishes, as on a plateau.
POSITION_COVARIANCE_WEIGHT = 0.1

# Metropolis kernels

# Updates per step. Their proposals are evaluated together, which fills the compiled batches.
INDEPENDENCE_UPDATE_COUNT = 3
# Standard deviation of a step in a whitened scale variable. A unit Gaussian accepts about 60% of such steps.
NONCENTERED_STEP_SIZE = 1.5
# Steps per sweep. Each moves one scale variable, and costs one evaluation without a gradient.
NONCENTERED_STEP_COUNT = 4

# Tempered SMC

# Each temperature keeps this fraction of the effective sample size, the usual choice for adaptive tempering.
TARGET_ESS_FRACTION = 0.5
# Bounds the run time on an improper target, where the schedule may never reach 1.
MAX_TEMPERATURE_COUNT = 300
# Kernel steps per temperature. They separate the copies that resampling makes; later stages do the mixing.
SMC_STEP_COUNT = 2
# The first increment of β can be tiny, because log weights far from the mass can exceed 1e80.
LOG_INCREMENT_SEARCH_RANGE = 200.0
# Resolves that range to 0.3% of the increment.
INCREMENT_BISECTION_COUNT = 16
# A target may be zero over most of the base. The base is sampled again, at most this many times, until the samples in
# the support amount to this fraction of the particle count.
MAX_SUPPORT_SEARCH_COUNT = 50
MIN_SUPPORTED_FRACTION = 0.05

# L-BFGS and the Laplace approximation

# The starts are preconditioned by the best mode's curvature, so a short history suffices.
LBFGS_HISTORY_SIZE = 5
# L-BFGS need only reach a mode's basin, since Newton's method finishes the optimization.
LBFGS_MAX_ITERATIONS = 80
# Predicted remaining gain, in nats, at which an optimizer stops. It is far below the error of log Z.
CONVERGENCE_TOLERANCE = 1e-4
# The usual constant of the Armijo condition.
SUFFICIENT_INCREASE = 1e-4
# Converged rows are removed once fewer than this fraction are active, because each removal copies the history.
MIN_ACTIVE_FRACTION = 0.8
# Newton's method converges in a few iterations from an L-BFGS result, or else the point is not a smooth mode.
NEWTON_MAX_ITERATIONS = 12
# The first mode starts without a preconditioner, so its axes need more iterations to settle.
FIRST_MODE_NEWTON_MAX_ITERATIONS = 30
# In standard deviations: small against the mode's width, and large against rounding errors in the gradient.
FINITE_DIFFERENCE_STEP = 0.01
# The axes have converged once an iteration changes no curvature by more than about 20%.
MAX_LOG_CURVATURE_CHANGE = 0.2
# A Gaussian's log density drops by 0.5 at one standard deviation. A drop outside this range indicates a cusp or a
# plateau, which the curvature does not describe.
MIN_LOG_PROB_DROP = 0.02
MAX_LOG_PROB_DROP = 8.0

# Mode search

# A mode this many nats below the heaviest holds under 1e-5 of the mass.
MAX_LOG_MASS_DEFICIT = 12.0
# After this many optima without a Laplace approximation, as on a ridge or in a funnel, the search stops.
MAX_IRREGULAR_COUNT = 3
# Starts of the pilot run, which only has to find one mode whose curvature preconditions the others.
PILOT_START_COUNT = 64
# Rounds of further starts for a multimodal target. Those past the minimum run only while some mode is rare.
MIN_RESTART_ROUNDS = 2
MAX_RESTART_ROUNDS = 4
# A mode that fewer starts reached suggests other modes that none reached, as in Good–Turing estimation.
MIN_HIT_COUNT = 3
# Each mode costs O(d²) in every evaluation of the Laplace mixture, so fewer are kept above a few dimensions.
MAX_MODE_COUNT = 64
LOW_DIMENSION = 6
LOW_DIMENSION_MAX_MODE_COUNT = 256
# Newton runs per round that may end without a new mode. Each costs O(d) gradients per iteration.
MAX_WASTED_NEWTON_RUNS = 12
# If more of the starts end at no known mode, the modes are not a complete description of the target.
MAX_UNASSIGNED_FRACTION = 0.25
# A point belongs to a mode if the Gaussian predicts its drop in log density to this fraction of its squared distance.
QUADRATIC_FIT_TOLERANCE = 0.2
# Directions of least curvature that are kept for the test of an improper density.
FLAT_DIRECTION_COUNT = 3

# Bridge sampling and Pareto k

# Log weights are clipped this many nats from their median, which makes -inf finite and changes no probability.
MAX_BRIDGE_LOGIT = 1e4
# In nats, far below any Monte Carlo error.
BRIDGE_TOLERANCE = 1e-7
# Bisection alone reaches that tolerance in 38 iterations.
BRIDGE_MAX_ITERATIONS = 80
# Quadrature points for the Pareto fit. Zhang and Stephens use 20 + √(tail size).
PARETO_GRID_SIZE = 40
# Reported when all but a few weights underflow, so that no tail can be fitted. It fails every check on k.
DEGENERATE_PARETO_K = 2.0

# Random-walk Metropolis

# Optimal for a Gaussian (Roberts, Gelman and Gilks 1997).
RANDOM_WALK_STEP_SIZE = 2.4
# Above the optimal 0.234, because the jitter makes some steps short.
RANDOM_WALK_ACCEPTANCE_RATE = 0.35
# Enough that most chains move in each step.
RANDOM_WALK_UPDATE_COUNT = 4

# Split HMC

# Of a trajectory, in quarter periods. The shorter ones are accepted where the remainder is steep.
SPLIT_ANGLE_RANGE = (0.7, 1.2)
# Annealing gains little from a temperature at which a chain does not move.
MIN_SPLIT_ACCEPTANCE_RATE = 0.7
# A target that needs more is far from its approximation, and the diagnostics will say so.
MAX_SPLIT_STEP_COUNT = 18

# Screening and scans

# The highest points of a screen or a profile that start L-BFGS. Several are usually in the same basin.
SCREENED_START_COUNT = 32
# Detects an oscillating coordinate, even if aliased, at a cost far below that of one round of starts.
INITIAL_SCAN_POINT_COUNT = 256
SCAN_REFINEMENT = 4
# A scan is resolved once a refinement adds few maxima, or they are this sparse. An aliased scan has 1 in 3 points.
MAX_RESOLVED_GROWTH = 1.25
RESOLVED_POINTS_PER_MAXIMUM = 100
# Smaller changes in the log density, in nats, are treated as flat.
SCAN_RESOLUTION = 0.05
# In nats. Rounding errors make maxima in a region that is further below the top.
MAX_SCAN_DEPTH = 1e9
# Only maxima within this multiple of the median drop make a search incomplete. Far below, a solver may be unstable.
SCAN_DEPTH_FACTOR = 3
# With fewer maxima, the basins are wide enough for random starts.
MIN_RUGGED_MAXIMUM_COUNT = 5
# A basin is about as wide as the spacing of the maxima, so this puts several points in each.
PROFILE_POINTS_PER_MAXIMUM = 6
# The other coordinates are preconditioned, and a profile only has to rank the basins.
PROFILE_ITERATION_COUNT = 15
# Scans repeat, up to this many times, while they gain this many nats.
MAX_SCAN_ROUNDS = 3
MIN_SCAN_GAIN = 1.0
# 120 permutations.
MAX_PERMUTED_COORDINATE_COUNT = 5
# After this many negligible modes in a row, first among the highest optima and then among random ones, the remaining
# optima are taken to be negligible too.
MAX_NEGLIGIBLE_RUN_COUNT = 8

# Sparse Hessians

# Classes per round of group testing. A coordinate with r neighbors keeps a false one with probability (r / 64)².
SPARSITY_CLASS_COUNT = 64
SPARSITY_ROUND_COUNT = 5
# Relative to a coordinate's largest interaction. Smaller ones are rounding errors.
MIN_RELATIVE_INTERACTION = 1e-10
# A coordinate that interacts with more of the classes cannot be in a band. Those within this ratio of the highest
# degree are moved to the dense block first, since the others may interact mostly with them.
MAX_BANDED_DEGREE_FRACTION = 0.5
HUB_DEGREE_RATIO = 0.9
# The band of a 100 × 100 lattice. Each node of each hyperparameter stores one, in 10 MB.
MAX_BAND_ELEMENTS = 1_200_000
# A factor of this order takes 200 MB.
MAX_DENSE_DIMENSION = 5_000
# Levenberg–Marquardt damping, as multiples of the diagonal's magnitude.
DAMPING_FACTORS = (0, 1e-3, 0.03, 0.3, 1.1, 3, 30, 1e3)

# The nested Laplace approximation

# The log-determinant's error is of first order in the mode's, and is then differenced, so the tolerance is tight.
CONDITIONAL_NEWTON_TOLERANCE = 1e-7
CONDITIONAL_NEWTON_MAX_ITERATIONS = 40
LINE_SEARCH_SHRINKAGES = (1, 1e-2, 1e-4, 1e-6)
# In conditional standard deviations, and enough probes to estimate a sum over many coordinates to a few percent.
CURVATURE_PROBE_STEP = 0.1
CURVATURE_PROBE_COUNT = 8
# A hyperparameter's marginal mode is at least this many standard deviations from the joint mode. Each one costs tens of
# Hessians, so the threshold is higher if a Hessian takes more than this many products.
MIN_HYPERPARAMETER_SHIFT = 0.3
MIN_COSTLY_SHIFT = 2.0
MAX_CHEAP_PROBE_COUNT = 128
# Their Hessian takes h² / 2 conditional modes.
MAX_HYPERPARAMETER_COUNT = 8
# In unconstrained units, which for a scale are those of its logarithm.
INITIAL_HYPERPARAMETER_SCALE = 0.1
MAX_HYPERPARAMETER_STEP = 2.0
# In standard deviations: large against the conditional modes' errors, and small against the marginal's skew.
MARGINAL_DIFFERENCE_STEP = 0.3
MAX_AXIS_GROWTH = 4.0
# The profiles correct the remaining error, so the mode is needed only to 0.1 standard deviations.
MARGINAL_NEWTON_TOLERANCE = 0.01
MAX_MARGINAL_LOG_CURVATURE = 0.7
MARGINAL_NEWTON_MAX_ITERATIONS = 40
# Nodes on each side of the mode. Their spacing in normal scores is within this factor of 1.
PROFILE_NODE_COUNT = 5
MAX_NODE_SCORE_GAIN = 1.4
MAX_PROFILE_STEP_COUNT = 40
# The density of a hyperparameter is piecewise Gaussian, in pieces of a quarter of a standard deviation.
QUANTILE_KNOT_COUNT = 49
QUADRATURE_POINT_COUNT = 1_001

# The conditional Laplace proposal

# All but one of this many particles agree on a random sign with probability 1%.
SCALE_PROBE_POINT_COUNT = 11
# A scale variable changes the sum of the log scales by more than that of one coordinate per unit, and by this much
# per standard deviation.
MIN_FUNNEL_SLOPE = 0.7
MIN_FUNNEL_EFFECT = 1.0
# A log scale with a smaller standard deviation makes no neck that a flow misses.
MIN_FUNNEL_SPREAD = 0.2
# With more, the anchors are too far apart.
MAX_SCALE_VARIABLE_COUNT = 3
# Anchors per round, for one scale variable and for several. The first round is spread over the prior.
ANCHOR_COUNTS = (96, 384)
ANCHOR_ROUND_COUNT = 3
# In the particles' standard deviations, as is the least curvature, which bounds a Gaussian's width at 30 of them.
ANCHOR_DIFFERENCE_STEP = 1e-4
MIN_ANCHOR_CURVATURE = 1e-3
# Newton's method stops at a gain in nats below which the curvature barely changes.
ANCHOR_NEWTON_TOLERANCE = 0.5
ANCHOR_NEWTON_MAX_ITERATIONS = 6
ANCHOR_STEP_FRACTIONS = (1, 0.3, 0.05, 0)
# The scale variables' marginal. The bandwidth is in standard deviations.
MARGINAL_KERNEL_COUNT = 64
MARGINAL_BANDWIDTH = 0.4
MARGINAL_KERNEL_DOF = 5.0
# Its defensive part follows this power of the estimated marginal, which doubles the width of a Gaussian.
TAIL_EXPONENT = 0.25
TAIL_WEIGHT = 0.2
