"""What one side ran or returned that has no counterpart, and whether that rules out agreement."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tracemodel.analysis.columns import Column
from tracemodel.analysis.comparison.outcome import Outcome
from tracemodel.analysis.comparison.rows import State, Status
from tracemodel.analysis.comparison.side import SIDE_NAMES, Side
from tracemodel.analysis.position import at_step
from tracemodel.analysis.wording import call_name
from tracemodel.log.forms import Form
from tracemodel.log.rows import NONE, CallFlag, Role


def reservations(outcome: Outcome) -> Iterator[str]:
    """Reasons not to call the runs equal, each as the end of a sentence."""
    yield from _lone_passes(outcome)
    if outcome.reference.is_native and outcome.candidate.is_native:
        yield from _unseen_results(outcome)
        yield from _lone_results(outcome)


def lone_outputs(outcome: Outcome, side: Side, calls: Column) -> Column:
    """The slots of what one side's models returned that have no counterpart."""
    is_final = outcome.pairs.is_final
    slots = np.flatnonzero((side.roles == Role.OUTPUT) & np.isin(side.owners, calls[is_final]))
    return np.setdiff1d(slots, outcome.rows[side.label][is_final[outcome.rows["pair"]]])


def returns_in_another_order(outcome: Outcome) -> bool:
    """Whether some result has a counterpart at another place of a tuple with the same places."""
    rows = outcome.rows[outcome.pairs.is_final[outcome.rows["pair"]]]
    rows = rows[rows["role"] == Role.OUTPUT]
    ours, theirs = (
        [side.name(slot) for slot in rows[side.label].tolist()] for side, _ in outcome.sides()
    )
    return ours != theirs and sorted(ours) == sorted(theirs)


def output_name(side: Side, slot: int) -> str:
    return f"{side.name(slot)} of {call_name(side.log, side.owners[slot])}"


def _lone_passes(outcome: Outcome) -> Iterator[str]:
    """A model without weights, such as a loss, may be a function on the other side."""
    unpaired = outcome.unpaired()
    has_spare = [
        side.own_weights[alone].any()
        for (side, _), alone in zip(outcome.sides(), unpaired, strict=True)
    ]
    for own, (side, calls) in enumerate(outcome.sides()):
        is_lone = side.is_model & ~side.holds_any(calls)
        if side.own_weights.any():
            is_lone &= side.subtree_sums(side.own_weights) > 0
        # Loose layers may be fused on one side and split on the other.
        if has_spare[1 - own]:
            is_lone &= ~side.is_leaf | ~np.isin(side.steps, side.steps[calls])
        for call in np.flatnonzero(is_lone)[:1].tolist():
            name = call_name(side.log, call) + at_step(side.log, call)
            yield f"only the {side.label} ran {name}"


def _lone_results(outcome: Outcome) -> Iterator[str]:
    """A port may leave out side results, but not the main one, nor return others in their place."""
    unchecked = []
    for side, calls in outcome.sides():
        if not len(slots := lone_outputs(outcome, side, calls)):
            continue
        agreeing = side.values[outcome.rows[side.label][outcome.rows["state"] == State.AGREES]]
        is_unchecked = ~np.isin(side.values[slots], agreeing)
        pair_of = np.zeros(len(side.sites), np.int64)
        pair_of[calls] = np.arange(len(calls))
        for slot, is_new in zip(slots.tolist(), is_unchecked.tolist(), strict=True):
            call = side.owners[slot]
            if _must_return_alike(outcome, pair_of[call]) or (
                is_new and slot == side.main_result(call)
            ):
                yield f"only the {side.label} returned the {output_name(side, slot)}"
        unchecked += [output_name(side, slot) for slot in slots[is_unchecked][:1]]
    if len(unchecked) == 2:
        yield f"the reference's {unchecked[0]} and the candidate's {unchecked[1]} do not pair up"


def _must_return_alike(outcome: Outcome, pair: int) -> bool:
    """As one class does that is given the same arguments."""
    ours, theirs = (_form(side, calls[pair], "input_form") for side, calls in outcome.sides())
    return bool(outcome.pairs.same_code[pair]) and ours == theirs


def _unseen_results(outcome: Outcome) -> Iterator[str]:
    is_unseen = outcome.pairs.is_final & (outcome.statuses == Status.UNCOMPARED)
    for side, calls in outcome.sides():
        is_unseen &= side.flags[calls] & int(CallFlag.INFERRED) == 0
    for pair in np.flatnonzero(is_unseen).tolist():
        both = [(side, calls[pair]) for side, calls in outcome.sides()]
        name = call_name(outcome.reference.log, both[0][1])
        has_tensor = [side.main_outputs[call] != NONE for side, call in both]
        ours, theirs = (_form(side, call, "output_form") for side, call in both)
        if has_tensor[0] != has_tensor[1]:
            yield f"{name} returned no tensor in the {SIDE_NAMES[bool(has_tensor[0])]}"
        elif has_tensor[0] or ours != theirs:
            yield f"what {name} returned could not be compared"


def _form(side: Side, call: int, column: str) -> Form:
    form = getattr(side.log.calls[call], column)
    return None if form == NONE else side.log.forms[form]
