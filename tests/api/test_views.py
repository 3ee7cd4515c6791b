import pandas as pd
import pytest
import torch

import tracemodel
from tests import models

COLUMNS = (
    "call model path type kind index step rank role name shape dtype device numel "
    "mean std min max norm zeros nan inf kept iteration "
    "training requires_grad absmax depth layer grad_of"
)


@pytest.fixture(scope="module")
def run():
    teacher = models.llama(2)
    with tracemodel.trace() as run:
        teacher.generate(models.tokens(), max_new_tokens=3, min_new_tokens=3)
    return run


def test_lookup(run):
    path = "model.layers.1.mlp"
    assert [run[path, n].step for n in (0, 1, -1)] == [0, 1, 2]
    assert run[path] == run[f"teacher.{path}"] == run.calls[run[path].id]
    assert run["teacher"] == run[""] == run.roots[0]
    assert run[path] in run[path].parent.children
    assert len(run.find("*.mlp")) == len(run.find("LlamaMLP")) == 6
    assert run.calls[-2:] == list(run.calls)[-2:]


def test_unknown_path_names_the_nearest(run):
    with pytest.raises(KeyError, match=r"Nearest: 'model\.layers\.1\.mlp'"):
        run["layers.1.mlp"]
    with pytest.raises(KeyError, match="3 were recorded"):
        run["lm_head", 3]


def test_tensor_table(run, tmp_path):
    table = run.to_dataframe()
    assert " ".join(table.columns) == COLUMNS
    assert set(table.role) == {"input", "output", "parameter", "buffer"}
    assert all(table[name].dtype == "category" for name in ("model", "path", "role", "dtype"))
    assert all(pd.api.types.is_numeric_dtype(table[name]) for name in ("numel", "std", "nan"))
    call = run["lm_head", 1]
    (row,) = table[(table.call == call.id) & (table.role == "output")].to_dict("records")
    assert (row["shape"], row["dtype"], row["std"]) == ((1, 1, 100), "float32", call.output.std)
    assert len(call.to_dataframe()) == 3
    table.to_parquet(tmp_path / "table.parquet")
    loaded = pd.read_parquet(tmp_path / "table.parquet")
    pd.testing.assert_frame_equal(loaded.assign(shape=loaded["shape"].map(tuple)), table)


def test_call_table(run, tmp_path):
    table = run.to_dataframe(per="call")
    assert list(table.path) == [call.path for call in run.calls]
    assert list(table["max"]) == [call.output.max for call in run.calls]
    table.to_parquet(tmp_path / "table.parquet")
    with pytest.raises(tracemodel.TracemodelError, match="per must be"):
        run.to_dataframe(per="layer")


def test_empty_trace():
    with tracemodel.trace() as empty:
        torch.ones(2).sum()
    assert (empty.verdict, empty.roots) == ("No module was called.", [])
    assert " ".join(empty.to_dataframe().columns) == COLUMNS
    assert len(empty.to_dataframe(per="call")) == 0
