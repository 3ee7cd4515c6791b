"""What `compare` says of runs that differ in their inputs, precision, length or fate."""

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import LlamaPort, paths, record
from tracemodel import compare

TOKENS = models.tokens(8, batch=2)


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


def test_a_layer_that_one_side_lacks_is_named_beside_the_steps_that_it_lacks():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Identity())
    x = torch.randn(4)
    with tracemodel.trace() as longer:
        model(x), model(x), model(x)
    del model[1]
    with tracemodel.trace() as shorter:
        model(x), model(x)
    verdict, _, *notes = str(compare(longer, shorter)).splitlines()
    assert verdict.endswith("3 steps and the candidate 2, so only 2 steps were compared.")
    assert notes == [
        "Not compared: the reference's 1 other step.",
        "Only in the reference: model.1.",
    ]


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
