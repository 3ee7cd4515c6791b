"""The requests about a comparison. `widgets/src/comparison/protocol.ts` types them.

The tree is the reference's, and calls are named by their ids in the reference.
"""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from tracemodel.comparison import conclusion, metrics
from tracemodel.comparison.rows import METRICS, Basis, Outcome, State, Status
from tracemodel.comparison.side import SIDE_NAMES, Side
from tracemodel.findings.model import Tone
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.forms import shorten
from tracemodel.log.index import Column
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import call_name, name_within, non_finite_counts, tensor_type
from tracemodel.services import charts, elements, pictures, protocol
from tracemodel.services.axes import Hints, hints_of
from tracemodel.services.labels import labelled, vocabularies_for
from tracemodel.services.pages import Request, TreeService
from tracemodel.services.protocol import (
    LONGEST_TEXT,
    Binary,
    Handler,
    Json,
    RequestError,
    call_json,
    json_number,
    page_slice,
)
from tracemodel.views.jumps import Jumps
from tracemodel.views.sequences import shape_of
from tracemodel.views.text import Heading, flagged, sentence_of
from tracemodel.views.tokens import Labels, Tokens
from tracemodel.views.tree import Fold, Outline, Row, Spans

if TYPE_CHECKING:
    from tracemodel.api.comparison import Comparison

_FEWEST_FOLDED = 2


