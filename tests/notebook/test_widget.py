"""The widget's requests, as the front end sends them."""

import csv
import gc
import io
import json
import subprocess
import sys
import weakref

import ipywidgets
import numpy as np
import pytest
import torch
import traitlets
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load
from torch import nn

import tracemodel
from tests.browser.models import Stack, batch, named, train
from tests.notebook.asking import Refused, ask, every_row, fetch, static_copy, traced
from tracemodel.formats import native
from tracemodel.notebook.widget import widget_for
from tracemodel.ranks import digest
from tracemodel.services import pictures
from tracemodel.services.protocol import bind
from tracemodel.services.tensor_table import sorted_slice


def test_every_call_can_be_revealed_and_its_line_is_that_call():
    run = traced(Stack(30), batch(), batch())
    widget = run.widget()
    view = widget._screen["place"]["view"]
    for call in np.random.default_rng(0).permutation(len(run.calls))[:60].tolist():
        place = ask(widget, "reveal", view=view, call=call)
        view = place["view"]
        rows = every_row(widget, "tree", view=view)
        row = rows[place["line"]]
        assert (row["kind"], row["call"]) == ("module", call)
        assert len(rows) == ask(widget, "tree", view=view, page=0)["total"]
        if run.calls[call].parent and rows[row["parent"]]["kind"] != "fold":
            assert rows[row["parent"]]["call"] == run.calls[call].parent.id


def test_stepping_keeps_the_place_and_skips_unrecorded_steps():
    run = traced(Stack(), *[batch()] * 10, steps=[1, 4, 8])
    widget = run.widget()
    place = ask(widget, "reveal", view=widget._screen["place"]["view"], call=run["layers.3.mlp"].id)
    for wanted, position in ((2, 1), (5, 2), (99, 2), (7, 1), (0, 0)):
        moved = ask(widget, "step", view=place["view"], selected=place["selected"], step=wanted)
        assert moved["selected"] == run["layers.3.mlp", position].id
        assert moved["line"] == place["line"]
        place = moved


@given(st.lists(st.sampled_from([-1.0, 0.0, 2.0, 3.5, np.inf])), st.integers(0, 12), st.data())
def test_a_sorted_slice_equals_a_stable_sort(keys, start, data):
    stop = start + data.draw(st.integers(1, 12))
    expected = np.argsort(keys, kind="stable")[start:stop]
    assert sorted_slice(np.array(keys), start, stop).tolist() == expected.tolist()


@pytest.mark.parametrize("distinct", [1, 3, 10_000])
@pytest.mark.parametrize("start", [0, 50, 9_990])
def test_a_sorted_slice_of_many_keys(distinct, start):
    keys = np.random.default_rng(0).integers(distinct, size=10_000).astype(float)
    expected = np.argsort(keys, kind="stable")[start : start + 50]
    assert sorted_slice(keys, start, start + 50).tolist() == expected.tolist()


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("column", ["std", "min", "zeros", "step", "type", "name"])
def test_the_table_is_the_dataframe_sorted(column, descending):
    run = traced(Stack(), batch(), batch() * 2)
    rows = every_row(run.widget(), "tensors", listing={"sort": column, "descending": descending})
    cells = run.to_dataframe()[column]
    known = sorted(cells.dropna(), reverse=descending)
    assert [row[column] for row in rows] == known + [None] * (len(cells) - len(known))


def test_the_export_equals_to_dataframe(shell):
    run = traced(Stack(), batch())
    assert shell.user_ns[ask(run.widget(), "dataframe", listing={})["variable"]].equals(
        run.to_dataframe()
    )


def test_csv_has_no_formulas_and_keeps_negative_numbers():
    run = traced(named("=a", "'=a", "b\r=c"), -torch.ones(2))
    text = fetch(run.widget(), "csv", listing={}).decode()
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert {row["path"] for row in rows} == {"", "'=a", "b\r=c"}
    assert rows[0]["min"] == "-1.0"


def test_the_code_gets_the_very_tensor_for_every_slot(shell):
    first, second = named("it's", 'a"\\b'), Stack(1)
    with tracemodel.trace(ops=True, params=True) as run:
        first(batch())
        train(second, 2)
    shell.user_ns["run"] = run
    for row in every_row(run.widget(), "tensors", listing={}):
        if row["kept"]:
            reply = ask(run.widget(), "materialize", slot=row["slot"])
            assert eval(reply["code"], shell.user_ns).equal(shell.user_ns[reply["variable"]])


def test_no_variable_builtin_or_keyword_is_overwritten(shell):
    shell.user_ns["taken"] = "mine"
    names = [bind(name, 1) for name in ("taken", "taken", "input", "class", "0 x", "é")]
    assert names == ["taken_2", "taken_3", "input_2", "class_2", "tensor_0_x", "tensor"]
    assert shell.user_ns["taken"] == "mine"


