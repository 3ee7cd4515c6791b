import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import settings

# Test workers and their kernels run side by side, so each gets one thread.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

# Containers often forbid bytecode files, and then every new process compiles its imports again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False

settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")

pytest.register_assert_rewrite("tests.oracle")

LONGEST = ("browser/", "training/", "test_", "ranks/", "command/", "measure/", "benchmarks/")
"""These run first, so that no worker is left with a long file when the others are done."""


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Spares each `gc.collect()` the million objects that torch and transformers bring.

    It hides no leak: what a test makes is not frozen, and stays alive if a frozen object holds it.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _private_jupyter(tmp_path_factory):
    """Kernels run this environment's Python, and neither read nor write the user's settings."""
    with pytest.MonkeyPatch.context() as patch:
        for name in ("IPYTHONDIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):
            patch.setenv(name, str(tmp_path_factory.mktemp(name.lower())))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Imports make many objects and little garbage, so looking for it only slows them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker runs each file, or each named group, so that its fixtures are made once."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(item.nodeid.partition("::")[0]))
    items.sort(key=lambda item: not item.nodeid.removeprefix("tests/").startswith(LONGEST))
