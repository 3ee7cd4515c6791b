"""A progress bar for work that turns out to be long."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

ItemT = TypeVar("ItemT")

QUIET_SECONDS = 1.5


def progress(iterable: Iterable[ItemT], total: int, description: str) -> Iterator[ItemT]:
    """The items, with a bar that appears after `QUIET_SECONDS` and goes away at the end."""
    # tqdm's own `delay` would still start a thread, and in a notebook make widgets, every time.
    items, deadline = iter(iterable), time.monotonic() + QUIET_SECONDS
    for done, item in enumerate(items, start=1):
        yield item
        if done < total and time.monotonic() >= deadline:
            yield from _with_bar(items, done, total, description)
            return


def _with_bar(items: Iterator[ItemT], done: int, total: int, description: str) -> Iterator[ItemT]:
    from tqdm.auto import tqdm  # type: ignore[import-untyped,unused-ignore]

    with tqdm(total=total, initial=done, desc=description, leave=False) as bar:
        for item in items:
            yield item
            bar.update()
