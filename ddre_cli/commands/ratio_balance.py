"""The keys `balance` and `max_weight` of `ddre ratio`."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from ddre_cli.commands.ratio_comparison import Comparison, SourceNames
from ddre_cli.config.commands import RatioOptions
from ddre_cli.density_ratio.balancing import InfeasibleBalance, balance_weights
from ddre_cli.density_ratio.datasets import Samples
from ddre_cli.errors import BadInput, format_suggestion
from ddre_cli.preprocessing.display_names import CategoryLabels
from ddre_cli.preprocessing.prepared_samples import PreparedSamples
from ddre_cli.preprocessing.segments import Segment
from ddre_cli.string_utils import format_names
from ddre_cli.tables.column_names import make_column_key


def find_balanced_columns(prepared: PreparedSamples, balance: bool | Sequence[str] | None) -> list[int]:
    """Return the indices of the features of `prepared` that `balance` selects, or raise BadInput for an unknown one."""
    names = [feature.name for feature in prepared.features]
    if not isinstance(balance, Sequence):
        return list(range(len(names))) if balance else []
    columns = []
    for name in balance:
        key = make_column_key(name)
        matches = [i for i, each in enumerate(names) if each == name or each.startswith(f"{name}[")]  # with a vector's
        matches = matches or [i for i, each in enumerate(names) if make_column_key(each) == key]
        if not matches and key not in map(make_column_key, prepared.constant_columns):
            raise BadInput(f"balance: '{name}' is not among the compared columns. {format_suggestion(name, names)}")
        columns += matches
    return sorted(set(columns))


def _explain_infeasibility(
    error: InfeasibleBalance,
    prepared: PreparedSamples,
    labels: Sequence[CategoryLabels],
    names: SourceNames,
    max_weight: float | None,
) -> str:
    if not error.columns:
        return f"max_weight: too few rows of {names.p} have a weight to keep each within {max_weight:g} times the mean."
    columns = format_names([prepared.features[column].name for column in error.columns])
    advice = "List the other columns in 'balance'"
    if error.level is not None:
        levels = labels[error.columns[0]].levels
        content = f"the label '{levels[error.level]}'" if levels else "empty cells" if error.level else "values"
        return (
            f"balance: column {columns} has {content} in {names.q} but not in {names.p}, so no weights can match it. "
            f"{advice}, or remove those rows."
        )
    limit = f" within max_weight={max_weight:g}" if max_weight else ""
    return (
        f"balance: no weights{limit} make {names.p} match {names.q} in {columns}. "
        f"{advice}{', or raise max_weight' if max_weight else ''}."
    )


def adjust_weights(
    comparison: Comparison,
    options: RatioOptions,
    segments: Sequence[Segment],
    labels: Sequence[CategoryLabels],
    names: SourceNames,
) -> tuple[Float[np.ndarray, "n_p"], list[str]]:
    """Balance and cap the weights of `comparison`.

    Args:
        comparison: The comparison of the whole tables.
        options: Its `balance` and `max_weight` are applied.
        segments: If they divide p too, each is balanced by itself, and gets its fraction of q's total weight.
        labels: Those of each feature, for messages.
        names: The names of q and p, for messages.

    Returns:
        The weights, with their total unchanged, and a warning for each segment that can't be balanced.

    Raises:
        BadInput: The request is infeasible. With segments, that is a warning unless the cap alone is infeasible.
    """
    samples = comparison.estimate.samples
    initial = comparison.weights
    columns = find_balanced_columns(comparison.prepared, options.balance)
    q_row_count = int(samples.is_q.sum())
    warnings = []

    def adjust_stratum(stratum: Segment, fraction: float, columns: Sequence[int]) -> np.ndarray:
        rows = stratum.get_pooled_rows(q_row_count)
        selected = Samples(
            samples.table[rows], samples.levels, samples.is_q[rows], samples.weight[rows], samples.group[rows]
        )
        max_fraction = options.max_weight and options.max_weight / len(initial) / fraction
        try:
            return fraction * balance_weights(selected, initial[stratum.p_rows], columns, max_fraction)
        except InfeasibleBalance as error:
            message = _explain_infeasibility(error, comparison.prepared, labels, names, options.max_weight)
            prefix = f"Segment '{stratum.label}': " if stratum.label else ""
            if not (segments and columns):
                raise BadInput(prefix + message) from None
            warnings.append(f"{prefix}{message} These weights are not balanced.")
            return adjust_stratum(stratum, fraction, [])

    strata = [Segment("", np.arange(q_row_count), np.arange(len(initial)))]
    if segments and columns and not options.period:
        p_weight = samples.weight[q_row_count:]
        strata = [each for each in segments if min(samples.weight[each.q_rows].sum(), p_weight[each.p_rows].sum()) > 0]
    masses = np.array([samples.weight[stratum.q_rows].sum() for stratum in strata])
    weights = np.zeros(len(initial))
    for stratum, mass in zip(strata, masses):
        weights[stratum.p_rows] = initial.sum() * adjust_stratum(stratum, mass / masses.sum(), columns)
    return weights, warnings
