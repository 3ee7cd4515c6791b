"""Chooses which of a model's buffers and attributes to copy at each step, and copies them.

A large tensor is read again only if its stamp has changed. The copies are those of `tensors` and
`objects`, and `is_unchanged` compares one with a live object.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tracemodel.replay.changes import Stamp, stamp_of
from tracemodel.replay.objects import (
    Frozen,
    TooLarge,
    Weight,
    freeze,
    is_parameter,
    is_same_part,
    linked,
)
from tracemodel.replay.tensors import KeptTensor, Memory, TensorKeeper, is_one_to_one

_LARGEST_OBJECT = 1 << 16
_MOST_TENSORS = 512
_ALWAYS_READ = 1 << 16
"""Up to this many bytes, a tensor is read at every step even if it counted no write."""

Key = tuple[str, str]
"""A module's path and the name of one of its parameters, buffers or attributes."""


class Uncopied(NamedTuple):
    """Stands for what cannot be copied, or is too large to copy on the chance that it changes."""

    stamp: Stamp = None


class Copier:
    """Copies one model's buffers and the objects among its attributes, step after step."""

    def __init__(self, allowance: int) -> None:
        self.changed: set[Key] = set()
        """What is known to change from step to step, and so is always read."""
        self.lazy: set[Key] = set()
        """What a lazy module has yet to build."""
        self.written: set[Key] = set()
        """The parameters that are copied like buffers."""
        self.missed: set[Key] = set()
        """What turned out at the end to have changed, at a step that is not known."""
        self.is_last_look = False
        self._allowance = allowance
        """Bytes of large tensors that may still be copied before they are seen to change."""
        self._looks = 0
        self._large: dict[int, tuple[Stamp, object]] = {}
        self._uncopyable: set[Key] = set()

    def copies_of(
        self,
        objects: Mapping[Key, Any],
        buffers: Mapping[Key, Any],
        earlier: Mapping[Key, Any],
        keeper: TensorKeeper,
    ) -> dict[Key, Any]:
        """`earlier` is the result of the step before. An object under two keys gets one copy."""
        self._looks += 1
        made: dict[int, object] = {}

        def copy_all(items: Mapping[Key, Any]) -> dict[Key, Any]:
            for key, item in items.items():
                if id(item) not in made:
                    made[id(item)] = self._copy(key, item, earlier.get(key), keeper)
            return dict(zip(items, map(made.get, map(id, items.values())), strict=True))

        steady = self._steady(buffers, earlier)
        copies = copy_all(objects)
        copies |= copy_all({key: buffer for key, buffer in buffers.items() if key not in steady})
        if steady:
            live = list(map(buffers.__getitem__, steady))
            is_same = keeper.can_reuse(list(steady.values()), live)
            copies |= steady if is_same else copy_all(dict(zip(steady, live, strict=True)))
        keeper.settle()
        return copies

    def _steady(
        self, buffers: Mapping[Key, Any], earlier: Mapping[Key, Any]
    ) -> dict[Key, KeptTensor]:
        """The copies of the small buffers that have never changed, which are checked in bulk."""
        return {
            key: kept
            for key, buffer in buffers.items()
            if type(kept := earlier.get(key)) is KeptTensor
            and key not in self.changed
            and type(buffer) is Tensor
            and buffer.numel() * buffer.itemsize <= _ALWAYS_READ
        }

    def _copy(self, key: Key, item: Any, earlier: object, keeper: TensorKeeper) -> object:
        if item is None or key in self.lazy:
            return None
        if key not in self._uncopyable:
            try:
                if type(item) is Tensor or key in self.written:
                    return self._keep(key, item, earlier, keeper)
                return self._freeze(key, item, earlier, keeper)
            except Exception:
                self._uncopyable.add(key)
        return Uncopied()

    def _freeze(self, key: Key, item: object, earlier: object, keeper: TensorKeeper) -> object:
        count = itertools.count()

        def keep(tensor: Tensor) -> object:
            if next(count) > _MOST_TENSORS:
                raise TooLarge
            return self._keep(key, tensor, earlier, keeper)

        frozen = freeze(item, keep, _LARGEST_OBJECT, share=linked)
        if isinstance(earlier, Frozen) and earlier.data == frozen.data:
            frozen.data = earlier.data
        return frozen

    def _keep(self, key: Key, tensor: Tensor, earlier: object, keeper: TensorKeeper) -> object:
        if is_parameter(tensor) and key not in self.written:
            return Weight(tensor)
        size = tensor.numel() * tensor.itemsize
        old_stamp, copy = self._large.get(id(tensor), (None, None))
        if copy is not None and key not in self.changed and not tensor.is_inference():
            keeper.wait_for(copy)
        if size <= _ALWAYS_READ or key in self.changed:
            return keeper.keep(tensor, earlier)
        stamp = stamp_of(tensor)
        if stamp == old_stamp and not tensor.is_inference():
            # A stamp misses some writes through `.data`, so the second and last looks are exact.
            is_checked = self._looks == 2 or self.is_last_look
            can_check = is_checked and type(copy) is KeptTensor and copy.fingerprint
            if not can_check or is_unchanged(copy, tensor):
                return copy
            if self._looks > 2:
                self.missed.add(key)
        fits = size <= self._allowance or type(copy) is KeptTensor
        self._allowance -= size * (fits and copy is None)
        copy = keeper.keep(tensor) if fits else Uncopied(stamp)
        self._large[id(tensor)] = stamp, copy
        return copy


def is_unchanged(copy: object, item: object) -> bool:
    """Whether a live object is still as a `Copier` found it, as far as the copy can tell."""
    if isinstance(copy, KeptTensor):
        return copy.matches(item)
    if isinstance(copy, Uncopied):
        return copy.stamp is None or (isinstance(item, Tensor) and stamp_of(item) == copy.stamp)
    if not isinstance(copy, Frozen):
        return is_same_part(copy, item)
    try:
        now = freeze(item, lambda tensor: tensor, _LARGEST_OBJECT)
    except Exception:
        return False
    return now.data == copy.data and all(map(is_unchanged, copy.parts, now.parts))


def contains(copy: object, kind: type) -> bool:
    """Whether a copy is or holds a `KeptTensor`, or an `Uncopied`."""
    return any(isinstance(part, kind) for part in _parts_of(copy))


def is_arranged_alike(
    now: Mapping[Key, Any], then: Mapping[Key, Any], outside: Container[Memory]
) -> bool:
    """Whether the copies of an earlier step can stand for equal ones of this step.

    A call that writes in place also depends on which of them are one object or share memory, with
    each other or with the rest of the snapshot, whose storages are `outside`.
    """
    if all(copy is then[key] for key, copy in now.items()):
        return True
    pairs = {(id(copy), id(then[key])): (copy, then[key]) for key, copy in now.items()}
    links = set(pairs)
    for copy, earlier in pairs.values():
        for new, old in zip(_parts_of(copy), _parts_of(earlier), strict=True):
            if type(new) is not KeptTensor or type(old) is not KeptTensor:
                continue
            if _details(new) != _details(old) or (new.layout and new.layout[0] in outside):
                return False
            links.add((id(new), id(old)))
            if new.layout and old.layout:
                links.add((id(new.layout[0]), id(old.layout[0])))
    return is_one_to_one(links)


def _details(kept: KeptTensor) -> object:
    return kept.layout and kept.layout[1:], kept.requires_grad, kept.attributes


def _parts_of(copy: object) -> tuple[object, ...]:
    return copy.parts if isinstance(copy, Frozen) else (copy,)
