"""`init` and `status` warn about server settings that reduce durability."""

from dataclasses import replace

import pytest
from confluent_kafka.cimpl import NewTopic

from orderlane import streams
from orderlane.cli.commands import namespaces
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.topics import create_auxiliary_topic
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until
from tests.support.outbox import brokers
from tests.support.subscribers import consume_all_outcomes
from tests.support.topic_config import alter_config, read_config, read_replica_counts


@pytest.fixture
def collect_warnings(caplog):
    def run_commands(ns):
        """Returns the warnings, which must be equal for `init` and `status`."""
        messages = []
        for command in namespaces.init, namespaces.status:
            caplog.clear()
            command(ns.settings)
            messages.append(
                [record.message for record in caplog.records if record.levelname == "WARNING"]
            )
        assert messages[0] == messages[1]
        return messages[0]

    return run_commands


def create_decisions_topic(ns, replicas, config):
    topic = NewTopic(ns.settings.decisions_topic, 2, replicas, config=config)
    ns.cluster.admin.create_topics([topic])[topic.topic].result()
    wait_until(lambda: all(ns.cluster.has_topic(topic.topic) for _ in range(20)))


def test_a_single_broker_flushes_before_it_acknowledges(ns):
    for name in ns.cluster.topic_names:
        assert read_config(ns, name)["flush.messages"] == "1"


def test_the_local_stack_causes_no_warning(ns, collect_warnings):
    assert collect_warnings(ns) == []


@pytest.mark.parametrize("name", ["fsync", "synchronous_commit", "full_page_writes"])
@pytest.mark.single_server
def test_a_disabled_durability_setting_is_reported_with_its_fix(ns, collect_warnings, name):
    def set_server_setting(change, value):
        ns.execute_sql(f"ALTER SYSTEM {change}")
        ns.execute_sql("SELECT pg_reload_conf()")
        wait_until(lambda: ns.execute_sql(f"SHOW {name}") == [(value,)])

    try:
        set_server_setting(f"SET {name} = off", "off")
        [warning] = collect_warnings(ns)
    finally:
        set_server_setting(f"RESET {name}", "on")

    assert warning.startswith(f"PostgreSQL has {name}=off") and warning.endswith(f"set {name}=on")


def test_a_single_remote_broker_and_unclean_elections_are_reported(
    ns, collect_warnings, monkeypatch
):
    monkeypatch.setattr(Cluster, "get_broker_hosts", lambda _: ["kafka"])
    alter_config(ns, ns.settings.outcomes_topic, "unclean.leader.election.enable", "true")

    *replica_warnings, election_warning = collect_warnings(ns)

    for topic, warning in zip(ns.cluster.topic_names, replica_warnings, strict=True):
        assert f"{topic} has a replication factor of 1" in warning and "add brokers" in warning
    assert ns.settings.outcomes_topic in election_warning
    assert election_warning.endswith("set unclean.leader.election.enable=false")


