"""The kernel that needs nothing but torch, and the hash of tensors on accelerators.

A usual piece of a tensor takes four reductions. Only one that they show to hold NaN, Inf or extreme
numbers is copied to the host and read again in float64. So on an accelerator this kernel waits,
once for each tensor, for the stream that it runs on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tracemodel.log.store import copy_to_host, pieces_of
from tracemodel.measure.moments import LARGEST, LEAST_VARIANCE, SMALLEST, Moments, Rows, merge

CHUNK = 1 << 20
"""Elements handled at a time, which bounds every temporary."""
ROW = 1024
"""Squares are summed, and words are hashed, in rows this long."""
_LARGEST_UNCOPIED = 1 << 24
"""CUDA reduces floats with no temporary, and float32 counts exactly up to here."""
_WORDS = {1: torch.uint8, 2: torch.int16}
_KEYED_AT_ONCE = 64
"""For so many pieces, the keys of the rows are made together."""
MIXERS = 0x1E3779B1, 0x7FEB352D
"""Odd, and below 2**31, so that their products with 32 bits fit a signed 64."""


def moments_of(rows: Tensor) -> Rows:
    """`rows[i]` is one tensor, of any shape and strides."""
    return np.concatenate([merge(np.array(_by_piece(row), np.float64)) for row in rows.unbind()])


def moments_in_one_batch(rows: Tensor) -> Rows:
    """For many small tensors, on each of which an operator would cost more than its arithmetic."""
    elements = (rows if rows.dtype == torch.float32 else rows.double()).numpy()
    moments = np.zeros((len(Moments._fields), len(elements)))
    finite, mean, deviation, least, greatest, zeros = moments[:6]
    with np.errstate(all="ignore"):
        size, centred = elements.shape[1], elements.astype(np.float64)
        finite[:], zeros[:] = size, (elements == 0).sum(1, np.int32)
        least[:], greatest[:] = elements.min(1), elements.max(1)
        # The mean of a constant is that constant, whatever the sum rounds to.
        mean[:] = np.where(least == greatest, least, centred.sum(1) / size)
        centred -= mean[:, None]
        deviation[:] = np.sqrt(np.einsum("ij,ij->i", centred, centred) / size)
    return mend_extremes(moments.T, rows)


def mend_extremes(moments: Rows, rows: Tensor) -> Rows:
    """Measures again the rows whose extremes are NaN, or have squares beyond float64."""
    magnitude = np.maximum(-moments[:, 3], moments[:, 4])
    is_usual = (magnitude < 1e100) & ((magnitude > 1e-100) | (magnitude == 0))
    for row in np.flatnonzero(~is_usual).tolist():
        pieces = [_careful(piece) for piece in pieces_of(rows[row], CHUNK)]
        moments[row] = merge(np.array(pieces, np.float64))
    return moments


def in_memory_order(tensor: Tensor) -> Tensor:
    """A view with the axes sorted by stride. It is contiguous if the tensor has no gaps."""
    if tensor.is_contiguous():
        return tensor
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))


def _by_piece(tensor: Tensor) -> list[Moments]:
    tensor = in_memory_order(tensor)
    if tensor.is_complex():
        return [_careful(piece) for piece in pieces_of(tensor, CHUNK)]
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    pieces = list(pieces_of(tensor, _LARGEST_UNCOPIED if _needs_no_copy(tensor) else CHUNK))
    results = [_reductions(piece) for piece in pieces]
    found = (results[0][None] if len(results) == 1 else torch.stack(results)).tolist()
    return [moments for pair in zip(pieces, found, strict=True) for moments in _settled(*pair)]


def _needs_no_copy(tensor: Tensor) -> bool:
    is_usual = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return tensor.is_cuda and is_usual and tensor.is_contiguous() and not tensor.is_neg()


def _reductions(piece: Tensor, shift: float = 0.0) -> Tensor:
    """(least, greatest, how many are not zero, the sum and the norm as measured from `shift`)"""
    is_narrow = piece.itemsize <= 2 or piece.dtype == torch.float32
    # MPS has no float64. What float32 then rounds is found out by `_settled`.
    real = torch.float32 if is_narrow or piece.is_mps else torch.float64
    flat = piece if _needs_no_copy(piece) and not shift else piece.reshape(-1).to(real)
    least, greatest = torch.aminmax(flat)
    centred, norm = flat - shift if shift else flat, torch.linalg.vector_norm
    if flat.is_cpu:
        # The host's count is slow, and one long sum of squares in float32 loses digits there.
        nonzero = least.new_tensor(np.count_nonzero(flat.bool().numpy()))
        whole = len(flat) // ROW * ROW
        norms = norm(centred[:whole].view(-1, ROW), dim=1), norm(centred[None, whole:], dim=1)
        length = norm(torch.cat(norms))
    else:
        nonzero, length = norm(flat, 0, dtype=real), norm(centred, dtype=real)
    return torch.stack([least, greatest, nonzero, centred.sum(dtype=real), length])


def _settled(piece: Tensor, found: list[float], shift: float = 0.0) -> Iterator[Moments]:
    """The moments from these `_reductions` if those lost no digits, and else by slower ways."""
    (least, greatest, nonzero, total, length), size = found, piece.numel()
    magnitude, rest, mean_square = max(-least, greatest), total / size, length * length / size
    is_rounded = piece.is_mps and not piece.is_floating_point() and magnitude >= 1 << 24
    # NaN fails every comparison, so finite extremes prove that all elements are finite.
    is_in_range = SMALLEST < magnitude < LARGEST and not is_rounded
    variance = mean_square - rest * rest
    if least == greatest and math.isfinite(least) and not is_rounded:
        yield Moments.of_constant(size, least)
    elif is_in_range and variance >= mean_square * LEAST_VARIANCE and mean_square > SMALLEST**2:
        yield Moments(size, shift + rest, math.sqrt(variance), least, greatest, size - int(nonzero))
    elif is_in_range and not shift:
        # The mean dwarfs the spread, as with logits, so it takes measuring from near the mean.
        shift = float(np.float32(rest)) or greatest
        for part in pieces_of(piece, CHUNK):
            yield from _settled(part, _reductions(part, shift).tolist(), shift)
    else:
        yield from map(_careful, pieces_of(piece, CHUNK))


def _careful(piece: Tensor) -> Moments:
    on_host = piece if piece.is_cpu else copy_to_host(piece)
    wide = torch.complex128 if piece.is_complex() else torch.float64
    elements = on_host.to(wide, copy=True).reshape(-1).numpy()
    if piece.is_complex():
        with np.errstate(all="ignore"):
            elements = np.where(np.isnan(elements), np.nan, np.abs(elements))
    finite = elements[np.isfinite(elements)]
    moments = _finite_moments(finite)
    if len(finite) == len(elements):
        return moments
    nan = int(np.isnan(elements).sum())
    negative_inf = int(np.isneginf(elements).sum())
    return moments._replace(
        nan=nan, inf=len(elements) - len(finite) - nan, negative_inf=negative_inf
    )


def _finite_moments(finite: NDArray[np.float64]) -> Moments:
    if not len(finite):
        return Moments()
    least, greatest = float(finite.min()), float(finite.max())
    if least == greatest:
        return Moments.of_constant(len(finite), least)
    # A power of two scales exactly, and keeps the squares in range.
    scale = math.ldexp(0.5, math.frexp(max(-least, greatest))[1])
    with np.errstate(all="ignore"):
        scaled = finite / scale
        mean, deviation = float(scaled.mean()) * scale, float(scaled.std()) * scale
    return Moments(len(finite), mean, deviation, least, greatest, int((finite == 0).sum()))


# The hash of a tensor on an accelerator is the sum of its words, each times the keys of its row and
# its column, modulo 2**64. A word has at most 32 bits and keys are odd, so a change of one word
# always changes the hash, and any other change does but for a chance of about 2**-32 at worst.
# Being a sum, it can be taken in any order and by pieces.


def hash_of(tensor: Tensor, *, on_host: bool = False) -> int:
    """With `on_host` it needs no memory on the device."""
    most = CHUNK // max(tensor.itemsize // 4, 1)
    flat = tensor.view(-1) if tensor.is_contiguous() else tensor
    shares, start = [], 0
    for group in pieces_of(flat, most * _KEYED_AT_ONCE):
        place = torch.device("cpu") if on_host else tensor.device
        first = start // ROW
        columns, keys = _keys(first, group.numel() * CHUNK // most // ROW + 2, place)
        for piece in pieces_of(group, most if tensor.is_contiguous() else most // 2):
            words = _words_of((copy_to_host(piece) if on_host else piece).reshape(1, -1))
            shares.append(_hashed(words, start - first * ROW, columns, keys))
            start += words.shape[1]
    return finished_hash(int(torch.cat(shares).sum()), tensor.nbytes)


def hashes_of_rows(rows: Tensor) -> list[int]:
    """`hash_of` each row of a matrix."""
    words, size = _words_of(rows), rows[0].nbytes
    sums = _hashed(words, 0, *_keys(0, words.shape[1] // ROW + 1, rows.device))
    return [finished_hash(total, size) for total in sums.tolist()]


def finished_hash(total: int, size: int) -> int:
    """Zeros add nothing to the sum, so the size in bytes does. 0 is taken: it means unread."""
    return (total + size * 0x9E3779B97F4A7C15) % (1 << 64) or 1


def _words_of(rows: Tensor) -> Tensor:
    rows = rows.resolve_neg().contiguous()
    return rows.view(-1).view(_WORDS.get(rows.itemsize, torch.int32)).view(len(rows), -1)


def _keys(first_row: int, rows: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Those of the columns, and of so many rows. No two are equal."""
    keys = torch.arange(1, ROW + rows + 1, device=device)
    keys[ROW:] += first_row
    for mixer in MIXERS:
        keys.mul_(mixer).bitwise_and_(0xFFFFFFFF).bitwise_xor_(keys >> 15)
    keys.mul_(2).add_(1)
    return keys[:ROW], keys[ROW:]


def _hashed(words: Tensor, start: int, columns: Tensor, keys: Tensor) -> Tensor:
    """For each row of `words`, which begins at position `start` of the rows that have `keys`."""
    first, before = divmod(start, ROW)
    after = -(before + words.shape[1]) % ROW
    if before or after:
        words = torch.nn.functional.pad(words, (before, after))
    sums = (words.view(len(words), -1, ROW) * columns).sum(2)
    return sums.mul_(keys[first : first + sums.shape[1]]).sum(1)
