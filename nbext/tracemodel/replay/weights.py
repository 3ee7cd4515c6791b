"""The weights that a traced loop changed: which they are, and copies of those that findings need.

A replay normally runs with the weights as they are now, so that an edit shows its effect. But what
the loop itself did to them is no edit: a call that ran again with weights that a NaN spoiled later
would blame them. So the `WeightKeeper` copies the weights of the first findings before they change,
and `Updates` gives a replay those copies, or else names the weights for which it must refuse.

Time is counted in snapshots: something happened at `n` if it came after `n` of them were taken.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.modules import attributes_of, joined, named_modules
from tracemodel.findings.model import Diagnosis
from tracemodel.log.errors import ReplayError
from tracemodel.log.eviction import Eviction
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import first_few
from tracemodel.measure.meter import Meter
from tracemodel.measure.tensors import can_read, is_ordinary
from tracemodel.replay.changes import Stamp, have_same_sample, is_stamped_whole, stamp_of
from tracemodel.replay.objects import Frozen
from tracemodel.replay.state import History
from tracemodel.replay.tensors import KeptTensor
from tracemodel.torch_private import no_dispatch, no_function_modes, parameter_table

if TYPE_CHECKING:
    from tracemodel.replay.snapshot import Recording, Snapshot

_MOST_FINDINGS = 4
_MOST_IDLE_LOOKS = 16


class Held(NamedTuple):
    """A parameter of a step's modules, as it is now."""

    name: str
    module: nn.Module
    attribute: str
    weight: Tensor
    history: History | None = None
    """`None` for a module that ran in the step and is no part of its model."""
    stamp: Stamp = None
    """As it was at the step. `None` if it had no elements yet."""


def weights_at(snapshot: Snapshot) -> Iterator[Held]:
    """Leaves out frozen parameters that the model writes to, which are restored as its state."""
    for history, state in snapshot.states:
        for path, part in state.tree.modules_in(history.module).items():
            for name, weight in parameter_table(part).items():
                if weight is not None and (path, name) not in state.held:
                    stamp = None if state.has_lazy_weights else state.stamps.get((path, name))
                    yield Held(joined(path, name), part, name, weight, history, stamp)
    outsiders = (reference() for reference, _ in snapshot.outsiders.values())
    for part in (outsider for outsider in outsiders if outsider is not None):
        for name, weight in parameter_table(part).items():
            if weight is not None:
                yield Held(joined(type(part).__name__, name), part, name, weight)


@dataclass(slots=True, eq=False)
class _Copy:
    """A weight as it was for the snapshots from `since` up to `until`."""

    values: Tensor
    stamp: Stamp
    since: int
    until: float = math.inf


class Changes(NamedTuple):
    """What the loop has done to the weights of one step. Each is by the `id` of a weight."""

    twins: dict[int, nn.Parameter]
    """New parameters with the values that were kept."""
    lost: dict[int, str]
    """The names of those that it changed, and that were not kept."""
    suspect: dict[int, str]
    """Those that it may have changed. Only a result that equals the recorded one clears them."""


