"""What a log keeps of a training loop: where its iterations begin, its updates, its warnings."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Set
from copy import copy
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tracemodel.log.loop import Reading, Update, Weight
from tracemodel.log.schema import NONE, FindingRow
from tracemodel.log.table import Table


class UpdateRow(NamedTuple):
    """One step of one optimizer. What is unknown is NaN."""

    iteration: int
    optimizer: int
    """A number in `Training.optimizers`, or `NONE` if the weights were changed by hand."""
    loss: float
    lr: float
    grad_norm: float
    update_ratio: float
    scale: float
    """The factor by which a `GradScaler` multiplied the loss."""
    skipped: int
    has_loss: int
    has_grad: int
    """These two tell a figure that is NaN from one that is unknown."""


class ParameterRow(NamedTuple):
    """One parameter in one iteration. What is unknown, as a missing gradient, is NaN."""

    parameter: int
    """A number in `Training.names`."""
    iteration: int
    requires_grad: int
    in_optimizer: int
    norm: float
    grad_norm: float
    update_ratio: float
    has_norm: int
    has_grad: int
    """These two tell a figure that is NaN from one that is unknown."""


def is_sampled(iteration: int, parameters: int) -> bool:
    """Whether a thinned table has this iteration. On average it gains one row with each."""
    return iteration % (1 << (parameters - 1).bit_length()) == 0


class ParameterName(NamedTuple):
    model: str
    """Empty for a tensor that belongs to no module. Its `path` is then its variable."""
    path: str
    numel: int


@dataclass(frozen=True, eq=False)
class WarningRow(FindingRow[None]):
    """A fault that raised nothing. Its `call` is `NONE` only if no call was recorded."""

    iteration: int = 0
    """Where it first shows."""


class Training:
    """Its tables stay empty in a run that updates no weights."""

    def __init__(self) -> None:
        self.starts = array("i")
        """For each iteration, how many calls had been recorded before it. Empty until an
        optimizer steps. While the loop runs, the last one may yet be taken back."""
        self.optimizers: list[str] = []
        self.names: list[ParameterName] = []
        self.updates = Table(UpdateRow, "iidddddBBB")
        self.parameters = Table(ParameterRow, "iiBBdddBB")
        self.warnings: list[WarningRow] = []
        """The likeliest cause first. The list is replaced, never changed, when there is news."""

    def __copy__(self) -> Training:
        twin = Training()
        twin.updates, twin.parameters = self.updates.copy(), self.parameters.copy()
        for name in vars(self).keys() - {"updates", "parameters"}:
            setattr(twin, name, copy(getattr(self, name)))
        return twin

    @property
    def unit(self) -> str:
        """What messages call one turn of the user's loop."""
        return "iteration" if self.starts else "step"


class TableWriter:
    """Writes the rows of a `Training` from the facts of the loop."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._numbers: dict[tuple[object, str], int] = {}
        self._weights: dict[int, Weight] = {}
        """By number. `thin` lets go of those that are gone."""
        self._final_rows = 0
        """How many rows of parameters `thin` is done with."""
        self._in_final_rows: set[int] = set()
        self._free_numbers: list[int] = []

    def add_update(self, iteration: int, update: Update) -> None:
        names, number = self._training.optimizers, NONE
        if update.optimizer is not None:
            if update.optimizer.name not in names:
                names.append(update.optimizer.name)
            number = names.index(update.optimizer.name)
        rate = update.rates[0] if update.rates else math.nan
        figures = update.loss, rate, update.grad_norm, update.update_ratio, update.scale
        flags = update.skipped, update.has_loss, update.has_grad
        self._training.updates.append(iteration, number, *figures, *flags)

    def move_last_update(self, iteration: int) -> None:
        self._training.updates.set(len(self._training.updates) - 1, "iteration", iteration)

    def begin_parameters(
        self, iteration: int, readings: dict[Weight, Reading], updates: list[Update]
    ) -> Callable[[], None]:
        """Notes who holds the weights now. The result adds the rows, once they are all read."""
        stepped = [update.optimizer for update in updates]
        numbers = list(map(self._number_of, readings))
        holders = (weight.optimizer for weight in readings)
        are_held = [
            holder is not None and (holder in stepped or holder.reference() is not None)
            for holder in holders
        ]

        def add() -> None:
            for number, is_held, reading in zip(numbers, are_held, readings.values(), strict=True):
                ratio = ratio_of(reading.change, reading.norm)
                cells = reading.requires_grad, is_held, reading.norm, reading.grad_norm, ratio
                row = number, iteration, *cells, reading.has_norm, reading.has_grad
                self._training.parameters.new_rows.append(row)
            self._training.parameters.pack()

        return add

    def rename(self) -> None:
        for number, weight in self._weights.items():
            self._training.names[number] = _name_of(weight)

    def thin(self, wanted: Set[int], current: int, recent: int) -> None:
        """Of the parameters, keep the `wanted` iterations, the most `recent`, and a sample."""
        table, start = self._training.parameters, self._final_rows
        if not len(rows := table.rows(start)):
            return
        iterations, stays = rows["iteration"].tolist(), list[bool]()
        for iteration, group in groupby(iterations):
            count = len(list(group))
            stays += [iteration in wanted or is_sampled(iteration, count)] * count
        is_recent = rows["iteration"] > max(iterations[-1], current) - recent
        keep = np.array(stays) | is_recent
        final = int(np.count_nonzero(keep[: np.append(is_recent, True).argmax()]))
        table.replace_from(start, rows[keep])
        numbers = rows["parameter"][keep].tolist()
        self._in_final_rows.update(numbers[:final])
        self._final_rows = start + final
        self._forget_gone(but=set(numbers[final:]))

    def _forget_gone(self, but: set[int]) -> None:
        """The weights of a model that is made anew take the numbers that no row has any more."""
        for key, number in list(self._numbers.items()):
            layer = self._weights[number].layer
            if layer is not None and layer.reference() is None and number not in but:
                del self._numbers[key], self._weights[number]
                if number not in self._in_final_rows:
                    self._free_numbers.append(number)
                self._in_final_rows.discard(number)

    def clear(self) -> None:
        """Changes by hand were counted in steps, which an optimizer's iterations replace."""
        fresh = Training()
        self._training.updates, self._training.parameters = fresh.updates, fresh.parameters
        self._final_rows = 0

    def _number_of(self, weight: Weight) -> int:
        key = weight.layer and weight.layer.model, weight.path or str(weight.shape)
        if key not in self._numbers:
            names = self._training.names
            number = self._free_numbers.pop() if self._free_numbers else len(names)
            names[number : number + 1] = [_name_of(weight)]
            self._weights[number], self._numbers[key] = weight, number
        return self._numbers[key]


def _name_of(weight: Weight) -> ParameterName:
    model = "" if weight.layer is None else weight.layer.model.label
    return ParameterName(model, weight.path, weight.numel)


def ratio_of(change: float, norm: float) -> float:
    return change / norm if norm else math.inf if change > 0 else change
