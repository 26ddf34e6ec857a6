"""Checks duplicates, version, edge and capacity. Decisions are assumed to be well formed."""

from dataclasses import dataclass
from hashlib import blake2b
from typing import NamedTuple, Protocol

_COPIED_FIELDS = "tenant", "lane", "operation_id", "order_id", "action", "metadata"
_DIGEST_FIELDS = "action", "order_id", "expected_version", "courier_id", "details"
_FEE_FIELDS = "delivery_fee", "tip", "service_fee"
_TERM_FIELDS = "merchant_id", "customer_id", "currency", "payment_ref", "historical", "discount"
_RESOURCE_KIND_BY_ACTION = {"SET-MERCHANT": "merchant", "SET-COURIER": "courier"}


class Step(NamedTuple):
    source: str | None
    target: str
    kind: str | None = None
    """The kind of resource that the step uses, if any."""
    released_slot: str | None = None
    acquired_slot: str | None = None


# Only the actions of the standard workload are supported. Other actions are rejected.
STEPS = {
    "F-SUBMIT": Step(None, "submitted"),
    "F-MERCHANT-ACCEPT": Step("submitted", "accepted", "merchant", None, "reserved"),
    "F-PREPARE": Step("accepted", "preparing", "merchant", "reserved", "occupied"),
    "F-READY": Step("preparing", "ready", "merchant", "occupied", None),
    "ALLOCATE": Step("ready", "ready", "courier", None, "proposed"),
    "F-ASSIGN": Step("ready", "courier_assigned", "courier", "proposed", "committed"),
    "F-ARRIVE": Step("courier_assigned", "partner_arrived"),
    "F-PICKUP": Step("partner_arrived", "picked_up", "courier", "committed", "occupied"),
    "F-DELIVERING": Step("picked_up", "in_delivery"),
    "F-PAYABLE": Step("in_delivery", "payable", "courier", "occupied", None),
    "F-PAY-OK": Step("payable", "completed"),
    "F-SETTLE": Step("completed", "settled"),
}
SLOTS = {"merchant": ("reserved", "occupied"), "courier": ("proposed", "committed", "occupied")}


class Store(Protocol):
    """One lane's state. The kinds are `operation`, `order`, `merchant` and `courier`."""

    def get(self, kind: str, name: str) -> dict | None: ...

    def put(self, kind: str, name: str, value: dict) -> None: ...


@dataclass(slots=True)
class DecisionResult:
    decision: dict
    outcome: dict
    """The outcome's fields, and other order fields that the encoder ignores."""
    recorded_at: int
    fact: dict | None = None
    """The new fact, or None if the operation id already exists."""
    resource: tuple[str, dict] | None = None
    """The kind and new state of the changed resource, if any."""


def process_decision(
    decision: dict, store: Store, partition: int, offset: int, recorded_at: int
) -> DecisionResult:
    outcome = {field: decision[field] for field in _COPIED_FIELDS}
    outcome.update(partition=partition, offset=offset, sequence=offset)
    outcome.update(at=decision["at"] or recorded_at, duplicate=False, historical=False)
    result = DecisionResult(decision, outcome, recorded_at)
    status, reason = _apply_idempotently(result, store)
    outcome.update(status=status, reason=reason, detail=reason or status)
    return result


def _apply_idempotently(result: DecisionResult, store: Store) -> tuple[str, str | None]:
    decision = result.decision
    content = repr([decision[field] for field in _DIGEST_FIELDS]).encode()
    digest = int.from_bytes(blake2b(content, digest_size=8).digest(), signed=True)
    if existing_fact := store.get("operation", decision["operation_id"]):
        if existing_fact["digest"] != digest:
            return "rejected", "operation_conflict"
        result.outcome["duplicate"] = True
        return existing_fact["status"], existing_fact["reason"]
    rejection_reason = _apply_decision(result, store)
    status = {None: "applied", "stale": "stale"}.get(rejection_reason, "rejected")
    reason = rejection_reason if status == "rejected" else None
    result.fact = {"digest": digest, "status": status, "reason": reason}
    store.put("operation", decision["operation_id"], result.fact)
    return status, reason


