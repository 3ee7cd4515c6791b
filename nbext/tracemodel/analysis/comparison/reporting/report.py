"""The verdict of a comparison, and its report as text."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tracemodel.analysis.columns import Column
from tracemodel.analysis.comparison.outcome import Outcome
from tracemodel.analysis.comparison.reporting.causes import known_differences
from tracemodel.analysis.comparison.reporting.explaining import Explanation, explain
from tracemodel.analysis.comparison.reporting.unpaired import (
    lone_outputs,
    output_name,
    reservations,
    returns_in_another_order,
)
from tracemodel.analysis.comparison.rows import Basis, State, Status
from tracemodel.analysis.comparison.side import SIDE_NAMES
from tracemodel.analysis.comparison.tolerance import SINGLE
from tracemodel.analysis.wording import call_name, count, number
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, Role

_MOST_NAMED = 6


class Conclusion(NamedTuple):
    verdict: str
    agrees: bool
    first: Explanation | None


def conclude(outcome: Outcome) -> Conclusion:
    culprit, shortfall = outcome.culprit, _shortfall(outcome)
    first = None if culprit is None else explain(outcome, culprit)
    if shortfall and not (culprit and culprit.kind == "crash"):
        if culprit is None or first is None or outcome.pairs.parent[culprit.pair] == NONE:
            remark = " What does pair up differs." if culprit else ""
            return Conclusion(f"Too little pairs up to judge: {shortfall}.{remark}", False, None)
        return Conclusion(
            f"{first.headline} But too little pairs up to be sure: {shortfall}.", False, first
        )
    if first is not None:
        return Conclusion(first.headline, False, first)
    if reservation := _reservation(outcome):
        return Conclusion(f"No divergence in what both sides ran, but {reservation}.", False, None)
    return Conclusion(f"The runs agree{_extent_of_agreement(outcome)}.", True, None)


def render(outcome: Outcome, conclusion: Conclusion) -> str:
    details = [] if conclusion.first is None else conclusion.first.details
    return "\n".join([conclusion.verdict, *(f"  {line}" for line in details), *notes(outcome)])


def notes(outcome: Outcome) -> list[str]:
    """What was compared, and what was not."""
    tally = np.bincount(outcome.statuses, minlength=len(Status))
    differing = tally[Status.INHERITS] + tally[Status.DIVERGES]
    paired = count(len(outcome.pairs), "call")
    lines = [f"{paired} paired: {tally[Status.AGREES]:,} agree, {differing:,} differ."]
    if len(harmless := outcome.pairs.reference[outcome.statuses == Status.HARMLESS]):
        lines.append(f"Different, but to no effect: {_listed(outcome.reference.log, harmless)}.")
    for (side, _), calls in zip(outcome.sides(), outcome.unpaired(), strict=True):
        if len(calls):
            lines.append(f"Only in the {side.label}: {_listed(side.log, calls)}.")
    for side, calls in outcome.sides():
        if names := [output_name(side, slot) for slot in lone_outputs(outcome, side, calls)]:
            lines.append(f"Only the {side.label} returned {_first_few(names)}.")
    lines += _hidden_differences(outcome)[:_MOST_NAMED]
    for noun, ours, theirs in (
        ("operators", *(side.is_op.any() for side, _ in outcome.sides())),
        ("gradients", *((side.roles == Role.GRAD).any() for side, _ in outcome.sides())),
    ):
        if ours != theirs:
            lines.append(f"Only the {SIDE_NAMES[bool(theirs)]} has {noun}, so none were compared.")
    return lines


def _hidden_differences(outcome: Outcome) -> list[str]:
    """What is known to differ in calls of one class that agree as far as half precision shows."""
    pairs, reference = outcome.pairs, outcome.reference
    is_inexact = (outcome.statuses == Status.AGREES) & (outcome.errors > 0) & pairs.same_code
    if not is_inexact.any():
        return []
    roundoffs = np.maximum(*(side.roundoffs[calls] for side, calls in outcome.sides()))
    is_blurred = is_inexact & (roundoffs > SINGLE) & ~reference.passes_through[pairs.reference]
    chosen = np.flatnonzero(is_blurred)
    _, first = np.unique(reference.sites[pairs.reference[chosen]], return_index=True)
    return [
        f"Rounding may hide this in {call_name(reference.log, pairs.reference[pair])}: {line}"
        for pair in np.sort(chosen[first]).tolist()
        for line in known_differences(outcome, pair)
    ]


def _listed(log: Log, calls: Column) -> str:
    sites = log.calls.column("site")[calls]
    examples = dict(zip(sites.tolist(), calls.tolist(), strict=True))
    return _first_few([call_name(log, call) for call in examples.values()])


def _first_few(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    rest = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + rest


def _shortfall(outcome: Outcome) -> str:
    """Why the pairs are too few, or nothing."""
    (ours, our_total), (theirs, their_total) = coverage = outcome.coverage()
    shares = [compared / max(total, 1) for compared, total in coverage]
    # One side may have recorded only a part, on purpose.
    if min(shares) >= 0.5 or (max(shares) >= 0.9 and min(ours, theirs) >= 8):
        return ""
    return (
        f"{ours:,} of the reference's {count(our_total, 'layer')} and "
        f"{theirs:,} of the candidate's {their_total:,} could be compared"
    )


def _reservation(outcome: Outcome) -> str:
    """Why runs without a divergence still do not count as equal, or nothing."""
    for side, _ in outcome.sides():
        ended_by = side.log.failures.get(NONE)
        if failure := next((side.log.failures.get(call) for call in side.log.crashes), ended_by):
            return f"the {side.label} raised {failure.type}"
    ours, theirs = outcome.steps
    if ours != theirs:
        return f"the reference has {count(ours, 'step')} and the candidate {theirs:,}"
    if outcome.tolerance is not None and (unread := _agreeing_bases(outcome)[Basis.SUMMARY]):
        tensors = count(unread, "tensor")
        return f'rtol and atol could not be checked for {tensors}: trace with keep="all"'
    return next(reservations(outcome), "")


def _agreeing(outcome: Outcome, *roles: Role) -> Column:
    """By row: whether it has one of the roles, and agrees."""
    agrees: Column = np.isin(outcome.rows["role"], roles) & (outcome.rows["state"] == State.AGREES)
    return agrees


def _agreeing_bases(outcome: Outcome) -> list[int]:
    """By `Basis`: how many outputs and gradients agree on it."""
    bases = outcome.rows["basis"][_agreeing(outcome, Role.OUTPUT, Role.GRAD)]
    counts: list[int] = np.bincount(bases, minlength=len(Basis)).tolist()
    return counts


def _extent_of_agreement(outcome: Outcome) -> str:
    """The rest of the sentence "The runs agree"."""
    bases, errors = _agreeing_bases(outcome), outcome.rows["relative_error"]
    words = f" in {count(int((outcome.statuses == Status.AGREES).sum()), 'call')}"
    is_within = _agreeing(outcome, Role.OUTPUT) & ~(errors > outcome.rows["tolerance"])
    if bases[Basis.FINGERPRINT] == sum(bases):
        words = f" bit for bit{words}"
    elif largest := errors[is_within].max(initial=0):
        words += f", with a relative error of at most {number(largest)}"
    if _agreeing(outcome, Role.GRAD).any():
        words += ", and so do the gradients"
    if bases[Basis.SUMMARY]:
        share = f"{bases[Basis.SUMMARY]:,} of {count(sum(bases), 'tensor')}"
        words += f", going by summaries alone for {share}"
    if bases[Basis.UNPADDED]:
        words += ", except at padded positions"
    if harmless := int((outcome.statuses == Status.HARMLESS).sum()):
        words += f"; {harmless:,} more differ with no effect on what follows"
    if returns_in_another_order(outcome):
        words += "; the models return their results in another order"
    if hidden := len(_hidden_differences(outcome)):
        words += f"; rounding may hide the effect of {count(hidden, 'known difference')}"
    return words
