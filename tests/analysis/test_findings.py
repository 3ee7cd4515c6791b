"""Planted faults are blamed on the right call, and healthy models on nothing."""

import math
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import tracemodel
from tests import models
from tests.models import Apply, images, tokens

X = torch.linspace(-1, 1, 16).reshape(2, 8)


def around(middle):
    torch.manual_seed(0)
    middle = middle if isinstance(middle, nn.Module) else Apply(middle)
    return nn.Sequential(nn.Linear(8, 8), middle, nn.Linear(8, 8), nn.LayerNorm(8))


def edited(model, path, edit):
    with torch.no_grad():
        edit(model.get_submodule(path))
    return model


def overflow(mlp):
    mlp.gate_proj.weight *= 3000
    mlp.up_proj.weight *= 3000


def spoil(module):
    next(module.parameters()).view(-1)[0] = math.nan


class Attention(nn.Module):
    def __init__(self, softmax=None):
        super().__init__()
        self.query, self.softmax = nn.Linear(8, 8), softmax

    def forward(self, x, mask):
        scores = self.query(x) @ x.T + mask
        weights = scores.softmax(-1) if self.softmax is None else self.softmax(scores)
        return weights @ x


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.narrow = nn.Linear(8, 5)

    def forward(self, x):
        update = self.narrow(x)
        return x + update


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.power = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        return x * self.power.sqrt()


FULLY_MASKED = torch.tensor([[0, -math.inf], [-math.inf, -math.inf]])
CONVOLUTION = "resnet.encoder.stages.1.layers.0.layer.1.convolution"
NORM = "resnet.encoder.stages.0.layers.1.layer.0.normalization"
DECODER_WO = "decoder.block.1.layer.2.DenseReluDense.wo"


def forward(*inputs):
    return lambda model: model(*inputs)


def backward(batch):
    return lambda model: model(batch).square().sum().backward()


def generate(model):
    model.generate(tokens(), max_new_tokens=3, min_new_tokens=3)


def translate(model):
    model(tokens(), labels=tokens()).loss.backward()


@dataclass
class Fault:
    build: object
    work: object
    kind: str
    path: str
    words: str
    """In the verdict of a trace of modules."""
    line: str
    """On the blamed operator's stack."""


