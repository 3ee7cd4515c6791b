"""The file system: reads that survive any file, writes that survive a power cut, and errors."""

from __future__ import annotations

import json
import mmap
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import xxhash

from tracemodel.formats.checks import Damage, expect
from tracemodel.log.errors import OptionError, TensorUnavailable, TraceFormatError

if sys.platform != "win32":
    import fcntl

Bytes: TypeAlias = "bytes | memoryview | mmap.mmap"

LEADS_OUTSIDE = "it is a link that points outside the trace"
_RANK_FOLDER = re.compile(r"rank(0|[1-9][0-9]*)")
_SMALL = 16 << 20
"""So many bytes are taken without asking how many are free."""
_JSON_COSTS = {b"{": 160, b"[": 64, b",": 40}
"""About how many bytes Python needs for each object, array and item."""
_MEMINFO = "/proc/meminfo"
_CONTAINER_FILES = (
    ("/sys/fs/cgroup", "memory.max", "anon "),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss "),
)
_TOO_LARGE = "it is too large for the memory at hand{}. Free some memory, or use a larger machine"


# Errors


class SaveError(OSError, TraceFormatError):
    """The file system refused. `errno` says how."""


class UnreadableTensor(TensorUnavailable, TraceFormatError):
    """The file that held a tensor was damaged, deleted or saved over."""


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Turns a failure to read `file` into a `TraceFormatError` that names it."""
    try:
        yield
    except Damage as damage:
        raise TraceFormatError(f"{file} cannot be read: {damage}.") from None
    except RecursionError:
        raise TraceFormatError(f"{file} cannot be read: it is nested too deeply.") from None
    except MemoryError:
        raise TraceFormatError(f"{file} cannot be read: {_TOO_LARGE.format('')}.") from None
    except FileNotFoundError:
        raise TraceFormatError(f"{file} is missing: it was deleted or saved over.") from None
    except OSError as error:
        raise TraceFormatError(f"{file} cannot be read: {error.strerror or error}.") from error


@contextmanager
def reporting_failure(folder: Path) -> Iterator[None]:
    """Turns whatever keeps a trace from being written into a `TraceFormatError`."""
    try:
        yield
    except Damage as error:
        raise TraceFormatError(f"The trace cannot be saved: {error}.") from None
    except TensorUnavailable as error:
        raise TraceFormatError(
            f"The trace cannot be saved, as a tensor is unreadable. {error} "
            "After close(), a trace saves its summaries alone."
        ) from error
    except OSError as cause:
        failure = SaveError(f"The trace could not be saved to {folder}: {cause}")
        failure.errno = cause.errno
        raise failure from cause


# Paths


def as_path(path: object) -> Path:
    """What the user gave as a path, with `~` expanded."""
    text = os.fsdecode(path) if isinstance(path, str | bytes | os.PathLike) else ""
    if not text or "\0" in text:
        raise OptionError(f"path must name a file or folder, not {path!r}.")
    return Path(os.path.expanduser(text))


def names_page(path: object) -> bool:
    return as_path(path).suffix.lower() in (".html", ".htm")


def real(path: Path) -> Path:
    # `Path.resolve` raises RuntimeError on a loop of links.
    return Path(os.path.realpath(path))


def leads_outside(path: Path) -> bool:
    """Whether it is a link to something that is not within its own folder."""
    return path.is_symlink() and not real(path).is_relative_to(real(path.parent))


def children(folder: Path) -> list[Path]:
    """Nothing if the folder is gone: another rank may be saving, and removes what it empties."""
    try:
        return sorted(folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def rank_of(folder: Path) -> int | None:
    match = _RANK_FOLDER.fullmatch(folder.name)
    return int(match[1]) if match else None


def rank_folders(root: Path) -> dict[int, Path]:
    ranks = ((rank_of(child), child) for child in children(root))
    return dict(sorted((rank, child) for rank, child in ranks if rank is not None))


# Reading


def regular_size(file: Path) -> int:
    status = file.stat()
    # Opening a pipe would wait forever, and reading a device may never end.
    if not stat.S_ISREG(status.st_mode):
        raise Damage("it is not a regular file")
    return status.st_size


def contained_size(file: Path) -> int:
    """The size of a regular file that lies within its trace."""
    if leads_outside(file):
        raise Damage(LEADS_OUTSIDE)
    return regular_size(file)


def read_bytes(file: Path) -> bytes:
    require_memory(regular_size(file))
    return file.read_bytes()


def read_document(file: Path) -> dict[str, Any]:
    """The JSON object in a file, or a `TraceFormatError`."""
    with blaming(file):
        return expect(parse_json(read_bytes(file)), dict, "its content")


def parse_json(data: bytes) -> Any:
    """In any Unicode encoding. Bare `NaN` and `Infinity` are numbers."""
    if not data or data.isspace():
        raise Damage("it is empty, or was truncated")
    require_memory(2 * len(data) + sum(data.count(sign) * n for sign, n in _JSON_COSTS.items()))
    try:
        return json.loads(data)
    except RecursionError:
        raise Damage("it is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise Damage(f"byte {error.start} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise Damage(f"it is truncated, or is not JSON ({error})") from None


def json_starts_with(file: Path, pattern: str) -> bool:
    """Whether the object in a file opens with the pattern, which identifies a renamed file."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(4096)
    text = start.decode(json.detect_encoding(start), errors="ignore")
    return re.match(rf"\s*\{{\s*(?:{pattern})", text, re.DOTALL) is not None


