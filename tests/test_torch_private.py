"""Pins what each private name of torch does, so that a new release fails here first."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from tests.formats.helpers import exit_code, in_child
from tracemodel import torch_private


class Probe(torch.autograd.Function):
    @staticmethod
    def forward(context, x, seen):
        context.seen = seen
        seen["forward"] = torch_private.in_custom_function(), torch_private.in_backward()
        return x * 1

    @staticmethod
    def backward(context, gradient):
        context.seen["backward"] = torch_private.in_backward(), torch_private.running_node()
        return gradient, None


def test_autograd_state_and_node_numbers():
    seen, leaf = {}, torch.ones(2, requires_grad=True)
    number = torch_private.next_node_number()
    result = Probe.apply(leaf, seen)
    result.sum().backward()
    assert seen == {"forward": (True, False), "backward": (True, result.grad_fn)}
    assert torch_private.node_number(result.grad_fn) == number
    assert torch_private.is_custom_node(result.grad_fn)
    assert not torch_private.is_custom_node((leaf * 2).grad_fn)
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not torch_private.in_custom_function()


def test_every_backward_pass_goes_through_the_entry(monkeypatch):
    calls, leaf = [], torch.ones(1, requires_grad=True)
    original = getattr(*torch_private.BACKWARD_ENTRY)

    def spy(*args, **kwargs):
        calls.append((len(args[4]), kwargs["accumulate_grad"]))
        return original(*args, **kwargs)

    monkeypatch.setattr(*torch_private.BACKWARD_ENTRY, spy)
    (leaf * 2).backward()
    torch.autograd.grad(leaf * 2, leaf)
    assert calls == [(0, True), (1, False)]


def test_a_write_to_a_view():
    base = torch.ones(4, requires_grad=True) * 2
    before, view = base.grad_fn, base[:2]
    view.relu_()
    assert torch_private.view_base(view) is base
    assert torch_private.is_in_place_on_view(base.grad_fn)
    assert base.grad_fn.next_functions[0][0] is before


def test_hidden_work_escapes_modes_autocast_and_autograd():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, *_, **__):
            raise AssertionError

    matrix = torch.ones(2, 2, requires_grad=True)
    with torch.autocast("cpu"), torch.device("meta"), Refusing():
        assert torch_private.is_any_autocast_enabled()
        with torch_private.no_function_modes(), torch_private.no_dispatch():
            product = matrix @ torch.ones(2, 2)
    assert (product.dtype, product.is_cpu, product.requires_grad) == (torch.float32, True, False)


def test_function_modes_can_be_set_aside():
    with torch.device("meta"):
        modes = torch_private.function_modes()
        torch_private.set_function_modes([])
        assert torch.ones(1).is_cpu
        torch_private.set_function_modes(modes)
        assert torch.ones(1).is_meta
        with torch_private.no_function_modes():
            assert torch.ones(1).is_cpu


def test_transformed_tensors():
    batch, found = torch.arange(6.0).reshape(2, 3), []

    def look(column):
        with torch_private.no_dispatch():
            found.append(
                (torch_private.is_transformed(column), torch_private.untransformed(column))
            )
        return column

    torch.vmap(look, in_dims=1)(batch)
    torch.func.functionalize(look)(batch.T)
    assert all(is_wrapped and torch.equal(inner, batch.T) for is_wrapped, inner in found)
    assert not torch_private.is_transformed(batch)


def test_batched_gradients_are_recognized():
    leaf, found = torch.ones(2, requires_grad=True), []
    result = leaf * 2
    result.register_hook(lambda one: found.append(torch_private.is_legacy_batched(one)))
    torch.autograd.grad(result, leaf, torch.eye(2), is_grads_batched=True)
    assert found == [True]


def test_subclasses():
    rows = [torch.ones(2, 3), torch.zeros(1, 3)]
    jagged = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert all(map(torch.equal, torch_private.jagged_rows(jagged), rows))
    assert torch_private.overrides_dispatch(jagged)
    assert not torch_private.overrides_dispatch(nn.Parameter(rows[0]))


def test_hooks():
    layer = nn.Linear(2, 2)
    layer.register_forward_pre_hook(min)
    layer.register_forward_hook(max)
    layer.register_full_backward_pre_hook(abs)
    layer.register_full_backward_hook(any)
    layer.bias.register_hook(all)
    with nn.modules.module.register_module_forward_hook(len):
        assert [hook for _, hook in torch_private.hooks_of(layer)] == [min, max, abs, any, len, all]


def test_the_tables_of_a_tensors_hooks():
    weight = nn.Parameter(torch.ones(1))
    assert torch_private.gradient_hook_tables(weight) == (None, None)
    weight.register_hook(abs), weight.register_post_accumulate_grad_hook(id)
    tables = torch_private.gradient_hook_tables(weight)
    assert [list(table.values()) for table in tables] == [[abs], [id]]


def test_compiled_code_asks_for_the_stance(monkeypatch):
    compiled, asked = torch.compile(lambda: 1, backend="eager"), []
    monkeypatch.setattr(*torch_private.stance_entry(), asked.append)
    compiled()
    torch.compiler.disable(lambda: 1)()
    assert [callable(compiler) for compiler in asked] == [True, False]


@pytest.mark.parametrize("wrap", [torch.compile, nn.DataParallel, checkpoint_wrapper])
def test_wrappers(wrap):
    model = nn.ReLU()
    assert torch_private.wrapped_module(wrap(model)) is model
    # Importing Lightning replaces `torch.compile`.
    is_compiler = wrap.__name__ == "compile"
    assert (type(wrap(model)).__name__ == torch_private.COMPILED_WRAPPER) == is_compiler
    assert torch_private.wrapped_module(model) is None


def test_a_modules_own_parts():
    norm = nn.BatchNorm1d(2)
    assert list(torch_private.parameter_table(norm).items()) == list(norm.named_parameters())
    assert list(torch_private.buffer_table(norm).items()) == list(norm.named_buffers())
    assert list(torch_private.children_table(nn.Sequential(norm)).items()) == [("0", norm)]


def test_registration_hooks(monkeypatch):
    names = []
    for hooks in torch_private.REGISTRATION_HOOKS:
        monkeypatch.setitem(hooks, "test", lambda module, name, part: names.append(name))
    nn.Sequential(nn.Linear(1, 1, bias=False))
    assert names == ["weight", "0"]


def test_global_forward_hooks():
    with (
        nn.modules.module.register_module_forward_pre_hook(print),
        nn.modules.module.register_module_forward_hook(repr),
    ):
        tables = torch_private.GLOBAL_FORWARD_HOOKS
        assert [list(hooks.values()) for hooks in tables] == [[print], [repr]]


def test_registered_operators():
    assert torch_private.registered_operator(torch.ops.aten.neg.default) == ("aten.neg", ["self"])
    assert torch_private.registered_operator(torch.ops.aten.neg) == ("aten.neg", [])
    assert torch_private.registered_operator(torch.neg) is None


def test_the_namespace_of_functional_collectives():
    namespace = getattr(torch.ops, torch_private.FUNCTIONAL_COLLECTIVES.removeprefix("torch.ops."))
    assert namespace.all_reduce.default.name().endswith("::all_reduce")


def test_dispatch_files_exist():
    folder = Path(torch.__file__).parent
    assert [file for file in torch_private.DISPATCH_FILES if not (folder / file).exists()] == []


def test_versions_schemas_and_modes():
    tensor, seen = torch.ones(2), []
    assert torch_private.version_of(tensor.add_(1)) == 1
    with torch.inference_mode():
        assert torch_private.version_of(torch.ones(2)) is None
    norm = nn.BatchNorm1d(2)
    torch_private.buffer_table(norm)["running_mean"] = tensor
    assert norm.running_mean is tensor
    written = torch_private.written_arguments(torch.ops.aten.add.out, (1, 2), {"out": 3})
    assert written == [3]

    class Functions(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    class Operators(torch_private.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args)

    with Functions(), torch_private.no_function_modes():
        torch.sin(tensor)
        with torch_private.with_function_modes():
            torch.cos(tensor)
    with Operators():
        torch.tan(tensor)
    assert seen == [torch.cos, torch.ops.aten.tan.default]


def test_the_guard_of_inference_mode_puts_back_grad_mode_and_autocast():
    with torch.no_grad():
        with torch_private.inference_mode(False):
            assert torch.is_grad_enabled()
            torch.set_autocast_enabled("cpu", True)
        assert not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    with torch_private.inference_mode(True):
        assert torch.ones(1).is_inference()


def test_dispatch_modes_are_counted_and_dropped():
    class Refusing(TorchDispatchMode):
        def __torch_dispatch__(self, *arguments, **keywords):
            raise AssertionError

    drop = torch_private.dispatch_mode_keeper()
    Refusing().__enter__()
    assert torch_private.count_dispatch_modes() == 1
    drop()
    assert torch.ones(1).item() == 1
    assert not torch.utils._python_dispatch.is_in_torch_dispatch_mode()


def test_a_count_of_writes_is_set_back():
    tensor = torch.ones(2).add_(1)
    set_back = torch_private.version_keeper(tensor)
    tensor.add_(1)
    set_back()
    assert torch_private.version_of(tensor) == 1


def test_the_nodes_of_leaves_and_of_views_after_a_write():
    leaf = torch.ones(2, 4, requires_grad=True)
    base = leaf * 2
    view = base[:, 1:3]
    assert torch_private.is_leaf_node(base.grad_fn.next_functions[0][0])
    assert not torch_private.is_leaf_node(base.grad_fn)
    assert torch_private.rebased_view(view.grad_fn) is None
    base[0].mul_(2)
    assert torch_private.rebased_view(view.grad_fn) == ((2, 2), (4, 1), 1)


def test_replicas():
    module = nn.Linear(2, 2)
    replica = module._replicate_for_data_parallel()
    assert torch_private.is_replica(replica) and not torch_private.is_replica(module)
    keys = map(torch_private.replica_key, (module, replica, nn.Linear(2, 2)))
    assert next(keys) == next(keys) != next(keys)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo keeps no record of its collectives")
def test_barriers_are_told_from_other_collectives(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        torch.distributed.barrier()
        torch.distributed.all_reduce(torch.ones(1))
        torch.distributed.barrier()
        assert torch_private.operation_counts()[0] == {"": 3}
        assert torch_private.barrier_numbers() == {1, 3}
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.skipif(torch.__version__ < "2.9", reason="gloo keeps no record of its collectives")
def test_operation_counts_tell_collectives_from_sends(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def work(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=rank)
        group, x = dist.new_group(), torch.ones(1)
        for one in (None, group, group):
            dist.all_reduce(x, group=one)
        assert torch_private.operation_counts() == ({"": 1, group.group_name: 2}, True)
        (dist.recv if rank else dist.send)(x, 1 - rank)
        assert torch_private.operation_counts() == ({"": 2, group.group_name: 2}, False)
        dist.barrier()

    children = [in_child(lambda rank=rank: work(rank)) for rank in range(2)]
    assert [exit_code(child) for child in children] == [0, 0]


def test_unusable_saved_tensors():
    x = torch.ones(3, requires_grad=True)
    operand = x + 1
    result = operand.sin().exp()
    of_result = result.grad_fn
    of_operand = of_result.next_functions[0][0]
    assert not list(torch_private.unusable_saved_tensors(of_result))
    operand += 1
    result += 1
    for node, tensor in ((of_operand, operand), (of_result, result)):
        (saved,) = torch_private.unusable_saved_tensors(node)
        assert saved.tensor.data_ptr() == tensor.data_ptr()
        assert saved.is_result == (tensor is result)
        assert "by an inplace operation" in saved.error
    (loss := x.exp()).sum().backward()
    (saved,) = torch_private.unusable_saved_tensors(loss.grad_fn)
    assert (saved.tensor, "a second time" in saved.error) == (None, True)


def test_optimizers_call_the_global_hooks_from_one_frame(monkeypatch):
    frames = []
    for hooks in (torch_private.BEFORE_STEP_HOOKS, torch_private.AFTER_STEP_HOOKS):
        monkeypatch.setitem(hooks, "test", lambda *_: frames.append(sys._getframe(1)))
    torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=1).step()
    assert len(frames) == 2 and frames[0] is frames[1]


def test_what_a_node_saved():
    x = torch.randn(2, 3, requires_grad=True)
    y = x.softmax(-1)
    assert torch_private.saved_by(y.grad_fn, "dim") == -1
    assert torch.equal(torch_private.saved_by(y.grad_fn, "result"), y)
    assert torch_private.result_shape(y.grad_fn) == (2, 3)
    y.sum().backward()
    assert torch_private.saved_by(y.grad_fn, "result") is None
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda _: 1 / 0):
        assert torch_private.saved_by(x.softmax(-1).grad_fn, "result") is None


def test_what_a_node_saved_and_whether_it_is_packed():
    x = torch.ones(2, requires_grad=True)
    node = (x * x).grad_fn
    assert torch_private.saved_names(node) == ["other", "self"]
    assert not torch_private.has_packed_tensors(node)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert torch_private.has_packed_tensors(x[torch.tensor([0])].grad_fn)


def test_fused_kernels():
    class Seen(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.add(torch_private.fused_kernels().get(func.overloadpacket))
            return func(*args, **(kwargs or {}))

    seen, x = set(), torch.ones(1, 2, 4)
    with torch.no_grad(), Seen():
        nn.functional.scaled_dot_product_attention(x[None], x[None], x[None])
        nn.TransformerEncoderLayer(4, 2, 4, batch_first=True).eval()(x)
    assert seen == {None, "fused attention", "fused encoder layers"}


def test_what_a_node_holds_is_read_without_unpacking():
    x = torch.ones(2, requires_grad=True)
    result = x.exp()[torch.tensor([0])].exp()
    (held,) = torch_private.held_by(result.grad_fn)
    assert held.data_ptr() == result.data_ptr()
    result.backward()
    assert list(torch_private.held_by(result.grad_fn)) == [None]
    assert not list(torch_private.held_by(result.grad_fn.next_functions[0][0]))
    with torch.autograd.graph.saved_tensors_hooks(lambda _: "packed", lambda _: 1 / 0):
        assert list(torch_private.held_by(x.exp().grad_fn)) == ["packed"]


def test_operators_on_lists_and_the_layers_that_depend_on_the_mode():
    parts = [torch.tensor([3.0, 4.0]).half()]
    assert torch_private.each_norm(parts, 2, dtype=torch.float64) == (torch.tensor(5.0).double(),)
    assert not torch_private.each_difference(parts, parts)[0].any()
    torch_private.each_copy(parts, [torch.ones(2).half()], non_blocking=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert scaler.scale(parts[0].sum()) == 2 * torch_private.scale_tensor(scaler) == 16
    assert issubclass(torch.nn.SyncBatchNorm, torch_private.NORMS_WITH_STATISTICS)
    assert issubclass(torch.nn.AlphaDropout, torch_private.DROPOUTS)


def test_every_custom_function_is_applied_through_one_base(monkeypatch):
    bound_earlier = Probe.apply
    monkeypatch.setattr(
        torch_private.FUNCTION_BASE, "apply", classmethod(lambda *seen: seen), raising=False
    )
    assert bound_earlier(1, 2) == (Probe, 1, 2)


def test_the_compiler_forgets_only_what_came_later():
    # The stance "fail_on_recompile" would leave dynamo's frame evaluator on, for all later tests.
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    earlier, later = (torch.compile(f, backend=backend) for f in (lambda x: -x, lambda x: x + 1))
    earlier(torch.ones(2))
    forget = torch_private.compiler_keeper()
    later(torch.ones(2))
    forget()
    earlier(torch.ones(2))
    assert len(graphs) == 2
    later(torch.ones(2))
    assert len(graphs) == 3


def test_whether_cuda_is_initialized(monkeypatch):
    assert torch_private.is_cuda_initialized() == torch.cuda.is_initialized()
    monkeypatch.setattr(torch.cuda, "_initialized", True)
    assert torch_private.is_cuda_initialized() and torch.cuda.is_initialized()
