"""Gives a call's results again: `Call.replay()`, and tensors that the trace did not keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import pytree
from tracemodel.capture.hooks import RunningCall
from tracemodel.capture.modules import joined, weights_of
from tracemodel.log import forms
from tracemodel.log.errors import ReplayError, TensorUnavailable
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.log.store import Parts, copy_to_host, dtype_named, join
from tracemodel.log.wording import first_few
from tracemodel.measure import tensors
from tracemodel.measure.tensors import unwrap
from tracemodel.replay.arguments import Arguments, is_literal, parse_literal
from tracemodel.replay.backup import (
    borrow_modes,
    borrow_random_state,
    preserve,
    refusing_random_numbers,
)
from tracemodel.replay.changes import Baseline, stamp_of
from tracemodel.replay.modes import Modes
from tracemodel.replay.rerun import Replay, Stop, is_value, outputs_of, rerun, set_up
from tracemodel.replay.snapshot import Recording, Snapshot
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.state import (
    ABSENT,
    attribute_of,
    held_by,
    is_training_norm,
    set_attribute,
    set_training,
)
from tracemodel.replay.verify import (
    Globals,
    is_recorded_but_for_rounding,
    read_state,
    verified_visit,
    warn,
)
from tracemodel.replay.visit import visit
from tracemodel.torch_private import no_dispatch, no_function_modes, version_of

_AUTOCAST = {CallFlag.AUTOCAST_FLOAT16: torch.float16, CallFlag.AUTOCAST_BFLOAT16: torch.bfloat16}
_NO_STATE = (
    "The result would be wrong: the module keeps state in {}, and a saved trace does not hold what "
    "that was at the call. Replay it from a live trace. For the result with the state as it is "
    "now, call the module yourself on call.inputs."
)
_NO_RANDOM_STATE = (
    "The call draws random numbers, and a saved trace does not hold the random state. "
    "Replay it from a live trace."
)
_READ_AHEAD = 64 << 20
"""Bytes of neighbouring tensors taken from the same run, for whoever goes through them in turn."""


def replay(
    recording: Recording, row: int, module: Callable[..., Any] | None, overrides: Mapping[str, Any]
) -> Any:
    __tracebackhide__ = True

    def run(call: Replay) -> Any:
        __tracebackhide__ = True
        call.arguments.override(overrides, call.function if module is None else module)
        return call.backup.rescue(rerun(call) if module is None else _run_instead(call, module))

    is_altered = module is not None or bool(overrides)
    result, caveat = verified_visit(
        recording, row, run, overrides, is_altered=is_altered, takes_any_weights=module is not None
    )
    warn(caveat)
    return result


@on_private_stage
def _run_instead(call: Replay, module: Callable[..., Any]) -> Any:
    """A module in the recorded one's place gets its training flags, and by name its state."""
    __tracebackhide__ = True
    call.loan.run()
    backup, substitute = preserve(module), replace(call, function=module, results=[])
    if not (isinstance(module, nn.Module) and isinstance(call.subject, nn.Module)):
        return backup.rescue(rerun(substitute))
    set_training(module, {path: part.training for path, part in call.subject.named_modules()})
    lost = _carry_state(call.subject, module, call.restored)
    baseline = Baseline(lambda: held_by(module.named_modules()) if lost else {})
    result = rerun(substitute)
    if own := baseline.changed():
        raise ReplayError(
            f"The state {lost[0]} cannot be carried over: the module in its place has nothing "
            f"of that name, and keeps its own state in {own[0]}. Give both the same name."
        )
    return backup.rescue(result)


def _carry_state(
    source: nn.Module, target: nn.Module, state: Iterable[tuple[nn.Module, str]]
) -> list[str]:
    """Returns the names that have no place in `target`."""
    paths = {id(part): path for path, part in source.named_modules()}
    twins, lost = dict(target.named_modules()), []
    for part, name in state:
        if id(part) not in paths or is_training_norm(part):
            continue
        twin = twins.get(paths[id(part)])
        own = ABSENT if twin is None else attribute_of(twin, name)
        item = attribute_of(part, name)
        if twin is not None and (own is not ABSENT or isinstance(twin, type(part))):
            is_cast = isinstance(item, Tensor) and isinstance(own, Tensor)
            set_attribute(twin, name, item.to(own) if is_cast else item)
        elif item is not ABSENT:
            lost.append(joined(paths[id(part)], name))
    return sorted(lost)


