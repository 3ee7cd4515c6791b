"""The widget in a real JupyterLab."""

import csv
import re

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from tests.browser.gestures import (
    HOSTILE,
    THREE_STEPS,
    button,
    downloaded,
    hover,
    line,
    materialize,
    selected_name,
)
from tests.browser.models import batch

pytestmark = pytest.mark.xdist_group("browser")


def identity_of(expression, flags=""):
    return f"%%tracemodel run {flags}\ngiven = {expression}\ntorch.nn.Identity()(given);"


def test_expand_unfold_and_show_all_layers(notebook):
    widget = notebook.widget(THREE_STEPS)
    expect(widget).to_contain_text("126 calls · 3 steps")
    expect(notebook.page.locator(".tracemodel-static")).to_be_hidden()
    expect(line(widget, "up")).to_have_count(0)
    line(widget, "mlp").click()
    expect(line(widget, "up")).to_contain_text("f32[2, 5, 16]")
    expect(selected_name(widget)).to_have_text("model.layers.0.mlp")
    expect(widget.get_by_label("Selected call")).to_contain_text("scale=0.5")

    expect(line(widget, "layers.1–6")).to_contain_text("6 alike")
    line(widget, "layers.1–6").click()
    expect(line(widget, "layers.3")).to_be_visible()
    line(widget, "layers.1–6").click()
    expect(line(widget, "layers.3")).to_have_count(0)

    widget.get_by_label("all layers").check()
    expect(line(widget, "layers.3")).to_be_visible()
    expect(line(widget, "layers.1–6")).to_have_count(0)


def test_filter_step_and_the_selected_trait(notebook):
    widget = notebook.widget(THREE_STEPS)
    widget.get_by_label("Filter").press_sequentially("5.mlp linear")
    expect(widget.get_by_role("treeitem")).to_have_count(2)
    line(widget, "model.layers.5.mlp.down").click()
    widget.get_by_label("Filter").fill("")
    expect(line(widget, "down")).to_have_attribute("aria-selected", "true")

    button(widget, "Next step").dblclick()
    expect(widget.get_by_role("spinbutton", name="step")).to_have_value("2")
    expect(line(widget, "down")).to_have_attribute("aria-selected", "true")
    output = notebook.run("run.calls[run.widget().selected]")
    expect(output).to_contain_text("model.layers.5.mlp.down (Linear), step 2")

    notebook.run("run.widget().selected = run['layers.3.norm', 1].id")
    expect(selected_name(widget)).to_have_text("model.layers.3.norm")
    expect(widget.get_by_role("spinbutton", name="step")).to_have_value("1")


def test_two_views_in_a_box_share_the_selection(notebook):
    notebook.run("with tracemodel.trace() as run: Stack()(batch())")
    views = notebook.run("import ipywidgets; ipywidgets.HBox([run.widget()] * 2)")
    left, right = (views.locator(".tracemodel").nth(position) for position in (0, 1))
    for label in ("norm", "layers.7", "head"):
        line(left, label).first.click()
    expect(selected_name(right)).to_have_text("Stack.head")
    expect(notebook.run("run.calls[run.widget().selected]")).to_contain_text("Stack.head")
    assert right.bounding_box()["width"] > 400


def test_keyboard(notebook):
    widget = notebook.widget(THREE_STEPS)
    tree = widget.get_by_role("tree")
    for key in ("ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight"):
        tree.press(key)
    expect(line(widget, "up")).to_be_visible()
    tree.press("ArrowRight")
    expect(selected_name(widget)).to_have_text("model.layers.0.mlp.up")
    tree.press("ArrowLeft")
    expect(selected_name(widget)).to_have_text("model.layers.0.mlp")
    tree.press("ArrowLeft")
    expect(line(widget, "up")).to_have_count(0)
    tree.press("End")
    expect(selected_name(widget)).to_have_text("model.head")
    expect(widget.get_by_role("table")).to_have_attribute("aria-busy", "false")
    button(widget, "Materialize").first.press("Enter")
    expect(widget.get_by_label("Materialized tensor")).to_contain_text("Now in head_input")


def test_sort_and_export(notebook):
    widget = notebook.widget(THREE_STEPS)
    widget.get_by_role("tab", name="All tensors").click()
    button(widget, "max").click()
    largest = notebook.run("print(run.to_dataframe()['max'].max().item())").inner_text().strip()
    expect(widget.locator("td.tm-column-max").first).to_have_attribute("title", largest)

    widget.get_by_label("Filter").fill("head")
    expect(widget.locator(".tm-count")).to_have_text("12 tensors")
    button(widget, "DataFrame").click()
    expect(widget).to_contain_text("12 rows now in trace_df")
    output = notebook.run("set(trace_df.path), trace_df['max'].dropna().is_monotonic_decreasing")
    expect(output).to_contain_text("({'head'}, True)")

    button(widget, "model.head").first.click()
    expect(selected_name(widget)).to_have_text("model.head")


