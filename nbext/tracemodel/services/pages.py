"""The tree, which may have millions of rows, served a page at a time, and the first screen."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple, TypeAlias

import numpy as np

from tracemodel.log.index import Column, search
from tracemodel.log.schema import NONE
from tracemodel.log.wording import (
    call_name,
)
from tracemodel.services.protocol import (
    PAGE_ROWS,
    Handler,
    Json,
    json_number,
    page_slice,
)
from tracemodel.views.text import extent_text, jump_text
from tracemodel.views.tree import Fold, Outline, Row, Rows

Request: TypeAlias = tuple[str, Json]
"""A request's name and its parameters."""

_FIRST_SCREEN_BYTES = 70_000
_IN_SIGHT = -14, 26
"""The first and last line that the front end draws, counted from the selected one."""


@dataclass(frozen=True)
class View:
    """Which rows the tree has. The front end owns it, and sends it with each request."""

    step: int
    """In a training loop, the iteration."""
    prune: bool
    filter: str = ""
    open: Sequence[int] = ()
    """The calls whose children show."""
    unfolded: Sequence[int] = ()
    """A member of each fold whose members show."""

    @property
    def is_flat(self) -> bool:
        """With a filter, the tree becomes a list of the calls that match."""
        return bool(self.filter.strip())


