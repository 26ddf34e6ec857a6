"""Only `init` creates topics, and a topic whose configuration can lose records is rejected."""

from concurrent.futures import Future

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, NewTopic

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.kafka.cluster import Cluster
from tests.support.command_line import assert_command_fails, format_json_lines, run_cli_commands
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.topic_config import alter_config

SAFE_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
}
UNSAFE_SETTINGS = [
    ("cleanup.policy", "compact"),
    ("cleanup.policy", "compact,delete"),
    ("retention.ms", "604800000"),
    ("retention.bytes", "1000000000"),
    ("message.timestamp.type", "CreateTime"),
]


def list_topics(ns):
    return {name for name in ns.cluster.admin.list_topics(timeout=60).topics if ns.name in name}


def has_schema(ns):
    return bool(ns.execute_sql("SELECT 1 FROM pg_namespace WHERE nspname = %s", ns.name))


def create_topic(ns, topic, partitions, config):
    ns.cluster.admin.create_topics([NewTopic(topic, partitions, config=config)])[topic].result()
    wait_until(lambda: topic in list_topics(ns))


def test_no_command_creates_an_unknown_namespace(empty_ns):
    commands = [
        ("send", "-"),
        ("send", "-", "--wait"),
        ("process", "--until-idle"),
        ("show", "o"),
        ("status",),
        ("verify", "--ready"),
    ]

    for result in run_cli_commands(
        empty_ns, commands, input=format_json_lines([build_decision("F-SUBMIT")])
    ):
        assert_command_fails(result, 1, empty_ns.name, "orderlane init")

    assert list_topics(empty_ns) == set()
    assert not has_schema(empty_ns)
    # Confirm that the broker auto-creates topics for a default producer.
    default_producer = Producer({"bootstrap.servers": empty_ns.settings.kafka})
    default_producer.produce(empty_ns.settings.decisions_topic, b"")
    assert default_producer.flush(60) == 0
    assert list_topics(empty_ns) == {empty_ns.settings.decisions_topic}


@pytest.mark.parametrize("kind", ["decisions", "outcomes"])
def test_a_deleted_topic_is_reported_and_not_recreated(ns, kind):
    topic, settings = f"{ns.name}.{kind}", ns.settings
    ns.cluster.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: topic not in list_topics(ns))

    for command in ns.init, ns.process, lambda: ns.send([build_decision("F-SUBMIT")]):
        with pytest.raises(OrderlaneError, match=topic):
            command()
    assert all(topic in partition.halt for partition in ns.get_status())
    assert topic in streams.verify(ready=True, settings=settings).readiness_findings[0].problem

    assert topic not in list_topics(ns)


def test_topics_deleted_while_a_worker_runs_are_not_recreated(ns):
    with ns.run_worker_thread(lease_seconds=1):
        ns.send([build_decision("F-SUBMIT")], wait=True)
        for deletion in ns.cluster.admin.delete_topics(ns.cluster.topic_names).values():
            deletion.result()
        wait_until(lambda: all(row.halt for row in ns.execute_sql("SELECT halt FROM partitions")))

    assert list_topics(ns) == set()


def test_init_rejects_a_topic_that_could_lose_records_and_creates_nothing(empty_ns):
    topic = empty_ns.settings.decisions_topic
    create_topic(empty_ns, topic, 2, SAFE_CONFIG)

    for name, value in UNSAFE_SETTINGS:
        alter_config(empty_ns, topic, name, value)
        with pytest.raises(OrderlaneError, match=f"{topic} .* set {name}={SAFE_CONFIG[name]}"):
            empty_ns.init()
        alter_config(empty_ns, topic, name, SAFE_CONFIG[name])

    assert list_topics(empty_ns) == {topic}
    assert not has_schema(empty_ns)


@pytest.mark.parametrize("kind", ["decisions", "outcomes"])
def test_process_rejects_a_topic_that_could_lose_records(ns, kind):
    topic = f"{ns.name}.{kind}"
    ns.send([build_decision("F-SUBMIT")])

    for name, value in UNSAFE_SETTINGS:
        alter_config(ns, topic, name, value)
        with pytest.raises(OrderlaneError, match=f"{topic} .* set {name}={SAFE_CONFIG[name]}"):
            ns.process()
        alter_config(ns, topic, name, SAFE_CONFIG[name])

    assert ns.execute_sql("SELECT 1 FROM operation_facts") == []


def test_init_uses_an_existing_topic_with_a_safe_configuration(empty_ns):
    create_topic(empty_ns, empty_ns.settings.decisions_topic, 3, SAFE_CONFIG)

    assert streams.init(settings=empty_ns.settings).partitions == 3

    assert [topic.partitions for topic in empty_ns.cluster.get_topics()] == [3, 3]


@pytest.mark.parametrize("is_listed", [False, True], ids=["omitted", "null"])
def test_a_setting_that_the_broker_does_not_report_does_not_apply(ns, monkeypatch, is_listed):
    describe_configs = AdminClient.describe_configs
    unreported_settings = "min.insync.replicas", "unclean.leader.election.enable", "retention.bytes"

    def describe_fewer_configs(admin, resources, **options):
        futures = {resource: Future() for resource in resources}
        for resource, future in describe_configs(admin, resources, **options).items():
            entries = future.result()
            for name in *unreported_settings, "max.message.bytes":
                entries[name].value = None
                if not is_listed:
                    del entries[name]
            futures[resource].set_result(entries)
        return futures

    monkeypatch.setattr(AdminClient, "describe_configs", describe_fewer_configs)
    monkeypatch.setattr(Cluster, "get_broker_hosts", lambda _: ["redpanda"])

    ns.init()

    assert [outcome.status for outcome in ns.send_and_process([build_decision("F-SUBMIT")])] == [
        "applied"
    ]
    assert ns.get_status()[0].topic_errors == ()
    assert all("replication factor" in text for text in streams.weaknesses(settings=ns.settings))


def test_init_fails_if_the_provider_ignores_a_required_setting(empty_ns, monkeypatch):
    create_topics = AdminClient.create_topics

    def create_with_default_retention(admin, topics, **options):
        for topic in topics:
            (topic.config or {}).pop("retention.ms", None)
        return create_topics(admin, topics, **options)

    monkeypatch.setattr(AdminClient, "create_topics", create_with_default_retention)

    with pytest.raises(OrderlaneError, match="expires records by age"):
        empty_ns.init()
