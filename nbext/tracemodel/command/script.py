"""Runs a script in this process as `python` would, and tells when it imports torch and ends.

`runpy.run_path` will not do: it puts `__main__` back before the script's threads and exit handlers
have run, and gives the script another `__file__` and `sys.path`.
"""

from __future__ import annotations

import builtins
import os
import pkgutil
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType, TracebackType
from typing import Any

_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Script:
    def __init__(self, words: Sequence[str], is_module: bool) -> None:
        """`words` are those after `python` or `python -m`. Raises `OSError` for a bad file."""
        self._words = words
        self._is_module = is_module
        self._path = os.path.join(os.getcwd(), words[0])
        self._source: bytes | None = None
        """`None` for a module, and for a folder or an archive with a `__main__.py`."""
        if not is_module and pkgutil.get_importer(self._path) is None:
            with open(self._path, "rb") as file:
                self._source = file.read()
        self.module = ModuleType("__main__")
        vars(self.module).update(__builtins__=builtins, __annotations__={})

    def run(
        self, on_torch: Callable[[], None], on_end: Callable[[BaseException | None], None]
    ) -> None:
        """`on_end` gets the exception that cut the script short, which is then raised again."""
        process, threads = os.getpid(), set(threading.enumerate())
        watcher, termination = _ImportWatcher("torch", on_torch), _Termination()

        def end(error: BaseException | None) -> None:
            termination.is_deferred = True
            watcher.remove()
            # A child that the script forked comes by here too.
            if os.getpid() == process:
                on_end(error)

        try:
            try:
                self._become_main()
                watcher.install()
                self.execute()
            except SystemExit as stop:
                if stop.code is None or stop.code == 0:
                    _wait_for_threads(threads)
                raise
            _wait_for_threads(threads)
        except BaseException as error:
            is_success = isinstance(error, SystemExit) and (error.code is None or error.code == 0)
            end(None if is_success else error)
            if not isinstance(error, SystemExit):
                _hide_our_frames(error)
            raise
        else:
            end(None)
        finally:
            termination.resume()

    def execute(self) -> None:
        """Recorded stacks end at this frame."""
        if self._source is not None:
            exec(compile(self._source, self._path, "exec", dont_inherit=True), vars(self.module))
        else:
            # The function that the interpreter itself calls. It runs in the present `__main__`.
            name = self._words[0] if self._is_module else "__main__"
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]

    def _become_main(self) -> None:
        """For good: pickle, and the workers that multiprocessing spawns, look the script up so."""
        sys.modules["__main__"] = self.module
        sys.argv = ["-m", *self._words[1:]] if self._is_module else list(self._words)
        first = [os.getcwd() if self._is_module else self._path]
        if self._source is not None:
            loader = SourceFileLoader("__main__", self._path)
            vars(self.module).update(__file__=self._path, __cached__=None, __loader__=loader)
            first = [os.path.dirname(os.path.realpath(self._path))]
        # Under -I and -P, Python adds no folder for a script or a module, and so added none for us.
        if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
            sys.path[:1] = first
        elif self._source is None and not self._is_module:
            sys.path[:0] = first


def _wait_for_threads(earlier: set[threading.Thread]) -> None:
    """Python is about to wait for the script's threads, which may yet run a model."""
    if any(not thread.daemon for thread in set(threading.enumerate()) - earlier):
        # Joining them would hang: the workers of a pool go on until this tells them to end.
        threading._shutdown()  # type: ignore[attr-defined]


def _hide_our_frames(error: BaseException) -> None:
    """Have Python print the traceback as it is by now, less the frames of this package."""
    entries, entry = [], error.__traceback__
    while entry is not None:
        entries += [] if entry.tb_frame.f_code.co_filename.startswith(_OURS) else [entry]
        entry = entry.tb_next
    shown, hook = None, sys.excepthook
    for entry in reversed(entries):
        shown = TracebackType(shown, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)

    def print_error(kind: Any, uncaught: BaseException, traceback: TracebackType | None) -> None:
        traceback = shown if uncaught is error else traceback
        hook(kind, uncaught.with_traceback(traceback), traceback)

    sys.excepthook = print_error


class _ImportWatcher:
    """Calls `action` once a module has been imported, before the importing code goes on."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name = name
        self._action = action

    def install(self) -> None:
        if self._name in sys.modules:
            self._action()
        else:
            sys.meta_path.insert(0, self)

    def remove(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        """A library may only be asking whether the module is there, so this starts nothing."""
        if name != self._name:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and (loader := spec.loader) is not None:
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                del vars(loader)["exec_module"]
                execute(module)
                self.remove()
                self._action()

            vars(loader)["exec_module"] = execute_and_act
        return spec


class Terminated(SystemExit):
    """SIGTERM arrived."""


class _Termination:
    """Lets SIGTERM end the process only once the trace is saved.

    Schedulers send it, and so does torchrun to the other ranks when one fails.
    """

    def __init__(self) -> None:
        self.is_deferred = False
        """While this is set, the signal raises nothing."""
        self._has_arrived = False
        if signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._restore)

    def __call__(self, number: int, frame: object) -> None:
        # A library's own handler may pass the signal on, and decides itself what follows.
        if self._restore():
            self._has_arrived = True
            if not self.is_deferred:
                raise Terminated(128 + number)

    def resume(self) -> None:
        self._restore()
        if self._has_arrived:
            signal.raise_signal(signal.SIGTERM)

    def _restore(self) -> bool:
        """Whether the handler was still ours."""
        if is_ours := signal.getsignal(signal.SIGTERM) is self:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        return is_ours
