"""The backward entries of a dump, as the gradients of a log."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from tracemodel.formats.dumps import DumpedTensor, LogBuilder
from tracemodel.formats.msprobe.names import Name
from tracemodel.log.schema import NONE, BackwardFault, Role


class _Gradient(NamedTuple):
    value: int
    requires_grad: int


class BackwardReader:
    """Turns a step's backward entries into gradients, and finds where a NaN among them began.

    It takes the entries in the order of the dump, once every forward call is in the log.
    """

    def __init__(self, builder: LogBuilder, calls: Mapping[Name, int]) -> None:
        self._builder = builder
        self._log = builder.log
        self._calls = calls
        # Grouping the slots again after each new gradient would take quadratic time.
        self._slots = {call: self._slots_by_name(call) for call in calls.values()}
        self._first_calls = {name[:3]: call for name, call in reversed(list(calls.items()))}
        self._faults: list[BackwardFault] = []
        self._explained: set[int] = set()
        self._parameters_seen = False
        self._parameters_spoiled = False
        self._ends_spoiled = False

    def add_backward(self, name: Name, incoming: list[Any], produced: list[Any]) -> None:
        call = self._calls.get(name.in_phase("forward"))
        if call is None:
            return
        received, made = self._gradients(incoming), self._gradients(produced)
        for position, gradient in received.items():
            self._attach(call, Role.OUTPUT, f"output.{position}", gradient)
            if position == 0:
                self._attach(call, Role.OUTPUT, "output", gradient)
        # An operator's gradients are in the order of its autograd node, which no dump tells.
        for position, gradient in made.items() if name.is_module else ():
            self._attach(call, Role.INPUT, f"args.{position}", gradient)
        self._note_fault(call, name, self._first_bad(received), self._first_bad(made))

    def add_parameter_gradients(self, name: Name, gradients: dict[str, Any]) -> None:
        call = self._calls.get(name.in_phase("forward"), self._first_calls.get(name[:3]))
        for parameter, item in gradients.items():
            found = self._gradients(item if isinstance(item, list) else [item])
            self._parameters_seen = True
            self._parameters_spoiled |= self._first_bad(found) != NONE
            if call is not None and found:
                self._attach(call, Role.PARAMETER, parameter, next(iter(found.values())))

    def finish(self) -> None:
        # A NaN that `where` or a mask drops on its way harms nothing.
        if self._parameters_spoiled or self._ends_spoiled or not self._parameters_seen:
            self._log.backward_faults += self._faults

    def _slots_by_name(self, call: int) -> dict[tuple[int, str], int]:
        rows = ((slot, self._log.slots[slot]) for slot in self._log.slots_of(call))
        return {(row.role, self._log.names[row.name]): slot for slot, row in rows}

    def _gradients(self, items: list[Any]) -> dict[int, _Gradient]:
        return {
            position: _Gradient(self._builder.add_value(item), item.requires_grad)
            for position, item in enumerate(items)
            if isinstance(item, DumpedTensor)
        }

    def _attach(self, call: int, role: Role, name: str, gradient: _Gradient) -> None:
        if (slot := self._slots[call].get((role, name))) is not None:
            self._builder.add_gradient(slot, *gradient)

    def _first_bad(self, gradients: dict[int, _Gradient]) -> int:
        rows = ((value, self._log.values[value]) for value, _ in gradients.values())
        return next((value for value, row in rows if row.nan > 0 or row.inf > 0), NONE)

    def _note_fault(self, call: int, name: Name, received: int, made: int) -> None:
        self._ends_spoiled = made != NONE
        if received != NONE and not self._faults:
            self._add_fault(call, "an operator", received, outside=True)
        elif received == NONE and self._holds_unplaced_fault(call):
            self._add_fault(call, "its own code", self._faults.pop().value, outside=False)
        elif received == NONE and made != NONE and call not in self._explained:
            self._add_fault(
                call, "its own code" if name.is_module else str(name), made, outside=False
            )

    def _holds_unplaced_fault(self, call: int) -> bool:
        """A child's entry comes before its parent's, which may show where the child's NaN began."""
        last = self._faults[-1] if self._faults else None
        return last is not None and last.outside and call in self._log.ancestors_of(last.call)

    def _add_fault(self, call: int, node: str, value: int, *, outside: bool) -> None:
        position = len(self._log.slots)
        self._faults.append(BackwardFault(call, outside, node, value, position, False))
        self._explained.update(self._log.ancestors_of(call))
