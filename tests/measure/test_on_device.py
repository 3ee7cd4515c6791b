"""The accelerator's path: on a GPU if there is one, and else with the CPU standing in for it."""

import gc
import math
import weakref
from collections import Counter
from contextlib import suppress

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tracemodel
from tests import models
from tests.oracle import assert_identical, assert_matches_hooks, assert_summary, hooked
from tracemodel.log.schema import CallFlag
from tracemodel.measure import device as on_device
from tracemodel.measure import kernels, transit
from tracemodel.measure import tensors as elements

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True, scope="module")
def _accelerator():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(on_device, "is_remote", lambda tensor: tensor.device.type == DEVICE)
        patch.setattr(on_device, "PIECE", 1000)
        patch.setattr(transit, "_LARGEST_COPIED", 100)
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
    results = (
        on_device.fingerprint(tensor),
        on_device.extremes(tensor),
        kernels.launch_in_pieces(tensor),
    )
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


@pytest.mark.parametrize("bad", [None, 1])
def test_a_scalers_overflows_are_no_finding_and_hide_none(bad):
    torch.manual_seed(0)
    factors, scaler = [], torch.amp.GradScaler(DEVICE, init_scale=2.0**22)
    distance = models.Apply(lambda x: x + (x * factors[-1]).square().sum().sqrt())
    model = nn.Sequential(nn.Linear(4, 4), distance, nn.Linear(4, 4)).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracemodel.trace() as run:
        for iteration in range(12):
            factors.append(iteration != bad)
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = model(torch.randn(4, device=DEVICE)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**20 and run.notices == []
    assert [one.call.iteration for one in run.findings] == ([] if bad is None else [bad])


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


only_standing_in = pytest.mark.skipif(DEVICE != "cpu", reason="test_cuda.py does it for real")


class FailingDevice:
    """As CUDA does: after a bad index, later copies never happen, and waits raise."""

    def __init__(self, monkeypatch):
        self.has_failed, self.freed, start_copy = False, [], on_device.start_copy

        def copy(tensor):
            made = start_copy(tensor)
            if self.has_failed:
                made.view(-1).view(torch.uint8).fill_(0xA5)
            weakref.finalize(made, lambda: self.has_failed and self.freed.append(1)).atexit = False
            return made

        monkeypatch.setattr(on_device, "start_copy", copy)
        monkeypatch.setattr(on_device, "wait_for", self.check)
        monkeypatch.setattr(on_device, "is_cuda_running", lambda: True)
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", self.check)

    def check(self, result=None):
        if self.has_failed:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return result

    def fails_in(self, module, limit):
        def clamp(module, args):
            self.has_failed |= bool(args[-1].max() >= limit)
            return *args[:-1], args[-1].clamp(max=limit - 1)

        module.register_forward_pre_hook(clamp)
        return module


@only_standing_in
@pytest.mark.parametrize("count", [3, 500])
@pytest.mark.parametrize("raised", ["in a later layer", "after the model", "never"])
def test_a_bad_index_is_blamed_wherever_the_error_is_raised(raised, count, monkeypatch):
    device, ids = FailingDevice(monkeypatch), torch.arange(count) % 10
    later = models.Apply(device.check if raised == "in a later layer" else torch.tanh)
    model = nn.Sequential(device.fails_in(nn.Embedding(10, 4), 10), nn.Linear(4, 4), later)
    ids[1] = 117
    with suppress(RuntimeError), tracemodel.trace() as run:
        model(ids)
        if raised != "never":
            device.check()
    gc.collect()
    assert device.freed == []
    assert [one.call.path for one in run.findings] == ["0"]
    assert "index 117" in run.verdict and "from 0 to 9" in run.verdict
    assert run["1"].output.mean is None


@only_standing_in
@pytest.mark.parametrize(
    ("label", "words"), [(10, "target holds the label 10"), (9, "earlier call")]
)
def test_a_bad_label_is_blamed_and_a_good_one_is_not(label, words, monkeypatch):
    device = FailingDevice(monkeypatch)
    loss = device.fails_in(nn.CrossEntropyLoss(), 9)
    with suppress(RuntimeError), tracemodel.trace() as run:
        device.check(loss(torch.randn(3, 10), torch.tensor([-100, 2, label])))
    assert words in run.verdict


@only_standing_in
@pytest.mark.parametrize("raised", ["in the loss", "after the model", "in an earlier layer"])
@pytest.mark.parametrize("label", [99, 100, -1])
def test_a_bad_label_for_a_loss_within_a_model(label, raised, monkeypatch):
    def cross_entropy(logits, **_):
        device.has_failed = True
        return device.check(logits.sum()) if raised == "in the loss" else logits.sum()

    device, model, ids = FailingDevice(monkeypatch), models.llama(1), models.tokens()
    model.loss_function = cross_entropy
    if raised == "in an earlier layer":
        model.lm_head.register_forward_pre_hook(lambda *_: device.check(cross_entropy(ids)))
    with suppress(RuntimeError), tracemodel.trace() as run:
        device.check(model(ids, labels=torch.full_like(ids, label)))
    is_named = f"labels holds the label {label}" in run.verdict and "0 to 99" in run.verdict
    assert is_named == (label != 99 and raised != "in an earlier layer")
    assert is_named != ("earlier call" in run.verdict)


@only_standing_in
@pytest.mark.parametrize("keep", ["auto", "inputs"])
def test_a_full_device_is_measured_from_the_host(keep, monkeypatch):
    model, batch = nn.Sequential(nn.Linear(8, 400), models.Apply(torch.log)), torch.randn(9, 8)

    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    with monkeypatch.context() as patch, tracemodel.trace(keep=keep) as run:
        patch.setattr(kernels, "launch_in_pieces", full)
        expected = model(batch).detach()
    assert ([one.call.path for one in run.findings], run.notices) == (["1"], [])
    assert_summary(run["1"].output, expected)
    assert_identical(run["1"].output.materialize(), expected)


@only_standing_in
def test_the_capture_of_a_graph_meets_no_kernel_and_no_wait_of_ours(monkeypatch):
    model, batch, ours = models.mlp(), torch.randn(200, 8), []
    with tracemodel.trace(stop_on_nan=True) as run:
        model(batch)
        with monkeypatch.context() as patch:
            patch.setattr(on_device, "is_capturing", lambda: True)
            patch.setattr(on_device, "is_being_captured", lambda tensor: True)
            for name in ("extremes", "fingerprint", "start_copy", "wait_for"):
                patch.setattr(on_device, name, lambda *_, name=name: ours.append(name))
            model(batch).sum().backward()
    assert (ours, run.notices) == ([], [])
    assert "a CUDA graph was being captured" in run.verdict


@only_standing_in
def test_pinned_memory_is_read_only_after_a_wait(monkeypatch):
    """int16 is read on the host, and the wait plays the copy that fills it."""
    pinned = torch.zeros(4, dtype=torch.int16)
    monkeypatch.setattr(on_device, "HAS_CUDA", True)
    monkeypatch.setattr(on_device, "is_cuda_running", lambda: True)
    monkeypatch.setattr(on_device, "is_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is pinned)
    monkeypatch.setattr(on_device, "wait_for", lambda devices: pinned.fill_(7))
    with tracemodel.trace() as run:
        models.Apply(lambda _: pinned)(None)
    assert run.calls[0].output.materialize().tolist() == [7] * 4


def test_tf32_follows_torchs_settings(monkeypatch):
    monkeypatch.setattr(on_device, "_has_tf32", lambda device: True)
    seen, backends = [on_device.tf32_flags(None)], torch.backends
    try:
        backends.cuda.matmul.allow_tf32 = True
        seen.append(on_device.tf32_flags(None))
        backends.cudnn.allow_tf32 = False
        seen.append(on_device.tf32_flags(None))
    finally:
        backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32 = False, True
    cudnn, matmul = CallFlag.TF32_CUDNN, CallFlag.TF32_MATMUL
    assert seen == [cudnn, cudnn | matmul, matmul]
