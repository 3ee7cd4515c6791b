"""Notes the NaN and Inf of a training loop that no module sees: in the loss, in the gradients that
an optimizer is given, and in the weights that it leaves.

It sees every iteration, whichever calls the options leave out. A healthy one costs it a look at
the loss, and at the norms that the `TrainingRecorder` has taken anyway.

An update waits for no GPU, so there it is judged later, by those norms and by the `_Moment`. A
gradient is gone by then: it is known to have held NaN or Inf, but not in how many elements.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture import bad_update, modules, optimizers, source
from tracemodel.capture.autograd import GradientRecorder, bad_loss_among
from tracemodel.capture.bad_loss import Cause, LossSearch
from tracemodel.capture.hooks import Hook, Session
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.tape import graph_of
from tracemodel.capture.training import TrainingRecorder
from tracemodel.capture.weights import Live, Tracked, gradient_of
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.loop import Update, Weight
from tracemodel.log.schema import (
    NONE,
    SOME,
    BackwardFault,
    Frame,
    Gap,
    LoopFault,
    Signature,
    Summary,
)
from tracemodel.log.wording import count, number
from tracemodel.measure import device
from tracemodel.measure.meter import Meter
from tracemodel.measure.norms import Norms
from tracemodel.measure.tensors import Probe, worst_of

_LONG_STREAK = 3
"""So many skipped steps in a row are more than a scaler's probing for a higher scale."""
_MOST_NAMED = 5
_WIDE = ("float64", "complex128")
"""Only in these can the norm of finite elements overflow."""


class _Moment(NamedTuple):
    """Where the loop stood. An eviction waits for all that is judged later."""

    stack: int
    iteration: int
    step: int
    calls: int
    slots: int
    """How many the log had, as with `calls`."""


class _Given(NamedTuple):
    """What was known of an update's gradients before their norms were."""

    troubles: int
    is_recorded: bool
    overflow: BackwardFault | None
    start: int


@dataclass(slots=True)
class _History:
    """That of one optimizer."""

    troubles: int = 0
    """How many faults had been seen when it was last given finite gradients."""
    unseen: int = 0
    """How many backward passes had gone unrecorded at its last update."""
    skips: int = 0
    """How many of its steps in a row a `GradScaler` has skipped."""
    first_scale: float = math.nan
    """The scale at the first of those."""
    has_stepped: bool = False
    is_stuck: bool = False
    """Whether those were logged as a fault."""


