"""Tensors as they were: their values in the log's store, and how they lay in memory."""

from __future__ import annotations

import math
import operator
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from types import NoneType
from typing import Any, NamedTuple

import torch
import xxhash
from torch import Tensor, nn

from tracemodel.capture import elements, on_device, torch_private
from tracemodel.capture.keeping import Place
from tracemodel.capture.values import ValueRecorder
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE
from tracemodel.replay.reaching import SCALARS, is_parameter
from tracemodel.replay.stamping import are_on_host, fingerprint_of

ALIGNMENT = 64
_MOST_RUNS = 4096
_LARGEST_STACKED = 1 << 16
_signature = operator.attrgetter("shape", "dtype", "device")


class Piece(NamedTuple):
    """A value of the log, which continues the pieces `before` it along `axis`."""

    value: int
    before: Piece | None = None
    axis: int = 0
    row: int | None = None
    """Its place in the value, if that is a stack of the pieces of several tensors."""


@dataclass(slots=True, eq=False)
class Memory:
    """A storage that some tensors shared, from the lowest byte that any of them used."""

    start: int


@dataclass(slots=True)
class KeptTensor:
    """Two are equal if their shapes, types and elements are."""

    shape: tuple[int, ...] | None
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = field(compare=False)
    layout: tuple[Memory, int, tuple[int, ...]] | None = field(compare=False)
    """The storage, the offset in bytes and the strides of a dense tensor."""
    kind: type = field(compare=False)
    """`NoneType` for a tensor within a transform of `torch.func`."""
    fingerprint: int = 0
    piece: Piece = field(compare=False, default=Piece(NONE))
    first: int = field(compare=False, default=NONE)
    """The value of the first piece, which is the first to be evicted."""
    attributes: dict[str, object] | None = field(compare=False, default=None)
    """The plain values that were set on the tensor."""
    parameter: weakref.ref[Tensor] | None = field(compare=False, default=None)
    """The original, if it was a parameter, which may still have these values."""


class _Growth(NamedTuple):
    """A tensor that is longer than an earlier one along one axis, and may begin with it."""

    kept: KeptTensor
    tensor: Tensor
    earlier: KeptTensor
    axis: int
    length: int


