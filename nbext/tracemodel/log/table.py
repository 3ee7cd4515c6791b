"""Compact storage: tables of numbers, and lists that hold each item once."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

RowT = TypeVar("RowT", bound=NamedTuple)
ItemT = TypeVar("ItemT", bound=Hashable)


class Table(Generic[RowT]):
    """Numeric columns that grow a row at a time.

    Rows are packed into one buffer, so a row is added whole or not at all: an interrupt
    cannot leave the columns at different lengths.
    """

    def __init__(self, row_type: type[RowT], codes: str) -> None:
        """`codes` holds one `struct` format character for each field of `row_type`."""
        self._row_type = row_type
        self._struct = struct.Struct("<" + codes)
        self._pack = self._struct.pack
        self._size = self._struct.size
        fields = zip(row_type._fields, codes, strict=True)
        self.dtype = np.dtype([(name, "<" + code) for name, code in fields])
        self._cells = {
            name: (struct.Struct("<" + code), struct.calcsize("<" + codes[:position]))
            for position, (name, code) in enumerate(zip(row_type._fields, codes, strict=True))
        }
        self._data = bytearray()
        # A bytearray cannot grow while NumPy reads it.
        self._lock = threading.RLock()

    def __len__(self) -> int:
        return len(self._data) // self._size

    def __getitem__(self, row: int) -> RowT:
        if not 0 <= row < len(self):
            raise IndexError(row)
        return self._row_type._make(self._struct.unpack_from(self._data, row * self._size))

    def append(self, *cells: float) -> int:
        """Add a row and return its number. Writers take turns; readers may come at any time."""
        try:
            self._data += self._pack(*cells)
        except BufferError:
            with self._lock:
                self._data += self._pack(*cells)
        return len(self._data) // self._size - 1

    def replace(self, row: int, *cells: float) -> None:
        """Fill in a row that was added before its content was known."""
        self._struct.pack_into(self._data, row * self._size, *cells)

    def set(self, row: int, column: str, cell: float) -> None:
        layout, offset = self._cells[column]
        layout.pack_into(self._data, row * self._size + offset, cell)

    def take(self, rows: NDArray[Any]) -> NDArray[Any]:
        """A copy of some rows, with a field for each column."""
        with self._lock:
            return np.frombuffer(self._data, self.dtype).take(rows)

    def update(self, rows: NDArray[np.intp], columns: Mapping[str, NDArray[Any]]) -> None:
        """Fill in some columns of many rows."""
        with self._lock:
            for name, cells in columns.items():
                np.frombuffer(self._data, self.dtype)[name][rows] = cells

    def column(self, name: str) -> NDArray[Any]:
        """A copy of one column."""
        with self._lock:
            return np.frombuffer(self._data, self.dtype)[name].copy()

    def extend(self, columns: Mapping[str, NDArray[Any]]) -> None:
        """Add many rows, given every column."""
        rows = np.empty(len(columns[self._row_type._fields[0]]), self.dtype)
        for name in self._row_type._fields:
            rows[name] = columns[name]
        with self._lock:
            self._data += rows.tobytes()


class _Numbers(dict[ItemT, int]):
    """Appends to `items` what it is asked for and does not have."""

    def __init__(self, items: list[ItemT]) -> None:
        super().__init__((item, number) for number, item in enumerate(items))
        self._items = items
        self._lock = threading.RLock()

    def __missing__(self, item: ItemT) -> int:
        with self._lock:
            if item not in self:
                self._items.append(item)
                self[item] = len(self._items) - 1
            return self[item]


class Interned(Generic[ItemT]):
    """A list without repeats, so that tables can refer to an item by its number."""

    def __init__(self, items: Iterable[ItemT] = ()) -> None:
        self._items: list[ItemT] = list(items)
        self.add: Callable[[ItemT], int] = _Numbers(self._items).__getitem__
        """The item's number, after adding it if it is new. A known one runs no Python code."""

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[ItemT]:
        return iter(self._items[:])

    def __getitem__(self, number: int) -> ItemT:
        return self._items[number]
