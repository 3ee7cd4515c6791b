"""Fills a log from another tool's dump.

A reader turns each tensor's entry into a `DumpedTensor`, and every other leaf into its repr. It
hands them, in any nesting of lists and dicts, to a `LogBuilder`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.formats import files
from tracemodel.formats.checks import Damage
from tracemodel.log.forms import TENSOR, Entries, Form, call_form
from tracemodel.log.index import is_integral
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, SOME, Frame, Gap, Role, Signature, Site, Summary
from tracemodel.log.store import copy_to_host
from tracemodel.measure.budget import Keeper
from tracemodel.measure.meter import Meter

_PRINTING_ERROR = 0.01
"""How far a printed extreme may be from the true one, with as few as three digits."""
_STATISTICS = ("mean", "std", "min", "max", "norm")


# Nested lists and dicts


def map_leaves(
    convert: Callable[[Any, tuple[Any, ...]], Any],
    item: Any,
    is_leaf: Callable[[dict[Any, Any]], bool] | None = None,
    keys: tuple[Any, ...] = (),
) -> Any:
    """The same nesting, with `convert(leaf, keys)` for each leaf. `is_leaf` is asked of dicts."""
    if isinstance(item, list | tuple):
        return [map_leaves(convert, part, is_leaf, (*keys, n)) for n, part in enumerate(item)]
    if isinstance(item, dict) and not (is_leaf and is_leaf(item)):
        return {key: map_leaves(convert, part, is_leaf, (*keys, key)) for key, part in item.items()}
    return convert(item, keys)


def leaves(item: Any, is_leaf: Callable[[dict[Any, Any]], bool] | None = None) -> list[Any]:
    found: list[Any] = []
    map_leaves(lambda leaf, _: found.append(leaf), item, is_leaf)
    return found


# Our statistics cover the finite values. Those of other tools are plain ones, which NaN spoils.


def summary_from(plain: dict[str, float], dtype: str) -> Summary:
    """All that plain statistics prove. A statistic that the dump lacks has no key."""
    least, greatest = plain.get("min"), plain.get("max")
    finite = {name: cell for name, cell in plain.items() if math.isfinite(cell)}
    known = Summary._make((*(finite.get(name, math.nan) for name in _STATISTICS), *[NONE] * 4))
    # No sum of squares is NaN without one, however it overflows.
    if any(math.isnan(plain.get(name, 0)) for name in ("min", "max", "norm")):
        return Summary(nan=SOME)
    if least is None or greatest is None:
        return known._replace(nan=0, inf=0, negative_inf=0) if is_integral(dtype) else known
    if math.inf in (least, greatest):
        return known._replace(nan=0, inf=SOME, negative_inf=NONE if least == -math.inf else 0)
    negative = SOME if -math.inf in (least, greatest) else 0
    return known._replace(nan=0, inf=negative, negative_inf=negative)


def plain_statistics(log: Log, value: int) -> dict[str, float]:
    """What `tensor.mean()` and its kin would give, as far as the value's summary tells."""
    row = log.values[value]
    if row.nan > 0:
        return dict.fromkeys(_STATISTICS, math.nan)
    known = {name: cell for name in _STATISTICS if not math.isnan(cell := getattr(row, name))}
    if row.inf <= 0:
        return known
    if row.inf == log.signature_of(value).numel:
        known |= {"min": math.inf, "max": -math.inf}
    # A dump's count of -inf is unknown only where it had infinities of both signs.
    negative, positive = row.negative_inf != 0, row.inf > row.negative_inf
    known |= {"min": -math.inf} if negative else {}
    known |= {"max": math.inf} if positive else {}
    mean = math.nan if negative and positive else math.inf if positive else -math.inf
    return known | {"mean": mean, "std": math.nan, "norm": math.inf}


# Tensors


