"""The copies of tensors that a log keeps, in memory or in files, as plain contiguous parts.

Host memory is read by its address. `Tensor.numpy()` would do, but it marks the user's storage as
no longer resizable.
"""

from __future__ import annotations

import ctypes
import itertools
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import safetensors.torch  # Not `from`: under `tracemodel run`, it may be half imported.
import torch
import xxhash
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.schema import Signature

if TYPE_CHECKING:
    from tracemodel.log.eviction import Numbers

if sys.platform != "win32":
    import fcntl

Parts: TypeAlias = dict[str, Tensor]
"""The strided tensors that make up one of any layout, by name. A dense one has only `data`."""
Copy: TypeAlias = "bytes | NDArray[np.uint8] | Parts"
"""A dense tensor is usually kept as its bytes, which is cheaper than a tensor object."""
Reader: TypeAlias = Callable[[int], Parts]
"""Reads the parts of one value into memory that nothing else refers to."""

_IMPORTER = os.getpid()
_LARGEST_TRANSFER = 1 << 26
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


# One type for every size, since making a type or calling a function of C takes longer. No instance
# may last: a tool that visits every object would read from it, and crash the process.
memory_from = (ctypes.c_char * sys.maxsize).from_address


def bytes_at(address: int, size: int) -> bytes:
    return memory_from(address)[:size]  # type: ignore[return-value]


