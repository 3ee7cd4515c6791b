"""Sending a widget the requests that its front end would, without a browser."""

import json

from IPython.utils.capture import capture_output

import tracemodel
from tracemodel.services import protocol


class Refused(Exception):
    pass


def ask(widget, request, scope=None, **parameters):
    replies = []
    widget.send = lambda content, buffers=(): replies.append((content, buffers))
    message = {"id": "1", "request": request, "parameters": parameters, "scope": scope or {}}
    widget._handle_custom_msg(json.loads(json.dumps(message)), [])
    ((content, buffers),) = (reply for reply in replies if "counts" not in reply[0])
    if "error" in content:
        raise Refused(content["error"])
    return {**content["result"], "buffers": buffers}


def fetch(widget, request, **parameters):
    ticket, chunks = ask(widget, request, **parameters)["ticket"], []
    while not (reply := ask(widget, "chunk", ticket=ticket))["done"]:
        chunks += reply["buffers"]
    assert max(map(len, chunks)) <= protocol.CHUNK_BYTES
    return b"".join(chunks)


def every_row(widget, request, **parameters):
    rows, page = [], 0
    while more := ask(widget, request, page=page, **parameters)["rows"]:
        rows, page = rows + more, page + 1
    return rows


def traced(model, *inputs, **options):
    with tracemodel.trace(**options) as run:
        for one in inputs:
            model(one)
    return run


def static_copy(shell, shown):
    """The HTML that a kernel publishes beside the widget."""
    shell.kernel = object()
    with capture_output() as captured:
        shown._ipython_display_()
    return captured.outputs[-1].data["text/html"]
