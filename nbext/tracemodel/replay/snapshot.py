"""What a trace remembers in order to run its calls again.

Only an outermost call gets a `Snapshot`: its arguments, its model's state, torch's modes and the
random state. A call within it is reached by running from there. The `SnapshotHook` takes the
snapshots while the trace runs, and the `Recording` holds them afterwards.
"""

from __future__ import annotations

import itertools
import weakref
from array import array
from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.hooks import Hook, RunningCall, Session
from tracemodel.capture.modules import forward_parameters, named_modules
from tracemodel.capture.naming import Member, Model
from tracemodel.capture.ops import Operator
from tracemodel.capture.options import Options
from tracemodel.log.errors import ReplayError
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.measure import device
from tracemodel.measure.budget import Place
from tracemodel.measure.meter import Meter
from tracemodel.replay.changes import Code
from tracemodel.replay.copier import Key
from tracemodel.replay.holders import Holders, count_references
from tracemodel.replay.modes import (
    Modes,
    RandomState,
    drawn_since,
    random_fingerprint,
    random_state,
    torch_random_state,
)
from tracemodel.replay.objects import Frozen, Weight, freeze, light_size, linked
from tracemodel.replay.state import History, State, size_of
from tracemodel.replay.tensors import KeptTensor, TensorKeeper
from tracemodel.replay.weights import Updates, WeightKeeper
from tracemodel.torch_private import parameter_table

_LEAST_ROOM = 4 << 20
_BYTES_OF = {"snapshot": 1400, "history": 6000, "generator": 5500, "python": 25_000}
_MOST_LIGHT_MODULES = 16


@dataclass(slots=True, eq=False)
class Snapshot:
    """The start of a call that has no recorded call around it."""

    operator: Operator | None
    site: int
    is_direct: bool
    """`forward` was called directly, so the module's hooks did not run."""
    arguments: Frozen | str
    """`(args, kwargs)`, or why they could not be copied."""
    modes: Modes
    random: RandomState
    first_row: int
    size: int
    number: int = NONE
    states: Sequence[tuple[History, State]] = ()
    """That of the called module comes last. Before it are its guests: the modules within its
    arguments and plain attributes, such as a cache that is a module."""
    aliases: Sequence[tuple[Key, int]] = ()
    """Each attribute that was itself passed, with its position among the arguments."""
    drawn: Collection[str] = ()
    """The generators of `random` that the call drew from."""
    is_training: bool = False
    insiders: Collection[int] = ()
    """The `id` of each submodule."""
    outsiders: dict[int, tuple[weakref.ref[nn.Module], bool]] = field(default_factory=dict)
    """By `id`, the other modules that ran within the call, with their training flags."""

    @property
    def subject(self) -> Any:
        return self.states[-1][0].module if self.states else self.operator

    @property
    def state(self) -> State | None:
        return self.states[-1][1] if self.states else None

    @property
    def models(self) -> list[nn.Module]:
        return [history.module for history, _ in self.states]