@dataclass(frozen=True)
class DumpedTensor:
    """A tensor as a dump describes it."""

    signature: Signature
    summary: Summary
    requires_grad: int = NONE
    checksum: str = ""
    read: Callable[[], Tensor] | None = None
    """Gives the exact elements as a new, contiguous CPU tensor."""
    size: int = 0
    """The bytes that they take on disk."""
    rounded: Tensor | None = None
    """The elements as they were printed, which can be measured but not handed out."""

    @property
    def is_proven_finite(self) -> bool:
        return self.summary.nan == self.summary.inf == 0

    def with_file(self, file: Path | None, load: Callable[[Path], object]) -> DumpedTensor:
        if file is None:
            return self
        # The working directory may have changed by the time someone asks.
        place, stamp = file.absolute(), _file_stamp(file)
        return replace(self, read=lambda: self._read(place, stamp, load), size=stamp[0])

    def _read(self, file: Path, stamp: object, load: Callable[[Path], object]) -> Tensor:
        try:
            files.require_memory(2 * files.regular_size(file))
            tensor = load(file)
            if not isinstance(tensor, Tensor):
                raise TypeError(f"it holds a {type(tensor).__name__}, not a tensor")
            shape, dtype, *_ = signature_from(list(tensor.shape), str(tensor.dtype))
            if (shape, dtype) != self.signature[:2]:
                raise ValueError(f"it holds {dtype} of shape {shape}, unlike the dump's entry")
            # A few bytes can stand for a huge tensor, if its strides are 0.
            files.require_memory(tensor.numel() * tensor.element_size())
            tensor = copy_to_host(tensor.detach())
            _check_extremes(tensor, self.summary)
            if _file_stamp(file) != stamp:
                raise ValueError(
                    "it was written again after the dump was loaded. Load the dump anew"
                )
        except Exception as error:
            cause = str(error).partition("\n")[0] or type(error).__name__
            raise files.UnreadableTensor(f"{file} cannot be used: {cause}") from error
        return tensor


def signature_from(shape: list[int] | None, dtype: str) -> Signature:
    """`dtype` is torch's repr. No dump tells the device."""
    dtype = dtype.removeprefix("torch.")
    if shape is None:
        return Signature(None, dtype, "", None)
    if any(type(length) is not int or length < 0 for length in shape) or math.prod(shape) >> 62:
        raise Damage(f"{shape} is not the shape of a tensor")
    return Signature(tuple(shape), dtype, "", math.prod(shape))


def file_within(folder: Path, name: str) -> Path | None:
    """The file that a dump names, or `None` if it is gone."""
    file = folder / name
    try:
        if file.resolve().parent != folder.resolve():
            raise Damage(f"the tensor file {name!r} lies outside {folder}")
        if not file.exists():
            return None
    except (OSError, RuntimeError, ValueError):
        raise Damage(f"{name[:300]!r} cannot be the name of a tensor file") from None
    with files.blaming(file):
        files.regular_size(file)
    return file


def _file_stamp(file: Path) -> tuple[int, int, int]:
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ino


def _check_extremes(tensor: Tensor, summary: Summary) -> None:
    """Both tools overwrite files in place, so one can be left from another call or run."""
    if math.isnan(summary.min + summary.max) or summary.nan or summary.inf or tensor.is_complex():
        return
    extremes = torch.aminmax(tensor if tensor.dtype == torch.float32 else tensor.double())
    for found, stated in zip(extremes, (summary.min, summary.max), strict=True):
        if not math.isclose(float(found), stated, rel_tol=_PRINTING_ERROR, abs_tol=1e-37):
            raise ValueError("its values contradict the dump's statistics; was it overwritten?")


# The log


