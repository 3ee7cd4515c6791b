"""Which run a saved rank belongs to, although the ranks never talk to each other.

Every format stores a `Save` with each rank, which `describe_save` makes. A reader passes those of
a folder to `latest_ranks`, and returns the ranks that it chose as `LazyLogs`. The rules are
specified under "Runs" in FORMAT.md.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

from tracemodel import torch_private
from tracemodel.formats import checks, files
from tracemodel.formats.checks import boolean, integer, optional, pair, record, text
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.log import Log
from tracemodel.log.schema import Gap, Position, Role
from tracemodel.log.wording import rank_names

_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_PLACE_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
"""Those of torchrun, of Open MPI and of MPICH."""
_STORE_PATIENCE_SECONDS = 5
_CLOCK_ERROR_SECONDS = 1
_LONGEST_LAG_SECONDS = 60
"""How long after one rank has ended a trace another may begin it, if nothing makes them wait."""
_COLLECTIVES = ("torch.distributed.", torch_private.FUNCTIONAL_COLLECTIVES)
_MOST_RANKS = 1 << 20
_NOWHERE = Position({}, False)

Span: TypeAlias = tuple[float, float]


# What is saved about a run


class RunInfo(NamedTuple):
    """What one process knows of its job, and of where in that job it made the trace."""

    group: str
    """A random name shared through the process group's store; empty if there was none."""
    launch: str
    """A hash of the launcher's variables."""
    started: int
    """When the process began, in microseconds since 1970; 0 if unknown."""
    seen: int
    """A moment at which it still ran."""
    number: int
    """How many traces the process had saved to this path before."""
    span: Span | None = None
    """When the trace began and ended."""
    previous: Span | None = None
    """The same for the trace that the process saved to this path before."""
    joint: bool | None = None
    """Whether the trace shows that the ranks worked together, and so at the same time."""
    position: Position | None = None
    steps: tuple[int, int] | None = None
    """The first and last step that were recorded, if the option `steps` left others out."""
    barriers: int | None = None
    """How many barriers came right before a trace without collectives, as when ranks take turns."""

    def shares_job(self, other: RunInfo) -> bool:
        # All ranks meet when the job starts, so each began before any of them could save.
        coexisted = self.started <= other.seen and other.started <= self.seen
        same_launch = self.launch == other.launch
        if self.group and other.group:
            # A launcher may keep its store when it restarts the workers.
            return self.group == other.group and (same_launch or coexisted)
        return same_launch and coexisted

    def precedes(self, other: RunInfo) -> bool:
        """Whether this trace ended too long before the other began for them to be one."""
        lag = _CLOCK_ERROR_SECONDS if self.joint and other.joint else _LONGEST_LAG_SECONDS
        return bool(self.span and other.span and self.span[1] + lag < other.span[0])


@dataclass(frozen=True)
class Save:
    """What a rank's files say of the save that wrote them."""

    rank: int
    world_size: int
    saved: int
    """In microseconds since 1970."""
    run: RunInfo
    trace: str
    """The same for a trace, for what it grows into, and for every saved copy of it."""

    def shares_job(self, other: Save) -> bool:
        return self.world_size == other.world_size > 1 and self.run.shares_job(other.run)

    def to_json(self) -> dict[str, Any]:
        run = self.run._asdict() | {"position": self.run.position and self.run.position._asdict()}
        return _without_none(vars(self) | {"run": _without_none(run)})


SPAN = pair(checks.seconds, checks.seconds)
_POSITION = record(
    Position,
    counts=checks.mapping(pair(integer(), integer())),
    exact=boolean,
    has_sent=boolean,
    place=text,
    **dict.fromkeys(("traces", "recent", "repeats"), integer()),
    previous=checks.nullable(SPAN),
    turns=optional(checks.nullable(checks.mapping(integer()))),
)
_RUN = record(
    RunInfo,
    group=text,
    launch=text,
    **dict.fromkeys(("started", "seen", "number"), integer()),
    span=optional(SPAN),
    previous=optional(SPAN),
    joint=optional(boolean),
    position=optional(_POSITION),
    steps=optional(pair(integer(), integer())),
    barriers=optional(integer()),
)
SAVE_FIELDS = {
    "rank": integer(0, _MOST_RANKS - 1),
    "world_size": integer(1, _MOST_RANKS),
    "saved": integer(),
    "run": _RUN,
    "trace": text,
}


