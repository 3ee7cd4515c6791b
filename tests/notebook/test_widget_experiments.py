"""The requests that patch a tensor and run the checks."""

import pytest
import torch
from torch import nn

from tests import models
from tests.notebook.asking import Refused, ask, traced


def test_a_head_is_zeroed_or_taken_from_a_variable_as_by_a_hook(shell):
    model, ids = models.llama(2), models.tokens()
    run, plain = traced(model, ids, keep="inputs"), model(ids).logits
    shell.user_ns.update(donor=torch.randn(1, 6, 32), misfit=torch.ones(2))
    widget, attention = run.widget(), run["model.layers.0.self_attn"]
    output, heads, *_ = ask(widget, "patchable", call=attention.id)["tensors"]
    assert output["slicings"][0]["noun"] == "channel"
    assert (heads["label"], heads["variables"]) == ("input of o_proj f32[1, 6, 32]", ["donor"])
    assert heads["slicings"][0] == {"noun": "head", "axis": 2, "parts": 4}
    keys = ask(widget, "patchable", call=run["model.layers.0.self_attn.k_proj"].id)["tensors"][0]
    assert keys["slicings"][0]["parts"] == 2
    for variable, source in ((None, torch.zeros(1, 6, 32)), ("donor", shell.user_ns["donor"])):

        def second_head(module, args, source=source):
            return torch.cat([args[0][..., :8], source[..., 8:16], args[0][..., 16:]], -1)

        with model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(second_head):
            expected = model(ids).logits
        effect = ask(widget, "patch", slot=heads["slot"], slicing=0, index=1, variable=variable)
        names = [row["name"].removeprefix("model.") for row in effect["rows"]]
        assert names[-6:] == ["layers.0", "layers.1", "norm", "model", "lm_head", "model"]
        change = ((expected - plain).norm() / plain.norm()).item()
        assert effect["rows"][-1]["change"] == pytest.approx(change, rel=1e-4)
        patched = shell.user_ns[ask(widget, "keepPatched")["variable"]]
        assert patched[""].output.materialize().equal(expected)
    with pytest.raises(Refused, match="no head 4"):
        ask(widget, "patch", slot=heads["slot"], slicing=0, index=4, variable=None)
    with pytest.raises(Refused, match="misfit is no longer a tensor of this shape"):
        ask(widget, "patch", slot=heads["slot"], slicing=None, index=0, variable="misfit")


def test_a_channel_of_a_convolution_and_a_patch_that_makes_nan(shell):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), models.Apply(lambda x: x / x))
    run = traced(model, models.images(size=4))
    widget = run.widget()
    tensor = ask(widget, "patchable", call=run["0"].id)["tensors"][0]
    assert tensor["slicings"][0] == {"noun": "channel", "axis": 1, "parts": 4}
    effect = ask(widget, "patch", slot=tensor["slot"], slicing=0, index=3, variable=None)
    assert effect["summary"].startswith("With this patch: NaN first appears in model.1")
    assert [row["note"] for row in effect["rows"]] == ["NaN", "NaN"]


def test_checks_run_at_the_last_step_or_at_a_call(shell):
    model = nn.Sequential(nn.Linear(4, 4), nn.Softmax(0))
    run = traced(model, torch.randn(3, 4), torch.randn(1, 4))
    [last] = ask(run.widget(), "check", names=["batch"], call=None)["rows"]
    [first] = ask(run.widget(), "check", names=["batch"], call=0)["rows"]
    assert (last["status"], first["status"], first["call"]) == ("skipped", "failed", run["1"].id)
