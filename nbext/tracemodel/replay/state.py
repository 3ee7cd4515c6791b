"""What modules hold besides their parameters: training flags, buffers and attributes.

What changed while the trace ran is state, and a replay gets it as it was. The rest is, like the
weights, the user's to edit, and a replay gets it as it is now.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tracemodel.capture import elements, torch_private
from tracemodel.capture.modules import joined
from tracemodel.capture.torch_private import buffer_table, version_of
from tracemodel.replay.code_reading import OF_EVERY_MODULE, Code, code_of
from tracemodel.replay.freezing import Frozen, TooLarge, freeze
from tracemodel.replay.reaching import SCALARS, Stamp, fingerprint_of, stamp_of
from tracemodel.replay.tensors import KeptTensor, TensorKeeping

LARGEST_OBJECT = 1 << 16
_ROOM_FOR_FROZEN_WEIGHTS = 1 << 20
_MOST_TENSORS = 512
_ALWAYS_READ = 1 << 16
"""Up to this many bytes, a tensor is read at every step even if it counted no write."""

Key = tuple[str, str]
"""A module's path and the name of one of its buffers or attributes."""


class Uncopied(NamedTuple):
    """What is too large to copy on the chance that it will change, or cannot be copied at all."""

    stamp: Stamp | None = None


class State(NamedTuple):
    members: dict[str, weakref.ref[nn.Module]]
    training: dict[str, bool]
    held: dict[Key, Any]
    weights: dict[str, Stamp]
    kinds: frozenset[type]
    """The types of the weights."""

    @property
    def has_lazy_weights(self) -> bool:
        return nn.UninitializedParameter in self.kinds

    def entries_not_in(self, other: State) -> int:
        """How many entries take memory of their own."""
        return (
            len(self.members) * (self.members is not other.members)
            + len(self.training) * (self.training is not other.training)
            + len(self.held) * (self.held is not other.held)
            + len(self.weights) * (self.weights is not other.weights)
        )


