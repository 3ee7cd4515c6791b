"""Reads any tensor without disturbing it, whatever its layout. Callers turn function modes off."""

from __future__ import annotations

import cmath
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.log.schema import Sharding, Signature, Summary
from tracemodel.log.store import (
    Parts,
    copy_to_host,
    fingerprint_bytes,
    join,
    memory_of,
    pieces_of,
    split,
)
from tracemodel.measure import device, kernels, transit
from tracemodel.measure.moments import Moments, summary_of
from tracemodel.measure.torch_kernel import CHUNK

_MOST_REPEATED_ELEMENTS = 1 << 32
_PLAIN_TYPES = (Tensor, nn.Parameter)


class Unreadable(Exception):
    """The tensor has no elements that we can read. The message is for the user."""


@dataclass(frozen=True)
class Content:
    """A tensor taken apart."""

    signature: Signature
    parts: Parts
    """Strided, but possibly the user's own memory, on any device and with any strides."""


def is_ordinary(tensor: Tensor) -> bool:
    """Whether it is a dense tensor that is exactly what its shape, dtype and device say."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or torch_private.is_transformed(tensor))
    )


def is_in_host_order(tensor: Tensor) -> bool:
    """Whether an ordinary tensor's elements are its bytes in host memory, in row-major order."""
    return tensor.is_cpu and not tensor.is_conj() and bool(address_of(tensor) or not tensor.numel())


def is_on_host(tensor: Tensor) -> bool:
    """Whether any tensor can be read straight from its memory, with no operator."""
    return is_ordinary(tensor) and is_in_host_order(tensor) and not device.is_remote(tensor)


def address_of(tensor: Tensor) -> int:
    """Where the elements of an ordinary, real tensor lie in row-major order; 0 if they do not."""
    if not tensor.is_contiguous() or tensor.is_neg():
        return 0
    try:
        if torch_private.in_backward():
            # Once a gradient was asked for its storage, autograd no longer adds to it in place.
            _check_memory(tensor)
            return tensor.data_ptr()
        offset = tensor.storage_offset()
        end = tensor.nbytes + (offset and offset * tensor.itemsize)
        # Sharded training frees a storage and leaves its tensors pointing at nothing.
        return tensor.data_ptr() if tensor.untyped_storage().nbytes() >= end else 0
    except (RuntimeError, Unreadable):
        return 0


def readable(tensor: Tensor) -> Tensor:
    """An ordinary tensor without its graph, or `Unreadable`."""
    _check_readable(tensor)
    _check_memory(tensor)
    return tensor.detach()


def wait_until_filled(tensor: Tensor, devices: Iterable[torch.device] = ()) -> None:
    """`to("cpu", non_blocking=True)` returns an ordinary tensor that the device has yet to write.

    CUDA pins such a tensor. MPS leaves no mark on it, so all of `devices` that are MPS count.
    """
    if not tensor.is_cpu:
        return
    writers = {used for used in devices if used.type == "mps"}
    with torch_private.no_dispatch():
        is_pinned = device.is_cuda_running() and tensor.is_pinned()
    if is_pinned:
        _check_readable(tensor)
        # A wait for a device that the user has left alone would take memory there.
        writers = set(devices) or {torch.device("cuda", torch.cuda.current_device())}
    if writers:
        device.wait_for_all_streams(writers)


def can_read(tensor: Tensor) -> bool:
    """Whether it is an ordinary tensor whose elements are there to compute with."""
    try:
        return is_ordinary(tensor) and readable(tensor) is not None
    except Unreadable:
        return False


def unwrap(tensor: Tensor, *, wait: bool = True) -> Tensor:
    """The tensor that holds the data: a DTensor's shard, or the batch behind `vmap`.

    With `wait`, the result of a functional collective is complete.
    """
    if type(tensor) not in _PLAIN_TYPES:
        tensor = torch_private.collective_result(torch_private.local_shard(tensor), wait=wait)
    return torch_private.untransformed(tensor) if torch_private.is_transformed(tensor) else tensor


def sharding_of(tensor: Any) -> Sharding | None:
    if not torch_private.is_sharded(tensor):
        return None
    mesh = tensor.device_mesh
    return Sharding(
        tuple(tensor.shape),
        tuple(mesh.shape),
        tuple(mesh.mesh.flatten().tolist()),
        tuple(mesh.mesh_dim_names or ()),
        tuple(map(_placement_text, tensor.placements)),
    )


