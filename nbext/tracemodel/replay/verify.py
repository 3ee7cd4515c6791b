"""Compares a replay with the recorded call, and looks for the cause of a difference.

A result that differs is accepted if the user has edited the module since, and with a warning if
it differs by rounding alone. Any other is refused, since the replay may have missed some state.
"""

from __future__ import annotations

import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import starmap
from random import Random
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.modules import joined, type_name, weights_of
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.log.index import SMALLEST_FILL
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role, Summary
from tracemodel.measure.tensors import fingerprint_of, is_ordinary, unwrap
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.backup import Backup, walk_all
from tracemodel.replay.changes import (
    OF_EVERY_MODULE,
    Baseline,
    Code,
    Uses,
    Variable,
    checksum_of,
    code_of,
    hooks_of,
    is_self_contained,
    is_stamped_whole,
    statics_of,
    uses_in,
    variables_named_in,
)
from tracemodel.replay.copier import Key, Uncopied, contains, is_unchanged
from tracemodel.replay.objects import Frozen, is_parameter, light_size
from tracemodel.replay.rerun import Replay, differing, is_value, outputs_of, rerun
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import OtherThreads, Stage, on_private_stage
from tracemodel.replay.state import History, ModuleTree, State, attribute_of, held_by, state_keys
from tracemodel.replay.visit import visit
from tracemodel.torch_private import children_table, no_function_modes, parameter_table

ResultT = TypeVar("ResultT")
_DIFFERS = "The result differs from the recorded one"
_ROUNDED = f"{_DIFFERS} by rounding alone, as that of a kernel that is not deterministic does."
_UNEXPLAINED = (
    f"{_DIFFERS}, and no edit was found that explains it. The call may depend on something that "
    "a trace does not hold, such as a global variable or a hook that changed while the trace ran. "
    "To get the new result all the same, pass the module itself: replay(module=...)."
)
_ABOUT_STATE = (
    "Put that state back as it was at the call, or keep it in a buffer or an argument and trace "
    "again. For the result with the state as it is now, call the module yourself on call.inputs."
)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, Random)
_ROUNDING = {torch.float64: 1e-11, torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}
"""The relative error that summing in another order explains."""


@on_private_stage
def verified_visit(
    recording: Recording,
    row: int,
    action: Callable[[Replay], ResultT],
    overridden: Collection[str] = (),
    *,
    is_altered: bool = False,
    takes_any_weights: bool = False,
) -> tuple[ResultT, str | None]:
    """As `visit`, and also returns a caveat if the result is off by rounding.

    `is_altered` says that the action runs the call with other inputs or another module. Unless it
    `takes_any_weights`, a call is refused if the traced loop has changed its weights for good.
    """
    __tracebackhide__ = True
    if recording.log.site_of(row).kind == "op":
        # An operator has only its arguments, and those are checked.
        checked = action if takes_any_weights else partial(_run_operator, action, is_altered)
        return visit(recording, row, checked, overridden), None
    attempt, before = _Attempt(recording, row, takes_any_weights), Globals(recording, row)
    with before.rollback_on_error() as tensors:
        baseline = Baseline(before.values_now)
        result = tensors.rescue(attempt.run(action, overridden))
        if not (attempt.differs or is_altered):
            return result, None
        if changed := baseline.changed():
            uses, variables = uses_in(*_code_holders(recording, row)), _variables(recording, row)
            attempt.gaps += [
                f"the call changes {label}, which a trace cannot restore"
                for label in changed
                if not (label in variables and uses.only_writes(variables[label].name))
            ]
        if attempt.gaps and not (is_altered and _is_reproducible(attempt, before)):
            raise ReplayError(f"The result would be wrong: {attempt.gaps[0]}. {_ABOUT_STATE}")
        if attempt.suspects and not (is_altered and _is_reproducible(attempt, before)):
            raise recording.updates.refusal(attempt.snapshot, attempt.suspects)
        return result, None if is_altered or attempt.is_explained() else _judge(attempt)