class ComparisonService(TreeService):
    def __init__(self, comparison: Comparison) -> None:
        self._comparison = comparison
        self._outcome = outcome = comparison._outcome
        self._first = comparison._conclusion.first
        self._held: tuple[int, dict[str, Tensor]] | None = None
        """The row on display, and its tensors."""

        # By call of the reference. The appended cells are those that `NONE` picks.
        self._pairs = np.full(len(outcome.reference.sites), NONE)
        self._pairs[outcome.pairs.reference] = np.arange(len(outcome.pairs.reference))
        self._errors = np.append(outcome.errors, np.nan)[self._pairs]
        self._is_estimated = np.isin(self._pairs, _pairs_judged_by_summary(outcome.rows))
        statuses = np.append(outcome.statuses, Status.UNCOMPARED)[self._pairs]
        culprit = NONE if self._first is None else self._first.reference
        super().__init__(_AgreementOutline(outcome, statuses, culprit))

    def handlers(self) -> dict[str, Handler]:
        return {
            **super().handlers(),
            "errors": self.errors,
            "pair": self.pair,
            "metrics": self.metrics,
            "unpaired": self.unpaired,
            "sensitivity": self.sensitivity,
            "difference": self.difference,
            "differenceTile": self.difference_tile,
        }

    def static_heading(self) -> Heading:
        """The heading of the copy that shows without a kernel."""
        lines = conclusion.remarks(self._outcome, self._comparison._conclusion)
        remarks = [sentence_of(line) for line in lines]
        return Heading(flagged(self._comparison.verdict, self._tone()), remarks, "")

    def errors(self, step: int | None) -> Json:
        """The error of each pair's outputs, in the order of returning."""
        calls = self._outcome.pairs.reference
        calls = calls if step is None else calls[self.steps[calls] == step]
        calls = calls[np.argsort(self.index.exits[calls])]
        # No neighbour may stand for the first divergence, however much larger its error is.
        is_first = calls == self._opening_call()
        priorities = charts.priorities_of(np.minimum(self._errors[calls], 1e308), is_first)
        shown = calls[charts.downsampled(priorities)]
        return {"points": [self._point(call) for call in shown.tolist()]}

    def pair(self, call: int) -> Json:
        pair, outcome = self._pairs[call], self._outcome
        partner = NONE if pair == NONE else int(outcome.pairs.candidate[pair])
        return {
            **self._judgement(call),
            "reference": call_json(self.log, call),
            "candidate": None if partner == NONE else call_json(outcome.candidate.log, partner),
        }

    def metrics(self, call: int, page: int) -> Json:
        rows = self._outcome.rows
        own = np.flatnonzero(rows["pair"] == self._pairs[call])
        # Without `params=True` there is nothing to say of weights.
        is_weight = np.isin(rows["role"][own], (Role.PARAMETER, Role.BUFFER))
        own = own[~is_weight | (rows["state"][own] != State.UNKNOWN)]
        own = own[np.argsort(rows["role"][own], kind="stable")]
        shown = own[page_slice(page)].tolist()
        return {"total": len(own), "rows": [self._metrics_row(row) for row in shown]}

    def unpaired(self, page: int) -> Json:
        ours, theirs = self._unpaired
        total, rows = len(ours) + len(theirs), []
        for position in range(total)[page_slice(page)]:
            side = int(position >= len(ours))
            call = int(theirs[position - len(ours)] if side else ours[position])
            log = self._outcome.sides()[side][0].log
            rows.append({"side": SIDE_NAMES[side], **call_json(log, call)})
        return {"total": total, "rows": rows}

    def sensitivity(self, measure: bool) -> Json:
        """The layers by the harm that they do. Without `measure`, only if that is known already."""
        if measure:
            protocol.require_idle()
            self._comparison._rank_layers(None, protocol.progress)
        if not (layers := self._comparison._ranking):
            return {"step": None, "rows": []}
        rows = [
            {
                **call_json(self.log, layer.call),
                "output_effect": json_number(layer.output_effect),
                "added_error": json_number(layer.added_error),
                "problem": shorten(layer.problem, LONGEST_TEXT),
            }
            for layer in layers
        ]
        return {"step": int(self.steps[layers[0].call]), "rows": rows}

    def difference(self, row: int) -> Json:
        """Bind a row's two tensors to variables."""
        tensors, _, reply = self.open(row)
        name = protocol.tensor_name(self.log, int(self._outcome.rows["reference"][row]))
        for side, tensor in tensors.items():
            reply[side]["variable"] = protocol.bind(f"{name} {side}", tensor)
        return reply

    def open(self, row: int) -> tuple[dict[str, Tensor], dict[str, Tensor], Json]:
        """Returns (a row's two tensors; those that are drawn; their overviews).

        The overviews' `worst` is `None` if the two cannot be subtracted.
        """
        self._held = None
        tensors = self._tensors(row)
        shown = _with_difference(tensors)
        slot = int(self._outcome.rows["reference"][row])
        is_rearranged = tensors["reference"].shape != tensors["candidate"].shape
        hints = Hints() if is_rearranged else hints_of(self.log, slot)
        # -Inf is a mask only if neither run has a finding about such values.
        runs = self._comparison._reference, self._comparison._candidate
        kinds = {finding.kind for run in runs for finding in run._run.verdict().findings}
        hints = hints._replace(masks_infinity="nonfinite" not in kinds)
        reply = {side: pictures.overview(shown[side], hints) for side in tensors}
        self._held = row, shown
        return (
            tensors,
            shown,
            {
                **reply,
                "worst": _worst(shown["difference"]) if "difference" in shown else None,
                "rearranged": is_rearranged,
            },
        )

    def difference_tile(self, row: int, side: str, **given: Any) -> Binary:
        """The difference comes with the same elements of the reference and of the candidate."""
        held = self._held
        if held is None or held[0] != row:
            held = self._held = row, _with_difference(self._tensors(row))
        tensors, window = held[1], pictures.Window.parse(**given)
        if side == "difference":
            cells = pictures.difference_tile(**tensors, window=window)
            return labelled(cells, self._shared_labels(row, tensors[side]), tensors[side], window)
        return pictures.tile(tensors[side], window)

    @cached_property
    def _tokens(self) -> list[Tokens]:
        noted = self._comparison._candidate._tokenizers | self._comparison._reference._tokenizers
        vocabularies = vocabularies_for(noted)
        return [Tokens(side.log, vocabularies) for side, _ in self._outcome.sides()]

    def _shared_labels(self, row: int, shown: Tensor) -> Labels | None:
        """The tokens on the axes, if both runs read the same ones and nothing was rearranged."""
        ours, theirs = (
            tokens.of_slot(slot) if shape_of(side.log, slot) == shown.shape else None
            for tokens, (side, slot) in zip(self._tokens, self._slots(row), strict=True)
        )
        if ours is None or theirs is None or ours.vocabulary is not theirs.vocabulary:
            return None
        axes = {
            axis: ids
            for axis, ids in ours.axes.items()
            if axis in theirs.axes and np.array_equal(ids, theirs.axes[axis])
        }
        return Labels(ours.vocabulary, axes, {})

    def _heading(self) -> Json:
        first, call, findings = self._first, self._opening_call(), []
        if first is not None and call is not None:
            findings.append(protocol.finding_json(call, [first.headline, *first.details]))
        return {
            "verdict": shorten(self._comparison.verdict, LONGEST_TEXT),
            "tone": self._tone(),
            "findings": findings,
            "leads": True,
            "more": [],
            "unit": self.log.training.unit,
            "notices": [shorten(note, LONGEST_TEXT) for note in conclusion.notes(self._outcome)],
            "totals": conclusion.totals(self._outcome),
            "scope": {},
            "unpaired": sum(map(len, self._unpaired)),
            "hasSensitivity": self._has_sensitivity(),
        }

    def _has_sensitivity(self) -> bool:
        """Whether both models can run again, and some layer has an error to follow."""
        traces = self._comparison._reference, self._comparison._candidate
        is_live = all(trace._recording and trace._recording.snapshots for trace in traces)
        return is_live and self._outcome.candidate.row is None and bool((self._errors > 0).any())

    def _steps_by_call(self) -> Column:
        return self.log.iterations()[: len(self.outline)]

    def _tone(self) -> Tone:
        if self._first is not None:
            return "troubled"
        if self._comparison._conclusion.agrees:
            return "healthy"
        has_calls = any(len(side.log.calls) for side, _ in self._outcome.sides())
        return "partial" if has_calls else "neutral"

    def _opening_call(self) -> int | None:
        """The paired call whose tensors show the first divergence."""
        if self._first is None:
            return None
        outcome, culprit, blamed = self._outcome, self._outcome.culprit, self._first.reference
        if self._pairs[blamed] != NONE or culprit is None or culprit.row == NONE:
            return blamed
        # The blame fell on the code of a wrapper that only the reference has.
        return int(outcome.pairs.reference[outcome.rows["pair"][culprit.row]])

    def _first_requests(self, call: int, step: int) -> list[Request]:
        return [
            ("pair", {"call": call}),
            ("metrics", {"call": call, "page": 0}),
            ("errors", {"step": step}),
        ]

    def _describe_call(self, row: Row) -> Json:
        return {**self._judgement(row.call), "partner": self._other_name(row.call)}

    def _describe_fold(self, fold: Fold) -> Json:
        return {
            "error": json_number(float(np.fmax.reduce(self._errors[fold.members]))),
            "estimated": bool(self._is_estimated[fold.members].any()),
        }

    @cached_property
    def _unpaired(self) -> list[Column]:
        return self._outcome.unpaired()

    def _judgement(self, call: int) -> Json:
        pair, statuses = self._pairs[call], self._outcome.statuses
        return {
            "status": "unpaired" if pair == NONE else Status(statuses[pair]).name.lower(),
            "first": call == self.outline.culprit,
            "error": json_number(float(self._errors[call])),
            "estimated": bool(self._is_estimated[call]),
        }

    def _other_name(self, call: int) -> str:
        """The candidate's name for the call, or nothing if it is the same."""
        pair = self._pairs[call]
        if pair == NONE:
            return ""
        parent = self._outcome.pairs.parent[pair]
        ours, theirs = (
            name_within(side.log, int(calls[pair]), NONE if parent == NONE else int(calls[parent]))
            for side, calls in self._outcome.sides()
        )
        return "" if theirs == ours else theirs

    def _point(self, call: int) -> Json:
        judgement = self._judgement(call)
        error, basis = judgement["error"], " (by summaries)" if judgement["estimated"] else ""
        is_measured = isinstance(error, float)
        return {
            "call": call,
            "step": int(self.steps[call]),
            "name": call_name(self.log, call),
            "label": call_name(self.log, call) + basis,
            "height": error if is_measured else None,
            "std": None,
            "nonFinite": "" if is_measured else "differs in a way that has no relative error",
            "tone": "first" if call == self._opening_call() else judgement["status"],
        }

    def _metrics_row(self, row: int) -> Json:
        cells = self._outcome.rows[row]
        return {
            "row": row,
            "role": Role(cells["role"]).name.lower(),
            "state": State(cells["state"]).name.lower(),
            "basis": Basis(cells["basis"]).name.lower(),
            "reason": self._outcome.reason(row),
            **{name: json_number(float(cells[name])) for name in METRICS},
            **{side.label: _tensor_json(side, slot) for side, slot in self._slots(row)},
        }

    def _tensors(self, row: int) -> dict[str, Tensor]:
        return {side.label: _fetch(side, slot) for side, slot in self._slots(row)}

    def _slots(self, row: int) -> list[tuple[Side, int]]:
        cells = self._outcome.rows[row]
        return [(side, int(cells[side.label])) for side, _ in self._outcome.sides()]


