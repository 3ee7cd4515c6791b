"""Prepares each forward pass for a backward pass that may follow."""

from __future__ import annotations

import bisect
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tracemodel.capture import elements, torch_private
from tracemodel.capture.backward import BackwardPass
from tracemodel.capture.flattening import tensors_in
from tracemodel.capture.guard import Guard
from tracemodel.capture.invocation import Invocation, OpenCall, Seen
from tracemodel.capture.patching import Patches
from tracemodel.capture.tape import Graphless, Tape, leave_note
from tracemodel.capture.values import ValueRecorder
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE


class GradientRecorder:
    def __init__(self, log: Log, values: ValueRecorder, guard: Guard) -> None:
        self._log = log
        self._values = values
        self._guard = guard
        self._key = f"tracemodel-{uuid.uuid4().hex}"
        self._graphless: list[Graphless] = []
        self._cursor = (NONE, 0)
        """The node that is recomputing, and how far into `_graphless` it has come."""
        self._pass: BackwardPass | None = None

    def entered(self, invocation: Invocation, call: OpenCall) -> None:
        if call.skipped:
            if torch_private.in_backward():
                self._enter_recomputation(invocation, call)
            return
        if call.tape is None and not (
            torch.is_grad_enabled() or torch_private.in_custom_function()
        ):
            return
        tape = call.tape = call.tape or Tape()
        tape.mark(call.nearest)
        if call.row != NONE and not invocation.is_operator and torch_private.in_custom_function():
            number = torch_private.next_node_number()
            call.original = Graphless(number, id(invocation.subject), call.row, tape, {})
            self._graphless.append(call.original)

    def left(self, invocation: Invocation, call: OpenCall, output: object) -> None:
        tape = call.tape
        if tape is None:
            return
        outputs = call.outputs
        if call.skipped:
            outputs = self._recomputed_outputs(call, output)
        elif call.original is not None:
            call.original.outputs.update({seen.name: seen.slot for seen in outputs})
        elif call.row == NONE and call.outermost:
            # Without a slot, the note still tells that this tape takes part in a pass.
            outputs = [Seen(NONE, name, tensor) for name, tensor in tensors_in(output).items()]
        for seen in (*call.weights, *outputs):
            if seen.tensor.requires_grad:
                leave_note(seen.tensor, seen.slot, tape, self._key)
        is_own = call.row != NONE or call.original is not None
        tape.mark(self._log.calls[call.nearest].parent if is_own else call.nearest)
        if call.outermost:
            tape.mark(NONE)

    @contextmanager
    def watch(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> Iterator[Callable[[Any], None]]:
        """Hook the graph for one run of the engine, and no longer."""
        outer = self._pass if torch_private.in_backward() else None
        reentrant = bool(self._graphless)
        backward = outer or BackwardPass(self._log, self._values, self._guard, self._key, reentrant)
        hooks = Patches()

        def report(gradients: Any) -> None:
            if outer is None and not keywords.get("accumulate_grad"):
                backward.run(backward.take_results, arguments[4], gradients)

        try:
            self._pass = backward
            backward.run(backward.hook, arguments[0], hooks)
            yield report
        finally:
            self._pass = outer
            try:
                hooks.undo()
            finally:
                hooks.undo()
            if outer is None:
                self._cursor = (NONE, 0)
                backward.run(backward.finish)

    def _enter_recomputation(self, invocation: Invocation, call: OpenCall) -> None:
        original = None if invocation.is_operator else self._original_of(invocation.subject)
        if original is None or self._pass is None:
            return
        tape = call.tape = call.tape or Tape()
        call.original, call.nearest = original, original.row
        tape.mark(original.row)
        self._pass.include(original.tape)

    def _original_of(self, module: object) -> Graphless | None:
        """A checkpoint's node is made just before the calls that it will repeat, in their order."""
        node = torch_private.running_node()
        if node is None or not self._graphless or not torch_private.is_custom_node(node):
            return None
        number = torch_private.node_number(node)
        start = self._cursor[1]
        if self._cursor[0] != number:
            start = bisect.bisect_right(self._graphless, number, key=lambda one: one.node_number)
        for position in range(start, len(self._graphless)):
            original = self._graphless[position]
            if original.module == id(module):
                self._cursor = number, position + 1
                return original
        return None

    def _recomputed_outputs(self, call: OpenCall, output: object) -> list[Seen]:
        """The original call's output slots, where the recomputation gave the same values."""
        if call.original is None:
            return []
        log, slots = self._log, call.original.outputs
        return [
            Seen(slots[name], name, tensor)
            for name, tensor in tensors_in(output).items()
            if name in slots
            and elements.fingerprint_of(tensor)
            == log.values[log.slots[slots[name]].value].fingerprint
        ]
