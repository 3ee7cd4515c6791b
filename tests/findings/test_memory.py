"""An out-of-memory error says what held the memory."""

import gc
import sys
import weakref
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracemodel
from tests import models
from tracemodel.log.schema import NONE
from tracemodel.log.wording import byte_size

FULL = "CUDA out of memory. Tried to allocate 2.00 KiB."


@pytest.fixture(autouse=True)
def _only_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    # pytest leaves the last failure there.
    vars(sys).pop("last_traceback", None)


def fail(*_, message=FULL):
    raise torch.OutOfMemoryError(message)


def blocks(count=4, width=16, last=fail):
    layers = (nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(count))
    return nn.Sequential(*layers, *([models.Apply(last)] if last else []))


def crashed(program, **options):
    """The trace, and the bytes that it counted of each kind."""
    with pytest.raises(RuntimeError), tracemodel.trace(**options) as run:
        program()
    assert not any("could not be recorded" in notice for notice in run.notices)
    sizes = Counter()
    for share in run._log.failures[NONE].cause.evidence.shares:
        sizes[share.kind] += share.size
    return run, sizes


def bytes_in(tensors):
    storages = [one.untyped_storage() for one in tensors]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@contextmanager
def saving(model):
    """Gives the activations that autograd saves."""
    saved, weights = [], {one.untyped_storage().data_ptr() for one in model.state_dict().values()}

    def pack(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            saved.append(tensor.detach())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield saved


@pytest.mark.parametrize("options", [{}, {"grads": False}, {"ops": True}, {"window": 1}])
def test_a_forward_pass_with_a_graph(options, tmp_path):
    def program():
        model(torch.randn(512, 16))

    model = blocks()
    run, sizes = crashed(program, **options)
    # Each block saves its input and that of its GELU. The last result is only in a variable.
    assert sizes == {"saved": 8 * 32768, "activations": 32768, "weights": 4 * 17 * 16 * 4}
    assert run.verdict.startswith("Sequential.4 raised OutOfMemoryError")
    assert "no room for 2.05 kB more, as it held 262 kB of activations saved" in run.verdict
    message = run.findings[0].message
    assert "torch.no_grad()" in message and "The graphs of" not in message
    if "ops" not in options:
        assert "Sequential.*.* (4 × Linear) 131 kB" in message
    assert tracemodel.load(run.save(tmp_path)).findings[0].message == message


def test_a_loss_after_a_real_model_matches_the_hooks_on_saved_tensors():
    def program():
        logits = model(models.tokens(40, 8), use_cache=False).logits
        torch.empty(1 << 60, dtype=torch.uint8).add(logits)

    model = models.llama(2).train()
    run, sizes = crashed(program)
    with saving(model) as saved:
        model(models.tokens(40, 8), use_cache=False)
    assert sizes["saved"] == bytes_in(saved)
    assert sizes["weights"] == bytes_in([*model.parameters(), *model.buffers()])
    assert run.verdict.startswith("empty() raised RuntimeError: a single tensor of 1.15e+06 TB")
    assert "layers.*.mlp (2 × LlamaMLP)" in run.findings[0].message
    assert "Check the shapes" in run.findings[0].message


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_kv_cache():
    def check(module, args):
        if cache.get_seq_length() > 200:
            fail()

    from transformers import DynamicCache

    model = models.llama(2)
    cache = DynamicCache(config=model.config)
    model.lm_head.register_forward_pre_hook(check)
    ids = models.tokens(200, 4)
    options = {"past_key_values": cache, "max_new_tokens": 3, "min_new_tokens": 3}
    run, sizes = crashed(lambda: model.generate(ids, **options), keep="none")
    assert sizes["cache"] == bytes_in(t for one in cache.layers for t in (one.keys, one.values))
    assert f"as it held {byte_size(sizes['cache'])} of KV cache" in run.verdict
    assert "saved" not in sizes


def test_a_backward_pass_counts_only_what_it_has_yet_to_free():
    def program():
        hidden = first(torch.randn(512, 16))
        hidden.register_hook(fail)
        loss = second(hidden).sum()
        del hidden
        loss.backward()

    first, second = blocks(3, last=None), blocks(2, last=None)
    run, sizes = crashed(program)
    assert sizes["saved"] == 6 * 32768
    assert sizes["gradients"] == bytes_in(weight.grad for weight in second.parameters())
    assert run.verdict.startswith("backward() raised OutOfMemoryError: cpu had no room")
    assert len(run.findings) == 1 and "no_grad" not in run.findings[0].message


def test_an_optimizers_step():
    class Greedy(torch.optim.Adam):
        def step(self):
            super().step()
            fail()

    def program():
        model(torch.randn(2, 64)).sum().backward()
        optimizer.step()

    model = blocks(width=64, last=None)
    optimizer = Greedy(model.parameters())
    run, sizes = crashed(program)
    state = bytes_in(part for parts in optimizer.state.values() for part in parts.values())
    weights = bytes_in(model.parameters())
    assert sizes == {"optimizer": state, "weights": weights, "gradients": weights}
    assert run.verdict.startswith("Greedy.step() raised")
    assert f"held {byte_size(state)} of optimizer state" in run.verdict


@pytest.mark.parametrize("has_graph", [False, True])
def test_results_that_pile_up_are_named_and_a_data_set_is_no_activation(has_graph):
    @torch.set_grad_enabled(has_graph)
    def program():
        data, results = torch.randn(9, 64, 16), {"a private key": []}
        for number in range(20):
            results["a private key"].append(model(data[number % 9]))
        fail()

    model = blocks(last=None)
    run, sizes = crashed(program)
    assert (sizes["variables"], sizes["saved"]) == (29 * 4096, has_graph * 20 * 7 * 4096)
    message = run.findings[0].message
    assert "Variables: results 81.9 kB, data 36.9 kB." in message and "private" not in message
    assert (
        "20 calls of one model are alive, most of them by way of results" in message
    ) == has_graph


@pytest.mark.parametrize("reentrant", [False, True])
def test_no_checkpoint_runs_again_and_nothing_is_kept(reentrant):
    def program():
        hidden = nn.Tanh()(torch.randn(512, 16)).requires_grad_()
        for block in model[:-1]:
            hidden = checkpoint(block, hidden, use_reentrant=reentrant)
            references.append(weakref.ref(hidden))
        with suppress(RuntimeError):
            model[-1](hidden)

    model, runs, references = blocks(), [], []
    model[0].register_forward_pre_hook(lambda *_: runs.append(1))
    gc.disable()
    try:
        with tracemodel.trace(keep="none") as run:
            program()
            assert [one() for one in references] == [None] * 4
    finally:
        gc.enable()
    shares = run._log.failures[run._log.crashes[0]].cause.evidence.shares
    assert sum(share.size for share in shares if share.kind != "weights") == 5 * 32768
    assert runs == [1]


def test_the_count_runs_no_operator_on_the_failing_lines_tensors():
    def operators(fails):
        def last(x):
            with torch.profiler.record_function("reached"):
                doubled = x + x
            return fail(doubled) if fails else None

        tracing = tracemodel.trace(keep="none")
        with suppress(RuntimeError), tracing as run, torch.profiler.profile() as profile:
            blocks(last=last)(torch.randn(512, 16))
        return run, Counter(event.name for event in profile.events())

    (run, failing), (_, healthy) = operators(True), operators(False)
    assert failing["reached"] and not failing - healthy
    assert run._log.failures[run._log.crashes[0]].operands == ()


def test_what_a_notebooks_last_exception_keeps_is_named():
    def attempt():
        batch = torch.empty(100_000)
        fail(batch)

    try:
        attempt()
    except RuntimeError:
        vars(sys)["last_traceback"] = sys.exc_info()[2]
    run, _ = crashed(lambda: blocks()(torch.randn(4, 16)))
    del sys.last_traceback
    assert "Variables: sys.last_traceback 400 kB" in run.findings[0].message


def test_the_weights_that_autocast_has_cast_are_no_activations():
    model = blocks(width=64)
    _, sizes = crashed(torch.autocast("cpu")(lambda: model(torch.randn(1, 64, requires_grad=True))))
    assert sizes["weights"] == bytes_in(model.parameters()) + 4 * 64 * 64 * 2


@pytest.mark.parametrize(
    ("message", "rest", "advice"),
    [
        (
            "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of 16.00 "
            "GiB of which 4.00 MiB is free. Process 7 has 14.00 GiB memory in use. Of the "
            "allocated memory 1.00 GiB is allocated by PyTorch, and 508.00 MiB is reserved by "
            "PyTorch but unallocated.",
            {"unknown": 1024, "reserved": 508, "outside": 14848},
            "other processes",
        ),
        (
            "MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 3.00 MiB, max "
            "allowed: 9.07 GiB). Tried to allocate 256.00 MiB on private pool.",
            {"unknown": 9216, "outside": 3},
            "no variable of the running code",
        ),
    ],
)
def test_what_the_allocator_counted_beyond_that(message, rest, advice):
    def last(_):
        raise RuntimeError(message)

    model = blocks(last=last)
    run, sizes = crashed(lambda: model(torch.randn(4, 16)))
    assert {kind: round(size / 2**20) for kind, size in sizes.items() if size > 1e6} == rest
    assert "could not be attributed" in run.verdict and advice in run.findings[0].message


@pytest.mark.parametrize("options", [{"steps": [5]}, {"include": "nothing"}])
def test_without_a_recorded_call_the_verdict_still_tells(options):
    model = blocks()
    run, _ = crashed(lambda: model(torch.randn(512, 16)), **options)
    assert run.findings == [] and "262 kB of activations" in run.verdict


def test_the_error_of_another_process_is_not_explained_by_this_one():
    def last(_):
        raise RuntimeError(f"Caught OutOfMemoryError in DataLoader worker process 0.\n{FULL}")

    with suppress(RuntimeError), tracemodel.trace() as run:
        blocks(last=last)(torch.randn(4, 16))
    assert "weights" not in run.verdict
