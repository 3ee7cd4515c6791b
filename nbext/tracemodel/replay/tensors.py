"""Keeps tensors as they were at a step, and makes them again.

The values go to the log's store, and a `KeptTensor` adds how they lay in memory. Of a tensor that
only grows from step to step, as a KV cache does, just the new part is copied. A `TensorKeeper` does
this for one snapshot, and a `Rebuilder` undoes it.
"""

from __future__ import annotations

import math
import operator
from array import array
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from types import NoneType
from typing import Any, NamedTuple, cast

import torch
import xxhash
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.pytree import ATOMS
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Holder
from tracemodel.log.store import fingerprint_bytes, memory_of
from tracemodel.measure import device, transit
from tracemodel.measure.budget import Place
from tracemodel.measure.meter import Meter
from tracemodel.measure.tensors import fingerprint_of, is_on_host, is_ordinary
from tracemodel.replay.changes import Checksum, checksum_of
from tracemodel.replay.objects import (
    Link,
    Weight,
    is_parameter,
)

ALIGNMENT = 64
_LARGEST_STACKED = 1 << 16
_MOST_RUNS = 4096


class Segment(NamedTuple):
    """A value of the log, which continues the segments `before` it along `axis`."""

    value: int
    before: Segment | None = None
    axis: int = 0
    row: int | None = None
    """Its place in the value, if that is a stack of the segments of several tensors."""


_NO_SEGMENT = Segment(NONE)


@dataclass(slots=True, eq=False)
class Memory:
    """A storage that some tensors shared, from the lowest byte that any of them used."""

    start: int


@dataclass(slots=True, eq=False)
class KeptTensor(Holder):
    """Two are equal if their checksums are."""

    shape: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    layout: tuple[Memory, int, tuple[int, ...]] | None
    """The storage, the offset in bytes and the strides of a dense tensor."""
    kind: type
    """`NoneType` for a tensor within a transform of `torch.func`."""
    fingerprint: int = 0
    """The log's. If there are several segments, it is a hash that only `_hashes_of` can check."""
    segment: Segment = _NO_SEGMENT
    """The last one."""
    first: int = NONE
    """The value of the first segment, which is the first to be evicted."""
    attributes: dict[str, object] | None = None
    """The plain values that were set on the tensor."""
    parameter: Weight | None = None
    """The original, if it was a parameter, which may still have these values."""

    def __eq__(self, other: object) -> bool:
        return type(other) is KeptTensor and _checksum(self) == _checksum(other)

    def matches(self, item: object) -> bool:
        """Whether a live object is a tensor with these values."""
        return isinstance(item, Tensor) and checksum_of(item) == _checksum(self)

    def values_held(self, met: set[int]) -> list[int]:
        segments = self._segments_besides(met)
        met.update(map(id, segments))
        return [segment.value for segment in segments]

    def renumber(self, eviction: Eviction) -> None:
        twins = eviction.twins
        for segment in reversed(self._segments_besides(twins)):
            value, before = eviction.values(segment.value), twins.get(id(segment.before))
            is_same = value == segment.value and before is segment.before
            twins[id(segment)] = segment if is_same else Segment(value, before, *segment[2:])
        eviction.set(self, segment=twins[id(self.segment)], first=eviction.values(self.first))

    def _segments_besides(self, met: Container[int]) -> list[Segment]:
        """The last one first. The steps of a long generation share all their earlier ones."""
        segments, segment = [], cast(Segment | None, self.segment)
        while segment is not None and id(segment) not in met:
            segments.append(segment)
            segment = segment.before
        return segments


_checksum = operator.attrgetter(*Checksum._fields)


