"""Loading of a config's source: a file, a user's sampling function or a built-in distribution."""

from typing import NamedTuple

import numpy as np

from ddre_cli.config.commands import DiscriminatorOptions, FileSource, PythonSource, Source
from ddre_cli.preprocessing.sources import SampleSource, sample_table
from ddre_cli.tables.conversion import convert_to_table
from ddre_cli.tables.options import merge_file_options
from ddre_cli.tables.readers import read_table
from ddre_cli.targets.distributions import BuiltIn, build_distribution
from ddre_cli.user_code.loader import load_function


class LoadedSource(NamedTuple):
    """The rows of q or p, with the distribution that they were sampled from if it is a built-in one."""

    sample: SampleSource
    distribution: BuiltIn | None = None  # used only to evaluate a finished estimate


def load_source(rng: np.random.Generator, name: str, source: Source, options: DiscriminatorOptions) -> LoadedSource:
    """Read or sample the rows of q or p.

    Args:
        rng: The generator for a source that is sampled.
        name: "q" or "p", for messages.
        source: The config's block for `name`.
        options: The command's options. Their file keys apply unless a file source sets its own.

    Returns:
        The rows, and the distribution of a built-in source.

    Raises:
        BadInput: The file is unreadable, or the sampling function fails.
    """
    match source:
        case FileSource():
            return LoadedSource(
                SampleSource(read_table(source.path, merge_file_options(source, options)), source.weight)
            )
        case PythonSource():
            table = sample_table(rng, load_function(source.function), source.n, source.function)
            return LoadedSource(SampleSource(table))
        case _:
            distribution = build_distribution(source)
            return LoadedSource(SampleSource(convert_to_table(distribution.sample(rng, source.n), name)), distribution)
