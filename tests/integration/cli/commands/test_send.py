"""Tests `orderlane send` as a subprocess."""

import json
import subprocess

from tests.support.command_line import assert_command_fails, format_json_lines, parse_stdout_lines
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
)
from tests.support.deployment import wait_until


def count_sent_records(ns):
    """Counts the decision records, excluding each partition's configuration record."""
    end_offsets = ns.cluster.get_end_offsets(ns.settings.decisions_topic, ns.partitions)
    return sum(end - 1 for end in end_offsets.values())


def test_a_file_and_standard_input_are_sent_with_no_database(ns, tmp_path):
    decisions = build_decisions(MERCHANT_ACTIONS)
    file = tmp_path / "decisions.json"
    file.write_text(json.dumps(decisions[:3], indent=2))
    environment = {
        name: value for name, value in ns.environment.items() if name != "ORDERLANE_DATABASE"
    }

    from_file = ns.start_process("send", file, env=environment, stdout=subprocess.PIPE, text=True)
    assert (from_file.stdout.read(), from_file.wait()) == ("sent 3 decisions\n", 0)
    stdin_result = ns.run_command("send", "-", "--json", input=format_json_lines(decisions[3:]))
    assert (stdin_result.returncode, parse_stdout_lines(stdin_result), stdin_result.stderr) == (
        0,
        [{"sent": 1}],
        "",
    )

    ns.process()
    assert ns.execute_sql("SELECT state, version FROM orders") == [("ready", 4)]


def test_wait_prints_outcomes_in_input_order_and_exits_0_on_rejection(ns):
    first, second = (
        build_decisions(MERCHANT_ACTIONS[:2], lane=find_lane_for_partition(index))
        for index in (1, 0)
    )
    decisions = [
        first[0],
        second[0],
        build_decision("F-READY", "nobody"),
        second[1],
        first[1],
        first[0],
    ]

    with ns.run_worker_thread():
        json_result = ns.run_command(
            "send", "-", "--wait", "--json", input=format_json_lines(decisions)
        )
        as_table = ns.run_command("send", "-", "--wait", input=format_json_lines(decisions[1:3]))

    assert (json_result.returncode, json_result.stderr) == (0, "")
    outcomes = parse_stdout_lines(json_result)
    assert [outcome["operation_id"] for outcome in outcomes] == [
        sent_decision["operation_id"] for sent_decision in decisions
    ]
    assert [(outcome["status"], outcome["duplicate"]) for outcome in outcomes] == [
        *[("applied", False)] * 2,
        ("rejected", False),
        *[("applied", False)] * 2,
        ("applied", True),
    ]
    assert (as_table.returncode, as_table.stderr) == (0, "")
    _, applied_line, rejected_line, _ = as_table.stdout.splitlines()
    assert {decisions[1]["operation_id"], "applied"} <= set(applied_line.split())
    assert {"nobody", "rejected", "unknown_order"} <= set(rejected_line.split())


def test_timeout_reports_an_unknown_outcome(ns):
    lines = format_json_lines([build_decision("F-SUBMIT")])

    result = ns.run_command("send", "-", "--wait", "--timeout", "2", input=lines)

    assert_command_fails(result, 1, "not known yet")
    ns.process()
    assert [outcome.status for outcome in ns.read_outcomes()] == ["applied"]


def test_a_file_with_an_error_sends_nothing(ns, tmp_path):
    decisions = [build_decision("F-SUBMIT", f"o-{index}") for index in range(5000)]
    file = tmp_path / "decisions.jsonl"
    file.write_text(
        format_json_lines(
            [*decisions, build_decision("F-SUBMIT", tip=12.5), build_decision("F-READY", ordr=1)]
        )
    )

    result = ns.run_command("send", file)

    assert_command_fails(result, 2, "line 5001: tip", "1250", "line 5002", "no decision was sent")
    assert count_sent_records(ns) == 0


def test_stream_is_sent_incrementally_until_the_first_error(ns):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    sender = ns.start_process("send", "-", text=True, **pipes)

    print(json.dumps(build_decision("F-SUBMIT")), file=sender.stdin, flush=True)
    wait_until(lambda: count_sent_records(ns) == 1)
    remaining_decisions = [
        build_decision("F-MERCHANT-ACCEPT"),
        build_decision("F-PREPARE", at="noon"),
        build_decision("F-READY"),
    ]
    print(format_json_lines(remaining_decisions), file=sender.stdin, flush=True)

    assert sender.wait(90) == 2
    assert "line 3: at" in sender.stderr.read()
    assert count_sent_records(ns) == 2
