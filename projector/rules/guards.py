"""The rejection checks, in order of precedence. No check modifies state."""

from ...schemas.errors import InvalidDecision
from ...schemas.lifecycle import effects
from ...schemas.lifecycle.model import Edge
from ...schemas.messages.control import LEDGER_RULES_VERSION
from ...schemas.messages.decision import ALLOCATE, CASH, NO_DETAILS, POLICY_PREFIX, Details
from ...schemas.messages.entries import Operation
from ...schemas.messages.terms import merge_attributes
from ...schemas.messages.validation import MAX_ATTRIBUTES
from ...schemas.outcome import OPERATION_CONFLICT, ORDER_ARCHIVED, PARKED, REJECTED, STALE
from ...schemas.times import format_timestamp
from . import actor_guards, capacity_guards, money_guards
from .batch import Batch
from .edge_guards import get_edge_guards
from .model import Lane, Order, RuleResult, make_rejection

MAX_TIMER_LEAD = 2_000_000
"""The maximum time in microseconds that a timer may fire early by the broker's clock."""

_REASONS_TO_WAIT = ("version_ahead", "illegal_transition", "no_allocation")
ID_CONSUMED_HINT = "This operation id is consumed: send the correction with a new operation_id."
_CONFLICT_DETAIL = "An earlier decision has this operation id and different content."
CONFLICT = RuleResult(REJECTED, OPERATION_CONFLICT, _CONFLICT_DETAIL)
_INVALID_ID_DETAIL = f"An earlier decision with this id was invalid. {ID_CONSUMED_HINT}"
INVALID_ID_CONFLICT = RuleResult(REJECTED, OPERATION_CONFLICT, _INVALID_ID_DETAIL)
_ARCHIVED_DETAIL = "The order is archived. Any earlier outcome of this operation still stands."
ARCHIVED = RuleResult(REJECTED, ORDER_ARCHIVED, _ARCHIVED_DETAIL)
BLOCKED = RuleResult(PARKED, "blocked", "An earlier operation of this order is parked.")


def check_stateless_guards(batch: Batch, operation: Operation) -> RuleResult | None:
    """Returns a rejection that does not depend on the order's state, if there is one."""
    decision, catalog = operation.decision, batch.catalog
    if operation.validation_error:
        return make_rejection("invalid", f"{operation.validation_error}.")
    is_disabled = (
        batch.rules_version < LEDGER_RULES_VERSION and decision.action in catalog.ledger_actions
    )
    try:
        action_schema = (
            None
            if is_disabled
            else catalog.check_action_fields(decision, rules_version=batch.rules_version)
        )
    except InvalidDecision as error:
        return make_rejection("invalid", f"{error}.")
    if action_schema is None:
        return make_rejection("unknown_action", f"Action {decision.action} is in no lifecycle.")
    if decision.expires_at is not None and operation.recorded_at > decision.expires_at:
        expiry = format_timestamp(decision.expires_at)
        return make_rejection("expired", f"The decision was recorded after expires_at={expiry}.")
    is_early = decision.at is not None and decision.at - operation.recorded_at > MAX_TIMER_LEAD
    if is_early and decision.operation_id.startswith(POLICY_PREFIX):
        due_at, recorded_at = map(format_timestamp, (operation.at, operation.recorded_at))
        detail = f"The timer is due at {due_at}, but Kafka recorded the decision at {recorded_at}."
        cause = "PostgreSQL's clock is ahead of the broker's."
        return make_rejection("too_early", f"{detail} {cause}")
    return None


def check_order_guards(
    batch: Batch, operation: Operation, lane: Lane, order: Order | None
) -> RuleResult | None:
    """Checks `operation` against `order`. Returns the rejection, or None if all guards pass."""
    decision = operation.decision
    if decision.order_id is None:
        return money_guards.check_party_action(batch, decision, lane)
    if batch.catalog.action_schemas_by_name[decision.action].is_root:
        if order:
            return make_rejection("order_exists", f"Order {order.order_id!r} already exists.")
        terms = decision.details or NO_DETAILS
        root_edge = batch.catalog.lifecycles[terms.lifecycle].edges[decision.action]
        if effects.RESERVE_MERCHANT in root_edge.effects:
            return capacity_guards.check_merchant_capacity(lane.merchants[terms.merchant_id])
        return None
    if order is None:
        return actor_guards.reject_unknown_order(decision)
    details = decision.details
    if details and (rejection := _check_details(batch, decision.action, details, order)):
        return rejection
    if decision.expected_version is not None and decision.expected_version != order.version:
        return _reject_version(batch, decision.expected_version, order)
    lifecycle = batch.catalog.get_order_lifecycle(order)
    if decision.action in batch.catalog.built_in_actions:
        if decision.action != ALLOCATE:
            return money_guards.check_money_action(batch, decision, order)
        if lifecycle.states[order.state].allocate:
            return capacity_guards.check_allocation(lane.couriers[decision.courier_id], order)
    edge = lifecycle.edges.get(decision.action)
    if edge is None or order.state not in edge.sources:
        detail = f"Action {decision.action} is not legal in state {order.state}."
        return make_rejection("illegal_transition", detail)
    if details and (rejection := _check_edge_details(decision.action, details, edge, order)):
        return rejection
    is_cash = order.payment_method == CASH
    if is_cash and (rejection := money_guards.check_cash_capture(lifecycle, edge, order)):
        return rejection
    for check in get_edge_guards(edge, decision.courier_id is not None):
        if rejection := check(operation, lane, order):
            return rejection
    return None


def can_wait(rejection: RuleResult, order: Order | None) -> bool:
    """Returns whether a later operation could remove the cause of the rejection."""
    if order is None:
        return rejection.reason == "unknown_order"
    return order.active and rejection.reason in _REASONS_TO_WAIT


def _check_details(batch: Batch, action: str, details: Details, order: Order) -> RuleResult | None:
    for party, party_id, expected_id in (
        ("merchant", details.merchant_id, order.merchant_id),
        ("customer", details.customer_id, order.customer_id),
    ):
        if party_id is not None and party_id != expected_id:
            return actor_guards.reject_wrong_party(order, party, party_id)
    edge = details.actor and batch.catalog.get_order_lifecycle(order).edges.get(action)
    if edge and (rejection := actor_guards.check_edge_permission(action, details, edge)):
        return rejection
    if details.attributes:
        count = len(merge_attributes(order.attributes, details))
        if count > MAX_ATTRIBUTES:
            detail = f"The order would have {count} attributes; the limit is {MAX_ATTRIBUTES}."
            return make_rejection("invalid", detail)
    return None


def _check_edge_details(
    action: str, details: Details, edge: Edge, order: Order
) -> RuleResult | None:
    if details.actor:
        return actor_guards.check_state_permission(action, details.actor, edge, order.state)
    # Lifecycles can share an edge name, and the action's schema has the fields of all of them.
    if details.charges and "charges" not in edge.optional_fields:
        problem = f"charges is invalid for action {action} in lifecycle {order.lifecycle}"
        return make_rejection("invalid", f"{problem}; remove it.")
    return None


def _reject_version(batch: Batch, expected_version: int, order: Order) -> RuleResult:
    detail = f"It expects version {expected_version}, and the order is at {order.version}."
    if expected_version > order.version:
        return make_rejection("version_ahead", detail)
    winner = batch.get_event(order, expected_version + 1)
    if winner is None:
        raise LookupError(f"order {order.order_id!r} has no event version {expected_version + 1}")
    return RuleResult(STALE, None, detail, winner.operation_id)
