"""The recorded step that an experiment starts from, and the proof that it still runs the same."""

from __future__ import annotations

from collections.abc import Callable, Collection
from itertools import starmap
from typing import NamedTuple, TypeVar

from torch import Tensor

from tracemodel.capture.hooks import RunningCall
from tracemodel.findings.messages import at_step
from tracemodel.log.errors import ReplayError
from tracemodel.log.schema import NONE, Role
from tracemodel.log.wording import call_name
from tracemodel.measure.tensors import fingerprint_of
from tracemodel.replay.rerun import (
    Replay,
    changed_weights,
    differing,
    not_reproduced,
    outputs_of,
    require_step,
    rerun,
    set_up,
)
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.verify import Globals, is_recorded_but_for_rounding, is_rounded

ResultT = TypeVar("ResultT")


def outermost_rows(recording: Recording) -> list[int]:
    """The first recorded call of each outermost call of a module that can run again, in order."""
    numbers = recording.snapshot_numbers
    return [
        snapshot.first_row
        for number, snapshot in recording.snapshots.items()
        if snapshot.states
        and snapshot.first_row < len(numbers)
        and numbers[snapshot.first_row] == number
    ]


def rows_of_step(recording: Recording, step: int | None) -> list[int]:
    """The outermost calls of that step, or else the last call of each outermost module."""
    log = recording.log
    steps = log.calls.column("step")
    if not len(steps):
        raise ReplayError("No call was recorded, so there is nothing to run again.")
    if step is not None:
        require_step(step, steps.tolist(), "recorded")
    rows = [row for row in outermost_rows(recording) if step in (None, steps[row])]
    if not rows:
        # This raises the reason, if there is another than that no module ran.
        recording.snapshot_of(len(steps) - 1 if step is None else int((steps == step).argmax()))
        raise ReplayError("No module was recorded, so there is nothing to run again.")
    latest = {recording.snapshots[recording.snapshot_numbers[row]].site: row for row in rows}
    *earlier, last = sorted(latest.values())
    # A model that was freed since is left out, unless it is the last.
    numbers = recording.snapshot_numbers
    rows = [*(row for row in earlier if None not in recording.snapshots[numbers[row]].models), last]
    inner = {
        id(recording.module_at(log.calls[call].site))
        for row in rows
        for call in recording.rows_with(row)
        if log.calls[call].site != recording.snapshot_of(row).site
        and recording.module_at(log.calls[call].site) is not recording.snapshot_of(row).subject
    }
    # A layer that was also called by itself is checked within its model.
    return [row for row in rows if id(recording.snapshot_of(row).subject) not in inner] or rows


@on_private_stage
def on_step(
    recording: Recording,
    row: int,
    action: Callable[[Replay], ResultT],
    spared: Collection[int] = (),
) -> ResultT:
    """Make the step with this call ready for `action`, and put everything back afterwards."""
    __tracebackhide__ = True
    with Globals(recording, row).rollback_on_error():
        return action(set_up(recording, row, everything=True, spared=spared))


class _Outcome(NamedTuple):
    difference: str | None
    """How the run first differs from the recorded one."""
    outputs: dict[str, Tensor]
    cause: str
    """What is known of changes to the weights."""
    is_trained: bool
    """Whether the traced loop has changed them since the step, or may have."""


def reproduce(recording: Recording, row: int) -> bool:
    """Raise `NotReproduced` unless the step with this call still gives the recorded tensors.

    Returns whether it does so exactly. Kernels that vary from run to run give them but for
    rounding.
    """
    first = on_step(recording, row, _run_unchanged)
    if first.difference is None:
        return True
    snapshot = recording.snapshot_of(row)
    cause = first.cause or (
        "Its weights or code have changed since the trace. Undo that change, or trace again."
    )
    if first.outputs and not first.is_trained:
        second = on_step(recording, row, _run_unchanged).outputs
        pairs = [(tensor, second.get(name, tensor)) for name, tensor in first.outputs.items()]
        if any(fingerprint_of(tensor) != fingerprint_of(other) for tensor, other in pairs):
            is_close = is_recorded_but_for_rounding(recording.log, snapshot.first_row, second)
            if is_close is not False and all(starmap(is_rounded, pairs)):
                return False
            cause = 'It differs from run to run. check("determinism") shows where.'
    raise not_reproduced(first.difference, cause)


def _run_unchanged(step: Replay) -> _Outcome:
    log, differences = step.recording.log, list[str]()
    waiting = {row for row in step.rows if log.site_of(row).kind == "module"} - log.failures.keys()

    def on_exit(call: RunningCall) -> None:
        waiting.discard(call.row)
        is_open = call.row != NONE and not differences
        if is_open and differing(log, call.row, Role.OUTPUT, outputs_of(call)):
            differences.append(f"{call_name(log, call.row)}{at_step(log, call.row)} differs")

    failures = [log.failures[row] for row in step.rows if row in log.failures]
    crashes = [failure.type for failure in failures if not failure.interrupt]
    outputs: dict[str, Tensor] = {}
    cause = changed_weights(step)
    try:
        outputs = outputs_of(step, step.backup.rescue(rerun(step, on_exit=on_exit)))
        if step.rows[0] in log.failures and crashes:
            differences.append(f"it no longer raises {crashes[0]}")
    except ReplayError:
        raise
    except Exception as error:
        if type(error).__name__ not in crashes:
            differences.append(f"it raises {error_line(error)}")
    differences += [f"{call_name(log, row)} is not called" for row in sorted(waiting)[:1]]
    is_trained = bool(step.changes.lost or step.changes.suspect)
    return _Outcome(next(iter(differences), None), outputs, cause, is_trained)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".")


def error_line(error: BaseException) -> str:
    """`ValueError: x is empty`, to stand within a sentence."""
    return f"{type(error).__name__}: {first_line(error)}"
