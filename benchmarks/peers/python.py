"""Builds the Python peers in a separate virtual environment, to avoid dependency conflicts."""

import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from orderlane.compose.packages import fetch_conda_environment

from .peer import BUILD_DIRECTORY, BUILD_TIMEOUT_SECONDS, PEERS_DIRECTORY, Peer

APPS_DIRECTORY = PEERS_DIRECTORY / "python_apps"
PYTHON_SPEC = "python=3.14"
"""Quix Streams cannot be installed from wheels on Python 3.15."""


@dataclass
class PythonApp(Peer):
    module: str
    max_orders: int

    def build(self) -> list[str]:
        python = create_environment("python", "requirements.txt", _fetch_python)
        return [str(python), str(APPS_DIRECTORY / "launcher.py"), self.module]


def _fetch_python() -> Path:
    return fetch_conda_environment(PYTHON_SPEC) / "bin" / "python"


def create_environment(
    name: str, requirements_name: str, get_base_python: Callable[[], Path]
) -> Path:
    """Returns the interpreter path. Recreates the environment if the requirements changed."""
    environment, requirements = BUILD_DIRECTORY / name, APPS_DIRECTORY / requirements_name
    python, stamp_file = environment / "bin" / "python", environment / "installed"
    BUILD_DIRECTORY.mkdir(parents=True, exist_ok=True)
    with FileLock(BUILD_DIRECTORY / f"{name}.lock", timeout=BUILD_TIMEOUT_SECONDS):
        if not stamp_file.exists() or stamp_file.read_text() != requirements.read_text():
            for command in (
                [get_base_python(), "-m", "venv", "--clear", environment],
                [python, "-m", "pip", "install", "--quiet", "--requirement", requirements],
            ):
                subprocess.run(command, check=True, timeout=BUILD_TIMEOUT_SECONDS)
            stamp_file.write_text(requirements.read_text())
    return python
