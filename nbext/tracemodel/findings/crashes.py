"""Finds the calls that raised, and says which of their tensors do not fit together."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from operator import attrgetter
from typing import Any, NamedTuple

from tracemodel.findings import backward, memory, ranges
from tracemodel.findings.messages import at_step, between, cite, source_line
from tracemodel.log.causes import Evidence, OutOfMemory, OutOfRange
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.schema import (
    MOST_FINDINGS,
    NONE,
    Failure,
    FindingRow,
    Gap,
    Role,
    Signature,
    is_torchs_file,
)
from tracemodel.log.wording import call_name, tensor_type

_MOST_CRASHES = 10 * MOST_FINDINGS
_MOST_LISTED = 8
_MOST_COMPARED = 32
_ABOUT_DEVICE = re.compile(r"device|\bmeta\b|cuda.*Tensor", re.IGNORECASE)
_ABOUT_DTYPE = re.compile(r"type|Half|Float|Double|Long", re.IGNORECASE)
_DTYPE_WORDS = {
    "float64": r"[Dd]ouble|float64",
    "float32": r"(?<![Bb])[Ff]loat(?!16|64)",
    "float16": r"[Hh]alf|(?<![Bb])float16",
    "bfloat16": r"[Bb][Ff]loat16",
}
_ABOUT_SHAPE = re.compile(r"shape|size|dim|channels|elements|features|broadcast", re.IGNORECASE)
_NUMBERED_TENSOR = re.compile(r"(?:tensor number|and .* at entry) (\d+)")
_ABOUT_INDEX = re.compile(r"index out of range|out of bounds|device-side assert")
_ABOUT_KERNEL = re.compile(r"device-side assert|illegal memory access|CUBLAS_STATUS_EXECUTION")
_BROADCAST = re.compile(r"tensor a \((\d+)\) must match the size of tensor b \((\d+)\).* (\d+)")
_MAYBE_EARLIER = "; an earlier call may be the cause, as CUDA_LAUNCH_BLOCKING=1 would show"


class _Crash(NamedTuple):
    step: int
    call: int
    failure: Failure


class CrashDetector:
    """An exception that no module caught is blamed on the innermost call that it left."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._seen = self._seen_explained = 0
        self._found: dict[object, FindingRow[Failure | None]] = {}

    def clues(self, slots: range) -> list[_Crash]:
        log = self._log
        new = log.crashes[self._seen : _MOST_CRASHES]
        explained = log.explained[self._seen_explained :]
        self._seen += len(new)
        self._seen_explained += len(explained)
        crashes = [(call, log.failures[call]) for call in new]
        crashes += [(failure.cause.call, failure) for failure in explained if failure.cause]
        return [
            _Crash(log.calls[call].step, call, failure) for call, failure in crashes if call != NONE
        ]

    def feed(self, clues: Iterable[_Crash]) -> None:
        log = self._log
        for _, call, failure in clues:
            # The same exception in the same place at a later step is no news.
            key = log.calls[call].site, failure.stack if failure.origin == NONE else failure.message
            if key not in self._found and len(self._found) < MOST_FINDINGS:
                self._found[key] = _finding(log, call, failure)

    def findings(self) -> Iterator[FindingRow[Any]]:
        if self._log.findings is not None:
            # Causes are not saved, so only the saved words tell of them.
            return iter([row for row in self._log.findings if row.kind == "exception"])
        found = list(self._found.values())
        if (kernel := _failed_kernel(self._log)) != NONE:
            # The later calls only met its error.
            found = [
                _finding(self._log, kernel, self._log.failures.get(kernel)),
                *(row for row in found if row.call < kernel),
            ]
        return iter(sorted(found, key=attrgetter("position")))


def fatal_finding(log: Log, findings: Sequence[FindingRow[Any]]) -> FindingRow[Any] | None:
    """The finding for the exception that ended the trace, even if `findings` left it out."""
    failure = log.failures.get(NONE)
    if failure is None or failure.interrupt:
        return None
    kernel = _failed_kernel(log) if _is_asynchronous(failure) else NONE
    call = failure.origin if kernel == NONE else kernel
    if call == NONE:
        call = failure.cause.call if failure.cause else NONE
        return None if call == NONE else _finding(log, call, failure)
    same = (row for row in findings if (row.kind, row.call) == ("exception", call))
    return next(same, None) or _finding(log, call, log.failures.get(call))