class TreeService:
    """Answers the requests that move through a tree of calls, and makes the first screen.

    A subclass says what the heading and the rows hold, and adds requests of its own. A service
    keeps only caches, so a widget can drop it and make a new one at any time.
    """

    def __init__(self, outline: Outline) -> None:
        self._show(outline)

    def handlers(self) -> dict[str, Handler]:
        return {"tree": self.tree, "reveal": self.reveal, "step": self.step}

    def first_screen(self, prune: bool) -> Json:
        return self._screen_at(self.opening(prune))

    def _heading(self) -> Json:
        raise NotImplementedError

    def _steps_by_call(self) -> Column:
        return self.index.calls["step"]

    def _last_update(self) -> int:
        """The last step in which weights changed, or `NONE`. Up to it, none is passed over."""
        return NONE

    def _opening_call(self) -> int | None:
        raise NotImplementedError

    def _first_requests(self, call: int, step: int) -> list[Request]:
        """What the front end will ask for as soon as it draws, apart from the tree."""
        raise NotImplementedError

    def _describe_call(self, row: Row) -> Json:
        raise NotImplementedError

    def _describe_fold(self, fold: Fold) -> Json:
        raise NotImplementedError

    def tree(self, view: Json, page: int) -> Json:
        shown, rows = View(**view), page_slice(page)
        top = self._top(shown)
        lines = top.lines(rows.start, rows.stop)
        return {"total": top.size, "rows": [self._line_json(line, shown) for line in lines]}

    def reveal(self, view: Json, call: int) -> Json:
        """The place that gives `call` a line, with the least change to `view`."""
        shown = self._at_step(View(**view), int(self.steps[call]))
        if self._line_of(shown, call) is None:
            way = self.way_to(call)
            folded = [call for call in way if self._is_folded(shown, call)]
            opened, unfolded = sorted({*shown.open, *way[:-1]}), sorted({*shown.unfolded, *folded})
            shown = replace(shown, filter="", open=opened, unfolded=unfolded)
        return self._place(shown, call)

    def step(self, view: Json, selected: int | None, step: int) -> Json:
        """The same place in `step`, or in the next recorded step in that direction."""
        shown, steps = View(**view), self.recorded_steps
        if 0 <= step <= self._last_update() and not _holds(steps, step):
            # The rows that are open, and the selection, wait for the next step that has calls.
            return self._place(replace(shown, step=step), selected)
        onward = steps.searchsorted(step) if step > shown.step else (steps <= step).sum() - 1
        step = int(steps[min(max(onward, 0), len(steps) - 1)])
        if selected is not None:
            selected = self._counterpart(selected, step)
        if selected is None:
            selected = self._first_module(self.children(NONE, step))
        return self._place(self._at_step(shown, step), selected)

    def opening(self, prune: bool) -> Json:
        """The place that shows what went wrong, or else the first outermost call."""
        if not len(self.outline):
            return self._place(View(0, prune), None)
        call = self._opening_call()
        if call is None:
            call = self._first_module(self._tops)
        opened = self.outline.opened(self.log.root_of(call))
        return self.reveal({"step": int(self.steps[call]), "prune": prune, "open": opened}, call)

    def _show(self, outline: Outline) -> None:
        self.outline, self.log, self.index = outline, outline.log, outline.index
        self._outlines = {prune: outline.pruned(prune) for prune in (True, False)}
        self.steps = steps = self._steps_by_call()
        # A module whose `forward` holds the loop has children in many iterations.
        parents = self.index.calls["parent"]
        self._tops = np.flatnonzero((parents == NONE) | (steps[parents] != steps))
        """The calls with which the tree of a step begins."""
        self.recorded_steps = np.unique(steps[self._tops])

    def _screen_at(self, place: Json) -> Json:
        """The heading, the place, and as many of the first answers as a trait has room for."""
        view, selected, steps = place["view"], place["selected"], self.recorded_steps.tolist()
        steps += [] if self._last_update() == NONE else [0, self._last_update()]
        step_range = {"first": min(steps), "last": max(steps)} if steps else None
        screen = {**self._heading(), "steps": step_range, "place": place}
        requests = [("tree", {"view": view, "page": page}) for page in pages_in_sight(place)]
        if selected is not None:
            requests += self._first_requests(selected, view["step"])
        handlers, answers, room = self.handlers(), [], _FIRST_SCREEN_BYTES - len(json.dumps(screen))
        for request, given in requests:
            answer = {"request": request, "parameters": given, "result": handlers[request](**given)}
            room -= len(json.dumps(answer))
            if room < 0:
                break
            answers.append(answer)
        return {**screen, "answers": answers}

    def _place(self, view: View, selected: int | None) -> Json:
        steps, line, nearest = self.recorded_steps, None, None
        if not _holds(steps, view.step):
            after = int(steps.searchsorted(view.step))
            nearest = steps[max(after - 1, 0) : after + 1].tolist()
        elif selected is not None:
            line = self._line_of(view, selected)
        shown = {**asdict(view), "open": list(view.open), "unfolded": list(view.unfolded)}
        return {"view": shown, "selected": selected, "line": line, "nearest": nearest}

    def row_json(self, row: Row | Fold) -> Json:
        """Its line, closed and at the top of the tree."""
        return self._line_json(_Line(row, 0, NONE, expanded=False), View(0, prune=True))

    def _line_json(self, line: _Line, view: View) -> Json:
        row = line.row
        common = {"depth": line.depth, "parent": line.parent, "expanded": line.expanded}
        if isinstance(row, Fold):
            return {
                **common,
                "kind": "fold",
                "call": int(row.members[0]),
                "label": row.label,
                "type": row.type,
                "expandable": True,
                "last": int(row.members[-1]),
                "count": len(row.members),
                "extent": extent_text(row.extent),
                **self._describe_fold(row),
            }
        jump = row.jump and {
            "before": json_number(row.jump.before),
            "after": json_number(row.jump.after),
            "inside": row.jump.inner != row.jump.call,
            "text": jump_text(self.log, row.jump),
        }
        return {
            **common,
            "kind": row.kind,
            "call": row.call,
            "label": call_name(self.log, row.call) if view.is_flat else row.label,
            "type": row.type,
            "expandable": row.child_count > 0 and not view.is_flat,
            "jump": jump,
            **self._describe_call(row),
        }

    def _line_of(self, view: View, call: int) -> int | None:
        return self._top(view).line_of([call] if view.is_flat else self.way_to(call))

    def _at_step(self, view: View, step: int) -> View:
        """The same rows open, in another step."""
        if step == view.step:
            return view
        opened, unfolded = (
            [other for call in calls if (other := self._counterpart(call, step)) is not None]
            for calls in (view.open, view.unfolded)
        )
        if view.open and not opened:
            opened = self.outline.opened(self._first_module(self.children(NONE, step)))
        return replace(view, step=step, open=opened, unfolded=unfolded)

    def _counterpart(self, call: int, step: int) -> int | None:
        """The call that has the same position in `step` as `call` has in its own step."""
        other = NONE
        for ancestor in self.way_to(call):
            ours = self._alike(self._siblings(ancestor), ancestor)
            theirs = self._alike(self.children(other, step), ancestor)
            position = int(ours.searchsorted(ancestor))
            if position >= len(theirs):
                return None
            other = int(theirs[position])
        return other

    def _alike(self, calls: Column, call: int) -> Column:
        """Those of `calls` that ran the same module as `call`, and as it did to train or not."""
        sites, modes = self.index.calls["site"], self.outline.modes
        alike: Column = calls[(sites[calls] == sites[call]) & (modes[calls] == modes[call])]
        return alike

    def _top(self, view: View) -> _Branch:
        outline = self._outlines[view.prune]
        if not view.is_flat:
            return _Branch.of(outline, outline.rows(self.children(NONE, view.step)), 0, view)
        matching = np.flatnonzero(search(self.index, view.filter) & (self.steps == view.step))
        return _Branch(outline.listed(matching), 0, size=len(matching))

    def _is_folded(self, view: View, call: int) -> bool:
        rows = self._outlines[view.prune].rows(self._siblings(call))
        return isinstance(rows[rows.position_of(call)], Fold)

    def children(self, parent: int, step: int) -> Column:
        """The children of `NONE` are the roots of `step`."""
        if parent != NONE:
            return self.index.children[parent]
        roots: Column = self._tops[self.steps[self._tops] == step]
        return roots

    def _siblings(self, call: int) -> Column:
        parent = NONE if _holds(self._tops, call) else self.log.calls[call].parent
        return self.children(parent, int(self.steps[call]))

    def _first_module(self, calls: Column) -> int:
        """The first of `calls`, passing over operators and validation if there is anything else."""
        modules = self.index.of_modules(calls)
        return int(modules[self.outline.modes[modules].argmin()] if len(modules) else calls[0])

    def way_to(self, call: int) -> list[int]:
        way = [*reversed(self.log.ancestors_of(call)), call]
        return [outer for outer in way if self.steps[outer] == self.steps[call]]


