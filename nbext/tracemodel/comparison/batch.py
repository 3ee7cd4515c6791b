"""One row of a batched run, as if that sample had run alone: `compare(..., row=N)`.

A model's `Inputs` tell how large the batch is and which positions of the row are padding. Each of
the candidate's tensors is then cut down to the shape of its counterpart, and measured again. The
result is a `BatchRow`, which the later stages treat like any other side.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracemodel.comparison import metrics
from tracemodel.comparison.pairs import Pairs, Rename, pair_calls
from tracemodel.comparison.rows import Outcome
from tracemodel.comparison.side import Side
from tracemodel.log.errors import OptionError, TensorUnavailable, TraceFormatError
from tracemodel.log.index import Column, Groups
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Role, Summary
from tracemodel.log.table import Interned
from tracemodel.log.wording import count, progress, tensor_type
from tracemodel.measure.budget import Keeper
from tracemodel.measure.meter import Meter
from tracemodel.torch_private import no_function_modes

_SAME_SAMPLE = 0.02
"""An input may be this far from the sample, since it may have been cast or computed in a batch."""
_CUT_ROLES = Role.INPUT, Role.OUTPUT
_MOST_OFFSETS = 512
_MOST_PADDINGS = 8
_OF_WHOLE_BATCH = re.compile(r"(cache_position|\.(data|batch_sizes|(un)?sorted_indices))$")
"""Positions in a cache rightly count the padding, and a `PackedSequence` interleaves the rows."""
_POOLED = "It is one number for the whole batch."
_NO_PLACE = "The row's place in it could not be told."
_NOT_KEPT = 'A row can only be cut from the whole tensor. Trace the batch with keep="all".'


class Padding(NamedTuple):
    """The positions of a row that the sample does not have."""

    length: int
    """That of the padded row. In `generate()`, later steps add positions after these."""
    positions: tuple[int, ...]
    call: int
    """The candidate's call that was first given it."""

    @property
    def is_left(self) -> bool:
        return 0 in self.positions

    @property
    def is_right(self) -> bool:
        return self.length - 1 in self.positions

    def fits(self, ours: int, theirs: int) -> bool:
        """Whether it explains that an axis has these two lengths."""
        return theirs >= self.length and theirs - ours == len(self.positions)

    def others(self, length: int) -> tuple[int, ...]:
        """The real positions of an axis."""
        return tuple(sorted(set(range(length)).difference(self.positions)))


class Batch(NamedTuple):
    """What one outermost call of the candidate ran on."""

    size: int
    paddings: tuple[Padding, ...]
    """The latest first. An encoder and a decoder each have their own."""


# Finding a sample among a batch's inputs


class Argument(NamedTuple):
    """A tensor that both sides' calls were given."""

    name: str
    ours: Tensor
    theirs: Tensor


class Inputs:
    """The tensors that a pair of calls was given, as far as they can be read."""

    def __init__(self, outcome: Outcome, pair: int, candidate: Side, rows: Column) -> None:
        """`rows` are the pair's, and `candidate` is the whole batch."""
        sides = outcome.reference, candidate
        calls = int(outcome.pairs.reference[pair]), int(outcome.pairs.candidate[pair])
        self.call = calls[1]
        self.ours, self.theirs = (
            {
                side.name(slot): tensor
                for slot in side.log.slots_of(call, Role.INPUT)
                if (tensor := side.read(slot)) is not None
            }
            for side, call in zip(sides, calls, strict=True)
        )
        given = rows[rows["role"] == Role.INPUT][["reference", "candidate"]].tolist()
        names = ((sides[0].name(left), sides[1].name(right)) for left, right in given)
        self.data = [
            Argument(right, self.ours[left], self.theirs[right])
            for left, right in names
            if left in self.ours and right in self.theirs
            if not (is_given_as_mask(right, self.theirs[right]) or is_positions(right))
        ]
        """Those that hold the samples themselves."""


def is_given_as_mask(name: str, tensor: Tensor) -> bool:
    return "mask" in name.lower() or tensor.dtype == torch.bool


def is_positions(name: str) -> bool:
    return "position" in name.lower() or name.lower() in ("pos", "pos_ids", "input_pos")


