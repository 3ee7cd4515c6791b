"""The columns of a log that the widget searches, each copied out once."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracemodel.analysis.wording import module_name
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, Role
from tracemodel.log.table import Table

Column: TypeAlias = NDArray[Any]


class _Copies(dict[str, Column]):
    def __init__(self, table: Table[Any]) -> None:
        self._table = table
        self.length = len(table)

    def __missing__(self, name: str) -> Column:
        self[name] = self._table.column(name)[: self.length]
        return self[name]


class Columns:
    """The rows that a log had when this was made, even if it goes on growing."""

    def __init__(self, log: Log) -> None:
        self.log = log
        # Slots refer to calls and values, so they are counted first.
        self.slots = _Copies(log.slots)
        self.calls = _Copies(log.calls)
        self.values = _Copies(log.values)

    def is_stale(self) -> bool:
        log = self.log
        return (self.slots.length, self.calls.length) != (len(log.slots), len(log.calls))

    @cached_property
    def roots(self) -> Column:
        return np.flatnonzero(self.calls["parent"] == NONE)

    @cached_property
    def root_steps(self) -> Column:
        steps: Column = self.calls["step"][self.roots]
        return steps

    @cached_property
    def steps(self) -> Column:
        """The steps that have a call, ascending."""
        return np.flatnonzero(np.bincount(self.root_steps))

    @cached_property
    def first_outputs(self) -> Column:
        """The slot of each call's first output, in the order in which the calls returned."""
        outputs = np.flatnonzero(self.slots["role"] == Role.OUTPUT)
        first = np.full(len(self.calls["site"]), NONE)
        # Of several writes to one cell the last stays.
        first[self.slots["call"][outputs[::-1]]] = outputs[::-1]
        return np.sort(first[first != NONE])

    @cached_property
    def gradients(self) -> Column:
        return np.flatnonzero(self.slots["role"] == Role.GRAD)

    def steps_of(self, slots: Column) -> Column:
        steps: Column = self.calls["step"][self.slots["call"][slots]]
        return steps

    def magnitudes(self, values: Column) -> Column:
        """The largest finite magnitude in each value, or NaN."""
        low, high = self.values["min"][values], self.values["max"][values]
        largest: Column = np.fmax(np.abs(low), np.abs(high))
        return largest

    def calls_matching(self, text: str) -> Column:
        """A mask of the calls whose name or type holds every word of `text`, or fits its glob."""
        words = text.lower().split()
        names = ((module_name(s).lower(), s.path.lower(), s.type.lower()) for s in self.log.sites)
        sites = np.array([all(_fits(word, site) for word in words) for site in names], bool)
        return sites[self.calls["site"]]


def _fits(word: str, names: tuple[str, ...]) -> bool:
    is_glob = "*" in word or "?" in word
    return any(word in name or (is_glob and fnmatchcase(name, word)) for name in names)
