"""Every private name of torch that tracemodel uses. A test pins each one's behaviour."""

from __future__ import annotations

import copy
import importlib
import inspect
import operator
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial, reduce
from itertools import chain, repeat
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch._tensor_str import printoptions as printoptions
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from tracemodel.log.errors import UsersError

_C: Any = torch._C
_functorch: Any = _C._functorch

BACKWARD_ENTRY = (torch.autograd, "_engine_run_backward")
"""The function that `backward()` and `autograd.grad` both end in, however they were imported."""

FUNCTIONAL_COLLECTIVES = "torch.ops._c10d_functional"
"""How the qualified names of the functional collectives begin."""

REGISTRATION_HOOKS: tuple[dict[Any, Any], ...] = (
    nn.modules.module._global_module_registration_hooks,
    nn.modules.module._global_parameter_registration_hooks,
)
"""Filled directly, since an interrupt could lose the handle that the public functions return."""

_optimizers: Any = sys.modules[torch.optim.Optimizer.__module__]
BEFORE_STEP_HOOKS: dict[Any, Any] = _optimizers._global_optimizer_pre_hooks
AFTER_STEP_HOOKS: dict[Any, Any] = _optimizers._global_optimizer_post_hooks
"""Every optimizer's `step` calls these, from a frame that lasts as long as the step."""

GLOBAL_FORWARD_HOOKS: tuple[dict[int, Any], ...] = (
    nn.modules.module._global_forward_pre_hooks,
    nn.modules.module._global_forward_hooks,
)

no_function_modes: Callable[[], Any] = _C.DisableTorchFunction
with_function_modes: Callable[[], Any] = _C._EnableTorchFunction
inference_mode: Callable[[bool], Any] = _C._InferenceMode
"""Also sets grad mode to the opposite. Its end puts back grad mode and whether autocast is on."""
is_transformed: Callable[[Tensor], bool] = _functorch.is_functorch_wrapped_tensor
is_legacy_batched: Callable[[Tensor], bool] = _functorch.is_legacy_batchedtensor
is_jit_tracing: Callable[[], bool] = _C._is_tracing
is_cuda_initialized: Callable[[], bool] = partial(getattr, torch.cuda, "_initialized")
"""As `torch.cuda.is_initialized`, with no call of a Python function."""
is_any_autocast_enabled: Callable[[], bool] = _C._is_any_autocast_enabled
next_node_number: Callable[[], int] = _C._autograd._get_sequence_nr
graph_task: Callable[[], int] = _C._current_graph_task_id
"""The number of the run of autograd's engine that this thread works for, or -1."""
running_node: Callable[[], Any] = _C._current_autograd_node

# Reading a weight with `getattr` runs its parametrization, and so can change the module.
parameter_table: Callable[[nn.Module], Any] = operator.attrgetter("_parameters")
buffer_table: Callable[[nn.Module], Any] = operator.attrgetter("_buffers")
children_table: Callable[[nn.Module], Any] = operator.attrgetter("_modules")


def set_children_table(module: nn.Module, table: object) -> None:
    """Any mapping serves, as for a scripted module."""
    vars(module)["_modules"] = table


gradient_hook_tables: Callable[[Tensor], tuple[Any, ...]] = operator.attrgetter(
    "_backward_hooks", "_post_accumulate_grad_hooks"
)
"""Each is a dictionary, or `None` until the tensor gets such a hook."""

HOOK_TABLES = {
    "forward pre-hook": "_forward_pre_hooks",
    "forward hook": "_forward_hooks",
    "backward pre-hook": "_backward_pre_hooks",
    "backward hook": "_backward_hooks",
}
"""Attributes of a module. With `_global` in front, they are those of torch that apply to all."""

_WRAPPERS = {
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.nn.parallel.data_parallel.DataParallel": "module",
    "torch.nn.parallel.distributed.DistributedDataParallel": "module",
    "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel": (
        "_fsdp_wrapped_module"
    ),
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": (
        "_checkpoint_wrapped_module"
    ),
}

_wrapped_names: WeakKeyDictionary[type, str | None] = WeakKeyDictionary()

COMPILED_WRAPPER = "OptimizedModule"
"""The class of what `torch.compile` makes of a module."""

COMPILING = ("torch._higher_order_ops.", "torch.nn.attention.")
"""The modules whose operators call `torch.compile` on every use."""

