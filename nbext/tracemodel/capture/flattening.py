"""Finds the tensors in arguments and results, and notes the form of what is around them."""

from __future__ import annotations

import dataclasses
import re
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import islice
from types import MappingProxyType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from tracemodel.capture import torch_private
from tracemodel.capture.caching import weakly_cached
from tracemodel.log.forms import TENSOR, Entries, Form, call_form, shorten

MOST_ITEMS = 20_000
"""Items searched in one argument, which ends the search of anything endless."""
DEEPEST = 24
_MOST_PLAIN_ITEMS = 64
_LONGEST_REPR = 4000
_SCALARS = frozenset(
    {type(None), bool, float, complex, type(...), range, torch.dtype, torch.device, torch.Size}
)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")

Items = Iterable[tuple[object, object]]
_Opened = tuple[str, Items]


class Flattened:
    """The tensors of some objects by name. Only known containers are opened."""

    __slots__ = ("_inside", "_remaining", "_wordy", "cut_short", "stateful", "tensors")

    def __init__(self, wordy_types: set[type]) -> None:
        """`wordy_types` collects the types whose repr was too long to be asked for again."""
        self.tensors: dict[str, Tensor] = {}
        self.stateful = False
        """Whether there was an object that we cannot look into, such as a KV cache."""
        self.cut_short = False
        self._wordy = wordy_types
        self._inside: tuple[int, ...] = ()
        self._remaining = MOST_ITEMS

    def add_call(self, names: Sequence[str], args: Sequence[Any], kwargs: dict[str, Any]) -> Form:
        """`names` has one name for each of `args`."""
        positional = self._add_named(zip(names, args, strict=False))
        return call_form(positional, self._add_named(kwargs.items()) if kwargs else ())

    def add(self, name: str, item: Any) -> Form:
        kind = type(item)
        if issubclass(kind, Tensor):
            while name in self.tensors:
                name += "'"
            self.tensors[name] = item
            return TENSOR
        if kind in _SCALARS:
            return repr(item)
        opener = None if kind is int else _opener_of(kind)
        opened = None if opener is None else opener(item)
        return self._text_of(item) if opened is None else self._add_container(name, item, *opened)

    def _add_named(self, items: Iterable[tuple[str, Any]]) -> Entries:
        entries = []
        for name, item in items:
            self._remaining = MOST_ITEMS
            entries.append((name, self.add(name, item)))
        return tuple(entries)

    def _add_container(self, name: str, container: object, kind: str, items: Items) -> Form:
        if id(container) in self._inside:
            return "…"
        if len(self._inside) >= DEEPEST:
            self.cut_short = True
            return "…"
        outer, found = self._inside, len(self.tensors)
        self._inside = (*outer, id(container))
        entries = []
        for key, item in items:
            self._remaining -= 1
            if self._remaining < 0:
                self.cut_short |= len(self.tensors) > found or isinstance(item, Tensor)
                break
            key = key if type(key) is str else self._text_of(key)
            entries.append((key, self.add(f"{name}.{key}", item)))
        self._inside = outer
        if len(self.tensors) == found and len(entries) > _MOST_PLAIN_ITEMS:
            return kind, (*entries[:8], ("…", "…"))
        return kind, tuple(entries)

    def _text_of(self, item: Any) -> str:
        kind = type(item)
        if kind in (str, bytes):
            return shorten(repr(item[:_LONGEST_REPR]), _LONGEST_REPR)
        if kind is int:
            return repr(item) if item.bit_length() < 1024 else "int(…)"
        self.stateful |= (
            hasattr(kind, "__dict__") and kind.__dictoffset__ != 0 and not callable(item)
        )
        if kind not in self._wordy and not issubclass(kind, nn.Module):
            text = _repr_or_none(item)
            if text is not None and len(text) <= _LONGEST_REPR and "\n" not in text:
                return _ADDRESS.sub("", text)
            self._wordy.add(kind)
        return f"{kind.__name__}(…)"


def tensors_in(result: object) -> dict[str, Tensor]:
    """By the names they would have as a call's outputs."""
    flat = Flattened(set())
    flat.add("output", result)
    return flat.tensors


@weakly_cached
def _opener_of(kind: type) -> Callable[[Any], _Opened | None] | None:
    """What gives a container's kind and items, through the base class so that no user code runs."""
    if issubclass(kind, tuple):
        fields = getattr(kind, "_fields", None) or getattr(kind, "__match_args__", None)
        return partial(_open_tuple, fields)
    for base in (list, deque, set, frozenset):
        if issubclass(kind, base):
            return partial(_open_list, base)
    if issubclass(kind, dict | UserDict) or kind is MappingProxyType:
        return _open_dict
    if issubclass(kind, nn.Module | type):
        return None
    if dataclasses.is_dataclass(kind):
        return partial(_open_dataclass, [field.name for field in dataclasses.fields(kind)])
    return _open_attributes if issubclass(kind, Distribution | SimpleNamespace) else None


def _open_tuple(fields: Sequence[str] | None, item: tuple[Any, ...]) -> _Opened:
    if fields and len(fields) == tuple.__len__(item):
        return type(item).__name__, zip(fields, tuple.__iter__(item), strict=True)
    return "tuple", enumerate(tuple.__iter__(item))


def _open_list(base: Any, item: object) -> _Opened:
    return "list", enumerate(list(islice(base.__iter__(item), MOST_ITEMS + 1)))


def _open_dict(item: Any) -> _Opened | None:
    kind = type(item)
    if issubclass(kind, dict):
        return "dict", list(islice(dict.items(item), MOST_ITEMS + 1))
    inner = dict(item) if kind is MappingProxyType else vars(item).get("data")
    return _open_dict(inner) if issubclass(type(inner), dict) else None


def _open_dataclass(fields: list[str], item: object) -> _Opened:
    return type(item).__name__, [(name, getattr(item, name, None)) for name in fields]


def _open_attributes(item: object) -> _Opened:
    public = [pair for pair in vars(item).items() if not pair[0].startswith("_")]
    return type(item).__name__, public


def _repr_or_none(item: object) -> str | None:
    try:
        with torch_private.out_of_sight():
            return repr(item)
    except Exception:
        return None
