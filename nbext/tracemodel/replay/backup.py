"""Puts back what a replay changes, and nothing that another thread has changed meanwhile.

A write through `.data`, NumPy or a custom kernel leaves no mark, so every tensor is copied before
a replay runs. What would not fit in memory goes to a temporary file.
"""

from __future__ import annotations

import math
import random as python_random
import re
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from types import SimpleNamespace
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture.intercept import Undo
from tracemodel.capture.modules import joined, slots_of, weakly_cached
from tracemodel.capture.pytree import ATOMS, BUILTIN_CONTAINERS, reachable
from tracemodel.log.errors import ReplayError
from tracemodel.log.store import copy_to_host, memory_of, pieces_of
from tracemodel.measure import tensors
from tracemodel.measure.tensors import Unreadable, is_ordinary
from tracemodel.replay.changes import (
    MUTABLE,
    OF_EVERY_MODULE,
    Variable,
    checksum_of,
    content_of,
    holds,
    home_of,
    is_users_module,
    pairs_in,
    refill,
    uses_in,
)
from tracemodel.replay.holders import leads_to
from tracemodel.replay.modes import (
    AUTOCAST_DEVICES,
    Modes,
    RandomState,
    random_state,
    set_random_state,
    set_settings,
)
from tracemodel.replay.objects import freeze
from tracemodel.replay.stage import OtherThreads, Stage
from tracemodel.replay.tensors import storage_address, without_repeats
from tracemodel.torch_private import no_dispatch, no_function_modes

_ROOM = 256 << 20
"""Bytes that are copied within the host's memory. A GPU gives half of what it has free."""
_PIECE = 1 << 22
_SMALL_ARRAY = 1 << 20
_ADDS_HOOK = re.compile(r"\.register_\w*hook")


def preserve(
    *subjects: object, written_weights: set[int] | None = None, spared: Collection[int] = ()
) -> Backup:
    """When the stage ends, put back all that `subjects` hold, but the elements of `spared`."""
    stage = Stage.current()
    backup = Backup(subjects, stage.others, spared=spared)
    backup.written_weights = written_weights
    stage.others.reserve(backup.shared_write)
    stage.shared.add(backup.put_back)
    backup.shield_gradients()
    return backup


