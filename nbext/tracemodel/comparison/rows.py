"""Which tensor is compared with which, and the `Outcome` that the later stages fill in."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from tracemodel.comparison.metrics import Tolerance
from tracemodel.comparison.pairs import Pairs
from tracemodel.comparison.side import SIDE_NAMES, Side, summary_distance
from tracemodel.log.index import Column, mix, number_each
from tracemodel.log.schema import NONE, Role
from tracemodel.log.table import Interned
from tracemodel.log.wording import progress

_MOST_COMBINATIONS = 1 << 16
"""How many ways to pair two calls' tensors are weighed against each other."""


class State(IntEnum):
    """Whether a pair of tensors agrees."""

    UNKNOWN = 0
    AGREES = 1
    REORDERED = 2
    """The same elements in another order."""
    DIFFERS = 3


class Basis(IntEnum):
    """What a row's state rests on."""

    NONE = 0
    FINGERPRINT = 1
    FULL = 2
    UNPADDED = 3
    """The full tensors, without the positions that the attention mask leaves out."""
    SUMMARY = 4
    SHAPE = 5


METRICS = ("max_abs_error", "relative_error", "cosine", "outside", "tolerance")
ROW = np.dtype(
    [
        *((name, "i4") for name in ("pair", "reference", "candidate", "reason")),
        *((name, "u1") for name in ("role", "state", "basis")),
        *((name, "f8") for name in METRICS),
    ]
)
"""A pair of tensors. `reference` and `candidate` are slots; a missing gradient's is `NONE`.

`reason` is a position in `Outcome.reasons`.
"""


class Result(NamedTuple):
    """The cells of a row that checking fills in."""

    state: State
    basis: Basis
    max_abs_error: float = math.nan
    relative_error: float = math.nan
    cosine: float = math.nan
    outside: float = math.nan
    tolerance: float = math.nan
    reason: str = ""
    """Why it has its state, if the error and the tolerance do not tell."""


class Status(IntEnum):
    """Whether a pair of calls agrees, going by its outputs."""

    UNCOMPARED = 0
    AGREES = 1
    HARMLESS = 2
    """They differ, but what is computed from them agrees."""
    INHERITS = 3
    """They differ, but so does an input or a call within."""
    DIVERGES = 4


class Culprit(NamedTuple):
    """The place where the runs part."""

    kind: Literal["output", "input", "crash", "gradient", "loss", "plain"]
    """`input` and `loss`: the difference came from outside the paired calls.

    `plain`: it is in a result that is no tensor.
    """
    pair: int
    row: int
    """The tensors that show it; `NONE` for a crash and for a plain result."""
    before: int = NONE
    """If it arose in the call's own code, the child pair that came next."""
    operator: int = NONE
    """The pair of operators within that code."""


class Remark(NamedTuple):
    """What is known of a result that is no tensor, or of one part of it."""

    kind: Literal["equal", "close", "differs", "unknown", "object", "lone"]
    """`object`: both sides hold one, unread. `lone`: only one side has it."""
    name: str
    words: str = ""
    """The rest of a sentence about it."""
    type: str = ""
    """The class of an `object`."""
    side: str = ""
    """The label of the side that has a `lone` result."""


