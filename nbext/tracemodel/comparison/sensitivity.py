"""How much harm each of the candidate's layers does by itself: `Comparison.sensitivity()`.

The reference runs once with the candidate's layers beside its own, which gives each layer's error
on the reference's inputs. Then it runs once more for each layer with an error, and only that
layer's result is the candidate's.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from tracemodel.capture import pytree
from tracemodel.capture.hooks import RunningCall
from tracemodel.comparison import metrics
from tracemodel.comparison.evidence import is_loss_site
from tracemodel.comparison.rows import Outcome
from tracemodel.comparison.side import SIDE_NAMES
from tracemodel.experiments.steps import error_line, on_step, reproduce
from tracemodel.log.errors import OptionError, ReplayError
from tracemodel.log.index import Groups
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.log.store import dtype_named
from tracemodel.log.wording import progress
from tracemodel.replay.arguments import Arguments
from tracemodel.replay.backup import borrow_modes, borrow_random_state, preserve
from tracemodel.replay.rerun import (
    NotReproduced,
    OnCall,
    Replay,
    outputs_of,
    replace_outputs,
    require_step,
    rerun,
    set_up,
)
from tracemodel.replay.results import modes_of
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage

Tensors: TypeAlias = dict[str, Tensor]
Progress: TypeAlias = Callable[[Sequence[Any], int, str], Iterable[Any]]


class _Partner(NamedTuple):
    """The candidate's call that stands in for one call of the reference."""

    call: int
    inputs: dict[str, int]
    """By the reference's name for a tensor: the candidate's slot."""
    outputs: dict[str, int]
    same_code: bool


@dataclass(eq=False)
class Layer:
    """A module of the reference, with all of its calls in the step. Errors are relative L2."""

    call: int
    """The first of them."""
    partners: dict[int, _Partner] = field(default_factory=dict)
    squares: list[float] = field(default_factory=lambda: [0.0, 0.0])
    """The sums of squares of its errors and of the reference's results."""
    output_effect: float = math.nan
    problem: str = ""
    """Why its figures are NaN."""

    @property
    def added_error(self) -> float:
        return math.nan if self.problem else _ratio(*self.squares)


def sensitivity(
    outcome: Outcome,
    recordings: tuple[Recording, Recording],
    step: int | None,
    shown: Progress = progress,
) -> list[Layer]:
    """The layers of a step of the reference, by default the first, the most harmful first."""
    side, calls = outcome.reference, outcome.pairs.reference
    is_wanted = ~side.is_op[calls] & ~side.index.by_site(is_loss_site)[calls]
    steps = np.unique(side.steps[calls[is_wanted]]).tolist()
    if not steps:
        raise OptionError("No layers of the two runs pair up. rename= pairs them by their paths.")
    if step is not None:
        require_step(step, steps, "compared")
    chosen = np.flatnonzero(is_wanted & (side.steps[calls] == (steps[0] if step is None else step)))
    layers = _layers(outcome, chosen.tolist())
    roots = [
        _first_of_each_pass(
            recording, paired[chosen][outcome.pairs.parent[chosen] == NONE].tolist()
        )
        for recording, (_, paired) in zip(recordings, outcome.sides(), strict=True)
    ]
    for label, recording, rows in zip(SIDE_NAMES, recordings, roots, strict=True):
        try:
            for row in rows:
                reproduce(recording, row)
        except ReplayError as reason:
            advice = " Cast or quantize a copy.deepcopy(), so that both models exist."
            raise ReplayError(
                f"sensitivity() runs both models, and the {label} cannot run. {reason}"
                + advice * (label == "reference" and isinstance(reason, NotReproduced))
            ) from None
    _Experiment(*recordings, layers, roots[0]).run(roots[1], shown)
    return sorted(layers, key=lambda layer: -np.nan_to_num(layer.output_effect, nan=-1))


def _layers(outcome: Outcome, chosen: list[int]) -> list[Layer]:
    """The innermost paired modules, and the blocks that have weights of their own."""
    reference, pairs = outcome.reference, outcome.pairs
    by_pair, holders = Groups(outcome.rows["pair"]), set(pairs.parent[chosen].tolist())
    layers: dict[int, Layer] = {}
    for pair in chosen:
        call = int(pairs.reference[pair])
        if pair in holders and not (reference.own_weights[call] and pairs.parent[pair] != NONE):
            continue
        rows = outcome.rows[by_pair[pair]]
        inputs, outputs = (
            {
                reference.name(left): right
                for left, right in rows[rows["role"] == role][["reference", "candidate"]].tolist()
            }
            for role in (Role.INPUT, Role.OUTPUT)
        )
        partner = _Partner(int(pairs.candidate[pair]), inputs, outputs, pairs.same_code[pair])
        layers.setdefault(reference.sites[call], Layer(call)).partners[call] = partner
    return list(layers.values())