class Recomputer:
    """Gets a tensor by running its step again. Only one with the recorded fingerprint counts."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._log = recording.log
        self._found: dict[int, Parts] = {}
        self._lost: set[int] = set()
        self._occasion: tuple[Snapshot, object] | None = None
        """The step that `_found` and `_lost` are about, and the stamps of its edited weights."""

    def materialize(self, slot: int, why_missing: str) -> Tensor:
        log, row = self._log, self._log.slots[slot]
        if (
            log.store.closed
            or self._recording.keep == "none"
            or not log.values[row.value].fingerprint
        ):
            raise TensorUnavailable(why_missing)
        try:
            if row.role == Role.GRAD:
                raise ReplayError("Only the forward pass is run again, so gradients never are.")
            parts = self._recompute_anywhere(slot)
        except ReplayError as reason:
            # The inputs of its step are often missing for the same reason.
            sentences = dict.fromkeys(["It cannot be recomputed.", *reason.args, why_missing])
            raise TensorUnavailable(" ".join(sentences)) from None
        with (
            torch_private.no_function_modes(),
            torch_private.inference_mode(False),
            torch_private.no_dispatch(),
        ):
            copies = {name: part.clone() for name, part in parts.items()}
            return join(copies, log.signature_of(row.value))

    def _recompute_anywhere(self, slot: int) -> Parts:
        """An input that an earlier step made can also be had from that step."""
        try:
            return self._recompute(slot)
        except ReplayError:
            slots = self._log.slots
            first = int((slots.column("value") == slots[slot].value).argmax())
            with suppress(ReplayError):
                if slots[slot].call not in self._recording.rows_with(slots[first].call):
                    return self._recompute(first)
            raise

    def _recompute(self, slot: int) -> Parts:
        row, _, _, value, *_ = self._log.slots[slot]
        snapshot = self._recording.snapshot_of(row)
        state = snapshot.state
        weights = state.edited_weights(snapshot.subject.named_modules()) if state else {}
        edited = {joined(*key): stamp_of(w) for key, w in weights.items() if w is not None}
        if self._occasion != (snapshot, edited):
            self._occasion, self._found, self._lost = (snapshot, edited), {}, set()
        if value not in self._found:
            self._search(slot, list(edited))
        parts = self._found[value]
        if sum(part.nbytes for part in parts.values()) > self._room():
            del self._found[value]
        return parts

    @on_private_stage
    def _search(self, slot: int, edited: list[str]) -> None:
        row, _, _, value, *_ = self._log.slots[slot]
        error = None
        with Globals(self._recording, row).rollback_on_error():
            if value not in self._lost:
                wanted, self._found = self._neighbours(slot), {}
                error = self._run_step(row, wanted)
                self._lost = wanted.keys() - self._found.keys() if edited else set()
            if value not in self._found:
                self._run_call(slot)
            if value not in self._found:
                updates, snapshot = self._recording.updates, self._recording.snapshot_of(row)
                if lost := updates.changes_since(snapshot).lost:
                    raise ReplayError(updates.why_lost(snapshot, lost.values()))
                raise ReplayError(_why_different(edited, error))

    def _room(self) -> int:
        """What is left of `memory`, or a sixteenth of it."""
        memory = self._recording.memory
        held = self._log.store.memory_bytes + self._recording.updates.size
        return min(_READ_AHEAD, max(memory - held, memory // 16))

    def _neighbours(self, slot: int) -> dict[int, int]:
        """The step's missing values from `slot` onward, then backward, with a call of each."""
        log, rows = self._log, self._recording.rows_with(self._log.slots[slot].call)
        slots = sorted(other for row in rows for other in log.slots_of(row))
        wanted: dict[int, int] = {}
        position, room = slots.index(slot), self._room()
        for other in (*slots[position:], *reversed(slots[:position])):
            call, role, _, value, *_ = log.slots[other]
            is_missing = value not in log.store and log.values[value].fingerprint
            if is_missing and role != Role.GRAD and value not in wanted:
                signature = log.signature_of(value)
                room -= (signature.numel or 0) * dtype_named(signature.dtype).itemsize
                if room < 0 and wanted:
                    break
                wanted[value] = call
        return wanted

    @on_private_stage
    def _run_step(self, row: int, wanted: dict[int, int]) -> str | None:
        """Collect the `wanted` values, each from its call. Returns the run's error, if any."""
        log, missing = self._log, dict(wanted)
        rows = set(wanted.values())

        def collect(call: RunningCall, role: Role, tensors: Mapping[str, Tensor]) -> None:
            for name, value in log.values_of(call.row, role).items():
                is_wanted = missing.get(value) == call.row and name in tensors
                if is_wanted and self._accept(value, tensors[name]):
                    del missing[value]
            if not missing:
                raise Stop

        def on_enter(call: RunningCall) -> None:
            if call.row in rows:
                collect(call, Role.INPUT, Arguments.of(call).tensors())
                weights = [] if call.is_operator else weights_of(call.subject, holders=True)
                for role in (Role.PARAMETER, Role.BUFFER):
                    collect(call, role, {name: tensor for _, name, tensor in weights})

        def on_exit(call: RunningCall) -> None:
            if call.row in rows:
                collect(call, Role.OUTPUT, outputs_of(call))

        step = set_up(self._recording, row, everything=True)
        try:
            rerun(step, on_enter, on_exit, operators=any(log.site_of(r).kind == "op" for r in rows))
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    def _run_call(self, slot: int) -> None:
        """After an edit further up, a call whose inputs were kept can still give its outputs."""
        log, (row, role, _, value, *_) = self._log, self._log.slots[slot]
        has_inputs = all(map(log.store.__contains__, log.values_of(row, Role.INPUT).values()))

        def take_output(call: Replay) -> None:
            for tensor in outputs_of(call, rerun(call)).values():
                self._accept(value, tensor)

        if role == Role.OUTPUT and has_inputs and row != self._recording.snapshot_of(row).first_row:
            with suppress(Exception):
                visit(self._recording, row, take_output)

    def _accept(self, value: int, tensor: Tensor) -> bool:
        """Keep a copy of the tensor, if it is that value."""
        if not is_value(self._log, value, tensor):
            return False
        with no_function_modes(), no_dispatch():
            parts = tensors.content_of(unwrap(tensor)).parts
            self._found[value] = {name: copy_to_host(part) for name, part in parts.items()}
        return True


