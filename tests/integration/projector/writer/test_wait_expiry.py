"""A wait expires by log time, or by the database clock when the processor has no lag."""

import itertools
import time

import pytest

from orderlane.projector.storage import clock, pending
from orderlane.streams.processor.batch_reader import BatchReader
from tests.support.decisions import build_decision, build_decisions, find_lane_for_partition
from tests.support.deployment import wait_until
from tests.support.matrix.commands import (
    clean_up_and_verify,
    get_id_status_reasons,
    get_pending_ids,
    send_and_get_outcomes,
)

HOUR = 3600


@pytest.fixture
def shift_clock(monkeypatch):
    """Shifts the database clock as this process reads it. The broker clock is unchanged."""
    original_expression = clock.SERVER_TIME
    return lambda seconds: monkeypatch.setattr(
        clock, "SERVER_TIME", f"{original_expression} + {seconds * 10**6}"
    )


def build_waiting_decision(seconds, name="w", order_id="o", action="F-CANCEL-C", **fields):
    return build_decision(action, order_id, operation_id=name, wait_seconds=seconds, **fields)


def wait_past_one_second_timeout():
    deadline = time.time() + 1.05
    wait_until(lambda: time.time() > deadline)


def test_a_wait_expires_by_the_clock_on_an_idle_log_and_the_rejection_is_final(ns):
    with ns.run_worker_thread():
        [rejection] = send_and_get_outcomes(ns, [build_waiting_decision(1)])
        _, duplicate = send_and_get_outcomes(
            ns, [build_decision("F-SUBMIT"), build_waiting_decision(1)]
        )

    assert get_id_status_reasons([rejection, duplicate]) == [("w", "rejected", "unknown_order")] * 2
    assert duplicate.duplicate
    clean_up_and_verify(ns)


def test_a_wait_expires_by_log_time_regardless_of_the_clock(ns, shift_clock):
    shift_clock(-HOUR)
    processed_lane, unprocessed_lane = find_lane_for_partition(0), find_lane_for_partition(1)
    ns.send_and_process([build_waiting_decision(1, lane=processed_lane)])
    ns.send([build_waiting_decision(1, lane=unprocessed_lane)])
    wait_past_one_second_timeout()

    ns.send_and_process(
        [
            build_decision("F-SUBMIT", lane=lane, operation_id="late")
            for lane in (processed_lane, unprocessed_lane)
        ]
    )

    assert get_id_status_reasons(ns.read_outcomes()) == 2 * [
        ("w", "waiting", "unknown_order"),
        ("w", "rejected", "unknown_order"),
        ("late", "applied", None),
    ]
    shift_clock(0)
    clean_up_and_verify(ns)


def test_a_backlog_expires_nothing(ns, shift_clock, monkeypatch):
    ns.send_and_process(
        [build_waiting_decision(HOUR), build_waiting_decision(HOUR, "expiring", "never")]
    )
    ns.send(
        [
            *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "other"),
            build_decision("F-SUBMIT", operation_id="root"),
        ]
    )
    read, call_counter = BatchReader.read_batch, itertools.count(1)

    def read_slowly(reader, timeout, limit):
        """Reads one record at a time, with empty reads that must not count as zero lag."""
        return {} if next(call_counter) % 3 else read(reader, timeout, 1)

    monkeypatch.setattr(BatchReader, "read_batch", read_slowly)
    shift_clock(2 * HOUR)
    ns.process()

    assert get_id_status_reasons(ns.read_outcomes()[-3:]) == [
        ("root", "applied", None),
        ("w", "applied", None),
        ("expiring", "rejected", "unknown_order"),
    ]
    ns.assert_consistent(ready=True)


def test_a_wait_keeps_its_deadline_across_restarts_and_expires_with_the_current_reason(
    ns, shift_clock
):
    ns.send_and_process([build_waiting_decision(2 * HOUR, action="F-READY")])
    shift_clock(HOUR)
    ns.send_and_process(
        [build_decision("F-SUBMIT"), build_waiting_decision(24 * HOUR, action="F-READY")]
    )
    assert get_pending_ids(ns) == ["w"]

    shift_clock(3 * HOUR)
    ns.process()

    assert get_id_status_reasons(ns.read_outcomes()[-1:]) == [
        ("w", "rejected", "illegal_transition")
    ]
    clean_up_and_verify(ns)


@pytest.mark.parametrize("time_source", ["log", "clock"])
@pytest.mark.slow
def test_waits_beyond_the_transaction_limit_all_expire_in_order(
    ns, shift_clock, monkeypatch, time_source
):
    monkeypatch.setattr(pending, "MAX_DUE", 3)
    names = [f"w{index}" for index in range(10)]
    shift_clock(-HOUR)
    ns.send_and_process([build_waiting_decision(1, name, name) for name in names])
    if time_source == "log":
        wait_past_one_second_timeout()
    else:
        shift_clock(HOUR)
        ns.process()

    ns.send_and_process(
        [build_decision("F-SUBMIT", name, operation_id=f"late-{name}") for name in reversed(names)]
    )

    assert get_id_status_reasons(ns.read_outcomes()[10:]) == [
        *((name, "rejected", "unknown_order") for name in names),
        *((f"late-{name}", "applied", None) for name in reversed(names)),
    ]
    transaction_ids = ns.execute_sql("SELECT xmin::text FROM fact_rows WHERE status = 'rejected'")
    assert max(map(transaction_ids.count, transaction_ids)) == 3
    shift_clock(0)
    clean_up_and_verify(ns)
