"""Extracts and runs the documentation's code examples."""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from orderlane.compose.packages import fetch_conda_environment
from orderlane.streams.settings import DEFAULT_API_PORT
from tests.support.deployment import ORDERLANE

ROOT = Path(__file__).parents[2]
DOCUMENTED_API_URL = f"http://127.0.0.1:{DEFAULT_API_PORT}"
_COMMAND_PATTERN = re.compile(r"^\$ (orderlane .*|.*(?:\n +.*)*)\n((?:[^$].*\n)*)", re.MULTILINE)
"""A command and its output. A command other than `orderlane` continues on indented lines."""


def read_doc_page(name):
    return (ROOT / name).read_text(encoding="utf-8")


def extract_code_blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def split_doc_sections(text):
    return dict(re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", text, re.MULTILINE | re.DOTALL))


def run_console(block, ns, environment, api_url=None):
    """Runs each command in `block`, and asserts its documented exit status and output.

    `api_url`, or the URL of a `serve` that `block` starts, replaces the documented URL.
    """
    environment = dict(environment)
    for line, expected in _COMMAND_PATTERN.findall(block):
        if line == "orderlane serve &":
            options = {"env": environment, "stdout": subprocess.PIPE, "text": True}
            api_url = ns.start_process("serve", "--port=0", **options).stdout.readline().strip()
            assert re.sub(r"\d+$", str(DEFAULT_API_PORT), api_url) == expected.strip()
            continue
        if match := re.fullmatch(r"(?:export )?(\w+)=\$\((.*)\)", line):
            environment[match[1]] = _run_shell_command(match[2], environment).strip()
            continue
        if line.startswith("orderlane "):
            arguments = shlex.split(line, comments=True)[1:]
            if arguments[-1] == "&":
                ns.start_process(*arguments[:-1], env=environment)
                continue
            result = subprocess.run(
                [*ORDERLANE, *arguments], env=environment, cwd=ROOT, capture_output=True, text=True
            )
            output = result.stdout.replace(ns.name, "orderlane")
            assert result.returncode == line.endswith("# exits 1"), (line, output, result.stderr)
        else:
            assert line.startswith("curl ") and api_url, f"cannot run {line!r}"
            output = _run_shell_command(line.replace(DOCUMENTED_API_URL, api_url), environment)
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        assert doctest.OutputChecker().check_output(expected, output, flags), f"{line}\n{output}"


def _run_shell_command(command, environment):
    """Returns the stdout of `command`, which can use `orderlane`, `curl` and `openssl`."""
    directories = [str(Path(sys.executable).parent), environment["PATH"]]
    if not (shutil.which("curl") and shutil.which("openssl")):
        directories.append(str(fetch_conda_environment("curl") / "bin"))
    environment = environment | {"PATH": os.pathsep.join(directories), "no_proxy": "*"}
    result = subprocess.run(command, shell=True, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, (command, result.stderr)
    return result.stdout


def fetch_url(url):
    """Returns the body of the console page at `url`. Raises on an HTTP error status."""
    with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
        return response.read().decode()
