"""Writes a log in the format that the user names."""

from __future__ import annotations

import importlib
import os
from pathlib import Path

from tracemodel.formats import native
from tracemodel.log.errors import OptionError, TraceFormatError
from tracemodel.log.log import Log

PACKAGES = {
    "tracemodel": "tracemodel.formats.native",
    "transformers": "tracemodel.formats.transformers",
    "msprobe": "tracemodel.formats.msprobe",
}
"""By format, in the order in which `load` tries them. Each is imported at its first use."""


class SaveError(OSError, TraceFormatError):
    """The file system refused. `errno` says how."""


def save(log: Log, path: str | os.PathLike[str], format: str, **options: object) -> Path:
    """`options` go to the format's `write`."""
    if not isinstance(format, str) or format not in PACKAGES:
        raise OptionError(f"format must be one of {', '.join(map(repr, PACKAGES))}: {format!r}.")
    folder = as_path(path)
    try:
        if format != "tracemodel" and native.recognizes(folder):
            # `load` would go on opening the trace that is there.
            raise TraceFormatError(
                f"{folder} holds a trace in our own format. Choose another path."
            )
        importlib.import_module(PACKAGES[format]).write(log, folder, **options)
    except OSError as cause:
        error = SaveError(f"The trace could not be saved to {folder}: {cause}")
        error.errno = cause.errno
        raise error from cause
    return folder


def as_path(path: object) -> Path:
    """What the user gave as a path, with `~` expanded."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise OptionError(f"path must name a file or folder, not {path!r}.")
    return Path(os.path.expanduser(text))
