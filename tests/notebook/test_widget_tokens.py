"""Tokens on a picture's axes: the right ones, or none.

The oracle runs a model again on a longer text. Only an axis that grows with it is one of tokens.
"""

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from torch import nn

import tracemodel
from tests.notebook.asking import ask, every_row
from tracemodel.log.schema import NONE
from tracemodel.views.sequences import shape_of
from tracemodel.views.tokens import Tokens
from tracemodel.views.vocabulary import Vocabulary

SIZE = 64
WORDS = [f"w{number}" for number in range(SIZE)]
SPECIAL = {"vocab_size": SIZE, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
SMALL = {
    "hidden_size": 8,
    "intermediate_size": 16,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
}
EAGER = {"attn_implementation": "eager"}


def gpt2(**settings):
    sizes = {"n_embd": 8, "n_head": 4, "n_layer": 2, "n_positions": SIZE}
    return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes | SPECIAL | EAGER | settings)).eval()


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 16, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(**sizes, **SPECIAL, **EAGER, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config).eval()


def clip():
    """Its image has four patches and a class token."""
    image = {**SMALL, "image_size": 8, "patch_size": 4}
    return hf.CLIPModel(
        hf.CLIPConfig(
            text_config=SMALL | SPECIAL | {"eos_token_id": 1}, vision_config=image, **EAGER
        )
    )


class Translator(nn.Module):
    """Positions come first in torch's own layers."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(SIZE, 8), nn.Linear(8, SIZE)
        self.encoder, self.decoder = (
            nn.TransformerEncoderLayer(8, 4, 16),
            nn.MultiheadAttention(8, 4),
        )

    def forward(self, source, target):
        memory = self.encoder(self.embed(source).transpose(0, 1))
        return self.head(self.decoder(self.embed(target.T), memory, memory)[0])


class Shuffler(nn.Module):
    """Gives its second layer a tensor of the text's shape, which need not be the text."""

    def __init__(self, make, queries=1):
        super().__init__()
        self.embed, self.layer, self.make = nn.Embedding(SIZE, 8), nn.Linear(8, 8), make
        self.queries = nn.Parameter(torch.randn(queries, 8))

    def forward(self, ids, patches=None):
        return self.layer(self.make(self.embed(ids), patches, self.queries))


def ids(rows, length, seed=0):
    return torch.randint(1, SIZE, (rows, length), generator=torch.Generator().manual_seed(seed))


def trace_of(run_model, **options):
    with tracemodel.trace(**options) as run, torch.no_grad():
        run_model()
    return run


def labels_of(run):
    tokens = Tokens(run._log, [Vocabulary(WORDS)])
    return [tokens.of_slot(slot) for slot in range(len(run._log.slots))]


MODELS = {
    "gpt2": (gpt2, lambda model, a, b: model(a)),
    "qwen3": (
        lambda: hf.Qwen3ForCausalLM(
            hf.Qwen3Config(**SMALL, **SPECIAL, **EAGER, num_key_value_heads=2, head_dim=8)
        ),
        lambda model, a, b: model(a),
    ),
    "bert": (
        lambda: hf.BertModel(
            hf.BertConfig(**SMALL, **SPECIAL, **EAGER, max_position_embeddings=SIZE)
        ),
        lambda model, a, b: model(a),
    ),
    "t5": (t5, lambda model, a, b: model(a, decoder_input_ids=b)),
    "clip": (clip, lambda model, a, b: model(a, pixel_values=torch.randn(len(a), 3, 8, 8))),
    "torch": (Translator, lambda model, a, b: model(a, b)),
}


@pytest.mark.parametrize(("name", "ops"), [*((name, False) for name in MODELS), ("gpt2", True)])
def test_only_axes_that_grow_with_a_text_get_its_tokens(name, ops):
    build, call = MODELS[name]
    model = build().eval()
    # With these lengths, no axis can be taken for another.
    longer = ids(3, 11), ids(3, 13, 1)
    apart = trace_of(lambda: call(model, *longer), ops=ops)._log
    # As many tokens as there are heads, patches, features, or rows in the batch.
    for rows, length in ((1, 4), (2, 5), (1, 8), (4, 4), (2, 7)):
        texts = {11: ids(rows, length), 13: ids(rows, length, 1)}
        run = trace_of(lambda texts=texts: call(model, *texts.values()), ops=ops)
        found, possible = 0, 0
        for slot, labels in enumerate(labels_of(run)):
            truth = shape_of(apart, slot)
            possible += bool({*truth} & {*texts})
            found += labels is not None
            for axis, shown in labels.axes.items() if labels else ():
                if labels.names.get(axis) == "vocabulary":
                    assert truth[axis] == SIZE and axis in (0, len(truth) - 1)
                elif truth[axis] not in (1, 3):
                    text = texts[truth[axis]].numpy()
                    assert np.array_equal(np.moveaxis(shown, axis, -1).reshape(-1, length), text)
        if length == 7:
            assert found > (0.4 if ops else 0.7) * possible


