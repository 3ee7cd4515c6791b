import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.oracle import assert_identical
from tracemodel.flags import parse_memory


def traced(steps_run=1, **options):
    model = models.llama(2)
    with tracemodel.trace(**options) as run:
        for _ in range(steps_run):
            model(models.tokens())
    return run


def test_include_passes_children_up():
    run = traced(include=["LlamaDecoderLayer", "*.up_proj"])
    assert [(call.path, call.parent and call.parent.path) for call in run.calls] == [
        ("model.layers.0", None),
        ("model.layers.0.mlp.up_proj", "model.layers.0"),
        ("model.layers.1", None),
        ("model.layers.1.mlp.up_proj", "model.layers.1"),
    ]


def test_exclude_and_filter():
    assert traced(exclude="*.mlp")["model.layers.0.mlp.up_proj"].parent.path == "model.layers.0"
    run = traced(filter=lambda module: isinstance(module, nn.Embedding))
    assert [call.type for call in run.calls] == ["Embedding"]
    assert traced(include="nothing").verdict.startswith("No module call matched the options.")


def test_a_filter_that_raises_is_reported():
    run = traced(filter=lambda module: module.in_features == 48)
    assert "filter raised AttributeError" in run.notices[0]
    assert "lm_head" not in run


@pytest.mark.parametrize("steps", [[1, 3], range(1, 4, 2), {3, 1}])
def test_steps(steps):
    run = traced(5, steps=steps, include="lm_head")
    assert [(call.step, call.index) for call in run.calls] == [(1, 1), (3, 3)]


def test_max_calls_stops_the_recording_only():
    run = traced(3, max_calls=5)
    assert len(run.calls) == 5
    assert run.calls[0].output.shape == (1, 6, 100)
    assert "max_calls=5" in run.notices[0]


def test_params_are_as_they_were_at_the_call():
    norm, batch = nn.BatchNorm1d(4), torch.randn(3, 4)
    with tracemodel.trace(params=True) as run:
        norm(batch)
        after_first = norm.running_mean.clone()
        norm(batch)
    assert run["", 0].parameters["running_mean"].zeros == 4
    assert_identical(run["", 1].parameters["running_mean"].materialize(), after_first)


def test_without_params_weights_have_only_their_type():
    weight = traced()["lm_head"].parameters["weight"]
    assert (weight.shape, weight.dtype, weight.device) == ((100, 32), "float32", "cpu")
    assert weight.mean is None
    with pytest.raises(tracemodel.TensorUnavailable, match="params=True"):
        weight.materialize()


@pytest.mark.parametrize(
    ("text", "size"),
    [("500MB", 500 * 10**6), ("2 gib", 2 << 30), ("1.5G", 15 * 10**8), ("64", 64), (1e3, 1000)],
)
def test_memory_sizes(text, size):
    assert parse_memory(text) == size


@pytest.mark.parametrize(
    "options",
    [
        *({"memory": size} for size in ("lots", -1, float("nan"), None, "1 iB")),
        *({"steps": steps} for steps in (3, "0,1", [-1], [0.5], iter([1]))),
        {"keep": "some"},
        {"include": [nn.Linear]},
        {"exclude": 3},
        {"filter": "name"},
        {"max_calls": 0},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(tracemodel.TracemodelError, match=next(iter(options))):
        tracemodel.trace(**options)


def test_only_modules_can_be_named():
    with pytest.raises(tracemodel.TracemodelError, match="not str"):
        tracemodel.trace("model")