# fmt: off
FAULTS = {
    "half overflow between children": Fault(
        lambda: edited(models.llama().half(), "model.layers.2.mlp", overflow), generate,
        "nonfinite", "model.layers.2.mlp", "after up_proj and before down_proj", "self.act_fn("),
    "half overflow in a layer": Fault(
        lambda: edited(around(lambda x: x + 9), "2", lambda m: m.weight.fill_(-6e4)).half(),
        forward(X.half()), "nonfinite", "2", "-Inf first appears", "F.linear("),
    "bad weight, spread by the cache": Fault(
        lambda: edited(models.gpt2(), "transformer.h.1.attn.c_attn", spoil), generate,
        "nonfinite", "transformer.h.1.attn.c_attn", "bad weight", "torch.addmm("),
    "bad weight in a CNN": Fault(
        lambda: edited(models.resnet(), CONVOLUTION, spoil), forward(images()),
        "nonfinite", CONVOLUTION, "convolution.weight", "F.conv2d("),
    "negative running variance": Fault(
        lambda: edited(models.resnet(), NORM, lambda m: m.running_var.fill_(-1)),
        forward(images()), "nonfinite", NORM, "NaN first appears", "F.batch_norm("),
    "bad weight in an LSTM": Fault(
        lambda: edited(models.Tagger(), "lstm", spoil), backward(tokens()),
        "nonfinite", "lstm", "lstm.weight_ih_l0", "_VF.lstm("),
    "bad weight in a decoder": Fault(
        lambda: edited(models.t5(), DECODER_WO, spoil), translate,
        "nonfinite", DECODER_WO, "bad weight", "F.linear("),
    "bad weight of a child that is never called": Fault(
        lambda: edited(nn.TransformerEncoderLayer(8, 2, 16), "self_attn.out_proj", spoil),
        forward(X), "nonfinite", "self_attn", "out_proj.weight", "multi_head_attention_forward"),
    "negative overflow that a ReLU hides": Fault(
        lambda: edited(models.mlp(), "0", lambda m: m.weight.fill_(-6e4)).half(),
        forward(X.half() + 9), "nonfinite", "0", "-Inf first appears", "F.linear("),
    "weight of -inf": Fault(
        lambda: edited(models.mlp(), "0", lambda m: m.bias[0].fill_(-math.inf)), forward(X),
        "nonfinite", "0", "bad weight: 0.bias", "F.linear("),
    "negative overflow in the user's code": Fault(
        lambda: nn.Sequential(Apply(lambda x: x * -6e4), nn.Tanh()), forward(X.half() + 1),
        "nonfinite", "0", "-Inf first appears", "x * -6e4"),
    "log of a one-hot, which looks like a mask": Fault(
        lambda: around(lambda x: torch.eye(8).log()), forward(X),
        "nonfinite", "1", "-Inf first appears", "eye(8).log()"),
    "log of a negative": Fault(
        lambda: around(lambda x: torch.log(x)), forward(X),
        "nonfinite", "1", "NaN first appears", "torch.log(x)"),
    "log of zero, NaN only later": Fault(
        lambda: around(lambda x: x.relu().log()), forward(X),
        "nonfinite", "1", "-Inf first appears", "x.relu().log()"),
    "log of zero as the result": Fault(
        lambda: nn.Sequential(nn.ReLU(), Apply(lambda x: x.log())), forward(X * 3),
        "nonfinite", "1", "-Inf first appears", "x.log()"),
    "division by zero": Fault(
        lambda: around(lambda x: 1 / x.relu()), forward(X),
        "nonfinite", "1", "Inf first appears", "1 / x.relu()"),
    "fully masked row": Fault(
        Attention, forward(X, FULLY_MASKED), "nonfinite", "", "fully masked", "scores.softmax"),
    "fully masked row in a child": Fault(
        lambda: Attention(nn.Softmax(-1)), forward(X, FULLY_MASKED),
        "nonfinite", "softmax", "fully masked", "F.softmax("),
    "sqrt at zero": Fault(
        lambda: around(lambda x: (x * 0).sqrt()), backward(X),
        "nonfinite_grad", "1", "at sqrt", "(x * 0).sqrt()"),
    "sqrt after a ReLU, which then drops the Inf": Fault(
        lambda: around(nn.Sequential(nn.ReLU(), Apply(lambda x: x.sqrt()))), backward(X),
        "nonfinite_grad", "1.1", "Inf first appears in the backward pass", "x.sqrt()"),
    "sqrt of a zero weight": Fault(
        lambda: around(Scale()), backward(X), "nonfinite_grad", "1", "at sqrt", "power.sqrt()"),
    "NaN hidden by where": Fault(
        lambda: around(lambda x: torch.where(x > 0, x.sqrt(), x)), backward(X),
        "nonfinite_grad", "1", "backward pass", "x.sqrt()"),
    "backward fault deep in a transformer": Fault(
        lambda: edited(models.llama(), "model.layers.1.mlp",
                       lambda m: setattr(m, "act_fn", Apply(lambda x: (x - x).pow(0.5)))),
        translate, "nonfinite_grad", "model.layers.1.mlp.act_fn", "at pow", "pow(0.5)"),
    "dtype mismatch": Fault(
        lambda: edited(models.llama(), "model.layers.2.mlp.down_proj", nn.Module.half),
        forward(tokens()), "exception", "model.layers.2.mlp.down_proj",
        "input is cpu f32[1, 6, 48] but weight is cpu f16[32, 48]", "F.linear("),
    "device mismatch": Fault(
        lambda: edited(models.llama(), "model.layers.3.input_layernorm", lambda m: m.to("meta")),
        forward(tokens()), "exception", "model.layers.3.input_layernorm",
        "self.weight is meta f32[32] but hidden_states is cpu f32[1, 6, 32]", "self.weight *"),
    "shape mismatch": Fault(
        lambda: around(nn.Linear(7, 8)), forward(X), "exception", "1",
        "input is cpu f32[2, 8] but weight is cpu f32[8, 7]", "F.linear("),
    "wrong channels": Fault(
        lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(5, 4, 3)), forward(images()),
        "exception", "1", "input is cpu f32[2, 4, 30, 30] but weight is", "F.conv2d("),
    "one of several tensors does not fit": Fault(
        lambda: around(lambda x: torch.cat([x, x[:, :3], x[:1]], 1)), forward(X),
        "exception", "1", "Sizes of tensors must match", "torch.cat("),
    "index out of range": Fault(
        models.Tagger, forward(torch.tensor([[4, 123]])), "exception", "embed",
        "index 123 but weight is cpu f32[100, 16]", "F.embedding("),
    "operator between modules": Fault(
        lambda: around(Skip()), forward(X), "exception", "1",
        "after narrow: x is cpu f32[2, 8] but update is cpu f32[2, 5]", "x + update"),
    "dtype mismatch in an encoder-decoder": Fault(
        lambda: edited(models.t5(), "decoder.block.0.layer.1.EncDecAttention.k", nn.Module.double),
        generate, "exception", "decoder.block.0.layer.1.EncDecAttention.k", "f64", "F.linear("),
}
# fmt: on


