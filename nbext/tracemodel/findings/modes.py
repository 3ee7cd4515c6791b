"""Training that goes on in eval mode, and evaluation in training mode.

Either can be meant, so each needs the loop's own evidence: a validation after which nothing
switched back, or a pass of the trained model whose result no update uses.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import takewhile

from tracemodel import torch_private
from tracemodel.findings.alarms import Alarm, LoopDetector, listed
from tracemodel.log.log import Log
from tracemodel.log.loop import Forward, Iteration, Labelled, Layer
from tracemodel.log.schema import NONE, CallFlag
from tracemodel.log.wording import dotted

_EVALUATION = re.compile(r"(^|_)(eval|valid|val_|estimate_loss|accuracy)|^test($|_model|_loop)")
"""The names of functions that evaluate. In a test suite, any name may begin with `test_`."""


@dataclass(slots=True)
class _History:
    """Of one model."""

    is_updated: bool = False
    was_searched: bool = False
    """For a Dropout that `eval()` does not reach."""
    has_trained: bool = False
    """In training mode."""
    is_last: bool = False
    """Whether its output has gone into a loss with no other model between, unlike a generator's."""
    validation: Forward | None = None
    """Its latest pass in eval mode that no update used, unless it was trained since."""
    first_in_eval: Forward | None = None
    updates_in_eval: int = 0
    stacks: set[int] = field(default_factory=set)
    """From which it was trained."""
    stacks_in_training_mode: set[int] = field(default_factory=set)


