"""Puts into words where a NaN or Inf was born."""

from __future__ import annotations

import bisect
import math
import re

import numpy as np
import torch

from tracemodel.analysis import intent
from tracemodel.analysis.origins import Origin, is_non_finite
from tracemodel.analysis.position import at_step, between, source_line
from tracemodel.analysis.wording import (
    call_name,
    name_within,
    non_finite_counts,
    number,
    tensor_type,
)
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, BackwardFault, BadWeight, Role

_MOST_OPERANDS = 4


def blamed_call(log: Log, origin: Origin) -> int:
    return log.slots[origin.witness].call if origin.maker == NONE else origin.maker


def describe(log: Log, origin: Origin) -> str:
    """One sentence, and then lines of detail."""
    row, call = log.slots[origin.witness], blamed_call(log, origin)
    what, name, step = _kind_of(log, row.value), call_name(log, call), at_step(log, call)
    if origin.maker == NONE:
        holder = f"{log.names[row.name]} {_holding(log, row.value)}"
        return f"{what} is already in the input of {name}{step}: {holder}."
    if weights := bad_weights(log, origin):
        first, *more = (f"{path} {_holding(log, one)}." for path, one in weights[:_MOST_OPERANDS])
        sentence = f"{what} first appears in {name}{step}, from a bad weight: {first}"
        return "\n".join([sentence, *more, *source_line(log, call)])
    before = row.call if row.role == Role.INPUT else NONE
    where = between(log, call, before)
    subject = f"The input of {name_within(log, row.call, call)}" if before != NONE else "The output"
    sentence = f"{what} first appears in {name}{step}{where and ', '}{where}"
    if origin.entry != NONE and log.calls[call].parent == NONE and log.site_of(call).kind == "op":
        # An operator that prepares a step's input still has the number of the step before.
        entered = log.slots[origin.entry].call
        sentence = f"{what} is already in the input of {call_name(log, entered)}"
        sentence += f"{at_step(log, entered)}: it was made by {name}"
    lines = [
        f"{sentence}{_circumstance(log, origin)}.",
        f"{subject} {_holding(log, row.value)}.",
        *_operand_lines(log, call, origin.slot),
        *source_line(log, call),
    ]
    return "\n".join(lines)


def describe_backward(log: Log, fault: BackwardFault) -> str:
    what, step = _kind_of(log, fault.value), at_step(log, fault.call)
    name, operator = call_name(log, fault.call), _operator_of(fault.node)
    if fault.outside:
        where = f"of {operator}{step}, outside the recorded calls, such as in the loss after {name}"
    elif log.site_of(fault.call).kind == "op":
        where = f"of {name}{step}"
    else:
        where = f"of {name}{step}, at {operator}"
    scaling = "; with loss scaling in use, an occasional overflow is expected" * fault.loss_scaling
    lines = [
        f"{what} first appears in the backward pass {where}{scaling}.",
        f"The gradient that {fault.node} made {_holding(log, fault.value)}.",
    ]
    if fault.loss_scaling:
        lines.append("GradScaler skips such a step and lowers its scale. Worry if it never stops.")
    if not fault.outside:
        inputs = list(log.values_of(fault.call, Role.INPUT).items())[:_MOST_OPERANDS]
        if ranges := _ranges(log, inputs):
            lines.append(f"In the forward pass: {ranges}.")
        lines += source_line(log, fault.call)
    return "\n".join(lines)


def bad_weights(log: Log, origin: Origin) -> list[tuple[str, int]]:
    """The non-finite weights that the maker's own code may have used, by their paths."""
    if origin.maker == NONE:
        return []
    site = log.site_of(origin.maker)
    prefix = site.path + "." if site.path else ""
    own = log.values_of(origin.maker, Role.PARAMETER, Role.BUFFER).items()
    found = {prefix + name: value for name, value in own if is_non_finite(log, value)}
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
    return [(path, one) for path, one in found.items() if not intent.is_mask_weight(log, one)]


def weights_seen_after(log: Log, slot: int) -> list[BadWeight]:
    """What the first look at the weights after `slot`, within the same step, found."""
    weights = log.bad_weights
    first = bisect.bisect_right(weights, slot, key=lambda weight: weight.end)
    if first == len(weights) or weights[first].start > slot:
        return []
    return weights[first : bisect.bisect_right(weights, weights[first].end, key=lambda w: w.end)]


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


def _kind_of(log: Log, value: int) -> str:
    row = log.values[value]
    return "NaN" if row.nan > 0 else "-Inf" if row.inf == row.negative_inf else "Inf"


def _holding(log: Log, value: int) -> str:
    signature, holds = log.signature_of(value), f"holds {non_finite_counts(log, value)}"
    return holds if signature.shape is None else f"({tensor_type(signature)}) {holds}"


def _circumstance(log: Log, origin: Origin) -> str:
    inputs = log.values_of(origin.maker, Role.INPUT)
    is_masking = origin.masked_input != NONE or log.site_of(origin.maker).writes_infinity
    is_masking |= any("mask" in name for name in inputs)
    if not is_masking or log.values[log.slots[origin.slot].value].nan <= 0:
        return ""
    if intent.normalizes_rows(log, origin.maker):
        return ": a row that is fully masked with -Inf has no softmax"
    if log.site_of(origin.maker).kind == "op":
        return ", from the infinity in its input" * (origin.masked_input != NONE)
    return "; it uses a mask, so a fully masked row may be the cause"


def _operand_lines(log: Log, call: int, slot: int) -> list[str]:
    operands = _operands(log, call, slot)
    ranges, dtype = _ranges(log, operands), log.signature_of(log.slots[slot].value).dtype
    torch_dtype = vars(torch).get(dtype)
    if not ranges:
        return []
    if not isinstance(torch_dtype, torch.dtype) or not torch_dtype.is_floating_point:
        return [f"Operands: {ranges}."]
    return [f"Operands: {ranges}; the limit of {dtype} is {number(torch.finfo(torch_dtype).max)}."]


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


def _ranges(log: Log, operands: list[tuple[str, int]]) -> str:
    rows = ((name, log.values[value]) for name, value in operands)
    return ", ".join(
        f"{name} in [{number(row.min)}, {number(row.max)}]"
        for name, row in rows
        if not math.isnan(row.min)
    )


def _operator_of(node: str) -> str:
    """`sqrt` for `SqrtBackward0`."""
    name = re.sub(r"Backward\d*$", "", node.rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower() if node[-1:].isdigit() else name
