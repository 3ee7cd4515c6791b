"""`Call.zoom()`: a replay under a trace of its own, which records operators.

If a NaN or Inf gradient was born in the call, `Backward` runs its backward pass too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.naming import Model
from tracemodel.findings.messages import cite
from tracemodel.findings.model import verdict_of
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BackwardFault, Frame, Gap, Role
from tracemodel.replay.modes import Modes
from tracemodel.replay.rerun import Replay, outputs_of, rerun
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.tensors import with_grad
from tracemodel.replay.verify import verified_visit

if TYPE_CHECKING:
    from tracemodel.api.trace import Trace
    from tracemodel.api.tracing import Tracing

_OTHER_OUTCOME = (
    "This run of the call ended otherwise than the recorded one: "
    "its weights or code have changed, or it is not deterministic."
)
_UNPATCHED = "This shows the call's own output, which the patch replaced afterwards."
_STAND_INS = (
    "The gradient of the call's output was not kept, so this backward pass began with a constant "
    'in its place. For the recorded gradients, trace again with keep="all".'
)
_OF_THE_LOOP = "the loss, the backward pass and the update, where the NaN or Inf was found"
_OF_THE_CRASH = "the loss and the backward pass, where the exception was raised"
_MOST_CANDIDATES = 3


def zoom(recording: Recording, row: int, trace: Callable[..., Tracing]) -> Trace:
    """`trace` is `tracemodel.trace`, which lies above this package."""
    original, models = recording.log, models_around(recording, row)
    faults = faults_within(original, row)
    inner = [fault for fault in faults if not fault.outside]

    def record(call: Replay) -> tuple[Trace, bool, str | None]:
        """Also returns whether the backward pass had stand-ins, and how it failed if it did."""
        owners = [owner for model in models if (owner := model.reference()) is not None]
        backward = Backward(call) if inner else None
        tracing = trace(*owners, ops=True, memory=recording.memory, params=recording.params)
        try:
            run = tracing.start()
            assert run._recording is not None
            run._recording.updates.inherited = _kept_weights(call)
            try:
                output = rerun(call) if backward is None else backward.run_forward()
            except ReplayError:
                raise
            except Exception as error:
                tracing.stop(error)
                return run, False, None
            obstacle = None if backward is None else _run_backward(backward, output)
            return run, backward is not None and backward.has_stand_ins, obstacle
        finally:
            tracing.stop()

    (run, has_stand_ins, obstacle), caveat = verified_visit(recording, row, record)
    log = run._log
    place_like(run, original, row, models)
    was_cut_short = row in original.failures and original.failures[row].interrupt
    differs = bool(log.calls) and not was_cut_short and _outcome(log, 0) != _outcome(original, row)
    if differs:
        is_patched = (row, Role.OUTPUT) in recording.patches
        log.notify(_UNPATCHED if is_patched else caveat or _OTHER_OUTCOME)
    if has_stand_ins:
        log.notify(_STAND_INS)
    # A call that runs a loop of its own, as an inner optimization does, has stacks that moved.
    log.loop_faults[:] = [replace(fault, stack=NONE) for fault in log.loop_faults]
    _keep_recorded_faults(log, inner, differs=differs)
    if faults and not log.backward_faults:
        fault = (inner or faults)[0]
        reason = _why_not_found(fault, obstacle, differs=differs, has_stand_ins=has_stand_ins)
        log.gaps[Gap.BACKWARD] = reason + _candidates(log, original, fault)
        log.notify(f"The backward pass did not show the operator: {log.gaps[Gap.BACKWARD]}.")
    elif not faults and any(
        is_call_within(original, fault.call, row) for fault in original.loop_faults
    ):
        # The call is only the nearest to that finding, so its being clean clears nothing.
        log.gaps.setdefault(Gap.SELECTION, _OF_THE_LOOP)
    elif row not in original.failures and any(
        crash.cause and is_call_within(original, crash.cause.call, row)
        for crash in original.explained
    ):
        log.gaps.setdefault(Gap.SELECTION, _OF_THE_CRASH)
    return run


def _kept_weights(call: Replay) -> dict[int, Tensor]:
    """Those that the call runs with, and that the calls of its zoom need to run again in turn."""
    is_module = isinstance(call.subject, nn.Module)
    own = call.subject.parameters() if is_module else call.arguments.tensors().values()
    used = set(map(id, own))
    return {key: twin for key, twin in call.changes.twins.items() if id(twin) in used}


def models_around(recording: Recording, row: int) -> list[Model]:
    """The call's own model first, then the others that ran in its step. Empty for an operator."""
    log = recording.log
    sites = [log.calls[call].site for call in (row, *recording.rows_with(row))]
    models = [recording.modules[site][1] for site in sites if site in recording.modules]
    return list(dict.fromkeys(models)) if log.site_of(row).kind == "module" else []


