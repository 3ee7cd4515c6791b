"""Attention, caches, sources and costs in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.browser.gestures import THREE_STEPS, button, line, selected_name

pytestmark = pytest.mark.xdist_group("browser")

DECODING = """%%tracemodel run
model, memory = Attender(), Memory()
with torch.no_grad():
    for token in batch().split(1, 1): model(token, memory)"""


def test_the_attention_the_cache_and_the_source_of_a_call(notebook):
    widget = notebook.widget(DECODING)
    expect(button(widget, "Attention")).to_have_count(0)
    line(widget, "layers.2").click()
    button(widget.get_by_label("Tensors of the call"), "layers.1").click()
    expect(selected_name(widget)).to_have_text("model.layers.1")

    button(widget, "Cache").click()
    rows = widget.get_by_label("Cache of the call").locator("tbody tr")
    expect(rows).to_contain_text(["memory.keys.1f32[2, 2, 0, 4]", "memory.keys.0f32[2, 2, 1, 4]"])
    button(widget, "Next step").click()
    expect(rows.first).to_contain_text("f32[2, 2, 1, 4]")
    for tab in ("All tensors", "Layers"):
        widget.get_by_role("tab", name=tab).click()
    expect(button(widget, "Cache")).to_have_attribute("aria-pressed", "true")
    expect(rows.first).to_contain_text("f32[2, 2, 1, 4]")
    button(rows.first, "Materialize").click()
    panel = widget.get_by_label("Materialized tensor")
    expect(panel).to_contain_text("run['layers.1', 1].cache['memory.keys.1']")

    button(widget, "Attention").click()
    expect(panel).to_contain_text("Now in layers_1_attention")
    expect(panel).to_contain_text("head")
    expect(panel.locator("canvas").first).to_be_visible()
    output = notebook.run(
        "keys = memory.keys[1][:, :, :2]\n"
        "weights = (keys[:, :, 1:] @ keys.mT / 2).softmax(-1)\n"
        "print(weights.allclose(layers_1_attention),"
        "layers_1_memory_keys_1.equal(keys[:, :, :1]))\n"
        "model.layers[0].project.bias.data += 1"
    )
    expect(output).to_contain_text("True True")
    button(widget, "Attention").click()
    expect(panel).to_contain_text("The step no longer runs as it was recorded")
    button(widget, "Next step").click()
    expect(widget.get_by_label("Selected call")).to_contain_text("no longer runs")


def test_the_cost_tab(notebook):
    widget = notebook.widget(THREE_STEPS)
    widget.get_by_role("tab", name="Cost").click()
    # Each of eight blocks has two products of 10 x 8 x 16, and the head one of 10 x 8 x 3.
    expect(widget).to_contain_text("41.4 k FLOPs · 2.4 k parameters")
    table = widget.get_by_label("Cost of each module")
    paths = table.locator("td.tm-column-path")
    expect(paths).to_have_text(["model", "layers.0–7", "norm", "mlp", "up", "down", "head"])
    button(table, "parameters").click()
    widget.get_by_label("Filter").fill("linear")
    expect(paths).to_contain_text(["layers.0–7.mlp.up", "layers.0–7.mlp.down", "model.head"])
    widget.get_by_label("all layers").check()
    button(widget, "DataFrame").click()
    expect(widget).to_contain_text("42 rows now in cost_df")
    button(table, "model.layers.3.mlp.up").click()
    expect(selected_name(widget)).to_have_text("model.layers.3.mlp.up")
