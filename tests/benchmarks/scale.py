"""What a long trace costs to hold, browse, save and compare, and how that grows."""

import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

import tracemodel
from tests.benchmarks import frontend
from tests.benchmarks.meters import cost_of, resting_bytes, seconds_of
from tests.benchmarks.processes import Missing, isolated
from tests.benchmarks.tables import duration, field, multiple, notes, shown, size, table
from tests.benchmarks.workloads import tiny_batch, tiny_blocks

_MOST_BLOCKS = 333
_ROWS = {
    "record": ("Running and recording", duration),
    "bytes_per_call": ("Resident memory per call", size),
    "screen": ("First screen, from the cell's end", duration),
    "first_screen": ("The same with its one-time imports", duration),
    "flooded": ("The verdict, had NaN reached every tensor", duration),
    "state": ("Widget state", size),
    "expand": ("Expand and unfold", duration),
    "filter_tree": ("Filter the tree", duration),
    "filter_table": ("Filter all tensors", duration),
    "sort": ("Sort all tensors by `std`", duration),
    "sort_text": ("Sort all tensors by `path`", duration),
    "step": ("Change step", duration),
    "dataframe": ("`to_dataframe()`", duration),
    "dataframe_bytes": ("`to_dataframe()`, peak memory", size),
    "save": ("`save`", duration),
    "save_bytes": ("`save`, peak memory", size),
    "load": ("`load`, to the verdict", duration),
    "load_bytes": ("`load`, peak memory", size),
    "compare": ("`compare` with the saved trace", duration),
    "compare_bytes": ("`compare`, peak memory", size),
}


class Loop(nn.Module):
    """Makes about `calls` calls, by running its blocks again and again."""

    def __init__(self, calls: int) -> None:
        super().__init__()
        self.length = max((calls - 1) // 3, 1)
        self.blocks = nn.ModuleList(tiny_blocks(min(self.length, _MOST_BLOCKS)))

    def forward(self, hidden: Tensor) -> Tensor:
        blocks = list(self.blocks)
        for position in range(self.length):
            hidden = blocks[position % len(blocks)](hidden)
        return hidden


def report(flags: Namespace) -> Iterator[str]:
    counts = (1_000, 10_000) if flags.quick else (flags.calls // 10, flags.calls)
    results = {
        f"{calls:,} calls": isolated(f"{calls:,} calls", measure, calls, flags.calls_per_step)
        for calls in counts
    }
    yield (
        f'Traces of tiny modules with `keep="none"`, in steps of up to {flags.calls_per_step:,} '
        "calls. Each figure is one first attempt, in the kernel; the browser is not included. "
        "Growth is of the total: 10 is linear."
    )
    yield table(["", *results, "Growth"], (_row(name, *results.values()) for name in _ROWS))
    yield from notes(results)


@torch.no_grad()
def measure(calls: int, calls_per_step: int) -> dict[str, float]:
    torch.manual_seed(0)
    frontend.start_shell()
    imports = frontend.import_seconds()
    # Imports and caches would otherwise pass for costs of the smaller trace, and hide growth.
    _figures(Loop(16), steps=2)
    calls_per_step = min(calls_per_step, calls // 2)
    figures = _figures(Loop(calls_per_step), steps=calls // calls_per_step)
    return figures | {"first_screen": figures["screen"] + imports}


def _figures(model: nn.Module, steps: int) -> dict[str, float]:
    before, started = resting_bytes(), time.perf_counter()
    with tracemodel.trace(keep="none") as trace:
        for _ in range(steps):
            model(tiny_batch())
        ended = time.perf_counter()
    finished = time.perf_counter()
    held = resting_bytes() - before
    screen, _ = cost_of(lambda: frontend.show(trace))
    return {
        "record": ended - started,
        "bytes_per_call": held / len(trace.calls),
        "screen": finished - ended + screen,
        "state": frontend.state_bytes(trace.widget()),
        **frontend.gestures(trace.widget(), steps - 1),
        **_whole_trace_costs(trace, Path(tempfile.mkdtemp(), "trace")),
        "flooded": _flooded_verdict_seconds(model, steps),
    }


def _flooded_verdict_seconds(model: nn.Module, steps: int) -> float:
    with tracemodel.trace(keep="none") as trace:
        for _ in range(steps):
            model(tiny_batch() * torch.nan)
    return seconds_of(lambda: trace.verdict)


def _whole_trace_costs(trace: tracemodel.Trace, folder: Path) -> dict[str, float]:
    figures, loaded = {}, []

    def load() -> str:
        loaded.append(tracemodel.load(folder))
        return loaded[0].verdict

    tasks: dict[str, Callable[[], object]] = {
        "dataframe": trace.to_dataframe,
        "save": lambda: trace.save(folder),
        "load": load,
        "compare": lambda: tracemodel.compare(loaded[0], trace).assert_close(),
    }
    for name, task in tasks.items():
        figures[name], figures[f"{name}_bytes"] = cost_of(task)
    return figures


def _row(name: str, *results: dict[str, float] | Missing) -> list[str]:
    title, unit = _ROWS[name]
    small, large = (field(result, name) for result in results)
    growth = ""
    if not isinstance(small, Missing) and not isinstance(large, Missing) and small > 0:
        ratio = large / small * (10 if name == "bytes_per_call" else 1)
        growth = multiple(ratio)
    return [title, shown(small, unit), shown(large, unit), growth]
