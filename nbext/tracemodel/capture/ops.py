"""Operators: what they are called, the function mode that sees them, and collectives.

Nothing here communicates, and nothing waits for a collective before the user's code would.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, resolve_name

from tracemodel import torch_private
from tracemodel.capture import hooks
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.modules import ParameterNames
from tracemodel.capture.pytree import tensors_in
from tracemodel.capture.texts import Verbatim
from tracemodel.log.schema import CallId
from tracemodel.measure.tensors import unwrap

_TENSOR_PROPERTIES = frozenset({"T", "mT", "H", "mH", "real", "imag"})
_NOISE_PREFIXES = ("is_", "_is_", "has_", "_has_", "_set_", "_get_", "q_", "register_", "_assert")
_NOISE = frozenset(
    """
    size dim ndimension numel nelement stride storage_offset element_size data_ptr const_data_ptr
    get_device dim_order dense_dim sparse_dim _nnz qscheme storage untyped_storage storage_type
    _typed_storage item tolist numpy equal allclose result_type can_cast promote_types device
    backward grad retain_grad requires_grad_ share_memory_ record_stream _sync
    _clear_non_serializable_cached_data
    __len__ __bool__ __int__ __float__ __complex__ __index__ __hash__ __repr__ __format__ __dir__
    __iter__ __contains__ __array__ __array_wrap__ __dlpack__ __dlpack_device__ __reduce_ex__
    __deepcopy__ __setstate__ __set__ __delete__ _parse_to _fused_sdp_choice
    """.split()  # noqa: SIM905
)
_SYNTAX = {
    **{name: f"__{name}__" for name in ("add", "sub", "mul", "matmul", "neg", "lt", "le", "gt")},
    **{f"{name}_": f"__i{name}__" for name in ("add", "sub", "mul")},
    "ge": "__ge__",
    "ne": "__ne__",
    "eq": "__eq__",
    "remainder": "__mod__",
    "div": "__truediv__",
    "div_": "__itruediv__",
}
_SYNTAX_OPCODES = frozenset(
    code
    for name, code in dis.opmap.items()
    if name.startswith(("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP"))
)
_BUILT_IN = (BuiltinFunctionType, MethodDescriptorType, WrapperDescriptorType)
_CALLING_BACK = frozenset({"apply_", "map_", "map2_"})
_SENDERS = frozenset({"send", "isend"})
_RECEIVING_PARAMETERS = ("gather_list", "output", "output_tensor", "output_tensor_list")


@dataclass(frozen=True, eq=False)
class Operator:
    """A function of torch's, a tensor method or a collective, as the function mode meets it."""

    function: Callable[..., Any]
    type: str
    qualified_name: str
    parameter_names: ParameterNames
    as_syntax: Operator | None = None
    """The same under the name it has when written as `a * b`."""

    @cached_property
    def is_collective(self) -> bool:
        return self.qualified_name.startswith("torch.distributed.")

    @cached_property
    def is_functional_collective(self) -> bool:
        return self.qualified_name.startswith("torch.ops._c10d_functional")

    @cached_property
    def communicates(self) -> bool:
        return self.is_collective or self.is_functional_collective

    @cached_property
    def is_custom(self) -> bool:
        """Whether it may run Python code that is not torch's."""
        return not isinstance(self.function, _BUILT_IN) or self.type in _CALLING_BACK

    @cached_property
    def is_uninitialized(self) -> bool:
        return self.type.removeprefix("new_").startswith("empty")

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> object:
        """The operator's result: what it returned, or else the argument that it wrote to."""
        if not self.is_collective:
            writes = self.type == "setitem" or self.type.endswith("_")
            return args[0] if output is None and writes and args else output
        if self.type in _SENDERS:
            return None
        named = dict(zip(self.parameter_names.covering(len(args)), args, strict=False)) | kwargs
        receivers = (named[name] for name in _RECEIVING_PARAMETERS if name in named)
        return next(receivers, next(iter(named.values()), None))


_operators: dict[object, Operator | None] = {}


def operator_for(function: Callable[..., Any]) -> Operator | None:
    """`None` for what is no computation, such as `.shape` and `.dim()`."""
    try:
        return _operators[function]
    except KeyError:
        with torch_private.no_function_modes():
            return _operators.setdefault(function, _describe_operator(function))
    except TypeError:
        return None


def is_syntax(caller: FrameType) -> bool:
    """Whether the frame is at something like `a * b`, rather than at a call."""
    return caller.f_code.co_code[caller.f_lasti] in _SYNTAX_OPCODES


def _describe_operator(function: Callable[..., Any]) -> Operator | None:
    if (registered := torch_private.registered_operator(function)) is not None:
        name, parameters = registered
        if name.startswith("profiler.") or name.endswith(
            (".wait_tensor", "._wrap_tensor_autograd")
        ):
            return None
        names = ParameterNames(parameters)
        return Operator(function, name.partition(".")[2], f"torch.ops.{name}", names)
    name = getattr(function, "__name__", type(function).__name__)
    if name == "__get__":
        name = getattr(getattr(function, "__self__", None), "__name__", "")
        if name not in _TENSOR_PROPERTIES:
            return None
        return Operator(function, name, f"torch.Tensor.{name}", ParameterNames(["input"]))
    if name in _NOISE or name.startswith(_NOISE_PREFIXES):
        return None
    qualified, names = _qualified_name(function, name), _parameter_names(function, name)
    kind = name.strip("_") if name.startswith("__") else name
    is_method = qualified.startswith("torch.Tensor.") and name in _SYNTAX
    syntax = Operator(function, kind, f"torch.Tensor.{_SYNTAX[name]}", names) if is_method else None
    return Operator(function, kind, qualified, names, syntax)


