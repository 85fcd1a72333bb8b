"""The ranking of `mi` beside scikit-learn's, and the error rates of its test of conditional independence."""

import time

import numpy as np
from harness import print_header, print_row
from scipy import stats
from sklearn.feature_selection import mutual_info_regression

import ddre_cli
from ddre_cli.density_ratio.conditional_information import remove_given_effects, run_test_on_subsample
from ddre_cli.density_ratio.datasets import Samples

ROW_COUNT = 1000
RANKED_COLUMN_COUNT = 40
REPEAT_COUNT = 20
# The effect of six given columns on both x and y, and the direct effect of x's noise on y.
CONDITIONAL_CASES = {
    "null, nearly deterministic": (lambda z: 100 * z[:, :3].sum(axis=1), None),
    "null, interaction": (lambda z: 2 * z[:, 0] * z[:, 1], None),
    "null, step": (lambda z: 3.0 * (z[:, 0] > 0.3), None),
    "null, sine of a sum": (lambda z: 2 * np.sin(z.sum(axis=1)), None),
    "linear effect": (lambda z: z[:, 0] ** 2, lambda noise, z: 0.2 * noise),
    "periodic effect": (lambda z: z[:, 0], lambda noise, z: np.sin(4 * noise)),
    "effect whose sign depends on z": (lambda z: z[:, 0], lambda noise, z: noise * np.sign(z[:, 1]) / 2),
}


def _print_ranking_errors(rng):
    """Five columns are noisy copies of y, with known information. The others are independent of it."""
    correlations = np.pad([0.1, 0.3, 0.5, 0.7, 0.9], (0, RANKED_COLUMN_COUNT - 5))
    expected = -np.log1p(-(correlations**2)) / 2
    errors = {"ddre": [], "scikit-learn": []}
    seconds = dict.fromkeys(errors, 0.0)
    for _ in range(REPEAT_COUNT):
        y = rng.normal(size=ROW_COUNT)
        x = np.exp(
            np.outer(y, correlations) + np.sqrt(1 - correlations**2) * rng.normal(size=(ROW_COUNT, len(expected)))
        )
        start_time = time.perf_counter()
        ranking = ddre_cli.mi(y="y", data={"y": y} | {f"{index:02}": column for index, column in enumerate(x.T)})
        errors["ddre"].append(ranking.tables["ranking"].sort("column")["mi"].to_numpy() - expected)
        seconds["ddre"] += time.perf_counter() - start_time
        start_time = time.perf_counter()
        errors["scikit-learn"].append(mutual_info_regression(x, y, random_state=0) - expected)
        seconds["scikit-learn"] += time.perf_counter() - start_time
    print_header("ranking", "RMSE, dependent columns", "RMSE, independent columns", "seconds")
    for name, values in errors.items():
        squares = np.square(values)
        print_row(name, *(np.sqrt(part.mean()) for part in np.hsplit(squares, [5])), seconds[name] / REPEAT_COUNT)


def _compute_partial_correlation_p_value(x, y, z):
    design = np.column_stack([np.ones(len(z)), z])
    return stats.pearsonr(*(each - design @ np.linalg.lstsq(design, each)[0] for each in (x, y))).pvalue


def _print_rejection_rates(rng):
    print_header("conditional test, rejections at 5%", "ddre", "partial correlation")
    index = np.arange(8)
    for name, (common_effect, direct_effect) in CONDITIONAL_CASES.items():
        p_values = []
        for _ in range(REPEAT_COUNT):
            z = rng.normal(size=(ROW_COUNT, 6))
            x_noise, y_noise = rng.normal(size=(2, ROW_COUNT))
            x = common_effect(z) + x_noise
            y = common_effect(z) + y_noise + (direct_effect(x_noise, z) if direct_effect else 0)
            ones = np.ones(ROW_COUNT)
            joint = Samples(np.column_stack([x, y, z]), 0 * index, ones > 0, ones, np.arange(ROW_COUNT))
            test = run_test_on_subsample(rng, remove_given_effects(rng, joint, index > 1), index == 0, index > 1)
            p_values.append((test.p_value, _compute_partial_correlation_p_value(x, y, z)))
        print_row(name, *(f"{rate:.0%}" for rate in np.mean(np.less(p_values, 0.05), axis=0)))


def print_feature_selection_errors():
    """Print the errors of the ranking, and the conditional test's rejection rates."""
    rng = np.random.default_rng(0)
    _print_ranking_errors(rng)
    _print_rejection_rates(rng)
