"""Reduces a tensor to what a screen can show: an overview, and then the windows that are in sight.

Nothing is averaged. Where a cell covers many elements, it shows one of them: a NaN before an Inf
before the largest magnitude. So every number shown is exact, and no peak is lost.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from tracemodel.log.store import fingerprint_bytes, memory_of
from tracemodel.services import elements
from tracemodel.services.axes import Hints, layout_of
from tracemodel.services.elements import BITS, drawable, single_threaded, sizes_of, widened
from tracemodel.services.protocol import Binary, Json, RequestError, Slot, describe_error

ResultT = TypeVar("ResultT")

_SHARED_FROM_BYTES = 32_000_000
_MOST_CELLS = 512
_LARGEST_REPLY = 8_000_000
"""In bytes. A larger message may close the kernel's connection."""
_LAYERS = 16
_NO_HINTS = Hints()


class Viewer:
    """Reads recorded tensors by slot, and keeps the one on display.

    A large tensor is not copied for the user's variable. Its content is hashed instead, and once
    that has changed the tensor is fetched anew.
    """

    def __init__(self, materialize: Callable[[Slot], Tensor]) -> None:
        self._materialize = materialize
        self._held: tuple[Slot, Tensor, int | None] | None = None

    def open(self, slot: Slot) -> Tensor:
        """The slot's tensor, for the caller to keep."""
        self._held = None
        tensor = self._materialize(slot)
        is_unusual = tensor.is_nested or tensor.is_quantized or tensor.layout != torch.strided
        if not is_unusual and tensor.is_contiguous() and tensor.nbytes >= _SHARED_FROM_BYTES:
            self._held = slot, tensor.detach(), fingerprint_bytes(memory_of(tensor))
        else:
            self._held = slot, tensor.clone(), None
        return tensor

    def read(self, slot: Slot, reader: Callable[[Tensor], ResultT]) -> ResultT:
        """What `reader` makes of the recorded values."""
        if self._held is not None and self._held[0] == slot:
            _, tensor, fingerprint = self._held
            if fingerprint is None:
                return reader(tensor)
            if tensor.untyped_storage().nbytes() >= tensor.nbytes:
                result = reader(tensor)
                # Checked afterwards, since a cell may be running on another thread.
                if fingerprint_bytes(memory_of(tensor)) == fingerprint:
                    return result
        self._held = None
        self._held = slot, self._materialize(slot), None
        return reader(self._held[1])


@single_threaded()
def overview(tensor: Tensor, hints: Hints = _NO_HINTS) -> Json:
    """What the front end needs to draw the tensor, or in `remark` why it cannot."""
    nothing: Json = {"shape": [], "layout": None, "histogram": None}
    try:
        shown, remark = drawable(tensor)
        if shown.numel() == 0:
            return {**nothing, "remark": "This tensor has no elements."}
        layout = layout_of(shown, hints)
        return {
            "shape": list(shown.shape),
            "layout": layout._asdict(),
            "histogram": elements.distribution(shown, layout.channel, hints.masks_infinity),
            "remark": remark,
        }
    except (RuntimeError, TypeError) as error:
        return {**nothing, "remark": f"Its values cannot be drawn. {describe_error(error)}"}


# Heatmaps


