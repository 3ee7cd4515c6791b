"""Whether paired tensors agree.

The `Checker` judges each `Case` by its summaries, and by its elements if the `Reader` can get them.
"""

from __future__ import annotations

import math

import numpy as np
from torch import Tensor

from tracemodel.comparison import metrics
from tracemodel.comparison.cases import (
    Case,
    cases_of,
    first_alike,
    predicted_errors,
    settle_without_reading,
)
from tracemodel.comparison.metrics import PRINTED, SINGLE, TF32, Tolerance
from tracemodel.comparison.rows import Basis, Outcome, Result, State
from tracemodel.comparison.side import Side
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import count, number, progress

_WORK = 2e9
"""Each recomputation may cost a whole pass. Together they touch about this many elements."""
_MOST_RECOMPUTED = 256
_RESERVE = 8
"""Further recomputations, for tensors whose summaries differ."""
_MOST_FROM_UPDATE = 0.05
_EXACT = Tolerance(0, 0)
_MOVED_NON_FINITE = "the two do not have the same NaN and Inf in the same places"
_NOISE = "both are zero but for rounding"
_SWITCHED = "the error is in a few elements, as where rounding switches a ReLU or a maximum"


def check_rows(outcome: Outcome) -> None:
    rows = outcome.rows
    open_rows = np.flatnonzero(~settle_without_reading(outcome))
    if not len(open_rows):
        return
    predicted = predicted_errors(outcome)
    originals = first_alike(outcome, rows[open_rows], predicted)
    chosen = open_rows[originals == np.arange(len(open_rows))]
    checker, results = Checker(outcome), rows[list(Result._fields[:-1])]
    shown = progress(chosen, len(chosen), "Comparing tensors")
    for row, case in zip(shown, cases_of(outcome, chosen, predicted), strict=True):
        result = checker.check(case)
        results[row] = result[:-1]
        rows["reason"][row] = outcome.reasons.add(result.reason)
    for name in Result._fields:
        rows[name][open_rows] = rows[name][open_rows[originals]]


