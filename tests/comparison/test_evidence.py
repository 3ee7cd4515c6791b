"""Agreement needs evidence for the whole of both runs and their results."""

import contextlib
import math
from copy import deepcopy

import numpy as np
import pytest
import torch
from torch import nn

import tracemodel
from tests import models
from tests.comparison.ports import record
from tests.comparison.test_agreement import Head, HeadPort, heads, refusal, stack
from tracemodel import compare
from tracemodel.formats import native
from tracemodel.ranks import digest

X = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))


class Box:
    def __init__(self, content):
        self.content = content


def doubt(comparison):
    """The verdict of runs that neither agree nor are known to differ."""
    refusal(comparison)
    assert comparison.first is None and not comparison.verdict.startswith("The runs agree")
    return comparison.verdict


def looped(model, count=3, **options):
    with tracemodel.trace(model, **options) as run:
        for step in range(count):
            model(X + step)
    return run


@pytest.mark.parametrize("factor", [1, 2])
def test_a_comparison_has_no_truth_value(factor):
    with pytest.raises(TypeError, match=r"assert_close\(\)"):
        bool(compare(*heads(lambda y: y, lambda y: factor * y)))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize("limit", [3, 12])
def test_traces_that_reached_max_calls(limit, saved, tmp_path):
    run = looped(stack(), max_calls=limit)
    run = run.save(tmp_path) if saved else run
    assert "max_calls" in doubt(compare(run, run))
    assert "max_calls" in doubt(compare(looped(stack()), run))


@pytest.mark.parametrize("is_caught_within", [False, True])
def test_interrupted_traces(is_caught_within):
    def interrupt(y):
        raise KeyboardInterrupt

    model = Head(interrupt)
    within = contextlib.suppress(*[KeyboardInterrupt] * is_caught_within)
    with contextlib.suppress(KeyboardInterrupt), tracemodel.trace() as run, within:
        model(X[:, :8])
    assert "raised KeyboardInterrupt" in doubt(compare(run, run))


def test_an_interrupted_backward_pass_is_no_frozen_layer():
    def interrupt(gradient):
        raise KeyboardInterrupt

    runs = []
    for hook in (lambda gradient: None, interrupt):
        model = stack()
        model[2].weight.register_hook(hook)
        with contextlib.suppress(KeyboardInterrupt), tracemodel.trace(model) as run:
            model(X).sum().backward()
        runs.append(run)
    assert "candidate raised KeyboardInterrupt" in doubt(compare(*runs))


def test_traces_that_stopped_on_nan():
    model = stack()
    model[2].bias.data[0] = math.nan
    with tracemodel.trace(stop_on_nan=True) as run, pytest.raises(tracemodel.NonFiniteError):
        model(X)
    assert "raised NonFiniteError" in doubt(compare(run, run))


def test_tensors_that_have_no_values():
    run = record(stack().to("meta"), X.to("meta"))
    assert "No divergence" in doubt(compare(run, run))
    runs = heads(*[lambda y: (y, y.to("meta"))] * 2)
    assert "No divergence" in doubt(compare(*runs))


def doubling(graph, inputs):
    return lambda *args: [2 * tensor for tensor in graph(*args)]


@pytest.mark.parametrize("part", ["model", "layer", "in place", "function"])
def test_compiled_code_that_never_ran(part):
    reference, model, x = Head(torch.tanh), Head(torch.tanh), X[:, :8]
    if part == "model":
        model = torch.compile(model, backend=doubling)
    elif part == "layer":
        model.b = torch.compile(model.b, backend=doubling)
    elif part == "in place":
        model.b.compile(backend=doubling)
    else:
        model.finish = torch.compile(lambda y: y.tanh(), backend=doubling)
    assert "compiled kernels" in doubt(compare(record(reference, x), record(model, x)))


def test_code_that_is_exempt_from_compiling_is_not_compiled_code():
    compare(*heads(torch.tanh, torch.compiler.disable(lambda y: y.tanh()))).assert_close()


def test_chosen_steps_speak_only_for_themselves():
    runs = [looped(stack(), steps=[0, 1]) for _ in range(2)]
    assert doubt(compare(*runs)).startswith("The recorded parts agree bit for bit in 12 calls, but")
    compare(looped(stack(), steps=range(5)), looped(stack())).assert_close()


