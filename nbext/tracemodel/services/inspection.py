"""The requests for what a trace does not hold: attention weights, a call's cache, and costs.

Each runs a step again. A tensor from here has no slot. It has a `Derived` in its place, which the
front end passes to `materialize` and `tile` as it would a slot.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.index import COUNTS, STATISTICS, natural_key
from tracemodel.log.schema import NONE
from tracemodel.log.wording import call_name, dotted, shape_text, short_dtype
from tracemodel.measure.tensors import content_of, summarize
from tracemodel.replay import profile
from tracemodel.replay.attention import seems_to_attend
from tracemodel.replay.inspection import may_have_cache
from tracemodel.replay.profile import Cost
from tracemodel.services.parameters import matches
from tracemodel.services.protocol import (
    Derived,
    Json,
    RequestError,
    json_count,
    json_number,
    page_slice,
    require_idle,
)

if TYPE_CHECKING:
    import pandas as pd

    from tracemodel.api.trace import Trace


class Inspections:
    """Keeps the latest cache and the latest profile, so that a page of either runs nothing."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._log = trace, trace._log
        self._cache: tuple[int, dict[str, Tensor]] | None = None
        self._profile: tuple[tuple[int, int], list[Cost]] | None = None

    def offers(self, call: int) -> Json:
        recording = self._trace._recording
        return {
            "attends": recording is not None and seems_to_attend(recording, call),
            "hasCache": may_have_cache(self._log, call),
        }

    def fetch(self, derived: Derived) -> Tensor:
        """A new tensor."""
        if derived.name is not None:
            return self._cache_of(derived.call)[derived.name].clone()
        require_idle()
        return self._trace.calls[derived.call].attention()

    def cache(self, call: int, page: int) -> Json:
        """A block is given the entries of all layers. Its own come first."""
        tensors, site = self._cache_of(call), self._log.site_of(call)
        numbers = (part for part in site.path.split(".") if part.isdecimal())
        layer = site.attributes.get("layer_idx", next(numbers, None))
        names = sorted(tensors, key=lambda name: (layer not in name.split("."), natural_key(name)))
        rows = [self._cache_row(call, name, tensors[name]) for name in names[page_slice(page)]]
        size = sum(tensor.numel() * tensor.itemsize for tensor in tensors.values())
        idle = [count for count in COUNTS if not any(row[count] for row in rows)]
        return {"total": len(names), "rows": rows, "bytes": size, "idle": idle}

    def costs(self, listing: Json, page: int) -> Json:
        every = self._costs(listing["step"], listing["round"])
        costs = profile.folded(every) if listing["prune"] else every
        costs = [cost for cost in costs if matches(listing["text"], _name(cost), cost.name.type)]
        sort, descending = listing["sort"], listing["descending"]
        if sort in ("path", "type"):
            costs.sort(
                key=lambda cost: natural_key(_name(cost) if sort == "path" else cost.name.type),
                reverse=descending,
            )
        elif sort in profile.FIGURES:
            costs.sort(key=lambda cost: getattr(cost, sort) or 0, reverse=descending)
        elif sort is not None:
            raise RequestError(f"The table has no column {sort!r}.")
        whole = Cost(every[0].name, NONE, 0)
        for cost in every:
            if cost.depth == 0:
                whole.add(cost)
        is_tree = sort is None and not listing["text"].strip()
        labels = _labels_in_tree(costs) if is_tree else [*map(_name, costs)]
        rows = [
            {
                "call": None if cost.row == NONE else cost.row,
                "path": _name(cost),
                "label": label,
                "type": cost.name.type,
                "depth": cost.depth if is_tree else 0,
                **_figures(cost),
            }
            for cost, label in zip(costs[page_slice(page)], labels[page_slice(page)], strict=True)
        ]
        return {"total": len(costs), "rows": rows, "whole": _figures(whole)}

    def cost_frame(self, listing: Json) -> pd.DataFrame:
        """Every module of the step, however the table is folded and filtered."""
        return profile.cost_table(self._costs(listing["step"], listing["round"]))

    def _cache_of(self, call: int) -> dict[str, Tensor]:
        latest = self._cache
        if latest is None or latest[0] != call:
            require_idle()
            latest = self._cache = call, self._trace.calls[call].cache
        return latest[1]

    def _cache_row(self, call: int, name: str, tensor: Tensor) -> Json:
        with torch_private.no_dispatch():
            content = content_of(tensor)
            summary = summarize(content)
        return {
            "slot": Derived(call, name),
            "call": call,
            "path": call_name(self._log, call),
            "step": self._log.iteration_of(call),
            "name": name,
            "shape": shape_text(content.signature),
            "dtype": short_dtype(content.signature.dtype),
            **{name: json_number(getattr(summary, name)) for name in STATISTICS},
            **{name: json_count(getattr(summary, name)) for name in COUNTS},
        }

    def _costs(self, step: int, round: int) -> list[Cost]:
        """`round` counts how often the user has asked to measure again."""
        latest = self._profile
        if latest is None or latest[0] != (step, round):
            require_idle()
            index = self._log.index
            in_step = self._log.iterations()[: index.calls.length] == step
            calls = (in_step & ~index.is_op).nonzero()[0].tolist()
            if not calls:
                raise RequestError(
                    f"No call of a module was kept of this {self._log.training.unit}."
                )
            latest = self._profile = (step, round), profile.profile(self._trace._live(), calls)
        return latest[1]


def _name(cost: Cost) -> str:
    return dotted(cost.name.model, cost.name.path)


def _labels_in_tree(costs: list[Cost]) -> list[str]:
    """Each path without that of the row around it."""
    around: dict[int, str] = {}
    labels = []
    for cost in costs:
        around[cost.depth] = f"{cost.name.model}.{cost.name.path}".rstrip(".")
        outer = around.get(cost.depth - 1, "") + "."
        is_within = around[cost.depth].startswith(outer)
        labels.append(around[cost.depth].removeprefix(outer) if is_within else _name(cost))
    return labels


def _figures(cost: Cost) -> Json:
    return {name: getattr(cost, name) for name in profile.FIGURES} | {
        "uncounted": sorted(cost.uncounted)
    }