class TensorKeeping:
    """Keeps the tensors of one snapshot. Parameters are used as they are, unless `copied`."""

    def __init__(self, log: Log, values: ValueRecorder, place: Place | None) -> None:
        self.recorded: dict[int, int] = {}
        """The values that the recorder has already read, by the `id` of the tensor."""
        self.copied: set[int] = set()
        """The `id` of each parameter that is an input or state, and no weight."""
        self._log = log
        self._values = values
        self._place = place
        self._kept: dict[int, tuple[KeptTensor, Tensor]] = {}
        self._memories: dict[int, Memory] = {}
        self._growing: list[_Growth] = []
        self._unsettled: list[KeptTensor] = []

    def keep(self, tensor: Tensor, earlier: object = None) -> KeptTensor | Tensor:
        """If `tensor` only extends `earlier`, as a KV cache does, just the new part is copied."""
        if is_parameter(tensor) and id(tensor) not in self.copied:
            return tensor
        if known := self._kept.get(id(tensor)):
            return known[0]
        kept = self._describe(tensor)
        self._kept[id(tensor)] = kept, tensor
        if type(earlier) is KeptTensor and (growth := self._growth(kept, tensor, earlier)):
            self._growing.append(growth)
        else:
            self._read(kept, tensor)
        return kept

    def can_reuse(self, kept: list[KeptTensor], tensors: list[Tensor]) -> bool:
        """Whether each tensor is still as it was kept, and shares no memory with a new copy."""
        if not (are_on_host(tensors) and [*map(_signature, tensors)] == [*map(_signature, kept)]):
            return False
        fingerprints = map(elements.fingerprint_bytes, map(elements.memory_of, tensors))
        if list(fingerprints) != [one.fingerprint for one in kept]:
            return False
        storages = map(torch.UntypedStorage.data_ptr, map(Tensor.untyped_storage, tensors))
        return self._memories.keys().isdisjoint(storages)

    def settle(self) -> None:
        """Complete what `keep` returned. Doing all at once spares waits for an accelerator."""
        if not (self._growing or self._unsettled):
            return
        growing, self._growing = self._growing, []
        if growing:
            with torch_private.without_function_modes(), torch_private.out_of_sight():
                self._read_growing(growing)
        unsettled, self._unsettled = self._unsettled, []
        for kept in unsettled:
            kept.fingerprint = self._log.values[kept.first].fingerprint
            if not kept.fingerprint:
                self._values.flush()
                kept.fingerprint = self._log.values[kept.first].fingerprint

    def _describe(self, tensor: Tensor) -> KeptTensor:
        kind: type = type(tensor)
        shape, layout = None, None
        if elements.is_ordinary(tensor):
            shape, layout = tuple(tensor.shape), self._layout(tensor)
        elif torch_private.is_transformed(tensor):
            kind = NoneType
        kept = KeptTensor(shape, tensor.dtype, tensor.device, tensor.requires_grad, layout, kind)
        if attributes := vars(tensor):
            kept.attributes = {key: one for key, one in attributes.items() if type(one) in SCALARS}
        if kind is nn.Parameter:
            kept.kind, kept.parameter = Tensor, weakref.ref(tensor)
        return kept

    def _read(self, kept: KeptTensor, tensor: Tensor) -> None:
        value = self.recorded.get(id(tensor))
        kept.first = self._values.read(tensor, self._place) if value is None else value
        kept.piece = Piece(kept.first)
        self._unsettled.append(kept)

    def _growth(self, kept: KeptTensor, tensor: Tensor, earlier: KeptTensor) -> _Growth | None:
        old, new = earlier.shape, kept.shape
        if not (old and new) or old == new or len(old) != len(new) or earlier.dtype != kept.dtype:
            return None
        axis = list(map(operator.eq, old, new)).index(False)
        if 0 in old or old[axis] > new[axis] or old[axis + 1 :] != new[axis + 1 :]:
            return None
        if id(tensor) in self.recorded or earlier.first not in self._log.store:
            return None
        return _Growth(kept, tensor, earlier, axis, old[axis])

    def _read_growing(self, growing: list[_Growth]) -> None:
        """Small new parts that are alike become one value, as a value costs more than its bytes."""
        alike = defaultdict(list)
        for growth, (start, whole) in zip(growing, _hashes(growing), strict=True):
            kept, tensor, earlier, axis, length = growth
            if start != earlier.fingerprint:
                self._read(kept, tensor)
                continue
            kept.fingerprint, kept.first = whole, earlier.first
            rest = tensor.narrow(axis, length, tensor.shape[axis] - length)
            if rest.nbytes <= _LARGEST_STACKED:
                alike[_signature(rest)].append((growth, rest))
            else:
                value = self._values.read(rest.contiguous(), self._place)
                kept.piece = Piece(value, earlier.piece, axis)
        for group in alike.values():
            value = self._values.read(torch.stack([rest for _, rest in group]), self._place)
            for row, (growth, _) in enumerate(group):
                growth.kept.piece = Piece(value, growth.earlier.piece, growth.axis, row)

    def _layout(self, tensor: Tensor) -> tuple[Memory, int, tuple[int, ...]]:
        offset = int(tensor.storage_offset()) * tensor.itemsize
        start = offset - offset % ALIGNMENT
        memory = self._memories.setdefault(tensor.untyped_storage().data_ptr(), Memory(start))
        if start < memory.start:
            memory.start = start
        return memory, offset, tensor.stride()


