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
from typing import NamedTuple

import torch

from tracemodel.formats.native import files
from tracemodel.log.log import Log

_LAUNCH_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT", "MASTER_PORT"),
    *("SLURM_JOB_ID", "SLURM_STEP_ID"),
)
_STORE_PATIENCE_SECONDS = 5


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

    def shares_job(self, other: Run) -> bool:
        # All ranks meet when the job starts, so each began before any of them could save.
        coexisted = self.started <= other.seen and other.started <= self.seen
        same_launch = self.launch == other.launch
        if self.group and other.group:
            # A launcher may keep its store when it restarts the workers.
            return self.group == other.group and (same_launch or coexisted)
        return same_launch and coexisted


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
    run = Run(_group_name(), _launch_name(), _process_start(), now(), 0)
    key = destination, log.rank, log.world_size
    if key in _latest:
        previous, saved = _latest[key]
        if saved() is log:
            return previous
        if not (run.group and previous.group) or run.group == previous.group:
            run = run._replace(number=previous.number + 1)
    _latest[key] = run, weakref.ref(log)
    return run


def now() -> int:
    return time.time_ns() // 1000


def _launch_name() -> str:
    settings = [os.environ.get(name) for name in _LAUNCH_VARIABLES]
    return f"{files.checksum([files.json_bytes(settings)]):016x}"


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