def memory_at(address: int, size: int) -> memoryview:
    """Valid only while whatever owns the memory lives. Only to be read."""
    return memoryview(memory_from(address))[:size]


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous host tensor. Valid only while the tensor lives."""
    return memory_at(tensor.data_ptr(), tensor.nbytes)


def fingerprint_bytes(data: bytes | memoryview) -> int:
    # 0 is taken: it means that the elements were not read.
    return xxhash.xxh3_64_intdigest(data) or 1


class _Filed(NamedTuple):
    reader: Reader
    key: int
    """The number that the value had when it was written."""
    size: int


class TensorStore:
    """Copies by value number. What `parts` returns is always the caller's own."""

    def __init__(self, signature_of: Callable[[int], Signature]) -> None:
        self.why_missing = "The trace does not hold its values."
        """Said of a value that was read but has no copy here."""
        self.memory_bytes = 0
        self.file_bytes = 0
        self.closed = False
        self._signature_of = signature_of
        self._in_memory: dict[int, Copy] = {}
        self._in_files: dict[int, _Filed] = {}
        self._originals: dict[int, int] = {}
        self._disk: _PrivateFolder | _NamelessFile | None = None
        self._taken_over: set[int] = set()
        self._lock = threading.RLock()

    def __contains__(self, value: int) -> bool:
        value = self.original_of(value)
        return value in self._in_memory or value in self._in_files

    def kept(self) -> list[int]:
        """The numbers of all values that have a copy."""
        with self._lock:
            return [*self._in_memory, *self._in_files, *filter(self.__contains__, self._originals)]

    def share(self, value: int, original: int) -> None:
        """Let `value` use the copy of `original`, which has the same elements in any shape."""
        with self._lock:
            self._originals[value] = original

    def original_of(self, value: int) -> int:
        """The value under which the copy is, or would be, kept."""
        return self._originals.get(value, value)

    def originals_of(self, values: Iterable[int]) -> list[int]:
        """The other values whose copies these use."""
        return [self._originals[value] for value in self._originals.keys() & values]

    def size_in_memory(self, value: int) -> int:
        return size_of(self._in_memory.get(self.original_of(value), b""))

    def put(self, value: int, copy: Copy) -> None:
        """Take ownership of `copy`."""
        self.put_many({value: copy}, size_of(copy))

    def put_many(self, copies: Mapping[int, Copy], size: int) -> None:
        with self._lock:
            if not self.closed:
                self._in_memory.update(copies)
                self.memory_bytes += size

    def drop(self, value: int) -> None:
        with self._lock:
            self.memory_bytes -= size_of(self._in_memory.pop(value, b""))

    def link(self, values: Iterable[int], reader: Reader, size: int) -> None:
        """Note that `reader` can give these values, which take `size` bytes on disk."""
        with self._lock:
            self._in_files.update({value: _Filed(reader, value, 0) for value in values})
            self.file_bytes += size

    def parts(self, value: int) -> Parts:
        original = self.original_of(value)
        parts = self._own_parts(original)
        shape, kept_shape = (self._signature_of(number).shape or () for number in (value, original))
        if shape != kept_shape:
            # A part that was made `storable` has one axis more.
            lengths = [length or 0 for length in shape]
            parts["data"] = parts["data"].view([*lengths, *parts["data"].shape[len(kept_shape) :]])
        return parts

    def raw_bytes(self, value: int) -> bytes | memoryview | None:
        """The copy itself, if it is in memory as the bytes of a dense tensor. Only to be read."""
        copy = self._in_memory.get(self.original_of(value))
        if isinstance(copy, np.ndarray):
            return copy.data
        return None if isinstance(copy, dict) else copy

    def spill(self, copies: Mapping[int, Copy]) -> None:
        """Write `copies` to a private temporary file. If that raises, nothing has changed."""
        parts = {value: self._as_parts(value, copy) for value, copy in copies.items()}
        if self._disk is None or self._disk.owner != os.getpid():
            self._disk = _NamelessFile() if _is_worker() else _PrivateFolder()
        reader = self._disk.write(parts)
        filed = {value: _Filed(reader, value, size_of(copy)) for value, copy in copies.items()}
        with self._lock:
            self._in_files.update(filed)
            self.file_bytes += sum(entry.size for entry in filed.values())
            for value in copies:
                self.drop(value)

    def spill_memory(self, values: Iterable[int]) -> None:
        """Move copies from memory to a file."""
        self.spill({value: self._in_memory[value] for value in values})

    def take_over_files(self) -> None:
        """Copy what a loaded trace reads from its files to private ones, so that those may go."""
        values = sorted(self._in_files.keys() - self._taken_over)
        batch: dict[int, Copy] = {}
        size = 0
        for value in values:
            with suppress(TensorUnavailable):
                batch[value] = self._own_parts(value)
                size += size_of(batch[value])
            if batch and (size >= _LARGEST_TRANSFER or value == values[-1]):
                self.spill(batch)
                self.file_bytes -= size
                self._taken_over.update(batch)
                batch, size = {}, 0

    def renumbered(self, values: Numbers, copies: Numbers) -> dict[str, object]:
        """Its attributes after an eviction. A file goes with the last of its values."""
        with self._lock:
            in_memory, in_files = copies.in_keys(self._in_memory), copies.in_keys(self._in_files)
            return {
                "_in_memory": in_memory,
                "_in_files": in_files,
                "_originals": values.in_values(values.in_keys(self._originals)),
                "memory_bytes": sum(map(size_of, in_memory.values())),
                "file_bytes": sum(filed.size for filed in in_files.values()),
            }

    def share_all(self, other: TensorStore) -> None:
        """Use the copies that `other` has now. They never change, so it does not matter whose."""
        with other._lock:
            self._in_memory, self._in_files = dict(other._in_memory), dict(other._in_files)
            self._originals, self.why_missing = dict(other._originals), other.why_missing
            self.memory_bytes, self.file_bytes = other.memory_bytes, other.file_bytes
            self.closed = other.closed

    def close(self) -> None:
        with self._lock:
            self.closed = True
            self.why_missing = "The trace was closed. Run the cell again to get its tensors."
            self._in_memory.clear()
            self._in_files.clear()
            self.memory_bytes = self.file_bytes = 0
            if self._disk is not None:
                self._disk.remove()

    def _own_parts(self, value: int) -> Parts:
        with self._lock:
            copy, filed = self._in_memory.get(value), self._in_files.get(value)
        if copy is not None:
            return {name: part.clone() for name, part in self._as_parts(value, copy).items()}
        if filed is not None:
            return filed.reader(filed.key)
        raise TensorUnavailable(self.why_missing)

    def _as_parts(self, value: int, copy: Copy) -> Parts:
        if isinstance(copy, dict):
            return copy
        signature = self._signature_of(value)
        shape = [length or 0 for length in signature.shape or ()]
        writable = bytearray(copy) if isinstance(copy, bytes) else copy
        return {"data": torch.frombuffer(writable, dtype=dtype_named(signature.dtype)).view(shape)}


