"""Describes a module at its first call: its class, its settings and what its code spells out."""

from __future__ import annotations

import dis
import inspect
import math
import re
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import pairwise
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules
from tracemodel.capture.pytree import Flattened, unlisted_fields
from tracemodel.capture.texts import is_secret_number
from tracemodel.log import forms
from tracemodel.log.schema import Site
from tracemodel.measure import tensors

_NUMBERS = frozenset({bool, int, float, type(None)})
_SETTING_TYPES = _NUMBERS | {str, torch.dtype}
OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_INFINITY_WORDS = {word: float(word) for word in ("inf", "-inf", "Inf", "-Inf")}
_OPERAND = r"(\?|\.\w+) (?:\.(?:float|half|double|bfloat16|to|type_as) (?:other |\.\w+ )*?call )*?"
_LOGARITHM = re.compile(rf"{_OPERAND}\.log |\.log (?:(?!call )\S+ )*?{_OPERAND}call ")
"""`allowed.float().log()` or `torch.log(allowed.float())`, in the words of `_word_for`."""
_DETERMINISTIC = re.compile(
    r"torch\.nn\.modules\.(linear|conv|normalization|batchnorm|sparse|flatten|activation)"
    r"\.(?!RReLU|MultiheadAttention|Lazy)\w+"
)
_CUDNN_OPERATOR = re.compile(
    r"\b(conv(_transpose)?[123]d|_?convolution|lstm|gru|rnn_(tanh|relu))\b"
)


@dataclass(frozen=True, slots=True)
class ModuleKind:
    """What the modules of one class have in common."""

    name: str
    qualified_name: str
    parameter_names: modules.ParameterNames
    infinities: frozenset[float]
    is_fusable: bool
    convolves: bool
    logged: tuple[str, ...]
    """What `forward` takes logarithms of, if each is an attribute or, as `""`, a comparison."""
    unlisted: set[str]
    """Its fields with `repr=False`, if it is a dataclass."""
    may_draw: bool
    """Whether it could draw random numbers, which most of torch's layers never do."""
    texts: dict[tuple[str, str], str] = field(default_factory=dict)
    """By name and repr, how a site shows each setting of theirs that is no number."""


class ModuleKinds(dict[type, ModuleKind]):
    """A cache by class. A module whose code is its own, not its class's, is described anew."""

    def of(self, module: nn.Module) -> ModuleKind:
        if "forward" in vars(module):
            return _kind_of(module)
        if type(module) in self:
            return self[type(module)]
        kind = _kind_of(module)
        # Otherwise, as with scripted modules, one class may stand for any code.
        if _class_forward(module) is not None:
            self[type(module)] = kind
        return kind


def site_of(module: nn.Module, kind: ModuleKind, model: str, path: str) -> Site:
    attributes, settings, infinities = vars(module), {}, kind.infinities
    for name in _own_public(tuple(attributes)):
        item = attributes[name]
        if type(item) in _NUMBERS and not is_secret_number(name):
            settings[name] = repr(item)
        elif type(item) in _SETTING_TYPES or _is_short_tuple(item):
            key = name, repr(item)
            if key not in kind.texts:
                kind.texts[key] = forms.render(Flattened().add(name, item), {})
            settings[name] = kind.texts[key]
    for name in kind.unlisted and kind.unlisted & settings.keys():
        settings[name] = forms.hidden_form("unlisted", settings[name])
    if "-inf" in settings.values() or (kind.logged and _are_indicators(module, kind.logged)):
        infinities |= {-math.inf}
    hooks = torch_private.hooks_of(module)
    if "forward" in attributes and not isinstance(module, torch.jit.ScriptModule):
        hooks.append(("replaced forward", attributes["forward"]))
    return Site(
        "module",
        model,
        path,
        kind.name,
        kind.qualified_name,
        settings,
        len(torch_private.children_table(module)) > 0,
        bool(infinities),
        kind.convolves,
        tuple(f"{what} {_name_of(hook)}" for what, hook in hooks) if hooks else (),
        bool(infinities) and math.inf not in infinities,
    )


def _kind_of(module: nn.Module) -> ModuleKind:
    shown, forward = modules.shown_class(module), _class_forward(module)
    return ModuleKind(
        modules.type_name(module),
        f"{shown.__module__}.{shown.__qualname__}",
        modules.forward_parameters(module),
        _infinities_of(module),
        isinstance(module, modules.FUSABLE),
        _convolves(module),
        () if forward is None else _logged_in(forward.__code__),
        unlisted_fields(type(module)),
        not _DETERMINISTIC.fullmatch(f"{type(module).__module__}.{type(module).__name__}"),
    )


def _name_of(hook: Any) -> str:
    """Without running any code of the user's."""
    while type(hook) in (MethodType, partial):
        hook = hook.func if type(hook) is partial else hook.__func__
    return (
        hook.__name__ if type(hook) in (FunctionType, BuiltinFunctionType) else type(hook).__name__
    )


@lru_cache(maxsize=512)
def _own_public(names: tuple[str, ...]) -> list[str]:
    return sorted(name for name in set(names) - OF_EVERY_MODULE if not name.startswith("_"))


