"""Our own format, which FORMAT.md specifies. Every release must open every earlier one's.

Each rank has a folder, in which a small manifest names the data files. A save writes new files
under fresh names, and then one rename of the manifest makes them the trace.
"""

from __future__ import annotations

import os
import re
import secrets
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tracemodel.formats import checks, encoding, files, runs
from tracemodel.formats.arrays import Columns, DataFile, TensorReader, write_tensors
from tracemodel.formats.checks import Damage, array, integer, optional, record, text
from tracemodel.formats.encoding import Tables
from tracemodel.formats.files import blaming
from tracemodel.formats.runs import LazyLogs, Save
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log

VERSION = 1
MANIFEST = "tracemodel.json"
LARGEST_MANIFEST = 16 << 20
LARGEST_DETAILS = 1 << 30
LARGEST_TABLES = 16 << 30
_STAGED = "-manifest.json"
_DATA_FILE = re.compile(r"tracemodel-[0-9a-f]{16}-[a-z0-9-]+\.(json|safetensors)")
_CLUTTER = frozenset({".DS_Store", ".ipynb_checkpoints", "Thumbs.db", "desktop.ini"})
_CHECKSUM_DIFFERS = "it is damaged or was edited, as its checksum does not match"
_CHECKED = (*runs.SAVE_FIELDS, "details", "tables", "tensors", "tensor_bytes", "span")
"""The fields that a manifest's `checksum` covers. The others are checksums, or have their own."""


# The manifest


@dataclass(frozen=True)
class Manifest(Save):
    details: str
    tables: DataFile
    tables_checksum: str
    tensors: tuple[DataFile, ...]
    tensor_bytes: int
    details_checksum: str | None = None
    span: runs.Span | None = None
    digest: object = None
    """Any JSON. It lets a reader tell what this rank found without opening it."""


def _encode_manifest(manifest: Manifest) -> bytes:
    document = {
        "format": "tracemodel",
        "version": VERSION,
        **manifest.to_json(),
        "tables": manifest.tables._asdict(),
        "tensors": [file._asdict() for file in manifest.tensors],
    }
    document["checksum"] = _manifest_checksum(document)
    if manifest.digest is not None:
        document["digest_checksum"] = files.json_checksum(manifest.digest)
    return files.json_bytes(document, indent=1)


def _decode_manifest(document: Any) -> Manifest:
    if not _is_ours(document):
        raise Damage("it is not a file of tracemodel's")
    if (version := checks.field(document, "version", integer(1))) > VERSION:
        raise Damage(
            f"it has format version {version}, which is newer than this release's {VERSION}. "
            "Upgrade tracemodel to open it"
        )
    data_file = record(DataFile, name=_file_name, size=integer())
    fields = record(
        dict,
        **runs.SAVE_FIELDS | {"trace": optional(text)},
        details=_file_name,
        tables=data_file,
        tables_checksum=text,
        tensors=array(data_file),
        tensor_bytes=integer(),
        details_checksum=optional(text),
        span=optional(runs.SPAN),
    )(document)
    if fields["rank"] >= fields["world_size"]:
        raise Damage(f"a world of size {fields['world_size']} has no rank {fields['rank']}")
    if document.get("checksum") not in (None, _manifest_checksum(document)):
        raise Damage(_CHECKSUM_DIFFERS)
    if not fields.get("trace"):
        span = fields.get("span")
        fields["trace"] = runs.name_from(span) if span else fields["tables_checksum"]
    # The digest is only a cache, so a damaged one counts as absent.
    digest = document.get("digest")
    stated = checks.field(document, "digest_checksum", optional(text))
    is_intact = stated in (None, files.json_checksum(digest))
    return Manifest(**fields, digest=digest if is_intact else None)


def _is_ours(document: object) -> bool:
    return isinstance(document, dict) and document.get("format") == "tracemodel"


def _manifest_checksum(document: dict[str, Any]) -> str:
    return files.json_checksum({name: document[name] for name in _CHECKED if name in document})


def _file_name(found: Any) -> str:
    if not re.fullmatch(r"\w[\w.-]*", text(found), re.ASCII):
        raise checks.wrong(found, "a plain file name, which cannot point outside the trace")
    return text(found)


def _read_manifest(folder: Path) -> Manifest:
    file = _pending_manifest(folder) or folder / MANIFEST
    with blaming(file):
        if not os.path.lexists(file):
            raise Damage("it is missing, so the save did not finish")
        return _decode_manifest(_read_json(file))


