"""What a model held when a call began: training flags, buffers, attributes and weights' stamps.

What changed while the trace ran is state, and a replay gets it as it was. The rest is, like the
weights, the user's to edit, and a replay gets it as it is now.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, starmap
from typing import Any, NamedTuple

from torch import Tensor, nn

from tracemodel.capture.modules import joined
from tracemodel.replay.freezing import Frozen
from tracemodel.replay.stamping import Stamp
from tracemodel.replay.surveying import Attributes, Key, Layout, Tree


class Uncopied(NamedTuple):
    """What is too large to copy on the chance that it will change, or cannot be copied at all."""

    stamp: Stamp | None = None


@dataclass(eq=False)
class Weight:
    """A parameter within an attribute, compared by identity."""

    parameter: Tensor

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and other.parameter is self.parameter


class Stamps(NamedTuple):
    """Of a model's parameters."""

    layout: Layout
    is_present: list[bool]
    """An absent parameter, such as a bias that is `None`, has no stamp."""
    stamps: list[Stamp]
    kinds: frozenset[type]


@dataclass(eq=False)
class State:
    """The fields are as a trace notes them, and the properties are as a replay reads them."""

    tree: Tree
    flags: list[bool]
    attributes: Attributes
    objects: dict[Key, Any]
    """The copy of each buffer, and of each attribute that is no scalar."""
    stamps: Stamps

    @property
    def members(self) -> dict[str, weakref.ref[nn.Module]]:
        return self.tree.members

    @cached_property
    def training(self) -> dict[str, bool]:
        return self.tree.by_path(self.flags)

    @cached_property
    def held(self) -> dict[Key, Any]:
        return self.attributes.scalars_by_key() | self.objects

    @cached_property
    def weights(self) -> dict[str, Stamp]:
        layout, is_present, stamps, _ = self.stamps
        keys = compress(self.tree.keys(layout), is_present)
        return dict(zip(starmap(joined, keys), stamps, strict=True))

    @property
    def has_lazy_weights(self) -> bool:
        return nn.UninitializedParameter in self.stamps.kinds

    def entries_not_in(self, other: State) -> int:
        """How many entries take memory of their own."""
        return (
            len(self.flags) * ((self.tree is not other.tree) + (self.flags is not other.flags))
            + len(self.attributes.scalars) * (self.attributes is not other.attributes)
            + len(self.objects) * (self.objects is not other.objects)
            + len(self.stamps.stamps) * (self.stamps is not other.stamps)
        )


def stand_ins(held: object) -> tuple[object, ...]:
    """What stands for the tensors in one value of `State.held`, among other things."""
    return held.parts if isinstance(held, Frozen) else (held,)
