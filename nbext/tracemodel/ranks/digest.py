"""What the other ranks need to know of one rank: its findings, each placed within the run.

A digest is saved in the rank's manifest, so that a verdict on many ranks need not open them.
"""

from __future__ import annotations

import math
import re
from dataclasses import replace
from enum import EnumMeta, IntEnum
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias, get_args, get_origin, get_type_hints

import numpy as np
import xxhash

from tracemodel.findings.model import Diagnosis, Status, verdict_of
from tracemodel.findings.origins import Origin, bad_weights, is_non_finite
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BackwardFault, Failure, FindingRow, LoopFault, Role, Site
from tracemodel.log.wording import call_name, failure_text

_VERSION = 6
"""Raise it when findings change. Saved digests are then worked out afresh."""
_LATE = 1 << 40
"""Larger than any count of ticks or operators."""
_MOST_TENSORS = 8
"""How many of a kind are noted for other ranks. The first micro-batches are enough."""
_RECEIVES = ("torch.distributed.recv", "torch.distributed.irecv")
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


class Source(IntEnum):
    """Where a NaN or Inf came from. The lower, the surer it is that the fault is the rank's own."""

    DATA = 0
    SHARD = 1
    WEIGHT = 2
    """A weight of which other ranks may have copies."""
    UNKNOWN = 3


class Arrival(IntEnum):
    """Whether a rank's own log shows that another stage of a pipeline sent it the fault."""

    NO = 0
    POSSIBLE = 1
    """It appeared in code that may have received something unseen."""
    LIKELY = 2
    """It came from outside the model."""
    CERTAIN = 3
    """A receive gave it, or it was passed to `backward()`."""


class BadTensor(NamedTuple):
    """What lets another rank recognize a tensor with NaN or Inf."""

    fingerprint: int
    counts: tuple[int, ...]
    """Of all elements, of NaN and of Inf."""
    least: float
    greatest: float
    norm: float
    """Like `least` and `greatest`, it is 0 if no element is finite."""
    step: int


class RankEvidence(NamedTuple):
    """What it takes to order a finding among those of other ranks, and to link it to them."""

    place: str
    """The name of the call, and for a crash the type of the exception."""
    path: str
    passes: int
    """How many outermost modules had been called."""
    tick: int
    """How often a module had been entered or left in that pass. Backward comes after them all."""
    operators: int
    """How many tensors operators had touched since that tick."""
    step: int
    """The latest that had begun. Stages have it in common, as the number of the micro-batch."""
    can_receive: bool
    """Whether what other ranks send can arrive at this place."""
    slot: int = NONE
    """Where a NaN or Inf of the forward pass was first seen."""
    source: Source = Source.UNKNOWN
    arrival: Arrival = Arrival.NO
    entries: tuple[BadTensor, ...] = ()
    """The tensors in which it may have arrived."""
    exits: tuple[BadTensor, ...] = ()
    """The tensors in which it, or what followed from it, may have left."""

    @property
    def moment(self) -> tuple[int, ...]:
        """Orders the findings of ranks that run the same code, whatever their clocks say."""
        return self.passes, self.tick, self.source, self.operators


RankFinding: TypeAlias = FindingRow[RankEvidence]


class Stage(NamedTuple):
    """What tells a rank's place in a pipeline."""

    modules: str
    """A hash of the modules that it called."""
    inputs: list[int]
    """The fingerprints of the first healthy tensors that entered them from outside."""
    outputs: list[int]
    """The same for those that left them for good."""
    may_send: bool
    """Whether the trace ended after a send or receive, or held no collective, as a stage's may."""


class Digest(NamedTuple):
    findings: list[RankFinding]
    status: Status
    notices: list[str]
    lost_contact: bool
    """Whether the trace ended because another rank did not answer."""
    stage: Stage
    bad_shards: list[str]
    last_bad_pass: int
    """The last of `RankEvidence.passes` that held NaN or Inf, or `NONE`."""
    may_spoil_weights: bool
    """Whether a gradient held NaN or Inf, or may have done so unseen."""
    has_warnings: bool

    @property
    def calls(self) -> int:
        return self.status.calls

    @property
    def failed(self) -> bool:
        """Whether an exception of the rank's own, or an interrupt, ended the trace."""
        return bool(self.status.error) and not self.lost_contact


