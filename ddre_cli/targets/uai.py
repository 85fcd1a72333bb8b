"""The reader of the UAI formats for graphical models and their evidence."""

import itertools
import math
import re
from pathlib import Path
from typing import NoReturn

import numpy as np

from ddre_cli import limits
from ddre_cli.discrete.factor_graph import Factor, FactorGraph, stack_factors
from ddre_cli.errors import BadInput
from ddre_cli.limits import enforce_limit

NETWORK_TYPES = ("MARKOV", "BAYES")
MAX_QUOTED_LENGTH = 30  # characters of a token that an error message repeats
MAX_ARITY = 32  # NumPy allows 64 axes


class _TokenReader:
    """The whitespace-separated tokens of the file at `path`. Each error names the line and column of a token."""

    def __init__(self, path: Path) -> None:
        self._path = path
        enforce_limit(path.stat().st_size, limits.MAX_UAI_BYTES, f"{path}: bytes", "Use a smaller model.")
        self._text = re.sub("#.*", "", path.read_text("utf-8-sig", errors="replace"))
        self._tokens = self._text.split()
        self._index = 0

    @property
    def remaining_count(self) -> int:
        """The number of unread tokens."""
        return len(self._tokens) - self._index

    def reject_token(self, expected: str, index: int | None = None) -> NoReturn:
        """Raise BadInput for the token at `index`, by default the last one read, where `expected` should be."""
        index = self._index - 1 if index is None else index
        match = next(itertools.islice(re.finditer(r"\S+", self._text), index, None), None)
        offset = match.start() if match else len(self._text.rstrip())
        line = self._text.count("\n", 0, offset) + 1
        column = offset - self._text.rfind("\n", 0, offset)
        found = repr(match[0][:MAX_QUOTED_LENGTH]) if match else "the end of the file"
        raise BadInput(f"{self._path}, line {line}, column {column}: expected {expected}, but found {found}.")

    def read_token(self) -> str:
        """Return the next token, which is empty at the end of the file."""
        self._index += 1
        return self._tokens[self._index - 1] if self.remaining_count >= 0 else ""

    def read_integer(self, quantity: str, minimum: int, maximum: int) -> int:
        """Return the next token, which must be `quantity`, an integer from `minimum` to `maximum`."""
        token = self.read_token()
        if not (re.fullmatch("[0-9]{1,18}", token) and minimum <= int(token) <= maximum):
            allowed = f"{minimum:,}" if minimum == maximum else f"an integer from {minimum:,} to {maximum:,}"
            self.reject_token(f"{quantity} ({allowed})")
        return int(token)

    def read_entries(self, count: int, quantity: str) -> np.ndarray:
        """Return the next `count` tokens, each of which must be `quantity`, a finite non-negative number."""
        entries = np.empty(count)
        for index in range(count):
            try:
                entries[index] = entry = float(self.read_token())
            except ValueError:
                entry = math.nan
            if not 0 <= entry < math.inf:
                self.reject_token(f"{quantity} (a finite number that is not negative)")
        return entries

    def require_end(self) -> None:
        """Raise BadInput if a token remains."""
        if self.remaining_count:
            self.reject_token("the end of the file", self._index)


def _read_scopes(reader: _TokenReader, sizes: list[int]) -> list[tuple[int, ...]]:
    scopes = []
    entry_count = 0
    for index in range(reader.read_integer("the number of factors", 0, limits.MAX_UAI_FACTORS)):
        scope: list[int] = []
        for _ in range(reader.read_integer(f"the number of variables of factor {index}", 0, MAX_ARITY)):
            scope.append(reader.read_integer(f"a variable of factor {index}", 0, len(sizes) - 1))
            if scope[-1] in scope[:-1]:
                reader.reject_token(f"a variable that factor {index} does not already have")
        entry_count += math.prod(sizes[variable] for variable in scope)
        if entry_count > limits.MAX_UAI_TABLE_ENTRIES:
            reader.reject_token(f"scopes within the limit of {limits.MAX_UAI_TABLE_ENTRIES:,} table entries in all")
        scopes.append(tuple(scope))
    return scopes


def _read_evidence(path: Path, sizes: list[int]) -> list[Factor]:
    """Return one factor for each observed variable, which is zero at its other values."""
    reader = _TokenReader(path)
    if not reader.remaining_count:
        return []
    if reader.remaining_count % 2 == 0:  # the format before 2014, which starts with the number of evidence sets
        reader.read_integer("the number of evidence sets, since the file has an even number of tokens", 1, 1)
    observed: dict[int, int] = {}
    for _ in range(reader.read_integer("the number of observed variables", 0, len(sizes))):
        variable = reader.read_integer("an observed variable", 0, len(sizes) - 1)
        if variable in observed:
            reader.reject_token("a variable that is not already observed")
        observed[variable] = reader.read_integer(f"the value of variable {variable}", 0, sizes[variable] - 1)
    reader.require_end()
    return [
        Factor((variable,), np.where(np.arange(sizes[variable]) == value, 0, -np.inf))
        for variable, value in observed.items()
    ]


def read_uai(path: Path, evidence_path: Path | None = None) -> FactorGraph:
    """Read a Markov or Bayesian network.

    Args:
        path: The model file.
        evidence_path: The file of observed values, if there is one.

    Returns:
        The product of the tables, restricted to the observed values.

    Raises:
        BadInput: If a file is malformed or exceeds a limit. The message has the position of the fault.
    """
    reader = _TokenReader(path)
    if reader.read_token().upper() not in NETWORK_TYPES:
        reader.reject_token(" or ".join(NETWORK_TYPES))
    variable_count = reader.read_integer("the number of variables", 1, limits.MAX_DISCRETE_VARIABLES)
    sizes = [
        reader.read_integer(f"the cardinality of variable {index}", 1, limits.MAX_DISCRETE_VALUES // variable_count)
        for index in range(variable_count)
    ]
    factors = []
    for index, scope in enumerate(_read_scopes(reader, sizes)):
        shape = [sizes[variable] for variable in scope]
        count = reader.read_integer(f"the number of entries of factor {index}", math.prod(shape), math.prod(shape))
        with np.errstate(divide="ignore"):
            factors.append(
                Factor(scope, np.log(reader.read_entries(count, f"an entry of factor {index}")).reshape(shape))
            )
    reader.require_end()
    factors += _read_evidence(evidence_path, sizes) if evidence_path else []
    return FactorGraph.create(np.array(sizes), stack_factors(factors))
