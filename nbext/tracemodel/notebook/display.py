"""Shows a trace or a comparison in whatever front end there is.

A kernel gets the widget and, as a separate output, a static copy in HTML and text. The copy is what
a saved notebook shows without a kernel, and the widget hides it. A terminal gets text.
`LiveProgress` stands in for them while a long cell runs.
"""

from __future__ import annotations

import contextvars
import shutil
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from html import escape
from typing import TYPE_CHECKING, Any

from IPython.core.getipython import get_ipython
from IPython.display import HTML, publish_display_data

from tracemodel.api.trace import Trace
from tracemodel.capture.hooks import unobserved
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE
from tracemodel.log.wording import byte_size, count, number
from tracemodel.views import text
from tracemodel.views.text import Caption, Captions, Heading, Line, sentence_of
from tracemodel.views.tree import Outline, Row, causes_in

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison
    from tracemodel.notebook.widget import Widget
    from tracemodel.services.pages import TreeService
    from tracemodel.services.protocol import Json

DELAY_SECONDS = 3.0
_INTERVAL_SECONDS = 0.5
_UNPRUNED_PAGE = 2000
"""Outputs are saved with the notebook, so even an unpruned one has a limit."""
_STATUSES = {"inherits": "differs", "harmless": "differs, to no effect"}

# Colours are inherited or see-through, so that they suit every theme. Where an untrusted notebook
# drops the style, the spaces between the spans keep the text readable.
_STYLE = (
    "<style>"
    ".tracemodel-static{overflow-x:auto;line-height:1.6}"
    ".tracemodel-static .tm-static-tree{font:12px/1.7 monospace;white-space:nowrap}"
    ".tracemodel-static .tm-static-text{white-space:pre-wrap}"
    ".tracemodel-static summary{cursor:pointer;display:list-item}"
    ".tracemodel-static .tm-static-level{margin-left:.3em;padding-left:1em;"
    "border-left:1px solid #8885}"
    ".tracemodel-static .tm-static-leaf{padding-left:1.1em}"
    ".tracemodel-static .tm-static-tree span{margin-left:.6em}"
    ".tracemodel-static .tm-static-faint{opacity:.7}"
    ".tracemodel-static .tm-static-cause{background:#f443;font-weight:bold}"
    "</style>"
)
_CLOSE_LEVEL = "</div></details>"
_DEEPEST_NESTING = 60
"""Browsers and sanitizers give up on deeper markup, so lines below this are listed flat."""


def widget(subject: Trace | Comparison, prune: bool = True) -> Widget:
    # The widget libraries are slow to import, and a terminal never needs them.
    from tracemodel.notebook.widget import widget_for

    return widget_for(subject._frozen() if isinstance(subject, Trace) else subject, prune)


def show(subject: Trace | Comparison, prune: bool = True) -> None:
    """Never raises: a fault of ours must not break the user's cell."""
    kernel = getattr(get_ipython(), "kernel", None)
    with reporting("the trace" if isinstance(subject, Trace) else "the comparison"), unobserved():
        subject = subject._frozen() if isinstance(subject, Trace) else subject
        if kernel is None:
            print(subject.tree(prune=prune) if isinstance(subject, Trace) else subject)
            return
        token, service = "", None
        # An ipyparallel engine's outputs are passed on to the notebook, but not its widgets.
        is_engine = type(kernel).__module__.startswith("ipyparallel.")
        if not is_engine and not _is_empty(subject):
            with reporting("the widget"):
                shown = widget(subject, prune)
                bundle: Any = shown._repr_mimebundle_()
                data, metadata = bundle if isinstance(bundle, tuple) else (bundle, {})
                publish_display_data({**data, "text/plain": sentence_of(repr(subject))}, metadata)
                token, service = shown.token, shown._service
        if isinstance(subject, Trace):
            html, plain = _static_trace(subject, service, prune, token)
        else:
            html, plain = _static_comparison(subject, service, token), str(subject)
        publish_display_data({"text/html": html, "text/plain": plain})


