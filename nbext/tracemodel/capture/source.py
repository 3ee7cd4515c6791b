"""Reads the user's code once it has crashed: which statements ran between two recorded lines,
which variables they use, and which of them write in place. Nothing is evaluated.
"""

from __future__ import annotations

import ast
import inspect
import linecache
from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from types import FrameType, FunctionType, ModuleType, TracebackType
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import modules
from tracemodel.capture.stacks import function_name, only_dispatches
from tracemodel.log.schema import is_torchs_file

UNKNOWN = object()
"""The value of a name that could not be looked up."""

DEEPEST_HELPER = 2
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
}
_NOT_WRITING = ("requires_grad_", "detach_", "share_memory_")
_ABOUT_TENSOR = ("shape", "size", "device", "dtype", "ndim", "dim", "numel")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


def is_users(file: str) -> bool:
    """Whether the file is neither torch's nor ours. Other libraries count as the user's."""
    return not (only_dispatches(file) or is_torchs_file(file))


def lookup(dotted: str, variables: Mapping[str, Any]) -> tuple[str, object]:
    """A dotted name up to its first tensor, and its value. Only stored attributes are followed."""
    name, *rest = dotted.split(".")
    item = variables.get(name, UNKNOWN)
    for attribute in rest:
        if issubclass(type(item), Tensor):
            break
        item, name = _stored_attributes(item).get(attribute, UNKNOWN), f"{name}.{attribute}"
    return name, item


def _stored_attributes(item: Any) -> dict[str, object]:
    attributes = modules.attributes_of(item)
    if issubclass(type(item), nn.Module):
        weights = {name: tensor for _, name, tensor in modules.weights_of(item, holders=False)}
        return {**attributes, **dict(torch_private.children_table(item).items()), **weights}
    # A model's output may be a dictionary whose keys are attributes.
    return {**dict(dict.items(item)), **attributes} if issubclass(type(item), dict) else attributes


def root_of(node: ast.AST) -> str:
    """The dotted name that an expression begins with: `self.queue` in `self.queue[:n].t()`."""
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, ast.Attribute):
        root = root_of(node.value)
        return f"{root}.{node.attr}" if root == ast.unparse(node.value) else root
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        return "" if node.func.attr == "clone" else root_of(node.func.value)
    return root_of(node.value) if isinstance(node, ast.Subscript) else ""


def called_name(node: ast.AST) -> str:
    """`softmax` for both `F.softmax(x)` and `softmax(x)`. Empty for anything but a call."""
    function = getattr(node, "func", None)
    return str(getattr(function, "attr", getattr(function, "id", "")))


def names_in(node: ast.AST) -> set[str]:
    """The variables whose values it uses. Each attribute of `self` counts as one."""
    if isinstance(node, ast.Attribute) and node.attr in _ABOUT_TENSOR:
        return set()
    if isinstance(node, ast.Name | ast.Attribute) and (root := root_of(node)):
        parts = root.split(".")
        if root == ast.unparse(node):
            return {".".join(parts[: 1 + (parts[0] == "self")])}
    return set().union(*map(names_in, ast.iter_child_nodes(node)))


def scope_of(frame: FrameType) -> Mapping[str, Any]:
    return ChainMap(dict(modules.locals_of(frame)), frame.f_globals)


def users_entry(entries: list[TracebackType]) -> TracebackType | None:
    """The innermost of a traceback that is not in torch's code."""
    return next((one for one in entries[::-1] if is_users(one.tb_frame.f_code.co_filename)), None)


