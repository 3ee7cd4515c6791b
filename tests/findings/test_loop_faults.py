"""NaN and Inf in a loss, a gradient or an optimizer's step, and the overflows of a GradScaler."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import tracemodel
from tests.models import Apply

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")
BAD = 2
"""The iteration with the fault."""


def network(middle=torch.tanh):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), Apply(middle), nn.Linear(8, 3))


def square(y, is_bad):
    return y.float().square().mean()


def train(loss_of=square, edit=None, make=torch.optim.SGD, model=None, iterations=4, **settings):
    """Returns the first iteration that left a weight non-finite, by plain torch."""
    model = model or network()
    optimizer, spoiled = make(model.parameters(), **{"lr": 0.01} | settings), []
    for iteration in range(iterations):
        x = torch.randn(6, 4).to(model[0].weight.dtype)
        optimizer.zero_grad()
        loss_of(model(x), iteration == BAD).backward()
        if edit is not None:
            edit(model, optimizer, iteration == BAD)
        optimizer.step()
        if not all(weight.isfinite().all() for weight in model.parameters()):
            spoiled.append(iteration)
    return min(spoiled, default=None)


def traced(work, **options):
    with tracemodel.trace(**options) as run:
        result = work()
    assert run.notices == []
    return run, result


def like(y, is_bad, value):
    tensor = torch.rand_like(y)
    tensor[1, 1] = value if is_bad else 0.5
    return tensor


def labels(is_bad):
    return torch.tensor([-100 if is_bad else 1, *[-100] * 5])


def forbidden(is_bad):
    return torch.tensor([False, is_bad, False])


LOSSES = {
    "log of a negative": (lambda y, bad: (y + 9 - 18 * bad).log().mean(), "log() was given a neg"),
    "log of 0": (lambda y, bad: -(y.exp() * (not bad)).log().mean(), "log() was given 0"),
    "sqrt": (lambda y, bad: (y + 9 - 18 * bad).sqrt().sum(), "sqrt() was given a negative"),
    "root": (lambda y, bad: ((y + 9 - 18 * bad) ** 0.5).sum(), "pow() was given a negative"),
    "acos": (lambda y, bad: (y.tanh() / 2 + 2 * bad).acos().sum(), "acos() was given a number"),
    "exp": (lambda y, bad: (y + 200 * bad).exp().sum(), "exp() overflows float32"),
    "count": (lambda y, bad: y.sum() / (labels(bad) > 0).sum(), "divides by 0"),
    "ctc": (
        lambda y, bad: functional.ctc_loss(y.log_softmax(-1), torch.ones(2), (3 - bad,), (2,)),
        "a target that is too long for its input",
    ),
    "plain count": (lambda y, bad: y.sum() / int(not bad), "divides by 0"),
    "ignored": (lambda y, bad: functional.cross_entropy(y, labels(bad)), "equal ignore_index"),
    "smoothed": (
        lambda y, bad: functional.cross_entropy(y, labels(bad), label_smoothing=0.1),
        "equal ignore_index (-100)",
    ),
    "target": (
        lambda y, bad: functional.mse_loss(y, like(y, bad, math.nan)),
        "the target of mse_loss (cpu f32[6, 3]) holds 1 NaN",
    ),
    "infinite target": (
        lambda y, bad: functional.binary_cross_entropy_with_logits(y, like(y, bad, math.inf)),
        "the target of binary_cross_entropy_with_logits",
    ),
    "factor": (lambda y, bad: (y * like(y, bad, math.inf)).mean(), "a factor that needs no grad"),
    "number": (lambda y, bad: y.sum() * (math.nan if bad else 1), "a factor that needs no grad"),
    "entropy": (
        lambda y, bad: (
            (logs := y.masked_fill(forbidden(bad), -math.inf).log_softmax(-1)) * logs.exp()
        ).sum(),
        "multiplies an infinity by 0",
    ),
    "the second of two": (
        lambda y, bad: y[y > 0].log().sum() + y.sum() / int(not bad),
        "divides by 0",
    ),
}


@pytest.mark.parametrize(("loss_of", "words"), LOSSES.values(), ids=LOSSES)
@pytest.mark.parametrize("options", [{}, {"steps": [0], "grads": False}], ids=str)
def test_a_loss_is_one_finding_with_its_cause(loss_of, words, options):
    run, _ = traced(partial(train, loss_of), **options)
    assert [one.kind for one in run.findings] == ["nonfinite"]
    assert f"at iteration {BAD}: " in run.verdict and words in run.verdict


@pytest.mark.parametrize("loss_of", [loss for loss, _ in LOSSES.values()], ids=LOSSES)
def test_the_same_losses_are_quiet_on_good_batches(loss_of):
    run, spoiled = traced(partial(train, lambda y, bad: loss_of(y, False)), stop_on_nan=True)
    assert (run.findings, spoiled) == ([], None)


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (lambda y, bad: y[y > 9e9 * bad].mean(), "mean() was taken over no elements"),
        (lambda y, bad: functional.mse_loss(y[: 6 - 6 * bad], y[: 6 - 6 * bad] * 0), "no elem"),
        (lambda y, bad: y[: 1 if bad else 6].std(0).sum(), "std() was taken over one element"),
        (lambda y, bad: (y.t() - like(y, bad, math.nan).t()).abs().sum(), "a target that needs"),
        (lambda y, bad: y.sum() + (math.nan if bad else 0), "ops=True"),
    ],
)
def test_a_nan_loss_counts_whatever_its_gradients(loss_of, words):
    (finding,) = traced(partial(train, loss_of))[0].findings
    assert f"The loss is NaN at iteration {BAD}" in finding.message and words in finding.message


@pytest.mark.parametrize("options", [{}, {"grads": False}, {"ops": True}], ids=str)
def test_a_loss_that_is_handed_a_nan_is_not_blamed(options):
    model = network(torch.log)
    run, _ = traced(partial(train, lambda y, bad: y.square().sum().sqrt(), model=model), **options)
    assert [one.call.path for one in run.findings] == ["1"]


def test_a_minibatch_of_one_that_is_picked_by_an_index():
    model, returns, centers = network(), torch.randn(5), False
    with tracemodel.trace() as run:
        for chosen in torch.arange(5).split(4):
            weights = returns[chosen] / returns[chosen].std()
            if centers:
                weights = weights - 1
            (model(torch.randn(len(chosen), 4))[:, 0] * weights).sum().backward()
    assert "std() was taken over one element" in run.verdict


def standardized(values):
    return (values - values.mean()) / values.std()


@pytest.mark.parametrize("in_helper", [False, True])
def test_a_factor_is_followed_to_the_std_of_one_element(in_helper):
    model = network()
    with tracemodel.trace() as run:
        for size in (3, 1):
            reward = torch.randn(size)
            if in_helper:
                advantage = standardized(reward)
            else:
                spread = torch.std(reward)
                advantage = (reward - reward.mean()) / spread
            (model(torch.randn(size, 4))[:, 0] * advantage).mean().backward()
    assert "at step 1: std() was taken over one element in the training loop" in run.verdict
    assert "advantage" in run.verdict


@pytest.mark.parametrize("ops", [False, True])
def test_a_target_that_the_graph_does_not_save_is_found_by_its_variable(ops):
    model, prices = network(), torch.randn(6, 3)
    prices[2, 0] = math.nan
    with tracemodel.trace(ops=ops) as run:
        (model(torch.randn(6, 4)) - prices).abs().mean().backward()
    assert [one.kind for one in run.findings] == ["nonfinite"]
    assert "the target prices (cpu f32[6, 3]) holds 1 NaN" in run.verdict


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("has_graph", [False, True])
def test_a_loss_module_whose_targets_are_all_ignored(ops, has_graph):
    criterion = nn.CrossEntropyLoss(ignore_index=0)
    with tracemodel.trace(ops=ops) as run, torch.set_grad_enabled(has_graph):
        loss = criterion(network()(torch.randn(6, 4)), torch.zeros(6).long())
        if has_graph:
            loss.backward()
    assert len(run.findings) == 1
    assert "all targets equal ignore_index (0)" in run.verdict


@pytest.mark.parametrize(
    ("loss_of", "words"),
    [
        (LOSSES["target"][0], "as the target of mse_loss"),
        (lambda y, bad: (y * like(y, bad, math.nan)).mean(), "as a factor"),
    ],
)
def test_an_operators_nan_is_followed_into_the_loss(loss_of, words):
    run, _ = traced(partial(train, loss_of), ops=True)
    assert len(run.findings) == 1
    assert f"in setitem at iteration {BAD}: it goes into the loss {words}" in run.verdict


def clip(model, optimizer, is_bad):
    nn.utils.clip_grad_norm_(model.parameters(), math.nan if is_bad else 1.0)


def hook(model, optimizer, is_bad):
    if is_bad:
        model[2].bias.grad /= 0


def rate(model, optimizer, is_bad):
    optimizer.param_groups[0]["lr"] = math.nan if is_bad else 0.01


def half(make, **settings):
    model = network(torch.relu).half()
    model[0].bias.data[0] = -99
    return train(make=make, model=model, **settings)


UPDATES = {
    "clipping": (partial(train, edit=clip), "nonfinite_grad", "and clip_grad_norm_ ran before"),
    "an edit": (partial(train, edit=hook), "nonfinite_grad", "2.bias at iteration"),
    "a learning rate": (partial(train, edit=rate), "nonfinite", "its lr is nan"),
    "Adam": (partial(half, torch.optim.Adam), "nonfinite", "float16, in which eps=1e-08 is 0"),
    "RMSprop": (partial(half, torch.optim.RMSprop), "nonfinite", "eps=1e-08 is 0"),
    "Adagrad": (partial(half, torch.optim.Adagrad), "nonfinite", "eps=1e-10 is 0"),
    "a loss": (partial(train, LOSSES["sqrt"][0]), "nonfinite", "sqrt()"),
}


@pytest.mark.parametrize(("work", "kind", "words"), UPDATES.values(), ids=UPDATES)
def test_what_spoils_the_weights_is_one_finding(work, kind, words, tmp_path):
    run, spoiled = traced(work)
    assert [one.kind for one in run.findings] == [kind]
    assert f"at iteration {spoiled}" in run.verdict and words in run.verdict
    loaded = tracemodel.load(run.save(tmp_path))
    assert loaded._log.loop_faults == run._log.loop_faults
    assert loaded.findings[0].message == run.findings[0].message


@pytest.mark.parametrize("work", [work for work, _, _ in UPDATES.values()], ids=UPDATES)
@pytest.mark.parametrize("steps", [None, []], ids=str)
def test_stop_on_nan_raises_in_that_iteration(work, steps):
    spoiled = work()
    with pytest.raises(tracemodel.NonFiniteError, match=f"at iteration {spoiled}"):
        traced(work, stop_on_nan=True, steps=steps)


@pytest.mark.parametrize("name", ["clipping", "Adam", "a loss"])
def test_operators_add_no_second_finding(name):
    assert len(traced(UPDATES[name][0], ops=True)[0].findings) == 1


@pytest.mark.parametrize("name", ["clipping", "a learning rate", "a loss"])
@pytest.mark.parametrize("options", [{"window": 2}, {"iterations": [1]}], ids=str)
def test_a_finding_outlasts_eviction(name, options, tmp_path):
    work, kind, words = UPDATES[name]
    run, _ = traced(partial(work, iterations=100), **options)
    assert [one.kind for one in run.findings] == [kind] and len(run.calls) < 40
    assert run.findings[0].call.iteration == (BAD if "window" in options else 1)
    assert f"at iteration {BAD}" in run.verdict and words in run.verdict
    assert tracemodel.load(run.save(tmp_path)).verdict == run.verdict


def test_stop_on_nan_names_the_iteration_of_a_call_that_was_not_recorded():
    calls = []
    model = network(lambda x: calls.append(0) or x * (math.nan if len(calls) == 4 else 1))
    with pytest.raises(tracemodel.NonFiniteError, match=r"(?s)at iteration 3.*iterations=\[3\]"):
        traced(partial(train, model=model), stop_on_nan=True, steps=[0])


def test_a_zoom_names_the_iteration_of_its_call(tmp_path):
    model = network(torch.log1p)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracemodel.trace() as run:
        for iteration in range(3):
            optimizer.zero_grad()
            for _ in range(2):
                square(model(torch.full((6, 4), 99.0 * (iteration == BAD))), False).backward()
            optimizer.step()
    call = run.findings[0].call
    assert (call.iteration, call.step) == (BAD, 2 * BAD)
    zoomed = call.zoom()
    for one in (zoomed, zoomed.findings[0].call.zoom(), tracemodel.load(zoomed.save(tmp_path))):
        assert "log1p" in one.verdict and f"at iteration {BAD}" in one.verdict


def test_the_line_that_edits_gradients_is_named():
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracemodel.trace() as run:
        (model(torch.randn(6, 4)) * 0).sum().backward()
        for weight in model.parameters():
            weight.grad /= weight.grad.norm()
        optimizer.step()
    (finding,) = run.findings
    assert "weight.grad /= weight.grad.norm()" in finding.message


def test_a_step_that_spoils_one_element_of_a_large_weight():
    model = nn.Linear(512, 512, bias=False).half()
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(1, 512).half()
    with tracemodel.trace() as run:
        model(x).sum().backward()
        model.weight.grad[0, 1] = 0
        optimizer.step()
    assert int(model.weight.isnan().sum()) == 1
    assert "holds 1 NaN" in run.findings[0].message


def test_a_weights_hook_needs_no_optimizer():
    model = network()
    model[0].bias.register_hook(lambda gradient: gradient * math.nan)
    run, _ = traced(lambda: model(torch.randn(6, 4)).sum().backward())
    assert [(one.kind, one.call.path) for one in run.findings] == [("nonfinite_grad", "0")]
    assert "0.bias: a hook" in run.verdict


@pytest.mark.parametrize(
    ("layer", "words"),
    [
        (lambda x: torch.where(x > 0, x.sqrt(), x), "untaken branch of where"),
        (lambda x: torch.where(x > 0, x * x.log(), 0), "untaken branch of where"),
        (lambda x: (x + 99).exp().log1p().where(x > 1e9, x), "untaken branch of where"),
        (lambda x: x.sqrt().masked_fill(x < 0, 0), "elements that masked_fill leaves out"),
        (lambda x: torch.where(x > 0, (x * 0).sqrt(), x + 1) * 1 + (x * 0).sqrt(), None),
    ],
)
def test_the_untaken_branch_of_where(layer, words):
    (finding,) = traced(partial(train, model=network(layer)))[0].findings
    assert finding.kind == "nonfinite_grad"
    assert words in finding.message if words else "untaken" not in finding.message


def train_scaled(model, iterations=12, scale=2.0**22, each=None, forward=None, **settings):
    """Returns the iterations that the scaler skipped, and the weights."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, **settings)
    scaler, skipped = torch.amp.GradScaler("cpu", init_scale=scale), []
    for iteration in range(iterations):
        if each is not None:
            each(iteration)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = square((forward or model)(torch.randn(6, 4)), False)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        before = scaler.get_scale()
        scaler.update()
        skipped += [iteration] * (scaler.get_scale() < before)
    return skipped, [weight.tolist() for weight in model.parameters()]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "middle",
    [
        torch.tanh,
        lambda x: x.clamp(min=0).sqrt(),
        lambda x: checkpoint(torch.tanh, x, use_reentrant=False),
        lambda x: checkpoint(torch.tanh, x, use_reentrant=True),
    ],
    ids=["plain", "with a harmless Inf", "checkpoint", "reentrant"],
)
def test_a_scalers_warm_up_is_no_finding_and_changes_nothing(middle, fused):
    run, result = traced(lambda: train_scaled(network(middle), fused=fused), stop_on_nan=True)
    assert result == train_scaled(network(middle), fused=fused)
    assert result[0][:2] == [0, 1] and 11 not in result[0]
    assert run.findings == [] and "skipped" not in run.verdict


