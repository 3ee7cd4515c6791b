"""The bytes of host tensors, read by their address, and their hash.

`Tensor.numpy()` would do, but it marks the user's storage as no longer resizable.
"""

from __future__ import annotations

import ctypes
import sys

import xxhash
from torch import Tensor

# One type for every size, since making a type or calling a function of C takes longer. No instance
# may last: a tool that visits every object would read from it, and crash the process.
_all_from = (ctypes.c_char * sys.maxsize).from_address


def bytes_at(address: int, size: int) -> bytes:
    return _all_from(address)[:size]  # type: ignore[return-value]


def memory_at(address: int, size: int) -> memoryview:
    """Valid only while whatever owns the memory lives. Only to be read."""
    return memoryview(_all_from(address))[:size]


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous host tensor. Valid only while the tensor lives."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def fingerprint_bytes(data: bytes | memoryview) -> int:
    # 0 is taken: it means that the elements were not read.
    return xxhash.xxh3_64_intdigest(data) or 1
