"""Time and resident memory."""

import contextlib
import ctypes
import gc
import re
import time
from collections.abc import Callable
from pathlib import Path


def seconds_of(work: Callable[[], object]) -> float:
    """The result is freed after the clock has stopped."""
    started = time.perf_counter()
    _result = work()
    return time.perf_counter() - started


def resting_bytes() -> int:
    """Resident memory, once garbage and the allocator's spare pages are gone."""
    gc.collect()
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    return _status("VmRSS")


def cost_of(work: Callable[[], object]) -> tuple[float, int]:
    """The seconds, and how far resident memory rose at its peak."""
    before = resting_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the kernel's high-water mark.
    seconds = seconds_of(work)
    return seconds, max(_status("VmHWM") - before, 0)


def _status(field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024
