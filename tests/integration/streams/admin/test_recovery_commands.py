"""Tests the `cleanup`, `watermark`, `pending` and `resume` CLI commands."""

import json
import os
import pty
import subprocess

import pytest
from typer import Typer
from typer.testing import CliRunner

from orderlane import streams
from orderlane.cli.main import app
from orderlane.schemas.errors import InputError
from tests.support.command_line import assert_command_fails
from tests.support.decisions import build_decision
from tests.support.deployment import Deployment
from tests.support.matrix.commands import clean_up_and_verify, get_id_status_reasons, resume
from tests.support.matrix.expected_rows import snapshot_tenant_rows
from tests.support.matrix.paths import PATHS_TO_STATE, build_lane_setup
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption

CLEANUP_ALL_ARGUMENTS = ("cleanup", "--tenant", "a", "--all")


def set_up_incident(ns):
    """Parks "head" and "behind" in lane x of tenants a and b. Tenant a also waits in lane y."""
    for tenant in "ab":
        paths = {"x": PATHS_TO_STATE["submitted"], "y": PATHS_TO_STATE["payable"]}
        ns.send(build_lane_setup(paths, tenant=tenant, at="2021-01-01T00:00:00Z"))
    ns.process()
    for tenant in "ab":
        corrupt_lanes(ns, "state_version", ["x"], tenant)
    ns.send(
        build_decision(
            action, "o", lane, tenant=tenant, operation_id=name, at=at, wait_seconds=3600
        )
        for action, lane, name, tenants, at in (
            ("F-MERCHANT-ACCEPT", "x", "head", "ab", "2021-01-02T00:00:00Z"),
            ("F-PREPARE", "x", "behind", "ab", "2021-01-03T00:00:00Z"),
            ("F-SETTLE", "y", "early", "a", "2021-01-04T00:00:00Z"),
        )
        for tenant in tenants
    )
    ns.process()
    repair_corruption(ns, "state_version", ["x"], "a")


def resolve_incident(ns):
    repair_corruption(ns, "state_version", ["x"], "b")
    clean_up_and_verify(ns, "a", "b")


@pytest.fixture
def incident_ns(ns):
    set_up_incident(ns)
    yield ns
    resolve_incident(ns)


@pytest.fixture(scope="module")
def read_only_ns(servers):
    """Provides a shared incident with no processor, for commands that must not send or write."""
    with Deployment(servers) as ns:
        ns.init()
        set_up_incident(ns)
        rows_before = snapshot_tenant_rows(ns, "a"), snapshot_tenant_rows(ns, "b")
        yield ns
        assert [status.lag for status in ns.get_status()] == [0, 0]
        assert (snapshot_tenant_rows(ns, "a"), snapshot_tenant_rows(ns, "b")) == rows_before
        resolve_incident(ns)


@pytest.mark.parametrize(
    ("command_line", "expected_error"),
    [
        ("cleanup --tenant typo --all --yes", "tenant 'typo'"),
        ("cleanup --tenant a --lane typo --all --yes", "lane 'typo'"),
        ("cleanup --tenant a --order typo --yes", "order 'typo'"),
        ("cleanup --tenant a --yes", "exactly one"),
        ("cleanup --tenant a --all --idle-for 2h --yes", "exactly one"),
        ("cleanup --tenant a --idle-for 2 --yes", "--idle-for"),
        ("cleanup --tenant a --all --yes --at 2021-01-03T00:00:00Z", "below the watermark"),
        ("cleanup --tenant a --all --yes --at 2121-01-01T00:00:00", "zone"),
        ("watermark --tenant typo", "tenant 'typo'"),
        ("pending --tenant a --lane typo", "lane 'typo'"),
        ("resume --all --tenant typo", "tenant 'typo'"),
        ("resume typo", "no operation 'typo' is parked"),
        ("resume early", "no operation 'early' is parked"),
        ("resume head", "is ambiguous"),
        ("resume", "exactly one of operation_id"),
    ],
)
def test_an_unknown_name_or_invalid_usage_is_an_input_error(
    read_only_ns, command_line, expected_error
):
    # Omit the callback of `app`, which would reconfigure this process's logging.
    commands = Typer()
    commands.registered_commands = app.registered_commands

    result = CliRunner().invoke(commands, command_line, env=read_only_ns.environment)

    assert isinstance(result.exception, InputError), result
    assert result.stdout == "" and expected_error in str(result.exception)


def test_an_input_error_exits_2(read_only_ns):
    assert_command_fails(read_only_ns.run_command("resume", "head"), 2, "is ambiguous")


