"""Decisions that together use every ledger field and action. In this order, all of them apply."""

from tests.support.decisions import HAPPY_PATH, build_decision, build_decisions, set_courier


def _build_charge(code, payer, payee, **price):
    return {"code": code, "payer": payer, "payee": payee, **price}


_RAMEN = {"sku": "ramen", "quantity": 2, "unit_price": 1250}
_LINES = [_RAMEN | {"name": "Ramen"}, _RAMEN | {"line_id": "spicy", "options": "辛い"}]
_COMMISSION = _build_charge("commission", "merchant", "platform", rate_bps=2500)
_COURIER_PAY = _build_charge("courier_pay", "platform", "courier", amount=450)
_LATE_TIP = _build_charge("late_tip", "customer", "courier", amount=200)
_FEE = _build_charge("cancellation_fee", "customer", "merchant", rate_bps=1000)

LEDGER_DECISIONS = [
    set_courier(),
    build_decision(
        "F-SUBMIT",
        lines=_LINES,
        tax=175,
        charges=[_COMMISSION, _COURIER_PAY],
        attributes={"table": "7"},
    ),
    build_decision("AMEND", lines=[*_LINES, _RAMEN], tip=0, service_fee=75),
    build_decision("AMEND", charges=[_COURIER_PAY | {"amount": 0}], attributes={"floor": "2"}),
    *build_decisions(HAPPY_PATH[1:-2]),
    build_decision(
        "F-PAY-PARTIAL",
        fulfilled=[{"line_id": "ramen#3", "quantity": 1}, {"line_id": "spicy", "quantity": 2}],
        discount=0,
        tax=90,
        charges=[_COURIER_PAY],
    ),
    build_decision("ADJUST", charges=[_LATE_TIP], payment_ref="p-2", external=True, courier_id="c"),
    build_decision("REFUND", charges=[_build_charge("tax_back", "tax", "platform", amount=7)]),
    build_decision("PAYOUT", None, operation_id="p-1", merchant_id="m", currency="EUR", amount=900),
    build_decision("PAYOUT-FAILED", None, payout_id="p-1"),
    build_decision("PAYOUT", None, courier_id="c", currency="EUR", amount=5, historical=True),
    build_decision("PAY-IN", None, courier_id="c", currency="EUR", amount=300),
    build_decision("F-SUBMIT", "cash", payment_method="cash"),
    build_decision("F-MERCHANT-ACCEPT", "cash", actor="merchant", merchant_id="m"),
    build_decision("F-SUBMIT", "cancelled"),
    build_decision("F-CANCEL-C", "cancelled", charges=[_FEE]),
]
