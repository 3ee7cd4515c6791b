"""Writes the rows of one call: its site, its tensors and its failure."""

from __future__ import annotations

from types import FrameType

import torch
from torch import Tensor, nn

from tracemodel.capture import collectives, evidence, modules, torch_private
from tracemodel.capture.flattening import DEEPEST, MOST_ITEMS, Flattened
from tracemodel.capture.invocation import Invocation, OpenCall, Seen
from tracemodel.capture.keeping import Place, keeper_for
from tracemodel.capture.operator_names import Operator
from tracemodel.capture.options import Options
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.values import ValueRecorder
from tracemodel.log.errors import NonFiniteError
from tracemodel.log.forms import TENSOR
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, CallFlag, Failure, Role

_NOT_READ = "The values of weights are not recorded by default. Trace again with params=True."
_UNINITIALIZED = "It was uninitialized memory, whose content means nothing."
_MADE_IN_CALL = "This buffer was made, and may have been changed, during the call."
_IN_FLIGHT = "It is the result of an asynchronous collective that was not seen to complete."
# Arithmetic on enums is slow, and this is done for every call.
_TRAINING, _STATEFUL = int(CallFlag.TRAINING), int(CallFlag.STATEFUL)
_GRAD_ENABLED = int(CallFlag.GRAD_ENABLED)
_AUTOCAST_FLAGS = {
    torch.float16: int(CallFlag.AUTOCAST_FLOAT16),
    torch.bfloat16: int(CallFlag.AUTOCAST_BFLOAT16),
}


