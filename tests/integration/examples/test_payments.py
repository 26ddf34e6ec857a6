"""Tests that examples/payments.py and examples/provider.py charge each order once."""

import random
import time

import pytest

from tests.support.decisions import (
    COURIER_ACTIONS,
    MERCHANT_ACTIONS,
    build_decision,
    build_decisions,
    set_courier,
)
from tests.support.deployment import wait_until
from tests.support.services import Service, WebService
from tests.support.subscribers import LANES, alter_group_offsets, has_caught_up


def build_payable_order(order_id, lane, **fields):
    return [
        build_decision("F-SUBMIT", order_id, lane, **fields),
        *build_decisions(
            [*MERCHANT_ACTIONS[1:], *COURIER_ACTIONS], order_id, lane, tenant=fields.get("tenant")
        ),
    ]


def read_charges(provider, resource="captures"):
    provider.wait_for_listen_addresses()
    return sorted(
        (payment["order_id"], payment["amount"])
        for payment in provider.send_request("GET", f"/{resource}")[1]
    )


def read_states(ns):
    return dict(ns.execute_sql("SELECT order_id, state FROM orders"))


def test_redelivered_capture_or_decline_is_applied_once(ns, tmp_path):
    provider = WebService(ns, tmp_path, "provider")
    payments = Service(ns, tmp_path, "payments", "--provider", provider.url, "--start", "earliest")
    ns.send(
        [
            *(set_courier(lane=LANES[0]), set_courier(lane=LANES[1], tenant="other")),
            *build_payable_order("imported", LANES[0], historical=True),
            *build_payable_order("paid", LANES[0], payment_ref="card"),
            *build_payable_order("declined", LANES[1], payment_ref="declined-1", tenant="other"),
        ]
    )
    assert provider.wait_for_listen_addresses() == ["127.0.0.1"]

    def wait_and_terminate(expected_count):
        wait_until(
            lambda: len(read_payment_outcomes()) == expected_count and has_caught_up(ns, "payments")
        )
        payments.child.terminate()
        assert payments.child.wait(90) == 0

    def read_payment_outcomes():
        return [outcome for outcome in ns.read_outcomes() if outcome.action.startswith("F-PAY-")]

    with ns.run_worker_thread():
        wait_and_terminate(2)
        # Worst case after a crash: both services restart and every call is repeated.
        provider.kill()
        provider.start()
        alter_group_offsets(ns, dict.fromkeys(ns.partitions, 0), "payments")
        payments.start()
        wait_and_terminate(4)

    assert [
        (outcome.action, outcome.status, outcome.duplicate) for outcome in read_payment_outcomes()
    ] == [
        (action, "applied", duplicate)
        for action in ("F-PAY-OK", "F-PAY-FAIL")
        for duplicate in (False, True)
    ]
    assert read_states(ns) == {
        "imported": "payable",
        "paid": "completed",
        "declined": "payment_failed_terminal",
    }
    assert read_charges(provider) == [("paid", 3399)]


@pytest.mark.slow
def test_charge_for_an_order_terminated_by_cleanup_is_refunded(ns, tmp_path):
    ns.send_and_process([set_courier(lane=LANES[0]), *build_payable_order("ended", LANES[0])])
    provider = WebService(ns, tmp_path, "provider")

    with ns.run_worker_thread():
        ns.run_command("cleanup", "--tenant", "default", "--all", "--yes")
        assert read_states(ns) == {"ended": "payment_failed_terminal"}
        ns.send(build_payable_order("paid", LANES[0]))
        provider.wait_for_listen_addresses()
        Service(ns, tmp_path, "payments", "--provider", provider.url, "--start", "earliest")
        wait_until(lambda: read_states(ns).get("paid") == "completed")
        ns.wait_until_idle()
        wait_until(lambda: has_caught_up(ns, "payments"))

    assert [outcome.status for outcome in ns.read_outcomes() if outcome.action == "F-PAY-OK"] == [
        "rejected",
        "applied",
    ]
    assert read_charges(provider) == [("paid", 3399)]


def test_provider_charges_each_key_once_across_restarts(empty_ns, tmp_path):
    provider = WebService(empty_ns, tmp_path, "provider")

    def post_capture(key, amount):
        provider.wait_for_listen_addresses()
        capture = {"order_id": "o", "payment_ref": None, "amount": amount, "currency": "EUR"}
        return provider.send_request(
            "POST", "/captures", json=capture, headers={"Idempotency-Key": key}
        )[0]

    assert post_capture("a", 1) == 200
    provider.kill()
    provider.start()

    assert [post_capture("a", 1), post_capture("a", 2), post_capture("b", 1)] == [200, 409, 200]
    assert read_charges(provider) == [("o", 1), ("o", 1)]


@pytest.mark.slow
def test_each_order_is_charged_once_despite_kills(ns, tmp_path):
    rng, order_ids = random.Random(1), []
    provider = WebService(ns, tmp_path, "provider")
    payments = Service(ns, tmp_path, "payments", "--provider", provider.url, "--start", "earliest")
    ns.send([set_courier(lane=lane) for lane in LANES])

    def build_steps(order_id, lane):
        tip = {"code": "late_tip", "payer": "customer", "payee": "courier", "amount": 200}
        party_fields = {"lane": lane, "courier_id": "c", "currency": "EUR", "amount": 70}
        return [
            *build_payable_order(order_id, lane),
            build_decision("ADJUST", order_id, lane, charges=[tip], wait_seconds=600),
            *build_decisions(["PAY-IN", "PAYOUT"], None, **party_fields),
        ]

    def kill_under_load(service):
        new_ids = [f"o{len(order_ids) + index}" for index in range(150)]
        ns.send([step for order_id in new_ids for step in build_steps(order_id, rng.choice(LANES))])
        wait_until(lambda: len(read_charges(provider)) > len(order_ids))
        order_ids.extend(new_ids)
        time.sleep(rng.random() / 5)
        service.kill()
        service.start()

    with ns.run_worker_thread():
        for service in [payments, provider, payments] * 2:
            kill_under_load(service)
        wait_until(lambda: read_states(ns) == dict.fromkeys(order_ids, "completed"))
        ns.wait_until_idle()
        wait_until(lambda: has_caught_up(ns, "payments"))

    assert read_charges(provider) == sorted((order_id, 3399) for order_id in order_ids)
    assert read_charges(provider, "charges") == sorted((order_id, 200) for order_id in order_ids)
    assert read_charges(provider, "transfers") == [(None, 70)] * len(order_ids)
    # Only a late tip waits, for its order's capture.
    assert {
        (outcome.action, outcome.status)
        for outcome in ns.read_outcomes()
        if outcome.status != "applied"
    } == {("ADJUST", "waiting")}
    ns.assert_consistent()