def place_like(run: Trace, original: Log, row: int, models: list[Model]) -> None:
    """Give the new trace the model names, paths, step, iteration and stack of the original."""
    log, site, call = run._log, original.site_of(row), original.calls[row]
    names = {id(model.reference()): model.sites[0].model for model in models}
    assert run._recording is not None
    for model in {model for _, model in run._recording.modules.values()}:
        for own in model.sites:
            own.model = names.get(id(model.reference()), own.model)
    if site.kind == "op":
        for operator in log.sites:
            operator.model, operator.path = site.model, site.path
    log.zoomed_iteration = original.zoomed_iteration
    if original.training.starts and log.zoomed_iteration is None:
        log.zoomed_iteration = original.iteration_of(row)
    for number in range(len(log.calls)):
        log.calls.set(number, "step", call.step)
    if log.calls:
        log.calls.set(0, "ordinal", call.ordinal)
    _continue_stacks(log, original.frames_of(call.stack))


def _continue_stacks(log: Log, recorded: list[Frame]) -> None:
    """Put the `recorded` call's frames in the place of those of whoever asked for the zoom."""
    start = log.calls[0].stack if log.calls else NONE
    old = [log.stacks[stack] for stack in range(len(log.stacks))]
    old_lines, empty = log.lines, Log()
    log.stacks, log.lines = empty.stacks, list(reversed(recorded))
    top = NONE
    for line in range(len(recorded)):
        top = log.stacks.append(top, line)
    moved, lines = {start: top}, dict[int, int]()
    for stack, (caller, line) in enumerate(old):
        if caller in moved:
            if line not in lines:
                lines[line] = len(log.lines)
                log.lines.append(old_lines[line])
            moved[stack] = log.stacks.append(moved[caller], lines[line])
    for row in range(len(log.calls)):
        log.calls.set(row, "stack", moved.get(log.calls[row].stack, top))
    for row, failure in log.failures.items():
        log.failures[row] = replace(failure, stack=moved.get(failure.stack, top))


def _outcome(log: Log, row: int) -> tuple[object, ...]:
    failure, outputs = log.failures.get(row), log.values_of(row, Role.OUTPUT).values()
    return failure and failure.type, [log.values[value].fingerprint for value in outputs]


def _run_backward(backward: Backward, output: object) -> str | None:
    try:
        backward.run(output)
    except Exception as error:
        message = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        return f"{type(error).__name__}: {message}"
    return None


def _keep_recorded_faults(log: Log, recorded: list[BackwardFault], *, differs: bool) -> None:
    """Other faults would be those of a stand-in, or of weights that have changed since."""
    nodes = {fault.node for fault in recorded}
    log.backward_faults[:] = [
        fault
        for fault in log.backward_faults
        if fault.node in nodes
        and fault.call != NONE
        and not (differs and _met_nan(log, fault.call))
    ]


def _met_nan(log: Log, row: int) -> bool:
    values = log.values_of(row, Role.INPUT, Role.OUTPUT).values()
    return any(log.values[value].nan > 0 for value in values)


def _why_not_found(
    fault: BackwardFault, obstacle: str | None, *, differs: bool, has_stand_ins: bool
) -> str:
    if fault.outside:
        return (
            f"{fault.node} made it outside the recorded calls, such as in the loss. "
            "Trace again with ops=True"
        )
    if differs:
        cause = "the call no longer gives the recorded output, as after an optimizer's step"
    elif obstacle is not None:
        cause = f"the call's backward pass cannot run alone ({obstacle})"
    elif has_stand_ins:
        cause = "the gradient of the call's output was not kept"
    else:
        cause = "the call's backward pass gives finite gradients when it runs alone"
    return f"{cause}. Trace again with ops=True. In the recorded run, {fault.node} made it"


def _candidates(log: Log, original: Log, fault: BackwardFault) -> str:
    """The lines of the operators that the fault's node is named after."""
    site, lines = original.site_of(fault.call), dict[str, None]()
    for row in () if fault.outside else range(len(log.calls)):
        operator = log.site_of(row)
        is_named = fault.node.lower().startswith(operator.type.replace("_", "") + "backward")
        if is_named and operator.kind == "op" and operator.path == site.path:
            frames = log.frames_of(log.calls[row].stack)
            lines |= dict.fromkeys(cite(log, f"{operator.type} at", frames))
    shown = [line.rstrip(".") for line in lines][:_MOST_CANDIDATES]
    return f", which belongs to {' or to '.join(shown)}" if shown else ""


def faults_within(log: Log, row: int) -> list[BackwardFault]:
    """The faults of the call and the calls in it, unless they only follow from a forward NaN."""
    faults = [fault for fault in log.backward_faults if is_call_within(log, fault.call, row)]
    causes = verdict_of(log).findings if faults else []
    sites = {log.calls[cause.call].site for cause in causes if cause.kind == "nonfinite_grad"}
    return [fault for fault in faults if fault.is_cause and log.calls[fault.call].site in sites]


