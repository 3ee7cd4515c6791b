"""The dumps of msprobe's `PrecisionDebugger`."""

from tracemodel.formats.msprobe.layout import recognizes
from tracemodel.formats.msprobe.reader import read
from tracemodel.formats.msprobe.writer import write

__all__ = ["read", "recognizes", "write"]
