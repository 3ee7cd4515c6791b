"""A trace as text.

`excerpt` chooses the lines of an outline that fit on a page, `Captions` and `heading` give their
words, which the static HTML shares, and `render_tree` lays them out.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tracemodel.findings.model import Tone, Verdict, cause_of_overflow
from tracemodel.log.errors import OptionError
from tracemodel.log.forms import shorten
from tracemodel.log.index import Column, LogIndex
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, FindingRow, Role
from tracemodel.log.training import WarningRow
from tracemodel.log.wording import (
    byte_size,
    count,
    name_within,
    non_finite_counts,
    number,
    tensor_type,
)
from tracemodel.views.jumps import Jump
from tracemodel.views.tree import FEW_ROWS, Extent, Fold, Outline, Row, Rows, causes_in

_FIRST_ROWS = 3
_LAST_ROWS = 2
_NEIGHBOURS = 2
_OPEN_JUMPS = 3
_LISTED_JUMPS = 20
_MOST_SPELLED_OUT = 5
_LONGEST_NAME = 200
_LONGEST_SENTENCE = 2000
_MOST_DETAILS = 30
_MOST_NOTICES = 20
_FLAGS = {"troubled": "⚠ ", "partial": "◐ "}
PAGE = 200
"""About how many lines a pruned tree may have."""
_WIDEST_COLUMN = 48
_DEEPEST_GUIDE = 24
_ABSENT = -1.0


# Choosing the lines


class Omission(NamedTuple):
    """Siblings that are left out for lack of room."""

    calls: int
    extent: Extent | None
    jumps: int


class Line(NamedTuple):
    depth: int
    entry: Row | Fold | Omission
    last: bool
    """No sibling follows."""
    open: bool
    """The lines after it are its children."""


class _Shown(NamedTuple):
    """Which of one parent's rows are shown."""

    rows: Rows
    positions: Iterable[int]


_Plan: TypeAlias = dict[int, _Shown]


def excerpt(
    outline: Outline, focus: Iterable[int], budget: int | None, depth: int | None = None
) -> Iterator[Line]:
    """About `budget` lines, down to `depth` below the roots. Calls in `focus` always have room.

    If not everything fits, each module opens at only one of its calls, outer modules first.
    The largest jumps in magnitude have room too.
    """
    deepest = math.inf if depth is None else depth
    if budget is None or _fits(outline, budget, deepest):
        return _lines(outline, None, deepest)
    jumps = [jump.call for jump in outline.largest_jumps(_LISTED_JUMPS)]
    ways = _ways_to(outline, [*focus, *jumps[:_OPEN_JUMPS]])
    return _lines(outline, _plan_within(outline, ways, jumps, budget), deepest)


def surroundings(outline: Outline, call: int) -> Iterator[Line]:
    """The way down to `call` with a few neighbours at each level, and the last calls it made."""
    plan: _Plan = {}
    for parent, wanted in _ways_to(outline, [call]).items():
        rows = outline.children(parent)
        reach = 0 if parent == NONE else _NEIGHBOURS
        plan[parent] = _Shown(rows, _around(rows, wanted, reach) or range(len(rows))[-FEW_ROWS:])
    return _lines(outline, plan, math.inf)


def _fits(outline: Outline, budget: int, deepest: float) -> bool:
    return next(islice(_lines(outline, None, deepest), budget, None), None) is None


def _ways_to(outline: Outline, calls: Iterable[int]) -> dict[int, set[int]]:
    """For each call that must be open, its children that must be shown."""
    ways: dict[int, set[int]] = {NONE: set()}
    for call in calls:
        ways.setdefault(call, set())
        for child, parent in pairwise([call, *outline.log.ancestors_of(call), NONE]):
            ways.setdefault(parent, set()).add(child)
    return ways