@pytest.mark.parametrize("ops", [False, True])
@pytest.mark.parametrize(
    ("make", "patches", "queries", "is_text"),
    [
        (lambda x, patches, queries: x * 2, None, 1, True),
        (lambda x, patches, queries: x.flip(1), None, 1, False),
        (lambda x, patches, queries: patches * 2, torch.randn(1, 5, 8), 1, False),
        (
            lambda x, patches, queries: torch.cat([queries[None], patches], 1),
            torch.randn(1, 4, 8),
            1,
            False,
        ),
        (lambda x, patches, queries: queries[None], None, 5, False),
    ],
    ids=["text", "flipped", "image", "image with a class token", "learned queries"],
)
def test_a_tensor_of_the_texts_shape_need_not_be_the_text(make, patches, queries, is_text, ops):
    model = Shuffler(make, queries)
    run = trace_of(lambda: model(ids(1, 5), patches), ops=ops)
    assert (labels_of(run)[run["layer"].outputs["output"]._slot] is not None) == is_text


def keys_of_last_step(run, path="transformer.h.1.attn", name="output.1"):
    labels = labels_of(run)[run[path, -1].outputs[name]._slot]
    return labels.axes[3][:, 0, 0].tolist() if 3 in labels.axes else None


def test_keys_in_a_cache_are_the_tokens_of_earlier_steps():
    model, prompt, results = gpt2(), ids(2, 4), []

    def generate(**options):
        results.append(model.generate(prompt, max_new_tokens=4, do_sample=True, **options))

    run = trace_of(lambda: (generate(), generate()))
    assert keys_of_last_step(run) == results[-1][:, :-1].tolist()
    beams = keys_of_last_step(trace_of(lambda: generate(num_beams=2)))
    assert beams[0][:-1] == [*prompt[0].tolist(), NONE, NONE]
    assert keys_of_last_step(trace_of(generate, steps=[0, 1, 3])) is None


def test_a_translation_attends_to_its_source_and_to_its_own_past():
    model, source, results = t5(), ids(1, 3), []
    run = trace_of(
        lambda: results.append(model.generate(source, max_new_tokens=3, output_attentions=True))
    )
    layer = "decoder.block.1.layer"
    assert (
        keys_of_last_step(run, f"{layer}.0.SelfAttention", "output.2") == results[0][:, :3].tolist()
    )
    assert keys_of_last_step(run, f"{layer}.1.EncDecAttention", "output.2") == source.tolist()


def test_a_loop_that_takes_turns_between_caches_gets_no_past():
    model = gpt2()

    def take_turns():
        first, _ = (model(ids(1, 4, seed))[1] for seed in (0, 1))
        model(ids(1, 1), first)

    assert keys_of_last_step(trace_of(take_turns)) is None


def tile_of(widget, path, name, **window):
    rows = every_row(widget, "tensors", listing={})
    slot = next(row["slot"] for row in rows if row["path"].endswith(path) and row["name"] == name)
    opened = ask(widget, "materialize", slot=slot)
    shape, layout = opened["shape"], opened["layout"]
    spans = {
        side: {"axis": layout[side], "start": 0, "stop": shape[layout[side]], "cells": 99}
        for side in ("rows", "columns")
    }
    return opened, ask(widget, "tile", slot=slot, **{"index": [0] * len(shape)} | spans | window)


def words(text):
    return [WORDS[token] for token in text.tolist()]


def test_ids_positions_and_top_tokens_reach_the_picture(shell):
    model, text = gpt2(), ids(2, 5)
    widget = trace_of(lambda: model(text), tokenizer=WORDS).widget()
    shown = tile_of(widget, "wte", "input")[1]["tokens"]
    assert (shown["cells"], shown["columns"]) == ([words(row) for row in text], None)
    assert "tokens" not in tile_of(widget, "wpe", "input")[1]
    shown = tile_of(widget, "lm_head", "output", index=[1, 0, 0])[1]["tokens"]
    assert (shown["rows"], shown["columns"]) == (words(text[1]), WORDS)
    expected = model(text).logits[1, 4].softmax(0).topk(5)
    top = shown["predictions"][4]["top"]
    assert [token["text"] for token in top] == words(expected.indices)
    assert [token["share"] for token in top] == pytest.approx(expected.values.tolist())
    assert not widget._screen["generates"]


