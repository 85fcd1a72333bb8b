"""The thresholds and tuning constants of the evidence estimator, each with its reason. Log quantities are in nats."""

import math

from ddre_cli.numerics.training import Schedule

# Estimating log Z

# The user's `target_se` is divided by this, which covers the inflation and the noise of the reported standard error.
USER_TARGET_MARGIN = 1.6
# Half of the intended accuracy of 0.03. A larger standard error causes escalation.
MAX_ACCEPTED_STANDARD_ERROR = 0.015
# Above this, the error of log Z is too skewed for a standard error to describe, so log Z is withheld.
MAX_USABLE_STANDARD_ERROR = 0.25
# Independent repeats of bridge sampling. They determine its standard error to about 18%.
REPEAT_COUNT = 16
# Widens that estimated standard error to the coverage of Student's t with 15 degrees of freedom.
STANDARD_ERROR_INFLATION = 1.1
# Keeps the standard error positive when the proposal is exact.
MIN_STANDARD_ERROR = 1e-5
# With a smaller effective sample size, the standard error of importance sampling is itself unreliable.
MIN_EFFECTIVE_SAMPLE_SIZE = 100
# Importance sampling and bridge sampling agree within this many standard errors, plus a negligible absolute difference.
AGREEMENT_Z_SCORE = 3
AGREEMENT_TOLERANCE = 0.005
# By Markov's inequality, an unbiased estimate of Z exceeds 20 Z with probability at most 5%.
MARKOV_BOUND_95 = math.log(20)
# An unbiased estimate exceeds 100 Z with probability at most 1%, so one that does has probably hit a missed mode.
MARKOV_BOUND_99 = math.log(100)
# The search restarts from this many of that estimate's heaviest samples.
HEAVY_SAMPLE_COUNT = 8
# Escalation, cheapest first: rounds that refit the proposals, then AIS with these numbers of temperatures.
MAX_REFIT_COUNT = 2
AIS_TEMPERATURE_COUNTS = (8, 48)
# Sweeps before each escalation, so that the particles can reach mass that the last attempt missed.
ESCALATION_SWEEP_COUNT = 5
# Particles whose interdecile range grows by this factor within one attempt have not converged.
MAX_SPREAD_GROWTH = 3
# HMC steps that decorrelate the particles from the proposal that was fitted to them.
DECORRELATION_STEP_COUNT = 2
# Sweeps that each give bridge sampling one sample per chain.
BRIDGE_SWEEP_COUNT = 2
# HMC steps that separate duplicates when the posterior samples are resampled from the few particles.
RESAMPLED_PARTICLE_STEP_COUNT = 4
# Importance samples are drawn in chunks of this many pilot samples, which bounds memory and the loss at a deadline.
CHUNK_SIZE_FACTOR = 2
# Resampling then makes few duplicates.
SAMPLES_PER_POSTERIOR_SAMPLE = 2
# Independent draws give at most 1.03 with the fewest chains, so a larger value shows repeats that have not mixed.
MAX_R_HAT = 1.05
# With fewer samples, the ELBO's standard error is too noisy for a bound.
BOUND_SAMPLE_COUNT = 128
# A q for bounds alone: L-BFGS iterations, and gradients at this fraction of the prior's scale from the optimum.
ROUGH_ITERATION_COUNT = 20
ROUGH_PROBE_COUNT = 8
ROUGH_PROBE_STEP = 1e-4

# Adapting the proposals

