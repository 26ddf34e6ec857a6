"""Derives order states and slots from applied decisions, per docs/reference/lifecycle.md.

The reference model's money rules, which import no product code either, derive the ledger.
"""

import tomllib
from collections import Counter, defaultdict, namedtuple
from dataclasses import dataclass
from sys import intern

from tests.support.model_money import (
    LEGAL_PAYMENT_STATUSES,
    ORDER_ACTIONS,
    PARTY_ACTIONS,
    Ledger,
    Transaction,
    create_money_state,
    get_money_rejection_reason,
)
from tests.support.model_validation import (
    get_details_rejection_reason,
    get_ownership_rejection_reason,
    is_allowed_in_state,
)

from .report import INCONSISTENT
from .topics import SCHEMAS

# Only the transitions come from the lifecycle file. The effects are implemented independently.
_EDGES = tomllib.loads((SCHEMAS / "lifecycles" / "food.toml").read_text())["edges"]
_MERCHANT_SLOT_STATES = {"accepted", "preparing"}
_COURIER_SLOT_STATES = {"courier_assigned", "partner_arrived", "picked_up", "in_delivery"}
_ALLOCATION_STATES = {"ready", "reassign_pending"}
_COURIER_RELEASE_EDGES = {
    *("F-CANCEL-C", "F-CANCEL-S", "F-CANCEL-M", "F-CANCEL-P", "F-DEADLINE", "F-NOSHOW"),
    *("F-MERCHANT-REJECT", "F-MERCHANT-TIMEOUT", "F-SUPPLY-REJECT"),
    *("F-REASSIGN-P", "F-REASSIGN-T"),
}

_COMMON_FIELDS = {
    *("tenant", "lane", "operation_id", "action", "order_id", "courier_id", "expected_version"),
    *("at", "expires_at", "wait_seconds", "metadata"),
}

Terms = namedtuple("Terms", "action order_id courier_id expected_version details")


def extract_terms(decision):
    """Returns a compact form of `decision`, since the audit keeps every record in memory."""
    details = {name: value for name, value in decision.items() if name not in _COMMON_FIELDS}
    names = map(decision.get, ("order_id", "courier_id", "expected_version"))
    return Terms(intern(decision["action"]), *names, details or None)


def _expand_terms(operation_key, terms):
    """Returns the decision that the reference model's money rules take."""
    fields = dict(zip(("tenant", "lane", "operation_id"), operation_key[:3], strict=True))
    fields |= {"action": terms.action, "order_id": terms.order_id, "courier_id": terms.courier_id}
    return fields | (terms.details or {})


@dataclass(slots=True)
class Order:
    money: dict
    state: str | None = None
    version: int = 0
    courier: str | None = None
    """The courier whose slot the order holds."""
    payable_courier: str | None = None
    """The order's courier. Unlike `courier`, the value remains after the delivery."""
    allocated_couriers: tuple[str, ...] = ()
    attributes: dict | None = None
    ready_at: int | None = None


