"""The measurements that accelerators have begun, and how they reach the host, in order and late.

| A tensor | Costs the device | Waits |
|---|---|---|
| Small | One copy to the host, where it is measured with many others | None |
| Large, with Triton | One launch, and a copy if it is to be kept | None |
| Large, without | The reductions and the hash of `torch_kernel`, and the same copy | One |

Use all of this under `no_dispatch`.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from tracemodel.log.store import Copy, copy_to_host, memory_of, pieces_of
from tracemodel.measure import device, kernels, torch_kernel
from tracemodel.measure.moments import Rows, merge

LARGEST_COPIED = 1 << 14
"""Up to this many elements, one copy is cheaper than a kernel."""
_BATCH_TENSORS = 512
_BATCH_BYTES = 64 << 20
_MOST_BYTES = 4 * _BATCH_BYTES
_MOST_BATCHES = 64
"""With more under way than these two, the host waits for the oldest."""


class Arrivals(NamedTuple):
    """Some tensors' results, in the order in which they were sent."""

    tickets: list[int]
    fingerprints: list[int]
    moments: Rows
    copies: list[Copy | None]
    """A tensor among them is in staging memory, which is about to be used again."""
    failure: str = ""
    """If the device failed: its error. The tensors that are missing never came."""


class DeviceFailed(RuntimeError):
    """Numbers were asked for that will never arrive."""


class Fetched:
    """A few numbers on their way to the host. Call it for them: if it is too soon, that waits."""

    __slots__ = ("failure", "parts", "wait")

    def __init__(self, parts: list[Any]) -> None:
        self.parts = parts
        """Each is a list of numbers, or a flat tensor that nothing else writes to."""
        self.wait: Callable[[], object] | None = None
        self.failure = ""

    def __call__(self) -> list[float]:
        if self.wait is not None:
            self.wait()
        if self.failure or self.wait is not None:
            raise DeviceFailed(self.failure or "a CUDA graph is being captured")
        return self.read()

    def read(self) -> list[float]:
        lists = (part if type(part) is list else part.tolist() for part in self.parts)
        self.parts = [numbers := [number for part in lists for number in part]]
        return numbers


Fetch: TypeAlias = Callable[[Sequence[Tensor | float]], Fetched]

_Result = tuple[int, int, Rows, "Copy | None"]
"""One ticket, fingerprint, row of moments, and copy."""


@dataclass(slots=True)
class _Batch:
    """What one set of events stands for."""

    staging: device.Staging = field(default_factory=device.Staging)
    streams: set[Any] = field(default_factory=set)
    events: list[Any] = field(default_factory=list)
    copied: list[tuple[int, Tensor]] = field(default_factory=list)
    launched: list[tuple[int, int, Rows, Tensor | None]] = field(default_factory=list)
    """Each with its size in bytes, Triton's results, and its copy."""
    finished: list[_Result] = field(default_factory=list)
    fetched: list[Fetched] = field(default_factory=list)
    failure: str = ""

    def __len__(self) -> int:
        return len(self.copied) + len(self.launched) + len(self.finished) + len(self.fetched)


class InTransit:
    def __init__(self) -> None:
        self.ever_used: set[torch.device] = set()
        self.is_busy = False
        """Whether anything has yet to be delivered."""
        self._open = _Batch()
        self._queue: deque[_Batch | Callable[[], object]] = deque()

    @property
    def is_full(self) -> bool:
        return len(self._open) >= _BATCH_TENSORS or self._open.staging.size >= _BATCH_BYTES

    def send(self, ticket: int, tensor: Tensor, *, wants_copy: bool) -> None:
        batch, self.is_busy = self._open, True
        self.ever_used.add(tensor.device)
        batch.streams |= device.streams_of(tensor)
        if tensor.numel() <= LARGEST_COPIED:
            batch.copied.append((ticket, batch.staging.start_copy(tensor)))
            return
        plan = kernels.triton.plan_for(tensor)
        results = None if plan is None else kernels.triton.start(tensor, plan, batch.staging)
        try:
            copy = batch.staging.start_copy(tensor) if wants_copy else None
        except torch.OutOfMemoryError:
            copy = None
        if results is None:
            batch.finished.append((ticket, *_measured_now(tensor), _as_copy(copy)))
        else:
            batch.launched.append((ticket, tensor.nbytes, results, copy))

    def fetch(self, items: Sequence[Tensor | float], wait: Callable[[], object]) -> Fetched:
        """The elements of small, real tensors as they are now. `wait` must `deliver` them."""
        fetched, batch = Fetched([]), self._open
        for item in items:
            if not isinstance(item, Tensor):
                fetched.parts.append([item])
            elif device.comes_late(item):
                batch.streams |= device.streams_of(item)
                fetched.parts.append(batch.staging.start_copy(item.reshape(-1)))
                fetched.wait = wait
            else:
                flat = item.reshape(-1)
                fetched.parts.append(flat.tolist() if flat.is_cpu else flat.clone())
        if fetched.wait is not None:
            batch.fetched.append(fetched)
            self.is_busy = True
        return fetched

    def then(self, work: Callable[[], object]) -> None:
        """Have `deliver` call it right after all that was sent so far."""
        self._close()
        self._queue.append(work)
        self.is_busy = True

    def deliver(self, receive: Callable[[Arrivals], object], *, waits: bool) -> None:
        """Unless it `waits`, it stops at the first batch that is still under way."""
        self._close()
        while self._queue:
            item = self._queue[0]
            if isinstance(item, _Batch):
                try:
                    if not (waits or self._is_crowded() or device.have_passed(item.events)):
                        return
                    device.wait(item.events)
                except RuntimeError as error:
                    item.failure = str(error)
            self._queue.popleft()
            if isinstance(item, _Batch):
                for fetched in item.fetched:
                    fetched.wait, fetched.failure = None, item.failure.partition("\n")[0]
                    fetched.read()
                receive(_arrivals(item))
                item.staging.release()
            else:
                with suppress(DeviceFailed):
                    item()
        self.is_busy = len(self._open) > 0

    def _close(self) -> None:
        if len(batch := self._open):
            self._open = _Batch()
            self._queue.append(batch)
            try:
                batch.events = device.mark(batch.streams)
            except RuntimeError as error:
                batch.failure = str(error)

    def _is_crowded(self) -> bool:
        sizes = [item.staging.size for item in self._queue if isinstance(item, _Batch)]
        return len(sizes) > _MOST_BATCHES or sum(sizes) > _MOST_BYTES