def _first_of_each_pass(recording: Recording, calls: list[int]) -> list[int]:
    """A step has several passes if its outermost calls are several, as an encoder and a decoder."""
    return sorted({recording.snapshot_of(call): call for call in reversed(calls)}.values())


class _Experiment:
    def __init__(
        self, ours: Recording, theirs: Recording, layers: list[Layer], passes: list[int]
    ) -> None:
        self._ours, self._theirs, self._layers, self._passes = ours, theirs, layers, passes
        self._results: dict[int, Tensors] = {}
        """By pass: what it returns without a change."""

    @on_private_stage
    def run(self, their_passes: list[int], shown: Progress) -> None:
        # The candidate's layers keep the state of that step until this stage ends.
        for row in reversed(their_passes):
            set_up(self._theirs, row, everything=True)
        for row in self._passes:
            self._results[row] = on_step(self._ours, row, self._measure_errors)
        for layer in self._layers:
            layer.output_effect = 0.0 if layer.added_error == 0 else math.nan
        changed = [layer for layer in self._layers if layer.added_error > 0]
        if not changed:
            return
        swap_each = partial(self._swap_each, changed, shown)
        is_single = len(self._passes) == 1
        if not (is_single and on_step(self._ours, self._passes[0], swap_each)):
            for layer in shown(changed, len(changed), "Swapping layers"):
                self._note_effect(layer, self._in_every_pass)

    def _measure_errors(self, step: Replay) -> Tensors:
        def note(layer: Layer, call: RunningCall, theirs: Tensors) -> None:
            ours = outputs_of(call)
            for name, tensor in theirs.items():
                error, size = _squares(ours[name], tensor)
                layer.squares = [layer.squares[0] + error, layer.squares[1] + size]

        return _run(step, *self._hooks(self._layers, note))

    def _swap_each(self, layers: list[Layer], shown: Progress, step: Replay) -> bool:
        """On one set-up, since each copies the weights. False if a run leaves state behind."""

        def is_as_recorded() -> bool:
            try:
                return all(_is_equal(self._results[row], _run(step)) for row in self._passes)
            except Exception:
                return False

        def effect(layer: Layer) -> float:
            return _effect(self._results[self._passes[0]], self._swapped(layer, {}, step))

        if not (is_as_recorded() and is_as_recorded()):
            return False
        for layer in shown(layers, len(layers), "Swapping layers"):
            self._note_effect(layer, effect)
        return is_as_recorded()

    def _note_effect(self, layer: Layer, effect: Callable[[Layer], float]) -> None:
        layer.problem = ""
        try:
            layer.output_effect = effect(layer)
        except ReplayError:
            raise
        except Exception as error:
            layer.problem = f"with its result, the model raises {error_line(error)}"
        if layer.problem:
            layer.output_effect = math.nan

    def _in_every_pass(self, layer: Layer) -> float:
        """A pass gets what the earlier ones now return. The effect is on the last one reached."""
        log, effect = self._ours.log, math.nan
        changed: dict[int, Tensor] = {}
        for row in self._passes:
            slots = (log.slots[slot] for slot in log.slots_of(row, Role.INPUT))
            inputs = {
                log.names[slot.name]: changed[slot.value]
                for slot in slots
                if slot.value in changed and slot.source != NONE
            }
            if inputs or not layer.partners.keys().isdisjoint(self._ours.rows_with(row)):
                result = on_step(self._ours, row, partial(self._swapped, layer, inputs))
                effect = _effect(self._results[row], result)
                recorded = log.values_of(row, Role.OUTPUT).items()
                changed |= {value: result[name] for name, value in recorded if name in result}
        return effect

    def _swapped(self, layer: Layer, inputs: Tensors, step: Replay) -> Tensors:
        def swap(_: Layer, call: RunningCall, theirs: Tensors) -> None:
            replace_outputs(call, {name: partial(_as_own, theirs[name]) for name in theirs})

        for name, tensor in inputs.items():
            step.arguments.replace(name, tensor.clone())
        return _run(step, *self._hooks([layer], swap))

    def _hooks(
        self, layers: list[Layer], use: Callable[[Layer, RunningCall, Tensors], None]
    ) -> tuple[OnCall, OnCall]:
        """When one of the layers returns, `use` gets the candidate's results for its inputs."""
        ours = self._ours
        by_module = {id(ours.module_at(ours.log.calls[layer.call].site)): layer for layer in layers}
        waiting: dict[RunningCall, Tensors] = {}

        def on_enter(call: RunningCall) -> None:
            # The candidate's goes first, since the reference's may write to its inputs.
            if (layer := by_module.get(id(call.subject))) is not None and not layer.problem:
                # A router that chooses otherwise can lead to a call that was never recorded.
                partner = layer.partners.get(call.row, layer.partners[layer.call])
                try:
                    waiting[call] = _run_partner(self._theirs, partner, Arguments.of(call))
                except Exception as error:
                    layer.problem = error_line(error)

        def on_exit(call: RunningCall) -> None:
            if (theirs := waiting.pop(call, None)) is None:
                return
            layer, own = by_module[id(call.subject)], outputs_of(call)
            fits = all(name in own and own[name].shape == theirs[name].shape for name in theirs)
            if not fits or (own and not theirs):
                layer.problem = "the candidate's returns another shape"
            else:
                use(layer, call, theirs)

        return on_enter, on_exit


