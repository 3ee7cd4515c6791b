"""The module calls of a log as the debugger's trees, and which blocks it prunes."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import Any

from tracemodel.formats import dumps, exports
from tracemodel.formats.dumps import map_leaves
from tracemodel.formats.exports import Slot
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE


@dataclass(frozen=True)
class Printed(Slot):
    """A tensor that was printed while it was alive, with its own strides and device."""

    lines: list[str] | None = None
    statistics: dict[str, str] = field(default_factory=dict)


@dataclass
class Transcript:
    """What was noted during a run beyond its log, which shortens reprs and copies tensors."""

    class_name: str = ""
    inputs: dict[int, tuple[list[Any], dict[str, Any]]] = field(default_factory=dict)
    outputs: dict[int, Any] = field(default_factory=dict)


@dataclass(eq=False)
class Node:
    call: int
    class_name: str
    module_path: str
    args: list[Any]
    kwargs: dict[str, Any]
    output: Any
    children: list[Node]

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children:
            yield from child.walk()


def trees_of(log: Log, transcript: Transcript) -> list[Node]:
    roots = (site for site in log.sites if site.kind == "module" and not site.path)
    classes = {site.model: site.type for site in roots}

    def nodes_within(parent: int) -> list[Node]:
        nodes = []
        for call in log.children_of(parent).tolist():
            is_module = log.site_of(call).kind == "module"
            nodes += [node_of(call)] if is_module else nodes_within(call)
        return nodes

    def node_of(call: int) -> Node:
        site = log.site_of(call)
        owner = (classes.get(site.model) or site.model) if site.path else site.type
        name = transcript.class_name or owner or "Model"
        args, kwargs = transcript.inputs.get(call) or _as_printed(exports.inputs_of(log, call))
        if (output := transcript.outputs.get(call)) is None:
            output = _as_printed(exports.output_of(log, call))
        path = f"{name}.{site.path}" if site.path else name
        return Node(call, name, path, args, kwargs, output, nodes_within(call))

    return nodes_within(NONE)


def _as_printed(item: Any) -> Any:
    """Undoes the two ways in which the log's reprs are known to differ from the debugger's."""

    def convert(leaf: Any, _: object) -> Any:
        if not isinstance(leaf, str) or leaf.startswith(("'", '"')):
            return leaf
        if leaf.startswith("torch.Size("):
            return re.findall(r"\d+", leaf)
        return leaf.replace(" object>", " object at 0xXXXXXXXX>")

    return map_leaves(convert, item)


class _Health(IntEnum):
    FINITE = 0
    MASKED = 1
    INFINITE = 2
    NAN = 3


def pruned_away(log: Log, node: Node) -> set[Node]:
    """The children between the first and last block of each list, unless trouble starts there."""
    lists = defaultdict(list)
    for child in filter(_is_block, node.children):
        lists[child.module_path.rpartition(".")[0]].append(child)
    return {
        block
        for blocks in lists.values()
        for before, block in pairwise(blocks[:-1])
        if not _starts_trouble(log, block, before)
    }


def _is_block(node: Node) -> bool:
    number = node.module_path.rpartition(".")[2]
    return number.isdigit() and any(f".{number}." in child.module_path for child in node.children)


def _starts_trouble(log: Log, block: Node, before: Node) -> bool:
    if any(node.call in log.failures for node in block.walk()):
        return True
    within = _worst(log, _everything_in(block))
    if within is _Health.FINITE:
        return False
    # Blocks that each make a mask of their own are as alike as those that are given one.
    is_born = within > max(_worst(log, [block.args, block.kwargs]), _Health.MASKED)
    return is_born or within > _worst(log, _everything_in(before))


def _everything_in(block: Node) -> list[Any]:
    return [[node.args, node.kwargs, node.output] for node in block.walk()]


def _worst(log: Log, items: list[Any]) -> _Health:
    values = (log.slots[leaf.row].value for leaf in dumps.leaves(items) if isinstance(leaf, Slot))
    return max((_health(log, value) for value in values), default=_Health.FINITE)


def _health(log: Log, value: int) -> _Health:
    row = log.values[value]
    if row.nan > 0:
        return _Health.NAN
    if row.inf <= 0:
        return _Health.FINITE
    return _Health.MASKED if row.inf == row.negative_inf else _Health.INFINITE