class Span(NamedTuple):
    """The elements from `start` to `stop` along `axis`, in at most `cells` cells."""

    axis: int | None
    start: int
    stop: int
    cells: int

    @property
    def block(self) -> int:
        """How many elements one cell covers."""
        return -((self.start - self.stop) // max(1, min(self.cells, _MOST_CELLS)))

    @property
    def length(self) -> int:
        """How many cells that takes."""
        return -((self.start - self.stop) // self.block)


class Grid(NamedTuple):
    """One small map for each position along `axis`, or those from `start` to `stop` of them."""

    axis: int
    start: int
    stop: int
    sorted: bool
    """Whether they are counted from the largest magnitude down."""


class Window(NamedTuple):
    """What is in sight. `through` fixes the other axes. A span without an axis has only 0."""

    through: Sequence[int]
    rows: Span
    columns: Span
    floor: float | None = None
    """Elements at or below it are masked out."""
    colour: int | None = None
    """The axis of red, green and blue."""
    grid: Grid | None = None

    @classmethod
    def parse(
        cls,
        index: Sequence[int],
        rows: Json,
        columns: Json,
        floor: float | str | None = None,
        colour: int | None = None,
        grid: Json | None = None,
    ) -> Window:
        lowest = None if floor is None else float(floor)
        maps = None if grid is None else Grid(**grid)
        return cls(index, Span(**rows), Span(**columns), lowest, colour, maps)

    @property
    def drawn(self) -> list[int]:
        """The axes that `through` does not fix."""
        axes = self.rows.axis, self.columns.axis, self.colour, self.grid and self.grid.axis
        return [axis for axis in axes if isinstance(axis, int)]

    def at(self, axis: int, position: int) -> Window:
        return self._replace(through=[*self.through[:axis], position, *self.through[axis + 1 :]])


class _Cells(NamedTuple):
    """One or more planes of values, and for each cell its element's place in the window."""

    planes: Sequence[Tensor]
    down: Tensor
    across: Tensor


@single_threaded()
def tile(tensor: Tensor, window: Window) -> Binary:
    """Each cell's value, or its red, green and blue. The maps of a grid follow one another."""
    tensor, _ = drawable(tensor)
    _check(tensor, window)
    if window.grid is None:
        return _packed([_cells(tensor, window)], [tensor] * 3, window, [])
    positions = _positions(tensor, window, window.grid)
    maps = [_cells(tensor, window.at(window.grid.axis, position)) for position in positions]
    return _packed(maps, [tensor] * 3, window, positions)


@single_threaded()
def difference_tile(
    difference: Tensor, reference: Tensor, candidate: Tensor, window: Window
) -> Binary:
    """Three planes, in which a cell shows the same element: the one that differs most.

    Where none differs, it is the one that the reference alone would show.
    """
    _check(difference, window)
    tensors = difference, reference, candidate
    worst, usual = _cells(difference, window._replace(floor=None)), _cells(reference, window)
    is_same = worst.planes[0] == 0
    down, across = usual.down.where(is_same, worst.down), usual.across.where(is_same, worst.across)
    planes = [_gather(tensor, window, down, across) for tensor in tensors]
    return _packed([_Cells(planes, down, across)], tensors, window, [])


def _check(tensor: Tensor, window: Window) -> None:
    shape, (index, rows, columns, _, colour, grid) = tensor.shape, window
    lengths: dict[int | None, int] = dict(enumerate(shape))
    lengths[None] = 1
    spans = [rows, columns] if grid is None else [rows, columns, grid]
    fits = (
        len(index) == len(shape)
        and all(0 <= at < length for at, length in zip(index, shape, strict=True))
        and all(0 <= start < stop <= lengths.get(axis, 0) for axis, start, stop, _ in spans)
        and len(set(window.drawn)) == len(window.drawn)
        and (colour is None or (lengths.get(colour) == 3 and not tensor.is_sparse))
    )
    if not fits:
        raise RequestError(f"That window is not within the shape {list(shape)}.")


def _positions(tensor: Tensor, window: Window, grid: Grid) -> list[int]:
    if not grid.sorted:
        return list(range(grid.start, grid.stop))
    spans = {span.axis: (span.start, span.stop) for span in (window.rows, window.columns)}
    for axis, at in enumerate(window.through):
        if axis not in (grid.axis, window.colour):
            tensor = elements.narrowed(tensor, axis, *spans.get(axis, (at, at + 1)))
    tensor = tensor.coalesce() if tensor.is_sparse else tensor
    order = elements.peaks_along(tensor, grid.axis, window.floor).argsort(
        descending=True, stable=True
    )
    return order[grid.start : grid.stop].tolist()


def _packed(
    maps: Sequence[_Cells], tensors: Sequence[Tensor], window: Window, positions: list[int]
) -> Binary:
    """The planes, and then how far down and across within its cell each element lies."""
    rows, columns = window.rows, window.columns
    planes = [torch.stack(plane) for plane in zip(*(cells.planes for cells in maps), strict=True)]
    buffers = [plane.numpy().tobytes() for plane in planes]
    for span, places in ((rows, [m.down for m in maps]), (columns, [m.across for m in maps])):
        offsets = (torch.stack(places) % span.block).numpy()
        narrowest = np.uint8 if span.block <= 256 else np.float64
        buffers.append(offsets.astype(narrowest).tobytes() if span.block > 1 else b"")
    if sum(map(len, buffers)) > _LARGEST_REPLY:
        raise RequestError("That is too much to draw at once. Zoom in, or show fewer maps.")
    result = {
        "height": rows.length,
        "width": columns.length,
        "rowBlock": rows.block,
        "columnBlock": columns.block,
        "kinds": [elements.kind_of(tensor.dtype) for tensor in tensors[: len(planes)]],
        "positions": positions,
    }
    return Binary(result, buffers)


def _cells(tensor: Tensor, window: Window) -> _Cells:
    if window.colour is None:
        return _pick_sparse(tensor, window) if tensor.is_sparse else _pick_dense(tensor, window)
    # All three come from one pixel, or the cell would have a colour that the image lacks.
    windows = [window.at(window.colour, colour) for colour in range(3)]
    picks = [_pick_dense(tensor, one) for one in windows]
    sizes = torch.stack([sizes_of(pick.planes[0], window.floor) for pick in picks])
    chosen = sizes.max(0, keepdim=True).indices
    down = torch.stack([pick.down for pick in picks]).gather(0, chosen)[0]
    across = torch.stack([pick.across for pick in picks]).gather(0, chosen)[0]
    return _Cells([_gather(tensor, one, down, across) for one in windows], down, across)


def matrix_of(tensor: Tensor, window: Window) -> Tensor:
    """The rows and columns in sight, as a view."""
    spans = window.rows, window.columns
    starts = {span.axis: span.start for span in spans}
    corner = (starts.get(axis, at) * tensor.stride(axis) for axis, at in enumerate(window.through))
    return tensor.as_strided(
        [span.stop - span.start for span in spans],
        [0 if span.axis is None else tensor.stride(span.axis) for span in spans],
        tensor.storage_offset() + sum(corner),
    )


def _gather(tensor: Tensor, window: Window, down: Tensor, across: Tensor) -> Tensor:
    # As bits, since torch cannot index every dtype.
    bits = matrix_of(tensor, window).view(BITS.get(tensor.element_size(), tensor.dtype))
    return widened(bits[down, across].view(tensor.dtype))


def _pick_dense(tensor: Tensor, window: Window) -> _Cells:
    matrix, rows, columns = matrix_of(tensor, window), window.rows, window.columns
    down, across = _corners(rows, columns)
    # A part takes many small steps, so it is larger than a chunk.
    cells_at_once = max(1, 4 * elements.CHUNK_ELEMENTS // (rows.block * columns.block))
    width = min(columns.length, cells_at_once)
    height = cells_at_once // width
    corners = itertools.product(range(0, rows.length, height), range(0, columns.length, width))
    for row, column in corners:
        top, left = row * rows.block, column * columns.block
        part = matrix[top : top + height * rows.block, left : left + width * columns.block]
        block = [min(rows.block, part.shape[0]), min(columns.block, part.shape[1])]
        chosen = _largest_of_blocks(sizes_of(part, window.floor).contiguous(), block)
        cells = slice(row, row + height), slice(column, column + width)
        down[cells], across[cells] = top + chosen[0], left + chosen[1]
    return _Cells([_gather(tensor, window, down, across)], down, across)


def _largest_of_blocks(sizes: Tensor, block: list[int]) -> list[Tensor]:
    """The row and the column of each block's largest size. NaN is larger than any number."""
    axis = int(block[1] > block[0])
    if block[axis] < _LAYERS:
        real = sizes if sizes.is_floating_point() else sizes.float()
        chosen = max_pool2d(real[None], block, ceil_mode=True, return_indices=True)[1][0]
        return [chosen // sizes.shape[1], chosen % sizes.shape[1]]
    # Finding a maximum is many times quicker than finding its place. So each block is cut into
    # layers, the place is sought in their maximum, and only then the layer that has it.
    layers = _split(_split(sizes, axis, block[axis]), axis + 1, -(-block[axis] // _LAYERS))
    length = layers.shape[axis + 2]
    peaks = layers.amax(axis + 1).flatten(axis, axis + 1)
    found = _largest_of_blocks(peaks, [length, block[1]] if axis == 0 else [block[0], length])
    blocks, within = found[axis] // length, found[axis] % length
    index = (blocks, within, found[1]) if axis == 0 else (found[0], blocks, within)
    layer = layers.movedim(axis + 1, -1)[index].argmax(-1)
    found[axis] = blocks * block[axis] + layer * length + within
    return found


def _split(sizes: Tensor, axis: int, length: int) -> Tensor:
    """`axis` as pieces of `length`. Zeros fill the last, and lose since ties go to the first."""
    if missing := -sizes.shape[axis] % length:
        sizes = pad(sizes, [0, 0] * (sizes.ndim - 1 - axis) + [0, missing])
    return torch.unflatten(sizes, axis, (-1, length))


def _pick_sparse(tensor: Tensor, window: Window) -> _Cells:
    rows, columns = window.rows, window.columns
    stored, down, across = _stored_within(tensor, window.through, rows, columns)
    from_rows, from_columns = _corners(rows, columns)
    values = widened(stored.new_empty(0)).new_zeros(from_rows.shape)
    cells = down // rows.block * columns.length + across // columns.block
    # Sorting puts NaN last, so each cell shows its element with the greatest rank.
    order = sizes_of(stored, window.floor).argsort()
    ranks = torch.full((values.numel(),), -1, device="cpu")
    ranks.scatter_reduce_(0, cells[order], torch.arange(len(order), device="cpu"), "amax")
    chosen = order[ranks[ranks >= 0]]
    for target, source in ((values, widened(stored)), (from_rows, down), (from_columns, across)):
        target.view(-1)[cells[chosen]] = source[chosen]
    return _Cells([values], from_rows, from_columns)


def _stored_within(
    tensor: Tensor, index: Sequence[int], rows: Span, columns: Span
) -> tuple[Tensor, Tensor, Tensor]:
    indices = tensor.indices()
    inside = torch.ones(indices.shape[1], dtype=torch.bool, device="cpu")
    spans = {span.axis: (span.start, span.stop) for span in (rows, columns)}
    for axis, at in enumerate(index):
        start, stop = spans.get(axis, (at, at + 1))
        inside &= (start <= indices[axis]) & (indices[axis] < stop)
    down, across = (
        inside[inside].long() * 0 if span.axis is None else indices[span.axis, inside] - span.start
        for span in (rows, columns)
    )
    return tensor.values()[inside], down, across


def _corners(rows: Span, columns: Span) -> tuple[Tensor, Tensor]:
    """The row and the column of each cell's first element."""
    shape = rows.length, columns.length
    cells = torch.arange(math.prod(shape), device="cpu").reshape(shape)
    return cells // shape[1] * rows.block, cells % shape[1] * columns.block
