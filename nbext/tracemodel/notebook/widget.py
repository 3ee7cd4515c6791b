"""The two widgets, whose data stays in the kernel.

A widget sends its first screen in a trait, and passes each later request to a service.
`_Scheduler` holds back the requests that run the model, and `_Lifetimes` decides how long a widget
keeps its trace alive. The other half is in `widgets/src`: `mount.tsx` and `connection.ts`.
"""

from __future__ import annotations

import asyncio
import contextvars
import json
import signal
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import anywidget
import traitlets
from IPython.core.getipython import get_ipython

from tracemodel.api.trace import Trace
from tracemodel.capture.hooks import unobserved
from tracemodel.services.pages import TreeService
from tracemodel.services.protocol import (
    CHUNK_BYTES,
    Binary,
    Download,
    Handler,
    Json,
    MustWait,
    RequestError,
    cell_may_be_running,
    describe_error,
    read_bundle,
    require_idle,
    tell_progress,
)
from tracemodel.services.trace_service import TraceService

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison

ItemT = TypeVar("ItemT")

_MOST_DOWNLOADS = 4
_MOST_ZOOMS = 2
"""Each may fill the memory budget."""

_widgets: weakref.WeakKeyDictionary[Any, dict[bool, Widget]] = weakref.WeakKeyDictionary()
_connected: weakref.WeakSet[Widget] = weakref.WeakSet()


def widget_for(subject: Trace | Comparison, prune: bool = True) -> Widget:
    """The subject's one widget, which keeps it alive until the running cell is run again."""
    _close_abandoned()
    known = _widgets.setdefault(subject, {})
    widget = known.get(prune)
    if widget is None or widget.comm is None:
        widget = known[prune] = new_widget(subject, prune)
    else:
        widget._screen = widget._hold(subject)
    _Lifetimes.tie_to_running_cell(widget)
    return widget


def new_widget(subject: Trace | Comparison, prune: bool = True) -> Widget:
    _close_abandoned()
    kind: type[Widget] = TraceWidget if isinstance(subject, Trace) else ComparisonWidget
    widget = kind(subject, prune)
    if not _has_closed_comm(widget):
        _connected.add(widget)
    return widget


def _close_abandoned() -> None:
    """When a cell is run again, marimo closes only the comm, and a widget would keep its trace."""
    for widget in list(filter(_has_closed_comm, _connected)):
        _connected.discard(widget)
        widget.close()


def _has_closed_comm(widget: Widget) -> bool:
    return getattr(widget.comm, "_closed", False)


def _unpin_from_subshell(comm: Any) -> None:
    """Have each request go to the subshell that the browser names.

    ipykernel would pass it to the one from which the comm last sent. That one may be running a
    cell, or may have been deleted, and then every later request is dropped without a reply.
    """
    if hasattr(comm, "_reply_subshell_for"):
        comm._reply_subshell_for = None


