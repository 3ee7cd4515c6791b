import sys

import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from tests.notebook.kernels import started_kernel

SET_UP = """
%load_ext tracemodel
import asyncio, gc, time, torch
from torch import nn
model = nn.Sequential(*[nn.Linear(4, 4) for _ in range(6)], nn.ReLU())
x = torch.ones(2, 4)
run = ran = None
plain_call = nn.Module.__call__
"""


@pytest.fixture(scope="module")
def shared_kernel():
    with started_kernel() as kernel:
        yield kernel


@pytest.fixture
def kernel(shared_kernel):
    shared_kernel.run(SET_UP)
    yield shared_kernel
    assert shared_kernel.value("nn.Module.__call__ is plain_call")


@pytest.fixture
def shell():
    """An IPython shell in this process."""
    config = Config({"HistoryManager": {"enabled": False}})
    main = sys.modules["__main__"]
    yield InteractiveShell.instance(config=config)
    InteractiveShell.clear_instance()
    sys.modules["__main__"] = main