def signature_of(tensor: Tensor) -> Signature:
    dtype, place = str(tensor.dtype).removeprefix("torch."), str(tensor.device)
    if nn.parameter.is_lazy(tensor):
        return Signature(None, dtype, place, None)
    if tensor.is_nested:
        rows = _rows_of(tensor)
        axes = zip(*(row.shape for row in rows), strict=True)
        ragged = (lengths[0] if len(set(lengths)) == 1 else None for lengths in axes)
        layout = "jagged" if tensor.layout is torch.jagged else "nested"
        return Signature((len(rows), *ragged), dtype, place, sum(map(torch.numel, rows)), layout)
    if (payload := _payload_of(tensor)).dtype != tensor.dtype:
        dtype = str(payload.dtype).removeprefix("torch.")
        return Signature(tuple(tensor.shape), dtype, place, tensor.numel(), "quantized")
    layout = "quantized" if tensor.is_quantized else str(tensor.layout).removeprefix("torch.")
    # A symbolic length has no value here, and asking for one would add a guard.
    shape = tuple(length if type(length) is int else None for length in tensor.shape)
    numel = None if None in shape else tensor.numel()
    return Signature(shape, dtype, place, numel, layout.lstrip("_"))


def content_of(tensor: Tensor) -> Content:
    """Take an unwrapped tensor apart, under `torch_private.no_dispatch`."""
    _check_readable(tensor)
    signature = signature_of(tensor)
    if tensor.is_nested:
        parts = {str(number): row for number, row in enumerate(_rows_of(tensor))}
    else:
        parts = split(tensor.detach(), signature.layout)
    for part in parts.values():
        _check_memory(part)
    return Content(signature, parts)


def stays_on_device(content: Content) -> bool:
    return content.signature.layout == "strided" and device.can_measure(content.parts["data"])


def chunks_of(part: Tensor) -> Iterator[Tensor]:
    """The elements in row-major order, as flat host tensors of at most `CHUNK` elements."""
    if is_in_host_order(part):
        pieces: Iterable[Tensor] = pieces_of(part.view(-1), CHUNK)
    else:
        pieces = (copy_to_host(piece).view(-1) for piece in pieces_of(part, CHUNK))
    return (piece for piece in pieces if piece.numel())


def summarize(content: Content) -> Summary:
    """On the host, and at once. A dtype without arithmetic gets an empty summary."""
    try:
        parts = _numeric_parts(content)
        pieces = [
            kernels.moments_of(piece.view(1, -1))
            for part in parts
            for piece in ((part,) if part.numel() and is_in_host_order(part) else chunks_of(part))
        ]
    except (RuntimeError, TypeError):
        return Summary()
    if implicit_zeros := (content.signature.numel or 0) - sum(map(torch.numel, parts)):
        pieces.append(np.array([Moments.of_constant(implicit_zeros, 0.0)]))
    summary = summary_of(np.concatenate(pieces) if pieces else [])
    if any(part.is_complex() for part in parts):
        return summary._replace(mean=math.nan, std=math.nan, min=math.nan, max=math.nan)
    return summary


def _numeric_parts(content: Content) -> list[Tensor]:
    if content.signature.layout == "quantized":
        parts = {name: copy_to_host(part) for name, part in content.parts.items()}
        return [join(parts, content.signature).dequantize()]
    return [content.parts["data"]] if "data" in content.parts else list(content.parts.values())


def fingerprint_content(content: Content) -> int:
    """The same for equal elements, whatever their strides."""
    digest = xxhash.xxh3_64()
    for part in content.parts.values():
        if content.signature.layout not in ("strided", "mkldnn"):
            digest.update(repr(tuple(part.shape)).encode())
        for chunk in (part,) if is_in_host_order(part) else chunks_of(part):
            digest.update(memory_of(chunk))
    return digest.intdigest() or 1


def fingerprint_of(tensor: Tensor) -> int:
    """What a log's `fingerprint` would be for this tensor; 0 if it cannot be read."""
    with torch_private.no_function_modes():
        try:
            if is_ordinary(tensor):
                wait_until_filled(tensor)
            if is_on_host(tensor):
                return fingerprint_bytes(memory_of(tensor))
            with torch_private.no_dispatch():
                content = content_of(unwrap(tensor))
                if stays_on_device(content):
                    return transit.fingerprints_of([content.parts["data"]])[0]
                return fingerprint_content(content)
        except Exception:
            return 0


class Probe:
    """Whether any of some tensors holds NaN or Inf. Make and `settle` it under `no_dispatch`."""

    __slots__ = ("_extremes", "_found", "bad", "has_nan")

    def __init__(self, given: Iterable[Tensor | None], look: Look | None = None) -> None:
        """With `look` it holds no memory on a device. Without, `settle` it on the same stream."""
        self.bad: Tensor | None = None
        """A non-finite tensor, if one was on the host. Take it at once: it may be changed."""
        self.has_nan = False
        self._found = False
        self._extremes: list[Tensor | transit.Fetched] = []
        for tensor in given:
            if tensor is not None and not self._found:
                self._look_at(tensor, look)

    @property
    def may_be_bad(self) -> bool:
        """An accelerator's answer is known only after `settle`. Until then this is true."""
        return self._found or bool(self._extremes)

    @staticmethod
    def settle(probes: Sequence[Probe]) -> None:
        pairs = [one for probe in probes for one in probe._extremes if isinstance(one, Tensor)]
        rest = iter(transit.fetch_now(pairs) if pairs else ())
        for probe in probes:
            for one in probe._extremes:
                numbers = (next(rest), next(rest)) if isinstance(one, Tensor) else one()
                probe.has_nan |= any(map(math.isnan, numbers))
                probe._found |= not all(map(math.isfinite, numbers))
            probe._extremes = []

    def _look_at(self, tensor: Tensor, look: Look | None) -> None:
        local = unwrap(tensor)
        if is_ordinary(local) and device.can_measure(local):
            if can_read(local):
                self._extremes += _extremes_of(local) if look is None else [look.at(local)]
        elif _has_non_finite(local):
            self._found, self.bad = True, tensor


