"""A replay that differs from the recording is an edit's result, or is refused, or warns."""

import copy
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.replay.oracle import same
from tracemodel import ReplayError, TensorUnavailable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
each_action = pytest.mark.parametrize("action", ["replay", "zoom", "program"])


def steps(model, *extra, **options):
    with tracemodel.trace(**options) as run:
        outputs = [model(torch.randn(1, 4), *extra) for _ in range(3)]
    return run, outputs


def helper(x):
    return x.tanh()


class Block(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, width), nn.LayerNorm(width)
        self.settings = SimpleNamespace(scale=2)
        self.register_buffer("shift", torch.zeros(width))

    def forward(self, x):
        return helper(self.norm(self.linear(x))) * self.settings.scale + self.shift


EDITS = {
    "data": lambda block, patch: block.linear.weight.data[100].add_(1),
    "buffer": lambda block, patch: block.shift.data[100].add_(1),
    "attribute": lambda block, patch: setattr(block.norm, "eps", 1.0),
    "object": lambda block, patch: setattr(block.settings, "scale", 3),
    "submodule": lambda block, patch: setattr(block, "norm", nn.Identity()),
    "no bias": lambda block, patch: setattr(block.linear, "bias", None),
    "instance": lambda block, patch: setattr(block.norm, "forward", torch.sin),
    "class": lambda block, patch: patch.setattr(Block, "forward", lambda self, x: -x),
    "hook": lambda block, patch: block.norm.register_forward_hook(lambda *call: -call[2]),
    "helper": lambda block, patch: patch.setitem(globals(), "helper", lambda x: x.sin()),
    "library": lambda block, patch: patch.setattr(nn.functional, "layer_norm", lambda x, *_: x),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_gives_the_new_result_in_silence(edit, monkeypatch):
    model, x = nn.Sequential(nn.Tanh(), Block(200)), torch.randn(4)
    with tracemodel.trace() as run:
        before = model(x)
    edit(model[1], monkeypatch)
    assert not same(model(x), before)
    for call in (run[""], run["1"]):
        assert same([call.replay(), call.program()()], [model(x)] * 2)


def test_an_edit_that_no_stamp_sees_warns_and_its_hooks_run_once():
    model, x, seen = Block(10_000), torch.randn(4), []
    model.register_forward_hook(lambda *call: seen.append(call[2]))
    with tracemodel.trace() as run:
        model(x)
    model.linear.weight.data[5000] += 1
    with pytest.warns(UserWarning, match="no edit was found") as caught:
        output = run[""].replay()
    assert (len(seen), caught[0].filename) == (2, __file__)
    assert same(output, model(x))
    assert "no edit was found" in run[""].zoom().notices[-1]


@each_action
@pytest.mark.parametrize("width", [4, 10_000])
def test_a_cache_in_a_closure_is_named_and_left_alone(action, width):
    keys, layer = [], nn.Linear(4, width)
    attend = models.Apply(lambda x: keys.append(x) or torch.cat(keys).mean(0))
    run, _ = steps(nn.Sequential(layer, attend), keep="inputs")
    with pytest.raises(ReplayError, match=r"changes keys \(named in"):
        getattr(run["", 1], action)()
    with pytest.raises(TensorUnavailable):
        run["", 1].output.materialize()
    assert len(keys) == 3
    layer.bias.data.add_(1)
    with pytest.warns(UserWarning, match="may be wrong.*changes keys"):
        run["", 1].replay()


def test_state_that_cannot_be_seen_shows_in_a_second_run():
    counter = itertools.count(1)
    run, _ = steps(models.Apply(lambda x: x * next(counter)))
    with pytest.raises(ReplayError, match="from run to run"):
        run.calls[0].replay()


class Tally(nn.Module):
    def __init__(self, total):
        super().__init__()
        self.total = total

    def forward(self, x):
        self.total[-1] += 1
        return x * float(self.total[-1])


@each_action
@pytest.mark.parametrize("make", [lambda: np.zeros(20_000), lambda: list(torch.zeros(600))])
def test_an_attribute_that_was_too_large_is_named_and_left_alone(action, make):
    run, _ = steps(model := Tally(make()))
    with pytest.raises(ReplayError, match="state total was not kept"):
        getattr(run.calls[0], action)()
    assert model.total[-1] == 3


def test_a_module_that_the_model_calls_but_does_not_own():
    tally = Tally([0])
    run, _ = steps(models.Apply(lambda x: tally(x)))
    with pytest.raises(ReplayError, match=r"Tally\.total was not kept"):
        run.calls[0].replay()


class Attend(nn.Module):
    def forward(self, x, cache):
        cache.keys = torch.cat([cache.keys, x])
        return cache.keys.mean(0)


class Forgetful(SimpleNamespace):
    def __reduce__(self):
        return Forgetful, (), {"keys": torch.zeros(0, 4)}


def test_an_argument_that_drops_its_tensors_when_pickled():
    run, _ = steps(Attend(), Forgetful(keys=torch.zeros(0, 4)))
    with pytest.raises(ReplayError, match=r"Forgetful\.keys could not be copied"):
        run.calls[1].replay()


class Passing(nn.Module):
    def __init__(self, wrap, unwrap):
        super().__init__()
        self.first, self.second, self.wrap = nn.Linear(4, 4), models.Apply(unwrap), wrap

    def forward(self, x):
        return self.second(self.wrap(self.first(x).sum().item()))


class Box:
    def __init__(self, number):
        self.number = number


@pytest.mark.parametrize(
    ("wrap", "unwrap", "message"),
    [
        (np.float32, torch.tensor, "argument x was"),
        (Box, lambda box: torch.tensor(box.number), r"x\.number was set by code"),
        (lambda number: np.full((9, 9), number), torch.tensor, "x was set by code"),
    ],
)
def test_values_that_an_edited_layer_passes_on_in_objects(wrap, unwrap, message):
    run, outputs = steps(model := Passing(wrap, unwrap))
    assert same(run["second"].replay(), outputs[0])
    model.first.bias.data.add_(1)
    with pytest.raises(ReplayError, match=message):
        run["second"].replay()


def test_edits_before_and_within_a_block_that_has_a_cache():
    model = models.llama(2)
    with tracemodel.trace() as run:
        model.generate(models.tokens(), max_new_tokens=2, min_new_tokens=2)
    for layer in model.model.layers:
        layer.mlp.up_proj.weight.data.mul_(2)
    for step in (0, 1):
        call = run["model.layers.1", step]
        assert not same(call.replay(), call.output.materialize())


def test_a_loaded_trace_warns_of_a_module_that_keeps_state(tmp_path):
    run, outputs = steps(model := Tally([0]))
    call = tracemodel.load(run.save(tmp_path / "run")).calls[1]
    assert same(call.replay(module=Tally([1])), outputs[1])
    with pytest.warns(UserWarning, match="keeps state in total"):
        call.replay(module=copy.deepcopy(model))
