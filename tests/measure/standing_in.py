"""The CPU in the part of an accelerator that is always behind: it works only when waited for."""

import os
import sys
from pathlib import Path

import torch

import tracemodel
from tracemodel.log.store import memory_of
from tracemodel.measure import device, meter, transit

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PACKAGE = str(Path(tracemodel.__file__).parent)
READS = "item", "tolist", "numpy", "cpu", "__bool__", "__float__", "__int__", "__index__"
ON_HOST = {"deliver", "_measured_now", "random_state", "random_fingerprint"}
"""Within these, the tensors that are read are the host's, or else the wait is counted."""


class Event:
    def __init__(self, stream):
        self.stream, self.position = stream, len(stream.work)

    def query(self):
        self.stream.check()
        return self.stream.done >= self.position

    def synchronize(self):
        if self.stream.done < self.position:
            # Waiting for one event after another, with no new work between, is one wait.
            self.stream.waits += self.stream.waited_at != len(self.stream.work)
            self.stream.waited_at = len(self.stream.work)
            self.stream.run_until(self.position)
        self.stream.check()


class Stream:
    """Our copies and launches see a tensor as it was, and write their results only at a wait."""

    def __init__(self, patch, *, largest_copied=100, has_triton=False):
        self.work, self.done, self.waits = [], 0, 0
        self.copied_bytes, self.read_bytes, self.launches, self.slabs = 0, 0, 0, 0
        self.failed_at = self.waited_at = None
        start_copy, measured_now = device.Staging.start_copy, transit._measured_now

        def late_copy(staging, tensor):
            copy = start_copy(staging, tensor)
            self.copied_bytes += tensor.nbytes
            self._hold_back(device.in_memory_order(copy))
            return copy

        def waiting(tensor):
            self.record_event().synchronize()
            return measured_now(tensor)

        def slab(size):
            self.slabs += 1
            # torch's profiler counts only what stands for the device's memory.
            return torch.frombuffer(bytearray(size), dtype=torch.uint8)

        patch.setattr(device, "is_remote", lambda tensor: tensor.is_cpu)
        patch.setattr(device, "comes_late", lambda tensor: tensor.is_cpu)
        patch.setattr(device, "streams_of", lambda tensor: {self})
        patch.setattr(device, "is_cuda_running", lambda: True)
        patch.setattr(device, "is_capturing", lambda: False)
        patch.setattr(device, "pinned_slab", slab)
        patch.setattr(device, "_idle_slabs", type(device._idle_slabs)(list))
        patch.setattr(device.Staging, "start_copy", late_copy)
        patch.setattr(torch.Tensor, "is_pinned", lambda tensor: False)
        patch.setattr(transit, "_measured_now", waiting)
        patch.setattr(transit, "LARGEST_COPIED", largest_copied)
        patch.setattr(meter, "LARGEST_COPIED", largest_copied)
        if has_triton:
            self._add_triton(patch)

    def count_reads(self, patch):
        """From now on, our reading of a tensor's elements waits too, as it does on a GPU."""

        def counted(read):
            def method(tensor, *args, **kwargs):
                frame, names = sys._getframe(1), set()
                is_ours = frame.f_code.co_filename.startswith(PACKAGE)
                while is_ours and frame is not None:
                    names.add(frame.f_code.co_name)
                    frame = frame.f_back
                self.waits += is_ours and names.isdisjoint(ON_HOST)
                return read(tensor, *args, **kwargs)

            return method

        for name in READS:
            patch.setattr(torch.Tensor, name, counted(getattr(torch.Tensor, name)))

    def record_event(self):
        self.check()
        return Event(self)

    def run_until(self, position):
        last = position if self.failed_at is None else min(position, self.failed_at)
        for memory, content in self.work[self.done : last]:
            memory.view(-1).view(torch.uint8).copy_(content)
        self.work[self.done : last] = [None] * max(last - self.done, 0)
        self.done = max(self.done, last)

    def fail(self):
        """As a device-side assert does: nothing that comes later is ever carried out."""
        if self.failed_at is None:
            self.failed_at = len(self.work)
            self.run_until(self.failed_at)

    def check(self, result=None):
        if self.failed_at is not None:
            raise RuntimeError("CUDA error: device-side assert triggered")
        return result

    def _hold_back(self, memory):
        content = torch.frombuffer(bytearray(memory_of(memory)), dtype=torch.uint8)
        memory_of(memory).cast("B")[:] = b"\xa5" * memory.nbytes
        self.work.append((memory, content))

    def _add_triton(self, patch):
        from tracemodel.measure import triton_kernel

        launch = triton_kernel.launch

        def late_launch(tensor, plan, results):
            launch(tensor, plan, results)
            self.launches += 1
            self.read_bytes += tensor.nbytes
            self._hold_back(results)

        patch.setattr(triton_kernel, "launch", late_launch)
        # Our own host tensors are rows of a matrix or flat, and none of the device's here is.
        patch.setattr(device, "runs_triton", lambda tensor: tensor.dim() > 1)
