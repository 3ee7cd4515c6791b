"""One tensor across the ranks.

`Counterparts` finds a call or a tensor of one rank on another. On that rest `whole_tensor`, which
joins the shards of a DTensor, `across`, which tells where copies disagree, and `merged`, which
joins all tensors into one log to compare with a single process.
"""

from __future__ import annotations

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial, reduce
from typing import Literal, NamedTuple, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor

from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role, Sharding, Signature, Summary, ValueRow
from tracemodel.log.table import Interned
from tracemodel.log.wording import progress
from tracemodel.measure.moments import Moments, summary_of

Key: TypeAlias = tuple[object, ...]
ItemT = TypeVar("ItemT")


class Counterparts:
    """From the rows of `log` to those of `other`. `NONE` stands for a row that has none."""

    def __init__(self, log: Log, other: Log) -> None:
        self._log, self.other = log, other
        self._calls: dict[int, int] = {}

    def call(self, call: int) -> int:
        if self._log is self.other:
            return call
        if call not in self._calls:
            for outer in (*reversed(self._log.ancestors_of(call)), call):
                if outer not in self._calls:
                    self._match_children(self._log.calls[outer].parent)
        return self._calls[call]

    def slot(self, slot: int) -> int:
        call = self._log.slots[slot].call
        return _match_slots(self._log, call, self.other, self.call(call))[slot]

    def _match_children(self, parent: int) -> None:
        partner = NONE if parent == NONE else self._calls[parent]
        theirs = _children(self.other, partner) if parent == NONE or partner != NONE else {}
        for key, call in _children(self._log, parent).items():
            self._calls[call] = theirs.get(key, NONE)


def _match_slots(log: Log, call: int, other: Log, partner: int) -> dict[int, int]:
    """For each slot of `call`, that of `partner` with the same role and name."""
    theirs = {} if partner == NONE else _slots(other, partner)
    return {slot: theirs.get(key, NONE) for key, slot in _slots(log, call).items()}


def _children(log: Log, parent: int) -> dict[Key, int]:
    return _numbered((_call_key(log, call), call) for call in log.children_of(parent).tolist())


def _call_key(log: Log, call: int) -> Key:
    row, site = log.calls[call], log.site_of(call)
    if site.kind == "module":
        return site.model, site.path, site.type, row.ordinal if row.parent == NONE else NONE
    # The file is left out, as hosts and notebook engines may each name it differently.
    lines = tuple((frame.line, frame.function) for frame in log.frames_of(row.stack)[:1])
    return site.qualified_name, lines


def _slots(log: Log, call: int) -> dict[Key, int]:
    rows = ((log.slots[slot], slot) for slot in log.slots_of(call))
    return _numbered(((row.role, log.names[row.name]), slot) for row, slot in rows)


def _numbered(items: Iterable[tuple[Key, ItemT]]) -> dict[Key, ItemT]:
    """Keys that repeat are told apart by their order."""
    seen: Counter[Key] = Counter()
    numbered: dict[Key, ItemT] = {}
    for key, item in items:
        numbered[key, seen[key]] = item
        seen[key] += 1
    return numbered


Join: TypeAlias = Callable[[list[Tensor]], Tensor]
Peers: TypeAlias = Callable[[int], Counterparts]
"""By rank. Raises `TensorUnavailable` for one that is missing."""

_REDUCTIONS: dict[str, Join] = {
    "sum": partial(reduce, torch.add),
    "avg": lambda parts: reduce(torch.add, parts) / len(parts),
    "product": partial(reduce, torch.mul),
    "max": partial(reduce, torch.maximum),
    "min": partial(reduce, torch.minimum),
}
_SHARD = re.compile(r"Shard\((\d+)\)")
_STRIDED_SHARD = re.compile(r"_StridedShard\(dim=(\d+), sf=(\d+)\)")
_PARTIAL = re.compile(r"Partial\((\w+)\)")


class _MeshLayout(NamedTuple):
    ranks: np.ndarray
    """The ranks that hold one whole tensor between them, with an axis for each of `joins`."""
    joins: list[Join]