# At this KL(target‖proposal), importance sampling is efficient, so no richer proposal is fitted.
FORWARD_KL_TOLERANCE = 0.15
# Without a gradient there are few particles and no training, so a flow gains little on a Student-t this close.
GRADIENT_FREE_KL_ALLOWANCE = 0.5
# The gain in mean log density for which a mixture replaces a simpler fit. It exceeds the noise in that mean.
MIN_MIXTURE_GAIN = 0.05
# A particle counts at most this much plus one nat per dimension below the median, so that no outlier decides a score.
MAX_SCORE_DEFICIT = 30
# Above these dimensions, the particles are too few for several full covariances, and the flow is too slow to fit.
MAX_MIXTURE_DIMENSION = 24
MAX_FLOW_DIMENSION = 512
# Mixtures of up to this many components share one compiled program.
MIXTURE_CAPACITY = 8
# Rounds that move the particles further into a funnel and refit the flow's preconditioner. They stop once the range of
# every scale variable grows by less than this factor, which is about its sampling noise.
MAX_FUNNEL_ROUNDS = 6
MIN_FUNNEL_RANGE_GROWTH = 1.06
# Non-centered steps before each HMC step in those rounds. They are cheaper, and only they can enter the neck.
FUNNEL_STEP_COUNT = 5
# Brief, because the preconditioner already fits the particles and longer training would overfit them.
FLOW_SCHEDULE = Schedule(150, 0.03)
# Sweeps after which chains that restart from another approximation follow the target.
RESTART_SWEEP_COUNT = 4
# Fewer of the user's samples do not determine a covariance.
MIN_KNOWN_POINTS_PER_DIMENSION = 4

# Unnormalized weights in the defensive mixture. The best fit gets the most. The others bound the importance weights
# where it is too narrow, and cost efficiency only in proportion to their weight.
BEST_FIT_WEIGHT = 0.5
SECONDARY_MIXTURE_WEIGHT = 0.1
SECONDARY_FLOW_WEIGHT = 0.15
LAPLACE_WEIGHT = 0.1
CAUCHY_WEIGHT = 0.04
FUNNEL_WEIGHT = 1.5
SECOND_RUN_WEIGHT = 0.8
KNOWN_POINTS_WEIGHT = 0.1
# A trained q dominates if its score beats every fit by the margin. It is left out if its score is this far below the
# best, as when it has dropped a mode.
BEST_Q_WEIGHT = 2.0
SECONDARY_Q_WEIGHT = 0.8
BEST_Q_MARGIN = 0.1
MAX_Q_SCORE_DEFICIT = 2.0

# The wide base of SMC

# Heavy tails with a finite variance.
WIDE_BASE_DOF = 4.0
# With fewer initial points in the support, their quantiles are too noisy, so all initial points are used.
MIN_SUPPORTED_POINT_COUNT = 16
# An irregular optimum further than this many scale units from the center gets a component of this relative weight.
MAX_COVERED_DISTANCE = 2
IRREGULAR_COMPONENT_WEIGHT = 0.25
# SMC has missed the modes if their Laplace estimate exceeds its own by this much, which is beyond the error of either.
MIN_MISSED_LOG_MASS = 3.0
# By Good–Turing estimation, the modes that no start reached hold about as much mass as those that one start reached.
MAX_SINGLETON_FRACTION = 0.05

# Training q

# Below this variance of the log weights, the KL is about 0.015, so the short schedule suffices.
NEARLY_EXACT_VARIANCE = 0.03
SHORT_SCHEDULE = Schedule(100, 0.003)
# Below this variance of the log weights, the score function matches the path derivative and needs no new program.
MAX_SCORE_FUNCTION_VARIANCE = 0.5
# Score function gradients are noisier than pathwise ones, so they get a lower learning rate.
PATHWISE_SCHEDULE = Schedule(400, 0.02)
SCORE_FUNCTION_SCHEDULE = Schedule(400, 0.01)
# Training is discarded only if it lowers the ELBO by this many standard errors, and not for noise.
REGRESSION_Z_SCORE = 2
# The flow gains most from training, so `family: auto` chooses it despite a score this much lower per dimension.
FLOW_PREFERENCE_PER_DIMENSION = 0.02

# Tail diagnostics

