"""Says which token lies at each position of a recorded tensor, where the trace proves it.

    tokens = Tokens(log, vocabularies)
    labels = tokens.of_slot(slot)          # or None
    labels.axes[1]                         # the ids along axis 1, ready to broadcast

`vocabulary` picks the tokenizer, and `sequences` follows the ids through the model.
"""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracemodel.log.errors import TensorUnavailable
from tracemodel.log.index import Column
from tracemodel.log.log import Log
from tracemodel.log.schema import NONE, CallFlag, Role
from tracemodel.views import sequences
from tracemodel.views.sequences import Shape, Stream, shape_of
from tracemodel.views.vocabulary import Table, Vocabulary, match

_NO_TOKENS = re.compile(r"(?<![a-z])(pos|wpe)|position|type|segment|relative|bias|mask")
"""In the name of an embedding or of ids that count something else."""
_CACHED = re.compile(r"(?!.*cross).*\.(keys|values)")
_MOST_PROBED = 64


class Labels(NamedTuple):
    vocabulary: Vocabulary
    axes: Mapping[int, Column]
    """By axis, ids that broadcast to the shape of the tensor. `NONE` is unknown."""
    names: Mapping[int, str]
    holds_ids: bool = False
    holds_logits: bool = False


class Tokens:
    def __init__(self, log: Log, vocabularies: Sequence[Vocabulary]) -> None:
        self._log, self._vocabularies = log, vocabularies
        self._tables = _tables_of(log) if vocabularies else {}
        self._matches = match(vocabularies, self._tables.values())
        self._embeddings = self._without_positions(
            [site for site, table in self._tables.items() if len(self._matches[table]) == 1]
        )
        """The vocabulary of each site that looks up tokens."""
        self._streams = sequences.Streams(log, self._embeddings)

    @property
    def remark(self) -> str:
        """Why there are no tokens, if the user has reason to expect some."""
        for rivals in self._matches.values():
            if len(rivals) > 1:
                names = " and ".join(rival.variable for rival in rivals)
                return f"No tokens are shown, since {names} fit alike. Pick one with --tokenizer."
        if self._embeddings or not self._vocabularies or self._vocabularies[0].variable:
            return ""
        size, rows = self._vocabularies[0].size, [table.rows for table in self._tables.values()]
        found = (
            f"the largest embedding has {max(rows):,} rows" if rows else "no embedding was recorded"
        )
        return f"No tokens are shown: the tokenizer has {size:,}, and {found}."

    def of_slot(self, slot: int) -> Labels | None:
        log = self._log
        is_gradient = log.slots[slot].role == Role.GRAD
        slot = log.slots[slot].grad_of if is_gradient else slot
        row, shape = log.slots[slot], shape_of(log, slot)
        if not self._embeddings or not shape:
            return None
        if row.role in (Role.PARAMETER, Role.BUFFER):
            return self._of_table(row.call, shape)
        if sequences.holds_attention(log, slot):
            return self.of_attention(sequences.maker_of(log, slot), shape)
        if "int" in log.signature_of(row.value).dtype:
            return self._of_ids(slot)
        labels = self._of_stream(self._streams.of(slot), len(shape))
        if (vocabulary := self._scored_by(slot)) is None:
            return labels
        last = len(shape) - 1
        labels = labels or Labels(vocabulary, {}, {})
        axes = {**labels.axes, last: _spread(np.arange(shape[-1]), [last], len(shape))}
        names = {**labels.names, last: "vocabulary"}
        return Labels(vocabulary, axes, names, holds_logits=not is_gradient)

    def of_attention(self, call: int, shape: Shape) -> Labels | None:
        """For `[batch, heads, queries, keys]`, or the same without heads, made within `call`."""
        log = self._log
        call = call if (around := sequences.attention_around(log, call)) == NONE else around
        inputs = [slot for slot in sequences.contents_of(log, call) if len(shape_of(log, slot)) > 2]
        if not inputs or (stream := self._streams.of(inputs[0])) is None:
            return None
        queries, vocabulary = self._by_row(stream, call), self._vocabulary_of(stream.lookup)
        if queries is None or queries.shape != (shape[0], shape[-2]):
            return None
        others = [slot for slot in inputs if log.slots[slot].value != log.slots[inputs[0]].value]
        memory = self._streams.of(others[0]) if others else stream
        keys = None
        if memory is not None and self._vocabulary_of(memory.lookup) is vocabulary:
            keys = self._by_row(memory, call)
        if others and sequences.attention_around(log, call) == NONE:
            # A block's mask may be for either of its two sequences.
            keys = None
        elif keys is not None and memory == stream and keys.shape[1] < shape[-1]:
            keys = self._with_past(stream.lookup, shape[-1])
        last = len(shape) - 1
        axes = {last - 1: _spread(queries, [0, last - 1], len(shape))}
        if keys is not None and keys.shape == (shape[0], shape[-1]):
            axes[last] = _spread(keys, [0, last], len(shape))
        return Labels(vocabulary, axes, {})

    def of_cache(self, call: int, name: str, shape: Shape) -> Labels | None:
        """For the keys or values, `[batch, heads, tokens, width]`, in a cache that `call` found."""
        lookups, length = self._lookups_with(call), self._text_length(call)
        if len(lookups) != 1 or length is None or len(shape) != 4 or not _CACHED.fullmatch(name):
            return None
        new, text = self._ids(lookups[0]), self._with_past(lookups[0], length)
        if new is None or text is None or len(text) != shape[0]:
            return None
        # The layers before this call have already added the step's own tokens.
        if shape[2] not in (length, length - new.shape[1]):
            return None
        axes = {2: _spread(text[:, : shape[2]], [0, 2], 4)}
        return Labels(self._vocabulary_of(lookups[0]), axes, {1: "head", 2: "token"})

    # The steps of a generation

    @cached_property
    def generates(self) -> bool:
        """Whether steps go on with the text of the step before."""
        calls = self._lookups[:_MOST_PROBED].tolist()
        return not self._log.training.starts and any(map(self._continues, calls))

    def read_in(self, step: int) -> tuple[Vocabulary, list[int]] | None:
        """The ids of the first row that are new in this step. Of a translation, the decoder's."""
        calls = self._lookups[self._log.index.calls["step"][self._lookups] == step]
        ids = self._ids(call := int(calls[-1])) if len(calls) else None
        if ids is None or ids.ndim != 2 or not ids.size:
            return None
        return self._vocabulary_of(call), ids[0, -1 if self._extends(call) else 0 :].tolist()

    @cached_property
    def _lookups(self) -> Column:
        return np.flatnonzero(np.isin(self._log.index.calls["site"], [*self._embeddings]))

    def _previous(self, lookup: int) -> int:
        """The embedding's call just before, or `NONE` if that was not recorded."""
        log, row = self._log, self._log.calls[lookup]
        calls = log.calls_at(row.site)
        before = int(calls[calls.searchsorted(lookup) - 1])
        return before if log.calls[before].ordinal == row.ordinal - 1 else NONE

    def _continues(self, lookup: int) -> bool:
        log, before, ids = self._log, self._previous(lookup), self._ids(lookup)
        if before == NONE or ids is None or log.calls[before].step == log.calls[lookup].step:
            return False
        has_cache = log.calls[log.root_of(lookup)].flags & CallFlag.STATEFUL
        is_decoding = ids.shape[1:] == (1,) and (has_cache or self._in_generate(lookup))
        return bool(is_decoding) or self._extends(lookup)

    def _extends(self, lookup: int) -> bool:
        """Whether its ids are the last call's and one more, as in a generation without a cache."""
        before = self._previous(lookup)
        ids, earlier = self._ids(lookup), None if before == NONE else self._ids(before)
        if ids is None or earlier is None or ids.ndim != 2 or ids.shape[1] < 2:
            return False
        # Once the context is full, each step drops its first token.
        return any(np.array_equal(ids[:, :-1], earlier[..., start:]) for start in (0, 1))

    def _in_generate(self, call: int) -> bool:
        frames = self._log.frames_of(self._log.calls[self._log.root_of(call)].stack)
        return any(frame.function.rpartition(".")[2] == "generate" for frame in frames)

    def _with_past(self, lookup: int, length: int) -> Column | None:
        """The last `length` ids that the embedding looked up, if they are what a cache holds."""
        parts: list[Column] = []
        first, missing = lookup, length
        while missing > 0 and lookup != NONE:
            ids = self._ids(lookup)
            if ids is None or ids.ndim != 2 or (parts and len(ids) != len(parts[0])):
                return None
            if self._text_length(lookup) not in (None, missing):
                return None
            parts.append(ids)
            first, missing, lookup = lookup, missing - ids.shape[1], self._previous(lookup)
        # The user's own loop may take turns between caches, unless it has fed only this one.
        if missing or not (self._in_generate(first) or self._log.calls[first].ordinal == 0):
            return None
        past = np.concatenate(parts[::-1], axis=1)
        if len(np.unique(parts[-1], axis=0)) < len(past):
            # Rows with one prompt may be beams, which swap their caches at every step.
            past[:, parts[-1].shape[1] : -parts[0].shape[1]] = NONE
        return past

    def _text_length(self, call: int) -> int | None:
        """How long the text is with this step's tokens, if the model was told their positions."""
        given = self._log.values_of(self._log.root_of(call), Role.INPUT)
        told = [given[name] for name in ("cache_position", "position_ids") if name in given]
        last = self._log.values[told[0]].max if told else math.nan
        return int(last) + 1 if math.isfinite(last) else None

    # The kinds of tensors

    def _of_stream(self, stream: Stream | None, ndim: int) -> Labels | None:
        if stream is None or not stream.axes or (ids := self._ids(stream.lookup)) is None:
            return None
        axes = dict.fromkeys(stream.axes, _spread(ids, stream.axes, ndim))
        is_column = ids.shape[-1] == 1 < ids.size
        names = {} if is_column else {stream.axes[-1]: "token"}
        return Labels(self._vocabulary_of(stream.lookup), axes, names)

    def _of_table(self, call: int, shape: Shape) -> Labels | None:
        site = self._log.calls[call].site
        if site not in self._embeddings or shape[0] != self._tables[site].rows:
            return None
        rows = _spread(np.arange(shape[0]), [0], len(shape))
        return Labels(self._embeddings[site], {0: rows}, {0: "vocabulary"})

    def _of_ids(self, slot: int) -> Labels | None:
        """For the very ids that an embedding of this step looked up."""
        log, row = self._log, self._log.slots[slot]
        if _NO_TOKENS.search(log.names[row.name]) or _is_counter(log, log.calls[row.call].site):
            return None
        for lookup in self._lookups_with(row.call):
            if row.value in log.values_of(lookup, Role.INPUT).values():
                ndim = len(shape_of(log, slot))
                labels = self._of_stream(Stream(lookup, tuple(range(ndim))), ndim)
                return labels and labels._replace(holds_ids=True)
        return None

    def _scored_by(self, slot: int) -> Vocabulary | None:
        """The vocabulary of which the last axis has a score for each token."""
        log, row = self._log, self._log.slots[slot]
        root, width = log.root_of(row.call), shape_of(log, slot)[-1]
        maker = log.site_of(sequences.maker_of(log, slot))
        is_named = "logits" in log.names[row.name] or maker.path.endswith("lm_head")
        is_last = maker.type == "Linear" and self._is_last_layer(sequences.maker_of(log, slot))
        is_result = row.value in log.values_of(root, Role.OUTPUT).values()
        for lookup in reversed(self._lookups_with(root)):
            if self._tables[log.calls[lookup].site].rows == width:
                # A model without a head returns its hidden state, which may be as wide by chance.
                hidden = [shape_of(log, out)[-1:] for out in log.slots_of(lookup, Role.OUTPUT)]
                if is_named or ((is_last or is_result) and (width,) not in hidden):
                    return self._vocabulary_of(lookup)
        return None

    def _is_last_layer(self, call: int) -> bool:
        index, root = self._log.index, self._log.root_of(call)
        later = (index.enters > index.enters[call]) & (index.enters < index.exits[root])
        return not index.by_site(lambda site: site.type == "Linear")[later].any()

    # Embeddings and their ids

    def _without_positions(self, sites: list[int]) -> dict[int, Vocabulary]:
        """A table of positions can be as long as the vocabulary, but its ids only count up."""

        def counts_up(site: int) -> bool:
            ids = self._ids(int(self._log.calls_at(site)[0]))
            # One 0 does not count up. It is the token with which a decoder may start.
            if ids is None or ids.shape[-1] < 2:
                return False
            return bool((ids == np.arange(ids.shape[-1])).all())

        sites = [site for site in sites if not counts_up(site)] or sites[:1]
        return {site: self._matches[self._tables[site]][0] for site in sites}

    def _lookups_with(self, call: int) -> list[int]:
        """Those within the same outermost call."""
        index, root = self._log.index, self._log.root_of(call)
        enters = index.enters[self._lookups]
        is_within = (index.enters[root] <= enters) & (enters < index.exits[root])
        lookups: list[int] = self._lookups[is_within].tolist()
        return lookups

    def _vocabulary_of(self, lookup: int) -> Vocabulary:
        return self._embeddings[self._log.calls[lookup].site]

    def _ids(self, lookup: int) -> Column | None:
        """`None` if they were not kept. A label is not worth running the model again."""
        for slot in self._log.slots_of(lookup, Role.INPUT)[:1]:
            with suppress(TensorUnavailable):
                if shape_of(self._log, slot):
                    return self._log.materialize(self._log.slots[slot].value).long().numpy()
        return None

    def _by_row(self, stream: Stream, attention: int) -> Column | None:
        """The stream's ids as `[batch, position]`, the way that this layer reads them."""
        ids = self._ids(stream.lookup)
        if ids is None or ids.ndim != 2:
            return None
        ids = ids.transpose(np.argsort(stream.axes))
        is_swapped = self._log.site_of(attention).attributes.get("batch_first") == "False"
        return ids.T if is_swapped else ids


def _spread(ids: Column, axes: Sequence[int], ndim: int) -> Column:
    """The ids with their axes at these places among `ndim`, and length 1 elsewhere."""
    wide = ids.reshape(ids.shape + (1,) * (ndim - ids.ndim))
    return np.moveaxis(wide, range(ids.ndim), axes)


def _is_counter(log: Log, site: int) -> bool:
    return bool(_NO_TOKENS.search(log.sites[site].path.rpartition(".")[2].lower()))


def _tables_of(log: Log) -> dict[int, Table]:
    """The embeddings that ran, by site."""
    tables = {}
    for number, site in enumerate(log.sites):
        rows = site.attributes.get("num_embeddings", "")
        is_table = rows.isdecimal() and "Bag" not in site.type and not _is_counter(log, number)
        if is_table and len(calls := log.calls_at(number)):
            owners = (log.site_of(call).attributes for call in log.ancestors_of(int(calls[0])))
            names = (attributes.get("name_or_path", "''") for attributes in owners)
            tables[number] = Table(int(rows), next((name for name in names if name != "''"), ""))
    return tables
