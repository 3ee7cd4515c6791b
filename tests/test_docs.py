import re
from pathlib import Path

import pytest
import torch

import tracemodel
from tests.models import Apply
from tracemodel.findings import model as findings

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("tracing", "No problem"),
        ("findings", "f32[4, 8]"),
        ("training", "never cleared"),
        ("report", "NaN first appears"),
        ("experiments", "batch_first=False"),
    ],
)
def test_whole_examples_run(page, printed, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    text = (ROOT / "docs" / f"{page}.md").read_text()
    for example in re.findall(r"```python\n(import .*?)```", text, re.DOTALL):
        exec(example, {})
    assert printed in capsys.readouterr().out


def test_the_example_detector_needs_only_its_place_in_the_list(monkeypatch, tmp_path):
    [example] = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.S
    )
    exec(example, names := {})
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
