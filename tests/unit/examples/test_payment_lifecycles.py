"""Tests that examples/payments.py serves each shipped lifecycle, on the test engine."""

import runpy

import pytest

from orderlane.streams.testing import Engine
from tests.support.decisions import HAPPY_PATH, TERMS, build_decision, set_courier
from tests.support.manual import ROOT

PaymentService = runpy.run_path(ROOT / "examples/payments.py")["PaymentService"]

ACTIONS_TO_PAYABLE = {
    "delivery": ["PLACE-ORDER", "ACCEPT-ORDER", "ALLOCATE", "ACCEPT-OFFER", "PICK-UP", "HAND-OVER"],
    "food": HAPPY_PATH[: HAPPY_PATH.index("F-PAY-OK")],
    "pickup": ["F-SUBMIT", "F-MERCHANT-ACCEPT", "F-PREPARE", "F-READY", "P-COLLECT"],
}


class RecordingService(PaymentService):
    """Records the provider's payments by idempotency key, and sends no HTTP request."""

    def __init__(self, engine):
        super().__init__(engine, provider_url="")
        self.payments, self.reversed_keys = {}, set()

    def send_request(self, resource, idempotency_key, body):
        if resource == "reversals":
            self.reversed_keys.add(idempotency_key)
        elif body["amount"] and body["payment_ref"] == "declined":
            return False
        else:
            self.payments[idempotency_key] = resource, body["amount"]
        return True


def run_order(lifecycle, payment_ref, *later_decisions):
    """Returns the order's final state, and the payments that were not reversed."""
    engine = Engine(["delivery", "pickup"], settle=True)
    service = RecordingService(engine)
    engine.subscribe(service.process_outcome, statuses=("applied", "rejected", "stale"))
    root_edge, *actions = ACTIONS_TO_PAYABLE[lifecycle]
    terms = TERMS | {"lifecycle": lifecycle, "payment_ref": payment_ref}
    decisions = [build_decision(root_edge, **terms), *map(build_decision, actions)]

    receipts = engine.submit_all([set_courier(), *decisions, *later_decisions])

    assert {receipt.status for receipt in receipts} == {"applied"}
    payments = service.payments.items()
    state = engine.get_order("o", lane="mitte").state
    return state, [payment for key, payment in payments if key not in service.reversed_keys]


@pytest.mark.parametrize("lifecycle", ACTIONS_TO_PAYABLE)
def test_payable_order_is_captured_and_settled(lifecycle):
    assert run_order(lifecycle, "card") == ("settled", [("captures", 3399)])


@pytest.mark.parametrize("lifecycle", ACTIONS_TO_PAYABLE)
def test_declined_capture_fails_the_payment(lifecycle):
    expected_state = "payment_failed" if lifecycle == "delivery" else "payment_failed_terminal"

    assert run_order(lifecycle, "declined") == (expected_state, [("holds", 0)])


def test_capture_of_a_delivery_that_has_ended_is_reversed():
    result = run_order("delivery", "card", build_decision("FAIL-PAYMENT"))

    assert result == ("payment_failed", [("holds", 0)])


def test_partial_capture_of_a_delivery_replaces_the_capture_of_the_total():
    fulfilled = build_decision("F-PAY-PARTIAL")["fulfilled"]

    result = run_order("delivery", "card", build_decision("CAPTURE-PARTIAL", fulfilled=fulfilled))

    assert result == ("partially_settled", [("captures", 1549), ("holds", 0)])
