"""What can be read from a tensor's picture, in a real JupyterLab."""

import re

import pytest
from playwright.sync_api import expect

from tests.browser.gestures import button, hover, identity_of, line, materialize

pytestmark = pytest.mark.xdist_group("browser")

MASKED = [0x8F, 0x8A, 0x7A]


def pixel(canvas, across, down):
    script = """(canvas, [x, y]) => [...canvas.getContext("2d")
        .getImageData(x * canvas.width, y * canvas.height, 1, 1).data].slice(0, 3)"""
    return canvas.evaluate(script, [across, down])


def ticks(within, side, part="i"):
    return within.locator(f".tm-{side}-ticks {part}")


def maps(panel):
    return panel.locator(".tm-map-grid button")


def test_the_hot_channel_is_found_opened_and_read_by_keyboard(notebook, tmp_path):
    expression = "torch.ones(1, 512, 6, 12); given[0, 301, 4, 9] = -7; given[0, 17, 0, 0] = 3"
    panel = materialize(notebook.widget(identity_of(expression)), "output")
    expect(maps(panel)).to_have_count(64)
    expect(maps(panel).first).to_have_accessible_name("Open channel 301, largest -7")
    # On one scale, a 1 has the same colour beside a -7, beside a 3 and by itself.
    ones = [pixel(maps(panel).nth(n).locator("canvas"), 0.3, 0.3) for n in range(3)]
    assert ones[0] == ones[1] == ones[2] != pixel(maps(panel).nth(1).locator("canvas"), 0, 0)
    expect(panel.locator(".tm-value-tick")).to_contain_text(["-6", "0"])
    expect(panel.locator(".tm-count-tick")).to_contain_text(["1", "100"])
    expect(panel.get_by_label("Largest channels").locator("th")).to_contain_text(["301", "17"])
    panel.get_by_label("largest first").uncheck()
    button(panel, "Next maps").click()
    expect(maps(panel).first).to_have_accessible_name("Open channel 64, largest 1")

    keyboard, canvas = notebook.page.keyboard, panel.locator("canvas")
    readout = panel.locator(".tm-readout")
    maps(panel).first.press("ArrowRight")
    keyboard.press("Enter")
    expect(readout).to_have_text("[0, 65, 0:6, 0:12]")
    expect(canvas).to_be_focused()
    box = canvas.bounding_box()
    assert box["width"] == pytest.approx(2 * box["height"], abs=1)
    expect(ticks(panel, "row")).to_have_text([*map(str, range(6))])
    expect(ticks(panel, "column")).to_have_text([*map(str, range(12))])
    for key in ("ArrowDown", "ArrowDown", "End", "ArrowLeft"):
        keyboard.press(key)
    expect(readout).to_have_text("[0, 65, 1, 10] = 1")
    button(panel, "[0, 301, 4, 9]").click()
    expect(readout).to_have_text("[0, 301, 4, 9] = -7")
    button(panel, "Show channel 17").click()
    expect(readout).to_have_text("[0, 17, 0, 0] = 3")

    gate = tmp_path / "gate"
    notebook.run(
        "import os, time\n"
        "def held(answer=run.widget()._service.tile, **given):\n"
        f"    while not os.path.exists({str(gate)!r}): time.sleep(0.05)\n"
        "    return answer(**given)\n"
        "run.widget()._service.tile = held"
    )
    try:
        button(panel, "Next axis 1").click()
        waiting = panel.get_by_text("Waiting for the kernel")
        expect(waiting).to_be_in_viewport()
        expect(panel.locator(".tm-pending")).to_have_css("opacity", "1")
        expect(readout).to_have_text("[0, 17, 0, 0] = 3")
    finally:
        gate.touch()
    expect(readout).to_have_text("[0, 18, 0, 0] = 1")
    expect(waiting).to_have_count(0)
    button(panel, "All 512").click()
    expect(maps(panel).first).to_have_accessible_name("Open channel 64, largest 1")


@pytest.mark.parametrize("channels", [6, 16, 30])
def test_no_map_has_its_largest_value_cut_off(notebook, channels):
    expression = f"torch.full((1, {channels}, 8, 8), -5.67)"
    panel = materialize(notebook.widget(identity_of(expression)), "output")
    peaks = panel.locator(".tm-map-label span")
    expect(peaks).to_contain_text(["-5.67"] * channels)
    assert not peaks.evaluate_all("all => all.some(one => one.scrollWidth > one.clientWidth)")


