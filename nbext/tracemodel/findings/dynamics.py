"""Faults that show in the course of a run: divergence, a spike, gradients that vanish with depth.

Every measure is relative to the run itself, since losses and gradients come in any size.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count, islice, pairwise
from statistics import median
from typing import NamedTuple

import torch

from tracemodel.findings.alarms import Alarm, LoopDetector, Words
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.loop import Iteration, Scores, Update, Weight
from tracemodel.log.schema import NONE, CallId, Role
from tracemodel.log.wording import number

_REMEMBERED = 256
_RECENT = 50
_SETTLED = 8
"""How many losses it takes to know their usual size."""
_LASTING = 4
_GROWN = 100
_STEADY = 1.05
_VIOLENT = 0.5
"""An update ratio. Sound steps change the weights by hundredths."""
_OUTLYING = 20
_VANISHED = 1e-4
_DEEP = 4


class _Point(NamedTuple):
    iteration: int
    loss: float
    grad_norm: float
    norm: float
    """Of the weights."""
    update_ratio: float
    call: CallId


class _Outlier(NamedTuple):
    """A sample that stands out of its batch."""

    call: CallId
    is_input: bool
    subject: str
    predicate: str

    def clause(self, module: str) -> str:
        return f"{self.subject} of {module} {self.predicate}"


@dataclass(slots=True)
class _Series:
    """The losses that one line gave to one optimizer."""

    number: int
    chance: float
    level: float
    """The largest loss before the present rise."""
    grad_level: float
    first_norm: float
    points: deque[_Point] = field(default_factory=lambda: deque(maxlen=_REMEMBERED))
    rising: int = 0
    """How many of the latest losses in a row have been above `level`."""
    is_violent: bool = False
    """Whether a step in that rise, or just before it, has largely replaced the weights."""
    has_fallen: bool = False
    """Whether the loss has come down again since its divergence was found."""
    outlier: _Outlier | None = None

    def latest(self, most: int) -> list[_Point]:
        return list(islice(reversed(self.points), most))[::-1]


class GrowthDetector(LoopDetector):
    """A loss that leaves all its earlier values far behind: for good, or for one batch.

    A loss can also start at about zero, or rise because the task has changed, as when the first
    rewards come in. So a divergence must show that the updates themselves are running away.
    """

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._series: dict[object, _Series] = {}
        self._numbers = count()

    def feed(self, iteration: Iteration) -> None:
        for update in iteration.updates:
            if update.maximizes or not (update.used and math.isfinite(update.loss)):
                continue
            forwards = (forward for used in update.used for forward in used.forwards)
            roots = sorted(forward.call for forward in forwards if forward.call != NONE)
            norm = math.hypot(*(r.norm for r in update.readings.values() if r.requires_grad))
            figures = update.loss, update.grad_norm, norm, update.update_ratio
            point = _Point(iteration.number, *figures, roots[0] if roots else NONE)
            optimizer = update.optimizer
            key = optimizer and optimizer.name, update.used[0].stack
            # New weights start a new run, as in a search over learning rates.
            if key not in self._series or (
                update.is_first and optimizer and not optimizer.replaces
            ):
                levels = abs(point.loss), point.grad_norm, norm
                self._series[key] = _Series(next(self._numbers), _chance_of(update), *levels)
                self._series[key].points.append(point)
            else:
                self._add(self._series[key], point, update, roots)

    def _add(self, series: _Series, point: _Point, update: Update, roots: list[int]) -> None:
        previous = series.points[-1]
        # On a noisy plateau, the last loss may have been a little above all before it.
        was_calm = previous.loss < 3 * series.level
        if was_calm and point.loss > max(series.level, 10 * abs(previous.loss)):
            recent = series.latest(_RECENT)
            if len(recent) >= _SETTLED and point.loss > 10 * max(abs(p.loss) for p in recent):
                series.outlier, series.rising = self._outlier_in(roots), 0
                self._judge_spike(series, point, recent)
        series.points.append(point)
        if series.rising == _SETTLED and series.outlier and not series.outlier.is_input:
            self._reconsider_spike(*series.latest(_SETTLED + 1))
        if (
            series.has_fallen
            and point.loss > _GROWN * series.level
            and series.number in self.alarms
        ):
            self.alarms[series.number].is_past = False
        if point.loss > series.level * (1 if series.rising else 1.01):
            series.rising += 1
            series.is_violent |= previous.update_ratio > _VIOLENT
            if series.number not in self.alarms and _diverges(series):
                onset = self._onset_of(series)
                call = onset.call if series.outlier is None else series.outlier.call
                words = self._divergence(series, onset, update)
                series.has_fallen = False
                self.alarms[series.number] = Alarm("divergence", onset.iteration, call, words)
        else:
            series.level = max(series.level, abs(point.loss))
            series.grad_level = max(series.grad_level, point.grad_norm)
            series.rising, series.outlier, series.is_violent = 0, None, False
        # If the model goes on to learn, it was a hard start. Dead layers also bring a loss down.
        if series.number in self.alarms and not series.rising:
            series.has_fallen = self.alarms[series.number].is_past = True
            if median(p.loss for p in series.latest(_SETTLED)) < series.level / 2:
                del self.alarms[series.number]

    def _judge_spike(self, series: _Series, point: _Point, recent: list[_Point]) -> None:
        outlier, usual = series.outlier, median(abs(p.loss) for p in recent)
        # A rare reward also makes one sample's error large, but not beyond all measure.
        is_extreme = point.loss > _GROWN * max(series.level / 3, *(abs(p.loss) for p in recent))
        if outlier is None or not (outlier.is_input or is_extreme) or "spike" in self.alarms:
            return
        unit, name = self.log.training.unit, self.namer(outlier.call)
        times = f"{number(point.loss / usual)} times its usual size" if usual else "from 0"

        def words() -> list[str]:
            return [
                f"The loss spikes at {unit} {point.iteration:,}, to {number(point.loss)}, {times}: "
                f"{outlier.clause(name())}. Check that sample."
            ]

        self.alarms["spike"] = Alarm("spike", point.iteration, outlier.call, words)

    def _reconsider_spike(self, first: _Point, *later: _Point) -> None:
        """If the loss stays where one sample took it, the targets have changed for good."""
        alarm = self.alarms.get("spike")
        is_level = first.loss / 3 < median(point.loss for point in later) < 10 * first.loss
        if alarm is not None and alarm.iteration == first.iteration and is_level:
            del self.alarms["spike"]

    def _onset_of(self, series: _Series) -> _Point:
        """The first loss of the climb that led here."""
        points = list(series.points)
        start = max(len(points) - series.rising, 0)
        while start and series.outlier is None and points[start - 1].loss < points[start].loss:
            before = points[max(start - 1 - _SETTLED, 0) : start - 1]
            if before and points[start - 1].loss < 1.2 * median(p.loss for p in before):
                break
            start -= 1
        return points[start]

    def _divergence(self, series: _Series, onset: _Point, update: Update) -> Words:
        unit, last, outlier = self.log.training.unit, series.points[-1], series.outlier
        steps = last.iteration - onset.iteration
        factor = (last.loss / onset.loss) ** (1 / steps) if steps and onset.loss > 0 else math.nan
        since = f"{unit} {onset.iteration:,}"
        is_pushed = last.grad_norm > 10 * series.grad_level
        subject = "the loss and the gradients have" if is_pushed else "the loss has"
        course = f"{subject} stayed far too high since {since}"
        if all(a.loss < b.loss for a, b in pairwise(series.latest(_LASTING))) and factor > 1:
            course = f"the loss has grown {number(factor)}-fold each {unit} since {since}"
            course += ", and the gradients with it" if is_pushed and outlier is None else ""
        rate = f" of {number(max(update.rates))}" if update.rates else ""
        name = self.namer(NONE if outlier is None else outlier.call)
        figures = (
            f"From {since} to {last.iteration:,}, the loss went from {number(onset.loss)} to "
            f"{number(last.loss)}, and the gradient norm from {number(onset.grad_norm)} to "
            f"{number(last.grad_norm)}."
        )

        def words() -> list[str]:
            how = f"the loss ran away at {since}" if series.has_fallen else course
            if outlier is None:
                mend = f"Lower the learning rate{rate}, or scale the inputs down."
                return [f"The training diverges: {how}. {mend}", figures]
            cause = outlier.clause(name())
            return [f"The training diverges: {how}, when {cause}. Check that sample.", figures]

        return words

    def _outlier_in(self, roots: list[int]) -> _Outlier | None:
        """The row of an input that dwarfs the others, or else that of the output's gradient."""
        log = self.log
        for role in (Role.INPUT, Role.GRAD):
            for call in roots:
                for slot in log.slots_of(call, role):
                    row = log.slots[slot]
                    if role is Role.GRAD and log.slots[row.grad_of].role != Role.OUTPUT:
                        continue
                    if outlier := self._standing_out(call, row.value, role, log.names[row.name]):
                        return outlier
        return None

    def _standing_out(self, call: int, value: int, role: Role, name: str) -> _Outlier | None:
        log = self.log
        signature = log.signature_of(value)
        if "float" not in signature.dtype or not signature.shape or signature.layout != "strided":
            return None
        try:
            tensor = log.materialize(value)
        except TensorUnavailable:
            return None
        sizes = (
            tensor.reshape(len(tensor), -1).abs().amax(1).double()
            if tensor.numel()
            else torch.zeros(1)
        )
        largest, usual = float(sizes.max()), float(sizes.median())
        what = "the input" if name == "input" else f"the input {name}"
        if len(sizes) > 2 and usual and largest > _OUTLYING * usual:
            sample, times = int(sizes.argmax()), number(largest / usual)
            if role is Role.INPUT:
                return _Outlier(
                    call, True, f"row {sample} of {what}", f"is {times} times its usual size"
                )
            excess = f"in row {sample} is {times} times that of the others"
            return _Outlier(call, False, "the error", excess)
        usual = self._usual_size(call, name) if role is Role.INPUT else 0
        if usual and largest > _OUTLYING * usual:
            times = number(largest / usual)
            return _Outlier(call, True, f"all of {what}", f"is {times} times its usual size")
        return None

    def _usual_size(self, call: int, name: str) -> float:
        """The largest element of this input in the module's earlier calls."""
        log = self.log
        calls = log.calls_at(log.calls[call].site)
        earlier = (log.values_of(c, Role.INPUT) for c in calls[calls < call][-_RECENT:].tolist())
        rows = [log.values[inputs[name]] for inputs in earlier if name in inputs]
        return max((max(-row.min, row.max) for row in rows), default=0.0)


