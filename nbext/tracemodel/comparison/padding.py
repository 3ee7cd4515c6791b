"""Causes of a divergence that lie in how the samples were batched: rows, padding, masks, positions.

Each cause is a clause that follows a colon in the verdict, and may go on to say what to do.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tracemodel.comparison import metrics
from tracemodel.comparison.batch import (
    Argument,
    Batch,
    BatchRow,
    Inputs,
    Padding,
    is_given_as_mask,
    is_positions,
    masks_in,
    stack_of,
)
from tracemodel.comparison.rows import Culprit, Outcome, State
from tracemodel.log import forms
from tracemodel.log.schema import CallFlag, Role
from tracemodel.log.wording import call_name, count

_BY_POSITION = re.compile(r"(Linear|Conv1D|Embedding|(Layer|RMS)Norm|Dropout|Activation|[EL]U)$")
"""Classes that treat each position by itself, so that no padding reaches a real one."""
_MARKS_REAL = {"attention_mask": True, "key_padding_mask": False}
"""By the end of a mask's name: whether a true element is a real position. Others may be either."""


def input_causes(outcome: Outcome, culprit: Culprit) -> list[str]:
    """The likeliest first."""
    if culprit.kind not in ("input", "output"):
        return []
    candidate, root = outcome.candidate, outcome.pairs.root_of(culprit.pair)
    whole = candidate.whole if isinstance(candidate, BatchRow) else candidate
    rows = outcome.rows[outcome.rows["pair"] == root]
    inputs = Inputs(outcome, root, whole, rows)
    if not isinstance(candidate, BatchRow):
        return list(_of_whole_runs(outcome, culprit, inputs))
    return (
        list(_RowCauses(outcome, culprit, candidate, inputs)) if root in candidate.batches else []
    )


def may_mix_positions(outcome: Outcome, culprit: Culprit) -> bool:
    """Whether padding, or another row, could reach a real position in the culprit."""
    side, call = outcome.reference, outcome.pairs.reference[culprit.pair]
    is_layer = culprit.kind == "output" and side.is_leaf[call]
    return not (is_layer and _BY_POSITION.search(side.log.site_of(call).type))


def _differing(outcome: Outcome, culprit: Culprit) -> tuple[Tensor, Tensor] | None:
    """The two tensors that show the divergence."""
    ours, theirs = (side.read(int(outcome.rows[side.label][culprit.row])) for side in outcome.both)
    return None if ours is None or theirs is None else (ours, theirs)


# Without `row`


def _of_whole_runs(outcome: Outcome, culprit: Culprit, inputs: Inputs) -> Iterator[str]:
    rows = outcome.rows[outcome.rows["pair"] == outcome.pairs.root_of(culprit.pair)]
    rows = rows[(rows["role"] == Role.INPUT) & (rows["state"] > State.AGREES)]
    names = [outcome.candidate.name(slot) for slot in rows["candidate"].tolist()]
    if differing := [argument for argument in inputs.data if argument.name in names]:
        if culprit.kind == "input":
            yield from list(_batched_or_padded(differing[0], inputs))[:1]
        return
    model = outcome.candidate.call_name(inputs.call)
    if culprit.kind == "input":
        if names and all(name in inputs.theirs for name in names):
            yield f"{model} was given another {' and '.join(names)}"
    # A port need not take the same arguments.
    elif outcome.pairs.same_code[outcome.pairs.root_of(culprit.pair)]:
        yield from _lone_arguments(outcome, culprit, inputs)


def _batched_or_padded(argument: Argument, inputs: Inputs) -> Iterator[str]:
    name, ours, theirs = argument
    for sample, batch, label in ((ours, theirs, "candidate"), (theirs, ours, "reference")):
        stack = stack_of(sample, batch) if sample.shape != batch.shape else None
        if stack is None:
            continue
        holders, how = stack.holders(), "Pass" if label == "candidate" else "Swap them, and pass"
        if holders and len(stack.rows) == 1:
            yield (
                f"the {label}'s {name} is the other's with padding or more positions. "
                f"{how} row=0 to compare the positions that they share"
            )
        elif holders:
            yield (
                f"the {label} is a batch of {len(stack.rows):,}, whose row {holders[0]} holds the "
                f"other's {name}. {how} row={holders[0]} to compare that row"
            )
        elif len(stack.sample) == 1 < len(stack.rows):
            yield (
                f"the {label} is a batch of {len(stack.rows):,}, and no row of its {name} holds "
                f"the other's one sample. {how} row=N to compare one row all the same"
            )
    left, right = (
        _real_tokens(tensor, given)
        for tensor, given in ((ours, inputs.ours), (theirs, inputs.theirs))
    )
    if len(left) == len(right) > 0 and all(map(torch.equal, left, right)):
        mask = next(iter(masks_in(inputs.theirs) | masks_in(inputs.ours)), "")
        if mask:
            yield f"{name} differs only in its padding, going by {mask}"


