"""Whether there is evidence for all of both runs and their results.

A doubt ends the sentence "No divergence in what both sides ran, but …", and may go on to say what
to do.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cache
from itertools import permutations

import numpy as np
from torch import Tensor

from tracemodel.comparison.metrics import SINGLE, Tolerance, allowed_error, is_integer, measure
from tracemodel.comparison.plain import class_of
from tracemodel.comparison.rows import Basis, Outcome, State, Status, is_summed
from tracemodel.comparison.side import SIDE_NAMES, Side, summary_distance
from tracemodel.log import forms
from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Gap, Role, Site
from tracemodel.log.wording import call_name, count, module_name

_JUDGED_APART = frozenset(
    {
        Gap.STEPS,
        Gap.SELECTION,
        Gap.OTHER_MODELS,
        Gap.GRADIENTS,
        Gap.NO_MATCH,
        Gap.RESULT,
        Gap.NAN_RESULT,
    }
)
"""The gaps that the user chose or that concern a result. They count by what they left out."""
_ADVICE = {
    Gap.MAX_CALLS: ". Raise max_calls",
    Gap.TOO_MANY_ITEMS: ". Pass or return fewer items",
    Gap.COMPILED: ". To check them, compare the compiled model's output outside a trace",
}
_CACHE = re.compile(r"Cache|KV|Past")
_KEEP = 'Trace with keep="all" or a larger memory, and close no trace before comparing it'
_COMPARE_IT = "Compare that yourself, and test `first is None` for the calls"


def doubting(doubt: str) -> str:
    return f"No divergence in what both sides ran, but {doubt}."


def doubts_about(outcome: Outcome) -> Iterator[str]:
    """Why runs without a divergence are not known to agree, the gravest reason first."""
    for side in outcome.both:
        yield from losses(side.log, f"the {side.label}")
    ours, theirs = outcome.pairs.steps
    if ours != theirs and not after_the_row(outcome).any():
        steps = f"the reference has {count(ours, 'step')} and the candidate {theirs:,}"
        yield steps + _steps_compared(outcome)
    if outcome.tolerance is not None and (unread := agreeing_bases(outcome)[Basis.SUMMARY]):
        yield f"rtol and atol could not be checked for {count(unread, 'tensor')}. {_KEEP}"
    yield from _lone_passes(outcome)
    for side in outcome.both:
        yield from _unreturned(side)
        yield from _only_statistics(outcome, side)
    yield from _weak_results(outcome)
    yield from _plain_results(outcome)
    yield from _lone_results(outcome)
    if not any(_unrecorded_model(side) for side in outcome.both):
        yield from _unpaired_results(outcome)
    yield from _nothing_finite(outcome)
    yield from _switched_gradients(outcome)
    yield from _unseen_gradients(outcome)
    is_unknown = outcome.rows["state"] == State.UNKNOWN
    if summed := int((is_summed(outcome.reference, outcome.rows) & is_unknown).sum()):
        yield f"{count(summed, 'gradient')} of several backward passes could not be summed. {_KEEP}"


def in_lone_steps(outcome: Outcome, side: Side, calls: Column) -> Column:
    """By call: whether the other side has fewer steps, and lacks this call's whole step.

    `calls` are the paired ones. If there are none, the number of steps is not the reason.
    """
    ours, theirs = outcome.pairs.steps
    is_longer = ours > theirs if side is outcome.reference else theirs > ours
    is_lone: Column = ~np.isin(side.steps, side.steps[calls]) & (is_longer and len(calls) > 0)
    return is_lone


def _steps_compared(outcome: Outcome) -> str:
    for side, calls in outcome.sides():
        if in_lone_steps(outcome, side, calls).any():
            steps = np.unique(side.steps[calls]).tolist()
            if len(steps) == 1:
                return f", so only step {steps[0]:,} was compared"
            return f", so only {len(steps):,} steps were compared"
    return ""


def after_the_row(outcome: Outcome) -> Column:
    """By call of the candidate: whether `generate()` made it once the sample alone had ended."""
    side = outcome.candidate
    if side.row is None or any(
        len(one.log.method_results.get("generate", ())) != 1 for one in outcome.both
    ):
        return np.zeros(len(side.steps), bool)
    is_later: Column = side.steps > outcome.reference.steps.max(initial=NONE)
    return is_later


def left_out(outcome: Outcome) -> Iterator[str]:
    """The results that the user chose not to record, and of which nothing can be said."""
    for side in outcome.both:
        if side.skips_steps:
            yield f"the {side.label} ran steps that it did not record"
        elif side.log.settled.calls:
            yield f"the {side.label} kept only a window of its iterations"
        elif name := _unrecorded_model(side):
            yield f"the {side.label} did not record what {name} returned"
    for side in outcome.both:
        for site in side.log.sites:
            if site.method not in ("", "forward", "__init__", *side.log.method_results):
                method = f"{site.model}.{site.method}()"
                yield f"the {side.label} did not see what {method} returned. {_COMPARE_IT}"
    is_silent = outcome.pairs.is_final & (outcome.statuses == Status.UNCOMPARED)
    if is_silent.any() and outcome.plain:
        yield "a model returns nothing, so only its layers were compared"


def losses(log: Log, subject: str) -> Iterator[str]:
    """How a run, or its recording, was cut short."""
    interrupts = (failure for failure in log.failures.values() if failure.interrupt)
    failures = (*map(log.failures.get, (*log.crashes, NONE)), *interrupts)
    yield from (f"{subject} raised {failure.type}" for failure in failures if failure)
    if log.is_running:
        yield f"{subject} is still running. Compare it after its with block"
    for gap, what in log.gaps.items():
        if gap not in _JUDGED_APART:
            yield f"{subject} did not look at {what}{_ADVICE.get(gap, '')}"


def agreeing_bases(outcome: Outcome) -> list[int]:
    """By `Basis`: how many outputs and gradients agree on it."""
    bases = outcome.rows["basis"][outcome.agreeing(Role.OUTPUT, Role.GRAD)]
    counts: list[int] = np.bincount(bases, minlength=len(Basis)).tolist()
    return counts


def _unrecorded_model(side: Side) -> str:
    """The name of a module that ran unrecorded, with no recorded one around it; or nothing."""
    if not (side.is_native and side.index.unrecorded_sites):
        return ""
    sites = (side.log.sites[site] for site in np.unique(side.sites).tolist())
    recorded = {(site.model, site.path) for site in sites if site.kind == "module"}
    for site in side.index.unrecorded_sites:
        parts = site.path.split(".")
        around = ((site.model, ".".join(parts[:depth])) for depth in range(len(parts) + 1))
        if site.kind == "module" and recorded.isdisjoint(around):
            return module_name(site)
    return ""


def _unreturned(side: Side) -> Iterator[str]:
    is_open = side.index.is_outermost & (side.index.calls["output_form"] == NONE) & side.is_native
    for call in np.flatnonzero(is_open)[:1].tolist():
        unseen = f"the {side.label} did not see what {side.call_name(call)} returned"
        if side.flags[call] & CallFlag.INFERRED:
            yield f"{unseen}, as its forward() was called directly. Pass the model to trace()"
        else:
            yield unseen


def _only_statistics(outcome: Outcome, side: Side) -> Iterator[str]:
    if side.is_native:
        return
    rows = outcome.rows[outcome.agreeing(Role.OUTPUT) & (outcome.rows["basis"] == Basis.SUMMARY)]
    if any(value not in side.log.store for value in side.values_in(rows).tolist()):
        yield (
            f"the {side.label} is a dump of statistics. They match, but would also if the elements "
            "were in another order. Dump the full tensors to be sure"
        )


def _weak_results(outcome: Outcome) -> Iterator[str]:
    """Results that have a counterpart, and were not seen to match it element by element."""
    rows, reference = outcome.rows, outcome.reference
    is_result = np.isin(rows["reference"], reference.index.results)
    is_result |= np.isin(rows["candidate"], outcome.candidate.index.results)
    is_result &= reference.numels[reference.values_in(rows)] != 0
    # A row has no loss of its own. Where the loss is all that a model returns, that is a doubt.
    is_excused = outcome.has_agreeing_tensor[rows["pair"]] | ~outcome.pairs.is_final[rows["pair"]]
    is_excused |= reference.index.by_site(is_loss_site)[outcome.pairs.reference[rows["pair"]]]
    is_result &= ~(np.isin(rows["candidate"], outcome.candidate.pooled) & is_excused)
    agrees = rows["state"] == State.AGREES
    for is_weak, words in (
        (rows["state"] == State.UNKNOWN, f"could not be compared. {_KEEP}"),
        (
            agrees & ~outcome.is_proven,
            f"is known by summaries alone, which do not show where each element is. {_KEEP}",
        ),
        (
            agrees & (rows["relative_error"] > rows["tolerance"]),
            "is too near zero to tell an error from rounding. Pass atol to say what is too much",
        ),
    ):
        for row in rows[is_result & is_weak][:1]:
            slots = [(side, int(row[side.label])) for side in outcome.both]
            notes = [side.why_unread(slot) for side, slot in slots if side.why_unread(slot)]
            name = _output_name(*slots[0])
            yield (
                f"the {name} was not read. {notes[0].rstrip('.')}"
                if notes
                else f"the {name} {words}"
            )


def _plain_results(outcome: Outcome) -> Iterator[str]:
    reference, state = outcome.reference, None
    for pair, remarks in outcome.plain.items():
        call = outcome.pairs.reference[pair]
        for kind, name, words, class_name, _ in remarks:
            if kind == "unknown":
                yield f"the {name} of {reference.call_name(call)} {words}"
            elif kind == "object":
                state = _classes_given_to_layers(reference) if state is None else state
                # A KV cache is filled with what the layers made, and that was compared.
                is_state = _CACHE.search(class_name) and (
                    class_name in state or reference.index.unrecorded_sites
                )
                if not (is_state and outcome.has_agreeing_tensor[pair]):
                    yield (
                        f"the {name} of {reference.call_name(call)} is an object ({class_name}) "
                        "that was not read. Return its tensors in a tuple, a dict or a dataclass"
                    )


def _classes_given_to_layers(side: Side) -> set[str]:
    used = np.unique(side.index.calls["input_form"][(side.parents != NONE) & ~side.is_op])
    given = (side.log.forms[form] for form in used.tolist() if form != NONE)
    return {class_of(leaf) for form in given for leaf in forms.leaves(form) if leaf}


def _nothing_finite(outcome: Outcome) -> Iterator[str]:
    """NaN equals NaN here, so whatever went into it is lost. `-inf` alone is a mask."""
    for side in outcome.both:
        if result := side.log.gaps.get(Gap.NAN_RESULT):
            yield f"{result} has NaN in the {side.label}, which may hide a difference"
    side = outcome.reference
    is_output = outcome.agreeing(Role.OUTPUT) & ~outcome.pairs.is_inner_op[outcome.rows["pair"]]
    slots = outcome.rows["reference"][is_output]
    values = side.values[slots]
    nan, inf, masked = (side.counts(name)[values] for name in ("nan", "inf", "negative_inf"))
    sizes = side.index.by_signature(lambda meta: meta.numel or NONE, NONE)[values]
    for slot in slots[(nan + inf == sizes) & (nan + inf > masked) & (sizes > 0)][:1]:
        yield (
            f"the {_output_name(side, slot)} is all NaN or Inf on both sides, which hides "
            "any difference. See the verdict of either trace"
        )


def _switched_gradients(outcome: Outcome) -> Iterator[str]:
    rows = outcome.rows
    is_open = (rows["state"] == State.UNKNOWN) & (rows["basis"] == Basis.FULL)
    for slot in rows["reference"][is_open & (rows["role"] == Role.GRAD)][:1]:
        name = _output_name(outcome.reference, slot)
        yield (
            f"a few elements of the {name} get a gradient on one side only. That is a fault, or "
            "rounding switched a ReLU or a maximum. Compare in float32, or on another batch"
        )


def _unseen_gradients(outcome: Outcome) -> Iterator[str]:
    """Rounding in the forward pass explains other bits in a gradient. Without it, nothing does."""
    is_exact = outcome.rows["basis"][outcome.agreeing(Role.OUTPUT)] == Basis.FINGERPRINT
    unseen = int((outcome.agreeing(Role.GRAD) & ~outcome.is_proven).sum())
    if unseen and is_exact.all():
        yield (
            f"after equal forward passes, {count(unseen, 'gradient')} with other bits could be "
            f"compared only by summaries. {_KEEP}"
        )


# What one side ran or returned that has no counterpart


def _lone_outputs(outcome: Outcome, side: Side, calls: Column) -> Column:
    """The slots of what one side's paired outermost calls returned that have no counterpart."""
    is_outermost = _are_outermost(outcome)
    slots = side.index.results[np.isin(side.owners[side.index.results], calls[is_outermost])]
    return np.setdiff1d(slots, outcome.rows[side.label][is_outermost[outcome.rows["pair"]]])