class Widget(anywidget.AnyWidget):
    """Holds its subject, a trace or a comparison, only through a service that it can drop."""

    _noun: ClassVar[str]
    _own_layout: Any = None

    selected = traitlets.Int(None, allow_none=True).tag(sync=True)
    token = traitlets.Unicode().tag(sync=True)
    """The id of its model, which also names the static output that the widget hides."""
    _screen = traitlets.Dict().tag(sync=True)

    def __init__(self, subject: Any, prune: bool, **traits: Any) -> None:
        self._subject = weakref.ref(subject)
        self._prune = prune
        self._service: TreeService | None = None
        self._downloads = _Tickets[Iterator[bytes]](
            _MOST_DOWNLOADS, "The download was dropped. Start it again."
        )
        screen = self._hold(subject)
        selected, token = screen["place"]["selected"], uuid.uuid4().hex
        super().__init__(model_id=token, token=token, _screen=screen, selected=selected, **traits)
        self._own_layout = self.layout
        self._scheduler = _Scheduler.of_kernel()
        _unpin_from_subshell(self.comm)
        self.on_msg(self._receive)

    def close(self) -> None:
        self._service = None
        super().close()
        # The layout is a widget too, which ipywidgets would keep for ever.
        if self._own_layout is not None:
            self._own_layout.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(selected={self.selected})"

    def _service_for(self, subject: Any, scope: Json) -> TreeService:
        """The service that is held, if it is the right one. `scope` may name a rank."""
        raise NotImplementedError

    def _call_count(self, subject: Any) -> int:
        raise NotImplementedError

    @traitlets.validate("selected")
    def _check_selected(self, proposal: Any) -> int | None:
        call: int | None = proposal["value"]
        subject = self._subject()
        if call is not None and subject is not None:
            count = self._call_count(subject)
            if not 0 <= call < count:
                raise traitlets.TraitError(f"The trace has no call {call}: it has {count}.")
        return call

    def _hold(self, subject: Any) -> Json:
        """Keep the subject alive, and return its first screen."""
        with unobserved():
            self._service = self._service_for(subject, {})
            return self._service.first_screen(self._prune)

    def _handlers(self, subject: Any, scope: Json) -> dict[str, Handler]:
        return {**self._service_for(subject, scope).handlers(), "report": partial(_report, subject)}

    def _receive(self, _widget: object, message: Any, _buffers: object) -> None:
        if not isinstance(message, dict) or "request" not in message:
            return
        before = cell_may_be_running.set(self._scheduler is not None)
        try:
            with suppress(MustWait):
                self._reply_to(message)
                return
        finally:
            cell_may_be_running.reset(before)
        assert self._scheduler is not None
        self._scheduler.submit(
            partial(self._reply_later, message),
            on_wait=partial(self.send, {"queued": message.get("id")}),
        )

    def _reply_later(self, message: Json) -> None:
        if self.comm is not None:
            self.send({"started": message.get("id")})
            self._reply_to(message)

    def _reply_to(self, message: Json) -> None:
        """Every request gets a result or an error in words."""
        before = tell_progress.set(
            lambda done, total: self.send({"started": message.get("id"), "counts": [done, total]})
        )
        try:
            reply = self._answer(
                message["request"], message.get("parameters", {}), message.get("scope", {})
            )
        except MustWait:
            raise
        except BaseException as error:
            # Also a model's `sys.exit()`, which would end the kernel.
            self.send({"id": message.get("id"), "error": describe_error(error)})
        else:
            self.send({"id": message.get("id"), "result": reply.result}, list(reply.buffers))
        finally:
            tell_progress.reset(before)

    def _answer(self, request: str, parameters: Json, scope: Json) -> Binary:
        subject = self._subject()
        if subject is None:
            raise RequestError(f"This {self._noun} is gone: its cell was run again or deleted.")
        with unobserved():
            handlers = {**self._handlers(subject, scope), "chunk": self._next_chunk}
            if request not in handlers:
                raise RequestError(f"The kernel knows no request {request!r}.")
            answer = handlers[request](**parameters)
        if isinstance(answer, Download):
            answer = {"ticket": self._downloads.add(_chunks(answer.pieces)), "name": answer.name}
        reply = answer if isinstance(answer, Binary) else Binary(answer, ())
        # The browser would drop a message with a NaN in it, and wait for ever.
        json.dumps(reply.result, allow_nan=False)
        return reply

    def _next_chunk(self, ticket: str) -> Binary:
        chunks = self._downloads[ticket]
        # Put back only if it yields, so that a file that failed never passes for complete.
        self._downloads.drop(ticket)
        chunk = next(chunks, None)
        if chunk is None:
            return Binary({"done": True}, [])
        self._downloads.add(chunks, ticket)
        return Binary({"done": False}, [chunk])


