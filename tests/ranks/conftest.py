import pytest

from tests.ranks.launching import torchrun


@pytest.fixture(scope="session")
def job(tmp_path_factory):
    """The folder of the traces that ranks_job.py saved."""
    folder = tmp_path_factory.mktemp("job")
    result = torchrun("tests.ranks.ranks_job", folder)
    assert all(f"rank {rank} passed" in result.stdout for rank in range(2)), result.stderr
    assert "SIGKILL" in result.stderr
    return folder
