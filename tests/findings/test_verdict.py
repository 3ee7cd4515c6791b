"""An all-clear says what was not looked at, and `stop_on_nan` looks there too."""

import math
import threading

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.findings.faults import X, around
from tests.models import Apply
from tracemodel.measure import kernels


class Late(nn.Module):
    def __init__(self, spoil=lambda x: x * math.nan):
        super().__init__()
        self.first, self.last, self.spoil = nn.Linear(8, 8), Apply(lambda x: x), spoil

    def forward(self, x, step):
        x = self.first(x)
        return self.last(self.spoil(x) if step == 8 else x)


PARTIAL = {
    "max_calls=7": {"max_calls": 7},
    "left out by steps": {"steps": [0]},
    "left out by include": {"include": "first"},
    "left out by filter": {"filter": lambda module: type(module) is nn.Linear},
}


def loop(model, **options):
    with tracemodel.trace(**options) as run:
        for step in range(10):
            model(X, step).sum().backward()
    return run


@pytest.mark.parametrize(("words", "options"), PARTIAL.items())
def test_what_the_options_leave_out_is_named(words, options, tmp_path):
    assert loop(Late(), **options).verdict.startswith("The loss is NaN at step 8")
    run = loop(Late(lambda x: x), grads=False, **options)
    assert run.verdict.startswith("No problem found")
    assert words in run.verdict.partition("Not looked at: ")[2]
    assert "grads=False" in run.verdict
    assert tracemodel.load(run.save(tmp_path)).verdict == run.verdict


def test_options_that_leave_nothing_out_add_nothing():
    run = loop(Late(lambda x: x), max_calls=30, steps=range(10), include="*")
    assert run.verdict == "No problem found in 30 calls."


def test_a_model_that_was_not_passed_is_named():
    model = models.mlp()
    with tracemodel.trace(model) as run:
        Apply(torch.log)(model(X))
    assert "not passed to trace()" in run.verdict


@pytest.mark.parametrize(
    ("options", "nearest"),
    [
        ({"include": "*.mpl"}, "'*.mlp'"),
        ({"include": ["lm_head", "llamamlp"]}, "'LlamaMLP'"),
        ({"exclude": "lm_haed"}, "'lm_head'"),
    ],
)
def test_a_pattern_that_matches_nothing(options, nearest):
    model = models.llama(1)
    with tracemodel.trace(**options) as run:
        model(models.tokens())
    assert f"matched no module (nearest: {nearest}" in run.verdict
    assert "'lm_head' matched" not in run.verdict


@pytest.mark.parametrize("size", [9, 9000])
def test_a_failed_measurement(size, monkeypatch):
    monkeypatch.setattr(kernels, "moments_in", lambda *_: 1 / 0)
    with tracemodel.trace() as run:
        Apply(torch.log)(torch.randn(size))
    assert "could not be read" in run.verdict


class Box:
    def __init__(self, content):
        self.content = content


@pytest.mark.parametrize(
    ("wrap", "words"),
    [
        (Box, "Not looked at: the inside of the returned Box."),
        (torch.Tensor.numpy, "NaN or Inf is in the result of model"),
        (lambda x: [0.0] * 99 + x[0].tolist(), "NaN or Inf is in the result"),
        (lambda x: {"loss": np.float32(x.sum())}, "NaN or Inf is in the result of model"),
        (lambda x: math.inf, "NaN or Inf is in the result of model"),
        (lambda x: complex(x.sum(), 1), "NaN or Inf is in the result of model"),
        (lambda x: (X.abs() / 0).numpy(), "NaN or Inf is in the result of model"),
        (lambda x: [0.0] * 30_000 + [x], "the inside of the returned list"),
        (lambda x: np.array([x, None], object), "the inside of the returned ndarray"),
    ],
)
def test_a_result_that_is_no_tensor(wrap, words):
    model = Apply(lambda x: wrap(x.log()))
    with tracemodel.trace() as run:
        model(X)
    assert words in run.verdict


def test_a_call_that_outlasts_the_trace_on_another_thread():
    began, may_end = threading.Event(), threading.Event()
    model = Apply(lambda x: (began.set(), may_end.wait(), x.log()))
    thread = threading.Thread(target=model, args=(X,))
    with tracemodel.trace() as run:
        thread.start()
        began.wait()
    may_end.set()
    thread.join()
    assert "the result of model, which was still running" in run.verdict


def test_a_new_object_is_not_the_state_that_was_passed():
    model = nn.Sequential(Apply(lambda box: Box(box.content.log())))
    with tracemodel.trace() as run:
        model(Box(X))
    assert "the inside of the returned Box" in run.verdict


@pytest.mark.parametrize("build", [models.llama, models.gpt2, models.t5])
def test_a_cache_and_a_finite_array_leave_a_plain_all_clear(build):
    model = build(1)
    with tracemodel.trace() as run:
        model.generate(models.tokens(), max_new_tokens=2, min_new_tokens=2)
        Apply(torch.Tensor.numpy)(X)
    assert run.verdict.startswith("No problem found") and "Not looked at" not in run.verdict


@pytest.mark.parametrize("options", PARTIAL.values(), ids=PARTIAL)
@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda x: x * math.nan, "NaN is in the input of model.last at step 8"),
        (lambda x: (x.abs() + 99).exp(), "Inf is in the input of model.last at step 8"),
        (lambda x: (x * 0).sqrt(), "gradient|backward pass"),
    ],
)
def test_stop_on_nan_guards_what_is_not_recorded(spoil, words, options):
    model = Late(spoil)
    with pytest.raises(tracemodel.NonFiniteError, match=words) as raised:  # noqa: SIM117
        with tracemodel.trace(stop_on_nan=True, **options) as run:
            for step in range(10):
                model(X, step).sum().backward()
    assert step == 8
    assert run.verdict in str(raised.value)


@pytest.mark.parametrize("name", ["loss", "masked_lm_loss"])
def test_stop_on_nan_knows_a_loss_by_its_name(name):
    model = Apply(lambda x: {name: x.relu().log(), "loss_mask": x.relu().log()})
    with pytest.raises(tracemodel.NonFiniteError), tracemodel.trace(stop_on_nan=True, steps=[]):
        model(X)


def test_stop_on_nan_lets_masks_and_excluded_modules_pass():
    model, imputer = models.llama(1, attn_implementation="eager"), Apply(torch.nan_to_num)
    nearest = around(lambda x: x + x.masked_fill(x > 0, math.inf).amin())
    masked = Apply(lambda x: x.masked_fill(x > 0, -math.inf))
    with tracemodel.trace(stop_on_nan=True, max_calls=1, exclude="imputer") as run:
        model.generate(models.tokens(), max_new_tokens=2, do_sample=True, top_k=3)
        imputer(X.log())
        nearest(X).sum().backward()
        nn.Softmax(-1)(masked(X - 0.5))
    assert run.verdict.startswith("No problem found in 1 call.")
