"""When Numba's kernel is used, and that getting it changes nothing."""

import os
import subprocess
import sys

import torch
from torch import nn

import tracemodel
from tests.oracle import assert_summary
from tracemodel.measure import kernels

FIRST_USE = """
import gc, random, sys, tempfile, warnings, weakref
import numpy as np, torch, tracemodel

def state():
    drawn = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return drawn, torch.get_num_threads(), warnings.filters[:]

def refuse(*_, **__):
    raise PermissionError

# This is how Numba finds out whether it can write its cache.
tempfile.TemporaryFile = refuse
torch.set_num_threads(2)
model, small, large = torch.nn.Tanh(), torch.randn(64, 512), torch.randn(9000, 1000)
before, reference = state(), weakref.ref(model)
gc.disable()
with tracemodel.trace(keep="none"):
    model(small)
    for step in range(1000):
        model(small[0, :8] + step)
assert "numba" not in sys.modules
with tracemodel.trace(keep="none") as run:
    model(large)
assert sys.modules["tracemodel.measure.numba_kernel"].fill.signatures
assert state() == before and not run.notices
del model
assert reference() is None
assert abs(run.calls[0].output.std - large.tanh().double().std()) < 1e-6
"""


def test_a_small_cell_does_not_wait_for_it_and_a_large_one_gets_it_with_no_cache(tmp_path):
    variables = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-W", "error", "-c", FIRST_USE], check=True, env=variables)


def test_a_broken_install_leaves_the_torch_kernel(monkeypatch):
    monkeypatch.setitem(sys.modules, "tracemodel.measure.numba_kernel", None)
    monkeypatch.setattr(kernels, "_optional", kernels._optional.__wrapped__)
    monkeypatch.setattr(kernels, "numba_for", kernels.numba_for.__wrapped__)
    monkeypatch.setattr(kernels, "WORTH_COMPILING", 0)
    batch = torch.randn(100, 100)
    with tracemodel.trace() as run:
        nn.Tanh()(batch)
    assert_summary(run.calls[0].output, batch.tanh())
    assert run.notices == []
