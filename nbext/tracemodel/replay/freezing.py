"""Copies any object graph with its tensors taken out. The pickles never leave this process."""

from __future__ import annotations

import enum
import io
import pickle
import threading
import types
import weakref
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel.capture.modules import is_transparent, unwrapped
from tracemodel.replay.reaching import reachable

_PLAIN = frozenset({type(None), bool, int, float, str, bytes, tuple, list, dict})
_SHARED = (
    *(type, types.ModuleType, types.FunctionType, types.NoneType),
    *(nn.Module, enum.Enum, weakref.ref, io.TextIOBase, torch.dtype, torch.layout, torch.device),
    *(torch.memory_format, type(threading.Lock()), type(threading.RLock())),
)
"""What is code, or has no state that a call could depend on, and so is not copied."""


class TooLarge(Exception):
    def __str__(self) -> str:
        return "it is too large"


class Frozen(NamedTuple):
    data: bytes
    parts: tuple[Any, ...]
    """What stands for each tensor, and the objects that are shared with the original."""
    omitted: tuple[str, ...] = ()
    """The tensors that a class's own way of pickling left out."""

    def modules(self) -> list[nn.Module]:
        """Without the functions in disguise, which have no state."""
        found = []
        for part in self.parts:
            owner: Any = part.__self__ if type(part) is types.MethodType else part
            if issubclass(type(owner), nn.Module) and not is_transparent(unwrapped(owner)):
                found.append(unwrapped(owner))
        return found

    def thaw(self, revive: Callable[[Any], Any] = lambda part: part) -> Any:
        """A new copy. `revive` is given each of `parts`."""
        unpickler = _Unpickler(io.BytesIO(self.data))
        unpickler.parts = [revive(part) for part in self.parts]
        return unpickler.load()


def freeze(item: object, replace: Callable[[Tensor], object], limit: float) -> Frozen:
    """Raises `TooLarge` past `limit` bytes besides the tensors, and whatever pickling raises."""
    if type(item) in _PLAIN and not item:
        return Frozen(pickle.dumps(item, pickle.HIGHEST_PROTOCOL), ())
    file = _Bounded(limit)
    pickler = _Pickler(file, replace)
    pickler.dump(item)
    omitted = pickler.omitted() if pickler.self_pickling else ()
    return Frozen(b"".join(file.chunks), tuple(pickler.parts), omitted)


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
    def __init__(self, file: _Bounded, replace: Callable[[Tensor], object]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.parts: list[object] = []
        self._file = file
        self.self_pickling: list[object] = []
        self._replace = replace
        self._numbers: dict[int, tuple[int, object]] = {}

    def persistent_id(self, item: Any) -> int | None:
        kind = type(item)
        if kind in _PLAIN:
            return None
        if id(item) not in self._numbers:
            is_tensor = issubclass(kind, Tensor)
            if not (is_tensor or _is_shared(item)):
                return None
            self._numbers[id(item)] = len(self.parts), item
            self.parts.append(self._replace(item) if is_tensor else item)
        return self._numbers[id(item)][0]

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, torch.Generator):
            # Its own way makes a tensor, which would be taken for one of the user's.
            return _generator, (item.device, item.get_state().numpy())
        if isinstance(item, np.ndarray) and item.nbytes > self._file.room:
            # A memory-mapped file would be read whole before its first byte is written.
            raise TooLarge
        if _pickles_itself(type(item)):  # type: ignore[arg-type]
            self.self_pickling.append(item)
        return NotImplemented

    def omitted(self) -> tuple[str, ...]:
        return tuple(
            name
            for one in self.self_pickling
            for name, item in reachable({type(one).__name__: one}, modules=False)
            if issubclass(type(item), Tensor) and id(item) not in self._numbers
        )


class _Unpickler(pickle.Unpickler):
    parts: list[object]

    def persistent_load(self, number: int) -> object:
        return self.parts[number]


@lru_cache(maxsize=512)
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
