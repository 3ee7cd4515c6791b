"""What a model held when a step began, and how to give that back to it.

A `State` has the training flags, buffers and attributes, and a stamp of each weight. Whatever
changed while the trace ran is state, and a replay gets it as it was. The rest is, like the weights,
the user's to edit, and a replay gets it as it is now. A `History` learns which is which.

A state is taken at every step, so it is made of flat lists that are built with no Python call for
each module. A module is known by its position in the `ModuleTree`.
"""

from __future__ import annotations

import itertools
import marshal
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, compress, repeat
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from tracemodel import torch_private
from tracemodel.capture.modules import joined, named_modules, weights_of
from tracemodel.capture.pytree import ATOMS
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.measure.tensors import is_ordinary
from tracemodel.replay.changes import (
    INSTANCE_CODE,
    MUTABLE,
    OF_EVERY_MODULE,
    Code,
    Stamp,
    checksum_of,
    codes_of,
    stamp_of,
    stamps_of,
)
from tracemodel.replay.copier import (
    Copier,
    Key,
    Uncopied,
    contains,
    is_arranged_alike,
    is_unchanged,
)
from tracemodel.replay.objects import Frozen, Link
from tracemodel.replay.tensors import KeptTensor, Memory, TensorKeeper
from tracemodel.torch_private import (
    buffer_table,
    children_table,
    parameter_table,
    version_counter,
    version_of,
)

ABSENT = object()
"""The value of an attribute that does not exist."""

_ROOM_FOR_FROZEN_WEIGHTS = 1 << 20
_SLOT, _ENTRY, _TENSOR = 50, 150, 600
"""Bytes of a place in a dictionary, of a small object, and of what describes a tensor."""
_FIRST_STATISTICS = {"running_mean": 0, "running_var": 1, "num_batches_tracked": 0}
"""What a lazy norm layer begins with."""
_BATCH_COUNT = "num_batches_tracked"
_NO_KEYS = frozenset[Key]()
_flat = chain.from_iterable
_is_training = operator.attrgetter("training")
_requires_grad = operator.attrgetter("requires_grad")


class Places(NamedTuple):
    """Where each item of a flat list came from: which module, and under which name."""

    counts: list[int]
    """How many items each module has."""
    names: list[str]

    def positions(self) -> Iterator[int]:
        owners = compress(range(len(self.counts)), self.counts)
        return _flat(map(repeat, owners, filter(None, self.counts)))


def _entries(
    table_of: Callable[[nn.Module], Any], modules: list[nn.Module]
) -> tuple[Places, list[Any]]:
    """The parameters, buffers or children of all the modules in one list."""
    tables = list(map(table_of, modules))
    counts = list(map(len, tables))
    # Those of a scripted module only look like dictionaries.
    filled = [t if type(t) is dict else dict(t.items()) for t in compress(tables, counts)]
    return Places(counts, list(_flat(filled))), list(_flat(map(dict.values, filled)))


class ModuleTree:
    """A model's modules and their paths. It keeps none of them alive."""

    def __init__(self, paths: Sequence[str], modules: list[nn.Module]) -> None:
        self.paths = paths
        self.identities = frozenset(map(id, modules))
        self._references = list(map(weakref.ref, modules))
        self._children = self._children_of(modules)

    @cached_property
    def members(self) -> dict[str, weakref.ref[nn.Module]]:
        return self.by_path(self._references)

    def modules_if_unchanged(self) -> list[nn.Module] | None:
        modules: list[Any] = [reference() for reference in self._references]
        are_alive = all(map(operator.is_not, modules, repeat(None)))
        return modules if are_alive and self._children_of(modules) == self._children else None

    def modules_in(self, model: nn.Module) -> dict[str, nn.Module]:
        """By its path in this tree, each module wherever it is now, or else what replaced it."""
        now = dict(model.named_modules())
        present = set(map(id, now.values()))
        then = ((path, reference()) for path, reference in self.members.items())
        stayed = {path: part for path, part in then if part is not None and id(part) in present}
        taken = set(map(id, stayed.values()))
        return {path: part for path, part in now.items() if id(part) not in taken} | stayed

    def by_path(self, items: Iterable[Any]) -> dict[str, Any]:
        """`items` has one item for each module."""
        return dict(zip(self.paths, items, strict=True))

    def keys(self, places: Places) -> list[Key]:
        paths = map(self.paths.__getitem__, places.positions())
        return list(zip(paths, places.names, strict=True))

    @staticmethod
    def _children_of(modules: list[nn.Module]) -> object:
        places, children = _entries(children_table, modules)
        return places, list(map(id, children))


