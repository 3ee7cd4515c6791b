"""The check `determinism`: in eval mode, a second call with the same inputs gives the same."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from tracemodel.experiments.causes import describe
from tracemodel.experiments.inputs import CACHE, POSITIONS, STATE
from tracemodel.experiments.locate import (
    Culprit,
    Fault,
    amount,
    error_in,
    locate,
    operator_name,
    whole,
)
from tracemodel.experiments.runs import ROOT, Bench, Key, Run, RunFailed, Skipped, tensors_within
from tracemodel.replay.changes import Baseline
from tracemodel.replay.rerun import Replay
from tracemodel.replay.state import held_by
from tracemodel.replay.verify import is_rounded, read_state

_MOST_RUNS = 8
"""For a model that draws random numbers, and may act on them only now and then."""
_GENERATORS = {"python": "Python's random", "numpy": "NumPy's generator"}


class _Pair(NamedTuple):
    first: Run
    second: Run
    runs: int
    changed: list[str]
    """The attributes and buffers that the first run changed."""
    grown: list[str]
    """Those that it made larger, as it would a cache."""


def check_determinism(bench: Bench) -> Fault | list[str]:
    try:
        pair = _run_twice(bench, None)
    except RunFailed as reason:
        raise Skipped(f"when called twice in eval mode {reason}") from None
    ours, theirs = pair.first.root.outputs, pair.second.root.outputs
    if not any(tensor.isfinite().any() for tensor in ours.values()):
        raise Skipped("the model returns no tensor with a finite value")
    if _agree(pair.first, pair.second):
        return [f"{'Two' if pair.runs == 2 else pair.runs} runs in eval mode agree bit for bit."]
    if not pair.first.drawn:
        if kept := [*pair.grown, *filter(_is_carried, pair.changed)]:
            raise Skipped(f"the model carries {kept[0]} from one call to the next")
        is_close = ours.keys() == theirs.keys() and all(
            is_rounded(ours[n], theirs[n]) for n in ours
        )
        if is_close and not pair.changed:
            return ["Two runs in eval mode agree but for rounding: a kernel sums in varying order."]
    culprit = locate(lambda focus: _run_twice(bench, focus)[:2], whole, 0.0)
    return describe(
        bench,
        culprit,
        "Two runs in eval mode differ",
        _cause(culprit, pair),
        f"They agree on the way in and differ{amount(culprit.error)} on the way out.",
    )


def _is_carried(name: str) -> bool:
    """Whether state of this name is meant to make the next call go on from this one."""
    own = name.rpartition(".")[2].lstrip("_")
    return bool(CACHE.search(name) or STATE.search(own) or POSITIONS.search(own))


def _run_twice(bench: Bench, focus: Key | None) -> _Pair:
    """One after the other, so that the second meets the random state that the first left."""

    def run(step: Replay) -> _Pair:
        # A layer in training mode within a model in eval mode is a fault to be found.
        if bench.model.training:
            bench.model.eval()
        state = Baseline(lambda: held_by(bench.model.named_modules()))
        before, first = _sizes(bench), Run((ROOT,), focus).watch(step)
        changed, count = read_state(state.changed(), bench.model.modules()), 1
        grown = [name for name, size in _sizes(bench).items() if size > before.get(name, 0)]
        grown = [name for name in grown if name in changed]
        while True:
            second = Run((ROOT,), focus).watch(replace(step, arguments=bench.new_arguments()))
            count += 1
            if count == _MOST_RUNS or not (first.drawn and _agree(first, second)):
                return _Pair(first, second, count, changed, grown)

    return bench.on_step(run)


def _sizes(bench: Bench) -> dict[str, int]:
    held = held_by(bench.model.named_modules()).items()
    return {n: sum(t.numel() for t in tensors_within(item=item).values()) for n, item in held}


def _agree(first: Run, second: Run) -> bool:
    ours, theirs = first.root.outputs, second.root.outputs
    names = ours.keys() | theirs.keys()
    return all(error_in(whole, ours.get(name), theirs.get(name)) == 0 for name in names)


def _cause(culprit: Culprit, pair: _Pair) -> str:
    module, operator, drawn = culprit.module, culprit.operator, pair.first.drawn
    if module.is_training and drawn:
        return "it is in training mode, though the model is in eval mode"
    name = "it" if operator is None else operator_name(operator)
    if operator is not None and "dropout" in operator.type:
        return f"{name} has training=True in a module that is in eval mode. Pass self.training"
    rates = {} if operator is None else operator.settings
    if rate := rates.get("dropout_p"):
        return f"{name} has dropout_p={rate} in a module that is in eval mode. Pass 0 there"
    if pair.changed and not drawn:
        return f"each call changes {pair.changed[0]}"
    if others := [_GENERATORS[generator] for generator in drawn if generator in _GENERATORS]:
        return f"the model draws from {others[0]}"
    if drawn or any(word in name for word in ("rand", "normal", "bernoulli", "multinomial")):
        return f"{name} draws random numbers"
    if "empty" in name:
        return f"{name} gives memory that was never set"
    return "" if operator is None else f"it begins at {name}"
