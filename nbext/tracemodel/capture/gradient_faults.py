"""Finds where the NaN or Inf of a backward pass was born, and whether a loss scale is to blame.

Callers turn function modes and dispatch off.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracemodel import torch_private
from tracemodel.capture.loss_graph import operator_of
from tracemodel.capture.tape import Tape
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, SOME, BackwardFault, Signature, Summary
from tracemodel.measure import tensors
from tracemodel.measure.meter import Meter
from tracemodel.measure.tensors import Look, Probe
from tracemodel.measure.transit import Fetched

Gradients = Sequence[Tensor | None]

DROPPING = {
    "Where": "where",
    "MaskedFill": "masked_fill",
    "MaskedSelect": "masked_select",
    "Index": "indexing",
    "Nansum": "nansum",
    "NanToNum": "nan_to_num",
}
"""The operators that leave some elements out of their result, and give them a gradient of 0."""
_ELEMENTWISE = {
    *("Add", "Sub", "Rsub", "Mul", "Div", "Neg", "Pow", "Abs", "Sqrt", "Reciprocal"),
    *("Exp", "Expm1", "Log", "Log1P", "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"),
}
_BUILT_IN = re.compile(r"(?!\w*(Rnn|Lstm|Gru))\w+Backward\d+")
"""The nodes that only compute. Those of recurrent layers write to what they saved."""
_MODERATE_SCALE = 2.0**64
"""Up to this, a gradient in a wider type than float16 does not overflow by the scale."""


class _Suspect(NamedTuple):
    """A node that made, or on an accelerator may have made, a non-finite gradient."""

    node: Any
    thread: int
    """The one that made the node."""
    made: Probe
    received: Probe
    value: int
    may_overflow: bool
    """Whether a lower loss scale might have kept its result finite."""


class FaultSearch:
    """That of one backward pass. It holds nodes, and so must not outlast the pass."""

    def __init__(
        self, log: Log, meter: Meter, scale: Fetched | None, is_carried: bool, waits: bool
    ) -> None:
        """`is_carried` says that the scale was applied in an earlier pass, which may have
        overflowed. With `waits`, it waits for an accelerator at each node, to learn more.
        """
        self.suspects: list[_Suspect] = []
        self.users: dict[Any, Any] = {}
        """For each node, one that uses its result."""
        self._log = log
        self._meter = meter
        self._scale = scale
        self._is_carried = is_carried
        self._waits = waits
        self._arrivals: list[Probe] = []
        self._at_weights: list[tuple[int, int]] = []
        """The slot of each weight that was reached, and that of its gradient."""
        self._seen_before = meter.non_finite_seen
        self._unscalable = _ScaleOfZero()

    def check(self, thread: int, made: Gradients, received: Gradients) -> None:
        """Call it from a hook of the running node, which has just `made` these."""
        probe = Probe(made, look := Look(self._meter.fetch))
        if self._waits:
            Probe.settle([probe])
        if not probe.may_be_bad:
            return
        node, incoming = torch_private.running_node(), Probe(received, look)
        value = NONE if probe.bad is None else self._meter.measure(probe.bad, None)
        may_overflow = self._scale is not None
        if self._scale is not None:
            is_certain = self._waits or probe.bad is not None
            if is_certain and _can_run_again(node, made, received):
                may_overflow = not self._unscalable.follow(node, made, received)
            elif self._scale()[0] <= _MODERATE_SCALE and _BUILT_IN.fullmatch(node.name()):
                gradients = (part for part in (*made, *received) if part is not None)
                may_overflow = any(part.dtype is torch.float16 for part in gradients)
        probe.bad = incoming.bad = None
        self.suspects.append(_Suspect(node, thread, probe, incoming, value, may_overflow))

    def note_arrival(self, gradient: Tensor) -> None:
        """It is that of a weight, or of a module's output."""
        if self.suspects:
            self._arrivals.append(Probe([gradient], Look(self._meter.fetch)))
            self._arrivals[-1].bad = None

    def note_weight(self, slot: int, gradient: int) -> None:
        self._at_weights.append((slot, gradient))

    def faults(self, tapes: Collection[Tape]) -> list[BackwardFault]:
        """Call it once the meter is drained."""
        probes = [probe for suspect in self.suspects for probe in (suspect.made, suspect.received)]
        Probe.settle(probes + self._arrivals)
        bad = [suspect for suspect in self.suspects if suspect.made.may_be_bad]
        # A NaN that `where` or a mask drops within a module's own code harms nothing.
        if not (bad and any(arrival.may_be_bad for arrival in self._arrivals)):
            return self._fault_at_weight()
        if unscalable := [suspect for suspect in bad if suspect.node in self._unscalable.causes]:
            return [self._fault(suspect, tapes, False, False) for suspect in unscalable]
        # The first counts even if it received one: that was passed in, or is a sum that
        # overflowed. A checkpoint's node only hands on what its inner pass made.
        origins = bad[:1] + [
            suspect
            for suspect in bad[1:]
            if not (suspect.received.may_be_bad or "Checkpoint" in suspect.node.name())
        ]
        is_overflow = any(map(self._is_overflow, origins))
        # Beside an overflow, nothing shows that any other of them got as far as a weight.
        return [
            self._fault(origin, tapes, is_overflow, origin.received.may_be_bad)
            for origin in (origins[:1] if is_overflow else origins)
        ]

    def _is_overflow(self, origin: _Suspect) -> bool:
        if origin.received.may_be_bad:
            return self._is_carried or self._may_be_overflowed_sum(origin.received.has_nan)
        return origin.may_overflow

    def _may_be_overflowed_sum(self, has_nan: bool) -> bool:
        """A sum of finite gradients can be infinite, but never NaN."""
        return self._scale is not None and not has_nan

    def _fault_at_weight(self) -> list[BackwardFault]:
        """No node made it, which leaves the weight's own hooks and the sum over its uses."""
        log, has_news = self._log, self._meter.non_finite_seen != self._seen_before
        for slot, gradient in self._at_weights if has_news else ():
            row, value = log.slots[slot], log.slots[gradient].value
            counts = log.values[value]
            if counts.nan > 0 or counts.inf > 0:
                is_overflow = self._may_be_overflowed_sum(counts.nan > 0)
                facts = row.call, False, "AccumulateGrad", value, len(log.slots), is_overflow
                return [BackwardFault(*facts, weight=log.names[row.name])]
        return []

    def _fault(
        self, origin: _Suspect, tapes: Collection[Tape], is_overflow: bool, received: bool
    ) -> BackwardFault:
        log, value, number = self._log, origin.value, torch_private.node_number(origin.node)
        if value == NONE:
            counts = Summary(nan=SOME) if origin.made.has_nan else Summary(inf=SOME)
            signature = log.signatures.add(Signature(None, "", "", None))
            value = log.values.append(signature, 0, NONE, *counts)
        own = [tape for tape in tapes if tape.thread == origin.thread]
        call = max((tape.maker_of(number) for tape in own), default=NONE)
        outside = call == NONE
        if outside:
            earlier = [tape for tape in own if tape.marks[0][0] <= number] or tapes
            call = max(
                min({maker for _, maker in tape.marks} - {NONE}, default=NONE) for tape in earlier
            )
        # An infinite derivative gives Inf where the result was used, and NaN only times 0.
        is_times_zero = log.values[value].nan > 0 and log.values[value].inf <= 0 and not received
        facts = call, outside, origin.node.name(), value, len(log.slots), is_overflow, received
        return BackwardFault(*facts, self._dropped_by(origin.node) if is_times_zero else "")

    def _dropped_by(self, node: Any) -> str:
        """The operator that picks among the elements of the node's result, if one does."""
        user = self.users.get(node)
        while operator_of(user) in _ELEMENTWISE:
            user = self.users.get(user)
        return DROPPING.get(operator_of(user), "")