def _why_different(edited: list[str], error: str | None) -> str:
    if edited:
        return f"The weights have changed since the call ({first_few(edited, 1)})."
    outcome = "gave other values" if error is None else f"failed with {error}"
    return (
        f"Running it again {outcome}: the weights or the code have changed since the call, "
        "or it is not deterministic."
    )


def replay_from_log(
    log: Log, row: int, module: Callable[..., Any], overrides: Mapping[str, Any]
) -> Any:
    """Replay a call of a loaded trace, from nothing but its log and a module."""
    __tracebackhide__ = True
    result, state, is_recorded = _run_from_log(log, row, module, overrides)
    if state and overrides and not is_recorded:
        # The state is right if the recorded arguments give the recorded result.
        with suppress(Exception):
            is_recorded = _run_from_log(log, row, module, {})[2]
    if state and not is_recorded:
        raise ReplayError(_NO_STATE.format(state[0]))
    return result


@on_private_stage
def _run_from_log(
    log: Log, row: int, module: Callable[..., Any], overrides: Mapping[str, Any]
) -> tuple[Any, list[str], bool]:
    """Returns (the result, the state that the run changed, whether it is the recorded result)."""
    __tracebackhide__ = True
    call = log.calls[row]
    if call.input_form == NONE or call.flags & CallFlag.INFERRED:
        raise ReplayError("The trace does not hold the arguments of this call.")
    borrow_random_state({}, drawn=())
    backup = preserve(module)
    builder = _ArgumentBuilder(log, row, module, overrides)
    groups = forms.entries(log.forms[call.input_form])
    arguments = Arguments(*(builder.entries("", group) for _, group in groups))
    arguments.override(overrides, module)
    if isinstance(module, nn.Module):
        set_training(module, _training_flags(log, row))
    borrow_modes(modes_of(call.flags, builder.devices))
    baseline = Baseline(partial(_state_of, module))
    with refusing_random_numbers(_NO_RANDOM_STATE):
        result = arguments.pass_to(module)
        outputs = pytree.tensors_in(result)
        parts = module.modules() if isinstance(module, nn.Module) else ()
        state = read_state(baseline.changed(), parts)
        is_recorded = bool(state and is_recorded_but_for_rounding(log, row, outputs))
        return backup.rescue(result), state, is_recorded


