"""Facts about every call's subtree, worked out for a whole log at once."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tracemodel.log.log import Log
from tracemodel.log.rows import NONE, CallFlag, Role, Signature, Site

Numbers: TypeAlias = NDArray[Any]


class Placement(NamedTuple):
    """Where a weight lives, and as what."""

    device: str
    dtype: str


class Subtrees:
    """Arrays with one cell for each call that the log had when this was made."""

    def __init__(self, log: Log) -> None:
        self._log = log
        # Slots are counted first, so that a log that still grows has all of their calls.
        self._slot_count = len(log.slots)
        self.parents = log.calls.column("parent")
        self.sites = log.calls.column("site")[: len(self.parents)]

    @cached_property
    def structures(self) -> NDArray[np.uint64]:
        """Equal for calls that ran the same layers on the same shapes, dtypes and devices."""
        sites = self._log.sites
        opaque = self._log.calls.column("flags")[: len(self.sites)] & int(CallFlag.OPAQUE)
        types = number_each((site.kind, site.type, site.qualified_name) for site in sites)
        hashes = mix(types[self.sites], opaque) + self._tensor_hashes()
        names = number_each(_own_name(site) for site in sites)[self.sites]
        places = mix(names, self._sibling_positions())
        for level in self._levels:
            np.add.at(hashes, self.parents[level], mix(hashes[level], places[level]))
        return hashes

    @cached_property
    def sizes(self) -> Numbers:
        """How many calls each subtree has, counting its root."""
        return self._summed(np.ones(len(self.sites), np.int32))

    @cached_property
    def first_outputs(self) -> Numbers:
        """The value of each call's first output, or `NONE`."""
        calls, values = self._outputs
        owners, first = np.unique(calls, return_index=True)
        outputs = np.full(len(self.sites), NONE, np.int32)
        outputs[owners] = values[first]
        return outputs

    def with_output_among(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """Which calls returned one of the values that `chosen` marks."""
        calls, values = self._outputs
        marked = np.zeros(len(self.sites), bool)
        marked[calls[chosen[values]]] = True
        return marked

    def usual_placement(self, call: int) -> Placement | None:
        """That of most weights in the call's subtree."""
        placements, usual = self._usual_placements
        return None if usual[call] == NONE else placements[int(usual[call])]

    @cached_property
    def _usual_placements(self) -> tuple[list[Placement], Numbers]:
        roles = self._slot_column("role")
        weights = np.flatnonzero((roles == Role.PARAMETER) | (roles == Role.BUFFER))
        calls, signatures = self._slot_column("call")[weights], self._signatures[weights]
        known = list(self._log.signatures)
        cases, case_of = _distinct(signatures * 2 + (roles[weights] == Role.BUFFER))
        found = [placement_of(known[case // 2], buffer=bool(case % 2)) for case in cases]
        placements = list(dict.fromkeys(one for one in found if one is not None))
        usual = np.full(len(self.sites), NONE, np.int32)
        most = np.zeros(len(self.sites), np.int64)
        for number, placement in enumerate(placements):
            chosen = np.array([one == placement for one in found])[case_of]
            totals = self._summed(np.bincount(calls[chosen], minlength=len(self.sites)))
            usual[totals > most] = number
            most = np.maximum(most, totals)
        return placements, usual

    def _summed(self, amounts: Numbers) -> Numbers:
        for level in self._levels:
            np.add.at(amounts, self.parents[level], amounts[level])
        return amounts

    @cached_property
    def _levels(self) -> list[Numbers]:
        """The calls that have a parent, grouped by depth, deepest first."""
        above = self.parents.copy()
        depths = (above != NONE).astype(np.int32)
        # Each round doubles the distance to `above`, so a deep recursion takes few rounds.
        while len(unfinished := np.flatnonzero(above != NONE)):
            depths[unfinished] += depths[above[unfinished]]
            above[unfinished] = above[above[unfinished]]
        order = np.argsort(depths, kind="stable")
        return np.split(order, np.cumsum(np.bincount(depths))[:-1])[:0:-1]

    def _sibling_positions(self) -> Numbers:
        order = np.argsort(self.parents, kind="stable")
        sizes = np.bincount(self.parents - NONE)
        positions = np.empty(len(order), np.int64)
        positions[order] = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        return positions

    def _tensor_hashes(self) -> NDArray[np.uint64]:
        roles = self._slot_column("role")
        names = self._slot_column("name").astype(np.int64) * len(Role) + roles
        tensors = mix(names, self._signatures)
        tensors[roles == Role.GRAD] = 0
        hashes = np.zeros(len(self.sites), np.uint64)
        np.add.at(hashes, self._slot_column("call"), tensors)
        return hashes

    @cached_property
    def _signatures(self) -> Numbers:
        signatures: Numbers = self._log.values.column("signature")[self._slot_column("value")]
        return signatures

    @cached_property
    def _outputs(self) -> tuple[Numbers, Numbers]:
        slots = np.flatnonzero(self._slot_column("role") == Role.OUTPUT)
        return self._slot_column("call")[slots], self._slot_column("value")[slots]

    def _slot_column(self, name: str) -> Numbers:
        return self._log.slots.column(name)[: self._slot_count]


def placement_of(signature: Signature, *, buffer: bool) -> Placement | None:
    """`None` for what says nothing of a model's precision, such as a buffer that counts batches."""
    if not signature.dtype or (buffer and "float" not in signature.dtype):
        return None
    return Placement(signature.device, signature.dtype)


def number_each(items: Iterable[Hashable]) -> Numbers:
    """A number for each item, the same for equal items."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(item, len(numbers)) for item in items], np.int64)


def mix(first: Numbers, second: Numbers) -> NDArray[np.uint64]:
    """A 64-bit hash of each pair of cells."""
    mixed = first.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    _scramble(mixed)
    mixed += second.astype(np.uint64)
    _scramble(mixed)
    return mixed


def _scramble(cells: NDArray[np.uint64]) -> None:
    cells *= np.uint64(0xBF58476D1CE4E5B9)
    cells ^= cells >> np.uint64(29)


def _distinct(cells: Numbers) -> tuple[list[int], Numbers]:
    """As `np.unique` with `return_inverse`, but without sorting millions of small numbers."""
    present = np.bincount(cells) > 0
    return np.flatnonzero(present).tolist(), (np.cumsum(present) - 1)[cells]


def _own_name(site: Site) -> str:
    # An operator carries the path of its module, which differs from block to block.
    return site.path.rpartition(".")[2] if site.kind == "module" else ""
