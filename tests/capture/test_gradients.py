import copy
import gc
import subprocess
import sys
import threading
import weakref
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing

import tracemodel
from tests import models
from tests.oracle import assert_identical, assert_summary

X = torch.linspace(-1, 1, 48).reshape(2, 3, 8)


def expected_gradients(model, work):
    """By autograd alone, on a copy without in-place layers: {path: [gradient of each call]}."""
    model, outputs = copy.deepcopy(model), {}

    def retain(path, module, args, output):
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.retain_grad()
            outputs.setdefault(path, []).append(output)

    for path, module in model.named_modules():
        module.inplace, module.checkpoint = False, None
        module.register_forward_hook(partial(retain, path))
    torch.manual_seed(0)
    work(model)
    return model, {path: [one.grad for one in tensors] for path, tensors in outputs.items()}


def check(model, work, **options):
    plain = copy.deepcopy(model)
    reference, expected = expected_gradients(model, work)
    torch.manual_seed(0)
    work(plain)
    torch.manual_seed(0)
    with tracemodel.trace(**options) as run:
        work(model)
    assert (run.notices, run.findings) == ([], [])
    for traced, untraced in zip(model.parameters(), plain.parameters(), strict=True):
        assert_identical(traced.grad, untraced.grad)
    for path, gradients in expected.items():
        for index, gradient in enumerate(gradients):
            torch.testing.assert_close(run[path, index].output.grad.materialize(), gradient)
    for path, module in reference.named_modules():
        for name, parameter in module.named_parameters(recurse=False) if path in run else ():
            torch.testing.assert_close(
                run[path].parameters[name].grad.materialize(), parameter.grad
            )
    return run


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize("build", [models.llama, models.gpt2, models.t5])
def test_language_models(build, ops):
    def work(model):
        model(models.tokens(), labels=models.tokens()).loss.backward()

    model = build()
    run = check(model, work, ops=ops)
    assert_summary(run["lm_head"].parameters["weight"].grad, model.lm_head.weight.grad)
    assert "grad" in set(run.to_dataframe().role)


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.activation = nn.Linear(8, 8), nn.ReLU(inplace=True)

    def forward(self, x):
        projected = self.project(x)
        early = projected.sum()
        return self.activation(projected[..., 2:6]) * early


@pytest.mark.parametrize("batch", [X, X[0]], ids=["view", "whole"])
@pytest.mark.parametrize(
    "model",
    [
        nn.Sequential(nn.Linear(8, 8), nn.ReLU(inplace=True), nn.Linear(8, 2)),
        nn.Sequential(nn.Linear(8, 8), nn.Flatten(), nn.ReLU(inplace=True)),
        Sliced(),
    ],
)
def test_in_place_relu(model, batch):
    check(copy.deepcopy(model), lambda one: one(batch).square().sum().backward())


class Blocks(nn.Module):
    def __init__(self, checkpoint):
        super().__init__()
        self.checkpoint, self.first = checkpoint, nn.Linear(8, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2), nn.Tanh(), nn.Linear(8, 8))

    def forward(self, x):
        x = self.first(x)
        for _ in range(3):
            x = self.checkpoint(self.block, x) if self.checkpoint else self.block(x)
        return x


def selective():
    return checkpointing.create_selective_checkpoint_contexts(
        [torch.ops.aten.addmm.default, torch.ops.aten.sum.default, torch.ops.aten.aminmax.default]
    )


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize(
    "how",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": selective},
    ],
)
def test_checkpointing(how, ops):
    batch = torch.randn(600, 8)
    model = Blocks(partial(checkpointing.checkpoint, **how))
    run = check(model, lambda one: one(batch).square().mean().backward(), ops=ops)
    modules = [call for call in run.calls if call.kind == "module"]
    assert len(modules) == 2 + 3 * 5
    assert {(call.step, call.error) for call in run.calls} == {(0, None)}


def test_a_whole_model_under_reentrant_checkpointing():
    model, batch = models.mlp(), X.clone().requires_grad_()
    with tracemodel.trace() as run:
        checkpointing.checkpoint(model, batch, use_reentrant=True).sum().backward()
    assert_identical(run["0"].parameters["weight"].grad.materialize(), model[0].weight.grad)
    assert run[""].output.grad.mean == 1


