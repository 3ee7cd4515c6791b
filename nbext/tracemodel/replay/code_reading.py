"""The code that a module runs, and the variables outside the module that this code names."""

from __future__ import annotations

import sys
import sysconfig
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import suppress
from functools import partial
from itertools import compress, count, repeat
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from tracemodel.capture.surroundings import attributes_of

INSTANCE_CODE = ("_compiled_call_impl", "forward")
OF_EVERY_MODULE = frozenset((*vars(nn.Module()), *INSTANCE_CODE))
_HOOK_TABLES = sorted(one for one in OF_EVERY_MODULE if "forward" in one and one.endswith("hooks"))
_LIBRARIES = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
_CODE = (FunctionType, MethodType, partial)
_NO_STATE = (*_CODE, type, ModuleType, nn.Module)

Code = tuple[object, ...]
"""Equal while a module's code and hooks are the same. It keeps nothing of the user's alive."""


class Variable(NamedTuple):
    """A global variable or a cell of a closure, and what it held when it was found."""

    holder: MutableMapping[str, Any] | CellType
    name: str
    value: object

    def put_back(self) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = self.value
        else:
            self.holder[self.name] = self.value


def code_of(module: nn.Module, classes: dict[type, Code]) -> Code:
    """`classes` remembers the code of a module that has no hooks or functions of its own."""
    kind, attributes = type(module), vars(module)
    own = [one for one in attributes.values() if type(one) in _CODE]
    hooks = [number for name in _HOOK_TABLES for number in attributes.get(name, ())]
    if own or hooks or "forward" in attributes:
        return _class_code(kind, classes), _codes(own, kind), hooks, id(attributes.get("forward"))
    return _class_code(kind, classes)


def codes_of(
    modules: list[nn.Module], suspects: Iterable[int], classes: dict[type, Code]
) -> list[Code]:
    """`code_of` in bulk. `suspects` are the positions of those that may hold a function."""
    kinds, tables = list(map(type, modules)), list(map(vars, modules))
    usual = {kind: _class_code(kind, classes) for kind in set(kinds)}
    codes, unusual = list(map(usual.__getitem__, kinds)), set(suspects)
    for name in _HOOK_TABLES:
        unusual.update(compress(count(), map(dict.get, tables, repeat(name))))
    for position in unusual:
        codes[position] = code_of(modules[position], classes)
    return codes


def variables_of(modules: Iterable[nn.Module], others: Iterable[object]) -> dict[str, Variable]:
    """Those that the user's own code names, in `modules` and in the functions among `others`."""
    starts: dict[type, list[object]] = {object: list(others)}
    for module in modules:
        kind = type(module)
        starts.setdefault(kind, [_member(kind, "forward")]).extend(vars(module).values())
    found: dict[str, Variable] = {}
    for kind, items in starts.items():
        for function in filter(_is_users, _functions(items, kind)):
            for one in _variables(function):
                if _may_be_state(one.value):
                    found.setdefault(f"{one.name} (named in {function.__qualname__})", one)
    return found


def hooks_of(modules: Iterable[nn.Module]) -> list[object]:
    tables = (vars(module).get(name, {}) for module in modules for name in _HOOK_TABLES)
    return [hook for table in tables for hook in table.values()]


def _class_code(kind: type, classes: dict[type, Code]) -> Code:
    if kind not in classes:
        classes[kind] = (_codes([_member(kind, "forward")], kind),)
    return classes[kind]


def _codes(starts: Iterable[object], kind: type) -> frozenset[CodeType]:
    return frozenset(function.__code__ for function in _functions(starts, kind))


def _functions(starts: Iterable[object], kind: type) -> Iterator[FunctionType]:
    """`starts` and what they name. The search does not go on into another file of a library."""
    seen: set[FunctionType] = set()
    waiting = [(one, True) for one in starts]
    while waiting:
        item, is_near = waiting.pop()
        function = _function_in(item)
        if function is None or function in seen:
            continue
        seen.add(function)
        yield function
        if is_near or _is_users(function):
            waiting += _named_by(function, kind)


def _named_by(function: FunctionType, kind: type) -> Iterator[tuple[object, bool]]:
    names, scope = _names_in(function.__code__), function.__globals__
    yield from ((one.value, True) for one in _cells(function))
    for name in names:
        item = scope.get(name)
        if type(item) is ModuleType:
            yield from ((vars(item)[one], False) for one in names & vars(item).keys())
        elif type(item) is FunctionType:
            yield item, item.__globals__ is scope
    for base in kind.__mro__:
        if base is not nn.Module:
            yield from ((vars(base)[name], True) for name in vars(base).keys() & names)


def _variables(function: FunctionType) -> Iterator[Variable]:
    yield from _cells(function)
    scope = function.__globals__
    for name in sorted(_names_in(function.__code__) & scope.keys()):
        yield Variable(scope, name, scope[name])


def _cells(function: FunctionType) -> Iterator[Variable]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield Variable(cell, name, cell.cell_contents)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(one) for one in code.co_consts if type(one) is CodeType)
    return set(code.co_names).union(*inner)


def _function_in(item: Any) -> FunctionType | None:
    while type(item) in (MethodType, staticmethod, classmethod, partial):
        item = item.func if type(item) is partial else item.__func__
    return item if type(item) is FunctionType else None


def _member(kind: type, name: str) -> object:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)


def _is_users(function: FunctionType) -> bool:
    is_ours = str(function.__module__).startswith("tracemodel.")
    return not (is_ours or function.__code__.co_filename.startswith(_LIBRARIES))


def _may_be_state(item: object) -> bool:
    """A library's object with attributes, such as a progress bar or a client, is left alone."""
    kind = type(item)
    if issubclass(kind, (*_NO_STATE, BuiltinMethodType)):
        return False
    file = attributes_of(sys.modules.get(kind.__module__)).get("__file__") or ""
    is_data = kind.__module__ in ("torch", "types") or not attributes_of(item)
    return is_data or not file.startswith(_LIBRARIES)
