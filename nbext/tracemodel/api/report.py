"""`Report`: what `Trace.check` found."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from tracemodel.api.trace import Finding
    from tracemodel.experiments.checks import Result


class Report:
    """The outcome of each check. `str()` gives them all."""

    def __init__(
        self, results: list[Result], findings: list[Finding], named: Sequence[str]
    ) -> None:
        self.findings = findings
        """One for each check that failed. Its `kind` is the name of the check."""
        self._results, self._named = results, named

    @property
    def passed(self) -> list[str]:
        """The checks that ran and found nothing."""
        failed = {finding.kind for finding in self.findings}
        names = (result.check for result in self._results if result.status == "passed")
        return [name for name in dict.fromkeys(names) if name not in failed]

    @property
    def skipped(self) -> dict[str, str]:
        """The checks that could not be made, each with the reason."""
        ran = {result.check for result in self._results if result.status != "skipped"}
        skipped = (result for result in self._results if result.check not in ran)
        return {result.check: result.lines[0] for result in skipped}

    @property
    def verdict(self) -> str:
        """The first finding, or else which checks passed, and which were skipped and why."""
        if self.findings:
            return self.findings[0].message.partition("\n")[0]
        passed = ", ".join(self.passed)
        checked = (result.model for result in self._results if result.status == "passed")
        models = " and ".join(dict.fromkeys(checked))
        sentences = [
            f"No problem found in {models} by these checks: {passed}."
            if passed
            else "Nothing was checked."
        ]
        for result in self._results:
            if result.status == "skipped":
                sentences.append(f"Skipped {self._title(result)}, because {result.lines[0]}.")
            sentences += result.omissions
        return " ".join(sentences)

    def assert_ok(self) -> None:
        """Raise `AssertionError` on a finding, if no check ran, or if a named one did not."""
        __tracebackhide__ = True
        if self.findings:
            raise AssertionError("\n\n".join(finding.message for finding in self.findings))
        if not self.passed or not self.skipped.keys().isdisjoint(self._named):
            raise AssertionError(f"The checks do not show that the model is sound. {self.verdict}")

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A Report has no truth value, since a check may pass, fail or be skipped. "
            "Call assert_ok(), or read findings."
        )

    def __str__(self) -> str:
        width = max(len(self._title(result)) for result in self._results)
        lines = []
        for result in self._results:
            first, *details = result.sentences()
            mark = {"passed": "✓", "failed": "⚠", "skipped": "-"}[result.status]
            lines.append(f"{mark} {self._title(result):<{width}}  {first}")
            lines += [f"{'':<{width + 4}}{detail}" for detail in details]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _title(self, result: Result) -> str:
        is_alone = len({other.model for other in self._results}) == 1
        return result.check if is_alone else f"{result.check} of {result.model}"
