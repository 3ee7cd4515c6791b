"""The widget by keyboard, in a narrow window and after its kernel, in JupyterLab and Notebook 7."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.browser.gestures import THREE_STEPS, button, line, materialize, selected_name

pytestmark = pytest.mark.xdist_group("browser")

SAVE_STATE = "@jupyter-widgets/jupyterlab-manager:saveWidgetState"
IS_ON_TOP = """element => {
    const box = element.getBoundingClientRect();
    return [[box.left + 2, box.top + 2], [box.right - 2, box.bottom - 2]].every(
        ([x, y]) => element.contains(document.elementFromPoint(x, y)));
}"""


def focused_row(widget):
    return widget.locator("tr:focus-within")


def browse_by_keyboard(widget):
    keyboard = widget.page.keyboard
    widget.get_by_role("tab", name="All tensors").click()
    expect(widget.locator(".tm-count")).to_have_text("402 tensors")
    button(widget, "path").focus()
    for _ in range(3):
        keyboard.press("Tab")
    expect(widget.locator("table:focus-within")).to_have_count(0)

    button(widget, "path").focus()
    for key in ("ArrowRight", "Enter"):
        keyboard.press(key)
    expect(widget.locator("th[aria-sort]:focus-within")).to_have_count(1)
    expect(widget.get_by_role("table")).to_have_attribute("aria-busy", "false")
    moves = [("ArrowDown", 0), *(("PageDown", 12 * n) for n in range(1, 6)), ("End", 401)]
    for key, row in [*moves, ("PageUp", 389), ("PageUp", 377), ("ArrowUp", 376)]:
        keyboard.press(key)
        expect(focused_row(widget)).to_have_attribute("aria-rowindex", str(row + 2))
    assert widget.locator(":focus").evaluate(IS_ON_TOP)

    for key in ("ArrowRight", "Enter"):
        keyboard.press(key)
    panel = widget.get_by_label("Materialized tensor")
    expect(panel).to_contain_text("model.layers.6.mlp.down")
    button(panel, "Close").press("Enter")
    expect(focused_row(widget)).to_have_attribute("aria-rowindex", "378")

    widget.locator(".tm-table").evaluate("list => { list.scrollTop = 0 }")
    expect(widget.locator(".tm-table")).to_be_focused()
    keyboard.press("Home")
    expect(focused_row(widget)).to_have_attribute("aria-rowindex", "2")
    for key in ("ArrowLeft", "Enter"):
        keyboard.press(key)
    expect(widget.get_by_role("tree")).to_be_focused()


def check_saved_state(output):
    widget, static = output.locator(".tracemodel"), output.locator(".tracemodel-static")
    expect(widget.get_by_role("status").first).to_contain_text("kernel that held these results is")
    expect(static).to_be_visible()
    expect(static).to_contain_text("This tree is a saved copy")
    line(widget, "mlp").click()
    expect(widget.get_by_role("alert").first).to_contain_text("needs the kernel, which is gone")
    expect(widget.get_by_role("tree")).to_have_attribute("aria-busy", "false")
    expect(line(widget, "head")).to_be_visible()


def test_keyboard_and_saved_widget_state_in_both_hosts(notebook):
    page, folder = notebook.page, notebook.server.notebooks
    widget = notebook.widget(THREE_STEPS)
    browse_by_keyboard(widget)
    notebook.command(SAVE_STATE)
    page.wait_for_function(f"jupyterapp.commands.isToggled({SAVE_STATE!r})")
    notebook.command("docmanager:save")
    notebook.command(SAVE_STATE)
    shutil.copy(folder / "tests.ipynb", folder / "reopened.ipynb")
    notebook.clear()
    notebook.command("docmanager:open", path="reopened.ipynb")
    try:
        notebook.wait_for_kernel()
        check_saved_state(page.locator(".jp-NotebookPanel:visible"))
    finally:
        notebook.on_panel("panel.dispose()")

    seven = page.context.new_page()
    try:
        seven.goto(f"{notebook.server.url}notebooks/tests.ipynb")
        browse_by_keyboard(seven.locator(".tracemodel"))
        expect(seven.locator(".tracemodel-static")).to_be_hidden()
        seven.goto(f"{notebook.server.url}notebooks/reopened.ipynb")
        check_saved_state(seven)
    finally:
        seven.close()


def test_a_small_model_and_a_double_click(notebook):
    widget = notebook.widget(
        "%%tracemodel run\nclass Own(Stack):\n"
        "    def forward(self, x): return super().forward(x).relu()\n"
        "model = Own(3)\nvars(model).update({f'setting_number_{n}': n for n in range(32)})\n"
        "model(batch());"
    )
    expect(line(widget, "layers.1")).to_contain_text("f32[2, 5, 8]")
    expect(widget).not_to_contain_text("alike")
    facts = widget.locator(".tm-facts")
    expect(facts).to_contain_text("setting_number_0")
    expect(facts).to_contain_text("at its first call in the trace")
    shown, needed = facts.evaluate("list => [list.clientHeight, list.scrollHeight]")
    assert shown == needed > 110
    plot = widget.get_by_role("slider", name="Largest magnitude")
    whole, last = plot.bounding_box(), plot.locator(".tm-bar").last.bounding_box()
    assert last["x"] + last["width"] > whole["x"] + 0.98 * whole["width"]
    expect(plot).to_contain_text("head")

    button(widget, "Program").click()
    expect(widget.locator("pre")).to_contain_text("# Cell In[")

    line(widget, "layers.1").click()
    expect(selected_name(widget)).to_have_text("model.layers.1")
    line(widget, "mlp").last.click()
    expect(selected_name(widget)).to_have_text("model.layers.1.mlp")
    expect(widget.get_by_role("table")).to_have_attribute("aria-busy", "false")
    button(widget, "Materialize").last.dblclick()
    expect(widget.locator(".tm-variable")).to_have_text("layers_1_mlp_output")
    names = notebook.run("[name for name in dir() if name.startswith('layers_1_mlp')]")
    expect(names).to_contain_text("['layers_1_mlp_output']")


def test_a_path_and_its_numbers_are_in_sight_together_at_600_pixels(notebook):
    widget = notebook.widget("%%tracemodel\nmodel = named('a_long_name_' * 6)\nmodel(batch());")
    widget.evaluate("widget => { widget.style.width = '600px' }")
    widget.get_by_role("tab", name="All tensors").click()
    row = widget.locator("tbody tr").nth(1)
    path = row.locator(".tm-column-path button")
    expect(row.locator("td").nth(3)).to_contain_class("tm-column-mean")
    assert all(cell.evaluate(IS_ON_TOP) for cell in (path, row.locator(".tm-column-std")))
    button(row, "Materialize").focus()
    assert widget.locator(".tm-table").evaluate("list => list.scrollLeft") == 0
    widget.locator(".tm-table").evaluate("list => { list.scrollLeft = 250 }")
    assert all(cell.evaluate(IS_ON_TOP) for cell in (path, row.locator(".tm-column-norm")))


def test_a_request_claims_to_run_only_once_it_does_and_can_be_interrupted(notebook, tmp_path):
    widget = notebook.widget(
        "%%tracemodel --keep inputs\nmodel = stateful().eval()\nmodel(batch());"
    )
    gate = tmp_path / "gate"
    notebook.run(f"Gate.path = Path({str(gate)!r})")
    try:
        button(widget, "Find the operator").click()
        notebook.wait_for_file(gate.with_suffix(".reached"))
        panel = materialize(widget, "output")
        expect(panel).to_contain_text("Waiting for the kernel")
        notebook.on_panel("await panel.sessionContext.session.kernel.interrupt()")
        expect(widget.get_by_label("Selected call")).to_contain_text("It was interrupted.")
        expect(panel).to_contain_text("Recomputing")
        expect(widget.locator(".tm-kernel")).to_be_hidden()
        expect(notebook.page.locator(".jp-Notebook")).not_to_contain_text("KeyboardInterrupt")
    finally:
        gate.touch()
        notebook.run("Gate.path = None")
    expect(panel).to_contain_text("Recomputed")
