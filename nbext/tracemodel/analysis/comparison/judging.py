"""Measures each pair of tensors, and holds its error against that which came before it."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tracemodel.analysis.comparison import metrics
from tracemodel.analysis.comparison.matching import METRICS, Basis, State
from tracemodel.analysis.comparison.pairing import Pairs
from tracemodel.analysis.comparison.side import Side, summary_distance
from tracemodel.analysis.comparison.sources import Sources
from tracemodel.analysis.comparison.tolerance import (
    PRINTED,
    SINGLE,
    Tolerance,
    allowed_error,
    allowed_stretch,
    epsilons_differ,
)
from tracemodel.analysis.subtrees import Numbers, mix
from tracemodel.log.progress import progress
from tracemodel.log.rows import NONE, SOME, Role

_RESULTS = ("state", "basis", *METRICS)
_BATCH = 4096


class _Case(NamedTuple):
    """A pair of tensors that needs judging."""

    pair: int
    role: int
    reference: int
    candidate: int
    roundoff: float
    """0 for integers, which must be equal."""
    size: float
    """The typical magnitude of an element."""
    source_size: float
    """That of what it was computed from."""
    numel: int
    distance: float
    """Between the summaries."""
    is_comparable: bool
    """Whether the summaries describe the same number of the same kind of things."""
    is_faulty: bool
    """Whether the summaries count different numbers of NaN or Inf."""
    is_printed: bool
    has_mask: bool
    is_suspect: bool
    """Whether it is the output of a norm whose epsilon differs."""
    is_carried: bool
    """Whether later calls inherit its error."""


class _Ruling(NamedTuple):
    state: State
    basis: Basis
    max_abs_error: float = math.nan
    relative_error: float = math.nan
    cosine: float = math.nan
    outside: float = math.nan
    tolerance: float = math.nan


def judge(
    reference: Side, candidate: Side, pairs: Pairs, rows: Numbers, tolerance: Tolerance | None
) -> None:
    """Fill in the rows. Two values that meet again, as an output and an input, are judged once."""
    left, right = _values(reference, rows["reference"]), _values(candidate, rows["candidate"])
    open_rows = np.flatnonzero(~_settle_at_sight(reference, candidate, rows, left, right))
    is_inner = (reference.is_op[pairs.reference] & (pairs.parent != NONE))[rows["pair"][open_rows]]
    keys = mix(left[open_rows], 2 * right[open_rows].astype(np.int64) + is_inner)
    _, first, repeats = np.unique(keys, return_index=True, return_inverse=True)
    chosen = np.sort(open_rows[first])
    roundoffs = _roundoffs(reference, candidate, pairs, rows)
    court = _Court(Sources(reference, candidate, pairs), tolerance)
    suspects = _suspects(reference, candidate, pairs)
    cases = (
        case
        for batch in np.array_split(chosen, len(chosen) // _BATCH + 1)
        for case in _cases(reference, candidate, pairs, rows[batch], roundoffs[batch], suspects)
    )
    results = rows[list(_RESULTS)]
    for row, case in zip(progress(chosen, len(chosen), "Comparing tensors"), cases, strict=True):
        results[row] = court.rule(case)
    for name in _RESULTS:
        rows[name][open_rows] = rows[name][open_rows[first][repeats]]


class _Court:
    def __init__(self, sources: Sources, tolerance: Tolerance | None) -> None:
        self._sources = sources
        self._given = tolerance
        self._carried = 0.0
        """The largest error accepted so far. Caches and residuals can bring any of it back."""

    def rule(self, case: _Case) -> _Ruling:
        allowed = allowed_error(self._carried, case.roundoff) if case.roundoff else 0.0
        ruling = self._by_summary(case, allowed)
        is_urgent = ruling.state == State.DIFFERS
        tensors = self._sources.tensors(case.reference, case.candidate, is_urgent=is_urgent)
        if tensors is not None:
            ruling = self._by_elements(case, allowed, *tensors) or ruling
        if ruling.state == State.AGREES and case.is_carried:
            # Summaries show only a part of the error.
            error = ruling.relative_error * (2 if ruling.basis == Basis.SUMMARY else 1)
            self._carried = max(self._carried, error if error <= allowed else 0)
        return ruling

    def _by_summary(self, case: _Case, allowed: float) -> _Ruling:
        if not case.is_comparable:
            is_clash = self._sources.shapes_clash(case.reference, case.candidate)
            if is_clash and not (case.has_mask and case.role == Role.INPUT):
                return _Ruling(State.DIFFERS, Basis.SHAPE)
            return _Ruling(State.UNKNOWN, Basis.NONE)
        if case.is_faulty:
            return _Ruling(State.DIFFERS, Basis.SUMMARY)
        if math.isnan(case.distance):
            return _Ruling(State.UNKNOWN, Basis.NONE)
        if self._given is None:
            allowed *= 2 * _leeway(case)
        else:
            allowed = 2 * (self._given.rtol + self._given.atol / (case.size or math.inf))
        # The summaries are rounded too.
        allowed += max(PRINTED, 2 * case.roundoff) if case.is_printed else 1e-6
        agrees = case.distance <= allowed and not (case.is_suspect and self._given is None)
        state = State.AGREES if agrees else State.DIFFERS
        return _Ruling(state, Basis.SUMMARY, relative_error=case.distance, tolerance=allowed)

    def _by_elements(
        self, case: _Case, allowed: float, left: Tensor, right: Tensor
    ) -> _Ruling | None:
        if case.has_mask and left.is_floating_point() != right.is_floating_point():
            left, right = metrics.kept_by(left), metrics.kept_by(right)
            if left.numel() == right.numel() and (left != right.reshape(left.shape)).all():
                right = ~right
        rulings = []
        for both in metrics.arrangements(left, right):
            rulings.append(self._weigh(case, allowed, *both))
            if rulings[-1].state == State.AGREES:
                return rulings[-1]
        if not rulings:
            return None
        ruling = min(rulings, key=lambda one: one.relative_error)
        is_shuffled = case.distance <= min(0.02, allowed_stretch(self._carried, case.roundoff))
        if is_shuffled and case.is_comparable and ruling.relative_error > 0.1:
            return ruling._replace(state=State.REORDERED)
        return self._unpadded(case, allowed, left, right) or ruling

    def _unpadded(self, case: _Case, allowed: float, left: Tensor, right: Tensor) -> _Ruling | None:
        """Attention implementations disagree on what a padded position gets, and none is wrong."""
        is_activation = case.role in (Role.INPUT, Role.OUTPUT) and case.roundoff > 0
        if self._given is not None or not is_activation or left.shape != right.shape:
            return None
        if (kept := self._sources.unpadded_positions(case.pair)) is None:
            return None
        ours, theirs = metrics.without_padding(left, kept), metrics.without_padding(right, kept)
        if ours is None or theirs is None:
            return None
        ruling = self._weigh(case, allowed, ours, theirs)
        return ruling._replace(basis=Basis.UNPADDED) if ruling.state == State.AGREES else None

    def _weigh(self, case: _Case, allowed: float, left: Tensor, right: Tensor) -> _Ruling:
        allowed *= _leeway(case)
        size = 0.0 if case.has_mask or math.isnan(case.size) else case.size
        tolerance = self._given or Tolerance(allowed, allowed * size)
        skip_fills = case.has_mask and self._given is None
        found = metrics.measure(left, right, tolerance, skip_fills=skip_fills)
        if self._given is None:
            is_small = found.relative_error <= allowed or _is_noise(case, allowed)
            is_stretched = abs(found.stretch) > allowed_stretch(self._carried, case.roundoff)
            is_stretched &= case.role != Role.GRAD
            agrees = is_small and not (is_stretched or found.non_finite_mismatches)
            agrees &= not (case.is_suspect and found.error_norm > 0)
        else:
            agrees, allowed = found.outside == 0, math.nan
        state = State.AGREES if agrees else State.DIFFERS
        numbers = found.max_abs_error, found.relative_error, found.cosine, found.outside
        return _Ruling(state, Basis.FULL, *numbers, allowed)


def _leeway(case: _Case) -> float:
    """A sum that happens to cancel keeps the error of its terms, not one of its own size."""
    is_sum = case.numel <= 16 or case.role == Role.GRAD
    if is_sum and case.size > 0 and case.source_size > 4 * case.size:
        return min(case.source_size / case.size / 4, 4.0)
    return 1.0


def _is_noise(case: _Case, allowed: float) -> bool:
    """Whether both are zero but for rounding, as the gradient of a key's bias is."""
    is_sum = case.numel <= 16 or case.role == Role.GRAD
    return is_sum and case.size <= min(allowed, 0.1) * case.source_size


