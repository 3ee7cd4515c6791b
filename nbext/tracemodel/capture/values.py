"""Turns live tensors into rows of `log.values`, and offers them to the keeper."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from tracemodel.capture import elements, on_device, torch_private
from tracemodel.capture.keeping import Keeper, Place
from tracemodel.capture.summaries import summarize, summarize_measured, summarize_small
from tracemodel.log.log import Log
from tracemodel.log.packing import Parts, copy_to_host
from tracemodel.log.rows import NONE, Signature, Summary

_SMALL = 4096
"""Up to this many elements, a tensor is copied as bytes and summarized later with others."""
_MOST_WAITING = 512
_LARGEST_STAGED = 32 << 20
"""Up to this many bytes, one contiguous host copy serves the hash, the summary and the keeper."""
_REMEMBERED = 1 << 16
_MOST_IN_TRANSIT = 64 << 20
"""Bytes on their way from an accelerator before we wait for them."""
_UNKNOWN = Summary()


class _Measuring(NamedTuple):
    """A tensor whose results are still on its accelerator."""

    value: int
    signature: int
    results: tuple[Tensor, Tensor, Tensor]
    copy: Tensor | None
    place: Place | None


class ValueRecorder:
    """Call it with function modes off, and from one thread at a time.

    Tensors are told apart by a hash of their content, since no counter of torch's sees every
    write. So a tensor that is an output and then several inputs is summarized and copied once.
    """

    def __init__(self, log: Log, keeper: Keeper) -> None:
        self.non_finite_seen = 0
        """Counts the sightings of NaN or Inf, up to the last `flush`."""
        self.nan_seen = 0
        """The same without those of `-inf` alone, which is usually a mask."""
        self._log = log
        self._keeper = keeper
        self._signatures: dict[tuple[object, ...], int] = {}
        self._recent: dict[tuple[int, int], int] = {}
        self._unread: dict[tuple[int, str], int] = {}
        self._non_finite: dict[int, bool] = {}
        self._unsummarized: list[tuple[int, int, int, bytes, torch.dtype]] = []
        self._measuring: list[_Measuring] = []
        self._in_transit = 0
        self._sightings: list[tuple[int, bytes, Place | None]] = []

    def read(self, tensor: Tensor, place: Place | None) -> int:
        """The value of the tensor as it is now. Without a `place` it is not kept."""
        try:
            if place is not None and not self._keeper.wants(place):
                place = None
            is_simple = elements.is_ordinary(tensor) and elements.is_in_host_order(tensor)
            if is_simple and not on_device.is_remote(tensor):
                return self._read_simple(tensor, place)
            with torch_private.out_of_sight():
                return self._read_any(tensor, place)
        except elements.Unreadable as reason:
            return self.describe(tensor, str(reason))
        except Exception as error:
            return self.describe(tensor, f"Reading it failed: {type(error).__name__}: {error}")

    def describe(self, tensor: Tensor, why_unread: str) -> int:
        """A value with only the tensor's shape, dtype and device."""
        key = self._signature(tensor), why_unread
        value = self._unread.get(key)
        if value is None:
            note = self._log.names.add(why_unread)
            value = self._unread[key] = self._log.values.append(key[0], 0, note, *_UNKNOWN)
        return value

    def flush(self) -> None:
        """Finish the tensors that are waiting: small ones, and those on accelerators."""
        if self._measuring:
            self._fetch_measured()
        if self._unsummarized:
            self._summarize_waiting()
        sightings, self._sightings = self._sightings, []
        for value, data, place in sightings:
            self._count(value)
            if place is not None:
                self._keeper.offer(value, data, place, owned=True)

    def _read_simple(self, tensor: Tensor, place: Place | None) -> int:
        """The usual case, in which a tensor that was seen before costs no call of an operator."""
        if 0 < tensor.numel() <= _SMALL and tensor.dtype in on_device.MEASURED_DTYPES:
            return self._read_small(tensor, place)
        signature = self._ordinary_signature(tensor)
        key = signature, elements.fingerprint_bytes(elements.memory_of(tensor))
        value = self._recent.get(key)
        if value is not None and (place is None or self._keeper.renew(value, place)):
            self._count(value)
            return value
        with torch_private.out_of_sight():
            content = elements.Content(self._log.signatures[signature], {"data": tensor.detach()})
            return self._add(key, content, place, owned=False)

    def _read_small(self, tensor: Tensor, place: Place | None) -> int:
        data = elements.bytes_of(tensor)
        key = self._ordinary_signature(tensor), elements.fingerprint_bytes(data)
        value = self._recent.get(key)
        if value is None:
            value = self._log.values.append(*key, NONE, *_UNKNOWN)
            self._unsummarized.append((value, *key, data, tensor.dtype))
            self._remember(key, value)
        self._sightings.append((value, data, place))
        if len(self._sightings) >= _MOST_WAITING:
            self.flush()
        return value

    def _read_any(self, tensor: Tensor, place: Place | None) -> int:
        content = elements.content_of(elements.unwrap(tensor))
        sharded = content.signature._replace(sharding=elements.sharding_of(tensor))
        signature = self._log.signatures.add(sharded)
        if elements.stays_on_device(content):
            return self._read_on_device(content.parts["data"], signature, place)
        content, owned = _staged(content)
        return self._add((signature, elements.fingerprint_content(content)), content, place, owned)

    def _add(
        self, key: tuple[int, int], content: elements.Content, place: Place | None, owned: bool
    ) -> int:
        value = self._recent.get(key)
        if value is None:
            summary = summarize(content)
            value = self._log.values.append(*key, NONE, *summary)
            self._note_non_finite(value, summary)
            self._remember(key, value)
        self._count(value)
        if place is not None:
            self._keep(value, content.parts, place, owned)
        return value

    def _read_on_device(self, tensor: Tensor, signature: int, place: Place | None) -> int:
        results = (on_device.fingerprint(tensor), *on_device.measure(tensor))
        is_wanted = place is not None and self._keeper.could_hold(tensor.nbytes)
        copy = on_device.start_copy(tensor) if is_wanted else None
        value = self._log.values.append(signature, 0, NONE, *_UNKNOWN)
        self._measuring.append(_Measuring(value, signature, results, copy, place))
        self._in_transit += tensor.nbytes * is_wanted
        if self._in_transit > _MOST_IN_TRANSIT or len(self._measuring) >= _MOST_WAITING:
            self.flush()
        return value

    def _fetch_measured(self) -> None:
        batch, self._measuring, self._in_transit = self._measuring, [], 0
        with torch_private.out_of_sight():
            fetched = iter(on_device.fetch([result for one in batch for result in one.results]))
            for one, ([fingerprint], counts, statistics) in zip(
                batch, zip(fetched, fetched, fetched, strict=True), strict=True
            ):
                size = self._log.signatures[one.signature].numel or 0
                summary = summarize_measured(size, counts, statistics)
                self._finish_measured(one, on_device.as_unsigned(fingerprint), summary)

    def _finish_measured(self, measured: _Measuring, fingerprint: int, summary: Summary) -> None:
        value, signature, _, copy, place = measured
        self._log.values.replace(value, signature, fingerprint, NONE, *summary)
        self._note_non_finite(value, summary)
        self._count(value)
        first = self._recent.get((signature, fingerprint))
        if first is None:
            self._remember((signature, fingerprint), value)
        else:
            self._log.store.share(value, first)
        if copy is not None and place is not None:
            # Pinned memory is scarce, so the keeper makes its own copy.
            self._keep(value if first is None else first, {"data": copy}, place, owned=False)

    def _keep(self, value: int, parts: Parts, place: Place, owned: bool) -> None:
        try:
            self._keeper.offer(value, parts, place, owned=owned)
        except (MemoryError, RuntimeError) as error:
            self._log.notify(f"A tensor could not be copied, so it was not kept: {error}")

    def _summarize_waiting(self) -> None:
        batches = defaultdict(list)
        for waiting in self._unsummarized:
            batches[len(waiting[3]), waiting[4]].append(waiting)
        with torch_private.out_of_sight():
            for (_, dtype), batch in batches.items():
                summaries = summarize_small([waiting[3] for waiting in batch], dtype)
                for (value, signature, fingerprint, _, _), one in zip(
                    batch, summaries, strict=True
                ):
                    self._log.values.replace(value, signature, fingerprint, NONE, *one)
                    self._note_non_finite(value, one)
        self._unsummarized = []

    def _note_non_finite(self, value: int, summary: Summary) -> None:
        if summary.nan > 0 or summary.inf > 0:
            self._non_finite[value] = summary.nan > 0 or summary.inf > summary.negative_inf

    def _count(self, value: int) -> None:
        if value in self._non_finite:
            self.non_finite_seen += 1
            self.nan_seen += self._non_finite[value]

    def _remember(self, key: tuple[int, int], value: int) -> None:
        if len(self._recent) >= _REMEMBERED:
            self._recent.clear()
        self._recent[key] = value

    def _signature(self, tensor: Tensor) -> int:
        if elements.is_ordinary(tensor):
            return self._ordinary_signature(tensor)
        try:
            with torch_private.out_of_sight():
                signature = elements.signature_of(elements.unwrap(tensor, wait=False))
                signature = signature._replace(sharding=elements.sharding_of(tensor))
        except Exception:
            signature = Signature(None, "", "", None)
        return self._log.signatures.add(signature)

    def _ordinary_signature(self, tensor: Tensor) -> int:
        key = tensor.shape, tensor.dtype, tensor.device
        signature = self._signatures.get(key)
        if signature is None:
            signature = self._log.signatures.add(elements.signature_of(tensor))
            self._signatures[key] = signature
        return signature


def _staged(content: elements.Content) -> tuple[elements.Content, bool]:
    """The content in host order if that is cheap, and whether it is then a copy of our own."""
    parts = content.parts
    in_order = all(map(elements.is_in_host_order, parts.values()))
    if in_order or sum(part.nbytes for part in parts.values()) > _LARGEST_STAGED:
        return content, False
    return replace(content, parts={name: copy_to_host(part) for name, part in parts.items()}), True
