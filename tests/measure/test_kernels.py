"""The contract of a kernel. Every one in `KERNELS` runs here, whichever tensors it would take.

Triton's needs CUDA, or its interpreter, under which `test_triton.py` runs this file.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.measure.standing_in import IS_INTERPRETED
from tracemodel.measure import device, kernels, torch_kernel
from tracemodel.measure.moments import Moments, summary_columns, summary_of

HAS_CUDA = torch.cuda.is_available()
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int64, torch.int32, torch.uint8, torch.bool]
LAYOUTS = {
    "contiguous": lambda tensor: tensor,
    "channels last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "transposed": lambda tensor: tensor.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "with gaps": lambda tensor: tensor.repeat_interleave(2, 3)[..., 1::2],
}
needs_triton = pytest.mark.skipif(not (HAS_CUDA or IS_INTERPRETED), reason="see test_triton.py")
TRITON = pytest.param("triton", marks=needs_triton)
each_kernel = pytest.mark.parametrize(
    "name", [TRITON if name == "triton" else name for name in kernels.KERNELS]
)
each_hash = pytest.mark.parametrize("name", ["torch", "on the host", TRITON])


@pytest.fixture(autouse=True, scope="module")
def _interpreted():
    with pytest.MonkeyPatch.context() as patch:
        if IS_INTERPRETED:
            patch.setattr(device, "runs_triton", lambda tensor: True)
        yield


def devices_for(name):
    if name == "triton":
        return ["cpu" if IS_INTERPRETED else "cuda"]
    return ["cpu", *["cuda"] * (HAS_CUDA and name == "torch")]


def assert_agrees_with_float64(summary, row):
    wide = row.double()
    finite = wide[wide.isfinite()]
    tests = wide == 0, wide.isnan(), wide.isinf(), wide.isneginf()
    assert list(summary[5:]) == [int(test.sum()) for test in tests]
    if not len(finite):
        assert all(map(math.isnan, summary[:5]))
        return
    # In units of the largest element, so that the oracle itself does not overflow.
    unit = finite.abs().max().item() or 1.0
    scaled = finite / unit
    spread = scaled.std().item() if len(finite) > 1 else 0.0
    assert (summary.min, summary.max) == (finite.min().item(), finite.max().item())
    assert summary.mean / unit == pytest.approx(scaled.mean().item(), abs=1e-4 * spread + 1e-14)
    assert summary.norm / unit == pytest.approx(scaled.norm().item(), rel=1e-4)
    assert len(finite) == 1 or summary.std / unit == pytest.approx(spread, rel=1e-4, abs=1e-14)


def check(name, rows, layout=lambda rows: rows):
    for place in devices_for(name):
        moments = kernels.KERNELS[name].run(layout(rows.to(place)))
        columns = zip(*summary_columns(moments).values(), strict=True)
        for row, own, same in zip(rows, moments, columns, strict=True):
            assert_agrees_with_float64(summary_of([own]), row)
            assert summary_of([own]) == pytest.approx(same, rel=1e-14, abs=0, nan_ok=True)
        assert_agrees_with_float64(summary_of(moments), rows.flatten())


@each_kernel
@settings(max_examples=30 if IS_INTERPRETED else 150)
@given(
    shape=st.sampled_from([(1, 1), (3, 2), (2, 1025), (1, 5000), (1, 17_000)]),
    dtype=st.sampled_from(FLOATS),
    scale=st.sampled_from([0.0, 1e-200, 1e-25, 1e-6, 1.0, 1e30, 1e200]),
    offset=st.sampled_from([0.0, 1e6]),
    extras=st.lists(st.sampled_from([0.0, math.nan, math.inf, -math.inf, "min"]), max_size=3),
)
def test_floats(name, shape, dtype, scale, offset, extras):
    rows = ((torch.randn(shape, dtype=torch.float64) + offset) * scale).to(dtype)
    for position, extra in enumerate(extras):
        least = max(torch.finfo(dtype).min, -1e300)
        rows.view(-1)[position * 8500 % rows.numel()] = least if extra == "min" else extra
    check(name, rows)


@each_kernel
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_hard_cases(name, dtype):
    least, noise = max(torch.finfo(dtype).min, -1e300), torch.randn(3000, dtype=torch.float64)
    is_masked = torch.arange(3000) % 50 > torch.arange(3000) // 50
    rows = [
        noise * 1e30,
        noise * 1e-25,
        noise + 1e6,
        noise * 0 + 0.1,
        noise.masked_fill(is_masked, least),
        (noise * 0).masked_fill(is_masked, least),
        (noise + 1e6).masked_fill(~is_masked, -math.inf),
    ]
    for row in rows:
        check(name, row.to(dtype)[None])


@each_kernel
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_kind_of_half(name, dtype):
    words = torch.arange(-(1 << 15), 1 << 15, 7 if IS_INTERPRETED else 1).to(torch.int16)
    for part in words.view(dtype).chunk(2 if IS_INTERPRETED else 64):
        check(name, part[None])


@each_kernel
@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
def test_integers(name, dtype):
    check(name, torch.randint(3, (2, 700)).to(dtype))
    if dtype.itemsize > 1:
        check(name, torch.randint(99, (1, 700)).to(dtype) - 2**30)


@pytest.mark.parametrize("name", ["torch", TRITON])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(name, layout):
    """The other two are given only contiguous rows."""
    tensor = torch.randn(2, 5, 13, 11).relu()
    tensor[1, 2, 3] = math.nan
    check(name, tensor[None], lambda rows: LAYOUTS[layout](rows[0])[None])
    check(name, tensor[None, :1].expand(1, 3, -1, -1, -1), lambda rows: rows[:, :1].expand_as(rows))


def test_a_tensor_of_many_pieces():
    tensor = torch.randn(1, 2 * torch_kernel.CHUNK + 5) + torch.tensor(300.0)
    tensor[0, -1] = math.inf
    for name in "torch", "numba":
        check(name, tensor)


def hash_by(name, tensor, layout=lambda tensor: tensor):
    tensor = layout(tensor.to(devices_for(name)[-1]))
    if name == "triton":
        return kernels.triton.measure(tensor, kernels.triton.plan_for(tensor))[0]
    if name == "torch":
        return torch_kernel.hash_of(tensor)
    return torch_kernel.hashes_of_rows(tensor.reshape(1, -1))[0]


def plain_hash(tensor):
    """As formats/FORMAT.md defines it, in Python's integers."""

    def key(number):
        for factor in 0x1E3779B1, 0x7FEB352D:
            number = number * factor % 2**32
            number ^= number >> 15
        return 2 * number + 1

    kind = {1: torch.uint8, 2: torch.int16}.get(tensor.itemsize, torch.int32)
    words = enumerate(tensor.flatten().view(kind).tolist())
    total = sum(word * key(at % 1024 + 1) * key(at // 1024 + 1025) for at, word in words)
    return (total + tensor.nbytes * 0x9E3779B97F4A7C15) % 2**64 or 1


@each_hash
@pytest.mark.parametrize("dtype", FLOATS + INTEGERS, ids=str)
def test_the_hash_depends_neither_on_the_kernel_nor_on_strides(name, dtype, monkeypatch):
    monkeypatch.setattr(torch_kernel, "CHUNK", 700)
    monkeypatch.setattr(torch_kernel, "_KEYED_AT_ONCE", 2)
    tensor = (torch.randn(2, 5, 13, 17, dtype=torch.float64) * 90).to(dtype)
    layouts = LAYOUTS.values() if dtype.itemsize in (2, 8) else [LAYOUTS["contiguous"]]
    assert {hash_by(name, tensor, layout) for layout in layouts} == {plain_hash(tensor)}


@each_hash
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32, torch.bfloat16], ids=str)
def test_any_changed_bit_or_swap_changes_the_hash(name, dtype):
    tensor = (torch.randperm(2100) % 250 * 2**40).to(dtype)
    tensor[5], tensor[6], tensor[1029] = 7, -7, -7
    variants, bits = [tensor, -tensor, tensor[:-1], tensor * 0, tensor[:-1] * 0], 8 * dtype.itemsize
    for bit in range(7, bits, 8) if IS_INTERPRETED else range(bits):
        variants.append(tensor.clone())
        variants[-1].view(torch.uint8)[2000 * dtype.itemsize + bit // 8] ^= 1 << bit % 8
    for other in 6, 1029, 2099:
        variants.append(tensor.clone())
        variants[-1][[5, other]] = tensor[[other, 5]]
    assert len({hash_by(name, variant) for variant in variants}) == len(variants)


def test_moments_can_be_had_back_from_summaries():
    rows = torch.randn(4, 9) * 5 + 3
    rows[0], rows[1, :8], rows[2, 0] = math.nan, math.inf, 0
    summaries = [summary_of([row]) for row in kernels.moments_of(rows)]
    pooled = summary_of(Moments.behind(summary, 9) for summary in summaries)
    assert_agrees_with_float64(pooled, rows.flatten())
