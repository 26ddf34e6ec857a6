"""Detects the invalid decisions of the random streams. Other tests cover the whole format."""

import re

from tests.support.food import ACTORS, CUSTOMER_STATES, EDGES, ROOTS
from tests.support.model_terms import (
    ACCOUNTS,
    AMENDED_FIELDS,
    PLAIN_FIELDS,
    bill_terms,
    compute_total,
)

_REQUIRED_FIELDS = {"ALLOCATE": "courier_id", "ADJUST": "charges", "PAYOUT-FAILED": "payout_id"}


def is_invalid(decision):
    action = decision["action"]
    if _has_invalid_charges(decision) or decision.get("wait_seconds", 0) > 86_400:
        return True
    if (actor := decision.get("actor")) and (
        action in ROOTS or action not in EDGES or f"{actor}_id" not in decision
    ):
        return True
    if action in ROOTS:
        return (
            "expected_version" in decision
            or decision.get("payment_method", "card") not in ("card", "cash")
            or compute_total(bill_terms(decision)) < 0
        )
    if action in _REQUIRED_FIELDS:
        return _REQUIRED_FIELDS[action] not in decision
    if action == "AMEND":
        return decision.keys().isdisjoint(AMENDED_FIELDS)
    if action == "F-PAY-PARTIAL":
        names = [item.get("line_id") or item["sku"] for item in decision["fulfilled"]]
        return len(set(names)) < len(names)
    if action in ("PAYOUT", "PAY-IN") and ("merchant_id" in decision) == ("courier_id" in decision):
        return True
    return decision.get("amount", 1) < (0 if decision.get("historical") else 1)


def get_ownership_rejection_reason(decision, terms, courier_id):
    """Checks the decision's `actor` against an order's `terms` and its current `courier_id`."""
    if not (actor := decision.get("actor")):
        return None
    owner_id = courier_id if actor == "courier" else terms.get(f"{actor}_id")
    return None if decision[f"{actor}_id"] == owner_id else f"wrong_{actor}"


def is_allowed_in_state(decision, state):
    return decision.get("actor") != "customer" or state in CUSTOMER_STATES


def get_details_rejection_reason(decision, terms, attributes):
    """Checks the owner guards against `terms`, the actor's fields, and the attribute limit."""
    for party in "merchant", "customer":
        if decision.get(f"{party}_id") not in (None, terms.get(f"{party}_id")):
            return f"wrong_{party}"
    if actor := decision.get("actor"):
        # No edge of `food` lists `actor_attributes`.
        has_service_fields = any(map(decision.get, ("attributes", "charges")))
        sets_ready_time = "ready_at" in decision and actor != "merchant"
        if ACTORS.get(decision["action"]) != actor or has_service_fields or sets_ready_time:
            return "not_allowed"
    return "invalid" if len({*attributes, *decision.get("attributes", ())}) > 50 else None


def _has_invalid_charges(decision):
    charges = decision.get("charges", ())
    accepts_rates = decision["action"] not in ("ADJUST", "REFUND")
    return len({charge["code"] for charge in charges}) < len(charges) or not all(
        re.fullmatch("[a-z0-9_]{1,60}", charge["code"])
        and charge["code"] not in ("goods", *PLAIN_FIELDS)
        and len({charge["payer"], charge["payee"]}.intersection(ACCOUNTS)) == 2
        and ("amount" in charge) != ("rate_bps" in charge)
        and (accepts_rates or "amount" in charge)
        and charge.get("amount", 0) >= 0
        and 0 <= charge.get("rate_bps", 0) <= 10_000
        for charge in charges
    )
