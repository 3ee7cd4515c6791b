"""Memory at its limits, and start-up."""

import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor, nn

import tracemodel
from tests.benchmarks import ranks
from tests.benchmarks.meters import cost_of
from tests.benchmarks.processes import Missing, isolated
from tests.benchmarks.tables import Unit, duration, field, notes, shown, size, table

_LOAD_EXTENSION = """
import time, torch
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
started = time.perf_counter()
shell.run_line_magic("load_ext", "tracemodel")
print(time.perf_counter() - started)
"""


class Row(NamedTuple):
    title: str
    figure: float | Missing
    unit: Unit


def report(flags: Namespace) -> Iterator[str]:
    rows = [row for name in flags.limit for row in CASES[name](flags.quick)]
    yield "Memory is the rise of resident memory at its peak."
    yield table(["", "Measured"], ([title, shown(*rest)] for title, *rest in rows))
    yield from notes({row.title: row.figure for row in rows})


def _budget(quick: bool) -> Iterator[Row]:
    memory = (32 if quick else 512) << 20
    untraced = field(isolated("budget, untraced", _overflow, None, memory), "bytes")
    yield Row(f"A run with {size(3 * memory)} of activations, untraced", untraced, size)
    for keep in ("auto", "all"):
        result = isolated(f"budget, {keep}", _overflow, keep, memory)
        title = f'The same with `keep="{keep}", memory="{memory >> 20}MiB"`'
        yield Row(title, field(result, "bytes"), size)


@torch.no_grad()
def _overflow(keep: str | None, memory: int) -> dict[str, float]:
    layers = (one for _ in range(4) for one in (nn.Linear(64, 64), nn.Tanh()))
    model, batch, traces = nn.Sequential(*layers), torch.randn(16_384, 64), []

    def run(budget: int) -> None:
        with tracemodel.trace(keep=keep, memory=budget) if keep else nullcontext() as trace:
            for step in range(max(3 * budget // (len(model) * batch.nbytes), 1)):
                model(batch + step)
        traces.append(trace)

    run(batch.nbytes)  # Imports and the first use of each kernel are not the run's.
    _, peak = cost_of(lambda: run(memory))
    if keep is None:
        return {"bytes": peak}
    if traces[-1].to_dataframe().query("role == 'output'")["kept"].all() != (keep == "all"):
        raise RuntimeError(f"The run should overflow, and keep={keep!r} kept the wrong tensors")
    return {"bytes": peak}


def _temporaries(quick: bool) -> Iterator[Row]:
    nbytes = 200_000_000 if quick else 2_000_000_000
    for kind in ("float32", "bfloat16", "non-contiguous", "with NaN"):
        result = isolated(f"temporary, {kind}", _summarize, kind, nbytes)
        title = f"Temporaries while summarizing {size(nbytes)}, {kind}"
        yield Row(title, field(result, "bytes"), size)


def _summarize(kind: str, nbytes: int) -> dict[str, float]:
    def summarize(tensor: Tensor) -> None:
        with tracemodel.trace(keep="none") as trace:
            nn.Identity()(tensor)
        if bool(trace.calls[0].output.nan) != (kind == "with NaN") or not trace.calls[0].output.std:
            raise RuntimeError("The tensor was not summarized")

    summarize(_large_tensor(kind, 400_000))
    tensor = _large_tensor(kind, nbytes)
    return {"bytes": cost_of(lambda: summarize(tensor))[1]}


def _large_tensor(kind: str, nbytes: int) -> Tensor:
    row = torch.randn(10_000, dtype=torch.bfloat16 if kind == "bfloat16" else torch.float32)
    if kind == "with NaN":
        row[::1000] = torch.nan
    tensor = row.repeat(nbytes // row.nbytes, 1)
    return tensor[:, 1:].T if kind == "non-contiguous" else tensor


def _extension(quick: bool) -> Iterator[Row]:
    seconds = isolated("%load_ext", _load_extension, 1 if quick else 3)
    yield Row("`%load_ext tracemodel`, once torch is imported", seconds, duration)


def _load_extension(attempts: int) -> float:
    command = [sys.executable, "-c", _LOAD_EXTENSION]
    return median(float(subprocess.check_output(command)) for _ in range(attempts))


def _ranks(quick: bool) -> Iterator[Row]:
    count = 8 if quick else 256
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folder = Path(scratch, "trace")
        failure = isolated("ranks, saving", ranks.save, folder, count)
        result = failure or isolated("ranks, opening", ranks.open_first_screen, folder)
    title = f"Opening {count} ranks of {ranks.CALLS:,} calls to the first screen"
    yield Row(f"{title}: time", field(result, "seconds"), duration)
    yield Row(f"{title}: memory", field(result, "bytes"), size)
    yield Row(f"{title}: tensor files opened", field(result, "tensor_files"), str)


CASES = {"budget": _budget, "temporary": _temporaries, "extension": _extension, "ranks": _ranks}