def failing_expression(entry: TracebackType) -> ast.AST | None:
    """Before Python 3.11, or for an assignment, it is the whole statement."""
    code = entry.tb_frame.f_code
    positions = list(code.co_positions()) if hasattr(code, "co_positions") else []
    first, last, start, end = positions[entry.tb_lasti // 2] if positions else (None,) * 4
    if first is not None and last is not None:
        lines = [linecache.getline(code.co_filename, n).encode() for n in range(first, last + 1)]
        lines[-1] = lines[-1][:end]
        lines[0] = lines[0][start:]
        with suppress(SyntaxError, ValueError):
            return ast.parse(f"({b''.join(lines).decode(errors='ignore')})", mode="eval").body
    statement = Function(code.co_filename, function_name(code), entry.tb_lineno, {}).at(
        entry.tb_lineno
    )
    if statement is None:
        return None
    is_expression = isinstance(statement.node, ast.Assign | ast.Return | ast.Expr)
    return getattr(statement.node, "value", None) if is_expression else statement.node


def tensors_named(node: ast.AST, variables: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those that an expression mentions, from left to right."""
    if isinstance(node, ast.Name | ast.Attribute) and root_of(node) == ast.unparse(node):
        name, item = lookup(root_of(node), variables)
        return {name: item} if issubclass(type(item), Tensor) else {}  # type: ignore[dict-item]
    parts = (tensors_named(child, variables) for child in ast.iter_child_nodes(node))
    return {name: tensor for part in parts for name, tensor in part.items()}


def operands_at(entry: TracebackType) -> dict[str, Tensor]:
    """The tensors that met in the failing expression."""
    tree, variables = failing_expression(entry), scope_of(entry.tb_frame)
    # In `q @ k + mask`, neither `q` nor `k` is what met the mask.
    found = (tensors_named(operand, variables) for operand in (_operands(tree) if tree else ()))
    return {name: tensors[name] for tensors in found if len(tensors) == 1 for name in tensors}


def _operands(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_group = isinstance(child, ast.List | ast.Tuple | ast.keyword)
        yield from _operands(child) if is_group else [child]


class Statement(NamedTuple):
    """A simple statement, or the head of a compound one."""

    function: Function
    node: ast.AST
    first: int
    last: int
    blocks: tuple[Any, ...]
    """The loops, branches and `with` statements around it, outermost first."""

    @property
    def assigned(self) -> set[str]:
        node = self.node
        if isinstance(node, ast.Expr) and called_name(node.value) in ("append", "extend", "add_"):
            return {root_of(node.value)}
        targets = getattr(node, "targets", [getattr(node, "target", ast.Pass())])
        return set().union(*map(names_in, targets))

    @property
    def replaced(self) -> set[str]:
        """Those of `assigned` that surely lose their former value."""
        is_optional = any(isinstance(block, ast.If | ast.Try) for block in self.blocks)
        if is_optional or not isinstance(self.node, ast.Assign):
            return set()
        whole = (target for target in self.node.targets if not isinstance(target, ast.Subscript))
        return set().union(*map(names_in, whole))

    @property
    def used(self) -> set[str]:
        is_plain = isinstance(self.node, ast.Assign)
        return names_in(self.node.value if is_plain else self.node)  # type: ignore[attr-defined]


class Function:
    """The statements of a function or a cell, and those of its variables that are known."""

    def __init__(self, file: str, name: str, line: int, variables: Mapping[str, Any]) -> None:
        """It is the one of this name that holds this line."""
        self.file, self.name, self.variables = file, name, variables
        self.node = _definition(_parsed("".join(linecache.getlines(file))), name, line)
        arguments = getattr(getattr(self.node, "args", None), "args", ())
        self.parameters: list[str] = [one.arg for one in arguments if one.arg != "self"]
        body = getattr(self.node, "body", [])
        if not isinstance(body, list):
            body = [ast.copy_location(ast.Return(body), body)]
        self._rows = list(self._flattened(body, ())) if is_users(file) else []

    @property
    def statements(self) -> list[Statement]:
        """Not stored, since the cycle would keep the user's variables alive."""
        return [Statement(self, *row) for row in self._rows]

    @classmethod
    def of(cls, function: object, arguments: Sequence[object] = ()) -> Function | None:
        """A function that is no longer running, with the values of its first arguments."""
        while type(function) is FunctionType and "__wrapped__" in vars(function):
            function = vars(function)["__wrapped__"]
        if type(function) is not FunctionType:
            return None
        code = function.__code__
        known: dict[str, Any] = dict.fromkeys((*code.co_varnames, *code.co_cellvars), UNKNOWN)
        known.update(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                known[name] = cell.cell_contents
        variables = ChainMap(known, function.__globals__)
        return cls(code.co_filename, code.co_name, code.co_firstlineno, variables)

    @classmethod
    def forward_of(cls, module: nn.Module) -> Function | None:
        owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
        # Through the class, a watched `forward` gives the real one.
        return cls.of(vars(owner)["forward"].__get__(None, owner), [module])

    def value_of(self, node: ast.AST) -> object:
        """The object that an expression is, or the tensor that it begins with."""
        if isinstance(node, ast.Name):
            return self.variables.get(node.id, UNKNOWN)
        inner = node.func if isinstance(node, ast.Call) else getattr(node, "value", None)
        holder: Any = self.value_of(inner) if isinstance(inner, ast.AST) else UNKNOWN
        if issubclass(type(holder), Tensor):
            return UNKNOWN if called_name(node) == "clone" else holder
        if isinstance(node, ast.Attribute):
            return _stored_attributes(holder).get(node.attr, UNKNOWN)
        if not (isinstance(node, ast.Subscript) and isinstance(node.slice, ast.Constant)):
            return UNKNOWN
        if type(holder) in (list, tuple):
            return dict[object, object](enumerate(holder)).get(node.slice.value, UNKNOWN)
        return _stored_attributes(holder).get(str(node.slice.value), UNKNOWN)

    def at(self, line: int) -> Statement | None:
        return next((one for one in self.statements if one.first <= line <= one.last), None)

    def helper(self, call: ast.Call) -> Function | None:
        """The user's function or method that is called there."""
        arguments = [*map(self.value_of, call.args)]
        callee = self.value_of(call.func)
        if callee is UNKNOWN and isinstance(call.func, ast.Attribute):
            owner = self.value_of(call.func.value)
            callee = inspect.getattr_static(type(owner), call.func.attr, None)
            arguments.insert(0, owner)
        return Function.of(callee, arguments)

    def _flattened(self, body: Iterable[Any], blocks: tuple[Any, ...]) -> Iterator[tuple[Any, ...]]:
        for node in body:
            if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
                continue
            fields = ("body", "orelse", "handlers", "finalbody", "cases")
            inner = [part for field in fields for part in getattr(node, field, ())]
            if isinstance(node, ast.For):
                head = ast.copy_location(ast.Assign([node.target], node.iter), node.iter)
                yield head, node.lineno, head.end_lineno, (*blocks, node)
            elif not inner:
                yield node, node.lineno, node.end_lineno, blocks
            yield from self._flattened(inner, (*blocks, node))


@lru_cache(maxsize=32)
def _parsed(text: str) -> ast.AST | None:
    """Cached also so that a function has the same node each time, by which it is told."""
    try:
        return ast.parse(text)
    except (SyntaxError, ValueError):
        return None


@lru_cache(maxsize=256)
def _definition(tree: ast.AST | None, name: str, line: int) -> ast.AST | None:
    if tree is None or name == "<module>":
        return tree
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, _FUNCTIONS) and getattr(node, "name", "<lambda>") == name
        if min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) <= line
        if line <= (node.end_lineno or 0)
    ]
    # Two lambdas on one line cannot be told apart.
    is_unclear = len(found) > 1 and found[-1].lineno == found[-2].lineno
    return found[-1] if found and not is_unclear else None


