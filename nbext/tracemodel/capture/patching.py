"""Replaces attributes so that they can always be put back."""

from __future__ import annotations

from collections.abc import Callable


class Patches:
    """Each undo is noted before its change is made, and is safe to run twice.

    So after an interrupt at any point, `undo` leaves nothing behind.
    """

    def __init__(self) -> None:
        self._undos: list[Callable[[], object]] = []

    def replace(self, owner: object, name: str, replacement: object) -> None:
        original = vars(owner)[name]

        def restore() -> None:
            # Whoever replaced it after us owns it now; ours passes calls on once tracing ends.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)

        self.on_undo(restore)
        setattr(owner, name, replacement)

    def on_undo(self, undo: Callable[[], object]) -> None:
        self._undos.append(undo)

    def undo(self) -> None:
        while self._undos:
            self._undos[-1]()
            self._undos.pop()
