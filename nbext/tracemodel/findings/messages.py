"""The words of verdicts and of findings about NaN and Inf, and phrases that all findings share.

A message is a list of lines: one sentence, and then details. No code examines one, so rewording
changes no logic.
"""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tracemodel.findings import masks
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, BackwardFault, FindingRow, Frame, Gap, Role
from tracemodel.log.wording import (
    call_name,
    count,
    name_within,
    non_finite_counts,
    number,
    place,
    rank_names,
    tensor_type,
)

if TYPE_CHECKING:
    from tracemodel.findings.model import Ranks, Status, Verdict
    from tracemodel.findings.origins import Origin

_MOST_OPERANDS = 4
_MOST_LISTED = 8
_REMARKS = {
    "finite": "",
    "masked": ": the non-finite values are masks, or went unused",
    "unchecked": ", but there were no tensor values to check",
}
_LIBRARY_FOLDERS = ("/torch/nn/", "/torch/functional.py", "\\torch\\nn\\")


def describe_verdict(verdict: Verdict) -> str:
    findings, status, ranks, warnings = verdict
    if verdict.is_first_warning:
        where = "" if ranks is None else f"On {rank_names(ranks.subject)}: "
        return f"{where}{warnings[0].sentence}{_unseen(status.gaps)}{_unmatched(status.gaps)}"
    sentence = findings[0].sentence if verdict.is_first_finding else _describe_status(status, ranks)
    if ranks is None:
        return sentence
    if ranks.subject and not findings:
        sentence = f"On {_naming(ranks.subject, ranks)}: {sentence}"
    absent = rank_names(ranks.absent)
    if ranks.absent and ranks.suspects_absent:
        return f"{sentence} The cause may lie with {absent}, of which there is no trace."
    if ranks.absent and not (ranks.subject or status.calls):
        return f"{sentence} But there is no trace of {absent}."
    return sentence


def _describe_status(status: Status, ranks: Ranks | None) -> str:
    error, detail, gaps = status.error, status.detail, status.gaps
    calls = count(status.calls + status.evicted, "call")
    match status.state:
        case "gradient_lost":
            return f"The gradient's NaN or Inf could not be traced again: {gaps.get(Gap.BACKWARD)}."
        case "raised":
            return f"{error} was raised outside the recorded calls{detail and ': '}{detail}."
        case "stopped_on_nan":
            return detail
        case "interrupted":
            return f"Stopped by {error}{detail and ' in '}{detail}, after {calls}."
        case "device_failed":
            return f"A kernel failed on the device. Not looked at: {gaps.get(Gap.DEVICE_FAILED)}."
        case "nan_result":
            where = f"{gaps.get(Gap.NAN_RESULT)}, outside its tensors"
            return f"NaN or Inf is in {where}. Trace with ops=True to look for it."
        case "no_module":
            return "No module was called."
        case "not_recorded":
            return f"No call was recorded.{_unseen(gaps)}{_unmatched(gaps)}"
        case "no_match":
            return f"No module call matched the options.{_unmatched(gaps)}"
    scope = f" on {count(len(ranks.present), 'rank')}" if ranks else ""
    lack = f"; there is no trace of {rank_names(ranks.absent)}" if ranks and ranks.absent else ""
    remark = _REMARKS[status.values]
    return f"No problem found in {calls}{scope}{remark}{lack}.{_unseen(gaps)}{_unmatched(gaps)}"


def _unseen(gaps: Mapping[Gap, str]) -> str:
    unseen = "; ".join(gaps[gap] for gap in Gap if gap in gaps and gap is not Gap.NO_MATCH)
    return f" Not looked at: {unseen}." if unseen else ""


def _unmatched(gaps: Mapping[Gap, str]) -> str:
    return f" The pattern {gaps[Gap.NO_MATCH]}." if Gap.NO_MATCH in gaps else ""


def gaps_of_ranks(gaps_by_rank: Mapping[int, Mapping[Gap, str]]) -> dict[Gap, str]:
    """One phrase for each kind of gap, which names the ranks unless all have it."""
    ranks_with, phrases = defaultdict(list), defaultdict(list)
    for rank, gaps in gaps_by_rank.items():
        for gap, what in gaps.items():
            ranks_with[gap, what].append(rank)
    for (gap, what), ranks in ranks_with.items():
        is_everywhere = len(ranks) == len(gaps_by_rank)
        phrases[gap].append(what if is_everywhere else f"{what} (on {rank_names(ranks)})")
    return {gap: "; ".join(texts[:_MOST_LISTED]) for gap, texts in phrases.items()}