Stack = Sequence[tuple[Function, int]]
"""Functions, outermost first, each with the line that it is at."""


def between(start: Stack, end: Stack, outermost: Function | None) -> list[Statement]:
    """What may have run from one moment to another, with the statements at both ends.

    An empty stack stands for the beginning or the end of `outermost`.
    """
    if not (start or end):
        return list(outermost.statements) if outermost else []
    pairs = list(zip(start, end, strict=False))
    depth = 0
    while depth + 1 < len(pairs) and _moment(pairs[depth][0]) == _moment(pairs[depth][1]):
        if pairs[depth + 1][0][0].node is not pairs[depth + 1][1][0].node:
            break
        depth += 1
    shared: list[Statement] = []
    # If the code went backwards or stayed on its line, a loop here or further out has turned.
    for level in range(depth, -1, -1) if pairs else ():
        (function, first), (_, last) = pairs[level]
        loop = _loop_around(function, first, last) if first >= last else None
        if first < last or loop is not None:
            depth = level
            shared = [
                one
                for one in function.statements
                if (one.last >= first and one.first <= last)
                or (loop in one.blocks and (one.last >= first or one.first <= last))
            ]
            break
    inner = depth + 1 if shared else depth
    tails = [
        one for code, line in start[inner:][::-1] for one in code.statements if one.last >= line
    ]
    heads = [one for code, line in end[inner:] for one in code.statements if one.first <= line]
    if pairs and not shared and pairs[depth][0][0].node is pairs[depth][1][0].node:
        # One statement holds both moments.
        return [one for one in tails if any(one.node is other.node for other in heads)]
    return tails + shared + heads


