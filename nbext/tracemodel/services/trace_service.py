"""The requests about one trace, or one rank of a run. `widgets/src/protocol.ts` types them."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from tracemodel.log import forms
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.forms import shorten
from tracemodel.log.index import Column
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.log.wording import (
    module_name,
    non_finite_counts,
    rank_names,
    tensor_type,
    value_line,
)
from tracemodel.measure.tensors import signature_of
from tracemodel.services import causes, charts, curves, pictures, protocol
from tracemodel.services.experiments import Experiments
from tracemodel.services.inspection import Inspections
from tracemodel.services.labels import Captions
from tracemodel.services.pages import Request, TreeService
from tracemodel.services.parameters import ParameterTable
from tracemodel.services.protocol import (
    LONGEST_TEXT,
    Binary,
    Derived,
    Download,
    Handler,
    Json,
    RequestError,
    Slot,
    as_slot,
    json_number,
    page_slice,
    require_idle,
)
from tracemodel.services.tensor_table import TensorTable, tensor_row
from tracemodel.views import text
from tracemodel.views.tree import Fold, Outline, Row, causes_in

if TYPE_CHECKING:
    import pandas as pd

    from tracemodel.api.trace import Trace
    from tracemodel.ranks.tensors import CallAcross

_MOST_ARGUMENTS = 100
_MOST_BARS = 20
_LONGEST_PROGRAM = 4_000_000
_CLOSED = "Note: The trace was closed, so only the summaries of its tensors are left."
_NO_OUTPUT = {"output": "", "summary": "", "std": None, "single": None, "counts": "", "worst": None}
_ATTRIBUTES = {Role.INPUT: "inputs", Role.OUTPUT: "outputs"}
_OUTPUT_HISTORY = re.compile(r"_+|_\d+")


class TraceService(TreeService):
    def __init__(self, whole: Trace, rank: int, variable: str = "traced") -> None:
        """`variable` is bound to the trace if code must name it and nothing else holds it."""
        self._whole, self._run = whole, whole._run
        self._trace = trace = whole._view(rank)
        """Only the calls of `rank`. In a single process, it is the whole."""
        self._variable = variable
        self._inspections = Inspections(trace)
        self._viewer = pictures.Viewer(partial(_fetch, trace, self._inspections))
        self._experiments = Experiments(trace)
        self._latest_across: tuple[int, CallAcross] | None = None
        super().__init__(self._outline())
        self._captions = Captions(self.outline, whole._tokenizers)

    def handlers(self) -> dict[str, Handler]:
        self._refresh()
        return {
            **super().handlers(),
            **self._experiments.handlers(),
            "call": self.call,
            "stack": self.stack,
            "program": self.program,
            "tensors": self.tensors,
            "magnitudes": self.magnitudes,
            "gradients": self.gradients,
            "updates": partial(curves.updates, self.log),
            "history": self.history,
            "parameters": self.parameters,
            "parameter": partial(curves.parameter_history, self.log),
            "cache": self._inspections.cache,
            "costs": self._inspections.costs,
            "dataframe": self.dataframe,
            "csv": self.csv,
            "folder": _free_folder,
            "save": partial(_save, self._whole),
            "materialize": self.materialize,
            "tile": self.tile,
            "stepTokens": self._captions.steps,
            "safetensors": self.safetensors,
            "across": self.across,
            "shares": self.shares,
        }

    def first_screen(self, prune: bool) -> Json:
        self._refresh()
        # The notebook may have got its tokenizer since the trace was last shown.
        self._captions = Captions(self.outline, self._whole._tokenizers)
        return super().first_screen(prune)

    def call(self, call: int) -> Json:
        row, site = self.log.calls[call], self.log.site_of(call)
        flags, error = CallFlag(row.flags), self._trace.calls[call].error
        # Not `Call.arguments`, which shows free text: a notebook may save its widgets.
        given = {} if row.input_form == NONE else forms.arguments(self.log.forms[row.input_form])
        return {
            **protocol.call_json(self.log, call),
            "kind": site.kind,
            "qualifiedName": site.qualified_name,
            "training": CallFlag.TRAINING in flags,
            "opaque": CallFlag.OPAQUE in flags,
            "inferred": CallFlag.INFERRED in flags,
            "error": error and shorten(error, LONGEST_TEXT),
            "arguments": _pairs(given),
            "settings": _pairs(site.attributes),
            **self._inspections.offers(call),
        }

    def stack(self, call: int) -> Json:
        frames = self._trace.calls[call].stack
        return {"frames": [protocol.frame_json(self.log, frame) for frame in frames]}

    def program(self, call: int) -> Json:
        require_idle()
        source = self._trace.calls[call].program().source
        if len(source) > _LONGEST_PROGRAM:
            raise RequestError(
                f"The program is too long to show. It is in .calls[{call}].program().source."
            )
        return {"source": source}

    def tensors(self, listing: Json, page: int) -> Json:
        return TensorTable(self.log, **listing).page(page)

    def magnitudes(self, step: int | None) -> Json:
        is_shown = slice(None) if step is None else self.steps == step
        return {"points": charts.magnitudes(self.outline, is_shown)}

    def gradients(self, step: int | None) -> Json:
        """By depth within `step`, or across the steps."""
        if step is None:
            return {"points": charts.gradients_by_step(self.log, self.steps)}
        return {"points": charts.gradients_by_depth(self.log, self.steps == step)}

    def history(self, call: int, tensor: Json | None) -> Json:
        """Of the call's tensor with this `role` and `name`, or else of its first output."""
        rows = [tensor_row(self.log, slot) for slot in self.log.slots_of(call)]
        named = [row for row in rows if {"role": row["role"], "name": row["name"]} == tensor]
        outputs = [row for row in rows if row["role"] == "output"]
        if (row := next(iter([*named, *outputs, *rows]), None)) is None:
            return {"tensor": None}
        found = curves.tensor_history(self.outline, self.steps, row["slot"])
        return {"tensor": {key: row[key] for key in ("slot", "role", "name")}, **found}

    def parameters(self, listing: Json, page: int) -> Json:
        return ParameterTable(self.log, **listing).page(page)

    def dataframe(self, listing: Json | None) -> Json:
        name, frame = self._frame(listing)
        if (variable := protocol.bind(f"{name}_df", frame)) is None:
            raise protocol.RequestError(
                "A widget cannot make a variable here. Call the trace's to_dataframe() in a cell."
            )
        return {"variable": variable, "rows": len(frame)}

    def csv(self, listing: Json | None) -> Download:
        name, frame = self._frame(listing)
        return Download(f"{name}.csv", protocol.csv_pieces(frame))

    def open(self, slot: Slot) -> tuple[Tensor, Json]:
        """Returns (the tensor, for the caller to keep; its overview). It is now on display."""
        tensor = self._viewer.open(slot)
        return tensor, self._viewer.read(slot, partial(self._captions.overview, slot))

    def materialize(self, slot: int | Sequence[Any]) -> Json:
        """Bind the tensor to a variable. The reply has its picture, and code that gets it."""
        tensor, overview = self.open(slot := as_slot(slot))
        variable = protocol.bind(protocol.tensor_name(self.log, slot), tensor)
        return {**overview, "slot": slot, "variable": variable, "code": self._code(slot)}

    def tile(self, slot: int | Sequence[Any], **window: Any) -> Binary:
        draw = partial(self._captions.tile, as_slot(slot), pictures.Window.parse(**window))
        return self._viewer.read(as_slot(slot), draw)

    def safetensors(self, slot: int | Sequence[Any]) -> Download:
        name = protocol.identifier(protocol.tensor_name(self.log, slot := as_slot(slot)))
        if isinstance(slot, Derived):
            layout = self._viewer.read(slot, signature_of).layout
        else:
            layout = self.log.signature_of(self.log.slots[slot].value).layout
        pieces = self._viewer.read(slot, partial(protocol.safetensors_pieces, name, layout=layout))
        return Download(f"{name}.safetensors", pieces)

    # Of a run of several ranks. Only `across` and `shares` open the other ranks.

    def screen_like(self, view: Json, selected: int | None, origin: int) -> Json:
        """The screen with the same rows open and the same call selected as on rank `origin`."""
        log = self._run.log(origin)
        counterpart = self._run.counterparts(origin, self.log.rank).call

        def counterparts(calls: list[int]) -> list[int]:
            return [found for call in calls if (found := counterpart(call)) != NONE]

        nearest = []
        if selected is not None and selected < len(log.calls):
            nearest = counterparts([selected, *log.ancestors_of(selected)])
        if not nearest:
            return self.first_screen(view["prune"])
        lists = {name: counterparts(view[name]) for name in ("open", "unfolded")}
        view = {**view, **lists, "step": int(self.steps[nearest[0]])}
        return self._screen_at(self.reveal(view, nearest[0]))

    def across(self, call: int, page: int) -> Json:
        """How each of the call's tensors is spread over the ranks."""
        found = self._across(call)
        absent = [rank for rank in self._run.ranks if rank not in found.calls]
        numbered = list(enumerate(found.tensors))
        numbered.sort(key=lambda entry: (not entry[1].disagreeing, entry[1].role))
        rows = [
            {
                "tensor": number,
                "role": tensor.role.name.lower(),
                "name": tensor.name,
                "spread": tensor.spread,
                "disagreeing": rank_names(tensor.disagreeing) if tensor.disagreeing else "",
            }
            for number, tensor in numbered[page_slice(page)]
        ]
        return {
            "total": len(numbered),
            "rows": rows,
            "absent": rank_names(absent) if absent else "",
        }

    def shares(self, call: int, tensor: int, page: int) -> Json:
        """What each rank has of one of those tensors, the ranks that disagree first."""
        spread = self._across(call).tensors[tensor]
        odd = set(spread.disagreeing)
        ranks = sorted(spread.slots, key=lambda rank: (rank not in odd, rank))
        rows = [
            tensor_row(self._run.log(rank), spread.slots[rank])
            | {"rank": rank, "disagrees": rank in odd}
            for rank in ranks[page_slice(page)]
        ]
        return {"total": len(ranks), "rows": rows}

    def _across(self, call: int) -> CallAcross:
        from tracemodel.ranks.tensors import across

        latest = self._latest_across
        if latest is None or latest[0] != call:
            latest = self._latest_across = (
                call,
                across(self.log, call, self._run.peers(self.log.rank)),
            )
        return latest[1]

    # The first screen, and the rows of the tree

    def _refresh(self) -> None:
        """A trace can be shown while it is still running."""
        if self.index is not self.log.index:
            self._show(self._outline())
            self._captions = Captions(self.outline, self._whole._tokenizers)

    def _outline(self) -> Outline:
        return Outline(self._trace._log, causes_in(self._trace._log, self._run.verdict()))

    def _steps_by_call(self) -> Column:
        return self.log.iterations()[: len(self.outline)]

    def _last_update(self) -> int:
        return int(self.log.training.updates.column("iteration").max(initial=NONE))

    def _heading(self) -> Json:
        log, run, recording = self.log, self._run, self._trace._recording
        verdict, is_ranked = run.verdict(), self._whole._spans_ranks
        notes = text.notes(verdict, self._whole.notices)
        return {
            "verdict": shorten(verdict.sentence, LONGEST_TEXT),
            "tone": verdict.tone,
            **causes.listing(run, log, is_ranked),
            "marks": causes.marks(log, self.outline.causes),
            "unit": log.training.unit,
            "hasCurves": self._last_update() > 0,
            "hasParameters": bool(len(log.training.parameters)),
            "notices": [*notes, *([_CLOSED] if log.store.closed else [])],
            "totals": text.totals(log),
            "scope": {"rank": log.rank} if is_ranked else {},
            "ranks": {"saved": run.ranks, "worldSize": run.world_size} if is_ranked else None,
            "generates": self._captions.tokens.generates,
            "hasGradients": bool(len(self.index.gradients)),
            "hasOperators": any(site.kind == "op" for site in log.sites),
            "replays": recording is not None and recording.keep != "none" and not log.store.closed,
        }

    def _opening_call(self) -> int | None:
        ending = self.log.failures.get(NONE)
        blamed = (self.outline.culprit, NONE if ending is None else ending.origin)
        return next((call for call in blamed if call != NONE), None)

    def _first_requests(self, call: int, step: int) -> list[Request]:
        listing = {"call": call, "text": "", "sort": None, "descending": False}
        requests: list[Request] = [
            ("call", {"call": call}),
            ("tensors", {"listing": listing, "page": 0}),
        ]
        if self._captions.tokens.generates:
            requests.append(("stepTokens", {"page": step // protocol.PAGE_ROWS}))
        if self._last_update() > 0:
            requests.append(("updates", {"span": None}))
        else:
            gradient_steps = (step, None) if len(self.index.gradients) else ()
            requests.append(("magnitudes", {"step": step}))
            requests += (("gradients", {"step": step}) for step in gradient_steps)
        if len(self.recorded_steps) > 1 or self._last_update() > 0:
            requests.append(("history", {"call": call, "tensor": None}))
        return requests

    def _describe_call(self, row: Row) -> Json:
        return {
            **self._describe_output(row.output),
            "nonFinite": row.non_finite,
            "weights": "" if self._repeats_root(row.call) else row.weights,
            "culprit": row.culprit,
            "holdsCulprit": row.holds_culprit,
            "warning": row.warning and causes.hint(row.warning),
            "holdsWarning": row.holds_warning,
            "mode": row.mode,
            "ordinal": self._ordinal(row.call),
            "ending": row.ending,
            "opaque": row.opaque,
        }

    def _repeats_root(self, call: int) -> bool:
        """Whether the same model has a row further up in this iteration."""
        if not self.log.training.starts or self.log.calls[call].parent != NONE:
            return False
        siblings, sites = self._siblings(call), self.index.calls["site"]
        return bool(sites[call] in sites[siblings[siblings < call]])

    def _ordinal(self, call: int) -> str:
        """`2 of 4` for a micro-batch or a batch of validation."""
        if not self.log.training.starts or self.log.calls[call].parent != NONE:
            return ""
        alike = self._alike(self._siblings(call), call)
        is_one = len(alike) == 1 or self.index.is_op[call]
        return "" if is_one else f"{int(alike.searchsorted(call)) + 1:,} of {len(alike):,}"

    def _describe_output(self, value: int) -> Json:
        if value == NONE:
            return _NO_OUTPUT
        summary, signature = self.log.values[value], self.log.signature_of(value)
        # The summary of a complex number is not its value.
        is_single = signature.numel == 1 and "complex" not in signature.dtype
        infinity = "-Inf" if summary.inf == summary.negative_inf else "Inf"
        return {
            "output": tensor_type(signature, device=False),
            "summary": value_line(self.log, value),
            "std": json_number(summary.std),
            "single": json_number(summary.max) if is_single else None,
            "counts": non_finite_counts(self.log, value),
            "worst": "NaN" if summary.nan > 0 else infinity if summary.inf > 0 else None,
        }

    def _describe_fold(self, fold: Fold) -> Json:
        magnitudes = self.outline.magnitudes(fold.members)
        starts = charts.even_starts(len(magnitudes), _MOST_BARS)
        heights = np.fmax.reduceat(magnitudes, starts).tolist()
        flags = np.logical_or.reduceat(self.outline.non_finite[fold.members], starts).tolist()
        bars = zip(heights, flags, strict=True)
        strip = [{"height": json_number(height), "nonFinite": flag} for height, flag in bars]
        return {"nonFinite": fold.non_finite, "strip": strip}

    def _frame(self, listing: Json | None) -> tuple[str, pd.DataFrame]:
        """Returns (a name, the tensors or costs of `listing`, or without one the parameters)."""
        from tracemodel.views.tables import parameter_table, tensor_table

        if listing is None:
            return "parameters", parameter_table(self.log)
        if "round" in listing:
            return "cost", self._inspections.cost_frame(listing)
        return "trace", tensor_table(self.log, TensorTable(self.log, **listing).slots())

    def _code(self, slot: Slot) -> str | None:
        within: str | None
        if isinstance(slot, Derived):
            call, is_sharded, within = slot.call, False, slot.code
        else:
            row, within = self.log.slots[slot], _tensor_code(self._trace, slot)
            call, is_sharded = row.call, self.log.signature_of(row.value).sharding is not None
        name = within and _variable_of(self._whole, self._variable)
        return name and f"{name}{self._call_code(call, is_sharded)}{within}"

    def _call_code(self, call: int, is_sharded: bool) -> str:
        rank = self.log.rank
        if not self._whole._spans_ranks:
            return _subscript(self._trace, call)
        # `on_rank` is plainer, but it gives a shard where the widget shows the whole.
        if not is_sharded:
            return f".on_rank({rank}){_subscript(self._trace, call)}"
        earlier = sum(calls for other, calls in self._run.call_counts().items() if other < rank)
        return f".calls[{earlier + call}]"


def _pairs(texts: dict[str, str]) -> list[tuple[str, str]]:
    pairs = [(name, shorten(text, 200)) for name, text in texts.items()]
    rest = len(pairs) - _MOST_ARGUMENTS
    return pairs if rest <= 0 else [*pairs[:_MOST_ARGUMENTS], ("…", f"{rest:,} more")]


def _fetch(trace: Trace, inspections: Inspections, slot: Slot) -> Tensor:
    """The slot's tensor. Only one that has to be recomputed waits for a running cell."""
    if isinstance(slot, Derived):
        return inspections.fetch(slot)
    if trace._recording is not None:
        with suppress(TensorUnavailable):
            return trace._log.materialize(trace._log.slots[slot].value)
        require_idle()
    return trace._materialize(slot)


def _free_folder() -> Json:
    """A name that nothing in the kernel's working directory has."""
    folder = next(name for name in protocol.numbered("trace", "-") if not os.path.lexists(name))
    return {"folder": folder, "within": str(Path.cwd())}


def _save(trace: Trace, folder: str, replace: bool) -> Json:
    """An earlier trace in `folder` stays, unless the user has agreed to `replace` it."""
    from tracemodel.formats import files, native

    path = files.as_path(folder).absolute()
    if not replace and path.is_dir() and native.recognizes(path):
        return {"path": str(path), "saved": False}
    return {"path": str(trace.save(path, "tracemodel")), "saved": True}


# The code that gets a tensor, in three parts: `run`, `['mlp']`, `.outputs['output'].materialize()`


def _variable_of(trace: Trace, wanted: str) -> str | None:
    """A variable that holds the trace; a new one if a later cell has taken its name."""
    names = [
        name
        for name, value in list(protocol.namespace().items())
        if value is trace and name.isidentifier() and not _OUTPUT_HISTORY.fullmatch(name)
    ]
    if not names:
        return protocol.bind(wanted, trace)
    return min(names, key=lambda name: name.startswith("_"))


def _subscript(trace: Trace, call: int) -> str:
    """The code that gets the call from its trace."""
    log = trace._log
    site = log.site_of(call)
    position = int(log.calls_at(log.calls[call].site).searchsorted(call))
    for path in (site.path, module_name(site)) if site.kind == "module" else ():
        with suppress(LookupError):
            if trace[path, position].id == call:
                return f"[{path!r}, {position}]" if position else f"[{path!r}]"
    return f".calls[{call}]"


def _tensor_code(trace: Trace, slot: int) -> str | None:
    """The code that gets the tensor from its call, or `None` if only the widget can reach it."""
    log = trace._log
    row = log.slots[slot]
    is_gradient = row.role == Role.GRAD
    target = log.slots[row.grad_of] if is_gradient else row
    attribute, name = _ATTRIBUTES.get(Role(target.role), "parameters"), log.names[target.name]
    record = getattr(trace.calls[target.call], attribute).get(name)
    if record is not None and is_gradient:
        record = record.grad
    # `.grad` is the last backward pass's gradient, and this may be an earlier one's.
    if record is None or record._slot != slot:
        return None
    return f".{attribute}[{name!r}]{'.grad' if is_gradient else ''}.materialize()"
