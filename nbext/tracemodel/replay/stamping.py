"""Fingerprints of tensors, which are exact, and stamps, which cost the same at any size."""

from __future__ import annotations

from operator import add, attrgetter, le

import torch
from torch import Tensor, nn

from tracemodel.capture import elements, on_device, torch_private
from tracemodel.capture.torch_private import version_of
from tracemodel.log.memory import fingerprint_bytes, memory_of

_FORM = attrgetter("layout", "is_cpu", "is_nested", "is_quantized")
_SIZE = attrgetter("nbytes")
_OBSTACLES = (torch_private.is_transformed, Tensor.is_conj, Tensor.is_neg)
_WHOLE = 1 << 16
"""Up to this many bytes, hashing all of a tensor costs about as much as slicing off its ends."""
_SAMPLE = 512

Stamp = tuple[int | None, int]


def fingerprint_of(tensor: Tensor) -> int:
    """As the log's, but with a short cut for the usual tensor."""
    with torch_private.without_function_modes():
        if _is_on_host(tensor):
            return fingerprint_bytes(memory_of(tensor))
    return elements.fingerprint_of(tensor)


def stamp_of(tensor: Tensor) -> Stamp:
    """Cheap, and differs after nearly any edit: a count of writes and a hash of both ends."""
    return version_of(tensor), _hash_of_ends(tensor) if _is_on_host(tensor) else id(tensor)


def stamps_of(tensors: list[Tensor]) -> list[Stamp]:
    if not are_on_host(tensors):
        return list(map(stamp_of, tensors))
    return list(zip(map(version_of, tensors), map(_hash_of_ends, tensors), strict=True))


def is_stamped_whole(tensor: Tensor) -> bool:
    return _is_on_host(tensor) and tensor.nbytes <= _WHOLE


def are_on_host(tensors: list[Tensor]) -> bool:
    """Whether `_is_on_host` is sure to hold for each, in half the time of asking it."""
    try:
        if not (
            set(map(type, tensors)) <= {Tensor, nn.Parameter}
            and set(map(_FORM, tensors)) <= {(torch.strided, True, False, False)}
            and not any(any(map(test, tensors)) for test in _OBSTACLES)
            and not any(map(on_device.is_remote, tensors[:1]))
            and all(map(Tensor.is_contiguous, tensors))
        ):
            return False
        storages = list(map(Tensor.untyped_storage, tensors))
        starts = list(map(torch.UntypedStorage.data_ptr, storages))
        limits = map(add, starts, map(torch.UntypedStorage.nbytes, storages))
        ends = map(add, map(Tensor.data_ptr, tensors), map(_SIZE, tensors))
        return all(starts) and all(map(le, ends, limits))
    except RuntimeError:
        return False


def _is_on_host(tensor: Tensor) -> bool:
    is_simple = elements.is_ordinary(tensor) and elements.is_in_host_order(tensor)
    return is_simple and not on_device.is_remote(tensor)


def _hash_of_ends(tensor: Tensor) -> int:
    memory = memory_of(tensor)
    ends = memory if len(memory) <= _WHOLE else bytes(memory[:_SAMPLE]) + memory[-_SAMPLE:]
    return fingerprint_bytes(ends)
