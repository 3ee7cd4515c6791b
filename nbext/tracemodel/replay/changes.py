"""Tells whether a tensor, an object or a module's code has changed.

There are two tests. A stamp is cheap at any size and sees nearly every edit, so a trace can take
one of each weight. A checksum reads every element and is exact. For code there is also the
question of what it could change: `variables_named_in` and `uses_in` answer that from its source.
"""

from __future__ import annotations

import ast
import linecache
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from functools import lru_cache, partial
from itertools import compress, count, repeat
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

from tracemodel import torch_private
from tracemodel.capture import sites
from tracemodel.capture.modules import attributes_of
from tracemodel.capture.pytree import ATOMS, reachable
from tracemodel.log.schema import is_users_file
from tracemodel.log.store import fingerprint_bytes, memory_from
from tracemodel.measure.tensors import fingerprint_of, is_on_host, is_ordinary
from tracemodel.torch_private import no_function_modes, version_counter, version_of

Stamp: TypeAlias = object
"""Can only be compared with another."""

MUTABLE = (dict, list, set, deque, bytearray)
_CONSTANTS = (type(None), bool, int, float, complex, str, torch.dtype, torch.device)
_CODE = (FunctionType, MethodType, partial)
_NO_STATE = (*_CODE, type, ModuleType, nn.Module)
_STAMPED_WHOLE = 1 << 16
"""Up to this many bytes, hashing all of a tensor costs about as much as slicing off its ends."""
_SAMPLE = 512
_PLAIN_TENSORS = (nn.Parameter, Tensor)
_MOST_STAMPED_ITEMS = 64


def stamps_of(tensors: Iterable[Tensor]) -> list[Stamp]:
    """Each tensor's count of writes, with a hash of both ends of its memory.

    This runs for every weight of a model, so it calls no Python function.
    """
    stamps: list[Stamp] = []
    with no_function_modes():
        for tensor in tensors:
            start = size = 0
            try:
                if type(tensor) in _PLAIN_TENSORS and tensor.is_cpu and tensor.is_contiguous():
                    storage, size = tensor.untyped_storage(), tensor.nbytes
                    start = tensor.data_ptr()
                    # Sharded training frees a storage and leaves its tensors pointing at nothing.
                    size *= start + size <= storage.data_ptr() + storage.nbytes()
            except RuntimeError:
                # It has no memory of its own, as a sparse tensor or one inside `vmap`.
                pass
            sample = id(tensor)
            if start and size:
                memory = memoryview(memory_from(start))[:size]
                is_whole = size <= _STAMPED_WHOLE
                ends = memory if is_whole else bytes(memory[:_SAMPLE]) + memory[-_SAMPLE:]
                sample = xxh3_64_intdigest(ends)
            stamps.append((None if tensor.is_inference() else version_counter(tensor), sample))
    return stamps


def stamp_of(item: Any, depth: int = 2) -> Stamp:
    """The cheap test. It differs after an edit of a number, a tensor or a small configuration."""
    kind = type(item)
    if kind in _CONSTANTS:
        return hash(item) if kind is str else (kind, item if item == item else None)
    if issubclass(kind, Tensor):
        return stamps_of([item])[0]
    if not (depth and _may_be_state(item)):
        return None
    parts = item if kind in (dict, list, tuple) else attributes_of(item)
    if len(parts) > _MOST_STAMPED_ITEMS:
        return None
    values = list(parts.values() if type(parts) is dict else parts)
    return [stamp_of(part, depth - 1) for part in values]


def have_same_sample(stamp: Any, other: Any) -> bool:
    """Whether two stamps of a tensor differ by no more than its count of writes."""
    return bool(stamp[1] == other[1])


def is_stamped_whole(tensor: Tensor) -> bool:
    return is_on_host(tensor) and tensor.nbytes <= _STAMPED_WHOLE


class Checksum(NamedTuple):
    """Equal for tensors with the same elements."""

    shape: tuple[int, ...] | None
    """`None` unless the tensor is dense."""
    dtype: torch.dtype
    device: torch.device
    fingerprint: int
    """0 if the elements cannot be read."""