class TraceWidget(Widget):
    """A trace's verdict, layers and tensors.

    `selected` is the id of the selected call, or `None`. In a trace of several ranks, it is a call
    on `rank`. Both can be observed and set.
    """

    # As text: given a path, anywidget would watch it and keep every widget alive.
    _esm = read_bundle("trace.js")
    _css = read_bundle("trace.css")
    _noun = "trace"

    rank = traitlets.Int().tag(sync=True)

    def __init__(self, trace: Trace, prune: bool = True) -> None:
        self._zooms = _Tickets[TraceService](
            _MOST_ZOOMS, "These operators were dropped. Go back, and find them again."
        )
        super().__init__(trace, prune, rank=trace._log.rank)

    def close(self) -> None:
        self._zooms.clear()
        super().close()

    def _service_for(self, trace: Trace, scope: Json) -> TraceService:
        """Only the latest rank's service stays, since it may hold a tensor."""
        rank, service = scope.get("rank", trace._log.rank), self._service
        if not isinstance(service, TraceService) or service.log.rank != rank:
            service = TraceService(trace, rank)
            # A widget that has let go of its trace must not take hold of it again.
            self._service = None if self._service is None else service
        return service

    def _call_count(self, trace: Trace) -> int:
        return len(trace._view(self.rank).calls)

    @traitlets.validate("rank")
    def _check_rank(self, proposal: Any) -> int:
        rank: int = proposal["value"]
        trace = self._subject()
        if trace is not None and rank not in trace._run.ranks:
            raise traitlets.TraitError(f"The trace has no rank {rank}.")
        return rank

    def _handlers(self, trace: Trace, scope: Json) -> dict[str, Handler]:
        """A zoomed call has a service of its own. Three requests lead from one to another."""
        if "zoom" in scope:
            zoomed = self._zooms[scope["zoom"]]
            return {**zoomed.handlers(), "report": partial(_report, zoomed._whole)}
        return {
            **super()._handlers(trace, scope),
            "zoom": partial(self._zoom, trace),
            "unzoom": self._unzoom,
            "rank": partial(self._go_to_rank, trace),
        }

    def _zoom(self, trace: Trace, call: int) -> Json:
        require_idle()
        zoomed = trace.calls[call].zoom()
        service = TraceService(zoomed, zoomed._log.rank, variable="zoomed")
        return {**service.first_screen(prune=True), "scope": {"zoom": self._zooms.add(service)}}

    def _unzoom(self, ticket: str) -> Json:
        self._zooms.drop(ticket)
        return {}

    def _go_to_rank(self, trace: Trace, rank: int, **place: Any) -> Json:
        return self._service_for(trace, {"rank": rank}).screen_like(**place)


class ComparisonWidget(Widget):
    """Where two runs part.

    `selected` is the id of the selected call of the reference. It can be observed and set.
    """

    _esm = read_bundle("comparison.js")
    _css = read_bundle("comparison.css")
    _noun = "comparison"

    def _service_for(self, comparison: Comparison, scope: Json) -> TreeService:
        from tracemodel.services.comparison_service import ComparisonService

        return self._service or ComparisonService(comparison)

    def _call_count(self, comparison: Comparison) -> int:
        return len(comparison._outcome.reference.log.calls)


class _Tickets(Generic[ItemT]):
    """Items that a browser refers to by ticket. It may never come back, so only the latest stay."""

    def __init__(self, capacity: int, refusal: str) -> None:
        self._items: dict[str, ItemT] = {}
        self._capacity = capacity
        self._refusal = refusal

    def __getitem__(self, ticket: str) -> ItemT:
        if ticket not in self._items:
            raise RequestError(self._refusal)
        return self._items[ticket]

    def add(self, item: ItemT, ticket: str = "") -> str:
        ticket = ticket or uuid.uuid4().hex
        self._items[ticket] = item
        while len(self._items) > self._capacity:
            self.drop(next(iter(self._items)))
        return ticket

    def drop(self, ticket: str) -> None:
        self._items.pop(ticket, None)

    def clear(self) -> None:
        self._items.clear()


def _report(subject: Trace | Comparison) -> Download:
    name = "trace.html" if isinstance(subject, Trace) else "comparison.html"
    return Download(name, iter([subject._page().html]))


def _chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    for piece in pieces:
        for start in range(0, len(piece), CHUNK_BYTES):
            yield piece[start : start + CHUNK_BYTES]


class _Lifetimes:
    """Decides how long the widgets of one shell keep their subjects alive.

    ipywidgets never forgets a widget, so one that always held its trace would keep every run of a
    cell in memory. A widget holds on only until each cell that asked for it was run again or
    deleted. From then on it works while something else keeps the trace, and then it is closed.
    """

    _by_shell: ClassVar[weakref.WeakKeyDictionary[Any, _Lifetimes]] = weakref.WeakKeyDictionary()

    @classmethod
    def tie_to_running_cell(cls, widget: Widget) -> None:
        shell = get_ipython()
        if shell is None:
            return
        if shell not in cls._by_shell:
            cls._by_shell[shell] = cls(shell)
        cls._by_shell[shell]._running.add(widget)

    def __init__(self, shell: Any) -> None:
        self._shell = weakref.ref(shell)
        self._running: set[Widget] = set()
        self._finished: dict[str, set[Widget]] = {}
        """By the cell's id, or by its source where it has no id."""
        self._released: set[Widget] = set()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def _before_cell(self, info: Any) -> None:
        own = info.cell_id or _colab_cell(self._metadata()) or info.raw_cell
        for cell in (own, *self._metadata().get("deletedCells", ())):
            widgets = self._finished.pop(cell, set())
            for widget in widgets.difference(self._running, *self._finished.values()):
                widget._service = None
                self._released.add(widget)

    def _after_cell(self, result: Any) -> None:
        if self._running and result is not None and result.info is not None:
            # A cell that a magic runs has no id of its own, but the request around it has one.
            around = self._metadata().get("cellId") or _colab_cell(self._metadata())
            cell = result.info.cell_id or around or result.info.raw_cell
            self._finished.setdefault(cell, set()).update(self._running)
            self._running.clear()
        for widget in [widget for widget in self._released if widget._subject() is None]:
            self._released.remove(widget)
            widget.close()

    def _metadata(self) -> dict[str, Any]:
        request = getattr(self._shell(), "parent_header", None) or {}
        return request.get("metadata") or {}


