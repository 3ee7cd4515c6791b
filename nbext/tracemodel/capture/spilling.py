"""Keeps every tensor, with the overflow on disk."""

from __future__ import annotations

from collections import OrderedDict

from tracemodel.capture.elements import is_in_host_order
from tracemodel.capture.keeping import BOOKKEEPING, Keeper, Place, lasting
from tracemodel.log.log import Log
from tracemodel.log.store import Copy, size_of

_COPIES_PER_FILE = 4096


class SpillingKeeper(Keeper):
    """`keep="all"`: what does not fit the budget goes to files."""

    def __init__(self, log: Log, budget: int) -> None:
        super().__init__(log, budget)
        self._in_memory: OrderedDict[int, int] = OrderedDict()
        self._held = 0
        self.wanted = frozenset(Place)

    def could_hold(self, size: int) -> bool:
        return True

    def offer(self, value: int, source: Copy, place: Place, *, owned: bool) -> None:
        if value in self._store or not self.wanted:
            return
        size = size_of(source) + BOOKKEEPING
        try:
            if size > self._budget:
                self._store.spill(
                    {value: source if _is_writable(source) else lasting(source, owned=owned)}
                )
                return
            while self._held + size > self._budget:
                self._spill_oldest(max(size, self._budget // 8))
        except Exception as error:
            self._stop(error)
            return
        self._store.put(value, lasting(source, owned=owned))
        self._in_memory[value] = size
        self._held += size

    def _spill_oldest(self, enough: int) -> None:
        batch, freed = [], 0
        for value, size in self._in_memory.items():
            batch.append(value)
            freed += size
            if freed >= enough or len(batch) == _COPIES_PER_FILE:
                break
        self._store.spill_memory(batch)
        for value in batch:
            self._held -= self._in_memory.pop(value)

    def _stop(self, error: Exception) -> None:
        self.wanted = frozenset()
        advice = "Free some disk space, point TMPDIR at a larger disk, or raise memory."
        self._log.notify(f"Keeping tensors stopped, as the disk took no more ({error}). {advice}")
        self._store.why_missing = f"It was not kept, as the disk took no more. {advice}"

    def _why_missing(self) -> str:
        return "It could not be copied; the trace's notices say why."


def _is_writable(source: Copy) -> bool:
    """Whether safetensors can write it straight from where it is."""
    return not isinstance(source, dict) or (
        len(source) == 1 and all(map(is_in_host_order, source.values()))
    )
