"""`tracemodel.load()`: finds out which format a path holds, and opens it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Mapping
from pathlib import Path

from tracemodel._ranks import RankedTrace
from tracemodel._trace import Trace
from tracemodel.capture.threads import unobserved
from tracemodel.formats import native, saving
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log


class TraceNotFoundError(FileNotFoundError, TraceFormatError):
    """There is nothing at the path."""


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a saved trace, or a dump of the transformers debugger or of msprobe.

    Ranks and tensors are read only when asked for, and no code from the files is run.
    Raises `TraceFormatError`, which names the file and the cause.
    """
    place = saving.as_path(path)
    try:
        with unobserved():
            return _as_trace(_read(place), place)
    except TraceFormatError:
        raise
    except OSError as error:
        raise TraceFormatError(f"{place} cannot be read: {error}") from error


def _read(place: Path) -> Mapping[int, Log]:
    if not place.exists():
        raise TraceNotFoundError(f"There is no trace at {place}: the path does not exist.")
    for package in map(importlib.import_module, saving.PACKAGES.values()):
        if package.recognizes(place):
            logs: Mapping[int, Log] = package.read(place)
            return logs
    raise TraceFormatError(
        f"{place} is not a trace. Give the folder that trace.save() wrote, "
        "or a dump of the transformers debugger or of msprobe."
    )


def _as_trace(logs: Mapping[int, Log], place: Path) -> Trace:
    if not logs:
        raise TraceFormatError(f"{place} holds no rank.")
    saved = logs if isinstance(logs, native.Ranks) else None
    if len(logs) > 1 or (saved and saved.world_size > 1 and saved.problems):
        return RankedTrace(logs)
    log = logs[min(logs)]
    for notice in saved.notices() if saved else ():
        log.notify(notice)
    return Trace(log)
