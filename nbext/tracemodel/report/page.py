"""The page of a report: the front end, its data, and in plain HTML what it holds and lacks."""

from __future__ import annotations

import os
import secrets
import tempfile
from collections.abc import Iterator
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from tracemodel.formats import files
from tracemodel.formats.runs import NoCallsError
from tracemodel.log.errors import TraceFormatError
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.wording import count, series
from tracemodel.report.subjects import Contents, contents_of_comparison, contents_of_trace
from tracemodel.services.protocol import LONGEST_TEXT, read_bundle

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison
    from tracemodel.api.trace import Trace

_OPENING = '<!doctype html>\n<html lang="en" data-tracemodel="report">\n'
_POLICY = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data:"
"""The browser itself keeps the page from loading or sending anything."""
_LONGEST_NAME = 400
_MOST_RANGES = 8


class Page(NamedTuple):
    html: bytes
    is_empty: bool

    def save(self, path: Path) -> Path:
        """All or nothing, and never in the place of a file that is no report."""
        target = files.real(path)
        check_destination(target)
        if self.is_empty and target.exists() and target.stat().st_size:
            raise NoCallsError(path)
        staged = target.with_name(f".tracemodel-{secrets.token_hex(8)}")
        with files.reporting_failure(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            try:
                files.write_durably(staged, [self.html])
                os.replace(staged, target)
            finally:
                staged.unlink(missing_ok=True)
            files.sync(target.parent)
        return path


def check_destination(path: Path) -> None:
    """Raises what saving would raise. A command asks before a long run."""
    with files.reporting_failure(path):
        if not path.exists():
            tempfile.TemporaryFile(dir=next(filter(Path.exists, path.absolute().parents))).close()
            return
        if path.is_file():
            with path.open("rb") as file:
                if file.read(len(_OPENING)) in (b"", _OPENING.encode()):
                    return
    raise TraceFormatError(
        f"The report cannot be saved to {path}: that is not a report of tracemodel's, so it is "
        "left as it is. Choose another path."
    )


def page_of_trace(trace: Trace) -> Page:
    contents, log = contents_of_trace(trace), trace._log
    notes = [_recorded_with("Recorded", log), *_omissions(contents, len(trace.calls), log)]
    if trace._spans_ranks and len(contents.ranks) < len(trace.ranks):
        notes.append(f"Of {len(trace.ranks):,} ranks it holds these: {_ranges(contents.ranks)}.")
    is_empty = not (len(trace.calls) or len(log.training.updates))
    return Page(_html("trace", trace.verdict, notes, contents), is_empty)


def page_of_comparison(comparison: Comparison) -> Page:
    contents, log = contents_of_comparison(comparison), comparison._outcome.reference.log
    notes = [
        _recorded_with("The reference was recorded", comparison._reference._log),
        _recorded_with("The candidate was recorded", comparison._candidate._log),
        *_omissions(contents, len(log.calls), log),
    ]
    if (ranks := comparison._reference._run.world_size) > 1:
        notes.append(f"Of the reference's {ranks:,} ranks, the calls are those of rank {log.rank}.")
    return Page(_html("comparison", comparison.verdict, notes, contents), not len(log.calls))


def _recorded_with(opening: str, log: Log) -> str:
    facts = log.environment
    versions = [f"{name} {facts[name]}" for name in ("torch", "tracemodel") if name in facts]
    device = f", on {facts['device']}" if "device" in facts else ""
    return f"{opening} with {' and '.join(versions) or 'unknown versions'}{device}."


def _omissions(contents: Contents, calls: int, log: Log) -> Iterator[str]:
    if contents.calls == calls:
        yield "It holds every recorded call, with its summaries and source lines."
    else:
        unit = log.training.unit + "s" * (len(contents.steps) > 1)
        yield (
            f"It holds {contents.calls:,} of {count(calls, 'recorded call')}, with their summaries "
            f"and source lines, from {unit} {_ranges(sorted(contents.steps))}. The others are left "
            "out of the tree and the tables. The verdict is about all of them."
        )
    if contents.cut_lists:
        yield f"Of {count(contents.cut_lists, 'long table')}, only the first rows are included."
    if contents.lacking:
        yield (
            f"It has no picture of {count(contents.lacking, 'tensor')} around the findings: "
            'there was no room, or no copy was kept. keep="all" keeps every tensor.'
        )
    yield "Whatever runs the model or makes a variable is left out, since that needs a kernel."


def _ranges(numbers: list[int]) -> str:
    """`0, 17–23 and 99`."""
    starts = [number for number in numbers if number - 1 not in numbers]
    stops = [number for number in numbers if number + 1 not in numbers]
    ranges = [
        f"{start:,}" if start == stop else f"{start:,}–{stop:,}"
        for start, stop in zip(starts, stops, strict=True)
    ]
    if len(ranges) > _MOST_RANGES:
        ranges[_MOST_RANGES - 1 :] = ["others"]
    return series(ranges)


def _html(kind: str, verdict: str, notes: list[str], contents: Contents) -> bytes:
    def text(words: str, longest: int = LONGEST_TEXT) -> str:
        return escape(shorten(words, longest))

    tensors = "".join(
        f"<li>{text(name, _LONGEST_NAME)} <i>({text(extent, _LONGEST_NAME)})</i></li>"
        for name, extent in contents.tensors
    )
    held = (
        f"<p>It contains values of these tensors, and of no other:</p><ul>{tensors}</ul>"
        if tensors
        else "<p>It contains no tensor, only summaries such as the least and greatest value.</p>"
    )
    page = f"""{_OPENING}<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{text(verdict, 100)} · tracemodel</title>
<style>{read_bundle("report.css")}</style>
</head>
<body>
<main data-kind="{kind}">
<p><b>{text(verdict)}</b></p>
<noscript><p>The charts, the tree and the tables need JavaScript.</p></noscript>
</main>
<footer aria-label="About this report">
<h2>About this report</h2>
{"".join(f"<p>{text(note)}</p>" for note in notes)}
{held}
</footer>
<script type="application/gzip">{contents.data}</script>
<script type="module">{read_bundle("report.js")}</script>
</body>
</html>
"""
    return page.encode(errors="backslashreplace")