class TensorRevival:
    """Makes the tensors of one snapshot again. Those that shared memory do so again."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._made: dict[int, Tensor] = {}
        self._storages: dict[Memory, Any] = {}
        self._stacks: dict[int, Tensor] = {}

    def revive(self, part: object) -> object:
        """Anything but a `KeptTensor` is itself. Raises `TensorUnavailable`."""
        if not isinstance(part, KeptTensor):
            return part
        if id(part) not in self._made:
            with torch.inference_mode(False), torch.enable_grad():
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
            values = fill(blank, values)
        elif type(values) is not kept.kind:
            raise TensorUnavailable(f"It was a {kept.kind.__name__}, which cannot be made again.")
        return with_grad(values) if kept.requires_grad else values

    def _values_of(self, kept: KeptTensor) -> Tensor:
        try:
            return self._joined(kept.piece)
        except TensorUnavailable:
            live = kept.parameter() if kept.parameter else None
            if live is None or fingerprint_of(live) != kept.fingerprint:
                raise
            return live.detach()

    def _joined(self, piece: Piece) -> Tensor:
        later = []
        while piece.before is not None:
            later.append(piece)
            piece = piece.before
        parts, axis = [self._log.materialize(piece.value)], 0
        for piece in reversed(later):
            if piece.axis != axis:
                parts, axis = [torch.cat(parts, axis)], piece.axis
            parts.append(self._later_piece(piece))
        return torch.cat(parts, axis) if later else parts[0]

    def _later_piece(self, piece: Piece) -> Tensor:
        if piece.row is None:
            return self._log.materialize(piece.value)
        if piece.value not in self._stacks:
            self._stacks[piece.value] = self._log.materialize(piece.value)
        return self._stacks[piece.value][piece.row]


def laid_out_like(model: Tensor, values: Tensor) -> Tensor:
    """`values` with the strides and the device of `model`, if they have its shape."""
    if not (elements.is_ordinary(model) and model.shape == values.shape):
        return values.to(model.device)
    blank = torch.empty_strided(
        model.shape, model.stride(), dtype=values.dtype, device=model.device
    )
    fill(blank, values)
    # An expanded tensor has no room for values that vary along its repeated axes.
    fits = all(model.stride()) or fingerprint_of(blank.cpu()) == fingerprint_of(values.cpu())
    return blank if fits else values.to(model.device, copy=True)


def fill(blank: Tensor, values: Tensor) -> Tensor:
    """`copy_`, also into a tensor that is expanded."""
    index = tuple(slice(None) if step else slice(1) for step in blank.stride())
    blank[index] = values[index]
    return blank


def with_grad(tensor: Tensor) -> Tensor:
    """The same memory, requiring grad and yet no leaf, so that it can be written to in place."""
    result: Tensor = _Attach.apply(torch.zeros((), device="cpu", requires_grad=True), [tensor])  # type: ignore[no-untyped-call]
    return result


class _Attach(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, anchor: Tensor, held: list[Tensor]) -> Tensor:
        return held[0].detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None]:
        return None, None


def _hashes(growing: list[_Growth]) -> list[tuple[int, int]]:
    """The fingerprints of each tensor's start and of all of it."""
    if not all(on_device.can_measure(one.tensor) for one in growing):
        return [_host_hashes(one.tensor, one.axis, one.length) for one in growing]
    starts = [one.tensor.narrow(one.axis, 0, one.length) for one in growing]
    results = map(on_device.fingerprint, (*starts, *(one.tensor for one in growing)))
    hashes = [on_device.as_unsigned(one) for [one] in on_device.fetch(list(results))]
    return list(zip(hashes[: len(starts)], hashes[len(starts) :], strict=True))


def _host_hashes(tensor: Tensor, axis: int, length: int) -> tuple[int, int]:
    shape = tensor.shape
    runs = math.prod(shape[:axis])
    if runs > _MOST_RUNS or not elements.is_in_host_order(tensor):
        return elements.fingerprint_of(tensor.narrow(axis, 0, length)), fingerprint_of(tensor)
    memory, digest = elements.memory_of(tensor), xxhash.xxh3_64()
    step = len(memory) // runs
    used = step // shape[axis] * length
    for start in range(0, len(memory), step):
        digest.update(memory[start : start + used])
    return digest.intdigest() or 1, elements.fingerprint_bytes(memory)
