"""The second half of the check `causal`: decoding with a cache equals decoding without.

The steps that share a cache are a `Decoding`. Its first step, given the inputs of all the steps at
once, is the run without a cache.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor

from tracemodel.capture.modules import forward_parameters
from tracemodel.experiments.causes import describe, why_cache_differs
from tracemodel.experiments.inputs import CACHE, POSITIONS, STATE, Inputs, other_values
from tracemodel.experiments.locate import Fault, Omission, amount
from tracemodel.experiments.runs import Bench, RunFailed, Skipped, Variation, tensors_within
from tracemodel.experiments.steps import outermost_rows, reproduce
from tracemodel.experiments.trials import Readout, Trial
from tracemodel.log.errors import ReplayError
from tracemodel.log.schema import CallFlag, Role
from tracemodel.measure.tensors import fingerprint_of
from tracemodel.replay.arguments import is_within
from tracemodel.replay.rerun import Replay, rerun
from tracemodel.replay.state import held_by

_MOST_REFILLED = 9
_REORDERED = "the cache was changed before step {}, as by a beam search"


@dataclass
class Decoding:
    steps: list[Bench]
    """The first takes the prompt, and each of the others goes on from the one before."""
    name: str
    """The input that holds the new positions."""
    axis: int
    state: list[str]
    """The arguments that carry the cache. With none, the model keeps it."""

    @classmethod
    def up_to(cls, last: Bench) -> Decoding | None:
        """`None` if the step does not go on from an earlier one."""
        state = _state_arguments(last)
        kept = (".".join(key) for history, _ in last.snapshot.states for key in history.changed)
        if not (state or any(map(CACHE.search, kept))):
            return None
        try:
            inputs = Inputs(last)
            names = list(filter(inputs.is_decoders, inputs.sequences)) or inputs.sequences
            if not names or (axis := inputs.sequence_axis(names[0])) is None:
                return None
            decoding = cls([last], names[0], axis, state)
            decoding._add_earlier_steps()
            return decoding if len(decoding.steps) > 1 and decoding._has_cache() else None
        except Skipped:
            return None

    def _add_earlier_steps(self) -> None:
        """Back to a longer input, which is the prompt, or to a step that is given no cache."""
        last = self.steps[-1]
        recording = last.recording
        for row in reversed(outermost_rows(recording)):
            site = recording.snapshots[recording.snapshot_numbers[row]].site
            if row >= last.row or site != last.snapshot.site:
                continue
            if not self._goes_before(bench := last.at(row)):
                return
            self.steps.insert(0, bench)
            is_prompt = self._length(bench) > self._length(last)
            if is_prompt or (self.state and not _state_arguments(bench)):
                return

    def _has_cache(self) -> bool:
        """Other state is passed on too, and for it one long step need not equal several."""
        first, last = self.steps[0], self.steps[-1]
        if self.state:
            named = last.arguments.named()
            is_named = any(_is_cache(name, named[name]) for name in self.state)
            return is_named or self._length(first) > self._length(last)
        has_offset = any(map(POSITIONS.search, last.arguments.named()))
        if not (self._length(last) == 1 or has_offset):
            return False

        def kept(step: Replay, *, varies: bool) -> set[int]:
            if varies:
                tensor = last.inputs[self.name]
                step.arguments.replace(self.name, other_values(tensor).to(tensor.device))
            with suppress(Exception):
                rerun(step, lambda call: None)
            held = held_by(step.subject.named_modules()).items()
            caches = {name: item for name, item in held if CACHE.search(name)}
            return set(map(fingerprint_of, tensors_within(caches=caches).values()))

        # A table of position encodings may be called a cache too, but holds nothing of the input.
        return last.on_step(partial(kept, varies=False)) != last.on_step(partial(kept, varies=True))

    @cached_property
    def first(self) -> Bench:
        """The first step, once it is known to run as recorded."""
        try:
            reproduce(self.steps[0].recording, self.steps[0].row)
        except ReplayError:
            raise Skipped("the step that began the cache no longer runs as recorded") from None
        return self.steps[0]

    def check(self) -> Fault | list[str]:
        steps, omitted = self._steady_steps()
        good, bad = 0, len(steps) - 1
        trial = self._trial(steps)
        if not trial.is_over(error := self._error(trial)):
            span = f"steps {_number(steps[0])} to {_number(steps[-1])}"
            return [f"Decoding {span} with the cache gives what one run without it does.", *omitted]
        while bad - good > 1:
            # Most faults show at the first step that uses the cache.
            middle = (good + bad) // 2 if good else 1
            attempt = self._trial(steps[: middle + 1])
            if attempt.is_over(found := self._error(attempt)):
                bad, trial, error = middle, attempt, found
            else:
                good = middle
        bench = steps[bad]
        if not bench.cache and not self._is_passed_on(steps[good].left_behind(), bad):
            raise Skipped(_REORDERED.format(_number(bench)))
        culprit = trial.culprit(error)
        total = sum(map(self._length, self.steps[: bad + 1]))
        mended = [name for name in bench.inputs if _stands_still(name, steps[good], bench)]
        return describe(
            bench,
            culprit,
            "Decoding with the cache differs from decoding without",
            f"its input {mended[0]} does not go on from the step before"
            if mended
            else why_cache_differs(culprit),
            f"Against one run over all {total} positions, the new ones agree on the way in and "
            f"differ{amount(culprit.error)} on the way out.",
        )

    def _steady_steps(self) -> tuple[list[Bench], list[Omission]]:
        """A cache that was filled in half precision or under dropout has to be filled anew."""
        steps = [self.first]
        if not (any(self.first.precision) or self.first.flags & CallFlag.TRAINING):
            return self.steps, []
        reason = "only so many are run again in float32"
        for number, recorded in enumerate(self.steps[1:_MOST_REFILLED], start=1):
            bench = recorded.at(recorded.row)
            bench.cache = steps[-1].left_behind()
            if not self._is_passed_on(bench.cache, number):
                reason = _REORDERED.format(_number(bench))
                break
            steps.append(bench)
        if len(steps) == 1:
            raise Skipped(reason)
        omitted = Omission(f"The later steps were left out of causal, because {reason}.")
        return steps, [omitted] * (len(steps) < len(self.steps))

    def _length(self, bench: Bench) -> int:
        return bench.inputs[self.name].shape[self.axis]

    def _goes_before(self, bench: Bench) -> bool:
        later = self.steps[0]
        ours, theirs = bench.inputs.get(self.name), later.inputs[self.name]
        if ours is None or ours.dim() != theirs.dim():
            return False
        sizes = enumerate(zip(ours.shape, theirs.shape, strict=True))
        is_alike = all(a == b or axis == self.axis for axis, (a, b) in sizes)
        return is_alike and (bool(self.state) or not self._starts_anew(bench, later))

    def _starts_anew(self, before: Bench, after: Bench) -> bool:
        """A model that keeps its own cache begins another sequence by going back."""
        then, now = before.arguments.named(), after.arguments.named()
        counters = (name for name in now if type(then.get(name)) is type(now[name]) is int)
        return any(now[name] <= then[name] for name in counters if POSITIONS.search(name)) or any(
            _stands_still(name, before, after) for name in after.inputs
        )

    def _error(self, trial: Trial) -> float:
        try:
            return trial.measure()[0]
        except RunFailed as reason:
            raise Skipped(f"given all positions at once {reason}") from None

    def _trial(self, steps: list[Bench]) -> Trial:
        first, bench = steps[0], steps[-1]
        new, total = self._length(bench), sum(map(self._length, steps))
        cached = Variation(in_eval=True)
        if bench.run(cached).drawn:
            raise Skipped("the model draws random numbers in eval mode")
        brought = (name for name in first.inputs if not is_within(name, self.state))
        joined = {name: self._joined(name, steps) for name in brought}
        # A result that is pooled over the new positions is another without the cache.
        readout = Readout.of(bench.run(cached), lambda shape: new == 1 or new in shape[:-1])
        if readout is None:
            raise Skipped("no result has an axis for the positions")
        readout = Readout(readout.key, readout.names[:1])
        reference = first, Variation(joined, in_eval=True)
        return Trial(bench, cached, partial(_newest, new, total), readout, False, reference)

    def _joined(self, name: str, steps: list[Bench]) -> Tensor:
        """What the first step's input would be for all the positions at once."""
        if any(name not in bench.inputs for bench in steps):
            raise Skipped(f"only some steps are given {name}")
        parts, lengths = [bench.inputs[name] for bench in steps], list(map(self._length, steps))
        first, last = parts[0], parts[-1]
        if name == self.name:
            return torch.cat(parts, self.axis)
        is_constant = all(fingerprint_of(part) == fingerprint_of(first) for part in parts)
        for axis in reversed(range(first.dim())):
            sizes = [part.shape[axis] for part in parts]
            if sizes == lengths and POSITIONS.search(name):
                for number in range(1, len(parts)):
                    # Positions that start anew at each step are the fault, not the reference.
                    latest = parts[number - 1].narrow(axis, -1, 1)
                    behind = latest - parts[number].narrow(axis, 0, 1)
                    if (behind >= 0).all():
                        parts[number] = parts[number] + behind + 1
                return torch.cat(parts, axis)
            is_alike = all(
                part.numel() * lengths[0] == first.numel() * n
                for part, n in zip(parts, lengths, strict=True)
            )
            if sizes == lengths and is_alike and not is_constant:
                return torch.cat(parts, axis)
            if first.dim() == 2 and sizes[-1] - sizes[0] == sum(lengths[1:]):
                return last
        if not is_constant:
            raise Skipped(f"it cannot be told what {name} would be without the cache")
        return first

    def _is_passed_on(self, left: dict[int, Tensor], number: int) -> bool:
        """Whether that step is given its cache as the step before `left` it."""
        bench = self.steps[number]
        passed = [bench.arguments.named().get(name) for name in self.state]

        def given(step: Replay) -> set[int]:
            tensors = tensors_within(passed=passed, model=held_by(step.subject.named_modules()))
            return {fingerprint_of(t) for t in tensors.values() if t.is_floating_point()}

        return bench.on_step(given) <= left.keys()


