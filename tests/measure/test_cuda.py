"""What a person with a GPU does first. `test_on_device.py` has the CPU play the device's part.

Without CUDA all of this is skipped. `TEST_DEVICE=cpu` runs the cases that need no CUDA itself.
"""

import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracemodel
from tests import models
from tests.oracle import assert_identical, assert_matches_hooks, assert_summary, hooked

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
needs_cuda = pytest.mark.skipif(
    DEVICE != "cuda" or not torch.cuda.is_available(), reason="needs a CUDA device"
)
pytestmark = [needs_cuda] if DEVICE == "cuda" else []


def llama(dtype=torch.bfloat16, **config):
    """Wide enough for its tensors to be measured on the device, and not merely copied."""
    model = models.llama(3, hidden_size=256, intermediate_size=512, eos_token_id=None, **config)
    return model.to(DEVICE, dtype)


def tokens(length=96, batch=2):
    return models.tokens(length, batch).to(DEVICE)


def resnet():
    """With enough channels for cuDNN to use its tensor cores."""
    from transformers import ResNetConfig, ResNetForImageClassification

    torch.manual_seed(0)
    sizes = {"embedding_size": 32, "hidden_sizes": [64, 128], "depths": [1, 1], "num_labels": 8}
    return ResNetForImageClassification(ResNetConfig(**sizes)).to(DEVICE)


def traced(model, *inputs, **options):
    with torch.no_grad(), tracemodel.trace(**options) as run:
        model(*inputs)
    return run


