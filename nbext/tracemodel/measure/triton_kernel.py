"""The kernel for CUDA: a tensor's moments and hash in one launch and one read.

It reads in the order of memory, whatever the strides, and needs no memory on the device: each
program writes one row of results straight into pinned host memory. Sums are in float64, and each
lane measures from the first finite element that it meets, so no tensor needs a second look.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from tracemodel.measure import torch_kernel
from tracemodel.measure.moments import Moments, Rows, merge

WIDTH = 16
"""A row of results has the `Moments`, the two halves of a hash, and zeros."""
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}
"""Triton 3.9 warns unless it is told of the second."""
_AXES = 4
_MOST_PROGRAMS = 512
_LEAST_PER_PROGRAM = 16 * torch_kernel.ROW
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_ROW = tl.constexpr(torch_kernel.ROW)
_FIRST_MIXER, _SECOND_MIXER = map(tl.constexpr, torch_kernel.MIXERS)
_WIDTH = tl.constexpr(WIDTH)


@triton.jit
def _key(number: tl.tensor) -> tl.tensor:
    mixed = (number + 1).to(tl.uint32) * _FIRST_MIXER
    mixed = (mixed ^ (mixed >> 15)) * _SECOND_MIXER
    return (mixed ^ (mixed >> 15)).to(tl.int64) * 2 + 1


@triton.jit
def _number(word: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As float32 if that holds it exactly. Before sm_80 there is no instruction for bfloat16."""
    if DTYPE == "bfloat16":
        number = (word.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        number = word.to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float32":
        number = word.to(tl.float32, bitcast=True)
    elif DTYPE == "float64":
        number = word.to(tl.float64, bitcast=True)
    else:
        number = word.to(tl.float64)
    return number


@triton.jit
def _put(row: tl.tensor, field: tl.constexpr, value: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, _WIDTH) == field, value.to(tl.float64), row)


_GEOMETRY = [f"{name}{axis}" for name in ("length", "stride", "step") for axis in range(_AXES)]