def digest_of(log: Log) -> Digest:
    verdict, ending, timeline = verdict_of(log), log.failures.get(NONE), _Timeline(log)
    # Saved findings come without their evidence.
    findings = Diagnosis(log).findings() if log.findings else verdict.findings
    return Digest(
        findings=_with_rank_evidence(timeline, findings) if findings else [],
        status=verdict.status,
        notices=list(log.notices),
        lost_contact=ending is not None and _is_lost_contact(ending),
        stage=_stage_of(timeline),
        bad_shards=sorted({bad.path for bad in log.bad_weights if _is_shard(log, bad.value)}),
        last_bad_pass=_last_bad_pass(timeline),
        may_spoil_weights=bool(log.backward_faults or log.loop_faults or log.gaps),
        has_warnings=bool(log.training.warnings),
    )


class _Timeline:
    """Tells the time by module calls, which ranks have in common with or without operators."""

    def __init__(self, log: Log) -> None:
        self.log, index = log, log.index
        self.owners, self.roles, self.values = (index.slots[c] for c in ("call", "role", "value"))
        self._is_module = ~index.is_op
        is_root = self._is_module & (index.calls["parent"] == NONE)
        self._roots = np.flatnonzero(is_root)
        of_root = is_root[self.owners]
        self.is_input = of_root & (self.roles == Role.INPUT)
        """For each slot, whether it is an input of an outermost module."""
        self.is_output = of_root & (self.roles == Role.OUTPUT)
        sites = index.calls["site"][self._roots]
        self._step_starts = self._roots[np.isin(sites, sites[:1])]

    @cached_property
    def _ticks(self) -> np.ndarray:
        """The slots at which a module was entered or left."""
        slots = np.flatnonzero(self._is_module[self.owners] & (self.roles <= Role.OUTPUT))
        crossings = 2 * self.owners[slots].astype(np.int64) + self.roles[slots]
        ticks: np.ndarray = slots[np.diff(crossings, prepend=NONE) != 0]
        return ticks

    def at_slot(self, slot: int) -> tuple[int, int, int]:
        """Returns `passes`, `tick` and `operators`, as in `RankEvidence`."""
        passes = self.passes_before(slot + 1)
        start = self.first_slot(self._roots[passes - 1]) if passes else 0
        before, ticks = np.searchsorted(self._ticks, [start, slot + 1]).tolist()
        if slot != NONE and self._is_module[self.owners[slot]] and self.roles[slot] <= Role.OUTPUT:
            return passes, ticks - before, _LATE
        return passes, ticks - before + 1, slot - (int(self._ticks[ticks - 1]) if ticks else 0)

    def backward_tick(self, call: int, position: int) -> int:
        """The backward pass meets the modules in reverse order."""
        newest = self.owners[:position].max(initial=call)
        return _LATE + int(np.count_nonzero(self._is_module[call + 1 : newest + 1]))

    def step_of(self, call: int) -> int:
        """A stage may call many outermost modules. A step begins when it calls the first again."""
        latest = int(np.searchsorted(self._step_starts, call, "right")) - 1
        return self.log.calls[int(self._step_starts[latest])].step if latest >= 0 else 0

    def passes_before(self, position: int) -> int:
        return int(np.searchsorted(self._roots, self.newest_call(position), "right"))

    def newest_call(self, position: int) -> int:
        return int(self.owners[:position].max(initial=0))

    def first_slot(self, call: int) -> int:
        """That of the call, or else of the next call that has any."""
        is_later = self.owners >= call
        return int(is_later.argmax()) if is_later.any() else len(is_later) - 1


