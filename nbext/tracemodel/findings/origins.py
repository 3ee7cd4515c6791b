"""Follows NaN and Inf through the calls of a log, back to where each was born.

A call's own code can see its inputs and its children's outputs. A non-finite tensor that none of
those explains was born in that code.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tracemodel.findings import masks
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BadWeight, CallFlag, Role, SideEffect

_FEW_SLOTS = 256
"""Reading so few one by one is quicker than copying the columns of a log."""
_END = attrgetter("end")


class Sighting(NamedTuple):
    """An input or output that holds NaN or Inf."""

    slot: int
    step: int
    call: int
    parent: int
    site: int
    is_input: bool
    content: int
    """Equal for equal elements."""
    is_fatal: bool
    """NaN or `+inf`, as opposed to `-inf` alone."""


def non_finite_slots(log: Log, slots: range) -> list[int]:
    """Those of `slots` that are inputs or outputs with NaN or Inf."""
    if len(slots) < _FEW_SLOTS:
        rows = ((slot, log.slots[slot]) for slot in slots)
        return [s for s, row in rows if row.role <= Role.OUTPUT and is_non_finite(log, row.value)]
    non_finite = log.non_finite_values()
    if not non_finite.any():
        return []
    values, roles = (log.slots.column(name)[slots.start : slots.stop] for name in ("value", "role"))
    chosen = non_finite[values] & (roles <= Role.OUTPUT.value)
    return (slots.start + np.flatnonzero(chosen)).tolist()


def is_non_finite(log: Log, value: int) -> bool:
    row = log.values[value]
    return row.nan > 0 or row.inf > 0


def sightings(log: Log, slots: list[int]) -> Iterator[Sighting]:
    rows = log.slots.take(np.array(slots))
    calls, values = log.calls.take(rows["call"]), log.values.take(rows["value"])
    fingerprints = values["fingerprint"].view(np.int64)
    columns = (
        calls["step"],
        rows["call"],
        calls["parent"],
        calls["site"],
        rows["role"] == Role.INPUT,
        np.where(fingerprints != 0, fingerprints, rows["value"]),
        (values["nan"] > 0) | (values["inf"] > np.maximum(values["negative_inf"], 0)),
    )
    return map(Sighting._make, zip(slots, *map(np.ndarray.tolist, columns), strict=True))


class Standing(Enum):
    """How sure it is that a NaN or Inf is a fault."""

    REAL = auto()
    """A fault wherever it is seen."""
    LOCAL = auto()
    """Made by an operator: a fault once it leaves the module's own code, which may yet drop it."""
    SUSPECT = auto()
    """`-inf` alone: a fault if it becomes NaN or is the model's result."""
    INTENDED = auto()


@dataclass(eq=False)
class Origin:
    """Where a NaN or Inf of the forward pass began. It is the evidence of its finding."""

    slot: int
    """Where it was first seen."""
    maker: int
    """The call whose own code made it; `NONE` if it came from outside the model."""
    standing: Standing
    masked_input: int = NONE
    """The slot of an intended `-inf` that the maker had at hand."""
    confirmed: bool = False
    """Whether it has reached a module in a way that makes it a fault."""
    entry: int = NONE
    """The first input of a module that it reached."""
    side_effect: SideEffect | None = None
    """How it got out of the maker, if not as an output."""
    is_divisor: bool = False
    """It is an overflow, and an operator divided by it."""
    trail: list[int] = field(default_factory=list)
    """Every slot that it reached."""

    @property
    def witness(self) -> int:
        """The slot to speak of: data from outside matters where it enters a module."""
        return self.entry if self.maker == NONE and self.entry != NONE else self.slot

    @property
    def position(self) -> int:
        return self.witness + 1

    def blamed_call(self, log: Log) -> int:
        return log.slots[self.witness].call if self.maker == NONE else self.maker


@dataclass(slots=True)
class _Taint:
    slot: int
    origin: Origin
    is_fatal: bool


@dataclass(slots=True)
class _Scope:
    """The non-finite tensors that one call's own code can see."""

    by_content: dict[int, _Taint] = field(default_factory=dict)
    last_fatal: _Taint | None = None
    last_negative: _Taint | None = None
    last_suspect: _Taint | None = None