def _diverges(series: _Series) -> bool:
    last = series.latest(min(series.rising, _LASTING))
    lowest = min(point.loss for point in last) if len(last) == _LASTING else 0
    if not math.isnan(series.chance):
        # A classifier's loss can be next to nothing on one batch, but it has a natural scale.
        if last[-1].loss < 5 * series.chance:
            return False
        if series.is_violent and series.level < 2 * series.chance < lowest / 2.5:
            return True
    has_run_away = series.is_violent or last[-1].norm > 10 * series.first_norm
    is_pushed = median(point.grad_norm for point in last) > 10 * series.grad_level
    stays_high = lowest > _GROWN * series.level * (1 if is_pushed else _GROWN)
    # The next loss may already overflow.
    has_burst = len(last) > 1 and last[-1].loss > _GROWN * last[-2].loss > _GROWN**2 * series.level
    is_lost = series.level > 0 and has_run_away and (stays_high or has_burst)
    return is_lost or _grows_geometrically(series)


def _grows_geometrically(series: _Series) -> bool:
    """Growth by a steady factor, unlike that of a loss which only leaves zero and then slows."""
    factors = []
    for later, earlier in pairwise(islice(reversed(series.points), series.rising + 1)):
        if not 0 < earlier.loss < later.loss / _STEADY:
            break
        factors.append(later.loss / earlier.loss)
    if len(factors) < _LASTING - 1 or series.points[-1].loss < _GROWN * series.level:
        return False
    # The first jump may come from anything, such as a bad batch.
    growth = sum(map(math.log, factors[:-1]))
    keeps_pace = math.log(factors[0]) > 0.75 * growth / (len(factors) - 1)
    return growth > math.log(_GROWN) and keeps_pace


