"""The comparison and the ranks, in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.browser.gestures import button, hover, line, selected_name

pytestmark = pytest.mark.xdist_group("browser")


def test_against_shows_the_first_divergence_and_its_heatmaps(notebook):
    notebook.run("%%tracemodel ref --quiet\nmodel = Stack()\nfor n in (1, 2): model(batch() * n)")
    notebook.run("port = Stack(); port.layers[5].mlp.down.bias.data[7] = torch.nan")
    output = notebook.run("%%tracemodel --against ref\nfor n in (1, 2): port(batch() * n)")
    widget = output.locator(".tracemodel").last
    expect(widget.locator(".tm-verdict")).to_contain_text("differ in model.layers.5.mlp.down")
    expect(output.locator(".tracemodel-static").last).to_be_hidden()
    expect(widget.get_by_role("treeitem", selected=True)).to_contain_text("first divergence")
    expect(line(widget, "layers.0–4")).to_contain_text("5 agree")

    expect(widget.get_by_label("Selected pair")).to_contain_text("not have the same NaN and Inf")

    button(widget, "Heatmaps").last.click()
    maps = widget.get_by_label("Heatmaps")
    difference = maps.get_by_label("candidate − reference")
    expect(hover(difference, 0.01, 0.01)).to_have_text("[0, 0, 0] = 0")
    expect(hover(difference, 0.99, 0.99)).to_have_text("[0, 4, 7] = NaN")
    expect(maps.get_by_label("candidate", exact=True)).to_contain_text("[0, 4, 7] = NaN")

    button(widget, "Next step").click()
    chart = widget.get_by_role("slider", name="Relative error by depth")
    expect(widget.get_by_role("spinbutton", name="step")).to_have_value("1")
    chart.click(position={"x": 40, "y": 20})
    expect(widget.get_by_label("Selected pair")).to_contain_text("port.layers.0.norm")
    expect(widget.get_by_role("table")).to_contain_text("identical")

    widget.get_by_role("tab", name="Sensitivity").click()
    button(widget, "Rank the layers").click()
    worst = widget.get_by_role("table", name="Sensitivity").get_by_role("row").nth(1)
    expect(worst).to_contain_text("Inf")
    button(worst, "model.layers.5.mlp.down").click()
    expect(widget.get_by_role("treeitem", selected=True)).to_contain_text("first divergence")


def test_summaries_are_labelled_and_unpaired_calls_listed(notebook):
    notebook.run("%%tracemodel ref --quiet --keep none\nmodel = Stack()\nmodel(batch());")
    notebook.run(
        "%%tracemodel run --quiet --keep none\nport = Stack()\nport.head.bias.data += 1\n"
        "port.layers.append(torch.nn.Identity())\nport(batch());"
    )
    widget = notebook.widget("tracemodel.compare(ref, run)")
    expect(widget.get_by_role("table")).to_contain_text("differs by summary")
    button(widget, "Heatmaps").last.click()
    expect(widget.get_by_role("alert")).to_contain_text("unavailable")
    widget.get_by_role("tab", name="Unpaired (1)").click()
    expect(widget.get_by_role("table")).to_contain_text("port.layers.8")


def test_ranks(notebook, tmp_path):
    notebook.run(f"save_ranks({str(tmp_path)!r}, 5, odd=3, missing=2)")
    widget = notebook.widget(f"run = tracemodel.load({str(tmp_path)!r}); run")
    rank = widget.get_by_role("spinbutton", name="rank")
    expect(rank).to_have_value("3")
    expect(widget).to_contain_text("Rank 2 is left out")
    button(widget, "Previous rank").click()
    expect(rank).to_have_value("1")
    expect(selected_name(widget)).to_have_text("model.layers.1.mlp")
    expect(widget.get_by_role("treeitem", selected=True)).not_to_contain_text("NaN")
    output = notebook.run("run.on_rank(run.widget().rank).calls[run.widget().selected]")
    expect(output).to_contain_text("model.layers.1.mlp (")

    rank.fill("2")
    rank.press("Enter")
    expect(widget.get_by_role("alert")).to_contain_text("Rank 2 is left out")
    expect(rank).to_have_value("1")

    widget.get_by_role("tab", name="Across ranks").click()
    expect(widget.get_by_label("Tensors across ranks")).to_contain_text("differ on rank 3")
    button(widget, "Go to rank 4").click()
    expect(rank).to_have_value("4")
    expect(widget.get_by_label("Each rank's values")).to_contain_text("4 shown")
    button(widget, "Show").click()
    expect(widget.get_by_role("treeitem", selected=True)).to_contain_text("cause")

    notebook.run("run.widget().rank, run.widget().selected = 0, run.on_rank(0)['head'].id")
    expect(rank).to_have_value("0")
    expect(widget.get_by_role("treeitem", selected=True)).to_contain_text("head")
