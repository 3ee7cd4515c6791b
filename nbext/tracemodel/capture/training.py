"""Records a training loop: its backward passes, its updates, and what they do to the weights.

The `TrainingRecorder` writes the tables of `log.training`, and hands each finished `Iteration` to
its listeners. It sees every iteration, whichever calls the options leave out.

An update waits for no GPU. Who did what is noted at once, and all that needs a figure is left to
`Meter.later`. Those figures arrive by the next backward pass, before the iteration is handed on.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture import modules, weights
from tracemodel.capture.forwards import Forwards
from tracemodel.capture.hooks import Hook, RunningCall, Session
from tracemodel.capture.intercept import Undo
from tracemodel.capture.iterations import Iterations
from tracemodel.capture.modes import sets_eval
from tracemodel.capture.naming import Naming
from tracemodel.capture.passes import Passes
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.weights import Census, Live, Reader
from tracemodel.log.log import Log
from tracemodel.log.loop import Forward, Iteration, Pass, Reading, Update, Weight
from tracemodel.log.schema import NONE, Gap
from tracemodel.log.training import TableWriter, is_sampled, ratio_of
from tracemodel.measure import device
from tracemodel.measure.meter import Meter
from tracemodel.measure.norms import WHOLE
from tracemodel.measure.transit import DeviceFailed

_MOST_TRIES_BY_HAND = 16
_MANY_PASSES = 20
_SMALL_MODEL = 64 * WHOLE


@dataclass(slots=True)
class _Round:
    """The parts of an iteration that has not been handed on."""

    number: int
    updates: list[Update] = field(default_factory=list)
    passes: list[Pass] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    others: dict[Weight, Reading] = field(default_factory=dict)
    """The weights that its first update did not hold, as they were then."""

    def split_off_last(self, number: int) -> _Round:
        """Gives the last update a round of its own, with the passes that it used."""
        update = self.updates.pop()
        forwards = [forward for used in update.used for forward in used.forwards]
        self.passes = [each for each in self.passes if each not in update.used]
        self.forwards = [forward for forward in self.forwards if forward not in forwards]
        return _Round(number, [update], update.used[:], forwards)


class TrainingRecorder(Hook):
    def __init__(
        self, log: Log, meter: Meter, session: Session, naming: Naming, stacks: StackRecorder
    ) -> None:
        self.iterations = Iterations(log)
        self.on_iteration: list[Callable[[Iteration], object]] = []
        self.on_loss: list[Callable[[Sequence[Any], float], object]] = []
        """Called just before a backward pass, with its roots and their sum, or NaN."""
        self.on_gradients: list[Callable[[Update, Live], object]] = []
        self.on_update: list[Callable[[Update, Live], object]] = []
        """Called just before and just after an optimizer's step, with its weights. The
        update has its figures only for work that they leave to `Meter.later`."""
        self.on_end: list[Callable[[], object]] = []
        """Called once the last iteration was handed on, and the models have their last names."""
        self._log = log
        self._session = session
        self._stacks = stacks
        self._meter = meter
        self.reader = Reader(meter)
        self._census = Census(naming, self.reader.samples)
        self._forwards = Forwards(log, meter, stacks, self.iterations)
        self._passes = Passes(meter, self.reader, self._census, self._forwards, stacks)
        log.hold(self._passes)
        self.tables = TableWriter(log.training)
        self._running: list[Pass] = []
        self._handed_on = 0
        """How many passes have been given to a round."""
        self._rounds: list[_Round] = []
        """The last is the present one. Those before wait for the next reading of the weights."""
        self._update: Update | None = None
        self._unread: dict[Weight, Reading] = {}
        """Its weights, until their gradients are ready."""
        self._unfinished = 0
        """How many updates have ended, and still lack their figures."""
        self._scaled_norms: dict[int, tuple[float, float] | None] = {}
        self._by_hand: Update | None = None
        """What the last pass will have been for, if the weights now change with no optimizer."""
        self._tries_by_hand = self._step_by_hand = 0

    @property
    def census(self) -> Census:
        return self._census

    def end_forward(self, call: RunningCall) -> None:
        # Plain inference is spared the work, but a first call may be a validation before training.
        if torch.is_grad_enabled() or self._rounds or (not call.step and sets_eval(call.caller)):
            self._forwards.add(call)

    # Backward passes

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        if device.is_capturing():
            return run()
        if not kwargs.get("accumulate_grad"):
            self._guarded(self._note_inputs, args[4])
            return run()
        if torch_private.in_backward():
            for outer in self._running[-1:]:
                self._guarded(self._passes.extend, outer, args[0])
            return run()
        hooks = Undo()
        begun: Pass | None = self._guarded(self._begin_pass, args[0], hooks)
        try:
            for listener in self.on_loss:
                self._guarded(listener, args[0], math.nan if begun is None else begun.loss)
            self._running += [] if begun is None else [begun]
            result = run()
        finally:
            self._running = [other for other in self._running if other is not begun]
            try:
                hooks.run()
            finally:
                hooks.run()
        if begun is not None:
            self._guarded(self._end_pass, begun)
        return result

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        __tracebackhide__ = True
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            return self._session.guarded(work, *args)

    def _note_inputs(self, inputs: Sequence[Any]) -> None:
        for item in inputs:
            if isinstance(item, Tensor) and (weight := self._census.known(item)) is not None:
                weight.is_input = True

    def _begin_pass(self, roots: Sequence[Any], hooks: Undo) -> Pass | None:
        # The user's own code is about to be told of that.
        with suppress(DeviceFailed):
            self._settle_by_hand(self._census.take())
            begun = self._passes.begin(roots, hooks, self._guarded)
            self._log.hold(begun)
            return begun
        return None

    def _end_pass(self, ended: Pass) -> None:
        self._passes.end(ended, self.iterations.current)
        if self._rounds:
            return
        if self._tries_by_hand >= _MOST_TRIES_BY_HAND:
            if self._passes.count - self._handed_on >= _MANY_PASSES and ended.began_afresh:
                # No update is in sight, and the loop's variables may be gone when the trace ends.
                self._census.find_idle_optimizers(self._census.take())
                self._hand_on(_Round(self._forwards.last_step, passes=self._new_passes()))
            return
        live = self._census.take()
        # Most traces of a large model have one pass, and then an optimizer or nothing.
        is_cheap = ended.number > 0 or sum(weight.numel for weight in live) <= _SMALL_MODEL
        if is_cheap and not live.keys().isdisjoint(ended.reached):
            self._tries_by_hand += 1
            self._by_hand, self._step_by_hand = Update(None, ended.stack), self._forwards.last_step
            self._by_hand.readings = self.reader.read_weights(live)
            self._read_gradients(self._by_hand, live)
            self._passes.note_applied(self._by_hand, live)

    def _settle_by_hand(self, live: Live) -> None:
        update, self._by_hand = self._by_hand, None
        if update is None or self._rounds:
            return
        held = {weight: tensor for weight, tensor in live.items() if weight in update.readings}
        self.reader.note_changes(held, update.readings)
        self._meter.drain()
        if any(reading.change > 0 for reading in update.readings.values()):
            self._tries_by_hand = 0
            self._conclude(update, self._step_by_hand)
            self._hand_on(_Round(self._step_by_hand, [update], self._new_passes()))
        else:
            self._census.forget_applied()

    # Updates

    def begin_update(self, optimizer: torch.optim.Optimizer) -> None:
        with torch_private.no_dispatch():
            if not self._running and self._handed_on == self._passes.count:
                self._census.take()
            known, live = self._census.optimizer_of(optimizer)
            # An optimizer may move the weights before it calls its closure, as SAM does.
            readings = self.reader.read_weights(live)
        follows, others = self._forwards.take()
        if not self._rounds:
            self._meter.later(self.tables.clear)
            self._rounds.append(_Round(0))
            self._by_hand = None
            self._meter.later(self._census.forget_applied)
        self._rounds[-1].forwards += follows
        ended = self.iterations.begin_update(
            known, sys._getframe(), self._census.has_several_optimizers
        )
        if ended > 1:
            self._rounds.append(self._rounds[-1].split_off_last(self.iterations.number - 1))
            self._meter.later(partial(self.tables.move_last_update, self.iterations.number - 1))
        if ended:
            self._rounds.append(_Round(self.iterations.number))
        self._rounds[-1].forwards += others
        stack = self._stacks.record(sys._getframe(), (0, NONE))
        self._update, known.steps = Update(known, stack, not known.steps), known.steps + 1
        self._unread = readings
        self._rounds[-1].updates.append(self._update)

    def before_unscale(self, optimizer: torch.optim.Optimizer) -> None:
        if id(optimizer) not in self._scaled_norms:
            with torch_private.no_dispatch():
                _, live = self._census.optimizer_of(optimizer)
                self._scaled_norms[id(optimizer)] = self._passes.scaled_norms(live)

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        if (update := self._update) is None:
            return
        present = self._rounds[-1]
        with torch_private.no_dispatch():
            if self._unfinished and len(self._rounds) > 1:
                # No backward pass has waited for them, and they are about to be handed on.
                self._meter.drain()
            census = self._census.take() if len(present.updates) == 1 else {}
            _, live = self._census.optimizer_of(optimizer)
            rates = self._meter.fetch(list(map(_rate_of, optimizer.param_groups)))
            self._meter.later(lambda: setattr(update, "rates", tuple(map(float, rates()))))
            update.is_scheduled = any("initial_lr" in group for group in optimizer.param_groups)
            update.scaled_norms = self._scaled_norms.pop(id(optimizer), None)
            # A fused optimizer unscales the gradients itself.
            factor = vars(optimizer).get("grad_scale")
            lazy = {weight: live[weight] for weight in live if weight not in self._unread}
            update.readings, self._unread = self._unread | self.reader.read_weights(lazy), {}
            update.maximizes = any(
                group.get("maximize") is True for group in optimizer.param_groups
            )
            self._read_gradients(update, live, 1.0 if factor is None else factor)
            if census:
                others = {weight: census[weight] for weight in census if weight not in live}
                scale = 1.0 if math.isnan(update.scale) else update.scale
                present.others = self.reader.read(others, scale)
                self._census.find_idle_optimizers(census)
            present.passes += self._new_passes()
            while len(self._rounds) > 1:
                self._hand_on(self._rounds.pop(0), present.others | update.readings)
            for listener in self.on_gradients:
                listener(update, live)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        update, self._update = self._update, None
        if update is None:
            return
        with torch_private.no_dispatch():
            _, held = self._census.optimizer_of(optimizer)
            live = {weight: tensor for weight, tensor in held.items() if weight in update.readings}
            if not update.used and self._handed_on < self._passes.count:
                # The step has run the backward pass itself.
                self._read_gradients(update, live)
            self.reader.note_changes(live, update.readings)
            self._passes.note_applied(update, live)
        update.has_state = weights.has_state(optimizer)
        self._conclude(update, self.iterations.number)
        self._rounds[-1].passes += self._new_passes()
        self._rounds[-1].forwards += self._forwards.take()[1]
        self.iterations.end_update()
        with torch_private.no_dispatch():
            for listener in self.on_update:
                listener(update, live)

    def skipped_update(self, optimizer: torch.optim.Optimizer) -> None:
        if self._update is not None:
            self._update.skipped = True
        self.before_update(optimizer)
        self.after_update(optimizer)

    def _read_gradients(self, update: Update, live: Live, scale: Tensor | float = 1.0) -> None:
        self.reader.read_gradients(live, update.readings, scale)
        self._passes.account_for(update, live)

    def _conclude(self, update: Update, number: int) -> None:
        self._passes.close_account(update)
        self._unfinished += 1
        self._meter.later(partial(self._finish, update, number))

    def _finish(self, update: Update, number: int) -> None:
        self._unfinished -= 1
        trained = [reading for reading in update.readings.values() if reading.requires_grad]
        change = math.hypot(*(reading.change for reading in trained))
        update.update_ratio = ratio_of(change, math.hypot(*(reading.norm for reading in trained)))
        self.tables.add_update(number, update)

    # Iterations

    def end(self) -> None:
        """Hands on what is left, when the trace ends."""
        if not (self._rounds or self._passes.count):
            return
        with torch_private.no_dispatch():
            census = self._census.take()
            self._settle_by_hand(census)
            if self._rounds:
                last = self._rounds[-1]
                last.forwards += [forward for part in self._forwards.take() for forward in part]
                stepped = {weight for update in last.updates for weight in update.readings}
                idle = {w: census[w] for w in census if w in last.others and w not in stepped}
                self.reader.note_changes(idle, last.others)
                self._meter.drain()
            else:
                self._rounds.append(_Round(self._forwards.last_step))
            self._rounds[-1].passes += self._new_passes()
            while self._rounds:
                self._hand_on(self._rounds.pop(0))

    def publish(self) -> None:
        """Call it once the models have their last names."""
        try:
            self.tables.rename()
            for listener in self.on_end:
                listener()
        finally:
            self.on_iteration, self.on_end, self.on_gradients, self.on_update = [], [], [], []
            self.on_loss = []
            self._passes.clear()
            self.reader.samples.clear()

    def _new_passes(self) -> list[Pass]:
        first, self._handed_on = self._handed_on, self._passes.count
        return self._passes.since(first)

    def _hand_on(self, ended: _Round, later: dict[Weight, Reading] | None = None) -> None:
        """`later` tells how far the weights have moved that no optimizer stepped."""
        readings = dict(ended.others)
        if later is not None:
            self._meter.later(partial(_note_drifts, ended.others, later))
        for update in reversed(ended.updates):
            readings |= update.readings
        if Gap.MAX_CALLS not in self._log.gaps or is_sampled(ended.number, len(readings)):
            self._meter.later(self.tables.begin_parameters(ended.number, readings, ended.updates))
        iteration = Iteration(
            ended.number,
            [update for update in ended.updates if update.readings],
            ended.passes,
            ended.forwards,
            self._census.models,
            readings,
            self._forwards.count_kept_graphs(),
            modules.variables_of_type,
            modules.names_in_running_code,
        )
        for listener in self.on_iteration:
            self._session.guarded(listener, iteration)


def _note_drifts(readings: dict[Weight, Reading], later: dict[Weight, Reading]) -> None:
    for weight in readings.keys() & later.keys():
        readings[weight].change = later[weight].drift


def _rate_of(group: dict[str, Any]) -> Tensor | float:
    rate = group.get("lr")
    if isinstance(rate, Tensor):
        return rate.detach() if rate.numel() == 1 else math.nan
    return float(rate) if isinstance(rate, Real) else math.nan
