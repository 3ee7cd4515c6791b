"""Opening the files of transformers' debugger, and `save(format="transformers")`."""

import errno
import json

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import tracemodel
from tests import models
from tests.formats.helpers import (
    RESAVINGS,
    contents_of,
    edit,
    errno_on_a_full_disk,
    outline,
    resave,
    sample,
)
from tests.models import Apply
from tracemodel import TensorUnavailable, TraceFormatError
from tracemodel.formats import transformers as files

FULL = "Sequential_debug_tree_FULL_TENSORS.json"


def their_dump(folder, model, x, **options):
    from transformers import model_addition_debugger_context

    try:
        with model_addition_debugger_context(model, str(folder), **options):
            model(x)
    finally:
        torch.set_printoptions(profile="default")
    return folder


def traced(model, x, **options):
    with torch.no_grad(), tracemodel.trace(model, **options) as run:
        model(x)
    return run


@pytest.fixture
def saved(tmp_path):
    return traced(models.mlp(), torch.randn(2, 8)).save(tmp_path / "dump", format="transformers")


@pytest.mark.parametrize("name", ["llama_repr", "llama_safetensors"])
@pytest.mark.parametrize("file", ["", "FULL_TENSORS", "SUMMARY"])
def test_every_sample_opens(name, file):
    folder = sample(f"transformers/{name}")
    run = tracemodel.load(next(folder.glob(f"*{file}.json")) if file else folder)
    output = run["model.embed_tokens"].output
    assert (len(run.calls), run.findings, run[""].type) == (32, [], "LlamaForCausalLM")
    assert (output.shape, output.dtype, output.mean) == ((1, 3, 8), "float32", 2.5819e-03)
    assert (output.device, output.norm, output.zeros, output.nan) == (None, None, None, 0)
    assert run["model"].outputs == {} and run["model"].arguments["attention_mask"] == "None"
    assert "position_embeddings.1" in run["model.layers.3"].inputs
    assert run.to_dataframe()["norm"].isna().all() and "q_proj" in str(run)
    run.widget().close()


def test_only_exact_values_are_materialized():
    printed = tracemodel.load(sample("transformers/llama_repr"))
    in_files = tracemodel.load(sample("transformers/llama_safetensors"))
    for run in (printed, in_files):
        assert run[""].inputs["input_ids"].materialize().tolist() == [[1, 2, 3]]
    mean = in_files["model.embed_tokens"].output.materialize().mean()
    assert mean.item() == pytest.approx(2.5819e-03, rel=1e-4)
    with pytest.raises(TensorUnavailable, match="use_repr=False"):
        printed["model.embed_tokens"].output.materialize()


def test_a_save_equals_the_files_of_transformers(tmp_path):
    model, x = models.llama(), models.tokens()
    traced(model, x, ops=True).save(tmp_path / "ours", format="transformers")
    their_dump(tmp_path / "theirs", model, x, do_prune_layers=False, use_repr=False)
    ours, theirs = (
        {file.name: file.read_bytes() for file in (tmp_path / side).glob("*.*")}
        for side in ("ours", "theirs")
    )
    assert sorted(ours) == sorted(theirs)
    for name in theirs:
        assert ours[name].splitlines() == theirs[name].splitlines(), name


@pytest.mark.parametrize("use_repr", [True, False])
def test_their_dump_compares_with_a_live_trace(tmp_path, use_repr):
    model, x = models.llama(layers=2), models.tokens()
    dump = their_dump(tmp_path, model, x, use_repr=use_repr)
    words = "is a dump of statistics. They match" if use_repr else "The runs agree"
    assert words in tracemodel.compare(dump, traced(model, x)).verdict
    model.model.layers[1].mlp.up_proj.weight.data *= 3
    assert tracemodel.compare(dump, traced(model, x)).first.reference.path.endswith("1.mlp.up_proj")


@pytest.mark.parametrize("use_repr", [True, False])
def test_their_dump_has_findings(tmp_path, use_repr):
    model = models.llama(layers=2)
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = torch.nan
    run = tracemodel.load(their_dump(tmp_path, model, models.tokens(), use_repr=use_repr))
    [call] = [finding.call for finding in run.findings]
    assert (call.path, call.output.nan) == ("model.layers.0.mlp.up_proj", 6)
    assert call.output.min < 0 < call.output.max


