"""Traced time over plain time, and the memory that tracing adds."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import cache
from statistics import median

import torch

from tests.benchmarks import environments, workloads
from tests.benchmarks.meters import cost_of, seconds_of
from tests.benchmarks.processes import Missing, isolated
from tests.benchmarks.tables import Unit, duration, field, judged, multiple, notes, size, table
from tests.benchmarks.tracers import TRACERS, Session
from tests.benchmarks.workloads import PRETRAINED, WORKLOADS, Workload

Results = dict[tuple[str, str], dict[str, float] | Missing]
"""By tracer and workload."""

_prepare = cache(environments.prepare)


def report(flags: Namespace) -> Iterator[str]:
    for model in sorted({PRETRAINED[name] for name in flags.workload if name in PRETRAINED}):
        isolated(f"Fetching {model}", workloads.download, model)
    results = {
        (tracer, workload): _result(tracer, workload, flags)
        for workload in flags.workload
        for tracer in flags.tracer
    }
    pairs = [one["pairs"] for one in results.values() if not isinstance(one, Missing)] or [0]
    yield (
        "Traced time over plain time, until the verdict is ready: the median of "
        f"{min(pairs)} to {max(pairs)} interleaved pairs, under `no_grad` except in training. "
        "Targets are in brackets, and ✗ marks a miss."
    )
    yield _table(flags, results, ("plain_seconds", duration), ("ratio", multiple))
    yield "Peak resident memory above the plain run's, which is counted from the loaded model."
    yield _table(flags, results, ("plain_bytes", size), ("added_bytes", size))
    yield from _peer_notes(flags)
    yield from notes({f"{TRACERS[t].title}; {WORKLOADS[w][0]}": r for (t, w), r in results.items()})


@torch.no_grad()
def measure(tracer: str, workload_name: str, flags: Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    session, workload = TRACERS[tracer].session, WORKLOADS[workload_name][1](flags.quick)
    workload.run()
    _, plain_bytes = cost_of(workload.run)
    with session(workload) as traced:
        _, traced_bytes = cost_of(lambda: _check_recorded(traced))
    pairs = list(_pairs(session, workload, flags))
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


def _pairs(session: Session, workload: Workload, flags: Namespace) -> Iterator[tuple[float, float]]:
    """Traced and plain seconds, taking turns to go first."""

    def traced_seconds() -> float:
        with session(workload) as traced:
            return seconds_of(traced)

    count, deadline = 0, time.perf_counter() + flags.seconds
    while count < max(flags.pairs, 1) or time.perf_counter() < deadline:
        count += 1
        if count % 2:
            yield traced_seconds(), seconds_of(workload.run)
        else:
            plain = seconds_of(workload.run)
            yield traced_seconds(), plain


def _result(tracer: str, workload: str, flags: Namespace) -> dict[str, float] | Missing:
    package = TRACERS[tracer].package
    case = f"{workload}, {tracer}", measure, tracer, workload, flags
    if not package:
        return isolated(*case)
    if workload == "training":
        return Missing("n/a")
    if isinstance(_prepare(package), Missing):
        return _prepare(package)
    return isolated(*case, python=environments.python_for(package), patience=flags.patience)


def _table(
    flags: Namespace, results: Results, plain: tuple[str, Unit], traced: tuple[str, Unit]
) -> str:
    def plain_cell(workload: str) -> str:
        figures = [field(results[tracer, workload], plain[0]) for tracer in flags.tracer]
        known = [figure for figure in figures if not isinstance(figure, Missing)]
        return plain[1](median(known)) if known else ""

    def cell(tracer: str, workload: str) -> str:
        target = TRACERS[tracer].targets.get(workload) if traced[0] == "ratio" else None
        return judged(field(results[tracer, workload], traced[0]), traced[1], target)

    heading = ["", *(WORKLOADS[name][0] for name in flags.workload)]
    rows = [[TRACERS[t].title, *(cell(t, w) for w in flags.workload)] for t in flags.tracer]
    return table(heading, [["Plain run", *map(plain_cell, flags.workload)], *rows])


def _peer_notes(flags: Namespace) -> Iterator[str]:
    versions = {
        name: _prepare(name) for tracer in flags.tracer if (name := TRACERS[tracer].package)
    }
    known = [f"{name} {one}" for name, one in versions.items() if not isinstance(one, Missing)]
    if known:
        yield f"Peers: {', '.join(known)}. Called as here, they record no gradients (n/a)."
