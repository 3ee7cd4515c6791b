"""Describes a module at its first call: its class, its settings and what its code spells out."""

from __future__ import annotations

import inspect
import math
import re
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FunctionType

import torch
from torch import nn

from tracemodel.capture import modules, torch_private
from tracemodel.log.forms import shorten
from tracemodel.log.rows import Site

_SETTING_TYPES = frozenset({bool, int, float, str, type(None), torch.dtype})
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_INFINITY_WORDS = frozenset({"inf", "-inf", "Inf", "-Inf"})


@dataclass(frozen=True, slots=True)
class Kind:
    """What the modules of one class have in common."""

    name: str
    qualified_name: str
    parameter_names: modules.ParameterNames
    writes_infinity: bool
    is_fusable: bool


class Kinds:
    def __init__(self) -> None:
        self._known: dict[type, Kind] = {}

    def of(self, module: nn.Module) -> Kind:
        if "forward" in vars(module):
            return _kind_of(module)
        kind = self._known.get(type(module))
        if kind is None:
            kind = _kind_of(module)
            # Otherwise, as with scripted modules, one class may stand for any code.
            if _class_forward(module) is not None:
                self._known[type(module)] = kind
        return kind


def site_of(module: nn.Module, kind: Kind, model: str, path: str) -> Site:
    settings = _settings(module)
    has_submodules = bool(torch_private.children_table(module).items())
    writes_infinity = kind.writes_infinity or "-inf" in settings.values()
    names = kind.name, kind.qualified_name
    return Site("module", model, path, *names, settings, has_submodules, writes_infinity)


def _kind_of(module: nn.Module) -> Kind:
    shown = modules.shown_class(module)
    return Kind(
        modules.type_name(module),
        f"{shown.__module__}.{shown.__qualname__}",
        modules.forward_parameters(module),
        _writes_infinity(module),
        isinstance(module, modules.FUSABLE),
    )


def _settings(module: nn.Module) -> dict[str, str]:
    attributes, settings = vars(module), {}
    for name in _own_public(tuple(attributes)):
        item = attributes[name]
        if type(item) in _SETTING_TYPES or _is_short_tuple(item):
            settings[name] = shorten(repr(item), 200)
    return settings


@lru_cache(maxsize=512)
def _own_public(names: tuple[str, ...]) -> list[str]:
    return sorted(name for name in set(names) - _OF_EVERY_MODULE if not name.startswith("_"))


def _is_short_tuple(item: object) -> bool:
    return type(item) is tuple and len(item) <= 8 and _SETTING_TYPES.issuperset(map(type, item))


def _class_forward(module: nn.Module) -> FunctionType | None:
    """The class's `forward` without its decorators, if it is a plain function."""
    forward = None if isinstance(module, torch.jit.ScriptModule) else type(module).forward
    forward = inspect.unwrap(forward) if isinstance(forward, FunctionType) else None
    return forward if isinstance(forward, FunctionType) else None


def _writes_infinity(module: nn.Module) -> bool:
    """Looks at `forward`, and at the constants, functions and methods that it names."""
    if isinstance(module, torch.jit.ScriptModule):
        return bool(re.search(r"\binf\b", getattr(module, "code", "")))
    forward = _class_forward(module)
    if forward is None:
        return False
    code, scopes = forward.__code__, (forward.__globals__, vars(type(module)))
    named = [scope[name] for scope in scopes for name in code.co_names if name in scope]
    helpers = [item.__code__ for item in named if type(item) is FunctionType]
    return any(map(_is_infinity, named)) or any(map(_spells_infinity, [code, *helpers]))


@lru_cache(maxsize=512)
def _spells_infinity(code: CodeType) -> bool:
    return any(map(_is_infinity, (*code.co_names, *code.co_consts)))


def _is_infinity(item: object) -> bool:
    if type(item) is float:
        return math.isinf(item)
    return type(item) is str and item in _INFINITY_WORDS
