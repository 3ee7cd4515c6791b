"""The file of a report: where it goes, how large it gets, and what it must not hold."""

import base64
import gzip
import os
import re
import subprocess
import sys

import pytest
import torch
from torch import nn

import tracemodel
from tests.browser import models
from tracemodel import TraceFormatError


def everything_in(file):
    page = file.read_text(encoding="utf-8")
    data = re.search(r'<script type="application/gzip">(.*?)</script>', page)[1]
    return page + gzip.decompress(base64.b64decode(data)).decode()


def poisoned(**options):
    model = models.Stack(2, poisoned=1)
    with tracemodel.trace(**options) as run:
        model(models.batch())
    return run, model


def test_the_format_follows_the_path_unless_it_is_named(tmp_path):
    run, _ = poisoned()
    for file in (run.save(tmp_path / "new" / "a.HTML"), run.save(tmp_path / "b", format="html")):
        page = file.read_text(encoding="utf-8")
        assert run.verdict in page
        assert f"torch {torch.__version__} and tracemodel" in page
        assert "model.layers.1.mlp, step 0: input x, f32[2, 5, 8]" in page
    assert tracemodel.load(run.save(tmp_path / "c.html", "tracemodel")).verdict == run.verdict
    with pytest.raises(ValueError, match="only as 'html'"):
        tracemodel.compare(run, run).save(tmp_path / "d", "tracemodel")


def test_nothing_is_lost_to_a_report(tmp_path, monkeypatch):
    run, _ = poisoned()
    (notes := tmp_path / "notes.html").write_text("mine")
    for path in (notes, tmp_path):
        with pytest.raises(TraceFormatError, match="not a report"):
            run.save(path, "html")
    file = run.save(run.save(tmp_path / "report.html"))
    before = file.read_bytes()
    with tracemodel.trace() as empty:
        pass
    with pytest.raises(TraceFormatError, match="has no calls"):
        empty.save(file)

    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(TraceFormatError, match="No space left"):
        models.compared(1, 0).save(file)
    assert sorted(tmp_path.iterdir()) == [notes, file]
    assert (notes.read_text(), file.read_bytes()) == ("mine", before)


def test_saving_never_runs_the_model(tmp_path):
    (run, model), calls = poisoned(keep="inputs"), []
    model.register_forward_pre_hook(lambda *given: calls.append(given))
    page = run.save(tmp_path / "report.html").read_text(encoding="utf-8")
    assert not calls
    assert "It contains no tensor" in page
    assert "no picture of 3 tensors" in page


def test_it_holds_no_secret_that_a_saved_trace_leaves_out(tmp_path):
    class Asks(nn.Module):
        def __init__(self):
            super().__init__()
            self.password = "correct-horse-battery"

        def forward(self, x, prompt, api_key):
            raise ValueError(f"cannot answer {prompt}")

    with pytest.raises(ValueError), tracemodel.trace() as run:
        Asks()(torch.ones(2), "the patient is called Ann Example", api_key="a8f3k29dj4k1m5n7p0q2r4")
    held = everything_in(run.save(tmp_path / "report.html"))
    assert "api_key=" in held
    assert not re.search("correct-horse|Ann Example|a8f3k29dj4k1m5n7p0q2r4", held)


def test_tokens_are_spelled_out_only_with_a_tokenizer_that_was_given(tmp_path):
    words = ["patient", "Ann", "has", "measles", "no"]
    model, port = (nn.Sequential(nn.Embedding(5, 4), nn.Threshold(9, torch.nan)) for _ in range(2))
    runs = []
    for own in (model, port):
        with tracemodel.trace(tokenizer=words) as run:
            own(torch.tensor([[1, 2, 3]]))
        runs.append(run)
    assert "measles" in everything_in(run.save(tmp_path / "given.html"))
    for run in runs:
        # As if it had been found among a notebook's variables.
        run._tokenizers = {"tokenizer": words}
    for subject in (run, tracemodel.compare(*runs)):
        assert "measles" not in everything_in(subject.save(tmp_path / "found.html"))


def test_names_that_do_not_compress_stay_under_ten_megabytes(tmp_path):
    model = models.named(*(os.urandom(18_000).hex() for _ in range(260)))
    x = torch.randn(60, 60)
    x[5, 5] = torch.nan
    with tracemodel.trace() as run:
        model(x)
    file = run.save(tmp_path / "report.html")
    assert 5e6 < file.stat().st_size < 10e6
    assert re.search(r"It holds \d+ of 261 recorded calls", file.read_text(encoding="utf-8"))


def test_the_command_saves_one_without_ipython(tmp_path):
    (tmp_path / "script.py").write_text(
        "import sys, torch\ntorch.nn.ReLU()(torch.ones(2))\n"
        "sys.modules['IPython'] = sys.modules['anywidget'] = None\n"
    )
    command = [sys.executable, "-m", "tracemodel", "run", "--save", "run.html", "script.py"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "run.html in a browser" in ended.stderr
    assert "No problem found in 1 call" in everything_in(tmp_path / "run.html")
