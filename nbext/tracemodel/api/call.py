"""`Call` and `TensorRecord`: views of one call of a log, and of one of its tensors."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np
from torch import Tensor

from tracemodel.log import forms
from tracemodel.log.errors import OptionError, ReplayError, TensorUnavailable, UnknownCallError
from tracemodel.log.schema import NONE, SOME, Frame, Role
from tracemodel.log.wording import call_name, failure_text, tensor_type, value_line

if TYPE_CHECKING:
    import pandas as pd

    from tracemodel.api.trace import Trace
    from tracemodel.replay.program import Program
    from tracemodel.replay.snapshot import Recording

_EVICTED = (
    "is no longer in the trace, which keeps only the iterations that window and iterations choose. "
    "Read it sooner, or trace again with more of them."
)


class TensorRecord:
    """What a tensor was at one moment of a trace.

    `mean`, `std`, `min`, `max` and `norm` cover the finite values. What was not measured is
    `None`; what is undefined, such as the `std` of one element, is NaN.
    """

    __slots__ = ("_log", "_row", "_signature", "_slot_id", "_trace", "_value_id")

    def __init__(self, trace: Trace, slot: int) -> None:
        self._trace = trace
        self._log = log = trace._log
        value = log.slots[slot].value
        self._slot_id = log.slots.id_of(slot) if log.slots.dropped else slot
        self._value_id = log.values.id_of(value) if log.values.dropped else value
        self._row = log.values[value]
        self._signature = log.signatures[self._row.signature]

    @property
    def _slot(self) -> int:
        """Its row, which a window changes."""
        slots = self._log.slots
        row = slots.row_of(self._slot_id) if slots.dropped else self._slot_id
        if row is None:
            raise TensorUnavailable(f"Its call {_EVICTED}")
        return row

    @property
    def shape(self) -> tuple[int | None, ...] | None:
        """A ragged axis of a nested tensor has the length `None`."""
        return self._signature.shape

    @property
    def dtype(self) -> str | None:
        """As torch names it, without the prefix: `"float32"`."""
        return self._signature.dtype or None

    @property
    def device(self) -> str | None:
        return self._signature.device or None

    @property
    def numel(self) -> int | None:
        return self._signature.numel

    @property
    def global_shape(self) -> tuple[int, ...] | None:
        """For a DTensor, the shape of the whole. Everything else describes the local shard."""
        sharding = self._signature.sharding
        return sharding and sharding.global_shape

    @property
    def mesh(self) -> list[Any] | None:
        """For a DTensor, the ranks of its device mesh, nested by axis."""
        sharding = self._signature.sharding
        return sharding and np.reshape(sharding.mesh_ranks, sharding.mesh_shape).tolist()

    @property
    def placements(self) -> tuple[str, ...] | None:
        """For a DTensor, one for each axis of the mesh: `Shard(0)`, `Replicate()`."""
        sharding = self._signature.sharding
        return sharding and sharding.placements

    @property
    def mean(self) -> float | None:
        return self._statistic(self._row.mean)

    @property
    def std(self) -> float | None:
        """With Bessel's correction, as `torch.std`."""
        return self._statistic(self._row.std)

    @property
    def min(self) -> float | None:
        return self._statistic(self._row.min)

    @property
    def max(self) -> float | None:
        return self._statistic(self._row.max)

    @property
    def norm(self) -> float | None:
        """The L2 norm."""
        return self._statistic(self._row.norm)

    @property
    def zeros(self) -> int | None:
        return _count(self._row.zeros)

    @property
    def nan(self) -> int | None:
        return _count(self._row.nan)

    @property
    def inf(self) -> int | None:
        return _count(self._row.inf)

    @property
    def source(self) -> Call | None:
        """The innermost recorded call that last returned this very tensor, or a detached twin."""
        source = self._log.slots[self._slot].source
        return None if source == NONE else Call(self._trace, source)

    @property
    def grad(self) -> TensorRecord | None:
        """Of an output or parameter: the sum over the backward passes that reached it."""
        slot = self._log.grad_of(self._slot)
        return None if slot == NONE else TensorRecord(self._trace, slot)

    def materialize(self) -> Tensor:
        """The exact values as they were, as a new CPU tensor.

        Raises `TensorUnavailable`, which says why and which option would have kept them.
        """
        return self._trace._materialize(self._slot)

    def __repr__(self) -> str:
        value = self._log.values.row_of(self._value_id)
        if value is None:
            return f"{tensor_type(self._signature)} (no longer in the trace)"
        return value_line(self._log, value)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, TensorRecord)
            and other._log is self._log
            and other._slot_id == self._slot_id
        )

    def __hash__(self) -> int:
        return hash((id(self._log), self._slot_id))

    def _statistic(self, cell: float) -> float | None:
        if not math.isnan(cell):
            return cell
        row, numel = self._row, self._signature.numel
        if numel is None or None in (self.zeros, self.nan, self.inf):
            return None
        return cell if numel - row.nan - row.inf <= 1 else None


