"""Counts what held a device's memory when it ran out. No value is read, and nothing is allocated.

The search starts from the running code's variables, the models and the optimizers, and follows the
autograd graphs of the tensors that it meets. Each storage counts once, for the first to claim it.
"""

from __future__ import annotations

import bisect
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from operator import attrgetter, itemgetter
from types import FrameType, TracebackType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from tracemodel import torch_private
from tracemodel.capture import hooks, modules, source
from tracemodel.capture.pytree import BUILTIN_CONTAINERS, reachable
from tracemodel.capture.scene import grad_fn_of, storage_of
from tracemodel.capture.sites import OF_EVERY_MODULE
from tracemodel.capture.tape import Note, Tape, graph_of
from tracemodel.log.causes import MemoryKind, OutOfMemory, Share
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, is_users_file

_ABOUT_MEMORY = re.compile(
    r"(CUDA|HIP|XPU|MPS backend)( error:)? out of memory|STATUS_ALLOC_FAILED|^Invalid buffer size"
    r"|DefaultCPUAllocator: (can't allocate|not enough) memory"
)
_SIZE = r"(\d+(?:\.\d+)?) ?(?:bytes|([KMGTPE])i?B)"
_KV_CACHE = re.compile(
    r"past_key_value|kv_?cache|\b(k|v|key|value)_cache|\bcache_[kv]\b|layers\.\d+\.(keys|values)$"
)
_MOST_OBJECTS = 50_000
"""Beneath one variable, which may be a whole data set."""


def is_out_of_memory(error: BaseException, message: str) -> bool:
    """Only the first line counts: the others may quote the error of a `DataLoader`'s worker."""
    is_about = isinstance(error, RuntimeError) and _ABOUT_MEMORY.search(message.partition("\n")[0])
    return isinstance(error, torch.OutOfMemoryError) or bool(is_about)


def failing_function(entries: list[TracebackType]) -> str:
    """`Adam.step`, or else what the failing line called. Empty for an operator such as `@`."""
    for entry in entries:
        if entry.tb_frame.f_code.co_name == "step":
            owner = type(modules.locals_of(entry.tb_frame).get("self"))
            if issubclass(owner, Optimizer):
                return f"{owner.__name__}.step"
    tree = (last := source.users_entry(entries)) and source.failing_expression(last)
    return source.called_name(tree) if tree else ""


class _Held(NamedTuple):
    tensor: Tensor
    variable: str
    is_cache: bool
    is_passing: bool
    """The variable is one of a running module's, and ends with its call."""