def test_names_stay_text_on_the_page_and_in_csv(notebook):
    names = [HOSTILE, "=1+1", "+a", "-b", "@c"]
    widget = notebook.widget(f"%%tracemodel run\nmodel = named(*{names})\nmodel(batch());")
    line(widget, HOSTILE).click()
    expect(selected_name(widget)).to_have_text(f"model.{HOSTILE}")
    expect(materialize(widget, "output")).to_contain_text("Now in img_src_x_output")
    expect(notebook.page.locator(".jp-OutputArea img")).to_have_count(0)
    with downloaded(widget, "CSV").open(newline="") as file:
        paths = {row["path"] for row in csv.DictReader(file)}
    assert paths == {"", HOSTILE, "'=1+1", "'+a", "'-b", "'@c"}


def test_materialize_hover_copy_and_download(notebook):
    widget = notebook.widget(f"{THREE_STEPS}\nmodel_x = 'mine'")
    panel = materialize(widget, "x")
    expect(panel).to_contain_text("Now in model_x_2")
    expect(panel.get_by_role("img", name="Histogram")).to_be_visible()
    output = notebook.run("print(model_x, model_x_2.equal(batch())); model_x_2.zero_();")
    expect(output).to_contain_text("mine True")

    button(panel, "Next axis 0").click()
    expect(hover(panel, 0.99, 0.99)).to_have_text(f"[1, 4, 7] = {batch().numpy()[1, 4, 7]!s}")
    panel.get_by_label("rows").select_option("0")
    expect(hover(panel, 0.01, 0.99)).to_have_text(f"[1, 0, 0] = {batch().numpy()[1, 0, 0]!s}")

    button(panel, "Copy code").click()
    expect(panel).to_contain_text("Copied")
    code = notebook.page.evaluate("navigator.clipboard.readText()")
    expect(notebook.run(f"{code}.equal(batch())")).to_contain_text("True")
    assert load_file(downloaded(panel, "Download .safetensors"))["model_x"].equal(batch())


def test_one_nan_shows_in_a_large_tensor_which_downloads_whole(notebook):
    expression = "torch.arange(4e6).reshape(2000, 2000); given[1999, 1999] = torch.nan"
    panel = materialize(notebook.widget(identity_of(expression)), "output")
    expect(hover(panel, 0.999, 0.997)).to_have_text("[1999, 1999] = NaN")
    button(panel, "Zoom in").click()
    expect(panel.locator(".tm-readout")).to_contain_text("[500:1500, 500:1500]")
    button(panel, "[1999, 1999]").click()
    expect(hover(panel, 0.01, 0.01)).to_have_text("[1992, 1990] = 3985990")
    notebook.page.mouse.down()
    hover(panel, 0.25, 0.2)
    notebook.page.mouse.up()
    expect(hover(panel, 0.99, 0.99)).to_have_text("[1993, 1992] = 3987992")

    (tensor,) = load_file(downloaded(panel, "Download .safetensors")).values()
    assert tensor.reshape(-1)[:-1].equal(torch.arange(4e6)[:-1])


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("torch.tensor(0.1)", "[] = 0.1"),
        ("torch.tensor([0, 2**62 + 1])", "[1] = 4611686018427387905"),
        ("torch.tensor([False, True])", "[1] = True"),
        ("torch.tensor([0, 1 - 2j])", "[1] = 1-2j"),
    ],
)
def test_hover_is_exact_for_unusual_tensors(notebook, expression, text):
    panel = materialize(notebook.widget(identity_of(expression)), "output")
    expect(hover(panel, 0.9, 0.5)).to_have_text(text)


def test_a_slow_kernel_is_said_and_then_answers(notebook, tmp_path):
    widget, gate = notebook.widget(THREE_STEPS), tmp_path / "gate"
    notebook.run(
        "import os, time\n"
        "def held(answer=run.widget()._service._own._navigator.tree, **given):\n"
        f"    while not os.path.exists({str(gate)!r}): time.sleep(0.05)\n"
        "    return answer(**given)\n"
        "run.widget()._service._own._navigator.tree = held"
    )
    line(widget, "mlp").click()
    try:
        expect(widget.locator(".tm-kernel")).to_contain_text("Waiting for the kernel")
    finally:
        gate.touch()
    expect(line(widget, "up")).to_be_visible()
    expect(widget.locator(".tm-kernel")).to_be_hidden()


def test_a_closed_trace_is_said_in_place(notebook):
    widget = notebook.widget(THREE_STEPS)
    notebook.run("run.close()")
    expect(materialize(widget, "x").get_by_role("alert")).to_contain_text("The trace was closed")


