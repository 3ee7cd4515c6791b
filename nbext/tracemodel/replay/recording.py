"""What a trace remembers in order to run its calls again.

Only an outermost call gets a snapshot. Any call within it is reached by running from there.
"""

from __future__ import annotations

import sys
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor, nn

from tracemodel.capture.invocation import Invocation, OpenCall
from tracemodel.capture.keeping import Place
from tracemodel.capture.naming import Model
from tracemodel.capture.operator_names import Operator
from tracemodel.capture.options import Options
from tracemodel.capture.surroundings import frames_from
from tracemodel.capture.values import ValueRecorder
from tracemodel.log.errors import ReplayError
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, CallFlag
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.code_reading import Code
from tracemodel.replay.freezing import Frozen, freeze
from tracemodel.replay.history import History
from tracemodel.replay.modes import Modes, RandomState, random_fingerprint, random_state
from tracemodel.replay.state import State
from tracemodel.replay.surveying import Key
from tracemodel.replay.tensors import KeptTensor, TensorKeeping

_MOST_MODELS = 8
_LEAST_ROOM = 4 << 20
_BYTES_OF = {"snapshot": 1200, "tensor": 500, "entry": 150, "generator": 5100, "python": 25_000}


@dataclass(slots=True, eq=False)
class Snapshot:
    """The start of a call that has no recorded run around it."""

    operator: Operator | None
    site: int
    is_direct: bool
    """`forward` was called directly, so the module's hooks did not run."""
    arguments: Frozen | str
    """`(args, kwargs)`, or why they could not be copied."""
    modes: Modes
    random: RandomState
    history: History | None
    state: State | None
    first_row: int
    size: int = 0
    guests: Sequence[tuple[History, State]] = ()
    """The modules within its arguments and attributes, such as a cache that is a module."""
    aliases: Sequence[tuple[Key, int]] = ()
    """Each attribute that was itself passed, with its position among the arguments."""

    @property
    def states(self) -> list[tuple[History, State]]:
        own = [(self.history, self.state)] if self.history and self.state else []
        return [*self.guests, *own]

    @property
    def subject(self) -> Any:
        return self.operator if self.history is None else self.history.module


class Recording:
    """The snapshots of one trace, and the way from its rows to live modules."""

    def __init__(self, log: Log, options: Options) -> None:
        self.log = log
        self.keep, self.memory, self.params = options.keep, options.memory, options.params
        self.max_calls = options.max_calls
        self.modules: dict[int, tuple[weakref.ref[nn.Module], Model]] = {}
        """By site."""
        self._held: dict[Model, nn.Module | None] = {}
        self.snapshots: OrderedDict[int, Snapshot] = OrderedDict()
        self.snapshot_numbers = array("i")
        self.random_fingerprints = array("Q")
        """By row, like `snapshot_numbers`. 0 where no module was in training mode."""

    def hold(self, model: Model) -> None:
        """A model built in a function can be replayed, but a sweep must not pile up its models."""
        self._held.pop(model, None)
        self._held[model] = model.reference()
        if len(self._held) > _MOST_MODELS:
            del self._held[next(iter(self._held))]

    def module_at(self, site: int) -> nn.Module | None:
        return self.modules[site][0]() if site in self.modules else None

    def snapshot_of(self, row: int) -> Snapshot:
        if self.log.store.closed:
            raise ReplayError("The trace was closed. Run the cell again to replay its calls.")
        if self.keep == "none":
            raise ReplayError(
                'The inputs were not kept, because of keep="none". Trace again with keep="inputs".'
            )
        if self.log.calls[row].flags & CallFlag.INFERRED:
            raise ReplayError(
                "Its forward() was called directly, so its arguments were not seen. Replay one of "
                "its children, or trace again with model(...) in place of model.forward(...)."
            )
        number = self.snapshot_numbers[row] if row < len(self.snapshot_numbers) else NONE
        if number not in self.snapshots:
            raise ReplayError(
                "The start of its step was not kept. "
                "Trace again with a larger memory, or with fewer steps."
            )
        if self.snapshots[number].subject is None:
            raise ReplayError(
                f"Its module no longer exists: a trace keeps only its last {_MOST_MODELS} models "
                "alive. Keep the module in a variable, and trace again."
            )
        return self.snapshots[number]

    def rows_with(self, row: int) -> list[int]:
        """The calls that have the same snapshot as `row`, in order."""
        numbers, start = self.snapshot_numbers, self.snapshot_of(row).first_row
        rows: list[int] = (
            start + np.flatnonzero(np.array(numbers[start:]) == numbers[row])
        ).tolist()
        return rows

    def close(self) -> None:
        self.snapshots.clear()
        self._held.clear()


