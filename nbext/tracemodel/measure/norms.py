"""The norms of many tensors at once, and samples of weights from which to tell their change.

A training loop needs these for every parameter in every iteration, where a `Meter`'s fingerprint
and summary would cost several times as much. Callers turn function modes and dispatch off.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from itertools import count

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.store import pieces_of
from tracemodel.measure import tensors
from tracemodel.measure.torch_kernel import CHUNK, in_memory_order

WHOLE = 1 << 16
"""A weight of up to this many elements is its own sample."""
_LEAST_SAMPLED = 1 << 13
_PIECE = 4 * CHUNK
_ROW = 1024
_PER_ROW = 16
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
    if not (tensors.is_on_host(tensor) or tensors.can_read(tensor)):
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if tensor.dtype in _ARITHMETIC else None


def norms_of(parts: Sequence[Tensor | None]) -> list[float]:
    """The L2 norm of each result of `elements_of`, or NaN. Each device is waited for once."""
    norms, groups = [math.nan] * len(parts), defaultdict(list)
    for position, part in enumerate(parts):
        if part is not None and part.is_cpu and part.numel() > WHOLE:
            norms[position] = _large_norm(part)
        elif part is not None:
            groups[part.device].append((position, part))
    for device, group in groups.items():
        is_wide = device.type == "cpu" or any(part.dtype is torch.float64 for _, part in group)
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


def sample_of(part: Tensor) -> Tensor:
    """A view of evenly spaced elements, with some in every row and in every column.

    An embedding's update is confined to a few rows, which a sample at random would miss.
    """
    size = part.numel()
    if size <= WHOLE:
        return part
    ordered = in_memory_order(part)
    return ordered.reshape(-1)[:: _spacing(size, size // len(ordered))]


@cache
def _spacing(size: int, row: int) -> int:
    most = size // _LEAST_SAMPLED if row == 1 else min(size // _LEAST_SAMPLED, row // _PER_ROW)
    return next(spacing for spacing in count(max(most, 1), -1) if math.gcd(spacing, row) == 1)


def changes_of(before: Sequence[Tensor], after: Sequence[Tensor]) -> list[Tensor]:
    """Each `after - before`. Two close numbers have an exact difference in their own dtype."""
    return list(torch_private.each_difference(list(after), list(before))) if before else []
