"""A wrong or jumping wall clock does not affect the outbox's correctness."""

import sqlite3
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest

from orderlane.streams.producer.outbox import sqlite, statements, storage
from orderlane.streams.producer.outbox.storage import Storage
from orderlane.streams.producer.outbox.tables import NewRow
from orderlane.streams.producer.sender import Position
from tests.support.deployment import wait_until
from tests.support.outbox.helpers import build_unique_orders, store_without_sending
from tests.support.outbox.sql import execute_sql, on_both_databases, on_postgresql

pytestmark = pytest.mark.single_server

POSITION = Position(0, 0, 0)


@pytest.fixture
def clock(monkeypatch):
    """Offsets the current time in SQLite queries by `offset_days`."""
    clock, open_file = SimpleNamespace(offset_days=0), sqlite.open_database

    def get_julian_day(_):
        return time.time() / 86400 + 2440587.5 + clock.offset_days

    def open_with_clock(path) -> sqlite3.Connection:
        connection = open_file(path)
        connection.create_function("julianday", 1, get_julian_day)
        return connection

    monkeypatch.setattr(sqlite, "open_database", open_with_clock)
    return clock


@pytest.fixture
def storages(settings, clock):
    first, second = Storage(settings), Storage(settings)
    with closing(first.database), closing(second.database):
        yield first, second


def mark_row(submitter, leader):
    submitter.insert_rows([NewRow(1, "lane", 1, b"x")])
    assert leader.acquire_lease()
    rows = leader.read_batch([])
    assert leader.mark_rows([(row, POSITION) for row in rows])
    return rows


@pytest.mark.parametrize("offset_days", [-2, 2])
def test_a_clock_jump_does_not_expire_an_active_lease(storages, clock, offset_days):
    leader, follower = storages
    assert leader.acquire_lease()
    assert not follower.acquire_lease()

    clock.offset_days = offset_days

    assert not follower.acquire_lease()


def test_a_new_client_acquires_a_stale_lease_at_its_first_attempt(settings, storages):
    leader, follower = storages
    assert leader.acquire_lease()
    execute_sql(settings, "UPDATE {leader} SET expires = expires - 60")

    assert follower.poll_status([]) == (False, True)
    assert follower.acquire_lease()


def test_a_takeover_caused_by_a_clock_jump_fences_the_previous_leader(storages, clock):
    leader, follower = storages
    leader.insert_rows([NewRow(1, "lane", 1, b"x")])
    assert leader.acquire_lease()
    marks = [(row, POSITION) for row in leader.read_batch([])]

    clock.offset_days = 2

    assert follower.acquire_lease()
    assert not leader.mark_rows(marks)
    assert follower.mark_rows(marks)


def test_a_renewal_protects_a_lease_that_appeared_stale(storages, clock):
    leader, follower = storages
    assert leader.acquire_lease()
    clock.offset_days = 2
    assert follower.poll_status([]) == (False, True)

    leader.renew_lease()
    clock.offset_days = 4

    assert not follower.acquire_lease()


@on_both_databases
def test_an_unrenewed_lease_expires_regardless_of_its_stored_expiry(
    settings, storages, monkeypatch
):
    leader, follower = storages
    assert leader.acquire_lease()
    execute_sql(settings, "UPDATE {leader} SET expires = expires + 86400")
    assert not follower.acquire_lease()

    monkeypatch.setattr(statements, "LEASE_SECONDS", 0.1)

    wait_until(follower.acquire_lease)
    assert not leader.mark_rows([])


def test_a_clock_jump_does_not_expire_a_notification(storages, clock):
    submitter, leader = storages
    rows = mark_row(submitter, leader)

    clock.offset_days = 2
    leader.remove_marked(rows)

    assert submitter.take_notifications() == [(1, POSITION)]


def test_a_notification_with_a_wall_clock_expiry_from_release_0_1_is_kept(settings, storages):
    submitter, leader = storages
    rows = mark_row(submitter, leader)
    execute_sql(settings, "UPDATE {notices} SET expires = 1000000")

    leader.remove_marked(rows)

    assert submitter.take_notifications() == [(1, POSITION)]


@on_both_databases
def test_an_unread_notification_expires_after_a_day(settings, storages):
    submitter, leader = storages
    rows = mark_row(submitter, leader)
    execute_sql(settings, "UPDATE {notices} SET expires = expires - 86400.001")

    leader.remove_marked(rows)

    assert submitter.take_notifications() == []


@on_postgresql
def test_stored_at_is_the_servers_time(settings, outbox, lane, monkeypatch):
    monkeypatch.setattr(storage, "get_current_micros", lambda: 1)

    store_without_sending(settings, build_unique_orders(1, lane))

    [row] = outbox.rows()
    assert abs(row.stored_at - datetime.now(UTC)) < timedelta(hours=1)
