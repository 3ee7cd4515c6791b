"""Lines up the calls that do not pair by path: by their order, structure, shapes and values."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracemodel.comparison.side import Side, summary_distance
from tracemodel.log.index import Column, number_each
from tracemodel.log.schema import NONE

_CLOSE = 0.03
"""Summaries nearer than this may be of the same tensor, even in half precision."""
_REACH = 24
"""How many calls out of order a counterpart is looked for."""
_ANCHOR_SCORE = 40.0


class _Likeness(NamedTuple):
    """How alike two calls are, with one cell for each possible pair."""

    score: Column
    """0 where they cannot be counterparts."""
    input_distance: Column
    output_distance: Column
    same_name: Column


class Aligner:
    def __init__(self, reference: Side, candidate: Side, scale: float) -> None:
        self._sides, self._scale = (reference, candidate), scale
        sites = [*reference.log.sites, *candidate.log.sites]
        self._types = self._by_call(number_each(site.type for site in sites))
        self._paths = self._by_call(number_each(site.path for site in sites))
        names = [site.path.rpartition(".")[2] for site in sites]
        # A position in a list is no name.
        self._names = self._by_call(
            number_each(place if name.isdigit() else name for place, name in enumerate(names))
        )
        self._is_listed = self._by_call(np.array([name.isdigit() for name in names]))
        self._translations = np.full(len(sites), NONE)
        # Some tools' dumps do not list weights.
        known = all(side.own_weights.any() for side in self._sides)
        self._weights = [side.index.subtree_sums(side.own_weights) * known for side in self._sides]

    def align(self, left: Column, right: Column, anchors: Column) -> Column:
        """For each call of `left`, its counterpart's position in `right`, or `NONE`.

        Both lists are in order of return. `anchors` is the part of the answer that is known.
        """
        partners = self._align_once(left, right, anchors)
        if (partners != NONE).any() and self._learn_names(left, right, partners):
            partners = self._align_once(left, right, anchors)
        return partners

    def _learn_names(self, left: Column, right: Column, partners: Column) -> bool:
        """Values tell that `q_proj` is `wq` until the runs part. From there on, only names can."""
        ours, theirs = left[partners != NONE], right[partners[partners != NONE]]
        distance = self._likeness(ours, theirs).output_distance
        both = [self._names[0][ours], self._names[1][theirs]]
        names, numbers = np.unique(both, axis=1, return_inverse=True)
        support = np.bincount(numbers.ravel(), _closeness(distance) * (distance < _CLOSE))
        # The best supported translation comes last, and stays.
        old, new = names[:, np.argsort(support)[np.count_nonzero(support == 0) :]]
        self._translations[old] = new
        return bool((old != new).any() and (distance > 1e-5).any())

    def _align_once(self, left: Column, right: Column, anchors: Column) -> Column:
        partners = anchors.copy()
        is_taken = np.isin(np.arange(len(right)), anchors)
        # Windows keep the cost linear. Each one settles its first half.
        width = 1024 if len(left) + len(right) < 16384 else 256
        row = column = 0
        while row < len(left) and column < len(right):
            rows, columns = slice(row, row + width), slice(column, column + width)
            known = np.where(anchors[rows] == NONE, -len(right) - 1, anchors[rows] - column)
            is_free = (anchors[rows] == NONE)[:, None] & ~is_taken[columns]
            steps = self._align_window(left[rows], right[columns], known, is_free, width == 256)
            is_last = row + width >= len(left) and column + width >= len(right)
            steps = [step for step in steps if is_last or max(step) < width // 2] or steps[:1]
            for down, across in steps:
                partners[row + down] = column + across
            down, across = steps[-1] if steps else (width // 2, width // 2)
            row, column = row + down + 1, column + across + 1
        return self._with_reordered(left, right, partners, anchors != NONE)

    def _align_window(
        self, left: Column, right: Column, known: Column, is_free: Column, hurry: bool
    ) -> list[tuple[int, int]]:
        if hurry and len(left) == len(right) and is_free.all() and self._run_alike(left, right):
            return [(place, place) for place in range(len(left))]
        scores = self._likeness(left[:, None], right[None, :]).score * is_free
        scores[known[:, None] == np.arange(len(right))] = _ANCHOR_SCORE
        return _best_path(scores)

    def _run_alike(self, left: Column, right: Column) -> bool:
        reference, candidate = self._sides
        weights = self._weights[0][left] == self._weights[1][right]
        leaves = reference.is_leaf[left] == candidate.is_leaf[right]
        return bool((weights & leaves & (self._likeness(left, right).score > 0)).all())

    def _with_reordered(
        self, left: Column, right: Column, partners: Column, is_fixed: Column
    ) -> Column:
        """Mend the pairs of calls that ran in another order, as `k, q` for `q, k`."""
        paired = np.flatnonzero(partners != NONE)
        if not len(paired):
            return partners
        current = self._likeness(left[paired], right[partners[paired]])
        errors = np.full(len(left), np.inf)
        errors[paired] = np.where(
            is_fixed[paired] | current.same_name, -np.inf, current.output_distance
        )
        holders = np.full(len(right), NONE)
        holders[partners[paired]] = paired
        options = self._nearby_options(left, right, partners, errors)
        for error, row, column in options:
            holder = holders[column]
            is_vacant = partners[row] == NONE and holder == NONE
            rival = min(errors[row], np.inf if holder == NONE else errors[holder])
            if is_vacant or error < min(_CLOSE, rival / 4):
                if partners[row] != NONE:
                    holders[partners[row]] = NONE
                if holder != NONE:
                    partners[holder], errors[holder] = NONE, np.inf
                partners[row], holders[column], errors[row] = column, row, error
        return partners

    def _nearby_options(
        self, left: Column, right: Column, partners: Column, errors: Column
    ) -> list[tuple[float, int, int]]:
        """Possible pairs with the same input: namesakes, then those with the nearest outputs."""
        has_namesake = (self._translations[self._names[0][left]] != NONE) & (errors >= 0)
        paired, doubtful = (
            np.flatnonzero(partners != NONE),
            np.flatnonzero((errors > 1e-5) | has_namesake),
        )
        options: list[tuple[float, int, int]] = []
        for rows in np.array_split(doubtful, len(doubtful) // 4096 + 1):
            expected = np.interp(rows, paired, partners[paired]).astype(np.int64)
            columns = np.clip(expected[:, None] + np.arange(-_REACH, _REACH + 1), 0, len(right) - 1)
            near = self._likeness(left[rows, None], right[columns])
            is_possible = (near.score > 0) & (near.input_distance < _CLOSE)
            is_possible &= self._weights[0][left[rows, None]] == self._weights[1][right[columns]]
            inputs = np.where(is_possible, near.input_distance, np.inf)
            down, across = np.nonzero(is_possible & (inputs <= 2 * inputs.min(1)[:, None]))
            ranks = np.where(near.same_name, -np.inf, near.output_distance)
            found = ranks[down, across], rows[down], columns[down, across]
            options += zip(*(part.tolist() for part in found), strict=True)
        return sorted(options)

    def _likeness(self, left: Column, right: Column) -> _Likeness:
        reference, candidate = self._sides
        _, inputs = self._distance(reference.main_inputs[left], candidate.main_inputs[right])
        same_size, outputs = self._distance(
            reference.main_outputs[left], candidate.main_outputs[right]
        )
        same_type, same_path, same_name = (
            ours[left] == theirs[right] for ours, theirs in (self._types, self._paths, self._names)
        )
        same_name |= self._translations[self._names[0][left]] == self._names[1][right]
        ours, theirs = self._weights[0][left], self._weights[1][right]
        same_weights = (ours == theirs) & (ours > 0)
        same_rank = reference.is_leaf[left] == candidate.is_leaf[right]
        same_effect = reference.passes_through[left] == candidate.passes_through[right]
        same_input = inputs < _CLOSE
        similar = np.minimum(ours, theirs) >= 0.8 * np.maximum(ours, theirs)
        possible = (
            (same_size & similar & same_effect & ((ours > 0) | same_rank | (outputs < _CLOSE)))
            | (same_size & same_input & (same_type | ((outputs < _CLOSE) & same_effect)))
            | (same_weights & same_rank & (same_type | ~reference.is_leaf[left]))
            | (same_type & (ours == theirs) & (same_input | same_path))
        ) & (~(reference.is_op[left] | candidate.is_op[right]) | same_type)
        structure = 2 * same_weights + same_size + same_rank + 1.5 * same_type
        # Layers with weights are the landmarks: wrappers and activations come and go.
        structure += 8 * (same_weights & same_rank & reference.is_leaf[left])
        structure += self._is_listed[0][left] & self._is_listed[1][right]
        score = structure + same_name + same_path + _closeness(inputs) + _closeness(outputs)
        return _Likeness(score * possible, inputs, outputs, same_name & same_size & same_type)

    def _distance(self, left: Column, right: Column) -> tuple[Column, Column]:
        """Whether the values may have the same size, and how far apart their summaries are."""
        reference, candidate = self._sides
        ours, theirs = reference.numels[left], candidate.numels[right]
        distance = np.nan_to_num(summary_distance(reference, candidate, left, right), nan=np.inf)
        may_match = is_same_size(ours, theirs, self._scale) | (ours == NONE) | (theirs == NONE)
        return may_match, np.where(ours == theirs, distance, np.inf)

    def _by_call(self, by_site: Column) -> tuple[Column, Column]:
        reference, candidate = self._sides
        return by_site[reference.sites], by_site[candidate.sites + len(reference.log.sites)]


def is_same_size(ours: Column, theirs: Column, scale: float) -> Column:
    same: Column = ours == theirs
    return same if scale == 1 else same | (np.rint(ours * scale) == theirs)


def _closeness(distance: Column) -> Column:
    """From 0 to 3, in quarters so that sums of scores are exact."""
    digits = -np.log10(np.clip(distance, 1e-4, 0.1)) - 1
    rounded: Column = np.round(digits * 4) / 4
    return rounded


def _best_path(scores: Column) -> list[tuple[int, int]]:
    """The pairs in order with the highest total score; of equal ones, the earliest."""
    height, width = scores.shape
    best = np.zeros((height + 1, width + 1))
    for row in reversed(range(height)):
        taken = np.maximum(best[row + 1, 1:] + scores[row], best[row + 1, :-1])
        best[row, :-1] = np.maximum.accumulate(taken[::-1])[::-1]
    steps, row, column = [], 0, 0
    while row < height and column < width and best[row, column] > 0:
        score = scores[row, column]
        if score > 0 and best[row, column] == score + best[row + 1, column + 1]:
            steps.append((row, column))
            row, column = row + 1, column + 1
            continue
        reach = np.flatnonzero(
            (scores[row, column:] > 0)
            & (scores[row, column:] + best[row + 1, column + 1 :] == best[row, column])
        )
        if len(reach) and (best[row + 1, column] < best[row, column] or reach[0] < _REACH):
            column += int(reach[0])
        else:
            row += 1
    return steps