DISPATCH_FILES = (
    "nn/modules/module.py",
    "overrides.py",
    "_tensor.py",
    "_ops.py",
    "_jit_internal.py",
    "_compile.py",
    "_dynamo/",
    "_library/",
    "utils/_contextlib.py",
    "utils/_device.py",
    "amp/autocast_mode.py",
    "autograd/function.py",
    "distributed/c10d_logger.py",
)
"""Within torch, the files whose frames only pass a call on."""


_OUT_OF_SIGHT = reduce(
    operator.or_,
    (
        _C.DispatchKeySet(key)
        for name in (
            *("Python", "PythonTLSSnapshot", "PreDispatch", "PythonDispatcher"),
            *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
            *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"),
            *(f"Autocast{device}" for device in ("CPU", "CUDA", "XPU", "MPS", "PrivateUse1")),
        )
        if (key := _C._parse_dispatch_key(name)) is not None
    ),
)

no_dispatch: Callable[[], Any] = partial(_C._ExcludeDispatchKeyGuard, _OUT_OF_SIGHT)
"""Compute where no dispatch mode, transform, autocast or autograd can see or alter it.

Selective checkpointing, for one, counts the operators it sees, and gives wrong gradients if ours
are among them. Function modes need `no_function_modes` too. Both are single objects of C++:
a context manager written in Python can be interrupted halfway, and then is never undone.
"""


def in_backward() -> bool:
    return graph_task() != -1


is_forward_grad_enabled: Callable[[], bool] = _C._is_fwd_grad_enabled


def in_custom_function() -> bool:
    """Whether the forward of an `autograd.Function` is running, as in reentrant checkpointing."""
    return not (is_forward_grad_enabled() or torch.is_inference_mode_enabled())


def node_number(node: Any) -> int:
    """What `next_node_number` was when the autograd node was made."""
    return int(node._sequence_nr())


def is_custom_node(node: Any) -> bool:
    """Whether the node is that of an `autograd.Function` written in Python."""
    return issubclass(type(node), _C._FunctionBase)


def is_leaf_node(node: Any) -> bool:
    """Whether the node adds a gradient to the `.grad` of its `variable`."""
    return type(node).__name__ == "AccumulateGrad"


class SavedTensor(NamedTuple):
    tensor: Tensor | None
    """As it is now. `None` once freed, and where torch does not give it."""
    is_result: bool
    error: str
    """What reading it raises."""


def unusable_saved_tensors(node: Any) -> Iterator[SavedTensor]:
    """Those that the node saved, and that were freed or overwritten since."""
    for name in _raw_names(type(node)):
        raw: Any = ()
        try:
            raw = getattr(node, name)
            raw = raw if isinstance(raw, tuple) else (raw,)
            # Reading a packed tensor would run its checkpointed forward again.
            if not any(getattr(one, "unpack_hook", None) for one in raw):
                getattr(node, name.removeprefix("_raw_" if is_custom_node(node) else "_raw"))
        except RuntimeError as error:
            tensors = [getattr(one, "data", None) for one in raw]
            if len(tensors) > 1:
                now = re.search(r"is at version (\d+)", str(error))
                tensors = [
                    t for t in tensors if now and t is not None and t._version == int(now[1])
                ]
            tensor = tensors[0] if len(tensors) == 1 else None
            yield SavedTensor(tensor, "result" in name or name.endswith("_output"), str(error))


def saved_by(node: Any, name: str) -> Any:
    """What the node saved of its operator's argument, or `None` if that cannot safely be read.

    A tensor with an unpack hook is left alone: under checkpointing it would run the forward again.
    """
    raw = getattr(node, f"_raw_saved_{name}", None)
    if raw is not None and getattr(raw, "unpack_hook", True) is not None:
        return None
    try:
        saved = getattr(node, f"_saved_{name}", None)
    except RuntimeError:
        # It was freed or overwritten, which the backward pass will tell the user.
        return None
    # An axis comes back as an unsigned number.
    return saved - (1 << 64) if type(saved) is int and saved >= 1 << 63 else saved


def saved_names(node: Any) -> list[str]:
    """The names of the tensors that a node of torch's own may have saved."""
    names = () if is_custom_node(node) else _raw_names(type(node))
    return [name.removeprefix("_raw_saved_") for name in names]


