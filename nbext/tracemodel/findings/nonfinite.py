"""Finds the causes of NaN and Inf.

`NonFiniteDetector` joins the `origins` of the forward pass with the faults that the recorder noted
in backward passes and in the training loop, and leaves out what follows from an earlier fault.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator
from dataclasses import replace
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from tracemodel.findings import loop_faults, masks, messages
from tracemodel.findings.origins import (
    Origin,
    OriginTracker,
    Sighting,
    bad_weights,
    non_finite_slots,
    sightings,
    weights_seen_after,
)
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BackwardFault, FindingRow, Gap, LoopFault, Role
from tracemodel.log.wording import progress

_BATCH = 1 << 14
_DRY_RUNS = ("_initialize_stage", "_initialize_stages")

Fault: TypeAlias = Origin | BackwardFault | LoopFault


class NonFiniteDetector:
    """Finds where each NaN or Inf was born, in a forward pass, a backward pass or the loop."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._tracker = OriginTracker(log)
        self._alarmed: dict[int, Fault] = {}
        """By `id`. They are held, so that no later one gets the same."""

    def clues(self, slots: range) -> Iterator[Sighting]:
        """They come in batches: once a NaN has flooded a long run, there are millions."""
        log = self._log
        chosen = non_finite_slots(log, slots)
        if chosen and (dry := _dry_run_calls(log)):
            chosen = [slot for slot in chosen if log.slots[slot].call not in dry]
        starts = range(0, len(chosen), _BATCH)
        for start in progress(starts, len(starts), "Following NaN and Inf"):
            yield from sightings(log, chosen[start : start + _BATCH])

    def feed(self, clues: Iterable[Sighting]) -> None:
        for sighting in clues:
            self._tracker.follow(sighting)

    def findings(self) -> Iterator[FindingRow[Any]]:
        log, seen = self._log, set()
        was_stopped = any(failure.type == "NonFiniteError" for failure in log.failures.values())
        origins = self._tracker.faults(eager=was_stopped)
        consequences = _Consequences(log, origins)
        loop = [fault for fault in _loop_faults(log) if fault.call != NONE]
        faults: list[Fault] = [*origins, *_backward_faults(log), *loop]
        for fault in sorted(faults, key=attrgetter("position")):
            # The same fault in the same place at a later step is no news.
            if (place := _place_of(log, fault)) not in seen and not consequences.includes(fault):
                seen.add(place)
                yield _finding(log, fault, consequences.reasons.get(id(fault), ""))

    def next_alarm(self) -> FindingRow[Any] | None:
        """For `stop_on_nan`: a fault that it was not told before, even a repeat or consequence."""
        log = self._log
        origins = self._tracker.faults(eager=True)
        faults: list[Fault] = [*origins, *_backward_faults(log), *_loop_faults(log)]
        for fault in faults:
            if id(fault) not in self._alarmed:
                self._alarmed[id(fault)] = fault
                return _finding(log, fault)
        return None


def _finding(log: Log, fault: Fault, reason: str = "") -> FindingRow[Any]:
    if isinstance(fault, LoopFault):
        kind = "nonfinite_grad" if fault.stage == "gradient" else "nonfinite"
        lines = loop_faults.describe(log, fault)
        return FindingRow(kind, fault.call, fault.position, fault, tuple(lines))
    if isinstance(fault, BackwardFault):
        lines = messages.describe_backward(log, fault)
        return FindingRow("nonfinite_grad", fault.call, fault.position, fault, tuple(lines))
    call = fault.blamed_call(log)
    lines = messages.describe_origin(log, fault, call, bad_weights(log, fault), reason)
    # The trail can have millions of slots, and the finding outlives the detector.
    return FindingRow("nonfinite", call, fault.position, replace(fault, trail=[]), tuple(lines))


def _place_of(log: Log, fault: Fault) -> tuple[object, ...]:
    if isinstance(fault, LoopFault):
        return fault.stage, fault.cause, fault.operator, *loop_faults.callers_of(log, fault)
    if isinstance(fault, BackwardFault):
        return "backward", log.calls[fault.call].site
    row = log.slots[fault.witness]
    maker = NONE if fault.maker == NONE else log.calls[fault.maker].site
    return "forward", maker, log.calls[row.call].site, row.role


def _backward_faults(log: Log) -> list[BackwardFault]:
    dry = _dry_run_calls(log) if log.backward_faults else ()
    return [fault for fault in log.backward_faults if fault.is_cause and fault.call not in dry]


def _loop_faults(log: Log) -> list[LoopFault]:
    dry = _dry_run_calls(log) if log.loop_faults else ()
    return [fault for fault in log.loop_faults if fault.call not in dry]


