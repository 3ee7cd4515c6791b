"""Decides where a rank may be written, and removes only what earlier saves left."""

from __future__ import annotations

import os
import sys
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tracemodel.formats.native import files
from tracemodel.log.errors import TraceFormatError

if sys.platform != "win32":
    import fcntl

_CLUTTER = frozenset({".DS_Store", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"})


def destination(path: Path, rank: int, *, among_files: bool = False) -> Path:
    """The rank's folder, which may not exist yet. `path` may be that very folder."""
    path = files.real(path)
    if path.exists() and not path.is_dir():
        raise _refusal(path, "it is a file, and a trace is a folder")
    if files.holds_trace(path):
        if files.rank_of(path) not in (None, rank):
            raise _refusal(path, f"it is the folder of another rank than {rank}")
        return path
    if path.exists() and not (among_files or _is_ours_or_empty(path)):
        raise _refusal(path, "it is not empty and is not a trace, so it is left as it is")
    folder = path / f"rank{rank}"
    if files.leads_outside(folder):
        raise _refusal(folder, "it is a link that points outside the trace")
    if os.path.lexists(folder / files.MANIFEST) and not files.holds_trace(folder):
        raise _refusal(folder, f"its {files.MANIFEST} is not part of a trace")
    return files.real(folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes two saves of one rank take turns, on a file system that has locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform != "win32":
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # A process forked meanwhile would otherwise hold the lock until it ends.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield


def sync(folder: Path) -> None:
    """Makes the folder's entries survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove_data_files(folder: Path, spare: Collection[str] = ()) -> None:
    for name in os.listdir(folder):
        if files.is_data_file(name) and name not in spare:
            with suppress(OSError):
                (folder / name).unlink()


def remove_ranks_from(root: Path, first: int) -> None:
    """What a larger run left. Readers ignore it, so failing to remove it does no harm."""
    for rank, folder in files.rank_folders(root).items():
        if rank >= first and not folder.is_symlink() and files.holds_trace(folder):
            with suppress(OSError):
                (folder / files.MANIFEST).unlink(missing_ok=True)
                remove_data_files(folder)
                folder.rmdir()


def _is_ours_or_empty(root: Path) -> bool:
    # Other ranks are at work meanwhile: an empty folder of theirs can fill at any moment.
    children = [child for child in root.iterdir() if child.name not in _CLUTTER]
    ranks = [child for child in children if files.rank_of(child) is not None and child.is_dir()]
    empty = 0
    for folder in ranks:
        is_empty = _CLUTTER.issuperset(os.listdir(folder))
        if not is_empty and files.holds_trace(folder):
            return True
        empty += is_empty
    return empty == len(children)


def _refusal(path: Path, cause: str) -> TraceFormatError:
    return TraceFormatError(f"The trace cannot be saved to {path}: {cause}. Choose another path.")
