from inspect import cleandoc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import tracemodel
from tests.views.sketches import Sketch, finding, verdict_with
from tracemodel.log.errors import OptionError
from tracemodel.log.schema import NONE
from tracemodel.views.text import PAGE, render_around, render_tree


def whole_tree(sketch, causes, **options):
    return render_tree(sketch.log, verdict_with(sketch, causes), sketch.log.notices, **options)


def tree(sketch, causes=(), **options):
    """Without the heading."""
    return whole_tree(sketch, causes, **options).partition("\n\n")[2]


def stack(layers, **differences):
    """`h3={"nan": 1}` sets properties of what is inside block 3."""
    sketch = Sketch()
    root = sketch.call("", type="Model", mean=0.5, std=2.0)
    for index in range(layers):
        inner = {"weight": "float32", **differences.get(f"h{index}", {})}
        sketch.block(f"h.{index}", root, **inner)
    return sketch


def inside(block):
    return 2 + 2 * block


def test_a_healthy_model():
    assert tree(stack(32)) == cleandoc("""
        model                   Model   f32[2]  0.5 ± 2  weights cpu f32
        ├─ h.0                  Block   f32[2]
        │  └─ inner             Linear  f32[2]
        ├─ ⋯ h.1–30 (30 alike)  Block
        └─ h.31                 Block   f32[2]
           └─ inner             Linear  f32[2]
    """)


def test_findings_notices_and_counts_come_before_the_tree():
    sketch = stack(32, h2={"inf": 1, "negative_inf": 0})
    sketch.log.notify("A limit was reached.")
    causes = [finding(inside(2), "Inf first appears here.", "Its input is large.")]
    assert whole_tree(sketch, causes) == cleandoc("""
        ⚠ Inf first appears here.
          Its input is large.
        Note: A limit was reached.
        65 calls · 0 B kept

        model                   Model   f32[2]  0.5 ± 2  weights cpu f32
        ├─ h.0                  Block   f32[2]
        │  └─ inner             Linear  f32[2]
        ├─ h.1                  Block   f32[2]           ▸ 1 call inside
        ├─ h.2                  Block   f32[2]
        │  └─ inner             Linear  f32[2]           1 Inf  ⚠ cause
        ├─ ⋯ h.3–30 (28 alike)  Block
        └─ h.31                 Block   f32[2]
           └─ inner             Linear  f32[2]
    """)


def test_depth_closes_calls_and_points_to_the_cause():
    causes = [finding(inside(1), "Here.")]
    assert tree(stack(2), causes, depth=1) == cleandoc("""
        model   Model  f32[2]  0.5 ± 2  weights cpu f32
        ├─ h.0  Block  f32[2]           ▸ 1 call inside
        └─ h.1  Block  f32[2]           ▸ 1 call inside  ⚠ cause inside
    """)
    with pytest.raises(OptionError, match="depth"):
        tree(stack(2), depth=-1)


def test_the_tree_around_a_failure():
    sketch = stack(21, h19={"device": "meta"}, h20={"weight": "float16"})
    sketch.fail(inside(20), inside(20) - 1, 0)
    assert render_around(sketch.log, inside(20)) == cleandoc("""
        model               Model   cpu f32[2]  0.5 ± 2  weights cpu f32  raised ValueError
        ├─ … 18 more calls
        ├─ h.18             Block   cpu f32[2]           ▸ 1 call inside
        ├─ h.19             Block   cpu f32[2]           ▸ 1 call inside
        └─ h.20             Block   cpu f32[2]           weights cpu f16  raised ValueError
           └─ inner         Linear  cpu f32[2]           raised ValueError  ⚠ cause
    """)


def test_steps_that_are_alike_fold():
    sketch = Sketch()
    for step in range(10):
        sketch.call("", type="Model", step=step, nan=int(step > 4))
    assert tree(sketch) == cleandoc("""
        model (step 0)                Model  f32[2]
        ⋯ model (steps 1–8, 8 alike)  Model          NaN or Inf
        model (step 9)                Model  f32[2]  1 NaN
    """)


def test_steps_that_cannot_fold_keep_their_ends():
    sketch = Sketch()
    for step in range(1000):
        root = sketch.call("", type="Model", step=step, shape=(step,))
        sketch.call("head", root, type="Linear")
    assert tree(sketch) == cleandoc("""
        model (step 0)    Model   f32[0]
        └─ head           Linear  f32[2]
        model (step 1)    Model   f32[1]    ▸ 1 call inside
        model (step 2)    Model   f32[2]    ▸ 1 call inside
        … 995 more calls
        model (step 998)  Model   f32[998]  ▸ 1 call inside
        model (step 999)  Model   f32[999]  ▸ 1 call inside
    """)
    assert len(tree(sketch, prune=False).splitlines()) == 2000


def test_a_million_calls_give_a_page_with_the_culprit():
    sketch = stack(50, **{f"h{index}": {"shape": (index,)} for index in range(50)})
    sketch.repeat(0, 9_999)
    text = whole_tree(sketch, [finding(101 * 5000 + inside(25), "Here.")])
    assert "1,010,000 calls · 10,000 steps" in text
    assert len(text.splitlines()) < 1.2 * PAGE
    assert "(step 5000)" in text
    assert [line for line in text.splitlines() if "⚠ cause" in line and "f32[25]" in line]


def test_a_recursion_deeper_than_pythons_limit():
    sketch, call = Sketch(), NONE
    for _ in range(3000):
        call = sketch.call("again", call)
    lines = tree(sketch, [finding(call, "Here.")]).splitlines()
    assert "[depth 2999]" in lines[-1]
    assert lines[-1].endswith("⚠ cause")
    assert len(tree(sketch).splitlines()) <= PAGE


def test_a_name_stays_on_its_line():
    sketch = Sketch()
    sketch.call("two\nlines\x1b[2J")
    assert tree(sketch) == r"model.two\nlines\x1b[2J  Block  f32[2]"


@given(st.randoms(use_true_random=True), st.integers(1, 600))
def test_any_tree_shows_its_culprit_and_unpruned_every_call(random, size):
    sketch = Sketch()
    for call in range(size):
        sketch.call(f"m.{call % 300}", min(random.randrange(NONE, 40), call - 1))
    causes = [finding(random.randrange(size), "Here.")]
    lines = tree(sketch, causes).splitlines()
    assert len(lines) < 2 * PAGE
    assert sum(line.endswith("⚠ cause") for line in lines) == 1
    assert len(tree(sketch, causes, prune=False).splitlines()) == size


def structure(text):
    return [line.rpartition("─ ")[2].split("  ")[0] for line in text.split("\n\n")[1].splitlines()]


def test_llamas_layers_fold_at_every_step_and_its_projections_do_not():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=20, num_hidden_layers=8, **sizes)).eval()
    with tracemodel.trace() as run:
        llama.generate(torch.tensor([[1, 3, 4]]), max_new_tokens=2, min_new_tokens=2)
    labels = structure(run.tree())
    assert [label for label in labels if "alike" in label] == ["⋯ layers.1–6 (6 alike)"] * 2
    assert labels.count("k_proj") == 4


def test_a_cell_in_a_loop_folds():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(2, 2)

        def forward(self, steps):
            state = (torch.zeros(2), torch.zeros(2))
            for step in steps:
                state = self.cell(step, state)
            return state[0]

    with tracemodel.trace() as run:
        Recurrent()(torch.randn(500, 2))
    assert structure(run.tree())[1:] == ["cell", "⋯ cell (498 alike)", "cell"]
