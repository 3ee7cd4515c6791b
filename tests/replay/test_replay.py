"""`Call.replay()` gives what the call gave, or says why it cannot."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.replay.oracle import CASES, case, generate, hooked, same
from tracemodel import ReplayError
from tracemodel.capture import on_device


def traced(model, *args, **options):
    with tracemodel.trace(**options) as run:
        output = model(*args)
    return run, output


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


def test_a_call_after_an_optimizer_step_has_the_old_inputs_and_the_new_weights():
    model, x = models.mlp(), torch.randn(3, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    hidden = model[1](model[0](x)).detach()
    with tracemodel.trace() as run:
        for _ in range(2):
            model(x).sum().backward()
            optimizer.step()
    assert same(run["2"].replay(), model[2](hidden))
    assert same(run[""].replay(), model(x))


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


def test_each_submodule_has_its_own_training_flag():
    outsider = nn.Dropout(0.5)
    model = nn.Sequential(
        nn.Dropout(0.5).eval(), nn.Dropout(0.5), models.Apply(lambda x: outsider(x))
    )
    run, output = traced(model, torch.randn(64))
    model[0].train(), model[1].eval(), outsider.eval()
    assert same(run[""].replay(), output)
    assert [model[0].training, model[1].training, outsider.training] == [True, False, False]


def test_batch_norm_statistics_are_as_they_were_unless_edited():
    model, x = nn.BatchNorm1d(4).eval(), torch.randn(8, 4)
    run, output = traced(model, x)
    original = copy.deepcopy(model.state_dict())
    model.running_var.fill_(4)
    assert same(run[""].replay(), model(x))
    model.load_state_dict(original)
    run, output = traced(model, x)
    model.train()(x + 5)
    assert same(run[""].replay(), output)


class Accumulator(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("total", torch.zeros(size))
        self.count, self.history = 0, []

    def forward(self, x):
        self.total += x
        self.count += 1
        self.history.append(x.detach())
        self.last = x + getattr(self, "last", 0)
        return self.total * self.count + sum(self.history) + self.last


@pytest.mark.parametrize("size", [4, 40_000])
def test_state_that_a_module_keeps_for_itself(size):
    model = Accumulator(size)
    with tracemodel.trace() as run:
        outputs = [model(torch.randn(size)) for _ in range(3)]
    total, last = model.total.clone(), model.last
    assert same([call.replay() for call in run.calls], outputs)
    assert same(model.total, total)
    assert (model.count, len(model.history), model.last is last) == (3, 3, True)


def test_refuses_state_that_was_too_large_to_keep():
    run, _ = traced(Accumulator(40_000), torch.ones(()), memory="200kB")
    with pytest.raises(ReplayError, match=r"state total cannot be restored.*larger memory"):
        run.calls[0].replay()


def test_random_numbers_of_numpy_python_and_a_generator():
    class Noise(nn.Module):
        def forward(self, x, generator):
            return x + torch.rand(3, generator=generator) + np.random.randn() + random.random()

    run, output = traced(Noise(), torch.zeros(3), torch.Generator().manual_seed(5))
    assert same(run.calls[0].replay(), output)
    assert same(run.calls[0].replay(), output)


def test_overrides_by_name():
    model = models.llama(2)
    run, _ = traced(model, models.tokens())
    x, layer = torch.randn(2, 3, 32), model.model.layers[1]
    assert same(run["model.layers.1.mlp"].replay(x=x), layer.mlp(x))
    ids = models.tokens(4)
    assert same(run[""].replay(input_ids=ids, labels=ids), model(ids, labels=ids))
    call = run["model.layers.1"]
    cos, sin = (call.inputs[f"position_embeddings.{n}"].materialize() for n in (0, 1))
    halved = call.replay(**{"position_embeddings.0": cos / 2})
    assert same(halved, call.replay(position_embeddings=(cos / 2, sin)))
    assert not same(halved, call.replay())


@pytest.mark.parametrize("name", ["hiden_states", "position_embeddings.7", "hidden_states.x"])
def test_an_unknown_override_is_refused_although_forward_takes_any_keyword(name):
    run, _ = traced(models.llama(1), models.tokens())
    with pytest.raises(ReplayError, match=r"no input.*Did you mean"):
        run["model.layers.0"].replay(**{name: torch.ones(1)})


def test_another_module_in_its_place():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.5)).eval(), torch.randn(2, 4)
    run, _ = traced(model, x)
    other = nn.Sequential(nn.Dropout(0.9), nn.Tanh())
    assert same(run["1"].replay(other), model[0](x).tanh())
    assert other[0].training
    assert same(run["1"].replay(module=torch.sin), model[0](x).sin())


def test_a_submodule_that_was_replaced_since():
    model, x = models.mlp(), torch.randn(2, 8)
    run, _ = traced(model, x)
    model[1] = nn.Tanh()
    assert same(run["1"].replay(), model[0](x).tanh())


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


def test_a_crash_is_raised_again_and_an_override_mends_it():
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(4, 2))
    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        model(torch.randn(1, 4))
    for call in (run[""], run["1"]):
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            call.replay()
    assert same(run["1"].replay(input=torch.ones(4)), model[1](torch.ones(4)))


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


def test_a_loaded_trace_needs_a_module(tmp_path):
    model = models.llama(1, attention_dropout=0.5)
    with hooked(model) as expected, tracemodel.trace() as run, torch.autocast("cpu"):
        model(models.tokens(), use_cache=False)
        model(models.tokens(), use_cache=True)
        model.train()(models.tokens(), use_cache=False)
    loaded, layer = tracemodel.load(run.save(tmp_path / "run")), model.model.layers[0]
    call = loaded["model.layers.0"]
    for action in (call.replay, call.zoom, call.program):
        with pytest.raises(ReplayError, match="needs the live model"):
            action()
    assert same(call.replay(module=layer), expected[call.path][0])
    with pytest.raises(ReplayError, match=r"argument \w+ \(DynamicCache"):
        loaded[call.path, 1].replay(module=layer)
    with pytest.raises(ReplayError, match="draws random numbers"):
        loaded[call.path, 2].replay(module=layer)


def test_refuses_state_that_outgrew_its_snapshots():
    model = Accumulator(1)
    with tracemodel.trace(keep="inputs") as run:
        outputs = [model(torch.ones(1))]
        model.history += list(torch.ones(600, 1))
        model(torch.ones(1))
    assert same(run.calls[0].replay(), outputs[0])
    with pytest.raises(ReplayError, match="state history cannot be restored"):
        run.calls[1].replay()


def test_with_the_cpu_standing_in_for_an_accelerator(monkeypatch):
    monkeypatch.setattr(on_device, "is_remote", lambda tensor: tensor.is_cpu)
    model, counter = models.llama(1), Accumulator(4)
    with hooked(model) as expected, tracemodel.trace(keep="inputs") as run:
        outputs = [counter(torch.randn(4)) for _ in range(3)]
        generate(model, steps=12)
    assert same([call.replay() for call in run.calls[:3]], outputs)
    call = run["model.layers.0", 11]
    assert same([call.replay(), call.output.materialize()], [expected[call.path][11]] * 2)
    cache_bytes = 2 * 17 * 16 * 4
    assert run._log.store.memory_bytes < 2 * cache_bytes


def test_a_loaded_trace_gives_back_plain_arguments(tmp_path):
    plain = [
        -float("inf"),
        torch.float16,
        torch.device("cpu"),
        torch.Size([2]),
        ...,
        {"a": (1, "b")},
    ]
    with tracemodel.trace() as run:
        nn.Identity()(plain)
    call = tracemodel.load(run.save(tmp_path / "run")).calls[0]
    assert call.replay(module=nn.Identity()) == plain
