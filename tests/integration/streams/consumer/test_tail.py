"""Covers the `tail` function and the `tail` command."""

import json
import signal
from contextlib import closing
from datetime import UTC, datetime
from itertools import islice
from subprocess import PIPE
from types import SimpleNamespace

import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.consumer import tail
from tests.support.command_line import assert_command_fails, parse_stdout_lines, run_cli_commands
from tests.support.decisions import build_decision
from tests.support.deployment import Deployment
from tests.support.fault_injection import delete_topic, publish_outcome_values
from tests.support.subscribers import LANES, build_submit_decisions, sort_by_partition

pytestmark = pytest.mark.single_server

CONTROL_CHARACTER_ID = "x\x1b[2J\r\n\x9b\u202e"


@pytest.fixture(scope="module")
def history(servers):
    """Tests share this namespace read-only. Operation ids are "a" to "e"; "a" is duplicated."""
    with Deployment(servers) as ns:
        ns.init()
        submit = build_decision(
            "F-SUBMIT", "o1", LANES[0], operation_id="a", at="2026-03-01T12:00:00+01:00"
        )
        ns.send_and_process([submit, build_decision("F-READY", "o1", LANES[0], operation_id="b")])
        start_time = datetime.now(UTC)
        publish_outcome_values(ns, 0, ns.read_outcome_values(0))
        ns.send_and_process(
            [
                submit,
                build_decision("F-SUBMIT", "o1", LANES[1], operation_id="c", tenant="other"),
                build_decision("F-SUBMIT", CONTROL_CHARACTER_ID, LANES[1], operation_id="d"),
                build_decision("F-READY", "o2", LANES[1], operation_id="e", wait_seconds=3600),
            ]
        )
        yield SimpleNamespace(ns=ns, start_time=start_time)


def test_tail_yields_each_outcome_once_up_to_the_end_offsets(history):
    outcomes = streams.tail(start="earliest", follow=False, settings=history.ns.settings)
    assert sort_by_partition(outcomes) == history.ns.read_outcomes()


@pytest.mark.parametrize(
    ("filters", "expected_ids"),
    [
        ({"lane": LANES[0]}, "aba"),
        ({"order_id": "o1"}, "abac"),
        ({"tenant": "other"}, "c"),
        ({"statuses": ["rejected", "waiting"]}, "be"),
        ({"lane": LANES[1], "order_id": "o1", "statuses": "applied"}, "c"),
        ({"lane": "nowhere"}, ""),
        ({"start": "latest"}, ""),
    ],
)
def test_each_filter_selects_the_matching_outcomes(history, filters, expected_ids):
    options = {"start": "earliest", "follow": False, "settings": history.ns.settings, **filters}
    assert (
        "".join(outcome.operation_id for outcome in sort_by_partition(streams.tail(**options)))
        == expected_ids
    )


def test_a_datetime_start_skips_republished_earlier_outcomes(history):
    outcomes = streams.tail(start=history.start_time, follow=False, settings=history.ns.settings)
    assert "".join(outcome.operation_id for outcome in sort_by_partition(outcomes)) == "acde"


def test_follow_yields_all_later_outcomes_and_raises_if_the_topic_is_deleted(ns, monkeypatch):
    monkeypatch.setattr(tail, "TOPIC_CHECK_SECONDS", 0.1)
    ns.send_and_process(build_submit_decisions(1))
    with closing(streams.tail(settings=ns.settings)) as outcomes:
        new_outcomes = ns.send_and_process(build_submit_decisions(2, "new"))
        assert sort_by_partition(islice(outcomes, 4)) == new_outcomes

        delete_topic(ns, ns.settings.outcomes_topic)
        with pytest.raises(OrderlaneError, match=ns.settings.outcomes_topic):
            next(outcomes)


def test_the_command_accepts_the_same_filters(history):
    cases = {
        ("--lane", LANES[1], "--order", "o1", "--tenant", "other"): "c",
        ("--status", "Rejected, waiting", "--status", "stale"): "be",
        ("--from", history.start_time.isoformat()): "acde",
    }

    results = run_cli_commands(
        history.ns, [("tail", "--no-follow", "--json", *flags) for flags in cases]
    )

    for result, expected_ids in zip(results, cases.values(), strict=True):
        assert (result.returncode, result.stderr) == (0, "")
        assert sorted(row["operation_id"] for row in parse_stdout_lines(result)) == list(
            expected_ids
        )


def test_an_output_line_has_the_status_and_escapes_control_characters(history):
    lines = history.ns.run_command("tail", "--no-follow").stdout.split("\n")

    assert len(lines) == 7
    assert all(line.isprintable() for line in lines)
    assert f"2026-03-01T11:00:00Z  {LANES[0]}  o1  a  F-SUBMIT  applied  submitted" in lines
    for fragment in (
        "a  F-SUBMIT  applied before",
        "b  F-READY  rejected  illegal_transition",
        r"x\x1b[2J\r\n\x9b\u202e  d",
    ):
        assert sum(fragment in line for line in lines) == 1


def test_the_command_rejects_an_invalid_option(history):
    status, start = run_cli_commands(
        history.ns, [("tail", "--status", "ok"), ("tail", "--from", "noon")]
    )

    assert_command_fails(status, 2, "'ok'", "applied")
    assert_command_fails(start, 2, "--from", "earliest")


@pytest.mark.slow
def test_the_command_follows_until_ctrl_c(ns):
    ns.send_and_process(build_submit_decisions(1))
    child = ns.start_process("tail", "--json", stdout=PIPE, stderr=PIPE, text=True)
    assert child.stderr.readline() == f"following {ns.settings.outcomes_topic}\n"

    for order_id in "first", "second":
        ns.send_and_process([build_decision("F-SUBMIT", order_id)])
        assert json.loads(child.stdout.readline())["order_id"] == order_id
    child.send_signal(signal.SIGINT)

    assert (child.wait(90), child.stdout.read(), child.stderr.read()) == (130, "", "")


def test_a_closed_pipe_exits_without_an_error_message(history):
    ns = history.ns
    buffered_environment = {
        name: value for name, value in ns.environment.items() if name != "PYTHONUNBUFFERED"
    }
    children = [
        ns.start_process(
            "tail", *flags, stdout=PIPE, stderr=PIPE, text=True, env=buffered_environment
        )
        for flags in (["--no-follow"], ["--no-follow", "--json"], ["--from", "earliest"])
    ]
    for child in children:
        child.stdout.close()
        child.stdout = None

    for child in children:
        assert child.wait(90) == 1
        assert child.stderr.read() in ("", f"following {ns.settings.outcomes_topic}\n")
