"""An environment for each peer, inside the project's. It holds only what the project's lacks."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from tests.benchmarks.processes import Missing

REQUIREMENTS = {"torchlens": "torchlens==2.36.*", "nnsight": "nnsight==0.8.*"}


def prepare(package: str) -> str | Missing:
    """Install `package` unless it is there, and return its version."""
    if package not in REQUIREMENTS:
        return metadata.version(package)
    if sys.prefix == sys.base_prefix:
        return Missing("not installed", "peers are installed only inside a virtual environment")
    stamp, wanted = _home(package) / "installed.txt", f"{REQUIREMENTS[package]}\n{_pins()}"
    if not stamp.exists() or stamp.read_text() != wanted:
        if not _install(package):
            return Missing("not installed", f"pip could not install {REQUIREMENTS[package]}")
        stamp.write_text(wanted)
    return next(iter(metadata.distributions(name=package, path=[str(_library(package))]))).version


def python_for(package: str) -> Path:
    return _home(package) / "bin" / "python" if package in REQUIREMENTS else Path(sys.executable)


def _install(package: str) -> bool:
    home = _home(package)
    venv.create(home, clear=True, symlinks=True)
    link = f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
    (_library(package) / "project.pth").write_text(link)
    (home / "constraints.txt").write_text(_pins())
    pip = [python_for(package), "-m", "pip", "install", "--quiet"]
    command = [*pip, "--constraint", home / "constraints.txt", REQUIREMENTS[package]]
    return subprocess.run(command, stdout=sys.stderr, check=False).returncode == 0


def _pins() -> str:
    """Holds pip to what is installed, so that it never fetches another torch."""
    installed = metadata.distributions(path=[sysconfig.get_path("purelib")])
    return "\n".join(sorted(f"{one.name}=={one.version}" for one in installed))


def _home(package: str) -> Path:
    return Path(sys.prefix, "peers", package)


def _library(package: str) -> Path:
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(_home(package))}))
