"""Figures as Markdown."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

from tests.benchmarks.processes import Missing

Unit: TypeAlias = Callable[[float], str]


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def size(amount: float) -> str:
    for unit, scale, least in (("MB", 1e6, 1e6), ("kB", 1e3, 1e4)):
        if abs(amount) >= least:
            return f"{amount / scale:,.{0 if abs(amount) >= 10 * scale else 1}f} {unit}"
    return f"{amount:,.0f} B"


def multiple(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1}f}"


def shown(figure: float | Missing, unit: Unit) -> str:
    return figure.word if isinstance(figure, Missing) else unit(figure)


def field(result: Mapping[str, float] | Missing, name: str) -> float | Missing:
    return result if isinstance(result, Missing) else result[name]


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (heading, ["---"] * len(heading), *rows))


def notes(results: Mapping[str, object]) -> list[str]:
    """A list of the reasons for missing figures, as one paragraph or none."""
    lines = [
        f"- {label}: {result.word} ({result.reason})."
        for label, result in results.items()
        if isinstance(result, Missing) and result.reason
    ]
    return ["\n".join(lines)] if lines else []