def require_memory(size: int) -> None:
    """Linux grants more memory than it has, and kills the process that then uses it."""
    if size > _SMALL and size > (free := _free_memory()):
        amounts = f", as it needs about {size >> 20:,} MiB and {free / 2**20:,.0f} are free"
        raise Damage(_TOO_LARGE.format(amounts))


def _free_memory() -> float:
    """On the machine and in the container. Infinite where the system does not tell."""

    def number(file: str, label: str = "") -> int:
        return int(re.findall(rf"(?m)^{label}\s*(\d+)", Path(file).read_text())[0])

    free = [float("inf")]
    with suppress(OSError, IndexError):
        free.append(1024 * (number(_MEMINFO, "MemAvailable:") + number(_MEMINFO, "SwapFree:")))
    for folder, limit, held in _CONTAINER_FILES:
        with suppress(OSError, IndexError):
            free.append(number(f"{folder}/{limit}") - number(f"{folder}/memory.stat", held))
    return max(min(free), 0)


# Checksums


def checksum(chunks: Iterable[Bytes]) -> str:
    digest = xxhash.xxh3_64()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def json_checksum(document: object) -> str:
    """A hash of the content, which survives other whitespace, key order and encoding."""
    return checksum([json.dumps(document, sort_keys=True, separators=(",", ":")).encode()])


def file_checksum(file: Path) -> str | None:
    """`None` for what is absent, or is no regular file."""
    try:
        regular_size(file)
        with file.open("rb") as stream:
            return checksum(iter(partial(stream.read, 1 << 20), b""))
    except (Damage, FileNotFoundError, NotADirectoryError):
        return None


# Writing


def json_bytes(document: object, indent: int | None = None) -> bytes:
    # With no final newline, a file that lacks even its last byte is not JSON.
    separators = (",", ": " if indent else ":")
    return json.dumps(document, indent=indent, separators=separators, allow_nan=False).encode()


def write_durably(file: Path, chunks: Iterable[Bytes]) -> int:
    """Create the file and flush it to the disk. Returns its size."""
    with file.open("xb") as stream:
        stream.writelines(chunks)
        stream.flush()
        os.fsync(stream.fileno())
        return stream.tell()


def sync(path: Path) -> None:
    """Make a file, or a folder's entries, survive a power cut, where the system can."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Makes two writers of one folder take turns, on a file system that has locks."""
    with ExitStack() as stack:
        with suppress(OSError):
            if sys.platform != "win32":
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # A process forked meanwhile would otherwise hold the lock until it ends.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield
