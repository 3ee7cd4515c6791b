"""Under `tracemodel run`, a script sees and does what it does under `python`, the oracle.

Most of these scripts do not import torch, so that a process takes a few hundredths of a second.
"""

import os
import signal
import subprocess
import sys

import pytest

import tracemodel
from tests.ranks.launching import torchrun

COMMAND = (sys.executable, "-m", "tracemodel", "run")

SURROUNDINGS = """
import atexit, pickle, sys, threading

class Mine: ...
def annotated(x: int): ...

print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name)
print(sorted(globals()), type(__builtins__), type(__loader__), annotated.__annotations__)
print("torch" in sys.modules, "numpy" in sys.modules, input())
late = lambda: print(type(pickle.loads(pickle.dumps(Mine()))))
atexit.register(late)
threading.Thread(target=lambda: (threading.main_thread().join(), late())).start()
"""


def outcome(folder, *command, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "input": "typed"} | options
    done = subprocess.run(command, cwd=folder, text=True, **options)
    return done.returncode, done.stdout, done.stderr


@pytest.mark.parametrize(
    "words",
    [
        "tool/main.py --save x -m --ops -h -- -x",
        "./link.py -- a",
        "-m tool.main --quiet",
        "-m tool",
        "tool a",
    ],
)
def test_the_script_finds_its_usual_surroundings(tmp_path, words):
    (tmp_path / "tool").mkdir()
    for name in "main.py", "__main__.py":
        (tmp_path / "tool" / name).write_text(SURROUNDINGS)
    (tmp_path / "link.py").symlink_to("tool/main.py")
    status, printed, _ = outcome(tmp_path, sys.executable, *words.split())
    assert (status, printed.count("__main__.Mine")) == (0, 2)
    nothing = "Nothing was traced, since the script did not import torch.\n"
    assert outcome(tmp_path, *COMMAND, "--ops", *words.split()) == (0, printed, nothing)


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("sys.exit(3)", 3),
        ("sys.exit('words')", 1),
        ("def fail(): raise KeyError('x')\nfail()", 1),
        ("sys.excepthook = lambda *error: print(error[2].tb_lineno)\n1 / 0", 1),
        ("a = = 1", 1),
        ("try: signal.raise_signal(signal.SIGINT)\nfinally: print('last')", -signal.SIGINT),
        ("signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("if not os.fork(): signal.raise_signal(signal.SIGTERM)\nprint(os.wait()[1])", 0),
        (
            "was = signal.signal(signal.SIGTERM, lambda *given: callable(was) and was(*given))\n"
            "signal.raise_signal(signal.SIGTERM)",
            0,
        ),
    ],
)
def test_it_ends_as_usual(tmp_path, code, status):
    # A job that a shell has put in the background inherits that Ctrl-C is ignored.
    opening = "import os, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler)"
    (tmp_path / "s.py").write_text(f"{opening}\n{code}")
    plain = outcome(tmp_path, sys.executable, "s.py")
    assert plain[0] == status
    assert outcome(tmp_path, *COMMAND, "--quiet", "s.py") == plain


def test_a_closed_pipe_does_not_change_the_status(tmp_path):
    (tmp_path / "s.py").write_text("print('kept')")
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "w") as closed:
        assert outcome(tmp_path, *COMMAND, "s.py", stderr=closed) == (0, "kept\n", None)


WITH_WORKERS = """
import importlib.util, os, signal, warnings
warnings.simplefilter("error")
assert importlib.util.find_spec("torch")
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
import safetensors.torch
import torch

class Ones(torch.utils.data.Dataset):
    def __len__(self): return 2
    def __getitem__(self, index): return torch.nn.Tanh()(torch.ones(3))

if __name__ == "__main__":
    print(torch.get_num_threads(), flush=True)
    net = torch.nn.Linear(3, 2)
    loader = torch.utils.data.DataLoader(Ones(), num_workers=1, multiprocessing_context="spawn")
    for batch in loader:
        net(batch)
    signal.raise_signal(signal.SIGTERM)
"""


def test_a_script_that_sets_up_torch_spawns_a_worker_and_is_terminated(tmp_path):
    (tmp_path / "s.py").write_text(WITH_WORKERS)
    status, printed, report = outcome(tmp_path, *COMMAND, "--save", "saved", "s.py")
    assert (status, printed) == (-signal.SIGTERM, f"{min(2, os.cpu_count())}\n"), report
    run = tracemodel.load(tmp_path / "saved")
    assert [(call.model, call.step) for call in run.calls] == [("net", 0), ("net", 1)]
    assert report.startswith(run.verdict)
    assert "Terminated" in run.verdict


RANKS = """
import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
rank = distributed.get_rank()
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Tanh()))
for step in range(2):
    model(torch.full((2,), torch.nan if step == rank == 1 else 1.0)).sum().backward()
distributed.destroy_process_group()
"""


def test_under_torchrun_each_rank_saves_its_own(tmp_path):
    (tmp_path / "s.py").write_text(RANKS)
    done = torchrun("tracemodel", "run", "--save", tmp_path / "saved", tmp_path / "s.py")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    run = tracemodel.load(tmp_path / "saved")
    assert (run.ranks, run.notices) == ([0, 1], [])
    assert run.verdict.startswith("On rank 1")
    assert f"[rank 1] ⚠ {run.on_rank(1).verdict}\n" in done.stderr
    assert done.stderr.count(" calls · ") == 1