class _AgreementOutline(Outline):
    """Folds each stretch of siblings in which everything agrees, whether or not they repeat."""

    def __init__(self, outcome: Outcome, statuses: Column, culprit: int) -> None:
        super().__init__(outcome.reference.log)
        self.culprit = culprit
        is_notable = (statuses > Status.AGREES) | (np.arange(len(statuses)) == culprit)
        holds_notable = outcome.reference.index.holds_any(np.flatnonzero(is_notable))
        self._agrees = (statuses == Status.AGREES) & ~holds_notable

    def _spans(self, siblings: Column) -> Spans:
        agrees = self._agrees[siblings]
        # Where all agree, one fold would only hide what the user has just opened.
        if agrees.all():
            return super()._spans(siblings)
        jumps = self._folder.jumps(siblings) if (agrees[1:] & agrees[:-1]).any() else Jumps()
        agrees[siblings.searchsorted(jumps.calls)] = False
        continues = agrees & np.append(False, agrees[:-1])
        bounds = np.append(np.flatnonzero(~continues), len(agrees))
        return Spans(bounds, np.diff(bounds) >= _FEWEST_FOLDED, jumps)


def _pairs_judged_by_summary(rows: Column) -> Column:
    is_output = (rows["role"] == Role.OUTPUT) & (rows["state"] != State.UNKNOWN)
    pairs: Column = rows["pair"][is_output & (rows["basis"] == Basis.SUMMARY)]
    return pairs