@dataclass(eq=False)
class History:
    """The states of one outermost module. A state shares what is unchanged with the one before."""

    reference: Callable[[], Any]
    """Gives the module, or `None` once it has been freed."""
    allowance: int
    """Bytes of large tensors that may still be copied before they are seen to change."""
    latest: State | None = None
    changed: set[Key] = field(default_factory=set)
    missed: set[Key] = field(default_factory=set)
    """What turned out at the end to have changed, at some step that is not known."""
    lazy: set[Key] = field(default_factory=set)
    code: dict[str, Code] = field(default_factory=dict)
    """By path, as it was when the trace ended."""
    guests: list[nn.Module] = field(default_factory=list)
    """The modules that the latest state holds within plain attributes, and does not own."""
    places: dict[int, Key] = field(default_factory=dict)
    """The attributes that were copied as objects for the latest state, by the `id` of each."""
    paths: dict[int, str] = field(default_factory=dict)
    """The path of each submodule in the latest state, by its `id`."""
    is_complete: bool = False
    _notes: int = 0
    _has_frozen_weights: bool = False
    _references: list[weakref.ref[nn.Module]] = field(default_factory=list)
    _frozen_weights: list[tuple[Key, Tensor, Tensor]] = field(default_factory=list)
    _written: set[Key] = field(default_factory=set)
    _versions: list[int | None] = field(default_factory=list)
    _identities: list[int] = field(default_factory=list)
    _scalars: dict[Key, object] = field(default_factory=dict)
    _objects: list[tuple[int, str]] = field(default_factory=list)
    _large: dict[int, tuple[Stamp, object]] = field(default_factory=dict)
    _uncopyable: set[Key] = field(default_factory=set)

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.reference()
        return module

    def complete(self, tensors: TensorKeeping, classes: dict[type, object]) -> None:
        """Look at the module once more, to learn what its last call changed."""
        self.is_complete = True
        if self.reference() is not None:
            members = self.note(tensors).members.items()
            parts = ((path, held()) for path, held in members)
            self.code = {path: code_of(one, classes) for path, one in parts if one is not None}

    def note(self, tensors: TensorKeeping) -> State:
        before, self._notes = self.latest, self._notes + 1
        members, parts = self._members()
        weights, kinds = self._weights(parts)
        training = {path: part.training for path, part in parts}
        state = State(members, training, self._held(parts, tensors), weights, kinds)
        if before is not None:
            state = self._compared(state, before)
        self.latest = state
        return state

    def copy_frozen_weights(self) -> bool:
        """Before the first call, in case one is a cache. Returns whether there are any."""
        room = _ROOM_FOR_FROZEN_WEIGHTS
        for path, part in self.module.named_modules() if self._has_frozen_weights else ():
            is_torchs = type(part).__module__.startswith("torch.nn.")
            for name, weight in () if is_torchs else torch_private.own_parameters(part):
                if _is_frozen(weight) and weight.nbytes <= room:
                    room -= weight.nbytes
                    with torch_private.out_of_sight():
                        self._frozen_weights.append(((path, name), weight, weight.clone()))
        return bool(self._frozen_weights)

    def note_written_weights(self, first: State, tensors: TensorKeeping) -> None:
        """A frozen parameter that the first call wrote to is state from then on."""
        candidates, self._frozen_weights = self._frozen_weights, []
        for key, weight, copy in candidates:
            if fingerprint_of(weight) != fingerprint_of(copy):
                first.held[key] = tensors.keep(copy)
                self._written.add(key)
                self.changed.add(key)
        tensors.settle()

    def _members(self) -> tuple[dict[str, weakref.ref[nn.Module]], list[tuple[str, nn.Module]]]:
        """Paths are worked out again only when the submodules are others, as that is slow."""
        found = [self.module]
        seen = {id(None), id(found[0])}
        for part in found:
            for _, child in torch_private.own_children(part):
                if id(child) not in seen:
                    seen.add(id(child))
                    found.append(child)
        references = list(map(weakref.ref, found))
        if self.latest is not None and references == self._references:
            members = self.latest.members
        else:
            named = list(nn.Module.named_modules(found[0]))
            members = {path: weakref.ref(part) for path, part in named}
            self.paths = {id(part): path for path, part in named}
            self._references, self._identities = references, []
        return members, [(self.paths[id(one)], one) for one in found if id(one) in self.paths]

    def _weights(
        self, parts: list[tuple[str, nn.Module]]
    ) -> tuple[dict[str, Stamp], frozenset[type]]:
        own = torch_private.own_parameters
        found = [weight for _, part in parts for _, weight in own(part) if weight is not None]
        versions = [*map(id, found), *map(version_of, found), *map(id, self._references)]
        before, self._versions = self._versions, versions
        if self.latest and versions == before and not self.latest.has_lazy_weights:
            return self.latest.weights, self.latest.kinds
        if self.latest is None:
            self._has_frozen_weights = not all(weight.requires_grad for weight in found)
        named = ((path, name, one) for path, part in parts for name, one in own(part))
        stamps = {joined(path, name): stamp_of(one) for path, name, one in named if one is not None}
        return stamps, frozenset(map(type, found))

    def _held(self, parts: list[tuple[str, nn.Module]], tensors: TensorKeeping) -> dict[Key, Any]:
        self._sort_attributes(parts)
        items = [((parts[n][0], name), vars(parts[n][1])[name]) for n, name in self._objects]
        self.places = {id(item): key for key, item in items}
        items += [((path, n), one) for path, part in parts for n, one in buffer_table(part).items()]
        items += self._written_weights(parts, tensors) if self._written else []
        if not items:
            self.guests = []
            return dict(self._scalars)
        held, frozen = dict(self._scalars), dict[int, object]()
        for key, item in items:
            if id(item) not in frozen:
                frozen[id(item)] = self._freeze(key, item, tensors)
            held[key] = frozen[id(item)]
        tensors.settle()
        objects = (one for one in frozen.values() if isinstance(one, Frozen) and one.parts)
        self.guests = [
            one for item in objects for one in item.modules() if id(one) not in self.paths
        ]
        return held

    def _written_weights(
        self, parts: list[tuple[str, nn.Module]], tensors: TensorKeeping
    ) -> list[tuple[Key, Tensor]]:
        own = torch_private.own_parameters
        weights = [((path, name), one) for path, part in parts for name, one in own(part)]
        weights = [pair for pair in weights if pair[0] in self._written]
        tensors.copied.update(id(one) for _, one in weights)
        return weights

    def _sort_attributes(self, parts: list[tuple[str, nn.Module]]) -> None:
        """Tell scalars from objects, unless every attribute is the very one that it was."""
        identities = list(
            map(id, itertools.chain.from_iterable(vars(one).values() for _, one in parts))
        )
        if identities == self._identities:
            return
        self._identities, self._scalars, self._objects = identities, {}, []
        for position, (path, part) in enumerate(parts):
            attributes = vars(part)
            names = attributes.keys() - OF_EVERY_MODULE
            if isinstance(part, LazyModuleMixin):
                # Its first call builds it, and that is not to be undone.
                self.lazy.update((path, name) for name in (*names, *buffer_table(part)))
            for name in names:
                kind = type(item := attributes[name])
                if kind in SCALARS or (kind is tuple and SCALARS.issuperset(map(type, item))):
                    self._scalars[path, name] = item
                else:
                    self._objects.append((position, name))

    def _freeze(self, key: Key, item: Any, tensors: TensorKeeping) -> object:
        count = itertools.count()

        def keep(tensor: Tensor) -> object:
            if next(count) > _MOST_TENSORS:
                raise TooLarge
            return self._keep(key, tensors, tensor)

        if item is None or key in self.lazy:
            return None
        if key not in self._uncopyable:
            try:
                is_tensor = type(item) is Tensor or key in self._written
                return keep(item) if is_tensor else freeze(item, keep, LARGEST_OBJECT)
            except Exception:
                self._uncopyable.add(key)
        return Uncopied()

    def _keep(self, key: Key, tensors: TensorKeeping, tensor: Tensor) -> object:
        if isinstance(tensor, nn.Parameter) and key not in self._written:
            return Weight(tensor)
        size = tensor.numel() * tensor.itemsize
        if size <= _ALWAYS_READ or key in self.changed:
            return tensors.keep(tensor, self.latest and self.latest.held.get(key))
        stamp, known = stamp_of(tensor), self._large.get(id(tensor))
        if known is None or known[0] != stamp or stamp[0] is None or self._hid_a_write(key, tensor):
            fits = size <= self.allowance or bool(known and isinstance(known[1], KeptTensor))
            self.allowance -= size * (fits and known is None)
            known = stamp, tensors.keep(tensor) if fits else Uncopied(stamp)
            self._large[id(tensor)] = known
        return known[1]

    def _hid_a_write(self, key: Key, tensor: Tensor) -> bool:
        """No stamp sees every write through `.data`, so the second and last looks hash it all."""
        kept = self._large[id(tensor)][1]
        if not isinstance(kept, KeptTensor) or not (self._notes == 2 or self.is_complete):
            return False
        differs = kept.fingerprint not in (0, fingerprint_of(tensor))
        if differs and self._notes > 2:
            self.missed.add(key)
        return differs

    def _compared(self, state: State, before: State) -> State:
        now, then = state.held, before.held
        differs = now != then
        if differs:
            self.changed |= now.keys() ^ then.keys()
            self.changed.update(key for key in now.keys() & then.keys() if now[key] != then[key])
        training = before.training if state.training == before.training else state.training
        return State(state.members, training, now if differs else then, state.weights, state.kinds)


@dataclass(eq=False)
class Weight:
    """A parameter within an attribute, compared by identity."""

    parameter: nn.Parameter

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and other.parameter is self.parameter


def _is_frozen(weight: Tensor | None) -> bool:
    return weight is not None and not weight.requires_grad and elements.is_ordinary(weight)
