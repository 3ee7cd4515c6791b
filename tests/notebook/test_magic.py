"""How a `%%tracemodel` cell behaves in a real kernel."""

import re

import nbformat
import pytest
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError

from tests.notebook.kernels import WIDGET


def test_shows_the_widget_then_a_static_copy_then_the_result(kernel):
    answer = kernel.run("%%tracemodel\nout = model(x)\nout.shape")
    widget, static, result = answer.outputs
    assert WIDGET in widget.data
    assert widget.data["text/plain"] == kernel.value("repr(_trace)")
    assert static.data["text/plain"] == kernel.value("_trace.tree()")
    assert f'data-trace="{kernel.value("_trace.widget().token")}"' in static.data["text/html"]
    assert result.data["text/plain"] == "torch.Size([2, 4])"
    assert kernel.value("torch.equal(_trace['6'].output.materialize(), out)")


def test_is_one_cell_in_the_history(kernel):
    before = kernel.run("1").reply["execution_count"]
    cell = "%%tracemodel run\nmodel(x)\n41 + 1"
    answer = kernel.run(cell)
    count = answer.reply["execution_count"]
    assert count == before + 1 == answer.of_kind("execute_result")[0].execution_count
    assert kernel.value(f"(_, __, Out[{count}], len(In))") == (42, 1, 42, count + 1)
    assert kernel.value("get_ipython().history_manager.input_hist_raw[-1]") == cell


@pytest.mark.parametrize(
    "body",
    [
        "1\n2",
        "2;",
        "2;  # silent",
        "'a;'",
        "a = 2",
        "if x is not None:\n    2",
        "# only a comment",
        "\n\n    a = 1\n    a + 1",
        ">>> a = 1\n>>> a + 2",
        "await asyncio.sleep(0, 5)",
        "async with asyncio.Lock():\n    a = await asyncio.sleep(0, 6)\na",
        "a = 7\n!echo {a} $a",
        "a = %pwd\ntype(a)",
        "pwd",
        "%%capture\nprint('hidden')",
        "from math import *\nfloor(2.5)",
        "a = 1\nfrom __future__ import annotations\ndef f(a: unknown): ...\nf.__annotations__",
        "a = 1\nglobal a\na",
        "a = 3\n[a * n for n in range(2)], locals() is globals()",
        "print('''one\n  two''')",
    ],
)
def test_the_body_behaves_as_it_does_alone(kernel, body):
    alone, traced = kernel.run(body), kernel.run(f"%%tracemodel\n{body}")
    assert (traced.results, traced.printed) == (alone.results, alone.printed)


@pytest.mark.parametrize("mode", ["all", "last", "last_expr_or_assign", "none"])
def test_follows_the_setting_for_which_values_are_displayed(kernel, mode):
    kernel.run(f"get_ipython().ast_node_interactivity = {mode!r}")
    try:
        for body in ("1\n2", "1\na = 2"):
            assert kernel.run(f"%%tracemodel\n{body}").results == kernel.run(body).results
    finally:
        kernel.run("get_ipython().ast_node_interactivity = 'last_expr'")


def test_binds_no_name_but_the_traces(kernel):
    kernel.run("names = set(); names.update(globals())")
    kernel.run("%%tracemodel fresh --quiet\nmodel(x);")
    assert kernel.value("[n for n in set(globals()) - names if n[:2] != '_i']") == ["fresh"]


def test_traces_across_an_await(kernel):
    kernel.run("%%tracemodel run\nmodel(x)\nawait asyncio.sleep(0.01)\nmodel(x);")
    assert kernel.value("[root.step for root in run.roots]") == [0, 1]


def test_displaying_the_result_is_not_traced(kernel):
    kernel.run("%%tracemodel run --ops\nx + 1")
    assert kernel.value("[call.type for call in run.calls]") == ["add"]


@pytest.mark.parametrize(
    "cell",
    [
        "%%tracemodel run\n%%time\nmodel(x)\n5",
        "%%time\n%%tracemodel run\nmodel(x)\n5",
        "%%tracemodel run\n%time model(x)\n5",
        "%%tracemodel outer --quiet\n%%tracemodel run\nmodel(x)\n5",
        "get_ipython().run_cell_magic('tracemodel', 'run', 'model(x)\\n5')",
        "body = 'model(x)\\n5'\nget_ipython().run_cell_magic('tracemodel', 'run', body)",
    ],
)
def test_combines_with_other_magics(kernel, cell):
    answer = kernel.run(cell)
    assert (answer.results, len(answer.shown(WIDGET))) == (["5"], 1)
    assert kernel.value("len(run.calls)") == 8


def test_capture_above_it_takes_the_outputs(kernel):
    assert kernel.run("%%capture captured\n%%tracemodel run\nout = model(x)").outputs == []
    assert kernel.value("len(run.calls), len(captured.outputs)") == (8, 2)


