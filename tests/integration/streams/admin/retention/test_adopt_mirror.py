"""`adopt` of a mirrored or truncated topic, after archiving, erasure and trimming."""

from contextlib import closing

import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from orderlane.schemas.outcome import decode_outcome
from orderlane.streams.kafka.cluster import Cluster
from orderlane.streams.kafka.topics import create_missing_topics
from tests.support.archives import run_archive
from tests.support.checkpoints import read_schema_contents
from tests.support.corruption import RETENTION_TABLES, collect_findings
from tests.support.decisions import MERCHANT_ACTIONS, build_decision, build_decisions
from tests.support.deployment import wait_until
from tests.support.fault_injection import delete_records, dump_namespace_schema, recreate_topic
from tests.support.history import COMMISSION
from tests.support.kafka_backup import RestorableBroker
from tests.support.retained_history import (
    CANCELLED,
    CUSTOMER,
    LANE,
    mirror_records,
    read_records,
    write_history,
)
from tests.support.trimming import run_trim, take_checkpoints

pytestmark = pytest.mark.slow

UNCHANGED_TABLES = [
    *("fact_rows", "order_rows", "balance_rows", "resource_rows"),
    *(table.name for table in RETENTION_TABLES),
]


@pytest.fixture
def broker(tmp_path):
    with closing(RestorableBroker(tmp_path)) as broker:
        yield broker


def run_adopt(ns):
    return streams.adopt(confirm=lambda _: True, settings=ns.settings)


def read_rows(ns):
    contents = read_schema_contents(ns)
    return {name: contents[name] for name in UNCHANGED_TABLES}


def read_outcomes(ns, partition):
    messages = read_records(ns, ns.settings.outcomes_topic)[partition]
    return [decode_outcome(message.value()) for message in messages]


def recreate_with_records(ns, records, start_offset=0):
    topic = ns.settings.decisions_topic
    recreate_topic(ns, topic)
    ns.cluster = Cluster(ns.settings)
    for partition in ns.partitions if start_offset else ():
        ns.produce(partition, [b"padding"] * start_offset)
        delete_records(ns, topic, partition, start_offset)
    mirror_records(ns, topic, records)


def has_customer_data(ns):
    dump = dump_namespace_schema(ns)
    return CUSTOMER in dump or CUSTOMER.encode().hex() in dump


def test_a_move_to_another_cluster_keeps_the_rows_and_allows_a_repair(ns, broker, tmp_path):
    location = tmp_path / "checkpoints"
    write_history(ns, tmp_path / "archive")
    take_checkpoints(ns, location, 1)
    rows = read_rows(ns)
    records = {topic: read_records(ns, topic) for topic in ns.cluster.topic_names}
    broker.redirect_namespace(ns)
    create_missing_topics(ns.cluster, 2)
    for topic, messages in records.items():
        mirror_records(ns, topic, messages)

    assert ["erase" in row.detail for row in run_adopt(ns)] == [False, False]
    ns.process()

    assert read_rows(ns) == rows
    assert not has_customer_data(ns)
    assert [outcome.reason for outcome in read_outcomes(ns, 1)].count("order_archived") == 2
    assert collect_findings(ns) == ([], [])
    with pytest.raises(OrderlaneError, match="predates the latest `skip` or `adopt`"):
        streams.replay(from_location=location, settings=ns.settings)

    take_checkpoints(ns, location, 1)
    ns.send(build_decisions(MERCHANT_ACTIONS, "moved", LANE))
    ns.process()
    result = streams.replay(from_location=location, settings=ns.settings)
    assert (result.records, result.outcomes, result.findings, result.unchecked) == (4, 4, [], [])

    rows = read_rows(ns)
    ns.execute_sql("UPDATE order_rows SET tip = tip + 1")
    ns.execute_sql("DELETE FROM marker_rows WHERE kafka_partition = 1")
    ns.execute_sql("DELETE FROM fact_rows WHERE operation_id = 'early' OR state = 'ready'")
    assert streams.verify(settings=ns.settings).findings
    assert len(streams.replay(from_location=location, settings=ns.settings).findings) == 2
    assert streams.rebuild(from_location=location, repair=True, settings=ns.settings).passed
    assert read_rows(ns) == rows
    assert streams.replay(from_location=location, settings=ns.settings).passed
    assert collect_findings(ns) == ([], [])