class Attributes:
    """The modules' plain attributes. It holds the scalars, and only knows where the objects are."""

    def __init__(self, tree: ModuleTree, tables: list[dict[str, Any]]) -> None:
        """`tables` has the `__dict__` of each module."""
        names = list(map(_own_names, map(tuple, tables)))
        self.tree = tree
        self.places = Places(list(map(len, names)), list(_flat(filter(None, names))))
        self._sizes = list(map(len, tables))
        self._owners = list(self.places.positions())
        items = self.read(tables)
        self._identities = list(map(id, items))
        self._is_scalar = list(map(ATOMS.__contains__, map(type, items)))
        self.objects: dict[Key, int] = {}
        """Their positions in what `read` returns. A `forward` of the module's own is left out."""
        for number in compress(itertools.count(), map(operator.not_, self._is_scalar[:])):
            item, name = items[number], self.places.names[number]
            if type(item) is tuple and ATOMS.issuperset(map(type, item)):
                self._is_scalar[number] = True
            elif name not in INSTANCE_CODE:
                self.objects[tree.paths[self._owners[number]], name] = number
        self.scalars = list(compress(items, self._is_scalar))

    def read(self, tables: list[dict[str, Any]]) -> list[Any]:
        owners = map(tables.__getitem__, self._owners)
        return list(map(dict.get, owners, self.places.names, repeat(ABSENT)))

    def read_if_unchanged(self, tables: list[dict[str, Any]]) -> list[Any] | None:
        """`None` unless every attribute is the very object that it was."""
        items = self.read(tables) if list(map(len, tables)) == self._sizes else None
        return items if items is not None and list(map(id, items)) == self._identities else None

    def has_scalars_of(self, other: Attributes) -> bool:
        mine = self.tree, self.places, self._is_scalar
        is_alike = mine == (other.tree, other.places, other._is_scalar)
        return is_alike and _are_same_scalars(self.scalars, other.scalars)

    def scalars_by_key(self) -> dict[Key, object]:
        keys = compress(self.tree.keys(self.places), self._is_scalar)
        return dict(zip(keys, self.scalars, strict=True))

    def owners_of_objects(self) -> Iterable[int]:
        return compress(self._owners, map(operator.not_, self._is_scalar))


@lru_cache(maxsize=1024)
def _own_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if name not in OF_EVERY_MODULE or name in INSTANCE_CODE)


def _are_same_scalars(first: Any, other: Any) -> bool:
    """Unlike `==`, this tells 1 from 1.0 and `True`, and 0.0 from -0.0."""
    # Later versions of the format also record which items are one object.
    return marshal.dumps(first, 2) == marshal.dumps(other, 2)


class Weights(NamedTuple):
    """The stamps of a model's parameters."""

    places: Places
    is_present: list[bool]
    """A parameter that is `None`, as a bias may be, has no stamp."""
    stamps: list[Stamp]
    kinds: frozenset[type]


_NO_WEIGHTS = Weights(Places([], []), [], [], frozenset())


