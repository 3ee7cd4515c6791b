"""The accelerator's path: on a GPU if there is one, and else with the CPU standing in for it."""

import math
from contextlib import suppress

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import tracemodel
from tests import models
from tests.measure.standing_in import Stream
from tests.oracle import assert_identical, assert_matches_hooks, assert_summary, hooked
from tracemodel.log.schema import CallFlag
from tracemodel.measure import device as on_device
from tracemodel.measure import tensors as elements
from tracemodel.measure import torch_kernel

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
only_standing_in = pytest.mark.skipif(DEVICE != "cpu", reason="test_cuda.py does it for real")


@pytest.fixture(autouse=True)
def stream(monkeypatch):
    return Stream(monkeypatch) if DEVICE == "cpu" else None


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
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


@only_standing_in
@pytest.mark.parametrize("keep", ["none", "auto"])
def test_waits_do_not_grow_with_the_model(keep, stream):
    def waits(depth):
        model, before = nn.Sequential(*(nn.Linear(8, 8) for _ in range(depth))), stream.waits
        with torch.profiler.profile() as profile, tracemodel.trace(keep=keep) as run:
            model(torch.ones(8)).sum().backward()
        assert run["0"].output.grad.norm > 0
        return stream.waits - before, sum("local_scalar" in one.name for one in profile.events())

    assert waits(3) == waits(20)


@only_standing_in
def test_small_tensors_cost_one_copy_each_and_no_wait_before_the_end(stream):
    model, batch = models.Apply(torch.tanh), torch.randn(8)
    with torch.no_grad(), tracemodel.trace(keep="none") as run:
        results = [model(batch + step) for step in range(5)]
        assert (stream.copied_bytes, len(stream.work), stream.waits) == (10 * batch.nbytes, 10, 0)
        # Whoever asks before the end gets the values all the same.
        assert_summary(run.calls[-1].output, results[-1])
    for call, result in zip(run.calls, results, strict=True):
        assert_summary(call.output, result)


@pytest.mark.parametrize(
    "last_mean",
    [
        lambda run, _: run.calls[-1].output.mean,
        lambda run, _: run.to_dataframe()["mean"].iloc[-1],
        lambda run, folder: tracemodel.load(run.save(folder)).calls[-1].output.mean,
    ],
    ids=["record", "frame", "saved"],
)
def test_every_look_at_a_running_trace_has_the_latest_values(last_mean, tmp_path):
    model = nn.Tanh()
    with torch.no_grad(), tracemodel.trace() as run:
        for step in range(3):
            expected = model(torch.rand(8, device=DEVICE)).mean().item()
            assert last_mean(run, tmp_path / str(step)) == pytest.approx(expected, rel=1e-5)


@only_standing_in
def test_a_spoiled_weight_is_blamed_although_its_nan_arrives_late():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    with torch.no_grad(), tracemodel.trace(keep="none") as run:
        for step in range(4):
            model[1].weight[0, 0] = math.nan if step >= 2 else 1.0
            model(torch.randn(4))
    assert (run.findings[0].call.path, run.findings[0].call.step) == ("1", 2)
    assert "weight" in run.verdict


@only_standing_in
def test_fingerprints_of_an_older_hash_prove_no_difference():
    model, batch, runs = nn.Identity(), torch.arange(1, 9), []
    for _ in range(2):
        with tracemodel.trace(keep="none") as run:
            model(batch)
        log = run._log
        log.signatures._items[:] = [one._replace(device="cuda:0") for one in log.signatures]
        runs.append(run)
    for value in range(len(log.values)):
        log.values.set(value, "fingerprint", value + 1)
    assert " 0 differ" not in str(tracemodel.compare(*runs))
    log.device_hash = 1
    assert " 0 differ" in str(tracemodel.compare(*runs))


