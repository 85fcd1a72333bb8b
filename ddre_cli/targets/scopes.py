"""Sets of discrete variables, interned so that an array of integers holds the dependencies of an array of values."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from ddre_cli.targets import factor_thresholds as thresholds

EMPTY_SCOPE = 0


class ScopeTable:
    """The scopes over `variable_count` variables, by id. One that is too wide to be useful becomes the full scope.

    Attributes:
        scopes: The variables of each id.
        full_scope: The id of the set of all the variables.
    """

    def __init__(self, variable_count: int) -> None:
        self.scopes: list[frozenset[int]] = []
        self._ids: dict[frozenset[int], int] = {}
        self.intern_scope(frozenset())
        self.full_scope = self.intern_scope(frozenset(range(variable_count)))

    def intern_scope(self, scope: frozenset[int]) -> int:
        """Return the id of `scope`."""
        if (scope_id := self._ids.setdefault(scope, len(self.scopes))) == len(self.scopes):
            self.scopes.append(scope)
        return scope_id

    def _unite_ids(self, ids: Iterable[int]) -> int:
        if self.full_scope in (ids := set(ids)):
            return self.full_scope
        union = frozenset[int]().union(*map(self.scopes.__getitem__, ids))
        return self.intern_scope(union) if len(union) <= thresholds.MAX_TRACKED_SCOPE_SIZE else self.full_scope

    def unite_axes(self, ids: Int[np.ndarray, "..."], axes: Sequence[int]) -> Int[np.ndarray, "..."]:
        """Return the unions of the scopes `ids` over `axes`, which are removed."""
        shape = [size for axis, size in enumerate(ids.shape) if axis not in axes]
        row_length = math.prod(ids.shape[axis] for axis in axes)
        rows = np.moveaxis(ids, axes, range(-len(axes), 0)).reshape(math.prod(shape), row_length)
        unions = rows.max(axis=1, initial=EMPTY_SCOPE)
        is_mixed = ((rows != unions[:, None]) & (rows != EMPTY_SCOPE)).any(axis=1)
        unions[is_mixed] = [self._unite_ids(row[row != EMPTY_SCOPE].tolist()) for row in rows[is_mixed]]
        return unions.reshape(shape)

    def unite_arrays(self, arrays: Sequence[np.ndarray], shape: tuple[int, ...]) -> Int[np.ndarray, "..."]:
        """Return the elementwise union of the scopes `arrays`, broadcast to `shape`."""
        arrays = [np.broadcast_to(ids, shape) for ids in arrays]
        return arrays[0] if len(arrays) == 1 else self.unite_axes(np.stack(arrays, axis=-1), [len(shape)])

    def unite_segments(self, ids: Int[np.ndarray, " n"], segments: Int[np.ndarray, " n"], count: int) -> np.ndarray:
        """Return the union of the scopes `ids` in each of `count` segments. A negative segment is ignored."""
        order = np.argsort(segments)
        parts = np.split(ids[order], np.searchsorted(segments[order], np.arange(count)))[1:]
        return np.array([self._unite_ids(part.tolist()) for part in parts], int)

    def get_max_size(self, ids: Int[np.ndarray, "..."]) -> int:
        """Return the number of variables in the widest of the scopes `ids`."""
        return max((len(self.scopes[scope_id]) for scope_id in set(ids.ravel().tolist())), default=0)
