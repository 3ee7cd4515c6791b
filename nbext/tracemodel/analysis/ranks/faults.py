"""The findings of one rank, with what it takes to order them among those of other ranks."""

from __future__ import annotations

import re
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tracemodel.analysis import non_finite
from tracemodel.analysis.findings import Cause
from tracemodel.analysis.origins import Origin, OriginTracker
from tracemodel.analysis.weights import bad_weights
from tracemodel.analysis.wording import call_name
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, Failure, Role

_LAST = 1 << 40
_COLLECTIVES = ("torch.distributed.", "torch.ops._c10d_functional", "torch.ops._dtensor")
_EXCHANGING_NODES = re.compile(
    "Redistribute|TorchTensor|All_?(Reduce|Gather|To_?All)|Reduce_?Scatter|ParallelRegion"
    "|Broadcast|SyncBatchNorm",
    re.IGNORECASE,
)
_LOST_CONTACT = re.compile(
    r"Connection (closed|reset) by|Timed out waiting|gloo/transport|remote process exited"
    r"|NCCL communicator was aborted|collective operation timeout|^DistNetworkError"
)


class Evidence(IntEnum):
    """What shows that a fault is a rank's own, from the most to the least."""

    DATA = 0
    SHARD = 1
    WEIGHT = 2
    """It was in a weight of which other ranks may have copies."""
    NONE = 3


class Fault(NamedTuple):
    """A cause, as one rank sees it."""

    kind: str
    call: int
    message: str
    place: str
    path: str
    slot: int
    """Where a NaN or Inf of the forward pass was first seen, or `NONE`."""
    is_exposed: bool
    """Whether what other ranks send can arrive at this place."""
    passes: int
    """How many outermost modules had been called."""
    tick: int
    """How often a module had been entered or left in that pass. Backward comes after them all."""
    evidence: int
    operators: int
    """How many tensors operators had touched since that tick."""

    @property
    def moment(self) -> tuple[int, ...]:
        """Orders the faults of ranks that run the same code, whatever their clocks say."""
        return self.passes, self.tick, self.evidence, self.operators

    def cause(self, message: str) -> Cause:
        kind: Any = self.kind
        return Cause(kind, self.call, message)


class _Clock:
    """Tells the time by module calls, which ranks have in common with or without operators."""

    def __init__(self, log: Log) -> None:
        self._owners, roles = log.slots.column("call"), log.slots.column("role")
        is_module = np.array([site.kind == "module" for site in log.sites], bool)
        self._modules = np.flatnonzero(is_module[log.calls.column("site")])
        self._roots = self._modules[log.calls.column("parent")[self._modules] == NONE]
        slots = np.flatnonzero(np.isin(self._owners, self._modules) & (roles <= Role.OUTPUT))
        crossings = 2 * self._owners[slots].astype(np.int64) + roles[slots]
        self._module_slots = slots
        self._ticks = slots[np.diff(crossings, prepend=NONE) != 0]

    def at_slot(self, slot: int) -> tuple[int, int, int]:
        """`Fault.passes`, `tick` and `operators`."""
        passes = self._passes(slot + 1)
        start = self.first_slot(self._roots[passes - 1]) if passes else 0
        before, ticks = np.searchsorted(self._ticks, [start, slot + 1]).tolist()
        if slot in self._module_slots:
            return passes, ticks - before, _LAST
        return passes, ticks - before + 1, slot - (int(self._ticks[ticks - 1]) if ticks else 0)

    def in_backward(self, call: int, position: int) -> tuple[int, int, int]:
        later_modules = len(self._modules) - np.searchsorted(self._modules, call, "right")
        unseen = np.count_nonzero(self._modules > self._owners[:position].max(initial=call))
        return self._passes(position), _LAST + int(later_modules - unseen), 0

    def first_slot(self, call: int) -> int:
        """Of the call, or else of the next one that has any."""
        is_later = self._owners >= call
        return int(is_later.argmax()) if is_later.any() else len(is_later) - 1

    def _passes(self, slots: int) -> int:
        return int(np.searchsorted(self._roots, self._owners[:slots].max(initial=0), "right"))


