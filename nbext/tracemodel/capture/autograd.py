"""Records gradients, and shows each autograd node's to the search for NaN and Inf.

The `GradientRecorder` leaves notes on each forward pass's graph. A `BackwardPass` is one
`backward()` of the user's, which reads those notes. It has an `EngineRun` for itself, and one more
for each reentrant checkpoint, which calls autograd's engine again from within.
"""

from __future__ import annotations

import math
import sys
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture import optimizers
from tracemodel.capture.gradient_faults import FaultSearch, Gradients
from tracemodel.capture.hooks import Hook, RunningCall, Seen, Session
from tracemodel.capture.intercept import Undo
from tracemodel.capture.modules import frames_from, locals_of
from tracemodel.capture.pytree import tensors_in
from tracemodel.capture.tape import (
    CheckpointedCall,
    GradientSum,
    Note,
    Tape,
    graph_of,
    leave_note,
    node_of,
    notes_on,
    root_nodes,
)
from tracemodel.capture.view_gradients import WrittenViews, accumulate, added
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BackwardFault, Role
from tracemodel.measure import device, tensors
from tracemodel.measure.budget import Place
from tracemodel.measure.meter import Meter
from tracemodel.measure.norms import elements_of
from tracemodel.measure.transit import Fetched
from tracemodel.torch_private import is_forward_grad_enabled, next_node_number

_Target = tuple[Tape, int]
"""A slot that is to get a gradient, and the tape that has its total."""

_NO_EARLIER_PART = (
    "It is a sum over several backward passes, and the first part was not kept: "
    'trace again with keep="all".'
)
_ENTANGLED = (
    "It is a view whose memory was overwritten while its base was in use too, so autograd has no "
    "gradient for it alone: let the module return a clone."
)


def bad_loss_among(roots: Sequence[Any]) -> Tensor | None:
    """The first root of a backward pass that is a single number, and not a finite one."""
    losses = (root for root in roots if isinstance(root, Tensor))
    parts = ((loss, elements_of(loss)) for loss in losses if loss.requires_grad)
    single = ((loss, part) for loss, part in parts if part is not None and part.numel() == 1)
    return next((loss for loss, part in single if not math.isfinite(part.item())), None)