def _pending_manifest(folder: Path) -> Path | None:
    """The staged manifest of a save of several ranks that was cut off after it took effect."""
    with suppress(OSError):
        for staged in folder.glob(f"tracemodel-*{_STAGED}"):
            details = staged.name.removesuffix(_STAGED) + "-details.json"
            for other in files.rank_folders(folder.parent).values():
                if other != folder and (other / details).exists():
                    with suppress(Damage, OSError):
                        if _decode_manifest(_read_json(other / MANIFEST)).details == details:
                            return staged
    return None


def _read_json(file: Path, limit: int = LARGEST_MANIFEST) -> Any:
    checks.within_limit(files.contained_size(file), limit)
    return files.parse_json(files.read_bytes(file))


# Reading


def recognizes(path: Path) -> bool:
    if not path.is_dir():
        return path.name == MANIFEST
    folders = [path, *files.rank_folders(path).values()]
    return any(os.path.lexists(folder / MANIFEST) or _holds_rank(folder) for folder in folders)


def read(path: Path) -> LazyLogs:
    """`path` is a saved folder, one rank's folder, or that rank's manifest."""
    folder = files.real(path if path.is_dir() else path.parent)
    if path.is_dir() and not _holds_rank(folder) and (folders := files.rank_folders(folder)):
        manifests, problems = _latest_manifests(folders)
    else:
        manifest = _read_manifest(folder)
        _check_files(folder, manifest)
        folders, manifests, problems = {manifest.rank: folder}, {manifest.rank: manifest}, {}
    return LazyLogs(
        {rank: partial(_read_log, folders[rank], manifests[rank]) for rank in manifests},
        manifests[min(manifests)].world_size,
        problems,
        {rank: manifest.digest for rank, manifest in manifests.items()},
        runs.doubts_about(manifests),
    )


def _holds_rank(folder: Path) -> bool:
    """Whether a rank was saved in this very folder, be it whole, damaged or unfinished."""
    try:
        has_data = any(map(_DATA_FILE.fullmatch, os.listdir(folder)))
        return has_data or _is_ours(_read_json(folder / MANIFEST))
    except (Damage, OSError):
        return False


def _latest_manifests(folders: dict[int, Path]) -> tuple[dict[int, Manifest], dict[int, str]]:
    """Returns those of the latest run's undamaged ranks, and why each other rank is left out."""
    manifests, whole, problems = {}, {}, {}
    for rank, folder in folders.items():
        try:
            manifests[rank] = _manifest_of_rank(rank, folder)
        except TraceFormatError as error:
            problems[rank] = str(error)
    latest = runs.latest_ranks(manifests) if manifests else []
    for rank in latest:
        try:
            _check_files(folders[rank], manifests[rank])
            whole[rank] = manifests[rank]
        except TraceFormatError as error:
            problems[rank] = str(error)
    if not whole:
        raise TraceFormatError(problems[min(latest or problems)])
    world_size = manifests[latest[0]].world_size
    # Past the last rank, a folder with no manifest is only what remains of a larger run.
    for rank, folder in folders.items():
        if rank >= world_size and not os.path.lexists(folder / MANIFEST):
            problems.pop(rank, None)
    return whole, runs.absences(world_size, set(latest), folders) | problems


def _manifest_of_rank(rank: int, folder: Path) -> Manifest:
    with blaming(folder):
        if files.leads_outside(folder):
            raise Damage(files.LEADS_OUTSIDE)
        manifest = _read_manifest(folder)
        if manifest.rank != rank:
            raise Damage(f"it holds rank {manifest.rank}")
    return manifest


def _check_files(folder: Path, manifest: Manifest) -> None:
    with blaming(folder / manifest.tables.name):
        checks.within_limit(manifest.tables.size, LARGEST_TABLES)
    for file in (manifest.tables, *manifest.tensors):
        with blaming(folder / file.name):
            file.check(folder)


def _read_log(folder: Path, manifest: Manifest) -> Log:
    log = Log(manifest.rank, manifest.world_size)
    log.span, log.position = manifest.span, manifest.run.position
    with blaming(folder / manifest.details):
        details = _read_json(folder / manifest.details, LARGEST_DETAILS)
        if manifest.details_checksum not in (None, files.json_checksum(details)):
            raise Damage(_CHECKSUM_DIFFERS)
        lengths = encoding.fill_lists(log, details) | {"files": len(manifest.tensors)}
        with blaming(folder / manifest.tables.name):
            tables = _read_tables(folder, manifest)
            lengths |= encoding.lengths_of(tables)
            encoding.validate_tables(tables, lengths)
        encoding.fill_events(log, details, lengths)
    encoding.fill_tables(log, tables)
    _link_tensors(log, folder, manifest, tables["kept"], manifest.tensor_bytes)
    runs.sources[log] = runs.Source(files.real(folder), manifest)
    return log