def is_call_within(log: Log, call: int, outer: int) -> bool:
    return call != NONE and outer in (call, *log.ancestors_of(call))


class Backward:
    """Runs one call forward and backward. Making it cuts the inputs off from earlier layers."""

    def __init__(self, call: Replay) -> None:
        self.has_stand_ins = False
        """Whether the gradient of an output was not kept, and is filled with its largest value."""
        self.seeds: dict[str, Tensor] = {}
        """The gradients that the outputs receive."""
        self._log, self._row, self._call = call.recording.log, call.rows[0], call
        self._names: dict[int, str] = {}
        if isinstance(call.subject, nn.Module):
            self._names = {id(weight): name for name, weight in call.subject.named_parameters()}
        self._first_node = torch_private.next_node_number()
        with torch_private.no_function_modes():
            self._detach_inputs()

    def run_forward(self) -> Any:
        """Within a checkpoint, the call would make no graph, or one that reruns its neighbours."""
        __tracebackhide__ = True
        keeping = torch.autograd.graph.saved_tensors_hooks(_detached, lambda tensor: tensor)
        with torch.enable_grad(), keeping:
            return rerun(self._call)

    def run(self, output: object) -> dict[str, Tensor]:
        """The gradients of the inputs and weights, by name. No `.grad` is written to."""
        call = self._call
        with torch_private.no_function_modes():
            tensors = outputs_of(call, output)
            outputs = {name: tensor for name, tensor in tensors.items() if tensor.requires_grad}
            with torch_private.no_dispatch():
                self.seeds = self._seeds(outputs)
            roots = [outputs[name] for name in self.seeds]
            if not (leaves := self._leaves_of(roots)):
                return {}
            with ExitStack() as stack:
                for device, _ in Modes.now().autocast:
                    stack.enter_context(torch.autocast(device, enabled=False))
                # The graph stays, since the call may have reached into one of the user's.
                gradients = torch.autograd.grad(
                    roots, leaves, list(self.seeds.values()), retain_graph=True, allow_unused=True
                )
        return {
            self._names.get(id(leaf), f"leaf_{position}"): gradient
            for position, (leaf, gradient) in enumerate(zip(leaves, gradients, strict=True))
            if gradient is not None
        }

    def _detach_inputs(self) -> None:
        arguments, had_graph = self._call.arguments, torch.is_grad_enabled()
        aliases: dict[int, Tensor] = {}
        for name, tensor in arguments.tensors().items():
            if isinstance(tensor, nn.Parameter):
                self._names.setdefault(id(tensor), name)
            elif tensor.requires_grad or (tensor.is_floating_point() and not had_graph):
                if id(tensor) not in aliases:
                    leaf = tensor.detach().requires_grad_()
                    self._names[id(leaf)] = name
                    with torch.enable_grad():
                        aliases[id(tensor)] = with_grad(leaf, leaf)
                arguments.replace(name, aliases[id(tensor)])

    def _seeds(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        log, values = self._log, {}
        for slot in log.slots_of(self._row, Role.OUTPUT):
            name, grad = log.names[log.slots[slot].name], log.grad_of(slot)
            if name in outputs and grad != NONE:
                values[name] = log.slots[grad].value
        # The gradient of logits is itself a result of the loss that the call also returns.
        is_bad = log.non_finite_values()
        values = {name: value for name, value in values.items() if not is_bad[value]} or values
        if not values:
            self.has_stand_ins = True
            return {name: torch.ones_like(tensor) for name, tensor in outputs.items()}
        distinct = {id(outputs[name]): name for name in values}
        return {name: self._seed(values[name], outputs[name]) for name in distinct.values()}

    def _seed(self, value: int, output: Tensor) -> Tensor:
        try:
            return self._log.materialize(value).to(output.device)
        except TensorUnavailable:
            self.has_stand_ins, summary = True, self._log.summary_of(value)
            largest = max(summary.min, summary.max, key=abs)
            return torch.full_like(output, largest if math.isfinite(largest) else 1.0)

    def _leaves_of(self, roots: Iterable[Tensor]) -> list[Tensor]:
        """The leaves that the call's own nodes lead to."""
        waiting: list[Any] = [root.grad_fn for root in roots]
        seen, leaves = set(), []
        while waiting:
            if (node := waiting.pop()) is None or node in seen:
                continue
            seen.add(node)
            if not torch_private.is_custom_node(node) and hasattr(node, "variable"):
                leaves.append(node.variable)
            elif torch_private.node_number(node) >= self._first_node:
                waiting += [following for following, _ in node.next_functions]
        return leaves


def _detached(tensor: Tensor) -> Tensor:
    with torch_private.no_function_modes():
        return tensor.detach()