def output_of(script):
    """From a process of its own, which must end normally whatever state its device is in."""
    imports = "import contextlib, torch, tracemodel\nfrom torch import nn\n"
    command = [sys.executable, "-c", imports + textwrap.dedent(script)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout


def verdict_of(setup, line):
    return output_of(f"""
torch.set_default_device({DEVICE!r})
{textwrap.dedent(setup)}
with contextlib.suppress(RuntimeError, IndexError), tracemodel.trace() as run:
    {line}
print(run.verdict)
""")


@pytest.mark.parametrize("keep", ["all", "inputs"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_a_language_model_matches_plain_hooks(dtype, keep):
    model, ids = llama(dtype), tokens()
    with hooked(model) as expected:
        plain = model(ids).logits
    with tracemodel.trace(keep=keep) as run:
        assert_identical(model(ids).logits, plain)
    assert run.findings == []
    assert_matches_hooks(run, expected)


def test_rare_dtypes():
    def cast(x):
        return x.to(torch.float8_e4m3fn), x.to(torch.int8), x.to(torch.int16), torch.complex(x, -x)

    batch = 10 * torch.randn(300, 200, device=DEVICE)
    records = traced(models.Apply(cast), batch).calls[0].outputs.values()
    for record, tensor in zip(records, cast(batch), strict=True):
        assert_identical(record.materialize(), tensor)
        if not tensor.is_complex():
            assert_summary(record, tensor)


def test_training_in_mixed_precision_is_unchanged_and_its_overflows_are_no_finding():
    def train():
        model = resnet().train().to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        scaler, labels = torch.amp.GradScaler(DEVICE), torch.arange(8, device=DEVICE)
        for _ in range(4):
            images = torch.randn(8, 64, 64, 3, device=DEVICE).permute(0, 3, 1, 2)
            optimizer.zero_grad()
            with torch.autocast(DEVICE, torch.float16):
                loss = model(images, labels=labels).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return model.state_dict()

    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        plain = train()
        with tracemodel.trace() as run:
            weights = train()
    assert run.findings == []
    for name, weight in weights.items():
        assert_identical(weight, plain[name])


def test_gradients_are_autograds():
    model, ids, outputs = llama(torch.float32).train(), tokens(), []
    mlp = model.model.layers[1].mlp
    mlp.register_forward_hook(lambda _, __, output: outputs.append(output) or output.retain_grad())
    with tracemodel.trace() as run:
        model(ids, labels=ids).loss.backward()
    weight = run["model.layers.1.mlp.up_proj"].parameters["weight"]
    assert_identical(weight.grad.materialize(), mlp.up_proj.weight.grad)
    assert_summary(run["model.layers.1.mlp"].output.grad, outputs[0].grad)


def test_a_nan_gradient_within_a_checkpoint():
    kink = models.Apply(lambda x: x + (0 * x).square().sqrt())
    model = nn.Sequential(nn.Linear(200, 200), kink, nn.Linear(200, 1)).to(DEVICE)
    batch = torch.randn(150, 200, device=DEVICE, requires_grad=True)
    with tracemodel.trace() as run:
        checkpoint(model, batch, use_reentrant=False).sum().backward()
    assert [(one.kind, one.call.path) for one in run.findings] == [("nonfinite_grad", "1")]


def test_an_overflow_is_found_and_a_zoom_names_its_operator():
    model = llama(torch.float16)
    for name in ("gate_proj", "up_proj"):
        model.get_parameter(f"model.layers.1.mlp.{name}.weight").data *= 2000
    (finding,) = traced(model, tokens()).findings
    assert finding.call.path == "model.layers.1.mlp"
    assert "mul" in finding.call.zoom().findings[0].call.type


def test_a_block_within_generate_replays_as_a_call_a_program_and_a_script(tmp_path, recwarn):
    model = llama()
    with tracemodel.trace(keep="inputs") as run:
        model.generate(tokens(40, 1), max_new_tokens=5, do_sample=True)
    block = run["model.layers.1", 3]
    recwarn.clear()
    result = block.replay()
    assert list(recwarn) == []
    assert_identical(block.output.materialize(), result)
    assert_identical(block.program()(), result)
    subprocess.run([sys.executable, block.export(tmp_path / "block")], check=True)


def test_dropout_replays_and_leaves_the_devices_generator_alone():
    layers = (layer for _ in range(2) for layer in (nn.Linear(200, 200), nn.Dropout()))
    model, batch = nn.Sequential(*layers).to(DEVICE), torch.randn(150, 200, device=DEVICE)
    with tracemodel.trace(keep="inputs") as run:
        expected = model(batch)
    generator = torch if DEVICE == "cpu" else torch.get_device_module(DEVICE)
    state = generator.get_rng_state()
    assert_identical(run["3"].replay(), expected)
    assert_identical(generator.get_rng_state(), state)


@pytest.mark.filterwarnings("error")
def test_an_lstm_replays_and_its_weights_stay_in_one_piece():
    """cuDNN warns at each call once they are scattered."""
    model, batch = nn.LSTM(64, 128, 2).to(DEVICE), torch.randn(50, 8, 64, device=DEVICE)
    with tracemodel.trace(keep="inputs") as run:
        expected, _ = model(batch)
    assert_identical(run.calls[0].replay()[0], expected)
    assert_identical(model(batch)[0], expected)


def test_a_saved_trace_agrees_with_the_cpu(tmp_path):
    model, ids = llama(torch.float32), tokens()
    with torch.no_grad(), tracemodel.trace() as run:
        logits = model(ids).logits
    loaded = tracemodel.load(run.save(tmp_path))
    assert_identical(loaded["lm_head"].output.materialize(), logits)
    tracemodel.compare(traced(model.cpu(), ids.cpu()), loaded).assert_close()


def test_convolutions_in_tf32_agree_with_the_cpu():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 3))
    batch = torch.randn(8, 32, 32, 32)
    on_cpu = traced(model, batch)
    tracemodel.compare(on_cpu, traced(model.to(DEVICE), batch.to(DEVICE))).assert_close()


def test_a_resnet_agrees_with_the_cpu_or_tf32_is_named():
    model, images = resnet().eval(), models.images(8, 64)
    on_device = traced(model, images.to(DEVICE))
    report = str(tracemodel.compare(traced(model.cpu(), images), on_device))
    assert report.startswith("The runs agree") or "TF32" in report


def test_fused_attention_agrees_with_eager():
    eager, fused = (llama(attn_implementation=kind) for kind in ("eager", "sdpa"))
    tracemodel.compare(traced(eager, tokens()), traced(fused, tokens())).assert_close()


@torch.no_grad()
def test_offloaded_layers():
    from accelerate import cpu_offload

    model, ids = cpu_offload(llama().cpu(), DEVICE), tokens()
    plain = model(ids).logits
    with tracemodel.trace(keep="inputs") as run:
        assert_identical(model(ids).logits, plain)
    assert run.findings == []
    assert_identical(run["lm_head"].output.materialize(), plain)


def test_threads_with_streams_of_their_own():
    @torch.no_grad()
    def work(batch):
        with backend.stream(backend.Stream()):
            return model(batch)

    backend = torch.get_device_module(DEVICE)
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))).to(DEVICE)
    batches = torch.randn(3, 4096 if DEVICE == "cuda" else 32, 1024, device=DEVICE)
    backend.synchronize()
    with tracemodel.trace(keep="all") as run, ThreadPoolExecutor(3) as pool:
        results = list(pool.map(work, batches))
    backend.synchronize()
    recorded = [root.output.materialize() for root in run.roots]
    assert [sum(torch.equal(one, result.cpu()) for one in recorded) for result in results] == [
        1
    ] * 3


@needs_cuda
def test_copies_to_the_host_that_are_under_way():
    def slow_copy(x):
        torch.cuda._sleep(200_000_000)
        return (2 * x).to("cpu", non_blocking=True)

    model, batches = models.Apply(slow_copy), torch.randn(2, 1 << 20, device="cuda")
    with tracemodel.trace() as run:
        for batch in batches:
            model(batch)
    for call, batch in zip(run.calls, batches, strict=True):
        assert_identical(call.output.materialize(), 2 * batch)


@needs_cuda
def test_a_weight_on_another_device_is_named():
    model, ids = llama(), tokens()
    model.model.layers[1].mlp.down_proj.cpu()
    with pytest.raises(RuntimeError), tracemodel.trace() as run:
        model(ids)
    words = "layers.1.mlp.down_proj", "weight is cpu", "cuda:0"
    assert [word for word in words if word not in run.verdict] == []