def _run_operator(action: Callable[[Replay], ResultT], is_altered: bool, call: Replay) -> ResultT:
    """The log has not read the weights among an operator's inputs, so they are checked here."""
    __tracebackhide__ = True
    log, updates, inputs = call.recording.log, call.recording.updates, call.arguments.tensors()
    suspects = _check_weights(call, ())
    if not call.snapshot.states and updates.was_trained_after(call.snapshot):
        # Outside every module, no weight has a stamp.
        suspects = [name for name, tensor in inputs.items() if is_parameter(tensor)]
    result = action(call)
    outputs = outputs_of(call, call.results[0]) if suspects and call.results else None
    if outputs is not None and (is_altered or differing(log, call.rows[0], Role.OUTPUT, outputs)):
        raise updates.refusal(call.snapshot, suspects)
    return result


def _check_weights(call: Replay, scope: Iterable[nn.Module]) -> list[str]:
    """Refuses if the loop has changed the call's weights. Returns those that it may have."""
    updates, changes = call.recording.updates, call.changes
    own = [id(weight) for part in scope for _, weight in parameter_table(part).items()]
    inputs = call.arguments.tensors().items()
    passed = {id(item): name for name, item in inputs if is_parameter(item)}
    # No kept weight takes the place of one that is passed in.
    stale = {
        identity: name
        for identity, name in passed.items()
        if identity in changes.twins or updates.was_stepped_after(identity, call.snapshot)
    }
    used = dict.fromkeys([*own, *passed])
    lost = {key: changes.lost[key] for key in used if key in changes.lost}
    if names := [*(stale | lost).values()]:
        raise updates.refusal(call.snapshot, names, is_sure=True)
    return [changes.suspect[key] for key in used if key in changes.suspect]


def warn(caveat: str | None) -> None:
    """Warn at the user's line. The caller must have been called by a method of `Call`."""
    if caveat is not None:
        warnings.warn(caveat, stacklevel=4)