@dataclass(eq=False)
class State:
    """A trace fills in the fields, and a replay reads the properties."""

    tree: ModuleTree
    training: list[bool]
    attributes: Attributes
    copies: dict[Key, Any]
    """Of each buffer, and of each attribute that is no scalar."""
    weights: Weights
    lazy: frozenset[Key]
    """What a lazy module is about to build, which is not to be undone."""

    @cached_property
    def held(self) -> dict[Key, Any]:
        """The scalars and the copies."""
        return self.attributes.scalars_by_key() | self.copies

    @cached_property
    def stamps(self) -> dict[Key, Stamp]:
        keys = compress(self.tree.keys(self.weights.places), self.weights.is_present)
        return dict(zip(keys, self.weights.stamps, strict=True))

    @property
    def has_lazy_weights(self) -> bool:
        return nn.UninitializedParameter in self.weights.kinds

    def edited_weights(self, parts: Iterable[tuple[str, nn.Module]]) -> dict[Key, Any]:
        """The parameters of these modules that were written to, replaced or set to `None` since."""
        return {
            (path, name): weight
            for path, part in parts
            for name, weight in parameter_table(part).items()
            if (path, name) not in self.held
            and self.stamps.get((path, name)) != (None if weight is None else stamp_of(weight))
        }

    def size_beside(self, other: State | None) -> int:
        """About how many bytes it takes that it does not share with `other`."""
        modules, weights = len(self.training), len(self.weights.stamps)
        attributes = len(self.attributes.places.names)
        if other is None:
            return _ENTRY * (3 * modules + attributes + weights) + _size_of_copies(self.copies, {})
        lists = (self.tree is not other.tree) + (self.training is not other.training)
        size = _ENTRY * (modules * lists + weights * (self.weights is not other.weights))
        if self.attributes is not other.attributes:
            old = set(map(id, other.attributes.scalars))
            new = [scalar for scalar in self.attributes.scalars if id(scalar) not in old]
            size += _ENTRY * attributes + sum(map(_size_of_scalar, new))
        if self.copies is not other.copies:
            size += _size_of_copies(self.copies, other.copies)
        return size


def size_of(copy: object, earlier: object = None) -> int:
    """About how many bytes a copy takes outside the log's store, and does not share."""
    if copy is earlier or copy is None:
        return 0
    if not isinstance(copy, Frozen):
        return _TENSOR
    is_shared = isinstance(earlier, Frozen) and earlier.data is copy.data
    parts = (_ENTRY + part.size if type(part) is Link else _TENSOR for part in copy.parts)
    return _ENTRY + (0 if is_shared else len(copy.data)) + sum(parts)


def _size_of_copies(copies: Mapping[Key, object], earlier: Mapping[Key, object]) -> int:
    sizes = {id(copy): size_of(copy, earlier.get(key)) for key, copy in copies.items()}
    return _SLOT * len(copies) + sum(sizes.values())


def _size_of_scalar(item: object) -> int:
    return sys.getsizeof(item) + (sum(map(sys.getsizeof, item)) if type(item) is tuple else 0)


