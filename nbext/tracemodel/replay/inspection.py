"""Looks at what a trace does not hold, by running the step again: a call's cache, for one.

There is no fingerprint to check such a tensor against. So it counts only if every recorded call up
to the end of the inspected one gives its recorded result, to the bit.
"""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.pytree import reachable, tensors_in
from tracemodel.log import forms
from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role
from tracemodel.log.store import copy_to_host, join
from tracemodel.log.wording import call_name
from tracemodel.measure.tensors import Unreadable, content_of, unwrap
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.backup import is_of_a_library
from tracemodel.replay.objects import is_parameter
from tracemodel.replay.rerun import (
    Replay,
    Stop,
    changed_weights,
    differing,
    not_reproduced,
    outputs_of,
    rerun,
    set_up,
)
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.verify import Globals


class Inspector:
    """Hears of the calls of a step, up to the end of the inspected one."""

    operators = False
    """Whether to hear of operators too."""

    def enter(self, call: RunningCall) -> None:
        """Before the call runs."""

    def exit(self, call: RunningCall) -> None:
        """After it has returned."""

    def finish(self, step: Replay) -> None:
        """After the run has proved right, while the model is still as the step had it."""


@on_private_stage
def inspect(recording: Recording, row: int, inspector: Inspector) -> None:
    """Run the step as far as the end of the call `row`, or raise `ReplayError` if it strays."""
    log, within, strays = recording.log, set[RunningCall](), list[str]()
    failure, has_returned = log.failures.get(row), False

    def check(call: RunningCall, role: Role, tensors: Mapping[str, Tensor]) -> None:
        if names := differing(log, call.row, role, tensors):
            strays.append(f"{call_name(log, call.row)} now has other values in {names[0]}")
            raise Stop

    def on_enter(call: RunningCall) -> None:
        if call.row == row:
            check(call, Role.INPUT, Arguments.of(call).tensors())
        if call.row == row or call.parent in within:
            within.add(call)
        elif within:
            # The inspected call has raised, and the model has caught that.
            raise Stop
        inspector.enter(call)

    def on_exit(call: RunningCall) -> None:
        nonlocal has_returned
        if call.row == row or not (call.row == NONE or call.is_operator):
            check(call, Role.OUTPUT, outputs_of(call))
        inspector.exit(call)
        if has_returned := call.row == row:
            raise Stop

    with Globals(recording, row).rollback_on_error():
        step = set_up(recording, row, everything=True)
        operators = inspector.operators or log.site_of(row).kind == "op"
        cause = changed_weights(step) or (
            "The weights or the code have changed since the call, or it is not deterministic. "
            "Trace again, if need be under torch.use_deterministic_algorithms(True)."
        )
        try:
            rerun(step, on_enter, on_exit, operators=operators)
        except Exception as error:
            # What a call found before it crashed is often the very cause.
            if not (within and failure and failure.type == type(error).__name__):
                raise not_reproduced(f"it now fails with {error!r}", cause) from error
        if strays or not (has_returned or (within and failure)):
            missed = f"it no longer gets to the end of {call_name(log, row)}"
            raise not_reproduced(strays[0] if strays else missed, cause)
        inspector.finish(step)


def may_have_cache(log: Log, row: int) -> bool:
    """Whether the call was given an object that the trace did not look into."""
    form = log.calls[row].input_form
    leaves = () if form == NONE else forms.leaves(log.forms[form])
    # Functions and classes are written in angle brackets.
    return any(leaf and not (forms.is_exact(leaf) or leaf.startswith("<")) for leaf in leaves)


def cache_of(recording: Recording, row: int) -> dict[str, Tensor]:
    reader = _CacheReader(row)
    inspect(recording, row, reader)
    if reader.problem:
        raise TensorUnavailable(reader.problem)
    return reader.tensors


class _CacheReader(Inspector):
    def __init__(self, row: int) -> None:
        self._row = row
        self.tensors: dict[str, Tensor] = {}
        self.problem = ""

    def enter(self, call: RunningCall) -> None:
        for name, argument in Arguments.of(call).named().items() if call.row == self._row else ():
            inputs = set(map(id, tensors_in(argument).values()))
            found = reachable({name: argument}, seen=inputs, is_limited=is_of_a_library)
            for inner, item in found:
                if issubclass(type(item), Tensor) and not is_parameter(item):
                    self._copy(inner, item)

    def _copy(self, name: str, tensor: Tensor) -> None:
        # The keys of a dictionary may be objects, which have no name.
        while name in self.tensors:
            name += "'"
        try:
            with torch_private.inference_mode(False), torch_private.no_dispatch():
                content = content_of(unwrap(tensor))
                parts = {key: copy_to_host(part) for key, part in content.parts.items()}
                self.tensors[name] = join(parts, content.signature)
        except Unreadable as reason:
            self.problem = f"{name} cannot be read. {reason}"
