"""`Call.replay()` gives what the call gave, or says why it cannot."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.replay.oracle import CASES, case, generate, hooked, same, traced
from tracemodel import ReplayError


def scale(module, factor=2):
    with torch.no_grad():
        module.weight.mul_(factor)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_every_module_call_is_bit_identical(name, autocast):
    model, inputs = case(name)
    # oneDNN has no bfloat16 LSTM on most processors.
    kernels = torch.backends.mkldnn.flags(enabled=not (autocast and name == "lstm"))
    with kernels:
        with hooked(model) as expected, tracemodel.trace(keep="inputs") as run:
            for _ in range(2):
                with torch.autocast("cpu", enabled=autocast):
                    model(**inputs)
        model.eval()
        assert run.notices == []
        with torch.no_grad():
            for call in run.calls:
                if call.step == 1 or call.parent is None:
                    assert same(call.replay(), expected[call.path][call.index]), call


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("keep", ["auto", "inputs"])
def test_a_block_at_step_3_of_generate(attention, keep):
    model = models.llama(3, attn_implementation=attention)
    with hooked(model) as expected, tracemodel.trace(keep=keep) as run:
        generate(model)
    call, recorded = run["model.layers.1", 3], expected["model.layers.1"][3]
    assert same(call.replay(), recorded)
    assert same(call.replay(), recorded)
    scale(model.model.layers[1].self_attn.v_proj)
    assert not same(call.replay(), recorded)
    scale(model.model.layers[1].self_attn.v_proj, 0.5)
    assert same(call.replay(), recorded)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (models.t5, {}),
        (models.gpt2, {"num_beams": 3}),
        (models.llama, {"cache_implementation": "static"}),
        (models.llama, {"do_sample": True, "output_hidden_states": True}),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_every_step_of_other_ways_to_generate(make, options, inference):
    model = make(2)
    with (
        hooked(model) as expected,
        tracemodel.trace(keep="inputs") as run,
        torch.inference_mode(inference),
    ):
        generate(model, return_dict_in_generate=True, **options)
    for call in (*run.roots, *run.find("*Attention")):
        assert same(call.replay(), expected[call.path][call.index]), call


def test_strides_shared_memory_and_inputs_written_in_place():
    class Overlap(nn.Module):
        def forward(self, whole, part, repeated):
            whole.mul_(2)
            return part + repeated, torch.tensor([*whole.stride(), *repeated.stride()])

    base = torch.randn(40, 6, requires_grad=True).clone()[20:].t()
    run, output = traced(Overlap(), base, base[1:3], torch.randn(20).expand(2, 20))
    assert same(run.calls[0].replay(), output)
    assert same(run.calls[0].replay(), output)
    assert run.calls[0].replay()[0].requires_grad


@pytest.mark.parametrize("ops", [False, True])
def test_fused_attention_and_nested_tensors(ops):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 16)
    attention, padding = encoder.layers[0].self_attn, torch.arange(5) > torch.tensor([[4], [2]])
    with tracemodel.trace(ops=ops) as run, torch.no_grad():
        outputs = encoder(x, src_key_padding_mask=padding), attention(x, x, x)
    calls = [call for call in run.roots if call.kind == "module"]
    assert same([call.replay() for call in calls], outputs)
    assert same([call.program()() for call in calls], outputs)
    assert same(run["layers.1"].replay().to_padded_tensor(0), outputs[0])


def test_random_numbers_of_numpy_python_and_a_generator():
    class Noise(nn.Module):
        def forward(self, x, generator):
            return x + torch.rand(3, generator=generator) + np.random.randn() + random.random()

    run, output = traced(Noise(), torch.zeros(3), torch.Generator().manual_seed(5))
    assert same(run.calls[0].replay(), output)
    assert same(run.calls[0].replay(), output)


@pytest.mark.parametrize(
    "options", [{"include": "*.mlp"}, {"exclude": "LlamaForCausalLM"}, {"steps": [3]}]
)
def test_calls_of_a_partial_trace(options):
    model = models.llama(2)
    with hooked(model) as expected, tracemodel.trace(keep="inputs", **options) as run:
        generate(model)
    call = next(call for call in run.find("*1.mlp") if call.step == 3)
    assert same(call.replay(), expected[call.path][3])
    assert same(call.output.materialize(), expected[call.path][3])


def test_a_direct_forward_skips_the_hooks_again():
    model, x = models.mlp(), torch.randn(2, 8)
    model.register_forward_hook(lambda module, args, output: output + 1)
    with tracemodel.trace() as run:
        outputs = model.forward(x), model(x)
    assert same([call.replay() for call in run.roots], outputs)


def test_an_inferred_root_says_to_replay_its_children():
    forward, x = models.mlp().forward, torch.randn(2, 8)
    with tracemodel.trace(ops=True) as run:
        output = forward(x)
    assert same(run["2"].replay(), output)
    with pytest.raises(ReplayError, match="Replay one of its children"):
        run.calls[0].replay()


def test_every_operator_call():
    model = models.gpt2(1).train()
    with tracemodel.trace(ops=True) as run:
        model(models.tokens()).logits.softmax(-1)
    calls = [call for call in run.calls if call.kind == "op" and call.outputs]
    assert len(calls) > 30
    for call in calls:
        assert same(call.replay(), [one.materialize() for one in call.outputs.values()]), call


def test_wrapped_scripted_and_checkpointed_models():
    x, model = torch.randn(2, 8), models.mlp()
    wrapped = nn.Sequential(torch.jit.script(model), nn.Dropout(0.5))
    for one in (wrapped, torch.compile(model, backend="eager")):
        run, output = traced(one, x)
        assert same([run.calls[0].replay(), run.calls[-1].replay()], [output, output])
        assert same(run.calls[0].program()(), output)
    llama = models.llama(2).train()
    llama.gradient_checkpointing_enable()
    with tracemodel.trace() as run:
        llama(models.tokens(), labels=models.tokens()).loss.backward()
    assert same(run["model.layers.1.mlp"].replay(), run["model.layers.1.mlp"].output.materialize())


def test_says_what_was_not_kept():
    model, x = models.mlp(), torch.randn(500, 8)
    with pytest.raises(ReplayError, match='keep="none"'):
        traced(model, x, keep="none")[0]["0"].replay()
    with pytest.raises(ReplayError, match=r"input input cannot be restored.*memory budget"):
        traced(model, x, memory=1000)[0]["0"].replay()
    with pytest.raises(ReplayError, match=r"argument x \(generator\)"):
        traced(models.Apply(next), (one for one in [x]))[0].calls[0].replay()
    run, _ = traced(model, x)
    run.close()
    with pytest.raises(ReplayError, match="closed"):
        run["0"].replay()


def test_refuses_weights_that_were_lent_or_not_yet_made():
    model, x = models.mlp(), torch.randn(2, 8)
    with tracemodel.trace() as run:
        torch.func.functional_call(model, {"0.bias": torch.zeros(8)}, x)
    with pytest.raises(ReplayError, match="functional_call"):
        run["0"].replay()
    lazy = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Dropout(0.5))
    with hooked(lazy) as expected:
        run, _ = traced(lazy, x)
    assert run.notices == []
    assert same(run["1"].replay(), expected["1"])
    with pytest.raises(ReplayError, match="lazy weights"):
        run["2"].replay()
