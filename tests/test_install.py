"""An installed tracemodel does its main job outside the checkout, with no Node to be found."""

import os
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]

MAIN_JOB = '''
import nbformat
from nbclient import NotebookClient

cells = [
    "%load_ext tracemodel",
    "import torch; model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())",
    "%%tracemodel run\\nout = model(torch.ones(2, 4))",
    """
import sys, tracemodel
assert tracemodel.__file__.startswith(sys.prefix), tracemodel.__file__
assert torch.equal(run["1"].output.materialize(), out)
assert len(run.to_dataframe()) > 0
""",
]
notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
NotebookClient(notebook, kernel_name="python3").execute()
widget, static = notebook.cells[2].outputs
(states,) = notebook.metadata.widgets.values()
shown = states["state"][widget.data["application/vnd.jupyter.widget-view+json"]["model_id"]]
assert "render" in shown["state"]["_esm"]
print(static.data["text/plain"])
'''


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    """A new virtual environment that borrows every package but tracemodel from this one."""

    def __init__(self, folder):
        self.folder = folder
        self.python = folder / "venv" / "bin" / "python"
        venv.create(folder / "venv", symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder / "venv"}))
        # Python does not follow the .pth files of a folder named here, so the checkout stays out.
        (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
        (self.python.parent / "git").symlink_to(shutil.which("git"))

    def run(self, *arguments):
        variables = {**os.environ, "PATH": str(self.python.parent), "PYTHONPATH": ""}
        return run(self.python, *arguments, cwd=self.folder, env=variables)

    def install(self, source):
        offline = ("--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed")
        self.run("-m", "pip", "install", *offline, source)

    def trace_a_script(self):
        """With the installed command. Gives the report."""
        (self.folder / "s.py").write_text("import torch; torch.nn.Tanh()(torch.ones(1))")
        command = [self.python.with_name("tracemodel"), "run", "s.py"]
        options = {"cwd": self.folder, "env": os.environ | {"PYTHONPATH": ""}, "text": True}
        return subprocess.run(command, capture_output=True, check=True, **options).stderr


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that changes are tested before they are committed."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", folder)
    git = ("git", f"--git-dir={folder / '.git'}", f"--work-tree={CHECKOUT}")
    author = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
    run(*git, "add", "--all", cwd=CHECKOUT)
    run(*git, *author, "commit", "--no-gpg-sign", "--no-verify", "--message=Snapshot", cwd=CHECKOUT)
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT)
    return next(folder.glob("*.whl"))


def test_the_wheel_installs_one_name(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"tracemodel"}
    assert "tracemodel/py.typed" in names


def test_the_wheel_does_the_main_job(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.install(wheel)
    assert "ReLU" in environment.run("-c", MAIN_JOB)
    assert "Tanh" in environment.trace_a_script()


def test_an_install_from_git_does_the_main_job(repository, tmp_path):
    environment = Environment(tmp_path)
    environment.install(f"git+{repository.as_uri()}")
    assert "ReLU" in environment.run("-c", MAIN_JOB)
    assert "Tanh" in environment.trace_a_script()