class BackwardPass:
    """One `backward()` or `autograd.grad` of the user's. It logs the gradients."""

    def __init__(
        self, log: Log, meter: Meter, session: Session, retains_graph: bool, search: FaultSearch
    ) -> None:
        self.search = search
        self.tapes: dict[Tape, None] = {}
        self.has_checkpoints = False
        self.last_node = sys.maxsize
        """The number of the node that ran last."""
        self._log = log
        self._meter = meter
        self._session = session
        self._retains_graph = retains_graph
        self._leaves: dict[int, list[_Target]] = defaultdict(list)
        self._leaf_sums: dict[int, Tensor] = {}
        self._sharded_leaves: dict[int, Tensor] = {}

    def guarded(self, work: Callable[..., object], *args: Any) -> None:
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            self._session.guarded(work, *args)

    def include(self, tape: Tape) -> None:
        if tape not in self.tapes:
            self.tapes[tape] = None
            for leaf, slot in tape.leaves:
                self._leaves[id(leaf)].append((tape, slot))
                # FSDP fills in a shard's gradient by itself, with no node to tell of it.
                if torch_private.is_sharded(leaf) and (leaf.grad is None or slot in tape.totals):
                    self._sharded_leaves[id(leaf)] = leaf

    def reach_leaf(self, leaf: int, gradient: Tensor, *, is_returned: bool = False) -> None:
        self.search.note_arrival(gradient)
        self._sharded_leaves.pop(leaf, None)
        # A weight that several checkpoints use gets its gradient in as many pieces. A device has
        # no room for the sums of all, so there it takes several calls of the weight's module.
        may_recur = self.has_checkpoints and not is_returned
        if may_recur and (len(self._leaves.get(leaf, ())) > 1 or not device.is_remote(gradient)):
            accumulate(self._leaf_sums, leaf, gradient)
        else:
            self._record_leaf(leaf, gradient, is_returned)

    def _record_leaf(self, leaf: int, gradient: Tensor, is_returned: bool) -> None:
        targets = self._leaves.get(leaf, [])
        self.record(targets, gradient, is_returned=is_returned)
        for tape, slot in targets[:1]:
            if slot in tape.totals:
                self.search.note_weight(slot, tape.totals[slot].row)

    def record(
        self, targets: Iterable[_Target], gradient: Tensor, *, is_returned: bool = False
    ) -> None:
        """Add the gradient to the total of each target, as `.grad` and `retain_grad` would."""
        slots, by_earlier = self._log.slots, defaultdict(list)
        for tape, slot in dict.fromkeys(targets):
            earlier = tape.totals.get(slot)
            if earlier is not None and earlier.is_returned == is_returned:
                by_earlier[slots[earlier.row].value].append((tape, slot))
            elif slot != NONE and (earlier is None or earlier.is_returned):
                by_earlier[NONE].append((tape, slot))
        for earlier_value, group in by_earlier.items():
            if self.search.suspects and any(map(self._is_of_module, group)):
                self.search.note_arrival(gradient)
            total: Tensor | None = gradient
            if earlier_value != NONE:
                total = self._sum(group[0][0].totals[group[0][1]], gradient)
            if total is None:
                self.record_unknown(group, gradient, _NO_EARLIER_PART)
            else:
                is_held = self._retains_graph and _is_plain(total)
                copy = total.to("cpu", copy=True) if is_held else None
                self._write(group, self._meter.measure(total, Place.WITHIN), copy, is_returned)

    def record_unknown(self, targets: Iterable[_Target], like: Tensor, why: str) -> None:
        self._write(targets, self._meter.describe(like, why), None, is_returned=False)

    def check(self, number: int, thread: int, made: Gradients, received: Gradients) -> None:
        self.last_node = number
        self.search.check(thread, made, received)

    def finish(self) -> None:
        for leaf, gradient in self._leaf_sums.items():
            self._record_leaf(leaf, gradient, False)
        for leaf, shard in self._sharded_leaves.items():
            if shard.grad is not None:
                self.record(self._leaves[leaf], shard.grad)
        self._meter.drain()

    def _is_of_module(self, target: _Target) -> bool:
        return self._log.site_of(self._log.slots[target[1]].call).kind == "module"

    def _sum(self, earlier: GradientSum, gradient: Tensor) -> Tensor | None:
        if not _is_plain(gradient):
            return None
        part = earlier.tensor
        if part is None:
            # A node that saves no tensors can run again although its graph was not retained.
            self._meter.drain()
            try:
                part = self._log.materialize(self._log.slots[earlier.row].value)
            except TensorUnavailable:
                return None
        return added(part.to(gradient.device), gradient)

    def _write(
        self, targets: Iterable[_Target], value: int, copy: Tensor | None, is_returned: bool
    ) -> None:
        log, shape = self._log, self._log.signature_of(value).shape
        for tape, slot in targets:
            row = log.slots[slot]
            # Under `vmap`, a Jacobian's rows are not this tensor's gradient.
            if log.signature_of(row.value).shape != shape:
                continue
            if slot in tape.totals:
                number = tape.totals[slot].row
                log.slots.set(number, "value", value)
            else:
                number = log.slots.append(row.call, Role.GRAD, row.name, value, slot)
            tape.totals[slot] = GradientSum(number, copy, is_returned)


