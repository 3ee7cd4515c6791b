"""Runs a recorded step again. All that runs the user's model goes through `rerun`.

    @on_private_stage
    def without(recording, row):
        def on_exit(call):
            if call.row == row:
                call.output = torch.zeros_like(call.output)

        return rerun(set_up(recording, row), on_exit=on_exit)

`set_up` makes a step ready, `rerun` runs it, and the stage puts everything back. A client that
wants one call of the step uses `visit` instead.
"""

from __future__ import annotations

import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, wraps
from numbers import Integral
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import intercept, pytree
from tracemodel.capture.hooks import Hook, RunningCall, Session, stage
from tracemodel.capture.intercept import Undo, run_module
from tracemodel.capture.modules import is_transparent, joined, named_modules, type_name
from tracemodel.capture.ops import Operator
from tracemodel.capture.pytree import reachable_tensors
from tracemodel.log.errors import OptionError, ReplayError, TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.schema import Role
from tracemodel.measure.tensors import fingerprint_of, signature_of, unwrap
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.backup import (
    Backup,
    borrow_modes,
    borrow_random_state,
    preserve,
)
from tracemodel.replay.copier import Uncopied, contains
from tracemodel.replay.holders import leads_to
from tracemodel.replay.objects import shallow_copy
from tracemodel.replay.snapshot import Recording, Snapshot, by_name
from tracemodel.replay.stage import Stage, on_private_stage
from tracemodel.replay.state import History, State, restore, set_attribute
from tracemodel.replay.tensors import Rebuilder
from tracemodel.replay.weights import Changes, weights_at
from tracemodel.torch_private import no_dispatch, no_function_modes

OnCall: TypeAlias = Callable[[RunningCall], object]
_Name: TypeAlias = tuple[str, str]
"""A model's name and a path."""


@dataclass
class Replay:
    """A recorded call that is ready to run, with the state, modes and random state set for it."""

    recording: Recording
    snapshot: Snapshot
    rows: list[int]
    """The recorded calls of the step, from this one on."""
    subject: Any
    """The module, or the `Operator`."""
    function: Callable[..., Any]
    arguments: Arguments
    backup: Backup
    restored: list[tuple[nn.Module, str]]
    """The buffers and attributes that were set as they had been."""
    changes: Changes
    """What the traced loop has since done to the weights of the step."""
    loan: Undo
    """Run it to give the modules their present weights back, in place of those that were kept."""
    gaps: list[str] = field(default_factory=list)
    """What the run up to this call may have left different from the recorded run."""
    results: list[Any] = field(default_factory=list)
    """What each `rerun` of it returned."""


class Stop(BaseException):
    """A hook raises this to end the run. The model's `except Exception` lets it pass."""


def rerun(
    step: Replay,
    on_enter: OnCall | None = None,
    on_exit: OnCall | None = None,
    *,
    operators: bool = False,
) -> Any:
    """Run it, and return its result, or `None` if a hook raised `Stop`.

    The hooks hear of each module call, and with `operators` of each operator, with function modes
    off. `call.row` is the recorded call that it repeats, or `NONE`. `on_enter` may replace
    `call.args` and `call.kwargs`. `on_exit` may replace `call.output`, and does not hear of a call
    that raises. Pass the result through `step.backup.rescue` if it is to outlast the stage.
    """
    __tracebackhide__ = True
    session, log, patches = None, step.recording.log, step.recording.patches
    operators = operators or any(log.site_of(row).kind == "op" for row, _ in patches)
    try:
        if on_enter or on_exit or patches:
            session = Session(_RowFinder(step, on_enter, on_exit), operators=operators)
            # An interrupt can keep the `finally` below from running.
            Stage.current().local.add(intercept.detach, session)
            intercept.attach(session, ())
        step.results.append(step.arguments.pass_to(step.function))
        return step.results[-1]
    except Stop:
        return None
    finally:
        if session is not None and stage.current is session.stage:
            intercept.detach(session)


