"""The frames in the hands of someone who knows pandas."""

import pandas as pd
import pytest
import torch
from pandas.api.types import union_categoricals
from torch import nn

import tracemodel
from tests.notebook.asking import every_row
from tracemodel.views.tables import stacked

NUMBERS = [str(number) for number in range(12)]


def stack(layers):
    return nn.Sequential(*(nn.Linear(2, 2) for _ in range(layers)))


def trained(model, **options):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracemodel.trace(**options) as run:
        model(torch.tensor([[1.0, -3.0]])).sum().backward()
        optimizer.step()
    return run


@pytest.fixture(scope="module")
def run():
    return trained(stack(12))


def test_paths_go_by_number(run, tmp_path):
    frame = run.to_dataframe("call").query("type == 'Linear'")
    assert list(frame.groupby("path", observed=True)["std"].mean().index) == NUMBERS
    assert list(frame.pivot_table("std", "path", "step", observed=True).index) == NUMBERS
    assert list(frame[::-1].sort_values("path").path) == NUMBERS
    assert list(frame.query("path >= '9'").path) == NUMBERS[9:]
    weights = run.to_dataframe("parameter").sort_values("path").path
    assert list(weights)[1::2] == [f"{number}.weight" for number in NUMBERS]
    frame.to_parquet(tmp_path / "calls.parquet")
    assert list(pd.read_parquet(tmp_path / "calls.parquet").sort_values("path").path) == NUMBERS
    ranks = stacked([trained(stack(3)).to_dataframe("call"), frame])
    assert list(ranks.sort_values("path").path.unique()) == ["", *NUMBERS]


def test_paths_still_work_as_text(run):
    frame, other = run.to_dataframe("call"), trained(stack(3)).to_dataframe("call")
    assert list(frame[frame.path.str.startswith("1")].path) == ["1", "10", "11"]
    assert not (frame.path == "absent").any()
    assert frame.path.isin(["2", "absent"]).sum() == 1
    assert list(frame.merge(other, on="path").path) == ["", "0", "1", "2"]
    assert len(pd.concat([frame, other]).groupby("path", observed=True)) == 13
    assert frame.set_index("path").loc["10", "call"] == run["10"].id
    assert len(union_categoricals([frame.path, other.path], ignore_order=True)) == 17


def test_the_columns_of_context(run, tmp_path):
    frame = run.to_dataframe()
    first, last = frame.iloc[0], frame.query("layer == 11 and role == 'output'").iloc[0]
    assert (first.absmax, first.depth, first.training, first.requires_grad) == (3, 0, True, False)
    assert pd.isna(first.layer) and pd.isna(first.grad_of)
    assert (last.path, last.depth, last.requires_grad) == ("11", 1, True)
    assert last.absmax == run["11"].output.materialize().abs().max()
    gradients = frame.query("path == '3' and role == 'grad'").set_index("name").grad_of
    assert dict(gradients) == {"output": "output", "weight": "parameter", "bias": "parameter"}
    assert frame.grad_of.notna().equals(frame.role == "grad")
    pd.testing.assert_frame_equal(tracemodel.load(run.save(tmp_path / "run")).to_dataframe(), frame)


def test_an_operator_is_in_the_mode_of_its_module():
    model = stack(2)
    model[1].eval()
    frame = trained(model, ops=True).to_dataframe("call")
    assert list(frame.query("type == 'linear'").training) == [True, False]
    assert frame.query("type == 'sum'").training.isna().all()


def test_digits_in_a_name_are_no_layer():
    model, backbone = nn.Sequential(), nn.Sequential()
    backbone.add_module("layer2", stack(1))
    backbone.add_module("layer10", stack(1))
    model.add_module("wav2vec2", backbone)
    frame = trained(model).to_dataframe("call").sort_values("path")
    assert list(frame.layer.fillna(-1)) == [-1, -1, 2, 2, 10, 10]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("weight", "name == 'weight'"),
        ("grad 11 bias", "role == 'grad' and path == '11' and name == 'bias'"),
        ("Linear param", "role == 'parameter'"),
        ("float32", "dtype == 'float32'"),
        ("f32 *.3", "path == '3'"),
        ("int", "dtype != 'float32'"),
    ],
)
def test_the_filter_of_all_tensors(run, text, query):
    rows = every_row(run.widget(), "tensors", listing={"call": None, "text": text})
    expected = run.to_dataframe().query(query)
    assert [(row["call"], row["name"]) for row in rows] == [
        *zip(expected.call, expected.name, strict=True)
    ]
