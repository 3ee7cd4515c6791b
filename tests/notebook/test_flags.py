import re
from pathlib import Path

import pytest
from IPython.core.error import UsageError

from tracemodel.flags import Flags
from tracemodel.notebook import magic


def options(line):
    return magic.parse_line(line, {"chosen": len}).flags.options


def test_an_empty_line_leaves_every_default_alone():
    assert magic.parse_line("", {}) == ("_trace", Flags(prune=True, quiet=False, options={}), None)


@pytest.mark.parametrize("line", ["run --keep all", "--keep all run", "--keep=all 'run' # a note"])
def test_the_name_may_stand_anywhere(line):
    assert magic.parse_line(line, {}) == ("run", Flags(True, False, {"keep": "all"}), None)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("""--include "a b" --include '#*'""", {"include": ["a b", "#*"]}),
        (r"--exclude {a}$b\c", {"exclude": [r"{a}$b\c"]}),
        ("--memory 2 gib", {"memory": "2gib"}),
        ("--filter chosen", {"filter": len}),
        ("--no-grads --max-calls 1_000", {"grads": False, "max_calls": 1000}),
    ],
)
def test_values_arrive_as_typed(line, expected):
    assert options(line) == expected


@pytest.mark.parametrize(
    ("text", "steps"),
    [("0,3,5:7", [0, 3, 5, 6]), (":2", [0, 1]), ("8:", [8, 9]), ("::4", [0, 4, 8])],
)
def test_steps(text, steps):
    chosen = options(f"--steps {text}")["steps"]
    assert [step for step in range(10) if step in chosen] == steps


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("a.b", "cannot be the name of a variable"),
        ("class", "cannot be the name of a variable"),
        ("one two", "unrecognized arguments: two"),
        ("--op", "unrecognized arguments: --op"),
        ("--include", "expected one argument"),
        ("--include 'open", "No closing quotation"),
        ("--keep some", "invalid choice"),
        ("--filter missing", "no variable 'missing'"),
        *[(f"--steps {text}", "names no step") for text in ("-1", "5:2", "1,,2", "a", "::0")],
    ],
)
def test_a_bad_line_says_what_is_wrong(line, complaint):
    with pytest.raises(UsageError, match=complaint):
        options(line)


def test_the_docs_and_the_help_have_the_same_flags():
    docs = (Path(__file__).parents[2] / "docs" / "reference.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"^\| `(--[a-z-]+)", docs, re.MULTILINE))
    assert documented == set(re.findall(r"^  (--[a-z-]+)", magic.describe_flags(), re.MULTILINE))
