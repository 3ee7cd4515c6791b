"""Tells the ranks of one run from those of another, though they never talk to each other."""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch

from tracemodel.formats.native import files
from tracemodel.log.log import Log
from tracemodel.log.rows import Role

_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_STORE_PATIENCE_SECONDS = 5
_CLOCK_ERROR_SECONDS = 1
_LONGEST_LAG_SECONDS = 60
"""How long after one rank has ended a trace another may begin it, if nothing makes them wait."""
_COLLECTIVES = ("torch.distributed.", "torch.ops._c10d_functional")

Span: TypeAlias = tuple[float, float]


class Run(NamedTuple):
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

    def shares_job(self, other: Run) -> bool:
        # All ranks meet when the job starts, so each began before any of them could save.
        coexisted = self.started <= other.seen and other.started <= self.seen
        same_launch = self.launch == other.launch
        if self.group and other.group:
            # A launcher may keep its store when it restarts the workers.
            return self.group == other.group and (same_launch or coexisted)
        return same_launch and coexisted

    def shares_trace(self, other: Run) -> bool:
        """For two ranks of one job."""
        if self.span is None or other.span is None:
            return self.number == other.number
        if self.precedes(other) or other.precedes(self):
            return False
        if self.number == other.number:
            return True
        # One of them has skipped a save, or has yet to make this one.
        rivals = (self.span, other.previous), (other.span, self.previous)
        gap = _gap(self.span, other.span)
        return all(_is_far(span, earlier, gap) for span, earlier in rivals if earlier is not None)

    def precedes(self, other: Run) -> bool:
        """Whether this trace ended too long before the other began for them to be one."""
        lag = _CLOCK_ERROR_SECONDS if self.joint and other.joint else _LONGEST_LAG_SECONDS
        return bool(self.span and other.span and self.span[1] + lag < other.span[0])


def latest(job: list[Run]) -> Run:
    """Of one job's ranks, one that saved the last trace."""
    newest = max(job, key=lambda run: run.span or (0.0, 0.0))
    recent = (run for run in job if not run.precedes(newest))
    return max(recent, key=lambda run: (run.number, run.span or (0.0, 0.0)))


def _gap(one: Span, other: Span) -> float:
    """Negative if they overlap."""
    return max(one[0], other[0]) - min(one[1], other[1])


def _is_far(span: Span, earlier: Span, gap: float) -> bool:
    """Whether `earlier` is a much worse match for `span` than the trace that is `gap` from it."""
    if gap > 0:
        return _gap(span, earlier) > 10 * gap
    shorter = min(span[1] - span[0], earlier[1] - earlier[0])
    return -_gap(span, earlier) < shorter / 2


class Source(NamedTuple):
    """Where a log was loaded from."""

    folder: Path
    run: Run


sources: weakref.WeakKeyDictionary[Log, Source] = weakref.WeakKeyDictionary()
_latest: dict[tuple[Path, int, int], tuple[Run, Callable[[], Log | None]]] = {}


def run_of(log: Log, destination: Path) -> Run:
    """Call it for every attempt to save, so that a rank whose save fails stays in step."""
    if log in sources:
        return sources[log].run
    if log.world_size == 1:
        return Run("", "", 0, now(), 0)
    run = Run(
        _group_name(), _launch_name(), _process_start(), now(), 0, log.span, None, _is_joint(log)
    )
    key = destination, log.rank, log.world_size
    if key in _latest:
        previous, saved = _latest[key]
        if saved() is log:
            return previous._replace(span=run.span, joint=run.joint)
        if not (run.group and previous.group) or run.group == previous.group:
            run = run._replace(number=previous.number + 1, previous=previous.span)
    _latest[key] = run, weakref.ref(log)
    return run


def now() -> int:
    return time.time_ns() // 1000


def _is_joint(log: Log) -> bool:
    if any(site.qualified_name.startswith(_COLLECTIVES) for site in log.sites):
        return True
    weights = log.slots.column("value")[log.slots.column("role") == Role.PARAMETER]
    signatures = set(log.values.column("signature")[weights].tolist())
    return any(log.signatures[signature].sharding for signature in signatures)


def _launch_name() -> str:
    settings = [os.environ.get(name) for name in _LAUNCH_VARIABLES]
    return files.json_checksum(settings)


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
