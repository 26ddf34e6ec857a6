"""Reproduces each runbook symptom and checks that its commands behave as documented."""

import json
from contextlib import closing, contextmanager, nullcontext

import pytest
from sqlalchemy import NullPool, create_engine

from orderlane.streams import Client
from orderlane.streams.kafka.topics import create_missing_topics
from tests.support.decisions import build_decision
from tests.support.fault_injection import (
    delete_records,
    delete_topic,
    drop_namespace_schema,
    read_projected_rows,
)
from tests.support.kafka_backup import RestorableBroker
from tests.support.manual import (
    ROOT,
    extract_code_blocks,
    read_doc_page,
    run_console,
    split_doc_sections,
)
from tests.support.retained_history import mirror_records, read_records
from tests.support.trimming import run_trim, take_checkpoints

TARGET_PARTITION = 3
PREPARE = build_decision("F-PREPARE", "o-1", operation_id="k5")
SECTIONS = {
    title: text
    for title, text in split_doc_sections(read_doc_page("docs/how-to/runbook.md")).items()
    if extract_code_blocks(text, "console")
}


def create_backlog(ns):
    ns.send([PREPARE])


@contextmanager
def create_unsent_row(ns):
    engine = create_engine(ns.settings.database.replace("://", "+psycopg://"), poolclass=NullPool)
    # The client is closed before the caller's transaction commits.
    with engine.begin() as connection, Client(ns.settings, outbox=ns.settings.database) as client:
        client.submit(PREPARE, connection=connection)
    yield
    ns.process()
    assert ns.execute_sql("SELECT state FROM orders") == [("preparing",)]


def corrupt_order_row(ns):
    ns.execute_sql("UPDATE order_rows SET open_hold = 1")


def park_operation(ns):
    corrupt_order_row(ns)
    ns.send_and_process([PREPARE])
    return ns.run_worker_thread()


def produce_to_wrong_partition(ns):
    ns.produce(0, [json.dumps(PREPARE)], "mitte", {"content-type": "application/json"})
    ns.process()


def delete_unprocessed_records(ns):
    create_backlog(ns)
    delete_records(ns, ns.settings.decisions_topic, TARGET_PARTITION, 7)


def delete_decisions_topic(ns):
    delete_topic(ns, ns.settings.decisions_topic)


SYMPTOMS = {
    "Proving what happened": lambda ns: None,
    "Lag grows": create_backlog,
    "A decision never arrives": create_unsent_row,
    "An operation is parked": park_operation,
    "Verify reports an inconsistent row": corrupt_order_row,
    "Orders were left open": lambda ns: ns.run_worker_thread(),
    "There are dead letters": produce_to_wrong_partition,
    "The database is lost, or is an old backup": drop_namespace_schema,
    "A partition is halted: records were deleted": delete_unprocessed_records,
    "A partition is halted: another topic or cluster": delete_decisions_topic,
}


LOSS_AFTER_TRIM = "The database is lost after a trim"
TOTAL_LOSS = "The database and Kafka are both lost"
CLUSTER_MOVE = "Moving to another Kafka cluster"
CHECKPOINT_TITLES = {LOSS_AFTER_TRIM, TOTAL_LOSS, CLUSTER_MOVE}


@pytest.mark.parametrize("title", sorted({*SECTIONS, *SYMPTOMS} - CHECKPOINT_TITLES))
@pytest.mark.slow
def test_runbook_commands_produce_the_documented_output(empty_ns, title):
    empty_ns.init(12)
    empty_ns.send(ROOT / "examples" / "order.jsonl")
    empty_ns.process()

    with SYMPTOMS[title](empty_ns) or nullcontext():
        [console] = extract_code_blocks(SECTIONS[title], "console")
        outbox = {"ORDERLANE_OUTBOX": empty_ns.settings.database}
        run_console(console, empty_ns, empty_ns.environment | outbox)

    assert [
        partition.halt or partition.lag or partition.parked for partition in empty_ns.get_status()
    ] == [0] * 12


@pytest.fixture
def checkpoint_directory(empty_ns, tmp_path):
    """Trims the example order's records, and applies `PREPARE` after the last checkpoint."""
    directory = tmp_path / "checkpoints"
    empty_ns.init(12)
    empty_ns.send(ROOT / "examples" / "order.jsonl")
    empty_ns.process()
    take_checkpoints(empty_ns, directory)
    with empty_ns.run_worker_thread():
        assert run_trim(empty_ns, directory).offset_count > 0
    empty_ns.send([PREPARE])
    empty_ns.process()
    return directory


def run_section(ns, title, checkpoint_directory):
    [console] = extract_code_blocks(SECTIONS[title], "console")
    run_console(console.replace("/srv/checkpoints", str(checkpoint_directory)), ns, ns.environment)


def read_order_states(ns):
    return [state for (state,) in ns.execute_sql("SELECT state FROM orders")]


@pytest.mark.slow
def test_a_lost_database_is_restored_from_a_checkpoint(empty_ns, checkpoint_directory):
    expected_rows = read_projected_rows(empty_ns)
    drop_namespace_schema(empty_ns)

    run_section(empty_ns, LOSS_AFTER_TRIM, checkpoint_directory)

    assert read_projected_rows(empty_ns) == expected_rows
    assert read_order_states(empty_ns) == ["preparing"]


@pytest.mark.slow
def test_a_checkpoint_survives_the_loss_of_database_and_topics(empty_ns, checkpoint_directory):
    drop_namespace_schema(empty_ns)
    for topic in empty_ns.cluster.topic_names:
        delete_topic(empty_ns, topic)

    run_section(empty_ns, TOTAL_LOSS, checkpoint_directory)

    assert read_order_states(empty_ns) == ["accepted"]
    empty_ns.send([PREPARE])
    empty_ns.process()
    assert read_order_states(empty_ns) == ["preparing"]


@pytest.mark.parametrize("is_mirrored", [False, True])
@pytest.mark.slow
def test_a_namespace_moves_to_another_cluster(
    empty_ns, checkpoint_directory, tmp_path, is_mirrored
):
    ns = empty_ns
    expected_facts = read_projected_rows(ns)["fact_rows"]
    records_by_topic = {topic: read_records(ns, topic) for topic in ns.cluster.topic_names}

    with closing(RestorableBroker(tmp_path)) as broker:
        broker.redirect_namespace(ns)
        if is_mirrored:
            create_missing_topics(ns.cluster, len(ns.partitions))
            for topic, records in records_by_topic.items():
                mirror_records(ns, topic, records)

        run_section(ns, CLUSTER_MOVE, checkpoint_directory)

        assert read_projected_rows(ns)["fact_rows"] == expected_facts
        ns.send([PREPARE, build_decision("F-READY", "o-1")])
        ns.process()
        assert read_order_states(ns) == ["ready"]
        assert len(read_projected_rows(ns)["fact_rows"]) == len(expected_facts) + 1
