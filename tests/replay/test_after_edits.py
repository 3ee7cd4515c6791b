"""A call within a model still gets its own inputs after an edit before it, or is refused."""

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.replay.oracle import generate, hooked, same, traced
from tracemodel import ReplayError


def test_a_later_block_gets_its_recorded_inputs_after_an_earlier_one_is_edited():
    model = models.llama(3)
    with (
        hooked(model) as expected,
        tracemodel.trace() as kept,
        tracemodel.trace(keep="inputs") as small,
    ):
        generate(model)
    model.model.layers[0].self_attn.v_proj.weight.data.mul_(3)
    for step in (0, 3):
        assert same(kept["model.layers.2", step].replay(), expected["model.layers.2"][step])
    with pytest.raises(ReplayError, match=r"input hidden_states cannot be restored.*weights"):
        small["model.layers.2", 3].replay()


class Notes:
    pass


class Writer(nn.Linear):
    def forward(self, x, notes):
        notes.hint = super().forward(x)


class Reader(nn.Module):
    def forward(self, x, notes):
        return x + notes.hint


class Relay(nn.Module):
    def __init__(self):
        super().__init__()
        self.writer, self.reader = Writer(4, 4), Reader()

    def forward(self, x):
        notes = Notes()
        self.writer(x, notes)
        return self.reader(x, notes)


def test_refuses_state_that_an_edited_layer_passes_on_unseen():
    model = Relay()
    run, output = traced(model, torch.randn(4))
    assert same(run["reader"].replay(), output)
    model.writer.weight.data.mul_(2)
    with pytest.raises(ReplayError, match=r"notes\.hint cannot be restored"):
        run["reader"].replay()


def test_refuses_what_an_edited_layer_left_in_the_cache_of_an_encoder_and_decoder():
    from transformers import DynamicCache, EncoderDecoderCache

    class Reading(nn.Module):
        def forward(self, cache):
            return cache.cross_attention_cache.layers[0].keys * 2

    class Sharing(nn.Module):
        def __init__(self):
            super().__init__()
            self.keys, self.reader = nn.Linear(4, 4), Reading()

        def forward(self, x):
            cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
            cache.cross_attention_cache.update(self.keys(x), x, 0)
            return self.reader(cache)

    model = Sharing()
    run, output = traced(model, torch.randn(1, 2, 3, 4))
    assert same(run["reader"].replay(), output)
    model.keys.weight.data.mul_(2)
    with pytest.raises(ReplayError, match=r"layers\.0\.keys cannot be restored"):
        run["reader"].replay()


def test_refuses_when_an_earlier_layer_now_draws_other_random_numbers():
    model = nn.Sequential(nn.Dropout(0.5), nn.Dropout(0.5))
    run, output = traced(model, torch.randn(64))
    model[0].p = 0.25
    assert same(run["1"].replay(), output)
    model[0].p = 0
    with pytest.raises(ReplayError, match="random state cannot be restored"):
        run["1"].replay()


def test_refuses_when_the_run_no_longer_leads_to_the_call_as_it_did():
    class Scaled(nn.Module):
        def forward(self, x, factor):
            return x * factor

    inner, settings = Scaled(), {"factor": 2}
    run, _ = traced(models.Apply(lambda x: inner(x, **settings) if settings else x), torch.ones(2))
    settings["factor"] = 3
    with pytest.raises(ReplayError, match="factor was 2 and is now 3"):
        run.calls[1].replay()
    settings.clear()
    with pytest.raises(ReplayError, match="no longer reaches"):
        run.calls[1].replay()


def test_module_gives_a_trained_call_the_old_inputs_and_the_new_weights():
    model, x = models.mlp(), torch.randn(3, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    hidden = model[1](model[0](x)).detach()
    with tracemodel.trace() as run:
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
    assert same(run["2"].replay(module=model[2]), model[2](hidden))
    assert same(run[""].replay(module=model), model(x))


def test_a_submodule_that_was_replaced_since():
    model, x = models.mlp(), torch.randn(2, 8)
    run, _ = traced(model, x)
    model[1] = nn.Tanh()
    assert same(run["1"].replay(), model[0](x).tanh())
