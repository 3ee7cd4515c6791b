from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.views.sketches import Sketch, finding
from tracemodel.log.schema import NONE, Role
from tracemodel.views.tree import Fold, Outline


def labels(rows):
    return [f"[{row.label} ×{len(row.members)}]" if is_fold(row) else label(row) for row in rows]


def label(row):
    return f"({row.label})" if row.is_repeat and row.child_count else row.label


def is_fold(row):
    return isinstance(row, Fold)


def blocks(paths, odd=None, **difference):
    sketch = Sketch()
    root = sketch.call("")
    calls = [sketch.block(path, root, **(difference if path == odd else {})) for path in paths]
    return sketch, calls


def listed(sketch, causes=(), **options):
    return " ".join(labels(Outline(sketch.log, causes, **options).children(0)))


def numbered(name, amount):
    return [name.format(index) for index in range(amount)]


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (numbered("h.{}", 2), "h.0 h.1"),
        (numbered("h.{}", 3), "h.0 (h.1) h.2"),
        (numbered("h.{}", 32), "h.0 [h.1–30 ×30] h.31"),
        (numbered("block{}", 5), "block0 [block1–3 ×3] block4"),
        (numbered("{}", 12), "0 [1–10 ×10] 11"),
        (["q_proj", "k_proj", "v_proj", "o_proj"], "q_proj k_proj v_proj o_proj"),
        (["cell"] * 500, "cell [cell ×498] cell"),
        (
            numbered("enc.{}", 4) + numbered("dec.{}", 4),
            "enc.0 [enc.1–2 ×2] enc.3 dec.0 [dec.1–2 ×2] dec.3",
        ),
        (
            numbered("s.0.b.{}", 4) + numbered("s.1.b.{}", 4),
            "s.0.b.0 [s.0.b.1–2 ×2] s.0.b.3 s.1.b.0 [s.1.b.1–2 ×2] s.1.b.3",
        ),
        (
            [f"{name}.{index}" for index in range(5) for name in ("attn", "mlp")],
            "attn.0 mlp.0 [attn.1 … mlp.3 ×6] attn.4 mlp.4",
        ),
        (
            [f"h.{index}.{part}" for index in range(5) for part in (0, 1)],
            "h.0.0 h.0.1 [h.1.0 … h.3.1 ×6] h.4.0 h.4.1",
        ),
        (
            ["a", "a", "a", "a", "b"] * 4,
            "a [a ×2] a b [a … b ×10] a [a ×2] a b",
        ),
    ],
)
def test_the_middle_of_a_run_folds(paths, expected):
    assert listed(blocks(paths)[0]) == expected


@pytest.mark.parametrize(
    "difference",
    [{"shape": (3,)}, {"dtype": "float16"}, {"device": "meta"}, {"type": "Conv"}, {"weight": "f"}],
)
def test_a_block_that_differs_inside_stays(difference):
    sketch, _ = blocks(numbered("h.{}", 9), odd="h.4", **difference)
    assert listed(sketch) == "h.0 [h.1–2 ×2] h.3 h.4 h.5 [h.6–7 ×2] h.8"


def test_the_order_of_a_blocks_layers_is_part_of_its_structure():
    sketch = Sketch()
    root = sketch.call("")
    for index in range(3):
        block = sketch.call(f"h.{index}", root)
        for name in "ba" if index == 1 else "ab":
            sketch.call(f"h.{index}.{name}", block)
    assert listed(sketch) == "h.0 h.1 h.2"


def test_blocks_whose_calls_interleave_as_on_several_threads_still_fold():
    sketch = Sketch()
    root = sketch.call("")
    calls = [sketch.call(f"h.{index}", root) for index in range(7)]
    for turn in range(2):
        for index in (3, 0, 6, 5, 1, 2, 4):
            name = ("ba" if index == 3 else "ab")[turn]
            sketch.call(f"h.{index}.{name}", calls[index])
    assert listed(sketch) == "h.0 (h.1) h.2 h.3 h.4 (h.5) h.6"


def test_values_gradients_and_the_paths_of_operators_are_not():
    sketch, calls = blocks(numbered("h.{}", 5), odd="h.2", mean=3.0)
    sketch.tensor(calls[1], Role.GRAD, "output")
    for index, call in enumerate(calls):
        sketch.call(f"h.{index}", call, type="mul")
    assert listed(sketch) == "h.0 [h.1–3 ×3] h.4"


def test_a_block_that_holds_a_finding_stays_and_opens():
    sketch, calls = blocks(numbered("h.{}", 32))
    causes = [finding(calls[2] + 1, "Here.")]
    assert listed(sketch, causes) == "h.0 (h.1) h.2 [h.3–30 ×28] h.31"
    outline = Outline(sketch.log, causes)
    assert outline.opened() == [0, calls[2]]
    assert [call for call in range(len(outline)) if outline.row(call).culprit] == [calls[2] + 1]
    assert [call for call in calls if outline.row(call).holds_culprit] == [calls[2]]


