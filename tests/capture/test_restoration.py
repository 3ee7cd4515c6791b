"""Tracing leaves nothing behind, and its own faults stay its own."""

import copy
import gc
import inspect
import io
import random
import subprocess
import sys
import threading
import weakref
from contextlib import ExitStack, suppress
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.utils.flop_counter import FlopCounterMode

import tracemodel
from tests import models
from tests.formats.helpers import exit_code, in_child
from tests.oracle import assert_identical
from tracemodel import torch_private
from tracemodel.capture.hooks import this_thread, unobserved
from tracemodel.measure import kernels

X = torch.linspace(-1, 1, 16).reshape(2, 8)


ENDINGS = ("__exit__", "stop")


def state_of(model):
    return (
        [(dict(vars(type(part))), set(vars(part))) for part in model.modules()],
        [len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules()],
        [parameter._backward_hooks for parameter in model.parameters()],
        vars(nn.Module)["__call__"],
        (torch.compile, torch._dynamo.export, torch.autograd._engine_run_backward),
        len(module_hooks._global_module_registration_hooks),
        len(module_hooks._global_parameter_registration_hooks),
        [len(hooks) for hooks in (torch_private.BEFORE_STEP_HOOKS, torch_private.AFTER_STEP_HOOKS)],
        dict(vars(torch.amp.GradScaler)),
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_all_disabled(),
        repr(torch._C._dispatch_tls_local_exclude_set()),
        torch._dynamo.eval_frame._stance.stance,
        (torch.is_grad_enabled(), this_thread.running),
    )


@pytest.fixture(autouse=True)
def compiler_loaded():
    import torch._dynamo  # noqa: F401


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_nothing_stays_patched(error):
    def maybe_raise(x):
        if error:
            raise error
        return x

    model = nn.Sequential(models.mlp(), models.Apply(maybe_raise))
    model[0].register_forward_hook(lambda *_: None)
    before = state_of(model)
    with suppress(ValueError, KeyboardInterrupt), tracemodel.trace(ops=True) as run:
        model(X).sum().backward()
    assert state_of(model) == before
    assert run["1"].error == (error and error.__name__)
    assert run["0"].output.shape == (2, 2)


def test_an_interrupt_at_any_line_of_ours_leaves_nothing():
    model = models.mlp()
    before = state_of(model)

    def run_until(limit):
        seen = 0

        def on_line(frame, event, argument):
            nonlocal seen
            # Real interrupts arrive when a function is entered, not between any two lines.
            home = frame.f_globals.get("__name__", "")
            if event == "call" and home.startswith(("tracemodel", "torch.autograd.grad_mode")):
                seen += home != "tracemodel.api.tracing" or frame.f_code.co_name not in ENDINGS
                if seen == limit:
                    raise KeyboardInterrupt

        tracing, previous = tracemodel.trace(ops=True), sys.gettrace()
        sys.settrace(on_line)
        try:
            with suppress(KeyboardInterrupt), tracing:
                model(X).sum().backward()
        finally:
            sys.settrace(previous)
        return seen

    run_until(-1)
    total = run_until(-1)
    edges = [*range(1, 60), *range(total - 40, total)]
    for limit in edges + random.Random(0).sample(range(total), 150):
        run_until(limit)
        assert state_of(model) == before, limit


def test_a_module_with_a_class_of_its_own_is_freed_after_the_trace():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    model, reference = nn.Identity(), weakref.ref(layer)
    with tracemodel.trace() as run:
        layer(X)
        model([X, layer])
    assert run["layer"].output.shape == (2, 8)
    del layer, run
    gc.collect()
    assert reference() is None


def test_traces_may_end_in_any_order():
    model = models.mlp()
    before = state_of(model)
    first, second = tracemodel.trace(ops=True), tracemodel.trace()
    early, late = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    model(X)
    second.__exit__(None, None, None)
    assert (len(early.calls), len(late.calls), state_of(model)) == (0, 4, before)


def test_a_fault_of_ours_becomes_a_notice(monkeypatch):
    model = models.mlp()
    monkeypatch.setattr(kernels, "moments_in", lambda *_: 1 / 0)
    with tracemodel.trace() as run:
        output = model(X)
    assert_identical(output, model(X))
    assert "ZeroDivisionError" in run.notices[0]
    assert run[""].output.mean is None


def test_models_can_be_copied_and_saved_during_a_trace():
    model, file = models.Tagger(), io.BytesIO()
    with tracemodel.trace(model) as run:
        duplicate = copy.deepcopy(model)
        torch.save(model, file)
    assert b"tracemodel" not in file.getvalue()
    assert_identical(duplicate(models.tokens()), model(models.tokens()))
    assert len(run.calls) == 0