class Outcome:
    """Everything that a comparison found. Arrays are by pair of calls unless they say otherwise."""

    def __init__(
        self, reference: Side, candidate: Side, pairs: Pairs, tolerance: Tolerance | None
    ) -> None:
        self.reference, self.candidate, self.pairs = reference, candidate, pairs
        self.both = reference, candidate
        self.tolerance = tolerance
        """What the user gave as `rtol` and `atol`."""
        self.rows = _match_tensors(reference, candidate, pairs)
        """A `ROW` for each pair of tensors, in the order in which they arose."""
        # `check` fills in the rows, and these.
        self.reasons = Interned([""])
        """Why rows have their states, where their numbers do not tell."""
        self.needed_tf32 = False
        """Whether some row agrees only if TF32 is allowed for."""
        self.has_switches = False
        """Whether an error in a few elements of a gradient was put down to a switched ReLU."""
        # `plain` and `locate` fill in these.
        self.plain: dict[int, list[Remark]] = {}
        """By pair of outermost calls: what is known of their results that are no tensors."""
        self.methods: dict[str, list[Remark]] = {}
        """By name: the same for what a method of the models, such as `generate`, returned."""
        self.statuses: Column = np.zeros(len(pairs), np.uint8)
        self.culprit: Culprit | None = None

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

    def roundoffs(self) -> Column:
        """The coarsest rounding in either call."""
        coarsest: Column = np.maximum(*(side.roundoffs[calls] for side, calls in self.sides()))
        return coarsest

    # What follows is known once the rows have been checked.

    def reason(self, row: int) -> str:
        """Why the row has its state, if its numbers do not tell."""
        return self.reasons[int(self.rows["reason"][row])]

    def agreeing(self, *roles: Role) -> Column:
        """By row: whether it has one of the roles, and agrees."""
        has_role = np.logical_or.reduce([self.rows["role"] == role.value for role in roles])
        agrees: Column = has_role & (self.rows["state"] == State.AGREES.value)
        return agrees

    def worst(self, role: Role, cells: Column) -> Column:
        """The largest of `cells`, which are by row, among each pair's rows with this role."""
        worst = np.full(len(self.pairs), np.nan if cells.dtype.kind == "f" else 0, cells.dtype)
        chosen = self.rows["role"] == role
        np.fmax.at(worst, self.rows["pair"][chosen], cells[chosen])
        return worst

    @cached_property
    def errors(self) -> Column:
        """The largest relative error of an output; NaN if none was compared."""
        return self.worst(Role.OUTPUT, errors_of(self.rows))

    @cached_property
    def is_proven(self) -> Column:
        """By row: whether it agrees in every element. A constant's summary has them all."""
        is_seen = self.rows["basis"] != Basis.SUMMARY
        summarized = self.rows[~is_seen]
        is_constant = np.ones(len(summarized), bool)
        for side in self.both if len(summarized) else ():
            values = side.values_in(summarized)
            least, greatest = side.statistics[3:, values]
            is_constant &= (least == greatest) & side.is_native
            is_constant &= (side.non_finite_counts[:, values] == 0).all(0)
        is_seen[~is_seen] = is_constant
        proven: Column = (self.rows["state"] == State.AGREES) & is_seen
        return proven

    @cached_property
    def has_agreeing_tensor(self) -> Column:
        """Whether one of its outputs agrees."""
        pairs = self.rows["pair"][self.agreeing(Role.OUTPUT)]
        return np.bincount(pairs, minlength=len(self.pairs)) > 0


def errors_of(rows: Column) -> Column:
    """Infinite where tensors differ in a way that no relative error shows, such as their shape."""
    errors = rows["relative_error"]
    is_unmeasured = (rows["state"] == State.DIFFERS) & ~(errors > 0)
    return np.where(is_unmeasured, np.inf, errors)


def is_of_output(reference: Side, candidate: Side, left: Column, right: Column) -> Column:
    """For pairs of gradients, of which one may be missing: whether they are those of outputs."""
    ours, theirs = (
        side.roles[side.gradient_of[slots]]
        for side, slots in ((reference, left), (candidate, right))
    )
    found: Column = np.where(left == NONE, theirs, ours) == Role.OUTPUT
    return found


def is_summed(reference: Side, rows: Column) -> Column:
    """By row: whether it holds sums of gradients, of which there is no summary or fingerprint."""
    return np.isin(rows["reference"], list(reference.earlier_passes))


# Pairing tensors


def _match_tensors(reference: Side, candidate: Side, pairs: Pairs) -> Column:
    """A `ROW` for each pair of tensors, not yet measured, in the order in which they arose."""
    names = number_each([*reference.log.names, *candidate.log.names]).astype(np.int32)
    shared = names[reference.names], names[candidate.names + len(reference.log.names)]
    roles = Role.INPUT, Role.PARAMETER, Role.BUFFER, Role.OUTPUT
    forward = np.hstack([_match_role(reference, candidate, pairs, role, shared) for role in roles])
    pair, left, right = np.hstack([forward, _gradients(reference, candidate, forward)])
    role = np.where((left == NONE) | (right == NONE), np.uint8(Role.GRAD), reference.roles[left])
    is_of_weight = (role == Role.GRAD) & ~is_of_output(reference, candidate, left, right)
    order = _order(reference, pairs.reference[pair], role, is_of_weight)
    rows = np.zeros(len(order), ROW)
    for name, column in zip(("pair", *SIDE_NAMES, "role"), (pair, left, right, role), strict=True):
        rows[name] = column[order]
    for name in METRICS:
        rows[name] = np.nan
    return rows


class _Slots:
    """The slots with one role, for each of some calls."""

    def __init__(self, side: Side, calls: Column, role: Role, names: Column) -> None:
        slots = np.flatnonzero(side.roles == role)
        self.slots = slots[np.argsort(side.owners[slots], kind="stable")]
        owners = side.owners[self.slots]
        counts = np.bincount(owners, minlength=len(side.sites))
        starts = np.cumsum(counts) - counts
        hashes = np.zeros(len(side.sites), np.uint64)
        np.add.at(hashes, owners, mix(names[self.slots], np.arange(len(slots)) - starts[owners]))
        self.counts, self.starts, self.names = counts[calls], starts[calls], hashes[calls]

    def of(self, pair: int) -> Column:
        return self.slots[self.starts[pair] : self.starts[pair] + self.counts[pair]]


