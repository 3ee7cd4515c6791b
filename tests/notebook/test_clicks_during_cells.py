"""Requests that reach a real kernel while a cell runs: on a subshell, or while the cell awaits."""

import time
from functools import partial

import pytest

from tests.notebook.kernels import HAS_SUBSHELLS, FrontEnd, started_kernel

pytestmark = pytest.mark.skipif(not HAS_SUBSHELLS, reason="this kernel takes one message at a time")

# Without %load_ext, which a widget must not rely on.
SET_UP = """
import asyncio, sys, threading, ipywidgets, tracemodel
from tests.browser.models import *
Gate.path, model, events = None, stateful().eval(), []
with tracemodel.trace(keep="inputs") as run:
    model(batch())
with tracemodel.trace(keep="inputs") as other:
    model(batch())
widget, paired = run.widget(), tracemodel.compare(run, other).widget()
model.register_forward_pre_hook(lambda *_: events.append("model"))

def hold(path):
    Path(path).with_suffix(".reached").touch()
    while not Path(path).exists():
        time.sleep(0.01)

async def linger(path):
    Path(path).with_suffix(".reached").touch()
    while not Path(path).exists():
        await asyncio.sleep(0.01)
"""
SPAN = {"start": 0, "stop": 2, "cells": 2}
TILE = {"index": [0, 0, 0], "rows": {"axis": 0, **SPAN}, "columns": {"axis": 1, **SPAN}}


def reach(gate):
    while not gate.with_suffix(".reached").exists():
        time.sleep(0.01)


@pytest.fixture(scope="module")
def shared_front():
    with started_kernel() as kernel:
        yield FrontEnd(kernel)


@pytest.fixture
def front(shared_front):
    front, kernel = shared_front, shared_front.kernel
    kernel.run(SET_UP)
    front.widget, front.paired = kernel.value("widget.model_id, paired.model_id")
    front.kept, front.dashed = kernel.value("run[''].inputs['input']._slot, run['2'].output._slot")
    front.row = kernel.value("int(paired._subject()._outcome.rows['reference'].argmax())")
    front.ask = partial(front.click, front.widget, subshell=front.comms)
    return front


@pytest.fixture
def gate(tmp_path):
    yield tmp_path / "gate"
    (tmp_path / "gate").touch()


def clicks_that_run_the_model(front, subshell):
    ask, paired = (
        partial(front.click, one, subshell=subshell) for one in (front.widget, front.paired)
    )
    return [
        ask("program", call=0),
        ask("zoom", call=0),
        ask("materialize", slot=front.dashed),
        ask("tile", slot=front.dashed + 1, **TILE),
        ask("safetensors", slot=front.dashed),
        paired("differenceTile", row=front.row - 1, side="reference", **TILE),
        paired("difference", row=front.row),
    ]


@pytest.mark.parametrize("where", ["main", "console", "awaiting", "awaiting without subshells"])
def test_the_model_runs_only_after_the_cell_and_browsing_goes_on(front, gate, where):
    subshell = None if where == "awaiting without subshells" else front.comms
    wait = f"await linger('{gate}')" if "await" in where else f"hold('{gate}')"
    cell = front.start(
        f"{wait}\nevents.append('cell')", front.console if where == "console" else None
    )
    reach(gate)
    tickets = clicks_that_run_the_model(front, subshell)
    for ticket in tickets:
        front.heard(queued=ticket)
    for request, given in (
        ("call", {"call": 1}),
        ("materialize", {"slot": front.kept}),
        ("safetensors", {"slot": front.kept}),
        ("csv", {"listing": {}}),
        ("save", {"folder": str(gate.parent / "saved"), "replace": False}),
    ):
        assert "result" in front.heard(id=front.click(front.widget, request, subshell, **given))

    gate.touch()
    assert front.finish(cell) is None
    assert [front.heard(id=ticket).get("error") for ticket in tickets] == [None] * len(tickets)
    assert front.kernel.value("events[:2]") == ["cell", "model"]


def test_training_ends_as_it_does_without_clicks(front, gate):
    cell = front.start(f"Gate.path = Path('{gate}')\nresult = trained(model)")
    reach(gate)
    tickets = clicks_that_run_the_model(front, front.comms)
    front.heard(queued=tickets[-1])
    gate.touch()
    front.finish(cell)
    for ticket in tickets:
        front.heard(id=ticket)
    assert front.kernel.value("result == trained(stateful())")