class Checker:
    """Checks the rows in the order in which they arose, since each adds to the error so far."""

    def __init__(self, outcome: Outcome) -> None:
        self._outcome, self._reader, self._given = outcome, Reader(outcome), outcome.tolerance
        self._carried = 0.0
        """The largest error accepted so far. Caches and residuals can bring any of it back."""
        self._depth = 0
        """How many tensors have added to it."""
        self._elements = 0
        """How many elements those have."""
        self._explained = 0.0
        """The largest accepted error that has a known cause besides depth."""
        self._before_backward: tuple[float, float] | None = None
        self._is_swapped = False
        self._altered: set[int] = set()
        """The pairs with a parameter that differs by more than a cast."""
        self._may_hide_tf32 = False
        """Whether a product that may have been in TF32 was not seen to be more exact."""

    def check(self, case: Case) -> Result:
        if case.role == Role.GRAD:
            self._before_backward = self._before_backward or (self._carried, self._explained)
        elif self._before_backward:
            # An update passes on only a small part of the error that a switch made in a gradient.
            carried, explained = (max(error, _MOST_FROM_UPDATE) for error in self._before_backward)
            self._carried, self._explained = (
                min(self._carried, carried),
                min(self._explained, explained),
            )
            self._before_backward = None
        return self._check_for_tf32(case)

    def _check_for_tf32(self, case: Case) -> Result:
        if not (case.follows_tf32 and 0 < case.roundoff < TF32 and self._given is None):
            return self._check_and_carry(case)
        coarse = case._replace(roundoff=TF32)
        if self._outcome.needed_tf32:
            return self._check_and_carry(coarse)
        # A GPU that may use TF32 often does not, and then the finer tolerance still holds.
        result = self._check_and_carry(case)
        if result.state > State.AGREES and (case.may_be_tf32 or self._may_hide_tf32):
            excused = self._check_and_carry(coarse)
            self._outcome.needed_tf32 = excused.state == State.AGREES
            result = (
                excused._replace(reason="TF32 explains the error")
                if self._outcome.needed_tf32
                else excused
            )
        is_seen = result.state == State.AGREES and result.basis != Basis.SUMMARY
        self._may_hide_tf32 |= case.may_be_tf32 and not is_seen
        return result

    def _check_and_carry(self, case: Case) -> Result:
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
        tensors = self._reader.tensors(
            case.reference, case.candidate, is_urgent=is_urgent, is_result=case.is_result
        )
        return result if tensors is None else self._by_elements(case, allowed, *tensors) or result

    def _allowed(self, case: Case) -> float:
        if case.is_original and case.roundoff > SINGLE:
            return 2 * case.roundoff
        return metrics.allowed_error(self._carried, case.roundoff) if case.roundoff else 0.0

    def _carry(self, case: Case, result: Result, extra: float) -> None:
        """Small faults must not raise the tolerance, step by step, until it admits large ones."""
        # Summaries show only a part of the error.
        error = result.relative_error * (2 if result.basis == Basis.SUMMARY else 1)
        if 0 < error <= self._allowed(case) + extra:
            self._depth += 1
            self._elements += case.numel
            self._explained = max(self._explained, min(error, 2 * extra))
            ceiling = metrics.most_carried(self._depth, case.roundoff) + self._explained
            self._carried = max(self._carried, min(error, ceiling))

    def _known_change(self, case: Case) -> str:
        """Why a known difference, and not rounding, is to blame for any error at all."""
        effect = math.inf if case.pair in self._altered else case.predicted_error
        if case.role != Role.OUTPUT or not effect:
            return ""
        if case.roundoff > SINGLE:
            is_to_blame = effect > case.roundoff or not self._depth
        else:
            # Here the tolerance is fine enough for all but an epsilon.
            is_to_blame = SINGLE / 1000 < effect < math.inf
        cause = "epsilon" if effect < math.inf else "parameter or factor"
        return (
            f"the calls that made it have another {cause}, so it is no mere rounding" * is_to_blame
        )

    def _by_summary(self, case: Case, allowed: float, extra: float) -> Result:
        if not case.is_comparable:
            is_clash = self._reader.shapes_clash(case.reference, case.candidate)
            if is_clash and not (case.has_mask and case.role == Role.INPUT):
                return Result(State.DIFFERS, Basis.SHAPE)
            return Result(State.UNKNOWN, Basis.NONE)
        if case.counts_differ:
            return Result(State.DIFFERS, Basis.SUMMARY, reason=_MOVED_NON_FINITE)
        if case.bits_differ and not case.may_swap:
            return Result(State.DIFFERS, Basis.SUMMARY, reason="the fingerprints differ")
        if math.isnan(case.distance):
            return Result(State.UNKNOWN, Basis.NONE)
        if self._given is None or not case.roundoff:
            allowed *= 2 * _cancellation(case)
        else:
            allowed = 2 * (self._given.rtol + self._given.atol / (case.size or math.inf))
        # The summaries are rounded too.
        allowed += max(PRINTED, 2 * case.roundoff) if case.is_printed else 1e-6
        agrees, reason = case.distance <= allowed, ""
        if self._given is None:
            if agrees and case.bulk_distance > (
                limit := self._allowed_in_bulk(case, allowed, extra)
            ):
                agrees = False
                reason = f"rounding leaves no more than {number(limit)} in a mean, std or norm"
            if not agrees and _is_noise(case, allowed):
                agrees, reason = True, _NOISE
            if agrees and (change := self._known_change(case)):
                agrees, reason = False, change
        state = State.AGREES if agrees else State.DIFFERS
        return Result(
            state, Basis.SUMMARY, relative_error=case.distance, tolerance=allowed, reason=reason
        )

    def _allowed_in_bulk(self, case: Case, allowed: float, extra: float) -> float:
        """Rounding averages out of a mean or a norm, unless a few elements make up most of it."""
        if case.roundoff <= SINGLE or case.is_printed or not case.size > 0:
            return allowed
        weight_of_peak = case.peak / case.size / math.sqrt(case.numel)
        drift = metrics.allowed_stretch(self._carried, case.roundoff) / 2 + extra / 2
        return drift * _cancellation(case) + allowed * weight_of_peak / 2

    def _by_elements(
        self, case: Case, allowed: float, left: Tensor, right: Tensor
    ) -> Result | None:
        is_mixed = case.has_mask and left.is_floating_point() != right.is_floating_point()
        if is_mixed and (not case.is_result or (metrics.is_mask(left) and metrics.is_mask(right))):
            left, right = metrics.kept_by(left), metrics.kept_by(right)
            if left.numel() == right.numel() and (left != right.reshape(left.shape)).all():
                right = ~right
        left, right = metrics.as_integers(left, right, is_result=case.is_result)
        results = []
        for both in metrics.arrangements(left, right):
            results.append(self._measure(case, allowed, *both))
            if results[-1].state == State.AGREES:
                # What only a sum's cancelling excuses is not carried on, unless it is a switch.
                is_large = case.role == Role.GRAD and results[-1].relative_error > allowed
                is_large &= not results[-1].reason
                return (is_large and self._switched(case, allowed, *both)) or results[-1]
        if not results or self._reader.shapes_clash(case.reference, case.candidate):
            return None
        if swapped := self._swapped(case, allowed, left, right):
            results.append(swapped)
        result = min(results, key=lambda found: (found.state, found.relative_error))
        if result.state == State.AGREES:
            return result
        if case.role == Role.GRAD and (switched := self._switched(case, allowed, left, right)):
            return switched
        if self._is_reordered(case, allowed, result, left, right):
            return result._replace(state=State.REORDERED)
        return self._unpadded(case, allowed, left, right) or result

    def _is_reordered(
        self, case: Case, allowed: float, result: Result, left: Tensor, right: Tensor
    ) -> bool:
        limit = min(0.02, metrics.allowed_stretch(self._carried, case.roundoff))
        if not (case.is_comparable and case.distance <= limit):
            return False
        if result.relative_error > 0.1:
            return True
        # If only a few elements changed places, it takes sorting to tell that from an error.
        is_clear = 0 < case.roundoff <= SINGLE and result.relative_error > max(1000 * allowed, 1e-3)
        if not is_clear or left.is_complex() or right.is_complex():
            return False
        found = metrics.measure(metrics.in_order(left), metrics.in_order(right), _EXACT)
        return found.relative_error <= allowed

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

    def _switched(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Result | None:
        """A result if all the error is in a few elements that get a gradient on one side only.

        Rounding does that where it moves a ReLU's input across zero, or makes another element the
        largest of a pooling window. The state is unknown unless the outputs show as much.
        """
        if self._given is not None or not self._carried or left.shape != right.shape:
            return None
        is_lone = (left == 0) != (right == 0)
        if not 0 < int(is_lone.sum()) <= min(max(4, allowed * case.numel / 4), case.numel / 2):
            return None
        rest = left.masked_fill(is_lone, 0), right.masked_fill(is_lone, 0)
        if self._measure(case, allowed, *rest).state != State.AGREES:
            return None
        outputs = self._reader.differentiated(case.reference, case.candidate)
        is_shown = outputs is not None and metrics.crossed_zero(*outputs, is_lone)
        if not (is_shown or self._may_have_switched()):
            return None
        result = self._measure(case, allowed, left, right)
        self._excuse(result.relative_error)
        is_sure = is_shown or result.state == State.AGREES
        return result._replace(state=State.AGREES if is_sure else State.UNKNOWN, reason=_SWITCHED)

    def _may_have_switched(self) -> bool:
        """Whether enough elements had enough error for one to have been that near a threshold."""
        return self._carried * self._elements > 1e-3

    def _excuse(self, error: float) -> None:
        """The gradients that follow inherit an error that rounding made by way of a switch."""
        self._outcome.has_switches = True
        self._carried = max(self._carried, min(error, 1.0))
        self._explained = max(self._explained, self._carried)

    def _measure(self, case: Case, allowed: float, left: Tensor, right: Tensor) -> Result:
        if metrics.is_integer(left) and metrics.is_integer(right):
            found = metrics.measure(left, right, _EXACT)
            agrees, allowed = not found.outside, 0.0
            reason = "" if agrees else _first_difference(left, right, found)
        elif self._given is not None:
            found = metrics.measure(left, right, self._given)
            agrees, allowed, reason = not found.outside, math.nan, ""
        else:
            allowed *= _cancellation(case)
            size = 0.0 if case.has_mask or math.isnan(case.size) else case.size
            tolerance = Tolerance(allowed, allowed * size)
            found = metrics.measure(left, right, tolerance, skip_fills=case.has_mask)
            agrees, reason = self._is_rounding(case, allowed, found)
        state = State.AGREES if agrees else State.DIFFERS
        numbers = found.max_abs_error, found.relative_error, found.cosine, found.outside
        return Result(state, Basis.FULL, *numbers, allowed, reason)

    def _is_rounding(
        self, case: Case, allowed: float, found: metrics.Difference
    ) -> tuple[bool, str]:
        """Returns (whether it is, the reason if the size of the error is not what decides)."""
        is_noise, is_small = _is_noise(case, allowed), found.relative_error <= allowed
        if found.non_finite_mismatches:
            return False, _MOVED_NON_FINITE
        if self._is_stretched(case, found, is_noise):
            scaled = (
                f"all elements are scaled alike, by {1 + found.stretch:.7g}, unlike in rounding"
            )
            return False, scaled * is_small
        if (is_small or is_noise) and found.error_norm > 0 and (change := self._known_change(case)):
            return False, change
        if is_small or is_noise:
            return True, "" if is_small else _NOISE
        if self._is_switched(case, allowed, found):
            self._excuse(found.relative_error)
            return True, _SWITCHED
        return False, ""

    def _is_stretched(self, case: Case, found: metrics.Difference, is_noise: bool) -> bool:
        limit = metrics.allowed_stretch(self._carried, case.roundoff)
        if case.role != Role.GRAD:
            return abs(found.stretch) > limit
        # A switched unit can stretch a gradient about as far as it turns it.
        limit = limit * _cancellation(case) + math.sqrt(1 - found.cosine**2)
        return abs(found.stretch) > limit + 64 * SINGLE and not is_noise

    def _is_switched(self, case: Case, allowed: float, found: metrics.Difference) -> bool:
        """A ReLU's input that rounds across zero switches that element's gradient on or off."""
        if case.role != Role.GRAD or not self._may_have_switched() or found.relative_error >= 0.5:
            return False
        are_few = found.outside <= max(allowed / 2, 2.5 / max(case.numel, 64))
        return are_few and found.inside_norm <= allowed * found.reference_norm


def _first_difference(left: Tensor, right: Tensor, found: metrics.Difference) -> str:
    index = tuple(map(int, np.unravel_index(found.first_outside, left.shape)))
    values = f"{left[index].item()} against {right[index].item()}"
    if not index:
        return values
    share = f"{round(found.outside * left.numel()):,} of {count(left.numel(), 'element')}"
    return f"first at {list(index)}, {values} ({share})"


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


# Reading tensors


class Reader:
    """Gets the tensors to compare, and rations those that must be recomputed."""

    def __init__(self, outcome: Outcome) -> None:
        (self._reference, self._candidate), self._pairs = outcome.both, outcome.pairs
        cost = max(map(_cost_of_pass, outcome.both))
        self._allowance = min(int(_WORK / cost), _MOST_RECOMPUTED)
        self._reserve = _RESERVE
        self._lost_a_result = False
        self._padding: tuple[int, Tensor | None] = NONE, None

    def tensors(
        self, left: int, right: int, *, is_urgent: bool, is_result: bool = False
    ) -> tuple[Tensor, Tensor] | None:
        """The tensors of both slots, if they were kept or can be afforded."""
        is_kept = self._reference.is_kept(left) and self._candidate.is_kept(right)
        # Agreement needs every result, which costs about as much as the run did. Once one
        # cannot be had, the others are worth no more than any tensor.
        is_needed = is_result and not self._lost_a_result
        if not (is_kept or is_needed or self._spend(is_urgent=is_urgent)):
            return None
        ours = self._reference.read(left)
        theirs = None if ours is None else self._candidate.read(right)
        self._lost_a_result |= is_result and theirs is None
        return None if ours is None or theirs is None else (_usable(ours), _usable(theirs))

    def differentiated(self, left: int, right: int) -> tuple[Tensor, Tensor] | None:
        """The tensors that these slots are the gradients of."""
        ours, theirs = self._reference.gradient_of[left], self._candidate.gradient_of[right]
        is_output = NONE not in (ours, theirs) and self._reference.roles[ours] == Role.OUTPUT
        return self.tensors(ours, theirs, is_urgent=True) if is_output else None

    def shapes_clash(self, left: int, right: int) -> bool:
        """Whether the slots are known to hold different numbers of different things."""
        reference, candidate = self._reference, self._candidate
        sizes = {
            reference.numels[reference.values[left]],
            candidate.numels[candidate.values[right]],
        }
        ours, theirs = reference.signature(left).shape, candidate.signature(right).shape
        return len(sizes - {NONE}) == 2 and not metrics.broadcasts(ours or (), theirs or ())

    def centering_gain(self, pair: int) -> float:
        """How many times a norm magnifies its input's error by taking the mean away."""
        side, call = self._reference, self._pairs.reference[pair]
        value = side.main_inputs[call]
        for slot in side.log.slots_of(call, Role.INPUT):
            if side.values[slot] == value and (tensor := self._afford(side, slot)) is not None:
                return metrics.centering_gain(tensor)
        spread = side.statistics[1][value]
        return float(side.sizes[value] / spread) if spread > 0 else 1.0

    def _afford(self, side: Side, slot: int) -> Tensor | None:
        return side.read(slot) if side.is_kept(slot) or self._spend(is_urgent=True) else None

    def _spend(self, *, is_urgent: bool) -> bool:
        if self._allowance > 0:
            self._allowance -= 1
        elif is_urgent and self._reserve > 0:
            self._reserve -= 1
        else:
            return False
        return True

    def unpadded_positions(self, pair: int) -> Tensor | None:
        """The `attention_mask` that the model was given, if that has padding."""
        pair = self._pairs.root_of(pair)
        if self._padding[0] != pair:
            self._padding = pair, _attention_mask(self._reference, self._pairs.reference[pair])
        return self._padding[1]


def _usable(tensor: Tensor) -> Tensor:
    """Few operators take float8."""
    return tensor.float() if "float8" in str(tensor.dtype) else tensor


def _cost_of_pass(side: Side) -> float:
    elements = np.maximum(side.numels[side.values], 0) + 10_000.0
    return float(np.bincount(side.steps[side.owners], elements).max(initial=1))


def _attention_mask(side: Side, call: int) -> Tensor | None:
    for slot in side.log.slots_of(call, Role.INPUT):
        if side.name(slot) == "attention_mask" and (mask := side.read(slot)) is not None:
            is_padded = mask.ndim == 2 and bool(mask.any() and not mask.all() and mask.min() == 0)
            return mask != 0 if is_padded else None
    return None
