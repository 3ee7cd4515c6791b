"""Drops calls from a log, with all that only they needed, and gives the other rows new numbers.

Whatever keeps the number of a row from one outermost call to the next must go through this. It
registers with `log.hold`. Then either it has a method `renumber(eviction)`, or it is a record whose
fields are annotated as `CallId`, `SlotId`, `ValueId` or `Moment`. A dropped row becomes `NONE`.
A holder that needs values which no slot has names them in a method `values_held`.

Nothing changes until `commit`, which runs no Python code. So an interrupt, and another thread, find
the log and its holders either as they were or as they will be.
"""

from __future__ import annotations

import dataclasses
import operator
import re
from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Set
from copy import copy
from functools import cache, partial
from itertools import compress
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from tracemodel.log.loop import Layer, Optimizer, Weight
from tracemodel.log.schema import NONE, BadWeight, Failure, LoopFault, Role
from tracemodel.log.table import Interned

if TYPE_CHECKING:
    from tracemodel.log.log import Log

ItemT = TypeVar("ItemT")
KeyT = TypeVar("KeyT")
Mask: TypeAlias = NDArray[np.bool_]

_EVENTS = ("crashes", "explained", "bad_weights", "side_effects", "backward_faults")
"""The log's lists of facts about its rows. A fact goes with the calls that it is about."""
_KINDS = ("CallId", "SlotId", "ValueId", "Moment")
_ROWLESS = {int, float, bool, str, type(None)}
_ROWLESS_WORDS = {
    *("int", "float", "bool", "str", "None", "tuple", "list", "dict", "frozenset", "Collection"),
    *("Tensor", "weakref", "ref", "nn", "Module", "Labelled", "Modes", "Weight", "Words"),
}
"""A field whose annotation has no other words is not looked into, which only saves time."""
_FEW_UNUSED = 256
"""Of forms and signatures. Dropping any would empty the recorder's caches."""


class Numbers:
    """The new number of each row of one table. Call it with the old one."""

    def __init__(self, stays: Mask) -> None:
        self.stays = stays
        self.before = np.concatenate([[0], np.cumsum(stays)])
        """For each old row, and for the table's end: how many rows before it stay."""
        self.cells = np.append(np.where(stays, self.before[:-1], NONE), NONE).astype(np.int32)
        """By old number. The added cell is the one that `NONE` picks."""
        self._new: list[int] = self.cells.tolist()

    def __call__(self, row: int) -> int:
        return self._new[row]

    def count(self, rows: int) -> int:
        """How many of the first `rows` stay."""
        return int(self.before[rows])

    def without(self, rows: Mask) -> Numbers:
        """The same numbers, but `NONE` for these rows too."""
        fewer = copy(self)
        fewer.cells = np.where(np.append(rows, True), NONE, self.cells)
        fewer._new = fewer.cells.tolist()
        return fewer

    def in_keys(self, items: Mapping[int, ItemT]) -> dict[int, ItemT]:
        """Without the entries of rows that go, as is `in_values`."""
        new = self._new
        return {new[row]: item for row, item in items.items() if new[row] != NONE}

    def in_values(self, rows: Mapping[KeyT, int]) -> dict[KeyT, int]:
        new = self._new
        return {key: new[row] for key, row in rows.items() if new[row] != NONE}

    def in_list(self, rows: Iterable[int]) -> list[int]:
        return [row for row in map(self._new.__getitem__, rows) if row != NONE]


