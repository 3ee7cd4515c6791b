"""Saving and loading one process's trace."""

import dataclasses
import gc
import shutil
import weakref
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pandas.testing import assert_frame_equal
from torch import nn

import tracemodel
from tests import models
from tests.formats.counting import contents, fill_of, traced
from tests.formats.fixtures.make import eventful_trace
from tracemodel import TensorUnavailable, TraceFormatError
from tracemodel.formats import arrays, encoding
from tracemodel.log import wording
from tracemodel.log.errors import OptionError
from tracemodel.log.log import Log

LAYERS = {
    "linear": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.LayerNorm(4),
    "relu": lambda: nn.ReLU(),
    "dropout": lambda: nn.Dropout(),
    "block": lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4)),
    "log": lambda: models.Apply(torch.log),
    "crash": lambda: nn.Linear(5, 4),
}


def outcome(log, value):
    try:
        tensor = log.materialize(value)
    except TensorUnavailable as error:
        return str(error)
    return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()


@settings(max_examples=40)
@given(
    layers=st.lists(st.sampled_from(sorted(LAYERS)), max_size=5),
    batch=st.integers(0, 3),
    dtype=st.sampled_from([torch.float32, torch.float64, torch.bfloat16]),
    steps=st.integers(0, 3),
    options=st.fixed_dictionaries(
        {
            "keep": st.sampled_from(["auto", "all", "inputs", "none"]),
            "memory": st.sampled_from([1000, "1GiB"]),
            "exclude": st.sampled_from([None, "Linear", "Sequential"]),
            "ops": st.booleans(),
            "params": st.booleans(),
        }
    ),
)
def test_round_trip(tmp_path_factory, layers, batch, dtype, steps, options):
    torch.manual_seed(0)
    model = nn.Sequential(*(LAYERS[name]() for name in layers)).to(dtype)
    try:
        with tracemodel.trace(**options) as run:
            for _ in range(steps):
                model(torch.randn(batch, 4, dtype=dtype, requires_grad=True)).sum().backward()
    except RuntimeError:
        assert "crash" in layers
    loaded = tracemodel.load(run.save(tmp_path_factory.mktemp("round trip")))
    for per in ("tensor", "call"):
        assert_frame_equal(loaded.to_dataframe(per), run.to_dataframe(per), check_exact=True)
    assert (loaded.verdict, loaded.tree(prune=False)) == (run.verdict, run.tree(prune=False))
    for ours, theirs in zip(loaded.calls, run.calls, strict=True):
        assert list(map(str, ours.stack)) == list(map(str, theirs.stack))
        assert (ours.arguments, ours.error) == (theirs.arguments, theirs.error)
    for value in set(run._log.slots.column("value").tolist()):
        assert outcome(loaded._log, value) == outcome(run._log, value)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_everything_in_a_log_is_saved(tmp_path):
    """Fails when a log gains a field, which the format then needs too."""
    run = eventful_trace()
    log, loaded = run._log, tracemodel.load(run.save(tmp_path))._log
    lists = ["sites", "lines", "names", "forms", "signatures", "crashes", "notices"]
    lists += ["bad_weights", "side_effects", "backward_faults", "loop_faults"]
    others = ["rank", "world_size", "failures", "span", "position", "gaps", "method_results"]
    others += ["device_hash", "environment", "checksums"]
    numeric = ["calls", "slots", "values", "stacks"]
    public = {name for name in vars(Log()) if not name.startswith("_")}
    # What is `explained` is saved as findings, and the tests of training save the rest.
    public -= {"explained", "training", "settled", "holders", "catch_up"}
    # It only goes into the words of a zoom's findings, which are saved.
    public.remove("zoomed_iteration")
    # Tokens are the user's text, and so stay out of files.
    public.remove("last_ids")
    assert public == {*lists, *others, *numeric, "store", "texts", "findings", "is_running"}
    assert [row.message for row in loaded.findings] == [row.message for row in run.findings] != []
    assert all(list(getattr(loaded, name)) == list(getattr(log, name)) for name in lists)
    assert all(getattr(loaded, name) == getattr(log, name) for name in others)
    for name in numeric:
        assert getattr(log, name).dtype.names == tuple(encoding.SCHEMA[name])
        assert getattr(loaded, name)._data == getattr(log, name)._data
    assert len(dataclasses.fields(log.sites[0])) == 12


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3), (400, 400)], ids=str)
@pytest.mark.parametrize("name", ["bool", "bfloat16", "uint16", "float8_e5m2", "complex128"])
def test_dense_tensors_of_any_size_and_dtype(tmp_path, name, shape):
    x = (torch.rand(shape) * 3).floor().to(getattr(torch, name))
    with tracemodel.trace() as run:
        nn.Identity()(x)
    found = tracemodel.load(run.save(tmp_path))[""].output.materialize()
    assert (found.dtype, found.shape, found.tolist()) == (x.dtype, x.shape, x.tolist())


def test_tensors_are_written_in_batches_and_read_on_demand(tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "BATCH_BYTES", 80_000)
    traced(size=10_000, layers=5).save(tmp_path)
    assert len(list(tmp_path.glob("rank0/*-tensors-*"))) == 3
    reads, read = [], arrays._read_part
    monkeypatch.setattr(arrays, "_read_part", lambda *args: reads.append(1) or read(*args))
    loaded = tracemodel.load(tmp_path)
    assert loaded.to_dataframe()["kept"].all() and loaded.tree() and not reads
    assert loaded["4"].output.materialize().unique().tolist() == [6]
    assert len(reads) == 1