def encode_gaps(log: Log) -> dict[str, str]:
    return {gap.value: what for gap, what in log.gaps.copy().items()}


def decode_gaps(found: Any) -> dict[Gap, str]:
    # A later release may know of more kinds, and they are gaps all the same.
    known = {gap.value: gap for gap in Gap}
    return {known.get(kind, Gap.FAULT): what for kind, what in checks.mapping(text)(found).items()}


def _without_none(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: field for name, field in fields.items() if field is not None}


# Saving


class Source(NamedTuple):
    """Where a log was loaded from."""

    folder: Path
    save: Save


sources: weakref.WeakKeyDictionary[Log, Source] = weakref.WeakKeyDictionary()
_latest: dict[tuple[Path, int, int], tuple[RunInfo, Callable[[], Log | None]]] = {}
"""What this process saved last, by destination, rank and world size."""


class NoCallsError(TraceFormatError):
    """Its argument is the folder."""

    def __str__(self) -> str:
        return (
            f"This trace has no calls, so it does not replace the one in {self.args[0]}. "
            "To save it all the same, choose another path."
        )


class FewerTensorsError(TraceFormatError):
    """Its argument is the folder."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} holds this same trace with tensors that it no longer has, as after "
            "close(), so it is left as it is. Load it from there, or choose another path."
        )


def describe_save(log: Log, destination: Path) -> Save:
    """Call it for every attempt to save, so that a rank whose save fails stays in step."""
    if log in sources:
        run, trace = sources[log].save.run, sources[log].save.trace
    else:
        run, trace = _run_of(log, files.real(destination)), _trace_name(log)
    return Save(log.rank, log.world_size, now(), run, trace)


def place_of_process() -> tuple[int, int]:
    """Its rank and the world size. Without a process group, those that its launcher gave it."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    for names in _PLACE_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size) <= _MOST_RANKS:
            return int(rank), int(size)
    return 0, 1


def may_lack_tensors(log: Log) -> bool:
    """A trace that is still recording drops tensors too, but only to make room for others."""
    return log.store.closed or log.span is None or log in sources


def now() -> int:
    return time.time_ns() // 1000


def name_from(span: Span) -> str:
    return files.json_checksum(span[0])


def _trace_name(log: Log) -> str:
    if log.span is not None:
        return name_from(log.span)
    # Another tool's dump has no time, so it is known by its content.
    columns = (log.calls.column("site"), *map(log.values.column, ("mean", "min", "max")))
    return files.checksum(column.tobytes() for column in columns)


def _run_of(log: Log, destination: Path) -> RunInfo:
    if log.world_size == 1:
        return RunInfo("", "", 0, now(), 0)
    launch = files.json_checksum([os.environ.get(name) for name in _LAUNCH_VARIABLES])
    run = RunInfo(_group_name(), launch, _process_start(), now(), 0, log.span)
    content: dict[str, Any] = {
        "joint": _is_joint(log),
        "position": log.position,
        "steps": _chosen_steps(log),
        "barriers": _barriers_before(log),
    }
    run = run._replace(**content)
    key = destination, log.rank, log.world_size
    if key in _latest:
        previous, saved = _latest[key]
        if saved() is log:
            return previous._replace(span=run.span, **content)
        if not (run.group and previous.group) or run.group == previous.group:
            run = run._replace(number=previous.number + 1, previous=previous.span)
    _latest[key] = run, weakref.ref(log)
    return run


def _chosen_steps(log: Log) -> tuple[int, int] | None:
    steps = log.calls.column("step")
    return (int(steps.min()), int(steps.max())) if Gap.STEPS in log.gaps and len(steps) else None


def _barriers_before(log: Log) -> int | None:
    """At most two for the turn of each other rank. More would be the steps of a loop."""
    start, end = (log.position or _NOWHERE).counts.get("", (0, 0))
    if not 0 < start == end:
        return None
    count = 0
    # The record is a debugging aid of torch's, and a save must not depend on it.
    with contextlib.suppress(Exception):
        barriers = torch_private.barrier_numbers()
        while start - count in barriers and count < 2 * (log.world_size - 1):
            count += 1
    return count or None


