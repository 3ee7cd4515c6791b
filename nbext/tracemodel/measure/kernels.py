"""The interchangeable kernels that summarize tensors, and which of them gets a tensor.

A kernel takes `rows`, where `rows[i]` is one tensor, and gives the `Moments` of each. All agree
with float64: to add one, put it in `KERNELS`, where the contract test finds it too.

Numba and Triton are optional, and are imported only when they are worth it. Call all of this under
`torch_private.no_dispatch`.
"""

from __future__ import annotations

import importlib
import math
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.log.store import memory_of
from tracemodel.measure import device, torch_kernel
from tracemodel.measure.moments import Moments, Rows

SMALL = 4096
"""Up to this many elements, calling an operator costs more than its arithmetic."""
WORTH_COMPILING = 1 << 23
"""A process first summarizes so many elements of a dtype without Numba, which takes a second or
two to compile its kernel, and 100 MB. So a small cell or loop never pays for that."""

_work_done: Counter[torch.dtype] = Counter()


class Kernel(NamedTuple):
    takes: Callable[[Tensor], bool]
    run: Callable[[Tensor], Rows]


def moments_of(rows: Tensor) -> Rows:
    return next(kernel for kernel in KERNELS.values() if kernel.takes(rows)).run(rows)


def moments_in(memory: bytearray | memoryview, dtype: torch.dtype, count: int) -> Rows:
    """For so many tensors of one size, of one of `device.MEASURED_DTYPES`. It needs no guard.

    Right after a large layer the caches are cold, and making a tensor costs more than Numba's pass.
    """
    if _work_done[dtype] > WORTH_COMPILING and dtype is not torch.float64 and numba_for(dtype):
        return _by_numba(memory, dtype, count)
    with torch_private.no_dispatch():
        return moments_of(torch.frombuffer(memory, dtype=dtype).view(count, -1))


def _takes_numba(rows: Tensor) -> bool:
    if not (rows.is_cpu and rows.dtype in device.MEASURED_DTYPES and rows.is_contiguous()):
        return False
    _work_done[rows.dtype] += rows.numel()
    is_worth_it = _work_done[rows.dtype] > WORTH_COMPILING and not rows.is_neg()
    return is_worth_it and numba_for(rows.dtype) is not None


def _run_numba(rows: Tensor) -> Rows:
    moments = _by_numba(memory_of(rows), rows.dtype, len(rows))
    return torch_kernel.mend_extremes(moments, rows) if rows.dtype is torch.float64 else moments


def _by_numba(memory: bytearray | memoryview, dtype: torch.dtype, count: int) -> Rows:
    kernel, moments = numba_for(dtype), np.zeros((count, len(Moments._fields)))
    kernel.fill(np.frombuffer(memory, kernel.WORDS[dtype]).reshape(count, -1), moments)
    return moments


@cache
def numba_for(dtype: torch.dtype) -> Any:
    """The module of Numba's kernel, compiled for this dtype. `None` if that cannot be had."""
    try:
        kernel = _optional("numba_kernel")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            kernel.fill(np.zeros((0, 1), kernel.WORDS[dtype]), np.zeros((0, 1)))
    except Exception:
        return None
    return kernel


@cache
def _optional(name: str) -> Any:
    # An import may warn, or add filters of warnings, in the midst of the user's code.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return importlib.import_module(f"{__package__}.{name}")
        except Exception:
            return None


class Triton:
    """Launches Triton's kernel, where that has been seen to agree with torch's."""

    def __init__(self) -> None:
        self.faults: dict[object, str] = {}
        """By device, dtype and variant of the kernel: why it is not used, or nothing if it is."""

    def plan_for(self, tensor: Tensor) -> Any:
        """`None` unless it takes the tensor. The first of each kind waits for a check."""
        if not (device.runs_triton(tensor) and tensor.dtype in device.MEASURED_DTYPES):
            return None
        kernel = _optional("triton_kernel")
        plan = kernel and kernel.plan_for(tensor.shape, tensor.stride(), tensor.dtype)
        if plan is None or tensor.is_neg():
            return None
        kind = self._kind_of(tensor, plan)
        try:
            if kind not in self.faults:
                self.faults[kind] = self._check(tensor, plan)
        except torch.OutOfMemoryError:
            # That says nothing against the kernel, so a later tensor tries again.
            return None
        return None if self.faults[kind] else plan

    def start(self, tensor: Tensor, plan: Any, staging: device.Staging) -> Rows | None:
        """The results to `read` once the stream has come this far. `None` if the launch failed."""
        kernel = _optional("triton_kernel")
        results = staging.take((plan.programs, kernel.WIDTH), torch.float64)
        try:
            kernel.launch(tensor, plan, results)
        except Exception as error:
            self.faults[self._kind_of(tensor, plan)] = repr(error)
            return None
        return results.numpy()

    def read(self, results: list[Rows], sizes: list[int]) -> tuple[list[int], Rows]:
        """The hashes and the moments of tensors of so many bytes."""
        found: tuple[list[int], Rows] = _optional("triton_kernel").read(results, sizes)
        return found

    def measure(self, tensor: Tensor, plan: Any) -> tuple[int, Rows]:
        """Launches, waits and reads."""
        staging = device.Staging()
        if (results := self.start(tensor, plan, staging)) is None:
            raise RuntimeError(self.faults[self._kind_of(tensor, plan)])
        device.wait(device.mark(device.streams_of(tensor)))
        [fingerprint], moments = self.read([results], [tensor.nbytes])
        staging.release()
        return fingerprint, moments

    def run(self, rows: Tensor) -> Rows:
        return np.concatenate([self.measure(row, self.plan_for(row))[1] for row in rows.unbind()])

    @staticmethod
    def _kind_of(tensor: Tensor, plan: Any) -> object:
        return tensor.device, *plan.variant.values()

    def _check(self, like: Tensor, plan: Any) -> str:
        """Runs this variant of the kernel on a sample, and says what went wrong."""
        sample = torch.arange(2 * 136 * 128, device="cpu").sin().mul(99).view(2, 136, 128)
        if like.is_floating_point():
            sample[1, 1, :4] = sample.new_tensor([math.nan, math.inf, -math.inf, -math.inf])
        sample = sample.abs() if like.dtype is torch.uint8 else sample
        sample = sample.to(like.dtype)
        try:
            there = sample.to(like.device)
            if not plan.variant["IS_IN_ORDER"]:
                axis = slice(None, None, 2 if plan.variant["HAS_GAPS"] else 1)
                sample, there = (each.transpose(1, 2)[:, axis] for each in (sample, there))
            own = _optional("triton_kernel").plan_for(there.shape, there.stride(), there.dtype)
            fingerprint, moments = self.measure(there, own._replace(variant=plan.variant))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return repr(error)
        is_close = np.allclose(moments, torch_kernel.moments_of(sample[None]), 1e-5, 1e-4)
        return "" if is_close and fingerprint == torch_kernel.hash_of(sample) else "It disagrees."


triton = Triton()

KERNELS = {
    "numba": Kernel(_takes_numba, _run_numba),
    "triton": Kernel(lambda rows: triton.plan_for(rows[0]) is not None, triton.run),
    "batch": Kernel(
        lambda rows: (
            rows.is_cpu
            and rows.dim() == 2
            and rows.shape[1] <= SMALL
            and rows.dtype in device.MEASURED_DTYPES
        ),
        torch_kernel.moments_in_one_batch,
    ),
    "torch": Kernel(lambda rows: True, torch_kernel.moments_of),
}
"""The first that takes the rows measures them."""
