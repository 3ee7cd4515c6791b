"""`tracemodel run`, `show` and `diff`, in this process."""

import io
import json
import os
import sys
import traceback
from pathlib import Path

import pytest
import torch

import tracemodel
from tracemodel.command.main import main

SET_UP = """\
import os, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
x = torch.ones(2, 4)
"""


@pytest.fixture(autouse=True)
def _own_process_state(tmp_path, monkeypatch):
    """A script takes these over for good."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name, value in ("argv", []), ("path", list(sys.path)), ("excepthook", sys.__excepthook__):
        monkeypatch.setattr(sys, name, value)
    plain_call = torch.nn.Module.__call__
    yield
    assert torch.nn.Module.__call__ is plain_call


def run(flags, code):
    Path("s.py").write_text(SET_UP + code)
    return main(["run", *flags.split(), "s.py"])


def test_the_report_goes_to_stderr_and_the_trace_to_where_the_command_began(tmp_path, capsys):
    assert run("--save out", "os.mkdir('in'); os.chdir('in'); print(model(x).tolist())") == 0
    printed, saved = capsys.readouterr(), tracemodel.load(tmp_path / "out")
    assert json.loads(printed.out) == saved[""].output.materialize().tolist()
    assert printed.err.startswith(saved.tree())
    assert printed.err.endswith(f"tracemodel show {tmp_path / 'out'}\n")
    assert [(frame.file, frame.line) for frame in saved[""].stack] == [(str(tmp_path / "s.py"), 6)]


@pytest.mark.parametrize(
    ("ending", "error", "verdict"),
    [
        ("sys.exit()", SystemExit, "No problem found in 3 calls."),
        ("sys.exit(4)", SystemExit, "SystemExit"),
        ("raise KeyboardInterrupt", KeyboardInterrupt, "KeyboardInterrupt"),
        ("model(x.T)", RuntimeError, "model.0 raised RuntimeError"),
    ],
)
def test_the_trace_is_saved_however_the_script_ends(ending, error, verdict):
    with pytest.raises(error):
        run("--save out", f"model(x)\n{ending}")
    assert verdict in tracemodel.load("out").verdict


def test_a_traceback_has_the_finding_and_no_frame_of_ours(capsys):
    with pytest.raises(RuntimeError) as caught:
        run("--quiet", "model(x.T)")
    sys.excepthook(caught.type, caught.value, caught.tb)
    files = [frame.filename for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert os.path.abspath("s.py") in files
    assert not [file for file in files if file.startswith(tracemodel.__path__[0])]
    assert caught.value.__notes__[0].startswith("tracemodel: model.0 raised")


def test_models_are_named_by_the_variables_of_the_scripts_functions():
    code = """
class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 4), nn.Linear(4, 4)
def apply(part): part(x)
def start():
    pair, critic = Pair(), nn.Linear(4, 1)
    pair.decoder(pair.encoder(x)), apply(critic), critic.forward(x)
