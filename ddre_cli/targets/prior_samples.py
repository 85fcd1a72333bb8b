"""The `prior_samples` key: selection of the columns that are variables, and estimation of their density."""

import math
import re
from collections.abc import Collection, Mapping

import numpy as np
from jaxtyping import Float

from ddre_cli import limits
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit
from ddre_cli.progress import report_progress
from ddre_cli.simulation.sampled_prior import fit_sampled_prior
from ddre_cli.storage.format_v1 import PRIOR_SUPPORT_POSITIVE, PRIOR_SUPPORT_REAL, PRIOR_SUPPORT_UNIT
from ddre_cli.string_utils import format_names
from ddre_cli.targets import thresholds
from ddre_cli.targets.model_data import DataSource, ModelData
from ddre_cli.targets.sampled_variables import PriorVariable, SampledVariables

_BOOKKEEPING_COLUMN = re.compile(r"(?i).*__|\.?(chain|draw|iteration|observation)")
_WEIGHT_COLUMN = re.compile(r"(?i)\.?(log_?)?(weights?|wt)")


def _read_arrays(data: ModelData) -> dict[str, dict[str, np.ndarray | None]]:
    """Return each variable's columns, by the text of their indices. A column of text is None."""
    arrays: dict[str, dict[str, np.ndarray | None]] = {}
    for column in data.names:
        numbers = data.get_array(column, "prior_samples").numbers
        if numbers is not None and numbers.ndim > 1:
            indices = (",".join(map(str, index)) for index in np.ndindex(numbers.shape[1:]))
            arrays[column] = dict(zip(indices, numbers.reshape(len(numbers), -1).T))
        else:
            match = re.fullmatch(r"(.+)\[(.+)\]", column)
            name, index = match.groups() if match else (column, "")
            arrays.setdefault(name, {})[index] = None if numbers is None else np.atleast_1d(numbers)
    return arrays


def _describe_variable(name: str, columns: Mapping[str, np.ndarray]) -> tuple[PriorVariable, Float[np.ndarray, "n k"]]:
    """Return the variable whose elements are `columns`, and its values in row-major order."""
    indices = list(columns)
    shape: tuple[int, ...] = () if indices == [""] else (len(indices),)
    labels = indices if shape else None
    if all(re.fullmatch(r"\d+(,\d+)*", index) for index in indices) and len({i.count(",") for i in indices}) == 1:
        grid_shape = tuple(np.max([list(map(int, index.split(","))) for index in indices], axis=0) + 1)
        if math.prod(map(int, grid_shape)) == len(indices):
            shape = tuple(map(int, grid_shape))
            indices = sorted(indices, key=lambda index: list(map(int, index.split(","))))
            labels = None
    values = np.column_stack([columns[index] for index in indices])
    support = (
        PRIOR_SUPPORT_REAL if values.min() <= 0 else PRIOR_SUPPORT_POSITIVE if values.max() >= 1 else PRIOR_SUPPORT_UNIT
    )
    return PriorVariable(name, shape, labels, support), values


def _find_defect(columns: Collection[np.ndarray | None]) -> str | None:
    """Return why `columns` can't be samples of a continuous variable, if they can't."""
    for values in columns:
        if values is None:
            return "holds text"
        if np.isnan(values).any():
            return f"has an empty cell in data row {np.isnan(values).argmax() + 1}"
        if np.all(values % 1 == 0) or len(np.unique(values)) < thresholds.MIN_DISTINCT_PRIOR_VALUES:
            return "is constant or discrete"
    return None


def _is_redundant(kept: Float[np.ndarray, "n d"], values: Float[np.ndarray, "n k"]) -> bool:
    """Whether a column of `values` is a linear function of the others and of `kept`, or a monotone function of one."""
    columns = np.hstack([kept, values])
    return any(
        np.linalg.eigvalsh(np.atleast_2d(np.corrcoef(each.T)))[0] < thresholds.MIN_PRIOR_EIGENVALUE
        for each in (columns, columns.argsort(axis=0, kind="stable").argsort(axis=0))
    )


def fit_sampled_variables(
    rng: np.random.Generator,
    source: DataSource,
    used_names: Collection[str] | None,
    defined_names: Collection[str] = (),
) -> SampledVariables:
    """Read `prior_samples`, and estimate their density.

    Args:
        rng: The random source.
        source: The key's value.
        used_names: The names that the model refers to, or None for every column. Another column is left out if it is
            not continuous, is a function of others, or would make the density too wide to estimate well.
        defined_names: Columns to leave out, because the config defines them.

    Returns:
        The variables and their prior.

    Raises:
        BadInput: If a used column is not continuous or is a function of others, or the table is weighted or too small.
    """
    arrays = _read_arrays(ModelData(source))
    if weight_names := [name for name in arrays if _WEIGHT_COLUMN.fullmatch(name) and name not in (used_names or ())]:
        raise BadInput(
            f"prior_samples: the column '{weight_names[0]}' looks like weights. Resample the rows by it, and remove it."
        )
    row_counts = {len(values) for columns in arrays.values() for values in columns.values() if values is not None}
    if len(row_counts) != 1 or (row_count := row_counts.pop()) < limits.MIN_SAMPLE_ROWS:
        raise BadInput(
            f"prior_samples: there must be at least {limits.MIN_SAMPLE_ROWS} rows of numbers, in columns of one length."
        )
    if used_names is None:
        used_names = [name for name in arrays if not _BOOKKEEPING_COLUMN.fullmatch(name)]
    names = [name for name in arrays if name in used_names or not _BOOKKEEPING_COLUMN.fullmatch(name)]
    is_wide = sum(len(arrays[name]) for name in names) > thresholds.MAX_PRIOR_COLUMNS_WITH_UNUSED
    selected: dict[str, tuple[PriorVariable, np.ndarray]] = {}
    for name in sorted(names, key=lambda name: name not in used_names):
        if name in defined_names or (is_wide and name not in used_names):
            continue
        kept = np.hstack([np.zeros((row_count, 0)), *(values for _, values in selected.values())])
        enforce_limit(
            kept.shape[1] + len(arrays[name]), limits.MAX_LEARNED_DIMENSIONS, "prior_samples: columns", "Use fewer."
        )
        if not (defect := _find_defect(arrays[name].values())):
            variable, values = _describe_variable(name, arrays[name])  # type: ignore[arg-type]
            defect = "is a function of the other columns" if _is_redundant(kept, values) else None
        if not defect:
            selected[name] = variable, values
        elif name in used_names:
            raise BadInput(
                f"prior_samples: '{name}' {defect}, so it has no density. Remove it, or define it in the config."
            )
    if not any(name in used_names for name in selected):
        raise BadInput(f"prior_samples: the model uses none of its columns, such as '{next(iter(arrays))}'.")

    report_progress("Learning the prior", 0.03)
    ordered = [selected[name] for name in names if name in selected]
    points = np.hstack([variable.unconstrain(values) for variable, values in ordered])
    points = points[:: -(-row_count // thresholds.MAX_PRIOR_ROWS)]
    omitted = [name for name in names if name not in selected]
    warning = None
    if omitted:
        listed = format_names(omitted)
        warning = f"prior_samples: these columns are left out, as the config defines them or never uses them: {listed}."
    moments = np.array([points.mean(axis=0), points.std(axis=0)])
    return SampledVariables([variable for variable, _ in ordered], fit_sampled_prior(rng, points), moments, warning)