def _finding(log: Log, call: int, failure: Failure | None) -> FindingRow[Failure | None]:
    if failure is not None and failure.origin == NONE and (cause := failure.cause) is not None:
        reason, *details = _explained(log, NONE, cause.evidence)
        function = cause.function + "()" * (cause.function != "indexing")
        function = function if cause.function else "The code outside the modules"
        frames = [frame for frame in log.frames_of(failure.stack) if not is_torchs_file(frame.file)]
        lines = [
            f"{function} raised {failure.type}{at_step(log, log.root_of(cause.latest))}: {reason}.",
            *details,
            f"{failure.type}: {_first_line(failure)}",
            *cite(log, "At", frames),
        ]
        return FindingRow("exception", call, cause.position, failure, tuple(lines))
    lines = _describe_crash(log, call, failure) if failure else _describe_failed_kernel(log, call)
    return FindingRow("exception", call, _slots_before_end(log, call), failure, tuple(lines))


def _explained(log: Log, call: int, evidence: Evidence) -> list[str]:
    """A clause that names the cause, and then lines of detail. `call` raised, or is `NONE`."""
    if isinstance(evidence, OutOfRange):
        return ranges.describe(log, call, evidence)
    if isinstance(evidence, OutOfMemory):
        return memory.describe(log, evidence)
    return backward.describe(log, evidence)


def _slots_before_end(log: Log, call: int) -> int:
    last = call
    while len(children := log.children_of(last)):
        last = int(children[-1])
    is_later = log.index.slots["call"] > last
    return int(is_later.argmax()) if is_later.any() else len(is_later)


class _Operand(NamedTuple):
    name: str
    value: int
    signature: Signature
    is_weight: bool = False

    def __str__(self) -> str:
        return f"{self.name} is {tensor_type(self.signature)}"


def _describe_crash(log: Log, call: int, failure: Failure) -> list[str]:
    inputs = _named_operands(log, log.values_of(call, Role.INPUT))
    weights = _named_operands(log, log.values_of(call, Role.PARAMETER, Role.BUFFER), is_weight=True)
    on_line = _named_operands(log, dict(failure.operands))
    if failure.cause is not None:
        mismatch, *details = _explained(log, call, failure.cause.evidence)
    else:
        suspects, details = _suspects(log, call, inputs + weights, on_line), []
        mismatch = ranges.too_long(log, call, failure) or _mismatch(log, call, failure, suspects)
    where = between(log, call, NONE)
    reason = mismatch or _first_line(failure)
    if not mismatch and _is_asynchronous(failure):
        reason += _MAYBE_EARLIER
    return [
        f"{call_name(log, call)} raised {failure.type}{at_step(log, call)}"
        f"{where and ', '}{where}{reason and ': '}{reason.rstrip('.')}.",
        *details,
        *([f"{failure.type}: {_first_line(failure)}"] if mismatch else []),
        *cite(log, "At", log.frames_of(failure.stack)),
        *_listing("Inputs", inputs),
        *_listing("Weights", weights),
    ]


def reason_outside_calls(log: Log, failure: Failure) -> str:
    """Why an exception was raised that left no recorded call."""
    if failure.cause is not None and failure.cause.call == NONE:
        return _explained(log, NONE, failure.cause.evidence)[0]
    mismatch = _mismatch(log, NONE, failure, _named_operands(log, dict(failure.operands)))
    reason = (mismatch or _first_line(failure)).rstrip(".")
    return reason + _MAYBE_EARLIER * _is_asynchronous(failure)


def _is_asynchronous(failure: Failure) -> bool:
    """Whether it is a kernel's, and so was raised by whatever used the device next."""
    return bool(_ABOUT_KERNEL.search(failure.message))


def _failed_kernel(log: Log) -> int:
    """The call whose index or label made a device fail, or `NONE`. It need not have raised."""
    if not (Gap.DEVICE_FAILED in log.gaps or any(map(_is_asynchronous, log.failures.values()))):
        return NONE
    sites = [number for number, site in enumerate(log.sites) if ranges.INDEXING.search(site.type)]
    calls = sorted(call for site in sites for call in log.calls_at(site)[-_MOST_COMPARED:].tolist())
    # Of a module and its operator, which come in this order, the operator is the closer.
    culprits: list[int] = [call for call in calls if ranges.in_recorded_inputs(log, call)]
    if not culprits:
        roots: list[int] = log.children_of(NONE)[-_MOST_COMPARED:].tolist()
        return next((root for root in roots if ranges.in_recorded_labels(log, root)), NONE)
    inner = (call for call in culprits if log.calls[call].parent == culprits[0])
    return next(inner, culprits[0])


def _describe_failed_kernel(log: Log, call: int) -> list[str]:
    reason = ranges.in_recorded_inputs(log, call) or ranges.in_recorded_labels(log, call)
    return [
        f"{call_name(log, call)} made the device fail{at_step(log, call)}: {reason}.",
        "The error is raised only by a later call, and the process must be restarted.",
        *source_line(log, call),
    ]


def _first_line(failure: Failure) -> str:
    return shorten(failure.message.partition("\n")[0], 240)


