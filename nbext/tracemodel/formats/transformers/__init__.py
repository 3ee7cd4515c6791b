"""The files of transformers' `model_addition_debugger_context`.

Each outermost call is a tree of JSON nodes, in two files: one with the tensors' values, and a
summary without them. The trees have no place for the output of a module with children, so our
exports put those in a third file, which also holds the receipt.

`layout` names the files, and `reader` fills a log from them. `trees` turns a log into the
debugger's nodes, which `writer` writes.
"""

from tracemodel.formats.transformers.reader import read, recognizes
from tracemodel.formats.transformers.writer import write

__all__ = ["read", "recognizes", "write"]