def test_says_when_it_cannot_be_below_another_magic(kernel):
    answer = kernel.run("%%prun\n%%tracemodel\nran = True", error="UsageError")
    assert "first line" in answer.printed
    assert kernel.value("ran") is None


def test_called_from_code_it_raises_the_cells_error_and_obeys_a_semicolon(kernel):
    kernel.run(
        "magic = get_ipython().run_cell_magic\n"
        "silenced = magic('tracemodel', '--quiet', '5;')\n"
        "try: magic('tracemodel', 'run', 'model(x)\\n1 / 0')\n"
        "except ZeroDivisionError: ran = True"
    )
    assert kernel.value("silenced, ran, len(run.calls)") == (None, True, 8)


def test_a_history_entry_can_be_run_again(kernel):
    kernel.run("%%tracemodel run\nmodel(x);")
    assert len(kernel.run("%rerun").shown(WIDGET)) == 1


@pytest.mark.parametrize("opening", ["", "await asyncio.sleep(0)\n"])
def test_an_error_is_shown_once_as_it_is_without_the_magic(kernel, opening):
    body = f"{opening}model(x)\nmodel(torch.ones(3))\nran = True"
    alone = kernel.run(f"pass\n{body}", error="RuntimeError")
    traced = kernel.run(f"%%tracemodel run\n{body}", error="RuntimeError")
    assert traced.reply["evalue"] == alone.reply["evalue"]
    first_frame = r"(?s)\A[^\n]*\nRuntimeError[^\n]*\n(?:Cell In|\S*ipykernel_).*?-> (\d+) ([^\n]*)"
    # IPython 7 heads a cell's frame with the name of its file.
    assert re.match(first_frame, traced.traceback).groups() == (
        re.match(first_frame, alone.traceback).groups()
    )
    assert "tracemodel/notebook" not in traced.traceback
    assert [one.output_type for one in traced.outputs] == ["display_data"] * 2 + ["error"]
    assert "raised RuntimeError" in traced.tree
    assert kernel.value("ran, len(run.roots), run.findings[0].call.path") == (None, 2, "0")


@pytest.mark.parametrize(("above", "below"), [("", ""), ("\n\n", ""), ("", "\n \n"), ("\n", "\n")])
def test_lines_have_the_numbers_that_the_editor_shows(kernel, above, below):
    cell = f"{above}%%tracemodel run\n{below}%pwd\nout = model(x)\n1 / 0"
    number = len(cell.splitlines())
    answer = kernel.run(cell, error="ZeroDivisionError")
    assert f"-> {number} 1 / 0" in answer.traceback
    frames = kernel.value("[(f.file, f.line, f.code) for f in run.roots[0].stack]")
    assert frames == [(f"Cell In[{answer.reply['execution_count']}]", number - 1, "out = model(x)")]


@pytest.mark.parametrize(
    ("body", "error", "line"),
    [("a = = 1", "SyntaxError", 3), ("if 1:\n    a\n  b", "IndentationError", 5)],
)
def test_a_syntax_error_runs_nothing(kernel, body, error, line):
    answer = kernel.run(f"%%tracemodel run\nran = True\n{body}", error=error)
    assert re.search(rf"(line |:){line}\n", answer.traceback)
    assert kernel.value("ran, run") == (None, None)


@pytest.mark.parametrize(
    ("wait", "error"),
    [("time.sleep(0.01)", "KeyboardInterrupt"), ("await asyncio.sleep(0.01)", "CancelledError")],
)
def test_an_interrupt_leaves_the_partial_trace(kernel, wait, error):
    cell = f"%%tracemodel run\nmodel(x)\nprint('waiting', flush=True)\nwhile True: {wait}"
    answer = kernel.run(cell, error=error, interrupt_on="waiting")
    assert len(answer.shown(WIDGET)) == 1
    assert kernel.value("len(run.calls), run.findings") == (8, [])


