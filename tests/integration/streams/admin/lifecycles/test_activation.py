"""`init --lifecycle` adds a lifecycle at one log position, for processors and producers."""

from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from confluent_kafka.admin import NewPartitions

from orderlane import streams
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import InputError
from orderlane.schemas.messages.control import Configuration
from orderlane.streams.admin import lifecycles
from orderlane.streams.kafka.writer import LogWriter
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.fault_injection import read_decision_end_offsets, recreate_topic
from tests.support.lifecycles import (
    FOOD,
    HIRE,
    LAUNDRY,
    PICKUP,
    LifecycleGraph,
    install_lifecycle_text,
)
from tests.support.rules import encode_avro_record, get_status_and_reason

LAUNDRY_GRAPH = LifecycleGraph(LAUNDRY)
LANES = [find_lane_for_partition(0), find_lane_for_partition(1)]


def get_lifecycle_names(ns):
    """Returns the lifecycle names, and checks that producers and all partitions agree."""
    files = streams.lifecycles(settings=ns.settings)
    stored_rows = ns.execute_sql("SELECT lifecycles FROM configurations")
    assert [stored_files for (stored_files,) in stored_rows] == [list(files.values())] * len(
        ns.partitions
    )
    return list(files)


def test_a_lifecycle_applies_only_to_later_records_and_activation_is_idempotent(ns, tmp_path):
    for partition, lane in enumerate(LANES):
        early_decision = build_decision("F-SUBMIT", "early", lane, lifecycle="pickup")
        ns.produce(
            partition,
            [
                encode_avro_record(early_decision),
                encode_avro_record(LAUNDRY_GRAPH.build_decision("L-DROP", "early", lane)),
            ],
            lane,
        )

    first = ns.run_command("init", "--lifecycle", "pickup")
    assert install_lifecycle_text(ns, LAUNDRY, tmp_path) == "laundry"
    end_offsets = read_decision_end_offsets(ns)
    assert install_lifecycle_text(ns, PICKUP, tmp_path) is None
    outcomes = ns.send_and_process(
        [
            step
            for lane in LANES
            for step in (
                build_decision("F-SUBMIT", "late", lane, lifecycle="pickup"),
                LAUNDRY_GRAPH.build_decision("L-DROP", "later", lane),
            )
        ]
    )
    repeat_result = ns.run_command("init", "--lifecycle", "pickup")
    assert install_lifecycle_text(ns, f"# Only a comment is new.\n{LAUNDRY}", tmp_path) is None
    ns.init()

    assert first.stdout.splitlines()[1] == "lifecycle pickup is now in force"
    assert repeat_result.stdout.splitlines()[1] == "lifecycle pickup is already in force"
    assert [outcome.reason for outcome in outcomes] == ["invalid", "unknown_action", None, None] * 2
    assert read_decision_end_offsets(ns) == {
        partition: end + 2 for partition, end in end_offsets.items()
    }
    assert get_lifecycle_names(ns) == ["food", "pickup", "laundry"]
    ns.assert_consistent()


@pytest.mark.slow
def test_concurrent_inits_on_a_new_namespace_store_each_lifecycle_once(empty_ns, tmp_path):
    files = [f"{text}# {index}" for index in range(2) for text in (PICKUP, LAUNDRY, HIRE)]
    empty_ns.partitions = range(12)

    with ThreadPoolExecutor(6) as pool:
        changed_files = list(
            pool.map(lambda text: install_lifecycle_text(empty_ns, text, tmp_path), files)
        )
    empty_ns.process()

    assert sorted(filter(None, changed_files)) == ["bike-hire", "laundry", "pickup"]
    assert sorted(get_lifecycle_names(empty_ns)) == ["bike-hire", "food", "laundry", "pickup"]
    assert set(read_decision_end_offsets(empty_ns).values()) == {4}


@pytest.mark.parametrize(
    "next_file",
    [pytest.param(LAUNDRY, marks=pytest.mark.slow), PICKUP],
    ids=["the same", "another"],
)
def test_a_partially_written_configuration_is_completed_by_the_next_init(ns, tmp_path, next_file):
    drain = LogWriter.drain

    def drain_and_stop(writer, seconds):
        drain(writer, seconds)
        raise KeyboardInterrupt

    with patch.object(LogWriter, "drain", drain_and_stop), pytest.raises(KeyboardInterrupt):
        install_lifecycle_text(ns, LAUNDRY, tmp_path)
    assert sorted(read_decision_end_offsets(ns).values()) == [1, 2]

    assert install_lifecycle_text(ns, next_file, tmp_path) == LifecycleGraph(next_file).name

    outcomes = ns.send_and_process(
        [LAUNDRY_GRAPH.build_decision("L-DROP", lane=lane) for lane in LANES]
    )
    assert list(map(get_status_and_reason, outcomes)) == [("applied", None)] * 2
    assert get_lifecycle_names(ns)[:2] == ["food", "laundry"]