class _Consequences:
    """A forward NaN spoils losses, gradients and running statistics. Gradients spoil weights."""

    def __init__(self, log: Log, origins: list[Origin]) -> None:
        self.reasons: dict[int, str] = {}
        """By the `id` of an origin: what the loss's graph showed of its cause, or of its use."""
        self._log = log
        self._reached = sorted(slot for origin in origins for slot in origin.trail)
        self._bad_gradients = _first_bad_gradients(log) if log.bad_weights else {}
        self._spoiled: set[str] = set()
        self._has_cause = False
        # Without gradients, a bad loss is the only sign of an update by hand that spoils weights.
        stages = ("step", "loss") if Gap.GRADIENTS in log.gaps else ("step",)
        steps = (fault.position for fault in log.loop_faults if fault.stage in stages)
        self._first_bad_step = min(steps, default=len(log.slots))
        self._repeated: set[int] = set()
        """The `id` of each fault of a loss that an origin has told of."""
        in_losses = [origin for origin in origins if _may_be_in_loss(log, origin)]
        for fault in filter(loop_faults.is_arithmetic, log.loop_faults):
            same = [origin for origin in in_losses if fault.start <= origin.slot < fault.position]
            if same:
                self._repeated.add(id(fault))
                if len(same) == 1 and loop_faults.is_about(log, fault, same[0].maker):
                    self.reasons[id(same[0])] = loop_faults.reason_for(log, fault)
        for fault in log.loop_faults:
            if use := loop_faults.use_in_loss(fault):
                for origin in in_losses:
                    if origin.entry == NONE and _became_operand(log, origin, fault):
                        self.reasons.setdefault(id(origin), use)

    def includes(self, fault: Fault) -> bool:
        """Ask in order of time."""
        if isinstance(fault, LoopFault):
            follows = self._follows_in_loop(fault)
        elif isinstance(fault, BackwardFault):
            follows = self._follows_forward_fault(fault)
        else:
            follows = self._follows_spoiled_weights(fault)
        self._has_cause |= not follows
        return follows

    def _follows_in_loop(self, fault: LoopFault) -> bool:
        if fault.stage == "step":
            return fault.cause == "gradient" and self._has_cause
        if fault.cause == "weight" and self._first_bad_step < fault.position:
            return True
        # Without gradients, the graph does not tell the modules' operators from those of the loss.
        if loop_faults.is_arithmetic(fault) and Gap.GRADIENTS not in self._log.gaps:
            return id(fault) in self._repeated
        first = bisect.bisect_left(self._reached, fault.start)
        return first < len(self._reached) and self._reached[first] < fault.position

    def _follows_forward_fault(self, fault: BackwardFault) -> bool:
        log, before = self._log, bisect.bisect_left(self._reached, fault.position)
        return before > 0 and log.slots[self._reached[before - 1]].call >= log.root_of(fault.call)

    def _follows_spoiled_weights(self, origin: Origin) -> bool:
        log = self._log
        model = log.site_of(origin.blamed_call(log)).model
        was_spoiled = model in self._spoiled
        was_updated = self._bad_gradients.get(model, origin.witness) < origin.witness
        was_updated |= self._first_bad_step <= origin.witness
        self._spoiled.add(model)
        paths = dict(bad_weights(log, origin)) if was_spoiled or was_updated else {}
        roles = {bad.role for bad in weights_seen_after(log, origin.slot) if bad.path in paths}
        return bool(paths) and (was_updated or roles == {Role.BUFFER})


def _may_be_in_loss(log: Log, origin: Origin) -> bool:
    if origin.maker == NONE:
        return False
    return log.site_of(origin.maker).kind == "op" or masks.is_loss(log, origin.slot)


def _became_operand(log: Log, origin: Origin, fault: LoopFault) -> bool:
    """Whether its trail leads to the very values that the loss's graph blames."""
    if fault.value == NONE or not (wanted := log.values[fault.value].fingerprint):
        return False
    slots = (slot for slot in origin.trail if fault.start <= slot < fault.position)
    return any(log.values[log.slots[slot].value].fingerprint == wanted for slot in slots)


def _first_bad_gradients(log: Log) -> dict[str, int]:
    """For each model, the slot of its first non-finite gradient, if a fault explains that."""
    if all(fault.loss_scaling for fault in log.backward_faults):
        return {}
    is_bad = log.non_finite_values()[log.slots.column("value")]
    slots = np.flatnonzero(is_bad & (log.slots.column("role") == Role.GRAD))
    sites, first = np.unique(
        log.calls.column("site")[log.slots.column("call")[slots]], return_index=True
    )
    latest_first = sorted(zip(slots[first].tolist(), sites.tolist(), strict=True), reverse=True)
    return {log.sites[site].model: slot for slot, site in latest_first}


def _dry_run_calls(log: Log) -> set[int]:
    """The calls by which torch's pipelining learns shapes, on uninitialized memory."""
    lines = {
        number
        for number, frame in enumerate(log.lines)
        if frame.function in _DRY_RUNS and "pipelining" in frame.file
    }
    stacks: set[int] = set()
    for stack in range(len(log.stacks)) if lines else ():
        caller, line = log.stacks[stack]
        if line in lines or caller in stacks:
            stacks.add(stack)
    if not stacks:
        return set()
    return set(np.flatnonzero(np.isin(log.calls.column("stack"), list(stacks))).tolist())