def _stage_of(timeline: _Timeline) -> Stage:
    log = timeline.log
    sites = (log.sites[site] for site in np.unique(log.index.calls["site"]).tolist())
    names = sorted({(site.path, site.type) for site in sites if site.kind == "module"})
    inputs, outputs = timeline.values[timeline.is_input], timeline.values[timeline.is_output]
    fingerprints = log.values.column("fingerprint")
    # Constant tensors are equal by chance.
    is_telling = (log.values.column("min") < log.values.column("max")) & (fingerprints != 0)
    is_telling &= ~log.non_finite_values()

    def first(values: np.ndarray, others: np.ndarray) -> list[int]:
        own = values[is_telling[values] & ~np.isin(values, others)]
        return list(dict.fromkeys(fingerprints[own].tolist()))[:_MOST_TENSORS]

    modules = xxhash.xxh3_64_hexdigest(ascii(names).encode())
    position = log.position
    may_send = position is not None and (
        position.has_sent or all(before == after for before, after in position.counts.values())
    )
    return Stage(modules, first(inputs, outputs), first(outputs, inputs), may_send)


def _last_bad_pass(timeline: _Timeline) -> int:
    log = timeline.log
    slots = np.flatnonzero(log.non_finite_values()[timeline.values])
    ends = (slots[-1:] + 1).tolist() + [fault.position for fault in log.backward_faults[-1:]]
    ends += [fault.position for fault in log.loop_faults[-1:]]
    return timeline.passes_before(max(ends)) if ends else NONE


def _with_rank_evidence(timeline: _Timeline, findings: list[FindingRow[Any]]) -> list[RankFinding]:
    placed: list[RankFinding] = []
    starts: dict[int, int] = {}
    for number, finding in enumerate(findings):
        call, fault = finding.call, finding.evidence
        if isinstance(fault, Origin):
            evidence, starts[number] = _forward_evidence(timeline, call, fault), fault.slot
        elif isinstance(fault, BackwardFault):
            evidence, starts[number] = _backward_evidence(timeline, fault), fault.position
        elif isinstance(fault, LoopFault):
            evidence, starts[number] = _loop_evidence(timeline, fault), fault.position
        else:
            evidence = _crash_evidence(timeline, call, placed[-1].evidence if placed else None)
        placed.append(replace(finding, evidence=evidence))
    # Each tensor that may have left the rank goes to the last NaN or Inf that began before it.
    leaving = _leaving_slots(timeline)
    for number, start in starts.items():
        end = min((other for other in starts.values() if other > start), default=math.inf)
        exits = _exits(timeline, leaving[(start <= leaving) & (leaving < end)])
        evidence = placed[number].evidence._replace(exits=exits)
        placed[number] = replace(placed[number], evidence=evidence)
    return placed


def _forward_evidence(timeline: _Timeline, call: int, origin: Origin) -> RankEvidence:
    log, source = timeline.log, _source_of(timeline.log, origin)
    row = log.slots[origin.slot]
    is_sharded = log.signature_of(row.value).sharding is not None
    can_receive = source == Source.UNKNOWN and (is_sharded or _communicates(log, call))
    if log.site_of(row.call).qualified_name in _RECEIVES:
        arrival = Arrival.CERTAIN
    elif source == Source.DATA:
        arrival = Arrival.LIKELY
    else:
        is_possible = can_receive or (source == Source.UNKNOWN and row.role == Role.INPUT)
        arrival = Arrival.POSSIBLE if is_possible else Arrival.NO
    # A buffer may hold an old NaN before it is received into, so where it is used counts too.
    slots = {origin.slot, origin.entry} - {NONE} if arrival else ()
    entries = tuple(_bad_tensor(timeline, slot) for slot in sorted(slots))
    return RankEvidence(
        call_name(log, call),
        log.site_of(call).path,
        *timeline.at_slot(origin.slot),
        # An operator that prepares a step's input still has the number of the step before.
        step=max((entry.step for entry in entries), default=timeline.step_of(call)),
        can_receive=can_receive,
        slot=origin.slot,
        source=source,
        arrival=arrival,
        entries=entries,
    )


def _source_of(log: Log, origin: Origin) -> Source:
    if origin.maker == NONE:
        return Source.DATA
    weights = [value for _, value in bad_weights(log, origin)]
    if any(_is_shard(log, value) for value in weights) or _takes_bad_shard(log, origin):
        return Source.SHARD
    return Source.WEIGHT if weights else Source.UNKNOWN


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