def _named_operands(log: Log, values: dict[str, int], *, is_weight: bool = False) -> list[_Operand]:
    return [
        _Operand(name, value, log.signature_of(value), is_weight) for name, value in values.items()
    ]


def _suspects(log: Log, call: int, own: list[_Operand], on_line: list[_Operand]) -> list[_Operand]:
    """In a module's own code, only the failing line tells which tensors met."""
    site = log.site_of(call)
    if site.kind == "op" or site.qualified_name.startswith("torch.nn.modules."):
        return own
    return on_line


def _listing(title: str, operands: list[_Operand]) -> list[str]:
    listed = [
        f"{operand.name} {tensor_type(operand.signature)}" for operand in operands[:_MOST_LISTED]
    ]
    more = f", and {len(operands) - _MOST_LISTED} more" * (len(operands) > _MOST_LISTED)
    return [f"{title}: {', '.join(listed)}{more}"] if operands else []


def _mismatch(log: Log, call: int, failure: Failure, operands: list[_Operand]) -> str:
    """Only a difference of the kind that the exception speaks of is pointed out."""
    if call != NONE and _is_asynchronous(failure):
        return ranges.in_recorded_inputs(log, call) or ranges.in_recorded_labels(log, call)
    if _ABOUT_INDEX.search(failure.message):
        return "" if call == NONE else ranges.in_recorded_inputs(log, call)
    if (numbered := _NUMBERED_TENSOR.search(failure.message)) is not None:
        # `cat` and `stack` say which of their tensors does not fit the first.
        is_listed = int(numbered[1]) < len(operands) and operands[0].name.endswith(".0")
        return f"{operands[0]} but {operands[int(numbered[1])]}" if is_listed else ""
    if "indices" in failure.message:
        return ""
    if "mask" in failure.message.lower():
        # It speaks of a mask, so two other tensors that happen to differ are not the cause.
        operands = [operand for operand in operands if "mask" in operand.name]
    checks: tuple[tuple[re.Pattern[str], Callable[[_Operand, _Operand], bool]], ...] = (
        (_ABOUT_DEVICE, _devices_differ),
        (_ABOUT_DTYPE, lambda first, second: _floating_dtypes_differ(failure, first, second)),
        (_ABOUT_DTYPE, lambda first, second: _dtypes_differ(log, call, first, second)),
        (_ABOUT_SHAPE, lambda first, second: _shapes_clash(failure, first, second)),
    )
    for topic, differ in checks:
        pairs = combinations(operands[:_MOST_COMPARED], 2) if topic.search(failure.message) else ()
        if pair := next((pair for pair in pairs if differ(*pair)), None):
            return f"{pair[0]} but {pair[1]}"
    return ""


def _devices_differ(first: _Operand, second: _Operand) -> bool:
    # A CPU scalar mixes with any device.
    both = first.signature, second.signature
    has_scalar = any(meta.shape == () and meta.device == "cpu" for meta in both)
    return first.signature.device != second.signature.device and not has_scalar


def _floating_dtypes_differ(failure: Failure, first: _Operand, second: _Operand) -> bool:
    """An operand may have been cast on its way, and the message then names another dtype."""
    dtypes = {first.signature.dtype, second.signature.dtype}
    named = {dtype for dtype, words in _DTYPE_WORDS.items() if re.search(words, failure.message)}
    return len(dtypes) == 2 and dtypes <= (named if len(named) > 1 else _DTYPE_WORDS.keys())


def _dtypes_differ(log: Log, call: int, first: _Operand, second: _Operand) -> bool:
    # Indices and masks are meant to differ from the values.
    names = f"{first.name} {second.name} {'' if call == NONE else log.site_of(call).type}"
    is_meant = re.search("embedding|index|mask|target|num_batches", names, re.IGNORECASE)
    dtypes = {first.signature.dtype, second.signature.dtype}
    return len(dtypes) == 2 and not dtypes <= _DTYPE_WORDS.keys() and not is_meant


def _shapes_clash(failure: Failure, first: _Operand, second: _Operand) -> bool:
    """Each must have a length that the message names and the other lacks at that axis."""
    if first.is_weight or first.signature.shape is None or second.signature.shape is None:
        return False
    if broadcast := _BROADCAST.search(failure.message):
        *lengths, axis = map(int, broadcast.groups())
        shapes = first.signature.shape, second.signature.shape
        back = axis - max(map(len, shapes))
        return back < 0 and {shape[back] for shape in shapes if len(shape) >= -back} == {*lengths}
    named = {int(digits) for digits in re.findall(r"\d+", failure.message)}
    if not (named & set(first.signature.shape) and named & set(second.signature.shape)):
        return False
    is_product = "cannot be multiplied" in failure.message
    return is_product or first.signature.shape != second.signature.shape