def can_decode(bench: Bench) -> bool:
    """Whether the model takes a cache, though this step may have none."""
    return any(map(CACHE.search, forward_parameters(bench.model).covering(0)))


def _number(bench: Bench) -> int:
    return bench.log.calls[bench.row].step


def _stands_still(name: str, earlier: Bench, later: Bench) -> bool:
    """Whether the input holds positions, and these do not go on from the earlier step's."""
    before, now = earlier.inputs.get(name), later.inputs.get(name)
    if not POSITIONS.search(name) or before is None or now is None or not now.dim():
        return False
    return bool((now[..., 0] <= before[..., -1]).all())


def _is_cache(name: str, item: object) -> bool:
    return bool(CACHE.search(name)) or "Cache" in type(item).__name__


def _state_arguments(bench: Bench) -> list[str]:
    """Those that hold tensors, and are named as state or were returned by an earlier step."""
    log, recording, returned = bench.log, bench.recording, set()
    for slot in log.slots_of(bench.row, Role.INPUT):
        source, numbers = log.slots[slot].source, recording.snapshot_numbers
        maker = recording.snapshots.get(numbers[source]) if 0 <= source < len(numbers) else None
        if maker is None or not maker.site == bench.snapshot.site == log.calls[bench.row].site:
            continue
        # A decoder hands its encoder's result back as it got it.
        if log.slots[slot].value not in log.values_of(maker.first_row, Role.INPUT).values():
            returned.add(log.names[log.slots[slot].name].partition(".")[0])
    main = next(iter(bench.inputs), None)
    return [
        name
        for name, item in bench.arguments.named().items()
        if name != main and not POSITIONS.search(name)
        if name in returned or _is_cache(name, item) or STATE.search(name)
        if any(tensor.numel() > 1 for tensor in tensors_within(item=item).values())
    ]


def _newest(
    new: int, total: int, reference: Tensor, other: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """A `View` of the last `new` positions of the run without a cache."""
    if reference.dim() != other.dim():
        return
    for axis, (ours, theirs) in enumerate(zip(reference.shape, other.shape, strict=True)):
        if (ours, theirs) == (total, new):
            reference = reference.narrow(axis, -new, new)
        elif axis == 0 and ours > theirs > 0 and ours * new == theirs * total:
            reference = torch.unflatten(reference, 0, (-1, total))[:, -new:].flatten(0, 1)
    if reference.shape == other.shape:
        yield reference, other