def checksum_of(tensor: Tensor) -> Checksum:
    """The exact test."""
    with no_function_modes():
        shape = tuple(tensor.shape) if is_ordinary(tensor) else None
        return Checksum(shape, tensor.dtype, tensor.device, fingerprint_of(tensor))


class Baseline:
    """The exact test for whole objects: make it before a run, and ask it afterwards.

    A write to a tensor counts even if it left the same values.
    """

    def __init__(self, roots: Callable[[], Mapping[str, object]]) -> None:
        """`roots` gives the objects by name. Modules within them are not looked into."""
        self._roots = roots
        self._before = self._read()

    def changed(self) -> list[str]:
        """The names of the roots that differ now, or hold something that does."""
        before, now = self._before, self._read()
        return [name for name in before | now if before.get(name) != now.get(name)]

    @staticmethod
    def entry_for(item: Any) -> object:
        """What is compared of one object. Other objects within it count by their identity."""
        if issubclass(type(item), Tensor):
            with no_function_modes():
                return version_of(item), checksum_of(item)
        if is_plain_array(item):
            return fingerprint_bytes(item.tobytes())
        parts = content_of(item) if issubclass(type(item), MUTABLE) else [item]
        return [part if type(part) in ATOMS else id(part) for part in parts]

    def _read(self) -> dict[str, object]:
        return {
            name: [self.entry_for(item) for _, item in reachable({name: root}, modules=False)]
            for name, root in self._roots().items()
        }


def is_plain_array(item: Any) -> bool:
    """A NumPy array of numbers that can be written to, and that maps no file."""
    if type(item) is not np.ndarray or isinstance(item.base, np.memmap):
        return False
    return item.flags.writeable and not item.dtype.hasobject


def content_of(container: Any) -> list[Any]:
    """The items of a `MUTABLE` container. For a dictionary, all keys and then all values."""
    base = _builtin_base(container)
    if issubclass(base, dict):
        pairs = list(base.items(container))
        return [*(key for key, _ in pairs), *(part for _, part in pairs)]
    return list(base.__iter__(container))


def holds(container: Any, content: list[Any]) -> bool:
    now = content_of(container)
    return len(now) == len(content) and all(map(operator.is_, now, content))


