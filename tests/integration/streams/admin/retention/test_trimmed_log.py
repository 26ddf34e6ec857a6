"""Every producer, reader and command on a namespace that has been trimmed."""

from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka.admin import NewPartitions

from orderlane import streams
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.errors import NotKnownYet, OrderlaneError
from orderlane.schemas.messages.control import Configuration
from orderlane.streams.kafka import configuration
from tests.support import fault_injection as faults
from tests.support.api import run_api_thread
from tests.support.command_line import run_cli_commands
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.event_streams import fetch_event_id, fetch_resume_status, open_event_stream
from tests.support.lifecycles import DELIVERY, FOOD
from tests.support.releases import set_topic_config
from tests.support.sinks import read_topic_messages, run_forward_thread, wait_for_sinks, write_sinks
from tests.support.subscribers import build_submit_decisions, consume_all_outcomes
from tests.support.trimming import (
    read_end_offsets,
    read_start_offsets,
    read_trim_plan,
    run_trim,
    take_checkpoints,
)

pytestmark = pytest.mark.slow

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


def test_clients_and_services_work_during_and_after_a_trim(ns, tmp_path, caplog):
    settings, location = ns.settings, tmp_path / "checkpoints"
    streams.init(lifecycle="delivery", settings=settings)
    with ns.run_worker_thread(), run_api_thread(ns) as api, streams.Client(settings) as client:
        trimmed_event_id = fetch_event_id(api)
        (trimmed_receipt := client.submit(set_courier())).sent()
        ns.send([*build_decisions(HAPPY_PATH[:-1]), *build_submit_decisions(1)], wait=True)
        ns.wait_until_idle()
        with open_event_stream(api, trimmed_event_id) as reader:
            reader.read_events(len(HAPPY_PATH) + 2)
            idle_event_id = reader.last_id
        follower = streams.tail(statuses=["applied"], settings=settings)
        take_checkpoints(ns, location)

        run_trim(ns, location)

        assert all(offset > 1 for row in read_start_offsets(ns) for offset in row.values())
        with pytest.raises(NotKnownYet):
            trimmed_receipt.outcome(1)
        decision = build_decision("F-SUBMIT", "new")
        assert client.submit(decision).outcome().status == "applied"
        assert (
            client.submit(set_courier() | {"operation_id": trimmed_receipt.operation_id})
            .outcome()
            .duplicate
        )
        assert next(follower).order_id == "new"
        follower.close()
        assert fetch_resume_status(api, trimmed_event_id) == 410
        with open_event_stream(api, idle_event_id) as reader:
            assert reader.read_operation_ids(1) == [decision["operation_id"]]
        with run_api_thread(ns) as new_api, streams.Client(settings) as new_client:
            assert new_api.submit(decision, headers={"Prefer": "wait=60"}).json()["duplicate"]
            assert new_client.submit(decision).outcome().duplicate
        assert [outcome.order_id for outcome in consume_all_outcomes(ns)] == ["new"]
        assert "was trimmed, so partitions [0, 1] start at their oldest" in caplog.text
        topic = f"{ns.name}.json"
        with run_forward_thread(ns, write_sinks(tmp_path, copy={"topic": topic})):
            wait_for_sinks(ns, "copy")
        assert len(read_topic_messages(ns, topic)) == 1
        policies = ns.start_process("policies", "--timers", "--dispatch", "--settle")
        wait_until(lambda: streams.show("o", settings=settings).order["state"] == "settled")
        policies.kill()
        assert streams.cleanup("default", all=True, confirm=bool, settings=settings).at_rest
        commands = [
            *(["status"], ["dead-letters"], ["verify", "--ready"], ["services"], ["pending"]),
            *(["lifecycle", "show", "delivery"], ["tail", "--no-follow"]),
            ["payouts", "--tenant", "default", "--through", "now", "--yes"],
        ]
        for command, result in zip(commands, run_cli_commands(ns, commands), strict=True):
            assert result.returncode == 0, (command, result)
    ns.process()

    assert streams.lifecycles(settings=settings) == {"food": FOOD, "delivery": DELIVERY}
    assert ns.execute_sql("SELECT DISTINCT lifecycles FROM configurations") == [([FOOD, DELIVERY],)]
    end_offsets = read_end_offsets(ns)
    assert not streams.init(settings=settings).created
    assert read_end_offsets(ns) == end_offsets
    assert streams.rebuild(from_location=location, settings=settings).passed
    assert streams.replay(from_location=location, settings=settings).findings == []


