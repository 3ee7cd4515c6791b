"""The small file that names a rank's other files. Replacing it is what completes a save."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any, NamedTuple

from tracemodel.formats.damage import Damage, blaming
from tracemodel.formats.native import checks, files
from tracemodel.formats.native.checks import array, integer, record, text
from tracemodel.formats.native.files import Entry
from tracemodel.formats.native.runs import Run, Span

VERSION = 1
MOST_RANKS = 1 << 20
_SPAN = checks.pair(checks.seconds, checks.seconds)


class Manifest(NamedTuple):
    rank: int
    world_size: int
    saved: int
    """In microseconds since 1970."""
    run: Run
    details: str
    tables: Entry
    tables_checksum: str
    tensors: tuple[Entry, ...]
    tensor_bytes: int
    details_checksum: str | None = None
    """The first release wrote none."""
    span: Span | None = None
    digest: object = None
    """Any JSON. It lets a reader tell what this rank found without opening it."""

    def file_names(self) -> set[str]:
        return {self.details, self.tables.name, *(entry.name for entry in self.tensors)}


def encode(manifest: Manifest) -> bytes:
    document = {
        "format": "tracemodel",
        "version": VERSION,
        **_present(manifest),
        "run": _present(manifest.run),
        "tables": manifest.tables._asdict(),
        "tensors": [entry._asdict() for entry in manifest.tensors],
    }
    if manifest.digest is not None:
        document["digest_checksum"] = files.json_checksum(manifest.digest)
    return files.json_bytes(document, indent=1)


def decode(document: Any) -> Manifest:
    if not isinstance(document, dict) or document.get("format") != "tracemodel":
        raise Damage("it is not a file of tracemodel's")
    if (version := record(dict, version=integer(1))(document)["version"]) > VERSION:
        raise Damage(
            f"it has format version {version}, which is newer than this release's {VERSION}. "
            "Upgrade tracemodel to open it"
        )
    entry = record(Entry, name=_file_name, size=integer())
    manifest: Manifest = record(
        Manifest,
        rank=integer(0, MOST_RANKS - 1),
        world_size=integer(1, MOST_RANKS),
        saved=integer(),
        run=_run,
        details=_file_name,
        tables=entry,
        tables_checksum=text,
        tensors=array(entry),
        tensor_bytes=integer(),
    )(document)
    if manifest.rank >= manifest.world_size:
        raise Damage(f"a world of size {manifest.world_size} has no rank {manifest.rank}")
    optional = checks.optional(document, details_checksum=text, span=_SPAN)
    return manifest._replace(**optional, digest=_digest(document))


def read(folder: Path) -> Manifest:
    file = folder / files.MANIFEST
    with blaming(file):
        if not file.is_symlink() and not file.exists():
            raise Damage("it is missing, so the save did not finish")
        return decode(files.read_json(file, files.LARGEST_MANIFEST))


def _present(fields: Manifest | Run) -> dict[str, Any]:
    return {name: field for name, field in fields._asdict().items() if field is not None}


def _run(found: Any) -> Run:
    counts = dict.fromkeys(("started", "seen", "number"), integer())
    run: Run = record(Run, group=text, launch=text, **counts)(found)
    return run._replace(**checks.optional(found, span=_SPAN, previous=_SPAN, joint=checks.boolean))


def _digest(document: dict[str, Any]) -> object:
    """It is only a cache, so a damaged one counts as absent."""
    digest = document.get("digest")
    stated = checks.optional(document, digest_checksum=text).get("digest_checksum")
    return digest if stated in (None, files.json_checksum(digest)) else None


def _file_name(found: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text(found), re.ASCII):
        raise checks.expected("a plain file name, which cannot point outside the trace", found)
    return text(found)
