"""The least that tracing can cost on the CPU: hash every tensor, and summarize the new ones.

It keeps no log, no gradients and no copies, and is right only for finite float32.
"""

import ctypes
from collections.abc import Callable

import numba
import numpy as np
from numba.extending import intrinsic
from torch import Tensor, float32, nn
from xxhash import xxh3_64_intdigest

_BLOCK = 4096
_ADDRESSES = memoryview((ctypes.c_char * 2**47).from_address(0))
"""A slice of this is the cheapest view of a tensor's bytes."""
_SUMMARIES = np.empty((2**16, 5))


@intrinsic
def _as_pointer(_typing, integer):
    def cast(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return numba.types.voidptr(integer), cast


@numba.njit(nogil=True, error_model="numpy", fastmath={"reassoc", "contract", "nsz"})
def _summarize(address, length, summaries, row):
    """One pass for the extremes, the sum, the sum of squares and the count of zeros."""
    numbers = numba.carray(_as_pointer(address), length, np.float32)
    patterns = numbers.view(np.int32)
    low, high, origin = np.int32(0x7FFFFFFF), np.int32(-0x80000000), numbers[0]
    first_moment, second_moment, zeros = 0.0, 0.0, 0
    for begin in range(0, length, _BLOCK):
        # Sums within a block stay in 32 bits, so that the loop vectorizes.
        block, block_patterns = numbers[begin : begin + _BLOCK], patterns[begin : begin + _BLOCK]
        linear, quadratic, nothing = np.float32(0), np.float32(0), np.int32(0)
        for index in range(block.size):
            # With a negative number's other bits flipped, the integers sort as the floats do.
            pattern = block_patterns[index]
            rank = np.int32(pattern ^ (np.int32(0x7FFFFFFF) & (pattern >> np.int32(31))))
            low = min(low, rank)
            high = max(high, rank)
            centered = block[index] - origin
            linear += centered
            quadratic += centered * centered
            nothing = np.int32(nothing + np.int32(block[index] == 0))
        first_moment += linear
        second_moment += quadratic
        zeros += nothing
    summary = summaries[row]
    summary[0], summary[1], summary[2] = low, high, zeros
    summary[3], summary[4] = first_moment, second_moment


def traced(run: Callable[[], object]) -> list[int]:
    """Runs it, and returns the hash of each tensor that entered or left a module."""
    hashes, known, module_call = [], {}, nn.Module.__call__

    def visit(item: object) -> None:
        if type(item) is Tensor:
            if item.dtype is float32:
                dense = item.contiguous()
                address, length = dense.data_ptr(), dense.numel()
                digest = xxh3_64_intdigest(_ADDRESSES[address : address + 4 * length])
                if digest not in known:
                    known[digest] = row = len(known)
                    _summarize(address, length, _SUMMARIES, row)
                hashes.append(digest)
        elif isinstance(item, (tuple, list, dict)):
            for child in item.values() if isinstance(item, dict) else item:
                visit(child)

    def wrapper(module: nn.Module, *args: object, **kwargs: object) -> object:
        visit(args)
        if kwargs:
            visit(kwargs)
        output = module_call(module, *args, **kwargs)
        visit(output)
        return output

    try:
        nn.Module.__call__ = wrapper
        run()
    finally:
        nn.Module.__call__ = module_call
    return hashes
