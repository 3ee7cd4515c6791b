"""Finds what modules and arguments hold, and tells whether it has changed."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn

from tracemodel.capture import elements, torch_private
from tracemodel.capture.elements import fingerprint_of
from tracemodel.capture.modules import joined
from tracemodel.capture.surroundings import attributes_of
from tracemodel.capture.torch_private import version_of
from tracemodel.log.memory import fingerprint_bytes

SCALARS = frozenset({type(None), bool, int, float, str})
MUTABLE = (dict, list, set, deque)
_DEEPEST = 6
"""Levels of containers and objects searched beneath a module or an argument."""
_MOST_ITEMS = 4096


def reachable(roots: Mapping[str, object], *, modules: bool = True) -> Iterator[tuple[str, Any]]:
    """Each tensor, container and object beneath `roots`, once and with its dotted name.

    Without `modules`, the search stops at every module.
    """
    seen: set[int] = set()
    waiting = deque((name, item, 0) for name, item in roots.items())
    while waiting:
        name, item, depth = waiting.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield name, item
        if issubclass(type(item), nn.Module):
            depth = 0 if modules else _DEEPEST
        for key, part in parts_of(item) if depth < _DEEPEST else ():
            if type(part) not in SCALARS:
                waiting.append((joined(name, key), part, depth + 1))


def parts_of(item: Any) -> list[tuple[str, object]]:
    kind = type(item)
    if issubclass(kind, Tensor | type | ModuleType):
        return []
    if issubclass(kind, dict | list | tuple | deque):
        if len(item) > _MOST_ITEMS:
            return []
        pairs = dict.items(item) if issubclass(kind, dict) else enumerate(item)
        return [(str(key), part) for key, part in pairs]
    attributes = attributes_of(item)
    if not issubclass(kind, nn.Module):
        is_foreign = str(kind.__module__).partition(".")[0] in ("logging", "tracemodel")
        return [("", attributes)] if attributes and not is_foreign else []
    tables = (
        torch_private.parameter_table,
        torch_private.buffer_table,
        torch_private.children_table,
    )
    return [*(pair for table in tables for pair in table(item).items()), ("", attributes)]


def tensors_in(roots: Mapping[str, object]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, item in reachable(roots):
        if issubclass(type(item), Tensor):
            while name in found:
                name += "'"
            found[name] = item
    return found


def content_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list(container)


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if elements.is_ordinary(tensor) else id(tensor)


def is_parameter(tensor: Tensor) -> bool:
    """Quicker than `isinstance` alone, which runs Python code of torch's for a plain tensor."""
    if type(tensor) is Tensor:
        return False
    return isinstance(tensor, nn.Parameter)


def is_plain_array(item: Any) -> bool:
    """A NumPy array of numbers that can be written to, and that maps no file."""
    if type(item) is not np.ndarray or isinstance(item.base, np.memmap):
        return False
    return item.flags.writeable and not item.dtype.hasobject


def marks_of(roots: Mapping[str, object]) -> dict[str, object]:
    """For each root, something that differs once the root or anything in it has changed."""
    with torch_private.without_function_modes():
        return {
            name: [_mark(item) for _, item in reachable({name: root}, modules=False)]
            for name, root in roots.items()
        }


def changed_since(marks: Mapping[str, object], roots: Mapping[str, object]) -> list[str]:
    now = marks_of(roots)
    return [name for name in {**marks, **now} if marks.get(name) != now.get(name)]


def _mark(item: Any) -> object:
    if issubclass(type(item), Tensor):
        return version_of(item), fingerprint_of(item)
    if is_plain_array(item):
        return fingerprint_bytes(item.tobytes())
    parts = content_of(item) if issubclass(type(item), MUTABLE) else [item]
    return [one if type(one) in SCALARS else id(one) for one in parts]
