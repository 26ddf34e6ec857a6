"""Timers and waits use the servers' time and start when an event is applied."""

import time

import pytest

from orderlane import streams
from orderlane.streams.policies.timers import Timers
from tests.support.append_times import send_in_past
from tests.support.decisions import build_decision
from tests.support.matrix.commands import get_pending_ids, resume
from tests.support.matrix.row_corruption import corrupt_lanes, repair_corruption
from tests.support.policies.driver import (
    format_time_from_now,
    get_order_states,
    get_policy_facts,
    process_backlog,
)
from tests.support.policies.workers import build_patched_command

HOUR = 3600
SKEWED_CLOCK = """
import pathlib, time
real_time_ns = time.time_ns
time.time_ns = lambda: real_time_ns() + int(pathlib.Path({path!r}).read_text() or 0) * 10**9
time.time = lambda: time.time_ns() / 1e9
"""


@pytest.mark.parametrize("skew", [HOUR, -HOUR])
@pytest.mark.slow
def test_local_clock_skew_and_correction_do_not_affect_timers(ns, start_worker, tmp_path, skew):
    (skew_path := tmp_path / "skew").write_text(str(skew))
    program = build_patched_command(SKEWED_CLOCK.format(path=str(skew_path)))
    ns.start_process("process", "--partitions", "0-1", program=program)
    policies = start_worker("--timers", program=program)
    long_wait = build_decision("F-READY", "unknown", wait_seconds=HOUR // 2)
    ns.send([build_decision("F-SUBMIT", "new"), long_wait])

    for order_id in "before correction", "after correction":
        ns.send([build_decision("F-SCH-CREATE", order_id, activate_at=format_time_from_now(1))])
        policies.wait_until(
            lambda order_id=order_id: get_order_states(ns).get(order_id) == "submitted"
        )
        [expired_outcome] = ns.send(
            [build_decision("F-READY", "unknown", wait_seconds=1)], wait=True
        ).outcomes
        assert (expired_outcome.status, expired_outcome.reason) == ("rejected", "unknown_order")
        skew_path.write_text("0")

    assert [(fact.action, fact.status) for fact in get_policy_facts(ns)] == [
        ("F-SCH-ACT", "applied")
    ] * 2
    assert get_pending_ids(ns) == [long_wait["operation_id"]]


@pytest.mark.usefixtures("processor")
def test_database_clock_ahead_of_broker_cancels_no_order(ns, create_driver, monkeypatch):
    ns.send([build_decision("F-SUBMIT")], wait=True)
    timers = create_driver(Timers())
    monkeypatch.setattr(
        "orderlane.projector.storage.clock.read_server_time",
        lambda _: int((time.time() + HOUR) * 1e6),
    )

    assert [(fact.status, fact.reason) for fact in timers.run_and_get_facts()] == [
        ("rejected", "too_early")
    ]
    assert timers.run_round() == 0
    assert get_order_states(ns) == {"o": "submitted"}


def test_timeout_starts_when_waiting_or_resumed_event_is_applied(ns, create_driver):
    decision = build_decision("F-SCH-ACT", "late", "waited", wait_seconds=2 * HOUR)
    far_future = build_decision("F-SUBMIT", "overdue", at="2200-01-01T00:00:00Z")
    send_in_past(ns, (HOUR, [build_decision("F-SCH-CREATE", lane="resumed"), decision, far_future]))
    ns.process()
    corrupt_lanes(ns, "evidence", ["resumed"])
    send_in_past(ns, (HOUR, [build_decision("F-SCH-ACT", lane="resumed", operation_id="parked")]))
    ns.process()
    repair_corruption(ns, "evidence", ["resumed"])

    with ns.run_worker_thread():
        resume(ns, "parked")
        ns.send([build_decision("F-SCH-CREATE", "late", "waited")], wait=True)
        process_backlog(ns)
        assert create_driver(Timers()).run_and_get_actions() == {"overdue": "F-MERCHANT-TIMEOUT"}

    assert get_order_states(ns) == {
        "o": "submitted",
        "late": "submitted",
        "overdue": "merchant_timeout",
    }
    assert streams.rebuild(settings=ns.settings).passed
