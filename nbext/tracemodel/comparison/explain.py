"""Words for a divergence: where it is, how large, and what may have caused it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tracemodel.comparison import metrics
from tracemodel.comparison.checksums import OTHER_CHECKSUM
from tracemodel.comparison.metrics import Tolerance, epsilon_gap, roundoff_of
from tracemodel.comparison.padding import input_causes, may_mix_positions
from tracemodel.comparison.rows import Basis, Culprit, Outcome, State, Status
from tracemodel.comparison.side import SIDE_NAMES, Side
from tracemodel.findings.messages import at_step
from tracemodel.log import forms
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.log.wording import call_name, name_within, non_finite_counts, number, tensor_type

_WITHOUT_EFFECT = frozenset({"inplace", "gradient_checkpointing"})
_MODELESS = re.compile(
    r"(Linear|Conv(Transpose)?\d[dD]|Embedding|(Layer|RMS|Group)Norm|Pool\dd|Activation"
    r"|GELU|SiLU|(?<!R)ReLU6?|Tanh|Sigmoid|Softmax|Identity|Flatten)$"
)
"""Classes that do the same in training and in evaluation."""
_QUANTIZED = re.compile(r"quantized|quanto|bitsandbytes|torchao|Quant|GPTQ|AWQ")
_TEXT = re.compile(r"<text of [^<>]*>")
_ABRIDGED = re.compile(r"…| #[0-9a-f]{16}>|<built-in ")
_UNRECORDED = "Its weights were not recorded. Trace with params=True to compare them."


_MOST_NAMED = 4


class Explanation(NamedTuple):
    reference: int
    candidate: int
    headline: str
    details: list[str]


def explain(outcome: Outcome, culprit: Culprit) -> Explanation:
    calls = _blamed_calls(outcome, culprit)
    details = _symptom(outcome, culprit)
    if culprit.operator != NONE:
        details += _possible_causes(outcome, culprit.operator)
    is_pair = calls == tuple(paired[culprit.pair] for _, paired in outcome.sides())
    has_causes = culprit.kind not in ("input", "loss") and (is_pair or culprit.operator != NONE)
    if has_causes:
        details += _possible_causes(outcome, culprit.pair)
    if culprit.kind in ("output", "crash", "plain") and culprit.operator == NONE:
        details += _lone_children(outcome, culprit, calls) + _odd_children(outcome, culprit)
    if culprit.kind in ("gradient", "loss"):
        # A hook changes the gradient that arrives at a call, or the one that it passes on.
        seen_at = int(outcome.rows["pair"][culprit.row])
        sites = np.array([side.sites[calls] for side, calls in outcome.sides()]).T
        suspects = {
            (*sites[pair],): pair for pair in [seen_at, *_child_modules(outcome, culprit.pair)]
        }
        if has_causes:
            suspects.pop((*sites[culprit.pair],), None)
        details += [line for pair in suspects.values() for line in _hooks(outcome, pair)][
            :_MOST_NAMED
        ]
    if culprit.kind == "gradient" and NONE in outcome.rows[list(SIDE_NAMES)][culprit.row].item():
        details.append("There the layer is frozen, or its result is detached or unused.")
    if culprit.kind == "output" and (outcome.rows["role"][: culprit.row] == Role.GRAD).any():
        details.append(
            "The gradients before this agree. If the weights were updated since, look at the "
            "optimizer: Adam and its kin can turn rounding into a visible difference."
        )
    if _follows_dropped_step(outcome, calls):
        details.append(
            "A window dropped the iterations before this one, and the runs may have parted there. "
            "To compare them, trace both runs with a larger window or with none."
        )
    causes = input_causes(outcome, culprit)
    details[1:1] = [f"Also, {cause}." for cause in causes[1:]]
    is_unexplained = outcome.candidate.row is not None and culprit.kind == "output" and not causes
    if is_unexplained and may_mix_positions(outcome, culprit):
        details.append(
            "If the model is the same on both sides, the row's padding or the other rows of the "
            "batch reach its result here."
        )
    headline = _headline(outcome, culprit, calls)
    if causes and culprit.kind != "input":
        headline = f"{headline.removesuffix('.')}: {causes[0]}."
    elif causes and outcome.candidate.row is not None:
        headline = f"The runs first differ in what {_name(outcome, calls)} is given: {causes[0]}."
    elif causes:
        headline = f"The inputs already differ: {causes[0]}."
    return Explanation(*calls, headline, details)


def _blamed_calls(outcome: Outcome, culprit: Culprit) -> tuple[int, int]:
    """On each side, the innermost call around the place, even one without a counterpart."""
    pair = culprit.pair if culprit.operator == NONE else culprit.operator
    blamed = [int(calls[pair]) for _, calls in outcome.sides()]
    after = _previous_pair(outcome, culprit)
    if culprit.operator == NONE and NONE not in (after, culprit.before):
        for position, (side, calls) in enumerate(outcome.sides()):
            slot = outcome.rows[side.label][culprit.row]
            blamed[position] = _maker(side, side.values[slot], calls[after], calls[culprit.before])
    return blamed[0], blamed[1]


def _maker(side: Side, value: int, after: int, before: int) -> int:
    """The call whose own code made a value between two calls: it returns it, or holds both."""

    def returns(call: int) -> bool:
        return any(side.values[slot] == value for slot in side.log.slots_of(call, Role.OUTPUT))

    is_new = not returns(after)
    around = side.log.ancestors_of(after)
    return next(
        call for call in around if side.index.contains(call, before) or (is_new and returns(call))
    )


def _child_modules(outcome: Outcome, pair: int) -> list[int]:
    pairs = outcome.pairs
    is_child = (pairs.parent == pair) & ~outcome.reference.is_op[pairs.reference]
    children: list[int] = np.flatnonzero(is_child).tolist()
    return children


def _previous_pair(outcome: Outcome, culprit: Culprit) -> int:
    """The last child before the place where the call's own code went wrong."""
    children = _child_modules(outcome, culprit.pair)
    return max(
        (pair for pair in children if culprit.before == NONE or pair < culprit.before), default=NONE
    )


