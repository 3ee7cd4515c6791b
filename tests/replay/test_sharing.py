"""Steps that begin with equal values may still differ in what a call can tell apart."""

import pytest
import torch
from torch import nn

import tracemodel
from tests.replay.oracle import same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Holder(nn.Module):
    def __init__(self, function, *, has_buffers):
        super().__init__()
        self.function = function
        for name in ("first", "second") if has_buffers else ():
            self.register_buffer(name, None)

    def forward(self, x):
        return self.function(self, x)


def write_first_and_read_second(layer, x):
    layer.first.add_(1)
    return x + layer.second


def write_input_and_read_second(layer, x):
    return x.add_(1) + layer.second


def extend_first_and_measure_second(layer, x):
    layer.first.append(1)
    return x + len(layer.second)


def tell_the_layout(layer, x):
    x = x + layer.second.stride(0) + layer.second.requires_grad
    layer.second = layer.second + 1
    return x


def zeros(**options):
    return torch.zeros(2, 2, **options)


ARRANGEMENTS = {
    "one tensor": (write_first_and_read_second, lambda one: (one, one, zeros())),
    "one storage": (write_first_and_read_second, lambda one: (one, one[:], zeros())),
    "passed": (write_input_and_read_second, lambda one: (zeros(), one, one)),
    "view passed": (write_input_and_read_second, lambda one: (zeros(), one, one[:])),
    "strides": (tell_the_layout, lambda one: (zeros(), one.t(), zeros())),
    "grad": (tell_the_layout, lambda one: (zeros(), zeros(requires_grad=True), zeros())),
}


@pytest.mark.parametrize("has_buffers", [False, True])
@pytest.mark.parametrize("name", ARRANGEMENTS)
def test_equal_tensors_that_are_arranged_otherwise(name, has_buffers):
    function, arrange = ARRANGEMENTS[name]
    layer, outputs = Holder(function, has_buffers=has_buffers), []
    with tracemodel.trace() as run:
        for is_special in (False, True, False, True):
            tensors = arrange(zeros()) if is_special else (zeros(), zeros(), zeros())
            layer.first, layer.second, x = tensors
            outputs.append(layer(x))
    assert not same(outputs[0], outputs[1])
    assert same([call.replay() for call in run.roots], outputs)


def test_equal_lists_that_are_one_at_some_steps():
    layer, outputs = Holder(extend_first_and_measure_second, has_buffers=False), []
    with tracemodel.trace() as run:
        for is_one in (False, True, False, True):
            layer.first = []
            layer.second = layer.first if is_one else []
            outputs.append(layer(torch.zeros(2)))
    assert not same(outputs[0], outputs[1])
    assert same([call.replay() for call in run.roots], outputs)


@pytest.mark.parametrize("numbers", [(1, 1.0), (1, True), (0.0, -0.0), ((1,), (1.0,))], ids=str)
def test_numbers_that_only_compare_equal(numbers):
    layer, outputs = Holder(lambda layer, x: torch.tensor(layer.first), has_buffers=False), []
    with tracemodel.trace() as run:
        for layer.first in numbers:
            outputs.append(layer(torch.zeros(2)))
    assert not same(outputs[0], outputs[1])
    assert same([call.replay() for call in run.roots], outputs)
