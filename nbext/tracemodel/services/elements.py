"""Reads all the elements of any tensor, a chunk at a time: its histogram, masks and outliers.

A `floor` says which elements are masked out: those at or below it. `None` masks nothing.

A gigabyte of floats of one or two bytes has too many elements to convert in the time of a click.
So those are counted and ranked by their bits.
"""

from __future__ import annotations

import ctypes
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tracemodel.log.index import SMALLEST_FILL
from tracemodel.services.protocol import Json, json_number

CHUNK_ELEMENTS = 1 << 18
BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_NARROW_FLOATS = (torch.bfloat16, torch.half, torch.float8_e4m3fn, torch.float8_e5m2)
"""They have a sign bit, and the other bits count up through the magnitudes to Inf and NaN."""
_WITHOUT_MINUS_ZERO = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
"""Likewise, but their NaN is the sign bit alone."""
_BINS = 48
_SAMPLES = 8192
_MOST_LISTED = 6
_MOST_CHANNELS = 1 << 20
_LEAST_FLOATS = [torch.finfo(dtype).min for dtype in (torch.half, torch.float, torch.double)]
_MASK_GAP = 10
"""How many times larger than any other magnitude a mask's fill is."""


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keeps torch from sharing this thread's operators out, where it uses OpenMP.

    Reading a large tensor takes thousands of small operators, and each would wait for all of its
    threads. While another program has one of the cores, that is many times slower than one thread.
    `torch.set_num_threads` will not do, since it also changes settings of the whole process.
    """
    openmp = None if sys.platform == "win32" else ctypes.CDLL(None)
    if openmp is None or not hasattr(openmp, "omp_set_num_threads"):
        yield
        return
    # At its first use on a thread, torch sets that thread's number.
    torch.get_num_threads()
    before = openmp.omp_get_max_threads()
    try:
        openmp.omp_set_num_threads(1)
        yield
    finally:
        openmp.omp_set_num_threads(before)


def drawable(tensor: Tensor) -> tuple[Tensor, str]:
    """A strided or a coalesced COO tensor with the same values, and a remark on how to read it."""
    if tensor.is_nested:
        parts = [part.reshape(-1) for part in tensor.unbind()]
        return torch.cat(parts), "The parts of this nested tensor are shown end to end."
    if tensor.is_quantized:
        return tensor.dequantize(), "The values are shown dequantized."
    if tensor.layout != torch.strided:
        return _fully_sparse(tensor.to_sparse(layout=torch.sparse_coo).coalesce()), ""
    return tensor, "Colours and histogram show the modulus." if tensor.is_complex() else ""


def widened(tensor: Tensor) -> Tensor:
    """The same numbers in a dtype that a browser can read. `uint64` keeps only its bits."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor.long()


def kind_of(dtype: torch.dtype) -> str:
    """What the browser is told to read the `widened` elements as."""
    if dtype not in (torch.bool, torch.uint64):
        dtype = widened(torch.empty(0, dtype=dtype, device="cpu")).dtype
    return str(dtype).removeprefix("torch.")


