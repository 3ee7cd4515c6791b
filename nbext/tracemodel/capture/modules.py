"""What can be learned about modules, frames and variables without running the user's code."""

from __future__ import annotations

import functools
import inspect
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import CodeType, FrameType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.log.schema import Role, is_users_file

KeyT = TypeVar("KeyT")
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

_FUSING_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
FUSABLE = (*_FUSING_LAYERS, nn.MultiheadAttention, torch.jit.ScriptModule)
_HOLDERS = (nn.ParameterList, nn.ParameterDict)
# Looking up an enum's member is slow, and these are needed for every weight of every call.
_PARAMETER, _BUFFER = Role.PARAMETER, Role.BUFFER
_DEEPEST_ATTRIBUTE = 3
_MOST_ATTRIBUTES = 200
_OWN_FOLDERS = (torch.__path__[0] + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
_KERNEL = re.compile(r"[\\/](IPython|ipykernel|tornado|asyncio|traitlets)[\\/]")
_NO_HOLDERS = (nn.Module, ModuleType, type, FunctionType, MethodType)


def weakly_cached(function: Callable[[KeyT], ResultT]) -> Callable[[KeyT], ResultT]:
    """A cache that keeps no argument alive. A parametrized module's class holds that module."""
    results: weakref.WeakKeyDictionary[KeyT, ResultT] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(key: KeyT) -> ResultT:
        try:
            return results[key]
        except KeyError:
            pass
        return results.setdefault(key, function(key))

    return cached


class ParameterNames:
    """Names positional arguments as a function's signature does."""

    def __init__(self, names: list[str], rest: str = "args") -> None:
        self._names = names
        self._rest = rest

    @classmethod
    def of(cls, function: Callable[..., Any] | None) -> ParameterNames:
        try:
            parameters = inspect.signature(function).parameters.values()  # type: ignore[arg-type]
        except (TypeError, ValueError):
            return cls([])
        names = [arg.name for arg in parameters if arg.kind <= arg.POSITIONAL_OR_KEYWORD]
        rest = next((arg.name for arg in parameters if arg.kind is arg.VAR_POSITIONAL), "args")
        return cls(names, rest)

    def covering(self, count: int) -> list[str]:
        """At least `count` names."""
        extra = count - len(self._names)
        if extra <= 0:
            return self._names
        return self._names + [f"{self._rest}.{position}" for position in range(extra)]


def forward_parameters(module: nn.Module) -> ParameterNames:
    forward = getattr(module, "forward", None)
    if isinstance(forward, torch.ScriptMethod):
        arguments = forward.schema.arguments[1:]
        return ParameterNames([argument.name for argument in arguments])
    if type(forward) is MethodType and type(forward.__func__) is FunctionType:
        return _method_parameters(forward.__func__)
    return ParameterNames.of(forward)


@weakly_cached
def _method_parameters(function: FunctionType) -> ParameterNames:
    return ParameterNames.of(MethodType(function, object()))


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := torch_private.wrapped_module(module)) is not None:
        module = inner
    return module


def is_transparent(module: nn.Module) -> bool:
    """Whether its calls count as its caller's own code: a wrapper, or a function in disguise.

    transformers, through the `kernels` package, turns plain functions into global modules.
    """
    is_function = type(module).__qualname__.startswith("_create_func_module.")
    return is_function or torch_private.wrapped_module(module) is not None


def named_modules(model: nn.Module, *, unwrap: bool = True) -> list[tuple[str, nn.Module]]:
    """As `model.named_modules()`, but quicker, and running no code of the user's.

    With `unwrap`, it is as if the compile and parallel wrappers were not there.
    """
    found: dict[int, tuple[str, nn.Module]] = {}
    waiting, wrappers = [("", model)], dict[type, bool]()
    while waiting:
        path, module = waiting.pop()
        if children := torch_private.children_table(module).items():
            if type(module) not in wrappers:
                wrappers[type(module)] = unwrap and torch_private.wrapped_module(module) is not None
            if wrappers[type(module)]:
                children = torch_private.children_table(module := unwrapped(module)).items()
        if id(module) not in found:
            found[id(module)] = path, module
            prefix = path and path + "."
            for name, child in reversed(children):
                if child is not None:
                    waiting.append((prefix + name, child))
    return list(found.values())


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def type_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    return shown_class(module).__name__


def shown_class(module: nn.Module) -> type:
    kind: type = type(module)
    if torch_private.is_fully_sharded(kind):
        return kind.__bases__[-1]
    # A lazy module turns into this class during its first call.
    return getattr(kind, "cls_to_become", None) or kind


