"""An older release rejects a schema that a newer release has migrated."""

from contextlib import closing
from threading import Event
from unittest.mock import patch

import pytest
from sqlalchemy import text

from orderlane import streams
from orderlane.cli.console.server import serve_console
from orderlane.projector.storage.tables import SCHEMA_VERSION, VERSION_TABLE
from orderlane.schemas.errors import OrderlaneError
from orderlane.streams.admin import init
from orderlane.streams.policies.rounds import RoundRunner
from orderlane.streams.policies.timers import Timers
from tests.support.decisions import build_decision
from tests.support.processors import Processor

EXPECTED_ERROR = (
    f"the schema is at version 9999 and this release supports {SCHEMA_VERSION}; upgrade"
)


def migrate_to_newer_schema(ns):
    def apply_migration(connection, _):
        connection.execute(text(f"UPDATE {VERSION_TABLE} SET version_num = '9999'"))

    with (
        patch.object(init, "migrate", apply_migration),
        patch.object(init, "SCHEMA_VERSION", "9999"),
    ):
        ns.init()


def test_nothing_starts_on_a_newer_schema(ns):
    migrate_to_newer_schema(ns)
    settings, stop_event = ns.settings, Event()
    stop_event.set()

    for start in (
        *(ns.init, ns.process, ns.get_status),
        lambda: streams.verify(settings=settings),
        lambda: streams.Policies(timers=True, settings=settings).run(stop_event),
        serve_console(settings, "127.0.0.1", 0, None).__enter__,
    ):
        with pytest.raises(OrderlaneError, match=EXPECTED_ERROR):
            start()
    assert ns.execute_sql(f"TABLE {VERSION_TABLE}") == [("9999",)]


def test_a_running_policy_fails_after_the_migration(ns):
    with closing(RoundRunner(ns.settings, Timers(), None)) as rounds:
        migrate_to_newer_schema(ns)
        with pytest.raises(OrderlaneError, match=EXPECTED_ERROR):
            rounds.run(ns.partitions)


@pytest.mark.slow
def test_a_running_worker_exits_and_applies_nothing_after_the_migration(ns):
    processor = Processor(ns, "--partitions", "0-1", lease_seconds=600)
    ns.send([build_decision("F-SUBMIT", "before")], wait=True)
    ns.wait_until_idle()

    migrate_to_newer_schema(ns)
    ns.send([build_decision("F-SUBMIT", "after")])

    assert processor.wait_for_exit() == 1
    assert EXPECTED_ERROR in processor.log
    assert ns.execute_sql("SELECT order_id FROM orders") == [("before",)]