def narrowed(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """A view, except of a sparse tensor, which has none."""
    narrow = torch.narrow_copy if tensor.is_sparse else torch.narrow
    return narrow(tensor, axis, start, stop - start)


def as_real(tensor: Tensor) -> Tensor:
    """Floats to draw: the values, or their modulus. Large integers are rounded."""
    if tensor.is_complex():
        wide = widened(tensor)
        # The modulus of Inf + NaN j is Inf, which would hide the NaN.
        return wide.abs().masked_fill_(wide.isnan(), torch.nan)
    return widened(tensor) if tensor.is_floating_point() else tensor.double()


def index_of(tensor: Tensor, position: int) -> list[int]:
    """The index of the stored element at `position` in row-major order."""
    if tensor.is_sparse:
        return tensor.indices()[:, position].tolist()
    index = []
    for length in reversed(tensor.shape):
        position, remainder = divmod(position, length)
        index.append(remainder)
    return index[::-1]


def _fully_sparse(tensor: Tensor) -> Tensor:
    """A hybrid tensor has an index for each dense slice. This gives each element its own."""
    if tensor.dense_dim() == 0:
        return tensor
    values = tensor.values()
    within = torch.ones(values.shape, dtype=torch.bool, device="cpu").nonzero().T
    indices = torch.cat([tensor.indices()[:, within[0]], within[1:]])
    return torch.sparse_coo_tensor(
        indices, values.reshape(-1), tensor.shape, device="cpu", check_invariants=False
    ).coalesce()


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in _NARROW_FLOATS + _WITHOUT_MINUS_ZERO


def _chunk_size(tensor: Tensor) -> int:
    """How many elements to work on at once, few enough to stay in the processor's cache."""
    return CHUNK_ELEMENTS * (8 // tensor.element_size() if _is_narrow(tensor) else 1)


def _chunks(tensor: Tensor) -> Iterator[tuple[list[int], Tensor]]:
    """The stored elements in row-major order, each chunk with its first index."""
    if tensor.is_sparse:
        tensor = tensor.values()
    if tensor.numel() <= _chunk_size(tensor):
        if tensor.numel():
            yield [0] * tensor.ndim, tensor
        return
    axis, length = next(pair for pair in enumerate(tensor.shape) if pair[1] > 1)
    step = max(1, _chunk_size(tensor) * length // tensor.numel())
    step -= step % 64 if step > 64 else 0
    for start in range(0, length, step):
        for corner, chunk in _chunks(tensor.narrow(axis, start, min(step, length - start))):
            corner[axis] += start
            yield corner, chunk


def _index_in(tensor: Tensor, corner: Sequence[int], chunk: Tensor, position: int) -> list[int]:
    """The index in `tensor` of an element of one of its chunks."""
    index = [start + at for start, at in zip(corner, index_of(chunk, position), strict=True)]
    return index_of(tensor, index[0]) if tensor.is_sparse else index


def sizes_of(values: Tensor, floor: float | None, finite: bool = False) -> Tensor:
    """Numbers in the order of the magnitudes, with NaN above Inf. With `finite`, both are zero.

    A masked element counts as zero, so that it never outranks a real one.
    """
    # torch has no threshold for floats of one byte.
    if not _is_narrow(values) or (floor is not None and values.element_size() == 1):
        real = as_real(values)
        sizes = real.abs() if floor is None else torch.threshold(real, floor, 0).abs_()
        return sizes.nan_to_num_(0, 0) if finite else sizes
    values = values if floor is None else torch.threshold(values, floor, 0)
    bits, sign = values.view(BITS[values.element_size()]), 1 << 8 * values.element_size() - 1
    sizes = bits & sign - 1
    if values.dtype in _WITHOUT_MINUS_ZERO:
        return sizes if finite else sizes.add_(bits.clone().eq_(sign), alpha=sign)
    if finite:
        largest = torch.tensor(torch.finfo(values.dtype).max, dtype=values.dtype, device="cpu")
        sizes *= sizes.clone().le_(largest.view(bits.dtype))
    return sizes


def _ordinary(values: Tensor, floor: float | None) -> Tensor:
    """A copy with NaN in place of what is infinite or masked. Selecting is many times slower."""
    finite = values.nan_to_num(math.nan, math.nan, math.nan)
    return finite if floor is None else torch.threshold_(finite, floor, math.nan)


# The whole tensor


@dataclass
class _Scan:
    """The range of the ordinary values, and how many of the others there are and where."""

    floor: float | None
    low: float = math.inf
    high: float = -math.inf
    counts: dict[str, int] = field(default_factory=lambda: {"nan": 0, "inf": 0, "masked": 0})
    firsts: dict[str, list[int]] = field(default_factory=dict)

    @property
    def has_faults(self) -> bool:
        return self.counts["nan"] + self.counts["inf"] > 0


class _Tally:
    """Each value that a tensor of narrow floats holds, and how often. One pass finds all that."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._chunks = tensor, list(_chunks(tensor))
        patterns = torch.arange(1 << 8 * tensor.element_size(), device="cpu")
        totals, chunks_before = np.zeros((2, len(patterns)), np.int64)
        for _, chunk in self._chunks:
            totals += _count_patterns(chunk.view(BITS[chunk.element_size()]).reshape(-1))
            chunks_before += totals == 0
        is_held = totals > 0
        every_value = patterns.to(BITS[tensor.element_size()]).view(tensor.dtype).float()
        self.values = every_value[torch.from_numpy(is_held)]
        self.repeats, self._first_chunks = totals[is_held], chunks_before[is_held]

    def locate(self, scan: _Scan) -> None:
        """Turns a scan of the values into that of the tensor."""
        for kind, hits in _kinds_of(self.values.numpy(), scan.floor).items():
            if hits.any():
                scan.counts[kind] = int(self.repeats[hits].sum())
                corner, chunk = self._chunks[self._first_chunks[hits].min()]
                first = _kinds_of(chunk.float().numpy(), scan.floor)[kind].argmax()
                scan.firsts[kind] = _index_in(self._tensor, corner, chunk, int(first))

    def count(self, scan: _Scan, low: float, high: float, bins: int) -> tuple[list[int], Any]:
        """As `_count` does."""
        values = _ordinary(self.values, scan.floor)
        totals = np.bincount(_bin_numbers(values, low, high, bins).numpy(), self.repeats, bins)
        sizes, order = values.abs().nan_to_num_(0).sort()
        ends = np.cumsum(self.repeats[order.numpy()] * (sizes > 0).numpy())
        quantiles = np.searchsorted(ends, np.linspace(1, ends[-1], _SAMPLES))
        samples = sizes.numpy()[quantiles] if ends[-1] else np.zeros(1)
        return totals[:bins].astype(np.int64).tolist(), samples


def _count_patterns(bits: Tensor) -> Any:
    if bits.dtype == torch.int16:
        return torch.bincount(bits.int().bitwise_and_(0xFFFF), minlength=1 << 16).numpy()
    # Two bytes are counted as quickly as one. The copy lies at an even address.
    even = len(bits) // 2 * 2
    pairs = _count_patterns(bits[:even].clone().view(torch.int16)).reshape(256, 256)
    return pairs.sum(0) + pairs.sum(1) + torch.bincount(bits[even:], minlength=256).numpy()


def _kinds_of(values: Any, floor: float | None) -> dict[str, Any]:
    """Where an array is not ordinary."""
    masked = values <= (math.nan if floor is None else floor)
    return {"masked": masked, "nan": np.isnan(values), "inf": np.isinf(values) & ~masked}


def distribution(tensor: Tensor, channel: int | None, masks_infinity: bool) -> Json:
    """The histogram of the ordinary values, the largest of them, and where the others begin.

    `channel` is the axis along which to look for outliers. Without `masks_infinity`, -Inf is a
    fault like any other Inf.
    """
    is_float = tensor.is_floating_point()
    tally = _Tally(tensor) if _is_narrow(tensor) and not tensor.is_sparse else None
    values = tensor if tally is None else tally.values
    scan = _scan(values, -math.inf if masks_infinity and is_float else None)
    fill = -math.inf
    if is_float and _is_fill(scan):
        rest = _scan(values, 0.99 * scan.low)
        if rest.low > rest.high or max(-rest.low, rest.high) * _MASK_GAP < -scan.low:
            fill, scan = scan.low, rest
    if not scan.counts["masked"]:
        scan.floor = None
    if tally is not None:
        tally.locate(scan)
    return {
        **_histogram(tensor, scan, tally),
        **scan.counts,
        **{f"first{kind.title()}": scan.firsts.get(kind) for kind in scan.counts},
        "floor": None if scan.floor is None else json_number(scan.floor),
        "fill": json_number(fill),
        "largest": _largest_channels(tensor, channel, scan),
    }


def _scan(tensor: Tensor, floor: float | None) -> _Scan:
    scan = _Scan(floor)
    if _unstored(tensor):
        scan.low = scan.high = 0.0
    for corner, stored in _chunks(tensor):
        chunk = as_real(stored)
        low, high = map(float, torch.aminmax(chunk))
        if not (low > (floor or -math.inf) and high < math.inf):
            # A tensor that NumPy has seen can never be resized, and this one may be the user's.
            values = chunk.clone(memory_format=torch.contiguous_format).numpy()
            if floor is not None and high < math.inf:
                # It is only masked, as every chunk of a large tensor may be.
                kinds = {"masked": values <= floor}
                low = float(torch.threshold(chunk, floor, math.inf).amin())
                high = high if high > floor else -math.inf
            else:
                kinds = _kinds_of(values, floor)
                rest = _ordinary(chunk, floor)
                low = float(rest.nan_to_num(math.inf).amin())
                high = float(rest.nan_to_num_(-math.inf).amax())
            for kind, hits in kinds.items():
                scan.counts[kind] += int(np.count_nonzero(hits))
                if scan.counts[kind] and kind not in scan.firsts:
                    scan.firsts[kind] = _index_in(tensor, corner, chunk, int(hits.argmax()))
        scan.low, scan.high = min(scan.low, low), max(scan.high, high)
    return scan


def _is_fill(scan: _Scan) -> bool:
    """Whether the least value is one that code masks with, perhaps with a score added to it."""
    if not scan.low < SMALLEST_FILL:
        return False
    round_number = -(10.0 ** min(308, round(math.log10(-scan.low))))
    # An activation can be near -10,000 by chance, so a fill that small must show more than that.
    is_round = round_number <= -1e9 or scan.low == round_number or scan.high == 0
    fills = [*_LEAST_FLOATS, *[round_number] * is_round]
    return any(math.isclose(scan.low, fill, rel_tol=0.01) for fill in fills)


def _unstored(tensor: Tensor) -> int:
    return tensor.numel() - len(tensor.values()) if tensor.is_sparse else 0


def _histogram(tensor: Tensor, scan: _Scan, tally: _Tally | None) -> Json:
    """Equal bins from `low` to `high`. Nine in ten of the nonzero values are within `typical`."""
    low, high = (scan.low, scan.high) if scan.low <= scan.high else (0.0, 0.0)
    is_integer = not (tensor.is_floating_point() or tensor.is_complex())
    one_each = low == high or (is_integer and high - low < _BINS and max(-low, high) < 2**53)
    bins = int(high - low) + 1 if one_each else _BINS
    count = partial(_count, tensor) if tally is None else tally.count
    totals, sizes = count(scan, low, high, bins)
    sizes = sizes[sizes > 0]
    typical = float(np.quantile(sizes, 0.9, method="lower")) if len(sizes) else max(-low, high)
    return {
        "low": low,
        "high": high,
        "counts": totals,
        "oneValueEach": one_each,
        "typical": typical,
    }


def _count(
    tensor: Tensor, scan: _Scan, low: float, high: float, bins: int
) -> tuple[list[int], Any]:
    """How many ordinary values each bin has, and a sample of their magnitudes."""
    # The stride is odd, or it would meet the same few channels in every row.
    stride = (tensor.numel() - _unstored(tensor)) // _SAMPLES | 1
    counts, samples = torch.zeros(256 * (bins + 1), dtype=torch.int64, device="cpu"), [np.zeros(1)]
    scratch: Tensor | None = None
    for _, stored in _chunks(tensor):
        chunk = as_real(stored)
        values = (_ordinary(chunk, scan.floor) if scan.has_faults else chunk).reshape(-1)
        samples.append(_ordinary(values[::stride], scan.floor).abs_().numpy())
        # New memory for each chunk can cost more in page faults than all the counting does.
        if scratch is None or len(scratch) < len(values):
            scratch = torch.empty_like(values)
        numbers = _bin_numbers(values, low, high, bins, scratch[: len(values)])
        if len(numbers) % 2:
            numbers = torch.cat([numbers, numbers.new_full([1], bins)])
        # Counting two neighbours at once is several times quicker: most values share a few bins.
        counts += torch.bincount(numbers.view(torch.int16), minlength=len(counts))
    pairs = counts.view(bins + 1, 256)
    totals = (pairs.sum(1)[:bins] + pairs.sum(0)[:bins]).tolist()
    if not scan.has_faults:
        # They fell into the first bin, which is quicker than taking them out.
        totals[0] -= scan.counts["masked"]
    if unstored := _unstored(tensor):
        totals[int(_bin_numbers(counts.new_zeros(1).double(), low, high, bins))] += unstored
    return totals, np.concatenate(samples)


def _bin_numbers(
    values: Tensor, low: float, high: float, bins: int, scratch: Tensor | None = None
) -> Tensor:
    """NaN gets the number after the last bin. `scratch` is like `values`, and is overwritten."""
    if 1e-30 < high - low < 1e30:
        positions = torch.sub(values, low, out=scratch).mul_(bins / (high - low))
    else:
        # Halving keeps the span of two huge values finite.
        scale = 0.5 if math.isinf(high - low) else 1.0
        positions = (values.double() * scale - low * scale) / (high * scale - low * scale or 1.0)
        positions *= bins
    # NumPy converts floats to bytes several times as quickly.
    numbers = positions.clamp_(0, bins - 1).nan_to_num_(bins)
    return torch.from_numpy(numbers.numpy().astype(np.uint8))


# Outliers


def peaks_along(tensor: Tensor, axis: int, floor: float | None, finite: bool = False) -> Tensor:
    """The largest of `sizes_of` at each position along `axis`."""
    peaks = torch.zeros(tensor.shape[axis], dtype=torch.float64, device="cpu")
    for corner, chunk in _chunks(tensor):
        sizes = sizes_of(chunk, floor, finite)
        if tensor.is_sparse:
            positions = tensor.indices()[axis, corner[0] : corner[0] + len(sizes)]
            peaks.scatter_reduce_(0, positions, sizes.double(), "amax")
            continue
        length = sizes.shape[axis]
        sizes = sizes.reshape(math.prod(sizes.shape[:axis]), length, -1)
        sizes = sizes.amax(2) if sizes.shape[2] > 1 else sizes[..., 0]
        if length < 32 and len(sizes) % 64 == 0:
            # Reducing is quick only across long rows.
            sizes = sizes.reshape(-1, 64, length).amax(0)
        own = peaks[corner[axis] : corner[axis] + length]
        torch.maximum(own, sizes.amax(0), out=own)
    return peaks


def _largest_channels(tensor: Tensor, axis: int | None, scan: _Scan) -> list[Json]:
    """The largest element of each of the largest channels. Without an axis, of the tensor."""
    if axis is None or tensor.ndim < 2 or tensor.shape[axis] > _MOST_CHANNELS:
        return _largest(tensor, scan)
    peaks = peaks_along(tensor, axis, scan.floor, finite=scan.has_faults)
    found = []
    for channel in peaks.argsort(descending=True, stable=True)[:_MOST_LISTED].tolist():
        part = tensor.select(axis, channel)
        for element in _largest(part.coalesce() if part.is_sparse else part, scan):
            element["index"].insert(axis, channel)
            found.append(element)
    return found


def _largest(tensor: Tensor, scan: _Scan) -> list[Json]:
    """The first ordinary element of the largest magnitude, unless they are all zero."""
    found, largest = [], 0.0
    for corner, chunk in _chunks(tensor):
        sizes = sizes_of(chunk, scan.floor, scan.has_faults)
        if (size := float(sizes.amax())) > largest:
            position, largest = int(sizes.numpy().argmax()), size
            value = float(as_real(chunk[tuple(index_of(chunk, position))]))
            found = [{"index": _index_in(tensor, corner, chunk, position), "value": value}]
    return found
