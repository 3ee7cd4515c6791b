"""One of the two runs: its index, and the facts about its tensors that a comparison needs."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, reduce

import numpy as np
from torch import Tensor

from tracemodel.comparison.metrics import SINGLE, Epsilon, epsilon_of, is_fill, plain, roundoff_of
from tracemodel.findings.messages import at_step
from tracemodel.log.errors import TensorUnavailable, TraceFormatError
from tracemodel.log.forms import TENSOR, Form, entries
from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Gap, Role, Signature, Site
from tracemodel.log.wording import call_name

SIDE_NAMES = "reference", "candidate"
_CONVOLUTION = re.compile(r"conv(_transpose)?\dd|convolution|lstm$|gru$|rnn_(tanh|relu)$")
_CONVOLVING_CLASS = re.compile(r"Conv(Transpose)?\dd|(LSTM|GRU|RNN)$")
_PRODUCT = re.compile(r"mm$|matmul|linear|einsum|dot|attention|cell$")


class Side:
    """Arrays by value have one more cell, which `NONE` picks and which says "unknown"."""

    row: int | None = None
    """The row of the batch, if the side stands for only that."""
    pooled: Sequence[int] = ()
    """With `row`: the slots of numbers, such as a loss, to which every row has added."""

    def __init__(
        self,
        label: str,
        log: Log,
        fetch: Callable[[int], Tensor],
        weights_now: Callable[[int], Mapping[str, Tensor]],
    ) -> None:
        """`fetch` gives a slot's tensor, and `weights_now` a call's weights if they are live."""
        self.label = label
        """One of `SIDE_NAMES`, and so the column of its slots in the rows."""
        self.log, self._fetch, self.weights_now = log, fetch, weights_now
        self.is_old = any(site.hooks is None for site in log.sites)
        """Whether the first release saved it, which recorded no hooks, digests or TF32 flags."""
        self.earlier_passes: dict[int, list[int]] = {}
        """By gradient: those of earlier backward passes, if it is to be compared as their sum."""
        self.index = index = log.index
        # Short names for the parts of the index that every stage uses.
        self.owners, self.roles, self.names, self.values = (
            index.slots[name] for name in ("call", "role", "name", "value")
        )
        self.parents, self.sites, self.steps, self.flags = (
            index.calls[name] for name in ("parent", "site", "step", "flags")
        )
        self.is_op, self.is_leaf = index.is_op, index.is_leaf
        self.enters, self.exits = index.enters, index.exits
        self.numels = index.by_signature(_numel, NONE)
        self.is_float = index.by_signature(lambda meta: roundoff_of(meta.dtype) > 0, False)
        self.is_sharded = index.by_signature(_is_sharded, False)
        self.fingerprints = np.append(index.values.read("fingerprint"), np.uint64(0))
        mean, std, rms, least, greatest = self._read_statistics()
        self.peaks = np.fmax(np.abs(least), np.abs(greatest))
        """By value: the largest magnitude."""
        sizes = np.fmax(rms, np.hypot(mean, std))
        self.sizes = np.where(np.isnan(sizes), self.peaks, sizes)
        """By value: the typical magnitude."""
        is_bool = index.by_signature(lambda meta: meta.dtype == "bool", False)
        self.is_mask = is_bool | is_fill(least) | (self.counts("negative_inf") > 0)
        """By value: whether it is boolean, or holds a number that stands for "masked out"."""

    @property
    def main_outputs(self) -> Column:
        """By call: the value of its first output."""
        return self.index.first_outputs

    def fetch(self, slot: int) -> Tensor:
        """The slot's tensor, or `TensorUnavailable`."""
        if slot not in self.earlier_passes:
            return self._fetch(slot)
        return reduce(Tensor.add, map(self._fetch, [*self.earlier_passes[slot], slot]))

    def read(self, slot: int) -> Tensor | None:
        """The slot's whole tensor as a strided one, if it can be had."""
        try:
            tensor = plain(self.fetch(slot))
        except TraceFormatError:
            # A damaged file must not pass as a tensor that was never kept.
            raise
        except TensorUnavailable:
            return None
        sharding = self.signature(slot).sharding
        return tensor if sharding is None or tensor.shape == sharding.global_shape else None

    def is_kept(self, slot: int) -> bool:
        return int(self.values[slot]) in self.log.store

    def values_in(self, rows: Column) -> Column:
        """This side's value in each row; `NONE` for a missing gradient."""
        slots = rows[self.label]
        return np.where(slots == NONE, NONE, self.values[slots])

    def counts(self, name: str) -> Column:
        """One of the summaries' counts, for each value."""
        return np.append(self.index.values.read(name), NONE)

    def signature(self, slot: int) -> Signature:
        return self.log.signatures[self.index.values["signature"][self.values[slot]]]

    def name(self, slot: int) -> str:
        return self.log.names[self.names[slot]]

    def call_name(self, call: int) -> str:
        return call_name(self.log, call) + at_step(self.log, call)

    def turn(self, call: int) -> str:
        """`step 3`, or in a training loop `iteration 3`."""
        return f"{self.log.training.unit} {self.log.iteration_of(call):,}"

    def why_unread(self, slot: int) -> str:
        """Why the tensor's elements were not read, or an empty string if they were."""
        note = self.log.values[self.values[slot]].note
        return "" if note == NONE else self.log.names[note]

    def form(self, call: int, role: Role) -> Form:
        """The form of a call's inputs or outputs. An unknown form counts as a tensor."""
        row = self.log.calls[call]
        form = row.input_form if role == Role.INPUT else row.output_form
        return TENSOR if form == NONE else self.log.forms[form]

    def epsilon(self, call: int) -> Epsilon | None:
        return epsilon_of(self.log.site_of(call), is_double=bool(self.is_double[call]))

    def main_result(self, call: int) -> int:
        """The slot of its logits, or else of its first output that is more than a number."""
        return min(
            self.log.slots_of(call, Role.OUTPUT),
            key=lambda slot: (
                self.name(slot) != "output.logits",
                self.numels[self.values[slot]] == 1,
            ),
        )

    def result_lists(self, call: int) -> tuple[str, ...]:
        """The prefixes, such as `output.`, of the results whose position is their meaning.

        Those are the items of a list, or of a tuple of over two tensors of one shape and dtype.
        """
        slots = self.log.slots_of(call, Role.OUTPUT)
        signatures = {self.name(slot): self.signature(slot) for slot in slots}

        def search(name: str, form: Form) -> Iterator[str]:
            parts = {f"{name}.{key}": part for key, part in entries(form)}
            kind, alike = form and form[0], {signatures.get(path) for path in parts}
            is_uniform = len(parts) > 2 and len(alike) == 1 and None not in alike
            if kind == "list" or (kind == "tuple" and is_uniform):
                yield name + "."
            for path, part in parts.items():
                yield from search(path, part)

        return tuple(search("output", self.form(call, Role.OUTPUT)))

    def source_sizes(self, slots: Column) -> Column:
        """The typical magnitude of what each tensor was computed from, or NaN."""
        calls = self.owners[slots]
        inputs = self.main_inputs[calls]
        sizes = np.where(self.is_float[inputs], self.sizes[inputs], np.nan)
        sizes[self.roles[slots] != Role.OUTPUT] = np.nan
        own, above = self._output_gradients[calls], self._output_gradients[self.parents[calls]]
        # A bias's gradient is a sum over positions, and so is its error.
        terms = np.maximum(self.numels[own] / np.maximum(self.numels[self.values[slots]], 1), 1)
        arriving = np.fmax(self.sizes[own] * np.sqrt(terms), self.sizes[above])
        return np.where(self.roles[slots] == Role.GRAD, arriving, sizes)

    @cached_property
    def _output_gradients(self) -> Column:
        slots = np.flatnonzero(self.roles == Role.GRAD)
        slots = slots[self.roles[self.gradient_of[slots]] == Role.OUTPUT]
        return np.append(self._last_of_each_call(slots), NONE)

    @cached_property
    def is_native(self) -> bool:
        """Whether tracemodel recorded it. Other tools' dumps leave much out."""
        return bool(self.fingerprints.any())

    @property
    def skips_steps(self) -> bool:
        """Whether it ran steps that it did not record. An old trace notes no gaps."""
        has_holes = self.is_old and len(self.index.steps) <= self.index.steps.max(initial=NONE)
        return Gap.STEPS in self.log.gaps or bool(has_holes)

    @cached_property
    def has_all_gradients(self) -> bool:
        """Whether a missing gradient was never made. A dump or an exception may leave some out."""
        return self.is_native and NONE not in self.log.failures and Gap.FAULT not in self.log.gaps

    @cached_property
    def is_double(self) -> Column:
        """By call: whether its main input is of float64."""
        doubles: Column = self.index.by_signature(lambda meta: meta.dtype == "float64", False)
        return np.take(doubles, self.main_inputs)

    @cached_property
    def may_use_tf32(self) -> Column:
        """By call: whether its own code may have multiplied in TF32.

        cuDNN is allowed to by default, which must not excuse a model that has no use for it.
        """
        matmul, cudnn = (
            self.flags & int(flag) > 0 for flag in (CallFlag.TF32_MATMUL, CallFlag.TF32_CUDNN)
        )
        if self.is_old:
            # torch's defaults are the best guess.
            on_cuda = self.index.by_signature(lambda meta: meta.device.startswith("cuda"), False)
            cudnn = on_cuda[self.main_inputs]
        if not (matmul | cudnn).any():
            return np.zeros(len(self.sites), bool)
        convolves = self.index.by_site(_convolves) | any(
            map(_convolves, self.index.unrecorded_sites)
        )
        multiplies = (
            self.index.by_site(_may_multiply) | convolves | bool(self.index.unrecorded_sites)
        )
        multiplies |= self.flags & int(CallFlag.OPAQUE) > 0
        may_use: Column = (matmul & multiplies | cudnn & convolves) & (self.roundoffs == SINGLE)
        return may_use

    @cached_property
    def may_center(self) -> Column:
        """By call: whether it may be a norm that subtracts a mean, going by class or weights."""
        is_norm = self.index.by_site(lambda site: "Norm" in site.type)
        is_rms = self.index.by_site(lambda site: "RMS" in site.type.upper())
        is_vector = self.index.by_signature(lambda meta: len(meta.shape or ()) == 1, False)[
            self.values
        ]
        owners = self.owners[is_vector & (self.roles == Role.PARAMETER)]
        is_norm |= np.bincount(owners, minlength=len(self.sites)) == 2
        may_center: Column = is_norm & ~is_rms & self.is_leaf & ~self.is_op
        return may_center

    @cached_property
    def gradient_of(self) -> Column:
        return self.index.slots["grad_of"]

    @cached_property
    def non_finite_counts(self) -> Column:
        """By value: the counts of NaN and of Inf. A shard's say nothing of the whole."""
        return np.where(self.is_sharded, NONE, [self.counts("nan"), self.counts("inf")])

    @cached_property
    def statistics(self) -> Column:
        """By value: [mean, std, root mean square, min, max]. Equal runs never need them."""
        return np.array(self._read_statistics())

    @cached_property
    def main_inputs(self) -> Column:
        """By call: the value of its largest input, preferring activations to masks and indices."""
        slots = np.flatnonzero(self.roles == Role.INPUT)
        values = self.values[slots]
        was_read = ~np.isnan(self.sizes[values])
        order = np.lexsort(
            (-slots, self.numels[values], self.is_float[values], ~self.is_mask[values], was_read)
        )
        return self._last_of_each_call(slots[order])

    @cached_property
    def own_weights(self) -> Column:
        """By call: how many weights it has. Biases are left out, as a port may lack them."""
        slots = np.flatnonzero(self.roles == Role.PARAMETER)
        values = self.values[slots]
        is_matrix = self.index.by_signature(lambda meta: len(meta.shape or ()) > 1, False)[values]
        matrices, largest = np.zeros((2, len(self.sites)), np.int64)
        np.add.at(matrices, self.owners[slots], self.numels[values] * is_matrix)
        np.maximum.at(largest, self.owners[slots], self.numels[values])
        return np.maximum(matrices, largest)

    @cached_property
    def passes_through(self) -> Column:
        """By call: whether it returned its input, as dropout does in evaluation."""
        same: Column = (self.main_inputs == self.main_outputs) & (self.main_outputs != NONE)
        return same

    @cached_property
    def roundoffs(self) -> Column:
        """By call: the coarsest rounding among its tensors and autocast."""
        coarsest = np.zeros(len(self.sites))
        by_value = self.index.by_signature(lambda meta: roundoff_of(meta.dtype), 0.0)
        np.maximum.at(coarsest, self.owners, by_value[self.values])
        for flag in (CallFlag.AUTOCAST_FLOAT16, CallFlag.AUTOCAST_BFLOAT16):
            dtype = str(flag.name).removeprefix("AUTOCAST_").lower()
            coarsest = np.maximum(coarsest, roundoff_of(dtype) * (self.flags & int(flag) > 0))
        return coarsest

    @cached_property
    def angle_errors(self) -> Column:
        """By call: a rounded buffer's error times the largest position, as in rotary embeddings."""
        buffers, positions = np.zeros((2, len(self.sites)))
        rounding = self.index.by_signature(lambda meta: roundoff_of(meta.dtype), 0.0)[self.values]
        np.maximum.at(buffers, self.owners, rounding * (self.roles == Role.BUFFER))
        is_position = (self.roles == Role.INPUT) & (rounding == 0)
        np.fmax.at(positions, self.owners[is_position], self.peaks[self.values[is_position]])
        errors: Column = np.minimum(buffers * positions / 16, 0.4) * (self.own_weights == 0)
        return errors

    @cached_property
    def crashed(self) -> Column:
        """By call: whether an exception that no module caught left it."""
        crashed, origins = np.zeros(len(self.sites), bool), set(self.log.crashes)
        for call, failure in self.log.failures.items():
            if call != NONE and failure.origin in origins:
                crashed[call] = True
        return crashed

    def _last_of_each_call(self, slots: Column) -> Column:
        values = np.full(len(self.sites), NONE, np.int32)
        values[self.owners[slots]] = self.values[slots]
        return values

    def _read_statistics(self) -> list[Column]:
        names = "mean", "std", "norm", "min", "max"
        columns = [np.append(self.index.values.read(name), np.nan) for name in names]
        columns[2] /= np.sqrt(np.maximum(self.numels, 1))
        for column in columns:
            column[np.isinf(column) | self.is_sharded] = np.nan
        return columns


