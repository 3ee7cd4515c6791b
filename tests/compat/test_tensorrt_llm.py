import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from torch import nn

import tracemodel
from tests import models
from tracemodel import TraceFormatError, TracemodelError, compat
from tracemodel.compat import Filter, debug_mode, disable_debug, enable_debug, get_current_debug_ctx


class Linears(Filter):
    def filter(self, module, data):
        return isinstance(module, nn.Linear)


@pytest.fixture(autouse=True)
def _nothing_stays_patched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = nn.Module.__call__, vars(nn.Sequential)["forward"]
    yield
    assert get_current_debug_ctx() is None
    assert (nn.Module.__call__, vars(nn.Sequential)["forward"]) == before


def test_the_public_names():
    assert sorted(name for name in vars(compat) if not name.startswith("_")) == compat.__all__


def test_tensors_go_to_a_rank_folder_that_load_opens(tmp_path):
    model, x = models.mlp(), torch.randn(2, 8)
    assert enable_debug(model, str(tmp_path / "dump")) is None
    y = model(x)
    run = disable_debug()
    for one in (run, tracemodel.load(tmp_path / "dump"), tracemodel.load(tmp_path / "dump/rank0")):
        assert [call.path for call in one.calls] == ["", "0", "1", "2"]
        assert torch.equal(one["2"].output.materialize(), y)
        assert torch.equal(one["0"].inputs["input"].materialize(), x)


def test_debug_mode_yields_the_model_and_saves_to_data_dump(tmp_path):
    model = models.mlp()
    for steps in (2, 1):
        with torch.inference_mode(), debug_mode(model) as given:
            for _ in range(steps):
                given.forward(torch.randn(2, 8))
        assert len(tracemodel.load(tmp_path / "data_dump" / "rank0").roots) == steps


def test_enabling_in_one_cell_and_disabling_in_a_later_one():
    shell = InteractiveShell.instance()
    cells = (
        "import torch; from tracemodel.compat import *; net = torch.nn.Linear(2, 2)",
        "enable_debug(net)",
        "net(torch.ones(2));",
        "import tracemodel\nwith tracemodel.trace() as inner: net(torch.ones(2))",
        "run = disable_debug()",
    )
    try:
        for cell in cells:
            shell.run_cell(cell).raise_error()
        run, inner = shell.user_ns["run"], shell.user_ns["inner"]
    finally:
        InteractiveShell.clear_instance()
    assert [(call.model, call.step) for call in run.calls] == [("net", 0), ("net", 1)]
    assert len(inner.calls) == 1


def test_enabling_twice_is_an_error_that_leaves_the_first_running():
    model = models.mlp()
    enable_debug(model)
    with pytest.raises(TracemodelError, match=r"already enabled.*disable_debug"):
        enable_debug(model)
    with pytest.raises(TracemodelError, match="already enabled"), debug_mode(model):
        pytest.fail("the block ran")
    model(torch.randn(2, 8))
    assert len(disable_debug().calls) == 4
    with pytest.raises(TracemodelError, match="not enabled"):
        disable_debug()


@pytest.mark.parametrize("filter", [Linears(), lambda module: isinstance(module, nn.Linear)])
def test_a_filter_chooses_what_is_recorded_and_what_gets_actions(filter):
    model, seen = models.mlp(), []
    enable_debug(model, filter=filter)
    get_current_debug_ctx().register_pre_forward_action(Filter(), lambda m, *_: seen.append(m))
    model(torch.randn(2, 8))
    assert [call.path for call in disable_debug().calls] == ["", "0", "2"]
    assert seen == [model[0], model[2]]