class _Attempt:
    """One visit, and what was seen of it before all was put back."""

    def __init__(self, recording: Recording, row: int, takes_any_weights: bool = False) -> None:
        self.recording, self.row, self.snapshot = recording, row, recording.snapshot_of(row)
        self.differs = False
        self.outputs: dict[str, Tensor] = {}
        self.gaps: list[str] = []
        """What the call may depend on, and is known not to have been as it was."""
        self.suspects: list[str] = []
        """The weights that the traced loop may have changed since."""
        self._takes_any_weights = takes_any_weights
        self._scope: dict[int, nn.Module] = {}
        """The modules that can affect the result, by `id`."""
        self._written: set[int] = set()
        """The `id` of each parameter whose change is no edit: a kept one, or one that it wrote."""
        self._has_other_inputs = False

    def run(self, action: Callable[[Replay], ResultT], overridden: Collection[str] = ()) -> ResultT:
        __tracebackhide__ = True

        def watched(call: Replay) -> ResultT:
            __tracebackhide__ = True
            self._before(call)
            baseline = Baseline(self._unwatched_state)
            try:
                result = action(call)
            except Exception as error:
                if isinstance(error, AttributeError):
                    _refuse_if_removed(call, error)
                if not (isinstance(error, ReplayError) or overridden):
                    self._check_crash()
                raise
            if not (call.results or overridden):
                self._check_crash()
            self.gaps += [
                f"the state {name} was not kept, and the call changes it"
                for name in read_state(baseline.changed(), self._scope.values())
            ]
            self._after(call)
            return result

        return visit(self.recording, self.row, watched, overridden)

    def is_explained(self) -> bool:
        with no_function_modes():
            return self._has_other_inputs or any(
                _was_edited(history, state, self._scope, but=self._written)
                for history, state in self.snapshot.states
            )

    def _check_crash(self) -> None:
        """One that the recorded call did not have may be due to weights that came later."""
        if self.suspects and self.row not in self.recording.log.failures:
            raise self.recording.updates.refusal(self.snapshot, self.suspects)

    def _before(self, call: Replay) -> None:
        guests, unwatched = self.snapshot.models[:-1], _unwatched_modules(self.recording, self.row)
        tops = call.subject, *guests, *unwatched
        self._scope = {id(part): part for top in tops for part in top.modules()}
        self._written.update(call.changes.twins)
        if not self._takes_any_weights:
            self.suspects = _check_weights(call, self._scope.values())
        inputs = call.arguments.tensors()
        others = map(inputs.get, differing(self.recording.log, self.row, Role.INPUT, inputs))
        self._has_other_inputs = any(isinstance(tensor, nn.Parameter) for tensor in others)
        self.gaps += call.gaps
        self.gaps += [
            f"the state {joined(*key)} was written through .data at an unknown step"
            for history, state in self.snapshot.states
            for key in history.missed
            if key in state.held and id(state.tree.members[key[0]]()) in self._scope
        ]

    def _after(self, call: Replay) -> None:
        if not call.results:
            return
        log, self.outputs = self.recording.log, outputs_of(call, call.results[0])
        has_crashed = self.row in log.failures and not log.failures[self.row].interrupt
        self.differs = has_crashed or bool(differing(log, self.row, Role.OUTPUT, self.outputs))
        if not self.differs:
            return
        self.outputs = outputs_of(call, call.backup.rescue(call.results[0]))
        for name, weight in call.subject.named_parameters():
            if call.backup.was_written(weight):
                self.gaps.append(f"the call writes to its parameter {name}, which was not kept")
                self._written.update(() if weight.requires_grad else [id(weight)])

    def _unwatched_state(self) -> dict[str, object]:
        """The attributes that the trace could not copy, and all of modules that it did not know."""
        found = {}
        for history, state in self.snapshot.states:
            parts = state.tree.modules_in(history.module)
            for (path, name), copy in state.held.items():
                if contains(copy, Uncopied) and id(parts.get(path)) in self._scope:
                    found[joined(path, name)] = attribute_of(parts[path], name)
        for module in _unwatched_modules(self.recording, self.row):
            found |= held_by(module.named_modules(prefix=type_name(module)))
        return found


def _refuse_if_removed(call: Replay, error: AttributeError) -> None:
    """The replay takes away what the traced code added later, but not the hooks that use it."""
    is_removed = any(part is error.obj and name == error.name for part, name in call.restored)
    if is_removed and call.rows[0] not in call.recording.log.failures:
        raise ReplayError(
            f"The model was changed later in the trace, as by pruning, and now needs {error.name}, "
            "which it did not have at this call. Replay a later step, or trace again."
        ) from error


def _unwatched_modules(recording: Recording, row: int) -> list[nn.Module]:
    """The modules that ran within the call, and whose state no snapshot has."""
    log, models = recording.log, recording.snapshot_of(row).models
    known = {id(part) for model in models for part in model.modules()}
    within = {row}
    for call in recording.rows_with(row):
        if log.calls[call].parent in within:
            within.add(call)
    ran = map(recording.module_at, sorted({log.calls[call].site for call in within}))
    return [module for module in ran if module is not None and id(module) not in known]


def read_state(changed: list[str], scope: Iterable[nn.Module]) -> list[str]:
    """The attributes among `changed`, except those that the modules' code only writes to."""
    if not changed:
        return []
    uses = uses_in(scope)
    return [name for name in changed if not uses.only_writes("." + name.rpartition(".")[2])]


