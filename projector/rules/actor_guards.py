"""The rejection checks for a decision that has an `actor`: ownership, and the edge's `actors`."""

import msgspec

from ...schemas.lifecycle.model import Edge
from ...schemas.messages.decision import ACTOR_FIELDS, NO_DETAILS, Decision, Details
from ...schemas.messages.terms import CUSTOMER, MERCHANT
from .model import Order, RuleResult, make_rejection

_PARTY_FIELDS = frozenset({"actor", "attributes", *ACTOR_FIELDS.values()})
_MERCHANT_FIELDS = _PARTY_FIELDS | {"ready_at"}


def check_ownership(decision: Decision, order: Order | None) -> RuleResult | None:
    """Rejects a decision whose `actor` is not a party to `order`.

    Call this before any step whose result could reveal the order, such as parking or waiting.
    """
    actor = (decision.details or NO_DETAILS).actor
    if actor is None:
        return None
    if order is None:
        return reject_unknown_order(decision)
    party_id = decision.get_party_id(actor)
    if party_id != getattr(order, ACTOR_FIELDS[actor]):
        return reject_wrong_party(order, actor, party_id)
    return None


def check_edge_permission(action: str, details: Details, edge: Edge) -> RuleResult | None:
    """Rejects what `edge` allows the actor in no state, so that such a decision never waits."""
    actor = details.actor
    if actor not in edge.actors:
        return _reject_actor(actor, f"send action {action}")
    allowed_fields = _MERCHANT_FIELDS if actor == MERCHANT else _PARTY_FIELDS
    fields = msgspec.to_builtins(details)
    if field := next((field for field in fields if field not in allowed_fields), None):
        return _reject_actor(actor, f"set {field}")
    if keys := (details.attributes or {}).keys() - edge.actor_attributes:
        return _reject_actor(actor, f"set attribute {min(keys)!r} with action {action}")
    return None


def check_state_permission(action: str, actor: str, edge: Edge, state: str) -> RuleResult | None:
    if actor not in edge.get_actors(state):
        return _reject_actor(actor, f"send action {action} in state {state}")
    return None


def reject_unknown_order(decision: Decision) -> RuleResult:
    scope = f"tenant {decision.tenant!r}, lane {decision.lane!r}"
    detail = f"Order {decision.order_id!r} does not exist in {scope}."
    return make_rejection("unknown_order", detail)


def reject_wrong_party(order: Order, party: str, party_id: str | None) -> RuleResult:
    # The detail does not name the order's own party, which the sender may not know.
    # A customer id is also omitted, because an archive keeps the detail and cannot be erased.
    subject = "the decision's customer" if party == CUSTOMER else f"{party} {party_id!r}"
    detail = f"Order {order.order_id!r} does not belong to {subject}."
    return make_rejection(f"wrong_{party}", detail)


def _reject_actor(actor: str | None, request: str) -> RuleResult:
    return make_rejection("not_allowed", f"A {actor} may not {request}.")
