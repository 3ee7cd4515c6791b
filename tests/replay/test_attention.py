"""`Call.attention()` and `Call.cache`, against eager attention and against plain hooks."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tracemodel
from tests import models
from tracemodel import ReplayError, TensorUnavailable

IDS = models.tokens(5, batch=2)
PADDED = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
GREEDY = {"max_new_tokens": 3, "min_new_tokens": 3, "do_sample": False}
EAGER = {"output_attentions": True, "return_dict_in_generate": True, **GREEDY}


def noise(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(sum(shape)))


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


def attention_of(module, *args, **kwargs):
    with tracemodel.trace() as run:
        module(*args, **kwargs)
    return run.roots[0].attention()


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("mask", [torch.ones_like(PADDED), PADDED], ids=["whole", "padded"])
def test_every_step_of_generate(implementation, mask):
    model = models.llama(2, attn_implementation=implementation, initializer_range=0.3)
    eager = models.llama(2, attn_implementation="eager", initializer_range=0.3)
    expected = eager.generate(IDS, attention_mask=mask, **EAGER).attentions
    with tracemodel.trace() as run, torch.inference_mode():
        model.generate(IDS, attention_mask=mask, **GREEDY)
    for step in range(3):
        weights = run["model.layers.1.self_attn", step].attention()
        assert weights.shape == expected[step][1].shape and not weights.is_inference()
        # A query that is padding attends to nothing, and each implementation has its own answer.
        real = mask.bool()[:, None, :, None] if step == 0 else True
        assert_close(weights * real, expected[step][1] * real)
    assert run["model.layers.1", 2].attention().equal(weights)


def test_cross_attention_and_its_cache():
    model = models.t5(1, attn_implementation="sdpa")
    expected = models.t5(1, attn_implementation="eager").generate(IDS, **EAGER)
    with tracemodel.trace() as run:
        model.generate(IDS, **GREEDY)
    assert_close(run["encoder.block.0"].attention(), expected.encoder_attentions[0])
    assert_close(run["decoder.block.0.layer.0", 2].attention(), expected.decoder_attentions[2][0])
    assert_close(run["decoder.block.0.layer.1", 2].attention(), expected.cross_attentions[2][0])
    with pytest.raises(TensorUnavailable, match=r"attends 2 times, in .*SelfAttention, .*EncDec"):
        run["decoder.block.0"].attention()
    keys = run["decoder.block.0", 1].cache["cache.cross_attention_cache.layers.0.keys"]
    assert_close(keys, expected.past_key_values.cross_attention_cache.layers[0].keys)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.9},
        {"attn_mask": noise(3, 5)},
        {"attn_mask": noise(2, 1, 3, 5) > 0},
        {"attn_mask": torch.tensor([[True], [False], [True]]).expand(3, 5)},
        {"enable_gqa": True, "attn_mask": noise(2, 4, 3, 5)},
        {"dropout_p": 0.5},
    ],
    ids=lambda options: " ".join(options),
)
def test_the_options_of_sdpa(options):
    query, key = noise(2, 4, 3, 8), noise(2, 2 if "enable_gqa" in options else 4, 5, 8)
    # With the identity for values, the kernel's result is its weights.
    value = torch.eye(5).expand(*key.shape[:2], 5, 5)
    expected = F.scaled_dot_product_attention(query, key, value, **options | {"dropout_p": 0})
    weights = attention_of(Function(F.scaled_dot_product_attention), query, key, value, **options)
    assert_close(weights, expected)


def folded(x, q, k):
    return torch.bmm((q.flatten(0, 1) @ k.flatten(0, 1).mT).softmax(-1), k.flatten(0, 1))


def by_einsum(x, q, k):
    weights = torch.einsum("bhqd,bhkd->bqkh", q, k).softmax(2)
    return torch.einsum("bhkd, bqkh -> bhqd", k, weights)


def dropped(x, q, k):
    return F.dropout(F.softmax(q @ k.mT, dim=-1), 0.5, inplace=True).to(k.dtype) @ k


def on_the_right(x, q, k):
    return k.mT @ (k @ q.mT).softmax(-2)


def heads_first(x, q, k):
    return torch.einsum("bhqd,bhkd->hbqk", q, k).softmax(-1) @ k.transpose(0, 1)


@pytest.mark.parametrize("function", [folded, by_einsum, dropped, on_the_right, heads_first])
def test_eager_attention_in_any_spelling(function):
    x, q, k = noise(2, 3, 32), noise(2, 4, 3, 8), noise(2, 4, 5, 8)
    assert_close(attention_of(Function(function), x, q, k), (q @ k.mT).softmax(-1))


@pytest.mark.parametrize("rates", [(0, 0), (0.5, 0), (0, 0.5)])
def test_weights_that_are_edited_in_place(rates):
    def edit(weights):
        weights[..., 0] = 0
        weights[:, 1].zero_()
        weights += 0.1
        return weights

    def attend(q, k):
        return F.dropout(edit(F.dropout((q @ k.mT).softmax(-1), rates[0])), rates[1]) @ k

    q, k = noise(2, 4, 3, 8), noise(2, 4, 5, 8)
    assert_close(attention_of(Function(attend), q, k), edit((q @ k.mT).softmax(-1)))


def test_a_softmax_that_mixes_weights_is_no_attention():
    experts = nn.Parameter(noise(8, 8))
    with pytest.raises(TensorUnavailable, match="No attention was seen"):
        attention_of(Function(lambda x: x.softmax(-1) @ experts), noise(2, 8))


@pytest.mark.parametrize("is_fused", [False, True])
def test_multihead_attention(is_fused):
    module = nn.MultiheadAttention(8, 2, dropout=0.5, batch_first=is_fused).eval()
    x = noise(2, 5, 8) if is_fused else noise(5, 2, 8)
    options = {"key_padding_mask": PADDED == 0}
    expected = module(x, x, x, average_attn_weights=False, **options)[1]
    with torch.set_grad_enabled(not is_fused):
        weights = attention_of(module.train(not is_fused), x, x, x, need_weights=False, **options)
    assert_close(weights, expected.detach())


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("masks", ["none", "causal", "padding"])
def test_a_fused_encoder(masks):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=masks == "causal")
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=masks == "padding").eval()
    causal = torch.ones(5, 5, dtype=torch.bool).triu(1) if masks == "causal" else None
    padding = PADDED.flip(1) == 0 if masks == "padding" else None
    x, last = noise(2, 5, 8), model.layers[1]
    hidden = model.layers[0](x, causal, padding)
    hidden = last.norm1(hidden) if last.norm_first else hidden
    expected = last.self_attn(*[hidden] * 3, padding, True, causal, False)[1].detach()
    if padding is not None:
        expected[1, :, 3:] = 0
    with tracemodel.trace() as run, torch.no_grad():
        model(x, causal, padding)
    assert not run["layers.1"].children
    assert_close(run["layers.1"].attention(), expected)


def test_a_fused_layer_that_misreads_its_mask_is_refused():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    with torch.no_grad(), pytest.raises(TensorUnavailable, match="fused kernel gave another"):
        attention_of(layer, noise(2, 5, 8), noise(5, 5).triu(1))


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_the_cache_is_as_the_call_found_it(kind):
    model, found = models.llama(2), []

    def note(module, args, kwargs):
        layers = kwargs["cache"].layers
        found.append([layer.keys.clone() for layer in layers if layer.keys is not None])

    with model.model.layers[1].self_attn.register_forward_pre_hook(note, with_kwargs=True):
        model.generate(IDS, cache_implementation=kind, **GREEDY)
    with tracemodel.trace() as run:
        model.generate(IDS, cache_implementation=kind, **GREEDY)
    for step in range(3):
        cache = run["model.layers.1.self_attn", step].cache
        keys = [tensor for name, tensor in cache.items() if name.endswith(".keys")]
        assert_close(keys, found[step], rtol=0, atol=0)
    assert "cache.layers.1.values" in cache
    assert run["model.layers.1.mlp"].cache == {}


def test_the_cache_of_a_call_that_crashed():
    class Memory:
        def __init__(self):
            self.past = noise(4)

    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        (model := Function(lambda x, memory: x + memory.past))(noise(3), memory=Memory())
    assert run[""].cache["memory.past"].equal(noise(4)) and model


def test_both_refuse_another_run_and_change_nothing(tmp_path):
    model = models.llama(2, attention_dropout=0.5).train()
    with tracemodel.trace() as run:
        model(IDS)
    call, state = run["model.layers.1.self_attn"], torch.get_rng_state()
    weights = call.attention()
    assert torch.get_rng_state().equal(state)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
        assert call.attention().equal(weights)
        model.model.layers[0].self_attn.k_proj.weight.mul_(2)
    loaded = tracemodel.load(run.save(tmp_path / "run"))[call.path]
    for read in (lambda call: call.attention(), lambda call: call.cache):
        with pytest.raises(ReplayError, match=r"layers\.0\.self_attn\.k_proj now has other values"):
            read(call)
        with pytest.raises(ReplayError, match="loaded from disk"):
            read(loaded)


def test_a_new_error_that_the_model_catches_is_refused():
    def forgiving(x):
        with contextlib.suppress(RuntimeError):
            model.inner(x)
        return x

    model = Function(forgiving)
    model.inner = Function(lambda x: F.scaled_dot_product_attention(x, x, x) @ model.weight)
    model.weight = nn.Parameter(noise(8, 8))
    with tracemodel.trace() as run:
        model(noise(1, 2, 3, 8))
    model.weight = nn.Parameter(noise(4, 4))
    with pytest.raises(ReplayError, match=r"no longer gets to the end of model\.inner"):
        run["inner"].attention()
