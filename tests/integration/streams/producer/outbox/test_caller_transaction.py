"""With `connection=`, a decision is sent if and only if the caller's transaction commits."""

import gc
from threading import Timer

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from orderlane.schemas.errors import InputError, NotKnownYet, RejectedError, StorageError
from orderlane.streams import Outbox, Settings
from orderlane.streams.producer.outbox.leader import BEFORE_STOP
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.session import BEFORE_ROLLBACK_CHECK
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import build_unique_orders, extract_operation_ids, read_logged_ids
from tests.support.outbox.sql import on_both_databases, on_postgresql


@pytest.fixture
def engine(settings):
    engine = create_engine(settings.outbox.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


@on_both_databases
@pytest.mark.parametrize(
    "open_connection", [lambda engine: engine.connect(), Session], ids=["core", "orm"]
)
def test_only_committed_decisions_are_sent(
    shared_ns, create_client, outbox, engine, lane, open_connection
):
    client = create_client()
    open_orders, committed_decisions = build_unique_orders(2, lane), build_unique_orders(2, lane)

    with open_connection(engine) as connection:
        rolled_back = client.submit_all(open_orders, connection=connection)
        connection.rollback()
        committed_receipts = client.submit_all(committed_decisions, connection=connection)
        with pytest.raises(NotKnownYet):
            committed_receipts[0].sent(0.05)
        assert outbox.count() == 0
        connection.commit()

    for receipt in rolled_back:
        with pytest.raises(RejectedError, match="rolled back"):
            receipt.sent()
    for receipt in committed_receipts:
        receipt.sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(committed_decisions)


@on_both_databases
def test_a_savepoint_rollback_discards_only_its_own_decision(
    shared_ns, create_client, engine, lane
):
    client, (first_order, open_order, last_order) = create_client(), build_unique_orders(3, lane)

    with engine.begin() as connection:
        client.submit(first_order, connection=connection)
        with connection.begin_nested() as savepoint:
            rolled_back = client.submit(open_order, connection=connection)
            savepoint.rollback()
        last = client.submit(last_order, connection=connection)

    last.sent()
    with pytest.raises(RejectedError, match="rolled back"):
        rolled_back.sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([first_order, last_order])


@on_postgresql
def test_a_late_commit_blocks_no_other_row_and_is_still_sent(
    shared_ns, create_client, engine, lane
):
    client, (late_decision, early_decision) = create_client(), build_unique_orders(2, lane)

    with engine.begin() as connection:
        receipt = client.submit(late_decision, connection=connection)
        client.submit(early_decision).sent()

    receipt.sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids(
        [early_decision, late_decision]
    )


@on_postgresql
def test_serializable_transactions_do_not_conflict(shared_ns, create_client, engine, lane):
    client, decisions = create_client(), build_unique_orders(2, lane)
    serializable_engine = engine.execution_options(isolation_level="SERIALIZABLE")

    with serializable_engine.begin() as first, serializable_engine.begin() as other:
        client.submit(decisions[0], connection=first)
        client.submit(decisions[1], connection=other)

    assert client.flush() == 0
    assert sorted(read_logged_ids(shared_ns, lane)) == sorted(extract_operation_ids(decisions))


def test_a_garbage_collected_session_releases_its_lock(shared_ns, create_client, engine, lane):
    client, (abandoned_decision, later_decision) = create_client(), build_unique_orders(2, lane)

    receipt = client.submit(abandoned_decision, connection=Session(engine))

    wait_until(lambda: gc.collect() >= 0 and not engine.pool.checkedout())
    client.submit(later_decision).sent()
    with pytest.raises(RejectedError, match="rolled back"):
        receipt.sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([later_decision])


def test_a_sqlite_transaction_that_is_begun_explicitly_waits_for_the_lock(
    create_client, engine, lane
):
    client = create_client()

    with engine.connect() as other, engine.connect() as connection:
        other.exec_driver_sql("BEGIN IMMEDIATE")
        connection.exec_driver_sql("BEGIN")
        (release := Timer(0.2, other.rollback)).start()
        try:
            receipt = client.submit(build_unique_orders(1, lane)[0], connection=connection)
        finally:
            release.join()
        connection.commit()

    receipt.sent()


@on_postgresql
def test_a_sent_row_is_never_reported_as_rolled_back(
    sessions, create_client, storage, engine, lane, monkeypatch
):
    """The leader stalls after marking the row, and the next leader removes the row."""
    client, mark = create_client(), Storage.mark_rows
    [session], removed_rows = sessions, []

    def mark_and_fail(leader_storage, results):
        mark(leader_storage, results)
        storage.remove_marked([row for row, _ in results])
        removed_rows.extend(results)
        raise StorageError("no response")

    def delay_stop():
        wait_until(
            lambda: session.receipts.delivery_lock.locked() or not session.monitor.pending_writes
        )

    monkeypatch.setattr(Storage, "mark_rows", mark_and_fail)
    with (
        BEFORE_ROLLBACK_CHECK.inject(lambda: wait_until(lambda: removed_rows)),
        BEFORE_STOP.inject(delay_stop),
    ):
        with engine.begin() as connection:
            receipt = client.submit(build_unique_orders(1, lane)[0], connection=connection)

        with pytest.raises(StorageError):
            receipt.sent()


@on_both_databases
@pytest.mark.parametrize("has_outbox", [False, True])
def test_a_connection_to_another_database_is_rejected(
    settings, create_client, tmp_path, lane, has_outbox
):
    url = f"sqlite:///{tmp_path}/another.sqlite"
    if has_outbox:
        Outbox(Settings(namespace=settings.namespace, outbox=url)).close()

    with (
        create_engine(url).begin() as connection,
        pytest.raises(InputError, match="does not point to the"),
    ):
        create_client().submit_all(build_unique_orders(1, lane), connection=connection)


def test_a_postgresql_connection_is_rejected_by_a_sqlite_outbox(shared_ns, create_client, lane):
    engine = create_engine(
        shared_ns.settings.database.replace("postgresql:", "postgresql+psycopg:")
    )

    with engine.connect() as connection:
        connection.execute(text("SELECT 1"))
        with pytest.raises(InputError, match="does not point to the"):
            create_client().submit_all(build_unique_orders(1, lane), connection=connection)
    engine.dispose()


def test_an_engine_is_rejected_as_the_connection_argument(create_client, engine, lane):
    with pytest.raises(InputError, match="Connection or Session"):
        create_client().submit_all(build_unique_orders(1, lane), connection=engine)


@on_postgresql
def test_a_transaction_that_stores_a_decision_commits_synchronously(create_client, engine, lane):
    with engine.connect() as connection:
        connection.execute(text("SET synchronous_commit = off"))
        create_client().submit_all(build_unique_orders(1, lane), connection=connection)
        in_transaction = connection.scalar(text("SHOW synchronous_commit"))
        connection.commit()

        assert (in_transaction, connection.scalar(text("SHOW synchronous_commit"))) == ("on", "off")
