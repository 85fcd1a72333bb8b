"""Large, multimodal and non-JAX targets with an exact log Z.

A case takes a generator for its data and a directory for its files, and returns a config's `target` and its log Z.
`HELD_OUT_CASES` were written before the estimator's thresholds were set. `TIMED_CASES` are timed against peers.
"""

import numpy as np
import pandas as pd
from scipy import special, stats


def _build_model(directory, rows, parameters, observed):
    pd.DataFrame(rows).to_csv(path := directory / "rows.csv", index=False)
    return {"type": "model", "data": str(path), "parameters": parameters, "observed": observed}


def _build_python_target(directory, source, **keys):
    (path := directory / "density.py").write_text(source)
    return {"type": "python", "function": f"{path}:log_density", **keys}


def _integrate_on_grid(log_integrand, *grids):
    """Return the log of the midpoint rule for `log_integrand`, whose axes are the even `grids`."""
    return special.logsumexp(log_integrand) + sum(np.log(grid[1] - grid[0]) for grid in grids)


def _compute_regression_log_z(design, y, prior_scale, noise):
    """Return log N(y; 0, noise² I + prior_scale² X Xᵀ). `design` is [..., columns, rows], and `noise` is a number."""
    projection = design @ y / noise**2
    precision = design @ design.mT / noise**2 + np.eye(design.shape[-2]) / prior_scale**2
    quadratic = y @ y / noise**2 - np.vecdot(projection, np.linalg.solve(precision, projection[..., None])[..., 0])
    log_det = np.linalg.slogdet(prior_scale**2 * precision)[1] + len(y) * np.log(2 * np.pi * noise**2)
    return -(quadratic + log_det) / 2


def make_homogeneous_studies(rng, directory, study_count=1_500):
    """A centered meta-analysis without heterogeneity, so the posterior extends into the funnel's neck."""
    errors = rng.uniform(0.5, 2, study_count)
    y = rng.normal(0.3, errors)
    parameters = {"mu": "Normal(0, 1)", "tau": "HalfNormal(1)", "theta": {"prior": "Normal(mu, tau)", "shape": len(y)}}
    target = _build_model(directory, {"y": y, "error": errors}, parameters, {"y": "Normal(theta, error)"})
    taus = np.arange(0.0005, 1, 0.001)
    precisions = 1 / (errors**2 + taus[:, None] ** 2)
    total = 1 + precisions.sum(axis=1)
    quadratic = precisions @ y**2 - (precisions @ y) ** 2 / total
    log_likelihood = (np.log(precisions / (2 * np.pi)).sum(axis=1) - np.log(total) - quadratic) / 2
    return target, _integrate_on_grid(log_likelihood + stats.halfnorm.logpdf(taus), taus)


def make_gamma_poisson_rates(rng, directory, unit_count=10_000):
    """10,000 skewed rates with an unknown prior rate. No Gaussian is within many nats of the posterior."""
    exposure = rng.uniform(2, 8, unit_count)
    counts = rng.poisson(exposure * rng.gamma(5, 1 / 2, unit_count))
    parameters = {"b": "Exponential(0.5)", "rate": {"prior": "Gamma(5, b)", "shape": unit_count}}
    target = _build_model(directory, {"k": counts, "t": exposure}, parameters, {"k": "Poisson(rate * t)"})
    grid = np.arange(1.8, 2.2, 0.002)
    log_likelihood = stats.nbinom.logpmf(counts, 5, grid[:, None] / (grid[:, None] + exposure)).sum(axis=1)
    return target, _integrate_on_grid(log_likelihood + stats.expon(scale=2).logpdf(grid), grid)


def make_spectral_line(rng, directory):
    """A line of unknown position, a thousandth as wide as its prior, beside a broad bump that is not in the model."""
    x = np.linspace(0, 1000, 1500)
    y = (
        4 * np.exp(-((x - rng.uniform(100, 400)) ** 2) / 0.5)
        + np.exp(-(((x - 700) / 60) ** 2))
        + rng.normal(0, 1, 1500)
    )
    parameters = {"center": "Uniform(0, 1000)", "height": "Normal(0, 5)", "level": "Normal(0, 5)"}
    observed = {"y": "Normal(level + height * exp(-(x - center) ** 2 / 0.5), 1)"}
    centers = np.arange(0.01, 1000, 0.02)
    log_likelihoods = []
    for chunk in np.array_split(centers, 50):
        line = np.exp(-((x - chunk[:, None]) ** 2) / 0.5)
        log_likelihoods.append(_compute_regression_log_z(np.stack([line, np.ones_like(line)], axis=1), y, 5, 1))
    log_z = _integrate_on_grid(np.concatenate(log_likelihoods) - np.log(1000), centers)
    return _build_model(directory, {"x": x, "y": y}, parameters, observed), log_z