def whole_tensor(log: Log, slot: int, peers: Peers) -> Tensor:
    """The slot's tensor, and for a DTensor with all of its shards."""
    value = log.slots[slot].value
    sharding = log.signature_of(value).sharding
    if sharding is None:
        return log.materialize(value)
    layout = _layout_of(sharding, log.rank)
    with torch.inference_mode(False):
        tensor = _joined(layout, lambda rank: _shard(peers(rank), slot, sharding))
    if tuple(tensor.shape) != sharding.global_shape:
        shapes = f"{list(tensor.shape)}, not {list(sharding.global_shape)}"
        raise TensorUnavailable(f"Its shards make up the shape {shapes}.")
    return tensor


def _layout_of(sharding: Sharding, rank: int) -> _MeshLayout:
    """Among replicas it takes those beside `rank`, since a bug may have made the others differ."""
    shape, placements = sharding.mesh_shape, sharding.placements
    fits = len(shape) == len(placements) and math.prod(shape) == len(sharding.mesh_ranks)
    if not fits or rank not in sharding.mesh_ranks:
        raise TensorUnavailable(f"Rank {rank} is not in its mesh. Take it from a rank that is.")
    if len(set(filter(_PARTIAL.fullmatch, placements))) > 1:
        raise TensorUnavailable(f"The order of its reductions is unknown: {', '.join(placements)}.")
    own = np.unravel_index(sharding.mesh_ranks.index(rank), shape)
    spread = [axis for axis, placement in enumerate(placements) if placement != "Replicate()"]
    # FSDP's strided shards were cut from those of tensor parallelism, and so are joined first.
    spread.sort(key=lambda axis: placements[axis].startswith("_Strided"))
    replicated = [axis for axis in range(len(shape)) if axis not in spread]
    mesh = np.reshape(sharding.mesh_ranks, shape).transpose(*replicated, *spread)
    ranks = np.asarray(mesh[tuple(own[axis] for axis in replicated)])
    return _MeshLayout(ranks, [_join_of(sharding, axis) for axis in spread])


def _join_of(sharding: Sharding, axis: int) -> Join:
    placement = sharding.placements[axis]
    if found := _SHARD.fullmatch(placement):
        return partial(torch.cat, dim=int(found[1]))
    if found := _STRIDED_SHARD.fullmatch(placement):
        later = zip(sharding.mesh_shape[axis + 1 :], sharding.placements[axis + 1 :], strict=True)
        if int(found[2]) == math.prod(size for size, cut in later if cut == f"Shard({found[1]})"):
            return partial(torch.cat, dim=int(found[1]))
    if (found := _PARTIAL.fullmatch(placement)) and found[1] in _REDUCTIONS:
        return _REDUCTIONS[found[1]]
    raise TensorUnavailable(
        f"Shards with the placement {placement} cannot be joined. trace.on_rank(n) gives each."
    )


def _joined(layout: _MeshLayout, read: Callable[[int], Tensor]) -> Tensor:
    if not layout.joins:
        return read(int(layout.ranks))
    join, *inner = layout.joins
    parts = [_joined(_MeshLayout(ranks, inner), read) for ranks in layout.ranks]
    try:
        return join(parts)
    except (RuntimeError, IndexError) as error:
        raise TensorUnavailable(f"Its shards do not fit together: {error}") from error


def _shard(peer: Counterparts, slot: int, sharding: Sharding) -> Tensor:
    log, found = peer.other, peer.slot(slot)
    if found == NONE or log.signature_of(log.slots[found].value).sharding != sharding:
        raise TensorUnavailable(f"Rank {log.rank} did not record its shard of this tensor.")
    try:
        return log.materialize(log.slots[found].value)
    except TensorUnavailable as error:
        raise TensorUnavailable(f"The shard of rank {log.rank} is unavailable. {error}") from error


Spread: TypeAlias = Literal["replicated", "sharded", "partial", "local", "unknown"]
"""`local`: each rank has values of its own, as of its batch or its heads, and that is no fault."""

_MOST_EARLIER_CALLS = 8


class TensorAcross(NamedTuple):
    role: Role
    name: str
    slots: dict[int, int]
    """By rank, for the ranks that have it."""
    spread: Spread
    disagreeing: list[int]
    """The ranks whose copy differs from most others'. All of them, if none is in the majority."""


class CallAcross(NamedTuple):
    calls: dict[int, int]
    """By rank, for the ranks that made it."""
    tensors: list[TensorAcross]


