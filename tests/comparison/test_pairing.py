"""Ports of another structure line up, by themselves or by `rename`."""

from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import LlamaPort, paths, record
from tracemodel import TracemodelError, compare

TOKENS = models.tokens(8, batch=2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.last = nn.Linear(8, 8), nn.LSTM(8, 8), nn.Linear(8, 3)

    def forward(self, x):
        return self.last(self.rnn(self.first(x))[0])


class Unrolled(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.start, self.cell, self.end = source.first, nn.LSTMCell(8, 8), source.last
        weights = source.rnn.state_dict().items()
        self.cell.load_state_dict({name.removesuffix("_l0"): one for name, one in weights})

    def forward(self, x):
        states = [None]
        for position in self.start(x):
            states.append(self.cell(position, states[-1]))
        return self.end(torch.stack([hidden for hidden, _ in states[1:]]))


class BatchFirst(nn.Module):
    def __init__(self, source):
        super().__init__()
        self.first, self.last = deepcopy(source.first), deepcopy(source.last)
        self.rnn = nn.LSTM(8, 8, batch_first=True)
        self.rnn.load_state_dict(source.rnn.state_dict())

    def forward(self, x):
        return self.last(self.rnn(self.first(x))[0])


def test_a_loop_over_a_cell_agrees_with_the_fused_layer():
    model, x = Recurrent(), torch.randn(7, 3, 8)
    compare(record(model, x), record(Unrolled(model), x)).assert_close()


def test_batch_first_agrees_when_batch_and_sequence_are_equally_long():
    model, x = Recurrent(), torch.randn(4, 4, 8)
    reference, port = record(model, x), BatchFirst(model)
    compare(reference, record(port, x.transpose(0, 1))).assert_close()
    assert compare(reference, record(port, x)).first.reference.path == "rnn"
    assert "inputs already" in compare(reference, record(model, x.transpose(0, 1))).verdict
    port.last.bias = None
    assert compare(reference, record(port, x.transpose(0, 1))).first.reference.path == "last"


def test_unrelated_models_are_too_little_to_judge():
    comparison = compare(record(models.llama(), TOKENS), record(models.resnet(), models.images()))
    assert comparison.verdict.startswith("Too little pairs up")
    assert comparison.first is None
    with pytest.raises(AssertionError, match="Too little"):
        comparison.assert_close()


def test_a_few_equal_calls_are_no_agreement():
    model = models.llama()
    few = record(model, TOKENS, options={"include": ["*embed_tokens"]})
    empty = record(model, TOKENS, options={"steps": []})
    for other in (few, empty):
        assert compare(record(model, TOKENS), other).verdict.startswith("Too little")
    assert compare(empty, empty).verdict.startswith("Too little")
    assert compare(empty, empty).to_dataframe().empty


def test_unpaired_calls_are_listed():
    model = models.llama(layers=1)
    comparison = compare(record(model, TOKENS), record(LlamaPort(model, fused=True), TOKENS))
    assert {call.path for call in comparison.unpaired.candidate} >= {"stages.0.mixer.wqkv"}
    assert "model.layers.0.mlp.act_fn" in {call.path for call in comparison.unpaired.reference}
    assert "wqkv" in str(comparison)


def test_several_models_pair_by_name():
    x, runs = torch.randn(4, 8), []
    for is_faulty in (False, True):
        teacher, student = models.mlp(), models.mlp()
        student[0].bias.data += 1 + is_faulty
        with tracemodel.trace() as run:
            _ = (student(x), teacher(x)) if is_faulty else (teacher(x), student(x))
        runs.append(run)
    first = compare(*runs).first
    assert (first.reference.model, first.candidate.model, first.reference.path) == (
        "student",
        "student",
        "0",
    )


def test_shifted_positions_in_a_sequential_are_not_trusted():
    first, second, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)
    reference = nn.Sequential(first, nn.Dropout(), nn.Tanh(), second).eval()
    comparison = compare(record(reference, x), record(nn.Sequential(first, nn.Tanh(), second), x))
    comparison.assert_close()
    assert [call.path for call in comparison.unpaired.reference] == ["1"]


class Branches(nn.Module):
    def __init__(self, **layers):
        super().__init__()
        self.parts = nn.ModuleDict(layers)

    def forward(self, x):
        return sum(weight * layer(x) for weight, layer in enumerate(self.parts.values(), 1))


@pytest.mark.parametrize(
    "rename",
    [
        {"parts.a": "parts.x", "parts.b": "parts.y"},
        {"parts.x": "parts.a", "parts.y": "parts.b"},
        lambda path: path.replace(".a", ".x").replace(".b", ".y"),
        lambda path: {"parts.x": "parts.a", "parts.y": "parts.b"}[path],
    ],
)
def test_rename_overrides_what_values_suggest(rename):
    one, other, x = nn.Linear(8, 8), nn.Linear(8, 8), torch.randn(4, 8)
    runs = record(Branches(a=one, b=other), x), record(Branches(x=other, y=one), x)
    assert paths(compare(*runs)) == ("", "")
    assert paths(compare(*runs, rename=rename)) == ("parts.a", "parts.x")


def test_rename_takes_prefixes():
    inner, x = models.mlp(), torch.randn(4, 8)
    runs = record(Branches(old=inner), x), record(Branches(new=deepcopy(inner)), x)
    rows = compare(*runs, rename={"parts.old.": "parts.new."}).to_dataframe()
    assert set(rows.query("reference_path == 'parts.old.2'").candidate_path) == {"parts.new.2"}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (
            {"rename": {"parts.ol": "parts.old"}},
            "neither trace has 'parts.ol'. Nearest: 'parts.old'",
        ),
        ({"rename": lambda path: "other"}, "no path"),
        ({"rename": "parts"}, "mapping or a function"),
        ({"rtol": -1}, "rtol must be"),
        ({"atol": float("nan")}, "atol must be"),
    ],
)
def test_bad_options(options, words):
    run = record(Branches(old=models.mlp()), torch.randn(4, 8))
    with pytest.raises(TracemodelError, match=words):
        compare(run, run, **options)


class Threaded(nn.Module):
    """Calls `beside` on another thread, between the two calls of `own`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.own, self.beside = nn.Linear(8, 8), models.mlp()

    def forward(self, x):
        hidden = self.own(x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.beside, x).result()
        return self.own(hidden)


def test_calls_of_another_thread_do_not_upset_the_order():
    reference, candidate, x = Threaded(), Threaded(), torch.randn(4, 8)
    compare(record(reference, x), record(candidate, x)).assert_close()
    candidate.beside[2].bias.data += 1
    assert paths(compare(record(reference, x), record(candidate, x))) == ("beside.2", "beside.2")