@pytest.mark.parametrize(
    "rejected_config",
    [Configuration(3, (FOOD,)), Configuration(2, ("not TOML",))],
    ids=["another partition count", "a broken file"],
)
def test_init_ignores_a_configuration_that_the_processor_will_reject(ns, tmp_path, rejected_config):
    install_lifecycle_text(ns, PICKUP, tmp_path)
    writer = LogWriter(ns.settings, ns.settings.decisions_topic)
    writer.write(0, [(None, encode_control(rejected_config))])
    assert not writer.drain(30)

    assert install_lifecycle_text(ns, LAUNDRY, tmp_path) == "laundry"

    ns.process()
    assert get_lifecycle_names(ns) == ["food", "pickup", "laundry"]
    assert ns.execute_sql("SELECT reason FROM dead_letters") == [("invalid_configuration",)]


def test_a_custom_lifecycle_reaches_its_terminal_state_via_send_and_client(ns, tmp_path):
    actions = ["L-DROP", "L-WASH", "L-RETURN"]
    with pytest.raises(InputError, match="lifecycle is 'pickup'; action F-SUBMIT is in food\n"):
        ns.send([build_decision("F-SUBMIT", lifecycle="pickup")])

    with (
        ns.run_worker_thread(),
        streams.Client(ns.settings, outbox=f"sqlite:///{tmp_path}/o") as client,
    ):
        install_lifecycle_text(ns, LAUNDRY, tmp_path)
        with pytest.raises(InputError, match="lifecycle is 'laundy'; action L-DROP is in laundry"):
            ns.send([LAUNDRY_GRAPH.build_decision("L-DROP", lifecycle="laundy")])
        send_outcomes = ns.send(LAUNDRY_GRAPH.build_decisions(actions, "sent"), wait=True).outcomes
        receipts = client.submit_all(LAUNDRY_GRAPH.build_decisions(actions, "submitted"))
        submit_outcomes = [receipt.outcome(60) for receipt in receipts]

    for outcomes in send_outcomes, submit_outcomes:
        assert [outcome.state for outcome in outcomes] == ["dropped_off", "washing", "returned"]
    assert ns.execute_sql("SELECT captured, payment_status FROM orders") == [(3399, "settled")] * 2
    ns.assert_consistent(ready=True)


def test_a_configuration_above_the_size_limit_is_rejected(ns, tmp_path, monkeypatch):
    monkeypatch.setattr(lifecycles, "MAX_CONFIGURATION_BYTES", len(FOOD + LAUNDRY) + 100)
    end_offsets = read_decision_end_offsets(ns)

    with pytest.raises(InputError, match=r"total [\d,]+ bytes, which exceeds the limit of \d+ KiB"):
        install_lifecycle_text(ns, LAUNDRY + "#" * 100, tmp_path)

    assert read_decision_end_offsets(ns) == end_offsets
    assert install_lifecycle_text(ns, LAUNDRY, tmp_path) == "laundry"


@pytest.mark.slow
def test_adopt_keeps_the_applied_lifecycles_and_publishes_them_to_producers(ns, tmp_path):
    install_lifecycle_text(ns, LAUNDRY, tmp_path)
    ns.send_and_process([LAUNDRY_GRAPH.build_decision("L-DROP")])
    # This configuration is lost with the log before a processor applies it.
    install_lifecycle_text(ns, PICKUP, tmp_path)
    recreate_topic(ns, ns.settings.decisions_topic)

    streams.adopt(confirm=lambda plan: True, settings=ns.settings)
    outcomes = ns.send_and_process(
        [LAUNDRY_GRAPH.build_decision("L-WASH"), LAUNDRY_GRAPH.build_decision("L-DROP", "new")]
    )

    assert list(map(get_status_and_reason, outcomes)) == [("applied", None)] * 2
    assert get_lifecycle_names(ns) == ["food", "laundry"]
    assert streams.verify(settings=ns.settings).findings == []
    assert install_lifecycle_text(ns, PICKUP, tmp_path) == "pickup"


@pytest.mark.slow
def test_rebuild_finds_no_difference_in_a_partition_added_after_a_lifecycle(ns, tmp_path):
    install_lifecycle_text(ns, LAUNDRY, tmp_path)
    ns.process()
    topic = ns.settings.decisions_topic
    ns.cluster.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()

    with ns.run_worker_thread(partitions=None, lease_seconds=1):
        wait_until(lambda: len(ns.execute_sql("TABLE configurations")) == 3)

    assert streams.rebuild(settings=ns.settings).differences == []
