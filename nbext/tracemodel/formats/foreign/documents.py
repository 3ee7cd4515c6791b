"""Reads JSON files that editors and other systems may have saved again, and names any damage."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from tracemodel.log.errors import TraceFormatError
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log

ItemT = TypeVar("ItemT")

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer"}


class Damage(Exception):
    """What is wrong with a document. `blaming` adds the name of its file."""


@contextmanager
def blaming(file: Path) -> Iterator[None]:
    try:
        yield
    except Damage as damage:
        raise TraceFormatError(f"{file} is damaged: {damage}.") from None
    except RecursionError:
        raise TraceFormatError(f"{file} is damaged: it is nested too deeply.") from None


def expect(item: object, kind: type[ItemT], what: str) -> ItemT:
    if not isinstance(item, kind):
        raise Damage(f"{what} should be {_KINDS[kind]}, but is {shorten(json.dumps(item), 40)}")
    return item


def read_document(file: Path) -> dict[str, Any]:
    """The object in a JSON file, in any Unicode encoding. Bare `NaN` and `Infinity` are numbers."""
    with blaming(file):
        data = file.read_bytes()
        if not data.strip():
            raise Damage("it is empty")
        try:
            return expect(json.loads(data), dict, "its content")
        except UnicodeDecodeError as error:
            raise Damage(f"byte {error.start} is not UTF-8 text; save it as UTF-8") from None
        except ValueError as error:
            raise Damage(f"it is not valid JSON, or was cut short ({error})") from None


def opens_with(file: Path, pattern: str) -> bool:
    """Whether the start of a file matches, which tells what it is once it has been renamed."""
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        start = stream.read(4096)
    text = start.decode(json.detect_encoding(start), errors="ignore")
    return re.match(rf"\s*\{{\s*(?:{pattern})", text, re.DOTALL) is not None


class LazyLogs(Mapping[int, Log]):
    """Reads each rank's log when it is first asked for."""

    def __init__(self, readers: Mapping[int, Callable[[], Log]]) -> None:
        self._readers = readers
        self._logs: dict[int, Log] = {}

    def __getitem__(self, rank: int) -> Log:
        if rank not in self._logs:
            log = self._logs[rank] = self._readers[rank]()
            log.rank, log.world_size = rank, max(self._readers) + 1
        return self._logs[rank]

    def __contains__(self, rank: object) -> bool:
        return rank in self._readers

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._readers))

    def __len__(self) -> int:
        return len(self._readers)
