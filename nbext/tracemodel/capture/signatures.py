"""Gives each tensor the number of its signature, which for most takes one lookup."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from tracemodel.capture import elements, on_device, torch_private
from tracemodel.log.log import Log
from tracemodel.log.rows import Signature

_SMALL = 4096


@dataclass(frozen=True, slots=True)
class Dense:
    """What all ordinary tensors of one shape, dtype and device have in common."""

    signature: int
    size: int
    """In bytes."""
    is_common: bool
    """Whether they are on the host, have elements, and are of a dtype that models compute in."""
    is_small: bool
    """Whether calling an operator on one would cost more than its arithmetic."""


class Signatures:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._dense: dict[tuple[object, ...], Dense] = {}

    def dense(self, tensor: Tensor) -> Dense | None:
        """`None` unless the tensor `is_ordinary`."""
        if not elements.is_ordinary(tensor):
            return None
        key = tensor.shape, tensor.dtype, tensor.device
        return self._dense.get(key) or self._dense.setdefault(key, self._describe(tensor))

    def of(self, tensor: Tensor) -> int:
        if dense := self.dense(tensor):
            return dense.signature
        try:
            with torch_private.out_of_sight():
                signature = elements.signature_of(elements.unwrap(tensor, wait=False))
                signature = signature._replace(sharding=elements.sharding_of(tensor))
        except Exception:
            signature = Signature(None, "", "", None)
        return self._log.signatures.add(signature)

    def _describe(self, tensor: Tensor) -> Dense:
        is_on_host = tensor.is_cpu and not on_device.is_remote(tensor)
        return Dense(
            self._log.signatures.add(elements.signature_of(tensor)),
            tensor.nbytes,
            is_on_host and tensor.nbytes > 0 and tensor.dtype in on_device.MEASURED_DTYPES,
            tensor.numel() <= _SMALL,
        )
