"""The distribution of a tensor's elements."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from tracemodel.notebook.pictures.elements import CHUNK_ELEMENTS, index_of, real_chunks
from tracemodel.notebook.serving.encoding import Json

_BINS = 48


@dataclass
class _Extent:
    low: float = math.inf
    high: float = -math.inf
    nan: int = 0
    inf: int = 0
    first_nan: int | None = None
    first_inf: int | None = None


def histogram(tensor: Tensor) -> Json:
    """Equal bins from `low` to `high` for the finite values, and where the others begin."""
    extent = _extent(tensor)
    unstored = tensor.numel() - len(tensor.values()) if tensor.is_sparse else 0
    if unstored:
        extent.low, extent.high = min(extent.low, 0.0), max(extent.high, 0.0)
    low, high = (extent.low, extent.high) if extent.low <= extent.high else (0.0, 0.0)
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    one_each = low == high or (is_integer and high - low < _BINS and max(-low, high) < 2**53)
    bins = int(high - low) + 1 if one_each else _BINS
    counts = _counts(np.zeros(1), low, high, bins) * unstored
    for values in real_chunks(tensor):
        finite = values[np.isfinite(values)] if extent.nan or extent.inf else values
        counts += _counts(finite, low, high, bins)
    firsts = {"firstNan": extent.first_nan, "firstInf": extent.first_inf}
    return {
        "low": low,
        "high": high,
        "counts": counts.tolist(),
        "oneValueEach": one_each,
        "nan": extent.nan,
        "inf": extent.inf,
        **{name: None if at is None else index_of(tensor, at) for name, at in firsts.items()},
    }


def _extent(tensor: Tensor) -> _Extent:
    extent = _Extent()
    for number, values in enumerate(real_chunks(tensor)):
        if not np.isfinite(values).all():
            _note_non_finite(extent, values, number * CHUNK_ELEMENTS)
            values = values[np.isfinite(values)]
        extent.low = min(extent.low, float(values.min(initial=np.inf)))
        extent.high = max(extent.high, float(values.max(initial=-np.inf)))
    return extent


def _note_non_finite(extent: _Extent, values: np.ndarray, start: int) -> None:
    nan, inf = np.isnan(values), np.isinf(values)
    extent.nan += int(np.count_nonzero(nan))
    extent.inf += int(np.count_nonzero(inf))
    if extent.nan and extent.first_nan is None:
        extent.first_nan = start + int(nan.argmax())
    if extent.inf and extent.first_inf is None:
        extent.first_inf = start + int(inf.argmax())


def _counts(values: np.ndarray, low: float, high: float, bins: int) -> np.ndarray:
    # Halving keeps the span of two huge values finite.
    scale = 0.5 if math.isinf(high - low) else 1.0
    positions = np.multiply(values, scale, dtype=np.float64)
    positions -= low * scale
    positions /= high * scale - low * scale or 1.0
    positions *= bins
    return np.bincount(positions.astype(np.intp).clip(0, bins - 1), minlength=bins)
