"""Whether two tensors agree, given the error that came before them."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from tracemodel.analysis.comparison import metrics
from tracemodel.analysis.comparison.checking.cases import Case
from tracemodel.analysis.comparison.checking.reading import Reader
from tracemodel.analysis.comparison.rows import Basis, State
from tracemodel.analysis.comparison.tolerance import (
    PRINTED,
    SINGLE,
    Tolerance,
    allowed_error,
    allowed_stretch,
    most_carried,
)
from tracemodel.log.rows import Role


class Result(NamedTuple):
    state: State
    basis: Basis
    max_abs_error: float = math.nan
    relative_error: float = math.nan
    cosine: float = math.nan
    outside: float = math.nan
    tolerance: float = math.nan


class Checker:
    """It takes the rows in the order in which they arose, as each adds to the error so far."""

    def __init__(self, reader: Reader, tolerance: Tolerance | None) -> None:
        self._reader = reader
        self._given = tolerance
        self._carried = 0.0
        """The largest error accepted so far. Caches and residuals can bring any of it back."""
        self._depth = 0
        """How many tensors have added to it."""
        self._explained = 0.0
        """The largest accepted error that has a known cause besides depth."""
        self._is_swapped = False
        self._altered: set[int] = set()
        """The pairs with a parameter that differs by more than a cast."""

    def check(self, case: Case) -> Result:
        extra = _extra_error(case)
        result = self._check(case, extra)
        if result.state > State.AGREES and case.may_center and self._given is None:
            gain = self._reader.centering_gain(case.pair)
            if gain > 4:
                extra += min(2 * gain * max(self._carried, case.roundoff), 0.3)
                result = self._check(case, extra)
        if result.state == State.AGREES and case.is_carried:
            self._carry(case, result, extra)
        # Half precision can flush tiny weights to zero.
        elif result.state > State.AGREES and case.is_original and case.size > 1e-3:
            self._altered.add(case.pair)
        return result

    def _check(self, case: Case, extra: float) -> Result:
        allowed = self._allowed(case) + extra
        result = self._by_summary(case, allowed, extra)
        is_urgent = result.state == State.DIFFERS
        tensors = self._reader.tensors(case.reference, case.candidate, is_urgent=is_urgent)
        return result if tensors is None else self._by_elements(case, allowed, *tensors) or result

    def _allowed(self, case: Case) -> float:
        if case.is_original and case.roundoff > SINGLE:
            return 2 * case.roundoff
        return allowed_error(self._carried, case.roundoff) if case.roundoff else 0.0

    def _carry(self, case: Case, result: Result, extra: float) -> None:
        """Small faults must not raise the tolerance, step by step, until it admits large ones."""
        # Summaries show only a part of the error.
        error = result.relative_error * (2 if result.basis == Basis.SUMMARY else 1)
        if 0 < error <= self._allowed(case) + extra:
            self._depth += 1
            self._explained = max(self._explained, min(error, 2 * extra))
            ceiling = most_carried(self._depth, case.roundoff) + self._explained
            self._carried = max(self._carried, min(error, ceiling))

    def _has_known_change(self, case: Case) -> bool:
        """Whether a known difference, and not rounding, is to blame for any error at all."""
        effect = math.inf if case.pair in self._altered else case.predicted_error
        if case.role != Role.OUTPUT or not effect:
            return False
        if case.roundoff > SINGLE:
            return effect > case.roundoff or not self._depth
        # Here the tolerance is fine enough for all but an epsilon.
        return SINGLE / 1000 < effect < math.inf

    def _by_summary(self, case: Case, allowed: float, extra: float) -> Result:
        if not case.is_comparable:
            is_clash = self._reader.shapes_clash(case.reference, case.candidate)
            if is_clash and not (case.has_mask and case.role == Role.INPUT):
                return Result(State.DIFFERS, Basis.SHAPE)
            return Result(State.UNKNOWN, Basis.NONE)
        if case.must_differ:
            return Result(State.DIFFERS, Basis.SUMMARY)
        if math.isnan(case.distance):
            return Result(State.UNKNOWN, Basis.NONE)
        if self._given is None:
            allowed *= 2 * _cancellation(case)
        else:
            allowed = 2 * (self._given.rtol + self._given.atol / (case.size or math.inf))
        # The summaries are rounded too.
        allowed += max(PRINTED, 2 * case.roundoff) if case.is_printed else 1e-6
        agrees = case.distance <= allowed
        if self._given is None:
            agrees &= not case.bulk_distance > self._allowed_in_bulk(case, allowed, extra)
            agrees = (agrees or _is_noise(case, allowed)) and not self._has_known_change(case)
        state = State.AGREES if agrees else State.DIFFERS
        return Result(state, Basis.SUMMARY, relative_error=case.distance, tolerance=allowed)

    def _allowed_in_bulk(self, case: Case, allowed: float, extra: float) -> float:
        """Rounding averages out of a mean or a norm, unless a few elements make up most of it."""
        if case.roundoff <= SINGLE or case.is_printed or not case.size > 0:
            return allowed
        weight_of_peak = case.peak / case.size / math.sqrt(case.numel)
        drift = allowed_stretch(self._carried, case.roundoff) / 2 + extra / 2
        return drift * _cancellation(case) + allowed * weight_of_peak / 2

    def _by_elements(
        self, case: Case, allowed: float, left: Tensor, right: Tensor
    ) -> Result | None:
        if case.has_mask and left.is_floating_point() != right.is_floating_point():
            left, right = metrics.kept_by(left), metrics.kept_by(right)
            if left.numel() == right.numel() and (left != right.reshape(left.shape)).all():
                right = ~right
        results = []
        for both in metrics.arrangements(left, right):
            results.append(self._measure(case, allowed, *both))
            if results[-1].state == State.AGREES:
                return results[-1]
        if not results or self._reader.shapes_clash(case.reference, case.candidate):
            return None
        if swapped := self._swapped(case, allowed, left, right):
            results.append(swapped)
        result = min(results, key=lambda one: (one.state, one.relative_error))
        if result.state == State.AGREES:
            return result
        is_shuffled = case.distance <= min(0.02, allowed_stretch(self._carried, case.roundoff))
        if is_shuffled and case.is_comparable and result.relative_error > 0.1:
            return result._replace(state=State.REORDERED)
        return self._unpadded(case, allowed, left, right) or result

    def _swapped(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Result | None:
        """If batch and sequence are equally long, only the inputs tell that their order differs."""
        is_square = left.shape == right.shape and left.ndim > 1 and len(left) == left.shape[1]
        is_sequence = left.ndim > 2 or not left.is_floating_point()
        if not (is_square and is_sequence and (case.may_swap or self._is_swapped)):
            return None
        result = self._measure(case, allowed, left, right.transpose(0, 1))
        self._is_swapped |= result.state == State.AGREES
        return result

    def _unpadded(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Result | None:
        """Attention implementations disagree on what a padded position gets, and none is wrong."""
        is_activation = case.role in (Role.INPUT, Role.OUTPUT) and case.roundoff > 0
        if self._given is not None or not is_activation or left.shape != right.shape:
            return None
        if (kept := self._reader.unpadded_positions(case.pair)) is None:
            return None
        ours, theirs = metrics.without_padding(left, kept), metrics.without_padding(right, kept)
        if ours is None or theirs is None:
            return None
        result = self._measure(case, allowed, ours, theirs)
        return result._replace(basis=Basis.UNPADDED) if result.state == State.AGREES else None

    def _measure(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Result:
        allowed *= _cancellation(case)
        size = 0.0 if case.has_mask or math.isnan(case.size) else case.size
        tolerance = self._given or Tolerance(allowed, allowed * size)
        skip_fills = case.has_mask and self._given is None
        found = metrics.measure(left, right, tolerance, skip_fills=skip_fills)
        if self._given is None:
            agrees, allowed = self._is_rounding(case, allowed, found)
        else:
            agrees, allowed = found.outside == 0, math.nan
        state = State.AGREES if agrees else State.DIFFERS
        numbers = found.max_abs_error, found.relative_error, found.cosine, found.outside
        return Result(state, Basis.FULL, *numbers, allowed)

    def _is_rounding(
        self, case: Case, allowed: float, found: metrics.Difference
    ) -> tuple[bool, float]:
        """Also gives the error that is allowed, which a switched ReLU raises from here on."""
        is_noise = _is_noise(case, allowed)
        if found.non_finite_mismatches or self._is_stretched(case, found, is_noise):
            return False, allowed
        agrees = found.relative_error <= allowed or is_noise
        if not agrees and self._is_switched(case, allowed, found):
            agrees, allowed = True, found.relative_error
            self._carried = max(self._carried, allowed)
            self._explained = max(self._explained, allowed)
        return agrees and not (found.error_norm > 0 and self._has_known_change(case)), allowed

    def _is_stretched(self, case: Case, found: metrics.Difference, is_noise: bool) -> bool:
        limit = allowed_stretch(self._carried, case.roundoff)
        if case.role != Role.GRAD:
            return abs(found.stretch) > limit
        # A switched unit can stretch a gradient about as far as it turns it.
        limit = limit * _cancellation(case) + math.sqrt(1 - found.cosine**2)
        return abs(found.stretch) > limit + 64 * SINGLE and not is_noise

    def _is_switched(self, case: Case, allowed: float, found: metrics.Difference) -> bool:
        """A ReLU's input that rounds across zero switches that element's gradient on or off."""
        if case.role != Role.GRAD or not self._carried or found.relative_error >= 0.5:
            return False
        are_few = found.outside <= max(allowed / 2, 2.5 / max(case.numel, 64))
        return are_few and found.inside_norm <= allowed * found.reference_norm


def _extra_error(case: Case) -> float:
    """The error that this kind of tensor may have on top of what any call adds."""
    if case.role == Role.GRAD and case.roundoff > SINGLE:
        # A share of about `roundoff` of each ReLU's gradients is switched on or off.
        return 2 * math.sqrt(case.roundoff)
    return case.angle_error if case.roundoff and case.role == Role.OUTPUT else 0.0


def _cancellation(case: Case) -> float:
    """A sum that happens to cancel keeps the error of its terms, not one of its own size."""
    if _may_be_sum(case) and case.size > 0 and case.source_size > 3 * case.size:
        return min(case.source_size / case.size / 3, 8.0)
    return 1.0


def _is_noise(case: Case, allowed: float) -> bool:
    """Whether both are zero but for rounding, as the gradient of a key's bias is."""
    return _may_be_sum(case) and case.size <= min(allowed, 0.1) * case.source_size


def _may_be_sum(case: Case) -> bool:
    return case.numel <= 16 or case.role == Role.GRAD
