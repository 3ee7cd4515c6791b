import pytest
import torch

from tests.ranks.launching import torchrun


@pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 does not run on the CPU")
def test_parallel_styles_dtensors_and_collectives(tmp_path):
    job = torchrun("tests.ranks.capture_job", tmp_path)
    assert job.returncode == 0, job.stderr
    assert all(f"rank {rank} passed" in job.stdout for rank in range(2))
    assert "rank 0 heard of its dead peer" in job.stdout
