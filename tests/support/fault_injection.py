"""Fault injection for a namespace's schema and topics, and checks for data loss."""

import os
import subprocess
import sys
from contextlib import suppress
from unittest.mock import patch

from confluent_kafka import Producer, TopicPartition

from orderlane.compose.packages import fetch_conda_environment
from orderlane.compose.postgres import POSTGRES_SPEC
from orderlane.projector.storage.outbox import read_outcome_batches
from orderlane.schemas.errors import UnavailableError
from orderlane.streams.kafka.topics import create_missing_topics
from orderlane.streams.processor.publisher import OutcomePublisher
from orderlane.streams.projection import open_snapshot
from tests.support import citus, citus_dump
from tests.support.deployment import wait_until

PROJECTED_TABLES = (
    *("fact_rows", "order_rows", "resource_rows"),
    *("open_order_rows", "allocation_rows", "balance_rows"),
    *("pending_rows", "dead_letter_rows", "configurations"),
)


def read_projected_rows(ns):
    """Returns all rows that are derived from the two topics, by table."""
    positions = "(SELECT kafka_partition, next_offset, last_sequence FROM partitions)"
    with ns.connect() as connection:
        return {
            table: connection.execute(f"SELECT t::text AS row FROM {table} t ORDER BY 1").fetchall()
            for table in (*PROJECTED_TABLES, "outbox", positions)
        }


def read_outcome_end_offsets(ns):
    return ns.cluster.get_end_offsets(ns.settings.outcomes_topic, ns.partitions)


def read_decision_end_offsets(ns):
    return ns.cluster.get_end_offsets(ns.settings.decisions_topic, ns.partitions)


def drop_namespace_schema(ns):
    ns.execute_sql(f"DROP SCHEMA {ns.name} CASCADE")


def dump_namespace_schema(ns):
    if ns.settings.database == citus.DATABASE:
        return citus_dump.dump_rows(ns)
    return _run_postgres_client(ns, "pg_dump", "--schema", ns.name)


def load_sql_dump(ns, script):
    """Runs `script` with psql's default autocommit, as an operator would."""
    if isinstance(script, citus_dump.Dump):
        citus_dump.load_rows(ns, script)
        return
    _run_postgres_client(ns, "psql", "--no-psqlrc", "--set", "ON_ERROR_STOP=1", script=script)


def _run_postgres_client(ns, program, *arguments, script=""):
    result = subprocess.run(
        [
            fetch_conda_environment(POSTGRES_SPEC) / "bin" / program,
            "-d",
            ns.settings.database,
            *arguments,
        ],
        env={name: value for name, value in os.environ.items() if not name.startswith("PG")},
        input=script,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def commit_without_publishing(ns):
    """Applies the backlog, and leaves its outcomes in the outbox."""
    with patch.object(OutcomePublisher, "publish"), ns.run_worker_thread():
        wait_until(lambda: not any(status.lag for status in ns.get_status()))


def read_outbox_values(ns, partition):
    with open_snapshot(ns.settings) as connection:
        return [
            value
            for batch in read_outcome_batches(connection, partition)
            for _, value in batch.outcomes
        ]


def publish_outcome_values(ns, partition, values):
    producer = Producer({"bootstrap.servers": ns.settings.kafka})
    for value in values:
        producer.produce(ns.settings.outcomes_topic, value, partition=partition)
    assert producer.flush(60) == 0


def delete_records(ns, topic, partition, before_offset):
    for future in ns.cluster.admin.delete_records(
        [TopicPartition(topic, partition, before_offset)]
    ).values():
        future.result()


def delete_topic(ns, topic):
    ns.cluster.admin.delete_topics([topic])[topic].result()
    wait_until(lambda: ns.cluster.get_topics()[ns.cluster.topic_names.index(topic)] is None)


def recreate_topic(ns, topic):
    delete_topic(ns, topic)
    create_missing_topics(ns.cluster, len(ns.partitions))


def try_read_statuses(ns):
    """Returns the statuses, or None while a restarted broker is still recovering partitions."""
    with suppress(UnavailableError):
        return ns.get_status()


def read_stored_halts(ns):
    """Returns the halts that partition owners stored, excluding halts that `status` detects."""
    return dict(
        ns.execute_sql("SELECT kafka_partition, halt FROM partitions WHERE halt IS NOT NULL")
    )


_CRASHING_PROGRAM = """
import os, pkgutil, signal
from orderlane.cli.main import main
from orderlane.streams.processor import restore

restore.MAX_BATCH = 1
owner, calls = pkgutil.resolve_name({owner!r}), []
original = getattr(owner, {name!r})

def call_then_kill(*arguments):
    calls.append(original(*arguments))
    if len(calls) == {call}:
        os.kill(os.getpid(), signal.SIGKILL)
    return calls[-1]

setattr(owner, {name!r}, call_then_kill)
main()
"""


def build_crashing_command(function, call_number):
    """Returns a command that restores one outcome per batch and crashes during the restore.

    The command sends itself SIGKILL when call `call_number` of `function` returns.
    """
    owner, _, name = f"orderlane.{function}".rpartition(".")
    return [
        sys.executable,
        "-P",
        "-c",
        _CRASHING_PROGRAM.format(owner=owner, name=name, call=call_number),
    ]
