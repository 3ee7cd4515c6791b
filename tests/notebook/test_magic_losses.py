"""`%%tracemodel` loses neither a variable that its cell needs, nor the reference of `--against`."""

import IPython
import pytest
import torch
from IPython.core.error import UsageError

import tracemodel
from tests.notebook.asking import ask

SET_UP = """
%load_ext tracemodel
import functools, sys, torch, tracemodel
import __main__ as notebook
from torch import nn
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
x, data, ran = torch.ones(4), torch.ones(4), []

def step(): return model(x)
def outer(): return step()
def own(x): return model(x)
@torch.no_grad()
def decorated(): return model(x)
class Shifted(nn.Module):
    def forward(self, hidden): return hidden + x
shifted, hooked = nn.Sequential(Shifted()), nn.Linear(4, 4)
hooked.register_forward_hook(lambda module, given, output: output + x)
table, bound = {"step": [functools.partial(outer)]}, shifted[0].forward
"""


@pytest.fixture
def run(shell, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shell.run_cell(SET_UP).raise_error()
    return shell.run_cell


@pytest.mark.parametrize(
    "code",
    [
        "model(x)",
        "x += 1",
        "x[0] = 2",
        "x = x * 2",
        "[model(x) for _ in range(2)]",
        "def inner(): return model(x)\ninner()",
        "class Inner:\n    start = x",
        "print(f'{x}')",
        "step()",
        "outer()",
        "decorated()",
        "shifted(data)",
        "hooked(data)",
        "table['step'][0]()",
        "bound(data)",
        "Shifted()(data)",
        "%time model(x)",
        "%timeit -n 1 -r 1 step()",
        "!echo {x}",
        "names = !echo $x",
        "%cd '{x}'",
        "eval('x')",
        "globals()['x']",
        "locals()['x']",
        "get_ipython().user_ns['x']",
        "%run -i script.py",
        "frame.query('a < @x')",
        "import pandas as pd\npd.eval('2 * x')",
        "import __main__\nmodel(__main__.x)",
        "from __main__ import x as given",
        "getattr(notebook, 'x')",
        "sys.modules['__main__'].x",
        "sys.modules[__name__].x",
    ],
)
def test_a_name_that_the_cell_reads_is_refused(shell, run, code):
    before = shell.user_ns["x"]
    error = run(f"%%tracemodel x\nran.append(1)\n{code}").error_in_exec
    assert isinstance(error, UsageError)
    assert "x holds a value of type Tensor" in str(error)
    assert shell.user_ns["x"] is before
    assert (before.tolist(), shell.user_ns["ran"]) == ([1] * 4, [])


@pytest.mark.parametrize(
    "cell",
    [
        "%%tracemodel x\n%%time\nstep()",
        "%%tracemodel x\n%%capture\n%time step()",
        pytest.param(
            "%%time\n%%tracemodel x\nmodel(x)",
            marks=pytest.mark.skipif(IPython.version_info < (8,), reason="%%time swallows errors"),
        ),
        "%%tracemodel x\nimport asyncio\nawait asyncio.sleep(0)\nmodel(x)",
        "%%tracemodel torch\nmodel(torch.ones(4))",
        "%%tracemodel range\nfor _ in range(2): model(x)",
        "%%tracemodel step\nouter()",
        "%%tracemodel get_ipython\nmodel(x)",
    ],
)
def test_also_among_other_magics_and_for_modules_builtins_and_functions(shell, run, cell):
    assert isinstance(run(cell).error_in_exec, UsageError)
    assert not any(isinstance(value, tracemodel.Trace) for value in shell.user_ns.values())


@pytest.mark.parametrize(
    "code",
    [
        "model.eval()(data)",
        "own(x=data)",
        "[model(x) for x in (data,)]",
        "model(data), 'x', dict(x=1)  # x",
        "%time own(data)  # x",
        "!echo x\nmodel(data)",
        "model(data), 'me@x.org'",
        "if __name__ == '__main__': model(data), 'x'",
        "model(data), 'x', [type(layer).__name__ for layer in model.modules()]",
        "import pandas as pd\npd.DataFrame({'x': [1]}).query('x > 0').eval('x + 1')\nmodel(data)",
    ],
)
def test_a_name_that_the_cell_does_not_read_is_assigned(shell, run, code):
    run(f"%%tracemodel x --quiet\n{code}").raise_error()
    assert len(shell.user_ns["x"].calls) == 3


def test_a_read_that_no_check_can_see_gets_the_value(shell, run):
    run("%%tracemodel x --quiet\nmodel(sys._getframe().f_globals['x'])").raise_error()
    assert len(shell.user_ns["x"].calls) == 3


def test_a_cell_may_read_its_own_trace_each_time_it_runs(shell, run):
    for _ in range(2):
        run("%%tracemodel mine --quiet\nmodel(x)\nran.append(len(mine.calls))").raise_error()
    assert shell.user_ns["ran"] == [3, 3]


def saved_output(folder):
    return tracemodel.load(folder)[""].output.materialize()


@pytest.fixture
def earlier(shell, run):
    """The output that is saved in `last`. Since then the model has changed."""
    run("%%tracemodel --save last --quiet\ny = model(x)").raise_error()
    run("loaded, path = tracemodel.load('last'), 'last'\nmodel[1].bias.data += 1").raise_error()
    return shell.user_ns["y"].detach()


@pytest.mark.parametrize(
    "flags",
    [
        "--save last --against last",
        "--save ./last/ --against last/../last",
        "--save link --against last",
        "--save last --against last/rank0",
        "--save last --against path",
        "--save last --against loaded",
        "--save last --against last --quiet",
    ],
)
def test_the_run_is_compared_before_it_replaces_its_reference(
    shell, run, earlier, flags, tmp_path, capsys
):
    (tmp_path / "link").symlink_to("last")
    capsys.readouterr()
    run(f"%%tracemodel {flags}\ny = model(x)").raise_error()
    printed = capsys.readouterr()
    assert "first differ in model.1" in printed.out
    assert "replaced the reference" in printed.out.splitlines()[-1]
    assert not printed.err
    assert saved_output("last").equal(shell.user_ns["y"])


def test_the_reference_keeps_its_tensors(shell, run, earlier):
    for _ in range(2):
        run("%%tracemodel now --save last --against loaded\ny = model(x)").raise_error()
    loaded = shell.user_ns["loaded"]
    assert loaded[""].output.materialize().equal(earlier)
    widget = tracemodel.compare(loaded, shell.user_ns["now"]).widget()
    rows = ask(widget, "metrics", call=widget.selected, page=0)["rows"]
    reply = ask(
        widget, "difference", row=next(row["row"] for row in rows if row["role"] == "output")
    )
    assert shell.user_ns[reply["reference"]["variable"]].equal(earlier)


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("model(x)\nmodel(torch.ones(5))", "did not run to its end"),
        ("model(x)\nraise KeyboardInterrupt", "did not run to its end"),
        ("pass", "no call was recorded"),
    ],
)
def test_a_run_that_broke_off_leaves_the_reference(run, earlier, code, reason, capsys):
    run(f"%%tracemodel --save last --against last\n{code}")
    assert reason in capsys.readouterr().err
    assert saved_output("last").equal(earlier)


def test_a_full_temporary_folder_leaves_the_reference(run, earlier, capsys, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", "no such folder")
    run("%%tracemodel --save last --against last\nmodel(x)").raise_error()
    assert "could not be set aside" in capsys.readouterr().err
    assert saved_output("last").equal(earlier)


def test_a_crash_is_saved_anywhere_else(run, earlier):
    run("%%tracemodel --save crash --against last\nmodel(torch.ones(5))")
    assert tracemodel.load("crash").findings
    assert torch.equal(saved_output("last"), earlier)


def test_a_refused_save_is_said_and_the_cell_keeps_its_own_error(run, earlier, capsys):
    result = run("%%tracemodel --save last\nmodle(x)")
    assert isinstance(result.error_in_exec, NameError)
    complaint = capsys.readouterr().err
    assert complaint.startswith("The trace was not saved")
    assert "has no calls" in complaint
    assert ".save(" not in complaint
    assert saved_output("last").equal(earlier)