def summary_distance(
    reference: Side, candidate: Side, left: Column, right: Column, *, extremes: bool = True
) -> Column:
    """How far apart the summaries of values are, relative to their size. NaN if unknown."""
    size = np.fmax(reference.sizes[left], candidate.sizes[right]) + 1e-300
    peak = np.fmax(reference.peaks[left], candidate.peaks[right]) + 1e-300
    distance: Column = np.full(size.shape, np.nan)
    for row, scale in enumerate((size, size, size, peak, peak) if extremes else (size,) * 3):
        gap = np.abs(reference.statistics[row][left] - candidate.statistics[row][right])
        distance = np.fmax(distance, gap / scale)
    return distance


def _convolves(site: Site) -> bool:
    if site.kind == "op":
        return bool(_CONVOLUTION.search(site.type))
    return site.convolves or (site.hooks is None and bool(_CONVOLVING_CLASS.search(site.type)))


def _may_multiply(site: Site) -> bool:
    """Of torch's own layers and operators it is known which multiply matrices."""
    is_torch = site.qualified_name.startswith("torch.")
    return not is_torch or bool(_PRODUCT.search(site.type.lower()))


def _numel(signature: Signature) -> int:
    if signature.sharding is not None:
        return int(np.prod(signature.sharding.global_shape))
    return NONE if signature.numel is None else signature.numel


def _is_sharded(signature: Signature) -> bool:
    """Whether the summary is of a part, and so says nothing of the whole."""
    return signature.sharding is not None and not signature.sharding.is_replicated
