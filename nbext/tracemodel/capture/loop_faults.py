"""Notes the NaN and Inf of a training loop that no module sees: in the loss, in the gradients that
an optimizer is given, and in the weights that it leaves.

It sees every iteration, whichever calls the options leave out. A healthy one costs it a look at
the loss, and at the norms that the `TrainingRecorder` has taken anyway.
"""

from __future__ import annotations

import ast
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture import modules, optimizers, source
from tracemodel.capture.autograd import GradientRecorder, bad_loss_among
from tracemodel.capture.bad_loss import Cause, LossSearch, running_statements
from tracemodel.capture.hooks import Hook, Session
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.tape import graph_of
from tracemodel.capture.training import TrainingRecorder
from tracemodel.capture.weights import Live, gradient_of
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.loop import Reading, Update, Weight
from tracemodel.log.schema import NONE, Gap, LoopFault
from tracemodel.log.wording import count, number
from tracemodel.measure import device, tensors
from tracemodel.measure.meter import Meter
from tracemodel.measure.tensors import Probe, worst_of

_LONG_STREAK = 3
"""So many skipped steps in a row are more than a scaler's probing for a higher scale."""
_MOST_NAMED = 5
_HUGE = 1e15
"""Where weights, gradients and the learning rate are smaller, a step stays within float32."""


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
        if device.is_capturing() or torch_private.in_backward():
            return run()
        if kwargs.get("accumulate_grad"):
            self._guarded(self._check_loss, args[0])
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
        if not math.isnan(optimizers.scale_of(roots)):
            self._has_overflowed |= bool(_bad(dict(enumerate(gradients))))

    def _check_loss(self, roots: Sequence[Any]) -> None:
        __tracebackhide__ = True
        self._meter.drain()
        start, self._start = self._start, len(self._log.slots)
        follows_scaled, is_scaled = self._is_scaled, not math.isnan(optimizers.scale_of(roots))
        self._is_scaled |= is_scaled
        if self._has_overflowed or (loss := bad_loss_among(roots)) is None:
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
        self._note("loss", worst, cause, weight, call, min([start, *search.slots]))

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
        if update.skipped and not is_recorded:
            self._unexplained[self._training.iterations.current] = None
        self._count_skips(history, update)
        # The norm of finite elements may overflow, so they get a look of their own.
        norms = {w: update.readings[w].grad_norm for w in live if update.readings[w].has_grad}
        doubtful = (weight for weight in norms if not math.isfinite(norms[weight]))
        bad = _bad({weight: gradient_of(live[weight]) for weight in doubtful})
        self._has_bad_gradient = bool(bad)
        if not (bad or update.skipped):
            history.troubles = troubles
        if not bad or troubles > history.troubles or not self._spoiled.isdisjoint(live):
            return
        weight, gradient = next(iter(bad.items()))
        overflow = recorder.overflow if recorder else None
        if update.skipped:
            # Below a scale of 1 the scaler is no longer what makes the gradients large.
            if history.skips >= _LONG_STREAK and update.scale < 1 and not history.is_stuck:
                scales = {"from": number(history.first_scale), "to": number(update.scale)}
                settings = {"skips": str(history.skips), **scales}
                cause = Cause("skipped", overflow.node if overflow else "", "", settings, gradient)
                call = overflow.call if overflow else NONE
                history.is_stuck = True
                self._note("gradient", worst_of(gradient), cause, weight, call)
            return
        if not math.isnan(update.scale) and overflow is not None:
            cause = Cause("unskipped", tensor=gradient)
        elif is_recorded and update.used:
            cause = self._edit_after(update.used[-1].stack, gradient)
        else:
            cause = Cause("unrecorded", tensor=gradient)
        self._note("gradient", worst_of(gradient), cause, weight, NONE, self._start)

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

    def _edit_after(self, backward: int, gradient: Tensor) -> Cause:
        """Names the statement since the backward pass that handles gradients, if only one does."""
        lines = {
            (self._stacks.file_of(f), f.function): f.line for f in self._log.frames_of(backward)
        }
        between = [
            one
            for last in running_statements(sys._getframe())
            for one in last.function.statements
            if lines.get((last.function.file, last.function.name), math.inf)
            < one.first
            < last.first
        ]
        edits = [(one, name) for one in source.with_helpers(between) if (name := _edit_in(one))]
        statement, name = edits[0] if len(edits) == 1 else (None, "")
        return Cause("edited", name, tensor=gradient, statement=statement)

    def _check_weights(self, update: Update, live: Live) -> None:
        __tracebackhide__ = True
        optimizer: Any = update.optimizer and update.optimizer.reference()
        if update.optimizer is None or optimizer is None or update.skipped:
            return
        groups, readings = modules.attributes_of(optimizer)["param_groups"], update.readings
        if self._spoiled:
            self._spoiled -= {weight for weight in live if math.isfinite(readings[weight].norm)}
        rate = max(map(abs, (1.0, *update.rates)))
        reads_all = self.on_fault is not None or any(_is_zero(g.get("eps")) for g in groups)
        bad = _bad(
            {
                weight: tensor
                for weight, tensor in live.items()
                if math.isfinite(readings[weight].norm)
                and (reads_all or _may_be_spoiled(weight, readings[weight], rate))
            }
        )
        is_news = bool(bad) and self._spoiled.isdisjoint(live)
        self._spoiled.update(bad)
        if is_news:
            weight, tensor = next(iter(bad.items()))
            cause = Cause("gradient") if self._has_bad_gradient else _step_cause(optimizer, tensor)
            settings = cause.settings | {"weights": str(len(bad))}
            cause = Cause(cause.cause, update.optimizer.type, "", settings, tensor)
            self._note("step", worst_of(tensor), cause, weight)

    def _note(
        self,
        stage: str,
        worst: str,
        cause: Cause,
        weight: Weight | None,
        call: int = NONE,
        start: int | None = None,
    ) -> None:
        __tracebackhide__ = True
        log, stack = self._log, self._stacks.record(sys._getframe(), (0, NONE))
        key = stage, cause.cause, cause.operator, stack
        if key in self._noted and self.on_fault is None and cause.cause != "skipped":
            return
        self._noted.add(key)
        name, site = cause.name, NONE
        if weight is not None:
            site = _site_near(weight)
            name = weight.path if site != NONE else weight.name if weight.attribute else name
        if call == NONE and len(log.calls):
            own = np.flatnonzero(log.calls.column("site") == site)
            call = int(own[-1]) if len(own) else log.root_of(len(log.calls) - 1)
        value = NONE if cause.tensor is None else self._meter.measure(cause.tensor, None)
        self._meter.drain()
        line = None
        if (one := cause.statement) is not None:
            line = self._stacks.line(one.function.file, one.first, one.function.name)
        when = self._training.iterations.current, self._step()
        span = len(log.slots) if start is None else start, len(log.slots)
        what = stage, worst, cause.cause, cause.operator, name, site, cause.settings, value
        log.loop_faults.append(LoopFault(*what, call, *span, *when, stack, line))
        if self.on_fault is not None:
            self.on_fault()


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


