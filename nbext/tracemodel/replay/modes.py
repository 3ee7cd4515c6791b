"""The settings around a call that shape its result: grad mode, autocast and random state."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch

from tracemodel.capture import torch_private
from tracemodel.log.errors import ReplayError
from tracemodel.log.memory import fingerprint_bytes, memory_of

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")
_KERNEL_QUERIES = [getattr(torch.backends.cuda, f"{one}_sdp_enabled") for one in _ATTENTION_KERNELS]

RandomState = dict[str, Any]
"""By generator: `cpu`, `cuda:0`, `numpy`, `python`. States can be compared with `==`."""


class Modes(NamedTuple):
    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    """The device types for which it is on."""
    default_dtype: torch.dtype
    attention_kernels: tuple[bool, ...]

    @classmethod
    def now(cls) -> Modes:
        devices = _AUTOCAST_DEVICES if torch_private.is_any_autocast_enabled() else ()
        enabled = filter(torch.is_autocast_enabled, devices)
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            tuple((device, torch.get_autocast_dtype(device)) for device in enabled),
            torch.get_default_dtype(),
            tuple([is_enabled() for is_enabled in _KERNEL_QUERIES]),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        before, autocast = Modes.now(), dict(self.autocast)
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device in dict(before.autocast) | autocast:
                enabled = device in autocast
                stack.enter_context(torch.autocast(device, autocast.get(device), enabled))
            stack.callback(before._set_for_process)
            self._set_for_process()
            yield

    def _set_for_process(self) -> None:
        # Autocast's copies of the weights may be older than an edit, or lack a graph.
        torch.clear_autocast_cache()
        torch.set_default_dtype(self.default_dtype)
        for name, enabled in zip(_ATTENTION_KERNELS, self.attention_kernels, strict=True):
            getattr(torch.backends.cuda, f"enable_{name}_sdp")(enabled)


def random_state() -> RandomState:
    numpy: Any = np.random.get_state(legacy=False)
    words = numpy["state"]
    if "key" in words:
        words["key"] = words["key"].tobytes()
    return {**torch_random_state(), "numpy": numpy, "python": random.getstate()}


def torch_random_state() -> RandomState:
    """All that torch's own operators draw from. The other generators take longer to read."""
    state = {"cpu": _as_bytes(torch.get_rng_state())}
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        for number in range(torch.cuda.device_count()):
            state[f"cuda:{number}"] = _as_bytes(torch.cuda.get_rng_state(number))
    return state


def set_random_state(state: RandomState) -> None:
    for name, one in state.items():
        if name == "python":
            random.setstate(one)
        elif name == "numpy":
            words = dict(one["state"])
            if "key" in words:
                words["key"] = np.frombuffer(words["key"], np.uint32)
            np.random.set_state({**one, "state": words})
        elif name == "cpu":
            torch.set_rng_state(as_tensor(one))
        else:
            torch.cuda.set_rng_state(as_tensor(one), name)


def random_fingerprint() -> int:
    """Of torch's CPU generator alone, which is cheap enough to take at every call."""
    state = torch.default_generator.get_state()
    return fingerprint_bytes(memory_of(state))


@contextmanager
def refusing_random_numbers(message: str, *, but: str = "") -> Iterator[None]:
    """Raise `ReplayError` afterwards if any generator other than `but` was drawn from."""
    before = random_state()
    yield
    after = random_state()
    if any(after[name] != before[name] for name in before if name != but):
        raise ReplayError(message)


def as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def _as_bytes(state: torch.Tensor) -> bytes:
    return bytes(memory_of(state))
