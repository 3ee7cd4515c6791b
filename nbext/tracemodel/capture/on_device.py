"""Measures tensors where they live, on an accelerator, without ever waiting for it.

Nothing here branches on a tensor's values: each result is a small tensor on the same device, to
be fetched later with many others. Call it under `torch_private.out_of_sight`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tracemodel.log.packing import pieces_of

_PIECE = 1 << 23
"""Elements handled at a time: enough to fill the device, and few enough to bound temporaries."""
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}
# The constants of the SplitMix64 generator, as signed integers.
_STEP, _FIRST_MIX, _SECOND_MIX = (
    constant - (1 << 64)
    for constant in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB)
)


def is_remote(tensor: Tensor) -> bool:
    """Whether reading one of its values would wait for a device."""
    return not (tensor.is_cpu or tensor.is_meta)


def can_measure(tensor: Tensor) -> bool:
    """For a dense tensor. Others are rare, and are read on the host."""
    return is_remote(tensor) and tensor.numel() > 0 and tensor.dtype in MEASURED_DTYPES


MEASURED_DTYPES = frozenset(
    {torch.float32, torch.float16, torch.bfloat16, torch.float64}
    | {torch.int64, torch.int32, torch.uint8, torch.bool}
)


def measure(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Integers and floats for each piece: see `_measure_piece`."""
    counts, statistics = zip(*map(_measure_piece, pieces_of(tensor, _PIECE)), strict=True)
    return torch.stack(counts), torch.stack(statistics)


def fingerprint(tensor: Tensor) -> Tensor:
    """A hash of the elements and their positions. It differs from the host's hash of them."""
    total, start = torch.zeros((), dtype=torch.int64, device=tensor.device), 0
    for piece in pieces_of(tensor.resolve_neg(), _PIECE):
        total, start = total + hash_rows(piece.reshape(1, -1), start)[0], start + piece.numel()
    return total


def hash_rows(rows: Tensor, start: int) -> Tensor:
    """The share that each row would have in a `fingerprint`, were it at position `start`."""
    words = rows.view(_WORDS.get(rows.itemsize, torch.int64))
    end = start + words.shape[1]
    mixed = words + torch.arange(start + 1, end + 1, device=rows.device).mul_(_STEP)
    for shift, factor in (30, _FIRST_MIX), (27, _SECOND_MIX), (31, 1):
        mixed.bitwise_xor_((mixed >> shift).bitwise_and_((1 << 64 - shift) - 1)).mul_(factor)
    return mixed.sum(1)


def as_unsigned(fingerprint: int) -> int:
    return fingerprint % (1 << 64) or 1


def extremes(tensor: Tensor) -> Tensor:
    """Two numbers that are both finite exactly if all of the elements are."""
    return torch.stack(torch.aminmax(tensor))


def copies_without_waiting(tensor: Tensor) -> bool:
    return tensor.is_cuda or tensor.is_cpu


def start_copy(tensor: Tensor) -> Tensor:
    """A host copy that is complete after `wait_for`. It holds no device memory."""
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=tensor.is_cuda)
    # `copy_` may carry out a lazy negation on the host, before the elements have arrived.
    source = tensor.resolve_neg() if tensor.is_neg() else tensor
    return copy.copy_(source, non_blocking=tensor.is_cuda)


def wait_for(devices: Iterable[torch.device]) -> None:
    for device in devices:
        # All streams: the results, and copies under way, may be on any of them.
        torch.get_device_module(device).synchronize(*[device] * (device.type != "mps"))


def fetch(results: Sequence[Tensor]) -> list[list[Any]]:
    """Each result as a flat list, for one wait per device."""
    wait_for({result.device for result in results if is_remote(result)})
    return transfer(results)


def transfer(results: Sequence[Tensor]) -> list[list[Any]]:
    """After `wait_for`: each result as a flat list, for one transfer per dtype."""
    groups: dict[object, list[int]] = defaultdict(list)
    for position, result in enumerate(results):
        groups[result.device, result.dtype].append(position)
    fetched: list[list[Any]] = [[] for _ in results]
    for positions in groups.values():
        numbers = iter(torch.cat([results[one].reshape(-1) for one in positions]).tolist())
        for position in positions:
            fetched[position] = [next(numbers) for _ in range(results[position].numel())]
    return fetched


def is_being_captured(tensor: Tensor) -> bool:
    """Within the capture of a CUDA graph, kernels are only noted, and ours would be too."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _measure_piece(piece: Tensor) -> tuple[Tensor, Tensor]:
    """The counts of finite elements, zeros, NaN and `-inf`; and, of the finite elements, the
    least, the greatest, a scale, and the mean and mean squared deviation in units of that scale.
    """
    wide = piece.reshape(-1).to(torch.float32 if piece.is_mps else torch.float64)
    finite = wide.isfinite()
    counts = torch.stack([finite, wide == 0, wide.isnan(), wide.isneginf()]).sum(1)
    least, greatest = wide.where(finite, torch.inf).min(), wide.where(finite, -torch.inf).max()
    # Measured from an element, in units of the range: nothing cancels, vanishes or overflows.
    scale = (greatest / 2 - least / 2).clamp(min=torch.finfo(wide.dtype).tiny)
    unit = (wide / 2).sub_(least / 2).div_(scale).where(finite, 0)
    mean = unit.sum() / counts[0]
    variance = unit.sub_(mean).where(finite, 0).square_().sum() / counts[0]
    return counts, torch.stack([least, greatest, scale, mean, variance])