class History:
    """Takes the states of one outermost module. Each shares what it can with the one before."""

    def __init__(self, module: nn.Module, allowance: int) -> None:
        self.reference = weakref.ref(module)
        self.kept: nn.Module | None = None
        """The module itself, if it is small and nothing else keeps it alive."""
        self.is_held: bool | None = None
        """Whether a variable holds its model. `None` until that has been looked into."""
        self.latest: State | None = None
        self.objects: dict[int, Key] = {}
        """The attributes that the latest state copied as objects, by the `id` of each."""
        self.codes: dict[str, Code] = {}
        """By path, as the code was when the trace ended."""
        self.written_weights: set[int] = set()
        """The `id` of each parameter that counted a write during a recorded call."""
        self.last_stamps: dict[int, Stamp] = {}
        """Those of the parameters when the trace ended, by `id`. Empty if none can have changed."""
        self._calls = 0
        self._copier = Copier(allowance)
        self.changed, self.missed = self._copier.changed, self._copier.missed
        self._attributes: Attributes | None = None
        self._buffers: tuple[object, list[Key]] = None, []
        """The keys of the buffers, after the tree and places that they were worked out for."""
        self._versions: list[int | None] = []
        self._running: list[Tensor] = []
        """The weights, from the start of a call to its end."""
        self._has_frozen_weights = False
        self._frozen_weights: list[tuple[Key, Tensor, Tensor]] = []

    @property
    def module(self) -> nn.Module:
        return cast(nn.Module, self.reference())

    @property
    def is_complete(self) -> bool:
        return self._copier.is_last_look

    def take(self, keeper: TensorKeeper, events: int) -> State:
        """`events` counts the backward passes and updates, whose writes may go uncounted."""
        self._calls += 1
        tree, modules = self._modules()
        state = self._take(tree, modules, self._weights(modules, events), keeper)
        if self._has_frozen_weights:
            self._copy_frozen_weights(tree.by_path(modules))
        return state

    def end_call(self, state: State, keeper: TensorKeeper) -> None:
        """Note the weights that the call wrote to. A frozen one is state from then on."""
        weights, self._running = self._running, []
        if (versions := _versions_of(weights)) != self._versions[: len(weights)]:
            is_written = map(operator.ne, versions, self._versions)
            self.written_weights.update(map(id, compress(weights, is_written)))
        candidates, self._frozen_weights = self._frozen_weights, []
        for key, weight, copy in candidates:
            if checksum_of(weight) != checksum_of(copy):
                state.copies[key] = state.held[key] = keeper.keep(copy)
                self._copier.written.add(key)
                self.changed.add(key)
        keeper.settle()

    def complete(self, keeper: TensorKeeper, cache: dict[type, Code], events: int) -> None:
        """Look at the module once more, to learn what its last call changed."""
        self._copier.is_last_look, self._running = True, []
        if self.reference() is not None:
            tree, modules = self._modules()
            suspects = self._take(tree, modules, _NO_WEIGHTS, keeper).attributes.owners_of_objects()
            self.codes = tree.by_path(codes_of(modules, suspects, cache))
            slots = _entries(parameter_table, modules)[1]
            weights = [slot for slot in slots if slot is not None]
            # One call with no backward pass is no loop, and is spared the cost of more stamps.
            if self._calls > 1 or self._versions != _marks_of(weights, slots, events):
                self.last_stamps = dict(zip(map(id, weights), stamps_of(weights), strict=True))

    def guests(self) -> list[nn.Module]:
        """The modules that the latest state holds within plain attributes, and does not own."""
        assert self.latest is not None
        copies = map(self.latest.copies.get, self.objects.values())
        within = (part for copy in copies if type(copy) is Frozen for part in copy.modules())
        return [part for part in within if id(part) not in self.latest.tree.identities]

    def _copy_frozen_weights(self, parts: Mapping[str, nn.Module]) -> None:
        """Only before the first call, in case one of them is a cache."""
        room, self._has_frozen_weights = _ROOM_FOR_FROZEN_WEIGHTS, False
        for path, part in parts.items():
            is_torchs = type(part).__module__.startswith("torch.nn.")
            for name, weight in () if is_torchs else parameter_table(part).items():
                is_frozen = weight is not None and not weight.requires_grad and is_ordinary(weight)
                if is_frozen and weight.nbytes <= room:
                    room -= weight.nbytes
                    with torch_private.no_dispatch():
                        self._frozen_weights.append(((path, name), weight, weight.clone()))

    def _modules(self) -> tuple[ModuleTree, list[nn.Module]]:
        if self.latest and (modules := self.latest.tree.modules_if_unchanged()):
            return self.latest.tree, modules
        paths, found = zip(*named_modules(self.module, unwrap=False), strict=True)
        return ModuleTree(paths, list(found)), list(found)

    def _weights(self, modules: list[nn.Module], events: int) -> Weights:
        """They are stamped again only when a parameter was replaced, or may have been written."""
        before, (places, slots) = self.latest, _entries(parameter_table, modules)
        is_present = list(map(operator.is_not, slots, repeat(None)))
        weights = list(compress(slots, is_present))
        versions, self._running = _marks_of(weights, slots, events), weights
        is_unwritten, self._versions = versions == self._versions, versions
        if before is None:
            self._has_frozen_weights = not all(map(_requires_grad, weights))
        elif is_unwritten and before.weights.places == places and not before.has_lazy_weights:
            return before.weights
        return Weights(places, is_present, stamps_of(weights), frozenset(map(type, weights)))

    def _take(
        self, tree: ModuleTree, modules: list[nn.Module], weights: Weights, keeper: TensorKeeper
    ) -> State:
        places, tensors = _entries(buffer_table, modules)
        if (tree, places) != self._buffers[0]:
            self._buffers = (tree, places), tree.keys(places)
        buffers = dict(zip(self._buffers[1], tensors, strict=True))
        attributes, objects = self._read_attributes(tree, modules)
        self.objects = dict(zip(map(id, objects.values()), objects, strict=True))
        if self._copier.written:
            places, tensors = _entries(parameter_table, modules)
            for key, weight in zip(tree.keys(places), tensors, strict=True):
                if key in self._copier.written:
                    objects[key] = weight
                    keeper.copied.add(id(weight))
        before, outside = self.latest, keeper.memories()
        copies = self._copier.copies_of(objects, buffers, before.copies if before else {}, keeper)
        training, lazy = list(map(_is_training, modules)), frozenset(self._copier.lazy) or _NO_KEYS
        state = State(tree, training, attributes, copies, weights, lazy)
        if before is not None:
            self._learn_from(state, before)
            keeper.later(partial(self._compare_copies, state, before, outside))
        self.latest = state
        return state

    def _read_attributes(
        self, tree: ModuleTree, modules: list[nn.Module]
    ) -> tuple[Attributes, dict[Key, Any]]:
        """Returns (all the attributes, the live objects among them)."""
        known, tables, lazy = self._attributes, list(map(vars, modules)), self._copier.lazy
        items = known.read_if_unchanged(tables) if known and known.tree is tree else None
        if known is None or items is None or lazy:
            known = self._attributes = Attributes(tree, tables)
            items = known.read(tables) if known.objects else []
            lazy.clear()
            if any(issubclass(kind, LazyModuleMixin) for kind in set(map(type, modules))):
                parts, keys = tree.by_path(modules), (*tree.keys(known.places), *self._buffers[1])
                lazy.update(key for key in keys if _is_unbuilt(parts[key[0]]))
        return known, {key: items[number] for key, number in known.objects.items()}

    def _learn_from(self, state: State, before: State) -> None:
        """Add what differs to `changed`, and let `state` share the rest with `before`."""
        if state.training == before.training:
            state.training = before.training
        now, then = state.attributes, before.attributes
        if now is then or now.has_scalars_of(then):
            state.attributes = then
        else:
            scalars = now.scalars_by_key(), then.scalars_by_key()
            self.changed |= _differing(*scalars, _are_same_scalars) - before.lazy

    def _compare_copies(self, state: State, before: State, outside: set[Memory]) -> None:
        if state.copies != before.copies:
            self.changed |= _differing(state.copies, before.copies, operator.eq) - before.lazy
        elif not self.is_complete and is_arranged_alike(state.copies, before.copies, outside):
            state.copies = before.copies


