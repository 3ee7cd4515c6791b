"""What a keeper of copies is asked, and how it makes a copy."""

from __future__ import annotations

import mmap
import sys
from collections.abc import Hashable, Mapping
from contextlib import suppress
from enum import IntEnum, auto

import torch

from tracemodel.log.log import Log
from tracemodel.log.packing import copy_to_host
from tracemodel.log.store import Copy

BOOKKEEPING = 256
"""Bytes charged for each copy besides its elements, so that tiny tensors also fill the budget."""
_OWN_PAGES = 128 << 10


class Place(IntEnum):
    """Where a tensor was seen."""

    OUTERMOST_INPUT = auto()
    OUTERMOST_OUTPUT = auto()
    WITHIN = auto()


class Keeper:
    """Keeps nothing: `keep="none"`."""

    wanted: frozenset[Place] = frozenset()
    """The places from which it takes offers."""

    def __init__(self, log: Log, budget: int) -> None:
        self._log = log
        self._store = log.store
        self._budget = budget
        self._store.why_missing = self._why_missing()

    def begin_step(self, model: Hashable) -> None:
        """An outermost call of `model` begins."""

    def could_hold(self, size: int) -> bool:
        return size <= self._budget

    def renew(self, value: int, place: Place) -> bool:
        """The value is seen again. Returns whether it has a copy."""
        return value in self._store

    def offer(self, value: int, source: Copy, place: Place, *, owned: bool) -> None:
        """Keep the value if the policy says so. Unless `owned`, `source` is the user's memory."""

    def offer_finite(self, copies: Mapping[int, bytes], place: Place) -> None:
        """`offer` many small values without NaN or Inf."""
        for value, copy in copies.items():
            self.offer(value, copy, place, owned=True)

    def _why_missing(self) -> str:
        return (
            'It was not kept, because of keep="none". Trace again with keep="auto" or keep="all".'
        )


def lasting(source: Copy, *, owned: bool) -> Copy:
    """A copy for the store. A large one gets pages of its own, and no tensor object.

    Anything that lasts on the heap between short-lived activations leaves holes that glibc does
    not use again, and the process then takes twice the budget.
    """
    if not isinstance(source, dict):
        return source
    data = source.get("data") if len(source) == 1 else None
    if sys.platform == "linux" and data is not None and data.nbytes >= _OWN_PAGES:
        with suppress(OSError):
            pages = mmap.mmap(-1, data.nbytes, mmap.MAP_PRIVATE)
            torch.frombuffer(pages, dtype=data.dtype).view(data.shape).copy_(data)
            return pages
    return source if owned else {name: copy_to_host(part) for name, part in source.items()}
