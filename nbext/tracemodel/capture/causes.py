"""Looks for an exception's cause at once, while its tensors, graph and frames are alive.

A run that raises nothing pays only for a note of each backward pass and each optimizer's step.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import TracebackType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from tracemodel import torch_private
from tracemodel.capture import memory, ranges
from tracemodel.capture.cuts import CutSearch
from tracemodel.capture.graphs import Graph, Pass, Update, WriteSearch, explain_freed
from tracemodel.capture.scene import Scene
from tracemodel.capture.stacks import StackRecorder
from tracemodel.capture.tape import graph_of, root_nodes
from tracemodel.log.causes import Cause, Evidence, OutOfRange
from tracemodel.log.eviction import Eviction
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, Gap, Role
from tracemodel.measure.meter import Meter
from tracemodel.torch_private import next_node_number, node_number

if TYPE_CHECKING:
    from tracemodel.capture.autograd import GradientRecorder

_MOST_PASSES = 8
_MOST_SEARCHES = 3
"""At one line. A loop may catch the same exception thousands of times."""


class CauseSearch:
    def __init__(
        self,
        log: Log,
        stacks: StackRecorder,
        meter: Meter,
        modules: Callable[[], dict[int, nn.Module]],
        sources_of: Callable[[Tensor], list[int]],
    ) -> None:
        """The last two are as in `Scene`."""
        self.gradients: GradientRecorder | None = None
        self.live_outputs: Callable[[], list[tuple[object, int]]] = list
        """The storages that recorded calls returned, each with its call."""
        self.is_step_skipped = False
        """Whether the options left out the latest step."""
        self._log, self._stacks, self._meter = log, stacks, meter
        self._modules, self._sources_of = modules, sources_of
        self._passes = deque([Pass(next_node_number(), NONE, ())], _MOST_PASSES)
        """The first stands for any before the trace."""
        self._calls_before = 0, 0
        """How many calls had begun at each of the last two backward passes that followed any."""
        self._updates: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._searches: Counter[object] = Counter()
        log.hold(self)

    def renumber(self, eviction: Eviction) -> None:
        eviction.set(self, _calls_before=tuple(map(eviction.calls.count, self._calls_before)))

    def note_backward(self, roots: Sequence[Any], retains_graph: bool) -> None:
        numbers = tuple(map(node_number, root_nodes(roots)))
        self._passes.append(Pass(next_node_number(), self._here(), numbers, not retains_graph))
        if len(self._log.calls) > self._calls_before[1]:
            self._calls_before = self._calls_before[1], len(self._log.calls)

    def note_update(self, optimizer: Any) -> None:
        self._updates[optimizer] = next_node_number(), self._here()

    def of_backward(self, error: Exception, roots: Sequence[Any], function: str) -> Cause | None:
        """Autograd's engine has just raised."""
        if memory.is_out_of_memory(error, str(error)):
            cause = self.of_memory([], str(error), self._here(), roots)
            return cause and cause._replace(function=function)
        if not self._may_search(self._here()):
            return None
        self._meter.drain()
        with torch_private.no_function_modes():
            found = self._search_backward(str(error), roots)
        if found is None:
            return None
        evidence, *suspects = found
        return self._cause(evidence, suspects, function)

    def of_traceback(self, entries: list[TracebackType], message: str, stack: int) -> Cause | None:
        if not (entries and ranges.ABOUT_RANGE.search(message)):
            return None
        excess = None
        # The tensors may be unreadable, as under `vmap`. The crash is then told without a cause.
        with torch_private.no_dispatch(), suppress(RuntimeError, TypeError, IndexError):
            excess = ranges.excess_in(entries, message) if self._may_search(stack) else None
        if excess is None:
            return None
        evidence = OutOfRange(excess.kind, excess.name, excess.worst, excess.limit)
        if excess.table is not None:
            name, table = excess.table
            source = self._giver_of(table, None if excess.kind == "probability" else excess.limit)
            value = self._meter.describe(table, "It was an operand of a failing line.")
            evidence = evidence._replace(table=(name, value), source=source)
        return self._cause(evidence, [evidence.source], excess.function)

    def of_memory(
        self, entries: list[TracebackType], message: str, stack: int, roots: Sequence[Any] = ()
    ) -> Cause | None:
        """An allocation has failed. `roots` are given if it did so in a backward pass."""
        if not self._is_due(stack):
            return None
        log, gradients = self._log, self.gradients
        known = [(log.sites[site].model, module) for site, module in self._modules().items()]
        known += [(type(optimizer).__name__, optimizer) for optimizer in self._updates]
        count = memory.MemoryCount(log, message, gradients.notes_on if gradients else lambda _: [])
        with torch_private.no_function_modes():
            evidence = count.explain(entries, roots, known, self.live_outputs())
        function = memory.failing_function(entries)
        if not self._has_last_calls():
            return Cause(evidence, NONE, len(log.slots), function, NONE)
        return self._cause(evidence, [], function)

    def _search_backward(
        self, message: str, roots: Sequence[Any]
    ) -> tuple[Evidence, int, int] | None:
        """With the calls to blame, the likelier first."""
        scene = Scene(self._log, self._stacks, self._modules(), self._sources_of, sys._getframe())
        if "does not require grad and does not have a grad_fn" in message:
            loss = next(root for root in roots if not getattr(root, "requires_grad", True))
            first = max(count for count in self._calls_before if count < len(self._log.calls))
            lost = CutSearch(scene, loss).explain(first)
            return lost and (lost, lost.place.call, lost.place.after)
        is_freed = "backward through the graph a second time" in message
        if self.gradients is None or not (is_freed or "by an inplace operation" in message):
            return None
        graph, last = Graph(scene, roots, self.gradients.notes_on), self.gradients.last_node()
        failed = (
            graph.failed_node(message, last) if last is not None and graph.is_readable else None
        )
        if failed is None:
            return None
        node, saved = failed
        if is_freed:
            freed = explain_freed(graph, node, self._passes)
            return freed, freed.carried.user if freed.carried else NONE, freed.maker
        updates = [Update(optimizer, *rest) for optimizer, rest in self._updates.items()]
        overwritten = WriteSearch(graph, node, saved).explain(updates, self._passes)
        return overwritten, overwritten.write.call, overwritten.saver

    def _cause(self, evidence: Evidence, suspects: list[int], function: str) -> Cause:
        log = self._log
        call = next((call for call in suspects if call != NONE), log.root_of(len(log.calls) - 1))
        return Cause(evidence, call, len(log.slots), function, len(log.calls) - 1)

    def _giver_of(self, table: Tensor, length: int | None) -> int:
        """The call that returned the tensor, or that gave it an axis of this length."""
        log = self._log
        call = next(iter(self._sources_of(table)), NONE)
        if call == NONE and length is not None and self.gradients is not None:
            # It was cast, sliced or normalized on its way, by operators with one operand.
            for node, _ in graph_of([table]):
                if slots := [n.slot for n in self.gradients.notes_on(node) if n.slot != NONE]:
                    call = log.slots[min(slots)].call
                if slots or sum(edge is not None for edge, _ in node.next_functions) != 1:
                    break
        while call != NONE and length is not None:
            shapes = (log.signature_of(v).shape for v in log.values_of(call, Role.OUTPUT).values())
            if not any(length in (*shape[-1:], *shape[1:2]) for shape in shapes if shape):
                return NONE
            # A softmax or a view only passes the classes on.
            inputs = [log.slots[slot] for slot in log.slots_of(call, Role.INPUT)]
            if len(inputs) != 1 or inputs[0].source == NONE or log.slots_of(call, Role.PARAMETER):
                break
            if length not in (log.signature_of(inputs[0].value).shape or ()):
                break
            call = inputs[0].source
        return call

    def _may_search(self, stack: int) -> bool:
        return self._has_last_calls() and self._is_due(stack)

    def _has_last_calls(self) -> bool:
        """Whether the last calls in the log are those that led to the crash."""
        is_cut = self.is_step_skipped or Gap.MAX_CALLS in self._log.gaps
        return not is_cut and len(self._log.calls) > 0

    def _is_due(self, stack: int) -> bool:
        self._searches[stack] += 1
        return self._searches[stack] <= _MOST_SEARCHES

    def _here(self) -> int:
        return self._stacks.record(sys._getframe(), (0, NONE))
