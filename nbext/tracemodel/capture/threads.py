"""What is running on each thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tracemodel.capture import torch_private

if TYPE_CHECKING:
    from tracemodel.capture.invocation import Invocation


class _Thread(threading.local):
    running: Invocation | None = None
    """The innermost call."""
    unobserved = False


class _Stage(threading.local):
    current: object = None
    """An observer sees only the calls on the stage where it was made. `None` is the user's own."""


this_thread = _Thread()
stage = _Stage()


@contextmanager
def unobserved() -> Iterator[None]:
    """Keep what this thread does out of every trace, and out of sight of function modes."""
    before = this_thread.unobserved
    try:
        this_thread.unobserved = True
        with torch_private.without_function_modes():
            yield
    finally:
        this_thread.unobserved = before