def _name(outcome: Outcome, calls: tuple[int, int]) -> str:
    ours, theirs = outcome.reference.log, outcome.candidate.log
    name = call_name(ours, calls[0])
    if ours.site_of(calls[0]).path != theirs.site_of(calls[1]).path:
        name += f" (the candidate's {call_name(theirs, calls[1])})"
    if ours.calls[calls[0]].step == theirs.calls[calls[1]].step:
        return name + at_step(ours, calls[0])
    turns = (side.turn(call) for side, call in zip(outcome.both, calls, strict=True))
    return "{} at {} (the candidate's {})".format(name, *turns)


def _follows_dropped_step(outcome: Outcome, calls: tuple[int, int]) -> bool:
    return any(
        side.log.settled.calls and side.steps[call] > 0 and side.steps[call] - 1 not in side.steps
        for side, call in zip(outcome.both, calls, strict=True)
    )


def _headline(outcome: Outcome, culprit: Culprit, calls: tuple[int, int]) -> str:
    name = _name(outcome, calls)
    if culprit.kind == "input":
        return f"The inputs already differ: {name} was not given the same values."
    if culprit.kind == "loss":
        return f"The gradients already differ where they enter {name}: look at the loss."
    if culprit.kind == "plain":
        return f"The runs first differ in what {name} returns."
    if culprit.kind == "gradient":
        return f"The gradients first differ in the backward pass of {name}."
    if culprit.kind == "crash":
        crashed = SIDE_NAMES[bool(outcome.candidate.crashed[calls[1]])]
        return f"The runs first differ in {name}, where only the {crashed} raised."
    log, pairs = outcome.reference.log, outcome.pairs
    neighbours = ("after", _previous_pair(outcome, culprit)), ("before", culprit.before)
    place = " and ".join(
        f"{word} {name_within(log, pairs.reference[pair], calls[0])}"
        for word, pair in neighbours
        if pair != NONE
        and culprit.operator == NONE
        and outcome.reference.index.contains(calls[0], pairs.reference[pair])
    )
    is_unsure = _follows_summaries(outcome, culprit) or _follows_dropped_step(outcome, calls)
    hedge = "or before " if is_unsure else ""
    return f"The runs first differ in {hedge}{name}{', ' if place else ''}{place}."


def _follows_summaries(outcome: Outcome, culprit: Culprit) -> bool:
    """Whether an earlier difference may have gone unseen."""
    earlier = outcome.rows[: culprit.row]
    earlier = earlier[(earlier["role"] == Role.OUTPUT) & (earlier["state"] == State.AGREES)]
    return bool((earlier["basis"] == Basis.SUMMARY).any())


