"""The pruned tree as rows, which the text, the static HTML and the widget all draw.

An `Outline` gives the rows below any call. Its `Folder` finds the siblings that repeat their
neighbours, and so can share one row.
"""

from __future__ import annotations

import copy
import heapq
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracemodel.findings.model import Verdict, cause_of_overflow
from tracemodel.log.index import INDEX, Column, LogIndex, mix, number_each
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, FindingRow
from tracemodel.log.training import WarningRow
from tracemodel.log.wording import name_within, short_dtype
from tracemodel.views.jumps import Jump, JumpFinder, Jumps

_LONGEST_PATTERN = 64
FEWEST_REPEATS = 3
FEW_ROWS = 12
"""A list of no more rows is never cut."""
_MOST_TYPES = 3
_DEEPEST_OPEN = 8
_MOST_REMEMBERED = 256
_MOST_SEARCHED = 2000
_MODES = ("", "eval", "no grad", "eval")
"""By whether a call ran in eval mode, plus two if it ran without gradients."""
_LAST_INDEX = re.compile(r"(.*?)([0-9]+)", re.DOTALL)

Ending: TypeAlias = Literal["raised", "caught", "interrupted"]


class Extent(NamedTuple):
    """The range of some calls' largest magnitudes."""

    least: float
    greatest: float
    omits_masks: bool


@dataclass(frozen=True)
class Row:
    """One call."""

    call: int
    label: str
    """Its name within its parent: `layers.2`."""
    type: str
    kind: Literal["module", "op"]
    iteration: int
    """Its step, in a run without an optimizer."""
    output: int
    """The value of its first output, or `NONE`."""
    weights: str
    """`cpu f16` at a root and where the weights differ from the parent's; else empty."""
    child_count: int
    culprit: bool
    """A finding blames this call."""
    holds_culprit: bool
    """A finding blames a call below it."""
    warning: WarningRow | None
    """The first that is about this call."""
    holds_warning: bool
    mode: str
    """Of an outermost call in a training loop: `eval`, `no grad`, or nothing for the usual."""
    non_finite: bool
    """One of its outputs holds NaN or Inf."""
    ending: Ending | None
    """How an exception left it; `"caught"` if a call around it went on."""
    opaque: bool
    jump: Jump | None
    """How its magnitudes differ from those of the repeat before it, if they jump."""
    is_repeat: bool = False
    """It would fold if it had a neighbour to fold with. So in text it stays closed."""


@dataclass(frozen=True, eq=False)
class Fold:
    """Adjacent siblings that repeat the ones shown around them."""

    members: Column
    """The calls, in order. `Outline.listed(members)` unfolds them."""
    label: str
    """`layers.3–30`."""
    type: str
    """`LlamaDecoderLayer`, or for a pattern `Linear, ReLU`."""
    non_finite: bool
    extent: Extent | None


def causes_in(log: Log, verdict: Verdict) -> list[FindingRow[Any]]:
    """The findings and warnings that have their calls in this log, the one to look at first."""
    findings, warnings = verdict.findings_on(log.rank), log.training.warnings
    if cause_of_overflow(log, findings) is None:
        return [*findings, *warnings]
    return [warnings[0], *findings, *warnings[1:]]


class Rows:
    """The rows of some siblings. Each is made when it is asked for."""

    def __init__(self, outline: Outline, calls: Column, spans: Spans) -> None:
        self.calls = calls
        self.jumps = spans.jumps
        self.outline = outline
        self._spans = spans

    def __len__(self) -> int:
        return len(self._spans.folded)

    def __getitem__(self, position: int) -> Row | Fold:
        position = range(len(self))[position]
        members = self.calls_in(position, position + 1)
        if len(members) > 1:
            return self.outline.fold(members)
        row = self.outline.row(int(members[0]), self.jumps.at(members[0]))
        return replace(row, is_repeat=True) if self._spans.folded[position] else row

    def __iter__(self) -> Iterator[Row | Fold]:
        return iter(self[position] for position in range(len(self)))

    def calls_in(self, start: int, stop: int) -> Column:
        """The calls in the rows from `start` up to `stop`."""
        return self.calls[self._spans.bounds[start] : self._spans.bounds[stop]]

    @property
    def unfolded(self) -> Column:
        """The calls that are no mere repeats of their neighbours."""
        calls: Column = self.calls[self._spans.bounds[:-1][~self._spans.folded]]
        return calls

    @property
    def singles(self) -> Column:
        """The calls that have a row of their own."""
        calls: Column = self.calls[self._spans.bounds[:-1][np.diff(self._spans.bounds) == 1]]
        return calls

    def position_of(self, call: int) -> int:
        """The row that is or holds `call`, which must be one of `calls`."""
        sibling = np.searchsorted(self.calls, call)
        return int(np.searchsorted(self._spans.bounds, sibling, side="right")) - 1


