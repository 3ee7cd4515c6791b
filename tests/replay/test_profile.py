"""`Trace.profile()`, against torch's own counts."""

import time

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import tracemodel
from tests import models
from tracemodel import ReplayError

COLUMNS = "path type calls seconds self_seconds flops parameters output_bytes saved_bytes"


def traced(model, *inputs, **options):
    with tracemodel.trace(**options) as run:
        for given in inputs:
            model(given)
    return run


@pytest.mark.parametrize(
    ("build", "given"),
    [
        (lambda: models.gpt2(2), models.tokens()),
        (lambda: models.llama(1, attn_implementation="eager"), models.tokens()),
        (models.resnet, models.images()),
    ],
    ids=["tied", "eager", "convolutions"],
)
def test_flops_and_parameters_are_torchs(build, given):
    model = build()
    with FlopCounterMode(display=False) as counter:
        model(given)
    counts = counter.get_flop_counts()
    frame = traced(model, given).profile()
    assert " ".join(frame.columns) == COLUMNS
    for row in frame.itertuples():
        name = f"{type(model).__name__}.{row.path}".rstrip(".")
        assert row.flops == sum(counts.get(name, {}).values()), name
        assert row.parameters == sum(w.numel() for w in model.get_submodule(row.path).parameters())
    assert frame.flops[0] == counter.get_total_flops() > 0
    assert frame.self_seconds.sum() == pytest.approx(frame.seconds[0])
    assert (frame.self_seconds > 0).all()


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(8, 8), nn.ReLU()
        self.slow = models.Apply(lambda x: time.sleep(0.01) or x)

    def forward(self, x):
        return self.slow(self.linear(self.relu(self.linear(x))))


def test_calls_bytes_and_time_of_a_model_that_was_trained_since():
    model = Twice()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracemodel.trace(exclude="relu") as run:
        for rows in (2, 4):
            model(torch.ones(rows, 8)).sum().backward()
            optimizer.step()
    before = [weight.clone() for w in model.parameters() for weight in (w, w.grad)]
    frame, size = run.profile().set_index("path"), 4 * 8 * 4
    assert list(frame.index) == ["", "linear", "relu", "slow"]
    assert list(frame.calls) == [1, 2, 1, 1]
    assert list(frame.output_bytes) == [size, 2 * size, size, size]
    # The ReLU's result is also the input that the second product needs.
    assert list(frame.saved_bytes) == [2 * size, 2 * size, size, 0]
    assert frame.seconds[""] > frame.self_seconds["slow"] >= 0.01
    assert run.profile(step=0).flops[0] * 2 == frame.flops[""] == 2 * 2 * 4 * 8 * 8
    after = [weight for w in model.parameters() for weight in (w, w.grad)]
    assert all(map(torch.equal, before, after))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_step_of_two_models_and_a_fused_layer():
    layer, loss = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), nn.MSELoss()
    encoder, padding = nn.TransformerEncoder(layer, 1).eval(), torch.tensor([[False, False, True]])
    with tracemodel.trace() as run, torch.no_grad():
        loss(encoder(x := torch.ones(1, 3, 8), src_key_padding_mask=padding), x)
    frame = run.profile()
    assert list(frame.model) == ["encoder", "encoder", "loss"] and not frame.saved_bytes.any()
    assert frame.attrs["uncounted"] == ["fused encoder layers"]


def test_a_model_that_differentiates_itself():
    model = models.Apply(torch.func.grad(lambda x: (x @ x).sum()))
    frame = traced(model, torch.ones(2, 2)).profile()
    assert frame.flops[0] == 3 * 16 and frame.saved_bytes.isna().all()


@pytest.mark.parametrize(
    ("edit", "problem"),
    [
        (lambda model: model.append(nn.Tanh()), "a further call of model.3"),
        (lambda model: model.__setitem__(1, nn.Tanh()), "model.1 is now a Tanh"),
        (lambda model: model.__setitem__(2, nn.Linear(8, 3)), "model.2 has another shape"),
        (lambda model: model.__delitem__(2), "model has another shape"),
        (lambda model: model.double(), "it now fails with RuntimeError"),
    ],
)
def test_another_run_is_refused(edit, problem):
    model = models.mlp()
    run = traced(model, torch.ones(2, 8))
    edit(model)
    with pytest.raises(ReplayError, match=problem):
        run.profile()


def test_what_cannot_be_profiled(tmp_path):
    model = models.mlp()
    run = traced(model, torch.ones(2, 8))
    for step in ("0", False, 0.0):
        with pytest.raises(ValueError, match="step must be a whole number"):
            run.profile(step)
    for step in (1, -1):
        with pytest.raises(ValueError, match=f"Step {step} was not recorded. There is step 0"):
            run.profile(step)
    with pytest.raises(ReplayError, match="loaded from disk"):
        tracemodel.load(run.save(tmp_path / "run")).profile()
    with pytest.raises(ReplayError, match="nothing to profile"):
        traced(model).profile()
    with pytest.raises(RuntimeError), tracemodel.trace() as crashed:
        model(torch.ones(3))
    with pytest.raises(ReplayError, match="ended with RuntimeError"):
        crashed.profile()