class TensorKeeper:
    """Keeps the tensors of one snapshot. Parameters are only referred to, unless `copied`."""

    def __init__(self, log: Log, meter: Meter, place: Place | None) -> None:
        self.recorded: dict[int, int] = {}
        """The values that the recorder has already read, by the `id` of the tensor."""
        self.copied: set[int] = set()
        """The `id` of each parameter that is an input or state, and no weight."""
        self._log = log
        self._meter = meter
        self._place = place
        self._kept: dict[int, tuple[KeptTensor, Tensor]] = {}
        self._memories: dict[int, Memory] = {}
        self._growing: list[tuple[_Growth, KeptTensor, KeptTensor]] = []
        """(the growth, what `keep` returned for it, the tensor of the step before)"""
        self._unsettled: list[KeptTensor] = []

    def keep(self, tensor: Tensor, earlier: object = None) -> KeptTensor | Weight:
        """If `tensor` only extends `earlier`, as a KV cache does, just the new part is copied."""
        if is_parameter(tensor) and id(tensor) not in self.copied:
            return Weight(tensor)
        if known := self._kept.get(id(tensor)):
            return known[0]
        kept = self._describe(tensor)
        self._kept[id(tensor)] = kept, tensor
        self._log.hold(kept)
        if type(earlier) is KeptTensor and (growth := self._growth(kept, tensor, earlier)):
            self._growing.append((growth, kept, earlier))
        else:
            self._read(kept, tensor)
        return kept

    def can_reuse(self, kept: list[KeptTensor], tensors: list[Tensor]) -> bool:
        """Whether copies from an earlier step can stand for these tensors without a new read."""
        # On an accelerator, each checksum would be a wait.
        if not all(map(is_on_host, tensors)):
            return False
        storages, memories = [], []
        for copy, tensor in zip(kept, tensors, strict=True):
            checksum = (
                tensor.shape,
                tensor.dtype,
                tensor.device,
                fingerprint_bytes(memory_of(tensor)),
            )
            position = tensor.storage_offset() * tensor.itemsize, tensor.stride()
            if checksum != _checksum(copy) or copy.layout is None or position != copy.layout[1:]:
                return False
            if tensor.requires_grad != copy.requires_grad:
                return False
            storages.append(tensor.untyped_storage().data_ptr())
            memories.append(copy.layout[0])
        is_apart = self._memories.keys().isdisjoint(storages)
        return is_apart and is_one_to_one(set(zip(storages, memories, strict=True)))

    def memories(self) -> set[Memory]:
        """The storages of the tensors that were kept so far."""
        return set(self._memories.values())

    def settle(self) -> None:
        """Complete what `keep` returned. On an accelerator, the fingerprints come `later`."""
        if not (self._growing or self._unsettled):
            return
        growing, self._growing = self._growing, []
        if growing:
            with torch_private.no_function_modes(), torch_private.no_dispatch():
                self._read_growing(growing)
        unsettled, self._unsettled = self._unsettled, []
        _fill_in(unsettled, self._log)
        if self._meter.is_waiting:
            self._meter.later(partial(_fill_in, unsettled, self._log))

    def later(self, work: Callable[[], object]) -> None:
        """Calls `work` once all that was settled has its fingerprint."""
        self._meter.later(work)

    def wait_for(self, kept: object) -> None:
        """Until a tensor of an earlier step has its fingerprint, and has been compared."""
        if type(kept) is KeptTensor and not kept.fingerprint:
            self._meter.drain()

    def _describe(self, tensor: Tensor) -> KeptTensor:
        kind: type = type(tensor)
        shape, layout = None, None
        if is_ordinary(tensor):
            shape, layout = tuple(tensor.shape), self._layout(tensor)
        elif torch_private.is_transformed(tensor):
            kind = NoneType
        kept = KeptTensor(shape, tensor.dtype, tensor.device, tensor.requires_grad, layout, kind)
        if attributes := vars(tensor):
            kept.attributes = {
                key: value for key, value in attributes.items() if type(value) in ATOMS
            }
        if kind is nn.Parameter:
            kept.kind, kept.parameter = Tensor, Weight(tensor)
        return kept

    def _layout(self, tensor: Tensor) -> tuple[Memory, int, tuple[int, ...]]:
        offset = int(tensor.storage_offset()) * tensor.itemsize
        start = offset - offset % ALIGNMENT
        memory = self._memories.setdefault(tensor.untyped_storage().data_ptr(), Memory(start))
        if start < memory.start:
            memory.start = start
        return memory, offset, tensor.stride()

    def _read(self, kept: KeptTensor, tensor: Tensor) -> None:
        value = self.recorded.get(id(tensor))
        kept.first = self._meter.measure(tensor, self._place) if value is None else value
        kept.segment = Segment(kept.first)
        self._unsettled.append(kept)

    def _growth(self, kept: KeptTensor, tensor: Tensor, earlier: KeptTensor) -> _Growth | None:
        """`None` unless the tensor is longer than the earlier one along exactly one axis."""
        old, new = earlier.shape, kept.shape
        if not (old and new) or old == new or len(old) != len(new) or 0 in old:
            return None
        axis = list(map(operator.eq, old, new)).index(False)
        if old[axis] > new[axis] or old[axis + 1 :] != new[axis + 1 :]:
            return None
        if earlier.dtype != kept.dtype or id(tensor) in self.recorded or kept.parameter:
            return None
        self.wait_for(earlier)
        if earlier.first not in self._log.store:
            return None
        return _Growth(tensor, axis, old[axis], earlier.segment.before is None)

    def _read_growing(self, growing: list[tuple[_Growth, KeptTensor, KeptTensor]]) -> None:
        """Small new parts that are alike become one value, as a value costs more than its bytes."""
        alike = defaultdict(list)
        hashes = _hashes_of([growth for growth, _, _ in growing])
        for (growth, kept, earlier), (start, whole) in zip(growing, hashes, strict=True):
            if start != earlier.fingerprint:
                self._read(kept, growth.tensor)
                continue
            kept.fingerprint, kept.first, rest = whole, earlier.first, growth.rest()
            if rest.nbytes <= _LARGEST_STACKED:
                kind = rest.shape, rest.dtype, rest.device
                alike[kind, growth.axis].append((rest, kept, earlier))
            else:
                value = self._meter.measure(rest, self._place)
                kept.segment = Segment(value, earlier.segment, growth.axis)
        for (_, axis), group in alike.items():
            value = self._meter.measure(torch.stack([rest for rest, _, _ in group]), self._place)
            for row, (_, kept, earlier) in enumerate(group):
                kept.segment = Segment(value, earlier.segment, axis, row)