def test_a_materialized_tensor_is_the_callers_own(tmp_path):
    record = tracemodel.load(traced().save(tmp_path))["0"].output
    record.materialize().resize_(100).zero_()
    assert record.materialize().tolist() == [2] * 4


def test_a_loaded_log_is_freed_at_once(tmp_path):
    loaded = tracemodel.load(traced().save(tmp_path))
    reference = weakref.ref(loaded._log)
    gc.disable()
    del loaded
    alive = reference() is not None
    gc.enable()
    assert not alive


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert traced(1).save("~/new/né à [x]") == tmp_path / "new" / "né à [x]"
    assert fill_of(tracemodel.load("~/new/né à [x]")) == 1
    Path("empty").mkdir()
    Path("link").symlink_to("empty")
    traced(2).save(Path("link"))
    places = ["empty", "link/", "empty/rank0", "empty/rank0/tracemodel.json"]
    opened = [tracemodel.load(place) for place in places]
    monkeypatch.chdir("new")
    assert [fill_of(run) for run in opened] == [2] * 4


def test_bad_arguments(tmp_path):
    with pytest.raises(OptionError, match="format must be one of 'tracemodel'"):
        traced().save(tmp_path, format="pickle")
    for path in ("", None, 3):
        with pytest.raises(OptionError, match="path must name"):
            traced().save(path)
    with pytest.raises(TraceFormatError, match="does not exist") as caught:
        tracemodel.load(tmp_path / "absent")
    assert isinstance(caught.value, FileNotFoundError)


@pytest.mark.parametrize(
    "name", ["out", "out/notes.txt", "out/rank0/weights.bin", "out/rank0/tracemodel.json"]
)
def test_what_is_not_a_trace_is_never_overwritten(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(TraceFormatError, match="cannot be saved"):
        traced().save(tmp_path / "out")
    assert contents(tmp_path) == {tmp_path / name: b"{}"}


def test_a_file_in_place_of_a_parent(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(TraceFormatError, match="Not a directory"):
        traced().save(tmp_path / "file" / "out")


def test_saving_again_removes_only_our_files(tmp_path):
    traced(1).save(tmp_path)
    own = [tmp_path / "notes.txt", tmp_path / "rank0" / "tensors.safetensors"]
    for file in own:
        file.write_text("mine")
    traced(2).save(tmp_path)
    assert fill_of(tracemodel.load(tmp_path)) == 2
    assert [file.read_text() for file in own] == ["mine"] * 2
    assert len(contents(tmp_path)) == 4 + len(own)


@pytest.mark.parametrize("within", ["", "rank0"])
def test_a_loaded_trace_saves_over_its_own_folder(tmp_path, within):
    loaded = tracemodel.load(traced(3).save(tmp_path) / within)
    before = loaded.tree()
    for _ in range(2):
        loaded.save(tmp_path / within)
    assert fill_of(loaded) == fill_of(tracemodel.load(tmp_path)) == 3
    assert loaded.tree() == before
    assert len(contents(tmp_path)) == 4


def test_a_trace_that_was_saved_over_says_so(tmp_path):
    loaded = tracemodel.load(traced(1).save(tmp_path))
    traced(2).save(tmp_path)
    with pytest.raises(TensorUnavailable, match=r"saved over.*load it again"):
        fill_of(loaded)
    with pytest.raises(TraceFormatError, match="a tensor is unreadable"):
        loaded.save(tmp_path)
    assert loaded["0"].output.mean == 2
    assert fill_of(tracemodel.load(tmp_path)) == 2


def test_a_save_does_not_depend_on_its_source(tmp_path):
    run = traced(5, keep="all", memory=1)
    loaded = tracemodel.load(run.save(tmp_path / "first"))
    run.close()
    loaded.save(tmp_path / "second")
    loaded.close()
    assert fill_of(tracemodel.load(tmp_path / "first")) == 5
    shutil.rmtree(tmp_path / "first")
    assert fill_of(tracemodel.load(tmp_path / "second")) == 5


def test_a_closed_trace_saves_its_summaries(tmp_path):
    run = traced()
    run.close()
    loaded = tracemodel.load(run.save(tmp_path))
    assert loaded["0"].output.mean == 2
    with pytest.raises(TensorUnavailable, match="closed when it was saved"):
        fill_of(loaded)


@pytest.mark.parametrize(("quiet_seconds", "shown"), [(0, True), (1e9, False)])
def test_only_a_long_save_shows_progress(tmp_path, monkeypatch, capsys, quiet_seconds, shown):
    monkeypatch.setattr(wording, "QUIET_SECONDS", quiet_seconds)
    loaded = tracemodel.load(traced(layers=3).save(tmp_path))
    assert ("Saving tensors" in capsys.readouterr().err) is shown
    assert loaded.to_dataframe()["kept"].all()


def test_the_versions_and_the_device_are_those_of_the_recording(tmp_path, monkeypatch):
    with tracemodel.trace() as run:
        nn.ReLU()(torch.ones(2))
    recorded = {"torch": torch.__version__, "tracemodel": version("tracemodel"), "device": "cpu"}
    monkeypatch.setattr(torch, "__version__", "9.9")
    again = tracemodel.load(run.save(tmp_path / "first")).save(tmp_path / "second")
    assert tracemodel.load(again)._log.environment == recorded
