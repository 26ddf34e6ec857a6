"""Tests which provider calls and decisions examples/payments.py makes for each flow of money."""

import runpy

import pytest

from orderlane.projector.storage.outcome_encoder import encode_outcome
from orderlane.schemas.outcome import decode_outcome
from orderlane.streams import Client
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.deployment import wait_until
from tests.support.manual import ROOT
from tests.support.rules import Rules
from tests.support.services import WebService
from tests.support.subscribers import Subscriber

RESOURCES = "holds", "captures", "charges", "refunds", "transfers"
DELIVERY_ACTIONS = HAPPY_PATH[1 : HAPPY_PATH.index("F-PAY-OK")]
DECLINED, CASH = {"payment_ref": "declined"}, {"payment_method": "cash", "payment_ref": None}


def build_charges(code, payer, payee, amount):
    return [{"code": code, "payer": payer, "payee": payee, "amount": amount}]


def build_adjustment(*charge, **fields):
    return "ADJUST", {"charges": build_charges(*charge), **fields}


def build_order(order_id, root_fields, *steps):
    """Each step is an action, or an action and its fields. Each waits for the service's capture."""
    pairs = [(step, {}) if isinstance(step, str) else step for step in steps]
    return [
        build_decision("F-SUBMIT", order_id, **{"payment_ref": "card", **root_fields}),
        *(build_decision(action, order_id, wait_seconds=300, **fields) for action, fields in pairs),
    ]


def build_party_decision(action, amount, **fields):
    return build_decision(action, None, currency="EUR", amount=amount, **fields)


LATE_TIP = build_adjustment("late_tip", "customer", "courier", 200)
CANCELLATION = "F-CANCEL-C", {"charges": build_charges("fee", "customer", "merchant", 500)}
WALLET_RETURN = build_charges("credit_return", "platform", "wallet", 1000)

# Each entry is the root's fields, the later steps, and the expected provider calls. An order's
# total is 3,399 unless its fields change the total.
ORDERS = {
    "tipped": ({}, [*DELIVERY_ACTIONS, LATE_TIP], {"captures": [3399], "charges": [200]}),
    "tip-declined": (
        {},
        [*DELIVERY_ACTIONS, build_adjustment("late_tip", "customer", "courier", 200, **DECLINED)],
        {"captures": [3399]},
    ),
    "amended": (
        {},
        [("AMEND", {"tip": 300}), ("AMEND", {"tip": 0}), ("AMEND", {"tip": 0}), *DELIVERY_ACTIONS],
        {"holds": [3599, 3299], "captures": [3299]},
    ),
    "amendment-declined": (DECLINED, [("AMEND", {"tip": 300}), *DELIVERY_ACTIONS], {"holds": [0]}),
    "cancelled": ({}, ["F-CANCEL-C"], {"holds": [0]}),
    "fee": ({}, [CANCELLATION], {"captures": [500], "holds": [0]}),
    "fee-declined": (DECLINED, [CANCELLATION], {"holds": [0]}),
    # F-PAY-PARTIAL precedes the service's F-PAY-OK, so the capture of 3,399 is reversed.
    "partial": ({}, [*DELIVERY_ACTIONS, "F-PAY-PARTIAL"], {"captures": [1549], "holds": [0]}),
    "refunded": (
        {},
        [*DELIVERY_ACTIONS, "REFUND", build_adjustment("apology", "merchant", "customer", 30)],
        {"captures": [3399], "refunds": [100, 30]},
    ),
    "rejected-refund": ({}, ["F-CANCEL-C", "REFUND"], {"holds": [0]}),
    "chargeback": (
        {},
        [*DELIVERY_ACTIONS, build_adjustment("dispute", "merchant", "customer", 99, external=True)],
        {"captures": [3399]},
    ),
    "correction": (
        {},
        [*DELIVERY_ACTIONS, build_adjustment("correction", "merchant", "platform", 40)],
        {"captures": [3399]},
    ),
    "cash": (CASH, [("AMEND", {"tip": 0}), *DELIVERY_ACTIONS, "REFUND", "REFUND", LATE_TIP], {}),
    "cash-tip-by-card": (
        CASH,
        [*DELIVERY_ACTIONS, (LATE_TIP[0], LATE_TIP[1] | {"payment_ref": "card"})],
        {"charges": [200]},
    ),
    # The total is 0, so the card is first used by the refund of a tip that another card paid.
    "refund-declined": (
        DECLINED | {"charges": build_charges("credit", "wallet", "customer", 3399)},
        [*DELIVERY_ACTIONS, (LATE_TIP[0], LATE_TIP[1] | {"payment_ref": "card"}), "REFUND"],
        {"charges": [200]},
    ),
    "wallet": (
        {"charges": build_charges("credit", "wallet", "customer", 1000)},
        [*DELIVERY_ACTIONS, ("REFUND", {"charges": WALLET_RETURN})],
        {"captures": [2399], "refunds": [100]},
    ),
    "wallet-only": (
        {"charges": build_charges("credit", "wallet", "customer", 3399)},
        DELIVERY_ACTIONS,
        {},
    ),
}