def test_a_trace_that_ends_during_the_warm_up_says_so():
    run, _ = traced(lambda: train_scaled(network(), iterations=2))
    assert run.findings == [] and "last 2 steps, which GradScaler skipped" in run.verdict


@pytest.mark.parametrize("bad", [0, 1, 10])
def test_a_scaler_hides_no_nan_of_a_single_batch(bad):
    factors = [1]
    model = network(lambda x: x + (x * factors[-1]).square().sum(-1, keepdim=True).sqrt())
    work = partial(train_scaled, model, each=lambda iteration: factors.append(iteration != bad))
    run, (skipped, _) = traced(work)
    assert {0, 1, bad} <= set(skipped)
    assert [(one.call.path, one.call.iteration) for one in run.findings] == [("1", bad)]
    assert "at sqrt" in run.verdict


@pytest.mark.parametrize(
    "options", [{}, {"grads": False}, {"iterations": [2, 3]}, {"steps": range(4)}], ids=str
)
def test_a_skip_whose_backward_pass_is_not_recorded_is_not_cleared(options):
    seen = []
    model = network(lambda x: torch.where(x > 0, x.sqrt(), x) if seen[-1] == 7 else x.tanh())
    run, (skipped, _) = traced(lambda: train_scaled(model, scale=64.0, each=seen.append), **options)
    assert skipped == [7] and "at iteration 7" in run.verdict
    assert bool(run.findings) == (not options)
    assert ("cannot be told from an overflow" in run.verdict) == bool(options)
    healthy, _ = traced(lambda: train_scaled(network(), scale=64.0), **options)
    assert "GradScaler" not in healthy.verdict


