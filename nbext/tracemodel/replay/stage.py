"""The stage on which a replay runs: no trace sees it, and all that it changes is undone.

A replay borrows the user's own modules and the global random state, which other threads may need
too. It does not begin while one of them does, and a thread that calls the model meanwhile waits.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from types import BuiltinMethodType, FrameType, FunctionType, MethodType
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

from tracemodel import torch_private
from tracemodel.capture.hooks import stage, this_thread
from tracemodel.capture.intercept import Patches, Undo
from tracemodel.capture.modules import frames_from, locals_of, self_of
from tracemodel.log.errors import ReplayError
from tracemodel.replay.changes import MUTABLE, names_in
from tracemodel.replay.holders import is_users_frame, leads_to

ParametersT = ParamSpec("ParametersT")
ResultT = TypeVar("ResultT")

_one_at_a_time = threading.RLock()


def on_private_stage(work: Callable[ParametersT, ResultT]) -> Callable[ParametersT, ResultT]:
    """Runs `work` on a new `Stage`, which is undone afterwards.

    This is not a context manager, because an interrupt can come between a `with` statement and an
    `__enter__` or `__exit__` that is written in Python.
    """

    @functools.wraps(work)
    def run(*args: ParametersT.args, **kwargs: ParametersT.kwargs) -> ResultT:
        __tracebackhide__ = True
        with _one_at_a_time, torch_private.with_function_modes():
            own = Stage()
            try:
                try:
                    own.begin()
                    result = work(*args, **kwargs)
                finally:
                    try:
                        own.end()
                    finally:
                        # Once more, in case an interrupt cut the first attempt short.
                        own.end()
            except Displaced:
                if own.outer is not None:
                    raise
                raise ReplayError(
                    "Another thread needed the model during the replay, which made way for it. "
                    "Try again when that thread has finished."
                ) from None
        if own.outer is None and own.others.clash is not None:
            raise ReplayError(
                f"Another thread assigned {own.others.clash} while the replay had set it as it was "
                "at the call. That thread's value was kept: check it, and try again when the "
                "thread has finished."
            )
        return result

    return run


class Stage:
    """One run. A session sees only the calls on the stage where it was made."""

    def __init__(self) -> None:
        self.outer = stage.current if isinstance(stage.current, Stage) else None
        self.others: OtherThreads = self.outer.others if self.outer else OtherThreads()
        self.local = Undo()
        """For what is this thread's own, such as grad mode."""
        self.shared = Undo()
        """For what other threads see too. A thread that needs the model may run this itself."""

    @staticmethod
    def current() -> Stage:
        assert isinstance(stage.current, Stage)
        return stage.current

    def begin(self) -> None:
        undo = self.local
        undo.add(setattr, stage, "current", stage.current)
        undo.add(setattr, this_thread, "running", this_thread.running)
        undo.add(setattr, this_thread, "unobserved", this_thread.unobserved)
        undo.add(torch_private.set_function_modes, torch_private.function_modes())
        undo.add(torch_private.dispatch_mode_keeper())
        stage.current, this_thread.running, this_thread.unobserved = self, (), False
        if self.outer is None:
            self.others.begin(self.shared.run)
        else:
            self.outer.shared.add(self.shared.run)

    def end(self) -> None:
        """Safe to call again."""
        try:
            self.local.run()
        finally:
            self.shared.run() if self.outer else self.others.end()


_HOSTS = frozenset({"ipykernel", "IPython", "debugpy", "tqdm", "execnet", "pytest_timeout"})
"""Packages whose own threads run none of the user's code."""
_POOLS = frozenset({"concurrent", "multiprocessing"})
_DRAWING = ("rand", "seed", "shuffle", "choice", "sample", "uniform")
_PATIENCE = 0.25
"""Seconds without progress, after which a replay is taken to be waiting for another thread."""


class Displaced(BaseException):
    """Ends a replay that has handed the model back to another thread."""


@dataclass
class _Thread:
    """Another thread, as it was when it was found."""

    name: str
    clock: int | None = None
    seconds: float | None = None
    """The thread's time on a processor, which `clock` counts."""
    names: frozenset[str] = frozenset()
    """Every name in the user's code on its stack."""
    is_waiting: bool = False
    is_joining: bool = False
    """It waits for a thread to end, perhaps for this one."""
    may_draw: bool = True
    variables: list[object] | None = None
    """The variables of the user's code on its stack. `None` if it takes arbitrary jobs."""

    def has_run(self) -> bool:
        return self.seconds is None or _seconds(self.clock) != self.seconds