def lone_names(outcome: Outcome, side: Side, calls: Column) -> list[str]:
    """The names of the results without a counterpart, whether or not they are tensors."""
    results = [(side.name(slot), side.owners[slot]) for slot in _lone_outputs(outcome, side, calls)]
    results += [(name, calls[pair]) for pair, name in _lone_plain(outcome, side)]
    return [f"{name} of {call_name(side.log, call)}" for name, call in results]


def returns_in_another_order(outcome: Outcome) -> bool:
    """Whether some result has a counterpart at another place of a tuple with the same places."""
    rows = outcome.rows[outcome.pairs.is_final[outcome.rows["pair"]]]
    rows = rows[rows["role"] == Role.OUTPUT]
    ours, theirs = (
        [side.name(slot) for slot in rows[side.label].tolist()] for side in outcome.both
    )
    return ours != theirs and sorted(ours) == sorted(theirs)


def _output_name(side: Side, slot: int) -> str:
    return f"{side.name(slot)} of {side.call_name(side.owners[slot])}"


def _lone_passes(outcome: Outcome) -> Iterator[str]:
    """A model without weights, such as a loss, may be a function on the other side."""
    unpaired = outcome.unpaired()
    has_spare = [
        side.own_weights[alone].any()
        for (side, _), alone in zip(outcome.sides(), unpaired, strict=True)
    ]
    for own, (side, calls) in enumerate(outcome.sides()):
        is_lone = side.index.is_model & ~side.index.holds_any(calls)
        if own:
            is_lone &= ~after_the_row(outcome)
        if side.own_weights.any():
            is_lone &= side.index.subtree_sums(side.own_weights) > 0
        # Loose layers may be fused on one side and split on the other.
        if has_spare[1 - own]:
            is_lone &= ~side.is_leaf | ~np.isin(side.steps, side.steps[calls])
        for call in np.flatnonzero(is_lone)[:1].tolist():
            yield f"only the {side.label} ran {side.call_name(call)}"


