"""The check `batch`: a sample's result does not depend on the other samples, nor on its row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tracemodel.experiments.causes import describe, why_samples_mix
from tracemodel.experiments.inputs import (
    LENGTHS,
    MASK,
    POSITIONS,
    STATE,
    Inputs,
    first_shape,
    other_values,
)
from tracemodel.experiments.locate import Culprit, Fault, amount
from tracemodel.experiments.runs import Bench, RunFailed, Skipped, Variation, tensors_within
from tracemodel.experiments.trials import Readout, Trial
from tracemodel.findings.messages import at_step
from tracemodel.log.wording import first_few

_REORDERED = "the samples change places"


def check_batch(bench: Bench, *, insists: bool) -> Fault | list[str]:
    """Like every check, it returns the fault, or else sentences on what it showed."""
    inputs = Inputs(bench)
    main, axis = inputs.describe(inputs.data[0]), inputs.batch_axis
    if axis is None or any(name.endswith("batch_sizes") for name in inputs.tensors):
        raise Skipped(f"no batch axis can be told in {main}")
    if not insists:
        inputs.refuse_open_axes()
    size = inputs.main.shape[axis]
    if size < 2:
        raise Skipped("the batch has one sample. Trace a batch of two or more")
    readout = Readout.of(bench.baseline, lambda shape: size in shape[: axis + 1])
    if readout is None:
        raise Skipped(f"no result has an axis for the {size} samples of {main}")
    has_varied, failure = False, ""
    for trial, change in _trials(inputs, axis, readout):
        try:
            error, differs = trial.measure()
        except RunFailed as reason:
            failure = f"with other samples {reason}"
            continue
        has_varied |= differs
        if trial.is_over(error):
            return _fault(inputs, trial.culprit(error), change)
    if not has_varied:
        raise Skipped(failure or "changing the samples changed no result")
    when = at_step(bench.log, bench.row)
    shown = f"The {size} samples along axis {axis} of {main} do not affect each other{when}."
    return [shown, *readout.remark(bench.baseline, "samples"), *norm_remark(bench)]


def norm_remark(bench: Bench) -> list[str]:
    if not bench.norms:
        return []
    names = first_few(bench.norms, 1)
    return [f"BatchNorm in training mode ({names}) is meant to mix, and was held still."]


def _trials(inputs: Inputs, axis: int, readout: Readout) -> Iterator[tuple[Trial, str]]:
    bench, size = inputs.bench, inputs.main.shape[axis]
    axes = {name: _axis_of(inputs, name, axis) for name in inputs.tensors}
    rows = torch.arange(size, device="cpu")
    splits = [rows % 2 == 0, *([rows < size // 2] if size > 2 else [])]
    for kept in (part for split in splits for part in (split, ~split)):
        varied = {}
        for name in inputs.data:
            if (own := axes[name]) is not None:
                tensor = inputs.tensors[name].cpu()
                shape = [-1 if other == own else 1 for other in range(tensor.dim())]
                varied[name] = tensor.where(kept.view(shape), other_values(tensor))
        view = partial(_rows, size, rows[kept], rows[kept])
        yield Trial(bench, Variation(varied), view, readout), "the other samples change"
    if _can_reorder(inputs, axes):
        # This also shows a mask that is applied to the wrong sample.
        rolled = {n: inputs.tensors[n].roll(1, own) for n, own in axes.items() if own is not None}
        view = partial(_rows, size, rows.roll(1), rows)
        yield Trial(bench, Variation(rolled), view, readout), _REORDERED


def _axis_of(inputs: Inputs, name: str, axis: int) -> int | None:
    """The input's own batch axis, if it has one beyond doubt."""
    main, shape = inputs.main, inputs.tensors[name].shape
    size = main.shape[axis]
    if inputs.tensors[name] is main:
        return axis
    if main.shape[0] == main.shape[1]:
        is_alike = name in inputs.data and not STATE.search(name) and shape == main.shape
        return axis if is_alike else None
    found = [own for own, length in enumerate(shape[:2]) if length == size]
    if len(found) != 1:
        return None
    return found[0] if found[0] in (0, axis) or STATE.search(name) else None


