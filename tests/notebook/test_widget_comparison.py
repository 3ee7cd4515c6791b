"""The requests of a comparison's widget, and its static copy."""

import gc
import json
import weakref
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests.browser.models import Stack, batch, compared, named
from tests.notebook.asking import Refused, ask, every_row, static_copy, traced


def of_tensors(reference, candidate, **options):
    runs = (traced(nn.Identity(), one, **options) for one in (reference, candidate))
    return tracemodel.compare(*runs).widget()


def difference(widget, length):
    reply = ask(widget, "difference", row=0)
    rows, columns = (
        {"axis": a, "start": 0, "stop": n, "cells": 9} for a, n in ((None, 1), (0, length))
    )
    tile = ask(
        widget, "differenceTile", row=0, side="difference", index=[0], rows=rows, columns=columns
    )
    return reply, np.frombuffer(tile["buffers"][0], tile["kinds"][0]).tolist()


def test_it_opens_on_the_first_divergence_with_what_agrees_folded():
    comparison = compared()
    widget = comparison.widget()
    place = widget._screen["place"]
    rows = every_row(widget, "tree", view=place["view"])
    assert widget.selected == rows[place["line"]]["call"] == comparison.first.reference.id
    assert [(row["label"], row["count"]) for row in rows if "count" in row] == [("layers.0–4", 5)]
    assert [row["label"] for row in rows if row.get("first")] == ["down"]


def test_the_metrics_are_those_of_the_dataframe():
    comparison = compared(3, broken=1)
    widget, frame = comparison.widget(), comparison.to_dataframe()
    for call, expected in frame.groupby("reference_call"):
        rows = every_row(widget, "metrics", call=int(call))
        assert [row["relative_error"] for row in rows] == expected.relative_error.tolist()
        assert [row["basis"] for row in rows] == expected.basis.tolist()
        assert [row["reason"] for row in rows] == expected.reason.tolist()


def test_a_thinned_chart_keeps_the_first_divergence_and_the_screen_stays_small():
    comparison = compared(150, broken=77, keep="none")
    widget = comparison.widget()
    points = ask(widget, "errors", step=None)["points"]
    assert len(points) < 200
    (first,) = (point for point in points if point["tone"] == "first")
    assert first["call"] == comparison.first.reference.id
    assert first["label"].endswith("(by summaries)")
    assert len(json.dumps(widget.get_state())) < 200_000


def test_the_unpaired_calls_of_both_sides_are_listed():
    shorter, longer = Stack(2), Stack(2)
    longer.head = nn.Sequential(longer.head, *(nn.Identity() for _ in range(60)))
    for models in ((shorter, longer), (longer, shorter)):
        comparison = tracemodel.compare(*(traced(model, batch()) for model in models))
        listed = [(row["side"], row["call"]) for row in every_row(comparison.widget(), "unpaired")]
        sides = comparison.unpaired._asdict().items()
        assert listed == [(side, call.id) for side, calls in sides for call in calls]
        assert len(listed) >= 60


def test_the_difference_is_zero_where_both_are_alike_even_if_not_finite(shell):
    ours = torch.tensor([1, -torch.inf, torch.nan, 2])
    widget = of_tensors(ours, torch.tensor([1.5, -torch.inf, torch.nan, -3]))
    reply, values = difference(widget, 4)
    assert (values, reply["worst"]) == ([0.5, 0, 0, -5], [3])
    assert shell.user_ns[reply["candidate"]["variable"]][3] == -3


def test_other_shapes_are_lined_up_or_shown_apart(shell):
    ours = torch.arange(6.0).reshape(2, 3)
    moved = ask(of_tensors(ours, ours.T + 1), "difference", row=0)
    assert (moved["rearranged"], moved["candidate"]["shape"]) == (True, [2, 3])
    apart = ask(of_tensors(ours, torch.ones(5)), "difference", row=0)
    assert (apart["worst"], apart["candidate"]["shape"]) == (None, [5])


def test_a_tensor_that_is_gone_is_said_with_its_side(shell):
    with pytest.raises(Refused, match=r"reference's tensor is unavailable.*keep"):
        ask(of_tensors(batch(), batch() + 1, keep="none"), "difference", row=0)


def test_traces_without_calls_have_a_widget():
    screen = tracemodel.compare(traced(None), traced(None)).widget()._screen
    assert (screen["steps"], screen["tone"]) == (None, "neutral")


def test_the_static_copy_has_the_verdict_and_the_tree_as_text(shell):
    hostile = '<img src=x onerror="f()"/>'
    ours, theirs = named("a", hostile), named("a", hostile)
    theirs[1] = nn.Sigmoid()
    comparison = tracemodel.compare(traced(ours, batch()), traced(theirs, batch()))
    root = ElementTree.fromstring(static_copy(shell, comparison))
    assert comparison.verdict in "".join(root.itertext())
    assert root.find(".//img") is None
    assert root.find(".//span[@class='tm-static-cause']/..").text.strip() == hostile


def test_a_terminal_gets_the_report(capsys):
    comparison = compared(2, broken=1)
    comparison._ipython_display_()
    assert capsys.readouterr().out == f"{comparison}\n"


def test_the_widget_lets_go_when_its_cell_runs_again(shell):
    shell.user_ns["compared"], references = compared, []
    for _ in range(3):
        shell.run_cell("widget = compared(1, None).widget()", cell_id="a").raise_error()
        references.append(weakref.ref(shell.user_ns["widget"]._subject()._reference))
    gc.collect()
    assert [reference() is not None for reference in references] == [False, False, True]


def test_blame_on_an_unpaired_wrapper_opens_on_the_tensors_that_show_it():
    model = nn.Sequential(Stack(1).layers[0].mlp, nn.Linear(8, 8))
    flat = nn.Sequential(model[0].up, nn.ReLU(), model[0].down, model[1])
    comparison = tracemodel.compare(traced(model, batch()), traced(flat, batch()))
    widget = comparison.widget()
    assert comparison.first.reference in comparison.unpaired.reference
    given = every_row(widget, "metrics", call=widget.selected)[0]
    assert (given["role"], given["state"]) == ("input", "differs")


def test_a_training_loop_is_counted_in_iterations():
    def trained(rate):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = torch.optim.SGD(model.parameters(), rate)
        with tracemodel.trace(model) as run:
            for _ in range(3):
                for micro_batch in torch.eye(4).split(2):
                    model(micro_batch).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return run

    comparison = tracemodel.compare(trained(0.1), trained(0.2))
    widget = comparison.widget()
    screen = widget._screen
    assert "at iteration 1" in comparison.verdict and screen["place"]["view"]["step"] == 1
    assert (screen["unit"], screen["steps"]) == ("iteration", {"first": 0, "last": 2})
    assert [point["step"] for point in ask(widget, "errors", step=2)["points"]] == [2, 2]