def masks_in(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each mask as booleans, `[batch, position]`. Of one for each query, the last query's."""
    return {
        name: metrics.kept_by(mask if mask.ndim == 2 else mask[:, 0, -1])
        for name, mask in tensors.items()
        if is_given_as_mask(name, mask)
        and mask.ndim in (2, 4)
        and mask.numel()
        and metrics.is_mask(mask)
    }


class Stack(NamedTuple):
    """A sample and a batch, with their batch axes moved to the front."""

    sample: Tensor
    rows: Sequence[Tensor]
    """Each is as large as the sample along the batch axis, which is more than 1 for beams."""
    axis: int | None
    """The one along which the rows are longer than the sample."""

    def find(self, row: int, hints: Sequence[tuple[int, ...]] = ()) -> tuple[int, ...] | None:
        """The positions of the row that hold the sample, or `None`. `hints` are tried first."""
        if self.axis is None:
            return () if _distance(self.sample, self.rows[row]) <= _SAME_SAMPLE else None
        ours, theirs = self.sample.shape[self.axis], self.rows[row].shape[self.axis]
        starts = dict.fromkeys([theirs - ours, *range(min(theirs - ours, _MOST_OFFSETS))])
        for places in (hints, (range(start, start + ours) for start in starts)):
            for place in (place for place in places if len(place) == ours):
                part = self.rows[row].index_select(self.axis, torch.tensor(place).long())
                if _distance(self.sample, part) <= _SAME_SAMPLE:
                    return tuple(place)
        return None

    def holders(self) -> list[int]:
        """The rows that hold the sample."""
        return [row for row in range(len(self.rows)) if self.find(row) is not None]


def stack_of(sample: Tensor, batch: Tensor) -> Stack | None:
    """`None` unless their shapes allow that one is a batch, perhaps padded, of the other's kind."""
    stacks = []
    for axis in range(min(batch.ndim, 2)):
        ours = sample.unsqueeze(axis) if sample.ndim == batch.ndim - 1 >= axis else sample
        if ours.ndim != batch.ndim or not (ours.numel() and batch.numel()):
            continue
        ours, theirs = ours.movedim(axis, 0), batch.movedim(axis, 0)
        longer = [
            other for other in range(1, ours.ndim) if ours.shape[other] != theirs.shape[other]
        ]
        is_even = len(ours) == 1 or (axis == 0 and len(theirs) % len(ours) == 0)
        if is_even and len(longer) < 2 and all(ours.shape[at] < theirs.shape[at] for at in longer):
            stacks.append(Stack(ours, torch.split(theirs, len(ours)), next(iter(longer), None)))
    stacks.sort(key=lambda stack: (len(stack.rows) == 1, len(stack.sample) > 1))
    holding = (stack for stack in stacks if len(stacks) > 1 and stack.holders())
    return next(holding, stacks[0] if stacks else None)


def _distance(ours: Tensor, theirs: Tensor) -> float:
    if metrics.is_integer(ours) and metrics.is_integer(theirs):
        return 0.0 if torch.equal(ours.long(), theirs.long()) else math.inf
    found = metrics.measure(ours, theirs, metrics.Tolerance(0, 0))
    return math.inf if found.non_finite_mismatches else found.relative_error


def _batch_of(inputs: Inputs, row: int, earlier: Batch | None) -> Batch | None:
    """The values say where the sample lies. A mask is only a hint, since it may be the fault."""
    stacks = [stack for _, *both in inputs.data if (stack := stack_of(*both))]
    if not stacks:
        return earlier
    plainest = min(stacks, key=lambda one: (len(one.sample) > 1, len(one.rows) == 1))
    size, samples = len(plainest.rows), len(plainest.sample)
    if row >= size:
        if earlier is not None:
            return Batch(size, ())
        rows = count(size, "row") + f" of {samples} samples, the reference's size" * (samples > 1)
        raise OptionError(f"There is no row {row}: the candidate's batch has {rows}.")
    paddings = list(earlier.paddings if earlier else ())
    for stack in (stack for stack in stacks if len(stack.rows) == size and stack.sample.ndim > 1):
        padding = _padding_of(stack, inputs, row, paddings)
        # Another batch of the same length has its own padding.
        paddings = [
            padding,
            *(old for old in paddings if old.length != padding.length or old.call == inputs.call),
        ]
    return Batch(size, tuple(dict.fromkeys(paddings))[:_MOST_PADDINGS])


def _padding_of(stack: Stack, inputs: Inputs, row: int, known: list[Padding]) -> Padding:
    if stack.axis is None:
        return Padding(stack.sample.shape[1], (), inputs.call)
    ours, theirs = stack.sample.shape[stack.axis], stack.rows[row].shape[stack.axis]
    calls = {old.others(theirs): old.call for old in known if old.fits(ours, theirs)}
    masks = [mask for mask in masks_in(inputs.theirs).values() if mask.shape[1] == theirs]
    marked = [mask[row * len(mask) // len(stack.rows)] for mask in masks]
    hints = [
        tuple(is_real.nonzero()[:, 0].tolist()) for mask in marked for is_real in (mask, ~mask)
    ]
    hints = [hint for hint in (*calls, *hints) if len(hint) == ours]
    # If the row holds another sample, any place will show that the inputs differ.
    real = stack.find(row, hints) or next(iter(hints), tuple(range(ours)))
    padded = tuple(sorted(set(range(theirs)).difference(real)))
    return Padding(theirs, padded, calls.get(real, inputs.call))


# Cutting a tensor down to the row


class Cut(NamedTuple):
    """A part of a tensor of the batch."""

    indices: tuple[tuple[int, ...] | None, ...]
    """By axis. `None` takes all."""
    shape: tuple[int, ...]
    part: int | None = None
    """Of a nested tensor, which has no padding: the row."""

    def of(self, tensor: Tensor) -> Tensor:
        tensor = metrics.plain(tensor) if self.part is None else tensor.unbind()[self.part]
        for axis, indices in enumerate(self.indices):
            if indices is not None:
                tensor = tensor.index_select(axis, torch.tensor(indices).long())
        return tensor.reshape(self.shape).contiguous()


def _cuts(ours: tuple[int, ...], theirs: tuple[int, ...], batch: Batch, row: int) -> list[Cut]:
    """The ways to get the sample's shape. Where axes were flattened, there are several."""
    shapes = [ours]
    if len(theirs) == len(ours) + 1:
        axes = (axis for axis, length in enumerate(theirs) if length == batch.size)
        shapes = [(*ours[:axis], 1, *ours[axis:]) for axis in axes]
    ways = []
    for shape in (shape for shape in shapes if len(shape) == len(theirs)):
        has_batch_axis = (1, batch.size) in zip(shape[:2], theirs, strict=False)
        choices = [
            list(_choices(*lengths, batch, row)) or _shortened(*lengths, batch) * has_batch_axis
            for lengths in zip(shape, theirs, strict=True)
        ]
        ways += [
            Cut(tuple(indices for indices, _ in way), ours)
            for way in product(*choices)
            if sum(takes_row for _, takes_row in way) <= 1
        ]
    return list(dict.fromkeys(ways))


def _choices(
    ours: int, theirs: int, batch: Batch, row: int
) -> Iterator[tuple[tuple[int, ...] | None, bool]]:
    """Yields (the indices to take along one axis, whether they pick the row)."""
    if ours == theirs:
        yield None, False
        return
    yield from ((pad.others(theirs), False) for pad in batch.paddings if pad.fits(ours, theirs))
    each, rest = divmod(theirs, batch.size)
    if rest or batch.size == 1 or row >= batch.size:
        return
    places = [pad.others(each) for pad in batch.paddings if pad.fits(ours, each)]
    for place in [tuple(range(each))] if each == ours else places:
        yield tuple(row * each + position for position in place), True
        yield tuple(position * batch.size + row for position in place), True


def _shortened(ours: int, theirs: int, batch: Batch) -> list[tuple[tuple[int, ...] | None, bool]]:
    """A convolution changes the length of a sequence, but padding at its end stays at the end."""
    sides = {(pad.is_left, pad.is_right) for pad in batch.paddings if pad.positions}
    return [(tuple(range(ours)), False)] if ours < theirs and sides == {(False, True)} else []


class BatchRow(Side):
    """A side with the calls and slots of a batched run, and only one row of each paired tensor."""

    def __init__(self, outcome: Outcome, row: int) -> None:
        """`outcome` has paired the reference's tensors with those of the whole batch."""
        self.whole = whole = outcome.candidate
        self.batches = _batches(outcome, row)
        """By outermost pair."""
        cutter = _Cutter(outcome, row, self.batches)
        self._cuts, self._why_unread = cutter.cuts, cutter.why_unread
        super().__init__(whole.label, cutter.log(), whole.fetch, whole.weights_now)
        self.row, self.is_native = row, whole.is_native
        self.pooled = [slot for slot, why in cutter.why_unread.items() if why is _POOLED]

    def fetch(self, slot: int) -> Tensor:
        if slot in self._why_unread:
            raise TensorUnavailable(self._why_unread[slot])
        tensor = self.whole.fetch(slot)
        return self._cuts[slot].of(tensor) if slot in self._cuts else tensor

    def is_kept(self, slot: int) -> bool:
        return slot not in self._why_unread and self.whole.is_kept(slot)


def row_of(reference: Side, whole: Side, rename: Rename | None, row: int) -> tuple[BatchRow, Pairs]:
    """Cutting needs the pairs, and a port's layers pair by their values, which need the cut."""
    sides = reference, whole
    sizes = [side.numels[side.main_inputs[side.main_inputs != NONE][:1]].sum() for side in sides]
    scale = sizes[1] / sizes[0] if min(sizes) > 0 else 1
    first = pair_calls(reference, whole, rename, scale)
    side = BatchRow(Outcome(reference, whole, first, None), row)
    pairs = pair_calls(reference, side, rename, scale)
    if np.array_equal([first.reference, first.candidate], [pairs.reference, pairs.candidate]):
        return side, pairs
    return BatchRow(Outcome(reference, whole, pairs, None), row), pairs


def _batches(outcome: Outcome, row: int) -> dict[int, Batch]:
    rows, pairs = outcome.rows, outcome.pairs
    by_pair, batches, batch = Groups(rows["pair"]), {}, None
    has_inputs = np.unique(rows["pair"][rows["role"] == Role.INPUT])
    roots = np.flatnonzero((pairs.parent == NONE) & ~outcome.reference.is_op[pairs.reference])
    # A forward() that was called directly has no inputs, so its first child stands in for it.
    for root, first in zip(roots.tolist(), has_inputs.searchsorted(roots).tolist(), strict=True):
        if first < len(has_inputs):
            pair = int(has_inputs[first])
            inputs = Inputs(outcome, pair, outcome.candidate, rows[by_pair[pair]])
            batch = _batch_of(inputs, row, batch)
            if batch is None:
                raise OptionError(_why_no_batch(outcome, inputs, rows[by_pair[pair]]))
        if batch is not None:
            batches[root] = batch
    return batches


def _why_no_batch(outcome: Outcome, inputs: Inputs, rows: Column) -> str:
    if not (inputs.ours and inputs.theirs):
        label = outcome.both[bool(inputs.ours)].label
        return f'row needs the inputs, which the {label} lacks. Trace it with keep="all".'
    slots = [(side, int(rows[0][side.label])) for side in outcome.both]
    ours, theirs = (
        f"{side.name(slot)} {tensor_type(side.signature(slot), device=False)}"
        for side, slot in slots
    )
    return (
        f"row needs one sample as the reference and a batch as the candidate, but {ours} cannot "
        f"be a row of {theirs}."
    )


class _Cutter:
    """Cuts and measures the candidate's inputs and outputs. It holds one tensor at a time."""

    def __init__(self, outcome: Outcome, row: int, batches: dict[int, Batch]) -> None:
        self._reference, self._whole = outcome.both
        self._row = row
        self.cuts: dict[int, Cut] = {}
        self.why_unread: dict[int, str] = {}
        """By slot, like `cuts`."""
        self._measured = Log()
        self._meter = Meter(self._measured, Keeper(self._measured, 0))
        self._tickets: dict[int, int] = {}
        """By slot: its value in `_measured`."""
        self._shapes: dict[int, tuple[int | None, ...] | None] = {}
        """By slot: the shape of its counterpart."""
        rows = outcome.rows[np.isin(outcome.rows["role"], _CUT_ROLES)]
        roots = np.array(list(batches), np.int64)
        known: dict[tuple[int, int, int], int] = {}
        cells = rows[["pair", "reference", "candidate"]].tolist()
        for pair, left, right in progress(cells, len(cells), f"Reading row {row}"):
            root = int(roots[roots.searchsorted(pair, side="right") - 1]) if len(roots) else NONE
            key = root, self._reference.values[left], self._whole.values[right]
            self._shapes[right] = self._reference.signature(left).shape
            # Operators also build masks and indices, which have no one place for a row.
            is_op = self._whole.is_op[self._whole.owners[right]]
            if root == NONE or is_op or _OF_WHOLE_BATCH.search(self._whole.name(right)):
                self.why_unread[right] = _NO_PLACE
            elif (twin := known.setdefault(key, right)) == right:
                self._cut(left, right, batches[root])
            else:
                self._copy(twin, right)
        self._cut_unpaired(outcome.unpaired()[1])

    def _cut_unpaired(self, calls: Column) -> None:
        """Like the paired tensors of their shape, so that their values may yet pair them."""
        whole = self._whole

        def kind(slot: int) -> tuple[int, object]:
            return whole.steps[whole.owners[slot]], whole.signature(slot).shape

        cuts = {kind(slot): cut for slot, cut in self.cuts.items() if cut.part is None}
        is_wanted = np.isin(whole.owners, calls[~whole.is_op[calls]])
        for slot in np.flatnonzero(is_wanted & np.isin(whole.roles, _CUT_ROLES)).tolist():
            if kind(slot) in cuts and (tensor := whole.read(slot)) is not None:
                self._measure(slot, cuts[kind(slot)], tensor)

    def _measure(self, slot: int, cut: Cut, tensor: Tensor) -> None:
        self.cuts[slot] = cut
        with no_function_modes():
            self._tickets[slot] = self._meter.measure(cut.of(tensor), None)

    def _copy(self, twin: int, slot: int) -> None:
        if twin in self.why_unread:
            self.why_unread[slot] = self.why_unread[twin]
        elif twin in self.cuts:
            self.cuts[slot], self._tickets[slot] = self.cuts[twin], self._tickets[twin]

    def _cut(self, left: int, right: int, batch: Batch) -> None:
        ours, theirs = _shape(self._reference, left), _shape(self._whole, right)
        if ours is not None and ours == theirs:
            is_number = math.prod(ours) == 1 and self._whole.is_float[self._whole.values[right]]
            if is_number and batch.size > 1:
                self.why_unread[right] = _POOLED
            return
        is_nested = self._whole.signature(right).layout in ("nested", "jagged")
        cuts = [] if ours is None or theirs is None else _cuts(ours, theirs, batch, self._row)
        if ours is None or not (cuts or is_nested):
            self.why_unread[right] = _NO_PLACE
            return
        try:
            tensor = self._whole.fetch(right)
        except TraceFormatError:
            raise
        except TensorUnavailable:
            self.why_unread[right] = self._whole.why_unread(right) or _NOT_KEPT
            return
        if is_nested:
            sizes = [part.numel() for part in tensor.unbind()[self._row : self._row + 1]]
            cuts = [Cut((), ours, self._row)] if sizes == [math.prod(ours)] else []
        if (cut := self._nearest(cuts, left, tensor)) is None:
            self.why_unread[right] = _NO_PLACE
        else:
            self._measure(right, cut, tensor)

    def _nearest(self, cuts: list[Cut], left: int, tensor: Tensor) -> Cut | None:
        if len(cuts) < 2:
            return next(iter(cuts), None)
        ours = self._reference.read(left)
        return None if ours is None else min(cuts, key=lambda cut: _distance(ours, cut.of(tensor)))

    def log(self) -> Log:
        """The candidate's log, with new values in the slots that were cut or left unread."""
        with no_function_modes():
            self._meter.drain()
        old, measured = self._whole.log, self._measured
        log = old.copy()
        log.names = Interned(old.names)
        values = log.slots.column("value")
        start = len(log.values)
        for ticket in range(len(measured.values)):
            row = measured.values[ticket]
            signature = log.signatures.add(measured.signature_of(ticket))
            note = NONE if row.note == NONE else log.names.add(measured.names[row.note])
            log.values.append(signature, row.fingerprint, note, *measured.summary_of(ticket))
        for slot, ticket in self._tickets.items():
            values[slot] = start + ticket
        for slot, why in self.why_unread.items():
            shape, whole = self._shapes[slot], old.signature_of(values[slot])
            numel = None if shape is None else math.prod(length or 0 for length in shape)
            signature = log.signatures.add(whole._replace(shape=shape, numel=numel))
            values[slot] = log.values.append(signature, 0, log.names.add(why), *Summary())
        log.slots.update(np.arange(len(values)), {"value": values})
        return log


def _shape(side: Side, slot: int) -> tuple[int, ...] | None:
    shape = side.signature(slot).shape
    return None if shape is None or None in shape else tuple(length or 0 for length in shape)
