"""What modules hold besides their parameters: training flags, buffers and attributes.

What changed while the trace ran is state, and a replay gets it as it was. The rest is, like the
weights, the user's to edit, and a replay gets it as it is now.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tracemodel.capture import elements, torch_private
from tracemodel.capture.modules import joined
from tracemodel.capture.torch_private import buffer_table, version_of
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.replay.freezing import Frozen, TooLarge, freeze
from tracemodel.replay.preserving import Stamp, stamp_of
from tracemodel.replay.tensors import KeptTensor, TensorKeeping

_OF_EVERY_MODULE = frozenset(vars(nn.Module())) | {"_compiled_call_impl", "forward"}
_SCALARS = frozenset({type(None), bool, int, float, str})
_LARGEST_OBJECT = 1 << 16
_MOST_TENSORS = 512
_ALWAYS_READ = 1 << 16
"""Up to this many bytes, a tensor is read at every step even if it counted no write."""

Key = tuple[str, str]
"""A module's path and the name of one of its buffers or attributes."""


class Uncopied(NamedTuple):
    """What is too large to copy on the chance that it will change, or cannot be copied at all."""

    stamp: Stamp | None = None


class State(NamedTuple):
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
            len(self.training) * (self.training is not other.training)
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
    is_complete: bool = False
    _versions: list[tuple[int, int | None]] = field(default_factory=list)
    _identities: list[int] = field(default_factory=list)
    _scalars: dict[Key, object] = field(default_factory=dict)
    _objects: list[tuple[int, str]] = field(default_factory=list)
    _large: dict[int, tuple[Stamp, object]] = field(default_factory=dict)
    _uncopyable: set[Key] = field(default_factory=set)
    _lazy: set[Key] = field(default_factory=set)

    @property
    def module(self) -> nn.Module:
        module: nn.Module = self.reference()
        return module

    def complete(self, tensors: TensorKeeping) -> None:
        """Look at the module once more, to learn what its last call changed."""
        if self.reference() is not None:
            self.note(tensors)
        self.is_complete = True

    def note(self, tensors: TensorKeeping) -> State:
        parts, before = list(self.module.named_modules()), self.latest
        weights, kinds = self._weights(parts)
        state = State(
            {path: part.training for path, part in parts},
            self._held(parts, tensors),
            weights,
            kinds,
        )
        if before is not None:
            state = self._compared(state, before)
        self.latest = state
        return state

    def restore(self, state: State, revive: Callable[[Any], Any], *, everything: bool) -> None:
        """Call this within `preserved`. `everything` is for a run whose result will be verified:
        it also undoes edits of buffers, and does without what was not kept.
        """
        if Tensor in state.kinds:
            raise ReplayError(
                "The call ran with plain tensors in place of the module's parameters, as under "
                "torch.func.functional_call, and those were not kept."
            )
        set_training(self.module, state.training)
        parts = dict(self.module.named_modules())
        keys = self.changed | self._drifted(state, parts)
        if everything or not self.is_complete:
            keys |= {key for key, one in state.held.items() if isinstance(one, KeptTensor)}
        thawed: dict[int, object] = {}
        for key in keys - self._lazy:
            try:
                if key[0] in parts:
                    _put_back(parts[key[0]], key, state, partial(_thaw, thawed, revive))
            except TensorUnavailable as reason:
                if key in self.changed and not everything:
                    message = f"The state {joined(*key)} cannot be restored. {reason}"
                    raise ReplayError(message) from None

    def _weights(
        self, parts: list[tuple[str, nn.Module]]
    ) -> tuple[dict[str, Stamp], frozenset[type]]:
        named = [
            (path, name, weight)
            for path, part in parts
            for name, weight in torch_private.own_parameters(part)
            if weight is not None
        ]
        versions = [(id(weight), version_of(weight)) for _, _, weight in named]
        before, self._versions = self._versions, versions
        if self.latest and versions == before and not self.latest.has_lazy_weights:
            return self.latest.weights, self.latest.kinds
        stamps = {joined(path, name): stamp_of(weight) for path, name, weight in named}
        return stamps, frozenset(type(weight) for _, _, weight in named)

    def _held(self, parts: list[tuple[str, nn.Module]], tensors: TensorKeeping) -> dict[Key, Any]:
        self._sort_attributes(parts)
        items = [((parts[n][0], name), vars(parts[n][1])[name]) for n, name in self._objects]
        for path, part in parts:
            items += [((path, name), one) for name, one in torch_private.own_buffers(part)]
        held, frozen = dict(self._scalars), dict[int, object]()
        for key, item in items:
            if id(item) not in frozen:
                frozen[id(item)] = self._freeze(key, item, tensors)
            held[key] = frozen[id(item)]
        tensors.settle()
        return held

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
            names = attributes.keys() - _OF_EVERY_MODULE
            if isinstance(part, LazyModuleMixin):
                # Its first call builds it, and that is not to be undone.
                self._lazy.update((path, name) for name in (*names, *buffer_table(part)))
            for name in names:
                kind = type(item := attributes[name])
                if kind in _SCALARS or (kind is tuple and _SCALARS.issuperset(map(type, item))):
                    self._scalars[path, name] = item
                else:
                    self._objects.append((position, name))

    def _freeze(self, key: Key, item: object, tensors: TensorKeeping) -> object:
        count = itertools.count()

        def keep(tensor: Tensor) -> object:
            if next(count) > _MOST_TENSORS:
                raise TooLarge
            return self._keep(key, tensors, tensor)

        if item is None or key in self._lazy:
            return None
        if key not in self._uncopyable:
            try:
                return keep(item) if type(item) is Tensor else freeze(item, keep, _LARGEST_OBJECT)
            except Exception:
                self._uncopyable.add(key)
        return Uncopied()

    def _keep(self, key: Key, tensors: TensorKeeping, tensor: Tensor) -> object:
        if isinstance(tensor, nn.Parameter):
            return _Weight(tensor)
        size = tensor.numel() * tensor.itemsize
        if size <= _ALWAYS_READ or key in self.changed:
            return tensors.keep(tensor, self.latest and self.latest.held.get(key))
        stamp, known = stamp_of(tensor), self._large.get(id(tensor))
        if known is None or known[0] != stamp or stamp[0] is None:
            fits = size <= self.allowance or bool(known and isinstance(known[1], KeptTensor))
            self.allowance -= size * (fits and known is None)
            known = stamp, tensors.keep(tensor) if fits else Uncopied(stamp)
            self._large[id(tensor)] = known
        return known[1]

    def _compared(self, state: State, before: State) -> State:
        now, then = state.held, before.held
        differs = now != then
        if differs:
            self.changed |= now.keys() ^ then.keys()
            self.changed.update(key for key in now.keys() & then.keys() if now[key] != then[key])
        return state._replace(
            training=before.training if state.training == before.training else state.training,
            held=now if differs else then,
        )

    def _drifted(self, state: State, parts: Mapping[str, nn.Module]) -> set[Key]:
        """The statistics of norm layers that have since seen more batches, but no optimizer."""
        keys: set[Key] = set()
        for path, part in parts.items():
            count = state.held.get((path, "num_batches_tracked"))
            if isinstance(count, KeptTensor) and not _has_fingerprint(part, count.fingerprint):
                weights = part.named_parameters(path, recurse=False)
                if all(state.weights.get(name) == stamp_of(weight) for name, weight in weights):
                    keys.update((path, name) for name, _ in torch_private.own_buffers(part))
        return keys