@pytest.mark.parametrize("ops", [False, True])
def test_the_users_modes_see_the_same_operators(ops):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.seen = [*getattr(self, "seen", []), func]
            return func(*args, **(kwargs or {}))

    def observed():
        with torch.device("cpu"), Counting() as functions, FlopCounterMode(display=False) as flops:
            model(batch)
        return functions.seen, flops.get_total_flops()

    model, batch = models.mlp(), torch.randn(900, 8)
    expected = observed()
    with tracemodel.trace(ops=ops, params=True) as run:
        assert observed() == expected
    assert run.notices == []


def test_forward_looks_the_same_from_outside():
    def view():
        forward = model.forward
        return inspect.getfullargspec(forward), inspect.signature(forward), forward.__code__

    model = models.Tagger()
    expected = view()
    with tracemodel.trace():
        assert view() == expected


def test_our_own_calls_are_never_recorded():
    with tracemodel.trace(ops=True) as run:
        nn.ReLU()(X)
        run.calls[0].output.materialize()
        with unobserved():
            nn.Tanh()(X)
    assert [call.type for call in run.calls] == ["ReLU", "relu"]


def test_the_compiler_is_imported_only_when_it_is_used():
    script = """
import sys, torch, tracemodel
model = torch.nn.Sequential(torch.nn.ReLU())
with tracemodel.trace(ops=True) as run:
    model(torch.ones(2, requires_grad=True)).sum().backward()
str(run)
assert not {"torch._dynamo", "IPython", "pandas"} & set(sys.modules)
with tracemodel.trace() as run:
    torch.compile(lambda x: model(x), backend="eager")(torch.ones(2))
assert [call.path for call in run.calls] == ["", "0"], run
assert torch._dynamo.eval_frame._stance.stance == "default"
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def in_a_new_process(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_no_module_that_is_imported_during_a_trace_keeps_a_wrapper():
    in_a_new_process("""
import sys, torch, tracemodel
model = torch.nn.Linear(2, 2)
with tracemodel.trace():
    from torch import compile
    torch.optim.SGD(model.parameters(), lr=0.1)
kept = [
    (name, key)
    for name, module in list(sys.modules.items()) if not name.startswith("tracemodel")
    for key, item in list(vars(module).items())
    if type(item) is type(compile) and "tracemodel" in item.__code__.co_filename.split("/")[-3:]
]
assert "torch._dynamo" in sys.modules and not kept, kept
""")


def test_a_wrapper_that_someone_puts_back_later_does_nothing():
    model, original = models.mlp(), nn.Module.__call__
    with tracemodel.trace():
        stale_call, stale_compile = nn.Module.__call__, torch.compile
    try:
        nn.Module.__call__ = stale_call
        with tracemodel.trace() as run:
            stale_compile(model, backend="eager")
            model(X)
    finally:
        nn.Module.__call__ = original
    assert len(run.calls) == 4
    assert torch._dynamo.eval_frame._stance.stance == "default"


def test_forward_can_be_mocked_during_a_trace():
    model = nn.Linear(8, 8)
    before = state_of(model)
    with tracemodel.trace():
        with mock.patch.object(nn.Linear, "forward", autospec=True, return_value=7) as forward:
            assert model(X) == 7
        assert vars(nn.Linear)["forward"](model, X).shape == (2, 8)
    forward.assert_called_once_with(model, X)
    assert state_of(model) == before


def test_a_forked_child_is_not_traced():
    model = models.mlp()
    before = state_of(model)
    with tracemodel.trace(ops=True):
        child = in_child(lambda: int(state_of(model) != before))
    assert exit_code(child) == 0


@pytest.mark.parametrize("ends_within_a_call", [False, True])
def test_a_trace_takes_its_mode_along_while_another_thread_traces_on(ends_within_a_call):
    started, done = threading.Event(), threading.Event()

    def other():
        with tracemodel.trace(ops=True):
            started.set()
            done.wait()

    thread, own = threading.Thread(target=other), ExitStack()
    try:
        own.enter_context(tracemodel.trace(ops=True))
        thread.start()
        started.wait()
        models.Apply(lambda x: own.close() if ends_within_a_call else x)(X)
        own.close()
        assert torch._C._len_torch_function_stack() == 0
    finally:
        done.set()
        thread.join()


def test_the_mode_of_a_trace_that_another_thread_ended_changes_nothing():
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False] * 3])
    with torch.no_grad():
        fused, stack = encoder(x, src_key_padding_mask=padding), ExitStack()
        stack.enter_context(tracemodel.trace(ops=True))
        thread = threading.Thread(target=stack.close)
        thread.start(), thread.join()
        assert torch.equal(encoder(x, src_key_padding_mask=padding), fused)
    assert (torch._C._len_torch_function_stack(), sys.getprofile()) == (0, None)
