"""The program as a crash left it: its recorded calls, joined to their modules and their code."""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn

from tracemodel.capture import source
from tracemodel.capture.modules import frames_from
from tracemodel.capture.source import Function, Statement
from tracemodel.capture.stacks import StackRecorder, function_name
from tracemodel.log.causes import Place
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Frame


def storage_of(item: object) -> object:
    """`None` for what has no memory of its own, as a sparse tensor or one inside `vmap`."""
    try:
        return item.untyped_storage() if issubclass(type(item), Tensor) else None  # type: ignore[attr-defined]
    except (RuntimeError, TypeError, ValueError):
        return None


def grad_fn_of(tensor: Tensor) -> Any:
    try:
        return tensor.grad_fn
    except RuntimeError:
        # torch refuses some views whose base was written to.
        return None


def shares_memory(one: object, other: object) -> bool:
    return (storage := storage_of(one)) is not None and storage is storage_of(other)


class Scene:
    """It holds the user's variables, so it must not outlive the search for a cause."""

    def __init__(
        self,
        log: Log,
        stacks: StackRecorder,
        modules: dict[int, nn.Module],
        sources_of: Callable[[Tensor], list[int]],
        frame: FrameType,
    ) -> None:
        self.log = log
        self.modules = modules
        """Those that are still alive, by their site."""
        self.sources_of = sources_of
        """The calls that last returned each view of a tensor's memory, earliest first."""
        self.stack = stacks.record(frame, (0, NONE))
        self._stacks = stacks
        self.running = {
            (outer.f_code.co_filename, function_name(outer.f_code)): outer
            for outer in reversed(list(frames_from(frame)))
            if source.is_users(outer.f_code.co_filename)
        }
        """The user's frames, outermost first."""

    def module_of(self, call: int) -> nn.Module | None:
        return None if call == NONE else self.modules.get(self.log.calls[call].site)

    def forward_of(self, call: int) -> Function | None:
        module = self.module_of(call)
        return None if module is None else Function.forward_of(module)

    def users_line(self, stack: int) -> Frame | None:
        frames = self.log.frames_of(stack)
        return next((frame for frame in frames if source.is_users(frame.file)), None)

    def line_of(self, statement: Statement) -> Frame:
        return self._stacks.line(statement.function.file, statement.first, statement.function.name)

    def code_at(self, place: Place) -> list[Statement]:
        """The statements that may have run there. Outside the calls, the end is the crash."""
        start, end = self.ends_of(place)
        return source.between(start, end, self.forward_of(place.call))

    def ends_of(self, place: Place) -> tuple[source.Stack, source.Stack]:
        calls = self.log.calls
        start = NONE if place.after == NONE else calls[place.after].stack
        end = self.stack if place.call == NONE else NONE
        end = end if place.before == NONE else calls[place.before].stack
        first, last = self._within(start, place.call), self._within(end, place.call)
        return first, last[-1:] if place.call == NONE and not first else last

    def _within(self, stack: int, call: int) -> source.Stack:
        """The part of a stack that is the call's own code."""
        outer = 0 if call == NONE else len(self.log.frames_of(self.log.calls[call].stack))
        frames = self.log.frames_of(stack)[::-1][outer:]
        return [
            (self._function_at(frame, call), frame.line)
            for frame in frames
            if source.is_users(frame.file)
        ]

    def _function_at(self, frame: Frame, call: int) -> Function:
        file = self._stacks.file_of(frame)
        if call == NONE and (running := self.running.get((file, frame.function))) is not None:
            return Function(file, frame.function, frame.line, source.scope_of(running))
        # Of a function that has returned, only the globals are left, and in a module `self`.
        forward = self.forward_of(call)
        if forward is not None and forward.file == file:
            return Function(file, frame.function, frame.line, forward.variables)
        alike = (outer.f_globals for (name, _), outer in self.running.items() if name == file)
        scope = {name: item for name, item in next(alike, {}).items() if not _is_data(item)}
        return Function(file, frame.function, frame.line, scope)


def _is_data(item: object) -> bool:
    """A local variable may have hidden a global one of this kind."""
    return issubclass(type(item), Tensor | int | float)