def across(log: Log, call: int, peers: Mapping[int, Counterparts]) -> CallAcross:
    """One call on every rank, and where they disagree on what should be the same."""
    calls = {rank: twin for rank, peer in peers.items() if (twin := peer.call(call)) != NONE}
    matches = {rank: _match_slots(log, call, peers[rank].other, calls[rank]) for rank in calls}
    tensors = []
    for slot in log.slots_of(call):
        slots = {rank: match[slot] for rank, match in matches.items() if match[slot] != NONE}
        row = log.slots[slot]
        found = _spread_and_outliers(log, slot, {rank: peers[rank] for rank in slots}, slots)
        tensors.append(TensorAcross(Role(row.role), log.names[row.name], slots, *found))
    return CallAcross(calls, tensors)


def _spread_and_outliers(
    log: Log, slot: int, peers: Mapping[int, Counterparts], slots: dict[int, int]
) -> tuple[Spread, list[int]]:
    contents = {rank: _content(peers[rank].other, slots[rank]) for rank in slots}
    contents = {rank: content for rank, content in contents.items() if content}
    sharding = log.signature_of(log.slots[slot].value).sharding
    if sharding is not None:
        groups = _replicas(sharding, contents)
        return _spread_of(sharding), sorted(rank for group in groups for rank in _outliers(group))
    if len(contents) < 2:
        return "unknown", []
    if not (outliers := _outliers(contents)):
        return "replicated", []
    if _is_meant_to_agree(log, slot, peers, contents):
        return "replicated", outliers
    return "local", []


def _spread_of(sharding: Sharding) -> Spread:
    if sharding.is_partial:
        return "partial"
    return "replicated" if sharding.is_replicated else "sharded"


def _replicas(sharding: Sharding, contents: dict[int, int]) -> list[dict[int, int]]:
    """The contents, in groups of the ranks that hold the same part."""
    groups: dict[tuple[int, ...], dict[int, int]] = defaultdict(dict)
    for rank, place in zip(sharding.mesh_ranks, np.ndindex(sharding.mesh_shape), strict=False):
        axes = zip(place, sharding.placements, strict=False)
        if rank in contents:
            groups[tuple(at for at, cut in axes if cut != "Replicate()")][rank] = contents[rank]
    return list(groups.values())


def _outliers(contents: dict[int, int]) -> list[int]:
    usual, votes = Counter(contents.values()).most_common(1)[0]
    return [rank for rank in contents if contents[rank] != usual or 2 * votes <= len(contents)]


def _is_meant_to_agree(
    log: Log, slot: int, peers: Mapping[int, Counterparts], contents: dict[int, int]
) -> bool:
    """A plain tensor does not say whether it is a replica, so this goes by what is usual."""
    row = log.slots[slot]
    if row.role == Role.PARAMETER:
        return True
    if row.role in (Role.GRAD, Role.BUFFER):
        return False
    if 2 * max(Counter(contents.values()).values()) > len(contents):
        return True
    return any(_agrees(earlier, peers) for earlier in _earlier_slots(log, slot))


def _earlier_slots(log: Log, slot: int) -> list[int]:
    """The same tensor in the module's previous calls, unless it was constant, as a mask is."""
    row = log.slots[slot]
    calls = log.calls_at(log.calls[row.call].site)
    earlier = calls[calls < row.call][-_MOST_EARLIER_CALLS:].tolist()
    slots = [_match_slots(log, row.call, log, call)[slot] for call in earlier]
    return [twin for twin in slots if twin != NONE and _is_varied(log, log.slots[twin].value)]


def _is_varied(log: Log, value: int) -> bool:
    return "float" in log.signature_of(value).dtype and log.values[value].std > 0


def _agrees(slot: int, peers: Mapping[int, Counterparts]) -> bool:
    contents = {_content(peer.other, peer.slot(slot)) for peer in peers.values()}
    return len(contents) == 1 and contents != {0}


def _content(log: Log, slot: int) -> int:
    return 0 if slot == NONE else log.values[log.slots[slot].value].fingerprint


class _Part(NamedTuple):
    """What one rank holds of a tensor."""

    log: Log
    value: int

    @property
    def row(self) -> ValueRow:
        return self.log.values[self.value]

    @property
    def signature(self) -> Signature:
        return self.log.signature_of(self.value)

    @property
    def summary(self) -> Summary:
        return self.log.summary_of(self.value)

    @property
    def is_kept(self) -> bool:
        return self.value in self.log.store

    def read(self) -> Tensor:
        return self.log.materialize(self.value)