# Rays or particles per test. The tests look for effects of many nats, so few are needed.
TAIL_PROBE_COUNT = 32
# Distances along a ray, in mode widths: from 4, beyond a Gaussian's mass, to about a million.
RAY_SCALES = tuple(4 * 1.5**exponent for exponent in range(31))
# Mass outside the modes is ignored if it is this far below theirs, which is 0.7%.
MAX_OUTSIDE_LOG_MASS_DEFICIT = 5
# Stretch factor → the log mass ratio above which a stretched particle indicates an improper density. A Cauchy tail
# gives about -7 and -14, and a 1/x tail gives 0.
IMPROPER_LOG_MASS_RATIOS = frozendict({1e3: -2.5, 1e6: -6.0})
# This fraction of the particles must indicate it, since those on one side of the center may move into a decaying tail.
MIN_IMPROPER_FRACTION = 0.25
# +inf at more than this fraction of nearby points is a region of infinite density, and not an isolated overflow.
MAX_INFINITE_FRACTION = 0.02
# Only the widest coordinate axes are stretched, which bounds the test's cost in high dimensions.
MAX_STRETCHED_AXIS_COUNT = 128

# NaN regions

# Perturbations of the samples, in standard deviations: within the mass, at its edge and far outside it.
NAN_PROBE_SCALES = (0.5, 2.0, 8.0)
# Segments from a sample to a NaN. Bisection locates the boundary on each to 1e-9 of its length.
NAN_SEGMENT_COUNT = 32
NAN_BISECTION_COUNT = 30
# The density at the boundary is negligible if it is this far below the 1% quantile of the samples' log densities.
NAN_BOUNDARY_LOG_PROB_DEFICIT = 4.0
# NaN at a smaller fraction of the initial points is attributed to overflow in a far tail.
MIN_NAN_FRACTION = 0.05

# The structured estimator

# Above this dimension or cost, the general estimator's 100,000 gradients and dense covariances take minutes.
MAX_GENERAL_DIMENSION = 128
MAX_GENERAL_COST = 150_000
# Generating a normal variate and moving it on the host takes as long as this many compiled array elements, and a
# gradient as long as this many values.
HOST_COST_PER_DIMENSION = 200
GRADIENT_COST_FACTOR = 2
# In array elements, per entry of the frame. It includes the matrix products of the target, which `cost` leaves out.
MULTIPLICATION_COST = 1.5
# Rows per compiled call. Above this cost a call's overhead is negligible, and padding is not.
STRUCTURED_BATCH_SIZES = (32, 4)
MAX_FULL_BATCH_COST = 1_000_000
# Starts that test whether the mode is the only one, and iterations enough to reach it from the prior.
UNIQUENESS_START_COUNT = 15
UNIQUENESS_ITERATION_COUNT = 150
# If a scale changes by a factor of e^2 within the tables, they cannot locate the mean precisely enough.
MIN_FUNNEL_LOG_SCALE_CHANGE = 2.0
# Determines the variance of the log weights to 10%.
STRUCTURED_PILOT_COUNT = 256
# Below this variance of the log weights, the normal is within 0.6% of the target in total variation. That is less than
# the sampling error of 4,000 posterior samples, so they need no Metropolis correction.
MAX_EXACT_VARIANCE = 2e-4
# Variances of the log weights. Below the first, independence Metropolis accepts over 80% of its proposals. Below the
# second, training costs more than it saves, and below the third, annealing does.
MAX_INDEPENDENCE_VARIANCE = 0.1
MAX_UNTRAINED_VARIANCE = 0.7
MAX_DIRECT_VARIANCE = 3.0
# Above the first, the general estimator is preferred where it applies. Above the second, annealing is unaffordable.
MAX_PREFERRED_VARIANCE = 20.0
MAX_ANNEALED_VARIANCE = 200.0
# The path derivative has little noise near the optimum, so small batches suffice.
STRUCTURED_SCHEDULE = Schedule(300, 0.03)
STRUCTURED_TRAINING_BATCH_SIZE = 16
# This fraction of the samples has wider hyperparameters or, up to this dimension, wider coordinates. The scale grows
# by the widening over the square root of their number.
DEFENSIVE_PROBABILITY = 0.05
DEFENSIVE_WIDENING = 1.5
MAX_WIDENED_DIMENSION = 32
# Two chains per repeat. Each starts from its own sample of the proposal, and a step nearly decorrelates it.
STRUCTURED_CHAIN_COUNT = 32
WARMUP_STEP_COUNT = 10
BRIDGE_DRAW_COUNT = 16
# Reverse annealing starts from every fourth draw, which are nearly independent.
REVERSE_THINNING = 4
FORWARD_CHUNK_SIZE = 64
MIN_FORWARD_COUNT = 512
# Array elements computed for the default standard error. Up to this multiple is spent to reach the second one.
STRUCTURED_ALLOWANCE = 2e10
MAX_ALLOWANCE_FACTOR = 6
MAX_PLANNED_STANDARD_ERROR = 0.03
# After a failed check. The variance of the log weights falls in proportion.
ESCALATION_TEMPERATURE_FACTOR = 4
# The mode is regular, so only the widest axes can be improper.
STRUCTURED_STRETCHED_AXIS_COUNT = 4

