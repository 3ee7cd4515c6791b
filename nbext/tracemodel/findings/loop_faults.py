"""The words for NaN and Inf in a loss, in the gradients at an update, and from an update."""

from __future__ import annotations

from tracemodel.findings.messages import (
    cite,
    holding,
    ignored_targets,
    limit_of,
    operator_of,
    value_ranges,
)
from tracemodel.findings.origins import is_non_finite
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Frame, Gap, LoopFault, is_torchs_file, is_users_file
from tracemodel.log.wording import call_name, count, dotted, tensor_type

_REASONS = {
    "negative": "{operator} was given a negative number",
    "zero": "{operator} was given 0",
    "domain": "{operator} was given a number outside its domain",
    "divides": "it divides by {name}, which {verb} 0",
    "empty": "{operator} was taken over no elements",
    "one_element": "{operator} was taken over one element",
    "weightless": "the class weights of all its targets are 0, so their mean is 0/0",
    "impossible": "a target's class has a log-probability of -Inf, as a masked one does",
    "unaligned": "ctc_loss() was given a target that is too long for its input",
    "masked_row": "a row that is fully masked with -Inf has no softmax",
    "zero_times_inf": "it multiplies an infinity by 0, as in p * log(p) with a masked class",
}
_MENDS = {
    "negative": "Clamp its operand, or keep it positive.",
    "zero": "Clamp its operand, or add a small number to it.",
    "divides": "Clamp the divisor, or skip such a batch.",
    "empty": "Skip such a batch, or divide the sum by a count of at least 1.",
    "one_element": "Skip or drop a batch of one, or pass correction=0.",
    "ignored": "Skip such a batch, and check that truncation leaves some labels.",
    "unaligned": "Drop such samples, or pass zero_infinity=True.",
    "zero_times_inf": "Mask with a finite number, such as torch.finfo(dtype).min.",
    "no_eps": "Keep the weights in float32 and use autocast, or use bfloat16, or eps=1e-4.",
    "unskipped": "Call scaler.step(optimizer), and change no gradient after scaler.unscale_().",
}
_MENDS["small_eps"] = _MENDS["no_eps"]
_UNRECORDED = (Gap.MAX_CALLS, Gap.STEPS, Gap.SELECTION, Gap.OTHER_MODELS)
_OPERAND_NOUNS = {"sub": "target", "rsub": "target", "mul": "factor", "add": "term"}
_OF_OPERANDS = ("output", "target", "constant", "weight", "unknown")


def is_arithmetic(fault: LoopFault) -> bool:
    """Whether an operator of the loss was seen to make it, from finite operands."""
    return fault.stage == "loss" and fault.cause not in _OF_OPERANDS


def is_about(log: Log, fault: LoopFault, call: int) -> bool:
    """Whether the fault's operator can be the call's, which made a NaN or Inf in the same step."""
    site = log.site_of(call)
    return site.kind == "module" or site.type == fault.operator or fault.cause == "ignored"


def callers_of(log: Log, fault: LoopFault) -> list[Frame]:
    """Without torch's frames, since an optimizer may run a closure from several of its lines."""
    frames = log.frames_of(fault.stack)
    return [frame for frame in frames if not is_torchs_file(frame.file)]


def describe(log: Log, fault: LoopFault) -> list[str]:
    when = f" at step {fault.step}" if fault.step else ""
    if log.training.starts:
        when = f" at iteration {fault.iteration:,}"
    describe_stage = {"loss": _loss, "gradient": _gradient, "step": _step}[fault.stage]
    lines = describe_stage(log, fault, when)
    if fault.line is not None:
        lines += cite(log, "At", [fault.line])
    verb = "Backward pass at" if fault.stage == "loss" else "Stepped at"
    frames = [frame for frame in callers_of(log, fault) if is_users_file(frame.file)]
    has_zero_eps = fault.settings.get("eps") == "0"
    mend = "Give it an eps above 0." if has_zero_eps else _MENDS.get(fault.cause)
    return [*lines, *cite(log, verb, frames), *filter(None, [mend])]


def reason_for(log: Log, fault: LoopFault) -> str:
    """A clause that says why the loss is not finite. Empty if that is unknown."""
    operator, name = f"{fault.operator}()", _name_of(log, fault)
    if fault.cause == "ignored":
        return ignored_targets(fault.settings.get("ignore_index", ""))
    if fault.cause == "overflow":
        return f"{operator if fault.operator else 'it'} overflows{_in_dtype(log, fault)}"
    if fault.cause == "divides" and not name:
        return "it divides by 0"
    is_scalar = fault.value != NONE and log.signature_of(fault.value).numel == 1
    words = {"operator": operator, "name": name, "verb": "is" if is_scalar else "holds"}
    return _REASONS.get(fault.cause, "").format(**words)


def use_in_loss(fault: LoopFault) -> str:
    """A clause that says how a bad target or factor got into the loss. Empty if none did."""
    if fault.cause == "target":
        return f"it goes into the loss as the target of {fault.operator}"
    if fault.cause == "constant" and fault.operator in _OPERAND_NOUNS:
        return f"it goes into the loss as a {_OPERAND_NOUNS[fault.operator]}"
    return ""