def for_marimo(subject: Trace | Comparison) -> object:
    """marimo closes a widget with the cell that made it, so each output has one of its own."""
    from tracemodel.notebook.widget import new_widget

    with unobserved():
        subject = subject._frozen() if isinstance(subject, Trace) else subject
        if isinstance(subject, Trace) and _is_empty(subject):
            return HTML(_static_trace(subject, None, prune=True, token="")[0])
        return new_widget(subject)


def _is_empty(subject: Trace | Comparison) -> bool:
    return isinstance(subject, Trace) and not (
        len(subject.calls) or len(subject._log.training.updates)
    )


@contextmanager
def reporting(subject: str) -> Iterator[None]:
    """Print an exception, and go on after the block."""
    try:
        yield
    except Exception as error:
        print(f"tracemodel could not show {subject}: {error!r}", file=sys.stderr)


def _static_trace(
    trace: Trace, service: TreeService | None, prune: bool, token: str
) -> tuple[str, str]:
    """Returns (HTML, text). The widget's `service` has already folded the tree."""
    log, verdict = trace._log, trace._run.verdict()
    outline = (service.outline if service else Outline(log, causes_in(log, verdict))).pruned(prune)
    heading = text.heading(outline.log, verdict, trace.notices)
    budget = text.PAGE if prune else _UNPRUNED_PAGE
    lines = list(text.excerpt(outline, text.blamed(outline.causes), budget))
    return render_html(heading, outline, lines, token), text.render_text(heading, outline, lines)


def render_html(heading: Heading, outline: Outline, lines: Iterable[Line], token: str) -> str:
    return _page(heading, _nested_lines(outline, lines) if len(outline) else None, token)


def _nested_lines(outline: Outline, lines: Iterable[Line]) -> Iterator[str]:
    captions = Captions(outline)
    opened = {*outline.opened(), outline.culprit} - {NONE}
    levels = 0
    for line in lines:
        depth = min(line.depth, _DEEPEST_NESTING)
        yield _CLOSE_LEVEL * (levels - depth)
        levels = depth
        row = line.entry if isinstance(line.entry, Row) else None
        is_blamed = row is not None and (row.culprit or row.warning is not None)
        content = _caption_html(captions.of(line), is_blamed)
        if row is None or not line.open or depth == _DEEPEST_NESTING:
            yield f'<div class="tm-static-leaf">{content}</div>'
            continue
        state = ' open=""' if row.call in opened or row.holds_culprit or row.holds_warning else ""
        yield f'<details{state}><summary>{content}</summary><div class="tm-static-level">'
        levels += 1
    yield _CLOSE_LEVEL * levels


def _static_comparison(comparison: Comparison, service: TreeService | None, token: str) -> str:
    """The tree has the rows that the widget opens on."""
    from tracemodel.services.comparison_service import ComparisonService
    from tracemodel.services.pages import pages_in_sight

    if not isinstance(service, ComparisonService):
        service = ComparisonService(comparison)
    place = service.opening(prune=True)
    pages = [service.tree(place["view"], page) for page in pages_in_sight(place)]
    lines = [_paired_line(row) for page in pages for row in page["rows"]]
    if pages and (rest := pages[0]["total"] - len(lines)) > 0:
        lines.append(f"<div>… and {rest:,} more rows</div>")
    return _page(service.static_heading(), lines, token)


def _paired_line(row: Json) -> str:
    error = "" if row["error"] is None else f"error {number(float(row['error']))}"
    error += " by summaries" if error and row["estimated"] else ""
    label, kind = sentence_of(row["label"]), sentence_of(row["type"])
    if row["kind"] == "fold":
        caption = Caption(f"⋯ {label} ({row['count']:,} agree)", kind, row["extent"], error)
    else:
        partner = f"↔ {sentence_of(row['partner'])}" if row["partner"] else ""
        mark = "⚠ first divergence" if row["first"] else _STATUSES.get(row["status"], row["status"])
        jump = f"  {row['jump']['text']}" if row["jump"] else ""
        caption = Caption(label, kind, partner, error, marks=f"{mark}{jump}")
    content = _caption_html(caption, is_culprit=row.get("first", False))
    return f'<div style="padding-left:{1.3 * row["depth"]:.1f}em">{content}</div>'