def held_by(node: Any) -> Iterator[object]:
    """What the node still holds for its backward pass: tensors, or what a hook packed them into.

    Nothing is unpacked, so no hook and no checkpointed forward runs.
    """
    for name in _raw_names(type(node)):
        try:
            raw = getattr(node, name)
        except RuntimeError:
            # A list of tensors raises once it was freed.
            continue
        yield from (getattr(one, "data", None) for one in (raw if type(raw) is tuple else (raw,)))


def _raw_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def has_packed_tensors(node: Any) -> bool:
    """Whether reading what the node saved would run a hook, as under checkpointing."""
    raws = (getattr(node, f"_raw_saved_{name}") for name in saved_names(node))
    parts = (part for raw in raws for part in (raw if isinstance(raw, tuple) else (raw,)))
    return any(getattr(part, "unpack_hook", True) is not None for part in parts)


def result_shape(node: Any, result: int = 0) -> tuple[int, ...]:
    """The shape of a result of the node's operator. Empty for a nested tensor."""
    metadata = node._input_metadata[result]
    return () if getattr(metadata, "is_nested_tensor", False) else tuple(metadata.shape)


NORMS_WITH_STATISTICS: type[nn.Module] = nn.modules.batchnorm._NormBase
DROPOUTS: type[nn.Module] = nn.modules.dropout._DropoutNd
each_norm: Callable[..., Any] = torch._foreach_norm
each_difference: Callable[..., Any] = torch._foreach_sub
each_copy: Callable[..., Any] = torch._foreach_copy_
scale_tensor: Callable[[Any], Tensor] = operator.methodcaller("_get_scale_async")
"""That of a `GradScaler` that has scaled a loss. `get_scale` would wait for its device."""

view_base: Callable[[Tensor], Tensor | None] = operator.attrgetter("_base")


def is_in_place_on_view(node: Any) -> bool:
    """Whether this node stands for a write to a view; its first edge leads to the old base."""
    return type(node).__name__ == "CopySlices"


def rebased_view(node: Any) -> tuple[tuple[int, ...], tuple[int, ...], int] | None:
    """The shape, strides and offset of a view, from the node that a write to its base gives it."""
    if type(node).__name__ != "AsStridedBackward0" or node._saved_storage_offset is None:
        return None
    return node._saved_size, node._saved_stride, node._saved_storage_offset


def untransformed(tensor: Tensor) -> Tensor:
    """The tensor behind `vmap` and `torch.func.grad`, with the batch axes first."""
    axes = []
    while is_transformed(tensor):
        if _functorch.is_functionaltensor(tensor):
            torch._sync(tensor)  # type: ignore[attr-defined, no-untyped-call]
        if _functorch.is_batchedtensor(tensor):
            axes.append(_functorch.maybe_get_bdim(tensor))
        tensor = _functorch.get_unwrapped(tensor)
    tensor = tensor.detach()
    for placed, axis in enumerate(reversed(axes)):
        tensor = tensor.movedim(axis + placed, placed)
    return tensor


def overrides_dispatch(tensor: Tensor) -> bool:
    """Whether a subclass defines its own operators, so that its memory may mean anything."""
    return type(tensor).__torch_dispatch__ is not _C._disabled_torch_dispatch_impl


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Asked by name, since importing that class takes a second."""
    return any(kind.__name__ == "DTensor" for kind in type(tensor).__mro__)


def local_shard(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, without the autograd node that `to_local` makes."""
    shard: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return shard


def collective_result(tensor: Any, *, wait: bool) -> Tensor:
    """The plain tensor behind the result of a functional collective; any other as it is."""
    result: Tensor = tensor
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        result = tensor.elem
        if wait and not tensor.completed:
            wait_for(result)
    return result


def wait_for(result: Tensor) -> None:
    """Returns at once if no functional collective is writing to it."""
    try:
        with no_function_modes(), no_dispatch():
            torch.ops._c10d_functional.wait_tensor(result.detach())
    except RuntimeError as error:
        # torch raises a collective's failure only once, so the user's own wait would pass.
        raise UsersError(error) from None


def process_group(group: Any) -> Any:
    """The group that a collective's argument stands for: a group, its name, or `None`."""
    c10d: Any = torch.distributed.distributed_c10d
    if isinstance(group, str):
        return c10d._resolve_process_group(group)
    return c10d._get_default_group() if group is None else group


