"""`Trace.check()` finds planted faults where they were planted, and is quiet on look-alikes."""

import math
import os
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracemodel
from tests import models
from tests.models import Apply
from tests.replay.oracle import same
from tracemodel.experiments.locate import relative_error
from tracemodel.replay.verify import is_rounded

IDS = models.tokens(7, batch=3)
RIGHT = (torch.arange(7) < torch.tensor([[7], [5], [3]])).long()
LEFT = RIGHT.flip(1)
DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["f32", "bf16"])


def checked(model, *args, names=(), **kwargs):
    with tracemodel.trace() as run:
        model(*args, **kwargs)
    return run.check(*names)


def generated(model, *names, ids=IDS, **options):
    with tracemodel.trace() as run:
        model.generate(ids, max_new_tokens=3, min_new_tokens=3, **options)
    return run.check(*names)


def assert_found(report, kind, path, words):
    assert [(finding.kind, finding.call.path) for finding in report.findings] == [(kind, path)]
    assert words in report.verdict
    with pytest.raises(AssertionError, match=words):
        report.assert_ok()


def planted(model, path, change):
    """`change` gets the module's own `forward`, and then its arguments."""
    module = model.get_submodule(path)
    forward = module.forward
    module.forward = lambda *args, **kwargs: change(forward, *args, **kwargs)
    return model


def mixtral():
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"num_hidden_layers": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(**sizes, **models.WIDTHS)).eval()


