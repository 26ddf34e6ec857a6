"""Tests `rebuild` while decisions are still being processed."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from threading import Event

from orderlane import streams
from tests.support.decisions import (
    HAPPY_PATH,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.deployment import wait_until
from tests.support.fault_injection import (
    commit_without_publishing,
    read_outcome_end_offsets,
    read_projected_rows,
)
from tests.support.history import LANES


def test_a_repair_under_live_traffic_loses_and_duplicates_no_effect(ns):
    stop, rounds = Event(), []

    def send_traffic():
        for index in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            decisions = [
                decision
                for lane in LANES
                for decision in build_decisions(HAPPY_PATH, f"o{index}", lane)
            ]
            rounds.append({outcome.status for outcome in ns.send(decisions, wait=True).outcomes})

    ns.send_and_process([set_courier(lane=lane) for lane in LANES])
    # Every order updates these rows, so the processor propagates the corrupt values.
    ns.execute_sql("UPDATE resource_rows SET occupied = occupied + 3")
    with ns.run_worker_thread(lease_seconds=2), ThreadPoolExecutor() as pool:
        send_future = pool.submit(send_traffic)
        try:
            wait_until(lambda: rounds)
            result = streams.rebuild(repair=True, settings=ns.settings)
            round_count = len(rounds)
            wait_until(lambda: len(rounds) > round_count + 1 or send_future.done())
        finally:
            stop.set()
        send_future.result()
        ns.wait_until_idle()

    assert result.passed
    assert sorted((row.partition, row.name) for row in result.repaired) == [(0, "c"), (1, "c")]
    assert rounds == [{"applied"}] * len(rounds)
    assert ns.execute_sql("SELECT count(*) FROM settlements") == [(2 * len(rounds),)]
    ns.assert_consistent(ready=True)


def test_an_operation_parked_by_corruption_is_resumed_after_the_repair(ns):
    ns.send_and_process([build_decision("F-SUBMIT")])
    ns.execute_sql("UPDATE order_rows SET version = 5")

    with ns.run_worker_thread(lease_seconds=2):
        parked_outcomes = ns.send(build_decisions(MERCHANT_ACTIONS[1:]), wait=True).outcomes
        assert [outcome.status for outcome in parked_outcomes] == ["parked"] * 3
        [unproven_result] = streams.resume(all=True, settings=ns.settings)
        assert (unproven_result.status, unproven_result.reason) == ("parked", "no_proof")

        result = streams.rebuild(repair=True, settings=ns.settings)
        [resume_result] = streams.resume(all=True, settings=ns.settings)
        ns.wait_until_idle()

    assert [(row.table, row.columns) for row in result.repaired] == [("order_rows", ["version"])]
    assert resume_result.status == "applied"
    assert ns.execute_sql("SELECT state, version FROM orders") == [("ready", 4)]
    ns.assert_consistent()
    assert streams.rebuild(settings=ns.settings).differences == []


def test_a_rejection_caused_by_a_deleted_row_is_preserved_by_the_repair(ns):
    ns.send_and_process([set_courier(), *build_decisions(MERCHANT_ACTIONS)])
    ns.execute_sql("DELETE FROM resource_rows WHERE kind = 'courier'")
    [rejection] = ns.send_and_process([build_decision("ALLOCATE")])

    assert streams.rebuild(repair=True, settings=ns.settings).passed

    assert rejection.reason == "unknown_courier"
    assert ns.execute_sql("SELECT courier_id FROM orders") == [(None,)]
    assert [outcome.status for outcome in ns.send_and_process([build_decision("ALLOCATE")])] == [
        "applied"
    ]
    ns.assert_consistent()


def test_repair_includes_outbox_outcomes_without_publishing_them(ns):
    ns.send_and_process(build_decisions(MERCHANT_ACTIONS[:2]))
    ns.send(build_decisions(MERCHANT_ACTIONS[2:]))
    commit_without_publishing(ns)
    ns.send([build_decision("F-CANCEL-S")])
    state_before = read_projected_rows(ns), read_outcome_end_offsets(ns)
    ns.execute_sql("UPDATE order_rows SET version = 2")

    result = streams.rebuild(repair=True, settings=ns.settings)

    assert (result.passed, result.outcomes, len(result.repaired)) == (True, 6, 1)
    assert (read_projected_rows(ns), read_outcome_end_offsets(ns)) == state_before
    ns.process()
    ns.assert_consistent(ready=True)
