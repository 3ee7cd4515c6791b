"""What a report asks about a trace and about a comparison, and in which order.

First come the screens and the charts of the whole run, then the pictures, and then as many calls
as there is room for. Nothing here runs the model, so a picture needs a tensor that was kept.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING

import numpy as np

from tracemodel.comparison.side import SIDE_NAMES
from tracemodel.findings.origins import is_non_finite
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.schema import NONE, Role
from tracemodel.log.training import WarningRow
from tracemodel.report.calls import Excerpt
from tracemodel.report.tensors import Picture, picture
from tracemodel.report.transcript import MOST_BYTES, Asker, Entry, Transcript
from tracemodel.services.charts import even_starts
from tracemodel.services.comparison_service import ComparisonService
from tracemodel.services.pages import TreeService
from tracemodel.services.protocol import PAGE_ROWS, Json, RequestError
from tracemodel.services.tensor_table import tensor_row
from tracemodel.services.trace_service import TraceService

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison
    from tracemodel.api.trace import Trace

_MOST_CALLS = 5000
_MOST_ROWS = 400
"""Of one call's tensors, and of any other list but the parameters."""
_MOST_PICTURES = 40
_OPENING_BYTES = 1_600_000
"""For the screens, and the charts of the whole run."""
_PICTURE_BYTES = 3_200_000
_MOST_LARGE_RANKS = 8
_MOST_SMALL_RANKS = 64
_MOST_PARAMETERS = 1000
_MOST_PARAMETER_ROWS = 20_000
_MOST_HISTORIES = 1200
_MOST_SHARES = 10_000
_MOST_SCANNED = 200_000_000
"""Each history reads a column of every slot, so a long trace gets fewer."""
_MOST_OPENED = 1_000_000
"""So many calls of other ranks are read in order to show a call across them."""
_SPANS = 32
_FEWEST_IN_SPAN = 80
_ROLES = (Role.INPUT, Role.OUTPUT, Role.GRAD, Role.PARAMETER, Role.BUFFER)
"""In the order in which they get a picture."""


@dataclass
class Contents:
    """What a report came to hold."""

    data: str = ""
    calls: int = 0
    steps: set[int] = field(default_factory=set)
    ranks: list[int] = field(default_factory=list)
    tensors: list[tuple[str, str]] = field(default_factory=list)
    """Of each, its name and how much of it."""
    lacking: int = 0
    """How many tensors around the findings have no picture."""
    cut_lists: int = 0


class _Scope(ABC):
    """One screen and all that lies behind it: a trace, one of its ranks, or a comparison."""

    def __init__(self, service: TreeService, number: int = 0) -> None:
        self.service, self.number = service, number
        self.ask = Asker(service.handlers())
        self.screen = {**service.first_screen(prune=True), "answers": []}

    def opening(self) -> list[Entry]:
        calls = len(self.service.outline)
        return [Entry("screen", {}, self.screen), Entry("whole", {}, {"calls": calls})]

    @abstractmethod
    def focus(self) -> list[int]:
        """The calls that the findings are about, the first one first."""

    @abstractmethod
    def of_run(self) -> Iterator[Entry]: ...

    @abstractmethod
    def of_step(self, step: int) -> Iterator[Entry]: ...

    @abstractmethod
    def of_call(self, call: int) -> Iterator[Entry]: ...

    @abstractmethod
    def tensors_of(self, call: int) -> list[int]:
        """Those that deserve a picture, the most telling first."""

    @abstractmethod
    def picture(self, tensor: int, room: int) -> tuple[Json, str, Picture]:
        """Returns (what the front end opens it by, its name, its entries)."""

    def extras(self, calls: Sequence[int], share: float) -> Iterator[Entry]:
        """What comes only if room is left. The scope has this `share` of the report."""
        return iter(())


def contents_of_trace(trace: Trace) -> Contents:
    run = trace._run
    if not trace._spans_ranks:
        return _record([_TraceScope(trace, trace._log.rank, 0)])
    verdict = run.verdict()
    blamed = [cause.rank for cause in (*verdict.findings, *verdict.warnings)]
    wanted = dict.fromkeys([run.main_rank(), *blamed, *run.ranks])
    fitting = _MOST_CALLS // 2 // max(*run.call_counts().values(), 1) + 1
    logs = islice(run.logs(wanted), min(max(fitting, _MOST_LARGE_RANKS), _MOST_SMALL_RANKS))
    return _record([_TraceScope(trace, log.rank, log.rank) for log in logs])


