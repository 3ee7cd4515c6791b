"""The one way to measure a tensor: `Meter.measure` gives the number of a value, as a ticket.

A tensor's bytes are read and hashed at once, since the user's code may overwrite them next. Its
summary and its copy may come later: small tensors are summarized in batches, and an accelerator
delivers when it is ready. `collect` takes what is there, and `drain` waits for the rest.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from tracemodel import torch_private
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Gap, Signature, Summary
from tracemodel.log.store import (
    Copy,
    copy_to_host,
    dtype_named,
    fingerprint_bytes,
    memory_at,
    memory_from,
)
from tracemodel.measure import device, kernels, tensors
from tracemodel.measure.budget import Keeper, Place
from tracemodel.measure.moments import summary_columns, summary_of
from tracemodel.measure.transit import LARGEST_COPIED, Arrivals, Fetched, InTransit


@dataclass(frozen=True, slots=True)
class Dense:
    """What all ordinary tensors of one shape, dtype and device have in common."""

    signature: int
    size: int
    """In bytes."""
    is_common: bool
    """Whether they are on the host, have elements, and are of a dtype that models compute in."""
    is_small: bool
    """Whether calling an operator on one would cost more than its arithmetic."""


class Signatures:
    """Finds a tensor's number in `log.signatures`, with a cache for ordinary tensors."""

    def __init__(self, log: Log) -> None:
        self._log = log
        self._dense: dict[tuple[object, ...], Dense] = {}
        self.common: dict[tuple[torch.Size, torch.dtype], Dense] = {}
        """The entries that are `is_common`, whose key needs no device."""

    def dense(self, tensor: Tensor) -> Dense | None:
        """`None` unless the tensor `is_ordinary`."""
        if not tensors.is_ordinary(tensor):
            return None
        key = tensor.shape, tensor.dtype, tensor.device
        if key not in self._dense:
            self._dense[key] = self._describe(tensor)
            if self._dense[key].is_common:
                self.common[key[:2]] = self._dense[key]
        return self._dense[key]

    def of(self, tensor: Tensor) -> int:
        if dense := self.dense(tensor):
            return dense.signature
        try:
            with torch_private.no_dispatch():
                signature = tensors.signature_of(tensors.unwrap(tensor, wait=False))
                signature = signature._replace(sharding=tensors.sharding_of(tensor))
        except Exception:
            signature = Signature(None, "", "", None)
        return self._log.signatures.add(signature)

    def _describe(self, tensor: Tensor) -> Dense:
        is_on_host = tensor.is_cpu and not device.is_remote(tensor)
        return Dense(
            self._log.signatures.add(tensors.signature_of(tensor)),
            tensor.nbytes,
            is_on_host and tensor.nbytes > 0 and tensor.dtype in device.MEASURED_DTYPES,
            tensor.numel() <= kernels.SMALL,
        )


_MOST_WAITING = 512
_LARGEST_STAGED = 32 << 20
"""Up to this many bytes, one contiguous host copy serves the hash, the summary and the keeper."""
_REMEMBERED = 1 << 16
_UNKNOWN = tuple(Summary())
_UNSUMMARIZED = (NONE, *_UNKNOWN)

_Key = tuple[int, int]
"""A signature and a fingerprint."""