def pages_in_sight(place: Json) -> list[int]:
    """The pages of the tree that show when it opens at `place`."""
    if place["selected"] is None:
        return []
    return sorted({max((place["line"] or 0) + rows, 0) // PAGE_ROWS for rows in _IN_SIGHT})


class _Line(NamedTuple):
    row: Row | Fold
    depth: int
    parent: int
    """The position of the line that this one came out of, or `NONE`."""
    expanded: bool


@dataclass
class _Branch:
    """Sibling rows and whatever is open below them. Lines are counted, and made only on request."""

    rows: Rows
    depth: int
    below: dict[int, _Branch] = field(default_factory=dict)
    """What each open row shows, by ascending position in `rows`."""
    size: int = 0

    @classmethod
    def of(cls, outline: Outline, rows: Rows, depth: int, view: View) -> _Branch:
        below = {}
        named = [call for call in {*view.open, *view.unfolded} if _holds(rows.calls, call)]
        for position in sorted({rows.position_of(call) for call in named}):
            row = rows[position]
            if isinstance(row, Row) and row.call in view.open:
                below[position] = cls.of(outline, outline.children(row.call), depth + 1, view)
            elif isinstance(row, Fold) and any(_holds(row.members, c) for c in view.unfolded):
                below[position] = cls.of(outline, outline.listed(row.members), depth, view)
        return cls(rows, depth, below, len(rows) + sum(inner.size for inner in below.values()))

    def lines(self, start: int, stop: int, first: int = 0) -> Iterator[_Line]:
        """The lines from `start` up to `stop`, given that this branch begins at `first`."""
        row, shift = 0, first
        for last, inner in (*self.below.items(), (len(self.rows) - 1, None)):
            for position in range(max(row, start - shift), min(last + 1, stop - shift)):
                yield _Line(self.rows[position], self.depth, first - 1, position in self.below)
            if inner is not None:
                yield from inner.lines(start, stop, shift + last + 1)
                row, shift = last + 1, shift + inner.size

    def line_of(self, way: Sequence[int]) -> int | None:
        """The line of the last call in `way`, whose first call is among this branch's rows."""
        if not _holds(self.rows.calls, way[0]):
            return None
        position = self.rows.position_of(way[0])
        line = position + sum(inner.size for at, inner in self.below.items() if at < position)
        rest = way if isinstance(self.rows[position], Fold) else way[1:]
        if not rest:
            return line
        inner = self.below[position].line_of(rest) if position in self.below else None
        return None if inner is None else line + 1 + inner


def _holds(ascending: Column, call: int) -> bool:
    if not len(ascending) or not ascending[0] <= call <= ascending[-1]:
        return False
    return bool(ascending[ascending.searchsorted(ascending.dtype.type(call))] == call)
