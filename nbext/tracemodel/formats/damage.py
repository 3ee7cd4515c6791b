"""How every reader reports a file that it cannot use: by its name, the place and the cause."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tracemodel.log.errors import TraceFormatError


class Damage(Exception):
    """Content that breaks its format. `blaming` adds the file's name."""

    def __init__(self, cause: str) -> None:
        self.cause = cause
        self.place = ""
        """The keys that lead to it, such as `.sites[1].kind`."""

    def __str__(self) -> str:
        return f"{self.place.lstrip('.')[:200]} {self.cause}".lstrip()


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    """Turns a failure to read `file` into a `TraceFormatError` that names it."""
    try:
        yield
    except Damage as damage:
        raise TraceFormatError(f"{file} cannot be read: {damage}.") from None
    except RecursionError:
        raise TraceFormatError(f"{file} cannot be read: it is nested too deeply.") from None
    except FileNotFoundError:
        raise TraceFormatError(f"{file} is missing: it was deleted or saved over.") from None
    except OSError as error:
        raise TraceFormatError(f"{file} cannot be read: {error.strerror or error}.") from error


@contextmanager
def within(entry: str) -> Iterator[None]:
    """Says in which entry of a dump the damage is."""
    try:
        yield
    except Damage as damage:
        raise Damage(f"in {entry}, {damage}") from None


def parse_json(data: bytes) -> Any:
    """In any Unicode encoding. Bare `NaN` and `Infinity` are numbers."""
    if not data or data.isspace():
        raise Damage("it is empty, or was truncated")
    try:
        return json.loads(data)
    except RecursionError:
        raise Damage("it is nested too deeply") from None
    except UnicodeDecodeError as error:
        raise Damage(f"byte {error.start} is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise Damage(f"it is truncated, or is not JSON ({error})") from None
