"""What can be learned about a module without running any of it."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel.capture import torch_private
from tracemodel.log.forms import shorten
from tracemodel.log.rows import Role, Site

_SETTING_TYPES = frozenset({bool, int, float, str, type(None), torch.dtype})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_INFINITY_WORDS = frozenset({"inf", "-inf", "Inf", "-Inf"})
_FUSING_LAYERS = (nn.TransformerEncoder, nn.TransformerEncoderLayer)
_HOLDERS = (nn.ParameterList, nn.ParameterDict)
_FUSABLE = (*_FUSING_LAYERS, nn.MultiheadAttention, torch.jit.ScriptModule)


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
        names = [one.name for one in parameters if one.kind <= one.POSITIONAL_OR_KEYWORD]
        rest = next((one.name for one in parameters if one.kind is one.VAR_POSITIONAL), "args")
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


@lru_cache(maxsize=512)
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


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """As `model.named_modules()`, but as if the compile and parallel wrappers were not there."""
    seen: set[int] = set()
    waiting = [("", model)]
    while waiting:
        path, module = waiting.pop()
        if id(module := unwrapped(module)) in seen:
            continue
        seen.add(id(module))
        yield path, module
        children = [pair for pair in torch_private.own_children(module) if pair[1] is not None]
        waiting += [(joined(path, name), child) for name, child in reversed(children)]


def joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path and name else path or name


def type_name(module: nn.Module) -> str:
    if isinstance(module, torch.jit.ScriptModule):
        return str(getattr(module, "original_name", type(module).__name__))
    kind: type = type(module)
    return _shown_class(kind).__name__


def site_of(module: nn.Module, model: str, path: str) -> Site:
    actual: type = type(module)
    kind, settings = _shown_class(actual), _settings(module)
    return Site(
        "module",
        model,
        path,
        type_name(module),
        qualified_name=f"{kind.__module__}.{kind.__qualname__}",
        attributes=settings,
        has_submodules=bool(torch_private.own_children(module)),
        writes_infinity=_writes_infinity(module, settings),
    )


def has_uncalled_holders(module: nn.Module) -> bool:
    """Whether some of its weights sit in submodules that never get a call of their own."""
    children = torch_private.own_children(module)
    return bool(children) and any(_is_holder(module, child) for _, child in children)


def weights_of(module: nn.Module, *, holders: bool) -> list[tuple[Role, str, Tensor]]:
    """Its own parameters and buffers, and with `holders` those of submodules never called."""
    weights = []
    for name, tensor in torch_private.own_parameters(module):
        if tensor is not None:
            weights.append((Role.PARAMETER, name, tensor))
    for name, tensor in torch_private.own_buffers(module):
        if tensor is not None:
            weights.append((Role.BUFFER, name, tensor))
    for prefix, child in torch_private.own_children(module) if holders else ():
        if _is_holder(module, child):
            inner = weights_of(child, holders=True)
            weights += [(role, f"{prefix}.{name}", tensor) for role, name, tensor in inner]
    return weights


def may_fuse(module: nn.Module) -> bool:
    """Whether it may run as one kernel or as TorchScript, which a function mode would prevent."""
    if not isinstance(module, _FUSABLE):
        return False
    if isinstance(module, torch.jit.ScriptModule):
        return True
    attends = isinstance(module, nn.MultiheadAttention) and module.batch_first
    if not (attends or isinstance(module, _FUSING_LAYERS)) or module.training:
        return False
    if isinstance(module, nn.TransformerEncoder):
        # It looks at its first layer's weights alone.
        return len(module.layers) > 0 and may_fuse(module.layers[0])
    return not (torch.is_grad_enabled() and any(one.requires_grad for one in module.parameters()))


@lru_cache(maxsize=512)
def _shown_class(kind: type) -> type:
    if torch_private.is_fully_sharded(kind):
        return kind.__bases__[-1]
    # A lazy module turns into this class during its first call.
    return getattr(kind, "cls_to_become", None) or kind


def _is_holder(parent: nn.Module, child: nn.Module | None) -> bool:
    return child is not None and (
        isinstance(child, _HOLDERS)
        or isinstance(parent, torch.jit.ScriptModule)
        or type(parent) is nn.MultiheadAttention
    )


def _settings(module: nn.Module) -> dict[str, str]:
    attributes = vars(module)
    return {
        name: shorten(repr(item), 200)
        for name in sorted(attributes.keys() - _OF_EVERY_MODULE)
        if type(item := attributes[name]) in _SETTING_TYPES or _is_short_tuple(item)
        if not name.startswith("_")
    }


def _is_short_tuple(item: object) -> bool:
    return type(item) is tuple and len(item) <= 8 and _SETTING_TYPES.issuperset(map(type, item))


def _writes_infinity(module: nn.Module, settings: dict[str, str]) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return bool(re.search(r"\binf\b", getattr(module, "code", "")))
    kind: Any = type(module)
    return "-inf" in settings.values() or _forward_writes_infinity(kind, kind.forward)


@lru_cache(maxsize=512)
def _forward_writes_infinity(kind: type, forward: object) -> bool:
    """Looks at `forward`, and at the constants, functions and methods that it names."""
    forward = inspect.unwrap(forward) if isinstance(forward, FunctionType) else None
    if not isinstance(forward, FunctionType):
        return False
    code = forward.__code__
    named = [
        scope.get(name) for name in code.co_names for scope in (forward.__globals__, vars(kind))
    ]
    helpers = [item.__code__ for item in named if type(item) is FunctionType]
    return any(map(_is_infinity, named)) or any(map(_spells_infinity, [code, *helpers]))


def _spells_infinity(code: CodeType) -> bool:
    return any(map(_is_infinity, (*code.co_names, *code.co_consts)))


def _is_infinity(item: object) -> bool:
    if type(item) is float:
        return math.isinf(item)
    return type(item) is str and item in _INFINITY_WORDS
