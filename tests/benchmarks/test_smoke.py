"""The benchmarks still run. No figure is judged here."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_the_command_prints_complete_tables():
    flags = "--quick --section speed scale window --workload tiny --tracer defaults"
    command = [sys.executable, "-m", "tests.benchmarks", *flags.split()]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[2], encoding="utf-8")
    tables = [block.splitlines() for block in output.split("\n\n") if block.startswith("|")]
    assert len(tables) == 4
    for heading, _, *rows in tables:
        for row in rows:
            assert row.count("|") == heading.count("|")
            assert any(character.isdigit() for character in row.split("|")[2]), output
    assert "failed" not in output