def traced(model, work, **options):
    with suppress(RuntimeError, IndexError), tracemodel.trace(**options) as run:
        work(model)
    assert run.notices == []
    return run


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize("ops", [False, True])
def test_planted_fault(fault, ops):
    run = traced(fault.build(), fault.work, ops=ops)
    assert [(one.kind, one.call.path) for one in run.findings] == [(fault.kind, fault.path)]
    call = run.findings[0].call
    assert run.verdict in run.findings[0].message
    assert run.verdict in str(run)
    if ops:
        assert call.kind == "op"
        assert fault.line in call.stack[0].code
    else:
        assert fault.words in run.verdict


def padded(model):
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1] * 6])
    model(tokens(batch=2), attention_mask=mask)


def sample(model):
    options = {"top_k": 5, "top_p": 0.8, "no_repeat_ngram_size": 2, "suppress_tokens": [7]}
    model.generate(tokens(), do_sample=True, max_new_tokens=3, min_new_tokens=3, **options)


def beam_search(model):
    model.generate(tokens(), num_beams=2, max_new_tokens=3, min_new_tokens=3)


def causal(model):
    model(X, X, tgt_mask=nn.Transformer.generate_square_subsequent_mask(2)).sum().backward()


class MaskedLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.normalize = nn.Linear(8, 8), nn.LogSoftmax(-1)

    def forward(self, x):
        logits = self.head(x)
        logits[:, 0] = float("-inf")
        return self.normalize(logits.masked_fill(x > 0.9, -torch.inf))


class BufferMask(nn.Linear):
    def __init__(self):
        super().__init__(8, 3)
        self.register_buffer("allowed", torch.tensor([0, -math.inf, 0]))

    def forward(self, x):
        return super().forward(x) + self.allowed


def fill_a_table(model):
    torch.full((3, 2, 2), math.nan)[0] = model(X)


def entropy(model):
    probabilities = model(X).exp()
    (probabilities * probabilities.log()).nan_to_num().sum()


