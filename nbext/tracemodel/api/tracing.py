"""`tracemodel.trace()`: starts a recorder, and stops it whatever happens."""

from __future__ import annotations

import contextlib
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from types import FrameType, TracebackType

from torch import nn

from tracemodel.api.trace import Trace
from tracemodel.capture import intercept
from tracemodel.capture.hooks import Session
from tracemodel.capture.modules import Variables, frames_from, running_shell
from tracemodel.capture.nonfinite import StopOnNan
from tracemodel.capture.options import Keep, Options, parse_globs, parse_steps
from tracemodel.capture.recorder import Recorder
from tracemodel.capture.stacks import only_dispatches
from tracemodel.findings.crashes import fatal_finding
from tracemodel.findings.model import Diagnosis, Watch
from tracemodel.findings.training import Supervisor
from tracemodel.flags import parse_memory
from tracemodel.log.errors import OptionError, TracemodelError
from tracemodel.log.log import Log
from tracemodel.replay.snapshot import Recording, SnapshotHook
from tracemodel.replay.stage import Stage
from tracemodel.views.vocabulary import Vocabulary, tokenizers_in

_NOTE_MARK = "tracemodel: "


def trace(
    *models: nn.Module,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    filter: Callable[[nn.Module], bool] | None = None,
    steps: Container[int] | None = None,
    iterations: Container[int] | None = None,
    window: int | None = None,
    keep: Keep = "auto",
    memory: float | str = "1GiB",
    ops: bool = False,
    grads: bool = True,
    params: bool = False,
    stop_on_nan: bool = False,
    max_calls: int = 2_000_000,
    tokenizer: object = None,
) -> Tracing:
    """Record every module call within a `with` block, which gets the `Trace`.

    Args:
        models: Record only these modules and their submodules. By default, all that run.
        include: Record only modules whose path or class name matches one of these globs.
        exclude: Leave out those that match. Their children go to the nearest recorded ancestor.
        filter: Record only modules for which this returns true. It is asked once per module.
        steps: Record only these steps: calls of an outermost module, counted from 0.
        iterations: Record only these iterations of the training loop, counted from 0.
        window: Look at every iteration, but keep the calls of only the first, the last so many,
            and so many up to each of the first findings and warnings.
        keep: Which tensors are copied. `"auto"`: those that fit in `memory`. `"all"`: all,
            with the overflow in temporary files. `"inputs"`: the outermost calls' inputs,
            from which the rest is recomputed on request. `"none"`: none, which leaves the
            summaries and rules out replay.
        memory: The budget for copies: bytes, or a size such as `"500MB"` or `"2GiB"`.
        ops: Also record operators: `torch.*`, `F.*`, tensor methods and collectives.
        grads: Record gradients when a backward pass runs.
        params: Also summarize and keep parameters and buffers as they were at each call.
        stop_on_nan: Raise `NonFiniteError` at the first NaN or Inf that is not intended.
        max_calls: Past this many calls, recording stops with a notice and the code runs on.
        tokenizer: Labels positions and ids in the widget: a tokenizer, or a list of the tokens.
            By default, the one among the notebook's variables that fits the model.
    """
    for model in models:
        if not isinstance(model, nn.Module):
            raise OptionError(f"trace() takes torch.nn.Module objects, not {type(model).__name__}.")
    options = Options(
        include=parse_globs("include", include),
        exclude=parse_globs("exclude", exclude),
        filter=filter,
        steps=parse_steps("steps", steps),
        iterations=parse_steps("iterations", iterations),
        window=window,
        keep=keep,
        memory=parse_memory(memory),
        ops=ops,
        grads=grads,
        params=params,
        stop_on_nan=stop_on_nan,
        max_calls=max_calls,
    )
    if tokenizer is not None:
        # This refuses what is no tokenizer, before anything has run.
        Vocabulary(tokenizer)
    return Tracing(models, options, tokenizer)


class Tracing:
    """A context manager. `start` and `stop` serve code that cannot use `with`."""

    def __init__(
        self, models: Sequence[nn.Module], options: Options, tokenizer: object = None
    ) -> None:
        self._models = models
        self._options = options
        self._tokenizers = {} if tokenizer is None else {"": tokenizer}
        self.session: Session | None = None
        self._trace: Trace | None = None

    def start(self, variables: Variables | None = None) -> Trace:
        """Models are named after `variables`: by default, those of the calling code."""
        if self.session is not None:
            raise TracemodelError("This trace is already running. Call tracemodel.trace() again.")
        log, variables = Log(), variables or Variables(_users_frame())
        log.holders = weakref.WeakValueDictionary() if self._options.evicts else None
        recording = Recording(log, self._options)
        self._trace = Trace(log, recording)
        self._trace._start_trace = partial(trace, tokenizer=self._tokenizers.get(""))
        self._trace._tokenizers = self._tokenizers
        try:
            self.session = self._make_session(recording, variables)
            held = () if self._models else (variables.modules() | variables.attributes()).values()
            intercept.attach(self.session, self._models or [module for _, module in held])
        except BaseException:
            self.stop(None)
            raise
        return self._trace

    def stop(self, error: BaseException | None = None) -> None:
        """`error` is the exception that ends the trace, if one does. Safe to call again."""
        session, self._trace = self.session, None
        if session is None:
            return
        try:
            intercept.detach(session)
        finally:
            # Once more, in case an interrupt cut the first attempt short.
            intercept.detach(session)
            self.session = None
            session.finish(error)
        if "" not in self._tokenizers and (shell := running_shell()) is not None:
            # Noted now, since a later cell may give the name to another model's tokenizer.
            self._tokenizers.update(tokenizers_in(shell.user_ns))

    def __enter__(self) -> Trace:
        return self.start()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            run = self._trace
        finally:
            self.stop(error)
        if run is not None and isinstance(error, Exception):
            with contextlib.suppress(Exception):
                _attach_note(run, error)

    def _make_session(self, recording: Recording, variables: Variables) -> Session:
        recorder = Recorder(recording.log, self._options, self._models, variables)
        session = recorder.session
        snapshots = SnapshotHook(recording, recorder.meter, session)
        session.hooks.append(snapshots)
        supervisor = Supervisor(recording.log)
        recorder.training.on_iteration.append(supervisor.feed)
        recorder.training.on_end.append(supervisor.publish)
        if recorder.window is not None:
            recorder.window.diagnose = lambda: Diagnosis(recording.log).findings()
            recorder.window.on_fault.append(snapshots.weights.pin)
        if self._options.stop_on_nan:
            news = Watch(recording.log).news
            stop = StopOnNan(session, recorder.weight_search, news, recorder.training.iterations)
            session.hooks.append(stop)
            recorder.loop_faults.on_fault = stop.raise_news
        if isinstance(session.stage, Stage):
            # A trace within a replay ends with it, whatever the moment of an interrupt.
            session.stage.local.add(intercept.detach, session)
        return session


def _attach_note(run: Trace, error: Exception) -> None:
    from tracemodel.views.text import render_around

    finding = fatal_finding(run._log, run._own_findings())
    notes = getattr(error, "__notes__", [])
    # Traces that are nested see the same exception, and one account of it is enough.
    if finding is not None and not any(note.startswith(_NOTE_MARK) for note in notes):
        note = f"{_NOTE_MARK}{finding.message}\n{render_around(run._log, finding.call)}"
        error.__notes__ = [*notes, note]


def _users_frame() -> FrameType | None:
    files = ((frame, frame.f_code.co_filename) for frame in frames_from(sys._getframe()))
    return next(
        (f for f, file in files if not only_dispatches(file) and file != contextlib.__file__), None
    )
