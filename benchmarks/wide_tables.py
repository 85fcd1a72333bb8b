"""Time and memory on wide tables, beside CatBoost."""

import json

import numpy as np
import pandas as pd
from harness import DDRE, format_estimate, make_temporary_directory, print_header, print_row, run_peer, run_process

ROW_COUNT = 5_000  # in each sample


def generate_embeddings(rng):
    """Return q, p and the KL for 768 columns with 40 latent factors, of which four are shifted."""
    loadings = rng.normal(size=(40, 768)) / 6
    shift = 0.25 * (np.arange(40) < 4) @ loadings
    covariance = loadings.T @ loadings + np.eye(768) / 4
    q, p = rng.normal(size=(2, ROW_COUNT, 40)) @ loadings + rng.normal(size=(2, ROW_COUNT, 768)) / 2
    tables = (pd.DataFrame(values.round(5)).add_prefix("e") for values in (q + shift, p))
    return *tables, shift @ np.linalg.solve(covariance, shift) / 2


def generate_labels(rng):
    """Return q, p and the KL for 20 columns of 400 labels, of which two have other frequencies in q."""
    frequencies = rng.dirichlet(np.full(400, 4), 2)
    q, p = rng.integers(400, size=(2, ROW_COUNT, 20))
    q[:, :2] = np.column_stack([rng.choice(400, ROW_COUNT, p=each) for each in frequencies])
    tables = (pd.DataFrame(values).map("label_{}".format).add_prefix("c") for values in (q, p))
    return *tables, np.sum(frequencies * np.log(400 * frequencies))


def print_wide_table_timings():
    """Print the time of each table's first run, with whatever the compilation cache holds."""
    print_header("table", "kl", "true KL", "ddre s", "peak MB", "CatBoost s")
    for name, generate_tables in (("768 embeddings", generate_embeddings), ("20 × 400 labels", generate_labels)):
        q, p, true_kl = generate_tables(np.random.default_rng(0))
        directory = make_temporary_directory()
        for stem, table in (("q", q), ("p", p), ("test", p.head(10))):
            table.to_csv(directory / f"{stem}.csv", index=False)
        sources = "--q", directory / "q.csv", "--p", directory / "p.csv"
        process = run_process(DDRE, "ratio", *sources, "--out", directory / "run", "--json", "--no-plots")
        estimate = format_estimate(json.loads(process.stdout), "kl")
        peer_seconds = run_peer("catboost", directory)[1]
        print_row(name, estimate, true_kl, f"{process.seconds:.0f}", round(process.peak_megabytes), round(peer_seconds))
