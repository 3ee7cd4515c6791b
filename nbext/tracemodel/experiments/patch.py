"""`Trace.rerun(patch)`: a step runs again under a trace of its own, with some tensors replaced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeAlias

from torch import Tensor, nn

from tracemodel.capture.hooks import RunningCall, this_thread
from tracemodel.experiments.steps import on_step, reproduce, rows_of_step
from tracemodel.findings.messages import at_step
from tracemodel.log.errors import OptionError, TracemodelError
from tracemodel.log.log import Log
from tracemodel.log.schema import Gap, Role
from tracemodel.log.wording import call_name
from tracemodel.measure.tensors import signature_of, unwrap
from tracemodel.replay.rerun import Replay, replace_inputs, replace_outputs, rerun
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.tensors import with_grad
from tracemodel.replay.zoom import models_around, place_like

if TYPE_CHECKING:
    from tracemodel.api.trace import Trace
    from tracemodel.api.tracing import Tracing

Replacement: TypeAlias = Tensor | Callable[[Tensor], Tensor]
_Patches: TypeAlias = dict[tuple[int, Role], dict[str, Callable[[Tensor], Tensor]]]


class _Change:
    """Gives what takes one tensor's place. The user's code never gets a tensor that others hold."""

    def __init__(self, log: Log, slot: int, replacement: object) -> None:
        call, role, number, value, *_ = log.slots[slot]
        name = log.names[number]
        kind = "input " if role == Role.INPUT and not name.startswith("input") else ""
        self.label = f"the {kind}{name} of {call_name(log, call)}{at_step(log, call)}"
        self.was_applied = False
        self.error: Exception | None = None
        """What went wrong in the patch, which the model's code may have caught."""
        if role not in (Role.INPUT, Role.OUTPUT):
            raise OptionError(
                f"Only inputs and outputs can be patched, and {name} of {call_name(log, call)} "
                f"is a {'gradient' if role == Role.GRAD else Role(role).name.lower()}."
            )
        if isinstance(replacement, Tensor):
            recorded = log.signature_of(value)
            self._require(replacement, recorded.shape, recorded.dtype, "is")
            replacement = replacement.detach().clone()
        elif not callable(replacement):
            raise OptionError(
                f"The patch of {self.label} must be a tensor or a function of one, "
                f"not {type(replacement).__name__}."
            )
        self._replacement = replacement

    def __call__(self, tensor: Tensor) -> Tensor:
        __tracebackhide__ = True
        # A module that the function calls is no layer of the model. The stage undoes an interrupt.
        before, this_thread.unobserved = this_thread.unobserved, True
        try:
            given = self._replacement
            new = given.clone() if isinstance(given, Tensor) else given(tensor.clone())
            own = signature_of(unwrap(tensor))
            self._require(new, own.shape, own.dtype, "gave")
            if new.is_meta and not tensor.is_meta:
                raise OptionError(f"The patch of {self.label} is a meta tensor, with no values.")
        except Exception as error:
            self.error = error
            raise
        finally:
            this_thread.unobserved = before
        self.was_applied = True
        # A later layer may write in place to what a function returns from among its variables.
        new = new.to(tensor.device, copy=not isinstance(given, Tensor))
        return with_grad(new) if tensor.requires_grad and not new.requires_grad else new

    def _require(self, new: object, shape: object, dtype: str, verb: str) -> None:
        opening = f"The patch of {self.label} {verb}"
        if not isinstance(new, Tensor):
            raise OptionError(f"{opening} {type(new).__name__}. It must return a tensor.")
        own = signature_of(unwrap(new))
        if own.shape != shape:
            sizes = [
                list(sizes) if isinstance(sizes, tuple) else "?" for sizes in (own.shape, shape)
            ]
            raise OptionError(f"{opening} a tensor of shape {sizes[0]}, but it needs {sizes[1]}.")
        if own.dtype != dtype:
            raise OptionError(f"{opening} a tensor of dtype {own.dtype}, but it needs {dtype}.")


