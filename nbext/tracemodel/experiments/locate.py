"""Where two runs that should agree first do not: the innermost call, and the operator in it.

Only a part of each tensor should agree, such as the rows of the samples that were not changed. A
`View` picks that part. No tensor says which of its axes is the batch, so a view offers every way in
which it could be laid out, and the tensor is at fault only if it differs in all of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from tracemodel.experiments.runs import ROOT, Key, Node, Run
from tracemodel.findings.messages import cite
from tracemodel.log.index import SMALLEST_FILL
from tracemodel.log.log import Log
from tracemodel.log.wording import number

View: TypeAlias = Callable[[Tensor, Tensor], Iterator[tuple[Tensor, Tensor]]]
"""From a tensor of the reference run and of the other: the parts to compare, for each layout."""

_MASKED = -SMALLEST_FILL
"""Values beyond this are taken for a mask's, unless most are."""


class Fault(NamedTuple):
    """What a check found."""

    row: int
    lines: list[str]
    """The first names the fault and its likely cause, and the others are details."""


class Omission(str):
    """Among the sentences of a check that passed, one on what it left out. The verdict has it."""


def whole(reference: Tensor, other: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    if reference.shape == other.shape:
        yield reference, other


def relative_error(reference: Tensor, other: Tensor) -> float:
    """The norm of the difference over that of the reference. Integers agree or do not.

    Huge values are left out of the reference's norm, so that they hide no leak. That overstates
    an error in them, so a figure that stands by itself comes from `comparison.metrics`.
    """
    if reference.dtype == other.dtype and torch.equal(reference, other):
        return 0.0
    if not (reference.is_floating_point() or reference.is_complex()):
        return math.inf
    wide = torch.complex128 if reference.is_complex() else torch.float64
    ours, theirs = reference.to(wide), other.to(wide)
    difference = (ours - theirs).where((ours != theirs) & ~(ours.isnan() & theirs.isnan()), 0)
    sizes = ours.abs().nan_to_num(0, 0, 0)
    if sizes.where(sizes > 0, math.nan).nanmedian() < _MASKED or sizes.max() > 1e8:
        sizes = sizes.where(sizes < _MASKED, 0)
    error = float(difference.abs().norm() / sizes.norm()) if difference.any() else 0.0
    return math.inf if math.isnan(error) else error


def error_in(view: View, reference: Tensor | None, other: Tensor | None) -> float | None:
    """The least error among the tensor's possible layouts, or `None` if it has none."""
    if reference is None or other is None:
        return None
    if reference.shape == other.shape and torch.equal(reference, other):
        return 0.0
    return min((relative_error(*pair) for pair in view(reference, other)), default=None)


def amount(error: float) -> str:
    """`by 12%`, or nothing where no ratio can be given."""
    return f" by {number(100 * error)}%" if math.isfinite(error) else ""


def titled(name: str, kind: str) -> str:
    """`model.attn (Attention)`. A model that no variable held has the name of its class."""
    return name if name == kind else f"{name} ({kind})"


class Culprit(NamedTuple):
    module: Node
    """The innermost module whose inputs agree and whose result does not."""
    operators: list[Node]
    """Its own operators along which the difference spread, the earliest first."""
    error: float
    reference: Run
    """The other run, with the same module in focus."""

    @property
    def row(self) -> int:
        return (self.operator or self.module).row

    @property
    def operator(self) -> Node | None:
        return self.operators[0] if self.operators else None

    @property
    def label(self) -> str:
        return titled(self.module.name, self.module.type)

    def source(self, log: Log) -> list[str]:
        """The line of code, if the operator is not within one of torch's own layers."""
        is_torchs = type(self.module.subject).__module__.startswith("torch.")
        if self.operator is None or is_torchs:
            return cite(log, "Called at", self.module.frames)
        return cite(log, "At", self.operator.frames)


def operator_name(operator: Node) -> str:
    """`F.dropout`, `mean`. A module goes by its class."""
    if not operator.is_operator:
        return operator.type
    is_functional = operator.subject.qualified_name.startswith("torch.nn.functional.")
    return f"F.{operator.type}" if is_functional else operator.type


class _Level:
    """One call in both runs, with its children and operators."""

    def __init__(self, runs: tuple[Run, Run], key: Key, view: View, tolerance: float) -> None:
        self.reference, self.node = runs[0], runs[1].nodes[key]
        self._view, self._tolerance = view, tolerance

    def errors(self, node: Node, *, of_inputs: bool) -> dict[str, float | None]:
        twin = self.reference.nodes.get(node.key)
        ours = {} if twin is None else twin.inputs if of_inputs else twin.outputs
        theirs = node.inputs if of_inputs else node.outputs
        return {name: error_in(self._view, ours.get(name), theirs[name]) for name in theirs}

    def faulty(self, node: Node, *, of_inputs: bool) -> dict[str, float]:
        errors = self.errors(node, of_inputs=of_inputs).items()
        return {name: error for name, error in errors if error and error > self._tolerance}

    def start(self) -> Node | None:
        """The child that made the call's faulty output."""
        for name in self.faulty(self.node, of_inputs=False):
            if name in self.node.output_sources:
                return self.node.output_sources[name]
        return self._first_faulty(self.node.children)

    def trace_back(self, last: Node) -> list[Node]:
        """The children through which the fault came to `last`, the earliest first."""
        chain = [last]
        while (earlier := self._faulty_source(chain[-1])) is not None:
            chain.append(earlier)
        return [*self._reduction_before(chain[-1]), *reversed(chain)]

    def _first_faulty(self, nodes: list[Node]) -> Node | None:
        return next((node for node in nodes if self.faulty(node, of_inputs=False)), None)

    def _faulty_source(self, node: Node) -> Node | None:
        """It looks through tensors whose layout is unknown, but not through those that agree."""
        waiting, seen = [node], {node}
        for reader in waiting:
            for name, error in self.errors(reader, of_inputs=True).items():
                source = reader.input_sources.get(name)
                if error is not None and error > self._tolerance:
                    # A fused layer hides its operators, and with them what made a tensor.
                    siblings = self.node.children
                    return source or self._first_faulty(siblings[: siblings.index(reader)])
                if error is None and source is not None and source not in seen:
                    seen.add(source)
                    waiting.append(source)
        return None

    def _reduction_before(self, node: Node) -> list[Node]:
        """In `x - x.mean(0)` the fault shows at the subtraction, and the mean is its cause."""
        for name, error in self.errors(node, of_inputs=True).items():
            source = node.input_sources.get(name)
            if error is None and source is not None and source.is_operator:
                sizes = [shape.numel() for shape in source.input_shapes.values()]
                earlier = self._reduction_before(source) if len(sizes) else []
                if earlier or node.inputs[name].numel() < max(sizes, default=0):
                    return [*earlier, source]
        return []


def locate(
    runs: Callable[[Key], tuple[Run, Run]], view: View, tolerance: float, key: Key = ROOT
) -> Culprit:
    """`runs` makes both runs with a call in focus. The output of the call `key` is at fault.

    Each round looks at the children of one call, so that little has to be held in memory.
    """
    level = _Level(runs(key[:-1] or key), key[:-1] or key, view, tolerance)
    child = level.start() if key == ROOT else _child(level, key)
    chain = level.trace_back(child) if child else []
    while chain and level.node.key != ROOT and level.faulty(level.node, of_inputs=True):
        # The fault is older than this call.
        key = level.node.key
        level = _Level(runs(key[:-1]), key[:-1], view, tolerance)
        chain = level.trace_back(_child(level, key))
    while chain and not (chain[0].is_operator or level.faulty(chain[0], of_inputs=True)):
        caller, key = chain[0], chain[0].key
        level = _Level(runs(key), key, view, tolerance)
        level.node.frames = caller.frames
        chain = level.trace_back(child) if (child := level.start()) else []
    errors = (error for node in (*chain, level.node) for error in _errors_of(level, node))
    operators = [node for node in chain if node.is_operator]
    operators = operators if chain and chain[0].is_operator else []
    return Culprit(level.node, operators, next(errors, math.inf), level.reference)


def _child(level: _Level, key: Key) -> Node:
    return next(child for child in level.node.children if child.key == key)


def _errors_of(level: _Level, node: Node) -> list[float]:
    return list(level.faulty(node, of_inputs=False).values())