def _is_short_tuple(item: object) -> bool:
    return type(item) is tuple and len(item) <= 8 and _SETTING_TYPES.issuperset(map(type, item))


def _class_forward(module: nn.Module) -> FunctionType | None:
    """The class's `forward` without its decorators, if it is a plain function."""
    forward = None if isinstance(module, torch.jit.ScriptModule) else type(module).forward
    forward = inspect.unwrap(forward) if isinstance(forward, FunctionType) else None
    return forward if isinstance(forward, FunctionType) else None


def _convolves(module: nn.Module) -> bool:
    """Follows `forward` into the functions and methods that it names, three deep."""
    if isinstance(module, torch.jit.ScriptModule):
        scripts = (getattr(part, "code", "") for part in module.modules())
        return any(map(_CUDNN_OPERATOR.search, scripts))
    if isinstance(module, nn.RNNBase):
        return True
    forward, classes = _class_forward(module), [vars(base) for base in type(module).__mro__]
    functions, names = {forward} if forward else set(), set[str]()
    for _ in range(3):
        names.update(name for function in functions for name in _names_in(function.__code__))
        functions = {
            scope[name]
            for function in functions
            for name in _names_in(function.__code__)
            for scope in (function.__globals__, *classes)
            if type(scope.get(name)) is FunctionType
        }
    children = (name for name, _ in torch_private.children_table(module).items())
    return any(map(_CUDNN_OPERATOR.fullmatch, names.difference(children)))


def computes_attention(module: nn.Module) -> bool:
    """Whether its own `forward` names torch's attention, or a softmax and a matrix product."""
    if (forward := _class_forward(module)) is None:
        return False
    names = {*_names_in(forward.__code__), *(op.argrepr for op in dis.get_instructions(forward))}
    multiplies = not names.isdisjoint(("@", "matmul", "bmm", "einsum"))
    return "scaled_dot_product_attention" in names or ("softmax" in names and multiplies)


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(item) for item in code.co_consts if type(item) is CodeType)
    return [*code.co_names, *(name for names in inner for name in names)]


@lru_cache(maxsize=512)
def _logged_in(code: CodeType) -> tuple[str, ...]:
    if "log" not in code.co_names:
        return ()
    words = " ".join(filter(None, map(_word_for, dis.get_instructions(code)))) + " "
    found = [(match[1] or match[2]).lstrip(".?") for match in _LOGARITHM.finditer(words)]
    return tuple(found) if len(found) == words.count(".log ") else ()


def _word_for(instruction: dis.Instruction) -> str:
    """`.name` for an attribute, `?` for what gives booleans, `call`, or `other`."""
    name = instruction.opname
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return f".{instruction.argval}"
    is_logical = name.startswith("BINARY_") and instruction.argrepr in ("&", "|")
    if is_logical or name in ("COMPARE_OP", "UNARY_INVERT", "BINARY_AND", "BINARY_OR"):
        return "?"
    return (
        "call" if name.startswith("CALL") else "" if name in ("PRECALL", "PUSH_NULL") else "other"
    )


def _are_indicators(module: nn.Module, names: tuple[str, ...]) -> bool:
    """Whether each holds zeros and ones, whose logarithm is a mask."""
    held = {**vars(module), **dict(torch_private.buffer_table(module).items())}
    with torch_private.no_dispatch():
        return all(
            type(item := held.get(name)) is Tensor
            and tensors.can_read(item)
            and bool(((item == 0) | (item == 1)).all())
            for name in filter(None, names)
        )


def _infinities_of(module: nn.Module) -> frozenset[float]:
    """Those in `forward`, and in the constants, functions and methods that it names."""
    if isinstance(module, torch.jit.ScriptModule):
        return frozenset(map(float, re.findall(r"-?\binf\b", getattr(module, "code", ""))))
    forward = _class_forward(module)
    if forward is None:
        return frozenset()
    code, scopes = forward.__code__, (forward.__globals__, vars(type(module)))
    named = [(name, scope[name]) for scope in scopes for name in code.co_names if name in scope]
    constants = tuple(pair for pair in named if type(pair[1]) is float and math.isinf(pair[1]))
    helpers = [item.__code__ for _, item in named if type(item) is FunctionType]
    return _infinities_in(code, constants).union(
        *(_infinities_in(helper, ()) for helper in helpers)
    )


@lru_cache(maxsize=512)
def _infinities_in(code: CodeType, constants: tuple[tuple[str, float], ...]) -> frozenset[float]:
    """With their signs. A minus is the next instruction, past the call of `float`."""
    words = _INFINITY_WORDS | dict(constants)
    instructions = [step for step in dis.get_instructions(code) if "CALL" not in step.opname]
    found = set()
    for instruction, following in pairwise(instructions):
        item = instruction.argval
        number = words.get(item) if type(item) is str else item
        if type(number) is float and math.isinf(number) and "FAST" not in instruction.opname:
            found.add(-number if following.opname == "UNARY_NEGATIVE" else number)
    return frozenset(found)
