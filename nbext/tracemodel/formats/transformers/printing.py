"""Tensors as the text that transformers' debugger prints."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

# torch has no public way to read its print options, and so none to put them back.
from torch._tensor_str import printoptions

from tracemodel.formats.foreign.statistics import plain_statistics
from tracemodel.log.packing import dtype_named
from tracemodel.log.rows import Signature, ValueRow

STATISTICS = ("mean", "std", "min", "max")
_MEASURED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


@contextmanager
def scientific() -> Iterator[None]:
    with printoptions(sci_mode=True, linewidth=120):
        yield


def printed_lines(tensor: Tensor) -> list[str]:
    with scientific():
        return repr(tensor).splitlines()


def statistics_of(tensor: Tensor) -> dict[str, str] | None:
    """By torch's own reductions, to get their last digits. `None` where they would raise."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return None
    if tensor.dtype not in _MEASURED:
        return {}
    with scientific():
        return {name: repr(getattr(tensor, name)()) for name in _defined(tensor.numel())}


def statistics_from(row: ValueRow, signature: Signature) -> dict[str, str]:
    """From the summary, for a tensor whose elements are not at hand."""
    if f"torch.{signature.dtype}" not in map(str, _MEASURED):
        return {}
    plain, dtype = plain_statistics(row), dtype_named(signature.dtype)
    names = (name for name in _defined(signature.numel or 0) if name in plain)
    with scientific():
        return {name: repr(torch.tensor(plain[name], dtype=dtype, device="cpu")) for name in names}


def _defined(numel: int) -> list[str]:
    return [name for name in STATISTICS if numel > (name == "std")]
