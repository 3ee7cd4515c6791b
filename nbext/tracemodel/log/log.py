"""Everything that one process recorded, in packed tables. A loaded trace is a `Log` too."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable
from contextlib import nullcontext
from copy import copy
from dataclasses import replace
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.forms import Form, canonical, without_literals
from tracemodel.log.index import LogIndex
from tracemodel.log.schema import (
    NONE,
    BackwardFault,
    BadWeight,
    CallRow,
    Failure,
    FindingRow,
    Frame,
    Gap,
    LoopFault,
    Position,
    Role,
    Settled,
    SideEffect,
    Signature,
    Site,
    SlotRow,
    StackRow,
    Summary,
    ValueRow,
)
from tracemodel.log.store import TensorStore, join
from tracemodel.log.table import Interned, Table
from tracemodel.log.training import Training


class Log:
    """The tables, and beside them the few facts that are too rare or irregular for a table."""

    def __init__(self, rank: int = 0, world_size: int = 1) -> None:
        self.rank = rank
        self.world_size = world_size
        self.span: tuple[float, float] | None = None
        """When recording began and ended, in seconds since the epoch."""
        self.environment: dict[str, str] = {}
        """The versions of `torch` and `tracemodel` that recorded it, and the `device`, if known."""
        self.is_running = False
        """Whether a recorder may still add to it."""
        self.position: Position | None = None
        """Only in a process group of several ranks."""
        self.calls = Table(CallRow, "iiiiHiii")
        self.slots = Table(SlotRow, "iBiiiib")
        self.values = values = Table(ValueRow, "iQidddddqqqq")
        self.stacks = Table(StackRow, "ii")
        self.sites: list[Site] = []
        self.lines: list[Frame] = []
        self.names: Interned[str] = Interned()
        self.forms: Interned[Form] = Interned()
        self.signatures: Interned[Signature] = Interned()
        self.failures: dict[int, Failure] = {}
        """By the call that the exception left, and under `NONE` the one that ended the trace."""
        self.crashes: list[int] = []
        """The origins of the failures that no module caught, in order."""
        self.explained: list[Failure] = []
        """Those that left no recorded call but have a known cause, as in `backward()`."""
        self.bad_weights: list[BadWeight] = []
        self.side_effects: list[SideEffect] = []
        self.backward_faults: list[BackwardFault] = []
        self.loop_faults: list[LoopFault] = []
        self.training = Training()
        self.zoomed_iteration: int | None = None
        """For a zoom into a training loop: the iteration of its call, which its findings name."""
        self.findings: list[FindingRow[None]] | None = None
        """Those that were saved with it. Any other log has its findings derived from its rows."""
        self.settled = Settled()
        self.holders: WeakValueDictionary[int, object] | None = None
        """While calls may be evicted: by `id`, what else keeps the numbers of rows."""
        self.method_results: dict[str, list[Form]] = {}
        """What the models' methods, such as `generate`, returned. Tensors are digests or lists."""
        self.checksums: dict[int, str] = {}
        """By value: the checksum that another tool's dump gave it."""
        self.last_ids: dict[int, list[int]] = {}
        """By its last step, the last two ids in the first row of a generation. Never in a file."""
        self.notices: list[str] = []
        """Sentences for the user about what the trace lacks or did differently."""
        self.gaps: dict[Gap, str] = {}
        """What was not looked at, each as a noun phrase for the user."""
        self.texts: dict[str, str] = {}
        """What some digests in `forms` stand for. Only for `Call.arguments`: never in a file."""
        # The store must not refer to the log: a cycle would keep the copies until the next
        # full garbage collection.
        signatures = self.signatures
        self.store = TensorStore(lambda value: signatures[values[value].signature])
        self.device_hash = 2
        """Which hash made the fingerprints of tensors on accelerators. See formats/FORMAT.md."""
        self.catch_up: Callable[[], object] | None = None
        """Set while accelerators may owe it values. It waits for them."""
        self._index: LogIndex | None = None

    @property
    def version(self) -> object:
        """Changes when a table does, and when the trace ends."""
        return self.calls.version, self.slots.version, self.values.version, self.span

    @property
    def index(self) -> LogIndex:
        """The structure of what has been recorded so far."""
        index = self._index
        if index is None or index.version != self.version:
            index = self._index = LogIndex(self)
        return index

    def pack(self) -> None:
        """New rows take several times the memory of packed ones."""
        for table in (self.calls, self.slots, self.values):
            table.pack()

    def hold(self, holder: object) -> None:
        """Have an `Eviction` renumber the rows that it refers to, for as long as it lives."""
        if self.holders is not None:
            self.holders[id(holder)] = holder

    def copy(self) -> Log:
        """The log as it is now, for a reader that an eviction must not disturb."""
        while True:
            dropped, twin = (self.calls.dropped, self.values.dropped), Log()
            # Facts refer to slots, slots to calls and values, and those to the lists. So taken in
            # this order they fit, even if another thread records meanwhile.
            parts = vars(self).copy()
            tables = ("slots", "calls", "values", "stacks")
            unshared = "holders", "catch_up", "_index"
            for name in parts.keys() - {*tables, "signatures", "store", *unshared}:
                setattr(twin, name, copy(parts[name]))
            twin.store.share_all(self.store)
            for name in tables:
                getattr(twin, name).replace_from(0, parts[name].rows())
            twin.sites, twin.lines = self.sites[:], self.lines[:]
            twin.forms = Interned(self.forms)
            for signature in self.signatures:
                twin.signatures.add(signature)
            if dropped == (self.calls.dropped, self.values.dropped):
                return twin

    def notify(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def site_of(self, call: int) -> Site:
        return self.sites[self.calls[call].site]

    def iteration_of(self, call: int) -> int:
        """The counter of the training loop at this call, or without an optimizer its step."""
        starts = self.training.starts
        return bisect_right(starts, call) - 1 if starts else self.calls[call].step

    def iterations(self) -> NDArray[np.int64]:
        """`iteration_of` for every call."""
        steps = self.calls.column("step").astype(np.int64)
        if not self.training.starts:
            return steps
        return np.searchsorted(self.training.starts[:], np.arange(len(steps)), side="right") - 1

    def signature_of(self, value: int) -> Signature:
        return self.signatures[self.values[value].signature]

    def summary_of(self, value: int) -> Summary:
        return Summary._make(self.values[value][-len(Summary._fields) :])

    def children_of(self, call: int) -> NDArray[np.int32]:
        """In order of entry. The children of `NONE` are the roots."""
        return self.index.children[call]

    def calls_at(self, site: int) -> NDArray[np.int32]:
        return self.index.calls_by_site[site]

    def slots_of(self, call: int, *roles: Role) -> list[int]:
        """The call's slots in the order they were seen; all of them if no role is given."""
        slots: list[int] = self.index.slots_by_call[call].tolist()
        return [slot for slot in slots if self.slots[slot].role in roles] if roles else slots

    def values_of(self, call: int, *roles: Role) -> dict[str, int]:
        """The call's values with these roles, by name."""
        rows = (self.slots[slot] for slot in self.slots_of(call, *roles))
        return {self.names[row.name]: row.value for row in rows}

    def grad_of(self, slot: int) -> int:
        """The slot of its gradient, or `NONE`. An older file has one for each backward pass."""
        grads = self.slots_of(self.slots[slot].call, Role.GRAD)
        return next((grad for grad in reversed(grads) if self.slots[grad].grad_of == slot), NONE)

    def ancestors_of(self, call: int) -> list[int]:
        """From the call's parent out to its root."""
        ancestors = []
        while (call := self.calls[call].parent) != NONE:
            ancestors.append(call)
        return ancestors

    def root_of(self, call: int) -> int:
        return [call, *self.ancestors_of(call)][-1]

    def non_finite_values(self) -> NDArray[np.bool_]:
        """For each value, whether it is known to hold NaN or Inf."""
        return (self.values.column("nan") > 0) | (self.values.column("inf") > 0)

    def frames_of(self, stack: int) -> list[Frame]:
        """Innermost first."""
        frames = []
        while stack != NONE:
            stack, line = self.stacks[stack]
            frames.append(self.lines[line])
        return frames

    def quotable(self, frame: Frame) -> Frame:
        """For files and messages: without the free text that its line gave to a module."""

        def is_private(literal: str) -> bool:
            digest, beginning = canonical(literal), literal[1:-1][:40]
            is_given = digest in self.texts or (
                len(beginning) >= 12 and any(beginning in text for text in self.texts.values())
            )
            return is_given or (
                digest != literal and any(digest in site.attributes.values() for site in self.sites)
            )

        return replace(frame, _text=without_literals(frame.code, is_private))

    def materialize(self, value: int) -> torch.Tensor:
        """A new CPU tensor with the value's elements, or `TensorUnavailable`."""
        note = self.values[value].note
        if note != NONE and value not in self.store:
            raise TensorUnavailable(self.names[note])
        # An inference tensor could not be modified outside `inference_mode`.
        # Only where needed: if an interrupt strands this guard, it resets the thread's modes later.
        with torch.inference_mode(False) if torch.is_inference_mode_enabled() else nullcontext():
            return join(self.store.parts(value), self.signature_of(value))
