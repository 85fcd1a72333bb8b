"""The tables of estimation errors, on cases with known answers."""

import conditional_cases
import evidence_cases
import numpy as np
import pandas as pd
import ratio_cases
from harness import (
    BENCHMARK_DIRECTORY,
    format_estimate,
    make_temporary_directory,
    print_header,
    print_row,
    run_ddre,
    run_peer,
)
from scipy import spatial, special, stats

import ddre_cli

RATIO_PEERS = ("logistic", "network", "boosted_trees", "catboost")
ENTROPY_NEIGHBOR_COUNT = 5


def _write_ratio_case(case):
    """Return a directory with the tables of `case`, and the config that compares its q and p."""
    directory = make_temporary_directory()
    for name in ("q", "p", "test"):
        getattr(case, name).to_csv(directory / f"{name}.csv", index=False)
    return directory, {side: {"type": "file", "path": str(directory / f"{side}.csv")} for side in "qp"}


def print_ratio_errors():
    """Print the mean absolute error of the log ratio on held-out rows, for ddre and for each peer."""
    print_header("case", "ddre", *RATIO_PEERS, "gain", "kl", "true KL", "ddre s", "CatBoost s")
    gains = []
    for name, generate_case in ratio_cases.CASES.items():
        case = generate_case(np.random.default_rng(0))
        directory, config = _write_ratio_case(case)
        run_ddre("ratio", config | {"seed": 1})  # fills the compilation cache
        metrics, seconds = run_ddre("ratio", config | {"seed": 0})
        log_ratio = ddre_cli.load(metrics["out"]).apply(directory / "test.csv")["log_ratio"].to_numpy()
        error = np.abs(log_ratio - case.log_ratio).mean()
        peer_log_ratios, peer_seconds = zip(*(run_peer(peer, directory) for peer in RATIO_PEERS))
        peer_errors = [np.abs(values - case.log_ratio).mean() for values in peer_log_ratios]
        gains.append(min(peer_errors) / error)
        print_row(
            name,
            error,
            *peer_errors,
            f"{gains[-1]:.1f}x",
            format_estimate(metrics, "kl"),
            case.kl,
            f"{seconds:.1f}",
            f"{peer_seconds[RATIO_PEERS.index('catboost')]:.1f}",
        )
    print(f"\nGeometric mean gain over each case's best peer: {stats.gmean(gains):.2f}x")


def print_evidence_errors():
    """Print the error of log Z for ddre, for NumPyro's SVI, and for NUTS with bridge sampling."""
    print_header(
        "model", "ddre, worst of 3 seeds", "its se", "log Z - ELBO", "SVI", "NUTS and bridge", "ddre s", "NUTS s"
    )
    for name, case in evidence_cases.CASES.items():
        true_log_z = case.compute_log_z()
        target = {"type": "numpyro", "function": f"{BENCHMARK_DIRECTORY / 'evidence_cases.py'}:{case.model.__name__}"}
        all_metrics, all_seconds = zip(*(run_ddre("elbo", {"target": target, "seed": seed}) for seed in range(3)))
        errors = [np.inf if metrics["log_z"] is None else abs(metrics["log_z"] - true_log_z) for metrics in all_metrics]
        worst = all_metrics[np.argmax(errors)]
        svi_elbo, _ = run_peer("svi", name)
        bridge_log_z, nuts_seconds = run_peer("nuts_bridge", name)
        print_row(
            name,
            "null" if worst["log_z"] is None else worst["log_z"] - true_log_z,
            worst["log_z_se"],
            true_log_z - worst["elbo"],
            svi_elbo - true_log_z,
            bridge_log_z - true_log_z,
            f"{all_seconds[-1]:.1f}",
            f"{nuts_seconds:.1f}",
        )


def _estimate_whitened_entropy(samples):
    """Return the nearest-neighbor entropy of whitened `samples` [n, d], up to a constant that depends on n and d."""
    whitened = (samples - samples.mean(0)) @ np.linalg.inv(np.linalg.cholesky(np.cov(samples.T))).T
    distances, _ = spatial.KDTree(whitened).query(whitened, ENTROPY_NEIGHBOR_COUNT + 1, eps=0.1, workers=-1)
    return samples.shape[1] * np.log(distances[:, -1]).mean()