class MemoryCount:
    """It holds the user's tensors, so it must not outlive the search for a cause."""

    def __init__(self, log: Log, message: str, notes_on: Callable[[Any], list[Note]]) -> None:
        self._log, self._message, self._notes_on = log, message, notes_on
        self._device = _device_of(message)
        self._storages: dict[int, object] = {}
        self._sizes: Counter[tuple[MemoryKind, str | int]] = Counter()
        self._seen: set[int] = set()
        self._held: list[_Held] = []
        self._models: list[tuple[str, nn.Module]] = []
        self._optimizers: list[Optimizer] = []

    def explain(
        self,
        entries: list[TracebackType],
        roots: Sequence[Any],
        known: Iterable[tuple[str, object]],
        outputs: list[tuple[object, int]],
    ) -> OutOfMemory:
        """`roots` are those of a backward pass, and `known` the trace's models and optimizers.

        `outputs` are the storages that recorded calls returned, each with its call.
        """
        for name, item, is_passing in _variables(entries):
            self._search(name, item, is_passing)
        for name, item in known:
            self._search(name, item, False)
        self._count_state()
        # A batch may be a view of a whole data set, which is no activation though a layer saved it.
        for held in self._held:
            if not held.is_passing and grad_fn_of(held.tensor) is None:
                self._count_variable(held)
        givers = {id(storage): call for storage, call in outputs}
        repeats, keeper = self._count_graphs(roots, givers)
        running = next((call.nearest for call in self._running_calls()), NONE)
        for held in sorted(self._held, key=attrgetter("is_cache"), reverse=True):
            if held.is_cache or not held.is_passing:
                self._count_variable(held)
            else:
                call = givers.get(id(storage_of(held.tensor)), running)
                self._count("activations", self._site_of(call), held.tensor)
        # These are alive, whatever holds them: a checkpoint, or the closure of a hook.
        for storage, call in outputs:
            self._count_storage("activations", self._site_of(call), storage)
        self._count_the_rest()
        shares = tuple(Share(*key, size) for key, size in self._sizes.most_common() if size > 0)
        requested = self._stated(r"(?:ried to allocate|buffer size:)(?: more than)? {}")
        copies = self._log.store.memory_bytes if self._device.type == "cpu" else 0
        needs_graph = bool(roots) or any(
            share.kind in ("gradients", "optimizer") for share in shares
        )
        return OutOfMemory(
            str(self._device), requested, shares, copies, needs_graph, repeats, keeper
        )

    def _search(self, variable: str, root: object, is_passing: bool) -> None:
        """Only the variable names what is found. The keys on the way may be private text."""
        found = reachable({variable: root}, modules=False, seen=self._seen, is_limited=_is_object)
        for path, item in islice(found, _MOST_OBJECTS):
            if issubclass(type(item), Tensor):
                self._held.append(_Held(item, variable, bool(_KV_CACHE.search(path)), is_passing))
            elif issubclass(type(item), nn.Module):
                self._models.append((variable, item))
            elif issubclass(type(item), Optimizer):
                self._optimizers.append(item)

    def _count_state(self) -> None:
        """Weights, gradients and the optimizers' state."""
        weights: list[tuple[str, Tensor]] = []
        counted: set[int] = set()
        # The search of a module's attributes may add to this list.
        for model, root in self._models:
            for path, module in () if id(root) in counted else modules.named_modules(root):
                counted.add(id(module))
                for _, name, weight in modules.weights_of(module, holders=False):
                    weights.append((model, weight))
                    if _KV_CACHE.search(name):
                        self._count("cache", model, weight)
                attributes = modules.attributes_of(module)
                for name in sorted(attributes.keys() - OF_EVERY_MODULE):
                    self._search(
                        ".".join(filter(None, (model, path, name))), attributes[name], False
                    )
        weights += [(held.variable, held.tensor) for held in self._held if _is_weight(held.tensor)]
        for model, weight in weights:
            self._count("weights", model, weight)
        for name, tensor in (*weights, *((held.variable, held.tensor) for held in self._held)):
            if tensor.is_leaf and tensor.grad is not None:
                self._count("gradients", name, tensor.grad)
        for optimizer in self._optimizers:
            # A wrapper, such as accelerate's, has no state of its own.
            for state in dict.values(modules.attributes_of(optimizer).get("state", {})):
                self._count_within("optimizer", type(optimizer).__name__, state)

    def _count_graphs(self, roots: Sequence[Any], givers: dict[int, int]) -> tuple[int, str]:
        """Count each saved tensor for the first call that saved it.

        Returns of how many calls of one model they are at most, and the variable that keeps most.
        """
        ends = [held for held in self._held if grad_fn_of(held.tensor) is not None]
        keepers = {held.tensor.grad_fn: held.variable for held in ends if not held.is_passing}
        nodes = []
        for node, user in graph_of([*(held.tensor for held in ends), *roots]):
            keepers.setdefault(node, keepers.get(user, ""))
            if not torch_private.is_leaf_node(node):
                nodes.append(node)
        marks, kept, savers = self._marks_on(nodes), Counter[str](), set()
        for node in sorted(nodes, key=torch_private.node_number):
            position = bisect.bisect_right(
                marks, torch_private.node_number(node), key=itemgetter(0)
            )
            saver = marks[position - 1][1] if position else NONE
            for saved in torch_private.held_by(node):
                if _is_cast_weight(saved):
                    self._count("weights", "copies cast to another dtype", saved)
                    continue
                call = givers.get(id(storage_of(saved)), NONE) if saver == NONE else saver
                if size := self._count_within("saved", self._site_of(call), saved):
                    kept[keepers[node]] += size
                    savers.add(call)
        steps = {self._log.root_of(call) for call in savers - {NONE}}
        repeats = max(Counter(map(self._site_of, steps)).values(), default=0)
        return repeats, max(filter(None, kept), key=kept.__getitem__, default="")

    def _marks_on(self, nodes: list[Any]) -> list[tuple[int, int]]:
        """Those of all the tapes, in order. Another thread's nodes are numbered on their own."""
        tapes: set[Tape] = {note.tape for node in nodes for note in self._notes_on(node)}
        tapes |= {call.tape for call in self._running_calls() if call.tape is not None}
        own = (tape.marks for tape in tapes if tape.thread == threading.get_ident())
        return sorted((mark for marks in sorted(own) for mark in marks), key=itemgetter(0))

    def _count_the_rest(self) -> None:
        """By the allocator's own figures, which it took before the failed operator let go."""
        allocated = self._stated("{} is allocated by PyTorch") or self._stated("MPS allocated:? {}")
        reserved = self._stated("{} is reserved by PyTorch but unallocated")
        capacity = self._stated("total capaci?ty of {}")
        # The figures are rounded to two decimals.
        if (unknown := allocated - self._sizes.total()) > allocated / 100:
            self._sizes["unknown", ""] = unknown
        self._sizes["reserved", ""] = reserved
        self._sizes["outside", ""] = self._stated("other allocations:? {}")
        if capacity and allocated:
            outside = capacity - self._stated("of which {} is free") - allocated - reserved
            self._sizes["outside", ""] = outside if outside > capacity / 100 else 0

    def _stated(self, pattern: str) -> int:
        """The bytes at the `{}` of a phrase in the error's message, or 0."""
        if (found := re.search(pattern.format(_SIZE), self._message)) is None:
            return 0
        return int(float(found[1]) * (1 << 10 * " KMGTPE".index(found[2] or " ")))

    def _running_calls(self) -> list[hooks.RunningCall]:
        return [call for call in hooks.this_thread.running if call.session.log is self._log]

    def _site_of(self, call: int) -> int:
        return NONE if call == NONE else self._log.calls[call].site

    def _count_variable(self, held: _Held) -> None:
        self._count("cache" if held.is_cache else "variables", held.variable, held.tensor)

    def _count_within(self, kind: MemoryKind, holder: str | int, item: object) -> int:
        """A tensor, or those in a container."""
        parts = [item] if issubclass(type(item), Tensor) else []
        if issubclass(type(item), BUILTIN_CONTAINERS):
            parts = [part for _, part in reachable({"": item}, modules=False)]
        return sum(self._count(kind, holder, part) for part in parts)

    def _count(self, kind: MemoryKind, holder: str | int, tensor: Any) -> int:
        """Returns the bytes that had not been counted before."""
        if not issubclass(type(tensor), Tensor):
            return 0
        if torch_private.overrides_dispatch(tensor):
            # A sharded or quantized tensor keeps its memory in other tensors.
            parts = [part for _, part in modules.slots_of(tensor)]
            parts += modules.attributes_of(tensor).values()
            return sum(self._count(kind, holder, part) for part in parts if part is not tensor)
        return self._count_storage(kind, holder, storage_of(tensor))

    def _count_storage(self, kind: MemoryKind, holder: str | int, storage: Any) -> int:
        if storage is None or id(storage) in self._storages or storage.device != self._device:
            return 0
        self._storages[id(storage)] = storage
        size: int = storage.nbytes()
        self._sizes[kind, holder] += size
        return size