def holders_in(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """The submodules that only hold weights, and never get a call of their own."""
    is_closed = type(module) is nn.MultiheadAttention or isinstance(module, torch.jit.ScriptModule)
    kinds = nn.Module if is_closed else _HOLDERS
    children = torch_private.children_table(module).items()
    return [(name, child) for name, child in children if isinstance(child, kinds)]


def weights_of(module: nn.Module, *, holders: bool) -> list[tuple[Role, str, Tensor]]:
    """Its own parameters and buffers, and with `holders` those of submodules never called."""
    weights = []
    for name, tensor in torch_private.parameter_table(module).items():
        if tensor is not None:
            weights.append((_PARAMETER, name, tensor))
    for name, tensor in torch_private.buffer_table(module).items():
        if tensor is not None:
            weights.append((_BUFFER, name, tensor))
    for prefix, child in holders_in(module) if holders else ():
        inner = weights_of(child, holders=True)
        weights += [(role, f"{prefix}.{name}", tensor) for role, name, tensor in inner]
    return weights


def has_loader(module: nn.Module) -> bool:
    """Whether something runs before its class's `forward` that could fetch its weights."""
    return "forward" in vars(module) or bool(torch_private.hooks_of(module))


def may_fuse(module: nn.Module) -> bool:
    """Whether it may run as one kernel or as TorchScript, which a function mode would prevent."""
    if not isinstance(module, FUSABLE):
        return False
    if isinstance(module, torch.jit.ScriptModule):
        return True
    attends = isinstance(module, nn.MultiheadAttention) and module.batch_first
    if not (attends or isinstance(module, _FUSING_LAYERS)) or module.training:
        return False
    if isinstance(module, nn.TransformerEncoder):
        # It looks at its first layer's weights alone.
        return len(module.layers) > 0 and may_fuse(module.layers[0])
    return not (
        torch.is_grad_enabled() and any(weight.requires_grad for weight in module.parameters())
    )


def running_shell() -> Any:
    """IPython's shell, if there is one. IPython is never imported for this."""
    get_shell = getattr(sys.modules.get("IPython"), "get_ipython", None)
    return get_shell() if get_shell else None


def frames_from(frame: FrameType | None) -> Iterator[FrameType]:
    while frame is not None:
        yield frame
        frame = frame.f_back


def locals_of(frame: FrameType) -> Mapping[str, Any]:
    """A frame's variables, without keeping any of them alive for longer than the result."""
    code, snapshot = frame.f_code, frame.f_locals
    if type(snapshot) is not dict or not code.co_flags & inspect.CO_OPTIMIZED:
        return snapshot
    # Before Python 3.13 a function's frame holds on to the snapshot, so that `del model` would
    # free nothing. It is emptied, unless a debugger or a caller of `locals()` is using it.
    variables = dict(snapshot)
    if sys.getrefcount(snapshot) <= 3 and sys.gettrace() is None and sys.getprofile() is None:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            snapshot.pop(name, None)
    return variables


def self_of(frame: FrameType) -> nn.Module | None:
    """The module whose method the frame runs."""
    code = frame.f_code
    first = code.co_varnames[0] if code.co_argcount else None
    if first is None or not (first == "self" or code.co_name == "forward"):
        return None
    owner: Any = locals_of(frame).get(first)
    if not issubclass(type(owner), nn.Module):
        return None
    # Under another name than `self`, it may be the argument of a plain function.
    forward = inspect.getattr_static(type(owner), "forward") if first != "self" else None
    return owner if first == "self" or getattr(forward, "__code__", None) is code else None


def instances_in(namespace: Mapping[str, Any], kind: type[ItemT]) -> dict[str, ItemT]:
    # `isinstance` would ask a lazy proxy for its `__class__`, and so make it load.
    return {name: item for name, item in list(namespace.items()) if issubclass(type(item), kind)}


def attributes_of(item: object) -> dict[str, Any]:
    try:
        attributes = object.__getattribute__(item, "__dict__")
    except AttributeError:
        return {}
    return attributes if type(attributes) is dict else {}


def slots_of(item: object) -> list[tuple[MemberDescriptorType, object]]:
    """The `__slots__` that are filled."""
    filled = []
    for base in type(item).__mro__:
        for slot in vars(base).values() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType and slot.__objclass__ is base:
                with suppress(AttributeError):
                    filled.append((slot, slot.__get__(item)))
    return filled


class Variables:
    """The user's variables, which give models their names."""

    def __init__(self, frame: FrameType | None) -> None:
        """`frame` runs the code that started the trace."""
        self._frame = frame

    def namespaces(self) -> list[Mapping[str, Any]]:
        shell, frame = running_shell(), self._frame
        notebook = [] if shell is None else [shell.user_ns]
        return notebook if frame is None else [locals_of(frame), *notebook, frame.f_globals]

    def modules(self) -> dict[int, tuple[str, nn.Module]]:
        """The modules that variables hold, by `id`, each with the first name it was given."""
        found: dict[int, tuple[str, nn.Module]] = {}
        for namespace in self.namespaces():
            for name, module in instances_in(namespace, nn.Module).items():
                if name != "self" and _is_users_name(name):
                    found.setdefault(id(module), (name, module))
        return found

    def attributes(self) -> dict[int, tuple[str, nn.Module]]:
        """The same for modules such as `agent.q` and `trainer.agent.q`. The shortest name wins."""
        holders = [
            (name, item)
            for namespace in self.namespaces()
            for name, item in list(namespace.items())
            if type(name) is str and _is_users_name(name)
        ]
        found: dict[int, tuple[str, nn.Module]] = {}
        for _ in range(_DEEPEST_ATTRIBUTE):
            holders = [
                (f"{name}.{attribute}", part)
                for name, holder in holders
                if not (issubclass(type(holder), _NO_HOLDERS) or "._" in name)
                for attribute, part in _held_in(holder, items="." in name)
            ]
            for name, part in holders:
                if issubclass(type(part), nn.Module):
                    found.setdefault(id(part), (name, part))
        return found


def variables_of_type(kind: type[ItemT], *, depth: int = 2) -> dict[str, ItemT]:
    """The running code's variables of a class, and their attributes and elements to `depth`.

    The outermost name comes first, since a helper calls every optimizer `optimizer`.
    """
    frames = [frame for frame in frames_from(sys._getframe()) if not is_machinery(frame.f_code)][
        ::-1
    ]
    scopes = {id(frame.f_globals): frame.f_globals for frame in frames}
    holders = [
        (name, item)
        for namespace in (*map(locals_of, frames), *scopes.values())
        for name, item in list(namespace.items())
        if type(name) is str and _is_users_name(name)
    ]
    found: dict[int, tuple[str, ItemT]] = {}
    for level in range(depth + 1):
        for name, item in holders:
            if issubclass(type(item), kind):
                found.setdefault(id(item), (name.removeprefix("self."), item))
        holders = [
            (f"{name}.{key}", part)
            for name, holder in (holders if level < depth else ())
            if not issubclass(type(holder), (Tensor, *_NO_HOLDERS[1:]))
            for key, part in _held_in(holder, items=True)
        ]
    named: dict[str, ItemT] = {}
    for name, item in found.values():
        named[f"{name}#{len(named) + 1}" if name in named else name] = item
    return named


def names_in_running_code() -> set[str]:
    codes = (frame.f_code for frame in frames_from(sys._getframe()))
    users = (code for code in codes if is_users_file(code.co_filename) and not is_machinery(code))
    return {name for code in users for name in code.co_names}


def is_machinery(code: CodeType) -> bool:
    """Whether the code is torch's, ours, or that of the kernel around a notebook's cell."""
    return _is_machinery_file(code.co_filename)


@functools.lru_cache(1024)
def _is_machinery_file(file: str) -> bool:
    return file.startswith(_OWN_FOLDERS) or bool(_KERNEL.search(file))


def _held_in(holder: Any, *, items: bool) -> list[tuple[Any, Any]]:
    """Its attributes and slots, or with `items` the elements of a list or dictionary."""
    kind = type(holder)
    if kind in (list, tuple, dict):
        pairs = (holder.items() if kind is dict else enumerate(holder)) if items else ()
        first = list(islice(pairs, _MOST_ATTRIBUTES))
        return [pair for pair in first if type(pair[0]) is int or _is_word(pair[0])]
    slots = [(slot.__name__, part) for slot, part in slots_of(holder)]
    return [*islice(attributes_of(holder).items(), _MOST_ATTRIBUTES), *slots]


def _is_word(key: object) -> bool:
    return type(key) is str and key.isidentifier() and len(key) < 20


def _is_users_name(name: str) -> bool:
    """IPython's `_` and `_7` hold whatever a cell displayed."""
    return bool(name.strip("_")) and not name.strip("_").isdigit()