def refill(container: Any, content: list[Any]) -> None:
    """Give the container what `content_of` returned earlier."""
    if holds(container, content):
        return
    base = _builtin_base(container)
    if not issubclass(base, dict):
        base.clear(container)
        (base.update if base is set else base.extend)(container, content)
        return
    # Key by key, so that another thread never finds a module without its attributes.
    keys = content[: len(content) // 2]
    for key in set(base.__iter__(container)).difference(keys):
        base.__delitem__(container, key)
    is_in_order = list(base.__iter__(container)) == keys[: base.__len__(container)]
    for key, item in pairs_in(content):
        if not is_in_order and dict.__contains__(container, key):
            base.__delitem__(container, key)
        base.__setitem__(container, key, item)


def pairs_in(content: list[Any]) -> Iterator[tuple[Any, Any]]:
    half = len(content) // 2
    return zip(content[:half], content[half:], strict=True)


def _builtin_base(container: object) -> Any:
    """The type among `MUTABLE` whose methods read and write the container, past its own."""
    return next(base for base in (OrderedDict, *MUTABLE) if issubclass(type(container), base))


INSTANCE_CODE = ("_compiled_call_impl", "forward")
OF_EVERY_MODULE = sites.OF_EVERY_MODULE.union(INSTANCE_CODE)
_HOOK_TABLES = [name for kind, name in torch_private.HOOK_TABLES.items() if "forward" in kind]
_PURE_PACKAGES = ("torch", "math", "numpy", "einops")
_STORING_METHODS = frozenset({"append", "appendleft", "extend", "insert", "clear"})
_MODIFYING_METHODS = frozenset({"add", "update", "setdefault", "pop", "popleft", "remove", "write"})


class Code(NamedTuple):
    """The stamp of what a module runs. It keeps nothing of the user's alive."""

    functions: frozenset[CodeType]
    hooks: tuple[int, ...]
    """The numbers of the global hooks and of its own, and the `id` of a `forward` of its own."""
    variables: dict[tuple[CodeType, str], Stamp]
    """What each of the user's functions names. `.name` is an attribute of a class or a module."""


def code_of(module: nn.Module, cache: dict[type, Code]) -> Code:
    """`cache` remembers the code of each class."""
    kind, attributes = type(module), vars(module)
    if kind not in cache:
        # A replay's own hook has a negative number.
        tables = torch_private.GLOBAL_FORWARD_HOOKS
        numbers = [number for table in tables for number in table if number >= 0]
        cache[kind] = _code_with(Code(frozenset(), (), {}), [_forward_of(kind)], numbers, kind)
    own = [item for item in attributes.values() if type(item) in _CODE]
    numbers = [number for name in _HOOK_TABLES for number in attributes.get(name, ())]
    if not (own or numbers or "forward" in attributes):
        return cache[kind]
    numbers.append(id(attributes.get("forward")))
    return _code_with(cache[kind], [*own, *hooks_of([module])], numbers, kind)


def codes_of(
    modules: list[nn.Module], suspects: Iterable[int], cache: dict[type, Code]
) -> list[Code]:
    """`code_of` in bulk. `suspects` are the positions of the modules that may hold a function."""
    kinds, tables = list(map(type, modules)), list(map(vars, modules))
    for module in dict(zip(kinds, modules, strict=True)).values():
        code_of(module, cache)
    codes, unusual = list(map(cache.__getitem__, kinds)), set(suspects)
    for name in _HOOK_TABLES:
        unusual.update(compress(count(), map(dict.get, tables, repeat(name))))
    for position in unusual:
        codes[position] = code_of(modules[position], cache)
    return codes


def _code_with(known: Code, starts: list[object], hooks: list[int], kind: type) -> Code:
    functions, stamps = list(_functions(starts, kind)), dict(known.variables)
    for function in filter(_is_users_function, functions):
        code, names = function.__code__, _names_in(function.__code__)
        named = {variable.name: variable.value for variable in _variables(function)}
        holders = [item for item in named.values() if issubclass(type(item), (type, ModuleType))]
        for holder in (*holders, *reversed(kind.__mro__)):
            named |= {f".{name}": vars(holder)[name] for name in names & vars(holder).keys()}
        stamps |= {(code, name): stamp_of(value) for name, value in named.items()}
    codes = known.functions | {function.__code__ for function in functions}
    return Code(codes, (*known.hooks, *hooks), stamps)


class Variable(NamedTuple):
    """A global, a closure's cell or a class attribute, and what it held when it was found."""

    holder: MutableMapping[str, Any] | CellType | type
    name: str
    value: Any

    def put_back(self) -> None:
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = self.value
        elif not isinstance(self.holder, type):
            self.holder[self.name] = self.value
        elif vars(self.holder).get(self.name) is not self.value:
            type.__setattr__(self.holder, self.name, self.value)


def variables_named_in(
    modules: Iterable[nn.Module], others: Iterable[object]
) -> dict[str, Variable]:
    """The variables that the user's code names, in `modules` and the functions among `others`."""
    found: dict[str, Variable] = {}
    for function in filter(_is_users_function, _functions_of(modules, others)):
        for variable in _variables(function):
            if _may_be_state(variable.value):
                found.setdefault(f"{variable.name} (named in {function.__qualname__})", variable)
    return found


def statics_of(modules: Iterable[nn.Module], others: Iterable[object]) -> Iterator[Variable]:
    """What the same code finds in its default arguments, and in classes and Python modules."""
    for function in filter(_is_users_function, _functions_of(modules, others)):
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        yield from (Variable({}, "", value) for value in defaults if _may_be_state(value))
        for _, _, holder in _variables(function):
            is_class = issubclass(type(holder), type)
            if not (is_class or type(holder) is ModuleType):
                continue
            scope = vars(holder)
            file = (home_of(holder) if is_class else scope).get("__file__") or ""
            for name in _names_in(function.__code__) & scope.keys() if is_users_file(file) else ():
                if _may_be_state(scope[name]) and not name.startswith("__"):
                    yield Variable(holder if is_class else scope, name, scope[name])


def hooks_of(modules: Iterable[nn.Module]) -> list[object]:
    tables = (vars(module).get(name, {}) for module in modules for name in _HOOK_TABLES)
    return [hook for table in tables for hook in table.values()]


def names_in(functions: Iterable[object]) -> frozenset[str]:
    """Every name in the user's own code, among these functions and those that they use."""
    codes = (
        function.__code__
        for function in _functions(functions, object)
        if _is_users_function(function)
    )
    return frozenset(name for code in codes for name in _names_in(code))


def globals_named_by(function: FunctionType) -> list[object]:
    """Empty for a library's function."""
    variables = _variables(function) if _is_users_function(function) else ()
    return [variable.value for variable in variables if variable.holder is function.__globals__]


def is_self_contained(module: nn.Module) -> bool:
    """Whether the user's code in it names only code, plain values and numerical libraries."""
    functions = filter(_is_users_function, _functions_of([module], hooks_of([module])))
    return all(
        value.__name__.partition(".")[0] in _PURE_PACKAGES
        if type(value) is ModuleType
        else issubclass(type(value), (*_CONSTANTS, *_NO_STATE))
        for function in functions
        for _, name, value in _variables(function)
        if name in _uses(function.__code__).read
    )


class Uses(NamedTuple):
    """The variables, and as `.name` the attributes, that some source code reads and writes."""

    read: frozenset[str]
    written: frozenset[str]

    def only_writes(self, name: str) -> bool:
        """As with a list of activations or a count of calls, on which no result depends."""
        return name in self.written and name not in self.read

    def only_reads(self, name: str) -> bool:
        return name in self.read and name not in self.written


def uses_in(modules: Iterable[nn.Module], others: Iterable[object] = ()) -> Uses:
    """What is used by `modules`, by their hooks, and by the functions among `others`."""
    modules = list(modules)
    functions = _functions_of(modules, [*others, *hooks_of(modules)])
    # File by file, since only a few stay parsed.
    codes = sorted({function.__code__ for function in functions}, key=lambda code: code.co_filename)
    uses = list(map(_uses, codes))
    nothing: frozenset[str] = frozenset()
    return Uses(
        nothing.union(*(use.read for use in uses)), nothing.union(*(use.written for use in uses))
    )


@lru_cache(maxsize=1024)
def _uses(code: CodeType) -> Uses:
    """Without the source, every name may be both read and written."""
    tree = _parsed("".join(linecache.getlines(code.co_filename)))
    last = max((line or 0 for _, _, line in code.co_lines()), default=0)
    functions = [
        node
        for node in tree.get(code.co_firstlineno, ())
        # A lambda in a decorator begins on the same line as the function beneath it.
        if node.end_lineno >= last and isinstance(node, ast.Lambda) == (code.co_name == "<lambda>")
    ]
    if not functions:
        names = _names_in(code).union(code.co_freevars)
        everything = frozenset(names | {f".{name}" for name in names})
        return Uses(everything, everything)
    nodes = [node for function in functions for node in ast.walk(function)]
    dropped = {node.value for node in nodes if isinstance(node, ast.Expr)}
    targets: set[ast.AST] = set()
    modified: set[ast.AST] = set()
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
            targets.update(_chain(node))
        elif isinstance(node, ast.Call) and isinstance(method := node.func, ast.Attribute):
            is_storing = method.attr in _STORING_METHODS
            if is_storing or method.attr in _MODIFYING_METHODS or method.attr.endswith("_"):
                (targets if is_storing or node in dropped else modified).update(_chain(method))
    named: dict[ast.AST, str] = {node: node.id for node in nodes if isinstance(node, ast.Name)}
    named |= {node: f".{node.attr}" for node in nodes if isinstance(node, ast.Attribute)}
    return Uses(
        frozenset(name for node, name in named.items() if node not in targets),
        frozenset(name for node, name in named.items() if node in targets or node in modified),
    )


@lru_cache(maxsize=8)
def _parsed(source: str) -> dict[int, list[Any]]:
    """The functions in a file, by their first line."""
    functions: dict[int, list[Any]] = {}
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                first = [*getattr(node, "decorator_list", ()), node][0]
                functions.setdefault(first.lineno, []).append(node)
    return functions


def _chain(node: Any) -> Iterator[ast.AST]:
    """The steps of `self.totals[key].mul_(2).add_`, back to `self`."""
    yield node
    if isinstance(node, ast.Attribute | ast.Subscript):
        yield from _chain(node.value)
    elif isinstance(node, ast.Call):
        yield from _chain(node.func)


def _functions_of(modules: Iterable[nn.Module], others: Iterable[object]) -> Iterator[FunctionType]:
    starts: dict[type, list[object]] = {object: list(others)}
    for module in modules:
        kind = type(module)
        starts.setdefault(kind, [_forward_of(kind)]).extend(vars(module).values())
    for kind, items in starts.items():
        yield from _functions(items, kind)


def _functions(starts: Iterable[object], kind: type) -> Iterator[FunctionType]:
    """`starts` and what they name. The search does not go on into another file of a library."""
    seen: set[FunctionType] = set()
    waiting = [(start, True) for start in starts]
    while waiting:
        item, is_near = waiting.pop()
        function = _function_in(item)
        if function is None or function in seen:
            continue
        seen.add(function)
        yield function
        if is_near or _is_users_function(function):
            waiting += _named_by(function, kind)


def _named_by(function: FunctionType, kind: type) -> Iterator[tuple[object, bool]]:
    names, scope = _names_in(function.__code__), function.__globals__
    yield from ((cell.value, True) for cell in _cells(function))
    for name in names:
        item = scope.get(name)
        if type(item) is ModuleType:
            yield from ((vars(item)[attribute], False) for attribute in names & vars(item).keys())
        elif type(item) is FunctionType:
            yield item, item.__globals__ is scope
    for base in kind.__mro__:
        if base is not nn.Module:
            yield from ((vars(base)[name], True) for name in vars(base).keys() & names)


def _variables(function: FunctionType) -> Iterator[Variable]:
    yield from _cells(function)
    scope = function.__globals__
    for name in sorted(_names_in(function.__code__) & scope.keys()):
        yield Variable(scope, name, scope[name])


def _cells(function: FunctionType) -> Iterator[Variable]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):
            yield Variable(cell, name, cell.cell_contents)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(inner) for inner in code.co_consts if type(inner) is CodeType)
    return set(code.co_names).union(*inner)