def set_up(
    recording: Recording, row: int, *, everything: bool = False, spared: Collection[int] = ()
) -> Replay:
    """The step that has this call. Until the stage ends, all is as its snapshot found it.

    `everything` also undoes the user's edits of buffers: see `restore`. `spared` has the `id` of
    weights that are not copied, since a stage further out has, and the step does not write to them.
    """
    snapshot, others = recording.snapshot_of(row), Stage.current().others
    subject, rows = snapshot.subject, recording.rows_with(row)
    function = function_of(subject, is_direct=snapshot.is_direct)
    outsiders = ((reference(), flag) for reference, flag in snapshot.outsiders.values())
    flags = [(module, flag) for module, flag in outsiders if module is not None]
    models = [*snapshot.models, *(module for module, _ in flags)]
    parts = [part for model in models for part in model.modules()]
    changed = {name for history, _ in snapshot.states for _, name in history.changed}
    others.refuse_if_using(parts, changed)
    # The call may run some modules on threads of its own, and there they are outermost.
    on_threads = {other.site for other in recording.snapshots.values()} - {snapshot.site}
    sites = {recording.log.calls[call].site for call in rows} - on_threads
    others.guard([subject, *map(recording.module_at, sites)])

    rebuilder = Rebuilder(recording.log, recording.parameters)
    borrow_random_state(snapshot.random, snapshot.drawn)
    arguments = thaw_arguments(snapshot, rebuilder)
    written = [history.written_weights for history, _ in snapshot.states]
    backup = preserve(
        *models,
        *rebuilder.borrowed,
        written_weights=set().union(*written) if written else None,
        spared=spared,
    )
    changes = recording.updates.changes_since(snapshot)
    loan = _lend(changes.twins, snapshot, parts)
    step = Replay(
        recording, snapshot, rows, subject, function, arguments, backup, [], changes, loan
    )
    for module, is_training in flags:
        module.training = is_training
    originals = {id(part): dict(vars(part)) for part in parts}
    for history, state in snapshot.states:
        backup.watched.update(_watched(history, state))
        step.restored += restore(history, state, rebuilder.rebuild, everything=everything)
    _restore_aliases(step)
    for part, name in step.restored:
        backup.replaced.add((id(part), name))
        others.note_copy(part, name, originals[id(part)].get(name))
    borrow_modes(snapshot.modes)
    return step


def _lend(twins: Mapping[int, nn.Parameter], snapshot: Snapshot, parts: list[nn.Module]) -> Undo:
    """Put the kept weights in the place of the present ones, which are never written to."""
    stage, loan = Stage.current(), Undo()
    places = [held for held in weights_at(snapshot) if id(held.weight) in twins] if twins else []
    if places:
        name, targets = places[0].name, set(map(id, parts))
        stage.others.reserve(lambda roots: name if leads_to(roots, targets) else None)
    stage.shared.add(loan.run)
    for _, module, attribute, weight, *_ in places:
        table = torch_private.parameter_table(module)
        loan.add(table.__setitem__, attribute, weight)
        table[attribute] = twins[id(weight)]
    return loan


