"""Records exceptions: which calls each one left, where it began, and the tensors on that line."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

from tracemodel.capture import hooks, source
from tracemodel.capture.causes import CauseSearch
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.memory import is_out_of_memory
from tracemodel.capture.modules import (
    attributes_of,
    forward_parameters,
)
from tracemodel.capture.pytree import free_text_in, redacted
from tracemodel.capture.sites import OF_EVERY_MODULE
from tracemodel.capture.stacks import StackRecorder
from tracemodel.log import forms
from tracemodel.log.causes import Cause
from tracemodel.log.errors import NonFiniteError
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Failure
from tracemodel.measure.meter import Meter

_MOST_OPERANDS = 8
_LONGEST_MESSAGE = 2000
_MOST_EARLIER_TEXTS = 200


def entries_of(error: BaseException) -> list[TracebackType]:
    """The traceback, outermost first."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def message_of(error: BaseException) -> str:
    try:
        return str(error).strip()
    except Exception:
        return ""


def causes_of(error: BaseException | None) -> Iterator[BaseException]:
    """The exception, and those it was raised `from`."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__


def operands_of(entries: list[TracebackType], meter: Meter) -> tuple[tuple[str, int], ...]:
    """The tensors named in the failing expression of the innermost code that is not torch's."""
    entry = source.users_entry(entries)
    operands = list(source.operands_at(entry).items())[:_MOST_OPERANDS] if entry else []
    return tuple((name, meter.measure(tensor, None)) for name, tensor in operands)


class FailureRecorder:
    """Writes a `Failure` for each call that an exception leaves. The innermost is its origin."""

    def __init__(self, log: Log, stacks: StackRecorder, meter: Meter, causes: CauseSearch) -> None:
        self._log = log
        self._causes = causes
        self.of_backward: tuple[int, Failure] | None = None
        """The `id` and the `Failure` of the latest backward pass's exception, if explained."""
        self._stacks = stacks
        self._meter = meter
        self._free_text: set[str] = set()
        """The free text that the latest exception's calls held, which its message may quote."""
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        eviction.set(self, of_backward=eviction.raised(self.of_backward))

    def left_call(self, call: RunningCall, error: BaseException, outside: RunningCall) -> None:
        """`outside` stands for the code around the outermost calls."""
        # The innermost call is the first to be left, and its look covers those around it.
        if (failure := _inherited(call, error, skip=1)) is None and not call.skipped:
            self._free_text = free_text_in(_held_by(call))
        if call.row != NONE:
            failure = self._failure_of(
                error, failure, call.anchor[1], call.row, call.caller if call.is_operator else None
            )
            self._log.failures[call.row] = failure
        if failure is None:
            return
        around = call.parent or outside
        around.raised = id(error), failure
        if around.inferred_from:
            outside.raised = around.raised
        if not (around.inside or call.is_operator):
            self._went_uncaught(failure)

    def ended_trace(
        self, error: BaseException, outside: RunningCall, inferred: Iterable[RunningCall]
    ) -> None:
        """Only the traceback tells which of the `inferred` calls the exception left."""
        frames = {entry.tb_frame for entry in entries_of(error)}
        rows = [call.row for call in inferred if call.inferred_from in frames and call.row != NONE]
        inherited = _inherited(outside, error, skip=0)
        failure = self._failure_of(error, inherited, NONE, rows[-1] if rows else NONE)
        self._log.failures.update(dict.fromkeys((*rows, NONE), failure))
        self._went_uncaught(failure)
        is_known = any(failure.cause is earlier.cause for earlier in self._log.explained)
        if failure.cause is not None and failure.origin == NONE and not is_known:
            self._log.explained.append(failure)

    def left_backward(self, error: Exception, roots: Sequence[Any], function: str) -> None:
        """A reentrant checkpoint runs the engine from within, so one error may come twice."""
        if self._cause_in_backward(error) is not None:
            return
        if (cause := self._causes.of_backward(error, roots, function)) is not None:
            stack = self._stacks.record(sys._getframe(), (0, NONE))
            failure = Failure(type(error).__name__, message_of(error), stack, NONE, cause=cause)
            self.of_backward = id(error), failure
            # A module may yet catch it, and otherwise is blamed itself.
            if not hooks.this_thread.running:
                self._log.explained.append(failure)

    def _cause_in_backward(self, error: BaseException) -> Cause | None:
        if self.of_backward is None:
            return None
        identity, failure = self.of_backward
        same = (
            id(one) == identity and message_of(one) == failure.message for one in causes_of(error)
        )
        return failure.cause if any(same) else None

    def _went_uncaught(self, failure: Failure) -> None:
        if not failure.interrupt and failure.origin not in (NONE, *self._log.crashes[-1:]):
            self._log.crashes.append(failure.origin)

    def _failure_of(
        self,
        error: BaseException,
        inherited: Failure | None,
        stack: int,
        origin: int,
        caller: FrameType | None = None,
    ) -> Failure:
        """Unless it is `inherited`, the exception's traceback continues `stack`.

        An operator's traceback does not hold its `caller` yet.
        """
        kind, message = type(error).__name__, forms.shorten(message_of(error), _LONGEST_MESSAGE)
        # An earlier call may have been given what this message quotes.
        earlier = list(self._log.texts.values())[-_MOST_EARLIER_TEXTS:]
        if not isinstance(error, NonFiniteError):
            texts = self._free_text | {text[1:-1] for text in earlier if len(text) > 8}
            message = redacted(message, texts)
        if inherited is not None:
            return replace(inherited, type=kind, message=message)
        interrupt = not isinstance(error, Exception) or isinstance(error, NonFiniteError)
        entries = entries_of(error)
        stack = self._stacks.record_traceback(entries, stack)
        # Measuring the operands would take memory.
        is_full = is_out_of_memory(error, message)
        operands = () if interrupt or is_full else operands_of(entries, self._meter)
        if caller is not None:
            entries.insert(0, TracebackType(None, caller, caller.f_lasti, caller.f_lineno))
        search = self._causes.of_memory if is_full else self._causes.of_traceback
        cause = self._cause_in_backward(error) or search(entries, message, stack)
        return Failure(kind, message, stack, origin, operands, interrupt, cause)


def _held_by(call: RunningCall | None) -> Iterator[tuple[str, object]]:
    """The arguments of the running calls, and the attributes of their modules, by name."""
    while call is not None:
        subject = call.subject
        names = subject.parameter_names if call.is_operator else forward_parameters(subject)
        yield from zip(names.covering(len(call.args)), call.args, strict=False)
        yield from call.kwargs.items()
        if not call.is_operator:
            attributes = attributes_of(subject)
            yield from ((name, attributes[name]) for name in attributes.keys() - OF_EVERY_MODULE)
        call = call.parent


def _inherited(call: RunningCall, error: BaseException, *, skip: int) -> Failure | None:
    """The `Failure` of a child of `call`, if `error` or its cause came out of that child."""
    if call.raised is None:
        return None
    identity, failure = call.raised
    for cause in causes_of(error):
        # An `id` alone proves nothing: a caught exception's address is soon used again.
        if id(cause) == identity and hooks.passed_through_call(cause, skip=skip * (cause is error)):
            return failure
    return None