def operation_counts() -> tuple[dict[str, int], bool]:
    """How many operations each process group has begun, and whether all were collectives.

    The default group is `""`. gloo also counts sends and receives. They show as a count that is
    past the group's last collective, until the next one.
    """
    c10d: Any = torch.distributed.distributed_c10d
    counts, is_exact, last = {}, True, []
    if dump := getattr(_C._distributed_c10d, "_dump_fr_trace", None):
        groups = pickle.loads(dump(False, False, False)).get("pg_status", {})
        # It also lists the groups that were destroyed.
        living = sorted(groups, key=int)[-len(c10d._world.pg_names) :]
        last = [int(groups[number]["last_enqueued_collective"]) for number in living]
    for group, name in list(c10d._world.pg_names.items()):
        try:
            count = group._get_sequence_number_for_group()
        except RuntimeError:
            continue
        counts["" if group is c10d._get_default_group() else name] = count
        # The record does not name the groups, so each of its entries vouches for one.
        if count in last:
            last.remove(count)
        elif count and "nccl" not in c10d.get_backend_config(group):
            is_exact = False
    return counts, is_exact


def barrier_numbers() -> set[int]:
    """Which of the default group's recent operations were barriers, counted from 1.

    It reads the whole of torch's flight recorder, which can take a tenth of a second.
    """
    entries = []
    for name in ("_dump_fr_trace", "_dump_nccl_trace"):
        if dump := getattr(getattr(_C, "_distributed_c10d", None), name, None):
            entries += pickle.loads(dump(True, False, False)).get("entries", [])
    entries = [entry for entry in entries if entry["process_group"][1] == "default_pg"]
    # It also lists the groups that were destroyed.
    latest = entries and max(entries, key=operator.itemgetter("time_created_ns"))["pg_id"]
    barriers = (entry for entry in entries if entry["profiling_name"].endswith("barrier"))
    return {entry["collective_seq_id"] for entry in barriers if entry["pg_id"] == latest}


def is_fully_sharded(kind: type) -> bool:
    """Whether FSDP2 made the class, from itself and the module's own."""
    return kind.__name__.startswith("FSDP") and kind.__bases__[0].__name__ == "FSDPModule"


def jagged_rows(tensor: Any) -> list[Tensor]:
    """`unbind()` for the jagged layout, whose own goes through the dispatch that we turn off."""
    values, axis = tensor._values.detach(), tensor._ragged_idx - 1
    starts = tensor._offsets
    lengths = starts.diff() if tensor._lengths is None else tensor._lengths
    spans = zip(starts.tolist(), lengths.tolist(), strict=False)
    return [values.narrow(axis, start, length) for start, length in spans]


def wrapped_module(module: nn.Module) -> nn.Module | None:
    """The model inside one of torch's wrappers, which adds nothing to it but a path prefix."""
    kind: type = type(module)
    if kind not in _wrapped_names:
        names = (_WRAPPERS.get(f"{base.__module__}.{base.__name__}") for base in kind.__mro__)
        _wrapped_names[kind] = next(filter(None, names), None)
    name = _wrapped_names[kind]
    return None if name is None else module._modules.get(name)