@dataclass(eq=False)
class _Weight:
    """A parameter within an attribute, compared by identity."""

    parameter: nn.Parameter

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Weight) and other.parameter is self.parameter


def set_training(module: nn.Module, flags: Mapping[str, bool]) -> None:
    """`flags` is by path. A submodule that it lacks follows its parent."""
    for path, part in module.named_modules():
        while path not in flags:
            path = path.rpartition(".")[0]
        if part.training != flags[path]:
            part.training = flags[path]


def edited_weights(module: nn.Module, state: State) -> dict[str, Stamp]:
    """The parameters that are known to have been written to or replaced since `state`."""
    stamps = {
        joined(path, name): stamp_of(weight)
        for path, part in module.named_modules()
        for name, weight in torch_private.own_parameters(part)
        if weight is not None
    }
    return {name: stamp for name, stamp in stamps.items() if state.weights.get(name) != stamp}


def _has_fingerprint(norm: nn.Module, fingerprint: int) -> bool:
    count = dict(torch_private.own_buffers(norm)).get("num_batches_tracked")
    return count is None or elements.fingerprint_of(count) == fingerprint


def _put_back(module: nn.Module, key: Key, state: State, thaw: Callable[[Any], Any]) -> None:
    name = key[1]
    table = buffer_table(module) if name in buffer_table(module) else vars(module)
    if key in state.held:
        table[name] = thaw(state.held[key])
    elif not isinstance(table.get(name), bool):
        # A flag that a call adds tends to mark set-up that stays, such as installed hooks.
        table.pop(name, None)


def _thaw(thawed: dict[int, object], revive: Callable[[Any], Any], item: object) -> object:
    if isinstance(item, Uncopied):
        advice = " Trace again with a larger memory." if item.stamp else ""
        raise TensorUnavailable(f"It was too large to keep, or could not be copied.{advice}")
    if isinstance(item, _Weight):
        return item.parameter
    if not isinstance(item, Frozen):
        return revive(item)
    if id(item) not in thawed:
        thawed[id(item)] = item.thaw(partial(_thaw, thawed, revive))
    return thawed[id(item)]
