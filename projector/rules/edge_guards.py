"""Selects the rejection checks that an edge's `delivery` stages and effects imply."""

from collections.abc import Callable
from functools import lru_cache, partial

from ...schemas.lifecycle import effects
from ...schemas.lifecycle.model import Edge
from ...schemas.messages.entries import Operation
from ...schemas.times import format_timestamp
from . import capacity_guards, money_guards
from .model import Lane, Order, RuleResult, make_rejection


def _check_resources(
    edge: Edge, operation: Operation, lane: Lane, order: Order
) -> RuleResult | None:
    """Checks that a conditional edge finds the delivery stage and the resources that it needs."""
    # `check_lifecycle` proves that the effects of an edge that changes the state apply.
    if edge.accepts_stage(order.delivery) and not edge.is_stationary(order.state):
        return None
    if (cause := edge.find_precondition_failure(order.resource_state)) is None:
        return None
    detail = f"Action {operation.decision.action} is not legal in state {order.state}"
    return make_rejection("illegal_transition", f"{detail}: {cause}.")


def _check_activation(operation: Operation, lane: Lane, order: Order) -> RuleResult | None:
    if order.activate_at is not None and operation.at < order.activate_at:
        detail = f"Order {order.order_id!r} has activate_at={format_timestamp(order.activate_at)}."
        return make_rejection("too_early", detail)
    return None


def _check_proposal(operation: Operation, lane: Lane, order: Order) -> RuleResult | None:
    if order.delivery != "proposed":
        detail = f"Order {order.order_id!r} has no proposed courier; send ALLOCATE."
        return make_rejection("no_allocation", detail)
    return None


def _check_courier(operation: Operation, lane: Lane, order: Order) -> RuleResult | None:
    if (courier_id := operation.decision.courier_id) != order.courier_id:
        detail = f"Order {order.order_id!r} has courier {order.courier_id!r}, not {courier_id!r}."
        return make_rejection("wrong_courier", detail)
    return None


type _EdgeGuard = Callable[[Operation, Lane, Order], RuleResult | None]

EDGE_GUARDS: dict[str | None, _EdgeGuard] = {
    effects.ACTIVATE: _check_activation,
    effects.COMMIT_COURIER: _check_proposal,
    None: _check_courier,
    effects.CAPTURE_FULFILLED: money_guards.check_fulfilment,
    effects.RELEASE_HOLD: money_guards.check_closing_charges,
    effects.REVERSE_HOLD: money_guards.check_closing_charges,
    effects.RESERVE_MERCHANT: capacity_guards.check_merchant_slot,
}
"""Maps each effect to its guard, in order of precedence. None applies if a courier is named."""


@lru_cache(maxsize=1024)
def get_edge_guards(edge: Edge, names_courier: bool) -> list[_EdgeGuard]:
    keys = (None, *edge.effects) if names_courier else edge.effects
    guards = [guard for key, guard in EDGE_GUARDS.items() if key in keys]
    is_conditional = any(map(edge.is_conditional, edge.sources))
    return [partial(_check_resources, edge), *guards] if is_conditional else guards