def _backward_evidence(timeline: _Timeline, fault: BackwardFault) -> RankEvidence:
    log, exchanges = timeline.log, bool(_EXCHANGING_NODES.search(fault.node))
    if exchanges:
        tick = 2 * _LATE
    else:
        tick = _LATE - 1 if fault.outside else timeline.backward_tick(fault.call, fault.position)
    return RankEvidence(
        place=call_name(log, fault.call),
        path=log.site_of(fault.call).path,
        passes=timeline.passes_before(fault.position),
        tick=tick,
        operators=0,
        step=timeline.step_of(timeline.newest_call(fault.position)),
        can_receive=exchanges or (not fault.outside and _communicates(log, fault.call)),
        arrival=_backward_arrival(log, fault),
    )


def _backward_arrival(log: Log, fault: BackwardFault) -> Arrival:
    slots = log.slots_of(log.root_of(fault.call), Role.GRAD)
    rows = (log.slots[slot] for slot in slots if slot < fault.position)
    is_at_result = fault.outside or any(
        log.slots[row.grad_of].role == Role.OUTPUT and is_non_finite(log, row.value) for row in rows
    )
    if is_at_result and fault.received:
        return Arrival.CERTAIN
    # torch numbers its own nodes. Any other is an `autograd.Function`, which may receive.
    return Arrival.POSSIBLE if is_at_result or not fault.node[-1:].isdigit() else Arrival.NO


def _loop_evidence(timeline: _Timeline, fault: LoopFault) -> RankEvidence:
    """The loss comes before the backward pass. After it, the ranks sum their gradients."""
    tick = {"loss": _LATE - 2, "gradient": 3 * _LATE, "step": 4 * _LATE}[fault.stage]
    # Iterations that were not recorded all follow the same call.
    last = timeline.log.iteration_of(timeline.newest_call(fault.position))
    tick += 8 * _LATE * max(fault.iteration - last, 0)
    return RankEvidence(
        place=f"{fault.stage} {fault.cause}",
        path=timeline.log.site_of(fault.call).path,
        passes=timeline.passes_before(fault.position),
        tick=tick,
        operators=0,
        step=timeline.step_of(timeline.newest_call(fault.position)),
        can_receive=fault.stage == "gradient",
    )


def _crash_evidence(timeline: _Timeline, call: int, previous: RankEvidence | None) -> RankEvidence:
    """A crash comes after the rank's `previous` finding, even if its call began earlier."""
    log, step = timeline.log, timeline.step_of(call)
    passes, tick, _ = timeline.at_slot(timeline.first_slot(call))
    if previous is not None:
        passes, tick = max((passes, tick), (previous.passes, previous.tick))
        step = max(step, previous.step)
    # The call whose kernel made a device fail need not have raised.
    failure = log.failures.get(call)
    return RankEvidence(
        place=f"{call_name(log, call)} {failure and failure.type}",
        path=log.site_of(call).path,
        passes=passes,
        tick=tick,
        operators=2 * _LATE,
        step=step,
        can_receive=failure is not None and _is_lost_contact(failure),
    )


def _leaving_slots(timeline: _Timeline) -> np.ndarray:
    """The slots with NaN or Inf that may have been sent to another rank."""
    log = timeline.log
    bad = np.flatnonzero(log.non_finite_values()[timeline.values] & (timeline.roles <= Role.OUTPUT))
    owners, roles, values = timeline.owners[bad], timeline.roles[bad], timeline.values[bad]
    is_sent = log.index.by_site(_is_collective)[owners] & (roles == Role.INPUT)
    # A module that sends by itself need not return what it sent.
    is_last = np.diff(np.searchsorted(log.index.roots, owners, "right"), append=NONE) != 0
    is_blank = np.isnan(log.values.column("min")[values])
    is_used = np.isin(values, timeline.values[timeline.is_input]) & ~is_blank
    is_result = (timeline.is_output[bad] | is_last) & (roles == Role.OUTPUT)
    leaving: np.ndarray = bad[is_sent | (is_result & ~is_used)]
    return leaving