def _estimate_kl(samples, log_posterior):
    """Return the KL of the distribution of `samples` [n, d] from a posterior, given its log density [n] at them.

    The entropy estimate is biased in many dimensions, so it is taken relative to the same estimate for a Gaussian.
    """
    gaussian_samples = np.random.default_rng(0).normal(size=samples.shape)
    negentropy = _estimate_whitened_entropy(gaussian_samples) - _estimate_whitened_entropy(samples)
    entropy = stats.multivariate_normal(cov=np.cov(samples.T)).entropy() - negentropy
    return -entropy - log_posterior.mean()


def print_implicit_errors():
    """Print the errors of the implicit family's posteriors and log Z(y)."""
    print_header("model", "worst KL of q, 5 seeds", "worst log Z error", "restarts", "fit s")
    for name, case in conditional_cases.CASES.items():
        conditioning_values = case.config["given"]["y"]
        true_log_zs = [case.compute_log_z(y) for y in conditioning_values]
        kls = []
        log_z_errors = []
        restart_count = 0
        for seed in range(5):
            metrics, fit_seconds = run_ddre("elbo", case.config | {"seed": seed})
            restart_count += metrics["restarts"]
            result = ddre_cli.load(metrics["out"])
            sample_count = 30_000 if metrics["dim"] <= 2 else 5_000  # neighbor search is slow in many dimensions
            samples = result.sample(sample_count).to_numpy().reshape(len(conditioning_values), sample_count, -1)
            log_zs = result.tables["conditional"]["log_z"]
            for y, x, log_z, true_log_z in zip(conditioning_values, samples[:, :, 1:], log_zs, true_log_zs):
                kls.append(_estimate_kl(x, case.compute_log_joint(x, y) - true_log_z))
                log_z_errors.append(abs(log_z - true_log_z))
        print_row(name, max(kls), max(log_z_errors), restart_count, round(fit_seconds))


def _generate_mutual_information_cases(rng, row_count=10_000):
    """Yield each case's name, x [row_count, d], y [row_count, d] and true mutual information."""
    x = rng.normal(size=(row_count, 10))
    y = 0.8 * x + 0.6 * rng.normal(size=x.shape)
    pair_mi = -np.log(0.6)
    inverse_scale = np.sqrt(rng.chisquare(2, (row_count, 1)) / 2)
    yield "one pair", x[:, :1], y[:, :1], pair_mi
    yield "one pair, exponentiated", np.exp(3 * x[:, :1]), np.exp(3 * y[:, :1]), pair_mi
    yield "two of ten pairs", x, np.hstack([y[:, :2], rng.normal(size=(row_count, 8))]), 2 * pair_mi
    # Two blocks of three columns of a Student t with 2 degrees of freedom. The keys are 2 plus a block's dimension.
    terms = {dof: special.gammaln(dof / 2) - dof / 2 * special.digamma(dof / 2) for dof in (2, 5, 8)}
    yield "shared scale", x[:, :3] / inverse_scale, x[:, 3:6] / inverse_scale, terms[2] + terms[8] - 2 * terms[5]
    angle = rng.random((row_count, 1))
    yield "wrapped band", angle, (3 * angle + 0.25 * rng.random((row_count, 1))) % 1, np.log(4)


def print_mutual_information_errors():
    """Print the mutual information of ddre, scikit-learn and KSG, and ddre's false positives under independence."""
    print_header("case", "true", "ddre", "scikit-learn", "KSG", "ddre s", "scikit-learn s", "KSG s")
    rng = np.random.default_rng(0)
    for name, x, y, true_mi in _generate_mutual_information_cases(rng):
        path = make_temporary_directory() / "t.csv"
        x_frame = pd.DataFrame(x).add_prefix("x")
        y_frame = pd.DataFrame(y).add_prefix("y")
        x_frame.join(y_frame).to_csv(path, index=False)
        config = {"data": str(path), "x": list(x_frame), "y": list(y_frame)}
        run_ddre("mi", config)  # fills the compilation cache
        metrics, ddre_seconds = run_ddre("mi", config)
        peer_estimates, peer_seconds = zip(*(run_peer(peer, path) for peer in ("sklearn_mi", "ksg")))
        timings = (f"{seconds:.1f}" for seconds in (ddre_seconds, *peer_seconds))
        print_row(name, true_mi, format_estimate(metrics, "mi"), *peer_estimates, *timings)

    false_positive_count = 0
    for seed in range(100):
        x = rng.standard_t(3, (500, 2))
        y = {"a": rng.gamma(2, size=500), "b": rng.choice(list("uvw"), 500)}
        false_positive_count += ddre_cli.mi(x, y, seed=seed).p_value < 0.05
    print(f"\nFalse positives at 5% on 100 independent tables: {false_positive_count}")
