"""What a forward pass leaves on its autograd graph, so that a backward pass can be read.

Nothing is hooked during the forward pass, and the graph is not kept alive: the notes sit in the
nodes' `metadata`, and go when the graph does.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from tracemodel.capture import elements, torch_private
from tracemodel.log.rows import NONE


@dataclass(eq=False)
class Tape:
    """One outermost call."""

    leaves: list[tuple[Tensor, int]] = field(default_factory=list)
    """Its parameters, and their slots."""
    numbers: list[int] = field(default_factory=list)
    makers: list[int] = field(default_factory=list)
    """Nodes from `numbers[i]` onward were made by the call `makers[i]`."""

    def mark(self, maker: int) -> None:
        self.numbers.append(torch_private.next_node_number())
        self.makers.append(maker)

    def maker_of(self, number: int) -> int:
        position = bisect.bisect_right(self.numbers, number)
        return self.makers[position - 1] if position else NONE


class Graphless(NamedTuple):
    """A call under reentrant checkpointing: only its recomputation will have a graph."""

    node_number: int
    module: int
    row: int
    tape: Tape
    outputs: dict[str, int]
    """Its output slots by name, once it has returned."""


class Window(NamedTuple):
    """Where a view lies within its base."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    base_strides: tuple[int, ...]

    def cut(self, base_gradient: Tensor) -> Tensor:
        laid_out = base_gradient.new_empty_strided(base_gradient.shape, self.base_strides)
        return laid_out.copy_(base_gradient).as_strided(self.shape, self.strides, self.offset)


class Note(NamedTuple):
    """The gradient of one of the node's results belongs to `slot`, which may be `NONE`."""

    tape: Tape
    result: int
    slot: int
    window: Window | None = None
    """Set if the slot's tensor is a view of that result. A write to a view takes the view's own
    node out of the graph, and its gradient then passes only here."""


def notes_on(node: Any, key: str) -> list[Note]:
    notes: list[Note] = node.metadata.get(key, [])
    return notes


def leave_note(tensor: Tensor, slot: int, tape: Tape, key: str) -> None:
    node: Any = tensor.grad_fn
    if node is None:
        if slot != NONE:
            tape.leaves.append((tensor, slot))
        return
    node.metadata.setdefault(key, []).append(Note(tape, tensor.output_nr, slot))
    base = torch_private.view_base(tensor)
    if base is None or base.grad_fn is None:
        return
    note = Note(tape, base.output_nr, NONE)
    if slot != NONE and base.dtype == tensor.dtype and _is_strided(tensor) and _is_strided(base):
        offset = int(tensor.storage_offset() - base.storage_offset())
        window = Window(tuple(tensor.shape), tensor.stride(), offset, base.stride())
        note = Note(tape, base.output_nr, slot, window)
    node = base.grad_fn
    node.metadata.setdefault(key, []).append(note)


def _is_strided(tensor: Tensor) -> bool:
    return elements.is_ordinary(tensor) and not (tensor.is_conj() or tensor.is_neg())