start()
"""
    run("--save out", code)
    names = [(call.model, call.path) for call in tracemodel.load("out").calls]
    assert names == [("pair", "encoder"), ("pair", "decoder"), ("critic", ""), ("critic", "")]


@pytest.mark.parametrize(
    ("flags", "paths"),
    [
        ("--include ReLU --steps 1:", ["1"]),
        ("--filter is_linear", ["0", "0"]),
        ("--filter builtins:callable --max-calls 2", ["", "0"]),
    ],
)
def test_flags_reach_the_trace(flags, paths):
    run(
        f"--save out {flags}",
        "is_linear = lambda part: type(part) is nn.Linear\nmodel(x), model(x)",
    )
    assert [call.path for call in tracemodel.load("out").calls] == paths


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--memory lots", "not a size"),
        ("--window 0", "not a positive integer"),
        ("--nope", "unrecognized arguments: --nope"),
        ("missing.py", "cannot open missing.py"),
        ("--against missing", "does not exist"),
        ("--save s.py", "it is a file"),
        ("--save s.py/within", "could not be saved"),
        ("--save .", "not empty and is not a trace"),
    ],
)
def test_bad_input_is_refused_before_the_work_begins(flags, complaint, capsys):
    with pytest.raises(SystemExit) as stop:
        run(flags, "print('ran')")
    printed = capsys.readouterr()
    assert (stop.value.code, printed.out) == (2, "")
    assert complaint in printed.err


def test_a_save_that_fails_at_the_end_leaves_the_report_and_the_status(capsys):
    assert run("--save out", "model(x); open('out', 'w').close()") == 0
    report = capsys.readouterr().err
    assert report.startswith("The trace was not saved") and "No problem found" in report


def test_the_report_ignores_a_stderr_of_the_scripts_and_repeats_a_far_verdict(capsys, monkeypatch):
    monkeypatch.setattr(sys, "stderr", sys.stderr)
    run("--no-prune", "sys.stderr = None\nfor _ in range(10): model(x)")
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == lines[-1] == "No problem found in 30 calls."


def test_a_tokenizer_is_looked_for_once_the_script_has_made_it(capsys):
    run("--quiet --tokenizer words", "words = ['a', 'b']\nmodel(x)")
    assert capsys.readouterr().err == ""
    run("--quiet --tokenizer x", "model(x)")
    assert "no tokenizer in a global x" in capsys.readouterr().err


def test_against_the_last_run(capsys):
    run("--save last --quiet", "model(x)")
    assert run("--save last --against last", "model[0].bias.data += 1\nmodel(x)") == 0
    printed = capsys.readouterr()
    assert "first differ in model.0" in printed.err and "replaced the reference" in printed.err
    assert printed.out == ""


@pytest.fixture
def saved():
    """`a` and `same` agree, `off` differs a little, and `cut` is damaged."""
    model, x = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Tanh()), torch.ones(2, 4)
    runs = {}
    for name in "a", "same", "off":
        model[0].bias.data += 1e-3 * (name == "off")
        with tracemodel.trace() as runs[name]:
            model(x)
        runs[name].save(name)
    runs["a"].save("dump", format="msprobe")
    runs["a"].save("cut")
    next(Path("cut").rglob("*tables*")).write_bytes(b"")
    return runs


def test_show(saved, capsys):
    for words, text in [
        ("a", saved["a"].tree()),
        ("a --depth 0 --rank 0", saved["a"].tree(depth=0)),
        ("dump", tracemodel.load("dump").tree()),
    ]:
        assert main(["show", *words.split()]) == 0
        assert capsys.readouterr() == (f"{text}\n", "")


def test_show_on_a_terminal_without_unicode(saved, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["show", "a"]) == 0
    assert b"Tanh" in sys.stdout.buffer.getvalue()


def test_diff(saved, capsys):
    assert main(["diff", "a", "off"]) == 1
    assert capsys.readouterr().out == f"{tracemodel.compare('a', 'off')}\n"
    cases = {"a same": 0, "a off --atol 0.01": 0}
    assert {words: main(["diff", *words.split()]) for words in cases} == cases
    main(["diff", "a", "same", "--rename", "0=1"])
    renamed = tracemodel.compare("a", "same", rename={"0": "1"})
    assert capsys.readouterr().out.endswith(f"{renamed}\n")


@pytest.mark.parametrize(
    "words", ["diff a missing", "diff cut a", "diff a a --rtol -1", "show .", "show a --rank 1"]
)
def test_bad_input_gets_one_line_and_status_2(saved, words, capsys):
    assert main(words.split()) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert (
        printed.err.startswith(f"tracemodel {words[:4]}: error: ") and printed.err.count("\n") == 1
    )


def test_a_report_is_sent_to_the_browser(saved, capsys):
    assert main(["show", str(saved["a"].save("a.html"))]) == 2
    assert "open it in a browser" in capsys.readouterr().err


def test_a_missing_row_is_counted_in_the_references_samples(saved, capsys):
    assert main(["diff", "a", "same", "--row", "1"]) == 2
    assert "has 1 row of 2 samples, the reference's size." in capsys.readouterr().err
