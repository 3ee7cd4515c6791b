"""The hardware and versions behind the figures."""

import os
import platform
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import torch


def describe() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    processor = named[1] if named else platform.machine()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    names = filter(find_spec, ("torch", "transformers", "numba", "triton", "tracemodel"))
    packages = (f"{name} {version(name)}" for name in names)
    return (
        f"Measured on the CPU: {processor}, {len(os.sched_getaffinity(0))} cores, "
        f"{torch.get_num_threads()} torch threads, {memory:.0f} GiB. "
        f"{platform.system()}, Python {platform.python_version()}, {', '.join(packages)}."
    )
