"""The status of every pair of calls, and the one where the runs part."""

from __future__ import annotations

import numpy as np

from tracemodel.analysis.columns import Column
from tracemodel.analysis.comparison.locating.backward import first_in_backward
from tracemodel.analysis.comparison.locating.forward import origin_of
from tracemodel.analysis.comparison.locating.harmless import is_harmless
from tracemodel.analysis.comparison.locating.index import RowIndex
from tracemodel.analysis.comparison.rows import Culprit, State, Status
from tracemodel.log.rows import NONE


def locate(index: RowIndex) -> tuple[Column, Culprit | None]:
    """A `Status` for each pair, and the culprit if there is one."""
    statuses = _statuses(index)
    forward, backward = _first_in_forward(index, statuses), first_in_backward(index)
    if forward is not None and backward is not None:
        steps = index.reference.steps[index.pairs.reference[[forward.pair, backward.pair]]]
        forward = forward if steps[0] <= steps[1] else None
    culprit = forward or backward
    if culprit is not None and culprit.kind not in ("input", "loss"):
        statuses[culprit.pair] = Status.DIVERGES
    return statuses, culprit


def _statuses(index: RowIndex) -> Column:
    differs = (index.output_states > State.AGREES) | index.one_crashed
    holds_one = np.isin(np.arange(len(differs)), index.pairs.parent[differs])
    inherits = differs & ((index.input_states > State.AGREES) | holds_one)
    cases = [inherits, differs, index.output_states == State.AGREES]
    return np.select(cases, [Status.INHERITS, Status.DIVERGES, Status.AGREES]).astype(np.uint8)


def _first_in_forward(index: RowIndex, statuses: Column) -> Culprit | None:
    """Marks the harmless differences that come before it."""
    differing = np.flatnonzero((statuses >= Status.INHERITS) & ~index.pairs.is_inner_op)
    for pair in differing[np.argsort(index.exits[differing])].tolist():
        if not is_harmless(index, pair):
            return _with_operator(index, statuses, origin_of(index, pair))
        statuses[pair] = Status.HARMLESS
    return None


def _with_operator(index: RowIndex, statuses: Column, culprit: Culprit) -> Culprit:
    """Operators only narrow down a module's divergence: many are too sensitive to judge."""
    children = index.children[culprit.pair]
    if culprit.kind == "input" or len(children) < 2:
        return culprit
    earlier = children if culprit.before == NONE else children[children < culprit.before]
    differing = earlier[index.pairs.is_inner_op[earlier] & (statuses[earlier] >= Status.INHERITS)]
    is_first = len(differing) and statuses[differing[0]] == Status.DIVERGES
    return culprit._replace(operator=int(differing[0])) if is_first else culprit
