"""A scikit-learn estimator of importance weights. It requires the extra `ddre[sklearn]`."""

import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import polars as pl
from jaxtyping import Float
from scipy import special
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, type_of_target
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from ddre_cli.api import TableLike, ratio
from ddre_cli.commands.ratio import MAX_LOG_RATIO
from ddre_cli.preprocessing.thresholds import MIN_INDEPENDENT_ROW_COUNT
from ddre_cli.results.result import Result, UnreliableResultWarning
from ddre_cli.storage import format_v1
from ddre_cli.tables.conversion import convert_to_table


class ImportanceWeighter(ClassifierMixin, BaseEstimator):
    """Weights that make a source sample resemble a target sample.

    It is a binary classifier of the sample that a row came from. The greater label of `y` marks the target (q), and the
    other the source (p). `X` is a numeric array, or a data frame that may also have labels and dates. It may have
    missing values.

    Args:
        method: The `method` of a `ratio` config.
        options: Its other keys, such as {"balance": True, "max_weight": 10}. Every column of `X` is a feature, unless
            `columns`, `ignore`, `group` or `outcome` says otherwise.
        random_state: The seed, or a source of one. None uses NumPy's global state.

    Attributes:
        weights_: A weight for each source row of `X`, with a mean of 1, from models that were fitted without that row.
        result_: The `Result` of `ddre_cli.ratio`. It is None if a sample has too few rows, and every weight is then 1.
        classes_: The labels of the source and of the target.
        log_prior_odds_: The log of the target's number of rows over the source's.
        n_features_in_: The number of columns of `X`.
        feature_names_in_: Their names, if `X` had any.
    """

    def __init__(
        self,
        method: str = "auto",
        *,
        options: Mapping[str, Any] | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.method = method
        self.options = options
        self.random_state = random_state

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        tags.input_tags.allow_nan = True
        return tags

    def _convert_rows(self, X: TableLike, *, reset: bool) -> pl.DataFrame:
        """Validate `X`, and return it with the column names that `fit` saw."""
        is_frame = hasattr(X, "columns")
        X = validate_data(self, X, reset=reset, skip_check_array=is_frame, ensure_all_finite="allow-nan")
        frame = convert_to_table(X, "X").frame
        if reset:
            self._column_names = frame.columns
        return frame.rename(dict(zip(frame.columns, self._column_names)))

    def _draw_seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def fit(self, X: TableLike, y: Any) -> Self:
        """Estimate the ratio of the target's density to the source's.

        Args:
            X: The rows of both samples, of shape [n, columns].
            y: Each row's sample, of shape [n], such as True for the target and False for the source.

        Returns:
            This estimator.

        Raises:
            ValueError: If `y` does not have exactly two labels, or `X` or an option is invalid.
        """
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None.")
        frame = self._convert_rows(X, reset=True)
        y = column_or_1d(check_array(y, ensure_2d=False, dtype=None, input_name="y"), warn=True)
        check_consistent_length(frame, y)
        check_classification_targets(y)
        if (target_type := type_of_target(y)) != "binary":
            raise ValueError(f"Only binary classification is supported. The type of y is {target_type}.")
        self.classes_, label_indices, row_counts = np.unique(y, return_inverse=True, return_counts=True)
        if len(self.classes_) == 1:
            raise ValueError("y has only one class. It must mark rows of both the source and the target.")
        self.log_prior_odds_ = float(np.log(row_counts[1] / row_counts[0]))

        self.result_: Result | None = None
        self.weights_ = np.ones(row_counts[0])
        if row_counts.min() < MIN_INDEPENDENT_ROW_COUNT:  # scikit-learn requires that 10 rows in all can be fitted
            warnings.warn(
                f"A class of y has {row_counts.min()} rows, and a ratio requires at least {MIN_INDEPENDENT_ROW_COUNT}. "
                "No ratio is fitted, and every weight is 1.",
                UnreliableResultWarning,
                stacklevel=2,
            )
            return self
        options = {"method": self.method, "seed": self._draw_seed(), **(self.options or {})}
        if not options.keys() & {"columns", "ignore", "group", "outcome"}:
            options |= {"columns": frame.columns, "group": "none"}
        self.result_ = ratio(frame.filter(label_indices == 1), frame.filter(label_indices == 0), **options)
        self.weights_ = self.result_.tables[format_v1.WEIGHTS_TABLE]["weight"].to_numpy(writable=True)
        return self

    def predict_log_ratio(self, X: TableLike) -> Float[np.ndarray, "n"]:
        """Return the log of the target's density over the source's, at each row of `X`."""
        check_is_fitted(self, "weights_")
        frame = self._convert_rows(X, reset=False)
        if self.result_ is None:
            return np.zeros(frame.height)
        return self.result_.apply(frame).to_series(frame.width).to_numpy().astype(float)

    def predict_weights(self, X: TableLike) -> Float[np.ndarray, "n"]:
        """Return the density ratio at each new row of `X`. For the rows of `fit`, use `weights_`."""
        return np.exp(np.minimum(self.predict_log_ratio(X), MAX_LOG_RATIO))

    def decision_function(self, X: TableLike) -> Float[np.ndarray, "n"]:
        """Return the log odds that each row of `X` is from the target."""
        return self.predict_log_ratio(X) + self.log_prior_odds_

    def predict_proba(self, X: TableLike) -> Float[np.ndarray, "n 2"]:
        """Return the probabilities that each row of `X` is from the source and from the target."""
        return special.expit(np.outer(self.decision_function(X), [-1, 1]))

    def predict(self, X: TableLike) -> np.ndarray:
        """Return the label of the more probable sample, for each row of `X`."""
        is_target = self.decision_function(X) > 0
        return self.classes_[is_target.astype(int)]
