"""Two-sample problems whose true log ratio is known. Each value of `CASES` maps a NumPy generator to a `RatioCase`."""

from importlib import resources
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats

TEST_ROW_COUNT = 2000  # per sample
POPULATION_SIZE = 200_000


class RatioCase(NamedTuple):
    """Training rows of q and p, held-out rows, the true log ratio [len(test)] at those, and the true KL."""

    q: pd.DataFrame
    p: pd.DataFrame
    test: pd.DataFrame
    log_ratio: np.ndarray
    kl: float


def _split_population(rng, rows, logits, training_count):
    """Assign each of `rows` to q with probability sigmoid(logits), and hold out the rows after `training_count`."""
    q_probability = special.expit(np.asarray(logits, float))
    log_ratio = special.logit(q_probability) - special.logit(q_probability.mean())
    is_q = rng.random(len(rows)) < q_probability
    indices = rng.permutation(len(rows))[: training_count + 2 * TEST_ROW_COUNT]
    training_indices, test_indices = np.split(indices, [training_count])
    q, p = (rows.iloc[training_indices[mask[training_indices]]] for mask in (is_q, ~is_q))
    kl = np.average(log_ratio, weights=q_probability)
    return RatioCase(q, p, rows.iloc[test_indices], log_ratio[test_indices], kl)


def _sample_distributions(rng, q, p, q_count, p_count):
    """Sample `q_count` and `p_count` training rows of the SciPy distributions `q` and `p`, and test rows of both."""

    def sample_rows(distribution, row_count):
        return distribution.rvs(row_count, random_state=rng).reshape(row_count, -1)

    def compute_log_ratio(x):
        return np.ravel(q.logpdf(x) - p.logpdf(x))

    test = np.concatenate([sample_rows(q, TEST_ROW_COUNT), sample_rows(p, TEST_ROW_COUNT)])
    frames = [pd.DataFrame(x).add_prefix("x") for x in (sample_rows(q, q_count), sample_rows(p, p_count), test)]
    return RatioCase(*frames, compute_log_ratio(test), compute_log_ratio(sample_rows(q, POPULATION_SIZE)).mean())


def _generate_gamma(rng):
    return _sample_distributions(rng, stats.gamma(4, scale=0.8), stats.gamma(2), 200, 200)


def _generate_student_t(rng):
    shape = 0.3 + 0.7 * np.eye(30)
    q = stats.multivariate_t(np.append(np.full(4, 0.4), np.zeros(26)), shape, df=6)
    p = stats.multivariate_t(np.zeros(30), shape, df=6)
    return _sample_distributions(rng, q, p, 3000, 5000)


def _generate_checkerboard(rng):
    rows = pd.DataFrame(rng.uniform(-3, 3, (POPULATION_SIZE, 4))).add_prefix("x")
    return _split_population(rng, rows, 1.5 * np.sin(1.5 * rows.x0) * np.sin(1.5 * rows.x1), 16_000)


def _generate_shell(rng):
    rows = pd.DataFrame(rng.normal(size=(POPULATION_SIZE, 5))).add_prefix("x")
    return _split_population(rng, rows, 2.5 * np.exp(-2 * (np.linalg.norm(rows, axis=1) - 2) ** 2) - 1.5, 10_000)


def _generate_shop(rng):
    """Counts, a zero-inflated amount, missing values, and 40 stores with small random effects."""
    store_effects = np.random.default_rng(5).normal(0, 0.35, 40)
    store = rng.integers(40, size=POPULATION_SIZE)
    visits = rng.poisson(3, POPULATION_SIZE)
    spend = np.where(rng.random(POPULATION_SIZE) < 0.6, 0, rng.lognormal(3 + 0.1 * visits, 1)).round(2)
    age = np.where(rng.random(POPULATION_SIZE) < 0.1, np.nan, rng.integers(18, 80, POPULATION_SIZE))
    rows = pd.DataFrame({"store": [f"s{index}" for index in store], "visits": visits, "spend": spend, "age": age})
    logits = store_effects[store] + 0.2 * np.log1p(spend) - 0.15 * visits + 0.8 * (age < 30)
    return _split_population(rng, rows, logits, 12_000)


