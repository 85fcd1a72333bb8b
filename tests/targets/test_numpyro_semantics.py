"""Evidence by quadrature of the built density, for each way in which a model can nest, mask or saturate."""

from concurrent.futures import ThreadPoolExecutor

import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
from numpyro import distributions as dist
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from scipy import integrate, special, stats

from ddre_cli import BadInput
from ddre_cli.config.elbo import ElboConfig
from ddre_cli.config.validation import validate_config
from ddre_cli.runtime.precision import use_float64
from ddre_cli.sweeps.bayes_factors import compute_bayes_factors
from ddre_cli.targets.factory import build_numpyro_problem, build_problem
from ddre_cli.targets.log_probability import compute_log_probability
from ddre_cli.targets.model_data import read_conditioning_values
from ddre_cli.targets.variables import Variables


def build_target(**target):
    return build_problem(validate_config(ElboConfig, {"target": target}, "test").target, read_conditioning_values(None))


def build_model(parameters, observed=None, data=None, **keys):
    return build_target(type="model", parameters=parameters, observed=observed or {}, data=data, **keys)


def build_numpyro(model):
    return build_numpyro_problem(model, {}, "model")


def integrate_density(problem):
    """The trapezoid rule in asinh(u), which resolves unit scales and reaches |u| = 8e4."""
    dim = problem.density.dim
    axis = np.linspace(-12, 12, 12_000 if dim == 1 else 400)
    grid = np.stack(np.meshgrid(*[axis] * dim), axis=-1).reshape(-1, dim)
    log_values = problem.density.log_prob(np.sinh(grid)) + np.log(np.cosh(grid)).sum(axis=1)
    return special.logsumexp(log_values) + dim * np.log(axis[1] - axis[0])


@pytest.mark.parametrize(
    "prior",
    [
        "Gamma(0.001, 0.001)",
        "InverseGamma(0.001, 0.001)",
        "Chi2(0.01)",
        "Beta(0.001, 0.01)",
        "BetaProportion(0.3, 0.01)",
        "Dirichlet([0.01, 0.02, 0.01])",
        "LogNormal(0, 1000)",
        "Weibull(2, 0.005)",
        "Pareto(2, 0.001)",
        "StudentT(1e30, 1, 2)",
        "TruncatedNormal(0, 1, low=1, high=inf)",
        "TruncatedNormal(0, 1, low=[-inf, 0], high=[1, inf])",
        "TruncatedNormal(-50, 1, low=0)",
        "Mixture(Categorical([0.5, 0.5]), [Uniform(4, 6), Uniform(0, 10)])",
        "Mixture(Categorical([0.5, 0.5]), [DiscreteUniform(1, 2), DiscreteUniform(0, 5)])",
        "ZeroInflatedDistribution(DiscreteUniform(1, 3), gate=0.3)",
        "TransformedDistribution(Normal(0, 1), [ExpTransform(), AffineTransform(1, 2)])",
        "TransformedDistribution(Beta(2, 2), AffineTransform(-1, 2))",
        "FoldedDistribution(Uniform(-1, 2))",
        "Delta(2.0)",
    ],
)
def test_prior_integrates_to_one(prior):
    assert integrate_density(build_model({"t": prior})) == pytest.approx(0, abs=2e-3)


def integrate_function(function):
    return np.log(integrate.quad(function, 0, 1)[0])


@pytest.mark.parametrize(
    ("parameters", "likelihood", "y", "expected"),
    [
        ({"r": "Gamma(0.001, 0.001)"}, "Poisson(r)", [0] * 12, 0.001 * np.log(0.001 / 12.001)),
        ({"p": "Beta(0.01, 0.01)"}, "Binomial(9, p)", 9, stats.betabinom.logpmf(9, 9, 0.01, 0.01)),
        ({"p": "Dirichlet(0.01 * ones(3))"}, "Categorical(p)", [0, 0], np.log(1.01 / 1.03 / 3)),
        (
            {"w": "Beta(1, 1)"},
            "Mixture(Categorical([1 - w, w]), [Uniform(4, 6), Uniform(0, 10)])",
            [1, 5],
            integrate_function(lambda w: w / 10 * (w / 10 + (1 - w) / 2)),
        ),
        (
            {"m": "Uniform(-1, 1)"},
            "ZeroInflatedDistribution(Poisson(m), gate=0.3)",
            [0, 0],
            integrate_function(lambda m: (0.3 + 0.7 * np.exp(-m)) ** 2 / 2),
        ),
        (
            {"s": "Uniform(0, 1)"},
            "TransformedDistribution(LogNormal(0, 1), AffineTransform(s, 1))",
            0.6,
            np.log(stats.lognorm.cdf(0.6, 1)),
        ),
        (
            {"n": "DiscreteUniform(1, 3)", "k": "Binomial(2 * n, 0.5)"},
            "Normal(k, 1)",
            4.2,
            np.log(sum(stats.binom.pmf(k, n, 0.5) * stats.norm.pdf(4.2, k) / 3 for n in (2, 4, 6) for k in range(7))),
        ),
        ({"p": "Dirichlet(ones(2))"}, "Multinomial([3, 2], p)", [[2, 1], [1, 1]], np.log(6) + special.betaln(4, 3)),
        ({"m": "Normal(0, 1)", "d": "Delta(2 * m)"}, "Normal(d, 1)", 1, stats.norm.logpdf(1, 0, 5**0.5)),
    ],
)
def test_evidence_matches_closed_form(parameters, likelihood, y, expected):
    problem = build_model(parameters, {"y": likelihood}, {"y": y})
    assert integrate_density(problem) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("concentration", [1e9, 1e17, 1e140])
