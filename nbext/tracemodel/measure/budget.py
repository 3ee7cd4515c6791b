"""Which tensors get a copy, and which copies make way or go to disk when `memory` runs out."""

from __future__ import annotations

import operator
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum, auto

import torch

from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.store import Copy, copy_to_host, size_of
from tracemodel.measure import pages
from tracemodel.measure.tensors import is_in_host_order

BOOKKEEPING = 256
"""Bytes charged for each copy besides its elements, so that tiny tensors also fill the budget."""
_OWN_PAGES = 128 << 10
_FULL = (
    "The memory budget was reached, so some tensors were not kept. "
    'Raise memory, or use keep="all" to spill them to disk.'
)


class Place(IntEnum):
    """Where a tensor was seen."""

    OUTERMOST_INPUT = auto()
    OUTERMOST_OUTPUT = auto()
    WITHIN = auto()


class Keeper:
    """Decides which values get a copy. This base class keeps none, which is `keep="none"`."""

    wanted: frozenset[Place] = frozenset()
    """The places from which it takes offers."""
    keeps_all = False

    def __init__(self, log: Log, budget: int) -> None:
        self._log = log
        self._store = log.store
        self._budget = budget
        self._held = 0
        self._pages = pages.Pages()
        self._store.why_missing = self._why_missing()
        log.hold(self)

    def begin_step(self, model: Hashable) -> None:
        """An outermost call of `model` begins."""

    def could_hold(self, size: int) -> bool:
        """Whether so many bytes would fit if all else gave way. If not, the user is told."""
        if size > self._budget:
            self._log.notify(_FULL)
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

    def pin(self, values: Iterable[int]) -> None:
        """Those of the values that have a copy never give way to others."""

    def set_aside(self, size: int, *, insist: bool) -> bool:
        """Give up a part of the budget for good. Unless `insist`, only one that is free."""
        return False

    def finish(self) -> None:
        """No more is offered, so the memory of the copies that gave way can go."""
        self._pages.close()

    def _why_missing(self) -> str:
        return (
            'It was not kept, because of keep="none". Trace again with keep="auto" or keep="all".'
        )

    def _copy_to_keep(self, source: Copy, *, owned: bool) -> Copy:
        """A copy for the store. A large one is only its bytes, which is cheaper than a tensor."""
        if not isinstance(source, dict):
            return source
        data = source.get("data") if len(source) == 1 else None
        if pages.IS_AVAILABLE and data is not None and data.nbytes >= _OWN_PAGES:
            room = max(self._budget - self._held - data.nbytes, 0) + self._budget // 32
            with suppress(OSError):
                copy = self._pages.take(data.nbytes, room)
                torch.frombuffer(copy, dtype=data.dtype).view(data.shape).copy_(data)
                return copy
        return source if owned else {name: copy_to_host(part) for name, part in source.items()}


class _Pool:
    """Copies that are kept for the same reason, oldest first."""

    def __init__(self, *, keeps_earliest: bool) -> None:
        self.keeps_earliest = keeps_earliest
        self.sizes: OrderedDict[int, int] = OrderedDict()
        self.total = 0


