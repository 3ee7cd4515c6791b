"""Puts back what a replay changes."""

from __future__ import annotations

import math
import operator
import random as python_random
import warnings
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel.capture import elements, torch_private
from tracemodel.capture.elements import fingerprint_of
from tracemodel.log.errors import ReplayError
from tracemodel.replay.freezing import freeze
from tracemodel.replay.modes import random_state, set_random_state
from tracemodel.replay.reaching import MUTABLE, content_of, is_plain_array, reachable, storage_of
from tracemodel.replay.stamping import Stamp, stamp_of

_ROOM_FOR_WEIGHTS = 256 << 20
"""Bytes of parameters that are copied with no sign that the call writes to them."""


@contextmanager
def preserved(
    *subjects: object, weights: Container[int] = (), random: bool = True
) -> Iterator[Backup]:
    """Put back the random state and all that `subjects` hold.

    Copying every parameter would double a large model, so `weights` has the `id` of those at risk.
    """
    with ExitStack() as undo:
        if random:
            undo.callback(set_random_state, random_state())
        yield Backup(subjects, weights, undo)


class Backup:
    """What some objects hold now. Closing `undo` puts it back."""

    def __init__(
        self,
        subjects: tuple[object, ...],
        weights: Container[int],
        undo: ExitStack,
        *,
        modules: bool = True,
    ) -> None:
        self._undo = undo
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._arrays: dict[int, Any] = {}
        self._weights: list[tuple[str, Tensor]] = []
        self._clipped: set[int] = set()
        undo.callback(self._refill_all)
        with torch_private.without_function_modes(), torch_private.out_of_sight():
            roots = {str(number): one for number, one in enumerate(subjects)}
            for name, item in reachable(roots, modules=modules):
                self._add(name.partition(".")[2], item)
            self._stamps = {id(one): stamp_of(one) for _, one in self._weights}
            self._copy_weights(weights)

    def was_written(self, weight: Tensor) -> bool:
        """An embedding's `max_norm` does not count: applied twice, it gives the same rows."""
        if id(weight) in self._clipped:
            return False
        with torch_private.without_function_modes():
            if id(weight) in self._stamps and self._stamps[id(weight)] != stamp_of(weight):
                return True
        return id(weight) in self._copies and _differ(weight, self._copies[id(weight)][1])

    def rescued(self, result: Any) -> Any:
        """`result`, or a copy of it if putting things back would alter it."""
        modules = self.altered_modules(result)
        held = [*_within(result, modules=False), *_within(list(modules.values()), modules=True)]
        with torch_private.without_function_modes():
            storages = self._altered_storages(held)
            if not storages and not any(map(self._was_altered, held)):
                return result

            def own_copy(tensor: Tensor) -> Tensor:
                return tensor.clone() if storage_of(tensor) in storages else tensor

            try:
                return freeze(result, own_copy, math.inf, modules).thaw()
            except Exception as error:
                message = f"The result is part of the module's state, and cannot be copied: {error}"
                raise ReplayError(message) from error

    def altered_modules(self, result: Any) -> dict[int, nn.Module]:
        """By `id`, those in `result` that putting things back would alter, and their submodules."""
        found: list[Any] = []
        with torch_private.without_function_modes():
            for module in filter(_is_module, _within(result, modules=False)):
                held = _within(module, modules=True)
                if any(map(self._was_altered, held)) or self._altered_storages(held):
                    found += module.modules()
        return {id(module): module for module in found}

    def _add(self, name: str, item: Any) -> None:
        kind, undo = type(item), self._undo
        if issubclass(kind, MUTABLE):
            self._containers[id(item)] = item, content_of(item)
        elif issubclass(kind, Tensor):
            self._add_tensor(name, item)
        elif is_plain_array(item):
            self._arrays[id(item)] = item.copy()
            undo.callback(_rewrite_array, item, self._arrays[id(item)])
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            undo.callback(item.set_state, item.get_state())
        elif issubclass(kind, np.random.Generator):
            undo.callback(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif kind is python_random.Random:
            undo.callback(item.setstate, item.getstate())
        elif issubclass(kind, torch.jit.ScriptModule):
            undo.callback(setattr, item, "training", item.training)
        elif issubclass(kind, nn.Embedding | nn.EmbeddingBag) and item.max_norm is not None:
            self._clipped.update(map(id, item.parameters()))

    def _add_tensor(self, name: str, tensor: Tensor) -> None:
        is_weight = isinstance(tensor, nn.Parameter)
        if is_weight and tensor.is_leaf:
            self._undo.callback(setattr, tensor, "grad", tensor.grad)
            tensor.grad = None
        if elements.is_ordinary(tensor) and not tensor.is_meta:
            if is_weight:
                self._weights.append((name, tensor))
            else:
                self._copy(tensor)

    def _copy_weights(self, at_risk: Container[int]) -> None:
        room = _ROOM_FOR_WEIGHTS
        for name, weight in sorted(self._weights, key=lambda pair: pair[1].nbytes):
            room -= weight.nbytes
            if room >= 0 or id(weight) in at_risk or id(weight) in self._clipped:
                self._copy(weight)
            else:
                self._undo.callback(_warn_if_written, name, weight, self._stamps[id(weight)])

    def _copy(self, tensor: Tensor) -> None:
        self._copies[id(tensor)] = pair = tensor.data, tensor.clone()
        self._undo.callback(_rewrite, tensor, *pair)

    def _altered_storages(self, held: list[Any]) -> set[int]:
        tensors = [one for one in held if issubclass(type(one), Tensor)]
        storages = set(map(storage_of, tensors))
        pairs = [pair for pair in self._copies.values() if storage_of(pair[0]) in storages]
        return {storage_of(memory) for memory, copy in pairs if _differ(memory, copy)} | {
            storage_of(one)
            for one in tensors
            if id(one) in self._copies and _differ(one, self._copies[id(one)][1])
        }

    def _was_altered(self, item: Any) -> bool:
        if id(item) in self._arrays:
            return bool(item.tobytes() != self._arrays[id(item)].tobytes())
        return id(item) in self._containers and not _holds(*self._containers[id(item)])

    def _refill_all(self) -> None:
        for container, content in self._containers.values():
            if not _holds(container, content):
                _refill(container, content)


def _within(root: object, *, modules: bool) -> list[Any]:
    return [item for _, item in reachable({"": root}, modules=modules)]


def _is_module(item: object) -> bool:
    return issubclass(type(item), nn.Module)


def _differ(tensor: Tensor, copy: Tensor) -> bool:
    return fingerprint_of(tensor) != fingerprint_of(copy)


def _rewrite(tensor: Tensor, memory: Tensor, copy: Tensor) -> None:
    """Through `memory`, the tensor's `data`, since a graph of the user's may have saved it."""
    with (
        torch_private.without_function_modes(),
        torch_private.out_of_sight(),
        torch.inference_mode(tensor.is_inference()),
    ):
        if _differ(memory, copy):
            once = tuple(slice(None) if step else slice(1) for step in memory.stride())
            memory[once] = copy[once]
        if not tensor.is_set_to(memory):
            tensor.data = memory


def _rewrite_array(array: Any, copy: Any) -> None:
    if array.shape == copy.shape and array.tobytes() != copy.tobytes():
        array[...] = copy


def _warn_if_written(name: str, weight: Tensor, stamp: Stamp) -> None:
    with torch_private.without_function_modes():
        if stamp_of(weight) != stamp:
            message = f"The replay wrote to the parameter {name}, which was too large to back up."
            warnings.warn(message, stacklevel=1)


def _holds(container: Any, content: list[Any]) -> bool:
    now = content_of(container)
    return len(now) == len(content) and all(map(operator.is_, now, content))


def _refill(container: Any, content: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(content) // 2
        for key, item in zip(content[:half], content[half:], strict=True):
            container[key] = item
    else:
        (container.update if isinstance(container, set) else container.extend)(content)