def _loss(log: Log, fault: LoopFault, when: str) -> list[str]:
    opening = f"The loss is {fault.worst}{when}"
    name, held = _name_of(log, fault), _held(log, fault)
    if fault.cause == "target":
        return [f"{opening}: the target {name and name + ' '}of {fault.operator} {held}."]
    if fault.cause == "weight":
        return [f"{opening}, from a bad weight: {name or 'a leaf of its graph'} {held}."]
    if fault.cause == "constant":
        role = _OPERAND_NOUNS.get(fault.operator, "tensor")
        subject = f"the {role} {name}" if name else f"a {role} that needs no gradient"
        return [f"{opening}: {subject} {held}."]
    if fault.cause == "output":
        return [f"{opening}, from a value that is not finite in the output of a module."]
    if fault.cause == "unknown":
        why = "it may come from calls that were not recorded" if _is_partial(log) else ""
        lines = [f"{opening}: {why}." if why else f"{opening}, and its graph does not show why."]
        if fault.value != NONE:
            lines.append(f"The operand of {fault.operator}() {held}.")
        return [*lines, "Trace again with ops=True to find the operator."]
    if fault.cause == "one_element" and _is_bad(log, fault):
        where = f"in the training loop, which made {name or 'a factor of the loss'} NaN"
        return [f"{opening}: {reason_for(log, fault)} {where}."]
    lines = [f"{opening}: {reason_for(log, fault)}."]
    if fault.value != NONE and fault.cause in ("negative", "zero", "domain", "overflow"):
        operands = (
            "" if _is_bad(log, fault) else value_ranges(log, [(name or "input", fault.value)])
        )
        lines += [f"Operands: {operands}."] if operands else []
    return lines


def _gradient(log: Log, fault: LoopFault, when: str) -> list[str]:
    name, settings = _name_of(log, fault) or "a weight", fault.settings
    opening, held = f"{fault.worst} is in the gradient of {name}{when}", _held(log, fault)
    detail = f"The gradient of {name} {held}."
    if fault.cause == "skipped":
        fall = f"its scale fell from {settings.get('from')} to {settings.get('to')}"
        skips = f"GradScaler has skipped {settings.get('skips')} steps in a row"
        lines = [f"{opening} even without loss scaling: {skips}, and {fall}.", detail]
        if fault.operator and fault.call != NONE:
            where = f"{call_name(log, fault.call)}, at {operator_of(fault.operator)}"
            lines.append(f"It first appears in the backward pass of {where}.")
        return lines
    if fault.cause == "unskipped":
        return [f"{opening}: the loss scale overflowed, and the step was not skipped.", detail]
    if fault.cause == "edited":
        editor = {".grad": "code that writes to .grad"}.get(fault.operator, fault.operator)
        since = f"and {editor} ran before the step" if editor else "so a hook or later code did"
        lines = [f"{opening}: no operator of the backward pass made it, {since}.", detail]
        return lines + ["It may have come from another rank."] * (log.world_size > 1)
    advice = "To see where it first appears, record that backward pass too."
    return [f"{opening}, after a backward pass that was not recorded.", detail, advice]


def _step(log: Log, fault: LoopFault, when: str) -> list[str]:
    name, settings = _name_of(log, fault) or "a weight", fault.settings
    dtype = "" if fault.value == NONE else log.signature_of(fault.value).dtype
    eps = f"eps={settings.get('eps')}"
    lost = eps if eps == "eps=0" else f"the weights are {dtype}, in which {eps} is 0"
    reason = {
        "no_eps": f": {lost}, so it divides by zero",
        "small_eps": f": the weights are {dtype}, in which small squares are 0 and {eps} is tiny",
        "setting": f": its {settings.get('name')} is {settings.get('value')}",
        "overflow": f": with lr={settings.get('lr')} it overflows{_in_dtype(log, fault)}",
    }.get(fault.cause, "")
    given = "not finite" if fault.cause == "gradient" else "finite"
    opening = f"The optimizer step ({fault.operator}){when} puts {fault.worst} into {name}"
    others = int(total) - 1 if (total := settings.get("weights", "")).isdecimal() else 0
    more = f" It spoils {count(others, 'more weight')}." if others > 0 else ""
    return [
        f"{opening}, from gradients that are {given}{reason}.",
        f"After the step, {name} {_held(log, fault)}.{more}",
    ]


def _is_partial(log: Log) -> bool:
    return not log.gaps.keys().isdisjoint(_UNRECORDED)


def _name_of(log: Log, fault: LoopFault) -> str:
    return fault.name if fault.site == NONE else dotted(log.sites[fault.site].model, fault.name)


def _is_bad(log: Log, fault: LoopFault) -> bool:
    return fault.value != NONE and is_non_finite(log, fault.value)


def _held(log: Log, fault: LoopFault) -> str:
    if fault.value == NONE:
        return f"holds {fault.worst}"
    if is_non_finite(log, fault.value):
        return holding(log, fault.value)
    return f"is {tensor_type(log.signature_of(fault.value))}"


def _in_dtype(log: Log, fault: LoopFault) -> str:
    name = "float16" if fault.value == NONE else log.signature_of(fault.value).dtype
    limit = limit_of(name)
    return f" {name}, whose limit is {limit}" if limit else ""