def _state_of(module: object) -> dict[str, object]:
    if not isinstance(module, nn.Module):
        return {}
    versions = {name: version_of(weight) for name, weight in module.named_parameters()}
    return {**versions, **held_by(module.named_modules())}


class _ArgumentBuilder:
    """Makes a call's arguments from their form and the kept inputs."""

    def __init__(self, log: Log, row: int, module: object, overrides: Mapping[str, Any]) -> None:
        self.devices: set[str] = set()
        self._log = log
        self._values = log.values_of(row, Role.INPUT)
        self._overrides = overrides
        weight = next(module.parameters(), None) if isinstance(module, nn.Module) else None
        self._device = None if weight is None else weight.device
        # Attention takes another path if `query is key`, and equal values are the only sign of it.
        self._shares = isinstance(module, nn.MultiheadAttention)
        self._made: dict[int, Tensor] = {}

    def entries(self, prefix: str, form: forms.Form) -> dict[str, Any]:
        return {key: self._build(prefix + key, part) for key, part in forms.entries(form)}

    def _build(self, name: str, form: forms.Form) -> object:
        if name in self._overrides:
            return None
        if form is None:
            return self._tensor(name)
        if isinstance(form, str):
            if is_literal(form):
                return parse_literal(form)
        elif form[0] in ("tuple", "list", "dict") and not any(map(_is_hidden, dict(form[1]))):
            parts = self.entries(name + ".", form)
            kinds: dict[str, Any] = {"tuple": tuple, "list": list}
            return kinds[form[0]](parts.values()) if form[0] in kinds else parts
        text = forms.shorten(form if isinstance(form, str) else form[0], 60)
        raise ReplayError(
            f"The argument {name} ({text}) is not in a saved trace. "
            "Pass it to replay() by name, or replay from a live trace."
        )

    def _tensor(self, name: str) -> Tensor:
        value = self._values[name]
        if not (self._shares and value in self._made):
            try:
                tensor = self._log.materialize(value)
            except TensorUnavailable as reason:
                raise ReplayError(f"The input {name} cannot be restored. {reason}") from None
            was_on_host = self._log.signature_of(value).device == "cpu"
            self._made[value] = tensor if was_on_host else tensor.to(self._device)
            self.devices.add(self._made[value].device.type)
        return self._made[value]


def _is_hidden(key: str) -> bool:
    """Whether the trace holds only a digest of a dictionary's key."""
    return key.startswith("<") and forms.is_exact(key)


def _training_flags(log: Log, row: int) -> dict[str, bool]:
    flags: dict[str, bool] = {}
    top, waiting = log.site_of(row), [row]
    while waiting:
        site = log.site_of(call := waiting.pop())
        waiting += log.children_of(call).tolist()
        if call == row or (site.kind == "module" and site.model == top.model):
            path = "" if call == row else site.path.removeprefix(top.path + ".")
            flags.setdefault(path, bool(log.calls[call].flags & CallFlag.TRAINING))
    return flags


def modes_of(flags: int, devices: set[str]) -> Modes:
    """The present modes, with the grad mode and the autocast that a call's flags record."""
    dtypes = [dtype for flag, dtype in _AUTOCAST.items() if flags & flag]
    autocast = tuple((device, dtype) for dtype in dtypes[:1] for device in devices or {"cpu"})
    grad = bool(flags & CallFlag.GRAD_ENABLED)
    return Modes.now()._replace(grad=grad, inference=False, autocast=autocast)
