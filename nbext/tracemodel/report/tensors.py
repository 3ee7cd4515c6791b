"""The pictures in a report. It holds a small tensor whole, so the page can show any part.

Of a large one it holds the map that opens first, and every element of boxes around its first NaN
and its largest values. `widgets/src/report/tiles.ts` cuts windows out of the boxes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tracemodel.report.transcript import Entry
from tracemodel.services.elements import drawable, kind_of, narrowed, widened
from tracemodel.services.protocol import Json

_MOST_BYTES = 1_200_000
"""For one picture, however few there are."""
_MAPS_PER_PAGE = 64
"""As in `widgets/src/heatmap/slice.ts`."""
_MOST_CELLS = 256
_OFFSET_BYTES = 2
_CHANNELS = 12
"""More than a close-up shows."""


class Picture(NamedTuple):
    entries: list[Entry]
    extent: str
    """How much of the tensor the entries hold, in words."""


def picture(
    planes: Sequence[Tensor],
    overview: Json,
    through: Sequence[int] | None,
    draw: Callable[..., Entry],
    room: int,
) -> Picture:
    """What `draw` would answer about `planes`, which are of one shape, in about `room` bytes.

    The first map passes `through` that index. `draw` takes a window, and names the request.
    """
    if overview["layout"] is None:
        return Picture([], "no elements")
    planes, shape = [drawable(plane)[0] for plane in planes], overview["shape"]
    room, size = min(room, _MOST_BYTES), sum(map(_element_bytes, planes))
    is_whole = math.prod(shape) * size <= 0.75 * room
    window = _opening(overview, through, room // 2 // (size + _OFFSET_BYTES))
    first_map = draw(**window)
    subject = {key: part for key, part in first_map.parameters.items() if key not in window}
    largest = [found["index"] for found in overview["histogram"]["largest"]]
    centre = through or next(iter(largest), [0] * len(shape))
    boxes = [_box(overview, centre, math.prod(shape) if is_whole else room // 3 // size)]
    if not is_whole:
        # The list of the largest values leads to each, and to its channel.
        boxes += [_box(overview, index, room // 24 // size, _CHANNELS) for index in largest]
    facts = {"shape": shape, "kinds": [kind_of(plane.dtype) for plane in planes]}
    entries = [
        Entry("box", subject, {**facts, "box": box}, [_elements(plane, box) for plane in planes])
        for box in boxes
    ]
    # The page can draw the first map from a whole tensor, but cannot label it with tokens.
    has_tokens = "tokens" in first_map.result
    if has_tokens or not is_whole:
        entries.append(first_map)
    within = ", ".join(f"{start}:{stop}" for start, stop in boxes[0])
    part = f"a coarse map, [{within}] and what is around its largest values"
    extent = "every element" if is_whole else part
    return Picture(entries, f"{extent}, with tokens" if has_tokens else extent)


def _opening(overview: Json, through: Sequence[int] | None, cells: int) -> Json:
    """The window of `openingSlice` in `slice.ts`, in about so many `cells`."""
    shape, layout = overview["shape"], overview["layout"]
    height, width, maps = (
        1 if layout[name] is None else shape[layout[name]] for name in ("rows", "columns", "grid")
    )
    shown = min(maps, _MAPS_PER_PAGE)
    each = max(cells // shown // (3 if layout["coloured"] else 1), 1)
    down = min(height, _MOST_CELLS, max(math.isqrt(each), each // width))
    grid = {"axis": layout["grid"], "start": 0, "stop": shown, "sorted": maps > shown}
    return {
        "index": list(through or [0] * len(shape)),
        "rows": {"axis": layout["rows"], "start": 0, "stop": height, "cells": down},
        "columns": {"axis": layout["columns"], "start": 0, "stop": width, "cells": each // down},
        "floor": overview["histogram"]["floor"],
        "colour": layout["colour"] if layout["coloured"] else None,
        "grid": None if layout["grid"] is None else grid,
    }


def _box(
    overview: Json, centre: Sequence[int], most: int, channels: float = math.inf
) -> list[tuple[int, int]]:
    """At most so many elements around `centre`. The axes that are not drawn are cut first."""
    shape, layout = overview["shape"], overview["layout"]
    drawn = {layout["rows"], layout["columns"], layout["colour"] if layout["coloured"] else None}
    lengths = list(shape)
    if layout["channel"] is not None:
        lengths[layout["channel"]] = int(min(shape[layout["channel"]], channels))
    while math.prod(lengths) > max(most, 1):
        longest = max(
            range(len(shape)),
            key=lambda axis: (lengths[axis] > 1, axis not in drawn, lengths[axis]),
        )
        lengths[longest] = (lengths[longest] + 1) // 2
    starts = (
        min(max(at - length // 2, 0), whole - length)
        for at, length, whole in zip(centre, lengths, shape, strict=True)
    )
    return [(start, start + length) for start, length in zip(starts, lengths, strict=True)]


def _elements(tensor: Tensor, box: Sequence[tuple[int, int]]) -> bytes:
    for axis, (start, stop) in enumerate(box):
        tensor = narrowed(tensor, axis, start, stop)
    return widened(tensor.to_dense()).resolve_conj().numpy().tobytes()


def _element_bytes(tensor: Tensor) -> int:
    return widened(torch.empty(0, dtype=tensor.dtype, device="cpu")).itemsize