def test_pending_lists_the_waiting_and_parked_operations_of_the_selection(read_only_ns):
    pending_operations = json.loads(
        read_only_ns.run_command("pending", "--tenant", "a", "--json").stdout
    )
    table = read_only_ns.run_command("pending", "--lane", "y")

    fields = "operation_id", "status", "reason", "error_class"
    assert [
        tuple(map(row.get, fields))
        for row in sorted(pending_operations, key=lambda row: row["lane"])
    ] == [
        ("head", "parked", None, "state_version"),
        ("behind", "parked", "blocked", None),
        ("early", "waiting", "illegal_transition", None),
    ]
    assert table.returncode == 0
    assert [line.split()[:3] for line in table.stdout.splitlines()[1:]] == [["a", "y", "early"]]
    assert streams.pending(tenant="b", lane="y", settings=read_only_ns.settings) == []


@pytest.mark.slow
def test_watermark_prints_a_time_that_cleanup_accepts(read_only_ns):
    text_result = read_only_ns.run_command("watermark", "--tenant", "a")
    json_result = read_only_ns.run_command("watermark", "--tenant", "b", "--json")
    result = read_only_ns.run_command(*CLEANUP_ALL_ARGUMENTS, "--at", text_result.stdout.strip())

    assert (text_result.returncode, text_result.stdout) == (0, "2021-01-04T00:00:00Z\n")
    assert json.loads(json_result.stdout) == {"tenant": "b", "watermark": "2021-01-03T00:00:00Z"}
    assert "Cleanup plan" in result.stdout


def test_cleanup_prints_its_plan_and_changes_nothing_without_confirmation(read_only_ns):
    result = read_only_ns.run_command(*CLEANUP_ALL_ARGUMENTS)

    assert result.returncode == 1
    assert "--yes" in result.stderr
    assert {line.strip() for line in result.stdout.splitlines()[1:]} == {
        "1 order in submitted",
        "1 order in payable",
        "holds released: 3,399 minor units of EUR",
        "payments reversed: 3,399 minor units of EUR",
        "1 waiting operation",
        "2 parked operations",
    }
    assert run_cleanup_in_terminal(read_only_ns, b"n\n") == 1


@pytest.mark.slow
def test_cleanup_runs_after_confirmation_at_the_terminal(incident_ns):
    with incident_ns.run_worker_thread():
        assert run_cleanup_in_terminal(incident_ns, b"y\n") == 0

    assert streams.verify(tenant="a", ready=True, settings=incident_ns.settings).passed


@pytest.mark.slow
def test_cleanup_times_out_without_a_processor_and_reports_json_with_one(incident_ns):
    incident_ns.send([build_decision("F-SUBMIT", "backlog", tenant="a")])
    timed_out_result = incident_ns.run_command(*CLEANUP_ALL_ARGUMENTS, "--yes", "--timeout", "0.2")
    with incident_ns.run_worker_thread():
        completed_result = incident_ns.run_command(*CLEANUP_ALL_ARGUMENTS, "--yes", "--json")

    assert timed_out_result.returncode == 1
    assert "orderlane status" in timed_out_result.stderr
    report = json.loads(completed_result.stdout)
    assert (completed_result.returncode, report["passed"]) == (0, True)
    assert report["plan"]["reversed"] == {"EUR": 3399}
    assert "Cleanup plan" in completed_result.stderr


@pytest.mark.slow
def test_resume_applies_proven_operations_and_exits_1_if_any_stays_parked(incident_ns):
    with incident_ns.run_worker_thread():
        out_of_order = resume(incident_ns, "behind", tenant="a")
        resume_by_id_result = incident_ns.run_command("resume", "head", "--tenant", "a", "--json")
        unproven_result = incident_ns.run_command("resume", "--all")
        no_op_result = incident_ns.run_command("resume", "--all", "--tenant", "a")

    assert get_id_status_reasons(out_of_order) == [("behind", "parked", "blocked")]
    [result] = json.loads(resume_by_id_result.stdout)
    assert (resume_by_id_result.returncode, result["operation_id"], result["status"]) == (
        0,
        "head",
        "applied",
    )
    assert unproven_result.returncode == 1
    assert unproven_result.stdout.splitlines()[1].split()[:5] == [
        "b",
        "x",
        "head",
        "parked",
        "no_proof",
    ]
    assert (no_op_result.returncode, no_op_result.stdout) == (0, "no parked operations\n")
    assert incident_ns.execute_sql(
        "SELECT tenant, state FROM orders WHERE lane = 'x' ORDER BY 1"
    ) == [
        ("a", "preparing"),
        ("b", "submitted"),
    ]


def run_cleanup_in_terminal(ns, response):
    master_fd, slave_fd = pty.openpty()
    try:
        os.write(master_fd, response)
        return ns.start_process(
            *CLEANUP_ALL_ARGUMENTS, stdin=slave_fd, stdout=subprocess.DEVNULL
        ).wait()
    finally:
        os.close(master_fd)
        os.close(slave_fd)