def _values(side: Side, slots: Numbers) -> Numbers:
    return np.where(slots == NONE, NONE, side.values[slots])


def _settle_at_sight(
    reference: Side, candidate: Side, rows: Numbers, left: Numbers, right: Numbers
) -> Numbers:
    """Rule on the rows that need no reading, and mark them."""
    dtypes = [side.by_signature(lambda one: hash(one.dtype), 0) for side in (reference, candidate)]
    same_size = reference.numels[left] == candidate.numels[right]
    is_equal = reference.fingerprints[left] == candidate.fingerprints[right]
    is_equal &= (reference.fingerprints[left] != 0) & (dtypes[0][left] == dtypes[1][right])
    is_equal &= same_size & ~reference.is_sharded[left] & ~candidate.is_sharded[right]
    for name, cell in zip(_RESULTS, (State.AGREES, Basis.FINGERPRINT, 0, 0, 1, 0), strict=False):
        rows[name][is_equal] = cell
    is_missing = (left == NONE) | (right == NONE)
    is_zero = np.fmax(reference.peaks[left], candidate.peaks[right]) == 0
    rows["state"][is_missing & ~is_zero] = State.DIFFERS
    is_unread = (reference.counts("note")[left] != NONE) | (candidate.counts("note")[right] != NONE)
    is_unread &= np.isnan(reference.sizes[left]) | np.isnan(candidate.sizes[right])
    settled: Numbers = is_equal | is_missing | (is_unread & same_size)
    return settled


