"""Stands in for the browser: shows a trace as a kernel does, and sends the widget's requests."""

import importlib
import json
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from IPython.display import display
from IPython.utils.capture import capture_output
from traitlets.config import Config

from tests.benchmarks.meters import seconds_of
from tracemodel import Trace


def start_shell() -> InteractiveShell:
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.kernel = object()
    return shell


def import_seconds() -> float:
    """What only the first trace that a kernel shows has to wait for."""
    names = "tracemodel.notebook.display", "tracemodel.notebook.widget"
    return seconds_of(lambda: [importlib.import_module(name) for name in names])


def show(trace: Trace) -> None:
    """The verdict, the widget's first screen and the static copy."""
    with capture_output() as captured:
        display(trace)
    if not any("application/vnd.jupyter.widget-view+json" in one.data for one in captured.outputs):
        raise RuntimeError(f"No widget was shown. {captured.stderr}")


def state_bytes(widget: Any) -> int:
    """Without the script and the styles, which are the same for every trace."""
    state = {name: one for name, one in widget.get_state().items() if name not in ("_esm", "_css")}
    return len(json.dumps(state))


def ask(widget: Any, request: str, **parameters: Any) -> dict[str, Any]:
    replies = []
    widget.send = lambda content, buffers=(): replies.append(json.loads(json.dumps(content)))
    widget._handle_custom_msg({"id": "1", "request": request, "parameters": parameters}, [])
    if "error" in replies[0]:
        raise RuntimeError(replies[0]["error"])
    return replies[0]["result"]


def gestures(widget: Any, last_step: int) -> dict[str, float]:
    """The seconds for all the requests behind each gesture, the first time it is made."""
    view, selected = (widget._screen["place"][name] for name in ("view", "selected"))

    def rows(request: str, **parameters: Any) -> list[dict[str, Any]]:
        found = ask(widget, request, page=0, **parameters)["rows"]
        if not found:
            raise RuntimeError(f"The request {request!r} found no rows")
        return found

    def step() -> None:
        place = ask(widget, "step", view=view, selected=selected, step=last_step)
        rows("tree", view=place["view"])
        ask(widget, "call", call=place["selected"])
        rows("tensors", listing={"call": place["selected"]})
        ask(widget, "magnitudes", step=last_step)

    closed = [row for row in rows("tree", view=view) if row["expandable"] and not row["expanded"]]
    expanded = {
        name: [*view[name], *(row["call"] for row in closed if row["kind"] == kind)]
        for name, kind in (("open", "module"), ("unfolded", "fold"))
    }
    return {
        "expand": seconds_of(lambda: rows("tree", view=view | expanded)),
        "filter_tree": seconds_of(lambda: rows("tree", view=view | {"filter": "Linear"})),
        "filter_table": seconds_of(lambda: rows("tensors", listing={"text": "Tanh"})),
        "sort": seconds_of(lambda: rows("tensors", listing={"sort": "std", "descending": True})),
        "sort_text": seconds_of(lambda: rows("tensors", listing={"sort": "path"})),
        "step": seconds_of(step),
    }
