"""Other tools' files for tests: the real samples, and copies saved in other ways."""

import json
from pathlib import Path

import pytest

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


def outline(run):
    return [(call.path, call.type, call.parent and call.parent.id) for call in run.calls]


def causes(run):
    return [(one.kind, one.call.path, one.call.type) for one in run.findings]