def _can_reorder(inputs: Inputs, axes: dict[str, int | None]) -> bool:
    """Only if all that belongs to a sample moves with it, and no row has its own random numbers."""
    bench = inputs.bench
    size = inputs.main.shape[inputs.batch_axis or 0]
    for name, tensor in inputs.tensors.items():
        is_shared = MASK.search(name) or POSITIONS.search(name) or tensor.numel() == 1
        has_samples = any(length % size == 0 for length in tensor.shape[:2])
        if axes[name] is None and (has_samples or not is_shared):
            return False
    named = bench.arguments.named()
    has_cache = not set(map(id, inputs.tensors.values())).issuperset(
        map(id, tensors_within(named=named).values())
    )
    has_lists = any(isinstance(item, list | tuple) and len(item) == size for item in named.values())
    has_state = any(history.changed for history, _ in bench.snapshot.states) and not bench.norms
    is_sorted = any(map(LENGTHS.search, named)) and not any(map(LENGTHS.search, inputs.tensors))
    return not (has_cache or has_lists or has_state or is_sorted or bench.baseline.drawn)


def _rows(
    size: int, ours: Tensor, theirs: Tensor, reference: Tensor, other: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """A `View` of some samples. The batch may have been merged with the heads or the positions."""
    if reference.shape != other.shape:
        return
    if reference.shape == (size, size):
        # Each sample's similarity to each other one.
        yield reference[ours][:, ours], other[theirs][:, theirs]
    for axis, length in enumerate(reference.shape):
        is_features = axis == reference.dim() - 1 and axis > 1
        if length == size and not is_features:
            yield reference.index_select(axis, ours), other.index_select(axis, theirs)
        elif length and length % size == 0 and axis < min(2, reference.dim() - 1):
            for sizes, own in (((size, -1), axis), ((-1, size), axis + 1)):
                left, right = (
                    torch.unflatten(reference, axis, sizes),
                    torch.unflatten(other, axis, sizes),
                )
                yield left.index_select(own, ours), right.index_select(own, theirs)


def _fault(inputs: Inputs, culprit: Culprit, change: str) -> Fault:
    bench, main, axis = inputs.bench, inputs.describe(inputs.data[0]), inputs.batch_axis
    size, doubt = len(inputs.main), f"the batch axis of {main} cannot be told"
    for name, tensor in inputs.tensors.items() if inputs.main.dim() == 2 else ():
        is_edges = tensor.dim() == 2 and len(tensor) == 2 != size and not tensor.is_floating_point()
        if tensor is not inputs.main and (is_edges or tensor.shape == (size, size)):
            raise Skipped(f"{doubt}: with {inputs.describe(name)}, its rows may be a graph's nodes")
    if any(t.is_sparse for t in bench.arguments.tensors().values()) and inputs.main.dim() == 2:
        raise Skipped(f"{doubt}: with a sparse input, its rows may be a graph's nodes")
    loops = Counter(
        node.name
        for node in bench.baseline.nodes.values()
        if first_shape(node)[:1] == inputs.main.shape[1:2] != (size,)
    )
    if axis == 0 and (looped := [name for name, calls in loops.items() if calls == size]):
        raise Skipped(f"{doubt}: {looped[0]} is called once for each row, as for steps in time")
    return describe(
        bench,
        culprit,
        "Samples leak into each other",
        why_samples_mix(culprit, is_reordered=change == _REORDERED),
        f"When {change}, a sample agrees on the way in and differs{amount(culprit.error)} on the "
        "way out.",
        f"Axis {axis} of {main} was taken for the batch. If it is not, this is no fault.",
    )
