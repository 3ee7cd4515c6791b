"""Runs each case in a process of its own, so that none sees another's memory or patches."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_CONTEXT = multiprocessing.get_context("forkserver")
_SERVE = "from tests.benchmarks.processes import Connection, serve; serve(Connection({}))"
_FORBID = "import sys; sys.modules[{!r}] = None; "


@dataclass(frozen=True)
class Missing:
    """Stands where there is no figure."""

    word: str
    reason: str = ""


def preload(transformers: bool) -> None:
    """Cases are forked from a process that has made the slow imports, and run nothing."""
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "resnet")]
    _CONTEXT.set_forkserver_preload(["tracemodel", "IPython", *(models if transformers else ())])


def isolated(
    label: str,
    case: Callable[..., Any],
    *arguments: Any,
    python: Path | None = None,
    without: str = "",
    patience: float | None = None,
) -> Any:
    """What `case` returns, or a `Missing`. With `python`, that interpreter is started afresh.

    There, importing the package `without` raises as if it were not installed.
    """
    started = time.perf_counter()
    ours, theirs = _CONTEXT.Pipe()
    process = _started(python, without, theirs) if python else _forked(theirs)
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch, ours, process:
        theirs.close()
        ours.send((scratch, case, arguments))
        result = _receive(ours, patience)
    print(f"{label}: {time.perf_counter() - started:.0f} s", file=sys.stderr)
    return result


def serve(connection: Connection) -> None:
    os.dup2(2, 1)  # Only the tables go to stdout.
    try:
        tempfile.tempdir, case, arguments = connection.recv()
        connection.send(case(*arguments))
    except Exception as error:
        traceback.print_exc(limit=-3)
        reason = textwrap.shorten(f"{type(error).__name__}: {error}", 160)
        connection.send(Missing("failed", reason))


@contextmanager
def _forked(connection: Connection) -> Iterator[None]:
    process = _CONTEXT.Process(target=serve, args=(connection,))
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextmanager
def _started(python: Path, without: str, connection: Connection) -> Iterator[None]:
    command = [
        python,
        "-c",
        _FORBID.format(without) * bool(without) + _SERVE.format(connection.fileno()),
    ]
    with subprocess.Popen(command, pass_fds=[connection.fileno()]) as process:
        try:
            yield
        finally:
            process.kill()


def _receive(connection: Connection, patience: float | None) -> Any:
    try:
        if connection.poll(patience):
            return connection.recv()
    except (EOFError, ConnectionError):
        return Missing("failed", "its process died")
    return Missing("too slow", f"no figure within {patience:g} s")