def _run(step: Replay, on_enter: OnCall | None = None, on_exit: OnCall | None = None) -> Tensors:
    result = rerun(step, on_enter, on_exit)
    step.results.clear()
    tensors = outputs_of(step, result)
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


@on_private_stage
def _run_partner(recording: Recording, partner: _Partner, arguments: Arguments) -> Tensors:
    """The candidate's results for the reference's arguments, under the reference's names.

    It runs in its own dtypes, on its own device and under its own autocast, and leaves no trace.
    """
    log, call = recording.log, recording.log.calls[partner.call]
    module = recording.module_at(call.site)
    if not isinstance(module, nn.Module):
        raise LookupError("the candidate's module no longer exists")
    names = {name: log.names[log.slots[slot].name] for name, slot in partner.inputs.items()}
    tensors = arguments.tensors()
    is_alike = [names.get(name) for name in tensors] == list(
        log.values_of(partner.call, Role.INPUT)
    )
    if not (partner.same_code or is_alike):
        raise TypeError("the candidate's takes other arguments")
    # The model's own code may have turned autocast on or off, which the call's flags tell.
    slots = partner.inputs.values()
    devices = {log.signature_of(log.slots[slot].value).device.partition(":")[0] for slot in slots}
    autocast = modes_of(call.flags, devices).autocast
    # It draws the same random numbers as the reference's then does.
    borrow_random_state({}, drawn=())
    preserve(module, *(item for item in arguments.named().values() if not isinstance(item, Tensor)))
    module.training = bool(call.flags & CallFlag.TRAINING)
    borrow_modes(recording.snapshot_of(partner.call).modes._replace(autocast=autocast))
    # Attention takes another path if `query is key`.
    copies: dict[int, Tensor] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in copies:
            copies[id(tensor)] = _as_given(recording, partner.inputs.get(name, NONE), tensor)
        arguments.replace(name, copies[id(tensor)])
    arguments.keywords = {names.get(key, key): item for key, item in arguments.keywords.items()}
    results = pytree.tensors_in(arguments.pass_to(module))
    return {
        name: metrics.plain(results[log.names[log.slots[slot].name]]).detach().clone()
        for name, slot in partner.outputs.items()
    }


def _as_given(recording: Recording, slot: int, tensor: Tensor) -> Tensor:
    """A copy of the tensor in the form in which the candidate's layer got that input."""
    if slot == NONE:
        return tensor.detach().clone()
    value = recording.log.slots[slot].value
    signature, numbers = recording.log.signature_of(value), metrics.plain(tensor.detach())
    if signature.layout == "quantized":
        recorded = recording.log.materialize(value)
        scale, zero = recorded.q_scale(), recorded.q_zero_point()
        return torch.quantize_per_tensor(numbers.float().cpu(), scale, zero, recorded.dtype)
    return numbers.to(signature.device, dtype_named(signature.dtype), copy=True)


def _as_own(theirs: Tensor, ours: Tensor) -> Tensor:
    return theirs.to(ours.device, ours.dtype, copy=True)


def _squares(ours: Tensor, theirs: Tensor) -> tuple[float, float]:
    """Returns (that of the error, that of the reference). A new NaN or Inf is an infinite error."""
    if ours.shape != theirs.shape:
        return math.inf, 0.0
    left, right = (metrics.plain(tensor.detach()).cpu() for tensor in (ours, theirs))
    found = metrics.measure(left, right, metrics.Tolerance(0, 0), skip_fills=True)
    return math.inf if found.non_finite_mismatches else found.error_norm**2, found.reference_norm**2


def _ratio(error: float, size: float) -> float:
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _effect(ours: Tensors, theirs: Mapping[str, Tensor]) -> float:
    """The change in the logits, or else in the first result that is more than a number."""
    if not ours:
        raise ReplayError("The model returns no tensor, so a layer has no effect to measure.")
    name = min(ours, key=lambda name: (name != "output.logits", ours[name].numel() == 1))
    return _ratio(*_squares(ours[name], theirs[name]))


def _is_equal(ours: Tensors, theirs: Tensors) -> bool:
    return ours.keys() == theirs.keys() and not any(
        _squares(ours[name], theirs[name])[0] for name in ours
    )