@pytest.fixture
def provider(ns, tmp_path):
    return WebService(ns, tmp_path, "provider")


@pytest.fixture
def service(ns, provider, tmp_path):
    service_class = runpy.run_path(ROOT / "examples/payments.py")["PaymentService"]
    with Client(settings=ns.settings, outbox=f"sqlite:///{tmp_path}/outbox.sqlite") as client:
        provider.wait_for_listen_addresses()
        yield service_class(client, provider.url)


def read_payments(provider):
    """Returns the amounts by order id (bank account, for a transfer) and resource."""
    amounts = {}
    for resource in RESOURCES:
        for payment in provider.send_request("GET", f"/{resource}")[1]:
            owner = payment["order_id"] or payment["payment_ref"]
            amounts.setdefault(owner, {}).setdefault(resource, []).append(payment["amount"])
    return amounts


def test_each_flow_moves_the_expected_money_once_despite_redelivery(ns, provider, service, caplog):
    decisions = [set_courier()]
    for order_id, (root_fields, steps, _) in ORDERS.items():
        decisions += build_order(order_id, root_fields, *steps)
    decisions += [
        build_party_decision("PAYOUT", 700, merchant_id="m"),
        build_party_decision("PAYOUT", 1, merchant_id="m", historical=True),
        build_party_decision("PAYOUT", 2, merchant_id="m", external=True),
        build_party_decision("PAYOUT", 10**9, merchant_id="m"),
        build_party_decision("PAY-IN", 50, courier_id="declined"),
        build_party_decision("PAYOUT", 50, courier_id="declined"),
    ]
    ns.send_and_process(decisions)

    def process_twice(outcome):
        service.process_outcome(outcome)
        service.process_outcome(outcome)

    def is_finished():
        outcome_count = len(ns.read_outcomes())
        subscriber.wait_until_caught_up()
        assert service.client.flush() == 0
        ns.wait_until_idle()
        return len(ns.read_outcomes()) == outcome_count

    statuses = "applied", "rejected", "stale"
    with ns.run_worker_thread(), Subscriber(ns, process_twice, statuses=statuses) as subscriber:
        wait_until(is_finished)

    assert read_payments(provider) == {
        **{order_id: calls for order_id, (_, _, calls) in ORDERS.items() if calls},
        "default/mitte/merchant/m": {"transfers": [700]},
    }
    assert ns.execute_sql("SELECT * FROM pending_operations") == []
    assert ns.execute_sql(
        "SELECT action, order_id, reason FROM operation_facts WHERE status <> 'applied' ORDER BY 1"
    ) == [
        ("F-PAY-OK", "partial", "illegal_transition"),
        ("PAYOUT", None, "exceeds_balance"),
        ("REFUND", "rejected-refund", "illegal_transition"),
    ]
    states = dict(ns.execute_sql("SELECT order_id, state FROM orders"))
    assert (states["cash"], states["wallet-only"]) == ("completed", "completed")
    assert states["amendment-declined"] == "payment_failed_terminal"
    assert ns.execute_sql(
        """SELECT order_id, account, amount FROM ledger_entries
        WHERE starts_with(operation_id, 'declined-') ORDER BY 1, 3"""
    ) == [
        ("cash", "courier", -200),
        ("cash", "customer", 200),
        ("fee-declined", "platform", -500),
        ("fee-declined", "customer", 500),
        ("refund-declined", "customer", -100),
        ("refund-declined", "platform", 100),
        ("tip-declined", "courier", -200),
        ("tip-declined", "customer", 200),
    ]
    assert ns.execute_sql("SELECT party, amount FROM payouts WHERE status = 'failed'") == [
        ("declined", 50)
    ]
    assert "cash order cash: settle -100 with the customer" in caplog.messages


def test_only_payable_orders_are_captured_under_outcome_schema_1(ns, provider, service):
    payable_order = [set_courier(), *build_decisions(["F-SUBMIT", *DELIVERY_ACTIONS], "payable")]
    rules = Rules()
    rules.apply(
        *payable_order,
        *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "cancelled"),
        *build_decisions([*HAPPY_PATH, "REFUND"], "refunded"),
    )
    outcomes = [
        decode_outcome(encode_outcome(fact, is_v1=True)[1], ns.name) for fact in rules.facts
    ]
    assert {outcome.postings for outcome in outcomes} == {None}
    ns.send(payable_order)

    for outcome in outcomes:
        service.process_outcome(outcome)
    assert service.client.flush() == 0
    ns.process()

    assert read_payments(provider) == {
        "payable": {"captures": [3399]},
        "refunded": {"captures": [3399]},
    }
    assert ns.execute_sql("SELECT order_id, state FROM orders") == [("payable", "completed")]