def _apply_decision(result: DecisionResult, store: Store) -> str | None:
    """Applies the decision and returns None, or returns a rejection reason with no writes."""
    decision = result.decision
    if kind := _RESOURCE_KIND_BY_ACTION.get(decision["action"]):
        return _set_capacity(result, store, kind)
    if (step := STEPS.get(decision["action"])) is None:
        return "unknown_action"
    order = store.get("order", decision["order_id"])
    rejection_reason = _validate_step(step, order, decision)
    if not rejection_reason and step.kind:
        rejection_reason = _move_slot(result, store, step, order)
    if not rejection_reason:
        order = order or _create_order(decision["details"], result.outcome["at"])
        _apply_transition(result, step, order)
        store.put("order", decision["order_id"], order)
    if order:
        result.outcome.update(order)
    return rejection_reason


def _set_capacity(result: DecisionResult, store: Store, kind: str) -> None:
    details = result.decision["details"]
    name = (details if kind == "merchant" else result.decision)[f"{kind}_id"]
    resource = (store.get(kind, name) or _create_unlimited_resource(kind)) | {
        "capacity": details["capacity"]
    }
    store.put(kind, name, resource)
    result.outcome[f"{kind}_id"], result.resource = name, (kind, resource)


def _validate_step(step: Step, order: dict | None, decision: dict) -> str | None:
    if step.source is None:
        return "order_exists" if order else None
    if order is None:
        return "unknown_order"
    if (expected_version := decision["expected_version"]) not in (None, order["version"]):
        return "stale" if expected_version < order["version"] else "version_ahead"
    if order["state"] != step.source:
        return "illegal_transition"
    if decision["action"] == "ALLOCATE":
        return "illegal_transition" if order["courier_id"] else None
    if decision["action"] == "F-ASSIGN" and not order["courier_id"]:
        return "no_allocation"
    return None if decision["courier_id"] in (None, order["courier_id"]) else "wrong_courier"


def _move_slot(result: DecisionResult, store: Store, step: Step, order: dict) -> str | None:
    name = order[f"{step.kind}_id"] or result.decision["courier_id"]
    resource = store.get(step.kind, name)
    if resource is None and step.kind == "courier":
        return "unknown_courier"
    resource = resource or _create_unlimited_resource(step.kind)
    capacity = resource["capacity"]
    if not step.released_slot and capacity is not None and resource["in_use"] >= capacity:
        return f"{step.kind}_full"
    for slot, delta in (step.released_slot, -1), (step.acquired_slot, 1):
        if slot:
            resource[slot] += delta
            resource["in_use"] += delta
    store.put(step.kind, name, resource)
    result.resource = step.kind, resource
    return None


def _create_unlimited_resource(kind: str) -> dict:
    return {"capacity": None, "in_use": 0} | dict.fromkeys(SLOTS[kind], 0)


def _create_order(details: dict, at: int) -> dict:
    subtotal = sum(line["quantity"] * line["unit_price"] for line in details["lines"])
    total = subtotal - details["discount"] + sum(details[fee] for fee in _FEE_FIELDS)
    order = {field: details[field] for field in (*_TERM_FIELDS, *_FEE_FIELDS)}
    order.update(state=None, version=0, courier_id=None, created_at=at, updated_at=at)
    order.update(goods=subtotal, total=total, captured=0, refunded=0)
    return order


def _apply_transition(result: DecisionResult, step: Step, order: dict) -> None:
    action, outcome = result.decision["action"], result.outcome
    outcome["from_state"] = order["state"]
    if action == "ALLOCATE":
        order["courier_id"] = result.decision["courier_id"]
        return
    order["state"] = step.target
    order["version"] += 1
    outcome["at"] = order["updated_at"] = max(order["updated_at"], outcome["at"])
    if action == "F-PAY-OK":
        order["captured"] = order["total"]