class ExpectedState:
    def __init__(self, report):
        self._report = report
        self.orders, self.events, self.capacities = {}, {}, {}
        self.capacity_entries, self.in_use = Counter(), Counter()
        self.ledgers_by_partition = defaultdict(Ledger)
        self.historical_operations = set()
        """The keys of the applied operations that a subscriber must not receive."""

    def apply_operation(self, terms, outcome, log_time):
        """Applies the operation of `outcome`, which a record with append time `log_time` caused."""
        decision = _expand_terms(outcome.key, terms)
        ledger = self.ledgers_by_partition[outcome.position[0]]
        operation = {"decision": decision, "recorded_at": None}
        transaction = Transaction(ledger, operation, None, log_time)
        order = self.orders.get((*outcome.key[:2], terms.order_id))
        if (order.money["terms"] if order else decision).get("historical"):
            self.historical_operations.add(outcome.key)
        if terms.action.startswith("SET-"):
            kind = terms.action.removeprefix("SET-").lower()
            self.capacities[*outcome.key[:2], kind, decision[f"{kind}_id"]] = decision["capacity"]
        elif terms.action in PARTY_ACTIONS:
            if reason := ledger.get_party_rejection_reason(outcome.key[:2], decision):
                self._add_finding("an illegal payout was applied", decision, reason)
                return
            transaction.apply_party_action()
        elif not self._apply_order_operation(terms, outcome, transaction):
            return
        postings = tuple(transaction.list_postings())
        if outcome.postings != postings:
            self._add_finding("an outcome has the wrong postings", outcome, postings)
        elif outcome.posted_at != (transaction.posted_at if postings else None):
            self._add_finding("an outcome has the wrong posted_at", outcome, transaction.posted_at)

    def _add_finding(self, problem, *example):
        self._report.add_finding(INCONSISTENT, problem, example)

    def _apply_order_operation(self, terms, outcome, transaction):
        """Returns False, and applies nothing, if the operation should have been rejected."""
        key, decision = (*outcome.key[:2], terms.order_id), transaction.decision
        order = self.orders.get(key) or Order(create_money_state(decision))
        if not _is_legal(order, terms):
            self._add_finding("an illegal transition was applied", decision, order.state)
            return False
        reason = get_ownership_rejection_reason(
            decision, order.money["terms"], order.payable_courier
        )
        if reason or not is_allowed_in_state(decision, order.state):
            self._add_finding("a party's forbidden decision was applied", decision, order.state)
            return False
        attributes = order.attributes or {}
        if reason := get_details_rejection_reason(decision, order.money["terms"], attributes):
            self._add_finding("a decision with illegal details was applied", decision, reason)
            return False
        courier = terms.courier_id or order.payable_courier
        if order.state and (reason := get_money_rejection_reason(decision, order.money, courier)):
            self._add_finding("an illegal amount was applied", decision, reason)
            return False
        self.orders[key] = order
        order.attributes = attributes | decision.get("attributes", {}) or None
        order.ready_at = decision.get("ready_at", order.ready_at)
        transaction.apply_order_action(order.money, courier)
        self._apply_action(outcome.key, order, terms)
        if outcome.result[3:] != (order.state, order.version):
            self._add_finding("an outcome has the wrong state", outcome, order.state)
        return True

    def _apply_action(self, operation_key, order, terms):
        if terms.action == "ALLOCATE":
            self._set_courier(operation_key, order, terms.courier_id)
            order.payable_courier = terms.courier_id
            order.allocated_couriers += (terms.courier_id,)
            return
        if terms.action not in ORDER_ACTIONS:
            previous_state, order.state = order.state, _EDGES[terms.action]["to"]
            self._update_slots(operation_key, order, previous_state)
        if terms.action in _COURIER_RELEASE_EDGES:
            order.payable_courier = None
        order.version += 1
        self.events[operation_key] = order.version, order.state

    def _update_slots(self, operation_key, order, previous_state):
        if delta := (order.state in _MERCHANT_SLOT_STATES) - (
            previous_state in _MERCHANT_SLOT_STATES
        ):
            merchant_id = order.money["terms"]["merchant_id"]
            self._update_slot_count(operation_key, "merchant", merchant_id, delta)
            self.capacity_entries[*operation_key, "merchant", merchant_id] = delta
        if delta := (order.state in _COURIER_SLOT_STATES) - (
            previous_state in _COURIER_SLOT_STATES
        ):
            self.capacity_entries[*operation_key, "courier", order.courier] = delta
        if order.state not in _COURIER_SLOT_STATES:
            self._set_courier(operation_key, order, None)

    def _set_courier(self, operation_key, order, courier):
        if order.courier:
            self._update_slot_count(operation_key, "courier", order.courier, -1)
        if courier:
            self._update_slot_count(operation_key, "courier", courier, 1)
        order.courier = courier

    def _update_slot_count(self, operation_key, kind, resource_id, delta):
        resource = *operation_key[:2], kind, resource_id
        self.in_use[resource] += delta
        default_capacity = float("inf") if kind == "merchant" else 0
        if delta > 0 and self.in_use[resource] > self.capacities.get(resource, default_capacity):
            self._add_finding("a reservation exceeded the capacity", operation_key, resource)


def _is_legal(order, terms):
    if terms.expected_version not in (None, order.version):
        return False
    if terms.action == "ALLOCATE":
        return order.state in _ALLOCATION_STATES
    if terms.action in ORDER_ACTIONS:
        is_legal_status = order.money.get("payment_status") in LEGAL_PAYMENT_STATUSES[terms.action]
        return is_legal_status and terms.courier_id in (None, *order.allocated_couriers)
    if terms.action == "F-ASSIGN" and not order.courier:
        return False
    return order.state in _EDGES[terms.action].get("from", [None])