def make_lattice_field(rng, directory, side=40):
    """A Gaussian Markov random field on a lattice, with an unknown precision and noise."""
    difference = np.diff(np.eye(side), axis=0)
    path_eigenvalues, basis = np.linalg.eigh(difference.T @ difference)
    eigenvalues = path_eigenvalues[:, None] + path_eigenvalues + 0.1
    y = basis @ rng.normal(0, eigenvalues**-0.5) @ basis.T + rng.normal(0, 0.5, (side, side))
    energy = "sum(diff(x, axis=0) ** 2) + sum(diff(x, axis=1) ** 2) + 0.1 * sum(x ** 2)"
    target = {
        "type": "density",
        "data": {"y": y.tolist()},
        "variables": {"a": {}, "b": {}, "x": {"shape": [side, side]}},
        "log_density": f"-(a ** 2 + b ** 2 + exp(-2 * a) * ({energy}) + exp(-2 * b) * sum((y - x) ** 2)) / 2"
        f" - {side**2} * (a + b)",
    }
    a = np.arange(-0.4, 0.4, 0.01)[:, None, None]
    b = np.arange(-2.5, 0, 0.01)[:, None]
    variances = np.exp(2 * a) / eigenvalues.ravel() + np.exp(2 * b)
    terms = np.square(basis.T @ y @ basis).ravel() / variances + np.log(variances * eigenvalues.ravel() / (2 * np.pi))
    return target, _integrate_on_grid(-(terms.sum(axis=-1, keepdims=True) + a**2 + b**2) / 2, a.ravel(), b.ravel())


def make_censored_lifetimes(rng, directory, row_count=1_000_000):
    """A million exponential lifetimes in three arms, of which a third are censored."""
    arm = rng.integers(3, size=row_count)
    lifetime = rng.exponential(1 / np.array([0.5, 0.6, 0.8])[arm]).round(4) + 1e-4
    rows = {"arm": arm, "t": np.minimum(lifetime, 2), "censored": (lifetime > 2).astype(int)}
    parameters = {"rate": {"prior": "Gamma(2, 1)", "shape": 3}}
    observed = {"t": "RightCensoredDistribution(Exponential(rate[arm]), censored)"}
    shapes = 2 + np.bincount(arm, 1 - rows["censored"])
    log_z = np.sum(special.gammaln(shapes) - shapes * np.log(1 + np.bincount(arm, rows["t"])))
    return _build_model(directory, rows, parameters, observed), log_z


def make_scipy_mixture(rng, directory):
    """Two separated Student-t modes in SciPy, with unequal masses and widths."""
    source = f"""
import numpy as np
from scipy import stats
FIRST = stats.multivariate_t({rng.normal(3, 1, 4).tolist()}, 0.2 * np.eye(4) + 0.1, df=5)
SECOND = stats.multivariate_t({rng.normal(-3, 1, 4).tolist()}, np.eye(4), df=8)
def log_density(x):
    return np.logaddexp(FIRST.logpdf(x) + np.log(2), SECOND.logpdf(x))
"""
    return _build_python_target(directory, source, dim=4), np.log(3)


