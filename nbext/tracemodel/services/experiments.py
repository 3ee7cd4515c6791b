"""The widget's requests that patch a tensor and run the checks. `experiments.ts` types them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.forms import shorten
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.log.store import dtype_named
from tracemodel.log.wording import call_name, count, name_within, number, tensor_type
from tracemodel.measure.tensors import is_ordinary
from tracemodel.services import axes, protocol
from tracemodel.services.protocol import LONGEST_TEXT, Handler, Json, RequestError
from tracemodel.views.sequences import attention_around, holds_attention, shape_of

if TYPE_CHECKING:
    from tracemodel.api.call import TensorRecord
    from tracemodel.api.trace import Trace

_MOST_LISTED = 200
_HEADS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")
_HEAD_WIDTHS = ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "d_head")
_SPLITS = re.compile(r"(?:to_|w_?)?(?:[qkv]|query|key|value)(?:_proj|_lin)?")
_MERGES = re.compile(r"(?:to_|w_?)?(?:o|out|c)(?:_proj|_lin)?|proj|dense")
"""The layers within attention whose output, and whose input, has the heads side by side."""


class _Slicing(NamedTuple):
    """A way to cut a tensor into equal parts, of which one can be patched."""

    noun: str
    axis: int
    parts: int


class Experiments:
    def __init__(self, trace: Trace) -> None:
        self._trace, self._log = trace, trace._log
        self._patched: Trace | None = None
        """The latest patched run, until the user takes it or closes the panel."""

    def handlers(self) -> dict[str, Handler]:
        return {
            "check": self.check,
            "patchable": self.patchable,
            "patch": self.patch,
            "keepPatched": self.keep_patched,
            "dropPatched": self.drop_patched,
        }

    def check(self, names: list[str], call: int | None) -> Json:
        """At the step of `call`, or else at the last."""
        protocol.require_idle()
        tell = protocol.tell_progress.get()
        step = None if call is None else self._log.calls[call].step
        report = self._trace._check(names, step, tell)
        rows = [
            {
                "title": report._title(result),
                "status": result.status,
                "call": None if result.row == NONE else result.row,
                "lines": [shorten(line, LONGEST_TEXT) for line in result.sentences()],
            }
            for result in report._results
        ]
        return {"rows": rows}

    def patchable(self, call: int) -> Json:
        """The call's tensors, outputs first, each with its parts and the variables that fit it."""
        log, tensors = self._log, []
        variables = {
            name: item
            for name, item in list(protocol.namespace().items())
            if issubclass(type(item), Tensor) and not name.startswith("_") and is_ordinary(item)
        }
        slots = [*log.slots_of(call, Role.OUTPUT), *log.slots_of(call, Role.INPUT)]
        # An attention layer's own output has its heads mixed, so it also offers them apart.
        children = log.children_of(call).tolist() if attention_around(log, call) == call else []
        inner = (slot for child in children for slot in log.slots_of(child, Role.INPUT))
        slots[1:1] = [slot for slot in inner if _heads_side_by_side(self._trace, slot)]
        for slot in slots[:_MOST_LISTED]:
            row, signature = log.slots[slot], log.signature_of(log.slots[slot].value)
            fitting = [key for key, item in variables.items() if item.shape == signature.shape]
            name = log.names[row.name]
            if row.call != call:
                name = f"{name} of {name_within(log, row.call, call)}"
            elif row.role == Role.INPUT and not name.startswith("input"):
                name = f"input {name}"
            tensors.append(
                {
                    "slot": slot,
                    "label": f"{name} {tensor_type(signature, device=False)}",
                    "slicings": [slicing._asdict() for slicing in _slicings(self._trace, slot)],
                    "variables": fitting[-_MOST_LISTED:],
                }
            )
        return {"tensors": tensors}

    def patch(self, slot: int, slicing: int | None, index: int, variable: str | None) -> Json:
        """Zero the tensor or one part of it, or take that from a variable of the tensor's shape."""
        protocol.require_idle()
        log = self._log
        signature = log.signature_of(log.slots[slot].value)
        source = torch.zeros((), dtype=dtype_named(signature.dtype))
        if variable is not None:
            source = _tensor_named(variable, signature.shape).detach().to(source.dtype, copy=True)
        where: tuple[slice, ...] = ()
        if slicing is not None:
            noun, axis, parts = list(_slicings(self._trace, slot))[slicing]
            if not 0 <= index < parts:
                raise RequestError(f"There is no {noun} {index}: they go from 0 to {parts - 1:,}.")
            width = shape_of(log, slot)[axis] // parts
            where = (*[slice(None)] * axis, slice(index * width, (index + 1) * width))

        def change(tensor: Tensor) -> Tensor:
            tensor[where] = source.to(tensor.device).expand_as(tensor)[where]
            return tensor

        self._patched = None
        self._patched = self._trace.rerun({self._trace._record(slot): change})
        return _effect(self._trace, self._patched, slot)

    def keep_patched(self) -> Json:
        if self._patched is None:
            raise RequestError("That run was dropped. Run the patch again.")
        return {"variable": protocol.bind("patched", self._patched)}

    def drop_patched(self) -> Json:
        self._patched = None
        return {}


def _tensor_named(name: str, shape: object) -> Tensor:
    found = protocol.namespace().get(name)
    if not isinstance(found, Tensor) or found.shape != shape:
        raise RequestError(f"{name} is no longer a tensor of this shape.")
    return found


