"""Our files against those of the installed transformers, and each defect of theirs."""

import dataclasses
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracemodel
from tests import models
from tests.models import Apply
from tracemodel.compat import model_addition_debugger_context as debugger

CASES = {
    "llama": lambda: (models.llama(), {"input_ids": models.tokens()}),
    "bert": lambda: (models.bert(), {"input_ids": models.tokens(batch=2)}),
    "vit": lambda: (models.vit(), {"pixel_values": models.images()}),
    "resnet": lambda: (models.resnet(), {"pixel_values": models.images()}),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x) + x


class Net(nn.Module):
    """Submodules by keyword, and a function for `forward`."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def blocks(count):
    return nn.Sequential(*(Block() for _ in range(count)))


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def tree_in(folder, name="Net", kind="FULL_TENSORS"):
    return json.loads((folder / f"{name}_debug_tree_{kind}.json").read_text())


def paths_of(node):
    return [child["module_path"] for child in node["children"]]


def assert_same_files(folder, model, args=(), kwargs=None, repeated=None, **options):
    """`repeated` marks the files that transformers loses, as it overwrites them."""
    from transformers import model_addition_debugger_context as original

    with debugger(model, folder / "ours", **options) as given:
        given(*args, **kwargs or {})
    try:
        with original(model, str(folder / "theirs"), **options):
            model(*args, **kwargs or {})
    finally:
        torch.set_printoptions(profile="default")
    ours, theirs = files_in(folder / "ours"), files_in(folder / "theirs")
    assert sorted(name for name in ours if not repeated or repeated not in name) == sorted(theirs)
    for name in sorted(theirs):
        text = ours[name].replace(b".call1.", b".") if repeated else ours[name]
        assert text.splitlines() == theirs[name].splitlines(), name


@pytest.mark.parametrize("use_repr", [True, False])
@pytest.mark.parametrize("do_prune_layers", [True, False])
@pytest.mark.parametrize("case", CASES)
def test_files_equal_those_of_transformers(tmp_path, case, do_prune_layers, use_repr):
    model, inputs = CASES[case]()
    # Each layer of ViT calls its dropout twice.
    repeated = ".call1." if case == "vit" else None
    options = {"do_prune_layers": do_prune_layers, "use_repr": use_repr}
    assert_same_files(tmp_path, model, (), inputs, repeated, **options)


def test_half_precision_and_inference_mode_give_the_same_files(tmp_path):
    with torch.inference_mode():
        assert_same_files(tmp_path, models.llama().bfloat16(), (models.tokens(),))


@dataclasses.dataclass
class Settings:
    scale: torch.Tensor


@pytest.mark.parametrize("use_repr", [True, False])
def test_unusual_arguments_give_the_same_files(tmp_path, use_repr):
    def forward(self, x, **extra):
        return self.head(self.inner(x, self.head.bias, **extra))

    inner = Net(lambda self, x, bias, **extra: x + bias)
    extra = {
        "size": torch.Size([2, 3]),
        "thing": object(),
        "long": list(range(100)),
        "by_number": {1: torch.ones(2), None: "text\n"},
        "layer": nn.Sequential(nn.ReLU()),
        "settings": Settings(torch.ones(2)),
        "strided": torch.randn(70, 90).t(),
    }
    model = Net(forward, inner=inner, head=nn.Linear(4, 4))
    x = torch.randn(2, 4, requires_grad=True)
    assert_same_files(tmp_path, model, (x,), extra, use_repr=use_repr)


def test_a_model_without_submodules_and_one_on_the_meta_device(tmp_path):
    with torch.no_grad():
        assert_same_files(tmp_path / "leaf", nn.Linear(4, 2), (torch.randn(2, 4),))
    assert_same_files(tmp_path / "meta", blocks(1).to("meta"), (torch.ones(2, 4, device="meta"),))


def test_forward_may_be_called_directly_and_files_go_to_the_working_directory(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with debugger(models.llama(layers=1)) as model:
        model.forward(input_ids=models.tokens())
    tree = tree_in(tmp_path, "LlamaForCausalLM")
    assert tree["inputs"]["kwargs"]["input_ids"]["shape"] == "torch.Size([1, 6])"


def test_a_module_called_twice_keeps_both_tensors(tmp_path):
    model, x = Net(lambda self, x: self.fc(self.fc(x)), fc=nn.Linear(4, 4)), torch.randn(2, 4)
    with debugger(model, tmp_path, use_repr=False):
        y = model(x)
    names = [child["outputs"]["value"] for child in tree_in(tmp_path)["children"]]
    first, second = (load_file(tmp_path / name)["data"] for name in names)
    assert names == ["./Net.fc_outputs.call1.safetensors", "./Net.fc_outputs.safetensors"]
    assert torch.equal(first, model.fc(x)) and torch.equal(second, y)


def test_print_options_and_the_model_stay_as_they_were(tmp_path):
    model, x = blocks(2), torch.randn(3, 40)
    before = repr(x), [set(vars(part)) for part in model.modules()], nn.Module.__call__
    with debugger(model, tmp_path):
        model(x[:, :4])
        assert repr(x) == before[0]
    assert (repr(x), [set(vars(part)) for part in model.modules()], nn.Module.__call__) == before


def test_the_users_own_print_options_are_put_back(tmp_path):
    x = torch.randn(3, 40) * 1e-5
    try:
        torch.set_printoptions(precision=6, linewidth=57, sci_mode=False)
        before = repr(x)
        with debugger(nn.ReLU(), tmp_path) as model:
            model(x)
        assert repr(x) == before
    finally:
        torch.set_printoptions(profile="default")


def test_gradients_still_work_also_under_checkpointing(tmp_path):
    model = Net(lambda self, x: checkpoint(self.body, x, use_reentrant=False), body=blocks(2))
    x = torch.randn(2, 4, requires_grad=True)
    expected = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    with debugger(model, tmp_path):
        found = torch.autograd.grad(model(x).sum(), [x, *model.parameters()])
    assert all(map(torch.equal, found, expected))
    assert len(list(tmp_path.glob("*SUMMARY.json"))) == 1


@pytest.mark.parametrize("use_repr", [True, False])
def test_a_crash_still_writes_the_files(tmp_path, use_repr):
    model = nn.Sequential(nn.Linear(4, 3), nn.Linear(4, 2))
    with pytest.raises(RuntimeError, match="shapes"), debugger(model, tmp_path, use_repr=use_repr):
        model(torch.randn(2, 4))
    good, bad = tree_in(tmp_path, "Sequential", "SUMMARY")["children"]
    assert good["outputs"]["shape"] == bad["inputs"]["args"][0]["shape"] == "torch.Size([2, 3])"
    assert bad["outputs"] is None and bad["error"].startswith("RuntimeError: mat1 and mat2")
    [finding] = tracemodel.load(tmp_path).findings
    assert (finding.kind, finding.call.path) == ("exception", "1")


def test_an_exception_caught_within_forward_leaves_the_root_intact(tmp_path):
    def forward(self, x):
        try:
            return self.wrong(x[0])
        except RuntimeError:
            return self.right(x)

    model = Net(forward, wrong=nn.Linear(9, 2), right=nn.Linear(4, 2))
    with debugger(model, tmp_path):
        model(torch.randn(2, 4))
    tree = tree_in(tmp_path)
    assert tree["inputs"]["args"][0]["shape"] == "torch.Size([2, 4])"
    assert paths_of(tree) == ["Net.wrong", "Net.right"]
    assert tracemodel.load(tmp_path).findings == []


def test_pruning_keeps_the_block_where_a_nan_starts(tmp_path):
    model = blocks(5)
    model[1].linear.weight.data[0, 0] = torch.nan
    with debugger(model, tmp_path):
        model(torch.randn(2, 4))
    assert paths_of(tree_in(tmp_path, "Sequential")) == [f"Sequential.{n}" for n in (0, 1, 4)]
    assert [one.call.path for one in tracemodel.load(tmp_path).findings] == ["1.linear"]


def test_pruning_is_not_stopped_by_masks(tmp_path):
    def masking():
        return Net(
            lambda self, x: self.softmax(x.tril() + x.new_full((4, 4), -torch.inf).triu(1)),
            softmax=nn.Softmax(-1),
        )

    model = nn.Sequential(*(masking() for _ in range(4)))
    assert_same_files(tmp_path, model, (torch.randn(4, 4),))


def test_two_lists_are_pruned_apart(tmp_path):
    def forward(self, x):
        for block in (*self.encoder, *self.decoder):
            x = block(x)
        return x

    model = Net(forward, encoder=nn.ModuleList(blocks(3)), decoder=nn.ModuleList(blocks(2)))
    with debugger(model, tmp_path):
        model(torch.randn(2, 4))
    kept = ["Net.encoder.0", "Net.encoder.2", "Net.decoder.0", "Net.decoder.1"]
    assert paths_of(tree_in(tmp_path)) == kept


def test_outputs_of_parents_and_of_attention_are_kept(tmp_path):
    def forward(self, x):
        return self.attention(x, x, self.block(x))[0] * 2

    model = Net(forward, block=Block(), attention=nn.MultiheadAttention(4, 2))
    x = torch.randn(3, 4)
    with debugger(model, tmp_path, use_repr=False):
        y = model(x)
    assert tree_in(tmp_path)["children"][1]["outputs"][0]["shape"] == "torch.Size([3, 4])"
    loaded = tracemodel.load(tmp_path)
    assert torch.equal(loaded[""].output.materialize(), y)
    assert torch.equal(loaded["block"].output.materialize(), model.block(x))
    assert torch.equal(loaded["attention"].output.materialize() * 2, y)


@pytest.mark.filterwarnings("ignore:.*(prototype|beta)")
@pytest.mark.parametrize("use_repr", [True, False])
def test_tensors_of_every_kind_get_the_statistics_that_they_have(tmp_path, use_repr):
    tensors = {
        "empty": torch.empty(0, 3),
        "sparse": torch.eye(2).to_sparse(),
        "double": torch.tensor([1.0, 3.0], dtype=torch.float64),
        "single": torch.tensor([2.0]),
        "complex": torch.ones(2, dtype=torch.complex128),
        "nested": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "float8": torch.ones(2).to(torch.float8_e4m3fn),
    }
    model = Net(lambda self, **tensors: None)
    with debugger(model, tmp_path, use_repr=use_repr):
        model(**tensors)
    tree = tree_in(tmp_path, kind="SUMMARY")
    found = tree["inputs"]["kwargs"]
    assert tree["outputs"] == "None"
    assert set(found["empty"]) == set(found["complex"]) == {"shape", "dtype"}
    assert found["sparse"]["mean"] == "tensor(5.0000e-01)"
    assert found["double"]["mean"] == "tensor(2.0000e+00, dtype=torch.float64)"
    assert set(found["single"]) == {"shape", "dtype", "mean", "min", "max"}
    assert list(tracemodel.load(tmp_path)[""].inputs) == list(tensors)


def test_an_argument_named_value_stays_in_the_summary(tmp_path):
    model = Net(lambda self, value: value)
    with debugger(model, tmp_path):
        model(value=torch.ones(2))
    entry = tree_in(tmp_path, kind="SUMMARY")["inputs"]["kwargs"]["value"]
    assert list(entry) == ["shape", "dtype", "mean", "std", "min", "max"]


def test_each_forward_has_its_own_files_until_the_next_run_replaces_them(tmp_path):
    model, inputs = blocks(1), [torch.randn(size, 4) for size in (1, 2, 3)]
    (tmp_path / "notes.txt").write_text("mine")
    with debugger(model, tmp_path, use_repr=False):
        outputs = [model(x) for x in inputs]
    loaded = tracemodel.load(tmp_path)
    assert [root.step for root in loaded.roots] == [0, 1, 2]
    assert all(map(torch.equal, (root.output.materialize() for root in loaded.roots), outputs))
    assert tree_in(tmp_path, "Sequential.2")["inputs"]["args"][0]["shape"] == "torch.Size([2, 4])"
    assert tree_in(tmp_path, "Sequential")["inputs"]["args"][0]["shape"] == "torch.Size([3, 4])"
    with debugger(model, tmp_path):
        model(inputs[0])
    assert len(tracemodel.load(tmp_path).roots) == 1
    assert not list(tmp_path.rglob("*inputs*.safetensors"))
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_calling_only_a_submodule_writes_its_tree(tmp_path):
    model = Net(None, block=Block())
    with debugger(model, tmp_path):
        model.block(torch.randn(2, 4))
    assert tree_in(tmp_path)["module_path"] == "Net.block"
    assert paths_of(tree_in(tmp_path)) == ["Net.block.linear"]


def test_what_a_forward_hook_returns_is_recorded(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2))
    model[0].register_forward_hook(lambda module, args, output: torch.full_like(output, 7))
    with debugger(model, tmp_path):
        model(torch.randn(2, 4))
    assert tree_in(tmp_path, "Sequential")["children"][0]["outputs"]["min"] == "tensor(7.0000e+00)"


def test_names_cannot_lead_out_of_the_folder(tmp_path):
    names = ["a/b", "A/B", "é" * 300]
    parts = {name: Apply(torch.neg) for name in names}
    model = Net(
        lambda self, x, **_: [part(x + n) for n, part in enumerate(parts.values())], **parts
    )
    with debugger(model, tmp_path / "debug", use_repr=False):
        model(torch.ones(2), **{"/../../up": torch.ones(1)})
    loaded = tracemodel.load(tmp_path / "debug")
    assert [file.name for file in tmp_path.iterdir()] == ["debug"]
    assert [loaded[name].output.materialize()[0] for name in names] == [-1, -2, -3]


def test_a_bad_debug_path_fails_before_the_model_runs(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ValueError, match="debug_path"), debugger(Block(), tmp_path / "file"):
        pytest.fail("the block ran")


def test_it_needs_no_transformers(tmp_path):
    script = (
        "import sys; sys.modules['transformers'] = None\n"
        "import torch, tracemodel\n"
        "with tracemodel.compat.model_addition_debugger_context(torch.nn.ReLU()) as model:\n"
        "    model(torch.ones(2))\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert tree_in(tmp_path, "ReLU")["outputs"]["value"] == ["tensor([1.0000e+00, 1.0000e+00])"]