class Broken(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient / 0)


@pytest.mark.parametrize("steps", [None, [0]], ids=str)
def test_a_scale_that_only_falls(steps):
    work = partial(train_scaled, network(Broken.apply), scale=16.0)
    run, (skipped, _) = traced(work, steps=steps)
    assert skipped == list(range(12))
    assert [one.kind for one in run.findings] == ["nonfinite_grad"]
    assert "skipped 6 steps in a row, and its scale fell from 16 to 0.5" in run.verdict
    with pytest.raises(tracemodel.NonFiniteError, match="at iteration 5"):
        traced(work, steps=steps, stop_on_nan=True)


def test_a_scale_that_settles_below_one():
    model = network()
    run, (skipped, _) = traced(
        lambda: train_scaled(model, scale=8.0, forward=lambda x: model(x).float() * 5e3)
    )
    assert skipped[:6] == list(range(6)) and len(skipped) < 12
    assert run.findings == []


def test_a_gradient_penalty_overflows_with_the_scale():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.01), []
    with tracemodel.trace(stop_on_nan=True) as run:
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = square(model(torch.randn(6, 4)), False)
            scaled = torch.autograd.grad(scaler.scale(loss), model[0].weight, create_graph=True)
            loss = loss + (scaled[0] / scaler.get_scale()).square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            losses.append(loss.item())
    assert not math.isfinite(losses[0]) and math.isfinite(losses[-1])
    assert run.findings == []