def _exits(timeline: _Timeline, leaving: np.ndarray) -> tuple[BadTensor, ...]:
    """The first few distinct tensors, and the last few of their step, when a stage sends."""
    slots = np.sort(leaving[np.unique(timeline.values[leaving], return_index=True)[1]]).tolist()
    steps = groupby(slots, key=lambda slot: timeline.step_of(int(timeline.owners[slot])))
    first_step = list(next(steps)[1]) if slots else []
    chosen = dict.fromkeys([*slots[:_MOST_TENSORS], *first_step[-_MOST_TENSORS:]])
    return tuple(_bad_tensor(timeline, slot) for slot in chosen)


def _bad_tensor(timeline: _Timeline, slot: int) -> BadTensor:
    log = timeline.log
    call, value = log.slots[slot].call, log.slots[slot].value
    row, numel = log.values[value], log.signature_of(value).numel or 0
    least, greatest, norm = (x if math.isfinite(x) else 0.0 for x in (row.min, row.max, row.norm))
    counts = numel, row.nan, row.inf
    return BadTensor(row.fingerprint, counts, least, greatest, norm, timeline.step_of(call))


def _communicates(log: Log, call: int) -> bool:
    """DTensors are redistributed inside operators and hooks, where no collective is recorded."""
    values = (log.slots[slot].value for slot in log.slots_of(call))
    is_sharded = any(log.signature_of(value).sharding for value in values)
    return is_sharded or _is_collective(log.site_of(call))


def _is_collective(site: Site) -> bool:
    return site.qualified_name.startswith(_COLLECTIVES)


def _is_shard(log: Log, value: int) -> bool:
    sharding = log.signature_of(value).sharding
    return sharding is not None and any("Shard" in placement for placement in sharding.placements)


def _is_lost_contact(failure: Failure) -> bool:
    return bool(_LOST_CONTACT.search(failure_text(failure)))


class _SavedFinding(NamedTuple):
    kind: str
    call: int
    position: int
    evidence: RankEvidence
    lines: tuple[str, ...]


def encoded(log: Log) -> dict[str, Any] | None:
    """The digest as JSON, for the manifest. A single process needs none."""
    if log.world_size == 1:
        return None
    try:
        digest = digest_of(log)
    except Exception:
        # It is only a cache, and a fault of ours must not cost the user the save.
        return None
    gaps = {gap.value: what for gap, what in digest.status.gaps.items()}
    findings = [
        [getattr(finding, name) for name in _SavedFinding._fields] for finding in digest.findings
    ]
    status = list((digest.status._asdict() | {"gaps": gaps}).values())
    return digest._asdict() | {"version": _VERSION, "findings": findings, "status": status}


def decoded(document: Any) -> Digest | None:
    """`None` if it is absent, of another version, or malformed."""
    try:
        if document["version"] != _VERSION:
            return None
        digest: Digest = _typed([document[name] for name in Digest._fields], Digest)
    except (KeyError, TypeError, ValueError):
        return None
    is_sound = all(0 <= row.call < digest.calls and row.lines for row in digest.findings)
    return digest if is_sound and digest.calls >= 0 else None


def _typed(found: Any, kind: Any) -> Any:
    """JSON as the annotated type, or `TypeError`. A named tuple is an array of its fields."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is FindingRow:
        return FindingRow(*_typed(found, _SavedFinding))
    if hasattr(kind, "_fields") and type(found) is list:
        return kind(*(_typed(*pair) for pair in zip(found, _fields_of(kind), strict=True)))
    if origin in (list, tuple) and type(found) is list:
        return origin(_typed(item, arguments[0]) for item in found)
    if origin is dict and type(found) is dict:
        return {_typed(key, arguments[0]): _typed(found[key], arguments[1]) for key in found}
    if isinstance(kind, EnumMeta):
        return kind(found)
    if type(found) is kind or (type(found) is str and found in arguments):
        return found
    raise TypeError(found)


@cache
def _fields_of(kind: type) -> list[Any]:
    return list(get_type_hints(kind).values())