def test_opens_on_a_culprit_among_32_layers_with_its_stack(notebook):
    widget = notebook.widget(
        "%%tracemodel\nmodel = Stack(32)\nmodel(batch())\n"
        "model.layers[17].mlp.poisoned = True\nmodel(batch());"
    )
    expect(widget.locator(".tm-verdict")).to_contain_text(re.compile(r"NaN.*layers\.17\.mlp"))
    culprit = widget.get_by_role("treeitem", selected=True)
    expect(culprit).to_contain_text("cause")
    expect(culprit).to_be_in_viewport()
    expect(selected_name(widget)).to_have_text("model.layers.17.mlp")
    expect(widget.get_by_role("spinbutton", name="step")).to_have_value("1")

    widget.get_by_role("button", name="x + self.mlp(self.norm(x), scale=0.5)").click()
    frames = widget.get_by_label("Call stack").get_by_role("listitem")
    expect(frames.nth(1)).to_contain_text("x = layer(x)")
    expect(frames.last).to_contain_text("model(batch())")


def test_a_crash_opens_on_the_failing_operator(notebook):
    widget = notebook.widget(
        "%%tracemodel --ops\nmodel = Stack()\nmodel.layers[4].mlp.down.half()\nmodel(batch())"
    )
    expect(widget.get_by_role("treeitem", selected=True)).to_contain_text("raised here")
    expect(selected_name(widget)).to_contain_text("model.layers.4.mlp.down")
    expect(line(widget, "down")).to_contain_text("cpu f16")
    expect(line(widget, "mlp")).to_contain_text("failed")
    expect(line(widget, "mul")).to_be_visible()


def test_gradient_charts_and_rows(notebook):
    widget = notebook.widget("%%tracemodel\nmodel = Stack(4)\ntrain(model, 5)")
    expect(widget.locator(".tm-column-role").get_by_text("grad").first).to_be_visible()
    across = widget.get_by_role("slider", name="Largest gradient norm by step")
    expect(across).to_have_attribute("aria-valuemax", "4")
    for key in ("ArrowRight", "ArrowRight", "Enter"):
        across.press(key)
    expect(widget.get_by_role("spinbutton", name="step")).to_have_value("2")
    by_depth = widget.get_by_role("slider", name="Gradient norm by depth")
    expect(by_depth).to_have_attribute("aria-valuetext", re.compile("step 2"))
    by_depth.click(position={"x": 40, "y": 20})
    expect(selected_name(widget)).to_have_text("model.layers.0.norm")


def test_a_long_list_draws_few_rows_and_reaches_its_end(notebook):
    widget = notebook.widget(
        "%%tracemodel --no-prune --keep none\n"
        "model = torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(3000)))\nmodel(batch());"
    )
    widget.get_by_role("tree").press("End")
    expect(selected_name(widget)).to_have_text("model.2999")
    expect(line(widget, "2999")).to_be_in_viewport()
    assert widget.get_by_role("treeitem").count() < 50
    widget.get_by_role("tab", name="All tensors").click()
    expect(widget.locator(".tm-count")).to_have_text("6,002 tensors")
    widget.locator(".tm-table").evaluate("list => { list.scrollTop = list.scrollHeight }")
    expect(widget.locator("tr[aria-rowindex='6003']")).to_be_in_viewport()


def test_running_a_cell_again_frees_its_trace_but_not_another_cells(notebook):
    notebook.run("import gc, weakref; traces = []")
    source = "%%tracemodel\nStack()(batch());"
    first = notebook.widget(source)
    notebook.widget(source)
    notebook.run("traces.append(weakref.ref(_trace))")
    for _ in range(3):
        notebook.run_again(4)
        notebook.run_again(5)
    output = notebook.run("gc.collect(); [trace() is not None for trace in traces]")
    expect(output).to_contain_text("[False, False, False, True]")
    panel = materialize(first, "x")
    expect(panel.locator(".tm-code")).to_have_text("traced[''].inputs['x'].materialize()")


def test_a_reloaded_page_gets_the_widget_back_where_it_was(notebook):
    widget = notebook.widget(THREE_STEPS)
    line(widget, "head").click()
    expect(notebook.run("run.calls[run.widget().selected]")).to_contain_text("model.head")
    notebook.command("docmanager:save")
    notebook.page.reload()
    expect(selected_name(widget)).to_have_text("model.head")
    expect(materialize(widget, "output")).to_contain_text("Now in head_output")
    expect(notebook.page.locator(".tracemodel-static")).to_be_hidden()


def test_a_restarted_kernel_is_said_and_a_reopened_notebook_shows_the_tree(notebook):
    widget = notebook.widget(THREE_STEPS)
    notebook.command("docmanager:save")
    notebook.on_panel("await panel.sessionContext.restartKernel()")
    expect(widget).to_contain_text("has stopped or restarted")
    expect(materialize(widget, "x")).to_contain_text("This needs the kernel")

    notebook.command("docmanager:save")
    notebook.page.reload()
    static = notebook.page.locator(".tracemodel-static")
    expect(static).to_be_visible()
    expect(static).to_contain_text("layers.1–6")
    notebook.wait_for_kernel()
