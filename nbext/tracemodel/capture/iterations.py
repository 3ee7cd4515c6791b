"""Counts the iterations of the user's loop, from its updates and from where its code stands.

An iteration is one round of the optimizers. The next begins with the first call that stands
earlier in the code than the last update, since the loop must then have come round. So validation
at the end of the loop's body stays with its iteration, and a teacher at the top opens the next.
"""

from __future__ import annotations

import dis
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType, FrameType
from typing import TypeAlias

import torch

from tracemodel.capture.modules import frames_from, is_machinery
from tracemodel.capture.optimizers import is_within_step
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.loop import Optimizer

Place: TypeAlias = list[tuple[CodeType, int]]
"""The code and the instruction of each of the user's frames, outermost first."""


def place_of(frame: FrameType | None) -> Place:
    frames = (outer for outer in frames_from(frame) if not is_machinery(outer.f_code))
    return [(outer.f_code, outer.f_lasti) for outer in frames][::-1]


def has_come_round(place: Place, earlier: Place) -> bool:
    """Whether code that stood at `earlier` can only have got to `place` by way of a loop."""
    for (code, instruction), (earlier_code, earlier_instruction) in zip(
        place, earlier, strict=False
    ):
        if code is not earlier_code:
            return False
        if instruction != earlier_instruction:
            return instruction < earlier_instruction
    return True


def _shares_loops(place: Place, other: Place) -> bool:
    """Whether the same loops lie around both."""

    def loops_around(where: Place) -> list[tuple[int, range]]:
        return [
            (depth, loop)
            for depth, (code, instruction) in enumerate(where)
            for loop in loops_in(code)
            if instruction in loop
        ]

    return loops_around(place) == loops_around(other)


@lru_cache(maxsize=256)
def loops_in(code: CodeType) -> list[range]:
    """The offsets of each stretch of instructions that ends in a jump back to its start."""
    jumps = (op for op in dis.get_instructions(code) if op.opcode in (*dis.hasjrel, *dis.hasjabs))
    # Each `continue` jumps back too, and the last jump to a place ends its loop.
    ends = {op.argval: op.offset for op in jumps if op.argval < op.offset}
    return [range(start, end) for start, end in ends.items()]


@dataclass(slots=True)
class _Turn:
    """One optimizer's update in the present round."""

    optimizer: Optimizer
    place: Place
    is_first: bool
    start: int | None
    """Where an iteration of its own would begin, if a model ran for it alone."""


class Iterations:
    """Fills in `log.training.starts`."""

    def __init__(self, log: Log) -> None:
        self.number = 0
        """The iteration of the last update."""
        self._log = log
        self._round: list[_Turn] = []
        self._is_between = False
        """Whether an update has ended, and the next has not begun."""
        self._is_open = False
        """Whether the loop has come round since. `starts` then has the next iteration."""
        self._first_with_grad: int | None = None
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        def moved(start: int | None) -> int | None:
            return None if start is None else eviction.calls.count(start)

        eviction.set(self, _first_with_grad=moved(self._first_with_grad))
        for turn in self._round:
            eviction.set(turn, start=moved(turn.start))

    @property
    def possible(self) -> range:
        """The iterations that a call which runs now may turn out to be in."""
        may_begin_phase = len(self._round) > 1 and self._round[-1].is_first
        return range(self.number, self.number + 2 + may_begin_phase)

    @property
    def current(self) -> int:
        """The iteration of a call that runs now."""
        return self.number + self._is_open

    @property
    def follows_update(self) -> bool:
        return self._is_between and not self._is_open

    def note_call(self, caller: FrameType | None) -> None:
        """Before an outermost call gets its row."""
        if self._round and not self._is_between:
            # Either a closure runs, or the step has raised.
            self._is_between = not is_within_step(caller)
        if not self._is_between or self._is_open:
            return
        if has_come_round(place_of(caller), self._round[-1].place):
            self._log.training.starts.append(len(self._log.calls))
            self._is_open = True
        elif self._first_with_grad is None and torch.is_grad_enabled():
            self._first_with_grad = len(self._log.calls)

    def note_operator(self, caller: FrameType | None) -> None:
        """One that prepares a batch, outside all modules, is in that batch's iteration."""
        if self.follows_update and has_come_round(place_of(caller), self._round[-1].place):
            self.note_call(caller)

    def begin_update(
        self, optimizer: Optimizer, caller: FrameType, has_several: Callable[[], bool]
    ) -> int:
        """Returns how many iterations have ended. Two means that the last update was one too.

        `has_several` tells whether there is another optimizer, even one that has yet to step.
        """
        starts, place, ended = self._log.training.starts, place_of(caller), 0
        start = starts.pop() if self._is_open else self._first_with_grad
        if not self._round:
            starts.append(0)
        elif self._begins_round(optimizer, place) and not (
            self._steps_twice(optimizer, place) and has_several()
        ):
            if (own := self._start_of_phase(optimizer)) is not None:
                starts.append(own)
            starts.append(len(self._log.calls) if start is None else start)
            ended, self._round = 1 + (own is not None), []
        self.number += ended
        self._round.append(_Turn(optimizer, place, not optimizer.steps, start))
        self._is_between = self._is_open = False
        self._first_with_grad = None
        return ended

    def end_update(self) -> None:
        self._is_between = True

    def _begins_round(self, optimizer: Optimizer, place: Place) -> bool:
        if any(turn.optimizer is optimizer for turn in self._round):
            return True
        last = self._round[-1]
        if place != last.place:
            return self._is_open or has_come_round(place, last.place) or self._is_anew(optimizer)
        # One line steps several optimizers in turn, unless it makes one for each iteration.
        return self._is_anew(optimizer) or (self._is_open and last.optimizer.reference() is None)

    def _steps_twice(self, optimizer: Optimizer, place: Place) -> bool:
        """As a discriminator does that steps on the real batch, and further down on the fake."""
        last = self._round[-1]
        is_further_down = not (self._is_open or has_come_round(place, last.place))
        return last.optimizer is optimizer and is_further_down and _shares_loops(place, last.place)

    def _is_anew(self, optimizer: Optimizer) -> bool:
        return any(turn.optimizer is optimizer.replaces for turn in self._round)

    def _start_of_phase(self, optimizer: Optimizer) -> int | None:
        """A new optimizer that goes on alone did not join the last round, but began a loop."""
        last = self._round[-1]
        has_joined = len(self._round) > 1 and last.is_first and self.number > 0
        return last.start if has_joined and last.optimizer is optimizer else None