def _real_tokens(tensor: Tensor, given: dict[str, Tensor]) -> list[Tensor]:
    """Each row without the positions that the call's `attention_mask` leaves out."""
    mask = masks_in(given).get("attention_mask")
    if mask is None or mask.shape != tensor.shape[:2]:
        return list(tensor) if tensor.ndim > 1 else []
    return [row[is_real] for row, is_real in zip(tensor, mask, strict=True)]


def _lone_arguments(outcome: Outcome, culprit: Culprit, inputs: Inputs) -> Iterator[str]:
    """A mask that hides something, or positions where integers differ, given to one side only."""
    side, slot = outcome.reference, outcome.rows["reference"][culprit.row]
    calls = [
        (side, int(calls[outcome.pairs.root_of(culprit.pair)])) for side, calls in outcome.sides()
    ]
    for (own, _), given, (other, call) in zip(
        calls, (inputs.ours, inputs.theirs), reversed(calls), strict=True
    ):
        for name in (name for name in given if name not in other.log.values_of(call, Role.INPUT)):
            if is_given_as_mask(name, given[name]):
                kept = metrics.kept_by(given[name])
                has_effect = kept.any() and not kept.all() and may_mix_positions(outcome, culprit)
            else:
                has_effect = is_positions(name) and not side.is_float[side.values[slot]]
            if has_effect:
                yield f"only the {own.label} was given {name}"


# With `row`


class _RowCauses:
    """Why a row of a batch does not give what its sample gives alone."""

    def __init__(self, outcome: Outcome, culprit: Culprit, side: BatchRow, inputs: Inputs) -> None:
        self._outcome, self._culprit, self._side, self._inputs = outcome, culprit, side, inputs
        self._batch = side.batches[outcome.pairs.root_of(culprit.pair)]
        self._paddings = [padding for padding in self._batch.paddings if padding.positions]
        self._row = side.row or 0
        self._name = side.name(outcome.rows["candidate"][culprit.row])

    def __iter__(self) -> Iterator[str]:
        argument = next((one for one in self._inputs.data if one.name == self._name), None)
        if self._culprit.kind == "input" and argument is not None:
            yield from self._other_sample(argument)
            return
        call = self._outcome.pairs.candidate[self._culprit.pair]
        is_training = self._side.flags[call] & CallFlag.TRAINING
        if is_training and "BatchNorm" in self._side.log.site_of(call).type:
            yield "in training mode it normalizes by the statistics of the whole batch. Call eval()"
        elif may_mix_positions(self._outcome, self._culprit):
            causes = [
                *self._reads_padding(),
                *_wrong_masks(self._inputs, self._batch, self._row),
                *self._missing_mask(),
                *self._shifted_positions(),
            ]
            if not causes and self._culprit.kind == "input":
                causes.append(f"row {self._row} was given another {self._name}")
            yield from causes

    def _other_sample(self, argument: Argument) -> Iterator[str]:
        side, call, row = self._side, self._inputs.call, self._row
        is_later = any(
            side.sites[self._outcome.pairs.candidate[root]] == side.sites[call]
            for root in side.batches
            if root < self._culprit.pair
        )
        if is_later and any(
            pad.is_right and pad.call < call and side.sites[pad.call] == side.sites[call]
            for pad in self._paddings
        ):
            yield (
                f"row {row} is padded on the right, so its last position, from which the next "
                "token is chosen, was padding. Pad on the left"
            )
        elif is_later:
            yield (
                f"row {row} was given another {argument.name}, though the earlier steps agree. "
                "Sampling does that, and so does rounding between two nearly equal scores"
            )
        else:
            stack = stack_of(argument.ours, argument.theirs)
            others = [other for other in (stack.holders() if stack else []) if other != row]
            advice = f", but row {others[0]} does. Pass row={others[0]}" if others else ""
            yield f"row {row} of {argument.name} does not hold the reference's sample{advice}"

    def _reads_padding(self) -> Iterator[str]:
        """If the tensor that differs is one end of a sequence that came just before."""
        both = _differing(self._outcome, self._culprit) if self._paddings else None
        if both is None or not both[1].is_floating_point():
            return
        rows, whole = self._outcome.rows[: self._culprit.row], self._side.whole
        for slot in rows["candidate"][rows["role"] == Role.OUTPUT][-4:].tolist():
            sequences = whole.read(slot)
            if sequences is None or sequences.ndim != 3 or len(sequences) != self._batch.size:
                continue
            for padding in (pad for pad in self._paddings if pad.length == sequences.shape[1]):
                for is_padded, position, words in (
                    (padding.is_right, -1, ("right", "last", "left")),
                    (padding.is_left, 0, ("left", "first", "right")),
                ):
                    end = sequences[self._row, position]
                    if is_padded and torch.equal(end.double(), both[1].flatten().double()):
                        yield (
                            f"row {self._row} is padded on the {words[0]}, so the {words[1]} "
                            f"position, which is read there, is padding. Pad on the {words[2]}"
                        )
                        return

    def _missing_mask(self) -> Iterator[str]:
        inputs = self._inputs
        paddings = [pad for pad in self._paddings if pad.call == inputs.call]
        groups = forms.entries(self._side.form(inputs.call, Role.INPUT))
        given = [
            name for _, group in groups for name, part in forms.entries(group) if part != "None"
        ]
        # A recurrent model takes lengths in place of a mask.
        has_mask = any("len" in name.lower() for name in given) or any(
            is_given_as_mask(name, tensor) for name, tensor in inputs.theirs.items()
        )
        if paddings and not has_mask:
            padding = count(len(paddings[0].positions), "position")
            model = call_name(self._side.log, inputs.call)
            # generate() leaves out a mask that is all ones.
            name = "attention_mask" if "input_ids" in inputs.theirs else "mask"
            yield f"row {self._row} has {padding} of padding, and {model} got no {name} to hide it"

    def _shifted_positions(self) -> Iterator[str]:
        both = _differing(self._outcome, self._culprit)
        if both is None or not all(map(metrics.is_integer, both)) or both[0].shape != both[1].shape:
            return
        shifts = torch.unique(both[1].long() - both[0].long()).tolist()
        if len(shifts) == 1 and any(len(pad.positions) == shifts[0] for pad in self._paddings):
            is_left = not any(padding.is_right for padding in self._paddings)
            yield (
                f"the positions of row {self._row} count its padding, and so are {shifts[0]:,} too "
                "high. Pass position_ids that count only real tokens"
                + ", or pad on the right"
                * is_left
            )


