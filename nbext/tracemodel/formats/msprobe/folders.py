"""Finds the files of a dump, from any of its folders or files."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from tracemodel.formats import exports, files
from tracemodel.log.errors import TraceFormatError

TENSOR_FOLDER = "dump_tensor_data"
_STEP = re.compile(r"step([0-9]{1,9})")
_PROCESS = re.compile(r"rank([0-9]*)|proc[0-9]+")
_ENTRY = r'"[A-Z]\w*\.[^"]*\.(?:forward|backward)(?:\.\d+)?"\s*:\s*'
_OPENINGS = {
    "construct": _ENTRY + r'(?:null|(?:\[\s*)?"(?!File )|\[\s*null)',
    "stack": _ENTRY + r'\[|"\d+"\s*:\s*\[\s*\[',
    "dump": r'(?=.*"data"\s*:\s*\{)(?=.*"(?:task|level|input_args|Max)"\s*:)',
}
"""By the stem that msprobe gives the file."""


class Dump(NamedTuple):
    """What one process wrote in one step."""

    folder: Path
    files: dict[str, Path]
    """Those of `dump`, `stack` and `construct` that exist."""

    @property
    def step(self) -> int:
        match = _STEP.fullmatch(self.folder.parent.name)
        return int(match[1]) if match else 0

    @property
    def rank(self) -> int:
        match = _PROCESS.fullmatch(self.folder.name)
        return int(match[1] or 0) if match else 0


def recognizes(path: Path) -> bool:
    return bool(dumps_at(path))


def dumps_at(path: Path) -> list[Dump]:
    """An export that is ready but not yet in place counts, and what it replaces does not."""
    staged, hidden = exports.overlay_of(path)
    current = [dump for dump in dumps_in_place(path) if hidden.isdisjoint(dump.files.values())]
    return current + [dump for place in staged for dump in dumps_in_place(place)]


def dumps_in_place(path: Path) -> list[Dump]:
    path = path.absolute()
    if TENSOR_FOLDER in (path.name, path.parent.name):
        return _dumps_in(path.parent if path.name == TENSOR_FOLDER else path.parent.parent)
    if path.is_dir():
        return _dumps_in(path)
    if path.name == "config.json" or path.name in (f"{role}.json" for role in _OPENINGS):
        return _dumps_in(path.parent)
    # Its neighbours may be those of another run, so a renamed file stands alone.
    roles = (role for role, opening in _OPENINGS.items() if files.json_starts_with(path, opening))
    return [Dump(path.parent, {role: path}) for role in list(roles)[:1]]


def dumps_by_rank(path: Path) -> dict[int, list[Dump]]:
    """Each rank's dumps in order of step."""
    ranks: dict[int, list[Dump]] = defaultdict(list)
    for dump in sorted(dumps_at(path), key=lambda dump: (dump.step, dump.folder)):
        earlier = ranks[dump.rank]
        if earlier and earlier[-1].step == dump.step:
            raise TraceFormatError(
                f"{dump.folder.parent} holds the dumps of several runs, {earlier[-1].folder.name} "
                f"and {dump.folder.name}. Load one of these folders."
            )
        earlier.append(dump)
    return dict(ranks)


def _dumps_in(folder: Path) -> list[Dump]:
    found = {role: file for role in _OPENINGS if os.path.lexists(file := folder / f"{role}.json")}
    if found:
        return [Dump(folder, found)]
    return [
        dump
        for child in files.children(folder)
        if (_STEP.fullmatch(child.name) or _PROCESS.fullmatch(child.name)) and child.is_dir()
        for dump in _dumps_in(child)
    ]
