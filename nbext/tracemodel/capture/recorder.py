"""The hook that fills a log: it finds where each call stands, and records its tensors.

`enter` and `exit` run for every call, so they only do what cannot wait: read the tensors, and
append plain tuples to the log's tables. Those are packed into rows when the step ends.
"""

from __future__ import annotations

import itertools
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules, ops
from tracemodel.capture.autograd import GradientRecorder
from tracemodel.capture.causes import CauseSearch
from tracemodel.capture.errors import FailureRecorder
from tracemodel.capture.hooks import Hook, RunningCall, Seen, Session
from tracemodel.capture.intercept import on_forward, running_forwards
from tracemodel.capture.loop_faults import LoopFaults
from tracemodel.capture.modules import ParameterNames, Variables
from tracemodel.capture.naming import Member, Naming, running_method
from tracemodel.capture.nonfinite import WeightSearch
from tracemodel.capture.options import Coverage, Options, Selection
from tracemodel.capture.position import note_environment, note_position
from tracemodel.capture.pytree import DEEPEST, MOST_ITEMS, Flattened
from tracemodel.capture.scene import storage_of
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.training import TrainingRecorder
from tracemodel.capture.window import Window
from tracemodel.log.eviction import Eviction
from tracemodel.log.forms import TENSOR, Form
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Gap, Role
from tracemodel.measure import device
from tracemodel.measure.budget import KEEPERS, Place
from tracemodel.measure.meter import Meter
from tracemodel.measure.tensors import worst_of
from tracemodel.torch_private import buffer_table, parameter_table, version_counter

_MOST_TEXTS = 4096
_MOST_SOURCES = 1 << 14
_NOT_READ = "The values of weights are not recorded by default. Trace again with params=True."
_UNINITIALIZED = "It was uninitialized memory, whose content means nothing."
_MADE_IN_CALL = "This buffer was made, and may have been changed, during the call."
_IN_FLIGHT = "It is the result of an asynchronous collective that was not seen to complete."
# Enums are slow to look up and to do arithmetic on, and these are needed for every call.
_INPUT, _OUTPUT, _WITHIN = Role.INPUT.value, Role.OUTPUT.value, Place.WITHIN
_TRAINING, _GRAD_ENABLED = CallFlag.TRAINING.value, CallFlag.GRAD_ENABLED.value
_AUTOCAST_FLAGS = {
    torch.float16: CallFlag.AUTOCAST_FLOAT16.value,
    torch.bfloat16: CallFlag.AUTOCAST_BFLOAT16.value,
}

_Named = Iterable[tuple[str, Tensor]]


