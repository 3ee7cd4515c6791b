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
    assert sorted(name for name in vars(compat) if not name.startswith("_")) == sorted(
        compat.__all__
    )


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


class Gate(nn.Module):
    def forward(self, hidden, pair):
        return hidden * pair[0], {"skipped": hidden}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.gate = nn.Sequential(nn.Linear(2, 2)), Gate()

    def forward(self, x):
        return self.gate(self.body(x), [x + 1, x + 2])[0]


def dumped(folder):
    return {file.name: torch.load(file).tolist() for file in folder.glob("*.pt")}


def test_the_tensor_files_have_tensorrt_llms_names(tmp_path):
    model, x = Gated(), torch.randn(2)
    with debug_mode(model):
        y = model(x)
    hidden = model.body(x)
    given = {"hidden": hidden, "pair": x + 1, "2": x + 2}
    expected = {f"2.Gate-input.{label}": tensor for label, tensor in given.items()}
    expected |= {f"2.Gate-output.{label}": tensor for label, tensor in (given | {"3": y}).items()}
    for place in "1.Sequential", "1.Sequential-1.Linear":
        expected |= {f"{place}-input.input": x, f"{place}-output.input": x}
        expected[f"{place}-output.1"] = hidden
    expected = {f"{name}.pt": tensor.tolist() for name, tensor in expected.items()}
    assert dumped(tmp_path / "data_dump/rank0") == expected


def test_a_script_may_make_its_own_context_and_hooks(tmp_path):
    model, x = Gated(), torch.randn(2)
    with debug_mode(model, "ours"):
        model(x)
    compat.set_current_debug_ctx(context := compat.DebuggerContext("own"))
    for part in list(model.modules())[1:]:
        before = part.register_forward_pre_hook(compat.pre_forward, with_kwargs=True)
        after = part.register_forward_hook(compat.after_forward, with_kwargs=True)
        context.forward_pre_hook_handles[part], context.forward_hook_handles[part] = before, after
    compat.register_tensor_dump_hook()
    model(x)
    assert (context.layer_names, context.layer_inner_counter) == ([], [2])
    assert [action for _, action in context.get_after_forward_action()] == [compat.dump_tensor]
    assert disable_debug() is None
    assert dumped(context.log_folder) == dumped(tmp_path / "ours/rank0")
    assert not any(part._forward_hooks or part._forward_pre_hooks for part in model.modules())
    with pytest.raises(TracemodelError, match="not enabled"):
        compat.register_tensor_dump_hook()


def test_a_dump_of_tensorrt_llms_is_set_aside_once(tmp_path):
    folder = tmp_path / "data_dump/rank0"
    folder.mkdir(parents=True)
    torch.save(torch.zeros(1), folder / "1.Linear-input.input.pt")
    with pytest.warns(UserWarning, match="replaced-1") as caught:
        for _ in range(2):
            with debug_mode(models.mlp()) as model:
                model(torch.ones(8))
    assert len(caught) == 1
    assert dumped(folder / "replaced-1") == {"1.Linear-input.input.pt": [0]}
    assert dumped(folder)["1.Linear-input.input.pt"] == [1] * 8


def test_a_tensor_that_cannot_be_saved_does_not_end_the_run():
    with pytest.warns(UserWarning, match=r"no \.pt file"), debug_mode(models.mlp()) as model:
        assert torch.vmap(model)(torch.ones(3, 8)).shape == (3, 2)


def test_each_process_of_mpirun_has_its_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("OMPI_COMM_WORLD_RANK", rank)
        with debug_mode(models.mlp()) as model:
            model(torch.ones(8))
        assert dumped(tmp_path / f"data_dump/rank{rank}")
    assert tracemodel.load("data_dump").ranks == [0, 1]


def test_the_hooks_for_names_and_memory(capsys, monkeypatch):
    """There is no GPU here, so torch's readings are made up: each is a GiB above the last."""
    model, used = nn.Sequential(nn.ReLU()), (n << 30 for n in range(1, 9))
    enable_debug(model)
    compat.register_module_name_dump_hook()
    compat.register_memory_info_dump_hook()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        model(torch.ones(1))
    context = get_current_debug_ctx()
    disable_debug()
    assert capsys.readouterr().out.splitlines()[::2] == [
        "module ReLU is running at pre_forward.",
        "module ReLU is running at after_forward.",
    ]
    readings = {"is_available": lambda: True, "synchronize": lambda: None}
    readings |= dict.fromkeys(("memory_allocated", "max_memory_allocated"), lambda: next(used))
    readings["mem_get_info"] = lambda: ((16 << 30) - next(used), 16 << 30)
    for name, reading in readings.items():
        monkeypatch.setattr(torch.cuda, name, reading)
    for context.is_pre_forward in True, False:
        compat.print_memory_info(model, (), context)
    assert (
        capsys.readouterr()
        .out.splitlines()[1]
        .endswith(
            "total used 4.00 GiB, torch used 5.00, torch peak memory: 6.00 GiB, free: 12.00 GiB. "
            "delta total used 3.00 GiB, delta torch used 3.00 GiB, delta torch peak 3.00 GiB."
        )
    )
