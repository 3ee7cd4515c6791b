"""What a trace was recorded with, and where it lies in the work of its rank.

By that position, saved ranks are known to be of one step.
"""

from __future__ import annotations

import dis
import functools
import os
import sys
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib import metadata
from itertools import takewhile
from types import FrameType

import torch
import xxhash

from tracemodel import torch_private
from tracemodel.capture.iterations import loops_in
from tracemodel.capture.modules import frames_from, locals_of
from tracemodel.capture.stacks import only_dispatches
from tracemodel.log.log import Log
from tracemodel.log.schema import Position, is_users_file


class _Fork:
    depth = 0
    """How many frames this process inherited. Their loops count the ranks that were started."""

    @classmethod
    def note(cls) -> None:
        cls.depth = len(list(frames_from(sys._getframe().f_back)))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_Fork.note)


@dataclass
class _History:
    """The traces that were made under one default process group."""

    is_exact: bool = True
    last: Position | None = None
    last_span: tuple[float, float] | None = None
    places: Counter[str] = field(default_factory=Counter)


_histories: weakref.WeakKeyDictionary[object, _History] = weakref.WeakKeyDictionary()


def note_position(log: Log) -> None:
    """Set `log.position`. Call it when the trace begins, and again when it has ended."""
    history = _histories.setdefault(torch.distributed.group.WORLD, _History())
    counts, is_exact = torch_private.operation_counts()
    # Two ranks count each other's sends alike. More of them may never count alike again.
    history.is_exact &= is_exact or log.world_size == 2
    begun = log.position or Position({name: (n, n) for name, n in counts.items()}, True)
    ranges = {name: (begun.counts.get(name, (0, 0))[0], n) for name, n in counts.items()}
    position = Position(ranges, begun.exact and is_exact and history.is_exact, not is_exact)
    turns = _loop_counters(sys._getframe()) if log.position is None else begun.turns
    position = position._replace(turns=turns)
    if len(log.calls):
        if (last := history.last) is not None:
            recent = last.recent + 1 if last.start == position.start else 0
            position = position._replace(traces=last.traces + 1, recent=recent)
        # The file is left out, as hosts and notebook engines may each name it differently.
        lines = [
            (frame.line, frame.function, frame.code) for frame in log.frames_of(log.calls[0].stack)
        ]
        place = xxhash.xxh3_64_hexdigest(ascii(lines).encode())
        position = position._replace(
            place=place, repeats=history.places[place], previous=history.last_span
        )
        history.last, history.last_span = position, log.span
        history.places[place] += 1
    log.position = position


def _loop_counters(frame: FrameType) -> dict[str, int] | None:
    """As `Position.turns`, for the user's loops around the frame."""
    counters: dict[str, int] | None = None
    for outer in list(frames_from(frame))[: -_Fork.depth or None]:
        file = outer.f_code.co_filename
        for names in (
            _counter_names(outer) if is_users_file(file) and not only_dispatches(file) else ()
        ):
            variables = {**outer.f_globals, **locals_of(outer)}
            numbers = ((name, variables.get(name)) for name in names)
            found = {name: n for name, n in numbers if type(n) is int and 0 <= n < 1 << 31}
            if not (found or counters):
                return {}
            counters = found | (counters or {})
    return counters


def _counter_names(frame: FrameType) -> Iterator[set[str]]:
    """For each loop around its line, innermost first: the names that it iterates or adds 1 to."""
    steps = [op for op in dis.get_instructions(frame.f_code) if op.opname != "EXTENDED_ARG"]
    ends = {op.offset: op.argval for op in steps if op.opname == "FOR_ITER"}
    fors = set(ends)
    ends = {loop.start: loop.stop for loop in loops_in(frame.f_code)} | ends
    for start, end in sorted(ends.items(), reverse=True):
        body = [op for op in steps if start <= op.offset < end]
        targets = takewhile(lambda op: op.opname.startswith(("STORE_", "UNPACK_")), body[1:])
        stores = [
            store
            for one, add, store in zip(body, body[1:], body[2:], strict=False)
            if one.argrepr == "1" and (add.argrepr == "+=" or add.opname == "INPLACE_ADD")
        ]
        # Error handlers jump back too, so only its counter shows that this is a `while`.
        if start <= frame.f_lasti < end and (start in fors or stores):
            yield {str(op.argval) for op in (*targets, *stores)}


def note_environment(log: Log) -> None:
    """The versions, and the devices of the tensors so far."""
    devices = sorted({signature.device for signature in log.signatures} - {""})
    named = [
        f"{name} ({torch.cuda.get_device_name(name)})"
        # Fake tensors may claim a device that this process has never opened.
        if name.startswith("cuda") and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        else name
        for name in devices
    ]
    facts = {"torch": str(torch.__version__), "tracemodel": _version(), "device": ", ".join(named)}
    log.environment = {name: fact for name, fact in facts.items() if fact}


@functools.cache
def _version() -> str:
    """Nothing for a copy of the source that was never installed."""
    return next((found.version for found in metadata.distributions(name="tracemodel")), "")
