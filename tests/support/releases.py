"""Loads the fixture that a release recorded (see tests/releases/record.py) into real servers."""

import base64
import json
from collections import Counter
from compression import zstd
from pathlib import Path

from confluent_kafka import Producer
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, NewTopic

from tests.support.deployment import wait_until

FIXTURES = Path(__file__).parents[1] / "releases"
RELEASES = sorted(path.name for path in FIXTURES.glob("v*"))


def read_fixture(release, name, namespace):
    text = zstd.decompress((FIXTURES / release / f"{name}.json.zst").read_bytes()).decode()
    return json.loads(text.replace("frozen_namespace", namespace))


def set_topic_config(ns, topic, name, value):
    """Changes one setting of `topic`, and waits until the broker reports the new value."""
    entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
    resource = ConfigResource("topic", topic, incremental_configs=[entry])
    admin = ns.cluster.admin
    admin.incremental_alter_configs([resource])[resource].result()
    wait_until(lambda: admin.describe_configs([resource])[resource].result()[name].value == value)


def load_topics(ns, release):
    """Creates the topics with the recorded offsets and append times."""

    def decode_base64(value):
        return None if value is None else base64.b64decode(value)

    topics = read_fixture(release, "topics", ns.name)
    for suffix, records in topics.items():
        topic = f"{ns.name}.{suffix}"
        partition_count = records[-1]["partition"] + 1
        new_topic = NewTopic(topic, partition_count, 1, config={"retention.ms": "-1"})
        ns.cluster.admin.create_topics([new_topic])[topic].result()
        wait_until(lambda topic=topic: ns.cluster.has_topic(topic))
        ns.cluster.get_end_offsets(topic, range(partition_count))
        producer = Producer({"bootstrap.servers": ns.settings.kafka, "enable.idempotence": True})
        for record in records:
            producer.produce(
                topic,
                decode_base64(record["value"]),
                decode_base64(record["key"]),
                record["partition"],
                timestamp=record["timestamp"],
                headers=dict(record["headers"]),
            )
        assert producer.flush(60) == 0
        set_topic_config(ns, topic, "message.timestamp.type", "LogAppendTime")
    ns.partitions = range(topics["decisions"][-1]["partition"] + 1)


def load_database(ns, release, role="NONE"):
    """Loads the release's schema as `role`, and points it at the topics of `load_topics`."""
    script = read_fixture(release, "database", ns.name)
    script = script.replace("CREATE SCHEMA", "CREATE SCHEMA IF NOT EXISTS", 1)
    ns.execute_sql(f"SET ROLE {role}; {script}")
    decisions, outcomes = ns.cluster.get_topics()
    ns.execute_sql(
        "UPDATE partitions SET cluster_id = %s, decisions_topic_id = %s, outcomes_topic_id = %s",
        *(ns.cluster.get_cluster_id(), decisions.id, outcomes.id),
    )


def assert_views_match(ns, expected_views, *, decided_ids=()):
    """Compares the columns that the release had, so that later releases can add columns.

    The current release decides the operations in `decided_ids`, so their `detail` text may differ.
    """

    def serialize_rows(rows):
        return sorted(
            json.dumps(row | {"detail": None} if row.get("operation_id") in decided_ids else row)
            for row in rows
        )

    with ns.connect() as connection:
        connection.execute("SET timezone = 'UTC'")
        for view, expected_rows in expected_views.items():
            columns = ", ".join(expected_rows[0])
            query = f"SELECT to_json(v) FROM (SELECT {columns} FROM {view}) v"
            actual_rows = [row for (row,) in connection.execute(query)]
            assert serialize_rows(actual_rows) == serialize_rows(expected_rows)


def assert_ledger_views_match(ns):
    """Checks the columns and views that release 0.1 lacked, against those that it had."""
    entries = ns.execute_sql("""
        SELECT e.*, f.kafka_partition, o.historical AS is_imported
        FROM ledger_entries e JOIN operation_facts f USING (tenant, lane, operation_id)
        JOIN orders o ON (o.tenant, o.lane, o.order_id) = (e.tenant, e.lane, e.order_id)
        ORDER BY f.kafka_partition, f.sequence, e.ordinal
    """)
    latest_times, balances = {}, Counter()
    for entry in entries:
        latest_time = latest_times.get(entry.kafka_partition, entry.recorded_at)
        latest_times[entry.kafka_partition] = max(latest_time, entry.recorded_at)
        assert entry.posted_at == latest_times[entry.kafka_partition], entry
        assert entry.historical == entry.is_imported
        if entry.account in ("merchant", "courier") and not entry.historical:
            key = entry.tenant, entry.lane, entry.account, entry.party, entry.currency
            balances[key] += entry.amount
    assert {key[2] for key in balances} == {"merchant", "courier"}
    for query in (
        "SELECT tenant, lane, account, party, currency, balance FROM balances",
        "SELECT tenant, lane, account, party, currency, sum(amount) FROM party_entries"
        " WHERE NOT historical GROUP BY 1, 2, 3, 4, 5",
    ):
        assert {row[:5]: row[5] for row in ns.execute_sql(query)} == dict(balances)
    billed_amounts = ns.execute_sql("""
        SELECT CASE WHEN o.payment_status = 'authorized' THEN o.total ELSE o.captured END,
            sum(CASE 'customer' WHEN payer THEN amount WHEN payee THEN -amount END)
        FROM orders o LEFT JOIN order_charges USING (tenant, lane, order_id)
        WHERE o.payment_status IN ('authorized', 'captured', 'settled')
        GROUP BY tenant, lane, order_id, 1
    """)
    assert billed_amounts and all(expected == actual for expected, actual in billed_amounts)
    new_columns = ns.execute_sql("SELECT DISTINCT tax, adjusted, payment_method FROM orders")
    assert new_columns == [(0, 0, "card")]
    assert ns.execute_sql("TABLE payouts") == []
