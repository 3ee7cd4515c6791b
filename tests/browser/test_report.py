"""A report in a browser that has no network. The live widget is the oracle for what it shows."""

import re

import pytest
import torch
from playwright.sync_api import expect

import tracemodel
from tests.browser import models
from tests.browser.gestures import button, downloaded, hover, line, selected_name

pytestmark = pytest.mark.xdist_group("browser")

HOSTILE = "</script><img src=x onerror=alert(1)><!--"
READABLE = (
    "[role=treeitem], .tm-call strong, .tm-history figcaption, .tm-count, "
    ".tm-tensors tbody tr:nth-child(-n+12) td:is(.tm-number, .tm-sticky)"
)
POISONED = """%%tracemodel run
model = Stack(12)
model(batch()).sum().backward()
model.layers[5].mlp.poisoned = True
model(batch()), model(batch() * 2);"""


@pytest.fixture
def open_report(context, tmp_path):
    context = context.browser.new_context(offline=True)
    page, unwanted = context.new_page(), []
    page.on("pageerror", lambda error: unwanted.append(error))
    page.on("console", lambda message: unwanted.append(message.text))
    page.on("request", lambda sent: sent.url.startswith("file:") or unwanted.append(sent.url))

    def open_one(subject):
        file = tmp_path / "report.html"
        if isinstance(subject, bytes):
            file.write_bytes(subject)
        else:
            subject.save(file)
        page.goto(file.as_uri())
        return page.locator(".tracemodel")

    yield open_one
    context.close()
    assert not unwanted


def tab(name):
    return lambda widget: widget.get_by_role("tab", name=name).click()


def press(name):
    return lambda widget: button(widget, name).first.click()


def row(label):
    return lambda widget: line(widget, label).first.click()


def typing(text):
    return lambda widget: widget.get_by_label("Filter").fill(text)


def reading(widget):
    expect(widget.locator("[aria-busy=true], .tm-stale")).to_have_count(0)
    return widget.locator(READABLE).all_text_contents()


def test_the_button_gives_a_page_that_browses_as_the_widget_does(notebook, open_report):
    widget = notebook.widget(POISONED)
    report = open_report(downloaded(widget, "Report").read_bytes())
    expect(report.locator(".tm-verdict")).to_contain_text("NaN first appears in model.layers.5.mlp")
    expect(report.get_by_label("Materialized tensor")).to_contain_text("160 NaN")
    for name in ("Find the operator", "Program", "DataFrame", "Save", "Download .safetensors"):
        expect(button(report, name)).to_have_count(0)
    gestures = [
        *(row("layers.6–10"), row("layers.8"), press("Next step"), press("Previous step")),
        *(typing("*.3.mlp.* linear"), row("model.layers.3.mlp.up"), typing(""), press("std")),
        *(lambda shown: shown.get_by_label("all layers").check(), press("Show")),
        *(tab("All tensors"), press("max"), press("path"), typing("grad float32 head")),
    ]
    readings = set()
    for gesture in gestures:
        gesture(widget), gesture(report)
        readings.add(tuple(shown := reading(report)))
        expect(widget.locator(READABLE)).to_have_text(shown)
    assert len(readings) > 10


def test_pictures_are_exact_and_names_stay_text(open_report):
    torch.manual_seed(0)
    small, large = torch.randn(2, 70, 6, 6), torch.randn(4, 700, 500)
    small[1, 66, 2, 3] = large[1, 600, 400] = torch.nan
    with tracemodel.trace() as run:
        models.named(HOSTILE)(small)
    report = open_report(run)
    expect(line(report, HOSTILE)).to_be_visible()
    expect(report.page.locator("img")).to_have_count(0)
    panel = report.get_by_label("Materialized tensor")
    maps = panel.get_by_role("button", name=re.compile("^Open channel"))
    expect(maps.first).to_have_accessible_name("Open channel 66, largest NaN")
    second = int(small[1].abs().amax((1, 2)).argsort(descending=True)[1])
    maps.nth(1).click()
    expect(hover(panel, 0.99, 0.01)).to_have_text(
        f"[1, {second}, 0, 5] = {small.numpy()[1, second, 0, 5]!s}"
    )

    with tracemodel.trace() as run:
        torch.nn.Identity()(large)
    panel = open_report(run).get_by_label("Materialized tensor")
    expect(panel.locator(".tm-readout")).to_contain_text("[1, 0:700, 0:500], each cell showing")
    button(panel, "[1, 600, 400]").click()
    expect(hover(panel, 0.01, 0.01)).to_have_text(f"[1, 596, 395] = {large.numpy()[1, 596, 395]!s}")
    button(panel, "Next axis 0").click()
    expect(panel.get_by_role("alert")).to_contain_text("holds only the first map, [1:2, ")
    panel.get_by_role("button", name=re.compile("^Show channel")).last.click()
    expect(panel.locator("canvas")).to_have_attribute("aria-busy", "false")
    expect(panel.get_by_role("alert")).to_have_count(0)


def test_a_comparison_and_ranks(open_report, tmp_path):
    report = open_report(models.compared())
    expect(line(report, "down")).to_contain_text("first divergence")
    difference = report.get_by_label("candidate − reference")
    expect(hover(difference, 0.45, 0.01)).to_contain_text(re.compile(r"0, 3\] = 0\.2(5|4999)"))
    line(report, "head").click()
    expect(report.get_by_label("Selected pair")).to_contain_text("port.head")
    expect(button(report, "Heatmaps")).to_have_count(0)

    models.save_ranks(tmp_path / "ranks", 4, odd=2, missing=1)
    report = open_report(tracemodel.load(tmp_path / "ranks"))
    expect(line(report, "mlp")).to_contain_text("NaN")
    button(report, "Previous rank").click()
    expect(report.get_by_role("spinbutton", name="rank")).to_have_value("0")
    expect(selected_name(report)).to_have_text("model.layers.1.mlp")
    expect(line(report, "mlp").last).not_to_contain_text("NaN")
    tab("Across ranks")(report)
    expect(report.get_by_label("Each rank's values").locator("tbody tr")).to_have_count(3)


def test_a_long_loop_says_what_was_left_out(open_report, monkeypatch):
    monkeypatch.setattr("tracemodel.report.subjects._MOST_CALLS", 16)
    with tracemodel.trace() as run:
        batches = models.fit(models.regressor(), 170, spoil=(100, 1e4), clips=True)
    report = open_report(run)
    about = report.page.get_by_label("About this report")
    expect(about).to_contain_text("16 of 510 recorded calls")
    expect(about).to_contain_text("iterations 0, 98–101 and 169")
    panel = report.get_by_label("Materialized tensor")
    expect(hover(panel, 0.01, 5.5 / 16)).to_have_text(f"[5, 0] = {batches[100].numpy()[5, 0]!s}")
    button(report, "Previous iteration").dblclick()
    expect(report.get_by_role("tree")).to_contain_text("2 more calls, not in this report")
    button(report, "Previous iteration").click()
    expect(report).to_contain_text("No call of iteration 97 is in this report.")
    tab("Parameters")(report)
    typing("weight")(report)
    expect(report.get_by_label("Parameters").locator("tbody tr")).to_have_count(2)
    expect(report.get_by_label("History of the parameter").locator("svg")).to_have_count(3)