def test_chosen_layers_vouch_for_a_result_only_if_it_was_recorded():
    wrong, first_layers = stack(), {"include": ["0", "1", "2"]}
    wrong[4].bias.data += 1
    verdict = doubt(compare(*(record(one, X, options=first_layers) for one in (stack(), wrong))))
    assert verdict.startswith("The recorded parts agree") and "did not record what" in verdict
    without_relu = [
        record(one, X, options={"exclude": "ReLU"}) for one in (stack(), stack(), wrong)
    ]
    compare(*without_relu[:2]).assert_close()
    assert "not every layer was recorded" in compare(*without_relu[:2]).verdict
    assert compare(*without_relu[1:]).first.reference.path == "4"


def test_one_side_may_record_a_part():
    model, tokens = models.llama(), models.tokens()
    part = record(model, tokens, options={"include": "Linear"})
    assert doubt(compare(record(model, tokens), part)).startswith("The recorded parts agree")


def test_a_forward_that_was_called_directly_and_unseen():
    held = [Head(torch.tanh), Head(torch.sin)]
    runs = []
    for position in range(2):
        with tracemodel.trace() as run:
            held[position].forward(X[:, :8])
        runs.append(run)
    refusal(compare(*runs))


def test_a_model_against_its_loose_layers():
    def layers_of(model):
        first, second = deepcopy(model.a), deepcopy(model.b)
        with tracemodel.trace() as run:
            second(first(X[:, :8]).relu())
        return run

    plain, finished = Head(lambda y: y), Head(torch.tanh)
    compare(record(plain, X[:, :8]), layers_of(plain)).assert_close()
    assert "no counterpart" in doubt(compare(record(finished, X[:, :8]), layers_of(finished)))


def spoiled(y):
    return torch.cat([y[:-1], 2 * y[-1:]])


UNREADABLE = {
    "object": Box,
    "object beside a tensor": lambda y: (y[0], Box(y)),
    "object in a dict": lambda y: {"first": y[0], "cache": Box(y)},
    "array": lambda y: y.numpy(),
    "array beside a tensor": lambda y: (y[0], y.numpy()),
    "long list": lambda y: y.flatten().tolist(),
    "nested lists": lambda y: y.tolist(),
    "endless lists": lambda y: y.repeat_interleave(2000, 0).flatten(1).tolist(),
    "function": lambda y: lambda: y,
    "generator": lambda y: (row for row in y),
}


@pytest.mark.parametrize("port", [Head, HeadPort])
@pytest.mark.parametrize("kind", UNREADABLE)
def test_results_that_were_not_read(kind, port):
    wrap = UNREADABLE[kind]
    assert "output" in refusal(compare(*heads(wrap, lambda y: wrap(spoiled(y)), port)))


@pytest.mark.parametrize("kind", ["array", "array beside a tensor", "long list", "nested lists"])
def test_equal_digests_prove_agreement(kind):
    compare(*heads(UNREADABLE[kind], UNREADABLE[kind])).assert_close()


def test_other_digests_of_floats_are_no_divergence():
    runs = heads(lambda y: y.numpy(), lambda y: np.nextafter(y.numpy(), 9))
    assert "cannot tell whether that is rounding" in doubt(compare(*runs))


PLAIN = {
    "float": (lambda y: y.square().mean().item(), "output of model differs: "),
    "beside a tensor": (lambda y: (y[0], y.square().mean().item()), "output.1 of"),
    "in a dict": (lambda y: {"first": y[0], "loss": y.norm().item()}, "output.loss of"),
    "NumPy scalar": (lambda y: y.norm().numpy()[()], "output of"),
    "floats": (lambda y: y.square().mean((1, 2)).tolist(), "output.3 of"),
    "ids": (lambda y: (y[-1].norm() * 3).long()[None].tolist(), "output.0 of"),
    "many ids": (lambda y: (10 * y).long().flatten().tolist(), "past its first items"),
    "array of ids": (lambda y: (10 * y).long().numpy(), "ndarray int64"),
    "length": (lambda y: [0] * int(3 * y[-1].norm()), "differs in length"),
    "text": (lambda y: f"the norm is about {y.norm():.1f}", "text of"),
}