def _axis_of_cut(parts: list[_Part], whole: tuple[int | None, ...]) -> int | None:
    shapes = [part.signature.shape or () for part in parts]
    if len(parts) < 2 or any(len(shape) != len(whole) or None in shape for shape in shapes):
        return None
    lengths = list(zip(*shapes, strict=True))
    cut = [axis for axis, length in enumerate(whole) if set(lengths[axis]) != {length}]
    return cut[0] if len(cut) == 1 and sum(lengths[cut[0]]) == whole[cut[0]] else None


def _concatenated(parts: list[_Part], axis: int) -> Tensor:
    return torch.cat([part.read() for part in parts], axis)


def _furthest(copies: list[_Part], wanted: _Part) -> _Part:
    """The replica that differs most from `wanted`. A fault must not hide behind the others."""
    distinct = list({copy.row.fingerprint: copy for copy in reversed(copies)}.values())
    if len(distinct) == 1:
        return distinct[0]
    shape = wanted.signature.shape
    is_readable = all(
        part.is_kept and part.signature.layout == "strided" and part.signature.shape == shape
        for part in (*distinct, wanted)
    )
    numbers = _elements if is_readable else _statistics
    target = numbers(wanted)
    return max(distinct, key=lambda copy: float((numbers(copy) - target).abs().sum()))


def _elements(part: _Part) -> Tensor:
    tensor = part.read()
    real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return real.double().nan_to_num(1e100, 2e100, -1e100)


def _statistics(part: _Part) -> Tensor:
    return torch.tensor(part.summary, dtype=torch.float64, device="cpu").nan_to_num()


def _joint_summary(parts: list[_Part]) -> Summary:
    """That of the parts laid end to end."""
    summaries = [part.summary for part in parts]
    if len(parts) == 1:
        return summaries[0]
    if any(min(summary.nan, summary.inf) < 0 for summary in summaries):
        return Summary()
    sizes = (part.signature.numel or 0 for part in parts)
    moments = list(map(Moments.behind, summaries, sizes))
    joint = summary_of(moments)
    # Another tool's dump may lack some counts, or give the norm but no standard deviation.
    for name in ("zeros", "negative_inf"):
        if any(getattr(summary, name) == NONE for summary in summaries):
            joint = joint._replace(**{name: NONE})
    norms = [summary.norm for summary, part in zip(summaries, moments, strict=True) if part.finite]
    return joint._replace(norm=math.hypot(*norms)) if norms else joint


_SHARED = ("calls", "stacks", "sites", "lines", "forms", "crashes", "failures", "device_hash")
_UNJOINED = "The ranks hold different values, and how they make up one tensor is unknown."


def merged(log: Log, peers: Mapping[int, Counterparts], guide: Log, partners: np.ndarray) -> Log:
    """One log for all ranks, as a single process would record it, with the rows of `log`.

    A plain tensor does not say how it was cut. Its counterpart in `guide` does, and `partners`
    gives the call of `guide` for each call of `log`.
    """
    merger = _Merger(log, peers)
    values = np.zeros(len(log.slots), np.int32)
    for call in progress(range(len(log.calls)), len(log.calls), "Joining ranks"):
        for slot, twin in _match_slots(log, call, guide, int(partners[call])).items():
            wanted = None if twin == NONE else _Part(guide, guide.slots[twin].value)
            values[slot] = merger.value_at(slot, wanted)
    # Where each rank has its own batch, its gradients are of its own loss alone.
    if merger.is_batch_split:
        values[log.slots.column("role") == Role.GRAD] = merger.unknown()
    columns = {name: log.slots.column(name) for name in ("call", "role", "name", "grad_of")}
    merger.result.slots.extend({**columns, "value": values})
    return merger.result


