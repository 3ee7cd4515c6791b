"""What it takes to work beside an accelerator: events of our own, and pinned memory for results.

Our work runs on the stream that is current in the user's code, so it sees a tensor as that code
would. A wait is for an event behind that work, never for the device: another stream may hold a
receive that ends only after this thread has sent something. Call it under `no_dispatch`.
"""

from __future__ import annotations

import ctypes
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.schema import CallFlag
from tracemodel.log.store import pieces_of
from tracemodel.measure.torch_kernel import CHUNK, in_memory_order

MEASURED_DTYPES = frozenset(
    {torch.float32, torch.float16, torch.bfloat16, torch.float64}
    | {torch.int64, torch.int32, torch.uint8, torch.bool}
)
_BLANK = 0xA5
"""Fills a small piece of `Staging`, to tell after a failure whether the device ever wrote it."""
_SLAB = 1 << 20
_LARGEST_BLANKED = _SLAB // 8
_ALIGNMENT = 128


def is_remote(tensor: Tensor) -> bool:
    """Whether reading one of its values would wait for a device."""
    return not (tensor.is_cpu or tensor.is_meta)


def can_measure(tensor: Tensor) -> bool:
    """For a dense tensor. Others are rare, and are read on the host."""
    return is_remote(tensor) and tensor.numel() > 0 and tensor.dtype in MEASURED_DTYPES


def runs_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda


def comes_late(tensor: Tensor) -> bool:
    """Whether its device can send results to the host with no wait. Only CUDA can."""
    return tensor.is_cuda


def streams_of(tensor: Tensor) -> set[Any]:
    """The one on which work on this tensor would now run, if its results come late."""
    return {torch.cuda.current_stream(tensor.device)} if tensor.is_cuda else set()


def mark(streams: Iterable[Any]) -> list[Any]:
    """An event behind all that each stream has been given so far."""
    return [stream.record_event() for stream in streams]


def have_passed(events: Iterable[Any]) -> bool:
    return all(event.query() for event in events)


def wait(events: Iterable[Any]) -> None:
    for event in events:
        event.synchronize()


def wait_for_all_streams(devices: Iterable[torch.device]) -> None:
    """Only for a copy of the user's to the host, whose stream is unknown."""
    for device in devices:
        torch.get_device_module(device).synchronize(*[device] * (device.type != "mps"))


_idle_slabs: dict[int, list[Tensor]] = defaultdict(list)
"""By size."""


class Staging:
    """Host memory for some results, which the next `Staging` uses again after `release`.

    Pinning is forty times slower than copying. Pinned memory is never freed, not even at exit:
    that records a CUDA event, which after a device-side assert aborts the process.
    """

    def __init__(self) -> None:
        self.size = 0
        self._slabs: list[Tensor] = []
        self._rest: Tensor | None = None

    def take(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        self.size += size
        if size > _LARGEST_BLANKED:
            return self._slab(1 << (size - 1).bit_length())[:size].view(dtype).view(shape)
        rest = self._slab(_SLAB) if self._rest is None or len(self._rest) < size else self._rest
        self._rest = rest[size + -size % _ALIGNMENT :]
        ctypes.memset(rest.data_ptr(), _BLANK, size)
        return rest[:size].view(dtype).view(shape)

    def start_copy(self, tensor: Tensor) -> Tensor:
        """A copy that is complete once the current stream has come this far. A small one is
        contiguous, and a large one has the tensor's strides where that spares a temporary.
        """
        copy = self.take(tensor.shape, tensor.dtype)
        pairs: Iterable[tuple[Tensor, Tensor]] = [(copy, tensor)]
        if tensor.numel() > CHUNK and not tensor.is_neg() and is_dense(tensor):
            copy = copy.as_strided(tensor.shape, tensor.stride())
            pairs = [(copy, tensor)]
        elif tensor.numel() > CHUNK:
            pairs = zip(pieces_of(copy, CHUNK), pieces_of(tensor, CHUNK), strict=True)
        for target, source in pairs:
            # `copy_` may carry out a lazy negation on the host, before the elements have arrived.
            source = source.resolve_neg() if source.is_neg() else source
            target.copy_(source, non_blocking=source.is_cuda)
        return copy

    def release(self) -> None:
        """Call it once the device is done with all of it, and the results were read."""
        slabs, self._slabs, self._rest = self._slabs, [], None
        for slab in slabs:
            _idle_slabs[len(slab)].append(slab)

    def _slab(self, size: int) -> Tensor:
        if not is_cuda_running():
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        try:
            slab = _idle_slabs[size].pop()
        except IndexError:
            slab = pinned_slab(size)
        self._slabs.append(slab)
        return slab


def pinned_slab(size: int) -> Tensor:
    # An inference tensor could not be written to outside inference mode.
    with torch_private.inference_mode(False):
        slab = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(slab))
    return slab


def has_arrived(memory: memoryview) -> bool:
    """For a small piece of `Staging`, when `wait` fails. What came before the failure is whole."""
    blank = bytes([_BLANK]) * min(len(memory), 8)
    return blank not in (bytes(memory[: len(blank)]), bytes(memory[-len(blank) :]))


def is_dense(tensor: Tensor) -> bool:
    return in_memory_order(tensor).is_contiguous()


def extremes(tensor: Tensor) -> Tensor:
    """Two numbers that are both finite exactly if all of the elements are."""
    # `aminmax` would copy a tensor that is not contiguous.
    tensor = in_memory_order(tensor)
    return torch.stack(
        torch.aminmax(tensor) if tensor.is_contiguous() else (tensor.amin(), tensor.amax())
    )


def is_cuda_running() -> bool:
    return torch_private.is_cuda_initialized()


def is_capturing() -> bool:
    """Within the capture of a CUDA graph, kernels are only noted, and a wait ruins it."""
    try:
        return is_cuda_running() and torch.cuda.is_current_stream_capturing()
    except RuntimeError:
        # After a failed kernel even this raises. The next wait deals with that.
        return False


def is_being_captured(tensor: Tensor) -> bool:
    """Whether the graph that is being captured may be what gives it its values."""
    return is_capturing() and (tensor.is_cuda or (tensor.is_cpu and tensor.is_pinned()))


def tf32_flags(device: torch.device) -> int:
    """Which float32 kernels may now round their operands to 10 bits of mantissa."""
    if not _has_tf32(device):
        return 0
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    if hasattr(cudnn, "conv"):
        # From torch 2.9 on, reading `allow_tf32` raises once these have been set.
        # In some releases, a submodule of the same name hides the setting for recurrent layers.
        parts: list[Any] = [matmul, cudnn.conv, cudnn.rnn]
        in_matmul, *in_cudnn = (getattr(part, "fp32_precision", "") == "tf32" for part in parts)
    else:
        in_matmul, in_cudnn = matmul.allow_tf32, [bool(cudnn.allow_tf32)]
    flags = CallFlag.TF32_MATMUL.value * in_matmul
    return int(flags | CallFlag.TF32_CUDNN.value * (any(in_cudnn) and bool(cudnn.enabled)))


@cache
def _has_tf32(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)