@pytest.mark.parametrize("shared_from", [0, 10**9])
def test_changing_the_variable_changes_nothing_shown(shell, monkeypatch, shared_from):
    monkeypatch.setattr(pictures, "_SHARED_FROM_BYTES", shared_from)
    values = torch.arange(6.0)
    widget = traced(nn.Identity(), values).widget()
    variable = shell.user_ns[ask(widget, "materialize", slot=0)["variable"]]
    variable.numpy()[2] = 99
    rows, columns = ({"axis": a, "start": 0, "stop": n, "cells": 9} for a, n in ((None, 1), (0, 6)))
    tile = ask(widget, "tile", slot=0, index=[0], rows=rows, columns=columns)
    assert np.frombuffer(tile["buffers"][0], np.float32).tolist() == values.tolist()
    assert next(iter(load(fetch(widget, "safetensors", slot=0)).values())).equal(values)


@pytest.mark.parametrize(
    ("tensor", "keys"),
    [
        (torch.empty(0, 3), [""]),
        (torch.randn(1200, 1000), [""]),
        (torch.ones(2, dtype=torch.complex128), [""]),
        (torch.ones(2).to(torch.float8_e4m3fn), [""]),
        (torch.eye(3).to_sparse(), [".data", ".indices"]),
    ],
    ids=["empty", "several chunks", "complex128", "float8", "sparse"],
)
def test_unusual_tensors_materialize_and_download(shell, tensor, keys):
    widget = traced(nn.Identity(), tensor).widget()
    reply = ask(widget, "materialize", slot=0)
    assert shell.user_ns[reply["variable"]].dtype == tensor.dtype
    assert sum((reply["histogram"] or {"counts": []})["counts"]) == tensor.numel()
    saved = load(fetch(widget, "safetensors", slot=0))
    assert sorted(saved) == [reply["variable"] + key for key in keys]


def test_failures_are_answered_in_words(shell):
    widget = traced(Stack(1), batch(), keep="none").widget()
    with pytest.raises(Refused, match="keep"):
        ask(widget, "materialize", slot=0)
    with pytest.raises(Refused, match="no request 'dance'"):
        ask(widget, "dance")
    with pytest.raises(Refused, match="IndexError"):
        ask(widget, "call", call=10**6)


def test_selected_starts_at_the_culprit_and_refuses_unknown_calls():
    run = traced(Stack(32, poisoned=17), batch())
    widget = run.widget()
    assert widget.selected == run["layers.17.mlp"].id
    with pytest.raises(traitlets.TraitError, match="no call"):
        widget.selected = len(run.calls)


def test_a_row_shows_the_value_of_a_single_element():
    widget = traced(nn.Identity(), torch.tensor(-2.5)).widget()
    (row,) = every_row(widget, "tree", view=widget._screen["place"]["view"])
    assert (row["single"], row["std"]) == (-2.5, None)


@pytest.mark.parametrize(
    ("values", "worst"),
    [([1], None), ([torch.inf, torch.nan], "NaN"), ([-torch.inf], "-Inf"), ([torch.inf], "Inf")],
)
def test_a_row_names_the_worst_value_of_its_output(values, worst):
    widget = traced(nn.Identity(), torch.tensor(values)).widget()
    (row,) = every_row(widget, "tree", view=widget._screen["place"]["view"])
    assert row["worst"] == worst


def test_a_finding_arrives_as_a_headline_and_details():
    run = traced(Stack(2, poisoned=1), batch())
    (finding,) = run.widget()._screen["findings"]
    assert finding["headline"] == run.verdict
    assert f"{finding['headline']}\n{finding['details']}" == run.findings[0].message


def test_a_trace_without_calls_has_a_widget():
    assert traced(None).widget().selected is None


def test_charts_are_thinned_without_losing_the_peak_or_a_nan():
    inputs = [torch.ones(2) for _ in range(1000)]
    inputs[333], inputs[777] = torch.full((2,), -50.0), torch.full((2,), torch.nan)
    points = ask(traced(nn.Identity(), *inputs).widget(), "magnitudes", step=None)["points"]
    assert len(points) < 200
    assert [(one["step"], one["height"]) for one in points if one["height"] != 1] == [
        (333, 50),
        (777, None),
    ]


def test_gradient_charts_show_the_recorded_norms():
    model = Stack(2)
    with tracemodel.trace() as run:
        train(model, 3)
    by_depth = ask(run.widget(), "gradients", step=1)["points"]
    assert [one["height"] for one in by_depth] == [
        run.calls[one["call"]].output.grad.norm for one in by_depth
    ]
    assert len(by_depth) == len(run.calls) // 3
    last = ask(run.widget(), "gradients", step=None)["points"][-1]
    largest = max(parameter.grad.norm().item() for parameter in model.parameters())
    assert (last["step"], last["height"]) == (2, pytest.approx(largest))