def test_the_configuration_is_found_without_a_scan_and_without_the_lifecycles_topic(
    ns, tmp_path, monkeypatch
):
    streams.init(lifecycle="delivery", settings=ns.settings)
    expected = configuration.read_producer_configuration(ns.cluster)
    ns.send_and_process(build_submit_decisions(2))
    take_checkpoints(ns, tmp_path)
    lifecycles_topic = ns.settings.lifecycles_topic

    def delete_lifecycles_topic():
        ns.cluster.admin.delete_topics([lifecycles_topic])[lifecycles_topic].result()
        wait_until(lambda: not ns.cluster.has_topic(lifecycles_topic))

    delete_lifecycles_topic()
    with ns.run_worker_thread():
        ns.send(build_submit_decisions(2, "retained"), wait=True)
        run_trim(ns, tmp_path)
    scanned_topics, scan_partition = [], configuration.scan_partition

    def record_scan(settings, topic, *arguments):
        scanned_topics.append(topic)
        return scan_partition(settings, topic, *arguments)

    monkeypatch.setattr(configuration, "scan_partition", record_scan)
    assert configuration.read_configuration(ns.cluster) == expected
    assert scanned_topics == [lifecycles_topic]
    delete_lifecycles_topic()
    assert configuration.read_configuration(ns.cluster) == expected

    # A partition that is added later, and a header that is not a configuration.
    topic = ns.settings.decisions_topic
    ns.cluster.admin.create_partitions([NewPartitions(topic, 3)])[topic].result()
    wait_until(lambda: ns.cluster.get_topics()[0].partitions == 3)
    ns.partitions = range(3)
    value = encode_control(Configuration(2, (FOOD,)))
    ns.produce(2, [value], headers={"configuration": b"invalid"})
    ns.process()
    assert [row.reason for row in streams.dead_letters(settings=ns.settings)] == [
        "invalid_configuration"
    ]
    assert configuration.read_configuration(ns.cluster).partitions == 2

    # An interrupted `init --lifecycle` has reached only partition 0.
    ns.produce(0, [value])
    ns.process()
    take_checkpoints(ns, tmp_path)
    with pytest.raises(OrderlaneError, match="`orderlane init` was interrupted"):
        run_trim(ns, tmp_path)


def test_a_time_in_a_trimmed_segment_maps_to_the_start_of_the_log(ns, tmp_path):
    for topic in ns.cluster.topic_names:
        set_topic_config(ns, topic, "segment.ms", "1")
    for prefix in "abc":
        ns.send_and_process(build_submit_decisions(1, prefix))
    take_checkpoints(ns, tmp_path)
    with ns.run_worker_thread():
        run_trim(ns, tmp_path)
        ns.send(build_submit_decisions(1, "retained"), wait=True)
    ns.process()
    take_checkpoints(ns, tmp_path)

    assert read_trim_plan(ns, tmp_path).offset_count == 8
    assert read_trim_plan(ns, tmp_path, timedelta(days=30)).offset_count == 0
    outcomes = streams.tail(
        start=LONG_AGO, follow=False, statuses=["applied"], settings=ns.settings
    )
    assert [outcome.order_id for outcome in outcomes] == ["retained0"] * 2


def test_a_backup_older_than_the_trim_halts_and_cannot_skip(ns, tmp_path):
    ns.process()
    dump = faults.dump_namespace_schema(ns)
    ns.send_and_process(build_submit_decisions(2))
    take_checkpoints(ns, tmp_path)
    with ns.run_worker_thread():
        run_trim(ns, tmp_path)
    faults.drop_namespace_schema(ns)
    with pytest.raises(OrderlaneError, match="init --from LOCATION"):
        ns.process()
    faults.load_sql_dump(ns, dump)

    with pytest.raises(OrderlaneError, match=r"older than the last trim.*init --from LOCATION"):
        ns.process()
    with pytest.raises(OrderlaneError, match=r"Outcome 2 is missing.*init --from LOCATION"):
        streams.skip(0, confirm=bool, settings=ns.settings)
