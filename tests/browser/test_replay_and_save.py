"""Running calls again and saving, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

import tracemodel
from tests.browser.gestures import THREE_STEPS, button, line, materialize, selected_name

pytestmark = pytest.mark.xdist_group("browser")

POISONED = "%%tracemodel run --keep inputs\nmodel = Stack(poisoned=5)\nmodel(batch());"


def find_the_operator(place, widget):
    button(place, "Find the operator").click()
    return widget.get_by_label("Operators")


def test_zoom_to_the_operator_and_back(notebook):
    widget = notebook.widget(POISONED)
    line(widget, "head").click()
    zoomed = find_the_operator(widget.locator(".tm-heading"), widget)
    expect(selected_name(zoomed)).to_have_text("sqrt in model.layers.5.mlp")
    expect(zoomed.locator(".tm-source")).to_contain_text("torch.sqrt(hidden - 100)")
    line(zoomed, "mul").click()
    expect(zoomed.get_by_role("table")).to_have_attribute("aria-busy", "false")
    expect(materialize(zoomed, "output")).to_contain_text("Now in layers_5_mlp_mul_output")

    button(widget, "← Back to the trace").click()
    expect(selected_name(widget)).to_have_text("model.head")
    zoomed = find_the_operator(widget.get_by_label("Selected call"), widget)
    expect(line(zoomed, "linear")).to_be_visible()


def test_zoom_into_a_crash(notebook):
    widget = notebook.widget(
        "%%tracemodel\nmodel = Stack()\nmodel.layers[4].mlp.down.half()\nmodel(batch())"
    )
    zoomed = find_the_operator(widget.locator(".tm-heading"), widget)
    expect(selected_name(zoomed)).to_have_text("linear in model.layers.4.mlp.down")
    expect(zoomed.get_by_role("treeitem", selected=True)).to_contain_text("raised here")


def test_recompute_and_what_cannot_run_again(notebook):
    widget = notebook.widget(POISONED)
    expect(materialize(widget, "x")).to_contain_text("Recomputed")
    output = notebook.run("layers_5_mlp_x.equal(run['layers.5.norm'].replay())")
    expect(output).to_contain_text("True")

    notebook.run("run.close()")
    button(widget.locator(".tm-heading"), "Find the operator").click()
    expect(widget.locator(".tm-heading output")).to_contain_text("closed")


def test_the_program_is_shown_and_copied(notebook):
    widget = notebook.widget(POISONED)
    button(widget, "Program").click()
    expect(widget.locator("pre")).to_contain_text("aten.sqrt")
    button(widget, "Copy source").click()
    expect(widget).to_contain_text("Copied")
    source = notebook.page.evaluate("navigator.clipboard.readText()")
    expect(notebook.run(f"run['layers.5.mlp'].program().source == {source!r}")).to_contain_text(
        "True"
    )


def test_save_and_browse_what_was_saved(notebook, tmp_path):
    (tmp_path / "notes.txt").touch()
    widget = notebook.widget(THREE_STEPS)
    button(widget, "Save").click()
    form = widget.get_by_label("Save the trace")
    expect(form.get_by_label("Folder")).to_have_value("trace")
    form.get_by_label("Folder").fill(str(tmp_path))
    form.get_by_label("Folder").press("Enter")
    expect(form).to_contain_text("it is not empty and is not a trace")
    form.get_by_label("Folder").fill(str(tmp_path / "run"))
    button(form, "Save here").click()

    loaded = notebook.widget(f"loaded = {form.locator('code').inner_text()}; loaded")
    expect(materialize(loaded, "x")).to_contain_text("Now in")
    expect(button(loaded, "Program")).to_have_count(0)
    button(form, "Save here").click()
    expect(form).to_contain_text("already holds a trace")
    button(form, "Replace").click()
    expect(form).to_contain_text("Saved.")


def click_twice(widget, form, settled):
    """A double click whose second half comes after the kernel's answer."""
    button(form, "Save here").hover()
    for count in (1, 2):
        widget.page.mouse.down(click_count=count)
        widget.page.mouse.up(click_count=count)
        expect(form).to_contain_text(settled)


def hold_enter(widget, form, settled):
    for _ in range(4):
        widget.page.keyboard.down("Enter")
        expect(form).to_contain_text(settled)
    widget.page.keyboard.up("Enter")


def hold_enter_on_the_button(widget, form, settled):
    button(form, "Save here").focus()
    hold_enter(widget, form, settled)


def press_enter_twice(widget, form, settled):
    for _ in range(2):
        widget.page.keyboard.press("Enter")
        expect(form).to_contain_text(settled)


def test_only_a_click_of_its_own_replaces_a_trace(notebook, tmp_path):
    notebook.run(f"%%tracemodel --quiet --save {tmp_path / 'old'}\nnamed('earlier')(batch());")
    widget = notebook.widget(THREE_STEPS)
    button(widget, "Save").click()
    form = widget.get_by_label("Save the trace")
    for gesture in (click_twice, hold_enter, hold_enter_on_the_button, press_enter_twice):
        form.get_by_label("Folder").fill("")
        form.get_by_label("Folder").fill(str(tmp_path / "old"))
        gesture(widget, form, "already holds a trace")
        notebook.run("pass")
        expect(button(form, "Replace")).to_be_visible()
        assert "earlier" in tracemodel.load(tmp_path / "old"), gesture.__name__

    button(form, "Replace").press("Enter")
    expect(form).to_contain_text("Saved.")
    assert "head" in tracemodel.load(tmp_path / "old")

    for gesture in (click_twice, hold_enter):
        form.get_by_label("Folder").fill(str(tmp_path / gesture.__name__))
        gesture(widget, form, "Saved.")


def test_checks_and_a_patch(notebook):
    widget = notebook.widget(
        "%%tracemodel run\nmodel = Stack(2)\nmodel.layers[1].norm = torch.nn.Softmax(0)\n"
        "donor = batch()\nmodel(donor);"
    )
    button(widget, "Checks").click()
    widget.get_by_role("menuitem", name="All that apply").press("Enter")
    results = widget.get_by_label("Results of the checks")
    expect(results).to_contain_text("1 failed · 2 passed · 2 skipped")
    button(results, "Show").click()
    expect(selected_name(widget)).to_have_text("model.layers.1.norm")

    button(widget, "Patch").click()
    panel = widget.get_by_label("Patch", exact=True)
    panel.get_by_label("Part").select_option(label="one channel")
    panel.get_by_label("Replacement").select_option("donor")
    panel.get_by_label("Index").fill("3")
    button(panel, "Run").click()
    expect(panel.get_by_role("listitem")).to_have_count(4)
    expect(panel).to_contain_text("The output of model changes by")
    layers = panel.get_by_role("listitem").get_by_role("button")
    layers.first.press("ArrowDown")
    expect(layers.nth(1)).to_be_focused()
    expect(panel.locator("li [tabindex='0']")).to_have_count(1)
    button(panel, "Keep the trace").click()
    expect(panel).to_contain_text("Now in patched")
    is_equal = "patched['layers.1.norm'].output.materialize().eq(donor).all(0).all(0).nonzero()"
    expect(notebook.run(is_equal)).to_contain_text("tensor([[3]])")
    panel.get_by_label("Index").fill("2")
    expect(panel.get_by_role("listitem")).to_have_count(0)
