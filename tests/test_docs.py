"""The manual's links lead somewhere, and its examples run and print what it shows."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
from IPython.terminal.interactiveshell import TerminalInteractiveShell
from traitlets.config import Config

import tracemodel
from tests.models import Apply
from tests.ranks.launching import torchrun
from tracemodel.command.main import main
from tracemodel.findings import model as findings

ROOT = Path(__file__).parent.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CHANGELOG.md", *ROOT.glob("nbext/**/*.md")]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\n\n```text\n(.*?)```)?", re.DOTALL)
COMMAND = re.compile(r"(?:^|`)((?:torchrun|tracemodel (?:run|show|diff)) [^`\n]+)", re.MULTILINE)
"""A line of a shell block, or one within the text."""
TRAIN = """\
import os, torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("gloo")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(2):
    optimizer.zero_grad()
    model(torch.randn(5, 4)).square().mean().backward()
    optimizer.step()
"""


def text_of(page):
    return page.read_text(encoding="utf-8")


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in [*PAGES, *ROOT.glob("notebooks/*.ipynb")]:
        prose = re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL)
        for file, anchor in re.findall(r"\]\((?!https?:)([\w./-]*)#?([\w-]*)\)", prose):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors_of(target), f"{page.name}: {file}#{anchor}"


def test_the_source_names_only_pages_that_exist():
    for file in [*ROOT.glob("nbext/**/*.py"), *ROOT.glob("widgets/src/**/*.ts*")]:
        for path in re.findall(r"\b(?:docs|formats)/[\w-]+\.md", text_of(file)):
            assert any(page.as_posix().endswith(path) for page in PAGES), f"{file.name}: {path}"


def test_the_manual_has_every_public_name():
    manual = "".join(map(text_of, MANUAL))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`.*?`", manual, re.DOTALL))))
    classes = tracemodel.Trace, tracemodel.Call, tracemodel.TensorRecord, tracemodel.Comparison
    members = {name for public in classes for name in vars(public) if not name.startswith("_")}
    assert members | set(tracemodel.__all__) <= words


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    # A shell puts its own in their places.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    config = Config(HistoryManager={"enabled": False})
    shell = TerminalInteractiveShell.instance(config=config, simple_prompt=True)
    yield shell
    shell.run_line_magic("unload_ext", "tracemodel")
    TerminalInteractiveShell.clear_instance()


def normalized(output):
    """The verdict as it is. Its details lose their figures, which depend on the processor."""
    verdict, _, details = output.partition("\n")
    return " ".join([*verdict.split(), *re.sub(r"-?\d[\d.,e+-]*", "0", details).split()])


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if EXAMPLE.search(text_of(page))],
    ids=lambda page: page.name,
)
def test_examples_print_what_the_page_shows(page, shell, capsys):
    """A page's examples are the cells of one notebook. A text block after one begins its output."""
    for code, shown in EXAMPLE.findall(text_of(page)):
        shell.run_cell(code, store_history=True).raise_error()
        assert normalized(capsys.readouterr().out).startswith(normalized(shown))


@pytest.mark.parametrize(
    "page",
    [page for page in MANUAL if COMMAND.search(text_of(page))],
    ids=lambda page: page.name,
)
def test_commands_run(page, monkeypatch, tmp_path, capsys):
    """A page's commands share a folder. To save time, only `torchrun` starts processes: two."""
    (tmp_path / "train.py").write_text(TRAIN)
    monkeypatch.chdir(tmp_path)
    # A script takes these over for good.
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    for name, value in ("argv", []), ("path", list(sys.path)), ("excepthook", sys.excepthook):
        monkeypatch.setattr(sys, name, value)
    for command in COMMAND.findall(text_of(page)):
        match shlex.split(command, comments=True):
            case ["torchrun", "--nproc-per-node", _, "-m", *words]:
                done = torchrun(*words, cwd=tmp_path)
                status, printed = done.returncode, done.stderr
            case ["tracemodel", *words]:
                status, printed = main(words), "".join(capsys.readouterr())
            case _:
                pytest.fail(f"This test cannot run {command}")
        assert status == 0, printed
        assert ("The runs agree" if words[0] == "diff" else "No problem found") in printed


def test_the_example_detector_needs_only_its_place_in_the_list(monkeypatch, tmp_path):
    exec(EXAMPLE.search(text_of(ROOT / "docs/architecture.md"))[1], names := {})
    model = torch.nn.Sequential(torch.nn.Tanh(), Apply(torch.zeros_like), torch.nn.Sigmoid())
    with monkeypatch.context() as patch:
        patch.setattr(findings, "DETECTORS", [*findings.DETECTORS, names["ZeroDetector"]])
        with tracemodel.trace() as live:
            model(torch.ones(3))
        live.save(tmp_path)
    for run in live, tracemodel.load(tmp_path):
        assert run.verdict == "model.1 returned only zeros."
        assert [(finding.kind, finding.call.path) for finding in run.findings] == [("zeros", "1")]
        assert "⚠" in run.tree()
        assert "returned only zeros" in str(run.widget().get_state())