def test_accumulation_gives_each_step_its_own_gradient():
    model = models.mlp()
    expected = [torch.autograd.grad(model(batch).sum(), model[0].weight)[0] for batch in X]
    with tracemodel.trace() as run:
        for batch in X:
            model(batch).sum().backward()
        model(X)
    for step, gradient in enumerate(expected):
        assert_identical(run["0", step].parameters["weight"].grad.materialize(), gradient)
    assert run["0", 2].parameters["weight"].grad is None


def test_autograd_grad():
    model = models.mlp()
    with tracemodel.trace() as run:
        hidden = model[0](X[0])
        loss = model[2](model[1](hidden)).square().sum()
        for_hidden, for_weight = torch.autograd.grad(loss, [hidden, model[2].weight])
    assert_identical(run["0"].output.grad.materialize(), for_hidden)
    assert_identical(run["2"].parameters["weight"].grad.materialize(), for_weight)
    assert run["2"].parameters["bias"].grad is None
    assert all(parameter.grad is None for parameter in model.parameters())


def test_gradient_penalty_is_unchanged():
    def work(model):
        batch = X.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(batch).tanh().sum(), batch, create_graph=True)
        slope.square().sum().backward()
        return model[0].weight.grad

    with tracemodel.trace() as run:
        traced = work(models.mlp())
    assert_identical(traced, work(models.mlp()))
    assert_identical(run["0"].parameters["weight"].grad.materialize(), traced)


def test_nothing_is_recorded_afterwards_or_when_turned_off():
    model = models.mlp()
    with tracemodel.trace() as earlier:
        loss = model(X).sum()
    with tracemodel.trace(grads=False) as without:
        (loss + model(X).sum()).backward()
    assert (earlier[""].output.grad, without[""].output.grad) == (None, None)


def test_graphs_are_not_kept_alive():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    saved = []

    class Box:
        def __init__(self, tensor):
            self.tensor = tensor.detach()
            saved.append(weakref.ref(self))

    with tracemodel.trace(), torch.autograd.graph.saved_tensors_hooks(Box, lambda box: box.tensor):
        model(X)
        assert saved
        assert not any(box() for box in saved)


@pytest.mark.parametrize("keep", ["auto", "none"])
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_several_passes_through_one_forward_give_the_sum(reentrant, keep):
    def work(model):
        output = model(X)
        output.square().sum().backward(retain_graph=True)
        (1e-3 * output).sum().backward(retain_graph=True)
        output.mean().backward()

    how = partial(checkpointing.checkpoint, use_reentrant=reentrant)
    model = Blocks(None if reentrant is None else how)
    reference, expected = expected_gradients(model, work)
    torch.manual_seed(0)
    with tracemodel.trace(keep=keep) as run:
        work(model)
    for path in ("first", "block.0", "block.3"):
        weight = reference.get_submodule(path).weight
        assert run[path].output.grad.norm == pytest.approx(expected[path][0].norm().item(), 1e-4)
        assert run[path].parameters["weight"].grad.norm == pytest.approx(
            weight.grad.norm().item(), 1e-4
        )
    assert (run["first"].to_dataframe().role == "grad").sum() == 3


def test_two_heads_share_a_weight_without_a_retained_graph():
    layer = nn.Linear(8, 8)
    model = models.Apply(lambda x: (layer(x), layer(2 * x)))
    for keep in ("auto", "none"):
        layer.zero_grad()
        with tracemodel.trace(keep=keep) as run:
            for head in model(X):
                head.sum().backward()
        recorded = run["layer"].parameters["weight"].grad
        if keep == "auto":
            assert_identical(recorded.materialize(), layer.weight.grad)
    assert recorded.norm is None
    with pytest.raises(tracemodel.TensorUnavailable, match="sum over several"):
        recorded.materialize()


def test_what_autograd_grad_returns_is_not_added_to_a_weights_gradient():
    model = models.mlp()
    with tracemodel.trace() as run:
        loss = model(X).square().sum()
        torch.autograd.grad(loss, model[0].weight, retain_graph=True)
        (3 * loss).backward(retain_graph=True)
        torch.autograd.grad(loss, model[0].weight)
    assert_identical(run["0"].parameters["weight"].grad.materialize(), model[0].weight.grad)


def reentrant(function, x):
    return checkpointing.checkpoint(function, x, use_reentrant=True)


class Shared(nn.Module):
    """One layer outside a checkpoint, inside it, and inside another within that."""

    def __init__(self):
        super().__init__()
        self.layer, self.checkpoint = nn.Linear(8, 8), reentrant

    def forward(self, x):
        run = self.checkpoint or (lambda function, x: function(x))
        inner = run(lambda x: run(self.layer, self.layer(x).tanh()), self.layer(x))
        return self.layer(inner)


