"""Density ratios from samples, and normalizing constants from densities, with honest error bars."""

from ddre_cli.runtime import source_snapshot  # noqa: F401  # records the source before other modules are imported
lazy from ddre_cli.api import compare, elbo, load, mi, ratio, sbi
lazy from ddre_cli.commands.elbo_predictive import to_arviz
lazy from ddre_cli.errors import BadInput, RunFailed
lazy from ddre_cli.results.result import Result, UnreliableResultWarning

__all__ = [
    "BadInput",
    "Result",
    "RunFailed",
    "UnreliableResultWarning",
    "compare",
    "elbo",
    "load",
    "mi",
    "ratio",
    "sbi",
    "to_arviz",
]