class BudgetKeeper(Keeper):
    """`keep="auto"`.

    The inputs of each model's first and latest step outrank everything, and their results come
    next, since a comparison needs those whole. When memory runs out, the steps in between go first.
    Their results stay if they all fit in a quarter of the budget, and otherwise get a sixteenth.
    The first step, the latest step, the other steps' inputs and the non-finite tensors share the
    rest: the largest gives way.
    """

    wanted = frozenset(Place)

    def __init__(self, log: Log, budget: int) -> None:
        super().__init__(log, budget)
        self._pinned = _Pool(keeps_earliest=True)
        self._first = _Pool(keeps_earliest=True)
        self._latest = _Pool(keeps_earliest=True)
        self._non_finite = _Pool(keeps_earliest=True)
        self._earlier_inputs = _Pool(keeps_earliest=False)
        self._results = _Pool(keeps_earliest=True)
        self._earlier_results = _Pool(keeps_earliest=False)
        self._between = _Pool(keeps_earliest=False)
        self._afterwards = {
            self._pinned: self._earlier_inputs,
            self._results: self._earlier_results,
        }
        """Where a copy goes when its step is no longer the latest, if not between."""
        self._room_for_results = budget // 4
        """Less once a result is gone, since no comparison can then be whole."""
        self._pool_of: dict[int, _Pool] = {}
        self._latest_steps: dict[Hashable, list[int]] = {}
        self._step: list[int] | None = None
        """The values that the running step holds on to; `None` in a first step."""
        self._holder: dict[int, list[int] | None] = {}

    def begin_step(self, model: Hashable) -> None:
        previous = self._latest_steps.get(model)
        self._latest_steps[model] = []
        self._step = None if previous is None else self._latest_steps[model]
        for value in previous or ():
            if self._holder.get(value) is previous:
                del self._holder[value]
                self._assign(value, self._afterwards.get(self._pool_of[value], self._between))

    def renumber(self, eviction: Eviction) -> None:
        values, held = eviction.copies, 0
        for pool in set(self._pool_of.values()):
            sizes = OrderedDict(values.in_keys(pool.sizes))
            eviction.set(pool, sizes=sizes, total=sum(sizes.values()))
            held += sum(sizes.values())
        for step in self._latest_steps.values():
            eviction.plan(operator.setitem, step, slice(None), values.in_list(step))
        eviction.set(self, _pool_of=values.in_keys(self._pool_of), _held=held)
        eviction.set(self, _holder=values.in_keys(self._holder))

    def offer(self, value: int, source: Copy, place: Place, *, owned: bool) -> None:
        if self.renew(value, place):
            return
        size = size_of(source) + BOOKKEEPING
        for pool in self._pools_for(value, place):
            if self._make_room(size, pool, insist=place is not Place.WITHIN):
                self._store.put(value, self._copy_to_keep(source, owned=owned))
                self._held += size
                self._assign(value, pool, size)
                self._hold(value, pool)
                return

    def offer_finite(self, copies: Mapping[int, bytes], place: Place) -> None:
        """While there is room for all of them, there is nothing to decide for each."""
        new = {value: copy for value, copy in copies.items() if value not in self._pool_of}
        sizes = {value: len(copy) + BOOKKEEPING for value, copy in new.items()}
        total = sum(sizes.values())
        if place is not Place.WITHIN or self._held + total > self._budget:
            super().offer_finite(copies, place)
            return
        for value in sorted(copies.keys() - new.keys()):
            self.renew(value, place)
        pool = self._first if self._step is None else self._latest
        self._store.put_many(new, total - BOOKKEEPING * len(new))
        self._held += total
        pool.sizes.update(sizes)
        pool.total += total
        self._pool_of.update(dict.fromkeys(new, pool))
        if self._step is not None:
            self._holder.update(dict.fromkeys(new, self._step))
            self._step += new

    def pin(self, values: Iterable[int]) -> None:
        for value in self._pool_of.keys() & map(self._store.original_of, values):
            self._assign(value, self._pinned)
            self._holder.pop(value, None)

    def set_aside(self, size: int, *, insist: bool) -> bool:
        is_free = self._held + size <= self._budget
        fits = is_free or (insist and self._make_room(size, self._pinned, insist=True))
        self._budget -= size * fits
        return fits

    def _pools_for(self, value: int, place: Place) -> tuple[_Pool, ...]:
        if place is Place.OUTERMOST_INPUT:
            return (self._pinned,)
        by_step = self._first if self._step is None else self._latest
        if place is Place.OUTERMOST_OUTPUT:
            by_step = self._results
        row = self._log.values[value]
        return (self._non_finite, by_step) if row.nan > 0 or row.inf > 0 else (by_step,)

    def renew(self, value: int, place: Place) -> bool:
        """A value that is seen again belongs to the running step too."""
        pool = self._pool_of.get(value)
        if pool is None:
            return False
        if place is Place.OUTERMOST_INPUT or pool is self._earlier_inputs:
            is_permanent = pool is self._pinned and value not in self._holder
            if not is_permanent:
                self._assign(value, self._pinned)
                self._hold(value, self._pinned)
        elif pool is self._first and place is Place.OUTERMOST_OUTPUT:
            self._assign(value, self._results)
        elif pool is self._earlier_results:
            self._assign(value, self._results)
            self._hold(value, self._results)
        elif pool is self._between or pool is self._latest:
            pool = self._first if self._step is None else self._latest
            pool = self._results if place is Place.OUTERMOST_OUTPUT else pool
            self._assign(value, pool)
            self._hold(value, pool)
        return True

    def _hold(self, value: int, pool: _Pool) -> None:
        if self._step is None or pool is self._non_finite:
            self._holder.pop(value, None)
        elif self._holder.get(value) is not self._step:
            self._holder[value] = self._step
            self._step.append(value)

    def _assign(self, value: int, pool: _Pool, size: int = 0) -> None:
        if self._pool_of.get(value) is not pool:
            pool.sizes[value] = size = size or self._remove(value)
            pool.total += size
            self._pool_of[value] = pool

    def _remove(self, value: int) -> int:
        pool = self._pool_of.pop(value)
        size = pool.sizes.pop(value)
        pool.total -= size
        return size

    def _make_room(self, size: int, pool: _Pool, *, insist: bool) -> bool:
        """Unless `insist`, a copy never displaces the earlier ones of its own pool."""
        if self._held + size <= self._budget:
            return True
        self._log.notify(_FULL)
        if self._pinned.total + size > self._budget:
            return False
        while self._held + size > self._budget:
            victim = self._victim(pool, 0 if insist else size)
            if victim is pool and not insist:
                return False
            value = next(reversed(victim.sizes) if victim.keeps_earliest else iter(victim.sizes))
            self._held -= self._remove(value)
            self._holder.pop(value, None)
            self._store.drop(value)
        return True

    def _victim(self, growing: _Pool, growth: int) -> _Pool:
        if self._between.sizes:
            return self._between
        if self._earlier_results.total > self._room_for_results:
            self._room_for_results = self._budget // 16
            return self._earlier_results
        sharing = (self._earlier_inputs, self._first, self._latest, self._non_finite)
        largest = max(sharing, key=lambda pool: pool.total + (growth if pool is growing else 0))
        if growth or largest.sizes:
            return largest
        return self._earlier_results if self._earlier_results.sizes else self._results

    def _why_missing(self) -> str:
        return (
            f"It did not fit the memory budget of {self._budget:,} bytes. "
            'Trace again with a larger memory, with keep="all", or with fewer steps or modules.'
        )


