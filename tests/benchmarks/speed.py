"""Traced time over plain time, and the memory that tracing adds."""

import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from statistics import median

import torch

from tests.benchmarks import environments, workloads
from tests.benchmarks.meters import cost_of, seconds_of
from tests.benchmarks.processes import Missing, isolated
from tests.benchmarks.tables import Unit, duration, field, multiple, notes, shown, size, table
from tests.benchmarks.tracers import TRACERS, Session
from tests.benchmarks.workloads import PRETRAINED, WORKLOADS, Workload

Results = dict[tuple[str, str], dict[str, float] | Missing]
"""By the titles of the tracer and the workload."""

_WARM_UPS = 2
"""Kernels are compiled on demand, and not always in the first run."""
_prepare = cache(environments.prepare)


def report(flags: Namespace) -> Iterator[str]:
    for model in sorted({PRETRAINED[name] for name in flags.workload if name in PRETRAINED}):
        isolated(f"Fetching {model}", workloads.download, model)
    results = {
        (TRACERS[tracer].title, WORKLOADS[workload][0]): _result(tracer, workload, flags)
        for workload in flags.workload
        for tracer in flags.tracer
    }
    yield from tables(
        results,
        "Peak resident memory above the plain run's. Both are counted from the loaded model, "
        "after the runs that warm up, so without imports and compilation.",
    )
    yield from _peer_notes(flags)


def tables(results: Results, about_memory: str) -> Iterator[str]:
    pairs = [one["pairs"] for one in results.values() if not isinstance(one, Missing)] or [0]
    yield (
        "Traced time over plain time, until the verdict is ready: the median of "
        f"{min(pairs)} to {max(pairs)} interleaved pairs, after {_WARM_UPS} runs of each to warm "
        "up, under `no_grad` except in training."
    )
    yield _table(results, ("plain_seconds", duration), ("ratio", multiple))
    yield about_memory
    yield _table(results, ("plain_bytes", size), ("added_bytes", size))
    yield from notes({"; ".join(titles): result for titles, result in results.items()})


@torch.no_grad()
def measure(tracer: str, workload_name: str, flags: Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    workload = WORKLOADS[workload_name][1](flags.quick)
    return figures(TRACERS[tracer].session, workload, flags, lambda work: cost_of(work)[1])


def figures(
    session: Session,
    workload: Workload,
    flags: Namespace,
    peak_bytes: Callable[[Callable[[], object]], int],
    wait: Callable[[], object] = lambda: None,
) -> dict[str, float]:
    """`wait` returns once the device has done its work."""
    for _ in range(_WARM_UPS):
        workload.run()
    plain_bytes = peak_bytes(workload.run)
    for _ in range(_WARM_UPS):
        with session(workload) as traced:
            _check_recorded(traced)
    with session(workload) as traced:
        traced_bytes = peak_bytes(traced)
    pairs = list(_pairs(session, workload, flags, wait))
    return {
        "pairs": len(pairs),
        "ratio": median(traced / plain for traced, plain in pairs),
        "plain_seconds": median(plain for _, plain in pairs),
        "plain_bytes": plain_bytes,
        "added_bytes": traced_bytes - plain_bytes,
    }


def _check_recorded(traced: Callable) -> None:
    if not len(traced()):
        raise RuntimeError("It recorded nothing")


def _pairs(
    session: Session, workload: Workload, flags: Namespace, wait: Callable[[], object]
) -> Iterator[tuple[float, float]]:
    """Traced and plain seconds, taking turns to go first."""

    def seconds(work: Callable[[], object]) -> float:
        wait()
        return seconds_of(lambda: (work(), wait()))

    def traced_seconds() -> float:
        with session(workload) as traced:
            return seconds(traced)

    count, deadline = 0, time.perf_counter() + flags.seconds
    while count < max(flags.pairs, 1) or time.perf_counter() < deadline:
        count += 1
        if count % 2:
            yield traced_seconds(), seconds(workload.run)
        else:
            plain = seconds(workload.run)
            yield traced_seconds(), plain


def _result(tracer: str, workload: str, flags: Namespace) -> dict[str, float] | Missing:
    package = TRACERS[tracer].package
    case = f"{workload}, {tracer}", measure, tracer, workload, flags
    if without := TRACERS[tracer].without:
        return isolated(*case, python=Path(sys.executable), without=without)
    if not package:
        return isolated(*case)
    if workload == "training":
        return Missing("n/a")
    if isinstance(_prepare(package), Missing):
        return _prepare(package)
    return isolated(*case, python=environments.python_for(package), patience=flags.patience)


def _table(results: Results, plain: tuple[str, Unit], traced: tuple[str, Unit]) -> str:
    tracers, columns = (dict.fromkeys(titles[axis] for titles in results) for axis in (0, 1))

    def plain_cell(column: str) -> str:
        cells = [field(results[tracer, column], plain[0]) for tracer in tracers]
        known = [figure for figure in cells if not isinstance(figure, Missing)]
        return plain[1](median(known)) if known else ""

    rows = [
        [tracer, *(shown(field(results[tracer, one], traced[0]), traced[1]) for one in columns)]
        for tracer in tracers
    ]
    return table(["", *columns], [["Plain run", *map(plain_cell, columns)], *rows])


def _peer_notes(flags: Namespace) -> Iterator[str]:
    versions = {
        name: _prepare(name) for tracer in flags.tracer if (name := TRACERS[tracer].package)
    }
    known = [f"{name} {one}" for name, one in versions.items() if not isinstance(one, Missing)]
    if known:
        yield f"Peers: {', '.join(known)}. Called as here, they record no gradients (n/a)."
