"""The interactive view of a trace."""

from __future__ import annotations

import uuid
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import traitlets

from tracemodel.capture.threads import unobserved
from tracemodel.notebook.channel import Handler, RequestError, RequestWidget, read_bundle
from tracemodel.notebook.downloads import Downloads
from tracemodel.notebook.lifetime import tie_to_running_cell
from tracemodel.notebook.service import TraceService

if TYPE_CHECKING:
    from tracemodel._trace import Trace


class TraceWidget(RequestWidget):
    """A trace's verdict, layers and tensors.

    `selected` is the id of the selected call, or `None`. It can be observed and set.
    """

    _esm = read_bundle("trace.js")
    _css = read_bundle("trace.css")

    selected = traitlets.Int(None, allow_none=True).tag(sync=True)
    token = traitlets.Unicode().tag(sync=True)
    """Names the static output that this widget hides once it has rendered."""
    _screen = traitlets.Dict().tag(sync=True)

    def __init__(self, trace: Trace, prune: bool = True) -> None:
        self._trace = weakref.ref(trace)
        self._prune = prune
        self._downloads = Downloads()
        self._service: TraceService | None = None
        screen = self._hold(trace)
        selected = screen["place"]["selected"]
        super().__init__(token=uuid.uuid4().hex, _screen=screen, selected=selected)

    def close(self) -> None:
        self._let_go()
        super().close()

    def __repr__(self) -> str:
        return f"TraceWidget(selected={self.selected})"

    @traitlets.validate("selected")
    def _check_selected(self, proposal: Any) -> int | None:
        call: int | None = proposal["value"]
        trace = self._trace()
        if call is not None and trace is not None and not 0 <= call < len(trace.calls):
            raise traitlets.TraitError(f"The trace has no call {call}: it has {len(trace.calls)}.")
        return call

    def _hold(self, trace: Trace) -> dict[str, Any]:
        self._service = self._service or TraceService(trace, self._downloads)
        with unobserved():
            return self._service.first_screen(self._prune)

    def _let_go(self) -> None:
        self._service = None

    def _is_orphaned(self) -> bool:
        return self._trace() is None

    def _handlers(self) -> Mapping[str, Handler]:
        if self._service is not None:
            return self._service.handlers()
        trace = self._trace()
        if trace is None:
            raise RequestError("This trace is gone: its cell was run again or deleted.")
        return TraceService(trace, self._downloads).handlers()


_widgets: weakref.WeakKeyDictionary[Trace, dict[bool, TraceWidget]] = weakref.WeakKeyDictionary()


def widget_for(trace: Trace, prune: bool = True) -> TraceWidget:
    """The trace's widget, which keeps the trace alive until the running cell is run again."""
    known = _widgets.setdefault(trace, {})
    widget = known.get(prune)
    if widget is None or widget.comm is None:
        widget = known[prune] = TraceWidget(trace, prune)
    else:
        widget._screen = widget._hold(trace)
    tie_to_running_cell(widget)
    return widget