def _marks_of(weights: list[Tensor], slots: list[Any], events: int) -> list[int | None]:
    return [*_versions_of(weights), *map(id, slots), events]


def _versions_of(weights: list[Tensor]) -> list[int | None]:
    try:
        return list(map(version_counter, weights))
    except RuntimeError:
        return list(map(version_of, weights))


def _differing(
    now: Mapping[Key, object], then: Mapping[Key, object], are_same: Callable[[Any, Any], bool]
) -> set[Key]:
    others = (key for key in now.keys() & then.keys() if now[key] is not then[key])
    return {key for key in others if not are_same(now[key], then[key])} | (now.keys() ^ then.keys())


def _is_unbuilt(module: nn.Module) -> bool:
    weights = (weight for _, _, weight in weights_of(module, holders=False))
    return issubclass(type(module), LazyModuleMixin) and any(map(nn.parameter.is_lazy, weights))


def restore(
    history: History, state: State, rebuild: Callable[[Any], Any], *, everything: bool
) -> list[tuple[nn.Module, str]]:
    """Give a model this state, once it is backed up. Returns each (module, name) that was set.

    `everything` is for a run whose result will be verified: it also undoes edits of buffers, and
    does without what was not kept.
    """
    if Tensor in state.weights.kinds:
        raise ReplayError(
            "The call ran with plain tensors in place of the module's parameters, as under "
            "torch.func.functional_call, and those were not kept."
        )
    model, parts = history.module, state.tree.modules_in(history.module)
    then = state.tree.by_path(state.training)
    flags = {id(part): then[path] for path, part in parts.items() if path in then}
    set_training(model, {p: flags[id(m)] for p, m in model.named_modules() if id(m) in flags})
    keys = state_keys(history, state, parts)
    for (path, name), copy in state.held.items() if everything or not history.is_complete else ():
        if isinstance(copy, KeptTensor) and path in parts:
            now = attribute_of(parts[path], name)
            # Another thread's write to a needless copy would be lost.
            is_needless = history.is_complete and type(now) is Tensor and copy.matches(now)
            if not is_needless:
                keys.add((path, name))
    keys = {key for key in keys - state.lazy if key[0] in parts}
    thaw = partial(_thaw, {}, rebuild)
    for key in keys:
        try:
            set_attribute(parts[key[0]], key[1], thaw(state.held.get(key, ABSENT)))
        except TensorUnavailable as reason:
            if key in history.changed and not everything:
                raise ReplayError(
                    f"The state {joined(*key)} cannot be restored. {reason}"
                ) from None
    for path, name in state.lazy:
        now = attribute_of(parts[path], name) if path in parts else None
        if name in _FIRST_STATISTICS and type(now) is Tensor:
            set_attribute(parts[path], name, torch.full_like(now, _FIRST_STATISTICS[name]))
    return [(parts[path], name) for path, name in keys]