def _symptom(outcome: Outcome, culprit: Culprit) -> list[str]:
    if culprit.kind == "crash":
        failures = (side.log.failures.get(calls[culprit.pair]) for side, calls in outcome.sides())
        return [f"{failure.type}: {failure.message}" for failure in failures if failure]
    if culprit.kind == "plain":
        remark = next(remark for remark in outcome.plain[culprit.pair] if remark.kind == "differs")
        model = call_name(outcome.reference.log, outcome.pairs.reference[culprit.pair])
        return [f"The {remark.name} of {model} {remark.words}."]
    row = outcome.rows[culprit.row]
    log, call = outcome.reference.log, outcome.pairs.reference[row["pair"]]
    side = outcome.candidate if row["reference"] == NONE else outcome.reference
    name = side.name(row[side.label])
    is_plain = name == "input" or row["role"] != Role.INPUT
    subject = name if is_plain else f"input {name}"
    subject = f"gradient of the {subject}" if row["role"] == Role.GRAD else subject
    lines = [f"The {subject} of {call_name(log, call)} {_describe(outcome, culprit.row)}."]
    if row["relative_error"] <= row["tolerance"] and (reason := outcome.reason(culprit.row)):
        lines.append(f"That is within the {number(row['tolerance'])} allowed, but {reason}.")
    return lines


def _describe(outcome: Outcome, row: int) -> str:
    """How two tensors differ, as the rest of a sentence about them."""
    cells = outcome.rows[row]
    slots = (outcome.reference, cells["reference"]), (outcome.candidate, cells["candidate"])
    if NONE in (cells["reference"], cells["candidate"]):
        return f"is missing in the {SIDE_NAMES[bool(cells['candidate'] == NONE)]}"
    if cells["basis"] == Basis.SHAPE:
        ours, theirs = (tensor_type(side.signature(slot), device=False) for side, slot in slots)
        return f"differs in shape: {ours} against {theirs}"
    if outcome.reason(row) == OTHER_CHECKSUM:
        return "has another checksum, which does not tell by how much it differs"
    ours, theirs = (non_finite_counts(side.log, side.values[slot]) for side, slot in slots)
    if ours != theirs or (ours and not cells["relative_error"] > 0):
        return f"has {ours or 'no NaN or Inf'} in the reference, and {theirs or 'none'}" + (
            " elsewhere in the candidate" if ours == theirs else " in the candidate"
        )
    if cells["basis"] == Basis.FULL and cells["tolerance"] == 0:
        return f"differs: {outcome.reason(row)}"
    error = number(cells["relative_error"])
    if cells["basis"] == Basis.SUMMARY and math.isnan(cells["relative_error"]):
        return 'differs, going by its fingerprint. Trace with keep="all" to see where'
    if cells["basis"] == Basis.SUMMARY:
        return f"differs by {error} (relative), going by summaries alone"
    if cells["state"] == State.REORDERED:
        return "seems to hold the same elements in another order"
    # A tensor of zeros has no direction.
    cosine = "" if math.isnan(cells["cosine"]) else f"cosine {cells['cosine']:.6f}, "
    return (
        f"differs by {error} (relative L2): largest error {number(cells['max_abs_error'])}, "
        f"{cosine}{cells['outside']:.1%} of elements outside tolerance" + _factor(outcome, row)
    )


def _factor(outcome: Outcome, row: int) -> str:
    cells, reference, candidate = outcome.rows[row], outcome.reference, outcome.candidate
    ours = reference.sizes[reference.values[cells["reference"]]]
    theirs = candidate.sizes[candidate.values[cells["candidate"]]]
    is_sum = cells["reference"] in reference.earlier_passes
    if is_sum or not (ours > 0 and cells["relative_error"] > 1e-3):
        return ""
    factor = math.copysign(theirs / ours, cells["cosine"])
    is_scaled = 1 - abs(cells["cosine"]) < 1e-4 * min(1, (factor - 1) ** 2)
    return f". The candidate's is {factor:.4g} times the reference's" if is_scaled else ""


