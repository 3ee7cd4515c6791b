import pytest
import torch
from torch import nn
from torch.nn import functional

import tracemodel
from tests import models
from tests.models import Apply
from tests.oracle import assert_identical

X = torch.linspace(-1, 1, 16).reshape(2, 8)


def operators_of(function):
    model, batch = Apply(function), X.clone()
    with tracemodel.trace(ops=True) as run:
        model(batch)
    assert run.notices == []
    return run[""].children


def test_functions_methods_and_syntax_without_noise():
    def work(x):
        assert (x.dim(), x.shape, x.size(0), len(x), x.is_contiguous()) == (2, (2, 8), 2, 2, True)
        return 1 - functional.gelu(torch.cos(x).T * 2).sum(dim=0)[0]

    calls = operators_of(work)
    assert [call.type for call in calls] == ["cos", "T", "mul", "gelu", "sum", "getitem", "rsub"]
    assert {(call.kind, call.path) for call in calls} == {("op", "")}
    assert (calls[2].arguments, calls[4].arguments) == ({"other": "2"}, {"dim": "0"})
    assert_identical(calls[0].output.materialize(), torch.cos(X))
    assert calls[0].stack[0].code.startswith("return 1 - functional.gelu")


def test_in_place_forms_show_before_and_after():
    def work(x):
        x += 1
        x[0] = 7
        return x

    add, assign = operators_of(work)
    assert_identical(add.inputs["input"].materialize(), X)
    assert_identical(add.output.materialize(), X + 1)
    assert (add.type, assign.type, assign.output.max) == ("add_", "setitem", 7)


def test_custom_operator():
    @torch.library.custom_op("tracemodel_tests::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    first, second = operators_of(lambda x: torch.ops.aten.neg(double(x)))
    assert (first.type, list(first.inputs), second.type) == ("double", ["x"], "neg")
    assert_identical(first.output.materialize(), X * 2)


def test_uninitialized_memory_is_not_summarized():
    empty, _ = operators_of(lambda x: torch.empty_like(x).zero_())
    assert (empty.output.shape, empty.output.mean) == ((2, 8), None)


def test_operators_outside_modules_follow_the_steps():
    model = models.mlp()
    with tracemodel.trace(ops=True, steps=[1]) as run:
        for _ in range(3):
            model(X).mean()
    assert [(root.type, root.step) for root in run.roots] == [("Sequential", 1), ("mean", 1)]


@pytest.mark.skipif(torch.__version__ < (2, 7), reason="its collectives bypass function modes")
def test_collectives(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        gathered = [torch.zeros(2, 8)]
        reduce, gather = operators_of(
            lambda x: (torch.distributed.all_reduce(x), torch.distributed.all_gather(gathered, x))
        )
    finally:
        torch.distributed.destroy_process_group()
    assert (reduce.type, gather.type) == ("all_reduce", "all_gather")
    assert_identical(reduce.output.materialize(), X)
    assert_identical(gather.output.materialize(), X)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_transformer_is_bit_identical(training, grad):
    model = nn.Transformer(8, 2, 1, 1, 16, batch_first=True).train(training)
    source, padding = torch.randn(2, 3, 8), torch.tensor([[0, 0, 1], [0, 0, 0]]).bool()

    def work():
        torch.manual_seed(0)
        with torch.set_grad_enabled(grad):
            return model(source, source, src_key_padding_mask=padding)

    with tracemodel.trace(ops=True) as run:
        output = work()
    assert_identical(output, work())
    assert run["decoder.layers.0.linear1"].children[0].type == "linear"


def test_every_operator_of_a_training_step_has_a_result():
    with tracemodel.trace(ops=True) as run:
        model = models.gpt2(1).train()
        optimizer = torch.optim.AdamW(model.parameters())
        model(models.tokens(), labels=models.tokens()).loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    assert {call.type for call in run.calls if not call.outputs} == set()
    assert (run.findings, run.notices) == ([], [])