def _wrong_masks(inputs: Inputs, batch: Batch, row: int) -> Iterator[str]:
    ours = masks_in(inputs.ours)
    for name, mask in masks_in(inputs.theirs).items():
        given, beams = inputs.theirs[name], len(mask) // batch.size
        # A causal mask is square, with a row for each query in place of each sample.
        is_by_sample = len(mask) == batch.size or len(mask) == beams * batch.size != mask.shape[1]
        # The last query may itself be padding, and then be treated in any way.
        is_unclear = given.ndim == 4 and any(padding.is_right for padding in batch.paddings)
        if is_unclear or not is_by_sample or row >= batch.size:
            continue
        known = [marks for ending, marks in _MARKS_REAL.items() if name.endswith(ending)]
        # An additive mask lets real positions through, whatever its name.
        known = [True] if known and given.is_floating_point() else known
        own = ours[name][0] if name in ours else None
        faults = _mask_faults(mask[row * beams], own, batch.paddings, known or [True, False])
        opened, hidden = min(faults, key=sum, default=(0, 0))
        clauses = [f"lets {count(opened, 'position')} of padding through"] * bool(opened)
        # A mask for each query may also hide what lies outside a sliding window.
        clauses += [f"hides {count(hidden, 'real position')}"] * (hidden > 0 and given.ndim == 2)
        if clauses:
            words = " and ".join(clauses) if known else "does not match its padding"
            yield f"the {name} of row {row} {words}"


def _mask_faults(
    mask: Tensor, own: Tensor | None, paddings: Sequence[Padding], meanings: list[bool]
) -> Iterator[tuple[int, int]]:
    """Yields (padded positions let through, real ones hidden) for each way to read a row's mask.

    `own` is the reference's, which may pad too. `meanings` is what may mark a real position.
    """
    length = len(mask)
    fitting = [pad for pad in paddings if pad.length == length] or [
        pad for pad in paddings if pad.length < length
    ]
    for padding in (pad for pad in fitting if own is None or pad.fits(len(own), length)):
        for marks_real in meanings:
            is_real = torch.zeros(length, dtype=torch.bool)
            is_real[list(padding.others(length))] = True if own is None else own == marks_real
            is_open = mask == marks_real
            yield int((is_open & ~is_real).sum()), int((is_real & ~is_open).sum())


def mask_despite_agreement(outcome: Outcome) -> str:
    """A wrong mask in the row's first call. Half precision can hide what it does."""
    side = outcome.candidate
    if not (isinstance(side, BatchRow) and side.batches):
        return ""
    root, batch = next(iter(side.batches.items()))
    inputs = Inputs(outcome, root, side.whole, outcome.rows[outcome.rows["pair"] == root])
    return next(_wrong_masks(inputs, batch, side.row or 0), "")
