from pathlib import Path

import pytest

from tests.distributed.launching import torchrun


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The folder of the traces that ranks_job.py saved."""
    folder = tmp_path_factory.mktemp("job")
    result = torchrun(Path(__file__).with_name("ranks_job.py"), folder)
    assert all(f"rank {rank} passed" in result.stdout for rank in range(2)), result.stderr
    assert "SIGKILL" in result.stderr
    return folder