class LoopFaults(Hook):
    def __init__(
        self,
        log: Log,
        meter: Meter,
        session: Session,
        stacks: StackRecorder,
        training: TrainingRecorder,
        gradients: GradientRecorder | None,
        step: Callable[[], int],
    ) -> None:
        """`step` gives that of the last outermost call."""
        self.on_fault: Callable[[], object] | None = None
        """For `stop_on_nan`. It is also told of a fault that recurs."""
        self._log, self._meter, self._session, self._stacks = log, meter, session, stacks
        self._training, self._gradients, self._step = training, gradients, step
        self._histories: dict[str, _History] = {}
        self._noted: set[tuple[object, ...]] = set()
        self._bad_losses = 0
        self._start = 0
        """How many slots the log had at the last backward pass."""
        self._is_scaled = self._has_overflowed = False
        """Whether a pass since the last update was scaled, and whether `autograd.grad` has
        returned an overflow of that scale."""
        self._spoiled: set[Weight] = set()
        self._has_bad_gradient = False
        self._unexplained: dict[int, None] = {}
        """The iterations in which a scaler skipped an update after an unrecorded backward pass."""
        self._edits: dict[tuple[int, int], tuple[str, Frame | None]] = {}
        """By the stacks of a backward pass and of an update: the edit of gradients between them."""
        training.on_loss.append(self._check_loss)
        training.on_gradients.append(self._check_gradients)
        training.on_update.append(self._check_weights)
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        eviction.set(self, _start=eviction.slots.count(self._start))
        if self._gradients is not None and (overflow := self._gradients.overflow) is not None:
            eviction.set(self._gradients, overflow=eviction.of(overflow))

    # The loss

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        if kwargs.get("accumulate_grad") or device.is_capturing() or torch_private.in_backward():
            return run()
        gradients = run()
        self._guarded(self._note_overflow, args[0], gradients)
        return gradients

    def _guarded(self, work: Callable[..., Any], *args: Any) -> None:
        __tracebackhide__ = True
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            self._session.guarded(work, *args)

    def _note_overflow(self, roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> None:
        """A gradient penalty adds scaled gradients to the loss, which then overflows with them."""
        if optimizers.is_scaled(roots):
            self._has_overflowed |= bool(_bad(dict(enumerate(gradients))))

    def _check_loss(self, roots: Sequence[Any], total: float) -> None:
        __tracebackhide__ = True
        start, self._start = self._start, len(self._log.slots)
        follows_scaled, is_scaled = self._is_scaled, optimizers.is_scaled(roots)
        self._is_scaled |= is_scaled
        if math.isfinite(total) or self._has_overflowed or (loss := bad_loss_among(roots)) is None:
            return
        if self._spoiled and not self.on_fault and self._uses_spoiled_weight(roots):
            self._bad_losses += 1
            return
        notes_on = self._gradients.notes_on if self._gradients else lambda node: []
        search = LossSearch(self._log, loss, notes_on, sys._getframe())
        cause, worst = search.cause(), worst_of(loss)
        if follows_scaled and not is_scaled and cause.cause in ("constant", "unknown"):
            # It may be a product with the scaled gradients of that pass, as in gradient caching.
            return
        if cause.cause == "unknown" and worst != "NaN":
            if is_scaled:
                # The product with the scale may be all that overflowed.
                return
            if loss.dtype is torch.float16:
                cause = replace(cause, cause="overflow")
        self._bad_losses += 1
        # A loop that calls no module has not yet been seen to come round.
        self._training.iterations.note_call(sys._getframe())
        log, weight = self._log, None
        if cause.cause == "weight" and cause.tensor is not None:
            weight = self._training.census.known(cause.tensor)
        call = log.root_of(log.slots[max(search.slots)].call) if search.slots else NONE
        line, start = self._line_of(cause.statement), min([start, *search.slots])
        self._note(self._now(), "loss", worst, cause, weight, call, start, line)

    def _uses_spoiled_weight(self, roots: Sequence[Any]) -> bool:
        leaves = (node.variable for node, _ in graph_of(roots) if torch_private.is_leaf_node(node))
        return not self._spoiled.isdisjoint(map(self._training.census.known, leaves))

    # Updates

    def _check_gradients(self, update: Update, live: Live) -> None:
        __tracebackhide__ = True
        if update.optimizer is None:
            return
        history = self._histories.setdefault(update.optimizer.name, _History())
        recorder = self._gradients
        troubles = self._bad_losses + (recorder.faulty_passes if recorder else 0)
        is_recorded = recorder is not None and recorder.unseen_passes == history.unseen
        history.unseen = recorder.unseen_passes if recorder else 0
        self._is_scaled = self._has_overflowed = False
        given = _Given(troubles, is_recorded, recorder.overflow if recorder else None, self._start)
        if update.skipped and not is_recorded:
            self._unexplained[self._training.iterations.current] = None
        if self._meter.is_waiting and self._needs_tensors(update):
            self._meter.drain()
        if not self._meter.is_waiting:
            self._judge_gradients(update, history, given, None, live)
            return
        moment = self._now()
        if is_recorded and update.used:
            self._edit_between(update.used[-1].stack, moment.stack)
        self._meter.later(partial(self._judge_gradients, update, history, given, moment, {}))

    def _needs_tensors(self, update: Update) -> bool:
        """Whether to wait for an accelerator, and judge the update while its tensors are there."""
        is_wide = any(weight.dtype in _WIDE for weight in update.readings)
        return self.on_fault is not None or update.skipped or is_wide

    def _judge_gradients(
        self, update: Update, history: _History, given: _Given, moment: _Moment | None, live: Live
    ) -> None:
        """It gets either the weights, or the `moment` at which it was put off."""
        __tracebackhide__ = True
        self._count_skips(history, update)
        readings = update.readings
        bad: dict[Any, Tensor | None] = {
            weight: None
            for weight, reading in readings.items()
            if reading.has_grad and not math.isfinite(reading.grad_norm)
        }
        if moment is None:
            # The norm of finite elements may overflow, so they get a look of their own.
            bad = dict(
                _bad({weight: gradient_of(live[weight]) for weight in live if weight in bad})
            )
        self._has_bad_gradient = bool(bad)
        if not (bad or update.skipped):
            history.troubles = given.troubles
        if not bad or given.troubles > history.troubles or not self._spoiled.isdisjoint(readings):
            return
        (weight, gradient), overflow = next(iter(bad.items())), given.overflow
        worst = _worst_by(readings[weight].grad_norm) if gradient is None else worst_of(gradient)
        moment, line = moment or self._now(), None
        if update.skipped:
            # Below a scale of 1 the scaler is no longer what makes the gradients large.
            if history.skips >= _LONG_STREAK and update.scale < 1 and not history.is_stuck:
                scales = {"from": number(history.first_scale), "to": number(update.scale)}
                settings = {"skips": str(history.skips), **scales}
                cause = Cause("skipped", overflow.node if overflow else "", "", settings, gradient)
                call = overflow.call if overflow else NONE
                history.is_stuck = True
                self._note(moment, "gradient", worst, cause, weight, call)
            return
        if not math.isnan(update.scale) and overflow is not None:
            cause = Cause("unskipped", tensor=gradient)
        elif given.is_recorded and update.used:
            name, line = self._edit_between(update.used[-1].stack, moment.stack)
            cause = Cause("edited", name, tensor=gradient)
        else:
            cause = Cause("unrecorded", tensor=gradient)
        self._note(moment, "gradient", worst, cause, weight, NONE, given.start, line)

    def _count_skips(self, history: _History, update: Update) -> None:
        log = self._log
        if update.skipped:
            history.first_scale = history.first_scale if history.skips else update.scale
            history.skips += 1
        else:
            if history.is_stuck:
                # The scaler has found its scale after all.
                log.loop_faults[:] = [one for one in log.loop_faults if one.cause != "skipped"]
            history.skips, history.has_stepped, history.is_stuck = 0, True, False
        skips = [
            other.skips
            for other in self._histories.values()
            if other.skips >= (_LONG_STREAK if other.has_stepped else 1)
        ]
        gaps = [_unexplained_skips(self._unexplained)] if self._unexplained else []
        if skips:
            steps = count(max(skips), "step")
            gaps.append(f"the updates of the last {steps}, which GradScaler skipped")
        if gaps:
            log.gaps[Gap.OVERFLOWED] = "; ".join(gaps)
        else:
            log.gaps.pop(Gap.OVERFLOWED, None)

    def _edit_between(self, backward: int, now: int) -> tuple[str, Frame | None]:
        """The first time, call it at the update whose stack is `now`."""
        if (backward, now) in self._edits:
            return self._edits[backward, now]
        lines = {
            (self._stacks.file_of(f), f.function): f.line for f in self._log.frames_of(backward)
        }
        statement, name = bad_update.edit_since(lines, sys._getframe())
        return self._edits.setdefault((backward, now), (name, self._line_of(statement)))

    def _check_weights(self, update: Update, live: Live) -> None:
        __tracebackhide__ = True
        optimizer: Any = update.optimizer and update.optimizer.reference()
        if optimizer is None or update.skipped:
            return
        groups, readings = modules.attributes_of(optimizer)["param_groups"], update.readings
        if self._meter.is_waiting:
            if not (self._needs_tensors(update) or bad_update.has_tiny_eps(groups, live)):
                self._put_off_weights(update, groups, live)
                return
            self._meter.drain()
        rate = max(map(abs, (1.0, *update.rates)))
        reads_all = self.on_fault is not None or any(
            bad_update.is_zero(g.get("eps")) for g in groups
        )
        bad = _bad(
            {
                weight: tensor
                for weight, tensor in live.items()
                if math.isfinite(readings[weight].norm)
                and (reads_all or bad_update.may_be_spoiled(weight, readings[weight], rate))
            }
        )
        if self._are_news(update, list(live), list(bad)):
            weight, tensor = next(iter(bad.items()))
            group = next(one for one in groups if any(held is tensor for held in one["params"]))
            worst = worst_of(tensor)
            cause = bad_update.step_cause(
                group, worst, bad_update.eps_cause(optimizer, group, tensor)
            )
            self._note_step(self._now(), update, worst, cause, weight, tensor, len(bad))

    def _put_off_weights(self, update: Update, groups: list[Any], live: Live) -> None:
        """It holds no weight, which would keep a model alive that the user has let go of."""
        # A scheduler changes the groups.
        settings = [{**group, "params": set(map(id, group["params"]))} for group in groups]
        identities = {weight: id(tensor) for weight, tensor in live.items()}
        norms = self._training.reader.norms(live)
        self._meter.later(
            partial(self._judge_weights, update, self._now(), settings, identities, norms)
        )

    def _judge_weights(
        self,
        update: Update,
        moment: _Moment,
        groups: list[dict[str, Any]],
        identities: dict[Tracked, int],
        norms: Norms,
    ) -> None:
        bad = {
            weight: norm
            for weight, norm in zip(identities, norms(), strict=True)
            if not math.isfinite(norm) and update.readings[weight].has_norm
            if math.isfinite(update.readings[weight].norm)
        }
        if not self._are_news(update, list(identities), list(bad)):
            return
        weight, norm = next(iter(bad.items()))
        optimizer = update.optimizer and update.optimizer.reference()
        # No update has come since, so the weight can usually tell more than its norm.
        tensor = self._training.census.held_by(optimizer).get(weight) if optimizer else None
        if tensor is None or not (worst := worst_of(tensor)):
            worst, tensor = _worst_by(norm), None
        own = next(n for n, group in enumerate(groups) if identities[weight] in group["params"])
        rate = {"lr": update.rates[own]} if isinstance(groups[own].get("lr"), Tensor) else {}
        cause = bad_update.step_cause(groups[own] | rate, worst, None)
        self._note_step(moment, update, worst, cause, weight, tensor, len(bad))

    def _are_news(self, update: Update, stepped: list[Tracked], bad: list[Tracked]) -> bool:
        """Notes the weights that the update has spoiled, and tells whether they are its first."""
        if self._spoiled:
            self._spoiled -= {w for w in stepped if math.isfinite(update.readings[w].norm)}
        are_news = bool(bad) and self._spoiled.isdisjoint(stepped)
        self._spoiled.update(bad)
        return are_news

    def _note_step(
        self,
        moment: _Moment,
        update: Update,
        worst: str,
        cause: Cause,
        weight: Weight,
        tensor: Tensor | None,
        spoiled: int,
    ) -> None:
        __tracebackhide__ = True
        cause = Cause("gradient") if self._has_bad_gradient else cause
        settings = cause.settings | {"weights": str(spoiled)}
        kind = update.optimizer.type if update.optimizer else ""
        self._note(moment, "step", worst, Cause(cause.cause, kind, "", settings, tensor), weight)

    def _now(self) -> _Moment:
        stack = self._stacks.record(sys._getframe(), (0, NONE))
        when = self._training.iterations.current, self._step()
        return _Moment(stack, *when, len(self._log.calls), len(self._log.slots))

    def _line_of(self, one: source.Statement | None) -> Frame | None:
        return one and self._stacks.line(one.function.file, one.first, one.function.name)

    def _note(
        self,
        moment: _Moment,
        stage: str,
        worst: str,
        cause: Cause,
        weight: Weight | None,
        call: int = NONE,
        start: int | None = None,
        line: Frame | None = None,
    ) -> None:
        __tracebackhide__ = True
        log, key = self._log, (stage, cause.cause, cause.operator, moment.stack)
        if key in self._noted and self.on_fault is None and cause.cause != "skipped":
            return
        self._noted.add(key)
        name, site, value = cause.name, NONE, NONE
        if weight is not None:
            site = _site_near(weight)
            name = weight.path if site != NONE else weight.name if weight.attribute else name
        if call == NONE and moment.calls:
            own = np.flatnonzero(log.calls.column("site")[: moment.calls] == site)
            call = int(own[-1]) if len(own) else log.root_of(moment.calls - 1)
        if cause.tensor is not None:
            value = self._meter.measure(cause.tensor, None)
        elif weight is not None and stage != "loss":
            signature = Signature(weight.shape, weight.dtype, weight.device, weight.numel)
            counts = Summary(nan=SOME) if worst == "NaN" else Summary(inf=SOME)
            value = log.values.append(log.signatures.add(signature), 0, NONE, *counts)
        span = moment.slots if start is None else start, moment.slots
        what = stage, worst, cause.cause, cause.operator, name, site, cause.settings, value
        when = moment.iteration, moment.step
        log.loop_faults.append(LoopFault(*what, call, *span, *when, moment.stack, line))
        self._meter.drain()
        if self.on_fault is not None:
            self.on_fault()


def _worst_by(norm: float) -> str:
    return "NaN" if math.isnan(norm) else "Inf"


def _unexplained_skips(iterations: dict[int, None]) -> str:
    """Names the latest, since the first are mostly those by which the scaler finds its scale."""
    latest = [str(one) for one in islice(reversed(iterations), _MOST_NAMED)][::-1]
    earlier = len(iterations) - len(latest)
    when = f"iteration{'s' * (len(latest) > 1)} {', '.join(latest)}"
    more = f" and {earlier:,} earlier" if earlier else ""
    return (
        f"why GradScaler skipped the update at {when}{more} "
        "(unless its backward pass is recorded, a real NaN cannot be told from an overflow)"
    )


def _bad(given: dict[Any, Tensor | None]) -> dict[Any, Tensor]:
    """Those that hold NaN or Inf."""
    probes = {key: (tensor, Probe([tensor])) for key, tensor in given.items() if tensor is not None}
    if probes:
        Probe.settle([probe for _, probe in probes.values()])
    return {key: tensor for key, (tensor, probe) in probes.items() if probe.may_be_bad}


def _site_near(weight: Weight) -> int:
    """That of its layer, or else of the nearest one around it that has run."""
    layer = weight.layer
    while layer is not None and layer.site == NONE and layer.path:
        layer = layer.parent
    return NONE if layer is None else layer.site
