"""Turns ids into the text of tokens, and decides which tokenizer belongs to which embedding."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from tracemodel.log import forms
from tracemodel.log.errors import OptionError

_TOKENIZERS = {
    ("transformers", "PreTrainedTokenizerBase"),
    ("tokenizers", "Tokenizer"),
    ("tokenizers", "BaseTokenizer"),
    ("tiktoken", "Encoding"),
    ("sentencepiece", "SentencePieceProcessor"),
}
"""By package and class, so that none of them is imported."""
_LONGEST_TOKEN = 40
_MOST_ADDED = 8
"""Tokens such as `[PAD]`, which are often added without giving the embedding a row."""
_SIGNS = {"\n": "↵", "\t": "⇥"}


class Table(NamedTuple):
    """An embedding's table, which a vocabulary may fit."""

    rows: int
    checkpoint: str
    """The `name_or_path` of its model as the log has it, or nothing."""


class Vocabulary:
    """Takes a tokenizer, or the tokens themselves as a list or as a dictionary by id."""

    def __init__(self, tokenizer: Any, variable: str = "") -> None:
        """`variable` holds it in the notebook. Without one, the user has chosen it."""
        # A processor of images or sound holds the tokenizer of its texts.
        held = getattr(tokenizer, "tokenizer", None)
        tokenizer = held if _is_tokenizer(held) and not _is_tokenizer(tokenizer) else tokenizer
        self.variable = variable
        self.size = _size_of(tokenizer)
        self._tokenizer = tokenizer
        name = getattr(tokenizer, "name_or_path", "")
        self._checkpoint = forms.hidden_text(name) if isinstance(name, str) and name else ""

    def text(self, token: int) -> str | None:
        """With signs for what would be invisible. `None` if it has no such token."""
        if not 0 <= token < self.size:
            return None
        try:
            text = self._decode(token)
        except Exception:
            # Some vocabularies have holes. The picture is then still worth drawing.
            return None
        shown = "".join(
            letter if letter.isprintable() else _SIGNS.get(letter, ascii(letter)[1:-1])
            for letter in text
        )
        return forms.shorten(shown if shown.strip() else "␣" * len(shown), _LONGEST_TOKEN) or None

    def fits(self, table: Table) -> bool:
        """Tables are often padded, but other vocabularies lie as near: 50,257, 50,265, 50,277.

        So one that was only found must have the model's name, or else its very size.
        """
        spare = table.rows - self.size
        if not self.variable or self.is_named_as(table):
            return -_MOST_ADDED <= spare <= max(256, self.size // 20)
        if table.rows in (self.size, getattr(self._tokenizer, "vocab_size", None)):
            return True
        is_rounded_up = table.rows % 64 == 0 and 0 < spare < min(128, self.size // 100)
        return is_rounded_up and not table.checkpoint

    def is_named_as(self, table: Table) -> bool:
        return bool(table.checkpoint) and forms.canonical(table.checkpoint) == self._checkpoint

    def is_like(self, other: Vocabulary) -> bool:
        """Whether the two are copies of one tokenizer."""
        if self._tokenizer is other._tokenizer:
            return True
        ours, theirs = (getattr(one._tokenizer, "get_vocab", None) for one in (self, other))
        return ours is not None and theirs is not None and ours() == theirs()

    def _decode(self, token: int) -> str:
        tokenizer = self._tokenizer
        if not hasattr(tokenizer, "decode"):
            return str(tokenizer[token])
        lookups = ("convert_ids_to_tokens", "id_to_token", "id_to_piece")
        lookup = next(filter(None, (getattr(tokenizer, name, None) for name in lookups)), None)
        piece = str((lookup(token) if lookup else None) or "")
        text = str(tokenizer.decode([token]))
        # Decoding drops special tokens and SentencePiece's space, and spoils part of a character.
        if piece and (not text or "\ufffd" in text or piece.startswith("▁")):
            return piece.replace("▁", " ")
        return text


def _size_of(tokenizer: Any) -> int:
    if isinstance(tokenizer, Mapping):
        if tokenizer and all(isinstance(token, int) for token in tokenizer):
            return int(max(tokenizer)) + 1
    elif isinstance(tokenizer, list | tuple):
        if tokenizer and all(isinstance(token, str) for token in tokenizer):
            return len(tokenizer)
    elif callable(getattr(tokenizer, "decode", None)) and not isinstance(tokenizer, type | bytes):
        for name in ("__len__", "get_vocab_size", "n_vocab", "vocab_size"):
            size: Callable[[], int] | int | None = getattr(tokenizer, name, None)
            if size is not None:
                return int(size() if callable(size) else size)
    raise OptionError(
        "tokenizer takes a tokenizer, which has decode() and a size, or a list of the tokens, "
        f"not this {type(tokenizer).__name__}."
    )


def _is_tokenizer(item: object) -> bool:
    classes = type(item).__mro__
    return any((str(c.__module__).partition(".")[0], c.__name__) in _TOKENIZERS for c in classes)


def tokenizers_in(variables: Mapping[str, Any]) -> dict[str, object]:
    """No code of the variables' own is run. IPython's `_` and `_3` are no names of the user's."""
    return {
        name: item
        for name, item in list(variables.items())
        if type(name) is str and not name.startswith("_") and _is_tokenizer(item)
    }


def match(
    vocabularies: Sequence[Vocabulary], tables: Iterable[Table]
) -> dict[Table, list[Vocabulary]]:
    """For each table, the different vocabularies that may be its own. One is a match."""
    found: dict[Table, list[Vocabulary]] = {table: [] for table in tables}
    for vocabulary in vocabularies:
        fitting = [table for table in found if vocabulary.fits(table)]
        named = [table for table in fitting if vocabulary.is_named_as(table)]
        # Of two models whose sizes are both near, it belongs to one.
        rows = min(
            (table.rows for table in named or fitting),
            key=lambda rows: abs(rows - vocabulary.size),
            default=0,
        )
        for table in fitting:
            if table.rows == rows:
                found[table].append(vocabulary)
    for table, rivals in found.items():
        rivals = [rival for rival in rivals if rival.is_named_as(table)] or rivals
        found[table] = rivals[:1] + [rival for rival in rivals[1:] if not rival.is_like(rivals[0])]
    return found
