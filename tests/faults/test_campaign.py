"""The fault campaign never reports a row as passed if its tests failed or did not run."""

import os
import re
import subprocess
import sys

from tests.faults.table import read_rows
from tests.support.manual import ROOT

SAMPLES = """
import pytest

@pytest.fixture
def teardown_error():
    yield
    raise OSError

def test_good(): pass
def test_bad(): assert False
def test_skipped(): pytest.skip()
def test_teardown_error(teardown_error): pass
def test_unlisted(): assert False

@pytest.mark.slow
def test_long(): pass
"""
ROWS = {
    "good": ["test_good"],
    "bad": ["test_good", "test_bad"],
    "skipped": ["test_skipped"],
    "teardown_error": ["test_teardown_error"],
    "renamed": ["test_good", "test_gone"],
    "empty": [],
}


def run_campaign(directory, *options):
    """Returns the exit code, each row's name, count and result, and the summary line."""
    (directory / "test_it.py").write_text(SAMPLES)
    (directory / "pytest.ini").write_text("[pytest]\nmarkers = slow")
    with (directory / "rows.toml").open("w") as file:
        for name, tests in ROWS.items():
            ids = [f"test_it.py::{test}" for test in tests]
            file.write(f"[{name}]\nfault = 'f'\ninvariant = 'h'\ntests = {ids}\n")
    plugins = "-p", "xdist.plugin", "-p", "tests.faults.campaign", "--catalogue=rows.toml"
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "--disable-plugin-autoload", *plugins, *options],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    row_results = re.findall(
        r"^(\w+) .* (\d+/\d+) +(passed|FAILED) +\d+$", result.stdout, re.MULTILINE
    )
    return result.returncode, row_results, result.stdout.splitlines()[-1].partition(", in ")[0]


def test_a_row_passes_only_if_each_of_its_tests_ran_and_passed(tmp_path):
    assert run_campaign(tmp_path, "-n", "2") == (
        1,
        [
            ("good", "1/1", "passed"),
            ("bad", "1/2", "FAILED"),
            ("skipped", "0/1", "FAILED"),
            ("teardown_error", "0/1", "FAILED"),
            ("renamed", "1/1", "FAILED"),
            ("empty", "0/0", "FAILED"),
            ("slow", "1/1", "passed"),
        ],
        "FAILED: 1 of 6 faults survived, 2 of 5 tests passed",
    )


def test_the_exit_status_is_nonzero_if_a_row_is_incomplete(tmp_path):
    ok_run, failed_run = (run_campaign(tmp_path, f"--rows={name}") for name in ("good", "renamed"))

    assert ok_run[::2] == (0, "passed: 1 of 1 faults survived, 1 of 1 tests passed")
    assert failed_run[::2] == (1, "FAILED: 0 of 1 faults survived, 1 of 1 tests passed")


def test_the_catalogue_names_only_tests_that_exist():
    """Detects a catalogue entry that names a renamed test, without running the campaign."""
    for name in (name for row in read_rows() for name in row.tests):
        file, _, function = name.partition("[")[0].partition("::")
        assert f"def {function or 'test_'}" in (ROOT / "tests" / file).read_text(), name