# Amortized estimation

# Each anchor costs a mode search and an SMC run. Their number grows with the conditioning columns up to this limit.
MAX_ANCHOR_COUNT = 32
# Steps from an anchor to a particle's own conditioning values. The last quarter equilibrate at those values.
TRANSPORT_STEP_COUNT = 12
TRANSPORT_END_FRACTION = 1.3
# A particle follows the linear trend of the anchors' means only if that clearly raises its log density.
MIN_DRIFT_GAIN = 1.0
# Longer than for one target, because the flow also learns the dependence on the conditioning values.
AMORTIZED_LIKELIHOOD_SCHEDULE = Schedule(500, 0.01)
AMORTIZED_ELBO_SCHEDULE = Schedule(2000, 0.005)
# As `REGRESSION_Z_SCORE`, but stricter, because reverting loses the tighter bound of every row.
AMORTIZED_REGRESSION_Z_SCORE = 3
# The mass-covering flow's probability in a row's proposal. It bounds the weights in a mode that q has dropped.
MASS_COVERING_PROBABILITY = 0.25
# A row may be outside the fitted range by this fraction of its width, where the flow barely extrapolates.
RANGE_MARGIN = 0.02
# Importance samples per row. A row that needs more than the maximum is better served by the full estimator.
MIN_ROW_SAMPLE_COUNT = 4096
MAX_ROW_SAMPLE_COUNT = 131_072
# The count is planned from q's standard error, times this factor for the defensive proposal's lower efficiency.
ROW_STANDARD_ERROR_INFLATION = 1.5
# Above this Pareto k, the mean weight converges too slowly. It is ignored above this ESS fraction, where the weights
# barely vary and the shape of their tail says nothing about their mean.
MAX_PARETO_K = 0.7
MIN_ESS_FRACTION_TO_IGNORE_K = 0.3
# The proposal rarely samples a particle whose log weight exceeds log Z by this much. A larger fraction of such
# particles would bias log Z by more than its standard error.
MAX_LOG_WEIGHT_EXCESS = math.log(200)
MAX_UNCOVERED_FRACTION = 0.005

# Auditing an implicit q

# Each attempt divides the learning rate by this factor again, so the last uses a quarter.
ADVERSARIAL_ATTEMPT_COUNT = 3
LEARNING_RATE_BACKOFF = 2.0
# The audit resolves a difference in the ELBO of about 0.02 nats with this many samples.
AUDIT_SAMPLE_COUNT = 16_384
# An ELBO this far below the explicit flow's is well beyond the critic's error, as when a mode is lost.
# The audit's bound is looser, by about 0.1 nats, for a generator that the prior or joint contrast trained.
MAX_ADAPTIVE_DEFICIT = 0.1
MAX_SIMULATED_CONTRAST_DEFICIT = 0.3
# In so few dimensions the branches can follow a curved posterior, and one regression across several modes would distort
# each. So the first attempt only standardizes the coordinates.
MAX_STANDARDIZED_DIMENSION = 4
