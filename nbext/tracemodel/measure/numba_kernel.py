"""The kernel for host tensors where Numba is installed: one pass over memory, with no temporaries.

It reads a block at a time. A usual block is summed in its own precision. One that holds NaN, Inf
or extreme numbers, or whose mean dwarfs its spread, is read again from the cache, in float64.

It is serial: with `parallel=True`, Numba resets torch's number of threads, which changes the bits
of the user's sums, and it kills a forked child. Importing this file takes about half a second.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
import torch
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from tracemodel.measure.moments import LARGEST, LEAST_VARIANCE, SMALLEST

FunctionT = TypeVar("FunctionT", bound=Callable[..., Any])

WORDS: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    # Numba has no floats of 16 bits. They are read as bits, and told apart by the sign of these.
    torch.bfloat16: np.uint16,
    torch.float16: np.int16,
    torch.int64: np.int64,
    torch.int32: np.int32,
    torch.uint8: np.uint8,
    torch.bool: np.uint8,
}
"""The type of array in which the kernel takes the elements of each dtype."""
_BLOCK = 8192
_EXACT: dict[str, Any] = {"fastmath": False}
_SUMS: dict[str, Any] = {"fastmath": {"reassoc", "contract"}}
"""Lets sums be vectorized. The other flags would assume that there is no NaN or Inf."""


def _compiled(options: dict[str, Any]) -> Callable[[FunctionT], FunctionT]:
    def compile_lazily(function: FunctionT) -> FunctionT:
        return cast(FunctionT, numba.njit(nogil=True, error_model="numpy", **options)(function))

    return compile_lazily


def _number(word: Any) -> Any:
    """The element, as float32 if that holds it exactly and otherwise as float64."""


@overload(_number, jit_options=_EXACT, strict=False)
def _number_for(word: Any) -> Any:
    def of_float16(word: Any) -> Any:
        size, sign = np.int32(word & 0x7FFF), np.int32(np.int32(word) & -0x80000000)
        bits = np.int32((size << 13) + (0x70000000 if size >= 0x7C00 else 0x38000000))
        subnormal = np.float32(np.float32(size) * np.float32(2.0**-24)).view(np.int32)
        return np.int32((subnormal if size < 0x400 else bits) | sign).view(np.float32)

    if word == types.uint16:
        return lambda word: np.uint32(word << 16).view(np.float32)
    if word == types.int16:
        return of_float16
    real = np.float32 if word in (types.float32, types.uint8) else np.float64
    return lambda word: real(word)


def _flipped(item: Any) -> Any:
    """Turns a float into an integer that sorts as floats do, and such an integer back.

    The extremes of integers vectorize, and NaN lies beyond Inf among them.
    """


@overload(_flipped, jit_options=_EXACT, strict=False)
def _flipped_for(item: Any) -> Any:
    real, whole = (np.float32, np.int32) if item.bitwidth == 32 else (np.float64, np.int64)
    size = whole(np.iinfo(whole).max)

    def to_integer(item: Any) -> Any:
        bits: Any = real(item).view(whole)
        return whole(bits ^ size) if bits < 0 else bits

    def to_float(item: Any) -> Any:
        return whole(item ^ size if item < 0 else item).view(real)

    return to_integer if isinstance(item, types.Float) else to_float


@_compiled(_EXACT)
def _difference(number: Any, shift: Any) -> Any:
    """A function of its own, so that the subtraction is not moved out of a sum."""
    return number - shift


@_compiled(_SUMS)
def _quick(block: NDArray[Any], mean: float) -> tuple[float, float, float, float, float, int]:
    """(the shift, the sum and the sum of squares from there, least, greatest, zeros)"""
    first = _number(block[0])
    least = greatest = _flipped(first)
    shift, total, squares, zeros = type(first)(mean), type(first)(0), type(first)(0), np.int32(0)
    for position in range(len(block)):
        number = _number(block[position])
        least, greatest = min(least, _flipped(number)), max(greatest, _flipped(number))
        offset = _difference(number, shift)
        total += offset
        squares += offset * offset
        zeros = np.int32(zeros + np.int32(number == 0))
    return shift, total, squares, _flipped(least), _flipped(greatest), int(zeros)


@_compiled(_SUMS)
def _careful(block: NDArray[Any], counts: NDArray[Any]) -> tuple[int, float, float, float, float]:
    """(finite, mean, sum of squared deviations, least, greatest). It adds to the last `counts`."""
    real = type(_number(block[0]))
    least, greatest = top, bottom = _flipped(real(math.inf)), _flipped(real(-math.inf))
    finite = nan = negative_inf = 0
    total = squares = 0.0
    for position in range(len(block)):
        number = _number(block[position])
        is_finite = abs(number) < math.inf
        least = min(least, _flipped(number) if is_finite else top)
        greatest = max(greatest, _flipped(number) if is_finite else bottom)
        total += np.float64(number) if is_finite else 0.0
        finite += is_finite
        nan += number != number
        negative_inf += number == -math.inf
    mean = total / max(finite, 1)
    for position in range(len(block)):
        wide = np.float64(_number(block[position]))
        offset = _difference(wide, mean) if abs(wide) < math.inf else 0.0
        squares += offset * offset
    counts[-3] += nan
    counts[-2] += len(block) - finite - nan
    counts[-1] += negative_inf
    return finite, mean, squares, _flipped(least), _flipped(greatest)


def _fill(rows: NDArray[Any], moments: NDArray[np.float64]) -> None:
    for row in range(len(rows)):
        out = moments[row]
        count, mean, squares, least, greatest, shift = 0, 0.0, 0.0, math.inf, -math.inf, 0.0
        for start in range(0, rows.shape[1], _BLOCK):
            block = rows[row][start : start + _BLOCK]
            used, total, spread, low, high, zeros = _quick(block, shift)
            size, rest = len(block), total / len(block)
            centre, deviations = used + rest, spread - total * rest
            # NaN fails every comparison.
            is_usual = low > -LARGEST and high < LARGEST and spread > size * SMALLEST**2
            if low == high and abs(low) < math.inf:
                centre, deviations = low, 0.0
            elif not (is_usual and deviations >= spread * LEAST_VARIANCE):
                size, centre, deviations, low, high = _careful(block, out)
                shift = centre if abs(centre) < LARGEST else 0.0
            out[5] += zeros
            if size:
                gap, share = centre - mean, size / (count + size)
                squares += deviations + gap * gap * share * count
                count, mean = count + size, mean + gap * share
                least, greatest = min(least, low), max(greatest, high)
        out[0], out[3], out[4] = count, least, greatest
        if least == greatest:
            out[1] = least
        elif count:
            out[1], out[2] = mean, math.sqrt(squares / count)


try:
    fill = _compiled(_EXACT | {"cache": True})(_fill)
    """Writes each row's `Moments` over zeros. Past 1e±100, mean and deviation are wrong."""
except RuntimeError:
    # No folder for the cache is writable.
    fill = _compiled(_EXACT)(_fill)
