"""Compares a replay with the recorded call, and looks for the cause of a difference."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tracemodel.capture import modules, torch_private
from tracemodel.capture.elements import fingerprint_of
from tracemodel.log.errors import ReplayError
from tracemodel.log.rows import Role
from tracemodel.replay import code_reading, edits, rerun, restoring
from tracemodel.replay.code_reading import Variable
from tracemodel.replay.freezing import Frozen
from tracemodel.replay.preserving import Backup
from tracemodel.replay.reaching import changed_since, marks_of
from tracemodel.replay.recording import Recording
from tracemodel.replay.snapshots import Snapshot
from tracemodel.replay.stamping import is_stamped_whole
from tracemodel.replay.state import Uncopied, stand_ins
from tracemodel.replay.substituting import run_instead
from tracemodel.replay.visiting import Visit, visit

ResultT = TypeVar("ResultT")
_DIFFERS = "The result differs from the recorded one"
_CHANGES = "the call changes {}, which a trace cannot restore"
_UNEXPLAINED = (
    f"{_DIFFERS}, and no edit was found that explains it. If you made none, the call depends on "
    "something that a trace does not hold, such as a global variable or a backend's setting."
)


def replay(
    recording: Recording, row: int, module: Callable[..., Any] | None, overrides: Mapping[str, Any]
) -> Any:
    __tracebackhide__ = True

    def run(call: Visit) -> Any:
        __tracebackhide__ = True
        call.arguments.override(overrides, call.function if module is None else module)
        result = call.run() if module is None else run_instead(call, module)
        return call.scene.backup.rescued(result)

    is_altered = module is not None or bool(overrides)
    result, caveat = verified_visit(recording, row, run, overrides, is_altered=is_altered)
    warn(caveat)
    return result


def warn(caveat: str | None) -> None:
    """At the line that called a method of `Call`, which called our caller."""
    if caveat is not None:
        warnings.warn(caveat, stacklevel=4)


def verified_visit(
    recording: Recording,
    row: int,
    action: Callable[[Visit], ResultT],
    overridden: Collection[str] = (),
    *,
    is_altered: bool = False,
) -> tuple[ResultT, str | None]:
    """As `visit`, with any reason to doubt the result. If it is wrong, raises `ReplayError`."""
    __tracebackhide__ = True
    if recording.log.site_of(row).kind == "op":
        # An operator has only its arguments, and those are checked.
        return visit(recording, row, action, overridden), None
    run = _Run(recording, row)
    with undoing_a_refusal(recording, row) as variables:
        marks = marks_of(_values(variables))
        result = run.visit(action, overridden)
        if not (run.differs or is_altered):
            return result, None
        outside = changed_since(marks, _values(_variables(recording, row)))
        if not (is_altered or run.is_explained()):
            return result, _judge(run, outside)
    gaps = [*run.gaps, *map(_CHANGES.format, outside)]
    return result, f"The result may be wrong: {gaps[0]}." if gaps else None


@contextmanager
def undoing_a_refusal(recording: Recording, row: int) -> Iterator[dict[str, Variable]]:
    """What a run writes to global variables and closures stays, unless the run was for nothing."""
    variables = _variables(recording, row)
    with ExitStack() as undo:
        _back_up(variables, undo)
        try:
            yield variables
        except ReplayError:
            undo.close()
            raise
        finally:
            undo.pop_all()


@dataclass
class _Run:
    """One visit, and what was seen of it before all was put back."""

    recording: Recording
    row: int
    differs: bool = False
    outputs: dict[str, Tensor] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    """What the call may depend on, and is known not to have been as it was."""
    scope: list[nn.Module] = field(default_factory=list)
    written: set[int] = field(default_factory=set)
    """The `id` of each frozen parameter that the call wrote to."""
    has_other_inputs: bool = False

    @property
    def snapshot(self) -> Snapshot:
        return self.recording.snapshot_of(self.row)

    def visit(
        self, action: Callable[[Visit], ResultT], overridden: Collection[str] = ()
    ) -> ResultT:
        __tracebackhide__ = True

        def watched(call: Visit) -> ResultT:
            __tracebackhide__ = True
            self._before(call)
            marks = marks_of(self._unwatched())
            result = action(call)
            changed = changed_since(marks, self._unwatched())
            self.gaps += [
                f"the state {one} was not kept, and the call changes it" for one in changed
            ]
            self._after(call)
            return result

        return visit(self.recording, self.row, watched, overridden)

    def is_explained(self) -> bool:
        scope = set(map(id, self.scope))
        with torch_private.without_function_modes():
            return self.has_other_inputs or any(
                edits.was_edited(history, state, scope, but=self.written)
                for history, state in self.snapshot.states
            )

    def has_sure_weights(self) -> bool:
        """Whether no edit of a weight can have gone unseen."""
        with torch_private.without_function_modes():
            weights = (one for part in self.scope for one in part.parameters(recurse=False))
            return all(map(is_stamped_whole, weights))

    def _before(self, call: Visit) -> None:
        guests = [history.module for history, _ in self.snapshot.guests]
        unwatched = rerun.unwatched_modules(self.recording, self.row)
        self.scope = [part for one in (call.subject, *guests, *unwatched) for part in one.modules()]
        inputs = call.arguments.tensors()
        others = rerun.differing(self.recording.log, self.row, Role.INPUT, inputs)
        self.has_other_inputs = any(isinstance(inputs.get(one), nn.Parameter) for one in others)
        self.gaps += [*call.gaps, *_known_gaps(self.snapshot, set(map(id, self.scope)))]

    def _after(self, call: Visit) -> None:
        log = self.recording.log
        for output in call.outputs:
            self.outputs = rerun.output_tensors(call.subject, call.arguments, output)
            has_crashed = self.row in log.failures and not log.failures[self.row].interrupt
            others = rerun.differing(log, self.row, Role.OUTPUT, self.outputs)
            self.differs = has_crashed or bool(others)
        if self.differs:
            self.outputs = rerun.output_tensors(
                call.subject, call.arguments, call.scene.backup.rescued(call.outputs[0])
            )
            self._note_writes(call)

    def _note_writes(self, call: Visit) -> None:
        for name, weight in call.subject.named_parameters():
            if call.scene.backup.was_written(weight):
                self.gaps.append(f"the call writes to its parameter {name}, which was not kept")
                self.written.update(() if weight.requires_grad else [id(weight)])

    def _unwatched(self) -> dict[str, object]:
        """The attributes that the trace could not copy, and all of modules that it did not know."""
        scope, found = set(map(id, self.scope)), {}
        for history, state in self.snapshot.states:
            parts = restoring.members_now(history.module, state)
            for (path, name), held in state.held.items():
                if _is_uncopied(held) and id(parts.get(path)) in scope:
                    found[modules.joined(path, name)] = restoring.get(parts[path], name)
        for one in rerun.unwatched_modules(self.recording, self.row):
            found |= restoring.holdings(one.named_modules(prefix=modules.type_name(one)))
        return found


def _judge(first: _Run, outside: list[str]) -> str | None:
    """For a result that no edit explains. `outside` are the variables that the run changed."""
    if first.gaps:
        raise ReplayError(f"{_DIFFERS}, and no edit explains it: {first.gaps[0]}.")
    changes = _CHANGES.format(", ".join(outside[:3]))
    if outside and first.has_sure_weights():
        raise ReplayError(f"{_DIFFERS}, and no edit explains it: {changes}.")
    second = _run_again(first)
    if _agree(first.outputs, second.outputs, exactly=bool(outside)):
        caveat = f"{_UNEXPLAINED} Note that {changes}." if outside else _UNEXPLAINED
        return caveat if second.differs else None
    cause = "the call keeps state outside its module and arguments, or is not deterministic"
    raise ReplayError(f"{_DIFFERS}, and from run to run: {changes if outside else cause}.")


def _run_again(first: _Run) -> _Run:
    second = _Run(first.recording, first.row)
    with ExitStack() as undo:
        _back_up(_variables(first.recording, first.row, hooks=True), undo)
        try:
            second.visit(Visit.run)
        except Exception as error:
            raise ReplayError(f"{_DIFFERS}, and a second run fails with {error!r}.") from error
    return second


def _agree(first: Mapping[str, Tensor], second: Mapping[str, Tensor], *, exactly: bool) -> bool:
    if list(map(fingerprint_of, first.values())) == list(map(fingerprint_of, second.values())):
        return True
    try:
        with torch_private.without_function_modes():
            torch.testing.assert_close(first, second, equal_nan=True)
    except Exception:
        return False
    return not exactly


def _known_gaps(snapshot: Snapshot, scope: set[int]) -> Iterator[str]:
    frozen = [snapshot.arguments]
    for history, state in snapshot.states:
        keys = [key for key in state.held if id(state.members[key[0]]()) in scope]
        frozen += [state.held[key] for key in keys if key in history.changed]
        for key in history.missed.intersection(keys):
            yield f"the state {modules.joined(*key)} was written through .data at an unknown step"
    for one in frozen:
        for name in one.omitted if isinstance(one, Frozen) else ():
            yield f"{name} could not be copied, as its class leaves it out when it is pickled"


def _is_uncopied(held: object) -> bool:
    return any(isinstance(one, Uncopied) for one in stand_ins(held))


def _variables(recording: Recording, row: int, *, hooks: bool = False) -> dict[str, Variable]:
    snapshot = recording.snapshot_of(row)
    tops = [
        *(history.module for history, _ in snapshot.states),
        *rerun.unwatched_modules(recording, row),
    ]
    parts = [part for top in tops for part in top.modules()]
    passed = snapshot.arguments.parts if isinstance(snapshot.arguments, Frozen) else ()
    return code_reading.variables_of(parts, [*passed, *code_reading.hooks_of(parts * hooks)])


def _values(variables: Mapping[str, Variable]) -> dict[str, object]:
    return {name: one.value for name, one in variables.items()}


def _back_up(variables: Mapping[str, Variable], undo: ExitStack) -> None:
    for one in variables.values():
        undo.callback(one.put_back)
    Backup(tuple(one.value for one in variables.values()), (), undo, modules=False)
