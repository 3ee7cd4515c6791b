"""Our own format, which docs/format.md specifies. Every release must open every earlier one's."""

from tracemodel.formats.native.reading import Ranks, notices_of, read, recognizes
from tracemodel.formats.native.writing import write

__all__ = ["Ranks", "notices_of", "read", "recognizes", "write"]
