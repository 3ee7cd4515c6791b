"""A divergence gets the right place and cause."""

from pathlib import Path

import torch
from torch import nn

from tests import models
from tests.comparison.ports import record
from tracemodel import compare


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


class QuantizedLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 64).round() / 64, self.bias)


def test_quantization_is_named_and_an_idle_training_mode_is_not():
    reference, candidate, x = models.mlp().eval(), models.mlp().train(), torch.randn(4, 8)
    candidate[0].__class__ = QuantizedLinear
    message = compare(record(reference, x), record(candidate, x)).first.message
    assert "Only the candidate is quantized" in message
    assert "training" not in message


def test_saved_traces_are_compared_by_path(tmp_path):
    candidate, x = models.mlp(), torch.randn(4, 8)
    candidate[0].weight.data = candidate[0].weight.data.T.contiguous()
    with_weights = [record(one, x, options={"params": True}) for one in (models.mlp(), candidate)]
    saved = [run.save(tmp_path / str(number)) for number, run in enumerate(with_weights)]
    assert compare(saved[0], str(saved[1])).first.message.endswith("is the other's transpose.")
    without = record(models.mlp(), x).save(Path(tmp_path, "without"))
    assert "params=True" in compare(without, saved[1]).first.message


def test_weights_of_live_models_are_labelled_as_read_now():
    reference, candidate, x = models.mlp(), models.mlp(), torch.randn(4, 8)
    candidate[2].bias.data += 1
    message = compare(record(reference, x), record(candidate, x)).first.message
    assert "bias differs" in message
    assert "as read now" in message
    assert "weight differs" not in message