def _chance_of(update: Update) -> float:
    """The loss of a uniform guess, if the whole loss is one mean over classified targets."""
    scores = [fact for used in update.used for fact in used.facts if isinstance(fact, Scores)]
    is_whole = len(scores) == 1 and math.isclose(scores[0].loss, update.loss, rel_tol=0.1)
    return math.log(max(scores[0].classes, 2)) if is_whole else math.nan


class VanishingDetector(LoopDetector):
    """Gradients that shrink from layer to layer, until the first ones no longer learn."""

    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._streaks: dict[object, int] = {}

    def feed(self, iteration: Iteration) -> None:
        self.settle()
        for update in iteration.updates:
            key = update.optimizer and update.optimizer.name
            if update.skipped or not (update.used and update.grad_norm > 0):
                continue
            order = [
                w for w in update.used[-1].reached if len(w.shape) > 1 and w in update.readings
            ]
            if not _vanishes(update, order):
                self.alarms.pop(key, None)
                self._streaks[key] = 0
                continue
            self._streaks[key] = self._streaks.get(key, 0) + 1
            if self._streaks[key] > _LASTING and key not in self.alarms:
                self.alarms[key] = self._alarm(iteration, update, order)

    def _alarm(self, iteration: Iteration, update: Update, order: list[Weight]) -> Alarm:
        first, last = order[0], order[-1]
        sizes = [_gradient_size(update, weight) for weight in (first, last)]
        fall = (sizes[1] / sizes[0]) ** (1 / (len(order) - 1))

        def words() -> list[str]:
            return [
                f"The gradients vanish with depth: that of {first.name} is "
                f"{number(sizes[0] / sizes[1])} of that of {last.name}, so the first layers hardly "
                "learn. Use residual connections, normalization, or an activation that does not "
                "saturate.",
                f"They shrink about {number(fall)}-fold at each of {len(order)} layers.",
            ]

        call = self.call_of(first.layer)
        return Alarm("vanishing_gradients", iteration.number - _LASTING, call, words, [first])


def _gradient_size(update: Update, weight: Weight) -> float:
    return update.readings[weight].grad_norm / math.sqrt(weight.numel or 1)


def _vanishes(update: Update, order: list[Weight]) -> bool:
    """A single drop is a gate or a small last layer. An adaptive optimizer may make up for any."""
    if len(order) < _DEEP:
        return False
    first, last = (_gradient_size(update, weight) for weight in (order[0], order[-1]))
    if not 0 < first < _VANISHED * last:
        return False
    sizes = [_gradient_size(update, weight) for weight in order]
    if not all(size > 0 for size in sizes):
        return False
    rises = [math.log(after / before) for before, after in pairwise(sizes)]
    is_steady = sum(rise > 0 for rise in rises) >= 0.75 * len(rises)
    is_gradual = is_steady and max(rises) < sum(rises) / 2
    steps = [update.readings[w].change / math.sqrt(w.numel) for w in (order[0], order[-1])]
    return is_gradual and steps[0] <= 0.1 * steps[1]