def _lone_results(outcome: Outcome) -> Iterator[str]:
    """A port may leave out side results, but not the main one, nor return others in their place."""
    is_native = outcome.reference.is_native and outcome.candidate.is_native
    unchecked, lists_of = [], cache(Side.result_lists)
    for (side, calls), (other, partners) in permutations(outcome.sides()):
        pair_of = np.zeros(len(side.sites), np.int64)
        pair_of[calls] = np.arange(len(calls))
        slots = _lone_outputs(outcome, side, calls)
        are_new = ~np.isin(side.values[slots], _proven_values(outcome, side) if len(slots) else [])
        names = [_output_name(side, slot) for slot in slots[are_new][:1]]
        for slot, is_new in zip(slots.tolist(), are_new.tolist(), strict=True):
            call = side.owners[slot]
            is_due = is_native and _must_return_alike(outcome, pair_of[call])
            if is_native and not is_due:
                # The other side returned the same list, but a shorter one.
                theirs = other.log.values_of(partners[pair_of[call]], Role.OUTPUT)
                is_due = any(
                    side.name(slot).startswith(prefix)
                    and any(name.startswith(prefix + "0") for name in theirs)
                    for prefix in lists_of(side, call)
                )
            if is_due or (is_new and slot == side.main_result(call)):
                yield f"only the {side.label} returned the {_output_name(side, slot)}"
        for pair, name in _lone_plain(outcome, side):
            names.append(f"{name} of {side.call_name(calls[pair])}")
            if _must_return_alike(outcome, pair):
                yield f"only the {side.label} returned the {names[-1]}"
        unchecked += names[:1]
    if is_native and len(unchecked) == 2:
        yield f"the reference's {unchecked[0]} and the candidate's {unchecked[1]} do not pair up"
    if is_native:
        yield from _nothing_in_common(outcome)


