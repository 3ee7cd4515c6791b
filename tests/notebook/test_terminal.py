"""`%%tracemodel` in terminal IPython."""

import re
import subprocess
import sys

from tests.notebook.kernels import without_colours

SESSION = """
import asyncio, sys, torch
%load_ext tracemodel
model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
%%tracemodel run
await asyncio.sleep(0)
model(torch.ones(4)).shape


run
%%tracemodel
model(torch.ones(5))


body = "await asyncio.sleep(0, 40) + 2"
get_ipython().run_cell_magic("tracemodel", "--quiet", body)
print("imported:", sorted({"anywidget", "ipywidgets", "pandas"} & set(sys.modules)))
"""


def test_a_session_prints_text_trees_and_imports_no_widget_library():
    command = [sys.executable, "-m", "IPython", "--simple-prompt", "--no-banner"]
    session = subprocess.run(command, input=SESSION, capture_output=True, text=True, check=True)
    screen = without_colours(session.stdout)
    assert len(re.findall(r"└─ 1 +ReLU", screen)) == 2
    assert "Out[4]: torch.Size([3])" in screen
    assert "raised RuntimeError" in screen
    assert "-> 2 model(torch.ones(5))" in screen
    assert "Out[8]: 42" in screen
    assert "imported: []" in screen