def _judge(first: _Attempt) -> str | None:
    """For a result that no known edit explains. Returns its caveat, or refuses it."""
    recording, row = first.recording, first.row
    try:
        second, culprit = _run_again(recording, row)
    except Exception as error:
        raise ReplayError(f"{_DIFFERS}, and a second run fails with {error!r}.") from error
    pairs = [(tensor, second.outputs.get(name, tensor)) for name, tensor in first.outputs.items()]
    if first.outputs.keys() != second.outputs.keys() or not all(starmap(is_rounded, pairs)):
        raise ReplayError(
            f"{_DIFFERS}, and from run to run: the call keeps state outside its module and "
            "arguments, or is not deterministic. To get a result all the same, pass the module "
            "itself: replay(module=...)."
        )
    if recording.threads not in (None, torch.get_num_threads()):
        return None
    is_steady = all(checksum_of(tensor) == checksum_of(other) for tensor, other in pairs)
    has_crashed = row in recording.log.failures
    is_close = not has_crashed and is_recorded_but_for_rounding(recording.log, row, first.outputs)
    # Summaries are blind to order, so they count only where the kernels were seen to vary.
    if is_close or (is_close is None and not is_steady):
        return _ROUNDED
    if is_steady and (unseen := _unseen_edits(recording, culprit)):
        if recording.updates.was_trained_after(first.snapshot):
            # An update by hand through `.data` is the likelier writer.
            raise recording.updates.refusal(first.snapshot, unseen)
        return None
    raise ReplayError(_UNEXPLAINED)


def _run_again(recording: Recording, row: int) -> tuple[_Attempt, int]:
    """Returns (a run of the unaltered call, the call whose own code is the first to differ)."""
    log, culprits = recording.log, list[int]()

    def on_enter(call: RunningCall) -> None:
        is_open = call.row != NONE and not culprits
        if is_open and differing(log, call.row, Role.INPUT, Arguments.of(call).tensors()):
            culprits.append(log.calls[call.row].parent)

    def on_exit(call: RunningCall) -> None:
        is_open = call.row != NONE and not culprits
        if is_open and differing(log, call.row, Role.OUTPUT, outputs_of(call)):
            culprits.append(call.row)

    attempt, before = _Attempt(recording, row), Globals(recording, row, hooks=True)
    try:
        attempt.run(lambda call: rerun(call, on_enter, on_exit))
    finally:
        before.put_back()
    return attempt, max([row, *culprits])


def _is_reproducible(altered: _Attempt, before: Globals) -> bool:
    """State that was not restored does no harm if the unaltered call gives the recorded result."""
    after = Globals(altered.recording, altered.row)
    before.put_back()
    with suppress(Exception):
        if not _run_again(altered.recording, altered.row)[0].differs:
            after.put_back()
            return True
    return False


class Globals:
    """The global variables and closures that the code of a call names, as they are now."""

    def __init__(self, recording: Recording, row: int, *, hooks: bool = False) -> None:
        self._variables = list(_variables(recording, row, hooks=hooks).values())
        self._recording, self._row = recording, row
        self._others = OtherThreads()
        values = [variable.value for variable in self._variables]
        self._backup = Backup(values, self._others, modules=False)

    def values_now(self) -> dict[str, object]:
        variables = _variables(self._recording, self._row)
        return {label: variable.value for label, variable in variables.items()}

    def put_back(self) -> None:
        # A change may be another thread's, if one has run.
        if not self._others.have_run():
            self._backup.put_back()
            for variable in self._variables:
                variable.put_back()

    @contextmanager
    def rollback_on_error(self) -> Iterator[Backup]:
        """For a stage. If the run is refused, all of them go back.

        Otherwise their numbers, tensors, arrays and generators go back, and so does an entry that
        the model's code both reads and replaces. What it only collects there stays.
        """
        stage, (parts, passed) = Stage.current(), _code_holders(self._recording, self._row)
        own, hooks = [*self._variables, *statics_of(parts, passed)], hooks_of(parts)
        of_hooks = [*variables_named_in((), hooks).values(), *statics_of((), hooks)]
        # A hook's list of activations can be far too large to back up at each replay.
        small = [variable for variable in of_hooks if _is_tensor_or_small(variable.value)]
        seen: set[int] = set()
        items = [item for _, _, value in (*own, *small) for _, item in walk_all("", value, seen)]
        kinds = (Tensor, np.ndarray, *_GENERATORS)
        backup = Backup([item for item in items if issubclass(type(item), kinds)], stage.others)
        stage.shared.add(backup.put_back)
        if own:
            stage.shared.add(self._put_back_totals, _totals_in(own, uses_in(parts, passed)))
        try:
            yield backup
        except ReplayError:
            self.put_back()
            raise

    def _put_back_totals(self, totals: list[Variable]) -> None:
        if not self._others.have_run():
            for total in totals:
                total.put_back()


