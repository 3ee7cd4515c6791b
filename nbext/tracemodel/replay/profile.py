"""What each module of a step costs, from runs of it in which no tensor is measured.

Each figure would spoil the others, so each has a run of its own: bytes first, which also warms the
model up, then FLOPs, then time. A cost depends on shapes and not on values. So the weights may
have been trained since, but the runs must make the recorded calls, with the recorded shapes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils.module_tracker import ModuleTracker

from tracemodel import torch_private
from tracemodel.capture.hooks import RunningCall, this_thread
from tracemodel.capture.modules import is_transparent, type_name
from tracemodel.capture.scene import storage_of
from tracemodel.log.errors import ReplayError
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Gap, Role
from tracemodel.log.wording import call_name, dotted
from tracemodel.measure.tensors import Unreadable, content_of, is_ordinary, signature_of, unwrap
from tracemodel.replay.objects import is_parameter
from tracemodel.replay.rerun import (
    Replay,
    Stop,
    not_reproduced,
    outputs_of,
    require_step,
    rerun,
    set_up,
)
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.verify import Globals

if TYPE_CHECKING:
    import pandas as pd

FIGURES = ("calls", "seconds", "self_seconds", "flops", "parameters", "output_bytes", "saved_bytes")
_MOST_TIMINGS = 5
_TIMING_SECONDS = 1.0
"""No further timing begins after this long."""
_LEAVE_OUT_CALLS = (Gap.SELECTION, Gap.MAX_CALLS, Gap.OTHER_MODELS, Gap.FAULT)


class Name(NamedTuple):
    model: str
    path: str
    type: str


@dataclass
class Cost:
    """Of all the calls of one module, with the modules within it."""

    name: Name
    row: int
    """Its first call, or `NONE` if that was not recorded."""
    depth: int
    calls: int = 0
    seconds: float = 0.0
    self_seconds: float = 0.0
    flops: int = 0
    output_bytes: int = 0
    weights: dict[int, int] = field(default_factory=dict)
    """The elements of each parameter, by `id`, so that a tied one counts once."""
    saved: dict[object, int] = field(default_factory=dict)
    """The bytes of each storage that is kept for the backward pass."""
    knows_saved: bool = True
    uncounted: set[str] = field(default_factory=set)
    """The kernels that ran within it, whose FLOPs torch does not count."""

    @property
    def parameters(self) -> int:
        return sum(self.weights.values())

    @property
    def saved_bytes(self) -> int | None:
        return sum(self.saved.values()) if self.knows_saved else None

    def add(self, other: Cost) -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.self_seconds += other.self_seconds
        self.flops += other.flops
        self.output_bytes += other.output_bytes
        self.weights |= other.weights
        self.saved |= other.saved
        self.knows_saved &= other.knows_saved
        self.uncounted |= other.uncounted


def calls_of_step(log: Log, step: int | None) -> list[int]:
    """The calls of modules in the step, which by default is the last to have run."""
    modules = np.flatnonzero(~log.index.is_op)
    if not len(modules):
        raise ReplayError("No call of a module was recorded, so there is nothing to profile.")
    steps = log.index.calls["step"][modules]
    wanted = steps[-1] if step is None else step
    require_step(wanted, steps.tolist(), "recorded")
    calls: list[int] = modules[steps == wanted].tolist()
    return calls


def profile(recording: Recording, calls: Iterable[int]) -> list[Cost]:
    """The costs of the outermost calls that hold `calls`, in order of first entry."""
    log = recording.log
    seen = (row for row in calls if not log.calls[row].flags & CallFlag.INFERRED)
    starts = {recording.snapshot_of(row).number: row for row in seen}
    return _merged(cost for row in starts.values() for cost in _profile(recording, row))


def _merged(costs: Iterable[Cost]) -> list[Cost]:
    merged: dict[Name, Cost] = {}
    for cost in costs:
        merged.setdefault(cost.name, Cost(cost.name, cost.row, cost.depth)).add(cost)
    return list(merged.values())


def _profile(recording: Recording, row: int) -> list[Cost]:
    sizes, flops, timings = _Sizes(watches_autograd=True), _Flops(), list[_Clock]()
    try:
        _run(recording, row, sizes)
    except ReplayError:
        # A model that calls `torch.func.grad` or its kin allows no hooks on saved tensors.
        _run(recording, row, sizes := _Sizes(watches_autograd=False))
    _run(recording, row, flops)
    start = perf_counter()
    while not timings or (
        len(timings) < _MOST_TIMINGS and perf_counter() < start + _TIMING_SECONDS
    ):
        timings.append(_Clock(sizes.accelerators))
        _run(recording, row, timings[-1])
    # Whatever else the machine does only adds time. One whole run keeps the sums right.
    fastest = min(
        timings, key=lambda clock: sum(cost.self_seconds for cost in clock.costs.values())
    )
    return [cost for gauge in (sizes, flops, fastest) for cost in gauge.costs.values()]


@on_private_stage
def _run(recording: Recording, row: int, gauge: _Gauge) -> None:
    with Globals(recording, row).rollback_on_error():
        step = set_up(recording, row, everything=True)
        if (failure := recording.log.failures.get(step.rows[0])) is not None:
            raise ReplayError(
                f"The step ended with {failure.type}. Profile one that ran to its end."
            )
        try:
            with gauge.running(step):
                rerun(step, gauge.enter, gauge.exit)
        except Exception as error:
            raise _refusal(f"it now fails with {error!r}") from error
        if gauge.stray:
            raise _refusal(gauge.stray)


def _refusal(symptom: str) -> ReplayError:
    cause = "Its layers or its code have changed, or what runs depends on weights that have."
    return not_reproduced(symptom, f"{cause} Trace again.")


class _Gauge:
    """Fills in some of the figures, in one run."""

    def __init__(self) -> None:
        self.costs: dict[Name, Cost] = {}
        self.stray = ""
        """How the run differs from the recorded one."""
        self._chains: dict[RunningCall | None, tuple[Cost, ...]] = {None: ()}
        """For each running call: the cost of each module around it, once, and its own last."""

    def running(self, step: Replay) -> AbstractContextManager[object]:
        return nullcontext()

    def enter(self, call: RunningCall) -> None:
        chain = self._chains.get(call.parent, ())
        # Under checkpointing, a backward pass within the step runs modules again.
        if not (is_transparent(call.subject) or torch_private.in_backward()):
            model, path = call.note
            name = Name(model, path, type_name(call.subject))
            if name not in self.costs:
                self.costs[name] = Cost(name, call.row, len(chain))
            own = self.costs[name]
            chain = *(cost for cost in chain if cost is not own), own
            self._begin(call, own)
        self._chains[call] = chain

    def exit(self, call: RunningCall) -> None:
        chain = self._chains.pop(call)
        if chain is not self._chains.get(call.parent, ()):
            self._end(call, chain)

    def _begin(self, call: RunningCall, own: Cost) -> None:
        """For a call that has a cost of its own."""

    def _end(self, call: RunningCall, chain: tuple[Cost, ...]) -> None:
        """The same, if it has returned."""

    def _charged(self) -> tuple[Cost, ...]:
        """The costs of the modules that are running on this thread."""
        running = (call for call in this_thread.running if call in self._chains)
        return self._chains[next(running, None)]


class _Sizes(_Gauge):
    """Counts calls, parameters and bytes, and checks the run against the log."""

    def __init__(self, *, watches_autograd: bool) -> None:
        super().__init__()
        self._watches_autograd = watches_autograd
        self.accelerators: set[torch.device] = set()
        self._storages: dict[int, tuple[object, UntypedStorage]] = {}
        """By `id`: a key that outlasts the run, and the storage, so that no other gets its `id`."""
        self._modules: dict[Name, nn.Module] = {}
        self._missing: set[int] = set()

    @contextmanager
    def running(self, step: Replay) -> Iterator[None]:
        self._log = log = step.recording.log
        self._missing = {row for row in step.rows if log.site_of(row).kind == "module"}
        buffers = [buffer for model in step.snapshot.models for buffer in model.buffers()]
        self._of_buffers = {id(storage_of(buffer)) for buffer in buffers}
        hooks = torch.autograd.graph.saved_tensors_hooks(self._save, lambda tensor: tensor)
        with hooks if self._watches_autograd else nullcontext():
            yield
        if self._missing and not self.stray:
            self.stray = f"it no longer calls {call_name(log, min(self._missing))}"
        # The kept weights of a finding are new objects, which other steps would not share.
        step.loan.run()
        for name, module in self._modules.items():
            sized = (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))
            self.costs[name].weights = {id(weight): weight.numel() for weight in sized}
        self._storages.clear()
        self._modules.clear()

    def _begin(self, call: RunningCall, own: Cost) -> None:
        own.calls += 1
        own.knows_saved = self._watches_autograd
        self._modules[own.name] = call.subject
        self._missing.discard(call.row)
        name = dotted(own.name.model, own.name.path)
        if call.row == NONE and not any(gap in self._log.gaps for gap in _LEAVE_OUT_CALLS):
            self._stop(f"it makes a further call of {name}")
        if call.row != NONE and self._log.site_of(call.row).type != own.name.type:
            self._stop(f"{name} is now a {own.name.type}")

    def _end(self, call: RunningCall, chain: tuple[Cost, ...]) -> None:
        outputs = {name: unwrap(tensor) for name, tensor in outputs_of(call).items()}
        distinct = {id(tensor): tensor for tensor in outputs.values()}.values()
        chain[-1].output_bytes += sum(map(_bytes_of, distinct))
        self.accelerators |= {t.device for t in distinct if not (t.is_cpu or t.is_meta)}
        recorded = {} if call.row == NONE else self._log.values_of(call.row, Role.OUTPUT)
        for name, value in recorded.items():
            then = self._log.signature_of(value)
            now = signature_of(outputs[name]) if name in outputs else None
            if now is None or (now.shape, now.dtype) != (then.shape, then.dtype):
                self._stop(f"{name} of {call_name(self._log, call.row)} has another shape or dtype")

    def _stop(self, stray: str) -> None:
        self.stray = stray
        raise Stop

    def _save(self, tensor: Tensor) -> Tensor:
        """Parameters, buffers and their views take no further memory, and so do not count."""
        with torch_private.no_function_modes():
            base = torch_private.view_base(tensor)
            storage = storage_of(unwrap(tensor))
            is_weight = (
                is_parameter(tensor if base is None else base) or id(storage) in self._of_buffers
            )
            if isinstance(storage, UntypedStorage) and not is_weight:
                key, _ = self._storages.setdefault(id(storage), (object(), storage))
                for cost in self._charged():
                    cost.saved[key] = storage.nbytes()
            # An output that held itself through its own node would never be freed.
            return tensor.detach()


def _bytes_of(tensor: Tensor) -> int:
    if is_ordinary(tensor):
        return tensor.nbytes
    with torch_private.no_dispatch(), suppress(Unreadable):
        return sum(part.nbytes for part in content_of(tensor).parts.values())
    return tensor.numel() * tensor.itemsize


class _NoTracker(ModuleTracker):
    """torch's own hooks every module and gradient, and fails on a weight's view under `no_grad`."""

    def __enter__(self) -> _NoTracker:
        return self

    def __exit__(self, *error: object) -> None:
        pass


class _Flops(_Gauge):
    """Asks torch's `FlopCounterMode`, and has it tell of the large kernels that it passes over."""

    def __init__(self) -> None:
        # Not at the top, since it imports Triton, and every widget imports this file.
        from torch.utils.flop_counter import FlopCounterMode, flop_registry

        super().__init__()
        kernels = torch_private.fused_kernels().items()
        notes = {op: partial(self._note, what) for op, what in kernels if op not in flop_registry}
        self._counter = FlopCounterMode(display=False)
        # As a `custom_mapping` they would be given shapes, which a nested tensor does not have.
        self._counter.flop_registry |= notes
        self._counter.mod_tracker = _NoTracker()
        self._starts: dict[RunningCall, int] = {}

    def running(self, step: Replay) -> AbstractContextManager[object]:
        return self._counter

    def _begin(self, call: RunningCall, own: Cost) -> None:
        self._starts[call] = self._counter.get_total_flops() - own.flops

    def _end(self, call: RunningCall, chain: tuple[Cost, ...]) -> None:
        # Set and not added to, since a module may have called itself meanwhile.
        chain[-1].flops = self._counter.get_total_flops() - self._starts.pop(call)

    def _note(self, what: str, *operands: object, **named: object) -> int:
        for cost in self._charged():
            cost.uncounted.add(what)
        return 0


