"""Real `torchrun` jobs over gloo, on this machine's loopback address."""

import os
import subprocess
import sys


def torchrun(script, *arguments, ranks=2):
    command = [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"),
        *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
        *map(str, (script, *arguments)),
    ]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | loopback)