class OtherThreads:
    """Watches the threads other than this one, from now on."""

    started = 0
    """How many have been started during any replay."""

    def __init__(self) -> None:
        self.on_first_start: list[Callable[[], object]] = []
        self.clash: str | None = None
        """State that another thread assigned while the replay had replaced it."""
        self._own = threading.get_ident()
        self._started = OtherThreads.started
        self._threads = {ident: _survey(ident, frames) for ident, frames in self._stacks()}
        self._assigned: set[tuple[int, str]] = set()
        self._guarded: set[int] = set()
        self._state: set[str] = set()
        self._originals: dict[int, tuple[object, object]] = {}
        self._reserved: list[Callable[[list[object]], str | None]] = []
        self._unrouted: list[tuple[type, str]] = []
        self._patches = Patches()
        self._lock = threading.RLock()
        self._hand_back: Callable[[], object] = tuple
        self._is_watching = self._is_ending = self._has_ended = False

    @property
    def exist(self) -> bool:
        return bool(self._threads)

    @property
    def may_draw(self) -> bool:
        return self._have_started() or any(thread.may_draw for thread in self._threads.values())

    def have_run(self) -> bool:
        return self._have_started() or any(thread.has_run() for thread in self._threads.values())

    def may_have_used(self, targets: Set[int]) -> bool:
        """Whether a thread that has run can reach an object whose `id` is among `targets`."""
        return any(
            thread.variables is None or leads_to(thread.variables, targets)
            for thread in self._threads.values()
            if thread.has_run()
        )

    def use_name(self, name: str) -> bool:
        return any(
            name in thread.names and not thread.is_joining for thread in self._threads.values()
        )

    def have_assigned(self, module: nn.Module, name: str) -> bool:
        return (id(module), name) in self._assigned

    def refuse_if_using(self, modules: Collection[nn.Module], state: Collection[str]) -> None:
        """`state` names the attributes that the replay would replace for a while."""
        identities = set(map(id, modules))
        self._state.update(state)
        for ident, frames in self._stacks() if self._threads else ():
            thread = _survey(ident, frames)
            if any(id(self_of(frame)) in identities for frame in frames if _is_call(frame)):
                raise _refusal(thread, "is running this model")
            shared = () if thread.is_joining else sorted(thread.names.intersection(state))
            is_training = "backward" in thread.names and not thread.is_waiting
            if (shared or is_training) and leads_to(_objects_in(frames), identities):
                raise _refusal(thread, f"uses {shared[0] if shared else 'this model'}")

    def refuse_if_busy(self, needed: str, *, is_random: bool = False) -> None:
        """For a replay that has to change something that the whole process shares."""
        for thread in self._threads.values():
            draws = is_random and any(word in name for name in thread.names for word in _DRAWING)
            if thread.names and not thread.is_joining and (draws or not thread.is_waiting):
                raise _refusal(thread, f"may be using {needed}, which the replay has to set")

    def reserve(self, shared_write: Callable[[list[object]], str | None]) -> None:
        """`shared_write` names a weight that the replay changes, if these objects lead to it.

        A thread that could write to it too stops the replay from beginning, and a job that is
        started later ends it.
        """
        for ident, frames in self._stacks() if self._threads else ():
            thread = _survey(ident, frames)
            is_users = thread.names and not thread.is_joining
            if is_users and (name := shared_write(_objects_in(frames))):
                raise _refusal(thread, f"can reach {name}, which the replay has to change")
        self._reserved.append(shared_write)

    def guard(self, modules: Collection[object]) -> None:
        """Another thread that calls one of these waits until the replay has ended."""
        self._guarded.update(map(id, modules))

    def note_copy(self, module: nn.Module, name: str, original: object) -> None:
        """The attribute is now the replay's copy of a container. Other threads get the original."""
        copy = vars(module).get(name)
        if type(copy) is type(original) and type(copy) in MUTABLE:
            self._originals[id(copy)] = copy, original
            self._unrouted.append((type(module), name))
            if self._is_watching:
                self._route_reads()

    def begin(self, hand_back: Callable[[], object]) -> None:
        """`hand_back` undoes all that other threads can see of the replay."""
        self._hand_back = hand_back
        start, submit = threading.Thread.start, ThreadPoolExecutor.submit

        def making_way(is_needed: bool, launch: Callable[[], ResultT]) -> ResultT:
            if not (is_needed and threading.get_ident() == self._own):
                return launch()
            self.end()
            launch()
            raise Displaced

        def noting_start(thread: threading.Thread) -> None:
            is_needed = self._note_start(thread) or self._may_write(list(vars(thread).values()))
            making_way(is_needed, lambda: start(thread))

        def noting_submit(pool: ThreadPoolExecutor, /, *job: Any, **keywords: Any) -> Any:
            is_needed = self._may_write([*job, *keywords.values()])
            return making_way(is_needed, lambda: submit(pool, *job, **keywords))

        self._patches.replace(threading.Thread, "start", noting_start)
        self._patches.replace(ThreadPoolExecutor, "submit", noting_submit)
        if self._threads:
            self._watch_modules()

    def end(self) -> None:
        """Safe to call again."""
        with self._lock:
            self._is_ending = True
        try:
            self._hand_back()
        finally:
            self._has_ended = True
            self._patches.run()
        self._hand_back = tuple
        self.on_first_start.clear()
        self._originals.clear()
        self._reserved.clear()

    def _may_write(self, job: list[object]) -> bool:
        """Whether a job that is not the model's own could write to a weight that the call does."""
        is_foreign = not (self._is_ending or any(map(_belongs_to_a_model, job)))
        return is_foreign and any(shared_write(job) for shared_write in self._reserved)

    def _have_started(self) -> bool:
        return OtherThreads.started != self._started

    def _stacks(self) -> Iterator[tuple[int, list[FrameType]]]:
        """Yields (a thread's identifier, its frames with the innermost first)."""
        for ident in sys._current_frames().keys() - {self._own}:
            frames = list(frames_from(sys._current_frames().get(ident)))
            packages = [name for name in map(_package, frames) if name != "threading"]
            is_hosts = _HOSTS.intersection(packages[-1:]) and not any(map(is_users_frame, frames))
            if frames and not is_hosts:
                yield ident, frames

    def _note_start(self, thread: threading.Thread) -> bool:
        """Returns whether code other than the model's is about to use the replaced state."""
        with self._lock:
            OtherThreads.started += 1
            if self._is_ending:
                return False
            for key, value in list(vars(thread).items()):
                if type(value) is BuiltinMethodType and id(value.__self__) in self._originals:
                    _, original = self._originals[id(value.__self__)]
                    vars(thread)[key] = getattr(original, value.__name__)
            targets = [type(thread).run, *vars(thread).values()]
            names = names_in(target for target in targets if not _belongs_to_a_model(target))
            self._threads[id(thread)] = _Thread(thread.name, names=names, is_waiting=True)
            self._watch_modules()
            while self.on_first_start:
                self.on_first_start.pop()()
            return not names.isdisjoint(self._state)

    def _watch_modules(self) -> None:
        """Called only if there are other threads, since torch's compiler would meet the patches."""
        if self._is_watching:
            return
        self._is_watching = True
        for method in ("__setattr__", "__delattr__"):
            self._patches.replace(nn.Module, method, self._noting(vars(nn.Module)[method]))
        hooks = torch_private.GLOBAL_FORWARD_HOOKS[0]
        self._patches.add(hooks.pop, -1, None)
        hooks[-1] = self._admit
        self._route_reads()

    def _route_reads(self) -> None:
        while self._unrouted:
            kind, name = self._unrouted.pop()
            if not any(name in vars(base) for base in kind.__mro__):
                self._patches.add(_remove_route, kind, name)
                type.__setattr__(kind, name, _Route(name, self._value_for))

    def _value_for(self, item: object) -> object:
        is_theirs = threading.get_ident() != self._own and not _is_within_forward()
        return self._originals.get(id(item), (item, item))[1] if is_theirs else item

    def _noting(self, method: Callable[..., None]) -> Callable[..., None]:
        def noting(module: nn.Module, name: str, *value: object) -> None:
            if not torch.compiler.is_compiling() and threading.get_ident() != self._own:
                self._note_assignment(module, name)
            method(module, name, *value)

        return noting

    def _note_assignment(self, module: nn.Module, name: str) -> None:
        """An assignment within a `forward` is the call's own, by a thread that works for it."""
        if not _is_within_forward():
            self._assigned.add((id(module), name))
            if name in self._state and id(module) in self._guarded and not self._is_ending:
                self.clash = name

    def _admit(self, module: nn.Module, arguments: object) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() == self._own:
            return
        progress, since = None, time.monotonic()
        while id(module) in self._guarded and not self._has_ended:
            if (now := _progress(self._own)) != progress:
                progress, since = now, time.monotonic()
            elif time.monotonic() - since > _PATIENCE:
                self._displace()
            time.sleep(0.002)

    def _displace(self) -> None:
        """The replay would wait for ever, so this thread ends it. It must not write again."""
        with self._lock:
            if not self._is_ending:
                raise_in = ctypes.pythonapi.PyThreadState_SetAsyncExc
                raise_in(ctypes.c_ulong(self._own), ctypes.py_object(Displaced))
                self.end()