def is_replica(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_replica"))


def replica_key(module: nn.Module) -> int:
    """Equal for a module and its replicas, which are shallow copies of it."""
    return id(module._forward_hooks)


_SHARED = vars(nn.modules.module)
_global_hook_tables = operator.itemgetter(*("_global" + name for name in HOOK_TABLES.values()))


def hooks_of(module: nn.Module) -> list[tuple[str, object]]:
    """The kind and the function of each hook that runs with the module or on its gradients."""
    tables = [*map(vars(module).get, HOOK_TABLES.values()), *_global_hook_tables(_SHARED)]
    for _, weight in module._parameters.items():
        if type(weight) is nn.Parameter:
            tables.append(weight._backward_hooks)
    if not any(tables):
        return []
    kinds = chain(HOOK_TABLES, (f"global {kind}" for kind in HOOK_TABLES), repeat("gradient hook"))
    pairs = zip(kinds, tables, strict=False)
    return [(kind, hook) for kind, table in pairs if table for hook in table.values()]


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


FUNCTION_BASE: Any = torch.autograd.function._SingleLevelFunction
"""`Function.apply` ends in `super().apply`, so an `apply` that is set here sees every call."""


def isolated_compilation() -> dict[str, Any]:
    """Options with which `torch.compile` spares the user's limit of recompilations, if it can."""
    can_isolate = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    return {"isolate_recompiles": True} if can_isolate else {}


def compiler_keeper() -> Callable[[], None]:
    """Returns a function that makes the compiler forget what it learns from now on.

    What it adds to the cache of a function that it had compiled before cannot be taken out.
    """
    dynamo: Any = importlib.import_module("torch._dynamo")
    codes, profile = dynamo.convert_frame.input_codes, dynamo.pgo
    count, counters = len(codes.seen), copy.deepcopy(dynamo.utils.counters)
    # From the shapes that it has seen, it learns which to make dynamic.
    shapes = copy.deepcopy(profile._CODE_STATE)

    def forget() -> None:
        profile._CODE_STATE = shapes
        while len(codes.seen) > count:
            if (code := codes.seen[-1]()) is not None:
                _C._dynamo.eval_frame.reset_code(code)
                codes.seen_ids.discard(id(code))
            codes.seen.pop()
        dynamo.utils.counters.clear()
        dynamo.utils.counters.update(counters)

    return forget


def export_entry() -> tuple[object, str]:
    """Once the compiler is loaded: what gives the function that captures a strict export."""
    return sys.modules["torch._dynamo"], "export"


def stance_entry() -> tuple[object, str]:
    """Once the compiler is loaded: what each call of compiled code asks whether to compile.

    It is given the compiler, or else `None` or `False`, as by `torch.compiler.disable`.
    """
    return sys.modules["torch._dynamo.eval_frame"], "_callback_from_stance"


def function_modes() -> list[Any]:
    """This thread's function modes, outermost first."""
    return list(map(_C._get_function_stack_at, range(_C._len_torch_function_stack())))


def set_function_modes(modes: list[Any]) -> None:
    while _C._len_torch_function_stack():
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


def count_dispatch_modes() -> int:
    return int(_C._len_torch_dispatch_stack())


def dispatch_mode_keeper() -> Callable[[], None]:
    """Returns a function that drops the dispatch modes which this thread enters from now on."""
    count, scope = count_dispatch_modes(), vars(sys.modules[TorchDispatchMode.__module__])
    # While these say that a mode is on, the compiler leaves code as it is.
    flags = {name: flag for name, flag in scope.items() if name.startswith("_is_in_")}

    def drop() -> None:
        while count_dispatch_modes() > count:
            _C._pop_torch_dispatch_stack(None)
        scope.update(flags)
        if tell_compiler := scope.get("set_is_in_mode_without_ignore_compile_internals"):
            tell_compiler(flags["_is_in_any_mode_without_ignore_compile_internals"])

    return drop


def registered_operator(function: Any) -> tuple[str, list[str]] | None:
    """For something from `torch.ops`: its `namespace.name`, and its parameter names if known."""
    if isinstance(function, torch._ops.OpOverload):
        names = [argument.name for argument in function._schema.arguments]
        return str(function.overloadpacket), names
    return (str(function), []) if isinstance(function, torch._ops.OpOverloadPacket) else None


def fused_kernels() -> dict[Any, str]:
    """The operators that hide matrix products from torch's count of FLOPs, with what they are."""
    kinds = {
        "_scaled_dot_product_flash_attention_for_cpu": "fused attention",
        "_native_multi_head_attention": "fused attention",
        "_transformer_encoder_layer_fwd": "fused encoder layers",
        "mkldnn_rnn_layer": "fused recurrent layers",
        "_cudnn_rnn": "fused recurrent layers",
        "_grouped_mm": "grouped matrix products",
    }
    aten = torch.ops.aten
    return {getattr(aten, name): kind for name, kind in kinds.items() if hasattr(aten, name)}


version_counter: Callable[[Tensor], int] = operator.attrgetter("_version")
"""Counts most writes to a tensor. It raises for an inference tensor, which counts none."""


def version_of(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else version_counter(tensor)


def version_keeper(tensor: Tensor) -> Callable[[], None]:
    """Returns a function that sets the count of writes back to what it is now."""
    return partial(torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor).__exit__)


def written_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that an operator of `torch.ops` declares that it writes to."""
    return [
        args[position] if position < len(args) else kwargs.get(parameter.name)
        for position, parameter in enumerate(operator._schema.arguments)
        if parameter.alias_info is not None and parameter.alias_info.is_write
    ]
