"""Installs the package outside the checkout, and runs its demo and its console."""

import re
import shutil
import subprocess
import sys
from urllib.parse import urljoin

import pytest

from tests.support.manual import ROOT, fetch_url, read_doc_page

PIP = [sys.executable, "-m", "pip", "--quiet"]


def build_wheel(source):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", source.parent, source], check=True)
    [wheel] = source.parent.glob("*.whl")
    return wheel


def create_git_url(source):
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    for arguments in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Copy"]:
        subprocess.run([*git, *arguments], check=True, stdout=subprocess.DEVNULL)
    return f"git+{source.as_uri()}"


@pytest.mark.timeout(480)
@pytest.mark.parametrize(
    "create_requirement", [build_wheel, pytest.param(create_git_url, marks=pytest.mark.slow)]
)
def test_installed_package_runs_the_demo_and_the_console(
    servers, empty_ns, tmp_path, monkeypatch, create_requirement
):
    source, venv_directory = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv_directory], check=True)
    install = [*PIP, "--python", venv_directory / "bin" / "python", "install", "--no-compile"]
    install += ["--only-binary", ":all:"]  # No dependency may need a compiler.
    subprocess.run([*install, create_requirement(source)], check=True)
    shutil.rmtree(source)
    orderlane = venv_directory / "bin" / "orderlane"
    # Without cached bytecode, each of the demo's processes would compile every library again.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)

    demo = subprocess.run(
        [orderlane, "demo", "--home", servers.home], cwd=tmp_path, capture_output=True, text=True
    )

    assert demo.returncode == 0, demo.stderr
    assert re.search(r"SIGKILL, with [1-9][\d,]* orders open", demo.stdout)
    assert "covered 58 of 58 transitions" in demo.stdout
    assert re.search(r"outcomes: .*\d duplicate", demo.stdout)
    assert re.search(r"policy decisions: .*\d ALLOCATE, .*\d SETTLE-ORDER", demo.stdout)
    assert re.search(r"ACCEPT-OFFER +applied +cooking", demo.stdout)
    assert re.search(r"hold +EUR +0\n", demo.stdout)
    assert "replay passed" in demo.stdout
    assert re.search(r"verify passed: 3,0\d\d orders .* at rest", demo.stdout)
    assert servers.running

    namespace = re.search(r"--namespace (\w+)", demo.stdout)[1]
    arguments = "console", "--port", "0", "--namespace", namespace
    console = empty_ns.start_process(
        *arguments, program=[orderlane], cwd=tmp_path, stdout=subprocess.PIPE, text=True
    )
    url = console.stdout.readline().strip()
    overview = fetch_url(url)

    assert namespace in overview
    stylesheet = re.search(r'rel="stylesheet" href="(.*?)"', overview)[1]
    assert fetch_url(urljoin(url, stylesheet)) == read_doc_page("cli/console/static/console.css")