def describe_on_ranks(finding: FindingRow[Any], reached: set[int], ranks: Ranks) -> tuple[str, ...]:
    """The message of one rank's finding, as the whole run tells it."""
    sentence = re.sub("^The ", "the ", finding.sentence)
    lines = [f"On {_naming(finding.ranks, ranks)}, {sentence}", *finding.lines[1:]]
    if len(finding.ranks) > 1:
        lines.append(f"These details are from rank {finding.rank}.")
    if others := sorted(reached.difference(finding.ranks)):
        lines.append(f"It then spreads to {rank_names(others)}.")
    return tuple(lines)


def _naming(named: Collection[int], ranks: Ranks) -> str:
    is_all = len(named) == len(ranks.present) > 1 and not ranks.absent
    return "every rank" if is_all else rank_names(named)


def at_step(log: Log, call: int) -> str:
    """When the call ran. A run without a training loop says nothing of its first step."""
    if log.zoomed_iteration is not None:
        return f" at iteration {log.zoomed_iteration:,}"
    if log.training.starts:
        return f" at iteration {log.iteration_of(call):,}"
    step = log.calls[call].step
    return f" at step {step}" if step else ""


def between(log: Log, call: int, before: int) -> str:
    """`after up_proj and before down_proj`. `before` is a child, or `NONE` for the call's end."""
    children = log.children_of(call)
    earlier = children if before == NONE else children[: np.searchsorted(children, before)]
    parts = [f"after {name_within(log, int(earlier[-1]), call)}"] if len(earlier) else []
    if before != NONE:
        parts.append(f"before {name_within(log, before, call)}")
    return " and ".join(parts)


def source_line(log: Log, call: int) -> list[str]:
    """The line that made the call, as a list of at most one line of a message."""
    verb = "At" if log.site_of(call).kind == "op" else "Called at"
    return cite(log, verb, log.frames_of(log.calls[call].stack))


def cite(log: Log, verb: str, frames: list[Frame]) -> list[str]:
    """The innermost frame that is not within torch's layers, which would tell the user nothing."""
    own = (frame for frame in frames if not any(name in frame.file for name in _LIBRARY_FOLDERS))
    frame = next(own, frames[0] if frames else None)
    if frame is None:
        return []
    code = log.quotable(frame).code
    return [f"{verb} {place(frame)}: {code}" if code else f"{verb} {place(frame)}."]


def describe_origin(
    log: Log, origin: Origin, call: int, weights: list[tuple[str, int]], reason: str = ""
) -> list[str]:
    """`call` is the one to blame, and `weights` are the bad ones that it may have used.

    `reason` is what the graph showed, if the call computed a loss.
    """
    row = log.slots[origin.witness]
    what, name, step = _kind_of(log, row.value), call_name(log, call), at_step(log, call)
    if origin.maker == NONE:
        holder = f"{log.names[row.name]} {holding(log, row.value)}"
        return [f"{what} is already in the input of {name}{step}: {holder}."]
    if weights:
        first, *more = (f"{path} {holding(log, bad)}." for path, bad in weights[:_MOST_OPERANDS])
        sentence = f"{what} first appears in {name}{step}, from a bad weight: {first}"
        return [sentence, *more, *source_line(log, call)]
    if (effect := origin.side_effect) is not None:
        return [
            f"{what} first appears in {name}{step}, which left it in {effect.name}.",
            f"After the call, {effect.name} {holding(log, effect.value)}.",
            *source_line(log, call),
        ]
    subject = f"The input of {name_within(log, row.call, call)}"
    return [
        f"{_birth(log, origin, what)}{f': {reason}' if reason else _circumstance(log, origin)}.",
        f"{subject if row.role == Role.INPUT else 'The output'} {holding(log, row.value)}.",
        *_operand_lines(log, call, origin.slot),
        *source_line(log, call),
    ]


def describe_backward(log: Log, fault: BackwardFault) -> list[str]:
    lines = _backward_cause(log, fault)
    if fault.outside:
        return lines
    inputs = list(log.values_of(fault.call, Role.INPUT).items())[:_MOST_OPERANDS]
    if known := value_ranges(log, inputs):
        lines.append(f"In the forward pass: {known}.")
    return [*lines, *source_line(log, fault.call)]


def _backward_cause(log: Log, fault: BackwardFault) -> list[str]:
    what, holds = _kind_of(log, fault.value), holding(log, fault.value)
    name, step = call_name(log, fault.call), at_step(log, fault.call)
    if fault.weight:
        makers = "a hook on it" if what == "NaN" else "a hook on it, or the sum over its uses,"
        return [
            f"{what} first appears in the gradient of {name}.{fault.weight}{step}: "
            f"{makers} made it from finite gradients.",
            f"That gradient {holds}.",
        ]
    operator = operator_of(fault.node)
    if fault.outside:
        where = f"of {operator}{step}, outside the recorded calls, such as in the loss after {name}"
    elif log.site_of(fault.call).kind == "op":
        where = f"of {name}{step}"
    else:
        where = f"of {name}{step}, at {operator}"
    if fault.received:
        return [
            f"{what} is already in the gradient that enters the backward pass {where}.",
            "It was passed to backward(), or made by a hook or by a sum of gradients.",
            f"The gradient that {fault.node} made from it {holds}.",
        ]
    birth = f"{what} first appears in the backward pass {where}"
    detail = f"The gradient that {fault.node} made {holds}."
    if not fault.dropped_by:
        return [f"{birth}.", detail]
    dropped = f"elements that {fault.dropped_by} leaves out"
    if fault.dropped_by == "where":
        dropped = "untaken branch of where"
    return [
        f"{birth}: it comes from the {dropped}.",
        detail,
        "Those elements get a gradient of 0, times a derivative that is not finite. "
        f"Replace them in the operand of {operator}, and not only in its result.",
    ]


