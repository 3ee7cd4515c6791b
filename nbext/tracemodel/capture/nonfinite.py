"""What is done about NaN and Inf while the code runs: `stop_on_nan`, and the search for a cause."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules, optimizers
from tracemodel.capture.hooks import Hook, RunningCall, Seen, Session
from tracemodel.capture.iterations import Iterations
from tracemodel.capture.modules import attributes_of
from tracemodel.capture.naming import Member, Model
from tracemodel.capture.pytree import Flattened, tensors_in
from tracemodel.capture.tape import graph_of
from tracemodel.log import forms
from tracemodel.log.errors import NonFiniteError, UsersError
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BadWeight, Gap, Role, SideEffect
from tracemodel.measure.meter import Meter
from tracemodel.measure.tensors import Probe, worst_of

_MOST_SIDE_EFFECTS = 1000
_ADVICE = "That call was not recorded. To see more, trace it too, as with {}s=[{}]."


class StopOnNan(Hook):
    """Raises `NonFiniteError` in the user's code.

    Recorded calls are judged as for a finding. Those that `max_calls`, `steps` or `include` leave
    out have no rows to follow a value through, so only what is a fault on sight counts there.
    """

    def __init__(
        self,
        session: Session,
        search: WeightSearch,
        news: Callable[[], str | None],
        iterations: Iterations,
    ) -> None:
        """`news` gives the message of a finding that it has not given before."""
        self._session = session
        self._search = search
        self._log, self._meter = search.log, search.meter
        self._news = news
        self._iterations = iterations
        self._reported = self._step = 0
        self._alarm: str | None = None
        self._expects_infinity = False
        """Whether a module of this step spells out `+inf`, which its callers may hand on."""

    def enter(self, call: RunningCall) -> None:
        if not (call.is_operator or call.member is None or call.is_wrapper):
            site = self._log.sites[call.member.site]
            self._step = call.step
            self._expects_infinity &= not call.outermost
            self._expects_infinity |= site.writes_infinity and not site.infinity_is_negative
            if self._guards(call):
                flat, names = Flattened(), call.member.kind.parameter_names
                flat.add_call(names.covering(len(call.args)), call.args, call.kwargs)
                self._look(flat.tensors, call, is_output=False)
        self._stop_if_alarmed(call)

    def exit(self, call: RunningCall) -> None:
        if call.error is None:
            if not (call.is_operator or call.is_wrapper) and self._guards(call):
                self._look(tensors_in(call.output), call, is_output=True)
            self._stop_if_alarmed(call)

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        faults, gradients = len(self._log.backward_faults), run()
        if kwargs.get("accumulate_grad") and Gap.GRADIENTS not in self._log.gaps:
            self._session.guarded(self._look_at_leaves, args[0])
        if not torch_private.in_backward():
            alarm, self._alarm = self._alarm, None
            is_faulty = len(self._log.backward_faults) > faults
            if message := (self._session.guarded(self._news) if is_faulty else None) or alarm:
                raise NonFiniteError(message)
        return gradients

    def raise_news(self) -> None:
        """Call it from guarded work, after a fault was logged."""
        __tracebackhide__ = True
        if (message := self._news()) is not None:
            raise UsersError(NonFiniteError(message))

    def _now(self) -> tuple[str, int]:
        """`("iteration", 3)`, or without a training loop the step."""
        training = self._log.training
        return training.unit, self._iterations.current if training.starts else self._step

    def _stop_if_alarmed(self, call: RunningCall) -> None:
        if torch_private.in_backward():
            return
        message, self._alarm = self._alarm, None
        self._meter.drain()
        if self._meter.non_finite_seen != self._reported:
            self._search.run_if_needed(call.member)
            self._reported = self._meter.non_finite_seen
            message = self._news() or message
        if message is not None:
            raise UsersError(NonFiniteError(message))

    def _look_at_leaves(self, roots: Sequence[Any]) -> None:
        if self._log.gaps.keys().isdisjoint({Gap.MAX_CALLS, Gap.STEPS}):
            return
        if optimizers.is_scaled(roots):
            # It may be an overflow, which only the scaler's next steps will tell.
            return
        leaves = (node.variable for node, _ in graph_of(roots) if torch_private.is_leaf_node(node))
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            probe = Probe(leaf.grad for leaf in leaves)
            Probe.settle([probe])
        if probe.may_be_bad:
            unit, number = self._now()
            self._alarm = (
                f"NaN or Inf is in a gradient at {unit} {number}, after a backward pass "
                "through calls that were not recorded.\nTo see where it first appears, trace "
                "those calls too."
            )

    def _guards(self, call: RunningCall) -> bool:
        return call.row == NONE and call.member is not None and not call.member.is_excluded

    def _look(self, tensors: Mapping[str, Tensor], call: RunningCall, *, is_output: bool) -> None:
        assert call.member is not None
        for name, tensor in tensors.items():
            with torch_private.no_dispatch():
                worst = worst_of(tensor)
            is_mask = "mask" in name.lower() or worst == "-Inf" or self._expects_infinity
            is_loss = is_output and forms.is_loss(name, call.member.kind.name, tensor.shape)
            if worst == "NaN" or (worst and (is_loss or not is_mask)):
                module = modules.joined(call.member.model.label, call.member.path)
                where = (
                    f"first appears in {module}" if is_output else f"is in the input of {module}"
                )
                unit, number = self._now()
                self._alarm = f"{worst} {where} at {unit} {number}.\n{_ADVICE.format(unit, number)}"
                return


class WeightSearch:
    """Looks for NaN and Inf in a model's weights and attributes: only once there is one."""

    def __init__(self, log: Log, meter: Meter) -> None:
        self.log = log
        self.meter = meter
        self._step_start = 0
        self._explained = 0
        self._searched: set[Model] = set()
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        searched = {model for model in self._searched if model.reference() is not None}
        eviction.set(self, _step_start=eviction.slots.count(self._step_start), _searched=searched)

    def begin_step(self) -> None:
        self._step_start = len(self.log.slots)

    def end_step(self, member: Member | None) -> None:
        """On an accelerator the search comes late, but a backward pass waits for it."""
        span = self._step_start, len(self.log.slots)
        self.meter.later(partial(self.run_if_needed, member, span))

    def run_if_needed(self, member: Member | None, span: tuple[int, int] | None = None) -> None:
        """Call it once the meter has the slots of `span`, by default those of this step."""
        if member is None or not self.meter.non_finite_seen:
            return
        # `-inf` alone is usually a mask that comes at every step, so it earns a single look.
        if self.meter.nan_seen == self._explained and member.model in self._searched:
            return
        self._searched.add(member.model)
        model, span = member.model.reference(), span or (self._step_start, len(self.log.slots))
        for path, role, tensor in () if model is None else _bad_weights_of(model):
            value = self.meter.measure(tensor, None)
            self.log.bad_weights.append(BadWeight(*span, member.site, path, role, value))
        if span[0] == self._step_start:
            self._note_bad_attributes(member.model)
        self.meter.drain()
        self._explained = self.meter.nan_seen

    def note_written_input(self, call: RunningCall, written: Seen) -> None:
        """Otherwise the call's caller would be blamed for a NaN that the call wrote there."""
        _, name, tensor, _ = written
        is_returned = any(tensor is output[2] for output in call.outputs)
        if is_returned or len(self.log.side_effects) >= _MOST_SIDE_EFFECTS:
            return
        with torch_private.no_dispatch():
            is_spoiled = worst_of(tensor) in ("NaN", "Inf")
        if is_spoiled:
            value = self.meter.measure(tensor, None)
            self.log.side_effects.append(SideEffect(call.row, name, value))

    def _note_bad_attributes(self, model: Model) -> None:
        """A module may hand its caller a tensor that way, as one does with an auxiliary loss."""
        log = self.log
        if len(log.side_effects) >= _MOST_SIDE_EFFECTS or self._step_start == len(log.slots):
            return
        rows = range(log.slots[self._step_start].call, len(log.calls))
        latest = {log.calls[row].site: row for row in rows}
        held = [
            (latest[member.site], name, item)
            for member in model.members.values()
            if member.site in latest
            for name, item in attributes_of(member.reference()).items()
            if type(item) is Tensor
        ]
        with torch_private.no_dispatch():
            for row, name, tensor in held:
                if worst_of(tensor) in ("NaN", "Inf"):
                    value = self.meter.measure(tensor, None)
                    log.side_effects.append(SideEffect(row, f"self.{name}", value))


def _bad_weights_of(model: nn.Module) -> list[tuple[str, Role, Tensor]]:
    """The parameters and buffers that hold NaN or Inf, with their paths."""
    weights = [
        (modules.joined(path, name), role, tensor)
        for path, module in modules.named_modules(model)
        for role, name, tensor in modules.weights_of(module, holders=False)
    ]
    with torch_private.no_dispatch():
        probes = [Probe([tensor]) for _, _, tensor in weights]
        Probe.settle(probes)
    return [weight for weight, probe in zip(weights, probes, strict=True) if probe.may_be_bad]