def _moment(frame: tuple[Function, int]) -> tuple[object, int]:
    return frame[0].node, frame[1]


def _loop_around(function: Function, first: int, last: int) -> ast.AST | None:
    one, other = function.at(first), function.at(last)
    common = [block for block in one.blocks if block in other.blocks] if one and other else []
    return next((block for block in common[::-1] if isinstance(block, ast.For | ast.While)), None)


def with_helpers(statements: Sequence[Statement]) -> list[Statement]:
    """Adds the statements of the user's functions that these call."""
    found, latest = list(statements), statements
    seen = {statement.function.node for statement in statements}
    for _ in range(DEEPEST_HELPER):
        helpers = (one.function.helper(call) for one in latest for call in calls_in(one.node))
        new = {code.node: code for code in helpers if code and code.node not in seen}
        seen.update(new)
        latest = [statement for code in new.values() for statement in code.statements]
        found += latest
    return found


def calls_in(node: ast.AST) -> Iterator[ast.Call]:
    return (part for part in ast.walk(node) if isinstance(part, ast.Call))


def operations_in(statement: Statement) -> Iterator[str]:
    """The names of the functions and the arithmetic in it."""
    for node in ast.walk(statement.node):
        yield _OPERATORS.get(type(node)) or called_name(node).rstrip("_")


class InPlace(NamedTuple):
    statement: Statement
    operation: str
    """`add` for both `+=` and `add_`; `setitem` for any write to a subscript."""
    target: ast.AST


def writes_in(statements: Iterable[Statement]) -> list[InPlace]:
    """Those that may change a tensor in place, in a way that autograd notices."""
    writes = [InPlace(one, *write) for one in statements for write in _writes(one)]
    return [write for write in writes if _may_be_tensor(write)]


def _writes(statement: Statement) -> Iterator[tuple[str, ast.AST]]:
    node = statement.node
    for target in getattr(node, "targets", [getattr(node, "target", None)]):
        if isinstance(target, ast.Subscript):
            yield "setitem", target.value
        elif isinstance(node, ast.AugAssign):
            yield _OPERATORS.get(type(node.op), ""), node.target
    for call in calls_in(node):
        name, options = called_name(call), {option.arg: option.value for option in call.keywords}
        if "out" in options:
            yield name, options["out"]
        elif "inplace" in options and getattr(options["inplace"], "value", True) and call.args:
            yield name, call.args[0]
        elif name.endswith("_") and not (name.endswith("__") or name in _NOT_WRITING):
            yield from ((name.rstrip("_"), target) for target in subjects_of(statement, call)[:1])


def subjects_of(statement: Statement, call: ast.Call) -> list[ast.AST]:
    """What a method is called on, or the arguments of a function."""
    owner = getattr(call.func, "value", None)
    if owner is None or issubclass(type(statement.function.value_of(owner)), ModuleType):
        return list(call.args)
    return [owner]


def _may_be_tensor(write: InPlace) -> bool:
    # A write through `.data` goes uncounted, and a gradient is not the tensor.
    if any(getattr(part, "attr", "") in ("data", "grad") for part in ast.walk(write.target)):
        return False
    value = write.statement.function.value_of(write.target)
    return value is UNKNOWN or issubclass(type(value), Tensor)
