"""One sample against its row of a batch, and verdicts on padding, masks and positions."""

import copy

import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import LlamaPort, record
from tracemodel import compare

SAMPLE = models.tokens(4)


def padded(side, amount=3):
    """A batch whose row 1 holds the sample, and its mask."""
    other, zeros = models.tokens(4 + amount).flip(1), torch.zeros(1, amount, dtype=torch.long)
    row = torch.cat([zeros, SAMPLE] if side == "left" else [SAMPLE, zeros], 1)
    ids = torch.cat([other, row, other.roll(1)])
    return ids, (ids != 0).long()


(LEFT, LEFT_MASK), (RIGHT, RIGHT_MASK) = padded("left"), padded("right")


def generated(model, ids, mask=None, keep="auto", **settings):
    with tracemodel.trace(model, keep=keep) as run:
        model.generate(ids, attention_mask=mask, **{"max_new_tokens": 3, **settings})
    return run


def mixture():
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 1, "num_key_value_heads": 2, "num_local_experts": 4}
    return MixtralForCausalLM(MixtralConfig(pad_token_id=0, **sizes, **models.WIDTHS)).eval()


@pytest.fixture(scope="module")
def gpt2():
    return models.gpt2(1)


@pytest.mark.parametrize(
    "make",
    [lambda: models.gpt2(1), lambda: models.llama(1).bfloat16(), mixture],
    ids=["learned", "rotary in bfloat16", "experts"],
)
def test_left_padding_agrees_and_the_other_ways_name_their_cause(make):
    model = make()
    single = generated(model, SAMPLE)
    left = compare(single, generated(model, LEFT, LEFT_MASK), row=1)
    left.assert_close()
    assert set(left.to_dataframe().step) == {0, 1, 2}

    right = compare(single, generated(model, RIGHT, RIGHT_MASK), row=1)
    assert "before lm_head: row 1 is padded on the right" in right.verdict
    unmasked = compare(single, generated(model, LEFT, torch.ones_like(LEFT)), row=1)
    assert "3 positions of padding" in unmasked.verdict and "attention_mask" in unmasked.verdict
    other_side = compare(single, generated(model, LEFT, RIGHT_MASK), row=1)
    assert "lets 3 positions of padding through and hides 3 real positions" in other_side.verdict


def test_the_errors_are_those_of_the_real_positions(gpt2):
    with torch.no_grad():
        alone, batch = gpt2(SAMPLE).logits, gpt2(LEFT, attention_mask=LEFT_MASK).logits
    comparison = compare(record(gpt2, SAMPLE), record(gpt2, LEFT, attention_mask=LEFT_MASK), row=1)
    assert "are 3 too high. Pass position_ids" in comparison.verdict
    frame = comparison.to_dataframe()
    expected = (batch[1, 3:] - alone[0]).norm() / alone.norm()
    assert frame.relative_error.iloc[-1] == pytest.approx(float(expected), rel=1e-4)
    assert frame.candidate_shape.iloc[-1] == alone.shape


def test_rotary_positions_may_start_anywhere_but_hide_no_later_fault():
    model, (ids, mask) = models.llama(2, attn_implementation="eager"), padded("left", 300)
    single = record(model, SAMPLE)
    compare(single, record(model, ids, attention_mask=mask), row=1).assert_close()
    broken = copy.deepcopy(model)
    broken.model.layers[1].mlp.up_proj.weight.data *= 1.01
    comparison = compare(single, record(broken, LEFT, attention_mask=LEFT_MASK), row=1)
    assert comparison.first.reference.path == "model.layers.1.mlp.up_proj"
    assert "padding" not in str(comparison)


@pytest.mark.parametrize("settings", [{"use_cache": False}, {"num_beams": 2}], ids=str)
def test_other_ways_to_generate(gpt2, settings):
    runs = generated(gpt2, SAMPLE, **settings), generated(gpt2, LEFT, LEFT_MASK, **settings)
    compare(*runs, row=1).assert_close()


