"""`materialize()` recomputes what was not kept, and `zoom()` finds the operators."""

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.replay.oracle import CASES, case, generate, same
from tracemodel import TensorUnavailable


def records(run):
    calls = [call for call in run.calls if call.model]
    return [one for call in calls for one in (*call.inputs.values(), *call.outputs.values())]


@pytest.mark.parametrize("name", CASES)
def test_every_tensor_equals_that_of_a_trace_that_kept_all(name):
    model, inputs = case(name)
    with tracemodel.trace(keep="all") as whole, tracemodel.trace(keep="inputs") as small:
        for _ in range(2):
            model(**inputs)
    kept, runs = small.to_dataframe().kept, []
    model.register_forward_pre_hook(lambda *arguments: runs.append(1))
    for one, expected in zip(records(small), records(whole), strict=True):
        assert same(one.materialize(), expected.materialize())
    assert len(runs) <= 4
    assert kept.mean() < 0.2
    assert small.to_dataframe().kept.equals(kept)


@pytest.mark.parametrize("options", [{"keep": "inputs"}, {"memory": "60kB"}])
def test_operators_weights_and_steps_of_generate(options):
    model, shared = models.llama(2), {"ops": True, "params": True}
    with (
        tracemodel.trace(keep="all", **shared) as whole,
        tracemodel.trace(**shared, **options) as small,
    ):
        generate(model, steps=3)
    assert not small.to_dataframe().kept.all()
    for one, expected in zip(records(small), records(whole), strict=True):
        assert same(one.materialize(), expected.materialize())
    assert same(small["lm_head"].parameters["weight"].materialize(), model.lm_head.weight)


def test_the_result_is_the_callers_own():
    model, x = models.mlp(), torch.randn(2, 8)
    with tracemodel.trace(keep="inputs") as run, torch.inference_mode():
        output = model(x)
    run[""].output.materialize().zero_()
    assert same(run[""].output.materialize(), output)


def test_says_when_the_weights_have_changed():
    model, x = models.mlp(), torch.randn(2, 8)
    with tracemodel.trace(keep="inputs") as run:
        output = model(x)
    run["2"].output.materialize()
    model[2].weight.data.mul_(2)
    with pytest.raises(TensorUnavailable, match=r'weights have changed.*2\.weight.*keep="all"'):
        run["2"].output.materialize()
    assert same(run["0"].output.materialize(), model[0](x))
    model[2].weight.data.div_(2)
    assert same(run["2"].output.materialize(), output)


def test_never_gives_other_values_with_the_same_summary():
    order = [0, 1, 2]
    with tracemodel.trace(keep="inputs") as run:
        models.Apply(lambda x: x[order] * 2)(torch.arange(3.0))
    order.reverse()
    with pytest.raises(TensorUnavailable, match="gave other values"):
        run.calls[0].output.materialize()


def test_an_evicted_output_is_recomputed_from_its_calls_kept_inputs():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 5000)), torch.randn(4)
    with tracemodel.trace(memory="10kB") as run:
        output = model(x)
    model[0].weight.data.mul_(2)
    assert same(run["1"].output.materialize(), output)


def test_an_operator_outside_every_module():
    model = models.mlp()
    with tracemodel.trace(keep="inputs", ops=True) as run:
        (output := model(torch.ones(8))).exp()
    assert same(run.calls[-1].inputs["input"].materialize(), output)
    with pytest.raises(TensorUnavailable, match="outermost input"):
        run.calls[-1].output.materialize()


def test_the_inputs_of_a_call_that_crashed():
    model, x = nn.Sequential(nn.Linear(4, 5), nn.Linear(4, 2)), torch.randn(4)
    with pytest.raises(RuntimeError), tracemodel.trace(keep="inputs") as run:
        model(x)
    assert same(run["1"].inputs["input"].materialize(), model[0](x))


def test_what_cannot_be_recomputed():
    model = models.mlp()
    with tracemodel.trace(keep="inputs") as run, tracemodel.trace(keep="none") as bare:
        model(torch.randn(2, 8)).square().sum().backward()
    with pytest.raises(TensorUnavailable, match=r'gradients never are.*keep="all"'):
        run["0"].output.grad.materialize()
    with pytest.raises(TensorUnavailable, match="params=True"):
        run["0"].parameters["weight"].materialize()
    with pytest.raises(TensorUnavailable, match='keep="none"'):
        bare["0"].output.materialize()
    assert bare._module_of(bare["0"].id) is model[0]
    run.close()
    with pytest.raises(TensorUnavailable, match="closed"):
        run["0"].output.materialize()


def test_zoom_is_the_part_of_a_full_trace_within_that_call():
    teacher = models.llama(2)
    with tracemodel.trace(keep="inputs") as run, tracemodel.trace(ops=True) as full:
        generate(teacher)

    def outline(call):
        own = (call.model, call.path, call.type, call.step, list(map(repr, call.outputs.values())))
        return own, list(map(outline, call.children))

    zoomed = run["model.layers.1", 3].zoom()
    assert list(map(outline, zoomed.roots)) == [outline(full["model.layers.1", 3])]
    assert (zoomed.calls[0].model, zoomed.calls[0].index, zoomed.notices) == ("teacher", 3, [])
    inner = zoomed["model.layers.1.self_attn"]
    assert same(inner.replay(), inner.output.materialize())
    operator = zoomed.find("rsqrt")[0]
    assert list(map(outline, operator.zoom().roots)) == [outline(operator)]


def test_zoom_names_the_operator_and_the_line_of_a_nan():
    model = nn.Sequential(nn.Tanh(), models.Apply(lambda x: (x - 2).log() * 3))
    with tracemodel.trace(keep="inputs") as run:
        model(torch.randn(4))
    (finding,) = run.findings[0].call.zoom().findings
    assert (finding.kind, finding.call.type, finding.call.path) == ("nonfinite", "log", "1")
    assert ".log() * 3" in finding.call.stack[0].code


def test_zoom_into_a_crash():
    model = nn.Sequential(nn.Tanh(), models.Apply(lambda x: x.exp() @ torch.ones(3)))
    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        model(torch.randn(4))
    zoomed = run["1"].zoom()
    (finding,) = zoomed.findings
    assert (finding.kind, finding.call.type, zoomed.notices) == ("exception", "matmul", [])


def test_zoom_says_when_it_shows_another_run():
    model = models.mlp()
    with tracemodel.trace() as run:
        model(torch.randn(8))
    model[2].bias.data.add_(1)
    assert "ended otherwise" in run["2"].zoom().notices[0]