class Meter:
    """Adds tensors to a log's values. Call it with function modes off, one thread at a time.

    Tensors are told apart by a hash of their content, since no counter of torch's sees every
    write. So a tensor that is an output and then several inputs is summarized and copied once.
    """

    def __init__(self, log: Log, keeper: Keeper) -> None:
        self.non_finite_seen = 0
        """Grows whenever NaN or Inf was seen again, as of the last `collect` or `drain`."""
        self.nan_seen = 0
        """The same without `-inf` alone, which is usually a mask."""
        self._log = log
        self.keeper = keeper
        self._signatures = Signatures(log)
        self._in_transit = InTransit()
        self._places: dict[int, Place] = {}
        """Where each value was seen that is in transit, and is to be kept."""
        self._copied: dict[tuple[object, ...], weakref.ref[Any]] = {}
        """The large tensors of this step that an accelerator was asked to copy: their storages."""
        self._copied_bytes = 0
        self._recent: dict[_Key, int] = {}
        self._originals: dict[tuple[object, ...], int] = {}
        """The first value with these elements. Never a small host tensor, which may be waiting."""
        self._unread: dict[tuple[int, str], int] = {}
        self._non_finite: dict[int, bool] = {}
        """Whether each such value holds more than `-inf`."""
        self._unsummarized: dict[int, dict[int, bytes]] = defaultdict(dict)
        """Small tensors, by signature and value."""
        self._seen: dict[Place | None, dict[int, bytes]] = defaultdict(dict)
        """The small tensors that were seen since the last `drain`, by place and value."""
        log.hold(self)

    def measure(self, tensor: Tensor, place: Place | None) -> int:
        """The value of the tensor as it is now. Without a `place` it is not kept."""
        if place not in self.keeper.wanted:
            place = None
        try:
            # Nearly every tensor lies on the host in row-major order, and can be read there with
            # no operator. Any other fails one of these tests, or raises.
            dense = (
                type(tensor) is Tensor
                and tensor.is_cpu
                and tensor.is_contiguous()
                and not tensor.is_neg()
                and self._signatures.common.get((tensor.shape, tensor.dtype))
            )
            if dense and dense.is_small:
                # As `address_of` does, which would be one more call for each tensor.
                start = (offset := tensor.storage_offset()) and offset * tensor.itemsize
                is_whole = tensor.untyped_storage().nbytes() >= start + dense.size
                address = tensor.data_ptr() if is_whole else 0
            else:
                address = tensors.address_of(tensor) if dense else 0
        except RuntimeError:
            address = 0
        try:
            if not (address and dense):
                with torch_private.no_dispatch():
                    return self._measure_other(tensor, place)
            if torch_private.is_cuda_initialized() or self._in_transit.ever_used:
                tensors.wait_until_filled(tensor, self._in_transit.ever_used)
            if not dense.is_small:
                return self._measure_large(tensor, dense, place)
            data: Any = memory_from(address)[: dense.size]
            fingerprint = xxh3_64_intdigest(data) or 1
            value = self._recent.get((dense.signature, fingerprint))
            if value is None:
                table = self._log.values
                value = table.packed + len(table.new_rows)
                table.new_rows.append((dense.signature, fingerprint, *_UNSUMMARIZED))
                self._unsummarized[dense.signature][value] = data
                self._recent[dense.signature, fingerprint] = value
            seen = self._seen[place]
            seen[value] = data
            if len(seen) >= _MOST_WAITING:
                self.collect()
            return value
        except tensors.Unreadable as reason:
            return self.describe(tensor, str(reason))
        except Exception as error:
            cause = str(error).partition("\n")[0]
            return self.describe(tensor, f"Reading it failed: {type(error).__name__}: {cause}")

    def describe(self, tensor: Tensor, why_unread: str) -> int:
        """A value with only the tensor's shape, dtype and device. A verdict may quote the why."""
        key = self._signatures.of(tensor), why_unread
        if key not in self._unread:
            note = self._log.names.add(why_unread)
            self._unread[key] = self._log.values.append(key[0], 0, note, *_UNKNOWN)
        return self._unread[key]

    @property
    def is_waiting(self) -> bool:
        """Whether an accelerator has yet to deliver."""
        return self._in_transit.is_busy

    def begin_step(self, model: Hashable) -> None:
        """An outermost call of `model` begins, and is to be recorded."""
        self.collect()
        self._copied, self._copied_bytes = {}, 0
        self.later(partial(self.keeper.begin_step, model))

    def fetch(self, items: Sequence[Tensor | float]) -> Fetched:
        """A few numbers that make no value. Work for `later` can read them with no wait."""
        return self._in_transit.fetch(items, self.drain)

    def later(self, work: Callable[[], object]) -> None:
        """Calls `work` once accelerators have delivered all that was measured so far."""
        if self._in_transit.is_busy:
            self._in_transit.then(work)
        else:
            work()

    def drain(self) -> None:
        """Finish every value, which waits for accelerators."""
        self.collect(waits=True)

    def collect(self, *, waits: bool = False) -> None:
        """Finish the host's values, and those that accelerators have delivered."""
        if self._in_transit.is_busy and not device.is_capturing():
            with torch_private.no_dispatch():
                self._in_transit.deliver(self._receive, waits=waits)
        if self._unsummarized:
            self._summarize_waiting()
        if self._seen:
            seen, self._seen = self._seen, defaultdict(dict)
            for place, copies in seen.items():
                self._offer_seen(place, copies)
        if len(self._recent) >= _REMEMBERED:
            self._recent.clear()
        self._log.pack()

    def renumber(self, eviction: Eviction) -> None:
        values, signatures = eviction.values, eviction.signatures
        recent, unread = values.in_values(self._recent), values.in_values(self._unread)
        originals = values.in_values(self._originals)
        if not signatures.stays.all():
            recent = {(signatures(key[0]), key[1]): value for key, value in recent.items()}
            unread, originals = {}, {}
            eviction.set(self, _signatures=Signatures(self._log))
        eviction.set(self, _recent=recent, _unread=unread, _originals=originals)
        eviction.set(self, _non_finite=values.in_keys(self._non_finite))

    def _measure_large(self, tensor: Tensor, dense: Dense, place: Place | None) -> int:
        """A tensor that is known costs only its hash."""
        memory = memory_at(tensor.data_ptr(), dense.size)
        key = dense.signature, fingerprint_bytes(memory)
        value = self._recent.get(key)
        if value is None:
            value = self._add(key, lambda: summary_of(kernels.moments_in(memory, tensor.dtype, 1)))
        if value in self._non_finite:
            self._count(value)
        if place is not None and not self._renew(value, place):
            with torch_private.no_dispatch():
                self._keep(value, {"data": tensor.detach()}, place, owned=False)
        return value

    def _measure_other(self, tensor: Tensor, place: Place | None) -> int:
        dense = self._signatures.dense(tensor)
        if dense:
            tensors.wait_until_filled(tensor, self._in_transit.ever_used)
        if dense and dense.is_common and not dense.is_small and tensors.address_of(tensor):
            return self._measure_large(tensor, dense, place)
        if dense and dense.is_common and dense.size <= _LARGEST_STAGED:
            return self.measure(copy_to_host(tensors.readable(tensor)), place)
        if dense and device.can_measure(tensor):
            return self._measure_on_device(tensors.readable(tensor), dense.signature, place)
        content = tensors.content_of(tensors.unwrap(tensor))
        sharded = content.signature._replace(sharding=tensors.sharding_of(tensor))
        if sharded.layout == "strided" and sharded.sharding is None:
            # It may also be seen without its wrapper, and is then the same value.
            inner = self._signatures.dense(content.parts["data"])
            if inner and inner.is_common and inner.is_small:
                return self._measure_other(content.parts["data"], place)
        signature = self._log.signatures.add(sharded)
        if tensors.stays_on_device(content):
            return self._measure_on_device(content.parts["data"], signature, place)
        content, owned = _staged(content)
        key = signature, tensors.fingerprint_content(content)
        if (value := self._recent.get(key)) is None:
            value = self._add(key, partial(tensors.summarize, content))
        self._count(value)
        self._keep(value, content.parts, place, owned)
        return value

    def _measure_on_device(self, tensor: Tensor, signature: int, place: Place | None) -> int:
        value = self._log.values.append(signature, 0, NONE, *_UNKNOWN)
        if place is not None and self._is_worth_copying(tensor, place):
            self._places[value] = place
        self._in_transit.send(value, tensor, wants_copy=value in self._places)
        if self._in_transit.is_full:
            self.collect()
        return value

    def _is_worth_copying(self, tensor: Tensor, place: Place) -> bool:
        """The copy must start before the hash is known, and before the keeper has had its say."""
        if tensor.numel() <= LARGEST_COPIED or self.keeper.keeps_all:
            return True
        if place is not Place.WITHIN:
            return self.keeper.could_hold(tensor.nbytes)
        # A write that torch did not count costs only the copy. The hash and summary still see it.
        # A gradient is not asked for its storage: see `tensors.address_of`.
        version = None if torch_private.in_backward() else torch_private.version_of(tensor)
        storage = None if version is None else tensor.untyped_storage()
        key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version
        if key in self._copied and self._copied[key]() is storage:
            return False
        if not self.keeper.could_hold(self._copied_bytes + tensor.nbytes):
            return False
        if storage is not None:
            self._copied[key] = weakref.ref(storage)
        self._copied_bytes += tensor.nbytes
        return True

    def _add(self, key: _Key, summarize: Callable[[], Summary]) -> int:
        original, table = self._originals.get(self._elements_key(key)), self._log.values
        summary = summarize() if original is None else self._log.summary_of(original)
        value = table.packed + len(table.new_rows)
        table.new_rows.append((*key, NONE, *summary))
        self._recent[key] = value
        self._note_non_finite(value, summary)
        self._share(value, key)
        return value

    def _elements_key(self, key: _Key) -> tuple[object, ...]:
        """Equal for a tensor and its reshaped views, which can share a summary and a copy."""
        signature = self._log.signatures[key[0]]
        if signature.layout != "strided" or not signature.numel:
            return key
        return signature.dtype, signature.numel, key[1]

    def _renew(self, value: int, place: Place) -> bool:
        return self.keeper.renew(self._log.store.original_of(value), place)

    def _share(self, value: int, key: _Key) -> None:
        """Only for a new value, so that an original never comes to have an original itself."""
        if len(self._originals) >= _REMEMBERED:
            self._originals.clear()
        original = self._originals.setdefault(self._elements_key(key), value)
        if original != value and self.keeper.wanted:
            self._log.store.share(value, original)

    def _keep(self, value: int, source: Copy, place: Place | None, owned: bool) -> None:
        if place is None or self._renew(value, place):
            return
        original = self._log.store.original_of(value)
        shape, kept_shape = (self._log.signature_of(number).shape for number in (value, original))
        try:
            if shape != kept_shape and isinstance(source, dict):
                lengths = [length or 0 for length in kept_shape or ()]
                source = {"data": source["data"].reshape(lengths)}
            self.keeper.offer(original, source, place, owned=owned)
        except (MemoryError, RuntimeError) as error:
            self._log.notify(f"A tensor could not be copied, so it was not kept: {error}")

    def _receive(self, arrivals: Arrivals) -> None:
        values, fingerprints, moments, copies, failure = arrivals
        if failure:
            self._log.gaps.setdefault(Gap.DEVICE_FAILED, f"the device's tensors ({failure})")
        if not values:
            return
        rows, columns = np.array(values), summary_columns(moments)
        self._log.values.update(rows, columns | {"fingerprint": np.array(fingerprints, np.uint64)})
        self._note_non_finite_among(rows, columns)
        keys = zip(self._log.values.take(rows)["signature"].tolist(), fingerprints, strict=True)
        for value, key, copy in zip(values, keys, copies, strict=True):
            place = self._places.pop(value, None)
            self._count(value)
            self._share(value, key)
            if copy is not None:
                self._keep(value, copy, place, owned=False)

    def _summarize_waiting(self) -> None:
        batches: dict[tuple[str, int | None], dict[int, bytes]] = defaultdict(dict)
        for number, waiting in self._unsummarized.items():
            signature = self._log.signatures[number]
            batches[signature.dtype, signature.numel].update(waiting)
        moments = [
            kernels.moments_in(bytearray().join(batch.values()), dtype_named(dtype), len(batch))
            for (dtype, _), batch in batches.items()
        ]
        values = np.fromiter(chain.from_iterable(batches.values()), np.intp)
        columns = summary_columns(np.concatenate(moments))
        self._log.values.update(values, columns)
        self._note_non_finite_among(values, columns)
        self._unsummarized.clear()

    def _offer_seen(self, place: Place | None, copies: dict[int, bytes]) -> None:
        for value in sorted(copies.keys() & self._non_finite.keys()):
            self._count(value)
            if place is not None:
                self.keeper.offer(value, copies.pop(value), place, owned=True)
        if place is not None:
            self.keeper.offer_finite(copies, place)

    def _note_non_finite_among(self, values: NDArray[Any], columns: dict[str, Any]) -> None:
        for value in values[columns["nan"] + columns["inf"] > 0].tolist():
            self._note_non_finite(value, self._log.summary_of(value))

    def _note_non_finite(self, value: int, summary: Summary) -> None:
        if summary.nan > 0 or summary.inf > 0:
            self._non_finite[value] = summary.nan > 0 or summary.inf > summary.negative_inf

    def _count(self, value: int) -> None:
        if value in self._non_finite:
            self.non_finite_seen += 1
            self.nan_seen += self._non_finite[value]


def _staged(content: tensors.Content) -> tuple[tensors.Content, bool]:
    """The content in host order if that is cheap, and whether it is then a copy of our own."""
    parts = content.parts
    in_order = all(map(tensors.is_in_host_order, parts.values()))
    if in_order or sum(part.nbytes for part in parts.values()) > _LARGEST_STAGED:
        return content, False
    return replace(content, parts={name: copy_to_host(part) for name, part in parts.items()}), True
