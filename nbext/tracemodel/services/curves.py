"""Figures over the iterations of a run, as curves of a bounded number of points.

Nothing is averaged. Of each stretch of a long curve, the least and the greatest point stay, and the
first that is NaN, Inf or skipped. So every number shown is exact, and no peak is lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import number
from tracemodel.services.charts import even_starts, peaks
from tracemodel.services.protocol import Json, json_figure, optimizer_name
from tracemodel.views.tree import Outline

_MOST_STRETCHES = 160
"""In all the curves of one chart together."""
_MOST_OPTIMIZERS = 4


def updates(log: Log, span: Sequence[int] | None) -> Json:
    """The loss and the gradient norm of each optimizer, from `span[0]` to `span[1]` or in all."""
    table = log.training.updates
    rows = table.take(np.argsort(table.column("iteration"), kind="stable"))
    optimizers, amounts = np.unique(rows["optimizer"], return_counts=True)
    shown = np.sort(optimizers[np.argsort(-amounts, kind="stable")[:_MOST_OPTIMIZERS]])
    if span is not None:
        rows = rows[(span[0] <= rows["iteration"]) & (rows["iteration"] <= span[1])]

    def curves(column: str, is_known: str) -> list[Json]:
        known = rows[rows[is_known] > 0]
        return [
            _update_curve(known[known["optimizer"] == optimizer], column, len(shown))
            | {"name": optimizer_name(log, optimizer)}
            for optimizer in shown.tolist()
        ]

    return {
        "loss": curves("loss", "has_loss"),
        "gradNorm": curves("grad_norm", "has_grad"),
        "moreOptimizers": len(optimizers) - len(shown),
    }


def _update_curve(rows: Column, column: str, sharing: int) -> Json:
    def describe(row: int) -> Json:
        rate = float(rows["lr"][row])
        return {"skipped": True} if rows["skipped"][row] else {"note": _rate_text(rate)}

    return curve(rows["iteration"], rows[column], sharing, describe, rows["skipped"] > 0)


def _rate_text(rate: float) -> str:
    return "" if math.isnan(rate) else f"lr {number(rate)}"


def parameter_history(log: Log, parameter: int) -> Json:
    table = log.training.parameters
    rows = table.take(np.flatnonzero(table.column("parameter") == parameter))
    rows = rows[np.argsort(rows["iteration"], kind="stable")]
    is_known = {
        "norm": rows["has_norm"] > 0,
        "grad_norm": rows["has_grad"] > 0,
        "update_ratio": ~np.isnan(rows["update_ratio"]),
    }
    return {
        name: curve(rows["iteration"][known], rows[name][known]) for name, known in is_known.items()
    }


def tensor_history(outline: Outline, iterations: Column, slot: int) -> Json:
    """The same tensor in each iteration. Of several there, the one that stands out most."""
    log, index = outline.log, outline.index
    slots = _same_tensors(outline, slot)
    calls, values = index.slots["call"][slots], index.slots["value"][slots]
    low, high, norm, nan, inf, negative_inf = (
        index.values[name][values] for name in ("min", "max", "norm", "nan", "inf", "negative_inf")
    )
    signature = log.signature_of(log.slots[slot].value)
    if log.slots[slot].role == Role.GRAD or "complex" in signature.dtype:
        measure, heights = "norm", norm
    elif signature.numel == 1:
        measure, heights = "value", np.where(-low > high, low, high)
    else:
        measure, heights = "magnitude", np.fmax(-low, high)
    # A mask's -Inf would hide the rest of its tensor in every iteration.
    has_inf = (inf > negative_inf) | ((inf > 0) & (outline.non_finite[calls] | (measure == "norm")))
    is_known = ~np.isnan(heights) | has_inf | (nan > 0)
    infinity = np.where(inf > negative_inf, np.inf, -np.inf if measure == "value" else np.inf)
    heights = np.where(nan > 0, np.nan, np.where(has_inf, infinity, heights))[is_known]
    calls = calls[is_known]
    steps = iterations[calls]
    order = np.argsort(steps, kind="stable")
    sizes = np.where(np.isnan(heights), np.inf, np.abs(heights))[order]
    chosen = order[peaks(sizes, np.flatnonzero(np.diff(steps[order], prepend=NONE)))]
    drawn = curve(steps[chosen], heights[chosen], 2, lambda row: {"call": int(calls[chosen[row]])})
    is_peak = measure == "magnitude" or len(chosen) < len(calls)
    return {"measure": f"largest {measure}" if is_peak else measure, "curve": drawn}


def _same_tensors(outline: Outline, slot: int) -> Column:
    """The slots with the same role and name, in the calls that the same line made of the module."""
    log, index = outline.log, outline.index
    row = log.slots[slot]
    call = log.calls[row.call]
    calls = index.calls_by_site[call.site]
    calls = calls[outline.modes[calls] == outline.modes[row.call]]
    # The user may call a model from several lines, but within it each line has its own tensor.
    if call.parent != NONE and call.stack != NONE:
        lines = np.append(log.stacks.column("line"), NONE)
        calls = calls[lines[index.calls["stack"][calls]] == lines[call.stack]]
    is_chosen = np.zeros(len(outline), bool)
    is_chosen[calls] = True
    slots = np.flatnonzero(is_chosen[index.slots["call"]])
    slots = slots[
        (index.slots["role"][slots] == row.role) & (index.slots["name"][slots] == row.name)
    ]
    if row.role == Role.GRAD:
        targets = index.slots["role"][index.slots["grad_of"][slots]]
        slots = slots[targets == log.slots[row.grad_of].role]
    return np.asarray(slots)


def curve(
    steps: Column,
    values: Column,
    sharing: int = 3,
    describe: Callable[[int], Json] = lambda row: {},
    is_skipped: Column | None = None,
) -> Json:
    """`steps` ascend. `sharing` curves share the room, and `describe` says more of one row."""
    if not len(steps):
        return {"points": []}
    starts = even_starts(len(steps), _MOST_STRETCHES // sharing)
    is_skipped = np.zeros(len(steps), bool) if is_skipped is None else is_skipped
    is_plain = np.isfinite(values) & ~is_skipped
    priorities = (
        np.where(is_plain, values, -np.inf),
        np.where(is_plain, -values, -np.inf),
        ~np.isfinite(values) & ~is_skipped,
        is_skipped,
    )
    rows = np.unique(
        [*np.concatenate([peaks(cells, starts) for cells in priorities]), len(steps) - 1]
    )
    # Where the trace has no figures for a while, the line must not look as if it had.
    spacing = np.diff(steps, prepend=steps[0])
    gaps = np.cumsum(spacing > max(np.median(spacing), 1))[rows]
    points = []
    for row, follows_gap in zip(rows.tolist(), np.diff(gaps, prepend=0).tolist(), strict=True):
        point = {"step": int(steps[row]), "value": json_figure(float(values[row])), **describe(row)}
        points.append(point | {"gap": True} if follows_gap else point)
    return {"points": points}