class ModeDetector(LoopDetector):
    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._histories: dict[Labelled, _History] = defaultdict(_History)

    def feed(self, iteration: Iteration) -> None:
        self._note_unused([f for f in iteration.forwards if not f.follows_update])
        for update in iteration.updates:
            moved = {
                weight.layer.model
                for weight, reading in update.readings.items()
                if weight.layer is not None and reading.grad_norm > 0
            }
            forwards = [forward for used in update.used for forward in used.forwards]
            for model in dict.fromkeys(f.model for f in forwards if f.model in moved):
                self._note_update(iteration, [f for f in forwards if f.model is model])
        self._note_unused([f for f in iteration.forwards if f.follows_update])
        for forward in iteration.forwards:
            if forward.kept_graphs and not (forward.is_used or _is_differentiated(iteration)):
                self.alarms.setdefault("graphs", self._kept_graphs(forward))

    def _note_update(self, iteration: Iteration, forwards: list[Forward]) -> None:
        model = forwards[0].model
        history = self._histories[model]
        history.is_updated = True
        history.is_last |= any(forward.is_last for forward in forwards)
        history.stacks.update(forward.stack for forward in forwards)
        if any(forward.modes.is_training or forward.modes.training for forward in forwards):
            history.stacks_in_training_mode.update(forward.stack for forward in forwards)
            history.has_trained |= any(forward.modes.training for forward in forwards)
            history.validation, history.updates_in_eval = None, 0
            return
        sensitive = next((forward for forward in forwards if forward.modes.evaluating), None)
        if sensitive is None or history.validation is None:
            return
        # A model can be meant to train in eval mode, but then the training's own code says so.
        is_inherited = history.validation.sets_eval and not sensitive.sets_eval
        has_own_eval = not sensitive.evals_before <= history.validation.evals_before
        is_meant = has_own_eval and sensitive.stack not in history.stacks_in_training_mode
        if is_meant or not (history.has_trained or is_inherited):
            return
        if {path for path, _ in sensitive.modes.evaluating} <= _frozen_part(iteration, model):
            return
        if not history.updates_in_eval:
            history.first_in_eval, sensitive.iteration = sensitive, iteration.number
        history.updates_in_eval += 1
        if history.updates_in_eval > 1 and ("eval", model) not in self.alarms:
            assert history.first_in_eval is not None
            self.alarms["eval", model] = self._in_eval(history.first_in_eval, history.validation)

    def _note_unused(self, forwards: list[Forward]) -> None:
        unused = [forward for forward in forwards if not forward.is_used]
        histories = [self._histories[forward.model] for forward in unused]
        reaches_loss = any(history.is_last for history in histories)
        for forward, history in zip(unused, histories, strict=True):
            if not forward.modes.is_training:
                history.validation = history.validation or forward
                self._look_for_stray_dropout(forward, history)
                if forward.modes.stuck and history.is_updated and not forward.is_repeated:
                    self.alarms.setdefault("stuck", self._stuck_dropout(forward))
            elif reaches_loss and history.is_updated and self._is_evaluation(forward, history):
                self.alarms.setdefault(("train", forward.model), self._in_training(forward))

    def _look_for_stray_dropout(self, forward: Forward, history: _History) -> None:
        """One that is made in `forward`, or kept in a plain list, is no submodule."""
        if history.was_searched or not history.is_updated or forward.call == NONE:
            return
        history.was_searched, log = True, self.log
        for number, site in enumerate(() if forward.is_repeated else log.sites):
            is_stray = site.path.endswith(f"<{site.type}>") and "Dropout" in site.type
            if not is_stray or site.attributes.get("p") in ("0", "0.0"):
                continue
            calls = log.calls_at(number)
            for call in calls[calls > forward.call][:1].tolist():
                if log.calls[call].flags & CallFlag.TRAINING and log.root_of(call) == forward.call:
                    self.alarms["stray"] = self._stray_dropout(forward, call)

    def _stray_dropout(self, forward: Forward, call: int) -> Alarm:
        maker, kind = self.namer(self.log.calls[call].parent), self.log.site_of(call).type
        lines = self.line("Called at", self.log.calls[call].stack)

        def words() -> list[str]:
            return [
                f"A {kind} in {maker()} stays in training mode while the model is evaluated: it "
                "is no submodule, so eval() does not reach it. Make it an attribute in __init__.",
                *lines,
            ]

        return Alarm("evaluated_in_train", forward.iteration, call, words)

    def _stuck_dropout(self, forward: Forward) -> Alarm:
        (path, function), lines = forward.modes.stuck[0], self.line("Called at", forward.stack)
        model = forward.model

        def words() -> list[str]:
            return [
                f"{function} in {dotted(model.label, path)} stays active while the model is "
                "evaluated: it is not told the mode. Pass training=self.training.",
                *lines,
            ]

        return Alarm("evaluated_in_train", forward.iteration, forward.call, words)

    def _kept_graphs(self, forward: Forward) -> Alarm:
        lines, model = self.line("Called at", forward.stack), forward.model
        kept = forward.kept_graphs

        def words() -> list[str]:
            return [
                f"The validation of {model.label} keeps the graphs of at least {kept:,} calls, so "
                "memory grows with every batch. Run it under torch.no_grad().",
                *lines,
            ]

        return Alarm("kept_graphs", forward.iteration, forward.call, words)

    def _is_evaluation(self, forward: Forward, history: _History) -> bool:
        """Before the update, an unused pass picks an action or makes a target.

        One that is repeated samples dropout, and one that is discarded refreshes statistics.
        """
        if not forward.modes.training or forward.is_discarded:
            return False
        if forward.is_repeated or _recalibrates(forward):
            return False
        if forward.follows_update:
            return True
        frames = self.log.frames_of(forward.stack)[:3]
        names = {frame.function for frame in frames if _EVALUATION.search(frame.function)}
        # A function that the training goes through too, such as `evaluate_actions`, is part of it.
        for stack in history.stacks if names else ():
            names -= {frame.function for frame in self.log.frames_of(stack)}
        return bool(names)

    def _in_eval(self, forward: Forward, validation: Forward) -> Alarm:
        lines = self.line("The validation is at", validation.stack)
        model = forward.model

        def words() -> list[str]:
            layers = _layers(model, forward.modes.evaluating)
            return [
                f"{model.label} is trained in eval mode from iteration {forward.iteration:,} on, "
                f"after its validation, which changes {layers}. Call train() again after eval().",
                "In eval mode Dropout does nothing, and BatchNorm neither uses nor counts the "
                "batch.",
                *lines,
            ]

        return Alarm("trained_in_eval", forward.iteration, forward.call, words)

    def _in_training(self, forward: Forward) -> Alarm:
        lines, model = self.line("Called at", forward.stack), forward.model

        def words() -> list[str]:
            return [
                f"{model.label} is evaluated in training mode at iteration {forward.iteration:,}, "
                f"with {_layers(model, forward.modes.training)} active. Call eval() first, and "
                "train() afterwards.",
                "Dropout makes the result random. BatchNorm uses the batch's statistics, and adds "
                "them to its own.",
                *lines,
            ]

        return Alarm("evaluated_in_train", forward.iteration, forward.call, words)


def _frozen_part(iteration: Iteration, model: Labelled) -> set[str]:
    """The paths of the layers before the first that trains, if there are weights among them."""
    layers = (layer for root in iteration.models if root.model is model for layer in root.within())
    frozen = list(takewhile(_is_frozen, layers))
    return {layer.path for layer in frozen} if any(layer.weights for layer in frozen) else set()


def _is_frozen(layer: Layer) -> bool:
    return not any(weight.requires_grad for weight in layer.weights)


def _is_differentiated(iteration: Iteration) -> bool:
    """An influence function takes `autograd.grad` of a whole validation's loss."""
    return any(weight.is_input for weight in iteration.readings)


def _recalibrates(forward: Forward) -> bool:
    """Statistics without a momentum are being averaged anew over the data."""
    model = forward.reference()
    parts = () if model is None else model.modules()
    return any(
        isinstance(part, torch_private.NORMS_WITH_STATISTICS) and part.momentum is None
        for part in parts
    )


def _layers(model: Labelled, layers: tuple[tuple[str, str], ...]) -> str:
    return listed(f"{dotted(model.label, path)} ({kind})" for path, kind in layers)
