"""Whether two tensors agree, given the error that came before them."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from tracemodel.analysis.comparison import metrics
from tracemodel.analysis.comparison.matching import Basis, State
from tracemodel.analysis.comparison.sources import Sources
from tracemodel.analysis.comparison.tolerance import (
    PRINTED,
    SINGLE,
    Tolerance,
    allowed_error,
    allowed_stretch,
)
from tracemodel.log.rows import Role


class Case(NamedTuple):
    """A pair of tensors that needs judging."""

    pair: int
    role: int
    reference: int
    candidate: int
    roundoff: float
    """0 for integers, which must be equal."""
    angle_error: float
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


class Ruling(NamedTuple):
    state: State
    basis: Basis
    max_abs_error: float = math.nan
    relative_error: float = math.nan
    cosine: float = math.nan
    outside: float = math.nan
    tolerance: float = math.nan


class Court:
    def __init__(self, sources: Sources, tolerance: Tolerance | None) -> None:
        self._sources = sources
        self._given = tolerance
        self._carried = 0.0
        """The largest error accepted so far. Caches and residuals can bring any of it back."""

    def rule(self, case: Case) -> Ruling:
        allowed = allowed_error(self._carried, case.roundoff) if case.roundoff else 0.0
        allowed += case.angle_error if case.roundoff and case.role == Role.OUTPUT else 0
        if case.role == Role.GRAD and case.roundoff > SINGLE:
            # A share of about `roundoff` of each ReLU's gradients is switched on or off.
            allowed += 2 * math.sqrt(case.roundoff)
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

    def _by_summary(self, case: Case, allowed: float) -> Ruling:
        if not case.is_comparable:
            is_clash = self._sources.shapes_clash(case.reference, case.candidate)
            if is_clash and not (case.has_mask and case.role == Role.INPUT):
                return Ruling(State.DIFFERS, Basis.SHAPE)
            return Ruling(State.UNKNOWN, Basis.NONE)
        if case.is_faulty:
            return Ruling(State.DIFFERS, Basis.SUMMARY)
        if math.isnan(case.distance):
            return Ruling(State.UNKNOWN, Basis.NONE)
        if self._given is None:
            allowed *= 2 * _leeway(case)
        else:
            allowed = 2 * (self._given.rtol + self._given.atol / (case.size or math.inf))
        # The summaries are rounded too.
        allowed += max(PRINTED, 2 * case.roundoff) if case.is_printed else 1e-6
        agrees = case.distance <= allowed
        if self._given is None:
            agrees = (agrees or _is_noise(case, allowed)) and not case.is_suspect
        state = State.AGREES if agrees else State.DIFFERS
        return Ruling(state, Basis.SUMMARY, relative_error=case.distance, tolerance=allowed)

    def _by_elements(
        self, case: Case, allowed: float, left: Tensor, right: Tensor
    ) -> Ruling | None:
        if case.has_mask and left.is_floating_point() != right.is_floating_point():
            left, right = metrics.kept_by(left), metrics.kept_by(right)
            if left.numel() == right.numel() and (left != right.reshape(left.shape)).all():
                right = ~right
        rulings = []
        for both in metrics.arrangements(left, right):
            rulings.append(self._weigh(case, allowed, *both))
            if rulings[-1].state == State.AGREES:
                return rulings[-1]
        if not rulings or self._sources.shapes_clash(case.reference, case.candidate):
            return None
        ruling = min(rulings, key=lambda one: one.relative_error)
        is_shuffled = case.distance <= min(0.02, allowed_stretch(self._carried, case.roundoff))
        if is_shuffled and case.is_comparable and ruling.relative_error > 0.1:
            return ruling._replace(state=State.REORDERED)
        return self._unpadded(case, allowed, left, right) or ruling

    def _unpadded(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Ruling | None:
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

    def _weigh(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Ruling:
        allowed *= _leeway(case)
        size = 0.0 if case.has_mask or math.isnan(case.size) else case.size
        tolerance = self._given or Tolerance(allowed, allowed * size)
        skip_fills = case.has_mask and self._given is None
        found = metrics.measure(left, right, tolerance, skip_fills=skip_fills)
        if self._given is None:
            is_small = found.relative_error <= allowed or _is_noise(case, allowed)
            if not is_small and self._is_switched(case, allowed, found):
                is_small, allowed = True, found.relative_error
                self._carried = max(self._carried, allowed)
            is_stretched = abs(found.stretch) > allowed_stretch(self._carried, case.roundoff)
            is_stretched &= case.role != Role.GRAD
            agrees = is_small and not (is_stretched or found.non_finite_mismatches)
            agrees &= not (case.is_suspect and found.error_norm > 0)
        else:
            agrees, allowed = found.outside == 0, math.nan
        state = State.AGREES if agrees else State.DIFFERS
        numbers = found.max_abs_error, found.relative_error, found.cosine, found.outside
        return Ruling(state, Basis.FULL, *numbers, allowed)

    def _is_switched(self, case: Case, allowed: float, found: metrics.Difference) -> bool:
        """A ReLU's input that rounds across zero switches that element's gradient on or off."""
        are_few = found.outside <= max(allowed, 2.5 / max(case.numel, 64))
        return (
            case.role == Role.GRAD and self._carried > 0 and are_few and found.relative_error < 0.5
        )


def _leeway(case: Case) -> float:
    """A sum that happens to cancel keeps the error of its terms, not one of its own size."""
    is_sum = case.numel <= 16 or case.role == Role.GRAD
    if is_sum and case.size > 0 and case.source_size > 3 * case.size:
        return min(case.source_size / case.size / 3, 8.0)
    return 1.0


def _is_noise(case: Case, allowed: float) -> bool:
    """Whether both are zero but for rounding, as the gradient of a key's bias is."""
    is_sum = case.numel <= 16 or case.role == Role.GRAD
    return is_sum and case.size <= min(allowed, 0.1) * case.source_size
