"""Prints tracemodel's speed, scale and limits as Markdown tables. Run it with `make bench`."""

import argparse
import sys

from tests.benchmarks import gpu, limits, machine, processes, scale, speed, window
from tests.benchmarks.tracers import TRACERS
from tests.benchmarks.workloads import PRETRAINED, WORKLOADS

SECTIONS = {"speed": speed, "gpu": gpu, "scale": scale, "window": window, "limits": limits}


def parse_flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m tests.benchmarks", description=__doc__)
    add = parser.add_argument
    for flag, names in (
        ("--section", SECTIONS),
        ("--workload", WORKLOADS),
        ("--gpu-workload", gpu.WORKLOADS),
        ("--tracer", TRACERS),
        ("--limit", limits.CASES),
    ):
        add(flag, nargs="+", choices=names, default=list(names), help="default: all")
    add("--no-peers", action="store_true", help="leave out the other tracers")
    add("--quick", action="store_true", help="small sizes, only to see that everything runs")
    add("--pairs", type=int, default=3, help="the fewest pairs behind a ratio (%(default)s)")
    add("--seconds", type=float, default=4, help="add pairs for this long (%(default)s)")
    add("--patience", type=float, default=90, help="seconds for a peer's figure (%(default)s)")
    add("--calls", type=int, default=1_000_000, help="of the longer trace (%(default)s)")
    add("--calls-per-step", type=int, default=1000, help="in the scale section (%(default)s)")
    add("--iterations", type=int, default=100_000, help="in the window section (%(default)s)")
    flags = parser.parse_args()
    if flags.no_peers:
        flags.tracer = [name for name in flags.tracer if not TRACERS[name].package]
    if flags.quick:
        flags.pairs, flags.seconds = 1, 0
    return flags


def main() -> None:
    flags = parse_flags()
    if sys.platform != "linux":
        sys.exit("The benchmarks read memory use from /proc, so they need Linux.")
    pretrained = "speed" in flags.section and any(name in PRETRAINED for name in flags.workload)
    on_gpu = "gpu" in flags.section and (flags.quick or gpu.DEVICE == "cuda")
    processes.preload(transformers=pretrained or on_gpu)
    print(machine.describe(), end="\n\n")
    if flags.quick:
        print("These are the sizes of `--quick`: the figures mean nothing.", end="\n\n")
    for name in flags.section:
        title = "GPU" if name == "gpu" else name.title()
        print(f"## {title}", *SECTIONS[name].report(flags), sep="\n\n", end="\n\n")
        sys.stdout.flush()


if __name__ == "__main__":
    main()
