"""Tells whether the copies of an earlier step can stand for equal ones of this step.

Equal values are not enough: a call that writes in place also depends on which of them are one
object or share memory, with each other or with its arguments.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

from tracemodel.replay.state import stand_ins
from tracemodel.replay.surveying import Key
from tracemodel.replay.tensors import KeptTensor, Memory, is_one_to_one


def is_arranged_alike(
    now: Mapping[Key, Any], then: Mapping[Key, Any], outside: Container[Memory]
) -> bool:
    """The two are equal. `outside` is the memory that the rest of this step's snapshot uses."""
    if all(one is then[key] for key, one in now.items()):
        return True
    pairs = {(id(one), id(then[key])): (one, then[key]) for key, one in now.items()}
    links = set(pairs)
    for new, old in pairs.values():
        for one, other in zip(stand_ins(new), stand_ins(old), strict=True):
            if type(one) is not KeptTensor or type(other) is not KeptTensor:
                continue
            if _details(one) != _details(other) or (one.layout and one.layout[0] in outside):
                return False
            links.add((id(one), id(other)))
            if one.layout and other.layout:
                links.add((id(one.layout[0]), id(other.layout[0])))
    return is_one_to_one(links)


def _details(kept: KeptTensor) -> object:
    return kept.layout and kept.layout[1:], kept.requires_grad, kept.attributes
