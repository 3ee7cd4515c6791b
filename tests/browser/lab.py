"""A private JupyterLab server, and a notebook in it that a test drives through Chromium."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from playwright.sync_api import Browser, Locator, Page, Playwright

PATIENCE_SECONDS = 120

_REPOSITORY = Path(__file__).parents[2]
_KERNEL = {"name": "python3", "display_name": "Python 3", "language": "python"}
_SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    # The default of JupyterLab 4.4 to 4.6: a click reaches the kernel while a cell runs.
    "apputils-extension/kernels-settings": {"commsOverSubshells": "perCommTarget"},
    # A cursor that blinks has the page painted again and again.
    "codemirror-extension/plugin": {"defaultConfig": {"cursorBlinkRate": 0}},
    "notebook-extension/tracker": {"windowingMode": "none", "scrollPastEnd": False},
}
_PAGE_CONFIG = {"buildCheck": False, "disabledExtensions": {"ipyparallel-labextension": True}}
"""Both keep the server busy, and have nothing to do with widgets."""
_QUIET_CHROMIUM = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]
_PANEL = "window.jupyterapp.shell.currentWidget"


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    notebooks: Path


@contextmanager
def jupyterlab(folder: Path) -> Iterator[Server]:
    notebooks, token = folder / "notebooks", secrets.token_hex(16)
    notebooks.mkdir()
    _write_settings(folder)
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={notebooks}"),
        *("--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--ServerApp.jpserver_extensions=ipyparallel=False",
    ]
    with (folder / "server.log").open("w") as log:
        environment = {**_environment(folder), "JUPYTER_TOKEN": token}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        yield Server(_url_of(process, folder), token, notebooks)
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


def launch_chromium(playwright: Playwright) -> Browser:
    """The Chromium on PATH, or else Playwright's own."""
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    return playwright.chromium.launch(executable_path=next(found, None), args=_QUIET_CHROMIUM)


class Notebook:
    def __init__(self, page: Page, server: Server, name: str) -> None:
        self.page, self.server = page, server
        content = {"cells": [], "metadata": {"kernelspec": _KERNEL}, "nbformat": 4}
        (server.notebooks / name).write_text(json.dumps({**content, "nbformat_minor": 5}))
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        page.goto(f"{server.url}lab/tree/{name}?token={server.token}")
        self.wait_for_kernel()

    def wait_for_kernel(self) -> None:
        status = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status"
        self.page.wait_for_function(f"{status} === 'idle'")

    def wait_for_file(self, file: Path) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not file.exists():
            assert time.monotonic() < deadline, f"The kernel never made {file}."
            self.page.wait_for_timeout(20)

    def command(self, name: str, **arguments: object) -> None:
        script = "async ([name, given]) => { await jupyterapp.commands.execute(name, given) }"
        self.page.evaluate(script, [name, arguments])

    def on_panel(self, script: str) -> None:
        """Run JavaScript in which `panel` is the notebook's panel."""
        self.page.evaluate(f"async () => {{ const panel = {_PANEL}; {script} }}")

    def run(self, source: str, wait: bool = True) -> Locator:
        """Run `source` in a new last cell, and give that cell's output area."""
        self.on_panel(
            f"""const cells = panel.model.sharedModel;
            cells.addCell({{cell_type: "code", source: {json.dumps(source)},
                           metadata: {{trusted: true}}}});"""
        )
        return self.run_again(self.page.evaluate(f"{_PANEL}.model.cells.length") - 1, wait)

    def run_again(self, cell: int, wait: bool = True) -> Locator:
        self.on_panel(f"panel.content.deselectAll(); panel.content.activeCellIndex = {cell};")
        self.on_panel(f"{'await' if wait else ''} jupyterapp.commands.execute('notebook:run-cell')")
        return self.page.locator(".jp-Notebook .jp-Cell").nth(cell).locator(".jp-OutputArea")

    def widget(self, source: str) -> Locator:
        """Run `source`, and give the widget that it shows."""
        output = self.run(source)
        widget = output.locator(".tracemodel")
        try:
            widget.locator(".tm-verdict").wait_for(timeout=PATIENCE_SECONDS * 250)
        except Exception as error:
            raise AssertionError(f"No widget appeared:\n{output.inner_text()}") from error
        return widget

    def clear(self) -> None:
        """Delete every cell but the first, which is empty."""
        self.on_panel("panel.model.sharedModel.deleteCellRange(1, panel.model.cells.length)")


def _environment(folder: Path) -> dict[str, str]:
    private = {
        "JUPYTER_CONFIG_DIR": "config",
        "JUPYTER_DATA_DIR": "data",
        "JUPYTER_RUNTIME_DIR": "runtime",
        "JUPYTERLAB_SETTINGS_DIR": "settings",
        "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
        "IPYTHONDIR": "ipython",
    }
    earlier = filter(None, [os.environ.get("PYTHONPATH")])
    return {
        **os.environ,
        **{name: str(folder / inner) for name, inner in private.items()},
        "PYTHONPATH": os.pathsep.join([*earlier, str(_REPOSITORY), str(_REPOSITORY / "nbext")]),
    }


def _write_settings(folder: Path) -> None:
    files = {f"settings/@jupyterlab/{key}.jupyterlab-settings": _SETTINGS[key] for key in _SETTINGS}
    for name, settings in {**files, "config/labconfig/page_config.json": _PAGE_CONFIG}.items():
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(settings))


def _url_of(process: subprocess.Popen[bytes], folder: Path) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for file in (folder / "runtime").glob("jpserver-*.json"):
            if (text := file.read_text()).endswith("}"):
                return str(json.loads(text)["url"])
        time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / 'server.log').read_text()}")
