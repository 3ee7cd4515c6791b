"""Writes a dump beside its place, and moves it there only once every file is whole."""

from __future__ import annotations

import json
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

_UNSAFE = re.compile(r'[/\\:*?"<>|\x00-\x1f\ud800-\udfff]|^\.')
_LONGEST_STEM = 200
"""In bytes, which leaves room for a number and an ending within the usual limit of 255."""


class Stage:
    def __init__(self, folder: Path, scratch: Path) -> None:
        self._folder = folder
        self._scratch = scratch
        self._files: dict[str, Path] = {}
        self._repeats: Counter[Path] = Counter()

    def reserve(self, within: str, stem: str, ending: str) -> Path:
        """Where to write a new file. A name that is taken gets a number: `stem.2`, `stem.3`."""
        stem = safe_name(stem)
        wanted = relative = Path(within, stem + ending)
        # Some file systems ignore case.
        while str(relative).casefold() in self._files:
            self._repeats[wanted] += 1
            relative = Path(within, f"{stem}.{self._repeats[wanted] + 1}{ending}")
        self._files[str(relative).casefold()] = relative
        (self._scratch / within).mkdir(parents=True, exist_ok=True)
        return self._scratch / relative

    def add_json(self, within: str, stem: str, ending: str, document: object, indent: int) -> None:
        with self.reserve(within, stem, ending).open("w", encoding="utf-8") as stream:
            json.dump(document, stream, indent=indent)

    def publish(self, outdated: Iterable[Path]) -> None:
        """Old indexes go first and new ones last, so that none ever names another run's tensors."""
        for relative in self._files.values():
            (self._folder / relative).parent.mkdir(parents=True, exist_ok=True)
        for file in sorted(outdated, key=lambda file: file.suffix != ".json"):
            file.unlink(missing_ok=True)
        for relative in sorted(self._files.values(), key=lambda file: file.suffix == ".json"):
            os.replace(self._scratch / relative, self._folder / relative)


@contextmanager
def staging(folder: Path) -> Iterator[Stage]:
    """Whatever was not published is removed at the end."""
    folder.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".tracemodel-", dir=folder))
    try:
        yield Stage(folder, scratch)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def file_names_in(index: Path, key: str, ending: str) -> Iterator[str]:
    """The plain file names that a JSON file gives under `key`, even if it is damaged elsewhere."""
    pattern = rf'"{key}":\s*"(?:\./)?((?:[^"\\\x00-\x1f]|\\u[0-9a-f]{{4}})+)"'
    for escaped in re.findall(pattern, index.read_text("utf-8", errors="replace")):
        name = json.loads(f'"{escaped}"')
        if name.endswith(ending) and not _UNSAFE.search(name):
            yield name


def safe_name(name: str) -> str:
    """A module's name as a part of one file name, on any system."""
    data = _UNSAFE.sub("_", name).encode()
    if len(data) > _LONGEST_STEM:
        data = data[: _LONGEST_STEM - 9] + b"~" + xxhash.xxh32_hexdigest(data).encode()
    return data.decode(errors="ignore")
