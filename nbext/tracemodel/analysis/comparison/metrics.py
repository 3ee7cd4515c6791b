"""The difference between two tensors, in float64 and a chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracemodel.analysis.columns import Column
from tracemodel.analysis.comparison.tolerance import Tolerance, is_fill

_CHUNK = 1 << 18
_MOST_ARRANGEMENTS = 6


class Difference(NamedTuple):
    """Errors and norms cover the elements that are finite on both sides."""

    max_abs_error: float
    error_norm: float
    inside_norm: float
    """That of the errors within the tolerance."""
    reference_norm: float
    cosine: float
    outside: float
    """The share of elements outside the tolerance."""
    non_finite_mismatches: int
    stretch: float
    """`s` if the candidate is the reference times `1 + s` beyond all chance, else 0."""

    @property
    def relative_error(self) -> float:
        if self.reference_norm == 0:
            return math.inf if self.error_norm else 0.0
        return self.error_norm / self.reference_norm


def measure(
    reference: Tensor, candidate: Tensor, tolerance: Tolerance, *, skip_fills: bool = False
) -> Difference:
    """Of tensors of one shape. With `skip_fills`, all ways to write "masked out" are equal."""
    sums, largest = np.zeros(9), 0.0
    with np.errstate(all="ignore"):
        for left, right in zip(_chunks(reference), _chunks(candidate), strict=True):
            left, right, unlike = _comparable(left, right, skip_fills)
            error = right - left
            gaps = np.abs(error)
            is_beyond = gaps > tolerance.atol + tolerance.rtol * np.abs(left)
            beyond = np.count_nonzero(is_beyond)
            inside = np.where(is_beyond, 0, gaps) if beyond else gaps
            along = (error * left.conj()).real
            squares = (np.vdot(part, part).real for part in (gaps, inside, left, right, along))
            sums += np.array([*squares, along.sum(), np.vdot(left, right).real, beyond, unlike])
            largest = max(largest, float(gaps.max(initial=0)))
    errors, small, ours, theirs, spread, drift, product, outside, mismatches = sums.tolist()
    norms = math.sqrt(ours) * math.sqrt(theirs)
    return Difference(
        largest,
        math.sqrt(errors),
        math.sqrt(small),
        math.sqrt(ours),
        max(-1.0, min(1.0, product / norms)) if norms else 1.0 if ours == theirs else math.nan,
        (outside + mismatches) / max(reference.numel(), 1),
        int(mismatches),
        drift / ours if ours and abs(drift) > 6 * math.sqrt(spread) else 0.0,
    )


def plain(tensor: Tensor) -> Tensor:
    """A strided tensor with the same numbers."""
    if tensor.is_nested:
        return torch.cat([row.reshape(-1) for row in tensor.unbind()])
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()


def arrangements(reference: Tensor, candidate: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The ways to give both one shape: by a reshape, another order of axes, or a broadcast."""
    if reference.numel() != candidate.numel():
        if broadcasts(reference.shape, candidate.shape):
            shape = np.broadcast_shapes(reference.shape, candidate.shape)
            yield reference.expand(shape), candidate.expand(shape)
        # A language model may compute its logits for the last position alone.
        if reference.ndim == candidate.ndim == 3 and 1 in (reference.shape[1], candidate.shape[1]):
            left, right = reference[:, -1:], candidate[:, -1:]
            yield from [(left, right)] if left.shape == right.shape else []
        return
    yield reference, candidate.reshape(reference.shape)
    left, right = reference.squeeze(), candidate.squeeze()
    if left.shape != right.shape and left.ndim == right.ndim <= 6:
        orders = (right.permute(order) for order in permutations(range(right.ndim)))
        for moved in islice((one for one in orders if one.shape == left.shape), _MOST_ARRANGEMENTS):
            yield reference, moved.reshape(reference.shape)


def broadcasts(left: tuple[int | None, ...], right: tuple[int | None, ...]) -> bool:
    """Whether one is the other repeated along leading axes, as for each item of a batch."""
    small, large = sorted((left, right), key=lambda shape: math.prod(n or 0 for n in shape))
    while small[:1] == (1,):
        small = small[1:]
    return bool(small) and large[-len(small) :] == small


def centering_gain(tensor: Tensor) -> float:
    """Its size over what is left of it without the mean of each row, or of each channel."""
    if not tensor.is_floating_point() or tensor.ndim < 2 or not tensor.numel():
        return 1.0
    wide = tensor.double()
    groupings = wide.flatten(0, -2), wide.transpose(0, 1).flatten(1)
    spreads = [float(one.var(1).mean()) for one in groupings if one.shape[1] >= 8]
    least = min((spread for spread in spreads if spread > 0), default=math.inf)
    return max(1.0, math.sqrt(float(wide.square().mean()) / least))


def kept_by(mask: Tensor) -> Tensor:
    """What a boolean or additive mask lets through."""
    if not mask.is_floating_point():
        return mask != 0
    return mask > -9000 if bool((mask <= 0).all()) else mask > 0


def without_padding(tensor: Tensor, kept: Tensor) -> Tensor | None:
    """With zeros at the positions that `kept[batch, position]` omits, if it has such axes."""
    batch, length = kept.shape
    if tensor.ndim == 2 and len(tensor) == batch * length:
        return tensor.masked_fill(~kept.reshape(-1, 1), 0)
    for axis in (2, 1) if tensor.ndim == 4 else (1,):
        if tensor.ndim > 2 and (len(tensor), tensor.shape[axis]) == (batch, length):
            shape = [batch, *(length if other == axis else 1 for other in range(1, tensor.ndim))]
            return tensor.masked_fill(~kept.reshape(shape), 0)
    return None


def _chunks(tensor: Tensor) -> Iterator[Column]:
    flat, dtype = tensor.reshape(-1), torch.complex128 if tensor.is_complex() else torch.float64
    for start in range(0, len(flat), _CHUNK):
        yield flat[start : start + _CHUNK].to(dtype).numpy()


def _comparable(left: Column, right: Column, skip_fills: bool) -> tuple[Column, Column, int]:
    """The elements that are finite on both sides, and how many of the others differ."""
    if skip_fills:
        wanted = ~(is_fill(left.real) & is_fill(right.real))
        left, right = left[wanted], right[wanted]
    finite = np.isfinite(left) & np.isfinite(right)
    if finite.all():
        return left, right, 0
    matching = finite | (left == right) | (np.isnan(left) & np.isnan(right))
    return left[finite], right[finite], int(np.count_nonzero(~matching))