def _is_joint(log: Log) -> bool:
    if any(site.qualified_name.startswith(_COLLECTIVES) for site in log.sites):
        return True
    weights = log.slots.column("value")[log.slots.column("role") == Role.PARAMETER]
    signatures = set(log.values.column("signature")[weights].tolist())
    return any(log.signatures[signature].sharding for signature in signatures)


def _group_name() -> str:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return ""
    names: list[str] = []
    # The store's host may be the rank that died, and then a request can hang.
    asking = threading.Thread(target=_ask_store, args=(names,), daemon=True)
    asking.start()
    asking.join(_STORE_PATIENCE_SECONDS)
    return names[0] if names else ""


def _ask_store(names: list[str]) -> None:
    """The first rank to ask names the group. That is no collective: nobody waits for anybody."""
    with contextlib.suppress(Exception):
        store = torch.distributed.group.WORLD.get_group_store()  # type: ignore[union-attr]
        names.append(store.compare_set("tracemodel/group", "", secrets.token_hex(8)).decode())


def _process_start() -> int:
    try:
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age = time.clock_gettime(time.CLOCK_BOOTTIME) - (ticks + 1) / os.sysconf("SC_CLK_TCK")
    except (OSError, AttributeError, ValueError, IndexError):
        return 0
    return now() - int(max(age, 0) * 1e6)


# Loading


class LazyLogs(Mapping[int, Log]):
    """What every reader returns: a log for each rank, read when it is first asked for."""

    def __init__(
        self,
        readers: Mapping[int, Callable[[], Log]],
        world_size: int = 0,
        problems: dict[int, str] | None = None,
        digests: Mapping[int, object] | None = None,
        doubts: Sequence[str] = (),
    ) -> None:
        """Without a `world_size`, the world ends with the last rank that is there."""
        self.world_size = world_size or max(readers, default=0) + 1
        self.problems = problems or {}
        """Why a rank is absent, and why one that was asked for could not be opened."""
        self._readers = dict(sorted(readers.items()))
        self.doubts = doubts
        """Signs that the ranks traced different steps."""
        self._digests = digests or {}
        self._logs: dict[int, Log] = {}

    def __getitem__(self, rank: int) -> Log:
        """Raises `TraceFormatError` if the rank turns out to be damaged."""
        if rank not in self._logs:
            try:
                log = self._logs[rank] = self._readers[rank]()
            except MemoryError:
                self.problems[rank] = f"Rank {rank} is too large for the memory at hand."
                raise TraceFormatError(self.problems[rank]) from None
            except TraceFormatError as error:
                self.problems[rank] = str(error)
                raise
            log.rank, log.world_size = rank, self.world_size
        return self._logs[rank]

    def notices(self) -> list[str]:
        """One sentence for all the ranks that have the same problem, and then the doubts."""
        ranks = defaultdict(list)
        for rank, problem in sorted(self.problems.items()):
            ranks[problem].append(rank)
        left_out = [f"{_subject_for(ranks[problem])} left out: {problem}" for problem in ranks]
        return [*left_out, *self.doubts]

    def digest(self, rank: int) -> object:
        """What was saved of the rank's findings, if anything."""
        return self._digests.get(rank)

    def __contains__(self, rank: object) -> bool:
        return rank in self._readers

    def __iter__(self) -> Iterator[int]:
        return iter(self._readers)

    def __len__(self) -> int:
        return len(self._readers)


def absences(world_size: int, present: Container[int], saved: Container[int]) -> dict[int, str]:
    """Why each rank that is not `present` is left out."""
    return {
        rank: "saved by another run." if rank in saved else "not saved."
        for rank in range(world_size)
        if rank not in present
    }


def _subject_for(ranks: list[int]) -> str:
    return f"{rank_names(ranks).capitalize()} {'is' if len(ranks) == 1 else 'are'}"


class _Match(Enum):
    SAME = auto()
    UNPROVEN = auto()
    """They are of one trace only if other ranks join them."""
    DIFFERENT = auto()


