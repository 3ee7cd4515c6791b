import pytest
import torch
import transformers

import tracemodel
from tests import models
from tests.oracle import assert_identical, assert_matches_hooks, hooked, tensors_in


@pytest.fixture(scope="module")
def distilgpt2():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()


def check(model, work):
    torch.manual_seed(0)
    with hooked(model) as expected:
        work()
    torch.manual_seed(0)
    plain, plain_state = tensors_in("result", work()), torch.get_rng_state()
    for ops in (True, False):
        torch.manual_seed(0)
        with tracemodel.trace(ops=ops, keep="none" if ops else "all") as run:
            traced = work()
        assert torch.equal(torch.get_rng_state(), plain_state)
        for name, tensor in tensors_in("result", traced).items():
            assert_identical(tensor, plain[name])
        assert (run.findings, run.notices) == ([], [])
    assert_matches_hooks(run, expected)
    return run


def test_pretrained_distilgpt2_forward(distilgpt2):
    run = check(distilgpt2, lambda: distilgpt2(models.tokens(9)))
    assert run[""].outputs["output.logits"].shape == (1, 9, 50257)
    assert run["transformer.h.0.mlp.c_fc"].parameters["weight"].shape == (768, 3072)


def test_pretrained_distilgpt2_generate(distilgpt2):
    options = {"max_new_tokens": 3, "do_sample": True, "pad_token_id": 0}
    run = check(distilgpt2, lambda: distilgpt2.generate(models.tokens(), **options))
    assert [(root.step, root.model) for root in run.roots] == [(step, "model") for step in range(3)]


def test_pipeline(distilgpt2):
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    generate = transformers.pipeline("text-generation", model=distilgpt2, tokenizer=tokenizer)
    expected = generate("Hello", max_new_tokens=2, do_sample=False)
    with tracemodel.trace() as run:
        assert generate("Hello", max_new_tokens=2, do_sample=False) == expected
    assert run["transformer.h.5", -1].step == 1


@torch.no_grad()
def test_pretrained_resnet():
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    check(model.eval(), lambda: model(models.images(1, 64)))


@pytest.mark.parametrize("build", [models.llama, models.bert, models.gpt2])
@pytest.mark.parametrize("training", [False, True])
def test_tiny_transformers(build, training):
    model = build().train(training)
    check(model, lambda: model(models.tokens(batch=2)))


def test_encoder_of_generate_is_named_by_its_owner():
    model = models.t5()
    run = check(model, lambda: model.generate(models.tokens(), max_new_tokens=3, min_new_tokens=3))
    assert [(root.path, root.step) for root in run.roots] == [
        ("encoder", 0),
        *(("", step) for step in range(3)),
    ]
    assert run["encoder.block.0"].model == "model"


@pytest.mark.parametrize(
    "context", [torch.inference_mode, lambda: torch.autocast("cpu", dtype=torch.bfloat16)]
)
def test_modes(context):
    model = models.llama()
    with context():
        run = check(model, lambda: model(models.tokens()))
    run["lm_head"].output.materialize().add_(1)
