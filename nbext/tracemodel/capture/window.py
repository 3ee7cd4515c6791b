"""Decides which calls a log keeps under `window` and `iterations`, and has the others evicted.

An iteration is known for sure only after the next update, and a warning can come later still. So
more is recorded and kept than the options ask for, and the end of the trace makes it exact.
"""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from tracemodel import torch_private
from tracemodel.capture import modules
from tracemodel.capture.hooks import Hook, RunningCall
from tracemodel.capture.naming import Naming
from tracemodel.capture.options import Coverage, Options, Selection
from tracemodel.capture.training import TrainingRecorder
from tracemodel.log.eviction import Eviction, Mask
from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, FindingRow, LoopFault, Role
from tracemodel.log.training import WarningRow
from tracemodel.measure import device
from tracemodel.measure.meter import Meter

_FEW = 4
"""Of findings, and of warnings: how many keep the iterations that led up to them."""
_OF_A_BATCH = ("spike", "divergence")
_NEEDED = 3
"""How many iterations beyond the window the detectors still read."""
_SPARE = 52
"""How many stay while `max_calls` leaves room, since a warning may look back so far."""
_LIGHT = 64 << 20
"""Once the copies take more bytes, the spare iterations lose theirs."""
_BATCH = 32
"""At least so many iterations are evicted together while there is room."""
_LONGEST_WAIT = 256
_STEPS_IN_DOUBT = 1024
"""For how many outermost calls the first step of an optimizer is waited for."""
_MANY_MODELS = 32
_NEAR = 4
_MOST_IDLE_LOOKS = 4
_LET_GO = " Or the window had let go of its iteration's copies before a warning brought it back."


class _Roots(NamedTuple):
    """The outermost calls, by which the others stay or go."""

    rows: Column
    iterations: Column
    series: Column
    """Without an optimizer, each model counts its own steps, and so has a window of its own."""
    turns: Column
    """The iteration. For models that are made anew, and so all begin at step 0, their count."""
    of_calls: Column
    """By call: the position of its root here."""


