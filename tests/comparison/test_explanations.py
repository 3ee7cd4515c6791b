"""A divergence gets the right place and cause."""

from pathlib import Path

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import record
from tracemodel import compare


class Flat(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Embedding(1, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        x = x + self.offset(torch.tensor(0))
        for layer in self.layers:
            x = x + layer(x)
        return x


class Residual(nn.Module):
    def __init__(self, inner, share):
        super().__init__()
        self.inner, self.share = inner, share

    def forward(self, x):
        return x + self.share * self.inner(x)


class Wrapped(nn.Module):
    def __init__(self, source, shares):
        super().__init__()
        self.offset = source.offset.weight
        self.body = nn.Sequential(*map(Residual, source.layers, shares))

    def forward(self, x):
        return self.body(x + self.offset)


def test_a_wrong_residual_is_found_in_its_wrapper():
    model, x = Flat(), torch.randn(4, 8)
    first = compare(record(model, x), record(Wrapped(model, (1, 0.5, 1)), x)).first
    assert (first.reference.path, first.candidate.path) == ("", "body.1")
    assert "offset" not in first.message


def test_weights_that_changed_between_two_traces_of_one_model():
    model, x = models.mlp(), torch.randn(4, 8)
    before = record(model, x)
    model[2].weight.data *= 2
    assert "params=True" in compare(before, record(model, x)).first.message


class QuantizedLinear(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, (self.weight * 64).round() / 64, self.bias)


def test_quantization_is_named_and_an_idle_training_mode_is_not():
    reference, candidate, x = models.mlp().eval(), models.mlp().train(), torch.randn(4, 8)
    candidate[0].__class__ = QuantizedLinear
    message = compare(record(reference, x), record(candidate, x)).first.message
    assert "Only the candidate is quantized" in message
    assert "training" not in message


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


def silence(module, args):
    return args[0] * 0


@pytest.mark.parametrize(
    ("register", "words"),
    [
        (lambda layer: layer.register_forward_pre_hook(silence), "forward pre-hook silence"),
        (lambda layer: layer.register_forward_hook(lambda *all: all[2] * 2), "forward hook"),
        (lambda layer: setattr(layer, "forward", lambda x: x[:, :3]), "replaced forward"),
        (
            lambda layer: layer.register_full_backward_hook(lambda _, into, out: (into[0] * 2,)),
            "backward hook",
        ),
        (lambda layer: layer.weight.register_hook(torch.sign), "gradient hook"),
    ],
)
def test_a_hook_that_makes_the_difference_is_named(register, words, tmp_path):
    hooked, x, runs = models.mlp(), torch.randn(4, 8), []
    register(hooked[2])
    for model in (models.mlp(), hooked):
        with tracemodel.trace(model) as run:
            model(x).sum().backward()
        runs.append(run)
    message = compare(runs[0], runs[1].save(tmp_path)).first.message
    assert f"The candidate's hooked.2 has the {words}" in message


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_default_epsilon_of_rms_norm(dtype):
    x = (1e-3 * torch.randn(8, 64)).to(dtype)
    real = torch.finfo(torch.promote_types(dtype, torch.float32)).eps
    default, same, other = (
        record(nn.Sequential(nn.RMSNorm(64, eps, dtype=dtype)), x) for eps in (None, real, 1e-6)
    )
    assert "bit for bit" in compare(default, same).verdict
    assert f"eps=None (that is, {real:.3g}) against eps=1e-06" in str(compare(default, other))


def test_a_default_epsilon_counts_where_the_tolerance_would_hide_it():
    x, norm = torch.randn(8, 64), nn.Sequential(nn.RMSNorm(64))
    reference = record(norm, x)
    comparison = compare(reference, record(nn.Sequential(nn.RMSNorm(64, 1e-6)), x))
    assert "allowed, but the calls that made it have another epsilon" in comparison.first.message
    compare(reference, record(norm.double(), x.double())).assert_close()


@pytest.mark.parametrize(
    ("change", "keep", "words"),
    [
        (lambda y: y * 1.000001, "auto", "scaled alike, by 1.000001"),
        (lambda y: y.index_fill(0, torch.tensor(0), torch.nan), "auto", "NaN and Inf"),
        (lambda y: (y * 1.05).bfloat16(), "none", "in a mean, std or norm"),
    ],
)
def test_a_row_that_differs_within_its_tolerance_says_why(change, keep, words):
    x, options = torch.randn(4096), {"keep": keep}
    comparison = compare(
        *(record(models.Apply(f), x, options=options) for f in (torch.clone, change))
    )
    row = comparison.to_dataframe().iloc[-1]
    assert row.status == "differs" and row.relative_error <= row.tolerance
    assert words in row.reason and words in comparison.first.message


class Attention(nn.Module):
    def __init__(self, **orders):
        super().__init__()
        torch.manual_seed(0)
        self.q, self.k, self.v = (nn.Linear(512, 512, bias=False) for _ in range(3))
        for name, order in orders.items():
            getattr(self, name).weight.data = getattr(self, name).weight.data[order]

    def forward(self, x):
        return nn.functional.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x))


@pytest.mark.parametrize(
    ("order", "dtype"),
    [
        (torch.arange(512).roll(1), torch.float32),
        (torch.arange(512).roll(1), torch.bfloat16),
        (torch.tensor([1, 0, *range(2, 512)]), torch.float32),
    ],
)
def test_one_class_may_hold_a_value_in_another_order_if_it_is_put_back(order, dtype):
    x = torch.randn(1, 32, 512)
    reference = record(Attention(), x)
    both, one = (
        record(Attention(**dict.fromkeys(names, order)).to(dtype), x.to(dtype))
        for names in ("qk", "q")
    )
    compare(reference, both).assert_close()
    assert compare(reference, one).first.reference.path == "q"


@pytest.mark.parametrize("step", [0, 1])
def test_an_attribute_is_known_only_at_the_first_call(step):
    runs = []
    for slope in (0.1, 0.2):
        model = nn.LeakyReLU(slope)
        with tracemodel.trace() as run:
            # The slope has no effect on the earlier step.
            for sign in [1] * step + [-1]:
                model(sign * torch.ones(4))
        runs.append(run)
    remark = " (as of the module's first call)" * step
    message = str(compare(*runs))
    assert f"The attribute negative_slope differs: 0.1 against 0.2{remark}." in message


def test_a_weight_changed_between_two_runs_of_one_model_is_not_ruled_out():
    model, x = nn.Linear(4, 3), torch.ones(2, 4)
    with tracemodel.trace() as before:
        model(x)
    model.bias.data += 1
    with tracemodel.trace() as after:
        model(x)
    assert "They may have differed during the runs" in str(compare(before, after))
