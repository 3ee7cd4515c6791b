"""A cache for what is worked out about the user's classes and functions."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import TypeVar

KeyT = TypeVar("KeyT")
ResultT = TypeVar("ResultT")


def weakly_cached(function: Callable[[KeyT], ResultT]) -> Callable[[KeyT], ResultT]:
    """Keeps no argument alive: a parametrized module's class, for one, holds that module."""
    results: weakref.WeakKeyDictionary[KeyT, ResultT] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(key: KeyT) -> ResultT:
        try:
            return results[key]
        except KeyError:
            pass
        return results.setdefault(key, function(key))

    return cached
