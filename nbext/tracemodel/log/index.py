"""Lookups that the tables do not give directly: a call's children and its tensors."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from tracemodel.log.rows import NONE


class Groups:
    """The rows that share each key, in their original order. Keys run from `NONE` upward."""

    def __init__(self, keys: NDArray[np.int32]) -> None:
        self.size = len(keys)
        self._rows = np.argsort(keys, kind="stable").astype(np.int32)
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(keys - NONE))]).astype(np.int32)

    def __getitem__(self, key: int) -> NDArray[np.int32]:
        position = key - NONE
        if position + 1 >= len(self._starts):
            return self._rows[:0]
        return self._rows[self._starts[position] : self._starts[position + 1]]