class Eviction:
    """Plan it while no call is running and nothing waits to be measured, and then `commit`."""

    def __init__(
        self, log: Log, stays: Mask, live_sites: Set[int], bare: Mask | None = None
    ) -> None:
        """`stays` is by call, and the same for all within an outermost one.

        `bare` is by slot. A value that only such slots have loses its copy, and keeps its summary.
        """
        self.afterwards: list[Callable[[], object]] = []
        """What is to be called after the `commit`. An interrupt may prevent it."""
        self.twins: dict[int, Any] = {}
        """For holders that share immutable parts: the renumbered one, by the `id` of the old."""
        self._log = log
        self._steps: list[Callable[[], object]] = []
        self._replaced: list[object] = []
        self._holders = list((log.holders or {}).values())
        keepers = (holder for holder in self._holders if hasattr(holder, "values_held"))
        met: set[int] = set()
        self._held = [value for keeper in keepers for value in keeper.values_held(met)]
        calls, slots, values = log.calls.rows(), log.slots.rows(), log.values.rows()
        self.calls, self.slots = Numbers(stays), Numbers(stays[slots["call"]])
        calls, slots = calls[stays], slots[self.slots.stays]
        events = {name: [*filter(self._lasts, getattr(log, name))] for name in _EVENTS}
        events["loop_faults"] = [self._moved(fault) for fault in log.loop_faults]
        failures = {
            call: self._without_lost_cause(failure)
            for call, failure in log.failures.items()
            if call == NONE or stays[call]
        }
        is_used = _is_among(len(values), slots["value"], self._values_held([events, failures]))
        self.values = Numbers(is_used)
        self.copies = self.values if bare is None else self.values.without(self._only_in(bare))
        """As `values`, but `NONE` also for a value that only loses its copy."""
        values = values[is_used]
        self.signatures = self._thin(log.signatures, values["signature"])
        self.forms = self._thin(log.forms, calls["input_form"], calls["output_form"])
        sites = [*live_sites, *(bad.site for bad in (*events["bad_weights"], *log.loop_faults))]
        is_free = ~_is_among(len(log.sites), calls["site"], sites)
        self.free_sites: set[int] = set(np.flatnonzero(is_free).tolist())
        """Those of modules that are gone and have no calls left. Other modules may take them."""

        self._renumber_tables(calls, slots, values)
        self._walk = _Walk(self, self.calls, self.slots, self.values, self.slots.count)
        events["crashes"] = self.calls.in_list(events["crashes"])
        self.set(log, **self.of(events), settled=self.of(log.settled))
        self.set(log, failures={self.calls(call): self.of(failures[call]) for call in failures})
        self.set(log.store, **log.store.renumbered(self.values, self.copies))
        self._renumber_training(np.flatnonzero(calls["parent"] == NONE))
        for holder in self._holders:
            self.of(holder)

    def of(self, item: ItemT) -> ItemT:
        """The item with new numbers. A mutable record stays itself, and gets them at `commit`."""
        renumbered: ItemT = self._walk.through(item)
        return renumbered

    def set(self, holder: object, /, **attributes: object) -> None:
        """Plan to assign these. The old ones are kept, since freeing them could run Python code."""
        for name, item in attributes.items():
            self._replaced.append(getattr(holder, name))
            self._steps.append(partial(setattr, holder, name, item))

    def plan(self, builtin: Callable[..., object], *args: object) -> None:
        """Plan to call a function that is written in C."""
        self._steps.append(partial(builtin, *args))

    def release(self, holder: object) -> None:
        """It has no rows left. A graph that the user keeps must not slow every later eviction."""
        if self._log.holders is not None:
            # The weak dictionary's own `pop` is written in Python.
            self.plan(self._log.holders.data.pop, id(holder), None)  # type: ignore[attr-defined]

    def raised(self, latest: tuple[int, Failure] | None) -> tuple[int, Failure] | None:
        """For the `id` and the failure of an exception that may still be on its way."""
        is_logged = latest is not None and self.values.stays[_Rows(latest).values].all()
        return self.of(latest) if is_logged and not self._loses(latest) else None

    def commit(self) -> None:
        deque(map(operator.methodcaller("__call__"), self._steps), maxlen=0)
        # The walk refers back to this, and the cycle would keep the dropped copies.
        afterwards = self.afterwards
        vars(self).clear()
        for work in afterwards:
            work()

    def _lasts(self, event: Any) -> bool:
        if type(event) is int:
            return self.calls(event) != NONE
        if type(event) is BadWeight:
            return self.slots.count(event.start) < self.slots.count(event.end)
        return not self._loses(event)

    def _without_lost_cause(self, failure: Failure) -> Failure:
        return dataclasses.replace(failure, cause=None) if self._loses(failure.cause) else failure

    def _moved(self, fault: LoopFault) -> LoopFault:
        """It outlasts its call, which was only the nearest, and goes to the nearest that stays."""
        if not self._loses(fault):
            return fault
        roots = np.flatnonzero(self.calls.stays & (self._log.calls.column("parent") == NONE))
        nearest = roots[max(int(roots.searchsorted(fault.call)) - 1, 0)] if len(roots) else NONE
        return dataclasses.replace(fault, call=int(nearest))

    def _loses(self, item: object) -> bool:
        found = _Rows(item)
        calls, slots = self.calls.stays[found.calls], self.slots.stays[found.slots]
        return not (calls.all() and slots.all())

    def _values_held(self, events: object) -> list[int]:
        """Those that are needed besides the values of slots."""
        held = _Rows(events).values + self._held
        slots = self._log.slots.column("value")[self.slots.stays]
        return held + self._log.store.originals_of([*held, *slots.tolist()])

    def _only_in(self, bare: Mask) -> Mask:
        """By value. The start of a step keeps what is not its input, such as a buffer."""
        log, values = self._log, self._log.slots.column("value")
        needed = values[self.slots.stays & ~bare].tolist()
        is_root = log.calls.column("parent")[log.slots.column("call")] == NONE
        is_batch = bare & is_root & (log.slots.column("role") == Role.INPUT)
        needed += set(self._held) - set(values[is_batch].tolist())
        is_needed = _is_among(len(log.values), needed, log.store.originals_of(needed))
        return _is_among(len(log.values), values[bare]) & ~is_needed

    def _thin(self, items: Interned[Any], *used: NDArray[Any]) -> Numbers:
        # The first form is the recorder's own.
        stays = _is_among(len(items), *used, [0] if len(items) else [])
        if np.count_nonzero(~stays) <= _FEW_UNUSED:
            return Numbers(np.ones(len(items), bool))
        self.set(items, **vars(Interned(compress(items, stays))))
        return Numbers(stays)

    def _renumber_tables(self, calls: Any, slots: Any, values: Any) -> None:
        log = self._log
        for rows, column, numbers in (
            (calls, "parent", self.calls),
            (calls, "input_form", self.forms),
            (calls, "output_form", self.forms),
            (slots, "call", self.calls),
            (slots, "source", self.calls),
            (slots, "grad_of", self.slots),
            (slots, "value", self.values),
            (values, "signature", self.signatures),
        ):
            rows[column] = numbers.cells[rows[column]]
        self.set(log.calls, **log.calls.holding(calls, self.calls.stays))
        self.set(log.slots, **log.slots.holding(slots, self.slots.stays))
        self.set(log.values, **log.values.holding(values, self.values.stays))

    def _renumber_training(self, roots: NDArray[np.intp]) -> None:
        training, stays = self._log.training, self.calls.stays
        # The starts before the first call that goes stay as they are, and are nearly all.
        first = bisect_right(training.starts, len(stays) if stays.all() else int(stays.argmin()))
        starts = array("i", map(self.calls.count, training.starts[first:]))
        self.plan(operator.setitem, training.starts, slice(first, None), starts)
        warnings = self.of(training.warnings)[:]
        for number, old in enumerate(training.warnings if len(roots) else ()):
            if old.call != NONE and not stays[old.call]:
                later = int(roots.searchsorted(self.calls.count(old.call)))
                nearest = int(roots[min(later, len(roots) - 1)])
                warnings[number] = dataclasses.replace(old, call=nearest)
        self.set(training, warnings=warnings)


