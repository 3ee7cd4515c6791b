"""Which calls a report holds, and their rows of the tree.

The tree that shows depends on which rows are open, so it cannot be one answer. Each call is taken
down as a `node` with its own line and its children's folds, and the page strings those together.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from tracemodel.log.index import Column
from tracemodel.log.schema import NONE
from tracemodel.log.wording import call_name, module_name
from tracemodel.report.transcript import Entry
from tracemodel.services.pages import TreeService
from tracemodel.services.protocol import Json
from tracemodel.views.tree import Fold, Rows

_MOST_STEPS = 200
_FIRST_ROWS = 150
_LAST_ROWS = 50
"""Of a long list of siblings, only its ends come before the rest of the tree."""


class Excerpt:
    """The calls of a service, the most wanted first. A parent always comes before its children."""

    def __init__(self, service: TreeService, focus: Sequence[int]) -> None:
        """`focus` are the calls that the findings are about, and the one that is selected."""
        self._service, self._focus = service, focus
        self._known: dict[tuple[int, int], Rows] = {}
        recorded = service.recorded_steps
        ends = recorded[[0, -1]].tolist() if len(recorded) else []
        self._key_steps = list(dict.fromkeys([*service.steps[list(focus)].tolist(), *ends]))

    def calls(self) -> Iterator[int]:
        seen: set[int] = set()
        for call in self._wanted():
            if call not in seen:
                seen.add(call)
                yield call

    def node(self, call: int) -> Entry:
        service, log = self._service, self._service.log
        way, step = service.way_to(call), int(service.steps[call])
        parent = way[-2] if len(way) > 1 else NONE
        jump, site = self._rows(parent, step).jumps.at(call), log.site_of(call)
        node = {
            "line": service.row_json(service.outline.row(call, jump)),
            "parent": parent,
            "step": step,
            "name": call_name(log, call),
            "terms": [module_name(site), site.path, site.type],
            **self._below(call, step),
        }
        return Entry("node", {"call": call}, node)

    def top(self, step: int) -> Entry:
        """What a node has of its children, but for the calls with which a step begins."""
        return Entry("top", {"step": step}, self._below(NONE, step))

    def _below(self, parent: int, step: int) -> Json:
        rows = self._rows(parent, step)
        shown = (rows[position] for position in _ends(len(rows)))
        folds = [self._service.row_json(row) for row in shown if isinstance(row, Fold)]
        return {"children": len(rows.calls), "folds": folds}

    def _wanted(self) -> Iterator[int]:
        for call in self._focus:
            yield from self._service.way_to(call)
        # Folded trees are small, so each step of note gets one before any gets all its calls.
        for is_whole in (False, True):
            for step in self._key_steps:
                yield from self._breadth_first(step, is_whole)
        for step in self._other_steps():
            yield from self._breadth_first(step, is_whole=True)

    def _other_steps(self) -> list[int]:
        """The nearest to the first key step first, and of two the earlier, as causes come early."""
        steps = np.setdiff1d(self._service.recorded_steps, self._key_steps)
        distances = np.abs(steps - self._key_steps[0]) if len(steps) else steps
        nearest: list[int] = steps[np.argsort(distances, kind="stable")[:_MOST_STEPS]].tolist()
        return nearest

    def _breadth_first(self, step: int, is_whole: bool) -> Iterator[int]:
        waiting = deque([NONE])
        while waiting:
            rows = self._rows(waiting.popleft(), step)
            calls: Column = rows.calls if is_whole else rows.singles
            for position in range(len(calls)) if is_whole else _ends(len(calls)):
                waiting.append(int(calls[position]))
                yield waiting[-1]

    def _rows(self, parent: int, step: int) -> Rows:
        if (parent, step) not in self._known:
            siblings = self._service.children(parent, step)
            self._known[parent, step] = self._service.outline.rows(siblings)
        return self._known[parent, step]


def _ends(length: int) -> list[int]:
    return [*islice(range(length), _FIRST_ROWS), *range(length)[_FIRST_ROWS:][-_LAST_ROWS:]]