def _count(cell: int) -> int | None:
    return None if cell in (NONE, SOME) else cell


class Call:
    """One recorded call of a module or an operator."""

    __slots__ = ("_call_id", "_log", "_trace")

    def __init__(self, trace: Trace, number: int) -> None:
        self._trace = trace
        self._log = log = trace._log
        self._call_id = log.calls.id_of(number) if log.calls.dropped else number

    @property
    def id(self) -> int:
        """The position in `Trace.calls`. It falls when a window drops earlier calls."""
        calls = self._log.calls
        row = calls.row_of(self._call_id) if calls.dropped else self._call_id
        if row is None:
            raise UnknownCallError(f"This call {_EVICTED}")
        return row

    @property
    def kind(self) -> Literal["module", "op"]:
        return self._log.site_of(self.id).kind

    @property
    def model(self) -> str:
        """The variable or attribute that holds the model, else the name of its class."""
        return self._log.site_of(self.id).model

    @property
    def path(self) -> str:
        """As in the model's `named_modules()`. An operator has the path of its module."""
        return self._log.site_of(self.id).path

    @property
    def type(self) -> str:
        """`"Linear"`, or for an operator `"mul"`."""
        return self._log.site_of(self.id).type

    @property
    def index(self) -> int:
        """How many calls of this module came before."""
        return self._log.calls[self.id].ordinal

    @property
    def step(self) -> int:
        """The `index` of the outermost call: the token in `generate()`, the batch in training."""
        return self._log.calls[self.id].step

    @property
    def iteration(self) -> int:
        """The counter of the training loop, from 0. Without an optimizer it equals `step`."""
        return self._log.iteration_of(self.id)

    @property
    def rank(self) -> int:
        """The rank in `torch.distributed`; 0 in a single process."""
        return self._log.rank

    @property
    def parent(self) -> Call | None:
        parent = self._log.calls[self.id].parent
        return None if parent == NONE else Call(self._trace, parent)

    @property
    def children(self) -> list[Call]:
        return [Call(self._trace, child) for child in self._log.children_of(self.id).tolist()]

    @property
    def inputs(self) -> dict[str, TensorRecord]:
        """By `forward`'s parameter names: `hidden_states`, `position_embeddings.0`."""
        return self._records(Role.INPUT)

    @property
    def outputs(self) -> dict[str, TensorRecord]:
        """Named `output`, `output.0` or `output.logits`."""
        return self._records(Role.OUTPUT)

    @property
    def parameters(self) -> dict[str, TensorRecord]:
        """The module's own parameters and buffers. Their values need `params=True`."""
        return self._records(Role.PARAMETER, Role.BUFFER)

    @property
    def output(self) -> TensorRecord | None:
        """The first tensor in `outputs`."""
        return next(iter(self.outputs.values()), None)

    @property
    def arguments(self) -> dict[str, str]:
        """Short reprs of the arguments that are not tensors."""
        form = self._log.calls[self.id].input_form
        return {} if form == NONE else forms.arguments(self._log.forms[form], self._log.texts)

    @property
    def stack(self) -> list[Frame]:
        """Where the call was made, innermost frame first."""
        return self._log.frames_of(self._log.calls[self.id].stack)

    @property
    def error(self) -> str | None:
        """The type and message of the exception that left this call."""
        failure = self._log.failures.get(self.id)
        return None if failure is None else failure_text(failure)

    def to_dataframe(self) -> pd.DataFrame:
        """One row for each tensor of this call."""
        from tracemodel.views.tables import tensor_table

        return tensor_table(self._log, self._log.slots_of(self.id))

    def replay(self, /, module: Callable[..., Any] | None = None, **overrides: Any) -> Any:
        """Call the module again as it was called, with its current weights and code.

        If the traced loop has changed the weights since, it runs with those that were kept for a
        finding, or else needs `module`.

        `module` runs in its place, and `overrides` replace inputs by name. Buffers, caches,
        gradients and random state are left as they were found. Raises `ReplayError`, which
        names what cannot be restored, or else whatever the module raises. A result that differs
        from the recorded one by more than rounding is refused unless an edit explains it.
        """
        __tracebackhide__ = True
        from tracemodel.replay import results

        if module is not None and not callable(module):
            raise OptionError(f"module must be callable, not {type(module).__name__}.")
        if module is not None and self._trace._recording is None:
            return results.replay_from_log(self._log, self.id, module, overrides)
        return results.replay(self._live(), self.id, module, overrides)

    def zoom(self) -> Trace:
        """Replay this call alone with operators recorded. A crash becomes a finding.

        If a NaN or Inf gradient was born in the call, its backward pass runs too.
        """
        from tracemodel.replay.zoom import zoom

        return zoom(self._live(), self.id, self._trace._start_trace)

    def attention(self) -> Tensor:
        """The attention weights, `[batch, heads, queries, keys]`, before dropout and on the CPU.

        The step runs again, so it also works where a fused kernel never made them. Raises
        `ReplayError` unless that gives the recorded results, and `TensorUnavailable` unless the
        call attends exactly once.
        """
        from tracemodel.replay.attention import attention_of

        return attention_of(self._live(), self.id)

    @property
    def cache(self) -> dict[str, Tensor]:
        """The tensors inside stateful arguments, such as a KV cache, as the call found them.

        They are CPU copies, named as `cache.layers.0.keys`. Each use runs the step
        again, and raises `ReplayError` unless that gives the recorded results.
        """
        from tracemodel.replay.inspection import cache_of, may_have_cache

        return cache_of(self._live(), self.id) if may_have_cache(self._log, self.id) else {}

    def program(self) -> Program:
        """This call as straight-line Python over torch operators, which runs with no arguments."""
        from tracemodel.replay.program import program_of

        return program_of(self._live(), self.id)

    def export(self, path: str | os.PathLike[str]) -> Path:
        """Write a reproducer that needs only torch and safetensors, and return its script.

        `path` is the script if it ends in `.py`, and otherwise a folder for `reproduce.py`.
        Only an earlier reproducer that was not edited is replaced.
        """
        from tracemodel.replay.export import export

        return export(self._live(), self.id, path)

    def __repr__(self) -> str:
        if self._log.calls.row_of(self._call_id) is None:
            return "<Call that is no longer in the trace>"
        kind = f" ({self.type})" if self.kind == "module" else ""
        return f"<Call {self.id}: {call_name(self._log, self.id)}{kind}, step {self.step}>"

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Call) and other._log is self._log and other._call_id == self._call_id
        )

    def __hash__(self) -> int:
        return hash((id(self._log), self._call_id))

    def _live(self) -> Recording:
        if self._trace._recording is None:
            raise ReplayError(
                "This trace was loaded from disk, and running a call again needs the live model. "
                "Trace the model in this process, or use replay(module=...)."
            )
        return self._trace._recording

    def _records(self, *roles: Role) -> dict[str, TensorRecord]:
        log = self._log
        return {
            log.names[log.slots[slot].name]: TensorRecord(self._trace, slot)
            for slot in log.slots_of(self.id, *roles)
        }


class Calls(Sequence[Call]):
    """Every call of a trace. Each `Call` is made when it is asked for."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace

    def __len__(self) -> int:
        return len(self._trace._log.calls)

    @overload
    def __getitem__(self, position: int) -> Call: ...
    @overload
    def __getitem__(self, position: slice) -> list[Call]: ...
    def __getitem__(self, position: int | slice) -> Call | list[Call]:
        numbers = range(len(self))
        if isinstance(position, slice):
            return [self._at(number) for number in numbers[position]]
        return self._at(numbers[position])

    def __iter__(self) -> Iterator[Call]:
        calls = (Call(self._trace, number) for number in range(len(self)))
        # The loop over them may run the model, and so move the window.
        return calls if self._trace._log.holders is None else iter(list(calls))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Calls | list) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{len(self):,} calls>"

    def _at(self, number: int) -> Call:
        return Call(self._trace, number)
