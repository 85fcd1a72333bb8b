"""The peer methods, at their usual settings. Each runs in its own process and prints its result as one line of JSON.

    python peers.py PEER ARGUMENT

This file runs under Python 3.14. Each peer imports its own libraries, so that its time includes no others.
"""

import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np


def _estimate_log_ratio(classifier, directory, encode_rows):
    """Fit `classifier` to q.csv and p.csv in `directory`, and return its log ratio at each row of test.csv."""
    import pandas as pd

    q, p, test = (pd.read_csv(Path(directory, f"{name}.csv")) for name in ("q", "p", "test"))
    rows = encode_rows(pd.concat([q, p, test], ignore_index=True))
    classifier.fit(rows[: -len(test)], np.arange(len(q) + len(p)) < len(q))
    probabilities = classifier.predict_proba(rows[-len(test) :]).clip(1e-15)
    return (np.log(probabilities[:, 1] / probabilities[:, 0]) - np.log(len(q) / len(p))).tolist()


def _encode_as_numbers(rows):
    """Return standardized numbers, indicators of missing values, and one-hot categories."""
    import pandas as pd

    numbers = rows.select_dtypes("number")
    standardized = ((numbers - numbers.mean()) / numbers.std()).fillna(0)
    columns = pd.concat([standardized, numbers.isna(), rows.drop(columns=numbers.columns)], axis=1)
    return pd.get_dummies(columns).to_numpy(float)


def _encode_text_as_categories(rows):
    text_names = rows.select_dtypes(exclude="number").columns
    return rows.fillna(dict.fromkeys(text_names, "")).astype(dict.fromkeys(text_names, "category"))


def run_logistic_regression(directory):
    """Return the log ratios of scikit-learn's logistic regression for the case in `directory`."""
    from sklearn.linear_model import LogisticRegression

    return _estimate_log_ratio(LogisticRegression(max_iter=1000), directory, _encode_as_numbers)


def run_mlp(directory):
    """Return the log ratios of scikit-learn's multilayer perceptron for the case in `directory`."""
    from sklearn.neural_network import MLPClassifier

    classifier = MLPClassifier((128, 128), early_stopping=True, random_state=0)
    return _estimate_log_ratio(classifier, directory, _encode_as_numbers)


def run_boosted_trees(directory):
    """Return the log ratios of scikit-learn's gradient boosting for the case in `directory`."""
    from sklearn.ensemble import HistGradientBoostingClassifier

    classifier = HistGradientBoostingClassifier(max_iter=1000, early_stopping=True, random_state=0)
    return _estimate_log_ratio(classifier, directory, _encode_text_as_categories)


def run_catboost(directory):
    """Return the log ratios of CatBoost for the case in `directory`."""
    import pandas as pd
    from catboost import CatBoostClassifier

    text_names = list(pd.read_csv(Path(directory, "q.csv"), nrows=1000).select_dtypes(exclude="number").columns)
    classifier = CatBoostClassifier(cat_features=text_names, verbose=0, allow_writing_files=False)
    return _estimate_log_ratio(classifier, directory, _encode_text_as_categories)


def _load_model(case_name):
    import evidence_cases
    import latent_variable_cases
    import numpyro

    numpyro.enable_x64()
    return (evidence_cases.CASES | latent_variable_cases.CASES)[case_name].model


def run_svi(case_name):
    """Return the ELBO of NumPyro's full-rank Gaussian guide for the evidence case `case_name`."""
    import jax
    from numpyro import infer, optim

    model = _load_model(case_name)
    key = jax.random.key(0)
    guide = infer.autoguide.AutoMultivariateNormal(model)
    fit = infer.SVI(model, guide, optim.Adam(1e-2), infer.Trace_ELBO()).run(key, 10_000, progress_bar=False)
    return -float(infer.Trace_ELBO(2000).loss(key, fit.params, model, guide))


def run_nuts_bridge(case_name):
    """Return `estimate_log_z_nuts_bridge` of the evidence case `case_name`."""
    return estimate_log_z_nuts_bridge(_load_model(case_name))


