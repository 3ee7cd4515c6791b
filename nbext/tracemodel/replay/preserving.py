"""Finds what a replay could change, and puts it back."""

from __future__ import annotations

import operator
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel.capture import elements, on_device, torch_private
from tracemodel.capture.modules import joined
from tracemodel.capture.surroundings import attributes_of
from tracemodel.capture.torch_private import version_of
from tracemodel.replay.modes import random_state, set_random_state

_DEEPEST = 6
"""Levels of containers and objects searched beneath a module or an argument."""
_MOST_ITEMS = 4096
_SAMPLE = 512
_MUTABLE = (dict, list, set, deque)
_SCALARS = frozenset({type(None), bool, int, float, str})

Stamp = tuple[int | None, int]


def reachable(roots: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Each tensor, container and object beneath `roots`, once and with its dotted name."""
    seen: set[int] = set()
    waiting = deque((name, item, 0) for name, item in roots.items())
    while waiting:
        name, item, depth = waiting.popleft()
        if id(item) in seen:
            continue
        seen.add(id(item))
        yield name, item
        depth = 0 if issubclass(type(item), nn.Module) else depth
        for key, part in _parts_of(item) if depth < _DEEPEST else ():
            if type(part) not in _SCALARS:
                waiting.append((joined(name, key), part, depth + 1))


def tensors_in(roots: Mapping[str, object]) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for name, item in reachable(roots):
        if issubclass(type(item), Tensor):
            while name in found:
                name += "'"
            found[name] = item
    return found


def fingerprint_of(tensor: Tensor) -> int:
    """As the log's, but with a short cut for the usual tensor."""
    with torch_private.without_function_modes():
        if _is_on_host(tensor):
            return elements.fingerprint_bytes(elements.memory_of(tensor))
    return elements.fingerprint_of(tensor)


def stamp_of(tensor: Tensor) -> Stamp:
    """Cheap, and differs after nearly any edit: a count of writes and a hash of both ends."""
    if not _is_on_host(tensor):
        return version_of(tensor), id(tensor)
    memory = elements.memory_of(tensor)
    ends = memory if len(memory) <= 2 * _SAMPLE else bytes(memory[:_SAMPLE]) + memory[-_SAMPLE:]
    return version_of(tensor), elements.fingerprint_bytes(ends)


@contextmanager
def preserved(
    *subjects: object, weights: Container[int] = (), random: bool = True
) -> Iterator[None]:
    """Put back the random state and all that `subjects` hold; of parameters, the `weights`.

    Copying every parameter would double the model, so `weights` has the `id` of those at risk.
    """
    with ExitStack() as undo:
        if random:
            undo.callback(set_random_state, random_state())
        containers: list[tuple[Any, list[Any]]] = []
        undo.callback(_refill_all, containers)
        with torch_private.without_function_modes(), torch_private.out_of_sight():
            for _, item in reachable({str(n): one for n, one in enumerate(subjects)}):
                kind = type(item)
                if issubclass(kind, _MUTABLE):
                    containers.append((item, _content_of(item)))
                elif issubclass(kind, Tensor):
                    _preserve_tensor(item, undo, weights)
                elif issubclass(kind, torch.Generator):
                    undo.callback(item.set_state, item.get_state())
                elif issubclass(kind, torch.jit.ScriptModule):
                    undo.callback(setattr, item, "training", item.training)
        yield


def _is_on_host(tensor: Tensor) -> bool:
    is_simple = elements.is_ordinary(tensor) and elements.is_in_host_order(tensor)
    return is_simple and not on_device.is_remote(tensor)


def _parts_of(item: Any) -> list[tuple[str, object]]:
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
        return [("", attributes)] if attributes and kind.__module__ != "logging" else []
    tables = (torch_private.own_parameters, torch_private.own_buffers, torch_private.own_children)
    return [*(pair for table in tables for pair in table(item)), ("", attributes)]


def _preserve_tensor(tensor: Tensor, undo: ExitStack, weights: Container[int]) -> None:
    is_weight = isinstance(tensor, nn.Parameter)
    if is_weight and tensor.is_leaf:
        undo.callback(setattr, tensor, "grad", tensor.grad)
        tensor.grad = None
    if (
        (id(tensor) in weights or not is_weight)
        and elements.is_ordinary(tensor)
        and not tensor.is_meta
    ):
        undo.callback(_rewrite, tensor, tensor.clone())


def _rewrite(tensor: Tensor, copy: Tensor) -> None:
    if fingerprint_of(tensor) != fingerprint_of(copy):
        # Through `data`, since a graph of the user's may have saved this tensor.
        with (
            torch_private.without_function_modes(),
            torch_private.out_of_sight(),
            torch.inference_mode(tensor.is_inference()),
        ):
            if tensor.shape == copy.shape:
                tensor.data.copy_(copy)
            else:
                tensor.data = copy


def _content_of(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [*dict.keys(container), *dict.values(container)]
    return list(container)


def _refill_all(containers: list[tuple[Any, list[Any]]]) -> None:
    for container, content in containers:
        now = _content_of(container)
        if len(now) != len(content) or not all(map(operator.is_, now, content)):
            _refill(container, content)


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(content) // 2
        for key, item in zip(content[:half], content[half:], strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)
