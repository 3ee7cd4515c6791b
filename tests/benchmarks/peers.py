"""Other tracers, each used as its documentation shows. See `tracers.Session` for the contract."""

import copy
import gc
import os
import tempfile
from contextlib import contextmanager
from functools import cache

from torch import Tensor, nn

from tests.benchmarks.workloads import Workload


class Whole(nn.Module):
    """A workload as a single forward pass, which is what TorchLens and nnsight take."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.model, self.step = workload.model, workload.step
        self.training = workload.model.training

    def forward(self, inputs: Tensor) -> object:
        return self.step(self.model, inputs)


@contextmanager
def transformers_debugger(workload: Workload):
    from transformers import model_addition_debugger_context

    def run() -> list[str]:
        with model_addition_debugger_context(workload.model, folder, use_repr=False):
            workload.run()
        return os.listdir(folder)

    with tempfile.TemporaryDirectory() as folder:
        yield run


@contextmanager
def torchlens_trace(workload: Workload):
    model = _whole(workload)
    with _torchlens() as torchlens:
        yield lambda: torchlens.trace(model, workload.inputs)


@contextmanager
def torchlens_record(workload: Workload):
    model = _whole(workload)
    with _torchlens() as torchlens:
        yield lambda: torchlens.record(model, workload.inputs, default_op=True)


@contextmanager
def nnsight_cache(workload: Workload):
    model = _nnsight_model(workload)

    def run() -> list[str]:
        with model.trace(workload.inputs) as tracer:
            recorded = tracer.cache()
        return recorded.keys()

    yield run


@contextmanager
def _torchlens():
    """It leaves torch's functions wrapped, which would slow the plain run of the next pair."""
    import torchlens
    from torchlens.backends.torch.wrappers import unwrap_torch, wrap_torch

    wrap_torch()
    yield torchlens
    unwrap_torch()
    gc.collect()


@cache
def _whole(workload: Workload) -> Whole:
    """A copy, as what a peer leaves on the modules must not slow the plain run."""
    return copy.deepcopy(Whole(workload))


@cache
def _nnsight_model(workload: Workload):
    from nnsight import NNsight

    return NNsight(_whole(workload))