def _match_role(
    reference: Side, candidate: Side, pairs: Pairs, role: Role, names: tuple[Column, Column]
) -> Column:
    """Returns [pairs, the reference's slots, the candidate's slots]."""
    ours = _Slots(reference, pairs.reference, role, names[0])
    theirs = _Slots(candidate, pairs.candidate, role, names[1])
    is_weight = role in (Role.PARAMETER, Role.BUFFER)
    is_plain = (ours.names == theirs.names) & (pairs.same_code | is_weight)
    is_plain |= (ours.counts == 1) & (theirs.counts == 1) & (role != Role.BUFFER)
    counts = ours.counts * is_plain
    pair = np.repeat(np.arange(len(pairs)), counts)
    within = np.arange(len(pair)) - (np.cumsum(counts) - counts)[pair]
    plain = [
        pair,
        ours.slots[ours.starts[pair] + within],
        theirs.slots[theirs.starts[pair] + within],
    ]
    others = np.flatnonzero(~is_plain & (ours.counts > 0) & (theirs.counts > 0)).tolist()
    matched = [
        (number, *slots)
        for number in progress(others, len(others), "Pairing tensors")
        for slots in _match(
            reference, candidate, (ours.of(number), theirs.of(number)), role, pairs.is_final[number]
        )
    ]
    return np.hstack([np.array(plain, np.int32), _as_columns(matched)])


def _match(
    reference: Side, candidate: Side, slots: tuple[Column, Column], role: Role, is_final: bool
) -> list[tuple[int, int]]:
    """By value first, since a port may name and order its arguments as it likes."""
    ours, theirs = slots
    if len(ours) * len(theirs) > _MOST_COMBINATIONS:
        return _match_many(reference, candidate, ours.tolist(), theirs.tolist())
    left, right = reference.values[ours][:, None], candidate.values[theirs][None, :]
    same_size = reference.numels[left] == candidate.numels[right]
    distance = np.nan_to_num(summary_distance(reference, candidate, left, right), nan=np.inf)
    same_name = _equal(reference.name, candidate.name, ours, theirs)
    same_shape = _equal(
        lambda slot: _extents(reference, slot), lambda slot: _extents(candidate, slot), ours, theirs
    )
    is_float, is_mask = reference.is_float[left], reference.is_mask[left]
    same_kind = (is_float == candidate.is_float[right]) & (is_mask == candidate.is_mask[right])
    is_main = np.zeros(same_size.shape, bool)
    if role == Role.INPUT:
        is_main = same_kind & (left == reference.main_inputs[reference.owners[ours[0]]])
        is_main &= right == candidate.main_inputs[candidate.owners[theirs[0]]]
    is_positional = np.array([reference.name(slot)[-1:].isdigit() for slot in ours])[:, None]
    is_result = is_final and role == Role.OUTPUT
    is_expected = np.zeros(same_size.shape, bool)
    if is_result:
        is_expected = _expected_to_match(reference, candidate, slots, same_name, same_size)
    tests = (
        is_expected,
        same_size & (distance < 1e-5),
        same_size & same_name & ~is_positional,
        same_size & (distance < 0.03) & is_float,
        same_name & (same_size | ~is_positional),
        same_shape & same_kind & (is_float | (role == Role.OUTPUT)),
        is_mask & candidate.is_mask[right] & (role == Role.INPUT),
        is_main,
        same_name & is_result,
    )
    matches = _greedy(np.array(tests), np.clip(distance, 1e-5, 0.03), same_name)
    if not matches and role == Role.OUTPUT:
        matches = {int(reference.numels[left].argmax()): int(candidate.numels[right].argmax())}
    return [(ours[row], theirs[column]) for row, column in sorted(matches.items())]


def _match_many(
    reference: Side, candidate: Side, ours: list[int], theirs: list[int]
) -> list[tuple[int, int]]:
    """By name, and the rest in order."""
    by_name = {candidate.name(slot): slot for slot in theirs}
    partners = {slot: by_name.pop(reference.name(slot), NONE) for slot in ours}
    rest = [slot for slot in ours if partners[slot] == NONE]
    partners.update(zip(rest, by_name.values(), strict=False))
    return [(slot, partner) for slot, partner in partners.items() if partner != NONE]