def test_a_batch_may_go_on_after_the_sample_has_ended_but_not_stop_before(gpt2):
    end = int(gpt2.generate(SAMPLE, max_new_tokens=1)[0, -1])
    single = generated(gpt2, SAMPLE, eos_token_id=end)
    comparison = compare(single, generated(gpt2, LEFT, LEFT_MASK, eos_token_id=end), row=1)
    comparison.assert_close()
    assert "went on for 2 more steps" in comparison.verdict
    short = generated(gpt2, LEFT, LEFT_MASK, max_new_tokens=2)
    with pytest.raises(AssertionError, match="3 steps and the candidate 2"):
        compare(generated(gpt2, SAMPLE), short, row=1).assert_close()


def test_right_padding_in_a_loop_of_ones_own(gpt2):
    def decoded(ids, mask):
        with torch.no_grad(), tracemodel.trace(gpt2) as run:
            for _ in range(2):
                token = gpt2(ids, attention_mask=mask).logits[:, -1:].argmax(-1)
                ids, mask = torch.cat([ids, token], 1), torch.cat([mask, torch.ones_like(token)], 1)
        return run

    comparison = compare(decoded(SAMPLE, SAMPLE > 0), decoded(RIGHT, RIGHT_MASK), row=1)
    assert "at step 1 is given: row 1 is padded on the right" in comparison.verdict


def test_an_encoder_and_an_encoder_decoder():
    bert, t5 = models.bert(1).half(), models.t5(1)
    single = record(bert, SAMPLE)
    compare(single, record(bert, RIGHT, attention_mask=RIGHT_MASK), row=1).assert_close()
    wrong = compare(single, record(bert, RIGHT, attention_mask=RIGHT_MASK.roll(1, 0)), row=1)
    assert wrong.first.reference.path == "encoder.layer.0.attention.self"
    assert "attention_mask of row 1 lets 3 positions of padding through" in wrong.verdict

    compare(generated(t5, SAMPLE), generated(t5, RIGHT, RIGHT_MASK), row=1).assert_close()
    labels, padded_labels = SAMPLE[:, :2].clone(), torch.cat([RIGHT[:, 2:4], RIGHT[:, :3]], 1)
    padded_labels[1] = torch.tensor([*labels[0], -100, -100, -100])
    batch = record(t5, LEFT, attention_mask=LEFT_MASK, labels=padded_labels)
    comparison = compare(record(t5, SAMPLE, labels=labels), batch, row=1)
    comparison.assert_close()
    assert "a loss or other number for the whole batch was not compared" in comparison.verdict


def test_a_port_pairs_up_although_its_tensors_are_larger():
    model = models.llama(1)
    port = LlamaPort(model)
    alone = compare(record(model, SAMPLE), record(port, SAMPLE))
    comparison = compare(record(model, SAMPLE), record(port, RIGHT), row=1)
    comparison.assert_close()
    assert [call.path for call in comparison.unpaired.candidate] == [
        call.path for call in alone.unpaired.candidate
    ]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_fused_encoder_has_nested_tensors_and_a_mask_that_marks_the_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2).eval()
    x = torch.randn(3, 7, 8)
    single = record(model, x[1:2, :4])
    compare(single, record(model, x, src_key_padding_mask=RIGHT == 0), row=1).assert_close()
    wrong = compare(single, record(model, x, src_key_padding_mask=RIGHT.roll(1, 0) == 0), row=1)
    assert "src_key_padding_mask of row 1 lets 3 positions of padding through" in wrong.verdict


def test_a_wrong_mask_without_effect_is_mentioned_and_a_static_cache_has_none():
    model = models.llama(1)
    unmasked = record(model, RIGHT, attention_mask=torch.ones_like(RIGHT))
    comparison = compare(record(model, SAMPLE), unmasked, row=1)
    comparison.assert_close()
    assert "lets 3 positions of padding through" in comparison.verdict
    static = {"cache_implementation": "static"}
    runs = generated(model, SAMPLE, **static), generated(model, LEFT, LEFT_MASK, **static)
    verdict = compare(*runs, row=1).verdict
    assert verdict.startswith("The runs agree") and "mask" not in verdict