def _roundoffs(reference: Side, candidate: Side, pairs: Pairs, rows: Numbers) -> Numbers:
    """By row: the coarsest precision so far, which a cast back to float32 does not undo."""
    by_pair = np.maximum(reference.roundoffs[pairs.reference], candidate.roundoffs[pairs.candidate])
    # Code outside torch often computes in float32 whatever it is given.
    is_torch = np.array([one.qualified_name.startswith("torch.") for one in reference.log.sites])
    is_pure = pairs.same_code & (is_torch[reference.sites[pairs.reference]] > 0)
    floors = np.where(is_pure, 0, SINGLE)[rows["pair"]]
    roundoffs: Numbers = np.maximum(np.maximum.accumulate(by_pair[rows["pair"]]), floors)
    return roundoffs


def _suspects(reference: Side, candidate: Side, pairs: Pairs) -> Numbers:
    """By pair: whether the epsilons differ, which can move an output less than rounding does."""
    ours, theirs = reference.sites[pairs.reference], candidate.sites[pairs.candidate]
    _, first, repeats = np.unique(mix(ours, theirs), return_index=True, return_inverse=True)
    differ = [
        epsilons_differ(reference.log.sites[left].attributes, candidate.log.sites[right].attributes)
        for left, right in zip(ours[first].tolist(), theirs[first].tolist(), strict=True)
    ]
    suspects: Numbers = np.array(differ, bool)[repeats] & reference.is_leaf[pairs.reference]
    return suspects


def _cases(
    reference: Side,
    candidate: Side,
    pairs: Pairs,
    rows: Numbers,
    roundoffs: Numbers,
    suspects: Numbers,
) -> list[_Case]:
    left, right = reference.values[rows["reference"]], candidate.values[rows["candidate"]]
    calls, roles = pairs.reference[rows["pair"]], rows["role"]
    has_mask = reference.is_mask[left] | candidate.is_mask[right]
    is_float = reference.is_float[left], candidate.is_float[right]
    is_comparable = (reference.numels[left] == candidate.numels[right]) & ~(
        has_mask & (is_float[0] | is_float[1])
    )
    is_inner = reference.is_op[calls] & (pairs.parent[rows["pair"]] != NONE)
    columns = (
        *(rows[name] for name in ("pair", "role", "reference", "candidate")),
        np.where(is_float[0] | is_float[1], roundoffs, 0),
        np.fmax(reference.sizes[left], candidate.sizes[right]),
        reference.source_sizes(rows["reference"]),
        reference.numels[left],
        summary_distance(reference, candidate, left, right),
        is_comparable,
        _count_differs(reference.faults[:, left], candidate.faults[:, right]).any(0),
        (reference.fingerprints[left] == 0) | (candidate.fingerprints[right] == 0),
        has_mask,
        suspects[rows["pair"]] & (roles == Role.OUTPUT) & (roundoffs <= SINGLE),
        ~is_inner & (roles != Role.PARAMETER) & (roles != Role.BUFFER),
    )
    return list(map(_Case._make, zip(*(column.tolist() for column in columns), strict=True)))


def _count_differs(ours: Numbers, theirs: Numbers) -> Numbers:
    is_vague = (ours == SOME) | (theirs == SOME)
    differs = np.where(is_vague, (ours > 0) != (theirs > 0), ours != theirs)
    known: Numbers = differs & (ours != NONE) & (theirs != NONE)
    return known
