"""What it costs to leave a trace on, with a window, for a long training run."""

import time
from argparse import Namespace
from collections.abc import Callable, Iterator

import torch
from torch import nn

import tracemodel
from tests.benchmarks.meters import resting_bytes
from tests.benchmarks.processes import isolated
from tests.benchmarks.tables import duration, field, multiple, notes, shown, size, table

WINDOW = 5
_PARTS = 10
_ROWS = {
    "resident": ("Resident memory, growth per iteration", size),
    "frames": ("Both frames, per iteration", size),
    "most_calls": ("Calls held during the run, at most", "{:,.0f}".format),
    "calls": ("Calls held at the end", "{:,.0f}".format),
    "seconds": ("Time of an iteration", duration),
    "slowing": ("The last tenth's time over the first's", multiple),
    "overhead": ("The time over that of a trace without a window", multiple),
}


def report(flags: Namespace) -> Iterator[str]:
    iterations = 100 if flags.quick else flags.iterations
    label = f"{iterations:,} iterations"
    result = isolated(label, measure, iterations)
    yield (
        f"Training a network of three tiny layers with `window={WINDOW}`. Growth is measured from "
        "the end of the first tenth, and times are the processor's."
    )
    rows = ([title, shown(field(result, name), unit)] for name, (title, unit) in _ROWS.items())
    yield table(["", label], rows)
    yield from notes({label: result})


def measure(iterations: int) -> dict[str, float]:
    part, seconds, most_calls = iterations // _PARTS, [], 0
    with tracemodel.trace(window=WINDOW) as trace:
        iterate = _training()
        for number in range(_PARTS):
            if number == 1:
                before = resting_bytes()
            started = time.process_time()
            for _ in range(part):
                iterate()
                most_calls = max(most_calls, len(trace.calls))
            seconds.append((time.process_time() - started) / part)
        growth = resting_bytes() - before
    frames = (trace.to_dataframe(per=per) for per in ("iteration", "parameter"))
    return {
        "resident": growth / (part * (_PARTS - 1)),
        "frames": sum(frame.memory_usage(deep=True).sum() for frame in frames) / iterations,
        "most_calls": most_calls,
        "calls": len(trace.calls),
        "seconds": sum(seconds) / _PARTS,
        "slowing": seconds[-1] / seconds[0],
        "overhead": _overhead(min(part, 500)),
    }


def _overhead(iterations: int) -> float:
    """The two take turns, so that a change in the machine's speed hits both."""
    totals = {None: 0.0, WINDOW: 0.0}
    for window in [*totals] * 4:
        iterate, started = _training(), time.process_time()
        with tracemodel.trace(window=window):
            for _ in range(iterations):
                iterate()
        totals[window] += time.process_time() - started
    return totals[WINDOW] / totals[None]


def _training() -> Callable[[], None]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def iterate() -> None:
        optimizer.zero_grad()
        (model(torch.randn(16, 8)) - torch.randn(16, 1)).square().mean().backward()
        optimizer.step()

    return iterate