@pytest.mark.slow
def test_three_brokers_get_three_replicas_and_two_in_sync_and_lower_values_are_reported(
    empty_ns, collect_warnings, tmp_path, monkeypatch
):
    # The broker defaults are 1 replica and 1 in-sync replica.
    monkeypatch.setattr(
        brokers, "REPLICATION_PROPERTIES", {"unclean.leader.election.enable": "true"}
    )
    ns = empty_ns
    with brokers.run_three_brokers(tmp_path) as (_, address):
        ns.settings = replace(ns.settings, kafka=address)
        ns.cluster = Cluster(ns.settings)
        wait_until(lambda: len(ns.cluster.get_broker_hosts()) == 3)
        ns.init()

        assert [topic.replicas for topic in ns.cluster.get_topics()] == [3, 3]
        for name in ns.cluster.topic_names:
            assert read_config(ns, name)["min.insync.replicas"] == "2"
        assert collect_warnings(ns) == []

        alter_config(ns, ns.settings.decisions_topic, "min.insync.replicas", "1")
        [warning] = collect_warnings(ns)
        assert ns.settings.decisions_topic in warning
        assert warning.endswith("set min.insync.replicas=2")

        actual_config = read_config(ns, ns.settings.outcomes_topic)
        assert actual_config["flush.messages"] != "1"
        copied_names = "retention.ms message.timestamp.type unclean.leader.election.enable"
        config = {
            name: actual_config[name] for name in [*copied_names.split(), "min.insync.replicas"]
        }
        for omitted_setting in "min.insync.replicas", "unclean.leader.election.enable":
            ns.settings = replace(ns.settings, namespace=f"{ns.name}-{omitted_setting[:3]}")
            create_decisions_topic(
                ns, 3, {name: config[name] for name in config.keys() - {omitted_setting}}
            )
            with pytest.raises(OrderlaneError, match=f"set {omitted_setting}="):
                ns.init()

        ns.settings = replace(ns.settings, namespace=f"{ns.name}-two-replicas")
        create_decisions_topic(ns, 2, config)
        [warning] = collect_warnings(ns)
        assert "factor of 2" in warning and warning.endswith(
            "reassign its partitions to 3 replicas"
        )


def test_fewer_than_three_replicas_off_loopback_must_be_explicit(empty_ns, monkeypatch):
    ns = empty_ns
    monkeypatch.setattr(Cluster, "get_broker_hosts", lambda _: ["kafka"])

    with pytest.raises(OrderlaneError, match=r"with 3 replicas.*--replicas N"):
        ns.init()
    assert read_replica_counts(ns) == {}

    streams.init(2, settings=replace(ns.settings, replicas=1))
    # The auxiliary topics inherit the replica count.
    streams.init(lifecycle="pickup", settings=ns.settings)
    consume_all_outcomes(ns)
    suffixes = "decisions", "outcomes", "lifecycles", "subscribers"
    assert read_replica_counts(ns) == dict.fromkeys(suffixes, 1)


def test_the_flag_and_the_variable_set_the_replica_count(empty_ns, monkeypatch):
    monkeypatch.setenv("ORDERLANE_REPLICAS", "2")

    with pytest.raises(OrderlaneError, match="with 2 replicas"):
        streams.init(settings=replace(empty_ns.settings))
    assert empty_ns.run_command("init", "--replicas", "1").returncode == 0
    assert "--replicas" in empty_ns.run_command("adopt", "--help").stdout


@pytest.mark.parametrize("text", ["0", "-1", "three", "1.5", "40000"])
def test_an_invalid_replica_count_is_rejected(monkeypatch, text):
    monkeypatch.setenv("ORDERLANE_REPLICAS", text)

    with pytest.raises(InputError, match="ORDERLANE_REPLICAS"):
        streams.Settings()


@pytest.mark.slow
def test_every_topic_gets_three_replicas_while_one_of_three_brokers_is_down(
    empty_ns, collect_warnings, tmp_path
):
    ns = empty_ns
    with brokers.run_three_brokers(tmp_path) as (nodes, address):
        ns.settings = replace(ns.settings, kafka=address)
        wait_until(lambda: len(Cluster(ns.settings).get_broker_hosts()) == 3)
        nodes[2].stop()
        ns.cluster = Cluster(ns.settings)
        wait_until(lambda: len(ns.cluster.get_broker_hosts()) == 2)

        ns.init()
        assert read_replica_counts(ns) == {"decisions": 3, "outcomes": 3}
        streams.init(lifecycle="pickup", settings=ns.settings)
        create_auxiliary_topic(ns.cluster, f"{ns.name}.subscribers", {"cleanup.policy": "compact"})

        assert [*read_replica_counts(ns).values()] == [3] * 4
        assert collect_warnings(ns) == []
        ns.send([build_decision("F-SUBMIT")])
