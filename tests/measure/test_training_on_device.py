"""A training loop on a device that is always behind: its waits, and that it is judged alike."""

import math
import os
import random
import re
import weakref
from itertools import accumulate, pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tracemodel
from tests.findings.test_loop_faults import UPDATES
from tests.measure.standing_in import Stream
from tests.training.programs import FAULTY, HEALTHY
from tracemodel import torch_private
from tracemodel.measure import samples
from tracemodel.measure.norms import WHOLE

pytestmark = pytest.mark.filterwarnings("ignore")
EVERYTHING = 10_000
"""The stand-in copies tensors up to this size, and so plays a device that has Triton."""


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)).to(dtype)


def loss_of(model):
    batch = torch.randn(6, 4).to(model[0].weight.dtype)
    # A KV cache begins with an empty tensor, which gets a gradient too.
    scores = torch.cat([model(batch), model[0].bias[:0].exp()])
    return F.cross_entropy(scores, torch.arange(6) % 3)


def plain(model, optimizer, scaler):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()


def clipped(model, optimizer, scaler):
    optimizer.zero_grad(set_to_none=False)
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


def scaled(model, optimizer, scaler):
    scaler.scale(loss_of(model)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()


def inferring(model, optimizer, scaler):
    with torch.no_grad():
        loss_of(model.eval())


@pytest.mark.parametrize(
    ("body", "dtype", "settings", "options", "waits"),
    [
        (plain, torch.float32, {}, {}, 2),
        (plain, torch.bfloat16, {"lr": torch.tensor(0.01)}, {"keep": "inputs"}, 2),
        (clipped, torch.float32, {}, {"grads": False}, 1),
        (clipped, torch.float32, {"fused": True}, {"window": 2}, 2),
        (scaled, torch.float32, {}, {}, 2),
        # Whether it is a step at all must be known before it runs.
        (scaled, torch.float32, {"fused": True}, {}, 3),
        (inferring, torch.float32, {}, {}, 0),
    ],
)
def test_a_steady_iteration_waits_only_around_its_backward_pass(
    body, dtype, settings, options, waits, monkeypatch
):
    model, scaler, counts = network(dtype), torch.amp.GradScaler("cpu", init_scale=4), []
    optimizer = torch.optim.Adam(model.parameters(), **{"lr": 0.01} | settings)
    stream = Stream(monkeypatch, largest_copied=EVERYTHING)
    stream.count_reads(monkeypatch)
    with tracemodel.trace(**options) as run:
        for _ in range(8):
            body(model, optimizer, scaler)
            counts.append((stream.waits, stream.slabs))
    steady = [(after[0] - before[0], after[1] - before[1]) for before, after in pairwise(counts)]
    assert [count for count, _ in steady[-3:]] == [waits] * 3
    assert body is inferring or [slabs for _, slabs in steady[-3:]] == [0] * 3
    assert (run.notices, run.findings, run.warnings) == ([], [], [])


def outcome_of(program, **options):
    torch.manual_seed(0)
    with tracemodel.trace(**options) as run:
        program()
    # Of a gradient, a device tells what it held, but not how often.
    said = [one.message for one in (*run.findings, *run.warnings)] + [run.verdict, *run.notices]
    words = [re.sub(r"(?<=\n)(The gradient of .* holds) [\d,]+ ", r"\1 ", text) for text in said]
    calls = [(call.path, call.iteration) for call in run.calls]
    return (words, calls), [run.to_dataframe(per=per) for per in ("iteration", "parameter")]


def assert_alike(program, patch, **options):
    expected, frames = outcome_of(program, **options)
    Stream(patch, largest_copied=EVERYTHING)
    found, late_frames = outcome_of(program, **options)
    assert found == expected
    for late, frame in zip(late_frames, frames, strict=True):
        pd.testing.assert_frame_equal(late, frame, rtol=1e-5, atol=0)


PROGRAMS = random.Random(0).sample([*FAULTY, *HEALTHY], int(os.environ.get("PROGRAMS", "3")))
"""Set the variable for a wider sample."""


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_a_program_is_judged_as_on_the_host(program, monkeypatch):
    assert_alike(program, monkeypatch)


@pytest.mark.parametrize("options", [{}, {"window": 1, "grads": False}])
@pytest.mark.parametrize("name", UPDATES)
def test_what_spoils_the_weights_is_judged_as_on_the_host(name, options, monkeypatch):
    assert_alike(UPDATES[name][0], monkeypatch, **options)


def test_a_last_step_is_judged_although_its_model_is_gone(monkeypatch):
    Stream(monkeypatch, largest_copied=EVERYTHING)
    with tracemodel.trace(keep="none") as run:
        model = network()
        plain(model, torch.optim.SGD(model.parameters(), math.inf), None)
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
    assert "its lr is inf" in run.verdict and "0.weight" in run.verdict


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_samples_that_visit_the_device_in_pieces(dtype, monkeypatch):
    def train():
        model = nn.Sequential(nn.Conv2d(2, 64, 3), nn.Flatten(), nn.Linear(64, WHOLE // 60))
        model.to(dtype=dtype, memory_format=torch.channels_last)
        model[2].weight.data = model[2].weight.data.repeat(1, 2)[:, ::2]
        optimizer = torch.optim.SGD(model.parameters(), 1e-2)
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(1, 2, 3, 3).to(dtype)).square().mean().backward()
            optimizer.step()

    monkeypatch.setattr(samples, "_PACK_BYTES", 2000)
    assert_alike(train, monkeypatch, keep="none")


@pytest.mark.parametrize("size", [4, 20_000])
def test_a_buffer_that_changes_unseen_is_replayed_as_it_was(size, monkeypatch):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(size))

        def forward(self, x):
            self.total.data[size // 2] += 1
            return x + self.total[size // 2]

    Stream(monkeypatch, largest_copied=size)
    model = Counter()
    with tracemodel.trace() as run:
        results = [model(torch.zeros(1)) for _ in range(5)]
    assert [call.replay() for call in run.calls] == results


def test_autograd_still_adds_gradients_in_place(monkeypatch):
    Stream(monkeypatch)
    addresses = []
    with tracemodel.trace():
        shared = nn.Linear(4, 200)(torch.ones(2, 4))
        uses = shared.sin(), shared.cos()
        for use in uses:
            use.grad_fn.register_hook(lambda made, _: addresses.append(made[0].data_ptr()))
        shared.register_hook(lambda total: addresses.append(total.data_ptr()))
        sum(uses).sum().backward()
    assert addresses[-1] in addresses[:-1]


def peak_of(work):
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = [one for one in profile.profiler.kineto_results.events() if one.name() == "[memory]"]
    return max(accumulate(one.nbytes() for one in sorted(events, key=lambda one: one.start_ns())))


def test_training_takes_little_memory_on_the_device(monkeypatch):
    """The samples alone are 20 MiB, and so are the gradients that the checkpoint hands on."""
    body = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(80)))
    optimizer, batch = torch.optim.SGD(body.parameters(), 0.01), torch.ones(2, 256).requires_grad_()

    def train():
        checkpoint(body, batch, use_reentrant=True).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    def traced():
        with tracemodel.trace(keep="none") as run:
            train()
        assert run.notices == [] and run.to_dataframe(per="parameter").grad_norm.notna().all()

    def each_norm(parts, order, dtype):
        """As on CUDA, it makes no wide copy."""
        return [torch.tensor(np.linalg.norm(part.detach().numpy()), dtype=dtype) for part in parts]

    Stream(monkeypatch, largest_copied=EVERYTHING)
    monkeypatch.setattr(torch_private, "each_norm", each_norm)
    assert 0 < peak_of(traced) - peak_of(train) < 12 << 20
