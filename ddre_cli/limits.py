"""Maximum input sizes. Each is far above practical use; docs/reference.md lists them."""

from ddre_cli.errors import BadInput

MAX_CONFIG_BYTES = 1_000_000
MAX_CONFIG_DEPTH = 32
MAX_CONFIG_VALUES = 200_000  # once aliases are expanded
MAX_EXPRESSION_CHARACTERS = 10_000
MAX_EXPRESSION_DEPTH = 100
MAX_CONSTANT_POWER = 1_000
MAX_ARRAY_ELEMENTS = 50_000_000  # in any one value that a model computes
MAX_LINE_CHARACTERS = 4_000_000
MAX_TARGET_DIMENSIONS = 20_000  # continuous coordinates of a target of `ddre elbo`
MAX_SAMPLE_CELLS = 200_000_000  # `sample_count` times the columns of samples.csv
MAX_PIPE_BYTES = 2_000_000_000
MAX_ROWS = 20_000_000
MAX_COLUMNS = 2_000
MAX_CELLS = 200_000_000
MAX_DIMENSIONS = 1_000
MAX_DISCRETE_STATES = 4_096  # of the variables that precede one whose range depends on them
MAX_DISCRETE_VARIABLES = 20_000
MAX_DISCRETE_VALUES = 1_000_000  # the number of discrete variables times the largest number of values of one
MAX_UAI_BYTES = 100_000_000
MAX_UAI_FACTORS = 500_000
MAX_UAI_TABLE_ENTRIES = 10_000_000  # in all the tables of a file
MAX_GIVEN_ROWS = 10_000
MAX_SIMULATIONS = 2_000_000  # and posterior samples of one observation
MAX_SIMULATOR_OUTPUTS = 200
MAX_LEARNED_DIMENSIONS = 100  # of a simulator's parameters, and of `prior_samples`
MIN_SAMPLE_ROWS = 500  # successful simulations, or rows of `prior_samples`
MIN_SUCCESS_FRACTION = 0.2  # of the simulations; with fewer, too few held-out ones check the calibration
MAX_TRIALS = 10_000
MAX_STEPS = 10_000_000
MAX_BATCH_SIZE = 16_384
MAX_LAYER_WIDTH = 4_096
MAX_LAYERS = 16


def enforce_limit(amount: float, limit: int, quantity: str, advice: str) -> None:
    """Refuse an input that exceeds a limit.

    Args:
        amount: The size of the input.
        limit: The largest accepted size.
        quantity: What `amount` counts, for the error message.
        advice: A sentence that tells the user how to reduce it.

    Raises:
        BadInput: If `amount` exceeds `limit`.
    """
    if amount > limit:
        raise BadInput(f"{quantity}: more than the limit of {limit:,}. {advice}")
