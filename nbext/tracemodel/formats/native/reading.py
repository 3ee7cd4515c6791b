"""Opens a saved folder: finds the ranks of its latest run, and reads each when it is asked for."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tracemodel.formats.damage import Damage, blaming
from tracemodel.formats.lazy_logs import LazyLogs
from tracemodel.formats.native import checks, details, files, manifest, runs, tables, tensors
from tracemodel.formats.native.manifest import Manifest
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log

_MOST_LISTED = 8
_CHECKSUM_DIFFERS = "it is damaged or was edited, as its checksum does not match"


class Ranks(LazyLogs):
    """The ranks of one run. Only their manifests have been read."""

    def __init__(self, found: dict[int, tuple[Path, Manifest]], problems: dict[int, str]) -> None:
        readers = {rank: partial(_read_log, *found[rank]) for rank in found}
        super().__init__(readers, found[min(found)][1].world_size)
        self.problems = problems
        """Why a rank is absent, and why one that was asked for could not be opened."""
        self._found = found

    def __getitem__(self, rank: int) -> Log:
        """Raises `TraceFormatError` if the rank turns out to be damaged."""
        try:
            return super().__getitem__(rank)
        except TraceFormatError as error:
            self.problems[rank] = str(error)
            raise

    def notices(self) -> list[str]:
        return notices_of(self.problems)

    def digest(self, rank: int) -> object:
        """What `write` was given, or `None` if it has changed since."""
        return self._found[rank][1].digest


def notices_of(problems: Mapping[int, str]) -> list[str]:
    """One sentence for all the ranks that have the same problem."""
    ranks = defaultdict(list)
    for rank, problem in sorted(problems.items()):
        ranks[problem].append(rank)
    return [f"{_subject_for(ranks[problem])} left out: {problem}" for problem in ranks]


def recognizes(path: Path) -> bool:
    if not path.is_dir():
        return path.name == files.MANIFEST
    folders = [path, *files.rank_folders(path).values()]
    return any(os.path.lexists(one / files.MANIFEST) or files.holds_trace(one) for one in folders)


def read(path: Path) -> Ranks:
    """`path` is a saved folder, one rank's folder, or that rank's manifest."""
    folder = files.real(path if path.is_dir() else path.parent)
    if path.is_dir() and not files.holds_trace(folder) and files.rank_folders(folder):
        return _read_ranks(files.rank_folders(folder))
    only = manifest.read(folder)
    _check_files(folder, only)
    return Ranks({only.rank: (folder, only)}, {})


def _read_ranks(folders: dict[int, Path]) -> Ranks:
    manifests: dict[int, Manifest] = {}
    problems: dict[int, str] = {}
    for rank, folder in folders.items():
        with _recording_problem(problems, rank):
            manifests[rank] = _manifest_of(rank, folder)
    found, latest = {}, _latest_run(manifests) if manifests else {}
    for rank, one in latest.items():
        with _recording_problem(problems, rank):
            _check_files(folders[rank], one)
            found[rank] = folders[rank], one
    if not found:
        raise TraceFormatError(problems[min(latest or problems)])
    world_size = latest[min(latest)].world_size
    for rank in range(world_size):
        if rank not in latest:
            problems.setdefault(rank, "saved by another run." if rank in folders else "not saved.")
    # Past the last rank, a folder with no manifest is only what remains of a larger run.
    for rank, folder in folders.items():
        if rank >= world_size and not os.path.lexists(folder / files.MANIFEST):
            problems.pop(rank, None)
    return Ranks(found, problems)


@contextmanager
def _recording_problem(problems: dict[int, str], rank: int) -> Iterator[None]:
    try:
        yield
    except TraceFormatError as error:
        problems[rank] = str(error)


def _manifest_of(rank: int, folder: Path) -> Manifest:
    with blaming(folder):
        if files.leads_outside(folder):
            raise Damage("it is a link that points outside the trace")
        found = manifest.read(folder)
        if found.rank != rank:
            raise Damage(f"it holds rank {found.rank}")
    return found


def _latest_run(manifests: dict[int, Manifest]) -> dict[int, Manifest]:
    """The job that saved last, and its last trace: a slow rank may still be saving an older one."""
    last = max(manifests.values(), key=lambda one: one.saved)
    if last.world_size == 1:
        return {0: last}
    job = {
        rank: one
        for rank, one in manifests.items()
        if one.world_size == last.world_size and (one is last or one.run.shares_job(last.run))
    }
    latest = runs.latest([one.run for one in job.values()])
    return {rank: one for rank, one in job.items() if one.run.shares_trace(latest)}


def _check_files(folder: Path, found: Manifest) -> None:
    with blaming(folder / found.tables.name):
        checks.within_limit(found.tables.size, tables.LARGEST_FILE)
    for name, size in (found.tables, *found.tensors):
        with blaming(folder / name):
            files.check_size(folder / name, size)


def _read_log(folder: Path, found: Manifest) -> Log:
    log = Log(found.rank, found.world_size)
    log.span = found.span
    details_file, tables_file = folder / found.details, folder / found.tables.name
    with blaming(details_file):
        document = _read_details(details_file, found)
        lengths = details.fill_lists(log, document)
    with blaming(tables_file):
        columns = _read_tables(tables_file, found)
        lengths |= tables.lengths_of(columns) | {"files": len(found.tensors)}
        tables.validate(columns, lengths)
    with blaming(details_file):
        details.fill_events(log, document, lengths)
    tables.fill(log, columns)
    tensors.link(log, folder, found.tensors, columns["kept"], found.tensor_bytes)
    runs.sources[log] = runs.Source(files.real(folder), found.run)
    return log


def _read_details(file: Path, found: Manifest) -> object:
    document = files.read_json(file, details.LARGEST_FILE)
    if found.details_checksum not in (None, files.json_checksum(document)):
        raise Damage(_CHECKSUM_DIFFERS)
    return document


def _read_tables(file: Path, found: Manifest) -> tables.Tables:
    with files.open_checked(file, found.tables.size) as stream:
        data = stream.read()
    if files.checksum([data]) != found.tables_checksum:
        raise Damage(_CHECKSUM_DIFFERS)
    return tables.decode(data)


def _subject_for(ranks: list[int]) -> str:
    if len(ranks) == 1:
        return f"Rank {ranks[0]} is"
    more = f" and {len(ranks) - _MOST_LISTED:,} more" if len(ranks) > _MOST_LISTED else ""
    return f"Ranks {', '.join(map(str, ranks[:_MOST_LISTED]))}{more} are"