def _fill_in(unsettled: list[KeptTensor], log: Log) -> None:
    for kept in unsettled:
        kept.fingerprint = log.values[kept.first].fingerprint


def is_one_to_one(pairs: Set[tuple[object, object]]) -> bool:
    return all(len(set(side)) == len(pairs) for side in zip(*pairs, strict=True))


def storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if is_ordinary(tensor) else id(tensor)


class _Growth(NamedTuple):
    """A tensor that is longer than an earlier one along one axis, and may begin with it."""

    tensor: Tensor
    axis: int
    length: int
    """That of the earlier tensor."""
    is_first: bool
    """The earlier tensor was read whole, and so has a fingerprint of the log's."""

    def start(self) -> Tensor:
        return self.tensor.narrow(self.axis, 0, self.length)

    def rest(self) -> Tensor:
        tensor, axis, length, _ = self
        return tensor.narrow(axis, length, tensor.shape[axis] - length)


def _hashes_of(growths: list[_Growth]) -> list[tuple[int, int]]:
    """For each: (the hash of its start, which the earlier tensor must have, the hash of all)."""
    tensors = [growth.tensor for growth in growths]
    if all(map(device.can_measure, tensors)):
        hashes = transit.fingerprints_of([*map(_Growth.start, growths), *tensors])
        return list(zip(hashes[: len(tensors)], hashes[len(tensors) :], strict=True))
    return [
        _hashes_by_run(growth) if is_on_host(growth.tensor) else _fingerprints(growth)
        for growth in growths
    ]


def _fingerprints(growth: _Growth) -> tuple[int, int]:
    return fingerprint_of(growth.start()), fingerprint_of(growth.tensor)


def _hashes_by_run(growth: _Growth) -> tuple[int, int]:
    """In memory each run of old bytes is followed by new ones, so one pass gives both hashes."""
    tensor, axis, length, is_first = growth
    shape, memory = tensor.shape, memory_of(tensor)
    runs = math.prod(shape[:axis])
    if runs > _MOST_RUNS:
        return _fingerprints(growth)
    step = len(memory) // runs
    old = step // shape[axis] * length
    starts, wholes, plain = array("Q"), array("Q"), xxhash.xxh3_64()
    for offset in range(0, len(memory), step):
        digest = xxhash.xxh3_64(memory[offset : offset + old])
        starts.append(digest.intdigest())
        digest.update(memory[offset + old : offset + step])
        wholes.append(digest.intdigest())
        if is_first:
            plain.update(memory[offset : offset + old])
    start = (plain.intdigest() or 1) if is_first else fingerprint_bytes(starts.tobytes())
    return start, fingerprint_bytes(wholes.tobytes())


