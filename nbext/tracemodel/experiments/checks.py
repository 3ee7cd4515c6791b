"""`Trace.check`: which checks run on which calls, and what each of them came to."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

from tracemodel.experiments.batch import check_batch
from tracemodel.experiments.compiled import check_compile
from tracemodel.experiments.decoding import Decoding, can_decode
from tracemodel.experiments.determinism import check_determinism
from tracemodel.experiments.gradients import check_gradients
from tracemodel.experiments.locate import Fault, Omission
from tracemodel.experiments.positions import check_causal, check_padding
from tracemodel.experiments.runs import Bench, Skipped
from tracemodel.experiments.steps import reproduce, rows_of_step
from tracemodel.log.errors import OptionError, ReplayError
from tracemodel.log.schema import NONE
from tracemodel.log.wording import progress
from tracemodel.replay.rerun import NotReproduced
from tracemodel.replay.snapshot import Recording
from tracemodel.replay.stage import on_private_stage
from tracemodel.replay.verify import Globals

CHECKS = ("batch", "causal", "padding", "determinism", "gradients", "compile")
OnProgress: TypeAlias = Callable[[int, int], object]
"""Is told before each run of the model how many checks are done, and how many there are."""


class Result(NamedTuple):
    """What one check came to on one outermost call."""

    check: str
    model: str
    status: Literal["passed", "failed", "skipped"]
    lines: list[str]
    """For a skipped check, the reason, which follows the word "because"."""
    row: int = NONE
    omissions: Sequence[str] = ()
    """Sentences on the parts of a passed check that could not be made."""

    def sentences(self) -> list[str]:
        if self.status == "skipped":
            return [f"Skipped, because {self.lines[0]}."]
        return [*self.lines, *self.omissions]


def run_checks(
    recording: Recording, names: Sequence[str], step: int | None, tell: OnProgress | None = None
) -> list[Result]:
    __tracebackhide__ = True
    for name in names:
        if not isinstance(name, str) or name not in CHECKS:
            near = difflib.get_close_matches(name, CHECKS, 1) if isinstance(name, str) else []
            guess = f" Did you mean {near[0]!r}?" if near else ""
            raise OptionError(f"There is no check {name!r}.{guess} There are {', '.join(CHECKS)}.")
    rows = rows_of_step(recording, step)
    # A loss compares samples on purpose, and has no weights.
    models = [
        row for row in rows if any(True for _ in recording.snapshot_of(row).subject.parameters())
    ]
    models = models or rows
    jobs = [
        (row, name)
        for row in rows
        for name in dict.fromkeys(names or CHECKS[:-1])
        if row in models or name == "gradients"
    ]
    results: list[Result] = []

    def tick() -> None:
        if tell is not None:
            tell(len(results), len(jobs))

    # Of an encoder and its decoder, only the second is meant by check("causal").
    subjects = {
        row: _Subject(Bench(recording, row, tick), is_insistent=bool(names) and row == models[-1])
        for row in rows
    }
    for row, name in jobs if tell else progress(jobs, len(jobs), "Checking"):
        tick()
        results.append(_run_job(subjects[row], name))
    refusals = [subjects[row].refusal for row in models]
    if refusals[-1] and all(refusals) and not any(r.status == "failed" for r in results):
        raise refusals[-1]
    # That a loss has no function of its own is not worth a line.
    losses = {subjects[row].bench.name for row in subjects if row not in models}
    return [r for r in results if r.model not in losses or r.status != "skipped"]


class _Subject:
    """An outermost call, with what its checks share."""

    def __init__(self, bench: Bench, *, is_insistent: bool) -> None:
        self.bench, self.is_insistent = bench, is_insistent
        self.refusal: ReplayError | None = None
        self.has_started = False
        self._decoding: list[Decoding | None] = []

    def start(self) -> None:
        bench, self.has_started = self.bench, True
        failure = bench.log.failures.get(bench.row)
        try:
            if failure is not None and not failure.interrupt:
                raise ReplayError(
                    f"The call of {bench.name} raised {failure.type}, so there is no result. "
                    "Choose an earlier step, or fix that first."
                )
            reproduce(bench.recording, bench.row)
        except ReplayError as refusal:
            self.refusal = refusal

    @property
    def decoding(self) -> Decoding | None:
        if not self._decoding:
            self._decoding.append(Decoding.up_to(self.bench))
        return self._decoding[0]

    @property
    def prompt(self) -> Bench:
        """A step that goes on from a cache has its earlier positions, and its padding, in there."""
        return self.bench if self.decoding is None else self.decoding.first

    def parts(self, name: str) -> list[tuple[str, Callable[[], Fault | list[str]]]]:
        """Each with what to call it if it alone is skipped."""
        bench = self.bench
        if name == "batch":
            own = "The step itself", lambda: check_batch(bench, insists=self.is_insistent)
            prompt = "The prompt", lambda: check_batch(self.prompt, insists=self.is_insistent)
            return [prompt, own] if self.decoding else [own]
        if name == "causal":
            insists = self.is_insistent or self.decoding is not None
            future = "The prompt", lambda: check_causal(self.prompt, insists=insists)
            return [future, ("The cache", self.decoding.check)] if self.decoding else [future]
        if name == "padding":
            return [("", lambda: check_padding(self.prompt))]
        plain = {"determinism": check_determinism, "gradients": check_gradients}
        return [("", partial(plain.get(name, check_compile), bench))]


@on_private_stage
def _run_job(subject: _Subject, name: str) -> Result:
    """Afterwards, even what the model's hooks collect in global variables is as it was."""
    __tracebackhide__ = True
    before = Globals(subject.bench.recording, subject.bench.row, hooks=True)
    try:
        if not subject.has_started:
            subject.start()
        return _result_of(subject, name)
    finally:
        before.put_back()


def _result_of(subject: _Subject, name: str) -> Result:
    __tracebackhide__ = True
    result, refusal = partial(Result, name, subject.bench.name), subject.refusal
    # A model that differs from run to run cannot give the recording, and that is the finding.
    if refusal and not (name == "determinism" and isinstance(refusal, NotReproduced)):
        text = str(refusal).rstrip(".")
        return result("skipped", [text[0].lower() + text[1:]])
    shown, reasons = list[str](), list[tuple[str, Skipped]]()
    for what, part in subject.parts(name):
        try:
            outcome = part()
        except Skipped as reason:
            reasons.append((what, reason))
            continue
        if isinstance(outcome, Fault):
            return result("failed", outcome.lines, outcome.row)
        shown += outcome
    if refusal:
        return result("skipped", ["the step no longer runs as it was recorded"])
    if not shown:
        return result("skipped", [", and ".join(dict.fromkeys(str(why) for _, why in reasons))])
    if name == "causal" and subject.decoding is None and can_decode(subject.bench):
        reasons.append(("The cache", Skipped("this step does not go on from an earlier one")))
    shown = list(dict.fromkeys(shown))
    omissions = [line for line in shown if isinstance(line, Omission)]
    omissions += [
        Omission(f"{what} was left out of {name}, because {why}.") for what, why in reasons
    ]
    return result("passed", [line for line in shown if line not in omissions], NONE, omissions)
