"""Lines of source code, whose text is read only when someone asks."""

from __future__ import annotations

import linecache
import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Frame:
    """One level of a call stack."""

    file: str
    """A path, or `Cell In[3]` for a notebook cell."""
    line: int
    function: str
    _text: str | None = field(default=None, repr=False, compare=False)
    """The text, if it came from a file that holds a trace and so must not be looked up."""
    _origin: tuple[str, int | None] | None = field(default=None, repr=False, compare=False)
    """The name under which `linecache` knows the file, and its `modified_at` when it ran."""

    @property
    def code(self) -> str:
        """The line's text; empty if the source is unknown or was edited since the call."""
        if self._text is None:
            object.__setattr__(self, "_text", self._read())
        return self._text or ""

    def _read(self) -> str:
        if self._origin is None:
            return ""
        name, stamp = self._origin
        if modified_at(name) != stamp:
            return ""
        if stamp is not None:
            linecache.checkcache(name)
        return linecache.getline(name, self.line).strip()

    def __str__(self) -> str:
        place = f"{self.file}:{self.line} in {self.function}"
        return f"{place}: {self.code}" if self.code else place


def modified_at(file: str) -> int | None:
    try:
        return os.stat(file).st_mtime_ns
    except (OSError, ValueError):
        return None