class InputKeeper(BudgetKeeper):
    """`keep="inputs"`."""

    wanted = frozenset({Place.OUTERMOST_INPUT})

    def _why_missing(self) -> str:
        return (
            'It was not kept: keep="inputs" copies only the outermost inputs, within memory. '
            'Trace again with keep="auto" or keep="all".'
        )


_COPIES_PER_FILE = 4096


class SpillingKeeper(Keeper):
    """`keep="all"`: what does not fit the budget goes to files."""

    keeps_all = True

    def __init__(self, log: Log, budget: int) -> None:
        super().__init__(log, budget)
        self._in_memory: OrderedDict[int, int] = OrderedDict()
        self.wanted = frozenset(Place)

    def offer(self, value: int, source: Copy, place: Place, *, owned: bool) -> None:
        if value in self._store or not self.wanted:
            return
        size = size_of(source) + BOOKKEEPING
        try:
            if size > self._budget:
                self._store.spill(
                    {
                        value: source
                        if _is_writable(source)
                        else self._copy_to_keep(source, owned=owned)
                    }
                )
                return
            while self._held + size > self._budget:
                self._spill_oldest(max(size, self._budget // 8))
        except Exception as error:
            self._stop(error)
            return
        self._store.put(value, self._copy_to_keep(source, owned=owned))
        self._in_memory[value] = size
        self._held += size

    def set_aside(self, size: int, *, insist: bool) -> bool:
        try:
            while size <= self._budget < self._held + size:
                self._spill_oldest(size)
        except Exception as error:
            self._stop(error)
        fits = self._held + size <= self._budget
        self._budget -= size * fits
        return fits

    def renumber(self, eviction: Eviction) -> None:
        sizes = OrderedDict(eviction.copies.in_keys(self._in_memory))
        eviction.set(self, _in_memory=sizes, _held=sum(sizes.values()))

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


KEEPERS = {"none": Keeper, "auto": BudgetKeeper, "inputs": InputKeeper, "all": SpillingKeeper}
"""By the option `keep`."""