def _is_number(item: object) -> bool:
    return type(item) in (int, float) or issubclass(type(item), Tensor)


def _is_tensor_or_small(item: object) -> bool:
    return issubclass(type(item), Tensor) or light_size(item) is not None


def _totals_in(variables: list[Variable], uses: Uses) -> list[Variable]:
    """The places in these variables that hold a number or a tensor, and that may be updated."""
    totals, seen = [], set[int]()
    for variable in variables:
        names = {variable.name, f".{variable.name}"}
        is_counter = type(variable.value) in (int, float)
        if not (names & uses.written and (is_counter or names & uses.read)):
            continue
        totals.append(variable)
        for _, item in walk_all("", variable.value, seen):
            if type(item) in (dict, defaultdict, OrderedDict):
                totals += [Variable(item, key, part) for key, part in item.items()]
    return [total for total in totals if _is_number(total.value)]


def _variables(recording: Recording, row: int, *, hooks: bool = False) -> dict[str, Variable]:
    parts, passed = _code_holders(recording, row)
    return variables_named_in(parts, [*passed, *(hooks_of(parts) if hooks else ())])


def _code_holders(recording: Recording, row: int) -> tuple[list[nn.Module], Sequence[object]]:
    """Returns (the modules of the call's step, the objects that were passed to it)."""
    snapshot = recording.snapshot_of(row)
    tops = [*snapshot.models, *_unwatched_modules(recording, row)]
    passed = snapshot.arguments.shared() if isinstance(snapshot.arguments, Frozen) else ()
    return [part for top in tops for part in top.modules()], passed


def _was_edited(
    history: History, state: State, scope: Container[int], *, but: Container[int]
) -> bool:
    """Whether a module has other weights, attributes, submodules, code, hooks or variables now.

    `scope` has the `id` of each module that counts, and `but` that of parameters that do not.
    """
    parts = state.tree.modules_in(history.module)
    restored = state_keys(history, state, parts) | state.lazy
    parts = {path: part for path, part in parts.items() if id(part) in scope}
    return (
        any(_is_rebuilt(path, part, state.tree) for path, part in parts.items())
        or any(id(weight) not in but for weight in state.edited_weights(parts.items()).values())
        or any(_hides_a_default(path, part, state, restored) for path, part in parts.items())
        or any(
            not is_unchanged(copy, attribute_of(parts[path], name))
            for (path, name), copy in state.held.items()
            if path in parts and (path, name) not in restored
        )
        or _has_other_code(history, parts)
    )


def _is_rebuilt(path: str, part: nn.Module, tree: ModuleTree) -> bool:
    """Whether the module is a new one, or has other children or another order of them."""
    if path not in tree.members or tree.members[path]() is not part:
        return True
    members = {name: id(reference()) for name, reference in tree.members.items()}
    then = [members[name] for name in members if name and name.rpartition(".")[0] == path]
    now = [id(child) for _, child in children_table(part).items() if child is not None]
    order = list(dict.fromkeys(child for child in now if child in then))
    return order != then or not set(members.values()).issuperset(now)


def _hides_a_default(path: str, part: nn.Module, state: State, restored: Container[Key]) -> bool:
    """Whether the module was given an attribute that only its class had."""
    return any(
        (path, name) not in state.held and (path, name) not in restored
        for base in type(part).__mro__
        for name in (vars(base).keys() & vars(part).keys()) - OF_EVERY_MODULE
        # A cached property puts its own value there.
        if not hasattr(type(vars(base)[name]), "__get__")
    )


