"""Checks the SQLite behaviour that the outbox depends on."""

import os
import sqlite3
from contextlib import closing

import pytest

from orderlane.schemas.errors import InputError, StorageError
from orderlane.streams import Client
from orderlane.streams.producer.outbox import sqlite
from orderlane.streams.producer.outbox.tables import NewRow
from tests.support.outbox.helpers import build_unique_orders, extract_operation_ids, read_logged_ids

pytestmark = pytest.mark.single_server

ONE_MEGABYTE_ROWS = [NewRow(1, "lane", 2**20, bytes(2**20))]


@pytest.fixture
def database_path(tmp_path):
    return tmp_path / "outbox.sqlite"


def test_the_database_and_wal_files_have_mode_0600_for_any_umask(create_client, tmp_path, lane):
    original_umask = os.umask(0)
    try:
        create_client().submit_all(build_unique_orders(1, lane))
    finally:
        os.umask(original_umask)

    modes = {path.suffix: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes == dict.fromkeys([".sqlite", ".sqlite-wal", ".sqlite-shm"], 0o600)


def test_a_lock_timeout_raises_a_storage_error_with_a_hint(
    shared_ns, create_client, database_path, lane, monkeypatch
):
    monkeypatch.setattr(sqlite, "LOCK_TIMEOUT_SECONDS", 0.2)
    client, (blocked_decision, later_decision) = create_client(), build_unique_orders(2, lane)

    with closing(sqlite3.connect(database_path)) as lock_holder:
        lock_holder.execute("BEGIN IMMEDIATE")
        with pytest.raises(StorageError, match=r"locked for 0\.2 s; check for a suspended process"):
            client.submit(blocked_decision)

    client.submit(later_decision).sent()
    assert read_logged_ids(shared_ns, lane) == extract_operation_ids([later_decision])


def test_the_wal_size_is_bounded(storage, database_path):
    for _ in range(12):
        storage.insert_rows(ONE_MEGABYTE_ROWS)

    assert database_path.with_suffix(".sqlite-wal").stat().st_size < 2 * sqlite.MAX_WAL_BYTES


def test_no_checkpoint_runs_concurrently_with_a_writer(storage, database_path):
    initial_size = database_path.stat().st_size
    with closing(sqlite3.connect(database_path)) as other:
        # This read transaction prevents checkpoints from copying later writes.
        other.execute("BEGIN").execute("SELECT * FROM sqlite_master").fetchall()
        storage.insert_rows(ONE_MEGABYTE_ROWS * 4)
        other.rollback()
        other.execute("BEGIN IMMEDIATE")
        sqlite.checkpoint_if_due(str(database_path))
        assert database_path.stat().st_size < initial_size + 2**20

    sqlite.checkpoint_if_due(str(database_path))
    assert database_path.stat().st_size > initial_size + 2**22


def test_commits_are_synchronous_and_automatic_checkpoints_are_disabled(storage):
    expected = {"journal_mode": "wal", "synchronous": 2, "fullfsync": 1, "wal_autocheckpoint": 0}
    with storage.database.transaction(is_write=False) as connection:
        assert {
            pragma: connection.exec_driver_sql(f"PRAGMA {pragma}").scalar() for pragma in expected
        } == expected


def test_a_sqlite_version_without_returning_is_rejected_at_startup(settings, monkeypatch):
    monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 34, 1))

    with pytest.raises(InputError, match=r"expected 3\.35"):
        Client(settings)
