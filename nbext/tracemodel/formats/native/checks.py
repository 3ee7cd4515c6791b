"""Checks that turn parsed JSON into values of a known type, or say where it is wrong."""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from typing import Any, TypeAlias

from tracemodel.formats.damage import Damage

Check: TypeAlias = Callable[[Any], Any]

LARGEST_INTEGER = 2**63 - 1


def within_limit(size: int, limit: int, unit: str = "bytes") -> None:
    if size > limit:
        raise Damage(f"it has {size:,} {unit}, past the limit of {limit:,}")


def expected(what: str, found: object) -> Damage:
    return Damage(f"should be {what}, not {reprlib.repr(found)}")


def text(found: Any) -> str:
    if not isinstance(found, str):
        raise expected("a string", found)
    return found


def boolean(found: Any) -> bool:
    if not isinstance(found, bool):
        raise expected("true or false", found)
    return found


def integer(lowest: int = 0, highest: int = LARGEST_INTEGER) -> Check:
    def check(found: Any) -> int:
        if type(found) is not int or not lowest <= found <= highest:
            raise expected(f"an integer from {lowest} to {highest}", found)
        return found

    return check


def seconds(found: Any) -> float:
    if type(found) not in (int, float) or not 0 <= found <= LARGEST_INTEGER:
        raise expected("a time in seconds", found)
    return float(found)


def one_of(*choices: str) -> Check:
    def check(found: Any) -> Any:
        if found not in choices:
            raise expected(" or ".join(map(repr, choices)), found)
        return found

    return check


def nullable(inner: Check) -> Check:
    return lambda found: None if found is None else inner(found)


def optional(document: Any, **fields: Check) -> dict[str, Any]:
    """Those of the fields that are there, and not null."""
    present = (name for name in fields if _object(document).get(name) is not None)
    return {name: _at(name, fields[name], document[name]) for name in present}


def array(item: Check) -> Check:
    """Gives a tuple."""

    def check(found: Any) -> tuple[Any, ...]:
        if not isinstance(found, list):
            raise expected("an array", found)
        return tuple([_at(position, item, one) for position, one in enumerate(found)])

    return check


def pair(first: Check, second: Check) -> Check:
    def check(found: Any) -> tuple[Any, Any]:
        if not isinstance(found, list) or len(found) != 2:
            raise expected("an array of two items", found)
        return _at(0, first, found[0]), _at(1, second, found[1])

    return check


def mapping(item: Check) -> Check:
    return lambda found: {key: _at(key, item, one) for key, one in _object(found).items()}


def record(build: Callable[..., Any], /, **fields: Check) -> Check:
    """Calls `build` with these fields. Others are ignored, so that later releases can add some."""

    def check(found: Any) -> Any:
        if missing := fields.keys() - _object(found).keys():
            raise Damage(f"lacks the field {min(missing)!r}")
        return build(**{name: _at(name, inner, found[name]) for name, inner in fields.items()})

    return check


def _object(found: Any) -> dict[str, Any]:
    if not isinstance(found, dict):
        raise expected("an object", found)
    return found


def _at(key: int | str, check: Check, found: Any) -> Any:
    try:
        return check(found)
    except Damage as error:
        error.place = (f"[{key}]" if isinstance(key, int) else f".{key}") + error.place
        raise
