"""A trace as text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from tracemodel.analysis import captions, findings
from tracemodel.analysis.captions import Caption, Captions, Heading
from tracemodel.analysis.excerpt import Line, excerpt, surroundings
from tracemodel.analysis.outline import Outline
from tracemodel.log.errors import OptionError
from tracemodel.log.log import Log
from tracemodel.log.rows import NONE

PAGE = 200
"""About how many lines a pruned tree may have."""
_WIDEST_COLUMN = 48
_DEEPEST_GUIDE = 24


def render_tree(
    log: Log, causes: Sequence[findings.Cause], prune: bool = True, depth: int | None = None
) -> str:
    """The verdict and the tree, down to `depth` below the roots. Unpruned, it has every call."""
    if depth is not None and (not isinstance(depth, int) or depth < 0):
        raise OptionError(f"depth must be None or a whole number from 0 up, not {depth!r}.")
    outline = Outline(log, causes, prune)
    lines = excerpt(outline, captions.blamed(causes), PAGE if prune else None, depth)
    return render_text(captions.heading(log, causes, findings.verdict(log, causes)), outline, lines)


def render_text(heading: Heading, outline: Outline, lines: Iterable[Line]) -> str:
    """The heading and these lines of the tree."""
    tree = [heading.totals, "", *_table(lines, Captions(outline.columns))] if len(outline) else []
    return "\n".join([heading.verdict, *heading.remarks, *tree])


def render_around(log: Log, call: int) -> str:
    """The few lines of the tree that lead to a failing call and surround it."""
    if call == NONE:
        return ""
    outline = Outline(log, prune=False)
    return "\n".join(_table(surroundings(outline, call), Captions(outline.columns, failing=call)))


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
