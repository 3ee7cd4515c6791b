"""Decides how a tensor is first drawn: which axes are rows, columns, a grid of maps, or colours.

A guess about the layout only costs the user a click. A name for an axis is a claim, and so is given
only where the layer says what its axes are.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.views.sequences import attention_around, holds_attention

_SPATIAL = re.compile(r"(?!Conv1D$)(?i:(?:conv|norm|pool|pad|dropout)\w*?([123])d)")
"""transformers' `Conv1D` is a linear layer, and has its channels last."""
_SMALLEST_IMAGE = 8
_WIDEST_IMAGE = 6
"""The longer side over the shorter. A batch of point clouds has three last numbers too."""


class Hints(NamedTuple):
    """What the trace knows about a tensor beyond its shape."""

    spatial: int = 0
    """How many axes of space its layer works on: 2 for `Conv2d`."""
    is_weight: bool = False
    in_attention: bool = False
    names: Mapping[int, str] = {}
    masks_infinity: bool = False
    """Whether -Inf stands for "masked out", as opposed to a fault."""


class Layout(NamedTuple):
    rows: int | None
    columns: int | None
    grid: int | None
    channel: int | None
    """The axis along which outliers are listed."""
    colour: int | None
    """An axis that could be red, green and blue."""
    coloured: bool
    """Whether it is drawn so at first."""
    names: Sequence[str]


def attention_names(ndim: int) -> dict[int, str]:
    return {**({1: "head"} if ndim == 4 else {}), ndim - 2: "query", ndim - 1: "key"}


def hints_of(log: Log, slot: int) -> Hints:
    """A gradient is laid out as the tensor that it belongs to."""
    slot = log.slots[slot].grad_of if log.slots[slot].role == Role.GRAD else slot
    row = log.slots[slot]
    shape = log.signature_of(row.value).shape or ()
    if holds_attention(log, slot):
        return Hints(in_attention=True, names=attention_names(len(shape)))
    is_weight = row.role in (Role.PARAMETER, Role.BUFFER)
    calls = [row.call, *([] if row.source == NONE else [row.source])]
    layers = (_SPATIAL.search(log.site_of(call).type) for call in calls)
    spatial = next((int(layer[1]) for layer in layers if layer), 0)
    if not is_weight and 0 < len(shape) - spatial <= 2 and spatial:
        return Hints(spatial, names={len(shape) - spatial - 1: "channel"})
    return Hints(spatial, is_weight, attention_around(log, row.call) != NONE)


def layout_of(tensor: Tensor, hints: Hints) -> Layout:
    shape = tuple(tensor.shape)
    names = [hints.names.get(axis, "") for axis in range(len(shape))]
    channel = _channel(shape, hints, names)
    colour = _colour(shape, hints, channel) if not tensor.is_sparse else None
    coloured = colour is not None and _is_image(shape, hints, colour, names)
    if coloured and not hints.is_weight:
        channel = colour
    # The channels are drawn as rows or columns only if there are no two other axes to draw.
    is_stack = len(shape) > 3 or coloured or (len(shape) == 3 and channel == 0)
    aside = {channel if is_stack else None, colour if coloured else None}
    long = [axis for axis, length in enumerate(shape) if length > 1]
    plane = [axis for axis in long if axis not in aside]
    if len(plane) < 2 or (is_stack and channel == 1 and plane[-2] == 0):
        plane = long
    short = [axis for axis in range(len(shape)) if axis not in long]
    rows, columns = [None, None, *short, *plane][-2:]
    rest = [axis for axis in long if axis not in (rows, columns, colour if coloured else None)]
    grid = (channel if channel in rest else rest[-1]) if is_stack and rest else None
    if channel is not None and shape[channel] == 1:
        channel = grid
    return Layout(rows, columns, grid, channel, colour, coloured, names)


def _channel(shape: Sequence[int], hints: Hints, names: list[str]) -> int | None:
    if len(shape) < 2:
        return None
    for name in ("channel", "head"):
        if name in names:
            return names.index(name)
    if len(shape) < 4:
        is_planes = len(shape) == 3 and shape[0] != shape[1] == shape[2] >= _SMALLEST_IMAGE
        return 0 if "query" in names or (is_planes and "token" not in names) else len(shape) - 1
    if hints.is_weight:
        return 0
    if names[1] == "token":
        return 2
    is_last = len(shape) == 4 and shape[1] == shape[2] != shape[3] and not hints.in_attention
    return 3 if is_last else 1


def _colour(shape: Sequence[int], hints: Hints, channel: int | None) -> int | None:
    if len(shape) < 3:
        return None
    first = len(shape) - 3
    axes = [first] if hints.spatial else [channel, first, len(shape) - 1]
    fitting = (axis for axis in axes if axis is not None and shape[axis] == 3)
    return next((axis for axis in fitting if min(_sides(shape, axis)) > 1), None)


def _sides(shape: Sequence[int], colour: int) -> list[int]:
    return sorted([length for axis, length in enumerate(shape) if axis != colour][-2:])


def _is_image(shape: Sequence[int], hints: Hints, colour: int, names: list[str]) -> bool:
    """Three heads, or a batch of three sentences, are no picture."""
    if hints.spatial:
        return hints.spatial == 2
    if hints.in_attention or hints.is_weight or any(names):
        return False
    shorter, longer = _sides(shape, colour)
    widest = 2 if len(shape) == 3 else _WIDEST_IMAGE
    return shorter >= _SMALLEST_IMAGE and longer <= widest * shorter