def _colab_cell(metadata: dict[str, Any]) -> Any:
    """Colab names the cell under a key of its own, which ipykernel does not read."""
    return metadata.get("colab", {}).get("cell_id")


class _Scheduler:
    """Runs the requests that run the model, only between cells.

    A click can reach the kernel during a cell: on a subshell's thread, or while the cell awaits.
    Running a call again sets the model's modes and buffers and the random state for a while, which
    would change what that cell computes. So such a request runs on the main thread, as a cell
    would: the next cell queues behind it, and an interrupt reaches it.
    """

    _by_shell: ClassVar[weakref.WeakKeyDictionary[Any, _Scheduler]] = weakref.WeakKeyDictionary()

    @classmethod
    def of_kernel(cls) -> _Scheduler | None:
        """`None` outside ipykernel, where no request can overlap with a cell."""
        shell = get_ipython()
        if not hasattr(getattr(shell, "kernel", None), "io_loop"):
            return None
        if shell not in cls._by_shell:
            cls._by_shell[shell] = cls(shell)
        return cls._by_shell[shell]

    def __init__(self, shell: Any) -> None:
        self._shell = weakref.proxy(shell)
        self._jobs: deque[Callable[[], None]] = deque()
        self._lock = threading.RLock()
        """Held while a job runs."""
        self._busy: set[int] = set()
        """The threads that are running a cell, or the callback of any widget."""
        self._is_working = False
        shell.events.register("pre_execute", self._before_execute)
        shell.events.register("post_execute", self._after_execute)

    def submit(self, job: Callable[[], None], on_wait: Callable[[], None]) -> None:
        """Run `job` as soon as no cell is running. `on_wait` is called if one is."""
        if self._is_cell_running():
            on_wait()
        # The context tells the kernel which message the reply belongs to.
        self._jobs.append(partial(contextvars.copy_context().run, job))
        # While a GUI's event loop has the main thread, only a message gets it back.
        if _is_main_thread() or self._shell.kernel.eventloop is not None:
            self._run_jobs()
        else:
            self._wake()

    def _is_cell_running(self) -> bool:
        # Events cannot tell: they miss the cell that made the first widget, and come in no pairs.
        return bool(self._shell.display_trap._nested_level)

    def _before_execute(self) -> None:
        thread = threading.get_ident()
        # IPython would swallow an interrupt here and start the cell, so the wait must go on.
        while True:
            with suppress(KeyboardInterrupt), self._lock:
                self._busy.add(thread)
                break
        # A comm's handler that raises gets no `post_execute`.
        with suppress(RuntimeError):
            asyncio.get_running_loop().call_soon(self._after_execute)

    def _after_execute(self) -> None:
        self._busy.discard(threading.get_ident())
        self._wake()

    def _wake(self) -> None:
        if self._jobs:
            self._shell.kernel.io_loop.add_callback(self._run_jobs)

    def _run_jobs(self) -> None:
        thread = threading.get_ident()
        # An interrupt that escaped into the event loop would end the kernel.
        with suppress(KeyboardInterrupt), self._lock:
            while self._jobs and not self._is_working:
                if self._is_cell_running() or self._busy - {thread}:
                    return
                try:
                    self._is_working = True
                    with _interruptible():
                        self._jobs.popleft()()
                finally:
                    self._is_working = False


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


@contextmanager
def _interruptible() -> Iterator[None]:
    """An idle kernel ignores interrupts."""
    if not _is_main_thread():
        yield
        return
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
