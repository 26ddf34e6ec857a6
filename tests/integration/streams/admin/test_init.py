"""`init` is idempotent and safe to run concurrently, and namespaces are isolated."""

import dataclasses

import pytest

from orderlane.streams.kafka.cluster import Cluster
from tests.support.baseline import read_all_view_rows
from tests.support.command_line import assert_command_fails, parse_stdout_lines, run_cli_commands
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import Deployment


def get_end_offsets(ns):
    return [ns.cluster.get_end_offsets(topic, ns.partitions) for topic in ns.cluster.topic_names]


def capture_state(ns):
    return (
        ns.cluster.get_topics(),
        get_end_offsets(ns),
        read_all_view_rows(ns),
        ns.execute_sql("TABLE partitions ORDER BY 1"),
    )


@pytest.mark.slow
def test_concurrent_inits_all_succeed_and_create_the_namespace_once(empty_ns):
    results = run_cli_commands(empty_ns, [("init", "--partitions", "3", "--json")] * 8)

    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 8
    assert sorted(parse_stdout_lines(result)[0]["created"] for result in results) == [False] * 7 + [
        True
    ]
    empty_ns.partitions = range(3)
    assert get_end_offsets(empty_ns)[0] == {0: 1, 1: 1, 2: 1}, "one configuration record on each"
    assert [
        outcome.status for outcome in empty_ns.send_and_process([build_decision("F-SUBMIT")])
    ] == ["applied"]


def test_a_repeated_init_changes_nothing_and_rejects_a_different_partition_count(ns):
    ns.send_and_process([set_courier(), *build_decisions(HAPPY_PATH)])
    state_before = capture_state(ns)

    default_count_result, same_count_result, other_count_result = run_cli_commands(
        ns, [("init",), ("init", "--partitions", "2"), ("init", "--partitions", "4")]
    )

    for result in default_count_result, same_count_result:
        assert result.returncode == 0
        assert result.stdout == f"namespace {ns.name} is up to date, with 2 partitions\n"
    assert_command_fails(other_count_result, 2, "2 partitions", "permanent")
    assert capture_state(ns) == state_before


def test_init_creates_twelve_partitions_by_default(empty_ns):
    result = empty_ns.run_command("init")

    assert result.returncode == 0
    assert result.stdout == f"namespace {empty_ns.name} is created, with 12 partitions\n"
    assert [topic.partitions for topic in empty_ns.cluster.get_topics()] == [12, 12]


def test_identical_ids_in_different_namespaces_are_independent(ns, servers):
    submit = build_decision("F-SUBMIT")
    ns.send_and_process([submit])
    ns.send([build_decision("F-MERCHANT-ACCEPT")])
    state_before = capture_state(ns)

    with Deployment(servers) as other_count_result:
        other_count_result.name = f"{ns.name}-b"
        other_count_result.settings = dataclasses.replace(
            ns.settings, namespace=other_count_result.name
        )
        other_count_result.cluster = Cluster(other_count_result.settings)
        other_count_result.init(3)
        outcomes = other_count_result.send_and_process(
            [{**submit, "tip": 0}, build_decision("F-CANCEL-C")]
        )

        assert [(outcome.status, outcome.duplicate) for outcome in outcomes] == [
            ("applied", False)
        ] * 2
        assert other_count_result.execute_sql("SELECT total, open_hold FROM orders") == [(3299, 0)]
        other_count_result.assert_consistent(ready=True)
    assert capture_state(ns) == state_before
