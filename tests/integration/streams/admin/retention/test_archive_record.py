"""The processor's handling of an ARCHIVE record."""

import pytest

from orderlane import streams
from orderlane.schemas.codecs.records import encode_control
from orderlane.schemas.messages.control import ARCHIVE, Maintenance, OrderVersion
from tests.support.decisions import (
    HAPPY_PATH,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)

LANE = find_lane_for_partition(0)
VERSIONS = (
    "SELECT order_key, max(sequence) FROM fact_rows WHERE order_key > 0 GROUP BY 1 ORDER BY 1"
)


def test_an_archive_record_replaces_only_unchanged_finished_orders_with_markers(ns):
    archived = build_decisions(HAPPY_PATH, "archived", LANE)
    changed = build_decisions(HAPPY_PATH, "changed", LANE)
    active = build_decision("F-SUBMIT", "active", LANE)
    ns.send_and_process([set_courier(lane=LANE), *archived, *changed, active])
    versions = tuple(OrderVersion(*row) for row in ns.execute_sql(VERSIONS))
    record = encode_control(Maintenance(ARCHIVE, orders=versions, archive_id="first"))
    balances = ns.execute_sql("SELECT * FROM balances ORDER BY account")

    # One batch has the records before and after the ARCHIVE record.
    ns.send([build_decision("F-READY", "changed", LANE), archived[0]])
    ns.produce(0, [record, record])
    ns.send([archived[0], build_decision("F-SUBMIT", "archived", LANE), changed[0]])
    ns.process()

    results = [(row.status, row.reason, row.duplicate) for row in ns.read_outcomes()[-4:]]
    rejection = "rejected", "order_archived", False
    assert results == [("applied", None, True), rejection, rejection, ("applied", None, True)]
    order_ids = "SELECT DISTINCT order_id FROM operation_facts WHERE order_id > '' ORDER BY 1"
    assert ns.execute_sql(order_ids) == [("active",), ("changed",)]
    skipped_keys = [version.order_key for version in versions[1:]]
    assert ns.execute_sql("SELECT order_count, skipped_keys FROM archive_rows") == [
        (1, skipped_keys)
    ]
    assert ns.execute_sql("SELECT * FROM balances ORDER BY account") == balances
    archived_amounts = "SELECT party, amount FROM archived_balances WHERE party > '' ORDER BY 1"
    assert ns.execute_sql(archived_amounts) == [("c", 399), ("m", 3100)]
    assert streams.rebuild(settings=ns.settings).differences == []
    assert streams.verify(settings=ns.settings).findings == []


@pytest.mark.slow
def test_a_restore_after_a_rewind_does_not_recreate_an_archived_conflict(ns):
    submit, cancel = build_decisions(["F-SUBMIT", "F-CANCEL-C"], "o", LANE)
    ns.send_and_process([submit, cancel, cancel | {"action": "F-READY"}])
    assert ns.execute_sql("SELECT order_id FROM conflict_rows") == [("o",)]
    versions = tuple(OrderVersion(*row) for row in ns.execute_sql(VERSIONS))
    ns.produce(0, [encode_control(Maintenance(ARCHIVE, orders=versions, archive_id="first"))])
    ns.process()

    rewind = "next_offset = 0, last_sequence = 0, last_record_offset = NULL"
    ns.execute_sql(f"UPDATE partitions SET {rewind}")
    ns.process()

    assert ns.execute_sql("SELECT order_id FROM conflict_rows") == []