def _birth(log: Log, origin: Origin, what: str) -> str:
    call, row = origin.maker, log.slots[origin.witness]
    name = call_name(log, call)
    if origin.entry != NONE and log.calls[call].parent == NONE and log.site_of(call).kind == "op":
        # An operator that prepares a step's input still has the number of the step before.
        entered = log.slots[origin.entry].call
        receiver = call_name(log, entered) + at_step(log, entered)
        return f"{what} is already in the input of {receiver}: it was made by {name}"
    where = between(log, call, row.call if row.role == Role.INPUT else NONE)
    return f"{what} first appears in {name}{at_step(log, call)}{where and ', '}{where}"


def _kind_of(log: Log, value: int) -> str:
    row = log.values[value]
    return "NaN" if row.nan > 0 else "-Inf" if row.inf == row.negative_inf else "Inf"


def holding(log: Log, value: int) -> str:
    signature, holds = log.signature_of(value), f"holds {non_finite_counts(log, value)}"
    return holds if signature.shape is None else f"({tensor_type(signature)}) {holds}"


def _circumstance(log: Log, origin: Origin) -> str:
    if origin.is_divisor and not origin.confirmed:
        return ": dividing by it leaves zeros in the module's output"
    inputs = log.values_of(origin.maker, Role.INPUT)
    if (ignored := masks.sole_ignored_target(log, origin.slot)) is not None:
        return f": {ignored_targets(ignored)}"
    is_masking = origin.masked_input != NONE or log.site_of(origin.maker).writes_infinity
    is_masking |= any("mask" in name for name in inputs)
    if not is_masking or log.values[log.slots[origin.slot].value].nan <= 0:
        return ""
    if masks.normalizes_rows(log, origin.maker):
        return ": a row that is fully masked with -Inf has no softmax"
    if log.site_of(origin.maker).kind == "op":
        return ", from the infinity in its input" * (origin.masked_input != NONE)
    return "; it uses a mask, so a fully masked row may be the cause"


def ignored_targets(ignore_index: str) -> str:
    return f"all targets equal ignore_index ({ignore_index}), so the loss is a mean of nothing, 0/0"


def _operand_lines(log: Log, call: int, slot: int) -> list[str]:
    if not (known := value_ranges(log, _operands(log, call, slot))):
        return []
    dtype = log.signature_of(log.slots[slot].value).dtype
    limit = limit_of(dtype)
    return [
        f"Operands: {known}; the limit of {dtype} is {limit}." if limit else f"Operands: {known}."
    ]


def limit_of(dtype: str) -> str:
    """The largest number of a floating dtype. Empty for any other."""
    known = vars(torch).get(dtype)
    if not isinstance(known, torch.dtype) or not known.is_floating_point:
        return ""
    return number(torch.finfo(known).max)


def _operands(log: Log, call: int, slot: int) -> list[tuple[str, int]]:
    """What the call's own code had last been given when it made the tensor at `slot`."""
    row, children = log.slots[slot], log.children_of(call)
    earlier = children[: np.searchsorted(children, row.call)] if row.call != call else children
    results = [
        (name_within(log, child, call), value)
        for child in earlier[-_MOST_OPERANDS + 1 :].tolist()
        for value in list(log.values_of(child, Role.OUTPUT).values())[:1]
    ]
    inputs = list(log.values_of(call, Role.INPUT, Role.PARAMETER).items())
    measured = [(name, value) for name, value in inputs if not math.isnan(log.values[value].min)]
    return measured[: _MOST_OPERANDS - len(results)] + results


def value_ranges(log: Log, operands: list[tuple[str, int]]) -> str:
    rows = ((name, log.values[value]) for name, value in operands)
    return ", ".join(
        f"{name} in [{number(row.min)}, {number(row.max)}]"
        for name, row in rows
        if not math.isnan(row.min)
    )


def operator_of(node: str) -> str:
    """`sqrt` for `SqrtBackward0`."""
    name = re.sub(r"Backward\d*$", "", node.rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() if node[-1:].isdigit() else name
