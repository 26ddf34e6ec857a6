"""An independent reference model of the outcome table and the food lifecycle.

The model imports no product code, and counts slots by scanning the orders, so it is unlikely to
share a bug with the product. The model implements waiting but not parking. Decisions are normalized
JSON objects, and times are datetimes.
"""

from collections import Counter
from datetime import datetime, timedelta

from tests.support.food import ACTIVE, DELIVERY, EDGES, RELEASES, ROOTS, TRANSITIONS
from tests.support.model_money import (
    LEGAL_PAYMENT_STATUSES,
    ORDER_ACTIONS,
    ORDER_AMOUNTS,
    PARTY_ACTIONS,
    Ledger,
    Transaction,
    create_money_state,
    get_money_rejection_reason,
)
from tests.support.model_terms import bill_charges
from tests.support.model_validation import (
    get_details_rejection_reason,
    get_ownership_rejection_reason,
    is_allowed_in_state,
    is_invalid,
)

_NON_CONTENT_FIELDS = ("at", "expires_at", "wait_seconds", "metadata", "tenant")
_ACTIONS = {*EDGES, *ORDER_ACTIONS, *PARTY_ACTIONS, "ALLOCATE", "SET-MERCHANT", "SET-COURIER"}
_PREMATURE_REASONS = ("version_ahead", "illegal_transition", "no_allocation")
_MERCHANT_SLOT = {"accepted": "reserved", "preparing": "occupied"}
_COURIER_SLOT = {
    "ALLOCATE": "proposed",
    **dict.fromkeys(("F-ASSIGN", "F-ARRIVE"), "committed"),
    **dict.fromkeys(("F-PICKUP", "F-DELIVERING"), "occupied"),
}


