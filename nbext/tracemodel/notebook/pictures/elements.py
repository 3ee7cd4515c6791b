"""Reading the elements of any tensor exactly, a bounded number at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

CHUNK_ELEMENTS = 1 << 18


def drawable(tensor: Tensor) -> tuple[Tensor, str]:
    """A strided or a coalesced COO tensor with the same values, and a remark on how to read it."""
    if tensor.is_nested:
        parts = [part.reshape(-1) for part in tensor.unbind()]
        return torch.cat(parts), "The parts of this nested tensor are shown end to end."
    if tensor.is_quantized:
        return tensor.dequantize(), "The values are shown dequantized."
    if tensor.layout != torch.strided:
        return _fully_sparse(tensor.to_sparse(layout=torch.sparse_coo).coalesce()), ""
    return tensor, "Colours and histogram show the modulus." if tensor.is_complex() else ""


def widened(tensor: Tensor) -> Tensor:
    """The same numbers in a dtype that a browser can read. `uint64` keeps only its bits."""
    if tensor.is_complex():
        return tensor.to(torch.complex128)
    if tensor.is_floating_point():
        return tensor if tensor.dtype == torch.float64 else tensor.float()
    return tensor.view(torch.int64) if tensor.dtype == torch.uint64 else tensor.long()


def as_real(tensor: Tensor) -> Tensor:
    """Floats to draw: the values, or their modulus. Large integers are rounded."""
    if tensor.is_complex():
        wide = widened(tensor)
        # The modulus of Inf + NaN j is Inf, which would hide the NaN.
        return wide.abs().masked_fill_(wide.isnan(), torch.nan)
    return widened(tensor) if tensor.is_floating_point() else tensor.double()


def real_chunks(tensor: Tensor) -> Iterator[np.ndarray]:
    """The stored elements in row-major order."""
    flat = (tensor.values() if tensor.is_sparse else tensor).reshape(-1)
    for start in range(0, len(flat), CHUNK_ELEMENTS):
        # A tensor that NumPy has seen can never be resized, and this one may be the user's.
        yield as_real(flat[start : start + CHUNK_ELEMENTS].clone()).numpy()


def index_of(tensor: Tensor, position: int) -> list[int]:
    """The index of the stored element at `position` in row-major order."""
    if tensor.is_sparse:
        return tensor.indices()[:, position].tolist()
    index = []
    for length in reversed(tensor.shape):
        position, remainder = divmod(position, length)
        index.append(remainder)
    return index[::-1]


def _fully_sparse(tensor: Tensor) -> Tensor:
    """With one index for each stored element, where a hybrid tensor has one for each slice."""
    if tensor.dense_dim() == 0:
        return tensor
    values = tensor.values()
    within = torch.ones(values.shape, dtype=torch.bool, device="cpu").nonzero().T
    indices = torch.cat([tensor.indices()[:, within[0]], within[1:]])
    return torch.sparse_coo_tensor(
        indices, values.reshape(-1), tensor.shape, device="cpu", check_invariants=False
    ).coalesce()