class Updates:
    """What the loop of one trace did to the weights."""

    def __init__(self) -> None:
        self.events = 0
        """How many backward passes and updates have ended."""
        self.last_backward = 0
        self.stepped: dict[int, int] = {}
        """By the `id` of a weight: when an optimizer last applied a gradient to it."""
        self.copies: dict[int, list[_Copy]] = defaultdict(list)
        self.inherited: dict[int, Tensor] = {}
        """For a zoom: the kept weights that it ran with, by the `id` of the model's own."""
        self.too_large: set[int] = set()
        """The number of each snapshot whose weights did not all fit."""

    @property
    def size(self) -> int:
        return sum(copy.values.nbytes for copies in self.copies.values() for copy in copies)

    def was_trained_after(self, snapshot: Snapshot) -> bool:
        return self.last_backward > snapshot.number

    def was_stepped_after(self, identity: int, snapshot: Snapshot) -> bool:
        return self.stepped.get(identity, 0) > snapshot.number

    def has_changed(self, held: Held, snapshot: Snapshot) -> bool | None:
        """Whether the loop changed the weight after this step began. `None` if it may have."""
        weight, history = held.weight, held.history
        is_stepped = self.was_stepped_after(id(weight), snapshot)
        is_trained = weight.requires_grad and self.was_trained_after(snapshot)
        if history is None or held.stamp is None:
            return is_stepped or (None if is_trained and history is not None else False)
        last = history.last_stamps.get(id(weight)) if history.is_complete else stamp_of(weight)
        if last is None or (have_same_sample(held.stamp, last) and is_stamped_whole(weight)):
            # A weight without a last stamp was left alone, or was put in after the trace.
            return False
        if is_stepped or last == held.stamp:
            return is_stepped
        if id(weight) in history.written_weights:
            return None if is_trained else False
        return True if is_trained else None

    def copy_for(self, held: Held, snapshot: Snapshot) -> Tensor | None:
        for copy in self.copies.get(id(held.weight), ()):
            is_alike = held.stamp is None or have_same_sample(held.stamp, copy.stamp)
            if is_alike and copy.since <= snapshot.number < copy.until:
                return copy.values
        return None

    def changes_since(self, snapshot: Snapshot) -> Changes:
        changes = Changes({}, {}, {})
        with no_function_modes():
            for held in {id(held.weight): held for held in weights_at(snapshot)}.values():
                weight, values = held.weight, self.inherited.get(id(held.weight))
                has_changed = values is not None or self.has_changed(held, snapshot)
                if has_changed is False:
                    continue
                values = self.copy_for(held, snapshot) if values is None else values
                if values is not None and _kind_of(values) == _kind_of(weight):
                    changes.twins[id(weight)] = _twin_of(weight, values)
                else:
                    (changes.lost if has_changed else changes.suspect)[id(weight)] = held.name
        return changes

    def why_lost(self, snapshot: Snapshot, names: Iterable[str], verb: str = "has") -> str:
        reason = (
            "they did not fit in memory. Trace again with a larger one"
            if snapshot.number in self.too_large
            else "a trace keeps only those of its first findings, if these show before the update"
        )
        changed = first_few(list(names), 1)
        change = f"The traced loop {verb} changed the weights since the call ({changed})"
        return f"{change}, and {reason}."

    def refusal(
        self, snapshot: Snapshot, names: Iterable[str], *, is_sure: bool = False
    ) -> ReplayError:
        cause = self.why_lost(snapshot, names, "has" if is_sure else "may have")
        return ReplayError(f"{cause} replay(module=...) runs it with the present ones.")

    def clear(self) -> None:
        self.copies.clear()
        self.inherited.clear()