def contents_of_comparison(comparison: Comparison) -> Contents:
    return _record([_ComparisonScope(comparison)])


def _record(scopes: Sequence[_Scope]) -> Contents:
    transcript, contents = Transcript(), Contents()
    scopes = [
        scope for scope in scopes if transcript.add(scope.number, scope.opening(), _OPENING_BYTES)
    ]
    contents.ranks = sorted(scope.number for scope in scopes)
    # The first scope is the one that opens. It gets as much as all the others together.
    others = len(scopes) - 1
    shares = [0.5, *[0.5 / others] * others] if others else [1.0]
    for scope in scopes:
        for entry in scope.of_run():
            transcript.add(scope.number, [entry], _OPENING_BYTES)
    _record_pictures(scopes, transcript, contents)
    room = MOST_BYTES - transcript.size
    for scope, share in zip(scopes, shares, strict=True):
        limit = min(transcript.size + int(share * room), MOST_BYTES)
        calls = _record_calls(scope, transcript, int(share * _MOST_CALLS), limit)
        contents.calls += len(calls)
        contents.steps.update(scope.service.steps[calls].tolist())
        for entry in scope.extras(calls, share):
            if not transcript.add(scope.number, [entry], limit):
                break
    contents.data, contents.cut_lists = transcript.finish(), transcript.cut_lists
    return contents


def _record_pictures(scopes: Sequence[_Scope], transcript: Transcript, contents: Contents) -> None:
    """Each finding gets its first picture before any gets its second."""
    each = [
        [(scope, tensor) for tensor in scope.tensors_of(call)]
        for scope in scopes
        for call in scope.focus()
    ]
    wanted = list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*each)))))
    room = _PICTURE_BYTES // max(min(len(wanted), _MOST_PICTURES), 1)
    limit = transcript.size + _PICTURE_BYTES * 4 // 3
    places = {found: place for place, found in enumerate(chain.from_iterable(each))}
    held: dict[int, tuple[str, str]] = {}
    for scope, tensor in wanted:
        if len(held) == _MOST_PICTURES:
            break
        with suppress(TensorUnavailable, RequestError):
            subject, name, (entries, extent) = scope.picture(tensor, room)
            # They are listed by finding.
            place = places[scope, tensor]
            entries.append(Entry("picture", {"place": place}, subject))
            if transcript.add(scope.number, entries, limit):
                held[place] = name, extent
    contents.tensors = [held[place] for place in sorted(held)]
    contents.lacking = len(wanted) - len(held)


def _record_calls(scope: _Scope, transcript: Transcript, most: int, limit: int) -> list[int]:
    selected = scope.screen["place"]["selected"]
    excerpt = Excerpt(scope.service, [*([] if selected is None else [selected]), *scope.focus()])
    calls: list[int] = []
    steps: set[int] = set()
    for call in islice(excerpt.calls(), most):
        entries = [excerpt.node(call), *scope.of_call(call)]
        if (step := int(scope.service.steps[call])) not in steps:
            entries += [excerpt.top(step), *scope.of_step(step)]
        if not transcript.add(scope.number, entries, limit):
            break
        calls.append(call)
        steps.add(step)
    return calls