class OriginTracker:
    """Takes the sightings in order, and gives each a known origin or a new one."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._origins: list[Origin] = []
        self._scopes: dict[int, _Scope] = {}
        self._anywhere: dict[int, _Taint] = {}
        self._reached: dict[int, tuple[int, Origin]] = {}
        """For each site that a fault has reached: the call, and the fault."""
        self._loose: list[tuple[_Taint, list[int]]] = []
        """The results of operators outside any module, each with the operators that took it."""
        self._takers: dict[int, list[int]] = {}
        """By content, those of the latest such result."""
        self._returning = NONE
        """The call whose outputs are being read. Its scope is of no use after them."""
        # Only another tool's dump has such calls, and it does not grow.
        is_unknown = log.calls.column("flags") & CallFlag.OUTPUT_UNKNOWN.value
        self._without_output = set(np.flatnonzero(is_unknown).tolist())

    def faults(self, *, eager: bool = False) -> list[Origin]:
        """With `eager`, while the log grows: outside modules, only a scalar is an end result."""
        unused = {
            taint.origin for taint, takers in self._loose if self._matters(taint, takers, eager)
        }
        return [
            origin
            for origin in self._origins
            if origin.confirmed or origin in unused or self._left_zeros(origin)
        ]

    def follow(self, sighting: Sighting) -> None:
        slot, _, call, parent, site, is_input, content, is_fatal = sighting
        if call != self._returning and self._returning != NONE:
            self._scopes.pop(self._returning, None)
        self._returning = NONE if is_input else call
        # An input comes from the parent's code and an output from the call's own.
        maker, receiver = (parent, call) if is_input else (call, parent)
        origin = self._explain(slot, maker, content, is_fatal)
        if origin.standing is Standing.INTENDED and masks.is_loss(self._log, slot):
            origin = self._add(Origin(slot, maker, Standing.REAL, origin.slot))
        elif origin.standing is Standing.LOCAL and is_input and masks.divides(self._log, call):
            is_overflow = masks.can_overflow(self._log, origin.maker)
            origin.is_divisor |= is_overflow and not self._has_nan(slot)
        taint = _Taint(slot, origin, is_fatal)
        self._anywhere[content] = taint
        origin.trail.append(slot)
        self._admit(receiver, content, taint)
        if is_input:
            self._admit(maker, content, taint)
        if self._log.sites[site].kind == "module":
            self._pass_module(sighting, origin)
        elif is_input and is_fatal and self._is_born_in_dump(origin, slot):
            origin.confirmed = True
        elif parent == NONE and not is_input:
            self._takers[content] = []
            self._loose.append((taint, self._takers[content]))
        elif parent == NONE and content in self._takers:
            self._takers[content].append(call)

    def _is_born_in_dump(self, origin: Origin, slot: int) -> bool:
        is_new = origin.slot == slot and origin.standing is not Standing.INTENDED
        return is_new and masks.is_dumped_operand(self._log, slot)

    def _explain(self, slot: int, maker: int, content: int, is_fatal: bool) -> Origin:
        log, scope = self._log, self._scopes.get(maker) or _Scope()
        if (same := scope.by_content.get(content)) is not None:
            return same.origin
        fatal, negative = scope.last_fatal, scope.last_negative
        if fatal is not None and self._follows_from(fatal.origin, slot, maker, is_fatal):
            return fatal.origin
        if (passed := self._passed_around(maker, content)) is not None:
            return passed
        if not is_fatal:
            return self._explain_negative(slot, maker, scope)
        if scope.last_suspect is not None and not masks.normalizes_rows(log, maker):
            return scope.last_suspect.origin
        if negative is not None and masks.never_masks(log, maker):
            # It looked like a mask, but was then used as data.
            negative.origin.standing = Standing.SUSPECT
            return negative.origin
        carried = self._carried_over(maker) or self._left_behind(slot, maker)
        return carried or self._born(slot, maker, negative or fatal)

    def _follows_from(self, origin: Origin, slot: int, maker: int, is_fatal: bool) -> bool:
        if not is_fatal:
            return not masks.looks_like_mask(self._log, slot)
        if origin.confirmed:
            return True
        if self._has_nan(slot):
            return origin.standing is not Standing.INTENDED
        is_operator = maker != NONE and self._log.site_of(maker).kind == "op"
        return not (is_operator and masks.is_deliberate_positive(self._log, slot, maker))

    def _passed_around(self, maker: int, content: int) -> Origin | None:
        """The same tensor from earlier in this step, by way of an attribute or another thread."""
        taint = self._anywhere.get(content)
        if taint is None:
            return None
        if maker == NONE:
            return None if taint.origin.confirmed else taint.origin
        if self._log.site_of(maker).kind == "op":
            # It reads only its inputs, and any two tensors full of NaN have the same content.
            return None
        root = self._log.root_of(maker)
        return taint.origin if self._log.slots[taint.slot].call >= root else None

    def _explain_negative(self, slot: int, maker: int, scope: _Scope) -> Origin:
        standing = self._standing_of_negative(slot, maker)
        known = scope.last_negative
        if known is not None and (standing is not Standing.INTENDED or scope.last_suspect is None):
            return known.origin
        return self._add(Origin(slot, maker, standing))

    def _standing_of_negative(self, slot: int, maker: int) -> Standing:
        if masks.is_deliberate(self._log, slot, maker):
            return Standing.INTENDED
        return Standing.REAL if masks.never_masks(self._log, maker) else Standing.SUSPECT

    def _born(self, slot: int, maker: int, masked: _Taint | None) -> Origin:
        standing = Standing.REAL
        if self._log.site_of(self._log.slots[slot].call).kind == "op":
            standing = Standing.LOCAL
        if not self._has_nan(slot) and masks.is_deliberate_positive(self._log, slot, maker):
            standing = Standing.INTENDED
        return self._add(Origin(slot, maker, standing, NONE if masked is None else masked.slot))

    def _carried_over(self, maker: int) -> Origin | None:
        """A cache or the weights can bring an earlier step's NaN back with no input to show it."""
        if maker == NONE:
            return None
        for call in (maker, *self._log.ancestors_of(maker)[:1]):
            row = self._log.calls[call]
            earlier_call, origin = self._reached.get(row.site, (call, None))
            if earlier_call != call and row.flags & CallFlag.STATEFUL:
                return origin
        return None

    def _left_behind(self, slot: int, maker: int) -> Origin | None:
        """A module that ran within `maker` may have put it where the maker's code reads."""
        log, row = self._log, self._log.slots[slot]
        if maker == NONE:
            return None
        for effect in log.side_effects:
            has_ended = effect.call < row.call or row.role == Role.OUTPUT
            is_alike = (log.values[effect.value].nan > 0) == self._has_nan(slot)
            is_within = effect.call > maker and maker in log.ancestors_of(effect.call)
            if has_ended and is_alike and is_within:
                return self._add(Origin(slot, effect.call, Standing.REAL, side_effect=effect))
        return None

    def _left_zeros(self, origin: Origin) -> bool:
        """A norm whose sum of squares overflows returns zeros, and no Inf gives it away."""
        log = self._log
        if not origin.is_divisor or (module := log.calls[origin.maker].parent) == NONE:
            return False
        returned, given = (
            sum(log.values[value].zeros for value in log.values_of(module, role).values())
            for role in (Role.OUTPUT, Role.INPUT)
        )
        return returned > given

    def _add(self, origin: Origin) -> Origin:
        self._origins.append(origin)
        return origin

    def _admit(self, call: int, content: int, taint: _Taint) -> None:
        scope = self._scopes.get(call)
        if scope is None:
            scope = self._scopes[call] = _Scope()
        scope.by_content[content] = taint
        if taint.is_fatal:
            scope.last_fatal = taint
            if call in self._without_output:
                # What the call held may have left it unseen.
                self._admit(self._log.calls[call].parent, content, taint)
            return
        scope.last_negative = taint
        if taint.origin.standing is not Standing.INTENDED:
            scope.last_suspect = taint

    def _pass_module(self, sighting: Sighting, origin: Origin) -> None:
        slot, _, call, _, site, is_input, _, is_fatal = sighting
        if is_input and origin.entry == NONE:
            origin.entry = slot
        if not origin.confirmed:
            origin.confirmed = self._confirms(sighting, origin)
        if is_fatal and origin.confirmed:
            self._reached.setdefault(site, (call, origin))

    def _confirms(self, sighting: Sighting, origin: Origin) -> bool:
        """Whether reaching this module makes it a fault."""
        slot, _, call, parent, _, is_input, _, is_fatal = sighting
        if origin.standing is Standing.SUSPECT:
            is_result = not is_input and parent == NONE and origin.maker >= call
            is_overflow = is_input and masks.is_half_overflow(self._log, slot, origin.maker)
            return is_fatal or is_result or is_overflow
        if origin.standing is Standing.INTENDED:
            # No layer expects `+inf` in its data, however deliberately it got there.
            return is_fatal and is_input and not masks.looks_like_mask(self._log, slot)
        return True

    def _matters(self, taint: _Taint, takers: list[int], eager: bool) -> bool:
        """Outside modules, a NaN matters if it is an end result, such as the loss."""
        log, origin = self._log, taint.origin
        if origin.confirmed or origin.maker == NONE or origin.standing is Standing.INTENDED:
            return False
        is_doubtful = eager or not taint.is_fatal or masks.is_placeholder(log, origin.maker)
        if is_doubtful and not _is_scalar(log, taint.slot):
            return False
        return eager or not any(
            "float" in log.signature_of(value).dtype
            for taker in takers
            if not log.site_of(taker).type.endswith("_like")
            for value in log.values_of(taker, Role.OUTPUT).values()
        )

    def _has_nan(self, slot: int) -> bool:
        return self._log.values[self._log.slots[slot].value].nan > 0