class Model:
    """Models one partition. Each key and each history row begins with (tenant, lane)."""

    def __init__(self):
        self.operations, self.waiting, self.orders = {}, [], {}
        self.capacities = {"merchant": {}, "courier": {}}
        self.events, self.capacity_entries, self.ledger = [], [], Ledger()
        self._log_time = None

    def process_record(self, decision, recorded_at, offset=None):
        """Processes one record and returns the outcomes that it causes, in order."""
        outcomes, self._log_time = self._expire_waits(recorded_at), recorded_at
        key = _get_key(decision, "operation_id")
        operation = {
            "decision": decision,
            "offset": offset,
            "recorded_at": recorded_at,
            "is_invalid": is_invalid(decision),
        }
        operation["at"] = (
            not operation["is_invalid"] and _parse_time(decision, "at")
        ) or recorded_at
        if first := self.operations.get(key):
            if _get_content(first["decision"]) == _get_content(decision):
                original_outcome = first["outcome"]
                if first in self.waiting:
                    original_outcome = self._build_outcome(
                        operation, "waiting", original_outcome["reason"]
                    )
                return [*outcomes, {**original_outcome, "duplicate": True}]
            return [*outcomes, self._build_outcome(operation, "rejected", "operation_conflict")]
        self.operations[key] = operation
        outcomes.append(self._attempt_operation(operation))
        if outcomes[-1]["status"] == "waiting":
            self.waiting.append(operation)
        if outcomes[-1]["status"] == "applied":
            outcomes += self._retry_waiting(_get_key(decision, "order_id"))
        return outcomes

    def _expire_waits(self, now):
        outcomes = []
        for operation in sorted(
            (waiter for waiter in self.waiting if _get_wait_deadline(waiter) < now),
            key=_get_wait_deadline,
        ):
            self.waiting.remove(operation)
            order = self.orders.get(_get_key(operation["decision"], "order_id"))
            reason = self._get_rejection_reason(operation, order)
            operation["outcome"] = self._build_outcome(operation, "rejected", reason)
            outcomes.append(operation["outcome"])
        return outcomes

    def _retry_waiting(self, order_key):
        outcomes = []
        for operation in list(self.waiting):
            if _get_key(operation["decision"], "order_id") != order_key:
                continue
            outcome = self._attempt_operation(operation)
            if outcome["status"] != "waiting":
                self.waiting.remove(operation)
                outcomes.append(outcome)
            if outcome["status"] == "applied":
                return outcomes + self._retry_waiting(order_key)
        return outcomes

    def _attempt_operation(self, operation):
        decision = operation["decision"]
        order = self.orders.get(_get_key(decision, "order_id"))
        reason = self._get_rejection_reason(operation, order)
        is_premature = (reason == "unknown_order" and "actor" not in decision) or (
            reason in _PREMATURE_REASONS and order["state"] in ACTIVE
        )
        if reason is None:
            outcome = self._apply_operation(operation, order)
        elif reason == "stale":
            winner = order["operations"][decision["expected_version"]]
            outcome = self._build_outcome(operation, "stale", winner=winner)
        elif is_premature and decision.get("wait_seconds"):
            outcome = self._build_outcome(operation, "waiting", reason)
        else:
            outcome = self._build_outcome(operation, "rejected", reason)
        # A waiting operation keeps the reason of its first published outcome.
        if outcome["status"] != "waiting" or "outcome" not in operation:
            operation["outcome"] = outcome
        return outcome

    def _build_outcome(self, operation, status, reason=None, winner=None):
        decision = operation["decision"]
        order = self.orders.get(_get_key(decision, "order_id"), {})
        return {
            "operation": _get_key(decision, "operation_id"),
            "status": status,
            "reason": reason,
            "winner": winner,
            "duplicate": False,
            "state": order.get("state"),
            "version": order.get("version"),
            "at": operation["at"],
            "postings": [],
            "posted_at": None,
        }

    def _get_rejection_reason(self, operation, order):
        decision = operation["decision"]
        action = decision["action"]
        if operation["is_invalid"]:
            return "invalid"
        if action not in _ACTIONS:
            return "unknown_action"
        if "expires_at" in decision and operation["recorded_at"] > _parse_time(
            decision, "expires_at"
        ):
            return "expired"
        if action.startswith("SET-"):
            return None
        if action in PARTY_ACTIONS:
            return self.ledger.get_party_rejection_reason(_get_scope(decision), decision)
        if action in ROOTS:
            return "order_exists" if order else None
        if not order:
            return "unknown_order"
        courier = get_order_courier_id(order)
        if reason := get_ownership_rejection_reason(decision, order["terms"], courier):
            return reason
        if reason := get_details_rejection_reason(decision, order["terms"], order["attributes"]):
            return reason
        expected = decision.get("expected_version", order["version"])
        if expected != order["version"]:
            return "stale" if expected < order["version"] else "version_ahead"
        if not _is_legal(action, order):
            return "illegal_transition"
        if not is_allowed_in_state(decision, order["state"]):
            return "not_allowed"
        if action == "F-SCH-ACT" and operation["at"] < _parse_time(order["terms"], "activate_at"):
            return "too_early"
        if action == "F-ASSIGN" and _get_delivery_step(order) != "ALLOCATE":
            return "no_allocation"
        if action in EDGES and decision.get("courier_id", courier) != courier:
            return "wrong_courier"
        if action == "ADJUST" and "courier_id" in decision:
            courier = decision["courier_id"]
            if all(attempt["courier_id"] != courier for attempt in order["attempts"]):
                return "wrong_courier"
        if _get_delivery_step(order) == "ALLOCATE":
            courier = None  # A closing charge cannot name a courier who is only proposed.
        capacity_reason = self._get_capacity_rejection_reason(decision, order)
        return capacity_reason or get_money_rejection_reason(decision, order, courier)

    def _get_capacity_rejection_reason(self, decision, order):
        match decision["action"]:
            case "F-MERCHANT-ACCEPT":
                merchant = _get_key(order["terms"], "merchant_id")
                capacity = self.capacities["merchant"].get(merchant)
                if capacity is not None and self.count_merchant_slots(merchant).total() >= capacity:
                    return "merchant_full"
            case "ALLOCATE":
                courier = _get_key(decision, "courier_id")
                if courier not in self.capacities["courier"]:
                    return "unknown_courier"
                used_slots = self.count_courier_slots(courier, excluded_order=order).total()
                if used_slots >= self.capacities["courier"][courier]:
                    return "courier_full"
        return None

    def count_merchant_slots(self, merchant):
        return Counter(
            _MERCHANT_SLOT[order["state"]]
            for order in self.orders.values()
            if order["state"] in _MERCHANT_SLOT
            and _get_key(order["terms"], "merchant_id") == merchant
        )

    def count_courier_slots(self, courier, excluded_order=None):
        return Counter(
            _COURIER_SLOT[_get_delivery_step(order)]
            for key, order in self.orders.items()
            if order is not excluded_order
            and _get_delivery_step(order) in _COURIER_SLOT
            and (*key[:2], get_order_courier_id(order)) == courier
        )

    def _apply_operation(self, operation, order):
        """Applies `operation` and returns its outcome."""
        decision, at = operation["decision"], operation["at"]
        action = decision["action"]
        if action in ROOTS:
            order = self.orders[_get_key(decision, "order_id")] = _create_order(operation)
        if action in EDGES or action in ORDER_ACTIONS:
            at = max(at, order["updated_at"])
            order["attributes"] |= decision.get("attributes", {})
            order["ready_at"] = _parse_time(decision, "ready_at") or order["ready_at"]
        transaction = Transaction(self.ledger, operation, at, self._log_time)
        if action.startswith("SET-"):
            kind = action.removeprefix("SET-").lower()
            self.capacities[kind][_get_key(decision, f"{kind}_id")] = decision["capacity"]
        elif action in PARTY_ACTIONS:
            transaction.apply_party_action()
        elif action == "ALLOCATE":
            _Step(self, decision, order, at).release_courier()
            order["attempts"].append({"courier_id": decision["courier_id"], "step": action})
        else:
            courier = decision.get("courier_id") or get_order_courier_id(order)
            transaction.apply_order_action(order, courier)
            step = _Step(self, decision, order, at)
            step.update_slots(action)
            step.add_event(action)
        postings = transaction.list_postings()
        return self._build_outcome(operation, "applied") | {
            "at": at,
            "postings": postings,
            "posted_at": transaction.posted_at if postings else None,
            **(_get_outcome_terms(decision, order) if order else {}),
        }