class _Merger:
    def __init__(self, log: Log, peers: Mapping[int, Counterparts]) -> None:
        self._log, self._peers = log, peers
        self._groups = _groups(log)
        self._known: dict[object, int] = {}
        self._call = NONE
        self._matches: dict[int, dict[int, int]] = {}
        self.is_batch_split = False
        self.result = result = Log(log.rank, log.world_size)
        for name in _SHARED:
            setattr(result, name, getattr(log, name))
        result.names = Interned(log.names)
        result.store.why_missing = log.store.why_missing
        # Failures refer to these by number.
        for signature in log.signatures:
            result.signatures.add(signature)
        result.values.extend({name: log.values.column(name) for name in ValueRow._fields})

    def value_at(self, slot: int, wanted: _Part | None) -> int:
        by_rank = self._parts_by_rank(slot)
        key = tuple(by_rank.items()), wanted and wanted.signature.shape
        if key not in self._known:
            is_plain = by_rank[self._log.rank].signature.sharding is None
            value = self._plain(slot, by_rank, wanted) if is_plain else self._sharded(slot, by_rank)
            self._known[key] = value
        return self._known[key]

    def unknown(self) -> int:
        signature = self.result.signatures.add(Signature(None, "", "", None))
        return self.result.values.append(signature, 0, self.result.names.add(_UNJOINED), *Summary())

    def _parts_by_rank(self, slot: int) -> dict[int, _Part]:
        if (call := self._log.slots[slot].call) != self._call:
            self._call = call
            self._matches = {
                rank: _match_slots(self._log, call, peer.other, peer.call(call))
                for rank, peer in self._peers.items()
            }
        found = ((self._peers[rank].other, match[slot]) for rank, match in self._matches.items())
        return {log.rank: _Part(log, log.slots[at].value) for log, at in found if at != NONE}

    def _sharded(self, slot: int, by_rank: dict[int, _Part]) -> int:
        sharding = by_rank[self._log.rank].signature.sharding
        assert sharding is not None
        try:
            ranks = _layout_of(sharding, self._log.rank).ranks.ravel().tolist()
        except TensorUnavailable:
            return self.unknown()
        if not all(rank in by_rank for rank in ranks):
            return self.unknown()
        parts = [by_rank[rank] for rank in ranks]
        read = partial(whole_tensor, self._log, slot, self._peers.__getitem__)
        return self._add(parts, sharding.global_shape, read, is_partial=sharding.is_partial)

    def _plain(self, slot: int, by_rank: dict[int, _Part], wanted: _Part | None) -> int:
        own, shape = by_rank[self._log.rank], wanted and wanted.signature.shape
        for group in self._groups if shape else ():
            parts = [by_rank[rank] for rank in group if rank in by_rank]
            if shape and (axis := _axis_of_cut(parts, shape)) is not None:
                self.is_batch_split |= axis == 0 and self._is_data(slot)
                return self._add(parts, shape, partial(_concatenated, parts, axis))
        is_complete = len(by_rank) == self._log.world_size
        if wanted is not None and shape == own.signature.shape:
            own = _furthest(list(by_rank.values()), wanted)
        elif not is_complete or len({part.row.fingerprint for part in by_rank.values()}) > 1:
            return self.unknown()
        return self._add([own], own.signature.shape, own.read)

    def _is_data(self, slot: int) -> bool:
        row = self._log.slots[slot]
        return row.role == Role.INPUT and self._log.calls[row.call].parent == NONE

    def _add(
        self,
        parts: list[_Part],
        shape: tuple[int | None, ...] | None,
        read: Callable[[], Tensor],
        *,
        is_partial: bool = False,
    ) -> int:
        result, first = self.result, parts[0]
        sizes = [part.signature.numel for part in (parts[:1] if is_partial else parts)]
        numel = None if None in sizes else sum(filter(None, sizes))
        signature = first.signature._replace(shape=shape, numel=numel, sharding=None)
        fingerprint = first.row.fingerprint if len(parts) == 1 else 0
        note = NONE if first.row.note == NONE else result.names.add(first.log.names[first.row.note])
        summary = Summary() if is_partial else _joint_summary(parts)
        value = result.values.append(result.signatures.add(signature), fingerprint, note, *summary)
        if signature.layout == "strided" and all(part.is_kept for part in parts):
            result.store.link([value], lambda _: {"data": read()}, 0)
        return value


def _groups(log: Log) -> list[list[int]]:
    """The ranks that a tensor may be spread over: all, or those of one axis of a mesh."""
    groups = [list(range(log.world_size))]
    for sharding in {meta.sharding for meta in log.signatures if meta.sharding}:
        if log.rank in sharding.mesh_ranks:
            mesh = np.reshape(sharding.mesh_ranks, sharding.mesh_shape)
            groups += [line for line in _lines(mesh) if log.rank in line and line not in groups]
    return groups


def _lines(mesh: np.ndarray) -> Iterator[list[int]]:
    for axis in reversed(range(mesh.ndim)):
        yield from np.moveaxis(mesh, axis, -1).reshape(-1, mesh.shape[axis]).tolist()
