"""Lists that may have millions of rows, served a page at a time: the tree and the tensor table."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from typing import NamedTuple, TypeAlias

import numpy as np

from tracemodel.log.index import COUNTS, STATISTICS, Column, LogIndex, natural_key, search
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import (
    call_name,
    module_name,
    name_within,
    shape_text,
    sharding_text,
    short_dtype,
)
from tracemodel.services.protocol import (
    PAGE_ROWS,
    Handler,
    Json,
    RequestError,
    json_count,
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
_SAMPLE_STRIDE = 31
_LARGEST = np.finfo(np.float64).max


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


class TensorTable:
    """The slots of one call, or those that match `text`, ordered by the column `sort`."""

    def __init__(
        self,
        log: Log,
        call: int | None = None,
        text: str = "",
        sort: str | None = None,
        descending: bool = False,
    ) -> None:
        self._log, self._index, self._call = log, log.index, call
        owners = self._index.slots["call"]
        if call is not None:
            self._slots: Column = self._index.slots_by_call[call]
        elif text.strip():
            self._slots = np.flatnonzero(_search_slots(self._index, text))
        else:
            self._slots = np.arange(len(owners), dtype=np.int32)
        # A slice spares copying columns of millions.
        chosen = slice(None) if len(self._slots) == len(owners) else self._slots
        keys = _sort_keys(log, self._index, sort or ("call" if call is None else "role"), chosen)
        keys *= -1 if descending else 1
        np.clip(keys, -_LARGEST, _LARGEST, out=keys)
        keys[np.isnan(keys)] = np.inf
        self._keys = keys

    def page(self, page: int) -> Json:
        shown = page_slice(page)
        slots = self._slots[sorted_slice(self._keys, shown.start, shown.stop)].tolist()
        rows = [tensor_row(self._log, slot) for slot in slots]
        return {"total": len(self._slots), "rows": rows, "idle": self._idle_columns()}

    def slots(self) -> Column:
        return self._slots[np.argsort(self._keys, kind="stable")]

    def _idle_columns(self) -> list[str]:
        """The columns to hide, as they say nothing. The table of all tensors keeps its counts."""
        cells, signatures, idle = self._index.values, list(self._log.signatures), []
        if self._call is not None:
            values = self._index.slots["value"][self._slots]
            signatures = [signatures[used] for used in np.unique(cells["signature"][values])]
            # The row of a value that was never read says only that, so it needs no column.
            values = values[(cells["note"][values] == NONE) | (cells["nan"][values] != NONE)]
            idle = [name for name in COUNTS if not cells[name][values].any()]
            inputs = self._slots[self._index.slots["role"][self._slots] == Role.INPUT]
            idle += [] if (self._log.slots.take(inputs)["source"] != NONE).any() else ["from"]
            idle += ["device"] if len({signature.device for signature in signatures}) <= 1 else []
        is_sharded = any(signature.sharding for signature in signatures)
        return idle if is_sharded else [*idle, "placements"]


def _search_slots(index: LogIndex, text: str) -> Column:
    """By slot: whether each word of `text` fits its call, or its role, name or dtype."""
    slots, found = index.slots, np.ones(index.slots.length, bool)

    def fitting(labels: Iterable[str], glob: str) -> Column:
        glob = glob.replace("[", "[[]")
        return np.array([fnmatchcase(label.lower(), glob) for label in labels], bool)

    for word in text.lower().split():
        fits = search(index, word)[slots["call"]]
        fits |= fitting(index.names, f"*{word}*")[slots["name"]]
        # These two go by their start, or `float16` would find `bfloat16`.
        fits |= fitting((role.name for role in Role), f"{word}*")[slots["role"]]
        dtypes = [signature.dtype for signature in index.signatures]
        by_dtype = fitting(dtypes, f"{word}*") | fitting(map(short_dtype, dtypes), f"{word}*")
        found &= fits | by_dtype[index.values["signature"]][slots["value"]]
    return found


def tensor_row(log: Log, slot: int) -> Json:
    call, role, name, value, _, source, _ = log.slots[slot]
    row, signature = log.values[value], log.signature_of(value)
    is_plain = signature.shape is None or signature.layout == "strided"
    return {
        "slot": slot,
        "call": call,
        "path": call_name(log, call),
        "type": log.site_of(call).type,
        "step": log.iteration_of(call),
        "role": Role(role).name.lower(),
        "name": log.names[name],
        "shape": shape_text(signature) + ("" if is_plain else f" {signature.layout}"),
        "dtype": short_dtype(signature.dtype),
        "device": signature.device,
        "placements": sharding_text(signature),
        **{name: json_number(getattr(row, name)) for name in STATISTICS},
        **{name: json_count(getattr(row, name)) for name in COUNTS},
        "kept": value in log.store,
        "unread": None if row.note == NONE or value in log.store else log.names[row.note],
        "from": _source_json(log, call, source) if role == Role.INPUT and source != NONE else None,
    }


def _source_json(log: Log, call: int, source: int) -> Json:
    """The label is what the nearest call around both would call it: `input_layernorm`."""
    around = log.ancestors_of(call)
    shared = next((outer for outer in log.ancestors_of(source) if outer in around), NONE)
    label = name_within(log, source, shared)
    if log.iteration_of(source) != log.iteration_of(call):
        label += f", {log.training.unit} {log.iteration_of(source):,}"
    return {"call": source, "path": call_name(log, source), "label": label}


def _sort_keys(log: Log, index: LogIndex, name: str, slots: Column | slice) -> Column:
    """A new array of floats, with NaN where the cell is empty."""
    if name in ("call", "role"):
        return index.slots[name][slots].astype(np.float64)
    if name == "from":
        is_input, sources = index.slots["role"][slots] == Role.INPUT, index.slots["source"][slots]
        return np.where(is_input & (sources != NONE), sources, np.nan)
    if name == "step":
        return log.iterations()[index.slots["call"][slots]].astype(np.float64)
    if name == "name":
        return alphabetical(list(index.names))[index.slots["name"][slots]]
    if name in ("path", "type"):
        labels = [module_name(site) if name == "path" else site.type for site in index.sites]
        return alphabetical(labels)[index.calls["site"]][index.slots["call"][slots]]
    return _value_keys(index, name)[index.slots["value"][slots]]


def _value_keys(index: LogIndex, name: str) -> Column:
    if name in STATISTICS:
        return index.values[name]
    if name in COUNTS:
        return np.where(index.values[name] == NONE, np.nan, index.values[name])
    if name == "shape":
        keys = np.array([signature.numel for signature in index.signatures], np.float64)
    elif name == "placements":
        keys = alphabetical([sharding_text(signature) for signature in index.signatures])
    elif name in ("dtype", "device"):
        keys = alphabetical([getattr(signature, name) for signature in index.signatures])
    else:
        raise RequestError(f"The table has no column {name!r}.")
    return keys[index.values["signature"]]


def alphabetical(labels: Sequence[str]) -> Column:
    """Each label's position in alphabetical order, but with `layers.2` before `layers.10`."""
    positions = {label: at for at, label in enumerate(sorted(set(labels), key=natural_key))}
    return np.array([positions[label] for label in labels], np.float64)


