"""Keeps a replay out of the traces that are running, and other threads out of the replay."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import nn

from tracemodel.capture import operators, torch_private
from tracemodel.capture.options import Options
from tracemodel.capture.recorder import Recorder
from tracemodel.capture.surroundings import Variables
from tracemodel.capture.threads import stage, this_thread
from tracemodel.capture.torch_private import with_function_modes
from tracemodel.replay.recording import Recording, SnapshotListener

_one_at_a_time = threading.RLock()


@contextmanager
def private_stage() -> Iterator[None]:
    """What runs within is seen only by the observers that are made within."""
    with _one_at_a_time, with_function_modes():
        before = stage.current, this_thread.running, this_thread.unobserved
        were_visible = operators.are_visible()
        try:
            stage.current, this_thread.running, this_thread.unobserved = object(), None, False
            yield
        finally:
            stage.current, this_thread.running, this_thread.unobserved = before
            operators.set_visible(were_visible)


def ignore_backward() -> AbstractContextManager[Callable[[Any], None]]:
    return nullcontext(lambda gradients: None)


class StagedRecorder(Recorder):
    """A recorder that takes snapshots."""

    def __init__(
        self,
        recording: Recording,
        options: Options,
        models: Sequence[nn.Module],
        variables: Variables,
    ) -> None:
        super().__init__(recording.log, options, models, variables)
        self._snapshots = SnapshotListener(recording, self._values)
        self.listeners.append(self._snapshots)

    def finish(self, error: BaseException | None) -> None:
        try:
            with torch_private.without_function_modes():
                self._guard.run(self._snapshots.finish)
        finally:
            super().finish(error)