def patched_run(
    recording: Recording, patch: Mapping[int, Replacement], trace: Callable[..., Tracing]
) -> Trace:
    """`patch` goes by slot. `trace` is `tracemodel.trace`, which lies above this package."""
    __tracebackhide__ = True
    log, row = recording.log, _common_step(recording, list(patch))
    changes = {slot: _Change(log, slot, replacement) for slot, replacement in patch.items()}
    patches: _Patches = defaultdict(dict)
    for slot, change in changes.items():
        call, role, name, *_ = log.slots[slot]
        patches[call, Role(role)][log.names[name]] = change
    is_exact = reproduce(recording, row)
    run = on_step(recording, row, lambda step: _record(step, patches, trace))
    for change in changes.values():
        if change.error is not None:
            raise change.error
    place_like(run, log, row, models_around(recording, row))
    for change in changes.values():
        run._log.notify(
            f"This run has a patch in place of {change.label}."
            if change.was_applied
            else f"The patch of {change.label} had no effect: the run did not get there."
        )
    if not is_exact:
        run._log.notify("Even without a patch, the step differs by rounding from run to run.")
    return run


def _common_step(recording: Recording, slots: list[int]) -> int:
    """The first call of the step that has these tensors. With none, that of the last step."""
    log = recording.log
    rows = [log.slots[slot].call for slot in slots] or rows_of_step(recording, None)[-1:]
    steps = {recording.snapshot_of(row).first_row: row for row in rows}
    if len(steps) > 1:
        one, other, *_ = (
            f"{call_name(log, row)} at step {log.calls[row].step}" for row in steps.values()
        )
        raise OptionError(
            f"A patch is for one step, that is one call of an outermost module. {one} and {other} "
            "are in different ones."
        )
    return next(iter(steps))


def _record(step: Replay, patches: _Patches, trace: Callable[..., Tracing]) -> Trace:
    __tracebackhide__ = True
    recording, log = step.recording, step.recording.log
    models = models_around(recording, step.rows[0])
    tracing = trace(
        *(owner for model in models if (owner := model.reference()) is not None),
        filter=_same_selection(recording),
        ops=any(log.site_of(row).kind == "op" for row in step.rows),
        keep=recording.keep,
        memory=recording.memory,
        params=recording.params,
    )
    runs: list[Trace] = []
    carried: _Patches = {}

    def start_and_run(*args: Any, **kwargs: Any) -> Any:
        """The trace starts after `rerun` has, so that it sees each tensor after its patch."""
        __tracebackhide__ = True
        runs.append(tracing.start())
        runs[0]._live().updates.inherited = dict(step.changes.twins)
        return step.function(*args, **kwargs)

    def carry(call: RunningCall, role: Role, new_row: int) -> None:
        """The new trace needs the patches too, to recompute a tensor or to be patched in turn."""
        earlier, own = (
            recording.patches.get((call.row, role), {}),
            patches.get((call.row, role), {}),
        )
        if earlier or own:
            carried[new_row, role] = {
                name: _composed(earlier.get(name), own.get(name)) for name in earlier | own
            }

    def on_enter(call: RunningCall) -> None:
        __tracebackhide__ = True
        for role in (Role.INPUT, Role.OUTPUT):
            carry(call, role, len(runs[0]._log.calls))
        replace_inputs(call, patches.get((call.row, Role.INPUT), {}))

    def on_exit(call: RunningCall) -> None:
        __tracebackhide__ = True
        replace_outputs(call, patches.get((call.row, Role.OUTPUT), {}))

    has_operators = any(log.site_of(row).kind == "op" for row, _ in patches)
    try:
        rerun(replace(step, function=start_and_run), on_enter, on_exit, operators=has_operators)
    except TracemodelError:
        raise
    except Exception as error:
        tracing.stop(error)
    finally:
        tracing.stop()
    runs[0]._live().patches = carried
    return runs[0]


def _same_selection(recording: Recording) -> Callable[[nn.Module], bool] | None:
    """The filter that records the modules which the first trace did."""
    if Gap.SELECTION not in recording.log.gaps:
        return None
    sites = set(recording.log.calls.column("site").tolist())
    chosen = {id(recording.module_at(site)) for site in sites}
    return lambda module: id(module) in chosen


def _composed(
    first: Callable[[Tensor], Tensor] | None, second: Callable[[Tensor], Tensor] | None
) -> Callable[[Tensor], Tensor]:
    def both(tensor: Tensor) -> Tensor:
        for change in filter(None, (first, second)):
            tensor = change(tensor)
        return tensor

    return both
