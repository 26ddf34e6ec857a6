"""Covers the Faust application's flags, the resources that it creates, and user code in it."""

import sys
import time

import psutil
import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError
from orderlane.streams.kafka.topics import create_missing_topics
from tests.support.command_line import assert_command_fails, run_cli_commands
from tests.support.decisions import (
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)
from tests.support.fault_injection import delete_topic, publish_outcome_values
from tests.support.manual import extract_code_blocks, read_doc_page
from tests.support.policies.driver import apply_decision_groups, get_order_states, get_policy_facts
from tests.support.policies.workers import ALL_POLICY_FLAGS
from tests.support.policies.workload import build_policy_workload, get_pending_policy_states

CHOOSE_EXAMPLE, _, AGENT_EXAMPLE = extract_code_blocks(
    read_doc_page("docs/how-to/policies.md"), "python"
)[:3]
FAILING_AGENT = """
@policies.app.agent(policies.outcomes)
async def fail(outcomes):
    async for outcome in outcomes:
        raise RuntimeError(f"cannot handle {outcome.order_id}")

policies.run()
"""


def list_topics(ns):
    """Lists the topics, excluding the broker's internal ones."""
    return {name for name in ns.cluster.admin.list_topics(timeout=60).topics if name[:2] != "__"}


def write_script(directory, text):
    (file := directory / "shop.py").write_text(text)
    return [sys.executable, str(file)]


def test_worker_applies_its_flags_and_creates_no_port_topic_or_directory(
    ns, start_worker, tmp_path
):
    (directory := tmp_path / "worker-0" / "cwd").mkdir(parents=True)
    (directory / "mine.py").write_text(CHOOSE_EXAMPLE)
    initial_topics = list_topics(ns)
    worker = start_worker("--choose", "mine:choose", "--tenant", "a")
    apply_decision_groups(
        ns,
        build_policy_workload("a", tenant="a"),
        build_policy_workload("b", tenant="b"),
        [set_courier(1, "bike-1", tenant=name) for name in "ab"],
    )

    with ns.run_worker_thread():
        worker.wait_until(lambda: get_order_states(ns)["a ready"] == "courier_assigned")
    sockets = psutil.Process(worker.child.pid).net_connections("all")
    assert worker.terminate() == 0
    ns.process()

    assert [(fact.order_id, fact.courier_id) for fact in get_policy_facts(ns)] == [
        ("a ready", "bike-1")
    ] * 2
    assert sockets and psutil.CONN_LISTEN not in {connection.status for connection in sockets}
    assert list_topics(ns) == initial_topics
    assert {path.name for path in worker.cwd.iterdir()} <= {"mine.py", "__pycache__"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flag", "expected_states"),
    [
        ("--timers", {"ready", "completed"}),
        ("--dispatch", {"scheduled", "completed"}),
        ("--settle", {"scheduled", "ready"}),
    ],
)
def test_policy_runs_only_when_enabled(ns, start_worker, flag, expected_states):
    worker = start_worker(flag)
    with ns.run_worker_thread():
        for name in "first", "second":
            ns.send(build_policy_workload(name), wait=True)
            worker.wait_until(lambda: len(get_pending_policy_states(ns)) < 3)
        assert worker.terminate() == 0
        ns.wait_until_idle()

    assert get_pending_policy_states(ns) == expected_states


def test_missing_namespace_is_rejected_and_not_created(empty_ns):
    initial_topics = list_topics(empty_ns)

    assert_command_fails(
        empty_ns.run_command("policies", *ALL_POLICY_FLAGS), 1, empty_ns.name, "orderlane init"
    )
    assert list_topics(empty_ns) == initial_topics


@pytest.mark.slow
def test_worker_does_not_recreate_deleted_topic(ns, start_worker):
    worker = start_worker(*ALL_POLICY_FLAGS)
    worker.wait_until(lambda: worker.partitions)

    delete_topic(ns, ns.settings.outcomes_topic)
    time.sleep(8)  # Faust's client requests the topic's metadata many times in 8 s.

    assert ns.settings.outcomes_topic not in list_topics(ns)
    create_missing_topics(ns.cluster, len(ns.partitions))
    worker.wait_until(lambda: worker.partitions == [0, 1])


@pytest.mark.slow
def test_invalid_flags_are_rejected(empty_ns):
    cases = {
        (): "at least one",
        ("--choose", "no_such_module:choose"): "cannot load",
        ("--choose", "json"): "is not callable",
        ("--cost", "json"): "--cost value json is not callable",
        ("--cost", "json:dumps", "--choose", "json:loads"): "mutually exclusive",
        ("--dispatch", "--lead-seconds", "-1"): "lead_seconds must be",
    }
    results = run_cli_commands(empty_ns, [("policies", *flags) for flags in cases])

    for result, message in zip(results, cases.values(), strict=True):
        assert_command_fails(result, 2, message)


@pytest.mark.parametrize(
    "invalid_arguments", [{"name": "no spaces"}, {"tenant": ""}, {"dispatch": "mine:f"}]
)
def test_invalid_arguments_are_rejected(empty_ns, invalid_arguments):
    with pytest.raises(InputError):
        streams.Policies(timers=True, **invalid_arguments, settings=empty_ns.settings)


def test_documented_agent_continues_after_agent_errors_and_undecodable_records(
    ns, start_worker, tmp_path
):
    worker = start_worker(
        program=write_script(tmp_path, AGENT_EXAMPLE.replace("policies.run()\n", FAILING_AGENT))
    )
    lane, order_ids = find_lane_for_partition(0), (f"o{index}" for index in range(10**6))

    def is_announced():
        ns.send(build_decisions(MERCHANT_ACTIONS, next(order_ids), lane))
        return "c fetches o" in worker.log

    with ns.run_worker_thread():
        ns.send([set_courier(10**6, lane=lane)])
        worker.wait_until(is_announced)
        worker.wait_until(lambda: "cannot handle" in worker.log)
        # Use the other partition, because a processor halts at an outcome value that it did not
        # publish.
        publish_outcome_values(ns, 1, [b"no outcome", b"", None] * 100)
        ns.send([build_decision("F-SUBMIT", f"burst-{index}", lane) for index in range(300)])
        ns.send(build_decisions(MERCHANT_ACTIONS, "last", lane))
        worker.wait_until(lambda: "c fetches last" in worker.log)
        worker.wait_until(lambda: "matches no outcome schema of this release" in worker.log)

    assert "in announce" not in worker.log
