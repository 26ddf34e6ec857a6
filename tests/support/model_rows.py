"""The view rows that the reference model predicts. Each row begins with tenant and lane."""

from collections import Counter

from tests.support.food import DELIVERY, ROOTS
from tests.support.model import get_order_courier_id
from tests.support.model_money import ORDER_AMOUNTS
from tests.support.model_terms import PLAIN_FIELDS, index_lines

COLUMNS = {
    "orders": "order_id, state, version, merchant_id, courier_id, customer_id, currency, total, "
    "captured, refunded, payment_status, open_hold, goods, discount, delivery_fee, tip, "
    "service_fee, tax, payment_method, adjusted, historical, created_at, updated_at",
    "order_lines": "order_id, line_id, sku, name, options, quantity, unit_price, "
    "fulfilled_quantity",
    "order_charges": "order_id, operation_id, code, payer, payee, amount, is_adjustment",
    "order_events": "order_id, version, edge, from_state, to_state, operation_id, at",
    "operation_facts": "operation_id, order_id, action, status, reason, winner, error_class, "
    "kafka_offset, recorded_at",
    "pending_operations": "operation_id, order_id, action, status, reason, error_class",
    "ledger_entries": "order_id, operation_id, ordinal, account, party, currency, amount, at, "
    "recorded_at, posted_at, kind, historical",
    "party_entries": "order_id, operation_id, account, party, currency, amount, posted_at, kind, "
    "historical",
    "balances": "account, party, currency, balance",
    "payouts": "operation_id, account, party, currency, amount, status, posted_at, historical",
    "capacity_entries": "order_id, operation_id, kind, resource_id, delta",
    "merchants": "merchant_id, capacity, in_use, reserved, occupied",
    "couriers": "courier_id, capacity, in_use, proposed, committed, occupied, availability",
    "deliveries": "order_id, attempt, courier_id, assignment, trip, leg, pickup_stop, "
    "dropoff_stop, financial_outcome",
    "settlements": "order_id, currency, merchant_id, merchant_amount, courier_amount, "
    "platform_amount, tax_amount, wallet_amount, at, recorded_at, posted_at",
}
_FINANCIAL_OUTCOMES = {
    "captured": "settled",
    "settled": "settled",
    "reversed_terminal": "reversed_terminal",
}


def build_model_rows(model):
    """Returns each relation as a multiset of rows, with the columns of `COLUMNS`."""
    relations = {
        "orders": _generate_order_rows(model),
        "order_lines": _generate_line_rows(model),
        "order_events": model.events,
        "operation_facts": _generate_operation_rows(model, is_pending=False),
        "pending_operations": _generate_operation_rows(model, is_pending=True),
        "ledger_entries": model.ledger.entries,
        "party_entries": _generate_party_entry_rows(model),
        "balances": [(*key, amount) for key, amount in model.ledger.balances.items()],
        "payouts": _generate_payout_rows(model),
        "order_charges": _generate_charge_rows(model),
        "capacity_entries": model.capacity_entries,
        "merchants": _generate_merchant_rows(model),
        "couriers": _generate_courier_rows(model),
        "deliveries": _generate_delivery_rows(model),
        "settlements": model.ledger.settlements,
    }
    return {name: Counter(rows) for name, rows in relations.items()}


def _generate_order_rows(model):
    for key, order in model.orders.items():
        values = {
            "customer_id": None,
            "payment_method": "card",
            "historical": False,
            **dict.fromkeys(PLAIN_FIELDS, 0),
            **order["terms"],
            **order,
            "courier_id": get_order_courier_id(order),
        }
        yield (*key[:2], *(values[column] for column in COLUMNS["orders"].split(", ")))


def _generate_line_rows(model):
    for key, order in model.orders.items():
        for line_id, line in index_lines(order["terms"]).items():
            quantity = line["quantity"] if order["state"] in ("completed", "settled") else None
            if order["fulfilled"] is not None:
                quantity = order["fulfilled"][line_id]
            values = map(line.get, ("sku", "name", "options", "quantity", "unit_price"))
            yield (*key, line_id, *values, quantity)


def _generate_charge_rows(model):
    for key, order in model.orders.items():
        for charge in order["bill"]:
            yield (*key, order["billed_by"], *charge, False)
        for operation_id, charge in order["adjustments"]:
            yield (*key, operation_id, *charge, True)


def _generate_party_entry_rows(model):
    columns = COLUMNS["party_entries"].split(", ")
    for entry in model.ledger.entries:
        if entry.account in ("merchant", "courier"):
            yield (*entry[:2], *(getattr(entry, column) for column in columns))


def _generate_payout_rows(model):
    for key, payout in model.ledger.payouts.items():
        values = {"historical": False} | payout
        yield (*key[:2], *(values[column] for column in COLUMNS["payouts"].split(", ")))


def _generate_operation_rows(model, is_pending):
    for key, operation in model.operations.items():
        decision, outcome = operation["decision"], operation["outcome"]
        if (outcome["status"] == "waiting") == is_pending:
            names = (*key, decision.get("order_id"), decision["action"])
            fact = (outcome["winner"], None, operation["offset"], operation["recorded_at"])
            yield (*names, outcome["status"], outcome["reason"], *([None] if is_pending else fact))


def _generate_merchant_rows(model):
    capacities = model.capacities["merchant"]
    used_merchants = {(*row[:2], row[5]) for row in model.capacity_entries if row[4] == "merchant"}
    for key in used_merchants | capacities.keys():
        slots = model.count_merchant_slots(key)
        yield (*key, capacities.get(key), slots.total(), slots["reserved"], slots["occupied"])


def _generate_courier_rows(model):
    for key, capacity in model.capacities["courier"].items():
        slots = model.count_courier_slots(key)
        slot_counts = (slots["proposed"], slots["committed"], slots["occupied"])
        availability = "available" if slots.total() < capacity else "busy"
        yield (
            *key,
            capacity,
            slots.total(),
            *slot_counts,
            availability if capacity else "off_shift",
        )


def _generate_delivery_rows(model):
    for key, order in model.orders.items():
        financial_outcome = _FINANCIAL_OUTCOMES.get(order["payment_status"], "open")
        for attempt_number, attempt in enumerate(order["attempts"], 1):
            yield (
                *key,
                attempt_number,
                attempt["courier_id"],
                *DELIVERY[attempt["step"]],
                "open" if attempt["step"] == "release" else financial_outcome,
            )


def extract_modelled_fields(outcome):
    """Returns the fields of `outcome` that the model predicts."""
    names = ("status", "reason", "winner", "duplicate", "state", "version", "at", "posted_at")
    fields = {
        "operation": (outcome.tenant, outcome.lane, outcome.operation_id),
        "postings": [(item.account, item.party, item.amount) for item in outcome.postings],
        **{name: getattr(outcome, name) for name in names},
    }
    if outcome.status == "applied" and outcome.order_id:
        fields |= {name: getattr(outcome, name) for name in ORDER_AMOUNTS}
        fields |= {"attributes": outcome.attributes or {}, "ready_at": outcome.ready_at}
    if outcome.status == "applied" and outcome.action in (*ROOTS, "AMEND"):
        fields["lines"] = [(line.sku, line.quantity, line.unit_price) for line in outcome.lines]
        fields["charges"] = sorted(
            (charge.code, charge.payer, charge.payee, charge.amount)
            for charge in outcome.charges or ()
        )
    return fields