@only_standing_in
def test_without_triton_a_large_tensor_takes_few_passes_and_no_float64():
    tensor = torch.randn(4, 1 << 18).bfloat16()
    with torch.profiler.profile(record_shapes=True) as profile:
        elements.fingerprint_of(tensor)
    outer = (event for event in profile.events() if event.cpu_parent is None)
    large = [
        event
        for event in outer
        if any(math.prod(shape) >= tensor.numel() // 2 for shape in event.input_shapes if shape)
    ]
    views = "view", "reshape", "detach", "slice", "unsqueeze", "unbind", "resolve_neg", "permute"
    views += ("as_strided",)
    passes = [event for event in large if event.name.removeprefix("aten::") not in views]
    passes = [event for event in passes if event.name != "aten::to" or event.cpu_children]
    assert 0 < len(passes) <= 8, [event.name for event in passes]
    assert not any("double" in event.input_dtypes for event in large)


@only_standing_in
def test_only_what_fits_is_copied_and_a_loop_pins_no_new_memory(stream):
    model, slabs = nn.Sequential(*(nn.Tanh() for _ in range(10))), []
    with torch.no_grad(), tracemodel.trace(memory=1_700_000) as run:
        for _ in range(12):
            before = stream.copied_bytes
            result = model(torch.randn(50_000))
            # The budget, and the model's input and output, which may displace other tensors.
            assert stream.copied_bytes - before <= 1_700_000 + 2 * result.nbytes
            stream.run_until(len(stream.work))
            slabs.append(stream.slabs)
    assert slabs[3] == slabs[-1] and "budget was reached" in run.notices[0]
    assert_identical(run["", 11].output.materialize(), result)


@only_standing_in
def test_a_write_that_torch_does_not_count_is_still_seen():
    def double(x):
        x.data.mul_(2)
        return x

    model, batch = nn.Sequential(nn.Tanh(), models.Apply(double), nn.Tanh()), torch.randn(500)
    with tracemodel.trace() as run:
        model(batch)
    assert_summary(run["1"].output, 2 * batch.tanh())
    assert_identical(run["1"].output.materialize(), 2 * batch.tanh())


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


@only_standing_in
def test_a_failed_device_does_not_hold_up_later_tensors(stream):
    stream.fail()
    # This dtype is read on the host, wherever the tensor lives.
    model, later = nn.Identity(), torch.arange(4, dtype=torch.int16)
    with tracemodel.trace() as run:
        model(torch.ones(4, device=DEVICE))
        model(later)
    assert_identical(run["", 1].output.materialize(), later)


def failing_in(module, limit, stream):
    def clamp(module, args):
        if args[-1].max() >= limit:
            stream.fail()
        return *args[:-1], args[-1].clamp(max=limit - 1)

    module.register_forward_pre_hook(clamp)
    return module


@only_standing_in
@pytest.mark.parametrize("count", [3, 500])
@pytest.mark.parametrize("raised", ["in a later layer", "after the model", "never"])
def test_a_bad_index_is_blamed_wherever_the_error_is_raised(raised, count, stream):
    ids = torch.arange(count) % 10
    later = models.Apply(stream.check if raised == "in a later layer" else torch.tanh)
    model = nn.Sequential(failing_in(nn.Embedding(10, 4), 10, stream), nn.Linear(4, 4), later)
    ids[1] = 117
    with suppress(RuntimeError), tracemodel.trace() as run:
        model(ids)
        if raised != "never":
            stream.check()
    assert [one.call.path for one in run.findings] == ["0"]
    assert "index 117" in run.verdict and "from 0 to 9" in run.verdict
    assert run["1"].output.mean is None


@only_standing_in
@pytest.mark.parametrize(
    ("label", "words"), [(10, "target holds the label 10"), (9, "earlier call")]
)
def test_a_bad_label_is_blamed_and_a_good_one_is_not(label, words, stream):
    loss = failing_in(nn.CrossEntropyLoss(), 9, stream)
    with suppress(RuntimeError), tracemodel.trace() as run:
        stream.check(loss(torch.randn(3, 10), torch.tensor([-100, 2, label])))
    assert words in run.verdict


@only_standing_in
@pytest.mark.parametrize("raised", ["in the loss", "after the model", "in an earlier layer"])
@pytest.mark.parametrize("label", [99, 100, -1])
def test_a_bad_label_for_a_loss_within_a_model(label, raised, stream):
    def cross_entropy(logits, **_):
        stream.fail()
        return stream.check(logits.sum()) if raised == "in the loss" else logits.sum()

    model, ids = models.llama(1), models.tokens()
    model.loss_function = cross_entropy
    if raised == "in an earlier layer":
        model.lm_head.register_forward_pre_hook(lambda *_: stream.check(cross_entropy(ids)))
    with suppress(RuntimeError), tracemodel.trace() as run:
        stream.check(model(ids, labels=torch.full_like(ids, label)))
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
        patch.setattr(torch_kernel, "moments_of", full)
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
            for name in ("extremes", "streams_of", "mark", "have_passed", "wait"):
                patch.setattr(on_device, name, lambda *_, name=name: ours.append(name))
            model(batch).sum().backward()
    assert (ours, run.notices) == ([], [])
    assert "a CUDA graph was being captured" in run.verdict


@only_standing_in
def test_pinned_memory_is_read_only_after_a_wait(monkeypatch):
    """int16 is read on the host, and the wait plays the copy that fills it."""
    pinned = torch.zeros(4, dtype=torch.int16)
    monkeypatch.setattr(on_device, "is_cuda_running", lambda: True)
    monkeypatch.setattr(on_device, "is_capturing", lambda: False)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor is pinned)
    monkeypatch.setattr(on_device, "wait_for_all_streams", lambda devices: pinned.fill_(7))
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