def _lone_children(outcome: Outcome, culprit: Culprit, blamed: tuple[int, int]) -> list[str]:
    """The modules without a counterpart that ran on the way to the difference."""
    lines, after = [], _previous_pair(outcome, culprit)
    for (side, calls), alone, call in zip(outcome.sides(), outcome.unpaired(), blamed, strict=True):
        start = side.enters[call] if after == NONE else side.exits[calls[after]]
        end = side.exits[call] if culprit.before == NONE else side.enters[calls[culprit.before]]
        fork = start if after == NONE else _first_sight_of_input(side, calls[after])
        is_parallel = (side.parents[alone] == call) & (side.enters[alone] >= fork)
        is_near = is_parallel | (side.enters[alone] > start)
        is_idle = side.is_op | side.passes_through | side.index.holds_any(calls)
        alone = alone[is_near & (side.exits[alone] < end) & ~is_idle[alone]]
        if len(outermost := alone[~np.isin(side.parents[alone], alone)]):
            names = [_child_label(side, child, call) for child in outermost[-_MOST_NAMED:].tolist()]
            listed = ", ".join(dict.fromkeys(names))
            lines.append(f"Only the {side.label} ran {listed} before that point.")
    return lines


def _first_sight_of_input(side: Side, call: int) -> int:
    """What ran since then may be a branch beside this call. What ran earlier led up to it."""
    first = side.owners[np.argmax(side.values == side.main_inputs[call])]
    return int(side.enters[first])


def _odd_children(outcome: Outcome, culprit: Culprit) -> list[str]:
    lines, pairs, children = [], outcome.pairs, _child_modules(outcome, culprit.pair)
    if children != sorted(children, key=lambda pair: pairs.candidate[pair]):
        lines.append("The two sides call their layers in a different order here.")
    log, parent = outcome.reference.log, pairs.reference[culprit.pair]
    harmless = [pair for pair in children if outcome.statuses[pair] == Status.HARMLESS]
    calls = pairs.reference[harmless[-_MOST_NAMED:]]
    if names := [name_within(log, call, parent) for call in calls]:
        lines.append(f"The outputs of {', '.join(names)} differ too, perhaps only in form.")
    return lines


def _child_label(side: Side, call: int, parent: int) -> str:
    site = side.log.site_of(call)
    is_dropping = "Drop" in site.type and side.flags[call] & CallFlag.TRAINING
    mode = ", in training mode" if is_dropping else ""
    return f"{name_within(side.log, call, parent)} ({site.type}{mode})"


# What differs between two calls besides their results: weights, settings, class and mode


def _possible_causes(outcome: Outcome, pair: int) -> list[str]:
    """Sentences, the likeliest cause first."""
    calls = [(side, int(calls[pair])) for side, calls in outcome.sides()]
    ours, theirs = (side.log.site_of(call) for side, call in calls)
    lines = [*_quantization(calls), *_hooks(outcome, pair), *known_differences(outcome, pair)]
    lines += [*_weights(outcome, pair), *_mode(calls), *_tf32(outcome)]
    if outcome.pairs.same_code[pair]:
        lines += _differences(calls, "argument", *(_arguments(side, call) for side, call in calls))
        lines += _missing_inputs(outcome, pair)
    for left, right in ((ours.type, theirs.type), (ours.qualified_name, theirs.qualified_name)):
        if left and right and left != right:
            return [*lines, f"The class differs: {left} against {right}."]
    is_forward = outcome.culprit is not None and outcome.culprit.kind == "output"
    is_unexplained = not lines and is_forward and outcome.tolerance is None
    if is_unexplained and ours.hooks and theirs.hooks:
        lines.append(f"Both have the {ours.hooks[0]}, which may not do the same on each side.")
    if is_unexplained and any(_has_unrecorded_weights(side, call) for side, call in calls):
        # Two runs of one model have the same weights now, whatever was done in between.
        lines.append(f"{_UNRECORDED} They may have differed during the runs, though not now.")
    return lines


def known_differences(outcome: Outcome, pair: int) -> list[str]:
    """The differences that need no tensor to be read."""
    calls = [(side, int(calls[pair])) for side, calls in outcome.sides()]
    when = _first_call_remark(*calls[0]) or _first_call_remark(*calls[1])
    settings = [f"{line.removesuffix('.')}{when}." for line in _settings(calls)]
    return [*settings, *_missing_weights(outcome, pair)]


