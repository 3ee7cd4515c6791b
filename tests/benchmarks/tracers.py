"""The rows of the speed table."""

from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor

import tracemodel
from tests.benchmarks import peers
from tests.benchmarks.workloads import Workload

Session: TypeAlias = Callable[[Workload], AbstractContextManager[Callable[[], Sized]]]
"""Yields the traced run, which returns its records. Entering and leaving are not timed."""


@dataclass(frozen=True)
class Tracer:
    title: str
    session: Session
    package: str = ""
    """A peer's, and otherwise empty."""
    without: str = ""
    """A package that its process cannot import."""


@contextmanager
def ours(workload: Workload, **options: Any):
    def run() -> Sized:
        with tracemodel.trace(**options) as trace:
            workload.run()
        stack.callback(trace.close)
        assert trace.verdict
        return trace.calls

    with ExitStack() as stack:
        yield run


@contextmanager
def hooks(workload: Workload):
    """What one writes by hand: statistics of each module's inputs, outputs and their gradients."""
    rows = []

    def record(_module: object, inputs: object, outputs: object) -> None:
        for tensor in _tensors_in((inputs, outputs)):
            rows.append(_six_statistics(tensor))
        for tensor in _tensors_in(outputs):
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: rows.append(_six_statistics(gradient)))

    yield partial(run_with_hook, workload, record, rows)


def run_with_hook(workload: Workload, hook: Callable[..., None], rows: Sized) -> Sized:
    with ExitStack() as stack:
        for module in workload.model.modules():
            stack.enter_context(module.register_forward_hook(hook))
        workload.run()
    return rows


@contextmanager
def floor(workload: Workload):
    from tests.benchmarks import host_floor

    yield partial(host_floor.traced, workload.run)


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(item)


def _six_statistics(tensor: Tensor) -> list[float]:
    values = tensor.detach().float()
    moments = values.mean(), values.std(correction=0), *torch.aminmax(values)
    return [one.item() for one in (*moments, values.isnan().sum(), values.isinf().sum())]


TRACERS = {
    "none": Tracer('tracemodel, `keep="none"`', partial(ours, keep="none")),
    "inputs": Tracer('tracemodel, `keep="inputs"`', partial(ours, keep="inputs")),
    "defaults": Tracer("tracemodel, defaults", ours),
    "ops": Tracer("tracemodel, `ops=True`", partial(ours, ops=True)),
    "inputs-no-numba": Tracer(
        'tracemodel without Numba, `keep="inputs"`', partial(ours, keep="inputs"), without="numba"
    ),
    "defaults-no-numba": Tracer("tracemodel without Numba, defaults", ours, without="numba"),
    "floor": Tracer("Floor: a bare wrapper with a hash and one Numba pass", floor),
    "hooks": Tracer("Plain hooks, six statistics", hooks),
    "transformers": Tracer(
        "transformers debugger, `use_repr=False`",
        peers.transformers_debugger,
        package="transformers",
    ),
    "torchlens-trace": Tracer("TorchLens `trace`", peers.torchlens_trace, package="torchlens"),
    "torchlens-record": Tracer(
        "TorchLens `record(default_op=True)`", peers.torchlens_record, package="torchlens"
    ),
    "nnsight": Tracer("nnsight `cache()`, references only", peers.nnsight_cache, package="nnsight"),
}
