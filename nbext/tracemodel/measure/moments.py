"""The statistics that kernels give, the merging of pieces, and the summary that a log holds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracemodel.log.schema import Summary

SMALLEST, LARGEST = 1e-12, 1e15
"""Between these magnitudes, the squares that matter neither vanish nor overflow in float32."""
LEAST_VARIANCE = 1 / 32
"""Below this share of the mean square, taking away the squared mean cancels too many digits."""

Rows = NDArray[np.float64]
"""A matrix with the fields of one `Moments` in each row."""


class Moments(NamedTuple):
    """Statistics of some elements, in a form that can be merged without overflow."""

    finite: int = 0
    mean: float = 0.0
    deviation: float = 0.0
    """Without Bessel's correction."""
    least: float = math.inf
    greatest: float = -math.inf
    zeros: int = 0
    nan: int = 0
    inf: int = 0
    negative_inf: int = 0

    @classmethod
    def of_constant(cls, size: int, element: float) -> Moments:
        return cls(size, element, 0.0, element, element, 0 if element else size) if size else cls()

    @classmethod
    def behind(cls, summary: Summary, numel: int) -> Moments:
        """The way back, for tensors that are known only by their summaries."""
        finite = numel - summary.nan - summary.inf
        if finite == 0:
            return cls()._replace(**dict(zip(cls._fields[5:], summary[5:], strict=True)))
        deviation = summary.std * math.sqrt((finite - 1) / finite) if finite > 1 else 0.0
        return cls(finite, summary.mean, deviation, summary.min, summary.max, *summary[5:])


def merge(pieces: Rows, starts: Sequence[int] = (0,)) -> Rows:
    """A row for each tensor, whose pieces are those from its start to the next one."""
    if len(pieces) == len(starts):
        return pieces
    owners = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(pieces)))
    finite, mean, deviation, least, greatest, *counts = pieces.T

    def total(column: NDArray[Any]) -> NDArray[Any]:
        return np.add.reduceat(column, starts)

    with np.errstate(all="ignore"):
        size = total(finite)
        share = finite / np.maximum(size, 1)[owners]
        least, greatest = np.minimum.reduceat(least, starts), np.maximum.reduceat(greatest, starts)
        # The mean of a constant is that constant, whatever the sum rounds to.
        centre = np.where(least == greatest, least, total(share * mean))
        # Halved, and in units of the largest, so that no square vanishes or overflows.
        spread = np.hypot(deviation / 2, mean / 2 - centre[owners] / 2) * np.sqrt(share)
        unit = np.maximum(np.maximum.reduceat(spread, starts), math.ulp(0))
        deviation = np.sqrt(total((spread / unit[owners]) ** 2)) * unit * 2
    return np.stack([size, centre, deviation, least, greatest, *map(total, counts)], 1)


def summary_of(pieces: Iterable[Sequence[float]] | Rows) -> Summary:
    """From the moments of a tensor's pieces. For one tensor, this is quicker than the columns."""
    rows = pieces if isinstance(pieces, np.ndarray) else np.array([*pieces] or [Moments()], float)
    finite, mean, deviation, least, greatest, *counts = merge(rows)[0].tolist()
    if not finite:
        return Summary._make([*[math.nan] * 4, math.nan if any(counts) else 0.0, *map(int, counts)])
    std = deviation * math.sqrt(finite / (finite - 1)) if finite > 1 else math.nan
    norm = math.hypot(mean, deviation) * math.sqrt(finite)
    return Summary(mean, std, least, greatest, norm, *map(int, counts))


def summary_columns(moments: Rows) -> dict[str, NDArray[Any]]:
    """`summary_of` for many whole tensors, as a column for each field."""
    finite, mean, deviation, least, greatest = moments.T[:5]
    counts = moments.T[5:].astype(np.int64)
    with np.errstate(all="ignore"):
        std = deviation * np.sqrt(finite / (finite - 1))
        statistics = np.array([mean, std, least, greatest, np.hypot(mean, deviation) * finite**0.5])
    if (is_empty := finite == 0).any():
        statistics[:, is_empty] = math.nan
        statistics[-1, is_empty & ~counts.any(0)] = 0
    return dict(zip(Summary._fields, (*statistics, *counts), strict=True))