def _slicings(trace: Trace, slot: int) -> Iterator[_Slicing]:
    """Heads and channels where the layer says what they are, and then every other axis."""
    log, shape = trace._log, shape_of(trace._log, slot)
    hints = axes.hints_of(log, slot)
    names = dict(hints.names)
    if heads := _heads_side_by_side(trace, slot):
        yield _Slicing("head", len(shape) - 1, heads)
    if (
        not names
        and len(shape) in (2, 3)
        and "float" in log.signature_of(log.slots[slot].value).dtype
    ):
        names[len(shape) - 1] = "channel"
    for axis in sorted(range(len(shape)), key=lambda axis: axis not in names):
        if shape[axis] > 1:
            yield _Slicing(names.get(axis, f"slice of axis {axis}"), axis, shape[axis])


def _heads_side_by_side(trace: Trace, slot: int) -> int:
    """How many heads make up the tensor's last axis. 0 after the projection that mixes them."""
    log = trace._log
    row, shape = log.slots[slot], shape_of(log, slot)
    around = attention_around(log, row.call)
    attention = None if around == NONE else trace._module_of(around)
    if attention is None or len(shape) not in (2, 3) or holds_attention(log, slot):
        return 0
    if around == row.call:
        has_projection = any(_MERGES.fullmatch(name) for name, _ in attention.named_children())
        is_split = all(_SPLITS.fullmatch(n) or "drop" in n for n, _ in attention.named_children())
        has_heads = row.role == Role.OUTPUT and is_split and not has_projection
    else:
        pattern = _SPLITS if row.role == Role.OUTPUT else _MERGES
        has_heads = bool(pattern.fullmatch(log.site_of(row.call).path.rpartition(".")[2]))
    settings = {name: item for name, item in vars(attention).items() if type(item) is int}
    # With grouped queries, the keys and values have fewer heads of the same width.
    counts = [shape[-1] // settings[name] for name in _HEAD_WIDTHS if settings.get(name)]
    counts += [settings[name] for name in _HEADS if name in settings]
    heads = counts[0] if counts and has_heads else 0
    return heads if heads > 1 and shape[-1] % heads == 0 else 0


def _later_calls(log: Log, slot: int) -> list[int]:
    """The layers after the tensor, at its own depth and at each one further out, then the model."""
    call, later = log.slots[slot].call, []
    if log.slots[slot].role == Role.INPUT:
        later.append(call)
    for parent in log.ancestors_of(call):
        siblings = log.children_of(parent)
        later += [*siblings[siblings > call].tolist(), parent]
        call = parent
    return later or [call]


def _counterparts(original: Log, patched: Log, rows: list[int]) -> dict[int, int]:
    """The n-th call of a module in one run is the n-th in the other."""

    def keys(log: Log, calls: list[int]) -> dict[tuple[str, int], int]:
        found, counts = {}, dict[str, int]()
        for call in calls:
            name = call_name(log, call)
            counts[name] = counts.get(name, 0) + 1
            found[name, counts[name]] = call
        return found

    theirs = keys(patched, list(range(len(patched.calls))))
    return {call: theirs[key] for key, call in keys(original, rows).items() if key in theirs}


def _effect(original: Trace, patched: Trace, slot: int) -> Json:
    log, later = original._log, _later_calls(original._log, slot)
    step = original._live().rows_with(later[-1])
    twins, shown = _counterparts(log, patched._log, step), later[-_MOST_LISTED:]
    rows, sentence = [], ""
    for call in shown:
        twin = patched.calls[twins[call]] if call in twins else None
        change, note, detail = _change(original.calls[call].output, twin.output if twin else None)
        note = "not reached" if twin is None else "raised" if twin.error else note
        name = call_name(log, call)
        rows.append(
            {"call": call, "name": name, "change": protocol.json_number(change), "note": note}
        )
        sentence = f"The output of {name} {_in_words(change, note)}.{detail}"
    if patched.findings and not original.findings:
        sentence = f"With this patch: {patched.verdict}"
    return {
        "summary": shorten(sentence, LONGEST_TEXT),
        "rows": rows,
        "more": len(later) - len(shown),
    }


def _change(before: TensorRecord | None, after: TensorRecord | None) -> tuple[float, str, str]:
    """Returns (the relative change or NaN, a word in its place, a sentence about a result)."""
    from tracemodel.comparison.metrics import Tolerance, measure

    if before is None or after is None:
        return torch.nan, "no tensor", ""
    if before.shape != after.shape:
        return torch.nan, "another shape", ""
    if before._row.fingerprint and before._row.fingerprint == after._row.fingerprint:
        return 0.0, "", ""
    try:
        ours, theirs = before.materialize(), after.materialize()
    except TensorUnavailable:
        return torch.nan, "differs", ""
    if not (is_ordinary(ours) and ours.is_floating_point()):
        return torch.nan, "differs", ""
    if (after.nan or 0) > (before.nan or 0):
        return torch.nan, "NaN", ""
    found = measure(ours, theirs, Tolerance(0, 0), skip_fills=True)
    change = torch.inf if found.non_finite_mismatches else found.relative_error
    if not before._log.names[before._log.slots[before._slot].name].endswith("logits"):
        return change, "", ""
    flips = ours.argmax(-1) != theirs.argmax(-1)
    flipped = f"{int(flips.sum()):,} of {count(flips.numel(), 'top prediction')} changed"
    return change, "", f" {flipped if flips.any() else 'No top prediction changed'}."


def _in_words(change: float, note: str) -> str:
    if note:
        return "differs" if note == "differs" else f"cannot be compared ({note})"
    if change == torch.inf:
        return "changes, and was zero or is now infinite"
    return f"changes by {number(100 * change)}%" if change else "does not change"
