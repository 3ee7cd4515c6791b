"""Keeps the accounts of exceptions: which calls each one left, and where it began."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from types import FrameType

from tracemodel.capture import dispatch, evidence
from tracemodel.capture.invocation import OpenCall
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.values import ValueRecorder
from tracemodel.log.errors import NonFiniteError
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, Failure


class FailureRecorder:
    def __init__(self, log: Log, stacks: StackRecorder, values: ValueRecorder) -> None:
        self._log = log
        self._stacks = stacks
        self._values = values

    def left_call(self, error: BaseException, call: OpenCall) -> Failure | None:
        """`None` if neither the call nor one that the exception left before it has a row."""
        failure = _inherited(call, error, skip=1)
        if call.row != NONE:
            failure = self._account_of(error, failure, call.anchor[1], call.row)
            self._log.failures[call.row] = failure
        return failure

    def ended_trace(
        self,
        error: BaseException,
        outside: OpenCall,
        inferred: Iterable[tuple[FrameType, OpenCall]],
    ) -> None:
        """Only the traceback tells which of the `inferred` calls the exception left."""
        frames = {id(entry.tb_frame) for entry in evidence.entries_of(error)}
        rows = [call.row for frame, call in inferred if id(frame) in frames and call.row != NONE]
        inherited = _inherited(outside, error, skip=0)
        failure = self._account_of(error, inherited, NONE, rows[-1] if rows else NONE)
        self._log.failures.update(dict.fromkeys((*rows, NONE), failure))
        self.went_uncaught(failure)

    def went_uncaught(self, failure: Failure) -> None:
        if not failure.interrupt and failure.origin not in (NONE, *self._log.crashes[-1:]):
            self._log.crashes.append(failure.origin)

    def _account_of(
        self, error: BaseException, inherited: Failure | None, stack: int, origin: int
    ) -> Failure:
        """Unless it is `inherited`, the exception's traceback continues `stack`."""
        kind, message = type(error).__name__, evidence.message_of(error)
        if inherited is not None:
            return replace(inherited, type=kind, message=message)
        interrupt = not isinstance(error, Exception) or isinstance(error, NonFiniteError)
        entries = evidence.entries_of(error)
        stack = self._stacks.record_traceback(entries, stack)
        operands = () if interrupt else evidence.operands_of(entries, self._values)
        return Failure(kind, message, stack, origin, operands, interrupt)


def _inherited(call: OpenCall, error: BaseException, *, skip: int) -> Failure | None:
    """The account of `error`, or of what caused it, from the child of `call` that it left."""
    if call.raised is None:
        return None
    identity, failure = call.raised
    for cause in evidence.causes_of(error):
        # An `id` alone proves nothing: a caught exception's address is soon used again.
        if id(cause) == identity and dispatch.passed_through_call(
            cause, skip=skip * (cause is error)
        ):
            return failure
    return None