def _unpaired_results(outcome: Outcome) -> Iterator[str]:
    """The result of a last call without a counterpart must be some tensor of the other side."""
    is_native = outcome.reference.is_native and outcome.candidate.is_native
    for (side, calls), alone in zip(outcome.sides(), outcome.unpaired(), strict=True):
        is_last = side.enters > side.enters[calls[~side.is_op[calls]]].max(initial=NONE)
        is_last[calls] = False
        if side is outcome.candidate:
            is_last &= ~after_the_row(outcome)
        # On several ranks, last operators also gather what the model returned.
        is_own_code = is_native and side.log.world_size == 1
        operators = alone[(is_last & side.is_op & (side.parents == NONE))[alone] & is_own_code]
        # A loss may be a function on the other side, and a dump may lack any layer without weights.
        is_loss = side.index.by_site(is_loss_site)
        has_weights = side.index.subtree_sums(side.own_weights) > 0
        is_last &= side.index.is_outermost & (has_weights | ~is_loss & ~side.is_op & is_native)
        lone = np.flatnonzero(is_last | lone_models(side, calls)).tolist()
        lone += [call for call in operators.tolist() if side.main_outputs[call] != NONE][-1:]
        proven = set(_proven_values(outcome, side).tolist()) if lone else set()
        for call in lone:
            if side.main_outputs[call] == NONE:
                is_found = not side.is_native
            else:
                slot = side.main_result(call)
                is_found = side.values[slot] in proven or _is_among_operators(outcome, side, slot)
            if not is_found:
                yield f"what the {side.label}'s {side.call_name(call)} returned has no counterpart"


