"""Tests that an erasure, a trim and the removal of old checkpoints leave no copy of the data."""

import shutil
from datetime import timedelta

import pyarrow.parquet
import pytest

from orderlane import streams
from orderlane.streams.kafka.reader import scan_partition
from tests.support.decisions import build_decision
from tests.support.erasure import (
    LANES,
    TOKEN_SUFFIXES,
    build_customer_decisions,
    erase_customer,
    find_tokens,
    read_database_bytes,
    send_customer_data,
)
from tests.support.fault_injection import drop_namespace_schema


def read_topic_bytes(ns, topic):
    """Returns the decompressed keys and values of every retained record."""
    parts = []
    for partition in ns.partitions:
        start = ns.cluster.get_start_offset(topic, partition)
        end = ns.cluster.get_end_offset(topic, partition)
        for chunk in scan_partition(ns.settings, topic, partition, start, end):
            parts += [part or b"" for message in chunk for part in (message.key(), message.value())]
    return b" ".join(parts)


def read_directory_bytes(directory):
    """Returns the bytes of every file, and the decoded values of each Parquet file."""
    paths = [path for path in directory.rglob("*") if path.is_file()]
    tables = [pyarrow.parquet.ParquetFile(path).read() for path in directory.rglob("*.parquet")]
    values = [table.to_pylist() for table in tables]
    return b" ".join(path.read_bytes() for path in paths) + repr(values).encode()


@pytest.mark.slow
def test_no_database_topic_checkpoint_or_archive_has_the_data_of_an_erased_customer(ns, tmp_path):
    checkpoints, archive = tmp_path / "checkpoints", tmp_path / "archive"
    options = {"confirm": lambda _: True, "settings": ns.settings}

    def search_stores(name):
        stores = {
            "database": read_database_bytes(ns),
            "decisions": read_topic_bytes(ns, ns.settings.decisions_topic),
            "outcomes": read_topic_bytes(ns, ns.settings.outcomes_topic),
            "checkpoints": read_directory_bytes(checkpoints),
            "archive": read_directory_bytes(archive),
        }
        return {store: find_tokens(data, name) for store, data in stores.items()}

    # The customer has orders that are archived before the erasure, and orders that are not.
    old_decisions = [
        decision | {"order_id": decision["order_id"] and f"old-{decision['order_id']}"}
        for decision in build_customer_decisions("alice")
        if decision["order_id"] != "alice-misrouted"
    ]
    ns.send([*old_decisions, build_decision("F-CANCEL-C", "old-third-alice", LANES[0])])
    with ns.run_worker_thread():
        ns.wait_until_idle()
        streams.archive(archive, older_than=timedelta(0), **options)
        for name in "alice", "bob":
            send_customer_data(ns, name)
        ns.wait_until_idle()
        streams.checkpoint(checkpoints, settings=ns.settings)
        old_checkpoints = list(checkpoints.iterdir())
        tokens = search_stores("alice")
        assert tokens["database"] == tokens["decisions"] == tokens["checkpoints"] == TOKEN_SUFFIXES
        assert {"id", "payment", "options", "attribute", "metadata"} < tokens["outcomes"]
        assert b"old-alice-done" in read_directory_bytes(archive)

        assert erase_customer(ns).is_complete
        streams.dead_letters(dismiss=True, all=True, settings=ns.settings)
        for _ in range(2):
            ns.wait_until_idle()
            streams.checkpoint(checkpoints, settings=ns.settings)
        streams.trim(checkpoints, keep=timedelta(0), **options)
        for directory in old_checkpoints:
            shutil.rmtree(directory)

        assert search_stores("alice") == dict.fromkeys(tokens, frozenset())
        other_tokens = search_stores("bob")
        assert other_tokens["database"] == other_tokens["checkpoints"] == TOKEN_SUFFIXES
        ns.send([build_decision("REFUND", "alice-done", LANES[0])])
        ns.wait_until_idle()

    drop_namespace_schema(ns)
    streams.init(from_location=checkpoints, settings=ns.settings)
    ns.process()
    assert ns.execute_sql("SELECT refunded FROM orders WHERE order_id = 'alice-done'") == [(100,)]
    assert search_stores("alice") == dict.fromkeys(tokens, frozenset())
    assert streams.rebuild(from_location=checkpoints, settings=ns.settings).passed
    assert streams.verify(settings=ns.settings).passed