class CallWriter:
    def __init__(self, log: Log, options: Options) -> None:
        self.keeper = keeper_for(options.keep, log, options.memory)
        self.values = ValueRecorder(log, self.keeper)
        self.stacks = StackRecorder(log)
        self.transfers = collectives.Transfers()
        self.last_row = NONE
        self._log = log
        self._options = options
        self._lone_tensor = log.forms.add(TENSOR)
        self._wordy_types: set[type] = set()

    def begin(
        self, invocation: Invocation, call: OpenCall, site: int, ordinal: int, caller: FrameType
    ) -> None:
        """Add the call's row, inputs and weights."""
        flat, subject = Flattened(self._wordy_types), invocation.subject
        named = subject if invocation.is_operator else call.member
        args, kwargs = invocation.args, invocation.kwargs
        if invocation.is_operator and subject.communicates:
            args, kwargs = collectives.arguments_with_group(invocation)
        names = named.parameter_names.covering(len(args))  # type: ignore[union-attr]
        form = self._log.forms.add(flat.add_call(names, args, kwargs))
        flags = _STATEFUL * flat.stateful | _mode_flags(subject)
        stack = self.stacks.record(caller, call.anchor)
        call.row = call.nearest = self.last_row = self._log.calls.append(
            site, call.nearest, ordinal, call.step, flags, stack, form, NONE
        )
        call.anchor = invocation.frame, stack
        is_outermost = call.outermost and not invocation.is_operator
        place = Place.OUTERMOST_INPUT if is_outermost else Place.WITHIN
        call.inputs = self._add_all(invocation, call, Role.INPUT, flat, place)
        if not invocation.is_operator:
            self._add_weights(subject, call)

    def end(self, invocation: Invocation, call: OpenCall, output: object) -> None:
        """Add the call's outputs."""
        subject = invocation.subject
        if invocation.is_operator:
            result = subject.written(invocation.args, invocation.kwargs, output)
            why_unread = _UNINITIALIZED if subject.is_uninitialized else None
        else:
            result, why_unread = output, None
            self._finish_module(invocation, call)
        is_outermost = call.outermost and not invocation.is_operator
        place = Place.OUTERMOST_OUTPUT if is_outermost else Place.WITHIN
        if type(result) is Tensor and not (invocation.is_operator and subject.communicates):
            self._log.calls.set(call.row, "output_form", self._lone_tensor)
            call.outputs = [self._add(call.row, Role.OUTPUT, "output", result, place, why_unread)]
            return
        flat = Flattened(self._wordy_types)
        form = self._log.forms.add(flat.add("output", result))
        self._log.calls.set(call.row, "output_form", form)
        if not (invocation.is_operator and self._defer(subject, call.row, flat, output)):
            call.outputs = self._add_all(invocation, call, Role.OUTPUT, flat, place, why_unread)

    def add_arrivals(self, arrivals: list[tuple[collectives.Transfer, bool]]) -> None:
        """Add the outputs of asynchronous collectives, with their values if they are complete."""
        for transfer, is_complete in arrivals:
            why_unread = None if is_complete else _IN_FLIGHT
            for name, tensor in transfer.tensors.items():
                self._add(transfer.row, Role.OUTPUT, name, tensor, Place.WITHIN, why_unread)

    def add_flag(self, row: int, flag: CallFlag) -> None:
        self._log.calls.set(row, "flags", self._log.calls[row].flags | flag)

    def failure(self, error: BaseException, stack: int, origin: int) -> Failure:
        """An account of an exception whose traceback continues `stack`."""
        interrupt = not isinstance(error, Exception) or isinstance(error, NonFiniteError)
        entries = evidence.entries_of(error)
        return Failure(
            type(error).__name__,
            evidence.message_of(error),
            self.stacks.record_traceback(entries, stack),
            origin,
            operands=() if interrupt else evidence.operands_of(entries, self.values),
            interrupt=interrupt,
        )

    def _defer(self, operator: Operator, row: int, flat: Flattened, output: object) -> bool:
        work = output if operator.is_collective and hasattr(output, "is_completed") else None
        if work is None and not operator.is_functional_collective:
            return False
        self.transfers.pending.append(collectives.Transfer(row, flat.tensors, work))
        return True

    def _finish_module(self, invocation: Invocation, call: OpenCall) -> None:
        module = invocation.subject
        if call.lazy:
            self._add_weights(module, call)
        if invocation.has_children or not modules.may_fuse(module):
            return
        if self._options.ops or not isinstance(module, nn.MultiheadAttention):
            self.add_flag(call.row, CallFlag.OPAQUE)

    def _add_all(
        self,
        invocation: Invocation,
        call: OpenCall,
        role: Role,
        flat: Flattened,
        place: Place,
        why_unread: str | None = None,
    ) -> list[Seen]:
        if flat.cut_short:
            self._log.notify(
                f"An argument or result has over {MOST_ITEMS:,} items or {DEEPEST} levels. "
                "The tensors past that were not recorded."
            )
        # Reading every weight for every operator would cost more than the model itself.
        skips_weights = invocation.is_operator and not self._options.params
        seen = []
        for name, tensor in flat.tensors.items():
            reason = _NOT_READ if skips_weights and isinstance(tensor, nn.Parameter) else why_unread
            seen.append(self._add(call.row, role, name, tensor, place, reason))
        return seen

    def _add_weights(self, module: nn.Module, call: OpenCall) -> None:
        holders = call.member is not None and call.member.has_holders
        weights = modules.weights_of(module, holders=holders)
        for _, _, tensor in () if call.lazy else weights:
            if type(tensor) is not nn.Parameter and nn.parameter.is_lazy(tensor):
                call.lazy = True
                return
        call.weights = seen = []
        for role, name, tensor in weights:
            why_unread = None if self._options.params else _NOT_READ
            if call.lazy and role is Role.BUFFER:
                why_unread = why_unread or _MADE_IN_CALL
            seen.append(self._add(call.row, role, name, tensor, Place.WITHIN, why_unread))

    def _add(
        self, row: int, role: Role, name: str, tensor: Tensor, place: Place, why_unread: str | None
    ) -> Seen:
        if why_unread is None:
            value = self.values.read(tensor, place)
        else:
            value = self.values.describe(tensor, why_unread)
        slot = self._log.slots.append(row, role, self._log.names.add(name), value, NONE)
        return Seen(slot, name, tensor)


def _mode_flags(subject: object) -> int:
    flags = _TRAINING * bool(getattr(subject, "training", False))
    flags |= _GRAD_ENABLED * torch.is_grad_enabled()
    if torch_private.is_any_autocast_enabled():
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu")):
            flags |= _AUTOCAST_FLAGS.get(torch.get_autocast_dtype(device), 0)
    return flags