@pytest.mark.parametrize(
    ("code", "where"),
    [("pass", "main"), ("await asyncio.sleep(0)", "main"), ("pass", "console")],
)
def test_a_cell_that_starts_meanwhile_waits_for_the_request(front, gate, code, where):
    front.kernel.run(f"Gate.path = Path('{gate}')")
    ticket = front.ask("zoom", call=0)
    reach(gate)
    subshell = front.console if where == "console" else None
    cell = front.start(f"{code}\nevents.append(Gate.path.exists())", subshell)
    # Time for a cell that did not wait to run.
    time.sleep(0.3)
    gate.touch()
    assert "result" in front.heard(id=ticket)
    front.finish(cell)
    assert front.kernel.value("events[-1]") is True


def test_browsing_goes_on_in_the_cell_after_a_request_that_waited(front, gate):
    assert "result" in front.heard(id=front.ask("program", call=0))
    cell = front.start(f"hold('{gate}')")
    reach(gate)
    assert "result" in front.heard(id=front.ask("call", call=0))
    gate.touch()
    front.finish(cell)


@pytest.mark.parametrize("code", ["hold('{}')", "await linger('{}')"])
def test_a_request_is_answered_once_the_cell_is_interrupted(front, gate, code):
    cell = front.start(code.format(gate))
    reach(gate)
    ticket = front.ask("program", call=0)
    front.heard(queued=ticket)
    front.kernel.manager.interrupt_kernel()
    assert front.finish(cell) in ("KeyboardInterrupt", "CancelledError")
    assert "result" in front.heard(id=ticket)


def test_an_interrupt_ends_a_request_and_frees_the_kernel(front, gate):
    front.kernel.run(f"Gate.path = Path('{gate}')\nmodel.train()")
    ticket = front.ask("materialize", slot=front.dashed + 3)
    reach(gate)
    front.kernel.manager.interrupt_kernel()
    assert "interrupted" in front.heard(id=ticket)["error"]
    gate.touch()
    assert "result" in front.heard(id=front.ask("program", call=0))
    assert front.kernel.value("model.training")


def test_a_model_that_exits_does_not_end_the_kernel(front):
    front.kernel.run("model[0].register_forward_hook(lambda *_: sys.exit(3));")
    front.heard(id=front.ask("program", call=0))
    assert front.kernel.value("1 + 1") == 2


def test_a_request_waits_for_the_callback_of_another_widget(front, gate):
    callback = f"lambda _: (hold('{gate}'), events.append('callback'))"
    code = f"button = ipywidgets.Button()\nbutton.on_click({callback})"
    front.finish(front.start(code, front.console))
    front.tell(front.kernel.value("button.model_id"), {"event": "click"}, front.console)
    reach(gate)
    ticket = front.ask("zoom", call=0)
    front.heard(id=front.ask("call", call=0))
    gate.touch()
    assert "result" in front.heard(id=ticket)
    assert front.kernel.value("events[:2]") == ["callback", "model"]


def test_a_comm_whose_handler_raised_holds_up_nothing(front, gate):
    handler = f"lambda _: (hold('{gate}'), 1 / 0)"
    code = f"import comm\nodd = comm.create_comm('odd')\nodd.on_msg({handler})"
    front.finish(front.start(code, front.console))
    front.tell(front.kernel.value("odd.comm_id"), {}, front.console)
    reach(gate)
    ticket = front.ask("zoom", call=0)
    gate.touch()
    assert "result" in front.heard(id=ticket)


def test_a_request_is_answered_after_a_console_that_used_the_widget_was_closed(front):
    console = front.subshell()
    front.finish(front.start("widget.selected = 2", console))
    front.control("delete_subshell_request", subshell_id=console)
    assert "result" in front.heard(id=front.ask("program", call=0))


def test_a_request_is_answered_while_a_gui_has_the_main_thread(front, gate):
    front.kernel.run(f"get_ipython().kernel.eventloop = lambda kernel: hold('{gate}')")
    try:
        reach(gate)
        assert "result" in front.heard(id=front.ask("program", call=0))
    finally:
        gate.touch()
        front.kernel.run("get_ipython().kernel.eventloop = None")


def test_a_widget_that_was_closed_meanwhile_runs_nothing(front, gate):
    cell = front.start(f"hold('{gate}')\nwidget.close()")
    reach(gate)
    front.heard(queued=front.ask("zoom", call=0))
    gate.touch()
    front.finish(cell)
    assert front.kernel.value("events") == []
