"""What `compare` says of runs that differ in their inputs, length, gradients or fate."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import LlamaPort, record
from tracemodel import TracemodelError, compare

TOKENS = models.tokens(8, batch=2)


def paths(comparison):
    assert comparison.first is not None, str(comparison)
    return comparison.first.reference.path, comparison.first.candidate.path


def trained(
    model, *inputs, steps=1, loss=lambda output: output.float().square().mean(), keep="auto"
):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tracemodel.trace(model, keep=keep) as run:
        for _ in range(steps):
            output = model(*inputs)
            loss(output if isinstance(output, torch.Tensor) else output[0]).backward()
            optimizer.step()
            optimizer.zero_grad()
    return run


def generated(model, length, **options):
    with tracemodel.trace(model, **options) as run:
        model.generate(TOKENS, max_new_tokens=length, min_new_tokens=length, do_sample=False)
    return run


def test_equal_fingerprints_need_no_tensors():
    runs = [record(models.gpt2(), TOKENS, options={"keep": "none"}) for _ in range(2)]
    comparison = compare(*runs)
    assert "bit for bit" in comparison.verdict
    assert set(comparison.to_dataframe().basis) == {"fingerprint"}


def test_agreement_on_summaries_is_labelled():
    model = models.llama()
    runs = [record(one, TOKENS, options={"keep": "none"}) for one in (model, LlamaPort(model))]
    comparison = compare(*runs)
    assert "summaries alone" in comparison.verdict
    rows = comparison.to_dataframe().query("basis == 'summary'")
    assert len(rows) > 0
    assert rows.cosine.isna().all()


def test_tensors_that_were_not_kept_are_recomputed():
    reference, candidate = models.mlp(), models.mlp()
    candidate[2].weight.data = candidate[2].weight.data.flip(0)
    candidate[2].bias.data = candidate[2].bias.data.flip(0)
    x = torch.randn(4, 8)
    runs = [record(one, x, options={"keep": "inputs"}) for one in (reference, candidate)]
    assert paths(compare(*runs)) == ("2", "2")


@pytest.mark.parametrize("build", [models.llama, models.gpt2, models.bert])
@pytest.mark.parametrize(
    "padding", [slice(0, 0), slice(0, 3), slice(5, 8)], ids=["none", "left", "right"]
)
def test_eager_agrees_with_sdpa(build, padding):
    mask = torch.ones_like(TOKENS)
    mask[0, padding] = 0
    eager, sdpa = (
        record(build(attn_implementation=name), TOKENS, attention_mask=mask, options={"ops": ops})
        for name, ops in (("eager", True), ("sdpa", padding.start == 0))
    )
    compare(eager, sdpa).assert_close()


def test_fault_is_not_blamed_on_another_kind_of_mask():
    mask = torch.ones_like(TOKENS)
    mask[0, 5:] = 0
    eager, sdpa = (models.llama(attn_implementation=name) for name in ("eager", "sdpa"))
    sdpa.model.layers[0].self_attn.scaling = 1.0
    runs = [record(one, TOKENS, attention_mask=mask) for one in (eager, sdpa)]
    assert paths(compare(*runs))[0] == "model.layers.0.self_attn"


@pytest.mark.parametrize("build", [models.gpt2, models.bert, lambda: models.llama(layers=32)])
def test_autocast_agrees(build):
    model = build()
    with torch.autocast("cpu", torch.bfloat16):
        candidate = record(model, TOKENS)
    compare(record(model, TOKENS), candidate).assert_close()


@pytest.mark.parametrize("changed", ["input_ids", "attention_mask"])
def test_other_model_inputs_are_said_to_be_that(changed):
    model, inputs = models.bert(), {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
    other = {**inputs, changed: inputs[changed].index_fill(1, torch.tensor(7), 0)}
    comparison = compare(record(model, **inputs), record(model, **other))
    assert comparison.verdict.startswith("The inputs already differ")
    assert paths(comparison) == ("", "")
    assert changed in comparison.first.message


def test_unrelated_models_are_too_little_to_judge():
    comparison = compare(record(models.llama(), TOKENS), record(models.resnet(), models.images()))
    assert comparison.verdict.startswith("Too little pairs up")
    assert comparison.first is None
    with pytest.raises(AssertionError, match="Too little"):
        comparison.assert_close()


def test_a_few_equal_calls_are_no_agreement():
    model = models.llama()
    few = record(model, TOKENS, options={"include": ["*embed_tokens"]})
    empty = record(model, TOKENS, options={"steps": []})
    for other in (few, empty):
        assert compare(record(model, TOKENS), other).verdict.startswith("Too little")
    assert compare(empty, empty).verdict.startswith("Too little")
    assert compare(empty, empty).to_dataframe().empty


def test_unpaired_calls_are_listed():
    model = models.llama(layers=1)
    comparison = compare(record(model, TOKENS), record(LlamaPort(model, fused=True), TOKENS))
    assert {call.path for call in comparison.unpaired.candidate} >= {"stages.0.mixer.wqkv"}
    assert "model.layers.0.mlp.act_fn" in {call.path for call in comparison.unpaired.reference}
    assert "wqkv" in str(comparison)


def test_generation_is_compared_step_by_step():
    reference, candidate = models.llama(), models.llama()
    layer = candidate.model.layers[1].mlp.down_proj
    steps = iter(range(99))
    layer.register_forward_hook(lambda module, inputs, output: output * (1 + (next(steps) == 2)))
    first = compare(generated(reference, 4), generated(candidate, 4)).first
    assert (first.reference.path, first.reference.step) == ("model.layers.1.mlp.down_proj", 2)
    assert "at step 2" in first.message


def test_unequal_numbers_of_steps():
    model = models.t5()
    comparison = compare(generated(model, 4), generated(model, 2))
    assert comparison.first is None
    with pytest.raises(AssertionError, match="4 steps and the candidate 2"):
        comparison.assert_close()
    chosen = compare(generated(model, 3), generated(model, 3, steps=[2])).to_dataframe()
    assert set(chosen.step) == {2}


class DoubledBackward(nn.Module):
    def forward(self, x):
        return 2 * F.silu(x) - F.silu(x).detach()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients_of_correct_ports_agree(dtype):
    model = models.llama(attention_bias=True)
    port = LlamaPort(model).to(dtype)
    comparison = compare(trained(model, TOKENS, steps=2), trained(port, TOKENS, steps=2))
    comparison.assert_close()
    assert "grad" in set(comparison.to_dataframe().role)


def test_gradients_that_are_zero_but_for_rounding_agree():
    runs = [
        trained(models.bert(attn_implementation=name), TOKENS, loss=lambda y: y[..., 0].sum())
        for name in ("eager", "sdpa")
    ]
    compare(*runs).assert_close()


@pytest.mark.parametrize("keep", ["auto", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_gradients_through_batch_norm_and_relu_agree(dtype, keep):
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 2, 3)
    model, images = nn.Sequential(*layers), models.images(4)
    other = deepcopy(model).to(dtype)
    runs = trained(model, images, keep=keep), trained(other, images.to(dtype), keep=keep)
    compare(*runs).assert_close()


def test_returned_hidden_states_do_not_draw_the_blame():
    reference, candidate = (models.llama(output_hidden_states=True) for _ in range(2))
    candidate.model.layers[2].mlp.act_fn = DoubledBackward()
    comparison = compare(trained(reference, TOKENS), trained(candidate, TOKENS))
    assert paths(comparison)[0] == "model.layers.2.mlp.act_fn"


def test_rounded_rotary_frequencies_agree_at_late_positions():
    model = models.llama(layers=1, hidden_size=64, num_attention_heads=2)
    inputs = {"input_ids": TOKENS, "position_ids": torch.arange(1000, 1008)[None]}
    compare(record(model, **inputs), record(model.bfloat16(), **inputs)).assert_close()


def test_batch_norm_folded_into_convolutions_agrees():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).eval()
    model[1].running_mean.normal_()
    folded = nn.Sequential(nn.utils.fuse_conv_bn_eval(model[0], model[1]), nn.Identity(), nn.ReLU())
    comparison = compare(record(model, models.images()), record(folded, models.images()))
    comparison.assert_close()
    assert "no effect" in comparison.verdict


def test_wrong_backward_pass_is_found_in_backward_order():
    candidate = models.llama()
    for layer in (0, 2):
        candidate.model.layers[layer].mlp.act_fn = DoubledBackward()
    comparison = compare(
        trained(models.llama(), TOKENS, steps=2), trained(candidate, TOKENS, steps=2)
    )
    assert paths(comparison)[0] == "model.layers.2.mlp.act_fn"
    assert "backward pass" in comparison.verdict


def test_detached_branch_is_found():
    model = models.llama()
    port = LlamaPort(model)
    port.stages[1].activation = lambda x: F.silu(x.detach())
    comparison = compare(trained(model, TOKENS), trained(port, TOKENS))
    assert paths(comparison)[1] == "stages.1"
    assert "missing in the candidate" in comparison.first.message


def test_another_loss_is_said_to_be_that():
    x = torch.randn(4, 8)
    comparison = compare(trained(models.mlp(), x), trained(models.mlp(), x, loss=torch.sum))
    assert "look at the loss" in comparison.verdict


def test_crash_on_one_side():
    candidate = models.llama()
    candidate.model.layers[2].mlp.down_proj = nn.Linear(5, 32)
    with pytest.raises(RuntimeError), tracemodel.trace(candidate) as crashed:
        candidate(TOKENS)
    whole = record(models.llama(), TOKENS)
    assert paths(compare(whole, crashed))[0] == "model.layers.2.mlp.down_proj"
    assert "only the candidate raised" in compare(whole, crashed).verdict
    assert "RuntimeError: mat1" in compare(crashed, whole).first.message
    with pytest.raises(AssertionError, match="raised RuntimeError"):
        compare(crashed, crashed).assert_close()


def test_operators_narrow_a_divergence_down():
    candidate = models.llama()
    candidate.model.layers[1].input_layernorm.variance_epsilon = 1e-5
    reference = record(models.llama(), TOKENS, options={"ops": True})
    first = compare(reference, record(candidate, TOKENS, options={"ops": True})).first
    assert (first.reference.path, first.reference.type) == ("model.layers.1.input_layernorm", "add")
    one_sided = compare(reference, record(candidate, TOKENS))
    assert one_sided.first.reference.type == "LlamaRMSNorm"
    assert one_sided.unpaired == ([], [])
    assert "Only the reference has operators" in str(one_sided)


def test_several_models_pair_by_name():
    x, runs = torch.randn(4, 8), []
    for is_faulty in (False, True):
        teacher, student = models.mlp(), models.mlp()
        student[0].bias.data += 1 + is_faulty
        with tracemodel.trace() as run:
            _ = (student(x), teacher(x)) if is_faulty else (teacher(x), student(x))
        runs.append(run)
    first = compare(*runs).first
    assert (first.reference.model, first.candidate.model, first.reference.path) == (
        "student",
        "student",
        "0",
    )


def test_shifted_positions_in_a_sequential_are_not_trusted():
    first, second, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)
    reference = nn.Sequential(first, nn.Dropout(), nn.Tanh(), second).eval()
    comparison = compare(record(reference, x), record(nn.Sequential(first, nn.Tanh(), second), x))
    comparison.assert_close()
    assert [call.path for call in comparison.unpaired.reference] == ["1"]


class Branches(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        self.parts = nn.ModuleDict(layers)

    def forward(self, x):
        return sum(weight * layer(x) for weight, layer in enumerate(self.parts.values(), 1))


@pytest.mark.parametrize(
    "rename",
    [
        {"parts.a": "parts.x", "parts.b": "parts.y"},
        {"parts.x": "parts.a", "parts.y": "parts.b"},
        lambda path: path.replace(".a", ".x").replace(".b", ".y"),
        lambda path: {"parts.x": "parts.a", "parts.y": "parts.b"}[path],
    ],
)
def test_rename_overrides_what_values_suggest(rename):
    one, other, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)
    runs = record(Branches(a=one, b=other), x), record(Branches(x=other, y=one), x)
    assert paths(compare(*runs)) == ("", "")
    assert paths(compare(*runs, rename=rename)) == ("parts.a", "parts.x")


def test_rename_takes_prefixes():
    inner, x = models.mlp(), torch.randn(4, 8)
    runs = record(Branches(old=inner), x), record(Branches(new=deepcopy(inner)), x)
    rows = compare(*runs, rename={"parts.old.": "parts.new."}).to_dataframe()
    assert set(rows.query("reference_path == 'parts.old.2'").candidate_path) == {"parts.new.2"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"rename": {"parts.ol": "parts.old"}},
            "neither trace has 'parts.ol'. Nearest: 'parts.old'",
        ),
        ({"rename": lambda path: "other"}, "no path"),
        ({"rename": "parts"}, "mapping or a function"),
        ({"rtol": -1}, "rtol must be"),
        ({"atol": float("nan")}, "atol must be"),
    ],
)
def test_bad_options(options, words):
    run = record(Branches(old=models.mlp()), torch.randn(4, 8))
    with pytest.raises(TracemodelError, match=words):
        compare(run, run, **options)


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
