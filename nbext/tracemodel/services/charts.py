"""Reduces a log to the points of a chart by depth or by step.

Nothing is averaged. Where a point covers many calls it shows the highest, so no peak is lost.
"""

from __future__ import annotations

import numpy as np

from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import call_name, non_finite_counts
from tracemodel.services.protocol import Json, json_number
from tracemodel.views.tree import Outline

_MOST_POINTS = 160


def magnitudes(outline: Outline, is_shown: Column | slice) -> list[Json]:
    """The first output of each call that `is_shown` picks, in the order of returning.

    Integers and masks are left out, as they would flatten the rest.
    """
    index = outline.index
    slots = index.first_output_slots[is_shown]
    slots = np.sort(slots[slots != NONE])
    heights = index.magnitudes(slots)
    is_non_finite = outline.non_finite[index.slots["call"][slots]]
    return _points(outline.log, slots, priorities_of(heights, is_non_finite))


def gradients_by_depth(log: Log, is_shown: Column) -> list[Json]:
    """The gradients of the outputs of some calls, in the order of the forward pass."""
    index = log.index
    slots = index.gradients[is_shown[index.slots["call"][index.gradients]]]
    slots = _preferring(log, slots, Role.OUTPUT)
    slots = slots[np.argsort(index.slots["grad_of"][slots], kind="stable")]
    return _points(log, slots, _norms(log, slots))


def gradients_by_step(log: Log, steps: Column) -> list[Json]:
    """Each step's largest gradient of a parameter, or of an output if parameters have none."""
    index = log.index
    slots = _preferring(log, index.gradients, Role.PARAMETER)
    slots = slots[np.argsort(steps[index.slots["call"][slots]], kind="stable")]
    norms = _norms(log, slots)
    largest = peaks(norms, np.flatnonzero(np.diff(steps[index.slots["call"][slots]], prepend=-1)))
    return _points(log, slots[largest], norms[largest])


def priorities_of(heights: Column, must_show: Column) -> Column:
    """The height, but infinite where `must_show`, and negative where it is unknown."""
    return np.where(must_show, np.inf, np.where(np.isnan(heights), -1, heights))


def downsampled(priorities: Column) -> Column:
    """Few enough positions to draw, each with the highest priority among its neighbours."""
    known = np.flatnonzero(priorities >= 0)
    return known[peaks(priorities[known], even_starts(len(known), _MOST_POINTS))]


def even_starts(length: int, most: int) -> Column:
    """Where each stretch starts, if `length` items are cut into at most `most` even stretches."""
    stretches = min(length, most)
    return np.arange(stretches) * length // max(stretches, 1)


def peaks(priorities: Column, starts: Column) -> Column:
    """The position of the first greatest element of each stretch."""
    if not len(starts):
        return starts
    greatest = np.maximum.reduceat(priorities, starts)
    lengths = np.diff(starts, append=len(priorities))
    hits = np.flatnonzero(priorities == np.repeat(greatest, lengths))
    return hits[np.searchsorted(hits, starts)]


def _preferring(log: Log, gradients: Column, role: Role) -> Column:
    """The gradients of tensors in this role, or all of them if there is none."""
    slots = log.index.slots
    chosen: Column = gradients[slots["role"][slots["grad_of"][gradients]] == role]
    return chosen if len(chosen) else gradients


def _norms(log: Log, slots: Column) -> Column:
    summaries, values = log.index.values, log.index.slots["value"][slots]
    is_non_finite = (summaries["nan"][values] > 0) | (summaries["inf"][values] > 0)
    return priorities_of(summaries["norm"][values], is_non_finite)


def _points(log: Log, slots: Column, priorities: Column) -> list[Json]:
    chosen = downsampled(priorities)
    pairs = zip(slots[chosen].tolist(), priorities[chosen].tolist(), strict=True)
    return [_point(log, slot, height) for slot, height in pairs]


def _point(log: Log, slot: int, height: float) -> Json:
    row = log.slots[slot]
    counts = non_finite_counts(log, row.value) or "NaN or Inf"
    return {
        "call": row.call,
        "step": log.iteration_of(row.call),
        "name": call_name(log, row.call),
        "label": f"{call_name(log, row.call)} · {log.names[row.name]}",
        "height": None if height == np.inf else height,
        "std": json_number(log.values[row.value].std),
        "nonFinite": counts if height == np.inf else "",
    }