def _first_call_remark(side: Side, call: int) -> str:
    """A module's attributes and hooks are noted once, and may be others by a later call."""
    is_later = side.steps[call] > 0 or side.sites[call] in side.sites[:call]
    return " (as of the module's first call)" if is_later else ""


def _hooks(outcome: Outcome, pair: int) -> Iterator[str]:
    """The hooks that the other side's module lacks, or may lack."""
    for (side, calls), (other, partners) in permutations(outcome.sides()):
        ours, theirs = side.log.site_of(calls[pair]).hooks, other.log.site_of(partners[pair]).hooks
        doubt = f" The {other.label} does not record hooks." if theirs is None else ""
        name = call_name(side.log, calls[pair])
        when = _first_call_remark(side, calls[pair]) or _first_call_remark(other, partners[pair])
        for hook in Counter(ours) - Counter(theirs):
            yield f"The {side.label}'s {name} has the {hook}{when}.{doubt}"


def _tf32(outcome: Outcome) -> Iterator[str]:
    """A tolerance that the user gave makes no allowance for TF32."""
    labels = [side.label for side in outcome.both if side.may_use_tf32.any()]
    if labels and outcome.tolerance is not None:
        yield (
            f"The {labels[0]} ran with TF32 allowed, which alone makes errors of about 0.001. "
            "Set allow_tf32 to False in torch.backends.cudnn and torch.backends.cuda.matmul."
        )


def _has_unrecorded_weights(side: Side, call: int) -> bool:
    slots = side.log.slots_of(call, Role.PARAMETER)
    return any(not side.fingerprints[side.values[slot]] for slot in slots)


def _quantization(calls: list[tuple[Side, int]]) -> Iterator[str]:
    ours, theirs = (
        bool(_QUANTIZED.search(side.log.site_of(call).qualified_name))
        or any(
            side.log.signature_of(weight).layout == "quantized"
            for weight in side.log.values_of(call, Role.PARAMETER).values()
        )
        for side, call in calls
    )
    if ours != theirs:
        yield (
            f"Only the {SIDE_NAMES[theirs]} is quantized, which costs more than rounding does. "
            "Pass rtol and atol to say how much error is acceptable, or call sensitivity() "
            "to see which layers do the harm."
        )


def _mode(calls: list[tuple[Side, int]]) -> Iterator[str]:
    training = [bool(side.flags[call] & CallFlag.TRAINING) for side, call in calls]
    reference, first = calls[0]
    # Other tools' dumps do not record the mode.
    if training[0] != training[1] and all(side.is_native for side, _ in calls):
        side, call = calls[training[1]]
        if not (side.is_leaf[call] and _MODELESS.search(side.log.site_of(call).type)):
            yield f"Only the {side.label} is in training mode."
    elif training[0] and "Drop" in reference.log.site_of(first).type:
        yield "Both are in training mode, and drop elements at random."


def _settings(calls: list[tuple[Side, int]]) -> list[str]:
    ours, theirs = (dict(side.log.site_of(call).attributes) for side, call in calls)
    left, right = (side.epsilon(call) for side, call in calls)
    if not (left and right and (left.name != right.name or left.is_default or right.is_default)):
        return _differences(calls, "attribute", ours, theirs)
    ours.pop(left.name)
    lines = _differences(calls, "attribute", ours, theirs)
    if epsilon_gap(left, right):
        texts = (
            f"{name}=None (that is, {value:.3g})" if is_default else f"{name}={value}"
            for name, value, is_default in (left, right)
        )
        lines.append(f"The epsilon differs: {' against '.join(texts)}.")
    return lines


def _differences(
    calls: list[tuple[Side, int]], noun: str, ours: dict[str, str], theirs: dict[str, str]
) -> list[str]:
    is_mixed = calls[0][0].is_old != calls[1][0].is_old
    return [
        f"The {noun} {name} differs: {text} against {theirs[name]}."
        for name, text in ours.items()
        if name not in _WITHOUT_EFFECT
        and forms.canonical(theirs.get(name, text)) != forms.canonical(text)
        and not (is_mixed and _may_differ_in_notation(text, theirs[name]))
    ]


