"""`Trace.rerun(patch)` against plain hooks."""

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.replay.oracle import case, generate, hooked, same, traced


def outputs(call):
    return [record.materialize() for record in call.outputs.values()]


@pytest.mark.parametrize("keep", ["auto", "inputs"])
@pytest.mark.parametrize(
    ("name", "path"),
    [("gpt2", "transformer.h.0.attn"), ("resnet", "resnet.embedder"), ("lstm", "lstm")],
)
def test_a_patched_output_equals_a_hook(name, path, keep):
    model, inputs = case(name)

    def halve(module, args, output):
        return output / 2 if torch.is_tensor(output) else (output[0] / 2, *output[1:])

    with model.get_submodule(path).register_forward_hook(halve), hooked(model) as expected:
        torch.manual_seed(1)
        model(**inputs)
    torch.manual_seed(1)
    with tracemodel.trace(keep=keep) as run:
        model(**inputs)
    state, random = {k: v.clone() for k, v in model.state_dict().items()}, torch.get_rng_state()
    patched = run.rerun({run[path].output: lambda tensor: tensor.div_(2)})
    assert same(outputs(patched[path]), expected[path][0])
    assert same(patched[""].output.materialize(), expected[""][0][0])
    assert same(model.state_dict(), state)
    assert same(torch.get_rng_state(), random)
    assert tracemodel.compare(run, patched).first.candidate.path == path
    assert path in patched.notices[0]


@pytest.mark.parametrize("keep", ["auto", "inputs"])
def test_a_patch_in_the_middle_of_generate(keep):
    model, path = models.llama(2), "model.layers.0.self_attn.o_proj"
    with tracemodel.trace(keep=keep) as run:
        generate(model, 4)
    new, calls = torch.randn(1, 1, 32), []

    def at_third_call(module, args):
        calls.append(1)
        return (new,) if len(calls) == 3 else None

    with model.get_submodule(path).register_forward_pre_hook(at_third_call), hooked(model) as seen:
        generate(model, 4)
    patched = run.rerun({run[path, 2].inputs["input"]: new})
    assert same(patched[path].inputs["input"].materialize(), new)
    assert same(patched[""].output.materialize(), seen["lm_head"][2])
    assert {call.step for call in patched.calls} == {2}
    assert tracemodel.compare(run, patched).first.reference.step == 2


def test_a_comparison_with_one_step_of_generate_says_that_the_rest_are_other_steps():
    model = models.llama(2)
    with tracemodel.trace() as run:
        generate(model, 4)
    record = run["model.layers.0.mlp", 2].output
    unchanged = run.rerun({record: torch.clone})
    for longer, traces in ("reference", (run, unchanged)), ("candidate", (unchanged, run)):
        verdict, _, *notes = str(tracemodel.compare(*traces)).splitlines()
        assert verdict.endswith(", so only step 2 was compared.")
        assert notes == [f"Not compared: the {longer}'s 3 other steps."]
    ablated = str(tracemodel.compare(run, run.rerun({record: torch.zeros_like})))
    assert ablated.endswith("differ.\nNot compared: the reference's 3 other steps.")
    assert "cosine" not in ablated


def test_a_patched_trace_can_be_replayed_and_patched_again():
    model, x = models.mlp(), torch.randn(3, 8)
    run, _ = traced(model, x, ops=True, exclude="2")
    [relu] = run["1"].children
    first = run.rerun({run[""].inputs["input"]: torch.neg, relu.output: lambda h: h + 1})
    assert "2" not in first
    assert same(first[""].replay(), model[2](model[0](-x).relu() + 1))
    second = first.rerun({first["1"].children[0].output: lambda h: h * 3})
    assert same(second[""].replay(), model[2]((model[0](-x).relu() + 1) * 3))
    assert tracemodel.compare(run, run.rerun({})).first is None


def test_a_patch_can_cause_or_cure_a_crash():
    model = nn.Sequential(nn.Identity(), nn.Embedding(5, 2))
    run, _ = traced(model, torch.tensor([1, 4]))
    crashed = run.rerun({run["0"].output: lambda ids: ids + 1})
    assert [(finding.kind, finding.call.path) for finding in crashed.findings] == [
        ("exception", "1")
    ]
    cured = crashed.rerun({crashed["1"].inputs["input"]: lambda ids: ids % 5})
    assert same(cured[""].output.materialize(), model[1].weight[[2, 0]])


def test_bad_patches_are_named(tmp_path):
    model, x = models.mlp(), torch.randn(3, 8)
    with tracemodel.trace() as run:
        model(x), model(x).sum().backward()
    other, hidden = traced(model, x)[0], run["0"].output
    for patch, words in [
        ({hidden: torch.zeros(8)}, r"output of model.0 is .* shape \[8\], but it needs \[3, 8\]"),
        ({hidden: torch.zeros(3, 8).double()}, "dtype float64, but it needs float32"),
        ({hidden: lambda h: h[0]}, r"gave a tensor of shape \[8\]"),
        ({hidden: lambda h: None}, "must return a tensor"),
        ({hidden: torch.zeros(3, 8, device="meta")}, "meta tensor"),
        ({hidden: 0}, "a tensor or a function"),
        ({other["0"].output: torch.neg}, "another trace"),
        ({hidden: torch.neg, run["1", 1].output: torch.neg}, "at step 0 and .* at step 1"),
        ({run["0"].parameters["weight"]: torch.neg}, "is a parameter"),
        ({run["0", 1].output.grad: torch.neg}, "is a gradient"),
        ({"0": torch.neg}, "keys of patch"),
        ([hidden], "dictionary"),
    ]:
        with pytest.raises(ValueError, match=words):
            run.rerun(patch)
    with pytest.raises(ZeroDivisionError):
        run.rerun({hidden: lambda h: 1 / 0})
    with pytest.raises(tracemodel.ReplayError, match="loaded from disk"):
        tracemodel.load(run.save(tmp_path)).rerun({})


def test_a_step_that_is_not_reproduced_is_refused():
    model, x = models.mlp(), torch.randn(3, 8)
    run, _ = traced(model, x)
    model[2].forward = lambda x: nn.Linear.forward(model[2], x) + 1e-6
    with pytest.raises(tracemodel.ReplayError, match=r"model\.2 differs. Its weights or code"):
        run.rerun({run["0"].output: torch.neg})
    del model[2].forward
    model[2].bias.data += 1e-6
    with pytest.raises(tracemodel.ReplayError, match=r"model\.2 differs.* 2\.bias for one"):
        run.rerun({run["0"].output: torch.neg})
    with tracemodel.trace() as run:
        model(x).sum().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    with pytest.raises(tracemodel.ReplayError, match="one more forward pass"):
        run.rerun({run["0"].output: torch.neg})