class Model(nn.Module):
    """Layers, and a function of them and the inputs."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, x, **others):
        return self.function(self, x, **others)


HEALTHY = {
    "llama": lambda: (models.llama(1), {"attention_mask": LEFT}, "batch causal padding"),
    "bert": lambda: (models.bert(1).train(), {"attention_mask": RIGHT}, "batch padding"),
    "t5": lambda: (
        models.t5(1),
        {"attention_mask": RIGHT, "decoder_input_ids": IDS},
        "batch causal padding",
    ),
    "vit": lambda: (models.vit(), None, "batch"),
    "resnet": lambda: (models.resnet().train(), None, "batch"),
    "lstm": lambda: (models.Tagger(dropout=0.3), {}, "batch causal"),
    "experts": lambda: (mixtral(), {"attention_mask": RIGHT}, "batch causal padding"),
}


@DTYPES
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_models_pass_what_applies_to_them(name, dtype):
    model, others, expected = HEALTHY[name]()
    first = models.images(3).to(dtype) if others is None else IDS
    report = checked(model.to(dtype), first, **others or {})
    report.assert_ok()
    assert report.passed == [*expected.split(), "determinism"]
    assert len(report.passed) + len(report.skipped) == 5
    assert all(f"because {reason}" in report.verdict for reason in report.skipped.values())


def test_a_weak_leak_is_found_behind_batch_norm_in_half_precision():
    path = "resnet.encoder.stages.1.layers.0"
    model = planted(models.resnet().train(), path, lambda run, x: run(x - 0.002 * x.mean(0)))
    report = checked(model.bfloat16(), models.images(3).bfloat16(), names=["batch"])
    assert_found(report, "batch", path, "mean runs over the samples")


def test_a_leak_in_a_weak_branch_is_told_from_rounding():
    def model(function):
        return Model(lambda m, x: x + 1e-2 * m.branch(x), branch=Apply(function))

    x = torch.randn(3, 7, 16)
    report = checked(model(lambda x: x + 1e-3 * x.mean(0)), x, names=["batch"])
    assert_found(report, "batch", "branch", "mean")

    def by_fourier(x):
        spectra = torch.fft.rfft(x, 14, 1) * torch.fft.rfft(torch.ones(7), 14)[:, None]
        return torch.fft.irfft(spectra, 14, 1)[:, :7] + (x - x.max()).softmax(-1)

    checked(model(by_fourier), x, names=["batch", "causal"]).assert_ok()


def test_leaks_in_transformers_are_located():
    llama = models.llama(3)
    llama.model.layers[1].self_attn.is_causal = False
    assert_found(checked(llama, IDS), "causal", "model.layers.1.self_attn", "neither a mask")

    path = "encoder.layer.1.attention.self"
    bert = planted(models.bert(2), path, lambda run, x, **rest: run(x))
    report = checked(bert, IDS, attention_mask=RIGHT, names=["padding"])
    assert_found(report, "padding", path, "attention_mask is ignored")

    path = "model.layers.1.mlp"
    experts = planted(mixtral(), path, lambda run, x: run(x + x.roll(1, 0) / 10))
    assert_found(checked(experts, IDS, names=["batch"]), "batch", path, "roll")

    report = checked(models.gpt2(1), IDS, attention_mask=LEFT, names=["padding"])
    assert_found(report, "padding", "transformer", "Pass position_ids")


@DTYPES
def test_a_cache_is_compared_with_a_run_without_it(dtype):
    model, path = models.llama(1).to(dtype), "model.rotary_emb"
    report = generated(model, "causal", attention_mask=LEFT)
    assert report.passed == ["causal"]
    assert "steps 0 to 2 with the cache" in str(report)
    assert "beam search" in generated(model, "causal", ids=IDS[:1], num_beams=4).verdict
    planted(model, path, lambda run, x, position_ids: run(x, position_ids - position_ids.min()))
    report = generated(model, "causal", ids=IDS[:1])
    assert_found(report, "causal", path, "at step 1")


def test_an_encoder_is_not_blamed_within_generate():
    report = generated(models.t5(1), "causal")
    assert (report.findings, report.passed) == ([], ["causal"])
    assert "as an encoder does" in report.verdict


class Attention(nn.Module):
    def __init__(self, reach=0, is_causal=None):
        super().__init__()
        self.embed, self.qkv = nn.Embedding(100, 8), nn.Linear(8, 24)
        self.reach, self.is_causal = reach, is_causal

    def forward(self, ids, earlier=None):
        q, k, v = self.qkv(self.embed(ids)).chunk(3, -1)
        k, v = (torch.cat([earlier[0], k], 1), torch.cat([earlier[1], v], 1)) if earlier else (k, v)
        if self.is_causal:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True), (k, v)
        seen = torch.ones(q.shape[1], k.shape[1]).tril(k.shape[1] - q.shape[1] + self.reach)
        return (q @ k.mT).masked_fill(seen == 0, -math.inf).softmax(-1) @ v, (k, v)


def test_attention_by_hand():
    def decoded(model):
        with tracemodel.trace() as run:
            earlier = model(IDS[:, :4])[1]
            for position in range(4, 7):
                earlier = model(IDS[:, position : position + 1], earlier)[1]
        return run.check()

    assert decoded(Attention()).passed == ["batch", "causal", "determinism"]
    assert_found(decoded(Attention(is_causal=True)), "causal", "", "1 query and 5 keys")
    assert_found(checked(Attention(reach=1), IDS), "causal", "", "before the softmax")


class Keeping(nn.Module):
    """It keeps its cache itself, beside a table of positions that is called one too."""

    def __init__(self, counts_on):
        super().__init__()
        self.embed, self.counts_on, self.position_cache = nn.Embedding(100, 8), counts_on, None
        self.register_buffer("kv_cache", torch.zeros(3, 9, 8))

    def forward(self, ids, start_pos=None):
        if self.position_cache is None:
            self.position_cache = torch.arange(9.0)[:, None].sin()
        first, length = start_pos or 0, ids.shape[1]
        h = keys = self.embed(ids) + self.position_cache[first * self.counts_on :][:length]
        if start_pos is not None:
            self.kv_cache[:, first : first + length] = h
            keys = self.kv_cache[:, : first + length]
        return F.scaled_dot_product_attention(h, keys, keys, is_causal=length > 1)


@torch.no_grad()
def test_a_cache_that_the_model_keeps():
    def decoded(model, spans):
        with tracemodel.trace() as run:
            for start, end in spans:
                model(IDS[:, start:end], start)
        return run.check("causal")

    twice = [(0, 2), (2, 3), (0, 4), (4, 5), (5, 6)]
    assert "steps 2 to 4 with the cache" in str(decoded(Keeping(True), twice))
    assert_found(decoded(Keeping(False), twice), "causal", "", "go on from the cache's length")
    for unrelated in ([(0, 5), (0, 3)], [(None, 5), (None, 1)]):
        assert not decoded(Keeping(True), unrelated).findings


def test_a_recurrent_model_may_take_time_first():
    def packed(m, x, lengths):
        sequence = nn.utils.rnn.pack_padded_sequence(x, lengths)
        return nn.utils.rnn.pad_packed_sequence(m.gru(sequence)[0], total_length=len(x))[0]

    x, gru = torch.randn(7, 3, 4), nn.GRU(4, 4)
    report = checked(Model(packed, gru=gru), x, lengths=RIGHT.sum(1))
    assert not report.findings and "3 samples along axis 1" in str(report)
    tagger = Model(lambda m, x: m.gru(x)[0], gru=gru)
    report = checked(tagger, x)
    assert report.passed == ["determinism"] and not report.findings
    assert "batch_first=False" in report.skipped["batch"]
    assert_found(checked(tagger, x, names=["batch"]), "batch", "gru", "batch_first=False")


def test_the_batch_axis_is_told_or_the_check_is_skipped():
    x, lstm = torch.randn(5, 3, 4), nn.LSTM(4, 4)
    wrong = Model(lambda m, x: m.lstm(x)[0][:, -1], lstm=lstm)
    assert_found(checked(wrong, x), "batch", "lstm", "batch_first=False")
    for time_major in (
        lstm,
        Model(lambda m, x: m.lstm(x)[0][-1], lstm=lstm),
        Model(lambda m, x: m.lstm(x, (torch.zeros(1, 3, 4),) * 2)[0], lstm=lstm),
    ):
        assert "3 samples along axis 1" in str(checked(time_major, x))
    graph = Model(lambda m, x, edges: m.a(edges @ x), a=nn.Linear(4, 4))
    cells = Model(lambda m, x: torch.stack([m.a(row) for row in x]).cumsum(0), a=nn.Linear(4, 4))
    for report, reason in [
        (checked(graph, x[:, 0], edges=torch.rand(5, 5), names=["batch"]), "graph's nodes"),
        (checked(cells, x, names=["batch"]), "steps in time"),
        (checked(nn.Conv1d(5, 5, 1), x[:, 0], names=["batch"]), "no batch axis"),
        (checked(nn.Linear(4, 4), x[:1], names=["batch"]), "one sample"),
        (checked(Apply(torch.zeros_like), x, names=["batch"]), "changed no result"),
        (checked(Apply(lambda x: x * math.nan), x, names=["batch"]), "nothing but NaN"),
    ]:
        assert reason in report.skipped["batch"]
        assert report.verdict.startswith("Nothing was checked")
        with pytest.raises(AssertionError, match=reason):
            report.assert_ok()


def test_a_mask_that_reaches_the_wrong_sample_is_found():
    def attend(m, x, mask):
        return m.attn(x, x, x, attn_mask=(mask == 0)[:, None].repeat(2, 7, 1))[0]

    model = Model(attend, attn=nn.MultiheadAttention(4, 2, batch_first=True))
    report = checked(model, torch.randn(3, 7, 4), mask=RIGHT, names=["batch"])
    assert "change places" in report.findings[0].message


def test_padding_is_read_from_masks_and_lengths():
    def packed(m, x, lengths):
        sequences = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True)
        return m.gru(sequences)[1][-1]

    x, gru, lengths = torch.randn(3, 7, 4), nn.GRU(4, 4, batch_first=True), RIGHT.sum(1)
    assert checked(Model(packed, gru=gru), x, lengths=lengths).passed[:2] == ["batch", "padding"]
    last = Model(lambda m, x, lengths: m.gru(x)[0][:, -1], gru=gru)
    assert_found(checked(last, x, lengths=lengths), "padding", "", "fixed position")
    diluted = Model(lambda m, x, pad: (x * ~pad[..., None]).mean(1))
    report = checked(diluted, x, pad=RIGHT == 0)
    assert_found(report, "padding", "", "mean runs over the padding")
    assert "positions are added" in report.findings[0].message
    unclear = checked(diluted, x[1:], pad=RIGHT[1:] == 0)
    assert "which value of pad" in unclear.skipped["padding"]


def test_look_alikes_of_leaks():
    """As many classes as positions, a mask that is passed twice, and a scripted BatchNorm."""
    x, pad = torch.randn(3, 7, 4), RIGHT == 0
    gru = nn.GRU(4, 4, batch_first=True)
    classifier = Model(lambda m, x: m.head(m.gru(x)[1][0]), gru=gru, head=nn.Linear(4, 7))
    checked(classifier, x, names=["causal"]).assert_ok()
    masks = {"src_key_padding_mask": pad, "memory_key_padding_mask": pad.clone()}
    masks["tgt_mask"] = nn.Transformer.generate_square_subsequent_mask(5)
    report = checked(
        nn.Transformer(4, 2, 1, 1, 4), x.transpose(0, 1), torch.randn(5, 3, 4), **masks
    )
    assert report.passed == ["batch", "causal", "padding", "determinism"]
    assert "batch" in checked(torch.jit.script(nn.Sequential(nn.BatchNorm1d(7))), x).passed


@pytest.mark.parametrize("autocasts", [False, True])
def test_half_precision_within_a_float32_model_is_no_fault(autocasts):
    def project(m, x, mask):
        # As a kernel that rounds otherwise at another length.
        x = x * (1 + 2e-5 * x.shape[1])
        with torch.autocast("cpu", torch.bfloat16, enabled=autocasts):
            return m.a(x if autocasts else x.bfloat16().float()).float()

    report = checked(Model(project, a=nn.Linear(64, 64)), torch.randn(3, 7, 64), mask=RIGHT)
    assert report.passed == ["batch", "causal", "padding", "determinism"]


def test_a_convolution_is_causal_if_asked():
    centred = nn.Sequential(nn.Conv1d(4, 4, 1), nn.Conv1d(4, 4, 3, padding=1))
    x = torch.randn(2, 4, 9)
    assert "as an encoder does" in checked(centred, x).skipped["causal"]
    assert_found(checked(centred, x, names=["causal"]), "causal", "1", "on the left")
    shifted = nn.Sequential(nn.ConstantPad1d((2, 0), 0), nn.Conv1d(4, 4, 3))
    assert "causal" in checked(shifted, x).passed


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("average", torch.zeros(()))

    def forward(self, x):
        return x - self.average.add_(1)


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (Apply(lambda x: F.dropout(x, 0.5)), "F.dropout has training=True"),
        (Apply(lambda x: x + 1e-6 * torch.randn_like(x)), "randn_like draws"),
        (Apply(lambda x: x * random.random()), "Python's random"),
        (Apply(lambda x: x + int.from_bytes(os.urandom(2), "big")), "add"),
        (Drifting(), "changes 1.average"),
    ],
)
def test_what_differs_from_run_to_run(layer, words):
    model = nn.Sequential(nn.Linear(4, 8), layer, nn.Dropout(), nn.Linear(8, 2))
    assert_found(checked(model, torch.randn(3, 4)), "determinism", "1", words)


def test_a_layer_left_in_training_mode():
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout()).eval()
    model[1].train()
    assert_found(checked(model, torch.randn(3, 4)), "determinism", "1", "in training mode")


def function(forward, backward):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(ctx.saved_tensors[0], gradient)

    return Custom.apply


def quantized(x):
    scale = x.abs().max() / 127
    return (x / scale).round() * scale


@DTYPES
@pytest.mark.parametrize(
    ("forward", "backward", "outcome"),
    [
        (torch.tanh, lambda x, g: g * (1 - x.tanh() ** 2), "passed"),
        (torch.relu, lambda x, g: g * (x > 0), "passed"),
        (lambda x: x.float().sin().to(x.dtype), lambda x, g: g * x.cos(), "passed"),
        (lambda x: F.dropout(x) * 0 + x * 2, lambda x, g: g * 2, "passed"),
        (torch.tanh, lambda x, g: g * (1 - x.tanh()), "failed"),
        (torch.relu, lambda x, g: g, "failed"),
        (F.leaky_relu, lambda x, g: g * (x > 0), "failed"),
        (F.hardtanh, lambda x, g: g * (x.abs() < 1), "passed"),
        (torch.exp, lambda x, g: 1.05 * g * x.exp(), "failed"),
        (torch.exp, lambda x, g: None, "failed"),
        (torch.reciprocal, lambda x, g: g / x**2, "failed"),
        (lambda x: x.softmax(-1), lambda x, g: g * x.softmax(-1) * (1 - x.softmax(-1)), "failed"),
        (torch.round, lambda x, g: g, "straight-through"),
        (torch.sign, lambda x, g: g * (x.abs() < 1), "straight-through"),
        (quantized, lambda x, g: g, "straight-through"),
        (torch.clone, lambda x, g: -g, "alter the gradient"),
    ],
)
def test_custom_backward_passes(forward, backward, outcome, dtype):
    model = nn.Sequential(nn.Linear(4, 16), Apply(function(forward, backward)), nn.Linear(16, 2))
    model.to(dtype)
    with torch.inference_mode(dtype == torch.bfloat16):
        report = checked(model, torch.randn(5, 4).to(dtype), names=["gradients"])
    if outcome == "failed":
        assert_found(report, "gradients", "1", "backward pass of Custom")
    elif outcome == "passed":
        assert report.passed == ["gradients"]
    else:
        assert outcome in report.skipped["gradients"]


def test_compile_is_narrowed_to_a_module_and_leaves_no_trace():
    def apart(x):
        torch._dynamo.graph_break()
        return x + torch.compiler.is_compiling()

    inner = nn.Sequential(nn.Tanh(), Apply(apart))
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), inner), torch.randn(3, 4)
    entries = torch._C._dynamo.eval_frame._debug_get_cache_entry_list
    with tracemodel.trace() as faulty:
        model(x)
    with tracemodel.trace() as healthy:
        model[0](x)
    assert "compile" not in str(faulty.check())
    counters = str(torch._dynamo.utils.counters)
    with torch.compiler.set_stance(force_backend="eager"):
        assert_found(faulty.check("compile"), "compile", "2.1", "changes the result")
        assert healthy.check("compile").passed == ["compile"]
    assert (entries(apart.__code__), str(torch._dynamo.utils.counters)) == ([], counters)
    with torch.compiler.set_stance("force_eager"):
        assert "turned off" in healthy.check("compile").skipped["compile"]


@pytest.mark.parametrize("interrupt_at", [None, 2, 4, 9, 12, 16])
def test_all_is_left_as_found(interrupt_at):
    def countdown(x):
        if next(remaining) == 0:
            raise KeyboardInterrupt
        return x

    custom = Apply(function(lambda x: countdown(x) * 2, lambda x, g: g * 2))
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), custom).bfloat16()
    remaining, seen = iter(range(1, 99)), []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    with tracemodel.trace() as run:
        model(torch.randn(3, 4).bfloat16()).sum().backward()

    def world():
        tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters())]
        return [tensor.clone() for tensor in tensors], torch.get_rng_state()

    before, remaining = world(), iter(range(1 - (interrupt_at or -1), 999))
    if interrupt_at:
        with pytest.raises(KeyboardInterrupt):
            run.check()
    else:
        assert run.check().passed == ["batch", "determinism", "gradients"]
    assert same(world(), before)
    assert all(module.training for module in model.modules())
    assert seen == [1]
    assert "apply" not in vars(torch.autograd.Function.__base__)
    assert torch.is_grad_enabled()
    assert not torch._C._len_torch_function_stack()


def test_a_weight_that_only_a_check_writes_to_is_put_back():
    def clip(m, x):
        if not x.equal(recorded):
            m.a.weight.data.clamp_(-0.01, 0.01)
        return m.a(x)

    model, recorded = Model(clip, a=nn.Linear(4, 4)), torch.randn(3, 4)
    before = model.a.weight.clone()
    assert checked(model, recorded, names=["batch"]).findings
    assert same(model.a.weight, before)


def test_steps_and_refusals():
    def train():
        model = nn.Sequential(nn.Linear(4, 4), Apply(lambda x: x.cumsum(0) if len(x) > 2 else x))
        nn.MSELoss()(model(torch.randn(3, 4)), torch.ones(3, 4))
        nn.MSELoss()(model(torch.randn(2, 4)), torch.ones(2, 4))
        model[0](torch.randn(2, 4))

    with tracemodel.trace() as run:
        train()
    run.check().assert_ok()
    assert_found(run.check(step=0), "batch", "1", "cumsum")
    with pytest.raises(ValueError, match="Did you mean 'causal'"):
        run.check("casual")
    with pytest.raises(ValueError, match="Step 9 was not recorded"):
        run.check(step=9)
    model = models.mlp()
    with tracemodel.trace(include="2") as run:
        model(torch.randn(2, 8))
    assert "batch" in run.check().passed
    model[0].weight.data *= 2
    with pytest.raises(tracemodel.ReplayError, match="no longer runs as it was recorded"):
        run.check()


@pytest.mark.parametrize("fill", [-9984, -1e4, -1e9])
def test_a_mask_hides_no_error(fill):
    # bfloat16 rounds -10,000 to the first.
    scores, other = (torch.tensor([1, 1, last, fill], dtype=torch.bfloat16) for last in (1, 2))
    assert relative_error(scores, other) == pytest.approx(3**-0.5)
    assert not is_rounded(other, scores)