def test_fused_attention_and_the_cache_have_tokens_too(shell):
    model = gpt2(attn_implementation="sdpa")
    with tracemodel.trace(tokenizer=WORDS) as run:
        text = words(model.generate(ids(1, 3), max_new_tokens=3, do_sample=True)[0])
    call = run["transformer.h.1.attn", 2]

    def along(axis, name, length):
        rows = {"axis": axis, "start": 0, "stop": length, "cells": 9}
        columns = {"axis": 1, "start": 0, "stop": 4, "cells": 9}
        window = {"index": [0] * 4, "rows": rows, "columns": columns}
        return ask(run.widget(), "tile", slot=[call.id, name], **window)["tokens"]["rows"]

    assert along(3, None, 5) == text[:5]
    for name, tensor in call.cache.items():
        assert along(2, name, tensor.shape[2]) == text[: 5 if ".0." in name else 4]


def test_a_rerun_and_a_zoom_keep_the_tokenizer(shell):
    model, text = gpt2(), ids(1, 5)
    run = trace_of(lambda: model(text), tokenizer=WORDS)
    for again in (run.rerun({run["lm_head"].output: torch.neg}), run.roots[0].zoom()):
        assert tile_of(again.widget(), "lm_head", "output")[1]["tokens"]["rows"] == words(text[0])


def test_a_hidden_state_as_wide_as_the_vocabulary_is_no_logits(shell):
    model = gpt2(n_embd=SIZE).transformer
    widget = trace_of(lambda: model(ids(1, 5)), tokenizer=WORDS).widget()
    assert tile_of(widget, "ln_f", "output")[1]["tokens"]["columns"] is None


@pytest.mark.parametrize("use_cache", [True, False])
def test_steps_are_named_by_their_tokens(shell, use_cache):
    model = gpt2()
    with tracemodel.trace(tokenizer=WORDS) as run:
        text = model.generate(ids(1, 2), max_new_tokens=3, do_sample=True, use_cache=use_cache)
    first, second, *others, last = words(text[0])
    rows = ask(run.widget(), "stepTokens", page=0)["rows"]
    assert [row["text"] for row in rows] == [first + second, *others]
    assert [row["returned"] for row in rows] == [None, None, last]
    assert run.widget()._screen["generates"]


def tokenizer_of(prefix, size=SIZE, name=""):
    vocabulary = {f"{prefix}{number}": number for number in range(size)}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, f"{prefix}0"))
    return hf.PreTrainedTokenizerFast(tokenizer_object=inner, name_or_path=name)


@pytest.mark.parametrize(
    ("variables", "prefix"),
    [
        ({"a": ("a",), "other": ("b", 30)}, "a"),
        ({"a": ("a",), "copy": ("a",)}, "a"),
        ({"a": ("a",), "b": ("b",)}, None),
        ({"a": ("a",), "b": ("b", SIZE, "org/model")}, "b"),
        ({"near": ("a", SIZE - 2, "org/other")}, None),
        ({"padded": ("a", SIZE - 2, "org/model")}, "a"),
    ],
    ids=str,
)
def test_the_notebooks_tokenizer_is_used_only_if_it_alone_fits(shell, variables, prefix):
    model = gpt2(name_or_path="org/model")
    shell.user_ns.update({name: tokenizer_of(*made) for name, made in variables.items()})
    run = trace_of(lambda: model(torch.tensor([[7, 3]])))
    # The name may hold another tokenizer by the time that the trace is looked at.
    shell.user_ns[next(iter(variables))] = tokenizer_of("later")
    opened, cells = tile_of(run.widget(), "ln_f", "output")
    assert cells.get("tokens", {}).get("rows") == (prefix and [f"{prefix}7", f"{prefix}3"])
    assert ("a and b fit alike" in opened["remark"]) == (prefix is None and len(variables) > 1)


def test_a_wrong_tokenizer_is_refused_or_left_unused(shell):
    with pytest.raises(ValueError, match="tokenizer takes a tokenizer"):
        tracemodel.trace(tokenizer="gpt2")
    model = gpt2()
    run = trace_of(lambda: model(ids(1, 3)), tokenizer=tokenizer_of("a", 500))
    opened, cells = tile_of(run.widget(), "ln_f", "output")
    assert "tokens" not in cells and "has 500, and the largest embedding has 64" in opened["remark"]


@pytest.mark.parametrize("seed", [0, 1])
def test_a_comparison_has_tokens_only_if_both_runs_read_them(shell, seed):
    model, texts = gpt2().transformer, (ids(1, 5), ids(1, 5, seed))
    runs = [trace_of(lambda text=text: model(text), tokenizer=WORDS) for text in texts]
    widget = tracemodel.compare(*runs).widget()
    rows = ask(widget, "metrics", call=runs[0]["ln_f"].id, page=0)["rows"]
    spans = {
        side: {"axis": axis, "start": 0, "stop": 5, "cells": 9}
        for side, axis in (("rows", 1), ("columns", 2))
    }
    row = next(row["row"] for row in rows if row["role"] == "output")
    cells = ask(widget, "differenceTile", row=row, side="difference", index=[0] * 3, **spans)
    assert cells["tokens"]["rows"] == (None if seed else words(texts[0][0]))