class Look:
    """One moment's look at some tensors on accelerators, which reads the same memory only once."""

    __slots__ = ("_fetch", "_sent")

    def __init__(self, fetch: transit.Fetch) -> None:
        self._fetch = fetch
        self._sent: dict[object, transit.Fetched] = {}

    def at(self, tensor: Tensor) -> transit.Fetched:
        # Half of a backward pass's nodes only hand a gradient on, or a view of it.
        extent = tensor.numel() if device.is_dense(tensor) else (tensor.shape, tensor.stride())
        key = tensor.device, tensor.data_ptr(), tensor.dtype, extent
        if key not in self._sent:
            self._sent[key] = self._fetch(_extremes_of(tensor))
        return self._sent[key]


def _extremes_of(tensor: Tensor) -> list[Tensor]:
    try:
        return [device.extremes(tensor)]
    except torch.OutOfMemoryError:
        return list(map(device.extremes, chunks_of(tensor.detach())))


def worst_of(tensor: Tensor) -> str:
    """`"NaN"`, `"Inf"`, `"-Inf"`, or nothing if all is finite. It waits for an accelerator."""
    probe = Probe([tensor])
    Probe.settle([probe])
    if not probe.may_be_bad:
        return ""
    parts = content_of(unwrap(tensor)).parts.values()
    pieces = [piece for part in parts for piece in pieces_of(part, CHUNK)]
    if any(piece.isnan().any() for piece in pieces):
        return "NaN"
    return "Inf" if any((piece == math.inf).any() for piece in pieces) else "-Inf"


def _has_non_finite(tensor: Tensor) -> bool:
    """Cheap for the usual answer, no: a sum is finite only if its terms are."""
    try:
        is_plain = is_ordinary(tensor) and is_in_host_order(tensor)
        parts = [tensor] if is_plain else content_of(tensor).parts.values()
        return any(
            not cmath.isfinite(part.sum().item())
            and not all(bool(chunk.isfinite().all()) for chunk in chunks_of(part.detach()))
            for part in parts
            if part.numel() and (part.is_floating_point() or part.is_complex())
        )
    except (Unreadable, RuntimeError, ValueError):
        return False


def _payload_of(tensor: Tensor) -> Tensor:
    """The largest tensor within a subclass that holds others. torchao's int8 claims float32."""
    if type(tensor) in _PLAIN_TYPES or not hasattr(type(tensor), "__tensor_flatten__"):
        return tensor
    parts = [part for part in vars(tensor).values() if issubclass(type(part), Tensor)]
    return _payload_of(max(parts, key=Tensor.numel)) if parts else tensor


def _placement_text(placement: Any) -> str:
    kind = type(placement).__name__
    if kind == "Shard":
        return f"Shard({placement.dim})"
    return f"Partial({placement.reduce_op})" if kind == "Partial" else repr(placement)


def _rows_of(nested: Tensor) -> list[Tensor]:
    if nested.layout is torch.jagged:
        return torch_private.jagged_rows(nested)
    return list(nested.detach().unbind())


def _check_readable(tensor: Tensor) -> None:
    if nn.parameter.is_lazy(tensor):
        raise Unreadable("It was a lazy parameter that had no values yet.")
    if tensor.is_meta:
        raise Unreadable("It is on the meta device, where tensors have no values.")
    if device.is_being_captured(tensor):
        raise Unreadable("A CUDA graph was being captured, so it had no values yet.")
    if torch_private.is_legacy_batched(tensor):
        raise Unreadable("It is a batched gradient, whose values torch does not expose.")
    if torch_private.overrides_dispatch(tensor) and not tensor.is_nested:
        raise Unreadable(f"It is a {type(tensor).__name__}, which stores its values its own way.")


def _check_memory(part: Tensor) -> None:
    if part.numel() == 0:
        return
    # This checks the bounds without asking for the storage.
    try:
        with torch_private.no_dispatch():
            part.as_strided(part.shape, part.stride())
    except RuntimeError:
        raise Unreadable("Its memory had been freed.") from None
    steps = zip(part.shape, part.stride(), strict=True)
    is_huge = part.numel() > _MOST_REPEATED_ELEMENTS
    if is_huge and part.numel() > 1 + sum((length - 1) * step for length, step in steps):
        raise Unreadable("It is an expanded view of over 2**32 elements, too many to read.")
