"""Tensors as they were: their values in the log's store, and how they lay in memory."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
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
from tracemodel.replay.reaching import SCALARS, fingerprint_of

ALIGNMENT = 64
_MOST_RUNS = 4096


class Piece(NamedTuple):
    """A value of the log, which continues the pieces `before` it along `axis`."""

    value: int
    before: Piece | None = None
    axis: int = 0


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
        if isinstance(tensor, nn.Parameter) and id(tensor) not in self.copied:
            return tensor
        if id(tensor) not in self._kept:
            kept = self._describe(tensor)
            self._kept[id(tensor)] = kept, tensor
            if growth := self._growth(kept, tensor, earlier):
                self._growing.append(growth)
            else:
                self._read(kept, tensor)
        return self._kept[id(tensor)][0]

    def settle(self) -> None:
        """Complete what `keep` returned. Doing all at once spares waits for an accelerator."""
        if not (self._growing or self._unsettled):
            return
        growing, self._growing = self._growing, []
        if growing:
            with torch_private.without_function_modes(), torch_private.out_of_sight():
                for growth, (start, whole) in zip(growing, _hashes(growing), strict=True):
                    self._read_growth(growth, start, whole)
        unsettled, self._unsettled = self._unsettled, []
        for kept in unsettled:
            kept.fingerprint = self._log.values[kept.first].fingerprint
            if not kept.fingerprint:
                self._values.flush()
                kept.fingerprint = self._log.values[kept.first].fingerprint

    def _describe(self, tensor: Tensor) -> KeptTensor:
        is_dense = elements.is_ordinary(tensor)
        shape, layout = (tuple(tensor.shape), self._layout(tensor)) if is_dense else (None, None)
        kind = type(None) if torch_private.is_transformed(tensor) else type(tensor)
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

    def _growth(self, kept: KeptTensor, tensor: Tensor, earlier: object) -> _Growth | None:
        if not isinstance(earlier, KeptTensor) or id(tensor) in self.recorded:
            return None
        old, new = earlier.shape, kept.shape
        if not (old and new and len(old) == len(new) and earlier.dtype == kept.dtype):
            return None
        axes = [axis for axis in range(len(new)) if old[axis] != new[axis]]
        if len(axes) != 1 or 0 in old or earlier.first not in self._log.store:
            return None
        axis = axes[0]
        return _Growth(kept, tensor, earlier, axis, old[axis]) if old[axis] < new[axis] else None

    def _read_growth(self, growth: _Growth, start: int, whole: int) -> None:
        kept, tensor, earlier, axis, length = growth
        if start != earlier.fingerprint:
            self._read(kept, tensor)
            return
        rest = tensor.narrow(axis, length, tensor.shape[axis] - length).contiguous()
        kept.piece = Piece(self._values.read(rest, self._place), earlier.piece, axis)
        kept.fingerprint, kept.first = whole, earlier.first

    def _layout(self, tensor: Tensor) -> tuple[Memory, int, tuple[int, ...]]:
        offset = int(tensor.storage_offset()) * tensor.itemsize
        start = offset - offset % ALIGNMENT
        memory = self._memories.setdefault(tensor.untyped_storage().data_ptr(), Memory(start))
        memory.start = min(memory.start, start)
        return memory, offset, tensor.stride()


class TensorRevival:
    """Makes the tensors of one snapshot again. Those that shared memory do so again."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._made: dict[int, Tensor] = {}
        self._storages: dict[Memory, Any] = {}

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
            parts.append(self._log.materialize(piece.value))
        return torch.cat(parts, axis) if later else parts[0]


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
        return [
            (_start_hash(one.tensor, one.axis, one.length), fingerprint_of(one.tensor))
            for one in growing
        ]
    starts = [one.tensor.narrow(one.axis, 0, one.length) for one in growing]
    results = map(on_device.fingerprint, (*starts, *(one.tensor for one in growing)))
    hashes = [on_device.as_unsigned(one) for [one] in on_device.fetch(list(results))]
    return list(zip(hashes[: len(starts)], hashes[len(starts) :], strict=True))


def _start_hash(tensor: Tensor, axis: int, length: int) -> int:
    runs = math.prod(tensor.shape[:axis])
    if runs > _MOST_RUNS or not elements.is_in_host_order(tensor):
        return elements.fingerprint_of(tensor.narrow(axis, 0, length))
    memory, digest = elements.memory_of(tensor), xxhash.xxh3_64()
    step = len(memory) // runs
    used = step // tensor.shape[axis] * length
    for start in range(0, len(memory), step):
        digest.update(memory[start : start + used])
    return digest.intdigest() or 1