def latest_ranks(saves: Mapping[int, Save]) -> list[int]:
    """The ranks that saved the last trace of the last job. A slow rank may be at an older one."""
    last = max(saves.values(), key=lambda save: save.saved)
    if last.world_size == 1:
        return [0]
    job = {rank: save.run for rank, save in saves.items() if save is last or save.shares_job(last)}
    exact = all(run.position and run.position.exact for run in job.values())
    newest = max(job.values(), key=lambda run: run.span or (0.0, 0.0))

    def progress(rank: int) -> tuple[object, ...]:
        run = job[rank]
        start = run.position.start if exact and run.position else 0
        return start, not run.precedes(newest), run.number, run.span or (0.0, 0.0)

    # Two ranks may share no busy group, and then each is judged by the ranks between them.
    members = [max(job, key=progress)]
    waiting = job.keys() - members
    for member in members:
        for rank in sorted(waiting):
            match = _match(job[member], job[rank], exact)
            if match is _Match.SAME and not _is_contradicted(job, members, rank, exact):
                members.append(rank)
            elif match is _Match.UNPROVEN:
                continue
            waiting.remove(rank)
    return sorted(members)


def doubts_about(saves: Mapping[int, Save]) -> list[str]:
    """A notice if ranks that were taken as one run show signs of different steps."""
    first = saves[min(saves)]
    if any(_take_turns(first.run, save.run) for save in saves.values()):
        return [
            "Barriers lie between the traces of these ranks. They are taken as turns at one step, "
            "but may be different steps of a loop."
        ]
    if doubt := next(_doubts_about_turns(saves), None):
        return [doubt]
    # Stages that send as often in each step have sent as often before the same step. Earlier sends
    # of another kind would explain a difference too, so it does not part them.
    starts: dict[tuple[str, int], tuple[int, int]] = {}
    for rank, save in sorted(saves.items()):
        position = save.run.position or _NOWHERE
        for group, (start, end) in position.counts.items() if position.has_sent else ():
            other, other_start = starts.setdefault((group, end - start), (rank, start))
            if start < end and start != other_start:
                return [
                    f"Ranks {other} and {rank} may have traced different steps: they communicated "
                    "equally often during their traces, but not before them."
                ]
    return []


def _doubts_about_turns(saves: Mapping[int, Save]) -> Iterator[str]:
    """For traces without communication, which only the loops around them can tell apart.

    That never parts them: `if step == rank` may as well be how ranks take turns at one step.
    """
    positions = {rank: saves[rank].run.position or _NOWHERE for rank in sorted(saves)}
    (first, ours), *others = positions.items()
    spans = (span for position in positions.values() for span in position.counts.values())
    if any(start < end for start, end in spans):
        return
    for rank, theirs in others:
        if ours.turns is None or theirs.turns is None or ours.has_sent or theirs.has_sent:
            continue
        doubt = f"Ranks {first} and {rank} may have traced different steps"
        for name, turn in ours.turns.items() if ours.place == theirs.place else ():
            if theirs.turns.get(name, turn) != turn:
                yield f"{doubt}: the loop's {name} was {turn} and {theirs.turns[name]}."
        if not (ours.turns or theirs.turns or ours.repeats or theirs.repeats):
            yield (
                f"{doubt}: their traces hold no collective, and the loop around them counts "
                "nothing. Loop over enumerate(...) to have that checked."
            )


def _is_contradicted(
    job: Mapping[int, RunInfo], members: list[int], rank: int, exact: bool
) -> bool:
    """Whether a member that shares a smaller group with `rank` has counted otherwise."""
    groups = {name for name in (job[rank].position or _NOWHERE).counts if name}
    for member in members if groups else ():
        shared = groups & (job[member].position or _NOWHERE).counts.keys()
        if shared and _match(job[member], job[rank], exact) is _Match.DIFFERENT:
            return True
        if not (groups := groups - shared):
            break
    return False