def _plan_within(
    outline: Outline, ways: dict[int, set[int]], jumps: list[int], budget: int
) -> _Plan:
    sites = outline.index.calls["site"]
    listed: dict[int, list[int]] = {}
    for call in jumps:
        for child, parent in pairwise([call, *outline.log.ancestors_of(call), NONE]):
            listed.setdefault(parent, []).append(child)
    opened = {int(sites[call]) for call in ways if call != NONE}
    plan: _Plan = {}
    waiting = deque([NONE])
    room = budget
    while waiting:
        parent = waiting.popleft()
        is_needed = parent in ways or parent in listed
        if not is_needed and (room <= 0 or sites[parent] in opened):
            continue
        rows = outline.children(parent)
        _, first_calls = np.unique(sites[rows.calls], return_index=True)
        novel = rows.calls[np.sort(first_calls)[: max(room // 2, 0)]].tolist()
        positions = _window(rows, novel + listed.get(parent, []), ways.get(parent, set()))
        if parent not in ways:
            opened.add(int(sites[parent]))
        plan[parent] = _Shown(rows, positions)
        room -= len(positions)
        entries = (rows[position] for position in positions)
        waiting.extend(row.call for row in entries if isinstance(row, Row) and _opens(row))
    return plan


def _opens(row: Row) -> bool:
    return row.child_count > 0 and not row.is_repeat


def _window(rows: Rows, novel: list[int], wanted: set[int]) -> list[int]:
    """Both ends, each module's first call, and what is around the calls that must be shown."""
    everything = range(len(rows))
    if len(rows) <= FEW_ROWS:
        return list(everything)
    ends = {*everything[:_FIRST_ROWS], *everything[-_LAST_ROWS:]}
    return sorted({*ends, *_around(rows, novel, 0), *_around(rows, wanted, _NEIGHBOURS)})


def _around(rows: Rows, calls: Iterable[int], reach: int) -> list[int]:
    centres = [rows.position_of(call) for call in calls]
    near = {centre + offset for centre in centres for offset in range(-reach, reach + 1)}
    return sorted(position for position in near if 0 <= position < len(rows))


def _lines(outline: Outline, plan: _Plan | None, deepest: float) -> Iterator[Line]:
    """Without a plan, everything is shown."""

    def below(parent: int) -> Iterator[tuple[Row | Fold | Omission, bool]]:
        if plan is not None:
            return _entries(plan[parent])
        rows = outline.children(parent)
        return _entries(_Shown(rows, range(len(rows))))

    levels = [below(NONE)]
    while levels:
        following = next(levels[-1], None)
        if following is None:
            levels.pop()
            continue
        entry, last = following
        depth = len(levels) - 1
        parent = entry.call if isinstance(entry, Row) and _opens(entry) else None
        if parent is not None and depth < deepest and (plan is None or parent in plan):
            yield Line(depth, entry, last, open=True)
            levels.append(below(parent))
        else:
            yield Line(depth, entry, last, open=False)


def _entries(shown: _Shown) -> Iterator[tuple[Row | Fold | Omission, bool]]:
    """Each entry, and whether it is the last."""
    rows, done = shown.rows, 0
    for position in shown.positions:
        if position > done:
            yield _gap(rows, done, position), False
        done = position + 1
        yield rows[position], done == len(rows)
    if done < len(rows):
        yield _gap(rows, done, len(rows)), True


def _gap(rows: Rows, start: int, stop: int) -> Row | Fold | Omission:
    """One row takes no more room than saying that it is missing."""
    if stop == start + 1:
        return rows[start]
    calls = rows.calls_in(start, stop)
    first, last = rows.jumps.calls.searchsorted([calls[0], calls[-1] + 1]).tolist()
    return Omission(len(calls), rows.outline.extent(calls), last - first)


# Their words


class Caption(NamedTuple):
    """The columns of one line of the tree."""

    label: str
    type: str = ""
    output: str = ""
    summary: str = ""
    gradient: str = ""
    marks: str = ""


class Heading(NamedTuple):
    """What stands above the tree."""

    verdict: str
    remarks: list[str]
    totals: str


class Captions:
    def __init__(self, outline: Outline, failing: int = NONE) -> None:
        """`failing` is marked as a culprit, whether or not a finding blames it."""
        self._log = log = outline.log
        self._failing = failing
        self._several_devices = len({meta.device for meta in log.signatures} - {""}) > 1
        self._several_steps = outline.index.step_count > 1
        self._gradients = Gradients(outline.index)

    def of(self, line: Line) -> Caption:
        entry = line.entry
        if isinstance(entry, Omission):
            label = f"… {count(entry.calls, 'more call')}"
            jumps = f"{count(entry.jumps, 'more jump')} in magnitude" if entry.jumps else ""
            return Caption(label, summary=extent_text(entry.extent), marks=jumps)
        with_step = line.depth == 0 and self._several_steps
        if isinstance(entry, Fold):
            return self._fold(entry, with_step)
        step = f" ({self._log.training.unit} {entry.iteration})" if with_step else ""
        marks = "  ".join(mark for mark in self._marks(entry, line.open) if mark)
        kind = "op" if entry.kind == "op" else _name(entry.type)
        figures = *self._output(entry.output), self._gradients.of_call(entry.call)
        return Caption(_name(entry.label) + step, kind, *figures, marks)

    def _fold(self, fold: Fold, with_steps: bool) -> Caption:
        first, last = map(self._log.iteration_of, fold.members[[0, -1]].tolist())
        unit = self._log.training.unit
        steps = f"{unit} {first}, " if first == last else f"{unit}s {first}–{last}, "
        label = f"⋯ {_name(fold.label)} ({steps if with_steps else ''}{len(fold.members):,} alike)"
        marks = "NaN or Inf" if fold.non_finite else ""
        figures = extent_text(fold.extent), self._gradients.of_fold(fold.members)
        return Caption(label, _name(fold.type), "", *figures, marks)

    def _output(self, value: int) -> tuple[str, str]:
        if value == NONE:
            return "", ""
        row = self._log.values[value]
        spread = "" if math.isnan(row.std) else f" ± {number(row.std)}"
        summary = "" if math.isnan(row.mean) else number(row.mean) + spread
        return tensor_type(self._log.signature_of(value), device=self._several_devices), summary

    def _marks(self, row: Row, is_open: bool) -> list[str]:
        hidden = 0 if is_open else row.child_count
        return [
            row.mode,
            f"weights {row.weights}" if row.weights else "",
            jump_text(self._log, row.jump) if row.jump else "",
            self._non_finite(row),
            self._ending(row),
            "opaque" if row.opaque else "",
            f"▸ {count(hidden, 'call')} inside" if hidden else "",
            "⚠ cause inside" if hidden and row.holds_culprit and not row.culprit else "",
            "⚠ cause" if row.culprit or row.call == self._failing else "",
            "⚠ warning inside" if hidden and row.holds_warning and not row.warning else "",
            "⚠ warning" if row.warning else "",
        ]

    def _non_finite(self, row: Row) -> str:
        if not row.non_finite:
            return ""
        return non_finite_counts(self._log, row.output) or "NaN or Inf in another output"

    def _ending(self, row: Row) -> str:
        if row.ending is None:
            return ""
        if row.ending == "interrupted":
            return "interrupted"
        raised = f"raised {_name(self._log.failures[row.call].type)}"
        return f"{raised} (caught)" if row.ending == "caught" else raised


class Gradients:
    """The norms of the gradients of each call's first output, and of its own parameters."""

    def __init__(self, index: LogIndex) -> None:
        slots, values = index.slots, index.values
        targets, rows = slots["grad_of"][index.gradients], slots["value"][index.gradients]
        # Each is NaN or Inf if the gradient holds one, and `_ABSENT` if there is none.
        norms = np.where(values["inf"][rows] > 0, np.inf, values["norm"][rows])
        is_known = ~np.isnan(norms) | (values["nan"][rows] > 0)
        norms = np.where(values["nan"][rows] > 0, np.nan, norms)
        # Of several gradients of one tensor the last counts, as for `TensorRecord.grad`.
        targets, last = np.unique(targets[is_known][::-1], return_index=True)
        norms, calls = norms[is_known][::-1][last], slots["call"][targets]
        self._outputs, self._parameters = np.full((2, index.calls.length), _ABSENT)
        is_output = index.first_output_slots[calls] == targets
        self._outputs[calls[is_output]] = norms[is_output]
        is_parameter = slots["role"][targets] == Role.PARAMETER.value
        self._parameters[calls[is_parameter]] = 0
        with np.errstate(all="ignore"):
            np.hypot.at(self._parameters, calls[is_parameter], norms[is_parameter])

    def of_call(self, call: int) -> str:
        """`grad 0.031, params 0.42`."""
        norms = {"grad": self._outputs[call], "params": self._parameters[call]}
        return ", ".join(f"{name} {_norm(norm)}" for name, norm in norms.items() if norm != _ABSENT)

    def of_fold(self, members: Column) -> str:
        """`grad 0.012 to 0.031`."""
        norms = np.sort(self._outputs[members])
        norms = norms[norms != _ABSENT]
        if not len(norms):
            return ""
        return f"grad {' to '.join(dict.fromkeys(map(_norm, norms[[0, -1]])))}"


def _norm(norm: float) -> str:
    return number(norm) if math.isfinite(norm) else "NaN" if math.isnan(norm) else "Inf"


def extent_text(extent: Extent | None) -> str:
    """`max 41 to 96`."""
    if extent is None:
        return ""
    figures = " to ".join(dict.fromkeys(map(number, (extent.least, extent.greatest))))
    return f"max {figures}{', masks aside' if extent.omits_masks else ''}"


def jump_text(log: Log, jump: Jump) -> str:
    """`↑ max 96 → 24136`, and for a tensor below the call, `in mlp.down_proj`."""
    slot = log.slots[jump.slot]
    places = ["the input"] if slot.role == Role.INPUT else []
    places += [] if jump.inner == jump.call else [name_within(log, jump.inner, jump.call)]
    where = " in " + " of ".join(places) if places else ""
    arrow = "↑" if jump.after > jump.before else "↓"
    measure = "rms" if "complex" in log.signature_of(slot.value).dtype else "max"
    return _name(f"{arrow} {measure} {number(jump.before)} → {number(jump.after)}{where}")


def blamed(causes: Sequence[FindingRow[Any]]) -> list[int]:
    """The calls of the causes that are spelled out, and of the crash: the last finding."""
    warnings = [cause for cause in causes if isinstance(cause, WarningRow)]
    findings = [cause for cause in causes if not isinstance(cause, WarningRow)]
    chosen = [*findings[:_MOST_SPELLED_OUT], *findings[-1:], *warnings[:_MOST_SPELLED_OUT]]
    return [cause.call for cause in chosen if cause.call != NONE]


def heading(log: Log, verdict: Verdict, notices: Sequence[str]) -> Heading:
    """Of several ranks, `log` is the one whose tree is shown."""
    remarks, sums = [*_details(log, verdict), *notes(verdict, notices)], totals(log)
    if ranks := verdict.ranks:
        sums = f"Rank {log.rank} of {len(ranks.present) + len(ranks.absent):,}: {sums}"
        # An empty tree is left out with its totals, and only they say which rank is shown.
        remarks += [] if len(log.calls) else [sums]
    return Heading(flagged(verdict.sentence, verdict.tone), remarks, sums)


def flagged(verdict: str, tone: Tone) -> str:
    return _FLAGS.get(tone, "") + sentence_of(verdict)


def _details(log: Log, verdict: Verdict) -> list[str]:
    """What the findings and warnings say beyond the verdict, a line each."""
    lines, findings, warnings = [], verdict.findings, verdict.warnings
    # The message of an overflow begins with the warning that explains it.
    is_own = all(log.rank in cause.ranks for cause in (*findings[:1], *warnings[:1]) if cause.ranks)
    if is_own and cause_of_overflow(log, verdict.findings_on(log.rank)) is not None:
        warnings = warnings[1:]
    for noun, causes in (("finding", findings), ("warning", warnings)):
        for cause in causes[:_MOST_SPELLED_OUT]:
            sentence, *more = cause.lines
            lines += [sentence, *(f"  {detail}" for detail in more[:_MOST_DETAILS])]
        if (hidden := len(causes) - _MOST_SPELLED_OUT) > 0:
            lines.append(f"… and {count(hidden, f'more {noun}')} in .{noun}s")
    is_repeat = verdict.is_first_finding or verdict.is_first_warning
    return [sentence_of(line) for line in lines[is_repeat:]]


def notes(verdict: Verdict, notices: Sequence[str]) -> list[str]:
    """Of several ranks the last notices are shown, since they tell which ranks are missing."""
    shown = notices[-_MOST_NOTICES:] if verdict.ranks else notices[:_MOST_NOTICES]
    lines = [f"Note: {sentence_of(notice)}" for notice in shown]
    if len(notices) > len(shown):
        lines.append(f"… and {count(len(notices) - len(shown), 'more note')} in .notices")
    return lines


def totals(log: Log) -> str:
    """`355 calls · 5 steps · 12 MB kept`. In a training loop, `5 iterations` or `5 of 90`."""
    steps, kept = log.index.step_count, log.store.memory_bytes + log.store.file_bytes
    length = count(steps, "step") if steps > 1 else ""
    if iterations := len(log.training.starts):
        recorded = np.count_nonzero(np.bincount(log.iterations()))
        length = count(iterations, "iteration")
        length = f"{recorded:,} of {length}" if 0 < recorded < iterations else length
    parts = (
        count(len(log.calls), "call") + " in the window" * bool(log.settled.calls),
        length,
        "closed" if log.store.closed else f"{byte_size(kept)} kept",
    )
    return " · ".join(part for part in parts if part)


def sentence_of(text: str) -> str:
    return _printable(shorten(text, _LONGEST_SENTENCE))


def _name(text: str) -> str:
    return _printable(shorten(text, _LONGEST_NAME))


def _printable(text: str) -> str:
    """A name can hold anything, and must neither break a line nor steer a terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


# Plain text


def render_tree(
    log: Log, verdict: Verdict, notices: Sequence[str], prune: bool = True, depth: int | None = None
) -> str:
    """The verdict and the tree, down to `depth` below the roots. Unpruned, it has every call."""
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise OptionError(f"depth must be None or a whole number from 0 up, not {depth!r}.")
    causes = causes_in(log, verdict)
    outline = Outline(log, causes, prune)
    lines = excerpt(outline, blamed(causes), PAGE if prune else None, depth)
    return render_text(heading(log, verdict, notices), outline, lines)


def render_text(heading: Heading, outline: Outline, lines: Iterable[Line]) -> str:
    """The heading and these lines of the tree."""
    tree = [heading.totals, "", *_table(lines, Captions(outline))] if len(outline) else []
    return "\n".join([heading.verdict, *heading.remarks, *tree])


def render_around(log: Log, call: int) -> str:
    """The few lines of the tree that lead to a failing call and surround it."""
    if call == NONE:
        return ""
    outline = Outline(log, prune=False)
    return "\n".join(_table(surroundings(outline, call), Captions(outline, failing=call)))


def _table(lines: Iterable[Line], words: Captions) -> Iterator[str]:
    rows = list(_with_guides(lines, words))
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_COLUMN), default=0)
        for column in zip(*rows, strict=True)
    ]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        yield "  ".join(cell for cell in cells if cell).rstrip()


def _with_guides(lines: Iterable[Line], words: Captions) -> Iterator[Caption]:
    above: list[str] = []
    for line in lines:
        del above[line.depth :]
        guide = "".join(above[-_DEEPEST_GUIDE:])
        if line.depth:
            guide += "└─ " if line.last else "├─ "
        if line.depth > _DEEPEST_GUIDE + 1:
            guide += f"[depth {line.depth}] "
        above.append("" if not line.depth else "   " if line.last else "│  ")
        caption = words.of(line)
        yield caption._replace(label=guide + caption.label)
