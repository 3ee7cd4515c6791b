"""The least that tracing can cost on a GPU: one launch for each new tensor, and one fetch.

It keeps no log, no gradients and no copies, reads only dense floating tensors, and takes a tensor
with the same version counter for unchanged.
"""

from collections.abc import Callable, Iterable
from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_LANES = 1024
_MOST_PROGRAMS = 8 * 132
"""Eight for each multiprocessor of an H100."""
_ROWS = 2**20


@triton.jit(do_not_specialize=["length", "row"], do_not_specialize_on_alignment=["length", "row"])
def _measure(elements, results, length, row, LANES: tl.constexpr):
    """Each program reads its share of the blocks, and writes their summary and hash to a row."""
    infinity = float("inf")
    origin = tl.load(elements).to(tl.float32)
    origin = tl.where(tl.abs(origin) < infinity, origin, 0.0)
    low = tl.full([LANES], float("inf"), tl.float32)
    high = tl.full([LANES], float("-inf"), tl.float32)
    linear = tl.zeros([LANES], tl.float32)
    quadratic = tl.zeros([LANES], tl.float32)
    zeros = tl.zeros([LANES], tl.int32)
    non_finite = tl.zeros([LANES], tl.int32)
    first_hash = tl.zeros([LANES], tl.uint32)
    second_hash = tl.zeros([LANES], tl.uint32)
    full_blocks = length // LANES
    for block in range(tl.program_id(0), full_blocks + 1, tl.num_programs(0)):
        positions = tl.arange(0, LANES) + block * LANES
        exists = positions < length
        # Only a load without a mask is vectorized.
        if block < full_blocks:
            loaded = tl.load(elements + positions)
        else:
            loaded = tl.load(elements + positions, mask=exists, other=0)
        numbers = loaded.to(tl.float32)
        counts = exists & (tl.abs(numbers) < infinity)
        low = tl.minimum(low, tl.where(counts, numbers, infinity))
        high = tl.maximum(high, tl.where(counts, numbers, float("-inf")))
        centered = tl.where(counts, numbers - origin, 0.0)
        linear += centered
        quadratic += centered * centered
        zeros += (exists & (numbers == 0)).to(tl.int32)
        non_finite += (exists & ~counts).to(tl.int32)
        word = numbers.to(tl.uint32, bitcast=True)
        word = (positions.to(tl.uint32) * 0x61C88647 + (word ^ (word >> 16))) * 0x21F0AAAD
        word ^= word >> 15
        first_hash += word * word
        word *= 0x735A2D97
        second_hash += word ^ (word >> 15)
    cells = results + 8 * (row + tl.program_id(0))
    tl.store(cells, tl.min(low).to(tl.float64))
    tl.store(cells + 1, tl.max(high).to(tl.float64))
    tl.store(cells + 2, tl.sum(linear).to(tl.float64))
    tl.store(cells + 3, tl.sum(quadratic).to(tl.float64))
    tl.store(cells + 4, tl.sum(zeros).to(tl.float64))
    tl.store(cells + 5, tl.sum(non_finite).to(tl.float64))
    tl.store(cells + 6, tl.sum(first_hash).to(tl.float64))
    tl.store(cells + 7, tl.sum(second_hash).to(tl.float64))


@cache
def _results() -> Tensor:
    return torch.empty(_ROWS, 8, dtype=torch.float64, device="cuda")


def traced(run: Callable[[], object]) -> Tensor:
    """Runs it, and returns the sums of the rows that were written."""
    results, versions, row, module_call = _results(), WeakIdKeyDictionary(), 0, nn.Module.__call__

    def visit(items: Iterable[object]) -> None:
        nonlocal row
        for item in items:
            is_read = isinstance(item, Tensor) and item.is_cuda and item.is_floating_point()
            if not (is_read and (length := item.numel())) or versions.get(item) == item._version:
                continue
            versions[item] = item._version
            if item.is_contiguous() or item.is_contiguous(memory_format=torch.channels_last):
                programs = min(length // (4 * _LANES) + 1, _MOST_PROGRAMS)
                _measure[(programs,)](item, results, length, row, LANES=_LANES)
                row = (row + programs) % (_ROWS - _MOST_PROGRAMS)

    def wrapper(module: nn.Module, *args: object, **kwargs: object) -> object:
        visit(args)
        visit(kwargs.values())
        output = module_call(module, *args, **kwargs)
        visit(output if isinstance(output, tuple) else (output,))
        return output

    try:
        nn.Module.__call__ = wrapper
        run()
    finally:
        nn.Module.__call__ = module_call
    return results[:row].sum(0).cpu()