def test_actions_get_the_data_and_the_position():
    model, x, events = nn.Sequential(models.mlp(), nn.Linear(2, 2)), torch.randn(2, 8), []
    model[0].name = "body"

    def note(module, data, context):
        names, indices = context.get_current_modules_tree(), context.get_module_indices_tree()
        place = "-".join(f"{index}.{name}" for index, name in zip(indices, names, strict=False))
        events.append((place, context.check_in_pre_forward(), data))
        return "ignored"

    with debug_mode(model):
        context = get_current_debug_ctx()
        context.register_pre_forward_action(Linears(), note)
        context.register_after_forward_action(lambda module, data: module is model[1], note)
        assert context.get_current_model_loop_index() == 0
        y = model(x)
        model(x)
        assert context.get_current_model_loop_index() == 5
    assert [event[:2] for event in events[:5]] == [
        ("1.body-1.Linear", True),
        ("1.body-3.Linear", True),
        ("2.Linear", True),
        ("2.Linear", False),
        ("3.body-1.Linear", True),
    ]
    (args, output), [first_input] = events[3][2], events[0][2]
    assert first_input is x and args is events[2][2] and output is y


def test_an_action_may_call_modules_and_write_files_beside_the_trace(tmp_path):
    def dump(module, data, context):
        torch.save(module(*data), context.get_log_folder() / "mine.pt")

    with debug_mode(models.mlp(), tmp_path / "dump") as model:
        get_current_debug_ctx().register_pre_forward_action(Linears(), dump)
        y = model(torch.randn(2, 8))
    assert torch.equal(torch.load(tmp_path / "dump/rank0/mine.pt", weights_only=True), y)
    assert len(tracemodel.load(tmp_path / "dump").calls) == 4


@pytest.mark.parametrize("phase", ["pre", "after"])
def test_what_an_action_raises_reaches_the_user(phase):
    def refuse(module, data, context):
        raise LookupError("from my action")

    with debug_mode(models.mlp()) as model:
        context = get_current_debug_ctx()
        getattr(context, f"register_{phase}_forward_action")(Linears(), refuse)
        with pytest.raises(LookupError, match="from my action"):
            model(torch.randn(2, 8))
        assert context.get_current_modules_tree() == []
    assert model(torch.randn(2, 8)).shape == (2, 2)


def test_a_crash_runs_the_after_actions_and_is_saved(tmp_path):
    outputs = []

    def look(module, data, context):
        outputs.append(data[1])
        data[1].sum()

    with pytest.raises(RuntimeError, match="shapes") as caught, debug_mode(models.mlp()) as model:
        get_current_debug_ctx().register_after_forward_action(None, look)
        model(torch.randn(2, 5))
    assert outputs == [None] and "AttributeError" in caught.value.__notes__[0]
    [finding] = tracemodel.load(tmp_path / "data_dump").findings
    assert (finding.kind, finding.call.path) == ("exception", "0")


def test_backward_works_and_the_trace_can_be_taken_within_the_block():
    with debug_mode(models.mlp()) as model:
        model(torch.randn(2, 8)).sum().backward()
        run = disable_debug()
    assert torch.equal(run["2"].output.grad.materialize(), torch.ones(2, 2))


def test_other_files_in_the_folder_are_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with debug_mode(models.mlp(), tmp_path) as model:
        model(torch.randn(2, 8))
    assert len(tracemodel.load(tmp_path).calls) == 4
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_bad_arguments_fail_at_once(tmp_path):
    model = models.mlp()
    (tmp_path / "mine").touch()
    with pytest.raises(TraceFormatError, match="mine"):
        enable_debug(model, tmp_path / "mine")
    with pytest.raises(TracemodelError, match="Module"):
        enable_debug("model")
    with pytest.raises(TracemodelError, match="Filter object"):
        enable_debug(model, filter=Linears)
    with pytest.raises(ZeroDivisionError):
        enable_debug(model, filter=lambda module: 1 / 0)
    with debug_mode(model), pytest.raises(TracemodelError, match="action must be"):
        get_current_debug_ctx().register_pre_forward_action(Filter(), None)


def test_a_failed_save_does_not_lose_the_trace(tmp_path):
    model = models.mlp()
    enable_debug(model, tmp_path / "dump")
    model(torch.randn(2, 8))
    (tmp_path / "dump").rename(tmp_path / "moved")
    (tmp_path / "dump").touch()
    with pytest.raises(TraceFormatError) as caught:
        disable_debug()
    assert len(caught.value.trace.calls) == 4