class EngineRun:
    """The hooks of one graph task. A weight's node may also serve other tasks at the same time."""

    def __init__(self, backward: BackwardPass, key: str, runs: dict[int, EngineRun]) -> None:
        """`runs` gets this run, under the number of its graph task, once the engine has started."""
        self.backward = backward
        self._key = key
        self._runs = runs
        self._task: int | None = None
        self._reached: set[int] = set()
        self._repeated: dict[Any, int] = {}
        """For each checkpoint, how far its recomputation has come in the list of its calls."""
        self._views = WrittenViews()

    def hook(self, roots: Sequence[Any], hooks: Undo) -> None:
        notes: dict[Any, list[Note]] = {}
        # A node was made on the thread of the nearest recorded call that uses its result.
        threads: dict[Any, int] = {None: threading.get_ident()}
        for node, user in graph_of(roots):
            notes[node] = notes_on(node, self._key)
            self.backward.search.users[node] = user
            listed: list[CheckpointedCall] = node.metadata.get((self._key, CheckpointedCall), [])
            self.backward.has_checkpoints |= bool(listed)
            threads[node] = notes[node][0].tape.thread if notes[node] else threads[user]
            for note in notes[node]:
                self.backward.include(note.tape)
        if not (self.backward.tapes or self.backward.has_checkpoints):
            return
        hooks.add(lambda: self._task is None or self._runs.pop(self._task, None))
        for node in root_nodes(roots):
            hooks.add(node.register_prehook(self._begin).remove)
        self._views.survey(notes)
        for node, own in notes.items():
            self._hook_node(node, own, threads[node], hooks)

    def original_of(self, module: object) -> CheckpointedCall | None:
        """The recorded call that a checkpoint is now repeating. It repeats them in order."""
        node = torch_private.running_node()
        if node is None or not torch_private.is_custom_node(node):
            return None
        originals: list[CheckpointedCall] = node.metadata.get((self._key, CheckpointedCall), [])
        for position in range(self._repeated.get(node, 0), len(originals)):
            if originals[position].module == id(module):
                self._repeated[node] = position + 1
                return originals[position]
        return None

    def take_results(self, inputs: Sequence[Any], gradients: Gradients) -> None:
        """What `autograd.grad` returns need not pass through a node of its own."""
        for source, gradient in dict(zip(inputs, gradients, strict=True)).items():
            if gradient is None or not isinstance(source, Tensor):
                continue
            if source.is_leaf:
                self.backward.reach_leaf(id(source), gradient, is_returned=True)
                continue
            self.backward.search.note_arrival(gradient)
            notes = notes_on(node_of(source), self._key)
            own = [n for n in notes if n.result == source.output_nr and n.geometry is None]
            self._reach([note for note in own if not self._views.holds(note)], gradient)

    def finish(self) -> None:
        for note in list(self._views.unsettled.values()):
            self._settle(note)

    def _begin(self, gradients: Gradients) -> None:
        if self._task is None:
            self._task = torch_private.graph_task()
            self._runs[self._task] = self

    def _in_task(self, work: Callable[..., None], *args: Any) -> None:
        """Returns nothing, so that as a hook it leaves the gradients as they are."""
        if torch_private.graph_task() == self._task:
            self.backward.guarded(work, *args)

    def _hook_node(self, node: Any, notes: list[Note], thread: int, hooks: Undo) -> None:
        def before(work: Callable[..., None], *args: Any) -> None:
            hooks.add(node.register_prehook(partial(self._in_task, work, *args)).remove)

        def after(work: Callable[..., None], *args: Any) -> None:
            hooks.add(node.register_hook(partial(self._in_task, work, *args)).remove)

        if torch_private.is_leaf_node(node):
            before(self._at_leaf, id(node.variable))
            return
        if any(note.slot != NONE for note in notes):
            before(self._at_result, notes)
        for work, views in self._views.work_after(node):
            after(work, views)
        after(self.backward.check, torch_private.node_number(node), thread)

    def _at_leaf(self, leaf: int, gradients: Gradients) -> None:
        if gradients[0] is not None:
            self.backward.reach_leaf(leaf, gradients[0])

    def _at_result(self, notes: list[Note], gradients: Gradients) -> None:
        by_result = defaultdict(list)
        for note in notes:
            if note.geometry is not None:
                # The base comes after the view and after the writes, so the sum is complete.
                self._settle(note)
            elif self._views.holds(note):
                self._views.used_before_writes(note, gradients[note.result])
            else:
                by_result[note.result].append(note)
        for result, sharing in by_result.items():
            if (gradient := gradients[result]) is not None:
                self._reach(sharing, gradient)

    def _settle(self, note: Note) -> None:
        gradient, is_known = self._views.settle(note)
        if gradient is not None and is_known:
            self._reach([note], gradient)
        elif gradient is not None:
            self.backward.record_unknown([(note.tape, note.slot)], gradient, _ENTANGLED)

    def _reach(self, notes: list[Note], gradient: Tensor) -> None:
        targets = [(note.tape, note.slot) for note in notes if note.slot not in self._reached]
        self._reached.update(slot for _, slot in targets)
        self.backward.record(targets, gradient)


