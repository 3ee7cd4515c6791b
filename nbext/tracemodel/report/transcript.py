"""The answers that a report holds, compressed as they come so that their size is always known."""

from __future__ import annotations

import base64
import json
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tracemodel.log.forms import shorten
from tracemodel.services.protocol import PAGE_ROWS, Binary, Handler, Json

MOST_BYTES = 6_600_000
"""In base64 that is 8.8 MB, which leaves room under 10 MB for the front end and the notes."""
_MOST_UNPACKED = 60_000_000
"""What a browser reads in a second or two."""
_LONG_ENTRY = 100_000
_LONGEST_TEXT = 4000
_FRAMING = 1.001
"""Bytes that do not compress grow by less than this."""


class Entry(NamedTuple):
    """One answer. A list is one entry for all its pages."""

    request: str
    parameters: Json
    result: Json
    buffers: Sequence[bytes] = ()


class Transcript:
    """Lines of JSON in gzip, each `[scope, request, parameters, result, buffers]`.

    A scope is a rank, or 0. `widgets/src/report/Transcript.ts` reads them.
    """

    def __init__(self) -> None:
        self.cut_lists = 0
        """How many lists have more rows than were taken down."""
        self._packer = zlib.compressobj(wbits=31)
        self._packed = bytearray()
        self._pending = self._unpacked = 0

    @property
    def size(self) -> int:
        self._packed += self._packer.flush(zlib.Z_SYNC_FLUSH)
        self._pending = 0
        return len(self._packed)

    def add(self, scope: int, entries: Iterable[Entry], limit: int = MOST_BYTES) -> bool:
        """Take down all of `entries`, or none if the size might then exceed `limit`."""
        entries = list(entries)
        text = b"".join(_line(scope, entry) for entry in entries)
        if self._unpacked + len(text) > _MOST_UNPACKED:
            return False
        # Asking for the size ends a block and so costs room. Mostly a bound on it is enough.
        is_near = len(self._packed) + (self._pending + len(text)) * _FRAMING > limit
        if is_near and self.size + len(text) * _FRAMING > limit:
            return False
        self._packed += self._packer.compress(text)
        self._pending += len(text)
        self._unpacked += len(text)
        lists = (entry.result for entry in entries if "total" in entry.result)
        self.cut_lists += sum(found["total"] > len(found["rows"]) for found in lists)
        return True

    def finish(self) -> str:
        """In base64, in which no text of the user's can end the element that holds it."""
        return base64.b64encode(self._packed + self._packer.flush()).decode()


class Asker:
    """Asks a service what its front end would ask."""

    def __init__(self, handlers: dict[str, Handler]) -> None:
        self._handlers = handlers

    def one(self, request: str, **parameters: Any) -> Entry:
        answer = self._handlers[request](**parameters)
        if isinstance(answer, Binary):
            return Entry(request, parameters, *answer)
        assert isinstance(answer, dict)
        return Entry(request, parameters, answer)

    def rows(self, request: str, most: int, **parameters: Any) -> Entry:
        """The first `most` rows of a list that is served in pages."""
        first = self.one(request, **parameters, page=0).result
        pages = range(1, -(min(first["total"], most) // -PAGE_ROWS))
        rest = (self.one(request, **parameters, page=page).result["rows"] for page in pages)
        rows = [*first["rows"], *(row for page in rest for row in page)]
        return Entry(request, parameters, {**first, "rows": rows})


def _line(scope: int, entry: Entry) -> bytes:
    def encoded(result: object) -> str:
        parts = [scope, entry.request, entry.parameters, result, buffers]
        return json.dumps(parts, separators=(",", ":"), allow_nan=False)

    buffers = [base64.b64encode(buffer).decode() for buffer in entry.buffers]
    line = encoded(entry.result)
    # One endless name must not take the room of everything else.
    return (encoded(_shortened(entry.result)) if len(line) > _LONG_ENTRY else line).encode() + b"\n"


def _shortened(item: object) -> object:
    if isinstance(item, dict):
        return {key: _shortened(part) for key, part in item.items()}
    if isinstance(item, list | tuple):
        return [_shortened(part) for part in item]
    return shorten(item, _LONGEST_TEXT) if isinstance(item, str) else item