def _device_of(message: str) -> torch.device:
    number = int(stated[1]) if (stated := re.search(r"\bGPU (\d+)", message)) else None
    if "CPUAllocator" in message:
        return torch.device("cpu")
    if torch.backends.mps.is_available():
        return torch.device("mps", 0)
    if "XPU" in message and torch.xpu.is_available():
        return torch.device("xpu", number or 0)
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device() if number is None else number)
    return torch.device("cpu")


def _variables(entries: list[TracebackType]) -> Iterator[tuple[str, object, bool]]:
    """Each name, its value, and whether it is within a module's call. The outermost come first."""
    # With this very frame in it, the list would form a cycle, and keep the others alive.
    stack = list(modules.frames_from(sys._getframe(1)))[::-1]
    frames: dict[FrameType, None] = dict.fromkeys((*stack, *(one.tb_frame for one in entries)))
    is_within, scopes = False, set()
    for frame in frames:
        is_within |= frame.f_code is hooks.observe.__code__
        if str(frame.f_globals.get("__name__")).startswith("tracemodel."):
            continue
        variables = dict(modules.locals_of(frame))
        is_users = is_users_file(frame.f_code.co_filename)
        # The frames of a test runner or a kernel lead to everything in the process.
        if is_users or any(issubclass(type(v), Tensor | nn.Module) for v in variables.values()):
            for name, item in variables.items():
                yield type(item).__name__ if name == "self" else name, item, is_within
        if is_users and id(frame.f_globals) not in scopes:
            scopes.add(id(frame.f_globals))
            yield from ((name, item, False) for name, item in list(frame.f_globals.items()))
    # A notebook keeps the last exception, and with it all the variables of the failed code.
    entry = getattr(sys, "last_traceback", None)
    while entry is not None:
        if entry.tb_frame not in frames and entry.tb_frame.f_code.co_name != "<module>":
            for item in modules.locals_of(entry.tb_frame).values():
                if issubclass(type(item), Tensor | nn.Module | Optimizer):
                    yield "sys.last_traceback", item, False
        entry = entry.tb_next


def _is_object(kind: type) -> bool:
    return not issubclass(kind, BUILTIN_CONTAINERS)


def _is_weight(item: object) -> bool:
    return issubclass(type(item), nn.Parameter)


def _is_cast_weight(saved: Any) -> bool:
    if type(saved) is not Tensor:
        return False
    node = grad_fn_of(saved if (base := torch_private.view_base(saved)) is None else base)
    if node is None or type(node).__name__ != "ToCopyBackward0":
        return False
    return _is_weight(getattr(node.next_functions[0][0], "variable", None))