class Outline:
    """A view of the calls that a log has now. Folding hides calls, and drops none."""

    def __init__(
        self, log: Log, causes: Sequence[FindingRow[Any]] = (), prune: bool = True
    ) -> None:
        """Blocks that hold one of `causes`, a failure or a jump in magnitude never fold."""
        self.log = log
        self.prune = prune
        self.index = log.index
        self.causes = causes
        self._folded: dict[tuple[int, int], Spans] = {}
        placed = [cause for cause in reversed(causes) if cause.call != NONE]
        self._blamed = {cause.call for cause in placed if not isinstance(cause, WarningRow)}
        self._warnings = {cause.call: cause for cause in placed if isinstance(cause, WarningRow)}
        self._holders = self._ancestors(self._blamed)
        self._warning_holders = self._ancestors(self._warnings)
        self.culprit = next((cause.call for cause in causes if cause.call != NONE), NONE)
        """The call that the first cause blames, or `NONE`."""

    def __len__(self) -> int:
        return self.index.calls.length

    def pruned(self, prune: bool) -> Outline:
        """The same outline with or without folds. The two share what they work out."""
        other = self if prune == self.prune else copy.copy(self)
        other.prune = prune
        return other

    def children(self, parent: int) -> Rows:
        """The rows below a call. The children of `NONE` are the roots."""
        return self.rows(self.index.children[parent])

    def rows(self, siblings: Column) -> Rows:
        """The rows of a call's children, or the roots of one step."""
        if not self.prune or not len(siblings):
            return self.listed(siblings)
        key = int(siblings[0]), len(siblings)
        if key not in self._folded:
            if len(self._folded) >= _MOST_REMEMBERED:
                # The shortest list is the quickest to fold again.
                del self._folded[min(list(self._folded), key=lambda known: known[1])]
            self._folded[key] = self._spans(siblings)
        return Rows(self, siblings, self._folded[key])

    def listed(self, calls: Column) -> Rows:
        """One row for each call, with nothing folded."""
        return Rows(self, calls, unfolded(len(calls)))

    def row(self, call: int, jump: Jump | None = None) -> Row:
        log = self.log
        entry, site = log.calls[call], log.site_of(call)
        return Row(
            call=call,
            label=name_within(log, call, entry.parent),
            type=site.type,
            kind=site.kind,
            iteration=log.iteration_of(call),
            output=int(self.index.first_outputs[call]),
            weights=self._weights(call, entry.parent),
            child_count=len(self.index.children[call]),
            culprit=call in self._blamed,
            holds_culprit=call in self._holders,
            warning=self._warnings.get(call),
            holds_warning=call in self._warning_holders,
            mode=_MODES[self.modes[call]] if entry.parent == NONE else "",
            non_finite=bool(self.non_finite[call]),
            ending=self._endings.get(call),
            opaque=bool(entry.flags & CallFlag.OPAQUE),
            jump=jump,
        )

    def fold(self, members: Column) -> Fold:
        """One row for these siblings."""
        sites, first = np.unique(self.index.calls["site"][members], return_index=True)
        ordered = sites[np.argsort(first)].tolist()
        types = list(dict.fromkeys(self.log.sites[site].type for site in ordered))
        return Fold(
            members=members,
            label=self._range_label(int(members[0]), int(members[-1])),
            type=", ".join(types[:_MOST_TYPES] + ["…"] * (len(types) > _MOST_TYPES)),
            non_finite=bool(self.non_finite[members].any()),
            extent=self.extent(members),
        )

    def magnitudes(self, calls: Column) -> Column:
        """For each, the largest magnitude in its first output. NaN for none, integers and masks."""
        slots = self.index.first_output_slots[calls]
        sizes = np.full(len(slots), np.nan)
        sizes[slots != NONE] = self.index.magnitudes(slots[slots != NONE])
        return sizes

    def extent(self, calls: Column) -> Extent | None:
        sizes, slots = self.magnitudes(calls), self.index.first_output_slots[calls]
        sizes = sizes[~np.isnan(sizes)]
        has_masks = bool(self.index.is_masked[slots[slots != NONE]].any())
        return Extent(float(sizes.min()), float(sizes.max()), has_masks) if len(sizes) else None

    def largest_jumps(self, amount: int) -> list[Jump]:
        """Searches the whole tree: each module at its first row, the largest modules first."""
        sites, sizes = self.index.calls["site"], self.index.sizes
        found: list[Jump] = []
        waiting, seen = [(0, NONE)], set[int]()
        for _ in range(_MOST_SEARCHED):
            if not waiting:
                break
            rows = self.children(heapq.heappop(waiting)[1])
            found += rows.jumps.largest(amount)
            shown = rows.unfolded
            parents = shown[sizes[shown] > FEWEST_REPEATS]
            for call in parents[np.unique(sites[parents], return_index=True)[1]].tolist():
                if sites[call] not in seen:
                    seen.add(int(sites[call]))
                    heapq.heappush(waiting, (-int(sizes[call]), call))
        return sorted(found, key=lambda jump: -jump.size)[:amount]

    def opened(self, root: int = NONE) -> list[int]:
        """The calls that are open at first, outermost first.

        They are the culprit's ancestors, or else the way into the first repeated block. If `root`
        is given, they start from it.
        """
        if self.culprit != NONE:
            ancestors = self.log.ancestors_of(self.culprit)[::-1] or [self.culprit]
            if root in (NONE, ancestors[0]):
                return ancestors
        if root == NONE and not len(self):
            return []
        return self._way_to_first_block(max(root, 0))

    @cached_property
    def non_finite(self) -> NDArray[np.bool_]:
        """For each call, whether it returned NaN or Inf. A healthy run's -Inf is only a mask."""
        values, slots, outputs = self.index.values, self.index.slots, self.index.outputs
        is_bad = values["inf"] > 0
        if is_bad.any() and not any(cause.kind == "nonfinite" for cause in self.causes):
            is_bad &= values["inf"] > values["negative_inf"]
        is_bad |= values["nan"] > 0
        marked = np.zeros(len(self), bool)
        if is_bad.any():
            marked[slots["call"][outputs[is_bad[slots["value"][outputs]]]]] = True
        return marked

    @cached_property
    def modes(self) -> Column:
        """For each call, a number in `_MODES`. It tells a loop's validation from its training."""
        if not self.log.training.starts:
            return np.zeros(len(self), np.int8)
        flags = self.index.calls["flags"]
        lacks_grad = flags & CallFlag.GRAD_ENABLED.value == 0
        is_eval = (flags & CallFlag.TRAINING.value == 0) & ~self.index.is_op
        modes: Column = (is_eval + 2 * lacks_grad).astype(np.int8)
        return modes

    def _spans(self, siblings: Column) -> Spans:
        return self._folder.fold(siblings)

    def _way_to_first_block(self, call: int) -> list[int]:
        """Into the largest child each time, until there is a numbered one with children."""
        way, sizes = [call], self.index.sizes
        while len(way) < _DEEPEST_OPEN:
            children = self.index.children[way[-1]]
            parents = children[sizes[children] > 1]
            if not len(parents):
                break
            largest = int(parents[np.argmax(sizes[parents])])
            if self._is_numbered(largest):
                return [*way, next(call for call in parents.tolist() if self._is_numbered(call))]
            way.append(largest)
        return way

    def _is_numbered(self, call: int) -> bool:
        return self.log.site_of(call).path[-1:].isdigit()

    def _weights(self, call: int, parent: int) -> str:
        usual = self.index.usual_placement(call)
        if usual is None:
            return ""
        placements = list(dict.fromkeys([usual, *self.index.own_placements(call)]))
        if parent != NONE and placements == [self.index.usual_placement(parent)]:
            return ""
        return " + ".join(f"{device} {short_dtype(dtype)}" for device, dtype in placements)

    def _range_label(self, first: int, last: int) -> str:
        parent = self.log.calls[first].parent
        start, end = name_within(self.log, first, parent), name_within(self.log, last, parent)
        if start == end:
            return start
        opening, closing = _LAST_INDEX.fullmatch(start), _LAST_INDEX.fullmatch(end)
        if opening and closing and opening[1] == closing[1]:
            return f"{start}–{closing[2]}"
        return f"{start} … {end}"

    @cached_property
    def _endings(self) -> dict[int, Ending]:
        endings: dict[int, Ending] = {}
        for call, failure in sorted(self.log.failures.copy().items()):
            if call == NONE:
                continue
            parent = self.log.calls[call].parent
            if parent != NONE and endings.get(parent, "caught") == "caught":
                endings[call] = "caught"
            else:
                endings[call] = "interrupted" if failure.interrupt else "raised"
        return endings

    @cached_property
    def _folder(self) -> Folder:
        notable = {*self._blamed, *self._warnings, *self._endings}
        pinned = np.zeros(len(self), bool)
        pinned[[call for call in notable | self._ancestors(notable) if call < len(self)]] = True
        return Folder(self.index, pinned, self.modes * (self.index.calls["parent"] == NONE))

    def _ancestors(self, calls: Iterable[int]) -> set[int]:
        ancestors: set[int] = set()
        for call in calls:
            while (call := self.log.calls[call].parent) != NONE and call not in ancestors:
                ancestors.add(call)
        return ancestors