def test_the_first_screen_is_small_for_a_long_trace():
    model = nn.Sequential(*(named("x" * 500) for _ in range(3000)))
    widget = widget_for(traced(model, batch(), keep="none"), prune=False)
    assert len(json.dumps(widget.get_state())) < 200_000


@pytest.mark.parametrize("ids", [("a", "b"), (None, None)], ids=["by id", "by source"])
def test_a_widget_lets_go_when_its_cell_runs_again(shell, ids):
    shell.user_ns.update(traced=traced, nn=nn, batch=batch)
    source = "_trace = traced(nn.Tanh(), batch()); widget = _trace.widget()"
    shell.run_cell(f"{source}; other = widget", cell_id=ids[0]).raise_error()
    traces, widgets, registered = [], [], len(ipywidgets.Widget.widgets)
    for _ in range(50):
        shell.run_cell(source, cell_id=ids[1]).raise_error()
        traces.append(weakref.ref(shell.user_ns["_trace"]))
        widgets.append(weakref.ref(shell.user_ns["widget"]))
    assert [trace() is not None for trace in traces] == [False] * 49 + [True]
    gc.collect()
    assert sum(widget() is not None for widget in widgets) == 1
    assert len(ipywidgets.Widget.widgets) - registered <= 2
    assert ask(shell.user_ns["other"], "materialize", slot=0)["shape"] == [2, 5, 8]


def test_on_colab_a_widget_lets_go_when_its_cell_was_edited(shell):
    shell.user_ns.update(traced=traced, nn=nn, batch=batch)
    shell.parent_header = {"metadata": {"colab": {"cell_id": "a"}}}
    shell.run_cell("run = traced(nn.Tanh(), batch()); widget = run.widget()").raise_error()
    earlier = weakref.ref(shell.user_ns["run"])
    shell.run_cell("run = traced(nn.ReLU(), batch()); widget = run.widget()").raise_error()
    assert earlier() is None


def test_a_widget_that_let_go_works_while_its_trace_lives(shell):
    shell.user_ns.update(traced=traced, nn=nn, batch=batch)
    shell.run_cell("run = traced(nn.Tanh(), batch()); widget = run.widget()", cell_id="a")
    shell.run_cell("pass", cell_id="a")
    assert ask(shell.user_ns["widget"], "call", call=0)["type"] == "Tanh"
    del shell.user_ns["run"]
    with pytest.raises(Refused, match="its cell was run again"):
        ask(shell.user_ns["widget"], "call", call=0)


def test_the_first_screen_needs_neither_pandas_nor_the_code_for_saved_traces():
    script = (
        "import sys, torch, tracemodel\n"
        "with tracemodel.trace() as run: torch.nn.Tanh()(torch.ones(1))\n"
        "run.widget()\n"
        "print('pandas' in sys.modules or 'tracemodel.formats.native' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"


def flags_of(shown):
    """The widget's tone, and what the text starts with."""
    screen = shown.widget()._screen
    return screen["tone"], shown.tree().partition(screen["verdict"])[0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ("healthy", "")),
        ({"max_calls": 2}, ("partial", "◐ ")),
        ({"steps": [0]}, ("partial", "◐ ")),
        ({"include": "0"}, ("partial", "◐ ")),
        ({"exclude": "nothing"}, ("partial", "◐ ")),
        ({"include": "nothing"}, ("neutral", "")),
    ],
)
def test_an_all_clear_with_gaps_does_not_look_like_one(options, expected):
    model = nn.Sequential(nn.Tanh(), nn.Tanh())
    assert flags_of(traced(model, torch.ones(2), torch.ones(2), **options)) == expected


def test_neither_does_a_run_without_tensors_or_with_nan_outside_them():
    assert flags_of(traced(nn.Identity(), 3)) == ("partial", "◐ ")
    assert flags_of(traced(nn.Identity(), float("nan"))) == ("troubled", "⚠ ")


@pytest.mark.parametrize(
    ("last", "options", "expected"),
    [
        (torch.ones(2), {}, ("healthy", "")),
        (torch.ones(2), {"steps": [0]}, ("partial", "◐ ")),
        (float("nan"), {}, ("troubled", "⚠ ")),
    ],
)
def test_nor_does_a_run_in_which_another_rank_has_gaps(tmp_path, last, options, expected):
    for rank, (second, chosen) in enumerate([(torch.ones(2), {}), (last, options)]):
        log = traced(nn.Identity(), torch.ones(2), second, **chosen)._log
        log.rank, log.world_size, log.span = rank, 2, None
        native.write([log], tmp_path, [digest.encoded(log)])
    assert flags_of(tracemodel.load(tmp_path)) == expected


def test_nor_does_a_comparison_that_proves_nothing(shell):
    model, x = nn.Tanh(), torch.ones(2)
    comparison = tracemodel.compare(traced(model, x), traced(model, x, x))
    assert comparison.widget()._screen["tone"] == "partial"
    assert "<b>◐ " in static_copy(shell, comparison)
