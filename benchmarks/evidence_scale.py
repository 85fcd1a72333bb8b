"""The accuracy of log Z on large, multimodal and non-JAX targets, and its time beside that of a peer."""

import os
import sys

import latent_variable_cases
import numpy as np
from evidence_scale_cases import HELD_OUT_CASES, TIMED_CASES
from evidence_scale_peers import PEERS
from harness import (
    BENCHMARK_DIRECTORY,
    make_temporary_directory,
    print_header,
    print_row,
    run_ddre,
    run_peer,
    run_process,
    use_empty_cache,
)


def _format_error(metrics, log_z):
    return "null" if metrics["log_z"] is None else f"{metrics['log_z'] - log_z:+.3f} ± {metrics['log_z_se']:.3f}"


def print_evidence_scale_errors():
    """Print the error of log Z on each of `HELD_OUT_CASES`."""
    print_header("model", "dimensions", "family", "error", "seconds")
    for name, make_case in HELD_OUT_CASES.items():
        target, log_z = make_case(np.random.default_rng(0), make_temporary_directory())
        metrics, seconds = run_ddre("elbo", {"target": target})
        print_row(name, metrics["dim"], metrics["family"], _format_error(metrics, log_z), f"{seconds:.1f}")


def print_evidence_timings():
    """Print the error and the time of ddre, with an empty cache and a full one, and of a peer, on `TIMED_CASES`."""
    print_header("model", "ddre error", "first run s", "second run s", "peer", "its error", "its s")
    interpreter = os.environ.get("PEER_PYTHON", sys.executable)
    for name, make_case in TIMED_CASES.items():
        directory = make_temporary_directory()
        target, log_z = make_case(np.random.default_rng(0), directory)
        with use_empty_cache():
            (_, first_seconds), (metrics, seconds) = (run_ddre("elbo", {"target": target, "seed": i}) for i in range(2))
        peer = run_process(interpreter, BENCHMARK_DIRECTORY / "evidence_scale_peers.py", name, directory)
        peer_cells = PEERS[name][0], f"{float(peer.stdout.splitlines()[-1]) - log_z:+.3f}", f"{peer.seconds:.1f}"
        print_row(name, _format_error(metrics, log_z), f"{first_seconds:.1f}", f"{seconds:.1f}", *peer_cells)


def print_latent_variable_timings():
    """Print the same for the hierarchical, mixture and state-space models, beside NUTS with bridge sampling."""
    print_header("model", "ddre error", "empty cache s", "full cache s", "NUTS error", "NUTS s")
    gains = []
    for name, case in latent_variable_cases.CASES.items():
        log_z = case.compute_log_z()
        target = {"type": "numpyro", "function": f"{latent_variable_cases.__file__}:{case.model.__name__}"}
        with use_empty_cache():
            (_, first_seconds), (metrics, seconds) = (run_ddre("elbo", {"target": target, "seed": i}) for i in (3, 4))
        peer_log_z, peer_seconds = run_peer("nuts_bridge", name)
        gains.append([peer_seconds / first_seconds, peer_seconds / seconds])
        peer_cells = f"{peer_log_z - log_z:+.3f}", f"{peer_seconds:.1f}"
        print_row(name, _format_error(metrics, log_z), f"{first_seconds:.1f}", f"{seconds:.1f}", *peer_cells)
    print_row("geometric mean gain", "", *(f"{gain:.1f}x" for gain in np.exp(np.log(gains).mean(axis=0))), "", "")
