"""How often the error bars, the lower bounds and the p-values hold, over random problems with known answers.

    python benchmarks/error_coverage.py [RUN_COUNT]

A seed selects the size, the form and the strength of a problem. A quarter of the problems have no difference.
"""

import multiprocessing
import os
import sys
import warnings

import numpy as np
import polars as pl
from harness import print_header, print_row
from scipy import special

import ddre_cli

POPULATION_SIZE = 400_000  # rows from which a true value is computed
DESIGNS = ("independent", "independent", "unequal", "grouped", "weighted")


def draw_table(rng, latent):
    """Return correlated columns of several types, which are functions of the standard normal `latent` [n, 6]."""
    z = 0.8 * latent + 0.6 * np.roll(latent, 1, axis=1)
    return {
        "normal": z[:, 0],
        "skewed": np.exp(z[:, 1]),
        "uniform": special.ndtr(z[:, 2]),
        "count": np.floor(np.exp(1 + 0.6 * z[:, 3])),
        "incomplete": np.where(rng.random(len(z)) < 0.15, np.nan, z[:, 4]),
        "label": np.array(list("dafbhceg"))[(8 * special.ndtr(z[:, 5])).astype(int).clip(0, 7)],
    }


def draw_shift(rng):
    """Return a random function of a table."""
    effects = rng.normal(size=8)
    columns = rng.permutation(6)[: rng.integers(2, 6)]
    a, b, c = rng.normal(size=(3, len(columns)))
    forms = {
        "linear": lambda x: x @ a,
        "smooth": lambda x: np.log1p((x - b) ** 2) @ a,
        "product": lambda x: (np.tanh(x) * (0.5 + np.roll(np.tanh(x), 1, axis=1))) @ a,
        "rule": lambda x: ((x > b / 2) & (np.roll(x, 1, axis=1) < 0.5 + c / 2)) @ a,
    }
    name = rng.choice(list(forms))

    def compute_shift(table):
        numbers = (
            table["normal"],
            np.log(table["skewed"]),
            3.5 * (table["uniform"] - 0.5),
            table["count"].clip(0, 9) / 2 - 1.4,
        )
        label_effects = effects[np.searchsorted(list("abcdefgh"), table["label"])]
        return forms[name](
            np.column_stack([*numbers, np.nan_to_num(table["incomplete"], nan=1), label_effects])[:, columns]
        )

    return compute_shift


def run_ratio(rng, row_count, is_null):
    """Assign rows to q by a random shift, and return the metrics and the true KL."""
    design = rng.choice(DESIGNS)
    compute_shift = draw_shift(rng)
    population = compute_shift(draw_table(rng, rng.normal(size=(POPULATION_SIZE, 6))))
    strength = 0 if is_null else rng.uniform(0.4, 1.3) / population.std()

    def compute_logit(shift):
        return np.clip(strength * (shift - population.mean()), -4, 4) - 2 * (design == "unequal")

    probability = special.expit(compute_logit(population))
    true_kl = np.average(compute_logit(population), weights=probability) - special.logit(probability.mean())
    table = draw_table(rng, rng.normal(size=(row_count, 6)))
    in_q = rng.random(row_count) < special.expit(compute_logit(compute_shift(table)))
    frame = pl.DataFrame(table, nan_to_null=True)
    options = {}
    if design == "grouped":  # each unit is recorded three times, with a column that differs between its records
        units = np.repeat(np.arange(row_count // 3), 3)
        frame = frame[units].with_columns(unit=units, noise=rng.normal(size=len(units)))
        in_q = in_q[units]
        options = {"group": "unit"}
    elif design == "weighted":
        frame = frame.with_columns(w=rng.gamma(2, size=row_count))
        options = {"q_weight": "w", "p_weight": "w"}
    return ddre_cli.ratio(frame.filter(in_q), frame.filter(~in_q), **options).metrics, true_kl


def run_mi(rng, row_count, is_null):
    """Draw a dependent pair beside a column of noise, and return the metrics and the true mutual information."""
    x, noise, other = rng.normal(size=(3, POPULATION_SIZE))
    strength = 0 if is_null else rng.uniform(0.4, 1.5)
    signal = strength * (x, 1.4 * np.sin(2 * x), 1.7 * np.abs(x) - 1.3)[rng.integers(3)]
    if rng.random() < 0.3:
        probability = special.expit(1.5 * signal)
        y = np.where(special.ndtr(noise) < probability, "yes", "no")
        true_mi = special.entr([probability.mean(), 1 - probability.mean()]).sum()
        true_mi -= np.mean(special.entr(probability) + special.entr(1 - probability))
    else:
        y = np.sinh(signal + noise)
        grid, width = np.linspace(-14, 14, 561, retstep=True)
        quantiles = np.quantile(signal, (np.arange(2000) + 0.5) / 2000)
        density = np.exp(-((grid[:, None] - quantiles) ** 2) / 2).mean(axis=1) / np.sqrt(2 * np.pi)
        true_mi = width * special.entr(density).sum() - np.log(2 * np.pi * np.e) / 2
    table = {"x": np.exp(x[:row_count]), "other": other[:row_count]}
    return ddre_cli.mi(table, {"y": y[:row_count]}).metrics, true_mi


def run_case(seed):
    """Return the results of problem number `seed`."""
    rng = np.random.default_rng([15, seed])
    name = "mi" if seed % 3 == 2 else "kl"
    is_null = seed % 4 == 0
    row_count = rng.choice([300, 1_000] if name == "mi" else [500, 1_000, 3_000])
    with warnings.catch_warnings(action="ignore", category=ddre_cli.UnreliableResultWarning):
        metrics, truth = (run_mi if name == "mi" else run_ratio)(rng, row_count, is_null)
    values = {"estimate": metrics[name], "se": metrics[f"{name}_se"], "lower": metrics[f"{name}_lower"]}
    return {
        "name": name,
        "is_null": is_null,
        "truth": 0.0 if is_null else truth,
        "p_value": metrics["p_value"],
        **values,
    }


def print_coverage(run_count=204):
    """Print one row for each estimate, with and without a true difference. A withheld estimate counts as a miss."""
    with multiprocessing.get_context("spawn").Pool(os.process_cpu_count()) as pool:
        results = pl.DataFrame(pool.map(run_case, range(run_count), chunksize=1))
    estimate, truth = pl.col("estimate"), pl.col("truth")
    summary = results.group_by("name", "is_null").agg(
        runs=pl.len(),
        covered=((estimate - truth).abs() <= 2 * pl.col("se")).fill_null(False).mean(),
        bounded=(pl.col("lower") <= truth).mean(),
        rejected=(pl.col("p_value") < 0.05).mean(),
        ratio=(estimate / truth).median(),
        width=(pl.col("se") / truth).median(),
    )
    print_header(
        "estimate", "true value", "runs", "within 2 se", "bound holds", "p < 0.05", "estimate / true", "se / true"
    )
    for name, is_null, runs, *rates in summary.sort("name", "is_null").iter_rows():
        print_row(f"`{name}`", "zero" if is_null else "positive", runs, *([*rates[:3], "", ""] if is_null else rates))


if __name__ == "__main__":
    print_coverage(*map(int, sys.argv[1:]))
