"""The bytes of host tensors, read by their address, and their hash.

`Tensor.numpy()` would do, but it marks the user's storage as no longer resizable.
"""

from __future__ import annotations

import ctypes
import sys

import xxhash
from torch import Tensor

_READ_ONLY = 0x100
# Slicing one view takes a tenth of the time of making a new one. It may not begin at address 0.
_FROM_ADDRESS_1: memoryview = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int
)(("PyMemoryView_FromMemory", ctypes.pythonapi))(1, sys.maxsize, _READ_ONLY)


def memory_at(address: int, size: int) -> memoryview:
    """Valid only while whatever owns the memory lives."""
    start = address - 1
    return _FROM_ADDRESS_1[start : start + size]


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous host tensor. Valid only while the tensor lives."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def fingerprint_bytes(data: bytes | memoryview) -> int:
    # 0 is taken: it means that the elements were not read.
    return xxhash.xxh3_64_intdigest(data) or 1