HEALTHY = {
    "llama sampling": (models.llama, sample),
    "llama half, eager, padded": (lambda: models.llama(attn_implementation="eager").half(), padded),
    "llama bfloat16, beams": (lambda: models.llama().bfloat16(), beam_search),
    "gpt2 half, sampling": (lambda: models.gpt2(attn_implementation="eager").half(), sample),
    "bert padded": (models.bert, padded),
    "t5 half, sampling": (lambda: models.t5().half(), sample),
    "t5 training": (lambda: models.t5().train(), translate),
    "resnet": (lambda: models.resnet().train(), lambda m: m(images()).logits.sum().backward()),
    "vit": (models.vit, forward(images())),
    "lstm": (models.Tagger, backward(tokens())),
    "gru": (lambda: nn.GRU(8, 8), forward(X)),
    "torch's transformer": (lambda: nn.Transformer(8, 2, 1, 1, 16), causal),
    "additive mask": (Attention, forward(X, torch.tensor([[0, -math.inf], [0, 0]]))),
    "mask in a buffer": (BufferMask, forward(X)),
    "NaN as a placeholder": (models.mlp, fill_a_table),
    "masked logits": (MaskedLogits, entropy),
    "NaN that is dropped": (lambda: around(lambda x: x.log().nan_to_num()), forward(X)),
    "masked minimum": (
        lambda: around(
            lambda x: x + x.masked_fill(x > 5, math.inf).masked_fill(X > 0.9, math.inf).amin()
        ),
        forward(X),
    ),
}


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize(("build", "work"), HEALTHY.values(), ids=HEALTHY)
@pytest.mark.parametrize("ops", [False, True])
def test_healthy_model(build, work, ops):
    model = build()
    with tracemodel.trace(ops=ops, stop_on_nan=True) as run:
        work(model)
    assert (run.findings, run.notices) == ([], [])
    assert run.verdict.startswith("No problem found")


@pytest.mark.parametrize("ops", [False, True])
def test_bad_input(ops):
    run = traced(models.mlp(), forward(X.log()), ops=ops)
    assert [one.call.path for one in run.findings] == [""]
    assert "already in the input" in run.verdict


def test_overflow_gives_the_range_and_the_limit():
    fault = FAULTS["half overflow between children"]
    (finding,) = traced(fault.build(), fault.work).findings
    assert "up_proj in [" in finding.message
    assert "the limit of float16 is 65504" in finding.message


def test_two_causes_are_two_findings_in_order():
    first, second = around(lambda x: x.log()), edited(models.mlp(), "2", spoil)
    with tracemodel.trace() as run:
        second(X)
        first(X)
    assert [(one.call.model, one.call.path) for one in run.findings] == [
        ("second", "2"),
        ("first", "1"),
    ]


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("layer", [lambda x: (x * 0).sqrt(), lambda x: x.sqrt()])
def test_weights_spoiled_by_a_fault_are_no_second_finding(layer, ops):
    model = around(layer).append(nn.BatchNorm1d(8))
    optimizer = torch.optim.Adam(model.parameters())
    with tracemodel.trace(ops=ops) as run:
        for _ in range(3):
            optimizer.zero_grad()
            functional.mse_loss(model(X), X).backward()
            optimizer.step()
        model.eval()(X)
    assert [(one.call.path, one.call.step) for one in run.findings] == [("1", 0)]


@pytest.mark.parametrize("ops", [False, True])
def test_one_bad_sample_is_one_finding(ops):
    model, samples = models.mlp(), torch.stack([X, X, X.log()])
    with tracemodel.trace(ops=ops) as run:
        for step in range(3):
            functional.mse_loss(model(samples[step]), X[:, :2]).backward()
    assert len(run.findings) == 1
    assert "already in the input of model at step 2" in run.verdict


def test_a_forward_fault_does_not_hide_another_models_backward_fault():
    first, second = Apply(torch.log), around(lambda x: (x * 0).sqrt())
    with tracemodel.trace() as run:
        first(X)
        backward(X)(second)
    assert [one.kind for one in run.findings] == ["nonfinite", "nonfinite_grad"]