def fingerprints_of(tensors: Sequence[Tensor]) -> list[int]:
    """Of tensors that `device.can_measure`, for one wait. 0 where the device has failed."""
    in_transit, found = InTransit(), [0] * len(tensors)

    def receive(arrivals: Arrivals) -> None:
        for ticket, fingerprint in zip(arrivals.tickets, arrivals.fingerprints, strict=True):
            found[ticket] = fingerprint

    for ticket, tensor in enumerate(tensors):
        in_transit.send(ticket, tensor.detach(), wants_copy=False)
    in_transit.deliver(receive, waits=True)
    return found


def fetch_now(items: Sequence[Tensor | float]) -> list[float]:
    """For one wait."""
    in_transit = InTransit()
    return in_transit.fetch(items, lambda: in_transit.deliver(lambda _: None, waits=True))()


def _measured_now(tensor: Tensor) -> tuple[int, Rows]:
    try:
        return torch_kernel.hash_of(tensor), torch_kernel.moments_of(tensor[None])[0]
    except torch.OutOfMemoryError:
        pieces = map(copy_to_host, pieces_of(tensor, torch_kernel.CHUNK))
        moments = np.concatenate([kernels.moments_of(piece.view(1, -1)) for piece in pieces])
        return torch_kernel.hash_of(tensor, on_host=True), merge(moments)[0]


def _as_copy(tensor: Tensor | None) -> Copy | None:
    return None if tensor is None else {"data": tensor}


def _arrivals(batch: _Batch) -> Arrivals:
    copied, launched, finished = batch.copied, batch.launched, batch.finished
    if batch.failure:
        # Of a large copy, nothing tells whether it is whole.
        copied = [sent for sent in copied if device.has_arrived(memory_of(sent[1]))]
        launched = [
            (ticket, size, results, None)
            for ticket, size, results, _ in launched
            if all(device.has_arrived(row.data.cast("B")) for row in results)
        ]
        finished = [(*result[:3], None) for result in finished]
    results = [*finished, *_measured_here(copied)]
    if launched:
        tickets, sizes, rows, copies = map(list, zip(*launched, strict=True))
        fingerprints, moments = kernels.triton.read(rows, sizes)
        results += zip(tickets, fingerprints, moments, map(_as_copy, copies), strict=True)
    results.sort(key=lambda result: result[0])
    columns: list[Any] = [[result[column] for result in results] for column in range(4)]
    columns[2] = np.array(columns[2])
    return Arrivals._make([*columns, batch.failure.partition("\n")[0]])


def _measured_here(copied: list[tuple[int, Tensor]]) -> Iterator[_Result]:
    batches: dict[tuple[torch.dtype, int], dict[bytes, list[int]]] = defaultdict(dict)
    for ticket, copy in copied:
        batch = batches[copy.dtype, copy.numel()]
        batch.setdefault(memory_of(copy).tobytes(), []).append(ticket)
    for (dtype, _), batch in batches.items():
        rows = torch.frombuffer(bytearray().join(batch), dtype=dtype).view(len(batch), -1)
        # The device's hash, so that a fingerprint does not depend on the way that was taken.
        found = zip(torch_kernel.hashes_of_rows(rows), kernels.moments_of(rows), strict=True)
        for (data, tickets), (fingerprint, moments) in zip(batch.items(), found, strict=True):
            for ticket in tickets:
                yield ticket, fingerprint, moments, data
