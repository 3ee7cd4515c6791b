"""The norms of many tensors at once.

A training loop needs these for every parameter in every iteration, where a `Meter`'s fingerprint
and summary would cost several times as much. Callers turn function modes and dispatch off.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.store import pieces_of
from tracemodel.measure import device, tensors
from tracemodel.measure.torch_kernel import CHUNK, in_memory_order
from tracemodel.measure.transit import Fetch

Norms: TypeAlias = Callable[[], list[float]]
"""Gives them once they have arrived, as a `Fetched` does."""

WHOLE = 1 << 16
"""A weight of up to this many elements is its own sample."""
_PIECE = 4 * CHUNK
_ROW = 1024
_MOST_AT_ONCE = 256
_MOST_PADDED = 1 << 34
"""CUDA takes 8 bytes for every 2**16 elements, as if each tensor were as long as the longest."""
_SAFE = 1e-15, 1e18
"""Outside these norms, squares in float32 may have underflowed or overflowed."""
_ARITHMETIC = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def elements_of(tensor: Tensor | None) -> Tensor | None:
    """A dense, real tensor with the same norm. `None` if the elements cannot be read."""
    if tensor is None:
        return None
    tensor = tensors.unwrap(tensor)
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    is_whole = tensors.is_ordinary(tensor) and tensors.address_of(in_memory_order(tensor))
    if not (is_whole or tensors.can_read(tensor)):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in _ARITHMETIC else None


def start_norms(parts: Sequence[Tensor | None], fetch: Fetch) -> Norms:
    """As `norms_of`, but with no wait for a device whose results come late."""
    here, away = list(parts), defaultdict(list)
    for position, part in enumerate(parts):
        if part is not None and device.comes_late(part) and part.numel():
            here[position], part = None, _without_gaps(part)
            away[part.device, part.dtype].append((position, part))
    norms, order, results = norms_of(here), list[int](), []
    if not away:
        return norms.copy
    for group in away.values():
        group.sort(key=lambda pair: pair[1].numel())
        while group:
            most = min(_MOST_PADDED // group[-1][1].numel() + 1, _MOST_AT_ONCE)
            positions, alike = zip(*group[-most:], strict=True)
            del group[-most:]
            order += positions
            # For dense tensors of one dtype CUDA widens as it reads. In float64 no square of a
            # narrower dtype overflows or vanishes, so none of those needs a second look.
            results.append(torch.stack(torch_private.each_norm(alike, 2, dtype=torch.float64)))
    fetched = fetch(results)

    def arrived() -> list[float]:
        for position, norm in zip(order, fetched(), strict=True):
            norms[position] = norm
        return norms

    return arrived


def _without_gaps(part: Tensor) -> Tensor:
    """A dense tensor with the same norm. torch would make a wide copy of any other."""
    if device.is_dense(part):
        return part
    pieces = pieces_of(part, CHUNK // 2)
    return torch.stack([torch.linalg.vector_norm(one, dtype=torch.float64) for one in pieces])


def norms_of(parts: Sequence[Tensor | None]) -> list[float]:
    """The L2 norm of each result of `elements_of`, or NaN. Each device is waited for once."""
    norms, groups = [math.nan] * len(parts), defaultdict(list)
    for position, part in enumerate(parts):
        if part is not None and part.is_cpu and part.numel() > WHOLE:
            norms[position] = _large_norm(part)
        elif part is not None:
            groups[part.device].append((position, part))
    for place, group in groups.items():
        is_wide = place.type == "cpu" or any(part.dtype is torch.float64 for _, part in group)
        dtype = torch.float64 if is_wide else torch.float32
        found = torch_private.each_norm([part for _, part in group], 2, dtype=dtype)
        for (position, part), norm in zip(group, torch.stack(found).tolist(), strict=True):
            norms[position] = norm if is_wide else _checked(norm, part)
    return norms


def _large_norm(part: Tensor) -> float:
    wide = torch.promote_types(part.dtype, torch.float32)
    # One long sum in float32 would lose digits, so each row is summed by itself.
    rows = []
    for piece in pieces_of(part, _PIECE):
        flat = piece.reshape(-1).to(wide)
        whole = len(flat) // _ROW * _ROW
        for matrix in (flat[:whole].view(-1, _ROW), flat[None, whole:]):
            rows.append(torch.linalg.vector_norm(matrix, dim=1))
    return _checked(float(torch.linalg.vector_norm(torch.cat(rows), dtype=torch.float64)), part)


def _checked(norm: float, part: Tensor) -> float:
    if math.isnan(norm) or _SAFE[0] < norm < _SAFE[1] or not part.any():
        return norm
    pieces = (piece.cpu().double() for piece in pieces_of(part, CHUNK))
    return math.hypot(*(float(torch.linalg.vector_norm(piece)) for piece in pieces))
