"""Makes one call within a step ready to run, by running the step as far as that call.

What runs before the call may have been edited since the trace. The call then gets its recorded
inputs back, and is refused if it reads anything else that may now differ.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.modules import joined
from tracemodel.capture.pytree import parts_of, reachable, reachable_tensors
from tracemodel.log import forms
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import call_name
from tracemodel.replay.arguments import Arguments, is_literal, is_within
from tracemodel.replay.backup import (
    refusing_random_numbers,
)
from tracemodel.replay.changes import Baseline, is_plain_array
from tracemodel.replay.modes import random_fingerprint
from tracemodel.replay.objects import is_parameter
from tracemodel.replay.rerun import Replay, Stop, differing, function_of, outputs_of, rerun, set_up
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.tensors import laid_out_like, with_grad

ResultT = TypeVar("ResultT")

_CHANGED = "The weights or the code that run before it have changed since the trace"
_ADVICE = "Undo that change, or trace again."
_METADATA = frozenset({"size", "dim", "numel", "__len__", "shape", "ndim", "dtype", "device"})


def visit(
    recording: Recording,
    row: int,
    action: Callable[[Replay], ResultT],
    overridden: Collection[str] = (),
) -> ResultT:
    """Make one call ready, and return or raise what `action` does with it.

    If an edit has changed what runs before the call, it gets its recorded inputs, or is refused.
    The inputs that are `overridden` need not be right.
    """
    __tracebackhide__ = True
    log, snapshot = recording.log, recording.snapshot_of(row)
    if log.site_of(row).qualified_name.startswith("torch.distributed."):
        raise ReplayError("A collective cannot be replayed, as every rank would have to join.")
    step = set_up(recording, row)
    if row == snapshot.first_row and log.calls[row].site == snapshot.site:
        with _checking_randomness(step, row, has_strayed=False):
            return action(step)
    approach, results, errors = _Approach(step, row, overridden), [], []

    def act_at_target(call: RunningCall) -> None:
        if call.row == row:
            try:
                results.append(approach.act(call, action))
            except Exception as error:
                errors.append(error)
            raise Stop

    try:
        rerun(step, act_at_target, approach.check, operators=log.site_of(row).kind == "op")
    except Exception as error:
        failure = ReplayError(
            f"The run that leads to {call_name(log, row)} now fails with "
            f"{type(error).__name__}: {error}. {_ADVICE}"
        )
        raise approach.explained(failure) from error
    if errors:
        raise approach.explained(errors.pop())
    if not results:
        raise approach.explained(_refusal(f"The run no longer reaches {call_name(log, row)}"))
    return results.pop()


class _Approach:
    """The part of a step before one call. It has strayed if it differs from the recorded run."""

    def __init__(self, step: Replay, row: int, overridden: Collection[str]) -> None:
        self._step, self._row, self._overridden = step, row, overridden
        self._log = log = step.recording.log
        self._has_strayed = self._has_arrived = False
        # Layers also pass things on in caches and attributes, which no log holds. The objects are
        # kept with their entries, so that no other gets the same `id`.
        target = step.recording.module_at(log.calls[row].site)
        tensors = _state_tensors(target, step.arguments).values()
        self._tensors = {id(tensor): (Baseline.entry_for(tensor), tensor) for tensor in tensors}
        numbers = _numbers_in(step.subject, step.arguments)
        self._numbers = {place: (value, holder) for place, _, value, holder in numbers}

    def check(self, call: RunningCall) -> None:
        if call.row != NONE and not (self._has_strayed or call.is_operator):
            self._has_strayed = bool(differing(self._log, call.row, Role.OUTPUT, outputs_of(call)))

    def act(self, target: RunningCall, action: Callable[[Replay], ResultT]) -> ResultT:
        __tracebackhide__ = True
        step, subject, arguments = self._step, target.subject, Arguments.of(target)
        differences = self._compare_arguments(arguments)
        self._restore_inputs(arguments)
        rows, function = step.rows[step.rows.index(self._row) :], function_of(subject)
        call = replace(
            step, rows=rows, subject=subject, function=function, arguments=arguments, results=[]
        )
        self._has_strayed = self._has_strayed or self._has_edited_weights(but=subject)
        suspects = {}
        if self._has_strayed:
            suspects, call.gaps = self._suspects(call), self._gaps(call, differences)
        self._has_arrived = True
        return self._act_alone(call, action, suspects)

    def explained(self, error: Exception) -> Exception:
        """If the way to the call failed after the loop had changed the weights, it says that."""
        step = self._step
        if self._has_arrived or not (step.changes.lost and isinstance(error, ReplayError)):
            return error
        lost = step.recording.updates.why_lost(step.snapshot, step.changes.lost.values())
        return ReplayError(
            f"The run that leads to {call_name(self._log, self._row)} no longer gives it the "
            f"inputs and the state that it had. {lost} On the outermost call, replay(module=...) "
            "runs with the present ones."
        )

    @on_private_stage
    def _act_alone(
        self,
        call: Replay,
        action: Callable[[Replay], ResultT],
        suspects: dict[int, tuple[str, Tensor]],
    ) -> ResultT:
        """On a stage of its own, so that the step's hooks do not hear of it."""
        __tracebackhide__ = True
        with _checking_randomness(call, self._row, has_strayed=self._has_strayed):
            if not suspects:
                return action(call)
            with _Tripwire(suspects):
                return action(call)

    def _compare_arguments(self, arguments: Arguments) -> dict[str, str]:
        """How the reprs of objects differ from the recorded ones. A plain value must not differ."""
        recorded = forms.arguments(self._log.forms[self._log.calls[self._row].input_form])
        now, differences = arguments.texts(), {}
        for name in recorded.keys() | now.keys():
            then, text = recorded.get(name, "absent"), now.get(name, "absent")
            if then != text and not is_within(name, self._overridden):
                differences[name] = f"The argument {name} was {then} and is now {text}"
                if "absent" in (then, text) or (forms.is_exact(then) and forms.is_exact(text)):
                    raise _refusal(differences[name])
        return differences

    def _restore_inputs(self, arguments: Arguments) -> None:
        log, tensors = self._log, arguments.tensors()
        copies: dict[int, Tensor] = {}
        for name in differing(log, self._row, Role.INPUT, tensors):
            live = tensors.get(name)
            if isinstance(live, nn.Parameter):
                continue
            self._has_strayed = True
            if is_within(name, self._overridden):
                continue
            if live is not None and id(live) not in copies:
                copies[id(live)] = self._recorded_input(name, live)
            if live is None or not arguments.replace(name, copies[id(live)]):
                raise _refusal(f"The input {name} cannot be put back")

    def _recorded_input(self, name: str, live: Tensor) -> Tensor:
        try:
            with torch_private.inference_mode(False):
                values = self._log.materialize(self._log.values_of(self._row, Role.INPUT)[name])
        except TensorUnavailable as reason:
            raise ReplayError(
                f"The input {name} cannot be restored. {_CHANGED}, so it cannot be recomputed. "
                f"{reason}"
            ) from None
        tensor = laid_out_like(live, values)
        return with_grad(tensor) if live.requires_grad else tensor

    def _has_edited_weights(self, *, but: object) -> bool:
        state = self._step.snapshot.state
        edited = state.edited_weights(self._step.subject.named_modules()) if state else {}
        own = set(map(id, but.parameters())) if isinstance(but, nn.Module) else set()
        own.update(map(id, self._step.changes.twins.values()))
        return any(weight is not None and id(weight) not in own for weight in edited.values())

    def _suspects(self, call: Replay) -> dict[int, tuple[str, Tensor]]:
        """The tensors that the run so far has left in caches and in the module, by `id`."""
        inputs = set(map(id, call.arguments.tensors().values()))
        return {
            id(tensor): (name, tensor)
            for name, tensor in _state_tensors(call.subject, call.arguments).items()
            if not (id(tensor) in inputs or is_within(name, self._overridden))
            and self._tensors.get(id(tensor), [None])[0] != Baseline.entry_for(tensor)
        }

    def _gaps(self, call: Replay, differences: Mapping[str, str]) -> list[str]:
        """What the run so far passes on in other ways than by tensors."""
        named, texts = call.arguments.named(), call.arguments.texts()
        for name, difference in differences.items():
            # The repr of a cache shows entries that the call may never read.
            if not reachable_tensors({name: named.get(name.partition(".")[0])}):
                raise _refusal(difference)
        sure = [*self._overridden, *(name for name, text in texts.items() if is_literal(text))]
        return [
            f"{name} was set by code that runs before the call, whose weights or code have changed"
            for place, name, value, _ in _numbers_in(call.subject, call.arguments)
            if self._numbers.get(place, [None])[0] != value and not is_within(name, sure)
        ]