class Rebuilder:
    """Makes the tensors of one snapshot again, with the strides and shared memory that they had."""

    def __init__(self, log: Log, parameters: Callable[[], Mapping[int, Tensor]]) -> None:
        """`parameters` gives those of the traced models, by `id`."""
        self.borrowed: list[object] = []
        """The user's own objects among what was rebuilt."""
        self._parameters = cache(parameters)
        self._log = log
        self._made: dict[int, Tensor] = {}
        self._storages: dict[Memory, Any] = {}
        self._stacks: dict[int, Tensor] = {}

    def rebuild(self, part: object) -> object:
        """What a part of a snapshot stands for. Raises `TensorUnavailable`."""
        if type(part) is Link:
            self.borrowed.append(part.get())
            return self.borrowed[-1]
        if type(part) is Weight:
            self.borrowed.append(part.get(self._parameters()))
            return self.borrowed[-1]
        if type(part) is not KeptTensor:
            return part
        if id(part) not in self._made:
            with torch_private.inference_mode(False):
                self._made[id(part)] = self._make(part)
            vars(self._made[id(part)]).update(part.attributes or {})
        return self._made[id(part)]

    def _make(self, kept: KeptTensor) -> Tensor:
        if not issubclass(kept.kind, Tensor):
            raise TensorUnavailable("It was inside vmap or another transform of torch.func.")
        values = self._values_of(kept).to(kept.device)
        if kept.layout is not None and values.numel():
            memory, offset, strides = kept.layout
            if memory not in self._storages:
                self._storages[memory] = values.new_empty(0).untyped_storage()
            start = (offset - memory.start) // values.itemsize
            blank = values.new_empty(0).set_(self._storages[memory], start, values.shape, strides)
            values = _copy_into(blank, values)
        elif type(values) is not kept.kind:
            raise TensorUnavailable(f"It was a {kept.kind.__name__}, which cannot be made again.")
        return with_grad(values) if kept.requires_grad else values

    def _values_of(self, kept: KeptTensor) -> Tensor:
        try:
            return self._joined(kept.segment)
        except TensorUnavailable:
            with suppress(TensorUnavailable):
                live = kept.parameter.get(self._parameters()) if kept.parameter else None
                if live is not None and kept.matches(live):
                    return live.detach()
            raise

    def _joined(self, segment: Segment) -> Tensor:
        later = []
        while segment.before is not None:
            later.append(segment)
            segment = segment.before
        parts, axis = [self._log.materialize(segment.value)], 0
        for segment in reversed(later):
            if segment.axis != axis:
                parts, axis = [torch.cat(parts, axis)], segment.axis
            parts.append(self._later_segment(segment))
        return torch.cat(parts, axis) if later else parts[0]

    def _later_segment(self, segment: Segment) -> Tensor:
        if segment.row is None:
            return self._log.materialize(segment.value)
        if segment.value not in self._stacks:
            self._stacks[segment.value] = self._log.materialize(segment.value)
        return self._stacks[segment.value][segment.row]


def laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """`values` with the strides and the device of `model`, if they have its shape."""
    if not (is_ordinary(model) and model.shape == values.shape):
        return values.to(model.device)
    blank = torch.empty_strided(
        model.shape, model.stride(), dtype=values.dtype, device=model.device
    )
    _copy_into(blank, values)
    # An expanded tensor has no room for values that vary along its repeated axes.
    fits = all(model.stride()) or fingerprint_of(blank.cpu()) == fingerprint_of(values.cpu())
    return blank if fits else values.to(model.device, copy=True)


def without_repeats(tensor: Tensor, like: Tensor) -> Tensor:
    """One slice along each axis on which `like` is expanded, since no copy can go to repeats."""
    return tensor[tuple(slice(None) if step else slice(1) for step in like.stride())]


def _copy_into(blank: Tensor, values: Tensor) -> Tensor:
    without_repeats(blank, blank).copy_(without_repeats(values, blank))
    return blank


def with_grad(tensor: Tensor, source: Tensor | None = None) -> Tensor:
    """The same memory, requiring grad and yet no leaf, so that it can be written to in place.

    Its gradient goes to `source`, if there is one.
    """
    anchor = torch.zeros((), device="cpu", requires_grad=True) if source is None else source
    result: Tensor = _Alias.apply(anchor, [tensor], source is not None)  # type: ignore[no-untyped-call]
    return result


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, held: list[Tensor], passes_back: bool) -> Tensor:
        context.passes_back = passes_back
        return held[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, None, None]:
        return gradients[0] if context.passes_back else None, None, None