def sorted_slice(keys: Column, start: int, stop: int) -> Column:
    """`np.argsort(keys, kind="stable")[start:stop]` in linear time, for keys without NaN."""
    stop = min(stop, len(keys))
    if start >= stop:
        return np.empty(0, np.int64)
    sample = keys[::_SAMPLE_STRIDE]
    if len(sample) < stop:
        return _partitioned_slice(keys, start, stop)
    # The sample alone has enough keys up to this bound, so all greater keys can be left out.
    bound = np.sort(sample)[stop - 1]
    tied = np.flatnonzero(keys == bound)[:stop]
    candidates = np.sort(np.concatenate([np.flatnonzero(keys < bound), tied]))
    return candidates[_partitioned_slice(keys[candidates], start, stop)]


def _partitioned_slice(keys: Column, start: int, stop: int) -> Column:
    from_start = np.partition(keys, start)[start:]
    low, high = from_start[0], np.partition(from_start, stop - start - 1)[stop - start - 1]
    lowest = np.flatnonzero(keys == low)[start - np.count_nonzero(keys < low) :]
    between = np.flatnonzero((low < keys) & (keys < high))
    highest = np.flatnonzero(keys == high) if high > low else between[:0]
    parts = (lowest, between[np.argsort(keys[between], kind="stable")], highest)
    return np.concatenate([part[: stop - start] for part in parts])[: stop - start]