class _Route:
    """Stands on a class for an attribute of its instances, and chooses what a reader gets."""

    def __init__(self, name: str, choose: Callable[[object], object]) -> None:
        self._name, self._choose = name, choose

    def __get__(self, module: object, kind: type | None = None) -> object:
        if module is None or self._name not in vars(module):
            raise AttributeError(self._name)
        return self._choose(vars(module)[self._name])

    def __set__(self, module: object, item: object) -> None:
        vars(module)[self._name] = item

    def __delete__(self, module: object) -> None:
        if vars(module).pop(self._name, self) is self:
            raise AttributeError(self._name)


def _remove_route(kind: type, name: str) -> None:
    if type(vars(kind).get(name)) is _Route:
        type.__delattr__(kind, name)


def _is_within_forward() -> bool:
    return any(frame.f_code.co_name == "forward" for frame in frames_from(sys._getframe()))


def _refusal(thread: _Thread, activity: str) -> ReplayError:
    return ReplayError(
        f"The thread {thread.name} {activity}, and a replay would disturb it. "
        "Try again when that thread has finished."
    )


def _survey(ident: int, frames: list[FrameType]) -> _Thread:
    name = {thread.ident: thread.name for thread in threading.enumerate()}.get(ident, str(ident))
    clock = _clock_of(ident)
    names = frozenset(
        name for frame in filter(is_users_frame, frames) for name in frame.f_code.co_names
    )
    waits = ("threading", "concurrent", "queue", "selectors")
    is_waiting = _package(frames[0]) in waits
    is_joining = is_waiting and any(
        frame.f_code.co_name in ("join", "result") and _package(frame) in waits for frame in frames
    )
    may_draw = bool(names or _POOLS.intersection(map(_package, frames)))
    takes_jobs = not {"queue", *_POOLS}.isdisjoint(map(_package, frames))
    variables = None if takes_jobs else _objects_in(frames)
    return _Thread(name, clock, _seconds(clock), names, is_waiting, is_joining, may_draw, variables)


def _objects_in(frames: list[FrameType]) -> list[object]:
    found: list[Any] = []
    for frame in filter(is_users_frame, frames):
        found += [*locals_of(frame).values(), *map(frame.f_globals.get, frame.f_code.co_names)]
    return found


def _belongs_to_a_model(function: Any) -> bool:
    if type(function) is MethodType:
        return issubclass(type(function.__self__), nn.Module)
    return type(function) is FunctionType and ".forward.<locals>." in function.__qualname__


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_call(frame: FrameType) -> bool:
    return frame.f_code.co_name == "forward" or _package(frame) == "torch"


def _clock_of(ident: int) -> int | None:
    """Only Linux has a clock for each thread."""
    with suppress(AttributeError, OSError):
        return time.pthread_getcpuclockid(ident)
    return None


def _seconds(clock: int | None) -> float | None:
    with suppress(OSError):
        return None if clock is None else time.clock_gettime(clock)
    return None


def _progress(ident: int) -> object:
    frame = sys._current_frames().get(ident)
    return frame and (id(frame), frame.f_lasti, _seconds(_clock_of(ident)))