def _match(first: RunInfo, second: RunInfo, exact: bool) -> _Match:
    """For two ranks of one job. `exact` says that none of its ranks has counted a send."""
    if first.steps and second.steps and _gap(first.steps, second.steps) > 0:
        return _Match.DIFFERENT
    if first.span is None or second.span is None:
        return _Match.SAME if first.number == second.number else _Match.DIFFERENT
    ours, theirs, gap = first.position, second.position, _gap(first.span, second.span)
    if ours is None or theirs is None:
        return _Match.SAME if _saved_in_step(first, second, gap) else _Match.DIFFERENT
    shared = [
        (ours.counts[name], theirs.counts[name]) for name in ours.counts.keys() & theirs.counts
    ]
    busy = [(a, b) for a, b in shared if a[0] < a[1] and b[0] < b[1]]
    if busy and all(a == b for a, b in busy):
        return _Match.SAME
    is_simultaneous = not _is_far(first.span, second.span, 0)
    is_comparable = exact or (ours.has_sent and theirs.has_sent)
    for a, b in shared:
        # Ranks that take turns differ by their sends, and run at the same time in spite of it.
        if (a, b) not in busy:
            is_apart = exact and _gap(a, b) > 0 and gap > 0 and not _take_turns(first, second)
        elif a[1] - a[0] == b[1] - b[0]:
            is_apart = a != b and (gap > 0 or (is_comparable and _gap(a, b) == 0))
        else:
            is_apart = exact and _gap(a, b) >= 0 and not is_simultaneous
        if is_apart:
            return _Match.DIFFERENT
    if (busy and gap > 0) or first.precedes(second) or second.precedes(first):
        return _Match.UNPROVEN
    return _Match.SAME if _are_in_step(first, second, exact, bool(busy)) else _Match.UNPROVEN


def _take_turns(first: RunInfo, second: RunInfo) -> bool:
    """Whether both ran the same line equally often, with barriers and nothing else between them."""
    ours, theirs = first.position or _NOWHERE, second.position or _NOWHERE
    later = first if ours.start > theirs.start else second
    is_same_line = (ours.place, ours.repeats) == (theirs.place, theirs.repeats)
    return is_same_line and 0 < abs(ours.start - theirs.start) <= (later.barriers or 0)


def _are_in_step(first: RunInfo, second: RunInfo, exact: bool, is_busy: bool) -> bool:
    """Where the groups' counts leave it open, the ranks' own counts of their traces tell."""
    assert first.span and second.span and first.position and second.position
    ours, theirs, gap = first.position, second.position, _gap(first.span, second.span)
    is_level = exact and ours.recent == theirs.recent
    is_same_place, has_as_many = ours.place == theirs.place, ours.traces == theirs.traces
    if is_same_place and ours.repeats != theirs.repeats:
        # In a loop they are steps apart, unless the extra traces came before a collective.
        if is_level and not ours.recent:
            return True
    elif has_as_many or is_level:
        return True
    elif ours.repeats == theirs.repeats and (is_same_place or is_busy):
        return _saved_in_step(first, second, gap)
    # Only a pause shows that the rank with more traces is not a step ahead.
    is_ahead = (ours.traces, ours.repeats) > (theirs.traces, theirs.repeats)
    span, earlier = (second.span, ours.previous) if is_ahead else (first.span, theirs.previous)
    pause = 0 if is_busy else max(gap, span[1] - span[0])
    return earlier is not None and not has_as_many and _is_far(span, earlier, pause)


def _saved_in_step(first: RunInfo, second: RunInfo, gap: float) -> bool:
    if first.precedes(second) or second.precedes(first):
        return False
    # Unless the numbers agree, one of them has skipped a save, or has yet to make this one.
    rivals = (first.span, second.previous), (second.span, first.previous)
    return first.number == second.number or all(
        _is_far(span, earlier, gap) for span, earlier in rivals if span and earlier
    )


def _gap(first: Span, second: Span) -> float:
    """Negative if they overlap."""
    return max(first[0], second[0]) - min(first[1], second[1])


def _is_far(span: Span, earlier: Span, gap: float) -> bool:
    """Whether `earlier` is a much worse match for `span` than the trace that is `gap` from it."""
    if gap > 0:
        return _gap(span, earlier) > 10 * gap
    shorter = min(span[1] - span[0], earlier[1] - earlier[0])
    return -_gap(span, earlier) < shorter / 2
