"""Reads one backward pass: the gradients of recorded tensors, and where NaN was born."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tracemodel.capture import evidence, torch_private
from tracemodel.capture.guard import Guard
from tracemodel.capture.keeping import Place
from tracemodel.capture.patching import Patches
from tracemodel.capture.probes import Probe
from tracemodel.capture.tape import Note, Tape, notes_on
from tracemodel.capture.values import ValueRecorder
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, SOME, BackwardFault, Role, Signature, Summary

Gradients = Sequence[Tensor | None]


class _Suspect(NamedTuple):
    """A node that made, or on an accelerator may have made, a non-finite gradient."""

    name: str
    number: int
    made: Probe
    received: Probe
    value: int


class BackwardPass:
    """Covers an outermost `backward()` and the passes that checkpointing nests within it."""

    def __init__(
        self, log: Log, values: ValueRecorder, guard: Guard, key: str, reentrant: bool
    ) -> None:
        self._log = log
        self._values = values
        self._guard = guard
        self._key = key
        self._reentrant = reentrant
        self._tapes: dict[Tape, None] = {}
        self._leaf_slots: dict[int, list[int]] = defaultdict(list)
        self._leaf_sums: dict[int, Tensor] = {}
        self._view_sums: dict[int, Tensor] = {}
        self._written_views: set[int] = set()
        self._recorded: set[int] = set()
        self._sharded_leaves: list[Tensor] = []
        self._suspects: list[_Suspect] = []
        self._arrivals: list[Probe] = []

    def run(self, work: Callable[..., object], *args: Any) -> None:
        """Returns nothing, so that as a hook it leaves the gradients as they are."""
        with torch_private.without_function_modes(), torch_private.out_of_sight():
            self._guard.run(work, *args)

    def include(self, tape: Tape) -> None:
        if tape not in self._tapes:
            self._tapes[tape] = None
            for leaf, slot in tape.leaves:
                self._leaf_slots[id(leaf)].append(slot)
                # FSDP fills in a shard's gradient by itself, with no node to tell of it.
                if torch_private.is_sharded(leaf) and leaf.grad is None:
                    self._sharded_leaves.append(leaf)

    def hook(self, roots: Sequence[Any], hooks: Patches) -> None:
        nodes = {node: notes_on(node, self._key) for node in _graph_of(roots)}
        for notes in nodes.values():
            for note in notes:
                self.include(note.tape)
        if not self._tapes and not self._reentrant:
            return
        for node, notes in nodes.items():
            self._hook_node(node, notes, hooks)

    def take_results(self, inputs: Sequence[Any], gradients: Gradients) -> None:
        """What `autograd.grad` returns never reaches a node of its own."""
        for source, gradient in zip(inputs, gradients, strict=True):
            if gradient is None or not isinstance(source, Tensor):
                continue
            self._note_arrival(gradient)
            if source.grad_fn is None:
                self._record(self._leaf_slots.get(id(source), ()), gradient)
                continue
            notes = notes_on(source.grad_fn, self._key)
            own = (n.slot for n in notes if n.result == source.output_nr and n.window is None)
            self._record([slot for slot in own if slot not in self._written_views], gradient)

    def finish(self) -> None:
        for leaf, gradient in self._leaf_sums.items():
            self._record(self._leaf_slots.get(leaf, ()), gradient)
        for slot, gradient in self._view_sums.items():
            self._record([slot], gradient)
        for shard in self._sharded_leaves:
            if shard.grad is not None:
                self._record(self._leaf_slots[id(shard)], shard.grad)
        self._values.flush()
        if self._tapes and (births := self._births()):
            scaled = evidence.uses_loss_scaling(sys._getframe())
            self._log.backward_faults += [self._fault(birth, scaled) for birth in births]

    def _hook_node(self, node: Any, notes: list[Note], hooks: Patches) -> None:
        def before(work: Callable[..., None], *args: Any) -> None:
            hooks.on_undo(node.register_prehook(partial(self.run, work, *args)).remove)

        def after(work: Callable[..., None], *args: Any) -> None:
            hooks.on_undo(node.register_hook(partial(self.run, work, *args)).remove)

        if not torch_private.is_custom_node(node) and hasattr(node, "variable"):
            before(self._at_leaf, id(node.variable))
            return
        if any(note.slot != NONE for note in notes):
            before(self._at_result, notes)
        if torch_private.is_in_place_on_view(node) and (views := self._views_under(node)):
            self._written_views.update(note.slot for note in views)
            after(self._at_write, views)
        after(self._check, (node.name(), torch_private.node_number(node)))

    def _views_under(self, write: Any) -> list[Note]:
        base, result = write.next_functions[0]
        notes = [] if base is None else notes_on(base, self._key)
        return [note for note in notes if note.window is not None and note.result == result]

    def _at_leaf(self, leaf: int, gradients: Gradients) -> None:
        if (gradient := gradients[0]) is None:
            return
        self._note_arrival(gradient)
        if self._reentrant:
            # A weight that several checkpoints use gets its gradient in as many pieces.
            _accumulate(self._leaf_sums, leaf, gradient)
        else:
            self._record(self._leaf_slots.get(leaf, ()), gradient)

    def _at_result(self, notes: list[Note], gradients: Gradients) -> None:
        slots = defaultdict(list)
        for _, result, slot, window in notes:
            gradient = gradients[result]
            if window is not None:
                # The base comes after the view and after the write, so the sum is complete.
                if slot in self._view_sums:
                    self._record([slot], self._view_sums.pop(slot))
            elif slot in self._written_views and gradient is not None:
                _accumulate(self._view_sums, slot, gradient)
            else:
                slots[result].append(slot)
        for result, sharing in slots.items():
            if (gradient := gradients[result]) is not None:
                self._record(sharing, gradient)

    def _at_write(self, views: list[Note], made: Gradients, received: Gradients) -> None:
        for note in views:
            if made[0] is not None and note.window is not None:
                _accumulate(self._view_sums, note.slot, note.window.cut(made[0]))

    def _check(self, node: tuple[str, int], made: Gradients, received: Gradients) -> None:
        probe = Probe(made)
        if probe.may_be_bad:
            value = NONE if probe.bad is None else self._values.read(probe.bad, None)
            incoming = Probe(received)
            probe.bad = incoming.bad = None
            self._suspects.append(_Suspect(*node, probe, incoming, value))

    def _note_arrival(self, gradient: Tensor) -> None:
        if self._suspects:
            self._arrivals.append(Probe([gradient]))
            self._arrivals[-1].bad = None

    def _births(self) -> list[_Suspect]:
        probes = [probe for one in self._suspects for probe in (one.made, one.received)]
        Probe.settle(probes + self._arrivals)
        # A NaN that `where` or a mask drops within a module's own code harms nothing.
        if not any(arrival.may_be_bad for arrival in self._arrivals):
            return []
        bad = [one for one in self._suspects if one.made.may_be_bad]
        # The first counts even if it received one: that was passed in, or is a sum that
        # overflowed. A checkpoint's node only hands on what its inner pass made.
        return bad[:1] + [
            one for one in bad[1:] if not (one.received.may_be_bad or "Checkpoint" in one.name)
        ]

    def _record(self, slots: Sequence[int], gradient: Tensor) -> None:
        log = self._log
        slots = [slot for slot in slots if slot != NONE and slot not in self._recorded]
        if not slots:
            return
        if self._suspects and any(
            log.site_of(log.slots[one].call).kind == "module" for one in slots
        ):
            self._note_arrival(gradient)
        value = self._values.read(gradient, Place.WITHIN)
        for slot in slots:
            row = log.slots[slot]
            # Under `vmap`, a Jacobian's rows are not this tensor's gradient.
            if log.signature_of(row.value).shape == log.signature_of(value).shape:
                self._recorded.add(slot)
                log.slots.append(row.call, Role.GRAD, row.name, value, slot)

    def _fault(self, birth: _Suspect, scaled: bool) -> BackwardFault:
        name, number, made, _, value = birth
        if value == NONE:
            counts = Summary(nan=SOME) if made.has_nan else Summary(inf=SOME)
            signature = self._log.signatures.add(Signature(None, "", "", None))
            value = self._log.values.append(signature, 0, NONE, *counts)
        makers = [tape.maker_of(number) for tape in self._tapes]
        call = max(makers)
        outside = call == NONE
        if outside:
            earlier = [tape for tape in self._tapes if tape.numbers[0] <= number] or self._tapes
            call = max(min(set(tape.makers) - {NONE}, default=NONE) for tape in earlier)
        return BackwardFault(call, outside, name, value, len(self._log.slots), scaled)


def _graph_of(roots: Sequence[Any]) -> Iterator[Any]:
    waiting = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen = set()
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen:
            seen.add(node)
            yield node
            waiting += [following for following, _ in node.next_functions]


def _accumulate(sums: dict[int, Tensor], key: int, gradient: Tensor) -> None:
    sums[key] = sums[key] + gradient if key in sums else gradient.clone()