def _has_other_code(history: History, parts: Mapping[str, nn.Module]) -> bool:
    codes, cache, changed = history.codes, dict[type, Code](), set[str]()
    for path in parts.keys() & codes.keys():
        then, now = codes[path], code_of(parts[path], cache)
        if (then.functions, then.hooks) != (now.functions, now.hooks):
            return True
        changed.update(
            key[1] for key, stamp in then.variables.items() if now.variables.get(key) != stamp
        )
    # What the model's own code writes to is its state, and any later run may have changed that.
    return bool(changed) and any(map(uses_in(history.module.modules()).only_reads, changed))


def _unseen_edits(recording: Recording, row: int) -> list[str]:
    """For a call that makes another result of the same inputs: the weights that may be the cause.

    A stamp covers only the ends of a large weight. If nothing else can affect the call, then such
    a weight was edited in the middle.
    """
    log = recording.log
    module = recording.module_at(log.calls[row].site)
    if module is None or not is_self_contained(module):
        return []
    children = (
        recording.module_at(log.calls[child].site) for child in log.children_of(row).tolist()
    )
    cleared = {id(part) for child in children if child is not None for part in child.modules()}
    own = (part for part in module.modules() if part is module or id(part) not in cleared)
    recorded = log.values_of(row, Role.PARAMETER)
    with torch_private.no_function_modes():
        return [
            joined(log.site_of(row).path, name)
            for part in own
            for _, name, weight in weights_of(part, holders=False)
            if not is_stamped_whole(weight)
            # With `params=True` the log knows better.
            and not (name in recorded and is_value(log, recorded[name], weight))
        ]


def is_rounded(tensor: Tensor, other: Tensor) -> bool:
    """Whether they differ by no more than rounding, measured against their own magnitude."""
    if (tensor.shape, tensor.dtype) != (other.shape, other.dtype):
        return False
    if fingerprint_of(tensor) == fingerprint_of(other):
        return True
    with torch_private.no_function_modes(), torch_private.no_dispatch():
        pair = [unwrap(side).detach() for side in (tensor, other)]
        if not all(map(is_ordinary, pair)):
            return False
        pair = [
            torch.view_as_real(side.resolve_conj()) if side.is_complex() else side for side in pair
        ]
        if (allowed := _ROUNDING.get(pair[0].dtype)) is None:
            return False
        left, right = (side.cpu().double() for side in pair)
        error = (left - right).where((left != right) & ~(left.isnan() & right.isnan()), 0)
        # The huge values of masks must not hide an error in the others.
        size = right.where(right.abs() < -SMALLEST_FILL, 0).norm()
        return bool(error.norm() <= allowed * size) or bool(
            (error.abs() <= allowed * right.nan_to_num(0, 0, 0).abs()).all()
        )


def is_recorded_but_for_rounding(log: Log, row: int, outputs: Mapping[str, Tensor]) -> bool | None:
    """`None` if an output that differs was not kept, and its summary is that of the new one."""
    is_known = True
    for name in differing(log, row, Role.OUTPUT, outputs):
        value = log.values_of(row, Role.OUTPUT)[name]
        if name not in outputs:
            return False
        try:
            if not is_rounded(outputs[name], log.materialize(value)):
                return False
        except TensorUnavailable:
            if not _has_summary(outputs[name], log.summary_of(value)):
                return False
            is_known = False
    return is_known or None


def _has_summary(tensor: Tensor, summary: Summary) -> bool:
    if not is_ordinary(tensor) or (allowed := _ROUNDING.get(tensor.dtype)) is None:
        return False
    with torch_private.no_function_modes(), torch_private.no_dispatch():
        finite = tensor.detach()[tensor.isfinite()].cpu().double()
        if not finite.numel() or tensor.numel() - finite.numel() != summary.nan + summary.inf:
            return False
        found = finite.mean(), finite.min(), finite.max(), finite.norm()
        errors = torch.stack(found).sub(finite.new_tensor([summary.mean, *summary[2:5]]))
        return bool(errors.abs().max() <= allowed * summary.norm)