def _may_differ_in_notation(ours: str, theirs: str) -> bool:
    """An old trace has a repr, perhaps shortened, where a new one has a digest or a class name."""
    # A whole string can be hashed, so its digest is as good as its text.
    texts = [str(forms.canonical(text)) for text in (ours, theirs)]
    if ours.startswith("<") != theirs.startswith("<") and all(map(_TEXT.fullmatch, texts)):
        return False
    return any(map(_ABRIDGED.search, (ours, theirs)))


def _arguments(side: Side, call: int) -> dict[str, str]:
    form = side.log.calls[call].input_form
    return {} if form == NONE else forms.arguments(side.log.forms[form])


def _missing_inputs(outcome: Outcome, pair: int) -> Iterator[str]:
    for label, name in _unmatched(outcome, pair, Role.INPUT):
        # A batch needs a mask, where one sample can do without.
        if outcome.candidate.row is None or "mask" not in name:
            yield f"Only the {label} was given a tensor for {name}."


def _unmatched(outcome: Outcome, pair: int, role: Role) -> Iterator[tuple[str, str]]:
    """The side and the name of each tensor that has no counterpart."""
    rows = outcome.rows[outcome.rows["pair"] == pair]
    for side, calls in outcome.sides():
        slots = side.log.slots_of(calls[pair], role)
        yield from ((side.label, side.name(slot)) for slot in slots if slot not in rows[side.label])


def _missing_weights(outcome: Outcome, pair: int) -> Iterator[str]:
    sides = outcome.sides()
    ours, theirs = (len(side.log.slots_of(calls[pair], Role.PARAMETER)) for side, calls in sides)
    if ours != theirs and all(
        side.is_leaf[calls[pair]] and side.own_weights[calls[pair]] for side, calls in sides
    ):
        for label, name in _unmatched(outcome, pair, Role.PARAMETER):
            yield f"Only the {label} has the parameter {name}."


def _weights(outcome: Outcome, pair: int) -> Iterator[str]:
    reference, candidate = outcome.reference, outcome.candidate
    rows = outcome.rows[outcome.rows["pair"] == pair]
    types = [side.log.site_of(calls[pair]).type for side, calls in outcome.sides()]
    is_unseen = False
    for row in rows[(rows["role"] == Role.PARAMETER) | (rows["role"] == Role.BUFFER)]:
        name = reference.name(row["reference"])
        noun = f"The {Role(row['role']).name.lower()} {name}"
        ours, our_note = _weight(reference, row["reference"])
        theirs, their_note = _weight(candidate, row["candidate"])
        if ours is not None and theirs is not None:
            if words := _weight_difference(ours, theirs, types):
                yield f"{noun} {words}{our_note or their_note}."
        elif row["state"] == State.DIFFERS:
            yield f"{noun} differs in {'shape' if row['basis'] == Basis.SHAPE else 'its summary'}."
        else:
            is_unseen |= row["state"] == State.UNKNOWN
    if is_unseen:
        yield _UNRECORDED


def _weight(side: Side, slot: int) -> tuple[Tensor | None, str]:
    """The recorded values, or else the live module's, with a remark that says so."""
    if side.fingerprints[side.values[slot]] or side.is_kept(slot):
        return side.read(slot), ""
    tensor = side.weights_now(int(side.owners[slot])).get(side.name(slot))
    return None if tensor is None else metrics.plain(tensor), " (as read now, not as recorded)"


def _weight_difference(ours: Tensor, theirs: Tensor, types: list[str]) -> str:
    roundoff = max(
        roundoff_of(str(tensor.dtype).removeprefix("torch.")) for tensor in (ours, theirs)
    )

    def error(other: Tensor) -> float:
        if ours.shape != other.shape:
            return float("inf")
        found = metrics.measure(ours, other, Tolerance(0, 0))
        return float("inf") if found.non_finite_mismatches else found.relative_error

    straight = error(theirs)
    crossed = error(theirs.transpose(0, 1)) if theirs.ndim > 1 else float("inf")
    if ours.ndim == 2 and types.count("Conv1D") == 1:
        if straight <= roundoff < crossed:
            return "is the same, but Conv1D stores the transpose of what Linear does"
        straight, crossed = crossed, float("inf")
    if straight <= roundoff:
        return ""
    if crossed <= roundoff:
        return "is the other's transpose"
    if ours.numel() != theirs.numel():
        return f"differs in shape: {list(ours.shape)} against {list(theirs.shape)}"
    return "differs" if straight == float("inf") else f"differs by {number(straight)} (relative L2)"
