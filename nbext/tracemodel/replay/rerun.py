"""Runs an outermost call again from its snapshot, and tells which recorded call each call is."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tracemodel.capture import elements, interception, modules, torch_private
from tracemodel.capture.flattening import Flattened
from tracemodel.capture.invocation import Invocation
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.rows import CallFlag, Role
from tracemodel.replay import modes, restoring
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.audience import ignore_backward, private_stage, stage
from tracemodel.replay.edits import edited_weights
from tracemodel.replay.freezing import Frozen
from tracemodel.replay.preserving import Backup, preserved
from tracemodel.replay.reaching import tensors_in
from tracemodel.replay.recording import Recording
from tracemodel.replay.reviving import TensorRevival
from tracemodel.replay.snapshots import Snapshot
from tracemodel.replay.stamping import fingerprint_of

Name = tuple[str, str]
"""A model's name and a path."""


class Stop(BaseException):
    """Ends a run that has gone far enough. The model's `except Exception` lets it pass."""


class Scene(NamedTuple):
    """The start of an outermost call, set up again."""

    arguments: Arguments
    backup: Backup
    state: list[tuple[nn.Module, str]]
    """The buffers and attributes that were put back as they had been."""


@contextmanager
def restored(recording: Recording, row: int, *, everything: bool = False) -> Iterator[Scene]:
    """Within, all is as the call's snapshot found it. Afterwards, all is as it was before."""
    snapshot, flags = recording.snapshot_of(row), _training_flags(recording, row)
    revival = TensorRevival(recording.log)
    involved = [*(history.module for history, _ in snapshot.states), *(one for one, _ in flags)]
    with private_stage(), preserved(*involved, weights=_weights_at_risk(snapshot)) as backup:
        scene = Scene(_thawed_arguments(snapshot, revival), backup, [])
        for module, is_training in flags:
            module.training = is_training
        for history, state in snapshot.states:
            names = restoring.restore(history, state, revival.revive, everything=everything)
            scene.state.extend(names)
        _restore_aliases(snapshot, scene)
        with snapshot.modes.applied():
            modes.set_random_state(snapshot.random)
            yield scene


def strangers(recording: Recording, row: int) -> list[nn.Module]:
    """The modules that ran within the call, and whose state no snapshot has."""
    log, snapshot = recording.log, recording.snapshot_of(row)
    known = {id(one) for history, _ in snapshot.states for one in history.module.modules()}
    within = {row}
    for one in recording.rows_with(row):
        if log.calls[one].parent in within:
            within.add(one)
    ran = map(recording.module_at, sorted({log.calls[one].site for one in within}))
    return [one for one in ran if one is not None and id(one) not in known]