def _is_plain(gradient: Tensor) -> bool:
    is_wrapped = torch_private.is_transformed(gradient) or torch_private.is_legacy_batched(gradient)
    return type(gradient) is Tensor and not is_wrapped


class GradientRecorder(Hook):
    """Notes on the graph which slot each result belongs to, and hooks the graph for `backward`."""

    def __init__(self, log: Log, meter: Meter, session: Session) -> None:
        self.faulty_passes = self.unseen_passes = 0
        """How many had a fault of their own, and how many went through no recorded call."""
        self.overflow: BackwardFault | None = None
        """The last pass's, if it may be due to a loss scale."""
        self._scale: Fetched | None = None
        """That of the last scaled pass since an update."""
        self._log = log
        self._meter = meter
        self._session = session
        self._key = f"tracemodel-{uuid.uuid4().hex}"
        self._runs: dict[int, EngineRun] = {}
        """Those under way, on any thread, by the number of their graph task."""
        self._retained: weakref.WeakSet[Tape] = weakref.WeakSet()
        """The tapes that hold copies of gradients."""

    def enter(self, call: RunningCall) -> None:
        tape = None if call.parent is None else call.parent.tape
        # Only the forward of an `autograd.Function` and inference mode turn forward AD off.
        is_checkpointed = not is_forward_grad_enabled() and torch_private.in_custom_function()
        if call.skipped:
            call.tape = tape
            if not call.is_operator and torch_private.in_backward():
                self._enter_recomputation(call)
        elif tape is not None or is_checkpointed or torch.is_grad_enabled():
            if tape is None:
                tape = Tape()
                self._log.hold(tape)
            call.tape = tape
            tape.marks.append((next_node_number(), call.nearest))
            if is_checkpointed and call.row != NONE and not call.is_operator:
                call.original = CheckpointedCall(id(call.subject), call.row, tape, {})
                self._log.hold(call.original)
                self._list_in_checkpoint(call.original)

    def exit(self, call: RunningCall) -> None:
        tape, outputs = call.tape, call.outputs
        if tape is None:
            return
        around = NONE if call.parent is None else call.parent.nearest
        if call.skipped:
            outputs = self._recomputed_outputs(call)
            around = around if call.original is None else self._log.calls[call.nearest].parent
        elif call.original is not None:
            call.original.outputs.update({name: slot for slot, name, _, _ in outputs})
        elif call.row == NONE and call.outermost:
            # Without a slot, the note still tells that this tape takes part in a pass.
            outputs = [(NONE, *named, None) for named in tensors_in(call.output).items()]
        for slot, _, tensor, _ in (*call.weights, *outputs):
            if not tensor.requires_grad:
                continue
            if not tensor.is_leaf:
                leave_note(tensor, slot, tape, self._key)
            elif slot != NONE:
                tape.leaves.append((tensor, slot))
        tape.marks.append((next_node_number(), NONE if call.outermost else around))

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Hook the graph for one run of the engine, and no longer."""
        __tracebackhide__ = True
        roots, retains_graph = args[0], args[2]
        if any(isinstance(root, torch.Tensor) and device.is_being_captured(root) for root in roots):
            # Our kernels would become part of the CUDA graph, and a wait would ruin its capture.
            return run()
        outer = self._runs.get(torch_private.graph_task())
        if outer is None:
            search = self._search_for(roots)
            backward = BackwardPass(
                self._log, self._meter, self._session, bool(retains_graph), search
            )
        else:
            backward = outer.backward
        engine_run, hooks = EngineRun(backward, self._key, self._runs), Undo()
        try:
            backward.guarded(engine_run.hook, roots, hooks)
            gradients = run()
            if outer is None and not kwargs.get("accumulate_grad"):
                backward.guarded(engine_run.take_results, args[4], gradients)
            return gradients
        finally:
            try:
                hooks.run()
            finally:
                hooks.run()
            backward.guarded(engine_run.finish)
            if outer is None:
                backward.guarded(backward.finish)
                losses = roots if kwargs.get("accumulate_grad") else ()
                backward.guarded(self._log_faults, backward, losses)
                self._retained.update(backward.tapes if retains_graph else ())

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self._scale = None

    skipped_update = after_update

    def finish(self, error: BaseException | None) -> None:
        """The user may hold a graph, and so its tapes, for long after the trace."""
        for tape in self._retained:
            tape.totals.clear()

    def notes_on(self, node: Any) -> list[Note]:
        return notes_on(node, self._key)

    def last_node(self) -> int | None:
        """How far the latest run of the engine has come, if its graph is hooked."""
        return self._runs[max(self._runs)].backward.last_node if self._runs else None

    def _search_for(self, roots: Sequence[Any]) -> FaultSearch:
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            own = self._session.guarded(optimizers.scale_of, roots, self._meter)
        # A later pass of the iteration may go on from the scaled gradients of an earlier one.
        is_carried = own is None and self._scale is not None
        self._scale = self._scale if is_carried else own
        # Overflows are rare, and come in runs. Only then is an accelerator worth waiting for.
        waits = self.overflow is not None
        return FaultSearch(self._log, self._meter, self._scale, is_carried, waits)

    def _log_faults(self, backward: BackwardPass, losses: Sequence[Any]) -> None:
        faults = backward.search.faults(backward.tapes) if backward.tapes else []
        if faults and bad_loss_among(losses) is not None:
            faults = [replace(fault, follows_loss=True) for fault in faults]
        self._log.backward_faults += faults
        self.faulty_passes += any(fault.is_cause for fault in faults)
        self.unseen_passes += not backward.tapes
        self.overflow = next((fault for fault in faults if fault.loss_scaling), None)

    def _list_in_checkpoint(self, original: CheckpointedCall) -> None:
        """Note the call on the outermost checkpoint's node. Inner ones are not in the graph."""
        contexts = (
            locals_of(frame).get(code.co_varnames[0])
            for frame in frames_from(sys._getframe())
            if (code := frame.f_code).co_name == "forward"
            and code.co_argcount
            and code.co_varnames[0] != "self"
        )
        nodes: list[Any] = list(filter(torch_private.is_custom_node, contexts))
        if nodes:
            nodes[-1].metadata.setdefault((self._key, CheckpointedCall), []).append(original)

    def _enter_recomputation(self, call: RunningCall) -> None:
        run = self._runs.get(torch_private.graph_task())
        original = None if run is None else run.original_of(call.subject)
        if run is None or original is None or original.row == NONE:
            return
        tape = call.tape = call.tape or Tape(totals=original.tape.totals)
        call.original, call.nearest = original, original.row
        tape.marks.append((next_node_number(), original.row))
        run.backward.include(original.tape)
        if torch_private.in_custom_function():
            self._list_in_checkpoint(original)

    def _recomputed_outputs(self, call: RunningCall) -> list[Seen]:
        """The original call's output slots, where the recomputation gave the same values."""
        if call.original is None:
            return []
        log, slots = self._log, call.original.outputs
        return [
            (slots[name], name, tensor, None)
            for name, tensor in tensors_in(call.output).items()
            if name in slots
            and tensors.fingerprint_of(tensor)
            == log.values[log.slots[slots[name]].value].fingerprint
        ]