def _may_be_spoiled(weight: Weight, reading: Reading, rate: float) -> bool:
    """A large weight's `change` is that of a sample, which may miss a few elements."""
    if not reading.has_grad and reading.change == 0:
        return False
    sizes = reading.norm, reading.grad_norm * rate, reading.change
    return weight.dtype == "float16" or not all(size < _HUGE for size in sizes)


def _step_cause(optimizer: torch.optim.Optimizer, weight: Tensor) -> Cause:
    """Why a step with finite gradients left this weight with NaN or Inf."""
    attributes = modules.attributes_of(optimizer)
    groups = attributes["param_groups"]
    group = next(one for one in groups if any(held is weight for held in one["params"]))
    for name, setting in group.items():
        for part in _numbers_in(() if name == "params" else setting):
            if math.isnan(part) or (name == "lr" and math.isinf(part)):
                return Cause("setting", settings={"name": name, "value": str(part)})
    state = attributes.get("state", {}).get(weight)
    held = state.values() if isinstance(state, dict) else ()
    moments = [tensors.unwrap(one) for one in held if isinstance(one, Tensor) and one.dim()]
    eps, dtype = next(_numbers_in(group.get("eps")), math.nan), weight.dtype
    if eps < torch.finfo(dtype).tiny and not all(map(torch.all, filter(tensors.can_read, moments))):
        is_lost = not torch.tensor(eps, dtype=dtype, device="cpu")
        return Cause("no_eps" if is_lost else "small_eps", settings={"eps": f"{eps:g}"})
    rate = {"lr": number(next(_numbers_in(group.get("lr")), math.nan))}
    return Cause("unknown" if worst_of(weight) == "NaN" else "overflow", settings=rate)


def _numbers_in(setting: object) -> Iterator[float]:
    parts: Iterable[object] = setting if isinstance(setting, tuple | list) else (setting,)
    return (
        float(part)
        for part in parts
        if isinstance(part, int | float) or (isinstance(part, Tensor) and part.numel() == 1)
    )


def _is_zero(setting: object) -> bool:
    return isinstance(setting, int | float) and setting == 0


def _site_near(weight: Weight) -> int:
    """That of its layer, or else of the nearest one around it that has run."""
    layer = weight.layer
    while layer is not None and layer.site == NONE and layer.path:
        layer = layer.parent
    return NONE if layer is None else layer.site


def _edit_in(statement: source.Statement) -> str:
    """The function by which it clips gradients, or `.grad` if it writes to one."""
    for call in source.calls_in(statement.node):
        name = source.called_name(call)
        if name.startswith("clip_grad"):
            return name
        if name.endswith("_") and _is_gradient(getattr(call.func, "value", call)):
            return ".grad"
    targets = getattr(statement.node, "targets", [getattr(statement.node, "target", ast.Pass())])
    return ".grad" * any(map(_is_gradient, targets))


def _is_gradient(node: ast.AST) -> bool:
    return "grad" in source.root_of(node).split(".")
