"""The rows of the speed table, and their targets."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import torch
import xxhash
from torch import Tensor, nn

import tracemodel
from tests.benchmarks import peers
from tests.benchmarks.workloads import Workload

Session: TypeAlias = Callable[[Workload], AbstractContextManager[Callable[[], Sized]]]
"""Yields the traced run, which returns its records. Entering and leaving are not timed."""


@dataclass(frozen=True)
class Tracer:
    title: str
    session: Session
    targets: Mapping[str, float] = field(default_factory=dict)
    package: str = ""
    """A peer's, and otherwise empty."""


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

    def run() -> Sized:
        with ExitStack() as stack:
            for module in workload.model.modules():
                stack.enter_context(module.register_forward_hook(record))
            workload.run()
        return rows

    yield run


@contextmanager
def bare(workload: Workload):
    """The least that exact summaries cost: no names, stacks, gradients, copies or replay."""
    rows, summaries, original = [], {}, nn.Module.__call__

    def record(value: object) -> None:
        for tensor in _tensors_in(value):
            flat = tensor.detach().reshape(-1).float()
            key = tensor.shape, xxhash.xxh3_64_intdigest(flat.numpy())
            if key not in summaries:
                results = *torch.aminmax(flat), flat.sum(), flat.dot(flat), flat.count_nonzero()
                summaries[key] = [one.item() for one in results]
            rows.append(summaries[key])

    def call(module: nn.Module, *args: Any, **kwargs: Any) -> object:
        record((args, kwargs))
        output = original(module, *args, **kwargs)
        record(output)
        return output

    def run() -> Sized:
        try:
            nn.Module.__call__ = call
            workload.run()
        finally:
            nn.Module.__call__ = original
        return rows

    yield run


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
    "none": Tracer('tracemodel, `keep="none"`', partial(ours, keep="none"), {"gpt2": 1.3}),
    "inputs": Tracer(
        'tracemodel, `keep="inputs"`',
        partial(ours, keep="inputs"),
        {"gpt2": 1.12, "resnet": 1.5, "generate": 1.15, "tiny": 4},
    ),
    "defaults": Tracer(
        "tracemodel, defaults",
        ours,
        {"gpt2": 1.35, "resnet": 2.5, "generate": 1.25, "tiny": 5, "training": 1.5},
    ),
    "ops": Tracer(
        "tracemodel, `ops=True`",
        partial(ours, ops=True),
        {"gpt2": 1.7, "resnet": 3.5, "generate": 2, "tiny": 15},
    ),
    "bare": Tracer("A bare wrapper with fingerprints and summaries", bare),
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
