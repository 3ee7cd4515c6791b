"""Notes each backward pass of a training loop: its loss, and what it does to each `.grad`.

`zero_grad` has many spellings, so none is watched. A gradient that a pass finds missing or zero
was cleared, and that tells which passes an update is made of.
"""

from __future__ import annotations

import math
import sys
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor

from tracemodel.capture import blockers, loss, optimizers
from tracemodel.capture.forwards import Forwards
from tracemodel.capture.intercept import Undo
from tracemodel.capture.loss_graph import Graph
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.weights import Census, Live, Reader, Tracked, gradient_of, gradient_stamp
from tracemodel.log.eviction import Eviction
from tracemodel.log.loop import Pass, Update
from tracemodel.log.schema import NONE
from tracemodel.measure.meter import Meter
from tracemodel.measure.norms import elements_of
from tracemodel.measure.samples import sample_of

_MOST_PASSES = 4096
"""Between two updates. Past that, an update's loss is unknown."""
_FEW_PASSES = 64
_FIRST_LOOKS = 4
"""What costs time is done so often, and from then on at each power of two."""


class Passes:
    """Callers turn function modes and dispatch off."""

    def __init__(
        self,
        meter: Meter,
        reader: Reader,
        census: Census,
        forwards: Forwards,
        stacks: StackRecorder,
    ) -> None:
        self.count = 0
        self._meter = meter
        self._reader = reader
        self._census = census
        self._forwards = forwards
        self._stacks = stacks
        self._latest: deque[Pass] = deque(maxlen=_MOST_PASSES)
        self._made_at: Counter[int] = Counter()
        """By stack."""
        self._next_for: dict[object, int] = {}
        """By the optimizer's name: the number of the first pass after its last update."""
        self._measures_next = self._seeks_blockers = False
        self._searches = 0
        self._unsure = 0
        """How many looks at whether gradients were cleared have yet to arrive."""
        self._witness: tuple[Tracked, int, Tensor] | None = None
        """The `id` and a sample of one gradient as the last pass left it."""

    def renumber(self, eviction: Eviction) -> None:
        """Under a window, only the passes stay that an update may still use, and a few more."""
        first = min(self._next_for.values(), default=self.count)
        latest = self.since(min(first, self.count - _FEW_PASSES))
        eviction.set(self, _latest=deque(latest, maxlen=_MOST_PASSES))

    def since(self, first: int) -> list[Pass]:
        return list(takewhile(lambda each: each.number >= first, reversed(self._latest)))[::-1]

    def begin(self, roots: Sequence[Any], hooks: Undo, guarded: Callable[..., object]) -> Pass:
        """It may add to `hooks`, which last as long as the pass, and do their work in `guarded`.

        It waits for an accelerator, since the pass frees the graph that explains a bad loss.
        """
        numbers, scale = loss.numbers_among(roots), optimizers.scale_of(roots, self._meter)
        losses = self._meter.fetch(numbers)
        graph = Graph(roots, self._forwards.key)
        stack = self._stacks.record(sys._getframe(), (0, NONE))
        begun = Pass(self.count, stack, self._forwards.last_call)
        begun.forwards = self._forwards.use(graph.marks)
        self.count += 1
        self._latest.append(begun)
        begun.began_afresh = True
        self._add_leaves(begun, graph)
        sharded = self._census.sharded_weights()
        self._note_clearing(begun, {w: sharded[w] for w in sharded if w not in begun.reached})
        self._meter.drain()
        begun.scale = math.nan if scale is None else scale()[0]
        # A scale that has fallen to 0 leaves nothing of the loss.
        if len(numbers) == len(roots) and begun.scale != 0:
            begun.loss, begun.has_loss = sum(losses()) / (1 if scale is None else begun.scale), True
        if _is_due(self._made_at[stack]):
            begun.facts = loss.facts_of(graph)
        self._made_at[stack] += 1
        if self._seeks_blockers:
            self._seeks_blockers, self._searches = False, self._searches + 1
            begun.blockers = blockers.seek_blockers(graph, self._census, hooks, guarded)
        return begun

    def extend(self, outer: Pass, roots: Sequence[Any]) -> None:
        """A reentrant checkpoint runs the engine again, for its part of the same pass."""
        self._add_leaves(outer, Graph(roots, self._forwards.key))

    def end(self, ended: Pass, iteration: int) -> None:
        self._witness = None
        if not (self._measures_next or (not math.isnan(ended.scale) and _is_due(iteration))):
            return
        census = self._census.take()
        live = {weight: tensor for weight, tensor in census.items() if weight in ended.reached}
        ended.grad_norms = self._reader.gradient_norms(live)()
        for weight, tensor in live.items():
            if ended.grad_norms[weight] > 0 and (gradient := elements_of(tensor.grad)) is not None:
                self._witness = weight, id(tensor.grad), sample_of(gradient).to("cpu", copy=True)
                break

    def scaled_norms(self, live: Live) -> tuple[float, float] | None:
        """The norm of these gradients as the last pass left them and now, if it was measured."""
        left = self._latest[-1].grad_norms if self._latest else None
        if left is None:
            return None
        now = self._reader.gradient_norms({w: live[w] for w in live if w in left})()
        return math.hypot(*(left[weight] for weight in now)), math.hypot(*now.values())

    def account_for(self, update: Update, live: Live) -> None:
        """Fills in which passes the update's gradients came from, once those were read."""
        if self._unsure:
            self._meter.drain()
        given = [weight for weight, tensor in live.items() if gradient_of(tensor) is not None]
        update.carried = [weight for weight in given if weight.carried == id(live[weight].grad)]
        first = self._next_for.get(_key_of(update), 0)
        recent = self.since(first)
        reaching = [each for each in recent if not each.reached.keys().isdisjoint(live)]
        update.used = [
            each
            for each in reaching
            if any(w in each.reached and w.filled_since <= each.number for w in given)
        ]
        update.cleared = [each for each in reaching if not (each in update.used or each.is_applied)]
        if given and not reaching and update.optimizer is not None and update.optimizer.is_sharded:
            models = {weight.layer.model for weight in given if weight.layer is not None}
            update.used = [each for each in recent if any(f.model in models for f in each.forwards)]
        for used in update.used:
            used.is_applied |= update.optimizer is not None
        if update.used and (
            update.used[0] is not self._latest[0] or update.used[0].number == first
        ):
            update.loss = sum(used.loss for used in update.used)
            update.has_loss = all(used.has_loss for used in update.used)
        lines = {used.stack for used in update.used}
        is_thinned = any(cleared.stack in lines for cleared in update.cleared)
        update.is_as_computed = is_thinned and self._is_as_computed(live)
        self._meter.later(partial(self._add_up, update, list(live), given, is_thinned))

    def _add_up(
        self, update: Update, held: list[Tracked], given: list[Tracked], is_thinned: bool
    ) -> None:
        norms = [update.readings[weight].grad_norm for weight in given]
        update.grad_norm = math.hypot(*norms) if norms else math.nan
        update.has_grad = bool(given) and all(update.readings[w].has_grad for w in given)
        self._measures_next = is_thinned or update.grad_norm == 0
        for weight in held if not update.skipped and update.loss != 0 else ():
            is_zero = update.readings[weight].grad_norm == 0
            weight.zero_updates = weight.zero_updates + 1 if is_zero else 0
            # A layer that dies and revives all the time must wait ever longer.
            self._seeks_blockers |= weight.zero_updates == 2 + self._searches // _FIRST_LOOKS

    def note_applied(self, update: Update, live: Live) -> None:
        """Remembers these gradients, so that the next pass can tell if it adds to the very same."""
        stamps = _stamps_of_gradients(live)

        def fill_in() -> None:
            for weight, stamp in stamps.items():
                is_applied = update.readings[weight].grad_norm > 0 and not update.skipped
                weight.applied = stamp if is_applied else None

        self._meter.later(fill_in)

    def close_account(self, update: Update) -> None:
        self._next_for[_key_of(update)] = self.count

    def clear(self) -> None:
        self._witness = None

    def _add_leaves(self, begun: Pass, graph: Graph) -> None:
        live, strays = {}, {}
        for tensor, user in graph.leaves:
            if (weight := self._census.weight_of(tensor)) in begun.reached:
                continue
            live[weight], begun.reached[weight] = tensor, None
            weight.passes += 1
            if weight.passes == 1 and weight.is_parameter:
                begun.fresh[weight] = graph.call_of(user)
            if not weight.is_registered and weight.optimizer is None:
                if weight.passes == 2:
                    self._census.locate(weight, tensor)
                if weight.attribute:
                    strays[weight] = tensor
        # No census will find these, so this is the only look that they get.
        self._reader.read(strays)
        self._note_clearing(begun, live)
        if begun.number and (new := [weight for weight in live if weight in begun.fresh]):
            norms = self._reader.norms({weight: live[weight] for weight in new})

            def fill_in() -> None:
                for weight, norm in zip(new, norms(), strict=True):
                    weight.first_norm = norm

            self._meter.later(fill_in)

    def _note_clearing(self, begun: Pass, live: Live) -> None:
        stamps = _stamps_of_gradients(live)
        filled = self._reader.gradient_norms({w: live[w] for w in live if stamps[w] is not None})
        self._unsure += 1

        def fill_in() -> None:
            self._unsure -= 1
            norms = filled()
            for weight, stamp in stamps.items():
                if stamp is None or norms[weight] == 0:
                    weight.filled_since, weight.carried = begun.number, None
                else:
                    begun.began_afresh = False
                    if weight.applied == stamp:
                        weight.carried = stamp[0]
                weight.applied = None

        self._meter.later(fill_in)

    def _is_as_computed(self, live: Live) -> bool:
        """Clipping only scales the gradients. Code that combines several passes does more."""
        if self._witness is None or self._witness[0] not in live:
            return False
        weight, identity, left = self._witness
        gradient = gradient_of(live[weight])
        now = elements_of(gradient) if id(gradient) == identity else None
        if now is None or (now := sample_of(now)).shape != left.shape:
            return False
        now, left = (part.reshape(-1).cpu().double() for part in (now, left))
        return bool(now.dot(left) > 0.999 * now.norm() * left.norm())


def _stamps_of_gradients(live: Live) -> dict[Tracked, tuple[int, int | None] | None]:
    gradients = zip(live, map(gradient_of, live.values()), strict=True)
    return {weight: None if given is None else gradient_stamp(given) for weight, given in gradients}


def _key_of(update: Update) -> object:
    return update.optimizer and update.optimizer.name


def _is_due(count: int) -> bool:
    return count < _FIRST_LOOKS or count & (count - 1) == 0
