"""Planted faults are blamed on the right call."""

from contextlib import suppress

import pytest
import torch
from torch import nn
from torch.nn import functional

import tracemodel
from tests import models
from tests.findings.faults import FAULTS, Skip, X, around, backward, edited, forward, spoil
from tests.models import Apply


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
    assert modules_only.verdict == "The loss is NaN: sqrt() was given a negative number."


def test_backward_fault_under_reentrant_checkpointing():
    model = around(lambda x: (x * 0).sqrt())
    batch = X.clone().requires_grad_()
    with tracemodel.trace() as run:
        torch.utils.checkpoint.checkpoint(
            model, batch, use_reentrant=True
        ).square().sum().backward()
    assert [(one.kind, one.call.path) for one in run.findings] == [("nonfinite_grad", "1")]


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


def test_an_exception_without_a_message_reads_the_same_in_the_dataframe():
    def fail(x):
        raise IndexError

    run = traced(Apply(fail), forward(X))
    assert list(run.to_dataframe("call").error) == [run[""].error] == ["IndexError"]


def test_a_verdict_that_was_read_early_follows_the_trace():
    with suppress(KeyError), tracemodel.trace() as run:
        assert run.verdict == "No module was called."
        nn.Tanh()(X)
        assert run.verdict == "No problem found in 1 call."
        raise KeyError("late")
    assert "KeyError was raised outside" in run.verdict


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


FORBIDDEN, TARGET = torch.arange(8) == 3, torch.tensor([0, 3])


class Policy(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.head, self.then = nn.Linear(8, 8), then

    def forward(self, x):
        return self.then(self.head(x).masked_fill(FORBIDDEN, -torch.inf))


class Nearest(nn.Module):
    def forward(self, x):
        return {"loss": x.masked_fill(FORBIDDEN, float("inf")).sum(1)}


INFINITE_LOSSES = {
    "a scalar": lambda: Policy(lambda logits: functional.cross_entropy(logits, TARGET)),
    "one for each sample": lambda: Policy(
        lambda logits: functional.cross_entropy(logits, TARGET, reduction="none")
    ),
    "a log-likelihood": lambda: Policy(lambda logits: logits.log_softmax(-1)[1, 3]),
    "in code that spells out +inf": Nearest,
    "from a child's mask": lambda: nn.Sequential(Policy(lambda x: x), Apply(torch.sum)),
}


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("build", INFINITE_LOSSES.values(), ids=INFINITE_LOSSES)
def test_an_infinite_loss_is_no_mask(build, ops):
    model = build()
    (finding,) = traced(model, forward(X), ops=ops).findings
    assert "Inf first appears" in finding.message
    assert finding.call.path == ("1" if isinstance(model, nn.Sequential) else "")


class Allowing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("allowed", (~FORBIDDEN).float())

    def forward(self, logits):
        return logits + self.allowed.log()


class Given(nn.Module):
    def forward(self, logits, allowed):
        return (logits + torch.log(allowed.float())).log_softmax(-1)


@pytest.mark.parametrize("ops", [False, True])
def test_the_logarithm_of_zeros_and_ones_is_a_mask(ops):
    with tracemodel.trace(ops=ops, stop_on_nan=True) as run:
        Allowing()(X)
        for allowed in (~FORBIDDEN, X.abs() > 0.5, (X.abs() > 0.5).long(), (~FORBIDDEN).float()):
            Given()(X, allowed)
    assert run.findings == []
    assert traced(Given(), forward(X, (X.abs() - 0.5).relu()), ops=ops).findings


class Norm(nn.Module):
    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)


@pytest.mark.parametrize(
    ("layer", "culprits"),
    [
        (Norm(), ["pow"]),
        (Apply(lambda x: x / (x * x).sum(-1, keepdim=True).sqrt()), ["mul"]),
        (Apply(lambda x: 1 / (1 + (-x).exp())), []),
        (Apply(lambda x: x / (x * x).clamp(max=9)), []),
    ],
)
def test_an_overflow_that_only_leaves_zeros(layer, culprits):
    run = traced(layer, forward((X * 400).half()), ops=True)
    assert [one.call.type for one in run.findings] == culprits
    assert ("leaves zeros" in run.verdict) == bool(culprits)


class Router(nn.Module):
    def forward(self, x):
        self.balance = x.log().mean()
        return x


