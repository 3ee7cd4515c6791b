"""The requests for attention, caches, sources and costs."""

import pytest
import torch
from safetensors.torch import load

import tracemodel
from tests.browser.models import Attender, Memory, Stack, batch
from tests.notebook.asking import ask, fetch, traced
from tracemodel.services import protocol
from tracemodel.services.trace_service import TraceService

COSTS = {"step": 0, "round": 0, "prune": True, "text": "", "sort": None, "descending": False}


@pytest.fixture(scope="module")
def decoded():
    model, memory = Attender(), Memory()
    with tracemodel.trace() as run, torch.no_grad():
        for token in batch().split(1, 1):
            model(token, memory)
    yield run
    assert model


def test_only_calls_that_have_them_offer_attention_and_a_cache(decoded):
    widget = decoded.widget()
    details = [ask(widget, "call", call=call) for call in range(3)]
    offers = [(call["attends"], call["hasCache"]) for call in details]
    assert offers == [(False, True), (True, True), (False, False)]


@pytest.mark.parametrize("name", [None, "memory.keys.2"])
def test_a_derived_tensor_downloads_whatever_is_done_to_its_variable(decoded, shell, name):
    widget, call = decoded.widget(), decoded["layers.1", 3]
    expected = call.attention() if name is None else call.cache[name]
    reply = ask(widget, "materialize", slot=[call.id, name])
    assert eval(reply["code"], shell.user_ns).equal(expected)
    shell.user_ns[reply["variable"]].zero_()
    (tensor,) = load(fetch(widget, "safetensors", slot=reply["slot"])).values()
    assert tensor.equal(expected)


def test_none_runs_the_model_while_a_cell_does(decoded):
    handlers, call = TraceService(decoded, 0).handlers(), decoded["layers.1"].id
    requests = {
        "materialize": {"slot": [call, None]},
        "cache": {"call": call, "page": 0},
        "costs": {"listing": COSTS, "page": 0},
    }
    token = protocol.cell_may_be_running.set(True)
    try:
        for request, parameters in requests.items():
            with pytest.raises(protocol.MustWait):
                handlers[request](**parameters)
    finally:
        protocol.cell_may_be_running.reset(token)


def test_an_input_from_an_earlier_step_says_so():
    model = torch.nn.Sequential(torch.nn.Tanh())
    with tracemodel.trace() as run:
        model(model(batch()))
    rows = ask(run.widget(), "tensors", listing={"call": run["0", 1].id}, page=0)["rows"]
    source = {"call": run["0", 0].id, "path": "model.0", "label": "model.0, step 0"}
    assert [row["from"] for row in rows] == [source, None]


def test_folded_blocks_count_a_tied_weight_once():
    model = Stack(4)
    model.layers[1].mlp.up.weight = model.layers[0].mlp.up.weight
    model.layers[3].norm = torch.nn.Identity()
    rows = ask(traced(model, batch()).widget(), "costs", listing=COSTS, page=0)["rows"]
    blocks = {row["label"]: row["parameters"] for row in rows if row["type"] == "Block"}
    sizes = [
        sum(map(torch.numel, part.parameters())) for part in (model.layers[:3], model.layers[3:])
    ]
    assert blocks == {"layers.0–2": sizes[0], "layers.3": sizes[1]}
