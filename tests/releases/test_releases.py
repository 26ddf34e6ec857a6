"""The data that a release stored yields the same rows after a migration and after a restore."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest

from orderlane import streams
from tests.support import food
from tests.support.releases import (
    RELEASES,
    assert_ledger_views_match,
    assert_views_match,
    load_database,
    load_topics,
    read_fixture,
)

pytestmark = pytest.mark.parametrize("release", RELEASES)


def assert_processed_views_match(ns, release):
    rows_before, rows_after = (
        read_fixture(release, name, ns.name) for name in ("views", "views_after_processing")
    )
    stored_ids = {row["operation_id"] for row in rows_before["operation_facts"]}
    decided_ids = {row["operation_id"] for row in rows_after["operation_facts"]} - stored_ids
    assert_views_match(ns, rows_after, decided_ids=decided_ids)


def test_the_fixture_covers_every_transition_and_status(release):
    views = read_fixture(release, "views", "ns")
    transitions = {(row["edge"], row["from_state"]) for row in views["order_events"]}
    assert transitions == set(food.TRANSITIONS)
    assert {row["status"] for row in views["pending_operations"]} == {"waiting", "parked"}
    assert {"applied", "stale"} == {
        row["status"] for row in views["operation_facts"] if row["error_class"]
    }
    assert {row["lifecycle"] for row in views["orders"]} == {"food", "pickup"}
    assert len(views) == 12 and all(views.values())


def test_a_migrated_database_has_the_recorded_rows(empty_ns, release):
    ns = empty_ns
    load_topics(ns, release)
    load_database(ns, release)

    streams.init(settings=ns.settings)

    assert_views_match(ns, read_fixture(release, "views", ns.name))
    assert_ledger_views_match(ns)
    assert streams.verify(settings=ns.settings).findings == []
    assert streams.rebuild(settings=ns.settings).differences == []
    ns.process()
    assert_processed_views_match(ns, release)
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


def test_a_restore_from_the_topics_derives_the_recorded_rows(empty_ns, release):
    ns = empty_ns
    load_topics(ns, release)

    streams.init(settings=ns.settings)
    ns.process()

    assert_processed_views_match(ns, release)
    assert_ledger_views_match(ns)
    ns.assert_consistent()


@pytest.mark.parametrize("dialect", ["sqlite", "postgresql"])
def test_a_client_outbox_keeps_and_sends_its_rows(ns, tmp_path, release, dialect):
    fixture = read_fixture(release, f"{dialect}_outbox", ns.name)
    if dialect == "sqlite":
        settings = replace(ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite")
        with closing(sqlite3.connect(tmp_path / "outbox.sqlite")) as connection:
            connection.executescript(fixture["script"])
    else:
        settings = replace(ns.settings, outbox=ns.settings.database)
        ns.execute_sql(fixture["script"])

    with streams.Outbox(settings, create=False) as outbox:
        rows = [*outbox.rejected(), *outbox.rows()]
        outbox.adopt()
    with streams.Client(settings) as client:
        assert client.flush() == 0
    ns.process()

    assert [[row.sequence, row.phase, row.error, row.decision] for row in rows] == fixture["rows"]
    assert ns.execute_sql("SELECT order_id, state FROM orders") == [("unsent", "accepted")]