def _function_in(item: Any) -> FunctionType | None:
    while type(item) in (MethodType, staticmethod, classmethod, partial):
        item = item.func if type(item) is partial else item.__func__
    return item if type(item) is FunctionType else None


def _forward_of(kind: type) -> object:
    return next((vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)), None)


def _is_users_function(function: FunctionType) -> bool:
    is_ours = str(function.__module__).startswith("tracemodel.")
    return not is_ours and is_users_file(function.__code__.co_filename)


def _may_be_state(item: object) -> bool:
    """A library's object with attributes, such as a progress bar or a client, is left alone."""
    kind = type(item)
    if issubclass(kind, (*_NO_STATE, BuiltinMethodType)):
        return False
    file = attributes_of(sys.modules.get(kind.__module__)).get("__file__") or ""
    is_data = kind.__module__ in ("torch", "types") or not attributes_of(item)
    return is_data or is_users_file(file)


def is_users_module(namespace: Mapping[str, Any]) -> bool:
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if type(file) is not str:
        return name == "__main__"
    return is_users_file(file) and str(name).partition(".")[0] != "tracemodel"


def home_of(kind: type) -> Mapping[str, Any]:
    """The globals of the Python module that defines a class."""
    return attributes_of(sys.modules.get(str(vars(kind).get("__module__"))))
