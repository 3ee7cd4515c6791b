"""The memory of large copies: apart from the heap, in huge pages, and used again in a loop.

Anything that lasts on the heap between short-lived activations leaves holes that glibc does not
use again, and the process then takes twice the budget. And a copy into new pages of 4 KiB spends
nine tenths of its time in page faults.

Huge pages can be slower still, where the system must compact memory for each, or a virtual machine
must get it back from its host. So they are timed, and given up once they have cost more.
"""

from __future__ import annotations

import mmap
import sys
import time
import weakref
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

IS_AVAILABLE = sys.platform == "linux"
_SLAB = 128 << 20
_HUGE_PAGE = 2 << 20
_FAIR_SECONDS = 0.001
"""About what the small pages take that one huge page stands for."""
_MOST_SECONDS_LOST = 0.01


class _Range(NamedTuple):
    number: int
    """That of the slab."""
    start: int
    end: int
    slab: mmap.mmap

    @property
    def size(self) -> int:
        return self.end - self.start


class Pages:
    """A slab is unmapped with the last array in it, once this object is gone or `close`d."""

    def __init__(self) -> None:
        self._fresh: _Range | None = None
        self._slabs = 0
        self._seconds_lost = 0.0
        self._lent: dict[int, tuple[weakref.ref[NDArray[np.uint8]], _Range]] = {}
        self._returned: list[weakref.ref[NDArray[np.uint8]]] = []
        """Any thread's collection of garbage may append to it."""
        self._idle: list[_Range] = []

    def take(self, size: int, most_idle: int) -> NDArray[np.uint8]:
        """Of the pages that earlier arrays have left, at most `most_idle` bytes stay resident."""
        needed = size + -size % mmap.PAGESIZE
        self._gather()
        fitting = (free for free in self._idle if free.size >= needed)
        if (free := min(fitting, key=lambda free: free.size, default=None)) is not None:
            self._idle.remove(free)
            self._idle += [free._replace(start=free.start + needed)] * (free.size > needed)
        else:
            free = self._fresh if self._fresh and self._fresh.size >= needed else self._map(needed)
            self._fresh = free._replace(start=free.start + needed)
            self._touch(free, needed)
        self._release(most_idle)
        array = np.frombuffer(free.slab, np.uint8, size, free.start)
        reference = weakref.ref(array, self._returned.append)
        self._lent[id(reference)] = reference, free._replace(end=free.start + needed)
        return array

    def close(self) -> None:
        self._gather()
        self._release(0)
        self._fresh, self._lent = None, {}

    def _map(self, size: int) -> _Range:
        if self._fresh is not None:
            _give_back(self._fresh)
        slab = mmap.mmap(-1, max(size, _SLAB), mmap.MAP_PRIVATE)
        with suppress(OSError):
            is_worth_it = self._seconds_lost <= _MOST_SECONDS_LOST
            slab.madvise(mmap.MADV_HUGEPAGE if is_worth_it else mmap.MADV_NOHUGEPAGE)
        self._slabs += 1
        return _Range(self._slabs, 0, len(slab), slab)

    def _touch(self, fresh: _Range, size: int) -> None:
        """Has the system provide the huge pages of so many bytes, for as long as that is quick."""
        for offset in range(
            fresh.start + -fresh.start % _HUGE_PAGE, fresh.start + size, _HUGE_PAGE
        ):
            if self._seconds_lost > _MOST_SECONDS_LOST:
                return
            began = time.thread_time()
            fresh.slab[offset] = 0
            lost = time.thread_time() - began - _FAIR_SECONDS
            self._seconds_lost = max(self._seconds_lost + lost, 0)
            if self._seconds_lost > _MOST_SECONDS_LOST:
                with suppress(OSError):
                    fresh.slab.madvise(mmap.MADV_NOHUGEPAGE)

    def _gather(self) -> None:
        if not self._returned:
            return
        ranges, self._idle = self._idle, []
        while self._returned:
            ranges.append(self._lent.pop(id(self._returned.pop()))[1])
        for free in sorted(ranges, key=lambda free: free[:2]):
            last = self._idle[-1] if self._idle else None
            if last is not None and (last.number, last.end) == (free.number, free.start):
                free = self._idle.pop()._replace(end=free.end)
            self._idle.append(free)

    def _release(self, most_idle: int) -> None:
        """The smallest go first, as they are the least likely to fit anything."""
        excess = sum(free.size for free in self._idle) - most_idle
        if excess > 0:
            self._idle.sort(key=lambda free: -free.size)
        while excess > 0:
            excess -= (free := self._idle.pop()).size
            _give_back(free)


def _give_back(free: _Range) -> None:
    if free.size:
        # Or else the system would fill the hole again, to make a huge page.
        with suppress(OSError):
            free.slab.madvise(mmap.MADV_NOHUGEPAGE, free.start, free.size)
        free.slab.madvise(mmap.MADV_DONTNEED, free.start, free.size)
