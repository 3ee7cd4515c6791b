"""The dumps of msprobe's `PrecisionDebugger`.

Each process writes a folder for each step, with three JSON files that are keyed by the names of
calls: `dump.json` has their tensors, `stack.json` their stacks and `construct.json` their parents.
Any of them may be missing, so the reader nests the calls by the best evidence that is there.

`folders` finds the files, and `names` and `entries` know their keys and values. `reader` fills a
log, with `nesting` and `gradients`, and `writer` goes the other way.
"""

from tracemodel.formats.msprobe.folders import recognizes
from tracemodel.formats.msprobe.reader import read
from tracemodel.formats.msprobe.writer import write

__all__ = ["read", "recognizes", "write"]
