"""The tensors whose measurements and copies are still on their way from an accelerator."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from tracemodel.capture import on_device
from tracemodel.capture.keeping import Place
from tracemodel.capture.summaries import summarize_measured
from tracemodel.log.packing import Parts
from tracemodel.log.rows import Summary

_MOST_TENSORS = 512
_MOST_BYTES = 64 << 20


class _Sent(NamedTuple):
    value: int
    numel: int
    results: tuple[Tensor, Tensor, Tensor]
    copy: Parts
    place: Place | None


class Arrival(NamedTuple):
    value: int
    fingerprint: int
    summary: Summary
    copy: Parts
    """Empty without a `place`."""
    place: Place | None


class InTransit:
    """Use it under `torch_private.out_of_sight`."""

    def __init__(self) -> None:
        self.sent: list[_Sent] = []
        self._bytes = 0

    @property
    def is_full(self) -> bool:
        """Whether it is time to wait for the device."""
        return self._bytes > _MOST_BYTES or len(self.sent) >= _MOST_TENSORS

    def send(self, value: int, tensor: Tensor, place: Place | None) -> None:
        """Start to measure the tensor, and with a `place` to copy it."""
        results = (on_device.fingerprint(tensor), *on_device.measure(tensor))
        copy = {} if place is None else {"data": on_device.start_copy(tensor)}
        self.sent.append(_Sent(value, tensor.numel(), results, copy, place))
        self._bytes += tensor.nbytes if copy else 0

    def arrivals(self) -> list[Arrival]:
        """Wait once for all that was sent."""
        sent, self.sent, self._bytes = self.sent, [], 0
        fetched = iter(on_device.fetch([result for one in sent for result in one.results]))
        return [_arrival(one, next(fetched), next(fetched), next(fetched)) for one in sent]


def _arrival(sent: _Sent, hashes: list[int], counts: list[int], statistics: list[float]) -> Arrival:
    summary = summarize_measured(sent.numel, counts, statistics)
    return Arrival(sent.value, on_device.as_unsigned(hashes[0]), summary, sent.copy, sent.place)
