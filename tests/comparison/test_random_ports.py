"""However a chain of layers is wrapped and named, only a planted difference is found."""

import random
from copy import deepcopy

import pytest
import torch
from torch import nn

from tests.comparison.ports import record
from tracemodel import compare


class Chain(nn.Module):
    """Calls some of its activations as functions, which leaves no call behind."""

    def __init__(self, layers, chance, depth=0):
        super().__init__()
        self.order = []
        while layers:
            length = chance.randint(1, 4) if depth < 2 and chance.random() < 0.4 else 0
            part = type(self)(layers[:length], chance, depth + 1) if length else layers[0]
            layers = layers[max(length, 1) :]
            if isinstance(part, nn.Tanh | nn.GELU | nn.Dropout) and chance.random() < 0.5:
                self.order.append(part.forward)
            else:
                self.add_module(f"n{chance.getrandbits(32)}", part)
                self.order.append(part)

    def forward(self, x):
        for step in self.order:
            x = step(x)
        return x


class OtherChain(Chain):
    """Calls of one class are expected to do the same."""


def random_layers(chance):
    layers, width = [], 16
    for _ in range(chance.randint(3, 10)):
        layers.append(nn.Linear(width, width := chance.choice([16, 16, 24])))
        layers += chance.sample([nn.Tanh(), nn.GELU(), nn.Dropout(), nn.LayerNorm(width)], 2)
    return [layer.eval() for layer in layers]


@pytest.mark.parametrize("seed", range(30))
def test_random_port(seed):
    chance, x = random.Random(seed), torch.randn(5, 16)
    dtype = chance.choice([torch.float32, torch.float64, torch.bfloat16])
    ours = random_layers(chance)
    theirs = [deepcopy(layer).to(dtype) for layer in ours]
    reference, port = Chain(ours, chance).eval(), OtherChain(theirs, chance).eval()
    expected = record(reference, x)
    compare(expected, record(port, x.to(dtype))).assert_close()

    faulty = chance.randrange(0, len(ours), 3)
    theirs[faulty].weight.data = theirs[faulty].weight.data.flip(1)
    first = compare(expected, record(port, x.to(dtype))).first
    assert reference.get_submodule(first.reference.path) is ours[faulty], first.message
    assert port.get_submodule(first.candidate.path) is theirs[faulty], first.message