def function_of(subject: Any, *, is_direct: bool = False) -> Callable[..., Any]:
    if isinstance(subject, nn.Module):
        return subject.forward if is_direct else subject
    operator: Callable[..., Any] = subject.function

    def on_copies(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # An optimizer's `add_` must not move the weights once more.
        with torch_private.without_function_modes(), torch_private.out_of_sight():
            writes = subject.type.endswith("_") or subject.type == "setitem" or "out" in kwargs
            args = tuple(map(_unshared, args)) if writes else args
        return operator(*args, **kwargs)

    return on_copies


def output_tensors(subject: Any, arguments: Arguments, output: object) -> dict[str, Tensor]:
    if not isinstance(subject, nn.Module):
        output = subject.written(tuple(arguments.positional.values()), arguments.keywords, output)
    flat = Flattened(set())
    flat.add("output", output)
    return flat.tensors


def differing(log: Log, row: int, role: Role, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the call's recorded tensors that are not among `tensors` as they were."""
    return [
        name
        for name, value in log.values_of(row, role).items()
        if not (name in tensors and is_value(log, value, tensors[name], unread=True))
    ]


def is_value(log: Log, value: int, tensor: Tensor, *, unread: bool = False) -> bool:
    """Whether the tensor has the value's content; `unread` if that was never read."""
    fingerprint, recorded = log.values[value].fingerprint, log.signature_of(value)
    if not fingerprint:
        return unread
    if fingerprint_of(tensor) != fingerprint:
        return False
    with torch_private.without_function_modes():
        signature = elements.signature_of(elements.unwrap(tensor))
    return (signature.shape, signature.dtype) == (recorded.shape, recorded.dtype)


class Follower:
    """An observer of one run. The n-th call under a name is the n-th recorded under it."""

    def __init__(self, recording: Recording, row: int, *, operators: bool) -> None:
        self.wants_operators = operators
        self._log = log = recording.log
        self._stage = stage.current
        self._running: dict[Invocation | None, tuple[Name, int | None]] = {None: (("", ""), None)}
        self._rows: dict[tuple[Name, str], deque[int]] = defaultdict(deque)
        snapshot = recording.snapshot_of(row)
        top = log.sites[snapshot.site]
        if snapshot.history is None:
            self._running[None] = (top.model, top.path), None
        parts = list(modules.named_modules(snapshot.subject)) if snapshot.history else []
        recorded: list[tuple[Name, nn.Module]] = []
        for one in recording.rows_with(row):
            site, module = log.site_of(one), recording.module_at(log.calls[one].site)
            self._rows[(site.model, site.path), site.type if site.kind == "op" else ""].append(one)
            if module is not None:
                recorded.append(((site.model, site.path), module))
        now = {(top.model, modules.joined(top.path, path)): one for path, one in parts}
        self._names = _names_by_identity(now, recorded)

    def entered(self, row: int, invocation: Invocation) -> None:
        """Hears of each call that has a row."""

    def returned(self, row: int, invocation: Invocation, output: object) -> None:
        """Hears of each such call that returns."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        try:
            interception.attach(self, ())
            yield
        except Stop:
            pass
        finally:
            try:
                interception.detach(self)
            finally:
                interception.detach(self)

    def enter(self, invocation: Invocation, caller: FrameType) -> None:
        if stage.current is not self._stage or torch_private.in_backward():
            return
        subject, row = invocation.subject, None
        name = self._running.get(invocation.parent, self._running[None])[0]
        if invocation.is_operator or not modules.is_transparent(subject):
            if not invocation.is_operator:
                passing = name[0], modules.joined(name[1], f"<{modules.type_name(subject)}>")
                name = self._names.get(id(subject), passing)
            rows = self._rows[name, subject.type if invocation.is_operator else ""]
            row = rows.popleft() if rows else None
        self._running[invocation] = name, row
        if row is not None:
            self.entered(row, invocation)

    def leave(self, invocation: Invocation, output: object) -> None:
        _, row = self._running.pop(invocation, (None, None))
        if row is not None:
            self.returned(row, invocation, output)

    def fail(self, invocation: Invocation, error: BaseException) -> None:
        self._running.pop(invocation, None)

    def watch_backward(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return ignore_backward()


def _names_by_identity(
    now: Mapping[Name, nn.Module], recorded: list[tuple[Name, nn.Module]]
) -> dict[int, Name]:
    """A new module takes the name of one that it replaced or wraps, not of one that it moved."""
    present, owners, names = set(map(id, now.values())), dict(recorded), {}
    for name, module in now.items():
        old = owners.get(name, module)
        if id(old) not in present or any(one is old for one in module.modules()):
            names[id(module)] = name
    return names | {id(module): name for name, module in recorded}


def _restore_aliases(snapshot: Snapshot, scene: Scene) -> None:
    """An argument that was also an attribute of the module is so again, if that is state."""
    if not (snapshot.aliases and snapshot.state):
        return
    parts = restoring.members_now(snapshot.subject, snapshot.state)
    passed = list(scene.arguments.named().values())
    for (path, name), position in snapshot.aliases:
        if (parts.get(path), name) in scene.state:
            restoring.put(parts[path], name, passed[position])


def _weights_at_risk(snapshot: Snapshot) -> set[int]:
    """A call that writes to a parameter did so in the trace too, which left it changed."""
    if snapshot.state is None:
        return set()
    edited = edited_weights(snapshot.subject, snapshot.state)
    weights = snapshot.subject.named_parameters(remove_duplicate=False)
    return {id(weight) for name, weight in weights if name in edited}


def _training_flags(recording: Recording, row: int) -> list[tuple[nn.Module, bool]]:
    """Those of the modules that ran in the call's step and are no part of its outermost module."""
    log, snapshot = recording.log, recording.snapshot_of(row)
    own = set(map(id, snapshot.subject.modules())) if snapshot.history else set()
    calls = (log.calls[one] for one in reversed(recording.rows_with(row)))
    flags = {call.site: bool(call.flags & CallFlag.TRAINING) for call in calls}
    pairs = ((recording.module_at(site), flag) for site, flag in flags.items())
    return [(one, flag) for one, flag in pairs if one is not None and id(one) not in own]


def _thawed_arguments(snapshot: Snapshot, revival: TensorRevival) -> Arguments:
    frozen = snapshot.arguments
    if isinstance(frozen, str):
        raise ReplayError(frozen)
    try:
        return Arguments.naming(snapshot.subject, *frozen.thaw(revival.revive))
    except TensorUnavailable as reason:
        name = _missing_argument(snapshot, frozen, revival)
        raise ReplayError(f"The outermost input {name} cannot be restored. {reason}") from None
    except Exception as error:
        raise ReplayError(f"The outermost arguments cannot be rebuilt: {error!r}") from error


def _missing_argument(snapshot: Snapshot, frozen: Frozen, revival: TensorRevival) -> str:
    missing = torch.empty(0)

    def revive(part: object) -> object:
        try:
            return revival.revive(part)
        except TensorUnavailable:
            return missing

    tensors = tensors_in(Arguments.naming(snapshot.subject, *frozen.thaw(revive)).named())
    return next((name for name, tensor in tensors.items() if tensor is missing), "of its step")


def _unshared(item: Any) -> Any:
    if isinstance(item, list | tuple) and any(isinstance(one, nn.Parameter) for one in item):
        return [_unshared(one) for one in item]
    return item.clone() if isinstance(item, nn.Parameter) else item
