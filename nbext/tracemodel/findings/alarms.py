"""What the detectors of silent faults share: their base class, their result, and some phrases."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from tracemodel.findings.messages import cite
from tracemodel.log.log import Log
from tracemodel.log.loop import Iteration, Layer, Weight
from tracemodel.log.schema import NONE, CallId, is_torchs_file
from tracemodel.log.wording import dotted, series

ENOUGH = 3
"""In how many iterations a fault of the loop's structure must show before it is reported."""
_MOST_NAMED = 3

Words: TypeAlias = Callable[[], Sequence[str]]
"""One sentence, and then details. It is called again once the models have their last names."""


@dataclass(eq=False, slots=True)
class Alarm:
    """A silent fault. It becomes a warning unless it is a symptom of another."""

    kind: str
    iteration: int
    call: CallId
    words: Words
    weights: Collection[Weight] = ()
    """Those that it is about. A later kind of alarm about the same ones is its symptom."""
    is_past: bool = False
    """The fault has ceased, and so comes after any that it left behind."""


class LoopDetector:
    """Finds one family of silent faults. It is fed every iteration, in order."""

    def __init__(self, log: Log) -> None:
        self.log = log
        self.alarms: dict[object, Alarm] = {}
        """Those that stand. A later iteration may refute one, which is then taken out."""

    def feed(self, iteration: Iteration) -> None:
        raise NotImplementedError

    def settle(self, *counts: dict[Weight, Any]) -> None:
        """Lets the alarms about freed weights stand for good, and drops those from `counts`.

        That holds in any trace. Under a window, where nothing may grow, `Supervisor.renumber` also
        drops a detector's other notes on what is gone.
        """
        for key, alarm in list(self.alarms.items()):
            are_gone = bool(alarm.weights) and all(weight.is_gone for weight in alarm.weights)
            if are_gone and key != ("settled", alarm.kind):
                self.alarms.setdefault(("settled", alarm.kind), self.alarms.pop(key))
        for count in counts:
            for weight in [weight for weight in count if weight.is_gone]:
                del count[weight]

    def line(self, verb: str, stack: int) -> list[str]:
        """The user's line of a stack, as a list of at most one line of a message."""
        frames = self.log.frames_of(stack)
        return cite(self.log, verb, [f for f in frames if not is_torchs_file(f.file)])

    def namer(self, call: int, otherwise: str = "the model") -> Callable[[], str]:
        """Gives the name of the call's module, even after the call has left the log."""
        if call == NONE:
            return lambda: otherwise
        site = self.log.site_of(call)
        return lambda: dotted(site.model, site.path) or otherwise

    def call_of(self, layer: Layer | None) -> int:
        """The first recorded call of the layer, or else of the nearest one around it."""
        sites = self.log.calls.column("site")
        while layer is not None:
            if len(calls := np.flatnonzero(sites == layer.site)):
                return int(calls[0])
            layer = layer.parent
        return NONE


def call_in(iteration: Iteration) -> int:
    """The last outermost call before the iteration's first backward pass."""
    return iteration.passes[0].call if iteration.passes else NONE


def listed(names: Iterable[str]) -> str:
    """`a, b and c`, or `a, b, c and 5 more`."""
    words = list(dict.fromkeys(names))
    if len(words) > _MOST_NAMED + 1:
        words[_MOST_NAMED:] = [f"{len(words) - _MOST_NAMED:,} more"]
    return series(words)


def groups_of(weights: Collection[Weight]) -> list[Layer | Weight]:
    """The largest layers whose trainable weights are all among these, and the weights left over."""
    chosen, whole = set(weights), dict[Layer, bool]()

    def is_whole(layer: Layer) -> bool:
        if layer not in whole:
            own = (weight for part in layer.within() for weight in part.weights)
            whole[layer] = all(weight in chosen for weight in own if weight.requires_grad)
        return whole[layer]

    groups: dict[Layer | Weight, None] = {}
    for weight in weights:
        group: Layer | Weight = weight
        layer = weight.layer if weight.is_registered else None
        while layer is not None and is_whole(layer):
            group, layer = layer, layer.parent if layer.path else None
        groups[group] = None
    return list(groups)


def weights_in(group: Layer | Weight) -> list[Weight]:
    if isinstance(group, Weight):
        return [group]
    return [weight for layer in group.within() for weight in layer.weights]


def was_trained(iteration: Iteration, weights: Iterable[Weight]) -> bool:
    """Whether a norm's weight among these is no longer all ones, or all zeros."""
    norms = (w for w in weights if w.layer and "Norm" in w.layer.type and w in iteration.readings)
    sizes = (iteration.readings[w].norm / math.sqrt(w.numel or 1) for w in norms)
    return any(size > 0 and not math.isclose(size, 1, rel_tol=1e-6) for size in sizes)


def typed(group: Layer | Weight) -> str:
    """`model.head (Linear)`, or for a weight its name alone."""
    if isinstance(group, Weight) or group.name == group.type:
        return group.name
    return f"{group.name} ({group.type})"