def state_keys(history: History, state: State, parts: Mapping[str, nn.Module]) -> set[Key]:
    """What a replay gets as it was at the call."""
    keys = set(history.changed)
    for (path, name), copy in state.held.items():
        if path not in parts or not contains(copy, KeptTensor):
            continue
        part, now = parts[path], attribute_of(parts[path], name)
        is_count = name == _BATCH_COUNT and name in buffer_table(part) and now is not None
        if is_count and not is_unchanged(copy, now):
            # A norm layer has seen more batches since. If it was not trained, that is no edit.
            if not state.edited_weights([(path, part)]):
                keys.update((path, buffer) for buffer, _ in buffer_table(part).items())
        # A cache is reset between two prompts. A norm layer's statistics are removed on purpose.
        elif (path, _BATCH_COUNT) not in state.held and (
            now is None or (type(now) in MUTABLE and not now)
        ):
            keys.add((path, name))
    return keys


def _thaw(thawed: dict[int, object], rebuild: Callable[[Any], Any], item: object) -> object:
    if isinstance(item, Uncopied):
        advice = " Trace again with a larger memory." if item.stamp else ""
        raise TensorUnavailable(f"It was too large to keep, or could not be copied.{advice}")
    if not isinstance(item, Frozen):
        return rebuild(item)
    if id(item) not in thawed:
        thawed[id(item)] = item.thaw(partial(_thaw, thawed, rebuild))
    return thawed[id(item)]


def set_training(module: nn.Module, flags: Mapping[str, bool]) -> None:
    """`flags` is by path. A submodule that it lacks follows its parent."""
    for path, part in module.named_modules():
        while path not in flags:
            path = path.rpartition(".")[0]
        if part.training != flags[path]:
            part.training = flags[path]


def attribute_of(module: nn.Module, name: str) -> Any:
    """An attribute, buffer or parameter, read without running any of the module's code."""
    for table in (vars(module), buffer_table(module)):
        if name in table:
            return table[name]
    return dict(parameter_table(module).items()).get(name, ABSENT)


def set_attribute(module: nn.Module, name: str, item: object) -> None:
    """A parameter is left as it is, hidden by an attribute of its name."""
    table = buffer_table(module) if name in buffer_table(module) else vars(module)
    if item is not ABSENT:
        table[name] = item
    elif not isinstance(table.get(name), bool):
        # A flag that a call adds tends to mark set-up that stays, such as installed hooks.
        table.pop(name, None)


def held_by(parts: Iterable[tuple[str, nn.Module]]) -> dict[str, object]:
    """The buffers and attributes on which the results of these modules may depend."""
    return {
        joined(path, name): item
        for path, part in parts
        if not is_training_norm(part)
        for name, item in (*buffer_table(part).items(), *vars(part).items())
        if name not in OF_EVERY_MODULE
    }


def is_training_norm(module: nn.Module) -> bool:
    """Such a layer writes its statistics, and does not read them."""
    return module.training and _BATCH_COUNT in buffer_table(module)
