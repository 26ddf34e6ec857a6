"""Records deleted before they were applied halt their partition until `skip` is confirmed."""

import json

import pytest

from orderlane import streams
from orderlane.schemas.errors import InputError, OrderlaneError
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, read_stored_halts
from tests.support.history import LANES


def build_submissions(partition, *orders):
    return [build_decision("F-SUBMIT", order, LANES[partition]) for order in orders]


def read_order_ids(ns):
    return {order for (order,) in ns.execute_sql("SELECT order_id FROM orders")}


def delete_two_records(ns, partition):
    ns.send_and_process(build_submissions(partition, "applied"))
    ns.send(
        [
            *build_submissions(partition, "lost", "lost too", "kept"),
            *build_submissions(1 - partition, "b"),
        ]
    )
    delete_records(ns, ns.settings.decisions_topic, partition, 4)


def test_deleted_records_halt_their_partition_until_a_confirmed_skip(ns):
    delete_two_records(ns, 1)

    process_result = ns.run_command("process", "--until-idle")
    assert process_result.returncode == 1
    assert "partition 1 is halted. Offsets 2 to 3 were deleted" in process_result.stderr
    assert "orderlane skip --partition 1" in process_result.stderr
    assert read_order_ids(ns) == {"applied", "b"}

    status = ns.run_command("status", "--json")
    assert status.returncode == 1
    assert [bool(partition["halt"]) for partition in json.loads(status.stdout)] == [False, True]
    readiness_findings = streams.verify(ready=True, settings=ns.settings).readiness_findings
    assert [
        finding.name for finding in readiness_findings if "Offsets 2 to 3" in finding.problem
    ] == ["partition 1"]

    unconfirmed_result = ns.run_command("skip", "--partition", "1")
    assert (unconfirmed_result.returncode, "--yes" in unconfirmed_result.stderr) == (1, True)
    assert streams.skip(1, confirm=lambda plan: False, settings=ns.settings) == []
    assert ns.execute_sql("SELECT * FROM interventions") == []

    skip_result = ns.run_command("skip", "--partition", "1", "--yes", "--json")
    assert [entry["kafka_partition"] for entry in json.loads(skip_result.stdout)] == [1]
    assert ns.execute_sql("SELECT kafka_partition, command, detail FROM interventions") == [
        (1, "skip", "Offsets 2 to 3 of partition 1 were skipped.")
    ]
    ns.process()
    assert read_order_ids(ns) == {"applied", "b", "kept"}
    ns.assert_consistent()
    assert [
        (finding.partition, finding.problem)
        for finding in streams.replay(settings=ns.settings).unchecked
    ] == [(1, "offsets 0 to 3 were deleted from the log")]
    with pytest.raises(OrderlaneError, match=r"logs are incomplete.*skip"):
        streams.rebuild(repair=True, settings=ns.settings)


@pytest.mark.parametrize("partition", [0, 1])
@pytest.mark.slow
def test_a_running_processor_serves_other_partitions_and_continues_after_skip(ns, partition):
    delete_two_records(ns, partition)

    with ns.run_worker_thread(lease_seconds=2):
        assert list(wait_until(lambda: read_stored_halts(ns))) == [partition]
        send_result = ns.send(build_submissions(1 - partition, "during"), wait=True)
        assert [outcome.status for outcome in send_result.outcomes] == ["applied"]

        streams.skip(partition, confirm=lambda plan: True, settings=ns.settings)
        ns.send(build_submissions(partition, "after"), wait=True)

    assert read_order_ids(ns) == {"applied", "b", "during", "kept", "after"}
    assert read_stored_halts(ns) == {}
    ns.assert_consistent()


def test_records_deleted_after_being_applied_need_no_halt_or_skip(ns):
    ns.send_and_process(build_submissions(1, "applied"))
    delete_records(ns, ns.settings.decisions_topic, 1, 2)

    assert [outcome.status for outcome in ns.send_and_process(build_submissions(1, "next"))] == [
        "applied"
    ]
    with pytest.raises(OrderlaneError, match="no deleted records"):
        streams.skip(1, confirm=lambda plan: True, settings=ns.settings)
    with pytest.raises(InputError, match="0 to 1"):
        streams.skip(2, confirm=lambda plan: True, settings=ns.settings)
    with pytest.raises(OrderlaneError, match="no new topic to adopt"):
        streams.adopt(confirm=lambda plan: True, settings=ns.settings)
    with pytest.raises(OrderlaneError, match="Offsets 0 to 1 of partition 1 were deleted"):
        streams.rebuild(settings=ns.settings)
    assert ns.execute_sql("SELECT * FROM interventions") == []