def faults_of(log: Log, causes: list[Cause]) -> list[Fault]:
    clock, tracker = _Clock(log), OriginTracker(log)
    tracker.advance()
    origins = tracker.faults(eager=True) + tracker.faults()
    faults: list[Fault] = []
    for cause in causes:
        site = log.site_of(cause.call)
        fault = Fault(*cause, call_name(log, cause.call), site.path, NONE, False, 0, 0, 0, 0)
        if cause.kind == "nonfinite":
            fault = _forward(log, clock, fault, _origin_of(log, cause, origins))
        elif cause.kind == "nonfinite_grad":
            fault = _backward(log, clock, fault)
        else:
            fault = _crash(log, clock, fault, faults[-1] if faults else fault)
        faults.append(fault)
    return faults


def _origin_of(log: Log, cause: Cause, origins: list[Origin]) -> Origin:
    own = [origin for origin in origins if non_finite.blamed_call(log, origin) == cause.call]
    return next((one for one in own if non_finite.describe(log, one) == cause.message), own[0])


def _forward(log: Log, clock: _Clock, fault: Fault, origin: Origin) -> Fault:
    passes, tick, operators = clock.at_slot(origin.slot)
    evidence = _evidence(log, origin)
    is_sharded = log.signature_of(log.slots[origin.slot].value).sharding is not None
    is_exposed = evidence == Evidence.NONE and (is_sharded or _communicates(log, fault.call))
    fault = fault._replace(slot=origin.slot, is_exposed=is_exposed, evidence=int(evidence))
    return fault._replace(passes=passes, tick=tick, operators=operators)


def _evidence(log: Log, origin: Origin) -> Evidence:
    if origin.maker == NONE:
        return Evidence.DATA
    weights = [value for _, value in bad_weights(log, origin)]
    if any(is_shard(log, value) for value in weights) or _takes_bad_shard(log, origin):
        return Evidence.SHARD
    return Evidence.WEIGHT if weights else Evidence.NONE


def _takes_bad_shard(log: Log, origin: Origin) -> bool:
    """Under FSDP an operator is given the gathered weight, and the shard is what was read."""
    path, inputs = log.site_of(origin.maker).path, log.values_of(origin.maker, Role.INPUT)
    shapes = [log.signature_of(value).shape for value in inputs.values()]
    shardings = (
        log.signature_of(weight.value).sharding
        for weight in log.bad_weights
        if weight.start <= origin.slot < weight.end and weight.path.rpartition(".")[0] == path
    )
    return any(sharding and sharding.global_shape in shapes for sharding in shardings)


def _backward(log: Log, clock: _Clock, fault: Fault) -> Fault:
    birth = next(one for one in log.backward_faults if one.call == fault.call)
    passes, tick, _ = clock.in_backward(fault.call, birth.position)
    exchanges = bool(_EXCHANGING_NODES.search(birth.node))
    return fault._replace(
        is_exposed=exchanges or (not birth.outside and _communicates(log, fault.call)),
        passes=passes,
        tick=2 * _LAST if exchanges else _LAST - 1 if birth.outside else tick,
        evidence=int(Evidence.NONE),
    )


def _crash(log: Log, clock: _Clock, fault: Fault, previous: Fault) -> Fault:
    failure = log.failures[fault.call]
    passes, tick, _ = clock.at_slot(clock.first_slot(fault.call))
    passes, tick = max((passes, tick), (previous.passes, previous.tick))
    return fault._replace(
        place=f"{fault.place} {failure.type}",
        is_exposed=is_lost_contact(failure),
        passes=passes,
        tick=tick,
        evidence=int(Evidence.NONE),
        operators=2 * _LAST,
    )


def _communicates(log: Log, call: int) -> bool:
    """DTensors are redistributed inside operators and hooks, where no collective is recorded."""
    values = (log.slots[slot].value for slot in log.slots_of(call))
    is_collective = log.site_of(call).qualified_name.startswith(_COLLECTIVES)
    return is_collective or any(log.signature_of(value).sharding for value in values)


def is_shard(log: Log, value: int) -> bool:
    sharding = log.signature_of(value).sharding
    return sharding is not None and any("Shard" in placement for placement in sharding.placements)


def is_lost_contact(failure: Failure) -> bool:
    return bool(_LOST_CONTACT.search(f"{failure.type}: {failure.message}"))
