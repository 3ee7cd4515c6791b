"""Copies any object graph with its tensors taken out. The pickles never leave this process."""

from __future__ import annotations

import enum
import io
import pickle
import threading
import types
import weakref
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel.capture.caching import weakly_cached
from tracemodel.capture.modules import is_transparent, unwrapped
from tracemodel.replay.reaching import reachable

_EMPTY: dict[type, bytes] = {
    kind: pickle.dumps(kind(), pickle.HIGHEST_PROTOCOL) for kind in (list, dict, set)
}
_BY_IDENTITY = (type, nn.Module, Tensor, enum.Enum, weakref.ref, io.TextIOBase, types.ModuleType)
_SHARED = (
    *(type, types.ModuleType, types.FunctionType, types.NoneType),
    *(nn.Module, enum.Enum, weakref.ref, io.TextIOBase, torch.dtype, torch.layout, torch.device),
    *(torch.memory_format, type(threading.Lock()), type(threading.RLock())),
)
"""What is code, or has no state that a call could depend on, and so is not copied."""


class TooLarge(Exception):
    def __str__(self) -> str:
        return "it is too large"


@dataclass(slots=True, eq=False)
class Frozen:
    data: bytes
    parts: tuple[Any, ...] = ()
    """What stands for each tensor, and the objects that are shared with the original."""
    modules: tuple[nn.Module, ...] = ()
    """Those among `parts`, without the functions in disguise, which have no state."""
    omitted: tuple[str, ...] = ()
    """The tensors that a class's own way of pickling left out."""

    def __eq__(self, other: object) -> bool:
        if not (isinstance(other, Frozen) and self.data == other.data):
            return False
        return all(map(is_same_part, self.parts, other.parts))

    def thaw(self, revive: Callable[[Any], Any] = lambda part: part) -> Any:
        """A new copy. `revive` is given each of `parts`."""
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.parts = [revive(part) for part in self.parts]
        return unpickler.load()


def freeze(
    item: object, replace: Callable[[Tensor], object], limit: float, unshared: Container[int] = ()
) -> Frozen:
    """Raises `TooLarge` past `limit` bytes besides the tensors, and whatever pickling raises.

    Modules are shared with the original, except those whose `id` is in `unshared`.
    """
    if type(item) in _EMPTY and not item:
        return Frozen(_EMPTY[type(item)])
    file = _Bounded(limit)
    pickler = _Pickler(file, replace, unshared)
    pickler.dump(item)
    omitted = pickler.omitted() if pickler.self_pickling else ()
    return Frozen(b"".join(file.chunks), tuple(pickler.parts), tuple(pickler.modules), omitted)


def is_same_part(one: object, other: object) -> bool:
    """Never by an `__eq__` of the user's, which may do anything."""
    if one is other or type(one) is not type(other):
        return one is other
    return not issubclass(type(one), _BY_IDENTITY) and one == other


class _Bounded:
    def __init__(self, limit: float) -> None:
        self.chunks: list[bytes] = []
        self.room = limit

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else data
        self.room -= len(view)
        if self.room < 0:
            raise TooLarge
        self.chunks.append(bytes(view))


class _Pickler(pickle.Pickler):
    """Unlike `persistent_id`, `reducer_override` is not called for every number and string."""

    def __init__(
        self, file: _Bounded, replace: Callable[[Tensor], object], unshared: Container[int]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.parts: list[object] = []
        self.modules: list[nn.Module] = []
        self.self_pickling: list[object] = []
        self._file = file
        self._replace = replace
        self._unshared = unshared
        self._tensors: set[int] = set()

    def reducer_override(self, item: Any) -> Any:
        if item is _part:
            return NotImplemented
        if issubclass(type(item), Tensor):
            self._tensors.add(id(item))
            self.parts.append(self._replace(item))
        elif _is_shared(item) and id(item) not in self._unshared:
            self.parts.append(item)
            owner: Any = item.__self__ if type(item) is types.MethodType else item
            if issubclass(type(owner), nn.Module) and not is_transparent(unwrapped(owner)):
                self.modules.append(unwrapped(owner))
        else:
            return self._reduce(item)
        return _part, (len(self.parts) - 1,)

    def _reduce(self, item: Any) -> Any:
        kind = type(item)
        if issubclass(kind, torch.Generator):
            # Its own way makes a tensor, which would be taken for one of the user's.
            return _generator, (item.device, item.get_state().numpy())
        if issubclass(kind, np.ndarray) and item.nbytes > self._file.room:
            # A memory-mapped file would be read whole before its first byte is written.
            raise TooLarge
        if _pickles_itself(kind):
            self.self_pickling.append(item)
        return NotImplemented

    def omitted(self) -> tuple[str, ...]:
        return tuple(
            name
            for one in self.self_pickling
            for name, item in reachable({type(one).__name__: one}, modules=False)
            if issubclass(type(item), Tensor) and id(item) not in self._tensors
        )


class _Unpickler(pickle.Unpickler):
    parts: list[object]

    def find_class(self, module: str, name: str) -> Any:
        is_part = (module, name) == (__name__, _part.__name__)
        return self.parts.__getitem__ if is_part else super().find_class(module, name)


def _part(number: int) -> object:
    """In a pickle, this stands for `parts.__getitem__`."""
    raise NotImplementedError


@weakly_cached
def _pickles_itself(kind: type) -> bool:
    methods = (
        getattr(kind, name, None) for name in ("__getstate__", "__reduce__", "__reduce_ex__")
    )
    return any(type(one) is types.FunctionType for one in methods)


def _is_shared(item: Any) -> bool:
    if type(item) in (types.MethodType, types.BuiltinMethodType):
        return _is_shared(item.__self__)
    return type(item) is object or issubclass(type(item), _SHARED)


def _generator(device: torch.device, state: Any) -> torch.Generator:
    return torch.Generator(device).set_state(torch.from_numpy(state))
