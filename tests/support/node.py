"""Runs scripts on Node.js, with npm packages that are installed once into the cache."""

import os
import shutil
from functools import cache
from pathlib import Path

from orderlane.compose.packages import fetch_cached, fetch_conda_environment
from tests.support.debian import run_checked

NODE_VERSION = 26


@cache
def find_node_directory():
    """Returns the directory of `node` and `npm`: from PATH, or else of conda-forge's build."""
    if (node := shutil.which("node")) and (Path(node).parent / "npm").exists():
        version = run_checked(node, "--version")
        if version.startswith(f"v{NODE_VERSION}."):
            return Path(node).parent
    return fetch_conda_environment(f"nodejs={NODE_VERSION}") / "bin"


def run_node_program(program, *arguments, variables=None, **options):
    """Runs `node`, `npm` or a package's executable, and returns its standard output."""
    path = os.pathsep.join([str(find_node_directory()), os.environ.get("PATH", os.defpath)])
    environment = os.environ | {"PATH": path} | (variables or {})
    return run_checked(program, *arguments, env=environment, **options)


def fetch_node_modules(*packages):
    """Returns a `node_modules` with `packages`, at their latest release as of the first call."""
    return fetch_cached("npm", packages, _install_packages) / "node_modules"


def create_node_project(directory, scripts, packages):
    """Copies `scripts` into `directory`, where they can import `packages`."""
    (directory / "package.json").write_text('{"type": "module"}')
    (directory / "node_modules").symlink_to(fetch_node_modules(*packages))
    for script in scripts:
        script.copy_into(directory)


def _install_packages(packages, entry, _):
    options = "--prefix", entry, "--ignore-scripts", "--no-audit", "--no-fund"
    run_node_program("npm", "install", *options, *packages, cwd=entry)
