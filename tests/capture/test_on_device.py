"""The accelerator's path: on a GPU if there is one, and else with the CPU standing in for it."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tracemodel
from tests import models
from tests.oracle import assert_identical, assert_matches_hooks, assert_summary, hooked
from tracemodel.capture import elements, in_transit, on_device

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True, scope="module")
def _accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_device, "is_remote", lambda tensor: tensor.device.type == DEVICE)
        patch.setattr(on_device, "_PIECE", 1000)
        patch.setattr(in_transit, "_LARGEST_COPIED", 100)
        yield


@given(
    size=st.sampled_from([1, 2, 50, 51, 999, 2500]),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    scale=st.sampled_from([0.0, 1e-25, 1.0, 1e30]),
    offset=st.sampled_from([0.0, 1e6]),
    extras=st.lists(st.sampled_from([0.0, math.nan, math.inf, -math.inf]), max_size=3),
)
def test_summaries_agree_with_float64(size, dtype, scale, offset, extras):
    tensor = ((torch.randn(2, size, dtype=torch.float64) + offset) * scale).to(DEVICE, dtype).T
    for position, extra in enumerate(extras):
        tensor[position % size, position % 2] = extra
    with tracemodel.trace() as run:
        nn.Identity()(tensor)
    assert_summary(run.calls[0].output, tensor)
    assert_identical(run.calls[0].output.materialize(), tensor.cpu())
    assert set(run._log.values.column("fingerprint").tolist()) == {elements.fingerprint_of(tensor)}


def test_measuring_never_reads_a_value():
    """A meta tensor has no values, so any branch on one would raise."""
    tensor = torch.empty(50, 70, dtype=torch.bfloat16, device="meta")
    results = on_device.fingerprint(tensor), on_device.extremes(tensor), *on_device.measure(tensor)
    assert all(result.is_meta for result in results)


def test_fingerprint_tells_order_and_single_bits_but_not_strides():
    tensor = torch.randn(40, 60, device=DEVICE)
    nudged = tensor.clone()
    nudged[-1, -1] = nudged[-1, -1].nextafter(nudged.new_tensor(9))
    variants = tensor, tensor.flip(0), -tensor, nudged, tensor * 0, tensor.abs() * 0
    assert len({elements.fingerprint_of(one) for one in variants}) == len(variants)
    assert elements.fingerprint_of(tensor.T.contiguous().T) == elements.fingerprint_of(tensor)


@pytest.mark.skipif(DEVICE != "cpu", reason="the oracle compares tensors on the host")
def test_a_model_matches_plain_hooks_and_equal_tensors_share_a_copy():
    model = models.llama(2)
    with hooked(model) as expected, tracemodel.trace() as run:
        model(models.tokens())
    assert_matches_hooks(run, expected)
    tensors = [t for call in expected for t in (*call.inputs.values(), *call.outputs.values())]
    assert run._log.store.memory_bytes < sum(tensor.nbytes for tensor in tensors) * 0.6


@pytest.mark.parametrize("width", [4, 200])
@pytest.mark.parametrize("keep", ["none", "auto"])
def test_host_reads_do_not_grow_with_the_model(keep, width, monkeypatch):
    def reads(depth):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(depth))).to(DEVICE)
        batch, waits, wait = torch.ones(width, device=DEVICE), [], on_device.wait_for
        with monkeypatch.context() as patch, torch.profiler.profile() as profile:
            patch.setattr(on_device, "wait_for", lambda devices: waits.append(1) or wait(devices))
            with tracemodel.trace(keep=keep) as run:
                model(batch).sum().backward()
        assert run["0"].output.grad.norm > 0
        return len(waits), sum("local_scalar" in event.name for event in profile.events())

    assert reads(3) == reads(20)


def test_a_small_tensor_costs_the_device_one_copy():
    def operators(depth):
        model = nn.Sequential(*(nn.Identity() for _ in range(depth)))
        batch = torch.randn(8, device=DEVICE)
        with torch.profiler.profile() as profile, tracemodel.trace(keep="none"):
            model(batch)
        return Counter(event.name for event in profile.events() if event.cpu_parent is None)

    added = operators(11) - operators(1)
    assert added.pop("aten::copy_") == 20
    assert set(added) <= {"aten::empty", "aten::detach", "detach"}


@pytest.mark.parametrize(
    ("layer", "kind"),
    [(lambda x: (x * 0).sqrt(), "nonfinite_grad"), (lambda x: (x - 9).log(), "nonfinite")],
)
def test_findings(layer, kind):
    model = nn.Sequential(nn.Linear(4, 4), models.Apply(layer), nn.Linear(4, 4)).to(DEVICE)
    with tracemodel.trace() as run:
        model(torch.ones(4, device=DEVICE)).sum().backward()
    assert [(one.kind, one.call.path) for one in run.findings] == [(kind, "1")]


def test_recompute_and_save(tmp_path):
    model = models.llama(1).to(DEVICE)
    with tracemodel.trace(keep="inputs") as small, tracemodel.trace() as whole:
        model.generate(models.tokens().to(DEVICE), max_new_tokens=2, min_new_tokens=2)
    loaded = tracemodel.load(whole.save(tmp_path / "run"))
    expected = whole["lm_head", 1].inputs["input"].materialize()
    for run in small, loaded:
        assert_identical(run["lm_head", 1].inputs["input"].materialize(), expected)


@pytest.mark.parametrize("size", [4, 200])
def test_a_kept_input_is_also_kept_where_it_is_seen_again(size):
    model = nn.Sequential(nn.Tanh())
    with tracemodel.trace(keep="inputs") as run:
        model(torch.randn(size, device=DEVICE))
    table = run.to_dataframe()
    assert table[table.role == "input"].kept.tolist() == [True, True]


def test_a_failed_device_does_not_hold_up_later_tensors(monkeypatch):
    def fail(devices):
        raise RuntimeError("device-side assert triggered")

    monkeypatch.setattr(on_device, "wait_for", fail)
    # This dtype is read on the host, wherever the tensor lives.
    model, later = nn.Identity(), torch.arange(4, dtype=torch.int16)
    with tracemodel.trace() as run:
        model(torch.ones(4, device=DEVICE))
        model(later)
    assert_identical(run["", 1].output.materialize(), later)
