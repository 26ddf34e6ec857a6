"""Two simultaneous faults must not silently duplicate or drop an operation."""

import pytest

from orderlane import streams
from orderlane.schemas.errors import OrderlaneError
from tests.support import fault_injection
from tests.support.decisions import (
    HAPPY_PATH,
    TERMS,
    build_decision,
    build_decisions,
    find_lane_for_partition,
    set_courier,
)


@pytest.fixture
def ns(empty_ns):
    empty_ns.init(1)
    return empty_ns


def restore_dump(ns, dump):
    fault_injection.drop_namespace_schema(ns)
    fault_injection.load_sql_dump(ns, dump)


def test_a_deleted_record_with_a_published_outcome_cannot_be_skipped(ns):
    ns.send_and_process([set_courier(), *build_decisions(HAPPY_PATH)])
    dump = fault_injection.dump_namespace_schema(ns)
    ns.send_and_process([build_decision("REFUND", operation_id="refund")])
    fault_injection.delete_records(
        ns, ns.settings.decisions_topic, 0, fault_injection.read_decision_end_offsets(ns)[0]
    )
    restore_dump(ns, dump)

    with pytest.raises(OrderlaneError, match=r"'refund'.*apply it twice"):
        streams.skip(0, confirm=lambda plan: True, settings=ns.settings)

    assert ns.execute_sql("SELECT * FROM interventions") == []


def test_an_outcome_whose_pending_row_is_lost_halts_a_restore(ns):
    ns.send_and_process([build_decision("F-MERCHANT-ACCEPT", wait_seconds=3600)])
    dump = fault_injection.dump_namespace_schema(ns)
    ns.send_and_process([build_decision("F-SUBMIT")])
    restore_dump(ns, dump)
    ns.execute_sql("DELETE FROM pending_rows")

    with pytest.raises(OrderlaneError, match="the record is missing"):
        ns.process()
    streams.rebuild(repair=True, settings=ns.settings)
    ns.process()

    assert ns.execute_sql("SELECT state FROM orders") == [("accepted",)]


def test_an_operation_reprocessed_after_its_fact_was_lost_restores_its_last_outcome(ns):
    refund = build_decision("REFUND", operation_id="refund")
    ns.send_and_process([refund, set_courier(), *build_decisions(HAPPY_PATH)])
    ns.execute_sql("DELETE FROM fact_rows WHERE operation_id = 'refund'")
    ns.send_and_process([refund])

    fault_injection.drop_namespace_schema(ns)
    ns.init(1)
    ns.process()

    assert ns.execute_sql("SELECT refunded FROM orders") == [(100,)]


def test_an_operation_waiting_since_before_adopt_is_restored_from_a_later_backup(ns):
    ns.send_and_process(
        [
            set_courier(),
            *build_decisions(HAPPY_PATH, "x"),
            build_decision("F-MERCHANT-ACCEPT", wait_seconds=3600),
        ]
    )
    fault_injection.recreate_topic(ns, ns.settings.decisions_topic)
    streams.adopt(confirm=lambda plan: True, settings=ns.settings)
    ns.process()
    dump = fault_injection.dump_namespace_schema(ns)
    ns.send_and_process([build_decision("F-SUBMIT")])
    restore_dump(ns, dump)

    assert ns.send_and_process([]) == []
    assert ns.execute_sql("SELECT state FROM orders WHERE order_id = 'o'") == [("accepted",)]


def test_an_old_resume_is_not_reapplied_after_an_offset_reset(ns):
    ns.send_and_process([build_decision("F-SUBMIT")])
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold + 1")
    ns.send_and_process([build_decision("F-MERCHANT-ACCEPT", operation_id="parked")])
    with ns.run_worker_thread():
        assert streams.resume("parked", settings=ns.settings)[0].reason == "no_proof"
    ns.execute_sql("UPDATE order_rows SET open_hold = open_hold - 1")

    ns.execute_sql("UPDATE partitions SET next_offset = 0")
    ns.process()

    assert ns.execute_sql("SELECT operation_id FROM pending_operations") == [("parked",)]


def test_decisions_for_an_order_with_a_deleted_row_are_parked(ns):
    ns.send_and_process([build_decision("F-SUBMIT", "a"), build_decision("F-SUBMIT", "b")])
    ns.execute_sql("DELETE FROM order_rows")

    outcomes = ns.send_and_process(
        [build_decision("F-SUBMIT", "a", **TERMS), build_decision("F-MERCHANT-ACCEPT", "b")]
    )
    streams.rebuild(repair=True, settings=ns.settings)
    with ns.run_worker_thread():
        results = streams.resume(all=True, settings=ns.settings)

    assert [(outcome.status, outcome.error_class) for outcome in outcomes] == [
        ("parked", "evidence")
    ] * 2
    assert [outcome.reason or outcome.status for outcome in results] == ["order_exists", "applied"]
    ns.assert_consistent()


def test_an_outdated_backup_fails_replay_and_rebuild(ns):
    dump = fault_injection.dump_namespace_schema(ns)
    ns.send_and_process([build_decision("F-SUBMIT")])
    restore_dump(ns, dump)

    [finding] = streams.replay(settings=ns.settings).findings
    rebuild_report = streams.rebuild(settings=ns.settings)

    assert "published outcomes are not stored" in finding.problem
    assert (rebuild_report.passed, rebuild_report.unrestored) == (False, [0])


@pytest.mark.parametrize("corruption", ["decision = ''", "order_id = 'other'", "wait_until = 0"])
@pytest.mark.slow
def test_a_corrupt_pending_row_halts_only_its_partition_until_repaired(empty_ns, corruption):
    ns, lanes = empty_ns, [find_lane_for_partition(0), find_lane_for_partition(1)]
    ns.init(2)
    waiting_decision = build_decision(
        "F-MERCHANT-ACCEPT", lane=lanes[0], operation_id="w", wait_seconds=3600
    )
    ns.send_and_process([waiting_decision])
    ns.execute_sql(f"UPDATE pending_rows SET {corruption}")
    ns.send([waiting_decision, *(build_decision("F-SUBMIT", lane=lane) for lane in lanes)])

    with pytest.raises(OrderlaneError, match=r"partition 0 is halted.*'w' is corrupt"):
        ns.process()
    assert ns.execute_sql("SELECT lane FROM orders") == [(lanes[1],)]
    streams.rebuild(repair=True, settings=ns.settings)
    ns.process()

    assert sorted(ns.execute_sql("SELECT state FROM orders")) == [("accepted",), ("submitted",)]
    ns.assert_consistent()


def test_a_corrupt_outbox_row_halts_its_partition_until_a_restore(ns):
    ns.send([build_decision("F-SUBMIT")])
    fault_injection.commit_without_publishing(ns)
    ns.execute_sql("UPDATE outbox SET records = set_byte(records, 40, get_byte(records, 40) # 1)")

    with pytest.raises(OrderlaneError, match=r"outbox row .* is corrupt"):
        ns.process()
    fault_injection.drop_namespace_schema(ns)
    ns.init(1)

    assert [outcome.status for outcome in ns.send_and_process([])] == ["applied"]
