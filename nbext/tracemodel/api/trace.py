"""`Trace` and `Finding`: the public views of a run, and of what went wrong in it.

`load` opens a saved run as a `Trace`.
"""

from __future__ import annotations

import importlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Literal, cast

from torch import Tensor, nn

from tracemodel.api.call import Call, Calls, TensorRecord
from tracemodel.api.report import Report
from tracemodel.capture.hooks import unobserved
from tracemodel.log import index
from tracemodel.log.errors import (
    OptionError,
    ReplayError,
    TensorUnavailable,
    TraceFormatError,
    UnknownCallError,
    UnknownPathError,
)
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, FindingRow
from tracemodel.ranks.run import Run

if TYPE_CHECKING:
    import pandas as pd

    from tracemodel.api.tracing import Tracing
    from tracemodel.experiments.checks import OnProgress
    from tracemodel.formats.runs import LazyLogs
    from tracemodel.replay.results import Recomputer
    from tracemodel.replay.snapshot import Recording
    from tracemodel.report.page import Page

_MOST_ASSERTED = 5


@dataclass(frozen=True)
class Finding:
    """The cause of something that went wrong."""

    kind: str
    """Of a finding, `exception`, `nonfinite` or `nonfinite_grad`. Warnings have their own."""
    call: Call
    """The nearest recorded call. A warning has `None` if the options let no call be recorded."""
    message: str

    def __str__(self) -> str:
        return self.message


def _front_end() -> ModuleType:
    """The one way up from here. It loads IPython, so it waits until something is shown."""
    return importlib.import_module("tracemodel.notebook.display")