def _page(heading: Heading, tree: Iterable[str] | None, token: str) -> str:
    """`tree` is markup. The live widget with this `token` hides the page."""
    parts = [
        f'<div class="tracemodel-static" data-trace="{escape(token)}">{_STYLE}',
        f"<div><b>{_escape(heading.verdict)}</b></div>",
        *(f'<div class="tm-static-text">{_escape(remark)}</div>' for remark in heading.remarks),
    ]
    if tree is not None:
        totals = heading.totals and f'<div class="tm-static-faint">{heading.totals}</div>'
        advice = " Run the cell to explore it." if token else ""
        note = f'<div class="tm-static-faint"><i>This tree is a saved copy.{advice}</i></div>'
        parts += [totals, note, '<div class="tm-static-tree">', *tree, "</div>"]
    return "".join([*parts, "</div>"])


def _caption_html(caption: Caption, is_culprit: bool) -> str:
    cells = (
        (caption.type, ' class="tm-static-faint"'),
        (caption.output, ""),
        (caption.summary, ' class="tm-static-faint"'),
        (caption.gradient, ' class="tm-static-faint"'),
        (caption.marks, ' class="tm-static-cause"' if is_culprit else ""),
    )
    spans = (f" <span{style}>{_escape(cell)}</span>" for cell, style in cells if cell)
    return _escape(caption.label) + "".join(spans)


def _escape(words: str) -> str:
    # Notebooks typeset whatever stands between two dollar signs, unless markup parts them.
    return escape(words).replace("$", "<var>$</var>")


# Progress


class LiveProgress:
    """Shows how far a long cell has come and its first warning, and goes away when the cell ends.

    A thread of its own reads the log, so the traced code does no work for this.
    """

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._identity = {"display_id": uuid.uuid4().hex}
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._is_shown = False

    def start(self, log: Log) -> None:
        # The context tells the kernel which cell the output belongs to.
        work = contextvars.copy_context().run
        self._thread = threading.Thread(target=work, args=(self._follow, log), daemon=True)
        with suppress(RuntimeError):
            self._thread.start()

    def stop(self) -> None:
        self._ended.set()
        if self._thread is not None and self._thread.is_alive():
            self._thread.join()
        if self._is_shown:
            self._show("")

    def _follow(self, log: Log) -> None:
        due = time.monotonic() + DELAY_SECONDS
        while not self._ended.wait(_INTERVAL_SECONDS):
            # A warning does not wait: it may spare the user the rest of the run.
            if self._is_shown or log.training.warnings or time.monotonic() >= due:
                # The loop may drop a row while it is read here.
                with suppress(IndexError):
                    self._show(_progress_of(log))

    def _show(self, lines: str) -> None:
        with suppress(Exception):
            if hasattr(self._shell, "kernel"):
                data = {"text/plain": lines} if lines else {}
                self._shell.display_pub.publish(
                    data, transient=self._identity, update=self._is_shown
                )
            elif sys.stderr.isatty():
                # A line that wraps cannot be written over.
                line = shorten(lines.replace("\n", " · "), shutil.get_terminal_size().columns - 2)
                print(f"\r{line}\x1b[K\r", end="", file=sys.stderr, flush=True)
            self._is_shown = True


def _progress_of(log: Log) -> str:
    """How far the run has come, and below that its first warning. `IndexError` if nothing ran."""
    calls, training = len(log.calls), log.training
    position = len(training.starts) - 1 if training.starts else log.calls[calls - 1].step
    kept = byte_size(log.store.memory_bytes + log.store.file_bytes)
    seen = count(calls + log.settled.calls, "call")
    line = f"Tracing: {seen} · {training.unit} {position:,} · {kept} kept"
    if not (warnings := training.warnings):
        return line
    more = f" (and {count(len(warnings) - 1, 'more warning')})" if len(warnings) > 1 else ""
    return f"{line}\n{text.flagged(warnings[0].sentence, 'troubled')}{more}"