def test_a_weight_inside_and_outside_nested_checkpoints():
    check(Shared(), lambda model: model(X).square().sum().backward())


@pytest.mark.parametrize("checkpoint", [None, reentrant])
@pytest.mark.parametrize("same_model", [False, True])
def test_backward_passes_that_overlap_on_two_threads(same_model, checkpoint):
    first = Shared()
    second = first if same_model else Shared()
    first.checkpoint = second.checkpoint = None
    expected = [
        torch.autograd.grad(model(batch).sum(), model.layer.weight)[0]
        for model, batch in zip((first, second), X, strict=True)
    ]
    first.checkpoint = second.checkpoint = checkpoint

    def meanwhile(gradient):
        thread = threading.Thread(target=lambda: second(X[1]).sum().backward())
        thread.start()
        thread.join()

    with tracemodel.trace() as run:
        output = first(X[0])
        output.register_hook(meanwhile)
        output.sum().backward()
    for root, gradient in zip(run.roots, expected, strict=True):
        for call in root.children:
            torch.testing.assert_close(call.parameters["weight"].grad.materialize(), gradient)
            assert call.output.grad is not None


def test_reentrant_checkpointing_keeps_no_activation_alive():
    embed, block, made = nn.Embedding(9, 8).requires_grad_(False), nn.Linear(8, 1), []
    embed.register_forward_hook(lambda module, args, output: output.requires_grad_())
    embed.register_forward_hook(lambda module, args, output: made.append(weakref.ref(output)))
    model = models.Apply(lambda ids: reentrant(block, embed(ids)))
    with tracemodel.trace() as run:
        for _ in range(3):
            model(torch.arange(9)).sum().backward()
        gc.collect()
        assert [one() for one in made] == [None] * 3
    assert_identical(run["embed", 2].output.grad.materialize(), block.weight.detach().expand(9, 8))


def left_half(base):
    return base[:, :2]


VIEWS = {
    "another part is written": (lambda h, v: (v * 2).sum() + h[:, 2:].mul_(3).sum() + h.sum(), 2),
    "and the view is used again": (
        lambda h, v: (v * 2).sum() + h[:, 2:].mul_(3).sum() + h.sum() + (v * 5).sum(),
        7,
    ),
    "another part and then the view": (
        lambda h, v: (v * 2).sum() + h[:, 2:].mul_(3).sum() + v.mul_(5).sum(),
        7,
    ),
    "an overlapping part": (lambda h, v: (v * 2).sum() + h[:, 1:].mul_(3).sum() + h.sum(), 2),
    "the base as a whole": (lambda h, v: (v * 2).sum() + h.mul_(3).sum(), 2),
    "the view twice": (lambda h, v: v.sum() + v.mul_(2).sum() + v.mul_(3).sum(), 9),
    "the view, and both are used": (lambda h, v: v.mul_(2).sum() + h.sum(), None),
}


@pytest.mark.parametrize(("loss", "slope"), VIEWS.values(), ids=VIEWS)
def test_a_view_whose_base_is_written_to(loss, slope):
    """`slope` is how much the loss rises through uses of the view, for each of its elements."""
    with tracemodel.trace() as run:
        base = torch.ones(3, 4, requires_grad=True) * 1
        loss(base, models.Apply(left_half)(base)).backward()
    recorded = run.calls[0].output.grad
    if slope is None:
        with pytest.raises(tracemodel.TensorUnavailable, match="overwritten"):
            recorded.materialize()
    else:
        assert_identical(recorded.materialize(), torch.full((3, 2), float(slope)))


def test_a_long_graph_is_freed_without_recursion():
    script = """
import sys, threading, torch, tracemodel
def work():
    layer = torch.nn.Tanh()
    for backward in (False, True):
        with tracemodel.trace(keep="none"):
            state = torch.ones(1, requires_grad=True)
            for _ in range(3000):
                state = layer(state) + 1
            for _ in range(3000):
                # The outputs are dropped, and no module's node is left in this part.
                layer(state := state + 1)
            if backward:
                state.backward()
        del state
    print("freed")
# Python 3.13 nests thousands of containers as it frees them, where earlier ones nest 50.
threading.stack_size(2 << 20 if sys.version_info >= (3, 13) else 256 << 10)
threading.Thread(target=work).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "freed\n"), result.stderr
