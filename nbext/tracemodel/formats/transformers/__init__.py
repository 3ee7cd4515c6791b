"""The files of transformers' `model_addition_debugger_context`."""

from tracemodel.formats.transformers.reader import read, recognizes
from tracemodel.formats.transformers.writer import write

__all__ = ["read", "recognizes", "write"]
