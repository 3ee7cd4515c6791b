"""Ports of another structure line up, and a divergence gets the right place and cause."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import record
from tracemodel import compare


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.last = nn.Linear(8, 8), nn.LSTM(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.rnn(self.first(x))[0])


class Unrolled(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.start, self.cell, self.end = source.first, nn.LSTMCell(8, 8), source.last
        weights = source.rnn.state_dict().items()
        self.cell.load_state_dict({name.removesuffix("_l0"): one for name, one in weights})

    def forward(self, x):
        states = [None]
        for position in self.start(x):
            states.append(self.cell(position, states[-1]))
        return self.end(torch.stack([hidden for hidden, _ in states[1:]]))


class BatchFirst(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first, self.last = deepcopy(source.first), deepcopy(source.last)
        self.rnn = nn.LSTM(8, 8, batch_first=True)
        self.rnn.load_state_dict(source.rnn.state_dict())

    def forward(self, x):
        return self.last(self.rnn(self.first(x))[0])


def test_a_loop_over_a_cell_agrees_with_the_fused_layer():
    model, x = Recurrent(), torch.randn(7, 3, 8)
    compare(record(model, x), record(Unrolled(model), x)).assert_close()


def test_batch_first_agrees_when_batch_and_sequence_are_equally_long():
    model, x = Recurrent(), torch.randn(4, 4, 8)
    reference, port = record(model, x), BatchFirst(model)
    compare(reference, record(port, x.transpose(0, 1))).assert_close()
    assert compare(reference, record(port, x)).first.reference.path == "rnn"
    assert "inputs already" in compare(reference, record(model, x.transpose(0, 1))).verdict
    port.last.bias = None
    assert compare(reference, record(port, x.transpose(0, 1))).first.reference.path == "last"


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Embedding(1, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = x + self.offset(torch.tensor(0))
        for layer in self.layers:
            x = x + layer(x)
        return x


class Residual(nn.Module):
    def __init__(self, inner, share):
        super().__init__()
        self.inner, self.share = inner, share

    def forward(self, x):
        return x + self.share * self.inner(x)


class Wrapped(nn.Module):
    def __init__(self, source, shares):
        super().__init__()
        self.offset = source.offset.weight
        self.body = nn.Sequential(*map(Residual, source.layers, shares))

    def forward(self, x):
        return self.body(x + self.offset)


def test_a_wrong_residual_is_found_in_its_wrapper():
    model, x = Flat(), torch.randn(4, 8)
    first = compare(record(model, x), record(Wrapped(model, (1, 0.5, 1)), x)).first
    assert (first.reference.path, first.candidate.path) == ("", "body.1")
    assert "offset" not in first.message


def test_weights_that_changed_between_two_traces_of_one_model():
    model, x = models.mlp(), torch.randn(4, 8)
    before = record(model, x)
    model[2].weight.data *= 2
    assert "params=True" in compare(before, record(model, x)).first.message


@pytest.mark.parametrize(
    "cut",
    [
        lambda layer: layer.requires_grad_(False),
        lambda layer: layer.register_forward_hook(lambda module, inputs, output: output.detach()),
    ],
    ids=["frozen", "detached"],
)
def test_a_layer_without_gradients_is_named(cut):
    x, candidate, runs = torch.randn(4, 8), models.mlp(), []
    cut(candidate[0])
    for model in (models.mlp(), candidate):
        with tracemodel.trace(model) as run:
            model(x).sum().backward()
        runs.append(run)
    first = compare(*runs).first
    assert first.candidate.path == "0"
    assert "frozen" in first.message


class QuantizedLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 64).round() / 64, self.bias)


def test_quantization_is_named_and_an_idle_training_mode_is_not():
    reference, candidate, x = models.mlp().eval(), models.mlp().train(), torch.randn(4, 8)
    candidate[0].__class__ = QuantizedLinear
    message = compare(record(reference, x), record(candidate, x)).first.message
    assert "Only the candidate is quantized" in message
    assert "training" not in message