@pytest.mark.parametrize("prune", [True, False])
def test_a_dump_with_pruned_blocks_says_so(tmp_path, prune):
    dump = their_dump(tmp_path, models.llama(), models.tokens(), do_prune_layers=prune)
    assert ("Not looked at: the blocks that" in tracemodel.load(dump).verdict) is prune


def test_a_summary_knows_that_there_is_nan_but_not_how_many(tmp_path):
    their_dump(tmp_path, nn.Sequential(Apply(torch.log)), torch.tensor([-1.0, 1.0]))
    run = tracemodel.load(tmp_path / "Sequential_debug_tree_SUMMARY.json")
    assert [finding.call.path for finding in run.findings] == ["0"]
    assert (run["0"].output.nan, run["0"].output.max) == (None, None)


def test_a_file_that_a_later_call_overwrote_is_not_used(tmp_path):
    flip, x = Apply(lambda x: x.flip(0)), torch.arange(4.0)
    run = tracemodel.load(their_dump(tmp_path, nn.Sequential(flip, flip), x, use_repr=False))
    assert torch.equal(run["0", 1].output.materialize(), x)
    with pytest.raises(TensorUnavailable, match="overwrote"):
        run["0", 0].output.materialize()


def test_parents_outputs_are_ignored_once_transformers_overwrites_the_tree(saved):
    ours, summary = tracemodel.load(saved), tracemodel.load(next(saved.glob("*SUMMARY.json")))
    assert (ours[""].output.shape, ours.notices, summary.notices) == ((2, 2), [], [])
    theirs = tracemodel.load(their_dump(saved, models.mlp(), torch.randn(5, 8)))
    assert theirs[""].output is None and "parent_outputs were left out" in theirs.notices[0]


def test_sorting_the_keys_gets_a_notice(tmp_path):
    file = their_dump(tmp_path, models.mlp(), torch.randn(2, 8)) / FULL
    assert tracemodel.load(tmp_path).notices == []
    file.write_text(json.dumps(json.loads(file.read_text()), sort_keys=True))
    assert "were reordered" in tracemodel.load(tmp_path).notices[0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_statistics_are_spelled_as_torch_does_whatever_the_print_options(tmp_path, dtype):
    numbers = [0.0, -0.0, 1.0, -12345.678, 1e-7, 1e300, torch.nan, torch.inf, -torch.inf]
    scalars = [torch.tensor(number, dtype=torch.float64).to(dtype) for number in numbers]
    try:
        torch.set_printoptions(sci_mode=True)
        expected = [repr(scalar.max()) for scalar in scalars]
        torch.set_printoptions(precision=0, linewidth=10)
        traced(nn.Identity(), scalars).save(tmp_path, format="transformers")
    finally:
        torch.set_printoptions(profile="default")
    tree = json.loads((tmp_path / "Identity_debug_tree_SUMMARY.json").read_text())
    assert [entry["max"] for entry in tree["outputs"]] == expected


def test_a_tensor_that_can_be_neither_saved_nor_printed_keeps_its_shape(tmp_path):
    x = torch.zeros(3, dtype=torch.uint8).view(torch.bits8)
    output = tracemodel.load(traced(nn.Identity(), x).save(tmp_path, "transformers"))[""].output
    assert (output.shape, output.dtype) == ((3,), "bits8")


def test_without_kept_tensors_a_save_has_the_statistics_that_torch_would_give(tmp_path):
    model = nn.Sequential(Apply(torch.log), Apply(torch.neg), Apply(lambda x: x * 0))
    x = torch.tensor([0.0, 1.0, 2.0])
    traced(model, x, keep="none").save(tmp_path / "ours", format="transformers")
    theirs = their_dump(tmp_path / "theirs", model, x) / "Sequential_debug_tree_SUMMARY.json"
    assert json.loads((tmp_path / "ours" / FULL).read_text()) == json.loads(theirs.read_text())


def test_a_loaded_dump_can_be_saved_in_our_format(saved, tmp_path):
    run = tracemodel.load(saved)
    again = tracemodel.load(run.save(tmp_path / "native"))
    pd.testing.assert_frame_equal(again.to_dataframe(), run.to_dataframe())


def test_each_rank_saves_its_own_part(tmp_path):
    for rank in (1, 0):
        run = traced(models.mlp(), torch.randn(rank + 1, 8))
        run._log.rank = rank
        run.save(tmp_path, format="transformers")
    assert list(files.read(tmp_path)) == [0, 1]
    call = tracemodel.load(tmp_path / "rank1")["2"]
    assert (call.rank, call.output.shape) == (1, (2, 2))


@pytest.mark.parametrize("how", RESAVINGS)
def test_saving_the_files_again_changes_nothing(saved, how):
    before = tracemodel.load(saved)
    after = tracemodel.load(resave(saved, how))
    assert outline(after) == outline(before)
    pd.testing.assert_frame_equal(after.to_dataframe(), before.to_dataframe())
    assert after["2"].output.materialize().shape == (2, 2)


def test_a_renamed_file_is_known_by_its_content(saved):
    assert len(tracemodel.load((saved / FULL).rename(saved / "old.txt")).calls) == 4


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "it is empty"),
        (b'{"module_path": "Sequential", "inp', "truncated"),
        (b"[1]", "should be an object"),
        (b'{"module_path": "\xe9"}', "UTF-8"),
        (b"{}", "module_path should be a string"),
        (b'{"module_path": "A", "children": [3]}', "a child of A"),
        (b'{"module_path": "A", "inputs": {"args": 3}}', "the args of A"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_damaged_file_is_named_with_the_cause(saved, content, cause):
    (saved / FULL).write_bytes(content)
    with pytest.raises(TraceFormatError, match=f"{FULL}.*{cause}"):
        tracemodel.load(saved)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": "torch.Size([-1])"}, "not the shape"),
        ({"shape": None}, "shape should be a string"),
        ({"dtype": 3}, "dtype should be a string"),
        ({"mean": "high"}, "mean should read"),
        ({"value": "../secret.safetensors"}, "outside"),
        ({"value": "/secret.safetensors"}, "outside"),
        ({"value": "a\0b"}, "cannot be the name"),
    ],
)
def test_a_damaged_tensor_entry_is_refused(saved, change, cause):
    edit(saved / FULL, lambda tree: tree["children"][0]["outputs"].update(change))
    with pytest.raises(TraceFormatError, match=f"{FULL}.*in Sequential.0, .*{cause}"):
        tracemodel.load(saved)


