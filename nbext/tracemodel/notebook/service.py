"""Every request that the widget of a trace can make. `widgets/src/protocol.ts` types them."""

from __future__ import annotations

import copy
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from tracemodel.analysis import captions
from tracemodel.analysis.outline import Outline
from tracemodel.log.forms import shorten
from tracemodel.log.rows import NONE
from tracemodel.notebook import charts, variables
from tracemodel.notebook.channel import Handler, Json
from tracemodel.notebook.columns import Columns
from tracemodel.notebook.downloads import Downloads, csv_pieces
from tracemodel.notebook.tensor_requests import TensorRequests
from tracemodel.notebook.tensor_rows import TensorListing
from tracemodel.notebook.tree import Tree, View
from tracemodel.notebook.tree_rows import LONGEST_TEXT, call_json, frame_json, line_json

if TYPE_CHECKING:
    import pandas as pd

    from tracemodel._trace import Trace

PAGE_ROWS = 50
_MOST_FINDINGS = 10
_FIRST_SCREEN_BYTES = 80_000
_CLOSED = "Note: The trace was closed, so only the summaries of its tensors are left."


class TraceService:
    """It keeps only caches, so any number of views can share it."""

    def __init__(self, trace: Trace, downloads: Downloads) -> None:
        self._trace = trace
        self._log = trace._log
        self._downloads = downloads
        self._tensors = TensorRequests(trace, self._downloads)
        self._columns = Columns(self._log)
        self._trees: dict[bool, Tree] = {}

    def handlers(self) -> dict[str, Handler]:
        if self._columns.is_stale():
            self._columns, self._trees = Columns(self._log), {}
        return {
            "tree": self.tree,
            "reveal": self.reveal,
            "step": self.step,
            "call": self.call,
            "stack": self.stack,
            "tensors": self.tensors,
            "magnitudes": self.magnitudes,
            "gradients": self.gradients,
            "dataframe": self.dataframe,
            "csv": self.csv,
            "materialize": self._tensors.materialize,
            "tile": self._tensors.tile,
            "safetensors": self._tensors.download,
            "chunk": self._downloads.next_chunk,
        }

    def first_screen(self, prune: bool) -> Json:
        """The heading, where the tree opens, and the answers that drawing will ask for."""
        handlers = self.handlers()
        place = self._opening(prune)
        screen = {**self._heading(), "place": place, "answers": []}
        room = _FIRST_SCREEN_BYTES - len(json.dumps(screen))
        for request, given in self._first_requests(place):
            answer = {"request": request, "parameters": given, "result": handlers[request](**given)}
            room -= len(json.dumps(answer))
            if room < 0:
                break
            screen["answers"].append(answer)
        return screen

    def tree(self, view: Json, page: int) -> Json:
        shown = View(**view)
        tree, flat = self._tree(shown.prune), bool(shown.filter.strip())
        total, lines = tree.lines(shown, page * PAGE_ROWS, (page + 1) * PAGE_ROWS)
        rows = [line_json(tree.outline, self._columns, line, full_name=flat) for line in lines]
        return {"total": total, "rows": rows}

    def reveal(self, view: Json, call: int) -> Json:
        shown = View(**view)
        return self._place(self._tree(shown.prune).revealing(shown, call), call)

    def step(self, view: Json, selected: int | None, step: int) -> Json:
        """The same place in `step`, or in the next recorded step in that direction."""
        shown, steps = View(**view), self._columns.steps
        onward = steps.searchsorted(step) if step > shown.step else (steps <= step).sum() - 1
        step = int(steps[min(max(onward, 0), len(steps) - 1)])
        tree = self._tree(shown.prune)
        if selected is not None:
            selected = tree.counterpart(selected, step)
        selected = tree.first_root(step) if selected is None else selected
        return self._place(tree.at_step(shown, step), selected)

    def call(self, call: int) -> Json:
        return call_json(self._trace.calls[call])

    def stack(self, call: int) -> Json:
        return {"frames": [frame_json(frame) for frame in self._trace.calls[call].stack]}

    def tensors(self, listing: Json, page: int) -> Json:
        return TensorListing(self._columns, **listing).page(page * PAGE_ROWS, PAGE_ROWS)

    def magnitudes(self, step: int | None) -> Json:
        non_finite = self._tree(True).outline.non_finite
        return {"points": charts.magnitudes(self._columns, step, non_finite)}

    def gradients(self, step: int | None) -> Json:
        """By depth within `step`, or across the steps."""
        if step is None:
            return {"points": charts.gradients_by_step(self._columns)}
        return {"points": charts.gradients_by_depth(self._columns, step)}

    def dataframe(self, listing: Json) -> Json:
        frame = self._frame(listing)
        return {"variable": variables.bind("trace_df", frame), "rows": len(frame)}

    def csv(self, listing: Json) -> Json:
        return self._downloads.start("trace.csv", csv_pieces(self._frame(listing)))

    def _frame(self, listing: Json) -> pd.DataFrame:
        from tracemodel.analysis.tables import tensor_table

        return tensor_table(self._log, TensorListing(self._columns, **listing).slots())

    def _tree(self, prune: bool) -> Tree:
        if not self._trees:
            self._trees[True] = Tree(Outline(self._log, self._trace._causes()), self._columns)
        if prune not in self._trees:
            # A copy shares what the outline has worked out about the calls.
            unpruned = copy.copy(self._trees[True].outline)
            unpruned.prune = False
            self._trees[False] = Tree(unpruned, self._columns)
        return self._trees[prune]

    def _place(self, view: View, selected: int | None) -> Json:
        line = None if selected is None else self._tree(view.prune).line_of(view, selected)
        lists = {"open": list(view.open), "unfolded": list(view.unfolded)}
        return {"view": {**asdict(view), **lists}, "selected": selected, "line": line}

    def _opening(self, prune: bool) -> Json:
        tree = self._tree(prune)
        if not len(tree.outline):
            return self._place(View(0, prune), None)
        ending = self._log.failures.get(NONE)
        blamed = (tree.outline.culprit, NONE if ending is None else ending.origin)
        call = next((call for call in blamed if call != NONE), None)
        call = tree.first_root(None) if call is None else call
        root = [call, *self._log.ancestors_of(call)][-1]
        view = View(self._log.calls[call].step, prune, open=tree.outline.opened(root))
        return self._place(tree.revealing(view, call), call)

    def _first_requests(self, place: Json) -> list[tuple[str, Json]]:
        view, selected = place["view"], place["selected"]
        if selected is None:
            return []
        pages = {max(place["line"] + rows, 0) // PAGE_ROWS for rows in (-14, 26)}
        listing = {"call": selected, "text": "", "sort": None, "descending": False}
        steps = (view["step"], None) if len(self._columns.gradients) else ()
        return [
            *(("tree", {"view": view, "page": page}) for page in pages),
            ("call", {"call": selected}),
            ("tensors", {"listing": listing, "page": 0}),
            ("magnitudes", {"step": view["step"]}),
            *(("gradients", {"step": step}) for step in steps),
        ]

    def _heading(self) -> Json:
        log, steps, causes = self._log, self._columns.steps, self._trace._causes()
        # A crash comes last, and must not be lost among the rest.
        told = [*causes[:-1][: _MOST_FINDINGS - 1], *causes[-1:]]
        return {
            "verdict": shorten(self._trace.verdict, LONGEST_TEXT),
            "tone": self._tone(),
            "findings": [
                {
                    "call": None if cause.call == NONE else cause.call,
                    "message": shorten(cause.message, LONGEST_TEXT),
                }
                for cause in told
            ],
            "moreFindings": len(causes) - len(told),
            "notices": [*captions.notices(log), *([_CLOSED] if log.store.closed else [])],
            "totals": captions.totals(log),
            "steps": {"first": int(steps[0]), "last": int(steps[-1])} if len(steps) else None,
            "hasGradients": bool(len(self._columns.gradients)),
        }

    def _tone(self) -> str:
        ending = self._log.failures.get(NONE)
        if self._trace._causes() or (ending is not None and not ending.interrupt):
            return "troubled"
        return "healthy" if ending is None and len(self._log.calls) else "neutral"