class SnapshotListener:
    """Fills a `Recording`. Tensors go to the log's store; the rest gets a sixteenth of `memory`."""

    def __init__(self, recording: Recording, values: ValueRecorder) -> None:
        self._recording = recording
        self._log = recording.log
        self._values = values
        self._takes_snapshots = recording.keep != "none"
        self._room = max(recording.memory // 16, _LEAST_ROOM)
        self._largest_arguments = self._room // 2
        self._count = 0
        self._running: dict[Invocation, tuple[int, bool]] = {}
        """For each running call, its snapshot's number and whether any module is training."""
        self._histories: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()
        self._latest: dict[int, Snapshot] = {}
        self._random: RandomState = {}
        self._first_calls: dict[Invocation, list[tuple[History, State]]] = {}

    def entered(self, invocation: Invocation, call: OpenCall) -> None:
        member, recording = call.member, self._recording
        is_module = not (invocation.is_operator or call.is_wrapper or member is None)
        if is_module and member is not None and member.site not in recording.modules:
            recording.modules[member.site] = weakref.ref(invocation.subject), member.model
        if not self._takes_snapshots or call.skipped:
            return
        around = self._running.get(invocation.parent)  # type: ignore[arg-type]
        if around is None:
            # An inferred call has no frame of ours, and no end that we would hear of.
            is_wanted = call.row != NONE or (is_module and self._may_record_more())
            if not (is_wanted and invocation.frame) or self._log.store.closed:
                return
            around = self._take(invocation, call)
        self._running[invocation] = around
        if call.row != NONE:
            self._note_row(call.row, *around)

    def left(self, invocation: Invocation, call: OpenCall, output: object) -> None:
        self._running.pop(invocation, None)
        for history, state in self._first_calls.pop(invocation, ()):
            tensors = TensorKeeping(self._log, self._values, Place.OUTERMOST_INPUT)
            history.note_written_weights(state, tensors)

    def finish(self) -> None:
        classes: dict[type, Code] = {}
        self._first_calls.clear()
        for history in list(self._histories.values()):
            history.complete(TensorKeeping(self._log, self._values, None), classes)

    def _may_record_more(self) -> bool:
        return len(self._log.calls) < self._recording.max_calls

    def _note_row(self, row: int, number: int, is_training: bool) -> None:
        numbers, randoms = self._recording.snapshot_numbers, self._recording.random_fingerprints
        while len(numbers) < row:
            numbers.append(NONE)
        while len(randoms) < row:
            randoms.append(0)
        numbers.append(number)
        randoms.append(random_fingerprint() if is_training else 0)

    def _take(self, invocation: Invocation, call: OpenCall) -> tuple[int, bool]:
        log, member = self._log, None if invocation.is_operator else call.member
        site = log.calls[call.row].site if member is None else member.site
        place = Place.WITHIN if member is None else Place.OUTERMOST_INPUT
        tensors = TensorKeeping(log, self._values, place)
        tensors.recorded = {id(seen.tensor): log.slots[seen.slot].value for seen in call.inputs}
        history = None if member is None else self._history_of(invocation.subject)
        before = history.latest if history else None
        if member is not None:
            self._recording.hold(member.model)
            tensors.copied = _parameters_among_inputs(invocation.subject, call)
        snapshot = Snapshot(
            invocation.subject if member is None else None,
            site,
            member is not None and _is_direct(invocation),
            self._freeze_arguments(invocation, self._latest.get(site), tensors),
            Modes.now(),
            random_state(),
            history,
            self._note(history, invocation, tensors) if history else None,
            len(log.calls) - (call.row != NONE),
        )
        if history is not None:
            self._add_guests(snapshot, history, invocation, tensors)
            snapshot.aliases = _aliases(history, invocation) if history.places else ()
        tensors.settle()
        snapshot.size += self._share_random_state(snapshot) + _size_of(snapshot, before)
        is_training = snapshot.state is not None and any(snapshot.state.flags)
        return self._add(snapshot), is_training

    def _note(self, history: History, invocation: Invocation, tensors: TensorKeeping) -> State:
        is_first = history.latest is None
        state = history.note(tensors)
        if is_first and history.copy_frozen_weights():
            self._first_calls.setdefault(invocation, []).append((history, state))
        return state

    def _add_guests(
        self, snapshot: Snapshot, host: History, invocation: Invocation, tensors: TensorKeeping
    ) -> None:
        passed = snapshot.arguments.modules if isinstance(snapshot.arguments, Frozen) else []
        waiting, known = [*passed, *host.guests], [host]
        for module in waiting:
            if not any(one.latest and id(module) in one.latest.tree.paths for one in known):
                known.append(history := self._history_of(module))
                before, state = history.latest, self._note(history, invocation, tensors)
                snapshot.guests = [*snapshot.guests, (history, state)]
                snapshot.size += _BYTES_OF["entry"] * state.entries_not_in(before or state)
                waiting += history.guests

    def _history_of(self, module: nn.Module) -> History:
        history = self._histories.get(id(module))
        if history is None or history.module is not module:
            # Nothing else holds the likes of `nn.MSELoss()(output, target)`.
            is_light = next(module.parameters(), None) is None
            reference = (lambda: module) if is_light else weakref.ref(module)
            history = self._histories[id(module)] = History(reference, self._recording.memory // 8)
        return history

    def _freeze_arguments(
        self, invocation: Invocation, previous: Snapshot | None, tensors: TensorKeeping
    ) -> Frozen | str:
        earlier = previous.arguments if previous else ""
        candidates = _tensors_of(earlier)

        def keep(tensor: Tensor) -> object:
            return tensors.keep(tensor, next(candidates, None))

        try:
            return freeze((invocation.args, invocation.kwargs), keep, self._largest_arguments)
        except Exception as error:
            name = _uncopyable_argument(invocation, self._largest_arguments)
            return f"The argument {name} could not be copied when the call began: {error}."

    def _share_random_state(self, snapshot: Snapshot) -> int:
        """Returns the bytes that it does not share with the snapshot before."""
        size, state = 0, snapshot.random
        for name, one in state.items():
            if self._random.get(name) == one:
                state[name] = self._random[name]
            else:
                size += _BYTES_OF.get(name, _BYTES_OF["generator"])
        self._random = state
        return size

    def _add(self, snapshot: Snapshot) -> int:
        snapshots, number = self._recording.snapshots, self._count
        self._count += 1
        snapshots[number] = self._latest[snapshot.site] = snapshot
        self._room -= snapshot.size
        while self._room < 0 and len(snapshots) > 2:
            # As with tensors, the first step and the latest ones stay.
            numbers = iter(snapshots)
            next(numbers)
            self._room += snapshots.pop(next(numbers)).size
        return number


def _parameters_among_inputs(module: nn.Module, call: OpenCall) -> set[int]:
    """The `id` of each input that is a parameter, but none of the module's own."""
    passed = {id(seen.tensor) for seen in call.inputs if type(seen.tensor) is nn.Parameter}
    return passed and passed - set(map(id, module.parameters()))


def _aliases(history: History, invocation: Invocation) -> Sequence[tuple[Key, int]]:
    passed, places = (*invocation.args, *invocation.kwargs.values()), history.places
    return tuple((places[id(one)], n) for n, one in enumerate(passed) if id(one) in places)


def _tensors_of(arguments: Frozen | str) -> Iterator[object]:
    parts = arguments.parts if isinstance(arguments, Frozen) else ()
    return iter([part for part in parts if issubclass(type(part), (KeptTensor, Tensor))])


def _size_of(snapshot: Snapshot, before: State | None) -> int:
    size, arguments = _BYTES_OF["snapshot"], snapshot.arguments
    if isinstance(arguments, Frozen):
        size += len(arguments.data) + _BYTES_OF["tensor"] * len(arguments.parts)
    if snapshot.state is not None and before is not None:
        size += _BYTES_OF["entry"] * snapshot.state.entries_not_in(before)
    return size


def _is_direct(invocation: Invocation) -> bool:
    frames = frames_from(sys._getframe())
    next(frame for frame in frames if id(frame) == invocation.frame)
    next(frames)
    return next(frames).f_code.co_name == "forward"


def _uncopyable_argument(invocation: Invocation, limit: int) -> str:
    for name, item in Arguments.of(invocation).named().items():
        try:
            freeze(item, id, limit)
        except Exception:
            return f"{name} ({type(item).__name__})"
    return "list"