@pytest.mark.parametrize("kind", PLAIN)
def test_plain_results_are_compared(kind):
    wrap, words = PLAIN[kind]
    compare(*heads(wrap, lambda y: wrap((y.double() + 1e-9).float()))).assert_close()
    comparison = compare(*heads(wrap, lambda y: wrap(spoiled(y))))
    assert comparison.verdict == "The runs first differ in what model returns."
    assert words in comparison.first.message


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_a_plain_loss_may_be_rounded(dtype):
    def run(dtype, factor=1, **options):
        model = Head(lambda y: {"y": y, "loss": factor * y.square().mean().item()}).to(dtype)
        return record(model, X[:, :8].to(dtype))

    compare(run(torch.float32), run(dtype)).assert_close()
    refusal(compare(run(torch.float32), run(dtype, 1.2)))
    compare(run(torch.float32), run(dtype, 1.2), rtol=0.3, atol=0.01).assert_close()


@pytest.mark.parametrize("values", [(True, False), (2**60, 2**60 + 1), ("cat", "dog")])
def test_plain_values_that_must_be_equal(values):
    runs = heads(*(lambda y, value=value: (y, value) for value in values))
    assert "{!r} against {!r}".format(*values) in compare(*runs, rtol=0.1).first.message


def test_text_that_an_earlier_release_held_in_full():
    sentence = "a whole sentence of free text"
    old, new = heads(*[lambda y: (y, sentence)] * 2)
    in_full = old._log.forms.add(("tuple", (("0", None), ("1", repr(sentence)))))
    old._log.calls.set(0, "output_form", in_full)
    compare(old, new).assert_close()


def test_only_a_port_may_leave_out_or_move_a_plain_result():
    def both(y):
        return y, y.sum().item()

    compare(*heads(both, lambda y: y)).assert_close()
    compare(*heads(both, lambda y: {"total": y.sum().item(), "logits": y})).assert_close()
    assert "do not pair up" in doubt(compare(*heads(both, lambda y: {"total": 9.0, "logits": y})))
    assert "only the reference" in doubt(compare(*heads(both, lambda y: (y, None), Head)))


def test_a_plain_result_is_blamed_before_the_step_that_is_given_it():
    runs = []
    for offset in (0, 1):
        model, token = Head(lambda y, offset=offset: int(y.argmax()) + offset), 0
        with tracemodel.trace(model) as run:
            for _ in range(2):
                token = model(X[token, :8])
        runs.append(run)
    assert compare(*runs).verdict == "The runs first differ in what model returns."


@pytest.mark.parametrize("options", [{}, {"include": ["LlamaForCausalLM", "Linear"]}])
def test_a_kv_cache_does_not_stand_in_the_way(options):
    runs = []
    for model in (models.llama(), models.llama().double()):
        with tracemodel.trace(model, **options) as run:
            model.generate(models.tokens(), max_new_tokens=3, do_sample=False)
        runs.append(run)
    compare(*runs).assert_close()
    assert "generate()" not in compare(*runs).verdict


def test_agreement_says_what_it_does_not_cover():
    verdict = compare(*heads(lambda y: y, lambda y: y[:, -1:])).verdict
    assert verdict.startswith("The runs agree") and "only a part" in verdict


def test_a_model_that_returns_nothing_may_have_written_its_result_to_an_argument():
    verdict = doubt(compare(*heads(lambda y: None, lambda y: None)))
    assert verdict.startswith("The recorded parts agree") and "returns nothing" in verdict


def test_a_result_of_thousands_of_tensors():
    def listed(y):
        return [y[0]] * 3000 + [y]

    compare(*heads(listed, lambda y: {"all": listed(y)})).assert_close()
    assert "output.3000" in compare(*heads(listed, lambda y: listed(spoiled(y)))).first.message


@pytest.mark.parametrize("how", ["closed", "not kept"])
def test_a_result_that_is_known_by_its_summaries(how):
    options = {"keep": "none"} if how == "not kept" else {}
    reference = record(Head(lambda y: y * 1), X[:, :8], options=options)
    if how == "closed":
        reference.close()
    compare(reference, record(Head(lambda y: y * 1), X[:, :8])).assert_close()
    assert "summaries alone" in doubt(
        compare(reference, record(Head(lambda y: y.flip(1)), X[:, :8]))
    )


def test_the_summary_of_one_number_is_that_number():
    pair = [Head(lambda y: y.square().mean()).to(one) for one in (torch.float32, torch.float64)]
    runs = [record(one, X[:, :8].to(one.a.weight), options={"keep": "none"}) for one in pair]
    compare(*runs).assert_close()


