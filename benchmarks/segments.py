"""The time of one run with `--by date --period month`, and of a separate run for each month."""

import numpy as np
import pandas as pd
from harness import DDRE, make_temporary_directory, print_header, print_row, run_process, use_empty_cache

MONTHLY_ROW_COUNT = 1000
REFERENCE_ROW_COUNT = 5000


def _write_tables(directory):
    """Write reference.csv, live.csv and a table for each month, and return the paths of the last. July has drifted."""
    rng = np.random.default_rng(0)
    dates = pd.to_datetime("2026-01-01") + pd.to_timedelta(rng.integers(365, size=12 * MONTHLY_ROW_COUNT), "D")
    live = pd.DataFrame(rng.normal(size=(len(dates), 3))).add_prefix("x")
    live.loc[dates.month == 7, "x1"] += 0.8
    live.assign(date=dates).to_csv(directory / "live.csv", index=False)
    reference = pd.DataFrame(rng.normal(size=(REFERENCE_ROW_COUNT, 3))).add_prefix("x")
    reference.to_csv(directory / "reference.csv", index=False)
    paths = [directory / f"month{month}.csv" for month in range(1, 13)]
    for month, path in enumerate(paths, 1):
        live[dates.month == month].to_csv(path, index=False)
    return paths


def print_segment_timings():
    """Print the seconds of twelve separate runs and of one segmented run, each with a filled compilation cache."""
    directory = make_temporary_directory()
    month_paths = _write_tables(directory)

    def time_ratio(q_path, *options):
        sources = ["--q", q_path, "--p", directory / "reference.csv"]
        return run_process(DDRE, "ratio", *sources, "-q", "--out", make_temporary_directory(), *options).seconds

    segmented = [directory / "live.csv", "--by", "date", "--period", "month"]
    print_header("12 months of 1,000 rows against 5,000", "separate runs s", "--by s", "fraction")
    with use_empty_cache():
        time_ratio(*segmented)
        time_ratio(month_paths[0])
        for name, options in (("with plots", []), ("--no-plots", ["--no-plots"])):
            separate_seconds = sum(time_ratio(path, *options) for path in month_paths)
            seconds = time_ratio(*segmented, *options)
            print_row(name, f"{separate_seconds:.1f}", f"{seconds:.1f}", f"{seconds / separate_seconds:.2f}")


if __name__ == "__main__":
    print_segment_timings()