def estimate_log_z_nuts_bridge(model):
    """Return log Z of the NumPyro `model`, by bridge sampling between four NUTS chains and a Gaussian.

    The Gaussian is fitted to the first half of each chain, and the bridge uses the second half.
    """
    import jax
    from jax.flatten_util import ravel_pytree
    from numpyro import infer
    from scipy import optimize, special, stats

    key = jax.random.key(0)
    model_info = infer.util.initialize_model(jax.random.split(key, 4), model)
    _, unravel = ravel_pytree(jax.tree.map(lambda z: z[0], model_info.param_info.z))
    initial_positions = jax.vmap(lambda z: ravel_pytree(z)[0])(model_info.param_info.z)

    def compute_potential(x):
        return model_info.potential_fn(unravel(x))

    settings = {"num_warmup": 1000, "num_samples": 5000, "num_chains": 4, "chain_method": "vectorized"}
    mcmc = infer.MCMC(infer.NUTS(potential_fn=compute_potential), progress_bar=False, **settings)
    mcmc.run(key, init_params=initial_positions)
    halves = np.split(np.asarray(mcmc.get_samples(group_by_chain=True)), 2, axis=1)
    fit_samples, posterior_samples = (half.reshape(-1, initial_positions.shape[1]) for half in halves)
    proposal = stats.multivariate_normal(fit_samples.mean(0), np.cov(fit_samples.T))
    compute_potentials = jax.jit(lambda x: jax.lax.map(compute_potential, x, batch_size=100))  # bounds the memory
    posterior_log_weights, proposal_log_weights = (
        -np.asarray(compute_potentials(x)) - proposal.logpdf(x)
        for x in (posterior_samples, proposal.rvs(len(posterior_samples), random_state=0))
    )

    def compute_bridge_residual(log_z):
        return special.expit(proposal_log_weights - log_z).sum() - special.expit(log_z - posterior_log_weights).sum()

    return optimize.brentq(
        compute_bridge_residual, posterior_log_weights.min() - 1e3, posterior_log_weights.max() + 1e3
    )


def _read_x_and_y(path):
    import pandas as pd

    table = pd.read_csv(path)
    return (table.filter(regex=f"^{prefix}").to_numpy() for prefix in "xy")


def run_sklearn_mi(path):
    """Return scikit-learn's mutual information of the table at `path`, summed over pairs of single columns."""
    from sklearn.feature_selection import mutual_info_regression

    x, y = _read_x_and_y(path)
    return float(sum(mutual_info_regression(x, column, random_state=0).sum() for column in y.T))


def run_ksg(path, neighbor_count=10):
    """Return Kraskov, Stögbauer and Grassberger's first estimator of the table at `path`, with k = `neighbor_count`."""
    from scipy import spatial, special, stats

    x, y = map(stats.zscore, _read_x_and_y(path))
    joint = np.hstack([x, y])
    radius = spatial.KDTree(joint).query(joint, neighbor_count + 1, p=np.inf)[0][:, -1] * (1 - 1e-12)
    counts = [spatial.KDTree(side).query_ball_point(side, radius, p=np.inf, return_length=True) for side in (x, y)]
    return float(special.digamma([neighbor_count, len(x)]).sum() - special.digamma(counts).sum(axis=0).mean())


def time_torch_training(step_count):
    """Return the seconds that PyTorch takes for `step_count` steps of ddre's default network.

    The network has 15 inputs and two SiLU layers of 48, and is trained by Adam on batches of 256.
    """
    import torch
    from torch import nn

    inputs = torch.randn(15_000, 15)
    labels = torch.randint(2, (15_000,)).float()
    network = nn.Sequential(nn.Linear(15, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1))
    optimizer = torch.optim.Adam(network.parameters(), 1e-2, fused=True)
    start_time = time.perf_counter()
    for indices in torch.randint(len(inputs), (int(step_count), 256)):
        optimizer.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(network(inputs[indices])[:, 0], labels[indices]).backward()
        optimizer.step()
    return time.perf_counter() - start_time


PEERS = {
    "logistic": run_logistic_regression,
    "network": run_mlp,
    "boosted_trees": run_boosted_trees,
    "catboost": run_catboost,
    "svi": run_svi,
    "nuts_bridge": run_nuts_bridge,
    "sklearn_mi": run_sklearn_mi,
    "ksg": run_ksg,
    "torch_seconds": time_torch_training,
}

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _, peer_name, argument = sys.argv
    print(json.dumps(PEERS[peer_name](argument)))
