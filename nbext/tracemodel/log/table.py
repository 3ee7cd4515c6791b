"""The containers that a log is made of: packed tables, and lists without repeats."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from itertools import starmap
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

RowT = TypeVar("RowT", bound=NamedTuple)
ItemT = TypeVar("ItemT", bound=Hashable)


class Table(Generic[RowT]):
    """Numeric columns that grow a row at a time.

    Rows are packed into one buffer, so a row is added whole or not at all: an interrupt cannot
    leave the columns at different lengths. Writers take turns; readers may come at any time.

    The recorder has no time to pack. It appends to `new_rows` and `new_cells`, and whoever reads
    next packs them all at once. The number of a new row is `packed + len(new_rows)`.
    """

    def __init__(self, row_type: type[RowT], codes: str) -> None:
        """`codes` holds one `struct` format character for each field of `row_type`."""
        self.packed = 0
        self.new_rows: list[tuple[float, ...]] = []
        self.new_cells: list[tuple[int, str, float]] = []
        """The arguments of calls of `set` that have yet to be made."""
        self.dropped = 0
        """How many rows a window has taken out."""
        self._ids = np.zeros(0, np.int64)
        """Those of the rows that were there when it last did so."""
        self._edits = 0
        self._row_type = row_type
        self._defaults = tuple(row_type._field_defaults.values())
        self._struct = struct.Struct("<" + codes)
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
        return self.packed + len(self.new_rows)

    @property
    def version(self) -> int:
        """Grows with every new row and every edit of an old one."""
        return self.packed + len(self.new_rows) + self._edits + len(self.new_cells)

    def __getitem__(self, row: int) -> RowT:
        if self.new_rows or self.new_cells:
            self.pack()
        if not 0 <= row < self.packed:
            raise IndexError(row)
        return self._row_type._make(self._struct.unpack_from(self._data, row * self._size))

    def pack(self) -> None:
        if not (self.new_rows or self.new_cells):
            return
        with self._lock:
            cells, rows = self.new_cells[:], self.new_rows[:]
            data, count = b"".join(starmap(self._struct.pack, rows)), len(rows)
            # No call comes between these three, and so no interrupt and no other thread.
            self._data += data
            self.packed += count
            del self.new_rows[:count]
            for row, column, cell in cells:
                layout, offset = self._cells[column]
                layout.pack_into(self._data, row * self._size + offset, cell)
            self._edits += len(cells)
            del self.new_cells[: len(cells)]

    def append(self, *cells: float) -> int:
        """Add a row and return its number. The last cells may be left to their defaults."""
        missing = len(self._cells) - len(cells)
        data = self._struct.pack(*cells, *self._defaults[len(self._defaults) - missing :])
        with self._lock:
            if self.new_rows:
                self.pack()
            self._data += data
            self.packed += 1
        return self.packed - 1

    def replace(self, row: int, *cells: float) -> None:
        """Fill in a row that was added before its content was known."""
        self.pack()
        self._struct.pack_into(self._data, row * self._size, *cells)
        self._edits += 1

    def set(self, row: int, column: str, cell: float) -> None:
        if self.new_rows or self.new_cells:
            self.pack()
        layout, offset = self._cells[column]
        layout.pack_into(self._data, row * self._size + offset, cell)
        self._edits += 1

    def take(self, rows: NDArray[Any]) -> NDArray[Any]:
        """A copy of some rows, with a field for each column."""
        with self._lock:
            return self._rows().take(rows)

    def update(self, rows: NDArray[np.intp], columns: Mapping[str, NDArray[Any]]) -> None:
        """Fill in some columns of many rows."""
        with self._lock:
            view = self._rows()
            try:
                for name, cells in columns.items():
                    view[name][rows] = cells
            finally:
                del view
            self._edits += 1

    def column(self, name: str) -> NDArray[Any]:
        """A copy of one column."""
        with self._lock:
            return self._rows()[name].copy()

    def extend(self, columns: Mapping[str, NDArray[Any]]) -> None:
        """Add many rows, given every column that has no default."""
        count = len(columns[self._row_type._fields[0]])
        rows, given = np.empty(count, self.dtype), {**self._row_type._field_defaults, **columns}
        for name in self._row_type._fields:
            rows[name] = given[name]
        data = rows.tobytes()
        with self._lock:
            self.pack()
            self._data += data
            self.packed += count

    def rows(self, start: int = 0) -> NDArray[Any]:
        """A copy of the rows from `start` on."""
        with self._lock:
            return self._rows()[start:].copy()

    def replace_from(self, start: int, rows: NDArray[Any]) -> None:
        """Put these in the place of the rows from `start` on, to which nothing may refer."""
        data, count = rows.tobytes(), start + len(rows)
        with self._lock:
            self.pack()
            self._data[start * self._size :] = data
            self._edits += self.packed - count + 1
            self.packed = count

    def id_of(self, row: int) -> int:
        """How many rows were ever added before it. Unlike its number, that never changes."""
        return int(self._ids[row]) if row < len(self._ids) else row + self.dropped

    def count_before(self, identity: int) -> int:
        """How many of the rows have a smaller id."""
        if identity - self.dropped >= len(self._ids):
            return identity - self.dropped
        return int(self._ids.searchsorted(identity))

    def row_of(self, identity: int) -> int | None:
        """`None` if it was dropped."""
        row = self.count_before(identity)
        return row if self.id_of(row) == identity else None

    def holding(self, rows: NDArray[Any], stays: NDArray[np.bool_]) -> dict[str, object]:
        """Its attributes once `rows` have replaced those that stay, and the others are gone."""
        ids = np.concatenate([self._ids, np.arange(len(self._ids), len(stays)) + self.dropped])
        gone = len(stays) - len(rows)
        return {
            "_data": bytearray(rows.tobytes()),
            "_ids": ids[stays],
            "_edits": self._edits + gone + 1,
            "packed": len(rows),
            "dropped": self.dropped + gone,
        }

    def copy(self) -> Table[RowT]:
        twin = Table(self._row_type, self._struct.format[1:])
        twin.replace_from(0, self.rows())
        return twin

    def _rows(self) -> NDArray[Any]:
        """A view, which must be gone before the lock is released."""
        if self.new_rows or self.new_cells:
            self.pack()
        return np.frombuffer(self._data, self.dtype)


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
