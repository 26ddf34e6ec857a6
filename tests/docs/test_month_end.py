"""Tests the month-end queries in docs/reference/sql.md on orders with known totals."""

from datetime import datetime

from tests.support.append_times import send_at_times
from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier
from tests.support.manual import extract_code_blocks, read_doc_page, split_doc_sections

NOVEMBER, JANUARY = "2026-11-30T23:59:59.999Z", "2027-01-01T00:00:00Z"
DECEMBER_START, DECEMBER_END = "2026-12-01T00:00:00Z", "2026-12-31T23:59:59.999Z"


def build_party_decision(action, amount, **fields):
    return build_decision(action, None, currency="USD", amount=amount, **fields)


def test_month_end_queries_return_exact_totals(ns):
    """Each EUR order totals 3,399: 3,100 to the merchant, 399 to the courier, -100 to the platform.

    The USD order has tax and commission, is paid in cash, and is followed by payouts.
    """
    commission = {"code": "commission", "payer": "merchant", "payee": "platform", "amount": 600}
    tax_return = {"code": "tax_return", "payer": "tax", "payee": "customer", "amount": 25}
    cash_terms = {"currency": "USD", "payment_method": "cash", "tax": 200, "charges": [commission]}
    decisions_by_time = {
        NOVEMBER: [
            set_courier(),
            *build_decisions(HAPPY_PATH, "earlier"),
            build_decision("REFUND", "earlier", amount=7),
            build_decision("F-SUBMIT", "across"),
        ],
        DECEMBER_START: [
            build_decision("REFUND", "earlier", amount=200, payer="merchant"),
            *build_decisions(HAPPY_PATH[1:], "across"),
            *build_decisions(["F-SUBMIT", "F-CANCEL-C"], "cancelled"),
            build_decision("F-SUBMIT", "imported", historical=True),
            *build_decisions([*HAPPY_PATH[1:], "REFUND"], "imported"),
            build_decision("F-SUBMIT", "imported-open", historical=True),
            build_decision("F-SUBMIT", "cash", **cash_terms),
            *build_decisions(HAPPY_PATH[1:], "cash"),
            build_decision("ADJUST", "cash", charges=[tax_return]),
            build_party_decision("PAY-IN", 3000, courier_id="c"),
            build_party_decision("PAYOUT", 2000, merchant_id="m"),
            build_party_decision("PAYOUT", 500, merchant_id="m", operation_id="failing"),
            build_decision("PAYOUT-FAILED", None, payout_id="failing"),
        ],
        DECEMBER_END: [
            *build_decisions(HAPPY_PATH, "within"),
            build_decision("REFUND", "within", amount=30),
            build_decision("REFUND", "within", amount=20),
            *build_decisions(HAPPY_PATH[:-1], "captured"),
            build_decision("F-SUBMIT", "held"),
        ],
        # An `at` in December does not move these postings into December.
        JANUARY: [
            build_decision("REFUND", "within", amount=9, payer="courier", at=DECEMBER_END),
            build_decision("F-SETTLE", "captured", at=DECEMBER_END),
            build_decision("F-CANCEL-C", "held", at=DECEMBER_END),
            build_party_decision("PAYOUT", 500, merchant_id="m", at=DECEMBER_END),
        ],
    }
    send_at_times(
        ns, *((datetime.fromisoformat(text), group) for text, group in decisions_by_time.items())
    )
    ns.process()
    assert ns.execute_sql("SELECT DISTINCT status FROM operation_facts") == [("applied",)]

    earnings, revenue, refunds, payouts, holds, trial_balance = (
        ns.execute_sql(query.replace("orderlane.", f"{ns.name}."))
        for query in extract_code_blocks(
            split_doc_sections(read_doc_page("docs/reference/sql.md"))["Month end"], "sql"
        )
    )

    assert earnings == [
        ("default", "mitte", "courier", "c", "EUR", 798),
        ("default", "mitte", "courier", "c", "USD", 399),
        ("default", "mitte", "merchant", "m", "EUR", 6000),
        ("default", "mitte", "merchant", "m", "USD", 2500),
    ]
    assert revenue == [
        ("default", "platform", "EUR", -250),
        ("default", "platform", "USD", 500),
        ("default", "tax", "USD", 175),
    ]
    assert refunds == [
        ("default", "merchant", "EUR", 1, 200),
        ("default", "platform", "EUR", 2, 50),
    ]
    assert payouts == [
        ("default", "pay_in", "USD", 1, -3000),
        ("default", "payout", "USD", 2, 2500),
        ("default", "payout_failure", "USD", 1, -500),
    ]
    assert holds == [("default", "mitte", "held", "EUR", 3399)]
    assert trial_balance == [
        ("EUR", "clearing", 0, 3399, 3399),
        ("EUR", "courier", 399, 798, 1197),
        ("EUR", "customer", -6791, -9947, -16738),
        ("EUR", "hold", 3399, 0, 3399),
        ("EUR", "merchant", 3100, 6000, 9100),
        ("EUR", "platform", -107, -250, -357),
        ("EUR", None, 0, 0, 0),
        ("USD", "clearing", 0, 0, 0),
        ("USD", "courier", 0, -200, -200),
        ("USD", "customer", 0, 25, 25),
        ("USD", "merchant", 0, 500, 500),
        ("USD", "payout", 0, -1000, -1000),
        ("USD", "platform", 0, 500, 500),
        ("USD", "tax", 0, 175, 175),
        ("USD", None, 0, 0, 0),
    ]