def test_an_error_stops_run_all():
    cells = ["%load_ext tracemodel", "%%tracemodel\nraise KeyError('stop')", "print('went on')"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    with pytest.raises(CellExecutionError) as caught:
        NotebookClient(notebook).execute()
    assert (caught.value.ename, notebook.cells[2].outputs) == ("KeyError", [])


def test_a_cell_that_calls_no_module_says_so(kernel):
    assert "no module" in kernel.run("%%tracemodel\nx + 1;").tree.lower()


def test_a_trace_that_ends_a_cell_is_shown_once(kernel):
    for cell in ("%%tracemodel run\nmodel(x)\nrun", "run"):
        answer = kernel.run(cell)
        assert (len(answer.outputs), len(answer.shown(WIDGET))) == (2, 1)
        assert answer.tree == kernel.value("run.tree()")


def test_a_fault_in_showing_does_not_break_the_cell(kernel):
    kernel.run(
        "from tracemodel.notebook import widget\nworking = widget.widget_for\nwidget.widget_for = 0"
    )
    try:
        answer = kernel.run("%%tracemodel\nmodel(x)\n5")
    finally:
        kernel.run("widget.widget_for = working")
    assert "could not show the widget" in answer.printed
    assert (answer.results, answer.tree) == (["5"], kernel.value("_trace.tree()"))


def test_reload_and_unload(kernel):
    hooks = "len(get_ipython().ast_transformers + get_ipython().input_transformers_post)"
    kernel.run("%reload_ext tracemodel\n%reload_ext tracemodel")
    assert len(kernel.run("%%tracemodel\nmodel(x);").shown(WIDGET)) == 1
    assert kernel.value(hooks) == 2
    kernel.run("%unload_ext tracemodel")
    assert "not found" in kernel.run("%%tracemodel\nmodel(x)", error="UsageError").printed
    assert kernel.value(hooks) == 0


@pytest.mark.parametrize(("ending", "error"), [("", None), ("\n1 / 0", "ZeroDivisionError")])
def test_running_a_cell_fifty_times_leaves_memory_flat(kernel, ending, error):
    kernel.run(
        "from tracemodel.notebook.widget import TraceWidget\n"
        "from tracemodel.log.store import TensorStore\n"
        "def alive():\n"
        "    gc.collect()\n"
        "    stores = [one for one in gc.get_objects() if type(one) is TensorStore]\n"
        "    widgets = [one for one in gc.get_objects() if type(one) is TraceWidget]\n"
        "    return len(stores), sum(store.memory_bytes for store in stores), len(widgets)"
    )
    kernel.run("%%tracemodel other\nmodel(x);")
    counts = []
    for repeats in (5, 45):
        for _ in range(repeats):
            kernel.run(f"%%tracemodel run\nout = model(torch.ones(999, 4)){ending}", error=error)
        kernel.run("gc.collect();")
        counts.append(kernel.value("alive()"))
    assert counts[1] == counts[0]
    assert kernel.value("other['6'].output.materialize().shape == (2, 4)")


def test_runs_on_ipyparallel_engines(kernel):
    kernel.run("import ipyparallel\ncluster = ipyparallel.Cluster(n=1, log_level=40)")
    try:
        kernel.run("client = cluster.start_and_connect_sync(activate=True)")
        kernel.run("%%px\n%load_ext tracemodel\nimport torch\nmodel = torch.nn.Linear(4, 3)")
        answer = kernel.run("%%px\n%%tracemodel run\nmodel(torch.ones(4));")
        assert "f32[3]" in answer.tree
        assert answer.shown(WIDGET) == []
        kernel.run("%px calls = len(run.calls)")
        assert kernel.value("client[0]['calls']") == 1
    finally:
        kernel.run("cluster.stop_cluster_sync()")


def test_a_long_cell_shows_progress_that_then_goes_away(kernel):
    messages = []

    def collect(message):
        if message["content"].get("transient", {}).get("display_id"):
            messages.append((message["msg_type"], message["content"]["data"]))
            if len(messages) == 1:
                kernel.manager.interrupt_kernel()

    cell = "%%tracemodel\nmodel(x)\nmodel(x)\ntime.sleep(300)"
    kernel.client.execute_interactive(cell, output_hook=collect, stop_on_error=False)
    assert re.match(r"Tracing: 16 calls · step 1 · .*B kept", messages[0][1]["text/plain"])
    assert messages[-1] == ("update_display_data", {})


def test_a_line_of_a_notebook_cell(shell):
    shell.run_cell("%load_ext tracemodel\nimport torch\nmodel = torch.nn.Tanh()")
    cell = "y = model(torch.ones(2, requires_grad=True))\ny *= 2\ny.sum().backward()"
    shell.run_cell(f"%%tracemodel run\n{cell}")
    verdict = shell.user_ns["run"].verdict
    assert "`y *= 2` (Cell" in verdict and "overwrote the output of model" in verdict


NEVER_CLEARED = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for _ in range(8):
    model[:6](x).square().sum().backward()
    optimizer.step()
"""


def test_the_progress_of_a_loop_counts_iterations_and_tells_its_warning(kernel):
    texts = []

    def collect(message):
        if message["content"].get("transient", {}).get("display_id"):
            texts.append(message["content"]["data"].get("text/plain", ""))
            if "iteration 7" in texts[-1] and not any("iteration 7" in t for t in texts[:-1]):
                kernel.manager.interrupt_kernel()

    cell = f"%%tracemodel run{NEVER_CLEARED}time.sleep(300)"
    kernel.client.execute_interactive(cell, output_hook=collect, stop_on_error=False)
    progress, warning = texts[-2].splitlines()
    assert re.fullmatch(r"Tracing: \d+ calls · iteration 7 · .*B kept", progress)
    assert warning.startswith("⚠ ") and "zero_grad" in warning


def test_a_warning_is_shown_beside_a_comparison(kernel):
    kernel.run(f"%%tracemodel reference --quiet{NEVER_CLEARED}")
    answer = kernel.run(f"%%tracemodel run --against reference{NEVER_CLEARED}")
    assert len(answer.shown(WIDGET)) == 2
