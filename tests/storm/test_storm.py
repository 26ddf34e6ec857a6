"""Tests the fault schedule, signal handling, and one short run of the storm command."""

import itertools
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.storm.faults import FaultInjector
from tests.storm.processes import ROOT
from tests.storm.schedule import KINDS, Fault, generate_schedule


def test_the_schedule_is_determined_by_the_seed_and_starts_with_every_kind():
    first, repeated_schedule, other = (
        list(itertools.islice(generate_schedule(seed), 500)) for seed in (1, 1, 2)
    )

    assert first == repeated_schedule != other
    assert {fault.kind for fault in first[: len(KINDS)]} == set(KINDS)


_DOUBLE_SIGNAL_PROGRAM = """
import signal
from tests.storm import __main__ as command

def run(_):
    try:
        signal.raise_signal(signal.SIGINT)
    finally:
        for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.raise_signal(number)
        print("the servers are stopped")

command.Storm.run = run
command.main()
"""


def test_a_second_signal_does_not_abort_server_shutdown(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    command = [sys.executable, "-c", _DOUBLE_SIGNAL_PROGRAM]

    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    assert "the servers are stopped" in result.stdout
    assert (result.returncode, result.stderr.partition(" ")[0]) == (1, "interrupted")


def test_no_command_is_started_after_the_injector_is_closed(tmp_path):
    servers = SimpleNamespace(by_name={}, proxies={})
    ns = SimpleNamespace(
        servers=servers,
        start_process=lambda *_, **__: pytest.fail("a command was started after close()"),
    )
    injector = FaultInjector(ns, {}, None, tmp_path)

    injector.close()

    [kind] = [kind for kind in KINDS if kind.action == "cleanup"]
    assert not injector.inject_fault(Fault(1, 0, kind, "tenant", 0))


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_short_storm_loses_duplicates_and_changes_no_outcome():
    options = "--seed", "1", "--faults", "20", "--decisions", "15000"
    command = [sys.executable, "-m", "tests.storm", *options]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as storm:
        try:
            output, _ = storm.communicate()
        finally:
            storm.terminate()  # Unlike SIGKILL, SIGTERM lets the command stop its servers.

    assert storm.returncode == 0, output
    assert "0 lost, 0 duplicated, 0 changed" in output.splitlines()[-1]
    assert re.search(r"^ +[1-9]\d*  restore dump$", output, re.MULTILINE), output
    retention_counts = re.findall(r"([\d,]+) [a-z]", output.splitlines()[-2])
    assert len(retention_counts) == 4, output
    assert "0" not in retention_counts, output