@pytest.mark.parametrize(
    ("make_distribution", "value", "expected"),
    [
        (lambda c: dist.NegativeBinomial2(8.0, c), 5, stats.poisson.logpmf(5, 8)),
        (lambda c: dist.HurdleNegativeBinomial2(0.5, 8.0, c), 5, stats.poisson.logpmf(5, 8) - np.log(2 - 2 / np.e**8)),
        (lambda c: dist.BetaBinomial(0.3 * c, 0.7 * c, 9), 5, stats.binom.logpmf(5, 9, 0.3)),
        (lambda c: dist.DirichletMultinomial(c * np.array([0.3, 0.7]), 9), [5, 4], stats.binom.logpmf(5, 9, 0.3)),
        (lambda c: dist.StudentT(c), 1.5, stats.norm.logpdf(1.5)),
    ],
)
def test_large_concentration_reaches_the_limiting_distribution(make_distribution, value, expected, concentration):
    log_probability = compute_log_probability(make_distribution(concentration), np.array(value))
    assert log_probability == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"c": "HurdleGamma(0.5, 2, 1)"}, "point mass"),
        ({"r": "Uniform(1, 5)", "k": "DiscreteUniform(0, floor(r))"}, "'k' depends on a continuous"),
    ],
)
def test_prior_without_a_density_is_refused(parameters, message):
    with pytest.raises(BadInput, match=message):
        build_model(parameters)


def test_multinomial_counts_must_match_the_total():
    problem = build_model({"p": "Dirichlet(ones(2))"}, {"y": "Multinomial(10, p)"}, {"y": [7, 4]})
    assert integrate_density(problem) == -np.inf


@pytest.mark.parametrize("is_discrete", [False, True])
def test_obs_mask_marginalizes_missing_values(is_discrete):
    y = np.where(np.arange(40) < 2, np.nan, 1.0) if is_discrete else np.array([0.5])

    def model():
        if is_discrete:
            likelihood = dist.Bernoulli(numpyro.sample("p", dist.Beta(1, 1)))
            with numpyro.plate("rows", len(y)):
                numpyro.sample("y", likelihood, obs=y, obs_mask=~np.isnan(y))
        else:
            numpyro.sample("y", dist.Gamma(2, 1), obs=np.array([0.5, np.nan]), obs_mask=np.array([True, False]))

    problem = build_numpyro(model)
    expected = -np.log(39) if is_discrete else stats.gamma.logpdf(0.5, 2)
    assert integrate_density(problem) == pytest.approx(expected, abs=2e-3)
    assert problem.comparison_metrics["proper_prior"]
    assert problem.comparison_metrics["observations"]["count"] == (38 if is_discrete else 1)


def test_scan_sums_discrete_sites_and_integrates_continuous_ones(rng):
    y = np.array([0.5, 1.5])

    def step(previous, observation):
        x = numpyro.sample("x", dist.Normal(previous, 1.0))
        numpyro.sample("y", dist.Normal(x + numpyro.sample("k", dist.Bernoulli(0.5)), 1.0), obs=observation)
        return x, None

    problem = build_numpyro(lambda: scan(step, 0.0, jnp.asarray(y)))
    likelihoods = stats.multivariate_normal(cov=[[2, 1], [1, 3]]).pdf(y - np.array(list(np.ndindex(2, 2))))
    assert integrate_density(problem) == pytest.approx(np.log(likelihoods.mean()), abs=2e-3)
    assert problem.density.sample_initial_points(rng, 500).std(axis=0) == pytest.approx([1, 2**0.5], rel=0.15)


