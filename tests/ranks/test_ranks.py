"""What two real ranks saved, loaded as one trace. The job itself checks for identical results."""

import os
import shutil

import pandas as pd
import pytest
import torch
from torch import nn

import tracemodel
from tests.ranks.ranks_job import WHOLE, build, with_softmax
from tests.ranks.training import STYLES, batch_of, train
from tracemodel import TensorUnavailable, TraceFormatError, TracemodelError
from tracemodel.formats import native
from tracemodel.ranks import digest
from tracemodel.ranks.tensors import across

each_style = pytest.mark.parametrize("style", STYLES)
with_and_without_operators = pytest.mark.parametrize("ops", [False, True])


def blamed(trace):
    return [(one.kind, one.call.rank, one.call.path) for one in trace.findings]


def single(model, steps=None, **options):
    with tracemodel.trace(**options) as run:
        if steps is None:
            train(model, batch_of(0))
        with torch.no_grad():
            for _ in range(steps or 0):
                model(batch_of(0))
    return run


@each_style
def test_ranks_are_one_trace(job, style, tmp_path):
    trace = tracemodel.load(job / style)
    assert (trace.ranks, trace.findings, trace.notices) == ([0, 1], [], [])
    assert trace.verdict == "No problem found in 52 calls on 2 ranks."
    assert [call.rank for call in trace.calls] == [0] * 26 + [1] * 26
    assert trace.calls[-1] == trace.on_rank(1).calls[-1] == trace.calls[50:][1]
    assert [(root.rank, root.step) for root in trace.roots] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [call.rank for call in trace.find("1.up")] == [0, 0, 1, 1]
    assert (trace["1.up", 1].rank, trace["1.up", 1].step, "nothing" in trace) == (0, 1, False)
    assert "Rank 0 of 2: 26 calls" in trace.tree() and "└─ down" in trace.tree()
    frame = trace.to_dataframe()
    assert frame["rank"].unique().tolist() == [0, 1] and frame["path"].dtype == "category"
    assert trace.on_rank(frame["rank"].iloc[-1]) is trace.on_rank(1)
    pd.testing.assert_frame_equal(tracemodel.load(trace.save(tmp_path)).to_dataframe(), frame)
    with pytest.raises(TracemodelError, match="from 0 to 1"):
        trace.on_rank(2)


@pytest.mark.parametrize("format", ["transformers", "msprobe"])
def test_other_formats_hold_several_ranks_too(job, tmp_path, format):
    trace = tracemodel.load(tracemodel.load(job / "hand-all-False").save(tmp_path, format))
    assert [call.rank for call in trace.find("1.act")] == trace.ranks == [0, 1]
    assert blamed(trace)[0] == ("nonfinite", 1, "1.act")


def test_close_covers_ranks_that_are_opened_later(job):
    trace = tracemodel.load(job / "ddp")
    trace.close()
    with pytest.raises(TensorUnavailable, match="closed"):
        trace.on_rank(1)["0"].output.materialize()


@each_style
@with_and_without_operators
@pytest.mark.parametrize(
    ("fault", "kind", "path"),
    [
        ("data", "nonfinite", ""),
        ("element", "nonfinite", "1.act"),
        ("up", "nonfinite", "1.up"),
        ("down", "nonfinite", "1.down"),
        ("gradient", "nonfinite_grad", "1.act"),
    ],
)
def test_a_fault_is_blamed_on_its_own_rank(job, style, ops, fault, kind, path):
    trace = tracemodel.load(job / f"{style}-{fault}-{ops}")
    assert trace.on_rank(0).findings, "rank 0 should have received the NaN"
    assert blamed(trace) == [(kind, 1, path)]
    assert trace.verdict.startswith("On rank 1, ") and "\nRank 1 of 2" in str(trace)
    assert trace.findings[0].message.endswith("It then spreads to rank 0.")


