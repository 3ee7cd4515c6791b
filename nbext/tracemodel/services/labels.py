"""What the trace adds to a picture: the names of its axes, its tokens, and the top ones of logits.

Like the values, only the tokens that are in sight travel.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor

from tracemodel.capture.modules import running_shell
from tracemodel.findings.masks import looks_like_mask
from tracemodel.log.schema import NONE
from tracemodel.services import pictures
from tracemodel.services.axes import Hints, attention_names, hints_of
from tracemodel.services.elements import as_real
from tracemodel.services.pictures import Span, Window, matrix_of
from tracemodel.services.protocol import PAGE_ROWS, Binary, Derived, Json, Slot
from tracemodel.views.tokens import Labels, Tokens
from tracemodel.views.tree import Outline
from tracemodel.views.vocabulary import Vocabulary, tokenizers_in

_MOST_LABELS = 2048
_MOST_PREDICTIONS = 24
_TOP_TOKENS = 5
_PROMPT_TOKENS = 12


class Captions:
    """Draws the recorded tensors of one log, with what it knows about them."""

    def __init__(self, outline: Outline, tokenizers: Mapping[str, object]) -> None:
        """`tokenizers` are those that the trace has noted. With `None` under `""`, none is used."""
        self._log = outline.log
        self._has_overflow = any(cause.kind == "nonfinite" for cause in outline.causes)
        self._tokenizers = tokenizers

    @cached_property
    def tokens(self) -> Tokens:
        return Tokens(self._log, vocabularies_for(self._tokenizers))

    def overview(self, slot: Slot, tensor: Tensor) -> Json:
        labels = self._labels(slot, tensor)
        if isinstance(slot, Derived):
            names = attention_names(tensor.ndim) if slot.name is None else {}
            hints = Hints(in_attention=True, names=names)
        else:
            # As in the tree, -Inf is a mask in any run that has no finding about it.
            is_mask = not self._has_overflow or looks_like_mask(self._log, slot)
            hints = hints_of(self._log, slot)._replace(masks_infinity=is_mask)
        hints = hints._replace(names={**hints.names, **(labels.names if labels else {})})
        reply = pictures.overview(tensor, hints)
        return {**reply, "remark": reply["remark"] or ("" if labels else self.tokens.remark)}

    def tile(self, slot: Slot, window: Window, tensor: Tensor) -> Binary:
        return labelled(pictures.tile(tensor, window), self._labels(slot, tensor), tensor, window)

    def _labels(self, slot: Slot, tensor: Tensor) -> Labels | None:
        if isinstance(slot, int):
            return self.tokens.of_slot(slot)
        if slot.name is None:
            return self.tokens.of_attention(slot.call, tuple(tensor.shape))
        return self.tokens.of_cache(slot.call, slot.name, tuple(tensor.shape))

    def steps(self, page: int) -> Json:
        """What each step of a generation read: a token, or the end of a prompt.

        That is what the step before chose. The last one's choice is known from what was returned.
        """
        rows = []
        for step in range(page * PAGE_ROWS, (page + 1) * PAGE_ROWS):
            if (read := self.tokens.read_in(step)) is not None:
                vocabulary, ids = read
                texts = [vocabulary.text(token) or f"<{token}>" for token in ids[-_PROMPT_TOKENS:]]
                *before, last = self._log.last_ids.get(step) or [NONE]
                rows.append(
                    {
                        "step": step,
                        "text": "…" * (len(ids) > len(texts)) + "".join(texts),
                        "returned": vocabulary.text(last) if before == ids[-1:] else None,
                    }
                )
        return {"rows": rows}


def vocabularies_for(noted: Mapping[str, object]) -> list[Vocabulary]:
    """The tokenizer that a trace was given, or else those that the notebook had or has."""
    if "" in noted:
        return [] if noted[""] is None else [Vocabulary(noted[""])]
    shell, found = running_shell(), []
    for name, tokenizer in {**tokenizers_in(shell.user_ns if shell else {}), **noted}.items():
        # The user did not ask for this one, so one that is half built must not spoil the widget.
        with suppress(Exception):
            found.append(Vocabulary(tokenizer, name))
    return found


def labelled(cells: Binary, labels: Labels | None, tensor: Tensor, window: Window) -> Binary:
    """The reply with a window's cells, and now also with its tokens."""
    if labels is None:
        return cells
    found: Json = {
        "variable": labels.vocabulary.variable,
        "rows": _along(labels, window, window.rows),
        "columns": _along(labels, window, window.columns),
    }
    if window.grid is None and window.colour is None:
        matrix = matrix_of(tensor, window)
        if labels.holds_ids and matrix.numel() <= _MOST_LABELS:
            found["cells"] = [[*map(labels.vocabulary.text, row)] for row in matrix.tolist()]
        if labels.holds_logits and window.columns.axis == tensor.ndim - 1:
            found["predictions"] = _predictions(labels, tensor, window)
    return Binary({**cells.result, "tokens": found}, cells.buffers)


def _along(labels: Labels, window: Window, span: Span) -> list[str | None] | None:
    """`None` where one label would not hold for all that it stands beside, as across a batch."""
    if span.axis is None or span.axis not in labels.axes or span.stop - span.start > _MOST_LABELS:
        return None
    ids = labels.axes[span.axis]
    if any(ids.shape[axis] > 1 for axis in window.drawn if axis != span.axis):
        return None
    index = [
        slice(span.start, span.stop) if axis == span.axis else at % ids.shape[axis]
        for axis, at in enumerate(window.through)
    ]
    return [*map(labels.vocabulary.text, ids[tuple(index)].tolist())]


def _predictions(labels: Labels, tensor: Tensor, window: Window) -> list[Json]:
    """The top tokens of the last rows in sight, among the whole vocabulary."""
    rows = window.rows._replace(start=max(window.rows.start, window.rows.stop - _MOST_PREDICTIONS))
    columns = window.columns._replace(start=0, stop=tensor.shape[-1])
    scores = as_real(matrix_of(tensor, window._replace(rows=rows, columns=columns)))
    found = []
    for position, row in enumerate(scores, rows.start):
        # A model that ends in a softmax has returned the probabilities themselves.
        is_normalized = bool(row.min() >= 0) and abs(float(row.sum()) - 1) < 0.01
        shares = row if is_normalized else torch.softmax(row, 0)
        top = row.topk(min(_TOP_TOKENS, len(row))).indices.tolist()
        candidates = [
            {"id": token, "text": labels.vocabulary.text(token), "share": float(shares[token])}
            for token in top
            if shares[token] > 0
        ]
        found.append({"position": position, "top": candidates})
    return found
