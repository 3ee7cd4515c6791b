"""The flags of `%%tracemodel` in a real kernel."""

import pytest

import tracemodel


@pytest.mark.parametrize("line", ["--nope", "--memory lots", "--filter x", "--max-calls -1", "1a"])
def test_a_bad_flag_is_a_usage_error_before_the_cell_runs(kernel, line):
    answer = kernel.run(f"%%tracemodel {line}\nran = True", error="UsageError")
    assert answer.printed.startswith("UsageError: ")
    assert (answer.of_kind("error"), kernel.value("ran")) == ([], None)


@pytest.mark.parametrize(
    ("line", "check"),
    [
        ("--include ReLU --include 0  # it's two", "[c.path for c in run.calls] == ['0', '6'] * 2"),
        ("--exclude 'Lin*'", "[c.path for c in run.calls] == ['', '6'] * 2"),
        ("--include {glob} --include $glob", "len(run.calls) == 0"),
        ("--filter is_relu", "[c.path for c in run.calls] == ['6'] * 2"),
        ("--steps 1:", "{c.step for c in run.calls} == {1}"),
        ("--keep none", "not run.to_dataframe().kept.any()"),
        ("--memory 0 kB", "not run.to_dataframe().kept.any()"),
        ("--params", "torch.equal(run['0'].parameters['bias'].materialize(), model[0].bias)"),
        ("--ops", "'linear' in [c.type for c in run.calls]"),
        ("", "run['0'].output.grad is not None"),
        ("--no-grads", "run['0'].output.grad is None"),
        ("--max-calls 3", "len(run.calls) == 3"),
    ],
)
def test_flags_reach_the_trace(kernel, line, check):
    kernel.run("glob = '*'; is_relu = lambda module: isinstance(module, nn.ReLU)")
    kernel.run(f"%%tracemodel run {line}\nmodel(model(x)).sum().backward()")
    assert kernel.value(f"bool({check})")


def test_stop_on_nan(kernel):
    cell = "%%tracemodel --stop-on-nan\nmodel(x * torch.nan)\nran = True"
    assert "NaN" in kernel.run(cell, error="NonFiniteError").tree
    assert kernel.value("ran") is None


def test_quiet_and_no_prune(kernel):
    assert kernel.run("%%tracemodel --quiet\nmodel(x);").outputs == []
    assert "alike" in kernel.run("%%tracemodel\nmodel(x);").tree
    assert "alike" not in kernel.run("%%tracemodel --no-prune\nmodel(x);").tree


def test_help_lists_the_flags(kernel):
    (page,) = kernel.run("%%tracemodel?").reply["payload"]
    assert "%%tracemodel [NAME]" in page["data"]["text/plain"]
    assert "--stop-on-nan" in page["data"]["text/plain"]


def test_save_also_after_an_error(kernel, tmp_path):
    folder = tmp_path / "a run"
    kernel.run(f"%%tracemodel --save '{folder}'\nmodel(x)\nmodel(x.T)", error="RuntimeError")
    assert tracemodel.load(folder).verdict == kernel.value("_trace.verdict")


def test_a_failed_save_leaves_the_cell_and_the_trace(kernel, tmp_path):
    (tmp_path / "file").write_text("mine")
    answer = kernel.run(f"%%tracemodel run --save {tmp_path / 'file'}\nmodel(x)\n7")
    assert "The trace was not saved" in answer.printed
    assert (answer.results, kernel.value("len(run.calls)")) == (["7"], 8)


def test_against_a_variable_or_a_saved_trace(kernel, tmp_path):
    kernel.run(f"%%tracemodel reference --quiet --save {tmp_path}\nmodel(x);")
    for name in "reference", tmp_path:
        answer = kernel.run(f"%%tracemodel --against {name}\nmodel[3].bias.data += 1\nmodel(x);")
        assert "model.3" in "".join(answer.shown("text/plain"))


@pytest.mark.parametrize("name", ["missing", "x"])
def test_against_something_else_is_a_usage_error(kernel, name):
    answer = kernel.run(f"%%tracemodel --against {name}\nran = True", error="UsageError")
    assert name in answer.reply["evalue"]
    assert kernel.value("ran") is None


def test_the_trace_never_replaces_a_model(kernel):
    kernel.run("%%tracemodel model\nmodel(x)", error="UsageError")
    assert kernel.value("len(model)") == 7


@pytest.mark.parametrize(
    ("line", "name", "calls"),
    [
        ("model(x)", "_trace", 8),
        ("run model(x)", "run", 8),
        (
            """run --include 'Re*' --memory 2 gib --keep=all model(x + 0 * len("--ops '"))""",
            "run",
            1,
        ),
        ("--steps 1 [model(x) for _ in {1, 2}][0]  # $x", "_trace", 8),
    ],
)
def test_the_line_magic_gives_the_statements_value(kernel, line, name, calls):
    answer = kernel.run(f"_trace = None\nout = %tracemodel {line}")
    assert "f32[2, 4]" in answer.tree
    assert kernel.value(f"out.equal(model(x)), len({name}.calls)") == (True, calls)


def test_the_line_magic_runs_statements_also_within_a_function(kernel):
    assert kernel.run("%tracemodel --quiet ran = model(x).shape[0]\nran").results == ["2"]
    assert kernel.run("%tracemodel --quiet model(x);").outputs == []
    kernel.run("def apply(own):\n    %tracemodel run for _ in 1, 2: own(x)\napply(model)")
    stack = kernel.value("[(frame.line, frame.function) for frame in run.roots[1].stack]")
    assert stack == [(1, "<module>"), (2, "apply"), (3, "<module>")]
    assert kernel.value("run.roots[0].stack[0].code") == "for _ in 1, 2: own(x)"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        ("", "UsageError"),
        ("--ops", "UsageError"),
        ("--nope model(x)", "UsageError"),
        ("x model(x)", "UsageError"),
        ("run = = 1", "SyntaxError"),
        ("model(x.T)", "RuntimeError"),
    ],
)
def test_the_line_magic_raises(kernel, line, error):
    kernel.run(f"%tracemodel {line}\nran = True", error=error)
    assert kernel.value("ran, run, x.shape == (2, 4)") == (None, None, True)
