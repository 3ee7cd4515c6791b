"""Saves one rank: new files under fresh names, and then one rename that makes them the trace."""

from __future__ import annotations

import os
import secrets
from contextlib import suppress
from pathlib import Path

import numpy as np

from tracemodel.formats.damage import Damage, parse_json
from tracemodel.formats.native import (
    checks,
    details,
    files,
    folders,
    manifest,
    runs,
    tables,
    tensors,
)
from tracemodel.formats.native.manifest import Manifest
from tracemodel.log.errors import TensorUnavailable, TraceFormatError
from tracemodel.log.log import Log


def write(log: Log, folder: Path, digest: object = None, *, among_files: bool = False) -> None:
    """Write `log` to `folder/rank{N}`, in place of what that rank saved there before.

    With `among_files`, the folder may hold other things. They are left as they are.
    """
    root = files.real(folder)
    run = runs.run_of(log, root)
    own = folders.destination(root, log.rank, among_files=among_files)
    own.mkdir(parents=True, exist_ok=True)
    with folders.locked(own):
        if not _came_from(log, own):
            _remove_unlisted_files(own)
        try:
            _replace(log, run, own, digest)
        except Damage as error:
            raise TraceFormatError(f"The trace cannot be saved: {error}.") from None
        except TensorUnavailable as error:
            raise TraceFormatError(
                f"The trace cannot be saved, as a tensor is unreadable. {error} "
                "After close(), a trace saves its summaries alone."
            ) from error
        _remove_unlisted_files(own)
    if log.rank == 0 and own != root:
        folders.remove_ranks_from(root, log.world_size)


def _replace(log: Log, run: runs.Run, folder: Path, digest: object) -> None:
    stem = folder / f"tracemodel-{secrets.token_hex(8)}"
    try:
        written, kept = _write_data(log, run, stem)
        encoded = manifest.encode(written._replace(digest=digest))
        checks.within_limit(len(encoded), files.LARGEST_MANIFEST, "bytes in its manifest")
        manifest.decode(parse_json(encoded))
        staged = files.write_durably(Path(f"{stem}-manifest.json"), [encoded])
    except BaseException:
        for file in folder.glob(f"{stem.name}-*"):
            file.unlink()
        raise
    folders.sync(folder)
    os.replace(folder / staged.name, folder / files.MANIFEST)
    if _came_from(log, folder):
        tensors.link(log, folder, written.tensors, kept, size=0)
    folders.sync(folder)


def _write_data(log: Log, run: runs.Run, stem: Path) -> tuple[Manifest, tables.Columns]:
    # The store also holds what only a live replay needs, such as the pieces of a KV cache.
    values = np.intersect1d(log.store.kept(), log.slots.column("value")).astype(int).tolist()
    events, columns = details.events_of(log), tables.of_log(log)
    encoded_details = files.json_bytes(details.lists_of(log) | events)
    checks.within_limit(len(encoded_details), details.LARGEST_FILE, "bytes of details")
    document = parse_json(encoded_details)
    entries, columns["kept"] = tensors.write(log, values, stem)
    _validate(document, columns, len(entries))
    chunks = tables.encode(columns)
    tables_entry = files.write_durably(Path(f"{stem}-tables.safetensors"), chunks)
    checks.within_limit(tables_entry.size, tables.LARGEST_FILE, "bytes of tables")
    details_entry = files.write_durably(Path(f"{stem}-details.json"), [encoded_details])
    written = Manifest(
        rank=log.rank,
        world_size=log.world_size,
        saved=runs.now(),
        run=run,
        details=details_entry.name,
        tables=tables_entry,
        tables_checksum=files.checksum(chunks),
        tensors=tuple(entries),
        tensor_bytes=log.store.memory_bytes + log.store.file_bytes,
        details_checksum=files.json_checksum(document),
        span=log.span,
    )
    return written, columns["kept"]


def _came_from(log: Log, folder: Path) -> bool:
    return log in runs.sources and runs.sources[log].folder == folder


def _validate(document: object, columns: tables.Tables, file_count: int) -> None:
    """What would not load must not take the place of an earlier save."""
    scratch = Log()
    lengths = details.fill_lists(scratch, document) | tables.lengths_of(columns)
    tables.validate(columns, lengths | {"files": file_count})
    details.fill_events(scratch, document, lengths)


def _remove_unlisted_files(folder: Path) -> None:
    """Remove the files of replaced and unfinished saves, unless it is unclear which those are."""
    with suppress(TraceFormatError, OSError):
        finished = os.path.lexists(folder / files.MANIFEST)
        folders.remove_data_files(folder, manifest.read(folder).file_names() if finished else ())