class Recording:
    """The snapshots of one trace, and the way from its rows to live modules."""

    def __init__(self, log: Log, options: Options) -> None:
        self.log = log
        self.keep, self.memory, self.params = options.keep, options.memory, options.params
        self.max_calls = options.max_calls
        self.modules: dict[int, tuple[weakref.ref[nn.Module], Model]] = {}
        """By site."""
        self.kept_model: nn.Module | None = None
        """The latest model that no variable held, so that one built in a function can replay."""
        self.kept_guests: list[nn.Module] = []
        """The same for the modules that were passed to one call, such as a cache."""
        self.snapshots: OrderedDict[int, Snapshot] = OrderedDict()
        self.room = max(options.memory // 16, _LEAST_ROOM)
        """Bytes left for snapshots, not counting their tensors, which go to the log's store."""
        self.taken = 0
        """How many snapshots were ever added."""
        self.pinned: set[int] = set()
        """The numbers of those that hold a finding, which always stay."""
        self.updates = Updates()
        self.snapshot_numbers = array("i")
        self.random_fingerprints = array("Q")
        """By row, like `snapshot_numbers`. 0 or missing where the call cannot have drawn."""
        self.patches: dict[tuple[int, Role], dict[str, Callable[[Tensor], Tensor]]] = {}
        """Of a patched run, by row, role and name: what replaces a tensor, in a replay too."""
        self.threads: int | None = None
        """How many torch computed with when the trace ended. That can change a sum's order."""

    def add(self, snapshot: Snapshot) -> None:
        """As with tensors, the first step and the latest ones stay."""
        snapshots, snapshot.number = self.snapshots, self.taken
        self.taken += 1
        snapshots[snapshot.number] = snapshot
        self.room -= snapshot.size
        while self.room < 0 and len(snapshots) > 2 + len(self.pinned):
            later = itertools.islice(snapshots, 1, None)
            second = next(number for number in later if number not in self.pinned)
            self.room += snapshots.pop(second).size

    def parameters(self) -> dict[int, Tensor]:
        """The parameters of the traced modules that still exist, by `id`."""
        modules = [module for site in self.modules if (module := self.module_at(site)) is not None]
        return {id(weight): weight for m in modules for _, weight in parameter_table(m).items()}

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
        if any(model is None for model in self.snapshots[number].models):
            raise ReplayError(
                "Its model, or a module that was passed to it, no longer exists: a trace keeps "
                "alive only the latest model that no variable held. Keep the model in a variable "
                "for as long as you replay, and trace again."
            )
        return self.snapshots[number]

    def rows_with(self, row: int) -> list[int]:
        """The calls that have the same snapshot as `row`, in order."""
        numbers, start = self.snapshot_numbers, self.snapshot_of(row).first_row
        rows: list[int] = (
            start + np.flatnonzero(np.array(numbers[start:]) == numbers[row])
        ).tolist()
        return rows

    def renumber(self, eviction: Eviction) -> None:
        """A snapshot goes with its calls, and the values that only it held go the next time."""
        stays = eviction.calls.stays.tolist()
        numbers = array("i", itertools.compress(self.snapshot_numbers, stays))
        fingerprints = array("Q", itertools.compress(self.random_fingerprints, stays))
        needed, snapshots, room = set(numbers), OrderedDict[int, Snapshot](), self.room
        for number, snapshot in self.snapshots.items():
            if number in needed:
                snapshots[number] = snapshot
                eviction.set(snapshot, first_row=eviction.calls.count(snapshot.first_row))
            else:
                room += snapshot.size
        eviction.set(self, snapshot_numbers=numbers, random_fingerprints=fingerprints, room=room)
        eviction.set(self, pinned=self.pinned & needed)
        eviction.set(self, snapshots=snapshots, modules=_without(self.modules, eviction.free_sites))

    def close(self) -> None:
        self.snapshots.clear()
        self.updates.clear()
        self.kept_model, self.kept_guests = None, []


class SnapshotHook(Hook):
    """Fills a `Recording`. A call's note is the snapshot that it runs under."""

    def __init__(self, recording: Recording, meter: Meter, session: Session) -> None:
        self._recording = recording
        self._session = session
        self.weights = WeightKeeper(recording, meter)
        self._log = recording.log
        self._meter = meter
        self._takes_snapshots = recording.keep != "none"
        self._largest_arguments = recording.room // 2
        self._holders = Holders()
        self._histories: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()
        self._latest: dict[int, Snapshot] = {}
        """By site. A snapshot shares what is unchanged with the one before."""
        self._kept_sizes: dict[int, int] = {}
        """For each site whose modules the snapshots keep alive, the bytes of one."""
        self._random: RandomState = {}
        self._modes = Modes.now()
        self._log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        self._recording.renumber(eviction)
        eviction.set(self, _latest=_without(self._latest, eviction.free_sites))
        eviction.set(self, _kept_sizes=_without(self._kept_sizes, eviction.free_sites))

    def enter(self, call: RunningCall) -> None:
        recording, row = self._recording, call.row
        member = None if call.is_operator or call.is_wrapper else call.member
        if member is not None and member.site not in recording.modules:
            recording.modules[member.site] = member.reference, member.model
        if call.skipped or not self._takes_snapshots:
            return
        snapshot: Snapshot | None = None if call.parent is None else call.parent.note
        if snapshot is None:
            has_room = member is not None and len(self._log.calls) < recording.max_calls
            if (row == NONE and not has_room) or self._log.store.closed:
                return
            snapshot = self._take(call, member)
        else:
            call.done_with, module = self, call.subject
            if id(module) not in snapshot.insiders and not call.is_operator:
                known = snapshot.outsiders.get(id(module))
                if known is None or known[0]() is not module:
                    snapshot.outsiders[id(module)] = weakref.ref(module), module.training
        call.note = snapshot
        if row == NONE:
            return
        numbers = recording.snapshot_numbers
        if row > len(numbers):
            numbers.extend(repeat(NONE, row - len(numbers)))
        numbers.append(snapshot.number)
        if snapshot.is_training and (member is None or member.kind.may_draw):
            fingerprints = recording.random_fingerprints
            fingerprints.extend(repeat(0, row - len(fingerprints)))
            fingerprints.append(random_fingerprint())

    def exit(self, call: RunningCall) -> None:
        snapshot: Snapshot | None = call.note
        if snapshot is not None and (call.parent is None or call.parent.note is not snapshot):
            snapshot.drawn = drawn_since(snapshot.random)
            for history, state in snapshot.states:
                history.end_call(state, TensorKeeper(self._log, self._meter, Place.OUTERMOST_INPUT))

    def backward(
        self, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        __tracebackhide__ = True
        gradients = run()
        if not (torch_private.in_backward() or device.is_capturing()):
            with torch_private.no_function_modes():
                self._session.guarded(self.weights.after_backward)
        return gradients

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.weights.before_update()

    def after_update(self, optimizer: torch.optim.Optimizer) -> None:
        self.weights.after_update(optimizer)

    def finish(self, error: BaseException | None) -> None:
        recording, hold = self._recording, self._holders.hold
        try:
            keeper, cache = TensorKeeper(self._log, self._meter, None), dict[type, Code]()
            recording.threads = torch.get_num_threads()
            for history in list(self._histories.values()):
                history.complete(keeper, cache, recording.updates.events)
            self._latest.clear()
            self.weights.finish()
            # A model may have got its variable only after it ran.
            if recording.kept_model is not None and hold(recording.kept_model):
                recording.kept_model = None
            # The recording's reference must be the only one.
            drop = partial(_drop_model, weakref.ref(recording))
            if recording.kept_model is not None and count_references([recording.kept_model]) == [1]:
                self._holders.weaken(recording.kept_model, drop)
            elif recording.kept_model is not None and error is None:
                self._holders.on_return_of(recording.kept_model, drop)
            recording.kept_guests = [guest for guest in recording.kept_guests if not hold(guest)]
        finally:
            self._holders.release()

    def _take(self, call: RunningCall, member: Member | None) -> Snapshot:
        """An operator has no `member`."""
        log = self._log
        site = log.calls[call.row].site if member is None else member.site
        place = Place.WITHIN if member is None else Place.OUTERMOST_INPUT
        keeper = TensorKeeper(log, self._meter, place)
        keeper.recorded = {id(tensor): log.slots[slot].value for slot, _, tensor, _ in call.inputs}
        keeper.copied = set() if member is None else _foreign_parameters(call)
        arguments = self._freeze_arguments(call, self._latest.get(site), keeper)
        if (modes := Modes.now()) != self._modes:
            self._modes = modes
        draws_any = member is not None or call.subject.is_custom
        snapshot = Snapshot(
            call.subject if member is None else None,
            site,
            call.is_direct,
            arguments,
            self._modes,
            random_state(self._random) if draws_any else torch_random_state(),
            len(log.calls) - (call.row != NONE),
            _BYTES_OF["snapshot"] + (size_of(arguments) if isinstance(arguments, Frozen) else 0),
        )
        snapshot.drawn = snapshot.random.keys()
        self._share_random_state(snapshot)
        if member is not None:
            self._add_states(snapshot, call, keeper)
            self._keep_alive(snapshot, member)
        keeper.settle()
        self._latest[site] = snapshot
        self._recording.add(snapshot)
        return snapshot

    def _freeze_arguments(
        self, call: RunningCall, previous: Snapshot | None, keeper: TensorKeeper
    ) -> Frozen | str:
        before = previous and previous.arguments
        parts = before.parts if isinstance(before, Frozen) else ()
        earlier = (part for part in parts if issubclass(type(part), (KeptTensor, Weight)))

        def keep(tensor: Tensor) -> object:
            return keeper.keep(tensor, next(earlier, None))

        try:
            return freeze((call.args, call.kwargs), keep, self._largest_arguments, share=linked)
        except Exception as error:
            name = _uncopyable_argument(call, self._largest_arguments)
            return f"The argument {name} could not be copied when the call began: {error}."

    def _share_random_state(self, snapshot: Snapshot) -> None:
        state = snapshot.random
        for name, generator in state.items():
            if self._random.get(name) == generator:
                state[name] = self._random[name]
            else:
                snapshot.size += _BYTES_OF.get(name, _BYTES_OF["generator"])
        self._random.update(state)

    def _add_states(self, snapshot: Snapshot, call: RunningCall, keeper: TensorKeeper) -> None:
        history, state = self._take_state(call.subject, snapshot, keeper, snapshot.site)
        snapshot.insiders, snapshot.is_training = state.tree.identities, any(state.training)
        states = [(history, state)]
        waiting = snapshot.arguments.modules() if isinstance(snapshot.arguments, Frozen) else []
        waiting += history.guests()
        for guest in waiting:
            if not any(id(guest) in known.tree.identities for _, known in states):
                states.insert(-1, self._take_state(guest, snapshot, keeper, None))
                waiting += states[-2][0].guests()
        snapshot.states = tuple(states)
        if own := history.objects:
            passed = enumerate(map(id, (*call.args, *call.kwargs.values())))
            snapshot.aliases = tuple((own[item], number) for number, item in passed if item in own)

    def _take_state(
        self, module: nn.Module, snapshot: Snapshot, keeper: TensorKeeper, site: int | None
    ) -> tuple[History, State]:
        history = self._histories.get(id(module))
        if history is None or history.module is not module:
            history = self._histories[id(module)] = History(module, self._recording.memory // 8)
        before, state = history.latest, history.take(keeper, self._recording.updates.events)
        snapshot.size += (unshared := state.size_beside(before))
        if self._meter.is_waiting:
            self._meter.later(partial(self._refund, snapshot, state, before, unshared))
        if before is None:
            size = self._size_to_keep(module, state, site)
            snapshot.size += _BYTES_OF["history"] + (size or 0)
            history.kept = None if size is None else module
        return history, state

    def _refund(self, snapshot: Snapshot, state: State, before: State | None, paid: int) -> None:
        """On an accelerator, a state learns late that it can share the copies of the one before."""
        saved = paid - state.size_beside(before)
        snapshot.size -= saved
        self._recording.room += saved * (snapshot.number in self._recording.snapshots)

    def _size_to_keep(self, module: nn.Module, state: State, site: int | None) -> int | None:
        """The bytes of a small module that no variable holds, as in `nn.MSELoss()(x, y)`."""
        if site in self._kept_sizes:
            # A loop makes a new one at each step.
            return self._kept_sizes[site]
        if state.weights.stamps or len(state.training) > _MOST_LIGHT_MODULES:
            return None
        size = light_size(module)
        if size is None or self._holders.hold(module):
            return None
        if site is not None:
            self._kept_sizes[site] = size
        return size

    def _keep_alive(self, snapshot: Snapshot, member: Member) -> None:
        """Let the recording hold the latest model, and its guests, if no variable does."""
        recording, model = self._recording, member.model.reference()
        *guests, own = (history for history, _ in snapshot.states)
        is_kept = own.kept is not None and not member.path
        # A layer that is called by itself must not displace the model that it is a part of.
        whole = self._histories.get(id(recording.kept_model))
        if whole and whole.latest and whole.module is recording.kept_model is not model:
            is_kept |= id(model) in whole.latest.tree.identities
        if model is not None and not is_kept and not self._is_held(own, model):
            recording.kept_model, recording.kept_guests = model, []
        heavy = [guest for guest in guests if guest.kept is None]
        if unheld := [guest.module for guest in heavy if not self._is_held(guest, guest.module)]:
            recording.kept_guests = unheld

    def _is_held(self, history: History, model: nn.Module) -> bool:
        if history.is_held is None:
            history.is_held = self._holders.hold(model)
        return history.is_held


def _without(by_site: dict[int, Any], sites: set[int]) -> dict[int, Any]:
    return {site: item for site, item in by_site.items() if site not in sites}


def _drop_model(reference: weakref.ref[Recording]) -> None:
    if (recording := reference()) is not None:
        recording.kept_model = None


def _foreign_parameters(call: RunningCall) -> set[int]:
    """The `id` of each input that is a parameter, but none of the module's own."""
    passed = {id(tensor) for _, _, tensor, _ in call.inputs if type(tensor) is nn.Parameter}
    for _, part in named_modules(call.subject) if passed else ():
        passed -= {id(weight) for _, weight in parameter_table(part).items()}
    return passed


def _uncopyable_argument(call: RunningCall, limit: int) -> str:
    for name, item in (by_name(call.subject, call.args) | call.kwargs).items():
        try:
            freeze(item, id, limit)
        except Exception:
            return f"{name} ({type(item).__name__})"
    return "list"


def by_name(subject: Any, args: Sequence[Any]) -> dict[str, Any]:
    """The positional arguments of a module or an operator, under the names that the log uses."""
    is_module = isinstance(subject, nn.Module)
    names = forward_parameters(subject) if is_module else subject.parameter_names
    return dict(zip(names.covering(len(args)), args, strict=False))
