"""Each fetch runs in a new process. One test downloads a small package."""

import os
import socket
import subprocess
import sys
import time
import zipfile

import pytest

from orderlane.compose.packages import fetch_java_home

pytestmark = pytest.mark.single_server

FETCH_SMALL_PACKAGE = "fetch_maven_jars('org.slf4j:slf4j-simple:1.7.36')"


def start_expression(expression, **environment):
    names = "fetch_conda_environment, fetch_java_home, fetch_maven_jars"
    program = f"import sys; from orderlane.compose.packages import {names}; print({expression})"
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


@pytest.fixture
def offline_environment():
    """Proxy variables route every request to a port that refuses connections."""
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{unused_socket.getsockname()[1]}"
        yield {"https_proxy": proxy, "HTTPS_PROXY": proxy, "no_proxy": "", "NO_PROXY": ""}


def test_cache_hit_needs_no_network_and_no_resolver(offline_environment):
    assert (fetch_java_home() / "bin" / "javac").exists()
    child = start_expression("fetch_java_home(), 'rattler' in sys.modules", **offline_environment)
    assert child.communicate() == (f"{fetch_java_home()} False\n", "")


@pytest.mark.parametrize("expression", [FETCH_SMALL_PACKAGE, "fetch_conda_environment('tzdata')"])
def test_failed_fetch_reports_its_cause(expression, offline_environment, tmp_path):
    _, errors = start_expression(
        expression, ORDERLANE_CACHE=str(tmp_path), **offline_environment
    ).communicate()
    message = errors.splitlines()[-1]
    assert "UnavailableError: Could not fetch" in message
    assert "refused" in message


def test_concurrent_callers_repeat_a_killed_fetch_once(tmp_path):
    with start_expression(FETCH_SMALL_PACKAGE, ORDERLANE_CACHE=str(tmp_path)) as process:
        while not (pom_files := list(tmp_path.rglob("*.pom"))):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.005)
        process.kill()
    pom_files[0].write_text("<proj")

    callers = [
        start_expression(f"*{FETCH_SMALL_PACKAGE}, sep='\\n'", ORDERLANE_CACHE=str(tmp_path))
        for _ in range(2)
    ]
    outputs, errors = zip(*(caller.communicate() for caller in callers), strict=True)
    assert outputs[0] == outputs[1]
    assert [zipfile.is_zipfile(jar) for jar in outputs[0].splitlines()] == [True, True]
    assert "".join(errors).count("Fetched slf4j-simple") == 1
