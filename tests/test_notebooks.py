"""The example notebooks run from top to bottom, and say what their text promises."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
WIDGET = "application/vnd.jupyter.widget-view+json"

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def text_of(cell):
    texts = (one.get("text") or one.get("data", {}).get("text/plain", "") for one in cell.outputs)
    return "\n".join(texts)


@each_notebook
def test_is_committed_without_outputs(path):
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert "widgets" not in notebook.metadata
    assert not any(cell.outputs or cell.execution_count for cell in code_cells(notebook))


@each_notebook
def test_runs(path, tmp_path):
    """A cell lists what its output must say under `expect` in its metadata."""
    notebook = nbformat.read(path, as_version=4)
    resources = {"metadata": {"path": str(tmp_path)}}
    NotebookClient(notebook, store_widget_state=False, resources=resources).execute()
    for cell in code_cells(notebook):
        assert "tracemodel could not show" not in text_of(cell)
        for words in cell.metadata.get("expect", []):
            assert words in text_of(cell)
        if cell.source.startswith("%%tracemodel") and "--quiet" not in cell.source:
            assert any(WIDGET in output.get("data", {}) for output in cell.outputs)
