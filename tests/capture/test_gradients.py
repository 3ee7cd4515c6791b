import copy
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
