"""Logs to and from disk, in our own format and in those of other tools.

`save` and `load` choose from the list in `all_formats`. The formats are `native` (with `encoding`
and `arrays`, for what is inside its files), `transformers` and `msprobe`. They build on:

- `checks`, which reports damaged content, and `files`, which deals with the file system;
- `runs`, which tells the ranks of one run from those that an earlier run left;
- `dumps`, which fills a log from another tool's files, and `exports`, which writes such files.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from tracemodel.formats import exports, files
from tracemodel.formats.runs import LazyLogs
from tracemodel.log.errors import OptionError, TraceFormatError
from tracemodel.log.log import Log


class Format(NamedTuple):
    name: str
    recognizes: Callable[[Path], bool]
    """Whether a file or folder is in this format, even if it is damaged."""
    read: Callable[[Path], LazyLogs]
    write: Callable[..., None]
    """Takes the ranks of one run, a folder, and any options of the format."""


def all_formats() -> list[Format]:
    """In the order in which `load` tries them."""
    # Imported here, so that a notebook that saves nothing does not wait for them.
    from tracemodel.formats import msprobe, native, transformers

    return [
        Format("tracemodel", native.recognizes, native.read, native.write),
        Format("transformers", transformers.recognizes, transformers.read, transformers.write),
        Format("msprobe", msprobe.recognizes, msprobe.read, msprobe.write),
    ]


class TraceNotFoundError(FileNotFoundError, TraceFormatError):
    """There is nothing at the path."""


def load(path: Path) -> LazyLogs:
    if not (path.exists() or exports.overlay_of(path).staged):
        raise TraceNotFoundError(f"There is no trace at {path}: the path does not exist.")
    for format in all_formats():
        if format.recognizes(path):
            return format.read(path)
    if files.names_page(path) and path.is_file():
        raise TraceFormatError(
            f"{path} is not a trace but a page: open it in a browser. "
            "To load or compare a run, save it to a folder."
        )
    raise TraceFormatError(
        f"{path} is not a trace. Give the folder that trace.save() wrote, "
        "or a dump of the transformers debugger or of msprobe."
    )


def save(logs: Sequence[Log], path: str | os.PathLike[str], name: str, **options: object) -> Path:
    """Write the ranks of one run in the format of this `name`. Returns the folder."""
    formats = {format.name: format for format in all_formats()}
    if not isinstance(name, str) or name not in formats:
        raise OptionError(
            f"format must be one of {', '.join(map(repr, [*formats, 'html']))}: {name!r}."
        )
    folder = files.as_path(path)
    with files.reporting_failure(folder):
        # Whoever saves among other files has asked before the run, and has added files since.
        if not options.get("among_files"):
            refuse_other_formats(folder, name)
        formats[name].write(logs, folder, **options)
    return folder


def check_destination(folder: Path, rank: int, among_files: bool = False) -> None:
    """Before a long run: raise what saving this rank in our own format would raise after it."""
    from tracemodel.formats import native

    with files.reporting_failure(folder):
        refuse_other_formats(folder, "tracemodel")
        own = native.destination(folder, rank, among_files)
        tempfile.TemporaryFile(dir=next(filter(os.path.lexists, (own, *own.parents)))).close()


def refuse_other_formats(folder: Path, name: str) -> None:
    """`load` opens one format of a folder, so a second would hide the first or be hidden by it."""
    is_tried_first = True
    for other in all_formats():
        if other.name == name:
            if other.recognizes(folder):
                return
            is_tried_first = False
        elif other.recognizes(folder) and (is_tried_first or _opens(other, folder)):
            what = "our own format" if other.name == "tracemodel" else f"the format of {other.name}"
            raise TraceFormatError(f"{folder} holds a trace in {what}. Choose another path.")


def _opens(format: Format, folder: Path) -> bool:
    """False for a file that only shares its name with a dump's, such as a user's `dump.json`."""
    logs = format.read(folder)
    try:
        return any(log is not None for log in logs.values())
    except TraceFormatError:
        return False