class Spoiler(nn.Module):
    def forward(self, x):
        x.log_()


class Caller(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child, self.after = child, nn.Tanh()

    def forward(self, x):
        self.child(x := x.clone())
        return self.after(x) + getattr(self.child, "balance", 0)


@pytest.mark.parametrize(("child", "where"), [(Router, "self.balance"), (Spoiler, "x")])
def test_a_nan_that_a_module_does_not_return_is_blamed_on_it(child, where, tmp_path):
    run = traced(Caller(child()), forward(X))
    assert [one.call.path for one in run.findings] == ["child"]
    assert run.verdict == f"NaN first appears in model.child, which left it in {where}."
    assert tracemodel.load(run.save(tmp_path)).verdict == run.verdict


def test_a_tensor_without_finite_values_has_no_norm():
    run = traced(Apply(lambda x: (x / 0, x[:0])), forward(X))
    infinite, empty = run.calls[0].outputs.values()
    assert (infinite.norm != infinite.norm, empty.norm) == (True, 0)


@pytest.mark.parametrize(
    "code",
    [
        lambda q, k, mask: q @ k.transpose(-1, -2) + mask,
        lambda q, k, mask: (q.half() * k[:, :4]) @ mask.half(),
        lambda q, k, mask: k.transpose(-1, -2) + mask,
    ],
)
def test_a_crash_names_no_tensor_that_took_no_part_as_it_is(code):
    class Scores(nn.Module):
        forward = staticmethod(code)

    run = traced(Scores(), forward(torch.ones(2, 4, 8), torch.ones(2, 6, 8), torch.zeros(4, 4)))
    assert run.verdict.endswith(run.calls[0].error.partition(": ")[2].rstrip(".") + ".")


@pytest.mark.parametrize("ops", [False, True])
def test_a_label_out_of_range(ops):
    run = traced(nn.CrossEntropyLoss(), forward(X, torch.tensor([-100, 8])), ops=ops)
    assert "target holds the label 8 but input is cpu f32[2, 8], with classes from" in run.verdict


def with_forward(code, **attributes):
    model = type("Net", (nn.Module,), {"forward": code})()
    vars(model).update(attributes, tril=torch.ones(8, 8).tril())
    return model


@pytest.mark.parametrize(
    ("code", "is_mask"),
    [
        (lambda self, x, a, b: x + a.log() + b.log(), True),
        (lambda self, x, a, b: x + (1 - a).log(), True),
        (lambda self, x, a, b: x + (x > -0.5).float().log(), True),
        (lambda self, x, a, b: x + torch.log((~FORBIDDEN).to(x.dtype)), True),
        (lambda self, x, a, b: x @ self.tril.T + self.tril.log()[2:4], True),
        (lambda self, x, a, b: (x @ self.tril).relu().log(), False),
        (lambda self, x, a, b: (x > 0).float().log() + x.relu().log(), False),
    ],
)
def test_which_logarithms_are_masks(code, is_mask):
    masks = (~FORBIDDEN).float(), (torch.arange(8) > 1).float()
    assert bool(traced(with_forward(code), forward(X, *masks)).findings) != is_mask


def test_the_logarithm_of_a_saturated_softmax_is_no_mask():
    run = traced(Apply(lambda x: x.softmax(-1).log()), forward(torch.eye(3) * 200), ops=True)
    assert [one.call.type for one in run.findings] == ["log"]


def test_a_crash_names_neither_a_dtype_that_was_cast_away_nor_a_bystander():
    cast = with_forward(lambda self, a, b: a.float() @ b.half())
    assert "f64" not in traced(cast, forward(X.double(), X.T)).verdict
    attention = nn.MultiheadAttention(8, 2)
    run = traced(attention, lambda model: model(X, *[X.repeat(3, 1)] * 2, attn_mask=X))
    assert "attn_mask" in run.verdict and "but key is" not in run.verdict


@pytest.mark.parametrize("after", [lambda y: y, torch.exp], ids=["at the result", "in the loss"])
def test_a_gradient_that_was_passed_to_backward_is_not_born_there(after):
    model = models.mlp()
    with tracemodel.trace() as run:
        after(model(X)).backward(torch.full((2, 2), torch.nan))
    (finding,) = run.findings
    assert run.verdict.startswith("NaN is already in the gradient that enters the backward pass")
    assert "passed to backward()" in finding.message
