"""What a trace should hold, worked out with plain hooks, clones and float64."""

import inspect
import math
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import pytest
import torch


@dataclass
class HookedCall:
    path: str
    type: str
    parent: int | None
    inputs: dict
    outputs: dict = field(default_factory=dict)


def tensors_in(name, item):
    if isinstance(item, torch.Tensor):
        return {name: item.detach().clone()}
    if not isinstance(item, Mapping | list | tuple):
        return {}
    parts = item.items() if isinstance(item, Mapping) else enumerate(item)
    return {k: v for key, part in parts for k, v in tensors_in(f"{name}.{key}", part).items()}


@contextmanager
def hooked(model):
    calls, running, handles = [], [], []
    paths = {module: path for path, module in model.named_modules()}

    def before(module, args, kwargs):
        named = dict(zip(inspect.signature(module.forward).parameters, args, strict=False)) | kwargs
        inputs = {k: v for name, item in named.items() for k, v in tensors_in(name, item).items()}
        parent = running[-1] if running else None
        running.append(len(calls))
        calls.append(HookedCall(paths[module], type(module).__name__, parent, inputs))

    def after(module, args, output):
        calls[running.pop()].outputs = tensors_in("output", output)

    for module in paths:
        handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        handles.append(module.register_forward_hook(after))
    try:
        yield calls
    finally:
        for handle in handles:
            handle.remove()


def assert_identical(actual, expected):
    """Bit for bit, so NaN equals NaN and 0.0 differs from -0.0."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert torch.equal(_bytes(actual), _bytes(expected))


def _bytes(tensor):
    return (
        torch.empty_like(tensor, memory_format=torch.contiguous_format)
        .copy_(tensor.detach())
        .reshape(-1)
        .view(torch.uint8)
        .cpu()
    )


def assert_summary(record, tensor):
    wide = tensor.detach().cpu().double().reshape(-1)
    finite = wide[wide.isfinite()]
    counts = [int(test.sum()) for test in (wide == 0, wide.isnan(), wide.isinf())]
    assert [record.zeros, record.nan, record.inf] == counts
    assert (record.shape, record.numel) == (tuple(tensor.shape), tensor.numel())
    assert (record.dtype, record.device) == (str(tensor.dtype)[6:], str(tensor.device))
    if not len(finite):
        assert math.isnan(record.mean)
        return
    assert (record.min, record.max) == (finite.min().item(), finite.max().item())
    spread = finite.std().item() if len(finite) > 1 else 0.0
    rounding = 1e-14 * finite.abs().max().item()
    assert record.mean == pytest.approx(finite.mean().item(), rel=0, abs=1e-4 * spread + rounding)
    assert record.norm == pytest.approx(finite.norm().item(), rel=1e-4, abs=0)
    if len(finite) > 1:
        assert record.std == pytest.approx(spread, rel=1e-4, abs=rounding)


def assert_matches_hooks(run, expected):
    assert run.notices == []
    actual = [(call.path, call.type, call.parent and call.parent.id) for call in run.calls]
    assert actual == [(call.path, call.type, call.parent) for call in expected]
    for call, reference in zip(run.calls, expected, strict=True):
        for records, tensors in (call.inputs, reference.inputs), (call.outputs, reference.outputs):
            assert list(records) == list(tensors), (call, list(records), list(tensors))
            for name, tensor in tensors.items():
                assert_summary(records[name], tensor)
                assert_identical(records[name].materialize(), tensor)