def function_of(subject: Any, *, is_direct: bool = False) -> Callable[..., Any]:
    if not isinstance(subject, nn.Module):
        return partial(_run_operator, subject)
    if not is_direct:
        return subject
    method = subject.forward

    def unbound(_: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return method(*args, **kwargs)

    @wraps(method, updated=())
    def forward(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        # Hooks and traces do not by themselves see our direct call of a `forward`.
        return run_module(unbound, subject, args, kwargs, sys._getframe(1), is_direct=True)

    return forward


def _run_operator(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if operator.type.endswith("_") or operator.type == "setitem" or "out" in kwargs:
        # An optimizer's `add_` must not move the weights once more.
        with no_function_modes(), no_dispatch():
            args = tuple(map(_unshared, args))
    return operator.function(*args, **kwargs)


def _unshared(item: Any) -> Any:
    if isinstance(item, list | tuple) and any(isinstance(part, nn.Parameter) for part in item):
        return [_unshared(part) for part in item]
    return item.clone() if isinstance(item, nn.Parameter) else item


def thaw_arguments(snapshot: Snapshot, rebuilder: Rebuilder) -> Arguments:
    """New copies of the step's arguments, as the step found them."""
    if isinstance(snapshot.arguments, str):
        raise ReplayError(snapshot.arguments)
    placeholder, reasons = torch.empty(0), []

    def rebuild(part: object) -> object:
        try:
            return rebuilder.rebuild(part)
        except TensorUnavailable as reason:
            reasons.append(str(reason))
            return placeholder

    try:
        args, kwargs = snapshot.arguments.thaw(rebuild)
    except Exception as error:
        raise ReplayError(f"The outermost arguments cannot be rebuilt: {error!r}") from error
    arguments = Arguments(by_name(snapshot.subject, args), kwargs)
    if reasons:
        tensors = reachable_tensors(arguments.named())
        name = next((name for name in tensors if tensors[name] is placeholder), "of its step")
        raise ReplayError(f"The outermost input {name} cannot be restored.", reasons[0])
    return arguments


def _watched(history: History, state: State) -> Iterator[tuple[int, str]]:
    """Each (`id` of a module, attribute) to which the trace would have seen a write."""
    parts = state.tree.modules_in(history.module) if history.is_complete else {}
    for (path, name), copy in state.held.items():
        if path in parts and not contains(copy, Uncopied):
            yield id(parts[path]), name


def _restore_aliases(step: Replay) -> None:
    """An argument that was also an attribute of the module becomes one again, if that is state."""
    if step.snapshot.aliases and (state := step.snapshot.state):
        parts, passed = state.tree.modules_in(step.subject), list(step.arguments.named().values())
        for (path, name), position in step.snapshot.aliases:
            if (parts.get(path), name) in step.restored:
                set_attribute(parts[path], name, passed[position])


class _RowFinder(Hook):
    """Gives each call its row: the n-th call under a name is the n-th recorded under it."""

    def __init__(self, step: Replay, on_enter: OnCall | None, on_exit: OnCall | None) -> None:
        self._on_enter, self._on_exit = on_enter, on_exit
        self._patches = step.recording.patches
        recording, snapshot, log = step.recording, step.snapshot, step.recording.log
        top = log.sites[snapshot.site]
        self._outside: _Name = ("", "") if snapshot.states else (top.model, top.path)
        self._rows: dict[tuple[_Name, str], deque[int]] = defaultdict(deque)
        recorded: list[tuple[_Name, nn.Module]] = []
        for row in recording.rows_with(step.rows[0]) if step.rows else ():
            site, module = log.site_of(row), recording.module_at(log.calls[row].site)
            name = site.model, site.path
            if row >= step.rows[0]:
                self._rows[name, site.type if site.kind == "op" else ""].append(row)
            if module is not None:
                recorded.append((name, module))
        parts = named_modules(snapshot.subject) if snapshot.states else []
        now = {(top.model, joined(top.path, path)): part for path, part in parts}
        self._names = _names_by_identity(now, recorded)

    def enter(self, call: RunningCall) -> None:
        """A call's note is its name, or for an operator that of its module."""
        subject, name = call.subject, self._outside if call.parent is None else call.parent.note
        call.note = name
        if not torch_private.in_backward() and (call.is_operator or not is_transparent(subject)):
            if not call.is_operator:
                unregistered = name[0], joined(name[1], f"<{type_name(subject)}>")
                call.note = self._names.get(id(subject), unregistered)
            if rows := self._rows[call.note, subject.type if call.is_operator else ""]:
                call.row = rows.popleft()
        # The call that is replayed is given its inputs as they were after the patch.
        if self._patches and call.parent is not None:
            replace_inputs(call, self._patches.get((call.row, Role.INPUT), {}))
        if self._on_enter is not None:
            self._on_enter(call)

    def exit(self, call: RunningCall) -> None:
        if self._patches and call.error is None:
            replace_outputs(call, self._patches.get((call.row, Role.OUTPUT), {}))
        if self._on_exit is not None and call.error is None:
            self._on_exit(call)


def _names_by_identity(
    now: Mapping[_Name, nn.Module], recorded: list[tuple[_Name, nn.Module]]
) -> dict[int, _Name]:
    """A new module takes the name of one that it replaced or wraps, not of one that it moved."""
    present, owners, names = set(map(id, now.values())), dict(recorded), {}
    for name, module in now.items():
        old = owners.get(name, module)
        if id(old) not in present or any(part is old for part in module.modules()):
            names[id(module)] = name
    return names | {id(module): name for name, module in recorded}


@on_private_stage
def outputs_of(call: RunningCall | Replay, result: object = None) -> dict[str, Tensor]:
    """The tensors of a running call's output, or of a replay's `result`, named as in the log."""
    if isinstance(call, RunningCall):
        args, kwargs, result = call.args, call.kwargs, call.output
    else:
        args, kwargs = tuple(call.arguments.positional.values()), call.arguments.keywords
    is_module = isinstance(call.subject, nn.Module)
    return pytree.tensors_in(result if is_module else call.subject.written(args, kwargs, result))


def replace_inputs(call: RunningCall, changes: Mapping[str, Callable[[Tensor], Tensor]]) -> None:
    """For `on_enter`: pass the inputs of these names through their functions."""
    if changes:
        arguments = Arguments.of(call)
        tensors = arguments.tensors()
        for name in (name for name in changes if name in tensors):
            if not arguments.replace(name, changes[name](tensors[name])):
                raise ReplayError(f"The input {name} lies in a container that cannot be rebuilt.")
        call.args, call.kwargs = tuple(arguments.positional.values()), arguments.keywords


def replace_outputs(call: RunningCall, changes: Mapping[str, Callable[[Tensor], Tensor]]) -> None:
    """The same for `on_exit`."""
    tensors = outputs_of(call) if changes else {}
    for name in (name for name in changes if name in tensors):
        new = changes[name](tensors[name])
        if call.is_operator and (call.subject.type.endswith("_") or call.output is None):
            # The code goes on with the tensor that was written to, whatever is returned.
            tensors[name].copy_(new)
            continue
        try:
            call.output = pytree.replaced(call.output, name.partition(".")[2], new, shallow_copy)
        except (LookupError, AttributeError, TypeError, ValueError) as error:
            raise ReplayError(f"{name} lies in a container that cannot be rebuilt.") from error


def differing(log: Log, row: int, role: Role, tensors: Mapping[str, Tensor]) -> list[str]:
    """The names of the call's recorded tensors that are not among `tensors` as they were."""
    return [
        name
        for name, value in log.values_of(row, role).items()
        if not (name in tensors and is_value(log, value, tensors[name], unread=True))
    ]


def is_value(log: Log, value: int, tensor: Tensor, *, unread: bool = False) -> bool:
    """The exact test against the log. Returns `unread` if the log never read the value."""
    fingerprint, recorded = log.values[value].fingerprint, log.signature_of(value)
    if not fingerprint:
        return unread
    if fingerprint_of(tensor) != fingerprint:
        return False
    with torch_private.no_function_modes():
        signature = signature_of(unwrap(tensor))
    return (signature.shape, signature.dtype) == (recorded.shape, recorded.dtype)


def require_step(step: int, steps: Iterable[int], done: str) -> None:
    """Refuse a user's `step=` unless it is among the steps that were `done`, as in "recorded"."""
    if isinstance(step, bool) or not isinstance(step, Integral):
        raise OptionError(f"step must be a whole number, not {step!r}.")
    if step not in (known := set(steps)):
        first, last = min(known), max(known)
        there = f"is step {first}" if first == last else f"are steps from {first} to {last}"
        gaps = ", with gaps" * (len(known) <= last - first)
        raise OptionError(f"Step {step} was not {done}. There {there}{gaps}.")


class NotReproduced(ReplayError):
    """A run of the step, with nothing changed, is not the recorded run."""


def not_reproduced(symptom: str, cause: str) -> NotReproduced:
    """`cause` is whole sentences, the last of which says what to do."""
    return NotReproduced(f"The step no longer runs as it was recorded: {symptom}.", cause)


def changed_weights(step: Replay) -> str:
    """A `cause` for `not_reproduced`, if weights are known to have changed, or may have.

    Ask before the run, which may itself write to weights.
    """
    snapshot, changes = step.snapshot, step.changes
    if names := [*changes.lost.values(), *changes.suspect.values()]:
        verb = "has" if changes.lost else "may have"
        cause = step.recording.updates.why_lost(snapshot, names, verb)
        return f"{cause} Trace one more forward pass, after the last update, and use that trace."
    edited = snapshot.state.edited_weights(step.subject.named_modules()) if snapshot.state else {}
    names = [joined(*key) for key, weight in edited.items() if id(weight) not in changes.twins]
    advice = "Undo that change, or trace again."
    return f"The weights have changed since the call, {names[0]} for one. {advice}" if names else ""
