"""Tests what `init` changes in a release 0.1 namespace, and the rules that apply afterwards."""

from datetime import UTC, datetime, timedelta

import pytest

from orderlane import streams
from orderlane.schemas.codecs.framing import build_avro_header, load_schema_versions
from orderlane.schemas.codecs.records import decode_record
from orderlane.schemas.errors import InputError, OrderlaneError
from orderlane.schemas.lifecycle.parser import read_shipped_lifecycle
from orderlane.schemas.lifecycle.release_syntax import uses_new_syntax
from orderlane.streams.kafka.reader import scan_partition
from tests.support.decisions import build_decision, find_lane_for_partition
from tests.support.fault_injection import (
    drop_namespace_schema,
    read_decision_end_offsets,
    read_projected_rows,
)
from tests.support.releases import load_database, load_topics, read_fixture

LANE = find_lane_for_partition(0)


@pytest.fixture
def upgraded_ns(empty_ns):
    load_topics(empty_ns, "v0.1")
    load_database(empty_ns, "v0.1")
    assert streams.init(settings=empty_ns.settings).migrated
    return empty_ns


def test_the_migration_keeps_users_objects_and_fires_no_trigger(empty_ns):
    ns = empty_ns
    load_topics(ns, "v0.1")
    load_database(ns, "v0.1")
    ns.execute_sql("""
        CREATE VIEW mine AS TABLE ledger_entries;
        GRANT SELECT ON ledger_entries TO PUBLIC;
        ALTER VIEW ledger_entries SET (security_invoker = true, security_barrier = true);
        CREATE FUNCTION fail() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN RAISE division_by_zero; END';
        CREATE CONSTRAINT TRIGGER mine AFTER UPDATE ON order_rows INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION fail()
    """)
    queries = (
        "SELECT * FROM mine ORDER BY tenant, lane, operation_id, ordinal",
        "SELECT relacl::text, reloptions FROM pg_class WHERE oid = 'ledger_entries'::regclass",
    )
    rows_before = [ns.execute_sql(query) for query in queries]

    assert streams.init(settings=ns.settings).migrated

    assert all(rows_before) and [ns.execute_sql(query) for query in queries] == rows_before


def test_an_upgrade_with_a_rejected_lifecycle_changes_nothing(empty_ns, tmp_path):
    ns = empty_ns
    load_topics(ns, "v0.1")
    load_database(ns, "v0.1")
    end_offsets = read_decision_end_offsets(ns)
    (path := tmp_path / "food.toml").write_text(
        read_shipped_lifecycle("food").replace("accepted", "ok")
    )

    with pytest.raises(InputError, match="no change was made"):
        streams.init(lifecycle=path, settings=ns.settings)

    assert read_decision_end_offsets(ns) == end_offsets
    with pytest.raises(OrderlaneError, match="version 0004; migrate it with `orderlane init`"):
        ns.get_status()


def test_init_updates_only_the_lifecycles_that_the_user_never_changed_and_only_once(upgraded_ns):
    ns = upgraded_ns
    end_offsets = read_decision_end_offsets(ns)

    streams.init(settings=ns.settings)

    active_lifecycles = streams.lifecycles(settings=ns.settings)
    assert active_lifecycles["food"] == read_shipped_lifecycle("food")
    assert "seconds = 600" in active_lifecycles["pickup"]
    assert read_decision_end_offsets(ns) == end_offsets
    topic = ns.settings.lifecycles_topic
    copies = [
        message.value()
        for chunk in scan_partition(ns.settings, topic, 0, 0, ns.cluster.get_end_offset(topic, 0))
        for message in chunk
    ]
    assert copies[-1].startswith(build_avro_header(load_schema_versions("configuration")[0]))
    legacy_files = decode_record(copies[-1]).lifecycles
    assert active_lifecycles["pickup"] in legacy_files
    assert not any(map(uses_new_syntax, legacy_files))


def test_new_events_of_old_orders_follow_the_new_rules(upgraded_ns):
    ns = upgraded_ns
    facts = read_fixture("v0.1", "views", ns.name)["operation_facts"]
    [old_id] = [fact["operation_id"] for fact in facts if fact["order_id"] == "zero-deadline"]
    retry = build_decision(
        "F-SUBMIT", "zero-deadline", LANE, operation_id=old_id, deadline="1970-01-01T00:00:00Z"
    )

    with ns.run_worker_thread():
        ready_outcome, retry_outcome = ns.send(
            [build_decision("F-READY", "future", LANE), retry], wait=True
        ).outcomes

    time_limit = datetime.now(UTC) + timedelta(minutes=10)
    assert (ready_outcome.status, ready_outcome.at < time_limit) == ("applied", True)
    assert (retry_outcome.status, retry_outcome.duplicate) == ("applied", True)
    assert streams.watermark("default", settings=ns.settings) < time_limit
    ns.process()
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).passed


@pytest.mark.slow
def test_an_old_order_can_be_adjusted_and_paid_out_after_the_raise(upgraded_ns):
    ns = upgraded_ns
    tip = {"code": "late_tip", "payer": "customer", "payee": "merchant", "amount": 70}
    adjustment = build_decision("ADJUST", "refunded", LANE, charges=[tip])
    with pytest.raises(InputError, match="orderlane init --outcome-version 2"):
        ns.send([adjustment])
    ns.process()
    query = "SELECT balance FROM balances WHERE (tenant, lane, party) = ('default', %s, 'm')"
    [(old_balance,)] = ns.execute_sql(query, LANE)
    amount = int(old_balance) + 70
    payout = build_decision("PAYOUT", None, LANE, merchant_id="m", currency="EUR", amount=amount)

    assert streams.init(outcome_version=2, settings=ns.settings).outcome_version == 2

    outcomes = ns.send_and_process([adjustment, payout])
    assert [outcome.status for outcome in outcomes] == ["applied"] * 2
    assert ns.execute_sql(query, LANE) == [(0,)]
    ns.assert_consistent()
    expected_rows = read_projected_rows(ns)
    drop_namespace_schema(ns)
    assert streams.init(settings=ns.settings).outcome_version == 2
    ns.process()
    assert read_projected_rows(ns) == expected_rows