def test_site_shape_may_be_a_numpy_integer():
    problem = build_numpyro(lambda: numpyro.sample("u", dist.Normal(0, 1).expand([np.int64(2)])))
    assert [type(size) for size in problem.variables.specs[0].shape] == [int]


def get_comparison_metrics(prior=None, likelihood=None, y=(1.0, 0.0, 0.0), mask=True):
    def model():
        m = numpyro.sample("m", prior or dist.Normal())
        with numpyro.plate("rows", 3), handlers.mask(mask=mask):
            numpyro.sample("y", likelihood(m) if likelihood else dist.Normal(m), obs=np.array(y))

    return build_numpyro(model).comparison_metrics


@pytest.mark.parametrize(
    "prior",
    [
        dist.TransformedDistribution(
            dist.ImproperUniform(dist.constraints.real, (), ()), dist.transforms.ExpTransform()
        ),
        dist.Normal().mask(False).expand([3]),
        dist.Normal().expand([3]).mask(np.array([True, False, True])),
        dist.Bernoulli(0.5).mask(False),
    ],
)
def test_wrapped_improper_prior_is_detected(prior):
    assert not get_comparison_metrics(prior)["proper_prior"]


@pytest.mark.parametrize(
    ("change", "is_comparable"),
    [
        ({"likelihood": dist.Cauchy}, True),
        ({"y": (0.0, 1.0, 0.0)}, False),
        ({"mask": np.array([True, True, False])}, False),
        ({"likelihood": lambda m: dist.Normal(m).mask(False)}, False),
    ],
)
def test_bayes_factor_requires_the_same_observations(change, is_comparable):
    def make_run(metrics):
        observations = {f"observations.{key}": value for key, value in metrics["observations"].items()}
        return [{"log_z": -3.0, "proper_prior": metrics["proper_prior"], **observations}]

    runs = {"base": make_run(get_comparison_metrics()), "changed": make_run(get_comparison_metrics(**change))}
    models, _ = compute_bayes_factors(runs)
    assert (models is not None) == is_comparable


@pytest.mark.parametrize(
    ("cells", "levels"),
    [("- - + -", ["-", "+"]), ("False false TRUE False", [False, True]), ("0 0 1 0", [False, True])],
)
def test_declared_levels_are_observed(tmp_path, cells, levels):
    path = tmp_path / "rows.csv"
    path.write_text("row,y\n" + "".join(f"{index},{cell}\n" for index, cell in enumerate(cells.split())))
    problem = build_model({"p": "Beta(1, 1)"}, {"y": "Bernoulli(p)"}, str(path), levels={"y": levels})
    assert integrate_density(problem) == pytest.approx(special.betaln(2, 4))


def test_column_does_not_shadow_a_constant_of_another_case(tmp_path):
    (path := tmp_path / "rows.csv").write_text("E,y\n2,1\n2,1\n")
    problem = build_target(type="density", variables={"x": {}}, log_density="sum(E) * e - abs(x)", data=str(path))
    assert integrate_density(problem) == pytest.approx(4 * np.e + np.log(2), abs=1e-3)


def test_infinite_bound_means_no_bound():
    variables = {"x": {"lower": [0, -np.inf], "upper": np.inf}}
    problem = build_target(type="density", variables=variables, log_density="-sum(x ** 2)")
    assert integrate_density(problem) == pytest.approx(np.log(np.pi / 2), abs=1e-3)


def test_half_infinite_support_has_a_spec(rng):
    variables = build_model({"t": "TruncatedNormal(0, 1, low=1, high=inf)"}).variables
    u = rng.normal(size=(5, 1))
    decoded = Variables.from_specs(variables.names, variables.specs).constrain_points(rng, u, np.zeros(0))
    np.testing.assert_allclose([decoded, variables.constrain_points(rng, u, np.zeros(0))], [1 + np.exp(u)] * 2)


def test_threads_do_not_share_numpyro_state():
    def compute_evidence(scale):
        with use_float64():
            parameters = {"m": f"Normal(0, {scale})"} | {f"d{index}": "Delta(m)" for index in range(10)}
            return integrate_density(build_model(parameters, {"y": "Normal(m, 1)"}, {"y": 0}))

    with numpyro.validation_enabled(), ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compute_evidence, [1, 2])) == pytest.approx(stats.norm.logpdf(0, 0, np.sqrt([2, 5])))
        with pytest.raises(ValueError, match="invalid scale"):
            dist.Normal(0, -1)
