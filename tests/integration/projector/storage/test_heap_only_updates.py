"""No update of an order or a balance writes an index entry."""

from collections import Counter

import pytest
from sqlalchemy import text

from orderlane import streams
from orderlane.projector.writer import batch_writer
from orderlane.streams.processor import worker
from tests.support.decisions import (
    HAPPY_PATH,
    build_charge,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.delivery_orders import SETTLED, build_delivery_decisions

pytestmark = pytest.mark.single_server

_UPDATE_COUNTS = text("""
    SELECT relname, n_tup_upd, n_tup_hot_upd FROM pg_stat_xact_user_tables
    WHERE schemaname = current_schema AND relname IN ('order_rows', 'balance_rows')
""")


def read_update_counts(connection):
    """Returns the session's unflushed counts by (table, kind of update)."""
    counts = Counter()
    for table, total_count, heap_only_count in connection.execute(_UPDATE_COUNTS):
        counts[table, "total"], counts[table, "heap-only"] = total_count, heap_only_count
    return counts


def test_every_update_in_an_orders_lifecycle_is_heap_only(ns, monkeypatch):
    updates = [
        build_decision("F-SCH-ACT"),
        build_decision("AMEND", tip=500),
        *build_decisions([*HAPPY_PATH[1:6], "F-REASSIGN-P", *HAPPY_PATH[4:], "REFUND"]),
        build_decision("ADJUST", charges=[build_charge("customer", "courier", 70)]),
    ]
    terms = {"payment_ref": "p", "deadline": "2100-01-01T00:00:00Z"}
    streams.init(lifecycle="delivery", settings=ns.settings)
    delivery_root, *delivery_updates = build_delivery_decisions(SETTLED, "d")
    updates += delivery_updates
    counts, write_batches = Counter(), batch_writer.write_batches

    def write_and_count(connection, *arguments):
        counts.subtract(read_update_counts(connection))
        outcomes = write_batches(connection, *arguments)
        counts.update(read_update_counts(connection))
        return outcomes

    monkeypatch.setattr(worker, "MAX_BATCH", 1)
    monkeypatch.setattr(batch_writer, "write_batches", write_and_count)

    outcomes = ns.send_and_process(
        [set_courier(), build_decision("F-SCH-CREATE", **terms), delivery_root, *updates]
    )

    assert {outcome.status for outcome in outcomes} == {"applied"}
    assert counts["order_rows", "heap-only"] == counts["order_rows", "total"] == len(updates)
    assert counts["balance_rows", "heap-only"] == counts["balance_rows", "total"] > 0