def _generate_collisions(rng):
    """Two particles' momenta and angles. q has a peak in their invariant mass, and larger momenta."""
    pt = 20 + rng.gamma(2, 12, (2, POPULATION_SIZE))
    eta = rng.normal(0, 1.1, (2, POPULATION_SIZE))
    phi = rng.uniform(-np.pi, np.pi, POPULATION_SIZE)
    mass = np.sqrt(2 * pt[0] * pt[1] * (np.cosh(eta[0] - eta[1]) - np.cos(phi)))
    rows = pd.DataFrame({"pt1": pt[0], "pt2": pt[1], "eta1": eta[0], "eta2": eta[1], "dphi": phi})
    logits = 1.2 * np.exp(-(((mass - 91) / 25) ** 2)) + 0.8 * np.log(pt.sum(axis=0) / 90)
    return _split_population(rng, rows, logits, 30_000)


def _generate_embeddings(rng):
    """64 columns near a 6-dimensional manifold, with a shift along it."""
    decoder_rng = np.random.default_rng(7)
    latent = rng.normal(size=(60_000, 6))
    decoded = np.tanh(latent @ decoder_rng.normal(0, 0.5, (6, 64)) + decoder_rng.normal(0, 0.5, 64))
    rows = pd.DataFrame(decoded + rng.normal(0, 0.02, decoded.shape)).add_prefix("e")
    return _split_population(rng, rows, 0.7 * latent[:, 0] + 0.4 * latent[:, 1] * latent[:, 2], 8000)


def _generate_survey(rng):
    """Twelve correlated answers on five-point scales, each with a small shift."""
    answers = np.digitize(rng.normal(size=(50_000, 1)) * 0.7 + rng.normal(0, 0.7, (50_000, 12)), [-1.2, -0.4, 0.4, 1.2])
    slopes = np.random.default_rng(8).normal(0, 0.2, 12)
    return _split_population(rng, pd.DataFrame(answers).add_prefix("item"), (answers - 2) @ slopes, 2000)


def _split_penguins(rng):
    """The bundled Palmer penguins."""
    rows = pd.read_csv(resources.files("ddre_cli.examples") / "penguins.csv").dropna(subset="body_mass_g")
    return _split_population(rng, rows, (rows.body_mass_g - 4200) / 700 - 1.0 * (rows.island == "Dream"), 240)


def _split_cancer(rng):
    """The Wisconsin diagnostic table (Street, Wolberg and Mangasarian 1993), as scikit-learn ships it."""
    from sklearn.datasets import load_breast_cancer

    rows = load_breast_cancer(as_frame=True).data
    logits = stats.zscore(np.log(rows["mean area"])) - 0.7 * stats.zscore(rows["mean texture"])
    return _split_population(rng, rows, logits, 420)


def _split_diabetes(rng):
    """The table of Efron, Hastie, Johnstone and Tibshirani (2004), as scikit-learn ships it."""
    from sklearn.datasets import load_diabetes

    rows = load_diabetes(as_frame=True, scaled=False).data
    return _split_population(rng, rows, 0.8 * stats.zscore(rows.age) + 0.8 * (rows.bmi > 28) - 0.3, 340)


def _split_digits(rng):
    """8 × 8 images of digits (Alpaydin and Kaynak 1998). q has a higher intensity, centered further to the left."""
    from sklearn.datasets import load_digits

    images = load_digits().images
    intensity = images.sum(axis=(1, 2))
    centroid = images.sum(axis=1) @ np.arange(8) / intensity
    rows = pd.DataFrame(images.reshape(-1, 64)).add_prefix("pixel")
    return _split_population(rng, rows, 0.7 * stats.zscore(intensity) - 0.7 * stats.zscore(centroid), 1400)


CASES = {
    "gamma_200": _generate_gamma,
    "student_30": _generate_student_t,
    "checkerboard": _generate_checkerboard,
    "shell": _generate_shell,
    "shop": _generate_shop,
    "collisions": _generate_collisions,
    "embeddings": _generate_embeddings,
    "survey": _generate_survey,
    # Real rows, split by a known rule.
    "penguins": _split_penguins,
    "cancer": _split_cancer,
    "diabetes": _split_diabetes,
    "digits": _split_digits,
}