class LogBuilder:
    """Calls must come in order of entry, and tensors in order of time."""

    def __init__(self, why_missing: str) -> None:
        self.log = Log()
        self.log.store.why_missing = why_missing
        self._sites: dict[tuple[str, ...], int] = {}
        self._ordinals: Counter[int] = Counter()
        self._lines: dict[tuple[Frame, str], int] = {}
        self._stacks: dict[tuple[int, int], int] = {}
        self._unread_weights: set[int] = set()
        self._shared: dict[tuple[object, ...], int] = {}
        # The meter has a log of its own, since a dump's values have no device and no fingerprint.
        self._measured = Log()
        self._meter = Meter(self._measured, Keeper(self._measured, 0))

    def add_call(self, site: Site, parent: int, step: int, frames: Sequence[Frame] = ()) -> int:
        """`frames` come innermost first."""
        key = site.kind, site.model, site.path, site.type, site.qualified_name
        number = self._sites.setdefault(key, len(self.log.sites))
        if number == len(self.log.sites):
            self.log.sites.append(site)
        self.log.sites[number].has_submodules |= site.has_submodules
        ordinal, stack = self._ordinals[number], self._add_stack(frames)
        self._ordinals[number] += 1
        return self.log.calls.append(number, parent, ordinal, step, 0, stack, NONE, NONE)

    def add_inputs(self, call: int, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """No dump names the positional arguments, so they are `args.0`, `args.1`."""
        positional = {f"args.{position}": item for position, item in enumerate(args)}
        groups = (self._entries(call, Role.INPUT, "", group) for group in (positional, kwargs))
        self.log.calls.set(call, "input_form", self.log.forms.add(call_form(*groups)))

    def add_parameters(self, call: int, parameters: dict[str, Any]) -> None:
        self._entries(call, Role.PARAMETER, "", parameters)

    def add_output(self, call: int, output: object) -> None:
        form = self._form(call, Role.OUTPUT, "output", output)
        self.log.calls.set(call, "output_form", self.log.forms.add(form))

    def add_gradient(self, slot: int, value: int, requires_grad: int) -> None:
        """Does nothing if the shape shows that it is not the gradient of that slot."""
        log, row = self.log, self.log.slots[slot]
        if log.signature_of(row.value).shape == log.signature_of(value).shape:
            log.slots.append(row.call, Role.GRAD, row.name, value, slot, NONE, requires_grad)
            self._note_if_unread(value, Role.GRAD)

    def add_value(self, dumped: DumpedTensor) -> int:
        """Only what may hold NaN or Inf is read now: findings need its counts and its identity."""
        ticket = None if dumped.is_proven_finite else self._measure(dumped)
        summary = dumped.summary if ticket is None else self._measured.summary_of(ticket)
        # Tensors that may differ share no row: a file was not compared, or a print was rounded.
        is_finite = summary.nan == summary.inf == 0
        if (ticket is None) if dumped.read else is_finite:
            return self._append(dumped, summary)
        # Sharing a row is how the log says that a NaN was passed on rather than made anew.
        key = dumped.signature, (dumped.checksum, repr(summary)) if ticket is None else ticket
        if key not in self._shared:
            self._shared[key] = self._append(dumped, summary)
        return self._shared[key]

    def _measure(self, dumped: DumpedTensor) -> int | None:
        """The meter's ticket, which is the same for equal elements. `None` without statistics."""
        try:
            with torch_private.no_function_modes():
                tensor = dumped.read() if dumped.read else dumped.rounded
                if tensor is None:
                    return None
                ticket = self._meter.measure(tensor, None)
                self._meter.drain()
        except files.UnreadableTensor as error:
            self.log.notify(str(error))
            return None
        row = self._measured.values[ticket]
        if row.note != NONE:
            why = self._measured.names[row.note]
            self.log.notify(f"The NaN and Inf in a tensor file could not be counted. {why}")
        return None if row.nan == NONE else ticket

    def _append(self, dumped: DumpedTensor, summary: Summary) -> int:
        signature = self.log.signatures.add(dumped.signature)
        value = self.log.values.append(signature, 0, NONE, *summary)
        if dumped.checksum:
            self.log.checksums[value] = dumped.checksum
        if (read := dumped.read) is not None:
            self.log.store.link([value], lambda _: {"data": read()}, dumped.size)
        return value

    def _add_stack(self, frames: Sequence[Frame]) -> int:
        stack = NONE
        for frame in reversed(frames):
            line = self._lines.setdefault((frame, frame.code), len(self.log.lines))
            if line == len(self.log.lines):
                self.log.lines.append(frame)
            if (stack, line) not in self._stacks:
                self._stacks[stack, line] = self.log.stacks.append(stack, line)
            stack = self._stacks[stack, line]
        return stack

    def _entries(self, call: int, role: Role, prefix: str, items: dict[str, Any]) -> Entries:
        return tuple(
            (key, self._form(call, role, prefix + key, item)) for key, item in items.items()
        )

    def _form(self, call: int, role: Role, name: str, item: object) -> Form:
        """Adds a slot for each tensor within `item`."""
        if isinstance(item, DumpedTensor):
            value, number = self.add_value(item), self.log.names.add(name)
            self.log.slots.append(call, role, number, value, NONE, NONE, item.requires_grad)
            self._note_if_unread(value, role)
            return TENSOR
        if isinstance(item, list):
            numbered = {str(position): part for position, part in enumerate(item)}
            return "list", self._entries(call, role, name + ".", numbered)
        if isinstance(item, dict):
            return "dict", self._entries(call, role, name + ".", item)
        return str(item)

    def _note_if_unread(self, value: int, role: Role) -> None:
        """Weights do not count, also as an operator's input: a live trace skips them too."""
        row = self.log.values[value]
        if not row.nan == row.inf == NONE or self.log.signature_of(value).numel == 0:
            return
        if role == Role.PARAMETER:
            self._unread_weights.add(row.signature)
        elif role != Role.INPUT or row.signature not in self._unread_weights:
            self.log.gaps.setdefault(Gap.UNREAD, "the tensors of which the dump has no statistics")