class _ScaleOfZero:
    """Works out what a scaled pass would give if the scale were 0.

    Gradients are proportional to the scale, so every overflow would vanish. What stays is NaN from
    an infinite derivative, which no scale cures. Only nodes with a non-finite result can hold it.
    """

    def __init__(self) -> None:
        self.causes: set[Any] = set()
        """The nodes whose NaN would reach a leaf."""
        self._waiting: dict[tuple[Any, int], tuple[Tensor, Any]] = {}
        """By node and result: zeros with some NaN, and the node that made the NaN."""

    def follow(self, node: Any, made: Gradients, received: Gradients) -> bool:
        """Runs the node again, and returns whether it makes or passes on a NaN."""
        given: list[Tensor | None] = []
        cause, has_nan = node, False
        for result, gradient in enumerate(received):
            if (node, result) in self._waiting:
                zeros, cause = self._waiting.pop((node, result))
                given.append(zeros)
            else:
                given.append(None if gradient is None else torch.zeros_like(gradient))
        results = node(*given)
        results = results if isinstance(results, tuple) else (results,)
        for edge, real, zeros in zip(node.next_functions, made, results, strict=True):
            if edge[0] is None or real is None or zeros is None or zeros.isfinite().all():
                continue
            has_nan = True
            # The engine does the same for an operand that was broadcast or promoted.
            zeros = zeros.sum_to_size(real.shape).to(real)
            if torch_private.is_leaf_node(edge[0]):
                self.causes.add(cause)
            else:
                earlier, first = self._waiting.get(edge, (0, cause))
                self._waiting[edge] = zeros + earlier, first
        return has_nan


def _can_run_again(node: Any, made: Gradients, received: Gradients) -> bool:
    """Without running any code of the user's, a checkpoint, or a collective."""
    if torch_private.is_custom_node(node) or not _BUILT_IN.fullmatch(node.name()):
        return False
    is_plain = all(part is None or tensors.is_ordinary(part) for part in (*made, *received))
    return is_plain and not torch_private.has_packed_tensors(node)
