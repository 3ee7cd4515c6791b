"""The gradients of views whose base was written to, which autograd has only in pieces."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture.gradient_faults import Gradients
from tracemodel.capture.tape import (
    Note,
    ViewGeometry,
)
from tracemodel.log.store import pieces_of
from tracemodel.measure.torch_kernel import CHUNK


class WrittenViews:
    """Puts together the gradients of recorded views whose base was written to later.

    A view's uses before the first write pass through its own node. For later uses autograd makes
    the view anew from the written base, and their gradient comes back through each write, mixed
    with that of all other uses of the base.
    """

    def __init__(self) -> None:
        self.unsettled: dict[int, Note] = {}
        self._before_write: dict[Any, list[Note]] = {}
        """For each write, the views that were recorded before it."""
        self._early: dict[int, Tensor] = {}
        """By slot: the gradient of the uses before the first write."""
        self._late: dict[int, Tensor] = {}
        """By slot: the gradient of the uses after a write, in the shape of the base."""
        self._entangled: set[int] = set()

    def survey(self, notes: dict[Any, list[Note]]) -> None:
        for write in sorted(
            filter(torch_private.is_in_place_on_view, notes), key=torch_private.node_number
        ):
            base, result = write.next_functions[0]
            views = [
                note for note in notes.get(base, ()) if note.geometry and note.result == result
            ]
            self._before_write[write] = self._before_write.get(base, []) + views
            self.unsettled.update((view.slot, view) for view in views)

    def holds(self, note: Note) -> bool:
        return note.slot in self.unsettled

    def work_after(self, node: Any) -> list[tuple[Callable[..., None], list[Note]]]:
        if not self.unsettled:
            return []
        if views := self._before_write.get(node):
            return [(self._through_write, views)]
        if (rebased := torch_private.rebased_view(node)) is None:
            return []
        earlier = self._before_write.get(node.next_functions[0][0], ())
        views = [view for view in earlier if view.geometry and view.geometry.covers(*rebased)]
        return [(self._used_after_write, views)] if views else []

    def used_before_writes(self, view: Note, gradient: Tensor | None) -> None:
        if gradient is not None:
            accumulate(self._early, view.slot, gradient)

    def settle(self, view: Note) -> tuple[Tensor | None, bool]:
        """The view's gradient, and whether more than its shape is right."""
        if self.unsettled.pop(view.slot, None) is None or view.geometry is None:
            return None, True
        gradient = self._early.pop(view.slot, None)
        if view.slot in self._late:
            late = view.geometry.cut(self._late.pop(view.slot))
            gradient = late if gradient is None else added(gradient, late)
        return gradient, view.slot not in self._entangled

    def _used_after_write(self, views: list[Note], made: Gradients, received: Gradients) -> None:
        if (gradient := made[0]) is None:
            return
        for view in views:
            late = self._late.get(view.slot)
            self._late[view.slot] = gradient if late is None else late + gradient

    def _through_write(self, views: list[Note], made: Gradients, received: Gradients) -> None:
        before, after = made[0], received[0]
        for view in views:
            late, geometry = self._late.get(view.slot), view.geometry
            if late is None or geometry is None or after is None:
                continue
            if before is None:
                del self._late[view.slot]
            elif _are_equal_within(geometry, late, after):
                # Nothing else used these elements after the write.
                self._late[view.slot] = before
            elif not _are_equal_within(geometry, before, after):
                self._entangled.add(view.slot)


def _are_equal_within(geometry: ViewGeometry, one: Tensor, other: Tensor) -> bool:
    if one is other:
        return True
    pieces = (pieces_of(geometry.cut(each), CHUNK // 2) for each in (one, other))
    return all(torch.allclose(a, b, 0, 0, equal_nan=True) for a, b in zip(*pieces, strict=True))


def added(one: Tensor, other: Tensor) -> Tensor:
    # torch adds a sparse tensor to a dense one, but not the other way round.
    return other + one if one.is_sparse else one + other


def accumulate(sums: dict[int, Tensor], key: int, gradient: Tensor) -> None:
    sums[key] = added(sums[key], gradient) if key in sums else gradient.clone()