@pytest.mark.parametrize("by_surrogate", [False, True])
def test_scaled_gradients_that_are_carried_into_a_second_pass(by_surrogate):
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**22)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracemodel.trace(stop_on_nan=True) as run:
        for _ in range(12):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                features = model[0](torch.randn(6, 4))
                cached = features.detach().requires_grad_()
                loss = square(model[2](cached), False)
            scaler.scale(loss).backward()
            if by_surrogate:
                (features.float() * cached.grad).sum().backward()
            else:
                features.backward(cached.grad)
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**20 and run.findings == []


def test_an_overflow_that_is_not_skipped():
    model, scaler = network(), torch.amp.GradScaler("cpu", init_scale=2.0**30)
    with tracemodel.trace() as run:
        with torch.autocast("cpu", torch.float16):
            loss = square(model(torch.randn(6, 4)), False)
        scaler.scale(loss).backward()
        torch.optim.SGD(model.parameters(), 0.01).step()
    assert "the loss scale overflowed, and the step was not skipped" in run.verdict


def test_an_unused_scaler_excuses_nothing():
    scaler = torch.amp.GradScaler("cpu")
    with pytest.raises(tracemodel.NonFiniteError, match="at sqrt"):
        traced(partial(train, model=network(lambda x: (x * 0).sqrt())), stop_on_nan=True)
    assert scaler.is_enabled()
