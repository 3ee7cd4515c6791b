"""How long a widget keeps its trace alive.

ipywidgets never forgets a widget, so one that always held its trace would keep every run of a
cell in memory. A widget holds on only until each cell that asked for it was run again or deleted.
From then on it works while something else keeps the trace, and is closed once nothing does.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from IPython.core.getipython import get_ipython


class Holder(Protocol):
    def _let_go(self) -> None:
        """Keep only a weak reference to the trace."""

    def _is_orphaned(self) -> bool:
        """Whether the trace is gone."""

    def close(self) -> None: ...


class _Cells:
    """The widgets of one shell, by the cell's id, or by its source where it has no id."""

    def __init__(self, shell: Any) -> None:
        self.running: set[Holder] = set()
        self._shell = weakref.ref(shell)
        self._finished: dict[str, set[Holder]] = {}
        self._released: set[Holder] = set()
        shell.events.register("pre_run_cell", self._before_cell)
        shell.events.register("post_run_cell", self._after_cell)

    def _before_cell(self, info: Any) -> None:
        for cell in (info.cell_id or info.raw_cell, *self._metadata().get("deletedCells", ())):
            for widget in self._finished.pop(cell, ()):
                self._release(widget)

    def _after_cell(self, result: Any) -> None:
        if self.running and result is not None and result.info is not None:
            # A cell that a magic runs has no id of its own, but the request around it has one.
            cell = result.info.cell_id or self._metadata().get("cellId") or result.info.raw_cell
            self._finished.setdefault(cell, set()).update(self.running)
            self.running.clear()
        for widget in [widget for widget in self._released if widget._is_orphaned()]:
            self._released.remove(widget)
            widget.close()

    def _release(self, widget: Holder) -> None:
        if not any(widget in held for held in (self.running, *self._finished.values())):
            widget._let_go()
            self._released.add(widget)

    def _metadata(self) -> dict[str, Any]:
        request = getattr(self._shell(), "parent_header", None) or {}
        return request.get("metadata") or {}


_cells_of: weakref.WeakKeyDictionary[Any, _Cells] = weakref.WeakKeyDictionary()


def tie_to_running_cell(widget: Holder) -> None:
    """Make `widget` let go when this cell runs again. Outside IPython there are no cells."""
    shell = get_ipython()
    if shell is None:
        return
    if shell not in _cells_of:
        _cells_of[shell] = _Cells(shell)
    _cells_of[shell].running.add(widget)