def borrow_modes(wanted: Modes) -> None:
    """Set these modes until the stage ends."""
    stage, before = Stage.current(), Modes.now().settings
    if before != wanted.settings:
        stage.others.refuse_if_busy("torch's default dtype or its backends' settings")
    if before != wanted.settings or not stage.others.exist:
        stage.shared.add(set_settings, before)
    # A setting that cannot be read could not be put back.
    pairs = zip(before, wanted.settings, strict=True)
    set_settings(tuple(None if then is None else now for then, now in pairs))
    guard, autocast = torch_private.inference_mode(wanted.inference), dict(wanted.autocast)
    # Autocast's copies of the weights may be older than an edit, or lack a graph.
    stage.local.add(torch.clear_autocast_cache)
    torch.clear_autocast_cache()
    stage.local.add(guard.__exit__, None, None, None)
    guard.__enter__()
    torch.set_grad_enabled(wanted.grad)
    for device in AUTOCAST_DEVICES:
        stage.local.add(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        torch.set_autocast_enabled(device, device in autocast)
        if device in autocast:
            torch.set_autocast_dtype(device, autocast[device])


def borrow_random_state(wanted: RandomState, drawn: Collection[str]) -> None:
    """Set it until the stage ends. Other threads keep the generators that are not `drawn` from."""
    stage, before = Stage.current(), random_state()
    others = stage.others
    if drawn:
        others.refuse_if_busy("the global random state", is_random=True)

    def select(state: RandomState, names: Collection[str]) -> RandomState:
        return {name: saved for name, saved in state.items() if name in names}

    borrowed = set(drawn) if others.may_draw else set(before)

    def return_unused() -> None:
        set_random_state(select(before, borrowed.difference(drawn)))
        borrowed.intersection_update(drawn)

    stage.shared.add(
        lambda: set_random_state(select(before, borrowed) if others.have_run() else before)
    )
    stage.shared.add(others.on_first_start.clear)
    others.on_first_start.append(return_unused)
    set_random_state(select(wanted, borrowed))


@contextmanager
def refusing_random_numbers(message: str, *, but: str = "") -> Iterator[None]:
    """Raise `ReplayError` afterwards if any generator other than `but` was drawn from."""
    before = random_state()
    yield
    after = random_state()
    if any(after[name] != before[name] for name in before if name != but):
        raise ReplayError(message)


class _Owner(NamedTuple):
    """The attribute of a module beneath which something was found."""

    module: nn.Module | None
    name: str


class Backup:
    """A copy of all that some objects hold now. With `modules`, also of the modules among them."""

    def __init__(
        self,
        subjects: Iterable[object],
        others: OtherThreads,
        *,
        modules: bool = True,
        spared: Collection[int] = (),
    ) -> None:
        self.watched: set[tuple[int, str]] = set()
        """Each (`id` of a module, attribute) to which the trace would have seen the call write."""
        self.replaced: set[tuple[int, str]] = set()
        """Each one that the replay has replaced by a copy."""
        self.written_weights: set[int] | None = None
        """The `id` of each parameter that a recorded call wrote to. `None` if none was traced."""
        self._others = others
        self._had_other_threads = others.exist
        self._space = _Space()
        self._modules: list[nn.Module] = []
        self._steps: list[tuple[_Owner | None, _SavedTensor | None, Callable[[], object]]] = []
        self._containers: dict[int, tuple[Any, list[Any]]] = {}
        self._tensors: dict[int, _SavedTensor] = {}
        self._arrays: dict[int, _SavedTensor | _SavedArray] = {}
        self._leaves: list[tuple[_Owner, Tensor]] = []
        self._clipped: set[int] = set()
        self._undo: Undo | None = None
        self._seen: set[int] = set()
        self._spared = spared
        with no_function_modes(), no_dispatch():
            for subject in subjects:
                self._search(_Owner(None, ""), subject)
            for module in self._modules if modules else ():
                self._add_module(module)
        # Read now, before another thread can add a hook of its own to the code.
        self._uses = uses_in(self._modules) if others.exist and modules else None

    def shield_gradients(self) -> None:
        """A call that runs `backward()` must not add to the user's gradients."""
        with no_function_modes(), no_dispatch():
            for holder, tensor in self._leaves:
                owner = holder._replace(name="grad")
                # It is undone last, when the tensor has its shape and type again.
                self._steps.insert(0, (owner, None, partial(_set_gradient, tensor, tensor.grad)))
                if tensor.grad is not None and self._had_other_threads:
                    self._search(owner, tensor.grad)
                else:
                    tensor.grad = None

    def put_back(self) -> None:
        """Safe to call again."""
        if self._undo is None:
            undo, is_alone = Undo(), not self._others.have_run()
            with no_function_modes():
                for owner, saved, step in self._steps:
                    if is_alone or owner is None or self._is_ours_to_undo(owner, saved):
                        undo.add(step)
            self._undo = undo
        with no_function_modes():
            self._undo.run()
        # Some steps refer to this object, and a cycle would keep the model alive.
        self._steps.clear()

    def was_written(self, weight: Tensor) -> bool:
        """An embedding's `max_norm` does not count: applied twice, it gives the same rows."""
        saved = self._tensors.get(id(weight))
        with no_function_modes():
            if saved is None or id(weight) in self._clipped:
                return False
            return saved.counted_a_write() or saved.was_changed()

    def shared_write(self, roots: list[object]) -> str | None:
        """The name of a parameter that the call writes to, if `roots` lead to its model.

        Two threads' writes to one tensor cannot be told apart, so only one may have it at a time.
        """
        uses = self._uses = self._uses or uses_in(self._modules)
        writes_all = ".data" in uses.written and ".parameters" in uses.read
        known = self._clipped.union(self.written_weights or ())
        names = (
            owner.name
            for owner, saved, _ in self._steps
            if owner and saved and isinstance(saved.tensor, nn.Parameter)
            if writes_all or id(saved.tensor) in known or f".{owner.name}" in uses.written
        )
        name = next(names, None)
        return name if name and leads_to(roots, {*map(id, self._modules), *self._tensors}) else None

    def rescue(self, result: Any) -> Any:
        """`result`, or a copy of it if putting things back would alter it."""
        modules = self.altered_modules(result)
        held = [*_within(result, modules=False), *_within(list(modules.values()), modules=True)]
        with no_function_modes():
            storages = self._altered_storages(held)
            if not storages and not any(map(self._was_altered, held)):
                return result

            def own_copy(tensor: Tensor) -> Tensor:
                return tensor.clone() if storage_address(tensor) in storages else tensor

            try:
                return freeze(result, own_copy, math.inf, modules).thaw()
            except Exception as error:
                message = f"The result is part of the module's state, and cannot be copied: {error}"
                raise ReplayError(message) from error

    def altered_modules(self, result: Any) -> dict[int, nn.Module]:
        """By `id`, the modules in `result` that putting back would alter, and their children."""
        found: list[Any] = []
        with no_function_modes():
            for module in filter(_is_module, _within(result, modules=False)):
                held = _within(module, modules=True)
                if any(map(self._was_altered, held)) or self._altered_storages(held):
                    found += module.modules()
        return {id(module): module for module in found}

    @cached_property
    def _is_shared(self) -> bool:
        """Whether another thread that has run could have got at the modules or their tensors."""
        return self._others.may_have_used({*map(id, self._modules), *self._tensors})

    def _is_ours_to_undo(self, owner: _Owner, saved: _SavedTensor | None) -> bool:
        """When other threads have run: whether a change here would be the call's, not theirs.

        Python does not tell, so this goes by what the trace saw and what the code says.
        """
        module, name = owner
        uses = self._uses = self._uses or uses_in(self._modules)
        if module is None:
            return saved is not None and not self._is_shared
        if name in OF_EVERY_MODULE:
            return not self._is_shared or any(_ADDS_HOOK.match(word) for word in uses.read)
        if name == "grad":
            return ".backward" in uses.read or not self._had_other_threads
        if self._others.use_name(name):
            return False
        identity = saved and id(saved.tensor)
        if identity in self._clipped or identity in (self.written_weights or ()):
            return True
        if (id(module), name) in self.replaced:
            return False
        if f".{name}" in uses.written:
            return True
        if saved is None or not isinstance(saved.tensor, nn.Parameter):
            return f".{name}" in uses.read and (id(module), name) not in self.watched
        if not saved.counted_a_write():
            return ".data" in uses.written or not self._is_shared
        if self.written_weights is None and not uses.read.isdisjoint((".parameters", ".step")):
            return True
        # Another thread's optimizer is the likeliest cause of any other write to a trained weight.
        return not (saved.tensor.requires_grad or self._is_shared)

    def _reassign(self, module: nn.Module, table: dict[str, Any], content: list[Any]) -> None:
        """Refill a module's table, except for what another thread has set, deleted or cast."""
        if holds(table, content):
            return
        is_theirs = partial(self._others.have_assigned, module)
        pairs = {key: item for key, item in pairs_in(content) if key in table or not is_theirs(key)}
        is_buffers = table is torch_private.buffer_table(module)
        for key, item in list(table.items()):
            if is_theirs(key):
                pairs[key] = item
            elif is_buffers and self._was_cast_by_another_thread(pairs.get(key), item):
                pairs[key] = pairs[key].to(item)
        refill(table, [*pairs, *pairs.values()])

    def _was_cast_by_another_thread(self, old: Any, new: Any) -> bool:
        """`module.to()` replaces buffers without assigning them. The weights tell that it ran."""
        if old is None or new is None or (old.dtype, old.device) == (new.dtype, new.device):
            return False
        casts = (saved.tensor for saved in self._tensors.values() if saved.was_cast())
        is_alike = any((cast.dtype, cast.device) == (new.dtype, new.device) for cast in casts)
        return is_alike and self._others.have_run() and self._is_shared

    def _add_module(self, module: nn.Module) -> None:
        tables = (torch_private.parameter_table, torch_private.buffer_table)
        for table in (
            *(read(module) for read in (*tables, torch_private.children_table)),
            vars(module),
        ):
            self._seen.add(id(table))
            if isinstance(table, dict):
                self._containers[id(table)] = pair = table, content_of(table)
                self._steps.append((None, None, partial(self._reassign, module, *pair)))
            for name, item in list(table.items()):
                self._search(_Owner(module, name), item)
        if id(type(module)) not in self._seen:
            self._seen.add(id(type(module)))
            for variable in _class_attributes_of(type(module)):
                self._steps.append((_Owner(module, variable.name), None, variable.put_back))
                self._search(_Owner(module, variable.name), variable.value)
        if isinstance(module, torch.jit.ScriptModule):
            self._steps.append((None, None, partial(setattr, module, "training", module.training)))
        elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
            self._clipped.update(map(id, module.parameters()))

    def _search(self, owner: _Owner, root: object) -> None:
        if type(root) in ATOMS:
            return
        for name, item in walk_all(owner.name, root, self._seen):
            if _is_module(item):
                self._modules.append(item)
            elif issubclass(type(item), Tensor):
                self._add_tensor(owner, name, item)
            elif issubclass(type(item), threading.local):
                self._search(owner, threading.local.__getattribute__(item, "__dict__"))
            else:
                self._steps += [(owner, None, step) for step in self._steps_for(name, item)]

    def _add_tensor(self, owner: _Owner, name: str, tensor: Tensor) -> None:
        if torch_private.is_transformed(tensor):
            return
        if tensor.is_leaf and tensor.requires_grad:
            self._leaves.append((owner, tensor))
            hooks = [dict(table or {}) for table in torch_private.gradient_hook_tables(tensor)]
            step = partial(_reset_gradient_hooks, tensor, hooks)
            self._steps.append((owner._replace(name="_backward_hooks"), None, step))
        if id(tensor) in self._spared:
            return
        with suppress(Unreadable):
            # A subclass with its own operators keeps its elements in tensors among its attributes.
            if not (nn.parameter.is_lazy(tensor) or torch_private.overrides_dispatch(tensor)):
                kind = "" if owner.module is None else type(owner.module).__name__
                saved = _SavedTensor(joined(kind, name), tensor, self._space)
                self._tensors[id(tensor)] = saved
                self._steps.append((owner, saved, saved.put_back))

    def _steps_for(self, name: str, item: Any) -> Iterator[Callable[[], object]]:
        kind = type(item)
        if issubclass(kind, MUTABLE):
            self._containers[id(item)] = pair = item, content_of(item)
            yield partial(refill, *pair)
        elif issubclass(kind, np.ndarray):
            array = np.ndarray.view(item, np.ndarray)
            if (
                array.flags.writeable
                and array.flags.c_contiguous
                and array.nbytes > _SMALL_ARRAY
                and not array.dtype.hasobject
            ):
                memory = torch.from_numpy(array.reshape(-1).view(np.uint8))
                self._arrays[id(item)] = saved = _SavedTensor(name, memory, self._space)
                yield saved.put_back
            elif array.flags.writeable:
                self._arrays[id(item)] = copy = _SavedArray(array, array.copy())
                yield copy.put_back
        elif issubclass(kind, torch.Generator | np.random.RandomState):
            yield partial(item.set_state, item.get_state())
        elif issubclass(kind, np.random.Generator):
            yield partial(setattr, item.bit_generator, "state", item.bit_generator.state)
        elif issubclass(kind, python_random.Random):
            yield partial(python_random.Random.setstate, item, python_random.Random.getstate(item))
        for slot, part in slots_of(item):
            yield partial(slot.__set__, item, part)

    def _altered_storages(self, held: list[Any]) -> set[int]:
        found = [item for item in held if issubclass(type(item), Tensor)]
        storages, altered = set(map(storage_address, found)), set()
        for saved in self._tensors.values():
            if storage_address(saved.memory) in storages and saved.was_overwritten():
                altered.add(storage_address(saved.memory))
        for tensor in found:
            if id(tensor) in self._tensors and self._tensors[id(tensor)].was_changed():
                altered.add(storage_address(tensor))
        return altered

    def _was_altered(self, item: Any) -> bool:
        if id(item) in self._arrays:
            return self._arrays[id(item)].was_overwritten()
        return id(item) in self._containers and not holds(*self._containers[id(item)])


class _SavedTensor:
    """A copy of a live tensor. Make it and use it with function modes and dispatch off."""

    def __init__(self, name: str, tensor: Tensor, space: _Space) -> None:
        """Raises `Unreadable` if the tensor has no elements of its own."""
        self.tensor = tensor
        self.memory = tensor.data
        """The elements that it has now, should it be given others."""
        self._space = space
        self._version = torch_private.version_of(tensor)
        self._set_version = None if self._version is None else torch_private.version_keeper(tensor)
        self._is_leaf, self._requires_grad = tensor.is_leaf, tensor.requires_grad
        self._is_dense = is_ordinary(self.memory)
        tensors.content_of(self.memory)
        if self._is_dense:
            self._size = self.memory.untyped_storage().nbytes()
            self._saved = space.save(name, self._distinct())
        else:
            self._saved = self.memory.clone()
        self._checksum = checksum_of(self._distinct())

    def counted_a_write(self) -> bool:
        return torch_private.version_of(self.tensor) != self._version

    def was_overwritten(self) -> bool:
        """Whether `memory` has other elements."""
        now = checksum_of(self._distinct() if self._is_dense else self.tensor)
        return not now.fingerprint or now != self._checksum

    def was_changed(self) -> bool:
        return self._was_moved() or self.was_overwritten()

    def put_back(self) -> None:
        """Safe to call again."""
        tensor, memory = self.tensor, self.memory
        if self._is_leaf and not tensor.is_leaf and torch_private.view_base(tensor) is None:
            tensor.detach_()
        with torch_private.inference_mode(tensor.is_inference()), no_dispatch():
            if self._is_dense and memory.untyped_storage().nbytes() < self._size:
                memory.untyped_storage().resize_(self._size)
            if self.was_overwritten():
                is_copied = self._is_dense or tensor.layout is not torch.sparse_coo
                self._space.load(self._saved, self._distinct() if is_copied else tensor)
            if self._was_moved():
                tensor.data = memory
        if tensor.is_leaf and tensor.requires_grad != self._requires_grad:
            tensor.requires_grad_(self._requires_grad)
        if self._set_version is not None and self.counted_a_write():
            self._set_version()

    def was_cast(self) -> bool:
        return (self.tensor.dtype, self.tensor.device) != (self.memory.dtype, self.memory.device)

    def _was_moved(self) -> bool:
        return self._is_dense and (
            self.was_cast() or _position(self.tensor) != _position(self.memory)
        )

    def _distinct(self) -> Tensor:
        """Without the repeats of an expanded tensor, to which nothing can be copied."""
        memory = self.memory
        if not self._is_dense or all(memory.stride()):
            return memory
        return without_repeats(memory, memory)


def _position(tensor: Tensor) -> object:
    return id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()


class _SavedArray(NamedTuple):
    array: Any
    copy: Any

    def was_overwritten(self) -> bool:
        return bool(self.array.tobytes() != self.copy.tobytes())

    def put_back(self) -> None:
        if self.was_overwritten():
            self.array[...] = self.copy


class _Space:
    """Where the copies of one replay go."""

    def __init__(self) -> None:
        self._room: dict[torch.device, int] = {}
        self._file: IO[bytes] | None = None

    def save(self, name: str, tensor: Tensor) -> Tensor | int:
        """Returns a copy, or where the tensor's elements begin in the file."""
        device = tensor.device
        if device not in self._room:
            is_gpu = device.type == "cuda"
            self._room[device] = torch.cuda.mem_get_info(device)[0] // 2 if is_gpu else _ROOM
        if tensor.nbytes <= self._room[device]:
            self._room[device] -= tensor.nbytes
            return tensor.clone()
        try:
            return self._write(tensor)
        except OSError as error:
            raise ReplayError(
                f"The replay might write to {name}, and there is no room to back it up in "
                f"{tempfile.gettempdir()} ({error}). Free some, or set TMPDIR to another disk."
            ) from None

    def load(self, saved: Tensor | int, tensor: Tensor) -> None:
        if isinstance(saved, Tensor):
            tensor.copy_(saved)
            return
        assert self._file is not None
        self._file.seek(saved)
        for piece in pieces_of(tensor, _PIECE):
            data = bytearray(self._file.read(piece.nbytes))
            piece.copy_(torch.frombuffer(data, dtype=piece.dtype).view(piece.shape))

    def _write(self, tensor: Tensor) -> int:
        if shutil.disk_usage(tempfile.gettempdir()).free < tensor.nbytes:
            raise OSError(f"it takes {tensor.nbytes:,} bytes")
        if self._file is None:
            self._file = tempfile.TemporaryFile(prefix="tracemodel-")  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.tell()
        for piece in pieces_of(tensor, _PIECE):
            on_host = piece if tensors.is_in_host_order(piece) else copy_to_host(piece)
            self._file.write(memory_of(on_host))
        self._file.flush()
        return start


def walk_all(name: str, root: object, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """All that lies beneath `root` outside modules, except deep within libraries' objects."""
    return reachable({name: root}, modules=False, seen=seen, is_limited=is_of_a_library)


@weakly_cached
def is_of_a_library(kind: type) -> bool:
    """Such an object may lead to the whole process."""
    is_container = issubclass(kind, (SimpleNamespace, *BUILTIN_CONTAINERS))
    return "__file__" in home_of(kind) and not (is_container or is_users_module(home_of(kind)))


def _class_attributes_of(kind: type) -> Iterator[Variable]:
    """The data in the user's own classes among its bases."""
    for base in kind.__mro__:
        for name, item in list(vars(base).items()) if is_users_module(home_of(base)) else ():
            if not (name.startswith("__") or hasattr(type(item), "__get__")):
                yield Variable(base, name, item)


def _within(root: object, *, modules: bool) -> list[Any]:
    return [item for _, item in reachable({"": root}, modules=modules)]


def _is_module(item: object) -> bool:
    return issubclass(type(item), nn.Module)


def _reset_gradient_hooks(tensor: Tensor, earlier: list[dict[int, object]]) -> None:
    for table, hooks in zip(torch_private.gradient_hook_tables(tensor), earlier, strict=True):
        if table is not None:
            refill(table, content_of(hooks))


def _set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    if tensor.grad is not gradient:
        tensor.grad = gradient