def test_a_block_that_caught_an_exception_stays():
    sketch, calls = blocks(numbered("h.{}", 7))
    sketch.fail(calls[3] + 1)
    sketch.fail(calls[6] + 1, calls[6], 0)
    assert listed(sketch) == "h.0 [h.1–2 ×2] h.3 [h.4–5 ×2] h.6"
    endings = [Outline(sketch.log).row(call).ending for call in (calls[3], calls[3] + 1, calls[6])]
    assert endings == [None, "caught", "raised"]


def test_one_layer_without_children_is_not_worth_a_fold():
    sketch = Sketch()
    for path in ["", "0", "1", "2"]:
        sketch.call(path, 0 if path else NONE)
    assert listed(sketch) == "0 1 2"


def test_without_pruning_nothing_folds():
    assert listed(blocks(numbered("{}", 5))[0], prune=False) == "0 1 2 3 4"


def test_the_first_block_is_open_when_nothing_is_wrong():
    sketch = Sketch()
    root = sketch.call("")
    sketch.block("embeddings", root)
    body = sketch.call("body", root)
    first, *_ = [sketch.block(path, body) for path in numbered("body.h.{}", 4)]
    assert Outline(sketch.log).opened() == [root, body, first]
    assert Outline(Sketch().log).opened() == []


def test_weights_show_at_the_root_and_where_they_differ_from_the_parents():
    sketch = Sketch()
    root = sketch.call("")
    for index in range(4):
        sketch.block(f"h.{index}", root, weight="float16" if index == 2 else "float32")
    counter = sketch.call("norm", root, weight="float32")
    sketch.tensor(counter, Role.BUFFER, "batches", dtype="int64")
    mixed = sketch.call("head", root, weight="float32")
    sketch.tensor(mixed, Role.PARAMETER, "bias", device="meta")
    rows = map(Outline(sketch.log).row, range(len(sketch.log.calls)))
    assert {row.label: row.weights for row in rows if row.weights} == {
        "model": "cpu f32",
        "h.2": "cpu f16",
        "head": "cpu f32 + meta f32",
    }


def test_a_masks_negative_infinity_is_not_marked():
    sketch = Sketch()
    sketch.call("mask", nan=0, inf=4, negative_inf=4)
    sketch.call("overflow", nan=0, inf=4, negative_inf=3)
    sketch.call("nan", nan=1, inf=0, negative_inf=0)
    sketch.call("unread")
    assert Outline(sketch.log).non_finite.tolist() == [False, True, True, False]


def test_calls_that_are_recorded_later_do_not_disturb_an_outline():
    sketch, _ = blocks(numbered("h.{}", 4))
    outline = Outline(sketch.log)
    sketch.block("h.4", 0, weight="float16")
    assert labels(outline.children(0)) == ["h.0", "[h.1–2 ×2]", "h.3"]


def test_hundreds_of_thousands_of_siblings():
    sketch, _ = blocks(["select", "cell"])
    sketch.repeat(1, 149_999)
    assert listed(sketch) == "select cell [select … cell ×299996] select cell"
    rows = Outline(sketch.log, prune=False).children(0)
    assert (len(rows), rows[-1].call, rows.position_of(5)) == (300_000, 599_999, 2)


pieces = st.tuples(st.sampled_from(["a.{}", "b.{}", "cell"]), st.integers(1, 2))
runs = st.tuples(st.lists(pieces, min_size=1, max_size=3), st.integers(1, 6))


@given(st.lists(runs, min_size=1, max_size=5), st.data())
def test_folding_drops_no_call_and_hides_nothing_new(runs, data):
    sketch, kinds = Sketch(), {}
    root = sketch.call("")
    for index, (path, size) in enumerate(one for run, times in runs for one in run * times):
        kinds[sketch.block(path.format(index), root, shape=(size,))] = path, size
    culprit = data.draw(st.sampled_from(list(kinds)))
    rows = Outline(sketch.log, [finding(culprit + 1, "Here.")]).children(root)
    members = [row.members.tolist() if is_fold(row) else [row.call] for row in rows]
    shown = [row.call for row in rows if not is_fold(row)]

    assert [call for group in members for call in group] == list(kinds)
    assert all(call in members[rows.position_of(call)] for call in kinds)
    assert {min(kinds), culprit, max(kinds)} <= set(shown)
    assert {kinds[call] for call in shown} == set(kinds.values())
    assert not any(is_fold(one) and is_fold(other) for one, other in pairwise(rows))