class Displayable:
    """A result that a notebook shows as a widget, and a terminal as its `str()`."""

    def widget(self) -> Any:
        """The interactive view, for use with ipywidgets."""
        return _front_end().widget(self)

    def _ipython_display_(self) -> None:
        _front_end().show(self)

    def _display_(self) -> object:
        """What marimo shows."""
        return _front_end().for_marimo(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


class Trace(Displayable):
    """What ran under `tracemodel.trace()` or `%%tracemodel`, in one process or on many ranks."""

    _start_trace: Callable[..., Tracing]
    """`tracemodel.trace`, for a zoom. It sets this itself on the traces that it makes."""

    def __init__(
        self, run: Run | Log, recording: Recording | None = None, rank: int | None = None
    ) -> None:
        """A trace that was loaded from disk has no `recording`.

        With `rank`, it shows only that rank's calls. Unlike the trace of `on_rank`, it still has
        the verdict and the whole DTensors of the run.
        """
        self._run = run if isinstance(run, Run) else Run(run)
        self._recording = recording
        self._rank = rank
        self._spans_ranks = self._run.is_distributed and rank is None
        self._recomputer: Recomputer | None = None
        self._recomputed_at = 0
        self._tokenizers: dict[str, object] = {}
        """The notebook's when the trace ended, by variable, or under `""` the one it was given."""
        self._thread = threading.get_ident()
        self._views: dict[int, Trace] = {}
        self._plain_ranks: dict[int, Trace] = {}

    @property
    def calls(self) -> Sequence[Call]:
        """Every call, in order of entry. Of several ranks, one comes after the other."""
        return _CallsOfRanks(self) if self._spans_ranks else Calls(self)

    @property
    def roots(self) -> list[Call]:
        """The calls that have no recorded parent."""
        return [
            Call(view, call)
            for view in self._each_rank()
            for call in view._log.children_of(NONE).tolist()
        ]

    @property
    def findings(self) -> list[Finding]:
        """The causes of crashes, NaN and Inf, in the order they happened.

        Each is on the rank where it began, and if several had the same, on the first of them.
        """
        if not self._spans_ranks:
            steady = self._steady()
            return [steady._finding(row) for row in steady._own_findings()]
        while True:
            rows = self._run.verdict().findings
            # If a rank turns out to be damaged, the verdict is worked out again without it.
            with suppress(TraceFormatError):
                return [self._view(row.rank)._finding(row) for row in rows]

    @property
    def warnings(self) -> list[Finding]:
        """The faults of a training loop that raised nothing, the likeliest cause first."""
        if not self._spans_ranks:
            steady = self._steady()
            return [steady._finding(row) for row in steady._log.training.warnings]
        return [self._view(row.rank)._finding(row) for row in self._run.verdict().warnings]

    @property
    def verdict(self) -> str:
        """The first finding, or else the first warning, or else that no problem was found."""
        return self._steady()._run.verdict().sentence

    def assert_ok(self) -> None:
        """Raise `AssertionError` on a finding or a warning, or if there is too little to tell.

        That is so if nothing was recorded, or if recording was cut short.
        """
        __tracebackhide__ = True
        verdict = self._steady()._run.verdict()
        if problems := [*verdict.findings, *verdict.warnings]:
            raise AssertionError("\n\n".join(row.message for row in problems[:_MOST_ASSERTED]))
        if not verdict.is_complete:
            raise AssertionError(f"The trace does not show that the run is sound. {self.verdict}")

    @property
    def notices(self) -> list[str]:
        """What the trace lacks or did differently, such as a limit or a missing rank."""
        return self._run.notices()

    @property
    def ranks(self) -> list[int]:
        """The ranks that were saved, less those known to be damaged."""
        self._require_ranks("ranks")
        return self._run.ranks

    def on_rank(self, rank: int) -> Trace:
        """One of several ranks by itself: its shards, and its findings wherever they began."""
        self._require_ranks("on_rank")
        if not isinstance(rank, Integral) or not 0 <= rank < self._run.world_size:
            last = self._run.world_size - 1
            raise OptionError(f"rank must be a whole number from 0 to {last}, not {rank!r}.")
        if rank not in self._plain_ranks:
            self._plain_ranks[rank] = Trace(self._run.log(int(rank)))
        return self._plain_ranks[rank]

    def __getitem__(self, key: str | tuple[str, int]) -> Call:
        """`trace[path]` is the module's first recorded call, and `trace[path, n]` its n-th.

        Of several ranks, it is on the first that recorded the module.
        """
        path, position = key if isinstance(key, tuple) and len(key) == 2 else (key, 0)
        if not isinstance(path, str):
            raise UnknownPathError(f"{key!r} is not a path. For a call by number use trace.calls.")
        if self._spans_ranks:
            holder = next((view for view in self._each_rank() if path in view), None)
            return (holder or self._view(self.ranks[0]))[key]
        calls = index.calls_of_path(self._log, path)
        if not -len(calls) <= position < len(calls):
            raise UnknownCallError(f"{path!r} has no call {position}: {len(calls)} were recorded.")
        return Call(self, calls[position])

    def __contains__(self, path: str) -> bool:
        try:
            self[path]
        except UnknownPathError:
            return False
        return True

    def __iter__(self) -> Iterator[Call]:
        return iter(self.calls)

    def find(self, glob: str) -> list[Call]:
        """The calls whose path or type matches: `"*.mlp"`, `"Linear"`, `"teacher.*"`."""
        return [
            Call(view, call)
            for view in self._each_rank()
            for call in index.calls_matching(view._log, glob)
        ]

    def tree(self, prune: bool = True, depth: int | None = None) -> str:
        """The verdict and the layer tree as text. `prune` folds repeated blocks.

        Of several ranks, the tree is that of the rank that the verdict is about.
        """
        from tracemodel.views.text import render_tree

        run = self._steady()._run
        return render_tree(run.log(self._rank), run.verdict(), self.notices, prune, depth)

    def to_dataframe(
        self, per: Literal["tensor", "call", "iteration", "parameter"] = "tensor"
    ) -> pd.DataFrame:
        """One row for each tensor of each call, or one for each call.

        Of a training loop, one for each iteration and optimizer, or each parameter and iteration.
        """
        from tracemodel.views import tables

        if not isinstance(per, str) or per not in tables.TABLES:
            choices = "'tensor', 'call', 'iteration' or 'parameter'"
            raise OptionError(f"per must be {choices}, not {per!r}.")
        frames = [tables.TABLES[per](view._log) for view in self._steady()._each_rank()]
        return tables.stacked(frames) if self._spans_ranks else frames[0]

    def rerun(self, patch: Mapping[TensorRecord, Tensor | Callable[[Tensor], Tensor]]) -> Trace:
        """Run one step again with some tensors replaced, and return the trace of that run.

        `patch` maps inputs or outputs of the step's calls to a tensor of the same shape and dtype,
        or to a function that is given a copy of the tensor. The model and the random state are
        left as they were found. Raises `ReplayError` unless an unpatched run first gives the
        recorded tensors.
        """
        __tracebackhide__ = True
        from tracemodel.experiments.patch import patched_run

        recording = self._live()
        if not isinstance(patch, Mapping):
            raise OptionError(f"patch must be a dictionary, not {type(patch).__name__}.")
        for record in patch:
            if not isinstance(record, TensorRecord):
                raise OptionError(
                    f"The keys of patch are tensors of this trace, such as trace[path].output, "
                    f"not {type(record).__name__}."
                )
            if record._log is not self._log:
                raise OptionError(
                    f"A tensor in patch is of another trace ({record!r}). Take it from this one."
                )
        slots = {record._slot: replacement for record, replacement in patch.items()}
        return patched_run(recording, slots, self._start_trace)

    def check(self, *names: str, step: int | None = None) -> Report:
        """Test the model for faults that no single run shows, by running a step again.

        The checks are `"batch"`, `"causal"`, `"padding"`, `"determinism"`, `"gradients"` and
        `"compile"`. With no name, all but `"compile"` run, and those that do not apply are skipped
        with the reason. `step` is the last by default. The model and the random state are left as
        they were found. Raises `ReplayError` unless the step still gives the recorded tensors.
        """
        __tracebackhide__ = True
        return self._check(names, step)

    def save(
        self,
        path: str | os.PathLike[str],
        format: Literal["tracemodel", "transformers", "msprobe", "html"] | None = None,
    ) -> Path:
        """Write the trace and its kept tensors to the folder `path`, which is returned.

        With `format="html"`, the default for a path that ends in `.html`, write a report instead:
        one file that a browser opens with no kernel and no network.
        """
        from tracemodel.formats.files import as_path, names_page

        if format == "html" or (format is None and names_page(path)):
            return self._page().save(as_path(path))
        return self._save(path, "tracemodel" if format is None else format)

    def profile(self, step: int | None = None) -> pd.DataFrame:
        """The time, FLOPs, parameters and bytes of each module in one step, by default the last.

        The step's forward pass runs again a few times, with no tensor measured. Raises
        `ReplayError` unless it makes the recorded calls, with the recorded shapes.
        """
        from tracemodel.replay import profile

        recording = self._live()
        return profile.cost_table(
            profile.profile(recording, profile.calls_of_step(self._log, step))
        )

    def close(self) -> None:
        """Free the kept tensors and their files, and let go of the models. The summaries stay."""
        self._run.close()
        self._recomputer = None
        if self._recording is not None:
            self._recording.close()

    def __str__(self) -> str:
        return self.tree()

    def __repr__(self) -> str:
        # The verdict comes first, since it may find that a rank is damaged.
        verdict = self.verdict
        ranks = f" on {len(self.ranks):,} ranks" if self._spans_ranks else ""
        return f"<Trace of {len(self.calls):,} calls{ranks}: {verdict}>"

    def _save(self, path: str | os.PathLike[str], format: str, **options: object) -> Path:
        from tracemodel import formats
        from tracemodel.ranks import digest

        with unobserved():
            logs = [view._log for view in self._frozen()._each_rank()]
            if format == "tracemodel":
                options["digests"] = [digest.encoded(log) for log in logs]
            return formats.save(logs, path, format, **options)

    def _page(self) -> Page:
        from tracemodel.report.page import page_of_trace

        with unobserved():
            return page_of_trace(self._to_share())

    def _to_share(self) -> Trace:
        """As if it were loaded: it stands still, and nothing in it can run the model."""
        is_growing = self._recording is not None and self._log.is_running
        shared = Trace(self._log.copy() if is_growing else self._run, rank=self._rank)
        # Tokens spell out the user's text, so a tokenizer that was only found is not used.
        shared._tokenizers = {"": self._tokenizers.get("")}
        return shared

    @property
    def _log(self) -> Log:
        """For code that shows one log. Of several ranks, it is the one the verdict is about.

        It is not cached, since `Run.log` first waits for the values that an accelerator still owes.
        """
        return self._run.log(self._rank)

    def _check(
        self, names: Sequence[str], step: int | None, tell: OnProgress | None = None
    ) -> Report:
        __tracebackhide__ = True
        from tracemodel.experiments.checks import run_checks

        results = run_checks(self._live(), names, step, tell)
        findings = [
            Finding(result.check, Call(self, result.row), "\n".join(result.lines))
            for result in results
            if result.status == "failed"
        ]
        return Report(results, findings, names)

    def _live(self) -> Recording:
        if self._recording is None:
            raise ReplayError(
                "This trace was loaded from disk, and an experiment needs the live model. "
                "Trace the model in this process."
            )
        return self._recording

    def _frozen(self) -> Trace:
        """For what keeps the numbers of rows: a copy, if a window may yet change them."""
        if self._recording is None or self._log.holders is None:
            return self
        frozen = Trace(self._log.copy())
        frozen._tokenizers = self._tokenizers
        return frozen

    def _steady(self) -> Trace:
        """For one look. On the thread that traces, the window cannot move meanwhile."""
        return self if threading.get_ident() == self._thread else self._frozen()

    def _view(self, rank: int) -> Trace:
        """The trace of one rank's calls. Raises `TraceFormatError` if it is missing or damaged."""
        if not self._spans_ranks:
            return self
        if rank not in self._views:
            self._run.log(rank)
            self._views[rank] = Trace(self._run, rank=rank)
        return self._views[rank]

    def _each_rank(self) -> Iterator[Trace]:
        if not self._spans_ranks:
            return iter([self])
        return (self._view(log.rank) for log in self._run.logs())

    def _require_ranks(self, name: str) -> None:
        if not self._spans_ranks:
            raise AttributeError(f"Only a loaded trace of several ranks has {name}.")

    def _own_findings(self) -> list[FindingRow[Any]]:
        """Those with a call in `_log`."""
        return self._run.verdict().findings_on(self._log.rank)

    def _finding(self, row: FindingRow[Any]) -> Finding:
        call = None if row.call == NONE else Call(self, row.call)
        return Finding(row.kind, cast(Call, call), row.message)

    def _record(self, slot: int) -> TensorRecord:
        return TensorRecord(self, slot)

    def _materialize(self, slot: int) -> Tensor:
        with unobserved():
            try:
                return self._run.materialize(self._log, slot)
            except TensorUnavailable as reason:
                if self._recording is None:
                    raise
                why_missing = str(reason)
            from tracemodel.replay.results import Recomputer

            # What it remembers goes by the numbers of values, which a window changes.
            if self._recomputer is None or self._recomputed_at != self._log.values.dropped:
                self._recomputer = Recomputer(self._recording)
                self._recomputed_at = self._log.values.dropped
            return self._recomputer.materialize(slot, why_missing)

    def _module_of(self, call: int) -> nn.Module | None:
        """The live module of a call. `None` for an operator, a loaded trace or a freed module."""
        site = self._log.calls[call].site
        return None if self._recording is None else self._recording.module_at(site)


class _CallsOfRanks(Calls):
    """The digests give the lengths, so a position opens only its own rank."""

    def __len__(self) -> int:
        return sum(self._trace._run.call_counts().values())

    def __iter__(self) -> Iterator[Call]:
        return (call for view in self._trace._each_rank() for call in view.calls)

    def _at(self, number: int) -> Call:
        for rank, calls in self._trace._run.call_counts().items():
            if number < calls:
                return self._trace._view(rank).calls[number]
            number -= calls
        raise IndexError(number)


def load(path: str | os.PathLike[str]) -> Trace:
    """Open a saved trace, or a dump of the transformers debugger or of msprobe.

    Ranks and tensors are read only when asked for, and no code from the files is run.
    Raises `TraceFormatError`, which names the file and the cause.
    """
    from tracemodel import formats
    from tracemodel.formats.files import as_path

    place = as_path(path)
    try:
        with unobserved():
            return _as_trace(formats.load(place), place)
    except TraceFormatError:
        raise
    except OSError as error:
        raise TraceFormatError(f"{place} cannot be read: {error}") from error


def _as_trace(logs: LazyLogs, place: Path) -> Trace:
    if not logs:
        raise TraceFormatError(f"{place} holds no rank.")
    if len(logs) > 1 or (logs.world_size > 1 and logs.problems):
        return Trace(Run(logs))
    log = logs[min(logs)]
    for notice in logs.notices():
        log.notify(notice)
    return Trace(log)
