"""Reads the autograd graph behind a loss, just before the backward pass frees it.

The graph shows how the loss was computed whichever way the user spelled it, with no function
patched: a second softmax, a broadcast, the targets. Callers turn function modes and dispatch off.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from tracemodel.capture import broadcasts, probabilities
from tracemodel.capture.loss_graph import NLL, Graph, saved_tensor
from tracemodel.log.loop import LossFact, ShiftedLabels
from tracemodel.measure import tensors
from tracemodel.measure.norms import elements_of

_LEAST_TOKENS = 8


def numbers_among(roots: Sequence[Any]) -> list[Tensor]:
    """The losses that are single numbers."""
    parts = [elements_of(root) for root in roots if isinstance(root, Tensor)]
    return [part for part in parts if part is not None and part.numel() == 1]


def facts_of(graph: Graph) -> list[LossFact]:
    facts = (*probabilities.facts_of(graph), *broadcasts.facts_of(graph), *_shifted_labels(graph))
    return [fact for fact in facts if fact is not None]


def _shifted_labels(graph: Graph) -> Iterator[ShiftedLabels]:
    losses = [saved_tensor(node, "target") for node in graph.tail_of(*NLL)]
    for call, inputs in graph.tokens if losses else ():
        for name, tokens in inputs.items():
            if name == "labels" or not tensors.can_read(tokens):
                continue
            # With a head for the next token too, the one after it is meant.
            if any(_is_ahead(targets, tokens, 1) for targets in losses):
                continue
            if all(_is_ahead(targets, tokens, 2) for targets in losses):
                given = (key for key in inputs if _is_ahead(inputs[key], tokens, 1))
                yield ShiftedLabels(name, next(given, ""), call)


def _is_ahead(targets: Tensor | None, tokens: Tensor, places: int) -> bool:
    """Whether the targets are the tokens so many places on, whichever axis is that of time."""
    if targets is None or targets.device != tokens.device or not tokens.numel():
        return False
    rows, columns = tokens.shape
    layouts = []
    if targets.numel() in (rows * columns, rows * (columns - 1)):
        layouts.append((targets.reshape(rows, targets.numel() // rows), tokens))
    if targets.numel() in (rows * columns, (rows - 1) * columns):
        layouts.append((targets.reshape(targets.numel() // columns, columns).T, tokens.T))
    return any(_is_shifted(*layout, places) for layout in layouts)


def _is_shifted(targets: Tensor, tokens: Tensor, places: int) -> bool:
    length = max(min(targets.shape[1], tokens.shape[1] - places), 0)
    targets, later = targets[:, :length], tokens[:, places : places + length]
    counts = targets >= 0
    is_equal = int(counts.sum()) >= _LEAST_TOKENS and bool((targets == later)[counts].all())
    return is_equal and not bool((targets == tokens[:, :length])[counts].all())