def _refusal(problem: str) -> ReplayError:
    return ReplayError(f"{problem}. {_CHANGED}. {_ADVICE}")


def _checking_randomness(
    call: Replay, row: int, *, has_strayed: bool
) -> AbstractContextManager[None]:
    """Refuses a call that draws random numbers from a state that may not be the recorded one."""
    fingerprints, snapshot = call.recording.random_fingerprints, call.snapshot
    recorded = fingerprints[row] if row < len(fingerprints) else 0
    agrees = recorded == random_fingerprint()
    if snapshot.state is not None and snapshot.state.has_lazy_weights:
        why, allowed = "lazy weights were first filled in this step. Trace a later call.", ""
    elif has_strayed or (recorded and not agrees and "cpu" in snapshot.drawn):
        why, allowed = f"{_CHANGED.lower()}. {_ADVICE}", "cpu" if agrees else ""
    else:
        return nullcontext()
    message = f"The call draws random numbers, and the random state cannot be restored: {why}"
    return refusing_random_numbers(message, but=allowed)


def _roots(subject: object, arguments: Arguments) -> dict[str, object]:
    return {"": subject if isinstance(subject, nn.Module) else None, **arguments.named()}


def _state_tensors(subject: object, arguments: Arguments) -> dict[str, Tensor]:
    tensors = reachable_tensors(_roots(subject, arguments))
    return {name: tensor for name, tensor in tensors.items() if not is_parameter(tensor)}


def _numbers_in(
    subject: object, arguments: Arguments
) -> Iterator[tuple[object, str, object, object]]:
    """Yields (place, name, value, holder) for each number and array that a call can reach."""
    for name, item in reachable(_roots(subject, arguments)):
        if is_plain_array(item):
            yield id(item), name, Baseline.entry_for(item), item
        for key, part in parts_of(item):
            if type(part) in (int, float) or issubclass(type(part), np.number):
                yield (id(item), key), joined(name, key), repr(part), item


class _Tripwire(TorchFunctionMode):
    """Refuses when a suspect tensor is read. A block may carry other layers' cache entries."""

    def __init__(self, suspects: dict[int, tuple[str, Tensor]]) -> None:
        super().__init__()
        self._suspects = suspects

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        __tracebackhide__ = True
        name = getattr(func, "__name__", "")
        name = getattr(func.__self__, "__name__", "") if name == "__get__" else name
        operands = () if name in _METADATA else (*args, *(kwargs or {}).values())
        for operand in operands:
            for item in operand if isinstance(operand, list | tuple) else (operand,):
                if id(item) in self._suspects:
                    raise _refusal(f"{self._suspects[id(item)][0]} cannot be restored")
        return func(*args, **(kwargs or {}))
