"""Weights whose gradient stays exactly zero, and the operator that makes it so."""

from __future__ import annotations

from tracemodel.findings.alarms import Alarm, LoopDetector, Words, listed
from tracemodel.log.log import Log
from tracemodel.log.loop import STEPS, Blocker, Iteration, Weight

_LONG_ZERO = 5
_RECTIFIERS = {"Relu", "Threshold"}
_SATURATING = {"Sigmoid", "Tanh", "Hardtanh", "Hardsigmoid", "Clamp", "ClampMin", "ClampMax"}


class ZeroGradientDetector(LoopDetector):
    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._since: dict[Weight, tuple[int, int]] = {}
        """The first iteration of its run of zeros, and the length of that run."""
        self._blockers: list[Blocker] = []
        self._has_learned = False
        """Whether any weight has ever had a gradient other than zero."""

    def feed(self, iteration: Iteration) -> None:
        for backward in iteration.passes:
            if backward.blockers is not None:
                self._blockers = backward.blockers
        for update in (update for update in iteration.updates if not update.skipped):
            self._has_learned |= update.grad_norm > 0
            for weight, reading in update.readings.items():
                if reading.grad_norm == 0 and update.loss != 0:
                    first, length = self._since.get(weight, (iteration.number, 0))
                    self._since[weight] = first, length + 1
                elif reading.grad_norm > 0:
                    self._since.pop(weight, None)
        stuck = [weight for weight, (_, length) in self._since.items() if length >= _LONG_ZERO]
        if None in self.alarms and not set(self.alarms[None].weights).issubset(stuck):
            self.alarms.clear()
        # They come in the order of the backward pass, so the first is the nearest to the loss.
        for blocker in self._blockers if stuck and not self.alarms else ():
            behind = [weight for weight in stuck if weight in blocker.behind]
            # A critic's last bias, or one before a BatchNorm, has no gradient with nothing amiss.
            matrices = [weight for weight in behind if len(weight.shape) > 1]
            behind = matrices or (behind if blocker.operator in STEPS else [])
            if behind and (cause := self._cause_of(blocker, stuck)) is not None:
                self.alarms[None] = self._alarm(blocker, behind, *cause)
                break

    def _cause_of(self, blocker: Blocker, stuck: list[Weight]) -> tuple[str, Words] | None:
        operator, name, factor = blocker.operator, self.namer(blocker.call), blocker.zero_factor
        if operator in STEPS:
            return "zero_gradient", lambda: [
                f"{operator.lower()}() in or after {name()} has no slope. Use a smooth function, "
                "or a straight-through estimator."
            ]
        # Attention over a single key is sound.
        is_softmax = operator in ("Softmax", "LogSoftmax") and blocker.follows_layer
        if is_softmax and blocker.axis is not None and blocker.shape[blocker.axis] == 1:
            return "zero_gradient", lambda: [
                f"the softmax in or after {name()} is over an axis of length 1, and so is always "
                "1. Take it along another axis, or for one logit use a sigmoid."
            ]
        if operator == "NativeLayerNorm" and blocker.shape[-1:] == (1,):
            return "zero_gradient", lambda: [
                f"{name()} normalizes a single element, which always gives its bias. Remove it."
            ]
        if factor is not None and not factor.has_moved and factor in stuck:
            return "zero_gradient", lambda: [
                f"{factor.name} is all zeros and stays so, which lets no gradient through. Start "
                "the weights at random, or all but one factor."
            ]
        if self._has_learned and not blocker.is_within_model:
            # A hinge or a clip in the loss is meant to pass nothing once it is satisfied.
            return None
        if operator in _RECTIFIERS:
            return "dead_layer", lambda: [
                f"the ReLU in or after {name()} is dead, and returns only zeros. Lower the "
                "learning rate, check the bias before it, or use a LeakyReLU."
            ]
        if operator in _SATURATING:
            return "zero_gradient", lambda: [
                f"the {operator.lower()} in or after {name()} is saturated for every element. "
                "Scale its input down."
            ]
        return None

    def _alarm(self, blocker: Blocker, weights: list[Weight], kind: str, cause: Words) -> Alarm:
        first = min(self._since[weight][0] for weight in weights)
        when = f"since {self.log.training.unit} {first:,}" if first else "from the start"

        def words() -> list[str]:
            names = listed(weight.name for weight in weights)
            return [f"The gradient of {names} has been zero {when}: {cause()[0]}"]

        return Alarm(kind, first, blocker.call, words, weights)
