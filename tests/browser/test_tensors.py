"""Materializing, drawing and downloading a tensor in a real JupyterLab."""

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load_file

from tests.browser.gestures import (
    THREE_STEPS,
    button,
    downloaded,
    hover,
    identity_of,
    materialize,
)
from tests.browser.models import batch

pytestmark = pytest.mark.xdist_group("browser")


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


def test_numbers_are_rounded_as_in_text_and_an_axis_claims_only_what_is_drawn(notebook):
    widget = notebook.widget(identity_of("torch.tensor([2.125, 20810.5])"))
    expect(widget.locator("td.tm-column-min").first).to_have_text(f"{2.125:.3g}")
    expect(widget.locator("td.tm-column-max").first).to_have_text(f"{20810.5:.0f}")
    expect(widget.locator(".tm-plot text")).to_have_text(["1e4", "1e5"])
    widget = notebook.widget(identity_of("torch.tensor([torch.nan])"))
    expect(widget.locator(".tm-plot .tm-bar-bad")).to_have_count(1)
    expect(widget.locator(".tm-plot text")).to_have_count(0)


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
