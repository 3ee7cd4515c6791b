"""Notes the outermost calls of a training loop: their modes, and how long their graphs live."""

from __future__ import annotations

import gc
import uuid
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.iterations import Iterations
from tracemodel.capture.modes import Switches, discards_result, evals_before, is_tiled, sets_eval
from tracemodel.capture.naming import Member
from tracemodel.capture.pytree import tensors_in
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.tape import Tape, node_of
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.loop import Forward, Modes
from tracemodel.log.schema import NONE, CallId
from tracemodel.measure.meter import Meter

_MANY_GRAPHS = 16
_MOST_MEMBERS = 256
_MOST_INPUTS = 4096
_TOKENS = (torch.int32, torch.int64)


@dataclass(eq=False)
class Mark:
    """Left on the graph of a call's results, and so lives exactly as long as that graph."""

    forward: Forward
    call: CallId
    tape: Tape | None
    tokens: dict[str, Tensor]
    """Its inputs that may be token ids or labels, until a backward pass takes them."""
    last_node: int


def _collect_garbage() -> bool:
    """A graph in a cycle only waits for the collector. False if the user has turned that off."""
    if gc.isenabled():
        gc.collect()
    return gc.isenabled()


class Forwards:
    def __init__(
        self, log: Log, meter: Meter, stacks: StackRecorder, iterations: Iterations
    ) -> None:
        self.last_call, self.last_step = NONE, 0
        self.key = f"tracemodel-{uuid.uuid4().hex}"
        """Under which a node's `metadata` lists its marks."""
        self._log = log
        self._meter = meter
        self._stacks = stacks
        self._iterations = iterations
        self._since_update: dict[tuple[object, ...], tuple[Forward, set[int]]] = {}
        """Each with the fingerprints of its inputs."""
        self._switches: dict[Member, Switches] = {}
        self._graphs: dict[int, weakref.WeakSet[Mark]] = {}
        """By iteration."""
        self._validations: dict[Forward, weakref.WeakSet[Mark]] = {}
        self._many_graphs = self._many_validations = _MANY_GRAPHS
        self._keeps_graphs = False
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        # Without an optimizer, nothing else takes out the models that were made for one step.
        lasting = {
            key: (forward, inputs)
            for key, (forward, inputs) in self._since_update.items()
            if forward.reference() is not None or eviction.calls(forward.call) != NONE
        }
        eviction.set(self, last_call=eviction.calls(self.last_call), _since_update=lasting)
        eviction.set(
            self, _switches={m: s for m, s in self._switches.items() if m.reference() is not None}
        )

    def add(self, call: RunningCall) -> None:
        member = call.member
        if member is None or call.is_operator or call.error is not None:
            return
        if call.row != NONE:
            self.last_call = call.row
        if not member.model.has_state:
            return
        self.last_step, forward = call.step, self._forward_of(call, member)
        # A reentrant checkpoint runs its part without a graph, and again in the backward pass.
        forward.is_used |= torch_private.in_custom_function()
        results = [seen[2] for seen in call.outputs] or tensors_in(call.output).values()
        if nodes := [node_of(tensor) for tensor in results if tensor.grad_fn is not None]:
            tokens = {
                name: tensor
                for _, name, tensor, _ in call.inputs
                if type(tensor) is Tensor and tensor.dtype in _TOKENS and tensor.dim() == 2
            }
            number = torch_private.next_node_number()
            mark = Mark(forward, call.row, call.tape, tokens, number)
            self._log.hold(mark)
            for node in nodes:
                node.metadata.setdefault(self.key, []).append(mark)
            if not self._keeps_graphs:
                self._graphs.setdefault(forward.iteration, weakref.WeakSet()).add(mark)
            # Through an input that wants a gradient, `autograd.grad` may come back to the graph.
            is_validation = forward.follows_update and not forward.modes.is_training
            if is_validation and not any(seen[2].requires_grad for seen in call.inputs):
                self._count_validation(mark)

    def _count_validation(self, mark: Mark) -> None:
        alive = self._validations.setdefault(mark.forward, weakref.WeakSet())
        alive.add(mark)
        if len(alive) >= self._many_validations and _collect_garbage():
            if len(alive) >= self._many_validations:
                mark.forward.kept_graphs = len(alive)
            self._many_validations *= 2

    def use(self, marks: Sequence[Mark]) -> list[Forward]:
        """Notes that a backward pass goes through these."""
        for mark in marks:
            mark.forward.is_used = True
        if marks:
            max(marks, key=lambda mark: mark.last_node).forward.is_last = True
        return list(dict.fromkeys(mark.forward for mark in marks))

    def take(self) -> tuple[list[Forward], list[Forward]]:
        """Those since the last time: the ones that follow an update, and the others."""
        forwards = [forward for forward, _ in self._since_update.values()]
        self._since_update.clear()
        self._validations.clear()
        following = [forward for forward in forwards if forward.follows_update]
        return following, [forward for forward in forwards if not forward.follows_update]

    def count_kept_graphs(self) -> int:
        """Of how many iterations a graph is alive, once they are many."""
        if (
            not self._keeps_graphs
            and self._count_alive() >= self._many_graphs
            and _collect_garbage()
        ):
            self._keeps_graphs = self._count_alive() >= self._many_graphs
            self._many_graphs *= 2
        return len(self._graphs) if self._keeps_graphs else 0

    def _count_alive(self) -> int:
        self._graphs = {number: marks for number, marks in self._graphs.items() if marks}
        return len(self._graphs)

    def _forward_of(self, call: RunningCall, member: Member) -> Forward:
        stack = call.anchor[1] if call.row != NONE else self._stacks.record(call.caller, (0, NONE))
        modes, follows = self._modes_of(member, call.subject), self._iterations.follows_update
        key = member, stack, follows, modes
        if key not in self._since_update:
            iteration = self._iterations.current
            forward = Forward(member.model, member.reference, call.row, iteration, stack, modes)
            forward.follows_update = follows
            self._log.hold(forward)
            self._note_purpose(forward, call)
            self._since_update[key] = forward, set()
        forward, inputs = self._since_update[key]
        if len(inputs) < _MOST_INPUTS:
            slots = [seen[0] for seen in call.inputs]
            self._meter.later(partial(self._note_inputs, forward, slots, inputs))
        return forward

    def _note_inputs(self, forward: Forward, slots: list[int], earlier: set[int]) -> None:
        # Inputs that were not recorded may well be the same.
        values = (self._log.slots[slot].value for slot in slots)
        content = hash(tuple(self._log.values[value].fingerprint for value in values))
        forward.is_repeated |= content in earlier
        earlier.add(content)

    def _note_purpose(self, forward: Forward, call: RunningCall) -> None:
        modes, caller = forward.modes, call.caller
        if caller is not None and modes.training:
            forward.is_discarded = discards_result(caller)
        if modes.evaluating and not modes.is_training:
            forward.sets_eval, forward.evals_before = sets_eval(caller), evals_before(caller)
        may_sample = (modes.training or modes.stuck) and not torch.is_grad_enabled()
        if may_sample and call.inputs:
            forward.is_repeated = is_tiled(call.inputs[0][2])

    def _modes_of(self, member: Member, module: nn.Module) -> Modes:
        if member not in self._switches:
            if len(self._switches) > _MOST_MEMBERS:
                self._switches.clear()
            self._switches[member] = Switches(member, module)
        return self._switches[member].modes_of(module)
