"""Worlds that are too large to launch, put together from the logs of one process."""

import itertools
import json
import math

import pytest
import torch
from torch import nn

import tracemodel
from tracemodel import TensorUnavailable
from tracemodel.formats import arrays, native
from tracemodel.log.schema import Sharding
from tracemodel.log.table import Interned
from tracemodel.ranks import digest
from tracemodel.ranks.tensors import across

WHOLE = torch.arange(35.0).reshape(7, 5)


def save_rank(folder, rank, world_size, tensor, sharding=None):
    with tracemodel.trace() as run:
        nn.Sequential(nn.Identity())(tensor)
    log = run._log
    log.rank, log.world_size, log.span = rank, world_size, None
    log.signatures = Interned(one._replace(sharding=sharding) for one in log.signatures)
    native.write([log], folder, [digest.encoded(log)])


def test_256_ranks_reach_their_first_screen_with_one_rank_open(tmp_path, monkeypatch):
    for rank in range(256):
        save_rank(tmp_path, rank, 256, torch.full((2,), math.nan if rank == 200 else rank + 0.5))
    opened, read_log = [], native._read_log
    monkeypatch.setattr(
        native, "_read_log", lambda *args: opened.append(args[1].rank) or read_log(*args)
    )
    monkeypatch.delattr(arrays, "_read_part")
    trace = tracemodel.load(tmp_path)
    assert (len(trace.ranks), len(trace.calls), trace.notices, opened) == (256, 512, [], [])
    assert trace.verdict.startswith("On rank 200, NaN is already in the input")
    assert trace.findings[0].call.rank == 200 and "Rank 200 of 256" in trace.tree()
    assert "On rank 200" in json.dumps(trace._view(200).widget()._screen)
    assert opened == [200]


@pytest.mark.parametrize("change", [{"version": 0}, {"calls": "2"}, {"faults": [{}]}])
def test_a_digest_that_cannot_be_used_is_worked_out_again(tmp_path, change):
    for rank in range(2):
        save_rank(tmp_path, rank, 2, torch.tensor([math.nan if rank else 0]))
    file = tmp_path / "rank1" / "tracemodel.json"
    manifest = json.loads(file.read_bytes())
    file.write_text(json.dumps(manifest | {"digest": manifest["digest"] | change}))
    assert [finding.call.rank for finding in tracemodel.load(tmp_path).findings] == [1]


def test_only_a_trace_of_several_ranks_has_ranks(tmp_path):
    save_rank(tmp_path, 0, 1, WHOLE)
    trace = tracemodel.load(tmp_path)
    assert not hasattr(trace, "ranks")
    with pytest.raises(AttributeError, match="several ranks"):
        trace.on_rank(0)


def test_the_verdict_says_what_any_rank_did_not_look_at(tmp_path):
    for rank in (0, 1, 3):
        with tracemodel.trace(max_calls=1 if rank == 1 else 10) as run:
            nn.Sequential(nn.Identity())(WHOLE)
        run._log.rank, run._log.world_size = rank, 4
        run.save(tmp_path)
    assert tracemodel.load(tmp_path).verdict == (
        "No problem found in 5 calls on 3 ranks; there is no trace of rank 2. "
        "Not looked at: the calls past max_calls=1 (on rank 1)."
    )


def test_a_bad_weight_is_its_ranks_own_where_no_gradient_can_have_brought_it(tmp_path):
    for rank in range(2):
        model = nn.Linear(5, 5)
        with tracemodel.trace() as run, torch.no_grad():
            model(WHOLE * (1 if rank else math.nan))
            model.weight[0, 0] = math.nan if rank else 0
            model(WHOLE)
        run._log.rank, run._log.world_size = rank, 2
        run.save(tmp_path)
    assert [finding.call.rank for finding in tracemodel.load(tmp_path).findings] == [0, 1]


def save_mesh(folder, placements, cut):
    sharding = Sharding((7, 5), (2, 2), (3, 2, 1, 0), (), placements)
    for rank, place in zip(sharding.mesh_ranks, itertools.product((0, 1), repeat=2), strict=True):
        save_rank(folder, rank, 4, cut(*place), sharding)
    return tracemodel.load(folder)


@pytest.mark.parametrize(
    ("placements", "cut"),
    [
        (("Shard(0)", "Shard(1)"), lambda i, j: WHOLE.chunk(2)[i].chunk(2, 1)[j]),
        (("Shard(0)", "Shard(0)"), lambda i, j: WHOLE.chunk(2)[i].chunk(2)[j]),
        (("_StridedShard(dim=0, sf=2)", "Shard(0)"), lambda i, j: WHOLE.chunk(2)[j].chunk(2)[i]),
        (("Replicate()", "Shard(1)"), lambda i, j: WHOLE.chunk(2, 1)[j]),
        (("Shard(1)", "Partial(sum)"), lambda i, j: WHOLE.chunk(2, 1)[i] * (3 * j - 1)),
    ],
)
def test_a_mesh_of_two_axes(tmp_path, placements, cut):
    outputs = [root.output.materialize() for root in save_mesh(tmp_path, placements, cut).roots]
    assert [torch.equal(output, WHOLE) for output in outputs] == [True] * 4


@pytest.mark.parametrize(
    ("placements", "words"),
    [
        (("Replicate()", "_MaskPartial(sum)"), "_MaskPartial"),
        (("Partial(max)", "Partial(sum)"), "order of its reductions"),
        (("Replicate()", "Shard(0)"), r"shape \[14, 5\], not \[7, 5\]"),
    ],
)
def test_shards_that_cannot_be_joined(tmp_path, placements, words):
    with pytest.raises(TensorUnavailable, match=words):
        save_mesh(tmp_path, placements, lambda i, j: WHOLE)["0"].output.materialize()


def test_the_odd_one_out_is_named(tmp_path):
    trace = save_mesh(tmp_path, ("Replicate()",) * 2, lambda i, j: WHOLE + (i > j))
    found = across(trace._run.log(0), 1, trace._run.peers(0))
    assert found.calls == dict.fromkeys(range(4), 1)
    assert [one.disagreeing for one in found.tensors] == [[1], [1]]


@pytest.mark.parametrize("device_hash", [1, 2])
def test_joined_ranks_differ_by_fingerprint_only_if_one_hash_made_both(tmp_path, device_hash):
    def on_gpu(fingerprint):
        with tracemodel.trace(keep="none") as run:
            nn.Identity()(torch.arange(1, 9))
        log = run._log
        log.signatures._items[:] = [meta._replace(device="cuda:0") for meta in log.signatures]
        for value in range(len(log.values)):
            log.values.set(value, "fingerprint", fingerprint)
        return run

    for rank in range(2):
        log = on_gpu(7)._log
        log.rank, log.world_size, log.span, log.device_hash = rank, 2, None, device_hash
        native.write([log], tmp_path, [digest.encoded(log)])
    assert (" 0 differ" in str(tracemodel.compare(on_gpu(8), tmp_path))) == (device_hash == 1)
