"""One JupyterLab, one Chromium and one kernel for all the browser tests."""

from __future__ import annotations

from collections.abc import Iterator

import pytest
from playwright.sync_api import BrowserContext, expect, sync_playwright

from tests.browser.lab import PATIENCE_SECONDS, Notebook, jupyterlab, launch_chromium

SET_UP = """\
%load_ext tracemodel
import torch, tracemodel
from tests.browser.models import *
torch.set_num_threads(1)"""


# Not for the whole session: Playwright runs an event loop, which would break tests of `await`.
@pytest.fixture(scope="package")
def context() -> Iterator[BrowserContext]:
    expect.set_options(timeout=PATIENCE_SECONDS * 250)
    with sync_playwright() as playwright:
        yield launch_chromium(playwright).new_context(
            viewport={"width": 1500, "height": 1200},
            permissions=["clipboard-read", "clipboard-write"],
        )


@pytest.fixture(scope="package")
def shared_notebook(
    context: BrowserContext, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Notebook]:
    with jupyterlab(tmp_path_factory.mktemp("lab")) as server:
        yield Notebook(context.new_page(), server, "tests.ipynb")


@pytest.fixture
def notebook(shared_notebook: Notebook) -> Iterator[Notebook]:
    """The notebook with no cell but the set-up. An error on the page fails the test."""
    errors: list[Exception] = []

    def note(error: Exception) -> None:
        errors.append(error)

    shared_notebook.page.on("pageerror", note)
    shared_notebook.clear()
    expect(shared_notebook.run(f"{SET_UP}\nprint('ready')")).to_contain_text("ready")
    yield shared_notebook
    shared_notebook.page.remove_listener("pageerror", note)
    assert not errors