def _read_tables(folder: Path, manifest: Manifest) -> Tables:
    with manifest.tables.open(folder) as stream:
        # The log's own tables are another copy, with wider columns.
        files.require_memory(3 * manifest.tables.size)
        data = stream.read()
    if files.checksum([data]) != manifest.tables_checksum:
        raise Damage(_CHECKSUM_DIFFERS)
    return encoding.decode_tables(data)


def _link_tensors(log: Log, folder: Path, manifest: Manifest, kept: Columns, size: int) -> None:
    reader = TensorReader(log, folder, manifest.tensors, kept)
    log.store.link(kept["value"].tolist(), reader, size)


# Writing


class _RankSave(NamedTuple):
    log: Log
    save: Save
    folder: Path
    digest: object

    @property
    def is_in_place(self) -> bool:
        """Whether the log reads its tensors from the very files that it is to replace."""
        return self.log in runs.sources and runs.sources[self.log].folder == self.folder


def write(
    logs: Sequence[Log], folder: Path, digests: Sequence[object] = (), *, among_files: bool = False
) -> None:
    """Write each log to `folder/rank{N}`, all or none, unless that would lose what is there.

    With `among_files`, the folder may hold other things. They are left as they are.
    """
    root, ranks = files.real(folder), []
    for log, digest in zip(logs, digests or [None] * len(logs), strict=True):
        save = runs.describe_save(log, root)
        ranks.append(_RankSave(log, save, destination(root, log.rank, among_files), digest))
    for rank in ranks:
        _refuse_loss(rank, root)
    for rank in ranks:
        rank.folder.mkdir(parents=True, exist_ok=True)
    with files.locked(ranks[0].folder):
        for rank in ranks:
            if (pending := _pending_manifest(rank.folder)) is not None:
                os.replace(pending, rank.folder / MANIFEST)
            if not rank.is_in_place:
                _remove_unlisted_files(rank.folder)
        _replace(ranks, f"tracemodel-{secrets.token_hex(8)}")
        for rank in ranks:
            _remove_unlisted_files(rank.folder)
    if logs[0].rank == 0 and ranks[0].folder != root:
        _remove_ranks_from(root, logs[0].world_size)


def destination(path: Path, rank: int, among_files: bool = False) -> Path:
    """The folder to which a rank may be written. `path` may be that very folder."""

    def refusal(place: Path, cause: str) -> TraceFormatError:
        return TraceFormatError(
            f"The trace cannot be saved to {place}: {cause}. Choose another path."
        )

    path = files.real(path)
    if path.exists() and not path.is_dir():
        raise refusal(path, "it is a file, and a trace is a folder")
    if _holds_rank(path):
        if files.rank_of(path) not in (None, rank):
            raise refusal(path, f"it is the folder of another rank than {rank}")
        return path
    if not (among_files or _is_trace_or_empty(path)):
        raise refusal(path, "it is not empty and is not a trace, so it is left as it is")
    folder = path / f"rank{rank}"
    if files.leads_outside(folder):
        raise refusal(folder, files.LEADS_OUTSIDE)
    if os.path.lexists(folder / MANIFEST) and not _holds_rank(folder):
        raise refusal(folder, f"its {MANIFEST} is not part of a trace")
    return files.real(folder)


def _is_trace_or_empty(root: Path) -> bool:
    # Other ranks are at work meanwhile: an empty folder of theirs can fill at any moment.
    children = [child for child in files.children(root) if child.name not in _CLUTTER]
    empty = 0
    for child in children:
        if files.rank_of(child) is not None and child.is_dir():
            is_empty = _CLUTTER.issuperset(os.listdir(child))
            if not is_empty and _holds_rank(child):
                return True
            empty += is_empty
    return empty == len(children)


def _refuse_loss(rank: _RankSave, root: Path) -> None:
    if not len(rank.log.calls):
        folders = {rank.folder, *files.rank_folders(root).values()}
        if any(_displaces_calls(rank, folder) for folder in folders):
            raise runs.NoCallsError(root)
    elif runs.may_lack_tensors(rank.log) and _saved_tensors(rank) > len(_kept_values(rank.log)):
        raise runs.FewerTensorsError(root)


def _displaces_calls(rank: _RankSave, folder: Path) -> bool:
    """The ranks of another job count too, since `load` would leave them out from then on."""
    if not os.path.lexists(folder / MANIFEST):
        return False
    try:
        earlier = _read_manifest(folder)
        is_displaced = folder == rank.folder or not earlier.shares_job(rank.save)
        return is_displaced and _count_rows(folder, earlier, "calls") > 0
    except TraceFormatError:
        # It may be of a newer version, or lack only a file that the user can put back.
        return folder == rank.folder


