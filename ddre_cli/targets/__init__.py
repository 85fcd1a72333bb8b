"""Log densities over unconstrained vectors, built from a config, a NumPyro model or a Python function."""

from ddre_cli.runtime.lazy_imports import import_with_lazy_submodules

import_with_lazy_submodules("numpyro")  # its diagnostics and samplers, which ddre never calls, take 0.3 s to import