def size_of(copy: Copy) -> int:
    return sum(part.nbytes for part in copy.values()) if isinstance(copy, dict) else len(copy)


class _PrivateFolder:
    """Safetensors files under `TMPDIR`. The next such folder clears up after a killed process."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._numbers = itertools.count()
        # Hosts may share TMPDIR, and do not see each other's locks.
        prefix = f"tracemodel-spill-{socket.gethostname()}-"
        self._path = Path(tempfile.mkdtemp(prefix=prefix))
        lock = _try_lock(self._path)
        self.remove = weakref.finalize(self, _remove, self._path, self.owner, lock)
        for folder in self._path.parent.glob(f"{prefix}{'?' * 8}") if lock is not None else ():
            # An empty one may be about to get its lock.
            with suppress(OSError):
                if os.listdir(folder) and (abandoned := _try_lock(folder)) is not None:
                    _remove(folder, self.owner, abandoned)

    def write(self, values: Mapping[int, Parts]) -> Reader:
        """Writes contiguous host parts under the keys `{value}.{part}`."""
        file = self._path / f"{next(self._numbers)}.safetensors"
        tensors = {
            f"{value}.{name}": storable(part)
            for value, parts in values.items()
            for name, part in parts.items()
        }
        try:
            safetensors.torch.save_file(tensors, file)
        except BaseException:
            file.unlink(missing_ok=True)
            raise
        unusual = {value: tuple(parts) for value, parts in values.items() if set(parts) != {"data"}}

        def read(value: int) -> Parts:
            return self._read(file, value, unusual.get(value, ("data",)))

        weakref.finalize(read, _remove_file, file, self.owner).atexit = False
        return read

    def _read(self, file: Path, value: int, names: Iterable[str]) -> Parts:
        try:
            with safe_open(file, framework="pt", device="cpu") as opened:
                # The clone detaches the tensor from the mapped file.
                return {name: opened.get_tensor(f"{value}.{name}").clone() for name in names}
        except Exception as error:
            raise TensorUnavailable(
                f"Its values were in {file}, which is unreadable: {error}"
            ) from error


class _NamelessFile:
    """For a worker process, which runs no finalizer at its end. The system frees this file."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.remove = weakref.finalize(self, self._file.close)

    def write(self, values: Mapping[int, Parts]) -> Reader:
        places = {
            value: {name: self._append(storable(part)) for name, part in parts.items()}
            for value, parts in values.items()
        }
        return lambda value: {name: self._read(*place) for name, place in places[value].items()}

    def _append(self, part: torch.Tensor) -> tuple[int, torch.dtype, torch.Size]:
        start, done = self._file.tell(), 0
        while done < part.nbytes:
            done += self._file.write(memory_of(part)[done:])
        return start, part.dtype, part.shape

    def _read(self, start: int, dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
        part = torch.empty(shape, dtype=dtype, device="cpu")
        for done in range(0, part.nbytes, _LARGEST_TRANSFER):
            size = min(_LARGEST_TRANSFER, part.nbytes - done)
            data = os.pread(self._file.fileno(), size, start + done)
            memory_of(part).cast("B")[done : done + size] = data
        return part


def _is_worker() -> bool:
    is_child = os.getpid() != _IMPORTER or multiprocessing.parent_process() is not None
    return is_child and sys.platform != "win32"


def _try_lock(folder: Path) -> int | None:
    """The descriptor that holds the lock. `None` if it is taken, or if there are no locks."""
    if sys.platform != "win32":
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            with suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return descriptor
            os.close(descriptor)
    return None


def _remove_file(file: Path, owner: int) -> None:
    if os.getpid() == owner:
        with suppress(OSError):
            file.unlink()


def _remove(folder: Path, owner: int, lock: int | None) -> None:
    # A forked data loader inherits this finalizer, and must leave the folder to its parent.
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)
        if lock is not None:
            os.close(lock)