class Window(Hook):
    def __init__(
        self,
        log: Log,
        options: Options,
        meter: Meter,
        naming: Naming,
        selection: Selection,
        coverage: Coverage,
        training: TrainingRecorder,
    ) -> None:
        self.diagnose: Callable[[], list[FindingRow[Any]]] = list
        self.on_fault: list[Callable[[int], object]] = []
        """Called with each outermost call whose batch must outlast the memory budget."""
        self._log, self._options, self._meter = log, options, meter
        self._naming, self._selection, self._coverage = naming, selection, coverage
        self._iterations, self._tables = training.iterations, training.tables
        self._running: dict[int, weakref.ref[RunningCall]] = {}
        """By thread: its outermost call, which holds rows that no eviction can reach."""
        self._passes: set[object] = set()
        self._outermost_calls = 0
        self._trains = bool(modules.variables_of_type(torch.optim.Optimizer))
        self._has_cut_steps = self._has_bared = False
        self._tick = self._calls_at_tick = self._ticks_waited = 0
        self._rows_held = self._size_held = 0
        self._signs, self._idle_looks = self._count_signs(), 0
        self._makers: dict[tuple[int, str], int] = {}
        """By their stack and type: the series of models that are made anew."""

    def takes(self, step: int) -> bool:
        """Whether an outermost call that begins now may be in one of the chosen `iterations`."""
        chosen = self._options.iterations
        if chosen is None:
            return True
        if self._log.training.starts:
            return any(number in chosen for number in self._iterations.possible)
        is_taken = step in chosen or (0 in chosen and self._is_in_doubt())
        self._has_cut_steps |= 0 in chosen and not is_taken
        return is_taken

    def enter(self, call: RunningCall) -> None:
        if call.parent is not None:
            return
        self._running.pop(threading.get_ident(), None)
        is_busy = self._passes or any(other() for other in self._running.values())
        self._running[threading.get_ident()] = weakref.ref(call)
        self._outermost_calls += not call.is_operator
        if not (is_busy or call.is_operator or torch_private.in_backward()):
            self._tend()

    def exit(self, call: RunningCall) -> None:
        if call.parent is None or call.parent.inferred_from:
            self._running.pop(threading.get_ident(), None)

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        self._trains = True
        try:
            self._passes.add(run)
            return run()
        finally:
            self._passes.discard(run)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        """A loop that begins no outermost call has nothing to evict, but still has its frame."""
        number, size = self._iterations.number, self._options.window
        if size is not None and number - self._tick > _LONGEST_WAIT and not number % _LONGEST_WAIT:
            self._meter.drain()
            self._tables.thin(set(self._roots().iterations.tolist()), number, size + _SPARE)

    def finish(self, error: BaseException | None) -> None:
        log = self._log
        log.settled = log.settled._replace(is_renamed=self._naming.has_renamed)
        self._evict(spare=0)
        # The snapshots that went have let go of their values only now.
        self._plan(np.ones(len(log.calls), bool), spare=0).commit()
        if self._has_cut_steps and log.training.starts:
            log.notify(
                "Iteration 0 lacks some of its calls. So many steps came before the optimizer's "
                "first that they were taken for iterations. Begin the trace nearer to the loop."
            )

    # When to evict

    def _tend(self) -> None:
        log, options = self._log, self._options
        if device.is_capturing():
            return
        if options.window is not None and self._signs != self._count_signs():
            self._look_for_faults()
        tick = self._iterations.number if log.training.starts else -self._outermost_calls
        if tick == self._tick:
            return
        calls, growth = len(log.calls), len(log.calls) - self._calls_at_tick
        self._tick, self._calls_at_tick, self._ticks_waited = tick, calls, self._ticks_waited + 1
        is_full, size = calls + 2 * growth >= options.max_calls, _size_of(log)
        has_room, is_light = calls <= options.max_calls // 2, self._is_light()
        # An eviction takes time for each row that stays, so it waits until enough is new.
        has_grown = calls + len(log.values) > 1.125 * self._rows_held
        has_grown |= size > max(options.memory // 2, 1.25 * self._size_held)
        wait = _LONGEST_WAIT if not has_grown else _BATCH if has_room and is_light else 1
        if is_full or (self._ticks_waited >= wait and not self._is_in_doubt()):
            # `keep="all"` promises the copies of every call that stays.
            can_spare = has_room and not is_full and (is_light or options.keep != "all")
            self._ticks_waited = 0
            self._evict(_SPARE if self._trains and can_spare else _NEEDED)
            self._calls_at_tick, self._rows_held = len(log.calls), len(log.calls) + len(log.values)
            self._size_held = _size_of(log)

    def _is_light(self) -> bool:
        return _size_of(self._log) <= min(self._options.memory // 4, _LIGHT)

    def _is_in_doubt(self) -> bool:
        """Whether the steps so far may yet turn out to be the micro-batches of one iteration."""
        is_early = self._outermost_calls <= (_STEPS_IN_DOUBT if self._trains else _BATCH)
        return is_early and not self._log.training.starts

    # The batches of faults

    def _count_signs(self) -> tuple[object, ...]:
        """One of these changes with each finding and warning. The first may also with a mask."""
        log = self._log
        facts = len(log.backward_faults), len(log.loop_faults), len(log.crashes), len(log.explained)
        return self._meter.nan_seen, facts, [row.iteration for row in self._batch_warnings()]

    def _look_for_faults(self) -> None:
        """The memory budget may not wait for the next eviction."""
        before, self._signs = self._signs, self._count_signs()
        # Otherwise a NaN has flooded the run, or a healthy model has infinities at every step.
        if self._idle_looks < _MOST_IDLE_LOOKS or before[-1] != self._signs[-1]:
            self._idle_looks += 1
            self._meter.drain()
            self._pin_batches(self._roots(), self.diagnose())

    def _batch_warnings(self) -> list[WarningRow]:
        return [row for row in self._log.training.warnings if row.kind in _OF_A_BATCH][:_FEW]

    def _pin_batches(self, roots: _Roots, findings: Sequence[FindingRow[Any]]) -> None:
        for fault in (*findings[:_FEW], *self._batch_warnings()):
            if fault.call == NONE:
                continue
            # The target may be the input of another model, such as the loss.
            own = int(roots.of_calls[fault.call])
            for near in range(max(own - _NEAR, 0), min(own + _NEAR + 1, len(roots.rows))):
                if roots.iterations[near] == roots.iterations[own]:
                    row = int(roots.rows[near])
                    self._meter.keeper.pin(self._log.values_of(row, Role.INPUT).values())
                    for listener in self.on_fault:
                        listener(row)

    # What to evict

    def _evict(self, spare: int) -> None:
        """Keeps `spare` iterations more than the window. Without any, the trace has ended."""
        self._meter.drain()
        if self._options.iterations is not None:
            self._evict_unchosen(spare)
        if self._options.window is not None:
            self._evict_past(self._options.window, spare)
        self._signs = self._count_signs()

    def _evict_unchosen(self, spare: int) -> None:
        """They count as never recorded, and so as not looked at."""
        roots, chosen = self._roots(), self._options.iterations or ()
        stays = np.array([number in chosen for number in roots.iterations.tolist()], bool)
        if spare and self._log.training.starts:
            stays |= roots.iterations >= self._iterations.number
        if not stays.all():
            self._coverage.left_out_iteration()
            self._has_cut_steps |= 0 in chosen and not self._log.training.starts
            self._plan(stays[roots.of_calls], spare).commit()

    def _evict_past(self, size: int, spare: int) -> None:
        log, roots, findings = self._log, self._roots(), self.diagnose()
        self._pin_batches(roots, findings)
        self._idle_looks = self._idle_looks if findings else 0
        from_start, from_end = _ranks(roots)
        is_needed = (from_start == 0) | (from_end < size + min(spare, _NEEDED))
        is_needed |= self._near_faults(roots, findings, size)
        stays = is_needed | (from_end < size + spare)
        self._tables.thin(
            set(roots.iterations[stays].tolist()), self._iterations.current, size + spare
        )
        if stays.all() and not spare:
            return
        self._has_cut_steps |= not (log.training.starts or stays.all())
        # What came just before a finding may explain it, so that is settled while it is there.
        old = np.flatnonzero(from_end >= spare - 1)
        self._settle(findings, int(roots.rows[old[-1] + 1]) if spare and len(old) else None, spare)
        bare = None if self._is_light() else self._bare_slots((stays & ~is_needed)[roots.of_calls])
        eviction = self._plan(stays[roots.of_calls], spare, bare)
        is_bad = log.non_finite_values()[log.slots.column("value")] & ~eviction.slots.stays
        has_masks = bool((log.slots.column("role")[is_bad] <= Role.OUTPUT).any())
        settled = eviction.of(log.settled)._replace(
            calls=log.settled.calls + int(np.count_nonzero(~eviction.calls.stays)),
            has_masks=log.settled.has_masks or has_masks,
        )
        eviction.set(log, settled=settled)
        self._coverage.note_evicted(eviction)
        eviction.commit()

    def _bare_slots(self, is_spare: Mask) -> Mask:
        """Those whose copies go. The spare calls keep only their batches, if those are small."""
        log, slots = self._log, self._log.slots.rows()
        is_bare: Mask = is_spare[slots["call"]]
        is_root = log.calls.column("parent") == NONE
        is_batch = is_bare & is_root[slots["call"]] & (slots["role"] == Role.INPUT)
        batches = set(slots["value"][is_batch].tolist())
        if sum(map(log.store.size_in_memory, batches)) <= self._options.memory // 8:
            is_bare &= ~is_batch
        if is_bare.any() and not self._has_bared and self._options.keep != "none":
            log.store.why_missing, self._has_bared = log.store.why_missing + _LET_GO, True
        return is_bare

    def _settle(self, findings: Sequence[FindingRow[Any]], call: int | None, spare: int) -> None:
        """Fixes the findings that came before the call, or at the end all of them."""
        log, until = self._log, self._log.settled.until
        if not spare:
            until = len(log.slots)
        elif call is not None:
            is_later = np.append(log.slots.column("call") >= call, True)
            until = max(until, int(is_later.argmax()))
        fixed = (
            row if isinstance(row.evidence, LoopFault) else replace(row, evidence=None)
            for row in findings
            if row.position <= until
        )
        log.settled = log.settled._replace(findings=tuple(fixed), until=until, is_renamed=False)

    def _near_faults(self, roots: _Roots, findings: Sequence[FindingRow[Any]], size: int) -> Mask:
        """Every fault keeps its own iteration, and the first few also those before it."""
        stays, is_counted = np.zeros(len(roots.rows), bool), roots.series >= 0
        for number, fault in (*enumerate(findings), *enumerate(self._log.training.warnings)):
            # A warning's call may be of a later iteration than the one in which it first shows.
            ends = [(is_counted, fault.iteration)] if isinstance(fault, WarningRow) else []
            if fault.call != NONE:
                own = roots.of_calls[fault.call]
                is_alike = is_counted if is_counted[own] else roots.series == roots.series[own]
                ends.append((is_alike, roots.turns[own]))
            for among, end in ends:
                before = end - roots.turns
                stays |= among & (before >= 0) & (before < (size if number < _FEW else 1))
        return stays

    def _plan(self, stays: Mask, spare: int, bare: Mask | None = None) -> Eviction:
        """A trace that has ended makes no more sites, and has let go of its modules."""
        log = self._log
        if not spare:
            return Eviction(log, stays, set(range(len(log.sites))))
        live_sites = self._selection.sites_of(self._naming.members_in_use())
        eviction = Eviction(log, stays, live_sites, bare)
        self._naming.forget(eviction, log.sites)
        return eviction

    def _roots(self) -> _Roots:
        log = self._log
        calls = log.calls.rows()
        rows = np.flatnonzero(calls["parent"] == NONE)
        above = np.where(calls["parent"] == NONE, np.arange(len(calls)), calls["parent"])
        while (above != (higher := above[above])).any():
            above = higher
        of_calls = np.searchsorted(rows, above)
        if log.training.starts:
            iterations = np.array([*map(log.iteration_of, rows.tolist())], np.int64)
            return _Roots(rows, iterations, np.zeros(len(rows), np.int64), iterations, of_calls)
        steps = calls["step"][rows].astype(np.int64)
        return _Roots(rows, steps, *self._series_of(calls[rows]), of_calls)

    def _series_of(self, roots: Column) -> tuple[Column, Column]:
        """Returns `series` and `turns`. Models that are made anew share a negative series."""
        series, turns = roots["site"].astype(np.int64), roots["step"].astype(np.int64)
        sites = [self._log.sites[site] for site in series.tolist()]
        is_module = np.array([site.kind == "module" for site in sites], bool)
        places = list(zip(roots["stack"].tolist(), (site.type for site in sites), strict=True))
        is_first = is_module & (roots["ordinal"] == 0)
        if np.count_nonzero(is_first) > _MANY_MODELS and self._log.is_running:
            is_live = np.isin(series, [member.site for member in self._naming.members_in_use()])
            for place, gone in Counter(compress(places, is_first & ~is_live)).items():
                if gone > _MANY_MODELS:
                    self._makers.setdefault(place, -1 - len(self._makers))
        for place, number in self._makers.items():
            is_own = np.array([other == place for other in places], bool)
            series[is_own], turns[is_own] = number, np.arange(np.count_nonzero(is_own))
        # An operator outside all modules goes with the model that ran before it.
        leaders = np.maximum.accumulate(np.where(is_module, np.arange(len(roots)), 0))
        return series[leaders], turns[leaders]


def _size_of(log: Log) -> int:
    return log.store.memory_bytes + log.store.file_bytes


def _ranks(roots: _Roots) -> tuple[Column, Column]:
    """By root: how many other turns of its series come before its own, and how many after."""
    keys, own = np.unique((roots.series << 32) + roots.turns, return_inverse=True)
    series, positions = keys >> 32, np.arange(len(keys))
    first, end = (np.searchsorted(series, series, side) for side in ("left", "right"))
    return (positions - first)[own], (end - 1 - positions)[own]