def test_an_image_is_in_colour_and_zero_follows_the_theme(notebook):
    expression = "torch.zeros(1, 3, 16, 16); given[0, 0, :8] = 1; given[0, 2, :, 8:] = 1"
    panel = materialize(notebook.widget(identity_of(expression)), "output")
    canvas = panel.locator("canvas")
    expect(hover(panel, 0.99, 0.01)).to_have_text("[0, :, 0, 15] = 1, 0, 1")
    corners = [pixel(canvas, *corner) for corner in ((0.1, 0.1), (0.9, 0.1), (0.9, 0.9))]
    assert corners == [[255, 0, 0], [255, 0, 255], [0, 0, 255]]
    panel.get_by_label("in colour").uncheck()
    expect(maps(panel)).to_have_count(3)
    green = maps(panel).nth(1).locator("canvas")
    assert min(pixel(green, 0.5, 0.5)) > 240
    try:
        notebook.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(panel.locator(".tm-legend i")).to_have_attribute("style", re.compile("23, 24, 28"))
        assert max(pixel(green, 0.5, 0.5)) < 40
    finally:
        notebook.command("apputils:change-theme", theme="JupyterLab Light")
        expect(notebook.page.locator("body")).to_have_attribute("data-jp-theme-light", "true")
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)


def test_tokens_label_steps_heads_masks_and_logits_and_stay_text(notebook):
    notebook.run("model = Writer()")
    widget = notebook.widget(
        "%%tracemodel --tokenizer WORDS\nmodel.generate(torch.tensor([[0, 1, 2]]), 3);"
    )
    steps = widget.get_by_label("What each step read")
    expect(steps.locator("bdi")).to_have_text(["<img src=x> cat sat", "on", "the", "mat"])
    # In this step there are as many tokens as heads.
    button(steps, "Step 1: on").click()
    expect(widget.get_by_role("spinbutton", name="step")).to_have_value("1")
    expect(widget.get_by_role("table")).to_contain_text("[1, 4]")
    text = ["<img src=x>", "cat", "sat", "on"]
    panel = materialize(widget, "ids")
    expect(panel.locator(".tm-token")).to_have_text(text)
    materialize(widget, "output")
    last = panel.get_by_label("Top tokens").get_by_role("row").last
    expect(last.locator("th, td").nth(0)).to_have_text("on 3")
    expect(last.locator("th, td").nth(1)).to_have_text("the 89%")

    line(widget, "attn").click()
    line(widget, "softmax").click()
    expect(widget.get_by_role("table").first).to_contain_text("[1, 4, 4, 4]")
    materialize(widget, "input")
    expect(maps(panel).locator("b")).to_have_text([f"head {head}" for head in range(4)])
    for side in ("row", "column"):
        expect(ticks(maps(panel).first, side, "bdi")).to_have_text(text)
    expect(panel).to_contain_text("24 masked (-3.4e38)")
    expect(panel.locator(".tm-legend")).not_to_contain_text("e38")
    maps(panel).first.click()
    expect(maps(panel)).to_have_count(0)
    expect(hover(panel, 0.99, 0.3)).to_have_text(
        "[0, 0, 1, 3] = -3.4028235e+38 · masked · “ cat” → “ on”"
    )
    assert pixel(panel.locator("canvas"), 0.99, 0.3) == MASKED
    expect(widget.locator("img")).to_have_count(0)


def test_one_hover_reads_one_element_in_all_three_maps(notebook):
    # In the first cell, the reference's largest element is not the one that differs.
    notebook.run(identity_of("torch.ones(900, 900); given[0, 0] = 9", "--quiet") + "\nref = run")
    expression = "given.clone(); given[1, 2] = 1.5"
    notebook.run(identity_of(expression, "--quiet"))
    widget = notebook.widget("tracemodel.compare(ref, run)")
    button(widget, "Heatmaps").last.click()
    panel = widget.get_by_label("Heatmaps")
    canvas = panel.locator("canvas").first
    expect(canvas).to_have_attribute("aria-busy", "false")
    expected = ["[1, 2] = 1", "[1, 2] = 1.5", "[1, 2] = 0.5"]
    canvas.hover(position={"x": 0.2, "y": 0.2})
    expect(panel.locator(".tm-readout")).to_have_text(expected)
    canvas.press("End")
    canvas.press("Home")
    expect(panel.locator(".tm-readout")).to_have_text(expected)
