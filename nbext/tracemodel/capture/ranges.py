"""Finds the target or index that was out of range, among the variables of the failing code."""

from __future__ import annotations

import ast
import re
from collections.abc import Mapping
from types import TracebackType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from tracemodel.capture import source
from tracemodel.capture.modules import locals_of

ABOUT_RANGE = re.compile(r"out of (bounds|range)|Class values must|should be between 0 and 1")
_INDEX_AND_SIZE = re.compile(r"index (-?\d+) is out of bounds for dimension \d+ with size (\d+)")
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
_Named = tuple[str, Tensor]


class Excess(NamedTuple):
    function: str
    kind: Literal["class", "one_hot", "index", "probability"]
    name: str
    worst: float
    limit: int
    table: _Named | None = None
    """The scores, or the tensor that is indexed."""


def excess_in(entries: list[TracebackType], message: str) -> Excess | None:
    """`entries` is the traceback, outermost first."""
    frame = entries[-1].tb_frame
    if frame.f_globals is vars(functional):
        return _in_functional(frame.f_code.co_name, locals_of(frame), message)
    entry = source.users_entry(entries)
    tree = entry and source.failing_expression(entry)
    if entry is None or tree is None:
        return None
    variables = source.scope_of(entry.tb_frame)
    if "Class values" in message:
        return _in_one_hot(tree, variables)
    tensors = source.tensors_named(tree, variables)
    indices = {name: tensor for name, tensor in tensors.items() if _is_index(tensor)}
    function = source.called_name(tree) or "indexing"
    if stated := _INDEX_AND_SIZE.search(message):
        index, limit = map(int, stated.groups())
        name = next((name for name, tensor in indices.items() if (tensor == index).any()), None)
        tables = (
            table for table in tensors.items() if limit in table[1].shape and table[0] != name
        )
        return Excess(function, "index", name, index, limit, next(tables, None)) if name else None
    if function == "index_select" and len(tensors) == 2:
        table, (name, tensor) = tensors.items()
        numbers = (part for part in getattr(tree, "args", ()) if not source.names_in(part))
        if isinstance(axis := _constant(next(numbers, tree), variables), int):
            return _beyond(function, "index", (name, tensor), table[1].shape[axis], table)
    return None


def _in_functional(function: str, variables: Mapping[str, Any], message: str) -> Excess | None:
    given, target = variables.get("input"), variables.get("target")
    if not isinstance(given, Tensor):
        return None
    if function == "embedding":
        weight = variables["weight"]
        return _beyond(function, "index", ("input", given), len(weight), ("weight", weight))
    if function in _CLASS_LOSSES and isinstance(target, Tensor) and given.ndim:
        counted = target[target != variables.get("ignore_index", torch.inf)]
        classes = given.shape[min(1, given.ndim - 1)]
        return _beyond(function, "class", ("target", counted), classes, ("input", given))
    if function == "binary_cross_entropy":
        name = "target" if "of target" in message else "input"
        tensor = variables[name].detach()
        if not tensor.isnan().any():
            worst = float(tensor.max() if tensor.max() > 1 else tensor.min())
            return Excess(function, "probability", name, worst, 1, (name, variables[name]))
    return None


def _in_one_hot(tree: ast.AST, variables: Mapping[str, Any]) -> Excess | None:
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and source.called_name(call) == "one_hot":
            first, *rest = (*call.args, *(option.value for option in call.keywords))
            name, labels = source.lookup(source.root_of(first), variables)
            classes = _constant(rest[0], variables) if rest else None
            if isinstance(labels, Tensor) and isinstance(classes, int) and classes > 0:
                return _beyond("one_hot", "one_hot", (name, labels), classes, None)
    return None


def _constant(node: ast.AST, variables: Mapping[str, Any]) -> object:
    """A number, a variable, or a length such as `logits.size(1)` and `logits.shape[-1]`."""
    text = ast.unparse(node)
    if re.fullmatch(r"-?\d+", text):
        return int(text)
    item = source.lookup(source.root_of(node), variables)[1]
    length = re.fullmatch(r"[\w.]+\.(?:size\(|shape\[)(-?\d+)[)\]]", text)
    if length and isinstance(item, Tensor):
        return item.shape[int(length[1])]
    return item if source.root_of(node) == text else None


def _is_index(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _beyond(
    function: str,
    kind: Literal["class", "one_hot", "index"],
    indices: _Named,
    limit: int,
    table: _Named | None,
) -> Excess | None:
    name, tensor = indices
    extremes = (int(tensor.max()), int(tensor.min())) if tensor.numel() else ()
    worst = next((value for value in extremes if not 0 <= value < limit), None)
    return None if worst is None else Excess(function, kind, name, worst, limit, table)
