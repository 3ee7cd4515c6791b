"""`compare` and `Comparison`: the public view of where two runs part, on one rank or on several."""

from __future__ import annotations

import os
import warnings
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

import numpy as np
from torch import Tensor

from tracemodel.api.call import Call
from tracemodel.api.trace import Displayable, Trace, load
from tracemodel.capture import modules
from tracemodel.capture.hooks import unobserved
from tracemodel.comparison.conclusion import compare_sides, comparison_table, conclude, render
from tracemodel.comparison.metrics import Tolerance
from tracemodel.comparison.pairs import Rename, pair_calls
from tracemodel.comparison.rows import Outcome
from tracemodel.comparison.side import SIDE_NAMES, Side
from tracemodel.formats.files import as_path
from tracemodel.log.errors import OptionError, ReplayError
from tracemodel.log.schema import NONE
from tracemodel.log.wording import call_name, count, progress
from tracemodel.ranks.conclusion import of_earliest_rank, with_absent_ranks, with_doubts
from tracemodel.ranks.tensors import merged

if TYPE_CHECKING:
    import pandas as pd

    from tracemodel.comparison.sensitivity import Layer, Progress
    from tracemodel.report.page import Page


@dataclass(frozen=True)
class Divergence:
    """The innermost call whose inputs agree and whose outputs do not."""

    reference: Call
    candidate: Call
    message: str

    def __str__(self) -> str:
        return self.message


class Unpaired(NamedTuple):
    """The calls of each side that have no counterpart."""

    reference: list[Call]
    candidate: list[Call]


class Comparison(Displayable):
    """What `tracemodel.compare` found. `str()` gives all of it."""

    def __init__(self, reference: Trace, candidate: Trace, outcome: Outcome) -> None:
        self._reference, self._candidate, self._outcome = reference, candidate, outcome
        self._conclusion = conclude(outcome)
        self._ranking: list[Layer] | None = None
        """The latest result of `sensitivity`, which the widget shows."""

    @property
    def first(self) -> Divergence | None:
        """The first divergence. `None` is not yet agreement: too little may have paired up."""
        first = self._conclusion.first
        if first is None:
            return None
        calls = Call(self._reference, first.reference), Call(self._candidate, first.candidate)
        return Divergence(*calls, "\n".join([first.headline, *first.details]))

    @property
    def verdict(self) -> str:
        """Where the runs part, that they agree, or why that cannot be said."""
        return self._conclusion.verdict

    @property
    def unpaired(self) -> Unpaired:
        """The calls that have no counterpart, as lists under `reference` and `candidate`."""
        ours, theirs = (calls.tolist() for calls in self._outcome.unpaired())
        return Unpaired(
            [Call(self._reference, call) for call in ours],
            [Call(self._candidate, call) for call in theirs],
        )

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each pair of tensors, in the order in which they arose."""
        return comparison_table(self._outcome)

    def sensitivity(self, step: int | None = None) -> pd.DataFrame:
        """One row for each layer, the largest `output_effect` first. It runs both models again.

        `added_error` is the relative L2 error of the candidate's layer on the reference's inputs.
        `output_effect` is that of the model's output when only this layer's result is the
        candidate's. `step` defaults to the first that was compared.
        """
        import pandas as pd

        layers, log = self._rank_layers(step, progress), self._reference._log
        if failed := [layer for layer in layers if layer.problem]:
            warnings.warn(
                f"{count(len(failed), 'layer')} could not be swapped, which shows as NaN. "
                f"For {call_name(log, failed[0].call)}: {failed[0].problem}.",
                stacklevel=2,
            )
        sites = [log.site_of(layer.call) for layer in layers]
        return pd.DataFrame(
            {
                "path": [site.path for site in sites],
                "type": [site.type for site in sites],
                "output_effect": [layer.output_effect for layer in layers],
                "added_error": [layer.added_error for layer in layers],
            }
        )

    def _rank_layers(self, step: int | None, shown: Progress) -> list[Layer]:
        from tracemodel.comparison.sensitivity import sensitivity

        ours, theirs = self._reference._recording, self._candidate._recording
        if ours is None or theirs is None:
            raise ReplayError(
                f"sensitivity() runs both models, and the {SIDE_NAMES[ours is not None]} is a "
                "saved trace, which holds no model. Trace both in this process."
            )
        with unobserved():
            self._ranking = sensitivity(self._outcome, (ours, theirs), step, shown)
        return self._ranking

    def assert_close(self) -> None:
        """Raise `AssertionError` with `str(self)`, unless the runs are known to agree."""
        __tracebackhide__ = True
        if not self._conclusion.agrees:
            raise AssertionError(str(self))

    def save(self, path: str | os.PathLike[str], format: Literal["html"] = "html") -> Path:
        """Write a report: one file that a browser opens with no kernel and no network."""
        if format != "html":
            raise OptionError(
                f"A comparison is saved only as 'html', not {format!r}. To compare again later, "
                "save the two traces."
            )
        return self._page().save(as_path(path))

    def _page(self) -> Page:
        from tracemodel.report.page import page_of_comparison

        with unobserved():
            shared = copy(self)
            shared._reference = self._reference._to_share()
            shared._candidate = self._candidate._to_share()
            return page_of_comparison(shared)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Comparison has no truth value, since runs may agree, differ or be impossible to "
            "judge. Call assert_close(), which raises unless they agree, or read verdict."
        )

    def __str__(self) -> str:
        return render(self._outcome, self._conclusion)

    def __repr__(self) -> str:
        return f"<Comparison: {self.verdict}>"


def compare(
    reference: Trace | str | os.PathLike[str],
    candidate: Trace | str | os.PathLike[str],
    rtol: float | None = None,
    atol: float | None = None,
    rename: Rename | None = None,
    row: int | None = None,
) -> Comparison:
    """Find the first call where two traces, live or saved, part.

    By default each call may add the error that rounding explains. With `rtol` or `atol`, every
    element must pass `torch.allclose` instead. Integers must always be equal.
    `rename` maps paths, or their prefixes, of one side to those of the other, or is a function
    that does. With `row`, the reference is one sample, and is compared with that row of a batched
    candidate, less the row's padding.
    """
    tolerance = _tolerance(rtol, atol)
    if row is not None and (isinstance(row, bool) or not isinstance(row, Integral) or row < 0):
        raise OptionError(f"row must be a whole number from 0 up, not {row!r}.")
    with unobserved():
        ours, theirs = _as_trace(reference)._frozen(), _as_trace(candidate)._frozen()
        if ours._spans_ranks or theirs._spans_ranks:
            if row is not None:
                raise OptionError("row needs traces of one rank. Pass trace.on_rank(n).")
            return _compare_ranks((ours, theirs), tolerance, rename)
        outcome = compare_sides(*_sides_of(ours, theirs), tolerance, rename, row)
        return Comparison(ours, theirs, outcome)


def _sides_of(reference: Trace, candidate: Trace) -> tuple[Side, Side]:
    return _side_of("reference", reference), _side_of("candidate", candidate)


def _tolerance(rtol: float | None, atol: float | None) -> Tolerance | None:
    for name, given in (("rtol", rtol), ("atol", atol)):
        if given is not None and not (isinstance(given, Real) and float(given) >= 0):
            raise OptionError(f"{name} must be a number that is not negative, not {given!r}.")
    if rtol is None and atol is None:
        return None
    return Tolerance(1e-5 if rtol is None else float(rtol), 1e-8 if atol is None else float(atol))


def _as_trace(source: Trace | str | os.PathLike[str]) -> Trace:
    if isinstance(source, Trace):
        return source
    if not isinstance(source, str | os.PathLike):
        raise OptionError(f"compare takes traces or their paths, not a {type(source).__name__}.")
    return load(source)


def _side_of(label: str, trace: Trace) -> Side:
    def weights_now(call: int) -> dict[str, Tensor]:
        module = trace._module_of(call)
        weights = [] if module is None else modules.weights_of(module, holders=True)
        return {
            name: tensor.detach().cpu()
            for _, name, tensor in weights
            if type(tensor.data) is Tensor and not tensor.is_meta
        }

    return Side(label, trace._log, trace._materialize, weights_now)


class RankByRank(Comparison):
    """Its verdict is that of the rank that diverges first, and its table has every rank's rows."""

    def __init__(self, by_rank: dict[int, Comparison]) -> None:
        rank, conclusion = of_earliest_rank(
            {rank: (part._outcome, part._conclusion) for rank, part in by_rank.items()}
        )
        shown = by_rank[rank]
        super().__init__(shown._reference, shown._candidate, shown._outcome)
        self._by_rank, self._conclusion = by_rank, conclusion

    @property
    def unpaired(self) -> Unpaired:
        each = [comparison.unpaired for comparison in self._by_rank.values()]
        return Unpaired(*([call for both in each for call in both[side]] for side in (0, 1)))

    def to_dataframe(self) -> pd.DataFrame:
        from tracemodel.views.tables import stacked

        by_rank = self._by_rank.items()
        table = stacked([part.to_dataframe().assign(rank=rank) for rank, part in by_rank])
        table["reason"] = table.pop("reason")
        return table


