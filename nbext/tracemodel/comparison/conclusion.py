"""Runs the stages of a comparison, and gives its verdict, its text and its table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice, permutations
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tracemodel.comparison.batch import row_of
from tracemodel.comparison.check import check_rows
from tracemodel.comparison.evidence import (
    about_methods,
    after_the_row,
    agreeing_bases,
    doubting,
    doubts_about,
    in_lone_steps,
    is_loss_site,
    left_out,
    lone_models,
    lone_names,
    losses,
    returns_in_another_order,
)
from tracemodel.comparison.explain import Explanation, explain, known_differences
from tracemodel.comparison.locate import locate
from tracemodel.comparison.metrics import SINGLE, Tolerance
from tracemodel.comparison.padding import input_causes, mask_despite_agreement
from tracemodel.comparison.pairs import Rename, pair_calls
from tracemodel.comparison.plain import check_method_results, check_plain_results
from tracemodel.comparison.rows import METRICS, Basis, Outcome, State, Status
from tracemodel.comparison.side import SIDE_NAMES, Side
from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Gap, Role
from tracemodel.log.wording import call_name, count, first_few, number

if TYPE_CHECKING:
    import pandas as pd


_MOST_NAMED = 6
_COARSE = 1e-3
"""Only half precision is allowed a larger error than this."""
_OF_CALL = ("call", "path", "type")
_OF_TENSOR = ("name", "shape", "dtype", "nan", "inf")


class Conclusion(NamedTuple):
    verdict: str
    agrees: bool
    first: Explanation | None


def compare_sides(
    reference: Side,
    candidate: Side,
    tolerance: Tolerance | None,
    rename: Rename | None,
    row: int | None = None,
) -> Outcome:
    if row is None:
        pairs = pair_calls(reference, candidate, rename)
    else:
        candidate, pairs = row_of(reference, candidate, rename, row)
    outcome = Outcome(reference, candidate, pairs, tolerance)
    check_rows(outcome)
    check_plain_results(outcome)
    check_method_results(outcome)
    locate(outcome)
    return outcome


def conclude(outcome: Outcome) -> Conclusion:
    culprit, shortfall = outcome.culprit, _shortfall(outcome)
    if not len(outcome.pairs) and (apart := _steps_apart(outcome)):
        return Conclusion(f"Too little pairs up to judge: {apart}.", False, None)
    first = None if culprit is None else explain(outcome, culprit)
    doubt = next(doubts_about(outcome), "") if first is None else ""
    # If every call has a counterpart, the doubt says better why so few could be compared.
    if doubt and not (shortfall and any(map(len, outcome.unpaired()))):
        return Conclusion(doubting(doubt), False, None)
    if shortfall and not (culprit and culprit.kind == "crash"):
        if culprit is None or first is None or outcome.pairs.parent[culprit.pair] == NONE:
            remark = " What does pair up differs." if culprit else ""
            if culprit and (causes := input_causes(outcome, culprit)):
                remark = f" What does pair up differs: {causes[0]}."
            lost = (loss for side in outcome.both for loss in losses(side.log, side.label))
            remark += "".join(f" The {loss}." for loss in islice(lost, 1))
            return Conclusion(f"Too little pairs up to judge: {shortfall}.{remark}", False, None)
        return Conclusion(
            f"{first.headline} But too little pairs up to be sure: {shortfall}.", False, first
        )
    if first is not None:
        return Conclusion(first.headline, False, first)
    extent = _extent_of_agreement(outcome)
    if rest := next(left_out(outcome), ""):
        return Conclusion(f"The recorded parts agree{extent}, but {rest}.", False, None)
    if verdict := next(about_methods(outcome), ""):
        return Conclusion(verdict, False, None)
    return Conclusion(f"The runs agree{extent}.", True, None)


def grounds(outcome: Outcome) -> object:
    """The facts that a verdict without a divergence rests on, to tell which ranks share one."""
    logs, rows = [side.log for side in outcome.both], outcome.rows
    endings = [(log.gaps, [failure.type for failure in log.failures.values()]) for log in logs]
    cells = [column.tobytes() for column in (outcome.statuses, rows["state"], rows["basis"])]
    # Only a verdict on the recorded parts quotes an error.
    error = np.fmax.reduce(outcome.errors, initial=0) if any(left_out(outcome)) else 0
    return endings, outcome.pairs.steps, outcome.plain, outcome.methods, cells, error


def render(outcome: Outcome, conclusion: Conclusion) -> str:
    return "\n".join([conclusion.verdict, *remarks(outcome, conclusion)])


def remarks(outcome: Outcome, conclusion: Conclusion) -> list[str]:
    """The lines of the text below its verdict."""
    details = [] if conclusion.first is None else conclusion.first.details
    return [*(f"  {line}" for line in details), f"{totals(outcome)}.", *notes(outcome)]


def totals(outcome: Outcome) -> str:
    """`12 calls paired: 9 agree, 3 differ`."""
    tally = np.bincount(outcome.statuses, minlength=len(Status))
    differing = tally[Status.INHERITS] + tally[Status.DIVERGES]
    paired = count(len(outcome.pairs), "call")
    return f"{paired} paired: {tally[Status.AGREES]:,} agree, {differing:,} differ"


def notes(outcome: Outcome) -> list[str]:
    """What was not compared, and what differs without being a divergence."""
    lines = []
    if len(harmless := outcome.pairs.reference[outcome.statuses == Status.HARMLESS]):
        lines.append(f"Different, but to no effect: {_listed(outcome.reference.log, harmless)}.")
    for (side, calls), alone in zip(outcome.sides(), outcome.unpaired(), strict=True):
        is_step_lone = in_lone_steps(outcome, side, calls)[alone]
        if steps := len(np.unique(side.steps[alone[is_step_lone]])):
            lines.append(f"Not compared: the {side.label}'s {count(steps, 'other step')}.")
        if not is_step_lone.all():
            lines.append(f"Only in the {side.label}: {_listed(side.log, alone[~is_step_lone])}.")
    for side, calls in outcome.sides():
        if names := lone_names(outcome, side, calls):
            lines.append(f"Only the {side.label} returned {_distinct(names)}.")
    lines += _hidden_differences(outcome)[:_MOST_NAMED]
    lines += _blind_spot(outcome)
    for noun, ours, theirs in (
        ("operators", *(side.is_op.any() for side in outcome.both)),
        ("gradients", *((side.roles == Role.GRAD).any() for side in outcome.both)),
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
    is_coarse = (outcome.roundoffs() > SINGLE) | outcome.needed_tf32
    is_blurred = is_inexact & is_coarse & ~reference.passes_through[pairs.reference]
    chosen = np.flatnonzero(is_blurred)
    _, first = np.unique(reference.sites[pairs.reference[chosen]], return_index=True)
    return [
        f"Rounding may hide this in {call_name(reference.log, pairs.reference[pair])}: {line}"
        for pair in np.sort(chosen[first]).tolist()
        for line in known_differences(outcome, pair)
    ]


def _blind_spot(outcome: Outcome) -> list[str]:
    """How large a fault the coarsest rounding of the runs leaves room for."""
    rows = outcome.rows[outcome.agreeing(Role.OUTPUT) & (outcome.rows["basis"] == Basis.FULL)]
    allowed = np.fmax.reduce(rows["tolerance"], initial=0)
    if outcome.culprit is not None or not (allowed > _COARSE or outcome.needed_tf32):
        return []
    remedy = "with TF32 turned off" if outcome.needed_tf32 else "in float32"
    size = f" of up to {number(allowed)} (relative L2)" if allowed else ""
    return [f"Rounding this coarse could hide a fault{size}. Compare {remedy} to rule it out."]


def _listed(log: Log, calls: Column) -> str:
    sites = log.index.calls["site"][calls]
    examples = dict(zip(sites.tolist(), calls.tolist(), strict=True))
    return _distinct([call_name(log, call) for call in examples.values()])


def _distinct(names: list[str]) -> str:
    return first_few(dict.fromkeys(names), _MOST_NAMED)


def _shortfall(outcome: Outcome) -> str:
    """Why the pairs are too few, or nothing."""
    is_compared = outcome.statuses != Status.UNCOMPARED
    coverage = [_coverage(side, calls, calls[is_compared]) for side, calls in outcome.sides()]
    (ours, our_total), (theirs, their_total) = coverage
    shares = [compared / max(total, 1) for compared, total in coverage]
    # One side may have recorded only a part, on purpose.
    if min(shares) >= 0.5 or (max(shares) >= 0.9 and min(ours, theirs) >= 8):
        return ""
    return (
        f"{ours:,} of the reference's {count(our_total, 'layer')} and "
        f"{theirs:,} of the candidate's {their_total:,} could be compared"
    )


def _steps_apart(outcome: Outcome) -> str:
    """Which steps each side recorded, if they have none in common."""
    ours, theirs = (side.index.steps for side in outcome.both)
    if not (len(ours) and len(theirs)) or np.isin(ours, theirs).any():
        return ""
    spans = []
    for side in outcome.both:
        turns = side.log.iterations()
        first, last, unit = turns.min(), turns.max(), side.log.training.unit
        spans.append(f"{unit} {first:,}" if first == last else f"{unit}s {first:,} to {last:,}")
    return (
        f"the runs have no step in common. The reference recorded {spans[0]}, and the candidate "
        f"{spans[1]}. Record the same ones on both sides"
    )


def _coverage(side: Side, paired: Column, compared: Column) -> tuple[int, int]:
    """Returns (how many layers of the paired steps were compared, how many there are)."""
    is_layer = side.is_leaf & (~side.is_op | side.is_op.all())
    if (is_layer & (side.own_weights > 0)).any():
        is_layer &= side.own_weights > 0
    if len(paired):
        is_layer &= np.isin(side.steps, side.steps[paired])
    is_compared = np.isin(np.arange(len(side.sites)), compared)
    # A block that was compared vouches for its layers. Most of a model is too coarse for that.
    blocks = np.flatnonzero(is_compared & (side.index.subtree_sums(is_layer * 2) <= is_layer.sum()))
    nesting = np.zeros(2 * len(side.sites), np.int32)
    nesting[side.enters[blocks]], nesting[side.exits[blocks]] = 1, -1
    is_compared |= np.cumsum(nesting)[side.enters] > 0
    # A cell that is called once for each position is still one layer.
    layers = np.arange(len(side.sites)) if side.is_op.all() else side.sites
    return len(np.unique(layers[is_layer & is_compared])), len(np.unique(layers[is_layer]))


def _extent_of_agreement(outcome: Outcome) -> str:
    """The rest of the sentence "The runs agree"."""
    bases, errors = agreeing_bases(outcome), outcome.rows["relative_error"]
    words = f" in {count(int((outcome.statuses == Status.AGREES).sum()), 'call')}"
    if outcome.candidate.row is not None:
        words += f" for row {outcome.candidate.row}"
    is_within = outcome.agreeing(Role.OUTPUT) & ~(errors > outcome.rows["tolerance"])
    is_rounded = any(
        remark.kind == "close" for remarks in outcome.plain.values() for remark in remarks
    )
    if bases[Basis.FINGERPRINT] == sum(bases) and not is_rounded:
        words = f" bit for bit{words}"
    elif largest := errors[is_within].max(initial=0):
        words += f", with a relative error of at most {number(largest)}"
    if outcome.needed_tf32:
        words += " once TF32 is allowed for"
    if (outcome.agreeing(Role.GRAD) & outcome.is_proven).any():
        words += ", and so do the gradients"
    if bases[Basis.SUMMARY]:
        share = f"{bases[Basis.SUMMARY]:,} of {count(sum(bases), 'tensor')}"
        words += f", going by summaries alone for {share}"
    if bases[Basis.UNPADDED]:
        words += ", except at padded positions"
    return "; ".join([words, *_provisos(outcome)])


def _provisos(outcome: Outcome) -> Iterator[str]:
    """What the agreement does not cover."""
    rows, reference = outcome.rows, outcome.reference
    if harmless := int((outcome.statuses == Status.HARMLESS).sum()):
        yield f"{harmless:,} more differ with no effect on what follows"
    if returns_in_another_order(outcome):
        yield "the models return their results in another order"
    is_result = np.isin(rows["reference"], reference.index.results) & outcome.is_proven
    sizes = [side.numels[side.values_in(rows[is_result])] for side in outcome.both]
    if (sizes[0] != sizes[1]).any():
        yield "one side returns only a part of the other's result"
    yield from _step_provisos(outcome)
    if mask := mask_despite_agreement(outcome):
        yield f"{mask}, with no more effect than rounding has"
    for side in outcome.both:
        for method in sorted(side.log.method_results.keys() - outcome.methods.keys())[:1]:
            if outcome.candidate.row is None:
                yield f"what the {side.label}'s {method}() itself returned has no counterpart"
            elif side is outcome.candidate:
                yield f"what {method}() itself returned was not compared"
    if np.isin(outcome.candidate.pooled, outcome.candidate.index.results).any():
        yield "a loss or other number for the whole batch was not compared"
    if hidden := len(_hidden_differences(outcome)):
        yield f"rounding may hide the effect of {count(hidden, 'known difference')}"
    is_seen = outcome.agreeing(Role.OUTPUT, Role.GRAD) & ~outcome.pairs.is_inner_op[rows["pair"]]
    values = reference.values_in(rows)[is_seen]
    nan, inf, masked = (reference.counts(name)[values] for name in ("nan", "inf", "negative_inf"))
    if ((nan > 0) | (inf > masked) & (masked != NONE)).any():
        yield "both have NaN or Inf, in the same places"
    if any(
        (side.index.by_site(is_loss_site) & side.index.is_outermost)[alone].any()
        for (side, _), alone in zip(outcome.sides(), outcome.unpaired(), strict=True)
    ):
        yield "a loss has no counterpart"
    if any(side.index.unrecorded_sites for side in outcome.both):
        yield "not every layer was recorded"
    if any(Gap.OTHER_MODELS in side.log.gaps for side in outcome.both):
        yield "only the models that were passed to trace() were recorded"
    silent = []
    for (side, _), (other, calls) in permutations(outcome.sides()):
        is_unknown = side.index.is_outermost & (side.flags & int(CallFlag.OUTPUT_UNKNOWN) > 0)
        if is_unknown.any() or (
            lone_models(other, calls).any() and not side.index.unrecorded_sites
        ):
            silent.append(f"the {side.label} does not say")
    if silent:
        opening = "neither run says" if len(silent) > 1 else silent[0]
        yield f"{opening} which of its tensors is the model's result"
    yield from _gradient_provisos(outcome)


def _step_provisos(outcome: Outcome) -> Iterator[str]:
    ours, theirs = (side.steps[calls] for side, calls in outcome.sides())
    for pair in np.flatnonzero(ours != theirs)[:1].tolist():
        turns = (side.turn(calls[pair]) for side, calls in outcome.sides())
        yield "the reference's {} was compared with the candidate's {}".format(*turns)
    if later := len(np.unique(outcome.candidate.steps[after_the_row(outcome)])):
        yield f"the batch went on for {count(later, 'more step')}"


def _gradient_provisos(outcome: Outcome) -> Iterator[str]:
    rows = outcome.rows
    ours, theirs = ((side.roles == Role.GRAD).any() for side in outcome.both)
    if ours != theirs:
        yield f"only the {SIDE_NAMES[bool(theirs)]} has gradients"
    elif ours and outcome.candidate.row is not None:
        yield "gradients, which depend on the whole batch, were not compared"
    elif not ours and any(Gap.GRADIENTS in side.log.gaps for side in outcome.both):
        yield "gradients were not recorded"
    has_both = (rows["reference"] != NONE) & (rows["candidate"] != NONE)
    is_unknown = (rows["role"] == Role.GRAD) & (rows["state"] == State.UNKNOWN) & has_both
    if unknown := int(is_unknown.sum()):
        yield f"{count(unknown, 'gradient')} could not be compared"
    if outcome.has_switches:
        yield "a few elements of a gradient differ, as where rounding switches a ReLU"
    is_loose = outcome.agreeing(Role.GRAD) & (rows["relative_error"] <= rows["tolerance"])
    if (largest := rows["relative_error"][is_loose].max(initial=0)) > 0.1:
        yield f"rounding leaves errors of up to {number(largest)} in the gradients"


# The table


def comparison_table(outcome: Outcome) -> pd.DataFrame:
    """One row for each pair of tensors, in the order in which they arose."""
    import pandas as pd

    from tracemodel.views.tables import tensor_table

    rows = outcome.rows
    # Without `params=True` there is nothing to say of weights.
    rows = rows[
        (rows["state"] != State.UNKNOWN) | ~np.isin(rows["role"], (Role.PARAMETER, Role.BUFFER))
    ]
    columns: dict[str, Any] = {
        "step": outcome.reference.steps[outcome.pairs.reference[rows["pair"]]].astype(np.int64),
        "role": _labels([role.name for role in Role], rows["role"]),
        "status": _labels([state.name for state in State], rows["state"]),
        "basis": _labels([basis.name for basis in Basis], rows["basis"]),
        **{name: rows[name] for name in METRICS},
    }
    for side, calls in outcome.sides():
        # A missing gradient has no slot, so another slot of its call stands in for it.
        any_slot = np.zeros(len(side.sites), np.int64)
        any_slot[side.owners] = np.arange(len(side.owners))
        is_missing = rows[side.label] == NONE
        table = tensor_table(
            side.log, np.where(is_missing, any_slot[calls[rows["pair"]]], rows[side.label])
        )
        columns |= {f"{side.label}_{name}": table[name] for name in _OF_CALL}
        columns |= {f"{side.label}_{name}": table[name].mask(is_missing) for name in _OF_TENSOR}
    columns["reason"] = pd.array(np.array(list(outcome.reasons), object)[rows["reason"]], "str")
    leading = ["reference_path", "candidate_path", "reference_name"]
    return pd.DataFrame({name: columns[name] for name in leading} | columns, copy=False)


def _labels(names: Sequence[str], codes: Column) -> pd.Categorical[Any]:
    import pandas as pd

    categories = pd.Index([name.lower() for name in names], dtype="str")
    return pd.Categorical.from_codes(codes.astype(np.int8), categories)
