"""`sensitivity()` against a loop of plain hooks."""

import copy
import math
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import LlamaPort, record
from tests.notebook.asking import ask
from tracemodel import compare

TOKENS = models.tokens()
X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))


def error(ours, theirs):
    return float((theirs.double() - ours.double()).norm() / ours.double().norm())


@torch.no_grad()
def by_hooks(model, path, other, run):
    """Returns (output_effect, added_error), where `other` gives the candidate's result."""
    layer, results = model.get_submodule(path), []
    with layer.register_forward_hook(lambda _, args, out: results.append((out, other(*args)))):
        torch.manual_seed(0)
        expected = run()
    with layer.register_forward_hook(lambda _, args, out: other(*args).to(out.dtype)):
        torch.manual_seed(0)
        swapped = run()
    own = (torch.cat([part.flatten() for part in side]) for side in zip(*results, strict=True))
    return error(expected, swapped), error(*own)


def assert_matches(frame, model, candidate, run, wrap=lambda layer: layer):
    paths = [path for path, layer in model.named_modules() if type(layer) is nn.Linear]
    figures = frame.set_index("path")[["output_effect", "added_error"]]
    for path in paths:
        expected = by_hooks(model, path, wrap(candidate.get_submodule(path)), run)
        assert min(expected) > 0 and tuple(figures.loc[path]) == pytest.approx(expected, rel=1e-6)
    assert paths and frame.output_effect.is_monotonic_decreasing


def rounded(model):
    twin = copy.deepcopy(model)
    for layer in twin.modules():
        if type(layer) is nn.Linear:
            layer.weight = nn.Parameter((layer.weight * 64).round() / 64)
    return twin


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_dynamic_int8():
    model = models.llama(1)
    small = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    comparison = compare(record(model, TOKENS), record(small, TOKENS, options={"keep": "inputs"}))
    weights, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    frame = comparison.sensitivity()
    assert torch.equal(random, torch.get_rng_state())
    assert all(torch.equal(weights[name], now) for name, now in model.state_dict().items())
    assert list(frame) == ["path", "type", "output_effect", "added_error"]
    assert_matches(frame, model, small, lambda: model(TOKENS).logits)
    others = frame[frame.type != "Linear"]
    assert len(others) == 6 and not others[["output_effect", "added_error"]].any(axis=None)

    shown = ask(comparison.widget(), "sensitivity", measure=False)["rows"]
    assert [row["output_effect"] for row in shown] == frame.output_effect.tolist()


@pytest.mark.parametrize("is_autocast", [False, True])
def test_half_precision_with_a_layer_that_is_called_twice(is_autocast):
    shared = models.mlp()[0]
    model = nn.Sequential(shared, nn.ReLU(inplace=True), shared, nn.Tanh(), nn.Linear(8, 3))
    half = model if is_autocast else copy.deepcopy(model).bfloat16()

    def in_half(layer):
        def run(x):
            with torch.autocast("cpu") if is_autocast else nullcontext():
                return layer.forward(x if is_autocast else x.bfloat16())

        return run

    with torch.inference_mode(), torch.autocast("cpu", enabled=is_autocast):
        candidate = record(half, X if is_autocast else X.bfloat16())
    frame = compare(record(model, X), candidate).sensitivity()
    # The oracle's hook must see the result before the ReLU overwrites it.
    model[1].inplace = False
    assert_matches(frame, model, half, lambda: model(X), in_half)


def test_a_model_in_training_keeps_its_state_and_its_random_numbers():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    other, runs = rounded(model), []
    for one in model, other:
        torch.manual_seed(0)
        with tracemodel.trace(one) as run:
            one(X).sum().backward()
        runs.append(run)
    before = [copy.deepcopy(one.state_dict()) for one in (model, other)]
    frame = compare(*runs).sensitivity()
    for one, state in zip((model, other), before, strict=True):
        assert all(torch.equal(state[name], now) for name, now in one.state_dict().items())
    assert frame.set_index("path").added_error["2"] == 0
    assert_matches(frame, model, other, lambda: model(X))


def test_generate_of_an_encoder_decoder_and_a_later_step():
    model = models.t5(1)
    other, runs = rounded(model), []
    for one in model, other:
        with tracemodel.trace(one) as run:
            one.generate(TOKENS, max_new_tokens=2)
        runs.append(run)
    comparison, start = compare(*runs), torch.zeros(1, 1, dtype=torch.long)
    frame = comparison.sensitivity().set_index("path")
    for path in "encoder.block.0.layer.1.DenseReluDense.wo", "lm_head":
        layer = other.get_submodule(path)
        effect, _ = by_hooks(model, path, layer, lambda: model(TOKENS, None, start).logits)
        assert frame.output_effect[path] == pytest.approx(effect, rel=1e-4)
    later = comparison.sensitivity(step=1)
    assert later.output_effect[0] > 0 and not later.path.str.startswith("encoder").any()
    with pytest.raises(ValueError, match=r"Step 2 was not compared.* from 0 to 1"):
        comparison.sensitivity(step=2)


def test_a_port_with_other_names():
    model = models.llama(1)
    port = LlamaPort(model)
    broken = next(layer for layer in port.modules() if getattr(layer, "in_features", 0) == 48)
    broken.weight.data *= 1.1
    frame = compare(record(model, TOKENS), record(port, TOKENS)).sensitivity()
    assert frame.path[0] == "model.layers.0.mlp.down_proj"
    assert frame.added_error[0] == pytest.approx(0.1) and frame.output_effect[1] < 1e-6


def test_an_overflow_comes_first_and_a_layer_that_does_not_fit_last():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    other = rounded(model)
    other[1].bias.data[0], other[2] = math.inf, nn.Linear(8, 4)
    with pytest.warns(UserWarning, match="1 layer could not be swapped.*another shape"):
        frame = compare(record(model, X), record(other, X)).sensitivity()
    assert frame.path.tolist() == ["1", "0", "2"]
    assert frame.output_effect[0] == math.inf and math.isnan(frame.added_error[2])


def test_it_refuses_without_both_models_as_they_ran(tmp_path):
    model = models.mlp()
    other = rounded(model)
    reference, candidate = record(model, X), record(other, X)
    with pytest.raises(tracemodel.ReplayError, match="the candidate is a saved trace"):
        compare(reference, candidate.save(tmp_path)).sensitivity()
    comparison = compare(reference, candidate)
    other[0].weight.data += 1
    with pytest.raises(tracemodel.ReplayError, match="the candidate cannot run"):
        comparison.sensitivity()
    model.half()
    with pytest.raises(tracemodel.ReplayError, match=r"the reference cannot run.*deepcopy"):
        comparison.sensitivity()


@pytest.mark.filterwarnings("ignore:.*(deprecated|reduce_range)")
def test_a_statically_quantized_layer_gets_quantized_inputs():
    from torch.ao import quantization

    model = quantization.QuantWrapper(models.mlp()[0]).eval()
    model.qconfig = quantization.get_default_qconfig()
    observed = quantization.prepare(model)
    observed(X)
    small = quantization.convert(observed)
    frame = compare(record(model, X), record(small, X)).sensitivity().set_index("path")
    with torch.no_grad():
        assert frame.output_effect["module"] == pytest.approx(error(model(X), small(X)))