def _tensor_json(side: Side, slot: int) -> Json | None:
    if slot == NONE:
        return None
    value = int(side.values[slot])
    return {
        "name": side.name(slot),
        "type": tensor_type(side.signature(slot), device=False),
        "nonFinite": non_finite_counts(side.log, value),
        "kept": side.is_kept(slot),
    }


def _fetch(side: Side, slot: int) -> Tensor:
    if slot == NONE:
        raise RequestError(f"The {side.label} has no such gradient.")
    if not side.is_kept(slot):
        protocol.require_idle()
    try:
        return metrics.plain(side.fetch(slot))
    except TensorUnavailable as reason:
        raise RequestError(f"The {side.label}'s tensor is unavailable. {reason}") from None


def _with_difference(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Copies of the two tensors, lined up so that they differ least, and their difference."""
    # The user gets the tensors themselves, and may change them.
    shown = {side: tensor.clone() for side, tensor in tensors.items()}
    ways = metrics.arrangements(*shown.values()) if shown["reference"].numel() else ()
    subtracted = ((*both, _subtract(*both)) for both in ways)
    best = min(subtracted, key=lambda way: _finite_norm(way[2]), default=None)
    return shown if best is None else dict(zip((*shown, "difference"), best, strict=True))


def _subtract(reference: Tensor, candidate: Tensor) -> Tensor:
    ours, theirs = elements.widened(reference), elements.widened(candidate)
    # Inf minus Inf is NaN, which would mark a place where the two agree.
    is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    return (theirs - ours).masked_fill_(is_same, 0)


def _finite_norm(tensor: Tensor) -> float:
    return float(torch.linalg.vector_norm(elements.as_real(tensor).nan_to_num(0, 0, 0)))


def _worst(difference: Tensor) -> list[int]:
    """The index of a NaN, or else of the largest magnitude."""
    return elements.index_of(difference, int(elements.as_real(difference).abs().argmax()))