def _kind_of(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype


def _twin_of(weight: Tensor, values: Tensor) -> nn.Parameter:
    """A parameter of its own, so that a graph or a program made with it stays right afterwards."""
    with torch_private.inference_mode(False), no_dispatch():
        twin = nn.Parameter(values.to(weight.device, copy=True), weight.requires_grad)
    vars(twin).update(vars(weight))
    hooks = torch_private.gradient_hook_tables(weight)[0]
    for hook in hooks.values() if hooks and weight.requires_grad else ():
        twin.register_hook(hook)  # type: ignore[no-untyped-call]
    return twin


class WeightKeeper:
    """Notes backward passes and updates, and copies the weights of findings while they are intact.

    A healthy step costs it a glance at a few counts.
    """

    def __init__(self, recording: Recording, meter: Meter) -> None:
        self._recording, self._updates = recording, recording.updates
        self._log, self._meter = recording.log, meter
        self._diagnosis: Diagnosis | None = None
        self._signs = self._count_signs()
        self._idle_looks = 0
        self._served: set[int] = set()
        """The calls of the findings whose weights were kept, or never can be."""
        self._waiting: list[int] = []
        """Those whose weights would have displaced other tensors, before any update was seen."""
        self._log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        served, waiting = map(eviction.calls.in_list, (self._served, self._waiting))
        eviction.set(self, _diagnosis=None, _served=set(served), _waiting=waiting)

    def pin(self, row: int) -> Snapshot | None:
        """Keep the start of the call's step, if it is still there, whatever comes later."""
        try:
            snapshot = self._recording.snapshot_of(row)
        except ReplayError:
            return None
        self._recording.pinned.add(snapshot.number)
        self._meter.keeper.pin(_values_of(snapshot))
        return snapshot

    def after_backward(self) -> None:
        """An update by hand is not announced, so this may be the last chance."""
        updates = self._updates
        updates.events, updates.last_backward = updates.events + 1, self._recording.taken
        # A single pass is often all that is traced, and then its tensors are worth more.
        self._look(insist=updates.events > 1)

    def before_update(self) -> None:
        self._look(insist=True)

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        updates, now = self._updates, self._recording.taken
        groups: Any = attributes_of(optimizer).get("param_groups", ())
        # A sharded optimizer's tensors may be no leaves, of which torch would warn.
        stepped = [
            id(weight)
            for group in groups
            for weight in group["params"]
            if weight.is_leaf and weight.grad is not None
        ]
        updates.events += 1
        updates.stepped.update(dict.fromkeys(stepped, now))
        for identity in updates.copies.keys() & stepped if updates.copies else ():
            for copy in updates.copies[identity]:
                copy.until = min(copy.until, now)

    def finish(self) -> None:
        """Drop the copies of weights that the loop never changed."""
        updates, needed = self._updates, set[int]()
        for number in self._recording.pinned if updates.copies else ():
            snapshot = self._recording.snapshots.get(number)
            if snapshot is not None and None not in snapshot.models:
                needed.update(
                    id(held.weight)
                    for held in weights_at(snapshot)
                    if updates.has_changed(held, snapshot) is not False
                )
        for identity in updates.copies.keys() - needed:
            del updates.copies[identity]

    def _count_signs(self) -> tuple[int, ...]:
        """One of these grows with each finding. The first may also grow with a mask."""
        log = self._log
        faults = len(log.backward_faults), len(log.loop_faults)
        return self._meter.nan_seen, *faults, len(log.crashes), len(log.explained)

    def _look(self, *, insist: bool) -> None:
        signs, self._signs = self._signs, self._count_signs()
        is_new = signs != self._signs
        if is_new and self._idle_looks >= _MOST_IDLE_LOOKS:
            # A NaN has flooded the run, or else a healthy model has infinities at every step.
            is_new = not self._served and signs[1:] != self._signs[1:]
        if is_new and len(self._served) < _MOST_FINDINGS and self._recording.keep != "none":
            self._meter.drain()
            self._diagnosis = self._diagnosis or Diagnosis(self._log)
            calls = dict.fromkeys(finding.call for finding in self._diagnosis.findings())
            new = [call for call in calls if call not in self._served]
            self._waiting = new[: _MOST_FINDINGS - len(self._served)]
            self._idle_looks = 0 if new else self._idle_looks + 1
        for row in self._waiting[:]:
            if self._keep_for(row, insist=insist) or insist:
                self._served.add(row)
                self._waiting.remove(row)

    def _keep_for(self, row: int, *, insist: bool) -> bool:
        """Returns false if some of the weights did not fit."""
        recording, log, updates = self._recording, self._log, self._updates
        if (snapshot := self.pin(row)) is None:
            return True
        # A zoom starts its backward pass from the gradients of the call's outputs.
        grads = (log.grad_of(slot) for slot in log.slots_of(row, Role.OUTPUT))
        seeds = [log.slots[grad].value for grad in grads if grad != NONE]
        self._meter.keeper.pin(seeds)
        intact = {
            id(held.weight): held
            for held in weights_at(snapshot)
            if _can_copy(held.weight)
            and not updates.has_changed(held, snapshot)
            and updates.copy_for(held, snapshot) is None
        }
        # A model without trainable weights may be an average that the loop keeps by hand.
        is_trained = any(held.weight.requires_grad for held in weights_at(snapshot))
        wanted = [held for held in intact.values() if held.weight.requires_grad or not is_trained]
        if self._copy(wanted, insist=insist and is_trained):
            updates.too_large.discard(snapshot.number)
            return True
        # With its own weights and inputs, the call can still run without the layers before it.
        updates.too_large.add(snapshot.number)
        module = recording.module_at(log.calls[row].site)
        own = {id(part) for _, part in (() if module is None else named_modules(module))}
        self._meter.keeper.pin(log.values_of(row, Role.INPUT).values())
        self._copy([held for held in wanted if id(held.module) in own], insist=insist)
        return False

    def _copy(self, weights: list[Held], *, insist: bool) -> bool:
        """All of them or none. A quarter of `memory` always stays for other tensors."""
        updates, size = self._updates, sum(held.weight.nbytes for held in weights)
        if updates.size + size > self._recording.memory * 3 // 4:
            return False
        if not self._meter.keeper.set_aside(size, insist=insist):
            return False
        with torch_private.inference_mode(False), no_dispatch():
            for weight in (held.weight for held in weights):
                values, since = weight.to("cpu", copy=True), updates.stepped.get(id(weight), 0)
                updates.copies[id(weight)].append(_Copy(values, stamp_of(weight), since))
        return True


def _values_of(snapshot: Snapshot) -> Iterator[int]:
    """The log's values that the step starts from: its inputs, and its buffers."""
    buffers = (copy for _, state in snapshot.states for copy in state.copies.values())
    for copy in (snapshot.arguments, *buffers):
        for part in copy.parts if isinstance(copy, Frozen) else (copy,):
            if type(part) is KeptTensor:
                yield part.first


def _can_copy(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and is_ordinary(weight) and can_read(weight)