def test_a_convnet_has_no_mask():
    model, images = models.resnet(), models.images(3)
    single, batch = record(model, images[2:]), record(model, images)
    compare(single, batch, row=2).assert_close()
    assert "but row 2 does. Pass row=2" in compare(single, batch, row=0).verdict
    assert "Pass row=2" in compare(single, batch).verdict
    assert "Swap them, and pass row=2" in compare(batch, single).verdict
    model.train()
    training = compare(record(model, images[2:]), record(model, images), row=2)
    assert "statistics of the whole batch" in training.verdict


class Pooled(nn.Module):
    """Takes `[position, batch]`, and flattens the two axes for its first layer."""

    def __init__(self, is_masked):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.mix, self.head = nn.Embedding(100, 8), nn.Linear(8, 8), nn.Linear(8, 2)
        self.is_masked = is_masked

    def forward(self, ids):
        x = self.mix(self.embed(ids).flatten(0, 1)).unflatten(0, ids.shape)
        weights = (ids != 0 if self.is_masked else torch.ones_like(ids))[..., None]
        return self.head((x * weights).sum(0) / weights.sum(0))


def test_other_layouts_and_a_leak_between_rows():
    right, wrong = Pooled(is_masked=True), Pooled(is_masked=False)
    compare(record(right, SAMPLE.T), record(right, RIGHT.T), row=1).assert_close()
    comparison = compare(record(wrong, SAMPLE.T), record(wrong, RIGHT.T), row=1)
    assert "after mix and before head: row 1 has 3 positions of padding" in comparison.verdict

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(0)), torch.randn(3, 8)
    compare(record(model[0], x[1]), record(model[0], x), row=1).assert_close()
    leak = compare(record(model, x[1:2]), record(model, x), row=1)
    assert leak.first.reference.path == "1" and "other rows" in str(leak)


def test_saved_traces_and_tensors_that_were_not_kept(gpt2, tmp_path):
    single = generated(gpt2, SAMPLE).save(tmp_path / "single")
    batch = generated(gpt2, LEFT, LEFT_MASK).save(tmp_path / "batch")
    compare(single, batch, row=1).assert_close()
    light = generated(gpt2, LEFT, LEFT_MASK, keep="inputs")
    compare(single, light, row=1).assert_close()
    with pytest.raises(AssertionError, match='keep="all"'):
        compare(single, light.save(tmp_path / "light"), row=1).assert_close()
    with pytest.raises(ValueError, match="needs the inputs, which the candidate lacks"):
        compare(single, generated(gpt2, LEFT, LEFT_MASK, keep="none"), row=1)


@pytest.mark.parametrize(
    ("row", "words"), [(3, "batch has 3 rows"), (-1, "from 0 up"), ("1", "whole"), (True, "whole")]
)
def test_a_bad_row(gpt2, row, words):
    with pytest.raises(ValueError, match=words):
        compare(record(gpt2, SAMPLE), record(gpt2, LEFT), row=row)


def test_sides_in_the_wrong_order(gpt2):
    with pytest.raises(ValueError, match=r"i64\[3, 7\] cannot be a row of input_ids i64\[1, 4\]"):
        compare(record(gpt2, LEFT), record(gpt2, SAMPLE), row=0)


def test_inputs_that_differ_only_by_padding_masks_or_positions(gpt2):
    def verdict(ours, theirs):
        return compare(record(gpt2, **ours), record(gpt2, **theirs)).verdict

    bare, positions = {"input_ids": LEFT}, torch.arange(7).expand(3, 7)
    left, right = bare | {"attention_mask": LEFT_MASK}, {"input_ids": RIGHT}
    assert "another attention_mask" in verdict(left, bare | {"attention_mask": RIGHT_MASK})
    assert "only the candidate was given attention_mask" in verdict(bare, left)
    shifted = bare | {"position_ids": positions + 1}
    assert "another position_ids" in verdict(bare | {"position_ids": positions}, shifted)
    assert "only the reference was given position_ids" in verdict(shifted, bare)
    assert "differs only in its padding" in verdict(left, right | {"attention_mask": RIGHT_MASK})
    assert "Pass row=0" in verdict({"input_ids": SAMPLE}, {"input_ids": LEFT[1:2]})
    assert "Pass row=1" in verdict({"input_ids": SAMPLE}, left)
    assert "padding" not in verdict(left, left | {"input_ids": LEFT + LEFT_MASK % 2 * (LEFT < 50)})
