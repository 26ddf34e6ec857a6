"""Shared helpers for the client tests."""

import secrets
import socket
from contextlib import contextmanager

import pytest
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource, ResourceType

from orderlane.schemas.codecs.records import decode_record
from orderlane.streams import Client
from orderlane.streams.kafka.reader import scan_partition
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.session import BEFORE_THREAD_START
from tests.support.decisions import build_decision
from tests.support.deployment import wait_until


@contextmanager
def capture_sessions():
    """Yields a list that receives the `Session` of each client created in the context."""
    sessions = []
    with BEFORE_THREAD_START.inject(sessions.append):
        yield sessions


def build_unique_orders(count, lane):
    """Returns `count` F-SUBMIT decisions with unique order ids."""
    return [build_decision("F-SUBMIT", secrets.token_hex(6), lane) for _ in range(count)]


def extract_operation_ids(decisions):
    return [decision["operation_id"] for decision in decisions]


def get_row_operation_ids(rows):
    return extract_operation_ids(row.decision for row in rows)


def get_row_operation_id(row):
    return decode_record(row.value).operation_id


def read_logged_ids(ns, lane="", start=None):
    """Returns the operation ids in Kafka for lanes with prefix `lane`, including duplicates."""
    topic = ns.settings.decisions_topic
    return [
        decode_record(message.value()).operation_id
        for partition_id, end in sorted(ns.cluster.get_end_offsets(topic, ns.partitions).items())
        for chunk in scan_partition(
            ns.settings, topic, partition_id, start[partition_id] if start else 0, end
        )
        for message in chunk
        if message.key() and message.key().startswith(lane.encode())
    ]


def deduplicate_ids(operation_ids):
    return list(dict.fromkeys(operation_ids))


def send_with_errors(send, rows, get_error):
    """Sends `rows`, except those with an error and later rows in the same lanes."""
    errors, results = {}, {}
    for row in rows:
        if error := errors.get(row.lane) or get_error(get_row_operation_id(row)):
            errors[row.lane] = results[row.sequence] = error
    if sendable_rows := [row for row in rows if row.sequence not in results]:
        results |= zip([row.sequence for row in sendable_rows], send(sendable_rows), strict=True)
    return [results[row.sequence] for row in rows]


def build_oversized_decision(lane):
    """Returns a decision with about 20 kB of incompressible data."""
    lines = [{"sku": secrets.token_hex(32), "quantity": 1, "unit_price": 1} for _ in range(300)]
    return build_decision("F-SUBMIT", secrets.token_hex(6), lane, lines=lines)


def set_max_message_bytes(ns, max_bytes):
    """Lowers the decisions topic's `max.message.bytes`."""
    topic, admin = ns.settings.decisions_topic, ns.cluster.admin
    entry = ConfigEntry(
        "max.message.bytes", str(max_bytes), incremental_operation=AlterConfigOpType.SET
    )
    resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
    admin.incremental_alter_configs([resource])[resource].result()
    config_resource = ConfigResource(ResourceType.TOPIC, topic)
    wait_until(
        lambda: (
            admin.describe_configs([config_resource])[config_resource].result()[entry.name].value
            == str(max_bytes)
        )
    )


@contextmanager
def reserve_unused_address():
    """Yields a reserved local address on which nothing listens."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved_socket.getsockname()[1]}"


def store_without_sending(settings, decisions):
    """Stores `decisions` unsent, as if Kafka were down. Returns the result of `close`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Storage, "acquire_lease", lambda _: False)
        client = Client(settings)
        client.submit_all(decisions)
        return client.close(0)
