"""Puts into words why a call raised."""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

from tracemodel.analysis.position import at_step, between, cite
from tracemodel.analysis.wording import call_name, tensor_type
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, Failure, Role, Signature

_MOST_LISTED = 8
_MOST_COMPARED = 32
_ABOUT_DEVICE = re.compile(r"device|\bmeta\b|cuda.*Tensor", re.IGNORECASE)
_ABOUT_DTYPE = re.compile(r"type|Half|Float|Double|Long", re.IGNORECASE)
_ABOUT_SHAPE = re.compile(r"shape|size|dim|channels|elements|features|broadcast", re.IGNORECASE)
_NUMBERED_TENSOR = re.compile(r"(?:tensor number|and .* at entry) (\d+)")
_ABOUT_INDEX = re.compile(r"index out of range|out of bounds|device-side assert")


class _Operand(NamedTuple):
    name: str
    value: int
    signature: Signature
    is_weight: bool = False

    def __str__(self) -> str:
        return f"{self.name} is {tensor_type(self.signature)}"


def describe(log: Log, call: int) -> str:
    """One sentence, and then lines of detail."""
    failure = log.failures[call]
    inputs = _operands(log, log.values_of(call, Role.INPUT))
    weights = _operands(log, log.values_of(call, Role.PARAMETER, Role.BUFFER), is_weight=True)
    on_line = _operands(log, dict(failure.operands))
    mismatch = _mismatch(log, call, failure, _suspects(log, call, inputs + weights, on_line))
    where = between(log, call, NONE)
    reason = mismatch or _first_line(failure)
    lines = [
        f"{call_name(log, call)} raised {failure.type}{at_step(log, call)}"
        f"{where and ', '}{where}{reason and ': '}{reason.rstrip('.')}.",
        *([f"{failure.type}: {_first_line(failure)}"] if mismatch else []),
        *cite("At", log.frames_of(failure.stack)),
        *_listing("Inputs", inputs),
        *_listing("Weights", weights),
    ]
    return "\n".join(lines)


def describe_loose(log: Log, failure: Failure) -> str:
    """For an exception that left no recorded call."""
    mismatch = _mismatch(log, NONE, failure, _operands(log, dict(failure.operands)))
    reason = (mismatch or _first_line(failure)).rstrip(".")
    return f"{failure.type} was raised outside the recorded calls{reason and ': '}{reason}."


def _first_line(failure: Failure) -> str:
    return shorten(failure.message.partition("\n")[0], 240)


def _operands(log: Log, values: dict[str, int], *, is_weight: bool = False) -> list[_Operand]:
    return [_Operand(name, one, log.signature_of(one), is_weight) for name, one in values.items()]


def _suspects(log: Log, call: int, own: list[_Operand], on_line: list[_Operand]) -> list[_Operand]:
    """In a module's own code, only the failing line tells which tensors met."""
    site = log.site_of(call)
    if site.kind == "op" or site.qualified_name.startswith("torch.nn.modules."):
        return own
    return on_line


def _listing(title: str, operands: list[_Operand]) -> list[str]:
    listed = [f"{one.name} {tensor_type(one.signature)}" for one in operands[:_MOST_LISTED]]
    more = f", and {len(operands) - _MOST_LISTED} more" * (len(operands) > _MOST_LISTED)
    return [f"{title}: {', '.join(listed)}{more}"] if operands else []


def _mismatch(log: Log, call: int, failure: Failure, operands: list[_Operand]) -> str:
    """Only a difference of the kind that the exception speaks of is pointed out."""
    if _ABOUT_INDEX.search(failure.message):
        return _index_out_of_range(log, call, operands)
    if (numbered := _NUMBERED_TENSOR.search(failure.message)) is not None:
        # `cat` and `stack` say which of their tensors does not fit the first.
        is_listed = int(numbered[1]) < len(operands) and operands[0].name.endswith(".0")
        return f"{operands[0]} but {operands[int(numbered[1])]}" if is_listed else ""
    if "indices" in failure.message:
        return ""
    checks: tuple[tuple[re.Pattern[str], Callable[[_Operand, _Operand], bool]], ...] = (
        (_ABOUT_DEVICE, _devices_differ),
        (_ABOUT_DTYPE, _floating_dtypes_differ),
        (_ABOUT_DTYPE, lambda one, other: _dtypes_differ(log, call, one, other)),
        (_ABOUT_SHAPE, lambda one, other: _shapes_clash(failure, one, other)),
    )
    for topic, differ in checks:
        pairs = combinations(operands[:_MOST_COMPARED], 2) if topic.search(failure.message) else ()
        if pair := next((pair for pair in pairs if differ(*pair)), None):
            return f"{pair[0]} but {pair[1]}"
    return ""


def _devices_differ(one: _Operand, other: _Operand) -> bool:
    # A CPU scalar mixes with any device.
    both = one.signature, other.signature
    has_scalar = any(each.shape == () and each.device == "cpu" for each in both)
    return one.signature.device != other.signature.device and not has_scalar


def _floating_dtypes_differ(one: _Operand, other: _Operand) -> bool:
    first, second = one.signature.dtype, other.signature.dtype
    return first != second and "float" in first and "float" in second


def _dtypes_differ(log: Log, call: int, one: _Operand, other: _Operand) -> bool:
    # Indices and masks are meant to differ from the values.
    names = f"{one.name} {other.name} {'' if call == NONE else log.site_of(call).type}"
    is_meant = re.search("embedding|index|mask|target|num_batches", names, re.IGNORECASE)
    return one.signature.dtype != other.signature.dtype and not is_meant


def _shapes_clash(failure: Failure, one: _Operand, other: _Operand) -> bool:
    """Each must have a length that the message names and the other lacks at that axis."""
    if one.is_weight or one.signature.shape is None or other.signature.shape is None:
        return False
    named = {int(digits) for digits in re.findall(r"\d+", failure.message)}
    if not (named & set(one.signature.shape) and named & set(other.signature.shape)):
        return False
    is_product = "cannot be multiplied" in failure.message
    return is_product or one.signature.shape != other.signature.shape


def _index_out_of_range(log: Log, call: int, operands: list[_Operand]) -> str:
    is_lookup = call != NONE and "embedding" in log.site_of(call).type.lower()
    indices = next((one for one in operands if "int" in one.signature.dtype), None)
    table = next((one for one in operands if one.name.endswith("weight")), None)
    if not is_lookup or indices is None or table is None or not table.signature.shape:
        return ""
    row, rows = log.values[indices.value], table.signature.shape[0] or 0
    if not (row.min < 0 or row.max >= rows):
        return ""
    worst = row.min if row.min < 0 else row.max
    return (
        f"{indices.name} holds the index {worst:.0f} but {table}, with indices from 0 to {rows - 1}"
    )
