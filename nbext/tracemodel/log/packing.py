"""Any tensor as plain, contiguous parts that safetensors accepts, and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import torch
from torch import Tensor

from tracemodel.log.rows import Signature

Parts: TypeAlias = dict[str, Tensor]

_COMPRESSED_ROWS = ("sparse_csr", "sparse_bsr")
_COMPRESSED_COLUMNS = ("sparse_csc", "sparse_bsc")
_SAFETENSORS_DTYPES = frozenset(
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "int32", "int64"),
        *("float16", "bfloat16", "float32", "float64"),
    )
)


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"this version of torch has no dtype {name!r}")
    return dtype


def split(tensor: Tensor, layout: str) -> Parts:
    """The strided tensors that make up `tensor`. They may share its memory."""
    if layout == "strided":
        return {"data": tensor}
    if layout == "mkldnn":
        return {"data": tensor.to_dense()}
    if layout in ("nested", "jagged"):
        return {str(number): part for number, part in enumerate(tensor.unbind())}
    if layout == "quantized":
        return _split_quantized(tensor)
    if layout == "sparse_coo":
        merged = tensor.coalesce()
        return {"indices": merged.indices(), "data": merged.values()}
    if layout in _COMPRESSED_ROWS:
        compressed, plain = tensor.crow_indices(), tensor.col_indices()
    else:
        compressed, plain = tensor.ccol_indices(), tensor.row_indices()
    return {"compressed": compressed, "indices": plain, "data": tensor.values()}


def copy_to_host(part: Tensor) -> Tensor:
    """A contiguous copy with lazy conjugation and negation carried out."""
    return torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)


def pieces_of(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most `most` elements that cover the tensor in row-major order."""
    if tensor.numel() <= most:
        yield tensor
        return
    rows = most // (tensor.numel() // len(tensor))
    for piece in torch.split(tensor, rows) if rows else tensor.unbind():
        yield from pieces_of(piece, most)


def storable(part: Tensor) -> Tensor:
    """A contiguous part in a dtype of safetensors: its own, or bytes along a new last axis."""
    if part.dtype in _SAFETENSORS_DTYPES:
        return part
    return part.reshape(-1).view(torch.uint8).reshape(*part.shape, part.element_size())


def join(parts: Parts, signature: Signature) -> Tensor:
    """The tensor that `split` took apart, from parts that may have been made `storable`."""
    layout, dtype = signature.layout, dtype_named(signature.dtype)
    if layout == "quantized":
        return _join_quantized(parts, dtype)
    if layout in ("nested", "jagged"):
        rows = [_as_dtype(parts[str(number)], dtype) for number in range(len(parts))]
        nested_layout = torch.jagged if layout == "jagged" else torch.strided
        return torch.nested.nested_tensor(rows, layout=nested_layout, device="cpu")
    data = _as_dtype(parts["data"], dtype)
    if layout in ("strided", "mkldnn"):
        return data
    return _join_sparse(parts, data, signature)


def _as_dtype(part: Tensor, dtype: torch.dtype) -> Tensor:
    if part.dtype == dtype:
        return part
    if part.numel() == 0:
        return torch.empty(part.shape[:-1], dtype=dtype, device="cpu")
    return part.view(dtype).squeeze(-1)


def _join_sparse(parts: Parts, data: Tensor, signature: Signature) -> Tensor:
    size = [length or 0 for length in signature.shape or ()]
    # The indices may come from a file, and unchecked ones can crash the process.
    if signature.layout == "sparse_coo":
        return torch.sparse_coo_tensor(
            parts["indices"], data, size, device="cpu", check_invariants=True, is_coalesced=True
        )
    if signature.layout not in _COMPRESSED_ROWS + _COMPRESSED_COLUMNS:
        raise ValueError(f"unknown tensor layout {signature.layout!r}")
    return torch.sparse_compressed_tensor(
        parts["compressed"],
        parts["indices"],
        data,
        size,
        layout=getattr(torch, signature.layout),
        device="cpu",
        check_invariants=True,
    )


def _split_quantized(tensor: Tensor) -> Parts:
    if tensor.dtype not in (torch.qint8, torch.quint8, torch.qint32):
        raise ValueError(f"{tensor.dtype} packs several elements into a byte")
    if tensor.qscheme() == torch.per_tensor_affine:
        return {
            "data": tensor.int_repr(),
            "scale": torch.tensor(tensor.q_scale(), dtype=torch.float64, device="cpu"),
            "zero_point": torch.tensor(tensor.q_zero_point(), device="cpu"),
        }
    return {
        "data": tensor.int_repr(),
        "scale": tensor.q_per_channel_scales(),
        "zero_point": tensor.q_per_channel_zero_points(),
        "axis": torch.tensor(tensor.q_per_channel_axis(), device="cpu"),
    }


def _join_quantized(parts: Parts, dtype: torch.dtype) -> Tensor:
    # Quantizing again could round, so an empty tensor gets the scales and then the very bytes.
    data, scale, zero_point = parts["data"], parts["scale"], parts["zero_point"]
    blank = torch.zeros(data.shape, dtype=torch.float32, device="cpu")
    if "axis" in parts:
        tensor = torch.quantize_per_channel(blank, scale, zero_point, int(parts["axis"]), dtype)
    else:
        tensor = torch.quantize_per_tensor(blank, float(scale), int(zero_point), dtype)
    integers = torch.empty(0, dtype=data.dtype, device="cpu")
    integers.set_(tensor.untyped_storage(), 0, data.shape, tensor.stride()).copy_(data)
    return tensor
