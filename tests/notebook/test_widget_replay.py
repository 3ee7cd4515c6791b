"""The requests that run a call again, that save, and that browse other tools' dumps."""

import gc
import weakref

import pytest
import torch
from torch import nn

import tracemodel
from tests.browser.models import Stack, batch
from tests.models import Apply
from tests.notebook.asking import Refused, ask, every_row, traced
from tracemodel.log.schema import NONE, SOME


def test_a_zoom_opens_on_the_operator_and_its_code_gets_its_tensors(shell):
    model = Stack(poisoned=5)
    widget = traced(model, batch(), keep="inputs").widget()
    screen = ask(widget, "zoom", call=widget.selected)
    scope, call = screen["scope"], screen["place"]["selected"]
    details = ask(widget, "call", scope, call=call)
    assert (details["type"], details["source"]["code"]) == (
        "sqrt",
        "hidden = torch.sqrt(hidden - 100)",
    )
    row = ask(widget, "tensors", scope, listing={"call": call}, page=0)["rows"][0]
    reply = ask(widget, "materialize", scope, slot=row["slot"])
    assert reply["code"].startswith("zoomed.")
    assert eval(reply["code"], shell.user_ns).equal(shell.user_ns[reply["variable"]])

    zoomed = weakref.ref(shell.user_ns.pop("zoomed"))
    ask(widget, "unzoom", ticket=scope["zoom"])
    gc.collect()
    assert zoomed() is None
    with pytest.raises(Refused, match="find them again"):
        ask(widget, "call", scope, call=call)


def test_a_zoom_beside_a_nan_gradient_opens_on_the_operator():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: (x * 0).sqrt()))
    with tracemodel.trace() as run:
        model(torch.ones(2)).sum().backward()
    widget = run.widget()
    screen = ask(widget, "zoom", call=run.findings[0].call.id)
    assert screen["findings"][0]["forward"]
    assert ask(widget, "call", screen["scope"], call=screen["place"]["selected"])["type"] == "sqrt"


def test_browsing_runs_no_code_of_the_model():
    model, calls = Stack(2, poisoned=1), []
    model.register_forward_pre_hook(lambda *_: calls.append(1))
    widget = traced(model, batch(), keep="inputs").widget()
    for row in every_row(widget, "tensors", listing={}):
        ask(widget, "call", call=row["call"])
    assert len(calls) == 1


def test_nor_does_browsing_a_comparison():
    models, calls = (Stack(2), Stack(2)), []
    models[1].head.bias.data += 1
    for model in models:
        model.register_forward_pre_hook(lambda *_: calls.append(1))
    comparison = tracemodel.compare(*(traced(model, batch(), keep="inputs") for model in models))
    calls.clear()
    widget = comparison.widget()
    for line in every_row(widget, "tree", view=widget._screen["place"]["view"]):
        ask(widget, "pair", call=line["call"])
        ask(widget, "metrics", call=line["call"], page=0)
    ask(widget, "errors", step=None)
    ask(widget, "unpaired", page=0)
    assert calls == []


def test_only_a_trace_that_can_run_again_offers_to(tmp_path):
    live = traced(Stack(1), batch())
    others = tracemodel.load(live.save(tmp_path)), traced(Stack(1), batch(), keep="none")
    assert [run.widget()._screen["replays"] for run in (live, *others)] == [True, False, False]


def test_save_suggests_a_free_folder_and_asks_before_replacing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = (traced(Stack(layers), batch()).widget() for layers in (1, 2))
    assert ask(first, "save", folder=ask(first, "folder")["folder"], replace=False)["saved"]
    assert ask(second, "folder")["folder"] == "trace-2"
    assert not ask(second, "save", folder="trace", replace=False)["saved"]
    assert "layers.1" not in tracemodel.load("trace")
    assert ask(second, "save", folder="trace", replace=True)["path"] == str(tmp_path / "trace")
    assert "layers.1" in tracemodel.load("trace")


def test_agreeing_to_replace_does_not_lift_a_refusal(tmp_path):
    run = traced(Stack(1), batch())
    widget = run.widget()
    run.save(tmp_path)
    run.close()
    with pytest.raises(Refused, match="left as it is"):
        ask(widget, "save", folder=str(tmp_path), replace=True)
    assert tracemodel.load(tmp_path)[""].inputs["x"].materialize().equal(batch())


def test_a_column_that_tells_nothing_is_left_out():
    def idle(tensor):
        widget = traced(nn.Linear(2, 2), tensor).widget()
        return set(ask(widget, "tensors", listing={"call": 0}, page=0)["idle"])

    assert idle(torch.ones(2)) == {"zeros", "nan", "inf", "device", "placements", "from"}
    assert idle(torch.tensor([0, torch.nan])) == {"inf", "device", "placements", "from"}


def test_a_count_that_a_dump_leaves_open_is_no_number():
    run = traced(nn.Identity(), torch.ones(2))
    run._log.values.set(0, "nan", SOME)
    run._log.values.set(0, "inf", NONE)
    page = ask(run.widget(), "tensors", listing={"call": 0}, page=0)
    assert (page["rows"][0]["nan"], page["rows"][0]["inf"]) == ("some", None)
    assert not {"nan", "inf"} & set(page["idle"])
    assert str(SOME) not in str(run.widget()._screen).replace(",", "")