def _expected_to_match(
    reference: Side,
    candidate: Side,
    slots: tuple[Column, Column],
    same_name: Column,
    same_size: Column,
) -> Column:
    """Results that a caller takes for each other: namesakes, or a bare tensor and the main one."""
    ours, theirs = slots
    keys = [reference.name(slot).split(".")[1:] for slot in ours]
    is_named = np.array([not all(key.isdigit() for key in path) for path in keys])
    our_lists = reference.result_lists(reference.owners[ours[0]])
    lists = tuple({*our_lists} & {*candidate.result_lists(candidate.owners[theirs[0]])})
    is_named |= np.array([reference.name(slot).startswith(lists) for slot in ours])
    expected: Column = same_name & is_named[:, None]
    if not expected.any() and min(len(ours), len(theirs)) == 1:
        is_ours = ours == reference.main_result(reference.owners[ours[0]])
        is_theirs = theirs == candidate.main_result(candidate.owners[theirs[0]])
        expected = same_size & is_ours[:, None] & is_theirs
    return expected


def _greedy(tests: Column, distance: Column, same_name: Column) -> dict[int, int]:
    """Match rows to columns: by the first test that they pass, then by distance, then by name."""
    rows, columns = np.nonzero(tests.any(0))
    order = np.lexsort([key[rows, columns] for key in (~same_name, distance, tests.argmax(0))])
    matches: dict[int, int] = {}
    taken = set()
    for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
        if row not in matches and column not in taken:
            matches[row] = column
            taken.add(column)
    return matches


def _equal(
    describe_ours: Callable[[int], object],
    describe_theirs: Callable[[int], object],
    ours: Column,
    theirs: Column,
) -> Column:
    numbers = number_each([*map(describe_ours, ours), *map(describe_theirs, theirs)])
    equal: Column = numbers[: len(ours), None] == numbers[None, len(ours) :]
    return equal


def _extents(side: Side, slot: int) -> tuple[int, ...]:
    """A shape, but for the order of its axes and those of length one."""
    return tuple(sorted(length or 0 for length in side.signature(slot).shape or () if length != 1))


def _gradients(reference: Side, candidate: Side, forward: Column) -> Column:
    """The gradients of matched tensors, one backward pass after another."""
    ours, theirs = _gradients_by_slot(reference), _gradients_by_slot(candidate)
    # A batch's gradients are of a loss that all of its rows add to.
    if not ours or not theirs or candidate.row is not None:
        return _as_columns([])
    is_complete = reference.has_all_gradients and candidate.has_all_gradients
    steps = [
        set(side.steps[side.owners[list(found)]].tolist())
        for side, found in ((reference, ours), (candidate, theirs))
    ]
    has_any = np.isin(forward[1], list(ours)) | np.isin(forward[2], list(theirs))
    rows = []
    for pair, left, right in forward[:, has_any].T.tolist():
        mine, yours = ours.get(left, [NONE]), theirs.get(right, [NONE])
        both_ran = reference.steps[reference.owners[left]] in steps[0]
        both_ran &= candidate.steps[candidate.owners[right]] in steps[1]
        if NONE not in (mine[0], yours[0]) and len(mine) != len(yours):
            # An old trace or a dump has a gradient for each pass, and a new trace has their sum.
            for side, slots in ((reference, mine), (candidate, yours)):
                side.earlier_passes[slots[-1]] = slots[:-1]
            rows.append((pair, mine[-1], yours[-1]))
        elif NONE not in (mine[0], yours[0]) or (is_complete and both_ran):
            rows += [(pair, *slots) for slots in zip(mine, yours, strict=False)]
    return _as_columns(rows)


def _as_columns(matches: Sequence[tuple[int, ...]]) -> Column:
    return np.array(matches, np.int32).reshape(-1, 3).T


def _gradients_by_slot(side: Side) -> dict[int, list[int]]:
    gradients: dict[int, list[int]] = {}
    slots = np.flatnonzero(side.roles == Role.GRAD)
    sources = side.gradient_of[slots]
    for slot, source in zip(slots.tolist(), sources.tolist(), strict=True):
        if source != NONE:
            gradients.setdefault(source, []).append(slot)
    return gradients


def _order(reference: Side, calls: Column, roles: Column, is_late: Column) -> Column:
    """Forward tensors by the reference's clock. After each step come its gradients, backward.

    Within a call, the gradients that `is_late` marks follow the others, from which they are made.
    """
    times = np.where(roles == Role.OUTPUT, reference.exits[calls], reference.enters[calls])
    is_gradient = roles == Role.GRAD
    if not is_gradient.any():
        return np.argsort(times, kind="stable")
    step_ends = np.zeros(reference.steps.max() + 1, np.int64)
    np.maximum.at(step_ends, reference.steps, reference.exits)
    backward = np.where(is_gradient, -reference.exits[calls], 0)
    times = np.where(is_gradient, step_ends[reference.steps[calls]], times)
    order: Column = np.lexsort((is_late, backward, is_gradient, times))
    return order
