"""Reading memory by its address, and the memory of copies."""

import subprocess
import sys
from collections import deque

import pytest
import torch

from tracemodel.measure import pages

LEAK_HUNT = """
import gc, torch, tracemodel

with tracemodel.trace():
    torch.nn.Tanh()(torch.ones(5000))
for item in gc.get_objects():
    if type(item) is memoryview:
        try:
            hash(item), item[:1].tobytes()
        except (TypeError, ValueError):
            pass
"""


def test_a_tool_that_visits_every_object_meets_no_wild_pointer():
    subprocess.run([sys.executable, "-c", LEAK_HUNT], check=True)


@pytest.mark.skipif(not pages.IS_AVAILABLE, reason="other systems keep copies on the heap")
def test_pages_are_used_again_and_never_while_a_view_of_them_lives():
    pool, live, addresses = pages.Pages(), deque(), []
    for number in range(300):
        array = pool.take([150_000, 400_001, 700_000][number % 3], most_idle=2_000_000)
        array[:] = number % 251
        addresses.append(array.ctypes.data)
        live.append((number, torch.frombuffer(array, dtype=torch.uint8)[1:]))
        if len(live) > 10:
            number, view = live.popleft()
            assert view.min() == view.max() == number % 251
    pool.close()
    assert all(view.min() == view.max() == number % 251 for number, view in live)
    assert max(addresses[50:]) <= max(addresses[:50])