@pytest.mark.parametrize("style", ["ddp", "fsdp"])
def test_a_bad_target_is_blamed_on_its_own_rank(job, style):
    trace = tracemodel.load(job / f"{style}-target")
    assert [one.kind for one in trace.on_rank(0).findings] == ["nonfinite_grad"]
    assert blamed(trace) == [("nonfinite", 1, "")]
    assert trace.verdict.startswith("On rank 1, the loss is NaN at iteration 0: the target")
    assert trace.findings[0].message.endswith("It then spreads to rank 0.")


@each_style
@with_and_without_operators
def test_faults_are_counted_by_their_causes(job, style, ops):
    same = tracemodel.load(job / f"{style}-everywhere-{ops}")
    assert blamed(same) == [("nonfinite", 0, "1.act")]
    assert same.verdict.startswith("On every rank, NaN")
    first = "1.up" if style == "tp" else "0.act"
    two = tracemodel.load(job / f"{style}-two-{ops}")
    assert blamed(two) == [("nonfinite", 0, first), ("nonfinite", 1, "1.act")]


@with_and_without_operators
@pytest.mark.parametrize("fault", ["element", "all"])
def test_a_collective_in_a_modules_own_code(job, ops, fault):
    assert blamed(tracemodel.load(job / f"hand-{fault}-{ops}")) == [("nonfinite", 1, "1.act")]


def test_a_bad_shard_of_the_outermost_module(job):
    assert blamed(tracemodel.load(job / "fsdp-root-up-False")) == [("nonfinite", 1, "1.up")]


@pytest.mark.parametrize("name", ["fsdp-up-True", "tp-gradient-False", "hand-all-False", "crash"])
def test_saved_digests_give_the_same_findings(job, tmp_path, name):
    for log in native.read(job / name).values():
        native.write([log], tmp_path, [digest.encoded(log)])
    assert all(digest.decoded(native.read(tmp_path).digest(rank)) for rank in range(2))
    saved, derived = (tracemodel.load(folder).findings for folder in (tmp_path, job / name))
    assert list(map(str, saved)) == list(map(str, derived))


def test_replicas_with_the_same_data_fail_independently(job):
    trace = tracemodel.load(job / "replicas")
    assert blamed(trace) == [("nonfinite", 0, "0.act"), ("nonfinite", 1, "1.act")]


def test_a_crash_is_not_blamed_on_the_rank_that_waited(job):
    trace = tracemodel.load(job / "crash")
    assert blamed(trace.on_rank(0)) == [("exception", 0, "2")]
    assert blamed(trace) == [("exception", 1, "1.act")]


def test_a_killed_rank_leaves_the_others_readable(job):
    """Rank 1's folder still holds an earlier trace."""
    trace = tracemodel.load(job / "killed")
    assert (trace.ranks, trace.notices) == ([0], ["Rank 1 is left out: saved by another run."])
    assert trace.verdict.endswith("The cause may lie with rank 1, of which there is no trace.")
    assert torch.equal(trace["0.up"].inputs["input"].materialize(), batch_of(0))
    with pytest.raises(TraceFormatError, match="Rank 1 is left out"):
        trace.on_rank(1)


@pytest.mark.parametrize("file", ["tracemodel.json", "*details*"])
def test_a_damaged_rank_is_reported(job, tmp_path, file):
    folder = shutil.copytree(job / "tp", tmp_path / "trace")
    os.truncate(next(folder.glob(f"rank0/{file}")), 10)
    trace = tracemodel.load(folder)
    assert trace.verdict.endswith("on 1 rank; there is no trace of rank 0.")
    assert trace.ranks == [1] and "truncated" in trace.notices[0]
    assert {call.rank for call in trace.calls} == {trace["0"].rank} == {1}
    with pytest.raises(TensorUnavailable, match="shard of rank 0"):
        trace["0.up"].parameters["weight"].materialize()
    comparison = tracemodel.compare(single(build()), trace)
    assert comparison.first is None and "lacks rank 0" in comparison.verdict