@pytest.mark.parametrize("count", [256, 100_000])
def test_an_index_out_of_range(count):
    setup = f"""
        model = nn.Sequential(nn.Embedding(50, 256), nn.Linear(256, 256), nn.ReLU())
        ids = torch.randint(50, ({count},))
        model(ids)
        ids[7] = 73
    """
    verdict = verdict_of(setup, "model(ids).sum().item()")
    assert "model.0" in verdict and "index 73" in verdict and "from 0 to 49" in verdict


def test_a_label_out_of_range():
    setup = "model, loss, x = nn.Linear(256, 5), nn.CrossEntropyLoss(), torch.ones(128, 256)"
    verdict = verdict_of(setup, "loss(model(x), torch.full((128,), 7)).backward(); x.sum().item()")
    assert " 7" in verdict and "0 to 4" in verdict


def test_a_label_out_of_range_within_a_model():
    setup = """
        from tests import models
        model, ids = models.llama(1), torch.full((2, 8), 3)
    """
    verdict = verdict_of(setup, "model(ids, labels=ids + 120).loss.item()")
    assert " 123" in verdict and "0 to 99" in verdict


@needs_cuda
def test_running_out_of_memory_says_what_held_it():
    setup = """
        torch.cuda.set_per_process_memory_fraction(1.5e9 / torch.cuda.mem_get_info()[1])
        model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU()) for _ in range(40)))
    """
    verdict = verdict_of(setup, "model(torch.randn(16384, 1024))")
    assert "cuda:0 had no room for 67.1 MB more" in verdict
    assert "GB of activations saved for the backward pass" in verdict
    assert "168 MB of weights" in verdict


@needs_cuda
def test_a_run_that_just_fits_still_fits():
    """In a new process, where what the first trace allocates for good counts too."""
    extra = output_of("""
        def peak(context):
            torch.cuda.reset_peak_memory_stats()
            with torch.no_grad(), context:
                model(batch)
            return torch.cuda.max_memory_allocated()

        model = nn.Sequential(nn.Linear(1024, 8192), nn.ReLU(), nn.Linear(8192, 1024)).cuda()
        batch = torch.randn(2048, 1024, device="cuda")
        model(batch)
        plain = peak(contextlib.nullcontext())
        print(peak(tracemodel.trace()) - plain)
    """)
    assert int(extra) <= 16 << 20


@needs_cuda
def test_a_finished_trace_holds_no_device_memory():
    model, ids = llama().train(), tokens()
    model(ids, labels=ids).loss.backward()
    before = torch.cuda.memory_allocated()
    with tracemodel.trace() as run:
        model(ids, labels=ids).loss.backward()
    assert run.calls and torch.cuda.memory_allocated() - before < 1 << 20


@needs_cuda
def test_a_nearly_full_device_gives_no_false_all_clear():
    setup = """
        model, x = nn.Linear(16, 4096).half(), torch.ones(4096, 16).half()
        model.bias.data[9] = torch.nan
        model(x)
        room = torch.cuda.memory_reserved() + (40 << 20)
        torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    """
    assert verdict_of(setup, "model(x)").startswith("NaN first appears in model")


@needs_cuda
def test_the_capture_of_a_forward_pass():
    output = output_of("""
        model = nn.Sequential(nn.Linear(200, 200), nn.Tanh()).cuda()
        batch, graph = torch.randn(150, 200, device="cuda"), torch.cuda.CUDAGraph()
        with torch.no_grad(), tracemodel.trace() as run:
            eager = model(batch)
            with torch.cuda.graph(graph):
                captured = model(batch)
            graph.replay()
        assert torch.equal(captured, eager)
        print(run.verdict)
    """)
    assert output.startswith("No problem found") and "CUDA graph" in output


@needs_cuda
@pytest.mark.parametrize("rows", [4, 150])
def test_the_capture_of_a_backward_pass(rows):
    setup = f"model, x = nn.Sequential(nn.Linear(200, 200), nn.Tanh()), torch.ones({rows}, 200)"
    line = "torch.cuda.make_graphed_callables(model, (x,))(x).sum().backward(); print('Ran.')"
    verdict = verdict_of(setup, line)
    assert verdict.startswith("Ran.\nNo problem found") and "CUDA graph" in verdict


def test_the_parallel_wrappers(tmp_path):
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    output = output_of(f"""
        from torch import distributed
        from torch.distributed.fsdp import fully_shard

        store = distributed.FileStore({str(tmp_path / "store")!r}, 1)
        distributed.init_process_group({backend!r}, store=store, rank=0, world_size=1)
        for wrap in (
            lambda model: nn.DataParallel(model, [0]),
            nn.parallel.DistributedDataParallel,
            fully_shard,
        ):
            model = nn.Sequential(nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 4))
            model = wrap(model.to({DEVICE!r}))
            with tracemodel.trace(ops=True) as run:
                model(torch.randn(150, 200, device={DEVICE!r})).sum().backward()
            print(run["2"].output.shape, run.findings)
        distributed.destroy_process_group()
    """)
    assert output.count("(150, 4) []") == 3