class Recorder(Hook):
    """The first hook of its `session`, but for a window. The others rely on what it notes."""

    def __init__(
        self, log: Log, options: Options, models: Sequence[nn.Module], variables: Variables
    ) -> None:
        self.session = Session(self, operators=options.ops, log=log)
        self._keeper = KEEPERS[options.keep](log, options.memory)
        self.meter = Meter(log, self._keeper)
        self.weight_search = WeightSearch(log, self.meter)
        self._log = log
        self._options = options
        self._naming = Naming(models, variables)
        self._coverage = Coverage(log, options)
        self._selection = Selection(log, options, self._coverage)
        self._stacks = StackRecorder(log)
        # A cycle would keep the copies until the next full garbage collection.
        sources_of = partial(Recorder._sources_of, weakref.proxy(self))
        self._causes = CauseSearch(
            log, self._stacks, self.meter, self._naming.modules_by_site, sources_of
        )
        self._causes.live_outputs = partial(Recorder._live_outputs, weakref.proxy(self))
        self._failures = FailureRecorder(log, self._stacks, self.meter, self._causes)
        self._transfers = ops.Transfers()
        self._outside = RunningCall(self.session, None, (), {}, None, False, None, 0)
        """Stands for the code around the outermost calls; its step is that of the last one."""
        self._inferred: dict[int, RunningCall] = {}
        """For each thread, the innermost direct `forward` that was running at its last call.

        These stay off the thread's stack, since no frame of ours is there to take them off again.
        """
        self._older_forwards = {frame for frame, _ in running_forwards(sys._getframe())}
        self._replicas_running: set[Member] = set()
        """The models of which a replica has begun since `DataParallel` was last called."""
        self._sources: dict[tuple[object, ...], tuple[weakref.ref[Any], int]] = {}
        """By where and how a tensor lies in memory: its storage, and the call that returned it."""
        self._unread_weights: dict[tuple[object, ...], int] = {}
        """The values of plain parameters, by what is quickest to ask of them."""
        self._lone_tensor = log.forms.add(TENSOR)
        self._lone_inputs: dict[ParameterNames, tuple[str, int]] = {}
        """The name and the form of a call's input, when that is one positional tensor."""
        self._started, log.is_running = time.time(), True
        if options.grads:
            self._causes.gradients = GradientRecorder(log, self.meter, self.session)
            self.session.hooks.append(self._causes.gradients)
        self.training = TrainingRecorder(log, self.meter, self.session, self._naming, self._stacks)
        step = partial(getattr, self._outside, "step")
        self.loop_faults = LoopFaults(
            log, self.meter, self.session, self._stacks, self.training, self._causes.gradients, step
        )
        self.session.loop_hooks += [self.training, self.loop_faults]
        self.window: Window | None = None
        if options.evicts:
            parts = self._naming, self._selection, self._coverage, self.training
            self.window = Window(log, options, self.meter, *parts)
            # It acts before a call gets its row, and after all the others at the end.
            self.session.hooks.insert(0, self.window)
        log.hold(self)
        self._note_process()

    def enter(self, call: RunningCall) -> None:
        if self._transfers.pending:
            self._add_arrivals(self._transfers.settled((call.args, call.kwargs)))
        in_backward = torch_private.graph_task() != -1
        if call.parent is None and not (in_backward or call.inferred_from):
            call.parent = self._infer_forwards(call.caller)
        around = call.parent or self._outside
        around.has_children = True
        call.inside, call.step = around.inside, around.step
        call.nearest, call.anchor = around.nearest, around.anchor
        if in_backward or around.skipped:
            # Activation checkpointing runs modules again: that is neither a step nor a failure.
            call.skipped = True
        if in_backward:
            return
        if call.is_operator:
            self._enter_operator(call, around)
            return
        module = call.subject
        member = around.member and around.member.model.members.get(id(module))
        if member is None or member.reference() is not module:
            member = self._find_member(call, around)
            if member is None:
                return
        call.member = member
        if member.site == NONE:
            self._selection.prepare(member, module)
        if around.inferred_from or not around.inside:
            call.outermost = True
            if not around.inside:
                self._begin_step(call, member)
        ordinal = member.count.calls
        member.count.calls = ordinal + 1
        if member.selected and not call.skipped:
            self._record_entry(call, member.site, ordinal, member.kind.parameter_names)

    def exit(self, call: RunningCall) -> None:
        if call.is_offloaded:
            self._add_offloaded(call)
        if call.error is not None:
            self._failures.left_call(call, call.error, self._outside)
        elif call.is_operator:
            self._exit_operator(call)
        else:
            if self._transfers.pending:
                self._add_arrivals(self._transfers.settled(call.output))
            if call.row != NONE and call.member is not None:
                if call.is_lazy or call.member.kind.is_fusable:
                    self._add_late_facts(call)
                if type(call.output) is Tensor:
                    self._log.calls.new_cells.append((call.row, "output_form", self._lone_tensor))
                    outputs: _Named = (("output", call.output),)
                else:
                    outputs = self._flatten_result(call, call.output)
                place = Place.OUTERMOST_OUTPUT if call.outermost else _WITHIN
                call.outputs = self._add_slots(call.row, _OUTPUT, outputs, place)
                for seen in call.inputs:
                    if seen[3] is not None and seen[3] != version_counter(seen[2]):
                        self.weight_search.note_written_input(call, seen)
        if call.outermost:
            self.meter.collect()
            if self.meter.is_waiting:
                self._log.catch_up = self._catch_up
            self.weight_search.end_step(call.member)
            self.training.end_forward(call)

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        if not self._options.grads:
            self._coverage.left_out_gradients()
        is_outermost = not torch_private.in_backward()
        if is_outermost:
            self._failures.of_backward = None
        try:
            return run()
        except RuntimeError as error:
            function = "backward" if kwargs.get("accumulate_grad") else "autograd.grad"
            self.session.guarded(self._failures.left_backward, error, args[0], function)
            raise
        finally:
            if is_outermost:
                self.session.guarded(self._causes.note_backward, args[0], args[2])

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._causes.note_update(optimizer)

    def finish(self, error: BaseException | None) -> None:
        if error is not None:
            inferred = [call for last in self._inferred.values() for call in _chain_to(last)]
            self.session.guarded(self._failures.ended_trace, error, self._outside, inferred)
        for step in (
            lambda: self._add_arrivals(self._transfers.remaining()),
            self._note_process,
            self.meter.drain,
            self.training.end,
            self._keeper.finish,
            self._naming.finish,
            self.training.publish,
            self._coverage.finish,
            self._inferred.clear,
            self._older_forwards.clear,
        ):
            self.session.guarded(step)
        self._log.is_running, self._log.catch_up = False, None

    def _catch_up(self) -> None:
        with torch_private.no_function_modes():
            self.session.guarded(self.meter.drain)

    def renumber(self, eviction: Eviction) -> None:
        calls = eviction.calls
        sources = {
            key: (storage, calls(row))
            for key, (storage, row) in self._sources.items()
            if calls(row) != NONE and storage() is not None
        }
        unread = eviction.values.in_values(self._unread_weights)
        eviction.set(self, _sources=sources, _unread_weights=unread, _lone_inputs={})
        pending = [one for one in self._transfers.pending if calls(one.row) != NONE]
        eviction.set(self._transfers, pending=eviction.of(pending))
        inferred = [call for last in self._inferred.values() for call in _chain_to(last)]
        for call in (self._outside, *inferred):
            row, nearest, raised = calls(call.row), calls(call.nearest), call.raised
            eviction.set(call, row=row, nearest=nearest, raised=eviction.raised(raised))

    def _note_process(self) -> None:
        """The process group may begin or end within the trace, so this is asked at both ends."""
        self._log.span = self._started, time.time()
        self.session.guarded(note_environment, self._log)
        if self._note_rank() and self._log.world_size > 1:
            self.session.guarded(note_position, self._log)

    def _note_rank(self) -> bool:
        """Whether there is a process group. A whole script has one only between those ends."""
        distributed, log = torch.distributed, self._log
        if has_group := distributed.is_available() and distributed.is_initialized():
            log.rank, log.world_size = distributed.get_rank(), distributed.get_world_size()
        return has_group

    def _find_member(self, call: RunningCall, around: RunningCall) -> Member | None:
        """For a module that is no known part of the running model. `None` if it is not traced."""
        module = call.subject
        member = self._naming.find(module, around.member, call.caller)
        if member is None:
            if modules.is_transparent(module):
                call.member, call.is_wrapper = around.member, True
            else:
                self._coverage.left_out_model()
            if isinstance(module, nn.DataParallel):
                self._naming.expect_replicas(module)
                self._replicas_running.clear()
        return member

    def _begin_step(self, call: RunningCall, member: Member) -> None:
        is_replica = self._naming.original_of(call.subject) is not None
        joins_step = is_replica and member in self._replicas_running
        if is_replica:
            self._replicas_running.add(member)
        if not member.count.calls:
            self._log.sites[member.site].method = running_method(member.model, call.caller)
            self._note_rank()
        member.count.extra_replicas += joins_step
        call.step = self._outside.step = member.count.calls - member.count.extra_replicas
        self.training.iterations.note_call(call.caller)
        call.inside, call.skipped = True, not self._selection.takes_step(call.step)
        self._causes.is_step_skipped = call.skipped
        if call.skipped:
            self._coverage.left_out_step()
        elif self.window is not None and not self.window.takes(call.step):
            call.skipped = True
            self._coverage.left_out_iteration()
        if not joins_step:
            self.weight_search.begin_step()
            self._coverage.begin_step()
        if not (joins_step or call.skipped):
            self.meter.begin_step(member.site)
        if len(self._sources) > _MOST_SOURCES:
            self._sources = {
                key: source for key, source in self._sources.items() if source[0]() is not None
            }

    def _infer_forwards(self, caller: FrameType | None) -> RunningCall | None:
        """Open a call for each `forward` that was called directly and that we did not see begin."""
        last = self._inferred.pop(threading.get_ident(), None)
        known, call = {opened.inferred_from: opened for opened in _chain_to(last)}, None
        for frame, module in running_forwards(caller):
            if frame not in self._older_forwards:
                call = known.get(frame) or self._open_inferred(module, frame, call)
        if call is not None:
            self._inferred[threading.get_ident()] = call
        return call

    def _open_inferred(
        self, module: nn.Module, frame: FrameType, parent: RunningCall | None
    ) -> RunningCall:
        call = RunningCall(self.session, module, (), {}, parent, False, frame.f_back or frame, 0)
        call.inferred_from = frame
        self.enter(call)
        call.outermost, call.anchor, call.weights = False, (0, NONE), ()
        if call.row != NONE:
            self._add_flag(call.row, CallFlag.INFERRED)
        return call

    def _enter_operator(self, call: RunningCall, around: RunningCall) -> None:
        member = call.member = around.member
        if member is None:
            # Outside every module, or else inside one that is not traced.
            is_loose = around is self._outside or (around.is_wrapper and not around.inside)
            call.outermost = is_loose
            if is_loose:
                self.training.iterations.note_operator(call.caller)
            wanted = is_loose and not self._options.include
            wanted = wanted and self._selection.takes_step(call.step)
            wanted = wanted and (self.window is None or self.window.takes(call.step))
        else:
            wanted = member.selected
        if wanted and not call.skipped:
            site, count = self._selection.operator_site(call.subject, member)
            count.calls += 1
            self._record_entry(call, site, count.calls - 1, call.subject.parameter_names)

    def _exit_operator(self, call: RunningCall) -> None:
        """Add the call's outputs, unless they have yet to arrive."""
        operator, output = call.subject, call.output
        if call.row == NONE:
            return
        outputs = self._flatten_result(call, operator.written(call.args, call.kwargs, output))
        work = output if operator.is_collective and hasattr(output, "is_completed") else None
        if work is not None or operator.is_functional_collective:
            self._transfers.pending.append(ops.Transfer(call.row, dict(outputs), work))
        else:
            why_unread = _UNINITIALIZED if operator.is_uninitialized else None
            call.outputs = self._add_slots(call.row, _OUTPUT, outputs, None, why_unread)

    def _record_entry(
        self, call: RunningCall, site: int, ordinal: int, names: ParameterNames
    ) -> None:
        """Add the call's row, inputs and weights."""
        calls, subject, args = self._log.calls, call.subject, call.args
        row = calls.packed + len(calls.new_rows)
        if row >= self._options.max_calls:
            self._coverage.reached_max_calls()
            return
        lone = len(args) == 1 and type(args[0]) is Tensor and self._lone_inputs.get(names)
        inputs: _Named
        if lone and not call.kwargs:
            form, flags, inputs = lone[1], 0, ((lone[0], args[0]),)
        else:
            form, flags, inputs = self._flatten_arguments(call, names)
        if not call.is_operator and getattr(subject, "training", False):
            flags |= _TRAINING
        if torch.is_grad_enabled():
            flags |= _GRAD_ENABLED
        if torch_private.is_cuda_initialized() or torch_private.is_any_autocast_enabled():
            flags |= _precision_flags(call, inputs)
        stack = self._stacks.record(call.caller, call.anchor)
        calls.new_rows.append((site, call.nearest, ordinal, call.step, flags, stack, form, NONE))
        call.row = call.nearest = row
        call.anchor = call.frame, stack
        if call.is_operator:
            call.inputs = self._add_slots(row, _INPUT, inputs, None)
            return
        place = Place.OUTERMOST_INPUT if call.outermost else _WITHIN
        call.inputs = self._add_slots(row, _INPUT, inputs, place)
        has_holders = call.member is not None and call.member.has_holders
        if has_holders or len(parameter_table(subject)) or len(buffer_table(subject)):
            self._add_weights(call, has_holders)

    def _add_weights(self, call: RunningCall, has_holders: bool, *, is_late: bool = False) -> None:
        """Lazy and offloaded weights wait until the call has made or fetched them."""
        module, slots = call.subject, self._log.slots
        weights = modules.weights_of(module, holders=has_holders)
        for _, _, tensor in () if is_late else weights:
            if type(tensor) is not nn.Parameter and nn.parameter.is_lazy(tensor):
                call.is_lazy = True
                return
            if tensor.is_meta and modules.has_loader(module):
                call.is_offloaded = True
                on_forward(call, partial(self.session.guarded, self._add_offloaded, call))
                return
        call.weights, is_fleeting = [], call.member is not None and call.member.model.is_offloaded
        for role, name, tensor in weights:
            if self._options.params or (is_fleeting and _is_spoiled(tensor)):
                value = self._measure_weight(call, role, tensor)
            elif type(tensor) is not nn.Parameter or tensor.is_nested:
                value = self.meter.describe(tensor, _NOT_READ)
            else:
                look = tensor.shape, tensor.dtype, tensor.device, tensor.layout
                if (value := self._unread_weights.get(look, NONE)) == NONE:
                    value = self._unread_weights[look] = self.meter.describe(tensor, _NOT_READ)
            call.weights.append((slots.packed + len(slots.new_rows), name, tensor, None))
            cells = call.row, role, self._log.names.add(name), value, NONE, NONE
            slots.new_rows.append((*cells, tensor.requires_grad))

    def _measure_weight(self, call: RunningCall, role: Role, tensor: Tensor) -> int:
        if call.is_lazy and role is Role.BUFFER:
            return self.meter.describe(tensor, _MADE_IN_CALL)
        return self.meter.measure(tensor, _WITHIN)

    def _add_offloaded(self, call: RunningCall) -> None:
        if call.is_offloaded and call.member is not None:
            with torch_private.no_function_modes():
                self._add_weights(call, call.member.has_holders, is_late=True)
        call.is_offloaded = False

    def _add_late_facts(self, call: RunningCall) -> None:
        module = call.subject
        if call.is_lazy and call.member is not None:
            self._add_weights(call, call.member.has_holders, is_late=True)
        could_show_more = self._options.ops or not isinstance(module, nn.MultiheadAttention)
        if not call.has_children and could_show_more and modules.may_fuse(module):
            self._add_flag(call.row, CallFlag.OPAQUE)

    def _add_slots(
        self,
        row: int,
        role: int,
        tensors: _Named,
        place: Place | None,
        why_unread: str | None = None,
    ) -> list[Seen]:
        """An operator's tensors come without a `place`, and may be weights."""
        slots, seen = self._log.slots, []
        for name, tensor in tensors:
            if place is None and isinstance(tensor, nn.Parameter) and not self._options.params:
                # Reading every weight for every operator would cost more than the model itself.
                value = self.meter.describe(tensor, _NOT_READ)
            elif why_unread is None:
                value = self.meter.measure(tensor, place or _WITHIN)
            else:
                value = self.meter.describe(tensor, why_unread)
            source, version = NONE, None
            try:
                version = None if tensor.is_inference() else version_counter(tensor)
                # A weak reference to the tensor itself would break `swap_tensors`.
                storage = tensor.untyped_storage()
                key = (
                    id(storage),
                    tensor.storage_offset(),
                    tensor.shape,
                    tensor.stride(),
                    tensor.dtype,
                )
                known = self._sources.get(key)
                if known is not None and known[0]() is storage:
                    source = known[1]
                # A later call that returned it ran within this one, and is the closer source.
                if role == _OUTPUT and source < row:
                    source = row
                    self._sources[key] = weakref.ref(storage), row
            except (RuntimeError, TypeError, ValueError):
                # It has no memory of its own, as a sparse tensor or one inside `vmap`.
                pass
            seen.append((slots.packed + len(slots.new_rows), name, tensor, version))
            cells = row, role, self._log.names.add(name), value, NONE, source, tensor.requires_grad
            slots.new_rows.append(cells)
        return seen

    def _sources_of(self, tensor: Tensor) -> list[int]:
        """The calls that last returned each view of the tensor's memory, earliest first."""
        storage = storage_of(tensor)
        sources = list(self._sources.values()) if storage is not None else []
        return sorted(call for reference, call in sources if reference() is storage)

    def _live_outputs(self) -> list[tuple[object, int]]:
        """Each storage that a call returned and that is still alive, with that call."""
        found = ((reference(), call) for reference, call in list(self._sources.values()))
        return [(storage, call) for storage, call in found if storage is not None]

    def _add_arrivals(self, arrivals: list[tuple[ops.Transfer, bool]]) -> None:
        """Add the outputs of asynchronous collectives, with their values if they are complete."""
        for transfer, is_complete in arrivals:
            why_unread = None if is_complete else _IN_FLIGHT
            self._add_slots(transfer.row, _OUTPUT, transfer.tensors.items(), _WITHIN, why_unread)

    def _add_flag(self, row: int, flag: CallFlag) -> None:
        self._log.calls.set(row, "flags", self._log.calls[row].flags | flag)

    def _flatten_arguments(
        self, call: RunningCall, names: ParameterNames
    ) -> tuple[int, int, _Named]:
        """Their form, the flags that they earn, and their tensors."""
        communicates = call.is_operator and call.subject.communicates
        args, kwargs = ops.arguments_with_group(call) if communicates else (call.args, call.kwargs)
        flat = Flattened()
        form = self._add_form(flat, flat.add_call(names.covering(len(args)), args, kwargs))
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
            self._lone_inputs[names] = next(iter(flat.tensors)), form
        if not flat.objects:
            return form, 0, flat.tensors.items()
        if not call.outermost:
            self._coverage.passed(flat.objects)
        return form, CallFlag.STATEFUL.value * flat.stateful, flat.tensors.items()

    def _flatten_result(self, call: RunningCall, result: object) -> _Named:
        """Note the result's form, and give its tensors."""
        if type(result) is Tensor:
            self._log.calls.new_cells.append((call.row, "output_form", self._lone_tensor))
            return (("output", result),)
        flat = Flattened()
        form = self._add_form(flat, flat.add("output", result))
        self._log.calls.new_cells.append((call.row, "output_form", form))
        if flat.objects and call.outermost and not call.is_operator:
            self._coverage.returned(flat.objects, self._log.site_of(call.row))
        return flat.tensors.items()

    def _add_form(self, flat: Flattened, form: Form) -> int:
        if flat.cut_short:
            self._log.gaps[Gap.TOO_MANY_ITEMS] = "the end of a very long argument or result"
            self._log.notify(
                f"An argument or result has over {MOST_ITEMS:,} items or {DEEPEST} levels. "
                "The tensors past that were not recorded."
            )
        if flat.texts and len(self._log.texts) < _MOST_TEXTS:
            self._log.texts.update(itertools.islice(flat.texts.items(), _MOST_TEXTS // 64))
        return self._log.forms.add(form)


def _chain_to(call: RunningCall | None) -> Iterator[RunningCall]:
    """Outermost first."""
    if call is not None:
        yield from _chain_to(call.parent)
        yield call


def _is_spoiled(weight: Tensor) -> bool:
    """Asked at each call of an offloaded weight, which is gone when the others are searched."""
    with torch_private.no_dispatch():
        return bool(worst_of(weight))


def _precision_flags(call: RunningCall, inputs: _Named) -> int:
    """Those of autocast and of TF32."""
    flags = 0
    if torch_private.is_any_autocast_enabled():
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "xpu")):
            flags |= _AUTOCAST_FLAGS.get(torch.get_autocast_dtype(kind), 0)
    weights = () if call.is_operator else parameter_table(call.subject).items()
    for _, tensor in itertools.chain(inputs, weights):
        if tensor is not None and tensor.is_cuda:
            return flags | device.tf32_flags(tensor.device)
    return flags