def _is_scalar(log: Log, slot: int) -> bool:
    return log.signature_of(log.slots[slot].value).numel == 1


def bad_weights(log: Log, origin: Origin) -> list[tuple[str, int]]:
    """The non-finite weights that the maker's own code may have used, by their paths."""
    if origin.maker == NONE:
        return []
    site = log.site_of(origin.maker)
    prefix = site.path + "." if site.path else ""
    module = log.calls[origin.maker].parent if site.kind == "op" else origin.maker
    own = {} if module == NONE else log.values_of(module, Role.PARAMETER, Role.BUFFER)
    found = {
        prefix + name: value
        for name, value in own.items()
        if is_non_finite(log, value) and _may_read(log, origin.maker, value)
    }
    suspects = [
        weight
        for weight in weights_seen_after(log, origin.slot)
        if weight.path.startswith(prefix) and log.sites[weight.site].model == site.model
    ]
    if suspects:
        called = tuple(path + "." for path in _paths_called_by(log, origin.maker) - {site.path})
        for weight in suspects:
            if not weight.path.startswith(called) and _may_read(log, origin.maker, weight.value):
                found.setdefault(weight.path, weight.value)
    return [(path, bad) for path, bad in found.items() if not masks.is_mask_weight(log, bad)]


def weights_seen_after(log: Log, slot: int) -> list[BadWeight]:
    """What the first look at the weights after `slot`, within the same step, found."""
    weights = log.bad_weights
    first = bisect.bisect_right(weights, slot, key=_END)
    if first == len(weights) or weights[first].start > slot:
        return []
    return weights[first : bisect.bisect_right(weights, weights[first].end, key=_END)]


def _paths_called_by(log: Log, call: int) -> set[str]:
    return {log.site_of(child).path for child in log.children_of(call).tolist()}


def _may_read(log: Log, call: int, weight: int) -> bool:
    """An operator reads only what it is given."""
    if log.site_of(call).kind == "module":
        return True
    shapes = {log.signature_of(value).shape for value in log.values_of(call, Role.INPUT).values()}
    signature = log.signature_of(weight)
    sharding = signature.sharding
    return signature.shape in shapes or (sharding is not None and sharding.global_shape in shapes)