@triton.jit(do_not_specialize=_GEOMETRY)
def measure(
    words: tl.tensor,
    results: tl.tensor,
    size: tl.tensor,
    length0: tl.tensor,
    length1: tl.tensor,
    length2: tl.tensor,
    length3: tl.tensor,
    stride0: tl.tensor,
    stride1: tl.tensor,
    stride2: tl.tensor,
    stride3: tl.tensor,
    step0: tl.tensor,
    step1: tl.tensor,
    step2: tl.tensor,
    step3: tl.tensor,
    DTYPE: tl.constexpr,
    INDEX: tl.constexpr,
    IS_IN_ORDER: tl.constexpr,
    HAS_GAPS: tl.constexpr,
) -> None:
    """Axis 0 varies fastest. A stride is in memory, and a step among the row-major positions."""
    lane = tl.arange(0, _ROW)
    least = _number(tl.zeros([_ROW], words.dtype.element_ty), DTYPE) + float("inf")
    greatest = -least
    finite, zeros = tl.zeros([_ROW], tl.int32), tl.zeros([_ROW], tl.int32)
    nan, inf = tl.zeros([_ROW], tl.int32), tl.zeros([_ROW], tl.int32)
    negative_inf, hashed = tl.zeros([_ROW], tl.int32), tl.zeros([_ROW], tl.int64)
    shift, total = tl.zeros([_ROW], tl.float64), tl.zeros([_ROW], tl.float64)
    squares = tl.zeros([_ROW], tl.float64)
    # The squares of float64 may not fit it. Those are taken in units of a power of two.
    unit = (tl.full([_ROW], 2046, tl.int64) << 52).to(tl.float64, bitcast=True)
    block = tl.program_id(0).to(INDEX)
    while block * _ROW < size:
        at = block * _ROW + lane
        is_inside, offset, position = at < size, at, at
        if not IS_IN_ORDER:
            index0, rest = at % length0, at // length0
            index1, rest = rest % length1, rest // length1
            index2, index3 = rest % length2, rest // length2
            position = index0 * step0 + index1 * step1 + index2 * step2 + index3 * step3
            if HAS_GAPS:
                offset = index0 * stride0 + index1 * stride1 + index2 * stride2 + index3 * stride3
        word = tl.load(words + offset, mask=is_inside, other=0)

        if words.dtype.element_ty == tl.int64:
            column = position * 2 % _ROW
            low = word.to(tl.int32).to(tl.int64) * _key(column)
            hashed += (low + (word >> 32) * _key(column + 1)) * _key(position * 2 // _ROW + _ROW)
        elif IS_IN_ORDER:
            hashed += word.to(tl.int64) * _key(lane) * _key(block + _ROW)
        else:
            hashed += word.to(tl.int64) * _key(position % _ROW) * _key(position // _ROW + _ROW)

        number = _number(word, DTYPE)
        is_finite = (tl.abs(number) < float("inf")) & is_inside
        least = tl.where(is_finite & (number < least), number, least)
        greatest = tl.where(is_finite & (number > greatest), number, greatest)
        zeros += ((number == 0) & is_inside).to(tl.int32)
        nan += (number != number).to(tl.int32)
        inf += (tl.abs(number) == float("inf")).to(tl.int32)
        negative_inf += (number == -float("inf")).to(tl.int32)
        wide = tl.where(is_finite, number, 0.0).to(tl.float64)
        if DTYPE == "float64":
            exponent = (wide.to(tl.int64, bitcast=True) >> 52) & 2047
            own = (tl.maximum(2046 - exponent, 1) << 52).to(tl.float64, bitcast=True)
            ratio, unit = tl.minimum(own, unit) / unit, tl.minimum(own, unit)
            shift, total, squares = shift * ratio, total * ratio, squares * ratio * ratio
            wide *= unit
        shift = tl.where(finite == 0, wide, shift)
        distance = tl.where(is_finite, wide - shift, 0.0)
        total += distance
        squares += distance * distance
        finite += is_finite.to(tl.int32)
        block += tl.num_programs(0)

    if DTYPE == "float64":
        ratio = tl.min(unit) / unit
        shift, total, squares = shift * ratio, total * ratio, squares * ratio * ratio
    weight = finite.to(tl.float64)
    count = tl.sum(weight)
    lane_rest = total / tl.maximum(weight, 1.0)
    mean = tl.sum(shift * weight + total) / tl.maximum(count, 1.0)
    gap = shift - mean + lane_rest
    spread = tl.sum(tl.maximum(squares - total * lane_rest, 0.0) + weight * gap * gap)
    deviation = tl.sqrt(spread / tl.maximum(count, 1.0))
    if DTYPE == "float64":
        mean, deviation = mean / tl.min(unit), deviation / tl.min(unit)
    lowest, highest = tl.min(least).to(tl.float64), tl.max(greatest).to(tl.float64)
    row = _put(tl.zeros([_WIDTH], tl.float64), 0, count)
    row = _put(row, 1, tl.where(lowest == highest, lowest, mean))
    row = _put(row, 2, tl.where(lowest == highest, 0.0, deviation))
    row = _put(_put(row, 3, lowest), 4, highest)
    row = _put(_put(row, 5, tl.sum(zeros)), 6, tl.sum(nan))
    row = _put(_put(row, 7, tl.sum(inf)), 8, tl.sum(negative_inf))
    digest = tl.sum(hashed)
    row = _put(_put(row, 9, digest - (digest >> 32 << 32)), 10, digest >> 32)
    tl.store(results + tl.program_id(0) * _WIDTH + tl.arange(0, _WIDTH), row)


class Plan(NamedTuple):
    """How the kernel is launched for all tensors of one shape, strides and dtype."""

    programs: int
    arguments: tuple[int, ...]
    variant: dict[str, Any]
    """The constants, for each choice of which the kernel is compiled."""


@lru_cache(maxsize=4096)
def plan_for(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Plan | None:
    """`None` if there are over four axes that cannot be joined."""
    axes: list[tuple[int, int, int]] = []
    size = 1
    for length, stride in zip(reversed(shape), reversed(strides), strict=True):
        if axes and axes[-1][0] * axes[-1][1] == stride:
            axes[-1] = axes[-1][0] * length, *axes[-1][1:]
        elif length > 1:
            axes.append((length, stride, size))
        size *= length
    if len(axes) > _AXES:
        return None
    axes.sort(key=lambda axis: axis[1])
    covered, has_gaps = 1, False
    for length, stride, _ in axes:
        covered, has_gaps = covered * length, has_gaps or stride != covered
    extent = sum((length - 1) * stride for length, stride, _ in axes)
    variant = {
        "DTYPE": str(dtype).removeprefix("torch."),
        "INDEX": tl.int32 if max(size, extent) < 1 << 29 else tl.int64,
        "IS_IN_ORDER": len(axes) <= 1 and not has_gaps,
        "HAS_GAPS": has_gaps,
    }
    axes += [(1, 0, 0)] * (_AXES - len(axes))
    geometry = (number for column in zip(*axes, strict=True) for number in column)
    return Plan(min(size // _LEAST_PER_PROGRAM + 1, _MOST_PROGRAMS), (size, *geometry), variant)


def launch(tensor: Tensor, plan: Plan, results: Tensor) -> None:
    """On the current stream of the tensor's device. `results` has a row for each program."""
    is_elsewhere = tensor.is_cuda and tensor.device.index != torch.cuda.current_device()
    with torch.cuda.device(tensor.device) if is_elsewhere else nullcontext():
        words = tensor.view(_WORDS[tensor.itemsize])
        measure[(plan.programs,)](words, results, *plan.arguments, **plan.variant, **OPTIONS)


def read(results: Sequence[Rows], sizes: Sequence[int]) -> tuple[list[int], Rows]:
    """The hashes and the moments of tensors of so many bytes, once their results are complete."""
    rows, fields = np.concatenate(results), len(Moments._fields)
    starts = np.cumsum([0, *map(len, results[:-1])]).tolist()
    halves = np.add.reduceat(rows[:, fields : fields + 2], starts).astype(np.int64).tolist()
    sums = (low + (high << 32) for low, high in halves)
    return list(map(torch_kernel.finished_hash, sums, sizes)), merge(rows[:, :fields], starts)
