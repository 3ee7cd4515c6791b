"""`call.iteration` is the loop's own counter. Each loop passes that counter in its data."""

from contextlib import suppress

import pytest
import torch
from torch import nn

import tracemodel


def data(counter):
    return torch.full((2, 2), float(counter))


def loss_of(model, counter):
    return model(data(counter)).square().mean()


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1e-3)


def accumulation(model, other):
    optimizer = sgd(model)
    for batch in range(11):
        loss_of(model, batch // 3).backward()
        if batch % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    optimizer.step()


def validation_at_the_end(model, other):
    optimizer = sgd(model)
    for counter in range(4):
        descend(optimizer, loss_of(model, counter))
        for _ in range(counter % 2 * 2):
            loss_of(model, counter)


def validation_at_the_top(model, other):
    optimizer = sgd(model)
    for counter in range(4):
        with torch.no_grad():
            model(data(counter)), other(data(counter))
        descend(optimizer, loss_of(model, counter))


def epochs(model, other):
    optimizer = sgd(model)
    for epoch in range(2):
        for batch in range(2):
            descend(optimizer, loss_of(model, 2 * epoch + batch))
        with torch.no_grad():
            model(data(2 * epoch + 1))


def without_a_loop(model, other):
    optimizer = sgd(model)
    descend(optimizer, loss_of(model, 0))
    descend(optimizer, loss_of(model, 1))
    descend(optimizer, loss_of(model, 2))
    descend(optimizer, loss_of(model, 3))


def lbfgs(model, other):
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.01, max_iter=3)
    for counter in range(4):

        def closure(counter=counter):
            optimizer.zero_grad()
            loss = loss_of(model, counter)
            loss.backward()
            return loss

        optimizer.step(closure)


def two_optimizers(model, other):
    first, second = sgd(model), sgd(other)
    for counter in range(4):
        descend(first, loss_of(model, counter))
        descend(second, loss_of(other, counter))


def optimizers_in_a_list(model, other):
    pairs = [(model, sgd(model)), (other, sgd(other))]
    for counter in range(4):
        for part, optimizer in pairs:
            descend(optimizer, loss_of(part, counter))


def one_steps_now_and_then(model, other):
    first, second = sgd(model), sgd(other)
    for counter in range(4):
        if counter % 2:
            descend(second, loss_of(other, counter))
        descend(first, loss_of(model, counter))


def taking_turns(model, other):
    first, second = sgd(model), sgd(other)
    for counter in range(4):
        loss = loss_of(model, counter) + loss_of(other, counter)
        if counter % 2:
            descend(second, loss)
        else:
            descend(first, loss)


def two_phases(model, other):
    first, second = sgd(model), sgd(other)
    for counter in range(2):
        descend(first, loss_of(model, counter))
    for counter in range(2, 4):
        descend(second, loss_of(other, counter))


def optimizer_made_anew(model, other):
    for counter in range(4):
        descend(sgd(model), loss_of(model, counter))


def subclass_calls_super(model, other):
    class Twice(torch.optim.SGD):
        def step(self):
            return super().step()

    sgd(model)
    optimizer = Twice(model.parameters(), lr=1e-3)
    for counter in range(4):
        descend(optimizer, loss_of(model, counter))


def steps_within_backward(model, other):
    optimizers = {weight: torch.optim.SGD([weight], lr=1e-3) for weight in model.parameters()}

    def step(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(step)
    for counter in range(4):
        loss_of(model, counter).backward()


def a_step_raises(model, other):
    class Moody(torch.optim.SGD):
        def step(self, fails):
            if fails:
                raise ValueError
            super().step()

    optimizer = Moody(model.parameters(), lr=1e-3)
    for counter in range(4):
        optimizer.zero_grad()
        loss_of(model, counter).backward()
        with suppress(ValueError):
            optimizer.step(counter == 1)


def a_scaler_skips(model, other, fused=False):
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=2.0**-30)
    for counter in range(4):
        optimizer.zero_grad()
        scaler.scale(1000 * loss_of(model, counter)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 2.0**127


def a_scaler_skips_a_fused_step(model, other):
    a_scaler_skips(model, other, fused=True)


def by_hand(model, other):
    for counter in range(4):
        model.zero_grad()
        loss_of(model, counter).backward()
        for weight in model.parameters():
            weight.data -= 1e-3 * weight.grad


LOOPS = [
    *(accumulation, validation_at_the_end, validation_at_the_top, epochs, without_a_loop, lbfgs),
    *(two_optimizers, optimizers_in_a_list, one_steps_now_and_then, taking_turns, two_phases),
    *(optimizer_made_anew, subclass_calls_super, steps_within_backward, a_step_raises),
    *(a_scaler_skips, a_scaler_skips_a_fused_step, by_hand),
]


@pytest.mark.parametrize("loop", LOOPS, ids=lambda loop: loop.__name__)
def test_iterations_equal_the_counter(loop):
    torch.manual_seed(0)
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    with tracemodel.trace() as run:
        loop(model, other)
    counters = [round(call.inputs["input"].max) for call in run.calls]
    assert [call.iteration for call in run.calls] == counters
    assert run.to_dataframe(per="call").iteration.tolist() == counters
    frame = run.to_dataframe(per="iteration")
    assert sorted(set(frame.iteration)) == ([0, 2, 3] if loop is a_step_raises else [0, 1, 2, 3])
    assert not frame.duplicated(["iteration", "optimizer"]).any() and run.notices == []


def test_without_an_optimizer_it_is_the_step():
    model = nn.Linear(2, 2)
    with tracemodel.trace() as run:
        for counter in range(3):
            loss_of(model, counter).backward()
    assert [call.iteration for call in run.calls] == [call.step for call in run.calls] == [0, 1, 2]
    assert run.to_dataframe(per="iteration").empty and run.to_dataframe(per="parameter").empty


def test_a_crash_is_in_the_iteration_that_it_cut_short():
    model = nn.Linear(2, 2)
    optimizer = sgd(model)
    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        for batch in range(9):
            model(torch.ones(2 + (batch == 6))).sum().backward()
            if batch % 2:
                optimizer.step()
    assert "raised RuntimeError at iteration 3" in run.verdict


def test_a_loss_scale_may_fall_to_zero():
    model = torch.nn.Sequential(torch.nn.Linear(8, 4), torch.nn.Linear(4, 1))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**-148)
    optimizer = torch.optim.SGD(model[0].parameters(), lr=0.1)
    with tracemodel.trace() as run:
        for _ in range(5):
            model.zero_grad()
            scaler.scale(model(torch.full((2, 8), torch.nan)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() == 0
    assert "5 iterations" in str(run) and "could not be recorded" not in str(run)
