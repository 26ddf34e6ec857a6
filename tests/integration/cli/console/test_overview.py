"""Tests the overview's partition warnings and lifecycle diagrams."""

import re
from unittest.mock import patch

from orderlane.cli.console import sampler
from orderlane.streams.processor import partition_status
from tests.support.console import (
    extract_text,
    find_elements,
    parse_html_table,
    parse_state_counts,
    run_console_server,
)
from tests.support.decisions import build_decision, set_courier
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, read_stored_halts
from tests.support.history import LANES, park_decisions
from tests.support.lifecycles import (
    HIRE,
    LifecycleGraph,
    install_lifecycle_text,
)


def parse_health_messages(page):
    return [
        extract_text(element) for element in find_elements(page, "p", 'class="message \\w+"(?=>)')
    ]


def test_unowned_partition_is_reported_with_the_process_command(ns):
    with run_console_server(ns) as console, ns.run_worker_thread(partitions=[0]):
        page = console.wait_for_text("No processor owns partition 1.")
    assert [row[1] for row in parse_html_table(page, "Partitions")] == ["running", "unowned"]
    [message] = parse_health_messages(page)
    assert message.endswith(f"orderlane process --namespace={ns.name} Copy")


def test_halted_partition_is_reported_once_with_its_cause(ns):
    ns.send([set_courier(lane=LANES[1]) for _ in range(2)])
    delete_records(ns, ns.settings.decisions_topic, 1, 1)
    with patch.object(partition_status, "STALL_SECONDS", -1), ns.run_worker_thread():
        cause = wait_until(lambda: read_stored_halts(ns))[1]
        wait_until(
            lambda: all(
                status.owner and (status.halt or not (status.lag or status.outbox))
                for status in ns.get_status()
            )
        )
        with run_console_server(ns) as console:
            page = console.wait_for_text("is halted")
    assert parse_health_messages(page) == [f"Partition 1 is halted. {cause}"]
    assert [row[1] for row in parse_html_table(page, "Partitions")] == ["running", "halted", cause]


def test_owned_partition_without_progress_is_stalled(ns):
    ns.send_and_process([set_courier(lane=lane) for lane in LANES])
    ns.execute_sql("UPDATE partitions SET lease_owner = 'asleep', lease_expires = now() + '1 hour'")
    ns.send([set_courier(lane=LANES[0])])
    with patch.object(partition_status, "STALL_SECONDS", 0), run_console_server(ns) as console:
        page = console.wait_for_text("Processing is stalled on partition 0")
    assert [row[1] for row in parse_html_table(page, "Partitions")] == ["stalled", "running"]


def test_lagging_partition_gets_a_warning_without_a_stall(ns):
    ns.process()
    ns.execute_sql("UPDATE partitions SET lease_owner = 'slow', lease_expires = now() + '1 hour'")
    ns.send([set_courier(lane=LANES[0])])
    with patch.object(sampler, "LAG_WARNING_SECONDS", 0), run_console_server(ns) as console:
        [message] = parse_health_messages(console.wait_for_text("Lag exceeds"))
    assert "on partition 0." in message


def test_the_first_line_is_not_green_with_a_parked_operation(ns):
    ns.send_and_process([build_decision("F-SUBMIT")])
    park_decisions(ns, [build_decision("F-MERCHANT-ACCEPT")])
    with ns.run_worker_thread(), run_console_server(ns) as console:
        expected_messages = ["1 parked operation. Show causes and fixes"]
        wait_until(lambda: parse_health_messages(console.fetch_page("/")) == expected_messages)


def test_each_used_lifecycle_has_a_diagram_with_order_counts(ns, tmp_path):
    install_lifecycle_text(ns, HIRE, tmp_path)
    hire = LifecycleGraph(HIRE)
    ns.send_and_process(
        [
            build_decision("F-SUBMIT"),
            *hire.build_decisions(["ASK"], "a"),
            *hire.build_decisions(["ASK", "FORGET"], "b"),
        ]
    )
    with run_console_server(ns) as console:
        wait_until(lambda: sum(parse_state_counts(console.fetch_page("/")).values()) == 3)
        page = console.fetch_page("/")
    [diagram] = [
        element for element in find_elements(page, "section") if "Orders in bike-hire" in element
    ]
    assert parse_state_counts(diagram) == dict.fromkeys(hire.states, 0) | {
        "asked": 1,
        "forgotten": 1,
    }
    assert "Orders in food" in page
    link_pattern = r'href="/orders\?lifecycle=bike-hire&amp;state=([^&]+)&amp;sort=oldest"'
    assert set(re.findall(link_pattern, diagram)) == set(hire.states)
    text = extract_text(diagram)
    assert re.search(r"Open orders as of \d+ s ago ?, finished as of \d+ s ago", text)