def _is_among(size: int, *numbers: NDArray[Any] | list[int]) -> Mask:
    found = np.zeros(size + 1, bool)
    for part in numbers:
        found[part] = True
    return found[:-1]


class _Walk:
    """Goes through records and containers, and passes the number of each row to a function."""

    def __init__(self, eviction: Eviction | None, *functions: Callable[[int], int]) -> None:
        """There is a function for each of `_KINDS`. Without an `eviction`, it only looks."""
        self._eviction = eviction
        self._functions = dict(zip(_KINDS, functions, strict=True))
        self._met: dict[int, bool] = {}
        """By `id`, the mutable objects that were gone through: whether they have rows left."""
        self._rows_left = 0

    def through(self, item: Any, function: Callable[[int], int] | None = None) -> Any:
        """`function` is for the integers in it. What has no new number is returned itself."""
        kind = type(item)
        if kind in _ROWLESS:
            if function is not None and kind is int:
                item = function(item)
                self._rows_left += item != NONE
            return item
        if kind in (tuple, list, deque):
            parts = [self.through(part, function) for part in item]
            if all(map(operator.is_, parts, item)):
                return item
            return deque(parts, item.maxlen) if kind is deque else kind(parts)
        if isinstance(item, dict):
            return self._through_values(item, function)
        if hasattr(kind, "renumber"):
            if self._eviction is not None and id(item) not in self._met:
                self._met[id(item)] = True
                item.renumber(self._eviction)
            return item
        return self._through_record(item) if _fields_of(kind) else item

    def _through_values(self, items: dict[Any, Any], function: Any) -> Any:
        result = items
        for key, old in list(items.items()):
            if (new := self.through(old, function)) is not old:
                result = copy(items) if result is items else result
                result[key] = new
        return result

    def _through_record(self, record: Any) -> Any:
        is_tuple = isinstance(record, tuple)
        is_mutable = not (is_tuple or record.__dataclass_params__.frozen)
        if is_mutable and id(record) in self._met:
            self._rows_left += self._met[id(record)]
            return record
        changes, before = {}, self._rows_left
        if is_mutable:
            self._met[id(record)] = True
        for name, kind in _fields_of(type(record)):
            old = getattr(record, name)
            new = self.through(old, self._functions.get(kind))
            if new is not old and (type(new) is not int or new != old):
                changes[name] = new
        if is_mutable:
            self._met[id(record)] = self._rows_left > before
        if is_mutable and self._eviction is not None:
            self._eviction.set(record, **changes)
            if self._rows_left == before:
                self._eviction.release(record)
        if is_mutable or not changes:
            return record
        return record._replace(**changes) if is_tuple else dataclasses.replace(record, **changes)


class _Rows:
    """The rows that an item refers to."""

    def __init__(self, item: object) -> None:
        self.calls: list[int] = []
        self.slots: list[int] = []
        self.values: list[int] = []
        noting = (partial(_note, rows) for rows in (self.calls, self.slots, self.values, []))
        _Walk(None, *noting).through(item)


def _note(rows: list[int], row: int) -> int:
    if row != NONE:
        rows.append(row)
    return row


def _find_fields(kind: type) -> list[tuple[str, str]]:
    """Those fields of a record of ours that may lead to rows, each with its word of `_KINDS`."""
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    if not (is_record and kind.__module__.startswith("tracemodel.")):
        return []
    if issubclass(kind, Layer | Optimizer | Weight):
        return []
    annotations = {
        name: getattr(annotation, "__forward_arg__", annotation)
        for base in kind.__mro__
        for name, annotation in getattr(base, "__annotations__", {}).items()
    }
    return [
        (name, next((word for word in _KINDS if word in text), ""))
        for name, text in annotations.items()
        if not _ROWLESS_WORDS.issuperset(re.findall(r"\w+", text))
    ]


_fields_of: Callable[[type], list[tuple[str, str]]] = cache(_find_fields)