def test_results_are_recomputed_however_much_comes_before_them():
    def run(finish):
        torch.manual_seed(0)
        layers = nn.Sequential(*(nn.LayerNorm(64) for _ in range(300)), models.Apply(finish))
        for layer in layers[:-1]:
            layer.bias.data.normal_()
        return layers

    reference, same, flipped = (
        run(torch.sin),
        run(torch.sin).double(),
        run(lambda y: y.sin().flip(1)),
    )
    runs = [record(one, X.to(one[0].bias), options={"keep": "inputs"}) for one in (reference, same)]
    comparison = compare(*runs)
    comparison.assert_close()
    assert "summaries alone" in comparison.verdict
    wrong = record(flipped.double(), X.double(), options={"keep": "inputs"})
    assert compare(runs[0], wrong).first.reference.path == "300"


def test_a_small_result_is_not_taken_for_rounding():
    runs = heads(lambda y: 1e-8 * y[0, 0], lambda y: 2e-8 * y[0, 0])
    assert "too near zero" in doubt(compare(*runs))
    assert compare(*runs, rtol=1e-3, atol=0).first is not None


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda y: -1e10 * (1 + y.exp()), lambda y: -2e10 * (1 + y.exp())),
        (lambda y: y > 0, lambda y: y),
        (lambda y: y.sigmoid(), lambda y: torch.ones_like(y, dtype=torch.bool)),
    ],
)
def test_a_result_is_not_taken_for_a_mask(ours, theirs):
    assert compare(*heads(ours, theirs)).first is not None


def test_nan_hides_what_went_into_it():
    model = stack()
    full, partial = (record(model, X.index_fill(0, torch.arange(n), math.nan)) for n in (8, 1))
    assert "all NaN" in doubt(compare(full, full))
    compare(partial, partial).assert_close()
    assert "both have NaN" in compare(partial, partial).verdict
    assert "NaN" in doubt(compare(*heads(*[lambda y: y.sum().item() * math.nan] * 2)))
    masked = compare(*heads(*[lambda y: y.masked_fill(y < 0, -math.inf)] * 2))
    assert masked.verdict == "The runs agree bit for bit in 3 calls."


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.flip(1)


@pytest.mark.parametrize("keep", ["auto", "none"])
def test_gradients_in_another_order(keep):
    runs = []
    for function in (torch.clone, Reversed.apply):
        model = nn.Sequential(stack(depth=1), models.Apply(function))
        with tracemodel.trace(model, keep=keep) as run:
            model(X).square().sum().backward()
        runs.append(run)
    assert ("gradients first differ" if keep == "auto" else "only by summaries") in refusal(
        compare(*runs)
    )


def save_ranks(folder, *runs):
    for rank, run in enumerate(runs):
        run._log.rank, run._log.world_size, run._log.span = rank, len(runs), None
        native.write([run._log], folder, [digest.encoded(run._log)])
    return folder


def head_run(finish=torch.clone, then=lambda y: y, **options):
    model = Head(finish)
    with torch.no_grad(), tracemodel.trace(**options) as run:
        then(model(X[:, :8]))
    return run


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (lambda: head_run(then=nn.Linear(6, 6), max_calls=3), "max_calls"),
        (lambda: head_run(then=nn.Linear(6, 6)), "ran"),
        (lambda: head_run(lambda y: y.flip(0), keep="none"), "No divergence"),
        (lambda: head_run(lambda y: (y, 1)), "returned"),
    ],
)
def test_every_rank_needs_evidence(odd, words, tmp_path):
    healthy = save_ranks(tmp_path / "healthy", head_run(), head_run())
    mixed = save_ranks(tmp_path / "mixed", head_run(), odd())
    for reference in (head_run(), healthy):
        compare(reference, healthy).assert_close()
        verdict = doubt(compare(reference, mixed))
        assert words in verdict


def test_steps_with_other_numbers_pair_only_if_one_side_ran_just_those():
    early, late = (looped(stack(), 6, steps=steps) for steps in ([0, 1], [4, 5]))
    assert "recorded steps 0 to 1, and the candidate steps 4 to 5" in doubt(compare(early, late))
    assert "no step in common" in doubt(compare(looped(stack()), late))
    assert "at step 0 (the candidate's step 4)" in compare(looped(stack(), 2), late).verdict
    with tracemodel.trace(model := stack()) as alone:
        model(X + 5)
    verdict = compare(looped(stack(), 6, steps=[5]), alone).verdict
    assert "the reference's step 5 was compared with the candidate's step 0" in verdict