def _qualified_name(function: Callable[..., Any], name: str) -> str:
    module = getattr(function, "__module__", None) or "torch"
    if module.startswith("torch.distributed."):
        return f"torch.distributed.{name}"
    known = resolve_name(function)
    if known is None:
        return f"{module}.{name}"
    # The table has one entry for all the aliases of a function: `torch.spmm` for `torch.mm`.
    prefix, _, alias = known.rpartition(".")
    return known if alias.startswith("__") or name.endswith(alias) else f"{prefix}.{name}"


def _parameter_names(function: Callable[..., Any], name: str) -> ParameterNames:
    """Built-in functions have no signature, but torch has a stand-in for most that does."""
    from torch.overrides import get_testing_overrides

    has_signature = isinstance(function, FunctionType) and not name.startswith("__")
    names = ParameterNames.of(function if has_signature else get_testing_overrides().get(function))
    first, *rest = names.covering(1)
    if first in ("self", "args.0") and not has_signature:
        return ParameterNames(["input", *rest])
    return names


class _OperatorMode(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        __tracebackhide__ = True
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if not hooks.Active.operator_sessions:
            if hooks.this_thread.operator_sessions and sys.getprofile() is None:
                sys.setprofile(_take_off_stale_mode)
            return func(*args, **kwargs)
        operator = operator_for(func)
        if operator is None or not hooks.is_observed():
            return func(*args, **kwargs)
        caller = sys._getframe(1)
        if operator.as_syntax is not None and is_syntax(caller):
            operator = operator.as_syntax
        return hooks.observe(func, None, operator, args, kwargs, caller)


_MODE = _OperatorMode()


def _take_off_stale_mode(frame: FrameType, event: str, argument: object) -> None:
    """For a thread whose trace was ended by another, which could not reach its stack of modes.

    torch pushes a mode again after each call of it, so only the interpreter can tell when that is
    over and the mode can go.
    """
    if are_visible():
        sys.setprofile(None)
        if not set(hooks.this_thread.operator_sessions).intersection(hooks.Active.sessions):
            hooks.this_thread.operator_sessions = ()
            set_visible(False)


def are_visible() -> bool:
    return id(_MODE) in map(id, torch_private.function_modes())


def set_visible(visible: bool) -> None:
    """Turn the mode on or off for this thread, and leave the user's modes as they are."""
    if visible != are_visible():
        others = [mode for mode in torch_private.function_modes() if mode is not _MODE]
        # Beneath the user's modes, each of which expects to be on top when it exits; but
        # `torch.device` insists on being the lowest.
        lowest = sum(type(mode).__name__ == "DeviceContext" for mode in others[:1])
        ours = [_MODE] if visible else []
        torch_private.set_function_modes(others[:lowest] + ours + others[lowest:])


_MOST_LISTED_RANKS = 64


def _group_text(ranks: list[int]) -> Verbatim:
    """What stands for a process group among a collective's arguments."""
    spaced = range(ranks[0], ranks[-1] + 1, max(ranks[min(1, len(ranks) - 1)] - ranks[0], 1))
    is_long = len(ranks) > _MOST_LISTED_RANKS and list(spaced) == ranks
    return Verbatim(f"ranks {spaced if is_long else ranks}")


def arguments_with_group(call: RunningCall) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A collective's arguments, with `group` spelled out as its ranks even if it was left out."""
    operator, args, kwargs = call.subject, call.args, call.kwargs
    # A functional collective names its group last.
    group = kwargs.get("group", args[-1] if operator.is_functional_collective else None)
    try:
        group = torch_private.process_group(group)
        ranks = torch.distributed.get_process_group_ranks(group)
        return args, {**kwargs, "group": _group_text(ranks)}
    except (RuntimeError, ValueError, KeyError, TypeError):
        return args, kwargs


@dataclass
class Transfer:
    """An asynchronous collective, and the tensors that it will fill."""

    row: CallId
    tensors: dict[str, Tensor]
    work: Any
    """`None` for a functional collective, which is waited for through its result."""


class Transfers:
    """Asynchronous collectives whose results have yet to be read."""

    def __init__(self) -> None:
        self.pending: list[Transfer] = []

    def settled(self, about_to_use: object) -> list[tuple[Transfer, bool]]:
        """Take out those that are complete, or that can no longer be read as they arrived."""
        used = {_address(tensor) for tensor in tensors_in(about_to_use).values()}
        outcomes = [(transfer, _outcome(transfer, used)) for transfer in self.pending]
        self.pending = [transfer for transfer, outcome in outcomes if outcome is None]
        return [(transfer, outcome) for transfer, outcome in outcomes if outcome is not None]

    def remaining(self) -> list[tuple[Transfer, bool]]:
        pending, self.pending = self.pending, []
        return [(transfer, bool(_outcome(transfer, set()))) for transfer in pending]


def _outcome(transfer: Transfer, used: set[int]) -> bool | None:
    """Whether the result can be read now; `None` if it may be later."""
    is_used = any(_address(tensor) in used for tensor in transfer.tensors.values())
    if transfer.work is not None:
        return True if _is_complete(transfer.work) else False if is_used else None
    if not is_used:
        return None
    for tensor in transfer.tensors.values():
        torch_private.wait_for(tensor)
    return True


def _is_complete(work: Any) -> bool:
    try:
        return bool(work.is_completed())
    except RuntimeError:
        return False


def _address(tensor: Tensor) -> int:
    try:
        return int(unwrap(tensor, wait=False).untyped_storage().data_ptr()) or id(tensor)
    except RuntimeError:
        return id(tensor)
