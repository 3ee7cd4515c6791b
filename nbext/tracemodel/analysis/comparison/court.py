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
    most_carried,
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
    bulk_distance: float
    """The same without min and max, which single elements decide."""
    peak: float
    is_comparable: bool
    """Whether the summaries describe the same number of the same kind of things."""
    is_faulty: bool
    """Whether the summaries count different numbers of NaN or Inf, or prove a difference."""
    is_printed: bool
    has_mask: bool
    suspected_effect: float
    """The error that a known difference of the calls predicts, such as their epsilons'."""
    is_original: bool
    """Whether it is a parameter that one class has before any training, and so only cast."""
    may_swap: bool
    """Whether it is the input of two models that may order batch and sequence differently."""
    may_center: bool
    """Whether it is the output of a norm."""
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
        self._depth = 0
        """How many tensors have added to it."""
        self._excused = 0.0
        """The largest accepted error that has a known cause besides depth."""
        self._is_swapped = False
        self._altered: set[int] = set()
        """The pairs with a parameter that differs by more than a cast."""

    def rule(self, case: Case) -> Ruling:
        excuse = _excuse(case)
        ruling = self._rule(case, excuse)
        if ruling.state > State.AGREES and case.may_center and self._given is None:
            gain = self._sources.centering_gain(case.pair)
            if gain > 4:
                excuse += min(2 * gain * max(self._carried, case.roundoff), 0.3)
                ruling = self._rule(case, excuse)
        if ruling.state == State.AGREES and case.is_carried:
            self._carry(case, ruling, excuse)
        # Half precision can flush tiny weights to zero.
        elif ruling.state > State.AGREES and case.is_original and case.size > 1e-3:
            self._altered.add(case.pair)
        return ruling

    def _rule(self, case: Case, excuse: float) -> Ruling:
        allowed = self._allowed(case) + excuse
        ruling = self._by_summary(case, allowed, excuse)
        is_urgent = ruling.state == State.DIFFERS
        tensors = self._sources.tensors(case.reference, case.candidate, is_urgent=is_urgent)
        return ruling if tensors is None else self._by_elements(case, allowed, *tensors) or ruling

    def _allowed(self, case: Case) -> float:
        if case.is_original and case.roundoff > SINGLE:
            return 2 * case.roundoff
        return allowed_error(self._carried, case.roundoff) if case.roundoff else 0.0

    def _carry(self, case: Case, ruling: Ruling, excuse: float) -> None:
        """Small faults must not raise the tolerance, step by step, until it admits large ones."""
        # Summaries show only a part of the error.
        error = ruling.relative_error * (2 if ruling.basis == Basis.SUMMARY else 1)
        if 0 < error <= self._allowed(case) + excuse:
            self._depth += 1
            self._excused = max(self._excused, min(error, 2 * excuse))
            ceiling = most_carried(self._depth, case.roundoff) + self._excused
            self._carried = max(self._carried, min(error, ceiling))

    def _is_suspect(self, case: Case) -> bool:
        """Whether a known difference, and not rounding, is to blame for any error at all."""
        effect = math.inf if case.pair in self._altered else case.suspected_effect
        if case.role != Role.OUTPUT or not effect:
            return False
        if case.roundoff > SINGLE:
            return effect > case.roundoff or not self._depth
        # Here the tolerance is fine enough for all but an epsilon.
        return SINGLE / 1000 < effect < math.inf

    def _by_summary(self, case: Case, allowed: float, excuse: float) -> Ruling:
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
            agrees &= not case.bulk_distance > self._allowed_in_bulk(case, allowed, excuse)
            agrees = (agrees or _is_noise(case, allowed)) and not self._is_suspect(case)
        state = State.AGREES if agrees else State.DIFFERS
        return Ruling(state, Basis.SUMMARY, relative_error=case.distance, tolerance=allowed)

    def _allowed_in_bulk(self, case: Case, allowed: float, excuse: float) -> float:
        """Rounding averages out of a mean or a norm, unless a few elements make up most of it."""
        if case.roundoff <= SINGLE or case.is_printed or not case.size > 0:
            return allowed
        weight_of_peak = case.peak / case.size / math.sqrt(case.numel)
        drift = allowed_stretch(self._carried, case.roundoff) / 2 + excuse / 2
        return drift * _leeway(case) + allowed * weight_of_peak / 2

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
        if swapped := self._swapped(case, allowed, left, right):
            rulings.append(swapped)
        ruling = min(rulings, key=lambda one: (one.state, one.relative_error))
        if ruling.state == State.AGREES:
            return ruling
        is_shuffled = case.distance <= min(0.02, allowed_stretch(self._carried, case.roundoff))
        if is_shuffled and case.is_comparable and ruling.relative_error > 0.1:
            return ruling._replace(state=State.REORDERED)
        return self._unpadded(case, allowed, left, right) or ruling

    def _swapped(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Ruling | None:
        """If batch and sequence are equally long, only the inputs tell that their order differs."""
        is_square = left.shape == right.shape and left.ndim > 1 and len(left) == left.shape[1]
        is_sequence = left.ndim > 2 or not left.is_floating_point()
        if not (is_square and is_sequence and (case.may_swap or self._is_swapped)):
            return None
        ruling = self._weigh(case, allowed, left, right.transpose(0, 1))
        self._is_swapped |= ruling.state == State.AGREES
        return ruling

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
            is_noise = _is_noise(case, allowed)
            is_sound = not (
                found.non_finite_mismatches or self._is_stretched(case, found, is_noise)
            )
            agrees = is_sound and (found.relative_error <= allowed or is_noise)
            if is_sound and not agrees and self._is_switched(case, allowed, found):
                agrees, allowed = True, found.relative_error
                self._carried = max(self._carried, allowed)
                self._excused = max(self._excused, allowed)
            agrees &= not (found.error_norm > 0 and self._is_suspect(case))
        else:
            agrees, allowed = found.outside == 0, math.nan
        state = State.AGREES if agrees else State.DIFFERS
        numbers = found.max_abs_error, found.relative_error, found.cosine, found.outside
        return Ruling(state, Basis.FULL, *numbers, allowed)

    def _is_stretched(self, case: Case, found: metrics.Difference, is_noise: bool) -> bool:
        limit = allowed_stretch(self._carried, case.roundoff)
        if case.role != Role.GRAD:
            return abs(found.stretch) > limit
        # A switched unit can stretch a gradient about as far as it turns it.
        limit = limit * _leeway(case) + math.sqrt(1 - found.cosine**2)
        return abs(found.stretch) > limit + 64 * SINGLE and not is_noise

    def _is_switched(self, case: Case, allowed: float, found: metrics.Difference) -> bool:
        """A ReLU's input that rounds across zero switches that element's gradient on or off."""
        if case.role != Role.GRAD or not self._carried or found.relative_error >= 0.5:
            return False
        are_few = found.outside <= max(allowed / 2, 2.5 / max(case.numel, 64))
        return are_few and found.inside_norm <= allowed * found.reference_norm


def _excuse(case: Case) -> float:
    """The error that this kind of tensor may have on top of what any call adds."""
    if case.role == Role.GRAD and case.roundoff > SINGLE:
        # A share of about `roundoff` of each ReLU's gradients is switched on or off.
        return 2 * math.sqrt(case.roundoff)
    return case.angle_error if case.roundoff and case.role == Role.OUTPUT else 0.0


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