# Folding


class Spans(NamedTuple):
    """A partition of some siblings into rows: row `n` holds `bounds[n]` up to `bounds[n + 1]`."""

    bounds: Column
    folded: NDArray[np.bool_]
    jumps: Jumps = Jumps()
    """Each of these has a row of its own."""


class _Run(NamedTuple):
    """Siblings from `start` up to `stop` that repeat after every `period`."""

    start: int
    stop: int
    period: int


def unfolded(amount: int) -> Spans:
    return Spans(np.arange(amount + 1), np.zeros(amount, bool))


class Folder:
    """Folds the middle of each run of repeats, so that the first and last repeat stay.

    Two calls are repeats if their subtrees have the same structure and their paths differ in at
    most one index. So `layers.0` repeats as `layers.1`, and a cell in a loop repeats itself, but
    `q_proj` does not repeat as `k_proj`, nor `stages.0.blocks.5` as `stages.1.blocks.0`.
    """

    def __init__(self, index: LogIndex, pinned: NDArray[np.bool_], modes: Column) -> None:
        """Calls that `pinned` marks never fold, nor do those in which the magnitudes jump.

        Calls in different `modes` do not repeat each other.
        """
        self.index = index
        self._pinned = pinned
        self._modes = modes
        self._finder = JumpFinder(index)

    def fold(self, siblings: Column) -> Spans:
        if len(siblings) < FEWEST_REPEATS:
            return unfolded(len(siblings))
        hidden = _middles(len(siblings), self._runs(siblings))
        may_hide = hidden.any() or len(siblings) > FEW_ROWS
        jumps = self.jumps(siblings) if may_hide else Jumps()
        hidden &= ~self._pinned[siblings]
        hidden[siblings.searchsorted(jumps.calls)] = False
        starts = np.flatnonzero(~(hidden & np.append(False, hidden[:-1])))
        return Spans(np.append(starts, len(siblings)), hidden[starts], jumps)

    def jumps(self, siblings: Column) -> Jumps:
        return self._finder.among(siblings)

    def _runs(self, siblings: Column) -> list[_Run]:
        sites = self.index.calls["site"][siblings]
        keys = mix(self.index.structures[siblings], self.index.families[sites])
        keys += self._modes[siblings].astype(np.uint64)
        indices = [cells for column in self._indices if np.ptp(cells := column[sites])]
        # What repeats after a period also repeats after its multiples, which hide less.
        shortest: dict[tuple[int, int], int] = {}
        for period in range(1, min(_LONGEST_PATTERN, len(siblings) // FEWEST_REPEATS) + 1):
            repeats = keys[period:] == keys[:-period]
            if len(indices) > 1:
                repeats &= sum(cells[period:] != cells[:-period] for cells in indices) <= 1
            for stretch in _long_stretches(repeats, period):
                shortest.setdefault(stretch, period)
            if period == 1 and repeats.all():
                break
        return [_Run(start, stop, period) for (start, stop), period in shortest.items()]

    @cached_property
    def _indices(self) -> list[Column]:
        """For each position that an index can have in a path, what each site has there."""
        found = [INDEX.findall(site.path) for site in self.index.sites[:]]
        return [
            number_each(indices[position] if position < len(indices) else "" for indices in found)
            for position in range(max(map(len, found), default=0))
        ]


def _long_stretches(repeats: NDArray[np.bool_], period: int) -> Iterator[tuple[int, int]]:
    edges = np.flatnonzero(np.diff(repeats, prepend=False, append=False))
    starts, stops = edges[::2], edges[1::2] + period
    long = stops - starts >= FEWEST_REPEATS * period
    return zip(starts[long].tolist(), stops[long].tolist(), strict=True)


def _middles(amount: int, runs: list[_Run]) -> NDArray[np.bool_]:
    """Where runs overlap, the one that hides most wins."""
    hidden = np.zeros(amount, bool)
    for start, stop, period in sorted(runs, key=lambda run: 2 * run.period - run.stop + run.start):
        if not hidden[start:stop].any():
            hidden[start + period : stop - period] = True
    return hidden