def _saved_tensors(rank: _RankSave) -> int:
    """How many an earlier save of the same trace holds. What is unreadable cannot be lost."""
    with suppress(TraceFormatError):
        earlier = _read_manifest(rank.folder)
        is_there = any((rank.folder / file.name).exists() for file in earlier.tensors)
        if is_there and earlier.trace == rank.save.trace:
            return _count_rows(rank.folder, earlier, "kept")
    return 0


def _count_rows(folder: Path, manifest: Manifest, table: str) -> int:
    with blaming(folder / manifest.tables.name):
        return encoding.lengths_of(_read_tables(folder, manifest))[table]


def _kept_values(log: Log) -> list[int]:
    # The store also holds what only a live replay needs, such as the pieces of a KV cache.
    kept = np.intersect1d(log.store.kept(), log.slots.column("value"))
    return list(kept.astype(int).tolist())


def _replace(ranks: list[_RankSave], stem: str) -> None:
    try:
        staged = [_stage(rank, rank.folder / stem) for rank in ranks]
    except BaseException:
        for rank in ranks:
            for file in rank.folder.glob(f"{stem}-*"):
                file.unlink()
        raise
    # The first rename decides for all the ranks: see `_pending_manifest`.
    for rank, (manifest, kept) in zip(ranks, staged, strict=True):
        os.replace(rank.folder / f"{stem}{_STAGED}", rank.folder / MANIFEST)
        if rank.is_in_place:
            _link_tensors(rank.log, rank.folder, manifest, kept, size=0)
        files.sync(rank.folder)


def _stage(rank: _RankSave, stem: Path) -> tuple[Manifest, Columns]:
    """Write all of a rank's files, the manifest under a temporary name. Returns it and `kept`."""
    log, values = rank.log, _kept_values(rank.log)
    events, tables = encoding.events_of(log), encoding.tables_of(log)
    details_bytes = files.json_bytes(encoding.lists_of(log) | events)
    checks.within_limit(len(details_bytes), LARGEST_DETAILS, "bytes of details")
    details = files.parse_json(details_bytes)
    tensor_files, tables["kept"] = write_tensors(log, values, stem)
    _validate(details, tables, len(tensor_files))
    chunks = encoding.encode_tables(tables)
    checks.within_limit(sum(map(len, chunks)), LARGEST_TABLES, "bytes of tables")
    manifest = Manifest(
        tables=DataFile.write(Path(f"{stem}-tables.safetensors"), chunks),
        tables_checksum=files.checksum(chunks),
        details=DataFile.write(Path(f"{stem}-details.json"), [details_bytes]).name,
        details_checksum=files.json_checksum(details),
        tensors=tuple(tensor_files),
        tensor_bytes=log.store.memory_bytes + log.store.file_bytes,
        span=log.span,
        digest=rank.digest,
        **vars(replace(rank.save, saved=runs.now())),
    )
    encoded = _encode_manifest(manifest)
    checks.within_limit(len(encoded), LARGEST_MANIFEST, "bytes in its manifest")
    _decode_manifest(files.parse_json(encoded))
    files.write_durably(Path(f"{stem}{_STAGED}"), [encoded])
    files.sync(rank.folder)
    return manifest, tables["kept"]


def _validate(details: object, tables: Tables, file_count: int) -> None:
    """What would not load must not take the place of an earlier save."""
    scratch = Log()
    lengths = encoding.fill_lists(scratch, details) | encoding.lengths_of(tables)
    encoding.validate_tables(tables, lengths | {"files": file_count})
    encoding.fill_events(scratch, details, lengths)


def _remove_unlisted_files(folder: Path) -> None:
    """Remove the files of replaced and unfinished saves, unless it is unclear which those are."""
    with suppress(TraceFormatError, OSError):
        listed = set()
        if os.path.lexists(folder / MANIFEST):
            manifest = _read_manifest(folder)
            listed = {manifest.details, *(name for name, _ in (manifest.tables, *manifest.tensors))}
        _remove_data_files(folder, listed)


def _remove_ranks_from(root: Path, first: int) -> None:
    """Remove what a larger run left. Readers ignore it, so a failure does no harm."""
    for rank, folder in files.rank_folders(root).items():
        if rank >= first and not folder.is_symlink() and _holds_rank(folder):
            with suppress(OSError):
                (folder / MANIFEST).unlink(missing_ok=True)
                _remove_data_files(folder)
                folder.rmdir()


def _remove_data_files(folder: Path, spare: Collection[str] = ()) -> None:
    for name in os.listdir(folder):
        if _DATA_FILE.fullmatch(name) and name not in spare:
            with suppress(OSError):
                (folder / name).unlink()
