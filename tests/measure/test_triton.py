"""Triton's kernel without a GPU: under its interpreter, and compiled for a T4 and an H100.

`make test` installs Triton into a folder of its own, since torch and transformers behave
differently once they can import it. So these tests run in processes of their own.
"""

import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.measure.standing_in import IS_INTERPRETED, Stream
from tests.oracle import assert_identical, assert_summary
from tracemodel.measure import kernels

FOLDER = Path(sys.prefix, "triton")
is_outer = pytest.mark.skipif(
    IS_INTERPRETED or not (FOLDER.is_dir() or importlib.util.find_spec("triton")),
    reason="needs Triton, which `make test` installs on Linux",
)
is_interpreted = pytest.mark.skipif(not IS_INTERPRETED, reason="the first test runs it")

COMPILE = """
import torch, triton
from triton.backends.compiler import GPUTarget
from tracemodel.measure import triton_kernel as kernel

image = torch.empty(2, 8, 16, 16)
for tensor, word in (
    (image.bfloat16(), "i16"),
    (image.half().contiguous(memory_format=torch.channels_last), "i16"),
    (image.double()[..., ::3], "i64"),
    (image[:1].bool().expand(1 << 20, -1, -1, -1), "u8"),
):
    variant = kernel.plan_for(tensor.shape, tensor.stride(), tensor.dtype).variant
    types = dict.fromkeys(kernel.measure.arg_names, "i32") | dict.fromkeys(variant, "constexpr")
    types |= {"words": "*" + word, "results": "*fp64"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
    for architecture in 75, 90:
        source = triton.compiler.ASTSource(kernel.measure, types, variant, aligned)
        target = GPUTarget("cuda", architecture, 32)
        code = triton.compile(source, target, kernel.OPTIONS).asm
        # No subnormal is flushed to zero, and a dense tensor is read in wide loads.
        assert code["cubin"] and ".ftz" not in code["ptx"]
        assert variant["HAS_GAPS"] or "ld.global.v" in code["ptx"]
"""


def run_python(*arguments, **variables):
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(FOLDER)])
    result = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | {"PYTHONPATH": path} | variables,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


@is_outer
def test_the_contract_and_the_costs_under_the_interpreter():
    files = Path(__file__).with_name("test_kernels.py"), __file__
    output = run_python("-m", "pytest", "-q", "-k", "triton", *files, TRITON_INTERPRET="1")
    assert " 2 skipped" in output, "all but the two tests that start processes"


@is_outer
def test_it_compiles(tmp_path):
    run_python("-c", COMPILE, TRITON_CACHE_DIR=str(tmp_path))


@pytest.fixture
def stream(monkeypatch):
    stream = Stream(monkeypatch, has_triton=True)
    with tracemodel.trace(keep="none"):
        nn.Identity()(torch.ones(20, 20))
    stream.launches = stream.read_bytes = stream.waits = 0
    return stream


@is_interpreted
@pytest.mark.parametrize(("keep", "copies"), [("none", 0), ("auto", 2)])
def test_a_tensor_costs_one_launch_one_read_and_no_wait(keep, copies, stream):
    model, batch = models.Apply(torch.neg), torch.randn(30, 40)
    with torch.no_grad(), tracemodel.trace(keep=keep) as run:
        model(batch)
        costs = stream.launches, stream.read_bytes, stream.copied_bytes
        assert costs == (2, 2 * batch.nbytes, copies * batch.nbytes)
        assert keep == "auto" or stream.waits == 0
    assert_summary(run.calls[0].output, -batch)
    if copies:
        assert_identical(run.calls[0].output.materialize(), -batch)


@is_interpreted
def test_results_from_before_a_failure_are_read_and_later_ones_are_not(stream):
    batch = torch.randn(30, 40)
    with tracemodel.trace(keep="none") as run:
        models.Apply(lambda x: stream.fail() or -x)(batch)
    assert_summary(run.calls[0].inputs["x"], batch)
    assert run.calls[0].output.mean is None and "device-side assert" in run.verdict


@is_interpreted
@pytest.mark.parametrize("fault", ["disagrees", "cannot compile"])
def test_the_torch_kernel_takes_over(fault, stream, monkeypatch):
    from tracemodel.measure import triton_kernel

    launch, launches = triton_kernel.launch, []

    def faulty(tensor, plan, results):
        launches.append(tensor.shape)
        if fault == "cannot compile":
            raise RuntimeError("Failed to find C compiler.")
        launch(tensor.nan_to_num(), plan, results)

    monkeypatch.setattr(triton_kernel, "launch", faulty)
    monkeypatch.setattr(kernels.triton, "faults", {})
    batch = torch.randn(30, 40)
    batch[3, 4] = math.nan
    with tracemodel.trace() as run:
        nn.Tanh()(batch)
    assert len(launches) == 1 and batch.shape not in launches
    assert_summary(run.calls[0].output, batch.tanh())