class _Clock(_Gauge):
    """An accelerator works behind the host's back, so it is waited for at each boundary."""

    def __init__(self, accelerators: Iterable[torch.device]) -> None:
        super().__init__()
        self._accelerators = list(accelerators)
        self._starts: dict[RunningCall, tuple[float, float]] = {}

    def _begin(self, call: RunningCall, own: Cost) -> None:
        self._starts[call] = own.seconds, self._now()

    def _end(self, call: RunningCall, chain: tuple[Cost, ...]) -> None:
        now, (earlier, start) = self._now(), self._starts.pop(call)
        chain[-1].seconds = earlier + now - start
        chain[-1].self_seconds += now - start
        for caller in self._chains.get(call.parent, ())[-1:]:
            caller.self_seconds -= now - start

    def _now(self) -> float:
        for device in self._accelerators:
            torch.accelerator.synchronize(device)
        return perf_counter()


def folded(costs: Sequence[Cost]) -> list[Cost]:
    """With one row, such as `layers.0–29.mlp`, for neighbouring blocks that do the same work."""
    blocks: dict[tuple[str, str, str, object], list[int]] = defaultdict(list)
    for cost in costs:
        (model, path, kind), work = cost.name, (cost.flops, cost.parameters, cost.output_bytes)
        outer, _, last = path.rpartition(".")
        if last.isdecimal():
            blocks[model, outer, kind, work].append(int(last))
    labels: dict[tuple[str, str, str], str] = {}
    for (model, outer, *_), numbers in blocks.items():
        for _, pairs in groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0]):
            run = [number for _, number in pairs]
            labels |= {(model, outer, str(n)): f"{run[0]}–{run[-1]}" for n in run if len(run) > 1}

    def renamed(cost: Cost) -> Cost:
        model, parts = cost.name.model, cost.name.path.split(".")
        path = (
            labels.get((model, ".".join(parts[:n]), part), part) for n, part in enumerate(parts)
        )
        return replace(cost, name=cost.name._replace(path=".".join(path)))

    return _merged(map(renamed, costs))


def cost_table(costs: Sequence[Cost]) -> pd.DataFrame:
    import pandas as pd

    from tracemodel.views.tables import paths

    frame = pd.DataFrame(
        {
            "path": paths([cost.name.path for cost in costs], np.arange(len(costs))),
            "type": pd.Categorical([cost.name.type for cost in costs]),
            **{name: [getattr(cost, name) for cost in costs] for name in FIGURES},
        }
    )
    if not all(cost.knows_saved for cost in costs):
        frame["saved_bytes"] = frame["saved_bytes"].astype("Int64")
    if len({cost.name.model for cost in costs}) > 1:
        frame["model"] = pd.Categorical([cost.name.model for cost in costs])
    frame.attrs["uncounted"] = sorted(set().union(*(cost.uncounted for cost in costs)))
    return frame
