"""The tensors whose measurements or copies are still on their way from an accelerator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tracemodel.capture import on_device
from tracemodel.capture.keeping import Place
from tracemodel.capture.summaries import summarize_measured, summarize_small
from tracemodel.log.memory import memory_of
from tracemodel.log.rows import Summary
from tracemodel.log.store import Copy

_MOST_TENSORS = 512
_MOST_BYTES = 64 << 20
_LARGEST_COPIED = 1 << 14
"""Up to this many elements, one copy is cheaper than launching the kernels that would measure."""


class _Measured(NamedTuple):
    value: int
    numel: int
    results: tuple[Tensor, Tensor, Tensor]
    copy: Tensor | None
    place: Place | None


class _Copied(NamedTuple):
    value: int
    copy: Tensor
    place: Place | None


class Arrival(NamedTuple):
    value: int
    fingerprint: int
    summary: Summary
    copy: Copy
    """Empty without a `place`. A tensor is in pinned memory, which is too scarce to be kept."""
    place: Place | None


class InTransit:
    """Use it under `torch_private.out_of_sight`."""

    def __init__(self) -> None:
        self.devices: set[torch.device] = set()
        """Those that have yet to be waited for."""
        self._measured: list[_Measured] = []
        self._copied: list[_Copied] = []
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        return self._bytes > _MOST_BYTES or len(self._measured) + len(self._copied) >= _MOST_TENSORS

    def send(self, value: int, tensor: Tensor, place: Place | None) -> None:
        """Start to measure the tensor, and with a `place` to copy it."""
        self.devices.add(tensor.device)
        if tensor.numel() <= _LARGEST_COPIED and on_device.copies_without_waiting(tensor):
            self._copied.append(_Copied(value, on_device.start_copy(tensor), place))
            self._bytes += tensor.nbytes
            return
        results = (on_device.fingerprint(tensor), *on_device.measure(tensor))
        copy = None if place is None else on_device.start_copy(tensor)
        self._measured.append(_Measured(value, tensor.numel(), results, copy, place))
        self._bytes += 0 if copy is None else copy.nbytes

    def arrivals(self) -> list[Arrival]:
        """Wait once for all that was sent, and give it in that order."""
        measured, copied = self._measured, self._copied
        try:
            on_device.wait_for(self.devices)
        except Exception:
            # After a failed kernel every wait fails, and would hold up the host's tensors too.
            self._forget()
            raise
        self._forget()
        return sorted([*_fetched(measured), *_measured_here(copied)], key=lambda one: one.value)

    def _forget(self) -> None:
        self.devices, self._measured, self._copied, self._bytes = set(), [], [], 0


def _fetched(measured: list[_Measured]) -> Iterator[Arrival]:
    fetched = iter(on_device.transfer([result for one in measured for result in one.results]))
    for value, numel, _, copy, place in measured:
        [fingerprint], counts, statistics = next(fetched), next(fetched), next(fetched)
        summary = summarize_measured(numel, counts, statistics)
        parts = {} if copy is None else {"data": copy}
        yield Arrival(value, on_device.as_unsigned(fingerprint), summary, parts, place)


def _measured_here(copied: list[_Copied]) -> Iterator[Arrival]:
    batches: dict[tuple[torch.dtype, int], dict[bytes, list[_Copied]]] = defaultdict(dict)
    for one in copied:
        batch = batches[one.copy.dtype, one.copy.numel()]
        batch.setdefault(memory_of(one.copy).tobytes(), []).append(one)
    for (dtype, _), batch in batches.items():
        rows = torch.stack([equals[0].copy.view(-1) for equals in batch.values()])
        # The device's hash, so that a fingerprint does not depend on the way that was taken.
        fingerprints = map(on_device.as_unsigned, on_device.hash_rows(rows, 0).tolist())
        columns = (column.tolist() for column in summarize_small(batch, dtype).values())
        summaries = map(Summary._make, zip(*columns, strict=True))
        for data, fingerprint, summary in zip(batch, fingerprints, summaries, strict=True):
            for value, _, place in batch[data]:
                yield Arrival(value, fingerprint, summary, data, place)