def _compare_ranks(
    traces: tuple[Trace, Trace], tolerance: Tolerance | None, rename: Rename | None
) -> Comparison:
    """Rank by rank if both sides have as many, and otherwise with each side's ranks joined."""
    ours, theirs = traces
    runs = {own: trace._run for own, trace in enumerate(traces) if trace._spans_ranks}
    comparison: Comparison
    if len(runs) == 2 and runs[0].world_size == runs[1].world_size:
        by_rank = {
            rank: Comparison(*views, compare_sides(*_sides_of(*views), tolerance, rename))
            for rank, views in _views_by_rank(traces).items()
        }
        comparison = RankByRank(by_rank)
    else:
        views = _shown(ours), _shown(theirs)
        sides = _joined(traces, _sides_of(*views), rename)
        comparison = Comparison(*views, compare_sides(*sides, tolerance, rename))
        comparison._conclusion = with_doubts(comparison._conclusion, comparison._outcome, runs)
    comparison._conclusion = with_absent_ranks(comparison._conclusion, runs)
    return comparison


def _views_by_rank(traces: tuple[Trace, Trace]) -> dict[int, tuple[Trace, Trace]]:
    ours, theirs = ({view._log.rank: view for view in trace._each_rank()} for trace in traces)
    if not ours.keys() & theirs.keys():
        raise OptionError("The traces have no rank in common. Compare trace.on_rank(n) of each.")
    return {rank: (view, theirs[rank]) for rank, view in ours.items() if rank in theirs}


def _shown(trace: Trace) -> Trace:
    return trace._view(trace._run.main_rank()) if trace._spans_ranks else trace


def _joined(
    traces: tuple[Trace, Trace], sides: tuple[Side, Side], rename: Rename | None
) -> tuple[Side, Side]:
    pairs = pair_calls(*sides, rename)
    calls, joined = (pairs.reference, pairs.candidate), list(sides)
    for own, trace in enumerate(traces):
        if trace._spans_ranks:
            log = sides[own].log
            partners = np.full(len(log.calls), NONE)
            partners[calls[own]] = calls[1 - own]
            whole = merged(log, trace._run.peers(log.rank), joined[1 - own].log, partners)
            joined[own] = _side_of(sides[own].label, Trace(whole))
    return joined[0], joined[1]