def is_loss_site(site: Site) -> bool:
    return site.type.endswith("Loss")


def lone_models(side: Side, calls: Column) -> Column:
    """By call: whether it is a whole model of which only the parts are among the paired `calls`."""
    is_lone: Column = side.index.is_model & side.index.holds_any(calls)
    is_lone[calls] = False
    return is_lone


def _is_among_operators(outcome: Outcome, side: Side, slot: int) -> bool:
    """A dump may lack the model's call, and hold the operators of its own code in its place."""
    other = outcome.candidate if side is outcome.reference else outcome.reference
    is_loose = (
        other.is_op & (other.parents == NONE) & (other.steps == side.steps[side.owners[slot]])
    )
    slots = np.flatnonzero(is_loose[other.owners] & (other.roles == Role.OUTPUT))
    slots = slots[other.numels[other.values[slots]] == side.numels[side.values[slot]]]
    values = np.full(len(slots), side.values[slot]), other.values[slots]
    nearest = slots[np.argsort(summary_distance(side, other, *values))[:1]].tolist()
    return any(are_close(outcome, side.read(slot), other.read(near)) for near in nearest)


def are_close(outcome: Outcome, ours: Tensor | None, theirs: Tensor | None) -> bool:
    """For results that are in no row: whether they differ by no more than a last call may add."""
    if ours is None or theirs is None or ours.numel() != theirs.numel():
        return False
    tolerance = None if is_integer(ours) else outcome.tolerance
    found = measure(ours, theirs.reshape(ours.shape), tolerance or Tolerance(0, 0))
    if tolerance is not None or is_integer(ours):
        return not found.outside
    carried = np.fmax.reduce(outcome.errors[outcome.statuses == Status.AGREES], initial=0)
    roundoff = max(side.roundoffs.max(initial=SINGLE) for side in outcome.both)
    is_small = found.relative_error <= allowed_error(carried, roundoff)
    return is_small and not found.non_finite_mismatches


def _are_outermost(outcome: Outcome) -> Column:
    ours, theirs = (side.index.is_outermost[calls] for side, calls in outcome.sides())
    both: Column = ours & theirs
    return both


def _proven_values(outcome: Outcome, side: Side) -> Column:
    values: Column = side.values_in(outcome.rows)[outcome.is_proven]
    return values


def _lone_plain(outcome: Outcome, side: Side) -> Iterator[tuple[int, str]]:
    for pair, remarks in outcome.plain.items():
        yield from ((pair, remark.name) for remark in remarks if remark.side == side.label)


def _must_return_alike(outcome: Outcome, pair: int) -> bool:
    """Whether both calls are of one class, and were given the same arguments."""
    ours, theirs = (side.form(calls[pair], Role.INPUT) for side, calls in outcome.sides())
    return bool(outcome.pairs.same_code[pair]) and ours == theirs


def _nothing_in_common(outcome: Outcome) -> Iterator[str]:
    """Without a tensor that agrees, no result is known to be a mere side result."""
    is_unseen = _are_outermost(outcome) & ~outcome.has_agreeing_tensor
    for pair in np.flatnonzero(is_unseen & (outcome.statuses != Status.HARMLESS)).tolist():
        has_tensor = [side.main_outputs[calls[pair]] != NONE for side, calls in outcome.sides()]
        name = outcome.reference.call_name(outcome.pairs.reference[pair])
        if has_tensor[0] != has_tensor[1]:
            yield f"{name} returned no tensor in the {SIDE_NAMES[bool(has_tensor[0])]}"
        elif any(remark.kind == "lone" for remark in outcome.plain.get(pair, ())):
            yield f"what {name} returned could not be compared"


def about_methods(outcome: Outcome) -> Iterator[str]:
    """Verdicts for runs whose calls all agree, if what a method made of them is not known to."""
    found = [(method, remark) for method, remarks in outcome.methods.items() for remark in remarks]
    for method, (kind, name, words, class_name, side) in sorted(
        found, key=lambda pair: pair[1].kind != "differs"
    ):
        if kind == "differs":
            yield f"The runs differ in what {method}() returns, not in a call: its {name} {words}."
        elif kind == "lone":
            yield doubting(f"only the {side}'s {method}() has the {name}")
        elif kind == "unknown" or (kind == "object" and not _CACHE.search(class_name)):
            problem = "was not read" if kind == "object" else "could not be shown to agree"
            yield doubting(f"the {name} of {method}() {problem}. {_COMPARE_IT}")
