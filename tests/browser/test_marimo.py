"""The widgets in a real marimo, which has no IPython shell."""

import os
import socket
import subprocess
import sys
import time

import pytest
from playwright.sync_api import expect
from safetensors.torch import load_file

from tests.browser.gestures import button, downloaded, hover, materialize
from tests.browser.lab import PATIENCE_SECONDS
from tests.browser.models import batch

pytestmark = pytest.mark.xdist_group("browser")

APP = """\
import marimo

app = marimo.App(width="full")

@app.cell
def _():
    import gc, marimo as mo, torch, tracemodel
    from tests.browser.models import Stack, batch
    model, scale = Stack(), mo.ui.button(value=1, on_click=lambda n: 2 * n, label="Double")
    with tracemodel.trace() as first:
        model(batch())
    scale
    return

@app.cell
def _():
    with tracemodel.trace() as run:
        model(batch() * scale.value)
    run
    return

@app.cell
def _():
    tracemodel.compare(first, run)
    return

@app.cell
def _():
    gc.collect()
    alive = sum(type(item) is type(run) for item in gc.get_objects())
    mo.md(f"{alive} traces at scale {scale.value}")
    return
"""


@pytest.fixture
def address(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    with socket.create_server(("127.0.0.1", 0)) as free:
        host, port = free.getsockname()
    private = {f"XDG_{kind}_HOME": str(tmp_path) for kind in ("CONFIG", "CACHE", "STATE")}
    path = os.pathsep.join([os.getcwd(), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | private | {"MARIMO_SERVER_SKIP_UPDATE_CHECK": "1", "PYTHONPATH": path}
    command = [sys.executable, "-m", "marimo", "run", "app.py", "--headless", "--no-token"]
    place = [f"--host={host}", f"--port={port}"]
    with subprocess.Popen([*command, *place], cwd=tmp_path, env=variables) as server:
        try:
            while not is_listening(host, port):
                assert server.poll() is None
                time.sleep(0.1)
            yield f"http://{host}:{port}"
        finally:
            server.kill()


def is_listening(host, port):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def test_a_bare_trace_shows_its_widget_which_materializes(context, address):
    errors = []
    with context.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.goto(address)
        page.get_by_text("2 traces at scale 1").wait_for()
        widget, comparison = (page.locator(".tracemodel").nth(n) for n in (0, 1))
        expect(comparison.locator(".tm-verdict")).to_contain_text("agree bit for bit")

        button(page, "Double").click()
        # The earlier widgets have let go of their trace.
        page.get_by_text("2 traces at scale 2").wait_for()
        expect(comparison.locator(".tm-verdict")).to_contain_text("differ")

        panel, given = materialize(widget, "x"), batch() * 2
        expect(hover(panel, 0.99, 0.99)).to_contain_text("4, 7] = ")
        expect(panel.locator(".tm-code")).to_have_text("run[''].inputs['x'].materialize()")
        expect(panel).not_to_contain_text("Now in")
        assert load_file(downloaded(panel, "Download .safetensors"))["model_x"].equal(given)
        button(widget, "DataFrame").click()
        expect(widget).to_contain_text("Call the trace's to_dataframe() in a cell")
    assert not errors
