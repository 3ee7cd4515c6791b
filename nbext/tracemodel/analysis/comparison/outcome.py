"""Everything that a comparison found."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tracemodel.analysis.columns import Column
from tracemodel.analysis.comparison.checking.every_row import check_rows
from tracemodel.analysis.comparison.locating.culprit import locate
from tracemodel.analysis.comparison.locating.index import RowIndex
from tracemodel.analysis.comparison.pairing.calls import pair_calls
from tracemodel.analysis.comparison.pairing.passes import pair_passes
from tracemodel.analysis.comparison.pairing.renaming import Rename, renamed_paths
from tracemodel.analysis.comparison.pairing.tensors import match_tensors
from tracemodel.analysis.comparison.rows import Culprit, Pairs, Status
from tracemodel.analysis.comparison.side import Side
from tracemodel.analysis.comparison.tolerance import Tolerance


@dataclass(frozen=True)
class Outcome:
    reference: Side
    candidate: Side
    pairs: Pairs
    statuses: Column
    """By pair: a `Status`."""
    errors: Column
    """By pair: the largest relative error of an output; NaN if none was compared."""
    rows: Column
    """A `ROW` for each pair of tensors, in the order in which they arose."""
    culprit: Culprit | None
    steps: tuple[int, int]
    """How many steps each side ran."""
    tolerance: Tolerance | None
    """The one that the user gave."""

    def sides(self) -> tuple[tuple[Side, Column], tuple[Side, Column]]:
        """The reference and the candidate, each with its call in every pair."""
        return (self.reference, self.pairs.reference), (self.candidate, self.pairs.candidate)

    def unpaired(self) -> list[Column]:
        """Each side's calls without a counterpart. Operators count only if both have some."""
        has_operators = self.reference.is_op.any() and self.candidate.is_op.any()
        found = []
        for side, calls in self.sides():
            is_unpaired = ~side.is_op | has_operators
            is_unpaired[calls] = False
            found.append(np.flatnonzero(is_unpaired))
        return found

    def coverage(self) -> list[tuple[int, int]]:
        """For each side: how many layers of the paired steps were compared, and of how many."""
        is_compared = self.statuses != Status.UNCOMPARED
        return [_coverage(side, calls, calls[is_compared]) for side, calls in self.sides()]


def compare_sides(
    reference: Side, candidate: Side, tolerance: Tolerance | None, rename: Rename | None
) -> Outcome:
    renamed = renamed_paths(rename, reference.log, candidate.log)
    passes = pair_passes(reference, candidate)
    pairs = pair_calls(reference, candidate, passes, renamed)
    rows = match_tensors(reference, candidate, pairs)
    check_rows(reference, candidate, pairs, rows, tolerance)
    index = RowIndex(reference, candidate, pairs, rows)
    statuses, culprit = locate(index)
    return Outcome(
        reference, candidate, pairs, statuses, index.errors, rows, culprit, passes.steps, tolerance
    )


def _coverage(side: Side, paired: Column, compared: Column) -> tuple[int, int]:
    is_layer = side.is_leaf & (~side.is_op | side.is_op.all())
    if (is_layer & (side.own_weights > 0)).any():
        is_layer &= side.own_weights > 0
    if len(paired):
        is_layer &= np.isin(side.steps, side.steps[paired])
    is_compared = np.isin(np.arange(len(side.sites)), compared)
    # A block that was compared vouches for its layers. Most of a model is too coarse for that.
    blocks = np.flatnonzero(is_compared & (side.subtree_sums(is_layer * 2) <= is_layer.sum()))
    nesting = np.zeros(2 * len(side.sites), np.int32)
    nesting[side.enters[blocks]], nesting[side.exits[blocks]] = 1, -1
    is_compared |= np.cumsum(nesting)[side.enters] > 0
    # A cell that is called once for each position is still one layer.
    layers = np.arange(len(side.sites)) if side.is_op.all() else side.sites
    return len(np.unique(layers[is_layer & is_compared])), len(np.unique(layers[is_layer]))
