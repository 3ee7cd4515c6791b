"""Finding things in a widget, and doing what a user does with them."""

from playwright.sync_api import expect

THREE_STEPS = "%%tracemodel run\nmodel = Stack()\nfor scale in (1, 2, 3): model(batch() * scale)"
HOSTILE = "<img src=x>"


def line(widget, label):
    exact = widget.page.locator(".tm-label").get_by_text(label, exact=True)
    return widget.get_by_role("treeitem").filter(has=exact)


def button(widget, name):
    return widget.get_by_role("button", name=name, exact=True)


def selected_name(widget):
    return widget.get_by_label("Selected call").locator("strong")


def materialize(widget, name):
    cell = widget.page.locator(".tm-column-name").get_by_text(name, exact=True)
    widget.get_by_role("row").filter(has=cell).first.get_by_text("Materialize").click()
    return widget.get_by_label("Materialized tensor")


def hover(panel, across, down):
    canvas = panel.locator("canvas")
    expect(canvas).to_have_attribute("aria-busy", "false")
    box = canvas.bounding_box()
    canvas.hover(position={"x": box["width"] * across, "y": box["height"] * down})
    return panel.locator(".tm-readout")


def downloaded(widget, name):
    with widget.page.expect_download() as download:
        button(widget, name).click()
    return download.value.path()


def identity_of(expression, flags=""):
    return f"%%tracemodel run {flags}\ngiven = {expression}\ntorch.nn.Identity()(given);"
