"""Faults in how a loss is computed, from what its graph showed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from tracemodel.findings.alarms import Alarm, LoopDetector, Words
from tracemodel.log.log import Log
from tracemodel.log.loop import (
    Broadcast,
    DoubleActivation,
    Iteration,
    MissingLog,
    Pass,
    Scores,
    ShiftedLabels,
    WrongAxis,
)
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import number

_FAR_ABOVE = 4
_LEAST_CHANCE = math.log(10)
"""With few classes, a sound model that is sure and wrong is already several times above chance."""


class LossDetector(LoopDetector):
    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._has_trained = False

    def feed(self, iteration: Iteration) -> None:
        for backward in iteration.passes:
            for fact in backward.facts:
                if isinstance(fact, DoubleActivation):
                    kind, words = "double_activation", self._double_activation(fact)
                elif isinstance(fact, WrongAxis):
                    kind, words = "wrong_axis", self._wrong_axis(fact)
                elif isinstance(fact, MissingLog):
                    kind, words = "missing_log", self._missing_log(fact)
                elif isinstance(fact, Broadcast):
                    kind, words = "broadcast", self._broadcast(fact)
                elif isinstance(fact, ShiftedLabels):
                    kind, words = "shifted_labels", self._shifted_labels(fact)
                else:
                    continue
                self._report(kind, words, fact.call, backward, iteration)
        for backward in self._first_passes(iteration):
            for fact in backward.facts:
                if isinstance(fact, Scores) and _is_far_above_chance(fact):
                    words = self._high_first_loss(fact, backward, iteration)
                    self._report("high_first_loss", words, fact.call, backward, iteration)
        self._has_trained |= any(not update.skipped for update in iteration.updates)

    def _report(
        self, kind: str, words: Words, call: int, backward: Pass, iteration: Iteration
    ) -> None:
        if kind not in self.alarms:
            line = self.line("backward() is at", backward.stack)
            call = backward.call if call == NONE else call
            self.alarms[kind] = Alarm(kind, iteration.number, call, lambda: [*words(), *line])

    def _first_passes(self, iteration: Iteration) -> Iterator[Pass]:
        """Those that begin a training: the trace's first, or that of a model which is all new."""
        for update in iteration.updates:
            is_resumed = update.optimizer is not None and not update.optimizer.was_fresh
            for backward in () if is_resumed else update.used:
                parameters = (weight for weight in backward.reached if weight.is_parameter)
                is_new = backward.fresh and all(weight in backward.fresh for weight in parameters)
                if is_new or not self._has_trained:
                    yield backward

    def _double_activation(self, fact: DoubleActivation) -> Words:
        name = self.namer(fact.call)
        site = None if fact.call == NONE else self.log.site_of(fact.call)
        is_layer = site is not None and site.type.lower() == fact.first

        def words() -> list[str]:
            source = f"a {fact.first} in or after {name()}"
            if site is not None and is_layer:
                source = f"{name()} ({site.type})"
            what = (
                f"{fact.first.capitalize()} is applied twice"
                if fact.first == fact.second
                else f"A {fact.second} is applied to a {fact.first}"
            )
            if fact.loss:
                cause = (
                    f"the loss ({fact.loss}) has its own, but its input is the output of {source}"
                )
                mend = "Give the loss the raw logits."
            else:
                cause, mend = f"the loss takes another of the output of {source}", "Remove one."
            return [
                f"{what}: {cause}. {mend}",
                f"Of values between 0 and 1 a {fact.second} is nearly flat, so the loss has a high "
                "floor and small gradients.",
            ]

        return words

    def _wrong_axis(self, fact: WrongAxis) -> Words:
        name = self.namer(fact.call)
        if fact.shape[fact.axis] == 1:
            return lambda: [
                f"The softmax in or after {name()} is over an axis of length 1, dim={fact.axis} of "
                f"{list(fact.shape)}, so it is always 1 and gives no gradient. Take it along the "
                "axis of the classes, or for one logit use binary_cross_entropy_with_logits."
            ]
        return lambda: [
            f"The softmax in or after {name()} is along the wrong axis, dim={fact.axis} of "
            f"{list(fact.shape)}: the probabilities that the loss gets do not sum to 1 over the "
            "classes. Take it along the axis of the classes."
        ]

    def _missing_log(self, fact: MissingLog) -> Words:
        name = self.namer(fact.call)
        return lambda: [
            "The logarithm is missing: nll_loss takes log-probabilities, but gets the "
            f"probabilities of the softmax in or after {name()}. Use log_softmax in its place.",
            "The loss now lies between -1 and 0, and a sample that is badly wrong has almost no "
            "gradient.",
        ]

    def _broadcast(self, fact: Broadcast) -> Words:
        name = self.namer(fact.call)
        return lambda: [
            f"The {fact.operation} in the loss broadcasts {list(fact.prediction)} against "
            f"{list(fact.target)} to {list(fact.result)}, so every prediction meets every target. "
            "Give both the same shape, with squeeze() or unsqueeze().",
            f"The first comes from {name()}, which can then learn no more than the targets' mean.",
        ]

    def _shifted_labels(self, fact: ShiftedLabels) -> Words:
        name = self.namer(fact.call)

        def words() -> list[str]:
            if not fact.labels:
                return [
                    f"The labels are shifted twice: the targets of the loss are the {fact.tokens} "
                    f"of {name()} two places on, so it learns the token after next. Shift them "
                    "either in the data or in the loss."
                ]
            return [
                f"The labels are shifted twice: the {fact.labels} given to {name()} are already "
                f"{fact.tokens} shifted by one, and its loss shifts them again. Pass "
                f"{fact.labels}={fact.tokens}.",
                "The model now learns the token after next.",
            ]

        return words

    def _high_first_loss(self, fact: Scores, backward: Pass, iteration: Iteration) -> Words:
        chance = math.log(max(fact.classes, 2))
        log, name = self.log, self.namer(fact.call, "the last layer")
        outputs = {} if fact.call == NONE else log.values_of(fact.call, Role.OUTPUT)
        rows = [log.values[value] for value in outputs.values()]
        spread = f", with a std of {number(rows[0].std)}" if len(rows) == 1 else ""
        tied = "A weight that is tied to an embedding keeps the embedding's start, N(0, 1)."
        aside = [tied] if _is_tied(backward, iteration) else []
        return lambda: [
            f"The first loss, {number(fact.loss)}, is {number(fact.loss / chance)} times the "
            f"ln({fact.classes}) = {number(chance)} of a uniform guess: the output of {name()} has "
            f"too large a scale{spread}. If it is untrained, start its weights smaller, or "
            "normalize its input.",
            "If it was trained before, it is sure and wrong: check that the inputs and labels are "
            "prepared as they were then, or give a new task a new last layer.",
            *aside,
        ]


def _is_far_above_chance(fact: Scores) -> bool:
    """A temperature, as in ArcFace or CLIP, is meant to make the first logits large."""
    chance = max(math.log(fact.classes), _LEAST_CHANCE)
    is_high = math.isfinite(fact.loss) and fact.loss > _FAR_ABOVE * chance
    return is_high and not (fact.is_tempered or fact.is_contrary)


def _is_tied(backward: Pass, iteration: Iteration) -> bool:
    layers = [layer for model in iteration.models for layer in model.within()]
    tables = {weight for layer in layers if layer.type == "Embedding" for weight in layer.weights}
    return any(
        weight in tables and weight in backward.reached
        for layer in layers
        if layer.type != "Embedding"
        for weight in layer.weights
    )