class _TraceScope(_Scope):
    service: TraceService

    def __init__(self, trace: Trace, rank: int, number: int) -> None:
        super().__init__(TraceService(trace, rank), number)
        self._trace, self._log = trace, self.service.log
        self._has_history = len(set((self.screen["steps"] or {}).values())) > 1
        self._originals: dict[tuple[int, ...], int] = {}
        """Calls that one line made of one module have the same histories. This is the first."""

    def focus(self) -> list[int]:
        causes = [cause.call for cause in self.service.outline.causes]
        ending = self._log.failures.get(NONE)
        calls = [*causes, NONE if ending is None else ending.origin]
        return list(dict.fromkeys(call for call in calls if call != NONE))[:_MOST_PICTURES]

    def of_run(self) -> Iterator[Entry]:
        ask, screen = self.ask, self.screen
        if not screen["steps"]:
            return
        page = ask.one("tensors", listing={}, page=0).result
        yield Entry("columns", {}, {"idle": page["idle"]})
        yield ask.one("magnitudes", step=None)
        yield ask.one("gradients", step=None)
        if screen["hasParameters"]:
            yield self._parameters(screen["place"]["view"]["step"])
        if screen["hasCurves"]:
            yield ask.one("updates", span=None)
            # A zoomed chart is strung together from these.
            length = screen["steps"]["last"] + 1
            starts = even_starts(length, min(length // _FEWEST_IN_SPAN, _SPANS)).tolist()
            for start, stop in zip(starts, [*starts[1:], length], strict=False):
                yield ask.one("updates", span=[start, stop - 1])

    def of_step(self, step: int) -> Iterator[Entry]:
        yield self.ask.one("magnitudes", step=step)
        if self.screen["hasGradients"]:
            yield self.ask.one("gradients", step=step)

    def of_call(self, call: int) -> Iterator[Entry]:
        yield self.ask.one("call", call=call)
        yield self.ask.one("stack", call=call)
        yield self.ask.rows("tensors", _MOST_ROWS, listing={"call": call})
        if self._has_history:
            row, mode = self._log.calls[call], int(self.service.outline.modes[call])
            original = self._originals.setdefault((row.site, row.stack, mode), call)
            yield Entry("original", {"call": call}, {"call": original})

    def extras(self, calls: Sequence[int], share: float) -> Iterator[Entry]:
        steps = list(dict.fromkeys(self.service.steps[list(calls)].tolist()))
        if self.screen["generates"]:
            for page in {step // PAGE_ROWS for step in steps}:
                yield self.ask.one("stepTokens", page=page)
        most = min(_MOST_HISTORIES, _MOST_SCANNED // max(len(self._log.slots), 1))
        yield from islice(self._histories(), int(share * most) + 1)
        if self.screen["hasParameters"]:
            yield from self._of_parameters(steps, share)
        run = self._trace._run
        if self.screen["ranks"] and sum(run.call_counts().values()) <= _MOST_OPENED:
            # A call has about four tensors, and each of them a row for every rank.
            for call in calls[: int(share * _MOST_SHARES) // (4 * len(run.ranks)) + 1]:
                yield from self._across(call)

    def tensors_of(self, call: int) -> list[int]:
        log = self._log

        def priority(slot: int) -> tuple[bool, int]:
            row = log.slots[slot]
            return not is_non_finite(log, row.value), _ROLES.index(Role(row.role))

        # A fault between two of the call's children shows in the tensors of that moment.
        causes = (cause for cause in self.service.outline.causes if cause.call == call)
        moments = (cause.position for cause in causes if not isinstance(cause, WarningRow))
        near = (range(len(log.slots))[max(moment - 1, 0) : moment + 1] for moment in moments)
        inner = [
            slot
            for slot in next(near, ())
            if log.slots[slot].role in (Role.INPUT, Role.OUTPUT)
            and call in log.ancestors_of(log.slots[slot].call)
        ]
        # Weights are read only on request, so that one has no values is no loss.
        slots = (*inner, *log.slots_of(call))
        read = (slot for slot in slots if log.values[log.slots[slot].value].note == NONE)
        return sorted(read, key=priority)

    def picture(self, tensor: int, room: int) -> tuple[Json, str, Picture]:
        values, overview = self.service.open(tensor)
        histogram = overview["histogram"] or {}
        through = histogram.get("firstNan") or histogram.get("firstInf")
        draw = partial(self.ask.one, "tile", slot=tensor)
        entries, extent = picture([values], overview, through, draw, room)
        reply = {**overview, "slot": tensor, "variable": None, "code": None}
        entries.append(Entry("materialize", {"slot": tensor}, reply))
        row = tensor_row(self._log, tensor)
        rank = f"rank {self.number}, " if self.screen["ranks"] else ""
        where = f"{row['path']}, {rank}{self.screen['unit']} {row['step']:,}"
        name = f"{where}: {_title(row['role'], row['name'])}, {row['dtype']}{row['shape']}"
        return row, name, Picture(entries, extent)

    def _histories(self) -> Iterator[Entry]:
        """Of each call's output, which shows at first, and then of its other tensors."""
        for call in self._originals.values():
            yield self.ask.one("history", call=call, tensor=None)
        for call in self._originals.values():
            for slot in self._log.slots_of(call):
                row = tensor_row(self._log, slot)
                tensor = {"role": row["role"], "name": row["name"]}
                yield self.ask.one("history", call=call, tensor=tensor)

    def _parameters(self, step: int) -> Entry:
        return self.ask.rows("parameters", _MOST_PARAMETERS, listing={"step": step})

    def _of_parameters(self, steps: list[int], share: float) -> Iterator[Entry]:
        amount = min(len(self._log.training.names), _MOST_PARAMETERS)
        if self.screen["hasCurves"]:
            opening = self._parameters(self.screen["place"]["view"]["step"]).result
            for row in opening["rows"][: int(share * _MOST_HISTORIES) + 1]:
                yield self.ask.one("parameter", parameter=row["parameter"])
        kept = np.unique(self._log.training.parameters.column("iteration"))
        spread = kept[even_starts(len(kept), _SPANS)].tolist()
        wanted = dict.fromkeys([*steps[:3], *spread, int(kept[-1]), *steps])
        for step in islice(wanted, int(share * _MOST_PARAMETER_ROWS) // amount):
            yield self._parameters(step)

    def _across(self, call: int) -> Iterator[Entry]:
        yield (spread := self.ask.rows("across", _MOST_ROWS, call=call))
        for row in spread.result["rows"]:
            yield self.ask.rows("shares", _MOST_ROWS, call=call, tensor=row["tensor"])


class _ComparisonScope(_Scope):
    service: ComparisonService

    def __init__(self, comparison: Comparison) -> None:
        super().__init__(ComparisonService(comparison))
        self._rows: dict[int, Json] = {}
        self._ranking = self.ask.one("sensitivity", measure=False)
        self.screen["hasSensitivity"] = bool(self._ranking.result["rows"])

    def focus(self) -> list[int]:
        return [finding["call"] for finding in self.screen["findings"]]

    def of_run(self) -> Iterator[Entry]:
        yield self._ranking
        yield self.ask.one("errors", step=None)
        yield self.ask.rows("unpaired", _MOST_ROWS)

    def of_step(self, step: int) -> Iterator[Entry]:
        yield self.ask.one("errors", step=step)

    def of_call(self, call: int) -> Iterator[Entry]:
        yield self.ask.one("pair", call=call)
        yield self.ask.rows("metrics", _MOST_ROWS, call=call)

    def tensors_of(self, call: int) -> list[int]:
        pair, metrics = (entry.result for entry in self.of_call(call))
        rows = sorted(metrics["rows"], key=lambda row: row["state"] != "differs")
        self._rows |= {row["row"]: {"call": pair["reference"], "tensors": row} for row in rows}
        return [row["row"] for row in rows]

    def picture(self, tensor: int, room: int) -> tuple[Json, str, Picture]:
        subject = self._rows[tensor]
        call, row = subject["call"], subject["tensors"]
        if not all(row[side] and row[side]["kept"] for side in SIDE_NAMES):
            raise TensorUnavailable("It would have to be recomputed.")
        _, shown, reply = self.service.open(tensor)
        draw = partial(self.ask.one, "differenceTile", row=tensor)
        if reply["worst"] is None:
            parts = [
                picture([shown[side]], reply[side], None, partial(draw, side=side), room // 2)
                for side in SIDE_NAMES
            ]
        else:
            planes = [shown[name] for name in ("difference", *SIDE_NAMES)]
            overview = _of_both(reply)
            parts = [
                picture(planes, overview, reply["worst"], partial(draw, side="difference"), room)
            ]
        entries = [Entry("difference", {"row": tensor}, reply)]
        entries += [entry for part in parts for entry in part.entries]
        where = f"{call['name']}, {self.screen['unit']} {call['step']:,}"
        ours = row["reference"]
        name = f"{where}: {_title(row['role'], ours['name'])}, {ours['type']}"
        extents = " and ".join(dict.fromkeys(part.extent for part in parts))
        return subject, f"{name}, of both runs", Picture(entries, extents)


def _title(role: str, name: str) -> str:
    return name if name == role else f"{role} {name}"


def _of_both(reply: Json) -> Json:
    """The overview by which `DifferenceMaps.tsx` lays out its three maps."""
    overview: Json = reply["reference"]
    if overview["layout"] is None:
        return overview
    floors = [reply[side]["histogram"]["floor"] for side in SIDE_NAMES]
    floor = max((floor for floor in floors if floor is not None), key=float, default=None)
    layout = {**overview["layout"], "grid": None, "coloured": False}
    return {**overview, "layout": layout, "histogram": {**overview["histogram"], "floor": floor}}
