"""What the tests of the formats share: samples, edited files, and child processes."""

import json
import os
import resource
from pathlib import Path

import pytest

from tracemodel import TraceFormatError

_SAMPLES = Path(__file__).parents[3] / "shared" / "samples"

RESAVINGS = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "tabs": lambda text: json.dumps(json.loads(text), indent="\t", ensure_ascii=False).encode(),
    "one line": lambda text: json.dumps(json.loads(text), separators=(",", ":")).encode(),
}


def sample(name):
    if not (_SAMPLES / name).exists():
        pytest.skip("the samples of other tools are not here")
    return _SAMPLES / name


def resave(folder, how):
    """Returns the folder, which then has spaces, accents and brackets in its name."""
    for file in folder.rglob("*.json"):
        file.write_bytes(RESAVINGS[how](file.read_text()))
    return folder.rename(folder.with_name("mes données [1]"))


def edit(file, change):
    document = json.loads(file.read_text())
    change(document)
    file.write_text(json.dumps(document))


def contents_of(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


def in_child(work):
    """Returns the child's id. Its exit code is what `work` returns, or 1 if that raises."""
    if (child := os.fork()) == 0:
        try:
            os._exit(work() or 0)
        finally:
            os._exit(1)
    return child


def exit_code(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def errno_on_a_full_disk(save, largest_file):
    def attempt():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))
        with pytest.raises(TraceFormatError, match=r"could not be saved.*too large") as caught:
            save()
        return caught.value.errno

    return exit_code(in_child(attempt))


def outline(run):
    return [(call.path, call.type, call.parent and call.parent.id) for call in run.calls]


def causes(run):
    return [(one.kind, one.call.path, one.call.type) for one in run.findings]
