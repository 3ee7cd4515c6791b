"""A saved trace of many ranks, made in one process."""

import sys
from pathlib import Path

import torch

import tracemodel
from tests.benchmarks import frontend
from tests.benchmarks.meters import cost_of
from tests.benchmarks.workloads import tiny_batch, tiny_blocks

_BLOCKS = 100
CALLS = 3 * _BLOCKS + 1


@torch.no_grad()
def save(folder: Path, count: int) -> None:
    model = tiny_blocks(_BLOCKS)
    for rank in range(count):
        with tracemodel.trace(model) as trace:
            model(tiny_batch())
        trace._log.rank, trace._log.world_size = rank, count
        trace.save(folder)


def open_first_screen(folder: Path) -> dict[str, float]:
    frontend.start_shell()
    frontend.import_seconds()
    opened, traces = _watch_tensor_files(), []

    def first_screen() -> object:
        traces.append(tracemodel.load(folder))
        return traces[0].widget()

    seconds, peak = cost_of(first_screen)
    figures = {"seconds": seconds, "bytes": peak, "tensor_files": len(set(opened))}
    traces[0].calls[0].output.materialize()
    if not opened:
        raise RuntimeError("Reading a tensor went unnoticed, so the count means nothing")
    return figures


def _watch_tensor_files() -> list[str]:
    """A list that grows whenever this process opens a file of tensors."""
    opened = []

    def notice(event: str, arguments: tuple) -> None:
        if event == "open" and "-tensors-" in str(arguments[0]):
            opened.append(str(arguments[0]))

    sys.addaudithook(notice)
    return opened
