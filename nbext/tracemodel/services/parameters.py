"""The table of a training loop's parameters in one iteration, served a page at a time."""

from __future__ import annotations

import math
from collections import Counter
from fnmatch import fnmatchcase

import numpy as np

from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.training import ParameterRow, UpdateRow
from tracemodel.log.wording import dotted
from tracemodel.measure.norms import WHOLE
from tracemodel.services.protocol import (
    Json,
    RequestError,
    json_figure,
    json_number,
    optimizer_name,
    page_slice,
)
from tracemodel.services.tensor_table import alphabetical

_MOST_UPDATES = 4
_TONES = ("bad", "odd", "plain")
_FIGURES = ("requires_grad", "in_optimizer", "norm", "grad_norm", "update_ratio")


class ParameterTable:
    """The parameters that match `text` in the iteration `step`, ordered by the column `sort`.

    A long run keeps them for only some iterations, and then the nearest of those stands in.
    """

    def __init__(
        self, log: Log, step: int, text: str = "", sort: str | None = None, descending: bool = False
    ) -> None:
        training, table = log.training, log.training.parameters
        iterations = table.column("iteration")
        if not len(iterations):
            raise RequestError("The trace has no figures of parameters.")
        self._log = log
        self._step = step = int(iterations[np.abs(iterations - step).argmin()])
        updates = np.flatnonzero(training.updates.column("iteration") == step)
        self._updates = [training.updates[row] for row in updates.tolist()]
        rows = (table[row] for row in np.flatnonzero(iterations == step).tolist())
        rows = (row for row in rows if matches(text, self._name(row)))
        self._rows = sorted(rows, key=lambda row: row.parameter)
        # An optimizer may rest in some iterations, a scaler skip one, and a warm-up start from 0.
        stepped = {row.optimizer for row in self._updates if not row.skipped and row.lr != 0}
        is_due = stepped >= set(range(len(training.optimizers)))
        # One that learns later on, as a factor of LoRA does after its first step, is not stuck.
        learns = (iterations > step) & (table.column("grad_norm")[: len(iterations)] > 0)
        learns &= table.column("update_ratio")[: len(iterations)] > 0
        learners = set(np.unique(table.column("parameter")[: len(iterations)][learns]).tolist())
        self._remarks = [
            _remark_on(row, bool(training.optimizers), is_due, row.parameter in learners)
            for row in self._rows
        ]
        keys = self._keys(sort)
        self._order = np.argsort(-keys if descending else keys, kind="stable")

    def page(self, page: int) -> Json:
        counts = Counter(remark for remark in self._remarks if remark[0])
        return {
            "total": len(self._rows),
            "rows": [self._row_json(at) for at in self._order[page_slice(page)].tolist()],
            "step": self._step,
            "updates": [self._update_json(row) for row in self._updates[:_MOST_UPDATES]],
            "remarks": [
                {"remark": remark, "tone": tone, "count": amount}
                for (remark, tone), amount in sorted(counts.items(), key=lambda item: item[0][1])
            ],
        }

    def _name(self, row: ParameterRow) -> str:
        name = self._log.training.names[row.parameter]
        return dotted(name.model, name.path) or "(unnamed)"

    def _keys(self, sort: str | None) -> Column:
        """Unsorted, what looks wrong comes first, and what is frozen last. NaN is an empty cell."""
        if sort is None or sort == "remark":
            pairs = zip(self._rows, self._remarks, strict=True)
            ranks = [2 * _TONES.index(tone) + (not row.requires_grad) for row, (_, tone) in pairs]
            return np.array(ranks, np.float64)
        if sort == "path":
            return alphabetical([self._name(row) for row in self._rows])
        if sort == "numel":
            names = self._log.training.names
            return np.array([names[row.parameter].numel for row in self._rows], np.float64)
        if sort not in _FIGURES:
            raise RequestError(f"The table has no column {sort!r}.")
        return np.array([getattr(row, sort) for row in self._rows], np.float64)

    def _row_json(self, position: int) -> Json:
        row, (remark, tone) = self._rows[position], self._remarks[position]
        numel = self._log.training.names[row.parameter].numel
        return {
            "parameter": row.parameter,
            "path": self._name(row),
            "numel": numel,
            "requires_grad": bool(row.requires_grad),
            "in_optimizer": bool(row.in_optimizer),
            "norm": json_figure(row.norm) if row.has_norm else None,
            "grad_norm": json_figure(row.grad_norm) if row.has_grad else None,
            "update_ratio": json_number(row.update_ratio),
            "estimated": numel > WHOLE,
            "remark": remark,
            "tone": tone,
        }

    def _update_json(self, row: UpdateRow) -> Json:
        return {
            "optimizer": optimizer_name(self._log, row.optimizer),
            "loss": json_figure(row.loss) if row.has_loss else None,
            "lr": json_number(row.lr),
            "grad_norm": json_figure(row.grad_norm) if row.has_grad else None,
            "skipped": bool(row.skipped),
        }


def _remark_on(
    row: ParameterRow, has_optimizer: bool, is_due: bool, learns_later: bool
) -> tuple[str, str]:
    """Returns (why it does not learn, if it does not; one of `_TONES`).

    `is_due` tells that every optimizer made a step in this iteration.
    """
    if row.has_norm and not math.isfinite(row.norm):
        return "NaN or Inf", "bad"
    if not row.requires_grad:
        return "frozen", "plain"
    tone = "odd" if is_due and not learns_later else "plain"
    if row.has_grad and not math.isfinite(row.grad_norm):
        return "NaN or Inf gradient", "bad" if is_due else "plain"
    if has_optimizer and not row.in_optimizer:
        # One that gets no gradient either may be a teacher's, or an average of others.
        is_stuck = row.has_grad and not (row.update_ratio > 0 or learns_later)
        return "no optimizer", "odd" if is_stuck else "plain"
    if not row.has_grad:
        # Where the weight could not be read, nor could a gradient.
        return ("no gradient", tone) if row.has_norm else ("not read", "plain")
    if row.grad_norm == 0:
        return "zero gradient", tone
    return ("no change", tone) if row.update_ratio == 0 else ("", "plain")


def matches(text: str, *names: str) -> bool:
    """As the filter of the tree: every word is in one of the names, or fits it as a glob."""
    return all(
        any(word in name or fnmatchcase(name, word) for name in map(str.lower, names))
        for word in text.lower().split()
    )