def test_shards_materialize_whole(job):
    trace = tracemodel.load(job / "dtensors")
    expected = {
        "columns": WHOLE,
        "one_row": WHOLE[:1],
        "replicated": WHOLE,
        "sum": 3 * WHOLE,
        "avg": 1.5 * WHOLE,
        "max": 2 * WHOLE,
        "min": WHOLE,
        "product": 2 * WHOLE * WHOLE,
    }
    for call in trace.calls:
        for name, tensor in (expected | {"strayed": WHOLE + call.rank}).items():
            assert torch.equal(call.outputs[f"output.{name}"].materialize(), tensor), name
    assert torch.equal(trace.on_rank(1)[""].output.materialize(), WHOLE[:, 3:])


def test_weights_and_their_gradients_materialize_whole(job):
    weight = tracemodel.load(job / "tp")["1.down"].parameters["weight"]
    expected = single(build(), params=True)["1.down"].parameters["weight"]
    assert torch.equal(weight.materialize(), expected.materialize())
    torch.testing.assert_close(weight.grad.materialize(), expected.grad.materialize())


def spreads(trace, call):
    tensors = across(trace._run.log(call.rank), call.id, trace._run.peers(call.rank)).tensors
    return {one.name: (one.spread, one.disagreeing) for one in tensors if one.role.name != "GRAD"}


def test_one_call_across_ranks(job):
    trace = tracemodel.load(job / "dtensors")
    found = spreads(trace, trace.calls[0])
    assert [found[f"output.{name}"] for name in ("columns", "sum", "replicated", "strayed")] == [
        *(("sharded", []), ("partial", []), ("replicated", []), ("replicated", [0, 1]))
    ]
    trace = tracemodel.load(job / "ddp")
    assert spreads(trace, trace["1.up", 1]) == {
        **dict.fromkeys(("input", "output"), ("local", [])),
        **dict.fromkeys(("weight", "bias"), ("replicated", [])),
    }
    trace = tracemodel.load(job / "drift")
    assert spreads(trace, trace["1", 1]) == {
        "x": ("replicated", []),
        "output": ("replicated", [0, 1]),
    }


@pytest.mark.parametrize("name", ["tp", "tp-ops", "tp-summaries"])
def test_a_right_plan_agrees_with_a_single_process(job, name):
    reference = single(build(), params=True, ops=name == "tp-ops")
    for sides in ((reference, job / name), (job / name, reference)):
        comparison = tracemodel.compare(*sides)
        words = "is known by summaries alone" if name == "tp-summaries" else "The runs agree"
        assert words in comparison.verdict
        assert "26 calls paired: 26 agree" in str(comparison) or name == "tp-ops"


@pytest.mark.parametrize(
    ("name", "model", "steps", "path"),
    [
        ("unreduced", build, 1, "1.down"),
        ("softmax", with_softmax, 1, "1.act"),
        ("drift", build, 2, "1"),
    ],
)
def test_a_wrong_plan_is_found_at_its_layer(job, name, model, steps, path):
    reference = single(model(), steps)
    for sides in ((reference, job / name), (job / name, reference)):
        first = tracemodel.compare(*sides).first
        assert (first.reference.path, first.candidate.path) == (path, path)


def test_a_batch_that_is_split_over_the_ranks(job):
    model = build()
    with tracemodel.trace() as reference:
        train(model, torch.cat([batch_of(0), batch_of(1)]))
    for style in ("ddp", "fsdp"):
        assert tracemodel.compare(reference, job / style).verdict.startswith("The runs agree")


def test_two_runs_are_compared_rank_by_rank(job):
    same = tracemodel.compare(job / "tp", job / "tp-ops")
    assert same.verdict.startswith("All 2 ranks agree.")
    assert same.to_dataframe()["rank"].unique().tolist() == [0, 1]
    first = tracemodel.compare(job / "tp", job / "tp-element-False").first
    assert (first.candidate.rank, first.candidate.path) == (1, "1.act")
    assert first.message.startswith("On rank 1: ")


def test_a_single_process_stays_a_plain_trace(tmp_path):
    assert type(tracemodel.load(single(nn.ReLU(), 1).save(tmp_path))) is tracemodel.Trace