@pytest.mark.parametrize("tensor", [None, torch.ones(3), torch.full((2, 2), 50.0)])
def test_a_tensor_file_with_other_content_is_not_used(saved, tensor):
    file = saved / "Sequential.2_outputs.safetensors"
    file.write_bytes(b"broken") if tensor is None else save_file({"data": tensor}, file)
    with pytest.raises(TraceFormatError, match=file.name) as caught:
        tracemodel.load(saved)["2"].output.materialize()
    assert isinstance(caught.value, TensorUnavailable)


@pytest.mark.parametrize("limit", [100, 1000])
def test_a_full_disk_leaves_the_earlier_save_whole(saved, limit):
    before, new = contents_of(saved), traced(models.mlp(), torch.randn(3, 8))
    assert errno_on_a_full_disk(lambda: new.save(saved, "transformers"), limit) == errno.EFBIG
    assert contents_of(saved) == before


def test_a_trace_without_modules_is_refused(tmp_path):
    with tracemodel.trace(ops=True) as run:
        torch.ones(2).cos()
    with pytest.raises(TraceFormatError, match="no module calls"):
        run.save(tmp_path, format="transformers")


def test_a_dump_that_is_written_again_never_gives_the_new_values(tmp_path):
    model, batch = models.mlp(), torch.randn(4, 8)

    def dump(rows):
        with tracemodel.trace() as run:
            model(rows)
        run.save(tmp_path, format="transformers")

    dump(batch)
    earlier = tracemodel.load(tmp_path)
    dump(batch.flip(0))
    with pytest.raises(tracemodel.TensorUnavailable, match="written again"):
        earlier["0"].output.materialize()


def test_never_written_beside_a_trace_that_load_would_prefer(tmp_path):
    run = traced(models.mlp(), torch.randn(2, 8))
    with pytest.raises(TraceFormatError, match="our own format"):
        run.save(run.save(tmp_path), format="transformers")


def test_what_two_dumps_both_lack_is_said_once():
    dump = sample("transformers/llama_safetensors")
    assert tracemodel.compare(dump, dump).verdict.endswith(
        "calls; neither run says which of its tensors is the model's result."
    )
