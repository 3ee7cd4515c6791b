"""What a forward pass leaves on its autograd graph, so that a backward pass can be read.

Nothing is hooked during the forward pass, and the graph is not kept alive: the notes sit in the
nodes' `metadata`, and go when the graph does.
"""

from __future__ import annotations

import bisect
import math
import operator
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.eviction import Eviction
from tracemodel.log.schema import NONE, CallId, SlotId
from tracemodel.measure import tensors

_first = operator.itemgetter(0)
_HELD = "tracemodel-inputs"


class GradientSum(NamedTuple):
    """The gradient that a slot has got from the backward passes so far."""

    row: SlotId
    """The slot that holds the gradient."""
    tensor: Tensor | None
    """A host copy, if the graph was retained for another pass."""
    is_returned: bool
    """`autograd.grad` returned it for a leaf, and did not add it to the leaf's `.grad`."""


@dataclass(eq=False)
class Tape:
    """What one outermost call leaves for the backward pass."""

    leaves: list[tuple[Tensor, int]] = field(default_factory=list)
    """Its parameters, and their slots."""
    marks: list[tuple[int, int]] = field(default_factory=list)
    """Each is the number of a node, and the call that made the nodes from that one onward."""
    thread: int = field(default_factory=threading.get_ident)
    """Each thread numbers its nodes by itself."""
    totals: dict[int, GradientSum] = field(default_factory=dict)
    """The gradients so far, by the slot of the tensor that each belongs to."""
    moved: NDArray[np.int32] | None = None
    """After an eviction, the present number of each slot that its notes name. Empty if all went."""

    def renumber(self, eviction: Eviction) -> None:
        calls, slots = eviction.calls, eviction.slots
        marks = [(number, calls(call)) for number, call in self.marks]
        moved = slots.cells if self.moved is None else slots.cells[self.moved]
        if all(call == NONE for _, call in marks):
            moved = np.zeros(0, np.int32)
            eviction.release(self)
        leaves = [(leaf, slots(slot)) for leaf, slot in self.leaves if slots(slot) != NONE]
        totals = eviction.of(slots.in_keys(self.totals))
        eviction.set(self, marks=marks, moved=moved, leaves=leaves, totals=totals)

    def maker_of(self, number: float) -> int:
        position = bisect.bisect_right(self.marks, number, key=lambda mark: mark[0])
        return self.marks[position - 1][1] if position else NONE


@dataclass(eq=False)
class CheckpointedCall:
    """A call under reentrant checkpointing: only its recomputation will have a graph.

    The checkpoint's node lists these calls in its `metadata`.
    """

    module: int
    row: CallId
    tape: Tape
    outputs: dict[str, SlotId]
    """Its output slots by name, once it has returned."""


class ViewGeometry(NamedTuple):
    """Where a view lies within its base."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    """In the storage, like `base_offset`."""
    base_shape: tuple[int, ...]
    base_strides: tuple[int, ...]
    base_offset: int

    def cut(self, base_gradient: Tensor) -> Tensor:
        """A view, unless the gradient is laid out otherwise than the base was."""
        laid_out = base_gradient
        if laid_out.stride() != self.base_strides or laid_out.storage_offset():
            laid_out = laid_out.new_empty_strided(laid_out.shape, self.base_strides).copy_(laid_out)
        return self._within(laid_out, self.shape, self.strides, self.offset)

    def covers(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> bool:
        """Whether it has every element of another view of the same base."""
        is_same = (tuple(shape), tuple(strides), offset) == self[:3]
        if is_same or (math.prod(self.shape) == math.prod(self.base_shape) and all(self.strides)):
            return True
        marks = torch.empty_strided(
            self.base_shape, self.base_strides, dtype=torch.bool, device="cpu"
        ).fill_(False)
        self._within(marks, self.shape, self.strides, self.offset).fill_(True)
        return bool(self._within(marks, shape, strides, offset).all())

    def _within(
        self, base: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int
    ) -> Tensor:
        return base.as_strided(shape, strides, offset - self.base_offset)


class Note(NamedTuple):
    """The gradient of one of the node's results belongs to `slot`, which may be `NONE`."""

    tape: Tape
    result: int
    slot: int
    geometry: ViewGeometry | None = None
    """Set if the slot's tensor is a view of that result. After a write to any view of it, later
    uses of the view no longer pass through the view's own node."""


def notes_on(node: Any, key: str) -> list[Note]:
    notes: list[Note] = node.metadata.get(key, [])
    for note in notes:
        if note.tape.moved is not None:
            return list(map(_renumbered, notes))
    return notes


def _renumbered(note: Note) -> Note:
    """An eviction cannot reach the notes on a graph, so it tells their tapes."""
    if (moved := note.tape.moved) is None:
        return note
    slot = int(moved[note.slot]) if len(moved) else NONE
    return note._replace(slot=slot, geometry=None if slot == NONE else note.geometry)


def node_of(tensor: Tensor) -> Any:
    """The tensor's `grad_fn`, with all the nodes behind it made safe to free.

    torch frees a graph in a loop, but recurses at each node that Python has ever seen, and a few
    thousand of those overflow the stack. If each holds its inputs in a Python container, they are
    freed through it, and Python bounds the depth of that. From 3.13 on, the bound needs a stack of
    up to 2 MB, a quarter of what Linux gives a thread.
    """
    waiting: list[Any] = [tensor.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and _HELD not in (metadata := node.metadata):
            metadata[_HELD] = inputs = tuple(map(_first, node.next_functions))
            waiting += inputs
    return tensor.grad_fn


def graph_of(roots: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Each node behind the tensors or edges, and a node given earlier that uses its result."""
    waiting = [(node, None) for node in root_nodes(roots)]
    seen = set()
    while waiting:
        node, user = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node, user
            inputs = node.metadata.setdefault(_HELD, tuple(map(_first, node.next_functions)))
            waiting += [(following, node) for following in inputs]


def root_nodes(roots: Sequence[Any]) -> list[Any]:
    nodes = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    return [node for node in nodes if node is not None]


def leave_note(tensor: Tensor, slot: int, tape: Tape, key: str) -> None:
    """Note `slot` on the node of a tensor that is no leaf. For a view, also on its base's."""
    node_of(tensor).metadata.setdefault(key, []).append(Note(tape, tensor.output_nr, slot))
    base = torch_private.view_base(tensor)
    if base is None or base.is_leaf:
        return
    note = Note(tape, base.output_nr, NONE)
    if slot != NONE and base.dtype == tensor.dtype and _is_strided(tensor) and _is_strided(base):
        note = Note(tape, base.output_nr, slot, ViewGeometry(*_geometry(tensor), *_geometry(base)))
    node_of(base).metadata.setdefault(key, []).append(note)


def _geometry(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())


def _is_strided(tensor: Tensor) -> bool:
    return tensors.is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg())