def test_nan_that_leaves_through_an_attribute():
    stash = []
    model = nn.Sequential(
        Apply(lambda x: (stash.append(x.sqrt().mean()), x)[1]), Apply(lambda x: x + stash.pop())
    )
    run = traced(model, forward(X), ops=True)
    assert [(one.call.path, one.call.type) for one in run.findings] == [("0", "sqrt")]


def test_the_tensor_that_does_not_fit_is_named():
    fault = FAULTS["one of several tensors does not fit"]
    assert "but tensors.2 is cpu f32[1, 8]" in traced(fault.build(), fault.work, ops=True).verdict


def test_nan_in_the_loss():
    model = models.mlp()
    with tracemodel.trace(ops=True) as run, tracemodel.trace() as modules_only:
        loss = (model(X) - 9).sqrt().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert [(one.kind, one.call.type) for one in run.findings] == [("nonfinite", "sqrt")]
    assert "outside the recorded calls" in modules_only.verdict


def test_backward_fault_under_reentrant_checkpointing():
    model = around(lambda x: (x * 0).sqrt())
    batch = X.clone().requires_grad_()
    with tracemodel.trace() as run:
        torch.utils.checkpoint.checkpoint(
            model, batch, use_reentrant=True
        ).square().sum().backward()
    assert [(one.kind, one.call.path) for one in run.findings] == [("nonfinite_grad", "1")]


def test_loss_scaling_is_mentioned_and_never_stopped():
    model, scaler = models.mlp(), torch.amp.GradScaler("cpu", init_scale=2.0**40)
    with tracemodel.trace(stop_on_nan=True) as run:
        with torch.autocast("cpu", dtype=torch.float16):
            loss = model(X).float().sum()
        scaler.scale(loss).backward()
    assert "loss scaling" in run.verdict


@pytest.mark.parametrize(
    "name", ["half overflow between children", "sqrt at zero", "bad weight in a CNN"]
)
@pytest.mark.parametrize("ops", [False, True])
def test_stop_on_nan(name, ops):
    fault = FAULTS[name]
    model = fault.build()
    with pytest.raises(tracemodel.NonFiniteError) as raised:  # noqa: SIM117
        with tracemodel.trace(stop_on_nan=True, ops=ops) as run:
            fault.work(model)
    assert [one.call.path for one in run.findings] == [fault.path]
    assert str(raised.value) == run.findings[0].message
    assert "lm_head" not in run


def test_exception_is_unchanged_but_for_a_note():
    error = KeyError("mine")

    def fail(x):
        raise error

    with pytest.raises(KeyError) as raised, tracemodel.trace() as run, tracemodel.trace():
        around(fail)(X)
    (note,) = raised.value.__notes__
    assert raised.value is error
    assert run.findings[0].message in note
    assert "raise error" in note
    assert [call.error for call in run.calls] == ["KeyError: 'mine'", None, "KeyError: 'mine'"]


class Fallback(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.fast, self.then = nn.Linear(3, 3), then

    def forward(self, x):
        try:
            return self.fast(x)
        except RuntimeError:
            pass
        return self.then(x)


def test_caught_exception_is_marked_but_no_finding():
    run = traced(Fallback(torch.relu), forward(X))
    assert (run.findings, run[""].error) == ([], None)
    assert run["fast"].error.startswith("RuntimeError: mat1")
    crashed = traced(Fallback(lambda x: x.view(5)), forward(X))
    assert [one.call.path for one in crashed.findings] == [""]


def test_crash_of_an_inferred_forward():
    holder = [Skip()]
    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        holder[0].forward(X)
    assert "Skip raised RuntimeError, after narrow" in run.verdict


def test_exception_outside_every_module():
    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        logits = models.mlp()(X)
        functional.mse_loss(logits @ X.T, X)
    assert run.findings == []
    assert "logits is cpu f32[2, 2] but X is cpu f32[2, 8]" in run.verdict
