"""A window on two axes of a tensor, with no more cells than the screen can show.

Where a cell covers many elements it stands for one of them: a NaN before an Inf before the
largest magnitude. Nothing is averaged, so every number shown is an element, at a known index.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from tracemodel.notebook.pictures.elements import CHUNK_ELEMENTS, as_real, widened
from tracemodel.notebook.serving.channel import Binary, RequestError

_MOST_CELLS = 512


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


def tile(tensor: Tensor, index: Sequence[int], rows: Span, columns: Span) -> Binary:
    """Each cell's value, and the row and column within the window that it came from.

    `index` fixes the other axes. A span without an axis has the one position 0.
    """
    _check(tensor.shape, index, rows, columns)
    pick = _pick_sparse if tensor.is_sparse else _pick_dense
    values, from_rows, from_columns = pick(tensor, index, rows, columns)
    result = {
        "height": rows.length,
        "width": columns.length,
        "rowBlock": rows.block,
        "columnBlock": columns.block,
        "kind": _kind(tensor, values),
    }
    offsets = (from_rows.double(), from_columns.double())
    return Binary(result, [part.numpy().tobytes() for part in (values, *offsets)])


def _kind(tensor: Tensor, values: Tensor) -> str:
    dtype = tensor.dtype if tensor.dtype in (torch.bool, torch.uint64) else values.dtype
    return str(dtype).removeprefix("torch.")


def _check(shape: Sequence[int], index: Sequence[int], rows: Span, columns: Span) -> None:
    lengths: dict[int | None, int] = dict(enumerate(shape))
    lengths[None] = 1
    fits = (
        len(index) == len(shape)
        and all(0 <= at < length for at, length in zip(index, shape, strict=True))
        and all(0 <= one.start < one.stop <= lengths.get(one.axis, 0) for one in (rows, columns))
        and (rows.axis is None or rows.axis != columns.axis)
    )
    if not fits:
        raise RequestError(f"That window is not within the shape {list(shape)}.")


def _window(tensor: Tensor, index: Sequence[int], rows: Span, columns: Span) -> Tensor:
    starts = {span.axis: span.start for span in (rows, columns)}
    offset = sum(starts.get(axis, at) * tensor.stride(axis) for axis, at in enumerate(index))
    return tensor.as_strided(
        [span.stop - span.start for span in (rows, columns)],
        [0 if span.axis is None else tensor.stride(span.axis) for span in (rows, columns)],
        tensor.storage_offset() + offset,
    )


def _pick_dense(
    tensor: Tensor, index: Sequence[int], rows: Span, columns: Span
) -> tuple[Tensor, Tensor, Tensor]:
    window = _window(tensor, index, rows, columns)
    values, from_rows, from_columns = _blank(window, rows, columns)
    cells_at_once = max(1, CHUNK_ELEMENTS // (rows.block * columns.block))
    width = min(columns.length, cells_at_once)
    height = cells_at_once // width
    corners = itertools.product(range(0, rows.length, height), range(0, columns.length, width))
    for row, column in corners:
        top, left = row * rows.block, column * columns.block
        part = window[top : top + height * rows.block, left : left + width * columns.block]
        down, across = _most_telling(part, rows.block, columns.block)
        cells = slice(row, row + height), slice(column, column + width)
        values[cells] = widened(part)[down, across]
        from_rows[cells], from_columns[cells] = top + down, left + across
    return values, from_rows, from_columns


def _most_telling(part: Tensor, row_block: int, column_block: int) -> tuple[Tensor, Tensor]:
    # Pooling takes a NaN over any number, and an Inf is the largest of those.
    block = min(row_block, part.shape[0]), min(column_block, part.shape[1])
    magnitudes = as_real(part).abs().contiguous()[None]
    _, chosen = max_pool2d(magnitudes, block, ceil_mode=True, return_indices=True)
    return chosen[0] // part.shape[1], chosen[0] % part.shape[1]


def _pick_sparse(
    tensor: Tensor, index: Sequence[int], rows: Span, columns: Span
) -> tuple[Tensor, Tensor, Tensor]:
    stored, down, across = _stored_within(tensor, index, rows, columns)
    values, from_rows, from_columns = _blank(stored, rows, columns)
    cells = down // rows.block * columns.length + across // columns.block
    # Sorting puts NaN last, so of a cell's elements the most telling has the greatest rank.
    order = as_real(stored).abs().argsort()
    ranks = torch.full((values.numel(),), -1, device="cpu")
    ranks.scatter_reduce_(0, cells[order], torch.arange(len(order), device="cpu"), "amax")
    chosen = order[ranks[ranks >= 0]]
    for target, source in ((values, widened(stored)), (from_rows, down), (from_columns, across)):
        target.view(-1)[cells[chosen]] = source[chosen]
    return values, from_rows, from_columns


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


def _blank(like: Tensor, rows: Span, columns: Span) -> tuple[Tensor, Tensor, Tensor]:
    """Zeros, each from the first element of its cell."""
    shape = rows.length, columns.length
    cells = torch.arange(math.prod(shape), device="cpu").reshape(shape)
    values = widened(like.new_empty(0)).new_zeros(shape)
    return values, cells // shape[1] * rows.block, cells % shape[1] * columns.block
