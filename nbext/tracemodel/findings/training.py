"""Feeds a training loop to the detectors of silent faults, and turns their alarms into warnings.

To find a new kind of silent fault, write a `LoopDetector`, add it to `LOOP_DETECTORS`, and give
its kind a place in `KINDS`.
"""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from typing import Any

from torch import nn

from tracemodel.findings import cuts, dynamics, loss, modes, order, weights, zeros
from tracemodel.findings.alarms import Alarm, LoopDetector
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.loop import Iteration, Labelled, Weight
from tracemodel.log.schema import MOST_FINDINGS, NONE
from tracemodel.log.training import WarningRow

LOOP_DETECTORS: list[Callable[[Log], LoopDetector]] = [
    order.ClearingDetector,
    order.ClippingDetector,
    order.NewOptimizerDetector,
    order.LearningRateDetector,
    order.KeptGraphDetector,
    loss.LossDetector,
    modes.ModeDetector,
    weights.OutsiderDetector,
    weights.MadeAnewDetector,
    weights.RoundingDetector,
    weights.FreezingDetector,
    cuts.UnreachedDetector,
    zeros.ZeroGradientDetector,
    dynamics.GrowthDetector,
    dynamics.VanishingDetector,
]

_UNSTABLE = ("divergence", "spike", "dead_layer", "zero_gradient")
_STALLED = ("lost_update", "vanishing_gradients")
KINDS: dict[str, tuple[str, ...]] = {
    "cleared_unused": _STALLED,
    "never_cleared": (*_UNSTABLE, *_STALLED),
    "clipped_while_scaled": _STALLED,
    "made_anew": ("no_optimizer",),
    "unregistered": (),
    "no_optimizer": (),
    "cut_off": ("kept_graphs",),
    "never_called": (),
    "module_requires_grad": (),
    "broadcast": (),
    "wrong_axis": ("high_first_loss", "zero_gradient"),
    "missing_log": _STALLED,
    "double_activation": _STALLED,
    "shifted_labels": ("high_first_loss",),
    "optimizer_anew": (),
    "trained_in_eval": (),
    "collapsed_lr": _STALLED,
    "divergence": (*_UNSTABLE[1:], *_STALLED),
    "high_first_loss": ("zero_gradient",),
    "spike": ("dead_layer", "zero_gradient"),
    "dead_layer": ("divergence", *_STALLED),
    "zero_gradient": _STALLED,
    "vanishing_gradients": ("lost_update",),
    "lost_update": (),
    "frozen_statistics": (),
    "evaluated_in_train": (),
    "kept_graphs": (),
}
"""The kinds of warning, the likeliest cause first, each with the kinds that are its symptoms."""
_MOST_ASIDES = 2
_RANKS = {kind: rank for rank, kind in enumerate(KINDS)}


class Supervisor:
    """Keeps `log.training.warnings` up to date while the loop runs."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._detectors = [make(log) for make in LOOP_DETECTORS]
        self._alarms: list[Alarm] = []
        self._variables: dict[Labelled, str] = {}
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        """A detector may keep any record with a `CallId`, but no bare number of a row.

        What it has noted by a model or a weight is forgotten once that is gone.
        """
        named = {weight for alarm in self._alarms for weight in alarm.weights}
        named_models = {weight.layer.model for weight in named if weight.layer}
        for holder in (self, *self._detectors):
            state = dict(eviction.of(vars(holder)))
            for name, notes in state.items():
                keys = notes if isinstance(notes, dict | set) else ()
                if gone := set(filter(_is_gone, keys)) - named - named_models:
                    state[name] = _without(notes, gone)
            eviction.set(holder, **state)

    def feed(self, iteration: Iteration) -> None:
        for detector in self._detectors:
            detector.feed(iteration)
        alarms = [alarm for detector in self._detectors for alarm in detector.alarms.values()]
        if alarms != self._alarms:
            if any(alarm.weights for alarm in alarms if alarm not in self._alarms):
                self._find_variables(iteration)
            self._alarms = alarms
            self.publish()

    def publish(self) -> None:
        """Puts the alarms into words."""
        symptoms, explained, warnings = set[str](), set[Weight](), []
        for alarm in sorted(self._alarms, key=lambda alarm: (alarm.is_past, _RANKS[alarm.kind])):
            is_symptom = alarm.kind in symptoms or (
                bool(alarm.weights) and explained.issuperset(alarm.weights)
            )
            # One slip in a loop shows in each of its optimizers and models.
            symptoms.update(KINDS[alarm.kind], () if is_symptom else [alarm.kind])
            explained.update(alarm.weights)
            if not is_symptom:
                warnings.append(self._warning(alarm))
        self._log.training.warnings = warnings[:MOST_FINDINGS]

    def _find_variables(self, iteration: Iteration) -> None:
        """A model that lives in a function goes by its class, which may not tell it from others."""
        variables = iteration.variables(nn.Module).items()
        named = {id(module): name for name, module in variables if name.isidentifier()}
        for model in iteration.models:
            if (name := named.get(id(model.reference()))) is not None:
                self._variables[model.model] = name

    def _warning(self, alarm: Alarm) -> WarningRow:
        calls = len(self._log.calls)
        if alarm.call == NONE and calls:
            starts = self._log.training.starts
            start = starts[alarm.iteration] if alarm.iteration < len(starts) else calls
            alarm.call = self._log.root_of(min(start, calls - 1))
        models = dict.fromkeys(weight.layer.model for weight in alarm.weights if weight.layer)
        asides = [
            f"{model.label} is the variable {self._variables[model]}."
            for model in models
            if self._variables.get(model, model.label) != model.label and model.label[:1].isupper()
        ]
        lines = (*alarm.words(), *asides[:_MOST_ASIDES])
        return WarningRow(alarm.kind, alarm.call, 0, None, lines, iteration=alarm.iteration)


def _is_gone(key: object) -> bool:
    """Whether it is a model, a layer or a layer's weight that no longer exists."""
    owner = key.layer if isinstance(key, Weight) and key.is_registered else key
    reference = getattr(owner, "reference", None)
    return reference is not None and reference() is None


def _without(notes: Any, keys: set[object]) -> Any:
    if isinstance(notes, set):
        return notes - keys
    rest = copy(notes)
    for key in keys:
        del rest[key]
    return rest