class _Step:
    """The effects of one applied operation on one order's state and slots."""

    def __init__(self, model, decision, order, at):
        self.model, self.order, self.at = model, order, at
        self.key, self.id = _get_key(decision, "order_id"), decision["operation_id"]

    def add_event(self, edge):
        order, source = self.order, self.order["state"]
        order["operations"].append(self.id)
        target = source if edge in ORDER_ACTIONS else TRANSITIONS[edge, source]
        order.update(state=target, version=order["version"] + 1, updated_at=self.at)
        self.model.events.append(
            (*self.key, order["version"], edge, source, order["state"], self.id, self.at)
        )

    def update_slots(self, edge):
        merchant, order = self.order["terms"]["merchant_id"], self.order
        if edge == "F-MERCHANT-ACCEPT":
            self._add_capacity_entry("merchant", merchant, +1)
        if edge in ("F-READY", *RELEASES) and order["state"] in _MERCHANT_SLOT:
            self._add_capacity_entry("merchant", merchant, -1)
        if edge in ("F-ASSIGN", "F-PAYABLE"):
            self._add_capacity_entry(
                "courier", get_order_courier_id(order), +1 if edge == "F-ASSIGN" else -1
            )
        if edge in DELIVERY:
            order["attempts"][-1]["step"] = edge
        if edge in ("F-REASSIGN-P", "F-REASSIGN-T", *RELEASES):
            self.release_courier()

    def release_courier(self):
        if _get_delivery_step(self.order) in (None, "release"):
            return
        if _get_delivery_step(self.order) != "ALLOCATE":
            self._add_capacity_entry("courier", get_order_courier_id(self.order), -1)
        self.order["attempts"][-1]["step"] = "release"

    def _add_capacity_entry(self, kind, resource, delta):
        self.model.capacity_entries.append((*self.key, self.id, kind, resource, delta))


def get_order_courier_id(order):
    """Returns the id of the courier that is proposed, committed or has delivered `order`."""
    return (
        None
        if _get_delivery_step(order) in (None, "release")
        else order["attempts"][-1]["courier_id"]
    )


def _get_delivery_step(order):
    return order["attempts"][-1]["step"] if order["attempts"] else None


def _is_legal(action, order):
    if action == "ALLOCATE":
        return order["state"] in ("ready", "reassign_pending")
    if action in ORDER_ACTIONS:
        return order["payment_status"] in LEGAL_PAYMENT_STATUSES[action]
    return (action, order["state"]) in TRANSITIONS


def _create_order(operation):
    return {
        **create_money_state(operation["decision"]),
        "state": None,
        "version": 0,
        "operations": [],
        "attempts": [],
        "attributes": {},
        "ready_at": None,
        "created_at": operation["at"],
        "updated_at": operation["at"],
    }


def _get_outcome_terms(decision, order):
    """Returns the fields that the outcome carries if `decision` is applied to `order`."""
    fields, terms = {name: order[name] for name in ORDER_AMOUNTS}, order["terms"]
    fields["attributes"] = decision.get("attributes", {})
    fields["ready_at"] = _parse_time(decision, "ready_at")
    if decision["action"] in (*ROOTS, "AMEND"):
        fields["lines"] = [
            (line["sku"], line["quantity"], line["unit_price"]) for line in terms["lines"]
        ]
        fields["charges"] = sorted(bill_charges(terms.get("charges", ()), order["goods"]))
    return fields


def _get_scope(decision):
    return decision.get("tenant", "default"), decision["lane"]


def _get_key(decision, field):
    return *_get_scope(decision), decision.get(field)


def _parse_time(decision, field):
    return datetime.fromisoformat(decision[field]) if field in decision else None


def _get_wait_deadline(operation):
    return operation["recorded_at"] + timedelta(seconds=operation["decision"]["wait_seconds"])


def _get_content(decision):
    return {name: value for name, value in decision.items() if name not in _NON_CONTENT_FIELDS}