def test_adopt_warns_if_a_mirror_ends_before_the_erase_record(ns, tmp_path, caplog):
    write_history(ns, tmp_path)
    rows = read_rows(ns)
    records = read_records(ns, ns.settings.decisions_topic)
    erase_index = [b"ERASE" in message.value() for message in records[0]].index(True)
    recreate_with_records(ns, {**records, 0: records[0][:erase_index]})

    assert ["repeat `orderlane erase`" in row.detail for row in run_adopt(ns)] == [True, False]
    assert "partition 0: The new topic may have copies of erased dead letters" in caplog.text
    ns.process()

    # The ARCHIVE records and the erased decisions were read again, and the conflicts were not.
    assert read_rows(ns) == rows
    assert collect_findings(ns) == ([], [])
    assert has_customer_data(ns)
    with ns.run_worker_thread():
        wait_until(lambda: all(status.owner for status in ns.get_status()))
        streams.erase("default", CUSTOMER, lane=LANE, confirm=lambda _: True, settings=ns.settings)
    assert not has_customer_data(ns)
    assert collect_findings(ns) == ([], [])


@pytest.mark.parametrize("start_offset", [0, 7])
def test_a_mirror_of_a_trimmed_topic_keeps_its_rules_version(ns, tmp_path, start_offset):
    location = tmp_path / "checkpoints"
    ns.send_and_process(build_decisions(CANCELLED, "trimmed", LANE))
    take_checkpoints(ns, location)
    with ns.run_worker_thread():
        decisions = [
            build_decision("F-SUBMIT", "archived", LANE, charges=[COMMISSION]),
            build_decision("F-CANCEL-C", "archived", LANE),
            build_decision("F-SUBMIT", "open", LANE, charges=[COMMISSION]),
        ]
        ns.send(decisions, wait=True)
        run_archive(ns, tmp_path / "archive")
        run_trim(ns, location)
        ns.wait_until_idle()
    rows, outcome_count = read_rows(ns), len(read_outcomes(ns, 0))
    recreate_with_records(ns, read_records(ns, ns.settings.decisions_topic), start_offset)

    run_adopt(ns)
    ns.process()

    results = [(row.reason, row.duplicate) for row in read_outcomes(ns, 0) if row.order_id]
    assert results[-3:] == [("order_archived", False), ("order_archived", False), (None, True)]
    assert all(row.postings is not None for row in read_outcomes(ns, 0)[outcome_count:])
    assert ns.execute_sql("SELECT * FROM dead_letter_rows") == []
    assert read_rows(ns) == rows
    assert collect_findings(ns) == ([], [])
    take_checkpoints(ns, location, 1)
    assert streams.rebuild(from_location=location, settings=ns.settings).passed
    assert streams.replay(from_location=location, settings=ns.settings).passed


def test_a_truncated_topic_resumes_after_the_records_of_archived_orders(empty_ns, broker, tmp_path):
    ns = empty_ns
    broker.attach(ns)
    root, cancellation = build_decisions(CANCELLED, "archived", LANE)
    ns.send_and_process([root, cancellation, {**root, "order_id": "conflicting"}])
    broker.create_backup(ns)
    with ns.run_worker_thread():
        wait_until(lambda: all(status.owner for status in ns.get_status()))
        run_archive(ns, tmp_path / "archive")
        ns.wait_until_idle()
    broker.restore_backup(ns, f"{ns.settings.decisions_topic}-0")
    ns.send([build_decision("F-SUBMIT", "new", LANE)])

    assert run_adopt(ns)[0].resume_offset == 4
    ns.process()

    assert ns.execute_sql("SELECT order_id FROM orders") == [("new",)]
    assert collect_findings(ns) == ([], [])