def make_grouped_means(rng, directory, group_count=400, row_count=12_000):
    """A centered hierarchy with groups of unequal size."""
    group = np.sort(np.append(np.arange(group_count), rng.triangular(0, 0, group_count, row_count - group_count)))
    group = group.astype(int)
    y = rng.normal(0, 0.6, group_count)[group] + rng.normal(0, 1, row_count)
    parameters = {"noise": "HalfNormal(1)", "tau": "HalfNormal(1)", "u": {"prior": "Normal(0, tau)", "by": "group"}}
    target = _build_model(directory, {"group": group, "y": y}, parameters, {"y": "Normal(u[group], noise)"})
    sizes = np.bincount(group)
    means = np.bincount(group, y) / sizes
    noise = np.arange(0.93, 1.07, 0.002)[:, None]
    tau = np.arange(0.4, 0.85, 0.005)
    between = stats.norm.logpdf(means, 0, np.sqrt(tau[:, None] ** 2 + noise[..., None] ** 2 / sizes)).sum(axis=-1)
    within = np.sum((y - means[group]) ** 2) / noise**2 + (row_count - group_count) * np.log(2 * np.pi * noise**2)
    log_prior = stats.halfnorm.logpdf(noise) + stats.halfnorm.logpdf(tau)
    return target, _integrate_on_grid(between - (within + np.log(sizes).sum()) / 2 + log_prior, noise.ravel(), tau)


def make_long_regression(rng, directory, row_count=200_000):
    """A linear regression on three columns."""
    design = np.vstack([np.ones(row_count), rng.normal(size=(3, row_count))])
    y = rng.normal(rng.normal(size=4) @ design, 2)
    parameters = {"w": {"prior": "Normal(0, 5)", "shape": 4}, "noise": "HalfNormal(5)"}
    observed = {"y": "Normal(w[0] + w[1] * a + w[2] * b + w[3] * c, noise)"}
    noises = np.arange(1.97, 2.03, 0.001)
    log_likelihood = np.array([_compute_regression_log_z(design, y, 5, noise) for noise in noises])
    log_z = _integrate_on_grid(log_likelihood + stats.halfnorm(scale=5).logpdf(noises), noises)
    return _build_model(directory, dict(zip("abcy", [*design[1:], y])), parameters, observed), log_z


def make_sinusoid(rng, directory, decoy_amplitude=0):
    """A sinusoid of unknown period, at irregular times."""
    t = rng.uniform(0, 400, 80)
    y = 6 * np.cos(2 * np.pi * t / rng.uniform(3, 6)) + decoy_amplitude * np.sin(t / 40) + rng.normal(0, 2, len(t))
    parameters = {"P": "LogUniform(1.25, 1000)", "A": "Normal(0, 10)", "B": "Normal(0, 10)", "noise": "HalfNormal(5)"}
    observed = {"y": "Normal(A * sin(2 * pi * t / P) + B * cos(2 * pi * t / P), noise)"}
    frequencies = np.arange(0.00101, 0.8, 2e-5)
    noises = np.arange(1, 8, 0.1)
    phases = 2 * np.pi * np.outer(frequencies, t)
    design = np.stack([np.sin(phases), np.cos(phases)], axis=1)
    log_likelihood = np.array([_compute_regression_log_z(design, y, 10, noise) for noise in noises])
    log_prior = stats.halfnorm(scale=5).logpdf(noises)[:, None] - np.log(frequencies * np.log(800))
    target = _build_model(directory, {"t": t, "y": y}, parameters, observed)
    return target, _integrate_on_grid(log_likelihood + log_prior, noises, frequencies)


def make_sinusoid_with_decoy(rng, directory):
    """A weaker signal of long period has a far wider basin of attraction."""
    return make_sinusoid(rng, directory, decoy_amplitude=4)


def make_scipy_gumbel(rng, directory, dim=5):
    """Linearly mixed Gumbel variables in SciPy. Under 1e-5 of the mass is outside [-20, 30]^5."""
    mixing = np.eye(dim) + rng.normal(0, 0.15, (dim, dim))
    source = f"""
import numpy as np
from scipy import stats
MIXING = np.array({mixing.tolist()})
def log_density(x):
    return stats.gumbel_r.logpdf(MIXING @ (np.asarray(x) - 3)).sum()
"""
    return _build_python_target(directory, source, dim=dim), -np.linalg.slogdet(mixing)[1]


def _index_by_name(*cases):
    return {case.__name__.removeprefix("make_"): case for case in cases}


HELD_OUT_CASES = _index_by_name(
    make_homogeneous_studies,
    make_gamma_poisson_rates,
    make_spectral_line,
    make_lattice_field,
    make_censored_lifetimes,
    make_scipy_mixture,
)
TIMED_CASES = _index_by_name(
    make_grouped_means, make_long_regression, make_sinusoid, make_sinusoid_with_decoy, make_scipy_gumbel
)
