"""Which weights with NaN or Inf can explain a fault."""

from __future__ import annotations

import bisect
from operator import attrgetter

from tracemodel.analysis import intent
from tracemodel.analysis.origins import Origin
from tracemodel.analysis.sightings import is_non_finite
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, BadWeight, Role

_END = attrgetter("end")


def bad_weights(log: Log, origin: Origin) -> list[tuple[str, int]]:
    """The non-finite weights that the maker's own code may have used, by their paths."""
    if origin.maker == NONE:
        return []
    site = log.site_of(origin.maker)
    prefix = site.path + "." if site.path else ""
    own = log.values_of(origin.maker, Role.PARAMETER, Role.BUFFER).items()
    found = {prefix + name: value for name, value in own if is_non_finite(log, value)}
    suspects = [
        weight
        for weight in weights_seen_after(log, origin.slot)
        if weight.path.startswith(prefix) and log.sites[weight.site].model == site.model
    ]
    if suspects:
        called = tuple(path + "." for path in _paths_called_by(log, origin.maker) - {site.path})
        for weight in suspects:
            if not weight.path.startswith(called) and _may_read(log, origin.maker, weight.value):
                found.setdefault(weight.path, weight.value)
    return [(path, one) for path, one in found.items() if not intent.is_mask_weight(log, one)]


def weights_seen_after(log: Log, slot: int) -> list[BadWeight]:
    """What the first look at the weights after `slot`, within the same step, found."""
    weights = log.bad_weights
    first = bisect.bisect_right(weights, slot, key=_END)
    if first == len(weights) or weights[first].start > slot:
        return []
    return weights[first : bisect.bisect_right(weights, weights[first].end, key=_END)]


def _paths_called_by(log: Log, call: int) -> set[str]:
    return {log.site_of(child).path for child in log.children_of(call).tolist()}


def _may_read(log: Log, call: int, weight: int) -> bool:
    """An operator reads only what it is given."""
    if log.site_of(call).kind == "module":
        return True
    shapes = {log.signature_of(value).shape for value in log.values_of(call, Role.INPUT).values()}
    signature = log.signature_of(weight)
    sharding = signature.sharding
    return signature.shape in shapes or (sharding is not None and sharding.global_shape in shapes)
