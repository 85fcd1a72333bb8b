"""The peers for `evidence_scale_cases.TIMED_CASES`, at their usual settings.

    python evidence_scale_peers.py CASE DIRECTORY

DIRECTORY holds the files that the case wrote. The last line of output is log Z.
"""

import runpy
import sys
import warnings
from pathlib import Path

import numpy as np

GUMBEL_BOUNDS = (-20, 30)


def _read_rows(directory):
    return np.loadtxt(directory / "rows.csv", delimiter=",", skiprows=1).T


def _run_nuts_bridge(model):
    import numpyro
    from peers import estimate_log_z_nuts_bridge

    numpyro.enable_x64()
    return estimate_log_z_nuts_bridge(model)


def _run_dynesty(log_likelihood, transform_prior, dim, **options):
    import dynesty

    sampler = dynesty.NestedSampler(log_likelihood, transform_prior, dim, rstate=np.random.default_rng(0), **options)
    sampler.run_nested(print_progress=False)
    return sampler.results.logz[-1]


def run_grouped_means(directory):
    """NUTS and bridge sampling."""
    from numpyro import distributions as dist
    from numpyro import sample

    group, y = _read_rows(directory)

    def model():
        effects = sample("u", dist.Normal(0, sample("tau", dist.HalfNormal(1))).expand([int(group.max()) + 1]))
        sample("y", dist.Normal(effects[group.astype(int)], sample("noise", dist.HalfNormal(1))), obs=y)

    return _run_nuts_bridge(model)


def run_long_regression(directory):
    """NUTS and bridge sampling."""
    from numpyro import distributions as dist
    from numpyro import sample

    a, b, c, y = _read_rows(directory)

    def model():
        w = sample("w", dist.Normal(0, 5).expand([4]))
        sample("y", dist.Normal(w[0] + w[1] * a + w[2] * b + w[3] * c, sample("noise", dist.HalfNormal(5))), obs=y)

    return _run_nuts_bridge(model)


def run_sinusoid(directory):
    """dynesty, with a NumPy likelihood. Its default sampler for four dimensions does not finish in 15 minutes."""
    from scipy import special

    t, y = _read_rows(directory)

    def transform_prior(u):
        return np.array([1.25 * 800 ** u[0], *(10 * special.ndtri(u[1:3])), 5 * special.ndtri((1 + u[3]) / 2)])

    def compute_log_likelihood(x):
        period, sine, cosine, noise = x
        residuals = y - sine * np.sin(2 * np.pi * t / period) - cosine * np.cos(2 * np.pi * t / period)
        return -(residuals @ residuals / noise**2 + len(y) * np.log(2 * np.pi * noise**2)) / 2

    return _run_dynesty(compute_log_likelihood, transform_prior, 4, sample="rwalk")


def run_scipy_gumbel(directory):
    """dynesty, with a uniform prior on a box that holds the mass."""
    module = runpy.run_path(str(directory / "density.py"))
    dim = len(module["MIXING"])
    low, high = GUMBEL_BOUNDS
    return _run_dynesty(module["log_density"], lambda u: low + (high - low) * u, dim) + dim * np.log(high - low)


PEERS = {
    "grouped_means": ("NUTS and bridge", run_grouped_means),
    "long_regression": ("NUTS and bridge", run_long_regression),
    "sinusoid": ("dynesty", run_sinusoid),
    "sinusoid_with_decoy": ("dynesty", run_sinusoid),
    "scipy_gumbel": ("dynesty", run_scipy_gumbel),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _, case_name, case_directory = sys.argv
    print(float(PEERS[case_name][1](Path(case_directory))))
